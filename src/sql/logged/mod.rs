//! Says what a statement is that MySQL or MariaDB logged as text, and which tables it touches.
//!
//! One query is one statement, and its text is never changed. What is not understood is [`Logged::Unknown`], never a
//! guess, and no reason given here quotes a value.

mod alter;
mod columns;
mod dml;
mod functions;
mod names;
mod objects;
mod program;
mod reread;
#[cfg(test)]
mod tests;

pub use columns::{ColumnChange, Filling, TimeUse, is_zoned_function, time_use, words};
pub use dml::{Dml, Verbs};
pub use names::{accounts, with_prefix};
pub use program::{Body, definer, program};
pub use reread::{
    fills_by_chance, has_random_default, is_random, narrowed, replaces_schema, schema_defaults, tidb_type,
};

use super::Statement;
use super::charset::Charset;
use super::lexer::{Kind, Scanner, Syntax};
use crate::model::binlog::Query;
use crate::model::{Flavor, TableName};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Logged {
    /// Tables, views, indexes and schemas, and sequences as tables. `sql` is the original text. OR REPLACE, IF NOT
    /// EXISTS and ALTER VIEW all set the action's one flag, which then says that the object may have existed.
    Ddl(Statement),
    /// CREATE TRIGGER has its table; DROP TRIGGER has none. `name` is the trigger's schema and name.
    Trigger {
        name: TableName,
        table: Option<TableName>,
    },
    /// CREATE, ALTER or DROP of a procedure, function, package or library; or, with `scheduled`, of an event.
    Program {
        schema: String,
        scheduled: bool,
    },
    /// Something server-wide, whose text may hold secrets. `what` is only its leading keywords, such as "CREATE USER";
    /// `account` is true for users, roles and grants.
    Global {
        what: String,
        account: bool,
    },
    /// Changes no row and no definition.
    Harmless,
    /// A tablespace or a spatial reference system: it is server-wide, and tables can name it.
    Shared,
    /// A statement-format change.
    Dml(Dml),
    /// A CREATE TABLE that was logged with the query that fills it, in place of the rows.
    CreateSelect(Statement, Dml),
    /// The table is the one that the `Dml` writes. `keeps_existing` is for IF NOT EXISTS.
    CreateTemporary {
        dml: Dml,
        keeps_existing: bool,
        /// It was logged with a query that gives it rows.
        is_filled: bool,
    },
    DropTemporary(Vec<TableName>),
    /// Why it is not understood.
    Unknown(String),
}

/// `None` if the client's character set cannot be read.
fn syntax(query: &Query) -> Option<Syntax> {
    let client = query.context.collations.iter().find(|(variable, _)| *variable == "character_set_client");
    Some(Syntax {
        charset: client.map_or(Some(Charset::Utf8), |&(_, number)| Charset::of_collation(number))?,
        ansi_quotes: has_mode(query, "ANSI_QUOTES"),
        no_backslash_escapes: has_mode(query, "NO_BACKSLASH_ESCAPES"),
        is_mysql: flavor(query) == Some(Flavor::MySql),
        is_oracle: has_mode(query, "ORACLE"),
        is_tidb: false,
    })
}

pub fn classify(query: &Query) -> Logged {
    let Some(syntax) = syntax(query) else {
        return Logged::Unknown("its client used the character set swe7".to_owned());
    };
    let flavor = flavor(query);
    let read = |syntax| statement(query, Scanner::new(&query.sql, syntax)).unwrap_or_else(Logged::Unknown);
    let mut logged = read(syntax);
    if flavor.is_none() && memchr::memchr_iter(b'!', &query.sql).any(|at| query.sql[..at].ends_with(b"/*M")) {
        logged = either(logged, read(Syntax { is_mysql: true, ..syntax }));
    }
    if let Logged::Dml(dml) = &mut logged {
        // Compound statements have another grammar there.
        dml.is_plain &= !has_mode(query, "ORACLE");
        // A connection cannot be put back to having no schema.
        if query.schema.is_empty()
            && dml.inexact.is_none()
            && functions::asks_for_schema(Scanner::new(&query.sql, syntax))
        {
            dml.inexact = Some("it calls DATABASE() in a session that had chosen none".to_owned());
        }
    }
    logged
}

