//! Tables in which SQL would not store just the logged row, and tables that cannot roll back.

use redoubt_kit::{Fault, Flavour};

use crate::redoubt;
use crate::stage::{on_each, on_only};

const VISIT: &str =
    "CREATE TABLE visit (id INT PRIMARY KEY, seen TIMESTAMP NULL, day DATE AS (DATE(seen)) STORED, KEY (day))";
const VISITS: &str = "SET time_zone = '+09:00'; INSERT INTO visit (id, seen) VALUES (1, '2024-03-10 02:00:00');
     SET time_zone = '-09:00'; INSERT INTO visit (id, seen) VALUES (2, '2024-03-10 22:00:00'), (3, NULL);
     SET binlog_row_image = MINIMAL; UPDATE visit SET seen = '2024-05-01 23:00:00' WHERE id = 3";

#[test]
fn a_stored_column_keeps_the_value_of_its_sessions_zone() {
    for (setup, history) in [(VISIT, VISITS.to_owned()), ("DO 0", format!("{VISIT}; {VISITS}"))] {
        on_each(setup, |stage| {
            stage.write(&history);
            stage.apply_as_sql(&[]).run().assert_refused(&["shop.visit", "generated column", "row-events"]);
            stage.assert_untouched();
            stage.recover(&[]);
        });
    }
}

#[test]
fn a_stored_column_whose_zone_mysql_has_not_logged_stops_the_job() {
    on_only(Flavour::MySql, &format!("{VISIT}; CREATE TABLE first (n INT)"), |stage| {
        stage.write(
            "SET time_zone = '+13:00'; BEGIN; INSERT INTO first VALUES (1);
             INSERT INTO visit (id, seen) VALUES (1, '2024-03-10 00:00:00'); COMMIT",
        );
        stage.apply(&[]).run().assert_refused(&["TIME_ZONE", "shop.visit"]);
        let sink = stage.target.uri_with("time-zone=%2B13:00");
        redoubt().apply(&stage.source.binlog_uri(), &sink).args(["--from", &stage.start]).run().assert_success();
        stage.assert_recovered();
    });
}

#[test]
fn an_expression_that_only_warned_is_no_obstacle_to_sql_either() {
    let tables = "CREATE TABLE t (id INT PRIMARY KEY, code VARCHAR(9), n INT AS (CAST(code AS SIGNED)) STORED,
         share INT AS (7 DIV id) VIRTUAL); CREATE TABLE bare (code VARCHAR(9), n INT AS (code + 0) STORED)";
    for as_sql in [false, true] {
        on_each(tables, |stage| {
            stage.write(
                "SET sql_mode = ''; INSERT INTO t (id, code) VALUES (0, '12b'); INSERT INTO bare (code) VALUES ('3x')",
            );
            if as_sql { stage.apply_as_sql(&[]) } else { stage.apply(&[]) }.run().assert_success();
            stage.assert_recovered();
        });
    }
}

#[test]
fn unchecked_rows_periods_and_history_come_back() {
    let tables = "CREATE TABLE stock (id INT PRIMARY KEY, n INT CHECK (n >= 0));
         CREATE TABLE booking (room INT, arrive DATE, depart DATE, PERIOD FOR stay (arrive, depart),
           PRIMARY KEY (room, stay WITHOUT OVERLAPS)); INSERT INTO booking VALUES (1, '2024-01-03', '2024-01-09')";
    on_only(Flavour::MariaDb, tables, |stage| {
        stage.write(
            "SET check_constraint_checks = 0; INSERT INTO stock VALUES (1, -1); UPDATE booking SET arrive = '2024-01-07';
             INSERT INTO booking VALUES (1, '2024-01-01', '2024-01-05');
             DELETE FROM booking FOR PORTION OF stay FROM '2024-01-02' TO '2024-01-03'",
        );
        let reachable = stage.source_state();
        let created = stage.write("CREATE TABLE price (id INT PRIMARY KEY, cents INT) WITH SYSTEM VERSIONING");
        stage.write(
            "INSERT INTO price VALUES (1, 1), (2, 2); UPDATE price SET cents = 3; DELETE FROM price WHERE id = 2",
        );
        stage.apply_as_sql(&[]).run().assert_refused(&["shop.price", "system-versioned"]);
        stage.assert_untouched();
        stage.apply_as_sql(&["--before", &created]).run().assert_success();
        stage.assert_at(&reachable);
        stage.recover(&[]);
        stage.recover(&[]);
        let history = "SELECT *, row_start, row_end FROM shop.price FOR SYSTEM_TIME ALL ORDER BY id, row_end";
        assert_eq!(stage.target.lines(history), stage.source.lines(history));
    });
}

#[test]
fn a_delete_from_a_versioned_parent_cascades() {
    let setup = "CREATE TABLE p (id INT PRIMARY KEY) WITH SYSTEM VERSIONING; INSERT INTO p VALUES (1), (2);
         CREATE TABLE c (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE);
         INSERT INTO c VALUES (1, 1), (2, 2), (3, 1)";
    on_only(Flavour::MariaDb, setup, |stage| {
        stage.write("DELETE FROM p WHERE id = 1; INSERT INTO c VALUES (1, 2)");
        stage.apply(&[]).run().assert_success();
        assert_eq!(stage.found("SELECT * FROM c ORDER BY id"), ["1\t2", "2\t2"]);
    });
}

