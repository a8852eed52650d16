//! Walks a stretch of the log backwards from the target's present point, to find where each change's row is today.
//!
//! A binlog names no columns, and the catalogue shows only today's. So each DDL on the way is undone as far as its text
//! allows: a rename gives the old name, and an added column is taken out again.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::columns::Columns;
use super::{Moment, moment};
use crate::model::TableName;
use crate::model::report::Verification;
use crate::replay::binlog::schema_snapshot::SchemaSnapshot;
use crate::replay::binlog::slice::Slice;
use crate::replay::binlog::steps::BinlogStep;
use crate::replay::ddl_step::Treatment;
use crate::replay::evidence::wording;
use crate::replay::verify::why;
use crate::sql::{Action, Clause};
use crate::target::Spelling;
use crate::target::catalog::Table;

/// One of today's tables.
pub struct Track {
    pub name: TableName,
    pub table: Option<Arc<Table>>,
    /// Up to here a DDL or a cascade may have changed its rows unseen.
    pub doubted_until: Moment,
    /// Its last DDL.
    pub redefined_at: Moment,
    /// Its last DDL that may have dropped a foreign key.
    pub unlinked_at: Moment,
    /// The step, by its place among all, since which the log has all its rows.
    pub emptied_by: Option<usize>,
    pub is_partial: bool,
    /// Some changes were left out on request, so later ones may not have met their rows.
    pub has_gaps: bool,
    /// Whether every stretch of its changes has each column.
    pub always_logged: Vec<bool>,
    /// What is settled without reading a row.
    pub counts: Verification,
}

#[derive(Clone)]
enum Survival {
    /// They are still there, and had these columns.
    Kept(Arc<Columns>),
    Lost(&'static str),
    /// The table has been emptied since.
    Emptied,
}

/// What has become of the table that had some name at one time.
#[derive(Clone)]
pub struct Fate {
    pub track: usize,
    rows: Survival,
}

impl Fate {
    pub fn columns(&self) -> Option<&Arc<Columns>> {
        match &self.rows {
            Survival::Kept(columns) => Some(columns),
            _ => None,
        }
    }
}

pub struct History<'a> {
    snapshot: &'a SchemaSnapshot,
    spelling: Spelling,
    pub tracks: Vec<Track>,
    /// Each track's place, by today's name.
    pub places: BTreeMap<TableName, usize>,
    /// By the name at the point that the walk has reached. `None` for a table that is dropped later.
    fates: HashMap<TableName, Option<Fate>>,
    /// The last moment at which any table may have changed unseen: by the operator's statement in place of a DDL, or by
    /// a program that a statement set off.
    all_doubted_until: Moment,
}

impl<'a> History<'a> {
    pub fn new(snapshot: &'a SchemaSnapshot, spelling: Spelling) -> Self {
        Self {
            snapshot,
            spelling,
            tracks: Vec::new(),
            places: BTreeMap::new(),
            fates: HashMap::new(),
            all_doubted_until: 0,
        }
    }

    fn fate(&mut self, name: &TableName) -> Option<Fate> {
        let name = self.spelling.of(name);
        if let Some(fate) = self.fates.get(&name) {
            return fate.clone();
        }
        let table = self.snapshot.catalog.table(&name).filter(|table| !table.is_view).cloned();
        let columns = table.as_deref().map(Columns::of).unwrap_or_default();
        let is_versioned = table.as_ref().is_some_and(|table| table.is_versioned);
        let rows = if is_versioned { Survival::Lost(why::VERSIONED) } else { Survival::Kept(Arc::new(columns)) };
        let fate = Fate { track: self.tracks.len(), rows };
        self.places.insert(name.clone(), fate.track);
        self.tracks.push(Track {
            name: name.clone(),
            always_logged: vec![true; table.as_ref().map_or(0, |table| table.columns.len())],
            table,
            doubted_until: self.all_doubted_until,
            redefined_at: 0,
            unlinked_at: 0,
            emptied_by: None,
            is_partial: false,
            has_gaps: false,
            counts: Verification::default(),
        });
        self.fates.insert(name, Some(fate.clone()));
        Some(fate)
    }

