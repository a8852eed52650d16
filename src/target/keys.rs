//! Builds the WHERE clause that picks rows by key.
//!
//! A collation can take 'Oslo' and 'OSLO ' for one value. The plain comparison is there for the index, and a second
//! one on the bytes keeps a delete from hitting a row that has another key in the log.

use super::column::{Column, Kind};
use super::literal::{Value, write_hex};
use crate::model::quote;

/// Equality under the column's collation. Given `=`, or a list of one, TiDB puts the value in the column's place in the test
/// of the bytes, which then holds for every spelling.
const LOOSELY_EQUALS: &str = " <=> ";
/// Longer lists make optimizers give up on the index.
const LISTED_KEYS: usize = 2000;
const ALTERNATIVES: usize = 250;

#[derive(Default)]
pub struct Keys {
    /// The key's column, once it is known to be a single one with plain values, and its bytes if they are compared too.
    listed: Option<(String, Option<String>)>,
    plain: Vec<u8>,
    exact: Vec<u8>,
    pub count: usize,
}

fn write_bytes(value: &Value<'_>, out: &mut Vec<u8>) {
    let mut plain = Vec::new();
    value.write_plain(&mut plain);
    write_hex(&plain, out);
}

/// `write_equality` with the value as a literal.
pub(super) fn write_literal_equality(column: &Column, value: &Value<'_>, out: &mut Vec<u8>) {
    write_equality(column, value, out, |bytes, out| if bytes { write_bytes(value, out) } else { value.write_sql(out) });
}

/// `column = value`, byte for byte. `spell` writes the value, as bytes if it is told so.
pub fn write_equality(
    column: &Column,
    value: &Value<'_>,
    out: &mut Vec<u8>,
    mut spell: impl FnMut(bool, &mut Vec<u8>),
) {
    let name = quote(&column.name);
    let (before, after) = match column.kind {
        _ if *value == Value::Null => return out.extend(format!("{name} IS NULL").bytes()),
        Kind::Json => (" = CAST(", " AS JSON)"),
        _ if !column.compares_bytes() => (LOOSELY_EQUALS, ""),
        _ => (" = ", ""),
    };
    out.extend(name.bytes().chain(before.bytes()));
    spell(false, out);
    out.extend(after.bytes());
    if !column.compares_bytes() {
        out.extend(format!(" AND {} = ", column.bytes_expression()).bytes());
        spell(true, out);
    }
}

impl Keys {
    /// `single` says that the key is one column that cannot be NULL.
    #[inline]
    pub fn push<'a>(&mut self, single: bool, values: impl Iterator<Item = (&'a Column, Value<'a>)>) {
        for (at, (column, value)) in values.enumerate() {
            if single {
                let (_, exact) = self.listed.get_or_insert_with(|| {
                    (quote(&column.name), (!column.compares_bytes()).then(|| column.bytes_expression()))
                });
                value.write_sql(&mut self.plain);
                self.plain.push(b',');
                if exact.is_some() {
                    write_bytes(&value, &mut self.exact);
                    self.exact.push(b',');
                }
                continue;
            }
            self.plain.extend_from_slice(match (at, self.count) {
                (0, 0) => b"",
                (0, _) => b" OR ",
                _ => b" AND ",
            });
            write_literal_equality(column, &value, &mut self.plain);
        }
        self.count += 1;
    }

    pub fn bytes(&self) -> usize {
        self.plain.len() + self.exact.len()
    }

    pub fn is_long(&self) -> bool {
        self.count >= if self.listed.is_some() { LISTED_KEYS } else { ALTERNATIVES }
    }

    /// Writes the condition and starts a new list.
    pub fn drain_into(&mut self, out: &mut Vec<u8>) {
        match &self.listed {
            Some((name, exact)) => {
                let exact = format!(" AND {}", exact.as_deref().unwrap_or_default());
                let first = if self.count == 1 && !self.exact.is_empty() { LOOSELY_EQUALS } else { " IN " };
                for (subject, test, list) in [(name, first, &self.plain), (&exact, " IN ", &self.exact)] {
                    if let Some(list) = list.strip_suffix(b",") {
                        [subject.as_bytes(), test.as_bytes(), b"(", list, b")"]
                            .iter()
                            .for_each(|part| out.extend_from_slice(part));
                    }
                }
            }
            None => out.extend_from_slice(&self.plain),
        }
        self.plain.clear();
        self.exact.clear();
        self.count = 0;
    }
}
