//! Table maps, which say how the rows of a statement's tables are laid out.
//!
//! After the table's id and flags come its schema and name, the count of columns, a type code for each, their
//! parameters, a bitmap of the nullable ones, and optional fields of a tag, a length and a value.

use std::collections::HashMap;
use std::sync::Arc;

use super::bytes::bit;
use super::time::fraction_size;
use super::value::{Codec, Extent, Form};
use super::{decimal, unsupported};
use crate::binlog::event::{Fields, Format, kind, malformed};
use crate::error::Result;
use crate::model::binlog::{Shape, ShapedColumn, Size};
use crate::model::{Family, Flavor, TableName};

/// Servers allow 4096, and MariaDB adds a few of its own.
const MAX_COLUMNS: usize = 8192;
const CACHE_BYTES: usize = 8 << 20;
/// For the maps of one statement.
const BOUND_BYTES: usize = 64 << 20;
const BINARY_COLLATION: u32 = 63;

/// The servers' numbers for column types.
pub mod code {
    pub const TINYINT: u8 = 1;
    pub const SMALLINT: u8 = 2;
    pub const INT: u8 = 3;
    pub const FLOAT: u8 = 4;
    pub const DOUBLE: u8 = 5;
    pub const OLD_TIMESTAMP: u8 = 7;
    pub const BIGINT: u8 = 8;
    pub const MEDIUMINT: u8 = 9;
    pub const DATE: u8 = 10;
    pub const OLD_TIME: u8 = 11;
    pub const OLD_DATETIME: u8 = 12;
    pub const YEAR: u8 = 13;
    pub const VARCHAR: u8 = 15;
    pub const BIT: u8 = 16;
    pub const TIMESTAMP: u8 = 17;
    pub const DATETIME: u8 = 18;
    pub const TIME: u8 = 19;
    pub const COMPRESSED_BLOB: u8 = 140;
    pub const COMPRESSED_VARCHAR: u8 = 141;
    pub const VECTOR: u8 = 242;
    pub const JSON: u8 = 245;
    pub const DECIMAL: u8 = 246;
    pub const ENUM: u8 = 247;
    pub const SET: u8 = 248;
    pub const TINYBLOB: u8 = 249;
    pub const MEDIUMBLOB: u8 = 250;
    pub const LONGBLOB: u8 = 251;
    /// In a table map, every size of TEXT and BLOB.
    pub const BLOB: u8 = 252;
    pub const CHAR: u8 = 254;
    pub const GEOMETRY: u8 = 255;
}

/// The tags of the optional fields.
mod tag {
    pub const SIGNS: u8 = 1;
    pub const USUAL_COLLATION: u8 = 2;
    pub const COLLATIONS: u8 = 3;
    pub const NAMES: u8 = 4;
    pub const SET_LABELS: u8 = 5;
    pub const ENUM_LABELS: u8 = 6;
    pub const KEY: u8 = 8;
    pub const KEY_WITH_PREFIXES: u8 = 9;
    pub const USUAL_LABEL_COLLATION: u8 = 10;
    pub const LABEL_COLLATIONS: u8 = 11;
}

pub struct Table {
    pub shape: Arc<Shape>,
    /// Its bytes, less its id and flags.
    pub map: Arc<[u8]>,
    /// They end before the first column of an unknown type.
    pub codecs: Vec<Codec>,
    /// MariaDB logs the fractional times of its version 5.3 under the codes of the old types, which have other sizes.
    pub doubtful_times: bool,
    /// About how much memory it takes.
    weight: usize,
}

/// The tables of the present statement, and those seen lately.
#[derive(Default)]
pub struct Tables {
    cache: HashMap<Arc<[u8]>, Arc<Table>>,
    cache_weight: usize,
    /// Each with its id and its flags.
    bound: Vec<(u64, u16, Arc<Table>)>,
    bound_weight: usize,
}

