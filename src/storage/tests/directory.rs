use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;

use super::{parse, read_to_end};
use crate::error::Code;
use crate::quota::{MIB, Quota};
use crate::retry::Retry;
use crate::storage::{Object, PART_BYTES, Storage};

async fn open(directory: &Path) -> Storage {
    let location = parse(&format!("file://{}", directory.display())).unwrap();
    Storage::open(location, Retry::within(Duration::ZERO)).await.unwrap()
}

async fn listed(storage: &Storage) -> Vec<String> {
    storage.list().await.unwrap().iter().map(|Object { name, size }| format!("{name} {size}")).collect()
}

#[tokio::test]
async fn only_writing_creates_the_directory() {
    let parent = tempfile::tempdir().unwrap();
    let storage = open(&parent.path().join("new")).await;
    assert!(listed(&storage).await.is_empty());
    assert_eq!(storage.read("a", 9).await.unwrap(), None);
    assert!(!parent.path().join("new").exists());

    storage.put("sub/a", Bytes::from("abc")).await.unwrap();
    assert_eq!(listed(&storage).await, ["sub/a 3"]);
    assert_eq!(storage.read("sub/a", 3).await.unwrap().unwrap(), "abc");
    assert_eq!(storage.read("sub/a", 2).await.unwrap_err().code, Code::LogDamaged);
}

#[tokio::test]
async fn links_to_files_are_listed_even_when_broken_and_links_to_directories_are_not() {
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("file"), "12").unwrap();
    for (link, target) in [("link", "file"), ("broken", "nothing"), ("loop", ".")] {
        symlink(target, root.path().join(link)).unwrap();
    }
    assert_eq!(listed(&open(root.path()).await).await, ["broken 0", "file 2", "link 2"]);
}

#[tokio::test]
async fn a_file_may_grow_after_the_listing_but_not_shrink_or_go() {
    let root = tempfile::tempdir().unwrap();
    let [grown, removed, shrunk] = ["grown", "removed", "shrunk"].map(|name| root.path().join(name));
    [&grown, &removed, &shrunk].into_iter().for_each(|path| fs::write(path, "1234").unwrap());
    let storage = open(root.path()).await;
    let downloads = storage.download(storage.list().await.unwrap(), &Quota::new(0), MIB).unwrap();
    fs::write(grown, "123456").unwrap();
    fs::remove_file(removed).unwrap();
    fs::write(shrunk, "12").unwrap();

    let outcomes = std::iter::from_fn(|| downloads.next()).map(|(_, mut d)| read_to_end(&mut d).map_err(|e| e.code));
    assert_eq!(Vec::from_iter(outcomes), [Ok(b"123456".to_vec()), Err(Code::LogChanged), Err(Code::LogChanged)]);
}

#[tokio::test]
async fn a_copy_larger_than_the_quota_is_exact_and_a_failed_one_leaves_nothing() {
    let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let bytes = b"eleven long".repeat(PART_BYTES as usize / 5);
    fs::write(from.path().join("big"), &bytes).unwrap();
    let (source, copy, quota) = (open(from.path()).await, open(to.path()).await, Quota::new(PART_BYTES));

    let longer = Object { name: "big".into(), size: bytes.len() as u64 + 1 };
    assert_eq!(source.copy(&longer, &copy, &quota).await.unwrap_err().code, Code::LogChanged);
    assert!(listed(&copy).await.is_empty());

    source.copy(&Object { size: 5, ..longer }, &copy, &quota).await.unwrap();
    assert!(fs::read(to.path().join("big")).unwrap() == bytes);
}

#[tokio::test]
async fn a_name_cannot_lead_out_of_the_directory() {
    let parent = tempfile::tempdir().unwrap();
    let storage = open(&parent.path().join("inner")).await;
    for name in ["../out".to_owned(), format!("{}/out", parent.path().display())] {
        assert_eq!(storage.put(&name, Bytes::new()).await.unwrap_err().code, Code::LogUnsupported);
    }
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
}
