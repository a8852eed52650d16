//! Runs the commands of the operating guides as they are written, against a real daemon and MariaDB.

mod mysql;

use std::env;
use std::path::Path;

use redoubt_kit::log::{Generation, Log, Table, ts};
use redoubt_kit::{Flavour, Lease, Output, Product, Running, Server, free_port, row, scratch_dir, tool, wait_until};
use tempfile::TempDir;

const MINUTE: u64 = 60_000;
const TOKEN: &str = "on-call-token";
const AT_THE_END: [&str; 2] = ["1\tshipped", "3\tnew"];

fn redoubt() -> Product {
    Product::at(env!("CARGO_BIN_EXE_redoubt"))
}

/// A guide, with a log from 09:00 to 09:10 and a target at the log's checkpoint.
struct Guide {
    page: String,
    server: Lease,
    log: Log,
    orders: Table,
    dir: TempDir,
    /// What the page calls a thing, and where that is in this test.
    places: Vec<(&'static str, String)>,
}

impl Guide {
    fn open(name: &str) -> Self {
        let (server, dir) = (Server::lease(Flavour::MariaDb), scratch_dir());
        let orders = Table::new("shop", "orders", 104, "id INT PRIMARY KEY, state VARCHAR(10)");
        let mut log = Log::create(dir.path().join("live"), Generation::V2);
        log.insert(ts(MINUTE), &orders, &row![2, "new"]);
        log.update(ts(2 * MINUTE), &orders, &row![1, "new"], &row![1, "shipped"]);
        log.delete(ts(7 * MINUTE), &orders, &row![2, "new"]);
        log.insert(ts(8 * MINUTE), &orders, &row![3, "new"]);
        log.finish(ts(0), ts(10 * MINUTE));
        let places = vec![
            ("s3://dr-logs/redo", log.uri()),
            ("s3://dr-logs/drill-1", format!("file://{}/frozen", dir.path().display())),
            ("mysql://root@standby:3306/", server.uri_with("")),
            ("mysql://root@drill:3306/", server.uri_with("")),
        ];
        let mut page = std::fs::read_to_string(format!("docs/{name}.md")).unwrap();
        page.truncate(page.find(mysql::HEADING).unwrap_or(page.len()));
        let guide = Self { page, server, log, orders, dir, places };
        guide.restore_snapshot();
        guide
    }

    fn restore_snapshot(&self) {
        self.server.clear();
        self.server.exec(&self.orders.create_sql());
        self.server.exec("INSERT INTO shop.orders VALUES (1, 'new')");
    }

    fn rows(&self) -> Vec<String> {
        self.server.lines("SELECT * FROM shop.orders ORDER BY id")
    }

    fn serve(&mut self) -> Running {
        let (file, address) = (self.dir.path().join("redoubt.toml"), format!("127.0.0.1:{}", free_port()));
        let (storage, target, data) = (self.log.uri(), self.server.uri(), self.dir.path().join("data"));
        let settings = format!(
            "listen = '{address}'\ndata_dir = {data:?}\nstorages.prod-redo.uri = '{storage}'\n\
             targets.dr.uri = '{target}'\ntokens.on-call = {{ role = 'operator', token = '{TOKEN}' }}"
        );
        std::fs::write(&file, settings).unwrap();
        let mut daemon = redoubt().command(["serve", "--config"]).arg(file).spawn();
        wait_until("the daemon to listen", || {
            assert!(daemon.is_running(), "the daemon ended: {}", daemon.stderr());
            daemon.stdout().starts_with("listening on ")
        });
        self.places.push(("127.0.0.1:7420", address));
        daemon
    }

    #[track_caller]
    fn blocks<const N: usize>(&self) -> [String; N] {
        blocks(&self.page, &self.places)
    }

    /// The runbook's step 2 as one terminal would have it, with the job id that it makes now.
    fn session(&self, connect: &str) -> String {
        let (naming, rest) = connect.split_once('\n').unwrap();
        let id = self.shell(&format!("{naming}\necho \"$JOB\"")).assert_success().stdout.clone();
        format!("JOB={id}{rest}")
    }

    fn shell(&self, script: &str) -> Output {
        shell(self.dir.path(), "grpcurl", script)
    }
}

/// A page's shell blocks. There must be `N`, so that a new one cannot go untested.
#[track_caller]
fn blocks<const N: usize>(page: &str, places: &[(&str, String)]) -> [String; N] {
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0.to_owned());
    let moved = |block| places.iter().fold(block, |block: String, (theirs, ours)| block.replace(theirs, ours));
    blocks.map(moved).collect::<Vec<_>>().try_into().expect("one block for each step of the test")
}

/// Runs `script` in `dir`, with redoubt and the other `program` on its path.
fn shell(dir: &Path, program: &str, script: &str) -> Output {
    let programs = [redoubt().path().to_owned(), tool(program)].map(|path| path.parent().unwrap().to_owned());
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(programs.into_iter().chain(env::split_paths(&inherited))).unwrap();
    let bash = Product::at(tool("bash")).command(["-euo", "pipefail", "-c", &format!("cd {dir:?}\n{script}")]);
    bash.env("PATH", path).env("REDOUBT_TOKEN", TOKEN).run()
}

