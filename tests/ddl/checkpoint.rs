//! A DDL at the checkpoint may or may not have run. It takes effect once: on evidence, or on the operator's word.

use redoubt_kit::log::{Ddl, Generation, Table, ts};
use redoubt_kit::{Flavour, Server, on_each_flavour, row};

use crate::{Case, table};

const SETUP: &str = "
    CREATE DATABASE app COLLATE utf8mb4_bin; CREATE DATABASE doomed; USE app;
    CREATE TABLE other (id INT PRIMARY KEY, n INT);
    CREATE TABLE t (id INT PRIMARY KEY, n INT, KEY k (n)); INSERT INTO t VALUES (1, 10);";
const PARTITIONED: &str = "
    CREATE TABLE p (id INT PRIMARY KEY, n INT, KEY k (n)) PARTITION BY RANGE (id)
        (PARTITION p0 VALUES LESS THAN (10), PARTITION p1 VALUES LESS THAN (20));
    INSERT INTO p VALUES (2, 20), (12, 120);";

#[derive(PartialEq)]
enum Evidence {
    /// The catalogue tells, or running it again does no harm: asking would be a fault.
    Enough,
    MayAsk,
}

fn state(server: &Server) -> (redoubt_kit::Dump, Vec<String>) {
    let views = "SELECT table_name FROM information_schema.views WHERE table_schema = 'app'";
    let schemas = "SELECT schema_name FROM information_schema.schemata WHERE schema_name IN ('doomed', 'fresh')";
    (server.dump(&["app"]), server.lines(&format!("{views}; {schemas}")))
}

/// Tries each DDL on a target that has run it and on one that has not.
fn takes_effect_once(more_setup: &str, evidence: &Evidence, ddls: &[Vec<Ddl>]) {
    on_each_flavour(|server| {
        // TiDB cannot drop and add an index of one name in one statement.
        let can_run =
            |records: &&Vec<Ddl>| server.flavour() != Flavour::TiDb || !records[0].query.contains("k, ADD INDEX k");
        for records in ddls.iter().filter(can_run) {
            let sql: String = records.iter().map(|ddl| format!("{};", ddl.query)).collect();
            let case = Case::new(Generation::V2, |log| {
                records.iter().for_each(|ddl| log.ddl(ts(0), ddl));
                log.insert(ts(1), &table("other", 90), &row![1, 1]);
            });
            let mut expected = None;
            for (answer, done) in [("ddl-ran", sql.as_str()), ("ddl-pending", "")] {
                eprintln!("{answer}: {sql}");
                server.clear();
                server.exec(&format!("{SETUP}{more_setup}{done}"));
                let expected = expected.get_or_insert_with(|| {
                    server.exec("INSERT INTO app.other VALUES (1, 1)");
                    let state = state(server);
                    server.exec("DELETE FROM app.other");
                    state
                });
                let mut output = case.apply(server).run();
                if *evidence == Evidence::MayAsk && !output.status.success() {
                    let answer = format!("{answer}:{}", ts(0));
                    output.assert_refused(&[&answer]);
                    assert_eq!(server.number("SELECT COUNT(*) FROM app.other"), 0);
                    output = case.apply(server).args(["--override", &answer]).run();
                }
                output.assert_success();
                assert_eq!(&state(server), expected);
            }
        }
    });
}

fn on(name: &str, kind: u8, query: &str) -> Vec<Ddl> {
    vec![Ddl::alter(kind, &table(name, 100), query)]
}

#[test]
fn the_catalogue_tells_for_schemas_tables_and_views() {
    let ddls = [
        vec![Ddl::create_schema("fresh", "CREATE DATABASE fresh")],
        vec![Ddl::drop_schema("doomed", 5, &[])],
        on("u", Ddl::CREATE_TABLE, "CREATE TABLE u (id INT PRIMARY KEY, n INT)"),
        vec![Ddl::drop_table(&table("t", 100))],
        on("u", Ddl::RENAME_TABLE, "RENAME TABLE t TO u"),
        on("v", Ddl::CREATE_VIEW, "CREATE VIEW v AS SELECT id FROM t"),
    ];
    takes_effect_once("", &Evidence::Enough, &ddls);
}

