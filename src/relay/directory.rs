//! The relay's directory on disk. A small file is replaced whole and durably, and a sub-directory is complete before
//! the index names it. Every call blocks.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::tracker::time_of;
use super::{Disk, Gap, checksums};
use crate::binlog::event::{FIRST_EVENT, Format, HEADER, Header, damaged};
use crate::binlog::layout::{
    BREAK, Break, FileName, INDEX, META, Meta, ORIGIN, Origin, REACHED, STATE, State, SubDirectory, index_text,
    parse_index,
};
use crate::error::{Code, Error, Result};
use crate::model::GtidSet;

/// Held by the one relay that writes the directory.
const LOCK: &str = "redoubt.lock";
/// Held while the index is changed, which a purge does beside a running relay.
const INDEX_LOCK: &str = "redoubt.index-lock";
/// Binlogs hold every row, so nobody but the owner may look.
const DIRECTORY_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;
const STICKY: u32 = 0o1000;

/// Names one binlog. Ordered as the log is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub sub: SubDirectory,
    pub number: u64,
    pub name: String,
}

impl Key {
    pub fn new(sub: &SubDirectory, name: &str) -> Option<Self> {
        Some(Self { sub: sub.clone(), number: file_number(name)?, name: name.to_owned() })
    }

    /// From what `Display` gives.
    pub fn parse(path: &str) -> Option<Self> {
        let (sub, name) = path.split_once('/')?;
        Self::new(&SubDirectory::parse(sub)?, name)
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.sub, self.name)
    }
}

/// The durable part of the log.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub index: Vec<SubDirectory>,
    /// Oldest first.
    pub files: Vec<Stored>,
}

#[derive(Clone, Debug)]
pub struct Stored {
    pub key: Key,
    pub size: u64,
    /// It will not grow.
    pub is_closed: bool,
    /// Of the open file up to `size`, if its events have none.
    pub checksum: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Directory(Arc<Path>);

impl Directory {
    pub fn at(root: &Path) -> Self {
        Self(root.into())
    }

