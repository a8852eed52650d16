//! The daemon's metrics, for Prometheus and for OTLP. Every label takes its values from a fixed set: none holds a
//! job id, a table or a caller.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter, MeterProvider};
use opentelemetry_sdk::metrics::SdkMeterProvider;

use crate::error::{Error, Result};
use crate::model::snapshot::Snapshot;
use crate::telemetry::otlp;

/// What the daemon is doing at one instant.
#[derive(Debug, Default)]
pub struct Load {
    pub queued: u64,
    pub running: u64,
    pub interrupted: u64,
    pub with_warnings: u64,
    pub rows_left: u64,
    pub longest_wait_seconds: f64,
    pub longest_stall_seconds: f64,
    pub longest_ddl_seconds: f64,
    pub longest_eta_seconds: f64,
    pub memory_limit: u64,
    pub memory_reserved: u64,
    pub memory_used: u64,
    pub replicas: u64,
    pub is_lease_held: bool,
}

/// Name, description, and how to read it.
pub(super) type Reading<T, V> = (&'static str, &'static str, fn(&T) -> V);

const GAUGES: [Reading<Load, f64>; 15] = [
    ("redoubt.jobs.queued", "Jobs waiting for memory or a turn", |load| load.queued as f64),
    ("redoubt.jobs.running", "Jobs at work", |load| load.running as f64),
    ("redoubt.jobs.interrupted", "Recoveries that wait to be resumed", |load| load.interrupted as f64),
    ("redoubt.jobs.with_warnings", "Running jobs that show a warning", |load| load.with_warnings as f64),
    ("redoubt.rows.left", "Log changes that running jobs have yet to cover", |load| load.rows_left as f64),
    ("redoubt.longest_wait_seconds", "The longest that a queued job has waited", |load| load.longest_wait_seconds),
    ("redoubt.longest_stall_seconds", "The longest time without progress", |load| load.longest_stall_seconds),
    ("redoubt.longest_ddl_seconds", "The age of the oldest running DDL", |load| load.longest_ddl_seconds),
    ("redoubt.longest_eta_seconds", "The most time that a job's phase has left", |load| load.longest_eta_seconds),
    ("redoubt.memory.limit_bytes", "The quota that all jobs share", |load| load.memory_limit as f64),
    ("redoubt.memory.reserved_bytes", "The part of the quota that is reserved", |load| load.memory_reserved as f64),
    ("redoubt.memory.used_bytes", "The part of the quota that is in use", |load| load.memory_used as f64),
    ("redoubt.memory.resident_bytes", "The resident memory of the process", |_| resident_bytes()),
    ("redoubt.replicas.live", "Replicas that hold a lease, as last read", |load| load.replicas as f64),
    ("redoubt.lease.held", "1 while this replica may work", |load| f64::from(load.is_lease_held)),
];

const PROGRESS: [Reading<Snapshot, u64>; 5] = [
    ("redoubt.read_bytes", "Bytes of log read", |snapshot| snapshot.bytes_read),
    ("redoubt.rows.applied", "Log changes covered", |snapshot| snapshot.applied_rows),
    ("redoubt.rows.written", "Rows put and keys removed", |snapshot| snapshot.rows_written),
    ("redoubt.ddls.applied", "DDLs done with", |snapshot| snapshot.applied_ddls),
    ("redoubt.retries", "Faults of a storage or target that were retried", |snapshot| snapshot.retries),
];

pub struct Metrics {
    provider: SdkMeterProvider,
    registry: prometheus::Registry,
    pub(super) meter: Meter,
    progress: [Counter<u64>; PROGRESS.len()],
    jobs_ended: Counter<u64>,
    job_errors: Counter<u64>,
    job_seconds: Histogram<f64>,
    calls: Counter<u64>,
    denied: Counter<u64>,
    takeovers: Counter<u64>,
    leases_lost: Counter<u64>,
}

