//! The right rows or a refusal before the first write: damaged logs, unsuitable targets, the ledger, and verification.

mod keyless;
mod ledger;
mod login;
mod logs;
mod memory;
mod preflight;
mod time;
mod tls;
mod until;
mod values;
mod verify;
mod visibility;

use redoubt_kit::log::{Generation, Log, Table, ts};
use redoubt_kit::{Flavour, Invocation, Lease, Product, Server, row, scratch_dir};

const END: u64 = ts(1000);

fn redoubt() -> Product {
    Product::at(env!("CARGO_BIN_EXE_redoubt"))
}

/// A log in a directory of its own, from `ts(0)` to `END`.
struct Case {
    log: Log,
    _dir: tempfile::TempDir,
}

impl Case {
    fn new(write: impl FnOnce(&mut Log)) -> Self {
        Self::by(Generation::V2, write)
    }

    fn by(generation: Generation, write: impl FnOnce(&mut Log)) -> Self {
        let dir = scratch_dir();
        let mut log = Log::create(dir.path(), generation);
        write(&mut log);
        log.finish(ts(0), END);
        Self { log, _dir: dir }
    }

    /// Rows 1 to `count` of `app.t` go from n = 0 to n = 1, each in a transaction of its own.
    fn updating(count: i64) -> Self {
        Self::new(|log| (1..=count).for_each(|id| log.update(ts(id as u64), &t(), &row![id, 0], &row![id, 1])))
    }

    fn apply(&self, server: &Server) -> Invocation {
        self.apply_to(&server.uri())
    }

    fn apply_to(&self, sink_uri: &str) -> Invocation {
        redoubt().apply(&self.log.uri(), sink_uri)
    }

    /// The job must stop with these words, and leave every schema as it was.
    #[track_caller]
    fn assert_refused(&self, server: &Server, words: &[&str]) {
        assert_harmless(server, || {
            self.apply(server).run().assert_refused(words);
        });
    }
}

#[track_caller]
fn assert_harmless(server: &Server, run: impl FnOnce()) {
    let state = || {
        let tables = server.connect().tables("app").into_iter();
        (server.lines("SHOW DATABASES"), tables.map(|table| rows(server, &table)).collect::<Vec<_>>())
    };
    let before = state();
    run();
    assert_eq!(state(), before);
}

/// `app.t (id, n)`.
fn t() -> Table {
    Table::new("app", "t", 100, "id INT PRIMARY KEY, n INT")
}

/// Creates `app.t` with rows 1 to `count`, all with n = 0.
fn seed(server: &Server, count: i64) {
    server.exec(&t().create_sql());
    if count > 0 {
        let rows: Vec<String> = (1..=count).map(|id| format!("({id}, 0)")).collect();
        server.exec(&format!("INSERT INTO app.t VALUES {}", rows.join(",")));
    }
}

/// For what does not depend on the kind of server.
fn any_server() -> Lease {
    Server::lease(Flavour::private()[0])
}

fn rows(server: &Server, table: &str) -> Vec<String> {
    let mut rows: Vec<String> =
        server.lines(&format!("SELECT * FROM app.{table}")).iter().map(|line| line.replace('\t', " ")).collect();
    rows.sort();
    rows
}

/// The report of a successful run.
#[track_caller]
fn report(invocation: Invocation) -> serde_json::Value {
    invocation.arg("--json").run().assert_success().json().pop().expect("a line of JSON")["report"].take()
}

/// 64-bit numbers are strings in the report, and zeros may be left out.
fn count(value: &serde_json::Value) -> u64 {
    value.as_u64().or_else(|| value.as_str()?.parse().ok()).unwrap_or(0)
}

fn rows_written(report: &serde_json::Value) -> u64 {
    report["tables"].as_array().into_iter().flatten().map(|table| count(&table["rowsWritten"])).sum()
}
