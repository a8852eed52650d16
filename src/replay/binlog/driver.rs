//! Leads a job on a binlog through its stages, from the ledger's bookmark to a server that is fit to be promoted.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use tracing::Instrument;

use super::compare::{self, Replayed, Unfinished};
use super::effects::StoredPrograms;
use super::gather::{Gatherer, ResumePoint};
use super::gtid_state::GtidState;
use super::resume_checks::{self, JobTriggers};
use super::scan::{self, LogScan};
use super::schema_snapshot::SchemaSnapshot;
use super::selection::{self, Surroundings};
use super::skips::Skips;
use super::slice::{Slice, Slices};
use super::steps::BinlogStep;
use super::writer::SliceWriter;
use super::{Replay, checks, dry_run, origin, overview, rejoin, write_mode};
use crate::error::{Code, Error, Result};
use crate::ledger::bookmark::{self, Bookmark};
use crate::ledger::once::{Mark, MarkKey};
use crate::ledger::triggers::Suspended;
use crate::ledger::{Entry, Stored, admin};
use crate::model::binlog::Point;
use crate::model::options::JobKind;
use crate::model::snapshot::{Phase, Stretch, TargetState};
use crate::model::{TableName, Tso};
use crate::replay::job::{Findings, Job};
use crate::replay::ledger_scope::{LedgerScope, check_ledger, look_at_target, note_seal};
use crate::replay::preflight;
use crate::replay::run::{Ending, Run, Stake};
use crate::sql::Action;
use crate::target::objects::{self, AllKeys};
use crate::target::{Session, Spelling, catalog, tidb};

/// What the ledger says before the log is read, and where the job starts by that.
struct Earlier {
    stored: Stored,
    /// This job's, or a new one at its origin.
    bookmark: Bookmark,
    /// Those of other choices of tables.
    others: BTreeMap<String, Bookmark>,
    /// This job's, if the operator has overruled it.
    disregarded: Option<Bookmark>,
    suspended: Suspended,
    is_first_run: bool,
    /// How many transactions an earlier run may have begun on.
    touched: u64,
}

/// The target's tables as they are now, and what decodes a slice for them.
struct TargetTables {
    snapshot: SchemaSnapshot,
    triggers: JobTriggers,
    gatherer: Gatherer,
}

/// A job that knows where the target stands in the range.
struct Driver<'a> {
    replay: &'a Replay,
    scan: &'a LogScan,
    slices: Slices<'a>,
    scope: LedgerScope<'a>,
    stored: Stored,
    earlier: Earlier,
    tables: TargetTables,
}

/// Applies, dry-runs or verifies.
pub async fn replay(replay: &Replay, run: &Run, session: &mut Session) -> Result<Ending> {
    let job = &*replay.job;
    look_at_target(job, session).await;
    let mut earlier = Earlier::read(replay, session).await?;
    let mut findings = job.findings();
    let (scan, tables) = plan(replay, &mut earlier, session, &mut findings).await?;
    if job.kind == JobKind::Verify {
        return verify(scan, tables, &earlier, session, findings).await;
    }

    let (done, coming) = scan.slices.split_at(earlier.first_coming(&scan.slices));
    let claimed = claimed_names(job, coming, &tables.triggers.suspended, session.target.spelling);
    let scope = LedgerScope { job, names: &claimed, dropped_schemas: dropped_schemas(coming) };
    let stored = scope.read(session).await?;
    if !own_entries(&stored, job).eq(own_entries(&earlier.stored, job)) {
        return Ok(Ending::Overtaken);
    }
    origin::check_others(&stored, &earlier.others, &earlier.bookmark.position, &mut findings);
    let (steps_taken, found) = steps_taken(coming, &stored, session, &mut findings).await?;
    let slices = Slices { done, coming, steps_taken };

    let mut driver = Driver { replay, scan: &scan, slices, scope, stored, earlier, tables };
    let gtid_state = driver.check(session, &mut findings).await?;
    if job.kind == JobKind::DryRun {
        driver.dry_run(session, &mut findings).await?;
    } else if driver.claims() && driver.claim_and_write(run, found, session).await? == Ending::Overtaken {
        return Ok(Ending::Overtaken);
    } else {
        driver.finish(run, gtid_state, session).await?;
    }
    conclude(replay, &scan, session).await
}

