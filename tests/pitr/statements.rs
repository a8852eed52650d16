//! Changes that were logged as text: replayed where that is exact, and otherwise named before the first write.

use redoubt_kit::{Flavour, scratch_dir};

use crate::stage::{on_each, on_only};

const TABLES: &str = "CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, word VARCHAR(60), n DOUBLE, at DATETIME(6));
     CREATE TABLE other (id INT PRIMARY KEY, n INT); INSERT INTO t (word, n) VALUES ('one', 1), ('two', 2)";

#[test]
fn statements_are_replayed_with_their_context() {
    on_each(TABLES, |stage| {
        stage.write(
            "SET binlog_format = STATEMENT, time_zone = '+05:30', auto_increment_increment = 5;
             BEGIN; INSERT INTO t (word) VALUES ('burnt'); ROLLBACK;
             INSERT INTO t (word, at) VALUES ('now', NOW(6)), ('again', NOW());
             INSERT INTO other VALUES (LAST_INSERT_ID(), 1);
             SET @word = _latin1 X'e9', @n = 0.1e0, @exact = 1.50, @big = 18446744073709551615, @nothing = NULL;
             INSERT INTO t (word, n) VALUES (@word, @n), (@exact, @nothing), (@big, 0);
             UPDATE t SET n = n + 1 WHERE word LIKE 't%'; DELETE FROM t WHERE id = 1",
        );
        stage.assert_logged("UPDATE t SET n = n + 1");
        stage.recover(&[]);
    });
}

#[test]
fn rows_and_statements_keep_their_order_in_mixed_format() {
    on_each(TABLES, |stage| {
        stage.write(
            "SET binlog_format = MIXED; INSERT INTO t (word, n) VALUES (UUID(), 3); UPDATE t SET n = n * 2;
             BEGIN; UPDATE t SET word = UUID() WHERE id = 1; UPDATE t SET word = UPPER(word); COMMIT",
        );
        stage.write("INSERT INTO other VALUES (1, 10), (2, 20)");
        stage.write(
            "SET binlog_format = MIXED; UPDATE t JOIN other USING (id) SET t.n = t.n + other.n;
             INSERT INTO other VALUES (1, 0) ON DUPLICATE KEY UPDATE n = n + 1",
        );
        stage.write("UPDATE other SET n = n + 100; UPDATE t SET n = n + 1");
        stage.assert_logged("UPDATE t SET n = n * 2");
        stage.assert_logged("Write_rows");
        stage.recover(&[]);
    });
}

#[test]
fn an_inexact_statement_is_named_with_the_last_point_that_can_be_reached() {
    let dir = scratch_dir();
    let file = dir.path().join("rows");
    std::fs::write(&file, "7\t7\n").unwrap();
    let load = format!("LOAD DATA LOCAL INFILE '{}' INTO TABLE other", file.display());
    let inexact = [
        "UPDATE t SET word = UUID() WHERE word <> 'confidential'",
        "UPDATE t SET at = SYSDATE(6)",
        "UPDATE t SET word = @@hostname",
        "DELETE FROM t LIMIT 1",
        &load,
    ];
    for statement in inexact {
        on_each(TABLES, |stage| {
            let last_good = stage.write("INSERT INTO other VALUES (1, 1)");
            let (reachable, offset) = (stage.source_state(), stage.source.position().to_string());
            stage
                .source
                .connect_loading(&[&file])
                .exec(&format!("USE shop; SET binlog_format = STATEMENT; {statement}"));
            let culprit = stage.source.last_gtid();
            stage.write("INSERT INTO other VALUES (2, 2)");

            let output = stage.apply(&[]).run();
            output.assert_refused(&["LOG_UNSUPPORTED", &culprit]);
            assert!(output.mentions(&last_good) || output.mentions(&offset), "{statement}: {output}");
            assert!(!output.mentions("confidential"), "{output}");
            stage.assert_untouched();
            stage.recover_to(&reachable, &["--before", &culprit]);
        });
    }
}

#[test]
fn a_table_that_a_statement_reads_is_brought_in() {
    on_each(TABLES, |stage| {
        stage.write("INSERT INTO other VALUES (1, 10)");
        stage.write("SET binlog_format = STATEMENT; UPDATE t SET n = (SELECT MAX(n) FROM other)");
        assert!(stage.recover(&["--filter", "shop.t"]).mentions("shop.other is recovered too"));
    });
}

