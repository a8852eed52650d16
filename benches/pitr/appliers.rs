//! Three ways to bring one target from the dump to the end of the log. Each starts from a fresh restore, runs to the end,
//! and is checked by table checksums. The target does not sync its commits, as is usual during a restore.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use redoubt_kit::{Flavour, Process, Server, scratch_dir, wait_until};

use crate::Options;
use crate::history::{History, checksums, count, table_list};

pub struct Sample {
    pub seconds: f64,
    pub peak_rss_bytes: Option<u64>,
}

pub struct Target<'a> {
    pub server: Server,
    options: &'a Options,
}

impl<'a> Target<'a> {
    pub fn start(flavour: Flavour, options: &'a Options) -> Self {
        let mut settings = vec!["--server-id=2", "--relay-log=relay", "--innodb-flush-log-at-trx-commit=0"];
        if flavour == Flavour::MySql {
            settings.extend(["--gtid-mode=ON", "--enforce-gtid-consistency=ON"]);
        }
        if options.target_binlog {
            settings.extend(["--log-bin=bin", "--sync-binlog=0", "--binlog-format=ROW", "--log-slave-updates"]);
        }
        Self { server: Server::start_durable(flavour, &settings), options }
    }

    fn either<'s>(&self, mysql: &'s str, mariadb: &'s str) -> &'s str {
        if self.server.flavour() == Flavour::MySql { mysql } else { mariadb }
    }

    fn restore(&self, history: &History) {
        self.server.clear();
        self.server.restore(history.backup.path());
        self.forget_gtids();
    }

    pub fn empty(&self) {
        self.server.clear();
        self.forget_gtids();
    }

    fn forget_gtids(&self) {
        let reset = if self.options.target_binlog { "RESET MASTER" } else { "DO 0" };
        self.server.exec(self.either("RESET BINARY LOGS AND GTIDS", reset));
    }

    /// Writes out what the restore left in memory, which would otherwise slow the measurement's syncs.
    fn settle(&self, history: &History) {
        self.server.exec(&format!("FLUSH TABLES {} FOR EXPORT; UNLOCK TABLES", table_list(&self.server)));
        let synced = Command::new("sync").arg("--file-system").arg(history.source.binlog_dir()).status();
        assert!(synced.is_ok_and(|status| status.success()), "cannot sync");
    }

    fn check(&self, history: &History) {
        assert_eq!(checksums(&self.server), history.checksums, "the target differs from the source");
    }

    pub fn redoubt(&self, history: &History, quota: Option<&str>) -> Sample {
        self.restore(history);
        self.settle(history);
        let (sink, scratch) = (self.server.uri_with(&self.options.sink_options), scratch_dir());
        let apply = self.options.common.product().apply(&history.source.binlog_uri(), &sink);
        let apply = apply.arg("--from").arg(history.backup.path()).arg("--tmp-dir").arg(scratch.path());
        let apply = apply.args(quota.map(|size| format!("--memory-limit={size}")));
        let output = apply.time_limit(Duration::from_secs(4 * 3600)).run();
        output.assert_success();
        self.check(history);
        Sample { seconds: output.elapsed.as_secs_f64(), peak_rss_bytes: Some(output.peak_rss_bytes) }
    }

    /// `mysqlbinlog | mysql`.
    pub fn pipe(&self, history: &History) -> Sample {
        self.restore(history);
        self.settle(history);
        let started = Instant::now();
        self.pipe_files(&history.files());
        self.ended(history, started)
    }

    pub fn pipe_files(&self, binlogs: &[PathBuf]) {
        let flavour = self.server.flavour();
        let (reader, writer) = std::io::pipe().expect("a pipe");
        let without_gtids = (flavour == Flavour::MySql).then_some("--skip-gtids");
        let _decoder = Process::spawn(
            Command::new(flavour.binlog_program())
                .arg("--no-defaults")
                .args(without_gtids)
                .args(binlogs)
                .stdout(writer),
        );
        let status = self
            .server
            .connected(&flavour.client_program())
            .arg("--binary-mode")
            .stdin(reader)
            .stdout(Stdio::null())
            .status();
        assert!(status.is_ok_and(|status| status.success()), "the pipe failed");
    }

    /// The clock starts once the whole log is in the relay log.
    pub fn replica(&self, history: &History, workers: u16) -> Sample {
        self.restore(history);
        let (mut db, port, start) = (self.server.connect(), history.source.port(), &history.start);
        let (file, offset) = (&start.file, start.offset);
        db.exec(self.either(
            &format!(
                "SET GLOBAL replica_parallel_workers = {workers}; CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', \
                 SOURCE_PORT = {port}, SOURCE_USER = 'root', SOURCE_LOG_FILE = '{file}', SOURCE_LOG_POS = {offset}"
            ),
            &format!(
                "SET GLOBAL slave_parallel_threads = {workers}, slave_parallel_mode = optimistic, gtid_slave_pos = '{}'; \
                 CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'root', \
                 MASTER_USE_GTID = no, MASTER_LOG_FILE = '{file}', MASTER_LOG_POS = {offset}",
                history.gtids_at_start
            ),
        ));
        db.exec("START REPLICA IO_THREAD");
        // The source's last file holds no transaction, so once the status names it all have been fetched.
        let last = history.source.position().file;
        wait_until("the replica to fetch the log", || db.texts("SHOW REPLICA STATUS")[0].contains(&last));
        self.settle(history);

        let applied = self.either("SELECT @@global.gtid_executed", "SELECT @@gtid_slave_pos");
        let before = count(&db.lines(applied)[0]);
        db.exec("START REPLICA SQL_THREAD");
        let started = Instant::now();
        let mut progress = (0, started);
        while progress.0 < history.transactions {
            std::thread::sleep(Duration::from_millis(50));
            let done = count(&db.lines(applied)[0]) - before;
            if done > progress.0 {
                progress = (done, Instant::now());
            }
            assert!(
                progress.1.elapsed().as_secs() < 120,
                "the replica is stuck: {:?}",
                db.lines("SHOW REPLICA STATUS")
            );
        }
        let sample = self.ended(history, started);
        db.exec("STOP REPLICA; RESET REPLICA ALL");
        sample
    }

    fn ended(&self, history: &History, started: Instant) -> Sample {
        let seconds = started.elapsed().as_secs_f64();
        self.check(history);
        Sample { seconds, peak_rss_bytes: None }
    }
}
