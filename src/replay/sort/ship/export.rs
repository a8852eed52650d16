//! Merges a reader's runs into one, and uploads that as objects.

use bytes::Bytes;
use tokio::task::JoinHandle;
use xxhash_rust::xxh3::xxh3_64;

use super::{BOUND_BYTES, Extent, Shipment, object_bytes, of_exchange, request_bytes};
use crate::error::Result;
use crate::replay::sort::entry::{Entry, KEYLESS, SAMPLED, STUB};
use crate::replay::sort::{Run, merge};
use crate::replay::store::Store;
use crate::storage::{Object, Storage};
use crate::work::Workshop;

/// Enough to cut a reader's share evenly among a hundred replicas. Many tables or a very large share make more.
const EXTENTS: u64 = 4096;

/// The objects' names start with `name`.
pub async fn export(
    runs: Vec<Run>,
    stop: u64,
    name: String,
    exchange: &Storage,
    shop: &Workshop,
    store: &Store,
) -> Result<Shipment> {
    let slices = merge::slices(runs, shop, store).await?;
    let extent_bytes = (merge::bytes(&slices) / EXTENTS).min(request_bytes(shop)) as usize;
    let (exchange, _reserved) = (exchange.clone(), shop.quota.require("merging", shop.budget.spendable())?);
    let packing = shop.in_parallel(slices.into_iter().enumerate().collect(), move |(number, slice), shop| {
        let (shipment, buffer, open, last, stub, upload) = Default::default();
        let (name, exchange) = (format!("{name}-{number}"), &exchange);
        let mut packer =
            Packer { name, exchange, shop, stop, extent_bytes, shipment, buffer, open, last, stub, upload };
        slice.for_each(shop, drop, |entry| packer.add(entry))?;
        packer.finish()
    });
    let mut all = Shipment::default();
    for Shipment { objects, extents, .. } in packing.await? {
        let before = all.objects.len() as u32;
        all.extents.extend(extents.into_iter().map(|extent| Extent { object: before + extent.object, ..extent }));
        all.objects.extend(objects);
    }
    Ok(all)
}

struct Packer<'a> {
    name: String,
    exchange: &'a Storage,
    shop: &'a Workshop,
    stop: u64,
    extent_bytes: usize,
    shipment: Shipment,
    /// The object that is being filled, and where its open extent and its last entry start.
    buffer: Vec<u8>,
    open: usize,
    last: usize,
    stub: Vec<u8>,
    /// The object before it, which gives its bytes back.
    upload: Option<JoinHandle<Result<Bytes>>>,
}

impl Packer<'_> {
    #[inline]
    fn add(&mut self, entry: Entry<'_>) -> Result<()> {
        self.override_last(entry);
        if self.buffer.len() + entry.0.len() > self.buffer.capacity() {
            self.end_object()?;
            let bytes = entry.0.len().max(object_bytes(self.shop) as usize);
            if self.buffer.capacity() != bytes {
                self.buffer = Vec::with_capacity(bytes);
            }
        }
        let open = &self.buffer[self.open..];
        if !open.is_empty()
            && (open.len() + entry.0.len() > self.extent_bytes || Entry(open).segment() != entry.segment())
        {
            self.end_extent();
        }
        self.last = self.buffer.len();
        self.buffer.extend_from_slice(entry.0);
        Ok(())
    }

    /// A key's versions from different runs meet here, so more of them can shrink than did in the sorter.
    #[inline]
    fn override_last(&mut self, next: Entry<'_>) {
        let last = Entry(&self.buffer[self.last..]);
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
            self.buffer.truncate(self.last);
            self.buffer.extend_from_slice(&self.stub);
        }
    }

    fn end_extent(&mut self) {
        let bytes = &self.buffer[self.open..];
        let key = Entry(bytes).key();
        self.shipment.extents.push(Extent {
            segment: Entry(bytes).segment(),
            first: key[..key.len().min(BOUND_BYTES)].into(),
            length: bytes.len() as u64,
            object: self.shipment.objects.len() as u32,
            offset: self.open as u64,
            hash: xxh3_64(bytes),
        });
        self.open = self.buffer.len();
    }

    fn end_object(&mut self) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        self.end_extent();
        let spare = self.wait()?;
        let name = format!("{}-{}", self.name, self.shipment.objects.len());
        self.shipment.objects.push(Object { name: name.clone(), size: self.buffer.len() as u64 });
        let (exchange, bytes) = (self.exchange.clone(), Bytes::from(std::mem::replace(&mut self.buffer, spare)));
        let upload = async move { exchange.put(&name, bytes.clone()).await.map(|()| bytes) };
        self.upload = Some(tokio::spawn(self.shop.track(upload)));
        (self.open, self.last) = (0, 0);
        Ok(())
    }

    /// Returns the upload's buffer, emptied, unless a stalled attempt still has it.
    fn wait(&mut self) -> Result<Vec<u8>> {
        let Some(upload) = self.upload.take() else { return Ok(Vec::new()) };
        let bytes = self.shop.wait_for(async { upload.await?.map_err(of_exchange) })?;
        let mut buffer = bytes.try_into_mut().map(Vec::from).unwrap_or_default();
        buffer.clear();
        Ok(buffer)
    }

    fn finish(mut self) -> Result<Shipment> {
        self.end_object()?;
        self.wait().map(|_| self.shipment)
    }
}
