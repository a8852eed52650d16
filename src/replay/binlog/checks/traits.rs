//! What decides whether a table's changes can be replayed, for a table that the target has, or that the log will create.
//!
//! The second kind is known only from the texts of its DDLs. Where those leave a doubt, the table is taken to be harmless,
//! and is judged again when its turn has come.

use std::collections::{HashMap, HashSet};

use crate::model::TableName;
use crate::replay::binlog::reading::key_of;
use crate::replay::binlog::schema_snapshot::SchemaSnapshot;
use crate::replay::binlog::steps::{BinlogStep, Object};
use crate::replay::evidence::wording;
use crate::replay::preflight::triggers::renames;
use crate::sql::{self, Action, Clause};
use crate::target::Spelling;
use crate::target::catalog::Table;
use crate::target::column::{Column, Kind};

/// They read the session's language, or let its mode decide what is a date.
const SESSION_FUNCTIONS: [&str; 5] = ["date_format", "dayname", "monthname", "str_to_date", "week"];

#[derive(Clone, Debug, Default)]
pub struct Traits {
    pub has_counter: bool,
    pub has_random_default: bool,
    pub is_versioned: bool,
    /// What a stored generated column gets depends on the settings of the session that writes the row.
    pub stores_by_session: bool,
    pub cannot_roll_back: bool,
    /// The target may not keep its rows in the source's order.
    pub may_be_reordered: bool,
    /// It keeps its rows where there is room, and a restore has closed the gaps.
    is_heap: bool,
    /// In lower case.
    timestamps: HashSet<String>,
}

impl Traits {
    pub fn of(table: &Table) -> Self {
        let named = |is_wanted: &dyn Fn(&Column) -> bool| -> HashSet<String> {
            table.columns.iter().filter(|column| is_wanted(column)).map(|column| column.name.to_lowercase()).collect()
        };
        let timestamps = named(&|column| matches!(column.kind, Kind::Timestamp { .. }));
        let strings = named(&|column| matches!(column.kind, Kind::Verbatim(_) | Kind::Json));
        let is_by_session = |column: &Column| {
            let Some(words) = &column.stored_from else { return false };
            let is_date = matches!(column.kind, Kind::Date | Kind::DateTime { .. } | Kind::Timestamp { .. });
            reads_session(words, &timestamps) || is_date && words.iter().any(|word| strings.contains(word))
        };
        // A dump reads a table through an index that has all its columns, if there is one.
        let is_covered =
            table.indexes.iter().any(|index| (0..table.columns.len()).all(|at| index.columns.contains(&Some(at))));
        let is_heap = !table.can_roll_back() && !table.is_view;
        Self {
            has_counter: table.columns.iter().any(|column| column.auto_increment),
            has_random_default: table.columns.iter().any(|column| column.has_random_default),
            is_versioned: table.is_versioned,
            stores_by_session: table.columns.iter().any(is_by_session),
            cannot_roll_back: is_heap,
            may_be_reordered: is_covered && (is_heap || key_of(table).is_none()),
            is_heap,
            timestamps,
        }
    }

    /// Adds what a CREATE TABLE or an ALTER TABLE gives the table.
    fn add(&mut self, step: &BinlogStep) {
        let (Object::Tables(statement), sql) = (&step.object, &step.query.sql) else { return };
        self.has_counter |= wording::COUNTER.is_in(sql);
        self.has_random_default |= sql::has_random_default(statement);
        self.is_versioned =
            (self.is_versioned || wording::ADDS_VERSIONING.is_in(sql)) && !wording::DROPS_VERSIONING.is_in(sql);
        if wording::ENGINE.is_in(sql) {
            self.cannot_roll_back = !wording::TRANSACTIONAL_ENGINE.is_in(sql);
        }
        let columns = sql::time_use(&step.query).changes;
        self.timestamps.extend(
            columns.iter().filter(|column| column.is_timestamp == Some(true)).map(|column| column.name.clone()),
        );
        self.stores_by_session |= wording::STORED.is_in(sql)
            && columns.iter().any(|column| reads_session(&column.computed_from, &self.timestamps));
    }
}

fn reads_session(words: &[String], timestamps: &HashSet<String>) -> bool {
    words.iter().any(|word| {
        timestamps.contains(word) || sql::is_zoned_function(word) || SESSION_FUNCTIONS.contains(&word.as_str())
    })
}

/// Follows the tables' traits through the steps that are still to be taken.
pub struct Forecast<'a> {
    snapshot: &'a SchemaSnapshot,
    spelling: Spelling,
    /// Those that differ from the catalogue's.
    changed: HashMap<TableName, Traits>,
}

impl<'a> Forecast<'a> {
    pub fn new(snapshot: &'a SchemaSnapshot, spelling: Spelling) -> Self {
        Self { snapshot, spelling, changed: HashMap::new() }
    }

    pub fn of(&self, name: &TableName) -> Traits {
        match self.changed.get(&self.spelling.of(name)) {
            Some(traits) => traits.clone(),
            None => self.snapshot.catalog.table(name).map(|table| Traits::of(table)).unwrap_or_default(),
        }
    }

    fn edit(&mut self, name: &TableName, edit: impl FnOnce(&mut Traits)) {
        let mut traits = self.of(name);
        edit(&mut traits);
        self.changed.insert(self.spelling.of(name), traits);
    }

    /// The log has all the rows of this table.
    pub fn note_emptied(&mut self, name: &TableName) {
        self.edit(name, |traits| (traits.may_be_reordered, traits.is_heap) = (false, false));
    }

    pub fn note_written(&mut self, name: &TableName) {
        if self.snapshot.catalog.table(name).is_some_and(|table| !table.can_roll_back()) {
            self.edit(name, |traits| traits.may_be_reordered |= traits.is_heap);
        }
    }

    pub fn follow(&mut self, step: &BinlogStep) {
        let Some(action) = step.action() else { return };
        match action {
            Action::CreateTable { name, if_not_exists, reads } => {
                let may_keep = *if_not_exists && !wording::OR_REPLACE.is_in(&step.query.sql);
                let original = reads.first().filter(|_| sql::time_use(&step.query).is_copy);
                let mut traits = original.map(|original| self.of(original)).unwrap_or_default();
                traits.add(step);
                if !(may_keep && self.snapshot.catalog.has(name)) {
                    self.changed.insert(self.spelling.of(name), traits);
                    self.note_emptied(name);
                }
            }
            Action::Truncate(name) => self.note_emptied(name),
            Action::Alter { table, clauses } => self.edit(table, |traits| {
                if clauses.iter().any(|clause| {
                    matches!(clause, Clause::DropColumn(_) | Clause::ModifyColumn(_) | Clause::RenameColumn { .. })
                }) {
                    (traits.has_counter, traits.has_random_default, traits.stores_by_session) = (false, false, false);
                }
                traits.may_be_reordered &= !clauses.contains(&Clause::AddPrimaryKey) || traits.cannot_roll_back;
                traits.add(step);
            }),
            _ => {}
        }
        for (from, to) in renames(action) {
            self.changed.insert(self.spelling.of(to), self.of(from));
        }
    }
}
