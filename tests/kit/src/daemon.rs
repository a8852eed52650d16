//! A real `redoubt serve`, called as its users call it: with grpcurl, curl and the command line.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{free_port, scratch_dir, tool, wait_until};
use crate::product::{Invocation, Output, Product, Running};

pub const SERVICE: &str = "redoubt.v1.RecoveryService";
pub const RELAY_SERVICE: &str = "redoubt.v1.RelayService";

pub fn program(name: &str, args: &[&str]) -> Invocation {
    Product::at(tool(name)).command(args)
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// A 64-bit number of the API, which JSON spells as a string.
#[track_caller]
pub fn number(value: &Value) -> u64 {
    value.as_str().unwrap_or_else(|| panic!("{value} is no number")).parse().unwrap()
}

pub fn with(mut request: Value, more: Value) -> Value {
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

pub struct Daemon {
    pub dir: TempDir,
    pub address: String,
    /// What grpcurl needs to get in.
    pub access: Vec<String>,
    product: Product,
    variables: Vec<(String, String)>,
    running: Option<Running>,
    frozen: bool,
}

impl Daemon {
    /// With a port and a directory, but not yet running: see [`Daemon::restart`].
    pub fn new(product: Product, variables: &[(&str, &str)]) -> Self {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let (address, access) = (format!("127.0.0.1:{}", free_port()), vec!["-plaintext".to_owned()]);
        Self { dir: scratch_dir(), address, access, product, variables, running: None, frozen: false }
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    /// On the same port and data directory.
    pub fn restart(&mut self, settings: &str) {
        assert!(self.running.is_none());
        let (file, data) = (self.dir.path().join("redoubt.toml"), self.data_dir());
        std::fs::write(&file, settings).unwrap();
        let serve = ["serve", "--listen", &self.address, "--config", text(&file), "--data-dir", text(&data)];
        let serve =
            self.variables.iter().fold(self.product.command(serve), |serve, (name, value)| serve.env(name, value));
        let mut running = serve.long_lived().spawn();
        wait_until("the daemon to listen", || {
            assert!(running.is_running(), "the daemon ended: {}", running.stderr());
            running.stdout().starts_with("listening on ")
        });
        (self.running, self.frozen) = (Some(running), false);
    }

    pub fn kill(&mut self) -> Output {
        self.running.take().unwrap().kill()
    }

    #[track_caller]
    pub fn terminate(&mut self) -> Output {
        let mut running = self.running.take().unwrap();
        running.process.terminate();
        running.wait().assert_success().clone()
    }

    /// SIGSTOP.
    pub fn freeze(&mut self) {
        self.running.as_mut().unwrap().process.freeze();
        self.frozen = true;
    }

    /// SIGCONT.
    pub fn thaw(&mut self) {
        self.running.as_mut().unwrap().process.thaw();
        self.frozen = false;
    }

    pub fn is_started(&self) -> bool {
        self.running.is_some()
    }

    /// Started, and not frozen.
    pub fn answers(&self) -> bool {
        self.is_started() && !self.frozen
    }

    /// User and system time of all its threads since it started, to a hundredth of a second.
    pub fn cpu_time(&self) -> Duration {
        let stat = self.kernel_file("stat");
        let after_name = stat.rsplit_once(')').unwrap().1.split_whitespace();
        Duration::from_millis(10 * after_name.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
    }

    pub fn peak_rss_bytes(&self) -> u64 {
        let status = self.kernel_file("status");
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
    }

    fn kernel_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.running.as_ref().unwrap().process.id())).unwrap()
    }

    /// Its log as it is written; empty unless it is started.
    pub fn stderr(&self) -> String {
        self.running.as_ref().map(Running::stderr).unwrap_or_default()
    }

    pub fn log(&self) -> Vec<Value> {
        let log = self.running.as_ref().unwrap().stderr();
        let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole_lines.map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"))).collect()
    }

    pub fn log_in(&mut self, token: &str) {
        self.access = ["-plaintext", "-H", &format!("authorization: Bearer {token}")].map(String::from).into();
    }

    pub fn grpcurl(&self, flags: &[&str], what: &[&str]) -> Invocation {
        program("grpcurl", &["-emit-defaults"]).args(&self.access).args(flags).arg(&self.address).args(what)
    }

    pub fn invoke(&self, method: &str, request: Value) -> Invocation {
        let service = match method {
            _ if method.contains("Relay") => RELAY_SERVICE,
            _ if ["Backup", "Restore", "Drill", "Readiness"].iter().any(|word| method.contains(word)) => {
                "redoubt.v1.BackupService"
            }
            _ if ["StartUndo", "GetHistory", "GetActivity"].contains(&method) => "redoubt.v1.UndoService",
            _ => SERVICE,
        };
        self.grpcurl(&["-d", &request.to_string()], &[&format!("{service}/{method}")])
    }

    /// The first answer of a call that must succeed.
    #[track_caller]
    pub fn call(&self, method: &str, request: Value) -> Value {
        self.invoke(method, request).run().assert_success().json().remove(0)
    }

    /// A call that must fail with the gRPC code `code`, in a message with `words`.
    #[track_caller]
    pub fn refused(&self, method: &str, request: Value, code: &str, words: &str) -> Output {
        let output = self.invoke(method, request.clone()).run();
        let message = output.stderr.lines().find(|line| line.contains("Message: ")).unwrap_or_default();
        assert!(output.stderr.contains(&format!("Code: {code}\n")) && message.contains(words), "{request}: {output}");
        output
    }

    pub fn status(&self, job_id: &str) -> Value {
        self.call("Status", json!({ "job_id": job_id }))
    }

    pub fn follow(&self, job_id: &str) -> Invocation {
        self.invoke("Status", json!({ "job_id": job_id, "follow": true }))
    }

    /// The job's last snapshot, which must be in `state`.
    #[track_caller]
    pub fn ended(&self, job_id: &str, state: &str) -> Value {
        let output = self.follow(job_id).run();
        let last = output.json().pop().unwrap_or_else(|| panic!("no snapshot: {output}"));
        assert_eq!(last["state"], format!("JOB_STATE_{state}"), "{last:#}");
        assert_eq!(output.status.success(), state == "SUCCEEDED", "{output}");
        last
    }

    /// `redoubt jobs`.
    pub fn jobs(&self, args: &[&str]) -> Invocation {
        self.product.command(["jobs"]).args(args).env("REDOUBT_SERVER", &self.address)
    }

    /// The response with its headers.
    pub fn curl(&self, path: &str, flags: &[&str]) -> String {
        let url = format!("http://{}{path}", self.address);
        program("curl", &["-sSi", "--noproxy", "*"]).args(flags).arg(url).run().assert_success().stdout.clone()
    }

    /// Calls as a browser does, over HTTP/1.1. `message` is encoded.
    pub fn grpc_web(&self, method: &str, message: &[u8], headers: &[&str]) -> String {
        let body = tempfile::NamedTempFile::new_in(self.dir.path()).unwrap();
        std::fs::write(&body, [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat()).unwrap();
        let data = format!("@{}", text(body.path()));
        let mut flags = vec!["--http1.1", "--data-binary", &data, "-H", "content-type: application/grpc-web+proto"];
        flags.extend(headers.iter().flat_map(|header| ["-H", header]));
        self.curl(&format!("/{SERVICE}/{method}"), &flags)
    }

    pub fn metric(&self, series: &str) -> f64 {
        let page = self.curl("/metrics", &[]);
        let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {series} in {page}")).parse().unwrap()
    }
}
