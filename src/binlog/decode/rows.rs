//! Row events.
//!
//! After the table's id and flags come extra data (version 2 only), the count of columns, a bitmap of the columns in
//! each image, and the rows. An image is a bitmap of NULLs, with a bit for each column that it has, and the other
//! values. In a partial update the new image opens with options and, if they say so, a bit for each JSON column of the
//! table, set where the value is a list of changes.

use std::sync::Arc;

use super::bytes::bit;
use super::table_map::{Table, Tables};
use super::value::{Buffers, Fault, Form, check_size};
use super::{KEPT_BYTES, json_diff, unsupported};
use crate::binlog::event::{Fields, Format, Header, damaged, kind, malformed};
use crate::error::{Error, Result};
use crate::model::binlog::{Hint, RowEvent, RowVisitor, Rows, Shape, TransactionSink, Verb};
use crate::model::{Cell, Family, Flavor, Image, quote};

const ENDS_STATEMENT: u16 = 0x01;
const NO_FOREIGN_KEY_CHECKS: u16 = 0x02;
/// MySQL only: the rows that foreign keys cascaded to are in the log.
const CASCADES_LOGGED: u16 = 0x10;
/// The one option of a partial update.
const JSON_CHANGES: usize = 1;

/// What decoding reuses from row to row.
#[derive(Default)]
pub struct Scratch {
    old: Image,
    new: Image,
    buffers: Buffers,
}

/// The columns that an image has.
#[derive(Clone, Copy)]
struct Columns<'a> {
    bitmap: &'a [u8],
    count: usize,
}

impl<'a> Columns<'a> {
    fn read(fields: &mut Fields<'a>, width: usize) -> Option<Self> {
        let bitmap = fields.take(width.div_ceil(8))?;
        // The bits past the last column may be set.
        let spare = (width..8 * bitmap.len()).filter(|&index| bit(bitmap, index)).count();
        Some(Self { bitmap, count: bitmap.iter().map(|byte| byte.count_ones() as usize).sum::<usize>() - spare })
    }
}

pub struct RowsEvent<'a> {
    table_id: u64,
    flags: u16,
    time: u32,
    width: usize,
    /// The width and the bitmaps, as they are logged.
    columns: &'a [u8],
    old: Option<Columns<'a>>,
    new: Option<Columns<'a>>,
    partial_json: bool,
    hides_cascades: bool,
    pub compressed: bool,
    pub data: &'a [u8],
}

impl<'a> RowsEvent<'a> {
    pub fn parse(format: &Format, header: &Header, body: &'a [u8]) -> Result<Self> {
        Self::read(format, header, Fields(body)).ok_or_else(|| malformed("row event"))
    }

    fn read(format: &Format, header: &Header, mut fields: Fields<'a>) -> Option<Self> {
        let kind = header.kind;
        let (verb, has_extra) = match kind {
            kind::WRITE_ROWS_V1 | kind::WRITE_ROWS_COMPRESSED_V1 => (Verb::Insert, false),
            kind::UPDATE_ROWS_V1 | kind::UPDATE_ROWS_COMPRESSED_V1 => (Verb::Update, false),
            kind::DELETE_ROWS_V1 | kind::DELETE_ROWS_COMPRESSED_V1 => (Verb::Delete, false),
            kind::WRITE_ROWS | kind::WRITE_ROWS_COMPRESSED => (Verb::Insert, true),
            kind::UPDATE_ROWS | kind::UPDATE_ROWS_COMPRESSED | kind::PARTIAL_UPDATE_ROWS => (Verb::Update, true),
            kind::DELETE_ROWS | kind::DELETE_ROWS_COMPRESSED => (Verb::Delete, true),
            _ => return None,
        };
        let (table_id, flags) = (fields.table_id(format, kind)?, fields.int(2)? as u16);
        if has_extra {
            let length = fields.int(2)?.checked_sub(2)?;
            fields.take(length as usize)?;
        }
        let columns = fields.0;
        let width = fields.packed()?;
        let old = if verb == Verb::Insert { None } else { Some(Columns::read(&mut fields, width)?) };
        let new = if verb == Verb::Delete { None } else { Some(Columns::read(&mut fields, width)?) };
        let cascades_logged = format.flavor == Flavor::MySql && flags & CASCADES_LOGGED != 0;
        Some(Self {
            table_id,
            flags,
            time: header.timestamp,
            width,
            columns: &columns[..columns.len() - fields.0.len()],
            old,
            new,
            partial_json: kind == kind::PARTIAL_UPDATE_ROWS,
            hides_cascades: flags & NO_FOREIGN_KEY_CHECKS == 0 && !cascades_logged,
            compressed: kind >= kind::WRITE_ROWS_COMPRESSED_V1,
            data: fields.0,
        })
    }

    pub fn ends_statement(&self) -> bool {
        self.flags & ENDS_STATEMENT != 0
    }

