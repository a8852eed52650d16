//! Follows the temporary tables that were open at the start. No backup holds them, so the target lacks them or their rows.
//!
//! The log before the start says which they are. It is read only once a statement depends on its session.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::{Code, Error, Result};
use crate::model::TableName;
use crate::model::binlog::{Binlog, Point, Query, Rows, Transaction, TransactionSink};
use crate::model::overrides::Guard;
use crate::replay::binlog::slice::Slice;
use crate::replay::binlog::stop::{describe, remedy};
use crate::replay::job::Findings;
use crate::replay::preflight::triggers::renames;
use crate::sql::{self, Action, Logged};
use crate::target::Spelling;

/// A session can be as old as its server, and nothing in the log says when it began.
const LOOK_BACK_BYTES: u64 = 2 << 30;

/// A temporary table that a statement uses, and that would not be on the target as it was on the source.
#[derive(Clone, Debug)]
pub struct Lack {
    table: TableName,
    /// The range has created it by IF NOT EXISTS.
    lacks_only_rows: bool,
}

pub struct Inherited {
    /// Until the log before this point has been read.
    unread: Option<(Arc<dyn Binlog>, Point)>,
    open: OpenTables,
}

/// By session and name.
struct OpenTables {
    tables: BTreeMap<(u32, TableName), OpenTable>,
    spelling: Spelling,
}

#[derive(Clone, Copy, Default)]
struct OpenTable {
    /// It has been written before the start, and not emptied since.
    may_have_rows: bool,
    is_on_target: bool,
}

impl Inherited {
    pub fn new(binlog: Arc<dyn Binlog>, start: Point, spelling: Spelling) -> Self {
        Self { unread: Some((binlog, start)), open: OpenTables { tables: BTreeMap::new(), spelling } }
    }

    /// Takes each statement of the range in turn.
    pub fn take(&mut self, query: &Query) -> Result<Option<Lack>> {
        if !self.open.may_concern(query) {
            return Ok(None);
        }
        let logged = sql::classify(query);
        // A server flags every DROP TABLE, and logs that of a temporary table apart.
        if matches!(&logged, Logged::Ddl(ddl) if matches!(ddl.action, Action::DropTables(_))) {
            return Ok(None);
        }
        if let Some((binlog, start)) = self.unread.take()
            && !binlog.visit_before(&start, LOOK_BACK_BYTES, &mut self.open)?
        {
            self.open.tables.clear();
        }
        Ok(self.open.take_later(query.thread, &logged))
    }
}

impl OpenTables {
    fn key(&self, session: u32, name: &TableName) -> (u32, TableName) {
        (session, self.spelling.of(name))
    }

    fn may_concern(&self, query: &Query) -> bool {
        let first = || self.tables.range((query.thread, TableName::default())..).next();
        query.is_thread_specific || first().is_some_and(|((session, _), _)| *session == query.thread)
    }

    fn edit(&mut self, session: u32, name: &TableName, edit: impl FnOnce(&mut OpenTable)) {
        self.tables.entry(self.key(session, name)).and_modify(edit);
    }

    fn take_earlier(&mut self, query: &Query, logged: &Logged) {
        let session = query.thread;
        if let Logged::CreateTemporary { dml, keeps_existing, is_filled } = logged {
            for name in &dml.writes {
                let table = self.tables.entry(self.key(session, name)).or_default();
                table.may_have_rows = table.may_have_rows && *keeps_existing || *is_filled;
            }
        } else {
            let may_have_rows = query.is_undone || !empties(logged);
            for name in written(logged) {
                self.edit(session, &name, |table| table.may_have_rows = may_have_rows);
            }
        }
        self.follow_names(session, logged);
    }

