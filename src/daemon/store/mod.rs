//! Keeps jobs and relays, in SQLite or in a server that replicas share. What a call has been told is stored before the
//! call returns.

pub mod binding;
mod db;
pub mod job;
mod legacy;
pub mod mysql;
mod packed;
mod pins;
pub mod spec;
pub mod vault;

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, OpenOptions, Permissions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use db::fault;
pub use db::{Arg, Db, NOW, Sql, sql};
use jiff::Timestamp;
use job::{Job, State};
use legacy::marked;
pub use packed::random_id;
use pins::{Need, Pins};
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, SqlSafeStr};
use vault::Vault;

use crate::error::{Code, Error, Result};
use crate::model::report::{Report, UndoReport};
use crate::model::snapshot::{Snapshot, TargetState};
use crate::settings::Settings;

/// A released one never changes: a store keeps its checksum.
const MIGRATIONS: [(i64, &str, &str); 3] = [
    (1, "jobs", include_str!("../../../migrations/0001_jobs.sql")),
    (2, "relays", include_str!("../../../migrations/0002_relays.sql")),
    (3, "brief_reports", include_str!("../../../migrations/0003_brief_reports.sql")),
];
/// One more than a status shows of a list, so that it can tell that there are more.
const BRIEF_ENTRIES: usize = 101;
const UNREADABLE: &str = "the stored job can be read only in part; a later version may have written it";
const SHARED_CONNECTIONS: usize = 8;
const SHARED_TIMEOUT: Duration = Duration::from_secs(5);
/// TiDB takes seconds over each table.
const SET_UP_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Store {
    pub db: Db,
    pub vault: Vault,
    pub(super) pins: Pins,
    /// Two daemons on one directory would both run its jobs, and write its relays' files.
    _lock: File,
}

/// Who may write a row of a shared store. A write takes effect only if the row still has the claim that it was read
/// with, so a replica that was given up for dead overwrites nothing. SQLite has one user, and keeps no claims.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// The id of a replica's tenure, or empty.
    pub owner: String,
    /// Rises with each claim, and with each write by a replica that has none.
    pub term: i64,
}

impl Claim {
    pub fn next(&self, owner: &str) -> Self {
        Self { owner: owner.to_owned(), term: self.term + 1 }
    }

