//! Replays a log of either format into a target. Applying, dry runs, verifying and restoring all end up here.

use std::sync::Arc;

use super::request::DEFAULT_RETRY_DEADLINE;
use super::{Context, FIRST_CONTACT, JobRequest, Opened, open_for_job};
use crate::distributed;
use crate::distributed::channel::Replicas;
use crate::error::{Code, Error, Result};
use crate::ledger::bookmark;
use crate::model::binlog::Binlog;
use crate::model::options::JobKind;
use crate::model::overrides::Guard;
use crate::model::snapshot::TargetState;
use crate::redo::{Log, Writer};
use crate::replay::binlog::{self, Replay};
use crate::replay::executor::Local;
use crate::replay::job::Job;
use crate::replay::redo::{self, Planned};
use crate::replay::run::{Ending, Run};
use crate::resources::Resources;
use crate::storage::{Location, Storage};
use crate::target::uri::SinkUri;
use crate::target::{Session, Target};

/// An address that leads to several servers in turn looks like one that restarts without end.
const MOST_RESTARTS: u32 = 50;

/// Applies, dry-runs, verifies or restores, and starts over where the ledger makes that safe.
pub async fn apply(request: &JobRequest, context: &Context, replicas: Option<&dyn Replicas>) -> Result<()> {
    let stale_ledger = Guard::StaleLedger.everywhere();
    let outer = context.resources();
    let (mut attempts, mut disregard_ledger) = (context.retry(&request.log, &outer).begin(), false);
    let is_untouched = || !context.progress.snapshot().target_state.is_written();
    let mut restarts = 0;
    let outcome = loop {
        let resources = context.resources();
        let outcome =
            Box::pin(Attempt { request, context, resources: &resources, replicas, disregard_ledger }.run()).await;
        resources.close().await;
        // The ledger makes it safe to start over, and without one each reason arises before the first write.
        let transient = match outcome {
            Ok(Ending::Finished) => break Ok(()),
            Ok(Ending::Overtaken) => {
                let cause = "the ledger changed while this job was checking the target";
                Error::new(Code::TargetBusy, cause, "Find out who else writes it, then run this job again.")
            }
            Err(error) if error.code == Code::LogChanged && (!request.options.no_ledger || is_untouched()) => error,
            Err(error) if error.code == Code::TargetRestarted && request.options.no_ledger && !is_untouched() => {
                let next = "Without a ledger there is no telling what it holds. Restore it, and run the job again.";
                break Err(error.with_next_step(next));
            }
            // A job may run for days, so each restart gets the whole deadline. Their number is bounded instead.
            Err(error) if error.code == Code::TargetRestarted && restarts < MOST_RESTARTS => {
                context.progress.warn(format!("{}; the job has gone on from what the target holds", error.cause));
                restarts += 1;
                attempts = context.retry(&request.log, &outer).begin();
                error
            }
            Err(error)
                if error.code == Code::LedgerMismatch
                    && !disregard_ledger
                    && request.options.overrides.contains(&stale_ledger) =>
            {
                context.progress.overridden(format!("{stale_ledger}: {}", error.cause));
                context.progress.forget_skipped();
                disregard_ledger = true;
                continue;
            }
            Err(error) => break Err(error),
        };
        // Once it has written, the ledger is this job's own.
        disregard_ledger &= is_untouched();
        if let Err(error) = attempts.failed(transient).await {
            break Err(error);
        }
    };
    super::conclude(context, &outer, outcome).await
}

/// One try at a job.
pub struct Attempt<'a> {
    pub request: &'a JobRequest,
    pub context: &'a Context,
    pub resources: &'a Resources,
    /// The replicas that the job may be spread over.
    pub replicas: Option<&'a dyn Replicas>,
    pub disregard_ledger: bool,
}

