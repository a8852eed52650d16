//! Counts what a job has done, for its status and its report.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::time_left::TimeLeft;
use crate::model::report::{DdlOutcome, DdlReport, PhaseTime, Report, TableReport};
use crate::model::snapshot::{Phase, RunningDdl, Share, Snapshot, Stretch, TableProgress};
use crate::model::{Range, TableName, Tso};
use crate::quota::Quota;
use crate::redact;
use crate::redo::Observer;
use crate::retry::Faults;
use crate::sync::lock;

const SHOWN: usize = 100;
const WARNINGS_KEPT: usize = 1000;
const STALLED_AFTER: Duration = Duration::from_secs(180);

/// Shared between a job and whoever watches it. Reading never waits for the job's work.
#[derive(Clone, Debug)]
pub struct Progress(Arc<Counters>);

#[derive(Debug)]
struct Counters {
    quota: Quota,
    faults: Faults,
    bytes_read: AtomicU64,
    /// In the current phase: log changes, and whatever unit measures the phase best.
    changes: AtomicU64,
    work: AtomicU64,
    state: Mutex<ProgressState>,
}

#[derive(Debug)]
struct ProgressState {
    phase: Phase,
    phase_began: Instant,
    phase_work: u64,
    time_left: TimeLeft,
    bytes_total: u64,
    stop: Option<Tso>,
    tables: Vec<TableState>,
    running_ddl: Option<(usize, Instant)>,
    due_ddls: usize,
    shares: Vec<Share>,
    holders: HashMap<TableName, Vec<String>>,
    /// What other replicas are retrying.
    far_faults: Vec<String>,
    noted: HashSet<String>,
    /// All but its tables.
    report: Report,
}

#[derive(Clone, Debug, Default)]
pub struct TableState {
    pub report: TableReport,
    /// Log changes covered by what is on the target.
    pub applied: u64,
    /// For each segment or DDL still to do, the ts up to which the table is complete without it.
    pub outstanding: Vec<Tso>,
    /// Set while it is being written.
    pub last_progress: Option<Instant>,
}

/// How the writing of one unit has gone since its last stride.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stride {
    /// Every outcome before this place is on the target.
    pub watermark: u64,
    /// Newly committed, and committed in all.
    pub outcomes: u64,
    pub written: u64,
    pub rows_put: u64,
    pub rows_removed: u64,
    /// The first place, and the end, of a batch whose inserts wait for a second pass.
    pub put_off: Option<(u64, u64)>,
    /// No batch is left, but those put off.
    pub is_last: bool,
}

/// What an assisting replica has counted since its last pulse.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Pulse {
    pub bytes_read: u64,
    changes: u64,
    work: u64,
    expected_work: u64,
    warnings: Vec<String>,
    /// These two are as they are now.
    retries: u64,
    pub faults: Vec<String>,
}

impl Progress {
    pub fn new(quota: Quota) -> Self {
        let state = ProgressState {
            phase: Phase::Waiting,
            phase_began: Instant::now(),
            phase_work: 0,
            time_left: TimeLeft::default(),
            bytes_total: 0,
            stop: None,
            tables: Vec::new(),
            running_ddl: None,
            due_ddls: 0,
            shares: Vec::new(),
            holders: HashMap::new(),
            far_faults: Vec::new(),
            noted: HashSet::new(),
            report: Report::default(),
        };
        let (faults, bytes_read, changes, work) = Default::default();
        Self(Arc::new(Counters { quota, faults, bytes_read, changes, work, state: Mutex::new(state) }))
    }

    pub fn quota(&self) -> &Quota {
        &self.0.quota
    }

    pub fn faults(&self) -> &Faults {
        &self.0.faults
    }

