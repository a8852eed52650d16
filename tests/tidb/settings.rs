//! Settings, privileges and values in which TiDB differs from MySQL.

use redoubt_kit::log::{Ddl, Table, Value, ts};
use redoubt_kit::{Flavour, Server, row};

use crate::{Redo, modest_user, t, tidb_with};

fn one_row() -> Redo {
    Redo::new(|log| log.insert(ts(1), &t(), &row![1, 10]))
}

#[test]
fn a_custom_server_version_is_still_tidb() {
    let server = Server::start(Flavour::TiDb, &["server-version = '8.0.40'"]);
    server.exec("CREATE DATABASE app");
    let events = Table::new("app", "events", 110, "id BIGINT PRIMARY KEY");
    let create = "CREATE TABLE events (id BIGINT /*T![auto_rand] AUTO_RANDOM(5) */ PRIMARY KEY)";
    let redo = Redo::new(|log| {
        log.ddl(ts(1), &Ddl::create_table(&events, create));
        log.insert(ts(2), &events, &row![1_i64 << 60]);
    });
    redo.apply(&server.uri()).run().assert_success();
    assert!(server.connect().definition("app", "events").contains("AUTO_RANDOM(5)"));
}

#[test]
fn a_read_only_standby_fails_the_dry_run_with_the_grant_that_helps() {
    let server = tidb_with(&t());
    let sink = modest_user(&server, "SELECT, INSERT, DELETE");
    let mut admin = server.connect();
    admin.exec("GRANT RESTRICTED_REPLICA_WRITER_ADMIN ON *.* TO root; SET GLOBAL tidb_restricted_read_only = ON");
    let grant = "GRANT RESTRICTED_REPLICA_WRITER_ADMIN ON *.* TO 'modest'";
    one_row().apply(&sink).arg("--dry-run").run().assert_refused(&["read-only", grant]);
    admin.exec(grant);
    one_row().apply(&sink).run().assert_success();
    assert_eq!(server.lines("SELECT * FROM app.t"), ["1\t10"]);
}

#[test]
fn missing_privileges_are_found_before_the_first_write() {
    let server = tidb_with(&t());
    let sink = modest_user(&server, "SELECT, DELETE");
    one_row().apply(&sink).arg("--syncpoint").run().assert_refused(&["INSERT", "app.t", "SYSTEM_VARIABLES_ADMIN"]);
    assert!(server.connect().tables("redoubt").is_empty());
}

#[test]
fn a_latin1_key_that_is_not_utf8_is_deleted() {
    let words = Table::new("app", "words", 100, "word VARCHAR(9) CHARACTER SET latin1 PRIMARY KEY");
    let server = tidb_with(&words);
    server.exec("INSERT INTO app.words VALUES (x'636166e9'), ('tea')");
    let redo = Redo::new(|log| log.delete(ts(1), &words, &[Value::Bytes(b"caf\xe9".to_vec())]));
    redo.apply(&server.uri()).run().assert_success();
    assert_eq!(server.lines("SELECT * FROM app.words"), ["tea"]);
}

#[test]
fn a_row_beyond_the_default_entry_size_is_written() {
    let blobs = Table::new("app", "blobs", 100, "id INT PRIMARY KEY, body LONGBLOB");
    let server = tidb_with(&blobs);
    let redo = Redo::new(|log| log.insert(ts(1), &blobs, &[Value::Int(1), Value::Bytes(vec![b'x'; 7 << 20])]));
    redo.apply(&server.uri()).run().assert_success();
    assert_eq!(server.number("SELECT LENGTH(body) FROM app.blobs"), 7 << 20);
}

#[test]
fn no_node_keeps_a_range_of_ids_that_the_log_has_used() {
    let counted = Table::new("app", "counted", 100, "id INT AUTO_INCREMENT PRIMARY KEY");
    let redo = Redo::new(|log| log.insert(ts(1), &counted, &row![7]));
    let server = tidb_with(&counted);
    redo.apply(&server.uri()).run().assert_success();
    let newest =
        "SELECT job_type FROM information_schema.ddl_jobs WHERE table_name = 'counted' ORDER BY job_id DESC LIMIT 1";
    assert_eq!(server.lines(newest), ["rebase auto_increment ID"]);

    server.exec("DROP DATABASE redoubt; TRUNCATE app.counted; ALTER TABLE app.counted CACHE");
    assert!(redo.apply(&server.uri()).run().assert_success().mentions("AUTO_INCREMENT = 0"));

    server.exec("DROP DATABASE redoubt; ALTER TABLE app.counted NOCACHE; TRUNCATE app.counted");
    let output = redo.apply(&modest_user(&server, "SELECT, INSERT, DELETE")).run();
    assert!(output.assert_success().mentions("ALTER TABLE `app`.`counted` AUTO_INCREMENT = 0"), "{output}");
}

#[test]
fn the_tables_without_a_key_are_listed_among_many_schemas() {
    let server = tidb_with(&t());
    (0..30).for_each(|at| server.exec(&format!("CREATE DATABASE d{at}; CREATE TABLE d{at}.t (id INT PRIMARY KEY)")));
    server.exec("CREATE TABLE d3.k (id INT); CREATE TABLE d21.k (id INT)");
    let output = one_row().apply(&server.uri()).run();
    assert!(output.assert_success().stdout.lines().any(|line| line.ends_with(": d21.k, d3.k")), "{output}");
}