    fn take_later(&mut self, session: u32, logged: &Logged) -> Option<Lack> {
        let used = match logged {
            Logged::CreateTemporary { dml, .. } => dml.reads.clone(),
            Logged::Dml(dml) | Logged::CreateSelect(_, dml) => [written(logged), dml.reads.clone()].concat(),
            Logged::Ddl(ddl) => [written(logged), ddl.reads()].concat(),
            _ => Vec::new(),
        };
        if empties(logged) {
            used.iter().for_each(|name| self.edit(session, name, |table| table.may_have_rows = false));
        }
        let lacks = used.into_iter().filter_map(|name| {
            let table = self.tables.get(&self.key(session, &name))?;
            (table.may_have_rows || !table.is_on_target)
                .then_some(Lack { table: name, lacks_only_rows: table.is_on_target })
        });
        let worst = lacks.min_by_key(|lack| lack.lacks_only_rows);
        if let Logged::CreateTemporary { dml, keeps_existing, .. } = logged {
            for name in &dml.writes {
                self.edit(session, name, |table| {
                    *table = OpenTable { may_have_rows: table.may_have_rows && *keeps_existing, is_on_target: true };
                });
            }
        }
        self.follow_names(session, logged);
        worst
    }

    fn follow_names(&mut self, session: u32, logged: &Logged) {
        if let Logged::DropTemporary(names) = logged {
            for name in names {
                self.tables.remove(&self.key(session, name));
            }
        } else if let Logged::Ddl(ddl) = logged {
            for (from, to) in renames(&ddl.action) {
                let table = self.tables.remove(&self.key(session, from));
                self.tables.extend(table.map(|table| (self.key(session, to), table)));
            }
        }
    }
}

impl TransactionSink for OpenTables {
    fn rows(&mut self, _: &mut dyn Rows) -> Result<()> {
        Ok(())
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        if self.may_concern(query) {
            self.take_earlier(query, &sql::classify(query));
        }
        Ok(())
    }
}

/// The names that a statement changes, and that a temporary table would hide.
fn written(logged: &Logged) -> Vec<TableName> {
    match logged {
        Logged::Dml(dml) => dml.writes.clone(),
        Logged::Ddl(ddl) => match &ddl.action {
            Action::Alter { table, .. } | Action::Truncate(table) => vec![table.clone()],
            Action::Rename(pairs) => pairs.iter().map(|(from, _)| from.clone()).collect(),
            _ => Vec::new(),
        },
        _ => Vec::new(),
    }
}

fn empties(logged: &Logged) -> bool {
    match logged {
        Logged::Dml(dml) => {
            dml.is_sweeping && dml.verbs.deletes && dml.inexact.is_none() && dml.writes.len() + dml.reads.len() == 1
        }
        Logged::Ddl(ddl) => matches!(ddl.action, Action::Truncate(_)),
        _ => false,
    }
}

/// Refuses the selected statements and steps that have a lack. `field` is the request's that names the start.
pub fn check(slices: &[Slice], field: &str, findings: &mut Findings<'_>) {
    for slice in slices {
        let of_steps = slice.steps.iter().filter(|step| step.runs()).map(|step| (&step.transaction, &step.lack));
        let of_steps = of_steps.filter_map(|(transaction, lack)| Some((transaction, lack.as_ref()?)));
        let of_statements = slice.statements.values().flat_map(|all| &all.lack).map(|(first, lack)| (first, lack));
        for (transaction, lack) in of_steps.chain(of_statements) {
            let error = lack.error(transaction).in_field(field);
            if lack.lacks_only_rows {
                findings.guard(Guard::TemporaryRows.of(&lack.table), error);
            } else {
                findings.refuse(error);
            }
        }
    }
}

impl Lack {
    fn error(&self, transaction: &Transaction) -> Error {
        let state = if self.lacks_only_rows { "that may have had rows" } else { "that was open" };
        let cause = format!(
            "{} uses {}, a temporary table {state} when the backup was taken, and that no backup holds",
            describe(transaction),
            self.table
        );
        Error::new(Code::BackupUnusable, cause, "Start from an older backup, or take a new one.").with_remedy(remedy(
            "To stop before it",
            "before",
            transaction,
        ))
    }
}
