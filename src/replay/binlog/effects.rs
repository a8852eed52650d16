//! Finds what logged statements touch beyond their own text: through triggers, views and stored routines.
//!
//! The log holds nothing of that, since a replay is meant to set it off again. The programs' texts are the evidence: the
//! target's, which the backup has brought along, and then those that the log creates.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::lack::{Lack, Missing};
use super::lineage::Lineage;
use super::origin::Opening;
use super::slice::{Slice, Usage};
use super::statement::Reach;
use super::steps::{BinlogStep, Object};
use crate::error::Result;
use crate::ledger::triggers::Suspended;
use crate::model::binlog::Query;
use crate::model::{Flavor, TableName};
use crate::replay::preflight::triggers::renames;
use crate::sql::{self, Action, Body, Verbs};
use crate::target::{Row, Session};

const DOING: &str = "reading the target's triggers, views and routines";
/// Each one's kind, schema, name, text and mode, and a trigger's table and event.
const PROGRAMS: &[u8] = b"SELECT 'TRIGGER', TRIGGER_SCHEMA, TRIGGER_NAME, ACTION_STATEMENT, SQL_MODE, EVENT_OBJECT_TABLE, \
      EVENT_MANIPULATION FROM information_schema.TRIGGERS; \
    SELECT ROUTINE_TYPE, ROUTINE_SCHEMA, ROUTINE_NAME, ROUTINE_DEFINITION, SQL_MODE FROM information_schema.ROUTINES \
      WHERE ROUTINE_SCHEMA != 'sys'; \
    SELECT 'VIEW', TABLE_SCHEMA, TABLE_NAME, VIEW_DEFINITION, '' FROM information_schema.VIEWS WHERE TABLE_SCHEMA != 'sys'";
const VIEW: &str = "VIEW";
const FUNCTION: &str = "FUNCTION";
const PROCEDURE: &str = "PROCEDURE";

/// What the programs that a statement sets off may do. It can be too wide.
#[derive(Clone, Debug, Default)]
pub struct Effects {
    pub writes: BTreeSet<TableName>,
    pub reads: BTreeSet<TableName>,
    /// The tables that a program's own INSERT names. The log has no ids for those rows.
    pub inserts: BTreeSet<TableName>,
    /// In lower case.
    pub routines: BTreeSet<TableName>,
    pub temporaries: BTreeSet<TableName>,
    pub inexact: Option<String>,
    /// A program whose text is not known, and which may thus touch anything.
    pub hidden: Option<TableName>,
}

impl Effects {
    pub fn add(&mut self, other: Self) {
        self.writes.extend(other.writes);
        self.reads.extend(other.reads);
        self.inserts.extend(other.inserts);
        self.routines.extend(other.routines);
        self.temporaries.extend(other.temporaries);
        self.inexact = self.inexact.take().or(other.inexact);
        self.hidden = self.hidden.take().or(other.hidden);
    }

    pub fn names(&self) -> impl Iterator<Item = &TableName> {
        self.writes.iter().chain(&self.reads)
    }
}

struct TriggerBody {
    name: TableName,
    fires_on: Verbs,
    body: Body,
}

/// As they are at one point of the log. Every key is in lower case.
#[derive(Default)]
pub struct StoredPrograms {
    /// By their table.
    triggers: HashMap<TableName, Vec<TriggerBody>>,
    /// By name and kind.
    others: HashMap<(TableName, String), Body>,
    /// Every table and view that the target or the log has.
    tables: HashMap<TableName, BTreeSet<TableName>>,
    temporaries: HashSet<TableName>,
    has_zone_tables: bool,
}

impl StoredPrograms {
    /// `tables` are the target's.
    pub async fn read(tables: &BTreeSet<TableName>, suspended: &Suspended, session: &mut Session) -> Result<Self> {
        let flavor = session.target.flavor;
        let add = |(programs, garbled): &mut (Self, Vec<Row>), row: Row| {
            let text = row.bytes(3).unwrap_or_default();
            // MySQL's catalogue drops the escapes from a program's strings.
            if flavor == Flavor::MySql && row.text(0) != VIEW && memchr::memchr2(b'\'', b'"', text).is_some() {
                return garbled.push(row);
            }
            programs.add_listed(&row, Body::read(text, &row.text(1), &row.text(4), flavor));
        };
        let listed = session.each_row(DOING, PROGRAMS, Default::default, add).await?;
        let (mut programs, garbled) = listed.map_err(|fault| fault.into_error(DOING))?;
        for row in garbled {
            let name = TableName::new(row.text(1), row.text(2));
            let shown = session.row(DOING, format!("SHOW CREATE {} {}", row.text(0), name.quoted())).await?;
            let text = shown.bytes(2).unwrap_or_default();
            programs.add_listed(&row, Body::of_definition(text, &name.schema, &row.text(4), flavor));
        }
        for (table, trigger) in
            suspended.0.iter().flat_map(|(table, triggers)| triggers.iter().map(move |one| (table, one)))
        {
            programs.define(
                &Query { sql: trigger.sql.clone(), schema: table.schema.clone(), ..Query::default() },
                Some(table),
            );
        }
        programs.add_tables(tables);
        let converted = session.row(DOING, "SELECT CONVERT_TZ('2000-01-01', 'UTC', 'Europe/Oslo')").await?;
        Ok(Self { has_zone_tables: converted.bytes(0).is_some(), ..programs })
    }

