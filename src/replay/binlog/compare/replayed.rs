//! Compares the target with all that a stretch of the log lets one know of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tracing::Instrument;

use super::cascades::Cascades;
use super::claims::{self, Claims};
use super::history::{History, Track};
use super::reader::{Reader, SliceFates, TrackState};
use super::review::{Review, bind};
use crate::error::Result;
use crate::filter::IgnoredEvents;
use crate::ledger::Stored;
use crate::ledger::bookmark::Bookmark;
use crate::model::TableName;
use crate::model::report::Verification;
use crate::model::snapshot::Phase;
use crate::replay::binlog::gather::Gatherer;
use crate::replay::binlog::schema_snapshot::SchemaSnapshot;
use crate::replay::binlog::slice::Slice;
use crate::replay::binlog::steps::{BinlogStep, Object};
use crate::replay::binlog::write_mode::WriteModes;
use crate::replay::ddl_step::Treatment;
use crate::replay::evidence::{Expected, Programs, Verdict, Verdicts};
use crate::replay::job::Job;
use crate::replay::rows::sort::{SortedRun, merge};
use crate::replay::verify::{Comparison, copies, keyed, why};
use crate::sql::Action;
use crate::target::zone::Zone;
use crate::target::{Session, read};

/// The part of the log that the target is taken to have.
#[derive(Clone, Copy)]
pub struct Replayed<'a> {
    pub snapshot: &'a SchemaSnapshot,
    /// Those that it has in full.
    pub slices: &'a [Slice],
    pub unfinished: Option<Unfinished<'a>>,
    /// If given, the rows of no other table are compared.
    pub only: Option<&'a BTreeSet<TableName>>,
}

/// The slice after those, as an earlier run has left it.
#[derive(Clone, Copy)]
pub struct Unfinished<'a> {
    slice: &'a Slice,
    /// How many of its steps have run.
    taken: usize,
    /// The next step may have had its effect too: it was begun, or the operator has taken it in hand.
    is_next_doubtful: bool,
    pub bookmark: &'a Bookmark,
}

impl<'a> Unfinished<'a> {
    pub fn new(slice: &'a Slice, taken: usize, bookmark: &'a Bookmark, stored: &Stored) -> Self {
        let is_doubtful = |step: &BinlogStep| stored.marks.contains_key(&step.key) || step.treatment != Treatment::Run;
        Self { slice, taken, is_next_doubtful: slice.steps.get(taken).is_some_and(is_doubtful), bookmark }
    }
}

pub struct Compared {
    /// By today's name.
    pub tables: BTreeMap<TableName, Verification>,
    /// Whether each step that empties a table, by its place among all, has left no other rows than the log's.
    emptied: Vec<(usize, bool)>,
}

impl<'a> Replayed<'a> {
    pub fn whole(snapshot: &'a SchemaSnapshot, slices: &'a [Slice]) -> Self {
        Self { snapshot, slices, unfinished: None, only: None }
    }

    /// Those that have run, in order.
    pub fn steps(&self) -> impl Iterator<Item = &'a BinlogStep> + use<'a> {
        let taken = self.unfinished.into_iter().flat_map(|last| &last.slice.steps[..last.taken]);
        self.slices.iter().flat_map(|slice| &slice.steps).chain(taken)
    }

    pub fn is_empty(&self) -> bool {
        self.slices.is_empty() && self.steps().next().is_none() && self.in_flight().is_none()
    }

