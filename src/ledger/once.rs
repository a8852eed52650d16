//! Makes a DDL take effect once, though it cannot be part of a transaction.
//!
//! The intent is recorded durably first, with a fingerprint of the tables. The DDL and the update of its mark then
//! travel in one packet, so the server does both even if the client is gone. If the mark still says "started" once that
//! session has ended, the fingerprint tells whether the DDL ran. On TiDB its job may outlive the session, and
//! is waited for. A tag in the text finds that job, to cancel it.

use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::fence::{self, Slot, sabotaged};
use super::holders;
use crate::error::{Error, Result};
use crate::model::{Flavor, TableName, Tso, quote};
use crate::sql::{Action, Clause};
use crate::target::literal::quoted;
use crate::target::{Connection, Fault, Row, Session, tidb};

const WATCH_EVERY: Duration = Duration::from_secs(1);
/// What `Intent::table_ids` holds for a truncation.
const HAS_ROWS: u64 = 1;
const IS_EMPTY: u64 = 2;
/// Unlike rows, a DDL has to fail where it would cut a stored value.
const DDL_SQL_MODE: &str = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES,NO_ENGINE_SUBSTITUTION";

/// Names a DDL in the ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MarkKey {
    /// What the operator calls it: a redo log's commit ts, or the number that a binlog's transaction is given.
    pub number: Tso,
    /// Tells apart the DDLs of one number.
    pub part: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Started(Intent),
    Ran,
    /// The operator's statement ran in its place.
    Replaced,
    Skipped,
    /// The target had it already.
    Found,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Intent {
    definitions: u64,
    /// 0 if they were not needed or could not be read. For a stored program on MariaDB, the names of its like, and
    /// for a truncation on any but TiDB, whether it has rows to remove.
    table_ids: u64,
    tag: u64,
}

/// What a DDL touches.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub names: &'a [TableName],
    /// It may leave every definition as it was, and yet must not run twice.
    pub swaps: bool,
    /// The table that it truncates, with the partitions if not all.
    pub truncates: Option<(&'a TableName, &'a [String])>,
    /// The stored program that it defines or drops.
    pub program: Option<Program<'a>>,
}

#[derive(Clone, Copy)]
pub enum Program<'a> {
    Trigger(&'a TableName),
    /// Some routine or event of this schema.
    In(&'a str),
    /// Some tablespace or spatial reference system. Only MySQL has them.
    Shared,
}

pub struct Ddl<'a> {
    pub key: MarkKey,
    pub subject: Subject<'a>,
    pub schema: &'a str,
    /// Assignments for `SET SESSION`.
    pub settings: String,
    pub sql: Vec<u8>,
    pub mark: Mark,
    pub tag: u64,
}

pub enum Ending {
    Ran,
    /// The server refused it.
    Failed(Fault),
    /// Only the operator can find out.
    Unknown,
}

pub fn new_tag() -> u64 {
    fence::random_id()
}

impl<'a> Subject<'a> {
    pub fn new(names: &'a [TableName], action: &'a Action) -> Self {
        let swaps = match action {
            Action::Alter { clauses, .. } => clauses.iter().any(|clause| matches!(clause, Clause::Exchange { .. })),
            Action::Rename(pairs) => pairs.len() > 1,
            _ => false,
        };
        let truncates = match action {
            Action::Truncate(table) => Some((table, &[][..])),
            Action::Alter { table, clauses } => match &clauses[..] {
                [Clause::TruncatePartitions(partitions)] => Some((table, &partitions[..])),
                _ => None,
            },
            _ => None,
        };
        Self { names, swaps, truncates, program: None }
    }
}

impl Mark {
    fn name(self) -> &'static str {
        match self {
            Self::Started(_) => "started",
            Self::Ran => "ran",
            Self::Replaced => "replaced",
            Self::Skipped => "skipped",
            Self::Found => "found",
        }
    }
}

pub(super) fn select_marks(log: &str) -> String {
    format!("SELECT commit_ts, part, state, definitions, table_ids, tag FROM redoubt.ddl WHERE log = {}", quoted(log))
}

pub(super) fn mark(row: &Row) -> (MarkKey, Mark) {
    let number = |at| row.number(at).unwrap_or(0);
    let started = Mark::Started(Intent { definitions: number(3), table_ids: number(4), tag: number(5) });
    let ended =
        [Mark::Ran, Mark::Replaced, Mark::Skipped, Mark::Found].into_iter().find(|mark| mark.name() == row.text(2));
    (MarkKey { number: Tso(number(0)), part: number(1) }, ended.unwrap_or(started))
}

