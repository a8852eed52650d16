//! Sorts entries by segment, key and version into runs, within a fixed amount of memory.

pub mod entry;
pub mod merge;
pub mod ship;

use std::sync::Arc;

use entry::{Entry, Fields, KEYLESS, SAMPLED};

use super::store::{Blob, Store};
use crate::error::Result;
use crate::quota::Reservation;
use crate::work::Workshop;

/// A key with more versions than this is not worth sampling in full.
pub const SAMPLED_VERSIONS: usize = 16;
/// A small run is sorted within the processor's cache. Runs grow as they become many, which keeps the merge narrow.
const FIRST_RUN_BYTES: usize = 4 << 20;
const RUNS_PER_GROWTH: usize = 4;
const OFFSET_BITS: u128 = u32::MAX as u128;
const CACHE_LINE: usize = 64;
const FETCHED_TOGETHER: usize = 48;
/// The processor fetches a longer entry by itself.
const FETCHED_LINES: usize = 8;

/// Brings these bytes into the processor's cache. Loads that wait for nothing overlap, so many cost little more than one.
#[inline]
fn fetch<'a>(bytes: impl Iterator<Item = &'a u8>) {
    std::hint::black_box(bytes.fold(0, |all, byte| all | byte));
}

/// Sorted entries, in blocks that each know their first rank.
#[derive(Default)]
pub struct Run(Vec<(u128, Arc<Blob>)>);

struct RunWriter<'a> {
    store: &'a Store,
    run: Run,
    block: Vec<u8>,
}

impl<'a> RunWriter<'a> {
    fn new(store: &'a Store) -> Self {
        Self { store, run: Run::default(), block: store.new_block() }
    }

    #[inline]
    fn room(&mut self, bytes: usize) -> Result<&mut Vec<u8>> {
        if self.store.overflows(&self.block, bytes) {
            self.flush()?;
        }
        self.block.reserve_exact(bytes);
        Ok(&mut self.block)
    }

    fn flush(&mut self) -> Result<()> {
        if !self.block.is_empty() {
            self.run.0.push((Entry::first_of(&self.block).rank(), Arc::new(self.store.put(&mut self.block)?)));
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Run> {
        self.flush().map(|()| self.run)
    }
}

/// Collects one thread's entries, and turns them into a run whenever its memory is full.
pub struct Sorter {
    store: Store,
    stop: u64,
    arena: Vec<u8>,
    /// Each entry's rank, with its offset in the free bits.
    index: Vec<u128>,
    runs: Vec<Run>,
    _reserved: Reservation,
}

impl Sorter {
    pub fn new(shop: &Workshop, store: Store, stop: u64) -> Result<Self> {
        let _reserved = shop.quota.require("sorting", shop.budget.arena)?;
        let bytes = shop.budget.arena as usize;
        let (arena, index) = (Vec::with_capacity(bytes / 8 * 7), Vec::with_capacity(bytes / 8 / size_of::<u128>()));
        Ok(Self { store, stop, arena, index, runs: Vec::new(), _reserved })
    }

    #[inline]
    pub fn push(&mut self, fields: &Fields<'_>) -> Result<()> {
        let size = fields.size();
        if size > self.arena.capacity() {
            let mut alone = RunWriter::new(&self.store);
            fields.write(alone.room(size)?);
            self.runs.push(alone.finish()?);
            return Ok(());
        }
        let run_bytes = self.arena.capacity().min(FIRST_RUN_BYTES * (1 + self.runs.len() / RUNS_PER_GROWTH));
        if self.arena.len() + size > run_bytes || self.index.len() == self.index.capacity() {
            self.flush()?;
        }
        self.index.push(entry::rank(fields.segment, fields.key) | self.arena.len() as u128);
        fields.write(&mut self.arena);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<Run>> {
        self.flush().map(|()| self.runs)
    }

    fn flush(&mut self) -> Result<()> {
        if self.index.is_empty() {
            return Ok(());
        }
        let entry = |slot: &u128| Entry::first_of(&self.arena[(slot & OFFSET_BITS) as usize..]);
        let mut run = RunWriter::new(&self.store);
        self.index.sort_unstable();
        let is_tied = |a: &u128, b: &u128| a ^ b <= OFFSET_BITS;
        let mut rest = &mut self.index[..];
        while !rest.is_empty() {
            let length = (FETCHED_TOGETHER..rest.len()).find(|&at| !is_tied(&rest[at - 1], &rest[at]));
            let (group, later) = rest.split_at_mut(length.unwrap_or(rest.len()));
            // The headers go first, because they say how long the entries are.
            fetch(group.iter().map(|slot| &self.arena[(slot & OFFSET_BITS) as usize]));
            fetch(group.iter().flat_map(|slot| entry(slot).0.iter().rev().step_by(CACHE_LINE).take(FETCHED_LINES)));
            for tied in group.chunk_by_mut(is_tied) {
                if let [only] = tied {
                    let Entry(bytes) = entry(only);
                    run.room(bytes.len())?.extend_from_slice(bytes);
                    continue;
                }
                tied.sort_unstable_by(|a, b| entry(a).tie_break(entry(b)));
                for versions in tied.chunk_by(|a, b| entry(a).key() == entry(b).key()) {
                    write_key(versions.iter().map(entry), self.stop, &mut run)?;
                }
            }
            rest = later;
        }
        self.runs.push(run.finish()?);
        self.arena.clear();
        self.index.clear();
        Ok(())
    }
}

/// Writes one key's entries. Those that a later one overrides shrink to their hashes, so a hot key takes little room.
#[inline]
fn write_key<'a>(
    entries: impl DoubleEndedIterator<Item = Entry<'a>> + ExactSizeIterator + Clone,
    stop: u64,
    run: &mut RunWriter<'_>,
) -> Result<()> {
    let few = entries.len() <= SAMPLED_VERSIONS;
    let last = entries.clone().map(Entry::version).rfind(|version| version.0 <= stop).unwrap_or_default();
    for (at, entry) in entries.enumerate() {
        if entry.version() < last {
            let fields = entry.fields();
            if !fields.has(KEYLESS) && !(fields.has(SAMPLED) && (few || at == 0)) {
                let hash = &mut [0; 8];
                let stub = fields.stub(hash);
                stub.write(run.room(stub.size())?);
                continue;
            }
        }
        run.room(entry.0.len())?.extend_from_slice(entry.0);
    }
    Ok(())
}
