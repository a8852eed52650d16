//! Skeleton.
#![allow(unused)]

mod request;

use std::path::Path;
use std::time::Duration;

pub use request::{ApplyRequest, Context, DEFAULT_RETRY_DEADLINE, LogRequest, Mode};
use secrecy::SecretString;
use serde::Serialize;

use crate::change::{Range, TableName, Tso};
use crate::error::{Error, Result};
pub use crate::ledger::{LedgerTable, LedgerView, Seal};

/// Checks all that needs no I/O. Errors name the field.
pub fn validate(request: &ApplyRequest) -> Result<()> {
    Ok(())
}

/// Applies, dry-runs or verifies. The report is `context.progress.report()`, whatever the outcome.
pub async fn apply(request: &ApplyRequest, context: &Context) -> Result<()> {
    Err(Error::internal("engine not merged yet"))
}

#[derive(Clone, Debug, Serialize)]
pub struct Meta {
    /// `keyspace/name`.
    pub changefeed: String,
    pub range: Range,
    /// The meta's own version; 0 where it has none.
    pub version: i64,
}

pub async fn read_meta(log: &LogRequest) -> Result<Meta> {
    Err(Error::internal("engine not merged yet"))
}

#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    pub meta: Meta,
    /// The writer generations found.
    pub writers: Vec<String>,
    /// The files that the range needs.
    pub row_files: u64,
    pub ddl_files: u64,
    pub bytes: u64,
    pub tables: Vec<InspectedTable>,
    pub ddls: Vec<InspectedDdl>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct InspectedTable {
    pub name: TableName,
    /// Changes in range as logged, repeats included.
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
    pub keyless: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct InspectedDdl {
    pub commit_ts: Tso,
    pub tables: Vec<TableName>,
    pub sql: String,
}

/// Reads the whole log; needs no target. Uses the context's quota, progress and cancellation.
pub async fn inspect(log: &LogRequest, context: &Context) -> Result<Inspection> {
    Err(Error::internal("engine not merged yet"))
}

#[derive(Clone, Debug, Serialize)]
pub struct Frozen {
    pub meta: Meta,
    pub files: u64,
    pub bytes: u64,
}

/// Copies one meta and the files that it needs to the empty storage `to`.
pub async fn freeze(log: &LogRequest, to: &SecretString, context: &Context) -> Result<Frozen> {
    Err(Error::internal("engine not merged yet"))
}

pub async fn show_ledger(sink_uri: &SecretString) -> Result<LedgerView> {
    Err(Error::internal("engine not merged yet"))
}

/// Forgets all progress and lifts the seal. Refused while a job is writing.
pub async fn clear_ledger(sink_uri: &SecretString) -> Result<()> {
    Err(Error::internal("engine not merged yet"))
}

/// Fences every running job and refuses later ones. Safe to repeat: the first seal stays.
pub async fn seal(sink_uri: &SecretString, by: &str, reason: &str) -> Result<Seal> {
    Err(Error::internal("engine not merged yet"))
}
