//! The shapes in which the writers log a DDL, and DDLs whose result depends on more than their text.

use redoubt_kit::log::{Ddl, Generation, Table, ts};
use redoubt_kit::{Flavour, on_each_flavour, row};

use crate::{Case, WRITERS, report, rows, start_with, table, tables};

#[test]
fn the_parts_of_a_rename_keep_their_order_however_they_were_logged() {
    let (live, next) = (table("live", 100), table("next", 110));
    let (spare, now_live, now_next) =
        (live.renamed("app", "spare"), next.renamed("app", "live"), live.renamed("app", "next"));
    on_each_flavour(|server| {
        for generation in Generation::ALL {
            let case = Case::new(generation, |log| {
                log.insert(ts(1), &live, &row![1, 10]);
                log.insert(ts(1), &next, &row![2, 20]);
                let mut parts = Ddl::rename(generation, &[(&live, &spare), (&next, &now_live), (&spare, &now_next)]);
                // tiflow's encoders reorder records, and before v8 nothing in a record says where it belongs.
                parts.reverse();
                parts.iter().chain(&parts).for_each(|part| log.ddl(ts(2), part));
                log.insert(ts(3), &now_live, &row![3, 30]);
            });
            start_with(server, &[&live, &next]);
            case.apply(server).arg("--verify").run().assert_success();
            assert_eq!(tables(server, "app"), ["live", "next"], "{generation:?}");
            assert_eq!(rows(server, "app.live"), ["2 20", "3 30"], "{generation:?}");
            assert_eq!(rows(server, "app.next"), ["1 10"], "{generation:?}");
        }
    });
}

#[test]
fn a_batch_creates_every_table() {
    let made = [table("a", 110), table("b", 111)];
    let create = |table: &Table| {
        let query = format!("CREATE TABLE `{}` (`id` INT PRIMARY KEY,`n` INT)", table.name());
        Ddl { kind: Ddl::CREATE_TABLES, ..Ddl::create_table(table, &query) }
    };
    let [a, b] = made.each_ref().map(create);
    let joined =
        Ddl { query: format!("{};{};", a.query, b.query), table: String::new(), added: vec![110, 111], ..a.clone() };
    on_each_flavour(|server| {
        for (generation, records) in WRITERS.into_iter().zip([vec![&a, &b], vec![&joined]]) {
            let case = Case::new(generation, |log| {
                records.iter().for_each(|record| log.ddl(ts(1), record));
                made.iter().for_each(|table| log.insert(ts(2), table, &row![1, table.id()]));
            });
            start_with(server, &[&table("seen", 100)]);
            case.apply(server).run().assert_success();
            assert_eq!([rows(server, "app.a"), rows(server, "app.b")], [["1 110"], ["1 111"]]);

            start_with(server, &[&table("seen", 100)]);
            case.apply(server).args(["--filter", "app.b"]).run().assert_success();
            assert_eq!(tables(server, "app"), ["b", "seen"]);
        }
    });
}

#[test]
fn a_table_that_loses_its_last_key_goes_on_without_one() {
    let (keyed, keyless) = (table("t", 100), Table::new("app", "t", 100, "id INT NOT NULL, n INT"));
    on_each_flavour(|server| {
        for generation in WRITERS {
            let case = Case::new(generation, |log| {
                log.insert(ts(1), &keyed, &row![1, 10]);
                log.ddl(ts(2), &Ddl::alter(Ddl::DROP_PRIMARY_KEY, &keyless, "ALTER TABLE t DROP PRIMARY KEY"));
                log.insert(ts(3), &keyless, &row![1, 10]);
                log.insert(ts(4), &keyless, &row![1, 10]);
                log.update(ts(5), &keyless, &row![1, 10], &row![2, 20]);
            });
            server.clear();
            server
                .exec(&keyed.create_sql().replace("PRIMARY KEY", "PRIMARY KEY /*T![clustered_index] NONCLUSTERED */"));
            case.apply(server).run().assert_success();
            assert_eq!(rows(server, "app.t"), ["1 10", "1 10", "2 20"]);
        }
    });
}

#[test]
fn a_ddl_without_table_information_is_placed_by_its_text() {
    let (t, other) = (table("t", 100), Table::new("fresh", "u", 120, "id INT PRIMARY KEY"));
    let bare = |kind, query: &str| Ddl { kind, query: query.into(), ..Ddl::default() };
    let case = Case::new(Generation::Ticdc854, |log| {
        log.insert(ts(1), &t, &row![1, 10]);
        log.ddl(ts(2), &bare(Ddl::TRUNCATE, "TRUNCATE TABLE `app`.`t`"));
        log.insert(ts(3), &t.with_id(101), &row![2, 20]);
        log.ddl(ts(4), &bare(Ddl::CREATE_SCHEMA, "CREATE DATABASE `fresh`"));
        log.ddl(ts(5), &Ddl::create_table(&other, "CREATE TABLE `u` (`id` INT PRIMARY KEY)"));
        log.insert(ts(6), &other, &row![3]);
    });
    let unplaced = Case::new(Generation::Ticdc854, |log| log.ddl(ts(2), &bare(Ddl::TRUNCATE, "TRUNCATE TABLE `t`")));
    on_each_flavour(|server| {
        start_with(server, &[&t]);
        unplaced.apply(server).run().assert_refused(&["schema", &ts(2).to_string()]);
        case.apply(server).run().assert_success();
        assert_eq!([rows(server, "app.t"), rows(server, "fresh.u")], [["2 20"], ["3"]]);
    });
}