#[test]
fn the_catalogue_tells_for_columns_and_named_indexes() {
    let ddls = [
        on("t", Ddl::ADD_COLUMN, "ALTER TABLE t ADD c INT DEFAULT 3"),
        on("t", Ddl::DROP_COLUMN, "ALTER TABLE t DROP COLUMN n"),
        on("t", Ddl::MODIFY_COLUMN, "ALTER TABLE t CHANGE n m BIGINT"),
        on("t", Ddl::MODIFY_COLUMN, "ALTER TABLE t MODIFY n BIGINT"),
        on("t", Ddl::ADD_INDEX, "CREATE UNIQUE INDEX i ON t (n, id)"),
        on("t", Ddl::DROP_INDEX, "DROP INDEX k ON t"),
        on("t", 18, "ALTER TABLE t RENAME INDEX k TO j"),
        on("t", Ddl::MULTI_ALTER, "ALTER TABLE t ADD c INT, ALTER n SET DEFAULT 1, COMMENT 'x'"),
    ];
    takes_effect_once("", &Evidence::Enough, &ddls);
}

#[test]
fn the_catalogue_tells_for_partitions_that_come_and_go() {
    let ddls = [
        on("p", 19, "ALTER TABLE p ADD PARTITION (PARTITION p2 VALUES LESS THAN (30))"),
        on("p", 20, "ALTER TABLE p DROP PARTITION p0"),
        on("p", 64, "ALTER TABLE p REORGANIZE PARTITION p0, p1 INTO (PARTITION q VALUES LESS THAN (20))"),
    ];
    takes_effect_once(PARTITIONED, &Evidence::Enough, &ddls);
}

#[test]
fn emptying_twice_is_harmless() {
    let ddls = [
        vec![Ddl::truncate(&table("t", 100), 101)],
        on("p", Ddl::TRUNCATE_PARTITION, "ALTER TABLE p TRUNCATE PARTITION p1"),
    ];
    takes_effect_once(PARTITIONED, &Evidence::Enough, &ddls);
}

#[test]
fn a_ddl_that_leaves_no_clear_trace_is_never_guessed() {
    let (t, p) = (table("t", 100), table("p", 110));
    let renamed = |table: &Table, name| table.renamed("app", name);
    let swap = [(&t, &renamed(&t, "x")), (&table("u", 120), &table("t", 120)), (&renamed(&t, "x"), &renamed(&t, "u"))];
    let ddls = [
        on("t", Ddl::ADD_INDEX, "ALTER TABLE t ADD INDEX (n)"),
        on("t", Ddl::MULTI_ALTER, "ALTER TABLE t DROP INDEX k, ADD INDEX k (id, n)"),
        on("p", 72, "ALTER TABLE p REMOVE PARTITIONING"),
        vec![Ddl::exchange(Generation::V2, &p.partition(111), "p0", &t)],
        Ddl::rename(Generation::V2, &swap),
    ];
    takes_effect_once(&format!("{PARTITIONED} CREATE TABLE u LIKE t;"), &Evidence::MayAsk, &ddls);
}

#[test]
fn rows_after_a_truncate_that_has_run_are_all_there() {
    let t = table("t", 101);
    let case = Case::new(Generation::V2, |log| {
        log.ddl(ts(0), &Ddl::truncate(&t.with_id(100), 101));
        log.insert(ts(1), &t, &row![1, 10]);
        log.insert(ts(2), &t, &row![2, 20]);
    });
    on_each_flavour(|server| {
        crate::start_with(server, &[&t]);
        server.exec("INSERT INTO app.t VALUES (1, 10)");
        case.apply(server).run().assert_success();
        assert_eq!(crate::rows(server, "app.t"), ["1 10", "2 20"]);
    });
}
