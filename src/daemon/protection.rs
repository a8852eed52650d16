//! Looks after the protected servers: starts their backups, drills and dry runs when those are due, and keeps their
//! readiness at hand.
//!
//! What is due follows from the last such job in the store, so a restart neither repeats nor drops one. Of several replicas
//! one starts the jobs, and each checks for itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use opentelemetry::KeyValue;

use super::metrics::Reading;
use super::rejection::Rejection;
use super::store::Selection;
use super::{Daemon, Job, Spec, State};
use crate::backup::catalogue::Drill;
use crate::error::{Class, Error, Result};
use crate::model::options::{JobKind, Options};
use crate::recover::{self, Extent, Readiness};
use crate::settings::ProtectionPlan;
use crate::sync::lock;

/// The label that ties a job to a protected server.
const LABEL: &str = "protected";
const LOOK_EVERY: Duration = Duration::from_secs(5);
const CHECK_EVERY: Duration = Duration::from_secs(3600);
/// How often the log's end is read where no relay of this daemon tells it, and a check that has failed is repeated.
const GLANCE_EVERY: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(15 * 60);

pub struct Protected {
    pub name: String,
    pub plan: ProtectionPlan,
    /// `None` until it has been checked.
    pub readiness: Option<Readiness>,
}

const GAUGES: [Reading<Protected, Option<f64>>; 8] = [
    ("ready", "1 if a restore would get past its checks", |it| {
        Some(u8::from(it.readiness.as_ref()?.problem.is_none()).into())
    }),
    ("loss_seconds", "The most that would be lost now", |it| it.readiness.as_ref()?.loss_seconds()),
    ("window_seconds", "The length of the window that can be recovered", |it| {
        it.readiness.as_ref()?.window.map(|[from, until]| until.duration_since(from).as_secs_f64())
    }),
    ("backup_age_seconds", "The age of the newest backup", |it| {
        Some(age(it.readiness.as_ref()?.newest_backup.as_ref()?.point.time?))
    }),
    ("backup_every_seconds", "How often a backup is due", |it| Some(it.plan.backup_every?.0.as_secs_f64())),
    ("trial_age_seconds", "The age of the last drill or dry run", |it| {
        Some(age(it.readiness.as_ref()?.last_drill.as_ref()?.ended))
    }),
    ("trial_passed", "1 if that succeeded", |it| {
        Some(u8::from(it.readiness.as_ref()?.last_drill.as_ref()?.error.is_none()).into())
    }),
    ("expected_restore_seconds", "How long a restore would take", |it| it.readiness.as_ref()?.expected_seconds),
];

fn age(time: Timestamp) -> f64 {
    Timestamp::now().duration_since(time).as_secs_f64()
}

/// The jobs that a plan asks for, each with its period.
fn schedule(name: &str, plan: &ProtectionPlan) -> Vec<(Spec, Option<Duration>)> {
    let spec = |kind, target: &String| Spec {
        kind,
        storage: plan.storage.clone(),
        target: target.clone(),
        labels: BTreeMap::from([(LABEL.to_owned(), name.to_owned())]),
        ..Spec::default()
    };
    let options = Options {
        keep: plan.keep.map(|keep| keep.0),
        max_rows_per_second: plan.max_rows_per_second,
        ..Options::default()
    };
    let jobs = [
        (Spec { source: plan.source.clone(), options, ..spec(JobKind::Backup, &String::new()) }, plan.backup_every),
        (spec(JobKind::Drill, &plan.drill_target), plan.drill_every),
        (spec(JobKind::DryRun, &plan.dry_run_target), plan.dry_run_every),
    ];
    let wanted = jobs.into_iter().filter(|(spec, _)| !spec.source.is_empty() || !spec.target.is_empty());
    wanted.map(|(spec, every)| (spec, every.map(|every| every.0))).collect()
}

fn is_due(last: Option<&Job>, every: Duration) -> bool {
    last.is_none_or(|job| match job.state {
        State::Queued | State::Running => false,
        State::Succeeded | State::Cancelled => age(job.created_at) >= every.as_secs_f64(),
        _ => age(job.ended_at.unwrap_or(job.created_at)) >= every.min(RETRY_AFTER).as_secs_f64(),
    })
}

