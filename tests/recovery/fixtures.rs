//! Logs that TiCDC's own encoders wrote.

use redoubt_kit::{Fixture, on_each_flavour};

use crate::redoubt;

#[test]
fn every_fixture_is_recovered_and_a_second_run_changes_nothing() {
    on_each_flavour(|server| {
        for fixture in Fixture::all() {
            for writer in fixture.writers() {
                eprintln!("{}/{writer}", fixture.name);
                fixture.load(server);
                // Nothing in a log can tell these two facts about a table without a key.
                let answers = ["--override=keyless-at-checkpoint", "--override=keyless-equal-rows"];
                for _ in 0..2 {
                    let apply = redoubt().apply(&fixture.uri(&writer), &server.uri_with(&fixture.sink_options));
                    apply.args(answers.iter().filter(|_| fixture.name == "keyless")).run().assert_success();
                    fixture.assert_recovered(server);
                }
            }
        }
    });
}
