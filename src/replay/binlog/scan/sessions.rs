//! Looks for statements that use a temporary table which was open before the start, and which no backup holds.
//!
//! A server flags a statement that uses a temporary table or its session's id, but does not say which. It also flags a DDL
//! that drops a table, a DELETE that it runs as a join, and all that follows any of these within one CALL.

use std::collections::BTreeSet;

use crate::model::TableName;
use crate::model::binlog::Query;
use crate::replay::binlog::lack::{Lack, Lacks, Missing};
use crate::replay::binlog::statement::Reach;
use crate::sql::Logged;

const REMEMBERED: usize = 4096;

/// All names are in lower case.
#[derive(Default)]
pub struct Sessions {
    /// Those that have shown a reason for the flag.
    with_reason: BTreeSet<u32>,
    /// The tables that a session's flagged statements name, and that are taken for real ones.
    suspects: BTreeSet<(u32, TableName)>,
    /// Those of them that the session has then dropped as temporary.
    shadowed: BTreeSet<TableName>,
}

/// What the log shows of why a statement is flagged, from the most to the least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// It has one of its own, or is not flagged.
    #[default]
    Own,
    /// It may belong to one CALL with an earlier statement that had one. Or it deletes, or creates a table unless that is there.
    Possible,
    Unknown,
}

/// What a DDL may have used of its session.
#[derive(Clone, Debug, Default)]
pub struct SessionUse {
    /// The tables in it that are taken for real ones, if they need not be.
    pub suspects: Vec<TableName>,
    pub reason: Reason,
    pub lacks: Lacks,
}

impl Sessions {
    /// Those of a flagged statement's tables that a later DROP has shown to be temporary.
    pub fn shadowed<'a>(&self, names: impl Iterator<Item = &'a TableName>) -> Lacks {
        names
            .filter(|name| self.shadowed.contains(&name.to_lowercase()))
            .map(|name| Lack { table: name.clone(), missing: Missing::Table, is_named: true })
            .collect()
    }

    /// Takes a flagged statement.
    pub fn reason(&mut self, session: u32, reach: &Reach) -> Reason {
        for name in &reach.temporary_writes {
            self.suspects.remove(&(session, name.clone()));
        }
        let real = reach.names().map(TableName::to_lowercase).filter(|name| !reach.temporary_writes.contains(name));
        self.suspect(session, real);
        let asks_for_its_id = reach.calls.iter().any(|call| call.table == "connection_id");
        let is_own = asks_for_its_id || !reach.temporary_writes.is_empty() || !reach.temporary_reads.is_empty();
        if is_own || reach.verbs.deletes && !reach.verbs.inserts {
            self.note_reason(session);
        }
        match self.with_reason.contains(&session) {
            _ if is_own => Reason::Own,
            true => Reason::Possible,
            false => Reason::Unknown,
        }
    }

    pub fn note_reason(&mut self, session: u32) {
        if self.with_reason.len() == REMEMBERED {
            self.with_reason.pop_first();
        }
        self.with_reason.insert(session);
    }

    pub fn suspect(&mut self, session: u32, names: impl Iterator<Item = TableName>) {
        self.suspects.extend(names.map(|name| (session, name)));
        // The sessions from before the start have the lowest ids.
        while self.suspects.len() > REMEMBERED {
            self.suspects.pop_last();
        }
    }

    /// Takes every statement.
    pub fn note_drop(&mut self, query: &Query, logged: &Logged) {
        if query.is_thread_specific
            && let Logged::DropTemporary(names) = logged
        {
            let suspects = names.iter().filter_map(|name| self.suspects.take(&(query.thread, name.to_lowercase())));
            self.shadowed.extend(suspects.map(|(_, name)| name));
        }
    }
}