#[test]
fn history_goes_into_the_partitions_that_it_went_into() {
    on_only(Flavour::MariaDb, "CREATE TABLE other (id INT PRIMARY KEY, twice INT AS (id * 2) STORED)", |stage| {
        for (name, partitions) in [("fixed", "LIMIT 1 PARTITIONS 4"), ("growing", "LIMIT 1 AUTO")] {
            stage.write(&format!(
                "CREATE TABLE {name} (id INT PRIMARY KEY, v INT) WITH SYSTEM VERSIONING PARTITION BY SYSTEM_TIME {partitions};
                 INSERT INTO {name} VALUES (1, 0); UPDATE {name} SET v = 1; INSERT INTO other (id) SELECT COUNT(*) FROM other;
                 UPDATE {name} SET v = 2; UPDATE {name} SET v = 3; ALTER TABLE {name} DROP PARTITION p0"
            ));
        }
        stage.apply(&["--time-zone", "UTC"]).run().assert_success();
        for name in ["fixed", "growing"] {
            assert_eq!(
                stage.found(&format!("SELECT v FROM {name} FOR SYSTEM_TIME ALL ORDER BY v")),
                ["1", "2", "3"],
                "{name}"
            );
        }
    });
}

#[test]
fn a_key_that_only_the_targets_collation_joins_to_another_replaces_nothing() {
    let setup = "CREATE TABLE t (k VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY); INSERT INTO t VALUES ('ß')";
    on_only(Flavour::MariaDb, setup, |stage| {
        stage.target.exec("ALTER TABLE shop.t MODIFY k VARCHAR(9) COLLATE utf8mb4_unicode_ci");
        stage.write("SET binlog_format = ROW; INSERT INTO t VALUES ('ss')");
        stage.apply(&[]).run().assert_refused(&["duplicate"]);
        assert_eq!(stage.found("SELECT k FROM t"), ["ß"]);
    });
}

#[test]
fn a_float_that_a_dump_has_rounded_is_the_logs_row() {
    on_each(
        "CREATE TABLE place (id INT PRIMARY KEY, lat FLOAT, n INT); INSERT INTO place VALUES (1, 52.520008, 0)",
        |stage| {
            stage.target.exec("UPDATE shop.place SET lat = 52.52");
            stage.write("UPDATE place SET n = 1");
            stage.recover(&[]);
        },
    );
}

#[test]
fn the_privilege_of_the_vendors_replay_is_enough_and_is_named() {
    let tables = "CREATE TABLE t (id INT PRIMARY KEY, n INT); CREATE TRIGGER raised BEFORE INSERT ON t FOR EACH ROW SET NEW.n = NEW.n + 1";
    on_each(tables, |stage| {
        stage.write("INSERT INTO t VALUES (1, 1); UPDATE t SET n = 7");
        stage.target.exec(
            "DROP USER IF EXISTS replaying@'127.0.0.1'; CREATE USER replaying@'127.0.0.1';
             GRANT SELECT, INSERT, UPDATE, DELETE, TRIGGER ON shop.* TO replaying@'127.0.0.1'; GRANT ALL ON redoubt.* TO replaying@'127.0.0.1'",
        );
        let sink = format!("mysql://replaying@{}/", stage.target.address());
        let apply = || redoubt().apply(&stage.source.binlog_uri(), &sink).args(["--from", &stage.start]).run();
        let grant = format!("GRANT {} ON *.*", stage.either("REPLICATION_APPLIER", "BINLOG REPLAY"));
        apply().assert_refused(&["shop.t", &grant]);
        stage.assert_untouched();
        stage
            .target
            .exec(&format!("{grant} TO replaying@'127.0.0.1'; REVOKE TRIGGER ON shop.* FROM replaying@'127.0.0.1'"));
        let output = apply();
        stage.target.exec("DROP USER replaying@'127.0.0.1'");
        output.assert_success();
        stage.assert_recovered();
    });
}

#[test]
fn a_table_with_triggers_is_held_against_the_start_like_any_other() {
    let tables = "CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 1);
         CREATE TRIGGER idle BEFORE INSERT ON t FOR EACH ROW SET @idle = 1";
    on_each(tables, |stage| {
        stage.target.exec("UPDATE shop.t SET n = 2");
        stage.write("UPDATE t SET n = 3");
        stage.apply(&[]).run().assert_refused(&["sampled rows of shop.t"]);
    });
}

const MYISAM: &str = "CREATE TABLE entry (n INT); CREATE TABLE note (n INT) ENGINE = MyISAM;
     CREATE TABLE keyed (id INT PRIMARY KEY, n INT) ENGINE = MyISAM";
const NOTES: &str = "INSERT INTO entry VALUES (1); INSERT INTO note VALUES (1), (1); INSERT INTO keyed VALUES (1, 1);
     INSERT INTO entry VALUES (2); UPDATE note SET n = 2 LIMIT 1; UPDATE keyed SET n = n + 1; INSERT INTO note VALUES (3)";

#[test]
fn a_job_that_is_killed_at_a_table_that_cannot_roll_back_ends_right() {
    for fault in [Fault::Hold, Fault::DropReply, Fault::CutAfter] {
        on_each(MYISAM, |stage| {
            stage.write(NOTES);
            stage.kill_at(1, "INSERT INTO `shop`.`note`", fault);
            stage.recover(&[]);
        });
    }
}

#[test]
fn a_change_that_misses_its_row_in_such_a_table_is_never_taken_for_done() {
    on_each(&format!("{MYISAM}; INSERT INTO note VALUES (5)"), |stage| {
        stage.target.exec("UPDATE shop.note SET n = 6");
        stage.write("DELETE FROM note WHERE n = 5; INSERT INTO note VALUES (1)");
        stage.apply(&[]).run().assert_refused(&["shop.note", "Restore the backup again"]);
        stage.apply(&[]).run().assert_refused(&["cannot roll back", "Restore the backup again"]);
    });
}
