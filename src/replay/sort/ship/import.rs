//! Fetches key ranges from every reader's shipment, and makes runs of them.

use std::sync::{Arc, Mutex};

use super::sent::{Pieces, Sent};
use super::{Extent, Shipment, Wanted, check, fetch_bytes, of_exchange};
use crate::error::Result;
use crate::quota::KIB;
use crate::replay::sort::entry::{self, Entry};
use crate::replay::sort::{Run, RunWriter};
use crate::replay::store::Store;
use crate::storage::Storage;
use crate::sync::lock;
use crate::work::Workshop;

/// Fetching this much in vain is cheaper than another request.
const WASTE_BYTES: u64 = 256 * KIB;
const FETCHING_THREADS: usize = 4;

/// One request, with the places of the `Wanted` that it serves.
struct Fetch {
    shipment: usize,
    object: u32,
    bytes: std::ops::Range<u64>,
    wanted: Vec<usize>,
}

fn plan(shipments: &[Shipment], wanted: &[Wanted], most_bytes: u64) -> Vec<Fetch> {
    let mut fetches: Vec<Fetch> = Vec::new();
    for (at, shipment) in shipments.iter().enumerate() {
        let of = |place: usize| shipment.holding(&wanted[place]).iter().map(move |extent| (extent, place));
        let mut picks: Vec<(&Extent, usize)> = (0..wanted.len()).flat_map(of).collect();
        picks.sort_unstable_by_key(|(extent, place)| (extent.object, extent.offset, *place));
        for (&Extent { object, offset, length, .. }, place) in picks {
            let takes = |fetch: &&mut Fetch| {
                let fits = offset <= fetch.bytes.end + WASTE_BYTES && offset + length <= fetch.bytes.start + most_bytes;
                (fetch.shipment, fetch.object) == (at, object) && (fits || offset < fetch.bytes.end)
            };
            match fetches.last_mut().filter(takes) {
                Some(fetch) => {
                    fetch.bytes.end = offset + length;
                    fetch.wanted.push(place);
                }
                None => {
                    fetches.push(Fetch { shipment: at, object, bytes: offset..offset + length, wanted: vec![place] })
                }
            }
        }
    }
    for fetch in &mut fetches {
        fetch.wanted.sort_unstable();
        fetch.wanted.dedup();
    }
    fetches
}

/// Returns a run for each shipment.
pub async fn import(
    shipments: &Arc<[Shipment]>,
    wanted: Vec<Wanted>,
    sent: Sent,
    exchange: &Storage,
    shop: &Workshop,
    store: &Store,
) -> Result<Vec<Run>> {
    let with_copy =
        |fetch: Fetch| (sent.find(&shipments[fetch.shipment].objects[fetch.object as usize], &fetch.bytes), fetch);
    let mut fetches = Vec::from_iter(plan(shipments, &wanted, fetch_bytes(shop)).into_iter().map(with_copy));
    // This frees the blocks of other replicas' parts. Our own are unpacked first, which frees them before any download.
    drop(sent);
    fetches.sort_by_key(|(copy, _)| copy.is_some());
    let threads = vec![(); shop.budget.threads.max(FETCHING_THREADS).min(fetches.len())];
    let _reserved = shop.quota.require("fetching sorted changes", shop.budget.spendable())?;
    let (all, exchange, store, fetches) = (shipments.clone(), exchange.clone(), store.clone(), Mutex::new(fetches));
    let fetching = shop.in_parallel(threads, move |(), shop| {
        let (mut writer, mut pieces) = (RunWriter::new(&store), Vec::new());
        while let Some((copy, fetch)) = { lock(&fetches).pop() } {
            let shipment = &all[fetch.shipment];
            let bytes = copy.map_or_else(|| download(&fetch, shipment, &exchange, shop), Ok)?;
            for wanted in fetch.wanted.iter().map(|&place| &wanted[place]) {
                unpack(&bytes, (&fetch, shipment), wanted, &mut writer)?;
                writer.flush()?;
                pieces.push((
                    (fetch.shipment, wanted.id, fetch.object, fetch.bytes.start),
                    std::mem::take(&mut writer.run),
                ));
            }
        }
        Ok(pieces)
    });
    let mut pieces: Vec<_> = fetching.await?.into_iter().flatten().collect();
    pieces.sort_unstable_by_key(|(order, _)| *order);
    let mut runs: Vec<Run> = shipments.iter().map(|_| Run::default()).collect();
    pieces.into_iter().for_each(|((shipment, ..), piece)| runs[shipment].0.extend(piece.0));
    Ok(runs)
}

fn download(fetch: &Fetch, shipment: &Shipment, exchange: &Storage, shop: &Workshop) -> Result<Pieces> {
    let (from, object, range) =
        (exchange.clone(), shipment.objects[fetch.object as usize].clone(), fetch.bytes.clone());
    // As a task, so that this thread is not woken for each chunk.
    let download = tokio::spawn(shop.track(async move { from.read_part(&object, range).await }));
    let bytes = shop.wait_for(async { download.await?.map_err(of_exchange) })?;
    Ok(Pieces(vec![(fetch.bytes.start, bytes)]))
}

fn unpack(
    bytes: &Pieces,
    (fetch, shipment): (&Fetch, &Shipment),
    wanted: &Wanted,
    run: &mut RunWriter<'_>,
) -> Result<()> {
    let is_fetched = |extent: &Extent| extent.object == fetch.object && fetch.bytes.contains(&extent.offset);
    let extents = shipment.holding(wanted);
    for (place, extent) in extents.iter().enumerate().filter(|(_, extent)| is_fetched(extent)) {
        let is_within = 0 < place && place + 1 < extents.len();
        let entries = bytes.read(&(extent.offset..extent.offset + extent.length));
        check(&entries, extent.hash, &shipment.objects[fetch.object as usize].name)?;
        let mut rest = &*entries;
        while !rest.is_empty() {
            let entry = Entry::first_of(rest);
            rest = &rest[entry.0.len()..];
            if is_within || *entry.key() >= *wanted.keys.start && wanted.keys.reach(entry.key()) {
                let block = run.room(entry.0.len())?;
                let at = block.len();
                block.extend_from_slice(entry.0);
                entry::renumber(&mut block[at..], wanted.id, &shipment.layouts);
            }
        }
    }
    Ok(())
}
