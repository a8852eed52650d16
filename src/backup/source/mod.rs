//! Reads a live server: what it defines, one snapshot on several connections, and the rows in it.

mod definitions;
pub mod exact;
mod privileges;
mod rows;
mod snapshot;

pub use definitions::{accounts, identity};
pub use privileges::check_privileges;
pub use rows::{DdlWatch, Ranges, read_range};
pub use snapshot::{Snapshot, unlogged};

use crate::error::{Code, Error};
use crate::target::Fault;

/// Rows come as the bytes that are stored, and definitions as they were typed.
pub const READING: &str = "SET character_set_results = binary, sql_quote_show_create = 1, net_write_timeout = 3600";

/// The backup has to begin again with a new snapshot.
pub fn unsettled(cause: impl Into<String>) -> Fault {
    let next = "Take the backup at a time when no DDL and no long statement runs, or take it from a replica.";
    Fault::Fatal(Error::new(Code::SourceBusy, cause, next))
}
