//! One job's task, from its place in the queue to its stored end. Whatever happens in it ends that job only.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::Jobs;
use super::recruiter::Recruiter;
use super::resolve::Resolved;
use crate::daemon::cluster::Tenure;
use crate::daemon::places;
use crate::daemon::queue::Turn;
use crate::daemon::store::job::{Job, State};
use crate::daemon::store::spec::Spec;
use crate::daemon::task::{holder, insist, supervised};
use crate::error::{Code, Error, Result};
use crate::model::options::JobKind;
use crate::quota::{Quota, heap};
use crate::recover::{self, Context, JobRequest};
use crate::replay::progress::Progress;
use crate::sync::lock;
use crate::telemetry;

const SAMPLE_EVERY: Duration = Duration::from_millis(200);
const SAVE_EVERY: Duration = Duration::from_secs(5);
/// Other replicas show a job as the store has it.
const SAVE_SHARED_EVERY: Duration = Duration::from_millis(400);
/// How long a job that was taken over tries again while its tables are held, and how often.
const CLASH_WAIT: Duration = Duration::from_secs(60);
const CLASH_PAUSE: Duration = Duration::from_secs(1);

/// A job that is queued or running.
pub struct LiveJob {
    pub job: watch::Sender<Arc<Job>>,
    /// The lease under which this replica has claimed it, if the store is shared.
    pub tenure: Option<Arc<Tenure>>,
    /// Also fires when the daemon stops or the lease is lost.
    pub cancel: CancellationToken,
    pub cancel_requested: AtomicBool,
    pub progress: Mutex<Option<Progress>>,
    /// When it was queued, or last got any further.
    pub moved_at: Mutex<Instant>,
}

impl LiveJob {
    pub fn now(&self) -> Arc<Job> {
        self.job.borrow().clone()
    }

    pub fn progress(&self) -> Option<Progress> {
        lock(&self.progress).clone()
    }

    fn begin_progress(&self, job: &Job) -> Progress {
        lock(&self.progress).insert(Progress::new(Quota::new(job.progress.quota_limit))).clone()
    }

    pub fn request_cancel(&self) {
        self.cancel_requested.store(true, SeqCst);
        self.cancel.cancel();
    }

    pub fn is_lease_lost(&self) -> bool {
        self.tenure.as_ref().is_some_and(|tenure| !tenure.is_held())
    }

    /// Whether the job has only stopped here, and another replica may go on with it.
    fn is_handed_over(&self, job: &Job) -> bool {
        self.tenure.is_some() && job.state == State::Interrupted
    }

    fn save_every(&self) -> Duration {
        if self.tenure.is_some() { SAVE_SHARED_EVERY } else { SAVE_EVERY }
    }

    fn publish(&self, job: &Job) {
        self.job.send_replace(Arc::new(job.clone()));
    }
}

/// A write that is turned down means that another replica has the job.
fn still_ours(is_written: bool) -> Result<()> {
    if is_written { Ok(()) } else { Err(Error::cancelled()) }
}

impl Jobs {
    pub async fn run(self: Arc<Self>, live: Arc<LiveJob>, turn: oneshot::Receiver<Turn>) {
        let turn = live.cancel.run_until_cancelled(turn).await.and_then(Result::ok);
        let mut job = Job::clone(&live.now());
        let outcome = match turn {
            Some(_) if !live.cancel.is_cancelled() => Box::pin(self.attempt(&live, &mut job)).await,
            _ if live.cancel_requested.load(SeqCst) => Err(Error::cancelled()),
            // The store has it as queued, and the next daemon will run it.
            _ => return drop(lock(&self.live).remove(&job.id)),
        };
        // Without the lease, being fenced or cut off is only to be expected.
        let outcome = outcome.map_err(|error| if live.is_lease_lost() { Error::cancelled() } else { error });
        job.end(outcome, live.progress().as_ref().map(Progress::report));
        if job.state == State::Cancelled && !live.cancel_requested.load(SeqCst) {
            job.interrupted();
        }
        if turn.is_some() {
            let _ = tokio::task::spawn_blocking(heap::trim).await;
        }
        drop(turn);
        self.tell_end(&job, live.progress().is_some());
        self.store_end(&live, &mut job).await;
        lock(&self.live).remove(&job.id);
        if !live.is_handed_over(&job) {
            live.publish(&job);
        }
    }

