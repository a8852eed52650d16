//! What an operator can do with the ledger: look at it, clear it, and seal the target.

use std::collections::BTreeSet;

use serde::Serialize;

use super::flush::flush;
use super::triggers::Suspended;
use super::{DOING, Stored, bookmark, fence};
use crate::error::{Code, Error, Result};
use crate::model::binlog::Point;
use crate::model::{Flavor, TableName, Tso};
use crate::target::Session;
use crate::target::literal::quoted;

pub const UNSEAL: &str = "UPDATE redoubt.state SET sealed_by = NULL, sealed_reason = NULL, sealed_at = NULL";

#[derive(Clone, Debug, Default, Serialize)]
pub struct LedgerView {
    /// False when the target has no ledger.
    pub exists: bool,
    pub seal: Option<Seal>,
    pub tables: Vec<LedgerTable>,
    pub ddls_done: u64,
    /// DDLs that were started and whose outcome is not recorded.
    pub ddls_in_doubt: Vec<Tso>,
    /// For each choice of tables that binlogs were replayed into: its name, the start, and how far all is on the target.
    pub bookmarks: Vec<(String, Point, Point)>,
    /// Tables whose triggers a job has taken away.
    pub suspended: Vec<TableName>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LedgerTable {
    pub name: TableName,
    /// The changefeed, as `keyspace/name`.
    pub log: String,
    /// All changes up to here are on the target.
    pub applied: Tso,
    /// Where the last job meant to stop.
    pub stop: Tso,
    /// The job that holds the table; absent once it has finished.
    pub holder: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Seal {
    pub by: String,
    pub reason: String,
    pub at: jiff::Timestamp,
    /// Tables that a job began and did not finish. With any, the target is not consistent.
    pub unfinished_tables: u64,
}

pub async fn show(session: &mut Session) -> Result<LedgerView> {
    let stored = Stored::read(session, "", |name, _| !name.is_schema()).await?;
    if !stored.exists {
        return Ok(LedgerView::default());
    }
    let done = session.row(DOING, "SELECT COUNT(*) FROM redoubt.ddl WHERE state <> 'started'").await?;
    let in_doubt = session.rows(DOING, "SELECT commit_ts FROM redoubt.ddl WHERE state = 'started' ORDER BY 1").await?;
    let unfinished_tables = stored.entries.values().filter(|entry| !entry.finished).count() as u64;
    let tables = stored.entries.into_iter().map(|(name, entry)| {
        let holder = (!entry.finished).then_some(entry.holder);
        LedgerTable { name, log: entry.log, applied: entry.applied, stop: entry.stop, holder }
    });
    let bookmarks = bookmark::read(session).await?;
    Ok(LedgerView {
        exists: true,
        seal: stored.seal.map(|seal| Seal { unfinished_tables, ..seal }),
        tables: tables.collect(),
        ddls_done: done.number(0).unwrap_or(0),
        ddls_in_doubt: in_doubt.iter().filter_map(|row| row.number(0)).map(Tso).collect(),
        bookmarks: bookmarks.into_iter().map(|(name, at)| (name, at.origin, at.position)).collect(),
        suspended: Suspended::read(session).await?.0.into_keys().collect(),
    })
}

pub fn busy(holder: &str, name: &TableName) -> Error {
    Error::new(Code::TargetBusy, format!("{holder} is writing {name}"), "Wait for that job to end, or cancel it.")
}

/// The definitions of suspended triggers stay, so that the next binlog job can put them back.
pub async fn clear(session: &mut Session) -> Result<()> {
    let stored = Stored::read(session, "", |_, entry| !entry.finished).await?;
    let mut runs = BTreeSet::new();
    for (name, entry) in &stored.entries {
        if runs.insert(entry.run) && fence::is_alive(session, entry.run).await? {
            return Err(busy(&entry.holder, name));
        }
    }
    for run in runs {
        fence::take_over(session, run, true).await?;
    }
    if stored.exists {
        let sql = format!(
            "BEGIN; {UNSEAL}; DELETE FROM redoubt.fence; DELETE FROM redoubt.progress; DELETE FROM redoubt.ddl; COMMIT"
        );
        session.rows(DOING, sql).await?;
        flush(session, true).await?;
    }
    Ok(())
}

/// Once this returns no job can commit, and new ones are refused. The first seal stays.
pub async fn seal(session: &mut Session, by: &str, reason: &str) -> Result<Seal> {
    leave_out_of_binlog(session).await?;
    if !Stored::read(session, "", |_, _| false).await?.exists {
        super::create(session).await?;
    }
    let [by, reason] =
        [(by, 256), (reason, 4096)].map(|(text, most)| quoted(&text.chars().take(most).collect::<String>()));
    let sql = format!(
        "UPDATE redoubt.state SET sealed_by = {by}, sealed_reason = {reason}, sealed_at = UNIX_TIMESTAMP() \
         WHERE sealed_at IS NULL; SELECT DISTINCT run FROM redoubt.fence"
    );
    for run in session.rows(DOING, sql).await?.iter().filter_map(|row| row.number(0)) {
        fence::take_over(session, run, false).await?;
    }
    flush(session, true).await?;
    let seal = show(session).await?.seal;
    seal.ok_or_else(|| {
        Error::new(Code::TargetBusy, "the ledger was cleared while it was being sealed", "Seal it again.")
    })
}

/// The lost primary's replicas have no ledger, and a change to one would stop them once they follow this server. Its own
/// replicas have one, and need the seal.
async fn leave_out_of_binlog(session: &mut Session) -> Result<()> {
    let replicas = match session.target.flavor {
        Flavor::TiDb => return Ok(()),
        Flavor::MySql if session.target.version >= [8, 0, 22] => "SHOW REPLICAS",
        _ => "SHOW SLAVE HOSTS",
    };
    if session.try_rows(DOING, replicas).await?.is_ok_and(|replicas| replicas.is_empty()) {
        // A user who may not do this can still seal.
        drop(session.try_rows(DOING, "SET SESSION sql_log_bin = 0").await?);
    }
    Ok(())
}
