//! Reads requests. An error names the field, and never repeats a value that could be a misplaced password.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use secrecy::SecretString;

use super::pb;
use crate::change::{Position, Tso};
use crate::error::{Error, Result};
use crate::jobs::{Choices, Spec, State};
use crate::quota::MIN_JOB_QUOTA;
use crate::recover::LogRequest;
use crate::settings::units::{format_size, parse_duration, parse_size};

/// Someone is waiting for the answer, so a look at a log gives up far sooner than a job.
pub const LOOKUP_DEADLINE: Duration = Duration::from_secs(15);
const LONGEST_LOOKUP_DEADLINE: Duration = Duration::from_secs(60);

fn given(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn spec(request: pb::StartApplyRequest) -> Result<Spec> {
    let choices = choices(pb::ResumeRequest {
        job_id: request.job_id,
        overrides: request.overrides,
        skip_ddls: request.skip_ddls,
        replace_ddls: request.replace_ddls,
        memory_limit: request.memory_limit,
        changefeed: request.changefeed,
        no_ledger: request.no_ledger,
        max_rows_per_second: Some(request.max_rows_per_second).filter(|rows| *rows > 0),
        retry_deadline: request.retry_deadline,
        tmp_dir: request.tmp_dir,
        until: request.until,
        filter: request.filter,
    })?;
    Ok(Spec {
        storage: request.storage,
        sink_uri: request.sink_uri,
        target: request.target,
        labels: request.labels,
        dry_run: request.dry_run,
        verify: request.verify,
        verify_only: request.verify_only,
        show_rows: request.show_rows,
        config: given(request.config),
        syncpoint: request.syncpoint,
        cluster_id: given(request.cluster_id),
        choices,
    })
}

pub fn choices(request: pb::ResumeRequest) -> Result<Choices> {
    if request.filter.iter().any(|rule| rule.trim_start().starts_with('@')) {
        return Err(Error::invalid("filter", "the daemon reads no rule files; send the rules themselves"));
    }
    let overrides = request.overrides.iter().map(|text| match text.contains("://") {
        true => Err(Error::invalid("overrides", "holds a URI")),
        false => text.parse().map_err(|cause| Error::invalid("overrides", cause)),
    });
    Ok(Choices {
        changefeed: given(request.changefeed),
        until: request.until.map(|until| position("until", until)).transpose()?,
        filter: request.filter,
        overrides: overrides.collect::<Result<_>>()?,
        skip_ddls: request.skip_ddls.into_iter().map(Tso).collect(),
        replace_ddls: BTreeMap::from_iter(request.replace_ddls.into_iter().map(|(ts, sql)| (Tso(ts), sql))),
        no_ledger: request.no_ledger,
        max_rows_per_second: request.max_rows_per_second,
        retry_deadline: retry_deadline(&request.retry_deadline)?,
        memory_limit: memory_limit(&request.memory_limit)?,
        tmp_dir: given(request.tmp_dir).map(Into::into),
    })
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

fn position(field: &str, position: pb::Position) -> Result<Position> {
    if !position.gtid_set.is_empty() || !position.file.is_empty() || position.offset != 0 {
        return Err(Error::invalid(field, "a redo log has no GTIDs or binlog positions; give tso or time"));
    }
    let time = position.time.map(|time| {
        let valid = Timestamp::new(time.seconds, time.nanos).ok().filter(|_| time.nanos >= 0);
        valid.ok_or_else(|| Error::invalid(field, "time is out of range"))
    });
    match (position.tso.map(Tso), time.transpose()?) {
        (Some(tso), None) => Ok(Position::Tso(tso)),
        (None, Some(time)) => Ok(Position::Time(time)),
        // As an answer gives it.
        (Some(tso), Some(time)) if tso.time() == time => Ok(Position::Tso(tso)),
        (Some(_), Some(_)) => Err(Error::invalid(field, "tso and time name different points; give one")),
        (None, None) => Err(Error::invalid(field, "is empty; give tso or time")),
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

pub fn page_size(wanted: u32, default: usize, most: usize) -> usize {
    if wanted == 0 { default } else { most.min(wanted as usize) }
}

pub fn bad_page_token() -> Error {
    Error::invalid("page_token", "is not the next_page_token of an earlier page")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::api::answers;

    #[test]
    fn a_position_from_an_answer_can_be_sent_back() {
        let tso = Tso(471271263447285764);
        assert_eq!(position("until", answers::position(tso)), Ok(Position::Tso(tso)));
        let other = pb::Position { tso: Some(1), ..answers::position(tso) };
        assert!(position("until", other).is_err() && position("until", pb::Position::default()).is_err());
        let time = Some(prost_types::Timestamp { seconds: i64::MAX, nanos: -1 });
        assert!(position("until", pb::Position { time, ..Default::default() }).is_err());
    }
}
