//! Reads a logged shape by the target's table: which column each cell belongs to, and what the key is.
//!
//! Most logs give only types. That the types agree is the evidence that the table is as it was on the source then.

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::{Code, Error, Result};
use crate::model::binlog::{Hint, Shape, ShapedColumn, Size};
use crate::model::overrides::Guard;
use crate::model::{self, Family, Layout};
use crate::replay::job::Findings;
use crate::target::catalog::{Index, Table};
use crate::target::column::{Column, Kind, charset_of};

const MEND: &str =
    "Check that the target was restored from the backup that the job starts at, with the source's definitions.";

pub struct Reading {
    pub shape: Arc<Shape>,
    pub hints: Vec<Hint>,
    pub layout: Arc<Layout>,
}

/// The index that tells rows apart, if one does.
pub fn key_of(table: &Table) -> Option<&Index> {
    // A virtual column's logged value cannot be relied on, and only a primary key is sure to have none.
    let is_plain =
        |at: &Option<usize>| at.is_some_and(|at| !table.columns[at].nullable && !table.columns[at].generated);
    let usable = |index: &&Index| !index.hashed && index.columns.iter().all(is_plain);
    table.index("PRIMARY").or_else(|| table.unique_indexes().find(usable))
}

impl Reading {
    /// `None` if the rows cannot be written to the table.
    pub fn new(
        shape: &Arc<Shape>,
        table: &Table,
        collations: &HashMap<u32, String>,
        findings: &mut Findings<'_>,
    ) -> Option<Self> {
        let (name, before) = (&table.name, findings.count());
        let places = places(shape, table).map_err(|why| {
            let cause = format!("{name} is not the table that the log describes: {why}");
            findings.refuse(Error::new(Code::TargetMismatch, cause, MEND));
        });
        let (places, key) = (places.ok()?, key_of(table));
        let (mut hints, mut columns, mut kept) = (Vec::new(), Vec::new(), Vec::new());
        for (logged, place) in shape.columns.iter().zip(&places) {
            let is_needed =
                |&at: &usize| !table.columns[at].generated || key.is_some_and(|key| key.columns.contains(&Some(at)));
            let Some(at) = place.filter(is_needed) else {
                hints.push(Hint { omit: true, ..Hint::default() });
                continue;
            };
            let (column, collation) = (&table.columns[at], logged.collation.and_then(|number| collations.get(&number)));
            let family = match (logged.family, &column.kind) {
                (Family::Text, Kind::Binary { .. }) => Family::Binary,
                (family, _) => family,
            };
            let place = format!("{name}.{} is {}", column.name, column.type_text);
            match difference(logged, column, collation) {
                _ if matches!(family, Family::Unknown(_)) => {
                    let cause = format!("{place}, which this release cannot decode");
                    findings.refuse(
                        Error::new(Code::LogUnsupported, cause, "Recover the other tables.")
                            .with_remedy(name.left_out()),
                    );
                }
                _ if !column.suits(family) => {
                    let cause = format!("{place}, and the log's column is of the kind {family:?}");
                    findings.refuse(Error::new(Code::TargetMismatch, cause, MEND));
                }
                Some(Difference::Charset(charset)) => {
                    let cause = format!("{place} in {}, and the log's column is in {charset}", column.charset());
                    findings.refuse(Error::new(Code::TargetMismatch, cause, MEND));
                }
                Some(Difference::Other(what)) => {
                    let error =
                        Error::new(Code::TargetMismatch, format!("{place}, and the log's column has {what}"), MEND);
                    findings.guard(Guard::SchemaDifference.of(name), error);
                }
                None => {}
            }
            hints.push(hint(logged, column));
            // One that is not logged may be another than the target's, as after a restore into a later version.
            let collation = collation.cloned().unwrap_or_default();
            columns.push(model::Column { name: column.name.clone(), family, collation });
            kept.push(at);
        }
        let logged = |index: &Index| {
            index
                .columns
                .iter()
                .map(|&column| kept.iter().position(|&at| Some(at) == column))
                .collect::<Option<Vec<usize>>>()
        };
        let key = key.and_then(logged);
        let layout = Layout {
            keyless: key.is_none(),
            key: key.unwrap_or_else(|| (0..columns.len()).collect()),
            unique: table.unique_indexes().filter_map(logged).collect(),
            columns,
            old_values_optional: false,
        };
        (findings.count() == before).then(|| Self { shape: shape.clone(), hints, layout: Arc::new(layout) })
    }

    /// Hints that decode every column that the table stores, generated or not, and those columns. The table `is_identical`.
    pub fn stored_columns(&self, table: &Table) -> (Vec<Hint>, Vec<Column>) {
        let is_stored = |column: &Column| !column.generated || column.stored_from.is_some();
        let hint =
            |(logged, column): (&ShapedColumn, &Column)| Hint { omit: !is_stored(column), ..hint(logged, column) };
        let hints = self.shape.columns.iter().zip(&table.columns).map(hint).collect();
        (hints, table.columns.iter().filter(|column| is_stored(column)).cloned().collect())
    }
}

pub fn hint(logged: &ShapedColumn, column: &Column) -> Hint {
    let is_unsigned = matches!(column.kind, Kind::Integer { min: 0, .. });
    let zero_padded =
        matches!(logged.size, Size::Fixed(_)) && (logged.family == Family::Binary || column.collation.is_empty());
    Hint { unsigned: logged.unsigned.unwrap_or(is_unsigned), zero_padded, omit: false }
}

