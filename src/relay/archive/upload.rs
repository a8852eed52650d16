//! The work on an archive between two faults. One lane appends to it; the other tidies up behind, so that the upload of
//! a whole file never holds up the newest transactions.

mod audit;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::contents::{Archived, Contents, LARGEST_NOTE, LARGEST_PIECE, NOTES, OWNER, foreign};
use super::{Archive, RETRY_DEADLINE, confirm};
use crate::binlog::checksums::Checksums;
use crate::binlog::event::{FIRST_EVENT, HEADER, Header};
use crate::binlog::layout::{INDEX, ORIGIN, Origin, REACHED, State, SubDirectory, index_text, piece_name};
use crate::error::{Code, Error, Result};
use crate::quota::{GIB, MIB, Quota};
use crate::relay::backups;
use crate::relay::checksums;
use crate::relay::directory::{Key, Listing, Stored};
use crate::relay::tracker::time_of;
use crate::retry::Retry;
use crate::storage::{Location, Object, Storage};
use crate::sync::lock;

/// A quiet source keeps a file open for weeks, so pieces are merged once there are this many more than one a MiB.
const SPARE_PIECES: u64 = 256;
const DELETES_AT_ONCE: usize = 8;
/// How many uploads apart the archive is audited, and the longest time between two audits.
const AUDIT_EVERY: u32 = 15;
const LONGEST_AUDIT_PAUSE: Duration = Duration::from_secs(300);
const LONGEST_EXPIRY_CHECK: Duration = Duration::from_secs(60);

pub struct Session<'a> {
    archive: &'a Archive,
    storage: Storage,
    /// The relay's directory.
    local: Storage,
    contents: Mutex<Contents>,
    is_owner: AtomicBool,
}

impl<'a> Session<'a> {
    /// Returns after a last upload once `over` has fired. `cancel` ends it at once.
    pub async fn run(archive: &'a Archive, over: &CancellationToken, cancel: &CancellationToken) -> Result<()> {
        let storage = archive.storage(RETRY_DEADLINE, cancel).await?;
        let retry = Retry { cancel: cancel.clone(), ..Retry::within(Duration::ZERO) };
        let local = Storage::open(Location::directory(archive.relay.directory.root()), retry).await?;
        let session = Self { archive, storage, local, contents: Mutex::default(), is_owner: AtomicBool::new(false) };
        session.scan().await?;
        // The other lane is cancelled and awaited, not dropped, so that an upload in parts is withdrawn.
        let append = async {
            let _ends_tidying = cancel.clone().drop_guard();
            session.append(over, cancel).await
        };
        let (appended, tidied) = tokio::join!(append, session.tidy(cancel));
        tidied.and(appended)
    }

    /// The archive, unless another replica may have taken it over.
    fn writable(&self) -> Result<&Storage> {
        let is_ours = self.archive.relay.handle.lease.as_ref().is_none_or(|lease| lease.is_held());
        if is_ours { Ok(&self.storage) } else { Err(Error::cancelled()) }
    }

    async fn scan(&self) -> Result<()> {
        let contents = Contents::list(&self.storage).await?;
        let end = contents.end();
        *lock(&self.contents) = contents;
        self.check_history().await?;
        self.find_lacking(&self.list().await?).await?;
        lock(&self.archive.progress).end = end;
        Ok(())
    }

    async fn list(&self) -> Result<Listing> {
        self.archive.relay.blocking(|relay| relay.directory.list()).await
    }

    async fn read_local(&self, key: &Key, range: Range<u64>) -> Result<Bytes> {
        let key = key.clone();
        self.archive.relay.blocking(move |relay| relay.directory.read_range(&key, range).map(Bytes::from)).await
    }

    fn archived(&self, key: &Key) -> Archived {
        lock(&self.contents).files.get(key).cloned().unwrap_or_default()
    }

