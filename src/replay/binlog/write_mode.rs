//! Decides for each table of a slice whether its changes are folded or written in the order of the log, and by what means.
//!
//! Folding needs whole images, a key, a log that holds every change, and a table in which SQL stores just the image. So
//! these go in order: partial images, tables without a key, tables that statements read or write, tables that a skipped
//! transaction touched, those around a cascade that neither the log nor a sweep makes up for, and those that cannot roll
//! back, have triggers, or compute what they store.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::checks::Traits;
use super::reading::{is_identical, key_of};
use super::schema_snapshot::SchemaSnapshot;
use super::slice::{Slice, Statements, Usage};
use super::statement::Reach;
use crate::filter::IgnoredEvents;
use crate::model::TableName;
use crate::model::overrides::Guard;
use crate::replay::job::Job;
use crate::replay::rows::in_order::Rollback;
use crate::sql::Verbs;
use crate::target::catalog::Table;
use crate::target::objects::{Effect, ForeignKey};
use crate::target::row_changes::Fit;

#[derive(Clone, Copy, Debug)]
pub struct OrderedMode {
    pub means: Means,
    /// For changes that go as SQL.
    pub fit: Fit,
    /// Changes that meet other rows than on the source, because of a skipped transaction, are listed.
    pub lists_dependents: bool,
    /// The changes whose cascades the target has to run.
    pub cascades: Verbs,
    pub rollback: Rollback,
    /// Its changes could be folded, and are, in order to check them as those of any folded table are.
    pub is_sampled: bool,
    /// The target is a MySQL, which works out generated columns even for a row event, and these depend on the session.
    pub is_recomputed: bool,
    /// It may have partitions of history, of which the server picks one for each statement.
    pub rotates: bool,
}

/// How a table's row events get to the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Means {
    Sql,
    /// As they are, which is faster. A large one goes as SQL, in pieces.
    Events,
    /// As they are, since SQL would do something else.
    OnlyEvents,
}

#[derive(Clone, Copy, Debug)]
pub struct StatementMode {
    pub rollback: Rollback,
    /// The source's rollback has undone all of it.
    pub is_void: bool,
}

#[derive(Debug, Default)]
pub struct WriteModes {
    pub in_order: BTreeMap<TableName, OrderedMode>,
    pub statements: BTreeMap<Reach, StatementMode>,
    /// These may change in ways that no image shows, though the log may have no row of theirs.
    pub disturbed: BTreeSet<TableName>,
    /// These have to be as on the source whenever the target checks a foreign key, though the log may have no row of theirs.
    pub around_keys: HashSet<TableName>,
    /// Selected tables that depend on one that is not, with that one.
    pub orphans: BTreeMap<TableName, TableName>,
}

/// Whether some of the table's changes are left out with the operator's consent.
pub fn has_gaps(job: &Job, name: &TableName, is_tainted: bool) -> bool {
    job.filter.ignored_events(name) != IgnoredEvents::default()
        || is_tainted && job.overrules(&Guard::DependentChanges.of(name))
}

/// The parents that the slice's DDLs change, and all that foreign keys join to them. Those that are `known` to be in such
/// a set already are not followed again.
pub fn joined_to_redefined(
    slice: &Slice,
    snapshot: &SchemaSnapshot,
    known: &HashSet<TableName>,
) -> BTreeSet<TableName> {
    let parents =
        slice.redefined(&snapshot.names).filter(|name| snapshot.keys.is_parent(name) && !known.contains(name));
    snapshot.keys.joined_to(parents)
}

/// A skipped delete or update also spared the rows that it would have cascaded to.
pub fn spread_taint(slices: &mut [Slice], tainted: &[(TableName, u64)], snapshot: &SchemaSnapshot) {
    for (name, from) in tainted {
        for key in snapshot.keys.cascades(name, [Effect::Deletes, Effect::Updates].into_iter()) {
            let later = slices.iter_mut().filter(|slice| slice.end.transactions >= *from);
            later.filter_map(|slice| slice.uses.get_mut(&key.child)).for_each(|usage| usage.is_tainted = true);
        }
    }
}

/// Whether the target can take a table's row events as they are. `table` is `None` while its definition is not known.
pub fn takes_events(
    name: &TableName,
    usage: &Usage,
    table: Option<&Table>,
    snapshot: &SchemaSnapshot,
    job: &Job,
) -> bool {
    let fits = |table: &Table| {
        table.is_versioned
            || !table.is_sequence
                && usage.shapes.iter().all(|shape| is_identical(shape, table, &snapshot.settings.collations))
    };
    // An event does not compare the old row, and cannot pass over one that is missing.
    snapshot.applier.is_some() && !usage.is_tainted && !has_gaps(job, name, false) && table.is_none_or(fits)
}

/// The tables whose cascades the target has to run, each with the changes that set those off.
type Cascading<'a> = BTreeMap<&'a TableName, Verbs>;

