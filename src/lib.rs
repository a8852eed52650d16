//! Redoubt replays change logs into a MySQL, MariaDB or TiDB database, up to an exact, consistent point.
//!
//! The supported interfaces are the `redoubt` command and its gRPC API. The library exists to serve the binary.

mod change;
mod cli;
mod ddl;
mod error;
mod filter;
mod jobs;
mod ledger;
mod quota;
mod recover;
mod redo;
mod replay;
mod retry;
mod server;
mod settings;
mod storage;
mod target;
mod telemetry;
mod uri;
mod work;

pub use cli::run;

/// A panic fails one job. What it left behind a lock is still good enough to report and to clean up.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
