//! MySQL's and MariaDB's binlogs, with TiDB as the target.

use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, Server};

use crate::redoubt;

const SETUP: &str = "CREATE DATABASE app CHARACTER SET utf8mb4 COLLATE utf8mb4_bin; USE app;
    CREATE TABLE parent (id INT PRIMARY KEY, name VARCHAR(9)); INSERT INTO parent VALUES (1, 'a'), (2, 'b');
    CREATE TABLE child (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES parent (id) ON DELETE CASCADE);
    INSERT INTO child VALUES (1), (2);
    CREATE TABLE parted (id INT, n INT) PARTITION BY HASH (id) PARTITIONS 2; INSERT INTO parted VALUES (1, 1), (2, 2)";

fn with_pair(test: impl Fn(&Source, &Server, &dyn Fn() -> redoubt_kit::Output)) {
    for flavour in Flavour::private() {
        let (source, tidb) = (Source::start(flavour, &[]), Server::lease(Flavour::TiDb));
        source.exec(SETUP);
        tidb.exec(SETUP);
        let start = source.gtids();
        test(&source, &tidb, &|| {
            redoubt().apply(&source.binlog_uri(), &tidb.uri()).args(["--from", &start, "--verify"]).run()
        });
    }
}

#[test]
fn ddls_cascades_and_keyless_rows_are_replayed_in_two_runs() {
    with_pair(|source, tidb, apply| {
        for work in [
            "DELETE FROM parent WHERE id = 1; UPDATE parted SET n = 9; ALTER TABLE parent ADD note VARCHAR(9) DEFAULT 'é';
             SET lc_time_names = 'de_DE'; CREATE TABLE late (id INT PRIMARY KEY, at TIMESTAMP NULL); INSERT INTO late VALUES (1, NOW())",
            "RENAME TABLE late TO later; UPDATE later SET id = 2; DELETE FROM parted WHERE id = 1; INSERT INTO parent VALUES (3, '😀', NULL)",
        ] {
            source.exec(&format!("USE app; {work}"));
            apply().assert_success();
            tidb.dump(&["app"]).rows_only().assert_same_as(&source.dump(&["app"]).rows_only());
            // This moves what TiDB calls the table's time of creation.
            tidb.exec("ALTER TABLE app.parted COMMENT 'seen'");
        }
    });
}

#[test]
fn cascades_are_refused_where_foreign_keys_are_off() {
    with_pair(|source, tidb, apply| {
        tidb.exec("SET GLOBAL tidb_enable_foreign_key = OFF");
        source.exec("DELETE FROM app.parent WHERE id = 1");
        apply().assert_refused(&["app.parent", "foreign keys off"]);
        tidb.exec(&format!("DROP DATABASE app; {SETUP}; SET GLOBAL tidb_enable_foreign_key = ON"));
        apply().assert_refused(&["app.child", "never runs it"]);
        assert_eq!(tidb.number("SELECT COUNT(*) FROM app.parent"), 2);
    });
}

#[test]
fn gbk_that_is_also_utf8_keeps_its_meaning() {
    with_pair(|source, tidb, apply| {
        source.exec("CREATE TABLE app.words (id INT PRIMARY KEY, word VARCHAR(9) CHARSET gbk); INSERT INTO app.words VALUES (1, '小')");
        apply().assert_success();
        assert_eq!(tidb.lines("SELECT word FROM app.words"), ["小"]);
    });
}

#[test]
fn latin1_text_is_stored_as_a_dump_has_it() {
    with_pair(|source, tidb, apply| {
        let words = "CREATE TABLE app.words (word VARCHAR(9) PRIMARY KEY, n INT) CHARSET latin1 COLLATE latin1_bin;
             INSERT INTO app.words VALUES ('é', 1), ('ü', 1)";
        source.exec(&format!("SET sql_log_bin = 0; {words}; SET sql_log_bin = 1"));
        tidb.exec(words);
        source.exec("USE app; UPDATE words SET n = 2 WHERE word = 'é'; DELETE FROM words WHERE word = 'ü'; INSERT INTO words VALUES ('Ã©', 3)");
        apply().assert_success();
        assert_eq!(tidb.lines("SELECT * FROM app.words ORDER BY n"), ["é\t2", "Ã©\t3"]);
    });
}

#[test]
fn ddls_that_tidb_would_take_for_something_else_are_refused_together() {
    with_pair(|source, tidb, apply| {
        source.exec(
            "USE app; DELETE FROM child; DROP TABLE IF EXISTS PARENT; ALTER TABLE parted TRUNCATE PARTITION p0;
             CREATE TABLE heap (id INT, FOREIGN KEY (id) REFERENCES parent (id) ON DELETE CASCADE) ENGINE=MyISAM;
             CREATE PROCEDURE nothing() DO 1",
        );
        apply().assert_refused(&[
            "takes app.PARENT for app.parent",
            "other partitions",
            "engine ignores",
            "no triggers",
        ]);
        if source.flavour() == Flavour::MariaDb {
            source.exec(
                "USE app; ALTER TABLE parent ADD y INT /*M!100100 DEFAULT 7 */; CREATE TABLE doc (id INT PRIMARY KEY, j JSON);
                 CREATE TABLE toy (id INT PRIMARY KEY REFERENCES parent (id) ON DELETE CASCADE); CREATE SEQUENCE s",
            );
            apply().assert_refused(&["/*M!", "LONGTEXT", "column's REFERENCES", "sequence"]);
        }
        assert_eq!(tidb.number("SELECT COUNT(*) FROM app.child"), 2);
    });
}

#[test]
fn a_new_table_gets_the_sources_collation_and_loses_the_partition_that_it_lost_there() {
    with_pair(|source, tidb, apply| {
        source.exec(
            "USE app; CREATE TABLE names (id INT PRIMARY KEY, name VARCHAR(9)) CHARSET utf8mb4
               PARTITION BY RANGE (id) (PARTITION p0 VALUES LESS THAN (5), PARTITION p1 VALUES LESS THAN (9));
             INSERT INTO names VALUES (1, 'A'), (7, 'A'); ALTER TABLE names TRUNCATE PARTITION p0",
        );
        apply().assert_success();
        assert_eq!(tidb.lines("SELECT id FROM app.names WHERE name = 'a'"), ["7"]);
    });
}
