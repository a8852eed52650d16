//! Reaches a shared store on MySQL, MariaDB or TiDB, and sets up its tables. No error quotes its URL.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use secrecy::ExposeSecret;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError, MySqlSslMode};
use sqlx::{ConnectOptions, Connection, MySqlConnection};
use tokio::sync::Semaphore;

use super::db::{Db, sql};
use crate::error::{Code, Error, Result};
use crate::settings::Secret;
use crate::sync::lock;
use crate::target::server_uri::{Login, ServerUri};
use crate::uri::{Parts, decode};

/// A released one never changes, and a new one only adds, since replicas of two versions meet during an upgrade.
const MIGRATIONS: [(&str, &str); 2] = [
    ("0001_store", include_str!("../../../migrations/mysql/0001_store.sql")),
    ("0002_crews", include_str!("../../../migrations/mysql/0002_crews.sql")),
];
/// Made before any other table, so that it marks the database as ours.
const FACTS: &str = "CREATE TABLE IF NOT EXISTS redoubt_store (name VARCHAR(64) NOT NULL PRIMARY KEY, value BLOB NOT NULL) \
                     ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin";
const EXAMPLE: &str = "mysql://user:password@host:3306/database";
/// A proxy or a firewall may have dropped an older connection without a word.
const LONGEST_IDLE: Duration = Duration::from_secs(30);
const GOODBYE: Duration = Duration::from_millis(200);

/// Read afresh for each connection, so that a rotated password takes effect.
pub fn options(url: &Secret) -> Result<MySqlConnectOptions> {
    parse(url.read("store")?.expose_secret()).map_err(|cause| Error::invalid("store", cause))
}

fn parse(url: &str) -> Result<MySqlConnectOptions, String> {
    let parts = Parts::split(url, EXAMPLE)?;
    let default_port = match parts.scheme.as_str() {
        "mysql" | "mysql+ssl" => 3306,
        "tidb" | "tidb+ssl" => 4000,
        _ => return Err("the scheme must be mysql, tidb, mysql+ssl or tidb+ssl; leave it out for SQLite".to_owned()),
    };
    let ServerUri { login: Login { host, port, user, password, tls }, path, options, notes } =
        ServerUri::parse(parts, default_port)?;
    if !options.unknown().is_empty() {
        return Err("the only options are ssl-ca, ssl-cert and ssl-key".to_owned());
    }
    if !notes.is_empty() {
        return Err("ssl-cert and ssl-key need each other, and ssl-ca or a +ssl scheme".to_owned());
    }
    let database = decode(path, "the database")?;
    if database.is_empty() || database.contains('/') {
        return Err(format!("the path must name one database, as in {EXAMPLE}"));
    }
    let mut options = MySqlConnectOptions::new().host(&host).port(port).username(&user).database(&database);
    if !password.expose_secret().is_empty() {
        options = options.password(password.expose_secret());
    }
    // The driver's default falls back to plain text, and checks no certificate.
    options = options.ssl_mode(if tls.is_some() { MySqlSslMode::VerifyIdentity } else { MySqlSslMode::Disabled });
    options = options.enable_cleartext_plugin(tls.is_some());
    if let Some(ca) = tls.as_ref().and_then(|tls| tls.ca.as_ref()) {
        options = options.ssl_ca(ca);
    }
    if let Some((cert, key)) = tls.and_then(|tls| tls.cert_and_key) {
        options = options.ssl_client_cert(cert).ssl_client_key(key);
    }
    Ok(options.pipes_as_concat(false).no_engine_substitution(false).disable_statement_logging())
}

/// The driver's own pool pings a connection on its way back with no timeout, so a network that swallows packets would
/// use up its places for many minutes. Here a connection comes back only from a statement that has succeeded.
pub struct Pool {
    url: Secret,
    timeout: Duration,
    places: Semaphore,
    idle: Mutex<Vec<(MySqlConnection, Instant)>>,
}

impl Pool {
    pub fn open(url: &Secret, connections: usize, timeout: Duration) -> Db {
        let (url, places, idle) = (url.clone(), Semaphore::new(connections), Mutex::default());
        Db::Shared(Arc::new(Self { url, timeout, places, idle }))
    }

    pub(super) async fn with<T, F>(&self, work: impl FnOnce(MySqlConnection) -> F) -> Result<T>
    where
        F: Future<Output = sqlx::Result<(T, MySqlConnection)>>,
    {
        let attempt = async {
            let _place = self.places.acquire().await;
            let idle = {
                let mut idle = lock(&self.idle);
                idle.retain(|(_, since)| since.elapsed() < LONGEST_IDLE);
                idle.pop()
            };
            let connection = match idle {
                Some((connection, _)) => connection,
                None => self.connect().await?,
            };
            let (answer, connection) = work(connection).await.map_err(|error| self.explain(&error))?;
            lock(&self.idle).push((connection, Instant::now()));
            Ok(answer)
        };
        let outcome = tokio::time::timeout(self.timeout, Box::pin(attempt)).await.unwrap_or_else(|_| {
            Err(self.unavailable(&format!("did not answer within {:.1} s", self.timeout.as_secs_f64()), ""))
        });
        if outcome.is_err() {
            // What broke one has most likely broken them all.
            lock(&self.idle).clear();
        }
        outcome
    }

