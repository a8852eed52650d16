use std::sync::Arc;

use super::*;
use crate::quota::{MIB, MIN_JOB_QUOTA, Quota};
use crate::replay::sort::entry::{Entry, Fields, KEYLESS, PUTS, SAMPLED, STUB};
use crate::replay::sort::{Run, Sorter, merge};
use crate::replay::store::Store;
use crate::retry::Retry;
use crate::storage::{Location, Storage};
use crate::work::Budget;

/// Segment, key, commit ts and layout.
type Seen = (u32, Vec<u8>, u64, u32);

/// Under the smallest quota it is larger than an object should be.
const HUGE_ROW: usize = 800_000;
const SEGMENTS: u32 = 3;
/// A range's id is its segment times this, plus its place.
const RANGES: u32 = 10_000;

async fn site(quota: u64) -> (tempfile::TempDir, Workshop, Store, Storage) {
    let dir = tempfile::tempdir().unwrap();
    let mut shop = Workshop::new(Quota::new(quota), &Default::default());
    shop.budget = Budget::new(quota, 4);
    let store = Store::new(&shop, dir.path().to_owned());
    let retry = Retry::within(std::time::Duration::ZERO);
    let exchange = Storage::open(Location::directory(dir.path()), retry).await.unwrap();
    (dir, shop, store, exchange)
}

async fn merged(runs: Vec<Run>, shop: &Workshop, store: &Store) -> Result<Vec<Vec<u8>>> {
    let merging = shop.in_parallel(merge::slices(runs, shop, store).await?, |slice, shop| {
        let mut entries = Vec::new();
        let note = |entry: Entry<'_>| {
            entries.push(entry.0.to_vec());
            Ok(())
        };
        slice.for_each(shop, drop, note).map(|()| entries)
    });
    Ok(merging.await?.concat())
}

/// Each reader ships about 4 MB. Also returns what they have written, in order.
async fn ship(readers: u32, exchange: &Storage, shop: &Workshop, store: &Store) -> (Arc<[Shipment]>, Vec<Seen>) {
    let (mut shipments, mut written, mut random) = (Vec::new(), Vec::new(), fastrand::Rng::with_seed(7));
    for reader in 0..readers {
        let mut sorter = Sorter::new(shop, store.clone(), 0).unwrap();
        for commit in 0..10_000 {
            // Hot keys span extents, and long ones agree beyond a bound's length.
            let key = [&vec![b'k'; [0, 9, 47, 60][random.usize(..4)]][..], &random.u16(..300).to_be_bytes()].concat();
            let (segment, version) = (random.u32(..SEGMENTS), (u64::from(commit * readers + reader), 0));
            let new = &vec![1; if commit == 5000 { HUGE_ROW } else { 250 }];
            let flags = KEYLESS;
            let fields = Fields { segment, version, layout: 0, file: 0, flags, old_hash: 0, key: &key, old: &[], new };
            sorter.push(&fields).unwrap();
            written.push(((segment + reader) % SEGMENTS, key, version.0, 5 + reader));
        }
        let runs = sorter.finish().unwrap();
        let mut shipment = export(runs, 0, format!("r{reader}"), exchange, shop, store).await.unwrap();
        shipment.renumber(|segment| (segment + reader) % SEGMENTS, vec![5 + reader]);
        shipments.push(shipment);
    }
    written.sort();
    (shipments.into(), written)
}

