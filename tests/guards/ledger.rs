//! The ledger spares finished work, and is never believed against the rows.

use redoubt_kit::log::{Ddl, Generation, Log, Table, ts};
use redoubt_kit::{Fault, Flavour, Output, Proxy, Server, on_each_flavour, row, scratch_dir};

use crate::{Case, END, any_server, redoubt, report, rows, rows_written, seed, t};

fn ledger(server: &Server, arguments: &[&str]) -> Output {
    redoubt().command(["ledger"]).args(arguments).args(["--sink-uri", &server.uri()]).run()
}

/// Kills a job after some of its batches.
fn interrupt(case: &Case, server: &Server) {
    let proxy = Proxy::to(server.address());
    let held = proxy.on_nth(3, "UPDATE redoubt.progress", Fault::Hold);
    let job = case.apply_to(&(server.uri_through(&proxy) + "&max-txn-row=5&worker-count=1")).spawn();
    held.wait();
    job.kill();
}

#[test]
fn a_log_is_known_by_its_changefeed_and_goes_on_where_it_ended() {
    let server = any_server();
    seed(&server, 11);
    let mut case = Case::updating(10);
    assert_eq!(rows_written(&report(case.apply(&server))), 10);
    let copy = scratch_dir();
    let elsewhere = format!("file://{}/copy", copy.path().display());
    redoubt().command(["freeze", "--storage", &case.log.uri(), "--to", &elsewhere]).run().assert_success();
    assert_eq!(rows_written(&report(redoubt().apply(&elsewhere, &server.uri()))), 0);

    case.log.update(END + 1, &t(), &row![11, 0], &row![11, 1]);
    case.log.finish(ts(5), END + 1);
    assert_eq!(rows_written(&report(case.apply(&server))), 1);
    assert_eq!(server.number("SELECT SUM(n) FROM app.t"), 11);
    redoubt().apply(&elsewhere, &server.uri()).run().assert_refused(&["beyond the end of this log", "stale-ledger"]);
}

#[test]
fn a_table_that_was_idle_for_a_while_is_no_gap_and_a_lost_stretch_of_log_is() {
    let other = Table::new("app", "other", 101, "id INT PRIMARY KEY, n INT");
    let server = any_server();
    server.exec(&(t().create_sql() + &other.create_sql()));
    let dir = scratch_dir();
    let mut log = Log::create(dir.path(), Generation::V2);
    for (from, table) in [(0, &t()), (10, &other), (20, &t())] {
        log.insert(ts(from + 1), table, &row![from as i64, 0]);
        log.finish(ts(from), ts(from + 10));
        redoubt().apply(&log.uri(), &server.uri()).run().assert_success();
    }
    log.finish(ts(50), ts(60));
    redoubt().apply(&log.uri(), &server.uri()).run().assert_refused(&["starts only at"]);
    assert_eq!(rows(&server, "t"), ["0 0", "20 0"]);
}

#[test]
fn rows_restored_from_a_backup_under_a_newer_ledger_are_noticed() {
    let case = Case::updating(20);
    on_each_flavour(|server| {
        seed(server, 20);
        case.apply(server).run().assert_success();
        server.exec("UPDATE app.t SET n = 0");
        case.assert_refused(server, &["not as the ledger says", "--override stale-ledger"]);
        case.apply(server).args(["--override", "stale-ledger"]).run().assert_success();
        assert_eq!(server.number("SELECT SUM(n) FROM app.t"), 20);
        // The override does nothing while the ledger is true, so a job that is retried may keep it.
        assert_eq!(rows_written(&report(case.apply(server).args(["--override", "stale-ledger"]))), 0);
    });
}

#[test]
fn a_definition_restored_from_a_backup_is_noticed_too() {
    let wider = Table::new("app", "t", 100, "id INT PRIMARY KEY, n INT, m INT");
    let case = Case::new(|log| {
        log.insert(ts(1), &t(), &row![1, 0]);
        log.ddl(ts(2), &Ddl::alter(Ddl::ADD_COLUMN, &wider, "ALTER TABLE t ADD m INT DEFAULT 3"));
    });
    let server = any_server();
    seed(&server, 0);
    case.apply(&server).run().assert_success();
    server.exec("DROP DATABASE app");
    seed(&server, 0);
    server.exec("INSERT INTO app.t VALUES (1, 0)");
    case.assert_refused(&server, &["ADD m", "stale-ledger"]);
    case.apply(&server).args(["--override", "stale-ledger"]).run().assert_success();
    assert_eq!(rows(&server, "t"), ["1 0 3"]);
}

