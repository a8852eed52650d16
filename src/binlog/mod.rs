//! Reads the binlogs of MySQL and MariaDB.
//!
//! `event`, `gtids`, `boundary`, `layout` and `decode` know the formats and do no I/O. On them, `file_set` finds the files,
//! `file_reader` reads one, `history_reader` joins them into one history, and `cursor` gives what that history committed.
//!
//! Events are framed by hand because `mysql_common` checks no checksum, allocates whatever a header claims, panics on a
//! torn event, and inflates a compressed transaction whole.

pub mod boundary;
pub mod checksums;
mod cursor;
pub mod decode;
pub mod event;
mod events;
mod file_header;
mod file_reader;
mod file_set;
pub mod gtids;
mod history_reader;
pub mod layout;
mod locate;
mod log;
mod outline;
mod prefixed;
mod standstill;
#[cfg(test)]
pub mod tests;
mod window;

pub use file_set::Remark;
pub use log::Log;
pub use prefixed::{Prefix, Prefixed};
pub use standstill::Standstill;
