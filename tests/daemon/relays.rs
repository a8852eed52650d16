//! The daemon's relays, against a real source.

use std::path::Path;

use redoubt_kit::source::{Load, Source};
use redoubt_kit::{Flavour, Invocation, scratch_dir, wait_until};
use serde_json::{Value, json};

use crate::harness::*;

/// Nothing listens there.
const ABSENT_SOURCE: &str = "mysql://root@127.0.0.1:1/";

fn source() -> Source {
    let source = Source::start(Flavour::MariaDb, &[]);
    source.exec("CREATE DATABASE shop; CREATE TABLE shop.seats (id INT PRIMARY KEY)");
    source
}

/// Settings that call it `prod`.
fn naming(source: &Source) -> String {
    format!("sources.prod.uri = '{}'\n", source.source_uri())
}

fn shop(more: Value) -> Value {
    with(json!({ "relay_id": "shop" }), more)
}

fn relays(daemon: &Daemon, args: &[&str]) -> Invocation {
    redoubt().command(["relays"]).args(args).env("REDOUBT_SERVER", &daemon.address)
}

#[track_caller]
fn once(daemon: &Daemon, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let mut relay = Value::Null;
    wait_until(what, || {
        relay = daemon.call("GetRelay", shop(json!({})));
        holds(&relay)
    });
    relay
}

#[track_caller]
fn caught_up(daemon: &Daemon, source: &Source) -> Value {
    once(daemon, "the relay to catch up", |relay| {
        assert!(relay["error"].is_null(), "{relay:#}");
        let end = source.position();
        // The relay takes stock of its files only once a second.
        relay["recoverableFrom"].is_string()
            && relay["position"]["file"] == end.file
            && number(&relay["position"]["offset"]) == end.offset
    })
}

#[track_caller]
fn assert_stage(relay: &Value, stage: &str, wanted: &str) {
    let expected = [stage, wanted].map(|stage| format!("RELAY_STAGE_{stage}"));
    assert_eq!(json!([relay["stage"], relay["wantedStage"]]), json!(expected), "{relay:#}");
}

fn sub_directory(relay: &Value) -> std::path::PathBuf {
    Path::new(relay["dir"].as_str().unwrap()).join(relay["subDirectory"].as_str().unwrap())
}

#[track_caller]
fn assert_copied(relay: &Value, source: &Source) {
    const IN_USE_FLAG: usize = 21;
    for name in source.files() {
        let [mut ours, mut theirs] =
            [&sub_directory(relay), source.binlog_dir()].map(|dir| std::fs::read(dir.join(&name)).unwrap());
        (ours[IN_USE_FLAG], theirs[IN_USE_FLAG]) = (0, 0);
        // MariaDB adds a checkpoint event to its newest file when it pleases.
        theirs.truncate(if relay["position"]["file"] == name {
            number(&relay["position"]["offset"]) as usize
        } else {
            usize::MAX
        });
        assert!(ours.starts_with(&theirs), "{name} differs");
    }
}

fn audit(daemon: &Daemon) -> Vec<String> {
    let words =
        |line: &Value| ["caller", "call", "relay_id", "outcome"].map(|key| line[key].as_str().unwrap()).join(" ");
    daemon.log().iter().filter(|line| line["message"] == "audit" && line["relay_id"].is_string()).map(words).collect()
}

