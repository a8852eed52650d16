//! The planner for binlogs, which hold whole transactions in commit order and do not name their columns or keys.
//!
//! Only the target's catalogue can say what a row's cells are, and it is right only between two DDLs. So `scan` reads
//! the log once and cuts it into slices, at DDLs and by size, and `writer` takes the slices one after another. Within a
//! slice `write_mode` decides for each table whether it is folded or written in order, and `gather` decodes it.

mod checks;
mod compare;
mod driver;
mod dry_run;
mod effects;
mod gather;
mod gtid_state;
mod lack;
mod lineage;
mod origin;
mod overview;
mod reading;
mod rejoin;
mod resume_checks;
mod scan;
mod schema_snapshot;
mod selection;
mod sink;
mod skips;
mod slice;
mod statement;
mod steps;
mod stop;
mod survey;
mod sweep;
#[cfg(test)]
mod tests;
mod write_mode;
mod writer;

use std::sync::Arc;

pub use compare::columns::{ColumnFate, Columns};
pub use driver::replay;
pub use gtid_state::OUR_SERVER_ID;
pub use origin::has_inherited_ledger;
pub use reading::{hint, key_of};
pub use survey::{Base, LogSurvey, survey};

use super::job::Job;
use crate::model::binlog::Binlog;

/// What every part of one replay shares.
#[derive(Clone)]
pub struct Replay {
    pub job: Arc<Job>,
    pub binlog: Arc<dyn Binlog>,
    /// The log's name in the report.
    pub name: String,
}
