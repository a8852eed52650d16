//! Passes MySQL off as TiDB: a proxy that answers TiDB's probes, keeps its list of DDL jobs, and injects its errors.
//!
//! It shows that a client speaks to TiDB as TiDB's manual asks. It does not show how TiDB behaves: MySQL still runs
//! every statement, so TiDB's own syntax gets through only inside `/*T! */` comments, where it does nothing.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, JoinSet};

use crate::process::wait_until;
use crate::proxy::Proxy;
use crate::runtime::{RUNTIME, block_on};
use crate::server::Server;

const VERSION: &str = "'8.0.11-TiDB-v8.5.7'";
const COM_QUERY: u8 = 3;
const ERROR_PACKET: u8 = 0xff;
const LONGEST_PACKET: usize = 0xff_ffff;

/// The variables that MySQL lacks. Each starts at a value that a recovery must not leave as it is.
const VARIABLES: [(&str, &str); 9] = [
    ("allow_auto_random_explicit_insert", "OFF"),
    ("tidb_cdc_write_source", "0"),
    ("tidb_constraint_check_in_place_pessimistic", "OFF"),
    ("tidb_current_ts", "471271300000000001"),
    ("tidb_enable_external_ts_read", "ON"),
    ("tidb_external_ts", "0"),
    ("tidb_mem_quota_query", "1073741824"),
    ("tidb_placement_mode", "STRICT"),
    ("tidb_txn_mode", "optimistic"),
];

pub type Variables = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub query: String,
    /// `running`, `synced`, `rollingback` or `rollback done`.
    pub state: &'static str,
}

#[derive(Default)]
struct Cluster {
    globals: Variables,
    jobs: Vec<Job>,
    holding_jobs: bool,
    /// What a query must hold, and the error that it then gets, once.
    errors: Vec<(String, u16)>,
    transaction_limit: Option<usize>,
    transactions_refused: usize,
    writers: Vec<Variables>,
}

type Shared = Arc<watch::Sender<Cluster>>;

/// Dropping it closes every connection.
pub struct TiDb {
    /// The network between the client and TiDB.
    pub network: Proxy,
    uri: String,
    cluster: Shared,
    task: JoinHandle<()>,
}

impl TiDb {
    pub fn in_front_of(mysql: &Server) -> Self {
        let listener = block_on(TcpListener::bind("127.0.0.1:0")).expect("a loopback port");
        let network = Proxy::to(&listener.local_addr().expect("a bound address").to_string());
        let globals = VARIABLES.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let cluster = Arc::new(watch::Sender::new(Cluster { globals, ..Cluster::default() }));
        let task = RUNTIME.spawn(accept(listener, mysql.address().to_owned(), cluster.clone()));
        Self { uri: mysql.uri_through(&network), network, cluster, task }
    }

    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// Makes it an older TiDB, which does not know this variable.
    pub fn forget_variable(&self, name: &str) {
        self.cluster.send_modify(|cluster| assert!(cluster.globals.remove(name).is_some()));
    }

    pub fn global(&self, name: &str) -> String {
        self.cluster.borrow().globals[name].clone()
    }

    /// TiDB's own session variables, in upper case if set, as they were at each statement that inserted rows.
    pub fn writers(&self) -> Vec<Variables> {
        self.cluster.borrow().writers.clone()
    }

    /// The next query that holds `text` fails with this error. A failed COMMIT rolls back.
    pub fn fail(&self, text: &str, code: u16) {
        self.cluster.send_modify(|cluster| cluster.errors.push((text.to_uppercase(), code)));
    }

    /// The errors from [`TiDb::fail`] that no query has met.
    pub fn errors_left(&self) -> usize {
        self.cluster.borrow().errors.len()
    }

    /// A transaction with more bytes of SQL than this gets error 8004.
    pub fn limit_transactions(&self, bytes: usize) {
        self.cluster.send_modify(|cluster| cluster.transaction_limit = Some(bytes));
    }

    pub fn transactions_refused(&self) -> usize {
        self.cluster.borrow().transactions_refused
    }

    /// While set, a DDL job neither finishes nor finishes rolling back. Like TiDB's, it outlives its connection.
    pub fn hold_jobs(&self, holding: bool) {
        self.cluster.send_modify(|cluster| cluster.holding_jobs = holding);
    }

    /// The DDLs that Redoubt has tagged, oldest first. A job's id is its place here, from 1.
    pub fn jobs(&self) -> Vec<Job> {
        self.cluster.borrow().jobs.clone()
    }

    #[track_caller]
    pub fn wait_for_job(&self, state: &str) {
        wait_until(&format!("a DDL job in state {state}"), || self.jobs().iter().any(|job| job.state == state));
    }
}

