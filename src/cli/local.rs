//! The commands that run the engine in this process.

use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;
use serde_json::json;
use tracing::Instrument;

use super::args::{Apply, Ledger, LogFlags};
use super::flags::{Part, ResourceFlags};
use super::output::{Watcher, note, say, say_either, say_json, to_json};
use super::{Failure, Outcome, conclude, signals};
use crate::api::answers::{self, Rows};
use crate::api::{advice, inspection, pb, requests};
use crate::daemon::{self, Job, Spec, State};
use crate::error::{Error, Result};
use crate::model::options::JobKind;
use crate::quota::{GIB, Quota};
use crate::recover::{self, Context, LedgerView, LogRequest};
use crate::replay::progress::Progress;
use crate::settings::memory::default_quota;
use crate::settings::units::format_size;
use crate::{redact, telemetry};

const SAMPLE_EVERY: Duration = Duration::from_millis(200);

fn context(job_id: &str, resources: &ResourceFlags) -> Result<Context> {
    let memory_limit = match requests::memory_limit(&resources.memory_limit())? {
        Some(bytes) if !resources.is_hint() => bytes,
        wanted => default_quota(wanted.unwrap_or(GIB)),
    };
    Ok(Context {
        holder: daemon::holder(job_id),
        scratch_dir: resources.tmp_dir.as_ref().filter(|dir| !dir.is_empty()).map_or_else(scratch_dir, PathBuf::from),
        progress: Progress::new(Quota::new(memory_limit)),
        cancel: signals::stop_requested(),
    })
}

/// `/tmp` is often held in memory, which would defeat spilling.
fn scratch_dir() -> PathBuf {
    let on_disk =
        std::env::var_os("TMPDIR").is_none() && rustix::fs::access("/var/tmp", rustix::fs::Access::WRITE_OK).is_ok();
    if on_disk { "/var/tmp".into() } else { std::env::temp_dir() }
}

fn user() -> String {
    std::env::var("USER").unwrap_or_else(|_| format!("uid {}", rustix::process::getuid().as_raw()))
}

/// Runs `work` and shows its progress as that of `job`.
async fn watched<T: Send + 'static>(
    job: &mut Job,
    progress: &Progress,
    mut watcher: Option<Watcher>,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let mut work = std::pin::pin!(daemon::supervised(work));
    loop {
        if let Ok(outcome) = tokio::time::timeout(SAMPLE_EVERY, &mut work).await {
            job.observe(progress.snapshot());
            return outcome;
        }
        if let Some(watcher) = &mut watcher {
            watcher.show(|| {
                job.observe(progress.snapshot());
                answers::snapshot(job, Rows::Shown)
            });
        }
    }
}

pub async fn apply(flags: Apply, verify_only: bool, json: bool) -> Outcome {
    let spec = async {
        let mut request = flags.job.request().await?;
        (request.storage, request.sink_uri) = (flags.storage, flags.sink.sink_uri);
        request.verify_only |= verify_only;
        if request.replicas > 1 {
            let error = Error::invalid("replicas", "this command runs in one process; only daemons can share a job");
            return Err(error.with_next_step("Leave out --replicas, or give it to `redoubt jobs start`."));
        }
        requests::spec(request)
    };
    run_job(spec.await, flags.job.resources(), json).await
}

/// Runs a job of any kind here, and prints how it ended.
pub async fn run_job(spec: Result<Spec>, resources: &ResourceFlags, json: bool) -> Outcome {
    let id = format!("cli-{:.8}", uuid::Uuid::new_v4().to_string());
    let prepare = |spec: Spec| {
        let server = if spec.kind == JobKind::Backup { &spec.source_uri } else { &spec.sink_uri };
        let request = spec.request(spec.storage.as_str().into(), server.as_str().into())?;
        Ok((spec, request, context(&id, resources)?))
    };
    let (spec, request, context) = spec.and_then(prepare).map_err(|error| Failure::from(error).not_looked_at())?;
    let (progress, span) = (context.progress.clone(), telemetry::job_span(&id));
    let mut job = Job::new(id, &spec, request.kind, user(), progress.snapshot().quota_limit);
    job.begin();
    let work = async move { recover::run(&request, &context, None).await };
    let outcome = watched(&mut job, &progress, Some(Watcher::new(json)), work).instrument(span.clone()).await;
    job.end(outcome, Some(progress.report()));
    job.error.iter().for_each(|error| telemetry::mark_failed(&span, &error.code.name()));
    // No message limit applies here, so the error and the report are whole.
    let error = job.error.as_ref().map(|error| advice::for_job(error, usize::MAX));
    let report = job.report.take().map(|report| answers::report(&report, Rows::Shown));
    conclude(pb::Job { error, report, ..answers::snapshot(&job, Rows::Shown) }, json)
}

pub fn log_request(flags: LogFlags) -> Result<LogRequest> {
    let retry_deadline = requests::retry_deadline(&flags.retry_deadline.unwrap_or_default())?;
    Ok(LogRequest {
        storage: flags.storage.into(),
        changefeed: flags.changefeed.filter(|name| !name.is_empty()),
        retry_deadline: retry_deadline.unwrap_or(requests::LOOKUP_DEADLINE),
    })
}

pub async fn meta(flags: LogFlags, json: bool) -> Outcome {
    let log = log_request(flags)?;
    let extent = inspection::extent(daemon::supervised(async move { recover::read_meta(&log).await }).await?);
    say_either(json, "ReadMetaResponse", &extent, &extent);
    Ok(())
}

