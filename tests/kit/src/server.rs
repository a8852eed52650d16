//! Private database servers on loopback, with a passwordless `root`.
//!
//! A server starts from a copy of a data directory that is initialised once per user and server version. Servers that
//! tests have finished with are emptied and lent again.

mod tidb;

use std::fs::{self, File};
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{env, fmt};

use mysql_async::Opts;
use tempfile::TempDir;

use crate::process::{Process, cache_dir, free_port, scratch_dir, tool, tool_where, wait_until};
use crate::proxy::Proxy;
use crate::sql::{Db, Dump, quote_name};

const SYSTEM_SCHEMAS: [&str; 5] = ["information_schema", "metrics_schema", "mysql", "performance_schema", "sys"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    MariaDb,
    MySql,
    /// The program that `REDOUBT_TEST_TIDB_SERVER` names.
    TiDb,
    /// The server that `REDOUBT_TEST_SINK_URI` names.
    Outside,
}

impl Flavour {
    /// The flavours that this run tests.
    pub fn chosen() -> Vec<Self> {
        if env::var_os("REDOUBT_TEST_SINK_URI").is_some() {
            return vec![Self::Outside];
        }
        Self::restartable()
    }

    /// The flavours for tests that restart a server, which an outside one does not allow.
    pub fn restartable() -> Vec<Self> {
        let all = if tidb::program().is_some() { "mariadb,mysql,tidb" } else { "mariadb,mysql" };
        let names = env::var("REDOUBT_TEST_FLAVOURS").unwrap_or(all.into());
        names.split(',').map(|name| name.parse().expect("REDOUBT_TEST_FLAVOURS")).collect()
    }

    /// The flavours for tests that set a server's options, or need binlogs, triggers or several engines. At least one.
    pub fn private() -> Vec<Self> {
        let flavours = Vec::from_iter(Self::restartable().into_iter().filter(|&flavour| flavour != Self::TiDb));
        if flavours.is_empty() { vec![Self::MariaDb] } else { flavours }
    }

    /// As its makers write it.
    pub fn title(self) -> &'static str {
        ["MariaDB", "MySQL", "TiDB", "the outside server"][self as usize]
    }

    fn program(self) -> &'static (PathBuf, String) {
        fn found(path: PathBuf) -> (PathBuf, String) {
            let version = version(&path);
            (path.canonicalize().expect("a program that ran exists"), version)
        }
        static MARIADB: LazyLock<(PathBuf, String)> = LazyLock::new(|| found(tool("mariadbd")));
        static MYSQL: LazyLock<(PathBuf, String)> =
            LazyLock::new(|| found(tool_where("mysqld", |path| is_mysql(path))));
        match self {
            Self::MariaDb => &MARIADB,
            Self::MySql => &MYSQL,
            Self::TiDb | Self::Outside => panic!("{self} has none of MySQL's programs; use Flavour::private()"),
        }
    }

    pub(crate) fn base_dir(self) -> &'static Path {
        self.program().0.ancestors().nth(2).expect("the server is in a bin directory")
    }

    /// `program` with the options that initialising and serving share.
    fn command(self, program: &Path, data: &Path) -> Command {
        let mut command = Command::new(program);
        command.arg("--no-defaults").arg(format!("--basedir={}", self.base_dir().display()));
        command.arg(format!("--datadir={}", data.display())).stdin(Stdio::null());
        command.args(rustix::process::geteuid().is_root().then_some("--user=root"));
        command.arg(match self {
            Self::MySql => "--innodb-redo-log-capacity=64M",
            _ => "--innodb-log-file-size=32M",
        });
        command
    }

    fn template(self, options: &[String]) -> PathBuf {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _guard = lock(&ONE_AT_A_TIME);
        // MySQL fixes this one when it initialises.
        let fixed = options.iter().find(|option| option.replace('_', "-").starts_with("--lower-case-table-names"));
        let key = crc32fast::hash(format!("{}{fixed:?}", self.program().1).as_bytes());
        let template = cache_dir().join(format!("empty-{self}-{key:08x}"));
        if template.exists() {
            return template;
        }
        let work = TempDir::new_in(cache_dir()).expect("a directory in the cache");
        let data = work.path().join("data");
        let (program, arguments): (_, &[_]) = match self {
            Self::MySql => (self.program().0.clone(), &["--initialize-insecure"]),
            _ => (
                self.base_dir().join("bin/mariadb-install-db"),
                &["--auth-root-authentication-method=normal", "--skip-test-db", "--skip-name-resolve"],
            ),
        };
        let output = self.command(&program, &data).args(arguments).args(fixed).env("TMPDIR", work.path()).output();
        let output = output.unwrap_or_else(|error| panic!("cannot run {}: {error}", program.display()));
        assert!(output.status.success(), "cannot initialise {self}: {output:?}");
        // Another process may have been quicker.
        let moved = fs::rename(&data, &template);
        assert!(template.exists(), "cannot keep {}: {moved:?}", template.display());
        template
    }
}

