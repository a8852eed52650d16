//! What only a real TiDB shows. It needs `REDOUBT_TEST_TIDB_SERVER`, which also adds TiDB to most other suites.

mod binlogs;
mod jobs;
mod settings;

use redoubt_kit::log::{Generation, Log, Table, ts};
use redoubt_kit::{Flavour, Invocation, Lease, Product, Server, scratch_dir};
use tempfile::TempDir;

fn redoubt() -> Product {
    Product::at(env!("CARGO_BIN_EXE_redoubt"))
}

/// `app.t (id, n)`.
fn t() -> Table {
    Table::new("app", "t", 100, "id INT PRIMARY KEY, n INT")
}

fn tidb_with(table: &Table) -> Lease {
    let server = Server::lease(Flavour::TiDb);
    server.exec(&table.create_sql());
    server
}

/// A redo log from ts 0 to ts 9.
struct Redo {
    uri: String,
    _dir: TempDir,
}

impl Redo {
    fn new(write: impl FnOnce(&mut Log)) -> Self {
        let dir = scratch_dir();
        let mut log = Log::create(dir.path(), Generation::V2);
        write(&mut log);
        log.finish(ts(0), ts(9));
        Self { uri: log.uri(), _dir: dir }
    }

    fn apply(&self, sink: &str) -> Invocation {
        redoubt().apply(&self.uri, sink).arg("--verify")
    }
}

/// Creates a user with these privileges on `app` and the documented ones on the ledger, and returns its sink URI.
fn modest_user(server: &Server, privileges: &str) -> String {
    server.exec(&format!(
        "CREATE USER modest; GRANT {privileges} ON app.* TO modest;
         GRANT CREATE, SELECT, INSERT, UPDATE, DELETE ON redoubt.* TO modest; GRANT SELECT ON tidb_cdc.* TO modest"
    ));
    server.uri().replace("root@", "modest@")
}
