//! A logged statement that changes a definition: what it touches, and how it is named and marked.

use std::collections::BTreeSet;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::effects::Effects;
use super::lineage::{Identity, Lineage};
use super::scan::SessionUse;
use super::selection::Narrowing;
use super::statement::RowStatement;
use super::stop::{describe, with_transaction_remedies};
use crate::error::{Error, Result};
use crate::ledger::Stored;
use crate::ledger::once::{Mark, MarkKey, Program, Subject};
use crate::model::TableName;
use crate::model::binlog::{Query, Transaction};
use crate::model::report::{DdlOutcome, DdlReport};
use crate::redact;
use crate::replay::ddl_step::{
    self, DESCRIBED_SQL_BYTES, DdlStep, Marked, SHOWN_SQL_BYTES, Treatment, with_ddl_remedies,
};
use crate::replay::job::Findings;
use crate::sql::{self, Action, Statement};
use crate::target::{Session, Spelling};

#[derive(Clone, Debug)]
pub enum Object {
    Tables(Statement),
    /// A trigger's table is known if it is being created.
    Trigger {
        name: TableName,
        table: Option<TableName>,
    },
    Program {
        schema: String,
        scheduled: bool,
    },
    /// A tablespace or a spatial reference system.
    Shared,
    /// Its text may hold a password, so only these leading words are ever shown.
    Account(String),
    /// Its text may hold values. This is why it is not understood.
    Unknown(String),
}

impl Object {
    pub fn names(&self) -> Vec<TableName> {
        match self {
            Self::Tables(statement) => statement.tables(),
            Self::Trigger { table, .. } => table.iter().cloned().collect(),
            _ => Vec::new(),
        }
    }

    /// The other tables that it needs.
    pub fn reads(&self) -> Vec<TableName> {
        if let Self::Tables(statement) = self { statement.reads() } else { Vec::new() }
    }
}

#[derive(Clone, Debug)]
pub struct BinlogStep {
    pub transaction: Transaction,
    /// The transaction's, from the origin.
    pub number: u64,
    pub key: MarkKey,
    pub query: Query,
    pub object: Object,
    pub names: Vec<TableName>,
    /// As `Lineage::follow` gives them.
    pub identities: Vec<Identity>,
    /// If it drops a schema, the tables in that which the log has named.
    pub dropped: Option<Vec<(TableName, Identity)>>,
    pub treatment: Treatment,
    pub narrowing: Option<Narrowing>,
    /// For a CREATE TABLE that reads rows or a temporary table: how it does.
    pub source: Option<(RowStatement, Effects)>,
    pub session_use: SessionUse,
    shown: String,
}

impl BinlogStep {
    /// `number` is the transaction's, and `part` the statement's in it.
    pub fn new(
        transaction: &Transaction,
        (number, part): (u64, u64),
        query: Query,
        object: Object,
        lineage: &mut Lineage,
        spelling: Spelling,
    ) -> Self {
        let identities = match &object {
            Object::Tables(statement) => lineage.follow(&statement.action, number),
            _ => object.names().iter().map(|name| lineage.identity(name, number)).collect(),
        };
        let dropped = match &object {
            Object::Tables(statement)
                if matches!(statement.action, Action::DropSchema(_)) || sql::replaces_schema(statement) =>
            {
                Some(statement.tables().iter().flat_map(|schema| lineage.drop_schema(schema)).collect())
            }
            _ => None,
        };
        Self {
            key: MarkKey {
                number: transaction.number(),
                part: xxh3_64_with_seed(transaction.to_string().as_bytes(), part) >> 1,
            },
            transaction: transaction.clone(),
            number,
            names: object.names().iter().map(|name| spelling.of(name)).collect(),
            shown: match &object {
                Object::Account(what) => format!("{what} ..."),
                Object::Unknown(_) => "a statement that is not understood".to_owned(),
                _ => redact::sql(&query.sql, SHOWN_SQL_BYTES),
            },
            query,
            object,
            identities,
            dropped,
            treatment: Treatment::Run,
            narrowing: None,
            source: None,
            session_use: SessionUse::default(),
        }
    }

