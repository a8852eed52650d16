//! A source and a target that start out equal, on servers that the tests share in turn.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use redoubt_kit::source::Source;
use redoubt_kit::{Db, Dump, Fault, Flavour, Invocation, Output, Proxy, Running, Server, scratch_dir, wait_until};
use tempfile::TempDir;

use crate::redoubt;

static IDLE: Mutex<Vec<Source>> = Mutex::new(Vec::new());

/// A server with no schemas and no binlog history, for one test alone.
pub struct Borrowed(Option<Source>);

impl Borrowed {
    pub fn new(flavour: Flavour) -> Self {
        let mut idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner);
        let found = idle.iter().position(|source| source.flavour() == flavour).map(|at| idle.swap_remove(at));
        drop(idle);
        let source = found.unwrap_or_else(|| Source::start(flavour, &[]));
        // Every setting that a test changes for the whole server must be put back here.
        source.exec("SET GLOBAL binlog_row_metadata = DEFAULT, event_scheduler = OFF, binlog_checksum = CRC32");
        let borrowed = Self(Some(source));
        borrowed.wipe();
        borrowed
    }

    /// Leaves it without schemas, binlogs and GTIDs.
    pub fn wipe(&self) {
        self.promote();
        self.clear();
        let reset = match self.flavour() {
            Flavour::MySql => "RESET BINARY LOGS AND GTIDS",
            _ => "SET GLOBAL log_bin_compress = 0; RESET MASTER; SET GLOBAL gtid_slave_pos = ''",
        };
        // MariaDB refuses until it has noticed that the last reader of its binlogs is gone.
        wait_until("the reset", || self.connect().try_rows(reset).is_ok());
    }
}

impl Deref for Borrowed {
    type Target = Source;

    fn deref(&self) -> &Source {
        self.0.as_ref().expect("present until dropped")
    }
}

impl DerefMut for Borrowed {
    fn deref_mut(&mut self) -> &mut Source {
        self.0.as_mut().expect("present until dropped")
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            IDLE.lock().unwrap_or_else(PoisonError::into_inner).extend(self.0.take());
        }
    }
}

/// Every table of the user's schemas, and their triggers, views, routines and events with the settings they keep.
pub fn state(server: &Server) -> Dump {
    const OURS: &str = "NOT IN ('information_schema', 'mysql', 'performance_schema', 'sys', 'redoubt')";
    const KEPT: &str = "definer, character_set_client, collation_connection";
    let mut db = server.connect();
    let schemas = db.lines(&format!("SELECT schema_name FROM information_schema.schemata WHERE schema_name {OURS}"));
    let mut dump = db.dump(&Vec::from_iter(schemas.iter().map(String::as_str)));
    // MySQL keeps the semicolon that ended a program in a batch, as the tests' are. A recovery may drop it.
    let mut objects = db.lines(&format!(
        "SELECT schema_name, default_collation_name FROM information_schema.schemata WHERE schema_name {OURS};
         SELECT trigger_name, event_object_table, action_timing, event_manipulation, action_order,
           TRIM(';' FROM action_statement), sql_mode, {KEPT} FROM information_schema.triggers WHERE trigger_schema {OURS};
         SELECT table_name, view_definition, {KEPT} FROM information_schema.views WHERE table_schema {OURS};
         SELECT routine_name, TRIM(';' FROM routine_definition), sql_mode, {KEPT} FROM information_schema.routines
           WHERE routine_schema {OURS};
         SELECT event_name, TRIM(';' FROM event_definition), time_zone, {KEPT} FROM information_schema.events
           WHERE event_schema {OURS}"
    ));
    objects.sort();
    dump.rows.insert("the schemas and their programs".into(), objects);
    dump
}

/// The next id of each table in `shop` that has a counter.
pub fn counters(server: &Server) -> BTreeMap<String, u64> {
    let mut db = server.connect();
    let next = |table: String| {
        let next = db.definition("shop", &table).split_once(" AUTO_INCREMENT=")?.1.split(' ').next()?.parse().ok()?;
        Some((table, next))
    };
    server.connect().tables("shop").into_iter().filter_map(next).collect()
}

/// A session in the schema `shop`.
pub fn session(server: &Server) -> Db {
    let mut db = server.connect();
    db.exec("USE shop");
    db
}

pub fn file_uri(dir: &Path) -> String {
    format!("file://{}", dir.display())
}

pub struct Stage {
    pub source: Borrowed,
    pub target: Borrowed,
    /// The source's GTID set when the two were equal.
    pub start: String,
    at_start: Dump,
}

/// Runs `test` on each flavour, after `setup` has run in the schema `shop` of both servers.
pub fn on_each(setup: &str, test: impl FnMut(&Stage)) {
    on_some(|_| true, setup, test);
}

/// For what only one flavour has.
pub fn on_only(flavour: Flavour, setup: &str, test: impl FnMut(&Stage)) {
    on_some(|chosen| chosen == flavour, setup, test);
}

fn on_some(wanted: impl Fn(Flavour) -> bool, setup: &str, mut test: impl FnMut(&Stage)) {
    for flavour in Flavour::private().into_iter().filter(|&flavour| wanted(flavour)) {
        test(&Stage::new(flavour, setup));
    }
}

