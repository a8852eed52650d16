//! A unit of work: one segment, folded, and how much of it the target has.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::fold::{self, Folded, Rule, Rules};
use super::sort::merge;
use super::split::{Segment, Sorted};
use crate::error::{Code, Error, Remedy, Result};
use crate::ledger::{Entry, Watermark};
use crate::model::{Flavor, TableName, Tso};
use crate::replay::job::{Findings, Job};
use crate::replay::progress::Progress;
use crate::target::binding::Bound;
use crate::target::counter::Counter;

/// A segment that the target may still lack part of.
#[derive(Default)]
pub struct Unit {
    pub segment: Segment,
    pub rule: Rule,
    pub folded: Folded,
    /// The table is now as it was while this segment was logged, so preflight can look at it.
    pub current: bool,
    /// How far earlier runs got with its outcomes.
    pub watermark: Watermark,
    /// An earlier run began the table and did not finish.
    pub resumed: bool,
    /// Changes that the log leaves out on purpose can separate its versions.
    pub has_gaps: bool,
    /// Its first old images may rightly differ from the target's rows.
    pub may_differ: bool,
    /// Its changes are written by other means, and it is folded only in order to check them.
    pub is_only_sampled: bool,
    /// For a redo log: the ts up to which the table is complete while this unit is not.
    pub complete_until: Option<Tso>,
    pub scope: Scope,
    /// For a second pass: all that is still to be written lies in these ranges of places.
    pub put_off: BTreeMap<u64, u64>,
}

/// A unit with its table on the target.
pub struct Ready {
    pub unit: Unit,
    pub bound: Bound,
}

impl Ready {
    /// Its table's AUTO_INCREMENT counter, if writing the outcomes may leave that below an id that the log has. On
    /// TiDB any write may, since it moves only the counter of the node that takes it.
    pub fn counter(&self, flavor: Flavor) -> Option<Counter> {
        let tally = &self.unit.segment.tally;
        let highest = |name: &str| {
            let of_layouts = self.bound.bindings.iter().zip(&tally.highest);
            let of_columns = of_layouts
                .flat_map(|(binding, highest)| highest.iter().map(|(at, value)| (binding.column(*at), *value)));
            of_columns
                .filter(|(column, _)| column.is_some_and(|column| column.name == name))
                .map(|(_, value)| value)
                .max()
                .unwrap_or(0)
        };
        Counter::of(&self.bound.table, highest).filter(|_| tally.removes || flavor == Flavor::TiDb)
    }
}

/// Whether a segment is written as one list, or in key ranges that replicas write apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    #[default]
    Whole,
    /// Another range may have yet to remove a row that one of these collides with.
    Divided,
    /// Every range has removed its rows.
    DividedAgain,
}

impl Unit {
    pub fn name(&self) -> &TableName {
        &self.segment.name
    }

    pub fn remaining(&self) -> std::ops::Range<u64> {
        self.watermark.count..self.folded.outcomes.count()
    }

    /// Moves its table's checkpoint on, once it is written.
    pub fn book_end(&self, progress: &Progress) {
        if let Some(complete_until) = self.complete_until {
            progress.table(self.name(), |table| table.finish(complete_until));
        }
    }

    /// The log changes that this many of its outcomes stand for.
    pub fn covered(&self, outcomes: u64) -> u64 {
        let (changes, all) = (self.segment.tally.changes, self.folded.outcomes.count());
        if outcomes >= all { changes } else { (u128::from(changes) * u128::from(outcomes) / u128::from(all)) as u64 }
    }
}

/// `units` are in the order of their ids.
pub async fn fold_all(job: &Job, units: &mut [Unit], sorted: &mut Sorted, shown: &Progress) -> Result<()> {
    let mut segments = vec![None; units.last().map_or(0, |last| last.segment.id as usize + 1)];
    units.iter().for_each(|unit| segments[unit.segment.id as usize] = Some(unit.rule));
    let (layouts, has_old_values) = (sorted.layouts.clone(), sorted.has_old_values);
    let rules = Arc::new(Rules { segments, layouts, stop: sorted.stop.0, has_old_values });
    let slices = merge::slices(std::mem::take(&mut sorted.runs), &job.resources, &job.store).await?;
    let bytes = merge::bytes(&slices);
    let changes_per_byte =
        units.iter().map(|unit| unit.segment.tally.changes).sum::<u64>() as f64 / bytes.max(1) as f64;
    shown.expect_work(bytes);
    let _reserved = job.resources.quota.require("merging", merge::memory(&slices, &job.resources))?;
    let (store, progress) = (job.store.clone(), shown.clone());
    let folding = job.resources.in_parallel(slices, move |slice, resources| {
        fold::fold(slice, &rules, resources, &store, |bytes| {
            progress.advance(bytes, (bytes as f64 * changes_per_byte) as u64)
        })
    });
    for (id, part) in folding.await?.into_iter().flatten() {
        if let Ok(at) = units.binary_search_by_key(&id, |unit| unit.segment.id) {
            units[at].folded.append(part);
        }
    }
    units.iter_mut().for_each(|unit| unit.folded.complete());
    Ok(())
}

/// Goes on from an earlier run's watermark, if that run was writing the same list. Otherwise keyed rows are simply
/// written again, and keyless ones cannot be.
pub fn take_up(unit: &mut Unit, entry: &Entry, findings: &mut Findings<'_>) {
    let earlier = entry.watermark;
    if earlier.count == 0 || earlier.epoch < unit.watermark.epoch {
        return;
    }
    if earlier.digest == unit.watermark.digest && earlier.count <= unit.folded.outcomes.count() {
        unit.watermark.count = earlier.count;
    } else if unit.rule.keyless {
        let cause =
            format!("{} has no key, and an unfinished run has written part of another set of its changes", unit.name());
        let next = format!("First finish that run, with the same overrides and its stop point, {}.", entry.stop);
        findings.refuse(
            Error::new(Code::NeedsInput, cause, next).with_remedy(Remedy::until("To stop there", entry.stop.0)),
        );
    }
}
