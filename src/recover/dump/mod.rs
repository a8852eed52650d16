//! Reads from another tool's backup where in the binlog it was taken, checks that it is whole, and gives its statements.
//!
//! A backup is read as a stream; only the middle of a large plain file is passed over. It holds rows, so no error
//! quotes it.

mod body;
mod directory;
mod lines;
mod mysqldump;
mod record;
mod scripts;
mod summary;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use directory::Listing;
use jiff::Timestamp;
use lines::Lines;
use record::Stated;
pub use scripts::Scripts;
use secrecy::{ExposeSecret, SecretString};
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};
use crate::model::binlog::Start;
use crate::model::{GtidSet, Position};
use crate::quota::{MIB, MIN_JOB_QUOTA, Quota};
use crate::retry::Retry;
use crate::storage::{Download, Location, Object, Storage};
use crate::uri::{Parts, decode};

/// How much of a large plain dump's end is read for its closing lines.
const TAIL_BYTES: u64 = 4 * MIB;
/// A plain dump up to this size is read through, which also shows the tables that have rows.
const SMALL_BYTES: u64 = 32 * MIB;

/// Why a backup gives no position.
enum Flaw {
    Io(io::Error),
    /// What is wrong, and what to do.
    Content(&'static str, &'static str),
}

impl From<io::Error> for Flaw {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

const BY_HAND: &str = "Give the position that the backup was taken at, as a GTID set or as FILE:POSITION.";
const GARBLED: Flaw = Flaw::Content("records a position that cannot be read", BY_HAND);
const CUT_SHORT: Flaw = Flaw::Content("is cut short, so the backup is not whole", "Restore a backup that finished.");

/// `backup` is a storage URI or a path, of a file or of a directory. Errors name `field`.
pub async fn read_backup(
    field: &'static str,
    backup: &SecretString,
    retry_deadline: Duration,
    cancel: &CancellationToken,
) -> Result<Start> {
    let cancel = cancel.child_token();
    let _stop_the_thread = cancel.clone().drop_guard();
    let reading = async {
        if !backup.expose_secret().contains("://") {
            return on_disk(field, Path::new(backup.expose_secret()), &cancel).await;
        }
        let location = Location::parse_field(field, backup)?;
        if let Some(path) = location.local_path() {
            return on_disk(field, path, &cancel).await;
        }
        let (shown, retry) = (location.to_string(), Retry { cancel: cancel.clone(), ..Retry::within(retry_deadline) });
        let (storage, objects, named) = open_place(field, backup, retry).await?;
        let read = move || in_store(&storage, &objects, named.as_deref()).map_err(|flaw| flaw.of(field, &shown));
        tokio::task::spawn_blocking(read).await?
    };
    cancel.run_until_cancelled(reading).await.unwrap_or_else(|| Err(Error::cancelled()))
}

/// Lists the prefix that `uri` is. If it is an object, lists that one's folder, and gives its name too.
async fn open_place(
    field: &'static str,
    uri: &SecretString,
    retry: Retry,
) -> Result<(Storage, Vec<Object>, Option<String>)> {
    let storage = Storage::open(Location::parse_field(field, uri)?, retry.clone()).await?;
    let objects = storage.list().await?;
    if !objects.is_empty() {
        return Ok((storage, objects, None));
    }
    let invalid = |cause| Error::invalid(field, cause);
    let Parts { scheme, authority, path, query } = Parts::split(uri.expose_secret(), "").map_err(invalid)?;
    let (parent, name) = path.rsplit_once('/').unwrap_or_default();
    let folder = Location::parse_field(field, &format!("{scheme}://{authority}{parent}?{query}").into())?;
    let storage = Storage::open(folder, retry).await?;
    let objects = storage.list().await?;
    Ok((storage, objects, Some(decode(name, "the name").map_err(invalid)?)))
}

struct Stream(Download);

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(io::Error::other)
    }
}

/// `named` is the one of `objects` that the user gave, if it was not their prefix. Blocks.
fn in_store(storage: &Storage, objects: &[Object], named: Option<&str>) -> Result<Start, Flaw> {
    let read = |name: &str| {
        let object = Vec::from_iter(objects.iter().find(|object| object.name == name).cloned());
        let downloads =
            storage.download(object, &Quota::new(MIN_JOB_QUOTA), MIN_JOB_QUOTA / 2).map_err(io::Error::other)?;
        let (_, download) = downloads.next().ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        read_file(Stream(download), || Ok(None))
    };
    let listing = Listing::new(objects.iter().map(|object| object.name.clone()));
    let name = named.map_or_else(|| listing.choose(), Ok)?;
    listing.read(name, read)?.into_start()
}

async fn on_disk(field: &'static str, path: &Path, cancel: &CancellationToken) -> Result<Start> {
    let (path, cancel) = (path.to_owned(), cancel.clone());
    tokio::task::spawn_blocking(move || read_on_disk(&path, &cancel).map_err(|flaw| flaw.of(field, &path.display())))
        .await?
}

