//! Builds answers. Each message stays well under the 4 MiB that gRPC clients take by default, whatever the log holds.

use std::mem::take;

use jiff::Timestamp;
use prost::Message;

use super::{advice, cut, pb, text};
use crate::daemon::{Job, Replica, State};
use crate::error::{Class, Error, Remedy};
use crate::model::binlog::{Point, Start};
use crate::model::options::JobKind;
use crate::model::report::{DdlOutcome, DdlReport, Report, TableReport};
use crate::model::snapshot::{Phase, Stretch, TargetState};
use crate::model::{Position, Range, TableName, Tso};
use crate::recover::Seal;

/// The most entries of a list, and bytes of a line, in a snapshot.
pub(super) const BRIEF_LIST: usize = 100;
pub(super) const BRIEF_LINE: usize = 2048;
pub(super) const PART_BYTES: usize = 256 << 10;

/// Whether the reader may see the row values of a verification.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rows {
    Shown,
    Hidden,
}

pub fn time(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }.normalized()
}

pub fn position(tso: Tso) -> pb::Position {
    pb::Position { tso: Some(tso.0), time: Some(time(tso.time())), ..Default::default() }
}

pub fn range(range: Range) -> pb::Range {
    pb::Range { checkpoint: Some(position(range.checkpoint)), resolved: Some(position(range.resolved)) }
}

/// In the one form that it was given in.
pub fn named(position: &Position) -> pb::Position {
    match position {
        Position::Tso(tso) => pb::Position { tso: Some(tso.0), ..Default::default() },
        Position::Time(at) => pb::Position { time: Some(time(*at)), ..Default::default() },
        Position::Gtids(_) => pb::Position { gtid_set: position.to_string(), ..Default::default() },
        Position::Place { file, offset } => pb::Position { file: file.clone(), offset: *offset, ..Default::default() },
    }
}

pub fn start(start: Start) -> pb::Position {
    let (file, offset) = start.place.unwrap_or_default();
    let gtid_set = start.gtids.map(|gtids| Position::Gtids(gtids).to_string()).unwrap_or_default();
    pb::Position { gtid_set, file, offset, ..Default::default() }
}

pub(super) fn point(point: &Point) -> pb::Position {
    let Point { gtids, file, offset, time: at } = point;
    pb::Position {
        tso: None,
        time: at.map(time),
        gtid_set: gtids.to_string(),
        file: file.name.clone(),
        offset: *offset,
    }
}

fn stretch(stretch: &Stretch) -> pb::Range {
    pb::Range { checkpoint: Some(point(&stretch.from)), resolved: stretch.stop.as_ref().map(point) }
}

/// A binlog's DDL, with the number that `skip_ddls` calls it by. That tells only the second.
pub(super) fn numbered(number: Tso, place: Option<&Point>) -> pb::Position {
    let second =
        || pb::Position { time: Some(prost_types::Timestamp { nanos: 0, ..time(number.time()) }), ..position(number) };
    pb::Position { tso: Some(number.0), ..place.map_or_else(second, point) }
}

pub(super) fn name(name: &TableName) -> pb::TableName {
    pb::TableName { schema: name.schema.clone(), table: name.table.clone() }
}

pub fn phase(phase: Phase) -> pb::Phase {
    match phase {
        Phase::Waiting => pb::Phase::Waiting,
        Phase::Planning => pb::Phase::Planning,
        Phase::Reading => pb::Phase::Reading,
        Phase::Folding => pb::Phase::Folding,
        Phase::Preflight => pb::Phase::Preflight,
        Phase::Writing => pb::Phase::Writing,
        Phase::Verifying => pb::Phase::Verifying,
        Phase::Done => pb::Phase::Done,
    }
}

pub fn target_state(state: TargetState) -> pb::TargetState {
    match state {
        TargetState::NotLookedAt => pb::TargetState::NotLookedAt,
        TargetState::Untouched => pb::TargetState::Untouched,
        TargetState::Partial => pb::TargetState::Partial,
        TargetState::Consistent => pb::TargetState::Consistent,
    }
}

/// With at most `most_others` of the further problems.
pub fn error(error: &Error, most_others: usize) -> pb::Error {
    let kind = match error.code.class() {
        Class::Refusal => pb::ErrorKind::Refusal,
        Class::Retryable => pb::ErrorKind::Retryable,
        Class::Verification => pb::ErrorKind::Verification,
    };
    let remedies = error.remedies.iter().take(BRIEF_LIST).cloned();
    pb::Error {
        code: error.code.name(),
        cause: cut(&error.cause, 4 * BRIEF_LINE),
        next_step: cut(&error.next_step, BRIEF_LINE),
        kind: kind.into(),
        field: error.field.clone().unwrap_or_default(),
        remedies: remedies
            .map(|Remedy { meaning, flag, json, call, input }| pb::Remedy { meaning, flag, json, call, input })
            .collect(),
        others: error.others.iter().take(most_others).map(|other| self::error(other, 0)).collect(),
        others_omitted: error.others.len().saturating_sub(most_others) as u64,
        call: String::new(),
    }
}

