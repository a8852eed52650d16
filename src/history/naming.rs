//! Names the columns of logged rows, and spells their values for people.
//!
//! Most binlogs give only types. The names then come from a definition that is known at some point of the log, carried
//! over the ALTERs in between as far as their text tells where each column stands.

use std::fmt::Write;

use crate::model::binlog::{Hint, Shape, Size};
use crate::model::{Cell, Family, TableName};
use crate::replay::evidence::wording;
use crate::sql::{Action, Clause, ShownColumn, ShownTable, Statement};

const LONGEST_VALUE: usize = 4096;

/// A table as a server or a backup has it.
pub struct Definition {
    pub name: TableName,
    /// The `order` of the first transaction after it.
    pub order: u64,
    pub create: Vec<u8>,
}

#[derive(Clone, Default)]
pub struct Naming {
    pub columns: Vec<ShownColumn>,
    /// The primary key's columns.
    key: Vec<String>,
}

impl Naming {
    /// For rows that committed at `order`. `ddls` are all that touch the table under any of its `names`.
    pub fn find(shape: &Shape, order: u64, ddls: &[(u64, &Statement)], definitions: &[&Definition]) -> Option<Self> {
        let period = |order: u64| ddls.partition_point(|(at, _)| *at < order);
        let mut nearest = definitions.to_vec();
        nearest.sort_by_key(|known| period(known.order).abs_diff(period(order)));
        let carried = |own: usize, known: &Definition| {
            let (naming, from) = (Self::defined(known)?, period(known.order));
            let naming = match from <= own {
                true => ddls[from..own].iter().try_fold(naming, |naming, (_, ddl)| naming.across(ddl, true)),
                false => ddls[own..from].iter().try_rfold(naming, |naming, (_, ddl)| naming.across(ddl, false)),
            };
            naming.filter(|naming| naming.columns.len() == shape.columns.len())
        };
        let known = nearest.iter().find_map(|known| carried(period(order), known));
        if shape.columns.iter().any(|column| column.name.is_none()) {
            return known;
        }
        // A redo log has names, and lacks the labels.
        let mut logged = Self::logged(shape);
        for (own, known) in logged.columns.iter_mut().zip(known.into_iter().flat_map(|naming| naming.columns)) {
            if own.name == known.name {
                *own = known;
            }
        }
        Some(logged)
    }

    /// By the log alone. A column without a name is `@1`, `@2` and so on.
    pub fn logged(shape: &Shape) -> Self {
        let columns = Vec::from_iter(shape.columns.iter().enumerate().map(|(at, column)| ShownColumn {
            name: column.name.clone().unwrap_or_else(|| format!("@{}", at + 1)),
            labels: column.labels.iter().flatten().map(|label| String::from_utf8_lossy(label).into()).collect(),
            is_binary: column.family == Family::Binary,
            ..ShownColumn::default()
        }));
        let key = shape.primary_key.iter().flatten().filter_map(|&at| Some(columns.get(at)?.name.clone())).collect();
        Self { columns, key }
    }

    fn defined(definition: &Definition) -> Option<Self> {
        let shown = ShownTable::parse(&definition.create, &definition.name.schema)?;
        Some(Self { columns: shown.columns(), key: shown.primary_key().unwrap_or_default().to_vec() })
    }

    /// On the other side of a DDL.
    fn across(mut self, ddl: &Statement, is_forwards: bool) -> Option<Self> {
        let clauses = match &ddl.action {
            Action::Alter { clauses, .. } => clauses,
            Action::Rename(_) | Action::Truncate(_) => return Some(self),
            _ => return None,
        };
        let is_placed = wording::POSITION.is_in(&ddl.sql);
        for clause in clauses {
            match (clause, is_forwards) {
                (Clause::AddColumn { name, .. }, false) | (Clause::DropColumn(name), true) => {
                    self.columns.retain(|column| !column.name.eq_ignore_ascii_case(name));
                }
                (Clause::DropColumn(_), false) => return None,
                (Clause::AddColumn { .. } | Clause::ModifyColumn(_) | Clause::RenameColumn { .. }, _) if is_placed => {
                    return None;
                }
                (Clause::AddColumn { name, .. }, true) => {
                    self.columns.push(ShownColumn { name: name.clone(), ..ShownColumn::default() });
                }
                // Its members may be others there.
                (Clause::ModifyColumn(name), _) => {
                    self.place(name).into_iter().for_each(|at| self.columns[at].labels.clear());
                }
                (Clause::RenameColumn { from, to }, _) => {
                    let (from, to) = if is_forwards { (from, to) } else { (to, from) };
                    let names = self.columns.iter_mut().map(|column| &mut column.name).chain(&mut self.key);
                    names.filter(|name| name.eq_ignore_ascii_case(from)).for_each(|name| name.clone_from(to));
                }
                _ => {}
            }
        }
        Some(self)
    }

