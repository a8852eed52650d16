//! What an undo refuses, before it writes.

use crate::backups::on_each;

const TABLES: &str = "CREATE TABLE t (id INT PRIMARY KEY, n INT, s VARCHAR(9)); INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b'); \
    CREATE TABLE bare SELECT 1 n; CREATE TABLE other (id INT PRIMARY KEY); INSERT INTO other VALUES (1)";

#[test]
fn what_the_log_cannot_reverse_is_refused_with_the_way_to_a_restore() {
    on_each(TABLES, |site| {
        for (mistake, why) in [
            (&["SET binlog_format = STATEMENT", "UPDATE t SET n = 7"][..], "by a statement"),
            (&["SET binlog_row_image = MINIMAL", "UPDATE t SET n = 8"], "lacks the whole old"),
            (&["UPDATE t SET id = id + 1 ORDER BY id DESC"], "the key that another had"),
            (&["UPDATE bare SET n = 2"], "has no key"),
            (&["TRUNCATE bare"], "TRUNCATE"),
            (&["DROP TABLE bare"], "DROP TABLE"),
        ] {
            let gtid = site.write(mistake);
            site.assert_not_undone(
                &gtid,
                &["NOT_REVERSIBLE", why, &format!("redoubt restore --before {gtid} --filter")],
            );
        }
        let (of_n, of_s) = (site.write(&["UPDATE t SET n = 0"]), site.write(&["UPDATE t SET s = 'x'"]));
        let deleted = site.write(&["DELETE FROM other"]);
        site.write(&["ALTER TABLE t MODIFY n BIGINT", "TRUNCATE other"]);
        site.assert_not_undone(&of_n, &["a later DDL"]);
        site.assert_not_undone(&deleted, &["taken away by TRUNCATE"]);
        site.undo(&[&of_s]).arg("--execute").run().assert_success();
        assert_eq!(site.source.lines("SELECT s FROM shop.t ORDER BY id"), ["a", "b"]);
        let unseen = site.write(&["UPDATE t SET s = 'y'"]);
        std::thread::sleep(std::time::Duration::from_secs(4));
        site.write(&["SET sql_log_bin = 0", "ALTER TABLE t DROP s, ADD s VARCHAR(9) DEFAULT 'y', FORCE"]);
        site.assert_not_undone(&unseen, &["altered after", "where the log ends"]);
        site.assert_not_undone(&format!("{of_s}999"), &["has no transaction"]);
    });
}

#[test]
fn another_server_and_a_replica_are_refused_and_a_successor_is_not() {
    on_each(TABLES, |site| {
        site.backup();
        let gtid = site.write(&["DELETE FROM t"]);
        site.target.exec(&format!("CREATE DATABASE shop; USE shop; {TABLES}; DELETE FROM t"));
        let (replica, sink) = (site.source.replica(&["--read-only=OFF"]), site.target.uri_with(""));
        let on_replica = ["undo", "--sink-uri", &replica.uri_with(""), "--transaction", &gtid, "--execute"];
        site.command(&on_replica).run().assert_refused(&["is a replica"]);
        let flags = ["undo", "--sink-uri", &sink, "--transaction", &gtid, "--execute"];
        site.command(&flags).run().assert_refused(&["--override other-server"]);
        site.target.wipe();
        site.assert_restores(&[]);
        site.target.exec("SET GLOBAL read_only = ON");
        site.command(&flags).run().assert_refused(&["read-only"]);
        site.target.exec("SET GLOBAL read_only = OFF");
        site.command(&flags).args(["--override", "schema-difference"]).run().assert_success();
        assert_eq!(site.target.number("SELECT COUNT(*) FROM shop.t"), 2);
    });
}

#[test]
fn a_range_of_time_is_narrowed_by_a_filter() {
    on_each(TABLES, |site| {
        let at = |second: u32| format!("2031-01-01T00:00:{second:02}Z");
        let clock = |second: u32| {
            let time = 1_924_992_000 + u64::from(second);
            format!("SET timestamp = {time} /*!80001 , original_commit_timestamp = {time}000000 */")
        };
        site.write(&[
            &clock(5),
            "UPDATE t SET s = 'early'",
            &clock(20),
            "UPDATE t SET n = 0",
            &clock(21),
            "DELETE FROM other",
        ]);
        site.write(&[&clock(22), "DELETE FROM t WHERE id = 2", &clock(40), "INSERT INTO t VALUES (3, 3, 'late')"]);
        site.undo(&[]).args(["--since", &at(10)]).run().assert_refused(&["both since and until"]);
        let output =
            site.undo(&[]).args(["--since", &at(10), "--until", &at(30), "--filter", "shop.t", "--execute"]).run();
        assert!(output.assert_success().mentions("the changes to shop.other"), "{output}");
        let rows = site.source.lines("SELECT * FROM shop.t ORDER BY id; SELECT * FROM shop.other");
        assert_eq!(rows, ["1\t1\tearly", "2\t2\tearly", "3\t3\tlate"]);
    });
}
