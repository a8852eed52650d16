//! Follows a run of DDLs to what the catalogue must show after the last of them, and holds the target to that.
//!
//! Each fact belongs to the step that made it true. A fact is dropped as soon as a later step may have undone it unseen,
//! so a target that has run every step is never found to lack one.

use std::collections::{HashMap, HashSet};

use super::wording::{self, ColumnType};
use super::{Thing, effects};
use crate::error::Result;
use crate::model::TableName;
use crate::model::report::DdlOutcome;
use crate::replay::job::Job;
use crate::replay::verify;
use crate::sql::{Action, Clause, Statement};
use crate::target::catalog::{self, Catalog, Parts, Table};
use crate::target::column::Kind;
use crate::target::{Session, Spelling};

/// Of two verdicts on one step, the later in this list holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// Later steps have left nothing of it.
    Superseded,
    /// The catalogue is the same with and without it, as far as can be told.
    Untold,
    Found,
    Missing,
}

/// By step.
#[derive(Clone, Default)]
pub struct Verdicts {
    steps: HashMap<usize, Verdict>,
    dropped: HashSet<TableName>,
}

impl Verdicts {
    pub fn of(&self, step: usize) -> Verdict {
        self.steps.get(&step).copied().unwrap_or(Verdict::Superseded)
    }

    pub fn set(&mut self, step: usize, verdict: Verdict) {
        self.steps.insert(step, verdict.max(self.of(step)));
    }

    /// Whether the steps end with this table dropped.
    pub fn is_dropped(&self, name: &TableName) -> bool {
        self.dropped.contains(name) || self.dropped.contains(&TableName::of_schema(&name.schema))
    }

    /// Gives the report's DDLs their outcomes. `settled` has one for each step that was not to run as logged.
    pub fn report(&self, job: &Job, settled: impl Iterator<Item = Option<DdlOutcome>>) {
        let mut untold = Vec::new();
        job.progress.edit(|report| {
            for (at, (ddl, settled)) in report.ddls.iter_mut().zip(settled).enumerate() {
                ddl.outcome = settled.unwrap_or(match self.of(at) {
                    Verdict::Superseded => DdlOutcome::Superseded,
                    Verdict::Untold => DdlOutcome::NotChecked,
                    Verdict::Found => DdlOutcome::AlreadyApplied,
                    Verdict::Missing => DdlOutcome::Missing,
                });
                untold.extend((ddl.outcome == DdlOutcome::NotChecked).then(|| ddl.name()));
            }
        });
        if !untold.is_empty() {
            let ddls = verify::listed(&untold);
            job.progress.not_checked(format!("the target's catalogue cannot show whether these DDLs have run: {ddls}"));
        }
    }
}

/// That something exists, or does not.
#[derive(Clone, Copy)]
struct Fact {
    step: usize,
    exists: bool,
    /// It was the other way before the first step, so finding it so shows that the step has run.
    is_telling: bool,
}

impl Fact {
    fn after(earlier: Option<Self>, step: usize, exists: bool) -> Self {
        let is_telling = earlier.is_none_or(|earlier| (earlier.exists == exists) == earlier.is_telling);
        Self { step, exists, is_telling }
    }

    fn judge(self, exists: bool, verdicts: &mut Verdicts) {
        let verdict = match exists == self.exists {
            false => Verdict::Missing,
            true if self.is_telling => Verdict::Found,
            true if exists => Verdict::Untold,
            true => Verdict::Superseded,
        };
        verdicts.set(self.step, verdict);
    }
}

/// What the steps say of one table's definition. It goes with the table through a rename.
#[derive(Default)]
struct Definition {
    things: HashMap<(Thing, String), Fact>,
    types: HashMap<String, (usize, ColumnType)>,
    /// Its steps that leave no fact.
    untold: Vec<usize>,
}

impl Definition {
    fn forget(&mut self, is_lost: impl Fn(Thing, &Fact) -> bool) {
        let lost = self.things.extract_if(|(thing, _), fact| is_lost(*thing, fact));
        self.untold.extend(lost.map(|(_, fact)| fact.step));
    }

    fn forget_types(&mut self) {
        self.untold.extend(self.types.drain().map(|(_, (step, _))| step));
    }

    fn forget_all(&mut self) {
        self.forget(|_, _| true);
        self.forget_types();
    }

    fn alter(&mut self, step: usize, clauses: &[Clause], sql: &[u8]) {
        self.untold.push(step);
        if wording::CONVERT.is_in(sql) {
            self.forget_types();
        }
        // A server drops before it adds, whatever the order of the clauses.
        let mut changes: Vec<_> = clauses.iter().flat_map(effects).collect();
        changes.sort_by_key(|(_, _, adds)| *adds);
        for (thing, name, adds) in changes {
            self.types.retain(|column, _| thing != Thing::Column || *column != name);
            let fact = Fact::after(self.things.get(&(thing, name.clone())).copied(), step, adds);
            self.things.insert((thing, name), fact);
        }
        for clause in clauses {
            self.forget_side_effects(clause, sql);
        }
        if let [Clause::ModifyColumn(name)] = clauses {
            self.types.extend(wording::modified_type(sql).map(|stated| (name.to_lowercase(), (step, stated))));
        }
    }

