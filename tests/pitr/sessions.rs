//! Statements with what they set off, and with the sessions that they ran in.

use redoubt_kit::{Fault, Flavour};

use crate::stage::{on_each, on_only, session};

const SHOP: &str = "CREATE TABLE orders (id INT AUTO_INCREMENT PRIMARY KEY, total INT); INSERT INTO orders (total) VALUES (1), (2), (3);
     CREATE TABLE audit (id INT, total INT); CREATE TABLE rate (n INT); INSERT INTO rate VALUES (2); CREATE TABLE aside (n INT);
     CREATE VIEW open_orders AS SELECT * FROM orders WHERE total > 0;
     CREATE FUNCTION rated(total INT) RETURNS INT READS SQL DATA RETURN total * (SELECT MAX(n) FROM rate);
     CREATE TRIGGER watch AFTER UPDATE ON orders FOR EACH ROW INSERT INTO audit VALUES (NEW.id, rated(NEW.total))";
const WORK: &str = "SET binlog_format = STATEMENT; UPDATE open_orders SET total = 10 WHERE id = 1; INSERT INTO aside VALUES (1);
     SET binlog_format = ROW; UPDATE rate SET n = 3; UPDATE orders SET total = 20 WHERE id = 2; UPDATE audit SET total = total + 1;
     SET binlog_format = STATEMENT; UPDATE orders SET total = rated(total) WHERE id = 3";

#[test]
fn triggers_fire_for_statements_and_not_for_row_events() {
    on_each(SHOP, |stage| {
        stage.write(WORK);
        stage.apply_as_sql(&[]).run().assert_refused(&["shop.orders", "row-events"]);
        stage.assert_untouched();
        stage.recover(&[]);
        stage.write("DROP TRIGGER watch");
        stage.recover(&[]);
        stage.recover(&[]);
    });
}

#[test]
fn a_filter_brings_in_what_its_statements_and_their_triggers_touch() {
    on_each(SHOP, |stage| {
        stage.write(WORK);
        let output = stage.apply(&["--filter", "shop.audit"]).run();
        assert!(
            output.assert_success().mentions("shop.orders is recovered too")
                && output.mentions("shop.rate is recovered too"),
            "{output}"
        );
        let rows = "SELECT * FROM shop.audit ORDER BY id; SELECT * FROM shop.orders";
        assert_eq!(stage.target.lines(rows), stage.source.lines(rows));
        assert!(stage.found("SELECT * FROM aside").is_empty());
    });
}

#[test]
fn all_that_a_program_makes_unsafe_is_refused_at_once() {
    on_each(SHOP, |stage| {
        let culprits = [
            "CREATE TRIGGER tagged BEFORE INSERT ON rate FOR EACH ROW SET NEW.n = CRC32(UUID()) % 99; INSERT INTO rate VALUES (1)",
            "CREATE TABLE counted (id SERIAL); CREATE TRIGGER counting AFTER INSERT ON aside FOR EACH ROW INSERT INTO counted () VALUES ();
             INSERT INTO aside VALUES (1)",
            "DELETE FROM audit LIMIT 1",
            "DELETE FROM audit LIMIT 2",
        ]
        .map(|sql| stage.write(&format!("SET binlog_format = STATEMENT; {sql}")));
        let output = stage.apply(&[]).run();
        output.assert_refused(&[
            &culprits[0],
            &culprits[1],
            &culprits[2],
            &culprits[3],
            "shop.tagged",
            "shop.counted",
            "shop.audit",
        ]);
        stage.assert_untouched();
    });
}

#[test]
fn each_session_has_its_own_temporary_tables() {
    on_only(Flavour::MariaDb, SHOP, |stage| {
        let [mut one, mut other] = [(); 2].map(|()| session(&stage.source));
        one.exec("SET binlog_format = MIXED; CREATE TEMPORARY TABLE aside (n INT); INSERT INTO aside VALUES (1)");
        other.exec("SET binlog_format = MIXED; CREATE TEMPORARY TABLE aside SELECT id AS n FROM orders WHERE id > 1");
        stage.write("SET binlog_format = MIXED; INSERT INTO aside VALUES (50); ALTER TABLE rate ADD m INT");
        one.exec("ALTER TABLE aside ADD m INT DEFAULT 7; CREATE TABLE kept SELECT * FROM aside; TRUNCATE aside");
        one.exec("BEGIN; INSERT INTO rate VALUES (9, 9); CREATE TEMPORARY TABLE undone (n INT); INSERT INTO undone VALUES (1); ROLLBACK");
        one.exec("INSERT INTO audit SELECT COUNT(*), CONNECTION_ID() FROM undone; CREATE TABLE alike LIKE aside");
        other.exec("ALTER TABLE aside RENAME chosen; UPDATE orders JOIN chosen ON n = id SET total = 0; DROP TEMPORARY TABLE chosen");
        stage.assert_logged("CREATE TEMPORARY TABLE aside");
        stage.recover(&[]);
        stage.recover(&[]);
        one.exec("INSERT INTO audit SELECT n, m FROM aside");
        stage.apply(&[]).run().assert_refused(&["temporary table shop.aside", "earlier run"]);
    });
}

