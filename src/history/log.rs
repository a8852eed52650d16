//! Reads a binlog or a redo log as whole transactions in commit order. Every call blocks.

use std::fmt;

use jiff::Timestamp;

use super::redo::SortedRedo;
use crate::binlog;
use crate::error::Result;
use crate::model::Tso;
use crate::model::binlog::{Binlog, Point, Transaction, TransactionSink};
use crate::replay::progress::Progress;
use crate::resources::Resources;

pub enum OrderedLog {
    Binlog(binlog::Log),
    Redo(SortedRedo),
}

#[derive(Clone, Debug)]
pub struct Commit {
    /// Rises with each transaction, and is the same in every reading of one log.
    pub order: u64,
    pub time: Timestamp,
    pub name: CommitName,
}

#[derive(Clone, Debug)]
pub enum CommitName {
    Binlog(Transaction),
    Redo(Tso),
}

/// As an operator names the transaction.
impl fmt::Display for Commit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            CommitName::Binlog(transaction) => transaction.fmt(f),
            CommitName::Redo(tso) => tso.fmt(f),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visit {
    Changes,
    Skip,
    Stop,
}

pub trait Follower: TransactionSink {
    /// Comes before each transaction's changes.
    fn open(&mut self, commit: &Commit) -> Result<Visit>;
}

/// One reading of a log.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub log: &'a OrderedLog,
    /// Where in a binlog it begins.
    pub from: Option<&'a Point>,
    pub resources: &'a Resources,
    pub progress: &'a Progress,
}

impl OrderedLog {
    /// The times between which it has every transaction, as far as they are known.
    pub fn span(&self) -> Result<[Option<Timestamp>; 2]> {
        match self {
            Self::Redo(sorted) => Ok([sorted.range.checkpoint, sorted.range.resolved].map(|tso| Some(tso.time()))),
            Self::Binlog(log) => Ok([log.file_time(&log.oldest()?.file)?, log.end()?.time]),
        }
    }

    pub fn binlog(&self) -> Option<&binlog::Log> {
        if let Self::Binlog(log) = self { Some(log) } else { None }
    }
}

/// The `order` of the transaction that follows a point.
pub fn order_at(log: &binlog::Log, point: &Point) -> u64 {
    u64::MAX / 2 - log.bytes_after(&Point { offset: 0, ..point.clone() }) + point.offset
}

impl Pass<'_> {
    pub fn read(self, follower: &mut dyn Follower) -> Result<()> {
        let log = match self.log {
            OrderedLog::Redo(sorted) => return sorted.read(self.resources, follower),
            OrderedLog::Binlog(log) => log,
        };
        let from = self.from.cloned().map_or_else(|| log.oldest(), Ok)?;
        self.progress.expect_bytes(self.progress.snapshot().bytes_read + log.bytes_after(&from));
        let (mut cursor, mut file, mut file_order) = (log.open(&from)?, None, 0);
        cursor.show_statements();
        while let Some(transaction) = cursor.advance()? {
            self.resources.check()?;
            if file.as_ref() != Some(&transaction.file) {
                file_order = order_at(log, &Point { offset: 0, ..transaction.as_point() });
                file = Some(transaction.file.clone());
            }
            self.progress.read(transaction.bytes.end.saturating_sub(transaction.bytes.start), 0);
            let time = cursor.commit_time().map_or(transaction.time, |time| time.at.max(transaction.time));
            let order = file_order + transaction.bytes.start;
            match follower.open(&Commit { order, time, name: CommitName::Binlog(transaction) })? {
                Visit::Changes => cursor.visit(follower)?,
                Visit::Skip => {}
                Visit::Stop => break,
            }
        }
        Ok(())
    }
}
