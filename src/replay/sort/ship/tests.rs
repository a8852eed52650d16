use std::sync::Arc;

use super::*;
use crate::quota::{MIN_JOB_QUOTA, Quota};
use crate::replay::sort::entry::{Entry, Fields, KEYLESS, PUTS, SAMPLED, STUB};
use crate::replay::sort::{Run, Sorter, merge};
use crate::replay::store::Store;
use crate::retry::Retry;
use crate::storage::{Location, Storage};

type Seen = (u32, Vec<u8>, u64, u32);

async fn site() -> (tempfile::TempDir, Workshop, Store, Storage) {
    let dir = tempfile::tempdir().unwrap();
    let shop = Workshop::new(Quota::new(MIN_JOB_QUOTA), &Default::default());
    let store = Store::new(&shop, dir.path().to_owned());
    let retry = Retry::within(std::time::Duration::ZERO);
    let exchange = Storage::open(Location::directory(dir.path()), retry).await.unwrap();
    (dir, shop, store, exchange)
}

async fn fetched(runs: Vec<Run>, shop: &Workshop, store: &Store) -> Vec<Seen> {
    let mut seen = Vec::new();
    for slice in merge::slices(runs, shop, store).await.unwrap() {
        let note = |entry: Entry<'_>| {
            let fields = entry.fields();
            seen.push((fields.segment, fields.key.to_vec(), fields.version.0, fields.layout));
            Ok(())
        };
        slice.for_each(shop, drop, note).unwrap();
    }
    seen
}

#[tokio::test(flavor = "multi_thread")]
async fn ranges_bring_each_entry_once_and_a_changed_byte_is_noticed() {
    let ((dir, shop, store, exchange), mut random) = (site().await, fastrand::Rng::with_seed(7));
    let (mut shipments, mut written) = (Vec::new(), Vec::new());
    for reader in 0..2 {
        let mut sorter = Sorter::new(&shop, store.clone(), 0).unwrap();
        for commit in 0..20_000 {
            // Hot keys span extents, and long ones agree beyond a bound's length.
            let key =
                [vec![b'k'; [0, 9, 47, 60][random.usize(..4)]], random.u16(..300).to_be_bytes().to_vec()].concat();
            let (segment, version) = (random.u32(..3), (commit * 2 + u64::from(reader), 0));
            let (flags, new) = (KEYLESS, &[1; 40]);
            let fields = Fields { segment, version, layout: 0, file: 0, flags, old_hash: 0, key: &key, old: &[], new };
            sorter.push(&fields).unwrap();
            written.push(((segment + reader) % 3, key, version.0, 5 + reader));
        }
        let (mut shipment, _) =
            export(sorter.finish().unwrap(), 0, format!("r{reader}"), &exchange, &shop, &store).await.unwrap();
        shipment.renumber(|segment| (segment + reader) % 3, vec![5 + reader]);
        shipments.push(shipment);
    }
    let shipments: Arc<[Shipment]> = shipments.into();
    let wanted = |segment: u32| {
        let mut starts = Vec::from_iter(shipments[0].extents_of(segment).iter().step_by(7).map(|e| e.first.clone()));
        starts[0] = Box::default();
        starts.dedup();
        let keys = |at: usize| Keys { start: starts[at].clone(), end: starts.get(at + 1).cloned() };
        Vec::from_iter((0..starts.len()).map(|at| Wanted { id: segment * 1000 + at as u32, segment, keys: keys(at) }))
    };
    let mut seen = Vec::new();
    for holder in 0..3 {
        let held = (0..3).flat_map(wanted).filter(|wanted| wanted.id % 3 == holder).collect();
        let runs = import(&shipments, held, Sent::default(), &exchange, &shop, &store).await.unwrap();
        let got = fetched(runs, &shop, &store).await;
        assert!(got.is_sorted() && got.len() > 5000);
        seen.extend(got.into_iter().map(|(id, key, commit, layout)| (id / 1000, key, commit, layout)));
    }
    seen.sort();
    written.sort();
    assert!(seen == written);

    let path = dir.path().join("r1-0-0");
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[0] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    let error = import(&shipments, wanted(1), Sent::default(), &exchange, &shop, &store).await.err().unwrap();
    assert_eq!(error.cause, "the exchange: r1-0-0 is not as it was written");
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_version_that_another_overrides_by_the_stop_point_travels_as_its_hash() {
    let (_dir, shop, store, exchange) = site().await;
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
    let (mut shipment, _) = export(runs, 3, "r".to_owned(), &exchange, &shop, &store).await.unwrap();
    shipment.renumber(|segment| segment, vec![0]);

    let all = vec![Wanted { id: 0, segment: 0, keys: Keys::default() }];
    let runs = import(&[shipment].into(), all, Sent::default(), &exchange, &shop, &store).await.unwrap();
    let (mut stubs, mut entries) = (Vec::new(), 0);
    let note = |entry: Entry<'_>| {
        let fields = entry.fields();
        assert_eq!(fields.new_hash(), xxh3_64(&image));
        stubs.extend(fields.has(STUB).then(|| format!("{} {}", fields.key.escape_ascii(), fields.version.0)));
        entries += 1;
        Ok(())
    };
    merge::slices(runs, &shop, &store).await.unwrap().remove(0).for_each(&shop, drop, note).unwrap();
    assert_eq!((stubs.join(", "), entries), ("after 1, thrice 1, thrice 2".to_owned(), 12));
}

