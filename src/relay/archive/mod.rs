//! Keeps a copy of the durable log in a store, which by itself is enough to recover from.
//!
//! Bytes go up in the order of the log, so the archive always holds an unbroken stretch of it. Nothing is written
//! before the archive's last bytes have been found equal to ours. No fault here stops the stream: it shows in the status.

pub mod confirm;
mod contents;
mod reach;
mod seed;
mod upload;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use confirm::Form;
use jiff::Timestamp;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use upload::Session;

use super::directory::{Directory, Key, Listing, blocking};
use super::run::Relay;
use super::{ArchivePlace, ArchiveStatus, DEFAULT_ARCHIVE_LAG, Handle};
use crate::error::{Class, Code, Error, Remedy, Result};
use crate::retry::{Faults, Retry};
use crate::storage::{Location, Storage};
use crate::sync::lock;

/// In the directory, once it has had an archive.
const MARKER: &str = "redoubt.archived";
/// How long a request is retried before the archive is listed afresh.
const RETRY_DEADLINE: Duration = Duration::from_secs(60);
/// How long a stopping relay waits for its last upload.
const LAST_UPLOAD: Duration = Duration::from_secs(5);
/// The pause after a fault that will not pass by itself.
const LONG_PAUSE: Duration = Duration::from_secs(30);

/// Says which archive to ask. What that holds is never taken from here.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Marker {
    /// Without the URI's options, which can hold credentials.
    location: String,
    /// The URI has no options, so `location` is enough to reach the archive.
    is_whole_uri: bool,
    /// How long the archive is meant to keep files.
    pub keep: Option<Duration>,
    /// The operator has given the archive up.
    pub is_dropped: bool,
    /// Tells this directory from others that write to the same place.
    id: String,
    /// The file that was fetched from the archive, and its length there, which may end inside a transaction.
    seeded: Option<(String, u64)>,
}

impl Marker {
    pub fn read(directory: &Directory) -> Result<Option<Self>> {
        directory.read_json(MARKER)
    }
}

/// Lets files be removed from a directory although its earlier archive lacks them.
pub async fn drop_archive(dir: &Path) -> Result<()> {
    let directory = Directory::at(dir);
    let mark = blocking(move || match Marker::read(&directory)? {
        Some(marker) => directory.write_json(MARKER, &Marker { is_dropped: true, ..marker }),
        None => Ok(()),
    });
    mark.await
}

/// The archive at `uri`, with the retention that the relay in `dir` last had for it.
pub async fn archive_at(uri: SecretString, dir: &Path) -> Result<ArchivePlace> {
    let location = location(&uri)?.to_string();
    let directory = Directory::at(dir);
    let marker = blocking(move || Marker::read(&directory)).await?;
    Ok(ArchivePlace { uri, keep: marker.filter(|marker| marker.location == location).and_then(|marker| marker.keep) })
}

