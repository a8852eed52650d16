//! Tests of the kit itself.

mod tools;
mod writer;