fn version(program: &Path) -> String {
    let output = Command::new(program).arg("--version").output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {}: {error}", program.display()));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// MariaDB installs its programs under MySQL's names too. Its `mysqlbinlog` names no vendor, and calls itself 3.x.
pub(crate) fn is_mysql(program: &Path) -> bool {
    let version = version(program);
    !version.contains("MariaDB") && !version.contains(" Ver 3.")
}

impl fmt::Display for Flavour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["mariadb", "mysql", "tidb", "outside"][*self as usize])
    }
}

impl std::str::FromStr for Flavour {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "mariadb" => Ok(Self::MariaDb),
            "mysql" => Ok(Self::MySql),
            "tidb" => Ok(Self::TiDb),
            _ => Err(format!("'{name}' is none of mariadb, mysql and tidb")),
        }
    }
}

/// A test that failed while it held a lock must not fail the others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `test` on an empty server of each chosen flavour.
pub fn on_each_flavour(mut test: impl FnMut(&mut Server)) {
    for flavour in Flavour::chosen() {
        eprintln!("on {flavour}");
        test(&mut Server::lease(flavour));
    }
}

/// [`on_each_flavour`] for what TiDB does not have.
pub fn on_each_but_tidb(mut test: impl FnMut(&mut Server)) {
    for flavour in Flavour::private() {
        eprintln!("on {flavour}");
        test(&mut Server::lease(flavour));
    }
}

pub struct Server {
    flavour: Flavour,
    /// `scheme://user:password`, `host:port`, and the options of the sink URI.
    login: String,
    address: String,
    sink_options: String,
    options: Vec<String>,
    process: Option<Process>,
    dir: TempDir,
}

impl Server {
    /// An empty server with default options, for this test alone. Far cheaper than [`Server::start`].
    pub fn lease(flavour: Flavour) -> Lease {
        if flavour == Flavour::Outside {
            static IN_USE: Mutex<()> = Mutex::new(());
            let turn = Some(lock(&IN_USE));
            return Lease { server: Some(Self::outside()), settings: Vec::new(), turn };
        }
        let idle = {
            let mut idle = lock(&IDLE);
            idle.iter().position(|server| server.flavour == flavour).map(|at| idle.swap_remove(at))
        };
        let server = idle.unwrap_or_else(|| Self::start(flavour, &[]));
        Lease { settings: server.settings().expect("the server's settings"), server: Some(server), turn: None }
    }

    /// A new server, tuned for small tests. `options`, such as `--local-infile=0`, come last and so win. For TiDB
    /// they are lines of its configuration file.
    pub fn start(flavour: Flavour, options: &[&str]) -> Self {
        let options: Vec<_> = options.iter().map(|&option| option.to_owned()).collect();
        let dir = scratch_dir();
        if flavour != Flavour::TiDb {
            let copied =
                Command::new("cp").arg("-a").arg(flavour.template(&options)).arg(dir.path().join("data")).status();
            assert!(copied.is_ok_and(|status| status.success()), "cannot copy the empty data directory");
            // MySQL keeps its server UUID there, and draws a new one when it is missing.
            let _ = fs::remove_file(dir.path().join("data/auto.cnf"));
        }
        let (login, address) = ("mysql://root".to_owned(), format!("127.0.0.1:{}", free_port()));
        let mut server = Self { flavour, login, address, sink_options: String::new(), options, process: None, dir };
        server.launch();
        if flavour == Flavour::TiDb {
            server.exec("DROP DATABASE test");
        }
        server
    }

    /// A server as the benchmarks use it: 2 GiB buffer pool, 1 GiB InnoDB log, no binlog, full durability.
    pub fn start_durable(flavour: Flavour, options: &[&str]) -> Self {
        let log = match flavour {
            Flavour::TiDb => return Self::start(flavour, options),
            Flavour::MySql => "--innodb-redo-log-capacity=1G",
            _ => "--innodb-log-file-size=1G",
        };
        let durable =
            ["--innodb-buffer-pool-size=2G", log, "--innodb-flush-log-at-trx-commit=1", "--innodb-doublewrite=1"];
        Self::start(flavour, &[&durable, options].concat())
    }

