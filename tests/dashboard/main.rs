//! The dashboard in a real Chromium, against the real daemon, MariaDB and MySQL.
//!
//! Each test lays out a log and a target, and plays the scenario of its name from the `.mjs` files.

mod advice;
mod stage;

use redoubt_kit::log::{Ddl, Generation, Log, Table, ts};
use redoubt_kit::source::Source;
use redoubt_kit::workload::{Kind, Spec, Workload};
use redoubt_kit::{Flavour, quote_name, row};
use serde_json::json;
use stage::Stage;

const MINUTE: u64 = 60_000;
const SEATS: i64 = 300;

/// Fills `shop.seats`, renames a guest, creates `shop.notes`, and then truncates the seats by mistake.
fn shop() -> Stage {
    let stage = Stage::new();
    let seats = Table::new("shop", "seats", 104, "id INT PRIMARY KEY, holder VARCHAR(20)");
    let notes = Table::new("shop", "notes", 106, "id INT PRIMARY KEY");
    stage.server.exec(&seats.create_sql());
    let mut log = Log::create(stage.log_dir(), Generation::V2);
    (1..=SEATS).for_each(|id| log.insert(ts(MINUTE), &seats, &row![id, "guest"]));
    log.update(ts(2 * MINUTE), &seats, &row![1, "guest"], &row![1, "ann"]);
    log.ddl(ts(4 * MINUTE), &Ddl::create_table(&notes, &notes.create_table_sql()));
    log.insert(ts(5 * MINUTE), &notes, &row![7]);
    log.ddl(ts(8 * MINUTE), &Ddl::truncate(&seats, 108));
    log.insert(ts(9 * MINUTE), &seats.with_id(108), &row![1, "late"]);
    log.finish(ts(0), ts(10 * MINUTE));
    stage
}

#[track_caller]
fn assert_shop_at_the_end(stage: &Stage) {
    assert_eq!(stage.server.lines("SELECT * FROM shop.seats"), ["1\tlate"]);
    assert_eq!(stage.server.lines("SELECT * FROM shop.notes"), ["7"]);
}

#[test]
fn a_guided_start_by_keyboard_stops_before_a_ddl() {
    let mut stage = shop();
    stage.play("guidedStart", json!({ "truncated": ts(8 * MINUTE).to_string() }));
    assert_eq!(stage.server.number("SELECT COUNT(*) FROM shop.seats"), SEATS as u64);
    assert_eq!(stage.server.lines("SELECT holder FROM shop.seats WHERE id = 1"), ["ann"]);
    assert_eq!(stage.server.lines("SELECT * FROM shop.notes"), ["7"]);
}

#[test]
fn binlogs_are_searched_and_replayed_from_a_backup_past_one_mistake_and_up_to_another() {
    let (mut stage, source) = (Stage::new(), Source::start(Flavour::MariaDb, &[]));
    source.exec("CREATE DATABASE shop; CREATE TABLE shop.seats (id INT PRIMARY KEY, holder VARCHAR(20))");
    source.exec("INSERT INTO shop.seats SELECT seq, 'guest' FROM shop.seq_1_to_300");
    let backup = source.backup(&["shop"]);
    stage.server.restore(backup.path());
    let later = |minutes: u32, sql: &str| {
        source.exec(&format!("SET timestamp = UNIX_TIMESTAMP() + 60 * {minutes}; {sql}; SET timestamp = DEFAULT"));
        source.last_gtid()
    };
    later(2, "UPDATE shop.seats SET holder = 'ann' WHERE id = 1");
    later(3, "CREATE TABLE shop.notes (id INT PRIMARY KEY)");
    let deleted = later(5, "DELETE FROM shop.seats WHERE id > 100");
    let noted = later(6, "INSERT INTO shop.notes VALUES (7)");
    let dropped = later(8, "DROP TABLE shop.seats");
    later(10, "INSERT INTO shop.notes VALUES (8)");
    stage.storage = source.binlog_uri();
    stage.play("binlogs", json!({ "backup": backup.path(), "deleted": deleted, "noted": noted, "dropped": dropped }));
    assert_eq!(stage.server.number("SELECT COUNT(*) FROM shop.seats"), SEATS as u64);
    assert_eq!(stage.server.lines("SELECT holder FROM shop.seats WHERE id = 1"), ["ann"]);
    assert_eq!(stage.server.lines("SELECT * FROM shop.notes"), ["7"]);
}

