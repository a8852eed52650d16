//! What Redoubt keeps on the target, in the schema `redoubt`: fences, progress, and which DDLs have run.
//!
//! The tables are a stored format. A change to them needs a new `FORMAT` and a migration. Those that only binlog jobs
//! use are made by the first such job, and other jobs do not look at them.

pub mod admin;
pub mod bookmark;
pub mod claim;
pub mod fence;
pub mod flush;
pub mod holders;
pub mod once;
pub mod restore;
pub mod state;
pub mod ticdc;
pub mod triggers;

use std::collections::{BTreeMap, HashMap};

pub use admin::{LedgerTable, LedgerView, Seal};
use once::{Mark, MarkKey};
use serde::{Deserialize, Serialize};

use crate::error::{Code, Error, Remedy, Result};
use crate::model::{TableName, Tso};
use crate::target::literal::quoted;
use crate::target::{Fault, Row, Session};

const FORMAT: u64 = 1;
const DOING: &str = "using the ledger in the schema redoubt";
const USE_ITS_RELEASE: &str = "Use the release of Redoubt that wrote it, or a later one.";

/// `state` comes last, so that its row is the proof that the rest exists.
const CREATE: &str = "\
    CREATE DATABASE IF NOT EXISTS redoubt; \
    CREATE TABLE IF NOT EXISTS redoubt.fence (\
      run BIGINT UNSIGNED NOT NULL, slot INT NOT NULL, token BIGINT UNSIGNED NOT NULL, beat BIGINT UNSIGNED NOT NULL, \
      PRIMARY KEY (run, slot)) ENGINE=InnoDB; \
    CREATE TABLE IF NOT EXISTS redoubt.progress (\
      schema_name VARBINARY(256) NOT NULL, table_name VARBINARY(256) NOT NULL, log VARBINARY(512) NOT NULL, \
      run BIGINT UNSIGNED NOT NULL, holder VARBINARY(1024) NOT NULL, finished BOOL NOT NULL, \
      applied_ts BIGINT UNSIGNED NOT NULL, stop_ts BIGINT UNSIGNED NOT NULL, resolved_ts BIGINT UNSIGNED NOT NULL, \
      event_rules BIGINT UNSIGNED NOT NULL, time_zone VARBINARY(128) NOT NULL, \
      epoch_ts BIGINT UNSIGNED NOT NULL, digest BIGINT UNSIGNED NOT NULL, watermark BIGINT UNSIGNED NOT NULL, \
      PRIMARY KEY (schema_name, table_name)) ENGINE=InnoDB; \
    CREATE TABLE IF NOT EXISTS redoubt.ddl (\
      log VARBINARY(512) NOT NULL, commit_ts BIGINT UNSIGNED NOT NULL, part BIGINT UNSIGNED NOT NULL, \
      state VARBINARY(16) NOT NULL, definitions BIGINT UNSIGNED NOT NULL, table_ids BIGINT UNSIGNED NOT NULL, \
      tag BIGINT UNSIGNED NOT NULL, PRIMARY KEY (log, commit_ts, part)) ENGINE=InnoDB; \
    CREATE TABLE IF NOT EXISTS redoubt.state (\
      id INT NOT NULL PRIMARY KEY, format INT NOT NULL, \
      sealed_by VARBINARY(1024), sealed_reason BLOB, sealed_at BIGINT) ENGINE=InnoDB";

const READ_STATE: &str = "SELECT format, sealed_by, sealed_reason, sealed_at FROM redoubt.state WHERE id = 1";
const READ_PROGRESS: &str = "SELECT schema_name, table_name, log, run, holder, finished, applied_ts, stop_ts, resolved_ts, \
                             event_rules, time_zone, epoch_ts, digest, watermark FROM redoubt.progress";

/// How far one table has got. A schema that a DDL touches has an entry too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// The changefeed, as `keyspace/name`, or the name of a bookmark.
    pub log: String,
    /// The last run that held the table, and its name for people.
    pub run: u64,
    pub holder: String,
    pub finished: bool,
    /// Every key whose last change is at or before this is right on the target.
    pub applied: Tso,
    /// Where the run meant to stop, and where its log ended.
    pub stop: Tso,
    pub resolved: Tso,
    /// Identifies the filters that dropped single changes.
    pub event_rules: u64,
    /// Empty if no zone was needed.
    pub time_zone: String,
    pub watermark: Watermark,
}

/// The first `count` outcomes of the list with this digest are on the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watermark {
    /// The commit ts of the DDL before the list's segment, or 0.
    pub epoch: u64,
    pub digest: u64,
    pub count: u64,
}

