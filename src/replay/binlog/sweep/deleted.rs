//! Reads a slice for the keys that its parents lose, and decodes nothing else.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::error::Result;
use crate::model::binlog::{Hint, Query, Rows, Shape, TransactionSink, Verb};
use crate::model::{Cell, Image, TableName};
use crate::replay::binlog::gather::Gatherer;
use crate::replay::binlog::reading::{hint, key_of};
use crate::replay::binlog::schema_snapshot::SchemaSnapshot;
use crate::replay::binlog::slice::Slice;
use crate::sql::Verbs;
use crate::target::Spelling;
use crate::target::catalog::Table;
use crate::target::column::Kind;
use crate::target::objects::Effect;

/// Of all parents together. It does not depend on the quota, since a resumed job has to decide as the first run did.
const MOST_KEYS: usize = 200_000;
const SHAPES_REMEMBERED: usize = 4096;

/// In ascending order.
pub type DeletedKeys = Vec<i128>;

pub struct Parent {
    pub name: TableName,
    pub table: Arc<Table>,
    /// The places of its key's columns.
    pub key: BTreeSet<usize>,
    /// The tables that it cascades to directly.
    pub children: BTreeSet<TableName>,
    cascades: Verbs,
    deleted: BTreeSet<i128>,
    /// A cascade has done something that no sweep does.
    needs_order: bool,
}

impl Parent {
    /// `None` if it has no key.
    pub fn new(name: &TableName, cascades: Verbs, snapshot: &SchemaSnapshot) -> Option<Self> {
        let table = snapshot.catalog.table(name)?.clone();
        let key = key_of(&table)?.columns.iter().flatten().copied().collect();
        let keys = snapshot.keys.of_parent(name).filter(|key| {
            cascades.deletes && key.on_delete != Effect::Nothing || cascades.updates && key.on_update != Effect::Nothing
        });
        let children = keys.map(|key| key.child.clone()).collect();
        Some(Self { name: name.clone(), table, key, children, cascades, deleted: BTreeSet::new(), needs_order: false })
    }

    /// Of an image that has only the key. Only integers are equal exactly when their bytes are.
    fn number(&self, image: &Image) -> Option<i128> {
        let is_integer = |&at: &usize| matches!(self.table.columns[at].kind, Kind::Integer { .. });
        match image.cell(0) {
            _ if self.key.len() > 1 || !self.key.iter().all(is_integer) => None,
            Cell::Unsigned(number) => Some(number.into()),
            Cell::Negative(number) => Some(number.into()),
            _ => None,
        }
    }

    /// `room` is how many more keys may be kept.
    fn note(&mut self, rows: &mut dyn Rows, room: &mut usize) -> Result<()> {
        let is_checked = rows.hides_cascades();
        let (deletes, updates) = (is_checked && self.cascades.deletes, is_checked && self.cascades.updates);
        let matters = match rows.verb() {
            Verb::Delete => deletes,
            Verb::Update => updates || !self.deleted.is_empty(),
            Verb::Insert => !self.deleted.is_empty(),
        };
        if !matters || self.needs_order {
            return Ok(());
        }
        let columns = rows.shape().columns.iter().zip(&self.table.columns).enumerate();
        let mut hints = Vec::from_iter(
            columns.map(|(at, (logged, column))| Hint { omit: !self.key.contains(&at), ..hint(logged, column) }),
        );
        hints.resize(rows.shape().columns.len(), Hint { omit: true, ..Hint::default() });
        rows.decode(&hints, &mut |old, new| {
            if let Some(new) = new {
                let has_moved = updates && old.is_some_and(|old| old.bytes() != new.bytes());
                self.needs_order |= has_moved || self.number(new).is_some_and(|key| self.deleted.contains(&key));
            } else if let Some(key) = old.and_then(|old| self.number(old)).filter(|_| *room > 0) {
                *room -= usize::from(self.deleted.insert(key));
            } else {
                self.needs_order = true;
            }
            Ok(())
        })
    }
}

/// The parents that a table is, and those that it is a child of, by their places.
type Roles = (Option<usize>, Vec<usize>);

struct Watcher {
    parents: Vec<Parent>,
    spelling: Spelling,
    /// By the shape's address, which holding it keeps its own.
    roles: HashMap<usize, (Arc<Shape>, Roles)>,
    room: usize,
}

impl TransactionSink for Watcher {
    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        if self.roles.len() == SHAPES_REMEMBERED {
            self.roles.clear();
        }
        let (shape, parents) = (rows.shape(), &mut self.parents);
        let (_, (own, above)) = self.roles.entry(Arc::as_ptr(shape) as usize).or_insert_with(|| {
            let name = self.spelling.of(&shape.name);
            let above = (0..parents.len()).filter(|&at| parents[at].children.contains(&name)).collect();
            (shape.clone(), (parents.iter().position(|parent| parent.name == name), above))
        });
        if !rows.hides_cascades() && rows.verb() != Verb::Delete {
            // Unchecked, a row may refer to a deleted key and stay.
            above.iter().for_each(|&at| parents[at].needs_order |= !parents[at].deleted.is_empty());
        }
        own.map_or(Ok(()), |at| parents[at].note(rows, &mut self.room))
    }

    fn query(&mut self, _: &Query) -> Result<()> {
        Ok(())
    }
}

/// Leaves out the parents whose cascades have to run in order.
pub async fn read(gatherer: &mut Gatherer, slice: &Slice, parents: Vec<Parent>) -> Result<Vec<(Parent, DeletedKeys)>> {
    gatherer.cursor = None;
    let (replay, skips) = (gatherer.replay.clone(), gatherer.skips.clone());
    let (from, numbers) = (slice.from.clone(), slice.numbers());
    let mut watcher = Watcher { parents, spelling: gatherer.target.spelling, roles: HashMap::new(), room: MOST_KEYS };
    let reading = gatherer.replay.job.resources.blocking(move || {
        let mut cursor = replay.binlog.open(&from)?;
        for number in numbers {
            let is_open = watcher.parents.iter().any(|parent| !parent.needs_order);
            // `gather` notices a log that has changed.
            let Some(transaction) = cursor.advance()?.filter(|_| is_open) else { break };
            if !skips.leaves_out(number, &transaction) {
                cursor.visit(&mut watcher)?;
            }
        }
        Ok(watcher.parents)
    });
    let with_keys = |mut parent: Parent| {
        let deleted = Vec::from_iter(std::mem::take(&mut parent.deleted));
        (parent, deleted)
    };
    Ok(reading.await?.into_iter().filter(|parent| !parent.needs_order).map(with_keys).collect())
}
