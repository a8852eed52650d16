//! Hands out the events of one group, with those inside MySQL's compressed payloads, in bounded memory.

use zstd::stream::raw::{Decoder, Operation};

use super::boundary::is_filler;
use super::decode::unpacked_size;
use super::event::{Fields, Format, HEADER, Header, damaged, kind, malformed};
use super::window::{Feed, Input, USUAL, Window};
use crate::error::{Code, Error, Result};
use crate::quota::{MIB, Reservation};
use crate::resources::{Resources, USUAL_RECORD_BYTES};

/// Room for a payload's own fields and for the header of its zstd frame.
const PAYLOAD_FIELDS: usize = 128;
const AN_EVENT: &str = "an event of the log";
const ZSTD: u64 = 0;
const UNCOMPRESSED: u64 = 255;
/// zstd's window at MySQL's default level. Up to this it counts as a reader's fixed overhead.
const USUAL_ZSTD_WINDOW: u64 = 2 * MIB;

const SHOWN_STATEMENT: usize = 8192;

/// Takes an event's header and body. The header's size is as if the event stood in the file by itself.
pub type Each<'a> = dyn FnMut(&Header, &[u8]) -> Result<()> + 'a;

pub struct Events {
    resources: Resources,
    zstd: Option<Decoder<'static>>,
    buffer: Vec<u8>,
    pub shows_statements: bool,
    /// It reserves no memory for large events: a statement is cut short, and any other is left out.
    pub skims: bool,
}

impl Events {
    pub fn new(resources: &Resources) -> Self {
        Self { resources: resources.clone(), zstd: None, buffer: Vec::new(), shows_statements: false, skims: false }
    }

    /// `input` is whole events. Those that only comment, or carry a file for LOAD DATA, are left out.
    pub fn each(&mut self, input: &mut impl Input, format: &Format, verify: bool, each: &mut Each<'_>) -> Result<()> {
        while let Some(header) = next_header(input)? {
            if header.kind == kind::PAYLOAD {
                input.consume(HEADER);
                self.payload(input, format, format.body_size(&header).ok_or_else(cut)?, each)?;
                discard(input, format.trailer())?;
            } else if self.passes_over(&header, input, [format.trailer(); 2], each)? {
                continue;
            } else {
                event(input, &header, format.trailer(), &self.resources, |event, body, room| {
                    if verify && !format.verifies(event) {
                        return Err(damaged("an event's checksum is wrong"));
                    }
                    let unpacked = unpacked_size(format, &header, body);
                    if unpacked > USUAL_RECORD_BYTES {
                        if self.skims {
                            return skimmed(&header).map_or(Ok(()), |header| each(&header, body));
                        }
                        *room = None;
                        *room = self.resources.room_for_record(AN_EVENT, unpacked)?;
                        if room.is_none() {
                            return Ok(());
                        }
                    }
                    each(&header, body)
                })?;
            }
        }
        Ok(())
    }

    /// Moves past an event of which only the start is wanted, and shows that: the text of the statement behind some rows,
    /// or a large one while skimming.
    fn passes_over(
        &self,
        header: &Header,
        input: &mut impl Input,
        [trailer, file_trailer]: [usize; 2],
        each: &mut Each<'_>,
    ) -> Result<bool> {
        let shown = match header.kind {
            _ if self.skims && u64::from(header.size) > USUAL_RECORD_BYTES => skimmed(header),
            kind::ANNOTATE_ROWS | kind::ROWS_QUERY if self.shows_statements => Some(*header),
            _ => return Ok(false),
        };
        if let Some(shown) = shown {
            let end = (header.size as usize).saturating_sub(trailer).min(SHOWN_STATEMENT);
            let start = input.peek(end)?.get(HEADER..end).ok_or_else(cut)?;
            each(&Header { size: (end + file_trailer) as u32, ..shown }, start)?;
        }
        discard(input, header.size as usize).map(|()| true)
    }

    fn payload(&mut self, input: &mut impl Input, format: &Format, size: usize, each: &mut Each<'_>) -> Result<()> {
        let wrong = || malformed("compressed transaction");
        let start = input.peek(size.min(PAYLOAD_FIELDS))?;
        let mut fields = Fields(&start[..start.len().min(size)]);
        let (before, (method, unpacked)) = (fields.0.len(), payload_fields(&mut fields).ok_or_else(wrong)?);
        let (used, window) = (before - fields.0.len(), zstd_window(fields.0).min(unpacked));
        input.consume(used);
        let large = method == ZSTD && window > USUAL_ZSTD_WINDOW;
        let _memory =
            large.then(|| self.resources.quota.require("unpacking a compressed transaction", window)).transpose()?;
        // After an error its state is unknown, so it is put back only at the end.
        let mut zstd = match method {
            ZSTD => Some(self.zstd.take().map_or_else(Decoder::new, Ok).map_err(Error::internal)?),
            UNCOMPRESSED => None,
            _ => {
                let cause = format!("the transaction is compressed by the unknown method {method}");
                return Err(Error::new(Code::LogUnsupported, cause, "Stop before it, or use a newer Redoubt."));
            }
        };
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.resize(buffer.len().max(USUAL / 4), 0);
        let feed = Unpack { input, left: size - used, zstd: zstd.as_mut(), within_frame: false };
        let mut inner = Window::new(feed, 0, buffer, &self.resources);
        while let Some(header) = next_header(&mut inner)? {
            if header.kind == kind::PAYLOAD {
                return Err(wrong());
            }
            if self.passes_over(&header, &mut inner, [0, format.trailer()], each)? {
                continue;
            }
            let alone = Header { size: header.size.saturating_add(format.trailer() as u32), ..header };
            event(&mut inner, &header, 0, &self.resources, |_, body, _| each(&alone, body))?;
        }
        self.buffer = inner.into_buffer();
        self.zstd = zstd.filter(|_| !large);
        Ok(())
    }
}