    /// From a backup's definitions, each with a trigger's table. Whether the target knows named zones is left to the replay.
    pub fn of<'a>(
        tables: &BTreeSet<TableName>,
        definitions: impl Iterator<Item = (&'a Query, Option<&'a TableName>)>,
    ) -> Self {
        let mut programs = Self { has_zone_tables: true, ..Self::default() };
        for (query, table) in definitions {
            programs.define(query, table);
        }
        programs.add_tables(tables);
        programs
    }

    /// `row` is one of [`PROGRAMS`].
    fn add_listed(&mut self, row: &Row, body: Body) {
        let name = TableName::new(row.text(1), row.text(2)).to_lowercase();
        if row.text(0) != "TRIGGER" {
            return drop(self.others.insert((name, row.text(0).into()), body));
        }
        let fires_on =
            row.text(6).split(',').map(|verb| Verbs::of(verb.as_bytes())).fold(Verbs::default(), Verbs::with);
        let table = TableName::new(row.text(1), row.text(5)).to_lowercase();
        self.triggers.entry(table).or_default().push(TriggerBody { name, fires_on, body });
    }

    fn add_tables<'a>(&mut self, names: impl IntoIterator<Item = &'a TableName>) {
        for name in names {
            self.tables.entry(name.to_lowercase()).or_default().insert(name.clone());
        }
    }

    /// Gives every statement its effects, and its slice the tables that those reach. The target's programs are as the
    /// steps that `have_run` leave them.
    pub fn trace(mut self, slices: &mut [Slice], lineage: &mut Lineage, have_run: impl Fn(&BinlogStep) -> bool) {
        self.add_tables(lineage.lives.iter().flat_map(|life| &life.names));
        let reaches = slices.iter().flat_map(|slice| slice.statements.keys().chain(slice.skipped_statements.keys()));
        self.temporaries = reaches.flat_map(|reach| reach.temporary_writes.clone()).collect();
        for slice in &*slices {
            let of_steps = slice.steps.iter().flat_map(|step| &step.session_use.lacks);
            let lacks = slice.statements.values().flat_map(|all| all.lacks.keys()).chain(of_steps);
            self.temporaries.extend(lacks.map(|lack| lack.table.to_lowercase()));
        }
        let (mut tainted_temporaries, of_programs) = (HashMap::new(), self.temporaries_of_programs());
        let counts = |lack: &Lack, effects: &Effects| {
            let name = lack.table.to_lowercase();
            (lack.is_named || effects.temporaries.contains(&name))
                && (lack.missing != Missing::RowsOfPrograms || of_programs.contains(&name))
        };
        for slice in slices.iter_mut() {
            for step in &mut slice.steps {
                if let Some((source, effects)) = &mut step.source {
                    *effects = self.effects(&source.reach);
                    step.session_use.lacks.retain(|lack| counts(lack, effects));
                    slice.has_effects |= !effects.writes.is_empty() || effects.hidden.is_some();
                }
                if !have_run(step) {
                    self.follow(step);
                }
            }
            let number = slice.end.transactions;
            for (reach, statements) in &mut slice.statements {
                statements.effects = self.effects(reach);
                let effects = &statements.effects;
                statements.lacks.retain(|lack, _| counts(lack, effects));
                slice.has_effects |= !effects.writes.is_empty() || effects.hidden.is_some();
                for name in effects.names() {
                    let new = || Usage { identity: lineage.identity_by(name, number), ..Usage::default() };
                    let usage = slice.uses.entry(name.clone()).or_insert_with(new);
                    if effects.writes.contains(name) {
                        (usage.hides_deletes, usage.hides_updates, usage.opening) = (true, true, Opening::unknown());
                    }
                }
            }
            self.taint(slice, lineage, &mut tainted_temporaries);
        }
        note_lost_programs(slices, have_run);
    }

    /// Taints what the slice's skipped statements would have written beyond their own text, and what is written from a
    /// temporary table that lacks their work. `temporaries` are those, each with the skipped transaction.
    fn taint(&self, slice: &Slice, lineage: &mut Lineage, temporaries: &mut HashMap<TableName, u64>) {
        for (reach, &number) in &slice.skipped_statements {
            let effects = self.effects(reach);
            let anything = effects.hidden.iter().flat_map(|_| self.tables.values().flatten());
            effects.writes.iter().chain(anything).for_each(|name| lineage.taint_by(name, number, number));
            for name in reach.temporary_writes.iter().chain(&effects.temporaries) {
                temporaries.entry(name.clone()).or_insert(number);
            }
        }
        let mut followed = 0;
        while std::mem::replace(&mut followed, temporaries.len()) < temporaries.len() {
            let creations = slice.steps.iter().filter_map(|step| Some((&step.names[..], step.source.as_ref()?)));
            let creations = creations.map(|(created, (source, effects))| (created, &source.reach, effects));
            let changes = slice.statements.iter().map(|(reach, statements)| (&[][..], reach, &statements.effects));
            for (created, reach, effects) in creations.chain(changes) {
                let used = reach.temporary_reads.iter().chain(&reach.temporary_writes).chain(&effects.temporaries);
                let Some(&number) = used.filter_map(|name| temporaries.get(name)).min() else { continue };
                for name in created.iter().chain(&reach.writes).chain(&effects.writes) {
                    lineage.taint_by(name, slice.end.transactions, number);
                }
                for name in reach.temporary_writes.iter().chain(&effects.temporaries) {
                    temporaries.entry(name.clone()).or_insert(number);
                }
            }
        }
    }

    fn follow(&mut self, step: &BinlogStep) {
        match (&step.object, step.action()) {
            (Object::Trigger { table, .. }, _) => self.define(&step.query, table.as_ref()),
            (Object::Program { .. }, _) | (_, Some(Action::CreateView { .. })) => self.define(&step.query, None),
            (_, Some(Action::DropTables(names) | Action::DropViews(names))) => {
                for name in names.iter().map(TableName::to_lowercase) {
                    self.triggers.remove(&name);
                    self.others.remove(&(name, VIEW.to_owned()));
                }
            }
            (_, Some(Action::DropSchema(schema))) => {
                let schema = schema.to_lowercase();
                self.triggers.retain(|table, _| table.schema != schema);
                self.others.retain(|(name, _), _| name.schema != schema);
            }
            (_, Some(action)) => {
                for [from, to] in renames(action).into_iter().map(|(from, to)| [from, to].map(TableName::to_lowercase))
                {
                    let (triggers, view) = (self.triggers.remove(&from), self.others.remove(&(from, VIEW.to_owned())));
                    self.triggers.extend(triggers.map(|triggers| (to.clone(), triggers)));
                    self.others.extend(view.map(|view| ((to, VIEW.to_owned()), view)));
                }
            }
            _ => {}
        }
    }

    /// `table` is that of a trigger that is being created.
    fn define(&mut self, query: &Query, table: Option<&TableName>) {
        let Some(program) = sql::program(query) else { return };
        let name = program.name;
        match (program.kind, program.body, table) {
            ("TRIGGER", Some(body), Some(table)) => {
                let name = TableName::new(&table.schema, name.table).to_lowercase();
                let triggers = self.triggers.entry(table.to_lowercase()).or_default();
                triggers.retain(|trigger| trigger.name != name);
                triggers.push(TriggerBody { name, fires_on: program.fires_on, body });
            }
            ("TRIGGER", ..) => {
                self.triggers.values_mut().for_each(|triggers| triggers.retain(|trigger| trigger.name != name))
            }
            (kind, Some(body), _) => drop(self.others.insert((name, kind.to_owned()), body)),
            (kind, None, _) if program.is_dropped => drop(self.others.remove(&(name, kind.to_owned()))),
            _ => {}
        }
    }

    fn effects(&self, reach: &Reach) -> Effects {
        let mut tracer = Tracer::new(self);
        for (name, verbs) in reach
            .writes
            .iter()
            .map(|name| (name, reach.verbs))
            .chain(reach.reads.iter().map(|name| (name, Verbs::default())))
        {
            tracer.touch(&name.to_lowercase(), verbs);
        }
        for name in &reach.calls {
            tracer.call(name, FUNCTION);
        }
        let only_calls =
            reach.verbs == Verbs::default() && reach.temporary_writes.is_empty() && reach.temporary_reads.is_empty();
        if only_calls && tracer.effects.routines.is_empty() {
            tracer.effects.hidden = reach.calls.first().cloned();
        }
        tracer.finish()
    }

    /// Those that any trigger or function may use. A log shows no more of them than the statement that set them off.
    fn temporaries_of_programs(&self) -> BTreeSet<TableName> {
        let mut tracer = Tracer::new(self);
        self.triggers.keys().for_each(|table| tracer.touch(table, Verbs::ALL));
        self.others.keys().for_each(|(name, _)| tracer.call(name, FUNCTION));
        tracer.finish().temporaries
    }
}