/// MySQL from 8.0 and MariaDB from 10.5 each log a variable that the other lacks.
fn flavor(query: &Query) -> Option<Flavor> {
    if query.context.collations.iter().any(|(variable, _)| *variable == "default_collation_for_utf8mb4") {
        return Some(Flavor::MySql);
    }
    query.context.settings.iter().any(|(variable, _)| *variable == "sql_if_exists").then_some(Flavor::MariaDb)
}

fn has_mode(query: &Query, mode: &str) -> bool {
    query.context.sql_mode.contains(&mode)
}

/// If a query does not show which kind of server logged it, both readings of `/*M! */` must name the same things.
fn either(mariadb: Logged, mysql: Logged) -> Logged {
    let agree = match (&mariadb, &mysql) {
        // MySQL would not have logged it.
        (_, Logged::Unknown(_) | Logged::Harmless) | (Logged::Unknown(_), _) => true,
        (Logged::Ddl(one), Logged::Ddl(other)) => one.tables() == other.tables(),
        (Logged::Dml(one), Logged::Dml(other)) => {
            (&one.writes, &one.reads) == (&other.writes, &other.reads)
                && (one.inexact.is_some() || other.inexact.is_none())
        }
        (one, other) => one == other,
    };
    if agree { mariadb } else { Logged::Unknown("what it changes depends on a /*M! comment".to_owned()) }
}

fn statement(query: &Query, mut text: Scanner) -> Result<Logged, String> {
    let mut doubt = None;
    let has_prefix = text.is_any(&["SET", "ANALYZE"]);
    while text.eat("SET STATEMENT") {
        let mut setting = text;
        text.pass("FOR")?;
        while !setting.is("FOR") && !setting.is_over() {
            // The log has the new sql_mode, while the source read the text under the old one.
            if setting.at(b'(') || setting.kind == Kind::SystemVariable || setting.is("sql_mode") {
                doubt = Some("SET STATEMENT gives it a setting that cannot be reproduced");
            }
            setting.advance();
        }
    }
    let change = |text| {
        let dml = dml::classify(query, text, doubt)?;
        Ok(Logged::Dml(Dml { is_plain: dml.is_plain && !has_prefix, ..dml }))
    };
    let first = text;
    let global = |what: &str, account| Ok(Logged::Global { what: what.to_owned(), account });
    match first.keyword(&mut [0; 32]) {
        b"INSERT" | b"REPLACE" | b"UPDATE" | b"DELETE" | b"WITH" | b"SELECT" | b"DO" => change(text),
        b"CREATE" | b"ALTER" | b"DROP" | b"RENAME" | b"TRUNCATE" => objects::classify(query, text),
        b"GRANT" => global("GRANT", true),
        b"REVOKE" => global("REVOKE", true),
        b"INSTALL" => global("INSTALL", false),
        b"UNINSTALL" => global("UNINSTALL", false),
        b"SET" => match text.eat_any(&["SET PASSWORD", "SET DEFAULT ROLE"]) {
            Some(what) => global(what, true),
            None => Err("it sets a variable".to_owned()),
        },
        b"ANALYZE" => {
            text.advance();
            if text.is_any(&["TABLE", "TABLES", "LOCAL", "NO_WRITE_TO_BINLOG"]) {
                return harmless(text);
            }
            // MariaDB's ANALYZE UPDATE runs the statement.
            if text.eat("FORMAT") && text.eat_symbol(b'=') {
                text.advance();
            }
            change(text)
        }
        b"OPTIMIZE" | b"REPAIR" | b"FLUSH" => harmless(text),
        b"LOAD" => {
            text.pass("INTO TABLE")?;
            let inexact = Some("it loads a file".to_owned());
            Ok(Logged::Dml(Dml {
                writes: vec![text.table(&query.schema)?],
                verbs: Verbs::ALL,
                inexact,
                ..Dml::default()
            }))
        }
        b"BEGIN" | b"START" | b"COMMIT" | b"ROLLBACK" | b"SAVEPOINT" | b"RELEASE" | b"XA" => {
            Err("it controls a transaction".to_owned())
        }
        _ if text.is_over() => harmless(text),
        _ => Err(text.expected("a statement that a server logs")),
    }
}

fn harmless(mut text: Scanner) -> Result<Logged, String> {
    while !text.is_over() {
        text.advance();
    }
    text.expect_end().map(|()| Logged::Harmless)
}
