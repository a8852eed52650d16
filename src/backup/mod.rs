//! Logical backups of a MySQL or MariaDB server, which lie beside the binlogs that continue them.
//!
//! `manifest`, `chunk` and `script` are the stored format, which docs/backup-format.md describes. `source` reads a live
//! server, and `catalogue` keeps the backups of one storage.

pub mod catalogue;
pub mod chunk;
mod json;
pub mod manifest;
pub mod script;
pub mod source;

/// The folder of a storage that holds its backups.
pub const FOLDER: &str = "backups/";
