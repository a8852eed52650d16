//! Works out which DDLs the target has already: from our ledger, from TiCDC's `ddl_ts_v1`, from the catalogue, and
//! failing those from the operator. It never guesses.

use std::collections::HashSet;

use super::plan::{Plan, RedoStep, WHOLE};
use super::script::{self, Script};
use crate::error::{Code, Error, Remedy, Result};
use crate::ledger::Stored;
use crate::ledger::once::{Mark, MarkKey};
use crate::ledger::ticdc::{Reached, SinkPositions};
use crate::model::TableName;
use crate::model::overrides::Guard;
use crate::model::report::DdlOutcome;
use crate::replay::ddl_step::{self, DdlStep, Marked, Treatment, with_ddl_remedies};
use crate::replay::evidence::{self, Evidence, Expected, Verdict};
use crate::replay::job::{Findings, Job, stale};
use crate::replay::rows::split::Segment;
use crate::replay::verify;
use crate::sql::{Action, Clause};
use crate::target::Session;
use crate::target::catalog::{self, Catalog};

/// The live sink records under this id the DDLs that make, drop or rename things.
const PSEUDO_TABLE: i64 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DdlState {
    /// The target has it, and with it every earlier row of its tables. `recorded` says that the ledger knows.
    Done { outcome: DdlOutcome, recorded: bool },
    /// It has not run, so no later row of its tables is on the target.
    Pending,
    /// It is run, though it may have run before.
    Again,
    /// It is not run, though the rows before it are written.
    Pass(DdlOutcome),
    /// The job is going to stop and ask.
    Asked,
}

impl DdlState {
    pub fn is_done(self) -> bool {
        matches!(self, Self::Done { .. })
    }
}

const FOUND: DdlState = DdlState::Done { outcome: DdlOutcome::AlreadyApplied, recorded: false };

/// What the records say about a step, before the catalogue is asked.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Record {
    Settled(DdlState),
    /// Someone may have begun it.
    Doubtful,
    /// We began it, and neither its mark nor its tables tell the outcome.
    Lost,
    Silent,
}

pub struct Sources<'a> {
    pub plan: &'a Plan,
    pub scripts: &'a [Script],
    pub stored: &'a Stored,
    pub catalog: &'a Catalog,
    pub segments: &'a [Segment],
}

/// One state for each step of the plan.
pub async fn find(sources: &Sources<'_>, session: &mut Session, findings: &mut Findings<'_>) -> Result<Vec<DdlState>> {
    let (job, steps) = (findings.job, &sources.plan.steps);
    let positions = sink_positions(sources.plan, session, findings).await?;
    let mut records = Vec::new();
    for step in steps {
        records.push(record(step, sources.stored, &positions, job, session).await?);
    }
    check_marks(sources, &records, session, findings).await?;
    // Whoever got to a DDL had run those before it on the same tables.
    let mut passed = Names::default();
    for (step, record) in steps.iter().zip(&mut records).rev() {
        let done = matches!(record, Record::Settled(state) if state.is_done());
        if !done && passed.meets(&step.names) {
            *record = Record::Settled(FOUND);
        }
        // A run with a filter alters a schema without waiting for the tables that it leaves out.
        let is_unwaited = matches!(step.statement.action, Action::AlterSchema(_))
            || step.is_narrowed && step.names.iter().any(TableName::is_schema);
        if !is_unwaited && matches!(record, Record::Settled(DdlState::Done { .. }) | Record::Lost | Record::Doubtful) {
            passed.add(step);
        }
    }
    let (mut states, mut waiting) = (Vec::new(), Names::default());
    for (at, (step, record)) in steps.iter().zip(records).enumerate() {
        let state = match (record, &step.treatment) {
            (Record::Settled(state), _) if state.is_done() => state,
            (_, Treatment::Skip) => DdlState::Pass(DdlOutcome::Skipped),
            (_, Treatment::Filter(_)) => DdlState::Pass(DdlOutcome::Filtered),
            (Record::Settled(state), _) => state,
            (Record::Lost, _) => {
                ask(step, "an earlier run began it, and the target does not show how it ended", findings)
            }
            // The catalogue shows the time before an earlier DDL, or the operator has chosen what to run.
            _ if waiting.meets(&step.names)
                || step.treatment == Treatment::Replace
                || sources.scripts[at].sql.is_none() =>
            {
                DdlState::Pending
            }
            _ => {
                let doubtful = record == Record::Doubtful || step.commit == sources.plan.range.checkpoint;
                judge(
                    step,
                    evidence::of(&step.statement.action, sources.catalog, session).await?,
                    doubtful,
                    at < sources.plan.due,
                    findings,
                )
            }
        };
        let passed = state.is_done() || state == DdlState::Pass(DdlOutcome::AlreadyApplied);
        if at >= sources.plan.due && passed && !step.names.is_empty() {
            let step_text = step.describe();
            let cause = format!("the target is past {step_text}, which lies after the stop point and cannot be undone");
            let next = format!("Stop at {} or later, or restore the target from a backup.", step.commit);
            findings.refuse(Error::new(Code::TargetMismatch, cause, next).with_remedy(Remedy::asking(
                "To stop later",
                "until",
                "POINT",
            )));
        }
        if !state.is_done() {
            waiting.add(step);
        }
        states.push(state);
    }
    Ok(states)
}

