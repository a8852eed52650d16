//! A dump, and the binlogs of what a source did after it.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use clap::ValueEnum;
use redoubt_kit::source::{Backup, Position, Source};
use redoubt_kit::{Flavour, Server, tool};

use crate::library::Library;

const TABLES: u64 = 4;
pub const TABLE_ROWS: f64 = 100_000.0;
const CHANGES: f64 = 1_000_000.0;
pub const LOANS: f64 = 40_000.0;
const WRITERS: u64 = 8;
const LARGE_ROW_BYTES: u64 = 2048;
const LARGE_ROWS: f64 = ((2 << 30) / LARGE_ROW_BYTES) as f64;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// A lending library, in row format with full images.
    Plain,
    /// The same, and one table has no key.
    Keyless,
    /// With foreign keys, one of which cascades.
    Cascades,
    /// With binlog_row_image=MINIMAL.
    Minimal,
    /// With a trigger on every table.
    Triggers,
    /// With binlog_format=MIXED.
    Mixed,
    /// oltp_write_only on keys drawn evenly.
    Uniform,
    /// oltp_write_only on keys drawn from sysbench's Pareto distribution.
    Skewed,
    /// oltp_insert.
    Insert,
    /// Peak memory on one transaction of inserts, with no yardstick.
    LargeTransaction,
}

impl Workload {
    pub fn title(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn is_library(self) -> bool {
        !matches!(self, Self::Uniform | Self::Skewed | Self::Insert | Self::LargeTransaction)
    }
}

pub struct History {
    pub workload: Workload,
    /// Idle by now, and holding only the binlogs from `start` on.
    pub source: Source,
    pub backup: Backup,
    pub start: Position,
    pub gtids_at_start: String,
    pub transactions: u64,
    pub changes: u64,
    /// What [`checksums`] must give in the end.
    pub checksums: Vec<String>,
}

impl History {
    pub fn write(flavour: Flavour, workload: Workload, scale: f64) -> Self {
        let source = start_source(flavour);
        let scaled = |count: f64| ((count * scale).ceil() as u64).max(WRITERS);
        let mut library = Library::new(workload, scaled(TABLE_ROWS));
        if workload.is_library() {
            library.create(&source);
        } else if workload == Workload::LargeTransaction {
            source.exec("CREATE TABLE sbtest.large (id INT PRIMARY KEY, body BLOB)");
        } else {
            sysbench(&source, workload, scaled(TABLE_ROWS), &["prepare"]);
        }
        let start = source.flush();
        source.purge_before(&start.file);
        let (backup, gtids_at_start) = (source.backup(&["sbtest"]), source.gtids());

        // A transaction of oltp_write_only has two updates, a delete and an insert.
        let changes_each = match workload {
            Workload::Uniform | Workload::Skewed => 4,
            Workload::Insert => 1,
            Workload::LargeTransaction => scaled(LARGE_ROWS),
            _ => library.lend(&source, scaled(LOANS)),
        };
        if workload == Workload::LargeTransaction {
            insert_at_once(&source, changes_each);
        } else if !workload.is_library() {
            let events = format!("--events={}", scaled(CHANGES).div_ceil(changes_each));
            sysbench(&source, workload, scaled(TABLE_ROWS), &[&events, "--time=0", "run"]);
        }
        let (transactions, checksums) = (count(&source.gtids()) - count(&gtids_at_start), checksums(&source));
        source.flush();
        // With its tables gone, the source has no pages to write out during a measurement.
        source.exec("SET sql_log_bin = 0; DROP DATABASE sbtest");
        let changes = transactions * changes_each;
        Self { workload, source, backup, start, gtids_at_start, transactions, changes, checksums }
    }

    pub fn files(&self) -> Vec<PathBuf> {
        self.source.files().iter().map(|name| self.source.binlog_dir().join(name)).collect()
    }

    pub fn log_bytes(&self) -> u64 {
        self.files().iter().map(|file| file.metadata().expect("a binlog").len()).sum()
    }
}

/// It has the empty schema `sbtest`.
pub fn start_source(flavour: Flavour) -> Source {
    let log = if flavour == Flavour::MySql { "--innodb-redo-log-capacity=512M" } else { "--innodb-log-file-size=512M" };
    let source = Source::start(flavour, &["--innodb-buffer-pool-size=512M", "--innodb-flush-log-at-trx-commit=0", log]);
    source.exec("CREATE DATABASE sbtest");
    source
}

pub fn checksums(server: &Server) -> Vec<String> {
    server.lines(&format!("CHECKSUM TABLE {}", table_list(server)))
}

pub fn table_list(server: &Server) -> String {
    let mut tables = server.connect().tables("sbtest");
    tables.sort();
    tables.iter().map(|table| format!("sbtest.{table}")).collect::<Vec<_>>().join(", ")
}

/// The transactions in the GTID set of one MySQL server, or in the position of one MariaDB domain.
pub fn count(gtids: &str) -> u64 {
    let number = |text: &str| text.parse::<u64>().expect("a transaction number");
    match gtids.split_once(':') {
        Some((_, ranges)) => {
            let length = |range: &str| range.split_once('-').map_or(1, |(from, to)| number(to) - number(from) + 1);
            ranges.split(':').map(length).sum()
        }
        None => gtids.rsplit_once('-').map_or(0, |(_, sequence)| number(sequence)),
    }
}

fn sysbench(source: &Source, workload: Workload, table_rows: u64, arguments: &[&str]) {
    let mut command = Command::new(tool("sysbench"));
    command.arg(if workload == Workload::Insert { "oltp_insert" } else { "oltp_write_only" });
    command.arg(if workload == Workload::Skewed { "--rand-type=pareto" } else { "--rand-type=uniform" });
    command.args(["--db-driver=mysql", "--mysql-host=127.0.0.1", "--mysql-user=root"]);
    command.args([format!("--mysql-port={}", source.port()), format!("--threads={WRITERS}")]);
    command.args([format!("--tables={TABLES}"), format!("--table-size={table_rows}")]);
    let output = command.args(arguments).stdin(Stdio::null()).output().expect("sysbench starts");
    assert!(output.status.success(), "sysbench failed: {}", String::from_utf8_lossy(&output.stdout));
}

fn insert_at_once(source: &Source, rows: u64) {
    let numbers = |count: u64| (0..count).map(|n| format!("SELECT {n} n")).collect::<Vec<_>>().join(" UNION ALL ");
    source.exec(&format!(
        "INSERT INTO sbtest.large SELECT id, REPEAT(RANDOM_BYTES(1024), {}) FROM \
         (SELECT high.n * 1024 + low.n AS id FROM ({}) high, ({}) low) ids WHERE id < {rows} ORDER BY id",
        LARGE_ROW_BYTES / 1024,
        numbers(rows.div_ceil(1024)),
        numbers(1024)
    ));
}
