//! Row records.
//!
//! ```text
//! v1    {row: {row: {start-ts, commit-ts, table, index-columns}, pre-columns: [cell], columns: [cell]}, ddl, type}
//!       cell = {column: {name, type, charset, collation, value}, flag}
//! later ff ff 00 02
//!       {row: {row: {start-ts, commit-ts, table, columns: [description], pre-columns: [description], index-columns},
//!              columns: [cell], pre-columns: [cell]}, ddl, type}
//!       cell = {column: value, value-is-empty-bytes, flag}
//! ```

use super::pack::Pack;
use super::table::{Column, Table, code};
use super::{Generation, Txn};

pub(super) const PREFIX: &[u8] = b"\xff\xff\x00\x02";

/// A cell. Its column decides how it is encoded.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    /// Integers, YEAR and BIT; the position of an ENUM; the mask of a SET.
    Int(i128),
    Float(f64),
    /// Strings and blobs; the text of a DECIMAL, date, time, JSON document or vector.
    Bytes(Vec<u8>),
}

/// A `Vec<Value>`: `row![1, "text", 2.5, b"\x00", Value::Null]`.
#[macro_export]
macro_rules! row {
    ($($value:expr),* $(,)?) => { ::std::vec::Vec::from([$($crate::log::Value::from($value)),*]) };
}

macro_rules! values_from {
    ($($($from:ty),+ => $convert:expr;)+) => {$($(
        impl From<$from> for Value {
            fn from(value: $from) -> Self {
                ($convert)(value)
            }
        }
    )+)+};
}

values_from! {
    i32, i64, u32, u64, usize => |n| Value::Int(n as i128);
    f32 => |x| Value::Float(f64::from(x));
    f64 => Value::Float;
    &str, String, &[u8] => |bytes| Value::Bytes(Vec::from(bytes));
    Vec<u8> => Value::Bytes;
}

impl<const N: usize> From<&[u8; N]> for Value {
    fn from(bytes: &[u8; N]) -> Self {
        Self::Bytes(bytes.to_vec())
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// The parts of a table's records that never change, encoded once.
#[derive(Clone, Debug)]
pub(super) struct Layout {
    name: Vec<u8>,
    descriptions: Vec<u8>,
    indexes: Vec<u8>,
    cells: Vec<CellLayout>,
    end: Vec<u8>,
}

#[derive(Clone, Debug)]
struct CellLayout {
    column: Column,
    before: Vec<u8>,
    /// For an ordinary value, and for empty bytes.
    after: [Vec<u8>; 2],
}

impl Layout {
    pub(super) fn new(table: &Table, generation: Generation) -> Self {
        let [mut name, mut descriptions, mut indexes, mut end] = [const { Vec::new() }; 4];
        let id = if generation == Generation::Ticdc854 { table.id() } else { table.physical_id() };
        name.str("table").table_name(table.schema(), table.name(), id, table.is_partitioned());

        let entries = table.index_columns(generation);
        indexes.str("index-columns").array(entries.len());
        for entry in entries {
            entry.iter().fold(indexes.array(entry.len()), |out, &offset| out.int(offset as i64));
        }

        let mut cells = Vec::new();
        descriptions.array(table.stored_columns().count());
        for (at, column) in table.columns().iter().enumerate().filter(|(_, column)| !column.is_virtual) {
            let mut description = Vec::new();
            description.str("name").str(&column.name).str("type").uint(column.code.into());
            description.str("charset").str(&column.charset).str("collation").str(&column.collation);
            descriptions.map(4).raw(&description);
            let (mut before, mut after) = (Vec::new(), [Vec::new(), Vec::new()]);
            if generation == Generation::V1 {
                before.map(2).str("column").map(5).raw(&description).str("value");
            } else {
                before.map(3).str("column");
                after[0].str("value-is-empty-bytes").bool(false);
                after[1].str("value-is-empty-bytes").bool(true);
            }
            for after in &mut after {
                after.str("flag").uint(table.flag(at, generation));
            }
            cells.push(CellLayout { column: column.clone(), before, after });
        }

        match generation {
            Generation::V1 | Generation::Ticdc857 => end.str("ddl").nil(),
            _ => end
                .str("ddl")
                .map(3)
                .str("ddl")
                .nil()
                .str("type")
                .uint(0)
                .str("table-name")
                .table_name("", "", 0, false),
        };
        end.str("type").int(1);
        Self { name, descriptions, indexes, cells, end }
    }

    fn image(&self, out: &mut Vec<u8>, generation: Generation, image: Option<&[Value]>) {
        assert!(image.is_none_or(|image| image.len() == self.cells.len()), "one value for each stored column");
        let image = image.unwrap_or_default();
        out.array(image.len());
        for (cell, value) in self.cells.iter().zip(image) {
            let empty_bytes = write_value(out.raw(&cell.before), generation, &cell.column, value);
            out.raw(&cell.after[usize::from(empty_bytes)]);
        }
    }
}

/// Returns whether the value was empty bytes.
fn write_value(out: &mut Vec<u8>, generation: Generation, column: &Column, value: &Value) -> bool {
    match *value {
        Value::Null => out.nil(),
        Value::Int(n) if column.logs_unsigned() => out.uint(n.try_into().expect("an unsigned value")),
        Value::Int(n) => out.int(n.try_into().expect("a signed value")),
        Value::Float(x) if column.code == code::FLOAT => out.raw(&[0xca]).raw(&(x as f32).to_be_bytes()),
        Value::Float(x) => out.raw(&[0xcb]).raw(&x.to_be_bytes()),
        Value::Bytes(ref bytes) => match generation {
            Generation::V1 if bytes.is_empty() => out.str(""),
            Generation::Ticdc854 if column.code == code::TIME => {
                out.str(bytes.split(|&byte| byte == b'.').next().unwrap_or_default())
            }
            Generation::Ticdc854 if column.charset != "binary" => out.str(bytes),
            _ if column.is_string() => {
                out.bin(bytes);
                return bytes.is_empty();
            }
            _ => out.str(bytes),
        },
    };
    false
}

/// Appends a row record, without its frame.
pub fn row_record(
    out: &mut Vec<u8>,
    generation: Generation,
    txn: Txn,
    table: &Table,
    old: Option<&[Value]>,
    new: Option<&[Value]>,
) {
    let layout = table.layout(generation);
    let v1 = generation == Generation::V1;
    out.raw(if v1 { b"" } else { PREFIX }).raw(b"\x83\xa3row\x83\xa3row").map(if v1 { 4 } else { 6 });
    out.str("start-ts").uint(txn.start_ts).str("commit-ts").uint(txn.commit_ts).raw(&layout.name);
    let mut images = [("columns", new), ("pre-columns", old)];
    if v1 {
        images.reverse();
    } else {
        for (key, image) in images {
            out.str(key).raw(if image.is_some() { &layout.descriptions } else { b"\x90" });
        }
    }
    out.raw(&layout.indexes);
    for (key, image) in images {
        layout.image(out.str(key), generation, image);
    }
    out.raw(&layout.end);
}
