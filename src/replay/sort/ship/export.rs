//! Merges a reader's runs into objects, and uploads them.
//!
//! An object is built of the store's blocks. So it can be large, and still fit in the memory that the merge sets free.

use bytes::Bytes;
use tokio::task::JoinHandle;
use xxhash_rust::xxh3::Xxh3Default;

use super::sent::{Pieces, Sent};
use super::{BOUND_BYTES, Extent, Shipment, fetch_bytes, of_exchange};
use crate::error::Result;
use crate::quota::MIB;
use crate::replay::sort::entry::{Entry, KEYLESS, SAMPLED, STUB};
use crate::replay::sort::{Run, merge};
use crate::replay::store::Store;
use crate::storage::{Object, Storage};
use crate::work::Workshop;

/// Enough to cut a reader's share evenly among a hundred replicas. Many tables or a very large share make more.
const EXTENTS: u64 = 4096;
/// Each object costs a PUT and a DELETE. But the larger it is, the later a stalled upload is given up.
const LARGEST_OBJECT: u64 = 16 * MIB;
/// One is filled while another is uploaded, which some stores need in one piece.
const OBJECTS_PER_THREAD: u64 = 3;

/// The objects' names start with `name`.
pub async fn export(
    runs: Vec<Run>,
    stop: u64,
    name: String,
    exchange: &Storage,
    shop: &Workshop,
    store: &Store,
) -> Result<(Shipment, Sent)> {
    let slices = merge::slices(runs, shop, store).await?;
    let room = (shop.budget.spendable() - merge::memory(&slices, shop)) / slices.len() as u64;
    let object_bytes = (room / OBJECTS_PER_THREAD).clamp(fetch_bytes(shop), LARGEST_OBJECT);
    let extent_bytes = (merge::bytes(&slices) / EXTENTS).min(fetch_bytes(shop));
    let _reserved = shop.quota.require("merging", shop.budget.spendable())?;
    let (exchange, store) = (exchange.clone(), store.clone());
    let packing = shop.in_parallel(slices.into_iter().enumerate().collect(), move |(number, slice), shop| {
        let mut packer = Packer {
            name: format!("{name}-{number}"),
            exchange: &exchange,
            shop,
            store: &store,
            stop,
            object_bytes,
            extent_bytes,
            shipment: Shipment::default(),
            sent: Sent::default(),
            object: Draft::default(),
            block: store.new_block(),
            last: 0,
            open: None,
            hash: Xxh3Default::new(),
            stub: Vec::new(),
            upload: None,
        };
        slice.for_each(shop, drop, |entry| packer.add(entry))?;
        packer.finish()
    });
    let (mut all, mut all_sent) = (Shipment::default(), Sent::default());
    for (Shipment { objects, extents, .. }, sent) in packing.await? {
        let before = all.objects.len() as u32;
        all.extents.extend(extents.into_iter().map(|extent| Extent { object: before + extent.object, ..extent }));
        all.objects.extend(objects);
        all_sent.0.extend(sent.0);
    }
    Ok((all, all_sent))
}

/// The finished blocks of an object.
#[derive(Default)]
struct Draft {
    blocks: Vec<Bytes>,
    size: u64,
    /// Those that stay in memory after the upload.
    kept: Pieces,
}

struct Packer<'a> {
    name: String,
    exchange: &'a Storage,
    shop: &'a Workshop,
    store: &'a Store,
    stop: u64,
    object_bytes: u64,
    extent_bytes: u64,
    shipment: Shipment,
    sent: Sent,
    object: Draft,
    /// The block that is being filled, and where its last entry starts.
    block: Vec<u8>,
    last: usize,
    /// The extent that is being filled, and the hash of its bytes in earlier blocks.
    open: Option<Extent>,
    hash: Xxh3Default,
    stub: Vec<u8>,
    /// The object before this one.
    upload: Option<JoinHandle<Result<()>>>,
}

