//! Describes a binlog, so that an operator can find the transaction to stop before.
//!
//! Every list is bounded. No row is decoded, and the text of a statement that can hold rows or passwords is not kept.

use std::collections::{BTreeMap, VecDeque};

use super::InspectRequest;
use crate::binlog::Log;
use crate::error::{Error, Result};
use crate::filter::{Filter, is_system_schema};
use crate::model::binlog::{Binlog, Point, Query, Rows, Transaction, TransactionSink, Verb, is_flaw};
use crate::model::snapshot::Phase;
use crate::model::{Flavor, TableName, Tso};
use crate::redact;
use crate::redo::census::InspectedTable;
use crate::replay::progress::Progress;
use crate::resources::Resources;
use crate::sql::{Logged, classify};

const DEFAULT_LARGEST: usize = 10;
const MOST_DDLS: usize = 2000;
const MOST_TABLES: usize = 20_000;
const TABLES_NAMED: usize = 20;
const SQL_BYTES: usize = 2000;

#[derive(Debug, Default)]
pub struct BinlogScan {
    pub writer: String,
    /// Where reading began, with the time of the first transaction after it.
    pub first: Point,
    pub last: Point,
    pub files: u64,
    pub bytes: u64,
    pub transactions: u64,
    pub tables: BTreeMap<TableName, InspectedTable>,
    /// The latest ones, since what went wrong is likely to be recent.
    pub ddls: VecDeque<Definition>,
    pub ddls_omitted: u64,
    pub largest: Vec<Change>,
    pub statements: u64,
    pub inexact_statements: u64,
    pub first_inexact: Option<(Change, String)>,
    pub account_statements: u64,
    /// Changes to the server's own schemas.
    pub system_changes: u64,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct Definition {
    /// Its own GTID, its first byte and its time.
    pub at: Point,
    pub number: Tso,
    pub tables: Vec<TableName>,
    pub sql: String,
}

/// What one transaction did to the selected tables.
#[derive(Clone, Debug, Default)]
pub struct Change {
    /// As for a `Definition`.
    pub at: Point,
    pub tables: Vec<TableName>,
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
    pub statements: u64,
    pub bytes: u64,
    /// A statement of it updates or deletes with no WHERE.
    pub is_sweeping: bool,
}

impl Change {
    /// A statement changes one row or a million, and the log does not say which. One with no WHERE is taken for the most.
    fn weight(&self) -> (u64, u64) {
        (
            if self.is_sweeping { u64::MAX } else { self.inserts + self.updates + self.deletes + self.statements },
            self.bytes,
        )
    }
}

/// The first and the last point of a log. Blocks.
pub fn ends(log: &Log) -> Result<[Point; 2]> {
    let mut first = log.oldest()?;
    if first.time.is_none() {
        first.time = log.open(&first)?.advance()?.map(|transaction| transaction.time);
    }
    Ok([first, log.end()?])
}

/// Blocks.
pub fn scan(
    log: &Log,
    request: &InspectRequest,
    filter: &Filter,
    progress: &Progress,
    resources: &Resources,
) -> Result<BinlogScan> {
    let mut first = match &request.from {
        Some(start) => log.locate(start)?,
        None => log.oldest()?,
    };
    if let Some(later) = request.since.map(|since| log.before(since)).transpose()?
        && log.bytes_after(&later) < log.bytes_after(&first)
    {
        first = later;
    }
    let mut cursor = log.open(&first)?;
    progress.expect_bytes(log.bytes_after(&first));
    progress.enter(Phase::Reading, log.bytes_after(&first));
    let writer = if log.flavor() == Flavor::MariaDb { "MariaDB" } else { "MySQL" }.to_owned();
    let mut found = BinlogScan { writer, first, ..BinlogScan::default() };
    let (mut file, mut was_late) = (None, false);
    loop {
        resources.check()?;
        let transaction = match cursor.advance() {
            Ok(Some(transaction)) => transaction,
            Ok(None) => break,
            Err(error) => {
                progress.warn(format!("nothing after {} is listed: {}", cursor.point(), about_the_log(error)?));
                break;
            }
        };
        // A slow statement is listed under the time at which it began, and a job goes by its end.
        let committed = cursor.commit_time().map_or(transaction.time, |time| time.at.max(transaction.time));
        let is_late = request.until.is_some_and(|until| committed.as_millisecond() > until.as_millisecond());
        if file.as_ref() != Some(&transaction.file) {
            // One late transaction proves nothing, since a client can set its own time.
            if is_late && was_late {
                break;
            }
            (file, found.files) = (Some(transaction.file.clone()), found.files + 1);
        }
        was_late = is_late;
        found.first.time.get_or_insert(transaction.time);
        let stored = transaction.bytes.end.saturating_sub(transaction.bytes.start);
        found.bytes += stored;
        progress.read(stored, 0);
        if is_late || request.since.is_some_and(|since| committed < since) {
            continue;
        }
        let mut tally = Tally { found: &mut found, filter, transaction: &transaction, notes: Notes::default() };
        if let Err(error) = cursor.visit(&mut tally) {
            progress.warn(format!(
                "{transaction} ({}) cannot be replayed: {}",
                transaction.time,
                about_the_log(error)?
            ));
        }
        tally.finish(request.largest.unwrap_or(DEFAULT_LARGEST));
    }
    if found.tables.len() == MOST_TABLES {
        progress.warn(format!("only {MOST_TABLES} tables are counted; give a filter for the others"));
    }
    if found.system_changes > 0 {
        let count = found.system_changes;
        progress.warn(format!(
            "{count} changes to the server's own schemas, such as mysql, are not listed; no recovery replays those"
        ));
    }
    if found.tables.is_empty() && (found.system_changes == 0 || !request.filter.is_empty()) {
        progress.warn("no selected table has rows in this range; check how the filter spells it".to_owned());
    }
    Ok(BinlogScan { last: cursor.point(), warnings: progress.report().warnings, ..found })
}

/// A flaw of the log is part of its description. Any other error ends the inspection.
fn about_the_log(error: Error) -> Result<String> {
    if is_flaw(&error) { Ok(error.cause.clone()) } else { Err(error) }
}

struct Tally<'a> {
    found: &'a mut BinlogScan,
    filter: &'a Filter,
    transaction: &'a Transaction,
    notes: Notes,
}

