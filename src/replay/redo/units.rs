//! Turns segments into units of work: decides from the ledger how much of each is still to do, and folds that.

use std::collections::{HashMap, HashSet};

use super::ddl_state::DdlState;
use super::plan::Plan;
use super::script::{self, Script};
use crate::error::{Code, Error, Remedy, Result};
use crate::ledger::{Entry, Stored, Watermark};
use crate::model::options::JobKind;
use crate::model::overrides::Guard;
use crate::model::{Layout, TableName, Tso};
use crate::replay::ddl_step::Treatment;
use crate::replay::executor::Executor;
use crate::replay::job::{Findings, Job, stale};
use crate::replay::rows::fold::Rule;
use crate::replay::rows::split::{Segment, Sorted};
use crate::replay::rows::unit::{Unit, take_up};
use crate::sql::Clause;
use crate::target::Target;
use crate::target::catalog::Catalog;
use crate::target::column::Kind;
use crate::target::zone::Zone;

/// Drops the entries that other logs left, and refuses those that this log does not continue.
pub fn trusted_entries(
    plan: &Plan,
    stored: &Stored,
    catalog: &Catalog,
    target: &Target,
    findings: &mut Findings<'_>,
) -> HashMap<TableName, Entry> {
    let (job, stated) = (findings.job, target.uri.time_zone.clone().map(Zone::new));
    let in_another_zone = |name: &TableName, entry: &Entry| {
        let mut columns = catalog.table(name).into_iter().flat_map(|table| &table.columns);
        columns.any(|column| matches!(column.kind, Kind::Timestamp { .. }))
            && stated
                .as_ref()
                .zip(Zone::named(&entry.time_zone))
                .is_some_and(|(now, then)| !now.agrees_with(&then, entry.stop.time()))
    };
    let mut trusted = HashMap::new();
    for (name, entry) in stored.entries.iter().filter(|_| !job.disregard_ledger) {
        let Entry { log, applied, .. } = entry;
        let problem = if *log != job.log && entry.finished {
            job.progress
                .warn(format!("the ledger shows an earlier recovery from {log}; it says nothing about this log"));
            continue;
        } else if *log != job.log {
            format!("a recovery of {name} from another log, {log}, is unfinished")
        } else if *applied > plan.range.resolved || !entry.finished && entry.stop > plan.range.resolved {
            format!("the ledger has {name} at {}, beyond the end of this log", entry.stop)
        } else if *applied < plan.range.checkpoint {
            format!("the ledger has {name} at {applied}, and this log starts only at {}", plan.range.checkpoint)
        } else if entry.event_rules != job.filter.event_rules_digest() {
            format!("the ledger's progress for {name} was made with other event filters")
        } else if in_another_zone(name, entry) {
            format!("the ledger's progress for {name} was made with another time-zone, {}", entry.time_zone)
        } else {
            trusted.insert(name.clone(), entry.clone());
            continue;
        };
        findings.refuse(stale(problem));
    }
    trusted
}

/// What the log, the ledger and the catalogue say together.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub plan: &'a Plan,
    /// These two have one for each step.
    pub scripts: &'a [Script],
    pub states: &'a [DdlState],
    pub entries: &'a HashMap<TableName, Entry>,
    pub catalog: &'a Catalog,
}