    async fn store_end(self: &Arc<Self>, live: &LiveJob, job: &mut Job) {
        let mut told_at = None::<Instant>;
        loop {
            // A cancel that the store could not take stands all the same.
            if live.is_handed_over(job) && live.cancel_requested.load(SeqCst) {
                job.end(Err(Error::cancelled()), job.report.as_deref().cloned());
            }
            let stored = match live.is_handed_over(job) {
                true => self.go_on(job.clone()).await.map(drop),
                false => self.node.store.put_down(job).await.map(drop),
            };
            let Err(error) = stored else { return };
            if !live.is_handed_over(job) {
                // Watchers learn the outcome from memory until the store takes it.
                let mut shown = job.clone();
                if live.tenure.is_some() && job.state != State::Succeeded {
                    let warning = "this end is not stored yet, so another replica may still go on with the job";
                    shown.progress.warnings.insert(0, warning.to_owned());
                }
                live.publish(&shown);
            }
            if told_at.is_none_or(|at| at.elapsed() >= SAVE_EVERY) {
                tracing::error!("the job's end is not stored yet: {}", error.cause);
                told_at = Some(Instant::now());
            }
            if self.node.stopping.run_until_cancelled(sleep(live.save_every())).await.is_none() {
                return;
            }
        }
    }

    /// A stored job as this daemon would run it now, whoever owns it. Resolved anew each time, since a secret may have
    /// been rotated or the settings changed while the job waited.
    pub async fn prepare(self: &Arc<Self>, job: &Job) -> Result<(Spec, Resolved)> {
        let spec = self.spec(&job.id).await?;
        let mut resolved = self.resolve(&spec).await?;
        job.binding.check(&resolved.binding)?;
        resolved.request.kind = job.clone().take_kind(resolved.request.kind);
        Ok((spec, resolved))
    }

    async fn attempt(self: &Arc<Self>, live: &LiveJob, job: &mut Job) -> Result<()> {
        let (mut spec, mut resolved) = insist(&live.cancel, || self.prepare(job)).await?;
        (job.binding, job.kind) = (resolved.binding.clone(), resolved.request.kind);
        job.progress.quota_limit = job.progress.quota_limit.min(resolved.memory_limit);
        job.max_rows_per_second = resolved.request.options.rate_limit();
        job.begin();
        still_ours(insist(&live.cancel, || self.node.store.save(job)).await?)?;
        live.publish(job);
        *lock(&live.moved_at) = Instant::now();
        tracing::info!(storage = job.storage, target = job.target, mode = job.kind.name(), "job started");

        let mut progress = live.begin_progress(job);
        // Kept, because by the time of a resume the next night's backup may have taken the name.
        if let Some(backup) = spec.options.from_backup.as_ref().filter(|_| spec.options.from.is_none()) {
            let (backup, deadline) =
                (places::backup(&self.node.settings, backup)?, resolved.request.log.retry_deadline);
            spec.options.from = Some(recover::read_backup("from_backup", &backup, deadline, &live.cancel).await?);
            let request = self.node.store.vault.seal(&job.id, &spec)?;
            still_ours(insist(&live.cancel, || self.node.store.replace_request(job, &request)).await?)?;
            resolved.request.options.from = spec.options.from.clone();
        }
        let catching_up = async {
            match spec.kind {
                JobKind::Backup => self.relays.check_readable(&spec.storage).map(|()| None),
                kind if kind.has_backups() => self.relays.level_lasting_storage(&spec.storage).await,
                _ => self.relays.ready_for_reading(&spec.storage, &mut resolved.request.log.storage).await,
            }
        };
        let shortfall = live.cancel.run_until_cancelled(catching_up).await.ok_or_else(Error::cancelled)??;
        let (began, mut first_clash) = (Instant::now(), None);
        loop {
            shortfall.iter().for_each(|warning| progress.warn(warning.clone()));
            let error = match self.drive(live, job, &resolved, progress).await {
                Ok(()) => return Ok(()),
                Err(error) => places::naming_target(error, &spec.target),
            };
            // The former owner may not have stopped yet. No stale answer is tried again: a takeover has dropped those.
            let is_fenced_early = error.code == Code::Fenced && began.elapsed() < CLASH_WAIT;
            let is_clash = (error.code == Code::TargetBusy || is_fenced_early) && job.resumed_unasked;
            if !is_clash || live.tenure.is_none() || first_clash.get_or_insert_with(Instant::now).elapsed() > CLASH_WAIT
            {
                return Err(error);
            }
            tracing::warn!("waiting for the job's former owner to stop: {}", error.cause);
            live.cancel.run_until_cancelled(sleep(CLASH_PAUSE)).await.ok_or_else(Error::cancelled)?;
            progress = live.begin_progress(job);
        }
    }