#[derive(Default)]
struct Notes {
    change: Change,
    has_ddl: bool,
    inexact: Option<String>,
}

impl Tally<'_> {
    fn at(&self) -> Point {
        let mut point = self.transaction.as_point();
        if self.transaction.gtid.is_none() && !point.file.directory.is_empty() {
            // It is called by its place, and a relay may hold two files of that name.
            point.file.name = format!("{}/{}", point.file.directory, point.file.name);
        }
        point
    }

    /// Says whether the table is selected.
    fn touch(&mut self, name: &TableName, count: impl FnOnce(&mut InspectedTable)) -> bool {
        let (has_room, tables) = (self.found.tables.len() < MOST_TABLES, &mut self.found.tables);
        match tables.get_mut(name) {
            Some(table) => count(table),
            None if !self.filter.selects(name) => return false,
            None if has_room => {
                let table = InspectedTable { name: name.clone(), ..InspectedTable::default() };
                count(tables.entry(name.clone()).or_insert(table));
            }
            None => {}
        }
        let named = &mut self.notes.change.tables;
        if named.len() < TABLES_NAMED && !named.contains(name) {
            named.push(name.clone());
        }
        true
    }

    /// Without `tables` it is listed whatever the filter.
    fn define(&mut self, mut tables: Vec<TableName>, sql: &[u8]) {
        if !tables.is_empty() && !tables.iter().any(|name| self.filter.selects(name)) {
            return;
        }
        tables.sort_by_cached_key(|name| !self.filter.selects(name));
        tables.truncate(TABLES_NAMED);
        let sql = redact::sql(sql, SQL_BYTES);
        let definition = Definition { at: self.at(), number: self.transaction.number(), tables, sql };
        if self.found.ddls.len() == MOST_DDLS {
            self.found.ddls.pop_front();
            self.found.ddls_omitted += 1;
        }
        self.found.ddls.push_back(definition);
        self.notes.has_ddl = true;
    }

    fn statement(&mut self, writes: &[TableName], inexact: Option<String>) {
        self.found.system_changes += u64::from(writes.iter().any(|name| is_system_schema(&name.schema)));
        let selected = writes.iter().filter(|name| self.touch(name, |table| table.statements += 1)).count();
        self.notes.change.statements += u64::from(selected > 0 || writes.is_empty());
        // One that is not exact can stop a job whatever its filter, since a selected table may depend on it.
        self.found.statements += u64::from(selected > 0 || writes.is_empty() || inexact.is_some());
        self.found.inexact_statements += u64::from(inexact.is_some());
        self.notes.inexact = self.notes.inexact.take().or(inexact);
    }

    fn finish(mut self, most: usize) {
        let Notes { mut change, has_ddl, inexact } = std::mem::take(&mut self.notes);
        change.bytes = self.transaction.size;
        let weight = change.weight();
        self.found.transactions += u64::from(has_ddl || weight.0 > 0);
        if let Some(reason) = inexact.filter(|_| self.found.first_inexact.is_none()) {
            let statements = change.statements.max(1);
            self.found.first_inexact = Some((Change { at: self.at(), statements, ..change.clone() }, reason));
        }
        let rank = self.found.largest.partition_point(|other| other.weight() >= weight);
        if rank < most && weight.0 > 0 {
            change.at = self.at();
            self.found.largest.insert(rank, change);
            self.found.largest.truncate(most);
        }
    }
}

