//! Answers that need a second look at a classified statement's leading keywords.
//!
//! Those read the same under every sql_mode and character set, so the query's context is not needed.

use super::functions::hazard;
use super::objects::skip_wait;
use crate::model::TableName;
use crate::sql::lexer::{Kind, Scanner, Syntax};
use crate::sql::{Action, Clause, Statement};

/// The statement cut down to the tables that `keep` accepts; `None` if nothing is left.
///
/// `keep` gets each table of a DROP list, or the old name of each pair of a rename, with its place. The new text is
/// UTF-8 with qualified names. Any other statement stays as it is, if `keep` accepts its first table.
pub fn narrowed(statement: &Statement, keep: &dyn Fn(usize, &TableName) -> bool) -> Option<Statement> {
    let (object, text) = object(statement);
    let condition = if text.starts("IF EXISTS") { " IF EXISTS" } else { "" };
    let (head, items, action): (_, Vec<_>, _) = match &statement.action {
        Action::DropTables(names) | Action::DropViews(names) => {
            let names = kept(names, |place, name| keep(place, name));
            let items = names.iter().map(TableName::quoted).collect();
            match statement.action {
                Action::DropViews(_) => ("DROP VIEW", items, Action::DropViews(names)),
                _ if object == "SEQUENCE" => ("DROP SEQUENCE", items, Action::DropTables(names)),
                _ => ("DROP TABLE", items, Action::DropTables(names)),
            }
        }
        Action::Rename(pairs) => {
            let pairs = kept(pairs, |place, (from, _)| keep(place, from));
            let items = pairs.iter().map(|(from, to)| format!("{} TO {}", from.quoted(), to.quoted())).collect();
            ("RENAME TABLE", items, Action::Rename(pairs))
        }
        _ => return keep(0, statement.tables().first()?).then(|| statement.clone()),
    };
    (!items.is_empty()).then(|| Statement { sql: format!("{head}{condition} {}", items.join(", ")).into(), action })
}

/// Whether it adds a column to a table and fills it with values that a second run would not give. MariaDB logs only
/// the text of such a statement, even in row format.
pub fn fills_by_chance(statement: &Statement) -> bool {
    matches!(statement.action, Action::Alter { .. }) && gives_random_default(statement, &["ADD"])
}

/// Whether it leaves a column with a default that a second run would not give.
pub fn has_random_default(statement: &Statement) -> bool {
    gives_random_default(statement, &["CREATE", "ADD", "ALTER", "CHANGE", "MODIFY"])
}

/// Only the clauses that begin with one of the `verbs` count.
fn gives_random_default(statement: &Statement, verbs: &[&str]) -> bool {
    let mut text = Scanner::new(&statement.sql, Syntax::default());
    let mut counts = false;
    while !text.is_over() {
        if text.is_any(&["CREATE", "ADD", "ALTER", "CHANGE", "MODIFY"]) {
            counts = text.is_any(verbs);
        }
        if !text.eat("DEFAULT") {
            text.advance();
            continue;
        }
        let (first, mut end) = (text, text);
        end.skip();
        while end.at(b'(') {
            end.skip();
        }
        if counts && is_random_between(first, end.range().start) {
            return true;
        }
    }
    false
}

/// Whether a column's default, as the catalogue gives it, would have another value in a second run.
pub fn is_random(default: &str) -> bool {
    is_random_between(Scanner::new(default.as_bytes(), Syntax::default()), default.len())
}

fn is_random_between(mut text: Scanner, end: usize) -> bool {
    while !text.is_over() && text.range().start < end {
        let is_call = text.is_any(&["RAND", "CONNECTION_ID"]) && text.next().at(b'(');
        if is_call || text.kind == Kind::Variable || hazard(text).is_some() {
            return true;
        }
        text.advance();
    }
    false
}

/// Whether it is MariaDB's `CREATE OR REPLACE DATABASE`, which first drops the schema with all that is in it.
pub fn replaces_schema(statement: &Statement) -> bool {
    let mut text = Scanner::new(&statement.sql, Syntax::default());
    matches!(statement.action, Action::CreateSchema { .. }) && text.pass("CREATE").is_ok() && text.starts("OR REPLACE")
}

