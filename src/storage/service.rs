//! The requests that every object store answers. Each is one attempt, with no retry and no timeout.

use std::ops::Range;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;

use super::fault::Fault;

pub type Answer<'a, T> = BoxFuture<'a, Result<T, Fault>>;

pub trait Requests: Send + Sync {
    fn list<'a>(&'a self, prefix: &'a str, token: Option<String>) -> Answer<'a, Page>;

    fn get<'a>(&'a self, key: &'a str, range: Option<Range<u64>>) -> Answer<'a, Content>;

    fn put<'a>(&'a self, key: &'a str, bytes: Bytes) -> Answer<'a, ()>;

    fn delete<'a>(&'a self, key: &'a str) -> Answer<'a, ()>;

    /// Gives the id of a new upload in parts.
    fn start_upload<'a>(&'a self, key: &'a str) -> Answer<'a, String>;

    /// `index` counts from 0.
    fn put_part<'a>(&'a self, key: &'a str, upload: &'a str, index: usize, bytes: Bytes) -> Answer<'a, Receipt>;

    fn finish_upload<'a>(&'a self, key: &'a str, upload: &'a str, parts: &'a [Receipt]) -> Answer<'a, ()>;

    fn abort_upload<'a>(&'a self, key: &'a str, upload: &'a str) -> Answer<'a, ()>;
}

pub struct Page {
    /// Whole keys and their sizes.
    pub objects: Vec<(String, u64)>,
    /// Present if there are more pages.
    pub token: Option<String>,
}

pub struct Content {
    /// Of the whole object.
    pub size: u64,
    /// Where in the object the body starts.
    pub start: u64,
    pub etag: Option<String>,
    pub body: BoxStream<'static, Result<Bytes, Fault>>,
}

/// What a store says about an uploaded part, and wants to hear again at the end.
pub struct Receipt {
    pub id: String,
    pub crc32: Option<String>,
}
