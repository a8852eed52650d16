//! What goes back, and what is later work.

use redoubt_kit::scratch_dir;

use super::conflicts;
use crate::backups::on_each;
use crate::columns::{self, LAX};
use crate::stage::session;

const PEOPLE: &str = "CREATE TABLE people (id INT PRIMARY KEY, mail VARCHAR(20) UNIQUE, city VARCHAR(20), n INT, \
      seen TIMESTAMP(6) NULL DEFAULT '2026-01-01 00:00:00' ON UPDATE CURRENT_TIMESTAMP(6)); \
    INSERT INTO people (id, mail, city, n) VALUES (1, 'a', 'Oslo', 1), (2, 'b', 'Rome\\r\\n', 2), (3, 'c', NULL, 3), \
      (4, 'd', 'it''s', 4), (5, 'e', 'x', 5), (6, 'f', 'y', 6)";

#[test]
fn later_work_stays_and_is_listed_alike_by_the_preview_the_script_and_the_undo() {
    on_each(PEOPLE, |site| {
        let mistake =
            ["UPDATE people SET city = 'gone', n = 0, seen = seen WHERE id < 4", "DELETE FROM people WHERE id > 3"];
        let later = [
            "UPDATE people SET city = 'GONE', seen = seen WHERE id = 1",
            "DELETE FROM people WHERE id = 3",
            "INSERT INTO people (id, mail) VALUES (5, 'new'), (9, 'f')",
            "UPDATE people SET n = 1 WHERE id = 8",
        ];
        let added = "INSERT INTO people (id, mail) VALUES (7, 'g'), (8, 'h')";
        let gtid = site.write(&["BEGIN", mistake[0], mistake[1], added, "COMMIT"]);
        site.write(&later);
        let expected = [
            "people id = 1: changed since city",
            "people id = 3: deleted since",
            "people id = 5: its key has been taken since",
            "people id = 6: another row has taken one of its unique values",
            "people id = 8: changed since n seen",
        ];
        let (dir, now) = (scratch_dir(), site.source.backup(&["shop"]));
        let script = dir.path().join("undo.sql");
        assert_eq!(
            conflicts(site.undo(&[&gtid]).args(["--json", "--sql"]).arg(&script).run().assert_success()),
            expected
        );
        let output = site.undo(&[&gtid]).args(["--json", "--execute"]).run();
        assert_eq!((output.status.code(), conflicts(&output)), (Some(1), expected.map(String::from).into()));
        let rows =
            "SELECT id, mail, HEX(city), n, YEAR(seen) + DAY(seen) = 2027 FROM shop.people WHERE id < 5 ORDER BY id";
        let left = ["1\ta\t474F4E45\t1\t1", "2\tb\t526F6D650D0A\t2\t1", "4\td\t69742773\t4\t1"];
        assert_eq!(site.source.lines(rows), left);
        assert_eq!(site.source.lines("SELECT id FROM shop.people WHERE id > 4 ORDER BY id"), ["5", "8", "9"]);

        site.target.restore(now.path());
        site.target.restore(&script);
        site.target.restore(&script);
        assert_eq!(site.target.dump(&["shop"]).rows, site.source.dump(&["shop"]).rows);

        let output = site.undo(&[&gtid]).args(["--json", "--execute", "--override", "overwrite:shop.people"]).run();
        assert_eq!(conflicts(&output), [expected[1], expected[3]]);
        assert_eq!(
            site.source.lines("SELECT id, city FROM shop.people WHERE id IN (1, 5, 8) ORDER BY id"),
            ["1\tOslo", "5\tx"]
        );
    });
}