impl Attempt<'_> {
    async fn run(self) -> Result<Ending> {
        let Self { request, context, resources, .. } = self;
        context.progress.edit(|report| report.dry_run = request.kind == JobKind::DryRun);
        for note in SinkUri::parse(&request.server_uri)?.notes {
            context.progress.warn(note);
        }
        if matches!(request.kind, JobKind::Restore | JobKind::Drill) {
            return Box::pin(super::restore::restore(&self)).await;
        }
        let has_stop_point = request.options.until.is_some() || request.options.before.is_some();
        match resources.unless_cancelled(open_for_job(&request.log, has_stop_point, context, resources)).await? {
            Opened::Redo(storage) => Box::pin(self.replay_redo(storage)).await,
            Opened::Binlog(log) => Box::pin(self.replay_binlog(Arc::new(log))).await,
        }
    }

    async fn replay_redo(&self, storage: Storage) -> Result<Ending> {
        // The other replicas get ready while the owner plans.
        let group = self.replicas.map(Replicas::invite_group);
        let (planned, mut session) = self.resources.unless_cancelled(self.plan_redo(storage)).await?;
        let (job, target) = (planned.job.clone(), session.target.clone());
        let run = Run::new(job.clone(), target.clone());
        let ending = match group {
            // The executor goes with the driver, so that no writer is left when a failed run is abandoned.
            None => {
                let replaying = async {
                    let mut executor = Local::new(job, target, Some(planned.plan.range));
                    unless_failed(executor.failure(), redo::replay(planned, &run, &mut executor, &mut session)).await
                };
                run.supervise(replaying).await?
            }
            Some(group) => {
                let exchange = self.open(group.exchange.clone()).await.map_err(distributed::of_exchange)?;
                let (mut executor, working) =
                    distributed::coordinate(job, &target, planned.files.clone(), group, exchange)?;
                let replaying = Box::pin(redo::replay(planned, &run, &mut executor, &mut session));
                let ending = run.supervise(unless_failed(working, replaying)).await;
                executor.show();
                ending?
            }
        };
        session.close().await;
        Ok(ending)
    }

    /// Nothing is written, or locked, on the target.
    async fn plan_redo(&self, storage: Storage) -> Result<(Planned, Session)> {
        let progress = &self.context.progress;
        let log = Arc::new(Log::open(storage, self.request.log.changefeed.as_deref()).await?);
        let stop = redo::stop_point(&self.request.options, log.meta.range)?;
        progress.begin_log(&log.meta.changefeed, log.meta.range, stop, log.bytes());
        let (mut session, (ddls, writers)) =
            tokio::try_join!(self.connect(), log.ddls(self.resources, progress.clone()))?;
        let job = Arc::new(self.job(log.meta.changefeed.clone())?);
        let mut planned = Planned::new(job, log, ddls, stop, &mut session).await?;
        planned.has_keyspaces = writers.contains(&Writer::Ticdc);
        Ok((planned, session))
    }

    async fn replay_binlog(&self, binlog: Arc<dyn Binlog>) -> Result<Ending> {
        let options = &self.request.options;
        if options.syncpoint {
            return Err(Error::invalid("syncpoint", "it is for redo logs, and the storage holds binlogs"));
        }
        if self.replicas.is_some() {
            self.context
                .progress
                .warn("only a redo log can be spread over replicas, so this job runs on one".to_owned());
        }
        let mut session = self.resources.unless_cancelled(self.connect()).await?;
        let mut job = self.job(bookmark::name(options))?;
        if self.resources.unless_cancelled(self.has_inherited_ledger(&binlog, &mut session)).await? {
            job.progress.warn(
                "the target's ledger came with the backup, from an earlier recovery, and is disregarded".to_owned(),
            );
            (job.disregard_ledger, job.has_inherited_ledger) = (true, true);
        }
        let job = Arc::new(job);
        let run = Run::new(job.clone(), session.target.clone());
        let replay = Replay { job, binlog, name: Location::parse(&self.request.log.storage)?.to_string() };
        let ending = run.supervise(binlog::replay(&replay, &run, &mut session)).await?;
        session.close().await;
        Ok(ending)
    }

    async fn has_inherited_ledger(&self, binlog: &Arc<dyn Binlog>, session: &mut Session) -> Result<bool> {
        let Some(start) = self.request.options.from.clone() else { return Ok(false) };
        let (binlog, stated) = (binlog.clone(), start.clone());
        binlog::has_inherited_ledger(&start, self.resources.blocking(move || binlog.locate(&stated)), session).await
    }

    pub async fn open(&self, location: Location) -> Result<Storage> {
        Storage::open(location, self.context.retry(&self.request.log, self.resources)).await
    }

    pub async fn connect(&self) -> Result<Session> {
        let Self { request, context, resources, .. } = self;
        let uri = SinkUri { skips_binlog: request.options.no_target_binlog, ..SinkUri::parse(&request.server_uri)? };
        let uri = uri.in_zone(request.options.time_zone.as_deref())?;
        let deadline = request.log.retry_deadline;
        let has_answered = context.progress.snapshot().target_state != TargetState::NotLookedAt;
        let patience = if deadline == DEFAULT_RETRY_DEADLINE && !has_answered { FIRST_CONTACT } else { deadline };
        Ok(Target::open(uri, context.retry(&request.log, resources), patience).await?.1)
    }

    /// `log` is the log's name in the ledger.
    pub fn job(&self, log: String) -> Result<Job> {
        let Self { request, context, resources, disregard_ledger, .. } = *self;
        let job = super::new_job(request.kind, request.options.clone(), log, context, resources)?;
        Ok(Job { disregard_ledger, is_resumed: request.is_resumed, ..job })
    }
}

/// Ends a driver as soon as the work on rows has failed, even in the middle of a long DDL.
async fn unless_failed(
    failure: impl Future<Output = Error>,
    driver: impl Future<Output = Result<Ending>>,
) -> Result<Ending> {
    tokio::select! {
        biased;
        ending = driver => ending,
        error = failure => Err(error),
    }
}
