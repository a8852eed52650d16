//! Runs the DDLs in commit order, each once the units before it are written, and lets the units after it start.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tracing::Instrument;

use super::ddl_state::DdlState;
use super::plan::{Plan, RedoStep};
use super::script::{self, Script};
use super::{checks, renames};
use crate::error::Result;
use crate::ledger::claim::set_watermark;
use crate::ledger::fence::{DDL_SLOT, Slot};
use crate::ledger::once;
use crate::model::Layout;
use crate::model::snapshot::Phase;
use crate::replay::ddl_step::Treatment;
use crate::replay::executor::Executor;
use crate::replay::job::Job;
use crate::replay::rows::unit::{Ready, Scope, Unit};
use crate::replay::run::{DdlText, Run};
use crate::replay::{evidence, verify};
use crate::sql::Action;
use crate::target::Session;
use crate::target::catalog::Catalog;
use crate::target::counter::Counter;
use crate::target::zone::Zone;

/// What is left to do for the units that one step closes, once they are written.
#[derive(Default)]
struct Closing {
    counters: Vec<Counter>,
    unverified: Vec<Arc<Ready>>,
}

/// By that step.
type Closings = HashMap<Option<usize>, Closing>;

pub struct PlanWriter<'a> {
    pub job: &'a Job,
    pub run: &'a Run,
    pub executor: &'a mut dyn Executor,
    pub plan: &'a Plan,
    pub scripts: Vec<Script>,
    pub states: Vec<DdlState>,
    pub layouts: &'a [Arc<Layout>],
    pub zone: Zone,
}

impl PlanWriter<'_> {
    /// Writes everything, and verifies it if the job asks for that. `later` are the units that wait for a DDL.
    pub async fn write(&mut self, ready: Vec<Arc<Ready>>, later: Vec<Unit>, session: &mut Session) -> Result<()> {
        let progress = &self.job.progress;
        let units = ready.iter().map(|ready| &ready.unit).chain(&later);
        let outcomes = units.map(|unit| unit.remaining().count() as u64).sum();
        let span = progress.enter(Phase::Writing, outcomes);
        let last = self.advance(ready, later, outcomes > 0, session).instrument(span).await?;
        if self.job.options.verify {
            let span = progress.enter(Phase::Verifying, last.iter().map(|ready| verify::keys(&ready.unit)).sum());
            self.verify(last, session).instrument(span).await?;
            verify::conclude(self.job)?;
        }
        Ok(())
    }

    /// Returns the units that no DDL closes, if they are to be verified.
    async fn advance(
        &mut self,
        ready: Vec<Arc<Ready>>,
        later: Vec<Unit>,
        has_rows: bool,
        session: &mut Session,
    ) -> Result<Vec<Arc<Ready>>> {
        let pending = Vec::from_iter((0..self.plan.due).filter(|&at| !self.states[at].is_done()));
        let mut slot = self.run.fence.slot(DDL_SLOT);
        if !pending.is_empty() {
            // The job cannot do without it, so under a limit on connections it comes before the writers. Whoever uses
            // it meets any fault again, and deals with it.
            let _ = slot.connection().await;
        }
        if has_rows {
            self.executor.begin_writing(self.run.fence.clone(), &self.zone).await;
        }
        let mut waiting: HashMap<Option<usize>, Vec<Unit>> = HashMap::new();
        for unit in later {
            waiting.entry(unit.segment.opened_by).or_default().push(unit);
        }
        let mut closings = Closings::new();
        self.admit(ready, &mut closings, &mut slot).await?;
        for at in pending {
            let step = &self.plan.steps[at];
            self.executor.wait_for_rows(Some(at)).await?;
            let closing = closings.remove(&Some(at)).unwrap_or_default();
            raise(self.job, &closing.counters, session).await?;
            self.verify(closing.unverified, session).await?;
            let span = tracing::info_span!("ddl", commit_ts = step.commit.0);
            self.take_step(at, &mut slot, session).instrument(span).await?;
            for name in &step.names {
                self.job.progress.table(name, |table| table.finish(step.commit.previous()));
            }
            if let Some(units) = waiting.remove(&Some(at)) {
                let ready = checks::after_ddl(self.job, units, self.layouts, &self.zone, self.executor, session).await;
                let ready = ready.map_err(|error| error.at(format_args!("after the DDL at {}", step.commit)))?;
                self.admit(ready, &mut closings, &mut slot).await?;
            }
        }
        slot.close().await;
        self.executor.end_writing().await?;
        let closing = closings.remove(&None).unwrap_or_default();
        raise(self.job, &closing.counters, session).await.map(|()| closing.unverified)
    }

    async fn admit(&mut self, mut units: Vec<Arc<Ready>>, closings: &mut Closings, slot: &mut Slot) -> Result<()> {
        for ready in &units {
            let closing = closings.entry(ready.unit.segment.closed_by).or_default();
            closing.counters.extend(ready.counter(slot.fence.target.flavor));
            closing.unverified.extend(self.job.options.verify.then(|| ready.clone()));
        }
        units.retain(|ready| !ready.unit.remaining().is_empty());
        // The first batch of a whole unit replaces the watermark of any earlier list. That of a key range does not.
        let divided = units.iter().map(|ready| &ready.unit).filter(|unit| unit.scope != Scope::Whole);
        let watermarks = Vec::from_iter(divided.map(|unit| set_watermark(unit.name(), unit.watermark)));
        if !watermarks.is_empty() {
            once::record(slot, &watermarks.join("; ")).await?;
        }
        self.executor.write(units);
        Ok(())
    }

    async fn verify(&mut self, units: Vec<Arc<Ready>>, session: &mut Session) -> Result<()> {
        if !units.is_empty() && self.executor.verify(self.job, &units, &self.zone, session).await? {
            verify::check_differences(self.job)?;
        }
        Ok(())
    }

    async fn take_step(&self, at: usize, slot: &mut Slot, session: &mut Session) -> Result<()> {
        let step = &self.plan.steps[at];
        let outcome = match (self.states[at], &self.scripts[at].sql) {
            (DdlState::Pass(outcome), _) => outcome,
            (_, None) => step.treatment.outcome(),
            (_, Some(sql)) => {
                let is_unordered = step.unordered && step.treatment == Treatment::Run;
                let sql = if is_unordered { self.ordered_rename(step, session).await? } else { sql.clone() };
                let text = DdlText { schema: &step.schema, settings: script::settings(step, &self.zone), sql };
                return self.run.run_ddl(step, at, text, slot, session).await;
            }
        };
        if !step.names.is_empty() {
            self.run.pass_ddl(step, outcome, slot).await?;
        }
        self.job.progress.edit(|report| report.ddls[at].outcome = outcome);
        Ok(())
    }

    async fn ordered_rename(&self, step: &RedoStep, session: &mut Session) -> Result<Vec<u8>> {
        let catalog = Catalog::load(session, &step.names.iter().cloned().collect::<BTreeSet<_>>()).await?;
        let ordered = match &step.statement.action {
            Action::Rename(pairs) => evidence::order_renames(pairs, |name| catalog.has(name)),
            _ => None,
        };
        Ok(ordered.map_or_else(|| step.statement.sql.clone(), |pairs| renames::statement(pairs).sql))
    }
}

async fn raise(job: &Job, counters: &[Counter], session: &mut Session) -> Result<()> {
    for counter in counters {
        if counter.is_behind(session).await? {
            counter.raise(session).await?.into_iter().for_each(|line| job.progress.warn(line));
        }
    }
    Ok(())
}
