//! Values that a fast path has been seen to change.

use redoubt_kit::log::{Generation, Log, Table, ts};
use redoubt_kit::{Flavour, on_each_flavour, row, scratch_dir};

use crate::redoubt;

#[test]
fn id_zero_stays_zero_beside_a_column_that_load_data_must_convert() {
    let table = Table::new("d", "t", 7, "id BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY, flags BIT(6)");
    let dir = scratch_dir();
    let mut log = Log::create(dir.path(), Generation::V2);
    log.insert(ts(1), &table, &row![0, 5]);
    log.insert(ts(1), &table, &row![(1_u64 << 63) + 1, 6]);
    log.finish(ts(0), ts(1));
    on_each_flavour(|server| {
        server.exec(&table.create_sql());
        redoubt().apply(&log.uri(), &format!("{}&load-data=true", server.uri())).run().assert_success();
        assert_eq!(server.lines("SELECT id, flags + 0 FROM d.t ORDER BY id"), ["0\t5", "9223372036854775809\t6"]);
    });
}

#[test]
fn an_id_whose_row_came_and_went_is_not_given_out_again() {
    let table = Table::new("d", "t", 7, "id BIGINT AUTO_INCREMENT PRIMARY KEY, n INT");
    let dir = scratch_dir();
    let mut log = Log::create(dir.path(), Generation::V2);
    log.insert(ts(1), &table, &row![1, 1]);
    log.insert(ts(1), &table, &row![70, 1]);
    log.delete(ts(2), &table, &row![70, 1]);
    log.finish(ts(0), ts(2));
    on_each_flavour(|server| {
        server.exec(&table.create_sql());
        redoubt().apply(&log.uri(), &server.uri()).run().assert_success();
        let next = server.number("INSERT INTO d.t (n) VALUES (2); SELECT id FROM d.t WHERE n = 2");
        // TiDB gives ids out in ranges.
        assert!(next == 71 || next > 71 && server.flavour() == Flavour::TiDb, "{next}");
        assert_eq!(server.lines("SELECT id FROM d.t WHERE n = 1"), ["1"]);
    });
}

#[test]
fn a_removed_key_does_not_take_along_another_spelling_that_the_target_has_already() {
    for collation in ["utf8mb4_general_ci", "utf8mb4_bin"] {
        for key in ["k", "k, n"] {
            let columns = format!("k VARCHAR(9) COLLATE {collation} NOT NULL, n INT NOT NULL, PRIMARY KEY ({key})");
            let (table, dir) = (Table::new("d", "t", 7, &columns), scratch_dir());
            let mut log = Log::create(dir.path(), Generation::V2);
            // The first spelling sorts last, so that its removal follows the other's insert.
            log.delete(ts(1), &table, &row!["a ", 1]);
            log.insert(ts(2), &table, &row!["a", 1]);
            log.finish(ts(0), ts(2));
            on_each_flavour(|server| {
                server.exec(&format!("{}INSERT INTO d.t VALUES ('a', 1)", table.create_sql()));
                redoubt().apply(&log.uri(), &(server.uri() + "&max-txn-row=1")).run().assert_success();
                assert_eq!(server.lines("SELECT HEX(k) FROM d.t"), ["61"], "{columns}");
            });
        }
    }
}

#[test]
fn an_invalid_date_arrives_beside_a_generated_column() {
    let (table, dir) =
        (Table::new("d", "t", 7, "id INT PRIMARY KEY, day DATE, twice INT AS (id * 2) STORED"), scratch_dir());
    let mut log = Log::create(dir.path(), Generation::V2);
    log.insert(ts(1), &table, &row![1, "2023-02-31", 2]);
    log.finish(ts(0), ts(1));
    on_each_flavour(|server| {
        server.exec(&table.create_sql());
        redoubt().apply(&log.uri(), &server.uri()).run().assert_success();
        assert_eq!(server.lines("SELECT day FROM d.t"), ["2023-02-31"]);
    });
}