/// A job without its lists.
pub fn listed(job: &Job) -> pb::Job {
    let (progress, binlog) = (&job.progress, job.progress.binlog.as_ref());
    let state = match job.state {
        State::Queued => pb::JobState::Queued,
        State::Running => pb::JobState::Running,
        State::Succeeded => pb::JobState::Succeeded,
        State::Failed => pb::JobState::Failed,
        State::Cancelled => pb::JobState::Cancelled,
        State::Interrupted => pb::JobState::Interrupted,
        State::NeedsInput => pb::JobState::NeedsInput,
    };
    let mode = match job.kind {
        JobKind::Apply => pb::JobMode::Apply,
        JobKind::DryRun => pb::JobMode::DryRun,
        JobKind::Verify => pb::JobMode::Verify,
        JobKind::Backup => pb::JobMode::Backup,
        JobKind::Restore => pb::JobMode::Restore,
        JobKind::Drill => pb::JobMode::Drill,
        JobKind::UndoPreview => pb::JobMode::UndoPreview,
        JobKind::Undo => pb::JobMode::Undo,
    };
    pb::Job {
        job_id: job.id.clone(),
        state: state.into(),
        phase: phase(progress.phase).into(),
        target_state: target_state(progress.target_state).into(),
        error: job.error.as_ref().map(|fault| advice::for_job(fault, 0)),
        storage: cut(&job.storage, BRIEF_LINE),
        target: cut(&job.target, BRIEF_LINE),
        source: cut(&job.source, BRIEF_LINE),
        mode: mode.into(),
        labels: job.labels.clone(),
        created_by: job.created_by.clone(),
        create_time: Some(time(job.created_at)),
        start_time: job.started_at.map(time),
        end_time: job.ended_at.map(time),
        attempts: job.attempts,
        interruptions: job.interruptions,
        range: binlog.map(stretch).or(progress.range.map(range)),
        stop: binlog.map_or(progress.stop.map(position), |binlog| binlog.stop.as_ref().map(point)),
        checkpoint: binlog.map(|binlog| point(&binlog.checkpoint)).or(progress.checkpoint.map(position)),
        bytes_read: progress.bytes_read,
        bytes_total: progress.bytes_total,
        applied_rows: progress.applied_rows,
        total_rows: progress.total_rows,
        rows_written: progress.rows_written,
        applied_ddls: progress.applied_ddls,
        total_ddls: progress.total_ddls,
        running_ddl: progress.running_ddl.as_ref().map(|ddl| pb::RunningDdl {
            position: Some(if binlog.is_some() { numbered(ddl.commit_ts, None) } else { position(ddl.commit_ts) }),
            sql: cut(&ddl.sql, BRIEF_LINE),
            age_seconds: ddl.age_seconds,
        }),
        tables_done: progress.tables_done,
        tables_total: progress.tables_total,
        rows_per_second: progress.rows_per_second,
        eta_seconds: progress.eta_seconds,
        quota_limit_bytes: progress.quota_limit,
        quota_used_bytes: progress.quota_used,
        quota_peak_bytes: progress.quota_peak,
        retries: progress.retries,
        max_rows_per_second: job.max_rows_per_second,
        seal: job.seal.as_ref().map(|seal| pb::JobSeal {
            sealed_by: seal.by.clone(),
            reason: cut(&seal.reason, BRIEF_LINE),
            seal_time: Some(time(seal.at)),
            unfinished_tables: seal.unfinished_tables,
        }),
        owner: job.owner.clone(),
        already_existed: false,
        shares: Vec::new(),
        tables: Vec::new(),
        warnings: Vec::new(),
        report: None,
    }
}

pub fn snapshot(job: &Job, rows: Rows) -> pb::Job {
    let tables = job.progress.tables.iter().map(|table| pb::TableProgress {
        name: Some(name(&table.name)),
        applied_rows: table.applied_rows,
        total_rows: table.total_rows,
        rows_written: table.rows_written,
        checkpoint: job.progress.binlog.is_none().then(|| position(table.checkpoint)),
        holders: table.holders.clone(),
    });
    let shares = job.progress.shares.iter().map(|share| pb::Share {
        replica: share.replica.clone(),
        log_bytes: share.log_bytes,
        tables: share.tables,
        bytes: share.bytes,
        bytes_left: share.bytes_left,
        rows_written: share.rows_written,
    });
    pb::Job {
        error: job.error.as_ref().map(|fault| advice::for_job(fault, BRIEF_LIST)),
        shares: shares.collect(),
        tables: tables.collect(),
        warnings: job.progress.warnings.iter().map(|warning| cut(warning, BRIEF_LINE)).collect(),
        report: job.report.as_deref().map(|whole| brief_report(whole, rows)),
        ..listed(job)
    }
}

