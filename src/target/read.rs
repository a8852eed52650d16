//! Reads rows back by key and compares them with logged images, value by value.

use std::collections::HashMap;

use jiff::tz::Offset;

use super::binding::{Binding, Bound};
use super::column::{Column, Kind};
pub use super::keys::Keys;
use super::literal::Value;
use super::render::statement_bytes;
use super::zone::{self, Reading, Zone};
use super::{Row, Session, digest};
use crate::error::Result;
use crate::model::{Cell, Cells, Family, TableName};

/// Looks up the rows with the keys of these images, and returns what `judge` makes of each one that is there.
/// Only one row is in memory at a time.
pub async fn look_up<T: Send>(
    session: &mut Session,
    bound: &Bound,
    zone: &Zone,
    images: &[(u32, &[u8])],
    judge: impl Fn(usize, &Row) -> T + Send + Sync,
) -> Result<Vec<Option<T>>> {
    let (table, key) = (&bound.table, bound.key());
    let logged = |at: usize| bound.bindings.iter().any(|binding| binding.places.contains(&Some(at)));
    let select = |at: usize| if logged(at) { digest::select_expression(bound, at) } else { "0".into() };
    let selected: Vec<String> = (0..table.columns.len()).map(select).collect();
    let head = format!("SELECT {} FROM {} WHERE ", selected.join(","), table.name.quoted());
    let (doing, limit) = (format!("reading rows of {}", table.name), statement_bytes(session.target.max_packet));

    let target = session.target.clone();
    let turn = digest::wait_for_turn(&target, bound, images).await;
    let mut found: Vec<Option<T>> = images.iter().map(|_| None).collect();
    let (mut keys, mut wanted) = (Keys::default(), HashMap::new());
    for (at, &(layout, image)) in images.iter().enumerate() {
        let values = || bound.binding(layout).key_values(image, zone);
        keys.push(!bound.is_keyless() && key.len() == 1, values());
        let signature = values().map(|(column, value)| plain(&value).map(|text| column.comparable(&text).into_owned()));
        wanted.insert(signature.collect::<Vec<_>>(), at);
        if at + 1 < images.len() && !keys.is_long() && keys.bytes() < limit / 2 {
            continue;
        }
        let mut sql = head.clone().into_bytes();
        keys.drain_into(&mut sql);
        let visit = |judged: &mut Vec<(usize, T)>, row: Row| {
            let signature =
                key.iter().map(|&at| row.bytes(at).map(|text| table.columns[at].comparable(text).into_owned()));
            judged.extend(wanted.get(&signature.collect::<Vec<_>>()).map(|&at| (at, judge(at, &row))));
        };
        let judged =
            session.each_row(&doing, &sql, Vec::new, visit).await?.map_err(|fault| fault.into_error(&doing))?;
        judged.into_iter().for_each(|(at, judgement)| found[at] = Some(judgement));
        wanted.clear();
    }
    if turn.is_some() {
        session.close().await;
    }
    Ok(found)
}

/// The value as a server prints it; `None` for NULL.
pub fn plain(value: &Value<'_>) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    value.write_plain(&mut text);
    (*value != Value::Null).then_some(text)
}

/// One column in which a row and an image differ.
pub struct Difference<'a> {
    /// The column's number in the log.
    pub column: usize,
    pub expected: Option<Vec<u8>>,
    pub found: Option<&'a [u8]>,
}

/// Columns that the table no longer has are passed over. So are generated ones, which are the server's business, and
/// cells that the log leaves out or gives only as a formula.
pub fn differences<'a>(
    binding: &'a Binding,
    image: &'a [u8],
    row: &'a Row,
    zone: &'a Zone,
) -> impl Iterator<Item = Difference<'a>> {
    Cells(image).enumerate().filter_map(move |(at, cell)| {
        let column = binding
            .column(at)
            .filter(|column| !column.generated && !matches!(cell, Cell::Formula(_) | Cell::Unknown))?;
        let found = row.bytes(binding.places[at]?);
        if let Some(same) = digest::compare(binding, at, cell, found) {
            return (!same).then(|| Difference { column: at, expected: digest::shown(cell), found });
        }
        let expected = plain(&column.value(cell, zone));
        let same = match (expected.as_deref(), found) {
            (expected, found) if expected == found => true,
            (Some(a), Some(b)) if matches!(binding.layout.columns[at].family, Family::Json | Family::Vector) => {
                same_json(a, b)
            }
            (Some(a), Some(b)) => {
                column.comparable(a) == column.comparable(b) || is_either_passing(column, cell, b, zone)
            }
            _ => false,
        };
        (!same).then_some(Difference { column: at, expected, found })
    })
}

/// A TIMESTAMP that is logged in a repeated hour names two instants, and `found` may be either.
fn is_either_passing(column: &Column, cell: Cell<'_>, found: &[u8], zone: &Zone) -> bool {
    let (Kind::Timestamp { .. }, Cell::Bytes(logged)) = (&column.kind, cell) else { return false };
    let instant = zone::civil(found).and_then(|utc| Offset::UTC.to_timestamp(utc).ok());
    let fraction = |text: &[u8]| column.comparable(text).split(|&byte| byte == b'.').nth(1).map(<[u8]>::to_vec);
    matches!(zone.read(logged), Reading::Repeated(_))
        && instant.map(|instant| zone.offset_at(instant).to_datetime(instant)) == zone::civil(logged)
        && fraction(logged) == fraction(found)
}

/// Servers print one document differently: in spacing, in the order of keys, and in the spelling of numbers.
pub fn same_json(a: &[u8], b: &[u8]) -> bool {
    use serde_json::Value as Json;
    fn same(a: &Json, b: &Json) -> bool {
        match (a, b) {
            (Json::Number(a), Json::Number(b)) => a == b || (a.is_f64() || b.is_f64()) && a.as_f64() == b.as_f64(),
            (Json::Array(a), Json::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
            (Json::Object(a), Json::Object(b)) => {
                a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| same(a, b)))
            }
            _ => a == b,
        }
    }
    matches!((serde_json::from_slice(a), serde_json::from_slice(b)), (Ok(a), Ok(b)) if same(&a, &b))
}

pub async fn count(session: &mut Session, table: &TableName) -> Result<u64> {
    let sql = format!("SELECT COUNT(*) FROM {}", table.quoted());
    Ok(session.row(&format!("counting the rows of {table}"), sql).await?.number(0).unwrap_or(0))
}
