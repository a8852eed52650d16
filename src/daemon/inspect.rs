//! Inspections of a log, and looks at its backups. They are no jobs, but take their memory from the same quota.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use secrecy::SecretString;

use super::call::{Call, Lookup};
use super::rejection::Rejection;
use super::task::{holder, supervised};
use super::{Daemon, places};
use crate::error::{Error, Result};
use crate::quota::{MIB, MIN_JOB_QUOTA, Quota};
use crate::recover::{self, Context, InspectRequest, Inspected, LogRequest};
use crate::replay::progress::Progress;
use crate::settings::{Role, Settings};

const INSPECTION_WAIT: Duration = Duration::from_secs(10);
const STORAGE_PATIENCE: Duration = Duration::from_secs(15);
const YIELD_WITHIN: Duration = Duration::from_millis(200);

/// The memory of an inspection that names none, and how many such fit a fifth of the quota.
pub fn usual_inspection(settings: &Settings) -> (u64, usize) {
    let fifth = (settings.memory_limit() / 5).max(MIN_JOB_QUOTA);
    let bytes = fifth.min(256 * MIB);
    (bytes, (fifth / bytes) as usize)
}

/// Gives the encoded answer. It comes from the server, which alone knows the API's messages.
pub type LookUp = fn(Arc<Daemon>, Lookup) -> BoxFuture<'static, Result<Vec<u8>, Rejection>>;

impl Daemon {
    /// `None` if this daemon is to read `storage` itself.
    pub async fn look_up_elsewhere(
        &self,
        storage: &str,
        lookup: impl FnOnce() -> Lookup,
    ) -> Result<Option<Vec<u8>>, Rejection> {
        self.relays.learn_of(storage).await?;
        match places::relay_id(storage).and_then(|id| self.relays.other_reader(id)) {
            Some(owner) => self.node.call(&owner, &Call::Lookup(lookup())).await,
            None => Ok(None),
        }
    }

    pub(super) fn backups_request(&self, storage: &str) -> Result<LogRequest, Rejection> {
        self.relays.check_readable(storage)?;
        Ok(LogRequest {
            storage: self.jobs.locate_backups(storage)?,
            changefeed: None,
            retry_deadline: STORAGE_PATIENCE,
        })
    }

    /// Does `work` on a storage's backups, with an inspection's memory. Dropping the future stops it.
    pub async fn read_backups<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        storage: &str,
        work: impl FnOnce(LogRequest, Context) -> F,
    ) -> Result<T, Rejection> {
        self.relays.learn_of(storage).await?;
        let (request, bytes) =
            (self.backups_request(storage)?, self.jobs.memory(None, usual_inspection(&self.node.settings).0)?);
        let share = self.node.queue.memory.take(bytes).await;
        let cancel = self.node.stopping.child_token();
        let _on_drop = cancel.clone().drop_guard();
        let (scratch_dir, progress) = (self.node.settings.scratch_dir(), Progress::new(Quota::new(bytes)));
        let work = work(request, Context { holder: holder("inspect"), scratch_dir, progress, cancel });
        let outcome = supervised(self.node.tasks.track_future(async move { (work.await, share).0 })).await;
        self.node.check_open()?;
        Ok(outcome?)
    }

    /// Reads a log within the daemon's quota. Dropping the future stops the reading.
    ///
    /// Nobody can cancel an inspection, so those of viewers share a fifth of the quota and give way to any job.
    pub async fn inspect(
        &self,
        storage: &str,
        mut request: InspectRequest,
        backup: Option<SecretString>,
        memory_limit: Option<u64>,
        role: Role,
    ) -> Result<Inspected, Rejection> {
        let ((usual, turns), is_viewer) = (usual_inspection(&self.node.settings), role == Role::Viewer);
        let memory_limit = memory_limit.filter(|bytes| !is_viewer || *bytes < usual);
        let bytes = self.jobs.memory(memory_limit, usual)?;
        self.relays.reach_the_end(storage, &mut request.log.storage).await;
        let share = async {
            let turn = if is_viewer { self.viewers_inspections.clone().acquire_owned().await.ok() } else { None };
            (turn, self.node.queue.memory.take(bytes).await)
        };
        let share = tokio::time::timeout(INSPECTION_WAIT, share).await.map_err(|_| {
            let error = Error::invalid("memory_limit", "jobs and other inspections have reserved the daemon's memory");
            Rejection::Full(error.with_next_step("Ask for less, or wait for a job to end."))
        })?;
        let cancel = self.node.stopping.child_token();
        let _on_drop = cancel.clone().drop_guard();
        let (scratch_dir, progress) = (self.node.settings.scratch_dir(), Progress::new(Quota::new(bytes)));
        let context = Context { holder: holder("inspect"), scratch_dir, progress, cancel };
        let work = self.node.tasks.track_future(async move {
            let _share = share;
            if let Some(backup) = backup {
                let deadline = request.log.retry_deadline;
                request.from = Some(recover::read_backup("from_backup", &backup, deadline, &context.cancel).await?);
            }
            recover::inspect(&request, &context).await
        });
        let in_the_way = async {
            let held = || usual * (turns - self.viewers_inspections.available_permits()) as u64;
            while !self.node.queue.memory.is_held_up_by(held()) {
                tokio::time::sleep(YIELD_WITHIN).await;
            }
        };
        let inspection = tokio::select! {
            inspection = supervised(work) => inspection,
            () = in_the_way, if is_viewer => {
                let error = Error::invalid("memory_limit", "a queued job needs this inspection's memory");
                return Err(Rejection::Full(error.with_next_step("Try again when it has ended.")));
            }
        };
        self.node.check_open()?;
        Ok(inspection?)
    }
}
