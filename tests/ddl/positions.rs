//! TiCDC's own tables on the target: `ddl_ts_v1`, which says how far each table got, and `syncpoint_v1`.

use redoubt_kit::log::{Ddl, Generation, Table, ts};
use redoubt_kit::{Server, on_each_flavour, row};

use crate::{Case, outcomes, report, rows, start_with, table};

/// Rows of (table id, ts, finished), as ticdc's sink keeps them.
fn record(server: &Server, cluster: &str, changefeed: &str, positions: &[(i64, u64, bool)]) {
    server.exec(
        "CREATE DATABASE IF NOT EXISTS tidb_cdc; CREATE TABLE IF NOT EXISTS tidb_cdc.ddl_ts_v1 (ticdc_cluster_id \
         VARCHAR(255), changefeed VARCHAR(255), ddl_ts VARCHAR(18), table_id BIGINT, finished BOOL, is_syncpoint BOOL, \
         PRIMARY KEY (ticdc_cluster_id, changefeed, table_id))",
    );
    for (id, ts, finished) in positions {
        let values = format!("'{cluster}', '{changefeed}', '{ts}', {id}, {finished}, {}", *id == -1);
        server.exec(&format!("INSERT INTO tidb_cdc.ddl_ts_v1 VALUES ({values})"));
    }
}

fn with_fax() -> Table {
    Table::new("app", "people", 100, "id INT PRIMARY KEY, n INT, fax INT")
}

/// `people` loses a column at `ts(2)`, `queue` is truncated at `ts(4)`, and `slow` gains an index at `ts(6)`.
fn three_tables(generation: Generation) -> Case {
    let (people, queue, slow) = (table("people", 100), table("queue", 110), table("slow", 120));
    Case::new(generation, |log| {
        log.insert(ts(1), &with_fax(), &row![1, 10, 555]);
        log.ddl(ts(2), &Ddl::alter(Ddl::DROP_COLUMN, &people, "ALTER TABLE `people` DROP COLUMN `fax`"));
        log.insert(ts(3), &queue, &row![1, 10]);
        log.ddl(ts(4), &Ddl::truncate(&queue, 111));
        log.insert(ts(5), &slow, &row![1, 10]);
        log.ddl(ts(6), &Ddl::alter(Ddl::ADD_INDEX, &slow, "ALTER TABLE `slow` ADD INDEX(`n`)"));
        for table in [&people, &queue.with_id(111), &slow] {
            log.insert(ts(7), table, &row![2, 20]);
        }
    })
}

#[track_caller]
fn assert_recovered(server: &Server) {
    assert_eq!(rows(server, "app.people"), ["1 10", "2 20"]);
    assert_eq!(rows(server, "app.queue"), ["2 20"]);
    assert_eq!(rows(server, "app.slow"), ["1 10", "2 20"]);
    assert_eq!(server.lines("SHOW INDEX FROM app.slow WHERE Column_name = 'n'").len(), 1);
}

fn past_two_ddls(server: &Server) {
    start_with(server, &[&table("people", 100), &table("queue", 111), &table("slow", 120)]);
    server.exec("INSERT INTO app.people VALUES (1, 10); INSERT INTO app.queue VALUES (2, 20)");
}

const PAST_TWO: [(i64, u64, bool); 3] = [(0, ts(4), true), (100, ts(2), true), (111, ts(4), true)];

#[test]
fn each_table_goes_on_from_its_own_position_whatever_the_cluster_id() {
    on_each_flavour(|server| {
        for (generation, cluster) in
            [(Generation::Ticdc857, "default"), (Generation::Ticdc857, "eu-1"), (Generation::Ticdc854, "eu-1")]
        {
            past_two_ddls(server);
            record(server, cluster, "default/dr", &PAST_TWO);
            record(server, cluster, "default/another", &[(0, ts(900), true), (120, ts(900), true)]);
            let report = report(three_tables(generation).apply(server).arg("--json").run());
            assert_eq!(outcomes(&report), ["ALREADY_APPLIED", "ALREADY_APPLIED", "APPLIED"]);
            assert_recovered(server);
        }
    });
}

#[test]
fn an_unfinished_ddl_takes_effect_once() {
    let case = three_tables(Generation::Ticdc857);
    on_each_flavour(|server| {
        for (people, row) in [(with_fax(), "1, 10, 555"), (table("people", 100), "1, 10")] {
            start_with(server, &[&people, &table("queue", 110), &table("slow", 120)]);
            server.exec(&format!("INSERT INTO app.people VALUES ({row})"));
            record(server, "default", "default/dr", &[(100, ts(2), false)]);
            case.apply(server).run().assert_success();
            assert_recovered(server);
        }
    });
}

#[test]
fn two_clusters_with_the_same_changefeed_are_never_mixed() {
    let case = three_tables(Generation::Ticdc857);
    on_each_flavour(|server| {
        past_two_ddls(server);
        record(server, "ours", "default/dr", &PAST_TWO);
        record(server, "theirs", "default/dr", &[(0, ts(6), true), (120, ts(6), true)]);
        case.apply(server).run().assert_refused(&["ours", "theirs", "--cluster-id"]);
        case.apply(server).args(["--cluster-id", "ours"]).run().assert_success();
        assert_recovered(server);
    });
}

#[test]
fn a_target_that_is_past_a_ddl_without_saying_so_gets_no_wrong_rows() {
    let case = three_tables(Generation::Ticdc857);
    on_each_flavour(|server| {
        past_two_ddls(server);
        let before = server.dump(&["app"]);
        case.apply(server).run().assert_refused(&["people", "fax"]);
        server.dump(&["app"]).assert_same_as(&before);
    });
}

#[test]
fn a_syncpoint_is_recorded_once_and_only_on_request() {
    let t = table("t", 100);
    on_each_flavour(|server| {
        for (generation, changefeed) in [(Generation::V2, "dr"), (Generation::Ticdc857, "default/dr")] {
            let case = Case::new(generation, |log| log.insert(ts(1), &t, &row![1, 10]));
            start_with(server, &[&t]);
            case.apply(server).run().assert_success();
            assert_eq!(crate::tables(server, "tidb_cdc"), [""; 0]);
            for _ in 0..2 {
                case.apply(server).args(["--syncpoint", "--cluster-id", "eu-1"]).run().assert_success();
            }
            let found = server.lines("SELECT ticdc_cluster_id, changefeed, primary_ts FROM tidb_cdc.syncpoint_v1");
            assert_eq!(found, [format!("eu-1\t{changefeed}\t{}", Case::END)]);
        }
    });
}
