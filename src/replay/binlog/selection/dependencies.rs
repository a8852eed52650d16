//! Finds what else has to be recovered for the selected tables to come out right.
//!
//! The log leaves out what a cascade or a statement's trigger did, and a statement reads whatever it finds. So the tables
//! at the other end have to go through their own changes at the same time.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::filter::is_system_schema;
use crate::model::TableName;
use crate::model::overrides::Guard;
use crate::replay::binlog::effects::Effects;
use crate::replay::binlog::scan::LogScan;
use crate::replay::binlog::schema_snapshot::ForeignKeys;
use crate::replay::binlog::slice::Usage;
use crate::replay::binlog::statement::Reach;
use crate::replay::evidence::wording;
use crate::replay::job::Job;
use crate::sql::Verbs;
use crate::target::Spelling;
use crate::target::objects::{Effect, ForeignKey};

const BY_KEY: &str = "a foreign key ties it to a table that the filter selects";
const BY_STATEMENT: &str = "a statement ties it to a table that the filter selects";
const BY_EARLIER_RUN: &str = "an earlier run has brought it in";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Need {
    Table(TableName),
    /// These two are in lower case.
    Temporary(TableName),
    Routine(TableName),
}

/// What the target has, as far as a filter can depend on it.
#[derive(Default)]
pub struct Surroundings {
    pub tables: BTreeSet<TableName>,
    pub keys: Vec<ForeignKey>,
}

/// What is needed beside the tables that the filter selects, each with the reason.
pub type BroughtIn = BTreeMap<Need, &'static str>;

/// For each thing, what recovering it needs in turn.
struct Needs<'a> {
    job: &'a Job,
    edges: HashMap<Need, BTreeMap<Need, &'static str>>,
    keys: ForeignKeys,
    /// Each table's changes in the whole range.
    changed: BTreeMap<&'a TableName, Usage>,
    /// The tables that the target has, or the log creates.
    present: HashSet<&'a TableName>,
}

/// `selected` are the names of the selected tables, and `earlier` those that earlier runs have brought in.
pub fn bring_in(
    job: &Job,
    scan: &LogScan,
    selected: &BTreeSet<TableName>,
    earlier: &BTreeSet<TableName>,
    target: &Surroundings,
    spelling: Spelling,
) -> BroughtIn {
    let created = scan.lineage.lives.iter().filter(|life| life.is_created).flat_map(|life| &life.names);
    let mut needs = Needs {
        job,
        edges: HashMap::new(),
        keys: ForeignKeys::default(),
        changed: BTreeMap::new(),
        present: target.tables.iter().chain(created).collect(),
    };
    if job.options.is_filtered() {
        needs.read_changes(scan, &target.keys, spelling);
        needs.link_cascades();
    }
    for slice in &scan.slices {
        for (reach, statements) in &slice.statements {
            needs.link_statement(&[], reach, &statements.effects);
        }
        for (step, (source, effects)) in slice.steps.iter().filter_map(|step| Some((step, step.source.as_ref()?))) {
            needs.link_statement(&step.names, &source.reach, effects);
        }
    }
    let is_selected =
        |need: &Need| matches!(need, Need::Table(name) if job.filter.selects(name) || selected.contains(name));
    let mut brought: BroughtIn = earlier.iter().map(|name| (Need::Table(name.clone()), BY_EARLIER_RUN)).collect();
    let mut open: Vec<Need> =
        needs.edges.keys().filter(|need| is_selected(need)).chain(brought.keys()).cloned().collect();
    while let Some(need) = open.pop() {
        for (other, why) in needs.edges.remove(&need).unwrap_or_default() {
            if !is_selected(&other) && !brought.contains_key(&other) {
                brought.insert(other.clone(), why);
                open.push(other);
            }
        }
    }
    brought
}

impl<'a> Needs<'a> {
    fn link(&mut self, from: Need, to: impl IntoIterator<Item = Need>, why: &'static str) {
        let is_recoverable = |need: &Need| !matches!(need, Need::Table(name) if is_system_schema(&name.schema));
        self.edges.entry(from).or_default().extend(to.into_iter().filter(is_recoverable).map(|need| (need, why)));
    }

    /// Whether the operator has chosen to do without what the log leaves out of this table's changes.
    fn is_waived(&self, name: &TableName) -> bool {
        self.job.overrules(&Guard::ChainBreak.of(name))
    }

