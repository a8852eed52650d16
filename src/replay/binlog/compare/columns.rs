//! Pairs the cells of an earlier time's rows with today's columns, and leaves out whatever cannot be paired for certain.

use crate::model::binlog::{Hint, Query, Shape, ShapedColumn, Size};
use crate::model::{Cell, Family, Image};
use crate::replay::evidence::wording;
use crate::sql::Clause;
use crate::target::catalog::Table;
use crate::target::column::{Column, Kind, Legible};

/// What later DDLs have done to a column's values.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Values {
    Kept,
    /// Once, by a statement that fails where it would cut one.
    Converted,
    Lost,
}

#[derive(Clone)]
struct Survivor {
    /// At that time, in lower case.
    name: String,
    /// In today's table.
    place: usize,
    values: Values,
}

/// Those of a table's columns at some time that it still has.
#[derive(Clone, Default)]
pub struct Columns {
    /// In their order.
    survivors: Vec<Survivor>,
    /// How many more it had, at places that no DDL tells.
    others: usize,
    /// Some have another definition or another place today.
    has_redefined: bool,
}

/// What has become of a logged column.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ColumnFate {
    /// Today's column at this place holds its values as they were.
    Kept(usize),
    /// The server works it out.
    Derived,
    /// It was dropped or redefined, or nothing tells which it is.
    Lost,
}

/// How to decode the rows of one shape, and where their cells go.
pub struct Pairing {
    pub hints: Vec<Hint>,
    /// For each of today's columns, its cell in a decoded image and whether it was converted since.
    cells: Vec<Option<(usize, bool)>>,
}

impl Columns {
    pub fn of(table: &Table) -> Self {
        let survivor = |(place, column): (usize, &Column)| Survivor {
            name: column.name.to_lowercase(),
            place,
            values: Values::Kept,
        };
        Self { survivors: table.columns.iter().enumerate().map(survivor).collect(), others: 0, has_redefined: false }
    }

    /// The columns before an ALTER TABLE.
    pub fn before(&self, clauses: &[Clause], query: &Query, today: &Table) -> Self {
        let is_strict = query.context.sql_mode.iter().any(|mode| mode.starts_with("STRICT_"));
        let convert = |survivor: &mut Survivor| {
            survivor.values =
                if survivor.values == Values::Kept && is_strict { Values::Converted } else { Values::Lost }
        };
        let dropped = clauses.iter().filter(|clause| matches!(clause, Clause::DropColumn(_))).count();
        let mut before =
            Self { survivors: Vec::new(), others: self.others + dropped, has_redefined: self.has_redefined };
        let added = clauses.iter().filter_map(|clause| match clause {
            Clause::AddColumn { name, .. } => Some(name.to_lowercase()),
            _ => None,
        });
        let added: Vec<String> = added.collect();
        let survives = |name: &&String| self.survivors.iter().any(|survivor| survivor.name == **name);
        before.others = before.others.saturating_sub(added.len() - added.iter().filter(survives).count());
        let converts_text = wording::CONVERT.is_in(&query.sql);
        for mut survivor in self.survivors.iter().filter(|survivor| !added.contains(&survivor.name)).cloned() {
            let redefinition = clauses.iter().find_map(|clause| match clause {
                Clause::ModifyColumn(name) if name.to_lowercase() == survivor.name => Some((name, true)),
                Clause::RenameColumn { from, to } if to.to_lowercase() == survivor.name => {
                    Some((from, wording::CHANGE.is_in(&query.sql)))
                }
                _ => None,
            });
            let is_redefined = redefinition.is_some_and(|(_, is_redefined)| is_redefined);
            if is_redefined || converts_text && !today.columns[survivor.place].collation.is_empty() {
                convert(&mut survivor);
                before.has_redefined = true;
            }
            survivor.name = redefinition.map_or(survivor.name, |(name, _)| name.to_lowercase());
            if is_redefined && wording::POSITION.is_in(&query.sql) {
                before.others += 1;
            } else {
                before.survivors.push(survivor);
            }
        }
        before
    }

