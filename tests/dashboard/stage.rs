//! Runs a daemon and a browser, and does for a scenario what a browser cannot.
//!
//! The scenario asks with one JSON line on its standard output, and gets one back on its standard input.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use redoubt_kit::cluster::{Cluster, Layout};
use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, Lease, Product, Proxy, Running, Server, free_port, scratch_dir, tool, wait_until};
use serde_json::{Value, json};
use tempfile::TempDir;

static ONE_BROWSER: Mutex<()> = Mutex::new(());

pub struct Stage {
    pub server: Lease,
    /// The URI of the storage `prod-redo`.
    pub storage: String,
    /// Added to the daemon's settings.
    pub settings: String,
    /// For a scenario that relays.
    pub source: Option<Source>,
    /// Between the daemon and the source.
    pub link: Option<Proxy>,
    /// With more than one, they share a store and an exchange, and the first serves the page.
    pub replicas: usize,
    dir: TempDir,
    address: String,
    _turn: MutexGuard<'static, ()>,
}

impl Stage {
    pub fn new() -> Self {
        Self::on(Flavour::MariaDb)
    }

    pub fn on(flavour: Flavour) -> Self {
        let (_turn, dir) = (ONE_BROWSER.lock().unwrap_or_else(PoisonError::into_inner), scratch_dir());
        let (storage, address) = (format!("file://{}/log", dir.path().display()), format!("127.0.0.1:{}", free_port()));
        Self {
            server: Server::lease(flavour),
            storage,
            settings: String::new(),
            source: None,
            link: None,
            replicas: 1,
            dir,
            address,
            _turn,
        }
    }

    pub fn log_dir(&self) -> PathBuf {
        self.dir.path().join("log")
    }

    fn shared_settings(&self) -> String {
        let (Self { storage, settings, .. }, target) = (self, self.server.uri());
        format!(
            "memory_limit = '1GiB'\njob_memory_limit = '256MiB'\n\
             [storages.prod-redo]\nuri = '{storage}'\ndescription = 'The redo log of the primary'\n\
             [targets.standby]\nuri = '{target}'\ndescription = 'The standby in Frankfurt'\n{settings}"
        )
    }

    fn serve(&self) -> Running {
        let (file, data) = (self.dir.path().join("redoubt.toml"), self.dir.path().join("data"));
        let settings = format!("listen = '{}'\ndata_dir = {data:?}\n{}", self.address, self.shared_settings());
        std::fs::write(&file, settings).unwrap();
        let mut daemon = Product::at(env!("CARGO_BIN_EXE_redoubt")).command(["serve", "--config"]).arg(file).spawn();
        wait_until("the daemon to listen", || {
            assert!(daemon.is_running(), "the daemon ended: {}", daemon.stderr());
            daemon.stdout().starts_with("listening on ")
        });
        daemon
    }

    /// `facts` is an object with whatever else the scenario has to know.
    pub fn play(&mut self, scenario: &str, mut facts: Value) {
        let settings = self.shared_settings();
        // A browser can starve a daemon for seconds, so the lease is the usual one.
        let layout = Layout {
            replicas: self.replicas,
            lease: Duration::from_secs(10),
            settings: &settings,
            ..Layout::default()
        };
        let mut cluster =
            (self.replicas > 1).then(|| Cluster::start(Product::at(env!("CARGO_BIN_EXE_redoubt")), layout));
        let (mut daemon, mut db) = (cluster.is_none().then(|| self.serve()), self.server.connect());
        facts["daemon"] = json!(cluster.as_ref().map_or(&self.address, |cluster| &cluster[0].address));
        facts["storage"] = json!(self.storage);
        facts["database"] = json!(self.server.address());
        facts["redoubt"] = json!(env!("CARGO_BIN_EXE_redoubt"));
        facts["chromium"] = json!(tool("chromium"));
        facts["playwright"] = json!(tool("playwright-core"));
        // It ends, and takes the browser along, when its standard input closes.
        let mut node = Command::new(tool("node"))
            .args(["tests/dashboard/play.mjs", scenario, &facts.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut answers = node.stdin.take().unwrap();
        let mut outcome = "the scenario ended without a word".to_owned();
        for line in BufReader::new(node.stdout.take().unwrap()).lines() {
            let (verb, text): (String, String) = serde_json::from_str(&line.unwrap()).unwrap();
            let mut rows = Vec::new();
            match verb.as_str() {
                "sql" => rows = db.lines(&text),
                "source" => self.source.as_ref().unwrap().exec(&text),
                "gtid" => rows.push(self.source.as_ref().unwrap().last_gtid()),
                "link" => {
                    let link = self.link.as_ref().unwrap();
                    link.refuse(text == "cut");
                    link.cut();
                }
                "purge" => {
                    let source = self.source.as_ref().unwrap();
                    rows.push(source.last_gtid());
                    source.purge_before(&source.flush().file);
                }
                "address" => rows.push(cluster.as_ref().unwrap()[Cluster::place(&json!(text))].address.clone()),
                "terminate" => drop(cluster.as_mut().unwrap()[Cluster::place(&json!(text))].terminate()),
                "store" => {
                    let link = &cluster.as_ref().unwrap().links[0];
                    link.refuse(text == "away");
                    link.cut();
                }
                "kill" => drop(daemon.take().unwrap().kill()),
                "serve" => daemon = Some(self.serve()),
                "end" => outcome = text,
                other => panic!("the scenario asks for {other}"),
            }
            writeln!(answers, "{}", json!(rows)).unwrap();
        }
        assert!(node.wait().unwrap().success() && outcome == "passed", "{outcome}");
    }
}