pub(super) fn values(log: &str, MarkKey { number, part }: MarkKey, mark: Mark) -> String {
    let Intent { definitions, table_ids, tag } =
        if let Mark::Started(intent) = mark { intent } else { Intent::default() };
    format!("{},{number},{part},'{}',{definitions},{table_ids},{tag}", quoted(log), mark.name())
}

fn is_row(log: &str, MarkKey { number, part }: MarkKey) -> String {
    format!("log = {} AND commit_ts = {number} AND part = {part}", quoted(log))
}

async fn write_mark(slot: &mut Slot, key: MarkKey, mark: Mark) -> Result<(), Fault> {
    if slot.fence.recorded {
        commit_alone(slot, &replace_mark(&slot.fence.log, key, mark)).await?;
    }
    Ok(())
}

async fn commit_alone(slot: &mut Slot, sql: &str) -> Result<(), Fault> {
    slot.begin().await?;
    slot.commit(sql).await
}

/// Runs statements that are safe to repeat in one fenced transaction.
pub async fn record(slot: &mut Slot, sql: &str) -> Result<()> {
    let mut attempts = slot.fence.target.retry.begin();
    while let Err(fault) = commit_alone(slot, sql).await {
        slot.roll_back(fault.code().is_some()).await;
        fault.retry(super::DOING, &mut attempts).await?;
    }
    Ok(())
}

fn replace_mark(log: &str, key: MarkKey, mark: Mark) -> String {
    format!("REPLACE INTO redoubt.ddl VALUES ({})", values(log, key, mark))
}

/// Records a step that has no statement to run.
pub async fn pass(slot: &mut Slot, key: MarkKey, mark: Mark) -> Result<()> {
    let sql = replace_mark(&slot.fence.log, key, mark);
    if slot.fence.recorded { record(slot, &sql).await } else { Ok(()) }
}

pub async fn run(slot: &mut Slot, watcher: &mut Session, ddl: &Ddl<'_>) -> Result<Ending> {
    let (mut attempts, mut intent) = (slot.fence.target.retry.begin(), None);
    loop {
        match attempt(slot, watcher, ddl, &mut intent).await {
            Ok(ending) => return Ok(ending),
            Err(fault) => {
                slot.roll_back(fault.is_contention()).await;
                fault.retry(&format!("running the DDL at {}", ddl.key.number), &mut attempts).await?;
            }
        }
    }
}

async fn attempt(
    slot: &mut Slot,
    watcher: &mut Session,
    ddl: &Ddl<'_>,
    sent: &mut Option<Intent>,
) -> Result<Ending, Fault> {
    let fence = slot.fence.clone();
    let (flavor, marked) = (fence.target.flavor, fence.recorded && !sabotaged("ddl-marker"));
    let connection = slot.connection().await?;
    if let Some(intent) = sent.filter(|_| !sabotaged("ddl-marker")) {
        if marked {
            let row =
                connection.row(format!("{} AND {}", select_marks(&fence.log), is_row(&fence.log, ddl.key))).await?;
            if mark(&row).1 == ddl.mark {
                return Ok(Ending::Ran);
            }
        }
        match has_run(connection, flavor, ddl.subject, intent).await? {
            Some(true) => return write_mark(slot, ddl.key, ddl.mark).await.map(|()| Ending::Ran),
            Some(false) => {}
            None => return Ok(Ending::Unknown),
        }
    }
    let intent = Intent { tag: ddl.tag, ..fingerprint(connection, flavor, ddl.subject).await? };
    let session = connection.row("SET NAMES utf8mb4; SELECT CONNECTION_ID()").await?.number(0).unwrap_or(0);
    use_schema(connection, ddl.schema).await?;
    let mut packet = ddl.sql.clone();
    if flavor == Flavor::TiDb {
        packet.extend(format!("\n/* redoubt:{:x} */", ddl.tag).bytes());
    }
    if marked {
        write_mark(slot, ddl.key, Mark::Started(intent)).await?;
        slot.flush_before_ddl().await?;
    }
    // MySQL would keep the semicolon as part of a program's body, and a dump of that does not load.
    let carries_mark = marked && (flavor != Flavor::MySql || ddl.subject.program.is_none());
    if carries_mark {
        packet.extend(
            format!("\n; UPDATE redoubt.ddl SET state = '{}' WHERE {}", ddl.mark.name(), is_row(&fence.log, ddl.key))
                .bytes(),
        );
    }
    let connection = slot.connection().await?;
    // Only now, since our own statements mean something else in some modes.
    connection.execute(format!("SET SESSION sql_mode = '{DDL_SQL_MODE}', {}", ddl.settings)).await?;
    *sent = Some(intent);
    let sent_at = Instant::now();
    let outcome = tokio::select! {
        outcome = connection.execute_without_timeout(&packet) => outcome,
        fault = lost(watcher, session) => Err(fault),
    };
    if sent_at.elapsed() >= WATCH_EVERY {
        // The watcher may have been dropped between a question and its answer.
        watcher.reset();
    }
    match outcome {
        Ok(()) if carries_mark => Ok(Ending::Ran),
        Ok(()) => write_mark(slot, ddl.key, ddl.mark).await.map(|()| Ending::Ran),
        Err(fault) if fault.is_transient() || fault.code().is_none() => Err(fault),
        Err(fault) => {
            // Without the intent, an operator who now mends the table by hand is not mistaken for the DDL.
            if marked && fingerprint(connection, flavor, ddl.subject).await? == (Intent { tag: 0, ..intent }) {
                connection.execute(format!("DELETE FROM redoubt.ddl WHERE {}", is_row(&fence.log, ddl.key))).await?;
            }
            Ok(Ending::Failed(fault))
        }
    }
}

