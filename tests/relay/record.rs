//! The relay records what the log lacks, so that nobody has to ask a dead server.

use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, scratch_dir};

use crate::archive::archive_all;
use crate::*;

const ZONE: &str = "America/Chicago";

fn records(dir: &Path) -> Vec<Value> {
    let note: Value = serde_json::from_slice(&fs::read(newest_sub(dir).join("redoubt.source")).unwrap()).unwrap();
    note["periods"].as_array().unwrap().iter().map(|period| period["source"].clone()).collect()
}

#[test]
fn the_sources_identity_zone_and_settings_are_in_the_directory_and_the_archive() {
    // Servers inherit the zone, so the test runs itself in it.
    if std::env::var("TZ").as_deref() != Ok(ZONE) {
        let name = std::thread::current().name().unwrap().to_owned();
        let again = Product::at(std::env::current_exe().unwrap()).command(["--exact", &name]).env("TZ", ZONE);
        assert!(again.run().assert_success().mentions("1 passed"));
        return;
    }
    for flavour in Flavour::private() {
        let (source, dir, store) =
            (Source::start(flavour, &["--default-time-zone=+03:00"]), scratch_dir(), scratch_dir());
        source.exec("CREATE USER dr IDENTIFIED BY 'pw'; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO dr");
        let uri = format!("mysql://dr:pw@{}/", source.address());
        let archive = format!("file://{}", store.path().display());
        for digits in [7, 7, 9] {
            source.exec(&format!("SET GLOBAL div_precision_increment = {digits}"));
            write(&source, 1, 10);
            let relay = command(&uri, dir.path(), &["--archive", &archive, "--archive-lag", "100ms"]).env("TZ", "UTC");
            let mut relay = Relay(relay.spawn());
            archive_all(&mut relay, &source, dir.path());
            relay.stop();
        }
        let records = records(dir.path());
        let digits = Vec::from_iter(records.iter().map(|record| &record["settings"]["div_precision_increment"]));
        assert_eq!(digits, ["7", "9"]);
        assert_eq!((&records[0]["system_zone"], &records[0]["server_id"]), (&ZONE.into(), &source.server_id().into()));
        assert_eq!(records[0]["server_uuid"] == source.identity(), flavour == Flavour::MySql);
        assert_eq!(self::records(store.path()), records);
    }
}

#[test]
fn the_recoverable_range_starts_after_a_statement_that_cannot_be_replayed() {
    for flavour in Flavour::private() {
        let (source, dir) = (Source::start(flavour, &[]), scratch_dir());
        source.exec("CREATE DATABASE d; CREATE TABLE d.t (a TEXT)");
        let mut relay = Relay(command(&source.uri(), dir.path(), &[]).spawn());
        source.exec("SET binlog_format = STATEMENT, timestamp = 2000000000; INSERT INTO d.t VALUES (UUID())");
        source.exec("SET binlog_format = STATEMENT, timestamp = 2000000060; INSERT INTO d.t VALUES (NOW())");
        relay.catch_up(&source);
        let status = relay.until("the obstacle", |status| !status["obstacle"].is_null());
        assert_eq!(status["recoverable_from"], "2033-05-18T03:33:20Z");
        assert!(status["obstacle"]["reason"].as_str().unwrap().contains("UUID()"));
        relay.stop();
    }
}