    fn set(&mut self, name: &TableName, fate: Option<Fate>) {
        self.fates.insert(self.spelling.of(name), fate);
    }

    /// Gives up on a table's rows from here back.
    pub fn lose(&mut self, name: &TableName, reason: &'static str) {
        if let Some(fate) = self.fate(name).filter(|fate| fate.columns().is_some()) {
            self.set(name, Some(Fate { rows: Survival::Lost(reason), ..fate }));
        }
    }

    fn doubt_all(&mut self, until: Moment) {
        if self.all_doubted_until < until {
            self.all_doubted_until = until;
            self.tracks.iter_mut().for_each(|track| track.doubted_until = track.doubted_until.max(until));
        }
    }

    /// Takes in a slice's rows, and returns the fate of each table that it writes.
    pub fn pass_rows(&mut self, slice: &Slice, has_gaps: impl Fn(&TableName) -> bool) -> HashMap<TableName, Fate> {
        if slice.has_effects {
            self.doubt_all(moment(slice.end.transactions, u64::MAX));
        }
        let mut fates = HashMap::new();
        for (name, usage) in slice.written() {
            let Some(mut fate) = self.fate(name) else { continue };
            let track = &mut self.tracks[fate.track];
            track.is_partial |= usage.is_partial;
            track.has_gaps |= usage.is_tainted || has_gaps(name);
            match (&fate.rows, &track.table) {
                (Survival::Emptied, _) => {}
                // It may be a view.
                (_, None) if usage.shapes.is_empty() && slice.has_effects => {
                    track.counts.add(Verification::unverifiable(usage.changes, why::STATEMENTS));
                    fate.rows = Survival::Emptied;
                }
                (Survival::Lost(reason), _) => track.counts.add(Verification::unverifiable(usage.changes, reason)),
                (Survival::Kept(columns), Some(table)) => {
                    for shape in &usage.shapes {
                        columns.note_logged(shape, table, &mut track.always_logged);
                    }
                }
                (Survival::Kept(_), None) => {
                    track.count_misfits(usage.changes, moment(slice.end.transactions, 0));
                    fate.rows = Survival::Emptied;
                }
            }
            fates.insert(name.clone(), fate);
        }
        fates
    }

    /// Undoes the step that has this place among all.
    pub fn pass_step(&mut self, place: usize, step: &BinlogStep) {
        let at = moment(step.number, 0);
        if step.treatment == Treatment::Replace {
            self.doubt_all(at);
        }
        let Some(action) = step.action() else { return };
        for name in step.names.iter().filter(|name| !name.is_schema()) {
            let Some(fate) = self.fate(name) else { continue };
            let track = &mut self.tracks[fate.track];
            track.redefined_at = track.redefined_at.max(at);
            // One who skips a DDL may have done its work by hand. The log lacks the rows that a query put there.
            if step.treatment == Treatment::Skip || step.source.is_some() {
                track.doubted_until = track.doubted_until.max(at);
            }
        }
        if !step.runs() {
            return;
        }
        match action {
            Action::CreateTable { if_not_exists: true, .. } if !wording::OR_REPLACE.is_in(&step.query.sql) => {}
            Action::CreateTable { name, .. } => {
                self.empty(name, place, step);
                self.set(name, None);
            }
            Action::Truncate(name) => self.empty(name, place, step),
            Action::DropTables(names) => names.iter().for_each(|name| self.set(name, None)),
            Action::DropSchema(schema) => self.drop_schema(schema),
            Action::CreateSchema { name, .. } | Action::AlterSchema(name)
                if wording::DROPS_SCHEMA.is_in(&step.query.sql) =>
            {
                self.drop_schema(name)
            }
            Action::Rename(pairs) => pairs.iter().rev().for_each(|(from, to)| self.unrename(from, to, step)),
            Action::Alter { table, clauses } => self.unalter(table, clauses, step),
            _ => {}
        }
    }

