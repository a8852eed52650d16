//! The calls that change a job: start, resume, cancel, abandon, and the note of a seal.
//!
//! Within a daemon they take turns. Between replicas a write that has lost a race changes nothing, and the call looks
//! at the job again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};
use tracing::Instrument;

use super::resolve::Resolved;
use super::run::LiveJob;
use super::{Jobs, spread};
use crate::daemon::cluster::Tenure;
use crate::daemon::places;
use crate::daemon::queue::Turn;
use crate::daemon::rejection::{Rejection, not_found};
use crate::daemon::store::Claim;
use crate::daemon::store::job::{Job, NotedSeal, State};
use crate::daemon::store::spec::{Spec, check_job_id, check_labels};
use crate::error::{Error, Result};
use crate::model::options::Options;
use crate::recover::Seal;
use crate::sync::lock;
use crate::telemetry;

const CANCEL_WAIT: Duration = Duration::from_secs(2);

/// Where a queued job goes.
pub enum Destination {
    /// The queue of a daemon that has its store to itself.
    Queue,
    /// This replica runs it at once.
    Here(Arc<Tenure>, Turn),
    /// It waits in the shared store for any replica that has room.
    Store,
}

impl Destination {
    fn owner(&self) -> &str {
        if let Self::Here(tenure, _) = self { &tenure.id } else { "" }
    }
}

fn nothing_to_resume(id: &str, state: &str) -> Rejection {
    let error = Error::invalid("job_id", format_args!("job {id} {state}, so there is nothing to resume"));
    Rejection::WrongState(error.with_next_step("Follow its status, or start a new job."))
}

impl Jobs {
    /// The checks of `start`, and nothing else.
    pub async fn validate(self: &Arc<Self>, spec: &Spec) -> Result<(), Rejection> {
        check_labels(&spec.labels)?;
        self.resolve(spec).await?;
        Ok(spread::check_request(&self.node.settings, spec)?)
    }

    /// Also tells whether the job is new.
    pub async fn start(self: &Arc<Self>, id: &str, spec: &Spec, caller: &str) -> Result<(Arc<Job>, bool), Rejection> {
        check_job_id(id)?;
        check_labels(&spec.labels)?;
        let fingerprint = self.node.store.vault.fingerprint(spec)?;
        let _checking = self.checking.lock().await;
        self.node.check_lease()?;
        let resolved = self.resolve(spec).await;
        let _admission = self.admission.lock().await;
        self.node.check_open()?;
        let mut known = self.node.store.fingerprint(id).await?;
        if known.is_none() {
            let Resolved { request, binding, memory_limit, .. } = resolved?;
            spread::check_request(&self.node.settings, spec)?;
            let destination = self.destination(memory_limit, &spec.storage).await?;
            let claim = Claim::default().next(destination.owner());
            let job =
                Job { binding, claim, ..Job::new(id.to_owned(), spec, request.kind, caller.to_owned(), memory_limit) };
            if self.node.store.insert(&job, &fingerprint, &self.node.store.vault.seal(id, spec)?).await? {
                return Ok((self.launch(job, destination), true));
            }
            known = self.node.store.fingerprint(id).await?;
        }
        if known == Some(fingerprint) {
            return Ok((self.glance(id).await?, false));
        }
        let error = Error::invalid("job_id", format_args!("job {id} exists with another request"));
        Err(Rejection::Exists(error.with_next_step("Choose another id, or resume that job.")))
    }

    pub async fn resume(self: &Arc<Self>, id: &str, amendment: Options) -> Result<Arc<Job>, Rejection> {
        let _checking = self.checking.lock().await;
        loop {
            self.node.check_open()?;
            self.node.check_lease()?;
            // Looked up first: an ended job that is not live now cannot become so here while `checking` is held.
            let is_live = self.live(id).is_some();
            let job = self.glance(id).await?;
            if is_live || self.node.membership.is_some() && !job.state.has_ended() {
                return Err(nothing_to_resume(id, "is still queued or running"));
            }
            if job.state == State::Succeeded {
                return Err(nothing_to_resume(id, "has succeeded"));
            }
            let mut spec = self.spec(id).await?;
            spec.options.amend(amendment.clone());
            let resolved = self.resolve(&spec).await?;
            spread::check_request(&self.node.settings, &spec)?;
            if let Err(moved) = job.binding.check_target(&resolved.binding) {
                if job.kind.writes() && job.progress.target_state.is_written() {
                    return Err(Rejection::WrongState(moved));
                }
                // As when a wrong address has been corrected. The earlier answers were about another server.
                spec.options.overrides = amendment.overrides.clone();
            }
            let _admission = self.admission.lock().await;
            self.node.check_open()?;
            let destination = self.destination(resolved.memory_limit, &spec.storage).await?;
            // Read again, since it may have expired meanwhile. The claim is that of the job that was judged.
            let claim = job.claim.clone();
            let job = Job { crashes: 0, resumed_unasked: false, claim, ..Job::clone(&*self.glance(id).await?) };
            if let Some(job) = self.queue_again(job, &spec, resolved, destination).await? {
                return Ok(job);
            }
        }
    }

    /// `None` if another replica has changed the job since it was read.
    pub async fn queue_again(
        self: &Arc<Self>,
        mut job: Job,
        spec: &Spec,
        resolved: Resolved,
        destination: Destination,
    ) -> Result<Option<Arc<Job>>> {
        job.queue_again(resolved.memory_limit);
        job.take_kind(resolved.request.kind);
        job.binding = resolved.binding;
        let request = self.node.store.vault.seal(&job.id, spec)?;
        let is_stored = self.node.store.queue_again(&mut job, destination.owner(), &request).await?;
        Ok(is_stored.then(|| self.launch(job, destination)))
    }

