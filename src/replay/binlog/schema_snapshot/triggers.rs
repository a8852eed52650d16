//! The target's triggers, by their own name and by their table's.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Deref;

use super::keys::in_schema;
use crate::model::TableName;

#[derive(Clone, Default)]
pub struct Triggers {
    /// By the trigger's schema and name.
    tables: HashMap<TableName, TableName>,
    by_table: BTreeMap<TableName, BTreeSet<TableName>>,
}

pub struct TablesWithTriggers<'a>(&'a Triggers);

impl TablesWithTriggers<'_> {
    pub fn contains(&self, table: &TableName) -> bool {
        self.0.by_table.contains_key(table)
    }
}

impl Deref for Triggers {
    type Target = HashMap<TableName, TableName>;

    fn deref(&self) -> &Self::Target {
        &self.tables
    }
}

impl Triggers {
    /// `tables` has each trigger's table.
    pub fn new(tables: HashMap<TableName, TableName>) -> Self {
        let mut triggers = Self::default();
        for (name, table) in tables {
            triggers.insert(name, table);
        }
        triggers
    }

    pub fn insert(&mut self, name: TableName, table: TableName) {
        self.remove(&name);
        self.by_table.entry(table.clone()).or_default().insert(name.clone());
        self.tables.insert(name, table);
    }

    pub fn remove(&mut self, name: &TableName) {
        let Some(table) = self.tables.remove(name) else { return };
        let Some(names) = self.by_table.get_mut(&table) else { return };
        names.remove(name);
        if names.is_empty() {
            self.by_table.remove(&table);
        }
    }

    pub fn remove_all_of(&mut self, table: &TableName) {
        for name in self.by_table.remove(table).into_iter().flatten() {
            self.tables.remove(&name);
        }
    }

    pub fn rename_table(&mut self, from: &TableName, to: TableName) {
        for name in self.by_table.get(from).cloned().into_iter().flatten() {
            self.insert(name, to.clone());
        }
    }

    pub fn of_table(&self, table: &TableName) -> impl Iterator<Item = &TableName> {
        self.by_table.get(table).into_iter().flatten()
    }

    pub fn tables(&self) -> TablesWithTriggers<'_> {
        TablesWithTriggers(self)
    }

    pub fn tables_in<'a>(&'a self, schema: &'a str) -> impl Iterator<Item = &'a TableName> {
        in_schema(&self.by_table, schema)
    }
}
