//! One connection, on which no wait is unbounded, and a session that makes a new one when it has to.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, QueryResult, TextProtocol, Value};

use super::uri::SinkUri;
use super::{Fault, Target};
use crate::error::Result;
use crate::model::Flavor;
use crate::sync::lock;

/// Well below any packet limit, and large enough to keep the socket full.
const LOAD_PIECE_BYTES: usize = 128 << 10;

/// A result row, as text.
#[derive(Clone, Debug, Default)]
pub struct Row(Vec<Option<Value>>);

impl Row {
    /// `None` for NULL.
    pub fn bytes(&self, column: usize) -> Option<&[u8]> {
        match self.0.get(column) {
            Some(Some(Value::Bytes(bytes))) => Some(bytes),
            _ => None,
        }
    }

    /// Empty for NULL.
    pub fn text(&self, column: usize) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(column).unwrap_or_default())
    }

    pub fn number(&self, column: usize) -> Option<u64> {
        self.text(column).parse().ok()
    }
}

/// What the last statement of a packet did.
#[derive(Clone, Copy, Debug)]
pub struct Done {
    pub affected: u64,
    pub warnings: u16,
}

pub struct Connection {
    conn: Conn,
    pub flavor: Flavor,
    timeout: Duration,
}

async fn within<T>(timeout: Duration, work: impl Future<Output = mysql_async::Result<T>>) -> Result<T, Fault> {
    let silence = |_| Fault::Lost(format!("no answer in {}", humantime::format_duration(timeout)));
    Ok(tokio::time::timeout(timeout, work).await.map_err(silence)??)
}

impl Connection {
    pub(super) async fn open(options: Opts, uri: &SinkUri, patience: Duration) -> Result<Self, Fault> {
        let timeout = uri.connect_timeout.min(patience.max(Duration::from_secs(5)));
        let conn = within(timeout, Conn::new(options)).await?;
        Ok(Self { conn, flavor: Flavor::MySql, timeout: uri.read_timeout.min(uri.write_timeout) })
    }

    /// Runs one or more statements. An error in one stops those after it.
    pub async fn execute(&mut self, sql: impl AsRef<[u8]> + Send) -> Result<Done, Fault> {
        within(self.timeout, self.conn.query_drop(sql.as_ref())).await?;
        Ok(Done { affected: self.conn.affected_rows(), warnings: self.conn.get_warnings() })
    }

    /// Runs a packet of `count` statements, and adds to `done` what each did until one fails.
    pub async fn execute_each(&mut self, sql: &[u8], count: usize, done: &mut Vec<Done>) -> Result<(), Fault> {
        let mut result = within(self.timeout, self.conn.query_iter(sql)).await?;
        for _ in 0..count {
            let this = Done { affected: result.affected_rows(), warnings: result.warnings() };
            // Moving on to the next result is what gives this one's error.
            while within(self.timeout, result.next()).await?.is_some() {}
            done.push(this);
        }
        within(self.timeout, result.drop_result()).await
    }

    /// For a DDL, which may take days. The caller has to watch it by other means.
    pub async fn execute_without_timeout(&mut self, sql: &[u8]) -> Result<(), Fault> {
        Ok(self.conn.query_drop(sql).await?)
    }

    /// Runs a `LOAD DATA LOCAL`. The server gets `data`, whatever file it asks for.
    pub async fn load(&mut self, sql: &[u8], data: Bytes, max_packet: u64) -> Result<Done, Fault> {
        let piece = LOAD_PIECE_BYTES.min(max_packet as usize / 2).max(1);
        let pieces = (0..data.len()).step_by(piece).map(move |at| Ok(data.slice(at..data.len().min(at + piece))));
        self.conn.set_infile_handler(async move { Ok(stream::iter(pieces).boxed()) });
        self.execute(sql).await
    }

    /// Visits the rows of every statement, one at a time.
    pub async fn each_row(&mut self, sql: &[u8], mut visit: impl FnMut(Row) + Send) -> Result<(), Fault> {
        let conn = &mut self.conn;
        let reading = async {
            let mut result = conn.query_iter(sql).await?;
            while !result.is_empty() {
                while let Some(row) = result.next().await? {
                    visit(Row(row.unwrap_raw()));
                }
            }
            result.drop_result().await
        };
        within(self.timeout, reading).await
    }

