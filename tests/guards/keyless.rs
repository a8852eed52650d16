//! Tables whose rows have no identity: nothing is written twice, and what cannot be known is asked.

use redoubt_kit::log::{Generation, Table, ts};
use redoubt_kit::{Fault, Proxy, on_each_flavour, row};

use crate::{Case, END, any_server, rows};

fn ticks() -> Table {
    Table::new("app", "ticks", 100, "word VARCHAR(9) COLLATE utf8mb4_general_ci, weight FLOAT")
}

const AT_CHECKPOINT: [&str; 2] = ["--override", "keyless-at-checkpoint:app.ticks"];

#[test]
fn just_so_many_copies_come_and_go_once_the_operator_has_answered() {
    let mut case = Case::new(|log| {
        log.delete(ts(1), &ticks(), &row!["tick", 0.1]);
        log.update(ts(2), &ticks(), &row!["TOCK", None::<i64>], &row!["TOCK", 1.0]);
        (0..2).for_each(|_| log.insert(ts(3), &ticks(), &row!["twin", 2.0]));
    });
    on_each_flavour(|server| {
        server.exec(&ticks().create_sql());
        server.exec(
            "INSERT INTO app.ticks VALUES ('tick', 0.1), ('tick', 0.1), ('tick', 0.1), ('tock', NULL), ('TOCK', NULL)",
        );
        case.log.finish(ts(0), END);
        case.assert_refused(server, &["app.ticks", AT_CHECKPOINT[1]]);
        case.apply(server).args(AT_CHECKPOINT).run().assert_success();
        case.apply(server).run().assert_success();
        assert_eq!(rows(server, "ticks"), ["TOCK 1", "tick 0.1", "tick 0.1", "tock NULL", "twin 2", "twin 2"]);
        case.apply(server)
            .args(["--until", &ts(1).to_string()])
            .run()
            .assert_refused(&["app.ticks", "cannot be undone"]);
    });
}

#[test]
fn an_empty_table_that_only_gains_rows_needs_no_answer_and_a_grown_log_adds_only_the_new_ones() {
    let server = any_server();
    server.exec(&ticks().create_sql());
    let mut case = Case::new(|log| log.insert(ts(1), &ticks(), &row!["a", 1.0]));
    case.apply(&server).run().assert_success();
    case.log.insert(END + 1, &ticks(), &row!["a", 1.0]);
    case.log.finish(ts(0), END + 1);
    case.apply(&server).run().assert_success();
    assert_eq!(rows(&server, "ticks"), ["a 1", "a 1"]);
}

#[test]
fn equal_changes_in_two_files_are_a_question() {
    let case = Case::new(|log| {
        for _ in 0..2 {
            log.insert(ts(1), &ticks(), &row!["a", 1.0]);
            log.flush();
        }
    });
    let server = any_server();
    for (answer, expected) in [("keyless-repeats:app.ticks", 1), ("keyless-equal-rows:app.ticks", 2)] {
        server.clear();
        server.exec(&ticks().create_sql());
        case.assert_refused(&server, &[answer]);
        case.apply(&server).args(["--override", answer]).run().assert_success();
        assert_eq!(rows(&server, "ticks").len(), expected);
    }
}

#[test]
fn a_row_that_should_be_there_to_delete_and_is_not_stops_the_job() {
    let server = any_server();
    server.exec(&(ticks().create_sql() + "INSERT INTO app.ticks VALUES ('TICK', 1)"));
    Case::new(|log| log.delete(ts(1), &ticks(), &row!["tick", 1.0]))
        .apply(&server)
        .args(AT_CHECKPOINT)
        .run()
        .assert_refused(&["app.ticks"]);
    assert_eq!(rows(&server, "ticks"), ["TICK 1"]);
}

#[test]
fn a_lost_commit_reply_adds_no_copies() {
    let case = Case::new(|log| (0..6).for_each(|n| log.insert(ts(1), &ticks(), &row!["a", f64::from(n)])));
    on_each_flavour(|server| {
        server.exec(&ticks().create_sql());
        let proxy = Proxy::to(server.address());
        let lost = proxy.on_nth(2, "UPDATE redoubt.progress", Fault::DropReply);
        case.apply_to(&(server.uri_through(&proxy) + "&max-txn-row=2")).run().assert_success();
        assert!(lost.fired());
        assert_eq!(rows(server, "ticks").len(), 6);
    });
}

#[test]
fn a_handle_that_is_only_part_of_a_unique_index_does_not_merge_rows() {
    let body = "note VARCHAR(9), site INT NOT NULL, n INT NOT NULL, twice INT AS (n * 2) VIRTUAL NOT NULL, UNIQUE KEY (site, twice)";
    let table = Table::new("app", "parts", 100, body);
    let case = Case::by(Generation::Ticdc857, |log| {
        (1..=3).for_each(|n| log.insert(ts(1), &table, &row!["x", 7, n]));
        log.delete(ts(2), &table, &row!["x", 7, 2]);
    });
    on_each_flavour(|server| {
        // MariaDB cannot declare a virtual column NOT NULL.
        let declared = if server.flavour() == redoubt_kit::Flavour::MariaDb { "VIRTUAL" } else { "VIRTUAL NOT NULL" };
        server.exec(&table.create_sql().replace("VIRTUAL NOT NULL", declared));
        case.apply(server).args(["--override", "keyless-at-checkpoint"]).run().assert_success();
        assert_eq!(rows(server, "parts"), ["x 7 1 2", "x 7 3 6"]);
    });
}