/// Cuts every segment after each `step` extents of one shipment.
fn ranges(shipment: &Shipment, step: usize) -> impl Iterator<Item = Wanted> {
    (0..SEGMENTS).flat_map(move |segment| {
        let mut starts = Vec::from_iter(shipment.extents_of(segment).iter().step_by(step).map(|e| e.first.clone()));
        starts[0] = Box::default();
        starts.dedup();
        (0..starts.len()).map(move |at| {
            let keys = Keys { start: starts[at].clone(), end: starts.get(at + 1).cloned() };
            Wanted { id: segment * RANGES + at as u32, segment, keys }
        })
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn ranges_of_any_size_bring_each_entry_once() {
    for (quota, readers) in [(MIN_JOB_QUOTA, 9), (64 * MIB, 2)] {
        let (_dir, shop, store, exchange) = site(quota).await;
        let (shipments, written) = ship(readers, &exchange, &shop, &store).await;
        for (step, holders) in [(7, 3), (300, 3), (300, 1), (usize::MAX, 1)] {
            let mut seen = Vec::new();
            for holder in 0..holders {
                let held = ranges(&shipments[0], step).filter(|wanted| wanted.id % holders == holder).collect();
                let runs = import(&shipments, held, &exchange, &shop, &store).await.unwrap();
                let entries = merged(runs, &shop, &store).await.unwrap();
                let fields = entries.iter().map(|entry| Entry(entry).fields());
                let got = Vec::from_iter(fields.map(|f| (f.segment, f.key.to_vec(), f.version.0, f.layout)));
                assert!(got.is_sorted() && got.len() > 2000, "{quota}, {step}: {}", got.len());
                seen.extend(got.into_iter().map(|(id, key, commit, layout)| (id / RANGES, key, commit, layout)));
            }
            seen.sort();
            assert!(seen == written, "{quota}, {step}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn large_pieces_take_no_room_before_the_merge() {
    let (dir, shop, store, exchange) = site(256 * MIB).await;
    let (shipments, written) = ship(2, &exchange, &shop, &store).await;
    drop(store);
    let store = Store::new(&shop, dir.path().to_owned());

    let runs = import(&shipments, ranges(&shipments[0], usize::MAX).collect(), &exchange, &shop, &store).await.unwrap();

    assert!(shop.quota.used() < MIB, "{} bytes are held", shop.quota.used());
    assert_eq!(merged(runs, &shop, &store).await.unwrap().len(), written.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_changed_byte_or_a_lost_object_is_noticed_in_small_and_large_pieces() {
    let (dir, shop, store, exchange) = site(MIN_JOB_QUOTA).await;
    let (shipments, _) = ship(2, &exchange, &shop, &store).await;
    let fails_with = async |cause: &str| {
        for (step, is_small) in [(7, true), (usize::MAX, false)] {
            let runs = import(&shipments, ranges(&shipments[0], step).collect(), &exchange, &shop, &store).await;
            assert_eq!(runs.is_err(), is_small);
            let error = async { merged(runs?, &shop, &store).await }.await.err().unwrap();
            assert_eq!((error.code, error.cause.as_str()), (Code::StorageUnavailable, cause));
        }
    };

    // In the middle of a run, among keys that agree in their first bytes.
    let name = &shipments[1].objects[1..].iter().find(|object| object.size < HUGE_ROW as u64).unwrap().name;
    let path = dir.path().join(name);
    let mut bytes = std::fs::read(&path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    fails_with(&format!("the exchange: {name} is not as it was written")).await;

    std::fs::remove_file(&path).unwrap();
    fails_with("the exchange lacks an object that a replica wrote there, or has another").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_version_that_another_overrides_by_the_stop_point_travels_as_its_hash() {
    let (_dir, shop, store, exchange) = site(MIN_JOB_QUOTA).await;
    let (image, mut runs) = ([7; 40], Vec::new());
    // The stop point is 3.
    let keys: [(&[u8], u8, &[u64]); 5] = [
        (b"after", 0, &[1, 2, 4]),
        (b"keyless", KEYLESS, &[1, 2]),
        (b"repeated", 0, &[2, 2]),
        (b"sampled", SAMPLED, &[1, 2]),
        (b"thrice", 0, &[1, 2, 3]),
    ];
    for (key, flags, commits) in keys {
        for &commit in commits {
            let mut sorter = Sorter::new(&shop, store.clone(), 3).unwrap();
            let (version, flags, new) = ((commit, 0), flags | PUTS, &image);
            let fields = Fields { segment: 0, version, layout: 0, file: 0, flags, old_hash: 0, key, old: &[], new };
            sorter.push(&fields).unwrap();
            runs.extend(sorter.finish().unwrap());
        }
    }
    let mut shipment = export(runs, 3, "r".to_owned(), &exchange, &shop, &store).await.unwrap();
    shipment.renumber(|segment| segment, vec![0]);

    let all = vec![Wanted { id: 0, segment: 0, keys: Keys::default() }];
    let runs = import(&[shipment].into(), all, &exchange, &shop, &store).await.unwrap();
    let entries = merged(runs, &shop, &store).await.unwrap();
    let entries = Vec::from_iter(entries.iter().map(|entry| Entry(entry).fields()));
    assert!(entries.iter().all(|fields| fields.new_hash() == xxh3_64(&image)));
    let stubs = entries.iter().filter(|fields| fields.has(STUB));
    let stubs = Vec::from_iter(stubs.map(|fields| format!("{} {}", fields.key.escape_ascii(), fields.version.0)));
    assert_eq!((stubs.join(", "), entries.len()), ("after 1, thrice 1, thrice 2".to_owned(), 12));
}