    fn outside() -> Self {
        let uri = env::var("REDOUBT_TEST_SINK_URI").expect("REDOUBT_TEST_SINK_URI");
        let (front, sink_options) = uri.split_once('?').unwrap_or((&uri, ""));
        let (login, address) = front.rsplit_once('@').expect("REDOUBT_TEST_SINK_URI is mysql://USER@HOST:PORT/");
        let server = Self {
            flavour: Flavour::Outside,
            login: login.to_owned(),
            address: address.trim_end_matches('/').to_owned(),
            sink_options: sink_options.to_owned(),
            options: Vec::new(),
            process: None,
            dir: scratch_dir(),
        };
        // Every schema is dropped after each test, so a server that holds anything is not ours to use.
        let mut db = server.connect();
        let mut schemas = user_schemas(&mut db);
        schemas.retain(|schema| !db.tables(schema).is_empty());
        assert!(schemas.is_empty(), "REDOUBT_TEST_SINK_URI must name an empty server; it has tables in {schemas:?}");
        server
    }

    fn mysqld_command(&self) -> Command {
        let path = |name: &str| self.dir.path().join(name);
        let mut command = self.flavour.command(&self.flavour.program().0, &path("data"));
        command.arg(format!("--port={}", self.port())).arg(format!("--socket={}", path("socket").display()));
        command.arg(format!("--tmpdir={}", self.dir.path().display()));
        command.args(["--bind-address=127.0.0.1", "--performance-schema=0", "--local-infile=1"]);
        if !self.options.iter().any(|option| option.starts_with("--log-bin")) {
            command.arg("--skip-log-bin");
        }
        command.args(["--character-set-server=utf8mb4", "--max-connections=500", "--innodb-doublewrite=0"]);
        // Written at commit but not synced: that survives a killed server, unless a test calls `stop_syncing`.
        command.arg("--innodb-flush-log-at-trx-commit=2");
        command.args(match self.flavour {
            Flavour::MySql => ["--collation-server=utf8mb4_0900_ai_ci", "--mysqlx=0"],
            _ => ["--collation-server=utf8mb4_general_ci", "--secure-file-priv="],
        });
        command.args(&self.options);
        command
    }

    fn launch(&mut self) {
        let path = |name: &str| self.dir.path().join(name);
        let log = || File::options().create(true).append(true).open(path("server.log")).expect("the server's log");
        let mut command = match self.flavour {
            Flavour::TiDb => tidb::command(self.dir.path(), self.port(), &self.options),
            _ => self.mysqld_command(),
        };
        let mut process = Process::spawn(command.stdout(log()).stderr(log()));
        wait_until("the server to start", || {
            if let Some(status) = process.status() {
                let log = fs::read_to_string(path("server.log")).unwrap_or_default();
                panic!("{} ended with {status}:\n{log}", self.flavour);
            }
            // The socket appears after the port is bound, so a stranger on our port is never taken for our server.
            path("socket").exists() && self.try_connect(&[]).is_ok()
        });
        self.process = Some(process);
    }

    /// SIGKILL. The data stays for [`Server::restart`].
    pub fn kill(&mut self) {
        assert!(self.flavour != Flavour::Outside, "an outside server cannot be stopped; use Flavour::private()");
        self.process = None;
        for name in ["socket", "socket.lock"] {
            let _ = fs::remove_file(self.dir.path().join(name));
        }
    }

    /// Until its next start the server keeps commits in memory, so that a kill loses them. Earlier ones stay.
    pub fn stop_syncing(&self) {
        assert!(self.flavour != Flavour::TiDb, "TiDB has no such setting");
        self.exec("SET GLOBAL innodb_flush_log_at_timeout = 60, innodb_flush_log_at_trx_commit = 0");
        if self.flavour == Flavour::MySql {
            self.exec("SET GLOBAL innodb_log_writer_threads = OFF");
        }
    }

    /// An orderly shutdown.
    pub fn stop(&mut self) {
        if let Some(process) = &mut self.process {
            process.terminate();
            process.wait(Duration::from_secs(60));
        }
        self.kill();
    }

    /// Kills the server if it is running, and starts it again on the same port and data.
    pub fn restart(&mut self) {
        self.kill();
        self.launch();
    }

    pub fn flavour(&self) -> Flavour {
        self.flavour
    }

