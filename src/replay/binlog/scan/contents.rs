//! Takes note of what one transaction does, without decoding a value.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::inherited::{Inherited, hides_use, redefined};
use super::sessions::{Reason, SessionUse, Sessions};
use crate::error::Result;
use crate::ledger::bookmark::EventNumber;
use crate::model::binlog::{Query, QueryContext, Rows, Shape, TransactionSink, Verb};
use crate::model::{Flavor, TableName};
use crate::replay::binlog::lack::Lacks;
use crate::replay::binlog::origin::Opening;
use crate::replay::binlog::slice::Usage;
use crate::replay::binlog::statement::{Classified, Reach, RowStatement, Temporaries};
use crate::replay::binlog::steps::Object;
use crate::replay::preflight::triggers::renames;
use crate::sql::{self, Logged};
use crate::target::{Spelling, context};

/// The statements of one transaction that have one reach.
#[derive(Default)]
pub struct StatementTally {
    pub count: u64,
    pub inexact: Option<String>,
    pub stranded: Option<TableName>,
    pub lacks: Lacks,
    pub is_thread_specific: bool,
    pub reason: Reason,
    pub zones: BTreeSet<String>,
    pub opening: Opening,
}

pub struct FoundStep {
    pub query: Query,
    pub object: Object,
    pub source: Option<RowStatement>,
    pub session_use: SessionUse,
}

#[derive(Default)]
pub struct TransactionContents {
    /// By the address of the shape that each holds.
    pub rows: HashMap<usize, Usage>,
    pub statements: BTreeMap<Reach, StatementTally>,
    pub steps: Vec<FoundStep>,
    /// The leading words of statements about the server as a whole.
    pub globals: Vec<String>,
    /// The last event that it has taken.
    pub event: EventNumber,
    /// These and the rest outlast the transaction.
    pub temporaries: Temporaries,
    pub sessions: Sessions,
    /// Until the source restarts, and gives out its session ids again.
    pub inherited: Option<Inherited>,
    pub last_zone: Option<String>,
    /// Earlier runs have written up to here, and their temporary tables are gone.
    pub resumed_after: EventNumber,
    pub accounts: bool,
    pub spelling: Spelling,
    pub flavor: Option<Flavor>,
}

impl TransactionContents {
    /// For a restart of the source. Returns whether the range had temporary tables open.
    pub fn end_sessions(&mut self) -> bool {
        self.inherited = None;
        self.temporaries.orphan()
    }

    /// A temporary table that the statement needs, and that only an earlier run had.
    fn stranded(&self, statement: &RowStatement) -> Option<TableName> {
        let (created, name) = statement.needs.as_ref()?;
        (*created <= self.resumed_after && self.resumed_after < self.event).then(|| name.clone())
    }

    fn add_statement(&mut self, query: &Query, statement: RowStatement, lacks: Lacks) {
        let (stranded, opening) = (self.stranded(&statement), Opening::of_statement(query, statement.reach.verbs));
        let reason =
            statement.thread.as_ref().map_or(Reason::Own, |_| self.sessions.reason(query.thread, &statement.reach));
        let reason = if statement.may_find_one { Reason::Possible } else { reason };
        let tally = self.statements.entry(statement.reach).or_default();
        tally.reason = tally.reason.max(reason);
        tally.count += 1;
        tally.inexact = tally
            .inexact
            .take()
            .or_else(|| query.obstacle.clone().filter(|_| !statement.only_drops))
            .or(statement.inexact);
        tally.stranded = tally.stranded.take().or(stranded);
        tally.lacks.extend(lacks);
        tally.is_thread_specific |= statement.thread.is_some();
        tally.zones.extend(context::logged_zone(&query.context).cloned());
        tally.opening.join(opening);
    }