    /// Runs the engine once, and shows how far it is.
    async fn drive(
        self: &Arc<Self>,
        live: &LiveJob,
        job: &mut Job,
        resolved: &Resolved,
        progress: Progress,
    ) -> Result<()> {
        let cancel = live.cancel.child_token();
        // After a panic, this stops the tasks that the engine left behind.
        let _leftovers = cancel.clone().drop_guard();
        let (holder, scratch_dir, request) = (holder(&job.id), resolved.scratch_dir.clone(), resolved.request.clone());
        let request = JobRequest { is_resumed: job.is_resumed, ..request };
        let context = Context { holder, scratch_dir, progress: progress.clone(), cancel };
        let recruiter = Recruiter::of(self, live, resolved)?;
        if recruiter.is_none() && resolved.replicas > 1 {
            progress.warn(format!("the replica {} has no exchange, so it runs the job alone", job.owner));
        }
        let mut work = std::pin::pin!(supervised(async move {
            let outcome = recover::run(&request, &context, recruiter.as_ref().map(|replicas| replicas as _)).await;
            if let Some(recruiter) = recruiter {
                recruiter.finish().await;
            }
            outcome
        }));
        let (mut saved_at, mut is_saved, mut has_warned) = (Instant::now(), true, false);
        loop {
            let outcome = tokio::time::timeout(SAMPLE_EVERY, &mut work).await;
            let snapshot = progress.snapshot();
            if self.node.metrics.progressed(&job.progress, &snapshot) {
                *lock(&live.moved_at) = Instant::now();
            }
            let changed = snapshot != job.progress;
            job.observe(snapshot);
            if let Ok(outcome) = outcome {
                return outcome;
            }
            if changed {
                live.publish(job);
                is_saved = false;
            }
            if !is_saved && saved_at.elapsed() >= live.save_every() {
                // Only for show: what a resume relies on is in the target's ledger.
                let saved = self.node.store.save(job).await;
                match &saved {
                    Ok(true) => is_saved = true,
                    Ok(false) => live.cancel.cancel(),
                    Err(error) if !has_warned => tracing::warn!("progress is not stored: {}", error.cause),
                    Err(_) => {}
                }
                (saved_at, has_warned) = (Instant::now(), saved.is_err());
            }
        }
    }

    pub fn tell_end(&self, job: &Job, ran: bool) {
        let (state, code) = (job.state.name(), job.error.as_ref().map(|error| error.code.name()));
        let times = job.started_at.zip(job.ended_at).filter(|_| ran);
        let seconds = times.map(|(start, end)| end.duration_since(start).as_secs_f64());
        let target_state = serde_json::json!(job.progress.target_state);
        let target_state = target_state.as_str();
        match (&job.error, &code) {
            (Some(error), Some(code)) if error.code != Code::Cancelled => {
                telemetry::mark_failed(&Span::current(), code);
                let (cause, next_step) = (&error.cause, &error.next_step);
                tracing::error!(state, target_state, code, cause, next_step, "job ended");
            }
            _ => tracing::info!(state, target_state, "job ended"),
        }
        self.node.metrics.job_ended(state, job.kind.name(), code, seconds);
    }
}
