//! The frame of a binlog event, and the events that describe a file. Pure, and no input makes it panic.
//!
//! An "event" is all its bytes; a "body" is what lies between the header and the checksum.

use crate::error::{Code, Error, Result};
use crate::model::Flavor;

pub const MAGIC: [u8; 4] = *b"\xfebin";
/// The offset of a file's first event.
pub const FIRST_EVENT: u64 = MAGIC.len() as u64;
pub const HEADER: usize = 19;
pub const CHECKSUM: usize = 4;

/// Type codes.
pub mod kind {
    pub const QUERY: u8 = 2;
    pub const STOP: u8 = 3;
    pub const ROTATE: u8 = 4;
    pub const INTVAR: u8 = 5;
    pub const APPEND_BLOCK: u8 = 9;
    pub const DELETE_FILE: u8 = 11;
    pub const RAND: u8 = 13;
    pub const USER_VAR: u8 = 14;
    pub const FORMAT: u8 = 15;
    pub const XID: u8 = 16;
    pub const BEGIN_LOAD: u8 = 17;
    pub const EXECUTE_LOAD: u8 = 18;
    pub const TABLE_MAP: u8 = 19;
    pub const WRITE_ROWS_V1: u8 = 23;
    pub const UPDATE_ROWS_V1: u8 = 24;
    pub const DELETE_ROWS_V1: u8 = 25;
    pub const INCIDENT: u8 = 26;
    pub const HEARTBEAT: u8 = 27;
    pub const IGNORABLE: u8 = 28;
    pub const ROWS_QUERY: u8 = 29;
    pub const WRITE_ROWS: u8 = 30;
    pub const UPDATE_ROWS: u8 = 31;
    pub const DELETE_ROWS: u8 = 32;
    pub const GTID: u8 = 33;
    pub const ANONYMOUS_GTID: u8 = 34;
    pub const PREVIOUS_GTIDS: u8 = 35;
    pub const TRANSACTION_CONTEXT: u8 = 36;
    pub const VIEW_CHANGE: u8 = 37;
    pub const XA_PREPARE: u8 = 38;
    pub const PARTIAL_UPDATE_ROWS: u8 = 39;
    pub const PAYLOAD: u8 = 40;
    pub const HEARTBEAT_V2: u8 = 41;
    pub const TAGGED_GTID: u8 = 42;
    pub const ANNOTATE_ROWS: u8 = 160;
    pub const CHECKPOINT: u8 = 161;
    pub const MARIADB_GTID: u8 = 162;
    pub const GTID_LIST: u8 = 163;
    pub const START_ENCRYPTION: u8 = 164;
    pub const QUERY_COMPRESSED: u8 = 165;
    pub const WRITE_ROWS_COMPRESSED_V1: u8 = 166;
    pub const UPDATE_ROWS_COMPRESSED_V1: u8 = 167;
    pub const DELETE_ROWS_COMPRESSED_V1: u8 = 168;
    pub const WRITE_ROWS_COMPRESSED: u8 = 169;
    pub const UPDATE_ROWS_COMPRESSED: u8 = 170;
    pub const DELETE_ROWS_COMPRESSED: u8 = 171;

    pub fn is_rows(kind: u8) -> bool {
        matches!(
            kind,
            WRITE_ROWS_V1..=DELETE_ROWS_V1
                | WRITE_ROWS..=DELETE_ROWS
                | PARTIAL_UPDATE_ROWS
                | WRITE_ROWS_COMPRESSED_V1..=DELETE_ROWS_COMPRESSED
        )
    }

    pub fn is_gtid(kind: u8) -> bool {
        matches!(kind, GTID | ANONYMOUS_GTID | TAGGED_GTID | MARIADB_GTID)
    }
}

/// Bits of [`Header::flags`].
pub mod flag {
    /// On a format description: the server has not closed the file.
    pub const IN_USE: u16 = 0x01;
    /// On a statement: it depends on its session's id or temporary tables.
    pub const THREAD_SPECIFIC: u16 = 0x04;
    pub const SUPPRESS_USE: u16 = 0x08;
    /// Made up for one connection; it is in no file of the source.
    pub const ARTIFICIAL: u16 = 0x20;
    /// Written by a replica or by DM.
    pub const RELAYED: u16 = 0x40;
    /// A reader that does not know the type may skip it.
    pub const IGNORABLE: u16 = 0x80;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// Seconds since 1970.
    pub timestamp: u32,
    pub kind: u8,
    pub server_id: u32,
    /// Of the whole event. Nothing has checked it: see [`Format::body_size`].
    pub size: u32,
    /// The offset after the event, modulo 2^32, or 0.
    pub end: u32,
    pub flags: u16,
}

impl Header {
    /// `None` if there are fewer than [`HEADER`] bytes.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let bytes: &[u8; HEADER] = bytes.first_chunk()?;
        let word = |at: usize| u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]);
        let flags = u16::from_le_bytes([bytes[17], bytes[18]]);
        Some(Self { timestamp: word(0), kind: bytes[4], server_id: word(5), size: word(9), end: word(13), flags })
    }

    pub fn to_bytes(self) -> [u8; HEADER] {
        let mut bytes = [0; HEADER];
        for (at, word) in [(0, self.timestamp), (5, self.server_id), (9, self.size), (13, self.end)] {
            bytes[at..at + 4].copy_from_slice(&word.to_le_bytes());
        }
        bytes[4] = self.kind;
        bytes[17..].copy_from_slice(&self.flags.to_le_bytes());
        bytes
    }

    /// Whether the event can start at this offset of its file. Positions wrap at 4 GiB, and 0 says nothing.
    #[inline]
    pub fn fits_at(&self, offset: u64) -> bool {
        self.end == 0 || self.end == (offset as u32).wrapping_add(self.size)
    }
}