/// The ledger as it was read.
#[derive(Debug, Default)]
pub struct Stored {
    pub exists: bool,
    pub seal: Option<Seal>,
    pub entries: BTreeMap<TableName, Entry>,
    /// Those of one log.
    pub marks: HashMap<MarkKey, Mark>,
    /// The DDLs whose marks the operator has overruled. A claim deletes them.
    pub forgotten: Vec<Tso>,
}

fn entry(row: &Row) -> (TableName, Entry) {
    let number = |at| row.number(at).unwrap_or(0);
    let entry = Entry {
        log: row.text(2).into(),
        run: number(3),
        holder: row.text(4).into(),
        finished: number(5) == 1,
        applied: Tso(number(6)),
        stop: Tso(number(7)),
        resolved: Tso(number(8)),
        event_rules: number(9),
        time_zone: row.text(10).into(),
        watermark: Watermark { epoch: number(11), digest: number(12), count: number(13) },
    };
    (TableName::new(row.text(0), row.text(1)), entry)
}

fn seal(state: &Row) -> Option<Seal> {
    let at = jiff::Timestamp::from_second(state.number(3)? as i64).unwrap_or_default();
    Some(Seal { by: state.text(1).into(), reason: state.text(2).into(), at, unfinished_tables: 0 })
}

fn is_row(name: &TableName) -> String {
    format!("schema_name = {} AND table_name = {}", quoted(&name.schema), quoted(&name.table))
}

/// Adds the GRANT to an error that is about privileges.
fn explained(error: Error, session: &Session) -> Error {
    if error.code != Code::TargetDenied {
        return error;
    }
    let grant = format!(
        "GRANT CREATE, SELECT, INSERT, UPDATE, DELETE ON redoubt.* TO {}",
        quoted(&session.target.uri.login.user)
    );
    let json = serde_json::json!({ "no_ledger": true });
    let remedy = Remedy::new("To run without resume and without a fence", "no-ledger", None, json);
    error.with_next_step(format!("Have an administrator run: {grant}")).with_remedy(remedy)
}

fn failed(fault: Fault, session: &Session) -> Error {
    explained(fault.into_error(DOING), session)
}

async fn rows(session: &mut Session, sql: &str) -> Result<Vec<Row>> {
    session.try_rows(DOING, sql).await?.map_err(|fault| failed(fault, session))
}

/// A table that does not exist has no rows.
async fn rows_if_any(session: &mut Session, sql: &str) -> Result<Vec<Row>> {
    match session.try_rows(DOING, sql).await? {
        Err(fault) if !fault.is_absence() => Err(failed(fault, session)),
        found => Ok(found.unwrap_or_default()),
    }
}

impl Stored {
    /// The entries and marks of `log` alone.
    pub async fn read_own(session: &mut Session, log: &str) -> Result<Self> {
        Self::read(session, log, |_, entry| entry.log == log).await
    }

    /// Keeps the entries that are `wanted`, and the marks of `log`.
    pub async fn read(
        session: &mut Session,
        log: &str,
        wanted: impl Fn(&TableName, &Entry) -> bool + Sync,
    ) -> Result<Self> {
        let Some(state) = rows_if_any(session, READ_STATE).await?.pop() else { return Ok(Self::default()) };
        if state.number(0) != Some(FORMAT) {
            let cause =
                format!("the ledger on the target has format {}, and this release knows {FORMAT}", state.text(0));
            return Err(Error::new(Code::TargetMismatch, cause, USE_ITS_RELEASE));
        }
        let keep = |entries: &mut BTreeMap<_, _>, row: Row| {
            entries.extend(Some(entry(&row)).filter(|(name, entry)| wanted(name, entry)));
        };
        let entries = session.each_row(DOING, READ_PROGRESS.as_bytes(), BTreeMap::new, keep).await?;
        let entries = entries.map_err(|fault| failed(fault, session))?;
        let marks = rows(session, &once::select_marks(log)).await?.iter().map(once::mark).collect();
        Ok(Self { exists: true, seal: seal(&state), entries, marks, forgotten: Vec::new() })
    }
}

async fn create(session: &mut Session) -> Result<()> {
    let sql =
        format!("{CREATE}; {}; INSERT IGNORE INTO redoubt.state (id, format) VALUES (1, {FORMAT})", flush::CREATE);
    rows(session, &sql).await.map(drop)
}

/// For a dry run, which must find out without writing whether the ledger could be made.
pub async fn check_creatable(session: &mut Session) -> Result<()> {
    match session.try_rows(DOING, "PREPARE probe FROM 'CREATE TABLE IF NOT EXISTS redoubt.state (id INT)'").await? {
        Err(fault) if fault.is_denial() => Err(failed(fault, session)),
        _ => Ok(()),
    }
}
