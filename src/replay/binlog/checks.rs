//! Checks slices against the target: all that can be known before the first write, and each slice again in its turn.

pub mod dependents;
mod events;
mod foreign;
mod traits;
mod triggers;
mod unseen;
mod view;
mod zone;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

pub use events::must_pause_events;
use traits::Forecast;
pub use traits::Traits;
use triggers::{Suspensions, TriggerForecast};
use view::View;

pub use view::not_exact;

use super::Replay;
use super::gather::Route;
use super::reading::Reading;
use super::schema_snapshot::SchemaSnapshot;
use super::slice::{Slice, Slices};
use super::steps::{BinlogStep, Object};
use super::write_mode::WriteModes;
use crate::error::{Code, Error, Remedy, Result};
use crate::model::binlog::Shape;
use crate::model::overrides::Guard;
use crate::model::{Flavor, TableName};
use crate::replay::ddl_step::{DdlStep, Treatment};
use crate::replay::evidence::wording;
use crate::replay::job::Findings;
use crate::replay::preflight::ddls::Probe;
use crate::replay::preflight::triggers::{check_unseen, present_names};
use crate::replay::preflight::{self, structure};
use crate::sql::{self, Action, Clause, Statement};
use crate::target::applier::grant_advice;
use crate::target::binding::Bound;
use crate::target::catalog::{self, Table};
use crate::target::literal::quoted;
use crate::target::objects::unseen::update_probe;
use crate::target::{Fault, Session, Target};

/// The way into a table for rows of these shapes, with no transaction in it yet.
pub fn route(
    name: &TableName,
    shapes: &[Arc<Shape>],
    snapshot: &SchemaSnapshot,
    findings: &mut Findings<'_>,
) -> Option<Route> {
    let Some(table) = snapshot.catalog.table(name).filter(|table| !table.is_view) else {
        // What a statement names is judged with the statement.
        if shapes.is_empty() {
            return None;
        }
        let cause = format!("the target has no table {name}, or this user cannot see it");
        let next = "Check that this is the server into which the backup was restored.";
        findings.refuse(Error::new(Code::TargetMismatch, cause, next).with_remedy(name.left_out()));
        return None;
    };
    // The catalogue does not show all the columns of a versioned table. The target checks its row events itself.
    let shapes = if table.is_versioned { &[] } else { shapes };
    let read = |shape| Reading::new(shape, table, &snapshot.settings.collations, findings);
    let readings: Vec<Reading> = shapes.iter().map(read).collect::<Option<_>>()?;
    let fits = readings
        .iter()
        .all(|reading| structure::check(&Bound::new(table, &[0], std::slice::from_ref(&reading.layout)), findings));
    fits.then(|| Route { table: table.clone(), readings, numbers: 0..=0, order: None, has_gaps: false })
}

/// What the coming slices ask of the target, as far as it is checked once for all of them.
#[derive(Default)]
struct Demands<'a> {
    steps: Vec<&'a BinlogStep>,
    /// Of each written table, up to its first DDL.
    shapes: BTreeMap<&'a TableName, Vec<Arc<Shape>>>,
    written: BTreeSet<&'a TableName>,
    /// Those that SQL of ours, or a logged statement, writes.
    written_by_sql: BTreeSet<&'a TableName>,
    updated: BTreeSet<&'a TableName>,
    suspensions: Suspensions,
    is_thread_specific: bool,
}

/// `own_triggers` were created by the log.
pub async fn before_writing(
    replay: &Replay,
    slices: Slices<'_>,
    snapshot: &SchemaSnapshot,
    own_triggers: &HashSet<TableName>,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let (job, coming) = (&replay.job, slices.coming);
    let demands = walk(replay, slices, snapshot, own_triggers, session, findings).await?;
    let uses = coming.iter().flat_map(|slice| &slice.uses);
    let tainted: HashSet<&TableName> = uses.filter(|(_, usage)| usage.is_tainted).map(|(name, _)| name).collect();
    for (name, shapes) in demands.shapes.iter().filter(|(_, shapes)| !shapes.is_empty()) {
        if route(name, shapes, snapshot, findings).is_none() && tainted.contains(name) {
            let cause = format!("a skipped transaction touched {name}, and the later rows fit it only with that DDL");
            findings.refuse(Error::new(
                Code::NeedsInput,
                cause,
                "Stop before the skipped transaction, or do not skip it.",
            ));
        }
    }
    check_user(&demands, snapshot, session, findings).await?;
    unseen::report_cascades(coming, snapshot, job);
    foreign::check(replay.binlog.flavor(), &demands.steps, snapshot, session, findings).await?;
    zone::check(&demands.steps, coming, snapshot, session, findings).await?;
    snapshot.source.check_settings(&demands.steps, coming, findings);
    demands.suspensions.check(session, findings).await?;
    // A misspelt rule must not pass for a recovery.
    if job.options.is_filtered()
        && snapshot.names.iter().all(TableName::is_schema)
        && !catalog::names(session).await?.iter().any(|name| !name.is_schema() && job.filter.selects(name))
    {
        let error = Error::invalid("filter", "it selects no table of the log, and none of the target");
        findings.refuse(error.with_next_step("Look up the log's tables.").with_remedy(Remedy::inspect()));
    }
    Ok(())
}