    /// Refuses if too many jobs wait, or no replica can read the log.
    async fn destination(&self, memory: u64, storage: &str) -> Result<Destination, Rejection> {
        let queued = match self.node.membership {
            Some(_) => self.node.store.unclaimed().await?,
            None => lock(&self.live).values().filter(|live| live.job.borrow().state == State::Queued).count(),
        };
        if queued >= self.node.settings.max_queued_jobs as usize {
            let error = Error::invalid("max_queued_jobs", format_args!("{queued} jobs are queued already"));
            return Err(Rejection::Full(error.with_next_step("Wait, or cancel some.")));
        }
        let Some(membership) = &self.node.membership else { return Ok(Destination::Queue) };
        let tenure = membership.held()?;
        // Otherwise the job would wait for the relay's files without a word.
        if places::relay_id(storage).is_some_and(|id| self.relays.other_reader(id).is_none()) {
            self.relays.check_readable(storage)?;
        }
        let is_next = queued == 0 && !self.relays.come_first(&tenure) && self.suits(membership, memory, storage);
        let turn = if is_next { self.node.queue.try_turn(memory) } else { None };
        Ok(turn.map_or(Destination::Store, |turn| Destination::Here(tenure, turn)))
    }

    pub fn launch(self: &Arc<Self>, mut job: Job, destination: Destination) -> Arc<Job> {
        let (tenure, turn) = match destination {
            Destination::Store => return Arc::new(job),
            Destination::Queue => (None, self.node.queue.join(job.progress.quota_limit)),
            Destination::Here(tenure, turn) => {
                let (give, given) = oneshot::channel();
                let _ = give.send(turn);
                (Some(tenure), given)
            }
        };
        job.owner = tenure.as_ref().map(|tenure| tenure.name.clone()).unwrap_or_default();
        let (job, work) = (Arc::new(job), tenure.as_ref().map(|tenure| tenure.work.token()));
        let live = Arc::new(LiveJob {
            job: watch::Sender::new(job.clone()),
            cancel: tenure.as_ref().map_or(&self.node.stopping, |tenure| &tenure.over).child_token(),
            cancel_requested: false.into(),
            progress: Default::default(),
            moved_at: Instant::now().into(),
            tenure,
        });
        lock(&self.live).insert(job.id.clone(), live.clone());
        let run = self.clone().run(live, turn).instrument(telemetry::job_span(&job.id));
        self.node.tasks.spawn(async move {
            run.await;
            drop(work);
        });
        job
    }

    /// Returns the job as it is once it has stopped, or after two seconds.
    pub async fn cancel(self: &Arc<Self>, id: &str) -> Result<Arc<Job>, Rejection> {
        check_job_id(id)?;
        let mut watched = loop {
            let admission = self.admission.lock().await;
            if let Some(live) = self.live(id) {
                if live.is_lease_lost() {
                    // It has stopped, and must not be queued again while the write below waits for the store.
                    live.request_cancel();
                }
                // Stored first, so that a crash cannot turn a cancel into a resume. A failing store does not keep the
                // job going.
                let stored = self.node.store.request_cancel(&live.now()).await;
                live.request_cancel();
                if stored? {
                    break live.job.subscribe();
                }
            }
            self.node.check_lease()?;
            let mut job = self.node.store.job(id).await?.ok_or_else(|| not_found(id))?;
            if !job.claim.owner.is_empty() {
                // Its owner sees this, or else the replica that takes it over.
                if self.node.store.request_cancel(&job).await? {
                    drop(admission);
                    break self.watch(id).await?;
                }
            } else if matches!(job.state, State::Interrupted | State::Queued) {
                // Otherwise the next daemon would run it.
                let report = job.report.as_deref().cloned();
                job.end(Err(Error::cancelled()), report);
                if self.node.store.put_down(&job).await? {
                    return Ok(Arc::new(job));
                }
            } else {
                return Ok(Arc::new(job));
            }
        };
        let _ = tokio::time::timeout(CANCEL_WAIT, watched.wait_for(|job| job.state.has_ended())).await;
        Ok(watched.borrow().clone())
    }

    /// Lets relays remove the files that these ended jobs would need to be resumed.
    pub async fn abandon(&self, ids: Vec<&String>) -> Result<(), Rejection> {
        let _admission = self.admission.lock().await;
        let check = |job: &Job| {
            if self.live(&job.id).is_none() && (self.node.membership.is_none() || job.state.has_ended()) {
                return Ok(());
            }
            let error = Error::invalid("abandon_jobs", format_args!("job {} is still queued or running", job.id));
            Err(Rejection::WrongState(error.with_next_step("Cancel it first.")))
        };
        for id in &ids {
            check(&*self.glance(id).await?)?;
        }
        for id in ids {
            loop {
                let job = Job { abandoned: true, ..Job::clone(&*self.current(id).await?) };
                check(&job)?;
                if self.node.store.put_down(&job).await? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Keeps a seal with a job that has succeeded, and so changes no more, for others to see.
    pub async fn note_seal(&self, id: &str, seal: Seal) -> Result<()> {
        let Seal { by, reason, at, unfinished_tables } = seal;
        let seal = Some(NotedSeal { by, reason, at, unfinished_tables });
        let _admission = self.admission.lock().await;
        // Only another seal can come between, and that says the same.
        self.node.store.put_down(&Job { seal, ..Job::clone(&*self.current(id).await?) }).await.map(drop)
    }
}
