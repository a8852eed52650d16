//! Where a recovery starts and stops, and what a second one may do.

use std::io::Write;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use redoubt_kit::source::{Load, Source};
use redoubt_kit::{Flavour, Invocation, Server, scratch_dir};
use serde_json::Value;

use crate::redoubt;
use crate::stage::{Stage, on_each, session, state};

/// A change that is applied twice, or not at all, shows in `visits`.
const TABLES: &str = "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE visits (id INT)";

fn visit(id: u32) -> String {
    format!("BEGIN; INSERT INTO t VALUES ({id}); INSERT INTO visits VALUES ({id}); COMMIT")
}

#[test]
fn every_way_to_name_a_stop_falls_between_the_same_transactions() {
    on_each(TABLES, |stage| {
        let mut steps = (1..=5).map(|id| {
            let begins = stage.source.position().to_string();
            let gtid = stage.write(&visit(id));
            let step = (begins, gtid, stage.source.position().to_string(), stage.source_state());
            stage.source.flush();
            step
        });
        let [first, second, third, fourth, fifth] = std::array::from_fn(|_| steps.next().unwrap());
        let output = stage.recover_to(&first.3, &["--until", &first.1]);
        assert!(output.mentions(&first.2), "the report does not say where it stopped: {output}");
        stage.recover_to(&second.3, &["--before", &third.1]);
        stage.recover_to(&third.3, &["--until", &third.2]);
        stage.recover_to(&fourth.3, &["--before", &fifth.0]);
        assert!(stage.recover(&[]).mentions(&stage.source.gtids()));
    });
}

#[test]
fn a_time_stops_before_the_first_later_transaction() {
    on_each(TABLES, |stage| {
        stage.write(&visit(1));
        let at_stop = stage.source_state();
        // MariaDB logs whole seconds, so the two must fall into different ones.
        let second = Timestamp::now().as_second();
        while Timestamp::now().as_second() == second {
            std::thread::sleep(Duration::from_millis(20));
        }
        stage.write(&visit(2));
        let stop = Timestamp::new(second, 999_000_000).unwrap();
        stage.refuse(&["--until", stop.to_string().trim_end_matches('Z')], &["zone"]);
        stage.refuse(&["--until", &(stop + Duration::from_secs(3600)).to_string()], &["until"]);
        stage.refuse(&["--until", &(stop - Duration::from_secs(3600)).to_string()], &["until"]);
        let in_india = stop.display_with_offset(jiff::tz::Offset::from_seconds(19_800).unwrap());
        stage.recover_to(&at_stop, &["--until", &in_india.to_string()]);
    });
}

#[test]
fn points_that_the_log_does_not_have_are_refused() {
    on_each(TABLES, |stage| {
        let (early, begins) = (stage.source.last_gtid(), stage.source.position());
        let last = stage.write(&visit(1));
        let inside = format!("{}:{}", begins.file, begins.offset + 7);
        stage.refuse(&["--until", &format!("{last}00")], &[&format!("{last}00")]);
        stage.refuse(&["--before", &early], &["before"]);
        stage.refuse(&["--until", "bin.000009:4"], &["bin.000009"]);
        stage.refuse(&["--skip-gtid", &format!("{last}00")], &[&format!("{last}00")]);
        stage.apply_from(&inside).run().assert_refused(&[&begins.file]);
        stage.apply_from(&format!("{}00", stage.source.gtids())).run().assert_refused(&[]);
        stage.job("apply", &stage.source.binlog_uri()).run().assert_refused(&["from"]);
        stage.assert_untouched();
    });
}