impl Tables {
    pub fn bind(&mut self, format: &Format, body: &[u8]) -> Result<()> {
        let mut fields = Fields(body);
        let (Some(id), Some(flags)) = (fields.table_id(format, kind::TABLE_MAP), fields.int(2)) else {
            return Err(malformed("table map"));
        };
        let table = match self.cache.get(fields.0) {
            Some(table) => table.clone(),
            None => {
                let table = Arc::new(Table::parse(format, fields.0).ok_or_else(|| malformed("table map"))?);
                self.cache_weight += table.weight;
                if self.cache_weight > CACHE_BYTES {
                    self.cache.clear();
                    self.cache_weight = table.weight;
                }
                self.cache.insert(table.map.clone(), table.clone());
                table
            }
        };
        if self.bound_weight + table.weight > BOUND_BYTES {
            self.unbind();
            return Err(unsupported("one statement has more table maps than fit in memory")
                .with_next_step("Stop before this transaction."));
        }
        self.bound_weight += table.weight;
        self.bound.push((id, flags as u16, table));
        Ok(())
    }

    /// The table with this id, and the flags of its map.
    pub fn get(&self, id: u64) -> Option<(&Table, u16)> {
        self.bound.iter().rev().find(|(bound, ..)| *bound == id).map(|(_, flags, table)| (&**table, *flags))
    }

    /// A server gives an id to another table at any time between statements.
    pub fn unbind(&mut self) {
        self.bound.clear();
        self.bound_weight = 0;
    }
}

