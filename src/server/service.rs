//! The calls of `RecoveryService`.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::{StreamExt, stream};
use prost::Message;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tonic::{Request, Status};

use super::call::{Answer, Answers, Call, Subject};
use super::intake::PerRole;
use super::{follow, lookups};
use crate::api::answers::{self, Rows};
use crate::api::{inspection, pb, requests, targets};
use crate::daemon::metrics::Metrics;
use crate::daemon::{self, Daemon, Job, Selection, places};
use crate::distributed::channel::{Moved, Reassignment};
use crate::error::{Error, Result};
use crate::model::TableName;
use crate::model::overrides::Guard;
use crate::settings::{Place, Role, Settings, is_name};
use crate::{recover, redact};

/// Calls that reach out to a storage or a target, or hold a whole report, at one time: so many for each role, and so
/// many seals.
const MAX_LOOKUPS: usize = 16;
/// How long the next part of an answer waits for its reader.
const READER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_PAGE_BYTES: usize = 3 << 20;
const MAX_REASON_BYTES: usize = 255;

#[derive(Clone)]
pub struct Service {
    settings: Arc<Settings>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) daemon: Arc<Daemon>,
    streams: Arc<Semaphore>,
    lookups: PerRole,
    seals: Arc<Semaphore>,
}

impl Service {
    pub fn new(settings: Arc<Settings>, metrics: Arc<Metrics>, daemon: Arc<Daemon>) -> Self {
        let streams = Arc::new(Semaphore::new(settings.max_streams as usize));
        let seals = Arc::new(Semaphore::new(MAX_LOOKUPS));
        Self { settings, metrics, daemon, streams, lookups: PerRole::new(MAX_LOOKUPS), seals }
    }

    fn begin<T>(&self, method: &'static str, request: Request<T>) -> Result<(Call, T), Status> {
        Call::begin(pb::recovery_service_server::SERVICE_NAME, method, &self.metrics, request)
    }

    pub(super) fn stream_permit(&self) -> Result<OwnedSemaphorePermit, Status> {
        let full =
            |_| Status::resource_exhausted(format!("max_streams: {} streams are open", self.settings.max_streams));
        self.streams.clone().try_acquire_owned().map_err(full)
    }

    /// The target that one of the three names, and the job if that is what names it.
    async fn target(
        &self,
        sink_uri: &str,
        name: &str,
        job_id: &str,
    ) -> Result<(SecretString, Option<Arc<Job>>), Status> {
        if job_id.is_empty() {
            return Ok((places::target(&self.settings, sink_uri, name)?, None));
        }
        if !sink_uri.is_empty() || !name.is_empty() {
            return Err(Error::invalid("job_id", "give a job or a target, not both").into());
        }
        let (sink_uri, job) = self.daemon.jobs.target_of(job_id).await?;
        Ok((sink_uri, Some(job)))
    }

    pub(super) fn lookup_permit(&self, call: &Call) -> Result<OwnedSemaphorePermit, Status> {
        self.lookups.take(call.caller.role, 1).ok_or_else(too_many_lookups)
    }
}

/// A URI makes the daemon connect to a host, or read a path, that the caller chose.
pub(super) fn check_storage(call: &Call, storage: &str) -> Result<(), Status> {
    let is_uri = !storage.is_empty() && !is_name(storage) && places::relay_id(storage).is_none();
    if is_uri { call.require_operator("storage: a URI") } else { Ok(()) }
}

fn too_many_lookups() -> Status {
    Status::resource_exhausted(format!("{MAX_LOOKUPS} such calls are under way; try again shortly"))
}

/// A task holds the parts and the permit, since a stream that nobody reads is never polled and could not time out.
pub(super) fn parts<T: Send + 'static>(parts: Vec<T>, permit: OwnedSemaphorePermit) -> Answers<T> {
    let ((sender, receiver), count) = (mpsc::channel(1), parts.len());
    tokio::spawn(async move {
        let _held = permit;
        for part in parts {
            if sender.send_timeout(part, READER_TIMEOUT).await.is_err() {
                return;
            }
        }
        let _ = timeout(READER_TIMEOUT, sender.closed()).await;
    });
    let next = |mut receiver: mpsc::Receiver<T>| async move {
        let part = receiver.recv().await.ok_or_else(|| Status::deadline_exceeded("the answer was read too slowly"));
        Some((part, receiver))
    };
    Box::pin(stream::unfold(receiver, next).take(count))
}

