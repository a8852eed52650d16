//! TiDB as the target, played by a proxy in front of MySQL.
//!
//! The first test takes a real TiDB instead if there is one, as most tests of the other modules do. The rest need
//! errors and delays on cue, which only the proxy gives.

use redoubt_kit::log::{Ddl, Generation, Table, ts};
use redoubt_kit::{Flavour, Lease, Server, TiDb, row, wait_until};

use crate::{Case, rows, start_with, table};

/// Only the statement that writes the row holds this; the checks before it name the table too.
const FIRST_ROW: &str = "VALUES (1,10)";

fn imitation() -> (TiDb, Lease) {
    let server = Server::lease(Flavour::MySql);
    start_with(&server, &[&table("t", 100)]);
    (TiDb::in_front_of(&server), server)
}

/// A row, an index that a second run would add again, and another row.
fn indexing() -> Case {
    let t = table("t", 100);
    Case::new(Generation::V2, |log| {
        log.insert(ts(1), &t, &row![1, 10]);
        log.ddl(ts(2), &Ddl::alter(Ddl::ADD_INDEX, &t, "ALTER TABLE t ADD INDEX (n)"));
        log.insert(ts(3), &t, &row![2, 20]);
    })
}

fn indexes(server: &Server) -> usize {
    server.lines("SHOW INDEX FROM app.t WHERE Column_name = 'n'").len()
}

#[track_caller]
fn assert_indexed_once(server: &Server) {
    assert_eq!((rows(server, "app.t"), indexes(server)), (vec!["1 10".to_owned(), "2 20".to_owned()], 1));
}

#[test]
fn tidbs_own_tables_arrive_with_ttl_off_and_a_syncpoint() {
    let events = Table::new("app", "events", 110, "id BIGINT PRIMARY KEY, made DATETIME");
    let create = "CREATE TABLE events (id BIGINT /*T![auto_rand] AUTO_RANDOM(5) */ PRIMARY KEY, made DATETIME) \
                  /*T![ttl] TTL = made + INTERVAL 1 DAY */ PLACEMENT POLICY = east";
    let case = Case::new(Generation::V2, |log| {
        log.ddl(ts(1), &Ddl::create_table(&events, create));
        log.insert(ts(2), &events, &row![1_i64 << 60, "2020-01-01 00:00:00"]);
    });
    let real = Flavour::chosen().into_iter().find(|flavour| matches!(flavour, Flavour::TiDb | Flavour::Outside));
    let server = Server::lease(real.unwrap_or(Flavour::MySql));
    let proxy = real.is_none().then(|| TiDb::in_front_of(&server));
    start_with(&server, &[&table("t", 100)]);

    let sink = proxy.as_ref().map_or(server.uri(), |proxy| proxy.uri().to_owned());
    case.apply_to(&sink).args(["--verify", "--syncpoint"]).run().assert_success();

    assert_eq!(rows(&server, "app.events"), ["1152921504606846976 2020-01-01 00:00:00"]);
    let (definition, external_ts) = match &proxy {
        Some(proxy) => (proxy.jobs().remove(0).query, proxy.global("tidb_external_ts")),
        None => (server.connect().definition("app", "events"), server.lines("SELECT @@tidb_external_ts").remove(0)),
    };
    let definition = definition.replace(' ', "");
    assert!(definition.contains("AUTO_RANDOM(5)") && definition.contains("TTL_ENABLE='OFF'"), "{definition}");
    assert!(!definition.contains("PLACEMENT"), "{definition}");
    assert_ne!(external_ts, "0");
    assert_eq!(server.lines("SELECT secondary_ts FROM tidb_cdc.syncpoint_v1"), [external_ts]);
}

#[test]
fn every_session_that_writes_is_set_up_for_tidb() {
    let (tidb, server) = imitation();
    tidb.forget_variable("tidb_placement_mode");
    indexing().apply_to(&format!("{}&tidb-txn-mode=optimistic", tidb.uri())).run().assert_success();
    assert_indexed_once(&server);

    let writers = tidb.writers();
    assert!(writers.len() >= 2);
    for session in writers {
        let on = |name: &str| matches!(session[name].as_str(), "1" | "ON");
        assert_eq!(session["tidb_txn_mode"], "PESSIMISTIC");
        assert!(on("tidb_cdc_write_source") && on("allow_auto_random_explicit_insert"), "{session:?}");
        assert!(on("tidb_constraint_check_in_place_pessimistic") && !on("tidb_enable_external_ts_read"), "{session:?}");
    }
}

#[test]
fn errors_that_pass_are_retried_and_others_stop_the_job() {
    for codes in [[9007, 8027], [8028, 9001], [9002, 9003], [9004, 9005], [8176, 8229], [8252, 9008], [9010, 9011]] {
        let (tidb, server) = imitation();
        tidb.fail(FIRST_ROW, codes[0]);
        tidb.fail("/* redoubt:", codes[1]);
        tidb.fail("; COMMIT", codes[0]);
        indexing().apply_to(tidb.uri()).run().assert_success();
        assert_eq!(tidb.errors_left(), 0);
        assert_indexed_once(&server);
    }
    let (tidb, server) = imitation();
    tidb.fail(FIRST_ROW, 8141);
    indexing().apply_to(tidb.uri()).run().assert_refused(&["8141", "app.t"]);
    assert_eq!(rows(&server, "app.t"), [""; 0]);
}