impl Table {
    fn parse(format: &Format, map: &[u8]) -> Option<Self> {
        let mut fields = Fields(map);
        let mut name = || Some(text(fields.counted(1)?)).filter(|_| fields.byte() == Some(0));
        let name = TableName::new(name()?, name()?);
        let codes = fields.packed_bytes().filter(|codes| (1..=MAX_COLUMNS).contains(&codes.len()))?;
        let mut parameters = Fields(fields.packed_bytes()?);
        let nullable = fields.take(codes.len().div_ceil(8))?;

        let (mut columns, mut codecs) = (Vec::with_capacity(codes.len()), Vec::with_capacity(codes.len()));
        for (index, &code) in codes.iter().enumerate() {
            // Nothing tells how many parameters an unknown type has, so the columns after it are lost as well.
            let known = if codecs.len() == index { column_type(format.flavor, code, &mut parameters) } else { None };
            codecs.extend(known.map(|(_, _, codec)| codec));
            let (family, size) =
                known.map_or((Family::Unknown(code.into()), Size::Implied), |known| (known.0, known.1));
            let nullable = bit(nullable, index);
            columns.push(ShapedColumn {
                family,
                size,
                nullable,
                unsigned: None,
                name: None,
                collation: None,
                labels: None,
            });
        }
        let all_known = codecs.len() == codes.len();
        if all_known && !parameters.0.is_empty() {
            return None;
        }

        let mut shape = Shape { name, columns, primary_key: None };
        while let Some(tag) = fields.byte() {
            let value = Fields(fields.packed_bytes()?);
            // The other fields count the columns of some types only.
            if all_known || matches!(tag, tag::NAMES | tag::KEY | tag::KEY_WITH_PREFIXES) {
                describe(&mut shape, format, tag, value)?;
            }
        }
        for column in &mut shape.columns {
            if column.family == Family::Text && column.collation == Some(BINARY_COLLATION) {
                column.family = Family::Binary;
            }
        }

        let labels: usize = shape.columns.iter().flat_map(|column| &column.labels).map(Vec::len).sum();
        let weight = 256 + 2 * map.len() + 128 * codes.len() + 48 * labels;
        let doubtful_times = format.flavor == Flavor::MariaDb && codecs.iter().any(|codec| codec.form.is_old_time());
        Some(Self { shape: Arc::new(shape), map: map.into(), codecs, doubtful_times, weight })
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// `None` for a type, or parameters, that this release does not know.
fn column_type(flavor: Flavor, code: u8, parameters: &mut Fields<'_>) -> Option<(Family, Size, Codec)> {
    let fixed = |family, size, bytes: usize, form| (family, size, Codec { extent: Extent::Fixed(bytes as u8), form });
    let counted = |family, size, width, form| (family, size, Codec { extent: Extent::Counted(width), form });
    let integer = |bytes| fixed(Family::Integer, Size::Bytes(bytes), bytes.into(), Form::Integer);
    let length_width = |most: u16| if most > 255 { 2 } else { 1 };
    let mariadb = flavor == Flavor::MariaDb;
    Some(match code {
        code::TINYINT => integer(1),
        code::SMALLINT => integer(2),
        code::MEDIUMINT => integer(3),
        code::INT => integer(4),
        code::BIGINT => integer(8),
        code::YEAR => fixed(Family::Year, Size::Implied, 1, Form::Year),
        code::FLOAT if parameters.byte()? == 4 => fixed(Family::Float, Size::Implied, 4, Form::Float),
        code::DOUBLE if parameters.byte()? == 8 => fixed(Family::Double, Size::Implied, 8, Form::Double),
        code::DECIMAL => {
            let (precision, scale) = (parameters.byte()?, parameters.byte()?);
            let (size, form) = (Size::Decimal { precision, scale }, Form::Decimal { precision, scale });
            fixed(Family::Decimal, size, decimal::size(precision, scale)?, form)
        }
        code::BIT => {
            let bits @ 1..=64 = parameters.int(1)? + 8 * parameters.int(1)? else { return None };
            fixed(Family::Bit, Size::Bits(bits as u8), bits.div_ceil(8) as usize, Form::Bit)
        }
        code::DATE => fixed(Family::Date, Size::Implied, 3, Form::Date),
        code::OLD_DATETIME => fixed(Family::DateTime, Size::Fraction(0), 8, Form::OldDateTime),
        code::OLD_TIMESTAMP => fixed(Family::Timestamp, Size::Fraction(0), 4, Form::OldTimestamp),
        code::OLD_TIME => fixed(Family::Time, Size::Fraction(0), 3, Form::OldTime),
        code::DATETIME | code::TIMESTAMP | code::TIME => {
            let digits = parameters.byte().filter(|&digits| digits <= 6)?;
            let (family, whole, form) = match code {
                code::DATETIME => (Family::DateTime, 5, Form::DateTime(digits)),
                code::TIMESTAMP => (Family::Timestamp, 4, Form::Timestamp(digits)),
                _ => (Family::Time, 3, Form::Time(digits)),
            };
            fixed(family, Size::Fraction(digits), whole + fraction_size(digits), form)
        }
        code::VARCHAR => {
            let most = parameters.int(2)? as u16;
            counted(Family::Text, Size::Varying(most.into()), length_width(most), Form::Bytes)
        }
        code::COMPRESSED_VARCHAR if mariadb => {
            // It counts the byte that says how a value is stored.
            let most = parameters.int(2)? as u16;
            counted(Family::Text, Size::Varying(most.checked_sub(1)?.into()), length_width(most), Form::Compressed)
        }
        code::CHAR => match (parameters.byte()?, parameters.byte()?) {
            (code::ENUM, bytes @ 1..=2) => fixed(Family::Enum, Size::Bytes(bytes), bytes.into(), Form::Members),
            (code::SET, bytes @ 1..=8) => fixed(Family::Set, Size::Bytes(bytes), bytes.into(), Form::Members),
            // Two bits of the type's code hold the top of the length, inverted.
            (real, low) if real | 0x30 == code::CHAR => {
                let most = u16::from(!real & 0x30) << 4 | u16::from(low);
                counted(Family::Text, Size::Fixed(most.into()), length_width(most), Form::Padded(most))
            }
            _ => return None,
        },
        _ => {
            let width = parameters.byte().filter(|width| (1..=4).contains(width))?;
            match code {
                code::BLOB => counted(Family::Text, Size::Blob(width), width, Form::Bytes),
                code::COMPRESSED_BLOB if mariadb => counted(Family::Text, Size::Blob(width), width, Form::Compressed),
                code::GEOMETRY => counted(Family::Binary, Size::Geometry, width, Form::Bytes),
                code::VECTOR if !mariadb => counted(Family::Vector, Size::Implied, width, Form::Bytes),
                code::JSON => counted(Family::Json, Size::Implied, width, Form::Json),
                _ => return None,
            }
        }
    })
}

/// Adds what one optional field says.
fn describe(shape: &mut Shape, format: &Format, tag: u8, mut value: Fields<'_>) -> Option<()> {
    let width = shape.columns.len();
    let columns = shape.columns.iter_mut();
    match tag {
        tag::SIGNS => signs(columns, format, value.0)?,
        tag::USUAL_COLLATION | tag::COLLATIONS => {
            let listed = columns.filter(|column| match column.family {
                Family::Text | Family::Vector => true,
                _ => column.size == Size::Geometry && format.flavor == Flavor::MariaDb,
            });
            collations(listed.collect(), tag == tag::USUAL_COLLATION, value)?;
        }
        tag::USUAL_LABEL_COLLATION | tag::LABEL_COLLATIONS => {
            let listed = columns.filter(|column| matches!(column.family, Family::Enum | Family::Set));
            collations(listed.collect(), tag == tag::USUAL_LABEL_COLLATION, value)?;
        }
        tag::NAMES => {
            for column in columns {
                column.name = Some(text(value.packed_bytes()?));
            }
        }
        tag::SET_LABELS | tag::ENUM_LABELS => {
            let family = if tag == tag::SET_LABELS { Family::Set } else { Family::Enum };
            for column in columns.filter(|column| column.family == family) {
                let count = value.packed().filter(|&count| count <= u16::MAX.into())?;
                column.labels = Some((0..count).map(|_| value.packed_bytes().map(Vec::from)).collect::<Option<_>>()?);
            }
        }
        tag::KEY | tag::KEY_WITH_PREFIXES => {
            let mut key = Vec::new();
            while !value.0.is_empty() {
                key.push(value.packed().filter(|&column| column < width && key.len() < width)?);
                if tag == tag::KEY_WITH_PREFIXES {
                    value.packed()?;
                }
            }
            shape.primary_key = Some(key);
        }
        _ => {}
    }
    Some(())
}

/// A bit for each numeric column, the highest first.
fn signs<'a>(columns: impl Iterator<Item = &'a mut ShapedColumn>, format: &Format, bits: &[u8]) -> Option<()> {
    use Family::{Decimal, Double, Float, Integer, Year};
    // Releases of MySQL 8.0 differ in whether YEAR has a bit, so what follows one stays unknown.
    let year_in_doubt = format.flavor == Flavor::MySql && format.version < [8, 1, 0];
    let numeric = columns.filter(|column| matches!(column.family, Integer | Year | Float | Double | Decimal));
    for (index, column) in numeric.take_while(|column| !(year_in_doubt && column.family == Year)).enumerate() {
        column.unsigned = Some(bits.get(index / 8)? & (0x80 >> (index % 8)) != 0);
    }
    Some(())
}

/// Either one for each column, or the usual one and then the place and collation of each exception.
fn collations(mut columns: Vec<&mut ShapedColumn>, with_usual: bool, mut value: Fields<'_>) -> Option<()> {
    let collation = |value: &mut Fields<'_>| u32::try_from(value.packed()?).ok();
    let usual = if with_usual { Some(collation(&mut value)?) } else { None };
    for column in &mut columns {
        column.collation = Some(usual.or_else(|| collation(&mut value))?);
    }
    while with_usual && !value.0.is_empty() {
        let column = columns.get_mut(value.packed()?)?;
        column.collation = Some(collation(&mut value)?);
    }
    value.0.is_empty().then_some(())
}
