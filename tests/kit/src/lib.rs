//! Tools for Redoubt's tests, demo and benchmarks. None of them shares code with the product.
//!
//! Every call blocks and panics on failure, and may be made from plain and from async tests alike.
//!
//! ```no_run
//! use redoubt_kit::log::{Generation, Log, Table, ts};
//! use redoubt_kit::{Fault, Product, Proxy, on_each_flavour, row, scratch_dir};
//!
//! let redoubt = Product::at("target/debug/redoubt"); // in a test: env!("CARGO_BIN_EXE_redoubt")
//! let seats = Table::new("shop", "seats", 104, "id INT PRIMARY KEY, holder VARCHAR(10)");
//!
//! let dir = scratch_dir();
//! let mut log = Log::create(dir.path(), Generation::V2);
//! log.insert(ts(1), &seats, &row![1, "ann"]);
//! log.update(ts(2), &seats, &row![1, "ann"], &row![1, "bob"]);
//! log.finish(ts(0), ts(2));
//!
//! on_each_flavour(|server| {
//!     server.exec(&seats.create_sql());
//!     let proxy = Proxy::to(server.address());
//!     let lost_reply = proxy.on("COMMIT", Fault::DropReply);
//!
//!     redoubt.apply(&log.uri(), &server.uri_through(&proxy)).arg("--verify").run().assert_success();
//!
//!     assert!(lost_reply.fired());
//!     assert_eq!(server.lines("SELECT * FROM shop.seats"), ["1\tbob"]);
//! });
//! ```
//!
//! | Variable | Meaning |
//! |---|---|
//! | `REDOUBT_TEST_MARIADBD`, `REDOUBT_TEST_MYSQLD`, `REDOUBT_TEST_<TOOL>` | A program that is not on `PATH` |
//! | `REDOUBT_TEST_FLAVOURS` | Some of `mariadb,mysql,tidb`; by default the first two |
//! | `REDOUBT_TEST_TIDB_SERVER` | A `tidb-server` program, which adds the third |
//! | `REDOUBT_TEST_SINK_URI` | An empty outside server to use in place of both |

pub mod cluster;
pub mod daemon;
pub mod faults;
mod fixture;
pub mod history;
pub mod log;
pub mod memory;
mod process;
mod product;
mod proxy;
mod runtime;
mod server;
pub mod shop;
pub mod source;
mod sql;
pub mod stores;
mod tidb;
pub mod workload;

pub use fixture::Fixture;
pub use process::{Process, cache_dir, free_port, scratch_dir, tool, wait_until};
pub use product::{Invocation, Output, Product, Running};
pub use proxy::{Fault, Proxy, Trigger};
pub use runtime::block_on;
pub use server::{Flavour, Lease, Server, on_each_but_tidb, on_each_flavour};
pub use sql::{Db, Dump, quote_name};
pub use tidb::{Job, TiDb, Variables};
