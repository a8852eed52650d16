//! Turns the events inside a transaction into rows and statements. It does no I/O.
//!
//! No input makes it panic, or take memory out of proportion to the unpacked event. A value is given exactly or not at
//! all, equal values give equal cells, and no error quotes one.
//!
//! It is written by hand because `mysql_common` decodes a negative MEDIUMINT, YEAR 0000 and a negative fractional TIME
//! wrongly, and passes over MariaDB's compressed events.

mod bytes;
mod decimal;
mod inflate;
mod json;
mod json_diff;
mod query;
mod rows;
mod status;
mod table_map;
#[cfg(test)]
mod tests;
mod time;
mod value;

use inflate::Inflater;
use query::Preamble;
use rows::{RowsEvent, Scratch};
use table_map::Tables;

use super::event::{Format, Header, kind};
use crate::error::{Code, Error, Result};
use crate::model::binlog::TransactionSink;

/// Buffers that grew beyond this are not kept for the next event.
const KEPT_BYTES: usize = 1 << 20;

pub struct Decoder {
    format: Format,
    tables: Tables,
    preamble: Preamble,
    inflater: Inflater,
    unpacked: Vec<u8>,
    scratch: Scratch,
}

impl Decoder {
    pub fn new(format: &Format) -> Self {
        Self {
            format: format.clone(),
            tables: Tables::default(),
            preamble: Preamble::default(),
            inflater: Inflater::default(),
            unpacked: Vec::new(),
            scratch: Scratch::default(),
        }
    }

    /// `body` has no checksum. Events that are neither rows, statements nor the context of either are passed over.
    pub fn event(&mut self, header: &Header, body: &[u8], sink: &mut dyn TransactionSink) -> Result<()> {
        match header.kind {
            kind::TABLE_MAP => self.tables.bind(&self.format, body),
            kind::INTVAR | kind::RAND | kind::USER_VAR => self.preamble.add(header.kind, body),
            kind::QUERY | kind::QUERY_COMPRESSED | kind::EXECUTE_LOAD => {
                let preamble = std::mem::take(&mut self.preamble);
                sink.query(&query::parse(&self.format, header, body, preamble, &mut self.inflater)?)
            }
            kind if kind::is_rows(kind) => self.rows(header, body, sink),
            _ => Ok(()),
        }
    }

    /// Takes the query event that begins a transaction.
    pub fn begin(&mut self, header: &Header, body: &[u8], sink: &mut dyn TransactionSink) -> Result<()> {
        let query = query::parse(&self.format, header, body, Preamble::default(), &mut self.inflater)?;
        sink.begin(&query.context);
        sink.session(query.thread);
        Ok(())
    }

    fn rows(&mut self, header: &Header, body: &[u8], sink: &mut dyn TransactionSink) -> Result<()> {
        let mut event = RowsEvent::parse(&self.format, header, body)?;
        let ends_statement = event.ends_statement();
        if event.compressed {
            self.inflater.event(event.data, &mut self.unpacked)?;
            event.data = &self.unpacked;
        }
        let result = event.deliver(&self.tables, &mut self.scratch, sink);
        if ends_statement {
            self.tables.unbind();
        }
        if self.unpacked.capacity() > KEPT_BYTES {
            self.unpacked = Vec::new();
        }
        result
    }
}

/// What a row event that MariaDB has compressed takes once it is unpacked. 0 for any other event.
pub fn unpacked_size(format: &Format, header: &Header, body: &[u8]) -> u64 {
    if header.kind < kind::WRITE_ROWS_COMPRESSED_V1 {
        return 0;
    }
    let event = RowsEvent::parse(format, header, body).ok();
    event.and_then(|event| inflate::stated_length(event.data)).unwrap_or(0) as u64
}

/// For what is in the log intact, and cannot be replayed.
fn unsupported(cause: impl Into<String>) -> Error {
    Error::new(Code::LogUnsupported, cause, "Leave the table out with a filter, or stop before this transaction.")
}
