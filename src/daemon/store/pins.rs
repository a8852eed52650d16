//! The unfinished jobs, by the storage that they read. A relay removes no file while one of them reads its directory
//! or its archive. It must get its answer at once, so this follows the store in memory.

use std::collections::BTreeMap;
use std::sync::Mutex;

use jiff::Timestamp;

use super::job::{Job, State};
use crate::error::Result;
use crate::model::options::JobKind;
use crate::model::snapshot::TargetState;
use crate::sync::lock;

/// What a job may still want of its log. A shared store keeps the numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Nothing = 0,
    Log = 1,
    /// It is a recovery that waits to be resumed.
    Resume = 2,
}

impl Need {
    pub fn of(job: &Job) -> Self {
        match job.state {
            State::Queued | State::Running => Self::Log,
            // The next drill begins anew.
            _ if job.abandoned || job.kind == JobKind::Drill => Self::Nothing,
            State::Interrupted if job.kind.writes() => Self::Resume,
            State::Interrupted | State::NeedsInput => Self::Log,
            // Only the log can still make such a target whole.
            State::Failed | State::Cancelled if job.progress.target_state == TargetState::Partial => Self::Log,
            State::Failed | State::Cancelled | State::Succeeded => Self::Nothing,
        }
    }
}

struct Pin {
    ended_at: Option<Timestamp>,
    is_interrupted_recovery: bool,
}

/// By the job's storage as `Job` shows it, and its id.
#[derive(Default)]
pub struct Pins(Mutex<BTreeMap<String, BTreeMap<String, Pin>>>, tokio::sync::Mutex<()>);

impl Pins {
    pub fn observe(&self, job: &Job) {
        let (mut storages, need) = (lock(&self.0), Need::of(job));
        let jobs = storages.entry(job.storage.clone()).or_default();
        if need != Need::Nothing {
            jobs.insert(job.id.clone(), Pin { ended_at: job.ended_at, is_interrupted_recovery: need == Need::Resume });
            return;
        }
        jobs.remove(&job.id);
        if jobs.is_empty() {
            storages.remove(&job.storage);
        }
    }

    /// `reading` gives each unfinished job's id, storage, need and end. One runs at a time, so that an older reading
    /// never replaces a newer one.
    pub async fn replace(
        &self,
        reading: impl Future<Output = Result<Vec<(String, String, i64, Option<i64>)>>>,
    ) -> Result<()> {
        let _turn = self.1.lock().await;
        let mut storages = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (id, storage, need, ended_at) in reading.await? {
            let ended_at = ended_at.and_then(|at| Timestamp::from_millisecond(at).ok());
            let pin = Pin { ended_at, is_interrupted_recovery: need == Need::Resume as i64 };
            storages.entry(storage).or_default().insert(id, pin);
        }
        *lock(&self.0) = storages;
        Ok(())
    }

    pub fn interrupted_recoveries(&self) -> u64 {
        lock(&self.0).values().flat_map(BTreeMap::values).filter(|pin| pin.is_interrupted_recovery).count() as u64
    }

    /// Forgets the jobs that ended before `time`.
    pub fn expire(&self, time: Timestamp) {
        lock(&self.0).retain(|_, jobs| {
            jobs.retain(|_, pin| pin.ended_at.is_none_or(|ended_at| ended_at >= time));
            !jobs.is_empty()
        });
    }

    /// The ids of the jobs whose storage is one that `counts`.
    pub fn jobs(&self, counts: impl Fn(&str) -> bool) -> Vec<String> {
        let mut storages = Vec::from_iter(lock(&self.0).keys().cloned());
        storages.retain(|storage| counts(storage));
        let all = lock(&self.0);
        storages.iter().filter_map(|storage| all.get(storage)).flat_map(BTreeMap::keys).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_pins_until_it_succeeds_or_fails_harmlessly_or_is_abandoned_or_expires() {
        use {State::*, TargetState::*};
        let pins = Pins::default();
        let mut job = Job { id: "j".into(), storage: "relay:a".into(), ..Job::default() };
        let mut pins_as = |state, target_state, abandoned| {
            (job.state, job.progress.target_state, job.abandoned) = (state, target_state, abandoned);
            job.ended_at = state.has_ended().then_some(Timestamp::UNIX_EPOCH);
            pins.observe(&job);
            assert!(pins.jobs(|storage| storage != "relay:a").is_empty());
            pins.jobs(|_| true) == ["j"]
        };
        assert!(pins_as(Queued, Untouched, false) && !pins_as(Failed, Untouched, false));
        assert!(pins_as(NeedsInput, Untouched, false) && !pins_as(Succeeded, Consistent, false));
        assert!(pins_as(Cancelled, Partial, false) && !pins_as(Cancelled, Partial, true));
        assert!(pins_as(Failed, Partial, false));
        pins.expire(Timestamp::UNIX_EPOCH);
        assert_eq!(pins.jobs(|_| true), ["j"]);
        pins.expire(Timestamp::now());
        assert!(pins.jobs(|_| true).is_empty());
    }
}
