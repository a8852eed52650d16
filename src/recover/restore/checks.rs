//! What a restore asks of the target before it writes, and looks for afterwards.

use std::collections::{BTreeMap, BTreeSet};

use super::plan::Continuation;
use super::{Backup, Restore, into};
use crate::backup::manifest::{Manifest, Nature};
use crate::backup::source;
use crate::error::{Code, Error, Remedy, Result};
use crate::ledger::Stored;
use crate::ledger::restore::{DRILL, Record, Stage};
use crate::model::overrides::Guard;
use crate::model::{Flavor, GtidSet, TableName};
use crate::replay::binlog::OUR_SERVER_ID;
use crate::replay::job::{Findings, Job};
use crate::replay::ledger_scope::check_ledger;
use crate::replay::{preflight, verify};
use crate::sql;
use crate::target::literal::quoted;
use crate::target::objects::{self, GlobalGrants};
use crate::target::{Session, catalog};

const DOING: &str = "checking the target";
const PROGRAMS: &str = "SELECT ROUTINE_SCHEMA, ROUTINE_NAME FROM information_schema.ROUTINES; \
                        SELECT EVENT_SCHEMA, EVENT_NAME FROM information_schema.EVENTS; \
                        SELECT TRIGGER_SCHEMA, TRIGGER_NAME FROM information_schema.TRIGGERS";
/// They change what the application's statements do.
const COMPARED_SETTINGS: [&str; 4] = ["collation_server", "lower_case_table_names", "sql_mode", "time_zone"];

pub async fn server(job: &Job, session: &mut Session) -> Result<()> {
    if session.target.flavor == Flavor::TiDb {
        let next = "Load a dump with TiDB Lightning, and apply the log to that.";
        return Err(Error::new(
            Code::BackupUnusable,
            "the target is TiDB, and a restore is for MySQL and MariaDB",
            next,
        ));
    }
    let mut findings = job.findings();
    preflight::server::check(true, session, &mut findings).await?;
    findings.conclude()
}

