//! Schema changes, filters and TiDB's ways, through the real binary into real servers.

mod checkpoint;
mod filters;
mod operator;
mod positions;
mod rewrites;
mod shapes;
mod tidb;

use redoubt_kit::log::{Generation, Log, Table, ts};
use redoubt_kit::{Invocation, Output, Product, Server, scratch_dir};

/// The newest writer of each family.
const WRITERS: [Generation; 2] = [Generation::V2, Generation::Ticdc857];

/// A log in a directory of its own, whose checkpoint is `ts(0)`.
struct Case {
    log: Log,
    _dir: tempfile::TempDir,
}

impl Case {
    fn new(generation: Generation, write: impl FnOnce(&mut Log)) -> Self {
        let dir = scratch_dir();
        let mut log = Log::create(dir.path(), generation);
        write(&mut log);
        log.finish(ts(0), Self::END);
        Self { log, _dir: dir }
    }

    const END: u64 = ts(1000);

    fn apply(&self, server: &Server) -> Invocation {
        self.apply_to(&server.uri())
    }

    fn apply_to(&self, sink_uri: &str) -> Invocation {
        Product::at(env!("CARGO_BIN_EXE_redoubt")).apply(&self.log.uri(), sink_uri)
    }
}

/// `app.NAME (id, n)`.
fn table(name: &str, id: i64) -> Table {
    Table::new("app", name, id, "id INT PRIMARY KEY, n INT")
}

/// Empties the server and creates these tables.
fn start_with(server: &Server, tables: &[&Table]) {
    server.clear();
    server.exec(&tables.iter().map(|table| table.create_sql()).collect::<String>());
}

fn rows(server: &Server, table: &str) -> Vec<String> {
    server.lines(&format!("SELECT * FROM {table} ORDER BY 1")).iter().map(|line| line.replace('\t', " ")).collect()
}

fn tables(server: &Server, schema: &str) -> Vec<String> {
    let mut names = server.connect().tables(schema);
    names.sort();
    names
}

/// The report of a successful run with `--json`.
#[track_caller]
fn report(output: Output) -> serde_json::Value {
    output.assert_success().json().pop().expect("a line of JSON")["report"].take()
}

/// What became of each DDL, such as `APPLIED`.
fn outcomes(report: &serde_json::Value) -> Vec<&str> {
    let ddls = report["ddls"].as_array().expect("a list of DDLs").iter();
    ddls.map(|ddl| ddl["outcome"].as_str().expect("an outcome").trim_start_matches("DDL_OUTCOME_")).collect()
}
