//! A job on a redo log stays within its memory limit plus 64 MiB, or names a limit with which it does.

use redoubt_kit::log::{Table, Value, ts};
use redoubt_kit::memory::{assert_fits_or_names_its_limit, assert_within_bound, needed_limit};
use redoubt_kit::{Flavour, Server, on_each_but_tidb, on_each_flavour, row};

use crate::{Case, any_server, assert_harmless};

const LARGE: usize = 11_000_000;

fn table(column: &str) -> Table {
    Table::new("app", "v", 100, &format!("id INT PRIMARY KEY, body {column}"))
}

fn filled(id: i64, filler: u8, bytes: usize) -> [Value; 2] {
    [id.into(), Value::Bytes(vec![filler; bytes])]
}

fn count_filled(server: &Server, filler: u8, bytes: usize) -> u64 {
    server.number(&format!("SELECT COUNT(*) FROM app.v WHERE MD5(body) = MD5(REPEAT(x'{filler:02x}', {bytes}))"))
}

#[test]
fn large_rows_are_sampled_written_and_verified_within_the_smallest_limit() {
    // Each filler doubles in the text that it is sent as.
    let routes = [
        ("LONGBLOB", b'\n', ""),
        ("LONGBLOB", 0xfe, "&load-data=false&worker-count=16"),
        ("LONGTEXT CHARACTER SET latin1", 0x80, ""),
    ];
    for (column, filler, route) in routes {
        let table = table(column);
        let case = Case::new(|log| {
            (1..=2).for_each(|id| log.insert(ts(id as u64), &table, &filled(id, filler, LARGE)));
            log.delete(ts(4), &table, &filled(4, filler, LARGE));
            log.update(ts(5), &table, &filled(5, b'a', LARGE / 2), &filled(5, filler, LARGE / 2));
        });
        on_each_but_tidb(|server| {
            server.exec(&table.create_sql());
            server.exec(&format!(
                "INSERT INTO app.v VALUES (4, REPEAT(x'{filler:02x}', {LARGE})), (5, REPEAT('a', {LARGE} DIV 2))"
            ));

            let output = case.apply_to(&(server.uri() + route)).args(["--memory-limit=16MiB", "--verify"]).run();

            assert_within_bound(output.assert_success(), 16);
            assert_eq!((count_filled(server, filler, LARGE), count_filled(server, filler, LARGE / 2)), (2, 1));
        });
    }
}

#[test]
fn large_documents_are_verified_within_the_limit() {
    let (table, server) = (table("JSON"), Server::lease(*Flavour::private().last().unwrap()));
    let document = format!("[{}0]", "0,".repeat(1_000_000));
    let case = Case::new(|log| (1..=2).for_each(|id| log.insert(ts(1), &table, &row![id, document.as_str()])));
    server.exec(&table.create_sql());
    server.exec("INSERT INTO app.v VALUES (1, CONCAT('[', REPEAT('0, ', 1000000), '0]'))");

    let output = case.apply(&server).args(["--memory-limit=16MiB", "--verify"]).run();

    assert_within_bound(output.assert_success(), 16);
    assert_eq!(server.lines("SELECT JSON_LENGTH(body) FROM app.v"), ["1000001", "1000001"]);
}

#[test]
fn one_changed_byte_of_a_long_value_is_noticed_by_the_sample_and_by_verify() {
    let columns = [
        "LONGBLOB",
        "LONGTEXT",
        "LONGTEXT CHARACTER SET latin1",
        "LONGTEXT CHARACTER SET utf16 COLLATE utf16_bin",
        "JSON",
    ]
    .map(table);
    let text = |last: char| format!("[\"{}{last}\"]", "é".repeat(100_000));
    for table in columns {
        let case =
            Case::new(|log| log.update(ts(1), &table, &row![1, text('a').as_str()], &row![1, text('b').as_str()]));
        on_each_flavour(|server| {
            if server.flavour() == Flavour::TiDb && table.create_sql().contains("utf16") {
                return;
            }
            let store = |last| server.exec(&format!("REPLACE INTO app.v VALUES (1, '{}')", text(last)));
            let verify =
                || crate::redoubt().command(["verify", "--storage", &case.log.uri(), "--sink-uri", &server.uri()]);
            server.exec(&table.create_sql());
            store('x');
            case.assert_refused(server, &["app.v", "like no version in the log"]);

            store('a');
            case.apply(server).run().assert_success();
            verify().run().assert_success();

            store('x');
            verify().run().assert_refused(&["1 different"]);
        });
    }
}

#[test]
fn the_limit_that_a_refusal_names_is_enough_for_the_largest_record() {
    let (table, server) = (table("LONGBLOB"), any_server());
    let case = Case::new(|log| {
        log.insert(ts(1), &table, &filled(1, b'a', 13_000_000));
        log.insert(ts(2), &table, &filled(2, b'a', 16_000_000));
    });
    server.exec(&table.create_sql());
    let apply = |limit: u64| case.apply(&server).args([&format!("--memory-limit={limit}MiB"), "--verify"]).run();
    let mut needed = 0;

    assert_harmless(&server, || needed = needed_limit(&apply(16), 16));

    assert_within_bound(apply(needed).assert_success(), needed);
    assert_eq!(count_filled(&server, b'a', 16_000_000), 1);
}

#[test]
fn a_log_of_many_wide_tables_fits_or_names_a_limit_that_it_fits() {
    const TABLES: i64 = 700;
    const COLUMNS: usize = 250;
    let table = |number: i64| {
        let columns: String = (1..COLUMNS).map(|at| format!(", column_{at}_of_{number} TINYINT")).collect();
        Table::new("app", &format!("t{number}"), 100 + number, &format!("id INT PRIMARY KEY{columns}"))
    };
    let (tables, server) = (Vec::from_iter((0..TABLES).map(table)), any_server());
    let case = Case::new(|log| tables.iter().for_each(|table| log.insert(ts(1), table, &vec![1.into(); COLUMNS])));
    server.exec(&tables.iter().map(Table::create_sql).collect::<String>());
    let apply = |limit: u64| case.apply(&server).arg(format!("--memory-limit={limit}MiB")).run();

    assert_fits_or_names_its_limit(16, apply, || assert!(server.lines("SHOW DATABASES LIKE 'redoubt'").is_empty()));

    assert_eq!(server.number(&format!("SELECT COUNT(*) FROM app.t{}", TABLES - 1)), 1);
}