    /// Runs other text, which is UTF-8, in its place.
    pub fn reword(&mut self, sql: Vec<u8>) {
        self.query.sql = sql;
        self.query.obstacle = None;
        self.query
            .context
            .collations
            .retain(|(name, _)| !["character_set_client", "collation_connection"].contains(name));
    }

    pub fn runs(&self) -> bool {
        matches!(self.treatment, Treatment::Run | Treatment::Replace)
    }

    pub fn action(&self) -> Option<&Action> {
        match &self.object {
            Object::Tables(statement) => Some(&statement.action),
            _ => None,
        }
    }

    /// Whether this table's definition or rows may differ after it.
    pub fn changes(&self, name: &TableName) -> bool {
        match self.action() {
            _ if self.treatment == Treatment::Replace => true,
            _ if self.dropped.is_some() => self.names.iter().any(|schema| schema.schema == name.schema),
            Some(_) => self.runs() && self.names.contains(name),
            None => false,
        }
    }

    /// Those of `all` for which `changes` holds. Most steps name them, which spares going through all.
    pub fn changed<'a>(&'a self, all: &'a BTreeSet<TableName>) -> impl Iterator<Item = &'a TableName> {
        let is_wide = self.treatment == Treatment::Replace || self.names.iter().any(TableName::is_schema);
        let candidates = is_wide.then_some(all).into_iter().flatten().chain(&self.names);
        candidates.filter(|name| self.changes(name))
    }

    pub fn report(&self, outcome: DdlOutcome) -> DdlReport {
        let (tables, sql, binlog) = (self.names.clone(), self.shown.clone(), Some(self.transaction.as_point()));
        DdlReport {
            is_after_stop: false,
            commit_ts: self.key.number,
            tables,
            sql,
            outcome,
            rewrites: Vec::new(),
            binlog,
        }
    }

    /// The mark that a step at the bookmark has, or deserves. `None` if it is still to be taken.
    pub async fn mark(
        &self,
        stored: &Stored,
        session: &mut Session,
        findings: &mut Findings<'_>,
    ) -> Result<Option<Mark>> {
        let has_run = match ddl_step::resolve(self, stored.marks.get(&self.key).copied(), session).await? {
            Marked::Never => false,
            Marked::Ended(mark) => return Ok(Some(mark)),
            Marked::Interrupted { has_run } => has_run,
            Marked::InDoubt => {
                let Some((has_run, _)) = self.answer(findings.job) else {
                    findings.refuse(self.in_doubt());
                    return Ok(None);
                };
                findings.job.progress.overridden(format!("the operator's word on {}", self.describe()));
                has_run
            }
        };
        Ok(has_run.then_some(Mark::Found))
    }
}

impl DdlStep for BinlogStep {
    fn key(&self) -> MarkKey {
        self.key
    }

    fn treatment(&self) -> &Treatment {
        &self.treatment
    }

    fn subject(&self) -> Subject<'_> {
        let program = match &self.object {
            Object::Trigger { name, .. } => Some(Program::Trigger(name)),
            Object::Program { schema, .. } => Some(Program::In(schema)),
            Object::Shared => Some(Program::Shared),
            _ => None,
        };
        let plain = Subject { names: &self.names, swaps: false, truncates: None, program };
        self.action().map_or(plain, |action| Subject::new(&self.names, action))
    }

    fn describe(&self) -> String {
        let shown = redact::sql(self.shown.as_bytes(), DESCRIBED_SQL_BYTES);
        format!("the DDL in {}, {shown}", describe(&self.transaction))
    }

    fn with_remedies(&self, error: Error) -> Error {
        with_ddl_remedies(with_transaction_remedies(error, &self.transaction), self.key.number)
    }

    fn in_doubt(&self) -> Error {
        let why = "it was begun, and the target does not show how it ended";
        self.question(why, "Look at the tables on the target and say which it is.")
    }
}
