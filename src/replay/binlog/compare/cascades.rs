//! Works out which rows a cascade that the log leaves out may have reached.
//!
//! Each parent value that is deleted or changed is noted with its moment in a table of fixed size, by its hash. A
//! collision only makes a row seem reached that was not, so it costs precision and never finds a false difference.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Moment;
use super::history::History;
use crate::error::Result;
use crate::model::{Cell, TableName};
use crate::replay::binlog::reading::key_of;
use crate::replay::binlog::schema_snapshot::SchemaSnapshot;
use crate::replay::job::Job;
use crate::target::Session;
use crate::target::catalog::{Catalog, Table};
use crate::target::column::{Column, Kind, Legible};
use crate::target::objects::{Effect, ForeignKey, key_columns};

const SLOTS_PER_CHANGE: u64 = 16;

/// What happens to a parent's value.
#[derive(Clone, Copy)]
pub enum Event {
    Deleted,
    /// From this value or to it.
    Changed,
    Inserted,
}

/// A foreign key that cascades, as it is today.
pub struct Link {
    pub child: Arc<Table>,
    /// `None` if the target lacks it.
    pub parent: Option<Arc<Table>>,
    pub child_name: TableName,
    /// Places in the child and in the parent, pair by pair. Empty if they are not known.
    pub columns: Vec<usize>,
    pub referenced: Vec<usize>,
    /// A parent's delete may delete the child, or may set its columns to NULL.
    pub deletes: bool,
    pub nulls: bool,
    pub updates: bool,
    /// No row can refer to a parent that was deleted.
    pub leaves_no_orphans: bool,
    /// It can change the child's key, or a column of another link.
    pub moves_rows: bool,
    /// The last of each `Event`.
    last: [Moment; 3],
    /// The last moment at which it may have cascaded from values that are not known.
    pub blind_at: Moment,
    /// The last at which another cascade may have deleted its parents.
    pub inherited_at: Moment,
}

#[derive(Default)]
pub struct Cascades {
    pub links: Vec<Link>,
    by_parent: HashMap<TableName, Vec<usize>>,
    by_child: HashMap<TableName, Vec<usize>>,
    moments: Vec<Moment>,
}

impl Cascades {
    /// The links of the tracked tables, and those that lead to them. `changes` is how many the stretch has.
    pub async fn load(
        history: &History<'_>,
        snapshot: &SchemaSnapshot,
        changes: u64,
        job: &Job,
        session: &mut Session,
    ) -> Result<Self> {
        let keys = relevant_keys(history, snapshot);
        if keys.is_empty() {
            return Ok(Self::default());
        }
        let ends = keys.keys().flat_map(|&(child, parent)| [child, parent]);
        let others: BTreeSet<TableName> = ends.filter(|name| !snapshot.catalog.has(name)).cloned().collect();
        let others = Catalog::load(session, &others).await?.verbatim();
        let table = |name: &TableName| snapshot.catalog.table(name).or(others.table(name)).cloned();
        let children: BTreeSet<TableName> =
            keys.keys().filter_map(|(child, _)| Some(table(child)?.name.clone())).collect();
        let mut columns = key_columns(&children, session).await?;

        let slots = (changes * SLOTS_PER_CHANGE).clamp(1024, job.resources.budget.arena / 4 / 8);
        let mut cascades = Self { moments: vec![0; slots as usize], ..Self::default() };
        for ((child_name, parent_name), rules) in keys {
            let Some(child) = table(child_name) else { continue };
            let constraints = columns.remove(&(child_name.clone(), parent_name.clone())).unwrap_or_default();
            let unknown = constraints.is_empty().then(Vec::new);
            for pairs in constraints.into_values().chain(unknown) {
                cascades.by_parent.entry(parent_name.clone()).or_default().push(cascades.links.len());
                cascades.by_child.entry(child_name.clone()).or_default().push(cascades.links.len());
                cascades.links.push(Link::new(child.clone(), table(parent_name), &pairs, &rules));
            }
        }
        for siblings in cascades.by_child.values() {
            for &at in siblings {
                let own = &cascades.links[at].columns;
                let overlaps = |&other: &usize| cascades.links[other].columns.iter().any(|place| own.contains(place));
                let is_shared = siblings.iter().filter(|&&other| other != at).any(overlaps);
                cascades.links[at].moves_rows |= is_shared;
            }
        }
        Ok(cascades)
    }

    pub fn of_parent(&self, name: &TableName) -> &[usize] {
        self.by_parent.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn of_child(&self, name: &TableName) -> &[usize] {
        self.by_child.get(name).map_or(&[], Vec::as_slice)
    }

    /// Notes that any of this table's rows may have been deleted or changed.
    pub fn note_blind(&mut self, parent: &TableName, at: Moment) {
        for &link in self.by_parent.get(parent).into_iter().flatten() {
            self.links[link].blind_at = self.links[link].blind_at.max(at);
        }
    }

    /// `cell` gives the parent's value at a place.
    pub fn note<'a>(&mut self, link: usize, event: Event, cell: impl Fn(usize) -> Cell<'a>, at: Moment) {
        let own = &self.links[link];
        match self.slots(link, event, own.referenced.iter().map(|&place| cell(place))) {
            Some(slots) => slots.into_iter().for_each(|slot| self.moments[slot] = at),
            None => self.links[link].blind_at = self.links[link].blind_at.max(at),
        }
        self.links[link].last[event as usize] = at;
    }