/// For work that is no job. With `--json` its one result is all that is printed.
pub async fn with_progress<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    resources: &ResourceFlags,
    json: bool,
    work: impl FnOnce(Context) -> F,
) -> Result<T> {
    let context = context("cli", resources)?;
    let progress = context.progress.clone();
    let mut job = Job { state: State::Running, ..Job::default() };
    watched(&mut job, &progress, (!json).then(|| Watcher::new(false)), work(context)).await
}

pub async fn inspect(flags: LogFlags, part: &Part, resources: &ResourceFlags, json: bool) -> Outcome {
    let request = requests::inspection(log_request(flags)?, part.request().await?)?;
    let work = async move |context| recover::inspect(&request, &context).await;
    let found = inspection::answer(with_progress(resources, json, work).await?);
    if json {
        say_json(&to_json("InspectResponse", &found))
    } else {
        say(found.to_string().trim_end())
    }
    Ok(())
}

pub async fn freeze(flags: LogFlags, to: String, resources: &ResourceFlags, json: bool) -> Outcome {
    let (log, place) = (log_request(flags)?, daemon::without_credentials(&to));
    let work = async move |context| recover::freeze(&log, &SecretString::from(to), &context).await;
    let recover::Frozen { meta, files, bytes } = with_progress(resources, json, work).await?;
    if json {
        let mut value = to_json("ReadMetaResponse", &inspection::extent(recover::Extent::Redo(meta)));
        (value["files"], value["sizeBytes"]) = (files.to_string().into(), bytes.to_string().into());
        say_json(&value);
    } else {
        say(format_args!("Copied {files} files ({}) of {} to {place}", format_size(bytes), meta.changefeed));
        say(format_args!("Range: {}", meta.range));
    }
    Ok(())
}

pub async fn ledger(command: Ledger, json: bool) -> Outcome {
    match command {
        Ledger::Show(sink) => show_ledger(recover::show_ledger(&sink.sink_uri.into()).await?, json),
        Ledger::Clear(sink) => {
            recover::clear_ledger(&sink.sink_uri.into()).await?;
            if json { say_json(&json!({ "cleared": true })) } else { say("The ledger is cleared") }
        }
        Ledger::Seal { sink, reason } => {
            let seal = recover::seal(&sink.sink_uri.into(), &user(), &redact::message(&reason)).await?;
            note_if_partial(seal.unfinished_tables);
            if json { say_json(&to_json("SealResponse", &answers::seal(seal))) } else { say(sealed(&seal)) }
        }
    }
    Ok(())
}

fn note_if_partial(unfinished_tables: u64) {
    if unfinished_tables > 0 {
        note(format_args!("The target is partial, with {unfinished_tables} unfinished tables. Do not use it."));
    }
}

fn sealed(seal: &recover::Seal) -> String {
    let colon = if seal.reason.is_empty() { "" } else { ": " };
    format!("Sealed by {} at {:.0}{colon}{}", seal.by, seal.at, redact::message(&seal.reason))
}

fn show_ledger(ledger: LedgerView, json: bool) {
    if json {
        let table = |table: &recover::LedgerTable| {
            let recover::LedgerTable { name, log, applied, stop, holder } = table;
            json!({ "name": name, "changefeed": log, "applied": applied, "stop": stop, "holder": holder })
        };
        let bookmark = |(name, from, reached): &(_, _, _)| json!({ "name": name, "from": from, "reached": reached });
        return say_json(&json!({
            "exists": ledger.exists,
            "seal": ledger.seal.map(|seal| to_json("SealResponse", &answers::seal(seal))),
            "tables": ledger.tables.iter().map(table).collect::<Vec<_>>(),
            "ddlsDone": ledger.ddls_done.to_string(),
            "ddlsInDoubt": ledger.ddls_in_doubt,
            "bookmarks": ledger.bookmarks.iter().map(bookmark).collect::<Vec<_>>(),
            "suspendedTriggers": ledger.suspended,
        }));
    }
    if !ledger.exists {
        return say("The target has no ledger");
    }
    say(ledger.seal.as_ref().map_or_else(|| "Not sealed".to_owned(), sealed));
    note_if_partial(ledger.tables.iter().filter(|table| table.holder.is_some()).count() as u64);
    say(format_args!("DDLs done: {}", ledger.ddls_done));
    ledger.ddls_in_doubt.iter().for_each(|ts| say(format_args!("DDL begun, outcome not recorded: {ts}")));
    for (name, from, reached) in &ledger.bookmarks {
        say(format_args!("{name}: replayed from {from} to {reached}"));
    }
    ledger.suspended.iter().for_each(|table| say(format_args!("Triggers suspended until a job finishes: {table}")));
    let Some(width) = ledger.tables.iter().map(|table| table.name.to_string().chars().count().clamp(5, 60)).max()
    else {
        return;
    };
    say(format_args!("\n{:width$}  {:18}  {:18}  CHANGEFEED", "TABLE", "APPLIED", "STOP"));
    for table in &ledger.tables {
        let holder =
            table.holder.as_ref().map(|holder| format!("  unfinished, last held by {holder}")).unwrap_or_default();
        let name = table.name.to_string();
        say(format_args!("{name:width$}  {:<18}  {:<18}  {}{holder}", table.applied, table.stop, table.log));
    }
}
