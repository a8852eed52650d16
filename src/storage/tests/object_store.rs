use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use proptest::collection::vec;
use proptest::prelude::*;
use redoubt_kit::wait_until;
use tokio::runtime::Runtime;

use super::{parse, read_to_end, seeded};
use crate::error::Code;
use crate::quota::{KIB, MIB, Quota};
use crate::retry::Retry;
use crate::storage::fault::{Fault, Kind};
use crate::storage::location::Place;
use crate::storage::remote::Remote;
use crate::storage::service::{Content, Page, Receipt, Requests};
use crate::storage::{Downloads, Object, Storage, Store};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
/// Object `n` is the stretch of this that starts at `n`.
static NOISE: LazyLock<Bytes> =
    LazyLock::new(|| (0..4 * MIB).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 13) as u8).collect());

#[derive(Clone, Copy)]
enum Reply {
    Whole,
    /// Half of the body, then an end that looks clean.
    Short,
    Busy,
    Silent,
    Gone,
    OtherVersion,
}

#[derive(Default)]
struct Seen {
    requests: AtomicU64,
    bytes: AtomicU64,
}

/// Answers downloads as its script says, given the number of the request.
struct Scripted {
    sizes: Vec<u64>,
    script: fn(u64) -> Reply,
    seen: Arc<Seen>,
}

fn read_only<T>() -> Result<T, Fault> {
    Err(Fault::new(Kind::Refused, "this store only serves downloads"))
}

#[async_trait]
impl Requests for Scripted {
    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Content, Fault> {
        let (index, range) = (key.parse::<usize>().unwrap(), range.unwrap());
        let mut body = NOISE.slice(index + range.start as usize..index + range.end as usize);
        let mut etag = "first";
        match (self.script)(self.seen.requests.fetch_add(1, SeqCst)) {
            Reply::Whole => {}
            Reply::Short => body.truncate(body.len() / 2),
            Reply::Busy => return Err(Fault::from_reply(503, Some("SlowDown"), Some("for key hunter2"))),
            Reply::Silent => std::future::pending().await,
            Reply::Gone => return Err(Fault::from_reply(404, Some("NoSuchKey"), None)),
            Reply::OtherVersion => etag = "second",
        }
        self.seen.bytes.fetch_add(body.len() as u64, SeqCst);
        let body = stream::iter([Ok(body)]).boxed();
        Ok(Content { size: self.sizes[index], start: range.start, etag: Some(etag.into()), body })
    }

    async fn list(&self, _: &str, _: Option<String>) -> Result<Page, Fault> {
        read_only()
    }

    async fn put(&self, _: &str, _: Bytes) -> Result<(), Fault> {
        read_only()
    }

    async fn delete(&self, _: &str) -> Result<(), Fault> {
        read_only()
    }

    async fn start_upload(&self, _: &str) -> Result<String, Fault> {
        read_only()
    }

    async fn put_part(&self, _: &str, _: &str, _: usize, _: Bytes) -> Result<Receipt, Fault> {
        read_only()
    }

    async fn finish_upload(&self, _: &str, _: &str, _: &[Receipt]) -> Result<(), Fault> {
        read_only()
    }

    async fn abort_upload(&self, _: &str, _: &str) -> Result<(), Fault> {
        read_only()
    }
}

struct Setup {
    downloads: Downloads,
    seen: Arc<Seen>,
    retry: Retry,
    quota: Quota,
}

fn scripted(sizes: &[u64], deadline_ms: u64, script: fn(u64) -> Reply) -> (Storage, Arc<Seen>, Retry) {
    let location = parse("s3://bucket?access-key=hunter2&secret-access-key=hunter3").unwrap();
    let Place::Bucket(bucket) = location.place.clone() else { panic!("not a bucket") };
    let (seen, retry) = (Arc::<Seen>::default(), Retry::within(Duration::from_millis(deadline_ms)));
    let requests = Box::new(Scripted { sizes: sizes.to_vec(), script, seen: seen.clone() });
    let store = Store::Remote(Arc::new(Remote::new(*bucket, requests, retry.clone())));
    (Storage { location: Arc::new(location), retry: retry.clone(), store }, seen, retry)
}

