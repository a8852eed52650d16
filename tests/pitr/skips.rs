//! Leaving one transaction out, and the later ones that depend on it.

use crate::stage::{Stage, on_each, session};

const TABLES: &str = "CREATE TABLE t (id INT PRIMARY KEY, price INT, name VARCHAR(9)); CREATE TABLE bare (id INT);
     INSERT INTO t VALUES (1, 10, 'a'), (2, 20, 'b'); INSERT INTO bare VALUES (1)";
const ROWS: &str = "SELECT * FROM t ORDER BY id";

#[test]
fn a_skipped_transaction_leaves_no_trace_and_is_listed() {
    on_each(TABLES, |stage| {
        stage.write("UPDATE t SET price = 11 WHERE id = 1");
        let wiped = stage.write("DELETE FROM t");
        let dropped = stage.write("DROP TABLE bare");
        stage.write("INSERT INTO t VALUES (3, 30, 'c')");
        let output = stage.apply(&["--skip-gtid", &wiped, "--skip-gtid", &dropped, "--verify"]).run();
        assert!(output.assert_success().mentions(&wiped) && output.mentions(&dropped), "{output}");
        assert_eq!(stage.found(ROWS), ["1\t11\ta", "2\t20\tb", "3\t30\tc"]);
        assert_eq!(stage.found("SELECT * FROM bare"), ["1"]);
    });
}

/// Returns the mistake, and the transaction that builds on it, at which a job has stopped.
fn stop_at_a_dependent_change(stage: &Stage) -> (String, String) {
    let mistake = stage.write("UPDATE t SET price = 0");
    stage.write("INSERT INTO t VALUES (3, 30, 'c')");
    let dependent = stage.write("BEGIN; INSERT INTO bare VALUES (2); UPDATE t SET name = 'z' WHERE id = 1; COMMIT");
    stage.write("INSERT INTO t VALUES (4, 40, 'd')");
    stage.apply(&["--skip-gtid", &mistake]).run().assert_refused(&["NEEDS_INPUT", &dependent, "dependent-changes"]);
    assert_eq!(stage.found("SELECT * FROM bare; SELECT name FROM t WHERE id IN (1, 4)"), ["1", "a"]);
    (mistake, dependent)
}

#[test]
fn the_operator_may_stop_before_a_dependent_change() {
    on_each(TABLES, |stage| {
        let (mistake, dependent) = stop_at_a_dependent_change(stage);
        stage.apply(&["--skip-gtid", &mistake, "--before", &dependent]).run().assert_success();
        assert_eq!(stage.found(ROWS), ["1\t10\ta", "2\t20\tb", "3\t30\tc"]);
        // The ledger remembers what was left out.
        stage.apply(&["--skip-gtid", &mistake]).run().assert_refused(&["NEEDS_INPUT", &dependent]);
    });
}

#[test]
fn the_operator_may_skip_a_dependent_change_too() {
    on_each(TABLES, |stage| {
        let (mistake, dependent) = stop_at_a_dependent_change(stage);
        stage.apply(&["--skip-gtid", &mistake, "--skip-gtid", &dependent]).run().assert_success();
        assert_eq!(stage.found(ROWS), ["1\t10\ta", "2\t20\tb", "3\t30\tc", "4\t40\td"]);
        assert_eq!(stage.found("SELECT * FROM bare"), ["1"]);
    });
}

#[test]
fn the_operator_may_accept_dependent_changes() {
    on_each(TABLES, |stage| {
        let (mistake, dependent) = stop_at_a_dependent_change(stage);
        let output = stage.apply(&["--skip-gtid", &mistake, "--override", "dependent-changes", "--show-rows"]).run();
        assert!(output.assert_success().mentions(&format!("id = \"1\", changed by {dependent}")), "{output}");
        assert!(output.mentions(&format!("shop.t: {dependent} changed rows")) && !output.mentions("id = \"4\""));
        // The later image has the price that the mistake had set, and that must not come back with it.
        assert_eq!(stage.found(ROWS), ["1\t10\tz", "2\t20\tb", "3\t30\tc", "4\t40\td"]);
        assert_eq!(stage.found("SELECT * FROM bare ORDER BY id"), ["1", "2"]);
    });
}

#[test]
fn a_dependent_change_leaves_a_time_that_it_did_not_change() {
    let tables =
        "CREATE TABLE t (id INT PRIMARY KEY, price INT, name VARCHAR(9), at DATETIME ON UPDATE CURRENT_TIMESTAMP);
         INSERT INTO t VALUES (1, 10, 'a', '2020-01-01')";
    on_each(tables, |stage| {
        let mistake = stage.write("UPDATE t SET price = 0, at = at");
        stage.write("UPDATE t SET name = 'z', at = at");
        stage.apply(&["--skip-gtid", &mistake, "--override", "dependent-changes"]).run().assert_success();
        assert_eq!(stage.found(ROWS), ["1\t10\tz\t2020-01-01 00:00:00"]);
    });
}