impl TransactionSink for Tally<'_> {
    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        let name = &rows.shape().name;
        self.found.system_changes += u64::from(is_system_schema(&name.schema));
        if !self.found.tables.contains_key(name) && !self.filter.selects(name) {
            return Ok(());
        }
        let [inserts, updates, deletes] = match (rows.verb(), rows.count()?) {
            (Verb::Insert, count) => [count, 0, 0],
            (Verb::Update, count) => [0, count, 0],
            (Verb::Delete, count) => [0, 0, count],
        };
        self.touch(name, |table| {
            table.inserts += inserts;
            table.updates += updates;
            table.deletes += deletes;
        });
        let change = &mut self.notes.change;
        change.inserts += inserts;
        change.updates += updates;
        change.deletes += deletes;
        Ok(())
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        match classify(query) {
            Logged::Ddl(statement) | Logged::CreateSelect(statement, _) => self.define(statement.tables(), &query.sql),
            Logged::Shared => self.define(Vec::new(), &query.sql),
            Logged::Trigger { name, table } => {
                self.define(vec![table.unwrap_or_else(|| TableName::of_schema(name.schema))], &query.sql)
            }
            Logged::Program { schema, .. } => self.define(vec![TableName::of_schema(schema)], &query.sql),
            Logged::Global { account: true, .. } => self.found.account_statements += 1,
            Logged::Global { what, .. } => self.define(Vec::new(), format!("{what}...").as_bytes()),
            Logged::Harmless | Logged::DropTemporary(_) => {}
            Logged::Dml(dml) | Logged::CreateTemporary { dml, .. } => {
                let before = self.notes.change.statements;
                self.statement(&dml.writes, query.obstacle.clone().or(dml.inexact));
                self.notes.change.is_sweeping |= dml.is_sweeping && self.notes.change.statements > before;
            }
            Logged::Unknown(why) => self.statement(&[], Some(format!("it is not understood: {why}"))),
        }
        Ok(())
    }
}