/// Whether an archive holds every byte of the log in `dir` that it is meant to keep.
pub async fn is_archived(dir: &Path, archive: &ArchivePlace, cancel: &CancellationToken) -> Result<bool> {
    let directory = Directory::at(dir);
    let (own, storage) = (directory.clone(), confirm::open(&archive.uri, cancel).await?);
    let (contents, owed_from) =
        (contents::Contents::list(&storage).await?, confirm::owed_from(&storage, &directory, archive.keep).await?);
    for file in
        blocking(move || own.list()).await?.files.into_iter().filter(|file| Some(&file.key) >= owed_from.as_ref())
    {
        if !confirm::holds(&storage, &contents, &directory, &file).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A start that merely forgets the archive must not remove files that only the directory has.
async fn go_on_without(relay: &Arc<Relay>) -> Result<()> {
    if relay.settings.drop_archive {
        return drop_archive(relay.directory.root()).await;
    }
    let marker = relay.blocking(|relay| Marker::read(&relay.directory)).await?;
    let Some(Marker { location, is_dropped: false, .. }) = marker else { return Ok(()) };
    if !relay.settings.retention.removes_local_files() {
        tracing::warn!(
            "the directory was archived to {location}, which now falls behind; files that it lacks are not purged"
        );
        return Ok(());
    }
    let cause = format_args!(
        "is not set, but the directory was archived to {location}, and retention would remove files that are nowhere else"
    );
    Err(Error::invalid("archive", cause).with_next_step("Set the archive again.").with_remedy(Remedy {
        flag: "--drop-archive".to_owned(),
        ..Remedy::new("To give it up", "archive", Some(""), serde_json::json!({ "archive": "" }))
    }))
}

pub fn location(uri: &SecretString) -> Result<Location> {
    Location::parse_field("archive", uri)
}

/// Whether an archive holds any of a log.
pub async fn is_begun(uri: &SecretString, patience: Duration) -> Result<bool> {
    let storage = Storage::open(location(uri)?, Retry::within(patience)).await?;
    Ok(contents::Contents::list(&storage).await?.end().is_some())
}

pub struct Archive {
    relay: Arc<Relay>,
    location: Location,
    /// The time between uploads. The rest of the allowed lag is for the upload itself.
    period: Duration,
    marker: Mutex<Marker>,
    faults: Faults,
    progress: Mutex<Progress>,
    /// The archive has been seen to lack a file, so it is audited without delay.
    is_doubted: AtomicBool,
}

struct Progress {
    /// The end of the archive, once it is known to be ours.
    end: Option<(Key, u64)>,
    /// The local files before that end which it does not hold.
    lacking: BTreeSet<Key>,
    /// All that was durable at this time is in the archive.
    level_at: Instant,
    fault: Option<String>,
    /// Why merging or retention fails. Appending goes on meanwhile.
    tidying_fault: Option<String>,
    recoverable_from: Option<Timestamp>,
    recoverable_until: Option<Timestamp>,
}

impl Archive {
    /// `None` without an archive in the settings. A new directory is filled from the archive's end, if it has one.
    pub async fn open(relay: &Arc<Relay>) -> Result<Option<Self>> {
        let Some(uri) = &relay.settings.archive else {
            return go_on_without(relay).await.map(|()| None);
        };
        let location = location(uri)?;
        let known = relay.blocking(|relay| Marker::read(&relay.directory)).await?.unwrap_or_default();
        let marker = Marker {
            seeded: known.seeded.filter(|_| known.location == location.to_string()),
            // It outlives a change of archive, so that an earlier one is known as ours if the relay returns to it.
            id: Some(known.id).filter(|id| !id.is_empty()).unwrap_or_else(|| uuid::Uuid::new_v4().to_string()),
            location: location.to_string(),
            is_whole_uri: uri.expose_secret().trim_end_matches('/') == location.to_string(),
            keep: relay.settings.retention.keep_archived,
            is_dropped: false,
        };
        let archive = Self {
            relay: relay.clone(),
            location,
            period: relay.settings.archive_lag.unwrap_or(DEFAULT_ARCHIVE_LAG) * 2 / 5,
            marker: Mutex::new(marker),
            faults: Faults::default(),
            progress: Mutex::new(Progress {
                end: None,
                lacking: BTreeSet::new(),
                level_at: Instant::now(),
                fault: None,
                tidying_fault: None,
                recoverable_from: None,
                recoverable_until: None,
            }),
            is_doubted: AtomicBool::new(false),
        };
        seed::if_new(&archive).await?;
        archive.mark(|_| ()).await?;
        Ok(Some(archive))
    }

    /// Uploads until `over`, and then the rest. The directory may be the only copy of that, so an outage of the store is
    /// waited out, unless the relay is told to stop.
    pub async fn keep(&self, over: &CancellationToken) {
        let Handle { cancel: stop, lease, .. } = &self.relay.handle;
        let abort = lease.as_ref().map(|lease| lease.lost.child_token()).unwrap_or_default();
        let uploads = async {
            loop {
                let was_over = over.is_cancelled();
                let Err(error) = Session::run(self, over, &abort.child_token()).await else { return };
                if abort.is_cancelled() {
                    return;
                }
                self.relay.count(|counters| counters.archive_errors += 1);
                if lock(&self.progress).fault.replace(error.cause.clone()).as_ref() != Some(&error.cause) {
                    tracing::warn!("the archive is falling behind: {}. {}", error.cause, error.next_step);
                }
                if was_over && (stop.is_cancelled() || error.code != Code::StorageUnavailable) {
                    return;
                }
                let woken_by = if was_over { stop } else { over };
                woken_by.run_until_cancelled(tokio::time::sleep(self.pause_after(&error))).await;
            }
        };
        let deadline = async {
            over.cancelled().await;
            stop.cancelled().await;
            tokio::time::sleep(LAST_UPLOAD).await;
            abort.cancel();
            std::future::pending().await
        };
        tokio::select! { () = uploads => {}, () = deadline => {} }
    }

    fn pause_after(&self, error: &Error) -> Duration {
        if error.code.class() == Class::Retryable || error.code == Code::LogChanged {
            self.period.min(LONG_PAUSE)
        } else {
            LONG_PAUSE
        }
    }

    /// `newest` is the time of the last transaction that was durable before the listing was made.
    pub fn status(&self, listing: &Listing, newest: Option<Timestamp>) -> ArchiveStatus {
        let mut progress = lock(&self.progress);
        let waiting = listing.files.iter().map(|file| match &progress.end {
            _ if progress.lacking.contains(&file.key) => file.size,
            Some((key, _)) if file.key < *key => 0,
            Some((key, end)) if file.key == *key => file.size.saturating_sub(*end),
            _ => file.size,
        });
        let lag_bytes = waiting.sum();
        if lag_bytes == 0 {
            (progress.level_at, progress.recoverable_until) = (Instant::now(), newest);
        }
        // Under a steady load it is never level, and yet is behind by no more than its lag.
        let by_lag = newest
            .and_then(|newest| newest.checked_sub(progress.level_at.elapsed()).ok())
            .filter(|_| progress.end.is_some());
        progress.recoverable_until = progress.recoverable_until.max(by_lag);
        let fault = self.faults.current().pop().or_else(|| progress.fault.clone());
        ArchiveStatus {
            location: self.location.to_string(),
            recoverable_from: progress.recoverable_from,
            recoverable_until: progress.recoverable_until,
            lag_bytes,
            lag_seconds: if lag_bytes == 0 { 0.0 } else { progress.level_at.elapsed().as_secs_f64() },
            fault: fault.or_else(|| progress.tidying_fault.clone()),
        }
    }

    async fn storage(&self, deadline: Duration, cancel: &CancellationToken) -> Result<Storage> {
        Storage::open(self.location.clone(), Retry { deadline, cancel: cancel.clone(), faults: self.faults.clone() })
            .await
    }

    async fn mark(&self, change: impl FnOnce(&mut Marker)) -> Result<()> {
        let marker = {
            let mut marker = lock(&self.marker);
            change(&mut marker);
            marker.clone()
        };
        self.relay.blocking(move |relay| relay.directory.write_json(MARKER, &marker)).await
    }
}
