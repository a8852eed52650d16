//! Statements as TiDB's users type them run on MariaDB and MySQL, and give tables that hold the source's rows.

use redoubt_kit::log::{Ddl, Generation, Table, Value, ts};
use redoubt_kit::{Flavour, Server, row};

use crate::{Case, outcomes, report, rows, start_with, table, tables};

/// Rewrites are for MariaDB and MySQL, so an outside server takes no part.
fn on_each_private_flavour(test: impl Fn(&Server)) {
    Flavour::private().into_iter().for_each(|flavour| test(&Server::lease(flavour)));
}

#[test]
fn tidb_clauses_are_dropped_and_listed() {
    let body = "id BIGINT PRIMARY KEY, clustered INT, made DATETIME, note VARCHAR(30)";
    let events = Table::new("app", "events", 110, body);
    let create = "/* v2; */ create table events (id bigint auto_random(5, 54) primary key clustered, clustered int, \
                  made datetime, note varchar(30) default 'AUTO_RANDOM(5) CLUSTERED', key (made) global) \
                  engine=MyISAM, auto_id_cache 1, ttl = made + interval 3 month ttl_enable='ON' \
                  /*T![placement] PLACEMENT POLICY=`east` */ -- done";
    let case = Case::new(Generation::V2, |log| {
        log.ddl(ts(1), &Ddl::create_table(&events, create));
        log.ddl(ts(2), &Ddl::alter(65, &events, "ALTER TABLE events TTL = `made` + INTERVAL 1 DAY"));
        log.ddl(ts(3), &Ddl::alter(67, &events, "ALTER TABLE `events` /*T![ttl] REMOVE TTL */"));
        log.ddl(ts(4), &Ddl::alter(13, &events, "ALTER TABLE events FORCE AUTO_INCREMENT = 7"));
        log.insert(ts(5), &events, &row![1_i64 << 60, 1, "2020-01-01 00:00:00", "old"]);
    });
    on_each_private_flavour(|server| {
        start_with(server, &[&table("seen", 100)]);
        let report = report(case.apply(server).arg("--json").run());

        server.exec("BEGIN; INSERT INTO app.events (id) VALUES (1); ROLLBACK; INSERT INTO app.events (id) VALUES (2)");
        let expected = ["2 NULL NULL AUTO_RANDOM(5) CLUSTERED", "1152921504606846976 1 2020-01-01 00:00:00 old"];
        assert_eq!(rows(server, "app.events"), expected);
        let rewrites = |at: usize| report["ddls"][at]["rewrites"].as_array().expect("a list").len();
        assert_eq!([0, 1, 2, 3].map(rewrites), [8, 1, 1, 1], "{report:#}");
    });
}

#[test]
fn keys_that_differ_only_in_case_stay_apart_as_on_tidb() {
    let words = |name, id| Table::new("fresh", name, id, "word VARCHAR(9) PRIMARY KEY");
    let made = [
        (words("inherited", 110), "(word VARCHAR(9) PRIMARY KEY)"),
        (words("by_table", 111), "(word VARCHAR(9) PRIMARY KEY) DEFAULT CHARSET=utf8mb4"),
        (words("by_column", 112), "(word VARCHAR(9) CHARACTER SET utf8 PRIMARY KEY)"),
        (words("no_pad", 113), "(word VARCHAR(9) PRIMARY KEY) COLLATE utf8mb4_0900_bin"),
    ];
    let folded = words("folded", 114);
    let case = Case::new(Generation::V2, |log| {
        log.ddl(ts(1), &Ddl::create_schema("fresh", "CREATE DATABASE fresh /*!80016 DEFAULT ENCRYPTION='N' */"));
        for ((table, body), at) in made.iter().zip(2..) {
            log.ddl(ts(at), &Ddl::create_table(table, &format!("CREATE TABLE {} {body}", table.name())));
            log.insert(ts(20), table, &row!["oslo"]);
            log.insert(ts(20), table, &row!["OSLO"]);
        }
        let query = "CREATE TABLE folded (word VARCHAR(9) PRIMARY KEY) CHARSET utf8mb4 COLLATE utf8mb4_0900_ai_ci";
        log.ddl(ts(10), &Ddl::create_table(&folded, query));
    });
    on_each_private_flavour(|server| {
        case.apply(server).run().assert_success();
        for (table, _) in &made {
            assert_eq!(rows(server, &table.sql_name()), ["OSLO", "oslo"], "{}", table.name());
        }
        server.exec("INSERT INTO fresh.folded VALUES ('é')");
        assert_eq!(server.lines("SELECT word FROM fresh.folded WHERE word = 'E'"), ["é"]);
    });
}

