//! Tells a ledger that came along in a backup from the target's own.
//!
//! A recovered server is promoted, backed up whole, and lost in its turn. The backup then has the first recovery's ledger,
//! and perhaps its seal. Neither says anything about the server that it is restored to.

use crate::error::Result;
use crate::ledger::Stored;
use crate::ledger::bookmark::{self, Bookmark};
use crate::model::binlog::{Point, Start};
use crate::target::Session;

/// `locate` finds the job's `start` in the log. What cannot be read here is reported when the job needs it.
pub async fn has_inherited_ledger(
    start: &Start,
    locate: impl Future<Output = Result<Point>>,
    session: &mut Session,
) -> Result<bool> {
    let Ok(stored) = Stored::read(session, "", |_, entry| !entry.finished).await else { return Ok(false) };
    if !stored.exists || !stored.entries.is_empty() {
        return Ok(false);
    }
    let Ok(bookmarks) = bookmark::read(session).await else { return Ok(false) };
    if bookmarks.values().flat_map(|bookmark| &bookmark.starts).any(|known| known.is_same_as(start)) {
        return Ok(false);
    }
    let Ok(from) = locate.await else { return Ok(false) };
    let is_earlier = |Bookmark { position, .. }: &Bookmark| match position.gtids.is_empty() || from.gtids.is_empty() {
        true => position.time.zip(from.time).is_some_and(|(reached, start)| reached < start),
        false => from.gtids.includes(&position.gtids),
    };
    if !bookmarks.values().all(is_earlier) {
        return Ok(false);
    }
    let created = bookmark::ledger_created(session).await?;
    let is_after = |time: jiff::Timestamp| created as i64 >= time.as_second();
    // A ledger that was made on a replica of the promoted server is a copy too, but is older than the backup.
    let backup_began = start.backup.as_ref().and_then(|backup| backup.finished_after()).or(from.time);
    let has_ledger =
        start.backup.as_ref().is_some_and(|backup| backup.filled_tables.iter().any(|name| name.schema == "redoubt"));
    let is_copy =
        bookmarks.values().any(|bookmark| bookmark.ledger_created.is_some_and(|original| original != created));
    Ok(backup_began.is_none_or(is_after)
        && stored.seal.map_or(has_ledger || is_copy, |seal| {
            is_after(seal.at) && (has_ledger || is_copy || created as i64 > seal.at.as_second())
        }))
}
