//! What a reader has uploaded and still has in memory, so that it need not fetch that back.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;

use crate::storage::Object;

/// By the objects' names. Its blocks count against the store's share of the quota, so drop it before that is needed.
#[derive(Default)]
pub struct Sent(pub(super) HashMap<String, Pieces>);

/// Some of one object's bytes, in order, each piece with its offset.
#[derive(Default)]
pub(super) struct Pieces(pub Vec<(u64, Bytes)>);

impl Sent {
    /// `None` unless all of the range is here.
    pub(super) fn find(&self, object: &Object, range: &Range<u64>) -> Option<Pieces> {
        let pieces = self.0.get(&object.name)?.touching(range);
        let found: usize = pieces.iter().map(|piece| within(piece, range).len()).sum();
        (found as u64 == range.end - range.start).then(|| Pieces(pieces.to_vec()))
    }
}

impl Pieces {
    fn touching(&self, range: &Range<u64>) -> &[(u64, Bytes)] {
        let later = &self.0[self.0.partition_point(|(offset, bytes)| offset + bytes.len() as u64 <= range.start)..];
        &later[..later.partition_point(|(offset, _)| *offset < range.end)]
    }

    /// As much of the range as is here.
    pub fn read(&self, range: &Range<u64>) -> Cow<'_, [u8]> {
        match self.touching(range) {
            [only] => within(only, range).into(),
            pieces => Vec::from_iter(pieces.iter().map(|piece| within(piece, range))).concat().into(),
        }
    }
}

fn within<'a>((offset, bytes): &'a (u64, Bytes), range: &Range<u64>) -> &'a [u8] {
    let place = |at: u64| at.saturating_sub(*offset).min(bytes.len() as u64) as usize;
    &bytes[place(range.start)..place(range.end)]
}
