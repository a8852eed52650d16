//! Brings a target to a point in a log by writing each touched key once, in key order.
//!
//! Two planners, `redo` and `binlog`, turn a log into DDL steps and units of rows. A `run` takes the DDLs and keeps
//! the ledger, and an `executor` does the work on rows. All that can be refused is refused before the first write.

pub mod binlog;
mod ddl_step;
pub mod evidence;
pub mod executor;
pub mod job;
pub mod ledger_scope;
pub mod overview;
pub mod preflight;
pub mod progress;
pub mod redo;
pub mod rows;
pub mod run;
mod time_left;
pub mod verify;
pub mod write;
