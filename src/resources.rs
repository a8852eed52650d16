//! How one job spends its quota and its threads.
//!
//! The quota is divided up front, so that no stage can starve another. Every thread that a job starts is tracked, and
//! the job ends only when they have.

mod demand;
pub mod pace;

use std::sync::Arc;

use demand::Demand;
pub use demand::USUAL_RECORD_BYTES;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::error::{Error, Result};
use crate::quota::{KIB, MIB, Quota};

/// Shares of the quota, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub threads: usize,
    /// For downloads that run ahead of the readers.
    pub window: u64,
    /// For each thread's unsorted entries.
    pub arena: u64,
    /// For each thread's record shapes, beyond the few that count as fixed overhead.
    pub templates: u64,
    /// For records that outgrow the read buffer.
    large_records: u64,
    pub record_limit: u64,
    /// The four above together. Merging and then writing use it once reading is over.
    pub working: u64,
    /// For sorted and folded blocks. What does not fit goes to the scratch directory.
    pub blocks: u64,
    pub block_size: usize,
    bookkeeping: u64,
}

impl Budget {
    pub fn new(limit: u64, cores: usize) -> Self {
        let threads = (limit / (32 * MIB)).clamp(1, cores.clamp(1, 16) as u64);
        // Each reader has up to 12 MiB of buffers and templates. Those of the first two count as fixed overhead.
        let readers = threads.saturating_sub(2) * 12 * MIB;
        let shared = limit - readers;
        let window = (shared / 8).min(64 * MIB);
        let arena = (shared * 3 / 8 / threads).min(32 * MIB);
        let large_records = (shared / 4).min(192 * MIB);
        let templates = (shared.saturating_sub(128 * MIB) / 16 / threads).min(32 * MIB);
        let working = window + (arena + templates) * threads + large_records;
        let bookkeeping = shared / 8;
        Self {
            threads: threads as usize,
            window,
            arena,
            templates,
            large_records,
            record_limit: (limit / 8).max(12 * MIB),
            working,
            blocks: shared - working - bookkeeping,
            block_size: (limit / 1024).next_power_of_two().clamp(32 * KIB, 256 * KIB) as usize,
            bookkeeping,
        }
    }

    /// The most of `working` to ask for at once. Small reservations are rounded up, so a little is left over.
    pub fn spendable(&self) -> u64 {
        self.working / 8 * 7
    }
}

#[derive(Clone, Debug)]
pub struct Resources {
    pub quota: Quota,
    pub budget: Budget,
    pub cancel: CancellationToken,
    /// The budget's share of that name. Readers wait for it alone, so that they cannot spend another stage's.
    large_records: Quota,
    demand: Arc<Demand>,
    tasks: TaskTracker,
    runtime: Handle,
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Resources {
    pub fn new(quota: Quota, cancel: &CancellationToken) -> Self {
        let budget = Budget::new(quota.limit(), cores());
        Self {
            large_records: quota.share(budget.large_records),
            quota,
            budget,
            cancel: cancel.child_token(),
            demand: Arc::default(),
            tasks: TaskTracker::new(),
            runtime: Handle::current(),
        }
    }

    pub fn check(&self) -> Result<()> {
        if self.cancel.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }

    /// Drops `work` when the job is cancelled, so it must leave nothing running on the target.
    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.cancel.run_until_cancelled(Box::pin(work)).await.unwrap_or_else(|| Err(Error::cancelled()))
    }

    /// For a thread of this job that needs something done on the runtime.
    pub fn wait_for<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.runtime.block_on(self.cancel.run_until_cancelled(work)).ok_or_else(Error::cancelled)?
    }

    /// Runs `work` on a thread for each input and returns the results in order, or the first error at once.
    pub async fn in_parallel<I: Send + 'static, T: Send + 'static>(
        &self,
        inputs: Vec<I>,
        work: impl Fn(I, &Resources) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let work = Arc::new(work);
        let mut threads = JoinSet::new();
        for (at, input) in inputs.into_iter().enumerate() {
            let (work, resources, token) = (work.clone(), self.clone(), self.tasks.token());
            threads.spawn_blocking(move || {
                let _tracked = token;
                let work = work;
                work(input, &resources).map(|result| (at, result))
            });
        }
        let mut results = Vec::new();
        while let Some(result) = threads.join_next().await {
            results.push(result??);
        }
        results.sort_unstable_by_key(|(at, _)| *at);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    pub async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        self.tasks.spawn_blocking(work).await?
    }

    /// Makes `close` wait for a task.
    pub fn track<F: Future>(&self, task: F) -> impl Future<Output = F::Output> + use<F> {
        self.tasks.track_future(task)
    }

    /// Stops what still runs and waits for it, so that its memory and scratch space are free.
    pub async fn close(&self) {
        self.cancel.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_never_exceed_the_quota() {
        for limit in [16 * MIB, 64 * MIB, 100 * MIB, 512 * MIB, 1024 * MIB, 65_536 * MIB] {
            for cores in [1, 2, 8, 128] {
                let budget = Budget::new(limit, cores);
                assert!(budget.working + budget.blocks + budget.bookkeeping <= limit, "{budget:?}");
                assert!(budget.arena >= 4 * MIB && budget.blocks >= 2 * MIB, "{budget:?}");
            }
        }
    }
}
