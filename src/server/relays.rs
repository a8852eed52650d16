//! The calls of `RelayService`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tonic::Request;

use super::call::{Answer, Answers, Call, Subject};
use super::service::Service;
use crate::api::pb::relay_service_server::{RelayService, SERVICE_NAME};
use crate::api::{pb, relays as messages};
use crate::daemon::relays::operation::Operation;
use crate::daemon::{self, Daemon, relays};
use crate::error::Result;

const SNAPSHOT_GAP: Duration = Duration::from_millis(500);

impl Service {
    fn begin_relay<T>(&self, method: &'static str, request: Request<T>) -> Result<(Call, T), tonic::Status> {
        Call::begin(SERVICE_NAME, method, &self.metrics, request)
    }
}

async fn operate(daemon: Arc<Daemon>, id: String, operation: Operation) -> Result<pb::Relay, tonic::Status> {
    Ok(messages::relay(daemon.operate(&id, operation).await?.relay))
}

#[tonic::async_trait]
impl RelayService for Service {
    type WatchRelayStream = Answers<pb::Relay>;

    async fn start_relay(&self, request: Request<pb::StartRelayRequest>) -> Answer<pb::Relay> {
        let (call, request) = self.begin_relay("StartRelay", request)?;
        let (id, daemon, caller) = (request.relay_id.clone(), self.daemon.clone(), call.caller.name.clone());
        let spec = messages::spec(request);
        let subject = Subject::relay(&id, spec.source(), &spec.plan.archive).with_options(&[
            ("keep", !spec.plan.keep.is_empty()),
            ("min_free", !spec.plan.min_free.is_empty()),
            ("keep_archived", !spec.plan.keep_archived.is_empty()),
            ("fill_gaps", spec.plan.fill_gaps),
        ]);
        call.audit(subject, operate(daemon, id, Operation::Start { spec: Box::new(spec), caller })).await
    }

    async fn pause_relay(&self, request: Request<pb::PauseRelayRequest>) -> Answer<pb::Relay> {
        let (call, request) = self.begin_relay("PauseRelay", request)?;
        let (id, daemon) = (request.relay_id, self.daemon.clone());
        call.audit(Subject::relay(&id, "", ""), operate(daemon, id, Operation::Pause)).await
    }

    async fn resume_relay(&self, request: Request<pb::ResumeRelayRequest>) -> Answer<pb::Relay> {
        let (call, request) = self.begin_relay("ResumeRelay", request)?;
        let (id, daemon) = (request.relay_id, self.daemon.clone());
        call.audit(Subject::relay(&id, "", ""), operate(daemon, id, Operation::Resume)).await
    }

    async fn reload_relay(&self, request: Request<pb::ReloadRelayRequest>) -> Answer<pb::Relay> {
        let (call, request) = self.begin_relay("ReloadRelay", request)?;
        let (id, daemon) = (request.relay_id.clone(), self.daemon.clone());
        let source = if request.source.is_empty() { &request.source_uri } else { &request.source };
        let subject = Subject::relay(&id, source, request.archive()).with_options(&[
            ("archive", request.archive.is_some()),
            ("keep", request.keep.is_some()),
            ("min_free", request.min_free.is_some()),
            ("keep_archived", request.keep_archived.is_some()),
            ("fill_gaps", request.fill_gaps.is_some()),
        ]);
        call.audit(subject, operate(daemon, id, Operation::Reload(messages::amendment(request)))).await
    }

    async fn migrate_relay(&self, request: Request<pb::MigrateRelayRequest>) -> Answer<pb::MigrateRelayResponse> {
        let (call, request) = self.begin_relay("MigrateRelay", request)?;
        let daemon = self.daemon.clone();
        let subject = Subject::relay(&request.relay_id, "", "").with_options(&[
            ("start", !request.start.is_empty()),
            ("start_file", !request.start_file.is_empty()),
            ("start_gtids", !request.start_gtids.is_empty()),
        ]);
        call.audit(subject, async move {
            let start = relays::start(&request.start, &request.start_file, &request.start_gtids)?;
            let done = daemon.operate(&request.relay_id, Operation::Migrate(start)).await?;
            Ok(messages::migrated(done.relay, done.migrated))
        })
        .await
    }

    async fn purge_relay(&self, request: Request<pb::PurgeRelayRequest>) -> Answer<pb::PurgeRelayResponse> {
        let (call, request) = self.begin_relay("PurgeRelay", request)?;
        let daemon = self.daemon.clone();
        let subject = Subject::relay(&request.relay_id, "", "").abandoning(&request.abandon_jobs).with_options(&[
            ("inactive", request.inactive),
            ("before", request.before.is_some()),
            ("before_file", !request.before_file.is_empty()),
        ]);
        call.audit(subject, async move {
            let purge = Operation::Purge { what: messages::purge(&request)?, abandon_jobs: request.abandon_jobs };
            let done = daemon.operate(&request.relay_id, purge).await?;
            Ok(messages::purged(done.relay, done.purged))
        })
        .await
    }

    async fn stop_relay(&self, request: Request<pb::StopRelayRequest>) -> Answer<pb::Relay> {
        let (call, request) = self.begin_relay("StopRelay", request)?;
        let daemon = self.daemon.clone();
        let subject = Subject::relay(&request.relay_id, "", "")
            .abandoning(&request.abandon_jobs)
            .with_options(&[("forget", request.forget)]);
        call.audit(
            subject,
            operate(
                daemon,
                request.relay_id,
                Operation::Stop { forget: request.forget, abandon_jobs: request.abandon_jobs },
            ),
        )
        .await
    }

    async fn get_relay(&self, request: Request<pb::GetRelayRequest>) -> Answer<pb::Relay> {
        let (call, request) = self.begin_relay("GetRelay", request)?;
        call.answer(async { Ok(messages::relay(self.daemon.relays.get(&request.relay_id).await?)) }).await
    }

    async fn list_relays(&self, request: Request<pb::ListRelaysRequest>) -> Answer<pb::ListRelaysResponse> {
        let (call, request) = self.begin_relay("ListRelays", request)?;
        call.answer(async {
            daemon::check_labels(&request.labels)?;
            let is_wanted = |relay: &relays::Snapshot| {
                request.labels.iter().all(|(name, value)| relay.record.labels.get(name) == Some(value))
            };
            let relays = self.daemon.relays.list().await?.filter(is_wanted).map(messages::listed).collect();
            Ok(pb::ListRelaysResponse { relays })
        })
        .await
    }

    async fn watch_relay(&self, request: Request<pb::WatchRelayRequest>) -> Answer<Self::WatchRelayStream> {
        let (call, request) = self.begin_relay("WatchRelay", request)?;
        call.answer(async {
            let relays = self.daemon.relays.clone();
            let held = (relays.watch(&request.relay_id).await?, relays, self.stream_permit()?);
            // A snapshot is built only when the reader can take one, so a slow reader costs the relay nothing.
            let snapshots = stream::unfold(Some((held, Duration::ZERO)), |next| async move {
                let (held, gap) = next?;
                tokio::time::sleep(gap).await;
                let (look, relays, _permit) = &held;
                let snapshot = match relays.check_open().and_then(|()| Ok(look()?)) {
                    Ok(snapshot) => snapshot,
                    Err(rejection) => return Some((Err(rejection.into()), None)),
                };
                let goes_on = snapshot.record.stage() != relays::Stage::Stopped;
                Some((Ok(messages::relay(snapshot)), goes_on.then_some((held, SNAPSHOT_GAP))))
            });
            Ok(snapshots.boxed())
        })
        .await
    }
}