#[test]
fn no_commit_falls_where_a_temporary_table_is_in_use() {
    on_only(Flavour::MariaDb, SHOP, |stage| {
        stage.write(
            "SET binlog_format = MIXED; CREATE TEMPORARY TABLE chosen SELECT id FROM orders;
             UPDATE rate SET n = n + 1 WHERE NOT BENCHMARK(3000000, MD5('slow')); INSERT INTO aside SELECT id FROM chosen",
        );
        stage.kill_at(1, "FROM chosen", Fault::Hold);
        stage.recover(&[]);
    });
}

#[test]
fn ddls_and_statements_run_in_any_character_set_and_mode() {
    on_each("DO 0", |stage| {
        let mut db = session(&stage.source);
        db.exec("SET binlog_format = STATEMENT");
        for (charset, name) in [("gbk", &b"\xc4\xe3\x95\x60"[..]), ("cp1251", b"\xe4\xe0"), ("sjis", b"\x95\x5c")] {
            db.exec(&format!("SET NAMES {charset}"));
            db.try_rows([b"CREATE TABLE `", name, b"` (word VARCHAR(9))"].concat()).unwrap();
            db.try_rows([b"INSERT INTO `", name, b"` VALUES ('", name, b"')"].concat()).unwrap();
        }
        db.exec(stage.either("SET sql_mode = 'ANSI'", "SET sql_mode = 'ORACLE'"));
        db.exec(
            r#"CREATE TABLE "modal" (a DATE, b VARCHAR(9)); INSERT INTO "modal" VALUES ('2020-01-01', 'a' || 'b')"#,
        );
        stage.recover(&[]);
    });
}

#[test]
fn a_triggers_strings_do_not_hide_what_it_writes() {
    let setup = "CREATE TABLE notes (a VARCHAR(9), b VARCHAR(9)); CREATE TABLE stock (id INT PRIMARY KEY, n INT); INSERT INTO stock VALUES (1, 9);
         CREATE TRIGGER taking BEFORE INSERT ON notes FOR EACH ROW
           BEGIN SET NEW.a = 'can''t'; UPDATE stock SET n = n - 1; SET NEW.b = 'won''t'; END";
    on_each(setup, |stage| {
        stage.write("UPDATE stock SET n = 100; SET binlog_format = STATEMENT; INSERT INTO notes VALUES ('', '')");
        stage.recover(&[]);
    });
}

#[test]
fn a_skipped_statement_taints_what_it_would_have_reached() {
    on_each(SHOP, |stage| {
        let through_view = stage.write("SET binlog_format = STATEMENT; DELETE FROM open_orders");
        stage.write("SET binlog_format = STATEMENT; INSERT INTO aside SELECT COUNT(*) FROM orders");
        stage.refuse(&["--skip-gtid", &through_view], &["dependent-changes", "shop.orders"]);
    });
    on_only(Flavour::MariaDb, SHOP, |stage| {
        let mut db = session(&stage.source);
        db.exec("SET binlog_format = MIXED; CREATE TEMPORARY TABLE first (n INT); INSERT INTO first VALUES (1)");
        let filling = stage.source.last_gtid();
        db.exec("CREATE TEMPORARY TABLE second SELECT * FROM first; INSERT INTO aside SELECT * FROM second");
        stage.refuse(&["--skip-gtid", &filling], &["dependent-changes", "shop.aside"]);
    });
}

#[test]
fn rolled_back_rows_that_a_temporary_table_keeps_are_not_lost_silently() {
    on_only(Flavour::MariaDb, SHOP, |stage| {
        stage.write(
            "SET binlog_format = STATEMENT; CREATE TEMPORARY TABLE kept (n INT) ENGINE=MEMORY;
             BEGIN; INSERT INTO rate VALUES (7); INSERT INTO kept SELECT n FROM rate; ROLLBACK; INSERT INTO aside SELECT n FROM kept",
        );
        stage.refuse(&[], &["shop.rate", "rolled back"]);
    });
}

#[test]
fn nextval_is_an_ordinary_name_where_it_means_no_sequence() {
    on_each("CREATE TABLE seq (nextval INT); INSERT INTO seq VALUES (1)", |stage| {
        stage.write(stage.either("CREATE FUNCTION nextval(n INT) RETURNS INT DETERMINISTIC RETURN n + 1", "DO 0"));
        stage.write("SET binlog_format = STATEMENT; UPDATE seq s SET s.nextval = s.nextval + 1");
        stage.write(stage.either("SET binlog_format = STATEMENT; INSERT INTO seq VALUES (nextval(5))", "DO 0"));
        stage.recover(&[]);
    });
}

#[test]
fn the_name_of_no_schema_is_never_taken_for_another() {
    on_each("CREATE TABLE t (name VARCHAR(64))", |stage| {
        stage.source.connect().exec("SET binlog_format = STATEMENT; INSERT INTO shop.t VALUES (DATABASE())");
        stage.refuse(&[], &["DATABASE()"]);
    });
}

#[test]
fn a_temporary_table_that_may_have_been_there_already_is_named_as_not_checked() {
    on_each("CREATE TABLE t (id INT)", |stage| {
        stage.write(
            "SET binlog_format = STATEMENT; CREATE TEMPORARY TABLE IF NOT EXISTS kept (id INT);
             INSERT INTO kept VALUES (1); INSERT INTO t SELECT id FROM kept",
        );
        assert!(stage.recover(&[]).mentions("no temporary table was open"));
    });
}