    /// Makes sure that our log goes on from the archive's.
    async fn check_history(&self) -> Result<()> {
        let listing = self.list().await?;
        let Some((key, length)) = lock(&self.contents).end() else { return Ok(()) };
        self.merged_index(&listing)?;
        let file = listing.files.iter().find(|file| file.key == key);
        let was_seeded = lock(&self.archive.marker).seeded == Some((key.to_string(), length));
        let size = match file {
            Some(file) if file.size >= length || was_seeded => file.size.min(length),
            _ if listing.files.last().is_none_or(|last| last.key <= key) => {
                let cause = format!("the archive ends at byte {length} of {key}, which the directory has not reached");
                return Err(Error::new(Code::LogChanged, cause, "Uploads go on once it has."));
            }
            // It is ours, and has lost its end or was out of use for a time. A recovery finds the gap.
            None if self.is_named().await? => return Ok(()),
            _ => {
                let how = format!("it ends at byte {length} of {key}, which is not held here");
                return Err(foreign(&self.storage, how));
            }
        };
        let shared = Stored { key: key.clone(), size, is_closed: false, checksum: None };
        let contents = lock(&self.contents).clone();
        if !confirm::holds(&self.storage, &contents, &self.archive.relay.directory, &shared).await? {
            return Err(foreign(&self.storage, format_args!("its {key} holds other events")));
        }
        Ok(())
    }

    /// Whether this directory was the last to write the archive.
    async fn is_named(&self) -> Result<bool> {
        let id = lock(&self.archive.marker).id.clone();
        Ok(self.storage.read(OWNER, LARGEST_NOTE).await?.is_some_and(|owner| owner == id))
    }

    /// The index that the archive should have: from the oldest file that it holds or is owed to our newest sub-directory.
    fn merged_index(&self, listing: &Listing) -> Result<Vec<SubDirectory>> {
        let owed = lock(&self.archive.progress).lacking.first().cloned();
        let contents = lock(&self.contents);
        let Some(oldest) = contents.files.keys().next() else { return Ok(listing.index.clone()) };
        let oldest = owed.as_ref().unwrap_or(oldest).min(oldest);
        let mut index: Vec<_> = contents
            .index
            .iter()
            .chain(contents.files.keys().map(|key| &key.sub))
            .chain(&listing.index)
            .filter(|sub| sub.suffix >= oldest.sub.suffix)
            .cloned()
            .collect();
        index.sort();
        index.dedup();
        match index.windows(2).find(|pair| pair[0].suffix + 1 != pair[1].suffix) {
            Some(pair) => Err(foreign(&self.storage, format_args!("{} and {} are not of one log", pair[0], pair[1]))),
            None => Ok(index),
        }
    }

    async fn append(&self, over: &CancellationToken, cancel: &CancellationToken) -> Result<()> {
        let mut sent = BTreeMap::new();
        loop {
            let (is_last, began) = (over.is_cancelled(), Instant::now());
            let listing = self.list().await?;
            if self.claim(&listing).await? {
                self.describe(&listing, &mut sent).await?;
                for file in self.unsent(&listing) {
                    self.put_checksums(file).await?;
                    self.extend(file).await?;
                    let end = State::at(&file.key.name, file.size);
                    self.put_note(format!("{}/{REACHED}", file.key.sub), end.to_bytes()).await?;
                }
            }
            {
                let mut progress = lock(&self.archive.progress);
                (progress.level_at, progress.fault) = (progress.level_at.max(began), None);
            }
            if is_last {
                return Ok(());
            }
            let hurry = self.archive.relay.handle.hurry.notified();
            let pause = over.run_until_cancelled(tokio::time::timeout_at((began + self.archive.period).into(), hurry));
            cancel.run_until_cancelled(pause).await.ok_or_else(Error::cancelled)?;
        }
    }