/// Exports entries with images of these sizes, and imports them in three ranges. The exchange loses the objects that
/// the reader still has in full. Returns how many those were, and how many there were in all.
async fn import_own(sizes: &[usize]) -> (usize, usize) {
    let ((dir, shop, store, exchange), mut random) = (site().await, fastrand::Rng::with_seed(7));
    let (mut sorter, mut written) = (Sorter::new(&shop, store.clone(), 0).unwrap(), Vec::new());
    for (&size, commit) in sizes.iter().zip(0..) {
        let (key, new) = (random.u64(..).to_be_bytes(), &vec![commit as u8; size]);
        let (version, flags) = ((commit, 0), PUTS);
        sorter
            .push(&Fields { segment: 0, version, layout: 0, file: 0, flags, old_hash: 0, key: &key, old: &[], new })
            .unwrap();
        written.push((key.to_vec(), xxh3_64(new)));
    }
    let (mut shipment, sent) =
        export(sorter.finish().unwrap(), 0, "r".to_owned(), &exchange, &shop, &store).await.unwrap();
    shipment.renumber(|segment| segment, vec![0]);
    let kept = shipment.objects.iter().filter(|object| sent.find(object, &(0..object.size)).is_some());
    let counts = (
        kept.map(|object| std::fs::remove_file(dir.path().join(&object.name)).unwrap()).count(),
        shipment.objects.len(),
    );

    let starts: [&[u8]; 3] = [&[], &[0x55], &[0xaa]];
    let keys = |at: usize| Keys { start: starts[at].into(), end: starts.get(at + 1).map(|&end| end.into()) };
    let wanted = (0..3).map(|at| Wanted { id: at as u32, segment: 0, keys: keys(at) }).collect();
    let runs = import(&[shipment].into(), wanted, sent, &exchange, &shop, &store).await.unwrap();
    let mut seen = Vec::new();
    for slice in merge::slices(runs, &shop, &store).await.unwrap() {
        let note = |entry: Entry<'_>| {
            seen.push((entry.key().to_vec(), entry.fields().new_hash()));
            Ok(())
        };
        slice.for_each(&shop, drop, note).unwrap();
    }
    written.sort();
    assert!(seen == written);
    drop(store);
    assert_eq!(shop.quota.used(), 0);
    counts
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_does_not_fetch_what_it_still_has() {
    assert_eq!(import_own(&[200; 2000]).await, (1, 1));
    assert_eq!(import_own(&[]).await, (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_fetches_what_its_memory_could_not_keep() {
    for sizes in [vec![200; 60_000], [10, 900, 9000, 10, 100_000].repeat(100)] {
        let (kept, all) = import_own(&sizes).await;
        assert!(kept < all && all > 1, "{kept} of {all}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_entry_larger_than_an_object_travels_whole() {
    let (_, objects) = import_own(&[[100; 500].as_slice(), &[5 << 20], &[100; 500]].concat()).await;
    assert_eq!(objects, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_entry_that_takes_all_of_the_merges_memory_does_not_make_the_objects_tiny() {
    let (_, objects) = import_own(&[[200; 10_000].as_slice(), &[11 << 20]].concat()).await;
    assert!(objects <= 6, "{objects}");
}
