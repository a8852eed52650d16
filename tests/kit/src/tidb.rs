//! Passes MySQL off as TiDB: a proxy that answers TiDB's probes, keeps its list of DDL jobs, and injects its errors.
//!
//! It shows that a client speaks to TiDB as TiDB's manual asks. It does not show how TiDB behaves: MySQL still runs
//! every statement, so TiDB's own syntax gets through only inside `/*T! */` comments, where it does nothing.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::process::wait_until;
use crate::proxy::Proxy;
use crate::runtime::{RUNTIME, block_on};
use crate::server::Server;
use crate::sql::quote_name;

/// `VERSION()` stays MySQL's, as under TiDB's setting `server-version`.
const RELEASE: &str = "'Release Version: v7.5.1\\nEdition: Community'";
const COM_QUERY: u8 = 3;
const ERROR_PACKET: u8 = 0xff;
const UNKNOWN_ERROR: u16 = 1105;
const JOB_CANCELLED: u16 = 8214;
const LONGEST_PACKET: usize = 0xff_ffff;

/// The variables that MySQL lacks. Each starts at a value that a recovery must not leave as it is.
const VARIABLES: [(&str, &str); 10] = [
    ("allow_auto_random_explicit_insert", "OFF"),
    ("tidb_cdc_write_source", "0"),
    ("tidb_constraint_check_in_place_pessimistic", "OFF"),
    ("tidb_current_ts", "471271300000000001"),
    ("tidb_enable_external_ts_read", "ON"),
    ("tidb_external_ts", "0"),
    ("tidb_mem_quota_query", "1073741824"),
    ("tidb_idle_transaction_timeout", "0"),
    ("tidb_placement_mode", "STRICT"),
    ("tidb_txn_mode", "optimistic"),
];

pub type Variables = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub query: String,
    pub schema: String,
    /// The session that waits for it, if one does.
    session: Option<u32>,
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
    mysql: Opts,
    task: JoinHandle<()>,
}

