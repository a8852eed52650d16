//! The row engine, which knows no log format. `split` files each change under its segment and key, `sort` orders them
//! within the quota, and `fold` reduces each key to one `outcome`. A `unit` is one segment's outcomes.

pub mod cuts;
pub mod fold;
pub mod in_order;
pub mod outcome;
pub mod sample;
pub mod sort;
pub mod split;
pub mod spool;
pub mod store;
#[cfg(test)]
mod tests;
pub mod unit;
