//! The calls that look at a job. What this daemon runs is read from memory, and all else from the store.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use secrecy::SecretString;
use tokio::sync::watch;

use super::Jobs;
use super::run::LiveJob;
use crate::daemon::call::Call;
use crate::daemon::places;
use crate::daemon::rejection::{Rejection, not_found};
use crate::daemon::store::Selection;
use crate::daemon::store::binding::Binding;
use crate::daemon::store::job::{Job, State};
use crate::daemon::store::spec::{Spec, check_job_id};
use crate::error::{Code, Result};
use crate::model::options::JobKind;
use crate::model::report::Report;
use crate::replay::progress::Progress;
use crate::sync::lock;

const POLL_EVERY: Duration = Duration::from_millis(250);
/// The larger a report, the more it costs its owner and the store, and the longer it is shown again.
const GOOD_PER_ENTRY: Duration = Duration::from_micros(200);

/// The report of a running job, as its owner last sent it.
struct Fetched {
    job_id: String,
    report: Arc<Report>,
    good_until: Instant,
}

/// Keeps those who look at jobs from crowding the store.
#[derive(Default)]
pub struct Readers {
    /// The jobs of a shared store that have watchers here.
    watched: Mutex<HashMap<String, watch::Sender<Arc<Job>>>>,
    /// Held while a whole report is read for a caller, so that no other use of the store waits behind many.
    reporting: tokio::sync::Mutex<()>,
    /// Held while another replica is asked for a report, so that no number of callers can flood the store.
    fetched: tokio::sync::Mutex<Option<Fetched>>,
}

impl Jobs {
    /// Once its lease is lost, another replica may have the job. Only a success is still worth telling then.
    fn trusted(&self, id: &str) -> Option<Arc<LiveJob>> {
        self.live(id).filter(|live| !live.is_lease_lost() || live.job.borrow().state == State::Succeeded)
    }

    pub async fn current(&self, id: &str) -> Result<Arc<Job>, Rejection> {
        check_job_id(id)?;
        match self.trusted(id) {
            Some(live) => Ok(live.now()),
            None => self.node.store.job(id).await?.map(Arc::new).ok_or_else(|| not_found(id)),
        }
    }

    /// As `current`, but see `Store::glance`.
    pub async fn glance(&self, id: &str) -> Result<Arc<Job>, Rejection> {
        check_job_id(id)?;
        match self.trusted(id) {
            Some(live) => Ok(live.now()),
            None => self.node.store.glance(id).await?.map(Arc::new).ok_or_else(|| not_found(id)),
        }
    }

    pub async fn spec(&self, id: &str) -> Result<Spec> {
        self.node.store.vault.unseal(id, self.node.store.request(id).await?.ok_or_else(|| not_found(id))?)
    }

    /// The channel closes when the job has ended, or when the daemon stops first.
    pub async fn watch(self: &Arc<Self>, id: &str) -> Result<watch::Receiver<Arc<Job>>, Rejection> {
        if let Some(live) = self.live(id).filter(|_| self.node.membership.is_none()) {
            return Ok(live.job.subscribe());
        }
        self.node.check_open()?;
        let job = self.glance(id).await?;
        if job.state.has_ended() {
            return Ok(watch::channel(job).1);
        }
        if self.node.membership.is_some() {
            return Ok(self.watch_anywhere(job));
        }
        // It is on its way into `live`.
        let _admission = self.admission.lock().await;
        self.node.check_open()?;
        match self.live(id) {
            Some(live) => Ok(live.job.subscribe()),
            None => Ok(watch::channel(self.glance(id).await?).1),
        }
    }

    /// One task reads a job for all its watchers, and follows it from replica to replica.
    fn watch_anywhere(self: &Arc<Self>, job: Arc<Job>) -> watch::Receiver<Arc<Job>> {
        match lock(&self.readers.watched).entry(job.id.clone()) {
            Entry::Occupied(known) => {
                known.get().send_replace(job);
                known.get().subscribe()
            }
            Entry::Vacant(place) => {
                let (jobs, id, (sender, receiver)) = (self.clone(), job.id.clone(), watch::channel(job));
                let sender = place.insert(sender).clone();
                tokio::spawn(async move {
                    if jobs.node.stopping.run_until_cancelled(jobs.poll(&id, &sender)).await.is_none() {
                        lock(&jobs.readers.watched).remove(&id);
                    }
                });
                receiver
            }
        }
    }