    /// For a result that takes long to go through. The timeout is for each row.
    pub async fn stream(&mut self, sql: String) -> Result<RowStream<'_>, Fault> {
        Ok(RowStream { result: within(self.timeout, self.conn.query_iter(sql)).await?, timeout: self.timeout })
    }

    pub async fn rows(&mut self, sql: impl AsRef<[u8]> + Send) -> Result<Vec<Row>, Fault> {
        let mut rows = Vec::new();
        self.each_row(sql.as_ref(), |row| rows.push(row)).await.map(|()| rows)
    }

    /// The first row. Without one, a row of NULLs.
    pub async fn row(&mut self, sql: impl AsRef<[u8]> + Send) -> Result<Row, Fault> {
        Ok(self.rows(sql).await?.into_iter().next().unwrap_or_default())
    }

    /// Says goodbye, so that the server logs no aborted connection and frees its locks at once.
    pub async fn close(self) {
        let _ = tokio::time::timeout(Duration::from_millis(200), self.conn.disconnect()).await;
    }
}

pub struct RowStream<'a> {
    result: QueryResult<'a, 'static, TextProtocol>,
    timeout: Duration,
}

impl RowStream<'_> {
    pub async fn next(&mut self) -> Result<Option<Row>, Fault> {
        let mut next = std::pin::pin!(self.result.next());
        // Most rows have arrived already, and need no look at the clock.
        let row = match futures_util::FutureExt::now_or_never(&mut next) {
            Some(row) => row?,
            None => within(self.timeout, next).await?,
        };
        Ok(row.map(|row| Row(row.unwrap_raw())))
    }
}

pub type Work<'a, T> = futures_util::future::BoxFuture<'a, Result<T, Fault>>;

/// Runs statements that are safe to repeat, through any transient error.
pub struct Session {
    pub target: Arc<Target>,
    connection: Option<Connection>,
}

impl Session {
    pub(super) fn new(target: Arc<Target>, connection: Option<Connection>) -> Self {
        Self { target, connection }
    }

    /// Folds the rows into a state, which each attempt starts afresh. The inner error is one that the server gave and
    /// that trying again will not cure.
    pub async fn each_row<S: Send>(
        &mut self,
        doing: &str,
        sql: &[u8],
        start: impl Fn() -> S + Send,
        mut visit: impl FnMut(&mut S, Row) + Send,
    ) -> Result<Result<S, Fault>> {
        let mut attempts = self.target.retry.begin();
        loop {
            let mut state = start();
            let outcome = match self.connection().await {
                Ok(connection) => match connection.each_row(sql, |row| visit(&mut state, row)).await {
                    Err(fault) if !fault.is_transient() => return Ok(Err(fault)),
                    outcome => outcome,
                },
                Err(fault) => Err(fault),
            };
            let Err(fault) = outcome else { return Ok(Ok(state)) };
            self.connection = None;
            fault.retry(doing, &mut attempts).await?;
        }
    }

    pub async fn try_rows(&mut self, doing: &str, sql: impl AsRef<[u8]> + Send) -> Result<Result<Vec<Row>, Fault>> {
        self.each_row(doing, sql.as_ref(), Vec::new, Vec::push).await
    }

    pub async fn rows(&mut self, doing: &str, sql: impl AsRef<[u8]> + Send) -> Result<Vec<Row>> {
        self.try_rows(doing, sql).await?.map_err(|fault| fault.into_error(doing))
    }

    pub async fn row(&mut self, doing: &str, sql: impl AsRef<[u8]> + Send) -> Result<Row> {
        Ok(self.rows(doing, sql).await?.into_iter().next().unwrap_or_default())
    }

    /// Gives this session, and each one that is opened from now on, a setting. Returns whether the server takes it.
    pub async fn adopt(&mut self, doing: &str, assignment: String) -> Result<bool> {
        let is_taken = self.try_rows(doing, format!("SET SESSION {assignment}")).await?.is_ok();
        lock(&self.target.adopted).extend(is_taken.then_some(assignment));
        Ok(is_taken)
    }

    /// Runs work of several statements, on a new connection after each transient error.
    pub async fn attempt<T>(
        &mut self,
        doing: &str,
        work: impl for<'c> Fn(&'c mut Connection) -> Work<'c, T>,
    ) -> Result<T> {
        let mut attempts = self.target.retry.begin();
        loop {
            let fault = match self.connection().await {
                Ok(connection) => match work(connection).await {
                    Ok(result) => return Ok(result),
                    Err(fault) => fault,
                },
                Err(fault) => fault,
            };
            self.reset();
            fault.retry(doing, &mut attempts).await?;
        }
    }

    /// For work of several statements, which the caller retries itself after `reset`.
    pub async fn connection(&mut self) -> Result<&mut Connection, Fault> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.target.connect().await?,
        };
        Ok(self.connection.insert(connection))
    }

    pub fn reset(&mut self) {
        self.connection = None;
    }

    pub async fn close(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.close().await;
        }
    }
}