/// Judges each coming step and slice by the tables as they will be then.
async fn walk<'a>(
    replay: &Replay,
    slices: Slices<'a>,
    snapshot: &'a SchemaSnapshot,
    own_triggers: &HashSet<TableName>,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<Demands<'a>> {
    let target = session.target.clone();
    let (mut demands, mut changed) = (Demands::default(), BTreeSet::new());
    let (mut forecast, mut triggers) = (Forecast::new(snapshot, target.spelling), TriggerForecast::new(snapshot));
    for step in slices.done.iter().chain(slices.current()).flat_map(|slice| &slice.steps) {
        if let Some(Action::CreateTable { name, .. } | Action::Truncate(name)) = step.action() {
            forecast.note_emptied(name);
        }
    }
    for (at, slice) in slices.coming.iter().enumerate() {
        for step in slice.steps.iter().skip(if at == 0 { slices.steps_taken } else { 0 }).filter(|step| step.runs()) {
            let is_current = |name: &TableName| !changed.contains(name);
            let with_triggers = &triggers.triggers.tables();
            let view =
                View { replay, target: &target, snapshot, is_current: &is_current, forecast: &forecast, with_triggers };
            check_step(step, &view, session, findings).await?;
            demands.steps.push(step);
            demands.is_thread_specific |= step.source.as_ref().is_some_and(|(source, _)| source.thread.is_some());
            changed.extend(step.changed(&snapshot.names));
            forecast.follow(step);
            triggers.follow(step, target.spelling);
        }
        slice.written().for_each(|(name, _)| forecast.note_written(name));
        let is_current = |name: &TableName| !changed.contains(name);
        let with_triggers = &triggers.triggers.tables();
        let view =
            View { replay, target: &target, snapshot, is_current: &is_current, forecast: &forecast, with_triggers };
        let modes = WriteModes::of(slice, snapshot, &replay.job);
        view.check(slice, &modes, findings);
        demands.suspensions.add(slice, &view, &triggers, own_triggers, findings);
        demands.add(slice, &view, &modes);
    }
    Ok(demands)
}

impl<'a> Demands<'a> {
    fn add(&mut self, slice: &'a Slice, view: &View<'_>, modes: &WriteModes) {
        self.is_thread_specific |= slice.statements.values().any(|statements| statements.is_thread_specific);
        for (name, usage) in slice.written() {
            self.written.insert(name);
            if usage.is_written_by_statement || !view.takes_events(name, usage) {
                self.written_by_sql.insert(name);
            }
            if usage.hides_updates && !usage.is_in_statement && modes.in_order.contains_key(name) {
                self.updated.insert(name);
            }
            if (view.is_current)(name) {
                let known = self.shapes.entry(name).or_default();
                known.extend(Vec::from_iter(usage.shapes.iter().filter(|shape| !known.contains(shape)).cloned()));
            }
        }
    }
}

