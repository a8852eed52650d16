//! A client that knows only the data in an error can follow its advice.

use redoubt_kit::log::{Ddl, Generation, Log, Table, ts};
use redoubt_kit::{row, scratch_dir};
use serde_json::{Value, json};

use crate::harness::*;

/// Makes the call of the remedy whose meaning begins with `words`, with `value` for the field that it asks for.
#[track_caller]
fn follow(daemon: &Daemon, job: &Value, code: &str, words: &str, value: Value) {
    assert_eq!(job["error"]["code"], code, "{job:#}");
    let mut remedies = job["error"]["remedies"].as_array().unwrap().iter();
    let remedy = remedies.find(|remedy| remedy["meaning"].as_str().unwrap().starts_with(words));
    let remedy = remedy.unwrap_or_else(|| panic!("no remedy {words:?}: {job:#}"));
    let mut request: Value = serde_json::from_str(remedy["json"].as_str().unwrap()).unwrap();
    request["job_id"] = job["jobId"].clone();
    if let Some(field) = remedy["input"].as_str().filter(|field| !field.is_empty()) {
        request[field] = value;
    }
    daemon.call(remedy["call"].as_str().unwrap(), request);
}

#[test]
fn one_job_is_led_from_each_error_to_the_next_and_then_to_success() {
    let (server, daemon, dir) = (mariadb(), Daemon::start(""), scratch_dir());
    let visits = Table::new("app", "visits", 100, "id INT PRIMARY KEY, at TIMESTAMP NULL");
    server.exec(&visits.create_sql());
    for (changefeed, id) in [("dr", 1), ("other", 2)] {
        let mut log = Log::create(dir.path(), Generation::V2);
        log.changefeed = changefeed.to_owned();
        log.insert(ts(1), &visits, &row![id, "2026-06-01 12:00:00"]);
        log.ddl(ts(2), &Ddl::alter(250, &visits, "FROBNICATE TABLE visits"));
        log.finish(ts(0), ts(3));
    }
    let (storage, until) = (format!("file://{}", text(dir.path())), json!({ "tso": ts(9).to_string() }));
    daemon.call(
        "StartApply",
        json!({ "job_id": "a", "storage": storage, "sink_uri": server.uri_with(""), "until": until }),
    );
    let stopped = || daemon.follow("a").run().json().pop().unwrap();
    let mut seen = Vec::new();
    for _ in 0..6 {
        let job = stopped();
        let Some(code) = job["error"]["code"].as_str() else { break };
        let (words, value) = match (code, job["error"]["field"].as_str().unwrap()) {
            ("LOG_AMBIGUOUS", _) => ("To use default/dr", Value::Null),
            (_, "until") => ("To recover to the end", Value::Null),
            ("TIME_ZONE", _) => ("To name the zone", json!("UTC")),
            _ => ("To leave it out", Value::Null),
        };
        follow(&daemon, &job, code, words, value);
        seen.push(words);
    }
    daemon.ended("a", "SUCCEEDED");
    assert_eq!(seen.len(), 4, "{seen:?}");
    assert_eq!(server.lines("SELECT id, UNIX_TIMESTAMP(at) FROM app.visits"), ["1\t1780315200"]);
}

#[test]
fn a_target_tells_its_own_state_and_a_call_tells_whether_its_job_is_new() {
    let (server, daemon) = (mariadb(), Daemon::start(""));
    let (shop, uri) = (Shop::on(&server, "shop"), server.uri());
    let target = || daemon.call("GetTarget", json!({ "sink_uri": uri }));
    daemon.call("StartApply", with(shop.request("a", &uri), json!({ "validate_only": true })));
    daemon.refused("Status", json!({ "job_id": "a" }), "NotFound", "no job a");
    assert_eq!(target()["state"], "LEDGER_STATE_EMPTY");
    assert_eq!(server.lines("SHOW DATABASES LIKE 'redoubt'"), [""; 0]);

    let block = shop.block(&server);
    let existed = [(); 2].map(|()| daemon.call("StartApply", shop.request("a", &uri))["alreadyExisted"].clone());
    assert_eq!(existed, [false, true]);
    wait_for_blocked(&server, 1);
    assert_eq!([&target()["state"], &target()["writers"][0]["jobId"]], ["LEDGER_STATE_BEING_WRITTEN", "a"]);
    daemon.refused("ClearLedger", json!({ "job_id": "a" }), "Aborted", "job a");
    daemon.call("Cancel", json!({ "job_id": "a" }));
    daemon.ended("a", "CANCELLED");
    block.release();
    assert_eq!(target()["state"], "LEDGER_STATE_PARTIAL");

    daemon.call("StartApply", shop.request("b", &uri));
    daemon.ended("b", "SUCCEEDED");
    daemon.call("Seal", json!({ "job_id": "b", "reason": "promoted" }));
    let now = daemon.call("GetTarget", json!({ "job_id": "a" }));
    assert_eq!(
        [&now["state"], &now["writers"][0]["jobId"], &now["seal"]["reason"]],
        ["LEDGER_STATE_CONSISTENT", "b", "promoted"]
    );
    assert_eq!(number(&now["writers"][0]["reached"]["tso"]), Shop::END);
    daemon.call("ClearLedger", json!({ "job_id": "a" }));
    assert_eq!([&target()["state"], &target()["seal"]], [&json!("LEDGER_STATE_EMPTY"), &Value::Null]);
    shop.assert_recovered(&server);
}

#[test]
fn going_back_is_asked_at_each_resume_and_tables_at_two_points_are_not_consistent() {
    let (server, daemon, dir) = (mariadb(), Daemon::start(""), scratch_dir());
    let tables = [("a", 100), ("b", 101)].map(|(name, id)| Table::new("app", name, id, "id INT PRIMARY KEY"));
    let mut log = Log::create(dir.path(), Generation::V2);
    for table in &tables {
        server.exec(&table.create_sql());
        (1..=2).for_each(|id| log.insert(ts(id as u64), table, &row![id]));
    }
    log.finish(ts(0), ts(3));
    let request = |id: &str, more| with(json!({ "job_id": id, "storage": log.uri(), "sink_uri": server.uri() }), more);
    let succeed = |id: &str, more| {
        daemon.call("StartApply", request(id, more));
        daemon.ended(id, "SUCCEEDED");
        daemon.call("GetTarget", json!({ "job_id": id }))["state"].clone()
    };
    let early = json!({ "until": { "tso": ts(1).to_string() } });
    assert_eq!(succeed("all", early.clone()), "LEDGER_STATE_CONSISTENT");
    assert_eq!(succeed("one", json!({ "filter": ["app.a"] })), "LEDGER_STATE_UNEVEN");
    assert_eq!(succeed("rest", json!({})), "LEDGER_STATE_CONSISTENT");

    server.exec("RENAME TABLE app.b TO app.aside");
    daemon.call("StartApply", request("old", with(early, json!({ "overrides": ["go-back"] }))));
    daemon.ended("old", "FAILED");
    server.exec("RENAME TABLE app.aside TO app.b");
    daemon.call("Resume", json!({ "job_id": "old" }));
    follow(&daemon, &daemon.ended("old", "NEEDS_INPUT"), "NEEDS_INPUT", "To take the target back", Value::Null);
    daemon.ended("old", "SUCCEEDED");
    assert_eq!(server.lines("SELECT id FROM app.a UNION ALL SELECT id FROM app.b"), ["1", "1"]);
}
