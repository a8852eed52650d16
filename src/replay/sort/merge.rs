//! Merges runs. A merge holds one block of each run, so the number of runs merged at once is bounded by memory.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;
use std::sync::Arc;

use super::entry::Entry;
use super::{CACHE_LINE, Run, RunWriter, fetch};
use crate::error::Result;
use crate::replay::store::{Blob, Store};
use crate::work::Workshop;

/// Below this many blocks a second thread costs more than it saves.
const BLOCKS_PER_THREAD: usize = 8;
/// The processor does not read ahead in as many places as a merge does.
const FETCHED_BYTES: usize = 2048;

/// All entries in a range of ranks. Blocks are freed as they are read.
pub struct Slice {
    ranks: Range<u128>,
    runs: Vec<Vec<Arc<Blob>>>,
}

impl Run {
    fn read_cost(&self) -> u64 {
        self.0.iter().map(|(_, blob)| blob.read_cost() as u64).max().unwrap_or(0)
    }

    fn blocks_of(&self, ranks: &Range<u128>) -> Vec<Arc<Blob>> {
        let before = |rank| self.0.partition_point(|(first, _)| *first < rank);
        let blocks = self.0.get(before(ranks.start).saturating_sub(1)..before(ranks.end)).unwrap_or_default();
        blocks.iter().map(|(_, blob)| blob.clone()).collect()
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
        for blocks in self.runs {
            let Some(mut cursor) = Cursor::open(blocks)? else { continue };
            while cursor.rank < self.ranks.start && cursor.advance(shop, &read)? {}
            heap.extend(self.ranks.contains(&cursor.rank).then(|| Box::new(cursor)));
        }
        while let Some(mut cursor) = heap.peek_mut() {
            visit(cursor.entry())?;
            let advanced = cursor.advance(shop, &read);
            // One that has failed has no entry either, and the heap would compare it.
            if !matches!(advanced, Ok(true)) || cursor.rank >= self.ranks.end {
                PeekMut::pop(cursor);
                advanced?;
            }
        }
        Ok(())
    }
}

/// Merges runs until one thread can hold a block of each, and then cuts them into a slice for each thread.
pub async fn slices(mut runs: Vec<Run>, shop: &Workshop, store: &Store) -> Result<Vec<Slice>> {
    let room = shop.budget.working / shop.budget.threads as u64 * 3 / 4;
    while runs.len() > 2 && cost(&runs) > room {
        let (store, _reserved) = (store.clone(), shop.quota.require("merging", shop.budget.spendable())?);
        let merged = shop.in_parallel(shares(groups(runs, room), shop), move |share, shop| {
            share.into_iter().map(|group| merge(group, shop, &store)).collect::<Result<Vec<Run>>>()
        });
        runs = merged.await?.into_iter().flatten().collect();
    }
    let mut firsts: Vec<u128> = runs.iter().flat_map(|run| run.0.iter().map(|(first, _)| *first)).collect();
    firsts.sort_unstable();
    let parts = (firsts.len() / BLOCKS_PER_THREAD).clamp(1, threads_for(&runs, shop));
    let inner = (1..parts).map(|part| firsts[firsts.len() * part / parts]);
    let bounds: Vec<u128> = [0].into_iter().chain(inner).chain([u128::MAX]).collect();
    Ok(bounds.windows(2).map(|pair| Slice::new(&runs, pair[0]..pair[1])).collect())
}

pub fn bytes(slices: &[Slice]) -> u64 {
    slices.iter().flat_map(|slice| slice.runs.iter().flatten()).map(|blob| blob.len() as u64).sum()
}

/// What merging all the slices at once takes: a block of each run, and the blocks being filled.
pub fn memory(slices: &[Slice], shop: &Workshop) -> u64 {
    let largest = |run: &Vec<Arc<Blob>>| run.iter().map(|blob| blob.read_cost()).max().unwrap_or(0);
    let each = |slice: &Slice| slice.runs.iter().map(largest).sum::<usize>() + 4 * shop.budget.block_size;
    (slices.iter().map(each).sum::<usize>() as u64).min(shop.budget.spendable())
}

fn cost(runs: &[Run]) -> u64 {
    runs.iter().map(Run::read_cost).sum()
}

/// How many such merges may run at once. Even two runs can be more than a thread's room, if their rows are huge.
fn threads_for(runs: &[Run], shop: &Workshop) -> usize {
    ((shop.budget.spendable() / cost(runs).max(1)) as usize).clamp(1, shop.budget.threads)
}

