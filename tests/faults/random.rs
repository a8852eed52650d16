//! The fault harness: briefly, against a sabotaged engine, and at length for `scripts/soak`.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use redoubt_kit::{Flavour, Product, Server};

use crate::harness::{Blow, Harness, Tally};
use crate::redoubt;

/// Plays rounds on each flavour until `enough` has happened.
fn survive(first_seed: u64, blows: &[(Blow, usize)], enough: impl Fn(&Tally) -> bool) {
    for flavour in Flavour::private() {
        let (mut server, mut tally) = (Server::lease(flavour), Tally::default());
        while !enough(&tally) {
            assert!(tally.rounds < 30, "the blows keep missing: {tally}");
            let round = Harness::new(redoubt(), blows).round(&mut server, first_seed + tally.rounds);
            tally += round.unwrap_or_else(|account| panic!("{account}"));
        }
        eprintln!("{flavour}: {tally}");
    }
}

#[test]
fn kills_and_network_faults_change_nothing() {
    let blows = [(Blow::Kill, 4), (Blow::KillWithLateRequest, 1)];
    survive(0, &blows, |tally| tally.kills_after_a_commit >= 30 && tally.network_faults >= 5);
}

#[test]
fn frozen_runs_that_wake_change_nothing() {
    survive(100, &[(Blow::Freeze, 1), (Blow::FreezeAndCut, 1)], |tally| tally.freezes >= 3);
}

#[test]
fn a_run_outlasts_a_silent_connection() {
    survive(200, &[(Blow::BlackHole, 1)], |tally| tally.rounds >= 2 && tally.network_faults >= 2);
}

#[test]
fn a_run_outlasts_a_restart_of_the_target() {
    survive(300, &[(Blow::RestartTarget, 1)], |tally| tally.restarts >= 1);
}

/// Only debug builds can be sabotaged.
#[cfg(debug_assertions)]
mod sabotage {
    use super::*;

    fn assert_caught(sabotage: &'static str, blow: Blow) {
        let sound = Harness::new(redoubt(), &[(blow, 1)]);
        let broken = Harness { sabotage: Some(sabotage), ..Harness::new(redoubt(), &[(blow, 1)]) };
        let mut server = Server::lease(Flavour::private()[0]);
        let caught = (400..460).find_map(|seed| Some((seed, broken.round(&mut server, seed).err()?)));
        let (seed, account) = caught.expect("a failure in some round");
        eprintln!("{account}");
        // Otherwise the failure could have another cause.
        sound.round(&mut server, seed).unwrap_or_else(|account| panic!("even without sabotage: {account}"));
    }

    #[test]
    fn the_harness_catches_an_engine_without_its_fence() {
        assert_caught("fence", Blow::FreezeAndCut);
    }

    #[test]
    fn the_harness_catches_an_engine_without_its_ddl_marker() {
        assert_caught("ddl-marker", Blow::Kill);
    }
}

#[test]
#[ignore = "takes minutes: run scripts/soak"]
fn soak() {
    let setting = |name: &str| std::env::var(format!("REDOUBT_SOAK_{name}")).ok();
    let number = |name, usual| setting(name).map_or(usual, |text| text.parse::<u64>().expect("a number"));
    let (kills, first_seed) = (number("KILLS", 1000), number("SEED", fastrand::u64(..1_000_000_000)));
    // The slow blows are rare, to keep a kill cheap.
    let blows = [
        (Blow::Kill, 340),
        (Blow::KillWithLateRequest, 50),
        (Blow::Freeze, 4),
        (Blow::FreezeAndCut, 4),
        (Blow::BlackHole, 2),
        (Blow::RestartTarget, 2),
    ];
    let harness = Harness::new(setting("BINARY").map_or_else(redoubt, Product::at), &blows);
    for flavour in Flavour::private() {
        let (seeds, started) = (AtomicU64::new(first_seed), std::time::Instant::now());
        let (tally, failures) = (Mutex::new(Tally::default()), AtomicU64::new(0));
        let work = || {
            let mut server = Server::start(flavour, &[]);
            while tally.lock().unwrap().kills < kills && failures.load(Ordering::SeqCst) == 0 {
                match harness.round(&mut server, seeds.fetch_add(1, Ordering::SeqCst)) {
                    Ok(round) => {
                        let mut tally = tally.lock().unwrap();
                        *tally += round;
                        if tally.rounds % 20 == 0 {
                            eprintln!("{flavour}: {} kills so far", tally.kills);
                        }
                    }
                    Err(account) => {
                        failures.fetch_add(1, Ordering::SeqCst);
                        eprintln!("{account}");
                    }
                }
            }
        };
        std::thread::scope(|scope| (0..number("JOBS", 3)).for_each(|_| drop(scope.spawn(work))));
        let (tally, seconds) = (tally.into_inner().unwrap(), started.elapsed().as_secs());
        println!("{flavour}, seeds from {first_seed}, {seconds} s: {tally}");
        assert!(failures.into_inner() == 0 && tally.kills >= kills, "the soak failed");
    }
}