impl Packer<'_> {
    #[inline]
    fn add(&mut self, entry: Entry<'_>) -> Result<()> {
        self.override_last(entry);
        if self.store.overflows(&self.block, entry.0.len()) {
            self.end_block();
            if self.object.size + entry.0.len().max(self.shop.budget.block_size) as u64 > self.object_bytes {
                self.end_object()?;
            }
        }
        let takes_more =
            |open: &Extent| open.segment == entry.segment() && self.offset() < open.offset + self.extent_bytes;
        if !self.open.as_ref().is_some_and(takes_more) {
            self.end_extent();
            self.begin_extent(entry);
        }
        self.last = self.block.len();
        self.block.reserve_exact(entry.0.len());
        self.block.extend_from_slice(entry.0);
        Ok(())
    }

    /// Where in the object the next entry goes.
    #[inline]
    fn offset(&self) -> u64 {
        self.object.size + self.block.len() as u64
    }

    /// A key's versions from different runs meet here, so more of them can shrink than did in the sorter.
    #[inline]
    fn override_last(&mut self, next: Entry<'_>) {
        let last = Entry(&self.block[self.last..]);
        if last.0.is_empty() || last.rank() != next.rank() || last.key() != next.key() {
            return;
        }
        let (fields, hash) = (last.fields(), &mut [0; 8]);
        if fields.has(KEYLESS | SAMPLED | STUB) || fields.version == next.version() || next.version().0 > self.stop {
            return;
        }
        self.stub.clear();
        fields.stub(hash).write(&mut self.stub);
        if self.stub.len() < last.0.len() {
            self.block.truncate(self.last);
            self.block.extend_from_slice(&self.stub);
        }
    }

    fn begin_extent(&mut self, first: Entry<'_>) {
        let key = first.key();
        self.hash.reset();
        self.open = Some(Extent {
            segment: first.segment(),
            first: key[..key.len().min(BOUND_BYTES)].into(),
            object: self.shipment.objects.len() as u32,
            offset: self.offset(),
            length: 0,
            hash: 0,
        });
    }

    /// Call it once for each extent and block.
    fn hash_block(&mut self) {
        if let Some(open) = &self.open {
            self.hash.update(&self.block[open.offset.saturating_sub(self.object.size) as usize..]);
        }
    }

    fn end_extent(&mut self) {
        self.hash_block();
        if let Some(open) = self.open.take() {
            self.shipment.extents.push(Extent {
                length: self.offset() - open.offset,
                hash: self.hash.digest(),
                ..open
            });
        }
    }

    fn end_block(&mut self) {
        self.hash_block();
        let kept = self.store.lend(&mut self.block);
        self.object.kept.0.extend(kept.clone().map(|bytes| (self.object.size, bytes)));
        let bytes = kept.unwrap_or_else(|| {
            self.block.shrink_to_fit();
            std::mem::replace(&mut self.block, self.store.new_block()).into()
        });
        (self.object.size, self.last) = (self.object.size + bytes.len() as u64, 0);
        self.object.blocks.push(bytes);
    }

    fn end_object(&mut self) -> Result<()> {
        self.end_extent();
        self.wait()?;
        let Draft { blocks, size, kept } = std::mem::take(&mut self.object);
        let (name, exchange) = (format!("{}-{}", self.name, self.shipment.objects.len()), self.exchange.clone());
        self.shipment.objects.push(Object { name: name.clone(), size });
        self.sent.0.insert(name.clone(), kept);
        self.upload = Some(tokio::spawn(self.shop.track(async move { exchange.put_joined(&name, blocks).await })));
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        let Some(upload) = self.upload.take() else { return Ok(()) };
        self.shop.wait_for(async { upload.await?.map_err(of_exchange) })
    }

    fn finish(mut self) -> Result<(Shipment, Sent)> {
        if !self.block.is_empty() {
            self.end_block();
            self.end_object()?;
        }
        self.wait().map(|()| (self.shipment, self.sent))
    }
}