    fn doubtful_step(&self) -> Option<&'a BinlogStep> {
        self.unfinished.filter(|last| last.is_next_doubtful).and_then(|last| last.slice.steps.get(last.taken))
    }

    /// The unfinished slice, if the target may have any of its rows.
    fn in_flight(&self) -> Option<Unfinished<'a>> {
        let is_begun = |last: &Unfinished<'_>| last.bookmark.touched() > last.slice.start.transactions;
        self.unfinished.filter(|last| last.taken == last.slice.steps.len()).filter(is_begun)
    }

    /// Walks back through it. The legs are in the order of the log.
    fn history(&self, job: &Job, session: &Session) -> (History<'a>, Vec<SliceFates>) {
        let mut history = History::new(self.snapshot, session.target.spelling);
        for name in self.doubtful_step().into_iter().flat_map(|step| step.changed(&self.snapshot.names)) {
            history.lose(name, why::IN_FLIGHT);
        }
        let mut steps: Vec<(usize, &BinlogStep)> = self.steps().enumerate().collect();
        let mut legs = Vec::new();
        let slices = self.slices.iter().chain(self.in_flight().map(|last| last.slice));
        for slice in slices.rev() {
            while let Some((place, step)) = steps.pop_if(|(_, step)| step.number > slice.end.transactions) {
                history.pass_step(place, step);
            }
            // A change that is written in order does nothing where an event filter has kept its row away.
            let is_filtered = |name: &TableName| job.filter.ignored_events(name) != IgnoredEvents::default();
            let modes =
                slice.written().any(|(name, _)| is_filtered(name)).then(|| WriteModes::of(slice, self.snapshot, job));
            let is_in_order = |name: &TableName| modes.as_ref().is_some_and(|modes| modes.in_order.contains_key(name));
            let mut fates = history.pass_rows(slice, |name| is_filtered(name) && is_in_order(name));
            fates.retain(|name, _| self.only.is_none_or(|only| only.contains(name)));
            legs.push(SliceFates { end: slice.end, fates });
        }
        for (place, step) in steps.into_iter().rev() {
            history.pass_step(place, step);
        }
        legs.reverse();
        (history, legs)
    }

    fn subject(&self, track: Track) -> TrackState {
        let mut subject = TrackState::new(track);
        let Some(Unfinished { slice, bookmark, .. }) = self.in_flight() else { return subject };
        let in_flight = bookmark.in_flight.as_ref();
        let is_in_order = in_flight.is_some_and(|in_flight| in_flight.in_order.contains(&subject.track.name));
        let is_folding = in_flight.is_some_and(|in_flight| in_flight.folding);
        let can_roll_back = subject.track.table.as_ref().is_some_and(|table| table.can_roll_back());
        subject.written = match (is_in_order, is_folding) {
            (true, true) => (slice.end.transactions, u64::MAX),
            (true, false) => bookmark.ordered,
            (false, _) => (slice.start.transactions, u64::MAX),
        };
        subject.is_in_flight = if is_in_order { !can_roll_back } else { is_folding };
        subject
    }
}

/// Reads the stretch once more, and looks up every key that it leaves in a known state.
pub async fn compare_rows(gatherer: &mut Gatherer, replayed: Replayed<'_>, session: &mut Session) -> Result<Compared> {
    let job = gatherer.replay.job.clone();
    let (history, legs) = replayed.history(&job, session);
    let slices = || replayed.slices.iter().chain(replayed.in_flight().map(|last| last.slice));
    let changes: u64 = slices().flat_map(Slice::written).map(|(_, usage)| usage.changes).sum();
    let hides_cascades = slices().flat_map(Slice::written).any(|(_, usage)| usage.hides_deletes || usage.hides_updates);
    let cascades = match hides_cascades {
        true => Cascades::load(&history, replayed.snapshot, changes, &job, session).await?,
        false => Cascades::default(),
    };
    let History { tracks, places, .. } = history;
    let subjects = tracks.into_iter().map(|track| replayed.subject(track)).collect();
    let spelling = session.target.spelling;
    let mut reader =
        Reader { replay: gatherer.replay.clone(), skips: gatherer.skips.clone(), spelling, subjects, cascades };
    let mut runs = Vec::new();
    if let Some(first) = slices().next().filter(|_| changes > 0) {
        // Its memory is needed for another.
        gatherer.cursor = None;
        let span = job.progress.enter(Phase::Reading, slices().map(|slice| slice.bytes).sum());
        let from = first.from.clone();
        let start = first.start;
        let reading = job.resources.blocking(move || reader.read(&from, start, &legs).map(|runs| (reader, runs)));
        (reader, runs) = reading.instrument(span).await?;
    }
    let subjects = Arc::new(reader.subjects);
    let claims = fold(&job, runs, subjects.clone()).instrument(job.progress.enter(Phase::Folding, 0)).await?;

    let phase = if job.options.verify { Phase::Verifying } else { Phase::Preflight };
    job.progress.enter(phase, claims.iter().map(|claims| claims.outcomes.count()).sum());
    let mut compared = Compared { tables: BTreeMap::new(), emptied: Vec::new() };
    for (subject, claims) in subjects.iter().zip(claims) {
        if replayed.only.is_none_or(|only| only.contains(&subject.track.name)) {
            let review =
                Review { job: &job, subject, subjects: &subjects, places: &places, cascades: &reader.cascades };
            compare_table(&review, claims, &mut compared, session).await?;
        }
    }
    Ok(compared)
}