#[test]
fn a_restore_is_noticed_without_keys_to_sample() {
    let ticks = Table::new("app", "ticks", 101, "word VARCHAR(9)");
    let server = any_server();
    for (case, restore) in [
        (Case::new(|log| log.insert(ts(1), &ticks, &row!["tick"])), "DELETE FROM app.ticks"),
        (Case::new(|log| log.ddl(ts(1), &Ddl::truncate(&t(), 102))), "INSERT INTO app.t VALUES (1, 0)"),
    ] {
        server.clear();
        server.exec(&(t().create_sql() + &ticks.create_sql()));
        (0..2).for_each(|_| assert!(case.apply(&server).run().status.success()));
        server.exec(restore);
        case.assert_refused(&server, &["stale-ledger"]);
    }
}

#[test]
fn a_target_that_was_written_to_since_the_interruption_is_not_resumed() {
    let (case, server) = (Case::updating(40), any_server());
    seed(&server, 40);
    interrupt(&case, &server);
    assert!(ledger(&server, &["show"]).assert_success().stdout.contains("app.t"));
    server.exec("UPDATE app.t SET n = 99 WHERE id = 2");
    case.assert_refused(&server, &["not as the ledger says", "promoted"]);
    server.exec("UPDATE app.t SET n = 1 WHERE id = 2");
    assert_eq!(rows_written(&report(case.apply(&server))), 30);
    assert_eq!(server.number("SELECT SUM(n) FROM app.t"), 40);
}

#[test]
fn another_logs_unfinished_work_is_refused_until_the_ledger_is_cleared() {
    let (case, server) = (Case::updating(40), any_server());
    seed(&server, 40);
    interrupt(&case, &server);
    let other = Case::new(|log| {
        log.changefeed = "other".into();
        log.insert(ts(1), &t(), &row![50, 5]);
    });
    other.assert_refused(&server, &["default/dr", "unfinished"]);
    ledger(&server, &["clear"]).assert_success();
    other.apply(&server).run().assert_success();
    assert!(rows(&server, "t").contains(&"50 5".to_owned()));
}

#[test]
fn a_seal_stops_the_running_job_and_later_ones() {
    let case = Case::updating(40);
    on_each_flavour(|server| {
        seed(server, 40);
        let proxy = Proxy::to(server.address());
        let held = match server.flavour() {
            // A seal lets an open transaction end there.
            Flavour::TiDb => proxy.on_after("LOAD DATA", "BEGIN", Fault::Hold),
            _ => proxy.on_nth(3, "UPDATE redoubt.progress", Fault::Hold),
        };
        let job = case.apply_to(&(server.uri_through(&proxy) + "&max-txn-row=5&worker-count=1")).spawn();
        held.wait();
        let written = server.number("SELECT SUM(n) FROM app.t");
        assert!((1..40).contains(&written));
        assert!(ledger(server, &["seal", "--reason", "promoted at 03:10"]).assert_success().mentions("partial"));
        proxy.release();
        job.wait().assert_refused(&["sealed"]);
        assert_eq!(server.number("SELECT SUM(n) FROM app.t"), written);

        case.assert_refused(server, &["promoted at 03:10", "--override sealed"]);
        case.apply(server).args(["--override", "sealed"]).run().assert_success();
        assert_eq!(server.number("SELECT SUM(n) FROM app.t"), 40);
    });
}

#[test]
fn a_ledger_of_a_later_format_is_left_alone() {
    let (case, server) = (Case::updating(1), any_server());
    seed(&server, 1);
    case.apply(&server).run().assert_success();
    server.exec("UPDATE redoubt.state SET format = 2");
    case.assert_refused(&server, &["format 2"]);
}

#[test]
fn a_rate_limit_cuts_the_work_into_small_batches() {
    let (case, server) = (Case::updating(40), any_server());
    seed(&server, 40);
    let proxy = Proxy::to(server.address());
    let second_batch = proxy.on_nth(2, "UPDATE redoubt.progress", Fault::Pass);
    case.apply_to(&server.uri_through(&proxy)).args(["--max-rows-per-second", "80"]).run().assert_success();
    assert!(second_batch.fired());
    assert_eq!(server.number("SELECT SUM(n) FROM app.t"), 40);
}

