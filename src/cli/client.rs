//! `redoubt jobs`: a client of the daemon. Stopping it never stops a job.

use std::error::Error as _;
use std::time::{Duration, Instant};

use prost::Message;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code as Grpc, Status};
use tonic_types::StatusExt;

use super::args::{Daemon, JobState, Jobs, Queued, Start};
use super::flags::{pairs, read};
use super::output::{self, Watcher, note, say, say_either, say_json, to_json};
use super::{Failure, Outcome, conclude, replicas};
use crate::api::pb::backup_service_client::BackupServiceClient;
use crate::api::pb::recovery_service_client::RecoveryServiceClient;
use crate::api::pb::undo_service_client::UndoServiceClient;
use crate::api::{pb, words};
use crate::error::{Error, Result};

/// How long a wait outlasts a daemon that is restarting.
pub const RECONNECT_FOR: Duration = Duration::from_secs(60);

pub type Connection = InterceptedService<Channel, Headers>;
type Client = RecoveryServiceClient<Connection>;

#[derive(Clone)]
pub struct Headers(Vec<(&'static str, MetadataValue<Ascii>)>);

impl Interceptor for Headers {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, Status> {
        for (name, value) in &self.0 {
            request.metadata_mut().insert(*name, value.clone());
        }
        Ok(request)
    }
}

pub fn connect(daemon: &Daemon) -> Result<Connection> {
    let has_tls_flags = daemon.ca_file.is_some() || daemon.cert_file.is_some() || daemon.server_name.is_some();
    let url = match daemon.server.contains("://") {
        true => daemon.server.clone(),
        false => format!("{}://{}", if has_tls_flags { "https" } else { "http" }, daemon.server),
    };
    let is_tls = url.starts_with("https://");
    let endpoint = Endpoint::from_shared(url.clone()).ok().filter(|_| is_tls || url.starts_with("http://"));
    let mut endpoint = endpoint
        .ok_or_else(|| Error::invalid("server", "write HOST:PORT, http://HOST:PORT or https://HOST:PORT"))?
        .connect_timeout(Duration::from_secs(10))
        .timeout(Duration::from_secs(60))
        .http2_keep_alive_interval(Duration::from_secs(15));
    if is_tls {
        let mut tls = match &daemon.ca_file {
            Some(file) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read("ca_file", file)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some(name) = &daemon.server_name {
            tls = tls.domain_name(name.clone());
        }
        match (&daemon.cert_file, &daemon.key_file) {
            (Some(cert), Some(key)) => {
                tls = tls.identity(Identity::from_pem(read("cert_file", cert)?, read("key_file", key)?))
            }
            (None, None) => {}
            _ => return Err(Error::invalid("cert_file", "give --cert-file and --key-file together")),
        }
        let unusable =
            |error: tonic::transport::Error| format!("TLS cannot be set up: {}", error.source().unwrap_or(&error));
        endpoint = endpoint.tls_config(tls).map_err(|error| Error::invalid("server", unusable(error)))?;
    } else if has_tls_flags {
        return Err(Error::invalid("server", "starts with http://, so the TLS flags would go unused"));
    }
    let mut headers = Vec::new();
    let from_file = daemon.token_file.as_deref().map(|file| read("token_file", file)).transpose()?;
    if let Some(token) = from_file.or_else(|| std::env::var("REDOUBT_TOKEN").ok()) {
        let value = format!("Bearer {}", token.trim()).parse();
        headers.push(("authorization", value.map_err(|_| Error::invalid("token_file", "the token is not one line"))?));
    }
    headers.extend(std::env::var("TRACEPARENT").ok().and_then(|parent| Some(("traceparent", parent.parse().ok()?))));
    Ok(InterceptedService::new(endpoint.connect_lazy(), Headers(headers)))
}

/// The connection failed, as opposed to the daemon answering with an error.
pub fn is_disconnection(status: &Status) -> bool {
    status.code() == Grpc::Unavailable || status.source().is_some()
}

/// The libraries tell these faults apart only in their words.
fn connection_advice(fault: &str) -> &'static str {
    if fault.contains("frame with invalid size") {
        "The daemon seems to use TLS: give --server with https://, and --ca-file for a CA of your own."
    } else if fault.contains("not valid for name") {
        "Give a name from the daemon's certificate as --server-name."
    } else {
        "Check --server, its scheme and the TLS flags."
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let (cause, next_step) = match std::iter::successors(status.source(), |error| (*error).source()).last() {
            Some(root) => (format!("no answer from the daemon: {root}"), connection_advice(&root.to_string())),
            None if status.code() == Grpc::Unimplemented => (
                status.message().to_owned(),
                "Check that --server is the daemon's listen address, not health_listen, and that the daemon is not older.",
            ),
            None if status.code() == Grpc::Unauthenticated => (status.message().to_owned(), "Give --token-file."),
            None => (status.message().to_owned(), ""),
        };
        let code = if is_disconnection(&status) { Grpc::Unavailable } else { status.code() };
        let may_pass = matches!(code, Grpc::Unavailable | Grpc::ResourceExhausted | Grpc::Internal | Grpc::Cancelled);
        let shout = |c: char| if c.is_ascii_uppercase() { format!("_{c}") } else { c.to_ascii_uppercase().to_string() };
        let grpc_name = || format!("{code:?}").chars().map(shout).collect::<String>()[1..].to_owned();
        // A call that is merely turned down has that reason, and its gRPC code says more.
        let reason = status.get_details_error_info().map(|info| info.reason);
        let error = pb::Error {
            code: reason.filter(|reason| reason != "INVALID_ARGUMENT").unwrap_or_else(grpc_name),
            cause,
            next_step: next_step.to_owned(),
            remedies: crate::api::status::remedies(&status),
            kind: if may_pass { pb::ErrorKind::Retryable } else { pb::ErrorKind::Refusal }.into(),
            ..Default::default()
        };
        Self { error: error.into(), target: None, is_in_json: false, report: None }
    }
}

impl Queued {
    /// The job's id and its labels.
    fn naming(&self) -> Result<(String, std::collections::BTreeMap<String, String>)> {
        Ok((self.job_id.clone().unwrap_or_default(), pairs("labels", "NAME=VALUE", &self.labels)?))
    }
}

/// One of the two is empty.
fn uri_or_name(given: String) -> [String; 2] {
    if crate::settings::is_name(&given) { [String::new(), given] } else { [given, String::new()] }
}

pub async fn run(command: Jobs, daemon: &Daemon, json: bool) -> Outcome {
    let mut client = Client::new(connect(daemon)?);
    let (job, wait) = match command {
        Jobs::Start(flags) => (client.start_apply(start_request(&flags).await?).await?.into_inner(), flags.queued.wait),
        Jobs::Backup { source, place, queued, job } => {
            let ((job_id, labels), [source_uri, source]) = (queued.naming()?, uri_or_name(source));
            let request = pb::StartBackupRequest { job_id, labels, source_uri, source, ..job.request(&place) };
            (BackupServiceClient::new(connect(daemon)?).start_backup(request).await?.into_inner(), queued.wait)
        }
        Jobs::Restore { target, place, queued, job } => {
            let ((job_id, labels), [sink_uri, target]) = (queued.naming()?, uri_or_name(target));
            let request = pb::StartRestoreRequest { job_id, labels, sink_uri, target, ..job.request(&place)? };
            (BackupServiceClient::new(connect(daemon)?).start_restore(request).await?.into_inner(), queued.wait)
        }
        Jobs::Undo { target, place, queued, job } => {
            let ((job_id, labels), [sink_uri, target]) = (queued.naming()?, uri_or_name(target));
            let request = pb::StartUndoRequest { job_id, labels, sink_uri, target, ..job.request(&place)? };
            (UndoServiceClient::new(connect(daemon)?).start_undo(request).await?.into_inner(), queued.wait)
        }
        Jobs::Drill { target, place, queued } => {
            let (job_id, labels) = queued.naming()?;
            let request =
                pb::StartDrillRequest { job_id, labels, target, storage: place.storage, ..Default::default() };
            (BackupServiceClient::new(connect(daemon)?).start_drill(request).await?.into_inner(), queued.wait)
        }
        Jobs::Resume { job_id, wait, resumable, choices } => {
            let (backup, into) = (choices.backup.unwrap_or_default(), choices.into.unwrap_or_default());
            let request = pb::ResumeRequest {
                job_id,
                backup,
                into,
                skip_accounts: choices.skip_accounts,
                ..resumable.request().await?
            };
            (client.resume(request).await?.into_inner(), wait)
        }
        Jobs::Cancel { job_id } => {
            describe(&client.cancel(pb::CancelRequest { job_id }).await?.into_inner(), json);
            return Ok(());
        }
        Jobs::Status { job_id, follow: true } => return follow(&mut client, &job_id, false, json).await,
        Jobs::Status { job_id, follow } => {
            let mut snapshots = client.status(pb::StatusRequest { job_id, follow }).await?.into_inner();
            let job = snapshots.message().await?.ok_or_else(|| Error::internal("the daemon sent no snapshot"))?;
            describe(&with_whole_report(&mut client, job).await, json);
            return Ok(());
        }
        Jobs::Move { job_id, table, schema, to } => {
            let moved = client.move_table(replicas::move_request(job_id, schema, &table, to)?).await?.into_inner();
            say_either(json, "MoveTableResponse", &moved, replicas::moved(moved.ranges, moved.bytes));
            return Ok(());
        }
        Jobs::Rebalance { job_id } => {
            let moved = client.rebalance(pb::RebalanceRequest { job_id }).await?.into_inner();
            say_either(json, "RebalanceResponse", &moved, replicas::moved(moved.ranges, moved.bytes));
            return Ok(());
        }
        Jobs::List { states, labels, limit } => return list(&mut client, &states, &labels, limit, json).await,
    };
    if job.already_existed {
        note(format_args!(
            "The job {} exists already, so nothing new was started; it is {}",
            job.job_id,
            output::state(&job)
        ));
    }
    say_either(json, "Job", &job, &job.job_id);
    if wait { follow(&mut client, &job.job_id, true, json).await } else { Ok(()) }
}

async fn start_request(flags: &Start) -> Result<pb::StartApplyRequest> {
    // A variable that serves the local commands must not get in the way of --target.
    let is_from_variable = |uri: &String| std::env::var("REDOUBT_SINK_URI").is_ok_and(|value| value == *uri);
    let sink_uri = flags.sink_uri.clone().filter(|uri| flags.target.is_none() || !is_from_variable(uri));
    let (job_id, labels) = flags.queued.naming()?;
    Ok(pb::StartApplyRequest {
        job_id,
        storage: flags.storage.clone(),
        sink_uri: sink_uri.unwrap_or_default(),
        target: flags.target.clone().unwrap_or_default(),
        labels,
        from_backup: flags.from_backup.clone().unwrap_or_default(),
        ..flags.job.request().await?
    })
}

/// Waits through a restart of the daemon, which resumes the job, once it has been heard of.
async fn follow(client: &mut Client, job_id: &str, mut is_heard_of: bool, json: bool) -> Outcome {
    let mut watcher = Watcher::new(json);
    let mut lost_at = None;
    let job = loop {
        let attempt = async {
            let request = pb::StatusRequest { job_id: job_id.to_owned(), follow: true };
            let mut snapshots = client.status(request).await?.into_inner();
            let mut was_live = false;
            while let Some(job) = snapshots.message().await? {
                (is_heard_of, lost_at) = (true, None);
                match job.state() {
                    pb::JobState::Queued | pb::JobState::Running => watcher.show(|| job),
                    pb::JobState::Interrupted if was_live => break,
                    _ => return Ok(job),
                }
                was_live = true;
            }
            Err(Status::unavailable("the daemon stopped before the job ended"))
        };
        let status = match attempt.await {
            Ok(job) => break job,
            Err(status) => status,
        };
        if !is_disconnection(&status) || !is_heard_of || lost_at.is_some_and(|at: Instant| at.elapsed() > RECONNECT_FOR)
        {
            // The job may have gone on since its last snapshot, so the target's state is not known.
            return Err(status.into());
        }
        if lost_at.is_none() {
            lost_at = Some(Instant::now());
            note(format_args!("Lost the daemon; trying again for {} s", RECONNECT_FOR.as_secs()));
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    };
    drop(watcher);
    conclude(with_whole_report(client, job).await, json)
}

/// The outcome is known by now, so a failure here leaves the short report, which says that it is short.
async fn with_whole_report(client: &mut Client, mut job: pb::Job) -> pb::Job {
    if job.report.as_ref().is_some_and(|report| report.truncated) {
        let whole = async {
            let request = pb::GetReportRequest { job_id: job.job_id.clone() };
            let mut parts = client.get_report(request).await.ok()?.into_inner();
            let (mut whole, mut text) = (pb::Report::default(), String::new());
            while let Some(part) = parts.message().await.ok()? {
                text += &part.text;
                whole.merge(&*part.encode_to_vec()).ok()?;
            }
            Some(pb::Report { text, ..whole })
        };
        job.report = whole.await.or(job.report);
    }
    job
}

fn describe(job: &pb::Job, json: bool) {
    if json {
        return say_json(&to_json("Job", job));
    }
    say(format_args!("Job:      {}\nState:    {}", job.job_id, output::state(job)));
    say(format_args!("Storage:  {}\nTarget:   {} ({})", job.storage, job.target, job.target_state()));
    say(format_args!("Progress: {}", output::progress(job)));
    if job.attempts > 1 {
        let owner = if job.owner.is_empty() { String::new() } else { format!("; the last on {}", job.owner) };
        say(format_args!("Attempts: {} ({} interrupted){owner}", job.attempts, job.interruptions));
    }
    if !job.shares.is_empty() {
        say(format_args!("\n{}", replicas::shares(job)));
    }
    match job.report.as_ref().filter(|report| !report.text.is_empty()) {
        Some(report) => say(format_args!("\n{}", report.text.trim_end())),
        None => job.warnings.iter().for_each(|warning| say(format_args!("Warning:  {warning}"))),
    }
    job.error.iter().for_each(|error| say(format_args!("\nError: {error}")));
}

async fn list(client: &mut Client, states: &[JobState], labels: &[String], limit: usize, json: bool) -> Outcome {
    let state = |state: &JobState| match state {
        JobState::Queued => pb::JobState::Queued,
        JobState::Running => pb::JobState::Running,
        JobState::Succeeded => pb::JobState::Succeeded,
        JobState::Failed => pb::JobState::Failed,
        JobState::Cancelled => pb::JobState::Cancelled,
        JobState::Interrupted => pb::JobState::Interrupted,
        JobState::NeedsInput => pb::JobState::NeedsInput,
    } as i32;
    let mut request = pb::ListJobsRequest {
        states: states.iter().map(state).collect(),
        labels: pairs("labels", "NAME=VALUE", labels)?,
        ..Default::default()
    };
    let (limit, mut jobs) = (if limit == 0 { usize::MAX } else { limit }, Vec::new());
    loop {
        request.page_size = u32::try_from(limit - jobs.len()).unwrap_or(u32::MAX);
        let page = client.list_jobs(request.clone()).await?.into_inner();
        jobs.extend(page.jobs);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() || jobs.len() >= limit {
            break;
        }
    }
    let width = jobs.iter().map(|job| job.job_id.len()).max().unwrap_or(0).max(3);
    if !json {
        say(format_args!("{:width$}  {:11}  {:7}  {:20}  {:10}  TARGET", "JOB", "STATE", "MODE", "CREATED", "ROWS"));
    }
    for job in &jobs {
        if json {
            say_json(&to_json("Job", job));
            continue;
        }
        let created = job.create_time.map(|time| prost_types::Timestamp { nanos: 0, ..time }.to_string());
        let (id, state, created) = (&job.job_id, output::state(job), created.unwrap_or_default());
        let mode = words(job.mode().as_str_name(), "JOB_MODE_");
        let target = format!("{} ({})", job.target, words(job.target_state().as_str_name(), "TARGET_STATE_"));
        say(format_args!("{id:width$}  {state:11}  {mode:7}  {created:20}  {:<10}  {target}", job.applied_rows));
    }
    if !request.page_token.is_empty() {
        note("There are more; raise --limit to see them.");
    }
    Ok(())
}
