//! Sums up what the ledger says of the target as a whole, whichever jobs have written it. It changes nothing.

use std::collections::BTreeMap;

use super::bookmark::Bookmark;
use super::fence::CONTROL_SLOT;
use super::{DOING, Seal, Stored, bookmark, fence, holders, restore};
use crate::error::Result;
use crate::model::Tso;
use crate::model::binlog::Point;
use crate::target::Session;

/// A later one outweighs an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LedgerState {
    Empty,
    Consistent,
    /// Every job has finished, and some have left their tables at another point of the log than others.
    Uneven,
    Partial,
    BeingWritten,
}

#[derive(Clone)]
pub enum EndPoint {
    Redo(Tso),
    Binlog(Point),
}

impl EndPoint {
    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Redo(one), Self::Redo(other)) => one == other,
            (Self::Binlog(one), Self::Binlog(other)) => {
                (&one.file.name, one.offset) == (&other.file.name, other.offset)
            }
            _ => false,
        }
    }
}

/// A run that was the last to hold some tables.
pub struct Writer {
    pub state: LedgerState,
    pub holder: String,
    pub tables: u64,
    /// Where it has left them, if it has finished.
    pub reached: Option<EndPoint>,
    pub skipped_transactions: u64,
}

pub struct TargetView {
    /// The unfinished ones first.
    pub writers: Vec<Writer>,
    pub seal: Option<Seal>,
    is_uneven: bool,
}

impl TargetView {
    pub fn state(&self) -> LedgerState {
        self.writers
            .iter()
            .map(|writer| writer.state)
            .chain(self.is_uneven.then_some(LedgerState::Uneven))
            .max()
            .unwrap_or(LedgerState::Empty)
    }

    pub async fn read(session: &mut Session) -> Result<Self> {
        // The tables of a restore that has finished are its replay's.
        let stored =
            Stored::read(session, "", |_, entry| !(entry.finished && entry.log.starts_with(restore::PREFIX))).await?;
        let bookmarks = if stored.exists { bookmark::read(session).await? } else { BTreeMap::new() };
        let mut runs = BTreeMap::new();
        for (name, entry) in &stored.entries {
            runs.entry((entry.run, entry.finished)).or_insert((entry, 0)).1 += u64::from(!name.is_schema());
        }
        let (mut writers, mut points, mut is_uneven) = (Vec::new(), BTreeMap::new(), false);
        for ((run, _), (entry, tables)) in runs {
            let state = match entry.finished {
                true => LedgerState::Consistent,
                false if is_connected(session, run).await? => LedgerState::BeingWritten,
                false => LedgerState::Partial,
            };
            let reached = entry.finished.then(|| match bookmarks.get(&entry.log) {
                Some(bookmark) => EndPoint::Binlog(bookmark.position.clone()),
                None => EndPoint::Redo(entry.applied),
            });
            if let Some(point) = reached.clone().filter(|_| tables > 0) {
                // Each choice of tables has a bookmark of its own.
                let log = if bookmarks.contains_key(&entry.log) { bookmark::PREFIX } else { &entry.log };
                is_uneven |= !points.entry(log).or_insert_with(|| point.clone()).is_same(&point);
            }
            let skipped_transactions = bookmarks.get(&entry.log).map_or(0, Bookmark::skipped_transactions);
            writers.push(Writer { state, holder: entry.holder.clone(), tables, reached, skipped_transactions });
        }
        writers.sort_by_key(|writer| std::cmp::Reverse(writer.state));
        let unfinished_tables =
            writers.iter().filter(|writer| writer.reached.is_none()).map(|writer| writer.tables).sum();
        Ok(Self { writers, is_uneven, seal: stored.seal.map(|seal| Seal { unfinished_tables, ..seal }) })
    }
}

/// A session tells at once, where a heartbeat takes seconds.
async fn is_connected(session: &mut Session, run: u64) -> Result<bool> {
    if !holders::are_visible(session).await? {
        return fence::is_alive(session, run).await;
    }
    session.attempt(DOING, |connection| Box::pin(holders::is_held(connection, run, CONTROL_SLOT))).await
}
