//! The course of one job, from sorted rows to a finished ledger.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use tracing::Instrument;

use super::job::{Findings, Job, Mode};
use super::overrides::Guard;
use super::plan::Plan;
use super::preflight::{Cleared, Preflight};
use super::progress::{Phase, TargetState};
use super::split::Sorted;
use super::standing::{self, Sources, State};
use super::unit::{self, Situation};
use super::write::{Course, Writing};
use super::{script, tables};
use crate::change::TableName;
use crate::ddl::Action;
use crate::error::{Code, Error, Result};
use crate::ledger::claim::{self, Claim};
use crate::ledger::fence::{self, CONTROL_SLOT};
use crate::ledger::{self, Entry, Stored, admin, ticdc};
use crate::target::Session;
use crate::target::catalog::Catalog;

const BYTES_PER_TABLE: u64 = 1500;
const BYTES_PER_COLUMN: u64 = 200;
const DEFAULT_CLUSTER: &str = "default";

/// The part of the ledger that concerns one job.
struct Concern<'a> {
    job: &'a Job,
    names: &'a BTreeSet<TableName>,
    dropped_schemas: BTreeSet<&'a str>,
}

impl Concern<'_> {
    fn includes(&self, name: &TableName, entry: &Entry) -> bool {
        let shares_a_schema = || self.names.range(name..).next().is_some_and(|next| next.schema == name.schema);
        self.names.contains(name)
            || self.dropped_schemas.contains(name.schema.as_str())
            // A table with no changes in this stretch of the log moves on with the others.
            || entry.log == self.job.log && entry.finished && self.job.filter.selects(name)
            || name.is_schema() && !entry.finished && shares_a_schema()
    }

    /// Reads the ledger once no other job can change this part of it.
    async fn read(&self, session: &mut Session) -> Result<Stored> {
        let job = self.job;
        let wanted = |name: &TableName, entry: &Entry| self.includes(name, entry);
        let stored = match Stored::read(session, &job.log, wanted).await {
            Err(error) if job.no_ledger && error.code == Code::TargetDenied => return Ok(Stored::default()),
            stored => stored?,
        };
        let unfinished = stored.entries.iter().filter(|(_, entry)| !entry.finished);
        let holders: BTreeMap<u64, _> = unfinished.map(|(name, entry)| (entry.run, (name, &entry.holder))).collect();
        for (&run, (name, holder)) in &holders {
            job.progress.edit(|report| report.target_state = TargetState::Partial);
            if fence::is_alive(session, run).await? {
                return Err(admin::busy(holder, name));
            }
        }
        if job.no_ledger && stored.entries.values().any(|entry| entry.log == job.log) {
            let cause = "the target has a ledger for this log, which a run without it would make untrue";
            return Err(Error::new(
                Code::TargetMismatch,
                cause,
                "Run without --no-ledger, or first run `redoubt ledger clear`.",
            ));
        }
        if holders.is_empty() || job.mode != Mode::Apply || job.no_ledger {
            return Ok(stored);
        }
        for &run in holders.keys() {
            fence::take_over(session, run, true).await?;
        }
        Stored::read(session, &job.log, wanted).await
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Finished,
    /// Nothing was written, because the ledger changed during the checks. The claim of a process that has just been
    /// killed can do that.
    Overtaken,
}

/// Applies or dry-runs. A cancel has to come through `job.shop`, so that the job can kill its statements.
pub async fn replay(job: &Arc<Job>, plan: &Plan, sorted: Sorted, session: &mut Session) -> Result<Ending> {
    let mut writing = None;
    let course = job.shop.cancel.run_until_cancelled(run(job, plan, sorted, session, &mut writing));
    let outcome = Box::pin(course).await.unwrap_or_else(|| Err(Error::cancelled()));
    if let Some(writing) = writing.filter(|_| outcome.is_err()) {
        writing.abandon().await;
    }
    outcome
}

