//! Schema changes run as they did on the source, in the session that they had there.

mod scale;
mod zones;

use redoubt_kit::Flavour;

use crate::stage::{on_each, on_only, session};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(20)); INSERT INTO t VALUES (1, 'one'), (2, '2')";

#[test]
fn rows_follow_their_tables_through_schema_changes() {
    on_each(TABLE, |stage| {
        stage.write(
            "UPDATE t SET name = 'uno' WHERE id = 1; ALTER TABLE t ADD n INT UNSIGNED DEFAULT 5 FIRST;
             INSERT INTO t VALUES (4000000000, 3, 'three'); ALTER TABLE t MODIFY n BIGINT AFTER name;
             INSERT INTO t VALUES (4, 'four', -4); ALTER TABLE t DROP PRIMARY KEY; INSERT INTO t VALUES (4, 'four', -4);
             DELETE FROM t WHERE id = 4 LIMIT 1; ALTER TABLE t ADD PRIMARY KEY (name); UPDATE t SET id = id + 10;
             CREATE DATABASE annex CHARACTER SET latin1; CREATE TABLE annex.u LIKE t; INSERT INTO annex.u VALUES (1, 'é', 1);
             RENAME TABLE t TO swap, annex.u TO t, swap TO annex.u; UPDATE t SET n = 2; UPDATE annex.u SET n = 3;
             ALTER TABLE t CONVERT TO CHARACTER SET latin1; INSERT INTO t VALUES (2, 'Ã©', 2);
             CREATE TABLE annex.gone (id INT PRIMARY KEY); INSERT INTO annex.gone VALUES (1); TRUNCATE annex.gone;
             INSERT INTO annex.gone VALUES (1); DROP TABLE annex.gone; CREATE TABLE annex.gone (word TEXT);
             INSERT INTO annex.gone VALUES ('back'); CREATE DATABASE brief; CREATE TABLE brief.t (id INT PRIMARY KEY);
             INSERT INTO brief.t VALUES (1); DROP DATABASE brief",
        );
        stage.recover(&[]);
    });
}

#[test]
fn partitions_are_exchanged_truncated_and_dropped() {
    let setup = "CREATE TABLE t (id INT PRIMARY KEY) PARTITION BY RANGE (id) (PARTITION low VALUES LESS THAN (10),
           PARTITION mid VALUES LESS THAN (20), PARTITION high VALUES LESS THAN MAXVALUE);
         CREATE TABLE plain (id INT PRIMARY KEY)";
    on_each(setup, |stage| {
        stage.write(
            "INSERT INTO t VALUES (1), (2), (11), (21); INSERT INTO plain VALUES (3);
             ALTER TABLE t EXCHANGE PARTITION low WITH TABLE plain; UPDATE t SET id = 12 WHERE id = 3;
             DELETE FROM plain WHERE id = 1; ALTER TABLE t TRUNCATE PARTITION high; INSERT INTO t VALUES (21), (4);
             ALTER TABLE t DROP PARTITION mid; INSERT INTO t VALUES (11)",
        );
        stage.recover(&[]);
    });
}

