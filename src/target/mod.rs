//! The database that is being recovered: connections, its catalogue, and SQL for its rows.

pub mod applier;
pub mod binding;
pub mod catalog;
pub mod column;
mod connection;
pub mod context;
pub mod counter;
pub mod digest;
pub mod epoch;
mod fault;
pub mod keys;
pub mod literal;
pub mod objects;
pub mod read;
pub mod render;
pub mod row_changes;
pub mod server_uri;
pub mod tidb;
pub mod uri;
pub mod zone;

use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use connection::{Connection, Row, RowStream, Session, Work};
use epoch::Epoch;
pub use fault::Fault;
use mysql_async::{ClientIdentity, Opts, OptsBuilder, SslOpts};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use uri::SinkUri;
use zone::Zone;

use crate::error::Result;
use crate::model::{Flavor, TableName};
use crate::retry::Retry;
use crate::sync::lock;

/// Rows are written in a lax mode, which stores every logged value as it is. Whatever the server had to change then
/// shows as a warning, and no batch commits with one.
pub const ROW_SQL_MODE: &str = "NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES,NO_ENGINE_SUBSTITUTION";
const ACCESS_DENIED: u16 = 1045;

/// How the target treats upper and lower case in table names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Spelling {
    #[default]
    Exact,
    Caseless,
}

impl Spelling {
    /// The one spelling of all those that mean the same table.
    pub fn of(self, name: &TableName) -> TableName {
        match self {
            Self::Exact => name.clone(),
            Self::Caseless => name.to_lowercase(),
        }
    }
}

/// What was learnt from the first connection.
pub struct Target {
    pub uri: SinkUri,
    pub retry: Retry,
    pub flavor: Flavor,
    /// For TiDB that is its own release, and zeros if it names none.
    pub version: [u32; 3],
    pub spelling: Spelling,
    pub max_packet: u64,
    pub loads_data: bool,
    /// The most that one transaction may hold.
    pub transaction_bytes: u64,
    pub default_zone: Zone,
    /// A DDL is in the same log as the rows, so a crash cannot keep it and lose what came before.
    pub has_atomic_ddl: bool,
    /// Before v6.6, TiDB keeps foreign keys and does nothing about them.
    pub runs_cascades: bool,
    pub epoch: Option<Epoch>,
    /// Assignments that `Session::adopt` has added to the set-up.
    adopted: Mutex<Vec<String>>,
    options: Opts,
    /// Packets that set up a session.
    setup: Vec<String>,
    /// Held by the one connection that may be reading huge documents.
    huge_read: tokio::sync::Mutex<()>,
}

impl Target {
    /// Connects, retrying for `patience` at most, and returns the first session too.
    pub async fn open(uri: SinkUri, retry: Retry, patience: Duration) -> Result<(Arc<Self>, Session)> {
        let mut attempts = Retry { deadline: patience, ..retry.clone() }.begin();
        loop {
            match Self::probe(&uri, &retry, patience).await {
                Ok((target, connection)) => {
                    let target = Arc::new(target);
                    return Ok((target.clone(), Session::new(target, Some(connection))));
                }
                Err(fault) => fault.retry(&format!("connecting to {}", uri.login.address()), &mut attempts).await?,
            }
        }
    }

    async fn probe(uri: &SinkUri, retry: &Retry, patience: Duration) -> Result<(Self, Connection), Fault> {
        let mut options = options(uri, &uri.login.password);
        let mut opened = Connection::open(options.clone(), uri, patience).await;
        if is_denied(&opened) {
            options = uri.base64_password().map_or(options, |decoded| self::options(uri, &decoded));
            opened = Connection::open(options.clone(), uri, patience).await;
        }
        let mut connection = opened?;
        let facts = connection.row(
            "SELECT VERSION(), @@max_allowed_packet, @@lower_case_table_names, @@local_infile, \
             IF(@@time_zone = 'SYSTEM', @@system_time_zone, @@time_zone), TIMESTAMPDIFF(SECOND, UTC_TIMESTAMP(), NOW())",
        );
        let facts = facts.await?;
        let (flavor, version) = match tidb::release(&mut connection).await? {
            Some(release) => (Flavor::TiDb, release),
            None if facts.text(0).contains("MariaDB") => (Flavor::MariaDb, version_in(&facts.text(0))),
            None => (Flavor::MySql, version_in(&facts.text(0))),
        };
        connection.flavor = flavor;
        let (mut transaction_bytes, mut runs_cascades) = (u64::MAX, true);
        if flavor == Flavor::TiDb {
            runs_cascades =
                connection.row("SHOW GLOBAL VARIABLES LIKE 'tidb_enable_foreign_key'").await?.text(1) == "ON";
            let quota = connection.row("SELECT @@tidb_mem_quota_query").await?.number(0).filter(|&quota| quota > 0);
            // TiDB holds a transaction in memory at several times its size, and older releases cap it at 100 MB.
            transaction_bytes = quota.unwrap_or(u64::MAX).min(100_000_000) / 8;
        }
        let allowed = facts.number(3) == Some(1) || facts.text(3) == "ON";
        let target = Self {
            uri: uri.clone(),
            retry: retry.clone(),
            flavor,
            version,
            runs_cascades,
            spelling: if facts.number(2) == Some(0) { Spelling::Exact } else { Spelling::Caseless },
            max_packet: facts.number(1).unwrap_or(4 << 20),
            // Before v7.6, TiDB's LOAD DATA commits by itself.
            loads_data: allowed
                && (flavor != Flavor::TiDb || version >= [7, 6, 0])
                && uri.fast_paths.load_data != Some(false),
            transaction_bytes,
            default_zone: Zone::named(&facts.text(4))
                .unwrap_or_else(|| Zone::fixed(facts.text(5).parse().unwrap_or(0))),
            has_atomic_ddl: flavor == Flavor::TiDb || flavor == Flavor::MySql && version >= [8, 0, 0],
            epoch: Epoch::read(&mut connection, flavor).await?,
            adopted: Mutex::default(),
            options,
            huge_read: Default::default(),
            setup: set_up(&mut connection, flavor, uri.skips_binlog).await?,
        };
        Ok((target, connection))
    }

