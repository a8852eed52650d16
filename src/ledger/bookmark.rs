//! How far a binlog has been replayed. There is one bookmark for each choice of tables.
//!
//! It is stored as JSON, so new fields need defaults. It counts only while `progress` has entries under its name.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::fence::Slot;
use super::{USE_ITS_RELEASE, once, rows_if_any};
use crate::error::{Code, Error, Result};
use crate::model::binlog::{Point, Start};
use crate::model::options::Options;
use crate::model::{Position, TableName, Tso};
use crate::target::literal::{hex, quoted};
use crate::target::{Fault, Row, Session, objects};

/// Every bookmark's name starts with this. No changefeed's can, since a keyspace has no colon.
pub const PREFIX: &str = "binlog:";

const CREATE: &str = "\
    CREATE TABLE IF NOT EXISTS redoubt.bookmark (\
      log VARBINARY(512) NOT NULL PRIMARY KEY, state LONGBLOB NOT NULL) ENGINE=InnoDB; \
    CREATE TABLE IF NOT EXISTS redoubt.ordered (\
      log VARBINARY(512) NOT NULL PRIMARY KEY, transactions BIGINT UNSIGNED NOT NULL, events BIGINT UNSIGNED NOT NULL) \
      ENGINE=InnoDB";

/// Set in `ordered.events` while changes up to that event that cannot roll back are being written.
const IN_DOUBT: u64 = 1 << 63;

/// So many transactions from the origin on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub transactions: u64,
    /// The sum of their hashes, by which another log with as many is told from this one.
    pub digest: u64,
}

