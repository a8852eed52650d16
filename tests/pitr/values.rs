//! Every column type at its edges, under each row image and each level of table metadata.

use redoubt_kit::Flavour;

use crate::columns::{self, Column, LAX};
use crate::stage::{Stage, on_each, on_only};

/// Writes `round(1)`, `round(2)` and so on, one for each way of logging, and recovers after each.
#[track_caller]
fn under_each_setting(stage: &Stage, round: impl Fn(usize) -> String) {
    let levels = stage.either("MINIMAL FULL", "NO_LOG MINIMAL FULL").split(' ');
    let settings = levels.flat_map(|level| ["FULL", "MINIMAL", "NOBLOB"].map(|image| (level, image)));
    for (at, (level, image)) in settings.enumerate() {
        eprintln!("metadata {level}, image {image}");
        let logging = format!("SET GLOBAL binlog_row_metadata = {level}; SET binlog_row_image = {image}");
        stage.write(&format!("{logging}; {LAX}; {}", round(at + 1)));
        stage.recover(&[]);
    }
}

/// Each value is inserted, overwritten, left alone by an update and deleted, in a table with a key and in one without.
fn survive_as_values(all: &[Column]) {
    for flavour in Flavour::private() {
        let columns = columns::of(flavour, all);
        let count = columns.iter().map(|column| column.literals().len() + 1).max().unwrap();
        let each = |text: &dyn Fn(usize, &Column) -> String| {
            columns.iter().enumerate().map(|(at, column)| text(at, column)).collect::<Vec<_>>().join(", ")
        };
        let rows = |first: usize| {
            let row = |n| format!("({}, {}, 0)", first + n, each(&|_, column| column.nth(n).into()));
            (0..count).map(row).collect::<Vec<_>>().join(", ")
        };
        let definition = each(&|at, column| format!("c{at} {} NULL", column.sql_type));
        let tables = [("keyed", "PRIMARY KEY"), ("keyless", "")];
        let setup = tables.map(|(table, key)| {
            format!(
                "CREATE TABLE {table} (id INT {key}, {definition}, touches INT); INSERT INTO {table} VALUES {}, {}, {};",
                rows(0),
                rows(100),
                rows(1000)
            )
        });
        under_each_setting(&Stage::new(flavour, &format!("{LAX}; {}", setup.concat())), |round| {
            let changes = tables.map(|(table, _)| {
                let overwrite = |n: usize| {
                    let values = each(&|at, column| format!("c{at} = {}", column.nth(n + round)));
                    format!("UPDATE {table} SET {values} WHERE id = {n};")
                };
                format!(
                    "{} UPDATE {table} SET touches = touches + 1 WHERE id BETWEEN 100 AND 199;
                     DELETE FROM {table} WHERE id >= 1000; INSERT INTO {table} VALUES {};",
                    (0..count).map(overwrite).collect::<String>(),
                    rows(1000 + 100 * round)
                )
            });
            changes.concat()
        });
    }
}

#[test]
fn numbers() {
    survive_as_values(columns::NUMBERS);
}

#[test]
fn dates_and_times() {
    survive_as_values(columns::TIMES);
}

#[test]
fn text_bytes_and_geometry() {
    survive_as_values(columns::STRINGS);
}

#[test]
fn json_addresses_and_compressed_columns() {
    survive_as_values(columns::DOCUMENTS);
}

#[test]
fn keys_of_every_type_find_their_rows() {
    for flavour in Flavour::private() {
        let keys = columns::of(flavour, columns::KEYS);
        let each = |sql: &dyn Fn(String, &str, Vec<&str>) -> String| -> String {
            keys.iter().enumerate().map(|(at, key)| sql(format!("t{at}"), key.sql_type, key.literals())).collect()
        };
        let setup = each(&|table, sql_type, keys| {
            format!(
                "CREATE TABLE {table} (k {sql_type} NOT NULL PRIMARY KEY, nth INT, touches INT);
                 INSERT INTO {table} VALUES ({}, 0, 0), ({}, 1, 0), ({}, 2, 0);",
                keys[0], keys[1], keys[2]
            )
        });
        under_each_setting(&Stage::new(flavour, &format!("{LAX}; {setup}")), |round| {
            let (gone, moved) = (round % 3, (round + 1) % 3);
            each(&|table, _, keys| {
                format!(
                    "UPDATE {table} SET touches = touches + 1; DELETE FROM {table} WHERE nth = {gone};
                     UPDATE {table} SET k = {}, nth = {gone} WHERE nth = {moved};
                     INSERT INTO {table} VALUES ({}, {moved}, {round}0);",
                    keys[gone], keys[moved]
                )
            })
        });
    }
}