    pub fn snapshot(&self) -> Snapshot {
        let Counters { quota, faults, bytes_read, changes, work, state } = &*self.0;
        let mut state = lock(state);
        let (seconds, work, all) =
            (state.phase_began.elapsed().as_secs_f64().max(0.001), work.load(Relaxed), state.phase_work);
        let eta_seconds = state.time_left.estimate(seconds, work, all);
        let (report, stop) = (&state.report, state.stop.unwrap_or_default());
        let checkpoint = |table: &TableState| table.outstanding.iter().copied().min().unwrap_or(stop);
        let sum = |of: fn(&TableState) -> u64| state.tables.iter().map(of).sum::<u64>();
        let mut tables: Vec<&TableState> = state.tables.iter().filter(|table| !table.report.name.is_schema()).collect();
        let (tables_total, tables_done) =
            (tables.len(), tables.iter().filter(|table| table.outstanding.is_empty()).count());
        let urgency =
            |table: &&TableState| (table.last_progress.is_none(), table.applied as i64 - table.report.changes as i64);
        if tables.len() > SHOWN {
            tables.select_nth_unstable_by_key(SHOWN, urgency);
            tables.truncate(SHOWN);
        }
        tables.sort_by_key(urgency);
        let stalled = tables.iter().filter_map(|table| {
            let idle = table.last_progress.map(|at| at.elapsed()).filter(|idle| *idle > STALLED_AFTER)?;
            Some(format!("{} has made no progress for {} minutes", table.report.name, idle.as_secs() / 60))
        });
        let finished = |ddl: &&DdlReport| ddl.outcome != DdlOutcome::Pending;
        let claimed = matches!(state.phase, Phase::Writing | Phase::Verifying) || report.target_state.is_written();
        Snapshot {
            phase: state.phase,
            work,
            bytes_read: bytes_read.load(Relaxed),
            bytes_total: state.bytes_total,
            applied_rows: sum(|table| table.applied),
            total_rows: sum(|table| table.report.changes),
            rows_written: sum(|table| table.report.rows_written + table.report.rows_deleted),
            applied_ddls: report.ddls.iter().take(state.due_ddls).filter(finished).count() as u64,
            total_ddls: state.due_ddls as u64,
            running_ddl: state.running_ddl.map(|(at, since)| RunningDdl {
                commit_ts: report.ddls[at].commit_ts,
                sql: report.ddls[at].sql.clone(),
                age_seconds: since.elapsed().as_secs_f64(),
            }),
            checkpoint: match claimed {
                _ if report.binlog.is_some() => None,
                true => state.tables.iter().map(checkpoint).min().or(state.stop),
                false => report.range.map(|range| range.checkpoint),
            },
            range: report.range,
            stop: state.stop,
            warnings: faults
                .current()
                .into_iter()
                .chain(state.far_faults.iter().cloned())
                .chain(stalled)
                .chain(report.warnings.iter().cloned())
                .take(SHOWN)
                .collect(),
            tables: (tables.iter().map(|table| TableProgress {
                name: table.report.name.clone(),
                applied_rows: table.applied,
                total_rows: table.report.changes,
                rows_written: table.report.rows_written + table.report.rows_deleted,
                checkpoint: checkpoint(table),
                holders: state.holders.get(&table.report.name).cloned().unwrap_or_default(),
            }))
            .collect(),
            tables_done: tables_done as u64,
            tables_total: tables_total as u64,
            rows_per_second: changes.load(Relaxed) as f64 / seconds,
            eta_seconds,
            quota_limit: quota.limit(),
            quota_used: quota.used(),
            quota_peak: quota.peak(),
            retries: faults.count(),
            target_state: report.target_state,
            binlog: report.binlog.clone(),
            shares: state.shares.clone(),
        }
    }

    /// Complete once the job has ended, whatever its outcome.
    pub fn report(&self) -> Report {
        let state = lock(&self.0.state);
        let tables =
            state.tables.iter().filter(|table| !table.report.name.is_schema()).map(|table| table.report.clone());
        Report { tables: tables.collect(), ..state.report.clone() }
    }