    fn drop_schema(&mut self, schema: &str) {
        let first = self.spelling.of(&TableName::of_schema(schema));
        for name in self.snapshot.names.range(&first..).take_while(|name| name.schema == first.schema) {
            self.set(name, None);
        }
    }

    fn empty(&mut self, name: &TableName, place: usize, step: &BinlogStep) {
        let Some(fate) = self.fate(name) else { return };
        if fate.columns().is_some() && step.treatment == Treatment::Run {
            self.tracks[fate.track].emptied_by = Some(place);
        }
        self.set(name, Some(Fate { rows: Survival::Emptied, ..fate }));
    }

    fn unrename(&mut self, from: &TableName, to: &TableName, step: &BinlogStep) {
        let fate = self.fate(to);
        if let Some(fate) = fate.as_ref().filter(|_| wording::CONDITION.is_in(&step.query.sql)) {
            let track = &mut self.tracks[fate.track];
            track.doubted_until = track.doubted_until.max(moment(step.number, 0));
        }
        self.set(to, None);
        self.set(from, fate);
    }

    fn unalter(&mut self, table: &TableName, clauses: &[Clause], step: &BinlogStep) {
        for clause in clauses {
            match clause {
                Clause::RenameTo(to) => self.unrename(table, to, step),
                Clause::Exchange { with } => [table, with].into_iter().for_each(|name| self.lose(name, why::DDL)),
                _ => {}
            }
        }
        let Some(mut fate) = self.fate(table) else { return };
        let at = moment(step.number, 0);
        let track = &mut self.tracks[fate.track];
        if clauses.iter().any(|clause| matches!(clause, Clause::DropForeignKey(_) | Clause::Other)) {
            track.unlinked_at = track.unlinked_at.max(at);
        }
        let (Survival::Kept(columns), Some(today)) = (&fate.rows, &track.table) else { return };
        if casts_doubt(clauses, &step.query.sql, today) {
            track.doubted_until = track.doubted_until.max(at);
        }
        fate.rows = Survival::Kept(Arc::new(columns.before(clauses, &step.query, today)));
        self.set(table, Some(fate));
    }
}

impl Track {
    /// Books changes whose rows the table cannot have, since it is absent or has other columns.
    pub fn count_misfits(&mut self, changes: u64, at: Moment) {
        if at <= self.doubted_until {
            self.counts.add(Verification::unverifiable(changes, why::DDL));
        } else if self.table.is_some() {
            self.counts.different += changes;
        } else {
            self.counts.missing += changes;
        }
    }
}

/// Whether rows may have gone, or today's key or cascades may not be those of the time before.
fn casts_doubt(clauses: &[Clause], sql: &[u8], today: &Table) -> bool {
    let has_primary_key = today.index("PRIMARY").is_some();
    let is_doubtful = |clause: &Clause| match clause {
        Clause::AddIndex { unique, .. } => *unique && !has_primary_key,
        Clause::ModifyColumn(_) | Clause::RenameColumn { .. } => !has_primary_key || wording::KEY.is_in(sql),
        Clause::AddColumn { .. } | Clause::DropColumn(_) => wording::CONDITION.is_in(sql),
        Clause::Repeatable => !today.can_roll_back(),
        Clause::DropIndex(_)
        | Clause::RenameIndex { .. }
        | Clause::AddForeignKey { .. }
        | Clause::AddPartitions(_)
        | Clause::ReorganizePartitions { .. }
        | Clause::RenameTo(_) => false,
        _ => true,
    };
    wording::IGNORE.is_in(sql) || clauses.iter().any(is_doubtful)
}
