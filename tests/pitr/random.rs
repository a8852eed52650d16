//! The whole story on a random workload: relayed across a failover, dumped under load, and recovered to random points
//! through kills, network faults and crashes of the target. Briefly, and at length for `scripts/soak pitr`.

use std::path::Path;
use std::time::Instant;

use fastrand::Rng;
use redoubt_kit::source::{Backup, Source};
use redoubt_kit::{Dump, Fault, Flavour, Product, Proxy, Running, Server, scratch_dir, wait_until};

use crate::redoubt;
use crate::stage::{file_uri, state, wait_for_relay};
use crate::workload::Workload;

/// A point of the source's history, with the flags that name it.
struct Mark {
    flags: [String; 2],
    state: Dump,
}

#[derive(Debug, Default)]
struct Tally {
    points: usize,
    kills: u64,
    kills_after_a_write: u64,
    network_faults: u64,
    /// Of a target that did not sync its commits.
    crashes: u64,
    /// On a job's request.
    restores: u64,
}

struct Round<'a> {
    product: &'a Product,
    rng: Rng,
    marks: Vec<Mark>,
}

impl Round<'_> {
    fn relay(&self, source: &Source, dir: &Path) -> Running {
        let relay = self.product.command(["relay", "--source-uri", &source.source_uri(), "--start", "oldest"]);
        relay.arg("--dir").arg(dir).spawn()
    }

    fn work_and_mark(&mut self, workload: &mut Workload, source: &Source) {
        (0..self.rng.u32(20..80)).for_each(|_| workload.step());
        workload.beat();
        let (last, state) = (source.last_gtid(), state(source));
        workload.beat();
        let flags = if self.rng.bool() { ["--until".into(), last] } else { ["--before".into(), source.last_gtid()] };
        self.marks.push(Mark { flags, state });
    }

    /// Leaves the history in the relay directory `dir`, and returns the dump. Neither server outlives it.
    fn live_through(&mut self, flavour: Flavour, dir: &Path) -> Backup {
        let mut metadata = || format!("--binlog-row-metadata={}", ["MINIMAL", "FULL"][self.rng.usize(..2)]);
        // The standby keeps the default, which on MariaDB is no metadata at all.
        let mut primary = Source::start(flavour, &[&metadata()]);
        let standby = primary.replica(&[]);
        let mut relay = self.relay(&primary, dir);
        let mut workload = Workload::new(&primary, self.rng.u64(..));
        (0..60).for_each(|_| workload.transaction());

        let backup = std::thread::scope(|scope| {
            let dump = scope.spawn(|| primary.backup(&["shop"]));
            // The dump's length must not move the rest of the history, so the wait is filled with beats.
            (0..40).for_each(|_| workload.transaction());
            while !dump.is_finished() {
                workload.beat();
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
            dump.join().unwrap()
        });
        workload.use_all_types();
        self.work_and_mark(&mut workload, &primary);
        self.work_and_mark(&mut workload, &primary);

        // The relay misses the primary's last transactions, and must get them from the standby.
        wait_for_relay(&mut relay, dir, &primary);
        (0..10).for_each(|_| workload.step());
        relay.kill();
        self.work_and_mark(&mut workload, &primary);
        workload.decide_xa();
        standby.catch_up(&primary);
        primary.kill();
        standby.promote();

        let mut relay = self.relay(&standby, dir);
        workload.move_to(&standby);
        self.work_and_mark(&mut workload, &standby);
        self.work_and_mark(&mut workload, &standby);
        wait_for_relay(&mut relay, dir, &standby);
        backup
    }

    fn recover(&mut self, target: &mut Server, dir: &Path, backup: &Backup, tally: &mut Tally) {
        target.restore(backup.path());
        for mark in std::mem::take(&mut self.marks) {
            eprintln!("to {}", mark.flags.join(" "));
            let mut kills_left = self.rng.u32(1..5);
            loop {
                let (proxy, scratch) = (Proxy::to(target.address()), scratch_dir());
                if self.rng.bool() {
                    proxy.at_random(self.rng.u64(..), 0.004, &[Fault::Cut, Fault::CutAfter, Fault::DropReply]);
                }
                let slice_bytes = [2_000, 20_000, 10_000_000][self.rng.usize(..3)];
                let apply = self.product.apply(&file_uri(dir), &target.uri_through(&proxy)).args(&mark.flags);
                let apply = apply.arg("--from").arg(backup.path());
                let apply = apply.arg("--tmp-dir").arg(scratch.path()).args(self.rng.bool().then_some("--verify"));
                let apply = apply.env("REDOUBT_TEST_SLICE_BYTES", slice_bytes.to_string());
                let before = state(target);
                let crashes = self.rng.u8(..4) == 0 && kills_left > 0;
                if crashes {
                    target.stop_syncing();
                }
                let mut running = apply.env("REDOUBT_TEST_LEASE_MS", "1000").spawn();
                let requests = self.rng.u64(20..500);
                wait_until("the moment to strike", || proxy.requests() >= requests || !running.is_running());
                if crashes {
                    target.restart();
                    tally.crashes += 1;
                }
                let output = if kills_left == 0 { running.wait() } else { running.kill() };
                tally.network_faults += proxy.faults();
                kills_left = kills_left.saturating_sub(1);
                if !output.was_killed() && output.mentions("cannot roll back") {
                    // Nothing tells how far such a table has got, so the job asks for the backup.
                    tally.restores += 1;
                    drop(proxy);
                    wait_for_quiet(target);
                    target.clear();
                    target.exec(if target.flavour() == Flavour::MySql {
                        "RESET BINARY LOGS AND GTIDS"
                    } else {
                        "SET GLOBAL gtid_slave_pos = ''"
                    });
                    target.restore(backup.path());
                    continue;
                }
                if !output.was_killed() {
                    output.assert_success();
                    break;
                }
                drop(proxy);
                wait_for_quiet(target);
                tally.kills += 1;
                tally.kills_after_a_write += u64::from(state(target) != before);
            }
            alike(state(target)).assert_same_as(&alike(mark.state));
            tally.points += 1;
        }
    }
}