fn download(sizes: &[u64], window_bytes: u64, deadline_ms: u64, script: fn(u64) -> Reply) -> Setup {
    let (storage, seen, retry) = scripted(sizes, deadline_ms, script);
    let objects = sizes.iter().enumerate().map(|(index, &size)| Object { name: index.to_string(), size });
    let (quota, _inside) = (Quota::new(window_bytes), RUNTIME.enter());
    Setup { downloads: storage.download(objects.collect(), &quota, window_bytes).unwrap(), seen, retry, quota }
}

proptest! {
    #![proptest_config(seeded(25))]

    /// One thread opens, reads and abandons objects in any order, so a wait for another reader would hang it.
    #[test]
    fn any_order_of_reading_gives_every_byte(
        sizes in vec(prop_oneof![0..3u64, 0..100 * KIB, 0..MIB], 0..12),
        steps in vec((0..10u8, any::<prop::sample::Index>(), 1..200_000usize), 0..60),
    ) {
        let script = |request| match request % 23 {
            3 => Reply::Short,
            11 => Reply::Busy,
            _ => Reply::Whole,
        };
        let Setup { downloads, quota, .. } = download(&sizes, 512 * KIB, 60_000, script);
        let mut open = Vec::new();
        for (action, choice, length) in steps {
            if action < 3 || open.is_empty() {
                open.extend(downloads.next().map(|(index, download)| (index, download, Vec::new())));
            } else if action == 3 {
                open.remove(choice.index(open.len()));
            } else {
                let (mut buffer, (_, download, bytes)) = (vec![0; length], choice.get_mut(&mut open));
                let length = download.read(&mut buffer).unwrap();
                bytes.extend_from_slice(&buffer[..length]);
            }
        }
        open.extend(std::iter::from_fn(|| downloads.next()).map(|(index, download)| (index, download, Vec::new())));
        drop(downloads);
        for (index, mut download, mut bytes) in open.into_iter().rev() {
            bytes.extend(read_to_end(&mut download).unwrap());
            prop_assert!(bytes == NOISE[index..][..sizes[index] as usize], "object {index} differs");
        }
        prop_assert_eq!(quota.used(), 0);
    }
}

#[test]
fn threads_share_the_objects_and_each_is_fetched_once() {
    let sizes = Vec::from_iter((0..400).map(|index| index * 997));
    let Setup { downloads, seen, .. } = download(&sizes, 2 * MIB, 60_000, |_| Reply::Whole);
    let is_right = |index: usize, bytes: Vec<u8>| bytes == NOISE[index..][..sizes[index] as usize];
    let read =
        || std::iter::from_fn(|| downloads.next()).map(|(index, mut d)| is_right(index, read_to_end(&mut d).unwrap()));
    let right = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| read().filter(|right| *right).count()));
        threads.map(|thread| thread.join().unwrap()).iter().sum::<usize>()
    });
    assert_eq!((right, seen.bytes.load(SeqCst)), (sizes.len(), sizes.iter().sum()));
}

#[test]
fn reading_ahead_stays_inside_the_window() {
    let Setup { downloads, seen, .. } = download(&[3 * MIB; 4], MIB, 60_000, |_| Reply::Whole);
    let (mut consumed, mut buffer) = (0, vec![0; 30_000]);
    while let Some((_, mut download)) = downloads.next() {
        while let length @ 1.. = download.read(&mut buffer).unwrap() {
            consumed += length as u64;
            assert!(seen.bytes.load(SeqCst) - consumed <= MIB);
        }
    }
    assert_eq!(consumed, 12 * MIB);
}