    pub fn deliver(self, tables: &Tables, scratch: &mut Scratch, sink: &mut dyn TransactionSink) -> Result<()> {
        match tables.get(self.table_id) {
            Some((table, map_flags)) if table.shape.columns.len() == self.width => {
                sink.rows(&mut TableRows { source: Source { event: self, table }, map_flags, scratch })
            }
            // A server can end a statement with an event that names no table.
            None if self.data.is_empty() && self.ends_statement() && self.width <= 1 => Ok(()),
            None => Err(damaged("a row event has no table map before it")),
            Some((table, _)) => {
                Err(damaged("a row event and its table map differ in their columns").at(&table.shape.name))
            }
        }
    }
}

/// A column's place in an image.
enum Slot<'a> {
    Absent,
    Null,
    /// Its bytes, and those again with the length that goes before them.
    Value(Form, &'a [u8], &'a [u8]),
    JsonChanges(&'a [u8]),
}

struct Source<'a> {
    event: RowsEvent<'a>,
    table: &'a Table,
}

impl<'a> Source<'a> {
    /// Shows each column of the next image to `visit`.
    #[inline]
    fn image(
        &self,
        fields: &mut Fields<'a>,
        columns: Columns<'_>,
        has_options: bool,
        mut visit: impl FnMut(usize, Slot<'a>) -> Result<(), Fault>,
    ) -> Result<()> {
        let changed = if has_options { self.changed_documents(fields)? } else { &[] };
        let nulls = fields.take(columns.count.div_ceil(8)).ok_or_else(|| self.malformed())?;
        let whole = columns.count == self.event.width;
        let (mut present, mut documents) = (0, 0);
        for (index, codec) in self.table.codecs.iter().enumerate() {
            let is_document = codec.form == Form::Json;
            let slot = if !whole && !bit(columns.bitmap, index) {
                Slot::Absent
            } else if bit(nulls, present) {
                Slot::Null
            } else {
                let rest = fields.0;
                let bytes = codec.extent.take(fields).ok_or_else(|| self.error(index, Fault::Malformed))?;
                if is_document && bit(changed, documents) {
                    Slot::JsonChanges(bytes)
                } else {
                    Slot::Value(codec.form, bytes, &rest[..rest.len() - fields.0.len()])
                }
            };
            present += usize::from(!matches!(slot, Slot::Absent));
            documents += usize::from(is_document);
            visit(index, slot).map_err(|fault| self.error(index, fault))?;
        }
        Ok(())
    }

    fn changed_documents(&self, fields: &mut Fields<'a>) -> Result<&'a [u8]> {
        match fields.packed() {
            Some(0) => Ok(&[]),
            Some(JSON_CHANGES) => {
                let documents = self.table.codecs.iter().filter(|codec| codec.form == Form::Json).count();
                fields.take(documents.div_ceil(8)).ok_or_else(|| self.malformed())
            }
            Some(_) => Err(unsupported("a partial update has an unknown option").at(&self.table.shape.name)),
            None => Err(self.malformed()),
        }
    }

    /// The columns of a row's images, and whether each opens with options.
    fn images(&self) -> impl Iterator<Item = (Columns<'a>, bool)> {
        let (old, new) = (self.event.old, self.event.new);
        old.map(|old| (old, false)).into_iter().chain(new.map(|new| (new, self.event.partial_json)))
    }

    /// Passes only if each row can be found, and takes at least a byte.
    fn check(&self) -> Result<()> {
        let (shape, known) = (&self.table.shape, self.table.codecs.len());
        if let Some(Family::Unknown(code)) = shape.columns.get(known).map(|column| column.family) {
            return Err(self.error(known, Fault::Unsupported(format!("values of the unknown type {code}"))));
        }
        if self.images().all(|(columns, _)| columns.count == 0) {
            let cause = "a row event has no columns, so it does not tell how many rows it stands for";
            return Err(unsupported(cause).at(&shape.name));
        }
        if self.table.doubtful_times && !self.reads_as_old_times() {
            let cause = "its rows do not decode; it seems to have fractional times in the format of MariaDB 5.3, whose \
                         size the log does not give";
            return Err(unsupported(cause).at(&shape.name));
        }
        Ok(())
    }

    /// A value of another size than assumed puts all after it out of step. So every sign of that is looked for, in the
    /// whole event, before any row is given out.
    fn reads_as_old_times(&self) -> bool {
        let (mut fields, mut text) = (Fields(self.event.data), Vec::new());
        while !fields.0.is_empty() {
            for (columns, has_options) in self.images() {
                let nulls = fields.0;
                let read = self.image(&mut fields, columns, has_options, |index, slot| {
                    let sound = match slot {
                        Slot::Null => self.table.shape.columns[index].nullable,
                        Slot::Value(form, bytes, _) if form.is_old_time() => form.print(bytes, &mut text).is_some(),
                        _ => true,
                    };
                    if sound { Ok(()) } else { Err(Fault::Malformed) }
                });
                // MariaDB sets the spare bits of the bitmap of NULLs.
                if read.is_err() || !(columns.count..columns.count.next_multiple_of(8)).all(|spare| bit(nulls, spare)) {
                    return false;
                }
            }
        }
        true
    }

    #[inline]
    fn fill(
        &self,
        fields: &mut Fields<'a>,
        (columns, has_options): (Columns<'_>, bool),
        hints: &[Hint],
        image: &mut Image,
        buffers: &mut Buffers,
    ) -> Result<()> {
        image.clear();
        self.image(fields, columns, has_options, |index, slot| {
            let hint = hints[index];
            if !hint.omit {
                image.push(match slot {
                    Slot::Absent => Cell::Unknown,
                    Slot::Null => Cell::Null,
                    Slot::Value(form, bytes, _) => form.cell(bytes, hint, buffers)?,
                    Slot::JsonChanges(bytes) => json_diff::cell(bytes, &mut buffers.text)?,
                });
            }
            check_size(image.bytes())
        })
    }

    #[cold]
    fn malformed(&self) -> Error {
        malformed("row event").at(&self.table.shape.name)
    }

    #[cold]
    fn error(&self, column: usize, fault: Fault) -> Error {
        let shape = &self.table.shape;
        let name = shape.columns[column].name.as_deref().map_or_else(|| (column + 1).to_string(), quote);
        let error = match fault {
            Fault::Malformed => malformed(&format!("value of column {name}")),
            Fault::Unsupported(what) => {
                unsupported(format!("column {name} has {what}, which cannot be replayed exactly"))
            }
        };
        error.at(&shape.name)
    }
}

struct TableRows<'a> {
    source: Source<'a>,
    map_flags: u16,
    scratch: &'a mut Scratch,
}

impl Rows for TableRows<'_> {
    fn shape(&self) -> &Arc<Shape> {
        &self.source.table.shape
    }

    fn verb(&self) -> Verb {
        match (self.source.event.old, self.source.event.new) {
            (None, _) => Verb::Insert,
            (_, None) => Verb::Delete,
            _ => Verb::Update,
        }
    }

    fn is_partial(&self) -> bool {
        let event = &self.source.event;
        event.partial_json || self.source.images().any(|(columns, _)| columns.count < event.width)
    }

    fn hides_cascades(&self) -> bool {
        self.source.event.hides_cascades
    }

    fn count(&self) -> Result<u64> {
        self.source.check()?;
        let (mut fields, mut count) = (Fields(self.source.event.data), 0);
        while !fields.0.is_empty() {
            for (columns, has_options) in self.source.images() {
                self.source.image(&mut fields, columns, has_options, |_, _| Ok(()))?;
            }
            count += 1;
        }
        Ok(count)
    }

    fn raw_images(&self) -> Result<Vec<Image>> {
        self.source.check()?;
        let (mut fields, mut images) = (Fields(self.source.event.data), Vec::new());
        while !fields.0.is_empty() {
            for (columns, has_options) in self.source.images() {
                let mut image = Image::default();
                self.source.image(&mut fields, columns, has_options, |_, slot| {
                    image.push(match slot {
                        Slot::Absent | Slot::JsonChanges(_) => Cell::Unknown,
                        Slot::Null => Cell::Null,
                        Slot::Value(_, _, raw) => Cell::Bytes(raw),
                    });
                    check_size(image.bytes())
                })?;
                images.push(image);
            }
        }
        Ok(images)
    }

    fn event(&self) -> RowEvent<'_> {
        let Source { event, table } = &self.source;
        RowEvent {
            time: event.time,
            map_flags: self.map_flags,
            map: &table.map,
            verb: self.verb(),
            has_json_changes: event.partial_json,
            ends_statement: event.flags & ENDS_STATEMENT != 0,
            columns: event.columns,
            rows: event.data,
        }
    }

    fn decode(&mut self, hints: &[Hint], visit: &mut RowVisitor<'_>) -> Result<()> {
        let (source, event) = (&self.source, &self.source.event);
        source.check()?;
        if hints.len() != event.width {
            return Err(Error::internal("the hints do not match the table's columns"));
        }
        let (mut fields, mut largest) = (Fields(event.data), 0);
        let Scratch { old, new, buffers } = &mut *self.scratch;
        while !fields.0.is_empty() {
            if let Some(columns) = event.old {
                source.fill(&mut fields, (columns, false), hints, old, buffers)?;
            }
            if let Some(columns) = event.new {
                source.fill(&mut fields, (columns, event.partial_json), hints, new, buffers)?;
            }
            largest = largest.max(old.bytes().len()).max(new.bytes().len());
            visit(event.old.and(Some(old)), event.new.and(Some(new)))?;
        }
        if largest > KEPT_BYTES {
            *self.scratch = Scratch::default();
        }
        Ok(())
    }
}
