//! Times the undo of one large UPDATE beside MariaDB's flashback, and a row's history beside a search of the decoded binlog.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, Process};

use crate::Options;
use crate::history::{checksums, start_source};

pub const HEADING: &str = "| Task | Done by | Seconds | Peak MiB | Times redoubt's |\n|---|---|--:|--:|--:|";
const ROWS: f64 = 1_000_000.0;
/// Times the scale.
const LOG_BYTES: f64 = (2u64 << 30) as f64;

pub fn compare(options: &Options) {
    let (source, rows) = (start_source(Flavour::MariaDb), (ROWS * options.scale) as u64);
    source.exec(&format!(
        "USE sbtest; CREATE TABLE orders (id BIGINT PRIMARY KEY, customer INT, state VARCHAR(10), total DECIMAL(9,2), note CHAR(32)); \
         INSERT INTO orders SELECT seq, seq % 9973, ELT(1 + seq % 3, 'new', 'paid', 'sent'), seq % 1000, MD5(seq) FROM seq_1_to_{rows}"
    ));
    let (before, storage, sink) = (checksums(&source), source.binlog_uri(), source.uri_with(&options.sink_options));
    let run = |task: &str, words: &[&str]| {
        let command = options.common.product().command(words).args(["--storage", &storage, "--sink-uri", &sink]);
        let command = command.args(options.memory_limit.iter().map(|size| format!("--memory-limit={size}")));
        let output = command.time_limit(Duration::from_secs(4 * 3600)).run();
        let seconds = output.assert_success().elapsed.as_secs_f64();
        println!("| {task} | redoubt | {seconds:.2} | {} | 1.00 |", output.peak_rss_bytes >> 20);
        seconds
    };
    let mistake = || {
        source.purge_before(&source.flush().file);
        source.exec("UPDATE sbtest.orders SET state = 'cancelled'");
        let (gtid, binlogs) = (source.last_gtid(), files(&source));
        source.flush();
        (gtid, binlogs)
    };

    let task = format!("undo of {rows} rows");
    let ours = run(&task, &["undo", "--transaction", &mistake().0, "--execute"]);
    assert_eq!(checksums(&source), before, "the undo has left other rows");
    if options.no_yardsticks {
        return;
    }
    let mut client = source.connected(&Flavour::MariaDb.client_program());
    source.exec("SET GLOBAL max_allowed_packet = 1 << 30");
    let theirs = piped("--flashback", &mistake().1, client.args(["--binary-mode", "--max-allowed-packet=1G"]));
    println!("| {task} | mariadb-binlog --flashback, piped | {theirs:.2} | | {:.2} |", theirs / ours);
    assert_eq!(checksums(&source), before, "the flashback has left other rows");

    let bytes = || files(&source).iter().map(|file| file.metadata().expect("a binlog").len()).sum::<u64>();
    while (bytes() as f64) < LOG_BYTES * options.scale {
        let batches = (0..rows).step_by(1000).map(|from| {
            format!("UPDATE sbtest.orders SET total = total + 1 WHERE id > {from} AND id <= {from} + 1000")
        });
        source.exec(&Vec::from_iter(batches).join(";"));
    }
    let task = format!("history in {:.1} GiB", bytes() as f64 / f64::from(1 << 30));
    let ours = run(&task, &["history", "--table", "sbtest.orders", "--key", "4711"]);
    let theirs = piped("-v", &files(&source), Command::new("grep").args(["-A4", "@1=4711$"]).env("LC_ALL", "C"));
    println!("| {task} | mariadb-binlog -v, into grep | {theirs:.2} | | {:.2} |", theirs / ours);
}

fn files(source: &Source) -> Vec<PathBuf> {
    source.files().iter().map(|name| source.binlog_dir().join(name)).collect()
}

/// The seconds that `mariadb-binlog FLAG BINLOGS | reader` takes.
fn piped(flag: &str, binlogs: &[PathBuf], reader: &mut Command) -> f64 {
    let ((output, input), started) = (std::io::pipe().expect("a pipe"), Instant::now());
    let without_events = (flag == "-v").then_some("--base64-output=decode-rows");
    let _decoder = Process::spawn(
        Command::new(Flavour::MariaDb.binlog_program())
            .args(["--no-defaults", flag])
            .args(without_events)
            .args(binlogs)
            .stdout(input),
    );
    assert!(
        reader.stdin(output).stdout(Stdio::null()).status().is_ok_and(|status| status.success()),
        "the pipe failed"
    );
    started.elapsed().as_secs_f64()
}
