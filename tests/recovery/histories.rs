//! Random histories. `REDOUBT_TEST_SEEDS=17` runs one seed, and `REDOUBT_TEST_SEEDS=0..500` many.

use redoubt_kit::history::{History, Point, Shape, random_sink_options};
use redoubt_kit::{Server, on_each_flavour};

use crate::redoubt;

fn for_each_history(usual_seeds: std::ops::Range<u64>, test: impl Fn(&Server, &History, u64)) {
    let number = |text: &str| text.parse::<u64>().expect("REDOUBT_TEST_SEEDS is N or FROM..TO");
    let seeds = std::env::var("REDOUBT_TEST_SEEDS").map_or(usual_seeds, |text| match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    });
    on_each_flavour(|server| {
        for seed in seeds.clone() {
            eprintln!("seed {seed}");
            let (keys, ddl_share) = ([6, 12, 40][seed as usize % 3], [0.0, 0.1, 0.3, 0.1][seed as usize % 4]);
            test(
                server,
                &History::run(server, seed, &Shape { steps: 30, keys, ddl_share, keyless: seed % 5 < 2 }),
                seed,
            );
        }
    });
}

#[track_caller]
fn assert_recovers(server: &Server, history: &History, seed: u64, until: Option<&Point>) {
    let sink = format!("{}{}", server.uri(), random_sink_options(seed));
    let apply = redoubt().apply(&history.uri(), &sink).args(history.overrides()).arg("--verify");
    let output = apply.args(until.map(|point| format!("--until={}", point.ts))).run();
    let difference = until.unwrap_or(&history.end).difference(server);
    if !output.status.success() || difference.is_some() {
        panic!("{sink}\n{output}\n{}\n{}", difference.unwrap_or_default(), history.account());
    }
}

#[test]
fn a_target_at_the_checkpoint_ends_equal_to_the_source() {
    for_each_history(0..12, |server, history, seed| {
        history.load_target(server);
        assert_recovers(server, history, seed, None);
    });
}

#[test]
fn a_target_that_is_ahead_ends_equal_to_the_source() {
    for_each_history(100..110, |server, history, seed| {
        history.load_target_ahead(server, seed);
        assert_recovers(server, history, seed, None);
    });
}

#[test]
fn a_recovery_stops_at_the_point_asked_for_and_a_later_one_goes_on() {
    for_each_history(200..210, |server, history, seed| {
        history.load_target_ahead(server, seed);
        assert_recovers(server, history, seed, Some(&history.middle));
        assert_recovers(server, history, seed + 1, None);
    });
}