    async fn connect(&self) -> Result<MySqlConnection> {
        let options = options(&self.url).map_err(|error| self.unavailable(&format!("is lost: {}", error.cause), ""))?;
        let mut connection = options.connect().await.map_err(|error| self.explain(&error))?;
        // A server may have it off by default.
        let autocommit = sqlx::raw_sql("SET autocommit = 1").execute(&mut connection).await;
        autocommit.map_err(|error| self.explain(&error))?;
        Ok(connection)
    }

    fn explain(&self, error: &sqlx::Error) -> Error {
        let Some(error) = error.as_database_error().and_then(|error| error.try_downcast_ref::<MySqlDatabaseError>())
        else {
            return self.unavailable(&format!("cannot be reached: {error}"), "");
        };
        let advice = match error.number() {
            1049 => "Create the database, or correct its name in the setting store.",
            1045 | 1698 => "Correct the user and the password in the setting store.",
            1044 | 1142 => "Create the database if it is missing, and grant the user all privileges on it.",
            1290 | 1836 => "Point the setting store at a server that takes writes.",
            1153 => "Raise the server's max_allowed_packet to 4 MiB or more.",
            _ => "",
        };
        self.unavailable(&format!("refused: {} (error {})", error.message(), error.number()), advice)
    }

    fn unavailable(&self, what: &str, advice: &str) -> Error {
        let place = options(&self.url).map(|options| format!(" at {}:{}", options.get_host(), options.get_port()));
        let usual = "Check that server and the way to it, then try again. No job is lost meanwhile.";
        let cause = format!("the job store{} {what}", place.unwrap_or_default());
        Error::new(Code::StoreUnavailable, cause, if advice.is_empty() { usual } else { advice })
    }

    pub(super) async fn close(&self) {
        let idle = std::mem::take(&mut *lock(&self.idle));
        let goodbyes = futures_util::future::join_all(idle.into_iter().map(|(connection, _)| connection.close()));
        let _ = tokio::time::timeout(GOODBYE, goodbyes).await;
    }
}

/// Takes no lock, which a frozen replica could hold for ever; the statements may be repeated instead.
///
/// `key` stands for the store's key. A replica with another could read none of the jobs, so it is turned away now.
pub async fn set_up(db: &Db, key: &[u8]) -> Result<()> {
    let tables =
        sql("SELECT CAST(TABLE_NAME AS BINARY) FROM information_schema.TABLES WHERE TABLE_SCHEMA = DATABASE()");
    let tables = db.map(tables, |(name,): (Vec<u8>,)| String::from_utf8_lossy(&name).into_owned()).await?;
    if !tables.iter().any(|table| table == "redoubt_store") {
        if let Some(table) = tables.first() {
            let error =
                Error::invalid("store", format_args!("the database holds the table {table}, which is not ours"));
            return Err(error.with_next_step("Give the job store a database of its own."));
        }
        db.execute(sql(FACTS)).await?;
    }
    let record = |name: &str, value: &[u8]| sql("INSERT INTO redoubt_store VALUES (?, ?)").bind(name).bind(value);
    db.execute(record("key", key)).await?;
    let facts: Vec<(String, Vec<u8>)> = db.rows(sql("SELECT name, value FROM redoubt_store")).await?;
    if !facts.iter().any(|(name, value)| name == "key" && value == key) {
        let error = Error::invalid("store_key", "is not the key that the shared store was set up with");
        return Err(error.with_next_step("Give every replica the same store_key. A new key needs a new database."));
    }
    for (name, script) in MIGRATIONS {
        if facts.iter().all(|(done, _)| done != name) {
            for statement in script.split(";\n").filter(|statement| !statement.trim().is_empty()) {
                db.execute(sql(statement)).await?;
            }
            db.execute(record(name, b"applied")).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_is_off_or_verified() {
        let mode = |url| format!("{:?}", parse(url).unwrap().get_ssl_mode());
        assert_eq!(mode("mysql://db/jobs"), "Disabled");
        assert_eq!([mode("mysql+ssl://db/jobs"), mode("tidb://db/jobs?ssl-ca=/ca")], ["VerifyIdentity"; 2]);
        assert_eq!(["mysql://db/jobs", "tidb://db/jobs/"].map(|url| parse(url).unwrap().get_port()), [3306, 4000]);
    }

    #[test]
    fn a_wrong_url_is_refused_with_its_cause_and_without_its_password() {
        for (url, cause) in [
            ("root:hunter2@db/jobs", "not a URI"),
            ("postgres://root:hunter2@db/jobs", "scheme"),
            ("mysql://root:hunter2@db", "database"),
            ("mysql://root:hunter2@db:x/jobs", "port"),
            ("mysql://root:12/hunter2@db/jobs", "%2F"),
            ("mysql://root@db/jobs?password=hunter2", "only options"),
            ("mysql://root:hunter2@db/jobs?ssl-cert=c&ssl-key=k", "ssl-ca"),
        ] {
            let text = parse(url).map(drop).unwrap_err();
            assert!(text.contains(cause) && !text.contains("hunter2"), "{url}: {text}");
        }
    }
}