impl Daemon {
    pub(super) fn protect(self: &Arc<Self>) {
        for (name, plan) in self.settings().protected.clone() {
            let (news, heard) = tokio::sync::watch::channel(Vec::new());
            self.node.until_stopping(self.clone().keep_schedule(name.clone(), plan.clone(), news));
            self.node.until_stopping(self.clone().keep_checking(name, plan, heard));
        }
        for (name, description, read) in GAUGES {
            let daemon = Arc::downgrade(self);
            let gauge = self
                .node
                .metrics
                .meter
                .f64_observable_gauge(format!("redoubt.protected.{name}"))
                .with_description(description);
            let gauge = gauge.with_callback(move |gauge| {
                for server in daemon.upgrade().iter().flat_map(|daemon| daemon.protected()) {
                    read(&server)
                        .into_iter()
                        .for_each(|value| gauge.observe(value, &[KeyValue::new("server", server.name.clone())]));
                }
            });
            gauge.build();
        }
    }

    /// By name, with the window's end as a relay knows it now.
    pub fn protected(&self) -> Vec<Protected> {
        let one = |(name, plan): (&String, &ProtectionPlan)| {
            let mut readiness = lock(&self.readiness).get(name).cloned();
            if let Some(([_, until], now)) =
                readiness.as_mut().and_then(|it| it.window.as_mut()).zip(self.relays.complete_until(&plan.storage))
            {
                *until = now.max(*until);
            }
            Protected { name: name.clone(), plan: plan.clone(), readiness }
        };
        self.settings().protected.iter().map(one).collect()
    }

