//! Spells the repairs of one table's rows as SQL.

use super::pair::{Pair, Repair};
use super::tables::LiveTable;
use crate::model::{Cell, quote};
use crate::target::column::{Column, Kind};
use crate::target::keys::write_equality;
use crate::target::literal::{Value, hex, write_hex};
use crate::target::read::Keys;
use crate::target::zone::Zone;

/// A server tries the branches of a CASE one by one.
const ROWS_A_CASE: usize = 100;
const SHORTEST_RANGE: usize = 5;

/// A repair, and the image with the key that its row has now.
#[derive(Clone, Copy)]
pub struct RowRepair<'a> {
    pub pair: &'a Pair<'a>,
    pub repair: &'a Repair,
    pub found_as: &'a [Cell<'a>],
}

#[derive(Clone, Copy)]
pub struct Speller<'a> {
    pub live: &'a LiveTable,
    pub zone: &'a Zone,
}

impl<'a> RowRepair<'a> {
    pub fn before(&self) -> &'a [Cell<'a>] {
        self.pair.before.as_deref().unwrap_or_default()
    }
}

/// Text with control characters goes in hex, so that no client or terminal changes it or acts on it.
fn write_literal(value: &Value<'_>, out: &mut Vec<u8>) {
    match value {
        Value::Text(text) if text.iter().any(u8::is_ascii_control) => {
            out.extend(hex(text).replacen("_binary", "_utf8mb4", 1).bytes())
        }
        _ => value.write_sql(out),
    }
}

