//! Checks the target against a redo log before the first write, and a table again after each of its DDLs.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::ddl_state::DdlState;
use super::plan::Plan;
use super::script;
use super::units::Situation;
use crate::error::{Code, Error, Result};
use crate::ledger::Entry;
use crate::model::overrides::Guard;
use crate::model::{Flavor, Layout, TableName};
use crate::replay::ddl_step::{DdlStep, Treatment, with_ddl_remedies};
use crate::replay::executor::Executor;
use crate::replay::job::{Findings, Job};
use crate::replay::preflight::ddls::Probe;
use crate::replay::preflight::{self, rows, triggers};
use crate::replay::rows::split::Sorted;
use crate::replay::rows::unit::{Ready, Unit};
use crate::sql::Action;
use crate::target::Session;
use crate::target::catalog::{self, Catalog, Table};
use crate::target::literal::write_quoted;
use crate::target::zone::Zone;

const TABLES_LISTED: usize = 20;

pub struct Cleared {
    pub ready: Vec<Arc<Ready>>,
    /// Units that wait for a DDL.
    pub later: Vec<Unit>,
    pub zone: Zone,
    /// The zone was stated or confirmed, and not just the target's default.
    pub zone_is_known: bool,
}

impl Situation<'_> {
    pub async fn check(
        &self,
        units: Vec<Unit>,
        layouts: &[Arc<Layout>],
        executor: &mut dyn Executor,
        session: &mut Session,
        findings: &mut Findings<'_>,
    ) -> Result<Cleared> {
        let (job, target) = (findings.job, session.target.clone());
        for unit in units.iter().filter(|unit| unit.rule.keyless) {
            self.check_keyless(unit, session, findings).await?;
        }
        let remembered = self.entries.values().find_map(|entry| Zone::named(&entry.time_zone));
        let stated = target.uri.time_zone.clone().map(Zone::new).or(remembered);
        let needs_zone = match stated {
            Some(_) => None,
            None => executor.first_with_instants(&units, layouts).await?,
        };
        let mut zone = stated.clone().unwrap_or_else(|| target.default_zone.clone());
        let (current, later): (Vec<Unit>, Vec<Unit>) = units.into_iter().partition(|unit| unit.current);
        let bound = preflight::bind(current, self.catalog, layouts, findings);
        let ready = executor.fitting(bound, &zone, findings).await?;
        let written = self.written(&ready, &later);
        preflight::check_privileges(&written, session, findings).await?;
        triggers::check_unseen(&written, session, findings).await?;

        let mut sampled = rows::sample(&ready, &zone, session).await?;
        if stated.is_none() && !zone.is_utc() && !sampled.confirms_zone() {
            let in_utc = rows::sample(&ready, &Zone::fixed(0), session).await?;
            if in_utc.confirms_zone() {
                (zone, sampled) = (Zone::fixed(0), in_utc);
            }
        }
        let zone_is_known = stated.is_some() || sampled.confirms_zone();
        sampled.judge(&zone, needs_zone.filter(|_| !zone_is_known), findings);
        if stated.is_none() && zone_is_known {
            job.progress.not_checked(format!(
                "no time-zone was given; TIMESTAMPs are read as {zone}, which the target's rows confirm only for their \
                 own dates"
            ));
        }
        check_ddls(self, session, findings).await?;
        note_ineligible_tables(job, &ready, session).await?;
        Ok(Cleared { ready, later, zone, zone_is_known })
    }

    /// The tables that the target has now and that may get rows, if only after a DDL or under another name.
    fn written(&self, ready: &[Arc<Ready>], later: &[Unit]) -> Vec<&Table> {
        let current = ready.iter().map(|ready| &ready.unit).filter(|unit| !unit.remaining().is_empty());
        let pending = self.plan.due_steps().iter().zip(self.states).filter(|(_, state)| !state.is_done());
        let actions = pending.map(|(step, _)| &step.statement.action);
        let later = triggers::present_names(later.iter().map(|unit| unit.name().clone()), actions, |name| name.clone());
        let names: BTreeSet<&TableName> = current.map(Unit::name).chain(&later).collect();
        names.into_iter().filter_map(|name| self.catalog.table(name)).map(|table| &**table).collect()
    }

    /// Writing a keyless change twice doubles it, so it must be known that the target has none of them.
    async fn check_keyless(&self, unit: &Unit, session: &mut Session, findings: &mut Findings<'_>) -> Result<()> {
        let name = unit.name();
        let fresh = unit.segment.opened_by.is_some_and(|at| {
            let step = &self.plan.steps[at];
            match self.states[at] {
                DdlState::Pending => !step.lets_some_pass(),
                DdlState::Again => matches!(step.statement.action, Action::Truncate(_)),
                state => state == DdlState::Asked,
            }
        });
        if fresh || self.entries.contains_key(name) {
            return Ok(());
        }
        if let Some(table) = self.catalog.table(name).filter(|_| unit.current && !unit.segment.tally.removes)
            && catalog::is_empty(session, &table.name).await?
        {
            return Ok(());
        }
        let cause =
            format!("{name} has no key, so there is no telling which of its logged changes the target has already");
        let next = "If the changefeed wrote to this target after its checkpoint, restore the table as of the checkpoint first.";
        findings.guard(
            Guard::KeylessAtCheckpoint.of(name),
            Error::new(Code::NeedsInput, cause, next).with_remedy(name.left_out()),
        );
        Ok(())
    }
}