    /// Whether the event may have happened, at `since` or later, to the parent of a child with these cells.
    pub fn may_have(&self, link: usize, event: Event, child: &[Cell<'_>], since: Moment) -> bool {
        let own = &self.links[link];
        let slots = self.slots(link, event, own.columns.iter().map(|&place| child[place]));
        own.last[event as usize] >= since && slots.into_iter().flatten().all(|slot| self.moments[slot] >= since)
    }

    /// `None` if a value is not known.
    fn slots<'a>(&self, link: usize, event: Event, cells: impl Iterator<Item = Cell<'a>>) -> Option<[usize; 2]> {
        let own = &self.links[link];
        let mut bytes = Vec::new();
        for (cell, &place) in cells.zip(&own.columns) {
            match cell {
                Cell::Unknown | Cell::Formula(_) => return None,
                Cell::Unsigned(_) | Cell::Negative(_) => cell.encode(&mut bytes),
                Cell::Bytes(value) => bytes.extend(significant(value, &own.child.columns[place])?),
                _ => {}
            }
        }
        let hash = xxh3_64_with_seed(&bytes, (link as u64) << 2 | event as u64);
        let slots = [hash & u64::from(u32::MAX), hash >> 32].map(|half| half as usize % self.moments.len());
        (!own.columns.is_empty()).then_some(slots)
    }

    /// Call once all is noted: follows each cascade on to the links that its child is the parent of.
    pub fn spread(&mut self) {
        let mut open: Vec<TableName> = self.by_child.keys().cloned().collect();
        while let Some(name) = open.pop() {
            for below in self.of_parent(&name).to_vec() {
                let before = (self.links[below].blind_at, self.links[below].inherited_at);
                let mut after = before;
                for above in self.of_child(&name).iter().map(|&above| &self.links[above]) {
                    let reached = above.deleted_at().max(above.last[Event::Changed as usize]);
                    let referenced = &self.links[below].referenced;
                    if above.columns.is_empty() || above.columns.iter().any(|place| referenced.contains(place)) {
                        after.0 = after.0.max(if above.nulls || above.updates { reached } else { 0 });
                    }
                    if above.deletes {
                        after.1 = after.1.max(above.deleted_at());
                    }
                }
                if after != before {
                    (self.links[below].blind_at, self.links[below].inherited_at) = after;
                    open.push(self.links[below].child_name.clone());
                }
            }
        }
    }
}

/// Bytes that are equal for all values that the column takes for equal. `None` if only its collation can tell.
fn significant(value: &[u8], column: &Column) -> Option<Vec<u8>> {
    let is_plain = value.iter().all(|byte| matches!(byte, b' '..=b'~'));
    match column.kind {
        // The two columns may be padded to different lengths.
        Kind::Binary { .. } | Kind::Verbatim(_) if column.collation.is_empty() => {
            Some(value.iter().copied().filter(|byte| *byte != 0).collect())
        }
        Kind::Verbatim(Legible::Utf8 | Legible::Ascii | Legible::Converted) => {
            is_plain.then(|| value.trim_ascii_end().to_ascii_lowercase())
        }
        // All values of any other kind count as one.
        _ => Some(Vec::new()),
    }
}

impl Link {
    /// The last moment at which any of its parents may have been deleted.
    pub fn deleted_at(&self) -> Moment {
        self.last[Event::Deleted as usize].max(self.blind_at).max(self.inherited_at)
    }

    /// `rules` are those of all foreign keys between the two tables.
    fn new(child: Arc<Table>, parent: Option<Arc<Table>>, pairs: &[(String, String)], rules: &[&ForeignKey]) -> Self {
        let places = pairs.iter().map(|(own, referenced)| child.column(own).zip(parent.as_ref()?.column(referenced)));
        let (columns, referenced): (Vec<_>, Vec<_>) =
            places.collect::<Option<Vec<_>>>().unwrap_or_default().into_iter().unzip();
        let is_in_key = key_of(&child).is_none_or(|key| key.columns.iter().flatten().any(|at| columns.contains(at)));
        Self {
            child_name: rules[0].child.clone(),
            deletes: rules.iter().any(|key| key.on_delete == Effect::Deletes),
            nulls: rules.iter().any(|key| key.on_delete == Effect::Updates),
            updates: rules.iter().any(|key| key.on_update != Effect::Nothing),
            leaves_no_orphans: rules.iter().all(|key| key.on_delete != Effect::Nothing),
            moves_rows: is_in_key || columns.is_empty(),
            last: [0; 3],
            // Nothing tells what the keys of a table that is gone have done.
            blind_at: if parent.is_none() { Moment::MAX } else { 0 },
            inherited_at: 0,
            child,
            parent,
            columns,
            referenced,
        }
    }
}

/// All keys between two tables, by child and parent, where one of them cascades.
fn relevant_keys<'a>(
    history: &History<'_>,
    snapshot: &'a SchemaSnapshot,
) -> BTreeMap<(&'a TableName, &'a TableName), Vec<&'a ForeignKey>> {
    let mut by_child: HashMap<&TableName, BTreeMap<&TableName, Vec<&ForeignKey>>> = HashMap::new();
    for key in &snapshot.keys {
        by_child.entry(&key.child).or_default().entry(&key.parent).or_default().push(key);
    }
    let is_tracked = |name: &TableName| history.places.contains_key(name);
    let touching = snapshot.keys.iter().filter(|key| is_tracked(&key.child) || is_tracked(&key.parent));
    let mut open: Vec<&TableName> = touching.map(|key| &key.child).collect();
    let mut relevant = BTreeMap::new();
    while let Some(child) = open.pop() {
        for (parent, keys) in by_child.remove(child).unwrap_or_default() {
            if keys.iter().any(|key| key.on_delete != Effect::Nothing || key.on_update != Effect::Nothing) {
                relevant.insert((child, parent), keys);
                open.push(parent);
            }
        }
    }
    relevant
}
