//! A list of entries that is written once and read any number of times, and that spills as sorted runs do.

use std::sync::Arc;

use super::sort::SortedRun;
use super::sort::entry::{Entry, Fields};
use super::sort::merge;
use super::store::{Block, Blocks, Store};
use crate::error::Result;
use crate::resources::Resources;

pub struct Spool {
    store: Store,
    blocks: Blocks,
    open: Vec<u8>,
    pub count: u64,
}

impl Spool {
    pub fn new(store: &Store) -> Self {
        Self { store: store.clone(), blocks: Blocks::default(), open: Vec::new(), count: 0 }
    }

    pub fn push(&mut self, fields: &Fields<'_>) -> Result<()> {
        if self.store.overflows(&self.open, fields.size()) {
            self.close()?;
        }
        fields.write(&mut self.open);
        self.count += 1;
        Ok(())
    }

    /// Call it before reading.
    pub fn close(&mut self) -> Result<()> {
        let mut open = std::mem::take(&mut self.open);
        if open.is_empty() {
            return Ok(());
        }
        self.blocks.push(Block { key: 0, blob: Arc::new(self.store.put(&mut open)?) })
    }

    /// Visits the entries of one block after another. Blocks.
    pub fn each_block(&self, mut visit: impl FnMut(&[Fields<'_>]) -> Result<()>) -> Result<()> {
        let mut buffer = Vec::new();
        for at in 0..self.blocks.len() {
            let block = self.blocks.get(at)?;
            let (mut bytes, mut entries) = (block.blob.read(&mut buffer)?, Vec::new());
            while !bytes.is_empty() {
                let entry = Entry::first_of(bytes);
                bytes = &bytes[entry.0.len()..];
                entries.push(entry.fields());
            }
            visit(&entries)?;
        }
        Ok(())
    }
}

/// Visits the entries of some runs in order, on this thread. Blocks.
pub fn each_sorted(
    runs: Vec<SortedRun>,
    resources: &Resources,
    store: &Store,
    mut visit: impl FnMut(Fields<'_>) -> Result<()>,
) -> Result<()> {
    let slices = resources.wait_for(merge::slices(runs, resources, store))?;
    let _reserved = resources.quota.require("merging", merge::memory(&slices, resources))?;
    slices.into_iter().try_for_each(|slice| slice.for_each(resources, |_| {}, |entry| visit(entry.fields())))
}
