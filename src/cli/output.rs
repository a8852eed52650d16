//! Results go to standard output; progress, logs and errors to standard error. With `--json`, standard output holds
//! only JSON, and the API's messages are spelled as grpcurl spells them.

use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressStyle};
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};

use crate::api::{self, pb, words};
use crate::settings::units::format_size;
use crate::sync::lock;

const LINE_EVERY: Duration = Duration::from_secs(3);
const JSON_EVERY: Duration = Duration::from_secs(1);
const BAR_STEPS: u64 = 1000;

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);
static OUTPUT_LOST: AtomicBool = AtomicBool::new(false);

/// Names and SQL come from logs, and must not be able to steer a terminal.
fn harmless(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

/// A reader that has gone, such as `head`, never stops a recovery.
pub fn write(bytes: &[u8]) {
    let mut stdout = std::io::stdout().lock();
    if stdout.write_all(bytes).and_then(|()| stdout.flush()).is_err_and(|error| error.kind() != ErrorKind::BrokenPipe) {
        OUTPUT_LOST.store(true, Relaxed);
    }
}

pub fn output_was_lost() -> bool {
    OUTPUT_LOST.load(Relaxed)
}

pub fn say(text: impl std::fmt::Display) {
    write(harmless(&format!("{text}\n")).as_bytes());
}

pub fn note(text: impl std::fmt::Display) {
    let _ = Stderr.write_all(harmless(&format!("{text}\n")).as_bytes());
}

pub fn say_json(value: &impl serde::Serialize) {
    write(format!("{}\n", serde_json::json!(value)).as_bytes());
}

/// A message of the API with `--json`, and otherwise `text`.
pub fn say_either(json: bool, name: &str, message: &impl prost::Message, text: impl std::fmt::Display) {
    if json { say_json(&to_json(name, message)) } else { say(text) }
}

/// A table, each column as wide as its widest cell.
pub fn columns<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = Vec::from_iter(std::iter::once(titles.map(str::to_owned)).chain(rows));
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = Vec::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")));
        cells.join("  ").trim_end().to_owned()
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}

/// `name` is the message's name in the API.
pub fn to_json(name: &str, message: &impl prost::Message) -> serde_json::Value {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(api::DESCRIPTORS).expect("the descriptors that the build made"));
    let descriptor = POOL.get_message_by_name(&format!("redoubt.v1.{name}")).expect("a message of the API");
    let message = DynamicMessage::decode(descriptor, &*message.encode_to_vec()).expect("a message of that name");
    let options = SerializeOptions::new().skip_default_fields(false);
    message.serialize_with_options(serde_json::value::Serializer, &options).unwrap_or_default()
}

/// Standard error, with the progress bar out of the way.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let write = || std::io::stderr().write_all(bytes).map(|()| bytes.len());
        let bar = lock(&BAR).clone();
        bar.map_or_else(write, |bar| bar.suspend(write))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Shows a job's progress: a bar on a terminal, and otherwise a line or a JSON value now and then.
pub struct Watcher {
    json: bool,
    bar: Option<ProgressBar>,
    shown_at: Instant,
}

impl Watcher {
    pub fn new(json: bool) -> Self {
        let is_terminal = std::io::stderr().is_terminal() && std::env::var("TERM").is_ok_and(|term| term != "dumb");
        let bar = (!json && is_terminal).then(|| {
            let style = ProgressStyle::with_template("[{bar:24}] {wide_msg}").expect("a valid template");
            ProgressBar::new(BAR_STEPS).with_style(style.progress_chars("=> "))
        });
        lock(&BAR).clone_from(&bar);
        Self { json, bar, shown_at: Instant::now() }
    }

    /// Asks for the snapshot only when one is due.
    pub fn show(&mut self, job: impl FnOnce() -> pb::Job) {
        if let Some(bar) = &self.bar {
            let job = job();
            bar.set_position((fraction(&job) * BAR_STEPS as f64) as u64);
            bar.set_message(harmless(&progress(&job)));
        } else if self.shown_at.elapsed() >= if self.json { JSON_EVERY } else { LINE_EVERY } {
            self.shown_at = Instant::now();
            if self.json { say_json(&to_json("Job", &job())) } else { note(progress(&job())) }
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        lock(&BAR).take();
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}

/// Changes are counted as done only once they are written. A job on binlogs reads again after it has written.
fn counts_changes(job: &pb::Job) -> bool {
    !matches!(job.mode(), pb::JobMode::DryRun | pb::JobMode::Verify) && job.phase() >= pb::Phase::Writing
        || job.applied_rows > 0
}

fn fraction(job: &pb::Job) -> f64 {
    let (done, all) =
        if counts_changes(job) { (job.applied_rows, job.total_rows) } else { (job.bytes_read, job.bytes_total) };
    (done as f64 / all.max(1) as f64).min(1.0)
}

pub fn state(job: &pb::Job) -> String {
    words(job.state().as_str_name(), "JOB_STATE_")
}

pub fn progress(job: &pb::Job) -> String {
    if job.state() == pb::JobState::Queued {
        return "queued".to_owned();
    }
    let mut parts = vec![match counts_changes(job) {
        true => format!("{} of {} changes", HumanCount(job.applied_rows), HumanCount(job.total_rows)),
        false if job.phase() < pb::Phase::Folding => {
            format!("{} of {}", format_size(job.bytes_read), format_size(job.bytes_total))
        }
        false if job.total_rows == 0 => format!("{} read", format_size(job.bytes_read)),
        false => format!("{} changes", HumanCount(job.total_rows)),
    }];
    if job.total_ddls > 0 {
        parts.push(format!("{} of {} DDLs", job.applied_ddls, job.total_ddls));
    }
    if job.rows_per_second > 0.0 {
        parts.push(format!("{}/s", HumanCount(job.rows_per_second as u64)));
    }
    let eta = job.eta_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.min(1e9)).ok());
    parts.extend(eta.map(|eta| format!("{} left", HumanDuration(eta))));
    parts.extend(job.running_ddl.iter().map(|ddl| format!("a DDL has run for {:.0} s", ddl.age_seconds)));
    parts.extend(job.warnings.first().filter(|warning| warning.starts_with("retrying")).cloned());
    format!("{}: {}", words(job.phase().as_str_name(), "PHASE_"), parts.join(", ")).replace('\n', " ")
}