    /// The files that reach past the archive's end.
    fn unsent<'l>(&self, listing: &'l Listing) -> Vec<&'l Stored> {
        let end = lock(&self.contents).end();
        let is_new = |file: &&Stored| end.as_ref().is_none_or(|(key, length)| (&file.key, file.size) > (key, *length));
        listing.files.iter().filter(is_new).collect()
    }

    /// Two relays of one source write the same bytes, but their pieces would replace each other. So one writes at a
    /// time, and it takes over only with bytes that have been shown to follow the archive's.
    async fn claim(&self, listing: &Listing) -> Result<bool> {
        let has_news = || !self.unsent(listing).is_empty() || !lock(&self.archive.progress).lacking.is_empty();
        let was_owner = self.is_owner.load(Relaxed);
        if was_owner && !has_news() {
            return Ok(true);
        }
        let id = lock(&self.archive.marker).id.clone();
        let owner = self.storage.read(OWNER, LARGEST_NOTE).await?;
        let is_named = owner.as_ref().is_some_and(|owner| *owner == id);
        if was_owner && owner.is_none() {
            return Err(changed("the archive was emptied"));
        }
        if was_owner && !is_named {
            return Err(foreign(&self.storage, "another relay has written to it"));
        }
        if !is_named && has_news() {
            // Another relay may have written since the archive was listed.
            self.scan().await?;
        }
        let is_owner = is_named || has_news();
        if is_owner && !is_named {
            self.writable()?.put(OWNER, id.into()).await?;
        }
        self.is_owner.store(is_owner, Relaxed);
        Ok(is_owner)
    }

    /// Brings the small files up to date: a break before the index names its sub-directory, and that before its files.
    async fn describe(&self, listing: &Listing, sent: &mut BTreeMap<String, Vec<u8>>) -> Result<()> {
        let index = self.merged_index(listing)?;
        let subs = listing.index.iter().filter(|sub| index.contains(sub));
        let names: Vec<String> = subs.flat_map(|sub| NOTES.map(|note| format!("{sub}/{note}"))).collect();
        let notes = self.archive.relay.blocking(move |relay| {
            names.into_iter().map(|name| Ok((relay.directory.read(&name)?, name))).collect::<Result<Vec<_>>>()
        });
        for (bytes, name) in notes.await? {
            if let Some(bytes) = bytes.filter(|bytes| sent.get(&name) != Some(bytes)) {
                self.put_note(name.clone(), bytes.clone()).await?;
                sent.insert(name, bytes);
            }
        }
        if lock(&self.contents).index == index {
            return Ok(());
        }
        self.writable()?.put(INDEX, index_text(&index).into()).await?;
        let is_unlisted = |name: &String| !index.iter().any(|sub| name.starts_with(&format!("{sub}/")));
        let unlisted = lock(&self.contents).notes.extract_if(.., is_unlisted).collect();
        lock(&self.contents).index = index;
        self.delete(unlisted).await
    }

    async fn put_note(&self, name: String, bytes: Vec<u8>) -> Result<()> {
        self.writable()?.put(&name, bytes.into()).await?;
        lock(&self.contents).notes.insert(name);
        Ok(())
    }

    /// They go up before the bytes, and still cover the old end, so that a kill in between leaves nothing uncovered.
    async fn put_checksums(&self, file: &Stored) -> Result<()> {
        let key = file.key.clone();
        let mut sums = self.archive.relay.blocking(move |relay| checksums::of(&relay.directory, &key)).await?;
        sums.crc32.extend(file.checksum.map(|crc| (file.size, crc)));
        if sums.crc32.is_empty() {
            return Ok(());
        }
        let name = checksums::name(&file.key);
        let earlier = Checksums::parse(&self.storage.read(&name, LARGEST_NOTE).await?.unwrap_or_default());
        sums.crc32.extend(earlier.crc32.get_key_value(&self.archived(&file.key).length()));
        self.put_note(name, sums.to_bytes()).await
    }

    async fn extend(&self, file: &Stored) -> Result<()> {
        let Stored { key, size, is_closed, .. } = file;
        let archived = self.archived(key);
        let mut length = archived.length();
        if archived.whole.is_some() && !is_closed {
            return Err(foreign(&self.storage, format_args!("its {key} is closed, and goes on here")));
        }
        while length < *size {
            let had = length;
            if *is_closed && (length == 0 || archived.whole.is_some()) {
                self.put_whole(file).await?;
                length = *size;
            } else {
                length = (*size).min(had + LARGEST_PIECE);
                self.put_piece(key, had..length).await?;
            }
            lock(&self.archive.progress).end = Some((key.clone(), length));
            self.archive.relay.count(|counters| counters.archived_bytes += length - had);
        }
        Ok(())
    }

    async fn put_piece(&self, key: &Key, range: Range<u64>) -> Result<()> {
        let bytes = self.read_local(key, range.clone()).await?;
        self.writable()?.put(&piece_name(&key.to_string(), range.start), bytes).await?;
        lock(&self.contents).files.entry(key.clone()).or_default().pieces.insert(range.start, range.end - range.start);
        Ok(())
    }

    async fn put_whole(&self, file: &Stored) -> Result<()> {
        // A copy takes one part at a time, whatever the quota.
        self.local
            .copy(&Object { name: file.key.to_string(), size: file.size }, self.writable()?, &Quota::new(GIB))
            .await?;
        lock(&self.contents).files.entry(file.key.clone()).or_default().whole = Some(file.size);
        Ok(())
    }

    /// Runs until `cancel`, or ends the session if the archive has lost something, so that the next one starts from what is
    /// there. Its other faults are its own: the newest transactions must go up in spite of them.
    async fn tidy(&self, cancel: &CancellationToken) -> Result<()> {
        let (archive, mut next_expiry, mut audited_at) = (self.archive, Instant::now(), Instant::now());
        loop {
            let is_due = audited_at.elapsed() > LONGEST_AUDIT_PAUSE.min(archive.period * AUDIT_EVERY);
            if archive.is_doubted.swap(false, Relaxed) || is_due {
                audited_at = Instant::now();
                if let Ok(Some(loss)) = self.audit().await
                    && !cancel.is_cancelled()
                {
                    cancel.cancel();
                    return Err(changed(&loss));
                }
            }
            let error = self.tidy_once(&mut next_expiry).await.err();
            if cancel.is_cancelled() {
                return Ok(());
            }
            let fault =
                error.as_ref().map(|error| format!("old objects are not restored, merged or removed: {}", error.cause));
            let told = std::mem::replace(&mut lock(&archive.progress).tidying_fault, fault.clone());
            if let Some(fault) = fault {
                archive.relay.count(|counters| counters.archive_errors += 1);
                if told.as_ref() != Some(&fault) {
                    tracing::warn!("{fault}");
                }
            }
            let pause = error.map_or(archive.period, |error| archive.pause_after(&error));
            if cancel.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
                return Ok(());
            }
        }
    }

    async fn tidy_once(&self, next_expiry: &mut Instant) -> Result<()> {
        let listing = self.list().await?;
        self.find_lacking(&listing).await?;
        if !self.is_owner.load(Relaxed) {
            return Ok(());
        }
        self.upload_lacking(&listing).await?;
        for file in &listing.files {
            self.consolidate(file).await?;
        }
        if let Some(keep) = self.archive.relay.settings.retention.keep_archived
            && Instant::now() >= *next_expiry
        {
            self.expire(keep).await?;
            *next_expiry = Instant::now() + LONGEST_EXPIRY_CHECK.min(keep / 2);
        }
        Ok(())
    }

    /// Replaces a closed file's pieces by one object, and an open file's by fewer.
    async fn consolidate(&self, file: &Stored) -> Result<()> {
        let (key, archived) = (&file.key, self.archived(&file.key));
        if archived.pieces.is_empty() {
            return Ok(());
        }
        let length = archived.length();
        // Pieces that reach further than the local file are not replaced by it, since it may be what was cut.
        if file.is_closed && (length == file.size || length > file.size && archived.whole.is_some()) {
            if archived.whole.is_none() {
                self.put_whole(file).await?;
            }
            return self.delete_pieces(key, archived.pieces.into_keys().collect()).await;
        }
        // Pieces overlap where a merge was interrupted.
        let is_untidy = archived.pieces.len() as u64 > SPARE_PIECES + length / MIB
            || archived.pieces.values().sum::<u64>() > length;
        if file.is_closed || length > file.size || !is_untidy {
            return Ok(());
        }
        for (range, absorbed) in runs(&archived.pieces) {
            self.put_piece(key, range).await?;
            self.delete_pieces(key, absorbed).await?;
        }
        Ok(())
    }

    async fn delete_pieces(&self, key: &Key, offsets: Vec<u64>) -> Result<()> {
        self.delete(offsets.iter().map(|offset| piece_name(&key.to_string(), *offset)).collect()).await?;
        if let Some(archived) = lock(&self.contents).files.get_mut(key) {
            archived.pieces.retain(|offset, _| offsets.binary_search(offset).is_err());
        }
        Ok(())
    }

    /// An archive that forbids deletes must still be appended to, so a refusal is only a warning.
    async fn delete(&self, names: Vec<String>) -> Result<()> {
        let deletes = stream::iter(names).map(|name| async move { self.writable()?.delete(&name).await });
        match deletes.buffer_unordered(DELETES_AT_ONCE).try_collect().await {
            Err(error) if error.code == Code::StorageDenied => {
                tracing::warn!("objects that are no longer needed stay in the archive: {}", error.cause);
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Removes the files that ended more than `keep` ago, oldest first, unless a backup needs them.
    async fn expire(&self, keep: Duration) -> Result<()> {
        let Ok(limit) = Timestamp::now().checked_sub(keep) else { return Ok(()) };
        let keys: Vec<Key> = lock(&self.contents).files.keys().cloned().collect();
        let (relay, mut needed) = (&self.archive.relay, None);
        for (key, next) in keys.iter().zip(keys.iter().skip(1)) {
            let ended = if key.sub == next.sub { self.begun(next).await? } else { self.left(&key.sub).await? };
            if ended.is_none_or(|ended| ended >= limit) {
                break;
            }
            if let Some(job) = (self.archive.relay.handle.pinned_by)() {
                tracing::info!("old files stay in the archive for the unfinished job {job}");
                break;
            }
            if needed.is_none() {
                needed =
                    Some(backups::in_storage(&self.storage, &relay.needed_in_archive, &relay.handle.cancel).await?);
            }
            if needed.iter().flatten().any(|needed| needed.from <= *key) {
                break;
            }
            let archived = self.archived(key);
            self.delete_pieces(key, archived.pieces.into_keys().collect()).await?;
            self.delete(archived.whole.map(|_| key.to_string()).into_iter().collect()).await?;
            lock(&self.contents).files.remove(key);
            let sums = lock(&self.contents).notes.take(&checksums::name(key));
            self.delete(sums.into_iter().collect()).await?;
        }
        Ok(())
    }

    /// When a later sub-directory was opened. DM's do not say.
    async fn left(&self, sub: &SubDirectory) -> Result<Option<Timestamp>> {
        let index = lock(&self.contents).index.clone();
        for later in index.into_iter().skip_while(|other| other <= sub) {
            let note = self.storage.read(&format!("{later}/{ORIGIN}"), LARGEST_NOTE).await?;
            if let Some(opened) = note.map(|bytes| Origin::parse(&bytes)).transpose()?.and_then(|origin| origin.opened)
            {
                return Ok(Some(opened));
            }
        }
        Ok(None)
    }

    async fn begun(&self, key: &Key) -> Result<Option<Timestamp>> {
        let header = FIRST_EVENT..FIRST_EVENT + HEADER as u64;
        let first = self.archived(key).objects(key).into_iter().next();
        let Some((object, _)) = first.filter(|(_, place)| place.end >= header.end) else { return Ok(None) };
        Ok(Header::parse(&self.storage.read_part(&object, header).await?).as_ref().and_then(time_of))
    }
}

fn changed(how: &str) -> Error {
    Error::new(Code::LogChanged, how, "What the directory still holds is uploaded again.")
}

/// Stretches of several pieces that fit into one, each with the offsets of all its pieces but the first.
fn runs(pieces: &BTreeMap<u64, u64>) -> Vec<(Range<u64>, Vec<u64>)> {
    let mut runs: Vec<(Range<u64>, Vec<u64>)> = Vec::new();
    for (&start, &size) in pieces {
        match runs.last_mut() {
            Some((range, absorbed)) if start <= range.end && start + size - range.start <= LARGEST_PIECE => {
                range.end = range.end.max(start + size);
                absorbed.push(start);
            }
            _ => runs.push((start..start + size, Vec::new())),
        }
    }
    runs.retain(|(_, absorbed)| !absorbed.is_empty());
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_pieces_merge_up_to_the_largest_size_and_never_across_a_hole() {
        let pieces =
            [(0, 30), (10, 10), (30, 5), (35, 8 * MIB), (9 * MIB, 1), (9 * MIB + 1, 1), (9 * MIB + 3, 1)].into();
        assert_eq!(runs(&pieces), [(0..35, vec![10, 30]), (9 * MIB..9 * MIB + 2, vec![9 * MIB + 1])]);
        assert_eq!(Archived { whole: None, pieces }.length(), 35 + 8 * MIB);
    }
}