/// Returns the record to go on with.
pub async fn before_writing(
    restore: &Restore<'_>,
    backup: &Backup,
    continuation: &Continuation,
    session: &mut Session,
) -> Result<Record> {
    let (job, found, survey) = (&*restore.job, &restore.found, &continuation.survey);
    let (id, loaded, programs) = match backup {
        Backup::Own(selected) => (selected.manifest.id.clone(), selected.names(), selected.program_names()),
        Backup::Dump(dump) => (dump.id.clone(), survey.needed.clone(), BTreeSet::new()),
    };
    let mut made: BTreeSet<TableName> = loaded.iter().chain(&survey.touched).cloned().collect();
    made.extend(Vec::from_iter(made.iter().map(|name| TableName::of_schema(&name.schema))));
    if let Backup::Own(selected) = backup {
        made.extend(selected.schemas.iter().map(|(_, name)| TableName::of_schema(name)));
    }
    let mut findings = job.findings();
    let mut record = match found.resumed() {
        Some(record) if record.backup != id || !record.loaded.is_superset(&loaded) => {
            let cause = format!(
                "the target holds a restore of the backup {}, which is not what this job would load",
                record.backup
            );
            return Err(Error::new(
                Code::TargetMismatch,
                cause,
                "Give the earlier job's backup and stop point, or drop what it has restored.",
            ));
        }
        Some(record) => record.clone(),
        None => {
            check_empty(restore, &made, &programs, continuation, session, &mut findings).await?;
            Record { backup: id, loaded, ..first_record(restore, session).await? }
        }
    };
    record.made.extend(made);
    into::check(restore, continuation, &mut findings);
    if let Backup::Own(selected) = backup {
        let own = selected.manifest.definitions.accounts.iter().map(|account| account.identity());
        let named = own.chain(survey.accounts.iter().flat_map(|(_, named)| named.clone()));
        record.accounts.extend(named.filter(|account| job.options.accounts && !record.kept_accounts.contains(account)));
        let mut hollow = selected.tables.iter().filter(|placed| selected.table(placed).nature == Nature::Hollow);
        if let Some(placed) = hollow.next().filter(|_| job.options.into.is_some()) {
            let name = &selected.table(placed).name;
            let cause = format!("{name} has its rows in other tables or on another server, so it has no copy");
            findings.refuse(
                Error::new(Code::BackupUnusable, cause, "Restore the tables that hold its rows.")
                    .with_remedy(name.left_out()),
            );
        }
    }
    let has_events = survey.has_events
        || matches!(backup, Backup::Own(selected) if selected.has_events())
        || matches!(backup, Backup::Dump(dump) if dump.has_events);
    if has_events {
        let is_unfinished = found.is_resumed && found.stored.entries.values().any(|entry| !entry.finished);
        check_events(is_unfinished, session, &mut findings).await?;
        if is_unfinished && findings.count() == 0 {
            pause_events(session).await?;
        }
    }
    if record.stage < Stage::Log {
        check_ledger(&found.stored, session, &mut findings).await?;
        check_flavor(continuation, session, &mut findings);
        check_gtids(job, continuation, session, &mut findings).await?;
        if let Backup::Own(selected) = backup {
            selected.check_room(job, &session.target, &mut findings);
            let definer = |program: &crate::backup::manifest::Program| {
                Some((sql::definer(&program.as_query())?, program.name.to_string()))
            };
            preflight::server::check_definers(
                &Vec::from_iter(selected.programs().filter_map(definer)),
                session,
                &mut findings,
            )
            .await?;
        }
    }
    if let Backup::Own(selected) = backup {
        compare_settings(job, &selected.manifest, session).await?;
        if job.options.accounts {
            check_accounts(&selected.manifest, &record, session, &mut findings).await?;
        }
    }
    findings.conclude()?;
    if has_events && job.options.into.is_none() {
        let lines = [
            "-- Scheduled events do not run yet. Once this server has taken over:",
            "SET GLOBAL event_scheduler = ON;",
        ];
        job.progress.edit(|report| report.follow_up = lines.map(str::to_owned).into());
    }
    Ok(record)
}

/// What a restore that has been dropped again found on the target is still all that is not ours.
async fn first_record(restore: &Restore<'_>, session: &mut Session) -> Result<Record> {
    let Record { mut kept_accounts, accounts, .. } = restore.found.earlier.clone().unwrap_or_default();
    let own = session.row(DOING, "SELECT CURRENT_USER()").await?;
    if kept_accounts.is_empty() {
        let listed =
            session.try_rows(DOING, "SELECT User, IF(Host = '', '%', Host) FROM mysql.user").await?.unwrap_or_default();
        kept_accounts.extend(listed.iter().map(|row| (row.text(0).into(), row.text(1).into())));
    }
    kept_accounts.extend(own.text(0).rsplit_once('@').map(|(user, host)| (user.into(), host.into())));
    Ok(Record { accounts, kept_accounts, ..Record::default() })
}

