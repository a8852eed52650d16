//! A backup under random writes and DDLs, a failover, and restores to random points through kills. Briefly, and at length
//! for `scripts/soak restore`.

use std::path::Path;

use fastrand::Rng;
use redoubt_kit::source::Source;
use redoubt_kit::{Dump, Fault, Flavour, Product, Proxy, scratch_dir, wait_until};

use super::{drop_accounts, relay, whole_state};
use crate::random::{soak_with, wait_for_quiet};
use crate::stage::{file_uri, wait_for_relay};
use crate::workload::Workload;

#[derive(Debug, Default)]
struct Tally {
    points: u64,
    kills: u64,
    kills_after_a_write: u64,
    crashes: u64,
    /// On a job's request.
    fresh_starts: u64,
}

/// A point of the source's history, with the flags that name it.
type Mark = ([String; 2], Dump);

fn work(workload: &mut Workload, source: &Source, rng: &mut Rng) -> Mark {
    (0..rng.u32(20..60)).for_each(|_| workload.step());
    let user = format!("b_{}@'%'", rng.u32(..));
    source.exec(&format!("CREATE USER {user} IDENTIFIED BY 'secret'; GRANT SELECT ON shop.beats TO {user}"));
    workload.beat();
    let (last, state) = (source.last_gtid(), whole_state(source));
    workload.beat();
    (if rng.bool() { ["--until".into(), last] } else { ["--before".into(), source.last_gtid()] }, state)
}

/// Leaves a backup and the log in `dir`. Neither server outlives it.
fn live_through(product: &Product, flavour: Flavour, dir: &Path, rng: &mut Rng) -> Vec<Mark> {
    let mut primary = Source::start(flavour, &[]);
    let (standby, mut relaying) = (primary.replica(&[]), relay(&primary, dir, &[]));
    let mut workload = Workload::new(&primary, rng.u64(..));
    work(&mut workload, &primary, rng);
    workload.decide_xa();
    let mut backup =
        product.command(["backup", "--source-uri", &primary.uri_with(""), "--storage", &file_uri(dir)]).spawn();
    (0..60).for_each(|_| workload.step());
    workload.decide_xa();
    // The backup's length must not move the rest of the history, so the wait is filled with beats.
    while backup.is_running() {
        workload.beat();
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    backup.wait().assert_success();
    workload.use_all_types();
    let mut marks = vec![work(&mut workload, &primary, rng)];
    wait_for_relay(&mut relaying, dir, &primary);
    relaying.kill();
    work(&mut workload, &primary, rng);
    workload.decide_xa();
    standby.catch_up(&primary);
    primary.kill();
    standby.promote();

    let mut relaying = relay(&standby, dir, &[]);
    workload.move_to(&standby);
    marks.push(work(&mut workload, &standby, rng));
    wait_for_relay(&mut relaying, dir, &standby);
    marks
}

fn play(product: &Product, flavour: Flavour, seed: u64, tally: &mut Tally) {
    eprintln!("to repeat: scripts/soak restore --server {flavour} --seed {seed} --rounds 1");
    let (mut rng, dir) = (Rng::with_seed(seed), scratch_dir());
    let marks = live_through(product, flavour, dir.path(), &mut rng);
    let mut target = Source::start(flavour, &[]);
    for (flags, expected) in marks {
        let mut kills_left = rng.u32(2..5);
        loop {
            let proxy = Proxy::to(target.address());
            if rng.bool() {
                proxy.at_random(rng.u64(..), 0.002, &[Fault::Cut, Fault::CutAfter, Fault::DropReply]);
            }
            let (before, crashes) = (whole_state(&target), kills_left > 0 && rng.u8(..5) == 0);
            if crashes {
                target.stop_syncing();
            }
            let restore = product.command([
                "restore",
                "--storage",
                &file_uri(dir.path()),
                "--sink-uri",
                &target.uri_through(&proxy),
            ]);
            let mut running = restore.args(&flags).env("REDOUBT_TEST_LEASE_MS", "1000").spawn();
            let requests = rng.u64(60..700);
            wait_until("the moment to strike", || proxy.requests() >= requests || !running.is_running());
            if crashes {
                target.restart();
                tally.crashes += 1;
            }
            let output = if kills_left == 0 { running.wait() } else { running.kill() };
            kills_left = kills_left.saturating_sub(1);
            drop(proxy);
            wait_for_quiet(&target);
            if output.was_killed() {
                tally.kills += 1;
                tally.kills_after_a_write += u64::from(whole_state(&target) != before);
            } else if output.mentions("cannot roll back") {
                // Nothing tells how far the log's changes to such a table have got.
                tally.fresh_starts += 1;
                target.exec("SET foreign_key_checks = 0; DROP DATABASE shop");
            } else {
                output.assert_success();
                break;
            }
        }
        whole_state(&target).assert_same_as(&expected);
        tally.points += 1;
        target.clear();
        drop_accounts(&target);
    }
}

#[test]
fn a_busy_server_is_backed_up_and_restored_across_a_failover_through_kills() {
    for flavour in Flavour::private() {
        let mut tally = Tally::default();
        play(&crate::redoubt(), flavour, 1, &mut tally);
        assert!(tally.kills_after_a_write > 0, "every kill missed: {tally:?}");
    }
}

#[test]
#[ignore = "takes minutes: run scripts/soak restore"]
fn restores_at_length() {
    soak_with(play);
}
