//! Times a backup beside mydumper, and a restore beside a dump with the pipe and beside a bulk load of the final rows.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, Server, scratch_dir, tool, wait_until};

use crate::Options;
use crate::appliers::{Sample, Target};
use crate::history::{LOANS, TABLE_ROWS, Workload, checksums, start_source};
use crate::library::Library;

pub const HEADING: &str =
    "| Server | Task | Done by | Seconds | Peak MiB | MB | Times redoubt's |\n|---|---|---|--:|--:|--:|--:|";
const ROWS_A_FILE: usize = 100_000;

pub fn compare(flavour: Flavour, target: &Target, options: &Options) {
    let (source, storage) = (start_source(flavour), scratch_dir());
    let (redoubt, uri) = (options.common.product(), format!("file://{}", storage.path().display()));
    let run = |words: &[&str]| {
        let command = redoubt.command(words).args(["--storage", &uri]);
        let command = command.args(options.memory_limit.iter().map(|size| format!("--memory-limit={size}")));
        let output = command.time_limit(Duration::from_secs(4 * 3600)).run();
        output.assert_success();
        Sample { seconds: output.elapsed.as_secs_f64(), peak_rss_bytes: Some(output.peak_rss_bytes) }
    };
    let print = |task: &str, by: &str, sample: &Sample, ours: &Sample, size: Option<&Path>| {
        let peak = sample.peak_rss_bytes.map_or(String::new(), |bytes| (bytes >> 20).to_string());
        let size = size.map_or(String::new(), |dir| format!("{:.1}", bytes_in(dir) as f64 / 1e6));
        let (server, ratio) = (flavour.title(), sample.seconds / ours.seconds);
        println!("| {server} | {task} | {by} | {:.2} | {peak} | {size} | {ratio:.2} |", sample.seconds);
    };
    let scaled = |count: f64| (count * options.scale).ceil() as u64;
    let mut library = Library::new(Workload::Cascades, scaled(TABLE_ROWS));
    let mut write = |part: usize| match options.sql.get(part) {
        Some(file) => source.restore(file),
        None if part == 0 => library.create(&source),
        None => drop(library.lend(&source, scaled(LOANS))),
    };

    write(0);
    source.purge_before(&source.flush().file);
    let _relay = redoubt.command(["relay", "--source-uri", &source.source_uri(), "--dir"]).arg(storage.path()).spawn();
    let (dump, theirs) = (source.backup(&["sbtest"]), scratch_dir());
    let ours = run(&["backup", "--source-uri", &source.uri_with("")]);
    print("backup", "redoubt", &ours, &ours, Some(&storage.path().join("backups")));
    print("backup", "mydumper", &mydumper(&source, theirs.path()), &ours, Some(theirs.path()));

    write(1);
    let (middle, at_middle) = (source.last_gtid(), checksums(&source));
    let binlogs = Vec::from_iter(source.files().iter().map(|name| source.binlog_dir().join(name)));
    source.flush();
    let rows = Rows::export(&source, theirs.path());
    write(2);
    let (at_end, end) = (checksums(&source), source.gtids());
    wait_until("the relay", || redoubt.command(["meta", "--storage", &uri]).run().mentions(&end));
    // With its tables gone, the source has no pages to write out during a measurement.
    source.exec("SET sql_log_bin = 0; DROP DATABASE sbtest");

    let sink = target.server.uri_with(&options.sink_options);
    let checked = |expected: &[String], work: &dyn Fn() -> Sample| {
        target.empty();
        let sample = work();
        assert_eq!(checksums(&target.server), expected, "the target differs from the source");
        sample
    };
    // Whatever comes first would also pay for the first use of the target's memory.
    checked(&at_middle, &|| timed(|| rows.load(&target.server)));
    let mut samples = [const { Vec::new() }; 3];
    for _ in 0..options.rounds.get() {
        samples[0].push(checked(&at_middle, &|| run(&["restore", "--sink-uri", &sink, "--until", &middle])));
        samples[1].push(checked(&at_end, &|| run(&["restore", "--sink-uri", &sink])));
        samples[2].push(checked(&at_middle, &|| timed(|| rows.load(&target.server))));
    }
    let [ours, doubled, bulk] = samples.map(median);
    print("restore", "redoubt", &ours, &ours, None);
    print("restore", "redoubt, twice the log on the same keys", &doubled, &ours, None);
    print("restore", "a bulk load", &bulk, &ours, None);
    let by_hand = || {
        target.server.restore(dump.path());
        target.pipe_files(&binlogs);
    };
    if !options.no_yardsticks {
        print("restore", "the dump and the pipe", &checked(&at_middle, &|| timed(by_hand)), &ours, None);
    }
}

