//! Tells the logged statements that run among the rows from those that are steps, by following the temporary tables
//! of the source's sessions.
//!
//! A temporary table hides a real one of its name, for one session. So `TRUNCATE t` is a step in one session, and a
//! change among the rows in another.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::compare::moment;
use crate::ledger::bookmark::EventNumber;
use crate::model::TableName;
use crate::model::binlog::Query;
use crate::replay::preflight::triggers::renames;
use crate::sql::{Action, Dml, Logged, Statement, Verbs};
use crate::target::Spelling;
use crate::target::context::SourceThread;

/// What a statement's own text touches.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reach {
    pub writes: Vec<TableName>,
    pub reads: Vec<TableName>,
    /// Temporary tables, in lower case.
    pub temporary_writes: Vec<TableName>,
    pub temporary_reads: Vec<TableName>,
    pub calls: Vec<TableName>,
    pub verbs: Verbs,
    pub is_undone: bool,
    /// It redefines a temporary table, which ends the open transaction.
    pub commits: bool,
}

impl Reach {
    pub fn names(&self) -> impl Iterator<Item = &TableName> {
        self.writes.iter().chain(&self.reads)
    }
}

/// A statement that changes rows, or a temporary table.
#[derive(Clone, Debug, Default)]
pub struct RowStatement {
    pub reach: Reach,
    pub inexact: Option<String>,
    pub is_plain: bool,
    /// Present if it depends on its session.
    pub thread: Option<SourceThread>,
    /// The oldest temporary table that it needs, with the event that created it.
    pub needs: Option<(EventNumber, TableName)>,
    /// Temporary tables to drop first, if the connection has them.
    pub drops: Vec<TableName>,
    /// It creates a temporary table only if there is none, and the range shows none.
    pub may_find_one: bool,
    /// It is a DROP, and so there is nothing else to do.
    pub only_drops: bool,
}

pub enum Classified {
    AmongRows(RowStatement),
    /// A CREATE TABLE that reads rows, or a temporary table's definition.
    Creation(Statement, RowStatement),
    Other(Logged),
}

/// By session and name. A copy is cheap.
#[derive(Clone, Default)]
pub struct Temporaries {
    /// With the id of each one's server, and the event that created it.
    open: Arc<BTreeMap<(u32, TableName), (u32, EventNumber)>>,
    /// A crash has ended these on the source, and the target's connection may still have them.
    orphans: Arc<BTreeSet<(u32, TableName)>>,
}

impl Temporaries {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// For a restart of the source. Returns whether any was open.
    pub fn orphan(&mut self) -> bool {
        let open = std::mem::take(&mut self.open);
        Arc::make_mut(&mut self.orphans).extend(open.keys().cloned());
        !open.is_empty()
    }

    /// Takes each statement of the log in turn.
    pub fn classify(&mut self, query: &Query, logged: Logged, event: EventNumber, spelling: Spelling) -> Classified {
        let mut session = SourceSession { temporaries: self, query, event, spelling };
        match logged {
            Logged::Dml(dml) => Classified::AmongRows(session.statement(dml, query.is_thread_specific)),
            Logged::CreateSelect(statement, dml) => {
                Classified::Creation(statement, session.statement(dml, query.is_thread_specific))
            }
            Logged::CreateTemporary { dml, keeps_existing, .. } => {
                Classified::AmongRows(session.create(dml, keeps_existing))
            }
            Logged::DropTemporary(names) => session.drop(&names),
            Logged::Ddl(statement) if !session.temporaries.is_empty() => session.define(statement),
            other => Classified::Other(other),
        }
    }
}

/// The temporary tables as one statement sees them.
struct SourceSession<'a> {
    temporaries: &'a mut Temporaries,
    query: &'a Query,
    event: EventNumber,
    spelling: Spelling,
}