    pub fn columns(&self) -> [(&'static str, Arg); 2] {
        [("owner", (&self.owner).into()), ("term", self.term.into())]
    }
}

#[derive(Debug, Default)]
pub struct Selection {
    pub states: Vec<State>,
    pub labels: BTreeMap<String, String>,
    /// Only jobs that arrived before this one.
    pub before: Option<i64>,
    pub limit: usize,
}

/// Those fields of a JSON object that can be read, with defaults for the rest.
pub(super) fn salvage<T: Default + serde::de::DeserializeOwned>(json: &str) -> T {
    use serde_json::{Map, Value, from_value};
    let mut fields: Map<String, Value> = serde_json::from_str(json).unwrap_or_default();
    fields
        .retain(|name, value| from_value::<T>(Value::Object(Map::from_iter([(name.clone(), value.clone())]))).is_ok());
    from_value(Value::Object(fields)).unwrap_or_default()
}

/// One bad row must not keep the daemon from its other jobs. It shows as failed, so nothing runs or trusts it unasked.
fn decode(id: &str, json: &str) -> Job {
    let mut job = serde_json::from_str(json).unwrap_or_else(|_| {
        let next_step = "Run that version again, or start the same request under a new job id.";
        let error = Some(Error::new(Code::Internal, UNREADABLE, next_step));
        let mut job = Job { id: id.to_owned(), state: State::Failed, error, ..salvage(json) };
        if job.progress == Snapshot::default() {
            job.progress.target_state = TargetState::Partial;
        }
        job
    });
    if !legacy::is_marked(json) {
        legacy::redact_job(&mut job);
    }
    job
}

fn decode_report(json: &str) -> Arc<Report> {
    let mut report = serde_json::from_str(json).unwrap_or_else(|_| {
        let mut report: Report = salvage(json);
        report.warnings.insert(0, "the stored report can be read only in part".to_owned());
        report
    });
    if !legacy::is_marked(json) {
        legacy::redact_report(&mut report);
    }
    Arc::new(report)
}

fn brief(report: &Report) -> Result<String> {
    fn start<T: Clone>(list: &[T]) -> Vec<T> {
        list.iter().take(BRIEF_ENTRIES).cloned().collect()
    }
    encode(&marked(&Report {
        log: report.log.clone(),
        tables: start(&report.tables),
        ddls: start(&report.ddls),
        skipped: start(&report.skipped),
        backup: report.backup.clone(),
        deleted_backups: start(&report.deleted_backups),
        follow_up: start(&report.follow_up),
        overridden: start(&report.overridden),
        not_checked: start(&report.not_checked),
        warnings: start(&report.warnings),
        phases: report.phases.clone(),
        binlog: report.binlog.clone(),
        undo: report.undo.as_ref().map(|undo| UndoReport {
            tables: start(&undo.tables),
            conflicts: start(&undo.conflicts),
            samples: start(&undo.samples),
            ..*undo
        }),
        ..*report
    }))
}

pub fn encode(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(Error::internal)
}

async fn open_sqlite(file: &Path) -> Result<Db> {
    let options = SqliteConnectOptions::new()
        .filename(file)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        .foreign_keys(true)
        .disable_statement_logging();
    // SQLite has one writer at a time anyway, and one connection never meets a busy database.
    let pool = SqlitePoolOptions::new().max_connections(1).connect_with(options).await.map_err(fault)?;
    let migration = |(version, name, sql): (i64, &'static str, &'static str)| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    Migrator::with_migrations(MIGRATIONS.map(migration).into()).run(&pool).await.map_err(fault)?;
    Ok(Db::Own(pool))
}

/// As a shared store keeps a label. Neither part has a control character.
fn label_line((name, value): (&String, &String)) -> String {
    format!("\n{name}\t{value}\n")
}

impl Store {
    pub async fn open(settings: &Settings) -> Result<Self> {
        let dir = &settings.data_dir;
        let unusable = |error| Error::invalid("data_dir", format_args!("cannot use {}: {error}", dir.display()));
        let private = |name| OpenOptions::new().create(true).append(true).mode(0o600).open(dir.join(name));
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(unusable)?;
        let was_used = dir.join("lock").exists();
        let lock = private("lock").map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            std::fs::TryLockError::WouldBlock => unusable(std::io::Error::other("another daemon is using it")),
            std::fs::TryLockError::Error(error) => unusable(error),
        })?;
        let (vault, file) = (Vault::open(settings)?, dir.join("jobs.db"));
        if let Some(url) = &settings.store {
            let setting_up = mysql::Pool::open(url, 1, SET_UP_TIMEOUT);
            mysql::set_up(&setting_up, &vault.key_mark()).await?;
            setting_up.close().await;
            if file.exists() {
                tracing::warn!("the jobs and relays in {} are not used beside a shared store", file.display());
            }
            let db = mysql::Pool::open(url, SHARED_CONNECTIONS, SHARED_TIMEOUT);
            let store = Self { db, vault, pins: Pins::default(), _lock: lock };
            return store.read_pins().await.map(|()| store);
        }
        let database = private("jobs.db").map_err(unusable)?;
        if was_used && database.metadata().map_err(unusable)?.len() == 0 {
            tracing::warn!(
                "{} is empty or was missing, though a daemon has used this directory. No earlier job or relay is known: \
                 stop the daemon and put the file back, or start them again",
                file.display()
            );
        }
        // A copy that was put back may be open to others. A file of another owner keeps its mode, and still works.
        let _ = database.set_permissions(Permissions::from_mode(0o600));
        // Closing any descriptor of the file later would release SQLite's locks on it.
        drop(database);
        let store = Self { db: open_sqlite(&file).await?, vault, pins: Pins::default(), _lock: lock };
        let observe = |(id, job): (String, String)| {
            let job = decode(&id, &job);
            if job.error.as_ref().is_some_and(|error| error.cause == UNREADABLE) {
                tracing::warn!(job_id = id, "{UNREADABLE}");
            }
            store.pins.observe(&job);
        };
        store.db.map(sql("SELECT id, job FROM jobs WHERE state <> 'succeeded'"), observe).await?;
        Ok(store)
    }

    /// Learns what the jobs of all replicas pin.
    pub async fn read_pins(&self) -> Result<()> {
        if self.db.is_shared() {
            let select = sql("SELECT id, storage, pin, ended_at FROM jobs WHERE pin > 0");
            self.pins.replace(self.db.rows(select)).await?;
        }
        Ok(())
    }

    /// To select a `Claim` by.
    pub fn claim_columns(&self) -> &'static str {
        if self.db.is_shared() { "owner, term" } else { "'', 0" }
    }

    /// Ends a statement that is to touch the row `id` only while it has this claim.
    pub fn only(&self, statement: Sql, id: &str, claim: &Claim) -> Sql {
        let statement = statement.push(" WHERE id = ?").bind(id);
        match self.db.is_shared() {
            true => statement.push(" AND owner = ? AND term = ?").bind(&claim.owner).bind(claim.term),
            false => statement,
        }
    }

    /// All that follows from `job`.
    async fn columns(&self, job: &Job, claim: &Claim) -> Result<Vec<(&'static str, Arg)>> {
        let (report, brief_report) = match job.report.as_deref() {
            Some(report) => {
                (self.put_large(encode(&marked(report))?).await?.into(), self.pack(&job.id, brief(report)?)?)
            }
            None => (Arg::Text(None), Arg::Text(None)),
        };
        let mut columns = vec![
            ("state", job.state.name().into()),
            ("ended_at", job.ended_at.map(|at| at.as_millisecond()).into()),
            ("job", self.pack(&job.id, encode(&marked(job))?)?),
            ("report", report),
            ("brief_report", brief_report),
        ];
        if self.db.is_shared() {
            columns.extend(claim.columns());
            columns
                .extend([("memory", (job.progress.quota_limit as i64).into()), ("pin", (Need::of(job) as i64).into())]);
        }
        Ok(columns)
    }

    /// False if the id is taken.
    pub async fn insert(&self, job: &Job, fingerprint: &[u8], request: &[u8]) -> Result<bool> {
        let Db::Own(pool) = &self.db else {
            let mut columns = self.columns(job, &job.claim).await?;
            columns.push(("id", (&job.id).into()));
            columns.extend([("fingerprint", fingerprint.into()), ("request", request.into())]);
            let labels = String::from_iter(job.labels.iter().map(label_line));
            columns.extend([("storage", (&job.storage).into()), ("labels", labels.into())]);
            return self.observing(job, Sql::insert("jobs", columns)).await;
        };
        let mut transaction = pool.begin().await.map_err(fault)?;
        let insert = sqlx::query("INSERT INTO jobs (id, state, fingerprint, request, job) VALUES (?, ?, ?, ?, ?)");
        let insert = insert.bind(&job.id).bind(job.state.name()).bind(fingerprint).bind(request);
        let insert = insert.bind(encode(&marked(job))?);
        insert.execute(&mut *transaction).await.map_err(fault)?;
        for (name, value) in &job.labels {
            let insert = sqlx::query("INSERT INTO job_labels (job_id, name, value) VALUES (?, ?, ?)");
            insert.bind(&job.id).bind(name).bind(value).execute(&mut *transaction).await.map_err(fault)?;
        }
        transaction.commit().await.map_err(fault)?;
        self.pins.observe(job);
        Ok(true)
    }

    async fn observing(&self, job: &Job, write: Sql) -> Result<bool> {
        let is_written = self.db.execute(write).await? > 0;
        if is_written {
            self.pins.observe(job);
        }
        Ok(is_written)
    }

    /// Keeps the job's claim. Like each write below, it gives false if that is no longer the row's.
    pub async fn save(&self, job: &Job) -> Result<bool> {
        let update = Sql::update("jobs", self.columns(job, &job.claim).await?);
        self.observing(job, self.only(update, &job.id, &job.claim)).await
    }

    /// Stores the job as nobody's.
    pub async fn put_down(&self, job: &Job) -> Result<bool> {
        let update = Sql::update("jobs", self.columns(job, &job.claim.next("")).await?);
        self.observing(job, self.only(update, &job.id, &job.claim)).await
    }

    /// Changes nothing but the claim.
    pub async fn claim(&self, table: &str, id: &str, claim: &Claim, owner: &str) -> Result<Option<Claim>> {
        let next = claim.next(owner);
        let update = self.only(Sql::update(table, next.columns().into()), id, claim);
        Ok((self.db.execute(update).await? > 0).then_some(next))
    }

    pub async fn queue_again(&self, job: &mut Job, owner: &str, request: &[u8]) -> Result<bool> {
        let next = job.claim.next(owner);
        let mut columns = self.columns(job, &next).await?;
        columns.push(("request", request.into()));
        // A cancel that arrives during a takeover stands.
        columns.extend((!job.resumed_unasked).then(|| ("cancel_requested", 0.into())));
        let was = std::mem::replace(&mut job.claim, next);
        self.observing(job, self.only(Sql::update("jobs", columns), &job.id, &was)).await
    }

    pub async fn replace_request(&self, job: &Job, request: &[u8]) -> Result<bool> {
        let update = self.only(sql("UPDATE jobs SET request = ?").bind(request), &job.id, &job.claim);
        Ok(self.db.execute(update).await? > 0)
    }

    pub async fn request_cancel(&self, job: &Job) -> Result<bool> {
        Ok(self.db.execute(self.only(sql("UPDATE jobs SET cancel_requested = 1"), &job.id, &job.claim)).await? > 0)
    }

    pub async fn fingerprint(&self, id: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.db.row(sql("SELECT fingerprint FROM jobs WHERE id = ?").bind(id)).await?.map(|(bytes,)| bytes))
    }

    pub async fn request(&self, id: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.db.row(sql("SELECT request FROM jobs WHERE id = ?").bind(id)).await?.map(|(bytes,)| bytes))
    }

    pub async fn job(&self, id: &str) -> Result<Option<Job>> {
        let select = sql(format!("SELECT job, report, {} FROM jobs WHERE id = ?", self.claim_columns())).bind(id);
        let row: Option<(Vec<u8>, Option<String>, String, i64)> = self.db.row(select).await?;
        let Some((job, report, owner, term)) = row else { return Ok(None) };
        let report = match report {
            Some(stored) => Some(decode_report(&self.large(stored).await?)),
            None => None,
        };
        Ok(Some(Job { report, claim: Claim { owner, term }, ..decode(id, &self.unpack(id, job)) }))
    }

    /// With only as much of its report as a status needs, so it must not be saved.
    pub async fn glance(&self, id: &str) -> Result<Option<Job>> {
        let select = format!("SELECT job, brief_report, {} FROM jobs WHERE id = ?", self.claim_columns());
        let row = self.db.row::<(Vec<u8>, Option<Vec<u8>>, String, i64)>(sql(select).bind(id)).await?;
        let Some((job, brief_report, owner, term)) = row else { return Ok(None) };
        let report = brief_report.map(|stored| decode_report(&self.unpack(id, stored)));
        Ok(Some(Job { report, claim: Claim { owner, term }, ..decode(id, &self.unpack(id, job)) }))
    }

    /// The ids of the jobs that the last daemon left undone, oldest first, and whether each was being cancelled.
    pub async fn undone(&self) -> Result<Vec<(String, bool)>> {
        let select =
            "SELECT id, cancel_requested FROM jobs WHERE state IN ('queued', 'running', 'interrupted') ORDER BY seq";
        self.db.map(sql(select), |(id, cancel_requested): (String, i64)| (id, cancel_requested != 0)).await
    }

    /// How many jobs wait in a shared store for any replica.
    pub async fn unclaimed(&self) -> Result<usize> {
        let select = sql("SELECT COUNT(*) FROM jobs WHERE state = 'queued' AND owner = ''");
        let count: Option<(i64,)> = self.db.row(select).await?;
        Ok(count.map_or(0, |(count,)| count as usize))
    }

    /// Newest first, each with its place in the order of arrival. `keep` sees one job at a time, so that a page of
    /// large jobs is never in memory whole.
    pub async fn list<T: Send>(&self, selection: &Selection, keep: impl Fn(Job) -> T + Send) -> Result<Vec<(i64, T)>> {
        let mut select = sql("SELECT seq, id, job FROM jobs WHERE seq < ?").bind(selection.before.unwrap_or(i64::MAX));
        if !selection.states.is_empty() {
            select = select.push(" AND state IN (NULL");
            select = selection.states.iter().fold(select, |select, state| select.push(", ?").bind(state.name()));
            select = select.push(")");
        }
        for (name, value) in &selection.labels {
            select = match self.db.is_shared() {
                true => select
                    .push(" AND INSTR(CAST(labels AS BINARY), ?) > 0")
                    .bind(label_line((name, value)).into_bytes()),
                false => select
                    .push(" AND EXISTS (SELECT 1 FROM job_labels WHERE job_id = id AND name = ? AND value = ?)")
                    .bind(name)
                    .bind(value),
            };
        }
        let select = select.push(" ORDER BY seq DESC LIMIT ?").bind(selection.limit as i64);
        let keep = move |(seq, id, job): (i64, String, Vec<u8>)| (seq, keep(decode(&id, &self.unpack(&id, job))));
        self.db.map(select, keep).await
    }

    /// Forgets the jobs that ended before `time`, and tells how many.
    pub async fn expire(&self, time: Timestamp) -> Result<u64> {
        let deleted = self.db.execute(sql("DELETE FROM jobs WHERE ended_at < ?").bind(time.as_millisecond())).await?;
        self.pins.expire(time);
        if self.db.is_shared() {
            self.sweep_parts().await?;
        }
        Ok(deleted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn open(dir: &Path) -> Store {
        Store::open(&Settings { data_dir: dir.to_owned(), ..Settings::default() }).await.unwrap()
    }

    #[tokio::test]
    async fn a_glance_reads_a_bounded_report() {
        let dir = tempfile::tempdir().unwrap();
        let store = open(dir.path()).await;
        let report = Report { tables: vec![Default::default(); 500], ..Report::default() };
        let job = Job { id: "j".into(), report: Some(report.into()), ..Job::default() };
        store.insert(&job, b"f", b"r").await.unwrap();
        store.save(&job).await.unwrap();
        let tables = |job: Option<Job>| job.unwrap().report.unwrap().tables.len();
        let glanced = store.glance("j").await.unwrap();
        assert_eq!([tables(glanced), tables(store.job("j").await.unwrap())], [101, 500]);

        store.queue_again(&mut Job { report: None, ..job }, "", b"r").await.unwrap();
        assert!(store.glance("j").await.unwrap().unwrap().report.is_none());
    }

    #[tokio::test]
    async fn unreadable_jobs_show_as_failed() {
        let dir = tempfile::tempdir().unwrap();
        let rows = r#"
            INSERT INTO jobs (id, state, fingerprint, request, job, report) VALUES
                ('later', 'failed', x'01', x'02', '{"storage":"prod","error":{"code":"NEW"}}', NULL),
                ('torn', 'running', x'01', x'02', '{"sta', '{"ta')"#;
        open(dir.path()).await.db.execute(sql(rows)).await.unwrap();

        let store = open(dir.path()).await;
        let all = Selection { limit: 9, ..Selection::default() };
        assert_eq!(store.list(&all, |job| job.state).await.unwrap(), [(2, State::Failed), (1, State::Failed)]);
        assert_eq!(store.job("torn").await.unwrap().unwrap().progress.target_state, TargetState::Partial);
        assert_eq!(store.pins.jobs(|storage| storage == "prod"), ["later"]);
    }
}
