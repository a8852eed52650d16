//! Finds what the archive has lost or never had, and uploads it again from the directory.
//!
//! Objects vanish through lifecycle rules and mistakes. And a former owner that froze in the middle of an upload may complete
//! it much later, and so put a shorter piece or index in the place of ours.

use super::Session;
use crate::error::Result;
use crate::relay::archive::confirm;
use crate::relay::archive::contents::Contents;
use crate::relay::directory::{Listing, Stored};
use crate::sync::lock;

impl Session<'_> {
    /// Lists the archive afresh, and says what it lacks of that which this session knows it to have had. Only `tidy` removes
    /// binlogs, so only it may ask.
    pub(super) async fn audit(&self) -> Result<Option<String>> {
        let known = lock(&self.contents).clone();
        let found = Contents::list(&self.storage).await?;
        let listing = self.list().await?;
        let length = |contents: &Contents, key| contents.files.get(key).map_or(0, |archived| archived.length());
        let is_unlisted = known.index.last().is_some_and(|newest| !found.index.contains(newest));
        if is_unlisted || known.files.keys().next_back().is_some_and(|key| length(&found, key) < length(&known, key)) {
            return Ok(Some("the archive's end was overwritten or removed".to_owned()));
        }
        let mut files = listing.files.iter().map(|file| &file.key);
        let file = files.find(|key| length(&found, key) < length(&known, key)).map(ToString::to_string);
        // The other lane may have removed notes meanwhile.
        let contents = lock(&self.contents);
        let note = known.notes.difference(&found.notes).find(|name| contents.notes.contains(*name));
        Ok(file.or(note.cloned()).map(|name| format!("{name} has gone from the archive")))
    }

    /// Works out which local files before the archive's end it lacks. Only those that it is owed count.
    pub(super) async fn find_lacking(&self, listing: &Listing) -> Result<()> {
        let is_lacking = |file: &Stored| {
            let contents = lock(&self.contents);
            let is_behind_end = contents.files.keys().next_back().is_some_and(|newest| file.key < *newest);
            is_behind_end && contents.files.get(&file.key).map_or(0, |archived| archived.length()) < file.size
        };
        let (relay, mut owed_from) = (&self.archive.relay, None);
        if listing.files.iter().any(is_lacking) {
            owed_from =
                confirm::owed_from(&self.storage, &relay.directory, relay.settings.retention.keep_archived).await?;
        }
        let lacking = listing.files.iter().filter(|file| Some(&file.key) >= owed_from.as_ref() && is_lacking(file));
        let lacking = lacking.map(|file| file.key.clone()).collect();
        lock(&self.archive.progress).lacking = lacking;
        Ok(())
    }

    /// Newest first, so that the stretch which reaches the archive's end grows.
    pub(super) async fn upload_lacking(&self, listing: &Listing) -> Result<()> {
        for file in listing.files.iter().rev() {
            let is_listed = || lock(&self.contents).index.contains(&file.key.sub);
            if lock(&self.archive.progress).lacking.contains(&file.key) && is_listed() {
                self.put_checksums(file).await?;
                self.put_whole(file).await?;
                lock(&self.archive.progress).lacking.remove(&file.key);
                self.archive.relay.count(|counters| counters.archived_bytes += file.size);
            }
        }
        Ok(())
    }
}