#[test]
fn a_new_table_takes_a_collation_that_was_chosen_but_not_the_targets_default() {
    let words = |schema| Table::new(schema, "words", 110, "word VARCHAR(9) PRIMARY KEY");
    let case = Case::new(Generation::Ticdc857, |log| {
        for (schema, at) in [("unset", 1), ("chosen", 2)] {
            log.ddl(ts(at), &Ddl::create_table(&words(schema), "CREATE TABLE `words` (`word` VARCHAR(9) PRIMARY KEY)"));
        }
        ["oslo", "OSLO"].iter().for_each(|&word| log.insert(ts(3), &words("unset"), &row![word]));
    });
    on_each_private_flavour(|server| {
        server.exec("CREATE DATABASE unset; CREATE DATABASE chosen COLLATE utf8mb4_unicode_ci");
        case.apply(server).run().assert_success();
        assert_eq!(rows(server, "unset.words"), ["OSLO", "oslo"]);
        server.exec("INSERT INTO chosen.words VALUES ('oslo')");
        assert_eq!(rows(server, "chosen.words WHERE word = 'OSLO'"), ["oslo"]);
    });
}

#[test]
fn what_only_some_servers_accept_runs_on_both() {
    let before = table("t", 100);
    let after = Table::new("app", "t", 100, "id INT PRIMARY KEY, n BIGINT, doc JSON, memo TEXT, `a b` INT");
    let statements = [
        (5, "ALTER TABLE t ADD COLUMN IF NOT EXISTS doc JSON"),
        (5, "ALTER TABLE t ADD memo TEXT DEFAULT ''"),
        (5, r#"ALTER TABLE "app"."t" ADD "a b" INT DEFAULT '4'"#),
        (5, "ALTER TABLE t ADD city VARCHAR(9) AS (IFNULL(doc->>'$.city', '')) VIRTUAL NOT NULL"),
        (12, "ALTER TABLE t MODIFY n BIGINT, ALGORITHM=INSTANT, LOCK=NONE"),
        (7, "CREATE INDEX IF NOT EXISTS hidden ON t (n) INVISIBLE"),
        (41, "ALTER TABLE t ALTER INDEX hidden VISIBLE"),
        (18, "ALTER TABLE t RENAME INDEX hidden TO shown"),
        (7, "ALTER TABLE `t` ADD INDEX /*T! IF NOT EXISTS */ `brief`(`a b`) /*T![pre_split] PRE_SPLIT_REGIONS = 4 */"),
        (8, "DROP INDEX IF EXISTS brief ON t"),
        (17, "ALTER TABLE t COMMENT 'x' /*M! , DROP COLUMN n */"),
    ];
    let case = Case::new(Generation::V2, |log| {
        for ((kind, query), at) in statements.into_iter().zip(1..) {
            log.ddl(ts(at), &Ddl::alter(kind, &after, query));
        }
        log.insert(ts(20), &after, &row![2, 1_i64 << 40, r#"{"city": "Oslo"}"#, "m", Value::Null]);
    });
    on_each_private_flavour(|server| {
        start_with(server, &[&before]);
        server.exec("INSERT INTO app.t VALUES (1, 1)");
        assert_eq!(outcomes(&report(case.apply(server).arg("--json").run())), ["APPLIED"; 11]);
        let found = server.lines("SELECT n, memo, `a b`, city FROM app.t FORCE INDEX (shown) ORDER BY id");
        assert_eq!(found, ["1\t\t4\t", "1099511627776\tm\tNULL\tOslo"]);
    });
}

#[test]
fn a_partition_name_that_tiflow_quoted_twice_is_exchanged() {
    let (parted, plain) = (table("parted", 100), table("plain", 110));
    let mut exchange = Ddl::exchange(Generation::V2, &parted.partition(101), "`p-0`", &plain);
    exchange.query += " WITHOUT VALIDATION";
    let case = Case::new(Generation::V2, |log| {
        log.insert(ts(1), &plain, &row![1, 10]);
        log.ddl(ts(2), &exchange);
    });
    on_each_private_flavour(|server| {
        start_with(server, &[&parted, &plain]);
        server.exec("ALTER TABLE app.parted PARTITION BY RANGE (id) (PARTITION `p-0` VALUES LESS THAN (9))");
        server.exec("INSERT INTO app.parted VALUES (2, 20)");
        case.apply(server).run().assert_success();
        assert_eq!([rows(server, "app.parted"), rows(server, "app.plain")], [["1 10"], ["2 20"]]);
    });
}

#[test]
fn vectors_are_kept_as_text_on_request() {
    let points = Table::new("app", "points", 110, "id INT PRIMARY KEY, v VECTOR(2)");
    let case = Case::new(Generation::Ticdc857, |log| {
        let query = "CREATE TABLE `points` (`id` INT PRIMARY KEY,`v` VECTOR(2),VECTOR INDEX((VEC_L2_DISTANCE(`v`))))";
        log.ddl(ts(1), &Ddl::create_table(&points, query));
        log.insert(ts(2), &points, &row![1, "[1,2.5]"]);
    });
    on_each_private_flavour(|server| {
        start_with(server, &[&table("seen", 100)]);
        case.apply_to(&format!("{}&has-vector-type=true", server.uri())).run().assert_success();
        assert_eq!(tables(server, "app"), ["points", "seen"]);
        assert_eq!(rows(server, "app.points"), ["1 [1,2.5]"]);
    });
}
