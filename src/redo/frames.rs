//! Cuts a log file into records, decompressing it first if it is LZ4.
//!
//! A frame is an 8-byte little-endian word, the payload, and zeros up to a multiple of 8. The word's low 56 bits are
//! the payload's length; its top byte is 0x80 plus the number of zeros, or 0 when there are none. A compressed file is
//! one LZ4 frame around all that.

use std::io::{self, Read};

use lz4_flex::frame::FrameDecoder;

/// No writer makes a longer record.
pub const MAX_RECORD_BYTES: usize = 64 << 20;
/// Small enough to stay in the processor's cache between being read and being decoded.
pub const BUFFER_BYTES: usize = 256 << 10;
const LZ4_MAGIC: [u8; 4] = [0x04, 0x22, 0x4d, 0x18];
const WORD: usize = 8;

#[derive(Debug)]
pub enum Break {
    /// The file ends inside a frame.
    Cut,
    Damaged(String),
    /// The source failed. This is its own error.
    Source(io::Error),
}

/// Tells the source's own failures and its end from the decompressor's complaints.
struct Watched<R> {
    source: io::Chain<io::Cursor<Vec<u8>>, R>,
    failure: Option<io::Error>,
    ended: bool,
}

impl<R: Read> Read for Watched<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.source.read(buffer).map_err(|error| {
            self.failure = Some(error);
            io::Error::other("the source failed")
        })?;
        self.ended |= read == 0 && !buffer.is_empty();
        Ok(read)
    }
}

enum Input<R: Read> {
    Plain(Watched<R>),
    Lz4(Box<FrameDecoder<Watched<R>>>),
}

impl<R: Read> Input<R> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Break> {
        let decoder = match self {
            Self::Plain(input) => return input.source.read(buffer).map_err(Break::Source),
            Self::Lz4(decoder) => decoder,
        };
        let read = decoder.read(buffer);
        let input = decoder.get_mut();
        match (read, input.failure.take()) {
            (_, Some(failure)) => Err(Break::Source(failure)),
            (Ok(read @ 1..), _) => Ok(read),
            // The decompressor needs nothing after the end mark, so it met the end of the file too early.
            _ if input.ended => Err(Break::Cut),
            (Err(error), _) => Err(Break::Damaged(format!("its LZ4 data is damaged ({error})"))),
            (Ok(_), _) => match input.source.read(&mut [0]).map_err(Break::Source)? {
                0 => Ok(0),
                _ => Err(Break::Damaged("bytes follow its LZ4 frame".to_owned())),
            },
        }
    }
}

pub struct Frames<'a, R: Read> {
    input: Input<R>,
    buffer: &'a mut Vec<u8>,
    unread: std::ops::Range<usize>,
    ended: bool,
    /// Of the frame last announced, in the decompressed file.
    offset: u64,
    frame_bytes: usize,
    payload_bytes: usize,
}

impl<'a, R: Read> Frames<'a, R> {
    /// `buffer` is kept by the caller so that many small files share it.
    pub fn new(mut source: R, buffer: &'a mut Vec<u8>) -> Result<Self, Break> {
        let mut head = Vec::with_capacity(LZ4_MAGIC.len());
        source.by_ref().take(LZ4_MAGIC.len() as u64).read_to_end(&mut head).map_err(Break::Source)?;
        let compressed = head == LZ4_MAGIC;
        let source = Watched { source: io::Cursor::new(head).chain(source), failure: None, ended: false };
        let input = if compressed { Input::Lz4(Box::new(FrameDecoder::new(source))) } else { Input::Plain(source) };
        buffer.resize(BUFFER_BYTES, 0);
        Ok(Self { input, buffer, unread: 0..0, ended: false, offset: 0, frame_bytes: 0, payload_bytes: 0 })
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The length of the next record, which `payload` then reads. `None` at the end of the file.
    pub fn next_length(&mut self) -> Result<Option<usize>, Break> {
        self.offset += std::mem::take(&mut self.frame_bytes) as u64;
        if !self.fill(WORD)? {
            return if self.unread.is_empty() { Ok(None) } else { Err(Break::Cut) };
        }
        let word = u64::from_le_bytes(std::array::from_fn(|at| self.buffer[self.unread.start + at]));
        self.unread.start += WORD;
        let (length, top) = (word & (u64::MAX >> 8), word >> 56);
        let padding = length.wrapping_neg() % 8;
        if length == 0 || top != if padding == 0 { 0 } else { 0x80 | padding } {
            return Err(Break::Damaged("a record's length word is not valid".to_owned()));
        }
        if length > MAX_RECORD_BYTES as u64 {
            return Err(Break::Damaged(format!("a record claims {length} bytes, and the limit is 64 MiB")));
        }
        self.payload_bytes = length as usize;
        self.frame_bytes = WORD + (length + padding) as usize;
        Ok(Some(self.payload_bytes))
    }

    pub fn payload(&mut self) -> Result<&[u8], Break> {
        let padded = self.frame_bytes.saturating_sub(WORD);
        if !self.fill(padded)? {
            return Err(Break::Cut);
        }
        self.unread.start += padded;
        Ok(&self.buffer[self.unread.start - padded..][..self.payload_bytes])
    }

    /// Gives back what a large record made the buffer take.
    pub fn shrink(&mut self) {
        self.compact();
        self.buffer.truncate(self.unread.end.max(BUFFER_BYTES));
        self.buffer.shrink_to_fit();
    }

    /// Whether nothing but zeros is left, as in a preallocated file that was never filled.
    pub fn only_zeros_follow(&mut self) -> Result<bool, Break> {
        while self.fill(1)? {
            if self.buffer[self.unread.clone()].iter().any(|&byte| byte != 0) {
                return Ok(false);
            }
            self.unread = 0..0;
        }
        Ok(true)
    }

    fn compact(&mut self) {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
    }

    /// False if the file ends before `bytes` are unread.
    #[inline]
    fn fill(&mut self, bytes: usize) -> Result<bool, Break> {
        if self.unread.len() < bytes {
            self.compact();
            if self.buffer.len() < bytes {
                self.buffer.reserve_exact(bytes - self.buffer.len());
                self.buffer.resize(bytes, 0);
            }
            while self.unread.len() < bytes && !self.ended {
                let read = self.input.read(&mut self.buffer[self.unread.end..])?;
                self.unread.end += read;
                self.ended = read == 0;
            }
        }
        Ok(self.unread.len() >= bytes)
    }
}
