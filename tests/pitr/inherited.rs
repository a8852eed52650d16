//! Temporary tables that were open at the start, or when the source crashed.

use redoubt_kit::{Db, Flavour};

use crate::stage::{Stage, file_uri, on_each, on_only, session};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)";
const CREATE: &str = "CREATE TEMPORARY TABLE IF NOT EXISTS kept (id INT)";
const USE: &str = "INSERT INTO kept VALUES (4); INSERT INTO t SELECT id FROM kept";
const USES_OF_T: [&str; 4] =
    ["DELETE FROM t WHERE id = 1", "TRUNCATE t", "ALTER TABLE t ADD n INT", "CREATE TABLE u SELECT * FROM t"];

/// A session that has run `before`, in an earlier file than the start, which is returned too.
fn opened(stage: &Stage, before: &str) -> (Db, String) {
    let mut db = session(&stage.source);
    db.exec(&format!("SET binlog_format = STATEMENT; {before}"));
    stage.source.flush();
    (db, stage.source.gtids())
}

#[test]
fn one_from_before_the_start_is_not_taken_for_the_real_table_of_its_name() {
    for later in USES_OF_T.into_iter().filter(|sql| *sql != "TRUNCATE t") {
        on_each(TABLE, |stage| {
            let (mut db, start) = opened(stage, "CREATE TEMPORARY TABLE aside (id INT); ALTER TABLE aside RENAME t");
            db.exec(later);

            let refused = stage.apply_from(&start).args(["--override", "temporary-table"]).run();

            refused.assert_refused(&["shop.t, a temporary table that was open"]);
            stage.assert_untouched();
        });
    }
}

#[test]
fn without_the_earlier_log_its_drop_gives_it_away() {
    for later in USES_OF_T {
        on_each(TABLE, |stage| {
            let (mut db, start) = opened(stage, "CREATE TEMPORARY TABLE t (id INT); INSERT INTO t VALUES (1)");
            stage.source.purge_before(&stage.source.position().file);
            db.exec(later);
            let undecided = stage.apply_from(&start).arg("--dry-run").run();
            assert!(undecided.assert_success().mentions("no temporary table was open"), "{undecided}");
            db.exec("DROP TEMPORARY TABLE t");
            stage.apply_from(&start).run().assert_refused(&["shop.t, a temporary table that was open"]);
            stage.assert_untouched();
        });
    }
}

#[test]
fn its_truncate_is_left_out() {
    on_each(TABLE, |stage| {
        let (mut db, start) =
            opened(stage, &format!("CREATE TEMPORARY TABLE t (id INT); {CREATE}; INSERT INTO kept VALUES (3)"));
        db.exec(&format!("TRUNCATE t; TRUNCATE kept; DROP TEMPORARY TABLE t; {CREATE}; {USE}"));

        stage.apply_from(&start).run().assert_success();

        stage.assert_recovered();
    });
}

#[test]
fn its_rename_is_noticed_though_mariadb_does_not_flag_that() {
    on_only(Flavour::MariaDb, TABLE, |stage| {
        let (mut db, start) = opened(stage, "CREATE TEMPORARY TABLE t (id INT)");
        db.exec("RENAME TABLE t TO z");
        stage.apply_from(&start).run().assert_refused(&["shop.t, a temporary table that was open"]);
        stage.source.purge_before(&stage.source.position().file);
        db.exec("DROP TEMPORARY TABLE z");
        stage.apply_from(&start).run().assert_refused(&["shop.z, a temporary table that was open"]);
        stage.assert_untouched();
    });
}

#[test]
fn another_definition_than_the_range_gives_it_is_refused() {
    const LIKE: &str = "CREATE TEMPORARY TABLE IF NOT EXISTS kept LIKE model";
    const ALTER: &str = "ALTER TABLE model ALTER id SET DEFAULT 1";
    let cases = [
        (format!("{CREATE}; ALTER TABLE kept ADD UNIQUE (id)"), CREATE.to_owned()),
        (CREATE.replace("INT", "INT DEFAULT 9"), CREATE.to_owned()),
        (format!("{LIKE}; {ALTER}"), LIKE.to_owned()),
        (LIKE.to_owned(), format!("{ALTER}; {LIKE}")),
    ];
    for (before, later) in cases {
        on_each(&format!("{TABLE}; CREATE TABLE model (id INT)"), |stage| {
            let (mut db, start) = opened(stage, &before);
            db.exec(&format!("{later}; TRUNCATE kept; {USE}"));

            stage.apply_from(&start).run().assert_refused(&["shop.kept, a temporary table that may have had another"]);
        });
    }
}

#[test]
fn what_a_trigger_does_with_it_counts() {
    let trigger = |body: &str| {
        format!("{TABLE}; CREATE TABLE watched (id INT); CREATE TRIGGER g AFTER INSERT ON watched FOR EACH ROW {body}")
    };
    const FIRE: &str = "INSERT INTO watched VALUES (3)";
    let cases = [
        ("INSERT INTO kept VALUES (NEW.id)", FIRE, USE),
        ("UPDATE t SET id = 10 + (SELECT COUNT(*) FROM kept) WHERE id = 1", "INSERT INTO kept VALUES (3)", FIRE),
    ];
    for (body, before, later) in cases {
        on_each(&trigger(body), |stage| {
            let (mut db, start) = opened(stage, &format!("{CREATE}; {before}"));
            db.exec(&format!("{CREATE}; {later}"));

            stage.apply_from(&start).run().assert_refused(&["shop.kept, a temporary table that may have had rows"]);
        });
    }
}

