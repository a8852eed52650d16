//! One key's part in one change, as the bytes that are sorted.
//!
//! | Offset | Field |
//! |---|---|
//! | 0, 4 | length of the entry, segment (4 bytes each) |
//! | 8, 16, 24 | commit ts, start ts, hash of the old image (8 bytes each) |
//! | 32, 36, 40 | layout, file, length of the old image (4 bytes each) |
//! | 44, 46 | length of the key (2 bytes), flags |
//! | 47 | key, old image, new image |
//!
//! The old image is usually left out, since its hash is enough to check the chain. A bare removal keeps its key cells.

use std::cmp::Ordering;

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::model::{Cell, Image};

pub const HEADER: usize = 47;
const LONGEST_KEY: usize = 1024;
/// The header and the key, which is all that ordering needs. A key that was cut ends in a hash.
pub const LONGEST_HEAD: usize = HEADER + LONGEST_KEY + size_of::<u128>();

pub const REMOVES: u8 = 1;
pub const PUTS: u8 = 2;
/// The old image is there in full.
pub const OLD_KEPT: u8 = 4;
/// The log has only the key cells of the old image.
pub const OLD_PARTIAL: u8 = 8;
/// A later version has made the new image unnecessary, and only its hash is left.
pub const STUB: u8 = 16;
/// The key may be sampled, so its images are worth keeping.
pub const SAMPLED: u8 = 32;
/// The row has no key, so every image counts.
pub const KEYLESS: u8 = 64;

/// Commit ts, then start ts.
pub type Version = (u64, u64);

#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub segment: u32,
    pub version: Version,
    pub layout: u32,
    pub file: u32,
    pub flags: u8,
    pub old_hash: u64,
    pub key: &'a [u8],
    pub old: &'a [u8],
    pub new: &'a [u8],
}

impl<'a> Fields<'a> {
    /// An entry of which the sorter keeps both images whole, whatever else has its key.
    pub fn whole(segment: u32, key: &'a [u8], version: Version, layout: u32, [old, new]: [&'a [u8]; 2]) -> Self {
        Self { segment, version, layout, file: 0, flags: KEYLESS, old_hash: 0, key, old, new }
    }

    pub fn size(&self) -> usize {
        HEADER + self.key.len() + self.old.len() + self.new.len()
    }

    #[inline]
    pub fn header(&self) -> [u8; HEADER] {
        let mut header = [0; HEADER];
        header[0..4].copy_from_slice(&(self.size() as u32).to_le_bytes());
        header[4..8].copy_from_slice(&self.segment.to_le_bytes());
        header[8..16].copy_from_slice(&self.version.0.to_le_bytes());
        header[16..24].copy_from_slice(&self.version.1.to_le_bytes());
        header[24..32].copy_from_slice(&self.old_hash.to_le_bytes());
        header[32..36].copy_from_slice(&self.layout.to_le_bytes());
        header[36..40].copy_from_slice(&self.file.to_le_bytes());
        header[40..44].copy_from_slice(&(self.old.len() as u32).to_le_bytes());
        header[44..46].copy_from_slice(&(self.key.len() as u16).to_le_bytes());
        header[46] = self.flags;
        header
    }

    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.header());
        out.extend_from_slice(self.key);
        if !self.old.is_empty() {
            out.extend_from_slice(self.old);
        }
        out.extend_from_slice(self.new);
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// What is left of an entry that a later one overrides. `hash` is room for its new image.
    #[inline]
    pub fn stub<'s>(&'s self, hash: &'s mut [u8; 8]) -> Fields<'s> {
        *hash = self.new_hash().to_le_bytes();
        let new: &[u8] = if self.has(PUTS) { hash } else { &[] };
        Fields { flags: self.flags & !OLD_KEPT | STUB, old: &[], new, ..*self }
    }

    pub fn new_hash(&self) -> u64 {
        if self.has(STUB) { u64::from_le_bytes(array(self.new, 0)) } else { xxh3_64(self.new) }
    }
}

#[inline]
fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let mut array = [0; N];
    array.copy_from_slice(&bytes[at..at + N]);
    array
}

/// The bytes of one entry.
#[derive(Clone, Copy)]
pub struct Entry<'a>(pub &'a [u8]);

impl<'a> Entry<'a> {
    #[inline]
    pub fn first_of(bytes: &'a [u8]) -> Self {
        Self(&bytes[..Self(bytes).stated_length()])
    }

    #[inline]
    pub fn stated_length(self) -> usize {
        u32::from_le_bytes(array(self.0, 0)) as usize
    }

