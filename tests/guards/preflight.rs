//! Targets that differ from the source, each with its refusal and its way past, and healthy ones that must pass.

use redoubt_kit::log::{Ddl, Table, ts};
use redoubt_kit::{Flavour, Server, on_each_but_tidb, on_each_flavour, row};

use crate::{Case, any_server, assert_harmless, report, rows, seed, t};

#[test]
fn all_problems_are_reported_at_once() {
    let table = |name, id| Table::new("app", name, id, "id INT PRIMARY KEY, word VARCHAR(20)");
    let names = ["absent", "short", "narrow", "triggered", "wider", "stricter", "unkeyed", "myisam", "retyped"];
    let case = Case::new(|log| {
        names.iter().zip(100..).for_each(|(name, id)| log.insert(ts(1), &table(name, id), &row![1, "a secret word"]))
    });
    on_each_but_tidb(|server| {
        server.exec(
            "CREATE DATABASE app; USE app; CREATE TABLE short (id INT PRIMARY KEY);
             CREATE TABLE narrow (id INT PRIMARY KEY, word VARCHAR(3));
             CREATE TABLE triggered (id INT PRIMARY KEY, word VARCHAR(20));
             CREATE TRIGGER shout BEFORE INSERT ON triggered FOR EACH ROW SET NEW.word = UPPER(NEW.word);
             CREATE TABLE wider (id INT PRIMARY KEY, word VARCHAR(20), local_note INT);
             CREATE TABLE stricter (id INT PRIMARY KEY, word VARCHAR(20) COLLATE utf8mb4_bin, UNIQUE KEY once (word));
             CREATE TABLE unkeyed (id INT, word VARCHAR(20));
             CREATE TABLE myisam (id INT PRIMARY KEY, word VARCHAR(20)) ENGINE=MyISAM;
             CREATE TABLE retyped (id INT PRIMARY KEY, word DATE)",
        );
        assert_harmless(server, || {
            let output = case.apply(server).run();
            output.assert_refused(&[
                "no table app.absent",
                "app.short has no column word",
                "app.narrow.word",
                "shout",
                "local_note",
            ]);
            output.assert_refused(&["unique index once", "app.unkeyed differs", "MyISAM", "app.retyped differs"]);
            output.assert_refused(&["--override triggers:app.triggered", "--override schema-difference:app.wider"]);
            assert!(!output.mentions("secret"));
        });
    });
}

#[test]
fn an_override_holds_for_its_own_table_and_is_recorded() {
    let other = Table::new("app", "other", 101, "id INT PRIMARY KEY, n INT");
    let case = Case::new(|log| [&t(), &other].into_iter().for_each(|table| log.insert(ts(1), table, &row![1, 1])));
    let server = any_server();
    server.exec(&(t().create_sql() + &other.create_sql()));
    server.exec("ALTER TABLE app.t ADD extra INT DEFAULT 7; ALTER TABLE app.other ADD extra INT");
    case.apply(&server).args(["--override", "schema-difference:app.t"]).run().assert_refused(&["app.other"]);
    let overridden = report(case.apply(&server).args(["--override", "schema-difference"]))["overridden"].to_string();
    assert!(overridden.contains("app.t") && overridden.contains("app.other"));
    assert_eq!(rows(&server, "t"), ["1 1 7"]);
}

#[test]
fn only_a_collation_that_joins_what_the_source_keeps_apart_is_refused() {
    let words =
        |collation: &str| Table::new("app", "words", 100, &format!("word VARCHAR(9) COLLATE {collation} PRIMARY KEY"));
    let inserting = |collation| Case::new(|log| log.insert(ts(1), &words(collation), &row!["oslo"]));
    on_each_flavour(|server| {
        server.exec(&words("utf8mb4_general_ci").create_sql());
        inserting("utf8mb4_bin").assert_refused(server, &["collation", "app.words"]);
        server.clear();
        server.exec(&words("utf8mb4_bin").create_sql());
        inserting("utf8mb4_general_ci").apply(server).run().assert_success();
        assert_eq!(rows(server, "words"), ["oslo"]);
    });
}

#[test]
fn the_sample_catches_a_target_that_is_empty_behind_or_written_to() {
    let case = Case::updating(50);
    let server = any_server();
    seed(&server, 50);
    for (change, words) in
        [("DELETE FROM app.t WHERE id > 20", "30 are missing"), ("UPDATE app.t SET n = 77", "20 are like no version")]
    {
        server.exec(change);
        case.assert_refused(&server, &[words, "--override target-rows:app.t"]);
    }
    case.apply(&server).args(["--override", "target-rows:app.t"]).run().assert_success();
    assert_eq!(server.number("SELECT SUM(n) FROM app.t"), 50);
}

