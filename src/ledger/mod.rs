//! Skeleton.

use serde::Serialize;

use crate::change::{TableName, Tso};

#[derive(Clone, Debug, Default, Serialize)]
pub struct LedgerView {
    /// False when the target has no ledger.
    pub exists: bool,
    pub seal: Option<Seal>,
    pub tables: Vec<LedgerTable>,
    pub ddls_done: u64,
    /// DDLs that were started and whose outcome is not recorded.
    pub ddls_in_doubt: Vec<Tso>,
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
}