fn median(mut samples: Vec<Sample>) -> Sample {
    samples.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    samples.swap_remove(samples.len() / 2)
}

fn timed(work: impl FnOnce()) -> Sample {
    let started = Instant::now();
    work();
    Sample { seconds: started.elapsed().as_secs_f64(), peak_rss_bytes: None }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn bytes_in(path: &Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| bytes_in(&entry.expect("an entry").path())).sum(),
        Err(_) => path.metadata().expect("a file").len(),
    }
}

fn mydumper(source: &Source, dir: &Path) -> Sample {
    let mut command = Command::new(tool("mydumper"));
    command.args(["--host=127.0.0.1", "--user=root", "--database=sbtest", "--compress"]);
    command.args([
        format!("--port={}", source.port()),
        format!("--threads={}", cores()),
        format!("--rows={ROWS_A_FILE}"),
    ]);
    command.arg("--outputdir").arg(dir).stdin(Stdio::null());
    timed(|| assert!(command.status().is_ok_and(|status| status.success()), "mydumper failed"))
}

/// Tables as files for LOAD DATA, in key order.
struct Rows {
    definitions: Vec<String>,
    /// Each with its table.
    files: Vec<(String, PathBuf)>,
}

impl Rows {
    fn export(source: &Source, dir: &Path) -> Self {
        let (mut db, mut rows) = (source.connect(), Self { definitions: Vec::new(), files: Vec::new() });
        for table in db.tables("sbtest") {
            rows.definitions.push(db.texts(&format!("SHOW CREATE TABLE sbtest.{table}"))[0][1].clone());
            let whole = dir.join(format!("{table}.tsv"));
            let mut client = source.connected(&source.flavour().client_program());
            client.args(["--batch", "--quick", "--skip-column-names", "-e", &format!("SELECT * FROM sbtest.{table}")]);
            assert!(client.stdout(File::create(&whole).expect("a file")).status().is_ok_and(|it| it.success()));
            let text = std::fs::read_to_string(&whole).expect("text").replace("\tNULL", "\t\\N");
            for (at, lines) in Vec::from_iter(text.split_inclusive('\n')).chunks(ROWS_A_FILE).enumerate() {
                let file = dir.join(format!("{table}.{at}.tsv"));
                std::fs::write(&file, lines.concat()).expect("room");
                rows.files.push((table.clone(), file));
            }
        }
        rows
    }

    /// On one connection for each core, without the checks of keys.
    fn load(&self, server: &Server) {
        let unchecked = "SET foreign_key_checks = 0, unique_checks = 0; USE sbtest";
        server.exec(&format!("CREATE DATABASE sbtest; {unchecked}; {}", self.definitions.join(";")));
        let left = Mutex::new(self.files.iter());
        let work = || {
            while let Some((table, file)) = { left.lock().expect("no panic").next() } {
                let load =
                    format!("{unchecked}; LOAD DATA LOCAL INFILE {file:?} INTO TABLE {table} CHARACTER SET utf8mb4");
                let mut client = server.connected(&server.flavour().client_program());
                client.args(["--local-infile", "-e", &load]);
                // On MariaDB two loads into one empty table can deadlock.
                assert!((0..3).any(|_| client.status().is_ok_and(|it| it.success())), "the bulk load failed");
            }
        };
        std::thread::scope(|scope| (0..cores()).for_each(|_| drop(scope.spawn(work))));
    }
}
