//! Tests of the kit itself.

mod history;
mod tools;
mod workload;
mod writer;
