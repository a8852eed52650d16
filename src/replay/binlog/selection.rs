//! Applies the filter and the job's options to a scanned range, and joins the slices that nothing separates then.

mod dependencies;
mod schemas;

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap, HashSet};

pub use dependencies::Surroundings;
use dependencies::{BroughtIn, Need};
pub use schemas::Narrowing;

use super::Replay;
use super::lineage::{Life, Lineage};
use super::scan::{LogScan, slice_bytes};
use super::slice::{Slice, Statements};
use super::steps::{BinlogStep, Object};
use super::stop::with_transaction_remedies;
use crate::error::{Code, Error};
use crate::filter::IgnoredEvents;
use crate::ledger::bookmark::Bookmark;
use crate::ledger::once::{Mark, MarkKey};
use crate::model::TableName;
use crate::model::overrides::Guard;
use crate::replay::ddl_step::{DdlStep, Treatment};
use crate::replay::evidence::wording;
use crate::replay::job::{Findings, after_restore, stale};
use crate::sql::{self, Action};
use crate::target::Spelling;

struct Selector<'a> {
    replay: &'a Replay,
    spelling: Spelling,
    selected: Vec<Option<()>>,
    /// Whether each trigger is on a selected table at this point of the log.
    triggers: HashMap<TableName, bool>,
    /// The schemas in which a selected table lies at some time, under any of its names.
    inhabited: HashSet<String>,
    /// The schemas that the source has dropped at this point, and that the target may keep.
    kept: HashSet<TableName>,
    left_out: BTreeSet<TableName>,
    ddls_left_out: u64,
    brought_in: BroughtIn,
    /// Whether the statements on tablespaces and spatial reference systems are replayed.
    keeps_shared: bool,
    has_left_out_statements: bool,
}

pub struct OnTarget<'a> {
    /// With their tables.
    pub triggers: &'a HashMap<TableName, TableName>,
    pub marks: &'a HashMap<MarkKey, Mark>,
    pub surroundings: &'a Surroundings,
    pub spelling: Spelling,
}

/// The bookmark takes note of the followed and tainted tables.
/// Returns each name of a tainted table, with the transaction from which it is.
pub fn select(
    replay: &Replay,
    scan: &mut LogScan,
    bookmark: &mut Bookmark,
    OnTarget { triggers, marks, surroundings, spelling }: OnTarget<'_>,
    findings: &mut Findings<'_>,
) -> Vec<(TableName, u64)> {
    let (filter, lineage) = (&replay.job.filter, &scan.lineage);
    let inherits = |life: &Life, names: &BTreeSet<TableName>| {
        bookmark.rebased && !life.is_created && names.contains(&life.names[0])
    };
    let is_chosen =
        |life: &Life| life.names.iter().any(|name| filter.selects(name)) || inherits(life, &bookmark.followed);
    let chosen = lineage.lives.iter().filter(|life| is_chosen(life)).flat_map(|life| life.names.clone()).collect();
    let brought_in = dependencies::bring_in(&replay.job, scan, &chosen, &bookmark.brought_in, surroundings, spelling);
    let selected = lineage.shared(|life| (is_chosen(life) || reason_for(life, &brought_in).is_some()).then_some(()));
    let tainted = lineage.shared(|life| if inherits(life, &bookmark.tainted) { Some(0) } else { life.tainted_from });
    note_followed(lineage, &selected, &brought_in, bookmark, findings);
    let names_shared = |step: &BinlogStep| {
        step.identities.iter().any(|&identity| selected[identity].is_some())
            && wording::NAMES_SHARED.is_in(&step.query.sql)
    };
    let keeps_shared =
        !replay.job.options.is_filtered() || scan.slices.iter().flat_map(|slice| &slice.steps).any(names_shared);
    let tainted_lives = lineage.lives.iter().zip(&tainted).filter_map(|(life, from)| Some((life, (*from)?)));
    let tainted_names: Vec<(TableName, u64)> =
        tainted_lives.flat_map(|(life, from)| life.names.iter().map(move |name| (name.clone(), from))).collect();
    bookmark.tainted.extend(tainted_names.iter().map(|(name, _)| name.clone()));

    let is_kept = |table: &TableName| filter.selects(table) || bookmark.followed.contains(table);
    let selected_lives = lineage.lives.iter().zip(&selected).filter(|(_, selected)| selected.is_some());
    let inhabited = selected_lives.flat_map(|(life, _)| &life.names).map(|name| name.schema.clone()).collect();
    let mut selector = Selector {
        replay,
        spelling,
        selected,
        triggers: triggers.iter().map(|(name, table)| (name.clone(), is_kept(table))).collect(),
        inhabited,
        kept: HashSet::new(),
        left_out: BTreeSet::new(),
        ddls_left_out: 0,
        brought_in,
        keeps_shared,
        has_left_out_statements: false,
    };
    let done = bookmark.done.transactions;
    let in_flight_numbers = done..bookmark.in_flight.as_ref().map_or(done, |in_flight| in_flight.end.transactions);
    let mut joined: Vec<Slice> = Vec::new();
    for mut slice in std::mem::take(&mut scan.slices) {
        slice.steps.retain_mut(|step| selector.keeps(step));
        for step in &mut slice.steps {
            let earlier = match marks.get(&step.key) {
                _ if step.number <= done => Some(
                    bookmark.ddls_passed.iter().find(|(key, _)| *key == step.key.number).map(|&(_, replaced)| replaced),
                ),
                None | Some(Mark::Started(_)) => None,
                Some(Mark::Ran | Mark::Found) => Some(None),
                Some(mark) => Some(Some(*mark == Mark::Replaced)),
            };
            match earlier {
                Some(choice) => keep_earlier_choice(step, choice, findings),
                None => guard_tainted(step, (&tainted, &tainted_names), findings),
            }
        }
        for (name, usage) in &mut slice.uses {
            usage.is_selected = selector.selected[usage.identity].is_some();
            usage.is_tainted = tainted[usage.identity].is_some_and(|from| from <= slice.end.transactions);
            selector.left_out.extend((!usage.is_selected && usage.changes > 0).then(|| name.clone()));
        }
        selector.select_statements(&mut slice);
        let has_room =
            |last: &Slice| last.bytes < slice_bytes() || in_flight_numbers.contains(&slice.start.transactions);
        match joined.last_mut() {
            Some(last) if !slice.is_pinned && slice.steps.is_empty() && has_room(last) => last.append(slice),
            _ => joined.push(slice),
        }
    }
    scan.slices = joined;

    let ignores_events = |name: &TableName| filter.ignored_events(name) != IgnoredEvents::default();
    scan.is_filtered = replay.job.options.is_filtered()
        && (bookmark.rebased
            || !selector.left_out.is_empty()
            || selector.ddls_left_out > 0
            || scan.slices.iter().flat_map(Slice::written).any(|(name, _)| ignores_events(name)));
    selector.conclude(&scan.slices, findings);
    tainted_names
}