#[test]
fn each_kind_of_backup_gives_the_start() {
    on_each(TABLES, |stage| {
        let load = Load::start(&stage.source, "shop", 1);
        stage.write(&visit(1));
        let busy = stage.source.backup(&["shop"]);
        load.wait_for(5);
        load.stop();
        let (quiet, at, gtids) = (stage.source.backup(&["shop"]), stage.source.position(), stage.source.gtids());
        stage.write(&visit(2));

        let dir = scratch_dir();
        let file = |name: &str, bytes: &[u8]| {
            std::fs::write(dir.path().join(name), bytes).unwrap();
            dir.path().join(name).display().to_string()
        };
        let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
        packed.write_all(&std::fs::read(busy.path()).unwrap()).unwrap();
        let (name, offset) = (&at.file, at.offset);
        let mydumper = format!("[source]\nFile = {name}\nPosition = {offset}\nExecuted_Gtid_Set = {gtids}\n");
        let starts = [
            (&busy, busy.path().display().to_string()),
            (&busy, file("dump.sql.gz", &packed.finish().unwrap())),
            (&quiet, at.to_string()),
            (&quiet, file("metadata", mydumper.as_bytes())),
            (&quiet, file("xtrabackup_binlog_info", format!("{name}\t{offset}\t{gtids}\n").as_bytes())),
        ];
        for (backup, start) in starts {
            // A dump says that it leaves the GTIDs of the recovery before. A bare position cannot.
            if std::ptr::eq(backup, &busy) {
                stage.target.clear()
            } else {
                stage.target.wipe()
            }
            stage.target.restore(backup.path());
            stage.apply_from(&start).run().assert_success();
            stage.assert_recovered();
        }
        let silent = file("plain.sql", b"-- MySQL dump 10.13\nCREATE TABLE t (id INT);\n");
        stage.apply_from(&silent).run().assert_refused(&["from"]);
    });
}

fn again(stage: &Stage) -> Invocation {
    stage.job("apply", &stage.source.binlog_uri())
}

#[test]
fn a_second_run_may_repeat_or_go_further_but_not_back() {
    on_each(TABLES, |stage| {
        let first = stage.write(&visit(1));
        let second = stage.write(&visit(2));
        let at_second = stage.source_state();
        stage.write(&visit(3));

        stage.recover_to(&at_second, &["--until", &second]);
        stage.recover_to(&at_second, &["--until", &second]);
        stage.apply(&["--until", &first]).run().assert_refused(&[]);
        stage.assert_at(&at_second);
        again(stage).run().assert_success();
        stage.assert_recovered();
        stage.write(&visit(4));
        stage.recover(&[]);
    });
}

#[test]
fn a_dump_restored_again_under_an_old_ledger_is_noticed() {
    on_each(TABLES, |stage| {
        let backup = stage.source.backup(&["shop"]);
        stage.write(&visit(1));
        stage.recover(&[]);
        stage.write(&visit(2));
        stage.target.restore(backup.path());

        stage.refuse(&[], &["LEDGER_MISMATCH", "stale-ledger"]);
        again(stage).run().assert_refused(&["LEDGER_MISMATCH"]);
        stage.recover(&["--override", "stale-ledger"]);
        // The override does nothing while the ledger is true.
        stage.recover(&["--override", "stale-ledger"]);
    });
}

#[test]
fn a_target_that_is_not_at_the_start_is_refused() {
    on_each("CREATE TABLE t (id INT PRIMARY KEY, n INT)", |stage| {
        stage.write("INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)");
        let start = stage.source.gtids();
        stage.write("UPDATE t SET n = n + 1");
        stage.apply_from(&start).run().assert_refused(&["TARGET_MISMATCH", "shop.t"]);
        stage.assert_untouched();
    });
}

#[test]
fn a_source_without_gtids_goes_by_positions() {
    if !Flavour::private().contains(&Flavour::MySql) {
        return;
    }
    let (source, target) = (Source::without_gtids(&[]), Server::lease(Flavour::MySql));
    source.exec(&format!("CREATE DATABASE shop; USE shop; {TABLES}; {}", visit(1)));
    let backup = source.backup(&["shop"]);
    target.restore(backup.path());
    session(&source).exec(&format!("{}; FLUSH BINARY LOGS; ALTER TABLE t COMMENT 'altered'", visit(2)));
    let (stop, at_stop) = (source.position().to_string(), state(&source));
    session(&source).exec(&visit(3));

    let apply = || redoubt().apply(&source.binlog_uri(), &target.uri_with("")).arg("--from").arg(backup.path());
    apply().args(["--before", &stop, "--verify"]).run().assert_success();
    state(&target).assert_same_as(&at_stop);
    assert!(apply().run().assert_success().mentions(&source.position().offset.to_string()));
    state(&target).assert_same_as(&state(&source));
}

