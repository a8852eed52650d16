//! Leads a job on a redo log through its stages, from the plan to a finished ledger.

use std::collections::{BTreeSet, HashMap};

use tracing::Instrument;

use super::checks::{self, Cleared};
use super::ddl_state::{self, DdlState, Sources};
use super::plan::Plan;
use super::planning::{self, Planned};
use super::script::{self, Script};
use super::units::{self, Situation};
use super::verify_only::verify_only;
use super::writer::PlanWriter;
use super::{overview, resume_checks};
use crate::error::Result;
use crate::ledger::{Entry, Stored, ticdc};
use crate::model::options::JobKind;
use crate::model::snapshot::Phase;
use crate::model::{TableName, Tso};
use crate::quota::Reservation;
use crate::replay::ddl_step::DdlStep;
use crate::replay::executor::Executor;
use crate::replay::job::Job;
use crate::replay::ledger_scope::{LedgerScope, check_ledger, note_seal};
use crate::replay::preflight;
use crate::replay::rows::split::Sorted;
use crate::replay::run::{Ending, Heartbeat, Run, Stake};
use crate::sql::Action;
use crate::target::catalog::Catalog;
use crate::target::{Session, tidb};

const DEFAULT_CLUSTER: &str = "default";

/// What the checks have found out, and the writing goes by.
struct Checked {
    scripts: Vec<Script>,
    states: Vec<DdlState>,
    /// Those of the ledger's entries that this log continues.
    entries: HashMap<TableName, Entry>,
    cleared: Cleared,
    /// The target lacks some row or DDL.
    writes: bool,
    /// That, or the ledger does not have every table at the stop point.
    claims: bool,
    _reserved: Reservation,
}

/// Applies, dry-runs or verifies.
pub async fn replay(planned: Planned, run: &Run, executor: &mut dyn Executor, session: &mut Session) -> Result<Ending> {
    let Planned { job, plan, files, has_keyspaces, reserved } = planned;
    if job.kind != JobKind::Verify {
        resume_checks::check_superseded(&job, &plan, &files, session).await?;
    }
    let mut sorted = executor.sort(&files).await?;
    drop(reserved);
    overview::check_room(&job, &sorted)?;
    files.log.warn_if_advancing(&job.progress).await?;
    planning::check_selection(&job, &plan, &sorted)?;
    if job.kind == JobKind::Verify {
        return verify_only(&job, &plan, sorted, executor, session).await.map(|()| Ending::Finished);
    }

    job.progress.enter(Phase::Preflight, 0);
    let names = overview::names(&plan, &sorted);
    let scope = LedgerScope { job: &job, names: &names, dropped_schemas: dropped_schemas(&plan) };
    let stored = scope.read(session).await?;
    tidb::await_jobs(session, &names).await?;
    let checked = check(&scope, &plan, &stored, &mut sorted, executor, session).await?;

    if job.kind.writes() {
        let mut heartbeat = Heartbeat::default();
        if checked.claims {
            let stake = stake(run, &plan, &names, &checked);
            let Some(held) = run.claim(stake, &scope, &stored, session).await? else { return Ok(Ending::Overtaken) };
            heartbeat = held;
        }
        let Checked { scripts, states, cleared: Cleared { ready, later, zone, .. }, .. } = checked;
        let mut writer =
            PlanWriter { job: &job, run, executor, plan: &plan, scripts, states, layouts: &sorted.layouts, zone };
        let is_bare = !has_keyspaces && !sorted.has_keyspaces && files.log.meta.version == 0;
        let writing = async {
            writer.write(ready, later, session).await?;
            record_syncpoint(&job, plan.stop, is_bare, session).await
        };
        heartbeat.during(writing).await?;
        heartbeat.finish(session).await?;
        run.make_durable(&stored, session).await?;
    }
    job.progress.edit(|report| report.reached = Some(plan.stop));
    Ok(Ending::Finished)
}

