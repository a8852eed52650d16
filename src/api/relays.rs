//! Reads the requests of `RelayService`, and builds its answers.

use jiff::Timestamp;

use super::answers::{BRIEF_LINE, BRIEF_LIST, time};
use super::{advice, cut, pb};
use crate::daemon::places::RELAY_PREFIX;
use crate::daemon::relays::{Amendment, RelaySpec, Snapshot, Stage};
use crate::error::{Error, Result};
use crate::relay::{Gap, Migrated, Position, Purge, Purged};
use crate::settings::RelayPlan;

const MOST_PURGED_FILES: usize = 1000;

pub fn spec(request: pb::StartRelayRequest) -> RelaySpec {
    let plan = RelayPlan {
        source: request.source,
        dir: request.dir,
        start: request.start,
        start_file: request.start_file,
        start_gtids: request.start_gtids,
        server_id: Some(request.server_id).filter(|id| *id != 0),
        archive: request.archive,
        archive_lag: request.archive_lag,
        keep: request.keep,
        min_free: request.min_free,
        keep_archived: request.keep_archived,
        fill_gaps: request.fill_gaps,
        labels: request.labels,
    };
    RelaySpec { source_uri: request.source_uri, plan }
}

pub fn amendment(request: pb::ReloadRelayRequest) -> Amendment {
    Amendment {
        source: request.source,
        source_uri: request.source_uri,
        archive: request.archive,
        archive_lag: request.archive_lag,
        keep: request.keep,
        min_free: request.min_free,
        keep_archived: request.keep_archived,
        fill_gaps: request.fill_gaps,
    }
}

pub fn purge(request: &pb::PurgeRelayRequest) -> Result<Purge> {
    match (request.inactive, request.before, request.before_file.as_str()) {
        (true, None, "") => Ok(Purge::Inactive),
        (false, Some(time), "") => Timestamp::new(time.seconds, time.nanos)
            .map(Purge::Before)
            .map_err(|_| Error::invalid("before", "is out of range")),
        (false, None, file) if !file.is_empty() => {
            let (sub_directory, name) = file.split_once('/').map_or((None, file), |(sub, name)| (Some(sub), name));
            match name.contains('/') {
                true => Err(Error::invalid("before_file", "write NAME or SUB_DIRECTORY/NAME")),
                false => Ok(Purge::BeforeFile { sub_directory: sub_directory.map(Into::into), name: name.into() }),
            }
        }
        _ => Err(Error::invalid("inactive", "give one of inactive, before and before_file")),
    }
}

fn stage(stage: Stage) -> i32 {
    i32::from(match stage {
        Stage::Running => pb::RelayStage::Running,
        Stage::Paused => pb::RelayStage::Paused,
        Stage::Stopped => pb::RelayStage::Stopped,
    })
}

fn position(position: Position) -> pb::Position {
    let Position { file, offset, gtids } = position;
    pb::Position { file, offset, gtid_set: gtids.to_string(), ..Default::default() }
}

fn gap(gap: &Gap) -> pb::RelayGap {
    pb::RelayGap {
        sub_directory: gap.sub_directory.clone(),
        reason: cut(&gap.reason, BRIEF_LINE),
        missing_gtids: cut(&gap.missing.to_string(), 4 * BRIEF_LINE),
        missing: cut(&gap.extent, 4 * BRIEF_LINE),
    }
}

pub fn relay(Snapshot { record, status, mut pinned_by, unreadable }: Snapshot) -> pb::Relay {
    pinned_by.truncate(BRIEF_LIST);
    let uploads = status.archive.as_ref();
    let error = record.error.as_ref().or(status.ending.as_ref());
    let health = match record.wanted {
        Stage::Paused | Stage::Stopped => pb::RelayHealth::Idle,
        Stage::Running if status.connected && error.is_none() => pb::RelayHealth::Copying,
        Stage::Running if error.is_some() || status.retry.is_some() => pb::RelayHealth::Failing,
        Stage::Running => pb::RelayHealth::Connecting,
    };
    let obstacle =
        status.obstacle.map(|found| format!("a statement in {} cannot be replayed: {}", found.file, found.reason));
    pb::Relay {
        health: health.into(),
        unreadable: unreadable.unwrap_or_default(),
        obstacle: obstacle.unwrap_or_default(),
        stage: stage(record.stage()),
        wanted_stage: stage(record.wanted),
        error: error.map(|error| advice::for_relay(error, &record.id)),
        source: cut(&record.source, BRIEF_LINE),
        dir: record.dir.display().to_string(),
        storage: format!("{RELAY_PREFIX}{}", record.id),
        relay_id: record.id,
        labels: record.labels,
        created_by: record.created_by,
        create_time: Some(time(record.created_at)),
        declared: record.declared,
        connected: status.connected,
        retry: status.retry.filter(|_| error.is_none()).map(|retry| pb::RelayRetry {
            attempts: retry.attempts,
            reason: cut(&retry.reason, BRIEF_LINE),
            next_attempt_time: Some(time(retry.next_attempt)),
        }),
        source_version: status.source_version,
        source_position: status.source.map(position),
        position: status.relay.map(position),
        sub_directory: status.sub_directory,
        caught_up: status.caught_up,
        lag_bytes: status.lag_bytes,
        lag_seconds: status.lag_seconds,
        recoverable_from: status.recoverable_from.map(time),
        recoverable_until: status.recoverable_until.map(time),
        gaps: status.gaps[status.gaps.len().saturating_sub(BRIEF_LIST)..].iter().map(gap).collect(),
        gaps_total: status.gaps.len() as u64,
        archive: (!record.archive.is_empty()).then(|| pb::RelayArchive {
            storage: cut(&record.archive, BRIEF_LINE),
            lag_bytes: uploads.map(|uploads| uploads.lag_bytes),
            lag_seconds: uploads.map(|uploads| uploads.lag_seconds),
            fault: cut(uploads.and_then(|uploads| uploads.fault.as_deref()).unwrap_or_default(), BRIEF_LINE),
            keep: record.keep_archived,
        }),
        keep: record.keep,
        min_free: record.min_free,
        fill_gaps: record.fill_gaps,
        pinned_by,
        size_bytes: status.disk.used_bytes,
        disk_capacity_bytes: status.disk.capacity_bytes,
        disk_available_bytes: status.disk.available_bytes,
        owner: record.owner,
    }
}

/// A relay without what has no bound.
pub fn listed(snapshot: Snapshot) -> pb::Relay {
    let mut relay = pb::Relay { gaps: Vec::new(), ..relay(snapshot) };
    relay.position.iter_mut().chain(&mut relay.source_position).for_each(|position| position.gtid_set.clear());
    relay
}

pub fn migrated(snapshot: Snapshot, migrated: Migrated) -> pb::MigrateRelayResponse {
    pb::MigrateRelayResponse {
        relay: Some(relay(snapshot)),
        sub_directory: migrated.sub_directory,
        file: migrated.file,
        gap: migrated.gap.as_ref().map(gap),
    }
}

pub fn purged(snapshot: Snapshot, purged: Purged) -> pb::PurgeRelayResponse {
    pb::PurgeRelayResponse {
        relay: Some(relay(snapshot)),
        files_total: purged.files.len() as u64,
        files: purged.files.into_iter().take(MOST_PURGED_FILES).collect(),
        size_bytes: purged.bytes,
        kept: purged.kept.unwrap_or_default(),
    }
}