#[test]
fn inspect_finds_the_culprit() {
    on_each(TABLES, |stage| {
        let rows = (1..=500).map(|id| format!("({id})")).collect::<Vec<_>>().join(", ");
        let large = stage.write(&format!("INSERT INTO visits VALUES {rows}"));
        let altered = stage.write("ALTER TABLE visits ADD n INT");
        // MariaDB logs whole seconds.
        std::thread::sleep(Duration::from_secs(1));
        let dropped = stage.write("DROP TABLE t");
        stage.write("INSERT INTO visits VALUES (0, 0)");
        let inspect = |flags: &[&str]| {
            let inspect = redoubt().command(["inspect", "--json", "--storage", &stage.source.binlog_uri()]);
            inspect.args(flags).run().assert_success().json().pop().unwrap()
        };
        let ddls = |found: &Value| -> Vec<String> {
            let ddls = found["ddls"].as_array().unwrap();
            ddls.iter().map(|ddl| ddl["position"]["gtidSet"].as_str().unwrap().to_owned()).collect()
        };
        let all = inspect(&["--from", &stage.start]);
        assert_eq!(ddls(&all), [&*altered, &*dropped]);
        assert!(all["ddls"][1]["sql"].as_str().unwrap().starts_with("DROP TABLE"), "{all}");
        assert_eq!(all["largest"][0]["position"]["gtidSet"], large);
        assert!(all["largest"][0]["tables"].to_string().contains("visits"), "{all}");
        assert_eq!(ddls(&inspect(&["--from", &stage.start, "--filter", "shop.t"])), [&*dropped]);
        let time = |at: usize| all["ddls"][at]["position"]["time"].as_str().unwrap();
        assert_eq!(ddls(&inspect(&["--from", &stage.start, "--until", time(0)])), [&*altered]);
        assert_eq!(ddls(&inspect(&["--since", time(1)])), [&*dropped]);
        // Without a start, the tables' creation is in range too.
        assert_eq!(ddls(&inspect(&["--filter", "shop.visits"])).last(), Some(&altered));
    });
}

#[test]
fn verify_finds_a_row_that_differs() {
    on_each("CREATE TABLE t (id INT PRIMARY KEY, word VARCHAR(9))", |stage| {
        stage.write("INSERT INTO t VALUES (1, 'one'), (2, 'two'); ALTER TABLE t ADD n INT; UPDATE t SET n = id");
        stage.recover(&[]);
        let verify = || stage.job("verify", &stage.source.binlog_uri()).args(["--from", &stage.start]).run();
        verify().assert_success();
        stage.target.exec("UPDATE shop.t SET word = 'TWO' WHERE id = 2");
        verify().assert_refused(&["VERIFICATION_FAILED", "shop.t"]);
    });
}

#[test]
fn a_restored_dump_is_noticed_where_a_ddl_came_last() {
    on_each(TABLES, |stage| {
        let backup = stage.source.backup(&["shop"]);
        stage.write("INSERT INTO t VALUES (1); ALTER TABLE t ADD KEY again (id)");
        stage.recover(&[]);
        // A table's time of creation is in whole seconds.
        std::thread::sleep(Duration::from_secs(1));
        stage.target.restore(backup.path());
        stage.refuse(&[], &["LEDGER_MISMATCH"]);
    });
}

#[test]
fn inspect_lists_a_statement_on_a_whole_table_and_says_what_it_leaves_out() {
    on_each(TABLES, |stage| {
        let inspect =
            |flags: &[&str]| redoubt().command(["inspect", "--storage", &stage.source.binlog_uri()]).args(flags).run();
        stage.write("INSERT INTO mysql.time_zone_name VALUES ('Atlantis', 1); DELETE FROM mysql.time_zone_name WHERE name = 'Atlantis'");
        let output = inspect(&["--from", &stage.start]);
        assert!(output.assert_success().mentions("the server's own schemas") && !output.mentions("filter"), "{output}");
        let emptied = stage.write("SET binlog_format = STATEMENT; DELETE FROM visits");
        (1..=12).for_each(|n| drop(stage.write(&format!("INSERT INTO visits VALUES ({n}), ({n} + 20)"))));
        assert!(inspect(&["--from", &stage.start]).assert_success().mentions(&format!("--before {emptied}")));
    });
}