#[test]
fn every_type_of_value_comes_back_by_sql_and_past_triggers() {
    on_each("CREATE TABLE fired (id INT AUTO_INCREMENT PRIMARY KEY)", |site| {
        let all = [columns::NUMBERS, columns::TIMES, columns::STRINGS, columns::DOCUMENTS].concat();
        let (mut db, mut tables) = (session(&site.source), Vec::new());
        db.exec(LAX);
        for (at, column) in columns::of(site.source.flavour(), &all).into_iter().enumerate() {
            db.exec(&format!("CREATE TABLE v{at} (id INT PRIMARY KEY, v {})", column.sql_type));
            for (id, value) in column.literals().into_iter().enumerate() {
                db.exec(&format!(
                    "INSERT INTO v{at} VALUES ({id}, {value}), (100 + {id}, {value}), (200 + {id}, NULL)"
                ));
            }
            tables.push(format!("v{at}"));
        }
        let mistake = |table: &String| {
            format!(
                "UPDATE {table} own JOIN {table} other ON own.id = other.id + 200 SET own.v = other.v; \
                 INSERT INTO {table} SELECT id + 300, v FROM {table} WHERE id < 100; \
                 UPDATE {table} SET v = NULL WHERE id < 100; DELETE FROM {table} WHERE id BETWEEN 100 AND 199"
            )
        };
        let mistake = Vec::from_iter(tables.iter().map(mistake)).join(";");
        site.assert_undoes(&[LAX, &mistake]);
        for (table, verb) in tables.iter().flat_map(|table| ["INSERT", "UPDATE", "DELETE"].map(|verb| (table, verb))) {
            db.exec(&format!(
                "CREATE TRIGGER {table}_{verb} AFTER {verb} ON {table} FOR EACH ROW INSERT INTO fired VALUES ()"
            ));
        }
        site.assert_undoes(&[LAX, &mistake]);
    });
}

#[test]
fn moved_keys_swapped_values_and_a_later_rename_are_followed() {
    let pairs = "CREATE TABLE pairs (a VARCHAR(9) CHARACTER SET latin1, b DATE, n INT, twice INT AS (n * 2) STORED, PRIMARY KEY (a, b)); \
        INSERT INTO pairs (a, b, n) VALUES ('é', '2026-01-01', 1), ('x', '2026-01-01', 2)";
    on_each(&format!("{PEOPLE}; {pairs}"), |site| {
        site.assert_undoes(&[
            "UPDATE pairs SET n = 0, a = UPPER(a)",
            "UPDATE pairs SET b = '2027-01-01' WHERE a = 'x'",
        ]);
        site.assert_undoes(&[
            "DELETE FROM people WHERE id = 1",
            "UPDATE people SET mail = 'a' WHERE id = 2",
            "UPDATE people SET mail = 'b' WHERE id = 3",
        ]);

        let first = site.write(&["UPDATE people SET id = id + 10, n = 0, seen = seen WHERE id < 3"]);
        site.write(&["UPDATE people SET city = 'later', seen = seen WHERE id = 11"]);
        let second = site.write(&["UPDATE people SET n = 7, seen = seen WHERE id = 11"]);
        site.write(&["ALTER TABLE people ADD note INT FIRST, RENAME COLUMN n TO m", "RENAME TABLE people TO persons"]);
        site.undo(&[&first, &second]).arg("--execute").run().assert_success();
        assert_eq!(
            site.source.lines("SELECT id, m, city = 'later' FROM shop.persons WHERE mail < 'c' ORDER BY id"),
            ["1\t1\t1", "2\t2\t0"]
        );
    });
}

#[test]
fn runs_of_keys_go_back_whole_and_a_lock_on_the_row_after_one_holds_up_nothing() {
    let rows = (-8..30).chain(i128::from(i64::MAX) - 6..=i128::from(i64::MAX)).map(|id| format!("({id}, {})", id % 7));
    let table = format!(
        "CREATE TABLE t (id BIGINT PRIMARY KEY, n INT); INSERT INTO t VALUES {}",
        Vec::from_iter(rows).join(",")
    );
    on_each(&table, |site| {
        let all = "SELECT id, n FROM shop.t ORDER BY id";
        let (before, gtid) = (site.source.lines(all), site.write(&["UPDATE t SET n = 9 WHERE id NOT IN (10, 12, 20)"]));
        let mut other = session(&site.source);
        other.exec("BEGIN; UPDATE t SET n = 9 WHERE id = 10; UPDATE t SET n = 9 WHERE id = 20");
        site.undo(&[&gtid]).arg("--execute").run().assert_success();
        other.exec("ROLLBACK");
        assert_eq!(site.source.lines(all), before);
    });
}