/// `choice` is `None` if an earlier run ran the step as logged, and otherwise whether it ran something else.
fn keep_earlier_choice(step: &mut BinlogStep, choice: Option<bool>, findings: &mut Findings<'_>) {
    match (choice, &step.treatment) {
        (None, Treatment::Run)
        | (Some(false), Treatment::Skip | Treatment::Filter(_))
        | (Some(true), Treatment::Replace) => {}
        (Some(replaced), Treatment::Run) => {
            step.treatment = if replaced { Treatment::Replace } else { Treatment::Skip }
        }
        _ => {
            findings.refuse(stale(format!("an earlier run has passed {}, and did otherwise with it", step.describe())))
        }
    }
}

/// A DDL that empties a table would undo what skipping a transaction has saved.
fn guard_tainted(
    step: &BinlogStep,
    (tainted, names): (&[Option<u64>], &[(TableName, u64)]),
    findings: &mut Findings<'_>,
) {
    let is_earlier = |from: u64| from < step.number;
    let lost = match step.action() {
        _ if step.treatment != Treatment::Run => None,
        _ if step.dropped.is_some() => {
            names.iter().find(|(name, from)| is_earlier(*from) && step.changes(name)).map(|(name, _)| name)
        }
        Some(Action::DropTables(_) | Action::Truncate(_) | Action::CreateTable { if_not_exists: true, .. })
            if step.identities.iter().any(|&identity| tainted[identity].is_some_and(is_earlier)) =>
        {
            step.names.iter().find(|name| names.iter().any(|(known, _)| known == *name))
        }
        _ => None,
    };
    if let Some(name) = lost {
        let cause = format!(
            "a skipped transaction touched {name}, and then {} empties it or counts on its being gone",
            step.describe()
        );
        let error = with_transaction_remedies(
            Error::new(Code::NeedsInput, cause, "Say what to do with it."),
            &step.transaction,
        );
        findings.guard(Guard::DependentChanges.of(name), error);
    }
}

fn reason_for(life: &Life, brought_in: &BroughtIn) -> Option<&'static str> {
    life.names.iter().find_map(|name| brought_in.get(&Need::Table(name.clone()))).copied()
}