#[test]
fn the_runbook_recovers_and_seals_the_standby() {
    let mut guide = Guide::open("runbook");
    let _daemon = guide.serve();
    let [connect, range, dry_run, recover, seal, _, _] = guide.blocks();
    let connect = guide.session(&connect);
    let run = |block: &str| guide.shell(&format!("{connect}{block}")).assert_success().json().pop().unwrap();
    assert_eq!(run("")["role"], "ROLE_OPERATOR");
    assert_eq!(run(&range)["range"]["resolved"]["time"], "2026-12-20T09:10:00Z");
    assert_eq!(run(&dry_run)["targetState"], "TARGET_STATE_UNTOUCHED");
    assert_eq!(guide.rows(), ["1\tnew"]);

    let job = run(&recover);
    assert_eq!(job["targetState"], "TARGET_STATE_CONSISTENT");
    assert_eq!(job["report"]["reached"]["tso"], ts(10 * MINUTE).to_string());
    assert_eq!(guide.rows(), AT_THE_END);
    assert_eq!(run(&recover)["attempts"], 1, "pasting the lines again starts nothing");

    assert_eq!(run(&seal)["sealedBy"], "on-call");
    let rewind = redoubt().apply(&guide.log.uri(), &guide.server.uri()).args(["--until", "2026-12-20T09:05:00Z"]);
    rewind.run().assert_refused(&["TARGET_SEALED"]);
    assert_eq!(guide.rows(), AT_THE_END);
}

#[test]
fn the_runbook_recovers_tonights_log_after_a_rehearsal() {
    let mut guide = Guide::open("runbook");
    let _daemon = guide.serve();
    let [connect, _, _, recover, _, _, _] = guide.blocks();
    let rehearsal = guide.session(&connect);
    guide.shell(&format!("{rehearsal}{recover}")).assert_success();

    std::fs::remove_dir_all(guide.log.dir()).unwrap();
    let mut log = Log::create(guide.log.dir(), Generation::V2);
    log.insert(ts(11 * MINUTE), &guide.orders, &row![4, "tonight"]);
    log.finish(ts(10 * MINUTE), ts(12 * MINUTE));
    wait_until("another second", || guide.session(&connect) != rehearsal);
    let job = guide.shell(&format!("{connect}{recover}")).assert_success().json().pop().unwrap();
    assert_eq!(job["report"]["reached"]["tso"], ts(12 * MINUTE).to_string());
    assert_eq!(guide.rows(), ["1\tshipped", "3\tnew", "4\ttonight"]);
}

#[test]
fn the_runbook_gets_past_a_refusal() {
    let mut guide = Guide::open("runbook");
    let _daemon = guide.serve();
    let [connect, _, _, recover, _, resume, cancel] = guide.blocks();
    let connect = guide.session(&connect);
    let run = |block: &str| guide.shell(&format!("{connect}{block}"));
    guide.server.exec("CREATE TRIGGER shop.noted BEFORE INSERT ON shop.orders FOR EACH ROW SET @seen = 1");
    let refused = run(&recover);
    assert!(!refused.status.success(), "{refused}");
    let job = refused.json().pop().unwrap();
    let remedy = job["error"]["remedies"][0]["json"].as_str().unwrap();
    assert!(resume.contains(remedy.trim_matches(['{', '}'])), "the page's remedy is not {remedy}");
    assert_eq!(guide.rows(), ["1\tnew"]);

    run(&resume).assert_success();
    assert_eq!(guide.rows(), AT_THE_END);
    assert_eq!(run(&cancel).assert_success().json().pop().unwrap()["state"], "JOB_STATE_SUCCEEDED");
}

#[test]
fn the_drill_needs_only_the_frozen_log_and_the_snapshot() {
    let guide = Guide::open("drill");
    let [freeze, look, recover, verify, earlier] = guide.blocks();
    guide.shell(&freeze).assert_success();
    std::fs::remove_dir_all(guide.log.dir()).unwrap();
    assert!(guide.shell(&look).assert_success().mentions("shop.orders"));
    assert_eq!(guide.rows(), ["1\tnew"]);
    guide.shell(&recover).assert_success();
    assert_eq!(guide.rows(), AT_THE_END);
    assert!(guide.shell(&verify).assert_success().mentions("Verification found no difference"));

    // A snapshot is taken while the changefeed runs, and so is usually past the checkpoint.
    guide.restore_snapshot();
    guide.server.exec("INSERT INTO shop.orders VALUES (2, 'new')");
    guide.shell(&earlier).assert_success();
    assert_eq!(guide.rows(), ["1\tshipped", "2\tnew"]);
}

#[test]
fn the_commands_of_cdc_redo_work_unchanged() {
    let guide = Guide::open("migrating");
    let [same, dry_run] = guide.blocks();
    assert!(guide.shell(&dry_run).assert_success().stdout.ends_with("Dry run passed; nothing was written\n"));
    assert_eq!(guide.rows(), ["1\tnew"]);
    let output = guide.shell(&same);
    let meta = format!("checkpoint-ts:{}, resolved-ts:{}", ts(0), ts(10 * MINUTE));
    assert!(output.assert_success().stdout.starts_with(&meta), "{output}");
    assert!(output.stdout.ends_with("Apply redo log successfully\n"), "{output}");
    assert_eq!(guide.rows(), AT_THE_END);
}