    #[inline]
    pub fn key(self) -> &'a [u8] {
        &self.0[HEADER..][..usize::from(u16::from_le_bytes(array(self.0, 44)))]
    }

    #[inline]
    pub fn version(self) -> Version {
        (u64::from_le_bytes(array(self.0, 8)), u64::from_le_bytes(array(self.0, 16)))
    }

    #[inline]
    pub fn segment(self) -> u32 {
        u32::from_le_bytes(array(self.0, 4))
    }

    #[inline]
    pub fn rank(self) -> u128 {
        rank(self.segment(), self.key())
    }

    /// The order of two entries of equal rank.
    #[inline]
    pub fn tie_break(self, other: Self) -> Ordering {
        (self.key(), self.version()).cmp(&(other.key(), other.version()))
    }

    #[inline]
    pub fn fields(self) -> Fields<'a> {
        let word = |at| u32::from_le_bytes(array(self.0, at));
        let key = self.key();
        let (old, new) = self.0[HEADER + key.len()..].split_at(word(40) as usize);
        let (version, old_hash) = (self.version(), u64::from_le_bytes(array(self.0, 24)));
        Fields {
            segment: word(4),
            version,
            layout: word(32),
            file: word(36),
            flags: self.0[46],
            old_hash,
            key,
            old,
            new,
        }
    }
}

/// Gives an entry another segment, and the layout id that `layouts` has for its own.
#[inline]
pub fn renumber(entry: &mut [u8], segment: u32, layouts: &[u32]) {
    let layout = layouts[u32::from_le_bytes(array(entry, 32)) as usize];
    entry[4..8].copy_from_slice(&segment.to_le_bytes());
    entry[32..36].copy_from_slice(&layout.to_le_bytes());
}

/// The segment and the key's first eight bytes, above 32 free bits. Most comparisons need no more.
#[inline]
pub fn rank(segment: u32, key: &[u8]) -> u128 {
    let prefix = match key.first_chunk() {
        Some(&prefix) => u64::from_be_bytes(prefix),
        None => key.iter().zip((0..8).rev()).fold(0, |prefix, (&byte, at)| prefix | u64::from(byte) << (8 * at)),
    };
    u128::from(segment) << 96 | u128::from(prefix) << 32
}

/// Writes bytes that are equal only for equal keys, and that sort as an index on those columns mostly does.
#[inline]
pub fn encode_key(image: &Image, columns: &[usize], out: &mut Vec<u8>) {
    out.clear();
    for &column in columns {
        let mut put = |tag: u8, bits: u64, unused: usize| {
            out.push(tag);
            out.extend_from_slice(&(bits << (8 * unused.min(7))).to_be_bytes());
            out.truncate(out.len() - unused);
        };
        match image.cell(column) {
            Cell::Null => out.push(0),
            Cell::Unknown => out.push(1),
            Cell::Negative(value) => put(2, value as u64, 0),
            Cell::Unsigned(value) => {
                let unused = value.leading_zeros() as usize / 8;
                put(0x18 - unused as u8, value, unused);
            }
            Cell::Float(value) => put(3, f64::from(value).to_bits(), 0),
            Cell::Double(value) => put(3, value.to_bits(), 0),
            Cell::Bytes(bytes) | Cell::Formula(bytes) => {
                out.push(4);
                for part in bytes.split_inclusive(|&byte| byte == 0) {
                    out.extend_from_slice(part);
                    out.extend(part.ends_with(&[0]).then_some(0xff));
                }
                out.extend([0, 0]);
            }
        }
    }
    if out.len() > LONGEST_KEY {
        let hash = xxh3_128(out);
        out.truncate(LONGEST_KEY);
        out.extend(hash.to_be_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(cells: &[Cell<'_>]) -> Vec<u8> {
        let (mut image, mut key) = (Image::default(), Vec::new());
        cells.iter().for_each(|&cell| image.push(cell));
        encode_key(&image, &(0..cells.len()).collect::<Vec<_>>(), &mut key);
        key
    }

    #[test]
    fn integers_sort_by_value() {
        let keys = [i64::MIN, -256, -1, 0, 1, 255, 256, 1 << 40, i64::MAX].map(|value| key(&[Cell::integer(value)]));
        assert!(keys.windows(2).all(|pair| pair[0] < pair[1] && rank(0, &pair[0]) <= rank(0, &pair[1])));
    }

    #[test]
    fn columns_do_not_run_into_each_other() {
        assert_ne!(
            key(&[Cell::Bytes(b"a\0\0\x04"), Cell::Bytes(b"")]),
            key(&[Cell::Bytes(b"a"), Cell::Bytes(b"\0\0\x04")])
        );
        assert_ne!(key(&[Cell::Bytes(&[1; 2000])]), key(&[Cell::Bytes(&[1; 2001])]));
    }
}