    /// Starts a phase that has `work` to do, and returns its span.
    pub fn enter(&self, phase: Phase, work: u64) -> tracing::Span {
        self.leave_phase();
        let mut state = lock(&self.0.state);
        (state.phase, state.phase_work) = (phase, work);
        tracing::info_span!("phase", phase = ?phase)
    }

    /// Books the time of the current phase, which stays the one that the job shows.
    pub fn leave_phase(&self) {
        let mut state = lock(&self.0.state);
        let (phase, seconds) = (state.phase, state.phase_began.elapsed().as_secs_f64());
        match state.report.phases.iter_mut().find(|time| time.phase == phase) {
            Some(time) => time.seconds += seconds,
            None if matches!(phase, Phase::Waiting | Phase::Done) => {}
            None => state.report.phases.push(PhaseTime { phase, seconds }),
        }
        (state.phase_began, state.running_ddl, state.time_left) = (Instant::now(), None, TimeLeft::default());
        state.tables.iter_mut().for_each(|table| table.last_progress = None);
        self.0.changes.store(0, Relaxed);
        self.0.work.store(0, Relaxed);
    }

    pub fn expect_work(&self, more: u64) {
        lock(&self.0.state).phase_work += more;
    }

    pub fn advance(&self, work: u64, changes: u64) {
        self.0.work.fetch_add(work, Relaxed);
        self.0.changes.fetch_add(changes, Relaxed);
    }

    pub fn read(&self, bytes: u64, records: u64) {
        self.0.bytes_read.fetch_add(bytes, Relaxed);
        self.advance(bytes, records);
    }

    /// Also forgets what an earlier attempt read.
    pub fn begin_log(&self, log: &str, range: Range, stop: Tso, bytes: u64) {
        let mut state = lock(&self.0.state);
        (state.report.log, state.report.range, state.stop, state.bytes_total) =
            (log.to_owned(), Some(range), Some(stop), bytes);
        self.0.bytes_read.store(0, Relaxed);
    }

    /// As `begin_log`, for a binlog.
    pub fn begin_binlog(&self, log: &str, stretch: Stretch, bytes: u64) {
        let mut state = lock(&self.0.state);
        (state.report.log, state.report.binlog, state.bytes_total) = (log.to_owned(), Some(stretch), bytes);
        self.0.bytes_read.store(0, Relaxed);
    }

    /// The stop point has been found, and the log beyond it will not be read.
    pub fn end_reading(&self) {
        lock(&self.0.state).bytes_total = self.0.bytes_read.load(Relaxed);
    }

    pub fn expect_bytes(&self, bytes: u64) {
        lock(&self.0.state).bytes_total = bytes;
    }

    /// `tables` are in the order of their names.
    pub fn begin_work(&self, tables: Vec<TableState>, mut ddls: Vec<DdlReport>, due_ddls: usize) {
        ddls.iter_mut().skip(due_ddls).for_each(|ddl| ddl.is_after_stop = true);
        let mut state = lock(&self.0.state);
        (state.tables, state.report.ddls, state.due_ddls) = (tables, ddls, due_ddls);
    }

    /// Does nothing for a table that the job does not list.
    pub fn table(&self, name: &TableName, edit: impl FnOnce(&mut TableState)) {
        let tables = &mut lock(&self.0.state).tables;
        if let Ok(at) = tables.binary_search_by(|table| table.report.name.cmp(name)) {
            edit(&mut tables[at]);
        }
    }

    /// Books a batch that covers that many log changes.
    pub fn wrote(&self, name: &TableName, stride: &Stride, changes: u64) {
        self.advance(stride.outcomes, changes);
        self.table(name, |table| {
            table.applied += changes;
            table.report.rows_written += stride.rows_put;
            table.report.rows_deleted += stride.rows_removed;
            table.last_progress = (!stride.is_last).then(Instant::now);
        });
    }

