//! A job on binlogs stays within its memory limit plus 64 MiB, or names a limit with which it does.

use redoubt_kit::memory::{assert_fits_or_names_its_limit, assert_within_bound, needed_limit};
use redoubt_kit::{Flavour, Output};

use crate::stage::{Stage, on_each, on_only};

const TABLES: &str =
    "CREATE TABLE keyed (id INT PRIMARY KEY, body LONGBLOB); CREATE TABLE bare (id INT, body LONGBLOB)";

fn apply(stage: &Stage, limit: u64) -> Output {
    stage.apply(&[&format!("--memory-limit={limit}MiB"), "--verify"]).run()
}

#[track_caller]
fn assert_recovered_within(stage: &Stage, limit: u64) {
    assert_within_bound(apply(stage, limit).assert_success(), limit);
    let sums = "SELECT id, MD5(body) FROM shop.keyed ORDER BY id; SELECT id, MD5(body) FROM shop.bare ORDER BY id";
    assert_eq!(stage.target.lines(sums), stage.source.lines(sums));
}

#[test]
fn large_rows_fit_the_smallest_limit_folded_and_in_order() {
    on_each(TABLES, |stage| {
        for table in ["keyed", "bare"] {
            stage.write(&format!(
                "INSERT INTO {table} VALUES (1, REPEAT('\\n', 11000000)), (2, REPEAT(x'fe', 11000000));
                 INSERT INTO {table} VALUES (3, REPEAT('a', 5500000));
                 UPDATE {table} SET body = REPEAT('b', 5500000) WHERE id = 3"
            ));
        }
        assert_recovered_within(stage, 16);
    });
}

/// With the driver's pool of buffers this takes over 25 MiB, and without it 17.
#[test]
fn statements_that_have_been_sent_do_not_stay_in_memory() {
    on_only(Flavour::MariaDb, TABLES, |stage| {
        stage.write(&String::from_iter(
            (0..60).map(|id| format!("INSERT INTO bare VALUES ({id}, REPEAT('a', 700000));")),
        ));

        let output = stage.apply(&["--memory-limit=16MiB"]).run();

        let peak = output.assert_success().peak_data_bytes >> 20;
        eprintln!("{peak} MiB of data were resident");
        assert!((1..24).contains(&peak), "{peak} MiB");
    });
}

#[test]
fn the_limit_that_a_refusal_names_is_enough_for_the_largest_event() {
    on_each(TABLES, |stage| {
        stage.write("INSERT INTO keyed VALUES (1, REPEAT('a', 13000000))");
        stage.write("INSERT INTO keyed VALUES (2, REPEAT('b', 16000000))");

        let needed = needed_limit(&apply(stage, 16), 16);

        stage.assert_untouched();
        assert_recovered_within(stage, needed);
    });
}

#[test]
fn a_compressed_event_counts_at_its_unpacked_size() {
    on_only(Flavour::MariaDb, TABLES, |stage| {
        stage.write("SET GLOBAL log_bin_compress = 1; INSERT INTO keyed VALUES (1, REPEAT('a', 16000000))");
        stage.write("UPDATE keyed SET body = REPEAT('b', 16000000)");
        stage.assert_logged("Update_rows_compressed");

        let needed = needed_limit(&apply(stage, 16), 16);

        stage.assert_untouched();
        assert_recovered_within(stage, needed);
    });
}

#[test]
fn many_wide_tables_fit_or_name_a_limit_that_they_fit() {
    const COUNT: usize = 700;
    let columns: String = (1..250).map(|at| format!(", column_{at} TINYINT")).collect();
    let others: String = (1..COUNT).map(|number| format!("CREATE TABLE t{number} LIKE t0;")).collect();
    on_only(Flavour::MariaDb, "DO 0", |stage| {
        for server in [&stage.source, &stage.target] {
            server.exec(&format!(
                "SET sql_log_bin = 0; USE shop; CREATE TABLE t0 (id INT PRIMARY KEY{columns}); {others}"
            ));
        }
        stage.write(&String::from_iter((0..COUNT).map(|number| format!("INSERT INTO t{number} (id) VALUES (1);"))));
        let is_claimed = || !stage.target.lines("SHOW DATABASES LIKE 'redoubt'").is_empty();

        assert_fits_or_names_its_limit(16, |limit| apply(stage, limit), || assert!(!is_claimed()));

        assert_eq!(stage.found(&format!("SELECT id FROM t{}", COUNT - 1)), ["1"]);
    });
}
