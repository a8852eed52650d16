//! Downloads a piece of a shipment, checks it, and gives its entries the ids that the job uses.

use std::ops::Range;
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::{Extent, Shipment, Wanted, check, of_exchange};
use crate::error::{Error, Result};
use crate::replay::sort::entry::{self, Entry};
use crate::storage::{Object, Storage};
use crate::work::Workshop;

/// What the pieces of one import share.
pub(super) struct Source {
    pub shipments: Arc<[Shipment]>,
    pub wanted: Vec<Wanted>,
    pub exchange: Storage,
    /// For each shipment. Only a piece of one extent is larger.
    pub piece_bytes: Vec<usize>,
    pub requests: Semaphore,
}

/// Extents that lie side by side in one object, and are read for one `Wanted`. There is at least one.
#[derive(Clone)]
pub struct Piece {
    pub(super) source: Arc<Source>,
    pub(super) shipment: usize,
    pub(super) wanted: usize,
    pub(super) places: Range<usize>,
}

/// It runs as a task, so that the thread that waits is not woken for each chunk.
pub struct Download(AbortOnDropHandle<Result<Vec<u8>>>);

impl Download {
    pub fn wait(self, shop: &Workshop) -> Result<Vec<u8>> {
        shop.wait_for(async { self.0.await?.map_err(of_exchange) })
    }
}

impl Piece {
    fn extents(&self) -> &[Extent] {
        &self.source.shipments[self.shipment].extents[self.places.clone()]
    }

    fn rank_of(&self, extent: &Extent) -> u128 {
        entry::rank(self.source.wanted[self.wanted].id, &extent.first)
    }

    pub(super) fn first_rank(&self) -> u128 {
        self.rank_of(&self.extents()[0])
    }

    pub(super) fn object(&self) -> &Object {
        &self.source.shipments[self.shipment].objects[self.extents()[0].object as usize]
    }

    /// Where it lies in its object.
    pub(super) fn span(&self) -> Range<u64> {
        let (first, last) = (&self.extents()[0], &self.extents()[self.places.len() - 1]);
        first.offset..last.offset + last.length
    }

    pub fn len(&self) -> usize {
        (self.span().end - self.span().start) as usize
    }

    fn usual_bytes(&self) -> usize {
        self.source.piece_bytes[self.shipment]
    }

    pub fn may_be_read_ahead(&self) -> bool {
        self.len() <= self.usual_bytes()
    }

    /// Buffers are of one size, so that the next piece can use the same.
    fn buffer_bytes(&self) -> usize {
        self.len().max(self.usual_bytes())
    }

    /// With the piece after it.
    pub fn read_cost(&self) -> usize {
        self.buffer_bytes() + self.usual_bytes()
    }

    /// Leaves out extents that have none of these ranks.
    pub fn within(&self, ranks: &Range<u128>) -> Self {
        let before = |rank| self.extents().partition_point(|extent| self.rank_of(extent) < rank).max(1);
        let base = self.places.start;
        Self { places: base + before(ranks.start) - 1..base + before(ranks.end), ..self.clone() }
    }

    /// `buffer` is that of an earlier piece, or new.
    pub fn download(&self, buffer: Vec<u8>, shop: &Workshop) -> Download {
        let bytes = self.buffer_bytes();
        self.download_span(
            self.span(),
            if buffer.capacity() == bytes { buffer } else { Vec::with_capacity(bytes) },
            shop,
        )
    }

    /// Any bytes of its object.
    pub(super) fn download_span(&self, span: Range<u64>, buffer: Vec<u8>, shop: &Workshop) -> Download {
        let piece = self.clone();
        let reading = async move {
            let _turn = piece.source.requests.acquire().await.map_err(Error::internal)?;
            piece.source.exchange.read_part_into(piece.object(), span, buffer).await
        };
        Download(AbortOnDropHandle::new(tokio::spawn(shop.track(reading))))
    }

    /// Makes its downloaded bytes ready to merge. They are cut off after the last wanted entry, and the offset of the
    /// first is returned.
    pub fn unpack(&self, bytes: &mut Vec<u8>) -> Result<usize> {
        let Wanted { id, keys, .. } = &self.source.wanted[self.wanted];
        let layouts = &self.source.shipments[self.shipment].layouts;
        let (mut kept, mut at) = (0..bytes.len(), 0);
        for (place, extent) in self.extents().iter().enumerate() {
            let (end, is_edge) = (at + extent.length as usize, place == 0 || place + 1 == self.places.len());
            check(bytes.get(at..end).unwrap_or_default(), extent.hash, &self.object().name)?;
            while at < end {
                let entry = Entry::first_of(&bytes[at..]);
                let next = at + entry.0.len();
                if is_edge && *entry.key() < *keys.start {
                    kept.start = next;
                } else if is_edge && !keys.reach(entry.key()) {
                    kept.end = kept.end.min(at);
                }
                entry::renumber(&mut bytes[at..next], *id, layouts);
                at = next;
            }
        }
        bytes.truncate(kept.end);
        Ok(kept.start)
    }
}
