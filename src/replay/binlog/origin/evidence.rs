//! Looks for signs that the target's tables are not at the start, before a first run writes.
//!
//! A change that is logged as a statement has no old row to compare, and runs on whatever it finds. What is left is
//! the ids that the source handed out, the tables that it created, and the tables that must have rows. Ids can be
//! handed out in one order and commit in another, or be rolled back, and a statement may match nothing. So neither a
//! counter nor an empty table is enough alone.

use std::collections::{BTreeMap, HashSet};

use crate::error::{Code, Error, Remedy, Result};
use crate::ledger::bookmark::Bookmark;
use crate::model::binlog::{Query, Transaction, Verb};
use crate::model::overrides::Guard;
use crate::model::{TableName, quote};
use crate::replay::binlog::Replay;
use crate::replay::binlog::scan::Reason;
use crate::replay::binlog::schema_snapshot::SchemaSnapshot;
use crate::replay::binlog::slice::{Slice, Usage};
use crate::replay::ddl_step::{DdlStep, Treatment};
use crate::replay::job::{Findings, Job};
use crate::sql::{Action, Verbs};
use crate::target::catalog::Table;
use crate::target::{Session, objects};

const DOING: &str = "checking that the target is at the start";
/// More ids than rollbacks are likely to use up on a table that has no row yet.
const MANY_IDS: u64 = 100;

/// What the first changes to a table show of the rows that it had before them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Opening {
    may_add: bool,
    may_remove: bool,
    /// A row event changed a row before any was added.
    needs_row: bool,
    /// An UPDATE or DELETE ran as a statement.
    is_edited: bool,
    /// The first id that the source generated for a statement, and whether a row may have gone before that.
    first_id: Option<u64>,
    may_reuse_id: bool,
}

impl Opening {
    pub fn of_rows(verb: Verb) -> Self {
        let may_add = verb == Verb::Insert;
        Self { may_add, may_remove: verb == Verb::Delete, needs_row: !may_add, ..Self::default() }
    }

    pub fn of_statement(query: &Query, verbs: Verbs) -> Self {
        let id = query.context.settings.iter().find(|(name, _)| *name == "insert_id");
        match (verbs.inserts, verbs.deletes) {
            (true, false) => {
                Self { may_add: true, first_id: id.and_then(|(_, id)| id.parse().ok()), ..Self::default() }
            }
            (true, true) => Self::unknown(),
            (false, may_remove) => Self { is_edited: true, may_remove, ..Self::default() },
        }
    }

    /// For changes of which nothing is known.
    pub fn unknown() -> Self {
        Self { may_add: true, may_remove: true, ..Self::default() }
    }

    pub fn join(&mut self, later: Self) {
        self.needs_row |= later.needs_row && !self.may_add;
        if self.first_id.is_none() {
            self.first_id = later.first_id;
            self.may_reuse_id = self.may_remove || later.may_reuse_id;
        }
        self.may_add |= later.may_add;
        self.may_remove |= later.may_remove;
        self.is_edited |= later.is_edited;
    }
}

/// Says how many changes run with nothing to check them by.
pub fn note_statements(job: &Job, slices: &[Slice]) {
    let count: u64 = slices.iter().flat_map(|slice| slice.statements.values()).map(|all| all.count).sum();
    if count > 0 {
        let noun = if count == 1 { "statement" } else { "statements" };
        job.progress.not_checked(format!(
            "the rows met by {count} {noun} that the log holds as text, without old rows: the result is right only \
             if the target stood exactly at the start"
        ));
    }
    if let Some(first) = slices.iter().find_map(first_unexplained) {
        job.progress.not_checked(format!(
            "that no temporary table was open at the start, which no backup would hold: {first} may have used one"
        ));
    }
}

fn first_unexplained(slice: &Slice) -> Option<&Transaction> {
    let step = slice.steps.iter().find(|step| step.runs() && step.session_use.reason != Reason::Own);
    step.map(|step| &step.transaction).or_else(|| slice.statements.values().find_map(|all| all.unexplained.as_ref()))
}

/// Restoring a dump does not drop the tables that an `earlier` recovery has created. They keep their times of creation.
pub async fn check_leftovers(
    earlier: &Bookmark,
    slices: &[Slice],
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    for (name, created) in earlier.create_times.iter().filter(|(_, created)| *created != 0) {
        let now = match earlier.create_times_server_id {
            Some(_) => objects::incarnation(session, name).await?,
            None => objects::create_time(session, name).await?,
        };
        if now != *created {
            continue;
        }
        let first_step = slices.iter().flat_map(|slice| &slice.steps).find(|step| step.changes(name));
        if first_step.is_some_and(|step| matches!(step.action(), Some(Action::CreateTable { .. }))) {
            let cause = format!("the range creates {name}, and the target still has it from the earlier recovery");
            let next = "Drop it, or drop its schema and restore the backup again.";
            findings.guard(Guard::TargetRows.of(name), Error::new(Code::TargetMismatch, cause, next));
        } else {
            findings.job.progress.warn(format!(
                "{name} has not been created anew since the earlier recovery; drop it if the backup does not have it"
            ));
        }
    }
    Ok(())
}