/// How many of `items` make a page: at least one, so that paging always gets on.
fn fitting<'a, T: Message + 'a>(items: impl Iterator<Item = &'a T>) -> usize {
    let mut bytes = 0;
    let fits = |item: &&'a T| {
        bytes += item.encoded_len();
        bytes <= MAX_PAGE_BYTES
    };
    items.take_while(fits).count().max(1)
}

#[tonic::async_trait]
impl pb::recovery_service_server::RecoveryService for Service {
    type StatusStream = Answers<pb::Job>;
    type GetReportStream = Answers<pb::Report>;
    type InspectStream = Answers<pb::InspectResponse>;

    async fn start_apply(&self, request: Request<pb::StartApplyRequest>) -> Answer<pb::Job> {
        let (call, mut request) = self.begin("StartApply", request)?;
        if request.validate_only {
            let validating = async {
                call.require_operator("StartApply")?;
                self.daemon.jobs.validate(&requests::spec(request)?).await?;
                Ok(pb::Job::default())
            };
            return call.answer(validating).await;
        }
        if request.job_id.is_empty() {
            request.job_id = uuid::Uuid::new_v4().to_string();
        }
        let (id, jobs, caller) = (request.job_id.clone(), self.daemon.jobs.clone(), call.caller.name.clone());
        let target = if request.target.is_empty() { &request.sink_uri } else { &request.target };
        let subject = Subject::job(&id, &request.storage, target).overriding(&request.overrides).with_options(&[
            ("no_ledger", request.no_ledger),
            ("skip_ddls", !request.skip_ddls.is_empty()),
            ("replace_ddls", !request.replace_ddls.is_empty()),
            ("skip_gtids", !request.skip_gtids.is_empty()),
            ("show_rows", request.show_rows),
            ("accounts", request.accounts),
            ("no_target_binlog", request.no_target_binlog),
        ]);
        call.audit_job(subject, async move {
            let (job, is_new) = jobs.start(&id, &requests::spec(request)?, &caller).await?;
            Ok(pb::Job { already_existed: !is_new, ..answers::snapshot(&job, Rows::Shown) })
        })
        .await
    }

    async fn status(&self, request: Request<pb::StatusRequest>) -> Answer<Self::StatusStream> {
        let (call, request) = self.begin("Status", request)?;
        call.answer(async {
            let job = self.daemon.jobs.watch(&request.job_id).await?;
            if !request.follow {
                let job = job.borrow().clone();
                return Ok(stream::iter([Ok(answers::snapshot(&job, call.rows()))]).boxed());
            }
            Ok(follow::snapshots(job, call.rows(), self.stream_permit()?).boxed())
        })
        .await
    }

    async fn cancel(&self, request: Request<pb::CancelRequest>) -> Answer<pb::Job> {
        let (call, request) = self.begin("Cancel", request)?;
        let jobs = self.daemon.jobs.clone();
        call.audit_job(Subject::job(&request.job_id, "", ""), async move {
            Ok(answers::snapshot(&*jobs.cancel(&request.job_id).await?, Rows::Shown))
        })
        .await
    }

    async fn resume(&self, request: Request<pb::ResumeRequest>) -> Answer<pb::Job> {
        let (call, request) = self.begin("Resume", request)?;
        let (id, jobs) = (request.job_id.clone(), self.daemon.jobs.clone());
        let subject = Subject::job(&id, "", "").overriding(&request.overrides).with_options(&[
            ("no_ledger", request.no_ledger),
            ("skip_ddls", !request.skip_ddls.is_empty()),
            ("replace_ddls", !request.replace_ddls.is_empty()),
            ("skip_gtids", !request.skip_gtids.is_empty()),
            ("show_rows", request.show_rows),
        ]);
        call.audit_job(subject, async move {
            Ok(answers::snapshot(&*jobs.resume(&id, requests::amendment(request)?).await?, Rows::Shown))
        })
        .await
    }

    async fn list_jobs(&self, request: Request<pb::ListJobsRequest>) -> Answer<pb::ListJobsResponse> {
        let (call, request) = self.begin("ListJobs", request)?;
        call.answer(async {
            daemon::check_labels(&request.labels)?;
            let size = requests::page_size(request.page_size, 50, 500);
            let before = (!request.page_token.is_empty()).then(|| request.page_token.parse());
            let states = std::collections::BTreeSet::from_iter(request.states);
            let selection = Selection {
                states: states.into_iter().map(requests::state).collect::<Result<_, _>>()?,
                labels: request.labels,
                before: before.transpose().map_err(|_| requests::bad_page_token())?,
                limit: size + 1,
            };
            let kinds: Vec<_> = request.modes.into_iter().map(requests::kind).collect::<Result<_>>()?;
            let found = self.daemon.jobs.list(selection, &kinds, answers::listed).await?;
            let size = size.min(fitting(found.iter().map(|(_, job)| job)));
            let next_page_token = if found.len() > size { found[size - 1].0.to_string() } else { String::new() };
            let jobs = found.into_iter().take(size).map(|(_, job)| job).collect();
            Ok(pb::ListJobsResponse { jobs, next_page_token })
        })
        .await
    }