/// A table that is selected only by a later name has to have been kept up all along.
fn note_followed(
    lineage: &Lineage,
    selected: &[Option<()>],
    brought_in: &BroughtIn,
    bookmark: &mut Bookmark,
    findings: &mut Findings<'_>,
) {
    let (filter, earlier) = (&findings.job.filter, bookmark.followed.clone());
    let tables =
        brought_in.keys().filter_map(|need| if let Need::Table(name) = need { Some(name.clone()) } else { None });
    bookmark.brought_in = tables.collect();
    for (life, selected) in lineage.lives.iter().zip(selected) {
        let (name, first) = (&life.names[0], if life.is_created { life.first_touched } else { 0 });
        if selected.is_none() {
            bookmark.abandoned.extend(earlier.contains(name).then(|| (name.clone(), first)));
            continue;
        }
        let has_history = life.first_touched <= bookmark.touched() || bookmark.rebased && !life.is_created;
        let was_kept_up = !bookmark.abandoned.remove(&(name.clone(), first)) && earlier.contains(name);
        if has_history && !filter.selects(name) && !was_kept_up {
            let cause =
                format!("{name} becomes a selected table in this range, and the earlier run left its changes out");
            let next = "Restore the backup, and recover the whole range in one job.";
            let error = Error::new(Code::LedgerMismatch, cause, next).with_remedy(after_restore());
            findings.guard(Guard::ChainBreak.of(name), error);
        }
        let reason = reason_for(life, brought_in)
            .or((!life.is_created).then_some("it shares rows with a table that the filter selects"));
        if let Some(reason) = reason.filter(|_| !life.names.iter().any(|name| filter.selects(name))) {
            findings.job.progress.warn(format!("{name} is recovered too, because {reason}"));
        }
        bookmark.followed.extend(life.names.iter().filter(|name| !filter.selects(name)).cloned());
    }
}

