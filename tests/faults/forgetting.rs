//! Targets that lose what they have acknowledged: after a crash without synced commits, or a failover to a replica
//! that lags.

use redoubt_kit::source::Source;
use redoubt_kit::workload::{Kind, Spec, Workload};
use redoubt_kit::{Dump, Fault, Flavour, Invocation, Proxy, Server, wait_until};

use crate::redoubt;

const ROWS: u64 = 3000;
const SMALL_BATCHES: &str = "&max-txn-row=100&worker-count=2";

/// A log of each kind with the same tables, and what a recovery of it must leave.
struct Logs {
    workload: Workload,
    source: Source,
    start: String,
    expected: Dump,
}

const SHOP: &str =
    "CREATE DATABASE shop; USE shop; CREATE TABLE t (id INT PRIMARY KEY, n INT); CREATE TABLE bare (n INT)";

impl Logs {
    fn new(flavour: Flavour) -> Self {
        let workload = Workload::generate(&Spec { tables: 1, text_bytes: 8, ..Spec::new(Kind::Inserts, ROWS) });
        let source = Source::start(flavour, &[]);
        source.exec(SHOP);
        let start = source.gtids();
        let rows = Vec::from_iter((1..=ROWS).map(|id| format!("({id}, 0)"))).join(",");
        source.exec(&format!(
            "USE shop; INSERT INTO bare VALUES (1), (1); INSERT INTO t VALUES {rows}; CREATE VIEW v AS SELECT 1 AS one;
             CREATE PROCEDURE p() DO 1; ALTER TABLE t ADD m INT; INSERT INTO bare VALUES (2)"
        ));
        Self { expected: source.dump(&["shop"]), workload, source, start }
    }

    fn load(&self, target: &Server) {
        target.clear();
        self.workload.load_target(target);
        target.exec(SHOP);
    }

    fn jobs(&self, sink: &str) -> [Invocation; 2] {
        let sink = format!("{sink}{SMALL_BATCHES}");
        let binlog = redoubt().apply(&self.source.binlog_uri(), &sink).args(["--from", &self.start]);
        [redoubt().apply(&self.workload.uri(), &sink), binlog]
    }

    #[track_caller]
    fn assert_recovered(&self, target: &Server) {
        self.workload.assert_recovered(target);
        target.dump(&["shop"]).assert_same_as(&self.expected);
    }
}

#[test]
fn a_target_that_crashes_in_mid_job_gets_again_what_it_lost() {
    for flavour in Flavour::private() {
        let (logs, mut target) = (Logs::new(flavour), Server::start(flavour, &[]));
        logs.load(&target);
        let proxy = Proxy::to(target.address());
        for job in logs.jobs(&target.uri_through(&proxy)) {
            target.stop_syncing();
            let late = proxy.on_nth(15, "COMMIT", Fault::Hold);
            let running = job.spawn();
            late.wait();
            target.restart();
            proxy.cut();
            assert!(running.wait().assert_success().mentions("has restarted"));
        }
        logs.assert_recovered(&target);
    }
}

#[test]
fn success_outlasts_a_crash_of_the_target() {
    for flavour in Flavour::private() {
        let (logs, mut target) = (Logs::new(flavour), Server::start(flavour, &[]));
        logs.load(&target);
        target.exec(
            "CREATE USER modest@'127.0.0.1'; GRANT ALL ON shop.* TO modest@'127.0.0.1';
             GRANT ALL ON workload.* TO modest@'127.0.0.1'; GRANT SELECT ON tidb_cdc.* TO modest@'127.0.0.1';
             GRANT CREATE, SELECT, INSERT, UPDATE, DELETE ON redoubt.* TO modest@'127.0.0.1'",
        );
        let [redo, _] = logs.jobs(&target.uri().replace("root", "modest"));
        let [_, binlog] = logs.jobs(&target.uri());
        for job in [redo, binlog] {
            target.stop_syncing();
            job.run().assert_success();
            target.restart();
        }
        logs.assert_recovered(&target);
    }
}

#[test]
fn a_job_without_a_ledger_waits_for_the_log_and_never_hides_a_crash() {
    let flavour = Flavour::private()[0];
    let (logs, mut target) = (Logs::new(flavour), Server::start(flavour, &[]));
    logs.load(&target);
    let proxy = Proxy::to(target.address());
    let job = || logs.jobs(&target.uri_through(&proxy)).into_iter().next().unwrap().arg("--no-ledger");
    let (struck, again) = (job(), job());

    target.stop_syncing();
    let late = proxy.on_nth(15, "COMMIT", Fault::Hold);
    let running = struck.spawn();
    late.wait();
    target.restart();
    proxy.cut();
    running.wait().assert_refused(&["TARGET_RESTARTED", "Without a ledger"]);

    target.stop_syncing();
    target.exec("SET GLOBAL innodb_flush_log_at_timeout = 1");
    again.run().assert_success();
    target.restart();
    logs.workload.assert_recovered(&target);
}