    /// In one step, so that no snapshot has holders and shares that disagree. `None` keeps the holders.
    pub fn show_workers(
        &self,
        shares: Vec<Share>,
        holders: Option<HashMap<TableName, Vec<String>>>,
        faults: Vec<String>,
    ) {
        let mut state = lock(&self.0.state);
        (state.shares, state.far_faults) = (shares, faults);
        if let Some(holders) = holders {
            state.holders = holders;
        }
    }

    /// Takes out what has been counted, for a replica that assists another.
    pub fn take_pulse(&self) -> Pulse {
        let Counters { faults, bytes_read, changes, work, state, .. } = &*self.0;
        let mut state = lock(state);
        Pulse {
            bytes_read: bytes_read.swap(0, Relaxed),
            changes: changes.swap(0, Relaxed),
            work: work.swap(0, Relaxed),
            expected_work: std::mem::take(&mut state.phase_work),
            retries: faults.count(),
            warnings: std::mem::take(&mut state.report.warnings),
            faults: faults.current(),
        }
    }

    /// `before` is the same replica's last pulse.
    pub fn add_pulse(&self, pulse: &Pulse, before: &Pulse) {
        self.0.bytes_read.fetch_add(pulse.bytes_read, Relaxed);
        self.advance(pulse.work, pulse.changes);
        self.expect_work(pulse.expected_work);
        self.0.faults.add(pulse.retries.saturating_sub(before.retries));
        pulse.warnings.iter().for_each(|warning| self.warn(warning.clone()));
    }

    /// These bytes of the log have to be read again.
    pub fn unread(&self, bytes: u64) {
        for counter in [&self.0.bytes_read, &self.0.work] {
            let _ = counter.fetch_update(Relaxed, Relaxed, |count| Some(count.saturating_sub(bytes)));
        }
    }

    pub fn running_ddl(&self, at: Option<usize>) {
        lock(&self.0.state).running_ddl = at.map(|at| (at, Instant::now()));
    }

    pub fn edit(&self, edit: impl FnOnce(&mut Report)) {
        edit(&mut lock(&self.0.state).report);
    }

    pub fn warn(&self, warning: String) {
        self.note(warning, |report| &mut report.warnings);
    }

    pub fn overridden(&self, line: String) {
        self.note(line, |report| &mut report.overridden);
    }

    /// Names something that the result depends on and that no input could show.
    pub fn not_checked(&self, line: String) {
        self.note(line, |report| &mut report.not_checked);
    }

    pub fn skipped(&self, line: String) {
        self.note(line, |report| &mut report.skipped);
    }

    /// For a try that begins anew, and so may leave out other things.
    pub fn forget_skipped(&self) {
        let ProgressState { noted, report, .. } = &mut *lock(&self.0.state);
        for line in report.skipped.drain(..) {
            noted.remove(&line);
        }
    }

    fn note(&self, line: String, list: impl FnOnce(&mut Report) -> &mut Vec<String>) {
        let line = redact::message(&line);
        let ProgressState { noted, report, .. } = &mut *lock(&self.0.state);
        let list = list(report);
        if list.len() == WARNINGS_KEPT {
            list.push("and more, which are not listed".to_owned());
        } else if list.len() < WARNINGS_KEPT && noted.insert(line.clone()) {
            list.push(line);
        }
    }
}

impl Pulse {
    /// Whether nothing has been counted.
    pub fn is_still(&self) -> bool {
        self.bytes_read + self.changes + self.work + self.expected_work == 0 && self.warnings.is_empty()
    }
}

impl TableState {
    pub fn finish(&mut self, outstanding: Tso) {
        if let Some(at) = self.outstanding.iter().position(|&ts| ts == outstanding) {
            self.outstanding.swap_remove(at);
        }
        self.last_progress = None;
    }
}

impl Observer for Progress {
    fn read(&self, bytes: u64, records: u64) {
        self.read(bytes, records);
    }

    fn warn(&self, warning: String) {
        self.warn(warning);
    }
}