/// One list of claims for each subject.
async fn fold(job: &Job, runs: Vec<SortedRun>, subjects: Arc<Vec<TrackState>>) -> Result<Vec<Claims>> {
    let mut all: Vec<Claims> = subjects.iter().map(|_| Claims::default()).collect();
    let slices = merge::slices(runs, &job.resources, &job.store).await?;
    let _reserved = job.resources.quota.require("merging", merge::memory(&slices, &job.resources))?;
    let store = job.store.clone();
    let folding =
        job.resources.in_parallel(slices, move |slice, resources| claims::fold(slice, &subjects, resources, &store));
    for (place, part) in folding.await?.into_iter().flatten() {
        all[place].append(part);
    }
    Ok(all)
}

async fn compare_table(
    review: &Review<'_>,
    claims: Claims,
    compared: &mut Compared,
    session: &mut Session,
) -> Result<()> {
    let TrackState { track, key, is_keyless, .. } = review.subject;
    let mut counts = track.counts.clone();
    counts.add(claims.counts);
    if let Some(table) = &track.table {
        let has_all_keys =
            counts.unverifiable == 0 && track.doubted_until == 0 && !track.has_gaps && !review.has_moving_rows();
        let is_read = |place: &usize| !table.columns[*place].generated || key.contains(place);
        let places = (0..table.columns.len()).map(|place| Some(place).filter(is_read));
        let bound = bind(table, places, key.clone(), *is_keyless);
        let lists = vec![(&claims.outcomes, 0..claims.outcomes.count())];
        let comparison = Comparison { job: review.job, bound: &bound, zone: &Zone::fixed(0), lists, doubts: review };
        counts.add(match is_keyless {
            true => copies::compare(&comparison, key, session).await?,
            false => keyed::compare(&comparison, session).await?,
        });
        // Other engines can show rows that they do not hold.
        if let Some(step) = track.emptied_by.filter(|_| has_all_keys && table.can_roll_back() && !table.is_sequence) {
            let beyond = read::count(session, &table.name).await?.saturating_sub(claims.rows);
            counts.extra = counts.extra.max(beyond);
            compared.emptied.push((step, beyond == 0));
        }
    }
    if counts != Verification::default() {
        compared.tables.insert(track.name.clone(), counts);
    }
    Ok(())
}

/// What the catalogue, and the rows that were `compared`, show of each step that has run, by its place.
pub async fn compare_steps(replayed: Replayed<'_>, compared: &Compared, session: &mut Session) -> Result<Verdicts> {
    let spelling = session.target.spelling;
    let mut expected = Expected::new(spelling);
    let mut programs = Programs::new(spelling);
    let steps: Vec<&BinlogStep> = replayed.steps().collect();
    for (place, step) in steps.iter().copied().chain(replayed.doubtful_step()).enumerate() {
        let sql = &step.query.sql;
        match &step.object {
            _ if step.treatment == Treatment::Replace => {
                expected.forget(place, &Vec::from_iter(replayed.snapshot.names.iter().cloned()));
                programs.forget(place, None);
            }
            object if step.treatment != Treatment::Run || place == steps.len() => {
                expected.forget(place, &step.names);
                programs.forget(place, if let Object::Program { schema, .. } = object { Some(schema) } else { None });
            }
            Object::Tables(statement) => {
                expected.follow(place, statement);
                programs.follow_tables(&statement.action, sql);
            }
            Object::Trigger { name, table } => programs.follow_trigger(place, name, table.as_ref(), sql),
            Object::Program { schema, .. } => programs.follow_routine(place, schema, sql),
            Object::Account(_) | Object::Shared | Object::Unknown(_) => expected.forget(place, &[]),
        }
    }
    let mut verdicts = expected.verdicts(&replayed.snapshot.catalog, session).await?;
    programs.judge(&replayed.snapshot.triggers, &mut verdicts, session).await?;
    for &(place, is_as_logged) in &compared.emptied {
        match (is_as_logged, steps[place].action()) {
            (true, _) => verdicts.set(place, Verdict::Found),
            (false, Some(Action::Truncate(_))) => verdicts.set(place, Verdict::Missing),
            (false, _) => {}
        }
    }
    Ok(verdicts)
}
