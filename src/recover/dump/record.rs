//! Turns what a backup states about itself into a record that can be held against a log.
//!
//! Backup tools write their time without a zone. A file that nobody has copied was last written in that very second,
//! which gives the zone away. Otherwise only bounds are known.

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

use super::Flaw;
use crate::model::TableName;
use crate::model::binlog::{BackupRecord, Start};

/// Every zone is a multiple of this from UTC.
const ZONE_STEP: i64 = 15 * 60;
/// The seconds between a file's time and the time that it states, if it is to give the zone away. A copy made at any
/// later time falls into a wider window by chance.
const WRITE_DELAY: std::ops::RangeInclusive<i64> = -1..=2;
/// A pipe to gzip or ssh drains after the dump has stated its time.
const LONGEST_DRAIN: SignedDuration = SignedDuration::from_mins(2);
/// Archives and images reset the times of files to 1970 or 1980.
const EARLIEST_FILE_SECOND: i64 = 1_000_000_000;

/// What one file of a backup says.
#[derive(Default)]
pub struct Stated {
    pub start: Option<Start>,
    /// In the zone of the machine that made the backup.
    pub finished: Option<DateTime>,
    /// When a local file was last written. An object's time can be that at which its upload began, so it is not used.
    pub modified: Option<Timestamp>,
    pub server_version: Option<String>,
    /// It has a mark of its end.
    pub is_whole: bool,
    pub may_be_inexact: bool,
    pub leaves_gtids: bool,
    pub filled_tables: Vec<TableName>,
}

impl Stated {
    pub fn into_start(self) -> Result<Start, Flaw> {
        let next_step = "Name the directory of the backup, or its xtrabackup_binlog_info.";
        let start = self.start.ok_or(Flaw::Content("is not the file that records the position", next_step))?;
        let backup = BackupRecord {
            server_version: self.server_version,
            is_end_unknown: !self.is_whole,
            may_be_inexact: self.may_be_inexact,
            leaves_gtids: self.leaves_gtids,
            filled_tables: self.filled_tables,
            ..times(self.finished, self.modified, Timestamp::now())
        };
        Ok(Start { backup: Some(backup), ..start })
    }
}

pub fn times(stated: Option<DateTime>, modified: Option<Timestamp>, now: Timestamp) -> BackupRecord {
    let modified = modified.filter(|time| time.as_second() > EARLIEST_FILE_SECOND);
    let as_utc = stated.and_then(|time| Offset::UTC.to_timestamp(time).ok());
    let Some(as_utc) = as_utc.filter(|time| time.duration_since(now) <= BackupRecord::EASTMOST) else {
        return BackupRecord { finished_by: modified.unwrap_or(now), ..BackupRecord::default() };
    };
    let earliest = as_utc.checked_sub(BackupRecord::EASTMOST).unwrap_or(as_utc);
    let latest = as_utc + BackupRecord::WESTMOST + LONGEST_DRAIN;
    let written = modified.filter(|time| *time >= earliest).unwrap_or(now);
    let delay =
        (written.as_second() - as_utc.as_second() - WRITE_DELAY.start()).rem_euclid(ZONE_STEP) + WRITE_DELAY.start();
    if modified != Some(written) || written > latest || !WRITE_DELAY.contains(&delay) {
        let finished_by = written.min(latest);
        return BackupRecord { finished_by, finished: Some(as_utc.min(finished_by)), ..BackupRecord::default() };
    }
    let second = Timestamp::from_second(written.as_second() - delay).unwrap_or(written);
    let (finished, finished_by) = match delay {
        0 => (written, written),
        _ => (second, second + SignedDuration::from_nanos(999_999_999)),
    };
    BackupRecord { finished_by, finished: Some(finished), is_zone_known: true, ..BackupRecord::default() }
}

/// `mysqldump` pads the hour with a space.
pub fn local_time(text: &str) -> Option<DateTime> {
    let (date, time) = text.trim().split_once(' ')?;
    format!("{date}T{:0>8}", time.trim()).parse().ok()
}

/// The three numbers of a server's version. Proxies claim to be 5.5, and MariaDB puts that before its own.
pub fn version(text: &str) -> Option<String> {
    let text = text.trim();
    let numbers =
        text.strip_prefix("5.5.5-").unwrap_or(text).split(|c: char| c != '.' && !c.is_ascii_digit()).next()?;
    let parts: Vec<u32> = numbers.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    match parts[..] {
        [major, minor, patch] if (major, minor) > (5, 5) => Some(format!("{major}.{minor}.{patch}")),
        _ => None,
    }
}
