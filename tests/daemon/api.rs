//! The shape of the API, and its answers to wrong requests.

use redoubt_kit::log::{Generation, Log, Table, ts};
use redoubt_kit::{row, scratch_dir, wait_until};
use serde_json::{Value, json};

use crate::harness::*;

/// A job that fails at once, for want of a log.
fn doomed(job_id: &str) -> Value {
    json!({ "job_id": job_id, "storage": "file:///no/such/log", "sink_uri": UNUSED_TARGET, "retry_deadline": "0s" })
}

#[test]
fn the_proto_files_pass_buf_lint() {
    let cache = scratch_dir();
    program("buf", &["lint"]).env("BUF_CACHE_DIR", cache.path()).run().assert_success();
}

#[test]
fn reflection_and_health_are_on_and_the_reference_page_lists_every_call() {
    let probes = format!("127.0.0.1:{}", redoubt_kit::free_port());
    let daemon = Daemon::start(&format!("health_listen = '{probes}'"));
    for version in ["v1", "v1alpha"] {
        let method = format!("grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
        let answer = daemon.curl(
            &format!("/{method}"),
            &["--http2-prior-knowledge", "-XPOST", "-H", "content-type: application/grpc"],
        );
        assert!(answer.contains("200") && !answer.contains("grpc-status: 12"), "{answer}");
    }
    let services = [SERVICE, RELAY_SERVICE, "redoubt.v1.BackupService", "redoubt.v1.UndoService"];
    for request in services.map(|service| json!({ "service": service }).to_string()) {
        assert!(daemon.grpcurl(&["-d", &request], &["grpc.health.v1.Health/Check"]).run().mentions("\"SERVING\""));
    }
    let probe = |path: &str| program("curl", &["-sSf", "--noproxy", "*", &format!("http://{probes}{path}")]).run();
    assert!(probe("/healthz").stdout == "serving\n" && probe("/metrics").mentions("404"));
    assert!(daemon.grpcurl(&[], &["describe", "redoubt.v1.StartApplyRequest"]).run().mentions("// Run every check"));

    let page = std::fs::read_to_string("docs/api.md").unwrap();
    let is_call = |line: &&str| line.contains("` | operator |") || line.contains("` | viewer |");
    let mut documented: Vec<_> = page.lines().filter(is_call).map(|line| line.split('`').nth(1).unwrap()).collect();
    documented.sort();
    let listed = services.map(|service| daemon.grpcurl(&[], &["list", service]).run().stdout).concat();
    let mut listed = Vec::from_iter(listed.lines().filter_map(|line| line.rsplit('.').next()));
    listed.sort();
    assert_eq!(documented, listed);
}

#[test]
fn the_reference_pages_example_recovers_a_database() {
    let server = mariadb();
    let shop = Shop::on(&server, "shop");
    let daemon =
        Daemon::start(&format!("storages.prod-redo.uri = '{}'\ntargets.dr.uri = '{}'", shop.uri, server.uri()));
    let page = std::fs::read_to_string("docs/api.md").unwrap();
    let example = page.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    let script = example.replace("127.0.0.1:7420", &daemon.address).replace("grpcurl", "\"$0\"");
    program("sh", &["-ec", &script, text(&redoubt_kit::tool("grpcurl"))]).run().assert_success();
    shop.assert_recovered(&server);
}

#[test]
fn a_repeated_start_returns_the_same_job_even_after_a_restart() {
    let mut daemon = Daemon::start("");
    let racing: Vec<_> = (0..4).map(|_| daemon.invoke("StartApply", doomed("j")).spawn()).collect();
    let created: Vec<_> =
        racing.into_iter().map(|call| call.wait().assert_success().json()[0]["createTime"].clone()).collect();
    assert!(created.iter().all(|time| *time == created[0]));
    let ended = daemon.ended("j", "FAILED");
    daemon.terminate();
    daemon.restart("");
    assert_eq!(
        (daemon.call("StartApply", doomed("j")), &ended["attempts"]),
        (with(ended.clone(), json!({ "alreadyExisted": true })), &1.into())
    );
    for change in [json!({ "verify": true }), json!({ "sink_uri": "mysql://root:other@127.0.0.1:1/" })] {
        daemon.refused("StartApply", with(doomed("j"), change), "AlreadyExists", "job_id");
    }
    let data = daemon.data_dir();
    let second = redoubt().command(["serve", "--listen", "127.0.0.1:0", "--data-dir", text(&data)]).run();
    second.assert_refused(&["another daemon"]);
}

#[test]
fn wrong_requests_name_the_field_repeat_no_password_and_leave_no_job() {
    let mut daemon = Daemon::start("memory_limit = '256MiB'");
    let secret = format!("mysql://root:{PASSWORD}@127.0.0.1:1/");
    for (field, value) in [
        ("job_id", json!(secret)),
        ("storage", json!("")),
        ("storage", json!(secret)),
        ("storage", json!("unknown-name")),
        ("sink_uri", json!("")),
        ("sink_uri", json!(secret.replace("mysql", "kafka"))),
        ("sink_uri", json!(format!("{secret}?worker-count=none"))),
        ("target", json!("dr")),
        ("memory_limit", json!("256")),
        ("memory_limit", json!("1MiB")),
        ("memory_limit", json!("1GiB")),
        ("labels", json!({ "": "x" })),
        ("until", json!({})),
        ("until", json!({ "gtid_set": secret })),
        ("before", json!({ "file": secret, "offset": 4 })),
        ("from", json!({ "time": "2026-12-20T14:30:00Z" })),
        ("from", json!({ "file": "binlog.000001" })),
        ("skip_gtids", json!([{ "tso": 5 }])),
        ("filter", json!(["@rules.txt"])),
        ("filter", json!(["no-dot"])),
        ("config", json!("[filter")),
        ("overrides", json!([secret])),
        ("retry_deadline", json!("soon")),
    ] {
        let output = daemon.refused("StartApply", with(doomed("j"), json!({ field: value })), "InvalidArgument", field);
        assert!(output.mentions(&format!("\"field\": \"{field}\"")) && !output.mentions(PASSWORD), "{output}");
    }
    let both = json!({ "dry_run": true, "verify_only": true });
    daemon.refused("StartApply", with(doomed("j"), both), "InvalidArgument", "verify_only");
    for method in ["Status", "Cancel", "Resume", "ListTables", "GetReport", "Seal"] {
        daemon.refused(method, json!({ "job_id": "j" }), "NotFound", "job_id");
    }
    daemon.refused("Status", json!({}), "InvalidArgument", "job_id");
    daemon.refused("ListJobs", json!({ "page_token": "x" }), "InvalidArgument", "page_token");
    daemon.refused("ListJobs", json!({ "states": [99] }), "InvalidArgument", "states");
    daemon.refused("ReadMeta", json!({ "storage": format!("file://{}", text(daemon.dir.path())) }), "NotFound", "meta");
    let large = daemon.dir.path().join("large.toml");
    std::fs::write(&large, "#".repeat(2 << 20)).unwrap();
    let start = daemon.jobs(&["start", "--storage", "s", "--target", "t", "--config", text(&large)]);
    start.run().assert_refused(&["config", "1 MiB"]);
    std::fs::write(&large, "#".repeat(1 << 20)).unwrap();
    let start = daemon.jobs(&["start", "--storage", "s", "--target", "t", "--config", text(&large)]);
    start.run().assert_refused(&["OUT_OF_RANGE", "1048576 bytes"]);
    assert!(daemon.grpc_web("StartApply", b"\xff\xff\xff", &[]).contains("grpc-status: 13"));
    assert!(daemon.curl("/nothing/here", &[]).starts_with("HTTP/1.1 404"));
    assert_eq!(daemon.call("ListJobs", json!({}))["jobs"], json!([]));
    assert!(!daemon.terminate().mentions(PASSWORD));
}

/// The names in all pages, and the number of pages.
fn all_pages(daemon: &Daemon, method: &str, request: Value, list: &str, name: &str) -> (Vec<String>, usize) {
    let (mut names, mut token) = (Vec::new(), json!(""));
    for pages in 1.. {
        let page = daemon.call(method, with(request.clone(), json!({ "page_token": token })));
        names.extend(
            page[list].as_array().unwrap().iter().map(|item| item.pointer(name).unwrap().as_str().unwrap().to_owned()),
        );
        token = page["nextPageToken"].clone();
        if token == "" {
            return (names, pages);
        }
    }
    unreachable!()
}

#[test]
fn jobs_are_listed_by_page_state_and_label_until_they_expire() {
    let mut daemon = Daemon::start("");
    for n in 0..5 {
        let labels = json!({ "labels": { "team": "dba", "odd": (n % 2).to_string() } });
        daemon.call("StartApply", with(doomed(&n.to_string()), labels));
        daemon.ended(&n.to_string(), "FAILED");
    }
    let list = |daemon: &Daemon, request| all_pages(daemon, "ListJobs", request, "jobs", "/jobId");
    assert_eq!(list(&daemon, json!({ "page_size": 2 })), (["4", "3", "2", "1", "0"].map(String::from).into(), 3));
    assert_eq!(
        list(&daemon, json!({ "labels": { "team": "dba", "odd": "1" }, "states": ["JOB_STATE_FAILED"] })).0,
        ["3", "1"]
    );
    assert!(list(&daemon, json!({ "states": ["JOB_STATE_RUNNING"] })).0.is_empty());
    daemon.terminate();
    daemon.restart("job_retention = '1s'");
    wait_until("the jobs to expire", || list(&daemon, json!({})).0.is_empty());
    daemon.call("StartApply", with(doomed("0"), json!({ "labels": { "team": "other" } })));
}

#[test]
fn a_job_with_many_tables_has_a_bounded_snapshot_and_pages_for_the_rest() {
    let (server, daemon, dir) = (mariadb(), Daemon::start(""), scratch_dir());
    let mut log = Log::create(dir.path(), Generation::V2);
    let first = Table::new("wide", "t000", 100, "id INT PRIMARY KEY");
    let names: Vec<_> = (0..120).map(|n| format!("t{n:03}")).collect();
    for (n, name) in names.iter().enumerate() {
        let table = first.renamed("wide", name).with_id(100 + n as i64);
        server.exec(&table.create_sql());
        log.insert(ts(1), &table, &row![1]);
    }
    log.finish(ts(0), ts(1));
    assert_eq!(number(&daemon.call("ReadMeta", json!({ "storage": log.uri() }))["range"]["resolved"]["tso"]), ts(1));
    assert_eq!(daemon.call("Inspect", json!({ "storage": log.uri() }))["tables"].as_array().unwrap().len(), 120);

    let started =
        daemon.jobs(&["start", "--job-id", "j", "--storage", &log.uri(), "--sink-uri", &server.uri(), "--wait"]).run();
    assert!(started.assert_success().mentions("wide.t119") && !started.mentions("cut short"));
    let job = daemon.ended("j", "SUCCEEDED");
    assert!(job["tables"].as_array().unwrap().len() <= 100 && job["report"]["truncated"] == true);
    let tables = |request| all_pages(&daemon, "ListTables", request, "tables", "/name/table");
    assert_eq!(tables(json!({ "job_id": "j", "page_size": 50 })), (names.clone(), 3));
    assert_eq!(tables(json!({ "job_id": "j", "name_contains": "WIDE.t11" })).0, names[110..]);
}