/// Makes `schema` the default. If there is no such schema, no name resolves in an earlier default instead.
/// Returns whether it exists.
pub async fn use_schema(connection: &mut Connection, schema: &str) -> Result<bool, Fault> {
    if !schema.is_empty() {
        match connection.execute(format!("USE {}", quote(schema))).await {
            Err(fault) if fault.is_absence() => {}
            outcome => return outcome.map(|_| true),
        }
    }
    connection.execute("USE information_schema").await.map(|_| false)
}

/// Returns when the session has been idle or gone for a while, which means that its reply is not coming.
async fn lost(watcher: &mut Session, session: u64) -> Fault {
    let mut idle = 0;
    while idle < 3 {
        tokio::time::sleep(WATCH_EVERY).await;
        match async { holders::is_working(watcher.connection().await?, session).await }.await {
            Ok(true) => idle = 0,
            Ok(false) => idle += 1,
            Err(_) => {
                watcher.reset();
                idle += 1;
            }
        }
    }
    Fault::Lost("its reply did not arrive".to_owned())
}

/// For an intent of an earlier run, whose session has ended. `None` if it cannot be found out.
pub async fn resolve(session: &mut Session, subject: Subject<'_>, intent: Intent) -> Result<Option<bool>> {
    let (mut attempts, flavor) = (session.target.retry.begin(), session.target.flavor);
    loop {
        match async { has_run(session.connection().await?, flavor, subject, intent).await }.await {
            Ok(answer) => return Ok(answer),
            Err(fault) => {
                session.reset();
                fault.retry("finding out whether a DDL has run", &mut attempts).await?;
            }
        }
    }
}

async fn has_run(
    connection: &mut Connection,
    flavor: Flavor,
    subject: Subject<'_>,
    intent: Intent,
) -> Result<Option<bool>, Fault> {
    if flavor == Flavor::TiDb {
        tidb::await_jobs_on(connection, subject.names).await?;
    }
    let now = fingerprint(connection, flavor, subject).await?;
    let ids_tell = subject.program.is_some() || flavor == Flavor::TiDb;
    let ids_differ = ids_tell && intent.table_ids != 0 && now.table_ids != intent.table_ids;
    let is_emptied = subject.truncates.is_some() && (intent.table_ids, now.table_ids) == (HAS_ROWS, IS_EMPTY);
    Ok(if now.definitions != intent.definitions || ids_differ || is_emptied {
        Some(true)
    } else if !subject.swaps {
        Some(false)
    } else {
        (now.table_ids != 0 && intent.table_ids != 0).then_some(now.table_ids != intent.table_ids)
    })
}

/// A TiDB job outlives its session. This ends it, and returns once it has really stopped, with whether it took effect.
pub async fn cancel_job(session: &mut Session, tag: u64) -> Result<Option<bool>, Error> {
    let cancelling = async { tidb::cancel_job(session.connection().await?, &format!("redoubt:{tag:x}")).await };
    cancelling.await.map_err(|fault| fault.into_error("cancelling the running DDL job"))
}