/// The options of a `CREATE DATABASE` that new tables inherit, for an `ALTER DATABASE`. Without a character set or a
/// collation among them, the schema gets `collation`.
pub fn schema_defaults(sql: &[u8], collation: &str) -> String {
    let mut text = Scanner::new(sql, Syntax::default());
    while text.eat_any(&["DATABASE", "SCHEMA"]).is_none() && !text.is_over() {
        text.advance();
    }
    text.eat("IF NOT EXISTS");
    text.advance();
    let mut options = Vec::new();
    let mut has_collation = false;
    while !text.is_over() {
        if let Some(option) = text.eat_any(&["CHARACTER SET", "CHAR SET", "CHARSET", "COLLATE", "ENCRYPTION"]) {
            text.eat_symbol(b'=');
            options.push(format!("{option} {}", String::from_utf8_lossy(text.bytes())));
            has_collation |= option != "ENCRYPTION";
        }
        text.advance();
    }
    options.extend((!has_collation).then(|| format!("COLLATE {collation}")));
    options.join(" ")
}

fn kept<T: Clone>(items: &[T], keep: impl Fn(usize, &T) -> bool) -> Vec<T> {
    items.iter().enumerate().filter(|(place, item)| keep(*place, item)).map(|(_, item)| item.clone()).collect()
}

/// The kind of object that the statement is about, and the text after that keyword.
fn object(statement: &Statement) -> (&'static str, Scanner<'_>) {
    let mut text = Scanner::new(&statement.sql, Syntax { ansi_quotes: true, ..Syntax::default() });
    while !text.is_over() {
        match text.eat_any(&["TABLE", "TABLES", "VIEW", "SEQUENCE"]) {
            Some(object) => return (object, text),
            None => text.advance(),
        }
    }
    ("", text)
}

/// The type number that TiDB would log the statement with; `None` for an ALTER that it has no number for.
pub fn tidb_type(statement: &Statement) -> Option<u8> {
    let clauses = match &statement.action {
        Action::CreateSchema { .. } => return Some(1),
        Action::DropSchema(_) => return Some(2),
        Action::CreateTable { .. } => return Some(3),
        Action::DropTables(_) => return Some(4),
        Action::Truncate(_) => return Some(11),
        Action::Rename(_) => return Some(14),
        Action::CreateView { .. } => return Some(21),
        Action::DropViews(_) => return Some(24),
        Action::Recover(_) => return Some(25),
        Action::AlterSchema(_) => return Some(26),
        Action::Alter { clauses, .. } => clauses,
    };
    Some(match clauses.as_slice() {
        [Clause::AddColumn { .. }] => 5,
        [Clause::DropColumn(_)] => 6,
        [Clause::AddIndex { .. }] => 7,
        [Clause::DropIndex(_)] => 8,
        [Clause::AddForeignKey { .. }] => 9,
        [Clause::DropForeignKey(_)] => 10,
        [Clause::ModifyColumn(_) | Clause::RenameColumn { .. }] => 12,
        [Clause::RenameTo(_)] => 14,
        [Clause::RenameIndex { .. }] => 18,
        [Clause::AddPartitions(_)] => 19,
        [Clause::DropPartitions(_)] => 20,
        [Clause::TruncatePartitions(_)] => 23,
        [Clause::AddPrimaryKey] => 32,
        [Clause::DropPrimaryKey] => 33,
        [Clause::Exchange { .. }] => 42,
        [Clause::ReorganizePartitions { .. }] => 64,
        [] | [Clause::Repeatable | Clause::Other] => return option_type(object(statement).1),
        _ => 61,
    })
}

fn option_type(mut text: Scanner) -> Option<u8> {
    #[rustfmt::skip]
    const TYPES: &[(&str, u8)] = &[
        ("AUTO_INCREMENT", 13), ("COMMENT", 17), ("CONVERT TO", 22), ("CHARACTER SET", 22), ("CHARSET", 22),
        ("COLLATE", 22), ("ALTER INDEX", 41), ("ALTER KEY", 41), ("SET DEFAULT", 15), ("DROP DEFAULT", 15),
        ("PARTITION BY", 71), ("REMOVE PARTITIONING", 72),
    ];
    text.eat("IF EXISTS");
    text.advance();
    if text.eat_symbol(b'.') {
        text.advance();
    }
    skip_wait(&mut text);
    while !text.is_over() {
        if let Some(&(_, number)) = TYPES.iter().find(|(phrase, _)| text.starts(phrase)) {
            return Some(number);
        }
        text.skip();
    }
    None
}
