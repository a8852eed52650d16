//! Turns the key ranges that a replica holds into runs.
//!
//! A large piece is merged straight from its download, without being stored first. Small ones would cost a
//! request each that way. They are fetched beforehand, many to a request, and stored.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use super::piece::{Piece, Source};
use super::{Shipment, Wanted, request_bytes};
use crate::error::Result;
use crate::quota::KIB;
use crate::replay::sort::block::Block;
use crate::replay::sort::{Run, merge};
use crate::replay::store::Store;
use crate::storage::Storage;
use crate::sync::lock;
use crate::work::Workshop;

/// Fetching this much in vain is cheaper than another request.
const WASTE_BYTES: u64 = 256 * KIB;
/// Their buffers in the HTTP client fit in what a merge leaves of its thread's memory.
const REQUESTS_PER_THREAD: usize = 4;
/// By a merge, of each shipment.
const PIECES_HELD: u64 = 2;

/// Returns a run for each shipment.
pub async fn import(
    shipments: &Arc<[Shipment]>,
    wanted: Vec<Wanted>,
    exchange: &Storage,
    shop: &Workshop,
    store: &Store,
) -> Result<Vec<Run>> {
    let source = Arc::new(Source {
        shipments: shipments.clone(),
        wanted,
        exchange: exchange.clone(),
        piece_bytes: shipments.iter().map(|shipment| piece_bytes(shipment, shipments.len(), shop)).collect(),
        requests: Semaphore::new(shop.budget.threads * REQUESTS_PER_THREAD),
    });
    let (small, large): (Vec<_>, Vec<_>) =
        cut(&source).into_iter().partition(|piece| piece.len() as u64 <= WASTE_BYTES);
    let mut blocks = fetch(small, shop, store).await?;
    blocks.extend(large.into_iter().map(|piece| (piece.clone(), Block::Shipped(Arc::new(piece)))));
    blocks.sort_unstable_by_key(|(piece, _)| (source.wanted[piece.wanted].id, piece.places.start));
    let mut runs: Vec<Run> = shipments.iter().map(|_| Run::default()).collect();
    blocks.into_iter().for_each(|(piece, block)| runs[piece.shipment].0.push((piece.first_rank(), block)));
    Ok(runs)
}

/// Small enough to merge all shipments at once. But an extent is never cut, so if those are larger, it is as large as
/// they are, as long as two shipments can be merged.
fn piece_bytes(shipment: &Shipment, shipments: usize, shop: &Workshop) -> usize {
    let among = |runs: usize| merge::room(shop) / PIECES_HELD / runs as u64;
    let extents = shipment.extents.iter().map(|extent| extent.length).filter(|&length| length <= among(2));
    extents.fold(request_bytes(shop).min(among(shipments)), u64::max) as usize
}

fn cut(source: &Arc<Source>) -> Vec<Piece> {
    let mut pieces = Vec::new();
    for (shipment, from) in source.shipments.iter().enumerate() {
        for (wanted, what) in source.wanted.iter().enumerate() {
            let mut left = from.holding(what);
            while !left.is_empty() {
                let first = &from.extents[left.start];
                let joins = |&place: &usize| {
                    let (last, next) = (&from.extents[place - 1], &from.extents[place]);
                    (next.object, next.offset) == (last.object, last.offset + last.length)
                        && next.offset + next.length <= first.offset + source.piece_bytes[shipment] as u64
                };
                let end = (left.start + 1..left.end).find(|place| !joins(place)).unwrap_or(left.end);
                pieces.push(Piece { source: source.clone(), shipment, wanted, places: left.start..end });
                left.start = end;
            }
        }
    }
    pieces
}

/// Some bytes of one object, and the pieces in them.
struct Request {
    span: Range<u64>,
    pieces: Vec<Piece>,
}

fn bundle(mut pieces: Vec<Piece>, most_bytes: u64) -> Vec<Request> {
    pieces.sort_unstable_by(|a, b| (&a.object().name, a.span().start).cmp(&(&b.object().name, b.span().start)));
    let mut requests: Vec<Request> = Vec::new();
    for piece in pieces {
        let span = piece.span();
        let takes = |request: &&mut Request| {
            let fits = span.start <= request.span.end + WASTE_BYTES && span.end <= request.span.start + most_bytes;
            fits && request.pieces[0].object() == piece.object()
        };
        match requests.last_mut().filter(takes) {
            Some(request) => {
                request.span.end = request.span.end.max(span.end);
                request.pieces.push(piece);
            }
            None => requests.push(Request { span, pieces: vec![piece] }),
        }
    }
    requests
}

/// Stores each piece as one block.
async fn fetch(pieces: Vec<Piece>, shop: &Workshop, store: &Store) -> Result<Vec<(Piece, Block)>> {
    let requests = bundle(pieces, request_bytes(shop));
    let threads = vec![(); shop.budget.threads.max(REQUESTS_PER_THREAD).min(requests.len())];
    let _reserved = shop.quota.require("fetching sorted changes", shop.budget.spendable())?;
    let (store, requests) = (store.clone(), Mutex::new(requests));
    let fetching = shop.in_parallel(threads, move |(), shop| {
        let (mut blocks, mut block, mut bytes) = (Vec::new(), store.new_block(), Vec::new());
        while let Some(Request { span, pieces }) = { lock(&requests).pop() } {
            bytes = pieces[0].download_span(span.clone(), bytes, shop).wait(shop)?;
            for piece in pieces {
                let start = (piece.span().start - span.start) as usize;
                block.extend_from_slice(bytes.get(start..start + piece.len()).unwrap_or_default());
                let unwanted = piece.unpack(&mut block)?;
                block.drain(..unwanted);
                if !block.is_empty() {
                    blocks.push((piece, Block::Stored(Arc::new(store.put(&mut block)?))));
                }
            }
        }
        Ok(blocks)
    });
    Ok(fetching.await?.into_iter().flatten().collect())
}