#[test]
fn an_overruled_ledger_is_true_afterwards_so_a_retry_repeats_no_ddl() {
    let [a, b] = [("a", 101), ("b", 102)].map(|(name, id)| Table::new("app", name, id, "id INT PRIMARY KEY"));
    let server = any_server();
    seed(&server, 1);
    server.exec(&(a.create_sql() + &b.create_sql() + "INSERT INTO app.a VALUES (1)"));
    Case::updating(1).apply(&server).run().assert_success();
    let dir = scratch_dir();
    let mut log = Log::create(dir.path(), Generation::Ticdc857);
    let spare = a.renamed("app", "spare");
    let pairs = [(&a, &spare), (&b, &b.renamed("app", "a")), (&spare, &a.renamed("app", "b"))];
    Ddl::rename(log.generation, &pairs).iter().for_each(|ddl| log.ddl(END + 20, ddl));
    log.finish(END + 10, END + 30);
    for _ in 0..2 {
        redoubt().apply(&log.uri(), &server.uri()).args(["--override", "stale-ledger"]).run().assert_success();
        assert_eq!(rows(&server, "b"), ["1"]);
    }
}

#[test]
fn a_run_with_a_filter_leaves_the_other_tables_ddls_to_do() {
    let other = Table::new("app", "other", 101, "id INT PRIMARY KEY");
    let case = Case::new(|log| {
        log.ddl(ts(1), &Ddl::truncate(&t(), 102));
        let mut alter = Ddl::create_schema("app", "ALTER DATABASE app CHARACTER SET utf8mb4");
        alter.kind = 26;
        log.ddl(ts(2), &alter);
        log.insert(ts(3), &other, &row![1]);
    });
    let server = any_server();
    seed(&server, 2);
    server.exec(&other.create_sql());
    case.apply(&server).args(["--filter", "app.other"]).run().assert_success();
    assert_eq!(rows(&server, "t").len(), 2);
    case.apply(&server).run().assert_success();
    assert!(rows(&server, "t").is_empty());
}

#[test]
fn an_amended_replacement_runs_each_new_statement() {
    let case = Case::new(|log| log.ddl(ts(1), &Ddl::alter(Ddl::ADD_INDEX, &t(), "ALTER TABLE t ADD INDEX i (n)")));
    let server = any_server();
    seed(&server, 1);
    let replacing = |sql: &str| case.apply(&server).args(["--replace-ddl", &format!("{}={sql}", ts(1))]).run();
    replacing("ALTER TABLE t ADD a INT DEFAULT 1; ALTER TABLE t DROP nothing").assert_refused(&["nothing"]);
    replacing("ALTER TABLE t ADD b INT DEFAULT 2; ALTER TABLE t ADD c INT DEFAULT 3").assert_success();
    assert_eq!(rows(&server, "t"), ["1 0 1 2 3"]);
}

#[test]
fn a_sealed_target_gets_no_syncpoint() {
    let (case, server) = (Case::updating(1), any_server());
    seed(&server, 1);
    case.apply(&server).run().assert_success();
    ledger(&server, &["seal"]).assert_success();
    case.apply(&server).arg("--syncpoint").run().assert_refused(&["sealed"]);
    assert!(server.lines("SHOW DATABASES LIKE 'tidb_cdc'").is_empty());
}

#[test]
fn a_job_that_is_overtaken_before_its_claim_looks_again() {
    let (case, server) = (Case::updating(40), any_server());
    seed(&server, 40);
    let proxy = Proxy::to(server.address());
    let claiming = proxy.on("WHERE id = 1 FOR UPDATE", Fault::Hold);
    let job = case.apply_to(&server.uri_through(&proxy)).arg("--json").spawn();
    claiming.wait();
    interrupt(&case, &server);
    proxy.release();
    assert_eq!(rows_written(&job.wait().assert_success().json().pop().unwrap()["report"]), 30);
    assert_eq!(server.number("SELECT SUM(n) FROM app.t"), 40);
}

#[test]
fn a_restore_is_noticed_by_the_one_row_that_changed_for_good() {
    const ROWS: i64 = 20_000;
    for ends_with_a_ddl in [false, true] {
        let case = Case::new(|log| {
            (1..=ROWS).for_each(|id| log.update(ts(1), &t(), &row![id, 0], &row![id, 1]));
            (1..=ROWS).filter(|id| *id != 12_345).for_each(|id| log.update(ts(2), &t(), &row![id, 1], &row![id, 0]));
            if ends_with_a_ddl {
                log.ddl(ts(3), &Ddl::alter(17, &t(), "ALTER TABLE t COMMENT 'later'"));
            }
        });
        let server = any_server();
        seed(&server, ROWS);
        (0..2).for_each(|_| assert!(case.apply(&server).run().status.success()));
        server.exec("UPDATE app.t SET n = 0");
        case.apply(&server).run().assert_refused(&["LEDGER_MISMATCH", "1 rows of app.t"]);
        case.apply(&server).args(["--override", "stale-ledger"]).run().assert_success();
        assert_eq!(server.lines("SELECT id FROM app.t WHERE n = 1"), ["12345"]);
    }
}