    async fn poll(&self, id: &str, sender: &watch::Sender<Arc<Job>>) {
        const STALE: &str = "retrying: the job store cannot be read, so this status may be out of date";
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            let before = sender.borrow().clone();
            let read = if sender.is_closed() { Ok(before.clone()) } else { self.glance(id).await };
            let mut watched = lock(&self.readers.watched);
            match read {
                // A new watcher has brought a reading that may be the later one.
                _ if !Arc::ptr_eq(&before, &sender.borrow()) => continue,
                Ok(job) => drop(sender.send_replace(job)),
                Err(Rejection::Fault(error)) if error.code == Code::StoreUnavailable => sender.send_modify(|job| {
                    let progress = &mut Arc::make_mut(job).progress;
                    progress.warnings.retain(|warning| warning != STALE);
                    progress.warnings.insert(0, STALE.to_owned());
                    (progress.rows_per_second, progress.eta_seconds) = (0.0, None);
                }),
                Err(_) => return drop(watched.remove(id)),
            }
            if sender.is_closed() || sender.borrow().state.has_ended() {
                return drop(watched.remove(id));
            }
        }
    }

    /// What the job has done so far.
    pub async fn report(self: &Arc<Self>, id: &str) -> Result<Arc<Report>, Rejection> {
        let job = self.watch(id).await?.borrow().clone();
        if !job.claim.owner.is_empty() && self.live(id).is_none() {
            let mut last = self.readers.fetched.lock().await;
            if let Some(last) = last.as_ref().filter(|last| last.job_id == id && Instant::now() < last.good_until) {
                return Ok(last.report.clone());
            }
            let call = Call::Report { job_id: id.to_owned() };
            if let Some(report) = self.node.call::<Arc<Report>>(&job.claim.owner, &call).await? {
                let good_until = Instant::now() + GOOD_PER_ENTRY * (report.tables.len() + report.ddls.len()) as u32;
                *last = Some(Fetched { job_id: id.to_owned(), report: report.clone(), good_until });
                return Ok(report);
            }
        }
        self.report_here(id).await
    }

    pub async fn report_here(&self, id: &str) -> Result<Arc<Report>, Rejection> {
        // Taken first, or a job that ends just now would have no report.
        let progress = self.trusted(id).and_then(|live| live.progress());
        let mut job = self.glance(id).await?;
        if job.report.is_some() {
            let _reporting = self.readers.reporting.lock().await;
            job = self.current(id).await?;
        }
        let target_state = job.progress.target_state;
        let so_far =
            || Arc::new(Report { target_state, ..progress.as_ref().map(Progress::report).unwrap_or_default() });
        Ok(job.report.clone().unwrap_or_else(so_far))
    }

    /// See `Store::list`. With `kinds`, only jobs of those.
    pub async fn list<T: Send>(
        &self,
        mut selection: Selection,
        kinds: &[JobKind],
        keep: impl Fn(&Job) -> T + Send + Sync,
    ) -> Result<Vec<(i64, T)>> {
        let freshest = |stored: Job| match self.trusted(&stored.id).map(|live| live.now()) {
            _ if !kinds.is_empty() && !kinds.contains(&stored.kind) => None,
            Some(job) if job.state == stored.state => Some(keep(&job)),
            _ => Some(keep(&stored)),
        };
        let mut found = Vec::new();
        // The store has no column for a job's kind.
        loop {
            let page = self.node.store.list(&selection, freshest).await?;
            let is_last = page.len() < selection.limit;
            selection.before = page.last().map(|(seq, _)| *seq);
            found.extend(page.into_iter().filter_map(|(seq, job)| Some((seq, job?))));
            if is_last || found.len() >= selection.limit {
                return Ok(found);
            }
        }
    }

    /// The job of this store that a ledger's holder names, if it names one.
    pub async fn named_by(&self, holder: &str) -> Option<String> {
        let id = holder.strip_prefix("job ")?.split(' ').next()?;
        self.glance(id).await.ok().map(|job| job.id.clone())
    }

    /// Comes with the job as it is now.
    pub async fn target_of(&self, id: &str) -> Result<(SecretString, Arc<Job>), Rejection> {
        let job = self.glance(id).await?;
        let spec = self.spec(id).await?;
        let sink_uri = places::target(&self.node.settings, &spec.sink_uri, &spec.target)?;
        job.binding.check_target(&Binding::of_target(&spec, &sink_uri)?).map_err(Rejection::WrongState)?;
        Ok((sink_uri, job))
    }
}
