//! Times recoveries from binlogs beside the vendor's pipe, and on request the server's own parallel replica,
//! all in one run on one target. Start it with `scripts/bench pitr`.

mod appliers;
#[path = "../common/mod.rs"]
mod common;
mod history;
mod library;
mod restore;
mod undo;

use appliers::{Sample, Target};
use clap::Parser;
use common::Common;
use history::{History, Workload};

/// Times recoveries from binlogs against private servers, checks their rows, and prints a Markdown table.
#[derive(Parser)]
#[command(
    bin_name = "scripts/bench pitr",
    after_help = "Examples:\n  scripts/bench pitr --server mariadb,mysql\n  \
                  scripts/bench pitr --scale 0.1 --workers 4,16 skewed\n  \
                  scripts/bench pitr large-transaction"
)]
struct Options {
    #[arg(default_values = ["plain", "keyless", "cascades", "minimal", "triggers", "mixed"])]
    workloads: Vec<Workload>,
    #[command(flatten)]
    common: Common,
    /// Multiplies every size; 1 is 40,000 loans after 100,000, a million sysbench changes, or a transaction of 2 GiB.
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// The replica is timed once with each number of workers.
    #[arg(long, value_delimiter = ',')]
    workers: Vec<u16>,
    /// Time redoubt alone.
    #[arg(long)]
    no_yardsticks: bool,
    /// Give the target a binlog.
    #[arg(long)]
    target_binlog: bool,
    /// The quota; by default the binary's, and 64MiB for the large transaction.
    #[arg(long)]
    memory_limit: Option<String>,
    /// The sink URI's options, as in 'worker-count=4'.
    #[arg(long, default_value = "")]
    sink_options: String,
    /// In place of the workloads, time a backup and a restore of the library with cascades.
    #[arg(long)]
    restore: bool,
    /// In place of the workloads, time an undo of a million rows and a row's history in 2 GiB, on MariaDB.
    #[arg(long, conflicts_with = "restore")]
    undo: bool,
    /// With --restore, three scripts in place of the library: one creates and fills `sbtest`, and two change the same keys.
    #[arg(long, value_delimiter = ',', requires = "restore")]
    sql: Vec<std::path::PathBuf>,
    /// With --restore, how often the restores and the bulk load take turns. Each one's median counts.
    #[arg(long, default_value = "3", requires = "restore")]
    rounds: std::num::NonZeroUsize,
}

const HEADING: &str = "\
| Workload | Server | Changes | Log MB | Applied by | Seconds | Changes/s | Peak MiB | Times redoubt's |
|---|---|--:|--:|---|--:|--:|--:|--:|";

fn main() {
    let options = Options::parse();
    if !options.common.bench {
        return;
    }
    if options.undo {
        println!("{}", undo::HEADING);
        return undo::compare(&options);
    }
    println!("{}", if options.restore { restore::HEADING } else { HEADING });
    for &flavour in &options.common.server {
        let target = Target::start(flavour, &options);
        if options.restore {
            restore::compare(flavour, &target, &options);
            continue;
        }
        for &workload in &options.workloads {
            compare(&History::write(flavour, workload, options.scale), &target, &options);
        }
    }
}

fn compare(history: &History, target: &Target, options: &Options) {
    let large = history.workload == Workload::LargeTransaction;
    let ours = target.redoubt(history, options.memory_limit.as_deref().or(large.then_some("64MiB")));
    let print = |applier: &str, sample: &Sample| {
        let server = history.source.flavour().title();
        println!(
            "| {} | {server} | {} | {:.0} | {applier} | {:.2} | {:.0} | {} | {:.1} |",
            history.workload.title(),
            history.changes,
            history.log_bytes() as f64 / 1e6,
            sample.seconds,
            history.changes as f64 / sample.seconds,
            sample.peak_rss_bytes.map_or(String::new(), |bytes| (bytes >> 20).to_string()),
            sample.seconds / ours.seconds,
        );
    };
    print("redoubt", &ours);
    if large || options.no_yardsticks {
        return;
    }
    print("the vendor's pipe", &target.pipe(history));
    for &workers in &options.workers {
        print(&format!("replica, {workers} workers"), &target.replica(history, workers));
    }
}