/// What a file's format description says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Format {
    pub flavor: Flavor,
    pub server_version: String,
    /// Major, minor and patch.
    pub version: [u32; 3],
    /// Every event ends in a CRC32.
    pub checksummed: bool,
    /// By type code less one.
    pub post_headers: Vec<u8>,
}

impl Format {
    /// Takes the whole event, and checks its checksum.
    pub fn parse(event: &[u8]) -> Result<Self> {
        let wrong = || malformed("format description");
        Header::parse(event).filter(|header| header.kind == kind::FORMAT).ok_or_else(wrong)?;
        let mut fields = Fields(&event[HEADER..]);
        let (Some(layout), Some(text), Some(_created), Some(header)) =
            (fields.int(2), fields.take(50), fields.int(4), fields.int(1))
        else {
            return Err(wrong());
        };
        let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
        let server_version = String::from_utf8_lossy(text).into_owned();
        let mut numbers = server_version.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
        let version = [(); 3].map(|()| numbers.next().unwrap_or(0));
        // The version's suffix can be set to anything; only MariaDB has so many types.
        let mariadb = fields.0.len() >= usize::from(kind::ANNOTATE_ROWS);
        // Servers that know checksums end this event with the algorithm and four bytes, even with checksums off.
        let (post_headers, algorithm) = match fields.0 {
            [lengths @ .., algorithm, _, _, _, _] if mariadb || version >= [5, 6, 1] => (lengths, *algorithm),
            lengths if version[0] == 5 && version < [5, 6, 1] => (lengths, 0),
            _ => return Err(wrong()),
        };
        if layout != 4 || header != HEADER as u64 || algorithm > 1 {
            return Err(wrong());
        }
        if algorithm == 1 && !crc_matches(event) {
            return Err(damaged("the checksum of the format description is wrong"));
        }
        let flavor = if mariadb { Flavor::MariaDb } else { Flavor::MySql };
        Ok(Self { flavor, server_version, version, checksummed: algorithm == 1, post_headers: post_headers.to_vec() })
    }

    /// The body of a description like this one, which announces no checksums and no start of the server.
    pub fn unchecksummed_body(&self) -> Vec<u8> {
        let mut version = self.server_version.clone().into_bytes();
        version.resize(50, 0);
        [&[4, 0][..], &version, &[0; 4], &[HEADER as u8], &self.post_headers, &[0; 1 + CHECKSUM]].concat()
    }

    /// The length of the fixed part at the start of a body; 0 for a type that the server did not know.
    #[inline]
    pub fn post_header(&self, kind: u8) -> usize {
        self.post_headers.get(usize::from(kind.wrapping_sub(1))).map_or(0, |&length| length.into())
    }

    /// `None` if the header's size is too small for an event.
    #[inline]
    pub fn body_size(&self, header: &Header) -> Option<usize> {
        (header.size as usize).checked_sub(HEADER + self.trailer())
    }

    /// The body of a whole event. Empty if it is too short to have one.
    #[inline]
    pub fn body<'a>(&self, event: &'a [u8]) -> &'a [u8] {
        event.get(HEADER..event.len().saturating_sub(self.trailer())).unwrap_or_default()
    }

    /// Whether a whole event has the right checksum, or needs none.
    #[inline]
    pub fn verifies(&self, event: &[u8]) -> bool {
        !self.checksummed || crc_matches(event)
    }

    /// How many bytes follow each body.
    #[inline]
    pub fn trailer(&self) -> usize {
        if self.checksummed { CHECKSUM } else { 0 }
    }
}

/// Whether the last four bytes of an event are the CRC32 of the rest.
#[inline]
pub fn crc_matches(event: &[u8]) -> bool {
    let Some((covered, stored)) = event.split_last_chunk::<CHECKSUM>() else { return false };
    let Some(header) = Header::parse(covered) else { return false };
    let crc = if header.kind == kind::FORMAT {
        // The server sets and clears this flag in place.
        let mut crc = crc32fast::Hasher::new();
        crc.update(&Header { flags: header.flags & !flag::IN_USE, ..header }.to_bytes());
        crc.update(&covered[HEADER..]);
        crc.finalize()
    } else {
        crc32fast::hash(covered)
    };
    crc == u32::from_le_bytes(*stored)
}

/// Where the log goes on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rotate {
    pub name: String,
    pub offset: u64,
}

impl Rotate {
    /// Takes the whole event, with a checksum or without: the first one of a stream precedes the format description.
    pub fn parse(event: &[u8]) -> Result<Self> {
        let end = event.len() - if crc_matches(event) { CHECKSUM } else { 0 };
        let mut fields = Fields(event.get(HEADER..end).unwrap_or_default());
        match (fields.int(8), std::str::from_utf8(fields.0)) {
            (Some(offset), Ok(name)) if !name.is_empty() => Ok(Self { name: name.to_owned(), offset }),
            _ => Err(malformed("rotate event")),
        }
    }
}

/// Reads little-endian fields off the front of some bytes.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// An unsigned number of up to eight bytes.
    #[inline]
    pub fn int(&mut self, width: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        bytes.get_mut(..width)?.copy_from_slice(self.take(width)?);
        Some(u64::from_le_bytes(bytes))
    }
}

pub fn damaged(cause: impl Into<String>) -> Error {
    Error::new(Code::LogDamaged, cause, "Fetch this file again from the source or from another copy.")
}

pub fn malformed(what: &str) -> Error {
    damaged(format!("the {what} does not decode"))
}