impl Drop for TiDb {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn accept(listener: TcpListener, mysql: String, cluster: Shared) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        connections.spawn(serve(client, mysql.clone(), cluster.clone()));
    }
}

/// What to do with the start of MySQL's next reply.
enum Intercept {
    /// The reply is one OK packet; send this error in its place.
    Error(u16),
    /// Say whether it is a success.
    Report(oneshot::Sender<bool>),
}

async fn serve(client: TcpStream, mysql: String, cluster: Shared) -> io::Result<()> {
    let mysql = TcpStream::connect(mysql).await?;
    client.set_nodelay(true).and(mysql.set_nodelay(true))?;
    let ((from_client, to_client), (from_mysql, to_mysql)) = (client.into_split(), mysql.into_split());
    let intercept = Mutex::new(None);
    let variables = cluster.borrow().globals.clone();
    let session = Session { cluster, to_mysql, intercept: &intercept, variables, transaction_bytes: 0 };
    tokio::select! {
        end = session.requests(from_client) => end,
        end = replies(from_mysql, to_client, &intercept) => end,
    }
}

async fn replies(
    mut mysql: OwnedReadHalf,
    mut client: OwnedWriteHalf,
    intercept: &Mutex<Option<Intercept>>,
) -> io::Result<()> {
    loop {
        let (sequence, mut payload) = read_packet(&mut mysql).await?;
        let intercept = intercept.lock().expect("no holder panics").take();
        match intercept {
            Some(Intercept::Error(code)) => {
                payload = [&[ERROR_PACKET], &code.to_le_bytes()[..], b"#HY000", b"an error from TiDB"].concat();
            }
            Some(Intercept::Report(report)) => _ = report.send(payload.first() != Some(&ERROR_PACKET)),
            None => {}
        }
        // A client that has gone does not end the session before its DDL job has been recorded.
        let _ = write_packet(&mut client, sequence, &payload).await;
    }
}

async fn read_packet(from: &mut OwnedReadHalf) -> io::Result<(u8, Vec<u8>)> {
    let header = from.read_u32_le().await?;
    let mut payload = vec![0; header as usize & LONGEST_PACKET];
    from.read_exact(&mut payload).await?;
    Ok(((header >> 24) as u8, payload))
}

async fn write_packet(to: &mut OwnedWriteHalf, sequence: u8, payload: &[u8]) -> io::Result<()> {
    let header = payload.len() as u32 | u32::from(sequence) << 24;
    to.write_all(&[&header.to_le_bytes(), payload].concat()).await
}

/// What becomes of a query.
enum Answer {
    Forward,
    Run(String),
    Fail(u16),
    Job,
}

struct Session<'a> {
    cluster: Shared,
    to_mysql: OwnedWriteHalf,
    intercept: &'a Mutex<Option<Intercept>>,
    variables: Variables,
    transaction_bytes: usize,
}

