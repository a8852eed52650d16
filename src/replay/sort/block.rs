//! The blocks of a run, wherever they are, and reading them one after another.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use super::ship::{Download, Piece};
use crate::error::Result;
use crate::replay::store::Blob;
use crate::work::Workshop;

#[derive(Clone)]
pub enum Block {
    Stored(Arc<Blob>),
    /// It stays in the exchange until a merge is about to reach it.
    Shipped(Arc<Piece>),
}

impl Block {
    pub fn len(&self) -> usize {
        match self {
            Self::Stored(blob) => blob.len(),
            Self::Shipped(piece) => piece.len(),
        }
    }

    /// As how many stored blocks it counts when work is shared out.
    pub fn weight(&self, block_size: usize) -> usize {
        match self {
            Self::Shipped(piece) if piece.may_be_read_ahead() => piece.len().div_ceil(block_size),
            _ => 1,
        }
    }

    /// The memory that reading it takes.
    pub fn read_cost(&self) -> usize {
        match self {
            Self::Stored(blob) => blob.read_cost(),
            Self::Shipped(piece) => piece.read_cost(),
        }
    }

    /// A block with at least its entries of these ranks.
    pub fn within(&self, ranks: &Range<u128>) -> Self {
        match self {
            Self::Stored(_) => self.clone(),
            Self::Shipped(piece) => Self::Shipped(Arc::new(piece.within(ranks))),
        }
    }
}

/// Holds one block of a run, while the next one downloads if it has to.
pub struct Reader {
    /// `None` if the current block came from the exchange.
    blob: Option<Arc<Blob>>,
    buffer: Vec<u8>,
    /// The current block's `len`.
    size: usize,
    later: std::vec::IntoIter<Block>,
    ahead: Option<Download>,
}

impl Reader {
    /// It starts before the first block, with no bytes.
    pub fn new(blocks: Vec<Block>, shop: &Workshop) -> Self {
        let mut reader = Self { blob: None, buffer: Vec::new(), size: 0, later: blocks.into_iter(), ahead: None };
        reader.look_ahead(shop);
        reader
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.blob.as_ref().map_or(&self.buffer, |blob| blob.read_again(&self.buffer))
    }

    /// Tells `read` the size of the block that it leaves, and returns where the next one's entries start in `bytes`.
    /// It may have none.
    pub fn next(&mut self, shop: &Workshop, read: &impl Fn(u64)) -> Result<Option<usize>> {
        shop.check()?;
        read(take(&mut self.size) as u64);
        let Some(block) = self.later.next() else { return Ok(None) };
        self.size = block.len();
        match block {
            Block::Stored(blob) => {
                self.look_ahead(shop);
                self.blob.insert(blob).read(&mut self.buffer).map(|_| Some(0))
            }
            Block::Shipped(piece) => {
                self.blob = None;
                let download = self.ahead.take().unwrap_or_else(|| piece.download(take(&mut self.buffer), shop));
                self.look_ahead(shop);
                self.buffer = Vec::new();
                self.buffer = download.wait(shop)?;
                piece.unpack(&mut self.buffer).map(Some)
            }
        }
    }

    /// Call it only between blocks, since the download takes the buffer.
    fn look_ahead(&mut self, shop: &Workshop) {
        if let Some(Block::Shipped(piece)) = self.later.as_slice().first() {
            self.ahead = piece.may_be_read_ahead().then(|| piece.download(take(&mut self.buffer), shop));
        }
    }
}
