//! Judges the triggers of tables whose rows go as SQL. They have to be suspended, or they would fire a second time.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::view::View;
use crate::error::{Code, Error, Result};
use crate::model::TableName;
use crate::model::overrides::Guard;
use crate::replay::binlog::schema_snapshot::{SchemaSnapshot, Triggers};
use crate::replay::binlog::slice::Slice;
use crate::replay::binlog::steps::{BinlogStep, Object};
use crate::replay::job::Findings;
use crate::replay::preflight::triggers::renames;
use crate::sql::Action;
use crate::target::{Session, Spelling};

const DOING: &str = "reading the target's triggers";
const OUTDATED: &str = "SELECT EVENT_OBJECT_SCHEMA, EVENT_OBJECT_TABLE FROM information_schema.TRIGGERS \
    JOIN information_schema.SCHEMATA ON CAST(SCHEMA_NAME AS BINARY) = CAST(TRIGGER_SCHEMA AS BINARY) \
    WHERE CAST(DATABASE_COLLATION AS BINARY) != CAST(DEFAULT_COLLATION_NAME AS BINARY)";

/// The triggers as they will be, step after step.
pub struct TriggerForecast {
    pub triggers: Triggers,
    /// Those that are older than a change of their schema's defaults.
    outdated: HashSet<TableName>,
}

/// The tables whose triggers will have to be suspended, each with the way to avoid that.
#[derive(Default)]
pub struct Suspensions {
    tables: BTreeMap<TableName, String>,
    outdated: BTreeSet<TableName>,
}

impl TriggerForecast {
    pub fn new(snapshot: &SchemaSnapshot) -> Self {
        Self { triggers: snapshot.triggers.clone(), outdated: HashSet::new() }
    }

    pub fn follow(&mut self, step: &BinlogStep, spelling: Spelling) {
        match (&step.object, step.action()) {
            (Object::Trigger { name, table }, _) => {
                let name = spelling.of(name);
                self.outdated.remove(&name);
                match table {
                    Some(table) => self.triggers.insert(name, spelling.of(table)),
                    None => self.triggers.remove(&name),
                }
            }
            (_, Some(Action::AlterSchema(schema))) if step.narrowing.is_none() => {
                let schema = spelling.of(&TableName::of_schema(schema)).schema;
                self.outdated.extend(self.triggers.keys().filter(|name| name.schema == schema).cloned());
            }
            (_, Some(Action::DropTables(names))) => {
                names.iter().for_each(|name| self.triggers.remove_all_of(&spelling.of(name)))
            }
            (_, Some(action)) => {
                for (from, to) in renames(action) {
                    self.triggers.rename_table(&spelling.of(from), spelling.of(to));
                }
            }
            _ => {}
        }
    }
}

impl Suspensions {
    /// `own` are the triggers that need no consent.
    pub fn add(
        &mut self,
        slice: &Slice,
        view: &View<'_>,
        forecast: &TriggerForecast,
        own: &HashSet<TableName>,
        findings: &mut Findings<'_>,
    ) {
        let has_rows =
            slice.written().filter(|(name, usage)| !usage.shapes.is_empty() && view.with_triggers.contains(name));
        for (table, usage) in has_rows.filter(|(name, usage)| !view.takes_events(name, usage)) {
            let advice = view.events_advice(table, usage);
            let names = || forecast.triggers.of_table(table);
            self.outdated.extend(names().any(|name| forecast.outdated.contains(name)).then(|| table.clone()));
            let is_foreign = names().any(|name| view.snapshot.triggers.contains_key(name) && !own.contains(name));
            if self.tables.insert(table.clone(), advice.clone()).is_some() || !is_foreign {
                continue;
            }
            let cause = format!(
                "{table} has triggers, and what they did on the source is in the log, so they must not fire again"
            );
            let error = Error::new(Code::TargetMismatch, cause, advice);
            if findings.job.options.no_ledger {
                findings.refuse(error);
            } else {
                findings.guard(Guard::SuspendTriggers.of(table), error);
            }
        }
    }

    /// A trigger keeps the collation that its schema had when it was created, and would come back with another.
    pub async fn check(mut self, session: &mut Session, findings: &mut Findings<'_>) -> Result<()> {
        if self.tables.is_empty() {
            return Ok(());
        }
        let (spelling, rows) = (session.target.spelling, session.rows(DOING, OUTDATED).await?);
        self.outdated.extend(rows.iter().map(|row| spelling.of(&TableName::new(row.text(0), row.text(1)))));
        for (table, advice) in self.tables.into_iter().filter(|(table, _)| self.outdated.contains(table)) {
            let cause = format!(
                "a trigger of {table} is older than its schema's collation, so it cannot be suspended and put back as it is"
            );
            findings.refuse(Error::new(Code::TargetMismatch, cause, advice));
        }
        Ok(())
    }
}