    /// `host:port`.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn port(&self) -> u16 {
        self.address.rsplit(':').next().and_then(|port| port.parse().ok()).expect("the address has a port")
    }

    /// The sink URI. It ends in its options, so `&name=value` can be appended. The writer's zone is given as UTC.
    pub fn uri(&self) -> String {
        self.uri_at(&self.address, "time-zone=UTC")
    }

    pub fn uri_through(&self, proxy: &Proxy) -> String {
        self.uri_at(proxy.address(), "time-zone=UTC")
    }

    /// The sink URI with just these options, such as `a=1&b=2` or none.
    pub fn uri_with(&self, options: &str) -> String {
        self.uri_at(&self.address, options)
    }

    fn uri_at(&self, address: &str, options: &str) -> String {
        let options: Vec<_> = [&self.sink_options, options].into_iter().filter(|part| !part.is_empty()).collect();
        format!("{}@{address}/?{}", self.login, options.join("&"))
    }

    fn try_connect(&self, files: &[&Path]) -> mysql_async::Result<Db> {
        let user = self.login.split_once("://").map_or("root", |(_, user)| user);
        Db::connect(&Opts::from_url(&format!("mysql://{user}@{}/", self.address))?, files)
    }

    pub fn connect(&self) -> Db {
        self.connect_loading(&[])
    }

    /// A session that may `LOAD DATA LOCAL` these files.
    pub fn connect_loading(&self, files: &[&Path]) -> Db {
        self.try_connect(files).unwrap_or_else(|error| panic!("cannot connect to {}: {error}", self.address))
    }

    /// [`Db::exec`] in a session of its own, like the three after it.
    #[track_caller]
    pub fn exec(&self, sql: &str) {
        self.connect().exec(sql);
    }

    #[track_caller]
    pub fn lines(&self, sql: &str) -> Vec<String> {
        self.connect().lines(sql)
    }

    #[track_caller]
    pub fn number(&self, sql: &str) -> u64 {
        self.connect().number(sql)
    }

    pub fn dump(&self, schemas: &[&str]) -> Dump {
        self.connect().dump(schemas)
    }

    /// Ends every other session of a private server, and drops every schema but the system's.
    pub fn clear(&self) {
        let mut db = self.connect();
        if self.flavour != Flavour::Outside {
            let others = "SELECT id FROM information_schema.processlist WHERE id <> CONNECTION_ID() \
                          AND user NOT IN ('system user', 'event_scheduler')";
            for id in db.lines(others) {
                // It may have ended by itself since.
                let _ = db.try_rows(format!("KILL {id}"));
            }
        }
        db.exec("SET foreign_key_checks = 0");
        for schema in user_schemas(&mut db) {
            db.exec(&format!("DROP DATABASE IF EXISTS {}", quote_name(&schema)));
        }
    }

    /// What a test may have changed outside its schemas.
    fn settings(&self) -> mysql_async::Result<Settings> {
        let zones = if self.flavour == Flavour::TiDb { "" } else { "; SELECT COUNT(*) FROM mysql.time_zone_name" };
        self.try_connect(&[])?
            .try_rows(format!("SHOW GLOBAL VARIABLES; SELECT user, host FROM mysql.user ORDER BY 1, 2{zones}"))
    }
}

fn user_schemas(db: &mut Db) -> Vec<String> {
    let mut schemas = db.lines("SHOW DATABASES");
    schemas.retain(|name| !SYSTEM_SCHEMAS.contains(&name.to_lowercase().as_str()));
    schemas
}

type Settings = Vec<Vec<Option<Vec<u8>>>>;

static IDLE: Mutex<Vec<Server>> = Mutex::new(Vec::new());

/// A borrowed [`Server`]. Do what you like with it: one whose settings or users have changed is not lent again.
pub struct Lease {
    server: Option<Server>,
    settings: Settings,
    /// There is only one outside server, so tests take turns.
    turn: Option<MutexGuard<'static, ()>>,
}

impl Deref for Lease {
    type Target = Server;

    fn deref(&self) -> &Server {
        self.server.as_ref().expect("present until dropped")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Server {
        self.server.as_mut().expect("present until dropped")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let server = self.server.take().expect("present until dropped");
        if self.turn.is_some() {
            if server.try_connect(&[]).is_ok() {
                server.clear();
            }
        } else if !std::thread::panicking() && server.settings().is_ok_and(|settings| settings == self.settings) {
            server.clear();
            lock(&IDLE).push(server);
        }
    }
}