#[test]
fn generated_invisible_and_defaulted_columns() {
    let setup = "CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, n INT DEFAULT 7, twice INT AS (n * 2) VIRTUAL,
           hidden INT DEFAULT 9 INVISIBLE, label VARCHAR(20) AS (CONCAT('n', n)) STORED, body TEXT DEFAULT ('none'),
           made DATETIME(6) DEFAULT NOW(6), seen TIMESTAMP(6) NULL DEFAULT NOW(6) ON UPDATE NOW(6), KEY (twice));
         CREATE TABLE bare (n INT, twice INT AS (n * 2) VIRTUAL, hidden INT INVISIBLE)";
    on_each(setup, |stage| {
        stage.write("SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO'; INSERT INTO t (id) VALUES (0)");
        under_each_setting(stage, |round| {
            format!(
                "INSERT INTO t () VALUES (), (); INSERT INTO t (n, hidden, body) VALUES (NULL, {round}, NULL);
                 UPDATE t SET n = n + 1 WHERE id % 2 = 0; UPDATE t SET hidden = hidden + 1, seen = seen WHERE id % 3 = 0;
                 DELETE FROM t WHERE id = {round};
                 INSERT INTO bare (n, hidden) VALUES (1, 1), (1, 2); UPDATE bare SET n = n + 1 WHERE hidden = 2"
            )
        });
    });
}

#[test]
fn a_long_unique_key_has_a_hidden_hash() {
    let setup = "CREATE TABLE keyed (id INT PRIMARY KEY, body TEXT, n INT, UNIQUE (body));
         CREATE TABLE hashed (body BLOB NOT NULL, n INT, UNIQUE (body));
         INSERT INTO keyed VALUES (1, 'one', 0), (2, 'two', 0)";
    on_only(Flavour::MariaDb, setup, |stage| {
        under_each_setting(stage, |round| {
            format!(
                "UPDATE keyed SET id = 3 WHERE id = 1; UPDATE keyed SET id = 1 WHERE id = 2;
                 UPDATE keyed SET id = 2, n = n + 1, body = 'round {round}' WHERE id = 3;
                 INSERT INTO hashed VALUES ('a{round}', 0), ('b{round}', 0); UPDATE hashed SET n = n + 1;
                 DELETE FROM hashed WHERE body = 'a{round}'"
            )
        });
    });
}

#[test]
fn a_generated_primary_key_and_a_functional_index() {
    let setup = "SET sql_generate_invisible_primary_key = 1; CREATE TABLE early (n INT, m INT, KEY ((n + m)))";
    on_only(Flavour::MySql, setup, |stage| {
        stage.write("SET sql_generate_invisible_primary_key = 1; CREATE TABLE late (n INT, m INT)");
        assert!(stage.source.connect().definition("shop", "late").contains("my_row_id"));
        under_each_setting(stage, |round| {
            let changes = ["early", "late"].map(|table| {
                format!(
                    "INSERT INTO {table} VALUES (1, 1), (1, 1); UPDATE {table} SET n = n + 1 WHERE my_row_id % 2 = 0;
                     DELETE FROM {table} WHERE my_row_id = {round};"
                )
            });
            changes.concat()
        });
    });
}

#[test]
fn values_inside_json_keep_their_types() {
    on_only(Flavour::MySql, "CREATE TABLE t (id INT PRIMARY KEY, doc JSON)", |stage| {
        let values = "1.50, 1.5e0, 2e0, 2, CAST(2 AS UNSIGNED), DATE'2026-01-02', TIME'-01:02:03.4', \
                      TIMESTAMP'2026-01-02 03:04:05.6', X'00ff', '2026-01-02'";
        // A date prints like a string, so the stored bytes alone would not show the loss.
        let types = (0..10).map(|at| format!("JSON_TYPE(doc->'$.a[{at}]')")).collect::<Vec<_>>().join(", ");
        let types = format!("SELECT {types} FROM shop.t ORDER BY id");
        for (id, image) in ["FULL", "MINIMAL"].into_iter().enumerate() {
            stage.write(&format!(
                "SET binlog_row_image = {image}; INSERT INTO t VALUES ({id}, '1');
                 UPDATE t SET doc = JSON_OBJECT('a', JSON_ARRAY({values})) WHERE id = {id}"
            ));
            stage.recover(&[]);
            assert_eq!(stage.target.lines(&types), stage.source.lines(&types));
        }
    });
}

