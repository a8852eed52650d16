//! Lets a slice's tables be folded although the log leaves their cascades out.
//!
//! A cascade matters only for the parent keys that go or change. Where none does, nothing has cascaded. Where a key is
//! deleted and never used again, no row can refer to it at the slice's end. So its children are folded as if nothing had
//! cascaded, and those that are left over are then **swept** away. Any other cascade keeps its tables in order, for the
//! target to run.
//!
//! The sweep commits with the bookmark that passes the slice. So a resumed job finds all rows as the fold leaves them.

mod deleted;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use deleted::{DeletedKeys, Parent};

use super::gather::Gatherer;
use super::reading::{is_identical, key_of};
use super::schema_snapshot::SchemaSnapshot;
use super::slice::Slice;
use super::write_mode::{WriteModes, has_gaps};
use crate::error::Result;
use crate::knob;
use crate::ledger::fence::Slot;
use crate::model::{Flavor, TableName, quote};
use crate::replay::job::Job;
use crate::sql::Verbs;
use crate::target::catalog::{Catalog, Index, Table};
use crate::target::objects::{self, Effect, ForeignKey, KeyColumns, unseen};
use crate::target::{Connection, Fault, Session};

const KEYS_A_STATEMENT: usize = 1000;

/// Fewer changes are written in order sooner than the log is read once more.
fn fewest_changes() -> u64 {
    knob::read("SWEEP_CHANGES").unwrap_or(2000)
}

#[derive(Default)]
pub struct Sweep {
    /// The parents whose cascades the target need not run.
    parents: BTreeMap<TableName, Orphans>,
}

/// The rows that one parent's deletes have cascaded to.
#[derive(Default)]
struct Orphans {
    deleted: DeletedKeys,
    children: Vec<Child>,
}

struct Child {
    name: TableName,
    table: Arc<Table>,
    /// The place of the column that refers to the parent.
    column: usize,
}

impl Child {
    fn is_in(&self, index: &Index) -> bool {
        index.columns.contains(&Some(self.column))
    }

    /// Up to the list of keys.
    fn delete(&self) -> String {
        let (table, column) = (self.table.name.quoted(), quote(&self.table.columns[self.column].name));
        format!("DELETE FROM {table} WHERE {column} IN")
    }
}

impl Sweep {
    /// `begun` are the tables that an earlier run has begun in order.
    pub async fn plan(
        gatherer: &mut Gatherer,
        slice: &Slice,
        begun: Option<&BTreeSet<TableName>>,
        snapshot: &SchemaSnapshot,
        session: &mut Session,
    ) -> Result<Self> {
        if !slice.statements.is_empty() || session.target.flavor == Flavor::TiDb {
            return Ok(Self::default());
        }
        let job = gatherer.replay.job.clone();
        let modes = WriteModes::of(slice, snapshot, &job);
        let mut parents = Vec::from_iter(modes.in_order.iter().filter_map(|(name, mode)| {
            Parent::new(name, mode.cascades, snapshot).filter(|_| is_plain_parent(name, mode.cascades, slice, snapshot))
        }));
        let changes: u64 = modes.in_order.keys().map(|name| slice.uses[name].changes).sum();
        // A stop point can cut short a slice that an earlier run has begun to fold.
        let is_free_to_choose = begun.is_none_or(|begun| modes.in_order.keys().all(|name| begun.contains(name)));
        let is_small = is_free_to_choose && changes < fewest_changes();
        if parents.is_empty() || is_small {
            return Ok(Self::default());
        }
        let children = BTreeSet::from_iter(parents.iter().flat_map(|parent| parent.children.iter().cloned()));
        let catalog = Catalog::load(session, &children).await?;
        let visible = children.iter().filter_map(|name| Some(catalog.table(name)?.name.clone())).collect();
        let columns = objects::key_columns(&visible, session).await?;
        parents
            .retain(|parent| is_referred_to_by_key(parent, &columns, snapshot) && !has_gaps(&job, &parent.name, false));

        let mut sweep = Self::default();
        for (parent, deleted) in deleted::read(gatherer, slice, parents).await? {
            if deleted.is_empty() {
                sweep.parents.insert(parent.name, Orphans::default());
            } else if let Some(children) = children_of(&parent.name, &columns, &catalog, snapshot)
                && can_sweep(&children, slice, snapshot, &job, session).await?
            {
                sweep.parents.insert(parent.name, Orphans { deleted, children });
            }
        }
        sweep.keep_to_folded_tables(|sweep| sweep.modes(slice, begun, snapshot, &job));
        Ok(sweep)
    }

    pub fn modes(
        &self,
        slice: &Slice,
        begun: Option<&BTreeSet<TableName>>,
        snapshot: &SchemaSnapshot,
        job: &Job,
    ) -> WriteModes {
        WriteModes::continuing(slice, begun, &self.parents.keys().collect(), snapshot, job)
    }

