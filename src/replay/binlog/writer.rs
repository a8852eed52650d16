//! Writes slice after slice: its DDLs, then the changes in order, then the folded ones, then the sweep.
//!
//! The bookmark says what a slice is about to do before it does it, so a resumed job can do the same.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use tracing::Instrument;

use super::checks;
use super::compare::{self, Replayed};
use super::gather::{Gathered, Gatherer, ResumePoint, Routes};
use super::schema_snapshot::SchemaSnapshot;
use super::slice::{Slice, Slices};
use super::steps::BinlogStep;
use super::stop::{describe, remedy};
use super::sweep::Sweep;
use super::write_mode::{Means, WriteModes, has_gaps};
use crate::error::{Class, Code, Error, Remedy, Result};
use crate::ledger::Entry;
use crate::ledger::bookmark::{Bookmark, InFlightSlice};
use crate::ledger::fence::{DDL_SLOT, Slot};
use crate::ledger::flush::flush;
use crate::ledger::triggers::Suspended;
use crate::model::binlog::Point;
use crate::model::snapshot::Phase;
use crate::model::{Flavor, TableName};
use crate::replay::ddl_step::Treatment;
use crate::replay::executor::{Executor, Local};
use crate::replay::job::{Job, after_restore};
use crate::replay::preflight::rows;
use crate::replay::rows::in_order::InOrder;
use crate::replay::rows::unit::{self, Ready};
use crate::replay::run::{DdlText, Run};
use crate::replay::verify;
use crate::replay::write::{OrderedChanges, Stumble};
use crate::target::binding::Bound;
use crate::target::context::Switch;
use crate::target::zone::Zone;
use crate::target::{Session, counter, epoch, objects};

/// How many tables' times of creation the bookmark keeps.
const CREATE_TIMES: usize = 64;

pub struct SliceWriter<'a> {
    job: Arc<Job>,
    run: &'a Run,
    executor: Local,
    gatherer: &'a mut Gatherer,
    snapshot: &'a mut SchemaSnapshot,
    suspended: &'a mut Suspended,
    pub bookmark: Bookmark,
    /// The tables whose triggers this run has taken away.
    bare: BTreeSet<TableName>,
    /// As the run has claimed them.
    entries: BTreeMap<TableName, Entry>,
    first: Option<Prepared>,
    ddl_slot: Slot,
    /// When the target started, once this run has written a table that cannot roll back.
    target_started: Option<u64>,
}

/// A slice that has passed its checks.
struct Prepared {
    gathered: Gathered,
    modes: WriteModes,
    sweep: Arc<Sweep>,
}

impl<'a> SliceWriter<'a> {
    pub fn new(
        run: &'a Run,
        gatherer: &'a mut Gatherer,
        snapshot: &'a mut SchemaSnapshot,
        suspended: &'a mut Suspended,
        bookmark: Bookmark,
        entries: &BTreeMap<TableName, Entry>,
    ) -> Self {
        Self {
            job: run.job.clone(),
            run,
            executor: Local::new(run.job.clone(), run.fence.target.clone(), None),
            gatherer,
            snapshot,
            suspended,
            bookmark,
            bare: BTreeSet::new(),
            entries: entries.clone(),
            first: None,
            ddl_slot: run.fence.slot(DDL_SLOT),
            target_started: None,
        }
    }

    /// Checks a first slice that needs no DDL in full, while the target is still untouched.
    pub async fn prepare_first(&mut self, slices: Slices<'_>, session: &mut Session) -> Result<()> {
        if let Some(slice) = slices.current() {
            self.first = Some(self.prepare(slice, session).await?);
        }
        Ok(())
    }