    /// Clears the flag of each of today's columns whose value this shape's rows do not give as it is.
    pub fn note_logged(&self, shape: &Shape, table: &Table, always_logged: &mut [bool]) {
        let Some(pairing) = self.pair(shape, table) else { return };
        for (flag, cell) in always_logged.iter_mut().zip(pairing.cells) {
            *flag &= cell.is_some_and(|(_, is_converted)| !is_converted);
        }
    }

    /// `None` if the table cannot be the one that the shape describes.
    pub fn pair(&self, shape: &Shape, table: &Table) -> Option<Pairing> {
        let mut paired: Vec<Option<&Survivor>> = vec![None; shape.columns.len()];
        for (survivor, at) in self.survivors.iter().zip(self.positions(shape, table)?) {
            let Some(at) = at else { continue };
            let column = &table.columns[survivor.place];
            match (suits(&shape.columns[at], column), survivor.values) {
                (false, Values::Kept) => return None,
                (false, _) | (_, Values::Lost) => {}
                // A virtual column's logged value cannot be relied on, and only a primary key is sure to have none.
                _ if column.generated && !is_in_primary_key(survivor.place, table) => {}
                _ => paired[at] = Some(survivor),
            }
        }
        let mut pairing = Pairing { hints: Vec::new(), cells: vec![None; table.columns.len()] };
        let mut decoded = 0;
        for (logged, survivor) in shape.columns.iter().zip(paired) {
            let Some(survivor) = survivor else {
                pairing.hints.push(Hint { omit: true, ..Hint::default() });
                continue;
            };
            let column = &table.columns[survivor.place];
            let is_converted = survivor.values == Values::Converted;
            let is_unsigned = !is_converted && matches!(column.kind, Kind::Integer { min: 0, .. });
            let is_binary = logged.family == Family::Binary || column.collation.is_empty();
            let zero_padded = matches!(logged.size, Size::Fixed(_)) && is_binary;
            pairing.hints.push(Hint { unsigned: logged.unsigned.unwrap_or(is_unsigned), zero_padded, omit: false });
            pairing.cells[survivor.place] = Some((decoded, is_converted));
            decoded += 1;
        }
        Some(pairing)
    }

    /// Each logged column's fate, and whether a row gives all that is left of it today. `None` as for `pair`.
    pub fn fates(&self, shape: &Shape, table: &Table) -> Option<(Vec<ColumnFate>, bool)> {
        let is_hidden = |(at, logged): (usize, &ShapedColumn)| match &logged.name {
            Some(name) => name.starts_with("DB_ROW_HASH_"),
            None => at >= self.survivors.len() + self.others,
        };
        let hidden = shape.columns.iter().enumerate().map(is_hidden);
        let mut fates =
            Vec::from_iter(hidden.map(|is_hidden| if is_hidden { ColumnFate::Derived } else { ColumnFate::Lost }));
        let mut is_whole = !self.has_redefined;
        for (survivor, at) in self.survivors.iter().zip(self.positions(shape, table)?) {
            let column = &table.columns[survivor.place];
            is_whole &= at.is_some() || column.generated;
            let Some(at) = at.filter(|_| survivor.values == Values::Kept) else { continue };
            let logged = &shape.columns[at];
            fates[at] = match column.generated && !is_in_primary_key(survivor.place, table) {
                true => ColumnFate::Derived,
                false if is_alike(logged, column) || logged.name.is_some() && suits(logged, column) => {
                    ColumnFate::Kept(survivor.place)
                }
                false => return None,
            };
        }
        Some((fates, is_whole))
    }