impl Situation<'_> {
    fn state(&self, step: Option<usize>) -> Option<DdlState> {
        step.map(|step| self.states[step])
    }

    pub fn is_superseded(&self, segment: &Segment) -> bool {
        self.state(segment.closed_by).is_some_and(DdlState::is_done)
    }

    /// Whether the rows that the segment starts from are on the target already, behind DDLs that only alter them.
    fn starts_from_todays_rows(&self, segment: &Segment) -> bool {
        let moves_rows = |clause: &Clause| matches!(clause, Clause::Exchange { .. } | Clause::RenameTo(_));
        let earlier = self.plan.barriers(&segment.name).into_iter().take_while(|&at| Some(at) <= segment.opened_by);
        earlier.filter(|&at| !self.states[at].is_done()).map(|at| &self.plan.steps[at]).all(|step| {
            step.treatment == Treatment::Run && !step.clauses().is_empty() && !step.clauses().iter().any(moves_rows)
        })
    }

    /// `guessed` are the columns that a DDL fills with a time that the log lacks.
    fn unit(&self, job: &Job, segment: &Segment, layout: &Layout, is_first: bool, guessed: &HashSet<String>) -> Unit {
        let (name, stop) = (&segment.name, self.plan.stop);
        let current = self.state(segment.opened_by).is_none_or(DdlState::is_done)
            && self.state(segment.closed_by) != Some(DdlState::Asked);
        let distinct = current && self.catalog.table(name).is_some_and(|table| table.rows_are_distinct());
        let (keyless, entry) = (layout.keyless && !distinct, self.entries.get(name));
        let is_verification = job.kind == JobKind::Verify;
        let floor = match entry {
            _ if keyless && is_verification => stop.0,
            None => 0,
            Some(entry) if keyless => entry.applied.0,
            // The last run also undid all that this log holds beyond the stop point.
            Some(entry) if entry.finished && entry.applied == stop && entry.resolved >= self.plan.range.resolved => {
                u64::MAX
            }
            Some(entry) => entry.applied.min(stop).0,
        };
        let merge_repeats = job.overrules(&Guard::KeylessRepeats.of(name));
        let is_outdated = is_verification && segment.closed_by.is_some();
        let sample = !is_verification && (current || is_first && self.starts_from_todays_rows(segment));
        let after_gaps = job.filter.event_rules_digest() != 0 || job.overrules(&Guard::ChainBreak.of(name));
        let has_guess = || layout.columns.iter().any(|column| guessed.contains(&column.name.to_lowercase()));
        let epoch = segment.opened_by.map_or(0, |step| self.plan.steps[step].commit.0);
        Unit {
            segment: segment.clone(),
            rule: Rule { floor, keyless, merge_repeats, sample, ranges: 1, spans_ddls: is_verification, is_outdated },
            may_differ: segment.opened_by.is_some() && (after_gaps || has_guess()),
            current,
            watermark: Watermark { epoch, ..Watermark::default() },
            complete_until: Some(Tso(floor.max(epoch)).clamp(self.plan.range.checkpoint, stop)),
            resumed: entry.is_some_and(|entry| !entry.finished),
            has_gaps: segment.tally.ignored > 0,
            ..Unit::default()
        }
    }

    /// Folds every segment that no DDL on the target has superseded.
    pub async fn units(
        &self,
        sorted: &mut Sorted,
        executor: &mut dyn Executor,
        findings: &mut Findings<'_>,
    ) -> Result<Vec<Unit>> {
        let job = findings.job;
        let wanted = |segment: &&Segment| !segment.tally.layouts.is_empty() && !self.is_superseded(segment);
        let guessed = self.plan.due_steps().iter().filter_map(script::guessed_column).map(str::to_lowercase).collect();
        let mut seen = HashSet::new();
        let unit = |segment: &Segment| {
            let layout = &sorted.layouts[segment.tally.layouts[0] as usize];
            self.unit(job, segment, layout, seen.insert(segment.name.clone()), &guessed)
        };
        let mut units: Vec<Unit> = sorted.segments.iter().filter(wanted).map(unit).collect();
        executor.fold(&mut units, sorted).await?;
        seen.clear();
        for unit in &mut units {
            let first_of_its_table = seen.insert(unit.name().clone());
            unit.watermark.digest = unit.folded.digest;
            if let Some(entry) = self.entries.get(unit.name()).filter(|_| first_of_its_table) {
                take_up(unit, entry, findings);
            }
            check_flaws(unit, self.plan, findings);
        }
        Ok(units)
    }
}

fn check_flaws(unit: &mut Unit, plan: &Plan, findings: &mut Findings<'_>) {
    let stop = plan.stop;
    let (name, flaws) = (&unit.segment.name, &unit.folded.flaws);
    if flaws.gaps > 0 && !unit.has_gaps {
        let ranges: Vec<String> = flaws.first_gaps.iter().map(|(from, to)| format!("{from} and {to}")).collect();
        let cause = format!(
            "part of the log is missing: in {name}, {} old images do not follow from the change before them, first between {}",
            flaws.gaps,
            ranges.join(", between ")
        );
        let next =
            "Look for lost or unfinished log files from that time. A changefeed's event filters cause such gaps too.";
        let sound = flaws.first_gaps.first().map_or(stop, |(from, _)| Tso(*from).previous().max(plan.range.checkpoint));
        let earlier =
            Remedy::until("To stop before this table's first gap (of several tables, take the earliest)", sound.0);
        let error = Error::new(Code::LogIncomplete, cause, next).with_remedy(earlier);
        unit.has_gaps = findings.guard(Guard::ChainBreak.of(name), error);
    }
    if flaws.cannot_undo > 0 {
        let cause = format!(
            "the log lacks the old values of {} keys of {name} that change after the stop point",
            flaws.cannot_undo
        );
        let next = "Stop later.";
        findings.refuse(
            Error::new(Code::LogUnsupported, cause, next)
                .with_remedy(Remedy::until("To recover to the end of the log", plan.range.resolved.0))
                .with_remedy(name.left_out()),
        );
    }
    if flaws.last_settled > stop.0 {
        let cause = format!("{name} has no key, so its changes up to {} cannot be undone", flaws.last_settled);
        let next = "Stop there or later.";
        findings.refuse(
            Error::new(Code::LogUnsupported, cause, next)
                .with_remedy(Remedy::until("To stop there", flaws.last_settled))
                .with_remedy(name.left_out()),
        );
    }
    if flaws.repeats > 0 && findings.job.kind != JobKind::Verify {
        let cause = format!("{name} has no key, and {} of its changes are in more than one file", flaws.repeats);
        let next = "Say what they are. A changefeed that restarted logs its changes again.";
        let error = Error::new(Code::NeedsInput, cause, next);
        let (repeats, equal) = (Guard::KeylessRepeats.of(name), Guard::KeylessEqualRows.of(name));
        if unit.rule.merge_repeats {
            findings.guard(repeats, error);
        } else {
            findings.guard(equal, error.with_remedy(repeats.remedy()));
        }
    }
}
