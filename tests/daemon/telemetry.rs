//! Logs, metrics and traces, as Prometheus and the OpenTelemetry Collector's receiver get them.

use std::collections::BTreeSet;
use std::time::Duration;

use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, Product, cache_dir, free_port, scratch_dir, wait_until};
use serde_json::{Value, json};

use crate::harness::*;

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Without those that only a protected server has, which are checked with the backups.
fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("redoubt_") && !word.starts_with("redoubt_protected_")).collect()
}

#[test]
fn the_alert_rules_fire_when_they_should() {
    program("promtool", &["check", "config", "examples/monitoring/prometheus.yml"]).run().assert_success();
    program("promtool", &["test", "rules", "examples/monitoring/alerts.test.yml"]).run().assert_success();
}

#[test]
fn prometheus_scrapes_the_documented_metrics_and_answers_the_dashboards_queries() {
    let (server, daemon, dir) = (mariadb(), Daemon::start(""), scratch_dir());
    let (source, archive) = (Source::start(Flavour::MariaDb, &[]), format!("file://{}/archive", text(dir.path())));
    source.exec("CREATE DATABASE relayed");
    daemon.call("StartRelay", json!({ "relay_id": "r", "source_uri": source.source_uri(), "archive": archive }));
    let read = |path: &str| std::fs::read_to_string(path).unwrap();
    let (config, alerts) = (dir.path().join("prometheus.yml"), read("examples/monitoring/alerts.yml"));
    let example = read("examples/monitoring/prometheus.yml").replace("127.0.0.1:7420", &daemon.address);
    std::fs::write(&config, example.replace("15s", "1s") + "global:\n  evaluation_interval: 1s\n").unwrap();
    std::fs::write(dir.path().join("alerts.yml"), &alerts).unwrap();
    let (address, data) = (format!("127.0.0.1:{}", free_port()), dir.path().join("data"));
    let flags = ["--config.file", text(&config), "--web.listen-address", &address, "--storage.tsdb.path", text(&data)];
    let _prometheus = program("prometheus", &flags).spawn();
    let query = |query: &str| {
        std::thread::sleep(Duration::from_millis(50));
        let (query, url) = (format!("query={query}"), format!("http://{address}/api/v1/query"));
        let answer = program("curl", &["-s", "--noproxy", "*", "--data-urlencode", &query, &url]).run().json().pop()?;
        answer["data"]["result"][0]["value"][1].as_str()?.parse::<f64>().ok()
    };
    wait_until("the first scrape", || query("redoubt_jobs_running") == Some(0.0));

    let (shop, absent) = (Shop::on(&server, "shop"), Shop::new("absent"));
    for (id, shop, state) in [("good-job", &shop, "SUCCEEDED"), ("bad-job", &absent, "FAILED")] {
        daemon.call("StartApply", shop.request(id, &server.uri()));
        daemon.ended(id, state);
        assert!(daemon.log().iter().any(|line| line["job_id"] == id && line["state"] == state.to_lowercase()));
    }
    wait_until("the alert", || query("ALERTS{alertname='RedoubtRecoveryFailed'}") == Some(1.0));
    // After a scrape that has timed out there are no values until the next.
    wait_until("the rows", || query("redoubt_rows_applied_total") == Some(Shop::CHANGES as f64));
    wait_until("the error", || query("redoubt_job_errors_total{code='TARGET_MISMATCH'}") == Some(1.0));
    let relayed =
        "redoubt_relay_transactions_total{relay='r'} + redoubt_relay_lag_bytes + redoubt_relay_archive_lag_bytes";
    wait_until("the relay to catch up", || query(relayed) == Some(1.0));
    let dashboard: Value = serde_json::from_str(&read("examples/monitoring/grafana.json")).unwrap();
    for target in list(&dashboard["panels"]).flat_map(|panel| list(&panel["targets"])) {
        let expression = target["expr"].as_str().unwrap().replace("$instance", ".*");
        let expression = expression.replace("$__rate_interval", "5m").replace("$__range", "1h");
        wait_until(&expression, || query(&expression).is_some());
    }

    let page = daemon.curl("/metrics", &[]);
    assert!(!page.contains("good-job") && !page.contains("seats"));
    let types = page.lines().filter(|line| line.starts_with("# TYPE")).collect::<Vec<_>>().join("\n");
    assert_eq!(metric_names(&types), metric_names(&read("docs/telemetry.md")));
    assert!(metric_names(&alerts).is_subset(&metric_names(&types)));
}

#[test]
fn a_callers_trace_continues_into_phases_tables_and_ddls() {
    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    const PARENT: &str = "00f067aa0ba902b7";
    let binary = cache_dir().join("otlp-receiver");
    let build = program("go", &["build", "-C", "tests/daemon/otlp-receiver", "-buildvcs=false", "-o", text(&binary)]);
    build.time_limit(Duration::from_secs(1200)).run().assert_success();
    let address = format!("127.0.0.1:{}", free_port());
    let receiver = Product::at(binary).command([&address]).spawn();
    wait_until("the receiver", || std::net::TcpStream::connect(&address).is_ok());

    let (server, endpoint) = (mariadb(), format!("http://{address}"));
    let (shop, local, sink_uri) = (Shop::on(&server, "shop"), Shop::on(&server, "local"), uri_with_password(&server));
    let mut daemon = Daemon::start_with("", &[("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint), ("OTEL_SERVICE_NAME", "dr")]);
    daemon.access.extend(["-H".to_owned(), format!("traceparent: 00-{TRACE}-{PARENT}-01")]);
    daemon.call("StartApply", shop.request("traced", &sink_uri));
    daemon.ended("traced", "SUCCEEDED");
    let other_trace = TRACE.replace('4', "5");
    let apply = redoubt().apply(&local.uri, &sink_uri).env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint);
    apply.env("TRACEPARENT", format!("00-{other_trace}-{PARENT}-01")).run().assert_success();
    daemon.terminate();

    let received = receiver.kill();
    assert!(received.mentions("redoubt.rows.applied") && received.mentions(r#"{"stringValue":"dr"}"#), "{received}");
    assert!(!received.mentions(PASSWORD) && !received.mentions("ann-private"));
    let batches = received.json();
    let scopes =
        batches.iter().flat_map(|batch| list(&batch["resourceSpans"])).flat_map(|one| list(&one["scopeSpans"]));
    let spans: Vec<_> = scopes.flat_map(|scope| list(&scope["spans"])).collect();
    for (trace, root) in [(TRACE, format!("{SERVICE}/StartApply")), (&other_trace, "command".to_owned())] {
        for name in ["phase", "table", "ddl"] {
            let span = spans.iter().find(|span| span["traceId"] == trace && span["name"] == name);
            let parent = |span: &&&Value| spans.iter().find(|other| other["spanId"] == span["parentSpanId"]);
            let line: Vec<_> = std::iter::successors(span, parent).collect();
            let [.., job, top] = line[..] else { panic!("no {name} span under a job of {root}") };
            assert_eq!(json!([job["name"], top["name"], top["parentSpanId"]]), json!(["job", root, PARENT]));
        }
    }
}

#[test]
fn a_collector_that_is_down_does_not_stop_a_recovery() {
    let (server, endpoint) = (mariadb(), format!("http://127.0.0.1:{}", free_port()));
    let shop = Shop::on(&server, "shop");
    let mut daemon = Daemon::start_with("", &[("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint)]);
    daemon.call("StartApply", shop.request("j", &server.uri()));
    daemon.ended("j", "SUCCEEDED");
    daemon.terminate();
    shop.assert_recovered(&server);
}