async fn check_empty(
    restore: &Restore<'_>,
    made: &BTreeSet<TableName>,
    programs: &BTreeSet<TableName>,
    continuation: &Continuation,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let (job, names) = (findings.job, &restore.found.names);
    if job.options.is_filtered()
        && !continuation.survey.remaining.iter().chain(made).any(|name| !name.is_schema() && job.filter.selects(name))
    {
        let error = Error::invalid("filter", "it selects no table of the backup, and none that the log creates");
        findings.refuse(error.with_next_step("Look up the log's tables.").with_remedy(Remedy::inspect()));
    }
    // The log may drop a schema, and a drill drops all that it has used.
    let is_doomed = |name: &TableName| {
        continuation.survey.dropped_schemas.contains(&name.schema) && job.filter.selects(name)
            || job.log == DRILL && made.contains(&TableName::of_schema(&name.schema))
    };
    let clashes = names.iter().filter(|name| !name.is_schema() && (made.contains(name) || is_doomed(name)));
    let mut clashes = Vec::from_iter(clashes.map(TableName::to_string));
    let own_programs = session.rows(DOING, PROGRAMS).await?;
    let own_programs = own_programs.iter().map(|row| TableName::new(row.text(0), row.text(1)));
    clashes.extend(own_programs.filter(|name| programs.contains(name) || is_doomed(name)).map(|name| name.to_string()));
    if !clashes.is_empty() {
        let cause = format!("the target already has {}", verify::listed(&clashes));
        let error = Error::new(
            Code::TargetMismatch,
            cause,
            "A restore overwrites nothing. Use an empty server, or drop those first.",
        );
        let beside = Remedy::asking("To put the selected tables beside them, into another schema", "into", "SCHEMA");
        findings.refuse(if job.options.is_filtered() && job.options.into.is_none() {
            error.with_remedy(beside)
        } else {
            error
        });
    }
    let others = Stored::read(session, "", |name, entry| {
        entry.log == restore.bookmark && !entry.finished && names.contains(name)
    })
    .await?;
    if let Some(name) = others.entries.keys().find(|name| !made.contains(name)) {
        let cause = format!("a recovery of {name} is unfinished, and the restore would take its place in the ledger");
        findings.refuse(
            Error::new(Code::TargetMismatch, cause, "Finish that first.")
                .with_remedy(Remedy::clear_ledger("To give it up")),
        );
    }
    Ok(())
}

fn check_flavor(continuation: &Continuation, session: &Session, findings: &mut Findings<'_>) {
    if continuation.binlog.flavor() != session.target.flavor {
        let kind = if continuation.binlog.flavor() == Flavor::MariaDb { "MariaDB" } else { "MySQL" };
        let cause =
            format!("the backup is of a {kind} server, whose definitions and accounts the target would not take");
        findings.refuse(Error::new(Code::BackupUnusable, cause, format!("Restore into {kind}.")));
    }
}

/// MySQL cannot give up a GTID. MariaDB has to be kept from issuing the source's while the backup is loaded.
async fn check_gtids(
    job: &Job,
    continuation: &Continuation,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let stop = &continuation.survey.stop.gtids;
    if job.is_copy || continuation.binlog.flavor() != session.target.flavor {
        return Ok(());
    }
    if session.target.flavor == Flavor::MariaDb {
        let own = session.row(DOING, "SELECT @@global.server_id").await?.number(0).unwrap_or(0);
        let mut issued = stop.domains().chain(continuation.survey.origin.gtids.domains());
        if issued.any(|gtid| matches!(gtid, crate::model::Gtid::MariaDb { server, .. } if u64::from(server) == own)) {
            session.adopt(DOING, format!("server_id = {OUR_SERVER_ID}")).await?;
        }
        return Ok(());
    }
    let own = session.row(DOING, "SELECT @@global.gtid_executed, @@server_uuid").await?;
    let beyond = own.text(0).parse::<GtidSet>().unwrap_or_default().without(stop);
    let is_sources = |origin: &crate::model::Origin| {
        origin.uuid.to_string() != own.text(1) && stop.ranges().any(|(known, _)| known == origin)
    };
    if beyond.ranges().any(|(origin, _)| is_sources(origin)) {
        let cause =
            "the target has GTIDs of the source that lie after the stop point, and as a replica would pass over them";
        let next = "If an earlier recovery has left them, run RESET BINARY LOGS AND GTIDS on the target.";
        findings.guard(Guard::TargetGtids.everywhere(), Error::new(Code::TargetMismatch, cause, next));
    }
    Ok(())
}

