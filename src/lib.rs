//! Redoubt replays change logs into a MySQL, MariaDB or TiDB database, up to an exact, consistent point.
//!
//! The supported interfaces are the `redoubt` command and its gRPC API. The library exists to serve the binary.

mod change;
mod error;
mod ledger;
mod quota;
mod recover;
mod replay;
mod retry;
mod storage;
mod target;
mod uri;
