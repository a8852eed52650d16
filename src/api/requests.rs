//! Reads requests. An error names the field, and never repeats a value that could be a misplaced password.

pub mod backup;

use std::time::Duration;

use jiff::Timestamp;
use secrecy::SecretString;

use super::pb;
use crate::daemon::{Spec, State};
use crate::distributed::channel::Reassignment;
use crate::error::{Error, Result};
use crate::model::binlog::Start;
use crate::model::options::{JobKind, Options};
use crate::model::overrides::Override;
use crate::model::{Position, TableName, Tso};
use crate::quota::MIN_JOB_QUOTA;
use crate::recover::{InspectRequest, LogRequest};
use crate::settings::units::{format_size, parse_duration, parse_size};

/// Someone is waiting for the answer, so a look at a log gives up far sooner than a job.
pub const LOOKUP_DEADLINE: Duration = Duration::from_secs(15);
const LONGEST_LOOKUP_DEADLINE: Duration = Duration::from_secs(60);
const MOST_LARGEST: u32 = 1000;
const MOST_REPLICAS: u32 = 100;
/// Longer than any name of a schema, a table or a replica.
const MOST_NAME_BYTES: usize = 512;

pub fn given(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn spec(request: pb::StartApplyRequest) -> Result<Spec> {
    let pb::StartApplyRequest {
        job_id: _,
        storage,
        sink_uri,
        target,
        labels,
        dry_run,
        verify_only,
        changefeed,
        from,
        from_record,
        from_backup,
        until,
        before,
        filter,
        config,
        skip_gtids,
        skip_ddls,
        replace_ddls,
        overrides,
        accounts,
        verify,
        show_rows,
        no_ledger,
        no_target_binlog,
        syncpoint,
        cluster_id,
        max_rows_per_second,
        retry_deadline,
        memory_limit,
        tmp_dir,
        replicas,
        time_zone,
        validate_only: _,
    } = request;
    let options = Options {
        changefeed: given(changefeed),
        until: until.map(|until| position("until", until)).transpose()?,
        before: before.map(|before| position("before", before)).transpose()?,
        skip_gtids: skip_gtids.into_iter().map(skipped).collect::<Result<_>>()?,
        filter: rules(filter)?,
        config: given(config),
        overrides: overrides.iter().map(|text| guard_override(text)).collect::<Result<_>>()?,
        skip_ddls: skip_ddls.into_iter().map(Tso).collect(),
        replace_ddls: replace_ddls.into_iter().map(|(ts, sql)| (Tso(ts), sql)).collect(),
        accounts,
        verify,
        show_rows,
        no_ledger,
        no_target_binlog,
        syncpoint,
        cluster_id: given(cluster_id),
        time_zone: given(time_zone),
        max_rows_per_second: Some(max_rows_per_second).filter(|rows| *rows > 0),
        retry_deadline: self::retry_deadline(&retry_deadline)?,
        memory_limit: self::memory_limit(&memory_limit)?,
        tmp_dir: given(tmp_dir).map(Into::into),
        // Both spellings of "alone" make the same request.
        replicas: self::replicas(replicas)?.filter(|count| *count > 1),
        from: start(from, from_record, &from_backup)?,
        from_backup: given(from_backup),
        backup: None,
        into: None,
        skip_accounts: false,
        keep: None,
        transactions: Vec::new(),
        since: None,
        script: None,
    };
    let kind = match (dry_run, verify_only) {
        (true, true) => return Err(Error::invalid("verify_only", "cannot be combined with dry_run")),
        (true, false) => JobKind::DryRun,
        (false, true) => JobKind::Verify,
        (false, false) => JobKind::Apply,
    };
    Ok(Spec { kind, storage, sink_uri, target, labels, options, ..Spec::default() })
}

/// The start request that has these fields and no others. Those of a restore are left out.
pub fn as_start(request: pb::ResumeRequest) -> pb::StartApplyRequest {
    #[rustfmt::skip]
    let pb::ResumeRequest {
        job_id, changefeed, until, before, filter, skip_gtids, skip_ddls, replace_ddls, overrides, no_ledger,
        cluster_id, max_rows_per_second, retry_deadline, memory_limit, tmp_dir, replicas, from, from_backup,
        from_record, time_zone, show_rows, backup: _, into: _, skip_accounts: _,
    } = request;
    pb::StartApplyRequest {
        job_id,
        changefeed,
        until,
        before,
        filter,
        skip_gtids,
        skip_ddls,
        replace_ddls,
        overrides,
        no_ledger,
        cluster_id,
        max_rows_per_second: max_rows_per_second.unwrap_or_default(),
        retry_deadline,
        memory_limit,
        tmp_dir,
        replicas,
        from,
        from_backup,
        from_record,
        time_zone,
        show_rows,
        ..Default::default()
    }
}

/// What a resume changes. Unlike in a start, a rate of 0 and one replica say something here.
pub fn amendment(request: pb::ResumeRequest) -> Result<Options> {
    let (max_rows_per_second, count) = (request.max_rows_per_second, request.replicas);
    let (backup, into, skip_accounts) =
        (given(request.backup.clone()), given(request.into.clone()), request.skip_accounts);
    let options = spec(as_start(request))?.options;
    Ok(Options { max_rows_per_second, backup, into, skip_accounts, replicas: replicas(count)?, ..options })
}

fn guard_override(text: &str) -> Result<Override> {
    if text.contains("://") {
        return Err(Error::invalid("overrides", "holds a URI"));
    }
    text.parse().map_err(|cause| Error::invalid("overrides", cause))
}

fn replicas(count: u32) -> Result<Option<u32>> {
    match count {
        0 => Ok(None),
        1..=MOST_REPLICAS => Ok(Some(count)),
        _ => Err(Error::invalid("replicas", format_args!("must be at most {MOST_REPLICAS}"))),
    }
}

pub fn table_move(request: pb::MoveTableRequest) -> Result<Reassignment> {
    let name = |field, name: String| match name.len() {
        0 => Err(Error::invalid(field, "is required")),
        // A refusal repeats the name.
        1..=MOST_NAME_BYTES if !name.contains("://") => Ok(name),
        _ => Err(Error::invalid(field, "is not a name")),
    };
    let table = TableName { schema: name("schema", request.schema)?, table: name("table", request.table)? };
    Ok(Reassignment::Move { table, to: name("replica", request.replica)? })
}

pub fn memory_limit(text: &str) -> Result<Option<u64>> {
    if text.is_empty() {
        return Ok(None);
    }
    match parse_size(text).map_err(|cause| Error::invalid("memory_limit", cause))? {
        bytes if bytes >= MIN_JOB_QUOTA => Ok(Some(bytes)),
        _ => Err(Error::invalid("memory_limit", format_args!("must be at least {}", format_size(MIN_JOB_QUOTA)))),
    }
}

pub fn retry_deadline(text: &str) -> Result<Option<Duration>> {
    let parse = || parse_duration(text).map_err(|cause| Error::invalid("retry_deadline", cause));
    (!text.is_empty()).then(parse).transpose()
}

pub fn lookup(storage: SecretString, changefeed: String, deadline: &str) -> Result<LogRequest> {
    match retry_deadline(deadline)?.unwrap_or(LOOKUP_DEADLINE) {
        deadline if deadline > LONGEST_LOOKUP_DEADLINE => Err(Error::invalid("retry_deadline", "must be at most 1m")),
        retry_deadline => Ok(LogRequest { storage, changefeed: given(changefeed), retry_deadline }),
    }
}

/// Without the backup, which the caller has to read.
pub fn inspection(log: LogRequest, request: pb::InspectRequest) -> Result<InspectRequest> {
    if request.largest.is_some_and(|largest| largest > MOST_LARGEST) {
        return Err(Error::invalid("largest", format_args!("must be at most {MOST_LARGEST}")));
    }
    Ok(InspectRequest {
        log,
        filter: rules(request.filter)?,
        since: time("since", request.since)?,
        until: time("until", request.until)?,
        from: start(request.from, request.from_record, &request.from_backup)?,
        largest: request.largest.map(|largest| largest as usize),
    })
}

pub fn rules(rules: Vec<String>) -> Result<Vec<String>> {
    match rules.iter().any(|rule| rule.trim_start().starts_with('@')) {
        true => Err(Error::invalid("filter", "the daemon reads no rule files; send the rules themselves")),
        false => Ok(rules),
    }
}

pub fn time(field: &str, time: Option<prost_types::Timestamp>) -> Result<Option<Timestamp>> {
    let valid =
        |time: prost_types::Timestamp| Timestamp::new(time.seconds, time.nanos).ok().filter(|_| time.nanos >= 0);
    time.map(|time| valid(time).ok_or_else(|| Error::invalid(field, "time is out of range"))).transpose()
}

/// The GTID set and the place, of those that are given. No error repeats a field, which could hold anything.
fn binlog_forms(field: &str, position: &pb::Position) -> Result<(Option<Position>, Option<Position>)> {
    let wrong = |cause| Error::invalid(field, cause);
    let gtids = given(position.gtid_set.clone()).map(|text| text.parse().map(Position::Gtids)).transpose();
    let gtids = gtids.map_err(|_| wrong("gtid_set is not a GTID set such as UUID:1-57 (MySQL) or 0-1-57 (MariaDB)"))?;
    match (&*position.file, position.offset) {
        ("", 0) => Ok((gtids, None)),
        ("", _) => Err(wrong("offset needs file")),
        (_, 0) => Err(wrong("file needs offset; the first position in a file is 4")),
        (file, offset) => match Position::place(file, offset) {
            None => Err(wrong("file is not the name of a binlog, such as binlog.000042")),
            place => Ok((gtids, place)),
        },
    }
}

fn start(from: Option<pb::Position>, record: Option<pb::BackupRecord>, from_backup: &str) -> Result<Option<Start>> {
    let Some(from) = from else {
        return record.map_or(Ok(None), |_| Err(Error::invalid("from_record", "needs from")));
    };
    if !from_backup.is_empty() {
        return Err(Error::invalid("from_backup", "give from or from_backup, not both"));
    }
    let (gtids, place) = binlog_forms("from", &from)?;
    let mut start = Start::default();
    for form in [gtids, place].into_iter().flatten() {
        match form {
            Position::Gtids(gtids) => start.gtids = Some(gtids),
            Position::Place { file, offset } => start.place = Some((file, offset)),
            Position::Tso(_) | Position::Time(_) => {}
        }
    }
    match start == Start::default() {
        true => Err(Error::invalid("from", "give a GTID set, or a file and an offset; a time is not exact enough")),
        false => Ok(Some(Start { backup: record.map(backup::record).transpose()?, ..start })),
    }
}

fn skipped(given: pb::Position) -> Result<Position> {
    match position("skip_gtids", given)? {
        Position::Gtids(gtids) if gtids.is_empty() => Err(Error::invalid("skip_gtids", "holds an empty GTID set")),
        Position::Tso(_) | Position::Time(_) => {
            Err(Error::invalid("skip_gtids", "give a transaction's GTID, or the file and offset where it begins"))
        }
        exact => Ok(exact),
    }
}

/// Of the forms that an answer gives for a binlog, the GTID set counts, since it outlasts a failover.
pub fn position(field: &str, position: pb::Position) -> Result<Position> {
    let (gtids, place) = binlog_forms(field, &position)?;
    if let Some(exact) = gtids.or(place) {
        return Ok(exact);
    }
    match (position.tso.map(Tso), time(field, position.time)?) {
        (Some(tso), None) => Ok(Position::Tso(tso)),
        (None, Some(time)) => Ok(Position::Time(time)),
        // As an answer gives it.
        (Some(tso), Some(time)) if tso.time() == time => Ok(Position::Tso(tso)),
        (Some(_), Some(_)) => Err(Error::invalid(field, "tso and time name different points; give one")),
        (None, None) => {
            Err(Error::invalid(field, "is empty; give tso or time, or for binlogs gtid_set, or file and offset"))
        }
    }
}

pub fn state(number: i32) -> Result<State> {
    use pb::JobState as Api;
    Ok(match Api::try_from(number).unwrap_or_default() {
        Api::Unspecified => return Err(Error::invalid("states", format_args!("{number} is not a job state"))),
        Api::Queued => State::Queued,
        Api::Running => State::Running,
        Api::Succeeded => State::Succeeded,
        Api::Failed => State::Failed,
        Api::Cancelled => State::Cancelled,
        Api::Interrupted => State::Interrupted,
        Api::NeedsInput => State::NeedsInput,
    })
}

pub fn kind(number: i32) -> Result<JobKind> {
    match pb::JobMode::try_from(number).unwrap_or_default() {
        pb::JobMode::Unspecified => Err(Error::invalid("modes", format_args!("{number} is not a job's mode"))),
        pb::JobMode::Apply => Ok(JobKind::Apply),
        pb::JobMode::DryRun => Ok(JobKind::DryRun),
        pb::JobMode::Verify => Ok(JobKind::Verify),
        pb::JobMode::Backup => Ok(JobKind::Backup),
        pb::JobMode::Restore => Ok(JobKind::Restore),
        pb::JobMode::Drill => Ok(JobKind::Drill),
        pb::JobMode::UndoPreview => Ok(JobKind::UndoPreview),
        pb::JobMode::Undo => Ok(JobKind::Undo),
    }
}

pub fn page_size(wanted: u32, default: usize, most: usize) -> usize {
    if wanted == 0 { default } else { most.min(wanted as usize) }
}

pub fn bad_page_token() -> Error {
    Error::invalid("page_token", "is not the next_page_token of an earlier page")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::answers;

    #[test]
    fn a_position_from_an_answer_can_be_sent_back() {
        let tso = Tso(471271263447285764);
        assert_eq!(position("until", answers::position(tso)), Ok(Position::Tso(tso)));
        let other = pb::Position { tso: Some(1), ..answers::position(tso) };
        assert!(position("until", other).is_err() && position("until", pb::Position::default()).is_err());
        let time = Some(prost_types::Timestamp { seconds: i64::MAX, nanos: -1 });
        assert!(position("until", pb::Position { time, ..Default::default() }).is_err());
    }

    #[test]
    fn of_a_binlog_position_the_gtids_count_first_and_a_start_keeps_both_forms() {
        let place = pb::Position { file: "bin.000002".into(), offset: 4, ..answers::position(Tso(7)) };
        let both = pb::Position { gtid_set: "0-1-5".into(), ..place.clone() };
        assert_eq!(position("before", place).ok(), "bin.000002:4".parse().ok());
        assert_eq!(position("before", both.clone()).ok(), "0-1-5".parse().ok());
        for gtids in ["0-1-5", ""] {
            let from = Start { gtids: gtids.parse().ok(), place: Some(("bin.000002".into(), 4)), backup: None };
            assert_eq!(start(Some(answers::start(from.clone())), None, ""), Ok(Some(from)));
        }
        assert!(start(Some(both), None, "backups").is_err());
    }
}
