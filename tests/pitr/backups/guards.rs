//! What a backup and a restore refuse, and what they outlast.

use std::process::Command;

use redoubt_kit::{scratch_dir, wait_until};

use super::{Site, files, flip_a_bit, name_of, numbers, on_each, whole_state};
use crate::redoubt;
use crate::stage::file_uri;

const TWO_TABLES: &str = "CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 1), (2, 2); \
                          CREATE TABLE still (id INT PRIMARY KEY); INSERT INTO still VALUES (1)";

#[test]
fn a_flipped_bit_or_a_missing_chunk_is_refused_by_name_and_an_older_backup_stands_in() {
    on_each(TWO_TABLES, |site| {
        site.assert_refused(&[], &["BACKUP_NOT_FOUND"]);
        let first = site.backup();
        let chunk = files(&first).into_iter().find(|file| name_of(file).starts_with("2-rows")).unwrap();
        for file in [&chunk, &first.join("manifest.json")] {
            flip_a_bit(file);
            site.assert_refused(&[], &["BACKUP_DAMAGED", name_of(file)]);
            site.command(&["backups", "check"]).run().assert_refused(&[name_of(file)]);
            site.command(&["readiness"]).run().assert_refused(&[name_of(file)]);
            flip_a_bit(file);
        }
        site.write(&["UPDATE t SET n = 5"]);
        let second = site.backup();
        std::fs::remove_file(second.join(name_of(&chunk))).unwrap();
        site.assert_refused(&["--backup", name_of(&second)], &["BACKUP_DAMAGED", name_of(&chunk), "is missing"]);
        assert!(site.command(&["backups", "list"]).run().assert_success().mentions("damaged"));
        assert!(site.assert_restores(&[]).mentions("a newer backup is passed over"));
    });
}

#[test]
fn a_restore_chooses_the_backup_before_its_stop_point_and_refuses_a_log_with_a_gap() {
    on_each(TWO_TABLES, |site| {
        let too_early = site.write(&["UPDATE t SET n = 3"]);
        site.write(&["UPDATE t SET n = 4"]);
        site.backup();
        let (stop, expected) = (site.write(&["UPDATE t SET n = 5"]), whole_state(&site.source));
        site.source.flush();
        site.write(&["UPDATE t SET n = 6"]);
        site.backup();
        let lost = site.source.flush().file;
        site.write(&["UPDATE t SET n = 7"]);
        site.source.flush();
        site.write(&["UPDATE t SET n = 8"]);
        site.assert_refused(&["--until", &too_early], &["lies before the start"]);

        // A copy, since the relay would fetch the file again.
        let copy = scratch_dir();
        assert!(
            Command::new("cp").arg("-a").arg(site.dir.path().join(".")).arg(copy.path()).status().unwrap().success()
        );
        files(copy.path()).iter().for_each(|sub| drop(std::fs::remove_file(sub.join(&lost))));
        let restore = || {
            redoubt().command(["restore", "--storage", &file_uri(copy.path()), "--sink-uri", &site.target.uri_with("")])
        };
        restore().run().assert_refused(&["LOG_INCOMPLETE", "untouched"]);
        restore().args(["--until", &stop]).run().assert_success();
        whole_state(&site.target).assert_same_as(&expected);
        // It goes on from there, with the backup that it began with.
        site.assert_restores(&[]);
    });
}

#[test]
fn a_target_with_the_same_tables_is_refused_and_one_that_has_changed_is_noticed() {
    on_each(TWO_TABLES, |site| {
        site.backup();
        site.write(&["CREATE TABLE later (id INT PRIMARY KEY)", "UPDATE t SET n = 9"]);
        for table in ["t", "later"] {
            site.target.exec(&format!("CREATE DATABASE shop; CREATE TABLE shop.{table} (mine INT)"));
            site.assert_refused(&[], &["TARGET_MISMATCH", &format!("already has shop.{table}")]);
            site.target.exec("DROP DATABASE shop");
        }
        site.assert_restores(&[]);
        site.assert_restores(&[]);
        site.target.exec("UPDATE shop.still SET id = 2");
        site.assert_refused(&[], &["VERIFICATION_FAILED", "shop.still has other values"]);
    });
}

