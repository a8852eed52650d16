//! Settles where a job starts: at the ledger's bookmark if there is one, else where the operator says.
//!
//! The target's GTIDs never move the start. They can only contradict it, which stops the job.

mod evidence;
mod inherited;

use std::collections::BTreeMap;

pub use evidence::{Opening, check_leftovers, check_tables, note_statements};
pub use inherited::has_inherited_ledger;

use super::Replay;
use crate::error::{Code, Error, Remedy, Result};
use crate::ledger::bookmark::{Bookmark, PREFIX};
use crate::ledger::{Stored, restore};
use crate::model::binlog::Point;
use crate::model::overrides::Guard;
use crate::model::{Flavor, Gtid, GtidSet};
use crate::replay::job::{Findings, stale};
use crate::target::Session;
use crate::target::literal::quoted;

pub fn is_same_point(a: &Point, b: &Point) -> bool {
    match a.gtids.is_empty() || b.gtids.is_empty() {
        true => (&a.file.name, a.offset) == (&b.file.name, b.offset),
        false => a.gtids == b.gtids,
    }
}

/// The bookmark to go on from, with its origin as a point of this copy of the log. It may block.
pub fn find(replay: &Replay, stored: Option<Bookmark>) -> Result<Bookmark> {
    let binlog = &replay.binlog;
    let backup = replay.job.options.from.as_ref().and_then(|start| start.backup.as_ref());
    if backup.is_some_and(|backup| backup.is_end_unknown) {
        replay.job.progress.not_checked("that the backup is whole: its form has no mark at its end".to_owned());
    }
    if backup.is_some_and(|backup| backup.may_be_inexact) {
        let line = "that the dump's GTID set is exact: without --source-data that takes --lock-all-tables, or \
                    --single-transaction and mysqldump 8.0.32 or later";
        replay.job.progress.not_checked(line.to_owned());
    }
    let Some(mut bookmark) = stored else {
        let Some(start) = &replay.job.options.from else {
            let cause = "it is missing, and the target's ledger has no progress for this choice of tables";
            let next = "Give the start: the dump that was restored, or its GTID set or FILE:POSITION.";
            return Err(Error::invalid("from", cause).with_next_step(next));
        };
        let located = binlog.locate_checked(start)?;
        if let Some(doubt) = located.doubt {
            replay.job.progress.not_checked(doubt);
        }
        return Ok(Bookmark::at(located.point));
    };
    let is_transient =
        |error: &Error| error.code.class() == crate::error::Class::Retryable || error.code == Code::StorageDenied;
    let mut is_restated = false;
    if let Some(start) = &replay.job.options.from {
        // The files of the start may have been purged since, so it is first compared as it was typed.
        let is_typed = |point: &Point| {
            start.gtids.as_ref().is_some_and(|gtids| !gtids.is_empty() && *gtids == point.gtids)
                || start.gtids.is_none() && start.place == Some((point.file.name.clone(), point.offset))
        };
        if !bookmark.starts.iter().any(|known| known.is_same_as(start)) && !is_typed(&bookmark.origin) {
            let from = binlog.locate(start)?;
            is_restated = !is_same_point(&from, &bookmark.origin);
            if is_restated && !is_typed(&bookmark.position) && !is_same_point(&from, &bookmark.position) {
                let Bookmark { origin, position, .. } = bookmark;
                return Err(stale(format!(
                    "the ledger shows a recovery from {origin} to {position}, and the start is {from}"
                )));
            }
        }
    }
    let origin = match binlog.relocate(&bookmark.origin) {
        Ok(origin) if !is_restated => origin,
        Err(error) if is_transient(&error) => return Err(error),
        _ => {
            bookmark.rebase();
            binlog.relocate(&bookmark.origin).map_err(|error| match is_transient(&error) {
                true => error,
                false => stale(format!(
                    "the ledger has the target at {}, and this log does not go on from there: {}",
                    bookmark.position, error.cause
                )),
            })?
        }
    };
    Ok(Bookmark { origin, ..bookmark })
}

/// Refuses tables that a job with another choice of tables, or another kind of log, has moved or left unfinished.
pub fn check_others(
    stored: &Stored,
    bookmarks: &BTreeMap<String, Bookmark>,
    position: &Point,
    findings: &mut Findings<'_>,
) {
    let job = findings.job;
    for (name, entry) in stored.entries.iter().filter(|(_, entry)| entry.log != job.log && !job.disregard_ledger) {
        let elsewhere = bookmarks.get(&entry.log).filter(|other| !is_same_point(&other.position, position));
        if !entry.finished {
            let other = match &entry.log {
                log if log.starts_with(PREFIX) => "with another filter",
                log if log.starts_with(restore::PREFIX) => "from a backup",
                _ => "from another log",
            };
            findings.refuse(stale(format!("a recovery of {name} {other} is unfinished")));
        } else if let Some(other) = elsewhere.filter(|_| !name.is_schema()) {
            findings.refuse(stale(format!("a job with another filter has brought {name} to {}", other.position)));
        }
    }
}

