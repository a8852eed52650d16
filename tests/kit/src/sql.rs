//! A blocking SQL connection, and snapshots of schemas that compare by bytes and never by collation.

use std::collections::BTreeMap;
use std::path::Path;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder, Row, Value, WhiteListFsHandler};

use crate::runtime::{RUNTIME, block_on};

pub fn quote_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn quote_text(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

/// One session, in utf8mb4 and UTC. Any text may hold several statements.
#[derive(Debug)]
pub struct Db(Option<Conn>);

impl Db {
    pub(crate) fn connect(options: &Opts, files: &[&Path]) -> mysql_async::Result<Self> {
        let options = OptsBuilder::from_opts(options.clone())
            .prefer_socket(false)
            .init(vec!["SET NAMES utf8mb4, time_zone = '+00:00'"])
            .local_infile_handler(Some(WhiteListFsHandler::new(files.iter().copied())));
        block_on(Conn::new(options)).map(|conn| Self(Some(conn)))
    }

    /// The rows of all result sets, as the server's bytes.
    pub fn try_rows(&mut self, sql: impl AsRef<[u8]>) -> mysql_async::Result<Vec<Vec<Option<Vec<u8>>>>> {
        let (conn, sql) = (self.0.as_mut().expect("present until dropped"), sql.as_ref());
        let cell = |value| if let Value::Bytes(bytes) = value { Some(bytes) } else { None };
        block_on(async move {
            let (mut result, mut rows) = (conn.query_iter(sql).await?, Vec::new());
            loop {
                let set = result.collect::<Row>().await?;
                rows.extend(set.into_iter().map(|row| row.unwrap().into_iter().map(cell).collect()));
                if result.is_empty() {
                    // An error in the last of several statements shows only here.
                    return result.drop_result().await.map(|()| rows);
                }
            }
        })
    }

    #[track_caller]
    pub fn rows(&mut self, sql: &str) -> Vec<Vec<Option<Vec<u8>>>> {
        match self.try_rows(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{error}\nin: {sql:.2000}"),
        }
    }

    #[track_caller]
    pub fn exec(&mut self, sql: &str) {
        self.rows(sql);
    }

    /// Rows as text, with `NULL` for NULL.
    #[track_caller]
    pub fn texts(&mut self, sql: &str) -> Vec<Vec<String>> {
        let text = |cell: Option<Vec<u8>>| cell.map_or("NULL".into(), |b| String::from_utf8_lossy(&b).into_owned());
        self.rows(sql).into_iter().map(|row| row.into_iter().map(text).collect()).collect()
    }

    /// A line of tab-separated text for each row.
    #[track_caller]
    pub fn lines(&mut self, sql: &str) -> Vec<String> {
        self.texts(sql).iter().map(|row| row.join("\t")).collect()
    }

    /// The number that a query of one row and one column gives.
    #[track_caller]
    pub fn number(&mut self, sql: &str) -> u64 {
        let lines = self.lines(sql);
        lines.concat().parse().ok().filter(|_| lines.len() == 1).unwrap_or_else(|| panic!("{sql} gave {lines:?}"))
    }

    /// The `SHOW CREATE TABLE` text.
    #[track_caller]
    pub fn definition(&mut self, schema: &str, table: &str) -> String {
        self.texts(&format!("SHOW CREATE TABLE {}.{}", quote_name(schema), quote_name(table))).remove(0).remove(1)
    }

    /// The base tables of a schema; none if there is no such schema.
    pub fn tables(&mut self, schema: &str) -> Vec<String> {
        self.lines(&format!(
            "SELECT table_name FROM information_schema.tables WHERE table_schema = {} AND table_type = 'BASE TABLE'",
            quote_text(schema)
        ))
    }

    /// Every table of these schemas, with its definition and its rows.
    pub fn dump(&mut self, schemas: &[&str]) -> Dump {
        let mut dump = Dump::default();
        for schema in schemas {
            for table in self.tables(schema) {
                let name = format!("{schema}.{table}");
                let definition = self.definition(schema, &table);
                // The counter depends on rows that have come and gone, which a recovery never writes.
                let words: Vec<_> = definition.split(' ').filter(|w| !w.starts_with("AUTO_INCREMENT=")).collect();
                dump.definitions.insert(name.clone(), words.join(" "));
                dump.rows.insert(name, self.exact_rows(schema, &table));
            }
        }
        dump
    }

    /// A table's rows as sorted lines. Two lines are equal only if the stored values are.
    pub fn exact_rows(&mut self, schema: &str, table: &str) -> Vec<String> {
        let table = format!("{}.{}", quote_name(schema), quote_name(table));
        let exact = |column: &Vec<String>| {
            let name = quote_name(&column[0]);
            match column[1].split(['(', ' ']).next() {
                // A FLOAT prints with six digits, and an ENUM's invalid value like an empty label.
                Some("float") => format!("CAST({name} AS DOUBLE)"),
                Some("enum" | "set" | "bit") => format!("CAST({name} AS UNSIGNED)"),
                _ => format!("CAST({name} AS BINARY)"),
            }
        };
        let columns: Vec<_> = self.texts(&format!("SHOW COLUMNS FROM {table}")).iter().map(exact).collect();
        let text = |cell: &Option<Vec<u8>>| cell.as_ref().map_or("NULL".into(), |b| format!("'{}'", b.escape_ascii()));
        let rows = self.rows(&format!("SELECT {} FROM {table}", columns.join(", ")));
        let mut lines: Vec<_> = rows.iter().map(|row| row.iter().map(text).collect::<Vec<_>>().join(", ")).collect();
        lines.sort_unstable();
        lines
    }
}

impl Drop for Db {
    fn drop(&mut self) {
        // The driver says goodbye in a task, for which it needs a runtime.
        let _runtime = RUNTIME.enter();
        self.0.take();
    }
}

/// Both maps are keyed by `schema.table`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dump {
    pub definitions: BTreeMap<String, String>,
    pub rows: BTreeMap<String, Vec<String>>,
}

impl Dump {
    /// For comparing servers of different flavours, which word their definitions differently.
    pub fn rows_only(self) -> Self {
        Self { definitions: BTreeMap::new(), ..self }
    }

    /// A short account of the first table that differs.
    pub fn difference(&self, expected: &Self) -> Option<String> {
        if !self.rows.keys().eq(expected.rows.keys()) {
            return Some(format!("the tables are {:?}, expected {:?}", self.rows.keys(), expected.rows.keys()));
        }
        self.rows.iter().zip(expected.rows.values()).find_map(|((name, found), wanted)| {
            let definitions = (self.definitions.get(name), expected.definitions.get(name));
            if definitions.0 != definitions.1 {
                return Some(format!("{name} is {:?}, expected {:?}", definitions.0, definitions.1));
            }
            (found != wanted).then(|| {
                let (missing, extra) = (surplus(wanted, found), surplus(found, wanted));
                format!("{name} differs\nmissing: {missing}\nextra: {extra}")
            })
        })
    }

    #[track_caller]
    pub fn assert_same_as(&self, expected: &Self) {
        if let Some(difference) = self.difference(expected) {
            panic!("{difference}");
        }
    }
}

/// The first few of the sorted `rows` that `others` has fewer copies of.
fn surplus(rows: &[String], others: &[String]) -> String {
    let mut others = others.iter().peekable();
    let left: Vec<_> = rows
        .iter()
        .filter(|row| {
            while others.next_if(|other| other < row).is_some() {}
            others.next_if_eq(row).is_none()
        })
        .collect();
    left.iter().take(5).fold(format!("{} rows", left.len()), |text, row| format!("{text}\n  {row:.600}"))
}