#[test]
fn a_half_loaded_target_shows_as_partial_refuses_a_replay_and_is_resumed() {
    let setup = format!("{TWO_TABLES}; CREATE TABLE plain (n INT) ENGINE = MyISAM; INSERT INTO plain VALUES (1), (1)");
    on_each(&setup, |site| {
        let start = site
            .write(&["CREATE TRIGGER g BEFORE INSERT ON plain FOR EACH ROW SET NEW.n = 0", "CREATE USER b_app@'%'"]);
        site.backup();
        site.write(&["UPDATE t SET n = 9"]);
        for request in ["INSERT INTO redoubt.loaded", "SELECT `n` FROM", "CREATE USER `", "FOR EACH ROW", "SET log ="] {
            site.kill_restore(false, (1, request), &[]);
            let sink = site.target.uri_with("");
            assert!(redoubt().command(["ledger", "show", "--sink-uri", &sink]).run().mentions("The target is partial"));
            if request != "SET log =" {
                site.command(&["apply", "--sink-uri", &sink, "--from", &start])
                    .run()
                    .assert_refused(&["from a backup is unfinished"]);
            }
        }
        site.assert_restores(&[]);
    });
}

#[test]
fn a_backup_that_is_killed_is_not_whole_and_one_that_meets_a_ddl_begins_again() {
    let setup = format!(
        "CREATE TABLE a (id INT PRIMARY KEY); INSERT INTO a SELECT n FROM {}; CREATE TABLE y (k INT PRIMARY KEY, n INT); \
         CREATE TABLE z (k INT PRIMARY KEY, n INT); INSERT INTO y VALUES (1, 1); INSERT INTO z VALUES (2, 2)",
        numbers(20)
    );
    on_each(&setup, |site| {
        let slowly = |site: &Site| {
            let (known, uri) = (site.backups().len(), site.source.uri_with("worker-count=1"));
            let backup = redoubt().command(["backup", "--source-uri", &uri, "--storage", &site.storage()]);
            let running = backup.args(["--max-rows-per-second", "20"]).spawn();
            wait_until("the first chunk", || site.backups().len() > known);
            running
        };
        slowly(site).kill();
        assert!(site.command(&["backups", "list"]).run().mentions("unfinished"));
        site.assert_refused(&[], &["BACKUP_NOT_FOUND"]);

        let ddls = [
            "RENAME TABLE y TO x, z TO y, x TO z",
            "TRUNCATE y",
            "ALTER TABLE z ADD m INT DEFAULT 3",
            "DROP TABLE z; CREATE TABLE z (k INT PRIMARY KEY, n INT, m INT DEFAULT 3)",
        ];
        for ddl in ddls {
            let running = slowly(site);
            site.write(&[ddl]);
            assert!(running.wait().assert_success().mentions("the backup began again"), "{ddl}");
        }
        site.assert_restores(&[]);
    });
}

#[test]
fn a_backup_with_no_log_after_it_is_restored_and_says_so() {
    on_each(TWO_TABLES, |site| {
        let alone = scratch_dir();
        let storage = file_uri(alone.path());
        redoubt()
            .command(["backup", "--source-uri", &site.source.uri_with(""), "--storage", &storage])
            .run()
            .assert_success();
        let restore = || redoubt().command(["restore", "--storage", &storage, "--sink-uri", &site.target.uri_with("")]);
        restore().args(["--until", "2037-01-01T00:00:00Z"]).run().assert_refused(&["does not reach"]);
        assert!(restore().run().assert_success().mentions("no log after the backup"));
        whole_state(&site.target).assert_same_as(&whole_state(&site.source));
    });
}
