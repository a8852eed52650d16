//! Sums up what the ledger says of the target as a whole, whichever jobs have written it. It changes nothing.

use std::collections::BTreeMap;

use super::fence::CONTROL_SLOT;
use super::{DOING, Seal, Stored, bookmark, fence, holders};
use crate::error::Result;
use crate::model::Tso;
use crate::model::binlog::Point;
use crate::target::Session;

/// A later one outweighs an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LedgerState {
    Empty,
    Consistent,
    Partial,
    BeingWritten,
}

pub enum EndPoint {
    Redo(Tso),
    Binlog(Point),
}

/// A run that was the last to hold some tables.
pub struct Writer {
    pub state: LedgerState,
    pub holder: String,
    pub tables: u64,
    /// Where it has left them, if it has finished.
    pub reached: Option<EndPoint>,
}

pub struct TargetView {
    /// The unfinished ones first.
    pub writers: Vec<Writer>,
    pub seal: Option<Seal>,
}

impl TargetView {
    pub fn state(&self) -> LedgerState {
        self.writers.iter().map(|writer| writer.state).max().unwrap_or(LedgerState::Empty)
    }

    pub async fn read(session: &mut Session) -> Result<Self> {
        let stored = Stored::read(session, "", |_, _| true).await?;
        let bookmarks = if stored.exists { bookmark::read(session).await? } else { BTreeMap::new() };
        let mut runs = BTreeMap::new();
        for (name, entry) in &stored.entries {
            runs.entry((entry.run, entry.finished)).or_insert((entry, 0)).1 += u64::from(!name.is_schema());
        }
        let mut writers = Vec::new();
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
            writers.push(Writer { state, holder: entry.holder.clone(), tables, reached });
        }
        writers.sort_by_key(|writer| std::cmp::Reverse(writer.state));
        let unfinished_tables =
            writers.iter().filter(|writer| writer.reached.is_none()).map(|writer| writer.tables).sum();
        Ok(Self { writers, seal: stored.seal.map(|seal| Seal { unfinished_tables, ..seal }) })
    }
}

/// A session tells at once, where a heartbeat takes seconds.
async fn is_connected(session: &mut Session, run: u64) -> Result<bool> {
    if !holders::are_visible(session).await? {
        return fence::is_alive(session, run).await;
    }
    session.attempt(DOING, |connection| Box::pin(holders::is_held(connection, run, CONTROL_SLOT))).await
}
