//! Brings a target to a point in a log by writing each touched key once, in key order.
//!
//! `plan` orders the DDLs, `split` and `sort` file the rows between them, `standing` finds how far the target is,
//! `fold` keeps each key's outcome, `preflight` checks, `write` writes, and `verify` reads back. All that can be
//! refused is refused before `write`. Nothing here knows a log format.

mod course;
mod evidence;
mod fold;
pub mod job;
pub mod known;
mod outcome;
pub mod overrides;
pub mod plan;
mod preflight;
pub mod progress;
mod renames;
pub mod report;
mod sample;
mod script;
mod snapshot;
pub mod sort;
pub mod split;
mod standing;
pub mod store;
mod survey;
mod tables;
mod unit;
mod verify;
mod write;

pub use course::{Ending, replay};
pub use survey::verify_only;