/// A statement's programs may be gone from a target that is past it. `has_effects` then has to be taken for true.
fn note_lost_programs(slices: &mut [Slice], have_run: impl Fn(&BinlogStep) -> bool) {
    let (mut may_have_lost_any, mut gone) = (false, HashSet::new());
    for slice in slices.iter_mut().rev() {
        let is_affected = |reach: &Reach| may_have_lost_any || reach.names().any(|name| gone.contains(name));
        slice.has_effects |= slice.statements.keys().any(is_affected);
        for step in slice.steps.iter().filter(|step| have_run(step)) {
            match (&step.object, step.action()) {
                (Object::Trigger { .. } | Object::Program { .. }, _) | (_, Some(Action::DropSchema(_))) => {
                    may_have_lost_any = true
                }
                (_, Some(Action::Alter { .. } | Action::Truncate(_))) if step.names.len() == 1 => {}
                _ => gone.extend(step.names.iter().cloned()),
            }
        }
    }
}

/// Follows one statement through the programs.
struct Tracer<'a> {
    programs: &'a StoredPrograms,
    effects: Effects,
    /// Each with its name. A view passes on what is done to it.
    open: Vec<(TableName, &'a Body, Verbs)>,
    seen: HashSet<(*const Body, Verbs)>,
}

impl<'a> Tracer<'a> {
    fn new(programs: &'a StoredPrograms) -> Self {
        Self { programs, effects: Effects::default(), open: Vec::new(), seen: HashSet::new() }
    }

