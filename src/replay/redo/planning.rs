//! Plans a job from a redo log's DDLs and the names on the target, before any row is read.

use std::sync::Arc;

use super::known::Known;
use super::plan::{Plan, PlanInputs};
use super::row_files::RowFiles;
use crate::error::{Error, Remedy, Result};
use crate::filter::Filter;
use crate::ledger::Stored;
use crate::model::options::{JobKind, Options};
use crate::model::overrides::Guard;
use crate::model::{Ddl, Position, Range, TableName, Tso};
use crate::quota::Reservation;
use crate::redo::Log;
use crate::redo::census::Census;
use crate::replay::job::Job;
use crate::replay::ledger_scope::look_at_target;
use crate::replay::rows::split::Sorted;
use crate::target::{Session, catalog};

const BYTES_PER_FILE: u64 = 300;
/// A DDL's text is kept as logged, as parsed, as rewritten and as reported.
const COPIES_OF_A_DDL: u64 = 4;

/// A log whose DDLs have been planned.
pub struct Planned {
    pub job: Arc<Job>,
    pub plan: Plan,
    pub files: RowFiles,
    /// Its DDLs' writer records a changefeed together with its keyspace.
    pub has_keyspaces: bool,
    /// For the lists of files and DDLs, until the list of tables takes its place.
    pub reserved: Reservation,
}

impl Planned {
    pub async fn new(job: Arc<Job>, log: Arc<Log>, ddls: Vec<Ddl>, stop: Tso, session: &mut Session) -> Result<Self> {
        let ddl_bytes: u64 = ddls.iter().map(|ddl| ddl.sql.len() as u64 * COPIES_OF_A_DDL).sum();
        let bytes = log.files().count() as u64 * BYTES_PER_FILE + ddl_bytes;
        let reserved = job.resources.reserve_bookkeeping("the list of files and DDLs", bytes)?;
        look_at_target(&job, session).await;
        let plan = plan(&job, &log, ddls, stop, session).await?;
        let mut findings = job.findings();
        for problem in &plan.problems {
            findings.refuse(problem.clone());
        }
        if let Some(problem) = log.removal() {
            findings.guard(Guard::DeletedChangefeed.everywhere(), problem);
        }
        findings.conclude()?;
        job.progress.begin_log(&job.log, plan.range, stop, log.bytes());
        job.progress.read(log.ddl_files.iter().map(|file| file.object.size).sum(), 0);
        let cuts = plan.cuts(|_| job.kind == JobKind::Verify);
        Ok(Self { job, plan, files: RowFiles { log, cuts: Arc::new(cuts) }, has_keyspaces: false, reserved })
    }
}

fn refuse_binlog_fields(options: &Options) -> Result<()> {
    let fields = [
        ("from", options.from.is_some()),
        ("skip_gtids", !options.skip_gtids.is_empty()),
        ("accounts", options.accounts),
    ];
    match fields.into_iter().find(|(_, is_given)| *is_given) {
        Some((field, _)) => Err(Error::invalid(field, "it is for binlogs, and the storage holds a redo log")),
        None => Ok(()),
    }
}

pub fn stop_point(options: &Options, range: Range) -> Result<Tso> {
    refuse_binlog_fields(options)?;
    let field = if options.before.is_some() { "before" } else { "until" };
    let stop = match (&options.until, &options.before) {
        (None, None) => range.resolved,
        (Some(Position::Tso(tso)), _) => *tso,
        // The log ends somewhere inside its last millisecond.
        (Some(Position::Time(time)), _) if Tso::last_at(*time).time() == range.resolved.time() => range.resolved,
        (Some(Position::Time(time)), _) => Tso::last_at(*time),
        (None, Some(Position::Tso(tso))) => tso.previous(),
        (None, Some(Position::Time(time))) => Tso::first_at(*time).previous(),
        _ => return Err(Error::invalid(field, "a redo log has no GTIDs or binlog positions; give a TSO or a time")),
    };
    if stop < range.checkpoint || stop > range.resolved {
        let error = Error::invalid(field, format_args!("{stop} ({}) is outside the log's range, {range}", stop.time()));
        return Err(error
            .with_next_step("Choose a point within the range.")
            .with_remedy(Remedy::until("To recover to the end of the log", range.resolved.0)));
    }
    Ok(stop)
}

/// A misspelt rule must not pass for a recovery.
pub fn check_selection(job: &Job, plan: &Plan, sorted: &Sorted) -> Result<()> {
    let of_ddls = plan.steps.iter().flat_map(|step| step.statement.tables());
    let of_rows = sorted.segments.iter().map(|segment| &segment.name).chain(&sorted.left_out).cloned();
    let tables: Vec<TableName> = of_rows.chain(of_ddls).filter(|name| !name.is_schema()).collect();
    let has_rules = job.options.is_filtered();
    if let Some(example) = tables.first().filter(|_| has_rules && !tables.iter().any(|name| job.filter.selects(name))) {
        let error = Error::invalid("filter", format_args!("it selects none of the log's tables, such as {example}"));
        return Err(error.with_next_step("Look up the log's tables.").with_remedy(Remedy::inspect()));
    }
    // A rule that only excludes is no filter by itself, and is passed over.
    for rule in &job.options.filter {
        let Ok(alone) = Filter::new(std::slice::from_ref(rule), None) else { continue };
        if !tables.iter().any(|name| alone.selects(name)) {
            job.progress.warn(format!("the filter rule {rule} selects no table in the log"));
        }
    }
    Ok(())
}

async fn plan(job: &Job, log: &Arc<Log>, ddls: Vec<Ddl>, stop: Tso, session: &mut Session) -> Result<Plan> {
    let mut known = Known::default();
    if !ddls.is_empty() {
        catalog::names(session).await?.into_iter().for_each(|name| known.add(name));
        // A resumed job has to read the DDLs as its first run did, though that run has renamed or dropped tables since.
        // If the ledger cannot be read, that is reported when it is needed.
        let stored = Stored::read_own(session, &job.log).await.unwrap_or_default();
        known.marks.extend(stored.marks.into_iter().filter(|_| !job.disregard_ledger));
        stored.entries.into_keys().for_each(|name| known.add(name));
    }
    let spelling = session.target.spelling;
    let plan_with = |known: Known| {
        let (skip, replace, for_verification) =
            (&job.options.skip_ddls, &job.options.replace_ddls, job.kind == JobKind::Verify);
        let inputs = PlanInputs { stop, filter: &job.filter, skip, replace, spelling, known, for_verification };
        Plan::new(&ddls, log.meta.range, inputs)
    };
    let plan = plan_with(known.clone());
    if !plan.needs_ids {
        return Ok(plan);
    }
    let scanned = log.rows(&job.resources, job.progress.clone(), || Ok(Census::default()), Ok).await?;
    known.ids.extend(scanned.results.into_iter().flat_map(|census| census.places.into_keys()));
    Ok(plan_with(known))
}