/// The header under which a large event is shown, if it is a statement. A compressed one is not unpacked: its session can
/// be read, and its text is taken for an unknown statement.
fn skimmed(header: &Header) -> Option<Header> {
    matches!(header.kind, kind::QUERY | kind::QUERY_COMPRESSED).then_some(Header { kind: kind::QUERY, ..*header })
}

fn next_header(input: &mut impl Input) -> Result<Option<Header>> {
    match input.peek(HEADER)? {
        [] => Ok(None),
        bytes => Header::parse(bytes).map(Some).ok_or_else(cut),
    }
}

/// Hands the whole event and its body to `each`, if it is one that matters, and moves past it. A large one comes with
/// the memory that is reserved for decoding it.
fn event(
    input: &mut impl Input,
    header: &Header,
    trailer: usize,
    resources: &Resources,
    each: impl FnOnce(&[u8], &[u8], &mut Option<Reservation>) -> Result<()>,
) -> Result<()> {
    use kind::{ANNOTATE_ROWS, APPEND_BLOCK, BEGIN_LOAD, ROWS_QUERY};
    let size = header.size as usize;
    if size < HEADER + trailer {
        return Err(cut());
    }
    let start = input.peek(size.min(HEADER + 64))?.get(HEADER..).unwrap_or_default();
    if matches!(header.kind, ANNOTATE_ROWS | ROWS_QUERY | BEGIN_LOAD | APPEND_BLOCK) || is_filler(header, start) {
        return discard(input, size);
    }
    let mut room = None;
    if size as u64 > USUAL_RECORD_BYTES {
        room = resources.room_for_record(AN_EVENT, size as u64)?;
        if room.is_none() {
            return discard(input, size);
        }
    }
    let event = input.peek(size)?.get(..size).ok_or_else(cut)?;
    each(event, &event[HEADER..size - trailer], &mut room)?;
    input.consume(size);
    Ok(())
}

fn discard(input: &mut impl Input, count: usize) -> Result<()> {
    if input.pass(count, |_| {})? { Ok(()) } else { Err(cut()) }
}

fn cut() -> Error {
    damaged("an event of the transaction is cut short")
}

/// The method and the unpacked size, from fields that each have a type, a length and a value.
fn payload_fields(fields: &mut Fields<'_>) -> Option<(u64, u64)> {
    let (mut method, mut unpacked) = (None, u64::MAX);
    loop {
        let field = packed(fields)?;
        if field == 0 {
            return Some((method?, unpacked));
        }
        let length = usize::try_from(packed(fields)?).ok()?;
        let mut value = Fields(fields.take(length)?);
        match field {
            2 => method = packed(&mut value),
            3 => unpacked = packed(&mut value)?,
            _ => {}
        }
    }
}

fn packed(fields: &mut Fields<'_>) -> Option<u64> {
    match fields.int(1)? {
        252 => fields.int(2),
        253 => fields.int(3),
        254 => fields.int(8),
        small => Some(small),
    }
}

/// How much of its output the decoder of this frame keeps. A frame of a single segment keeps all.
fn zstd_window(frame: &[u8]) -> u64 {
    const SINGLE_SEGMENT: u8 = 0x20;
    match frame {
        [_, _, _, _, flags, window, ..] if flags & SINGLE_SEGMENT == 0 => {
            (1 << (7 + (window >> 3))) * u64::from(8 + (window & 7))
        }
        _ => u64::MAX,
    }
}

struct Unpack<'a, I> {
    input: &'a mut I,
    left: usize,
    zstd: Option<&'a mut Decoder<'static>>,
    within_frame: bool,
}

impl<I: Input> Feed for Unpack<'_, I> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        while self.left > 0 || self.within_frame {
            let bytes = self.input.peek(self.left.min(1))?;
            let bytes = &bytes[..bytes.len().min(self.left)];
            let (read, written) = match &mut self.zstd {
                Some(zstd) => {
                    let status = zstd.run_on_buffers(bytes, buffer).map_err(|_| malformed("compressed transaction"))?;
                    self.within_frame = status.remaining != 0;
                    (status.bytes_read, status.bytes_written)
                }
                None => {
                    let length = bytes.len().min(buffer.len());
                    buffer[..length].copy_from_slice(&bytes[..length]);
                    (length, length)
                }
            };
            self.input.consume(read);
            self.left -= read;
            match (read, written) {
                (0, 0) => return Err(cut()),
                (_, 0) => {}
                _ => return Ok(written),
            }
        }
        Ok(0)
    }
}