#[test]
fn a_statement_on_a_table_left_out_is_no_obstacle() {
    on_each(TABLES, |stage| {
        stage.write("INSERT INTO other VALUES (1, 10); SET binlog_format = STATEMENT; UPDATE t SET word = UUID()");
        stage.apply(&["--filter", "shop.other"]).run().assert_success();
        assert_eq!(stage.found("SELECT * FROM other; SELECT word FROM t"), ["1\t10", "one", "two"]);
    });
}

/// MySQL refuses these while it writes GTIDs.
#[test]
fn a_ddl_whose_rows_the_log_lacks_is_refused() {
    let ddls = [
        "SET binlog_format = STATEMENT; CREATE TABLE copy SELECT UUID() AS tag FROM t",
        "ALTER TABLE t ADD tag CHAR(36) DEFAULT (UUID())",
        "SET @four = 4; ALTER TABLE t ADD tag INT DEFAULT (@four)",
        "ALTER TABLE t ADD tag INT DEFAULT (@@server_id)",
    ];
    for ddl in ddls {
        on_only(Flavour::MariaDb, TABLES, |stage| {
            stage.write("ALTER TABLE t ADD uuid INT DEFAULT 1, ADD KEY uuid (uuid), ALTER word SET DEFAULT (UUID())");
            let (reachable, culprit) = (stage.source_state(), stage.write(ddl));
            stage.refuse(&[], &["LOG_UNSUPPORTED", &culprit]);
            stage.recover_to(&reachable, &["--before", &culprit]);
        });
    }
}

#[test]
fn a_left_out_statement_whose_trigger_wrote_a_selected_table_is_brought_in() {
    let tables = format!(
        "{TABLES}; CREATE TABLE total (n INT); CREATE TABLE third (n INT); INSERT INTO total VALUES (0);
         CREATE TRIGGER adding AFTER INSERT ON other FOR EACH ROW BEGIN DO 1; UPDATE total SET n = n + NEW.n; END;
         CREATE DATABASE twin; CREATE TABLE twin.total (n INT)"
    );
    on_each(&tables, |stage| {
        stage.write("SET binlog_format = STATEMENT; INSERT INTO other VALUES (1, 5); INSERT INTO third VALUES (1)");

        stage.apply(&["--filter", "twin.*", "--dry-run"]).run().assert_success();
        stage.apply(&["--filter", "shop.third"]).run().assert_success();
        assert_eq!(stage.found("SELECT * FROM third; SELECT * FROM total"), ["1", "0"]);
        stage.apply(&["--filter", "shop.total"]).run().assert_success();
        stage.assert_recovered();
    });
}

#[test]
fn a_left_out_statement_that_wrote_a_selected_table_through_a_view_is_brought_in() {
    on_each(&format!("{TABLES}; CREATE VIEW old AS SELECT * FROM other"), |stage| {
        stage.write(
            "CREATE VIEW new AS SELECT * FROM t; SET binlog_format = STATEMENT; DELETE FROM old; DELETE FROM new",
        );
        stage.recover(&["--filter", "shop.t"]);
    });
}

#[test]
fn going_back_is_refused_while_a_table_of_the_earlier_recovery_is_left() {
    on_each(TABLES, |stage| {
        let created = stage.write("CREATE TABLE IF NOT EXISTS later (n INT)");
        stage.write("INSERT INTO later VALUES (1)");
        stage.recover(&[]);
        if stage.target.flavour() == Flavour::MySql {
            stage.target.exec("RESET BINARY LOGS AND GTIDS");
        }
        let back = || stage.apply(&["--override", "stale-ledger", "--until", &created]).run();
        back().assert_refused(&["TARGET_MISMATCH", "creates shop.later"]);
        stage.target.exec("DROP TABLE shop.later");
        back().assert_success();
        assert!(stage.found("SELECT * FROM later").is_empty());
    });
}

#[test]
fn a_ledger_that_nothing_confirms_is_not_believed_against_the_operators_doubt() {
    on_each(TABLES, |stage| {
        stage.write("SET binlog_format = STATEMENT; INSERT INTO other VALUES (1, 1)");
        stage.recover(&[]);
        stage.target.exec("DELETE FROM shop.other");
        stage.apply(&["--override", "stale-ledger"]).run().assert_refused(&["NEEDS_INPUT", "ledger clear"]);
    });
}