#[test]
fn one_sampled_row_that_nothing_explains_is_enough() {
    let (case, server) = (Case::updating(50), any_server());
    seed(&server, 50);
    server.exec("UPDATE app.t SET n = 77 WHERE id = 9");
    case.assert_refused(&server, &["1 are like no version", "--override target-rows:app.t"]);
}

#[test]
fn a_sink_that_stopped_between_the_halves_of_split_updates_is_no_reason_to_refuse() {
    let case = Case::new(|log| {
        (1..=8).for_each(|id| log.update(ts(1), &t(), &row![id, 0], &row![id, 1]));
        log.update(ts(2), &t(), &row![9, 0], &row![9, 1]);
    });
    let server = any_server();
    seed(&server, 9);
    server.exec("DELETE FROM app.t WHERE id <= 8");
    case.apply(&server).run().assert_success();
    assert_eq!(server.number("SELECT SUM(n) FROM app.t"), 9);
}

#[test]
fn a_row_that_the_log_does_not_know_is_never_dropped_to_make_room() {
    let users = Table::new("app", "users", 100, "id INT PRIMARY KEY, mail VARCHAR(20), UNIQUE KEY mail (mail)");
    let case = Case::new(|log| (1..=5).for_each(|id| log.insert(ts(1), &users, &row![id, format!("secret{id}")])));
    on_each_flavour(|server| {
        server.exec(&(users.create_sql() + "INSERT INTO app.users VALUES (99, 'secret3')"));
        for options in ["", "&max-txn-row=2", "&load-data=false"] {
            let output = case.apply_to(&(server.uri() + options)).run();
            assert!(!output.assert_refused(&["app.users", "duplicate", "mail"]).mentions("secret"));
            assert!(rows(server, "users").contains(&"99 secret3".to_owned()));
        }
    });
}

#[test]
fn a_dry_run_checks_everything_and_writes_nothing() {
    let server = any_server();
    seed(&server, 3);
    assert_harmless(&server, || {
        Case::updating(3).apply(&server).arg("--dry-run").run().assert_success();
    });
    Case::updating(30).apply(&server).arg("--dry-run").run().assert_refused(&["missing on the target"]);
}

#[test]
fn a_user_who_may_not_write_is_told_the_grant() {
    for flavour in Flavour::private() {
        let server = Server::lease(flavour);
        seed(&server, 3);
        server.exec("CREATE USER clerk IDENTIFIED BY 'pw'; GRANT SELECT, INSERT ON app.* TO clerk");
        let (case, uri) = (Case::updating(3), format!("mysql://clerk:pw@{}/", server.address()));
        case.apply_to(&uri).run().assert_refused(&["ON redoubt.* TO 'clerk'", "--no-ledger"]);
        case.apply_to(&uri).arg("--no-ledger").run().assert_refused(&["app.t", "DELETE"]);
        server.exec("GRANT DELETE ON app.* TO clerk; SET GLOBAL read_only = ON");
        case.apply_to(&uri).arg("--no-ledger").run().assert_refused(&["read"]);
        server.exec("SET GLOBAL read_only = OFF");
        case.apply_to(&uri).arg("--no-ledger").run().assert_success();
        assert_eq!(server.number("SELECT SUM(n) FROM app.t"), 3);
        assert!(server.lines("SHOW DATABASES LIKE 'redoubt'").is_empty());

        // The GRANT that the message names is enough, and a password may be given in base64.
        server.exec("GRANT CREATE, SELECT, INSERT, UPDATE, DELETE ON redoubt.* TO clerk");
        case.apply_to(&uri.replace(":pw@", ":cHc=@")).run().assert_success();
    }
}

