//! What a backup and a restore must not take for their own: other servers, other tables, and sessions' temporary ones.

use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, scratch_dir};

use super::{Site, on_each, relay, whole_state};
use crate::redoubt;
use crate::stage::{Borrowed, file_uri, session, wait_for_relay};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)";

#[test]
fn a_schema_that_the_log_drops_and_a_triggers_name_must_be_free() {
    on_each(TABLE, |site| {
        site.write(&["CREATE TRIGGER g BEFORE INSERT ON t FOR EACH ROW SET @a = 1"]);
        site.backup();
        site.write(&["CREATE DATABASE stage", "DROP DATABASE stage"]);
        site.target.exec("CREATE DATABASE stage; CREATE TABLE stage.mine (id INT)");
        site.assert_refused(&[], &["already has stage.mine"]);
        site.assert_refused(&["--filter", "stage.*", "--filter", "shop.*"], &["already has stage.mine"]);
        site.target.exec("DROP DATABASE stage; CREATE DATABASE shop; CREATE TABLE shop.old (id INT)");
        site.target.exec("CREATE TRIGGER shop.g BEFORE INSERT ON shop.old FOR EACH ROW SET @a = 1");
        site.assert_refused(&[], &["already has shop.g"]);
    });
}

#[test]
fn another_servers_backup_is_refused() {
    on_each(TABLE, |site| {
        site.backup();
        (0..20).for_each(|number| site.target.exec(&format!("CREATE DATABASE other{number}")));
        let other = site.target.uri_with("");
        site.command(&["backup", "--source-uri", &other]).run().assert_refused(&["shares no history"]);
    });
}

#[test]
fn the_log_of_a_mariadb_is_not_replayed_on_the_backup_of_another_with_its_id() {
    let mut site = Site::new(Flavour::MariaDb, TABLE);
    site.write(&["INSERT INTO t VALUES (3)"]);
    let twin = Source::start(Flavour::MariaDb, &[&format!("--server-id={}", site.source.server_id())]);
    twin.exec(&format!("CREATE DATABASE shop; USE shop; {TABLE}, (7), (8)"));
    site.command(&["backup", "--source-uri", &twin.uri_with("")]).run().assert_success();
    site.assert_refused(&[], &["another server with the id"]);
}

#[test]
fn a_schema_that_the_source_keeps_out_of_its_binlog_is_named() {
    for flavour in Flavour::private() {
        let (source, dir) = (Source::start(flavour, &["--binlog-ignore-db=cache"]), scratch_dir());
        source.exec(&format!("CREATE DATABASE cache; USE cache; {TABLE}"));
        let backup = redoubt().command(["backup", "--source-uri", &source.uri_with("")]);
        let output = backup.args(["--storage", &file_uri(dir.path())]).run();
        assert!(output.assert_success().mentions("what changes in cache after the backup"), "{output}");
    }
}

#[test]
fn a_temporary_table_that_was_open_during_a_backup_sends_the_restore_to_an_older_one() {
    on_each(TABLE, |site| {
        site.backup();
        let mut db = session(&site.source);
        db.exec("SET binlog_format = STATEMENT; CREATE TEMPORARY TABLE t (id INT); INSERT INTO t VALUES (1)");
        site.backup();
        db.exec("DELETE FROM t WHERE id = 1");
        assert!(site.assert_restores(&[]).mentions("temporary table that was open"));
    });
}

#[test]
fn rows_that_a_temporary_table_had_during_a_backup_send_the_restore_to_an_older_one() {
    const CREATE: &str = "CREATE TEMPORARY TABLE IF NOT EXISTS kept (id INT)";
    on_each(TABLE, |site| {
        site.backup();
        let mut db = session(&site.source);
        db.exec(&format!("SET binlog_format = STATEMENT; {CREATE}; INSERT INTO kept VALUES (3)"));
        site.backup();
        db.exec(&format!("{CREATE}; INSERT INTO kept VALUES (4); INSERT INTO t SELECT id FROM kept"));
        assert!(site.assert_restores(&[]).mentions("may have had rows"));
    });
}