/// Checks what the user may do and see.
async fn check_user(
    demands: &Demands<'_>,
    snapshot: &SchemaSnapshot,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let spelling = session.target.spelling;
    let today = |names: &BTreeSet<&TableName>| -> Vec<&Table> {
        let actions = demands.steps.iter().filter_map(|step| step.action());
        let present = present_names(names.iter().copied().cloned(), actions, |name| spelling.of(name));
        present.iter().filter_map(|name| snapshot.catalog.table(name)).map(|table| &**table).collect()
    };
    preflight::check_privileges(&today(&demands.written), session, findings).await?;
    check_updates(&demands.updated, snapshot, session, findings).await?;
    let mut bare = today(&demands.written_by_sql);
    bare.retain(|table| !snapshot.tables_with_triggers().contains(&spelling.of(&table.name)));
    check_unseen(&bare, session, findings).await?;
    let logged = demands.steps.iter().filter(|step| step.treatment == Treatment::Run);
    let definers = Vec::from_iter(logged.filter_map(|step| Some((sql::definer(&step.query)?, step.describe()))));
    preflight::server::check_definers(&definers, session, findings).await?;
    if demands.is_thread_specific
        && session.try_rows("trying a source's session", "SET pseudo_thread_id = CONNECTION_ID()").await?.is_err()
    {
        let cause = "statements in the log use temporary tables or their session's id, and this user cannot take on another session's";
        findings.refuse(Error::new(Code::TargetDenied, cause, grant_advice(session)));
    }
    Ok(())
}

/// Checks a slice whose turn has come, by the tables as they are.
pub fn check_current(
    replay: &Replay,
    target: &Target,
    slice: &Slice,
    modes: &WriteModes,
    snapshot: &SchemaSnapshot,
    findings: &mut Findings<'_>,
) {
    let (forecast, with_triggers) = (&Forecast::new(snapshot, target.spelling), &snapshot.tables_with_triggers());
    View { replay, target, snapshot, is_current: &|_| true, forecast, with_triggers }.check(slice, modes, findings);
}

/// Folded rows are deleted and inserted, but those that go in order are updated as they were on the source.
async fn check_updates(
    names: &BTreeSet<&TableName>,
    snapshot: &SchemaSnapshot,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    for table in names.iter().filter_map(|name| snapshot.catalog.table(name)) {
        let outcome =
            session.try_rows("checking that this user can write", update_probe(session.target.flavor, table)).await?;
        if let Some(fault) = outcome.err().filter(Fault::is_denial) {
            let next = format!("Have an administrator grant UPDATE on {} to this user.", table.name.quoted());
            let error = fault.into_error(format_args!("writing {}", table.name)).with_next_step(next);
            findings.guard(Guard::Privileges.everywhere(), error);
        }
    }
    Ok(())
}

/// Why a step would not do on the target what it did on the source.
async fn obstacle(step: &BinlogStep, view: &View<'_>, session: &mut Session) -> Result<Option<String>> {
    if step.query.obstacle.is_some() || step.treatment != Treatment::Run {
        return Ok(step.query.obstacle.clone());
    }
    Ok(match (&step.object, &step.source) {
        (Object::Unknown(why), _) => Some(why.clone()),
        _ if view.target.flavor == Flavor::TiDb && str::from_utf8(&step.query.sql).is_err() => {
            Some("its text is not UTF-8, and TiDB would not convert it".to_owned())
        }
        (_, Some((source, effects))) => view.doubt(&source.reach, effects),
        (Object::Tables(Statement { action: Action::Alter { table, clauses }, sql }), _)
            if clauses.iter().any(|clause| matches!(clause, Clause::AddColumn { .. }))
                && wording::COUNTER.is_in(sql)
                && view.forecast.of(table).may_be_reordered =>
        {
            let is_empty = view.snapshot.catalog.has(table) && catalog::is_empty(session, table).await?;
            (!is_empty).then(|| {
                format!("it numbers the rows of {table} in their order, which a backup does not keep for such a table")
            })
        }
        _ => None,
    })
}

/// Has the target parse a step, where that can be done without running it.
async fn check_step(
    step: &BinlogStep,
    view: &View<'_>,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let snapshot = view.snapshot;
    if let Some(why) = obstacle(step, view, session).await? {
        let cause = format!("{} cannot be replayed: {why}", step.describe());
        findings.refuse(step.with_remedies(Error::new(Code::LogUnsupported, cause, "Say what to do with it.")));
        return Ok(());
    }
    if step.action().is_none() || step.treatment != Treatment::Run || !step.query.sql.is_ascii() {
        return Ok(());
    }
    let (switch, sql) =
        (snapshot.settings.switch(&step.query.context, false), quoted(&String::from_utf8_lossy(&step.query.sql)));
    let probe = Probe {
        schema: step.query.schema.clone(),
        prepare: format!("SET @probe = {sql}; SET {}; PREPARE probe FROM @probe", switch.enter).into_bytes(),
        restore: Some(format!("SET {}", switch.leave)),
    };
    probe.check(step.describe(), |why| step.cannot_run(why), session, findings).await
}
