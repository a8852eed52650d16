//! CREATE, ALTER, DROP, RENAME and TRUNCATE. A stored program is read only up to its name, so its body may hold anything.

use super::{Dml, Logged, alter, dml, harmless};
use crate::model::TableName;
use crate::model::binlog::Query;
use crate::sql::lexer::{Kind, Scanner, resolve};
use crate::sql::{Action, Clause, Statement, distinct};

const SERVER_WIDE: &[&str] = &["SERVER", "UNDO TABLESPACE", "LOGFILE GROUP", "RESOURCE GROUP", "INSTANCE"];
const VIEW: &[&str] = &["VIEW", "JSON DUALITY VIEW", "JSON RELATIONAL DUALITY VIEW"];
const CONDITIONS: &[&str] = &["IF EXISTS", "IF NOT EXISTS"];

pub fn classify(query: &Query, mut text: Scanner) -> Result<Logged, String> {
    let schema = &query.schema;
    let ddl = |action| Logged::Ddl(Statement { sql: query.sql.clone(), action });
    let verb = text.eat_any(&["CREATE", "ALTER", "DROP", "RENAME", "TRUNCATE"]).unwrap_or_default();
    if verb == "TRUNCATE" {
        text.eat("TABLE");
        let table = text.table(schema)?;
        skip_wait(&mut text);
        return text.expect_end().map(|()| ddl(Action::Truncate(table)));
    }
    let replaces = text.eat("OR REPLACE");
    skip_attributes(&mut text);
    let global = |object: &str, account| Ok(Logged::Global { what: format!("{verb} {object}"), account });
    if let Some(object) = text.eat_any(&["USER", "ROLE"]) {
        return global(object, true);
    }
    if text.eat_any(&["TABLESPACE", "SPATIAL REFERENCE SYSTEM"]).is_some() {
        return harmless(text).map(|_| Logged::Shared);
    }
    if let Some(object) = text.eat_any(SERVER_WIDE) {
        return global(object, false);
    }
    if let Some(object) = text.eat_any(&["PROCEDURE", "FUNCTION", "PACKAGE BODY", "PACKAGE", "LIBRARY", "EVENT"]) {
        text.eat_any(CONDITIONS);
        let written = text.eat_symbol(b'.') || text.next().at(b'.');
        // Only a loadable function has no parameter list, or can be dropped with no schema at hand.
        if object == "FUNCTION" && !written && (text.next().is("RETURNS") || (verb == "DROP" && schema.is_empty())) {
            return global(object, false);
        }
        let own = if text.next().at(b'.') { Some(text.name()?) } else { None };
        if !text.is_name() && !text.at(b'.') {
            return Err(text.expected("a name"));
        }
        let schema = resolve(own, String::new(), schema)?.schema;
        return Ok(Logged::Program { schema, scheduled: object == "EVENT" });
    }
    if text.eat("TRIGGER") {
        return trigger(text, verb, schema);
    }
    let temporary = text.eat("TEMPORARY");
    let unique = text.eat_any(&["UNIQUE", "FULLTEXT", "SPATIAL", "VECTOR"]) == Some("UNIQUE");
    let object = text.eat_any(&["TABLE", "TABLES", "SEQUENCE", "DATABASE", "SCHEMA", "INDEX"]);
    let object = object.or_else(|| text.eat_any(VIEW).map(|_| "VIEW")).unwrap_or_default();
    let may_exist = text.eat_any(CONDITIONS).is_some() || replaces;
    Ok(ddl(match (verb, object) {
        ("DROP", _) if temporary => return list(text, |text| text.table(schema)).map(Logged::DropTemporary),
        ("CREATE", "TABLE" | "SEQUENCE") => {
            let name = text.table(schema)?;
            let (reads, filling) = definition(query, text, &name)?;
            if temporary {
                let is_filled = filling.is_some();
                let dml = Dml { writes: vec![name], reads, ..filling.unwrap_or_default() };
                return Ok(Logged::CreateTemporary { dml, keeps_existing: may_exist && !replaces, is_filled });
            }
            let action = Action::CreateTable { name, if_not_exists: may_exist, reads };
            match filling {
                Some(dml) => return Ok(Logged::CreateSelect(Statement { sql: query.sql.clone(), action }, dml)),
                None => action,
            }
        }
        ("ALTER", "TABLE") => {
            let table = text.table(schema)?;
            skip_wait(&mut text);
            let clauses = alter::clauses(text, &table, schema)?;
            match clauses.as_slice() {
                [Clause::RenameTo(to)] => Action::Rename(vec![(table, to.clone())]),
                _ => Action::Alter { table, clauses },
            }
        }
        ("ALTER", "SEQUENCE") => {
            let table = text.table(schema)?;
            harmless(text).map(|_| Action::Alter { table, clauses: vec![Clause::Other] })?
        }
        ("DROP", "TABLE" | "TABLES" | "SEQUENCE") => Action::DropTables(list(text, |text| text.table(schema))?),
        ("DROP", "VIEW") => Action::DropViews(list(text, |text| text.table(schema))?),
        ("RENAME", "TABLE" | "TABLES") => Action::Rename(list(text, |text| {
            let from = text.table(schema)?;
            skip_wait(text);
            if text.eat("TO") { Ok((from, text.table(schema)?)) } else { Err(text.expected("TO")) }
        })?),
        ("CREATE" | "ALTER", "VIEW") => {
            let name = text.table(schema)?;
            text.pass("AS")?;
            Action::CreateView { name, or_replace: may_exist || verb == "ALTER", reads: dml::sources(query, text)? }
        }
        ("CREATE" | "DROP", "INDEX") => {
            let name = text.decoded().map(String::from);
            text.pass("ON")?;
            let table = text.table(schema)?;
            let dropped = name.clone().map_or(Clause::Other, crate::sql::alter::drop_index);
            let mut clauses = if verb == "DROP" || replaces { vec![dropped] } else { Vec::new() };
            if verb == "CREATE" {
                clauses.push(match (name, alter::index_columns(text)?) {
                    (Some(name), Some(columns)) => Clause::AddIndex { name: Some(name), columns, unique },
                    _ => Clause::Other,
                });
            }
            harmless(text).map(|_| Action::Alter { table, clauses })?
        }
        ("CREATE" | "ALTER" | "DROP", "DATABASE" | "SCHEMA") => {
            let own = if verb == "ALTER" && is_schema_option(text) { None } else { Some(text.name()?) };
            let name = resolve(own, String::new(), schema)?.schema;
            harmless(text)?;
            match verb {
                "CREATE" => Action::CreateSchema { name, if_not_exists: may_exist },
                "ALTER" => Action::AlterSchema(name),
                _ => Action::DropSchema(name),
            }
        }
        _ => return Err(format!("it is a {verb} statement for an unknown kind of object")),
    }))
}