async fn fingerprint(connection: &mut Connection, flavor: Flavor, subject: Subject<'_>) -> Result<Intent, Fault> {
    let mut intent = Intent::default();
    for name in subject.names {
        let kind = if name.is_schema() { "DATABASE" } else { "TABLE" };
        // How a definition is printed depends on these settings.
        let show = format!(
            "SET NAMES utf8mb4; SET SESSION sql_mode = '', time_zone = '+00:00'; SHOW CREATE {kind} {}",
            name.quoted()
        );
        let definition = match connection.row(show).await {
            Err(fault) if fault.is_absence() => String::new(),
            row => without_counter(&row?.text(1)),
        };
        intent.definitions = xxh3_64_with_seed(definition.as_bytes(), intent.definitions);
    }
    if let Some(program) = subject.program.filter(|_| flavor != Flavor::TiDb) {
        let names = |kind: &str, schema: &str| {
            format!(
                "SELECT {kind}_name AS name FROM information_schema.{kind}s WHERE {kind}_schema = {}",
                quoted(schema)
            )
        };
        let names = match program {
            Program::Trigger(name) => {
                format!("{} AND trigger_name = {}", names("trigger", &name.schema), quoted(&name.table))
            }
            Program::Shared if flavor != Flavor::MySql => "SELECT '' AS name".to_owned(),
            Program::Shared => "SELECT tablespace_name AS name FROM information_schema.tablespaces_extensions \
                                UNION ALL SELECT srs_id FROM information_schema.st_spatial_reference_systems"
                .to_owned(),
            Program::In(schema) => format!("{} UNION ALL {}", names("routine", schema), names("event", schema)),
        };
        let sum = format!("SET NAMES utf8mb4; SELECT COALESCE(SUM(CRC32(name) + 1), 0) FROM ({names}) programs");
        let programs = xxh3_64_with_seed(connection.row(sum).await?.text(0).as_bytes(), intent.definitions);
        // A stored intent may lack this on MariaDB, so there it goes where 0 means that it was not taken.
        if flavor == Flavor::MySql { intent.definitions = programs } else { intent.table_ids = programs | 1 }
    }
    if let Some((table, partitions)) = subject.truncates.filter(|_| flavor != Flavor::TiDb) {
        let list = Vec::from_iter(partitions.iter().map(|partition| quote(partition))).join(",");
        let only = if list.is_empty() { list } else { format!("PARTITION ({list})") };
        intent.table_ids = match connection.rows(format!("SELECT 1 FROM {} {only} LIMIT 1", table.quoted())).await {
            Ok(rows) if rows.is_empty() => IS_EMPTY,
            Ok(_) => HAS_ROWS,
            Err(fault) if fault.is_transient() => return Err(fault),
            Err(_) => 0,
        };
    }
    if flavor == Flavor::TiDb && (subject.swaps || subject.truncates.is_some()) {
        for name in subject.names {
            let ids = format!("{:?}", tidb::physical_ids(connection, name).await?);
            intent.table_ids = xxh3_64_with_seed(ids.as_bytes(), intent.table_ids) | 1;
        }
    } else if subject.swaps {
        intent.table_ids = match table_ids(connection, flavor, subject.names).await {
            Err(fault) if !fault.is_transient() => 0,
            ids => ids?,
        };
    }
    Ok(intent)
}

fn without_counter(definition: &str) -> String {
    let parts = definition.split(" AUTO_INCREMENT=");
    parts.map(|part| part.trim_start_matches(|c: char| c.is_ascii_digit())).collect()
}

/// InnoDB's ids follow a table's data through renames and exchanges. Reading them takes the PROCESS privilege.
async fn table_ids(connection: &mut Connection, flavor: Flavor, names: &[TableName]) -> Result<u64, Fault> {
    let view = if flavor == Flavor::MariaDb { "INNODB_SYS_TABLES" } else { "INNODB_TABLES" };
    // InnoDB spells other characters in its own way.
    let plain = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !names.iter().all(|name| plain(&name.schema) && plain(&name.table)) {
        return Ok(0);
    }
    let paths: Vec<String> = names.iter().map(|name| format!("'{}/{}'", name.schema, name.table)).collect();
    let sql = format!(
        "SELECT NAME, TABLE_ID FROM information_schema.{view} WHERE SUBSTRING_INDEX(NAME, '#', 1) IN ({}) ORDER BY TABLE_ID",
        paths.join(",")
    );
    let rows = connection.rows(sql).await?;
    Ok(rows
        .iter()
        .fold(0, |hash, row| xxh3_64_with_seed(format!("{} {}", row.text(0), row.text(1)).as_bytes(), hash) | 1))
}