#[test]
fn a_rename_into_another_schema_finds_the_table_that_it_left_unqualified() {
    let (t, namesake) = (table("t", 100), Table::new("archive", "t", 110, "id INT PRIMARY KEY, n INT"));
    let moved = t.renamed("archive", "old");
    let case = Case::new(Generation::V2, |log| {
        log.insert(ts(1), &t, &row![1, 10]);
        log.insert(ts(1), &namesake, &row![7, 70]);
        // tiflow logs the new schema, not the one that the session was in.
        log.ddl(ts(2), &Ddl::alter(Ddl::RENAME_TABLE, &moved, "RENAME TABLE t TO archive.old"));
        log.insert(ts(3), &moved, &row![2, 20]);
    });
    on_each_flavour(|server| {
        start_with(server, &[&t, &namesake]);
        case.apply(server).run().assert_success();
        assert_eq!(rows(server, "archive.old"), ["1 10", "2 20"]);
        assert_eq!(rows(server, "archive.t"), ["7 70"]);
    });
}

#[test]
fn names_may_be_typed_in_any_case_as_tidb_allows() {
    let (people, copy) = (table("People", 100), table("Copy", 110));
    let wider = Table::new("app", "People", 100, "id INT PRIMARY KEY, n INT, age INT");
    let case = Case::new(Generation::V2, |log| {
        log.insert(ts(1), &people, &row![1, 10]);
        log.ddl(ts(2), &Ddl::create_table(&copy, "CREATE TABLE APP.Copy LIKE people"));
        log.ddl(ts(3), &Ddl::alter(Ddl::ADD_COLUMN, &wider, "ALTER TABLE APP.PEOPLE ADD age INT DEFAULT 18"));
        log.insert(ts(4), &wider, &row![2, 20, 40]);
        log.insert(ts(4), &copy, &row![3, 30]);
        log.ddl(ts(5), &Ddl::alter(Ddl::RENAME_TABLE, &wider.renamed("app", "Folk"), "RENAME TABLE people TO Folk"));
    });
    on_each_flavour(|server| {
        start_with(server, &[&people]);
        case.apply(server).run().assert_success();
        assert_eq!(rows(server, "app.Folk"), ["1 10 18", "2 20 40"]);
        assert_eq!(rows(server, "app.Copy"), ["3 30"]);
    });
}

fn stamped(generation: Generation, column: &str, origin_default: &str) -> Case {
    let wider = Table::new("app", "t", 100, &format!("id INT PRIMARY KEY, n INT, made {column}"));
    let ddl = Ddl::alter(Ddl::ADD_COLUMN, &wider, &format!("ALTER TABLE t ADD made {column}"));
    Case::new(generation, |log| log.ddl(ts(1), &ddl.with_origin_default("made", origin_default)))
}

#[test]
fn a_default_of_the_current_time_gives_old_rows_the_sources_time() {
    // A TIMESTAMP's origin default is in UTC and a DATETIME's in the source's zone; both are read back as stored.
    let columns = [
        ("DATETIME NOT NULL DEFAULT CURRENT_TIMESTAMP", "2026-12-20 18:00:00"),
        ("TIMESTAMP(3) NOT NULL DEFAULT NOW(3)", "2026-12-20 09:00:00.125"),
        ("DATE DEFAULT (CURRENT_DATE)", "2026-12-20"),
    ];
    on_each_flavour(|server| {
        // On TiDB, and so on the source too, the old rows of such a DATE show the day on which they are read.
        for (column, time) in columns.into_iter().take(if server.flavour() == Flavour::TiDb { 2 } else { 3 }) {
            start_with(server, &[&table("t", 100)]);
            server.exec("INSERT INTO app.t VALUES (1, 10)");
            let sink = server.uri_with("time-zone=Asia/Tokyo");
            stamped(Generation::Ticdc857, column, time).apply_to(&sink).run().assert_success();
            assert_eq!(rows(server, "app.t"), [format!("1 10 {time}")]);
        }
    });
}

#[test]
fn a_log_that_lacks_the_sources_time_says_so() {
    let case = stamped(Generation::V2, "DATETIME DEFAULT CURRENT_TIMESTAMP", "");
    on_each_flavour(|server| {
        start_with(server, &[&table("t", 100)]);
        server.exec("INSERT INTO app.t VALUES (1, 10)");
        let not_checked = report(case.apply(server).arg("--json").run())["notChecked"].to_string();
        assert!(not_checked.contains("new column made"), "{not_checked}");
    });
}