    fn forget_side_effects(&mut self, clause: &Clause, sql: &[u8]) {
        let is_absent_key = |thing, fact: &Fact| matches!(thing, Thing::Index | Thing::ForeignKey) && !fact.exists;
        match clause {
            Clause::Other => self.forget_all(),
            // An index goes with its last column.
            Clause::DropColumn(_) => self.forget(|thing, fact| thing == Thing::Index && fact.exists),
            // PARTITION BY is among these.
            Clause::Repeatable => self.forget(|thing, _| thing == Thing::Partition),
            // The server names what these add, and may take a name that was dropped.
            Clause::AddIndex { name: None, .. } | Clause::AddForeignKey { .. } => self.forget(is_absent_key),
            Clause::AddColumn { name, .. } | Clause::ModifyColumn(name) | Clause::RenameColumn { to: name, .. } => {
                self.types.remove(&name.to_lowercase());
                if wording::KEY.is_in(sql) || sql.windows(10).any(|word| word.eq_ignore_ascii_case(b"REFERENCES")) {
                    self.forget(is_absent_key);
                }
            }
            _ => {}
        }
    }

    async fn judge(&self, table: &Table, verdicts: &mut Verdicts, session: &mut Session) -> Result<()> {
        let needs_parts = self.things.keys().any(|(thing, _)| matches!(thing, Thing::ForeignKey | Thing::Partition));
        let parts = if needs_parts { catalog::parts(session, &table.name).await? } else { Parts::default() };
        for ((thing, name), fact) in &self.things {
            // Some engines pass over a foreign key, and MariaDB hides them from a user who may only read.
            if *thing != Thing::ForeignKey || !parts.foreign_keys.is_empty() {
                fact.judge(thing.exists(name, table, &parts), verdicts);
            }
        }
        for (name, (step, stated)) in &self.types {
            let Some(column) = table.column(name).map(|at| &table.columns[at]) else { continue };
            let mut text = column.type_text.to_lowercase();
            if let (Kind::Integer { .. }, Some(open), Some(close)) = (&column.kind, text.find('('), text.rfind(')')) {
                text.replace_range(open..=close.max(open), "");
            }
            if text != stated.text || stated.nullable.is_some_and(|nullable| nullable != column.nullable) {
                verdicts.set(*step, Verdict::Missing);
            } else if stated.is_all {
                verdicts.set(*step, Verdict::Found);
            }
        }
        Ok(())
    }
}

pub struct Expected {
    spelling: Spelling,
    /// Of tables, views and schemas.
    names: HashMap<TableName, Fact>,
    /// Names that were dropped as views, which says nothing of a table by that name. And the other way round.
    views: HashSet<TableName>,
    definitions: HashMap<TableName, Definition>,
    /// Tables whose last step is a TRUNCATE.
    truncations: HashMap<TableName, usize>,
    untold: Vec<usize>,
    renamed_away: HashSet<TableName>,
}

impl Expected {
    pub fn new(spelling: Spelling) -> Self {
        let (names, views, definitions, truncations, untold, renamed_away) = Default::default();
        Self { spelling, names, views, definitions, truncations, untold, renamed_away }
    }

    /// Takes in a step that may have done anything to these tables and schemas.
    pub fn forget(&mut self, step: usize, names: &[TableName]) {
        self.untold.push(step);
        for name in names {
            for name in self.within(&self.spelling.of(name)) {
                self.truncations.remove(&name);
                self.untold.extend(self.names.remove(&name).map(|fact| fact.step));
                if let Some(mut definition) = self.definitions.remove(&name) {
                    definition.forget_all();
                    self.untold.extend(definition.untold);
                }
            }
        }
    }

    /// The name itself, and for a schema what is known to be in it.
    fn within(&self, name: &TableName) -> Vec<TableName> {
        let known = name.is_schema().then(|| self.names.keys().chain(self.definitions.keys())).into_iter().flatten();
        known.filter(|known| known.schema == name.schema).chain([name]).cloned().collect()
    }

