//! Large seeded workloads: a log, the target's rows before it, the net change, and checksums of the rows after it.

mod pattern;
mod sheet;

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use fastrand::Rng;
use sheet::Sheet;
use tempfile::TempDir;

use crate::log::{Ddl, Generation, Log, ts};
use crate::process::scratch_dir;
use crate::server::Server;

const SCHEMA: &str = "workload";
const KEYS_PER_DELETE: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    /// New rows under random keys, so that nothing folds.
    Inserts,
    /// Updates and deletes spread evenly over as many rows as there are changes.
    Updates,
    /// The same, with nine in ten transactions on one in a hundred rows.
    Hot,
    /// Orders of ten items each: hot counters, skewed stock, and appends with a unique secondary index.
    Orders,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    pub kind: Kind,
    pub changes: u64,
    pub seed: u64,
    /// `Orders` has its own four tables, and so ignores this and `text_bytes`.
    pub tables: usize,
    /// The width of a row's largest column.
    pub text_bytes: usize,
    /// Spread evenly over the log.
    pub ddls: u64,
    /// Roughly how many files to write; with 0, files of 64 MiB.
    pub files: u64,
    /// Sound for `Inserts` only, since a transaction logs each row once.
    pub one_transaction: bool,
}

impl Spec {
    pub fn new(kind: Kind, changes: u64) -> Self {
        Self { kind, changes, seed: 1, tables: 8, text_bytes: 120, ddls: 0, files: 0, one_transaction: false }
    }
}

/// Statements for one connection, and the file that they load.
struct Load {
    sql: String,
    file: PathBuf,
    rows: usize,
}

