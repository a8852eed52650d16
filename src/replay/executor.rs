//! The work on rows, as a planner asks for it: sort, fold, check, write and read back.
//!
//! `Local` does it in this process. `distributed` spreads it over replicas, and then the outcomes stay with those.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::sync::SetOnce;
use tokio::task::JoinSet;
use tracing::Instrument;

use super::job::{Findings, Job};
use super::preflight::fit::{self, Misfits};
use super::progress::Stride;
use super::rows::split::Sorted;
use super::rows::unit::{self, Ready, Unit};
use super::verify::{self, Extent};
use super::write::{OrderedChanges, Setup, Stumble, Writing};
use crate::error::{Error, Result};
use crate::ledger::bookmark::EventNumber;
use crate::ledger::fence::{Fence, Slot};
use crate::model::report::Verification;
use crate::model::snapshot::Phase;
use crate::model::{Layout, Range, TableName};
use crate::target::zone::Zone;
use crate::target::{Session, Target};

/// A log's files of rows, which can be read in any order and by anyone.
#[async_trait]
pub trait RowSource: Send + Sync {
    fn sizes(&self) -> Vec<u64>;

    /// Sorts the files at these places.
    async fn sort(&self, files: Vec<u32>, job: &Job) -> Result<Sorted>;
}

#[async_trait]
pub trait Executor: Send + Sync {
    async fn sort(&mut self, source: &dyn RowSource) -> Result<Sorted>;

    /// About what it keeps in memory in order to find the sorted changes.
    fn bookkeeping_bytes(&self) -> u64 {
        0
    }

    /// Fills in each unit's `folded`. `units` are in the order of their segments' ids.
    async fn fold(&mut self, units: &mut [Unit], sorted: &mut Sorted) -> Result<()>;

    /// The first table whose writes depend on the log's time zone.
    async fn first_with_instants(&mut self, units: &[Unit], layouts: &[Arc<Layout>]) -> Result<Option<TableName>>;

    /// Every unit passes through here before it is written.
    async fn count_misfits(&mut self, ready: &[Arc<Ready>], zone: &Zone) -> Result<Vec<Misfits>>;

    /// How each unit compares with the target.
    async fn read_back(
        &mut self,
        ready: &[Arc<Ready>],
        extent: Extent,
        zone: &Zone,
        session: &mut Session,
    ) -> Result<Vec<Verification>>;

    async fn begin_writing(&mut self, fence: Arc<Fence>, zone: &Zone);

    /// Starts on units that each have rows left to write.
    fn write(&mut self, units: Vec<Arc<Ready>>);

    /// Waits for the units that this step closes, or with `None` for all.
    async fn wait_for_rows(&mut self, step: Option<usize>) -> Result<()>;

    /// Waits for the last row, and closes every connection that has written.
    async fn end_writing(&mut self) -> Result<()>;

    /// Leaves out the units with a row that their table cannot hold.
    async fn fitting(
        &mut self,
        bound: Vec<Arc<Ready>>,
        zone: &Zone,
        findings: &mut Findings<'_>,
    ) -> Result<Vec<Arc<Ready>>> {
        let misfits = self.count_misfits(&bound, zone).await?;
        Ok(fit::judge(bound, misfits, findings))
    }

    /// Reads the units back whole, and books what it finds. Returns whether that includes a difference.
    async fn verify(&mut self, job: &Job, ready: &[Arc<Ready>], zone: &Zone, session: &mut Session) -> Result<bool> {
        let mut is_faulty = false;
        for (ready, counts) in ready.iter().zip(self.read_back(ready, Extent::All, zone, session).await?) {
            is_faulty |= counts.faults() > 0;
            verify::book(job, ready.unit.name(), counts);
        }
        Ok(is_faulty)
    }

    /// Refuses the job if the target lacks any outcome of these units that the ledger calls done.
    async fn check_done(
        &mut self,
        ready: &[Arc<Ready>],
        zone: &Zone,
        session: &mut Session,
        findings: &mut Findings<'_>,
    ) -> Result<()> {
        for (ready, counts) in ready.iter().zip(self.read_back(ready, Extent::Done, zone, session).await?) {
            counts.hold_against_ledger(ready.unit.name(), findings);
        }
        Ok(())
    }
}

pub struct Local {
    job: Arc<Job>,
    target: Arc<Target>,
    range: Option<Range>,
    writing: Option<Arc<Writing>>,
    /// The slots are here while no unit is being written, and otherwise with the task in `writers`.
    slots: Vec<Slot>,
    writers: JoinSet<Result<Vec<Slot>>>,
    failure: Arc<SetOnce<Error>>,
}