impl WriteModes {
    pub fn of(slice: &Slice, snapshot: &SchemaSnapshot, job: &Job) -> Self {
        Self::continuing(slice, None, &BTreeSet::new(), snapshot, job)
    }

    /// For a slice of which an earlier run has `begun` these tables in order. Those stay so, and the others stay folded
    /// where they can. The target need not run the cascades of the `swept` parents.
    pub fn continuing(
        slice: &Slice,
        begun: Option<&BTreeSet<TableName>>,
        swept: &BTreeSet<&TableName>,
        snapshot: &SchemaSnapshot,
        job: &Job,
    ) -> Self {
        let mut modes = Self::default();
        let is_selected = |name: &TableName| match slice.uses.get(name) {
            Some(usage) => usage.is_selected,
            None => job.filter.selects(name) || snapshot.names.contains(name),
        };
        let mut cascading = modes.follow_cascades(slice, snapshot, &is_selected);
        cascading.retain(|name, _| !swept.contains(name));
        modes.find_absent_parents(slice, snapshot, &is_selected);
        modes.around_keys = around_keys(slice, &cascading, snapshot).into_iter().cloned().collect();
        for (name, usage) in slice.written() {
            let table = snapshot.catalog.table(name).map(|table| &**table);
            let is_foldable =
                !(usage.is_partial || usage.is_in_statement || usage.is_tainted || modes.around_keys.contains(name))
                    && table.is_none_or(|table| key_of(table).is_some() && !table.is_versioned);
            let mode = OrderedMode {
                cascades: cascading.get(name).copied().unwrap_or_default(),
                is_sampled: is_foldable,
                ..ordered_mode(name, usage, table, snapshot, job)
            };
            let is_better_in_order = mode.means == Means::OnlyEvents || mode.rollback != Rollback::Possible;
            if !is_foldable || begun.map_or(is_better_in_order, |begun| begun.contains(name)) {
                modes.in_order.insert(name.clone(), mode);
            }
            modes.disturbed.extend((!is_foldable).then(|| name.clone()));
        }
        for (reach, statements) in &slice.statements {
            modes.statements.insert(reach.clone(), statement_mode(reach, statements, snapshot));
            modes.disturbed.extend(statements.effects.writes.iter().cloned());
        }
        modes
    }

    pub fn means(&self, name: &TableName) -> Means {
        self.in_order.get(name).map_or(Means::Sql, |mode| mode.means)
    }

    /// Returns the selected tables whose changes cascade to a selected one.
    fn follow_cascades<'a>(
        &mut self,
        slice: &'a Slice,
        snapshot: &SchemaSnapshot,
        is_selected: &dyn Fn(&TableName) -> bool,
    ) -> Cascading<'a> {
        let mut cascading = Cascading::new();
        for (name, usage) in &slice.uses {
            for (effect, verbs) in hidden_changes(usage) {
                let keys = snapshot.keys.cascades(name, [effect].into_iter());
                let Some(first) = keys.iter().find(|key| is_selected(&key.child)) else { continue };
                match keys.iter().find(|key| !is_selected(&key.parent) && is_selected(&key.child)) {
                    Some(key) => drop(self.orphans.insert(key.child.clone(), key.parent.clone())),
                    None if !usage.is_selected => drop(self.orphans.insert(first.child.clone(), name.clone())),
                    None => {}
                }
                if usage.is_selected {
                    let known = cascading.entry(name).or_default();
                    *known = known.with(verbs);
                    self.disturbed.extend(keys.iter().map(|key| key.child.clone()));
                }
            }
        }
        cascading
    }

    fn find_absent_parents(
        &mut self,
        slice: &Slice,
        snapshot: &SchemaSnapshot,
        is_selected: &dyn Fn(&TableName) -> bool,
    ) {
        // The target does not know the keys of a table that it lacks, so anything left out may have cascaded to it.
        let left_out = || slice.uses.values().filter(|usage| !usage.is_selected);
        let deletes = left_out().any(|usage| usage.hides_deletes);
        let updates = deletes || left_out().any(|usage| usage.hides_updates);
        for parent in snapshot.absent_parents.iter().filter(|parent| updates && !is_selected(parent)) {
            let keys =
                snapshot.keys.cascades(parent, deletes.then_some(Effect::Deletes).into_iter().chain([Effect::Updates]));
            self.orphans.extend(
                keys.iter().filter(|key| is_selected(&key.child)).map(|key| (key.child.clone(), parent.clone())),
            );
        }
        // A statement checks its table's keys, and what it finds can decide what it does.
        for (name, _) in slice.uses.iter().filter(|(_, usage)| usage.is_selected && usage.is_written_by_statement) {
            let mut parents = snapshot.keys.of_child(name).iter().map(|key| &key.parent);
            let parent = parents.find(|parent| snapshot.absent_parents.contains(parent) && !is_selected(parent));
            self.orphans.extend(parent.map(|parent| (name.clone(), parent.clone())));
        }
    }
}

