//! Skeleton.

pub mod overrides;
pub mod progress;
pub mod report;