    /// `@3` is the third, whatever its name.
    pub fn place(&self, name: &str) -> Option<usize> {
        let numbered = || name.strip_prefix('@')?.parse::<usize>().ok()?.checked_sub(1);
        let named = self.columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase());
        named.or_else(numbered).filter(|&at| at < self.columns.len())
    }

    /// Empty if the table has none, or it is not known.
    pub fn key(&self) -> Vec<usize> {
        self.key.iter().map(|name| self.place(name)).collect::<Option<_>>().unwrap_or_default()
    }

    pub fn hints(&self, shape: &Shape) -> Vec<Hint> {
        let hints = shape.columns.iter().zip(&self.columns).map(|(logged, column)| Hint {
            unsigned: logged.unsigned.unwrap_or(column.is_unsigned),
            zero_padded: column.is_binary && matches!(logged.size, Size::Fixed(_)),
            omit: false,
        });
        hints.collect()
    }
}

/// Replaces `out`. NULL is left to the caller.
pub fn spell(cell: Cell<'_>, column: &ShownColumn, family: Family, out: &mut String) {
    out.clear();
    let label = |at: u64| column.labels.get(usize::try_from(at).ok()?).map(String::as_str);
    // Writing to a string cannot fail.
    let _ = match cell {
        Cell::Null | Cell::Unknown => Ok(()),
        Cell::Unsigned(at @ 1..) if family == Family::Enum && label(at - 1).is_some() => {
            out.write_str(label(at - 1).unwrap_or_default())
        }
        Cell::Unsigned(mask) if family == Family::Set && !column.labels.is_empty() => {
            out.write_str(&Vec::from_iter((0..64).filter(|bit| mask >> bit & 1 == 1).filter_map(label)).join(","))
        }
        Cell::Unsigned(value) => out.write_str(itoa::Buffer::new().format(value)),
        Cell::Negative(value) => out.write_str(itoa::Buffer::new().format(value)),
        Cell::Float(value) => out.write_str(format!("{value:?}").trim_end_matches(".0")),
        Cell::Double(value) => out.write_str(format!("{value:?}").trim_end_matches(".0")),
        Cell::Bytes(bytes) if column.is_binary => out.write_str(&as_hex(bytes)),
        Cell::Bytes(bytes) if column.is_latin1 => {
            out.write_str(&as_text(encoding_rs::WINDOWS_1252.decode_without_bom_handling(bytes).0.as_bytes()))
        }
        Cell::Bytes(bytes) | Cell::Formula(bytes) => out.write_str(&as_text(bytes)),
    };
}

/// In hexadecimal unless it is UTF-8. A long value is cut, and ends in an ellipsis.
pub fn as_text(bytes: &[u8]) -> String {
    match std::str::from_utf8(bytes) {
        Ok(text) if text.len() <= LONGEST_VALUE => text.to_owned(),
        Ok(text) => format!("{}…", &text[..text.floor_char_boundary(LONGEST_VALUE)]),
        Err(_) => as_hex(bytes),
    }
}

fn as_hex(bytes: &[u8]) -> String {
    let digits = String::from_iter(bytes.iter().take(LONGEST_VALUE / 2).map(|byte| format!("{byte:02x}")));
    format!("0x{digits}{}", if bytes.len() > LONGEST_VALUE / 2 { "…" } else { "" })
}