/// The checks for units whose DDL has just run.
pub async fn after_ddl(
    job: &Job,
    units: Vec<Unit>,
    layouts: &[Arc<Layout>],
    zone: &Zone,
    executor: &mut dyn Executor,
    session: &mut Session,
) -> Result<Vec<Arc<Ready>>> {
    let catalog = Catalog::load(session, &units.iter().map(|unit| unit.name().clone()).collect()).await?;
    let mut findings = job.findings();
    let bound = preflight::bind(units, &catalog, layouts, &mut findings);
    let ready = executor.fitting(bound, zone, &mut findings).await?;
    rows::sample(&ready, zone, session).await?.judge(zone, None, &mut findings);
    findings.conclude().map(|()| ready)
}

/// Has the target parse each DDL, and warns of what one cannot restore.
async fn check_ddls(situation: &Situation<'_>, session: &mut Session, findings: &mut Findings<'_>) -> Result<()> {
    let flavor = session.target.flavor;
    for ((step, script), state) in situation.plan.due_steps().iter().zip(situation.scripts).zip(situation.states) {
        let (Some(sql), DdlState::Pending | DdlState::Again) = (&script.sql, state) else { continue };
        if let Some(column) = script::guessed_column(step) {
            findings.job.progress.not_checked(format!(
                "the log lacks the time that the source gave to existing rows in the new column {column}, so they get the \
                 commit time of {}",
                step.describe()
            ));
        }
        let cannot_run = |why: &str| {
            let cause = format!("the target cannot run {}: {why}", step.describe());
            with_ddl_remedies(Error::new(Code::DdlFailed, cause, "Say what to do with it."), step.commit)
        };
        if matches!(step.statement.action, Action::Recover(_))
            && step.treatment == Treatment::Run
            && flavor != Flavor::TiDb
        {
            findings.refuse(cannot_run("only TiDB can bring back a dropped table"));
            continue;
        }
        // The text is our own, and may be two statements, which PREPARE does not take.
        if step.is_narrowed {
            continue;
        }
        let mut prepare = b"PREPARE probe FROM ".to_vec();
        write_quoted(sql, &mut prepare);
        let probe = Probe { schema: step.schema.clone(), prepare, restore: None };
        probe.check(step.describe(), cannot_run, session, findings).await?;
    }
    Ok(())
}

async fn note_ineligible_tables(job: &Job, ready: &[Arc<Ready>], session: &mut Session) -> Result<()> {
    let logged: HashSet<&TableName> = ready.iter().map(|ready| &ready.bound.table.name).collect();
    let tables = catalog::without_key(session, |name| !logged.contains(name) && job.filter.selects(name)).await?;
    let names: Vec<String> = tables.iter().map(TableName::to_string).collect();
    for names in names.chunks(TABLES_LISTED) {
        job.progress.not_checked(format!(
            "TiCDC logs nothing for a table without a key unless force-replicate is set, so these may be out of date: {}",
            names.join(", ")
        ));
    }
    Ok(())
}

/// A redo log has no list of its files, so only the ledger can show that all those of a table are gone.
pub fn check_files(plan: &Plan, sorted: &Sorted, entries: &HashMap<TableName, Entry>, findings: &mut Findings<'_>) {
    let job = findings.job;
    let with_rows: HashSet<&TableName> = sorted.segments.iter().map(|segment| &segment.name).collect();
    for (name, entry) in entries.iter().filter(|(name, _)| !with_rows.contains(name)) {
        if !entry.finished && entry.watermark.count > 0 && entry.watermark.epoch <= plan.stop.0 {
            let cause = format!("an unfinished run has written changes of {name}, and the log now holds none");
            let next = "Look for lost row files, or copy them again from the changefeed's storage.";
            findings.guard(Guard::ChainBreak.of(name), Error::new(Code::LogIncomplete, cause, next));
        }
    }
    job.progress.not_checked(match sorted.segments.is_empty() && sorted.left_out.is_empty() {
        true => "the range holds no change of any row; if the source took writes then, its row files are missing",
        false => "a redo log has no list of its files, so a lost one that held only its keys' last changes would not show",
    }
    .to_owned());
}

/// A new job's stop point is the operator's present wish. That of a resumed one may be older than another job's work.
pub fn check_going_back(plan: &Plan, entries: &HashMap<TableName, Entry>, findings: &mut Findings<'_>) {
    let Some(furthest) = entries.values().filter(|entry| entry.applied > plan.stop).max_by_key(|entry| entry.applied)
    else {
        return;
    };
    let (holder, reached, stop) = (&furthest.holder, furthest.applied, plan.stop);
    let cause = format!(
        "{holder} has brought the target to {} (TSO {reached}), and this job takes it back to {} (TSO {stop})",
        reached.time(),
        stop.time()
    );
    if findings.job.is_resumed && findings.job.kind.writes() {
        let next = "Leave this job as it is, unless the target is meant to go back.";
        findings.guard(Guard::GoBack.everywhere(), Error::new(Code::NeedsInput, cause, next));
    } else {
        tracing::warn!("{cause}");
        findings.job.progress.warn(cause);
    }
}