    fn read_changes(&mut self, scan: &'a LogScan, keys: &[ForeignKey], spelling: Spelling) {
        keys.iter().for_each(|key| self.keys.add(key.clone()));
        for slice in &scan.slices {
            for usage in slice.uses.values().filter(|usage| usage.changes > 0 || usage.hides_deletes) {
                for name in &scan.lineage.lives[usage.identity].names {
                    let all = self.changed.entry(name).or_default();
                    all.hides_deletes |= usage.hides_deletes;
                    all.hides_updates |= usage.hides_updates;
                }
            }
            for step in slice.steps.iter().filter(|step| wording::REFERENCES.is_in(&step.query.sql)) {
                let effect = |phrase: &wording::Phrase, effect| {
                    if phrase.is_in(&step.query.sql) { effect } else { Effect::Nothing }
                };
                let (on_delete, on_update) =
                    (effect(&wording::DELETE_RULE, Effect::Deletes), effect(&wording::UPDATE_RULE, Effect::Updates));
                for (child, parent) in step
                    .names
                    .first()
                    .into_iter()
                    .flat_map(|child| step.object.reads().into_iter().map(move |parent| (child, parent)))
                {
                    self.keys.add(ForeignKey {
                        child: child.clone(),
                        parent: spelling.of(&parent),
                        on_delete,
                        on_update,
                    });
                }
            }
        }
        // A table is one under all its names, and the target knows its keys by one of them.
        for life in scan.lineage.lives.iter().filter(|life| life.names.len() > 1) {
            for name in &life.names {
                self.link(Need::Table(name.clone()), life.names.iter().cloned().map(Need::Table), BY_KEY);
            }
        }
    }

    /// A child needs the parent that cascades to it. That parent is then written with its keys checked.
    fn link_cascades(&mut self) {
        let mut links = BTreeSet::new();
        for (name, usage) in &self.changed {
            for (is_hidden, effect, verb) in
                [(usage.hides_deletes, Effect::Deletes, "DELETE"), (usage.hides_updates, Effect::Updates, "UPDATE")]
            {
                for key in self.keys.cascades(name, is_hidden.then_some(effect).into_iter()) {
                    if self.present.contains(&key.parent) && !self.is_waived(&key.child) {
                        let checked = self.checked_against(&key.parent, Verbs::of(verb.as_bytes()));
                        links.extend(checked.chain([key.parent.clone()]).map(|other| (key.child.clone(), other)));
                    }
                }
            }
        }
        for (child, other) in links {
            self.link(Need::Table(child), [Need::Table(other)], BY_KEY);
        }
    }

    /// The changing tables in which these changes to a table have to find a row, or must find none.
    fn checked_against<'s>(&'s self, name: &'s TableName, verbs: Verbs) -> impl Iterator<Item = TableName> + 's {
        let parents =
            self.keys.of_child(name).iter().filter(move |_| verbs.inserts || verbs.updates).map(|key| &key.parent);
        let forbids = move |key: &&ForeignKey| {
            verbs.deletes && key.on_delete == Effect::Nothing || verbs.updates && key.on_update == Effect::Nothing
        };
        let others = parents.chain(self.keys.of_parent(name).filter(forbids).map(|key| &key.child));
        others.filter(|other| self.changed.contains_key(other) && self.present.contains(other)).cloned()
    }

    /// Whatever the statement writes needs all that it touches. `created` is for a CREATE TABLE that runs it.
    fn link_statement(&mut self, created: &[TableName], reach: &Reach, effects: &Effects) {
        let tables = |names: &mut dyn Iterator<Item = &TableName>| Vec::from_iter(names.cloned().map(Need::Table));
        let temporaries = || reach.temporary_writes.iter().chain(&effects.temporaries).cloned().map(Need::Temporary);
        let mut touched = tables(&mut created.iter().chain(reach.names()).chain(effects.names()));
        touched.extend(temporaries().chain(reach.temporary_reads.iter().cloned().map(Need::Temporary)));
        touched.extend(effects.routines.iter().cloned().map(Need::Routine));
        for (name, verbs) in reach
            .writes
            .iter()
            .map(|name| (name, reach.verbs))
            .chain(effects.writes.iter().map(|name| (name, Verbs::ALL)))
        {
            touched.extend(self.checked_against(name, verbs).map(Need::Table));
        }
        let indirectly = effects.writes.iter().filter(|name| !self.is_waived(name));
        for written in
            tables(&mut created.iter().chain(&reach.writes).chain(indirectly)).into_iter().chain(temporaries())
        {
            self.link(written, touched.iter().cloned(), BY_STATEMENT);
        }
    }
}
