//! Retention of backups and of the log that they need, and readiness.

use std::time::Duration;

use redoubt_kit::stores::Minio;
use redoubt_kit::{Flavour, scratch_dir, wait_until};

use super::{Site, files, flip_a_bit, name_of, relay, whole_state};
use crate::redoubt;

const TABLE: &str = "CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY)";

fn next_file(site: &Site) {
    site.write(&["INSERT INTO t VALUES ()"]);
    site.source.flush();
    site.write(&["INSERT INTO t VALUES ()"]);
}

fn window_start(site: &mut Site) -> jiff::Timestamp {
    let readiness = site.command(&["readiness", "--json"]).run().assert_success().json().remove(0);
    readiness["recoverableFrom"].as_str().unwrap().parse().unwrap()
}

#[test]
fn retention_keeps_the_window_recoverable_and_a_purge_spares_what_a_backup_needs() {
    let mut site = Site::new(Flavour::MariaDb, TABLE);
    let dir = site.dir.path().to_str().unwrap().to_owned();
    let purge = || redoubt().command(["relay", "purge", "--dir", &dir, "--inactive"]).run();
    let mut backups = Vec::new();
    for _ in 0..3 {
        next_file(&site);
        backups.push(site.backup());
    }
    next_file(&site);
    let first_start = window_start(&mut site);
    assert!(purge().mentions(name_of(&backups[0])));
    assert_eq!(window_start(&mut site), first_start);

    // The window's start would come from the third, which is damaged, so the second has to stay.
    flip_a_bit(&files(&backups[2])[1]);
    std::thread::sleep(Duration::from_millis(1100));
    site.backup_command().args(["--keep", "1s"]).run().assert_success();
    assert!(site.backups().len() == 3 && site.backups()[0] == backups[1]);
    assert!(purge().mentions(name_of(&backups[1])));
    assert!(window_start(&mut site) > first_start);
    site.assert_restores(&["--backup", name_of(&backups[1])]);

    let last = site.backups().pop().unwrap();
    site.command(&["backups", "delete", name_of(&backups[1])]).run().assert_success();
    site.command(&["backups", "delete", name_of(&last)]).run().assert_refused(&["last whole backup", "--last"]);
    site.command(&["backups", "delete", name_of(&last), "--last"]).run().assert_success();
    assert_eq!(site.backups(), [backups[2].clone()]);
}

#[test]
fn an_archive_takes_backups_and_keeps_their_log_past_its_retention() {
    let (site, dir, minio) = (Site::new(Flavour::MariaDb, TABLE), scratch_dir(), Minio::start());
    let archive = minio.uri("with-backups");
    next_file(&site);
    let on_archive = |words: &[&str]| redoubt().command(words).args(["--storage", &archive]).run();
    // It comes first, and the relay must not take the prefix for another's.
    on_archive(&["backup", "--source-uri", &site.source.uri_with("")]).assert_success();
    let _relay =
        relay(&site.source, dir.path(), &["--archive", &archive, "--archive-lag", "1s", "--keep-archived", "2s"]);
    next_file(&site);
    next_file(&site);
    let range = || on_archive(&["meta", "--json"]).json().pop().unwrap_or_default()["range"].clone();
    wait_until("the first file to expire", || {
        range()["checkpoint"]["file"] == "bin.000002" && range()["resolved"]["gtidSet"] == site.source.gtids()
    });
    std::thread::sleep(Duration::from_secs(3));
    on_archive(&["restore", "--sink-uri", &site.target.uri_with("")]).assert_success();
    whole_state(&site.target).assert_same_as(&whole_state(&site.source));
}
