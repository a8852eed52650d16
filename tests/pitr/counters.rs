//! AUTO_INCREMENT counters, which rows that came and went have moved too, and the DDLs that number rows.

use redoubt_kit::Flavour;

use crate::redoubt;
use crate::stage::{counters, on_each, on_only};

const TABLE: &str =
    "CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, name VARCHAR(5)); INSERT INTO t (name) VALUES ('a')";
const COME_AND_GO: &str = "INSERT INTO t (name) VALUES ('b'), ('c'), ('d'); DELETE FROM t WHERE name > 'b'";

#[test]
fn a_counter_is_past_every_id_at_the_end_and_before_each_ddl() {
    let aside = "CREATE TABLE aside (code CHAR(1) PRIMARY KEY, n BIGINT AUTO_INCREMENT, KEY (n))";
    on_each(&format!("{TABLE}; {aside}"), |stage| {
        stage.write(&format!("{COME_AND_GO}; INSERT INTO aside VALUES ('a', 70); UPDATE aside SET n = 3"));
        stage.recover(&[]);
        assert_eq!(counters(&stage.target), [("aside".to_owned(), 71), ("t".to_owned(), 5)].into());
        stage.write("INSERT INTO t VALUES (20, 'x'); DELETE FROM t WHERE id = 20");
        stage
            .write("ALTER TABLE t DROP PRIMARY KEY, MODIFY id INT NOT NULL, ADD number INT AUTO_INCREMENT PRIMARY KEY");
        stage.recover(&[]);
        stage.recover(&[]);
    });
}

#[test]
fn a_user_who_may_not_alter_the_table_gets_the_counter_too() {
    on_each(TABLE, |stage| {
        stage.write(COME_AND_GO);
        stage.target.exec(
            "DROP USER IF EXISTS counting@'127.0.0.1'; CREATE USER counting@'127.0.0.1';
             GRANT SELECT, INSERT, DELETE ON shop.* TO counting@'127.0.0.1'; GRANT ALL ON redoubt.* TO counting@'127.0.0.1'",
        );
        let sink = format!("mysql://counting@{}/", stage.target.address());
        let output = redoubt().apply(&stage.source.binlog_uri(), &sink).args(["--from", &stage.start]).run();
        stage.target.exec("DROP USER counting@'127.0.0.1'");
        output.assert_success();
        stage.assert_recovered();
        assert_eq!(counters(&stage.target)["t"], 5);
    });
}

#[test]
fn rows_are_numbered_only_where_a_backup_keeps_their_order() {
    let tables = "CREATE TABLE kept (a INT, b INT, KEY (a)); CREATE TABLE covered (a INT, b INT, KEY (a, b));
         INSERT INTO kept VALUES (3, 1), (1, 1); INSERT INTO covered VALUES (3, 1), (1, 1)";
    on_each(tables, |stage| {
        stage.write(
            "CREATE TABLE new LIKE covered; INSERT INTO new VALUES (9, 1), (2, 1), (5, 1); INSERT INTO kept VALUES (2, 1), (0, 1);
             ALTER TABLE kept ADD id INT AUTO_INCREMENT PRIMARY KEY; ALTER TABLE new ADD id SERIAL",
        );
        let (reachable, culprit) =
            (stage.source_state(), stage.write("ALTER TABLE covered ADD id INT AUTO_INCREMENT PRIMARY KEY"));
        stage.refuse(&[], &[&culprit, "numbers the rows of shop.covered"]);
        stage.recover_to(&reachable, &["--before", &culprit]);
    });
}

#[test]
fn a_table_is_created_in_its_tablespace_and_filled_from_a_query() {
    on_only(Flavour::MySql, TABLE, |stage| {
        stage.write("CREATE TABLESPACE cold; CREATE TABLE attic TABLESPACE cold COMMENT 'x' SELECT * FROM t");
        stage.write("CREATE TABLE copy ENGINE = InnoDB SELECT * FROM attic; DROP TABLE attic; DROP TABLESPACE cold");
        stage.recover(&[]);
    });
}