#[test]
fn a_failover_to_a_replica_that_lags_loses_nothing() {
    for flavour in Flavour::private() {
        let logs = Logs::new(flavour);
        let mut primary = Source::start(flavour, &[]);
        let mut standby = primary.replica(&[]);
        logs.load(&primary);
        let proxy = Proxy::to(primary.address());
        for (job, last) in logs.jobs(&primary.uri_through(&proxy)).into_iter().zip([false, true]) {
            let early = proxy.on_nth(8, "COMMIT", Fault::Hold);
            // The second job's target has been a replica, and so has GTIDs that are not the log's.
            let mut running = job.args(["--override", "target-gtids"]).spawn();
            wait_until("the first commits", || early.fired() || !running.is_running());
            assert!(early.fired(), "{}", running.wait());
            proxy.stall(true);
            standby.catch_up(&primary);
            standby.promote();
            let late = proxy.on_nth(8, "COMMIT", Fault::Hold);
            proxy.stall(false);
            proxy.release();
            wait_until("more commits", || late.fired() || !running.is_running());
            assert!(late.fired(), "{}", running.wait());
            proxy.redirect(standby.address());
            primary.kill();
            proxy.cut();
            running.wait().assert_success();
            if !last {
                primary = standby.replica(&[]);
                std::mem::swap(&mut primary, &mut standby);
            }
        }
        logs.assert_recovered(&standby);
    }
}

/// As behind a proxy that changes servers unseen, where nothing but the count of commits tells.
#[test]
fn commits_that_vanish_without_a_restart_are_written_again() {
    let flavour = Flavour::private()[0];
    let workload = Workload::generate(&Spec { tables: 1, text_bytes: 8, ..Spec::new(Kind::Inserts, ROWS) });
    let target = Server::lease(flavour);
    workload.load_target(&target);
    let proxy = Proxy::to(target.address());
    let late = proxy.on_nth(15, "BEGIN", Fault::Hold);
    let sink = format!("{}&max-txn-row=100&worker-count=1", target.uri_through(&proxy));
    let running = redoubt().apply(&workload.uri(), &sink).spawn();
    late.wait();
    target.exec(
        "DELETE FROM workload.accounts0; UPDATE redoubt.progress SET watermark = 0;
         UPDATE redoubt.fence SET beat = 0 WHERE slot > 0",
    );
    proxy.release();
    running.wait().assert_success();
    workload.assert_recovered(&target);
}

#[test]
fn suspended_triggers_outlast_a_crash_of_the_target() {
    const TABLES: &str = "CREATE DATABASE shop; USE shop; CREATE TABLE t (id INT PRIMARY KEY, n INT);
         CREATE TRIGGER doubled BEFORE INSERT ON t FOR EACH ROW SET NEW.n = NEW.n * 2";
    for flavour in Flavour::private() {
        let (source, mut target) = (Source::start(flavour, &[]), Server::start(flavour, &[]));
        source.exec(TABLES);
        target.exec(TABLES);
        let start = source.gtids();
        source.exec("INSERT INTO shop.t VALUES (1, 1)");
        let proxy = Proxy::to(target.address());
        let job = redoubt().apply(&source.binlog_uri(), &(target.uri_through(&proxy) + "&row-events=false"));
        target.stop_syncing();
        let dropped = proxy.on_after("DROP TRIGGER", "BEGIN", Fault::Hold);
        let running = job.args(["--from", &start, "--override", "suspend-triggers"]).spawn();
        dropped.wait();
        target.restart();
        proxy.cut();
        running.wait().assert_success();
        target.exec("INSERT INTO shop.t VALUES (2, 2)");
        assert_eq!(target.lines("SELECT n FROM shop.t ORDER BY id"), ["2", "4"]);
    }
}

#[test]
fn a_job_that_cannot_open_its_log_does_not_call_a_half_written_target_untouched() {
    let workload = Workload::generate(&Spec { tables: 1, text_bytes: 8, ..Spec::new(Kind::Inserts, ROWS) });
    let target = Server::lease(Flavour::private()[0]);
    workload.load_target(&target);
    let proxy = Proxy::to(target.address());
    let late = proxy.on_nth(15, "COMMIT", Fault::Hold);
    let running = redoubt().apply(&workload.uri(), &(target.uri_through(&proxy) + SMALL_BATCHES)).spawn();
    late.wait();
    running.kill();
    drop(proxy);

    let mistyped = redoubt().apply(&format!("{}-typo", workload.uri()), &target.uri()).run();
    assert!(!mistyped.assert_refused(&["The target was not looked at."]).mentions("untouched"));
    let early = redoubt().apply(&workload.uri(), &target.uri()).args(["--skip-ddl", "1"]).run();
    early.assert_refused(&["The target is partial"]);
}