#[test]
fn a_ddl_keeps_its_sql_mode() {
    on_each(TABLE, |stage| {
        stage.write(
            r#"SET sql_mode = 'ANSI_QUOTES,REAL_AS_FLOAT,NO_BACKSLASH_ESCAPES';
               CREATE TABLE "quoted" ("r" REAL, "path" VARCHAR(9) DEFAULT 'c:\'); INSERT INTO "quoted" (r) VALUES (0.1);
               CREATE TABLE "brief" (id INT); DROP TABLE "brief""#,
        );
        // A strict session would refuse both.
        stage.write("SET sql_mode = ''; ALTER TABLE t MODIFY name INT, ADD born DATE NOT NULL DEFAULT '0000-00-00'");
        stage.recover(&[]);
    });
}

#[test]
fn a_ddl_keeps_its_character_sets() {
    on_each(TABLE, |stage| {
        let mut db = session(&stage.source);
        db.exec("SET NAMES latin1");
        db.try_rows(b"CREATE TABLE caf\xe9 (id INT PRIMARY KEY, cr\xe8me VARCHAR(9) DEFAULT '\xe9')").unwrap();
        db.exec("SET NAMES gbk");
        // The character's second byte is a backslash.
        db.try_rows(b"ALTER TABLE t ADD sign VARCHAR(9) DEFAULT '\x81\x5c', RENAME TO u").unwrap();
        stage.write(
            "INSERT INTO café (id) VALUES (1); INSERT INTO u (id) VALUES (3);
             SET collation_server = latin1_german2_ci; CREATE DATABASE annex; CREATE TABLE annex.t (name CHAR(3))",
        );
        stage.recover(&[]);
    });
}

#[test]
fn a_ddl_keeps_its_clock_zone_and_switches() {
    on_each(TABLE, |stage| {
        stage.write(
            "SET timestamp = 1700000000.123456, time_zone = '+05:30';
             ALTER TABLE t ADD made DATETIME(6) NOT NULL DEFAULT NOW(6), ADD due TIMESTAMP NULL DEFAULT '2030-01-01 12:00';
             ALTER TABLE t MODIFY made TIMESTAMP(6) NULL",
        );
        stage.write("SET explicit_defaults_for_timestamp = 0; CREATE TABLE stamped (at TIMESTAMP)");
        stage.write("SET foreign_key_checks = 0; CREATE TABLE child (id INT, FOREIGN KEY (id) REFERENCES later (id))");
        stage.write(
            "CREATE TABLE counted (n INT); INSERT INTO counted VALUES (7), (7);
             SET auto_increment_increment = 10, auto_increment_offset = 3;
             ALTER TABLE counted ADD id INT AUTO_INCREMENT PRIMARY KEY",
        );
        stage.recover(&[]);
    });
}

#[test]
fn views_and_routines_are_replayed() {
    on_each(TABLE, |stage| {
        stage.write(
            "CREATE VIEW named AS SELECT name FROM t; UPDATE named SET name = 'via view' WHERE name = 'one';
             CREATE FUNCTION next_of(n INT) RETURNS INT DETERMINISTIC RETURN n + 1;
             CREATE PROCEDURE fill() BEGIN INSERT INTO t VALUES (next_of(2), 'a;b'); DELETE FROM t WHERE id = 2; END;
             CALL fill(); CREATE VIEW brief AS SELECT 1; DROP VIEW brief; CREATE PROCEDURE idle() DO 0; DROP PROCEDURE idle",
        );
        stage.recover(&[]);
    });
}

#[test]
fn a_ddl_may_end_in_a_comment_or_a_semicolon() {
    on_each(TABLE, |stage| {
        for (at, ending) in [" -- why", " # why", " /* why */ ;", "; ", "; -- why", ";;"].into_iter().enumerate() {
            stage.write(&format!("ALTER TABLE t ADD c{at} INT{ending}"));
            stage.write(&format!("CREATE VIEW v{at} AS SELECT 1{ending}"));
        }
        stage.recover(&[]);
    });
}

#[test]
fn an_alter_logged_in_two_phases_runs_once() {
    on_only(Flavour::MariaDb, TABLE, |stage| {
        let mut db = session(&stage.source);
        db.exec("SET binlog_alter_two_phase = 1; ALTER TABLE t ADD n INT DEFAULT 1, ALGORITHM = COPY");
        assert!(db.try_rows("ALTER TABLE t ADD UNIQUE (n), ALGORITHM = COPY").is_err());
        stage.write("INSERT INTO t VALUES (3, 'three', 1)");
        stage.assert_logged("ROLLBACK ALTER");
        stage.recover(&[]);
    });
}

#[test]
fn sequences_go_on_where_the_source_left_them() {
    on_only(Flavour::MariaDb, "CREATE SEQUENCE early CACHE 2", |stage| {
        stage.write(
            "CREATE SEQUENCE late START WITH 100 NOCACHE;
             CREATE TABLE t (id INT PRIMARY KEY DEFAULT NEXTVAL(early), n INT DEFAULT NEXTVAL(late));
             INSERT INTO t () VALUES (), (), (), (), (); ALTER SEQUENCE late INCREMENT BY 5; DO SETVAL(late, 500);
             INSERT INTO t () VALUES ()",
        );
        stage.recover(&[]);
        let both = "SELECT * FROM shop.early; SELECT * FROM shop.late";
        assert_eq!(stage.target.lines(both), stage.source.lines(both));
        assert_eq!(stage.found("SELECT NEXTVAL(early) > MAX(id) FROM t"), ["1"]);
    });
}

#[test]
fn account_statements_run_only_on_request() {
    for (user, flags) in [("skipped", &[][..]), ("replayed", &["--accounts"])] {
        on_each(TABLE, |stage| {
            stage.write(&format!("CREATE USER {user} IDENTIFIED BY 'opensesame'"));
            stage.write(&format!("GRANT SELECT ON shop.* TO {user}; DELETE FROM t WHERE id = 1"));
            let output = stage.recover(flags);
            assert!(!output.mentions("opensesame"), "{output}");
            let grants = format!("SELECT user, select_priv FROM mysql.db WHERE user = '{user}'");
            if flags.is_empty() {
                assert!(output.mentions("CREATE USER") && stage.found(&grants).is_empty(), "{output}");
            } else {
                assert_eq!(stage.found(&grants), ["replayed\tY"]);
            }
            for server in [&stage.source, &stage.target] {
                server.exec(&format!("DROP USER IF EXISTS {user}"));
            }
        });
    }
}
