//! Parses one record of any writer generation, matching keys by name and skipping unknown ones.
//!
//! A record is a MessagePack map, behind `ff ff 00 02` since tiflow v7. Its `type` selects the `row` or the `ddl`
//! half. Up to v6 each cell describes its own column; later the descriptions are an array beside the cells.

use super::pack::{Flaw, Reader};
use crate::model::{Cell, Column, Ddl, Family, FilledColumn, Image, Layout, TableName, Tso};

const VERSION_2: [u8; 4] = [0xff, 0xff, 0, 2];
/// MySQL's own limit, and TiDB's highest setting.
const MAX_COLUMNS: usize = 4096;
const MAX_INDEXES: usize = 1024;

const BINARY_FLAG: u64 = 0x01;
const HANDLE_FLAG: u64 = 0x02;
const PRIMARY_FLAG: u64 = 0x08;

/// What a record's shape tells about the release that wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Writer {
    TiflowV6,
    TiflowV7,
    Ticdc,
}

impl Writer {
    pub fn describe(self) -> &'static str {
        match self {
            Self::TiflowV6 => "tiflow v5.3 to v6.6",
            Self::TiflowV7 => "tiflow v7.0 or later, or ticdc v8.5.4",
            Self::Ticdc => "ticdc v8.5.5 or later",
        }
    }
}

#[derive(Debug)]
pub enum Record<'a> {
    Row(Row<'a>),
    Ddl(Ddl),
}

/// A part of a row record that differs between rows of one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hole {
    Start,
    Commit,
    /// A value of the old or the new image, with its column.
    Value {
        old: bool,
        column: usize,
    },
    /// The boolean that marks the value before it as empty.
    EmptyMark,
    Ignored,
}

#[derive(Clone, Debug, Default)]
struct Slot<'a> {
    name: Option<&'a str>,
    kind: u64,
    charset: &'a str,
    collation: &'a str,
    value: Cell<'a>,
    empty: bool,
    flags: u64,
}

#[derive(Debug, Default)]
struct Side<'a> {
    slots: Vec<Slot<'a>>,
    cells: usize,
    descriptions: usize,
}

#[derive(Debug, Default)]
pub struct Row<'a> {
    pub start: u64,
    pub commit: u64,
    pub name: TableName,
    pub physical_id: i64,
    /// In the order of their bytes.
    pub holes: Vec<(Hole, std::ops::Range<usize>)>,
    /// The new image, then the old.
    sides: [Side<'a>; 2],
    indexes: Vec<Vec<usize>>,
    self_describing: bool,
}