/// The kinds of change to a table whose cascades the log leaves out.
fn hidden_changes(usage: &Usage) -> impl Iterator<Item = (Effect, Verbs)> {
    let deletes = usage.hides_deletes.then(|| (Effect::Deletes, Verbs::of(b"DELETE")));
    deletes.into_iter().chain(usage.hides_updates.then(|| (Effect::Updates, Verbs::of(b"UPDATE"))))
}

/// The tables that the target looks at or changes when it checks the keys of those that cascade, or that statements
/// write. They have to be as on the source at that moment. Tables further away do not.
fn around_keys<'a>(
    slice: &'a Slice,
    cascading: &Cascading<'a>,
    snapshot: &'a SchemaSnapshot,
) -> HashSet<&'a TableName> {
    let keys = &snapshot.keys;
    let by_statements =
        slice.uses.iter().filter(|(_, usage)| usage.is_written_by_statement).map(|(name, _)| (name, Verbs::ALL));
    let mut around = HashSet::new();
    for (name, verbs) in cascading.iter().map(|(name, verbs)| (*name, *verbs)).chain(by_statements) {
        let effects =
            verbs.deletes.then_some(Effect::Deletes).into_iter().chain(verbs.updates.then_some(Effect::Updates));
        let reached = keys.cascades(name, effects);
        let is_updated =
            |key: &&ForeignKey| key.on_delete == Effect::Updates || verbs.updates && key.on_update != Effect::Nothing;
        for table in reached.iter().map(|key| &key.child).chain([name]) {
            around.insert(table);
            around.extend(keys.of_parent(table).map(|key| &key.child));
        }
        let updated = reached.into_iter().filter(is_updated).map(|key| &key.child).chain(verbs.updates.then_some(name));
        around.extend(updated.flat_map(|table| keys.of_child(table)).map(|key| &key.parent));
    }
    around
}

fn ordered_mode(
    name: &TableName,
    usage: &Usage,
    table: Option<&Table>,
    snapshot: &SchemaSnapshot,
    job: &Job,
) -> OrderedMode {
    let is_loose = has_gaps(job, name, usage.is_tainted);
    let fit = match () {
        _ if is_loose => Fit::Loose,
        // An old row is the only sign that the statements before it met what they met on the source.
        _ if usage.is_tainted || usage.is_written_by_statement && !usage.is_partial => Fit::Image,
        _ => Fit::Key,
    };
    let rollback = match table.is_none_or(|table| table.can_roll_back() || table.is_view) {
        true => Rollback::Possible,
        false if usage.is_in_statement => Rollback::Impossible,
        false => Rollback::ImpossibleAndIndependent,
    };
    let recomputes = snapshot.applier.as_ref().is_some_and(|applier| applier.recomputes_columns());
    let is_recomputed = recomputes && table.is_some_and(|table| Traits::of(table).stores_by_session);
    let computes = |table: &Table| {
        table.is_versioned
            || is_recomputed
            || !recomputes && table.columns.iter().any(|column| column.stored_from.is_some())
    };
    let means = match () {
        _ if !takes_events(name, usage, table, snapshot, job) => Means::Sql,
        _ if snapshot.may_have_triggers(name) || table.is_some_and(computes) => Means::OnlyEvents,
        // Only SQL can share a packet with the statement that records it.
        _ if fit != Fit::Key || rollback != Rollback::Possible => Means::Sql,
        // An applier can fail to keep up such an index from the columns that a partial image has.
        _ if usage.is_partial && table.is_some_and(|table| key_of(table).is_some() && table.has_computed_index()) => {
            Means::Sql
        }
        _ => Means::Events,
    };
    let lists_dependents = is_loose && usage.is_tainted;
    OrderedMode {
        means,
        fit,
        lists_dependents,
        cascades: Verbs::default(),
        rollback,
        is_sampled: false,
        rotates: table.is_some_and(|table| table.is_versioned && table.is_partitioned),
        is_recomputed: is_recomputed && means != Means::Sql,
    }
}

fn statement_mode(reach: &Reach, Statements { effects, .. }: &Statements, snapshot: &SchemaSnapshot) -> StatementMode {
    let anything = effects.hidden.iter().flat_map(|_| &snapshot.names);
    let mut written =
        reach.writes.iter().chain(&effects.writes).chain(anything).filter_map(|name| snapshot.catalog.table(name));
    let can_roll_back = !reach.commits && written.all(|table| table.can_roll_back() || table.is_view);
    StatementMode {
        rollback: if can_roll_back { Rollback::Possible } else { Rollback::Impossible },
        is_void: reach.is_undone && can_roll_back && reach.temporary_writes.is_empty(),
    }
}