impl Driver<'_> {
    /// Whether the target lacks a slice, or the ledger or the triggers are not as a finished run leaves them.
    fn claims(&self) -> bool {
        let job = &self.replay.job;
        let is_finished = !job.disregard_ledger && own_entries(&self.stored, job).all(|(_, entry)| entry.finished);
        !self.slices.coming.is_empty()
            || !is_finished
            || self.earlier.bookmark.has_paused_events
            || !self.tables.triggers.suspended.0.is_empty()
    }

    /// Raises every refusal that the scan shows. Returns the GTID state that the target is to get.
    async fn check(&mut self, session: &mut Session, findings: &mut Findings<'_>) -> Result<Option<GtidState>> {
        let Self { replay, scan, slices, ref stored, ref mut earlier, ref mut tables, .. } = *self;
        let TargetTables { snapshot, triggers, gatherer } = tables;
        resume_checks::check_accounts(&scan.slices, &earlier.bookmark)?;
        resume_checks::check_rollback(&earlier.bookmark, snapshot, session).await?;
        overview::lay_out(&replay.job, &snapshot.names, slices);
        check_start(replay, earlier, slices, snapshot, session, findings).await?;
        origin::note_statements(&replay.job, &scan.slices);

        resume_checks::check_create_times(&mut earlier.bookmark, session, findings).await?;
        let unfinished =
            slices.coming.first().map(|slice| Unfinished::new(slice, slices.steps_taken, &earlier.bookmark, stored));
        let replayed = Replayed { unfinished, ..Replayed::whole(snapshot, slices.done) };
        resume_checks::check_done(gatherer, replayed, stored, session, findings).await?;

        triggers.adopt_created(slices, session.target.spelling);
        checks::before_writing(replay, slices, snapshot, &triggers.own, session, findings).await?;
        let start = earlier.is_first_run.then(|| backup_time(&replay.job, &earlier.bookmark.origin));
        earlier.bookmark.has_paused_events |=
            checks::must_pause_events(replay, slices.coming, start, snapshot, session, findings).await?;
        let gtid_state = match self.claims() || stored.seal.is_none() {
            true => GtidState::plan(replay, &self.earlier.bookmark.origin, scan, session, findings).await?,
            false => None,
        };
        if self.claims() || findings.count() > 0 {
            check_ledger(stored, session, findings).await?;
            let mut steps = slices.coming.iter().flat_map(|slice| &slice.steps);
            let creates_tables = steps.any(|step| matches!(step.action(), Some(Action::CreateTable { .. })));
            preflight::server::check(creates_tables, session, findings).await?;
        }
        if !self.claims() {
            note_seal(&replay.job, stored);
        }
        if self.earlier.bookmark.in_flight.is_none() && findings.count() == 0 {
            checks::dependents::check(&mut self.tables.gatherer, slices.coming, &self.tables.snapshot, findings)
                .await?;
        }
        findings.conclude().map(|()| gtid_state)
    }

    async fn dry_run(&mut self, session: &mut Session, findings: &mut Findings<'_>) -> Result<()> {
        let TargetTables { snapshot, gatherer, .. } = &mut self.tables;
        let resume_point = ResumePoint { is_begun: self.earlier.bookmark.in_flight.is_some(), ..Default::default() };
        dry_run::check(gatherer, self.slices, snapshot, resume_point, session, findings).await?;
        findings.conclude()
    }

    async fn claim_and_write(&mut self, run: &Run, found: Vec<MarkKey>, session: &mut Session) -> Result<Ending> {
        let (job, TargetTables { snapshot, triggers, gatherer }) = (&run.job, &mut self.tables);
        let bookmark = self.earlier.bookmark.clone().for_run(&job.options, &self.scan.skipped);
        let entries = entries(run, &self.stored, self.scope.names, &bookmark.position, &self.scan.stop);
        let mut also = std::mem::take(&mut triggers.forgetting);
        also.extend(job.has_inherited_ledger.then(|| admin::UNSEAL.to_owned()));
        let mut writer = SliceWriter::new(run, gatherer, snapshot, &mut triggers.suspended, bookmark, &entries);
        writer.prepare_first(self.slices, session).await?;
        if !job.options.no_ledger {
            writer.bookmark.ledger_created = Some(bookmark::create(session, self.stored.exists).await?);
        }
        also.extend(writer.bookmark.statements(&job.log)?);
        let stake = Stake { entries, found, also, writes: true };
        let Some(mut heartbeat) = run.claim(stake, &self.scope, &self.stored, session).await? else {
            return Ok(Ending::Overtaken);
        };
        heartbeat.during(writer.write(self.slices, &self.scan.stop, session)).await?;
        heartbeat.finish(session).await.map(|()| Ending::Finished)
    }

    /// Also if there was nothing to write: the run that wrote it may have been killed just before this.
    async fn finish(self, run: &Run, gtid_state: Option<GtidState>, session: &mut Session) -> Result<()> {
        if let Some(gtid_state) = gtid_state
            && let Some(left_to_do) = gtid_state.set(!self.slices.coming.is_empty(), session).await?
        {
            run.job.progress.warn(left_to_do);
        }
        run.make_durable(&self.stored, session).await?;
        run.job.progress.edit(|report| report.binlog.get_or_insert_default().checkpoint = self.scan.stop.clone());
        Ok(())
    }
}