    pub async fn write(&mut self, slices: Slices<'_>, stop: &Point, session: &mut Session) -> Result<()> {
        let names_of = |slice: &'_ Slice| -> Vec<TableName> {
            slice.uses.keys().chain(slice.steps.iter().flat_map(|step| &step.names)).cloned().collect()
        };
        let uses = slices
            .coming
            .iter()
            .enumerate()
            .flat_map(|(at, slice)| names_of(slice).into_iter().map(move |name| (name, at)));
        let last_use: HashMap<TableName, usize> = uses.collect();
        let mut reported: usize = slices.done.iter().map(|slice| slice.steps.len()).sum();
        // Under a limit on connections it comes before the writers. Whoever uses it meets any fault again.
        let _ = self.ddl_slot.connection().await;
        self.executor.begin_writing(self.run.fence.clone(), &Zone::fixed(0)).await;
        if self.bookmark.has_paused_events {
            session.rows("pausing the event scheduler", "SET GLOBAL event_scheduler = OFF").await?;
            let line = "the target's event scheduler is off while the job writes; if the job fails, the run that finishes it turns it on again";
            self.job.progress.warn(line.to_owned());
        }
        for (at, slice) in slices.coming.iter().enumerate() {
            let taken = if at == 0 { slices.steps_taken } else { 0 };
            for (part, step) in slice.steps.iter().enumerate().skip(taken) {
                let span = tracing::info_span!("ddl", commit_ts = step.key.number.0);
                self.take_step(step, reported + part, session).instrument(span).await?;
            }
            reported += slice.steps.len();
            let prepared = match self.first.take() {
                Some(prepared) => prepared,
                None => self.prepare(slice, session).await?,
            };
            let sweep = prepared.sweep.clone();
            self.write_rows(slice, prepared, session).await?;
            self.check_restart(session).await?;
            self.pass(slice, sweep, slices.coming.get(at + 1).map_or(stop, |next| &next.from)).await?;
            for name in names_of(slice).iter().filter(|name| last_use[*name] == at) {
                self.job.progress.table(name, |table| table.outstanding.clear());
            }
        }
        self.restore_triggers().await?;
        self.executor.end_writing().await?;
        if std::mem::take(&mut self.bookmark.has_paused_events) {
            session.rows("resuming the event scheduler", "SET GLOBAL event_scheduler = ON").await?;
            self.bookmark.store(&mut self.ddl_slot, false).await?;
        }
        self.ddl_slot.close().await;
        if self.job.options.verify { verify::conclude(&self.job) } else { Ok(()) }
    }

    /// Moves the bookmark past a slice that is on the target but for its sweep.
    async fn pass(&mut self, slice: &Slice, sweep: Arc<Sweep>, position: &Point) -> Result<()> {
        self.bookmark.position = position.clone();
        self.bookmark.done = slice.end;
        self.bookmark.in_flight = None;
        self.bookmark.ordered = (0, 0);
        let passed = slice.steps.iter().filter(|step| step.treatment != Treatment::Run);
        self.bookmark.ddls_passed.extend(passed.map(|step| (step.key.number, step.runs())));
        if sweep.is_empty() {
            self.bookmark.store(&mut self.ddl_slot, true).await?;
        } else {
            sweep.commit_with(self.bookmark.storing(&self.ddl_slot, true)?, &mut self.ddl_slot).await?;
        }
        self.job.progress.edit(|report| report.binlog.get_or_insert_default().checkpoint = position.clone());
        Ok(())
    }

    /// A target that syncs its commits keeps its epoch when it restarts, but not the rows of every engine.
    async fn check_restart(&mut self, session: &mut Session) -> Result<()> {
        match self.target_started {
            Some(started) if started != epoch::start_time(session).await? => {
                Err(epoch::went_back().into_error("writing"))
            }
            _ => Ok(()),
        }
    }

    async fn restore_triggers(&mut self) -> Result<()> {
        self.bare.clear();
        self.suspended.restore(&mut self.ddl_slot).await
    }

    /// For tables that are about to be altered.
    async fn forget_create_times(&mut self, is_altered: impl Fn(&TableName) -> bool) -> Result<()> {
        let before = self.bookmark.create_times.len();
        self.bookmark.create_times.retain(|(name, _)| !is_altered(name));
        if self.bookmark.create_times.len() < before {
            self.bookmark.store(&mut self.ddl_slot, false).await
        } else {
            Ok(())
        }
    }

    async fn take_step(&mut self, step: &BinlogStep, place: usize, session: &mut Session) -> Result<()> {
        if !step.runs() {
            return self.run.pass_ddl(step, step.treatment.outcome(), &mut self.ddl_slot).await;
        }
        self.job.progress.enter(Phase::Writing, 0);
        if self.snapshot.concerns_triggers(step) {
            self.restore_triggers().await?;
        }
        self.forget_create_times(|name| step.changes(name)).await?;
        let step = &*step.fitted(&self.job.filter, session).await?;
        let switch = self.snapshot.settings.switch(&step.query.context, !self.job.options.is_filtered());
        let thread = step.source.as_ref().and_then(|(source, _)| source.thread);
        let switch = thread.into_iter().fold(switch, Switch::in_thread);
        let text = DdlText { schema: &step.query.schema, settings: switch.enter, sql: step.query.bare_sql().to_vec() };
        self.run.run_ddl(step, place, text, &mut self.ddl_slot, session).await?;
        // A new connection is in the usual state too.
        let leaving = async { self.ddl_slot.connection().await?.execute(format!("SET {}", switch.leave)).await };
        if leaving.await.is_err() {
            self.ddl_slot.roll_back(false).await;
        }
        self.snapshot.follow(step, session).await
    }

    /// Decodes and checks a slice whose DDLs have run. It writes nothing.
    async fn prepare(&mut self, slice: &Slice, session: &mut Session) -> Result<Prepared> {
        let in_flight = self.bookmark.in_flight.clone().filter(|_| self.bookmark.touched() > slice.start.transactions);
        let begun = in_flight.as_ref().map(|in_flight| &in_flight.in_order);
        let sweep = Sweep::plan(self.gatherer, slice, begun, self.snapshot, session).await?;
        let may_be_mistaken =
            in_flight.is_none() && sweep.with_reusable_keys().any(|name| slice.uses.contains_key(name));
        match self.prepare_with(sweep, slice, in_flight.as_ref(), session).await {
            // In order, the target tells a key that was used again from a change that is missing.
            Err(error) if may_be_mistaken && error.code.class() == Class::Refusal => {
                self.prepare_with(Sweep::default(), slice, None, session).await
            }
            prepared => prepared,
        }
    }

    async fn prepare_with(
        &mut self,
        sweep: Sweep,
        slice: &Slice,
        in_flight: Option<&InFlightSlice>,
        session: &mut Session,
    ) -> Result<Prepared> {
        let (job, snapshot) = (self.job.clone(), &*self.snapshot);
        let mut findings = job.findings();
        let modes = sweep.modes(slice, in_flight.map(|in_flight| &in_flight.in_order), snapshot, &job);
        checks::check_current(&self.gatherer.replay, &session.target, slice, &modes, snapshot, &mut findings);
        if let Some(name) =
            in_flight.and_then(|in_flight| modes.in_order.keys().find(|name| !in_flight.in_order.contains(name)))
        {
            let cause = format!(
                "an unfinished run was folding the changes of {name}, and this job's options do not allow that"
            );
            let next = "First finish that run, with the options that it had.";
            findings.refuse(Error::new(Code::NeedsInput, cause, next));
        }
        let is_folding = in_flight.is_some_and(|in_flight| in_flight.folding);
        let mut routes = Routes {
            statements: if is_folding { BTreeMap::new() } else { modes.statements.clone() },
            ..Routes::default()
        };
        for (name, usage) in slice.written().filter(|(name, _)| !is_folding || !modes.in_order.contains_key(name)) {
            let Some(mut route) = checks::route(name, &usage.shapes, snapshot, &mut findings) else { continue };
            route.numbers = slice.numbers();
            (route.order, route.has_gaps) = (modes.in_order.get(name).copied(), has_gaps(&job, name, usage.is_tainted));
            routes.tables.insert(name.clone(), route);
        }
        findings.conclude()?;
        let resume_point = ResumePoint { ordered: self.bookmark.ordered, is_begun: in_flight.is_some() };
        let mut gathered =
            self.gatherer.gather(std::slice::from_ref(slice), routes, snapshot, resume_point, &mut findings).await?;
        let is_written = |name: &TableName| is_folding && modes.in_order.contains_key(name);
        findings.conclude()?;
        gathered.decoded.check(slice.written().filter(|(name, _)| !is_written(name)))?;
        for ready in gathered.folded.iter_mut().filter_map(Arc::get_mut).filter(|_| is_folding) {
            if let Some(entry) =
                self.entries.get(ready.unit.name()).filter(|entry| entry.watermark.epoch == ready.unit.watermark.epoch)
            {
                unit::take_up(&mut ready.unit, entry, &mut findings);
            }
        }
        let begun = Vec::from_iter(gathered.folded.iter().filter(|ready| ready.unit.watermark.count > 0).cloned());
        self.executor.check_done(&begun, &Zone::fixed(0), session, &mut findings).await?;
        // Another sample than the first run's could meet a key that was used again, too late to write it in order.
        let is_unsure = |name: &TableName| in_flight.is_some() && sweep.with_reusable_keys().any(|child| child == name);
        let sampled = Vec::from_iter(gathered.folded.iter().filter(|ready| !is_unsure(ready.unit.name())).cloned());
        rows::sample(&sampled, &Zone::fixed(0), session).await?.judge_exactly(&mut findings);
        gathered.folded.retain(|ready| !ready.unit.is_only_sampled);
        findings.conclude().map(|()| Prepared { gathered, modes, sweep: Arc::new(sweep) })
    }

    async fn write_rows(
        &mut self,
        slice: &Slice,
        Prepared { gathered, modes, .. }: Prepared,
        session: &mut Session,
    ) -> Result<()> {
        let Gathered { folded, in_order, tables, .. } = gathered;
        let outcomes: u64 = folded.iter().map(|ready| ready.unit.remaining().count() as u64).sum();
        let span = self.job.progress.enter(Phase::Writing, outcomes + in_order.changes);
        let mut applied = Vec::new();
        for (name, usage) in slice.written() {
            self.job.progress.table(name, |table| applied.push((name, table.applied + usage.changes)));
        }
        self.arrange_triggers(slice, &modes).await?;
        let redefined = slice.steps.iter().flat_map(|step| &step.names).filter(|name| !name.is_schema());
        self.note_create_times(modes.in_order.keys().chain(redefined).take(CREATE_TIMES).collect(), session).await?;
        let mut in_flight = InFlightSlice {
            end: slice.end,
            in_order: modes.in_order.keys().cloned().collect(),
            ..InFlightSlice::default()
        };
        if !in_order.is_empty() {
            self.write_in_order(slice, &in_order, &tables, &mut in_flight, session).instrument(span.clone()).await?;
        }
        drop(in_order);
        if outcomes > 0 {
            self.bookmark.in_flight = Some(InFlightSlice { folding: true, ..in_flight });
            self.bookmark.store(&mut self.ddl_slot, false).await?;
            span.in_scope(|| self.executor.write(folded.clone()));
            self.executor.wait_for_rows(None).await?;
        }
        self.raise_counters(&folded, session).await?;
        let counted = tables.iter().filter(|bound| bound.table.columns.iter().any(|column| column.auto_increment));
        for bound in counted.filter(|_| session.target.flavor == Flavor::TiDb) {
            self.job.progress.warn(counter::stale_caches(&bound.table.name));
        }
        for (name, applied) in applied {
            self.job.progress.table(name, |table| table.applied = applied);
        }
        if self.job.options.verify { self.verify(slice, &folded, &modes, session).await } else { Ok(()) }
    }

    /// Triggers have to be in place for statements, and out of the way of rows that go as SQL.
    async fn arrange_triggers(&mut self, slice: &Slice, modes: &WriteModes) -> Result<()> {
        let spelling = self.run.fence.target.spelling;
        let is_needed =
            |table: &TableName| slice.uses.get(&spelling.of(table)).is_some_and(|usage| usage.is_written_by_statement);
        if self.suspended.0.keys().any(is_needed) {
            self.restore_triggers().await?;
        }
        let with_triggers = self.snapshot.tables_with_triggers();
        for (name, _) in
            slice.written().filter(|(name, usage)| !usage.shapes.is_empty() && modes.means(name) == Means::Sql)
        {
            if let Some(table) =
                self.snapshot.catalog.table(name).filter(|_| with_triggers.contains(name) && !self.bare.contains(name))
            {
                self.suspended.suspend(&table.name, &mut self.ddl_slot).await?;
                self.bare.insert(name.clone());
                self.job.progress.warn(format!("the triggers of {name} are suspended while it is written; if the job fails, the run that finishes it puts them back"));
            }
        }
        Ok(())
    }

    async fn note_create_times(&mut self, names: Vec<&TableName>, session: &mut Session) -> Result<()> {
        let times = &mut self.bookmark.create_times;
        for name in names {
            if times.iter().all(|(known, _)| known != name) {
                times.push((name.clone(), objects::incarnation(session, name).await?));
            }
        }
        times.drain(..times.len().saturating_sub(CREATE_TIMES));
        Ok(())
    }

    /// They go on the connection that runs the DDLs. Those then see the same temporary tables, and a job that takes over
    /// waits for what the connection is running.
    async fn write_in_order(
        &mut self,
        slice: &Slice,
        notes: &InOrder,
        tables: &[Bound],
        in_flight: &mut InFlightSlice,
        session: &mut Session,
    ) -> Result<()> {
        let has_such_tables = tables.iter().any(|bound| !bound.table.can_roll_back());
        if has_such_tables || !notes.can_roll_back {
            self.check_restart(session).await?;
            in_flight.target_started = Some(*self.target_started.get_or_insert(epoch::start_time(session).await?));
        }
        self.bookmark.in_flight = Some(in_flight.clone());
        self.bookmark.store(&mut self.ddl_slot, false).await?;
        if in_flight.target_started.is_some() {
            flush(session, self.run.fence.recorded).await?;
        }
        let changes = OrderedChanges { notes, tables, applier: self.snapshot.applier.as_deref() };
        let Err(stumble) = self.executor.write_in_order(changes, self.bookmark.ordered, &mut self.ddl_slot).await
        else {
            // The bookmark is stored whole, so it must not take the progress back.
            self.bookmark.ordered = notes.last();
            return Ok(());
        };
        let name =
            stumble.note.and_then(|note| note.table).map(|table| session.target.spelling.of(&tables[table].table.name));
        Err(self.explain(stumble, name, slice).await?)
    }

    async fn raise_counters(&mut self, folded: &[Arc<Ready>], session: &mut Session) -> Result<()> {
        let flavor = session.target.flavor;
        for counter in folded.iter().filter_map(|ready| ready.counter(flavor)) {
            if counter.is_behind(session).await? {
                let name = session.target.spelling.of(&counter.table);
                let was_noted = self.bookmark.create_times.iter().any(|(known, _)| *known == name);
                self.forget_create_times(|known| *known == name).await?;
                counter.raise(session).await?.into_iter().for_each(|line| self.job.progress.warn(line));
                self.note_create_times(Vec::from_iter(was_noted.then_some(&name)), session).await?;
            }
        }
        Ok(())
    }

    /// Reads back a slice that has just been written.
    async fn verify(
        &mut self,
        slice: &Slice,
        folded: &[Arc<Ready>],
        modes: &WriteModes,
        session: &mut Session,
    ) -> Result<()> {
        let job = &self.job;
        job.progress.enter(Phase::Verifying, folded.iter().map(|ready| verify::keys(&ready.unit)).sum());
        let mut is_faulty = self.executor.verify(job, folded, &Zone::fixed(0), session).await?;
        if !modes.in_order.is_empty() {
            let in_order = modes.in_order.keys().cloned().collect();
            let replayed =
                Replayed { only: Some(&in_order), ..Replayed::whole(self.snapshot, std::slice::from_ref(slice)) };
            is_faulty |= compare::compare_rows(self.gatherer, replayed, session).await?.book(job);
        }
        if is_faulty { verify::check_differences(job) } else { Ok(()) }
    }

    async fn explain(&mut self, stumble: Stumble, name: Option<TableName>, slice: &Slice) -> Result<Error> {
        let Some(note) = stumble.note else { return Ok(stumble.error) };
        let transaction = self.gatherer.find(std::slice::from_ref(slice), note.event.0).await?;
        if let Some(name) = name.filter(|name| stumble.is_misfit && slice.uses[name].is_tainted) {
            let next = "Say what to do with it. The target is not consistent until a run finishes.";
            return Ok(checks::dependents::depends(&transaction, &name).with_next_step(next));
        }
        let mut error =
            stumble.error.at(describe(&transaction)).with_remedy(remedy("To stop before it", "before", &transaction));
        if stumble.is_misfit {
            let next = "Check that the start is the very point of the restored backup. If it is not, restore the backup again.";
            error = error.with_next_step(next).with_remedy(Remedy::other_start()).with_remedy(after_restore());
        }
        Ok(error)
    }
}
