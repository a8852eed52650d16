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
