//! Understands DDL text far enough to say which tables it touches and to make it run on another kind of server.
//!
//! The text is bytes, as the source logged it. Nothing here does I/O or recurses on its input, and a statement
//! whose tables cannot be found is an error, never a guess.

mod alter;
mod amend;
mod charset;
mod column;
mod cursor;
mod definition;
mod draft;
mod lexer;
mod logged;
mod outline;
pub mod rewrite;
mod script;
mod shown;
#[cfg(test)]
mod tests;
mod tokens;
mod view;

pub use logged::{
    Body, ColumnChange, Dml, Filling, Logged, TimeUse, Verbs, accounts, classify, definer, fills_by_chance,
    has_random_default, is_random, is_zoned_function, narrowed, program, replaces_schema, schema_defaults, tidb_type,
    time_use, with_prefix, words,
};
pub use rewrite::rewrite;
pub use script::Script;
pub use shown::{ShownColumn, ShownKey, ShownTable};

use crate::model::{Flavor, TableName};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Statement {
    /// As logged, comments included, without the `;`.
    pub sql: Vec<u8>,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    CreateSchema {
        name: String,
        if_not_exists: bool,
    },
    DropSchema(String),
    AlterSchema(String),
    CreateTable {
        name: TableName,
        if_not_exists: bool,
        reads: Vec<TableName>,
    },
    DropTables(Vec<TableName>),
    Truncate(TableName),
    /// Old and new names, in the order in which they take effect.
    Rename(Vec<(TableName, TableName)>),
    /// TiDB's RECOVER TABLE or FLASHBACK TABLE, with the name that the table comes back under.
    Recover(TableName),
    CreateView {
        name: TableName,
        or_replace: bool,
        reads: Vec<TableName>,
    },
    DropViews(Vec<TableName>),
    /// Also CREATE INDEX and DROP INDEX.
    Alter {
        table: TableName,
        clauses: Vec<Clause>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Clause {
    AddColumn {
        name: String,
        /// Existing rows get the time at which the statement runs.
        clock_default: bool,
    },
    DropColumn(String),
    ModifyColumn(String),
    RenameColumn {
        from: String,
        to: String,
    },
    AddIndex {
        name: Option<String>,
        /// An expression stands here as an empty name.
        columns: Vec<String>,
        unique: bool,
    },
    DropIndex(String),
    RenameIndex {
        from: String,
        to: String,
    },
    AddPrimaryKey,
    DropPrimaryKey,
    AddForeignKey {
        name: Option<String>,
        parent: TableName,
    },
    DropForeignKey(String),
    AddPartitions(Vec<String>),
    DropPartitions(Vec<String>),
    /// Empty for ALL.
    TruncatePartitions(Vec<String>),
    ReorganizePartitions {
        from: Vec<String>,
        to: Vec<String>,
    },
    /// Also MariaDB's CONVERT PARTITION and CONVERT TABLE, which create or drop the other table.
    Exchange {
        with: TableName,
    },
    RenameTo(TableName),
    /// Running it twice equals running it once.
    Repeatable,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    pub flavor: Flavor,
    /// VECTOR columns become LONGTEXT.
    pub vectors_as_text: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rewritten {
    /// One statement, with no `;` and no open comment at its end; `None` if nothing is left to run.
    pub sql: Option<Vec<u8>>,
    /// One line for each change.
    pub notes: Vec<String>,
}

/// Splits a logged query into its statements. Names without a schema get `default_schema`.
pub fn parse(sql: &[u8], default_schema: &str) -> Result<Vec<Statement>, String> {
    let statements = tokens::split(sql)?.into_iter().map(|sql| {
        let action = outline::outline(&tokens::Text::lex(sql)?, default_schema)?.0;
        let statement = Statement { sql: sql.to_vec(), action };
        match statement.tables().into_iter().chain(statement.reads()).find(|name| name.schema.is_empty()) {
            Some(name) if name.is_schema() => Err("neither the statement nor the log names the schema".to_owned()),
            Some(name) => Err(format!("neither the statement nor the log names the schema of `{}`", name.table)),
            None => Ok(statement),
        }
    });
    let statements = statements.collect::<Result<Vec<_>, _>>()?;
    if statements.is_empty() { Err("the text holds no statement".to_owned()) } else { Ok(statements) }
}

impl Statement {
    /// Everything that the statement changes, under old and new names, each once.
    pub fn tables(&self) -> Vec<TableName> {
        distinct(match &self.action {
            Action::CreateSchema { name, .. } | Action::DropSchema(name) | Action::AlterSchema(name) => {
                vec![TableName::of_schema(name)]
            }
            Action::CreateTable { name, .. }
            | Action::CreateView { name, .. }
            | Action::Truncate(name)
            | Action::Recover(name) => vec![name.clone()],
            Action::DropTables(names) | Action::DropViews(names) => names.clone(),
            Action::Rename(pairs) => pairs.iter().flat_map(|(from, to)| [from.clone(), to.clone()]).collect(),
            Action::Alter { table, clauses } => {
                let others = clauses.iter().filter_map(|clause| match clause {
                    Clause::Exchange { with: other } | Clause::RenameTo(other) => Some(other),
                    _ => None,
                });
                std::iter::once(table).chain(others).cloned().collect()
            }
        })
    }

    /// Other tables that must exist, in their shape of that moment, when the statement runs.
    pub fn reads(&self) -> Vec<TableName> {
        let mut reads = distinct(match &self.action {
            Action::CreateTable { reads, .. } | Action::CreateView { reads, .. } => reads.clone(),
            Action::Alter { clauses, .. } => clauses
                .iter()
                .filter_map(|clause| match clause {
                    Clause::AddForeignKey { parent, .. } => Some(parent.clone()),
                    _ => None,
                })
                .collect(),
            _ => Vec::new(),
        });
        let changed = self.tables();
        reads.retain(|name| !changed.contains(name));
        reads
    }
}

fn distinct(mut names: Vec<TableName>) -> Vec<TableName> {
    let mut seen = std::collections::HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    names
}