impl Earlier {
    async fn read(replay: &Replay, session: &mut Session) -> Result<Self> {
        let job = &replay.job;
        let is_verification = job.kind == JobKind::Verify;
        let stored = match is_verification {
            true => Stored::read_own(session, &job.log).await,
            false => LedgerScope { job, names: &BTreeSet::new(), dropped_schemas: BTreeSet::new() }.read(session).await,
        };
        let mut stored = match stored {
            Err(error) if is_verification && error.code == Code::TargetDenied => Stored::default(),
            stored => stored?,
        };
        let (mut others, suspended) = match stored.exists {
            true => (bookmark::read(session).await?, Suspended::read(session).await?),
            false => Default::default(),
        };
        let mut own = others.remove(&job.log);
        let disregarded = own.take_if(|_| job.disregard_ledger);
        let is_first_run = own.is_none() && !is_verification;
        let finder = replay.clone();
        let mut bookmark = job.resources.blocking(move || origin::find(&finder, own)).await?;
        bookmark.has_paused_events |= disregarded.as_ref().is_some_and(|earlier| earlier.has_paused_events);
        if is_verification {
            let Bookmark { origin, skipped, ddls_passed, .. } = bookmark;
            bookmark = Bookmark { skipped, ddls_passed, ..Bookmark::at(origin) };
            stored.marks.clear();
        }
        // A mark belongs to the transaction after the bookmark.
        let touched = bookmark.touched().max(bookmark.done.transactions + u64::from(!stored.marks.is_empty()));
        Ok(Self { stored, bookmark, others, disregarded, suspended, is_first_run, touched })
    }

    fn first_coming(&self, slices: &[Slice]) -> usize {
        slices.partition_point(|slice| slice.end.transactions <= self.bookmark.done.transactions)
    }
}

fn own_entries<'a>(stored: &'a Stored, job: &'a Job) -> impl Iterator<Item = (&'a TableName, &'a Entry)> {
    stored.entries.iter().filter(|(_, entry)| entry.log == job.log)
}