/// Steps over what can stand between the verb and the kind of object.
pub fn skip_attributes(text: &mut Scanner) {
    loop {
        if text.eat_any(&["ALGORITHM", "DEFINER", "SQL SECURITY"]).is_some() {
            text.eat_symbol(b'=');
            text.advance();
            // An account's host, or the parentheses of CURRENT_USER().
            if text.kind == Kind::Variable || text.at(b'(') {
                text.skip();
            }
        } else if text.eat_any(&["ONLINE", "OFFLINE", "IGNORE", "AGGREGATE"]).is_none() {
            return;
        }
    }
}

pub fn skip_wait(text: &mut Scanner) {
    if text.eat_any(&["WAIT", "NOWAIT"]) == Some("WAIT") {
        text.eat_symbol(b'+');
        text.advance();
    }
}

fn list<T>(mut text: Scanner, item: impl Fn(&mut Scanner) -> Result<T, String>) -> Result<Vec<T>, String> {
    let mut items = vec![item(&mut text)?];
    while text.eat_symbol(b',') {
        items.push(item(&mut text)?);
    }
    skip_wait(&mut text);
    text.eat_any(&["RESTRICT", "CASCADE"]);
    text.expect_end().map(|()| items)
}

fn trigger(mut text: Scanner, verb: &str, default_schema: &str) -> Result<Logged, String> {
    text.eat_any(CONDITIONS);
    let (schema, name) = text.qualified()?;
    if verb == "DROP" {
        text.expect_end()?;
        return Ok(Logged::Trigger { name: resolve(schema, name, default_schema)?, table: None });
    }
    text.pass("ON")?;
    // A trigger and its table are always in one schema.
    let table = text.table(schema.as_deref().unwrap_or(default_schema))?;
    Ok(Logged::Trigger { name: TableName::new(&table.schema, name), table: Some(table) })
}

/// Whether ALTER DATABASE goes on without a name. A schema can be called `charset` or `comment`, too.
fn is_schema_option(text: Scanner) -> bool {
    const RESERVED: &[&str] = &["DEFAULT", "CHARACTER", "CHAR", "COLLATE", "READ"];
    const UNRESERVED: &[&str] = &["CHARSET", "COMMENT", "ENCRYPTION"];
    let after = text.next();
    let option_follows = (after.is_any(RESERVED) || after.is_any(UNRESERVED)) && !after.next().is_over();
    text.is_any(RESERVED) || (text.is_any(UNRESERVED) && !option_follows)
}

/// The tables that a new table's definition needs, and the query that fills it.
fn definition(query: &Query, mut text: Scanner, table: &TableName) -> Result<(Vec<TableName>, Option<Dml>), String> {
    let mut like = text;
    like.eat_symbol(b'(');
    let mut reads = if like.eat("LIKE") { vec![like.table(&query.schema)?] } else { Vec::new() };
    // The token that opened the outermost parentheses, where a query that is found inside them begins.
    let (mut outermost, mut depth) = (text, 0usize);
    let mut settles_duplicates = false;
    while !text.is_over() {
        if depth == 0 {
            outermost = text;
            settles_duplicates |= text.is_any(&["IGNORE", "REPLACE"]);
        }
        if text.eat("REFERENCES") {
            // A parent without a schema is in the child's schema, not the session's.
            reads.push(text.table(&table.schema)?);
        } else if text.eat("NEXT VALUE FOR") || text.eat("PREVIOUS VALUE FOR") {
            reads.push(text.table(&query.schema)?);
        } else if text.is_any(&["NEXTVAL", "LASTVAL"]) && text.next().at(b'(') && text.next().next().is_name() {
            reads.push(text.next().next().table(&query.schema)?);
            text.advance();
        } else if dml::starts_query(text) && !text.starts("VALUES LESS") && !text.starts("VALUES IN") {
            let filling = dml::filling(query, outermost, settles_duplicates)?;
            reads.extend(filling.reads.iter().cloned());
            return Ok((distinct(reads), Some(filling)));
        } else {
            match text.kind {
                Kind::Symbol(b'(') => depth += 1,
                Kind::Symbol(b')') => depth = depth.checked_sub(1).ok_or_else(|| text.expected("no `)`"))?,
                _ => {}
            }
            text.advance();
        }
    }
    if depth > 0 {
        return Err(text.expected("`)`"));
    }
    text.expect_end().map(|()| (distinct(reads), None))
}
