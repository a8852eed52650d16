//! Holds all that a backup records against the log, and so picks the one place at which it was taken.
//!
//! `RESET MASTER` begins a history that uses the same GTIDs and file names again, so neither proves anything alone.
//! A position that disagrees with the GTIDs is no proof either, since a replica's backup has the replica's own. The
//! backup's time tells the two apart: this history must have reached the start by then, and not have ended.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::earlier::{Earlier, Place};
use crate::binlog::file_header::FileHeader;
use crate::binlog::file_set::FileSet;
use crate::binlog::layout::FileName;
use crate::binlog::locate;
use crate::error::{Code, Error, Remedy, Result};
use crate::model::binlog::{BackupRecord, Located, Point, Start};
use crate::model::{Flavor, Position};

/// How far the clock of the machine that made a backup may be behind the server's.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);

/// A place at which the start may lie, with what the log shows there.
pub struct Candidate<'a> {
    file_set: &'a Arc<FileSet>,
    start: &'a Start,
    point: Point,
    place: Place,
    earlier: Option<Earlier>,
    fit: Fit,
}

/// How the start's file and offset relate to the candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fit {
    /// They name the same gap between two transactions, in the file with this index.
    Agrees(usize),
    /// There are none, or they are plainly another server's.
    Foreign,
    /// They look like this server's, and name another place.
    Disagrees,
}

impl<'a> Candidate<'a> {
    pub fn new(file_set: &'a Arc<FileSet>, start: &'a Start, point: Point) -> Result<Self> {
        let file = file_set.files.iter().position(|file| *file.id == point.file);
        let file = file.ok_or_else(|| Error::internal(format!("{point} is not a point of this log")))?;
        let place = Place { file, offset: point.offset };
        let earlier = Earlier::before(file_set, place)?;
        let mut candidate = Self { file_set, start, point, place, earlier, fit: Fit::Foreign };
        candidate.fit = candidate.fit()?;
        Ok(candidate)
    }

    fn fit(&self) -> Result<Fit> {
        let Some((typed, offset)) = &self.start.place else { return Ok(Fit::Foreign) };
        let own_files = &self.file_set.epoch_of(self.place.file).files;
        if let Some(file) = locate::files(self.file_set, typed).into_iter().find(|file| own_files.contains(file)) {
            let stated = Place { file, offset: *offset };
            let gap_begins =
                self.earlier.as_ref().map_or(Place { file: own_files.start, offset: 0 }, |earlier| earlier.end);
            if (gap_begins..=self.place).contains(&stated) {
                return Ok(Fit::Agrees(file));
            }
        }
        let base = |name| FileName::parse(name).map(|name| name.base);
        let is_alike = base(typed) == base(&self.point.file.name);
        // Where this server was a replica, the backup may be of its source.
        Ok(if is_alike && self.was_primary() { Fit::Disagrees } else { Fit::Foreign })
    }

    fn was_primary(&self) -> bool {
        self.earlier.as_ref().is_some_and(|earlier| earlier.is_own)
    }

    /// The last transactions up to the end of a file, if the last of them lies after the start.
    fn after_start(&self, file: usize) -> Result<Option<Earlier>> {
        let last = Earlier::before(self.file_set, Place { file, offset: u64::MAX })?;
        Ok(last.filter(|last| last.end > self.place))
    }

    /// When a file was begun, if it says so. A session whose clock is ahead can have rotated the log.
    fn begun(&self, file: usize) -> Result<Option<Timestamp>> {
        let file_header = locate::readable(self.file_set, file..file + 1)?;
        Ok(file_header.map(|(_, file_header)| file_header.time).filter(|time| *time <= Timestamp::now() + CLOCK_SKEW))
    }

    /// A file that the backed-up server must have begun by the time of the backup, if this is its history.
    fn witness(&self) -> Option<usize> {
        match self.fit {
            Fit::Agrees(file) => Some(file),
            _ => self.earlier.as_ref().filter(|earlier| earlier.is_own).map(|earlier| earlier.end.file),
        }
    }

    /// When the server began this history, if the log still has its first file.
    fn history_begun(&self) -> Result<Option<Timestamp>> {
        let first = self.file_set.epoch_of(self.place.file).files.start;
        let has_no_past = |(_, file_header): (usize, Arc<FileHeader>)| {
            !self.point.gtids.is_empty() && file_header.opening.as_ref().is_some_and(|opening| opening.is_empty())
        };
        let is_first = self.file_set.files[first].number == 1
            || locate::readable(self.file_set, first..first + 1)?.is_some_and(has_no_past);
        if is_first && self.witness().is_some() { self.begun(first) } else { Ok(None) }
    }

