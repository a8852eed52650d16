//! What each fuzz target demands of a parser, beyond not panicking.
//!
//! The product's modules are private, so their sources are compiled in here under the paths that they expect.

// Each target uses only a part of what the included modules offer.
#![allow(dead_code, unused_imports)]

#[path = "../../src/backup"]
mod backup {
    pub mod chunk;
    pub mod json;
    pub mod manifest;
}
#[path = "../../src/binlog"]
mod binlog {
    pub mod boundary;
    pub mod decode;
    pub mod event;
    pub mod gtids;
}
#[path = "../../src/error/mod.rs"]
mod error;
#[path = "../../src/filter/mod.rs"]
mod filter;
#[path = "../../src/model/mod.rs"]
mod model;
#[path = "../../src/redact/mod.rs"]
mod redact;
#[path = "../../src/sql/mod.rs"]
mod sql;
#[path = "../../src/redo"]
mod redo {
    pub mod decoder;
    pub mod frames;
    pub mod lz4;
    pub mod names;
    pub mod pack;
    pub mod record;
}
#[path = "../../src/settings"]
mod settings {
    pub mod file;
}
#[path = "../../src/storage"]
mod storage {
    pub mod location;
}
#[path = "../../src/target"]
mod target {
    pub mod server_uri;
    pub mod uri;
}
#[path = "../../src/uri.rs"]
mod uri;

mod backups;
mod events;
mod logs;
mod texts;

pub use backups::backup;
pub use events::binlog;
pub use logs::{file_name, lz4, record};
pub use texts::{ddl, rule, uri};