#[test]
fn timestamps_do_not_depend_on_any_zone() {
    on_each("CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMP NULL); CREATE TABLE bare (at TIMESTAMP NULL)", |stage| {
        stage.write(
            "SET time_zone = '+05:30'; INSERT INTO t VALUES (1, '2026-01-01 12:00'); INSERT INTO bare SELECT at FROM t;
             UPDATE bare SET at = at + INTERVAL 1 HOUR",
        );
        stage.target.exec("SET GLOBAL time_zone = '-08:00'");
        stage.recover(&[]);
        stage.target.exec("SET GLOBAL time_zone = DEFAULT");
    });
}

#[test]
fn equal_and_nearly_equal_rows_without_a_key() {
    let setup = "CREATE TABLE t (name VARCHAR(9) COLLATE utf8mb4_general_ci, n INT, UNIQUE (n));
         INSERT INTO t VALUES ('a', NULL), ('A', NULL), ('a ', NULL), ('á', NULL), ('x', NULL), ('x', NULL), ('x', NULL)";
    on_each(setup, |stage| {
        stage.write(
            "DELETE FROM t WHERE HEX(name) = '41'; UPDATE t SET n = 1 WHERE HEX(name) = '6120';
             DELETE FROM t WHERE name = 'x' LIMIT 1; UPDATE t SET name = 'y' WHERE name = 'x' LIMIT 1;
             INSERT INTO t VALUES ('z', NULL), ('z', NULL)",
        );
        stage.recover(&[]);
    });
}

#[test]
fn keys_and_unique_values_change_places() {
    let setup = "CREATE TABLE t (name VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY, seat INT NOT NULL UNIQUE);
         INSERT INTO t VALUES ('ann', 1), ('bob', 2), ('cy', 3)";
    on_each(setup, |stage| {
        under_each_setting(stage, |round| {
            format!(
                "BEGIN; UPDATE t SET seat = 0 WHERE seat = 1; UPDATE t SET seat = 1 WHERE seat = 2;
                 UPDATE t SET seat = 2 WHERE seat = 0; COMMIT; UPDATE t SET name = {}(name) WHERE seat = 3",
                ["LOWER", "UPPER"][round % 2]
            )
        });
    });
}

#[test]
fn a_target_with_other_columns_is_refused() {
    for change in ["ADD extra INT FIRST", "DROP n", "MODIFY n VARCHAR(9)"] {
        on_each("CREATE TABLE t (id INT PRIMARY KEY, n INT)", |stage| {
            stage.write("INSERT INTO t VALUES (1, 2)");
            stage.target.exec(&format!("ALTER TABLE shop.t {change}"));
            stage.apply(&[]).run().assert_refused(&["TARGET_MISMATCH", "shop.t"]);
            assert!(stage.found("SELECT * FROM t").is_empty());
        });
    }
}

/// Written out as SQL, each of these values is larger than the largest packet that the target takes.
#[test]
fn values_near_the_packet_limit() {
    on_each("CREATE TABLE t (id INT PRIMARY KEY, a LONGBLOB); CREATE TABLE bare (id INT, a LONGBLOB)", |stage| {
        for table in ["t", "bare"] {
            stage.write(&format!(
                "INSERT INTO {table} VALUES (1, REPEAT(X'0027', 400000)); UPDATE {table} SET a = REVERSE(a)"
            ));
        }
        stage.target.exec("SET GLOBAL max_allowed_packet = 1048576");
        let output = stage.apply(&["--verify"]).run();
        stage.target.exec("SET GLOBAL max_allowed_packet = DEFAULT");
        output.assert_success();
        stage.assert_recovered();
    });
}

#[test]
fn a_minimal_image_whose_key_has_a_generated_column_needs_row_events() {
    let setup =
        "CREATE TABLE t (a INT NOT NULL, b INT NOT NULL, g INT AS (b + 1) STORED NOT NULL, v INT, UNIQUE (a, g));
         INSERT INTO t (a, b) VALUES (1, 1), (1, 2)";
    on_only(Flavour::MySql, setup, |stage| {
        stage.write("SET binlog_row_image = MINIMAL; UPDATE t SET v = 7 WHERE b = 2");
        stage.apply_as_sql(&[]).run().assert_refused(&["LOG_UNSUPPORTED", "shop.t"]);
        stage.assert_untouched();
        stage.recover(&[]);
    });
}

#[test]
fn a_minimal_image_finds_its_row_by_whichever_unique_key_it_has() {
    let setup = "CREATE TABLE t (a INT NOT NULL, b INT NOT NULL, n INT, UNIQUE z (b), UNIQUE y (a)); INSERT INTO t VALUES (1, 2, 0), (2, 1, 0)";
    on_each(setup, |stage| {
        stage.write("SET binlog_row_image = MINIMAL; UPDATE t SET n = 7 WHERE a = 1");
        stage.apply_as_sql(&[]).run().assert_success();
        stage.assert_recovered();
    });
}
