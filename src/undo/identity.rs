//! Checks that the server is the one that committed the mistake, or its successor, and that it takes the application's writes.

use jiff::Timestamp;

use super::survey::Mistake;
use super::tables::Tables;
use crate::error::{Code, Error, Result};
use crate::history::log::CommitName;
use crate::model::binlog::Transaction;
use crate::model::options::JobKind;
use crate::model::overrides::Guard;
use crate::model::{Flavor, Gtid, GtidSet};
use crate::replay::job::Job;
use crate::target::Session;
use crate::target::literal::quoted;
use crate::target::objects::create_time;

/// Seconds by which a table's time can be ahead of that of its DDL in the log.
const SLOWEST_DDL_COMMIT: i64 = 2;
const DOING: &str = "finding out which server this is";

pub async fn check(job: &Job, mistake: &Mistake, session: &mut Session) -> Result<()> {
    let mut findings = job.findings();
    if job.kind == JobKind::Undo && ["1", "ON"].contains(&&*session.row(DOING, "SELECT @@read_only").await?.text(0)) {
        let cause = "the server is read-only, as a replica is, and an undo there would set it apart from its primary";
        findings.refuse(Error::new(Code::TargetDenied, cause, "Give the primary; its writes replicate."));
    }
    let CommitName::Binlog(last) = &mistake.last.name else {
        job.progress
            .not_checked("that this server has had the transactions, since a redo log names no server".to_owned());
        return findings.conclude();
    };
    if is_replicating(session).await? {
        let cause = "the server is a replica, and an undo there would set it apart from its primary";
        findings.guard(
            Guard::OtherServer.everywhere(),
            Error::new(Code::TargetMismatch, cause, "Give the primary; its writes replicate."),
        );
    }
    let has_it = match &last.gtid {
        Some(Gtid::MySql { .. }) => {
            gtids("@@global.gtid_executed", session).await?.iter().any(|own| own.includes(&mistake.gtids))
        }
        Some(_) if has_logged(last, session).await? => true,
        Some(_) => {
            let (logged, applied) =
                (gtids("@@gtid_binlog_state", session).await?, gtids("@@gtid_slave_pos", session).await?);
            let server = |gtid: &Gtid| if let Gtid::MariaDb { server, .. } = gtid { *server } else { 0 };
            let is_past = mistake.gtids.domains().all(|gtid| {
                applied.iter().any(|own| own.contains(&gtid))
                    || logged
                        .iter()
                        .any(|own| own.contains(&gtid) && own.domains().all(|own| server(&own) == server(&gtid)))
            });
            if is_past {
                job.progress.not_checked(
                    "that this is the log's server or its successor, beyond the numbers of its GTIDs".to_owned(),
                );
            }
            is_past
        }
        None => {
            let uuid = session.try_rows(DOING, "SELECT @@server_uuid").await?.unwrap_or_default();
            uuid.iter().any(|row| last.file.directory.starts_with(&*row.text(0))) || has_logged(last, session).await?
        }
    };
    if !has_it {
        let cause = format!(
            "the server does not show that it has committed {last}, so it may not be the log's or its successor"
        );
        let next = "Give the primary. Without GTIDs, its user needs REPLICATION SLAVE to show that.";
        findings.guard(Guard::OtherServer.everywhere(), Error::new(Code::TargetMismatch, cause, next));
    }
    findings.conclude()
}

/// As far as this user can tell.
async fn is_replicating(session: &mut Session) -> Result<bool> {
    let sql = match session.target.flavor {
        Flavor::MariaDb => "SHOW GLOBAL STATUS LIKE 'Slave_running'",
        _ => {
            "SELECT 1, SERVICE_STATE FROM performance_schema.replication_applier_status WHERE CHANNEL_NAME NOT LIKE 'group%'"
        }
    };
    Ok(session.try_rows(DOING, sql).await?.iter().flatten().any(|row| row.text(1) == "ON"))
}

/// Refuses a table that was made or rebuilt after the log's end, since the log does not show how.
pub async fn check_unaltered(job: &Job, tables: &Tables, log_end: Timestamp, session: &mut Session) -> Result<()> {
    let mut findings = job.findings();
    for name in tables.live.iter().map(|live| &live.table.name) {
        if create_time(session, name).await? as i64 > log_end.as_second() + SLOWEST_DDL_COMMIT {
            let cause = format!("{name} was created or altered after {log_end}, where the log ends");
            let next =
                "Wait until the log has that, or see to the relay. A restored server's tables are new, and fine.";
            findings.guard(Guard::SchemaDifference.of(name), Error::new(Code::TargetMismatch, cause, next));
        }
    }
    findings.conclude()
}

/// One set for each part, since MariaDB lists a domain once for each server. None from another kind of server.
async fn gtids(variable: &str, session: &mut Session) -> Result<Vec<GtidSet>> {
    let rows = session.try_rows(DOING, format!("SELECT {variable}")).await?.unwrap_or_default();
    let text = rows.first().map(|row| row.text(0)).unwrap_or_default();
    let is_parted = session.target.flavor == Flavor::MariaDb;
    Ok(text.split(|c| is_parted && c == ',').filter_map(|part| part.parse().ok()).collect())
}

/// Whether its own binlog has a transaction that begins and ends where this one does.
async fn has_logged(transaction: &Transaction, session: &mut Session) -> Result<bool> {
    let file = quoted(&transaction.file.name);
    let mut events = Vec::new();
    for offset in [transaction.bytes.start, transaction.bytes.end] {
        let sql = format!("SHOW BINLOG EVENTS IN {file} FROM {offset} LIMIT 1");
        let Ok(rows) = session.try_rows(DOING, sql).await? else { return Ok(false) };
        events.push(rows.into_iter().next().unwrap_or_default());
    }
    let is_named =
        transaction.gtid.as_ref().is_none_or(|gtid| events[0].text(5).split(' ').any(|word| word == gtid.to_string()));
    Ok(events[0].text(2).contains("Gtid") && is_named)
}