impl Stage {
    pub fn new(flavour: Flavour, setup: &str) -> Self {
        eprintln!("on {flavour}");
        let (source, target) = (Borrowed::new(flavour), Borrowed::new(flavour));
        for server in [&source, &target] {
            server.exec(&format!("CREATE DATABASE shop; USE shop; {setup}"));
        }
        Self { start: source.gtids(), at_start: state(&target), source, target }
    }

    pub fn either<'a>(&self, mysql: &'a str, mariadb: &'a str) -> &'a str {
        if self.source.flavour() == Flavour::MySql { mysql } else { mariadb }
    }

    /// Runs `sql` on the source in a session of its own, and returns the last GTID.
    #[track_caller]
    pub fn write(&self, sql: &str) -> String {
        session(&self.source).exec(sql);
        self.source.last_gtid()
    }

    pub fn source_state(&self) -> Dump {
        state(&self.source)
    }

    /// Rows of the target, from a query in `shop`.
    #[track_caller]
    pub fn found(&self, sql: &str) -> Vec<String> {
        session(&self.target).lines(sql)
    }

    /// Guards a test against a server that does not log what the test is about.
    #[track_caller]
    pub fn assert_logged(&self, words: &str) {
        let events = |file: &String| self.source.lines(&format!("SHOW BINLOG EVENTS IN '{file}'"));
        assert!(self.source.files().iter().flat_map(events).any(|event| event.contains(words)), "no {words} is logged");
    }

    /// A copy of the source's binlog folder.
    pub fn copy_of_logs(&self) -> TempDir {
        let dir = scratch_dir();
        copy_logs(&self.source, dir.path());
        dir
    }

    /// `apply` or `verify`, with no start.
    pub fn job(&self, command: &str, storage: &str) -> Invocation {
        redoubt().command([command, "--storage", storage, "--sink-uri", &self.target.uri_with("")])
    }

    pub fn apply_from(&self, start: &str) -> Invocation {
        self.job("apply", &self.source.binlog_uri()).args(["--from", start])
    }

    pub fn apply_stored(&self, storage: &str) -> Invocation {
        self.job("apply", storage).args(["--from", &self.start])
    }

    pub fn apply(&self, flags: &[&str]) -> Invocation {
        self.apply_from(&self.start).args(flags)
    }

    /// A job whose rows all go as SQL, as for a user who may not have row events applied.
    pub fn apply_as_sql(&self, flags: &[&str]) -> Invocation {
        let sink = self.target.uri_with("row-events=false");
        redoubt().apply(&self.source.binlog_uri(), &sink).args(["--from", &self.start]).args(flags)
    }

    /// Starts a job, and kills it when it has sent its `nth` request with these words, or is about to.
    pub fn kill_at(&self, nth: usize, request: &str, fault: Fault) {
        let proxy = Proxy::to(self.target.address());
        let struck = proxy.on_nth(nth, request, fault);
        let apply = redoubt().apply(&self.source.binlog_uri(), &self.target.uri_through(&proxy));
        let mut running = apply.args(["--from", &self.start]).spawn();
        wait_until("the request", || struck.fired() || !running.is_running());
        assert!(struck.fired(), "{request} was never sent: {}", running.kill());
        running.kill();
    }

    /// Applies and verifies the whole log, after which the target must equal the source.
    #[track_caller]
    pub fn recover(&self, flags: &[&str]) -> Output {
        self.recover_to(&self.source_state(), flags)
    }

    #[track_caller]
    pub fn recover_to(&self, expected: &Dump, flags: &[&str]) -> Output {
        let output = self.apply(flags).arg("--verify").run();
        output.assert_success();
        self.assert_at(expected);
        output
    }

    /// The job must be refused with these words, and before its first write.
    #[track_caller]
    pub fn refuse(&self, flags: &[&str], words: &[&str]) {
        self.apply(flags).run().assert_refused(words);
        self.assert_untouched();
    }

    #[track_caller]
    pub fn assert_at(&self, expected: &Dump) {
        state(&self.target).assert_same_as(expected);
    }

    #[track_caller]
    pub fn assert_recovered(&self) {
        self.assert_at(&self.source_state());
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        self.assert_at(&self.at_start);
    }
}

pub fn copy_logs(source: &Source, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for file in source.files() {
        std::fs::copy(source.binlog_dir().join(&file), to.join(&file)).unwrap();
    }
}

/// Waits until the relay in `dir` says that it holds all that `source` has logged.
#[track_caller]
pub fn wait_for_relay(relay: &mut Running, dir: &Path, source: &Source) {
    // Readers go by the durable end, which is written after the meta and has no GTIDs.
    let held = || {
        let read = |path: &Path| std::fs::read_to_string(path).ok();
        let sub = dir.join(read(&dir.join("server-uuid.index"))?.lines().last()?);
        let meta: toml::Table = read(&sub.join("relay.meta"))?.parse().ok()?;
        let end: serde_json::Value = serde_json::from_str(&read(&sub.join("redoubt.state"))?).ok()?;
        let is_durable = end["file"].as_str() == meta["binlog-name"].as_str()
            && end["offset"].as_i64() == meta["binlog-pos"].as_integer();
        meta["binlog-gtid"].as_str().filter(|_| is_durable).map(str::to_owned)
    };
    wait_until("the relay to catch up", || {
        assert!(relay.is_running(), "the relay ended: {}", relay.stderr());
        // Read each time, since a killed job's last statement may commit late.
        let wanted = source.gtids();
        held().is_some_and(|gtids| wanted.split(',').all(|part| gtids.split(',').any(|held| held == part)))
    });
}