impl Metrics {
    /// Call within a runtime.
    pub fn new() -> Result<Self> {
        let registry = prometheus::Registry::new();
        let scraped = opentelemetry_prometheus::exporter().with_registry(registry.clone()).scope_info_enabled(false);
        let scraped = scraped.build().map_err(Error::internal)?;
        let mut builder = SdkMeterProvider::builder().with_resource(otlp::resource()).with_reader(scraped);
        match otlp::metric_exporter() {
            Ok(Some(exporter)) => builder = builder.with_periodic_exporter(exporter),
            Ok(None) => {}
            Err(fault) => tracing::warn!("metrics are not exported over OTLP: {fault}"),
        }
        let provider = builder.build();
        let meter = provider.meter("redoubt");
        let counter = |name, description| meter.u64_counter(name).with_description(description).build();
        let metrics = Self {
            progress: PROGRESS.map(|(name, description, _)| counter(name, description)),
            jobs_ended: counter("redoubt.jobs.ended", "Jobs that ended, by state and mode"),
            job_errors: counter("redoubt.job.errors", "Jobs that ended with an error, by its code"),
            job_seconds: meter
                .f64_histogram("redoubt.job.duration_seconds")
                .with_description("How long jobs ran, by mode")
                .with_boundaries(vec![1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 14400.0])
                .build(),
            calls: counter("redoubt.calls", "Calls of the API, by method and gRPC code"),
            denied: counter("redoubt.requests.denied", "Requests turned away, by reason"),
            takeovers: counter("redoubt.takeovers", "Jobs and relays taken over from a replica whose lease had ended"),
            leases_lost: counter("redoubt.lease.losses", "Times that this replica could not renew its lease"),
            provider,
            registry,
            meter,
        };
        // An alert on an increase misses the first event of a series that did not exist before.
        metrics.progressed(&Snapshot::default(), &Snapshot::default());
        for state in ["succeeded", "failed", "cancelled", "interrupted", "needs_input"] {
            for mode in ["apply", "dry_run", "verify", "backup", "restore", "drill", "undo_preview", "undo"] {
                metrics.jobs_ended.add(0, &[KeyValue::new("state", state), KeyValue::new("mode", mode)]);
            }
        }
        for reason in ["token", "role", "origin", "host"] {
            metrics.denied.add(0, &[KeyValue::new("reason", reason)]);
        }
        for kind in ["job", "relay"] {
            metrics.takeovers.add(0, &[KeyValue::new("kind", kind)]);
        }
        metrics.leases_lost.add(0, &[]);
        Ok(metrics)
    }

    pub fn observe(&self, load: impl Fn() -> Load + Send + Sync + 'static) {
        let load = Arc::new(load);
        for (name, description, read) in GAUGES {
            let load = load.clone();
            let gauge = self.meter.f64_observable_gauge(name).with_description(description);
            gauge.with_callback(move |gauge| gauge.observe(read(&load()), &[])).build();
        }
    }

    /// Counts what a job did between two snapshots, and tells whether it got any further.
    pub fn progressed(&self, before: &Snapshot, after: &Snapshot) -> bool {
        for (counter, (_, _, read)) in self.progress.iter().zip(PROGRESS) {
            counter.add(read(after).saturating_sub(read(before)), &[]);
        }
        let mark =
            |at: &Snapshot| (at.phase, at.work, at.bytes_read, at.applied_rows, at.rows_written, at.applied_ddls);
        mark(before) != mark(after)
    }

    pub fn job_ended(&self, state: &'static str, mode: &'static str, code: Option<String>, seconds: Option<f64>) {
        let mode = KeyValue::new("mode", mode);
        self.jobs_ended.add(1, &[KeyValue::new("state", state), mode.clone()]);
        if let Some(code) = code {
            self.job_errors.add(1, &[KeyValue::new("code", code)]);
        }
        if let Some(seconds) = seconds {
            self.job_seconds.record(seconds, &[mode]);
        }
    }

    pub fn called(&self, method: &'static str, code: tonic::Code) {
        self.calls.add(1, &[KeyValue::new("method", method), KeyValue::new("code", format!("{code:?}"))]);
    }

    pub fn denied(&self, reason: &'static str) {
        self.denied.add(1, &[KeyValue::new("reason", reason)]);
    }

    pub fn took_over(&self, kind: &'static str) {
        self.takeovers.add(1, &[KeyValue::new("kind", kind)]);
    }

    pub fn lost_lease(&self) {
        self.leases_lost.add(1, &[]);
    }

    /// Prometheus' text format.
    pub fn render(&self) -> String {
        prometheus::TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }

    /// Sends the last values. Blocks, so call it outside the runtime.
    pub fn shut_down(&self) {
        let (provider, (done, wait)) = (self.provider.clone(), std::sync::mpsc::channel());
        // The SDK's own timeout is longer than a shutdown should wait for a collector that is gone.
        std::thread::spawn(move || done.send(provider.shutdown().is_ok()));
        let _ = wait.recv_timeout(otlp::FLUSH_TIMEOUT);
    }
}

fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse().ok());
    kib.unwrap_or(0.0) * 1024.0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::snapshot::Phase;
    use crate::quota::{MIB, Quota};
    use crate::replay::progress::Progress;

    #[tokio::test]
    async fn folding_and_verifying_count_as_progress() {
        let (metrics, progress) = (Metrics::new().unwrap(), Progress::new(Quota::new(MIB)));
        for phase in [Phase::Folding, Phase::Verifying] {
            progress.enter(phase, 10);
            let before = progress.snapshot();
            assert!(!metrics.progressed(&before, &progress.snapshot()));
            progress.advance(1, 0);
            assert!(metrics.progressed(&before, &progress.snapshot()));
        }
    }
}