/// Folds what the target lacks, and raises every refusal that can be known before the first write.
async fn check(
    scope: &LedgerScope<'_>,
    plan: &Plan,
    stored: &Stored,
    sorted: &mut Sorted,
    executor: &mut dyn Executor,
    session: &mut Session,
) -> Result<Checked> {
    let LedgerScope { job, names, .. } = *scope;
    let later_names = plan.steps[plan.due..].iter().flat_map(|step| &step.names);
    let catalog = Catalog::load(session, &names.iter().chain(later_names).cloned().collect()).await?;
    let listed = crate::replay::overview::bytes(names.len(), catalog.column_count()) + executor.bookkeeping_bytes();
    let reserved = job.resources.reserve_bookkeeping("the list of tables", listed)?;

    let mut findings = job.findings();
    let entries = units::trusted_entries(plan, stored, &catalog, &session.target, &mut findings);
    checks::check_files(plan, sorted, &entries, &mut findings);
    let scripts = script::scripts(plan, session).await?;
    let sources = Sources { plan, scripts: &scripts, stored, catalog: &catalog, segments: &sorted.segments };
    let states = ddl_state::find(&sources, session, &mut findings).await?;
    let situation = Situation { plan, scripts: &scripts, states: &states, entries: &entries, catalog: &catalog };
    let units = situation.units(sorted, executor, &mut findings).await?;
    overview::lay_out(job, &situation, sorted, &units);

    let has_rows = units.iter().any(|unit| !unit.remaining().is_empty());
    let writes = has_rows || !states[..plan.due].iter().all(|state| state.is_done());
    let is_recorded = |name| entries.get(name).is_some_and(|entry| entry.finished && entry.applied == plan.stop);
    let claims = writes || !job.options.no_ledger && !names.iter().chain(entries.keys()).all(is_recorded);

    let span = job.progress.enter(Phase::Preflight, 0);
    let cleared = situation.check(units, &sorted.layouts, executor, session, &mut findings).instrument(span).await?;
    resume_checks::check_done(&cleared, executor, session, &mut findings).await?;
    if claims || job.options.syncpoint || findings.count() > 0 {
        check_ledger(stored, session, &mut findings).await?;
        let creates_tables =
            plan.due_steps().iter().any(|step| matches!(step.statement.action, Action::CreateTable { .. }));
        preflight::server::check(creates_tables, session, &mut findings).await?;
    }
    checks::check_going_back(plan, &entries, &mut findings);
    findings.conclude()?;
    if !claims {
        note_seal(job, stored);
    }
    Ok(Checked { scripts, states, entries, cleared, writes, claims, _reserved: reserved })
}

fn dropped_schemas(plan: &Plan) -> BTreeSet<&str> {
    let drops = plan.due_steps().iter().filter(|step| matches!(step.statement.action, Action::DropSchema(_)));
    drops.flat_map(|step| &step.names).map(|name| name.schema.as_str()).collect()
}

fn stake(run: &Run, plan: &Plan, names: &BTreeSet<TableName>, checked: &Checked) -> Stake {
    let Checked { states, entries, cleared, writes, .. } = checked;
    let fresh = Entry {
        applied: plan.range.checkpoint,
        stop: plan.stop,
        resolved: plan.range.resolved,
        event_rules: run.job.filter.event_rules_digest(),
        time_zone: if cleared.zone_is_known { cleared.zone.to_string() } else { String::new() },
        ..run.entry()
    };
    let entry = |name: &TableName| match entries.get(name) {
        // Undoing changes makes what lies beyond the stop point untrue from the first write on.
        Some(earlier) => {
            Entry { applied: earlier.applied.min(plan.stop), watermark: earlier.watermark, ..fresh.clone() }
        }
        None => fresh.clone(),
    };
    let steps = plan.due_steps().iter().zip(states);
    let unmarked = steps.filter(|(_, state)| matches!(state, DdlState::Done { recorded: false, .. }));
    Stake {
        entries: names.iter().chain(entries.keys()).map(|name| (name.clone(), entry(name))).collect(),
        found: unmarked.map(|(step, _)| step.key()).collect(),
        also: Vec::new(),
        writes: *writes,
    }
}

/// `is_bare` says that tiflow wrote the log, which records a changefeed without its keyspace.
async fn record_syncpoint(job: &Job, stop: Tso, is_bare: bool, session: &mut Session) -> Result<()> {
    if !job.options.syncpoint {
        return Ok(());
    }
    let changefeed = job.log.rsplit('/').next().filter(|_| is_bare).unwrap_or(&job.log);
    let cluster = job.options.cluster_id.as_deref().unwrap_or(DEFAULT_CLUSTER);
    ticdc::record_syncpoint(session, cluster, changefeed, stop).await
}