#[test]
fn every_kind_of_dependence_is_noticed() {
    let pairs = [
        ("INSERT INTO t VALUES (3, 30, 'c')", "DELETE FROM t WHERE id = 3"),
        ("DELETE FROM t WHERE id = 1", "INSERT INTO t VALUES (1, 11, 'again')"),
        ("INSERT INTO bare VALUES (2)", "DELETE FROM bare WHERE id = 2"),
        ("TRUNCATE t", "INSERT INTO t VALUES (1, 11, 'again')"),
    ];
    for (mistake, dependent) in pairs {
        eprintln!("{mistake}, then {dependent}");
        on_each(TABLES, |stage| {
            let (mistake, dependent) = (stage.write(mistake), stage.write(dependent));
            stage.refuse(&["--skip-gtid", &mistake], &["NEEDS_INPUT", &dependent]);
        });
    }
}

#[test]
fn without_old_rows_any_later_change_may_depend() {
    on_each(TABLES, |stage| {
        let mistake = stage.write("UPDATE t SET price = 0");
        stage.write("SET binlog_row_image = MINIMAL; UPDATE t SET name = 'z' WHERE id = 1");
        stage.refuse(&["--skip-gtid", &mistake], &["NEEDS_INPUT", "dependent-changes:shop.t"]);
        stage.apply(&["--skip-gtid", &mistake, "--override", "dependent-changes"]).run().assert_success();
        assert_eq!(stage.found(ROWS), ["1\t10\tz", "2\t20\tb"]);
    });
}

#[test]
fn verify_knows_what_was_skipped() {
    on_each(TABLES, |stage| {
        let wiped = stage.write("DELETE FROM t");
        stage.apply(&["--skip-gtid", &wiped]).run().assert_success();
        stage.job("verify", &stage.source.binlog_uri()).run().assert_success();
        assert_eq!(stage.found(ROWS).len(), 2);
    });
}

#[test]
fn what_has_been_applied_cannot_be_skipped() {
    on_each(TABLES, |stage| {
        let emptied = stage.write("TRUNCATE t");
        let job = stage.apply(&["--json"]).run().assert_success().json().pop().unwrap();
        let number = job["report"]["ddls"][0]["position"]["tso"].as_str().unwrap_or_else(|| panic!("no DDL in {job}"));
        stage.apply(&["--skip-gtid", &emptied]).run().assert_refused(&[&emptied]);
        stage.apply(&["--skip-ddl", number]).run().assert_refused(&[]);
    });
}

/// The vendors' programs show an XA transaction's rows under the GTID of its first half.
#[test]
fn an_xa_transaction_is_skipped_at_its_commit() {
    on_each(TABLES, |stage| {
        let mut db = session(&stage.source);
        db.exec("XA START 'x'; DELETE FROM t; XA END 'x'; XA PREPARE 'x'");
        let prepare = stage.source.last_gtid();
        db.exec("XA COMMIT 'x'");
        stage.refuse(&["--skip-gtid", &prepare], &["XA"]);
        stage.apply(&["--skip-gtid", &stage.source.last_gtid()]).run().assert_success();
        stage.assert_untouched();
    });
}

#[test]
fn a_later_drop_of_a_saved_table_depends_on_the_skip() {
    on_each(TABLES, |stage| {
        let mistake = stage.write("DROP TABLE t");
        stage.write("DROP TABLE IF EXISTS t; CREATE TABLE t (id INT PRIMARY KEY)");
        stage.refuse(&["--skip-gtid", &mistake], &["NEEDS_INPUT"]);
    });
}

#[test]
fn rows_in_the_shape_of_a_skipped_ddl_depend_on_it() {
    on_each(TABLES, |stage| {
        let mistake = stage.write("ALTER TABLE t DROP price");
        stage.write("INSERT INTO t VALUES (3, 'c')");
        stage.refuse(&["--skip-gtid", &mistake], &["NEEDS_INPUT", "skipped transaction touched shop.t"]);
    });
}

#[test]
fn a_disregarded_ledgers_skips_are_applied_and_not_reported_as_left_out() {
    let setup = "CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 1)";
    on_each(setup, |stage| {
        let mistake = stage.write("UPDATE t SET n = 0");
        stage.write("INSERT INTO t VALUES (2, 2)");
        stage.apply(&["--skip-gtid", &mistake]).run().assert_success();
        stage.target.exec("DELETE FROM shop.t WHERE id = 2");
        let output = stage.recover(&["--override", "stale-ledger"]);
        assert!(!output.mentions("on request") && output.mentions("does not inherit"), "{output}");
    });
}