#[test]
fn statements_that_a_server_flags_for_other_reasons_do_not_spoil_a_backup() {
    const REBUILD: &str = "CREATE PROCEDURE rebuild() BEGIN DROP TABLE IF EXISTS old; CREATE TABLE new LIKE t;
        INSERT INTO new SELECT * FROM t; TRUNCATE u; RENAME TABLE t TO old, new TO t; END";
    let cases: [&[&str]; 3] = [
        &["DELETE t FROM t JOIN u USING (id)"],
        &["DELETE FROM t WHERE id IN (SELECT id FROM u)"],
        &[REBUILD, "CALL rebuild()"],
    ];
    for case in cases {
        on_each(&format!("{TABLE}; CREATE TABLE u (id INT PRIMARY KEY); INSERT INTO u VALUES (1)"), |site| {
            site.backup();
            site.write(&[&["SET binlog_format = STATEMENT"], case].concat());
            site.assert_restores(&[]);
        });
    }
}

#[test]
fn without_the_earlier_log_a_flag_that_nothing_explains_rules_a_backup_out() {
    for later in ["UPDATE t SET id = id + 10", "TRUNCATE t"] {
        for flavour in Flavour::private() {
            let (source, dir) = (Borrowed::new(flavour), scratch_dir());
            source.exec(&format!("CREATE DATABASE shop; USE shop; {TABLE}"));
            let mut db = session(&source);
            db.exec("SET binlog_format = STATEMENT; CREATE TEMPORARY TABLE t (id INT); INSERT INTO t VALUES (1)");
            source.purge_before(&source.flush().file);
            let (mut relay, storage) = (relay(&source, dir.path(), &[]), file_uri(dir.path()));
            redoubt()
                .command(["backup", "--source-uri", &source.uri_with(""), "--storage", &storage])
                .run()
                .assert_success();
            db.exec(later);
            wait_for_relay(&mut relay, dir.path(), &source);

            redoubt()
                .command(["readiness", "--storage", &storage])
                .run()
                .assert_refused(&["a temporary table that was open"]);
        }
    }
}

#[test]
fn a_procedure_with_a_temporary_table_of_its_own_does_not_spoil_a_backup() {
    on_each(TABLE, |site| {
        site.write(&[
            "CREATE PROCEDURE borrow() BEGIN SELECT COUNT(*) INTO @n FROM aside; DELETE FROM t WHERE id = 1; END",
        ]);
        site.backup();
        site.write(&["SET binlog_format = STATEMENT", "CREATE TEMPORARY TABLE aside (id INT)", "CALL borrow()"]);
        site.assert_restores(&[]);
    });
}

#[test]
fn definers_defaults_and_members_come_back_exactly_and_later_accounts_do_not() {
    let table = "CREATE TABLE t (id INT PRIMARY KEY, d VARCHAR(5) NOT NULL DEFAULT '👍', f FLOAT DEFAULT 1.2345678, \
        e ENUM('x', '👍'), s SET('a?', '🙂')) CHARSET utf8mb4; INSERT INTO t (id, e, s) VALUES (1, 2, 2), (2, 1, 1)";
    on_each(table, |site| {
        let earlier = site.write(&[
            "CREATE USER b_app@'%'",
            "GRANT ALL ON shop.* TO b_app@'%'",
            "CREATE DEFINER = b_app@'%' VIEW below AS SELECT id FROM t",
            "CREATE DEFINER = b_app@'%' VIEW above AS SELECT id FROM below",
        ]);
        site.backup();
        let at_first = whole_state(&site.source);
        site.write(&["CREATE USER b_late@'%'"]);
        site.assert_restores(&[]);
        let added =
            "INSERT INTO shop.t (id) VALUES (3); SELECT HEX(d), f + 0e0, HEX(e), HEX(s) FROM shop.t ORDER BY id";
        assert_eq!(site.target.lines(added), site.source.lines(added));

        site.target.exec(site.either("DROP DATABASE shop; RESET BINARY LOGS AND GTIDS", "DROP DATABASE shop"));
        let (sink, storage) = (site.target.uri_with(""), site.storage());
        redoubt()
            .command(["restore", "--storage", &storage, "--sink-uri", &sink, "--until", &earlier])
            .run()
            .assert_success();
        whole_state(&site.target).assert_same_as(&at_first);
    });
}
