//! Reads the log from the mistake to its end without decoding a row: which tables the mistake changed, and what DDLs have done
//! to them since.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::irreversible;
use crate::error::{Error, Remedy, Result};
use crate::filter::is_system_schema;
use crate::history::choice::Choice;
use crate::history::log::{Commit, CommitName, Follower, Pass, Visit};
use crate::model::binlog::{Query, Rows, TransactionSink};
use crate::model::{GtidSet, TableName};
use crate::redact;
use crate::replay::evidence::wording;
use crate::replay::job::{Findings, Job};
use crate::sql::{Action, Clause, Logged, Statement, classify};
use crate::target::Spelling;

const MOST_PROBLEMS: usize = 20;
const SHOWN_DDL: usize = 200;

/// The chosen transactions.
pub struct Mistake {
    pub first: Commit,
    pub last: Commit,
    pub gtids: GtidSet,
    /// Each table by its name at the time, with how many of `ddls` came before that change.
    pub changed: BTreeSet<(TableName, usize)>,
    /// On those tables, since their first change.
    pub ddls: Vec<LaterDdl>,
    /// Any table that has lost a foreign key since, with the transaction.
    pub dropped_keys: BTreeMap<TableName, String>,
}

pub struct LaterDdl {
    pub commit: Commit,
    pub statement: Statement,
    pub query: Query,
}

struct Surveyor<'a> {
    job: &'a Job,
    choice: Choice,
    spelling: Spelling,
    findings: Findings<'a>,
    /// The open transaction, and whether it is chosen.
    commit: Option<(Commit, bool)>,
    mistake: Option<Mistake>,
    transactions: u64,
    /// Every name that a changed table has had since.
    names: HashSet<TableName>,
    left_out: BTreeSet<TableName>,
}

pub fn survey(job: &Job, pass: Pass<'_>, choice: Choice, spelling: Spelling) -> Result<Mistake> {
    let (findings, names, left_out) = (job.findings(), HashSet::new(), BTreeSet::new());
    let mut surveyor =
        Surveyor { job, choice, spelling, findings, commit: None, mistake: None, transactions: 0, names, left_out };
    pass.read(&mut surveyor)?;
    surveyor.choice.check_found()?;
    surveyor.findings.conclude()?;
    surveyor.left_out.iter().for_each(|name| job.progress.skipped(format!("the changes to {name}")));
    job.progress.edit(|report| report.undo.get_or_insert_default().transactions = surveyor.transactions);
    surveyor.mistake.filter(|mistake| !mistake.changed.is_empty()).ok_or_else(|| {
        let error = Error::invalid("transactions", "what is chosen has changed no row of the selected tables");
        error
            .with_next_step(
                "Look the transaction up, and check the table rules. For what a cascade did, select the parent too.",
            )
            .with_remedy(Remedy::inspect())
    })
}

impl Mistake {
    /// For a change at `order`.
    pub fn ddls_before(&self, order: u64) -> usize {
        self.ddls.partition_point(|ddl| ddl.commit.order < order)
    }
}

impl LaterDdl {
    pub fn describe(&self) -> String {
        format!("{} ({})", redact::sql(&self.statement.sql, SHOWN_DDL).replace('\n', " "), self.commit)
    }
}