/// `slices` are all of the range, and none has been begun.
pub async fn check_tables(
    replay: &Replay,
    slices: &[Slice],
    snapshot: &SchemaSnapshot,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let spelling = session.target.spelling;
    let backup = replay.job.options.from.as_ref().and_then(|start| start.backup.as_ref());
    let filled: HashSet<TableName> =
        backup.iter().flat_map(|backup| &backup.filled_tables).map(|name| spelling.of(name)).collect();
    for (name, usage) in first_uses(slices, snapshot, findings) {
        let Some(table) = snapshot.catalog.table(name).filter(|table| !table.is_view && !table.is_sequence) else {
            continue;
        };
        let is_filled = filled.contains(name);
        if usage.is_tainted || !usage.is_in_statement && !is_filled {
            continue;
        }
        if let Some(why) = contradiction(table, &usage, is_filled, session).await? {
            let next = "Restore the backup again, whole, and give that backup as the start.";
            let error = Error::new(Code::TargetMismatch, format!("{name} is not as it was at the start: {why}"), next)
                .with_remedy(Remedy::other_start());
            findings.guard(Guard::TargetRows.of(name), error);
        }
    }
    Ok(())
}

/// How each selected table is used up to its first DDL. Refuses a table that the range creates and the target has.
fn first_uses<'a>(
    slices: &'a [Slice],
    snapshot: &'a SchemaSnapshot,
    findings: &mut Findings<'_>,
) -> BTreeMap<&'a TableName, Usage> {
    let mut uses: BTreeMap<&TableName, Usage> = BTreeMap::new();
    let mut redefined: HashSet<&TableName> = HashSet::new();
    let mut follows_statement = false;
    for slice in slices {
        for step in &slice.steps {
            // It would fail by itself, but only after the statements before it had run a second time.
            if let Some(Action::CreateTable { if_not_exists: false, name, .. }) = step.action()
                && follows_statement
                && step.treatment == Treatment::Run
                && snapshot.catalog.has(name)
                && step.names.iter().all(|name| !redefined.contains(name))
            {
                let error = step.cannot_run(format_args!("it has {name} already, so it is past the start"));
                findings.refuse(
                    error
                        .with_next_step("Check that the start is that of the backup that was restored.")
                        .with_remedy(Remedy::other_start()),
                );
            }
            redefined.extend(step.changed(&snapshot.names));
        }
        follows_statement |= !slice.statements.is_empty();
        for (name, more) in slice.uses.iter().filter(|(name, more)| more.is_selected && !redefined.contains(name)) {
            let usage = uses.entry(name).or_default();
            usage.opening.join(more.opening);
            usage.is_tainted |= more.is_tainted;
            usage.is_in_statement |= more.is_in_statement;
        }
    }
    uses
}

/// `is_filled` says that the backup has rows for the table.
async fn contradiction(table: &Table, usage: &Usage, is_filled: bool, session: &mut Session) -> Result<Option<String>> {
    let Opening { needs_row, is_edited, first_id, may_reuse_id, .. } = usage.opening;
    let Some(has_rows) = has_row(table, "TRUE", session).await? else { return Ok(None) };
    if has_rows {
        let Some((id, column)) = first_id.filter(|_| !may_reuse_id).zip(unique_counter(table)) else { return Ok(None) };
        let is_taken = has_row(table, &format!("{} = {id}", quote(column)), session).await? == Some(true);
        return Ok(is_taken.then(|| "it already has the first row that a statement in the log inserts".to_owned()));
    }
    if is_filled {
        return Ok(Some("it is empty, and the backup has rows for it".to_owned()));
    }
    if needs_row {
        return Ok(Some("it is empty, and the log changes a row that it must have had".to_owned()));
    }
    let is_emptied = is_edited && first_id.is_some_and(|id| id > MANY_IDS) && is_counter_unused(table, session).await?;
    let cause = "it has never had a row, while the log updates or deletes in it, and the source's counter was far on";
    Ok(is_emptied.then(|| cause.to_owned()))
}

/// The AUTO_INCREMENT column, if no two rows can share its value.
fn unique_counter(table: &Table) -> Option<&str> {
    let at = table.columns.iter().position(|column| column.auto_increment)?;
    table.unique_indexes().any(|index| index.columns == [Some(at)]).then_some(&table.columns[at].name)
}

/// `None` if the user may not read the table, which the check of privileges reports.
async fn has_row(table: &Table, condition: &str, session: &mut Session) -> Result<Option<bool>> {
    let sql = format!("SELECT 1 FROM {} WHERE {condition} LIMIT 1", table.name.quoted());
    Ok(session.try_rows(DOING, sql).await?.ok().map(|rows| !rows.is_empty()))
}

/// From the table's definition, since MySQL caches what `information_schema` says for a day.
async fn is_counter_unused(table: &Table, session: &mut Session) -> Result<bool> {
    let rows = session.try_rows(DOING, format!("SHOW CREATE TABLE {}", table.name.quoted())).await?;
    Ok(rows.unwrap_or_default().pop().is_some_and(|row| !row.text(1).contains(" AUTO_INCREMENT=")))
}