impl TiDb {
    /// `mysql` is a private server.
    pub fn in_front_of(mysql: &Server) -> Self {
        let listener = block_on(TcpListener::bind("127.0.0.1:0")).expect("a loopback port");
        let network = Proxy::to(&listener.local_addr().expect("a bound address").to_string());
        let globals = VARIABLES.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let cluster = Arc::new(watch::Sender::new(Cluster { globals, ..Cluster::default() }));
        let login = OptsBuilder::default().ip_or_hostname("127.0.0.1").tcp_port(mysql.port()).user(Some("root"));
        let login = Opts::from(login.prefer_socket(false));
        let task = RUNTIME.spawn(accept(listener, login.clone(), cluster.clone()));
        Self { uri: mysql.uri_through(&network), network, cluster, mysql: login, task }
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

    /// Begins a job that belongs to no session, as a dead changefeed leaves one behind.
    pub fn begin_job(&self, schema: &str, query: &str) {
        let known = self.jobs().len();
        let begun = Job { query: query.to_owned(), schema: schema.to_owned(), session: None, state: "running" };
        RUNTIME.spawn(job(self.cluster.clone(), self.mysql.clone(), begun));
        wait_until("the job to begin", || self.jobs().len() > known);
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

async fn accept(listener: TcpListener, mysql: Opts, cluster: Shared) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        connections.spawn(serve(client, mysql.clone(), cluster.clone()));
    }
}

/// If set, MySQL's next reply is one OK packet, and this error goes to the client in its place.
type NextError = Mutex<Option<u16>>;

async fn serve(client: TcpStream, mysql: Opts, cluster: Shared) -> io::Result<()> {
    let server = TcpStream::connect((mysql.ip_or_hostname(), mysql.tcp_port())).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((from_client, mut to_client), (mut from_mysql, to_mysql)) = (client.into_split(), server.into_split());
    // The session's id follows the server's version.
    let (sequence, greeting) = read_packet(&mut from_mysql).await?;
    let after_version = greeting.iter().position(|&byte| byte == 0).and_then(|end| greeting[end + 1..].first_chunk());
    let id = after_version.map_or(0, |id| u32::from_le_bytes(*id));
    write_packet(&mut to_client, sequence, &greeting).await?;
    let (next_error, variables) = (&NextError::default(), cluster.borrow().globals.clone());
    let session =
        Session { id, cluster, mysql, to_mysql, next_error, variables, schema: String::new(), transaction_bytes: 0 };
    tokio::select! {
        end = session.requests(from_client) => end,
        end = replies(from_mysql, to_client, next_error) => end,
    }
}

async fn replies(mut mysql: OwnedReadHalf, mut client: OwnedWriteHalf, next_error: &NextError) -> io::Result<()> {
    loop {
        let (sequence, mut payload) = read_packet(&mut mysql).await?;
        if let Some(code) = next_error.lock().expect("no holder panics").take() {
            payload = [&[ERROR_PACKET], &code.to_le_bytes()[..], b"#HY000", b"an error from TiDB"].concat();
        }
        write_packet(&mut client, sequence, &payload).await?;
    }
}

/// Runs on a connection of its own, since in TiDB a job belongs to the cluster and not to the session that began it.
async fn job(cluster: Shared, mysql: Opts, job: Job) -> Result<(), u16> {
    let (mut at, statements) = (0, [format!("USE {}", quote_name(&job.schema)), job.query.clone()]);
    cluster.send_modify(|cluster| {
        at = cluster.jobs.len();
        cluster.jobs.push(job);
    });
    let _ = cluster.subscribe().wait_for(|cluster| !cluster.holding_jobs).await;
    let cancelled = cluster.borrow().jobs[at].state != "running";
    let run = async {
        let mut connection = Conn::new(mysql).await?;
        for sql in statements {
            connection.query_drop(sql).await?;
        }
        connection.disconnect().await
    };
    let code = |error| if let mysql_async::Error::Server(error) = error { error.code } else { UNKNOWN_ERROR };
    let outcome = if cancelled { Err(JOB_CANCELLED) } else { run.await.map_err(code) };
    cluster.send_modify(|cluster| cluster.jobs[at].state = outcome.map_or("rollback done", |()| "synced"));
    outcome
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
    /// The query holds a DDL up to this byte.
    Job {
        end: usize,
    },
}

struct Session<'a> {
    id: u32,
    cluster: Shared,
    mysql: Opts,
    to_mysql: OwnedWriteHalf,
    next_error: &'a NextError,
    variables: Variables,
    /// That of the last USE.
    schema: String,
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
                    let effect: &[u8] = if text.to_uppercase().ends_with("COMMIT") { b"ROLLBACK" } else { b"DO 0" };
                    self.send(command, effect, Some(code)).await?;
                }
                Answer::Job { end } => {
                    let (ddl, rest) = text.split_at(end);
                    let begun = Job {
                        query: ddl.to_owned(),
                        schema: self.schema.clone(),
                        session: Some(self.id),
                        state: "running",
                    };
                    let job = job(self.cluster.clone(), self.mysql.clone(), begun);
                    match tokio::spawn(job).await? {
                        Ok(()) => self.send(command, format!("DO 0{rest}").as_bytes(), None).await?,
                        Err(code) => self.send(command, b"DO 0", Some(code)).await?,
                    }
                }
            }
        }
    }

    async fn send(&mut self, command: &[u8], sql: &[u8], error: Option<u16>) -> io::Result<()> {
        *self.next_error.lock().expect("no holder panics") = error;
        write_packet(&mut self.to_mysql, 0, &[command, sql].concat()).await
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
        if let Some(answer) = self.set(cluster, &upper) {
            return answer;
        }
        if upper.starts_with("SELECT") {
            return self.select(cluster, sql);
        }
        // Its planner puts a lone value in the place of its column, and so a test of the column's bytes always holds.
        if let Some((by_collation, _)) = sql.split_once(" AND CAST(CONVERT(").filter(|_| upper.starts_with("DELETE"))
            && (by_collation.contains("` = ") || by_collation.contains("` IN (") && !by_collation.contains(','))
        {
            return Answer::Run(by_collation.to_owned());
        }
        if upper.starts_with("USE ") {
            self.schema = sql[4..].replace('`', "");
        }
        match upper.find("/* REDOUBT:").and_then(|tag| Some(tag + upper[tag..].find("*/")? + 2)) {
            Some(end) => Answer::Job { end },
            None => self.write(cluster, &upper),
        }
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
        let lower = sql.to_lowercase();
        if lower.contains("information_schema.innodb_") {
            return Answer::Fail(1146);
        }
        // v6.5 lacks the second, and in later releases both mislead.
        if lower.contains("get_lock(") || lower.contains("is_used_lock(") {
            return Answer::Fail(1305);
        }
        let mut jobs =
            "(SELECT 0 job_id, '' db_name, '' table_name, '' job_type, '' state, '' query FROM DUAL WHERE FALSE"
                .to_owned();
        let mut waiting = "0".to_owned();
        for (Job { query, schema, session, state }, id) in cluster.jobs.iter().zip(1..) {
            let query = query.replace('\\', "\\\\").replace('\'', "''");
            jobs += &format!(" UNION SELECT {id}, '{schema}', '', 'alter', '{state}', '{query}'");
            jobs += &format!(" UNION SELECT {id}, '{schema}', '', 'add index /* subjob */', 'done', '{query}'");
            waiting.extend(session.filter(|_| matches!(*state, "running" | "rollingback")).map(|id| format!(",{id}")));
        }
        let sessions = format!(
            "(SELECT ID, HOST, IF(ID IN ({waiting}), 'Query', COMMAND) COMMAND, '' TxnStart \
             FROM information_schema.PROCESSLIST) sessions"
        );
        let own = "(SELECT * FROM information_schema.PROCESSLIST WHERE ID = CONNECTION_ID()) sessions";
        let mut sql = sql.to_owned();
        for (name, value) in &self.variables {
            let literal = if value.parse::<u64>().is_ok() { value.clone() } else { format!("'{value}'") };
            sql = sql.replace(&format!("@@{name}"), &literal);
        }
        let stand_ins = [
            ("tidb_version()", RELEASE),
            // Every connection is on a node of its own, as it may be behind a load balancer.
            ("information_schema.PROCESSLIST", own),
            ("information_schema.CLUSTER_PROCESSLIST", &sessions),
            ("information_schema.ddl_jobs", &(jobs + ") ddl_jobs")),
            ("TIDB_TABLE_ID", "CRC32(CREATE_TIME)"),
            ("TIDB_PARTITION_ID", "NULL"),
        ];
        Answer::Run(stand_ins.iter().fold(sql, |sql, (own, stand_in)| sql.replace(own, stand_in)))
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