#[test]
fn uris_wrong_input_and_a_refused_dry_run_on_a_phone() {
    let mut stage = shop();
    stage.play("phone", json!({}));
    assert_shop_at_the_end(&stage);
}

#[test]
fn a_sink_uri_without_its_scheme_is_refused_without_its_password() {
    shop().play("noScheme", json!({}));
}

#[test]
fn a_job_is_resumed_with_a_remedy_cancelled_and_followed_through_a_restart() {
    let mut stage = shop();
    stage.play("liveJob", json!({}));
    assert_shop_at_the_end(&stage);
}

#[test]
fn a_seal_that_finds_unfinished_tables_warns_against_promoting() {
    shop().play("sealedHalfWay", json!({}));
}

#[test]
fn a_token_is_asked_for_and_a_viewer_only_looks() {
    let mut stage = shop();
    stage.settings += "[tokens.on-call]\nrole = 'operator'\ntoken = 'operator-token'\n";
    stage.settings += "[tokens.wall]\nrole = 'viewer'\ntoken = 'viewer-token'\n";
    stage.play("tokens", json!({}));
    assert_shop_at_the_end(&stage);
}

#[test]
fn a_protected_server_is_backed_up_drilled_and_restored_to_before_a_mistake() {
    let (mut stage, source) = (Stage::new(), Source::start(Flavour::MariaDb, &[]));
    let scratch = Source::start(Flavour::MariaDb, &[]);
    source.exec("CREATE DATABASE shop; CREATE TABLE shop.seats (id INT PRIMARY KEY, holder VARCHAR(20))");
    source.exec("INSERT INTO shop.seats VALUES (1, 'ann'), (2, 'bo')");
    stage.settings += &format!(
        "[sources.prod]\nuri = '{}'\n[relays.shop]\nsource = 'prod'\n[targets.scratch]\nuri = '{}'\nscratch = true\n\
         [protected.shop]\nstorage = 'relay:shop'\n",
        source.uri_with(""),
        scratch.uri_with("")
    );
    stage.source = Some(source);
    stage.play("backups", json!({}));
    assert_eq!(stage.server.lines("SELECT * FROM shop.seats"), ["1\tann", "2\tbo", "3\tcy"]);
}

#[test]
fn a_mass_change_is_found_on_the_timeline_previewed_and_undone() {
    let (mut stage, source) = (Stage::new(), Source::start(Flavour::MariaDb, &[]));
    let markup = "<img src=x onerror=alert(1)>";
    source.exec("CREATE DATABASE shop; CREATE TABLE shop.seats (id INT PRIMARY KEY, holder VARCHAR(40))");
    source.exec("SET sql_log_bin = 0; INSERT INTO shop.seats SELECT seq, 'guest' FROM shop.seq_1_to_300");
    source.exec("SET sql_log_bin = 1; UPDATE shop.seats SET holder = NULL");
    let mistake = source.last_gtid();
    source.exec(&format!(
        "SET timestamp = UNIX_TIMESTAMP() + 600; UPDATE shop.seats SET holder = '{markup}' WHERE id = 7"
    ));
    stage.storage = source.binlog_uri();
    stage.settings += &format!("[targets.prod]\nuri = '{}'\n", source.uri_with(""));
    stage.play("undo", json!({ "mistake": mistake, "markup": markup }));
    assert_eq!(source.lines("SELECT id FROM shop.seats WHERE NOT holder <=> 'guest'"), ["7"]);
}

