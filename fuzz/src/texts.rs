//! The parsers of what people type.

use crate::filter::Filter;
use crate::model::binlog::{Query, QueryContext};
use crate::model::{Flavor, TableName};
use crate::redact;
use crate::sql::{self, Dialect, Logged};
use crate::storage::location::Location;
use crate::target::uri::SinkUri;

/// A rewritten statement is one statement that leaves nothing open, since the engine sends more after it.
pub fn ddl(sql: &[u8]) {
    logged(sql);
    redacted(sql);
    for statement in sql::parse(sql, "db").unwrap_or_default() {
        assert!(!statement.tables().is_empty());
        let _ = statement.respelled("db", |name| TableName::new("other", name.table.to_uppercase()));
        let statement = statement.with_tidb_charset();
        for (flavor, vectors_as_text) in [(Flavor::MySql, false), (Flavor::MariaDb, true), (Flavor::TiDb, false)] {
            let Some(sql) = sql::rewrite(&statement, Dialect { flavor, vectors_as_text }).sql else { continue };
            // A rewrite of nonsense may be nonsense, which the server will refuse.
            if sql::parse(&sql, "db").is_ok() {
                let packet = sql::parse(&[&sql[..], b"; TRUNCATE t"].concat(), "db");
                assert_eq!(packet.map(|statements| statements.len()), Ok(2), "{}", sql.escape_ascii());
            }
        }
    }
}

/// The redactor reads any text, and no text after a literal of a program brings it to light.
fn redacted(sql: &[u8]) {
    const SECRET: &str = "\u{1f511}";
    let text = String::from_utf8_lossy(sql).replace(SECRET, "");
    let _ = (redact::sql(sql, sql.len() / 2), redact::sql(sql, usize::MAX));
    let _ = (redact::before_literals(&text), redact::sql_in_prose(&text), redact::argument(&text));
    let program = format!("CREATE PROCEDURE p() SELECT '{SECRET}' {text}");
    assert!(!redact::sql(program.as_bytes(), usize::MAX).contains(SECRET));
}

/// As a binlog's query, the text keeps its bytes, names only tables with a schema, and means the same once narrowed.
fn logged(sql: &[u8]) {
    let modes = [vec![], vec!["ANSI_QUOTES", "NO_BACKSLASH_ESCAPES"]];
    for (sql_mode, collation) in modes.iter().flat_map(|modes| [8, 28, 45].map(|number| (modes.clone(), number))) {
        let collations = vec![("character_set_client", collation)];
        let context = QueryContext { sql_mode, collations, ..QueryContext::default() };
        let query = Query { sql: sql.to_vec(), schema: "db".to_owned(), context, ..Query::default() };
        let _ = (
            sql::program(&query),
            sql::Body::read(sql, "db", "", Flavor::MySql),
            sql::is_random(&String::from_utf8_lossy(sql)),
        );
        let _ = (sql::time_use(&query), sql::words(&String::from_utf8_lossy(&query.sql)));
        let _ = (sql::accounts(&query), sql::with_prefix(&query, "into__", &|_| true), sql::classify(&query).names());
        let tables = match sql::classify(&query) {
            Logged::Ddl(statement) => {
                assert_eq!(statement.sql, sql);
                let _ = (sql::tidb_type(&statement), sql::has_random_default(&statement));
                let all = sql::narrowed(&statement, &|_, _| true).expect("everything was kept");
                if all.sql != sql {
                    let again = Query { sql: all.sql.clone(), ..Query::default() };
                    assert_eq!(sql::classify(&again), Logged::Ddl(all));
                }
                statement.tables()
            }
            Logged::Dml(dml) | Logged::CreateSelect(_, dml) | Logged::CreateTemporary { dml, .. } => {
                [dml.writes, dml.reads].concat()
            }
            _ => continue,
        };
        assert!(tables.iter().all(|name| !name.schema.is_empty()));
    }
}

/// The text is tried as a file of rules and as a changefeed's TOML. No filter selects a system table.
pub fn rule(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let rules: Vec<_> = text.lines().take(4).map(str::to_owned).collect();
    for filter in [Filter::new(&rules, None), Filter::new(&[], Some(&text))].into_iter().flatten() {
        let table = TableName::new("shop", &*text);
        assert!(!filter.selects(&TableName::new("mysql", "user")));
        let _ = (filter.selects(&table), filter.selects(&TableName::of_schema("shop")), filter.ignored_events(&table));
    }
}

/// Whatever surrounds a password or a key, it is never shown.
pub fn uri(data: &[u8]) {
    const SECRET: &str = "\u{1f511}";
    let text = String::from_utf8_lossy(data).replace(SECRET, "");
    let _ = (SinkUri::parse(&text.as_str().into()), Location::parse(&text.as_str().into()));

    let sink = match SinkUri::parse(&format!("mysql://user:{SECRET}@{text}").into()) {
        Ok(sink) => format!("{sink:?}"),
        Err(error) => error.to_string(),
    };
    let storage = match Location::parse(&format!("s3://bucket/?secret-access-key={SECRET}&{text}").into()) {
        Ok(location) => location.to_string(),
        Err(error) => error.to_string(),
    };
    assert!(!sink.contains(SECRET) && !storage.contains(SECRET), "{sink} {storage}");
}
