//! The target's foreign keys, kept so that a question about one table does not go through all of them.

use std::collections::btree_map::Values;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::iter::Flatten;

use crate::model::TableName;
use crate::target::objects::{Effect, ForeignKey};

#[derive(Default)]
pub struct ForeignKeys {
    by_child: BTreeMap<TableName, Vec<ForeignKey>>,
    /// By their parent.
    children: BTreeMap<TableName, BTreeSet<TableName>>,
}

/// The names in the map that belong to a schema.
pub fn in_schema<'a, T>(map: &'a BTreeMap<TableName, T>, schema: &'a str) -> impl Iterator<Item = &'a TableName> {
    map.range(TableName::of_schema(schema)..).map(|(name, _)| name).take_while(move |name| name.schema == schema)
}

impl<'a> IntoIterator for &'a ForeignKeys {
    type Item = &'a ForeignKey;
    type IntoIter = Flatten<Values<'a, TableName, Vec<ForeignKey>>>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl ForeignKeys {
    pub fn iter(&self) -> Flatten<Values<'_, TableName, Vec<ForeignKey>>> {
        self.by_child.values().flatten()
    }

    pub fn add(&mut self, key: ForeignKey) {
        self.children.entry(key.parent.clone()).or_default().insert(key.child.clone());
        self.by_child.entry(key.child.clone()).or_default().push(key);
    }

    /// Gives a table these keys in place of those that it had.
    pub fn replace(&mut self, child: &TableName, keys: Vec<ForeignKey>) {
        let old = self.of_child(child);
        if old.iter().all(|key| keys.contains(key)) && keys.iter().all(|key| old.contains(key)) {
            return;
        }
        for key in self.by_child.remove(child).into_iter().flatten() {
            let Some(siblings) = self.children.get_mut(&key.parent) else { continue };
            siblings.remove(child);
            if siblings.is_empty() {
                self.children.remove(&key.parent);
            }
        }
        for key in keys {
            self.add(key);
        }
    }

    /// Has the keys that refer to a table follow it to its new name, as InnoDB does.
    pub fn rename_parent(&mut self, from: &TableName, to: &TableName) {
        for child in self.children.get(from).cloned().into_iter().flatten() {
            let mut keys = self.of_child(&child).to_vec();
            for key in keys.iter_mut().filter(|key| key.parent == *from) {
                key.parent = to.clone();
            }
            self.replace(&child, keys);
        }
    }

    pub fn parents(&self) -> impl Iterator<Item = &TableName> {
        self.children.keys()
    }

    pub fn is_parent(&self, name: &TableName) -> bool {
        self.children.contains_key(name)
    }

    /// The parents and children in a schema.
    pub fn tables_in<'a>(&'a self, schema: &'a str) -> impl Iterator<Item = &'a TableName> {
        in_schema(&self.by_child, schema).chain(in_schema(&self.children, schema))
    }

    pub fn of_child(&self, name: &TableName) -> &[ForeignKey] {
        self.by_child.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn of_parent<'a>(&'a self, name: &'a TableName) -> impl Iterator<Item = &'a ForeignKey> {
        let children = self.children.get(name).into_iter().flatten();
        children.flat_map(|child| self.of_child(child)).filter(move |key| key.parent == *name)
    }

    /// The cascades that these changes to a table set off, however far they go.
    pub fn cascades<'a>(&'a self, name: &'a TableName, effects: impl Iterator<Item = Effect>) -> Vec<&'a ForeignKey> {
        let mut open: Vec<_> = effects.map(|effect| (name, effect)).collect();
        let mut seen = HashSet::new();
        let mut keys = Vec::new();
        while let Some((parent, effect)) = open.pop() {
            for key in self.of_parent(parent) {
                let effect = if effect == Effect::Deletes { key.on_delete } else { key.on_update };
                if effect != Effect::Nothing {
                    keys.push(key);
                    open.extend(seen.insert((&key.child, effect == Effect::Deletes)).then_some((&key.child, effect)));
                }
            }
        }
        keys
    }

    /// These tables, and all that keys join to them.
    pub fn joined_to<'a>(&'a self, names: impl Iterator<Item = &'a TableName>) -> BTreeSet<TableName> {
        let mut open: Vec<&TableName> = names.collect();
        let mut group = BTreeSet::new();
        while let Some(name) = open.pop() {
            if group.insert(name) {
                open.extend(self.of_child(name).iter().map(|key| &key.parent));
                open.extend(self.children.get(name).into_iter().flatten());
            }
        }
        group.into_iter().cloned().collect()
    }
}