    /// A time before which this history had not reached the start.
    fn reached(&self) -> Result<Option<Timestamp>> {
        let by_file = self.witness().map(|file| self.begun(file)).transpose()?.flatten();
        let by_commits = self.earlier.as_ref().and_then(Earlier::not_before);
        Ok(by_file.max(by_commits.filter(|time| *time <= Timestamp::now() + CLOCK_SKEW)))
    }

    /// The time of this history's last transaction, if that lies after the start and nothing is logged from `time` on.
    fn ended_before(&self, time: Timestamp) -> Result<Option<Timestamp>> {
        let later = &self.file_set.epochs[self.file_set.files[self.place.file].epoch + 1..];
        let next_break = later.iter().find(|epoch| epoch.broken.is_some());
        let last = next_break.map_or(self.file_set.files.len(), |epoch| epoch.files.start) - 1;
        if self.begun(last)?.is_some_and(|begun| begun.as_second() >= time.as_second()) {
            return Ok(None);
        }
        Ok(self.after_start(last)?.and_then(|earlier| earlier.latest()).filter(|ended| *ended < time))
    }

    /// Why the backup cannot have been taken here.
    fn contradiction(&self, backup: &BackupRecord) -> Result<Option<String>> {
        if let Some(cause) = self.other_version(backup)?.or(self.namesake(backup)?) {
            return Ok(Some(cause));
        }
        let history_begun = self.history_begun()?;
        let began_since = |time: &Timestamp| history_begun.filter(|begun| begun.as_second() >= time.as_second());
        // No clock is so far behind that a whole history fits into the difference.
        let skew = if began_since(&backup.finished_by).is_some() { SignedDuration::ZERO } else { CLOCK_SKEW };
        if let Some(reached) = self.reached()?.filter(|reached| reached.duration_since(backup.finished_by) > skew) {
            let finished = backup.finished_by;
            return Ok(Some(format!(
                "it was complete by {finished:.0}, and the log did not get to its start before {reached:.0}"
            )));
        }
        if self.fit != Fit::Disagrees {
            return Ok(None);
        }
        if let Some(begun) = began_since(&backup.finished.unwrap_or(backup.finished_by)) {
            return Ok(Some(format!("{}, and the log was only begun at {begun:.0}", self.disagreement())));
        }
        let ended = backup.finished_after().map(|time| self.ended_before(time)).transpose()?.flatten();
        Ok(ended.map(|ended| format!("{}, and the log ends at {ended:.0}, before the backup", self.disagreement())))
    }

    /// Servers that are left with the default id give out the same GTIDs. A replica has another id than its source.
    fn namesake(&self, backup: &BackupRecord) -> Result<Option<String>> {
        let Some(id) = backup.server_id.filter(|_| self.was_primary() && !matches!(self.fit, Fit::Agrees(_))) else {
            return Ok(None);
        };
        let files = self.place.file..self.file_set.epoch_of(self.place.file).files.end;
        let is_alike =
            locate::readable(self.file_set, files.clone())?.is_some_and(|(_, header)| header.server_id == id);
        // Where this server's log ends, one that has replaced it may well go on.
        let is_contradicted = is_alike && self.after_start(files.end - 1)?.is_some();
        Ok(is_contradicted.then(|| format!("{}, so it is of another server with the id {id}", self.disagreement())))
    }

    fn other_version(&self, backup: &BackupRecord) -> Result<Option<String>> {
        let (Some(stated), Fit::Agrees(file)) = (&backup.server_version, self.fit) else { return Ok(None) };
        let Some((_, file_header)) = locate::readable(self.file_set, file..file + 1)? else { return Ok(None) };
        let logged = file_header.format.version.map(|number| number.to_string()).join(".");
        let flavor = if file_header.format.flavor == Flavor::MariaDb { "MariaDB" } else { "MySQL" };
        let cause =
            || format!("it is of a server of version {stated}, and {flavor} {logged} wrote its position's file");
        Ok((*stated != logged).then(cause))
    }

    fn disagreement(&self) -> String {
        let (file, offset) = self.start.place.clone().unwrap_or_default();
        let Point { gtids, file: own, offset: own_offset, .. } = &self.point;
        format!("its position is {file}:{offset}, while its GTIDs {gtids} end at {}:{own_offset} here", own.name)
    }

    /// What the backup and the log leave open, though they do not contradict each other.
    fn doubt(&self, backup: &BackupRecord) -> Result<Option<String>> {
        let why = if self.fit == Fit::Disagrees && !backup.is_zone_known {
            format!("{}, as for a replica's backup, and its time is not known well enough to tell", self.disagreement())
        } else if let Some(begun) = self.history_begun()?
            && backup.finished.is_some_and(|finished| finished < begun)
        {
            format!("the log was begun at {begun:.0}, which is after the backup unless that was made west of UTC")
        } else if let Some(time) = backup.finished_after()
            && let Some(ended) = self.ended_before(time)?
        {
            format!("the log ends at {ended:.0}, before the backup was complete")
        } else {
            return Ok(None);
        };
        Ok(Some(format!("that the backup and the log are of one history: {why}")))
    }