#[test]
fn ddls_on_real_tables_raise_no_doubt() {
    on_each(TABLE, |stage| {
        USES_OF_T.iter().for_each(|sql| drop(stage.write(&format!("SET binlog_format = STATEMENT; {sql}"))));
        stage.write("ALTER TABLE t ENGINE = InnoDB, ALGORITHM = COPY; RENAME TABLE t TO v; DROP TABLE u; TRUNCATE v");
        assert!(!stage.recover(&[]).mentions("temporary"));
    });
}

#[test]
fn damage_and_large_events_in_the_earlier_log_hide_nothing_after_them() {
    on_each(&format!("{TABLE}; CREATE TABLE large (body LONGBLOB)"), |stage| {
        let damaged = stage.source.position();
        stage.source.flush();
        let long = format!("INSERT INTO kept VALUES (LENGTH('{}'))", "a".repeat(2 << 20));
        let large = "SET binlog_format = ROW; INSERT INTO large VALUES (REPEAT('a', 14000000))";
        stage.write(large);
        let (mut db, start) = opened(stage, &format!("{CREATE}; {long}"));
        db.exec(&format!("{CREATE}; {USE}"));
        let logs = stage.copy_of_logs();
        let mut bytes = std::fs::read(logs.path().join(&damaged.file)).unwrap();
        bytes[damaged.offset as usize - 10] ^= 1;
        std::fs::write(logs.path().join(&damaged.file), bytes).unwrap();

        let refused = stage.job("apply", &file_uri(logs.path())).args(["--from", &start, "--memory-limit=16MiB"]).run();

        refused.assert_refused(&["shop.kept, a temporary table that may have had rows"]);
    });
}

#[test]
fn a_large_compressed_statement_may_have_filled_it() {
    on_only(Flavour::MariaDb, TABLE, |stage| {
        let long = format!("INSERT INTO kept VALUES (LENGTH('{}'))", "a".repeat(2 << 20));
        let (mut db, start) = opened(stage, &format!("SET GLOBAL log_bin_compress = 1; {CREATE}; {long}"));
        db.exec(&format!("{CREATE}; {USE}"));

        stage.apply_from(&start).run().assert_refused(&["shop.kept, a temporary table that may have had rows"]);
    });
}

#[test]
fn a_rolled_back_delete_empties_nothing_and_an_override_covers_one_table() {
    const SECOND: &str = "CREATE TEMPORARY TABLE IF NOT EXISTS second (id INT)";
    // MySQL allows nothing here that would get a rollback logged.
    on_only(Flavour::MariaDb, TABLE, |stage| {
        let before = format!("{CREATE}; {SECOND}; INSERT INTO kept VALUES (3); INSERT INTO second VALUES (3)");
        let (mut db, start) = opened(stage, &before);
        db.exec(&format!(
            "{CREATE}; {SECOND}; BEGIN; DELETE FROM second; CREATE TEMPORARY TABLE stays (id INT); ROLLBACK"
        ));
        db.exec("INSERT INTO t SELECT id FROM kept JOIN second USING (id)");

        let refused = stage.apply_from(&start).args(["--override", "temporary-table:shop.kept"]).run();

        refused.assert_refused(&["--override temporary-table:shop.second"]);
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

            stage.apply_from(&start).run().assert_refused(&["may have had", "--override temporary-table:shop.kept"]);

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

        stage.apply_from(&start).args(["--override", "temporary-table:shop.kept"]).run().assert_success();

        stage.assert_recovered();
    });
}

#[test]
fn one_whose_earlier_rows_reach_no_table_is_replayed() {
    let cases = [
        ("TRUNCATE kept", format!("{CREATE}; {USE}")),
        ("DELETE FROM kept", format!("{CREATE}; {USE}")),
        ("DROP TABLE kept", format!("{CREATE}; {USE}")),
        ("TRUNCATE kept; INSERT INTO t SELECT id FROM kept", format!("{CREATE}; {USE}")),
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
fn a_session_after_a_crash_or_on_another_server_has_nothing_of_an_earlier_one_with_its_id() {
    const SAME_ID: &str = "SET binlog_format = STATEMENT, pseudo_thread_id = 7000000";
    let cases = Flavour::private().into_iter().map(|flavour| (flavour, true));
    let elsewhere = Flavour::private().into_iter().filter(|flavour| *flavour == Flavour::MariaDb);
    for (flavour, crashes) in cases.chain(elsewhere.map(|flavour| (flavour, false))) {
        for starts_before in [true, false] {
            let mut stage = Stage::new(flavour, TABLE);
            let before = format!(
                "{SAME_ID}; {CREATE}; CREATE TEMPORARY TABLE t (id INT); CREATE TEMPORARY TABLE moved (id INT);
                 INSERT INTO kept VALUES (3)"
            );
            let (_db, later_start) = opened(&stage, &before);
            if crashes {
                stage.source.restart();
            }
            let server = if crashes { "" } else { ", server_id = 7000" };
            stage.write(&format!(
                "{SAME_ID}{server}; {CREATE}; {USE}; ALTER TABLE kept RENAME moved; INSERT INTO t SELECT id + 1 FROM moved"
            ));

            stage.apply_from(if starts_before { &stage.start } else { &later_start }).run().assert_success();

            assert_eq!(stage.found("SELECT id FROM t ORDER BY id"), ["1", "2", "4", "5"]);
        }
    }
}