    /// For an operation on a relay that has run before.
    pub fn existing(root: &Path) -> Result<Self> {
        if root.join(INDEX).exists() || root.join(LOCK).exists() {
            return Ok(Self::at(root));
        }
        let cause = format!("{} is not a relay's directory: it has no {INDEX}", root.display());
        Err(Error::new(Code::LogNotFound, cause, "Check the path."))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn path(&self, name: impl std::fmt::Display) -> PathBuf {
        self.0.join(name.to_string())
    }

    /// Creates the directory, and keeps other relays out of it while the result lives.
    pub fn lock(&self) -> Result<File> {
        create_private_directory(&self.0)?;
        let file = self.lock_file(LOCK)?;
        match file.try_lock() {
            Ok(()) => self.make_private().map(|()| file),
            Err(fs::TryLockError::WouldBlock) => Err(Error::new(
                Code::RelayBusy,
                format!("a relay is running in {}", self.0.display()),
                "Stop or pause it first, or name another directory.",
            )),
            Err(fs::TryLockError::Error(error)) => Err(failure("lock", &self.path(LOCK))(error)),
        }
    }

    /// Takes other users' access away from a directory that existed before, and from the relay's files in it.
    fn make_private(&self) -> Result<()> {
        // The dot follows a link to the directory itself.
        let mut paths = vec![self.0.join(".")];
        for name in self.names_in(&self.0)? {
            let path = self.path(&name);
            if SubDirectory::parse(&name).is_some() && path.is_dir() {
                paths.extend(self.names_in(&path)?.iter().map(|name| path.join(name)));
                paths.push(path);
            } else if name == INDEX || name.starts_with("redoubt.") {
                paths.push(path);
            }
        }
        // A volume's root may belong to another user, which is no reason to lose the log.
        let faults: Vec<_> = paths.iter().filter_map(|path| Some((path, restrict(path).err()?))).collect();
        if let Some((path, error)) = faults.first() {
            tracing::warn!("other users keep their access to {}: {error}", path.display());
        }
        Ok(())
    }

    fn lock_file(&self, name: &str) -> Result<File> {
        let path = self.path(name);
        private().create(true).append(true).open(&path).map_err(failure("write", &path))
    }

    pub fn read(&self, name: impl std::fmt::Display) -> Result<Option<Vec<u8>>> {
        let path = self.path(name);
        unless_absent(fs::read(&path)).map_err(failure("read", &path))
    }

    pub fn read_range(&self, key: &Key, range: Range<u64>) -> Result<Vec<u8>> {
        let path = self.path(key);
        let mut bytes = vec![0; (range.end - range.start) as usize];
        File::open(&path)
            .and_then(|file| file.read_exact_at(&mut bytes, range.start))
            .map_err(failure("read", &path))?;
        Ok(bytes)
    }

    pub fn read_json<T: DeserializeOwned>(&self, name: impl std::fmt::Display) -> Result<Option<T>> {
        let unreadable = |error| {
            damaged(format!("{} does not parse: {error}", self.path(&name).display()))
                .with_next_step("Restore it from another copy of the directory.")
        };
        self.read(&name)?.map(|bytes| serde_json::from_slice(&bytes).map_err(unreadable)).transpose()
    }

    /// Does nothing if the file already holds these bytes, so that a relay can start on a full disk.
    pub fn write(&self, name: impl std::fmt::Display, bytes: &[u8]) -> Result<()> {
        if self.read(&name)?.as_deref() == Some(bytes) {
            return Ok(());
        }
        let path = self.path(name);
        replace(&path, bytes)?;
        sync_directory(path.parent().unwrap_or(&self.0))
    }

    pub fn write_json(&self, name: impl std::fmt::Display, value: &impl Serialize) -> Result<()> {
        self.write(name, &serde_json::to_vec(value).map_err(Error::internal)?)
    }

    pub fn remove(&self, name: impl std::fmt::Display) -> Result<()> {
        let path = self.path(name);
        match unless_absent(fs::remove_file(&path)).map_err(failure("remove", &path))? {
            Some(()) => sync_directory(path.parent().unwrap_or(&self.0)),
            None => Ok(()),
        }
    }

    pub fn index(&self) -> Result<Vec<SubDirectory>> {
        parse_index(&self.read(INDEX)?.unwrap_or_default()).map_err(|error| error.at(self.0.display()))
    }

    pub fn change_index(&self, change: impl FnOnce(&mut Vec<SubDirectory>)) -> Result<()> {
        let lock = self.lock_file(INDEX_LOCK)?;
        lock.lock().map_err(failure("lock", &self.path(INDEX_LOCK)))?;
        let mut index = self.index()?;
        change(&mut index);
        self.write(INDEX, index_text(&index).as_bytes())
    }

    fn names_in(&self, path: &Path) -> Result<Vec<String>> {
        let entries = unless_absent(fs::read_dir(path)).map_err(failure("list", path))?;
        let names = entries.into_iter().flatten().map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        names.collect::<io::Result<_>>().map_err(failure("list", path))
    }

    /// Every binlog of a sub-directory, durable or not, oldest first.
    pub fn keys(&self, sub: &SubDirectory) -> Result<Vec<Key>> {
        let mut keys: Vec<Key> =
            self.names_in(&self.path(sub))?.iter().filter_map(|name| Key::new(sub, name)).collect();
        keys.sort();
        Ok(keys)
    }

    pub fn list(&self) -> Result<Listing> {
        let mut listing = Listing { index: self.index()?, files: Vec::new() };
        for sub in &listing.index {
            let is_current = Some(sub) == listing.index.last();
            let (state, keys) = (if is_current { self.state(sub)? } else { None }, self.keys(sub)?);
            // With an origin and no state, the files came from an archive and are unchecked. With neither, DM wrote them.
            let checksum = state.as_ref().and_then(|state| state.checksum);
            let end = match state {
                Some(state) if state.file.is_empty() => continue,
                Some(state) => Key::new(sub, &state.file).map(|key| (key, state.offset)),
                None if is_current && self.path(format_args!("{sub}/{ORIGIN}")).exists() => continue,
                None => keys.last().filter(|_| is_current).map(|key| (key.clone(), u64::MAX)),
            };
            for key in keys.into_iter().filter(|key| end.as_ref().is_none_or(|end| *key <= end.0)) {
                let path = self.path(&key);
                let Some(metadata) = unless_absent(path.metadata()).map_err(failure("read", &path))? else { continue };
                let limit = end.as_ref().filter(|end| end.0 == key).map(|end| end.1);
                let size = metadata.len().min(limit.unwrap_or(u64::MAX));
                let checksum = checksum.filter(|_| limit == Some(size));
                listing.files.push(Stored { key, size, is_closed: limit.is_none(), checksum });
            }
        }
        Ok(listing)
    }

    pub fn state(&self, sub: &SubDirectory) -> Result<Option<State>> {
        let state = self.read(format_args!("{sub}/{STATE}"))?.map(|bytes| State::parse(&bytes));
        state.transpose().map_err(|error| error.at(self.path(sub).display()))
    }

    /// The furthest end that the log had before bytes of it were lost.
    pub fn reached(&self, sub: &SubDirectory) -> Result<Option<State>> {
        Ok(self.read(format_args!("{sub}/{REACHED}"))?.and_then(|bytes| State::parse(&bytes).ok()))
    }

    /// Keeps an end that is about to be taken back, so that no recovery stops short of it unawares.
    pub fn record_reached(&self, sub: &SubDirectory, lost: &State) -> Result<()> {
        if self.reached(sub)?.is_some_and(|known| known.place() >= lost.place()) {
            return Ok(());
        }
        self.write(format_args!("{sub}/{REACHED}"), &State::at(&lost.file, lost.offset).to_bytes())
    }

    pub fn origin(&self, sub: &SubDirectory) -> Result<Option<Origin>> {
        let origin = self.read(format_args!("{sub}/{ORIGIN}"))?.map(|bytes| Origin::parse(&bytes));
        origin.transpose().map_err(|error| error.at(self.path(sub).display()))
    }

    /// Declares that nothing is durable, so that whatever a power cut leaves of the first file counts as a tear.
    pub fn record_nothing(&self, sub: &SubDirectory) -> Result<()> {
        self.write(format_args!("{sub}/{STATE}"), &State::default().to_bytes())
    }

    /// Declares the log durable up to here. The data must have been synced.
    pub fn record(&self, key: &Key, offset: u64, gtids: &GtidSet, format: &Format) -> Result<()> {
        let sub = self.path(&key.sub);
        checksums::close_before(self, key)?;
        let checksum = (!format.checksummed).then(|| checksums::extend(self, key, offset)).transpose()?;
        // DM's position has 32 bits. Past them, the start of the file is the one boundary that is sure to fit.
        let position = offset.try_into().unwrap_or(FIRST_EVENT as u32);
        replace(&sub.join(META), &Meta { name: key.name.clone(), position, gtids: gtids.to_string() }.to_bytes())?;
        replace(&sub.join(STATE), &State { file: key.name.clone(), offset, checksum }.to_bytes())?;
        sync_directory(&sub)
    }

    /// Adds the next sub-directory and makes it the current one.
    pub fn open_sub(&self, identity: &str, origin: &Origin, gap: Option<&Break>) -> Result<SubDirectory> {
        let last = self.index()?.last().map_or(0, |last| last.suffix);
        self.clear_leftovers(last)?;
        let sub = SubDirectory { suffix: last + 1, identity: identity.to_owned() };
        let path = self.path(&sub);
        fs::DirBuilder::new().mode(DIRECTORY_MODE).create(&path).map_err(failure("create", &path))?;
        self.write(format_args!("{sub}/{ORIGIN}"), &origin.to_bytes())?;
        self.record_nothing(&sub)?;
        let meta = Meta { name: origin.file.clone(), gtids: origin.gtids.to_string(), ..Meta::default() };
        self.write(format_args!("{sub}/{META}"), &meta.to_bytes())?;
        gap.map_or(Ok(()), |gap| self.record_gap(&sub, gap))?;
        self.change_index(|index| index.push(sub.clone()))?;
        Ok(sub)
    }

    /// A crash can leave a sub-directory that the index does not name yet. One with binlogs is no such thing.
    pub fn clear_leftovers(&self, last_suffix: u32) -> Result<()> {
        let names = self.names_in(&self.0)?;
        for sub in names.iter().filter_map(|name| SubDirectory::parse(name)).filter(|sub| sub.suffix > last_suffix) {
            if !self.path(&sub).is_dir() {
                continue;
            }
            if !self.keys(&sub)?.is_empty() {
                return Err(damaged(format!("{} holds binlogs, and {INDEX} lacks it", self.path(&sub).display()))
                    .with_next_step("List the sub-directories in that file, one a line, oldest first."));
            }
            self.remove_sub(&sub)?;
        }
        Ok(())
    }

    /// Takes a sub-directory without binlogs. Files that no relay writes stay, and it with them.
    pub fn remove_sub(&self, sub: &SubDirectory) -> Result<()> {
        let path = self.path(sub);
        for name in self.names_in(&path)?.iter().filter(|name| name.starts_with("redoubt.") || name.starts_with(META)) {
            self.remove(format_args!("{sub}/{name}"))?;
        }
        let _ = fs::remove_dir(&path);
        Ok(())
    }

    pub fn record_gap(&self, sub: &SubDirectory, gap: &Break) -> Result<()> {
        tracing::warn!("a gap is recorded before {sub}: {}", gap.reason);
        self.write(format_args!("{sub}/{BREAK}"), &gap.to_bytes())
    }

    pub fn gap(&self, sub: &SubDirectory) -> Result<Option<Gap>> {
        let Some(bytes) = self.read(format_args!("{sub}/{BREAK}"))? else { return Ok(None) };
        let Break { reason, skipped, extent } = Break::parse(&bytes)?;
        let missing = skipped.unwrap_or_default();
        let extent = if extent.is_empty() { missing.to_string() } else { extent };
        Ok(Some(Gap { sub_directory: sub.to_string(), reason, missing, extent }))
    }

    /// When the source began the file.
    pub fn begun(&self, key: &Key) -> Option<Timestamp> {
        let mut header = [0; HEADER];
        File::open(self.path(key)).ok()?.read_exact_at(&mut header, FIRST_EVENT).ok()?;
        time_of(&Header::parse(&header)?)
    }

    pub fn disk(&self, listing: &Listing) -> Result<Disk> {
        let disk = rustix::fs::statvfs(&*self.0).map_err(|error| failure("measure", &self.0)(error.into()))?;
        Ok(Disk {
            capacity_bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
            available_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
            used_bytes: listing.files.iter().map(|file| file.size).sum(),
        })
    }
}

pub fn file_number(name: &str) -> Option<u64> {
    FileName::parse(name).map(|name| name.number)
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await?
}

/// Options for a file that only its owner may open.
pub fn private() -> fs::OpenOptions {
    let mut options = File::options();
    options.mode(FILE_MODE);
    options
}

/// As `File::create`.
pub fn create_private(path: &Path) -> io::Result<File> {
    private().write(true).create(true).truncate(true).open(path)
}

/// It may exist already.
pub fn create_private_directory(path: &Path) -> Result<()> {
    fs::DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(path).map_err(failure("create", path))
}

/// What a link leads to is not the relay's, and a sticky directory such as /tmp is everybody's.
fn restrict(path: &Path) -> io::Result<()> {
    let Some(metadata) = unless_absent(path.symlink_metadata())? else { return Ok(()) };
    let mode = metadata.permissions().mode();
    if metadata.is_symlink() || mode & !DIRECTORY_MODE & 0o777 == 0 {
        return Ok(());
    }
    if metadata.is_dir() && mode & STICKY != 0 {
        return Err(io::Error::other("it is a shared directory"));
    }
    fs::set_permissions(path, fs::Permissions::from_mode(if metadata.is_dir() { DIRECTORY_MODE } else { FILE_MODE }))
}

fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let draft = path.with_added_extension("draft");
    let write = || {
        let mut file = create_private(&draft)?;
        file.write_all(bytes)?;
        file.sync_data()?;
        fs::rename(&draft, path)
    };
    write().map_err(failure("write", path))
}

pub fn sync_directory(path: &Path) -> Result<()> {
    File::open(path).and_then(|directory| directory.sync_all()).map_err(failure("sync", path))
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub fn failure<'a>(verb: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
    move |error| {
        let (code, next_step) = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => (
                Code::DiskFull,
                "Make room or purge old files, then start the relay again. What it had synced is kept.",
            ),
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                (Code::StorageDenied, "Give the user that runs Redoubt access to it.")
            }
            ErrorKind::NotADirectory | ErrorKind::AlreadyExists => {
                (Code::InvalidArgument, "Name a directory that holds nothing but this relay's files.")
            }
            _ => (Code::DiskFull, "Check the disk or the mount, then start the relay again."),
        };
        Error::new(code, format!("cannot {verb} {}: {error}", path.display()), next_step)
    }
}
