//! The real binary against real object stores, or their emulators, on loopback.

mod across;
mod azure;
mod gcs;
mod local;
mod s3;

use std::fs;
use std::path::Path;

use redoubt_kit::log::{Generation, Log, Table, ts};
use redoubt_kit::stores::{escape, file_names};
use redoubt_kit::{Flavour, Invocation, Output, Product, Server, row, scratch_dir};
use tempfile::TempDir;

/// Runs the product with no variables but `variables`, so that it cannot find this machine's cloud credentials.
fn redoubt_with(variables: &[(&str, &str)], args: &[&str]) -> Invocation {
    let sealed = [("HOME", "/nonexistent"), ("AWS_EC2_METADATA_DISABLED", "true")];
    let variables = sealed.iter().chain(variables).map(|(name, value)| format!("{name}={value}"));
    Product::at("env").command(["-i"]).args(variables).arg(env!("CARGO_BIN_EXE_redoubt")).args(args)
}

fn redoubt(args: &[&str]) -> Invocation {
    redoubt_with(&[], args)
}

fn meta(storage: &str) -> Invocation {
    redoubt(&["meta", "--storage", storage])
}

fn freeze(from: &str, to: &str) -> Invocation {
    redoubt(&["freeze", "--storage", from, "--to", to])
}

fn file_uri(dir: &Path) -> String {
    format!("file://{}", escape(dir.to_str().unwrap()))
}

/// Even the most talkative log level must not show a secret.
#[track_caller]
fn run_hiding(invocation: Invocation, secrets: &[&str]) -> Output {
    let output = invocation.args(["--log-level", "debug"]).run();
    for secret in secrets {
        assert!(!output.mentions(secret), "{secret} is shown: {output}");
    }
    output
}

/// A log that inserts numbered rows into one table.
struct Sample {
    dir: TempDir,
    table: Table,
    files: u64,
    rows_per_file: u64,
    row_bytes: usize,
}

impl Sample {
    fn new(files: u64, rows_per_file: u64, row_bytes: usize) -> Self {
        let (dir, table) = (scratch_dir(), Table::new("shop", "notes", 104, "id INT PRIMARY KEY, body MEDIUMTEXT"));
        let sample = Self { dir, table, files, rows_per_file, row_bytes };
        let mut log = Log::create(sample.path(), Generation::V2);
        for file in 0..files {
            for id in file * rows_per_file..(file + 1) * rows_per_file {
                log.insert(ts(1 + file), &sample.table, &row![id as i64, sample.body(id).as_str()]);
            }
            log.flush();
        }
        log.finish(ts(0), ts(files));
        sample
    }

    fn small() -> Self {
        Self::new(3, 2, 20)
    }

    /// One file that takes two parts to upload.
    fn large() -> Self {
        Self::new(1, 100, 100_000)
    }

    fn body(&self, id: u64) -> String {
        format!("{id:09},").repeat(self.row_bytes / 10)
    }

    fn path(&self) -> &Path {
        self.dir.path()
    }

    fn uri(&self) -> String {
        file_uri(self.path())
    }

    fn row_files(&self) -> Vec<String> {
        file_names(self.path()).into_iter().filter(|name| name.contains("_row_")).collect()
    }

    /// Gives `apply` a fresh target's sink URI, and checks that every row is there afterwards.
    #[track_caller]
    fn assert_recovered_by(&self, apply: impl FnOnce(&str) -> Output) -> Output {
        let server = Server::lease(Flavour::MariaDb);
        server.exec(&self.table.create_sql());
        let output = apply(&server.uri());
        output.assert_success();
        let expected = (0..self.files * self.rows_per_file).map(|id| format!("{id}\t{}", self.body(id)));
        assert!(server.lines("SELECT * FROM shop.notes ORDER BY id").into_iter().eq(expected), "the rows differ");
        output
    }

    #[track_caller]
    fn assert_recovered_from(&self, storage: &str) -> Output {
        self.assert_recovered_by(|sink| redoubt(&["apply", "--storage", storage, "--sink-uri", sink]).run())
    }

    #[track_caller]
    fn assert_meta_in(&self, output: &Output) {
        let range = format!("checkpoint-ts:{}, resolved-ts:{}", ts(0), ts(self.files));
        assert!(output.assert_success().stdout.contains(&range), "{output}");
    }

    /// Freezes `storage` into a directory, which must then hold this log's range and, byte for byte, its rows.
    #[track_caller]
    fn assert_stored_at(&self, storage: &str) {
        let copy = scratch_dir();
        freeze(storage, &file_uri(copy.path())).run().assert_success();
        self.assert_same_files_in(copy.path());
    }

    #[track_caller]
    fn assert_same_files_in(&self, dir: &Path) {
        assert_eq!(file_names(dir), file_names(self.path()));
        self.assert_meta_in(&meta(&file_uri(dir)).run());
        for name in self.row_files() {
            assert!(fs::read(dir.join(&name)).unwrap() == fs::read(self.path().join(&name)).unwrap(), "{name} differs");
        }
    }
}