    /// Takes in a step that has run as logged.
    pub fn follow(&mut self, step: usize, statement: &Statement) {
        let sql = &statement.sql;
        for name in statement.tables() {
            self.truncations.remove(&self.spelling.of(&name));
        }
        match &statement.action {
            Action::Alter { .. } | Action::Rename(_) if wording::CONDITION.is_in(sql) => {
                self.forget(step, &statement.tables());
            }
            Action::CreateSchema { name, .. } => self.create(step, &TableName::of_schema(name), sql),
            Action::CreateTable { name, .. } | Action::Recover(name) => self.create(step, name, sql),
            Action::CreateView { name, or_replace, .. } => {
                self.create(step, name, sql);
                self.names.entry(self.spelling.of(name)).and_modify(|fact| fact.is_telling &= !or_replace);
            }
            Action::DropSchema(name) => self.remove(step, &TableName::of_schema(name)),
            Action::DropTables(names) => names.iter().for_each(|name| self.remove(step, name)),
            Action::DropViews(names) => {
                for name in names {
                    self.remove(step, name);
                    self.views.insert(self.spelling.of(name));
                }
            }
            Action::AlterSchema(_) if wording::DROPS_SCHEMA.is_in(sql) => self.forget(step, &statement.tables()),
            Action::AlterSchema(_) => self.untold.push(step),
            Action::Truncate(name) => {
                self.definition(step, name).untold.push(step);
                self.truncations.insert(self.spelling.of(name), step);
            }
            Action::Rename(pairs) => pairs.iter().for_each(|(from, to)| self.rename(step, from, to)),
            Action::Alter { table, clauses } => self.alter(step, table, clauses, sql),
        }
    }

    fn state(&mut self, step: usize, name: &TableName, exists: bool) {
        let name = self.spelling.of(name);
        self.views.remove(&name);
        self.renamed_away.remove(&name);
        self.names.insert(name.clone(), Fact::after(self.names.get(&name).copied(), step, exists));
    }

    fn create(&mut self, step: usize, name: &TableName, sql: &[u8]) {
        let replaces = wording::OR_REPLACE.is_in(sql);
        if replaces {
            self.forget(step, std::slice::from_ref(name));
        }
        self.state(step, name, true);
        self.names.entry(self.spelling.of(name)).and_modify(|fact| fact.is_telling &= !replaces);
    }

    fn remove(&mut self, step: usize, name: &TableName) {
        let name = self.spelling.of(name);
        for inner in self.within(&name) {
            self.definitions.remove(&inner);
            self.truncations.remove(&inner);
            if inner != name {
                self.names.remove(&inner);
            }
        }
        self.state(step, &name, false);
    }

    fn rename(&mut self, step: usize, from: &TableName, to: &TableName) {
        let mut definition = self.definitions.remove(&self.spelling.of(from)).unwrap_or_default();
        // The names that the server gave to foreign keys follow the table's.
        definition.forget(|thing, _| thing == Thing::ForeignKey);
        self.state(step, from, false);
        self.renamed_away.insert(self.spelling.of(from));
        self.state(step, to, true);
        self.definitions.insert(self.spelling.of(to), definition);
    }

    fn alter(&mut self, step: usize, table: &TableName, clauses: &[Clause], sql: &[u8]) {
        self.definition(step, table).alter(step, clauses, sql);
        for clause in clauses {
            match clause {
                Clause::RenameTo(to) => self.rename(step, table, to),
                Clause::Exchange { with } => self.forget(step, &[table.clone(), with.clone()]),
                _ => {}
            }
        }
    }

    /// That of a table that a step needs to exist.
    fn definition(&mut self, step: usize, name: &TableName) -> &mut Definition {
        let name = self.spelling.of(name);
        if self.names.get(&name).is_none_or(|fact| !fact.exists) {
            self.names.insert(name.clone(), Fact { step, exists: true, is_telling: false });
        }
        self.definitions.entry(name).or_default()
    }

    /// Each TRUNCATE that is the last step on its table. Only the rows can show those.
    pub fn last_truncations(&self) -> impl Iterator<Item = (usize, &TableName)> {
        self.truncations.iter().map(|(name, step)| (*step, name))
    }

    /// `catalog` has been loaded with every name of the steps.
    pub async fn verdicts(&self, catalog: &Catalog, session: &mut Session) -> Result<Verdicts> {
        let mut verdicts = Verdicts::default();
        for step in self.untold.iter().chain(self.definitions.values().flat_map(|definition| &definition.untold)) {
            verdicts.set(*step, Verdict::Untold);
        }
        for (name, fact) in &self.names {
            let is_other_kind = catalog.table(name).is_some_and(|table| table.is_view != self.views.contains(name));
            fact.judge(catalog.has(name) && (fact.exists || !is_other_kind), &mut verdicts);
            if !fact.exists && !self.renamed_away.contains(name) {
                verdicts.dropped.insert(name.clone());
            }
        }
        for (name, definition) in &self.definitions {
            if let Some(table) = catalog.table(name) {
                definition.judge(table, &mut verdicts, session).await?;
            }
        }
        Ok(verdicts)
    }
}