/// A transaction's number from the origin and an event's number in it, both from 1.
pub type EventNumber = (u64, u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bookmark {
    pub origin: Point,
    /// What operators gave as the start of this recovery.
    pub starts: Vec<Start>,
    /// Every transaction up to here is on the target.
    pub position: Point,
    pub done: Count,
    /// The slice after `position`, if its rows have been begun.
    #[serde(rename = "flight")]
    pub in_flight: Option<InFlightSlice>,
    /// The transactions that the last run had left out by its stop point, or would have.
    pub skipped: Vec<Position>,
    /// `origin` has been moved on, so the next two are all that is known of what came before it.
    pub rebased: bool,
    /// Every name of the tables that a skipped transaction touched, and of those that are kept up because of a rename
    /// though the filter does not select them.
    pub tainted: BTreeSet<TableName>,
    pub followed: BTreeSet<TableName>,
    /// What is recovered because a selected table depends on it.
    pub brought_in: BTreeSet<TableName>,
    /// Followed tables that a later run stopped keeping up, each with the transaction that created it, or 0.
    pub abandoned: BTreeSet<(TableName, u64)>,
    /// The DDLs before `position` that did not run as logged, with whether something else ran.
    pub ddls_passed: Vec<(Tso, bool)>,
    /// The stretches that were replayed without their account statements: after one transaction, up to another.
    pub without_accounts: Vec<(u64, u64)>,
    /// When some tables were created, or 0 if they are gone. Their rows cannot show whether they were restored since.
    #[serde(rename = "births")]
    pub create_times: Vec<(TableName, u64)>,
    /// The id of the server that gave those times. A replica that takes its place has times of its own.
    #[serde(rename = "births_server_id")]
    pub create_times_server_id: Option<u64>,
    /// When the ledger was created. A copy of it has another time.
    pub ledger_created: Option<u64>,
    /// The target's event scheduler was on, and a run has turned it off.
    pub has_paused_events: bool,
    /// Some of the changes up to `ordered` cannot roll back, and may or may not have been made.
    #[serde(skip)]
    pub is_in_doubt: bool,
    /// The last event whose changes to the tables in order have committed. It has a row of its own, which is small.
    #[serde(skip)]
    pub ordered: EventNumber,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InFlightSlice {
    pub end: Count,
    /// The tables that are written in order. They go first.
    pub in_order: BTreeSet<TableName>,
    /// Those are complete, and the others may be anywhere in the slice.
    pub folding: bool,
    /// When the target started, if some of those changes cannot roll back. A restart can part them from their record.
    pub target_started: Option<u64>,
}

impl Bookmark {
    pub fn at(origin: Point) -> Self {
        Self { position: origin.clone(), origin, ..Self::default() }
    }

    /// Counts from `position` instead, so that the log before it is no longer needed.
    pub fn rebase(&mut self) {
        let done = std::mem::take(&mut self.done);
        (self.origin, self.rebased) = (self.position.clone(), true);
        self.ordered = if self.ordered.0 > done.transactions {
            (self.ordered.0 - done.transactions, self.ordered.1)
        } else {
            (0, 0)
        };
        let abandoned = std::mem::take(&mut self.abandoned).into_iter();
        self.abandoned = abandoned.map(|(name, created)| (name, created.saturating_sub(done.transactions))).collect();
        for number in self.without_accounts.iter_mut().flat_map(|(after, up_to)| [after, up_to]) {
            *number = number.saturating_sub(done.transactions);
        }
        if let Some(InFlightSlice { end, .. }) = &mut self.in_flight {
            (end.transactions, end.digest) =
                (end.transactions.saturating_sub(done.transactions), end.digest.wrapping_sub(done.digest));
        }
    }

    /// How many transactions have changed rows on the target, or may have.
    pub fn touched(&self) -> u64 {
        match &self.in_flight {
            Some(in_flight) if in_flight.folding => in_flight.end.transactions,
            _ => self.done.transactions.max(self.ordered.0),
        }
    }

    /// One of `skipped` can hold many of MySQL's GTIDs.
    pub fn skipped_transactions(&self) -> u64 {
        let count = |position: &Position| match position {
            Position::Gtids(gtids) => gtids.ranges().map(|(_, numbers)| numbers.count() as u64).sum::<u64>().max(1),
            _ => 1,
        };
        self.skipped.iter().map(count).sum()
    }

    /// The last event that the changes in order have reached.
    pub fn written(&self) -> EventNumber {
        let folding = self.in_flight.as_ref().filter(|in_flight| in_flight.folding);
        self.ordered.max((folding.map_or(self.done, |in_flight| in_flight.end).transactions, u64::MAX))
    }

    /// The bookmark of a run that begins now with these options, and leaves out the `skipped` transactions.
    pub fn for_run(mut self, options: &Options, skipped: &[Position]) -> Self {
        self.skipped = skipped.to_vec();
        self.note_accounts(options.accounts);
        let start = options.from.clone().map(|start| Start { backup: None, ..start });
        self.starts.extend(start.filter(|start| !self.starts.contains(start)));
        self
    }

    fn note_accounts(&mut self, replays_them: bool) {
        let touched = self.touched();
        self.without_accounts.iter_mut().for_each(|(_, up_to)| *up_to = touched.min(*up_to));
        self.without_accounts.retain(|(after, up_to)| after < up_to);
        if !replays_them {
            let joined = self.without_accounts.pop_if(|(_, up_to)| *up_to == touched);
            self.without_accounts.push((joined.map_or(touched, |(after, _)| after), u64::MAX));
        }
    }

    /// Whether an earlier run has passed this transaction, and would have left out an account statement in it.
    pub fn left_out_accounts(&self, number: u64) -> bool {
        number <= self.touched()
            && self.without_accounts.iter().any(|&(after, up_to)| after < number && number <= up_to)
    }

    /// The statements that store it.
    pub fn statements(&self, log: &str) -> Result<Vec<String>> {
        let (state, log) = (hex(&serde_json::to_vec(self).map_err(Error::internal)?), quoted(log));
        let (transactions, events) = self.ordered;
        Ok(vec![
            format!("REPLACE INTO redoubt.bookmark VALUES ({log}, {state})"),
            format!("REPLACE INTO redoubt.ordered VALUES ({log}, {transactions}, {events})"),
        ])
    }

    /// `moved` says that `position` has passed the DDLs that have marks.
    pub async fn store(&self, slot: &mut Slot, moved: bool) -> Result<()> {
        match self.storing(slot, moved)? {
            Some(sql) => once::record(slot, &sql).await,
            None => Ok(()),
        }
    }

    /// What `store` runs, for a transaction that has more to do. `None` without a ledger.
    pub fn storing(&self, slot: &Slot, moved: bool) -> Result<Option<String>> {
        let mut statements = self.statements(&slot.fence.log)?;
        statements.extend(moved.then(|| format!("DELETE FROM redoubt.ddl WHERE log = {}", quoted(&slot.fence.log))));
        Ok(slot.fence.recorded.then(|| statements.join("; ")))
    }
}

/// Returns `Bookmark::ledger_created`.
pub async fn create(session: &mut Session, has_ledger: bool) -> Result<u64> {
    if !has_ledger {
        super::create(session).await?;
    }
    super::rows(session, &format!("{CREATE}; {}", super::triggers::CREATE)).await?;
    ledger_created(session).await
}

/// When the target's ledger was created or restored, in Unix seconds.
pub async fn ledger_created(session: &mut Session) -> Result<u64> {
    objects::create_time(session, &TableName::new("redoubt", "state")).await
}

/// All that count, by name.
pub async fn read(session: &mut Session) -> Result<BTreeMap<String, Bookmark>> {
    let sql = "SELECT log, state, transactions, events FROM redoubt.bookmark JOIN redoubt.ordered USING (log) \
               WHERE log IN (SELECT log FROM redoubt.progress)";
    let rows = rows_if_any(session, sql).await?;
    let bookmarks = rows.iter().map(|row| {
        let bookmark = serde_json::from_slice(row.bytes(1).unwrap_or_default()).map_err(|why| {
            let cause = format!("the ledger's bookmark {} does not decode: {why}", row.text(0));
            Error::new(Code::TargetMismatch, cause, USE_ITS_RELEASE)
        })?;
        let (ordered, is_in_doubt) = progress_in(row, 2).unwrap_or_default();
        Ok((row.text(0).into(), Bookmark { ordered, is_in_doubt, ..bookmark }))
    });
    bookmarks.collect()
}

/// The statement that records how far the changes in order are. It commits with them.
pub fn set_ordered(log: &str, (transactions, events): EventNumber, is_in_doubt: bool) -> String {
    let events = if is_in_doubt { events | IN_DOUBT } else { events };
    format!("UPDATE redoubt.ordered SET transactions = {transactions}, events = {events} WHERE log = {}", quoted(log))
}

/// What `set_ordered` has recorded.
pub async fn ordered(slot: &mut Slot) -> Result<(EventNumber, bool), Fault> {
    let sql = format!("SELECT transactions, events FROM redoubt.ordered WHERE log = {}", quoted(&slot.fence.log));
    progress_in(&slot.connection().await?.row(sql).await?, 0).ok_or_else(super::fence::fenced)
}

fn progress_in(row: &Row, column: usize) -> Option<(EventNumber, bool)> {
    let (transactions, events) = row.number(column).zip(row.number(column + 1))?;
    Some(((transactions, events & !IN_DOUBT), events & IN_DOUBT != 0))
}

/// Progress belongs to a choice of tables. The name is kept on the target, so it must not change between releases.
pub fn name(options: &Options) -> String {
    let rules = options.filter.iter().chain(&options.config).chain(&options.into);
    let rules: Vec<&str> = rules.map(|rule| rule.trim()).collect();
    match rules[..] {
        [] => format!("{PREFIX}all"),
        _ => format!("{PREFIX}{:016x}", xxh3_64(rules.join("\n").as_bytes())),
    }
}