pub struct Workload {
    /// At least the number asked for, since the last transaction is whole.
    pub changes: u64,
    dir: TempDir,
    creates: Vec<String>,
    ddls: Vec<String>,
    base: Vec<Load>,
    net: Vec<Load>,
    /// Queries, each with the line that it must give.
    checks: Vec<(String, String)>,
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Workload {
    pub fn generate(spec: &Spec) -> Self {
        let (mut rng, dir) = (Rng::with_seed(spec.seed), scratch_dir());
        let mut sheets = pattern::tables(spec, &mut rng);
        let creates = sheets.iter().map(|sheet| sheet.table.create_table_sql()).collect();
        let [base, net] = [Vec::new(), Vec::new()];
        let mut workload = Self { changes: 0, dir, creates, ddls: Vec::new(), base, net, checks: Vec::new() };
        for sheet in sheets.iter().filter(|sheet| !sheet.rows.is_empty()) {
            let mut keys: Vec<_> = sheet.rows.keys().copied().collect();
            keys.sort_unstable();
            workload.base.push(workload.write_load(sheet, &keys, &format!("base-{}", workload.base.len())));
        }
        workload.write_log(spec, &mut sheets, &mut rng);
        // With fewer tables than cores, each is cut into key ranges.
        let ranges = cores().div_ceil(sheets.len());
        for mut sheet in sheets {
            sheet.touched.sort_unstable();
            sheet.touched.dedup();
            for keys in sheet.touched.chunks(sheet.touched.len().div_ceil(ranges).max(1)) {
                workload.net.push(workload.write_load(&sheet, keys, &format!("net-{}", workload.net.len())));
            }
            workload.checks.push(checksum(&sheet));
        }
        workload.net.sort_by_key(|load| std::cmp::Reverse(load.rows));
        workload
    }

    fn write_log(&mut self, spec: &Spec, sheets: &mut [Sheet], rng: &mut Rng) {
        const CAPTURES: usize = 2;
        let mut log = Log::create(self.log_dir(), Generation::V2);
        let (mut changes, mut images, mut millis) = (Vec::new(), [Vec::new(), Vec::new()], 0);
        let mut files = 0;
        while self.changes < spec.changes {
            millis = if spec.one_transaction { 1 } else { millis + 1 };
            pattern::transaction(spec, sheets, rng, &mut changes);
            for (at, key, new) in changes.drain(..) {
                let (sheet, [old_image, new_image]) = (&mut sheets[at], &mut images);
                let old = if let Some(new) = new { sheet.rows.insert(key, new) } else { sheet.rows.remove(&key) };
                sheet.touched.push(key);
                let (old, new) = (old.map(|c| sheet.image(&c, old_image)), new.map(|c| sheet.image(&c, new_image)));
                log.capture = at % CAPTURES;
                log.change(ts(millis), &sheet.table, old, new);
                self.changes += 1;
                if files + (CAPTURES as u64) <= self.changes * spec.files / spec.changes {
                    files += log.flush().len() as u64;
                }
            }
            while (self.ddls.len() as u64) < (self.changes * spec.ddls / spec.changes).min(spec.ddls) {
                // It costs the server next to nothing, so that what is measured is the barrier.
                let table = &sheets[self.ddls.len() % sheets.len()].table;
                let sql = format!("ALTER TABLE {} COMMENT = 'change {}'", table.sql_name(), self.ddls.len());
                millis += 1;
                log.ddl(ts(millis), &Ddl::alter(Ddl::COMMENT, table, &sql));
                self.ddls.push(sql);
            }
        }
        log.finish(ts(0), ts(millis));
    }

    /// What brings these keys to their present state.
    fn write_load(&self, sheet: &Sheet, keys: &[u64], name: &str) -> Load {
        let (file, table) = (self.dir.path().join(name), sheet.table.sql_name());
        let mut out = BufWriter::with_capacity(1 << 18, File::create(&file).expect("a file for rows"));
        let (mut gone, mut line) = (Vec::new(), Vec::new());
        for key in keys {
            match sheet.rows.get(key) {
                Some(cells) => out.write_all(sheet.line(cells, &mut line)).and(out.write_all(b"\n")).expect("a row"),
                None => gone.push(key.to_string()),
            }
        }
        out.flush().expect("the rows are written");
        let delete = |keys: &[String]| format!("DELETE FROM {table} WHERE id IN ({}); ", keys.join(","));
        let deletes: String = gone.chunks(KEYS_PER_DELETE).map(delete).collect();
        let load = format!("LOAD DATA LOCAL INFILE '{}' REPLACE INTO TABLE {table}", file.display());
        Load { sql: format!("{deletes}{load} CHARACTER SET utf8mb4"), file, rows: keys.len() }
    }

    pub fn log_dir(&self) -> PathBuf {
        self.dir.path().join("log")
    }

    /// The value for `--storage`.
    pub fn uri(&self) -> String {
        format!("file://{}", self.log_dir().display())
    }

    pub fn log_files(&self) -> Vec<PathBuf> {
        fs::read_dir(self.log_dir()).expect("the log").map(|entry| entry.expect("an entry").path()).collect()
    }

    pub fn log_bytes(&self) -> u64 {
        self.log_files().iter().map(|path| path.metadata().expect("a file of the log").len()).sum()
    }

    /// Empties the server, and makes it the target at the checkpoint. Needs `local_infile`.
    pub fn load_target(&self, server: &Server) {
        server.clear();
        let mut db = server.connect();
        db.exec(&format!("CREATE DATABASE {SCHEMA}"));
        self.creates.iter().for_each(|sql| db.exec(sql));
        run_on_each_core(server, &self.base);
    }

    /// The yardstick: runs the DDLs and bulk-loads the net change, which was sorted and rendered beforehand.
    pub fn load_net_change(&self, server: &Server) {
        let mut db = server.connect();
        self.ddls.iter().for_each(|sql| db.exec(sql));
        run_on_each_core(server, &self.net);
    }

    /// Compares each table's count and checksum with the generator's, and returns the number of rows.
    #[track_caller]
    pub fn assert_recovered(&self, server: &Server) -> u64 {
        let (mut db, mut rows) = (server.connect(), 0);
        for (sql, expected) in &self.checks {
            let found = db.texts(sql).remove(0);
            assert_eq!(&found.join("\t"), expected, "wrong rows: {sql}");
            rows += found[0].parse::<u64>().expect("a count");
        }
        rows
    }
}

fn checksum(sheet: &Sheet) -> (String, String) {
    let columns = sheet.table.columns().iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ");
    let mut line = Vec::new();
    let sum: u64 = sheet.rows.values().map(|cells| u64::from(crc32fast::hash(sheet.line(cells, &mut line)))).sum();
    let table = sheet.table.sql_name();
    let sql = format!("SELECT COUNT(*), IFNULL(SUM(CRC32(CONCAT_WS(CHAR(9), {columns}))), 0) FROM {table}");
    (sql, format!("{}\t{sum}", sheet.rows.len()))
}

fn run_on_each_core(server: &Server, loads: &[Load]) {
    let files: Vec<&Path> = loads.iter().map(|load| load.file.as_path()).collect();
    let queue = Mutex::new(loads.iter());
    let next = || queue.lock().expect("no holder of the queue panics").next();
    std::thread::scope(|scope| {
        for _ in 0..cores() {
            scope.spawn(|| {
                let mut db = server.connect_loading(&files);
                // One at a time, which keeps a packet small however many keys are gone.
                std::iter::from_fn(next).flat_map(|load| load.sql.split("; ")).for_each(|sql| db.exec(sql));
            });
        }
    });
}
