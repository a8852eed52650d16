//! Temporary tables that were open at the start, or when the source crashed.

use redoubt_kit::{Db, Flavour};

use crate::stage::{Stage, on_each, session};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)";
const CREATE: &str = "CREATE TEMPORARY TABLE IF NOT EXISTS kept (id INT)";
const USE: &str = "INSERT INTO kept VALUES (4); INSERT INTO t SELECT id FROM kept";

/// A session that has run `before`, in an earlier file than the start, which is returned too.
fn opened(stage: &Stage, before: &str) -> (Db, String) {
    let mut db = session(&stage.source);
    db.exec(&format!("SET binlog_format = STATEMENT; {before}"));
    stage.source.flush();
    (db, stage.source.gtids())
}

#[test]
fn one_from_before_the_start_is_not_taken_for_the_real_table_of_its_name() {
    for later in
        ["DELETE FROM t WHERE id = 1", "TRUNCATE t", "ALTER TABLE t ADD n INT", "CREATE TABLE u SELECT * FROM t"]
    {
        on_each(TABLE, |stage| {
            let (mut db, start) = opened(stage, "CREATE TEMPORARY TABLE aside (id INT); ALTER TABLE aside RENAME t");
            db.exec(later);

            let refused = stage.apply_from(&start).args(["--override", "temporary-rows"]).run();

            refused.assert_refused(&["shop.t, a temporary table that was open"]);
            stage.assert_untouched();
        });
    }
}

#[test]
fn without_the_earlier_log_its_drop_gives_it_away() {
    on_each(TABLE, |stage| {
        let (mut db, start) = opened(stage, "CREATE TEMPORARY TABLE t (id INT); INSERT INTO t VALUES (1)");
        stage.source.purge_before(&stage.source.position().file);
        db.exec("DELETE FROM t WHERE id = 1");
        let undecided = stage.apply_from(&start).arg("--dry-run").run();
        assert!(undecided.assert_success().mentions("no temporary table was open"), "{undecided}");
        db.exec("DROP TEMPORARY TABLE t");
        stage.apply_from(&start).run().assert_refused(&["shop.t is a temporary table that was open before the start"]);
        stage.assert_untouched();
    });
}

#[test]
fn rows_from_before_the_start_that_reach_a_table_are_refused() {
    let filled = format!("{CREATE}; INSERT INTO kept VALUES (3), (5); DELETE FROM kept WHERE id = 5");
    for before in [&filled, "CREATE TEMPORARY TABLE kept SELECT 3 AS id"] {
        on_each(TABLE, |stage| {
            let (mut db, start) = opened(stage, before);
            db.exec(&format!(
                "{CREATE}; CREATE TEMPORARY TABLE copy SELECT * FROM kept; INSERT INTO t SELECT id FROM copy"
            ));

            stage
                .apply_from(&start)
                .run()
                .assert_refused(&["may have had rows", "--override temporary-rows:shop.kept"]);

            stage.assert_untouched();
        });
    }
}

#[test]
fn the_operator_can_vouch_that_it_was_empty() {
    on_each(TABLE, |stage| {
        let (mut db, start) =
            opened(stage, &format!("{CREATE}; INSERT INTO kept VALUES (3); DELETE FROM kept WHERE id = 3"));
        db.exec(&format!("{CREATE}; {USE}"));

        stage.apply_from(&start).args(["--override", "temporary-rows:shop.kept"]).run().assert_success();

        stage.assert_recovered();
    });
}

#[test]
fn one_whose_earlier_rows_reach_no_table_is_replayed() {
    let cases = [
        ("TRUNCATE kept", format!("{CREATE}; {USE}")),
        ("DELETE FROM kept", format!("{CREATE}; {USE}")),
        ("DROP TABLE kept", format!("{CREATE}; {USE}")),
        ("DO 0", format!("{CREATE}; TRUNCATE kept; {USE}")),
        ("DO 0", format!("DROP TEMPORARY TABLE kept; {CREATE}; {USE}")),
        ("DO 0", format!("{CREATE}; INSERT INTO kept SELECT id FROM t; DELETE FROM t WHERE id = 1")),
    ];
    for (before, later) in cases {
        on_each(TABLE, |stage| {
            let (mut db, start) = opened(stage, &format!("{CREATE}; INSERT INTO kept VALUES (3); {before}"));
            db.exec(&later);

            stage.apply_from(&start).run().assert_success();

            stage.assert_recovered();
        });
    }
}

#[test]
fn another_session_may_use_its_name() {
    on_each(TABLE, |stage| {
        let (_db, start) = opened(stage, &format!("{CREATE}; INSERT INTO kept VALUES (3)"));
        stage.write(&format!("SET binlog_format = STATEMENT; {CREATE}; {USE}"));

        stage.apply_from(&start).run().assert_success();

        stage.assert_recovered();
    });
}

#[test]
fn a_session_after_a_crash_has_nothing_of_the_earlier_one_with_its_id() {
    for flavour in Flavour::private() {
        for starts_before in [true, false] {
            let mut stage = Stage::new(flavour, TABLE);
            let same_id = "SET pseudo_thread_id = 7000000";
            let (_db, later_start) = opened(&stage, &format!("{same_id}; {CREATE}; INSERT INTO kept VALUES (3)"));
            stage.source.restart();
            stage.write(&format!("SET binlog_format = STATEMENT; {same_id}; {CREATE}; {USE}"));

            stage.apply_from(if starts_before { &stage.start } else { &later_start }).run().assert_success();

            assert_eq!(stage.found("SELECT id FROM t ORDER BY id"), ["1", "2", "4"]);
        }
    }
}
