//! Follows the temporary tables that were open at the start, to tell what the target would lack of them.
//!
//! The log before the start says which they are. It is read only once a statement may have used one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::Result;
use crate::model::binlog::{Binlog, Point, Query, Rows, TransactionSink};
use crate::model::{Flavor, TableName};
use crate::replay::binlog::lack::{Lack, Lacks, Missing};
use crate::replay::preflight::triggers::renames;
use crate::sql::{self, Action, Logged};
use crate::target::Spelling;

/// A session can be as old as its server, and nothing in the log says when it began.
const LOOK_BACK_BYTES: u64 = 2 << 30;

/// A server's id, and that of a session on it.
type SessionId = (u32, u32);

pub struct Inherited {
    binlog: Arc<dyn Binlog>,
    /// Until the log before it has been read.
    start: Option<Point>,
    spelling: Spelling,
    sessions: BTreeMap<SessionId, BTreeMap<TableName, OpenTable>>,
    /// Some table has had models, so every DDL matters.
    has_models: bool,
    /// What the range's DDLs have named while the earlier log was unread.
    changed: BTreeSet<TableName>,
}

#[derive(Default)]
struct OpenTable {
    /// A hash of the first CREATE that the log shows, and the tables from which that takes its columns.
    definition: u64,
    models: Vec<TableName>,
    /// The same CREATE may no longer give the same table.
    is_redefined: bool,
    /// What it may hold from before the start.
    rows: Option<Missing>,
    is_on_target: bool,
}

impl OpenTable {
    fn lack(&self) -> Option<Missing> {
        match self {
            Self { is_on_target: false, .. } => Some(Missing::Table),
            Self { is_redefined: true, .. } => Some(Missing::Definition),
            _ => self.rows,
        }
    }
}

impl Inherited {
    pub fn new(binlog: Arc<dyn Binlog>, start: Point, spelling: Spelling) -> Self {
        let (sessions, has_models, changed) = Default::default();
        Self { binlog, start: Some(start), spelling, sessions, has_models, changed }
    }

    /// Takes each statement of the range in turn. `None` if it has nothing to be replayed for: it only empties a table
    /// that the target lacks.
    pub fn take(&mut self, query: &Query, logged: &Logged) -> Result<Option<Lacks>> {
        let action = if let Logged::Ddl(ddl) = logged { Some(&ddl.action) } else { None };
        let may_use_one = match action {
            // A server flags these whatever they drop, and logs the DROP of a temporary table apart.
            Some(Action::DropTables(_) | Action::DropSchema(_)) => false,
            Some(action) if hides_use(action, self.binlog.flavor()) => true,
            _ => query.is_thread_specific,
        };
        if let Some(start) = self.start.take_if(|_| may_use_one) {
            self.binlog.clone().visit_before(&start, LOOK_BACK_BYTES, self)?;
            std::mem::take(&mut self.changed).iter().for_each(|name| self.change_model(name));
        }
        let lacks = if may_use_one { self.take_later(query, logged) } else { Lacks::new() };
        match self.start {
            Some(_) => self.changed.extend(self.changed_by(logged)),
            None => self.changed_by(logged).iter().for_each(|name| self.change_model(name)),
        }
        let is_void =
            matches!(action, Some(Action::Truncate(_))) && lacks.iter().any(|lack| lack.missing == Missing::Table);
        Ok((!is_void).then_some(lacks))
    }

    fn spelled(&self, names: &[TableName]) -> Vec<TableName> {
        names.iter().map(|name| self.spelling.of(name)).collect()
    }

    fn changed_by(&self, logged: &Logged) -> Vec<TableName> {
        match logged {
            Logged::Ddl(ddl) if !matches!(ddl.action, Action::Truncate(_)) => self.spelled(&ddl.tables()),
            _ => Vec::new(),
        }
    }

    fn change_model(&mut self, name: &TableName) {
        let all = self.sessions.values_mut().flat_map(BTreeMap::values_mut);
        all.for_each(|table| table.is_redefined |= !table.is_on_target && table.models.contains(name));
    }

    fn take_earlier(&mut self, query: &Query, logged: &Logged) {
        self.changed_by(logged).iter().for_each(|name| self.change_model(name));
        let (written, read) = (self.spelled(&written(logged)), self.spelled(&read(logged)));
        let tables = self.sessions.entry(session_of(query)).or_default();
        match logged {
            Logged::CreateTemporary { dml, keeps_existing, is_filled } => {
                let name = dml.writes.first().map(|name| self.spelling.of(name));
                if let Some(name) = name.filter(|name| !keeps_existing || !tables.contains_key(name)) {
                    self.has_models |= !read.is_empty();
                    let (definition, rows) = (definition_hash(query), is_filled.then_some(Missing::Rows));
                    tables.insert(name, OpenTable { definition, models: read, rows, ..OpenTable::default() });
                }
            }
            Logged::Unknown(_) if query.is_thread_specific => {
                tables.values_mut().for_each(|table| table.rows = Some(Missing::Rows));
            }
            _ => {
                let sets_off_programs = matches!(logged, Logged::Dml(dml) if query.is_thread_specific
                    && (!dml.calls.is_empty() || written.iter().any(|name| !tables.contains_key(name))));
                for (name, table) in tables {
                    match logged {
                        _ if !written.contains(name) => {
                            table.rows = table.rows.or(sets_off_programs.then_some(Missing::RowsOfPrograms));
                        }
                        _ if empties(query, logged) => table.rows = None,
                        Logged::Ddl(ddl) => table.is_redefined |= matches!(ddl.action, Action::Alter { .. }),
                        _ => table.rows = Some(Missing::Rows),
                    }
                }
            }
        }
        self.follow_names(query, logged);
    }

