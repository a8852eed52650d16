//! What the log does not say of its source: the zone of its machine, and its global settings.
//!
//! A log names the machine's zone only as SYSTEM, so one that was written here can stand for one from any zone.

use redoubt_kit::{Invocation, scratch_dir};
use tempfile::TempDir;

use crate::redoubt;
use crate::stage::{Stage, file_uri, on_each, wait_for_relay};

const TABLE: &str = "SET time_zone = '+00:00';
     CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMP NULL, local DATETIME DEFAULT CURRENT_TIMESTAMP,
       since TIMESTAMP NOT NULL DEFAULT '2020-01-01 00:00:00', name VARCHAR(9));
     INSERT INTO t (id, at, local) VALUES (1, '2026-07-01 03:00:00', '2026-07-01 03:00:00')";
const CONVERSION: &str = "SET time_zone = SYSTEM; UPDATE t SET name = 'first'; ALTER TABLE t MODIFY at DATETIME";
/// No machine that runs tests is in it, and it has daylight saving.
const FAR_ZONE: &str = "Pacific/Chatham";

fn apply_in(stage: &Stage, storage: &str, zone: &str) -> Invocation {
    let sink = stage.target.uri_with(&format!("time-zone={zone}"));
    redoubt().apply(storage, &sink).args(["--from", &stage.start])
}

/// A relay's directory with all that the source has logged.
fn relayed(stage: &Stage) -> TempDir {
    let dir = scratch_dir();
    let relay = redoubt().command(["relay", "--source-uri", &stage.source.source_uri(), "--start", "oldest"]);
    let mut relay = relay.arg("--dir").arg(dir.path()).spawn();
    wait_for_relay(&mut relay, dir.path(), &stage.source);
    relay.kill();
    dir
}

#[test]
fn a_conversion_needs_the_zone_and_no_zone_tables_where_one_offset_serves() {
    on_each(TABLE, |stage| {
        stage.write(CONVERSION);
        stage.refuse(&[], &["TIME_ZONE", "MODIFY at DATETIME", "--time-zone"]);
        let storage = stage.source.binlog_uri();
        apply_in(stage, &storage, FAR_ZONE).run().assert_refused(&["TIME_ZONE", FAR_ZONE, "zone tables"]);
        stage.assert_untouched();
        apply_in(stage, &storage, "Asia/Tokyo").run().assert_success();
        assert_eq!(stage.found("SELECT at FROM t"), ["2026-07-01 12:00:00"]);
    });
}

#[test]
fn every_ddl_that_depends_on_the_zone_is_refused_without_it() {
    on_each(TABLE, |stage| {
        for ddl in [
            "ALTER TABLE t CHANGE local instant TIMESTAMP NULL",
            "ALTER TABLE t ADD made DATETIME DEFAULT CURRENT_TIMESTAMP",
            "ALTER TABLE t ADD (n INT, day DATE DEFAULT (CURDATE()))",
            "ALTER TABLE t ALTER since SET DEFAULT '2021-01-01 00:00:00'",
            "CREATE TABLE u (id INT PRIMARY KEY, at TIMESTAMP NULL DEFAULT '2020-01-01 00:00:00')",
            "CREATE TABLE p (at TIMESTAMP NOT NULL) PARTITION BY RANGE (UNIX_TIMESTAMP(at))
               (PARTITION old VALUES LESS THAN (UNIX_TIMESTAMP('2020-01-01 00:00:00')))",
            "CREATE TABLE c LIKE t; RENAME TABLE c TO d; ALTER TABLE d RENAME COLUMN at TO was; ALTER TABLE d MODIFY was CHAR(19)",
            "ALTER TABLE t ADD hour INT AS (HOUR(at)) STORED",
        ] {
            let start = stage.source.gtids();
            stage.write(&format!("SET time_zone = SYSTEM; {ddl}"));
            stage.apply_from(&start).run().assert_refused(&["TIME_ZONE"]);
        }
        stage.assert_untouched();
    });
}

#[test]
fn a_ddl_that_only_looks_at_the_zone_needs_none() {
    on_each(TABLE, |stage| {
        stage.write(
            "SET time_zone = SYSTEM;
             ALTER TABLE t ADD n INT DEFAULT 5, ALGORITHM = COPY; ALTER TABLE t MODIFY name VARCHAR(20), ADD INDEX (n, at);
             ALTER TABLE t MODIFY at TIMESTAMP(3) NULL; CREATE INDEX named ON t (name(3));
             CREATE TABLE u LIKE t; ALTER TABLE u CHANGE name title TEXT, ADD twice INT AS (n * 2);
             CREATE TABLE v (id INT PRIMARY KEY, at TIMESTAMP DEFAULT CURRENT_TIMESTAMP, local DATETIME DEFAULT NOW());
             CREATE EVENT tidy ON SCHEDULE EVERY 1 DAY DO DELETE FROM t WHERE at < '2001-01-01'",
        );
        assert!(!stage.recover(&[]).mentions("zone"));
    });
}

#[test]
fn the_relays_record_gives_the_zone_and_refutes_another() {
    on_each(TABLE, |stage| {
        stage.write(CONVERSION);
        let dir = relayed(stage);
        let storage = file_uri(dir.path());
        apply_in(stage, &storage, "-09:30").run().assert_refused(&["TIME_ZONE", "the relay recorded", "-09:30"]);
        stage.assert_untouched();
        assert!(!stage.apply_stored(&storage).run().assert_success().mentions("zone"));
        stage.assert_recovered();
    });
}

#[test]
fn statements_and_ddls_run_with_the_settings_that_the_relay_recorded() {
    let setup = "CREATE TABLE t (id INT PRIMARY KEY, n INT, day DATE, third VARCHAR(30));
         INSERT INTO t VALUES (1, 1, '2027-01-01', NULL)";
    on_each(setup, |stage| {
        stage.source.exec("SET GLOBAL div_precision_increment = 9");
        stage.write(
            "SET binlog_format = STATEMENT; UPDATE t SET third = n / 3;
             ALTER TABLE t ADD share VARCHAR(30) DEFAULT (n / 7)",
        );
        stage.write("INSERT INTO t VALUES (2, 2, NULL, NULL, NULL)");
        let dir = relayed(stage);
        stage.source.exec("SET GLOBAL div_precision_increment = DEFAULT");
        let output = stage.apply_stored(&file_uri(dir.path())).run();
        let rows = "SELECT * FROM shop.t ORDER BY id";
        assert_eq!(stage.target.lines(rows), stage.source.lines(rows), "{output}");
        assert_eq!(stage.found("SELECT third FROM t WHERE id = 1"), ["0.333333333"]);
    });
}
