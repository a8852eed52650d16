//! Copies a live server's binlogs into a directory, and from there to an archive.
//!
//! The files equal the source's byte for byte. Only whole, synced transactions count. Where the source's log does not
//! go on from ours, the relay stops and says so; it leaves a gap only when told to, and then records it.

mod archive;
mod backups;
mod checksums;
mod copier;
mod directory;
mod lag;
pub mod obstacle;
mod purge;
mod recorder;
mod repair;
mod resume_plan;
pub mod run;
mod settings;
mod source;
mod status;
mod syncer;
mod tail;
mod tracker;
mod uri;
mod wire;

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use archive::{archive_at, drop_archive, is_archived, is_begun as is_archive_begun};
use directory::Directory;
use jiff::Timestamp;
use resume_plan::SourceScan;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
pub use settings::{ArchivePlace, DEFAULT_ARCHIVE_LAG, Retention, Settings, Start};
use source::Source;
pub use status::{ArchiveStatus, Counters, Disk, Gap, Position, Retrying, Sample, Status};
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
pub use uri::SourceUri;

use crate::error::{Code, Error, Result};

const ARCHIVE_LAGS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(24 * 3600);

/// What a relay shares with whoever runs it. For a new run, clone it and replace `cancel`: the counters then go on.
#[derive(Clone)]
pub struct Handle {
    /// Cancel and wait; do not drop the run.
    pub cancel: CancellationToken,
    pub status: watch::Sender<Status>,
    /// Asked before files are removed. It names an unfinished job that may need them, if there is one. It must not block.
    pub pinned_by: Arc<dyn Fn() -> Option<String> + Send + Sync>,
    pub observe: Arc<dyn Fn(Sample) + Send + Sync>,
    /// Has the next upload to the archive made at once.
    pub hurry: Arc<Notify>,
    /// Present where another machine may take the relay over.
    pub lease: Option<Lease>,
}