/// The groups that each thread merges, one after another.
fn shares(groups: Vec<Vec<Run>>, shop: &Workshop) -> Vec<Vec<Vec<Run>>> {
    let threads = groups.iter().map(|group| threads_for(group, shop)).min().unwrap_or(1);
    let mut shares: Vec<Vec<Vec<Run>>> = (0..threads).map(|_| Vec::new()).collect();
    for (at, group) in groups.into_iter().enumerate() {
        shares[at % threads].push(group);
    }
    shares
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
    block: Arc<Blob>,
    buffer: Vec<u8>,
    later: std::vec::IntoIter<Arc<Blob>>,
}

impl Cursor {
    fn open(blocks: Vec<Arc<Blob>>) -> Result<Option<Self>> {
        let (mut later, mut buffer) = (blocks.into_iter(), Vec::new());
        let Some(block) = later.next() else { return Ok(None) };
        let first = Entry::first_of(block.read(&mut buffer)?);
        Ok(Some(Self { rank: first.rank(), at: 0, length: first.0.len(), fetched: 0, block, buffer, later }))
    }

    #[inline]
    fn entry(&self) -> Entry<'_> {
        Entry::first_of(&self.block.read_again(&self.buffer)[self.at..])
    }

    #[inline]
    fn advance(&mut self, shop: &Workshop, read: &impl Fn(u64)) -> Result<bool> {
        self.at += self.length;
        if self.at == self.block.len() {
            shop.check()?;
            read(self.at as u64);
            let Some(block) = self.later.next() else { return Ok(false) };
            block.read(&mut self.buffer)?;
            (self.block, self.at, self.fetched) = (block, 0, 0);
        }
        let block = self.block.read_again(&self.buffer);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Code;
    use crate::quota::{MIB, Quota};
    use crate::replay::sort::entry::{Fields, KEYLESS};
    use crate::work::Budget;

    fn site(quota: u64) -> (Workshop, Store) {
        let mut shop = Workshop::new(Quota::new(quota), &Default::default());
        shop.budget = Budget::new(quota, 16);
        // No block stays in memory.
        shop.budget.blocks = 0;
        let store = Store::new(&shop, std::env::temp_dir());
        (shop, store)
    }

    fn run(keys: Range<u64>, prefix: &[u8], new: &[u8], store: &Store) -> Run {
        let mut run = RunWriter::new(store);
        for key in keys {
            let (key, flags) = (&[prefix, &key.to_be_bytes()].concat(), KEYLESS);
            let fields =
                Fields { segment: 0, version: (1, 1), layout: 0, file: 0, flags, old_hash: 0, key, old: &[], new };
            fields.write(run.room(fields.size()).unwrap());
        }
        run.finish().unwrap()
    }

    #[tokio::test]
    async fn a_cancel_among_equal_ranks_is_reported_as_one() {
        let (shop, store) = site(16 * MIB);
        let runs = [(); 2].map(|()| run(0..2000, b"customer", &[1; 100], &store));
        let cancel = |_: Entry<'_>| {
            shop.cancel.cancel();
            Ok(())
        };

        let error = Slice::new(&runs, 0..u128::MAX).for_each(&shop, drop, cancel).unwrap_err();

        assert_eq!(error.code, Code::Cancelled);
    }

    #[tokio::test]
    async fn huge_rows_are_merged_on_no_more_threads_than_can_hold_them() {
        let (shop, store) = site(64 * MIB);
        let slices_of = async |huge: usize| {
            let with_huge_row = |()| {
                let (mut run, last) =
                    (run(0..20_000, b"", &[1; 100], &store), run(20_000..20_001, b"", &vec![1; huge], &store));
                run.0.extend(last.0);
                run
            };
            slices([(); 2].map(with_huge_row).into(), &shop, &store).await.unwrap().len()
        };

        assert_eq!((slices_of(1 << 20).await, slices_of(12 << 20).await), (2, 1));
    }

    #[tokio::test]
    async fn an_earlier_pass_over_huge_rows_takes_no_more_threads_either() {
        let (shop, store) = site(64 * MIB);
        let groups_by_thread = |huge: usize| {
            let pair = |()| Vec::from([(); 2].map(|()| run(0..1, b"", &vec![1; huge], &store)));
            Vec::from_iter(shares([(); 2].map(pair).into(), &shop).iter().map(Vec::len))
        };

        assert_eq!((groups_by_thread(1 << 20), groups_by_thread(12 << 20)), (vec![1, 1], vec![2]));
    }
}
