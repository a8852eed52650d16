//! Lays out the progress and the report of a job on a redo log.

use std::collections::{BTreeSet, HashMap};

use super::ddl_state::DdlState;
use super::plan::Plan;
use super::units::Situation;
use crate::error::Result;
use crate::model::TableName;
use crate::model::report::{DdlOutcome, DdlReport};
use crate::replay::ddl_step::{DdlStep, Treatment};
use crate::replay::job::Job;
use crate::replay::overview::{self, Overview};
use crate::replay::rows::split::{Segment, Sorted};
use crate::replay::rows::unit::Unit;

/// Refuses a log of too many tables by its own account of them, before the target's catalogue takes memory too.
pub fn check_room(job: &Job, sorted: &Sorted) -> Result<()> {
    let layouts =
        sorted.segments.iter().filter_map(|segment| sorted.layouts.get(*segment.tally.layouts.first()? as usize));
    let columns = layouts.map(|layout| layout.columns.len()).sum();
    job.resources.reserve_bookkeeping("the list of tables", overview::bytes(sorted.segments.len(), columns)).map(drop)
}

/// The tables and schemas that the job may change.
pub fn names(plan: &Plan, sorted: &Sorted) -> BTreeSet<TableName> {
    let of_ddls = plan.due_steps().iter().flat_map(|step| &step.names);
    sorted.segments.iter().map(|segment| &segment.name).chain(of_ddls).cloned().collect()
}

pub fn lay_out(job: &Job, situation: &Situation<'_>, sorted: &Sorted, units: &[Unit]) {
    let Situation { plan, scripts, states, .. } = *situation;
    let mut overview = Overview::new(&names(plan, sorted));
    let mut left = HashMap::new();
    for unit in units.iter().filter(|unit| !unit.remaining().is_empty()) {
        left.insert(unit.segment.id, unit.segment.tally.changes - unit.covered(unit.watermark.count));
        overview.add_outstanding(unit.name(), unit.complete_until.unwrap_or_default());
    }
    for Segment { id, name, tally, .. } in &sorted.segments {
        overview.add_changes(name, tally.changes, left.get(id).copied().unwrap_or(0));
        if tally.ignored > 0 {
            job.progress.skipped(format!("{} changes of {name}, by an event filter", tally.ignored));
        }
    }
    for (at, ((step, script), state)) in plan.steps.iter().zip(scripts).zip(states).enumerate() {
        let names = if at < plan.due { &step.names[..] } else { &[] };
        for name in names.iter().filter(|_| !state.is_done()) {
            overview.add_outstanding(name, step.commit.previous());
        }
        let outcome = match *state {
            DdlState::Done { outcome, .. } | DdlState::Pass(outcome) if at < plan.due => outcome,
            _ => DdlOutcome::Pending,
        };
        match (outcome, &step.treatment) {
            (DdlOutcome::Filtered, Treatment::Filter(why)) => {
                job.progress.skipped(format!("the DDL at {}: {why}", step.commit))
            }
            (DdlOutcome::Skipped, _) => job.progress.skipped(format!("{}, on request", step.describe())),
            _ => {}
        }
        let (tables, sql, rewrites) = (step.statement.tables(), step.shown.clone(), script.notes.clone());
        overview.add_ddl(
            DdlReport { is_after_stop: false, commit_ts: step.commit, tables, sql, outcome, rewrites, binlog: None },
            names,
        );
    }
    for name in &sorted.left_out {
        job.progress.skipped(format!("the table {name}, which the filter does not select"));
    }
    overview.publish(job, plan.due);
}
