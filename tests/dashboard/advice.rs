//! The pages say what is so, and their advice can be followed.

use redoubt_kit::cluster::minio;
use redoubt_kit::log::{Generation, Log, Table, ts};
use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, Proxy, row, scratch_dir};
use serde_json::json;

use crate::stage::Stage;
use crate::{SEATS, assert_shop_at_the_end, shop};

#[test]
fn a_taken_id_a_seal_and_a_restore_are_told() {
    let mut stage = shop();
    stage.play("takenIdAndSeal", json!({}));
    assert_shop_at_the_end(&stage);
}

#[test]
fn an_old_job_links_to_the_one_that_finished_its_target_and_asks_before_it_goes_back() {
    let mut stage = shop();
    stage.play("oldJob", json!({}));
    assert_shop_at_the_end(&stage);
}

#[test]
fn the_guide_keeps_the_stop_point_and_reports_each_wrong_field_at_that_field() {
    let mut stage = shop();
    stage.play("keptChoices", json!({}));
    assert_eq!(stage.server.number("SELECT COUNT(*) FROM shop.seats"), SEATS as u64);
}

#[test]
fn two_changefeeds_a_missing_zone_and_a_failed_verification_have_controls() {
    let mut stage = Stage::new();
    let visits = Table::new("app", "visits", 100, "id INT PRIMARY KEY, at TIMESTAMP NULL, n INT");
    stage.server.exec(&visits.create_sql());
    for (changefeed, id) in [("dr", 1), ("other", 2)] {
        let mut log = Log::create(stage.log_dir(), Generation::V2);
        log.changefeed = changefeed.to_owned();
        log.insert(ts(1), &visits, &row![id, "2026-06-01 12:00:00", 0]);
        log.finish(ts(0), ts(2));
    }
    stage.play("advice", json!({}));
    assert_eq!(stage.server.lines("SELECT id, UNIX_TIMESTAMP(at) FROM app.visits"), ["1\t1780295400"]);
}

#[test]
fn binlogs_with_a_skip_that_a_later_change_depends_on_are_questioned_by_the_dry_run() {
    for flavour in Flavour::private() {
        let (mut stage, source, dir) = (Stage::on(flavour), Source::start(flavour, &[]), scratch_dir());
        source.exec("CREATE DATABASE shop; CREATE TABLE shop.seats (id INT PRIMARY KEY, price INT)");
        source.exec("INSERT INTO shop.seats VALUES (1, 10), (2, 10), (3, 10)");
        let backup = dir.path().join("night #1.sql");
        std::fs::copy(source.backup(&["shop"]).path(), &backup).unwrap();
        stage.server.restore(&backup);
        let [skipped, dependent, _] = [
            "UPDATE shop.seats SET price = 0",
            "UPDATE shop.seats SET price = price + 1 WHERE id = 1",
            "INSERT INTO shop.seats VALUES (4, 5)",
        ]
        .map(|sql| {
            source.exec(sql);
            source.last_gtid()
        });
        stage.storage = source.binlog_uri();
        stage.play("dependentSkip", json!({ "backup": backup, "skipped": skipped, "dependent": dependent }));
        assert_eq!(stage.server.lines("SELECT price FROM shop.seats ORDER BY id"), ["10", "10", "10", "5"]);
    }
}

#[test]
fn a_relay_with_an_archive_is_steered_through_a_purge_an_outage_and_a_gap() {
    for flavour in Flavour::private() {
        let (mut stage, source) = (Stage::on(flavour), Source::start(flavour, &[]));
        let table = "CREATE DATABASE shop; CREATE TABLE shop.seats (id INT PRIMARY KEY)";
        source.exec(table);
        stage.server.exec(table);
        let from = source.gtids();
        source.exec("INSERT INTO shop.seats VALUES (1); DO SLEEP(1.1)");
        source.flush();
        source.exec("INSERT INTO shop.seats VALUES (2)");
        let link = Proxy::to(source.address());
        stage.settings += &format!("[sources.prod]\nuri = '{}'\n", source.source_uri_through(&link));
        (stage.source, stage.link) = (Some(source), Some(link));
        stage.play("relayAdvice", json!({ "archive": minio().uri(&format!("advice-{flavour}")), "from": from }));
        assert_eq!(stage.server.lines("SELECT id FROM shop.seats"), ["1", "2"]);
    }
}

#[test]
fn a_relay_without_an_archive_is_a_fault_once_its_replica_is_gone() {
    let (mut stage, source) = (Stage::new(), Source::start(Flavour::MariaDb, &[]));
    source.exec("CREATE DATABASE shop");
    stage.settings += &format!("[sources.prod]\nuri = '{}'\n", source.source_uri());
    stage.replicas = 2;
    stage.play("lostReplica", json!({}));
}