/// Before a first run: a restored dump may have left its GTIDs on the target, and the source itself knows its own log.
/// `disregarded` is the bookmark of a recovery that the target has been restored over.
pub async fn check_target(
    replay: &Replay,
    [origin, stop]: [&Point; 2],
    disregarded: Option<&Bookmark>,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let earlier_skips =
        disregarded.iter().filter(|_| !replay.job.has_inherited_ledger).flat_map(|bookmark| &bookmark.skipped);
    for skip in earlier_skips.filter(|skip| !replay.job.options.skip_gtids.contains(skip)) {
        replay.job.progress.warn(format!("the earlier recovery left out {skip}, and this one does not inherit that"));
    }
    let is_logged = |point: &Point| format!("BINLOG_GTID_POS({}, {})", quoted(&point.file.name), point.offset);
    let sql = match session.target.flavor {
        Flavor::TiDb => return Ok(()),
        Flavor::MySql => "SELECT @@global.gtid_executed, @@server_uuid".to_owned(),
        Flavor::MariaDb => format!("SELECT @@gtid_slave_pos, {}", is_logged(stop)),
    };
    let row = session.try_rows("reading the target's GTIDs", sql).await?.unwrap_or_default().pop().unwrap_or_default();
    let own: GtidSet = row.text(0).parse().unwrap_or_default();
    let (mut held, mut stated) = (GtidSet::default(), GtidSet::default());
    for (source, numbers) in own.ranges().filter(|(own, _)| stop.gtids.ranges().any(|(source, _)| source == *own)) {
        held.add_range(source, numbers);
        origin
            .gtids
            .ranges()
            .filter(|(known, _)| *known == source)
            .for_each(|(_, numbers)| stated.add_range(source, numbers));
    }
    for gtid in own.domains() {
        let same = |other: &Gtid| matches!((&gtid, other), (Gtid::MariaDb { domain: a, .. }, Gtid::MariaDb { domain: b, .. }) if a == b);
        if let Some(start) = origin.gtids.domains().find(same) {
            held.add(&gtid);
            stated.add(&start);
        }
    }
    let coming = stop.gtids.without(&origin.gtids);
    let is_source = coming.ranges().any(|(source, _)| source.uuid.to_string() == row.text(1))
        || !coming.is_empty() && row.text(1).parse().as_ref() == Ok(&stop.gtids);
    let address = session.target.uri.login.address();
    let (cause, next) = if is_source {
        (
            format!("the target {address} is the server that wrote this log"),
            "Check the sink URI. Recover into another server.",
        )
    } else if held != stated && !is_left_by_recovery(replay, [&held, &stop.gtids], disregarded, session).await? {
        let cause = format!("the target {address} has the source's GTIDs {held}, and the start is after {stated}");
        (
            cause,
            "Check that the start is that of the backup that was restored, and that this is the right target. If an earlier \
             recovery left those GTIDs, clear them: RESET BINARY LOGS AND GTIDS on MySQL, SET GLOBAL gtid_slave_pos = '' \
             on MariaDB.",
        )
    } else {
        return Ok(());
    };
    findings.guard(
        Guard::TargetGtids.everywhere(),
        Error::new(Code::TargetMismatch, cause, next).with_remedy(Remedy::other_start()),
    );
    findings.conclude()
}

/// A recovery leaves the GTIDs that it reached, and restoring a dump over it may not take them away. They then say nothing
/// of the tables. But MySQL cannot give up those beyond the stop point, and as a replica would pass over them.
async fn is_left_by_recovery(
    replay: &Replay,
    [held, stop]: [&GtidSet; 2],
    disregarded: Option<&Bookmark>,
    session: &mut Session,
) -> Result<bool> {
    if session.target.flavor == Flavor::MySql && !stop.includes(held) {
        return Ok(false);
    }
    if disregarded.is_some_and(|earlier| earlier.position.gtids.includes(held)) {
        return Ok(true);
    }
    let backup = replay.job.options.from.as_ref().and_then(|start| start.backup.as_ref());
    if !backup.is_some_and(|backup| backup.leaves_gtids) {
        return Ok(false);
    }
    let sources = session.try_rows("reading the target's GTIDs", "SHOW REPLICA STATUS").await?;
    Ok(sources.unwrap_or_default().is_empty())
}
