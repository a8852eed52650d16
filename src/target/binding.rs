//! Pairs the columns of a log with those of the target's table, by name.

use std::sync::Arc;

use super::catalog::Table;
use super::column::{Column, Kind, Misfit};
use super::literal::Value;
use super::zone::Zone;
use crate::model::{Cell, Cells, Flavor, Layout};

/// A table with every layout that one segment's rows have. They all have the same key.
pub struct Bound {
    pub table: Arc<Table>,
    pub bindings: Vec<Binding>,
}

pub struct Binding {
    pub id: u32,
    pub layout: Arc<Layout>,
    pub table: Arc<Table>,
    /// For each logged column, its place in the table.
    pub places: Vec<Option<usize>>,
}

impl Bound {
    pub fn new(table: &Arc<Table>, ids: &[u32], layouts: &[Arc<Layout>]) -> Self {
        let bind = |&id: &u32| {
            let layout = layouts[id as usize].clone();
            let places = layout.columns.iter().map(|column| table.column(&column.name)).collect();
            Binding { id, layout, table: table.clone(), places }
        };
        Self { table: table.clone(), bindings: ids.iter().map(bind).collect() }
    }

    #[inline]
    pub fn position(&self, layout: u32) -> usize {
        self.bindings.iter().position(|binding| binding.id == layout).unwrap_or(0)
    }

    #[inline]
    pub fn binding(&self, layout: u32) -> &Binding {
        &self.bindings[self.position(layout)]
    }

    pub fn is_keyless(&self) -> bool {
        self.bindings[0].layout.keyless
    }

    /// The places of the key's columns in the table.
    pub fn key(&self) -> Vec<usize> {
        let binding = &self.bindings[0];
        binding.layout.key.iter().filter_map(|&column| binding.places[column]).collect()
    }

    /// Whether all layouts have one key, and the table has its columns.
    pub fn has_key(&self) -> bool {
        let first = &self.bindings[0].layout;
        self.key().len() == first.key.len() && self.bindings.iter().all(|binding| binding.layout.same_key(first))
    }

    /// Whether a row can collide with another under a different key.
    pub fn has_other_unique_index(&self) -> bool {
        let key = self.key();
        let is_key = |columns: &[Option<usize>]| key.iter().all(|&column| columns.contains(&Some(column)));
        self.table
            .unique_indexes()
            .any(|index| index.prefixed || self.table.may_cover_period(index) || !is_key(&index.columns))
    }

    /// REPLACE removes whatever collides with the new row. That is only ever the key's own earlier row if the key is
    /// the one unique index and the target compares it as the source did.
    pub fn may_replace(&self) -> bool {
        let key = self.key();
        let compared_alike = |binding: &Binding| {
            let columns =
                binding.layout.key.iter().filter_map(|&at| Some((&binding.layout.columns[at], binding.column(at)?)));
            columns.into_iter().all(|(logged, column)| column.compares_bytes() || logged.collation == column.collation)
        };
        !self.is_keyless()
            && !self.has_other_unique_index()
            && self.table.unique_indexes().any(|index| index.columns.len() == key.len())
            && self.bindings.iter().all(compared_alike)
    }

    /// TiDB reads every field as UTF-8, so bytes that are gbk already could pass for other characters.
    pub fn suits_load_data(&self, flavor: Flavor) -> bool {
        let is_transcoded =
            |column: &Column| matches!(column.kind, Kind::Verbatim(_)) && column.charset().starts_with("gb");
        flavor != Flavor::TiDb || !self.table.columns.iter().any(is_transcoded)
    }

    /// Whether a warning that an expression can raise is about a generated column, and not about a logged value.
    pub fn names_only_generated(&self, message: &str) -> bool {
        let is_named = |column: &Column| {
            [format!("column '{}'", column.name), format!(".`{}`", column.name)]
                .iter()
                .any(|name| message.contains(name))
        };
        let (generated, logged): (Vec<&Column>, Vec<&Column>) =
            self.table.columns.iter().partition(|column| column.generated);
        !generated.is_empty() && !logged.into_iter().any(is_named)
    }

    /// Whether a warning names an ENUM column. Storing position 0, the invalid empty value, always gives one.
    pub fn names_an_enum(&self, message: &str) -> bool {
        let named = |column: &Column| message.contains(&format!("'{}'", column.name));
        self.table.columns.iter().any(|column| matches!(column.kind, Kind::Enum(_)) && named(column))
    }
}

impl Binding {
    #[inline]
    pub fn column(&self, logged: usize) -> Option<&Column> {
        Some(&self.table.columns[(*self.places.get(logged)?)?])
    }

    /// The columns that an INSERT names.
    pub fn written_columns(&self) -> impl Iterator<Item = &Column> {
        (0..self.places.len()).filter_map(|at| self.column(at)).filter(|column| !column.generated)
    }

    /// The cells for `written_columns`.
    #[inline]
    pub fn written_cells<'a>(&'a self, image: &'a [u8]) -> impl Iterator<Item = (&'a Column, Cell<'a>)> {
        let paired = Cells(image).enumerate().filter_map(|(at, cell)| Some((self.column(at)?, cell)));
        paired.filter(|(column, _)| !column.generated)
    }

    #[inline]
    pub fn key_values<'a>(&'a self, image: &'a [u8], zone: &'a Zone) -> impl Iterator<Item = (&'a Column, Value<'a>)> {
        self.layout.key.iter().filter_map(move |&at| {
            let column = self.column(at)?;
            Some((column, column.value(Cells(image).nth(at)?, zone)))
        })
    }

    /// Tells `found` of each column that cannot take its cell as it is.
    #[inline]
    pub fn check<'a>(
        &'a self,
        image: &'a [u8],
        zone: &Zone,
        max_bytes: u64,
        mut found: impl FnMut(&'a Column, Misfit),
    ) {
        for (column, cell) in self.written_cells(image) {
            if let Err(misfit) = column.check(cell, zone, max_bytes) {
                found(column, misfit);
            }
        }
    }
}