/// Tables and schemas. A schema meets the tables in it.
#[derive(Default)]
struct Names {
    exact: HashSet<TableName>,
    schemas_of_tables: HashSet<String>,
}

impl Names {
    fn add(&mut self, step: &RedoStep) {
        self.exact.extend(step.names.iter().cloned());
        self.schemas_of_tables.extend(step.names.iter().map(|name| name.schema.clone()));
    }

    fn meets(&self, names: &[TableName]) -> bool {
        names.iter().any(|name| match name.is_schema() {
            true => self.schemas_of_tables.contains(&name.schema),
            false => self.exact.contains(name) || self.exact.contains(&TableName::of_schema(&name.schema)),
        })
    }
}

async fn sink_positions(plan: &Plan, session: &mut Session, findings: &mut Findings<'_>) -> Result<SinkPositions> {
    let job = findings.job;
    let positions = match SinkPositions::read(session, &job.log, job.options.cluster_id.as_deref(), plan.range).await? {
        Ok(positions) => positions,
        Err(why) if !plan.steps.is_empty() => {
            let cause =
                format!("tidb_cdc.ddl_ts_v1, which says which DDLs a ticdc sink has run, cannot be read: {why}");
            let next = "Grant SELECT on tidb_cdc.* to this user. If the changefeed ran on tiflow, overrule this.";
            findings.guard(Guard::Privileges.everywhere(), Error::new(Code::TargetDenied, cause, next));
            SinkPositions::default()
        }
        Err(_) => SinkPositions::default(),
    };
    if let Some(furthest) = positions.furthest().filter(|&ts| ts > plan.range.resolved) {
        let cause =
            format!("tidb_cdc.ddl_ts_v1 shows that the target has reached {furthest}, beyond the end of this log");
        let next = "Use the changefeed's current log, or a target that is no further than this one.";
        findings.guard(Guard::TargetRows.everywhere(), Error::new(Code::TargetMismatch, cause, next));
    }
    Ok(positions)
}

/// The step's own mark, or that of whatever has run or begun in its place.
fn mark(step: &RedoStep, stored: &Stored) -> Option<Mark> {
    let of = |part: &u64| stored.marks.get(&MarkKey { part: *part, ..step.key() }).copied();
    let ended = |part: &u64| of(part).filter(|mark| !matches!(mark, Mark::Started(_)));
    let originals: Option<Vec<Mark>> = step.stands_for.iter().map(ended).collect();
    let begun = step.stands_for.iter().filter(|part| ended(part).is_none()).find_map(of);
    ended(&WHOLE).or(of(&step.part)).or(originals.and_then(|marks| marks.first().copied())).or(begun)
}

async fn record(
    step: &RedoStep,
    stored: &Stored,
    positions: &SinkPositions,
    job: &Job,
    session: &mut Session,
) -> Result<Record> {
    if step.names.is_empty() {
        return Ok(Record::Silent);
    }
    let done = |outcome| Ok(Record::Settled(DdlState::Done { outcome, recorded: true }));
    let mut record = match ddl_step::resolve(step, mark(step, stored), session).await? {
        Marked::Ended(Mark::Skipped) if matches!(step.treatment, Treatment::Filter(_)) => {
            return done(DdlOutcome::Filtered);
        }
        Marked::Ended(Mark::Skipped) => return done(DdlOutcome::Skipped),
        Marked::Ended(_) => return done(DdlOutcome::AlreadyApplied),
        Marked::Interrupted { has_run } => return Ok(Record::Settled(if has_run { FOUND } else { DdlState::Pending })),
        Marked::InDoubt => Record::Lost,
        Marked::Never => Record::Silent,
    };
    let structural = !matches!(step.statement.action, Action::Alter { .. });
    let implied = (step.blocked_ids.is_none() && structural).then_some(PSEUDO_TABLE);
    // An exchange is logged under the partitioned table's id, though only the blocked ids wait for it.
    let ids = step.blocked_ids.as_ref().unwrap_or(&step.other_ids).iter().copied().chain(implied);
    match positions.reached(step.commit, ids) {
        Reached::Passed => return Ok(Record::Settled(FOUND)),
        Reached::Began if record == Record::Silent => record = Record::Doubtful,
        _ => {}
    }
    let Some((has_run, answer)) = step.answer(job) else { return Ok(record) };
    let state = match has_run {
        // An index may have been made by hand, ahead of the rows before it. Writing those again is always safe.
        true if keeps_columns(step) => DdlState::Pass(DdlOutcome::AlreadyApplied),
        true => FOUND,
        false => DdlState::Pending,
    };
    job.progress.overridden(format!("{answer}: the operator's word on {}", step.describe()));
    Ok(Record::Settled(state))
}