impl Local {
    /// `range` is that of a redo log.
    pub fn new(job: Arc<Job>, target: Arc<Target>, range: Option<Range>) -> Self {
        Self { job, target, range, writing: None, slots: Vec::new(), writers: JoinSet::new(), failure: Arc::default() }
    }

    /// The first error of a writer, whether or not anyone waits for rows.
    pub fn failure(&self) -> impl Future<Output = Error> + use<> {
        let failure = self.failure.clone();
        async move { failure.wait().await.clone() }
    }

    /// Runs the changes that follow `committed`, while no unit is being written.
    pub async fn write_in_order(
        &self,
        changes: OrderedChanges<'_>,
        committed: EventNumber,
        slot: &mut Slot,
    ) -> Result<(), Stumble> {
        let writing = self.writing.as_ref().ok_or_else(|| Error::internal("writing has not begun"))?;
        writing.write_in_order(changes, committed, slot).await
    }
}

#[async_trait]
impl Executor for Local {
    async fn sort(&mut self, source: &dyn RowSource) -> Result<Sorted> {
        let sizes = source.sizes();
        let span = self.job.progress.enter(Phase::Reading, sizes.iter().sum());
        source.sort((0..sizes.len() as u32).collect(), &self.job).instrument(span).await
    }

    async fn fold(&mut self, units: &mut [Unit], sorted: &mut Sorted) -> Result<()> {
        let span = self.job.progress.enter(Phase::Folding, 0);
        unit::fold_all(&self.job, units, sorted, &self.job.progress).instrument(span).await
    }

    async fn first_with_instants(&mut self, units: &[Unit], layouts: &[Arc<Layout>]) -> Result<Option<TableName>> {
        for unit in units.iter().filter(|unit| fit::has_timestamp_column(unit, layouts)) {
            if fit::has_instants(unit, layouts, &self.job.resources).await? {
                return Ok(Some(unit.name().clone()));
            }
        }
        Ok(None)
    }

    async fn count_misfits(&mut self, ready: &[Arc<Ready>], zone: &Zone) -> Result<Vec<Misfits>> {
        fit::count(ready, self.target.max_packet, zone, &self.job.resources).await
    }

    async fn read_back(
        &mut self,
        ready: &[Arc<Ready>],
        extent: Extent,
        zone: &Zone,
        session: &mut Session,
    ) -> Result<Vec<Verification>> {
        let mut counts = Vec::new();
        for ready in ready {
            counts.push(verify::verify(&self.job, ready, extent, zone, session).await?);
        }
        Ok(counts)
    }

    async fn begin_writing(&mut self, fence: Arc<Fence>, zone: &Zone) {
        self.slots = fence.open_writers(fence.writer_slots(0)).await;
        let progress = self.job.progress.clone();
        let book = move |unit: &Unit, stride: Stride| {
            let changes = unit.covered(stride.written) - unit.covered(stride.written - stride.outcomes);
            progress.wrote(unit.name(), &stride, changes);
            if stride.is_last {
                unit.book_end(&progress);
            }
        };
        let setup = Setup { connections: self.slots.len(), replicas: 1, zone: zone.clone(), range: self.range };
        self.writing = Some(Writing::new(self.job.clone(), self.target.clone(), setup, Box::new(book)));
    }

    fn write(&mut self, units: Vec<Arc<Ready>>) {
        let Some(writing) = self.writing.clone() else { return };
        writing.add(units);
        if self.writers.is_empty() {
            let (slots, failure) = (std::mem::take(&mut self.slots), self.failure.clone());
            let writers =
                async move { writing.run_writers(slots).await.inspect_err(|error| drop(failure.set(error.clone()))) };
            self.writers.spawn(self.job.resources.track(writers).in_current_span());
        }
    }

    async fn wait_for_rows(&mut self, step: Option<usize>) -> Result<()> {
        let Some(writing) = &self.writing else { return Ok(()) };
        let ended = match step {
            // The writers end before the queue is closed only if one has failed.
            Some(step) => tokio::select! {
                biased;
                Some(ended) = self.writers.join_next() => Some(ended),
                () = writing.until_written(step) => None,
            },
            None => {
                writing.close();
                self.writers.join_next().await
            }
        };
        if let Some(slots) = ended {
            self.slots = slots??;
        }
        Ok(())
    }

    async fn end_writing(&mut self) -> Result<()> {
        self.wait_for_rows(None).await?;
        self.writing = None;
        join_all(self.slots.iter_mut().map(Slot::close)).await;
        Ok(())
    }
}
