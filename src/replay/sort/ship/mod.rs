//! Passes sorted entries from the replica that read them to the one that folds them, through the exchange.
//!
//! A reader merges its runs into one and uploads that as objects. It tells the owner where each **extent** lies: a few
//! entries of one segment, with their first key and a checksum. So a key range is fetched without the rest, and an
//! object that was damaged or replaced is never parsed.

mod export;
mod import;
mod piece;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use export::export;
pub use import::import;
pub use piece::{Download, Piece};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Code, Error, Result};
use crate::quota::{MIB, REUSED_BYTES};
use crate::storage::Object;
use crate::work::Workshop;

/// Keys that agree in this many bytes stay in one range.
const BOUND_BYTES: usize = 48;
/// Each object costs a PUT and a DELETE. But the larger it is, the later a stalled upload is given up.
const LARGEST_OBJECT: u64 = 16 * MIB;

/// All that one reader has uploaded.
#[derive(Default, Serialize, Deserialize)]
pub struct Shipment {
    objects: Vec<Object>,
    /// By segment, and then by key.
    pub extents: Vec<Extent>,
    /// The job's id for each of the reader's own layout ids.
    layouts: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Extent {
    pub segment: u32,
    /// The start of its first key.
    pub first: Box<[u8]>,
    pub length: u64,
    object: u32,
    offset: u64,
    hash: u64,
}

/// From `start` up to, and without, `end`. Both are extents' `first`s.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    pub start: Box<[u8]>,
    pub end: Option<Box<[u8]>>,
}

/// Entries to fetch, which are given `id` as their segment.
pub struct Wanted {
    pub id: u32,
    pub segment: u32,
    pub keys: Keys,
}

impl Keys {
    fn reach(&self, key: &[u8]) -> bool {
        self.end.as_deref().is_none_or(|end| key < end)
    }
}

impl Shipment {
    /// Each reader has numbered segments and layouts as it met them.
    pub fn renumber(&mut self, segment: impl Fn(u32) -> u32, layouts: Vec<u32>) {
        self.extents.iter_mut().for_each(|extent| extent.segment = segment(extent.segment));
        self.extents.sort_by_key(|extent| extent.segment);
        self.layouts = layouts;
    }

    /// About what it takes in memory.
    pub fn size(&self) -> u64 {
        (self.extents.len() * (size_of::<Extent>() + BOUND_BYTES) + self.objects.len() * 2 * size_of::<Object>()) as u64
    }

    pub fn extents_of(&self, segment: u32) -> &[Extent] {
        &self.extents[self.places_of(segment)]
    }

    fn places_of(&self, segment: u32) -> Range<usize> {
        let start = self.extents.partition_point(|extent| extent.segment < segment);
        start..self.extents.partition_point(|extent| extent.segment <= segment)
    }

    /// The places of the extents that may have such entries.
    fn holding(&self, Wanted { segment, keys, .. }: &Wanted) -> Range<usize> {
        let (base, all) = (self.places_of(*segment).start, self.extents_of(*segment));
        let first = all.partition_point(|extent| extent.first < keys.start).saturating_sub(1);
        base + first..base + all.partition_point(|extent| keys.reach(&extent.first))
    }
}

/// Says that the fault is the exchange's, and not the log's.
pub fn of_exchange(error: Error) -> Error {
    let next = "Check that every replica can write and read the same `exchange`, and that nothing else deletes there. \
                Then resume the job.";
    match error.code {
        Code::Cancelled | Code::ScratchFull => error,
        Code::StorageDenied => error.at("the exchange").with_next_step(next),
        Code::LogChanged => Error::new(
            Code::StorageUnavailable,
            "the exchange lacks an object that a replica wrote there, or has another",
            next,
        ),
        _ => Error::new(Code::StorageUnavailable, format!("the exchange: {}", error.cause), next),
    }
}

pub fn check(bytes: &[u8], hash: u64, name: &str) -> Result<()> {
    if xxh3_64(bytes) == hash {
        return Ok(());
    }
    Err(of_exchange(Error::new(Code::LogDamaged, format!("{name} is not as it was written"), "")))
}

/// A thread holds two of these besides its merge.
fn object_bytes(shop: &Workshop) -> u64 {
    (shop.budget.working / shop.budget.threads as u64 / 16).min(LARGEST_OBJECT)
}

/// The most that should be downloaded at once, and so the most for an extent of several entries.
fn request_bytes(shop: &Workshop) -> u64 {
    object_bytes(shop).min(REUSED_BYTES)
}
