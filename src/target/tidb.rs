//! What only TiDB has: its release, and DDL jobs that belong to the cluster and outlive the session that began them.

use std::time::{Duration, Instant};

use super::literal::quoted;
use super::{Connection, Fault, Row, Session, version_in};
use crate::error::Result;
use crate::model::{Flavor, TableName};

const JOB_POLL: Duration = Duration::from_millis(200);
const WARN_EVERY: Duration = Duration::from_secs(30);
/// Unfinished jobs are listed first, and the whole history after them. A job of several clauses has a row for each.
const NEWEST_JOBS: &str = "(SELECT job_id, db_name, table_name, job_type, state, query FROM information_schema.ddl_jobs \
                           LIMIT 1000) jobs WHERE job_type NOT LIKE '%subjob%'";

/// `None` for any other server, and zeros for a build that names no release. `VERSION()` can be set to anything.
pub async fn release(connection: &mut Connection) -> Result<Option<[u32; 3]>, Fault> {
    match connection.row("SELECT tidb_version()").await {
        Ok(row) => Ok(Some(version_in(row.text(0).lines().next().unwrap_or_default()))),
        Err(fault) if fault.is_transient() || fault.code().is_none() => Err(fault),
        Err(_) => Ok(None),
    }
}

/// Whether a job in this state has taken effect. `None` while it may yet go either way.
fn outcome(state: &str) -> Option<bool> {
    match state {
        "synced" => Some(true),
        "cancelled" | "rollback done" => Some(false),
        _ => None,
    }
}

/// Until a job has ended, the catalogue can show an index that is half built. So call this before reading it.
pub async fn await_jobs<'a>(session: &mut Session, names: impl IntoIterator<Item = &'a TableName>) -> Result<()> {
    if session.target.flavor != Flavor::TiDb {
        return Ok(());
    }
    let names = Vec::from_iter(names.into_iter().cloned());
    let waiting = session.attempt("waiting for the target's DDL jobs", |connection| {
        let names = names.clone();
        Box::pin(async move { await_jobs_on(connection, &names).await })
    });
    waiting.await
}

/// Jobs are found by their tables. Before v8.5, the `query` of one job can stand in another's row.
pub async fn await_jobs_on(connection: &mut Connection, names: &[TableName]) -> Result<(), Fault> {
    let names = Vec::from_iter(names.iter().map(TableName::to_lowercase));
    let is_awaited = |job: &Row| {
        let (schema, tables) = (job.text(1).to_lowercase(), job.text(2).to_lowercase());
        let is_on = |name: &TableName| {
            let is_named = name.table == tables || tables.split(',').any(|table| table == name.table);
            name.schema == schema && (name.is_schema() || tables.is_empty() || is_named)
        };
        outcome(&job.text(3)).is_none() && names.iter().any(is_on)
    };
    let (sql, mut warned) = (format!("SELECT job_id, db_name, table_name, state FROM {NEWEST_JOBS}"), None::<Instant>);
    while let Some(job) = connection.rows(&sql).await?.into_iter().find(is_awaited) {
        if warned.is_none_or(|at| at.elapsed() > WARN_EVERY) {
            let table = TableName::new(job.text(1), job.text(2));
            tracing::warn!("waiting for the target's DDL job {} on {table}, which is {}", job.text(0), job.text(3));
            warned = Some(Instant::now());
        }
        tokio::time::sleep(JOB_POLL).await;
    }
    Ok(())
}

/// Cancels the latest job whose text holds `tag`, and returns once it has stopped, with whether it took effect. `None` if
/// there is none. It takes SUPER, and such a user sees each job with its own text.
pub async fn cancel_job(connection: &mut Connection, tag: &str) -> Result<Option<bool>, Fault> {
    let sql = format!("SELECT job_id, state FROM {NEWEST_JOBS} AND query LIKE '%{tag}%' ORDER BY job_id DESC LIMIT 1");
    let mut is_cancelled = false;
    loop {
        let job = connection.row(&sql).await?;
        let Some(id) = job.number(0) else { return Ok(None) };
        match outcome(&job.text(1)) {
            Some(has_run) => return Ok(Some(has_run)),
            None if std::mem::replace(&mut is_cancelled, true) => tokio::time::sleep(JOB_POLL).await,
            None => drop(connection.execute(format!("ADMIN CANCEL DDL JOBS {id}")).await?),
        }
    }
}

/// The ids of a table and its partitions. They follow its rows through renames and exchanges, and a truncation draws new ones.
pub async fn physical_ids(connection: &mut Connection, name: &TableName) -> Result<Vec<u64>, Fault> {
    let own = is_table(name);
    let sql = format!(
        "SELECT TIDB_TABLE_ID FROM information_schema.TABLES WHERE {own}; \
         SELECT TIDB_PARTITION_ID FROM information_schema.PARTITIONS WHERE {own}"
    );
    Ok(connection.rows(sql).await?.iter().filter_map(|row| row.number(0)).collect())
}

/// Names are caseless, though the catalogue compares them by case.
pub fn is_table(name: &TableName) -> String {
    let TableName { schema, table } = name.to_lowercase();
    format!("LOWER(TABLE_SCHEMA) = {} AND LOWER(TABLE_NAME) = {}", quoted(&schema), quoted(&table))
}