impl Surveyor<'_> {
    fn chosen(&self) -> Option<&Commit> {
        self.commit.as_ref().filter(|(_, is_chosen)| *is_chosen).map(|(commit, _)| commit)
    }

    fn refuse(&mut self, what: &str, table: &TableName) {
        if let Some((commit, mistake)) =
            self.chosen().zip(self.mistake.as_ref()).filter(|_| self.findings.count() < MOST_PROBLEMS)
        {
            let error = irreversible(format!("{commit} {what}"), table, &mistake.first);
            self.findings.refuse(error);
        }
    }

    fn ddl(&mut self, statement: Statement, query: &Query) {
        let tables = Vec::from_iter(statement.tables().iter().map(|name| self.spelling.of(name)));
        let selected = tables.iter().find(|name| self.job.filter.selects(name));
        let shown = redact::sql(&statement.sql, SHOWN_DDL).replace('\n', " ");
        let loses_nothing = match &statement.action {
            Action::Alter { clauses, .. } => clauses.iter().all(|clause| {
                matches!(clause, Clause::AddColumn { .. } | Clause::AddIndex { .. } | Clause::DropIndex(_))
            }),
            Action::CreateTable { .. } | Action::CreateSchema { .. } => !wording::OR_REPLACE.is_in(&query.sql),
            action => matches!(action, Action::CreateView { .. } | Action::Rename(_)),
        };
        match selected.filter(|_| self.chosen().is_some()) {
            Some(_) if loses_nothing => self.job.progress.skipped(format!("the DDL {shown}")),
            Some(table) => self.refuse(&format!("is {shown}, and the log does not have what that took away"), table),
            None => {}
        }
        if let (Action::Alter { table, clauses }, Some(mistake), Some((commit, _))) =
            (&statement.action, &mut self.mistake, &self.commit)
            && clauses.iter().any(|clause| matches!(clause, Clause::DropForeignKey(_)))
        {
            mistake.dropped_keys.insert(self.spelling.of(table), commit.to_string());
        }
        let is_followed = |name: &TableName| {
            self.names.contains(name) || name.is_schema() && self.names.iter().any(|own| own.schema == name.schema)
        };
        if let Some((mistake, (commit, _))) =
            self.mistake.as_mut().zip(self.commit.as_ref()).filter(|_| tables.iter().any(is_followed))
        {
            mistake.ddls.push(LaterDdl { commit: commit.clone(), statement, query: query.clone() });
            self.names.extend(tables);
        }
    }
}

impl Follower for Surveyor<'_> {
    fn open(&mut self, commit: &Commit) -> Result<Visit> {
        let is_chosen = self.choice.takes(commit);
        self.commit = Some((commit.clone(), is_chosen));
        if is_chosen {
            let mistake = self.mistake.get_or_insert_with(|| Mistake {
                first: commit.clone(),
                last: commit.clone(),
                gtids: GtidSet::default(),
                changed: BTreeSet::new(),
                ddls: Vec::new(),
                dropped_keys: BTreeMap::new(),
            });
            (mistake.last, self.transactions) = (commit.clone(), self.transactions + 1);
            if let CommitName::Binlog(transaction) = &commit.name {
                transaction.gtid.iter().for_each(|gtid| mistake.gtids.add(gtid));
                if transaction.is_prepare {
                    self.job
                        .progress
                        .skipped(format!("{commit}, which only prepares an XA transaction; choose its commit"));
                }
            }
        }
        Ok(if self.mistake.is_some() { Visit::Changes } else { Visit::Skip })
    }
}

impl TransactionSink for Surveyor<'_> {
    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        let Some(order) = self.chosen().map(|commit| commit.order) else { return Ok(()) };
        let name = self.spelling.of(&rows.shape().name);
        if !self.job.filter.selects(&name) {
            self.left_out.insert(name);
        } else if rows.is_partial() {
            self.refuse(&format!("has changed {name}, and the log lacks the whole old and new rows"), &name);
        } else if let Some(mistake) = &mut self.mistake {
            mistake.changed.insert((name.clone(), mistake.ddls_before(order)));
            self.names.insert(name);
        }
        Ok(())
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        match classify(query) {
            Logged::Ddl(statement) | Logged::CreateSelect(statement, _) => self.ddl(statement, query),
            _ if self.chosen().is_none() => {}
            Logged::Dml(dml) => {
                for name in dml.writes.into_iter().filter(|name| !is_system_schema(&name.schema)) {
                    match self.job.filter.selects(&name) {
                        true => self.refuse(
                            &format!("has changed {name} by a statement, so the log lacks the old rows"),
                            &name,
                        ),
                        false => drop(self.left_out.insert(name)),
                    }
                }
            }
            Logged::Unknown(why) => {
                self.refuse(
                    &format!("has a statement that is not understood: {why}"),
                    &TableName::of_schema(&query.schema),
                );
            }
            Logged::Harmless | Logged::CreateTemporary { .. } | Logged::DropTemporary(_) => {}
            _ => {
                self.job.progress.skipped("statements on accounts, triggers, routines, events or the server".to_owned())
            }
        }
        Ok(())
    }
}