    async fn list_tables(&self, request: Request<pb::ListTablesRequest>) -> Answer<pb::ListTablesResponse> {
        let (call, request) = self.begin("ListTables", request)?;
        call.answer(async {
            let decode =
                || serde_json::from_slice::<TableName>(&URL_SAFE_NO_PAD.decode(&request.page_token).ok()?).ok();
            let after = (!request.page_token.is_empty()).then(|| decode().ok_or_else(requests::bad_page_token));
            let after = after.transpose()?;
            let report = self.daemon.jobs.report(&request.job_id).await?;
            let wanted = request.name_contains.to_lowercase();
            let mut all = Vec::from_iter(&report.tables);
            all.retain(|table| table.name.to_string().to_lowercase().contains(&wanted));
            all.sort_by_key(|table| &table.name);
            let left = &all[all.partition_point(|table| Some(&table.name) <= after.as_ref())..];
            let page = left.iter().take(requests::page_size(request.page_size, 100, 1000));
            let mut tables: Vec<_> = page.map(|table| answers::table(table, call.rows())).collect();
            tables.truncate(fitting(tables.iter()));
            let next_page_token = match tables.len() < left.len() {
                true => URL_SAFE_NO_PAD.encode(serde_json::json!(left[tables.len() - 1].name).to_string()),
                false => String::new(),
            };
            Ok(pb::ListTablesResponse { tables, next_page_token, total_size: all.len() as u64 })
        })
        .await
    }

    async fn get_report(&self, request: Request<pb::GetReportRequest>) -> Answer<Self::GetReportStream> {
        let (call, request) = self.begin("GetReport", request)?;
        call.answer(async {
            let permit = self.lookup_permit(&call)?;
            let report = self.daemon.jobs.report(&request.job_id).await?;
            Ok(parts(answers::report_parts(answers::report(&report, call.rows())), permit))
        })
        .await
    }

    async fn read_meta(&self, request: Request<pb::ReadMetaRequest>) -> Answer<pb::ReadMetaResponse> {
        let (call, request) = self.begin("ReadMeta", request)?;
        call.answer(async {
            check_storage(&call, &request.storage)?;
            let _permit = self.lookup_permit(&call)?;
            Ok(lookups::read_meta(&self.daemon, request).await?)
        })
        .await
    }

    async fn inspect(&self, request: Request<pb::InspectRequest>) -> Answer<Self::InspectStream> {
        let (call, request) = self.begin("Inspect", request)?;
        call.answer(async {
            check_storage(&call, &request.storage)?;
            if !request.from_backup.is_empty() {
                call.require_operator("from_backup")?;
            }
            let permit = self.lookup_permit(&call)?;
            let found = lookups::inspect(&self.daemon, request, call.caller.role).await?;
            Ok(parts(inspection::parts(found), permit))
        })
        .await
    }

    async fn seal(&self, request: Request<pb::SealRequest>) -> Answer<pb::SealResponse> {
        let (call, request) = self.begin("Seal", request)?;
        let (service, caller) = (self.clone(), call.caller.name.clone());
        let target = if request.target.is_empty() { &request.sink_uri } else { &request.target }.clone();
        call.audit(Subject::job(&request.job_id, "", &target), async move {
            if request.reason.len() > MAX_REASON_BYTES {
                return Err(Error::invalid("reason", format_args!("is longer than {MAX_REASON_BYTES} bytes")).into());
            }
            let (sink_uri, job) = service.target(&request.sink_uri, &request.target, &request.job_id).await?;
            let warning = job.and_then(|job| job.warning_against_promotion());
            let _permit = service.seals.try_acquire().map_err(|_| too_many_lookups())?;
            let seal = recover::seal(&sink_uri, &caller, &redact::message(&request.reason)).await?;
            if !request.job_id.is_empty() && warning.is_none() {
                // The target is sealed whatever becomes of the note.
                let noted = service.daemon.jobs.note_seal(&request.job_id, seal.clone()).await;
                noted.unwrap_or_else(|error| tracing::warn!("the seal is not stored with its job: {}", error.cause));
            }
            Ok(pb::SealResponse { warning: warning.unwrap_or_default(), ..answers::seal(seal) })
        })
        .await
    }