/// A killed job's last DDL may still be running, and would pull tables away under a look at the target.
pub fn wait_for_quiet(target: &Server) {
    let busy = "SELECT COUNT(*) FROM information_schema.processlist WHERE user = 'root' AND command = 'Query'";
    wait_until("the target to fall quiet", || target.number(busy) == 1);
}

/// MySQL words a column's character set at greater length once it has been through a dump.
pub fn alike(mut dump: Dump) -> Dump {
    for definition in dump.definitions.values_mut() {
        *definition = definition.replace(" COLLATE latin1_swedish_ci", "");
    }
    dump
}

fn play(product: &Product, flavour: Flavour, seed: u64, tally: &mut Tally) {
    eprintln!("to repeat: scripts/soak pitr --server {flavour} --seed {seed} --rounds 1");
    let (mut round, dir) = (Round { product, rng: Rng::with_seed(seed), marks: Vec::new() }, scratch_dir());
    let backup = round.live_through(flavour, dir.path());
    round.recover(&mut Server::lease(flavour), dir.path(), &backup, tally);
}

#[test]
fn a_relayed_history_is_recovered_to_random_points_through_kills() {
    for flavour in Flavour::private() {
        let mut tally = Tally::default();
        play(&redoubt(), flavour, 1, &mut tally);
        assert!(tally.kills_after_a_write > 0, "every kill missed: {tally:?}");
    }
}

#[test]
#[ignore = "takes minutes: run scripts/soak pitr"]
fn soak() {
    soak_with(play);
}

/// Plays as many seeds on each server as `scripts/soak` asks for.
pub fn soak_with<T: Default + std::fmt::Debug>(play: fn(&Product, Flavour, u64, &mut T)) {
    let setting = |name: &str| std::env::var(format!("REDOUBT_SOAK_{name}")).ok();
    let number = |name, usual| setting(name).map_or(usual, |text| text.parse::<u64>().expect("a number"));
    let (rounds, first_seed) = (number("ROUNDS", 20), number("SEED", fastrand::u64(..1_000_000_000)));
    let product = setting("BINARY").map_or_else(redoubt, Product::at);
    for flavour in Flavour::private() {
        let (mut tally, started) = (T::default(), Instant::now());
        (first_seed..first_seed + rounds).for_each(|seed| play(&product, flavour, seed, &mut tally));
        println!("{flavour}, {rounds} seeds from {first_seed}, {} s: {tally:?}", started.elapsed().as_secs());
    }
}
