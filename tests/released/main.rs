//! What version 0.1.0 has stored must open whole, and its work must go on. `record` made the files in `0.1.0`, which never
//! change.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use redoubt_kit::daemon::{Daemon, program, text};
use redoubt_kit::source::Source;
use redoubt_kit::{Fixture, Flavour, Lease, Product, Server, scratch_dir, wait_until};
use serde_json::json;

const LAST_GTID: &str = "0-43301-7";

fn redoubt() -> Product {
    Product::at(env!("CARGO_BIN_EXE_redoubt"))
}

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/0.1.0").join(name)
}

fn uri(dir: &Path) -> String {
    format!("file://{}", dir.display())
}

fn server_with(dump: &str) -> Lease {
    let server = Server::lease(Flavour::MariaDb);
    server.exec(&fs::read_to_string(stored(dump)).unwrap());
    server
}

#[track_caller]
fn assert_shop(server: &Server, visits: &str) {
    let sums = "SELECT COUNT(*), SUM(n), (SELECT GROUP_CONCAT(n ORDER BY n) FROM shop.visits) FROM shop.orders";
    assert_eq!(server.lines(sums), [format!("9\t45\t{visits}")]);
}

#[test]
fn the_api_breaks_no_client() {
    let cache = scratch_dir();
    let against = stored("api.binpb");
    program("buf", &["breaking", "--against", text(&against)])
        .env("BUF_CACHE_DIR", cache.path())
        .run()
        .assert_success();
}

#[test]
fn a_half_finished_redo_job_goes_on() {
    for (dump, name) in [("killed-in-rows.sql", "keyless"), ("stopped-at-a-ddl.sql", "schema-changes")] {
        let (server, fixture) = (server_with(dump), Fixture::named(name));
        assert!(server.number("SELECT COUNT(*) FROM redoubt.progress WHERE NOT finished") > 0);
        redoubt().apply(&fixture.uri("tiflow"), &server.uri()).arg("--verify").run().assert_success();
        fixture.assert_recovered(&server);
    }
}

#[test]
fn a_half_finished_binlog_job_goes_on_from_its_bookmark() {
    let server = server_with("killed-in-a-slice.sql");
    let apply = || redoubt().apply(&uri(&stored("relay")), &server.uri()).arg("--verify");
    // Loading the record has created the tables anew, and the bookmark's times show that.
    apply().run().assert_refused(&["LEDGER_MISMATCH", "rebuilt"]);
    apply().args(["--override", "rebuilt"]).run().assert_success();
    assert_shop(&server, "1,1,2");
}

#[test]
fn a_relay_goes_on_in_its_directory_and_its_archive() {
    let copy = scratch_dir();
    assert!(
        Command::new("cp")
            .arg("-r")
            .args(["relay", "archive"].map(stored))
            .arg(copy.path())
            .status()
            .unwrap()
            .success()
    );
    let (dir, archive) = (copy.path().join("relay"), uri(&copy.path().join("archive")));
    // It stands for a replica of the recorded source that was promoted.
    let source = Source::start(Flavour::MariaDb, &[]);
    source.exec(&format!("CREATE DATABASE shop; CREATE TABLE shop.visits (n INT); RESET MASTER; SET GLOBAL gtid_binlog_state = '{LAST_GTID}'"));
    source.exec("INSERT INTO shop.visits VALUES (3)");
    let flags =
        ["--source-uri", &source.source_uri(), "--dir", text(&dir), "--archive", &archive, "--archive-lag", "100ms"];
    let mut relay = redoubt().command(["relay"]).args(flags).spawn();
    wait_until("the archive to have the new transaction", || {
        assert!(relay.is_running(), "{}", relay.stderr());
        redoubt().command(["meta", "--storage", &archive]).run().mentions(&source.last_gtid())
    });
    relay.kill();
    for storage in [uri(&dir), archive] {
        let target = Server::lease(Flavour::MariaDb);
        redoubt()
            .apply(&storage, &target.uri())
            .args(["--from", &format!("{}/bin.000001:4", first_epoch(&dir))])
            .run()
            .assert_success();
        assert_shop(&target, "1,1,2,3");
    }
}

fn first_epoch(dir: &Path) -> String {
    fs::read_to_string(dir.join("server-uuid.index")).unwrap().lines().next().unwrap().to_owned()
}

#[test]
fn both_job_stores_keep_their_jobs_and_relays() {
    for is_shared in [false, true] {
        let (server, fixture) = (server_with("jobs.sql"), Fixture::named("keyless"));
        server.exec(&fixture.text("target.sql"));
        let mut daemon = Daemon::new(redoubt(), &[]);
        let mut settings = format!(
            "store_key = 'a key for these records and nothing else'\nstorages.log.uri = '{}'\ntargets.standby.uri = '{}'\n",
            fixture.uri("tiflow"),
            server.uri()
        );
        if is_shared {
            settings += &format!("store = 'mysql://root@{}/jobs'", server.address());
        } else {
            fs::create_dir(daemon.data_dir()).unwrap();
            fs::copy(stored("jobs.db"), daemon.data_dir().join("jobs.db")).unwrap();
        }
        daemon.restart(&settings);

        assert_eq!(daemon.ended("done", "SUCCEEDED")["report"]["tables"][0]["name"]["table"], "ticks");
        assert!(
            redoubt()
                .command(["relays", "status", "copy", "--server", &daemon.address])
                .run()
                .assert_success()
                .mentions("stopped")
        );
        let same = json!({
            "job_id": "asked", "storage": "log", "target": "standby", "labels": { "team": "dba" }, "verify": true,
            "filter": ["plain.*"], "memory_limit": "32MiB",
        });
        assert_eq!(daemon.call("StartApply", same)["state"], "JOB_STATE_NEEDS_INPUT");
        daemon.call("Resume", json!({ "job_id": "asked", "overrides": ["keyless-at-checkpoint"] }));
        assert!(daemon.ended("asked", "SUCCEEDED")["report"]["tables"][0]["verification"].is_object());
        fixture.assert_recovered(&server);
    }
}

/// Made by `redoubt backup` on MariaDB 10.11, with no log beside it.
#[test]
fn a_backup_of_format_1_is_restored() {
    let (server, storage) = (Server::lease(Flavour::MariaDb), uri(&stored("").with_file_name("backup-1")));
    redoubt().command(["backups", "check", "--storage", &storage]).run().assert_success();
    let flags = ["restore", "--storage", &storage, "--sink-uri", &server.uri_with(""), "--filter", "shop.*"];
    redoubt().command(flags).run().assert_success();
    server.exec("INSERT INTO shop.orders () VALUES ()");
    let rows = server.lines("SELECT CONCAT_WS(' ', id, HEX(note), f + 0e0, state, twice) FROM shop.orders ORDER BY id");
    assert_eq!(rows, ["1 C3A90A27 1.2345677614212036 paid 8", "2", "3 14"]);
    assert_eq!(server.number("SELECT COUNT(*) FROM shop.notes"), 3);
}