    async fn get_target(&self, request: Request<pb::GetTargetRequest>) -> Answer<pb::GetTargetResponse> {
        let (call, request) = self.begin("GetTarget", request)?;
        call.answer(async {
            if !request.sink_uri.is_empty() {
                call.require_operator("sink_uri")?;
            }
            let (sink_uri, _) = self.target(&request.sink_uri, &request.target, &request.job_id).await?;
            let _permit = self.lookup_permit(&call)?;
            let mut answer = targets::answer(&recover::view_target(&sink_uri).await?);
            for writer in &mut answer.writers {
                writer.job_id = self.daemon.jobs.named_by(&writer.holder).await.unwrap_or_default();
            }
            Ok(answer)
        })
        .await
    }

    async fn clear_ledger(&self, request: Request<pb::ClearLedgerRequest>) -> Answer<pb::ClearLedgerResponse> {
        let (call, request) = self.begin("ClearLedger", request)?;
        let (service, target) =
            (self.clone(), if request.target.is_empty() { &request.sink_uri } else { &request.target });
        call.audit(Subject::job(&request.job_id, "", target), async move {
            let (sink_uri, _) = service.target(&request.sink_uri, &request.target, &request.job_id).await?;
            let _permit = service.seals.try_acquire().map_err(|_| too_many_lookups())?;
            recover::clear_ledger(&sink_uri).await?;
            Ok(pb::ClearLedgerResponse {})
        })
        .await
    }

    async fn list_replicas(&self, request: Request<pb::ListReplicasRequest>) -> Answer<pb::ListReplicasResponse> {
        let (call, _) = self.begin("ListReplicas", request)?;
        call.answer(async {
            let replicas = self.daemon.replicas().await?.into_iter().map(answers::replica).collect();
            Ok(pb::ListReplicasResponse { replicas })
        })
        .await
    }

    async fn move_table(&self, request: Request<pb::MoveTableRequest>) -> Answer<pb::MoveTableResponse> {
        let (call, request) = self.begin("MoveTable", request)?;
        let (id, jobs) = (request.job_id.clone(), self.daemon.jobs.clone());
        call.audit(Subject::job(&id, "", "").moving(&request.schema, &request.table, &request.replica), async move {
            let Moved { ranges, bytes } = jobs.steer(&id, requests::table_move(request)?).await?;
            Ok(pb::MoveTableResponse { ranges, bytes })
        })
        .await
    }

    async fn rebalance(&self, request: Request<pb::RebalanceRequest>) -> Answer<pb::RebalanceResponse> {
        let (call, request) = self.begin("Rebalance", request)?;
        let jobs = self.daemon.jobs.clone();
        call.audit(Subject::job(&request.job_id, "", ""), async move {
            let Moved { ranges, bytes } = jobs.steer(&request.job_id, Reassignment::Rebalance).await?;
            Ok(pb::RebalanceResponse { ranges, bytes })
        })
        .await
    }

    async fn get_server_info(&self, request: Request<pb::GetServerInfoRequest>) -> Answer<pb::GetServerInfoResponse> {
        let (call, _) = self.begin("GetServerInfo", request)?;
        let describe = |(name, place): (&String, &Place)| {
            let location = place.uri.read(name).map(|uri| daemon::without_credentials(uri.expose_secret()));
            let (location, description) = (location.unwrap_or_default(), place.description.clone());
            pb::NamedPlace { name: name.clone(), location, description }
        };
        let relays = self.daemon.relays.records().map(|relay| pb::NamedPlace {
            name: format!("{}{}", places::RELAY_PREFIX, relay.id),
            location: relay.dir.display().to_string(),
            description: format!("The binlogs relayed from {}", relay.source),
        });
        let storages = self.settings.storages.iter().map(describe).chain(relays).collect();
        let role = if call.caller.role == Role::Operator { pb::Role::Operator } else { pb::Role::Viewer };
        let (load, replica) = (self.daemon.jobs.load(), self.daemon.replica_name());
        call.answer(async {
            Ok(pb::GetServerInfoResponse {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                caller: call.caller.name.clone(),
                role: role.into(),
                storages,
                sources: self.settings.sources.iter().map(describe).collect(),
                targets: self.settings.targets.iter().map(describe).collect(),
                allow_uris: self.settings.allow_uris,
                memory_limit_bytes: load.memory_limit,
                memory_reserved_bytes: load.memory_reserved,
                job_memory_limit_bytes: self.settings.job_memory_limit(),
                guards: Guard::ALL.iter().map(|guard| guard.1.to_owned()).collect(),
                can_spread: replica.is_some() && self.settings.exchange.is_some(),
                replica: replica.unwrap_or_default(),
            })
        })
        .await
    }
}