impl Selector<'_> {
    fn keeps(&mut self, step: &mut BinlogStep) -> bool {
        let (filter, options) = (&self.replay.job.filter, &self.replay.job.options);
        let chosen: Vec<bool> = step.identities.iter().map(|&identity| self.selected[identity].is_some()).collect();
        let is_kept = match &step.object {
            Object::Tables(_) if chosen.is_empty() => {
                step.names.iter().any(|schema| filter.selects(schema) || self.inhabited.contains(&schema.schema))
            }
            Object::Tables(_) => chosen.contains(&true),
            Object::Trigger { name, table: Some(_) } => {
                self.triggers.insert(self.spelling.of(name), chosen[0]);
                chosen[0]
            }
            Object::Trigger { name, .. } => {
                self.triggers.remove(&self.spelling.of(name)).unwrap_or_else(|| filter.selects_by_default(&name.schema))
            }
            Object::Program { schema, .. } => {
                let is_needed = || {
                    sql::program(&step.query)
                        .is_some_and(|program| self.brought_in.contains_key(&Need::Routine(program.name)))
                };
                filter.selects_by_default(schema) || is_needed()
            }
            Object::Shared => self.keeps_shared,
            Object::Account(_) | Object::Unknown(_) => true,
        };
        if !is_kept {
            self.ddls_left_out += 1;
            return false;
        }
        if let Object::Tables(statement) = &step.object {
            let is_whole = Cell::new(true);
            let keeps = |at: usize, name: &TableName| {
                let keeps = chosen.get(at) != Some(&false) && filter.ignores_ddl_of(statement, name).is_none();
                is_whole.set(is_whole.get() && keeps);
                keeps
            };
            let narrowed = sql::narrowed(statement, &keeps);
            if let Some(why) =
                filter.ignores_ddl(statement).or(narrowed.is_none().then(|| "an event filter matches it".to_owned()))
            {
                step.treatment = Treatment::Filter(why);
            } else if let Some(narrowed) = narrowed.filter(|_| !is_whole.get()) {
                step.names = narrowed.tables().iter().map(|name| self.spelling.of(name)).collect();
                step.reword(narrowed.sql.clone());
                step.object = Object::Tables(narrowed);
            }
        }
        if let Some(sql) = options.replace_ddls.get(&step.key.number) {
            step.reword(sql.trim().trim_end_matches(';').into());
            step.treatment = Treatment::Replace;
        } else if options.skip_ddls.contains(&step.key.number) {
            step.treatment = Treatment::Skip;
        }
        if step.treatment == Treatment::Run {
            self.narrow_schema_ddl(step);
        }
        true
    }

    fn narrow_schema_ddl(&mut self, step: &mut BinlogStep) {
        let job = &self.replay.job;
        let (Object::Tables(statement), [schema]) = (&mut step.object, step.names.as_slice()) else { return };
        let drops = step.dropped.is_some();
        let (name, creates) = match &statement.action {
            Action::DropSchema(name) => (name, false),
            // With IF NOT EXISTS it is logged even if it has found the schema, and so has done nothing.
            Action::CreateSchema { name, if_not_exists } => (name, self.kept.remove(schema) || drops || !if_not_exists),
            _ => return,
        };
        if job.filter.selects_every_table(name) || !drops && !creates {
            return;
        }
        if drops {
            job.progress.skipped(format!("the dropping of what the filter does not select in the schema {name}"));
        }
        if !creates {
            self.kept.insert(schema.clone());
        }
        let selected = step.dropped.iter().flatten().filter(|(_, identity)| self.selected[*identity].is_some());
        let followed = selected.map(|(name, _)| name).filter(|name| !job.filter.selects(name)).cloned().collect();
        step.narrowing = Some(Narrowing { drops, followed, creates });
        // Afterwards the schema may or may not be there, and the job has no claim on its other tables.
        statement.action = Action::AlterSchema(name.clone());
    }

    fn select_statements(&mut self, Slice { uses, statements, .. }: &mut Slice) {
        statements.retain(|reach, Statements { effects, .. }| {
            let is_needed = |name: &TableName| self.brought_in.contains_key(&Need::Temporary(name.clone()));
            let is_kept = match &reach.writes[..] {
                [] if reach.temporary_writes.is_empty() && effects.hidden.is_some() => true,
                [] => {
                    effects.writes.iter().any(|name| uses[name].is_selected)
                        || reach.temporary_writes.iter().chain(&effects.temporaries).any(is_needed)
                }
                writes => writes.iter().any(|name| uses[name].is_selected),
            };
            self.has_left_out_statements |= !is_kept && !reach.writes.is_empty();
            is_kept
        });
        for (reach, Statements { effects, .. }) in statements.iter() {
            let anything = effects.hidden.iter().flat_map(|_| uses.keys().cloned());
            let written: BTreeSet<TableName> =
                reach.writes.iter().chain(&effects.writes).cloned().chain(anything).collect();
            for name in written.iter().chain(&reach.reads).chain(&effects.reads) {
                uses.entry(name.clone()).and_modify(|usage| {
                    usage.is_in_statement = true;
                    usage.is_written_by_statement |= written.contains(name);
                });
            }
        }
    }

    fn conclude(self, slices: &[Slice], findings: &mut Findings<'_>) {
        let (progress, options) = (&self.replay.job.progress, &self.replay.job.options);
        self.left_out
            .iter()
            .for_each(|name| progress.skipped(format!("the table {name}, which the filter does not select")));
        for (name, _) in slices.iter().flat_map(Slice::written) {
            if self.replay.job.filter.ignored_events(name) != IgnoredEvents::default() {
                progress.skipped(format!("the changes of {name} that an event filter matches"));
            }
        }
        if options.is_filtered() && (!self.left_out.is_empty() || self.ddls_left_out > 0) {
            progress.warn(
                "the tables that the filter leaves out stay as they were, so the target is no full replica, and its \
                 GTID state is not set for a promotion"
                    .to_owned(),
            );
        }
        if options.is_filtered() && self.has_left_out_statements {
            let line = "whether statements on tables that are left out wrote a selected one, through a trigger or view that the \
                        target does not show";
            progress.not_checked(line.to_owned());
        }
        if self.ddls_left_out > 0 {
            progress.skipped(format!("{} DDLs on what the filter does not select", self.ddls_left_out));
        }
        let steps = || slices.iter().flat_map(|slice| &slice.steps);
        let skips = options.skip_ddls.iter().map(|number| ("skip_ddls", number));
        for (field, number) in skips.chain(options.replace_ddls.keys().map(|number| ("replace_ddls", number))) {
            let count = steps().filter(|step| step.key.number == *number).count();
            if count != 1 {
                let error =
                    Error::invalid(field, format_args!("{count} of the selected DDLs have the number {number}"));
                findings.refuse(error.with_next_step(
                    "A dry run lists the DDLs with their numbers. By its GTID, skip the transaction instead.",
                ));
            }
        }
        let has_any = slices.iter().any(|slice| slice.written().next().is_some())
            || steps().any(|step| !step.identities.is_empty());
        if let Some(example) = self.left_out.first().filter(|_| options.is_filtered() && !has_any) {
            progress
                .warn(format!("the filter selects none of the tables that change in this range, such as {example}"));
        }
    }
}