    /// Each survivor's place in the shape, where that is certain.
    fn positions(&self, shape: &Shape, table: &Table) -> Option<Vec<Option<usize>>> {
        let logged = &shape.columns;
        if let Some(names) = logged.iter().map(|column| column.name.as_ref()).collect::<Option<Vec<_>>>() {
            let names: Vec<String> = names.into_iter().map(|name| name.to_lowercase()).collect();
            let position = |survivor: &Survivor| names.iter().position(|name| *name == survivor.name);
            let positions: Vec<Option<usize>> = self.survivors.iter().map(position).collect();
            let own = names.iter().filter(|name| !name.starts_with("db_row_hash_")).count();
            return (own <= positions.iter().flatten().count() + self.others).then_some(positions);
        }
        // MariaDB logs a hidden column for each long unique key, after the others.
        let is_hash = |column: &ShapedColumn| column.family == Family::Integer && column.size == Size::Bytes(8);
        let own = self.survivors.len() + self.others;
        let (logged, hidden) = logged.split_at_checked(own)?;
        if !hidden.iter().all(is_hash) {
            return None;
        }
        if self.others == 0 {
            return Some((0..own).map(Some).collect());
        }
        // Every pairing that keeps the order lies between the earliest and the latest.
        let is_like = |survivor: &Survivor, at: usize| {
            survivor.values != Values::Kept || is_alike(&logged[at], &table.columns[survivor.place])
        };
        let mut forwards = 0..own;
        let earliest = self.survivors.iter().map(|survivor| forwards.find(|&at| is_like(survivor, at)));
        let earliest: Vec<Option<usize>> = earliest.collect();
        let mut backwards = (0..own).rev();
        let latest = self.survivors.iter().rev().map(|survivor| backwards.find(|&at| is_like(survivor, at)));
        let latest: Vec<Option<usize>> = latest.collect();
        let is_whole = earliest.iter().all(Option::is_some);
        let agreed = earliest.into_iter().zip(latest.into_iter().rev());
        Some(agreed.map(|(first, last)| first.filter(|_| is_whole && first == last)).collect())
    }
}

fn is_in_primary_key(place: usize, table: &Table) -> bool {
    table.index("PRIMARY").is_some_and(|key| key.columns.contains(&Some(place)))
}

fn suits(logged: &ShapedColumn, column: &Column) -> bool {
    column.suits(logged.family) || logged.family == Family::Text && matches!(column.kind, Kind::Binary { .. })
}

/// Whether a column that no DDL has touched can be this logged one.
fn is_alike(logged: &ShapedColumn, column: &Column) -> bool {
    let has_its_size = match (logged.size, &column.kind) {
        (Size::Bytes(bytes), Kind::Integer { max, .. }) => {
            (u64::BITS - max.leading_zeros()).div_ceil(8) == u32::from(bytes)
        }
        (Size::Fixed(bytes) | Size::Varying(bytes), _) if column.octets != u64::MAX => {
            column.octets.abs_diff(bytes.into()) <= 1
        }
        _ => true,
    };
    // A generated column's is not reported alike everywhere.
    suits(logged, column) && has_its_size && (column.generated || logged.nullable == column.nullable)
}

impl Pairing {
    /// A decoded image's value for today's column at `place`. `None` if the column is not paired, or if its conversion may
    /// have changed the value. `Cell::Unknown` means that the image leaves it out.
    pub fn cell<'a>(&self, image: &'a Image, place: usize, table: &Table) -> Option<Cell<'a>> {
        let (at, is_converted) = self.cells[place]?;
        let cell = image.cell(at);
        let column = &table.columns[place];
        let is_kept = match (cell, &column.kind) {
            _ if !is_converted => true,
            (Cell::Unknown, _) => true,
            // The log may not say that it was unsigned, and AUTO_INCREMENT renumbers a zero.
            (Cell::Unsigned(value), Kind::Integer { .. }) => value > 0 || !column.auto_increment,
            (Cell::Bytes(text), Kind::Verbatim(Legible::Utf8 | Legible::Ascii | Legible::Converted)) => {
                text.iter().all(|byte| matches!(byte, b' '..=b'~')) && !text.ends_with(b" ") && text.len() < 256
            }
            _ => false,
        };
        is_kept.then_some(cell)
    }
}
