//! Says what a log has done to rows: one row's changes, one transaction's, or how busy each table was.
//!
//! `log` reads either kind of log in commit order, and `choice` picks transactions from it. An undo builds on both.

pub mod activity;
pub mod choice;
pub mod log;
mod naming;
mod redo;
pub mod search;

pub use naming::{Definition, as_text};
pub use redo::{SortedRedo, Wanted};
