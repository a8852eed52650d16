//! How far a restore has got. There is one record for each choice of tables, and it counts only while `progress` has an
//! entry under its name.
//!
//! While the backup is loaded, the tables' entries have that name too, which keeps every replay away from them. One
//! commit then hands them to a bookmark at the backup's position, still unfinished.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use super::bookmark::{self, Bookmark};
use super::{USE_ITS_RELEASE, is_row, rows_if_any};
use crate::error::{Code, Error, Result};
use crate::model::binlog::Point;
use crate::model::options::Options;
use crate::model::{Position, TableName};
use crate::target::Session;
use crate::target::literal::{hex, quoted};

pub const PREFIX: &str = "restore:";
pub const DRILL: &str = "restore:drill";

const CREATE: &str = "\
    CREATE TABLE IF NOT EXISTS redoubt.restore (\
      log VARBINARY(512) NOT NULL PRIMARY KEY, state LONGBLOB NOT NULL) ENGINE=InnoDB; \
    CREATE TABLE IF NOT EXISTS redoubt.loaded (\
      log VARBINARY(512) NOT NULL, table_number INT NOT NULL, chunk_number INT NOT NULL, \
      PRIMARY KEY (log, table_number, chunk_number)) ENGINE=InnoDB";

/// What is being done. All before it is complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Rows,
    /// Triggers may exist, so no row can be written again.
    Programs,
    Log,
    /// These two are for tables that go into another schema.
    Moving,
    Moved,
}

/// It is stored as JSON, so new fields need defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The backup's id, or for a dump where it was taken.
    pub backup: String,
    pub stage: Stage,
    /// The backup's tables and views that are loaded.
    pub loaded: BTreeSet<TableName>,
    /// The views among them that could not be created without the tables that a filter leaves out.
    pub left_out: BTreeSet<TableName>,
    /// Every table and schema that the restore may have made.
    pub made: BTreeSet<TableName>,
    /// The accounts that this restore or an earlier one may have made, and those that there were before.
    pub accounts: BTreeSet<(String, String)>,
    pub kept_accounts: BTreeSet<(String, String)>,
    /// From `Moving` on: what goes where, the stop point as it was asked for and reached, and what is left to the operator.
    pub moves: Vec<[TableName; 2]>,
    pub asked: [Option<Position>; 2],
    pub reached: Option<Point>,
    pub follow_up: Vec<String>,
}

pub fn name(options: &Options) -> String {
    bookmark::name(options).replacen(bookmark::PREFIX, PREFIX, 1)
}

pub async fn create(session: &mut Session) -> Result<()> {
    super::rows(session, CREATE).await.map(drop)
}

/// All that count, by name.
pub async fn read(session: &mut Session) -> Result<BTreeMap<String, Record>> {
    let sql = "SELECT log, state FROM redoubt.restore WHERE log IN (SELECT log FROM redoubt.progress)";
    let decode = |row: &crate::target::Row| match serde_json::from_slice(row.bytes(1).unwrap_or_default()) {
        Ok(record) => Ok((row.text(0).into(), record)),
        Err(_) => Err(Error::new(
            Code::TargetMismatch,
            format!("the ledger's {} does not decode", row.text(0)),
            USE_ITS_RELEASE,
        )),
    };
    rows_if_any(session, sql).await?.iter().map(decode).collect()
}

/// The numbers of the table and the chunk, for each that has committed.
pub async fn loaded(session: &mut Session, log: &str) -> Result<HashSet<(usize, usize)>> {
    let sql = format!("SELECT table_number, chunk_number FROM redoubt.loaded WHERE log = {}", quoted(log));
    let number = |row: &crate::target::Row, at| row.number(at).unwrap_or(0) as usize;
    Ok(rows_if_any(session, &sql).await?.iter().map(|row| (number(row, 0), number(row, 1))).collect())
}

/// The statement that commits with a chunk's rows.
pub fn mark_loaded(log: &str, table: usize, chunk: usize) -> String {
    format!("INSERT INTO redoubt.loaded VALUES ({}, {table}, {chunk})", quoted(log))
}

/// The statement that forgets one table's chunks, or all.
pub fn forget_loaded(log: &str, table: Option<usize>) -> String {
    let only = table.map(|table| format!(" AND table_number = {table}")).unwrap_or_default();
    format!("DELETE FROM redoubt.loaded WHERE log = {}{only}", quoted(log))
}

/// The statements that forget all progress under a name.
pub fn forget(log: &str) -> [String; 2] {
    ["progress", "ddl"].map(|table| format!("DELETE FROM redoubt.{table} WHERE log = {}", quoted(log)))
}

impl Record {
    pub fn statement(&self, log: &str) -> Result<String> {
        let state = hex(&serde_json::to_vec(self).map_err(Error::internal)?);
        Ok(format!("REPLACE INTO redoubt.restore VALUES ({}, {state})", quoted(log)))
    }

    /// The statements that leave the tables to a replay under the name `replay`. No run holds them then.
    pub fn hand_over(&self, log: &str, replay: &str, bookmark: &Bookmark) -> Result<Vec<String>> {
        let (own, anchor) = (quoted(log), is_row(&TableName::of_schema(log)));
        let entries = format!(
            "UPDATE redoubt.progress SET log = {}, run = 0 WHERE log = {own} AND NOT ({anchor})",
            quoted(replay)
        );
        Ok([vec![entries, forget_loaded(log, None), self.statement(log)?], bookmark.statements(replay)?].concat())
    }
}
