//! Removes local files, oldest first, on request or by the retention settings.
//!
//! The newest file always stays. So does whatever the archive does not show to hold when it is asked, whatever a
//! backup in the directory needs, and everything while a job may need it.

use std::fs::{File, TryLockError};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::archive::{Archive, Form, Marker, confirm};
use super::backups::{self, Needed};
use super::directory::{Directory, Listing, Stored, blocking, failure};
use super::run::{Relay, stock};
use super::{ArchivePlace, Handle, Purge, Purged};
use crate::error::{Code, Error, Result};

/// The relay's own retention takes the lock for a moment now and then, which is no reason to refuse a request.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const NOT_ARCHIVED: &str = "the archive does not hold them whole yet; the relay uploads what it lacks";

/// The oldest files of a listing, which are to go.
struct Due {
    directory: Directory,
    listing: Listing,
    count: usize,
    /// Why further files that were asked for stay.
    kept: Option<String>,
}

/// Without `archive`, the one that the directory last had is asked.
pub async fn on_request(
    directory: Directory,
    what: Purge,
    archive: Option<&ArchivePlace>,
    handle: &Handle,
) -> Result<Purged> {
    let needed = backups::in_directory(&directory, &Default::default(), &handle.cancel).await?;
    let own = handle.clone();
    let choose = blocking(move || {
        let alone = exclude_readers(&directory, &own, LOCK_PATIENCE)?;
        let listing = directory.list()?;
        let count = select(&directory, &listing, &what)?;
        let marker = Marker::read(&directory)?.filter(|marker| !marker.is_dropped);
        Ok((alone, marker, Due { directory, listing, count, kept: None }))
    });
    let (_alone, marker, mut due) = choose.await?;
    due.spare(needed);
    let directory = due.directory.clone();
    if let Some(ArchivePlace { uri, keep }) = archive {
        let owed = due.files();
        let ask = async {
            confirm::held(&confirm::open(uri, &handle.cancel).await?, &directory, &owed, Form::Any, *keep).await
        };
        due.limit(&owed, ask).await;
    } else if let Some(marker) = marker {
        let owed = due.files();
        due.limit(&owed, confirm::held_by_marked(&marker, &directory, &owed)).await;
    }
    let handle = handle.clone();
    let remove = blocking(move || {
        let purged = due.remove(&handle)?;
        // Whoever asked looks at the status next, before a running relay has taken stock again.
        if let Ok((_, now)) = stock(&directory) {
            handle.status.send_modify(|status| {
                (status.gaps, status.disk, status.recoverable_from) = (now.gaps, now.disk, now.recoverable_from);
                status.obstacle = now.obstacle;
            });
        }
        Ok(purged)
    });
    remove.await
}

/// How many files from the start of `listing` are meant.
pub fn select(directory: &Directory, listing: &Listing, what: &Purge) -> Result<usize> {
    Ok(match what {
        Purge::Inactive => listing.files.len().saturating_sub(1),
        Purge::Before(time) => older_than(directory, listing, *time),
        Purge::BeforeFile { sub_directory, name } => {
            let newest = listing.index.last().map(ToString::to_string);
            let path = format!("{}/{name}", sub_directory.clone().or(newest).unwrap_or_default());
            let found = listing.files.iter().position(|file| file.key.to_string() == path);
            found.ok_or_else(|| Error::invalid("before_file", format_args!("the relay holds no {path}")))?
        }
    })
}

/// Applies the retention settings. It gives the reason if files that are due have to stay.
pub async fn retain(relay: &Arc<Relay>, archive: Option<&Archive>, form: Form) -> Result<Option<String>> {
    let retention = relay.settings.retention;
    if !retention.removes_local_files() {
        return Ok(None);
    }
    let mut due = relay.blocking(due_by_retention).await?;
    if due.count > 0 {
        due.spare(backups::in_directory(&relay.directory, &relay.needed_here, &relay.handle.cancel).await?);
    }
    if let Some(archive) = archive {
        // Readers are not locked out meanwhile, since an archive can be slow to answer.
        let owed = due.files();
        due.limit(&owed, archive.held(&owed, form)).await;
    }
    if due.count == 0 {
        return Ok(due.kept);
    }
    let remove = relay.blocking(move |relay| {
        let _alone = exclude_readers(&relay.directory, &relay.handle, Duration::ZERO)?;
        Ok(due.remove(&relay.handle)?.kept)
    });
    remove.await
}