    fn take_later(&mut self, query: &Query, logged: &Logged) -> Lacks {
        let used = self.spelled(&[written(logged), read(logged)].concat());
        let Some(tables) = self.sessions.get_mut(&session_of(query)) else { return Lacks::new() };
        let mut lacks = Lacks::new();
        for (name, table) in &mut *tables {
            let is_named = used.contains(name);
            let is_emptied = is_named && empties(query, logged);
            if is_emptied {
                table.rows = None;
            }
            let counts = if is_emptied { !table.is_on_target } else { is_named || runs_on_rows(logged) };
            lacks.extend(table.lack().filter(|_| counts).map(|missing| Lack {
                table: name.clone(),
                missing,
                is_named,
            }));
        }
        if let Logged::CreateTemporary { dml, keeps_existing, is_filled } = logged
            && let Some(name) = dml.writes.first().map(|name| self.spelling.of(name))
        {
            if !keeps_existing {
                tables.remove(&name);
            } else if let Some(table) = tables.get_mut(&name).filter(|table| !table.is_on_target) {
                table.is_on_target = true;
                table.is_redefined |= table.definition != definition_hash(query);
                table.rows = is_filled.then_some(Missing::Rows).or(table.rows);
            }
        }
        self.follow_names(query, logged);
        lacks
    }

    fn follow_names(&mut self, query: &Query, logged: &Logged) {
        let Some(tables) = self.sessions.get_mut(&session_of(query)) else { return };
        if let Logged::DropTemporary(names) = logged {
            names.iter().for_each(|name| drop(tables.remove(&self.spelling.of(name))));
        } else if let Logged::Ddl(ddl) = logged {
            for (from, to) in renames(&ddl.action) {
                let table = tables.remove(&self.spelling.of(from));
                tables.extend(table.map(|table| (self.spelling.of(to), table)));
            }
        }
        if tables.is_empty() {
            self.sessions.remove(&session_of(query));
        }
    }
}

/// For the log before the start.
impl TransactionSink for Inherited {
    /// They may have been dropped in it.
    fn gap(&mut self) {
        self.sessions.clear();
    }

    fn rows(&mut self, _: &mut dyn Rows) -> Result<()> {
        Ok(())
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        if query.is_thread_specific || self.has_models || self.sessions.contains_key(&session_of(query)) {
            self.take_earlier(query, &sql::classify(query));
        }
        Ok(())
    }
}

/// MariaDB does not flag the RENAME TABLE of a temporary table. MySQL has no such thing.
pub fn hides_use(action: &Action, flavor: Flavor) -> bool {
    flavor == Flavor::MariaDb && matches!(action, Action::Rename(_))
}

/// The names that a DDL changes, and that a temporary table would hide.
pub fn redefined(action: &Action) -> Vec<TableName> {
    match action {
        Action::Alter { table, .. } | Action::Truncate(table) => vec![table.clone()],
        Action::Rename(pairs) => pairs.iter().map(|(from, _)| from.clone()).collect(),
        _ => Vec::new(),
    }
}

fn written(logged: &Logged) -> Vec<TableName> {
    match logged {
        Logged::Dml(dml) => dml.writes.clone(),
        Logged::Ddl(ddl) => redefined(&ddl.action),
        _ => Vec::new(),
    }
}

fn read(logged: &Logged) -> Vec<TableName> {
    match logged {
        Logged::Dml(dml) | Logged::CreateSelect(_, dml) | Logged::CreateTemporary { dml, .. } => dml.reads.clone(),
        Logged::Ddl(ddl) => ddl.reads(),
        _ => Vec::new(),
    }
}

fn runs_on_rows(logged: &Logged) -> bool {
    matches!(logged, Logged::Dml(_) | Logged::CreateSelect(..) | Logged::CreateTemporary { is_filled: true, .. })
}

fn empties(query: &Query, logged: &Logged) -> bool {
    match logged {
        _ if query.is_undone => false,
        Logged::Dml(dml) => {
            dml.is_sweeping && dml.verbs.deletes && dml.inexact.is_none() && dml.writes.len() + dml.reads.len() == 1
        }
        Logged::Ddl(ddl) => matches!(ddl.action, Action::Truncate(_)),
        _ => false,
    }
}

/// From the first parenthesis on, so that IF NOT EXISTS makes no difference.
fn definition_hash(create: &Query) -> u64 {
    let text = create.bare_sql();
    xxh3_64(&text[memchr::memchr(b'(', text).unwrap_or(0)..])
}

fn session_of(query: &Query) -> SessionId {
    (query.server_id, query.thread)
}
