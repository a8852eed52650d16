//! Merges runs. A merge holds one block of each run, so the number of runs merged at once is bounded by memory.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::iter::repeat_n;
use std::ops::Range;

use super::block::{Block, Reader};
use super::entry::Entry;
use super::{CACHE_LINE, Run, RunWriter, fetch};
use crate::error::Result;
use crate::replay::store::Store;
use crate::work::Workshop;

/// Below this many blocks a second thread costs more than it saves.
const BLOCKS_PER_THREAD: usize = 8;
/// The processor does not read ahead in as many places as a merge does.
const FETCHED_BYTES: usize = 2048;

/// All entries in a range of ranks. Blocks are freed as they are read.
pub struct Slice {
    ranks: Range<u128>,
    runs: Vec<Vec<Block>>,
}

impl Run {
    fn read_cost(&self) -> u64 {
        self.0.iter().map(|(_, block)| block.read_cost() as u64).max().unwrap_or(0)
    }

    fn blocks_of(&self, ranks: &Range<u128>) -> Vec<Block> {
        let before = |rank| self.0.partition_point(|(first, _)| *first < rank);
        let blocks = self.0.get(before(ranks.start).saturating_sub(1)..before(ranks.end)).unwrap_or_default();
        blocks.iter().map(|(_, block)| block.within(ranks)).collect()
    }
}

impl Slice {
    fn new(runs: &[Run], ranks: Range<u128>) -> Self {
        Self { runs: runs.iter().map(|run| run.blocks_of(&ranks)).collect(), ranks }
    }

    /// Visits the entries in order. `read` is told the size of each block that is finished.
    pub fn for_each(
        self,
        shop: &Workshop,
        read: impl Fn(u64),
        mut visit: impl FnMut(Entry<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut heap = BinaryHeap::with_capacity(self.runs.len());
        for reader in Vec::from_iter(self.runs.into_iter().map(|blocks| Reader::new(blocks, shop))) {
            let Some(mut cursor) = Cursor::open(reader, shop, &read)? else { continue };
            while cursor.rank < self.ranks.start && cursor.advance(shop, &read)? {}
            heap.extend(self.ranks.contains(&cursor.rank).then(|| Box::new(cursor)));
        }
        while let Some(mut cursor) = heap.peek_mut() {
            visit(cursor.entry())?;
            if !cursor.advance(shop, &read)? || cursor.rank >= self.ranks.end {
                PeekMut::pop(cursor);
            }
        }
        Ok(())
    }
}

/// What one thread's merge may hold of its runs' blocks.
pub fn room(shop: &Workshop) -> u64 {
    shop.budget.working / shop.budget.threads as u64 * 3 / 4
}

/// Merges runs until one thread can hold a block of each, and then cuts them into a slice for each thread.
pub async fn slices(mut runs: Vec<Run>, shop: &Workshop, store: &Store) -> Result<Vec<Slice>> {
    let (threads, room) = (shop.budget.threads, room(shop));
    while runs.len() > 2 && runs.iter().map(Run::read_cost).sum::<u64>() > room {
        let mut shares: Vec<Vec<Vec<Run>>> = (0..threads).map(|_| Vec::new()).collect();
        for (at, group) in groups(runs, room).into_iter().enumerate() {
            shares[at % threads].push(group);
        }
        let (store, _reserved) = (store.clone(), shop.quota.require("merging", shop.budget.spendable())?);
        let merged = shop.in_parallel(shares, move |share, shop| {
            share.into_iter().map(|group| merge(group, shop, &store)).collect::<Result<Vec<Run>>>()
        });
        runs = merged.await?.into_iter().flatten().collect();
    }
    let by_size = |(first, block): &(u128, Block)| repeat_n(*first, block.len().div_ceil(shop.budget.block_size));
    let mut firsts: Vec<u128> = runs.iter().flat_map(|run| run.0.iter().flat_map(by_size)).collect();
    firsts.sort_unstable();
    let parts = (firsts.len() / BLOCKS_PER_THREAD).clamp(1, threads);
    let inner = (1..parts).map(|part| firsts[firsts.len() * part / parts]);
    let bounds: Vec<u128> = [0].into_iter().chain(inner).chain([u128::MAX]).collect();
    Ok(bounds.windows(2).map(|pair| Slice::new(&runs, pair[0]..pair[1])).collect())
}

pub fn bytes(slices: &[Slice]) -> u64 {
    slices.iter().flat_map(|slice| slice.runs.iter().flatten()).map(|block| block.len() as u64).sum()
}

/// What merging all the slices at once takes: a block of each run, and the blocks being filled.
pub fn memory(slices: &[Slice], shop: &Workshop) -> u64 {
    let largest = |run: &Vec<Block>| run.iter().map(Block::read_cost).max().unwrap_or(0);
    let each = |slice: &Slice| slice.runs.iter().map(largest).sum::<usize>() + 4 * shop.budget.block_size;
    (slices.iter().map(each).sum::<usize>() as u64).min(shop.budget.spendable())
}

fn groups(runs: Vec<Run>, room: u64) -> Vec<Vec<Run>> {
    let (mut groups, mut cost): (Vec<Vec<Run>>, u64) = (Vec::new(), 0);
    for run in runs {
        cost += run.read_cost();
        match groups.last_mut() {
            Some(group) if group.len() < 2 || cost <= room => group.push(run),
            _ => {
                cost = run.read_cost();
                groups.push(vec![run]);
            }
        }
    }
    groups
}

fn merge(runs: Vec<Run>, shop: &Workshop, store: &Store) -> Result<Run> {
    let all = Slice::new(&runs, 0..u128::MAX);
    drop(runs);
    let mut merged = RunWriter::new(store);
    all.for_each(shop, drop, |entry| merged.room(entry.0.len()).map(|block| block.extend_from_slice(entry.0)))?;
    merged.finish()
}

struct Cursor {
    rank: u128,
    at: usize,
    /// Of the entry at `at`.
    length: usize,
    /// The block is in the processor's cache up to here.
    fetched: usize,
    reader: Reader,
}

impl Cursor {
    fn open(reader: Reader, shop: &Workshop, read: &impl Fn(u64)) -> Result<Option<Self>> {
        let mut cursor = Self { rank: 0, at: 0, length: 0, fetched: 0, reader };
        Ok(cursor.advance(shop, read)?.then_some(cursor))
    }

    #[inline]
    fn entry(&self) -> Entry<'_> {
        Entry(&self.reader.bytes()[self.at..][..self.length])
    }

    #[inline]
    fn advance(&mut self, shop: &Workshop, read: &impl Fn(u64)) -> Result<bool> {
        self.at += self.length;
        while self.at == self.reader.bytes().len() {
            let Some(start) = self.reader.next(shop, read)? else { return Ok(false) };
            (self.at, self.fetched) = (start, 0);
        }
        let block = self.reader.bytes();
        if self.at + FETCHED_BYTES / 8 >= self.fetched {
            let start = self.at.max(self.fetched);
            self.fetched = start + FETCHED_BYTES;
            fetch(block[start.min(block.len())..self.fetched.min(block.len())].iter().step_by(CACHE_LINE));
        }
        let entry = Entry::first_of(&block[self.at..]);
        (self.rank, self.length) = (entry.rank(), entry.0.len());
        Ok(true)
    }
}

/// Reversed, because the heap gives its greatest element first.
impl Ord for Cursor {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        other.rank.cmp(&self.rank).then_with(|| other.entry().tie_break(self.entry()))
    }
}

impl PartialOrd for Cursor {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Cursor {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Cursor {}
