//! What a job did, kept after it ends. Reports are stored as JSON, so new fields need defaults.

use serde::{Deserialize, Serialize};

use super::binlog::Point;
use super::snapshot::{Phase, Stretch, TargetState};
use super::{Range, TableName, Tso};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The changefeed, as `keyspace/name`.
    pub log: String,
    pub range: Option<Range>,
    /// The point at which the target is consistent. Set only when the job succeeded; for a dry run, the point it
    /// would reach.
    pub reached: Option<Tso>,
    pub target_state: TargetState,
    pub dry_run: bool,
    pub tables: Vec<TableReport>,
    pub ddls: Vec<DdlReport>,
    /// What was left out on request, a line each.
    pub skipped: Vec<String>,
    /// Each guard that was overruled, with what it had found.
    pub overridden: Vec<String>,
    /// What the log, the backup and the target could not show, a line each.
    pub not_checked: Vec<String>,
    pub warnings: Vec<String>,
    pub phases: Vec<PhaseTime>,
    /// For binlogs, in place of `range` and `reached`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binlog: Option<Stretch>,
    /// The one that was taken. Or the part of one that was loaded, and read back whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupSummary>,
    /// The ids of those that retention has deleted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deleted_backups: Vec<String>,
    /// Statements that a restore leaves to the operator, each after a comment that says why.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub follow_up: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undo: Option<UndoReport>,
}

/// What an undo did, or would do. `conflicts` and `samples` hold row values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UndoReport {
    pub transactions: u64,
    pub tables: Vec<UndoneTable>,
    pub rebuilt_rows: u64,
    pub conflicts: Vec<Conflict>,
    pub samples: Vec<String>,
}

/// Counts of rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UndoneTable {
    pub name: TableName,
    pub put_back: u64,
    pub reinserted: u64,
    pub removed: u64,
    pub done_already: u64,
    pub conflicts: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conflict {
    pub table: TableName,
    pub key: String,
    pub reason: String,
    pub columns: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BackupSummary {
    pub id: String,
    pub point: Point,
    /// The server's address.
    pub source: String,
    pub tables: u64,
    pub rows: u64,
    /// As stored.
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TableReport {
    pub name: TableName,
    /// Log changes up to the stop point.
    pub changes: u64,
    /// Rows that this run put, and keys that it removed.
    pub rows_written: u64,
    pub rows_deleted: u64,
    /// DDLs up to the stop point that touch the table.
    pub ddls: u64,
    pub verification: Option<Verification>,
    /// The keys of rows that depend on a skipped transaction. They are row values, so only with `show_rows`.
    pub dependent_rows: Vec<String>,
}

/// Counts of touched keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Verification {
    pub equal: u64,
    /// Those of the equal ones of which the log tells only a part.
    pub partial: u64,
    pub different: u64,
    /// Should be on the target and are not.
    pub missing: u64,
    /// Should be gone and are there.
    pub extra: u64,
    /// Keys, or changes where the keys are not known, that could not be compared.
    pub unverifiable: u64,
    /// Why the first of those could not.
    pub reason: String,
    /// The first few differences with their row values; filled only when the user asked to see rows.
    pub examples: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DdlReport {
    pub commit_ts: Tso,
    pub tables: Vec<TableName>,
    /// As logged, cut to a few KiB.
    pub sql: String,
    pub outcome: DdlOutcome,
    /// Each change made to the text before it ran.
    pub rewrites: Vec<String>,
    pub is_after_stop: bool,
    /// For binlogs, where `commit_ts` is only a number to call it by: its own GTID, its first byte and its time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binlog: Option<Point>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DdlOutcome {
    /// Not run: the job has not got there, stops before it, or is a dry run.
    #[default]
    Pending,
    Applied,
    /// The operator's statement ran in its place.
    Replaced,
    /// The target had it before this run.
    AlreadyApplied,
    /// Left out by `--skip-ddl`.
    Skipped,
    /// Left out by a filter.
    Filtered,
    /// A verification has found that the target lacks it.
    Missing,
    /// A verification cannot tell from the target's catalogue whether it has run.
    NotChecked,
    /// Later DDLs have left nothing of it for a verification to look for.
    Superseded,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PhaseTime {
    pub phase: Phase,
    pub seconds: f64,
}

impl DdlReport {
    /// What an operator knows it by: its transaction in a binlog, and otherwise its commit ts.
    pub fn name(&self) -> String {
        match &self.binlog {
            Some(point) if point.gtids.is_empty() => format!("{}:{}", point.file.name, point.offset),
            Some(point) => point.gtids.to_string(),
            None => self.commit_ts.to_string(),
        }
    }
}