/// Scans the log, applies the filter, and reads the target's tables.
async fn plan(
    replay: &Replay,
    earlier: &mut Earlier,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<(LogScan, TargetTables)> {
    let (job, target) = (&replay.job, session.target.clone());
    let (mut scan, skips) = read_log(replay, &earlier.bookmark, earlier.touched, target.spelling).await?;
    job.progress.enter(Phase::Preflight, 0);
    if earlier.is_first_run {
        let ends = [&earlier.bookmark.origin, &scan.stop];
        origin::check_target(replay, ends, earlier.disregarded.as_ref(), session, findings).await?;
    }
    let suspended = std::mem::take(&mut earlier.suspended);
    let mut triggers = JobTriggers::read(job, suspended, &earlier.bookmark, &scan.slices, session).await?;
    let (surroundings, keys) = find_dependencies(job, &mut scan, earlier, &triggers.suspended, session).await?;
    let marks = &earlier.stored.marks;
    let on_target = selection::OnTarget {
        triggers: &triggers.tables,
        marks,
        surroundings: &surroundings,
        spelling: target.spelling,
    };
    let tainted = selection::select(replay, &mut scan, &mut earlier.bookmark, on_target, findings);
    super::lack::check(&scan.slices[earlier.first_coming(&scan.slices)..], "from", findings);

    let trigger_tables = std::mem::take(&mut triggers.tables);
    let names: BTreeSet<_> =
        names(&scan.slices).into_iter().chain(earlier.bookmark.brought_in.iter().cloned()).collect();
    tidb::await_jobs(session, &names).await?;
    let mut snapshot = SchemaSnapshot::read(names, trigger_tables, keys, &*replay.binlog, session).await?;
    snapshot.adopt_source(replay, &scan.slices[earlier.first_coming(&scan.slices)..], &scan.stop, session).await?;
    write_mode::spread_taint(&mut scan.slices, &tainted, &snapshot);
    scan.reserved = None;
    let kept = scan.bytes_kept + crate::replay::overview::bytes(snapshot.names.len(), snapshot.catalog.column_count());
    scan.reserved = Some(job.resources.reserve_bookkeeping("the list of tables and DDLs", kept)?);
    let gatherer = Gatherer { replay: replay.clone(), skips, target, cursor: None };
    Ok((scan, TargetTables { snapshot, triggers, gatherer }))
}

/// Traces what the range's statements set off. Returns what a filter has to know of the target, and its keys if that
/// includes them.
async fn find_dependencies(
    job: &Job,
    scan: &mut LogScan,
    earlier: &Earlier,
    suspended: &Suspended,
    session: &mut Session,
) -> Result<(Surroundings, Option<AllKeys>)> {
    let has_statements = scan.slices.iter().any(Slice::has_statements);
    if !has_statements && !job.options.is_filtered() {
        return Ok(Default::default());
    }
    let spelling = session.target.spelling;
    let tables = catalog::names(session).await?.iter().map(|name| spelling.of(name)).collect();
    if has_statements {
        let has_run = |step: &BinlogStep| {
            let mark = earlier.stored.marks.get(&step.key);
            job.kind == JobKind::Verify
                || step.number <= earlier.bookmark.done.transactions
                || mark.is_some_and(|mark| !matches!(mark, Mark::Started(_)))
        };
        StoredPrograms::read(&tables, suspended, session).await?.trace(&mut scan.slices, &mut scan.lineage, has_run);
    }
    let all_keys = objects::all_keys(session).await?;
    Ok((Surroundings { tables, keys: all_keys.keys.clone() }, Some(all_keys)))
}

/// The latest time at which the backup may have been made.
fn backup_time(job: &Job, origin: &Point) -> Timestamp {
    let backup = job.options.from.as_ref().and_then(|start| start.backup.as_ref());
    backup.filter(|backup| backup.is_zone_known).map(|backup| backup.finished_by).or(origin.time).unwrap_or_default()
}

async fn read_log(replay: &Replay, bookmark: &Bookmark, touched: u64, spelling: Spelling) -> Result<(LogScan, Skips)> {
    let Job { progress, resources, .. } = &*replay.job;
    let stretch =
        Stretch { from: bookmark.origin.clone(), checkpoint: bookmark.position.clone(), ..Stretch::default() };
    let bytes = replay.binlog.bytes_after(&bookmark.origin);
    progress.begin_binlog(&replay.name, stretch, bytes);
    let span = progress.enter(Phase::Planning, bytes);
    let (replay, known) = (replay.clone(), bookmark.clone());
    let scanning = resources.blocking(move || {
        let written = (replay.job.kind != JobKind::Verify).then_some(touched);
        let skips = Skips::new(&replay.job.options.skip_gtids, &known.skipped, written, &*replay.binlog)?;
        let scan = || scan::scan(&replay, &known, &skips, touched, spelling);
        Ok((replay.job.resources.measuring_if_refused("this stretch of the log", scan)?, skips))
    });
    let (scan, skips) = scanning.instrument(span).await?;
    progress.end_reading();
    progress.edit(|report| report.binlog.get_or_insert_default().stop = Some(scan.stop.clone()));
    Ok((scan, skips))
}

async fn verify(
    mut scan: LogScan,
    TargetTables { snapshot, mut gatherer, .. }: TargetTables,
    earlier: &Earlier,
    session: &mut Session,
    mut findings: Findings<'_>,
) -> Result<Ending> {
    let job = findings.job;
    compare::follow_passed(&mut scan.slices, &earlier.bookmark.ddls_passed);
    overview::lay_out(job, &snapshot.names, Slices { done: &scan.slices, coming: &[], steps_taken: 0 });
    findings.conclude()?;
    if own_entries(&earlier.stored, job).any(|(_, entry)| !entry.finished) {
        job.progress.edit(|report| report.target_state = TargetState::Partial);
    }
    compare::verify(&mut gatherer, Replayed::whole(&snapshot, &scan.slices), session).await?;
    job.progress.edit(|report| report.binlog.get_or_insert_default().reached = Some(scan.stop.clone()));
    Ok(Ending::Finished)
}

/// Refuses a target that is not where the coming slices begin.
async fn check_start(
    replay: &Replay,
    earlier: &Earlier,
    slices: Slices<'_>,
    snapshot: &SchemaSnapshot,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    if slices.coming.first().is_some_and(|slice| slice.end.transactions < earlier.touched) {
        let cause = "an unfinished run was writing a stretch of the log that this job's options divide differently";
        findings.refuse(Error::new(Code::NeedsInput, cause, "First finish that run, with the options that it had."));
    }
    if let Some(disregarded) = &earlier.disregarded {
        origin::check_leftovers(disregarded, slices.coming, session, findings).await?;
    }
    if earlier.is_first_run && earlier.touched == 0 {
        origin::check_tables(replay, slices.coming, snapshot, session, findings).await?;
    }
    findings.conclude()
}

/// How many steps of the first slice have run, and those of them that the ledger does not know of.
async fn steps_taken(
    slices: &[Slice],
    stored: &Stored,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<(usize, Vec<MarkKey>)> {
    let (mut taken, mut found) = (0, Vec::new());
    for step in slices.first().into_iter().flat_map(|slice| &slice.steps) {
        let Some(mark) = step.mark(stored, session, findings).await? else { break };
        found.extend((mark == Mark::Found).then_some(step.key));
        taken += 1;
    }
    Ok((taken, found))
}

async fn conclude(replay: &Replay, scan: &LogScan, session: &mut Session) -> Result<Ending> {
    let rejoin_sql = rejoin::statements(&scan.stop, replay.binlog.flavor(), scan.has_anonymous, session).await?;
    replay.job.progress.edit(|report| {
        let stretch = report.binlog.get_or_insert_default();
        (stretch.reached, stretch.rejoin_sql) = (Some(scan.stop.clone()), rejoin_sql);
    });
    Ok(Ending::Finished)
}

/// The selected tables and schemas that these slices use.
fn names(slices: &[Slice]) -> BTreeSet<TableName> {
    let used = slices.iter().flat_map(|slice| &slice.uses).filter(|(_, usage)| usage.is_selected).map(|(name, _)| name);
    let steps = || slices.iter().flat_map(|slice| &slice.steps);
    let read =
        steps().flat_map(|step| &step.source).flat_map(|(source, effects)| source.reach.names().chain(effects.names()));
    used.chain(steps().flat_map(|step| &step.names)).chain(read).cloned().collect()
}

fn dropped_schemas(slices: &[Slice]) -> BTreeSet<&str> {
    let steps = slices.iter().flat_map(|slice| &slice.steps);
    let drops = steps.filter(|step| matches!(step.action(), Some(Action::DropSchema(_))));
    drops.flat_map(|step| &step.names).map(|name| name.schema.as_str()).collect()
}

/// The name of the bookmark is among them, so that two jobs on one bookmark meet whatever their tables.
fn claimed_names(job: &Job, coming: &[Slice], suspended: &Suspended, spelling: Spelling) -> BTreeSet<TableName> {
    let mut claimed = names(coming);
    claimed.insert(TableName::of_schema(&job.log));
    claimed.extend(suspended.0.keys().map(|table| spelling.of(table)));
    claimed
}

/// An entry's points are only for `ledger show`, which gives their times. The bookmark has the true ones.
fn entries(
    run: &Run,
    stored: &Stored,
    claimed: &BTreeSet<TableName>,
    from: &Point,
    to: &Point,
) -> BTreeMap<TableName, Entry> {
    let [applied, stop] = [from, to].map(|point| point.time.map(Tso::last_at).unwrap_or_default());
    let own: BTreeMap<_, _> = own_entries(stored, &run.job).filter(|_| !run.job.disregard_ledger).collect();
    let entry = |name: &TableName| {
        let watermark = own.get(name).map(|entry| entry.watermark).unwrap_or_default();
        (name.clone(), Entry { applied, stop, resolved: stop, watermark, ..run.entry() })
    };
    claimed.iter().chain(own.keys().copied()).map(entry).collect()
}