#[test]
fn batches_shrink_to_fit_the_transaction_limit() {
    let (tidb, server) = imitation();
    tidb.limit_transactions(4000);
    let t = table("t", 100);
    let case = Case::new(Generation::V2, |log| (1..=2000).for_each(|id| log.insert(ts(1), &t, &row![id, id])));
    case.apply_to(tidb.uri()).run().assert_success();
    assert!(tidb.transactions_refused() > 0);
    assert_eq!(server.lines("SELECT COUNT(*), SUM(n) FROM app.t"), ["2000\t2001000"]);
}

#[test]
fn a_long_ddl_is_waited_for_after_its_connection_is_lost() {
    let (tidb, server) = imitation();
    tidb.hold_jobs(true);
    let case = indexing();
    let mut running = case.apply_to(tidb.uri()).spawn();
    tidb.wait_for_job("running");
    tidb.network.cut();
    tidb.network.on("SELECT COMMAND", redoubt_kit::Fault::Stall(Default::default())).wait();
    assert!(running.is_running());
    assert_eq!(rows(&server, "app.t"), ["1 10"]);

    tidb.hold_jobs(false);
    running.wait().assert_success();
    assert_eq!(tidb.jobs().len(), 1);
    assert_indexed_once(&server);
}

#[test]
fn a_ddl_that_outlives_a_killed_job_is_not_run_again() {
    let (tidb, server) = imitation();
    tidb.hold_jobs(true);
    let case = indexing();
    let running = case.apply_to(tidb.uri()).spawn();
    tidb.wait_for_job("running");
    running.kill();
    tidb.hold_jobs(false);

    case.apply_to(tidb.uri()).run().assert_success();
    assert_eq!(tidb.jobs().len(), 1);
    assert_indexed_once(&server);
}

#[test]
fn cancel_ends_the_ddl_job_and_returns_once_it_has_stopped() {
    let (tidb, server) = imitation();
    tidb.hold_jobs(true);
    let case = indexing();
    let mut running = case.apply_to(tidb.uri()).spawn();
    tidb.wait_for_job("running");
    running.process.terminate();
    tidb.wait_for_job("rollingback");
    let requests = tidb.network.requests();
    wait_until("Redoubt to look at the job again", || tidb.network.requests() > requests + 1 || !running.is_running());
    assert!(running.is_running(), "{}", running.wait());

    tidb.hold_jobs(false);
    let output = running.wait();
    assert!(!output.status.success() && output.mentions("cancelled"), "{output}");
    assert_eq!(indexes(&server), 0);

    case.apply_to(tidb.uri()).run().assert_success();
    assert_indexed_once(&server);
}

#[test]
fn a_long_ddl_is_left_alone_though_its_session_is_on_another_node() {
    let (tidb, server) = imitation();
    tidb.hold_jobs(true);
    let case = indexing();
    let running = case.apply_to(tidb.uri()).spawn();
    tidb.wait_for_job("running");
    let reconnection = tidb.network.on("CRC32(HOST)", redoubt_kit::Fault::Pass);
    tidb.network.on_nth(5, "SELECT COMMAND", redoubt_kit::Fault::Pass).wait();
    assert!(!reconnection.fired());
    tidb.hold_jobs(false);
    running.wait().assert_success();
    assert_indexed_once(&server);
}

#[test]
fn a_job_that_the_changefeed_left_running_is_waited_for() {
    let (tidb, server) = imitation();
    server.exec("INSERT INTO app.t VALUES (1, 10)");
    tidb.hold_jobs(true);
    let (t, sql) = (table("t", 100), "ALTER TABLE t ADD INDEX by_n (n)");
    tidb.begin_job("app", sql);
    let case = Case::new(Generation::V2, |log| {
        log.ddl(ts(0), &Ddl::alter(Ddl::ADD_INDEX, &t, sql));
        log.insert(ts(1), &t, &row![2, 20]);
    });
    let polled = tidb.network.on_nth(3, "ddl_jobs", redoubt_kit::Fault::Pass);
    let running = case.apply_to(tidb.uri()).spawn();
    polled.wait();
    tidb.hold_jobs(false);
    running.wait().assert_success();
    assert_indexed_once(&server);
}

#[test]
fn a_lone_delete_spares_another_spelling_of_its_key() {
    let (tidb, server) = imitation();
    let words = Table::new("app", "words", 101, "word VARCHAR(9) COLLATE utf8mb4_bin PRIMARY KEY");
    server.exec(&format!("{}INSERT INTO app.words VALUES ('a')", words.create_sql()));
    let case = Case::new(Generation::V2, |log| {
        log.delete(ts(1), &words, &row!["a "]);
        log.insert(ts(2), &words, &row!["a"]);
    });
    case.apply_to(&format!("{}&max-txn-row=1&worker-count=1", tidb.uri())).run().assert_success();
    assert_eq!(server.lines("SELECT HEX(word) FROM app.words"), ["61"]);
}
