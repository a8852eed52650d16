//! Keeps blocks of bytes in memory while their share of the quota lasts, and in a scratch file after that.
//!
//! The scratch file has no name, so it vanishes with the job however that ends, and nothing else in the directory is
//! touched. It is made only when it is needed, and the space of a dropped block is used again.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use crate::error::{Code, Error, Result};
use crate::quota::{Quota, Reservation};
use crate::sync::lock;
use crate::work::Workshop;

#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    quota: Quota,
    share: Quota,
    block_size: usize,
    directory: PathBuf,
    scratch: Mutex<Scratch>,
}

#[derive(Default)]
struct Scratch {
    file: Option<Arc<File>>,
    end: u64,
    /// Offsets of free slots, by size.
    free: HashMap<usize, Vec<u64>>,
}

pub struct Blob(Place);

enum Place {
    Memory { bytes: Vec<u8>, _reserved: [Reservation; 2] },
    Disk { store: Store, file: Arc<File>, offset: u64, length: usize },
}

impl Store {
    pub fn new(shop: &Workshop, directory: PathBuf) -> Self {
        let (quota, share) = (shop.quota.clone(), Quota::new(shop.budget.blocks));
        Self(Arc::new(Shared {
            quota,
            share,
            block_size: shop.budget.block_size,
            directory,
            scratch: Mutex::default(),
        }))
    }

    /// Whether `more` bytes would take `block` past the usual size. A single large item gets a block of its own.
    pub fn overflows(&self, block: &[u8], more: usize) -> bool {
        !block.is_empty() && block.len() + more > self.0.block_size
    }

    pub fn new_block(&self) -> Vec<u8> {
        Vec::with_capacity(self.0.block_size)
    }

    /// Takes the bytes and leaves `block` empty, ready for the next ones.
    pub fn put(&self, block: &mut Vec<u8>) -> Result<Blob> {
        let well_filled = block.len() >= block.capacity() / 8 * 7;
        let size = if well_filled { block.capacity() } else { block.len() } as u64;
        let reserved = self.0.share.try_reserve(size).and_then(|share| Some([share, self.0.quota.try_reserve(size)?]));
        let place = match reserved {
            Some(_reserved) if well_filled => {
                Place::Memory { bytes: std::mem::replace(block, self.new_block()), _reserved }
            }
            Some(_reserved) => Place::Memory { bytes: block.clone(), _reserved },
            None => self.spill(block).map_err(|error| self.failed(&error))?,
        };
        block.clear();
        block.shrink_to(self.0.block_size);
        Ok(Blob(place))
    }

    fn spill(&self, bytes: &[u8]) -> std::io::Result<Place> {
        let mut scratch = lock(&self.0.scratch);
        let file = match &scratch.file {
            Some(file) => file.clone(),
            None => {
                std::fs::create_dir_all(&self.0.directory)?;
                scratch.file.insert(Arc::new(tempfile::tempfile_in(&self.0.directory)?)).clone()
            }
        };
        let slot = slot_size(bytes.len());
        let offset = scratch.free.get_mut(&slot).and_then(Vec::pop).unwrap_or_else(|| {
            scratch.end += slot as u64;
            scratch.end - slot as u64
        });
        drop(scratch);
        file.write_all_at(bytes, offset)?;
        Ok(Place::Disk { store: self.clone(), file, offset, length: bytes.len() })
    }

    fn failed(&self, error: &std::io::Error) -> Error {
        let (directory, used) = (self.0.directory.display(), lock(&self.0.scratch).end >> 20);
        Error::new(
            Code::ScratchFull,
            format!("the scratch directory {directory} failed with {used} MiB in use: {error}"),
            "Free space there, choose another with --tmp-dir, or raise --memory-limit. Then run the job again.",
        )
    }
}

fn slot_size(length: usize) -> usize {
    length.next_power_of_two().max(512)
}

impl Blob {
    pub fn len(&self) -> usize {
        match &self.0 {
            Place::Memory { bytes, .. } => bytes.len(),
            Place::Disk { length, .. } => *length,
        }
    }

    /// The memory that reading it takes.
    pub fn read_cost(&self) -> usize {
        match &self.0 {
            Place::Memory { .. } => 0,
            Place::Disk { length, .. } => *length,
        }
    }

    pub fn read<'a>(&'a self, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        if let Place::Disk { store, file, offset, length } = &self.0 {
            buffer.reserve_exact(length.saturating_sub(buffer.len()));
            buffer.resize(*length, 0);
            file.read_exact_at(buffer, *offset).map_err(|error| store.failed(&error))?;
        }
        Ok(self.read_again(buffer))
    }

    /// The bytes, given the buffer that `read` was last called with.
    #[inline]
    pub fn read_again<'a>(&'a self, buffer: &'a [u8]) -> &'a [u8] {
        match &self.0 {
            Place::Memory { bytes, .. } => bytes,
            Place::Disk { .. } => buffer,
        }
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        if let Place::Disk { store, offset, length, .. } = &self.0 {
            lock(&store.0.scratch).free.entry(slot_size(*length)).or_default().push(*offset);
        }
    }
}
