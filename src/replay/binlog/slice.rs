//! A stretch of whole transactions during which no selected table changes its definition, and what it does to each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::effects::Effects;
use super::lack::Lack;
use super::lineage::Identity;
use super::origin::Opening;
use super::scan::Reason;
use super::statement::{Reach, Temporaries};
use super::steps::BinlogStep;
use crate::ledger::bookmark::Count;
use crate::model::TableName;
use crate::model::binlog::{Point, Shape, Transaction};

const INEXACT_NAMED: usize = 20;

#[derive(Default)]
pub struct Slice {
    pub from: Point,
    /// The transactions before it, and up to its end.
    pub start: Count,
    pub end: Count,
    pub bytes: u64,
    /// Places inside it where a second reader can start.
    pub waypoints: Vec<(Point, Count)>,
    /// It may not be joined to the slice before it.
    pub is_pinned: bool,
    /// The DDLs of its first transaction. They run before any row is written.
    pub steps: Vec<BinlogStep>,
    pub uses: BTreeMap<TableName, Usage>,
    pub statements: BTreeMap<Reach, Statements>,
    /// Those may have written tables that they do not name.
    pub has_effects: bool,
    /// Those of the transactions that are left out, each with the first that has it.
    pub skipped_statements: BTreeMap<Reach, u64>,
    /// Those that exist at its start.
    pub temporaries: Temporaries,
    /// The last time zone that a transaction began with by then, as SQL.
    pub last_zone: Option<String>,
}

/// The slices of a range, divided where the target stands.
#[derive(Clone, Copy)]
pub struct Slices<'a> {
    pub done: &'a [Slice],
    pub coming: &'a [Slice],
    /// Of the first coming slice.
    pub steps_taken: usize,
}

impl<'a> Slices<'a> {
    /// The first coming slice, if its DDLs have all run. The catalogue then describes its rows.
    pub fn current(self) -> Option<&'a Slice> {
        self.coming.first().filter(|slice| slice.steps.len() == self.steps_taken)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub identity: Identity,
    pub shapes: Vec<Arc<Shape>>,
    /// Rows, and statements that write it.
    pub changes: u64,
    pub is_partial: bool,
    /// The size of its largest row event.
    pub largest_event: usize,
    /// Rows went or changed whose cascades the log leaves out.
    pub hides_deletes: bool,
    pub hides_updates: bool,
    /// What its first changes show of the rows that it had before.
    pub opening: Opening,
    /// These four are known once the whole range has been read.
    pub is_selected: bool,
    pub is_tainted: bool,
    /// A statement reads or writes it, and whether one writes it.
    pub is_in_statement: bool,
    pub is_written_by_statement: bool,
}

/// The changes in statement format that have one reach.
#[derive(Clone, Debug)]
pub struct Statements {
    pub first: Transaction,
    pub count: u64,
    /// The first few that cannot be replayed, with the reason.
    pub inexact: Vec<(Transaction, String)>,
    /// The first that needs a temporary table which an earlier run created.
    pub stranded: Option<(Transaction, TableName)>,
    /// The temporary tables from before the start that they use, each with the first to do so.
    pub lacks: BTreeMap<Lack, Transaction>,
    pub is_thread_specific: bool,
    /// The first that may have used a temporary table from before the start.
    pub unexplained: Option<Transaction>,
    /// The weakest that any of them has.
    pub reason: Reason,
    /// The time zones that they used, as SQL.
    pub zones: BTreeSet<String>,
    pub effects: Effects,
}

impl Usage {
    pub fn add_shape(&mut self, shape: &Arc<Shape>) {
        if !self.shapes.iter().any(|known| Arc::ptr_eq(known, shape) || known == shape) {
            self.shapes.push(shape.clone());
        }
    }

    /// Takes in later changes of the same table.
    pub fn add(&mut self, later: &Self) {
        later.shapes.iter().for_each(|shape| self.add_shape(shape));
        self.changes += later.changes;
        self.is_partial |= later.is_partial;
        self.largest_event = self.largest_event.max(later.largest_event);
        self.hides_deletes |= later.hides_deletes;
        self.hides_updates |= later.hides_updates;
        self.opening.join(later.opening);
    }

    pub fn is_written(&self) -> bool {
        self.is_selected && self.changes > 0
    }
}

impl Statements {
    pub fn add(&mut self, later: Self) {
        self.count += later.count;
        self.inexact.extend(later.inexact);
        self.inexact.truncate(INEXACT_NAMED);
        self.stranded = self.stranded.take().or(later.stranded);
        for (lack, first) in later.lacks {
            self.lacks.entry(lack).or_insert(first);
        }
        self.is_thread_specific |= later.is_thread_specific;
        self.unexplained = self.unexplained.take().or(later.unexplained);
        self.reason = self.reason.max(later.reason);
        self.effects.add(later.effects);
        self.zones.extend(later.zones);
    }
}

impl Slice {
    pub fn is_empty(&self) -> bool {
        self.start.transactions == self.end.transactions
    }

    /// Skipped ones count, and so does the SELECT of a CREATE TABLE.
    pub fn has_statements(&self) -> bool {
        !self.statements.is_empty()
            || !self.skipped_statements.is_empty()
            || self.steps.iter().any(|step| step.source.is_some())
    }

    /// The numbers of its transactions.
    pub fn numbers(&self) -> std::ops::RangeInclusive<u64> {
        self.start.transactions + 1..=self.end.transactions
    }

    pub fn written(&self) -> impl Iterator<Item = (&TableName, &Usage)> {
        self.uses.iter().filter(|(_, usage)| usage.is_written())
    }

    /// Those of `all` that its DDLs change.
    pub fn redefined<'a>(&'a self, all: &'a BTreeSet<TableName>) -> impl Iterator<Item = &'a TableName> {
        self.steps.iter().flat_map(|step| step.changed(all))
    }

    pub fn append(&mut self, later: Self) {
        (self.end, self.bytes) = (later.end, self.bytes + later.bytes);
        self.waypoints.extend(later.waypoints);
        self.has_effects |= later.has_effects;
        for (name, more) in later.uses {
            let usage = self.uses.entry(name).or_insert_with(|| Usage { changes: 0, ..more.clone() });
            usage.add(&more);
            usage.is_in_statement |= more.is_in_statement;
            usage.is_written_by_statement |= more.is_written_by_statement;
        }
        later.statements.into_iter().for_each(|(reach, more)| self.add_statements(reach, more));
    }

    pub fn add_statements(&mut self, reach: Reach, more: Statements) {
        match self.statements.get_mut(&reach) {
            Some(known) => known.add(more),
            None => drop(self.statements.insert(reach, more)),
        }
    }
}
