//! The requests and answers of `BackupService`, and their text.

use std::fmt;
use std::time::Duration;

use indicatif::{HumanCount, HumanDuration};
use jiff::Timestamp;

use super::answers::{self, BRIEF_LIST, time};
use super::pb;
use super::requests::{self, given};
use crate::backup::catalogue::Drill;
use crate::daemon::{Protected, Spec};
use crate::error::{Error, Result};
use crate::model::options::{JobKind, Options};
use crate::model::report::BackupSummary;
use crate::recover::{ListedBackup, Readiness};
use crate::settings::units::{format_size, parse_duration};

pub fn backup_spec(request: pb::StartBackupRequest) -> Result<Spec> {
    #[rustfmt::skip]
    let pb::StartBackupRequest {
        job_id: _, storage, source_uri, source, keep, max_rows_per_second, memory_limit, retry_deadline, labels,
    } = request;
    let spec = requests::spec(pb::StartApplyRequest {
        storage,
        labels,
        max_rows_per_second,
        memory_limit,
        retry_deadline,
        ..Default::default()
    })?;
    let keep =
        given(keep).map(|text| parse_duration(&text).map_err(|cause| Error::invalid("keep", cause))).transpose()?;
    Ok(Spec { kind: JobKind::Backup, source_uri, source, options: Options { keep, ..spec.options }, ..spec })
}

pub fn restore_spec(request: pb::StartRestoreRequest) -> Result<Spec> {
    #[rustfmt::skip]
    let pb::StartRestoreRequest {
        job_id: _, storage, sink_uri, target, until, before, filter, into, backup, from_backup, skip_accounts, verify,
        show_rows, skip_gtids, skip_ddls, replace_ddls, overrides, no_target_binlog, time_zone, max_rows_per_second,
        retry_deadline, memory_limit, tmp_dir, labels,
    } = request;
    #[rustfmt::skip]
    let spec = requests::spec(pb::StartApplyRequest {
        storage, sink_uri, target, until, before, filter, from_backup, verify, show_rows, skip_gtids, skip_ddls,
        replace_ddls, overrides, no_target_binlog, time_zone, max_rows_per_second, retry_deadline, memory_limit, tmp_dir,
        labels, ..Default::default()
    })?;
    let options = Options { into: given(into), backup: given(backup), skip_accounts, ..spec.options };
    Ok(Spec { kind: JobKind::Restore, options, ..spec })
}

pub fn drill_spec(request: pb::StartDrillRequest) -> Result<Spec> {
    let pb::StartDrillRequest { job_id: _, storage, target, memory_limit, labels } = request;
    let spec = requests::spec(pb::StartApplyRequest { storage, target, memory_limit, labels, ..Default::default() })?;
    Ok(Spec { kind: JobKind::Drill, ..spec })
}

pub fn backup(summary: &BackupSummary) -> pb::Backup {
    let BackupSummary { id, point, source, tables, rows, bytes } = summary.clone();
    pb::Backup { id, position: point.time.map(|_| answers::point(&point)), source, tables, rows, size_bytes: bytes }
}

pub fn listed(backups: &[ListedBackup]) -> pb::ListBackupsResponse {
    let one = |ListedBackup { summary, is_finished, damage }: &ListedBackup| pb::ListedBackup {
        backup: Some(backup(summary)),
        state: match damage {
            None => pb::BackupState::Whole,
            Some(_) if *is_finished => pb::BackupState::Damaged,
            Some(_) => pb::BackupState::Unfinished,
        }
        .into(),
        error: damage.as_ref().map(|error| answers::error(error, 0)),
    };
    pb::ListBackupsResponse { backups: backups.iter().map(one).collect() }
}

/// `storage` is free of credentials.
pub fn readiness(storage: String, found: &Readiness) -> pb::Readiness {
    let [from, until] = found.window.map_or([None; 2], |window| window.map(Some));
    let trial = |drill: &Drill| pb::Trial {
        end_time: Some(time(drill.ended)),
        seconds: drill.seconds,
        error: drill.error.as_ref().map(|error| answers::error(error, 0)),
    };
    pb::Readiness {
        storage,
        check_time: Some(time(found.checked)),
        ready: found.problem.is_none(),
        problem: found.problem.as_ref().map(|error| answers::error(error, BRIEF_LIST)),
        recoverable_from: from.map(time),
        recoverable_until: until.map(time),
        loss_seconds: found.loss_seconds(),
        newest_backup: found.newest_backup.as_ref().map(backup),
        last_trial: found.last_drill.as_ref().map(trial),
        expected_seconds: found.expected_seconds,
        measured: found.is_measured,
        warnings: found.warnings.iter().take(BRIEF_LIST).cloned().collect(),
        redo: found.is_redo,
        ..Default::default()
    }
}

pub fn protected(Protected { name, plan, readiness: found }: Protected) -> pb::Readiness {
    let unchecked = || pb::Readiness { storage: plan.storage.clone(), ..Default::default() };
    let known = found.map_or_else(unchecked, |found| readiness(plan.storage.clone(), &found));
    let backup_every_seconds = plan.backup_every.map(|every| every.0.as_secs_f64());
    pb::Readiness { name, source: plan.source, drill_target: plan.drill_target, backup_every_seconds, ..known }
}

fn lasting(seconds: f64) -> HumanDuration {
    HumanDuration(Duration::from_secs(seconds.ceil() as u64))
}

/// In whole seconds, and with its age.
fn dated(time: prost_types::Timestamp) -> String {
    let age = (Timestamp::now().as_second() - time.seconds).max(0);
    format!("{} ({} ago)", prost_types::Timestamp { nanos: 0, ..time }, lasting(age as f64))
}

impl fmt::Display for pb::Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {} tables, {} rows, {}",
            self.id,
            HumanCount(self.tables),
            HumanCount(self.rows),
            format_size(self.size_bytes)
        )
    }
}

impl fmt::Display for pb::Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Storage:       {}", self.storage)?;
        if let Some((from, until)) = self.recoverable_from.zip(self.recoverable_until) {
            writeln!(f, "Recoverable:   {from} to {until}")?;
            writeln!(f, "Lost now:      whatever has committed since {}", dated(until))?;
        }
        if let Some(backup) = &self.newest_backup {
            let taken = backup.position.as_ref().and_then(|position| position.time).unwrap_or_default();
            writeln!(f, "Newest backup: {backup}, taken {}", dated(taken))?;
        }
        match &self.last_trial {
            Some(pb::Trial { end_time, seconds, error }) => {
                let outcome = if error.is_some() { "failed after" } else { "passed in" };
                writeln!(f, "Last drill:    {outcome} {}, {}", lasting(*seconds), dated(end_time.unwrap_or_default()))?;
            }
            None if self.redo => {}
            None => writeln!(f, "Last drill:    none")?,
        }
        if let Some(seconds) = self.expected_seconds {
            let basis = if self.measured {
                "going by the last drill"
            } else {
                "a guess from the sizes; a drill would measure it"
            };
            writeln!(f, "Restore takes: about {} ({basis})", lasting(seconds))?;
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "Warning:       {warning}"))
    }
}