/// `is_unfinished` says that an earlier run may have created events, which a restart of the target can set going.
async fn check_events(is_unfinished: bool, session: &mut Session, findings: &mut Findings<'_>) -> Result<()> {
    let Some(events) = objects::running_events(session).await? else { return Ok(()) };
    let is_own = |event: &TableName| findings.job.filter.selects_by_default(&event.schema);
    if let Some((event, _)) =
        events.iter().find(|(event, last_run)| is_unfinished && last_run.is_some() && is_own(event))
    {
        let cause = format!("the scheduled event {event} has run on the target while the restore was unfinished");
        let next = "Drop what was restored, start the target with event_scheduler = OFF, and run the job again.";
        findings.guard(Guard::ScheduledEvents.everywhere(), Error::new(Code::TargetMismatch, cause, next));
    }
    // It is on, so this changes nothing.
    if session.try_rows(DOING, "SET GLOBAL event_scheduler = ON").await?.is_err() {
        let cause =
            "the target's event scheduler is on, and would run the source's events in the middle of the restore";
        findings.refuse(Error::new(
            Code::TargetDenied,
            cause,
            "Have an administrator run: SET GLOBAL event_scheduler = OFF",
        ));
    }
    Ok(())
}

pub async fn pause_events(session: &mut Session) -> Result<()> {
    if objects::running_events(session).await?.is_some() {
        session.rows("turning the event scheduler off", "SET GLOBAL event_scheduler = OFF").await?;
    }
    Ok(())
}

async fn check_accounts(
    manifest: &Manifest,
    record: &Record,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let (job, grants) = (findings.job, GlobalGrants::read(session).await?);
    if !(grants.has_any(&["CREATE USER"]) && grants.has_any(&["SELECT"]) && grants.has_grant_option()) {
        let user = quoted(&session.target.uri.login.user);
        let next = format!("Have an administrator run: GRANT ALL ON *.* TO {user} WITH GRANT OPTION");
        let error = Error::new(
            Code::TargetDenied,
            "this user may not create the backup's accounts and grant them their privileges",
            next,
        );
        findings.refuse(error.with_remedy(super::define::without_accounts()));
        return Ok(());
    }
    let own = session.attempt(DOING, |connection| Box::pin(source::accounts(connection))).await?;
    let differs = |account: &&crate::backup::manifest::Account| {
        record.kept_accounts.contains(&account.identity()) && !own.contains(account)
    };
    for (user, host) in manifest.definitions.accounts.iter().filter(differs).map(|account| account.identity()) {
        job.progress.skipped(format!(
            "the account {user}@{host}, which the target had before; it keeps its own login and grants"
        ));
    }
    Ok(())
}

async fn compare_settings(job: &Job, manifest: &Manifest, session: &mut Session) -> Result<()> {
    let names = crate::target::literal::quoted_list(COMPARED_SETTINGS);
    let rows = session.rows(DOING, format!("SHOW GLOBAL VARIABLES WHERE Variable_name IN ({names})")).await?;
    let own = BTreeMap::from_iter(rows.iter().map(|row| (row.text(0), row.text(1))));
    for (name, value) in manifest.source.settings.iter().filter(|_| !job.is_copy) {
        if let Some(own) = own.get(name.as_str()).filter(|own| *own != value) {
            job.progress.warn(format!("the source had {name} = '{value}', and the target has '{own}'"));
        }
    }
    Ok(())
}

/// A ledger can outlive the tables that it calls done.
pub async fn after_writing(
    job: &Job,
    continuation: &Continuation,
    record: &Record,
    session: &mut Session,
) -> Result<()> {
    let names: BTreeSet<_> =
        catalog::names(session).await?.iter().map(|name| session.target.spelling.of(name)).collect();
    let is_exact =
        job.options.replace_ddls.is_empty() && job.options.skip_gtids.is_empty() && job.options.skip_ddls.is_empty();
    let missing = Vec::from_iter(
        continuation
            .survey
            .remaining
            .difference(&names)
            .filter(|name| !record.left_out.contains(name))
            .map(TableName::to_string),
    );
    if is_exact && !missing.is_empty() {
        job.progress.edit(|report| report.target_state = crate::model::snapshot::TargetState::Partial);
        let cause = format!("the ledger calls the restore done, and the target lacks {}", verify::listed(&missing));
        return Err(Error::new(Code::LedgerMismatch, cause, super::verify::BEGIN_ANEW));
    }
    if job.is_copy {
        job.progress.edit(|report| report.binlog.get_or_insert_default().rejoin_sql.clear());
    }
    Ok(())
}