impl Session<'_> {
    async fn requests(mut self, mut client: OwnedReadHalf) -> io::Result<()> {
        loop {
            let (sequence, payload) = read_packet(&mut client).await?;
            if sequence != 0 || payload.first() != Some(&COM_QUERY) || payload.len() == LONGEST_PACKET {
                write_packet(&mut self.to_mysql, sequence, &payload).await?;
                continue;
            }
            // A client that can send query attributes says first that there are none.
            let (command, sql) = payload.split_at(if payload[1..].starts_with(&[0, 1]) { 3 } else { 1 });
            let text = String::from_utf8_lossy(sql);
            let mut answer = Answer::Forward;
            self.cluster.clone().send_modify(|cluster| answer = self.answer(cluster, &text));
            match answer {
                Answer::Forward => self.send(command, sql, None).await?,
                Answer::Run(sql) => self.send(command, sql.as_bytes(), None).await?,
                Answer::Fail(code) => {
                    let effect: &[u8] = if text.to_uppercase().contains("COMMIT") { b"ROLLBACK" } else { b"DO 0" };
                    self.send(command, effect, Some(Intercept::Error(code))).await?;
                }
                Answer::Job => self.job(command, sql).await?,
            }
        }
    }

    async fn send(&mut self, command: &[u8], sql: &[u8], intercept: Option<Intercept>) -> io::Result<()> {
        *self.intercept.lock().expect("no holder panics") = intercept;
        write_packet(&mut self.to_mysql, 0, &[command, sql].concat()).await
    }

    async fn job(&mut self, command: &[u8], sql: &[u8]) -> io::Result<()> {
        let mut at = 0;
        self.cluster.send_modify(|cluster| {
            at = cluster.jobs.len();
            cluster.jobs.push(Job { query: String::from_utf8_lossy(sql).into_owned(), state: "running" });
        });
        let _ = self.cluster.subscribe().wait_for(|cluster| !cluster.holding_jobs).await;
        let cancelled = self.cluster.borrow().jobs[at].state != "running";
        let (report, succeeded) = oneshot::channel();
        if !cancelled {
            self.send(command, sql, Some(Intercept::Report(report))).await?;
        }
        let state = if !cancelled && succeeded.await == Ok(true) { "synced" } else { "rollback done" };
        self.cluster.send_modify(|cluster| cluster.jobs[at].state = state);
        if cancelled { self.send(command, b"DO 0", Some(Intercept::Error(8214))).await } else { Ok(()) }
    }

    fn answer(&mut self, cluster: &mut Cluster, sql: &str) -> Answer {
        let upper = sql.to_ascii_uppercase();
        if let Some(at) = cluster.errors.iter().position(|(text, _)| upper.contains(text)) {
            return Answer::Fail(cluster.errors.remove(at).1);
        }
        if let Some(id) = upper.strip_prefix("ADMIN CANCEL DDL JOBS ") {
            let job = id.trim().parse().ok().and_then(|id: usize| cluster.jobs.get_mut(id.checked_sub(1)?));
            let result = job.filter(|job| job.state == "running").map(|job| job.state = "rollingback");
            return Answer::Run(format!("SELECT {id} JOB_ID, '{}' RESULT", result.map_or("error", |()| "successful")));
        }
        if let Some(condition) =
            upper.strip_prefix("SHOW SESSION VARIABLES ").map(|rest| &sql[sql.len() - rest.len()..])
        {
            let own: String =
                self.variables.iter().map(|(name, value)| format!(" UNION SELECT '{name}', '{value}'")).collect();
            let real =
                "SELECT variable_name Variable_name, variable_value Value FROM performance_schema.session_variables";
            return Answer::Run(format!("SELECT * FROM ({real}{own}) variables {condition}"));
        }
        if let Some(answer) = self.set(cluster, &upper) {
            return answer;
        }
        if upper.starts_with("SELECT") {
            return self.select(cluster, sql);
        }
        if upper.contains("/* REDOUBT:") { Answer::Job } else { self.write(cluster, &upper) }
    }

    fn set(&mut self, cluster: &mut Cluster, upper: &str) -> Option<Answer> {
        let (variables, assignment) = match upper.strip_prefix("SET GLOBAL ") {
            Some(assignment) => (&mut cluster.globals, assignment),
            None => (&mut self.variables, upper.strip_prefix("SET SESSION ")?),
        };
        let (name, value) = assignment.split_once('=')?;
        // MySQL refuses a name that we do not know with the same error as TiDB.
        *variables.get_mut(&name.trim().to_lowercase())? = value.trim().trim_matches('\'').to_owned();
        Some(Answer::Run("DO 0".to_owned()))
    }

    fn select(&self, cluster: &Cluster, sql: &str) -> Answer {
        if sql.to_lowercase().contains("information_schema.innodb_") {
            return Answer::Fail(1146);
        }
        let mut jobs = "(SELECT 0 job_id, '' state, '' query FROM DUAL WHERE FALSE".to_owned();
        for (Job { query, state }, id) in cluster.jobs.iter().zip(1..) {
            jobs += &format!(" UNION SELECT {id}, '{state}', '{}'", query.replace('\\', "\\\\").replace('\'', "''"));
        }
        let mut sql = sql.replace("VERSION()", VERSION);
        for (name, value) in &self.variables {
            let literal = if value.parse::<u64>().is_ok() { value.clone() } else { format!("'{value}'") };
            sql = sql.replace(&format!("@@{name}"), &literal);
        }
        Answer::Run(sql.replace("information_schema.ddl_jobs", &(jobs + ") ddl_jobs")))
    }

    fn write(&mut self, cluster: &mut Cluster, upper: &str) -> Answer {
        if ["BEGIN", "START TRANSACTION", "COMMIT", "ROLLBACK"].iter().any(|start| upper.starts_with(start)) {
            self.transaction_bytes = 0;
        }
        if ["INSERT ", "REPLACE ", "LOAD DATA "].iter().any(|verb| upper.contains(verb)) {
            cluster.writers.push(self.variables.clone());
            self.transaction_bytes += upper.len();
            if cluster.transaction_limit.is_some_and(|limit| self.transaction_bytes > limit) {
                cluster.transactions_refused += 1;
                return Answer::Fail(8004);
            }
        }
        Answer::Forward
    }
}
