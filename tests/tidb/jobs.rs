//! DDL jobs and sessions that outlive their client. An open transaction on a table holds a job halfway.

use redoubt_kit::log::{Ddl, ts};
use redoubt_kit::{Db, Fault, Proxy, Server, row, wait_until};

use crate::{Redo, modest_user, redoubt, t, tidb_with};

const ADD_INDEX: &str = "ALTER TABLE t ADD INDEX (n)";

fn indexing() -> Redo {
    Redo::new(|log| {
        log.ddl(ts(2), &Ddl::alter(Ddl::ADD_INDEX, &t(), ADD_INDEX));
        log.insert(ts(3), &t(), &row![2, 20]);
    })
}

fn hold_jobs(server: &Server) -> Db {
    let mut reader = server.connect();
    reader.exec("BEGIN; SELECT * FROM app.t");
    reader
}

fn wait_for_job(server: &Server) {
    let running = "SELECT job_id FROM information_schema.ddl_jobs WHERE table_name = 't' AND state = 'running'";
    wait_until("the job to run", || !server.lines(running).is_empty());
}

#[track_caller]
fn assert_indexed_once(server: &Server) {
    assert_eq!(server.lines("SHOW INDEX FROM app.t WHERE Column_name = 'n'").len(), 1);
    assert_eq!(server.lines("SELECT * FROM app.t"), ["2\t20"]);
}

#[test]
fn a_half_built_index_is_waited_for_and_built_again_if_it_rolls_back() {
    let (server, redo) = (tidb_with(&t()), indexing());
    let (mut reader, mut changefeed) = (hold_jobs(&server), server.connect());
    let building = std::thread::spawn(move || changefeed.try_rows(format!("USE app; {ADD_INDEX}")).is_ok());
    wait_for_job(&server);
    let running = redo.apply(&server.uri()).spawn();
    wait_until("Redoubt to wait", || running.stderr().contains("waiting for the target's DDL job"));
    let id = server.number("SELECT MAX(job_id) FROM information_schema.ddl_jobs");
    server.exec(&format!("ADMIN CANCEL DDL JOBS {id}"));
    reader.exec("COMMIT");
    assert!(!building.join().unwrap());
    running.wait().assert_success();
    assert_indexed_once(&server);
}

#[test]
fn a_modest_users_ddl_takes_effect_once_across_a_kill_and_beside_hidden_jobs() {
    let (server, redo) = (tidb_with(&t()), indexing());
    let (sink, mut reader) = (modest_user(&server, "SELECT, INSERT, DELETE, ALTER, INDEX"), hold_jobs(&server));
    let running = redo.apply(&sink).spawn();
    wait_for_job(&server);
    running.kill();
    server.exec("CREATE DATABASE hidden");
    let proxy = Proxy::to(server.address());
    let waiting = proxy.on_nth(2, "SELECT COMMAND", Fault::Pass);
    let resumed =
        redo.apply(&sink.replace(server.address(), proxy.address())).env("REDOUBT_TEST_LEASE_MS", "1000").spawn();
    waiting.wait();
    reader.exec("COMMIT");
    resumed.wait().assert_success();
    assert_indexed_once(&server);
}

#[test]
fn a_second_job_finds_the_first_alive_and_a_cancel_ends_its_ddl() {
    let (server, redo) = (tidb_with(&t()), indexing());
    let (mut reader, mut running) = (hold_jobs(&server), redo.apply(&server.uri()).spawn());
    wait_for_job(&server);
    redo.apply(&server.uri()).run().assert_refused(&["TARGET_BUSY"]);
    redoubt().command(["ledger", "clear", "--sink-uri", &server.uri()]).run().assert_refused(&["TARGET_BUSY"]);
    running.process.terminate();
    wait_until("the cancel", || running.stderr().contains("cancelling the DDL job"));
    wait_until("the job to turn back", || {
        server.lines("SELECT 1 FROM information_schema.ddl_jobs WHERE state = 'running'").is_empty()
    });
    reader.exec("COMMIT");
    assert!(running.wait().mentions("was cancelled and has stopped"));
    redo.apply(&server.uri()).run().assert_success();
    assert_indexed_once(&server);
}