#[test]
fn small_objects_are_requested_many_at_once_and_a_cancel_wakes_their_reader() {
    let Setup { downloads, seen, retry, .. } = download(&[8 * KIB; 1000], 8 * MIB, 600_000, |_| Reply::Silent);
    wait_until("a hundred requests", || seen.requests.load(SeqCst) >= 100);
    let reader = std::thread::spawn(move || read_to_end(&mut downloads.next().unwrap().1));
    retry.cancel.cancel();
    assert_eq!(reader.join().unwrap().unwrap_err().code, Code::Cancelled);
}

#[test]
fn an_outage_shows_as_one_reason_until_the_downloads_are_dropped() {
    let Setup { downloads, seen, retry, quota } = download(&[KIB; 100], 8 * MIB, 600_000, |_| Reply::Busy);
    wait_until("the probe's retries", || seen.requests.load(SeqCst) >= 103);
    let reasons = retry.faults.current();
    assert!(reasons.len() == 1 && reasons[0].ends_with("HTTP 503, SlowDown, for key ***"), "{reasons:?}");
    drop(downloads);
    assert_eq!(quota.used(), 0);
    wait_until("the requests to end", || retry.faults.current().is_empty());
}

#[test]
fn past_the_deadline_all_waiting_downloads_fail_together() {
    let Setup { downloads, retry, .. } = download(&[KIB; 100], 8 * MIB, 300, |_| Reply::Busy);
    while let Some((_, mut download)) = downloads.next() {
        assert_eq!(read_to_end(&mut download).unwrap_err().code, Code::StorageUnavailable);
    }
    assert!(retry.faults.count() < 100, "each download waited out a deadline of its own");
}

#[test]
fn an_object_that_is_removed_or_replaced_midway_fails_for_good() {
    let scripts: [fn(u64) -> Reply; 2] = [
        |request| if request == 2 { Reply::Gone } else { Reply::Whole },
        |request| if request == 2 { Reply::OtherVersion } else { Reply::Whole },
    ];
    for script in scripts {
        let (_, mut download) = download(&[MIB], MIB, 60_000, script).downloads.next().unwrap();
        for _ in 0..2 {
            assert_eq!(read_to_end(&mut download).unwrap_err().code, Code::LogChanged);
        }
    }
}

#[test]
fn ranges_are_one_stream_that_is_read_ahead_only_once_it_is_used() {
    let sizes = [3 * MIB, 10, MIB];
    let (storage, seen, _) = scripted(&sizes, 60_000, |request| if request == 5 { Reply::Short } else { Reply::Whole });
    let ranges = [7..3 * MIB, 4..4, 100..MIB - 1];
    let object = |index: usize| Object { name: index.to_string(), size: sizes[index] };
    let parts = ranges.iter().enumerate().map(|(index, range)| (object(index), range.clone())).collect();
    let quota = Quota::new(2 * MIB);
    let mut ranged = storage.ranged(parts, RUNTIME.handle(), &quota, 8 * MIB).unwrap();
    let (mut bytes, mut buffer) = (Vec::new(), vec![0; 50_000]);
    while let length @ 1.. = ranged.read(&mut buffer).unwrap() {
        assert!(!bytes.is_empty() || seen.requests.load(SeqCst) == 1);
        bytes.extend_from_slice(&buffer[..length]);
    }
    assert!(bytes == [&NOISE[7..3 * MIB as usize], &NOISE[102..MIB as usize + 1]].concat());
    drop(ranged);
    assert!(quota.peak() > MIB && quota.used() == 0);
}

#[test]
fn azure_deletes_and_does_not_mind_a_blob_that_is_gone() {
    let azurite = redoubt_kit::stores::Azurite::start();
    RUNTIME.block_on(async {
        let location = parse(&azurite.uri("gone")).unwrap();
        let storage = Storage::open(location, Retry::within(Duration::from_secs(5))).await.unwrap();
        storage.put("blob", "x".into()).await.unwrap();
        storage.delete("blob").await.unwrap();
        storage.delete("blob").await.unwrap();
        assert!(storage.list().await.unwrap().is_empty());
    });
}
