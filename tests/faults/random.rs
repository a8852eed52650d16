//! The fault harness: briefly, against a sabotaged engine, and at length for `scripts/soak`.

use redoubt_kit::faults::Tally;
use redoubt_kit::{Flavour, Server};

use crate::harness::{Blow, Harness};
use crate::redoubt;

/// Plays rounds on each flavour until `enough` has happened.
fn survive(first_seed: u64, blows: &[(Blow, usize)], enough: impl Fn(&Tally) -> bool) {
    let loses_commits = blows.iter().any(|(blow, _)| blow.loses_commits());
    for flavour in if loses_commits { Flavour::private() } else { Flavour::restartable() } {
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
    survive(0, &blows, |tally| tally.count("after a commit") >= 30 && tally.network_faults >= 5);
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
    survive(300, &[(Blow::RestartTarget, 1)], |tally| tally.count("restarts") >= 1);
}

#[test]
fn a_target_that_forgets_changes_nothing() {
    survive(500, &[(Blow::CrashTarget, 1), (Blow::CrashBoth, 1)], |tally| tally.count("crashes") >= 5);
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
    // The slow blows are rare, to keep a kill cheap.
    let blows = [
        (Blow::Kill, 340),
        (Blow::KillWithLateRequest, 50),
        (Blow::Freeze, 4),
        (Blow::FreezeAndCut, 4),
        (Blow::BlackHole, 2),
        (Blow::RestartTarget, 2),
        (Blow::CrashTarget, 10),
        (Blow::CrashBoth, 60),
    ];
    redoubt_kit::faults::soak(redoubt(), (1000, 3), |product| {
        let harness = Harness::new(product, &blows);
        move |server: &mut Server, seed| harness.round(server, seed)
    });
}