#[test]
fn every_operation_works_over_grpcurl() {
    let source = source();
    let daemon = Daemon::start(&naming(&source));
    let start = shop(json!({ "source": "prod", "labels": { "team": "dba" } }));
    let started = daemon.call("StartRelay", start.clone());
    assert_stage(&started, "RUNNING", "RUNNING");
    assert_eq!(started["dir"], text(&daemon.data_dir().join("relays/shop")));
    assert_eq!(daemon.call("StartRelay", start)["createTime"], started["createTime"]);
    daemon.refused("StartRelay", shop(json!({ "source": "prod" })), "AlreadyExists", "another request");
    let watch = daemon.invoke("WatchRelay", shop(json!({}))).spawn();
    source.flush();
    source.exec("INSERT INTO shop.seats VALUES (1)");
    let relay = caught_up(&daemon, &source);
    assert_eq!(relay["position"]["gtidSet"], source.gtids());
    assert!(relay["recoverableFrom"].is_string() && relay["recoverableUntil"].is_string(), "{relay:#}");
    assert_copied(&relay, &source);
    let listed = |labels| daemon.call("ListRelays", json!({ "labels": labels }))["relays"].as_array().unwrap().len();
    assert_eq!([listed(json!({ "team": "dba" })), listed(json!({ "team": "web" }))], [1, 0]);

    daemon.refused("ResumeRelay", shop(json!({})), "FailedPrecondition", "is running");
    daemon.refused("MigrateRelay", shop(json!({})), "FailedPrecondition", "Pause it");
    assert_stage(&daemon.call("PauseRelay", shop(json!({}))), "PAUSED", "PAUSED");
    daemon.refused("PauseRelay", shop(json!({})), "FailedPrecondition", "not running");
    source.exec("INSERT INTO shop.seats VALUES (2)");
    let reloaded = daemon.call("ReloadRelay", shop(json!({ "keep": "7d" })));
    assert_stage(&reloaded, "PAUSED", "PAUSED");
    assert_eq!([&reloaded["keep"], &reloaded["position"]["gtidSet"]], [&json!("7d"), &relay["position"]["gtidSet"]]);
    daemon.call("ResumeRelay", shop(json!({})));
    assert_copied(&caught_up(&daemon, &source), &source);

    let purged = daemon.call("PurgeRelay", shop(json!({ "before": "2020-01-01T00:00:00Z" })));
    assert_eq!(purged["filesTotal"], "0");
    let purged = daemon.call("PurgeRelay", shop(json!({ "before_file": "bin.000002" })));
    assert_eq!(purged["files"], json!([format!("{}.000001/bin.000001", source.identity())]));
    assert!(!sub_directory(&relay).join("bin.000001").exists() && sub_directory(&relay).join("bin.000002").exists());

    // A source whose binlogs were reset pauses the relay, and a migration gets it going again.
    daemon.call("PauseRelay", shop(json!({})));
    source.exec("RESET MASTER; INSERT INTO shop.seats VALUES (3)");
    daemon.call("ResumeRelay", shop(json!({})));
    let failed = once(&daemon, "the error", |relay| !relay["error"].is_null());
    assert_stage(&failed, "PAUSED", "RUNNING");
    assert!(failed["error"]["code"].as_str().unwrap().starts_with("SOURCE_"), "{failed:#}");
    assert_eq!(daemon.metric(r#"redoubt_relay_stage{relay="shop",stage="failed"}"#), 1.0);
    let migrated = daemon.call("MigrateRelay", shop(json!({ "start_file": "bin.000001" })));
    assert_eq!(migrated["gap"]["subDirectory"], format!("{}.000002", source.identity()));
    daemon.call("ResumeRelay", shop(json!({})));
    let relay = caught_up(&daemon, &source);
    assert_copied(&relay, &source);
    assert_eq!(relay["gapsTotal"], "1");

    for _ in 0..2 {
        assert_stage(&daemon.call("StopRelay", shop(json!({}))), "STOPPED", "STOPPED");
    }
    assert_stage(watch.wait().assert_success().json().last().unwrap(), "STOPPED", "STOPPED");
    daemon.call("StopRelay", shop(json!({ "forget": true })));
    daemon.refused("GetRelay", shop(json!({})), "NotFound", "no relay shop");
    assert!(sub_directory(&relay).join("bin.000001").exists());
    assert!(!daemon.curl("/metrics", &[]).contains("relay=\"shop\""));
}

#[test]
fn the_wanted_stage_survives_a_kill_and_the_password_is_never_in_the_clear() {
    let source = source();
    let (uri, mut daemon) = (uri_with_password(&source), Daemon::start("log_level = 'debug'"));
    let load = Load::start(&source, "busy", 1);
    daemon.call("StartRelay", shop(json!({ "source_uri": uri })));
    load.wait_for(50);
    let mut said = daemon.kill().to_string();
    daemon.restart("");
    load.wait_for(load.commits() + 50);
    load.stop();
    assert_copied(&caught_up(&daemon, &source), &source);

    let paused = daemon.call("PauseRelay", shop(json!({})));
    said += &format!("{paused}{}", daemon.kill());
    source.exec("INSERT INTO shop.seats VALUES (1)");
    daemon.restart("");
    let relay = once(&daemon, "the files to be read", |relay| !relay["position"].is_null());
    assert_stage(&relay, "PAUSED", "PAUSED");
    assert_eq!(relay["position"], paused["position"]);
    daemon.call("ResumeRelay", shop(json!({})));
    let watch = daemon.invoke("WatchRelay", shop(json!({}))).spawn();
    wait_until("a snapshot", || !watch.stdout().is_empty());
    said += &daemon.terminate().to_string();
    assert!(watch.wait().mentions("Unavailable"));
    said += &String::from_utf8_lossy(&std::fs::read(daemon.data_dir().join("jobs.db")).unwrap());
    assert!(said.contains(&source.address().to_string()) && !said.contains(PASSWORD));

    // Under another key the request does not open, and starting it again goes on from the files.
    daemon.restart(&format!("store_key = '{}'", "k".repeat(32)));
    assert_eq!(daemon.call("GetRelay", shop(json!({})))["error"]["field"], "store_key");
    daemon.call("StopRelay", shop(json!({})));
    daemon.call("StartRelay", shop(json!({ "source_uri": uri })));
    assert_copied(&caught_up(&daemon, &source), &source);
}

#[test]
fn a_declared_relay_follows_the_settings_and_keeps_a_failover_through_a_restart() {
    let primary = source();
    let standby = primary.replica(&[]);
    let sources = format!("{}sources.standby.uri = '{}'\n", naming(&primary), standby.source_uri());
    let declared = format!("{sources}relays.shop = {{ source = 'prod' }}");
    let mut daemon = Daemon::start(&declared);
    assert_eq!(caught_up(&daemon, &primary)["declared"], true);
    assert_eq!(audit(&daemon), ["settings StartRelay shop Ok"]);
    daemon.refused("StopRelay", shop(json!({ "forget": true })), "FailedPrecondition", "declared");

    standby.catch_up(&primary);
    drop(primary);
    standby.promote();
    once(&daemon, "a retry", |relay| relay["retry"]["reason"].is_string());
    relays(&daemon, &["reload", "shop", "--source", "standby"]).run().assert_success();
    daemon.kill();
    daemon.restart(&declared);
    standby.exec("INSERT INTO shop.seats VALUES (1)");
    let relay = caught_up(&daemon, &standby);
    assert_eq!([&relay["source"], &relay["gapsTotal"]], ["standby", "0"]);
    assert_eq!(relay["subDirectory"], format!("{}.000002", standby.identity()));

    daemon.terminate();
    daemon.restart(&format!("{sources}relays.shop = {{ source = 'standby', keep = '9d' }}"));
    assert_eq!(caught_up(&daemon, &standby)["keep"], "9d");
    daemon.terminate();
    daemon.restart(&sources);
    assert_stage(&daemon.call("GetRelay", shop(json!({}))), "STOPPED", "STOPPED");
}

#[test]
fn a_viewer_only_looks_and_a_named_secret_goes_only_to_its_own_host() {
    let (source, files) = (source(), scratch_dir());
    let (uri, password) =
        (uri_with_password(&source).replace(&format!(":{PASSWORD}"), ""), files.path().join("password"));
    std::fs::write(&password, "not-yet").unwrap();
    let mut daemon = Daemon::start(&format!(
        "tokens.on-call = {{ role = 'operator', token = 'op' }}\ntokens.guest = {{ role = 'viewer', token = 'look' }}
         sources.prod = {{ uri = '{uri}', password = {{ file = {password:?} }} }}"
    ));
    daemon.log_in("op");
    daemon.call("StartRelay", shop(json!({ "source": "prod" })));
    let is_denied = |relay: &Value| relay["error"]["code"] == "SOURCE_DENIED";
    once(&daemon, "the refusal", is_denied);
    std::fs::write(&password, PASSWORD).unwrap();
    daemon.call("ReloadRelay", shop(json!({})));
    caught_up(&daemon, &source);
    // The same server would take the named source's password, if that were sent along.
    daemon.call("ReloadRelay", shop(json!({ "source_uri": uri })));
    once(&daemon, "the refusal", is_denied);
    daemon.refused("ReloadRelay", shop(json!({ "source": "prod", "source_uri": uri })), "InvalidArgument", "not both");

    daemon.log_in("look");
    let changes = ["StartRelay", "PauseRelay", "ResumeRelay", "ReloadRelay", "MigrateRelay", "PurgeRelay", "StopRelay"];
    for method in changes {
        daemon.refused(method, shop(json!({})), "PermissionDenied", "operator");
    }
    let [listed, info] = ["ListRelays", "GetServerInfo"].map(|method| daemon.call(method, json!({})));
    assert_eq!([&info["sources"][0]["name"], &info["storages"][0]["name"]], ["prod", "relay:shop"]);
    assert!(is_denied(&listed["relays"][0]) && !json!([listed, info, daemon.log()]).to_string().contains(PASSWORD));
    let audit = audit(&daemon);
    assert_eq!([&audit[0], &audit[3]], ["on-call StartRelay shop Ok", "on-call ReloadRelay shop InvalidArgument"]);
    assert_eq!(audit[4..], changes.map(|method| format!("guest {method} shop PermissionDenied")));
    daemon.log_in("wrong");
    assert!(relays(&daemon, &["list"]).run().mentions("UNAUTHENTICATED"));
}

#[test]
fn wrong_requests_and_settings_name_their_field_and_limits_hold() {
    let (root, outside) = (scratch_dir(), scratch_dir());
    std::os::unix::fs::symlink(outside.path(), root.path().join("link")).unwrap();
    let (within, file) = (|name: &str| root.path().join(name), |dir: &Path| format!("file://{}", text(dir)));
    let places = format!("sources.prod.uri = '{ABSENT_SOURCE}'\nstorages.dr.uri = '{}'\n", file(&within("archive")));
    let roots = format!("relay_roots = [{0:?}]\nfile_roots = [{0:?}]\n", root.path());
    let mut daemon = Daemon::start(&format!("{places}{roots}memory_limit = '160MiB'\nmax_relays = 3"));
    let request = |id: &str, more| with(json!({ "relay_id": id, "source": "prod" }), more);
    daemon.call("StartRelay", request("a", json!({ "dir": within("a"), "archive": "dr" })));
    let misplaced = format!("mysql://dr:{PASSWORD}@127.0.0.1:1/");
    for (more, code, words) in [
        (json!({ "relay_id": "../b" }), "InvalidArgument", "relay_id"),
        (json!({ "source": "" }), "InvalidArgument", "give source_uri or source"),
        (json!({ "source": misplaced }), "InvalidArgument", "it has: prod"),
        (json!({ "start": misplaced }), "InvalidArgument", "oldest or current"),
        (json!({ "start": "oldest", "start_file": "bin.000001" }), "InvalidArgument", "only one"),
        (json!({ "start_gtids": misplaced }), "InvalidArgument", "start_gtids"),
        (json!({ "keep": "7" }), "InvalidArgument", "keep:"),
        (json!({ "archive": "relay:a" }), "InvalidArgument", "archive:"),
        (json!({ "archive": "dr" }), "InvalidArgument", "overlaps the archive of relay a"),
        (json!({ "dir": within("a/inner") }), "InvalidArgument", "overlaps the dir of relay a"),
        (
            json!({ "dir": within("b"), "archive": file(&within("b/up")) }),
            "InvalidArgument",
            "apart from the relay's directory",
        ),
        (json!({ "dir": misplaced }), "PermissionDenied", "relay_roots"),
        (json!({ "dir": outside.path() }), "PermissionDenied", "relay_roots"),
        (json!({ "dir": within("link/b") }), "PermissionDenied", "relay_roots"),
        (json!({ "dir": daemon.data_dir().join("relays") }), "PermissionDenied", "relay_roots"),
        (json!({ "archive": file(outside.path()) }), "PermissionDenied", "file_roots"),
    ] {
        assert!(!daemon.refused("StartRelay", request("b", more), code, words).mentions(PASSWORD));
    }
    daemon.refused("PurgeRelay", json!({ "relay_id": "a" }), "InvalidArgument", "give one of");
    daemon.refused("ReloadRelay", json!({ "relay_id": "a", "min_free": "lots" }), "InvalidArgument", "min_free");
    assert_stage(&daemon.call("GetRelay", json!({ "relay_id": "a" })), "RUNNING", "RUNNING");

    daemon.call("StartRelay", request("b", json!({})));
    assert_eq!(daemon.metric("redoubt_memory_reserved_bytes"), f64::from(128 << 20));
    daemon.refused("StartRelay", request("c", json!({})), "ResourceExhausted", "memory_limit");
    let job = json!({ "storage": "relay:a", "sink_uri": UNUSED_TARGET, "memory_limit": "64MiB" });
    daemon.refused("StartApply", job, "InvalidArgument", "32MiB that the daemon's relays leave");
    daemon.refused("ReadMeta", json!({ "storage": "relay:z" }), "InvalidArgument", "no relay z");
    daemon.call("StopRelay", json!({ "relay_id": "b" }));
    daemon.call("StartRelay", request("c", json!({})));
    daemon.refused("StartRelay", request("d", json!({})), "ResourceExhausted", "max_relays");

    daemon.terminate();
    daemon.restart(&format!("{places}{roots}allow_uris = false"));
    for more in [json!({ "source_uri": ABSENT_SOURCE }), json!({ "archive": file(&within("other")) })] {
        daemon.refused(
            "ReloadRelay",
            with(json!({ "relay_id": "a" }), more),
            "PermissionDenied",
            "named in its settings",
        );
    }
    for (relay, words) in [
        ("source = 'absent'", "it has: prod"),
        (&format!("source = '{misplaced}'"), "relays.a.source"),
        ("source = 'prod', keep = 'long'", "relays.a: keep"),
        ("source = 'prod', kep = '1d'", "`kep`"),
    ] {
        std::fs::write(within("wrong.toml"), format!("{places}relays.a = {{ {relay} }}")).unwrap();
        let checked = redoubt().command(["serve", "--check", "--config", text(&within("wrong.toml"))]).run();
        checked.assert_refused(&[words]);
        assert!(!checked.mentions(PASSWORD));
    }
}

#[test]
fn the_command_line_drives_a_relay() {
    let source = source();
    let daemon = Daemon::start(&naming(&source));
    let run = |args: &str| relays(&daemon, &Vec::from_iter(args.split(' '))).run().assert_success().clone();
    run("start shop --source prod --start oldest --label team=dba");
    let follow = relays(&daemon, &["status", "shop", "--follow"]).spawn();
    source.flush();
    caught_up(&daemon, &source);
    let status = run("status shop");
    assert!(status.mentions(&source.gtids()) && status.mentions("from the storage relay:shop"), "{status}");
    assert!(run("list --label team=dba").stdout.lines().nth(1).unwrap().starts_with("shop   running  bin.000002:"));
    assert!(run("purge shop --inactive").mentions("Files removed: 1"));
    assert_stage(&run("pause shop --json").json()[0], "PAUSED", "PAUSED");
    source.flush();
    assert!(run("migrate shop --start current").mentions(".000002, to begin at bin.000003"));
    assert_eq!(run("reload shop --fill-gaps --json").json()[0]["fillGaps"], true);
    run("resume shop");
    caught_up(&daemon, &source);
    run("stop shop");
    assert!(follow.wait().assert_success().stdout.lines().last().unwrap().starts_with("stopped: bin.000003:"));

    let wrong = format!("mysql://nobody:{PASSWORD}@{}/", source.address());
    relays(&daemon, &["start", "other", "--source-uri", &wrong]).run();
    relays(&daemon, &["status", "other", "--follow"]).run().assert_refused(&["SOURCE_DENIED"]);
    assert!(redoubt().command(["completions", "bash"]).run().mentions("--abandon-job"));
}

#[test]
fn a_job_recovers_from_a_relay_whose_files_stay_until_it_has_succeeded_or_is_abandoned() {
    let (source, target, archive) = (source(), mariadb(), scratch_dir());
    target.exec("CREATE DATABASE shop; CREATE TABLE shop.seats (id INT PRIMARY KEY)");
    let from = json!({ "gtid_set": source.gtids() });
    let archived = format!("file://{}", text(archive.path()));
    let settings = format!("{}storages.dr.uri = '{archived}'\ntargets.dr.uri = '{}'", naming(&source), target.uri());
    let mut daemon = Daemon::start(&settings);
    daemon.call("StartRelay", shop(json!({ "source": "prod", "archive": "dr", "archive_lag": "1s" })));
    source.exec("INSERT INTO shop.seats VALUES (1); FLUSH BINARY LOGS; INSERT INTO shop.seats VALUES (2)");
    let first = sub_directory(&caught_up(&daemon, &source)).join("bin.000001");
    let size = |name: &String| source.binlog_dir().join(name).metadata().unwrap().len();
    once(&daemon, "the archive", |relay| {
        relay["archive"]["lagBytes"] == "0"
            && number(&relay["sizeBytes"]) == source.files().iter().map(size).sum::<u64>()
    });

    let mut block = target.connect();
    block.exec("BEGIN; INSERT INTO shop.seats VALUES (2)");
    let job = |id: &str, storage: &str| json!({ "job_id": id, "storage": storage, "target": "dr", "from": from });
    daemon.call("StartApply", job("lost", &archived));
    wait_for_blocked(&target, 1);
    let purge = shop(json!({ "inactive": true }));
    daemon.refused("PurgeRelay", purge.clone(), "FailedPrecondition", "unfinished job lost");
    let abandon = with(purge.clone(), json!({ "abandon_jobs": ["lost"] }));
    daemon.refused("PurgeRelay", abandon.clone(), "FailedPrecondition", "still queued or running");
    daemon.call("Cancel", json!({ "job_id": "lost" }));
    assert_eq!(daemon.ended("lost", "CANCELLED")["targetState"], "TARGET_STATE_PARTIAL");
    daemon.kill();
    daemon.restart(&settings);

    // Retention that would remove the first file at once has to wait too.
    daemon.call("ReloadRelay", shop(json!({ "min_free": "2TiB" })));
    daemon.call("StartApply", job("found", "relay:shop"));
    wait_for_blocked(&target, 1);
    assert_eq!(daemon.call("GetRelay", shop(json!({})))["pinnedBy"], json!(["lost", "found"]));
    block.exec("ROLLBACK");
    assert_eq!(daemon.ended("found", "SUCCEEDED")["storage"], "relay:shop");
    assert_eq!(target.lines("SELECT id FROM shop.seats"), ["1", "2"]);
    daemon.refused("StopRelay", shop(json!({ "forget": true })), "FailedPrecondition", "unfinished job lost");
    assert!(first.exists());
    assert_eq!(daemon.call("PurgeRelay", abandon)["relay"]["pinnedBy"], json!([]));
    assert!(!first.exists());
}

#[test]
fn an_archive_that_is_newly_set_on_a_stopped_relay_keeps_its_files_until_it_is_dropped() {
    let (source, archive) = (source(), scratch_dir());
    let daemon = Daemon::start(&format!("{}storages.dr.uri = 'file://{}'", naming(&source), text(archive.path())));
    source.flush();
    daemon.call("StartRelay", shop(json!({ "source": "prod" })));
    let sub = sub_directory(&caught_up(&daemon, &source));
    let (first, purge) = (sub.join("bin.000001"), shop(json!({ "inactive": true })));
    daemon.call("StopRelay", shop(json!({})));
    daemon.call("ReloadRelay", shop(json!({ "archive": "dr" })));
    daemon.call("PurgeRelay", purge.clone());
    assert!(first.exists());

    // Started anew without the archive, and with retention.
    daemon.call("ResumeRelay", shop(json!({})));
    caught_up(&daemon, &source);
    daemon.call("StopRelay", shop(json!({})));
    daemon.call("StartRelay", shop(json!({ "source": "prod", "min_free": "2TiB" })));
    once(&daemon, "the refusal", |relay| relay["error"].to_string().contains("was archived to"));
    assert!(first.exists());
    daemon.call("ReloadRelay", shop(json!({ "archive": "" })));
    wait_until("the file to go", || !first.exists());
}

#[test]
fn a_job_that_needs_the_archive_for_its_start_still_reaches_the_end_of_the_directory() {
    let (source, target, archive) = (source(), mariadb(), scratch_dir());
    target.exec("CREATE DATABASE shop; CREATE TABLE shop.seats (id INT PRIMARY KEY)");
    let from = json!({ "gtid_set": source.gtids() });
    source.exec("INSERT INTO shop.seats VALUES (1); DO SLEEP(1.1); FLUSH BINARY LOGS");
    let daemon = Daemon::start(&format!("{}storages.dr.uri = 'file://{}'", naming(&source), text(archive.path())));
    daemon.call("StartRelay", shop(json!({ "source": "prod", "archive": "dr", "archive_lag": "1s" })));
    let oldest = caught_up(&daemon, &source)["recoverableFrom"].clone();
    wait_until("a purge", || daemon.call("PurgeRelay", shop(json!({ "inactive": true })))["filesTotal"] == "1");
    daemon.call("ReloadRelay", shop(json!({ "archive_lag": "1h" })));
    std::thread::sleep(std::time::Duration::from_secs(2));
    source.exec("INSERT INTO shop.seats VALUES (2)");
    assert_eq!(caught_up(&daemon, &source)["recoverableFrom"], oldest);
    daemon
        .call("StartApply", json!({ "job_id": "a", "storage": "relay:shop", "sink_uri": target.uri(), "from": from }));
    daemon.ended("a", "SUCCEEDED");
    assert_eq!(target.lines("SELECT id FROM shop.seats"), ["1", "2"]);
}
