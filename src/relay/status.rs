//! What a relay says of itself. Nothing here holds a secret or a row value.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::obstacle::Obstacle;
use crate::error::Error;
use crate::model::GtidSet;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The source's `host:port`; empty if the relay is not running.
    pub address: String,
    /// The source's version, as it states it.
    pub source_version: String,
    /// Events or heartbeats are arriving.
    pub connected: bool,
    /// Where the source was when last asked; `None` while it cannot be asked.
    pub source: Option<Position>,
    /// The end of the last whole transaction that is synced; `None` while the directory is empty.
    pub relay: Option<Position>,
    pub sub_directory: String,
    /// `None` for unknown, as with both lags.
    pub caught_up: Option<bool>,
    pub lag_bytes: Option<u64>,
    /// The age of the newest transaction held, or 0 when caught up.
    pub lag_seconds: Option<f64>,
    /// When the oldest file after the last gap was begun, and when the newest transaction committed.
    pub recoverable_from: Option<Timestamp>,
    /// Why it is later than the oldest file.
    pub obstacle: Option<Obstacle>,
    pub recoverable_until: Option<Timestamp>,
    pub gaps: Vec<Gap>,
    pub archive: Option<ArchiveStatus>,
    /// Present from a transient error until the stream is back, and from a lasting one until the archive is complete.
    pub retry: Option<Retrying>,
    /// The lasting error that the run will end with, while it waits for its archive to be complete.
    pub ending: Option<Error>,
    pub disk: Disk,
    pub counters: Counters,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    pub file: String,
    pub offset: u64,
    pub gtids: GtidSet,
}

impl Position {
    pub fn file_number(&self) -> u64 {
        last_number(&self.file)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)?;
        if self.gtids.is_empty() { Ok(()) } else { write!(f, " (GTIDs {})", self.gtids) }
    }
}

impl Status {
    /// What is still true once the run has ended.
    pub fn at_rest(self) -> Self {
        let (source, caught_up, lag_bytes, lag_seconds, retry, ending) = Default::default();
        Self { connected: false, source, caught_up, lag_bytes, lag_seconds, retry, ending, ..self }
    }

    /// The end of its log, in a form that is ordered as the log is.
    pub fn reach(&self) -> Option<[u64; 3]> {
        self.relay.as_ref().map(|end| [self.sub_directory_number(), end.file_number(), end.offset])
    }

    pub fn sub_directory_number(&self) -> u64 {
        last_number(&self.sub_directory)
    }
}

fn last_number(name: &str) -> u64 {
    name.rsplit_once('.').and_then(|(_, number)| number.parse().ok()).unwrap_or(0)
}

/// A place where the log is not known to go on from what came before. Recovery does not cross it silently.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gap {
    /// It lies before this sub-directory.
    pub sub_directory: String,
    pub reason: String,
    /// Empty if GTIDs cannot tell.
    pub missing: GtidSet,
    /// The same for people.
    pub extent: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ArchiveStatus {
    /// The storage URI without its options.
    pub location: String,
    /// Synced here and not yet uploaded.
    pub lag_bytes: u64,
    /// How long the oldest of those bytes has waited.
    pub lag_seconds: f64,
    /// Why uploads are failing, while they are.
    pub fault: Option<String>,
    /// As the relay's own, for a recovery from the archive alone.
    pub recoverable_from: Option<Timestamp>,
    pub recoverable_until: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retrying {
    /// Failures in a row.
    pub attempts: u32,
    pub reason: String,
    pub next_attempt: Timestamp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disk {
    pub capacity_bytes: u64,
    pub available_bytes: u64,
    /// The size of the binlog files held.
    pub used_bytes: u64,
}

/// Totals over every run that shared one `Handle`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub transactions: u64,
    pub written_bytes: u64,
    pub archived_bytes: u64,
    pub purged_files: u64,
    /// Events that failed their checksum or made no sense.
    pub corruptions: u64,
    /// Failures to connect to the source or to read from it.
    pub read_errors: u64,
    pub write_errors: u64,
    pub archive_errors: u64,
    /// Runs that ended in an error.
    pub exits_with_error: u64,
}

/// One measurement for a histogram. Events are read, written and synced in batches.
#[derive(Clone, Copy, Debug)]
pub enum Sample {
    /// The wait for one batch from the source.
    Read(Duration),
    Write {
        bytes: u64,
        took: Duration,
    },
    Sync(Duration),
}