    /// Fails for good if the server is not in the epoch of the first connection.
    pub async fn connect(&self) -> Result<Connection, Fault> {
        let mut connection = self.connect_in_any_epoch().await?;
        if let Some(first) = self.epoch
            && Epoch::of(&connection.row(Epoch::query()).await?) != first
        {
            connection.close().await;
            return Err(epoch::went_back());
        }
        Ok(connection)
    }

    pub async fn connect_in_any_epoch(&self) -> Result<Connection, Fault> {
        let open = || Connection::open(self.options.clone(), &self.uri, self.retry.deadline);
        let opened = open().await;
        let mut connection = if self.flavor == Flavor::MariaDb && is_denied(&opened) { open().await? } else { opened? };
        connection.flavor = self.flavor;
        for packet in &self.setup {
            connection.execute(packet).await?;
        }
        let adopted = lock(&self.adopted).join(", ");
        if !adopted.is_empty() {
            connection.execute(format!("SET SESSION {adopted}")).await?;
        }
        Ok(connection)
    }

    pub fn session(self: &Arc<Self>) -> Session {
        Session::new(self.clone(), None)
    }
}

/// The first three numbers in a text such as `8.4.2-log` or `Release Version: v8.5.0`.
fn version_in(text: &str) -> [u32; 3] {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok());
    [(); 3].map(|()| numbers.next().unwrap_or(0))
}

/// Such a login is worth one more try: the driver cuts MariaDB's ed25519 challenge if it ends in a zero byte, and so one
/// right login in 256 is denied. More tries could lock the account.
fn is_denied(opened: &Result<Connection, Fault>) -> bool {
    matches!(opened, Err(Fault::Server { code: ACCESS_DENIED, .. }))
}

fn options(uri: &SinkUri, password: &SecretString) -> Opts {
    let tls = uri.login.tls.as_ref().map(|tls| {
        let identity = tls.cert_and_key.clone().map(|(cert, key)| ClientIdentity::new(cert.into(), key.into()));
        let system_roots = || server_uri::system_roots().into_iter().map(|root| root.to_vec().into()).collect();
        SslOpts::default()
            .with_root_certs(tls.ca.clone().map_or_else(system_roots, |ca| vec![ca.into()]))
            .with_disable_built_in_roots(tls.ca.is_some())
            .with_client_identity(identity)
    });
    OptsBuilder::default()
        .ip_or_hostname(uri.login.host.trim_matches(['[', ']']))
        .tcp_port(uri.login.port)
        .user(Some(&uri.login.user))
        .pass(Some(password.expose_secret()).filter(|password| !password.is_empty()))
        .prefer_socket(false)
        // An UPDATE counts the rows that it finds, whether or not they change.
        .client_found_rows(true)
        .tcp_keepalive(Some(Duration::from_secs(30)))
        // Giving these two spares a round trip. The server's own packet limit is kept to by `render`.
        .max_allowed_packet(Some(1 << 30))
        .wait_timeout(Some(28_800))
        // RDS IAM, LDAP and PAM need the password itself. TLS here always verifies the server.
        .enable_cleartext_plugin(tls.is_some())
        .ssl_opts(tls)
        .into()
}

/// Sets up the first session, and returns the packets that do the same for later ones.
async fn set_up(connection: &mut Connection, flavor: Flavor, skips_binlog: bool) -> Result<Vec<String>, Fault> {
    let unlogged = if skips_binlog { ", sql_log_bin = 0" } else { "" };
    let common = format!(
        "SET NAMES utf8mb4; SET SESSION sql_mode = '{ROW_SQL_MODE}', foreign_key_checks = 0, unique_checks = 1, \
         time_zone = '+00:00', autocommit = 1, sql_safe_updates = 0, sql_select_limit = 18446744073709551615{unlogged}; \
         SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED"
    );
    connection.execute(&common).await?;
    let optional: &[&str] = match flavor {
        // A long IN list would become a subquery, which makes a DELETE scan its table.
        Flavor::MariaDb => {
            &["in_predicate_conversion_threshold = 0", "max_statement_time = 0", "max_error_count = 1024"]
        }
        Flavor::MySql => &["max_execution_time = 0", "sql_generate_invisible_primary_key = OFF"],
        Flavor::TiDb => &[
            "tidb_txn_mode = 'pessimistic'",
            "max_execution_time = 0",
            // The most that it can be. The default limits a row to 6 MiB.
            "tidb_txn_entry_size_limit = 125829120",
            // The session of a stalled process holds its fence row, and is not killed.
            "tidb_idle_transaction_timeout = 15",
            "tidb_cdc_write_source = 1",
            "allow_auto_random_explicit_insert = 1",
            "tidb_placement_mode = 'ignore'",
            "tidb_enable_external_ts_read = OFF",
            "tidb_constraint_check_in_place_pessimistic = ON",
        ],
    };
    let mut packets = vec![common];
    for setting in optional.iter().map(|setting| format!("SET SESSION {setting}")) {
        match connection.execute(&setting).await {
            Ok(_) => packets.push(setting),
            Err(fault) if fault.is_transient() || fault.code().is_none() => return Err(fault),
            // An older release lacks it, or a hosted service withholds it.
            Err(_) => {}
        }
    }
    Ok(if flavor == Flavor::TiDb { packets } else { vec![packets.join("; ")] })
}
