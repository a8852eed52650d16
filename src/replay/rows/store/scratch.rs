//! Hands out slots of the scratch file, and takes them back for reuse.
//!
//! The file has no name, so it vanishes with the job however that ends. It is made only when it is needed. Free slots
//! are listed in each other, so any number of them takes the same memory.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use crate::error::{Code, Error, Remedy, Result};
use crate::sync::lock;

const SMALLEST_SLOT: usize = 512;
/// A free slot holds this many offsets of others, and then that of the next such slot.
const OFFSETS_PER_SLOT: usize = SMALLEST_SLOT / 8 - 1;
const NO_SLOT: u64 = u64::MAX;

/// The bytes in use of one slot. Its size is their length rounded up, and what is never written takes no disk space.
#[derive(Clone, Copy)]
pub struct Slot {
    pub offset: u64,
    pub length: usize,
}

pub struct Scratch {
    directory: PathBuf,
    file: OnceLock<File>,
    space: Mutex<Space>,
}

#[derive(Default)]
struct Space {
    end: u64,
    /// By the size of their slots.
    free: HashMap<usize, FreeList>,
}

#[derive(Default)]
struct FreeList {
    offsets: Vec<u64>,
    /// A free slot that lists more.
    next: Option<u64>,
}

impl Scratch {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, file: OnceLock::new(), space: Mutex::default() }
    }

    pub fn allocate(&self, length: usize) -> Result<Slot> {
        let offset = self.find_room(&mut lock(&self.space), slot_size(length));
        Ok(Slot { offset: offset.map_err(|error| self.failed(&error))?, length })
    }

    pub fn release(&self, slot: Slot) {
        let Some(file) = self.file.get() else { return };
        // If the list cannot be written, the slot is merely not used again.
        let _ = lock(&self.space).free.entry(slot_size(slot.length)).or_default().push(slot.offset, file);
    }

    pub fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file()?.write_all_at(bytes, offset).map_err(|error| self.failed(&error))
    }

    pub fn read(&self, bytes: &mut [u8], offset: u64) -> Result<()> {
        self.file()?.read_exact_at(bytes, offset).map_err(|error| self.failed(&error))
    }

    fn file(&self) -> Result<&File> {
        self.file.get().ok_or_else(|| Error::internal("the scratch file was used before it had a slot"))
    }

    fn find_room(&self, space: &mut Space, size: usize) -> io::Result<u64> {
        let file = match self.file.get() {
            Some(file) => file,
            None => {
                std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
                let file = tempfile::tempfile_in(&self.directory)?;
                self.file.get_or_init(|| file)
            }
        };
        if let Some(offset) = space.free.entry(size).or_default().pop(file)? {
            return Ok(offset);
        }
        let offset = space.end;
        space.end += size as u64;
        Ok(offset)
    }

    fn failed(&self, error: &io::Error) -> Error {
        let directory = self.directory.display();
        let used = lock(&self.space).end >> 20;
        let cause = format!("the scratch directory {directory} failed with {used} MiB in use: {error}");
        let next = "Free space there, then run the job again.";
        Error::new(Code::ScratchFull, cause, next).with_remedy(Remedy::asking(
            "To keep more in memory",
            "memory_limit",
            "SIZE",
        ))
    }

    /// The size of the file, and the memory that its free lists take.
    #[cfg(test)]
    pub fn usage(&self) -> (u64, usize) {
        let space = lock(&self.space);
        (space.end, space.free.values().map(|list| list.offsets.capacity() * 8).sum())
    }
}

impl FreeList {
    fn push(&mut self, offset: u64, file: &File) -> io::Result<()> {
        if self.offsets.len() < OFFSETS_PER_SLOT {
            self.offsets.push(offset);
            return Ok(());
        }
        let words = self.offsets.iter().copied().chain([self.next.unwrap_or(NO_SLOT)]);
        file.write_all_at(&Vec::from_iter(words.flat_map(u64::to_le_bytes)), offset)?;
        self.offsets.clear();
        self.next = Some(offset);
        Ok(())
    }

    fn pop(&mut self, file: &File) -> io::Result<Option<u64>> {
        let Some(listing) = self.next.filter(|_| self.offsets.is_empty()) else { return Ok(self.offsets.pop()) };
        let mut bytes = [0; SMALLEST_SLOT];
        file.read_exact_at(&mut bytes, listing)?;
        self.offsets.extend(bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
        self.next = self.offsets.pop().filter(|&next| next != NO_SLOT);
        Ok(Some(listing))
    }
}

fn slot_size(length: usize) -> usize {
    length.next_power_of_two().max(SMALLEST_SLOT)
}