/// The right to write the archive. Once it is lost there is no last upload.
#[derive(Clone)]
pub struct Lease {
    pub lost: CancellationToken,
    has_time_left: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl Lease {
    /// `has_time_left` is asked before each write, since a process that was frozen may get there before `lost` fires.
    pub fn new(lost: CancellationToken, has_time_left: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { lost, has_time_left: Arc::new(has_time_left) }
    }

    pub fn is_held(&self) -> bool {
        !self.lost.is_cancelled() && (self.has_time_left)()
    }
}

impl Default for Handle {
    fn default() -> Self {
        let (pinned_by, observe) = (Arc::new(|| None), Arc::new(|_| ()));
        Self {
            cancel: CancellationToken::new(),
            status: watch::Sender::default(),
            pinned_by,
            observe,
            hurry: Arc::default(),
            lease: None,
        }
    }
}

/// Which local files to remove. The newest file always stays.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purge {
    Inactive,
    /// Those whose last event is before this time.
    Before(Timestamp),
    /// Those before this file, which is in the newest sub-directory unless one is named.
    BeforeFile {
        sub_directory: Option<String>,
        name: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Purged {
    /// As `sub-directory/name`, oldest first.
    pub files: Vec<String>,
    pub bytes: u64,
    /// Why further files that were asked for stay, if any do.
    pub kept: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Migrated {
    pub sub_directory: String,
    pub file: String,
    /// `None` if GTIDs prove that nothing is missing.
    pub gap: Option<Gap>,
}

/// Checks the settings as far as is possible without I/O.
pub fn validate(settings: &Settings) -> Result<()> {
    SourceUri::parse(&settings.source_uri)?;
    validate_start(&settings.start)?;
    let refuse = |field, cause: &str| Err(Error::invalid(field, cause));
    if settings.dir.as_os_str().is_empty() {
        return refuse("dir", "is required");
    }
    if settings.server_id == Some(0) {
        return refuse("server_id", "must be above 0");
    }
    let Retention { keep, keep_archived, .. } = settings.retention;
    if [keep, keep_archived].contains(&Some(Duration::ZERO)) {
        return refuse("retention", "a time to keep files for must be above 0; leave it out to keep them all");
    }
    let Some(uri) = &settings.archive else {
        return match (settings.archive_lag, keep_archived) {
            (None, None) => Ok(()),
            _ => refuse("archive", "is required with an archive's lag or retention"),
        };
    };
    validate_archive(uri, &settings.dir)?;
    if settings.archive_lag.is_some_and(|lag| !ARCHIVE_LAGS.contains(&lag)) {
        return refuse("archive_lag", "must be from 100ms to 24h");
    }
    Ok(())
}

/// An archive that is the directory itself would vouch for files of which there is no other copy.
fn validate_archive(uri: &SecretString, dir: &Path) -> Result<()> {
    let location = archive::location(uri)?;
    if location.is_nowhere() {
        return Err(Error::invalid("archive", "must be a store that keeps what it is given"));
    }
    let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_default();
    let dir = real(dir);
    if location.local_path().map(real).is_some_and(|path| path.starts_with(&dir) || dir.starts_with(path)) {
        return Err(Error::invalid("archive", "must lie apart from the relay's directory"));
    }
    Ok(())
}

fn validate_start(start: &Start) -> Result<()> {
    match start {
        Start::File(name) if directory::file_number(name).is_none() => {
            Err(Error::invalid("start", "must be the name of a binlog without its path, such as binlog.000042"))
        }
        _ => Ok(()),
    }
}

/// Relays until cancelled, which gives `Ok`, or until an error that retrying cannot cure.
pub async fn run(settings: &Settings, handle: &Handle) -> Result<()> {
    validate(settings)?;
    let outcome = run::run(settings, handle).await;
    let outcome = outcome.or_else(|error| if error.code == Code::Cancelled { Ok(()) } else { Err(error) });
    handle.status.send_modify(|status| {
        (status.retry, status.ending) = (None, None);
        let (counters, code) = (&mut status.counters, outcome.as_ref().err().map(|error| error.code));
        counters.exits_with_error += u64::from(code.is_some());
        counters.corruptions += u64::from(code == Some(Code::LogDamaged));
        counters.write_errors += u64::from(code == Some(Code::DiskFull));
    });
    outcome
}

/// What the directory alone can tell. It reads the newest file.
pub async fn inspect(dir: &Path) -> Result<Status> {
    let dir = dir.to_owned();
    let inspect = spawn_blocking(move || {
        let directory = Directory::existing(&dir)?;
        let (_, mut status) = run::stock(&directory)?;
        if let Some(held) = tail::find(&directory, &CancellationToken::new())? {
            (status.sub_directory, status.relay) = (held.sub.to_string(), Some(held.position()));
            status.recoverable_until = held.time;
        }
        Ok(status)
    });
    inspect.await?
}

/// Opens a new sub-directory for the server at `source_uri`, to be filled from `start`. The relay must not be running.
pub async fn migrate(settings: &Settings, start: &Start) -> Result<Migrated> {
    validate(settings)?;
    validate_start(start)?;
    let (settings, start) = (settings.clone(), start.clone());
    let migrate = spawn_blocking(move || {
        let (directory, cancel) = (Directory::existing(&settings.dir)?, CancellationToken::new());
        let _lock = directory.lock()?;
        let held = tail::recover(&directory, &cancel)?;
        let mut source = Source::connect(&SourceUri::parse(&settings.source_uri)?, &cancel)?;
        let opening = SourceScan::of(&mut source)?.migration(held.as_ref(), &start, settings.fill_gaps)?;
        let sub = directory.open_sub(&source.identity, &opening.origin, opening.gap.as_ref())?;
        source.wire.close();
        Ok(Migrated { sub_directory: sub.to_string(), file: opening.origin.file, gap: directory.gap(&sub)? })
    });
    migrate.await?
}

/// Refuses a purge that names a file which is not held. It removes nothing.
pub async fn check_purge(dir: &Path, what: &Purge) -> Result<()> {
    let (dir, what) = (dir.to_owned(), what.clone());
    let check = spawn_blocking(move || {
        let directory = Directory::existing(&dir)?;
        purge::select(&directory, &directory.list()?, &what).map(drop)
    });
    check.await?
}

/// Removes local files, whether the relay is running or not. It refuses while `handle` says that they are pinned. What
/// `archive` lacks stays; if none is given, what the directory's last archive lacks.
pub async fn purge(dir: &Path, what: &Purge, archive: Option<&ArchivePlace>, handle: &Handle) -> Result<Purged> {
    archive.map(|archive| validate_archive(&archive.uri, dir)).transpose()?;
    let dir = dir.to_owned();
    let directory = spawn_blocking(move || Directory::existing(&dir)).await??;
    purge::on_request(directory, what.clone(), archive, handle).await
}