async fn run(
    job: &Arc<Job>,
    plan: &Plan,
    mut sorted: Sorted,
    session: &mut Session,
    begun: &mut Option<Arc<Writing>>,
) -> Result<Ending> {
    job.progress.enter(Phase::Preflight, 0);
    let names = tables::names(plan, &sorted);
    let dropped = plan.due_steps().iter().filter(|step| matches!(step.statement.action, Action::DropSchema(_)));
    let dropped_schemas = dropped.flat_map(|step| &step.names).map(|name| name.schema.as_str()).collect();
    let concern = Concern { job, names: &names, dropped_schemas };
    let mut stored = concern.read(session).await?;
    let forgotten =
        if job.disregard_ledger { stored.marks.drain().map(|((commit, _), _)| commit).collect() } else { Vec::new() };

    let later_names = plan.steps[plan.due..].iter().flat_map(|step| &step.names);
    let catalog = Catalog::load(session, &names.iter().chain(later_names).cloned().collect()).await?;
    let bookkeeping = names.len() as u64 * BYTES_PER_TABLE + catalog.column_count() as u64 * BYTES_PER_COLUMN;
    let _reserved = job.shop.reserve_bookkeeping("the list of tables", bookkeeping)?;
    let mut findings = job.findings();
    let entries = unit::trusted_entries(&stored, &catalog, &session.target, &mut findings);
    let scripts = script::scripts(plan, session).await?;
    let sources = Sources { plan, scripts: &scripts, stored: &stored, catalog: &catalog, segments: &sorted.segments };
    let states = standing::find(&sources, session, &mut findings).await?;
    let units = Situation { plan, states: &states, entries: &entries, catalog: &catalog }
        .units(&mut sorted, &mut findings)
        .await?;
    let places = tables::lay_out(job, plan, (&scripts, &states), &sorted, &units);

    let span = job.progress.enter(Phase::Preflight, 0);
    let writes = units.iter().any(|unit| !unit.remaining().is_empty())
        || !states[..plan.due].iter().all(|state| state.is_done());
    let is_recorded = |name| entries.get(name).is_some_and(|entry| entry.finished && entry.applied == plan.stop);
    let claims = writes || !job.no_ledger && !names.iter().chain(entries.keys()).all(is_recorded);
    let preflight = Preflight {
        plan,
        scripts: &scripts,
        states: &states,
        entries: &entries,
        catalog: &catalog,
        layouts: &sorted.layouts,
    };
    let Cleared { ready, later, zone, zone_is_known } =
        preflight.run(units, session, &mut findings).instrument(span).await?;
    if claims || job.syncpoint.is_some() || findings.count() > 0 {
        check_ledger(&stored, session, &mut findings).await?;
    }
    findings.conclude()?;
    drop(catalog);
    if job.mode == Mode::DryRun {
        job.progress.edit(|report| report.reached = Some(plan.stop));
        return Ok(Ending::Finished);
    }

    let zone_name = if zone_is_known { zone.to_string() } else { String::new() };
    let writing = Writing::new(job.clone(), session.target.clone(), zone, places);
    let mut control = writing.run.slot(CONTROL_SLOT);
    let recorded = claims && !job.no_ledger;
    if claims {
        *begun = Some(writing.clone());
    }
    if recorded {
        let unrecorded = plan
            .due_steps()
            .iter()
            .zip(&states)
            .filter(|(_, state)| matches!(state, State::Done { recorded: false, .. }));
        let found = unrecorded.map(|(step, _)| (step.commit, step.part)).collect();
        let entries = claimed(job, plan, (&names, &entries), writing.run.id, &zone_name);
        let wanted = &|name: &TableName, entry: &Entry| concern.includes(name, entry);
        let disowned =
            stored.entries.keys().filter(|name| job.disregard_ledger && !entries.contains_key(*name)).collect();
        let claim = Claim { read: &stored, wanted, entries, found, forgotten, disowned };
        if !claim.take(session, &mut control).await? {
            return Ok(Ending::Overtaken);
        }
    }
    if writes {
        job.progress.edit(|report| report.target_state = TargetState::Partial);
    }
    let course = Course { plan, scripts: &scripts, states: &states, layouts: &sorted.layouts };
    let work = async {
        writing.write(&course, ready, later, session).await?;
        let Some(changefeed) = &job.syncpoint else { return Ok(()) };
        ticdc::record_syncpoint(session, job.cluster_id.as_deref().unwrap_or(DEFAULT_CLUSTER), changefeed, plan.stop)
            .await
    };
    tokio::select! {
        biased;
        outcome = work => outcome?,
        fenced = control.keep_alive(), if recorded => return Err(fenced),
    }
    if recorded {
        claim::finish(session, &mut control).await?;
    }
    control.close().await;
    job.progress.edit(|report| (report.target_state, report.reached) = (TargetState::Consistent, Some(plan.stop)));
    Ok(Ending::Finished)
}

async fn check_ledger(stored: &Stored, session: &mut Session, findings: &mut Findings<'_>) -> Result<()> {
    if let Some(seal) = &stored.seal {
        let reason = if seal.reason.is_empty() { String::new() } else { format!(": {}", seal.reason) };
        let cause = format!("the target was sealed by {} at {}{reason}", seal.by, seal.at);
        let next = "A sealed target may be in use as the primary, and a job would overwrite its new rows. Make sure that it is not.";
        findings.guard(Guard::Sealed.everywhere(), Error::new(Code::TargetSealed, cause, next));
    }
    if !stored.exists && !findings.job.no_ledger {
        match ledger::check_creatable(session).await {
            Err(error) if error.code == Code::TargetDenied => findings.refuse(error),
            outcome => outcome?,
        }
    }
    Ok(())
}

fn claimed(
    job: &Job,
    plan: &Plan,
    (names, earlier): (&BTreeSet<TableName>, &HashMap<TableName, Entry>),
    run: u64,
    zone: &str,
) -> BTreeMap<TableName, Entry> {
    let entry = |name: &TableName| {
        let earlier = earlier.get(name);
        let entry = Entry {
            log: job.log.clone(),
            run,
            holder: job.holder.clone(),
            finished: false,
            // Undoing changes makes what lies beyond the stop point untrue from the first write on.
            applied: earlier.map_or(job.range.checkpoint, |entry| entry.applied.min(plan.stop)),
            stop: plan.stop,
            resolved: job.range.resolved,
            event_rules: job.filter.event_rules_digest(),
            time_zone: zone.to_owned(),
            watermark: earlier.map(|entry| entry.watermark).unwrap_or_default(),
        };
        (name.clone(), entry)
    };
    names.iter().chain(earlier.keys()).map(entry).collect()
}
