//! Which transactions of a log an operator means: those that are named, within a range of time.

use jiff::Timestamp;

use super::log::{Commit, CommitName};
use crate::binlog::Log;
use crate::error::{Error, Remedy, Result};
use crate::model::binlog::{Binlog, LogFile, Point};
use crate::model::{Gtid, GtidSet, Position, Tso};

const FIELD: &str = "transactions";

#[derive(Clone, Default)]
pub struct Choice {
    named: Vec<Named>,
    since: Option<Timestamp>,
    until: Option<Timestamp>,
}

#[derive(Clone)]
struct Named {
    position: Position,
    /// The file that a place means.
    file: Option<LogFile>,
    is_found: bool,
    found_gtids: GtidSet,
}

impl Choice {
    /// Without a `binlog`, the log is a redo log.
    pub fn new(
        transactions: &[Position],
        [since, until]: [Option<Timestamp>; 2],
        binlog: Option<&Log>,
    ) -> Result<Self> {
        if since.zip(until).is_some_and(|(since, until)| since > until) {
            return Err(Error::invalid("since", "is later than until"));
        }
        let named = |position: &Position| {
            let file = match (position, binlog) {
                (Position::Tso(_), None) | (Position::Gtids(_), Some(_)) => None,
                (Position::Place { file, .. }, Some(log)) => Some(log.file(file)?),
                (_, None) => return Err(Error::invalid(FIELD, "a redo log names a transaction by its commit TSO")),
                (_, Some(_)) => return Err(Error::invalid(FIELD, "a binlog names one by its GTID or FILE:POSITION")),
            };
            Ok(Named { position: position.clone(), file, is_found: false, found_gtids: GtidSet::default() })
        };
        Ok(Self { named: transactions.iter().map(named).collect::<Result<_>>()?, since, until })
    }

    /// The start of the newest file that has none of the chosen transactions before it. Blocks.
    pub fn start(&self, log: &Log) -> Result<Point> {
        let mut starts = Vec::new();
        for Named { position, file, .. } in &self.named {
            starts.push(log.newest_beginning(|point| match position {
                Position::Gtids(wanted) => wanted.without(&point.gtids) == *wanted,
                _ => Some(&point.file) == file.as_ref(),
            })?);
        }
        match (starts.into_iter().max_by_key(|point| log.bytes_after(point)), self.since) {
            (Some(earliest), _) => Ok(earliest),
            (None, Some(since)) => log.before(since),
            (None, None) => log.oldest(),
        }
    }

    /// Also notes that the log has it.
    pub fn takes(&mut self, commit: &Commit) -> bool {
        let mut is_named = self.named.is_empty();
        for named in &mut self.named {
            is_named |= named.meets(commit);
        }
        is_named && self.is_in_time(commit.time)
    }

    /// For a redo log, before it is put in order.
    pub fn may_take(&self, commit: Tso) -> bool {
        (self.named.is_empty() || self.named.iter().any(|named| named.position == Position::Tso(commit)))
            && self.is_in_time(commit.time())
    }

    fn is_in_time(&self, time: Timestamp) -> bool {
        self.since.is_none_or(|since| since <= time) && self.until.is_none_or(|until| time <= until)
    }

    /// Once the log has been read.
    pub fn check_found(&self) -> Result<()> {
        let Some(missing) = self.named.iter().find(|named| !named.is_found) else { return Ok(()) };
        let cause = format!("the log has no transaction {} on the selected tables", missing.position);
        let next = "Look it up. If it is only seconds old, wait until the log has it.";
        Err(Error::invalid(FIELD, cause).with_next_step(next).with_remedy(Remedy::inspect()))
    }
}

impl Named {
    fn meets(&mut self, commit: &Commit) -> bool {
        let is_meant = match (&self.position, &commit.name) {
            (Position::Tso(wanted), CommitName::Redo(tso)) => wanted == tso,
            (Position::Place { offset, .. }, CommitName::Binlog(transaction)) => {
                transaction.bytes.contains(offset) && self.file.as_ref() == Some(&*transaction.file)
            }
            (Position::Gtids(wanted), CommitName::Binlog(transaction)) => {
                // As a set, a GTID of MariaDB stands for all before it too.
                let is_meant = |gtid: &&Gtid| match gtid {
                    Gtid::MySql { .. } => wanted.contains(gtid),
                    Gtid::MariaDb { .. } => wanted.domains().any(|own| own == **gtid),
                };
                let Some(gtid) = transaction.gtid.as_ref().filter(is_meant) else { return false };
                self.found_gtids.add(gtid);
                self.is_found = self.found_gtids.includes(wanted);
                return true;
            }
            _ => false,
        };
        self.is_found |= is_meant;
        is_meant
    }
}