    /// A change in order would meet rows that the source no longer had. Each cascade that goes back to the target puts
    /// more tables in order.
    fn keep_to_folded_tables(&mut self, modes: impl Fn(&Self) -> WriteModes) {
        let mut before = 0;
        while std::mem::replace(&mut before, self.parents.len()) != self.parents.len() {
            let modes = modes(self);
            let is_free = |name: &TableName| !modes.in_order.contains_key(name) && !modes.around_keys.contains(name);
            self.parents.retain(|name, Orphans { deleted, children }| {
                deleted.is_empty() || is_free(name) && children.iter().all(|child| is_free(&child.name))
            });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.parents.values().all(|orphans| orphans.deleted.is_empty())
    }

    /// The children in which a later row can take the key of one that a cascade removed. The fold takes that for a gap.
    pub fn with_reusable_keys(&self) -> impl Iterator<Item = &TableName> {
        let children = self.parents.values().flat_map(|orphans| &orphans.children);
        children.filter(|child| key_of(&child.table).is_none_or(|key| !child.is_in(key))).map(|child| &child.name)
    }

    /// Sweeps, and runs `last` in the same transaction.
    pub async fn commit_with(self: Arc<Self>, last: Option<String>, slot: &mut Slot) -> Result<()> {
        let sweeping = slot.transact(|connection| {
            let (sweep, last) = (self.clone(), last.clone());
            Box::pin(async move {
                sweep.run(connection).await?;
                let Some(sql) = last else { return Ok(()) };
                connection.execute(sql).await.map(drop)
            })
        });
        sweeping.await
    }

    async fn run(&self, connection: &mut Connection) -> Result<(), Fault> {
        for Orphans { deleted, children } in self.parents.values() {
            for keys in deleted.chunks(KEYS_A_STATEMENT) {
                let list = Vec::from_iter(keys.iter().map(i128::to_string)).join(",");
                for child in children {
                    connection.execute(format!("{} ({list})", child.delete())).await?;
                }
            }
        }
        Ok(())
    }
}

/// Whether its changes cascade, and show all that happens to its keys.
fn is_plain_parent(name: &TableName, cascades: Verbs, slice: &Slice, snapshot: &SchemaSnapshot) -> bool {
    let usage = &slice.uses[name];
    let is_as_logged = |table: &Arc<Table>| {
        !table.is_versioned
            && usage.shapes.iter().all(|shape| is_identical(shape, table, &snapshot.settings.collations))
    };
    cascades != Verbs::default()
        && !usage.is_partial
        && !usage.is_tainted
        && snapshot.catalog.table(name).is_some_and(is_as_logged)
}

/// Whether each foreign key of the children that it cascades to is known, and refers to its key.
fn is_referred_to_by_key(parent: &Parent, columns: &KeyColumns, snapshot: &SchemaSnapshot) -> bool {
    parent.children.iter().all(|child| {
        let count = snapshot.keys.of_child(child).iter().filter(|key| key.parent == parent.name).count();
        let is_key = |pairs: &Vec<(String, String)>| {
            let referenced = pairs.iter().map(|(_, referenced)| parent.table.column(referenced));
            referenced.collect::<Option<BTreeSet<_>>>().is_some_and(|referenced| referenced == parent.key)
        };
        let known = columns.get(&(child.clone(), parent.name.clone()));
        known.is_some_and(|constraints| constraints.len() == count && constraints.values().all(is_key))
    })
}

/// `None` unless a delete only deletes rows of other tables, and cascades no further.
fn children_of(
    parent: &TableName,
    columns: &KeyColumns,
    catalog: &Catalog,
    snapshot: &SchemaSnapshot,
) -> Option<Vec<Child>> {
    let keys = snapshot.keys.cascades(parent, [Effect::Deletes].into_iter());
    let is_last = |key: &ForeignKey| key.parent == *parent && key.child != *parent && key.on_delete == Effect::Deletes;
    let mut children = Vec::new();
    for name in BTreeSet::from_iter(keys.iter().map(|key| &key.child)) {
        // The columns are listed without their rules, so all keys between the two tables need the same.
        let siblings = snapshot.keys.of_child(name).iter().filter(|key| key.parent == *parent);
        if !siblings.chain(keys.iter().copied()).all(is_last) {
            return None;
        }
        let table = catalog.table(name)?;
        for pairs in columns.get(&(name.clone(), parent.clone()))?.values() {
            children.push(Child { name: name.clone(), table: table.clone(), column: table.column(&pairs[0].0)? });
        }
    }
    Some(children)
}

/// Whether rows collide in this index just when the fold takes them for one.
fn is_exact_key(index: &Index, table: &Table) -> bool {
    key_of(table).is_some_and(|key| key.name == index.name)
        && !index.prefixed
        && !table.may_cover_period(index)
        && index.columns.iter().flatten().all(|&at| table.columns[at].compares_bytes())
}

/// Whether this user's DELETE does just what the cascade did, and no row collides with one that waits for it.
async fn can_sweep(
    children: &[Child],
    slice: &Slice,
    snapshot: &SchemaSnapshot,
    job: &Job,
    session: &mut Session,
) -> Result<bool> {
    let is_plain = |child @ Child { name, table, .. }: &Child| {
        let is_written = slice.uses.get(name).is_some_and(|usage| usage.changes > 0);
        let may_collide =
            is_written && table.unique_indexes().any(|index| !is_exact_key(index, table) && !child.is_in(index));
        let is_selected = slice.uses.get(name).map_or_else(|| job.filter.selects(name), |usage| usage.is_selected);
        let has_triggers = !table.triggers.is_empty() || snapshot.may_have_triggers(name);
        is_selected && !(may_collide || has_triggers || table.is_versioned || has_gaps(job, name, false))
    };
    if !children.iter().all(is_plain) {
        return Ok(false);
    }
    let flavor = session.target.flavor;
    let probes = Vec::from_iter(children.iter().map(|child| unseen::probe(flavor, &format!("{} (0)", child.delete()))));
    let tables = Vec::from_iter(children.iter().map(|child| &child.table.name));
    Ok(session.try_rows("checking that this user can write", probes.join("; ")).await?.is_ok()
        && unseen::with_triggers(session, &tables, 1).await?.is_empty())
}
