//! Finds the schemas and the accounts that a statement's text names.

use super::{Logged, classify, program, syntax};
use crate::model::TableName;
use crate::model::binlog::Query;
use crate::sql::lexer::{Kind, Scanner};

impl Logged {
    /// The tables, schemas and triggers that it names itself, and not in the body of a program.
    pub fn names(&self) -> Vec<TableName> {
        let of_rows = |dml: &super::Dml| [&dml.writes[..], &dml.reads].concat();
        match self {
            Self::Ddl(statement) => [statement.tables(), statement.reads()].concat(),
            Self::CreateSelect(statement, dml) => [statement.tables(), statement.reads(), of_rows(dml)].concat(),
            Self::Dml(dml) | Self::CreateTemporary { dml, .. } => of_rows(dml),
            Self::Trigger { name, table } => table.iter().chain([name]).cloned().collect(),
            Self::Program { schema, .. } => vec![TableName::of_schema(schema)],
            Self::DropTemporary(names) => names.clone(),
            Self::Global { .. } | Self::Harmless | Self::Shared | Self::Unknown(_) => Vec::new(),
        }
    }
}

/// The statement with `prefix`, which is ASCII, before each schema. `a.b` can also be a column of a table, so it counts
/// only if the statement shows it to be an object, or `is_known` does, which gets it in lower case.
///
/// The result has an obstacle if it could still reach beyond such schemas, or would notice its new name.
pub fn with_prefix(query: &Query, prefix: &str, is_known: &dyn Fn(&TableName) -> bool) -> Query {
    let logged = classify(query);
    let mut own = Vec::from_iter(logged.names().iter().map(TableName::to_lowercase));
    own.extend(program(query).map(|program| program.name));
    let schema = if query.schema.is_empty() { String::new() } else { format!("{prefix}{}", query.schema) };
    let mut moved = Query { sql: Vec::new(), schema, ..query.clone() };
    let (mut copied, mut before, mut notices) = (0, None::<Scanner>, false);
    let mut text = Scanner::new(&query.sql, syntax(query).unwrap_or_default());
    while !matches!(text.kind, Kind::End | Kind::Broken) {
        let (next, lower) = (text.next(), |token: Scanner| token.decoded().unwrap_or_default().to_lowercase());
        notices |= text.is_any(&["DATABASE", "SCHEMA"]) && next.at(b'(');
        let is_schema = match before {
            _ if !text.is_name() => false,
            Some(before) if before.at(b'.') => false,
            _ if next.at(b'.') => {
                let name = TableName::new(lower(text), lower(next.next()));
                next.next().next().at(b'.') || own.contains(&name) || is_known(&name)
            }
            Some(before) if matches!(logged, Logged::Ddl(_)) && before.is_any(&["DATABASE", "SCHEMA", "EXISTS"]) => {
                own.contains(&TableName::of_schema(lower(text)))
            }
            _ => false,
        };
        if is_schema {
            let at = text.range().start + usize::from(text.kind == Kind::Quoted);
            moved.sql.extend([&query.sql[copied..at], prefix.as_bytes()].concat());
            copied = at;
        }
        (before, text) = (Some(text), next);
    }
    moved.sql.extend(&query.sql[copied..]);
    if notices || classify(&moved).names().iter().any(|name| !name.schema.starts_with(prefix)) {
        moved.obstacle = Some("it depends on the name of its schema, which a copy in another does not have".to_owned());
    }
    moved
}

/// The user and the host of each account that a statement on accounts may be about. A role of MariaDB has the host `%`.
pub fn accounts(query: &Query) -> Vec<(String, String)> {
    let plain = |token: Scanner| String::from_utf8_lossy(token.bytes()).trim_matches(['@', '`', '\'', '"']).to_owned();
    let (mut text, mut found) = (Scanner::new(&query.sql, syntax(query).unwrap_or_default()), Vec::new());
    // What a GRANT or a SET DEFAULT ROLE lists before its TO is not changed by it.
    let mut is_listing = text.is_any(&["CREATE", "ALTER", "DROP", "RENAME"]);
    while !text.is_over() {
        let (opens, name) = (text.is_any(&["TO", "FROM", "FOR"]), text.next());
        is_listing |= opens;
        let precedes = opens || is_listing && (text.at(b',') || text.is_any(&["USER", "ROLE", "EXISTS"]));
        if precedes && !name.is("IF") && (name.is_name() || name.kind == Kind::String) {
            let host = Some(name.next()).filter(|host| host.kind == Kind::Variable);
            found.push((plain(name), host.map_or_else(|| "%".to_owned(), plain)));
        }
        is_listing &= !name.is("DEFAULT");
        text = name;
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(sql: &str) -> Query {
        Query { sql: sql.into(), schema: "shop".to_owned(), ..Query::default() }
    }

    #[test]
    fn schemas_get_the_prefix_and_columns_and_strings_do_not() {
        for expected in [
            "UPDATE +shop.t shop JOIN `+b`.u SET shop.x = +b.u.y, z = 'shop.t'",
            "DROP DATABASE IF EXISTS `+shop`",
            "ALTER DATABASE CHARACTER SET latin1",
            "RENAME TABLE +shop.t TO +b.t",
            "CREATE TRIGGER +shop.g AFTER INSERT ON +shop.t FOR EACH ROW INSERT INTO +b.known VALUES (NEW.x)",
            "CREATE FUNCTION +b.f() RETURNS INT RETURN 1",
        ] {
            let moved = with_prefix(&query(&expected.replace('+', "")), "r__", &|name| name.table == "known");
            assert_eq!((String::from_utf8(moved.sql).unwrap(), moved.obstacle), (expected.replace('+', "r__"), None));
        }
        assert!(with_prefix(&query("INSERT INTO t VALUES (DATABASE())"), "r__", &|_| false).obstacle.is_some());
    }

    #[test]
    fn the_accounts_are_those_that_a_statement_changes() {
        for (sql, expected) in [
            ("CREATE USER IF NOT EXISTS 'a'@'h' IDENTIFIED BY 'x', b DEFAULT ROLE r", "a@h b@%"),
            ("GRANT SELECT, INSERT ON s.* TO `a`@localhost", "a@localhost"),
            ("SET PASSWORD FOR root@'%' = 'x'", "root@%"),
        ] {
            let found = Vec::from_iter(accounts(&query(sql)).into_iter().map(|(user, host)| format!("{user}@{host}")));
            assert_eq!(found.join(" "), expected);
        }
    }
}