    /// `news` gets the last job of each kind that has ended.
    async fn keep_schedule(
        self: Arc<Self>,
        name: String,
        plan: ProtectionPlan,
        news: tokio::sync::watch::Sender<Vec<Job>>,
    ) {
        let (jobs, mut complaint, mut last_end) = (schedule(&name, &plan), None, None);
        let pause = jobs.iter().filter_map(|(_, every)| Some((*every)? / 4)).fold(LOOK_EVERY, Duration::min);
        loop {
            for (spec, every) in &jobs {
                let error = self.start_if_due(&name, spec, *every, &news).await.err().map(Error::from);
                if let Some(error) =
                    error.filter(|error| complaint.replace(error.cause.clone()).as_ref() != Some(&error.cause))
                {
                    tracing::warn!(server = name, "no {} could be started: {}", spec.kind.name(), error.cause);
                }
            }
            let end = self.last_end_by_hand(&plan.storage).await;
            if end > last_end {
                last_end = end;
                self.check_again();
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// When the last backup or drill on a storage ended that someone other than the schedule had started.
    async fn last_end_by_hand(&self, storage: &str) -> Option<Timestamp> {
        let selection = Selection { states: Vec::new(), labels: BTreeMap::new(), before: None, limit: 8 };
        let end = |job: &Job| job.ended_at.filter(|_| job.storage == storage && !job.labels.contains_key(LABEL));
        let recent = self.jobs.list(selection, &[JobKind::Backup, JobKind::Drill], end).await.ok()?;
        recent.into_iter().filter_map(|(_, end)| end).max()
    }

    async fn start_if_due(
        &self,
        name: &str,
        spec: &Spec,
        every: Option<Duration>,
        news: &tokio::sync::watch::Sender<Vec<Job>>,
    ) -> Result<(), Rejection> {
        let selection = Selection { states: Vec::new(), labels: spec.labels.clone(), before: None, limit: 8 };
        let recent = self.jobs.list(selection, &[spec.kind], Job::clone).await?;
        if let Some((_, ended)) = recent.iter().find(|(_, job)| job.state.has_ended()) {
            news.send_if_modified(|known| {
                let is_new = !known.iter().any(|job| (&job.id, job.ended_at) == (&ended.id, ended.ended_at));
                known.retain(|job| job.kind != ended.kind);
                known.push(ended.clone());
                is_new
            });
        }
        let speaks = self.node.membership.as_ref().is_none_or(|membership| membership.speaks_for_all());
        let has_backup = || lock(&self.readiness).get(name).is_some_and(|known| known.newest_backup.is_some());
        if speaks
            && every.is_some_and(|every| is_due(recent.first().map(|(_, job)| job), every))
            && (spec.kind != JobKind::Drill || has_backup())
        {
            let id = format!("{}-{name}-{}", spec.kind.name(), Timestamp::now().strftime("%Y%m%d-%H%M%S"));
            let (jobs, spec) = (self.jobs.clone(), spec.clone());
            // A start must run to its end.
            self.node
                .tasks
                .spawn(async move { jobs.start(&id, &spec, "schedule").await })
                .await
                .map_err(Error::from)??;
        }
        Ok(())
    }

    async fn keep_checking(
        self: Arc<Self>,
        name: String,
        plan: ProtectionPlan,
        mut heard: tokio::sync::watch::Receiver<Vec<Job>>,
    ) {
        let every = plan.check_every.map_or(CHECK_EVERY, |every| every.0);
        loop {
            let dry_run = heard.borrow_and_update().iter().find(|job| job.kind == JobKind::DryRun).cloned();
            let is_due = self.is_check_due.notified();
            let checked = self.check_readiness(&plan.storage).await;
            let mut readiness = checked.unwrap_or_else(|rejection| Readiness {
                checked: Timestamp::now(),
                problem: Some(rejection.into()),
                ..Readiness::default()
            });
            if let Some(Job { started_at: Some(started), ended_at: Some(ended), error, .. }) =
                dry_run.filter(|_| readiness.is_redo)
            {
                let refusal = error.clone().filter(|error| error.code.class() != Class::Retryable);
                readiness.problem = readiness.problem.or(refusal.map(|error| error.at("the last dry run")));
                readiness.last_drill = Some(Drill {
                    ended,
                    seconds: ended.duration_since(started).as_secs_f64(),
                    error,
                    ..Drill::default()
                });
            }
            let lasts = if readiness.problem.is_some() { every.min(GLANCE_EVERY) } else { every };
            lock(&self.readiness).insert(name.clone(), readiness);
            let glancing = async {
                loop {
                    tokio::time::sleep(GLANCE_EVERY).await;
                    self.glance_at_end(&name, &plan.storage).await;
                }
            };
            tokio::select! {
                () = tokio::time::sleep(lasts) => {}
                () = is_due => {}
                Ok(()) = heard.changed() => {}
                () = glancing => {}
            }
        }
    }

    async fn glance_at_end(&self, name: &str, storage: &str) {
        let end = match (self.relays.complete_until(storage), self.backups_request(storage)) {
            (None, Ok(request)) => match recover::read_meta(&request).await {
                Ok(Extent::Redo(meta)) => Some(meta.range.resolved.time()),
                Ok(Extent::Binlog(ends)) => ends[1].time,
                Err(_) => None,
            },
            (known, _) => known,
        };
        if let Some(([_, until], end)) =
            lock(&self.readiness).get_mut(name).and_then(|known| known.window.as_mut()).zip(end)
        {
            *until = end.max(*until);
        }
    }

    /// Has every protected server checked now.
    pub fn check_again(&self) {
        self.is_check_due.notify_waiters();
    }

    /// Takes in a check that an operator has asked for. A dry run is the schedule's to add.
    pub fn note_readiness(&self, storage: &str, found: &Readiness) {
        let names = self.settings().protected.iter().filter(|(_, plan)| plan.storage == storage && !found.is_redo);
        lock(&self.readiness).extend(names.map(|(name, _)| (name.clone(), found.clone())));
    }

    pub async fn check_readiness(&self, storage: &str) -> Result<Readiness, Rejection> {
        self.read_backups(storage, async |request, context| recover::readiness(&request, &context).await).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_due_a_period_after_the_last_and_sooner_after_a_failure() {
        let (day, hour_ago) = (Duration::from_secs(86_400), Timestamp::now() - Duration::from_secs(3600));
        let due = |state, every| is_due(Some(&Job { state, created_at: hour_ago, ..Job::default() }), every);
        assert!(is_due(None, day) && due(State::Failed, day) && due(State::Succeeded, day / 48));
        assert!(!due(State::Succeeded, day) && !due(State::Cancelled, day) && !due(State::Running, day / 48));
    }
}