    fn finish(mut self) -> Effects {
        while let Some((name, body, verbs)) = self.open.pop() {
            self.run(&name, body, verbs);
        }
        self.effects
    }

    fn enter(&mut self, name: &TableName, body: &'a Body, verbs: Verbs) {
        if self.seen.insert((body, verbs)) {
            self.open.push((name.clone(), body, verbs));
        }
    }

    fn touch(&mut self, name: &TableName, verbs: Verbs) {
        let programs = self.programs;
        for trigger in programs.triggers.get(name).into_iter().flatten().filter(|trigger| trigger.fires_on.meets(verbs))
        {
            self.enter(&trigger.name, &trigger.body, Verbs::default());
        }
        if let Some(view) = programs.others.get(&(name.clone(), VIEW.to_owned())) {
            self.enter(name, view, verbs);
        }
    }

    fn call(&mut self, name: &TableName, kind: &str) {
        let programs = self.programs;
        if let Some(routine) = programs.others.get(&(name.clone(), kind.to_owned())) {
            self.effects.routines.insert(name.clone());
            self.enter(name, routine, Verbs::default());
        }
        if name.table == "convert_tz" && !programs.has_zone_tables {
            self.effects.inexact =
                Some("it calls CONVERT_TZ(), and the target's time zone tables are not loaded".to_owned());
        }
    }

    fn run(&mut self, owner: &TableName, body: &Body, passed_on: Verbs) {
        let effects = &mut self.effects;
        effects.inexact =
            effects.inexact.take().or_else(|| Some(format!("it sets off {owner}, where {}", body.inexact.as_ref()?)));
        effects.hidden = effects.hidden.take().or_else(|| body.is_hidden.then(|| owner.clone()));
        for name in &body.names {
            let own = body.writes.get(name).copied().unwrap_or_default();
            let verbs = own.with(passed_on);
            let tables = || self.programs.tables.get(name).into_iter().flatten().cloned();
            if verbs == Verbs::default() { &mut self.effects.reads } else { &mut self.effects.writes }.extend(tables());
            self.effects.inserts.extend(tables().filter(|_| own.inserts));
            self.effects.temporaries.extend(self.programs.temporaries.get(name).cloned());
            self.touch(name, verbs);
            self.call(name, FUNCTION);
            self.call(name, PROCEDURE);
        }
    }
}