    /// Whether the server had left `previous`'s history for this one by the time of the backup.
    fn supersedes(&self, previous: &Self, backup: &BackupRecord) -> Result<bool> {
        let (Some(reached), Some(finished)) = (self.reached()?, backup.finished_after()) else { return Ok(false) };
        Ok(reached.as_second() < finished.as_second() || previous.ended_before(finished)?.is_some())
    }

    /// As `--from` takes it.
    fn typed(&self) -> String {
        format!("{}:{}", self.file_set.files[self.place.file], self.place.offset)
    }

    fn refusal(&self, cause: &str) -> Error {
        let by_hand = match &self.start.gtids {
            Some(gtids) if self.file_set.epochs.iter().all(|epoch| epoch.broken.is_none()) => {
                Position::Gtids(gtids.clone()).to_string()
            }
            _ => self.typed(),
        };
        Error::new(
            Code::LogIncomplete,
            format!("the backup is of another history than this log, as after RESET MASTER: {cause}"),
            format!(
                "Use the log that continues this backup, or a backup that was taken during this log. If you know that \
                 the two belong together, as with a backup of a replica that lagged, give the start as {by_hand} instead."
            ),
        ).with_remedy(Remedy::other_start())
    }
}

/// `candidates` are in the order of the log, and there is at least one.
pub fn choose(mut candidates: Vec<Candidate<'_>>, start: &Start) -> Result<Located> {
    if candidates.iter().any(|candidate| matches!(candidate.fit, Fit::Agrees(_))) {
        candidates.retain(|candidate| matches!(candidate.fit, Fit::Agrees(_)));
    }
    if let Some(backup) = &start.backup {
        candidates = uncontradicted(candidates, backup)?;
    }
    match &candidates[..] {
        [only] => {
            let doubt = start.backup.as_ref().map(|backup| only.doubt(backup)).transpose()?.flatten();
            Ok(Located { point: only.point.clone(), doubt })
        }
        several => {
            let places: Vec<String> = several.iter().map(Candidate::typed).collect();
            let what = match &start.gtids {
                Some(gtids) => format!("the GTIDs {gtids} were used twice"),
                None => "the file's name was used twice".to_owned(),
            };
            Err(Error::new(
                Code::LogAmbiguous,
                format!("{what}, so the start can be at {}", places.join(" or at ")),
                "Give as the start the one that is meant, with its sub-directory. The last is in the newest history.",
            )
            .with_remedy(Remedy::other_start()))
        }
    }
}

fn uncontradicted<'a>(candidates: Vec<Candidate<'a>>, backup: &BackupRecord) -> Result<Vec<Candidate<'a>>> {
    let mut kept: Vec<Candidate<'a>> = Vec::new();
    let mut refusal = None;
    for candidate in candidates {
        if let Some(cause) = candidate.contradiction(backup)? {
            refusal = Some(candidate.refusal(&cause));
            continue;
        }
        while let Some(previous) = kept.last()
            && candidate.supersedes(previous, backup)?
        {
            kept.pop();
        }
        kept.push(candidate);
    }
    refusal.filter(|_| kept.is_empty()).map_or(Ok(kept), Err)
}

/// The points at a file and an offset, one for each history that has a boundary there.
pub fn at_place(file_set: &Arc<FileSet>, typed: &str, offset: u64) -> Result<Vec<Point>> {
    let files = locate::files(file_set, typed);
    // Only after a break is it one server that used the name twice, and can the times tell.
    let is_one_server = |pair: &[usize]| {
        let epochs = &file_set.epochs[file_set.files[pair[0]].epoch + 1..=file_set.files[pair[1]].epoch];
        epochs.iter().any(|epoch| epoch.broken.is_some())
    };
    if files.len() < 2 || !files.windows(2).all(is_one_server) {
        return Ok(vec![locate::at_offset(file_set, locate::file(file_set, typed)?, offset)?]);
    }
    let (mut points, mut refusal) = (Vec::new(), None);
    for file in files {
        match locate::at_offset(file_set, file, offset) {
            Ok(point) => points.push(point),
            // A damaged file may well hold the place.
            Err(error) if matches!(error.code, Code::LogIncomplete | Code::InvalidArgument) => refusal = Some(error),
            Err(error) => return Err(error),
        }
    }
    refusal.filter(|_| points.is_empty()).map_or(Ok(points), Err)
}