impl SourceSession<'_> {
    fn key(&self, name: &TableName) -> (u32, TableName) {
        (self.query.thread, self.spelling.of(name))
    }

    fn created(&self, name: &TableName) -> Option<EventNumber> {
        let (server_id, created) = self.temporaries.open.get(&self.key(name))?;
        (*server_id == self.query.server_id).then_some(*created)
    }

    /// Whether the target may have one of this name from another session with the same id, before a crash or a failover.
    fn is_in_the_way(&self, name: &TableName) -> bool {
        let (Temporaries { open, orphans }, key) = (&*self.temporaries, self.key(name));
        self.created(name).is_none() && (open.contains_key(&key) || orphans.contains(&key))
    }

    fn remove(&mut self, name: &TableName) -> Option<EventNumber> {
        let (key, created) = (self.key(name), self.created(name)?);
        Arc::make_mut(&mut self.temporaries.open).remove(&key);
        Some(created)
    }

    fn insert(&mut self, name: &TableName, created: EventNumber) {
        let key = self.key(name);
        Arc::make_mut(&mut self.temporaries.open).insert(key, (self.query.server_id, created));
    }

    /// Without `is_thread_specific` it has used no temporary table, whatever a crash has kept out of the log.
    fn statement(&self, dml: Dml, is_thread_specific: bool) -> RowStatement {
        let Dml { writes, reads, calls, verbs, inexact, is_plain, .. } = dml;
        let mut needs = None;
        let names = writes.iter().chain(&reads).filter(|_| is_thread_specific);
        let drops = names.filter(|name| self.is_in_the_way(name)).cloned().collect();
        let [(writes, temporary_writes), (reads, temporary_reads)] = [writes, reads].map(|names| {
            let (mut real, mut temporary) = (Vec::new(), Vec::new());
            for name in names {
                match is_thread_specific.then(|| self.created(&name)).flatten() {
                    Some(created) => {
                        temporary.push(name.to_lowercase());
                        needs = needs.take().into_iter().chain([(created, name)]).min();
                    }
                    None if self.spelling == Spelling::Exact => real.push(name),
                    None => real.push(self.spelling.of(&name)),
                }
            }
            (real, temporary)
        });
        let is_undone = self.query.is_undone;
        let reach = Reach { writes, reads, temporary_writes, temporary_reads, calls, verbs, is_undone, commits: false };
        let needs_since = needs.as_ref().map(|(created, _)| moment(created.0, created.1));
        let thread =
            is_thread_specific.then_some(SourceThread { id: self.query.thread, needs_since, creates_at: None });
        RowStatement { reach, inexact, is_plain, thread, needs, drops, ..RowStatement::default() }
    }

    fn create(&mut self, mut dml: Dml, keeps_existing: bool) -> RowStatement {
        let Some(name) = dml.writes.pop() else { return RowStatement::default() };
        let exists = self.created(&name).is_some();
        if exists && keeps_existing {
            return self.statement(Dml { writes: vec![name], ..dml }, true);
        }
        let mut statement = self.statement(dml, true);
        statement.reach.temporary_writes.push(name.to_lowercase());
        statement.thread.iter_mut().for_each(|thread| thread.creates_at = Some(moment(self.event.0, self.event.1)));
        statement.drops.extend((exists || self.is_in_the_way(&name)).then(|| name.clone()));
        self.insert(&name, self.event);
        RowStatement { may_find_one: keeps_existing, ..statement }
    }

    fn drop(&mut self, names: &[TableName]) -> Classified {
        let drops: Vec<TableName> = names.iter().filter(|name| self.remove(name).is_some()).cloned().collect();
        if drops.is_empty() {
            return Classified::Other(Logged::Harmless);
        }
        let reach = Reach { temporary_writes: drops.iter().map(TableName::to_lowercase).collect(), ..Reach::default() };
        let thread = Some(SourceThread { id: self.query.thread, ..SourceThread::default() });
        Classified::AmongRows(RowStatement { reach, thread, drops, only_drops: true, ..RowStatement::default() })
    }

    fn define(&mut self, statement: Statement) -> Classified {
        let is_temporary = |name: &TableName| self.created(name).is_some();
        let table = match &statement.action {
            Action::CreateTable { reads, .. } if self.query.is_thread_specific && reads.iter().any(is_temporary) => {
                let source = self.statement(Dml { reads: reads.clone(), ..Dml::default() }, true);
                return Classified::Creation(statement, source);
            }
            Action::Alter { table, .. } | Action::Truncate(table) => Some(table),
            Action::Rename(pairs) => pairs.iter().map(|(from, _)| from).find(|from| is_temporary(from)),
            _ => None,
        };
        if !table.is_some_and(is_temporary) {
            return Classified::Other(Logged::Ddl(statement));
        }
        let writes = statement.tables().into_iter().filter(is_temporary).collect();
        let mut change = self.statement(Dml { writes, ..Dml::default() }, true);
        change.reach.commits = true;
        for (from, to) in renames(&statement.action) {
            let Some(created) = self.remove(from) else {
                return Classified::Other(Logged::Unknown("it renames temporary and other tables together".to_owned()));
            };
            change.drops.extend(self.is_in_the_way(to).then(|| to.clone()));
            self.insert(to, created);
            change.reach.temporary_writes.push(to.to_lowercase());
        }
        Classified::AmongRows(change)
    }
}
