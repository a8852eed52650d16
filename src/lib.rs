//! Redoubt replays change logs into a MySQL, MariaDB or TiDB database, up to an exact, consistent point.
//!
//! The supported interfaces are the `redoubt` command and its gRPC API. The library exists to serve the binary.

mod api;
mod backup;
mod binlog;
mod cli;
mod daemon;
mod distributed;
mod error;
mod filter;
mod history;
mod knob;
mod ledger;
mod model;
mod quota;
mod recover;
mod redact;
mod redo;
mod relay;
mod replay;
mod resources;
mod retry;
mod server;
mod settings;
mod sql;
mod storage;
mod sync;
mod target;
mod telemetry;
mod undo;
mod uri;

pub use cli::run;
