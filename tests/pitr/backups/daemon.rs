//! A protected server in the daemon: its schedule, its drills, its readiness and who may do what.

use std::collections::BTreeSet;

use redoubt_kit::daemon::Daemon;
use redoubt_kit::{Flavour, scratch_dir, wait_until};
use serde_json::{Value, json};

use super::whole_state;
use crate::redoubt;
use crate::stage::{Borrowed, file_uri};

fn gauges(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("redoubt_protected_")).map(str::to_owned).collect()
}

#[test]
fn the_daemon_backs_up_and_drills_by_its_settings_and_tells_readiness() {
    let [source, scratch, standby] = [(); 3].map(|()| Borrowed::new(Flavour::MariaDb));
    source.exec("CREATE DATABASE shop; CREATE TABLE shop.t (id INT PRIMARY KEY); INSERT INTO shop.t VALUES (1)");
    scratch.exec("CREATE DATABASE mine; CREATE TABLE mine.t (id INT); INSERT INTO mine.t VALUES (7)");
    let (archive, untouched) = (scratch_dir(), whole_state(&scratch));
    let settings = format!(
        "[sources.prod]\nuri = '{}'\n[storages.archive]\nuri = '{}'\n[relays.shop]\nsource = 'prod'\narchive = 'archive'\n\
         [targets.scratch]\nuri = '{}'\nscratch = true\n[targets.standby]\nuri = '{}'\n\
         [tokens.ops]\nrole = 'operator'\ntoken = 'operator-token-0123456789'\n\
         [tokens.wall]\nrole = 'viewer'\ntoken = 'viewer-token-0123456789'\n\
         [protected.shop]\nstorage = 'relay:shop'\nsource = 'prod'\nbackup_every = '1h'\n\
         drill_target = 'scratch'\ndrill_every = '1h'\n",
        source.uri_with(""),
        file_uri(archive.path()),
        scratch.uri_with(""),
        standby.uri_with("")
    );
    let mut daemon = Daemon::new(redoubt(), &[]);
    daemon.restart(&settings);
    daemon.log_in("viewer-token-0123456789");
    let readiness = |daemon: &Daemon| daemon.call("GetReadiness", json!({}))["servers"][0].clone();
    wait_until("a drill", || readiness(&daemon)["lastTrial"].is_object());
    let ready = readiness(&daemon);
    assert!(
        ready["ready"] == true && ready["measured"] == true && ready["lastTrial"]["error"] == Value::Null,
        "{ready}"
    );
    assert!(ready["lossSeconds"].as_f64().unwrap() < 60.0, "{ready}");
    whole_state(&scratch).assert_same_as(&untouched);
    let metrics = daemon.curl("/metrics", &["-H", "authorization: Bearer viewer-token-0123456789"]);
    assert!(metrics.contains("redoubt_protected_ready{server=\"shop\"} 1\n"), "{metrics}");
    let named_in = |path: &str| gauges(&std::fs::read_to_string(path).unwrap());
    assert_eq!(gauges(&metrics), named_in("docs/telemetry.md"));
    assert!(named_in("examples/monitoring/alerts.yml").is_subset(&gauges(&metrics)));

    let id = daemon.call("ListBackups", json!({ "storage": "relay:shop" }))["backups"][0]["backup"]["id"].clone();
    let (delete, drill) =
        (json!({ "storage": "archive", "backup": id }), json!({ "storage": "archive", "target": "standby" }));
    daemon.refused("DeleteBackup", delete.clone(), "PermissionDenied", "operator");
    daemon.refused("StartDrill", drill.clone(), "PermissionDenied", "operator");
    daemon.log_in("operator-token-0123456789");
    daemon.refused("StartDrill", drill, "PermissionDenied", "do not mark standby as scratch");
    daemon.refused("DeleteBackup", delete, "FailedPrecondition", "last whole backup");

    // Nothing is due after a restart.
    daemon.terminate();
    daemon.restart(&settings);
    source.exec("INSERT INTO shop.t VALUES (2)");
    wait_until("a check", || readiness(&daemon)["ready"] == true);
    let restore = daemon.jobs(&["restore", "--storage", "relay:shop", "--target", "standby", "--wait"]);
    restore.env("REDOUBT_TOKEN", "operator-token-0123456789").run().assert_success();
    whole_state(&standby).assert_same_as(&whole_state(&source));
    let jobs = daemon.call("ListJobs", json!({}));
    let modes = Vec::from_iter(jobs["jobs"].as_array().unwrap().iter().map(|job| job["mode"].as_str().unwrap()));
    assert_eq!(modes, ["JOB_MODE_RESTORE", "JOB_MODE_DRILL", "JOB_MODE_BACKUP"]);
}
