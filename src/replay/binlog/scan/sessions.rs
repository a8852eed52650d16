//! Looks for statements that use a temporary table which was open before the start, and which no backup holds.
//!
//! A server flags a statement that uses a temporary table or its session's id, but does not say which. MariaDB also flags
//! all that follows such a statement within one CALL.

use std::collections::BTreeSet;

use crate::model::TableName;
use crate::model::binlog::Query;
use crate::replay::binlog::statement::Reach;
use crate::sql::{self, Logged};

/// Beyond this many, the oldest sessions are forgotten.
const REMEMBERED: usize = 4096;

/// All names are in lower case.
#[derive(Default)]
pub struct Sessions {
    /// Those that have shown a reason for the flag.
    explained: BTreeSet<u32>,
    /// The tables that a session's flagged statements name, and that are taken for real ones.
    suspects: BTreeSet<(u32, TableName)>,
    /// Those of them that the session has then dropped as temporary.
    pub shadowed: BTreeSet<TableName>,
}

fn remember<T: Ord>(set: &mut BTreeSet<T>, item: T) {
    if set.len() == REMEMBERED {
        set.pop_first();
    }
    set.insert(item);
}

impl Sessions {
    /// Takes a flagged statement, and returns whether the log shows a reason for that.
    pub fn explains(&mut self, session: u32, reach: &Reach) -> bool {
        for name in &reach.temporary_writes {
            self.suspects.remove(&(session, name.clone()));
        }
        for name in reach.names().filter(|name| !reach.temporary_writes.contains(&name.to_lowercase())) {
            remember(&mut self.suspects, (session, name.to_lowercase()));
        }
        let asks_for_its_id = reach.calls.iter().any(|call| call.table == "connection_id");
        if asks_for_its_id || !reach.temporary_writes.is_empty() || !reach.temporary_reads.is_empty() {
            remember(&mut self.explained, session);
        }
        self.explained.contains(&session)
    }

    /// Takes every statement.
    pub fn note_drop(&mut self, query: &Query) {
        if query.is_thread_specific
            && !self.suspects.is_empty()
            && let Logged::DropTemporary(names) = sql::classify(query)
        {
            let suspects = names.iter().filter_map(|name| self.suspects.take(&(query.thread, name.to_lowercase())));
            self.shadowed.extend(suspects.map(|(_, name)| name));
        }
    }
}