#[test]
fn a_relay_is_started_and_goes_through_every_operation() {
    let (mut stage, source) = (Stage::new(), Source::start(Flavour::MariaDb, &[]));
    source.exec("CREATE DATABASE shop; FLUSH BINARY LOGS; CREATE DATABASE stock");
    let (markup, uri) = ("<img src=x onerror=alert(1)>", source.source_uri());
    stage.settings += &format!("[sources.prod]\nuri = '{uri}'\ndescription = '{markup}'\n");
    stage.settings += "[tokens.on-call]\nrole = 'operator'\ntoken = 'operator-token'\n";
    stage.settings += "[tokens.wall]\nrole = 'viewer'\ntoken = 'viewer-token'\n";
    let (address, identity) = (source.address().to_owned(), source.identity());
    stage.source = Some(source);
    stage.play("relay", json!({ "source": address, "markup": markup }));
    let dir = stage.log_dir().with_file_name("data").join("relays/shop");
    let has = |file: &str| dir.join(format!("{identity}.{file}")).exists();
    assert_eq!(["000001/bin.000001", "000001/bin.000002", "000002/bin.000001"].map(has), [false, true, true]);
}

#[test]
fn markup_in_names_and_sql_stays_text() {
    let mut stage = Stage::new();
    let (name, comment) = ("<img src=x onerror=alert(1)>\"'&amp;", "</code><script>alert(2)</script>");
    let table = Table::new("<b>shop", name, 104, "id INT PRIMARY KEY");
    stage.server.exec(&table.create_sql());
    let mut log = Log::create(stage.log_dir(), Generation::V2);
    let sql = format!("ALTER TABLE {} COMMENT '{comment}'", quote_name(name));
    log.insert(ts(1), &table, &row![1]);
    log.ddl(ts(2), &Ddl::alter(Ddl::COMMENT, &table, &sql));
    log.ddl(ts(3), &Ddl::alter(250, &table, "<svg onload=alert(3)>"));
    log.finish(ts(0), ts(4));
    stage.play("markup", json!({ "table": format!("<b>shop.{name}"), "quoted": table.sql_name(), "ddl": sql }));
    assert_eq!(stage.server.lines(&format!("SELECT * FROM {}", table.sql_name())), ["1\t5"]);
}

#[test]
fn ten_thousand_tables_and_ddls_are_paged_and_searched() {
    let mut stage = Stage::new();
    stage.server.exec("CREATE DATABASE wide");
    let mut log = Log::create(stage.log_dir(), Generation::V2);
    for number in 0..10_000 {
        let table = Table::new("wide", &format!("t{number:05}"), 1000 + number as i64, "id INT PRIMARY KEY");
        log.ddl(ts(2 * number + 1), &Ddl::create_table(&table, &table.create_table_sql()));
        log.insert(ts(2 * number + 2), &table, &row![1]);
    }
    log.finish(ts(0), ts(MINUTE));
    stage.play("manyTables", json!({}));
}

#[test]
fn a_job_is_spread_over_three_replicas_and_steered_by_keyboard() {
    const ROWS: i64 = 4000;
    let mut stage = Stage::new();
    let mut log = Log::create(stage.log_dir(), Generation::V2);
    for number in 0..6 {
        let table = Table::new("shop", &format!("t{number}"), 104 + number, "id INT PRIMARY KEY");
        stage.server.exec(&table.create_sql());
        (1..=ROWS).for_each(|id| log.insert(ts(MINUTE + number as u64), &table, &row![id]));
    }
    log.finish(ts(0), ts(2 * MINUTE));
    stage.replicas = 3;
    stage.play("spread", json!({}));
    for number in 0..6 {
        let found = stage.server.lines(&format!("SELECT COUNT(*), MIN(id), MAX(id) FROM shop.t{number}"));
        assert_eq!(found, [format!("{ROWS}\t1\t{ROWS}")]);
    }
}

#[test]
fn a_hundred_replicas_and_their_shares_are_paged_and_searched() {
    shop().play("hundredReplicas", json!({}));
}

#[test]
#[ignore = "takes the picture for the docs"]
fn portrait() {
    let mut stage = Stage::new();
    let workload = Workload::generate(&Spec { ddls: 4, ..Spec::new(Kind::Orders, 300_000) });
    workload.load_target(&stage.server);
    stage.storage = workload.uri();
    stage.replicas = 3;
    stage.play("portrait", json!({}));
    workload.assert_recovered(&stage.server);
}