#[test]
fn one_table_that_a_user_may_not_write_is_found_among_many() {
    let tables: Vec<Table> =
        (0..32).map(|n| Table::new("app", &format!("t{n}"), 100 + n, "id INT PRIMARY KEY")).collect();
    let case = Case::new(|log| tables.iter().for_each(|table| log.insert(ts(1), table, &row![1])));
    for flavour in Flavour::private() {
        let server = Server::lease(flavour);
        server.exec(&tables.iter().map(Table::create_sql).collect::<String>());
        server.exec("CREATE USER scribe");
        let uri = format!("mysql://scribe@{}/", server.address());
        let dry_run = || case.apply_to(&uri).args(["--no-ledger", "--dry-run"]).run();
        for (wide, narrow) in [("INSERT", "DELETE"), ("DELETE", "INSERT")] {
            server.exec(&format!("REVOKE ALL, GRANT OPTION FROM scribe; GRANT SELECT, {wide} ON app.* TO scribe"));
            server.exec(&(0..31).map(|n| format!("GRANT {narrow} ON app.t{n} TO scribe;")).collect::<String>());
            assert!(!dry_run().assert_refused(&["writing app.t31"]).mentions("writing app.t30"));
        }
        server.exec("GRANT INSERT ON app.t31 TO scribe");
        dry_run().assert_success();
        server.exec("GRANT INSERT ON app.* TO scribe");
        dry_run().assert_success();
    }
}

#[test]
fn tables_that_ticdc_would_not_log_are_listed() {
    on_each_flavour(|server| {
        seed(server, 1);
        server.exec(
            "CREATE TABLE app.heap (n INT, UNIQUE KEY (n)); CREATE TABLE app.named (n INT NOT NULL, UNIQUE KEY (n));
             CREATE DATABASE other; CREATE TABLE other.pile (n INT); CREATE TABLE other.heap (n INT)",
        );
        let case = Case::updating(1);
        let report = report(case.apply(server).args(["--filter", "app.*", "--filter", "other.pile"]));
        let not_checked = report["notChecked"].to_string();
        assert!(not_checked.contains("app.heap, other.pile"), "{not_checked}");
        assert!(!not_checked.contains("app.named") && !not_checked.contains("other.heap"), "{not_checked}");
    });
}

#[test]
fn a_target_that_cannot_be_reached_or_entered_is_named_without_its_password() {
    let (case, server) = (Case::updating(1), any_server());
    let nowhere = format!("127.0.0.1:{}", redoubt_kit::free_port());
    for (address, word) in [(nowhere.as_str(), "refused"), (server.address(), "denied")] {
        let output =
            case.apply_to(&format!("mysql://root:hush-hush@{address}/")).args(["--retry-deadline", "200ms"]).run();
        assert!(!output.assert_refused(&[address, word]).mentions("hush"));
    }
}

#[test]
fn a_table_whose_first_event_is_a_ddl_is_sampled_after_it() {
    let case = Case::new(|log| {
        log.ddl(ts(1), &Ddl::alter(Ddl::ADD_INDEX, &t(), "ALTER TABLE t ADD INDEX i (n)"));
        log.update(ts(2), &t(), &row![1, 5], &row![1, 6]);
    });
    let server = any_server();
    seed(&server, 1);
    case.apply(&server).run().assert_refused(&["after the DDL", "target-rows:app.t"]);
    assert_eq!(rows(&server, "t"), ["1 0"]);
}

#[test]
fn four_connections_are_enough() {
    let tables: Vec<Table> =
        (0..20).map(|n| Table::new("app", &format!("t{n}"), 100 + n, "id INT PRIMARY KEY")).collect();
    let case = Case::new(|log| {
        tables.iter().for_each(|table| log.insert(ts(1), table, &row![1]));
        log.ddl(ts(2), &Ddl::truncate(&tables[0], 200));
    });
    let server = any_server();
    server.exec(&tables.iter().map(Table::create_sql).collect::<String>());
    server.exec("CREATE USER few WITH MAX_USER_CONNECTIONS 4; GRANT ALL ON app.* TO few; GRANT ALL ON redoubt.* TO few; GRANT SELECT ON tidb_cdc.* TO few");
    case.apply_to(&format!("mysql://few@{}/", server.address())).arg("--verify").run().assert_success();
    assert_eq!([rows(&server, "t0").len(), rows(&server, "t19").len()], [0, 1]);
}

#[test]
fn a_misspelt_filter_does_not_pass_for_a_recovery() {
    let (case, server) = (Case::updating(1), any_server());
    seed(&server, 1);
    case.apply(&server).args(["--filter", "ap.*"]).run().assert_refused(&["selects none", "app.t"]);
    let report = report(case.apply(&server).args(["--filter", "app.t", "--filter", "app.stok", "--filter", "!app.x"]));
    assert_eq!(report["warnings"], serde_json::json!(["the filter rule app.stok selects no table in the log"]));
}