fn read_on_disk(path: &Path, cancel: &CancellationToken) -> Result<Start, Flaw> {
    let list = |directory: &Path| {
        let names = directory.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        names.collect::<io::Result<Vec<_>>>().map(Listing::new)
    };
    let stated = if path.is_dir() {
        let listing = list(path)?;
        listing.read(listing.choose()?, |name| read_local(&path.join(name), cancel))?
    } else if let Some(name) =
        path.file_name().and_then(|name| name.to_str()).filter(|name| directory::is_summary(name))
    {
        // The user may be allowed to read the file alone.
        let listing = list(&path.with_file_name(".")).unwrap_or_default();
        listing.read(name, |name| read_local(&path.with_file_name(name), cancel))?
    } else {
        read_local(path, cancel)?
    };
    stated.into_start()
}

fn read_local(path: &Path, cancel: &CancellationToken) -> Result<Stated, Flaw> {
    struct Stream<'a>(&'a File, &'a CancellationToken);

    impl Read for Stream<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            if self.1.is_cancelled() { Err(io::Error::other(Error::cancelled())) } else { self.0.read(buffer) }
        }
    }

    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let tail = || {
        if !metadata.is_file() || metadata.len() <= SMALL_BYTES {
            return Ok(None);
        }
        let mut tail = file.try_clone()?;
        tail.seek(SeekFrom::Start(metadata.len() - TAIL_BYTES)).map(|_| Some(tail))
    };
    let modified = metadata.modified().ok().filter(|_| metadata.is_file());
    let modified = modified.and_then(|time| Timestamp::try_from(time).ok());
    Ok(Stated { modified, ..read_file(Stream(&file, cancel), tail)? })
}

/// The text of a file that may be in gzip or zstd, and whether it is in neither.
fn unpacked<'a>(stream: impl Read + 'a) -> io::Result<(Box<dyn BufRead + 'a>, bool)> {
    let mut stream = BufReader::with_capacity(128 << 10, stream);
    let mut magic = Vec::new();
    stream.by_ref().take(4).read_to_end(&mut magic)?;
    let stream = io::Cursor::new(magic.clone()).chain(stream);
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => (Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(stream))), false),
        // The second is the skippable frame with which pzstd begins.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50, 0x2a, 0x4d, 0x18] => {
            (Box::new(BufReader::new(zstd::Decoder::with_buffer(stream)?)), false)
        }
        _ => (Box::new(stream), true),
    })
}

/// `tail` gives the end of the same file, if that can be had without reading up to it.
fn read_file(stream: impl Read, tail: impl FnOnce() -> io::Result<Option<File>>) -> Result<Stated, Flaw> {
    let (text, is_plain) = unpacked(stream)?;
    let mut lines = Lines::new(text);
    let first = lines.peek()?.ok_or(Flaw::Content("is empty", "Name the backup that was restored."))?;
    if summary::is_mydumper(first) {
        summary::mydumper(&mut lines)
    } else if summary::is_xtrabackup(first) {
        summary::xtrabackup(&mut lines)
    } else if summary::is_xtrabackup_info(first) {
        summary::xtrabackup_info(&mut lines)
    } else {
        mysqldump::read(&mut lines, || if is_plain { tail() } else { Ok(None) })
    }
}

fn gtids(text: &str) -> Result<GtidSet, Flaw> {
    text.replace("\\n", "").parse().map_err(|_| GARBLED)
}

fn place(file: &str, offset: &str) -> Result<(String, u64), Flaw> {
    let file = file.rsplit(['/', '\\']).next().unwrap_or(file);
    let offset = offset.parse().map_err(|_| GARBLED)?;
    Position::place(file, offset).map(|_| (file.to_owned(), offset)).ok_or(GARBLED)
}

/// Beside a place, an empty set may mean only that the source logs no GTIDs.
fn start(gtids: Option<GtidSet>, place: Option<(String, u64)>) -> Option<Start> {
    let gtids = gtids.filter(|gtids| !gtids.is_empty() || place.is_none());
    (gtids.is_some() || place.is_some()).then_some(Start { gtids, place, backup: None })
}

impl Flaw {
    fn of(self, field: &str, backup: &impl std::fmt::Display) -> Error {
        match self {
            Self::Content(cause, next_step) => {
                Error::invalid(field, format_args!("{backup} {cause}")).with_next_step(next_step)
            }
            Self::Io(error) => match (error.kind(), error.downcast::<Error>()) {
                (_, Ok(error)) => error,
                (io::ErrorKind::UnexpectedEof, _) => CUT_SHORT.of(field, backup),
                (io::ErrorKind::NotFound, _) => Error::invalid(field, format_args!("{backup} does not exist"))
                    .with_next_step("Give the backup that was restored, a GTID set, or FILE:POSITION."),
                (_, Err(error)) => Error::invalid(field, format_args!("cannot read {backup}: {error}")),
            },
        }
    }
}