fn due_by_retention(relay: &Relay) -> Result<Due> {
    let directory = relay.directory.clone();
    let retention = relay.settings.retention;
    let listing = directory.list()?;
    let by_age = expired(&directory, &listing, retention.keep);
    let lacking = retention.min_free_bytes.unwrap_or(0).saturating_sub(directory.disk(&listing)?.available_bytes);
    let freed_before = listing.files.iter().scan(0, |freed, file| Some(std::mem::replace(freed, *freed + file.size)));
    let by_space = freed_before.take_while(|freed| *freed < lacking).count();
    let count = by_age.max(by_space).min(listing.files.len().saturating_sub(1));
    if count > 0 {
        // So that the archive is not asked again and again for files that have to stay anyway.
        exclude_readers(&directory, &relay.handle, Duration::ZERO)?;
    }
    Ok(Due { directory, listing, count, kept: None })
}

/// How many files from the start of `listing` ended more than `keep` ago.
pub fn expired(directory: &Directory, listing: &Listing, keep: Option<Duration>) -> usize {
    let limit = keep.and_then(|keep| Timestamp::now().checked_sub(keep).ok());
    limit.map_or(0, |limit| older_than(directory, listing, limit))
}

/// A file had ended when its server began the next, and a sub-directory's last file when a later one was opened.
fn older_than(directory: &Directory, listing: &Listing, time: Timestamp) -> usize {
    let ended = |file: &Stored, next: &Stored| {
        if file.key.sub == next.key.sub {
            return directory.begun(&next.key);
        }
        // DM's sub-directories do not say when they were opened.
        let mut later = listing.index.iter().filter(|sub| **sub > file.key.sub);
        later.find_map(|sub| directory.origin(sub).ok()??.opened)
    };
    listing.files.windows(2).take_while(|pair| ended(&pair[0], &pair[1]).is_some_and(|ended| ended < time)).count()
}

/// Files may be removed for as long as the result is kept.
fn exclude_readers(directory: &Directory, handle: &Handle, patience: Duration) -> Result<File> {
    let (root, began) = (directory.root(), Instant::now());
    let busy = |who: &str| {
        let cause = format!("{who} may need the files in {}", root.display());
        Error::new(Code::RelayBusy, cause, "Purge when it has finished.")
    };
    // Every reader of the directory holds this lock shared.
    let lock = File::open(root).map_err(failure("open", root))?;
    while let Err(error) = lock.try_lock() {
        match error {
            TryLockError::WouldBlock if began.elapsed() < patience => std::thread::sleep(patience / 100),
            TryLockError::WouldBlock => return Err(busy("a running recovery or purge")),
            TryLockError::Error(error) => return Err(failure("lock", root)(error)),
        }
    }
    (handle.pinned_by)().map_or(Ok(lock), |job| Err(busy(&format!("the unfinished job {job}"))))
}

impl Due {
    fn spare(&mut self, needed: Option<Needed>) {
        let Some(Needed { from, reason }) = needed else { return };
        let unneeded = self.listing.files.partition_point(|file| file.key < from);
        if unneeded < self.count {
            (self.count, self.kept) = (unneeded, Some(reason));
        }
    }

    fn files(&self) -> Vec<Stored> {
        self.listing.files[..self.count].to_vec()
    }

    /// Keeps what the archive lacks. `ask` gives how many of `owed` it holds.
    async fn limit(&mut self, owed: &[Stored], ask: impl Future<Output = Result<usize>>) {
        if owed.is_empty() {
            return;
        }
        let answer = ask.await;
        self.count -= owed.len() - answer.as_ref().map_or(0, |held| *held);
        let lacking = match answer {
            Ok(held) => (held < owed.len()).then(|| NOT_ARCHIVED.to_owned()),
            Err(error) => Some(format!("the archive cannot say whether it holds them: {}", error.cause)),
        };
        self.kept = lacking.or(self.kept.take());
    }

    fn remove(self, handle: &Handle) -> Result<Purged> {
        let Self { directory, listing, count, kept } = self;
        let mut purged = Purged { kept, ..Purged::default() };
        for file in &listing.files[..count] {
            directory.remove(&file.key)?;
            directory.remove(super::checksums::name(&file.key))?;
            tracing::info!("purged {}", file.key);
            handle.status.send_modify(|status| status.counters.purged_files += 1);
            purged.files.push(file.key.to_string());
            purged.bytes += file.size;
        }
        if let Some(oldest) = listing.files.get(count).map(|file| &file.key.sub) {
            directory.change_index(|index| index.retain(|sub| sub >= oldest))?;
            listing.index.iter().filter(|sub| *sub < oldest).try_for_each(|sub| directory.remove_sub(sub))?;
        }
        Ok(purged)
    }
}