    fn add_step(&mut self, query: &Query, object: Object, source: Option<RowStatement>, lacks: Lacks) {
        let stranded = source.as_ref().and_then(|source| self.stranded(source));
        let reasons = [
            (!self.rows.is_empty() || !self.statements.is_empty(), "it follows rows in its transaction"),
            (query.is_undone, "it was rolled back"),
            (stranded.is_some(), "it needs a temporary table, which went with an earlier run"),
            (
                matches!(&object, Object::Tables(statement) if sql::fills_by_chance(statement)),
                "it fills a new column with values that the log lacks",
            ),
        ];
        let reason = reasons.into_iter().find(|(holds, _)| *holds).map(|(_, why)| why.to_owned());
        let obstacle = query.obstacle.clone().or(reason).or_else(|| source.as_ref()?.inexact.clone());
        let session_use = SessionUse { lacks, ..self.session_use(query, &object, source.as_ref()) };
        self.steps.push(FoundStep { query: Query { obstacle, ..query.clone() }, object, source, session_use });
    }

    fn session_use(&mut self, query: &Query, object: &Object, source: Option<&RowStatement>) -> SessionUse {
        let Object::Tables(ddl) = object else { return SessionUse::default() };
        let own = || Reach { writes: redefined(&ddl.action), ..Reach::default() };
        let reach = source.map_or_else(own, |source| source.reach.clone());
        let mut found = SessionUse::default();
        if query.is_thread_specific && redefined(&ddl.action).is_empty() {
            self.sessions.note_reason(query.thread);
        }
        if query.is_thread_specific && reach.names().next().is_some() {
            found.suspects.extend(reach.names().cloned());
            found.reason = self.sessions.reason(query.thread, &reach);
        }
        if query.is_thread_specific || self.flavor.is_some_and(|flavor| hides_use(&ddl.action, flavor)) {
            found.suspects.extend(renames(&ddl.action).into_iter().map(|(_, to)| to.clone()));
            self.sessions.suspect(query.thread, found.suspects.iter().map(TableName::to_lowercase));
        }
        found
    }
}

impl TransactionSink for TransactionContents {
    fn begin(&mut self, context: &QueryContext) {
        self.last_zone = context::logged_zone(context).cloned().or(self.last_zone.take());
    }

    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        self.event.1 += 1;
        let shape: &Arc<Shape> = rows.shape();
        let usage = self.rows.entry(Arc::as_ptr(shape) as usize).or_default();
        usage.add_shape(shape);
        // Rows that cannot be counted cannot be decoded either, which matters only if their table is selected.
        usage.changes += rows.count().unwrap_or(1);
        usage.largest_event = usage.largest_event.max(rows.event().rows.len());
        usage.is_partial |= rows.is_partial();
        usage.opening.join(Opening::of_rows(rows.verb()));
        usage.hides_deletes |= rows.hides_cascades() && rows.may_delete();
        usage.hides_updates |= rows.hides_cascades() && rows.verb() == Verb::Update;
        Ok(())
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        self.event.1 += 1;
        let logged = sql::classify(query);
        self.sessions.note_drop(query, &logged);
        let lacks = match &mut self.inherited {
            Some(inherited) => inherited.take(query, &logged)?,
            None => Some(Lacks::new()),
        };
        let Some(lacks) = lacks else { return Ok(()) };
        let logged = match self.temporaries.classify(query, logged, self.event, self.spelling) {
            Classified::Other(logged) => logged,
            Classified::AmongRows(statement) => {
                self.add_statement(query, statement, lacks);
                return Ok(());
            }
            Classified::Creation(statement, source) => {
                self.add_step(query, Object::Tables(statement), Some(source), lacks);
                return Ok(());
            }
        };
        let object = match logged {
            Logged::Harmless if query.obstacle.is_none() => return Ok(()),
            Logged::Global { what, account: true } if self.accounts => Object::Account(what),
            Logged::Global { what, .. } => {
                self.globals.push(what);
                return Ok(());
            }
            Logged::Shared => Object::Shared,
            Logged::Ddl(statement) => Object::Tables(statement),
            Logged::Trigger { name, table } => Object::Trigger { name, table },
            Logged::Program { schema, scheduled } => Object::Program { schema, scheduled },
            Logged::Unknown(why) => Object::Unknown(why),
            _ => Object::Unknown(String::new()),
        };
        self.add_step(query, object, None, lacks);
        Ok(())
    }
}