pub fn replica(replica: Replica) -> pb::Replica {
    pb::Replica {
        name: replica.name,
        version: replica.version,
        start_time: Some(time(replica.started_at)),
        seen_time: Some(time(replica.seen_at)),
        stopping: replica.stopping,
        memory_limit_bytes: replica.memory_limit,
        memory_reserved_bytes: replica.memory_reserved,
        jobs: replica.jobs,
        assisting: replica.assisting,
        relays: replica.relays,
    }
}

pub fn table(table: &TableReport, rows: Rows) -> pb::TableReport {
    pb::TableReport {
        name: Some(name(&table.name)),
        changes: table.changes,
        rows_written: table.rows_written,
        rows_deleted: table.rows_deleted,
        ddls: table.ddls,
        dependent_rows: if rows == Rows::Shown { table.dependent_rows.clone() } else { Vec::new() },
        verification: table.verification.as_ref().map(|found| pb::Verification {
            equal: found.equal,
            different: found.different,
            missing: found.missing,
            extra: found.extra,
            unverifiable: found.unverifiable,
            partial: found.partial,
            reason: found.reason.clone(),
            examples: if rows == Rows::Shown { found.examples.clone() } else { Vec::new() },
        }),
    }
}

fn ddl(ddl: &DdlReport) -> pb::DdlReport {
    let outcome = match ddl.outcome {
        DdlOutcome::Pending => pb::DdlOutcome::Pending,
        DdlOutcome::Applied => pb::DdlOutcome::Applied,
        DdlOutcome::Replaced => pb::DdlOutcome::Replaced,
        DdlOutcome::AlreadyApplied => pb::DdlOutcome::AlreadyApplied,
        DdlOutcome::Skipped => pb::DdlOutcome::Skipped,
        DdlOutcome::Filtered => pb::DdlOutcome::Filtered,
        DdlOutcome::Missing => pb::DdlOutcome::Missing,
        DdlOutcome::NotChecked => pb::DdlOutcome::NotChecked,
        DdlOutcome::Superseded => pb::DdlOutcome::Superseded,
    };
    pb::DdlReport {
        position: Some(ddl.binlog.as_ref().map_or(position(ddl.commit_ts), |at| numbered(ddl.commit_ts, Some(at)))),
        tables: ddl.tables.iter().map(name).collect(),
        sql: ddl.sql.clone(),
        outcome: outcome.into(),
        rewrites: ddl.rewrites.clone(),
        after_stop: ddl.is_after_stop,
    }
}

/// `most` bounds each list in entries and `budget` in bytes.
fn report_within(report: &Report, rows: Rows, most: usize, budget: usize) -> pb::Report {
    fn some<T: Message>(all: impl Iterator<Item = T>, most: usize, mut budget: usize) -> Vec<T> {
        let fits = |item: &T| budget.checked_sub(item.encoded_len()).map(|left| budget = left).is_some();
        all.take(most).take_while(fits).collect()
    }
    let lines = |lines: &[String]| some(lines.iter().cloned(), most, budget);
    let phases = report.phases.iter().map(|one| pb::PhaseTime { phase: phase(one.phase).into(), seconds: one.seconds });
    let binlog = report.binlog.as_ref();
    let conflicts = report.undo.as_ref().filter(|_| rows == Rows::Shown).map_or(&[][..], |undo| &undo.conflicts);
    let mut answer = pb::Report {
        changefeed: report.log.clone(),
        range: binlog.map(stretch).or(report.range.map(range)),
        reached: binlog.map_or(report.reached.map(position), |binlog| binlog.reached.as_ref().map(point)),
        rejoin_sql: binlog.map(|binlog| binlog.rejoin_sql.clone()).unwrap_or_default(),
        target_state: target_state(report.target_state).into(),
        dry_run: report.dry_run,
        tables: some(report.tables.iter().map(|one| table(one, rows)), most, budget),
        ddls: some(report.ddls.iter().map(ddl), most, budget),
        skipped: lines(&report.skipped),
        overridden: lines(&report.overridden),
        not_checked: lines(&report.not_checked),
        warnings: lines(&report.warnings),
        phases: phases.collect(),
        backup: report.backup.as_ref().map(super::backups::backup),
        deleted_backups: lines(&report.deleted_backups),
        undo: report.undo.as_ref().map(|undo| super::undo::summary(undo, rows, most)),
        conflicts: some(conflicts.iter().map(super::undo::conflict), most, budget),
        // A trigger's text can hold anything.
        follow_up_sql: if rows == Rows::Shown { lines(&report.follow_up) } else { Vec::new() },
        ..Default::default()
    };
    answer.truncated = answer.tables.len() < report.tables.len()
        || answer.ddls.len() < report.ddls.len()
        || answer.skipped.len() < report.skipped.len()
        || answer.overridden.len() < report.overridden.len()
        || answer.not_checked.len() < report.not_checked.len()
        || rows == Rows::Shown && answer.follow_up_sql.len() < report.follow_up.len()
        || answer.conflicts.len() < conflicts.len()
        || answer.warnings.len() < report.warnings.len();
    answer.text = text::report(&answer);
    answer
}

