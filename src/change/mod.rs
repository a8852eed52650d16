//! The vocabulary that log formats and the replay engine share.

mod name;
mod position;

pub use name::{TableName, quote};
pub use position::{Position, Range, Tso};
