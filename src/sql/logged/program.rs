//! Reads what a trigger, a view or a stored routine may touch.
//!
//! There is no grammar here: any word may be the name of a table or a routine. So the answer can be too wide, and is
//! never too narrow.

use std::collections::{BTreeMap, BTreeSet};

use super::Verbs;
use super::functions::hazard;
use crate::model::binlog::Query;
use crate::model::{Flavor, TableName};
use crate::sql::lexer::{Kind, Scanner, Syntax};

/// Names are in lower case.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Body {
    pub names: BTreeSet<TableName>,
    /// Those that stand where a changed table can.
    pub writes: BTreeMap<TableName, Verbs>,
    /// Why running it again might not give the source's rows.
    pub inexact: Option<String>,
    /// Its text is withheld from the user, or cannot be read.
    pub is_hidden: bool,
}

/// What a logged statement creates, replaces or drops.
#[derive(Debug)]
pub struct Program {
    /// In lower case.
    pub name: TableName,
    /// TRIGGER, VIEW, FUNCTION or PROCEDURE.
    pub kind: &'static str,
    /// For a trigger, what sets it off.
    pub fires_on: Verbs,
    /// `None` unless the statement gives one.
    pub body: Option<Body>,
    pub is_dropped: bool,
}

/// For a statement on a trigger, a view, a function or a procedure.
pub fn program(query: &Query) -> Option<Program> {
    read_program(Scanner::new(&query.sql, super::syntax(query)?), &query.schema)
}

fn stored_syntax(sql_mode: &str, flavor: Flavor) -> Syntax {
    Syntax {
        ansi_quotes: sql_mode.contains("ANSI_QUOTES"),
        no_backslash_escapes: sql_mode.contains("NO_BACKSLASH_ESCAPES"),
        is_oracle: sql_mode.contains("ORACLE"),
        is_mysql: flavor == Flavor::MySql,
        ..Syntax::default()
    }
}

fn read_program(mut text: Scanner, default_schema: &str) -> Option<Program> {
    let verb = text.eat_any(&["CREATE", "ALTER", "DROP"])?;
    text.eat("OR REPLACE");
    super::objects::skip_attributes(&mut text);
    let object = text.eat_any(&["TRIGGER", "VIEW", "FUNCTION", "PROCEDURE"])?;
    text.eat_any(&["IF EXISTS", "IF NOT EXISTS"]);
    let name = text.table(default_schema).ok()?.to_lowercase();
    let mut fires_on = Verbs::default();
    if object == "TRIGGER" && verb == "CREATE" {
        while !text.is_over() && !text.is("ON") {
            fires_on = fires_on.with(Verbs::of(text.keyword(&mut [0; 32])));
            text.advance();
        }
        text.pass("FOR EACH ROW").ok()?;
    }
    // A view's text means the session's schema, and a program's its own.
    let schema = if object == "VIEW" { default_schema } else { &name.schema };
    let body = (verb == "CREATE" || verb == "ALTER" && object == "VIEW").then(|| Body::scan(text, schema));
    Some(Program { name, kind: object, fires_on, body, is_dropped: verb == "DROP" })
}

impl Body {
    /// `text` is as the catalogue gives it, and `sql_mode` the one that it was created with.
    pub fn read(text: &[u8], schema: &str, sql_mode: &str, flavor: Flavor) -> Self {
        let body = Self::scan(Scanner::new(text, stored_syntax(sql_mode, flavor)), schema);
        Self { is_hidden: body.is_hidden || text.is_empty(), ..body }
    }

    /// `text` is what SHOW CREATE gives.
    pub fn of_definition(text: &[u8], schema: &str, sql_mode: &str, flavor: Flavor) -> Self {
        let program = read_program(Scanner::new(text, stored_syntax(sql_mode, flavor)), schema);
        program.and_then(|program| program.body).unwrap_or(Self { is_hidden: true, ..Self::default() })
    }

    fn scan(mut text: Scanner, schema: &str) -> Self {
        let schema = schema.to_lowercase();
        let mut body = Self::default();
        // What is done to the names that come next, and the table of the last INSERT.
        let (mut pending, mut inserted) = (Verbs::default(), None);
        while !matches!(text.kind, Kind::End | Kind::Broken) {
            let verbs = Verbs::of(text.keyword(&mut [0; 32]));
            if text.eat("ON DUPLICATE KEY UPDATE") {
                body.add_writes(inserted.take(), Verbs::of(b"UPDATE"));
            } else if text
                .eat_any(&["FOR UPDATE", "LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "IGNORE", "INTO"])
                .is_some()
            {
                continue;
            } else if verbs != Verbs::default() && !(verbs.inserts && text.next().at(b'(')) {
                pending = verbs;
                text.advance();
            } else if text.at(b';') || text.is_any(&["SET", "WHERE"]) {
                pending = Verbs::default();
                text.advance();
            } else if pending.inserts {
                let names = take_names(&mut text, &schema);
                inserted = names.last().cloned();
                body.add_writes(inserted.clone(), std::mem::take(&mut pending));
                body.names.extend(names);
            } else {
                let is_random = text.is("RAND") && text.next().at(b'(');
                let why = hazard(text).or_else(|| is_random.then(|| "it calls RAND()".to_owned()));
                body.inexact = body.inexact.or(why);
                let names = take_names(&mut text, &schema);
                body.add_writes(names.iter().cloned(), pending);
                body.names.extend(names);
            }
        }
        Self { is_hidden: text.kind == Kind::Broken, ..body }
    }

    fn add_writes(&mut self, names: impl IntoIterator<Item = TableName>, verbs: Verbs) {
        for name in names.into_iter().filter(|_| verbs != Verbs::default()) {
            let known = self.writes.entry(name).or_default();
            *known = known.with(verbs);
        }
    }
}

/// Steps over one token, or over `a.b`. That is the table b of the schema a, or a column of the table a.
fn take_names(text: &mut Scanner, schema: &str) -> Vec<TableName> {
    let word = |text: Scanner| text.decoded().filter(|_| text.is_name()).map(|word| word.to_lowercase());
    let first = word(*text);
    text.advance();
    let Some(first) = first else { return Vec::new() };
    let mut names = vec![TableName::new(schema, &first)];
    if text.at(b'.')
        && let Some(second) = word(text.next())
    {
        names.push(TableName::new(first, second));
        *text = text.next().next();
    }
    names
}

/// The account, as `user@host`, that a new view or program is to belong to.
pub fn definer(query: &Query) -> Option<String> {
    let mut text = Scanner::new(&query.sql, super::syntax(query)?);
    text.eat_any(&["CREATE", "ALTER"])?;
    text.eat("OR REPLACE");
    if text.eat("ALGORITHM") {
        text = text.next().next();
    }
    text.eat("DEFINER").then_some(())?;
    text.eat_symbol(b'=');
    let host = Some(text.next()).filter(|host| host.kind == Kind::Variable)?;
    let plain = |token: Scanner| String::from_utf8_lossy(token.bytes()).replace(['`', '\'', '"'], "");
    Some(plain(text) + &plain(host))
}