pub fn report(report: &Report, rows: Rows) -> pb::Report {
    report_within(report, rows, usize::MAX, usize::MAX)
}

fn brief_report(report: &Report, rows: Rows) -> pb::Report {
    report_within(report, rows, BRIEF_LIST, PART_BYTES / 2)
}

/// Runs of `items` that each fit a message.
pub fn runs<T: Message>(items: Vec<T>) -> Vec<Vec<T>> {
    let (mut runs, mut bytes) = (Vec::<Vec<T>>::new(), 0);
    for item in items {
        bytes += item.encoded_len();
        match runs.last_mut() {
            Some(run) if bytes <= PART_BYTES => run.push(item),
            _ => {
                bytes = item.encoded_len();
                runs.push(vec![item]);
            }
        }
    }
    runs
}

/// One message if the report is small.
pub fn report_parts(mut head: pb::Report) -> Vec<pb::Report> {
    if head.encoded_len() <= PART_BYTES {
        return vec![head];
    }
    let empty = pb::Report::default;
    let mut parts = Vec::new();
    parts.extend(runs(take(&mut head.tables)).into_iter().map(|tables| pb::Report { tables, ..empty() }));
    parts.extend(runs(take(&mut head.ddls)).into_iter().map(|ddls| pb::Report { ddls, ..empty() }));
    parts.extend(runs(take(&mut head.skipped)).into_iter().map(|skipped| pb::Report { skipped, ..empty() }));
    parts.extend(runs(take(&mut head.overridden)).into_iter().map(|overridden| pb::Report { overridden, ..empty() }));
    parts.extend(runs(take(&mut head.conflicts)).into_iter().map(|conflicts| pb::Report { conflicts, ..empty() }));
    let not_checked = runs(take(&mut head.not_checked));
    parts.extend(not_checked.into_iter().map(|not_checked| pb::Report { not_checked, ..empty() }));
    parts.extend(runs(take(&mut head.warnings)).into_iter().map(|warnings| pb::Report { warnings, ..empty() }));
    let lines = take(&mut head.text).split_inclusive('\n').map(str::to_owned).collect();
    parts.extend(runs(lines).into_iter().map(|lines| pb::Report { text: lines.concat(), ..empty() }));
    parts.insert(0, head);
    parts
}

pub fn seal(seal: Seal) -> pb::SealResponse {
    let Seal { by, reason, at, unfinished_tables } = seal;
    pb::SealResponse { sealed_by: by, reason, seal_time: Some(time(at)), unfinished_tables, warning: String::new() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::report::Verification;

    fn large() -> Report {
        let verification = Some(Verification { different: 1, examples: vec!["hunter2".into()], ..Default::default() });
        let table = |n| TableReport {
            name: TableName::new("shop", format!("t{n}")),
            verification: verification.clone(),
            ..Default::default()
        };
        let ddls = vec![DdlReport { sql: "x".repeat(4000), ..Default::default() }; 2000];
        let range = Some(Range { checkpoint: Tso(1), resolved: Tso(2) });
        Report { range, tables: (0..20_000).map(table).collect(), ddls, ..Default::default() }
    }

    #[test]
    fn a_snapshot_is_bounded_and_hides_rows_from_a_viewer() {
        let job = Job { report: Some(large().into()), ..Job::default() };
        let hidden = snapshot(&job, Rows::Hidden);
        assert!(hidden.encoded_len() < 1 << 20 && hidden.report.as_ref().unwrap().truncated);
        assert!(!format!("{hidden:?}").contains("hunter2"));
        assert!(snapshot(&job, Rows::Shown).report.unwrap().text.contains("hunter2"));
    }

    #[test]
    fn the_parts_of_a_report_add_up_to_it() {
        let whole = report(&large(), Rows::Shown);
        let (mut merged, mut text) = (pb::Report::default(), String::new());
        for part in report_parts(whole.clone()) {
            assert!(part.encoded_len() < 1 << 20);
            text += &part.text;
            merged.merge(&*part.encode_to_vec()).unwrap();
        }
        assert!(pb::Report { text, ..merged } == whole);
    }
}
