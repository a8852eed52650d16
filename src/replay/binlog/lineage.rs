//! Follows each table through its renames, so that a filter which selects any of its names selects all its history.
//!
//! An online schema change fills a copy under another name and swaps it in. The copy is then the selected table.

use std::collections::HashMap;

use crate::model::TableName;
use crate::sql::{Action, Clause};
use crate::target::Spelling;

/// One table, whatever it is called. A table that is dropped and created again is two.
pub type Identity = usize;

#[derive(Debug, Default)]
pub struct Life {
    pub names: Vec<TableName>,
    /// The log shows its creation.
    pub is_created: bool,
    /// The first transaction that touches it, and the first that touches it and is left out.
    pub first_touched: u64,
    pub tainted_from: Option<u64>,
    /// Another table with which it has exchanged rows.
    joined: Option<Identity>,
}

pub struct Lineage {
    spelling: Spelling,
    current: HashMap<TableName, Identity>,
    /// Every table that has had each name, in the order in which they got it.
    namesakes: HashMap<TableName, Vec<Identity>>,
    /// Schemas whose DDL was left out, with its transaction.
    tainted_schemas: HashMap<String, u64>,
    pub lives: Vec<Life>,
}

impl Lineage {
    pub fn new(spelling: Spelling) -> Self {
        Self {
            spelling,
            current: HashMap::new(),
            namesakes: HashMap::new(),
            tainted_schemas: HashMap::new(),
            lives: Vec::new(),
        }
    }

    /// The table that has this name in transaction `number`.
    pub fn identity(&mut self, name: &TableName, number: u64) -> Identity {
        *self.current.entry(self.spelling.of(name)).or_insert_with_key(|name| {
            let tainted_from = self.tainted_schemas.get(&name.schema).copied();
            self.namesakes.entry(name.clone()).or_default().push(self.lives.len());
            self.lives.push(Life { names: vec![name.clone()], first_touched: number, tainted_from, ..Life::default() });
            self.lives.len() - 1
        })
    }

    /// Once the whole range has been followed: the last table with this name that the log touches by transaction `number`.
    pub fn identity_by(&mut self, name: &TableName, number: u64) -> Identity {
        let mut namesakes = self.namesakes.get(name).into_iter().flatten().copied();
        let first = namesakes.clone().next();
        let identity = namesakes.rfind(|&identity| self.lives[identity].first_touched <= number).or(first);
        let identity = identity.unwrap_or_else(|| self.identity(name, number));
        self.lives[identity].first_touched = self.lives[identity].first_touched.min(number);
        identity
    }

    /// Taints the table that [`Self::identity_by`] gives, from transaction `from` on.
    pub fn taint_by(&mut self, name: &TableName, number: u64, from: u64) {
        let identity = self.identity_by(name, number);
        let tainted_from = &mut self.lives[identity].tainted_from;
        *tainted_from = Some(tainted_from.map_or(from, |earlier| earlier.min(from)));
    }

    /// For a schema, that is all its tables.
    pub fn taint(&mut self, name: &TableName, number: u64) {
        let identities = if name.is_schema() {
            let schema = self.spelling.of(name).schema;
            self.tainted_schemas.entry(schema.clone()).or_insert(number);
            self.current.iter().filter(|(name, _)| name.schema == schema).map(|(_, &identity)| identity).collect()
        } else {
            vec![self.identity(name, number)]
        };
        identities.into_iter().for_each(|identity| _ = self.lives[identity].tainted_from.get_or_insert(number));
    }

    /// Takes in a DDL, and returns the table behind each name that it lists, or behind each pair of a rename.
    pub fn follow(&mut self, action: &Action, number: u64) -> Vec<Identity> {
        match action {
            Action::CreateSchema { .. } | Action::AlterSchema(_) | Action::DropSchema(_) => Vec::new(),
            Action::CreateTable { name, .. } | Action::CreateView { name, .. } | Action::Recover(name) => {
                let (is_new, identity) =
                    (!self.current.contains_key(&self.spelling.of(name)), self.identity(name, number));
                self.lives[identity].is_created |= is_new;
                vec![identity]
            }
            Action::Truncate(name) => vec![self.identity(name, number)],
            Action::DropTables(names) | Action::DropViews(names) => {
                names.iter().map(|name| self.release(name, number)).collect()
            }
            Action::Rename(pairs) => pairs.iter().map(|(from, to)| self.rename(from, to, number)).collect(),
            Action::Alter { table, clauses } => {
                let identity = self.identity(table, number);
                for clause in clauses {
                    match clause {
                        Clause::RenameTo(to) => drop(self.rename(table, to, number)),
                        Clause::Exchange { with } => {
                            let other = self.identity(with, number);
                            let (own, other) = (self.root(identity), self.root(other));
                            self.lives[other].joined = (own != other).then_some(own);
                        }
                        _ => {}
                    }
                }
                vec![identity]
            }
        }
    }

    /// Ends the lives of a schema's tables, and returns those that the log has named.
    pub fn drop_schema(&mut self, schema: &TableName) -> Vec<(TableName, Identity)> {
        let schema = self.spelling.of(schema).schema;
        self.current.extract_if(|name, _| name.schema == schema).collect()
    }

    fn release(&mut self, name: &TableName, number: u64) -> Identity {
        let identity = self.identity(name, number);
        self.current.remove(&self.spelling.of(name));
        identity
    }

    fn rename(&mut self, from: &TableName, to: &TableName, number: u64) -> Identity {
        let (identity, to) = (self.release(from, number), self.spelling.of(to));
        if !self.lives[identity].names.contains(&to) {
            self.lives[identity].names.push(to.clone());
            self.namesakes.entry(to.clone()).or_default().push(identity);
        }
        self.current.insert(to, identity);
        identity
    }

    fn root(&self, identity: Identity) -> Identity {
        std::iter::successors(Some(identity), |&at| self.lives[at].joined).last().unwrap_or(identity)
    }

    /// For each table, the least `value` of it and those that it has exchanged rows with.
    pub fn shared<T: Copy + Ord>(&self, value: impl Fn(&Life) -> Option<T>) -> Vec<Option<T>> {
        let mut by_root = vec![None; self.lives.len()];
        for (identity, life) in self.lives.iter().enumerate() {
            let root = self.root(identity);
            by_root[root] = value(life).into_iter().chain(by_root[root]).min();
        }
        (0..self.lives.len()).map(|identity| by_root[self.root(identity)]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_is_swapped_in_is_selected_and_a_later_namesake_is_not() {
        let name = |table: &str| TableName::new("s", table);
        let mut lineage = Lineage::new(Spelling::Exact);
        let copy = lineage.identity(&name("_t_new"), 1);
        let swap = Action::Rename(vec![(name("t"), name("_t_old")), (name("_t_new"), name("t"))]);
        let old = lineage.follow(&swap, 2)[0];
        let namesake = lineage.identity(&name("_t_new"), 3);
        let selected = lineage.shared(|life| life.names.contains(&name("t")).then_some(()));
        assert_eq!([copy, old, namesake].map(|identity| selected[identity].is_some()), [true, true, false]);
        assert_eq!(lineage.identity(&name("t"), 4), copy);
    }
}