/// Whether the table has just the shape's columns, in their order and of their types, as row events need it to.
pub fn is_identical(shape: &Shape, table: &Table, collations: &HashMap<u32, String>) -> bool {
    let Ok(places) = places(shape, table) else { return false };
    let is_alike = |(logged, column): (&ShapedColumn, &Column)| {
        let collation = logged.collation.and_then(|number| collations.get(&number));
        let has_its_type = match (logged.family, logged.size, &column.kind) {
            (Family::Integer, _, kind) => matches!(kind, Kind::Integer { .. }),
            (Family::Year, _, kind) => *kind == Kind::Year,
            (Family::Float, _, kind) => *kind == Kind::Float,
            (Family::Json, _, kind) => *kind == Kind::Json,
            // How many bytes state the length of a value tells TEXT from MEDIUMTEXT.
            (_, Size::Blob(bytes), _) => {
                is_blob(column) && (u64::BITS - column.octets.leading_zeros()).div_ceil(8) == u32::from(bytes)
            }
            (_, Size::Varying(_), _) => column.type_text.starts_with("var"),
            (_, Size::Fixed(_), _) => !column.type_text.starts_with("var") && !is_blob(column),
            (family, ..) => column.suits(family),
        };
        has_its_type
            && (column.nullable || column.generated || !logged.nullable)
            && difference(logged, column, collation).is_none()
    };
    places.into_iter().flatten().eq(0..table.columns.len()) && shape.columns.iter().zip(&table.columns).all(is_alike)
}

fn is_blob(column: &Column) -> bool {
    column.type_text.split([' ', '(']).next().is_some_and(|name| name.ends_with("text") || name.ends_with("blob"))
}

/// Each logged column's place in the table. MariaDB's hidden columns for long unique keys have none.
fn places(shape: &Shape, table: &Table) -> Result<Vec<Option<usize>>, String> {
    let hidden = table.unique_indexes().filter(|index| index.hashed && table.can_roll_back()).count();
    let (logged, own) = (shape.columns.len(), table.columns.len());
    let is_hash = |column: &ShapedColumn| column.family == Family::Integer && column.size == Size::Bytes(8);
    if let Some(names) = shape.columns.iter().map(|column| column.name.as_ref()).collect::<Option<Vec<_>>>() {
        let place = |name: &&String| match table.column(name) {
            None if !name.starts_with("DB_ROW_HASH_") => Err(format!("it has no column {name}")),
            place => Ok(place),
        };
        names.iter().map(place).collect()
    } else if logged == own || logged == own + hidden && shape.columns[own..].iter().all(is_hash) {
        Ok((0..logged).map(|at| (at < own).then_some(at)).collect())
    } else {
        Err(format!("it has {own} columns, and the log's rows have {logged}"))
    }
}

enum Difference<'a> {
    /// The bytes would mean other text.
    Charset(&'a str),
    Other(String),
}

fn difference<'a>(logged: &ShapedColumn, column: &Column, collation: Option<&'a String>) -> Option<Difference<'a>> {
    let charset = collation.map(|collation| charset_of(collation)).filter(|_| !column.collation.is_empty());
    if let Some(charset) =
        charset.filter(|&charset| charset != column.charset() && (charset, column.charset()) != ("utf8mb3", "utf8mb4"))
    {
        return Some(Difference::Charset(charset));
    }
    let bits = |max: u64| u64::BITS - max.leading_zeros();
    let other = |is_same: bool, what: String| (!is_same).then_some(Difference::Other(what));
    match (logged.size, &column.kind) {
        (Size::Bytes(bytes), &Kind::Integer { min, max }) => {
            other(bits(max).div_ceil(8) == u32::from(bytes), format!("{bytes} bytes")).or_else(|| {
                other(logged.unsigned.is_none_or(|unsigned| unsigned == (min == 0)), "another signedness".into())
            })
        }
        (Size::Bits(count), &Kind::Bit { max }) => other(bits(max) == u32::from(count), format!("{count} bits")),
        (Size::Decimal { precision, scale }, &Kind::Decimal { whole, scale: own, .. }) => {
            other((whole + own, own) == (precision.into(), scale.into()), format!("the digits ({precision},{scale})"))
        }
        (Size::Fraction(count), &(Kind::DateTime { digits } | Kind::Timestamp { digits } | Kind::Time { digits })) => {
            other(digits == usize::from(count), format!("{count} digits after the seconds"))
        }
        // A compressed column has one byte more.
        (Size::Fixed(bytes) | Size::Varying(bytes), _) if column.octets != u64::MAX => other(
            column.octets.abs_diff(bytes.into()) <= u64::from(column.type_text.contains("COMPRESSED")),
            format!("room for {bytes} bytes"),
        ),
        (_, Kind::Enum(own) | Kind::Set(own)) => {
            // The target gives its labels in UTF-8, and the log in the column's character set.
            let is_alike = |(own, logged): (&String, &Vec<u8>)| {
                own.as_bytes() == logged || !logged.iter().all(u8::is_ascii_alphanumeric)
            };
            let agree = |labels: &Vec<Vec<u8>>| labels.len() == own.len() && own.iter().zip(labels).all(is_alike);
            other(logged.labels.as_ref().is_none_or(agree), "other members".into())
        }
        _ => None,
    }
}