fn keeps_columns(step: &RedoStep) -> bool {
    let harmless = |clause: &Clause| {
        matches!(
            clause,
            Clause::AddIndex { unique: false, .. }
                | Clause::DropIndex(_)
                | Clause::RenameIndex { .. }
                | Clause::Repeatable
        )
    };
    !step.clauses().is_empty() && step.clauses().iter().all(harmless)
}

/// A target that was restored from a backup can have lost DDLs that its ledger remembers.
async fn check_marks(
    sources: &Sources<'_>,
    records: &[Record],
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let steps = &sources.plan.steps;
    let mut expected = Expected::new(session.target.spelling);
    let mut ran = Vec::new();
    for (at, (step, record)) in steps.iter().zip(records).enumerate() {
        let has_run = sources.stored.marks.get(&step.key()) == Some(&Mark::Ran);
        ran.extend(has_run.then_some(at));
        if has_run && script::ran_as_logged(step, &sources.scripts[at]) {
            expected.follow(at, &step.statement);
        } else if has_run || !matches!(record, Record::Silent | Record::Settled(DdlState::Pending)) {
            expected.forget(at, &step.names);
        }
    }
    let mut verdicts = expected.verdicts(sources.catalog, session).await?;
    let refilled: HashSet<usize> = sources.segments.iter().filter_map(|segment| segment.opened_by).collect();
    for (at, name) in expected.last_truncations().filter(|(at, _)| !refilled.contains(at)) {
        if let Some(table) = sources.catalog.table(name) {
            let is_empty = catalog::is_empty(session, &table.name).await?;
            verdicts.set(at, if is_empty { Verdict::Found } else { Verdict::Missing });
        }
    }
    let mut untold = Vec::new();
    for at in ran {
        let step = steps[at].describe();
        match verdicts.of(at) {
            Verdict::Missing => {
                findings.refuse(stale(format!("the ledger says that {step} has run, and the target does not have it")));
            }
            Verdict::Untold => untold.push(steps[at].commit.to_string()),
            Verdict::Found | Verdict::Superseded => {}
        }
    }
    if !untold.is_empty() && findings.count() == 0 {
        let ddls = verify::listed(&untold);
        findings.job.progress.not_checked(format!("the ledger's word was taken for DDLs that leave no trace: {ddls}"));
    }
    Ok(())
}

fn judge(step: &RedoStep, evidence: Evidence, doubtful: bool, due: bool, findings: &mut Findings<'_>) -> DdlState {
    let action = &step.statement.action;
    match evidence {
        Evidence::Pending => DdlState::Pending,
        // Nothing is lost by taking the word of a table that is gone.
        Evidence::Ran
            if doubtful
                || due && matches!(action, Action::DropSchema(_) | Action::DropTables(_) | Action::DropViews(_)) =>
        {
            FOUND
        }
        Evidence::Ran if due => {
            ask(step, "nothing records that the target has run it, and yet the target looks as if it has", findings)
        }
        Evidence::Ran if keeps_columns(step) => DdlState::Pending,
        Evidence::Ran => FOUND,
        Evidence::Harmless if doubtful || matches!(action, Action::CreateTable { .. }) => DdlState::Again,
        Evidence::Unknown if doubtful => {
            ask(step, "the changefeed may or may not have run it, and it must not run twice", findings)
        }
        Evidence::Lacks(name) if due => {
            let cause = format!("the target has no {name}, which {} needs", step.describe());
            let next = "Check that this is the right target.";
            let error = Error::new(Code::TargetMismatch, cause, next).with_remedy(name.left_out());
            findings.refuse(with_ddl_remedies(error, step.commit));
            DdlState::Pending
        }
        _ => DdlState::Pending,
    }
}

fn ask(step: &RedoStep, why: &str, findings: &mut Findings<'_>) -> DdlState {
    findings.refuse(step.ask(why));
    DdlState::Asked
}