pub fn parse(payload: &[u8]) -> Result<(Record<'_>, Writer), Flaw> {
    let mut reader = Reader::new(payload);
    let versioned = payload.starts_with(&VERSION_2[..2]);
    if versioned {
        reader.rest = payload.strip_prefix(&VERSION_2).ok_or("the record's format version is not 2")?;
    }
    let mut row = Row { self_describing: !versioned, ..Row::default() };
    let (mut ddl, mut kind, mut halves) = (Ddl::default(), 0, 0);
    reader.map(|reader, key| {
        match key {
            b"row" => halves += u8::from(row.read(reader)?).min(2 - halves),
            b"ddl" => halves += u8::from(read_ddl(reader, &mut ddl)?).min(2 - halves),
            b"type" => kind = reader.unsigned()?,
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    if !reader.rest.is_empty() {
        return Err("bytes follow the end of the record");
    }
    let writer = match (versioned, halves) {
        (false, _) => Writer::TiflowV6,
        (true, 2) => Writer::TiflowV7,
        (true, _) => Writer::Ticdc,
    };
    match kind {
        1 => row.check().map(|()| (Record::Row(row), writer)),
        2 if ddl.commit.0 == 0 => Err("the DDL has no commit ts"),
        2 => Ok((Record::Ddl(ddl), writer)),
        _ => Err("the record is neither a row nor a DDL"),
    }
}

impl<'a> Row<'a> {
    fn read(&mut self, reader: &mut Reader<'a>) -> Result<bool, Flaw> {
        reader.map(|reader, key| {
            match key {
                b"row" => self.read_header(reader)?,
                b"columns" | b"pre-columns" => {
                    let old = key != b"columns";
                    self.sides[usize::from(old)].cells = reader.array(|reader, at| self.read_cell(reader, old, at))?;
                }
                _ => return Ok(false),
            }
            Ok(true)
        })
    }

    fn read_header(&mut self, reader: &mut Reader<'a>) -> Result<(), Flaw> {
        let fields = reader.map(|reader, key| {
            match key {
                b"start-ts" => self.start = self.hole(reader, Hole::Start, Reader::unsigned)?,
                b"commit-ts" => self.commit = self.hole(reader, Hole::Commit, Reader::unsigned)?,
                b"table" => self.physical_id = read_name(reader, &mut self.name)?,
                b"columns" | b"pre-columns" => {
                    let old = key != b"columns";
                    self.sides[usize::from(old)].descriptions =
                        reader.array(|reader, at| self.read_description(reader, old, at))?;
                }
                b"index-columns" => self.read_indexes(reader)?,
                _ => return Ok(false),
            }
            Ok(true)
        });
        fields.map(drop)
    }

    fn read_indexes(&mut self, reader: &mut Reader<'a>) -> Result<(), Flaw> {
        let indexes = reader.array(|reader, _| {
            let mut columns = Vec::new();
            reader.array(|reader, at| {
                columns.push(reader.unsigned()? as usize);
                if at < MAX_COLUMNS { Ok(()) } else { Err("an index has more than 4096 columns") }
            })?;
            self.indexes.push(columns);
            if self.indexes.len() <= MAX_INDEXES { Ok(()) } else { Err("the table has more than 1024 unique indexes") }
        });
        indexes.map(drop)
    }

    fn read_description(&mut self, reader: &mut Reader<'a>, old: bool, column: usize) -> Result<(), Flaw> {
        self.slot(old, column)?;
        let fields = reader.map(|reader, key| {
            match key {
                b"name" => self.slot(old, column)?.name = Some(reader.text()?),
                b"type" => self.slot(old, column)?.kind = reader.unsigned()?,
                b"charset" => self.slot(old, column)?.charset = reader.text()?,
                b"collation" => self.slot(old, column)?.collation = reader.text()?,
                b"value" if self.self_describing => self.read_value(reader, old, column)?,
                b"ApproximateBytes" => self.hole(reader, Hole::Ignored, Reader::skip)?,
                _ => return Ok(false),
            }
            Ok(true)
        });
        fields.map(drop)
    }

    fn read_cell(&mut self, reader: &mut Reader<'a>, old: bool, column: usize) -> Result<(), Flaw> {
        self.slot(old, column)?;
        let fields = reader.map(|reader, key| {
            match key {
                b"column" if self.self_describing => self.read_description(reader, old, column)?,
                b"column" => self.read_value(reader, old, column)?,
                b"value-is-empty-bytes" => {
                    self.slot(old, column)?.empty = self.hole(reader, Hole::EmptyMark, Reader::boolean)?;
                }
                b"flag" => self.slot(old, column)?.flags = reader.unsigned()?,
                _ => return Ok(false),
            }
            Ok(true)
        });
        fields.map(drop)
    }

    fn read_value(&mut self, reader: &mut Reader<'a>, old: bool, column: usize) -> Result<(), Flaw> {
        self.slot(old, column)?.value = self.hole(reader, Hole::Value { old, column }, Reader::scalar)?;
        Ok(())
    }

    fn slot(&mut self, old: bool, column: usize) -> Result<&mut Slot<'a>, Flaw> {
        let slots = &mut self.sides[usize::from(old)].slots;
        if column >= MAX_COLUMNS {
            return Err("the row has more than 4096 columns");
        }
        if slots.len() <= column {
            slots.resize(column + 1, Slot::default());
        }
        Ok(&mut slots[column])
    }

    fn hole<T>(
        &mut self,
        reader: &mut Reader<'a>,
        hole: Hole,
        read: impl FnOnce(&mut Reader<'a>) -> Result<T, Flaw>,
    ) -> Result<T, Flaw> {
        let start = reader.offset();
        let value = read(reader)?;
        if self.holes.len() > 8 * MAX_COLUMNS {
            return Err("the record repeats its keys");
        }
        self.holes.push((hole, start..reader.offset()));
        Ok(value)
    }

    fn check(&self) -> Result<(), Flaw> {
        let [new, old] = &self.sides;
        let described =
            |side: &Side| side.slots.len() == side.cells && (self.self_describing || side.descriptions == side.cells);
        let agree = |(new, old): (&Slot, &Slot)| old.name.is_none() || new.name.is_none() || new.name == old.name;
        if self.commit == 0 {
            Err("the row has no commit ts")
        } else if self.name.schema.is_empty() || self.name.table.is_empty() {
            Err("the row names no table")
        } else if new.cells + old.cells == 0 {
            Err("the row has no image")
        } else if !described(new) || !described(old) {
            Err("the row has a different number of values and of column descriptions")
        } else if new.cells > 0 && old.cells > 0 && new.cells != old.cells
            || !new.slots.iter().zip(&old.slots).all(agree)
        {
            Err("the row's old and new images have different columns")
        } else {
            Ok(())
        }
    }

    pub fn layout(&self) -> Layout {
        let slots = &self.sides[usize::from(self.sides[0].cells == 0)].slots;
        let flagged = |flag: u64| (0..slots.len()).filter(|&at| slots[at].flags & flag != 0).collect::<Vec<_>>();
        let index_of = |columns: &[usize]| {
            let same =
                |index: &&Vec<usize>| index.len() == columns.len() && columns.iter().all(|at| index.contains(at));
            self.indexes.iter().find(same).cloned()
        };
        let primary = flagged(PRIMARY_FLAG);
        // A handle that is no whole index is the stored part of an index over a virtual column, so it is not unique.
        let key =
            if primary.is_empty() { index_of(&flagged(HANDLE_FLAG)) } else { index_of(&primary).or(Some(primary)) };
        let key = key.filter(|key| !key.is_empty());
        let column = |slot: &Slot| Column {
            name: slot.name.unwrap_or_default().to_owned(),
            family: slot.family(),
            collation: slot.collation.to_owned(),
        };
        Layout {
            columns: slots.iter().map(column).collect(),
            keyless: key.is_none(),
            key: key.unwrap_or_else(|| (0..slots.len()).collect()),
            unique: self.indexes.iter().filter(|index| index.iter().all(|&at| at < slots.len())).cloned().collect(),
            old_values_optional: self.self_describing || slots.iter().all(|slot| slot.collation.is_empty()),
        }
    }

    pub fn fill(&self, old: bool, image: &mut Image) {
        image.clear();
        for slot in &self.sides[usize::from(old)].slots {
            image.push(match slot.name {
                None => Cell::Unknown,
                Some(_) if slot.empty => Cell::Bytes(b""),
                Some(_) => canonical(slot.family(), slot.value),
            });
        }
    }
}

impl Slot<'_> {
    fn family(&self) -> Family {
        let binary = if self.charset.is_empty() { self.flags & BINARY_FLAG != 0 } else { self.charset == "binary" };
        match self.kind {
            _ if self.name.is_none() => Family::Blank,
            1 | 2 | 3 | 8 | 9 => Family::Integer,
            4 => Family::Float,
            5 => Family::Double,
            7 => Family::Timestamp,
            10 | 14 => Family::Date,
            11 => Family::Time,
            12 => Family::DateTime,
            13 => Family::Year,
            16 => Family::Bit,
            225 => Family::Vector,
            245 => Family::Json,
            246 => Family::Decimal,
            247 => Family::Enum,
            248 => Family::Set,
            15 | 249..=254 if binary => Family::Binary,
            15 | 249..=254 => Family::Text,
            other => Family::Unknown(other),
        }
    }
}

/// Evens out what writers spell differently: a FLOAT as a double, and a column's default as text.
#[inline(always)]
pub fn canonical(family: Family, cell: Cell<'_>) -> Cell<'_> {
    match (family, cell) {
        (Family::Float, Cell::Double(value)) => Cell::Float(value as f32),
        (Family::Integer | Family::Year | Family::Float | Family::Double, Cell::Bytes(text)) => {
            number(family, text).unwrap_or(cell)
        }
        _ => cell,
    }
}

#[cold]
fn number(family: Family, text: &[u8]) -> Option<Cell<'static>> {
    let text = std::str::from_utf8(text).ok()?;
    match family {
        Family::Float => text.parse().map(Cell::Float).ok(),
        Family::Double => text.parse().map(Cell::Double).ok(),
        _ => text.parse().map(Cell::Unsigned).or_else(|_| text.parse().map(Cell::integer)).ok(),
    }
}

/// Reads a table's name in its present or its oldest spelling, and returns its id.
fn read_name(reader: &mut Reader<'_>, name: &mut TableName) -> Result<i64, Flaw> {
    let mut id = 0;
    reader.map(|reader, key| {
        match key {
            b"db-name" | b"schema" => reader.text()?.clone_into(&mut name.schema),
            b"tbl-name" | b"table" => reader.text()?.clone_into(&mut name.table),
            b"tbl-id" | b"table-id" => id = reader.signed()?,
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    Ok(id)
}

fn read_ddl(reader: &mut Reader<'_>, ddl: &mut Ddl) -> Result<bool, Flaw> {
    reader.map(|reader, key| {
        match key {
            b"type" => ddl.kind = reader.unsigned()?,
            b"table-name" => read_ddl_name(reader, ddl)?,
            b"ddl" => read_ddl_body(reader, ddl)?,
            // tiflow has them here, and ticdc in the body.
            b"columns" => drop(reader.array(|reader, _| read_filled_column(reader, ddl))?),
            _ => return Ok(false),
        }
        Ok(true)
    })
}

fn read_ddl_name(reader: &mut Reader<'_>, ddl: &mut Ddl) -> Result<(), Flaw> {
    let mut name = TableName::default();
    let id = read_name(reader, &mut name)?;
    ddl.other_ids.extend((id != 0).then_some(id));
    if !name.schema.is_empty() {
        ddl.name = name;
    }
    Ok(())
}

fn read_ddl_body(reader: &mut Reader<'_>, ddl: &mut Ddl) -> Result<(), Flaw> {
    let fields = reader.map(|reader, key| {
        match key {
            b"start-ts" => ddl.start = reader.unsigned()?,
            b"commit-ts" => ddl.commit = Tso(reader.unsigned()?),
            b"query" => ddl.sql = reader.bytes()?.to_vec(),
            b"seq" => ddl.sequence = reader.unsigned()?,
            b"table-info" => read_ddl_name(reader, ddl)?,
            b"block-tables" | b"blocked-tables" => ddl.blocked_ids = read_influence(reader)?,
            b"columns" => drop(reader.array(|reader, _| read_filled_column(reader, ddl))?),
            _ => return Ok(false),
        }
        Ok(true)
    });
    fields.map(drop)
}

/// The ids that an influence lists. One over a whole schema or cluster is recorded under the pseudo table 0.
fn read_influence(reader: &mut Reader<'_>) -> Result<Option<Vec<i64>>, Flaw> {
    const LISTED: i64 = 2;
    let (mut ids, mut kind) = (Vec::new(), 0);
    let present = reader.map(|reader, key| {
        match key {
            b"influence-type" => kind = reader.signed()?,
            b"tables" => drop(reader.array(|reader, _| reader.signed().map(|id| ids.push(id)))?),
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    Ok(present.then(|| if kind == LISTED { ids } else { vec![0] }))
}

fn read_filled_column(reader: &mut Reader<'_>, ddl: &mut Ddl) -> Result<(), Flaw> {
    const TIMESTAMP: u64 = 7;
    const DATETIME: u64 = 12;
    let (mut name, mut value, mut kind, mut version) = ("", None, 0, 0);
    reader.map(|reader, key| {
        match key {
            b"name" => name = reader.text()?,
            b"type" => kind = reader.unsigned()?,
            b"version" => version = reader.unsigned()?,
            b"origin_default" => {
                value = reader.clone().text().ok();
                return Ok(false);
            }
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    if let (Some(value), TIMESTAMP | DATETIME) = (value, kind) {
        let in_utc = kind == TIMESTAMP && version >= 1;
        ddl.filled_columns.push(FilledColumn { name: name.to_owned(), value: value.to_owned(), in_utc });
    }
    Ok(())
}