impl Speller<'_> {
    fn column(&self, at: usize) -> &Column {
        &self.live.table.columns[at]
    }

    pub fn write_value(&self, at: usize, cell: Cell<'_>, out: &mut Vec<u8>) {
        write_literal(&self.column(at).value(cell, self.zone), out);
    }

    /// That these columns hold the image's values, byte for byte.
    pub fn write_holds(&self, columns: impl IntoIterator<Item = usize>, image: &[Cell<'_>], out: &mut Vec<u8>) {
        for (count, at) in columns.into_iter().enumerate() {
            out.extend_from_slice(if count == 0 { b"" } else { b" AND " });
            let value = self.column(at).value(image[at], self.zone);
            write_equality(self.column(at), &value, out, |as_bytes, out| match as_bytes {
                true => write_hex(&crate::target::read::plain(&value).unwrap_or_default(), out),
                false => write_literal(&value, out),
            });
        }
    }

    /// That columns of these names, in any table, equal the image's at `places`. Each condition begins with AND.
    pub fn write_matches(&self, names: &[String], places: &[usize], image: &[Cell<'_>], out: &mut Vec<u8>) {
        for (name, &place) in names.iter().zip(places) {
            out.extend(format!(" AND {} = ", quote(name)).bytes());
            self.write_value(place, image[place], out);
        }
    }

    /// The columns that an INSERT of this image names.
    pub fn given(&self, image: &[Cell<'_>]) -> Vec<usize> {
        (0..self.live.table.columns.len())
            .filter(|&at| !self.column(at).generated && image[at] != Cell::Unknown)
            .collect()
    }

    pub fn write_insert_head(&self, columns: &[usize], out: &mut Vec<u8>) {
        let names = Vec::from_iter(columns.iter().map(|&at| quote(&self.column(at).name))).join(",");
        out.extend(format!("INSERT INTO {} ({names}) ", self.live.table.name.quoted()).bytes());
    }

    pub fn write_values(&self, columns: &[usize], image: &[Cell<'_>], out: &mut Vec<u8>) {
        for (count, &at) in columns.iter().enumerate() {
            out.extend_from_slice(if count == 0 { b"" } else { b"," });
            self.write_value(at, image[at], out);
        }
    }

    /// Up to its WHERE. `spell` writes what a column is set to.
    pub fn write_update_head(&self, columns: &[usize], out: &mut Vec<u8>, spell: impl Fn(usize, &mut Vec<u8>)) {
        out.extend(format!("UPDATE {} SET ", self.live.table.name.quoted()).bytes());
        for (at, column) in self.live.table.columns.iter().enumerate() {
            // Left out, a column with ON UPDATE would take the present time.
            let may_tick = matches!(column.kind, Kind::Timestamp { .. } | Kind::DateTime { .. }) && !column.generated;
            if columns.contains(&at) || may_tick {
                out.extend(format!("{} = ", quote(&column.name)).bytes());
                if columns.contains(&at) {
                    spell(at, out)
                } else {
                    out.extend(quote(&column.name).bytes())
                }
                out.extend(b", ");
            }
        }
        out.truncate(out.len() - 2);
        out.extend(b" WHERE ");
    }

    /// Statements for rows that are locked, each with its semicolon.
    pub fn write_locked(&self, repairs: &[RowRepair<'_>], out: &mut Vec<u8>) {
        for alike in repairs.chunk_by(|one, other| one.repair == other.repair) {
            match alike[0].repair {
                Repair::Reinsert => self.write_inserts(alike, out),
                Repair::Remove => {
                    for some in alike.chunks(ROWS_A_CASE) {
                        out.extend(format!("DELETE FROM {} WHERE ", self.live.table.name.quoted()).bytes());
                        self.write_keys(some, out);
                    }
                }
                Repair::PutBack(columns) => {
                    alike.chunks(ROWS_A_CASE).for_each(|some| self.write_updates(columns, some, out))
                }
            }
        }
    }

    /// Ends a statement with the condition that picks these rows.
    fn write_keys(&self, rows: &[RowRepair<'_>], out: &mut Vec<u8>) {
        self.write_has_key_of(&Vec::from_iter(rows.iter().map(|row| row.found_as)), out);
        out.push(b';');
    }

    /// That a row has the key of one of these images. A server reads a range in a fraction of the time that it takes to
    /// look up each key.
    pub fn write_has_key_of(&self, images: &[&[Cell<'_>]], out: &mut Vec<u8>) {
        let (key, mut listed) = (&self.live.key, Keys::default());
        let number = |image: &[Cell<'_>]| match image[key[0]] {
            Cell::Unsigned(number) if self.is_numbered() => Some(number),
            _ => None,
        };
        let is_next = |one: &&[Cell<'_>], next: &&[Cell<'_>]| {
            number(one).zip(number(next)).is_some_and(|(one, next)| next.checked_sub(one) == Some(1))
        };
        for mut run in images.chunk_by(is_next) {
            // A scan also locks the row after its range, so the range ends before the run's last key.
            if let Some(first) = number(run[0]).filter(|_| run.len() >= SHORTEST_RANGE) {
                let (name, last) = (quote(&self.column(key[0]).name), first + (run.len() as u64 - 2));
                out.extend(format!("{name} BETWEEN {first} AND {last} OR ").bytes());
                run = &run[run.len() - 1..];
            }
            for image in run {
                let values = key.iter().map(|&at| (self.column(at), self.column(at).value(image[at], self.zone)));
                listed.push(key.len() == 1, values);
            }
        }
        listed.drain_into(out);
    }

    /// Whether the key is one integer.
    fn is_numbered(&self) -> bool {
        matches!(self.live.key[..], [at] if matches!(self.column(at).kind, Kind::Integer { .. }))
    }

    fn write_inserts(&self, rows: &[RowRepair<'_>], out: &mut Vec<u8>) {
        for alike in rows.chunk_by(|one, other| {
            one.before().iter().zip(other.before()).all(|(a, b)| (*a == Cell::Unknown) == (*b == Cell::Unknown))
        }) {
            let columns = self.given(alike[0].before());
            self.write_insert_head(&columns, out);
            for (count, row) in alike.iter().enumerate() {
                out.extend_from_slice(if count == 0 { b"VALUES (" } else { b",(" });
                self.write_values(&columns, row.before(), out);
                out.push(b')');
            }
            out.push(b';');
        }
    }

    fn write_updates(&self, columns: &[usize], rows: &[RowRepair<'_>], out: &mut Vec<u8>) {
        // A CASE brings its branches to one type, which has to change none of them.
        let is_uniform = |&at: &usize| {
            let kinds = rows
                .iter()
                .map(|row| self.column(at).value(row.before()[at], self.zone))
                .filter(|value| *value != Value::Null);
            let kinds = Vec::from_iter(
                kinds.map(|value| (!matches!(value, Value::Formula(_))).then(|| std::mem::discriminant(&value))),
            );
            let is_counted = matches!(self.column(at).kind, Kind::Bit { .. } | Kind::Set(_) | Kind::Year);
            !is_counted && kinds.iter().all(|kind| kind.is_some() && *kind == kinds[0])
        };
        let key = self.live.key[0];
        if rows.len() > 1 && self.is_numbered() && !columns.contains(&key) && columns.iter().all(is_uniform) {
            self.write_update_head(columns, out, |at, out| {
                out.extend(format!("CASE {}", quote(&self.column(key).name)).bytes());
                for row in rows {
                    out.extend(b" WHEN ");
                    self.write_value(key, row.found_as[key], out);
                    out.extend(b" THEN ");
                    self.write_value(at, row.before()[at], out);
                }
                out.extend(b" END");
            });
            return self.write_keys(rows, out);
        }
        for row in rows {
            self.write_update_head(columns, out, |at, out| self.write_value(at, row.before()[at], out));
            self.write_keys(&[*row], out);
        }
    }
}
