//! Follows one history through files and servers. Each transaction comes out once; a gap or a fork is an error.
//!
//! Two GTID sets decide: `have`, the history so far, and `own`, what the present server had logged by here. They differ
//! after a start within a file's range and after a failover, for as long as the log repeats what the history has.
//!
//! A MySQL server that was seeded from a backup never logs the GTIDs of that backup, not even in its opening states. So
//! numbers below the first that a log shows count as present in it, and the step onto that first one is checked.

mod crossing;
mod evidence;
mod proof;

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;

use super::event::damaged;
use super::file_reader::{FileReader, FileScan, Group, Item};
use super::file_set::FileSet;
use crate::error::{Code, Error, Remedy, Result};
use crate::model::binlog::Point;
use crate::model::{Gtid, GtidSet, Origin};

/// Why it is not yet known that the present server's log continues the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Doubt {
    Start,
    Failover,
}

pub struct HistoryReader {
    file_set: Arc<FileSet>,
    reader: FileReader,
    /// The first file that is not to be read.
    limit: usize,
    /// The file and offset of the point.
    place: (usize, u64),
    time: Option<Timestamp>,
    have: GtidSet,
    own: GtidSet,
    /// The file was entered in its middle, so `own` and `anonymous` know nothing of the groups before.
    partial: bool,
    /// The last group had no GTID.
    anonymous: bool,
    doubt: Option<Doubt>,
    /// The group that came out last; it joins the history at the next call.
    pending: Option<Group>,
    /// The last GTID that joined it.
    latest: Option<Gtid>,
    /// The last group that was dropped as a repeat while in doubt, and its file.
    repeat: Option<(usize, Group)>,
    /// MariaDB domains whose last GTID in `have` is known to lie ahead.
    promised: BTreeSet<u32>,
    /// If this file has had a filler of DM's, which can stand for anything: the GTIDs since.
    filled: Option<GtidSet>,
    skipped_intricate: bool,
    /// Nothing that comes out of it is replayed.
    is_search: bool,
    /// A group has come out that no checksum covers.
    has_unverified: bool,
    ended: bool,
}

impl HistoryReader {
    /// Goes on from a point in `file`.
    pub fn resume(file_set: &Arc<FileSet>, file: usize, point: &Point) -> Result<Self> {
        let reader = FileReader::open(file_set, file, point.offset)?;
        let reader = reader.ok_or_else(|| damaged(format!("{} ends within its first events", file_set.files[file])))?;
        Ok(Self {
            file_set: file_set.clone(),
            limit: file_set.files.len(),
            place: (file, point.offset),
            time: point.time,
            have: point.gtids.clone(),
            own: reader.file_header.opening.clone().unwrap_or_default(),
            partial: reader.offset > reader.file_header.end,
            anonymous: false,
            doubt: None,
            pending: None,
            latest: None,
            repeat: None,
            promised: BTreeSet::new(),
            filled: None,
            skipped_intricate: false,
            is_search: false,
            has_unverified: false,
            ended: false,
            reader,
        })
    }

    /// Looks for the end of a GTID set, from the start of `file` to the end of that server's files.
    ///
    /// If a group without a GTID comes out first, nothing is proven.
    pub fn seek(file_set: &Arc<FileSet>, file: usize, gtids: &GtidSet) -> Result<Self> {
        let mut history = Self::resume(file_set, file, &Point { gtids: gtids.clone(), ..Point::default() })?;
        (history.place.1, history.limit) = (history.reader.offset, file_set.epoch_of(file).files.end);
        history.doubt = Some(Doubt::Start);
        history.is_search = true;
        history.check_opening(false)?;
        Ok(history)
    }

    /// For transactions that are not to be replayed, so that the result says nothing about them.
    pub fn searching(self) -> Self {
        Self { is_search: true, ..self }
    }

    pub fn reader(&self) -> &FileReader {
        &self.reader
    }

    /// Before the group that came out last.
    pub fn point(&self) -> Point {
        let file = (*self.file_set.files[self.place.0].id).clone();
        Point { gtids: self.have.clone(), file, offset: self.place.1, time: self.time }
    }

    /// Whether a group that may be part of an XA transaction was dropped since the last call.
    pub fn take_skipped_intricate(&mut self) -> bool {
        std::mem::take(&mut self.skipped_intricate)
    }

    pub fn next(&mut self) -> Result<Option<Group>> {
        if let Some(group) = self.pending.take() {
            self.place.1 = group.bytes.end;
            if !group.loose {
                (self.time, self.anonymous) = (Some(group.time), group.gtid.is_none());
            }
            if let Some(gtid) = group.gtid {
                self.have.add(&gtid);
                self.own.add(&gtid);
                self.latest = Some(gtid);
            }
        }
        while !self.ended {
            let item = self.reader.next()?;
            match &item {
                Some(Item::Group(group)) => self.verify(group)?,
                Some(_) => {}
                None => self.verify_to_end()?,
            }
            match item {
                Some(Item::Group(group)) if self.is_new(&group)? => {
                    self.place = (self.reader.file, group.bytes.start);
                    self.pending = Some(group.clone());
                    return Ok(Some(group));
                }
                Some(Item::Group(group)) => self.drop_repeat(group),
                Some(Item::Filler) => self.filled = Some(GtidSet::default()),
                Some(Item::Withheld(gtids)) => {
                    self.require(&gtids.without(&self.have), "DM did not fetch")?;
                    self.own.add_all(&gtids);
                }
                Some(Item::Other) => {}
                None if self.cross()? => {}
                None => {
                    self.check_end()?;
                    self.finish().map_err(|error| self.with_lost_end(error))?;
                    self.ended = true;
                }
            }
            // A cursor that is opened at a point trusts it, so none is given in a log that has yet to prove itself.
            if self.doubt != Some(Doubt::Failover) {
                self.place = (self.reader.file, self.reader.offset);
            }
        }
        Ok(None)
    }

    fn drop_repeat(&mut self, group: Group) {
        self.skipped_intricate |= group.intricate;
        let Some(gtid) = &group.gtid else { return };
        self.own.add(gtid);
        self.filled.iter_mut().for_each(|since| since.add(gtid));
        match self.doubt {
            Some(Doubt::Start) => self.time = Some(group.time),
            Some(Doubt::Failover) => self.repeat = Some((self.reader.file, group)),
            None => {}
        }
    }

    /// Whether the group is the next of the history, rather than a repeat.
    fn is_new(&mut self, group: &Group) -> Result<bool> {
        let Some(gtid) = &group.gtid else {
            return match self.doubt {
                Some(_) if group.loose => Ok(self.has_caught_up()),
                Some(Doubt::Failover) => Err(self.unprovable()),
                _ if self.filled.is_some() && !group.loose => Err(self.gap("DM did not fetch a stretch of it")),
                _ => Ok(true),
            };
        };
        let new = match *gtid {
            Gtid::MySql { .. } => !self.have.contains(gtid),
            Gtid::MariaDb { domain, server, sequence } => self.is_new_in_domain(group, domain, server, sequence)?,
        };
        if new {
            self.check_step(group, gtid)?;
            if self.doubt.is_some() {
                self.prove(Some(gtid))?;
            }
        }
        Ok(new)
    }

    /// A MariaDB position is a place in the log, not a number: all that comes after it is new, whatever its number.
    fn is_new_in_domain(&mut self, group: &Group, domain: u32, server: u32, sequence: u64) -> Result<bool> {
        let Some(last @ (last_server, last_sequence)) = last_of(&self.have, domain) else { return Ok(true) };
        let follows = sequence.checked_sub(1) == Some(last_sequence);
        if last_of(&self.own, domain) == Some(last) || follows && server == last_server {
            return Ok(true);
        }
        self.complete(group.bytes.start)?;
        let own = last_of(&self.own, domain);
        if own == Some(last) {
            return Ok(true);
        }
        if (server, sequence) == last {
            self.promised.remove(&domain);
            return Ok(false);
        }
        // While in doubt, a log that never gets to the position is found out later.
        if self.promised.contains(&domain) || self.doubt.is_some() && server == last_server && sequence < last_sequence
        {
            return Ok(false);
        }
        let last = Gtid::MariaDb { domain, server: last_server, sequence: last_sequence };
        if self.lies_ahead(&last)? {
            self.promised.insert(domain);
            return Ok(false);
        }
        // The server was seeded up to the position, or a filler hides it.
        if follows && (own.is_none() || self.filled.is_some()) {
            return Ok(true);
        }
        let found = Gtid::MariaDb { domain, server, sequence };
        Err(match own {
            None if sequence > last_sequence => self.gap(format!("what lies between {last} and {found} is missing")),
            _ => self.fork(format!("it has {found}, but not {last}")),
        })
    }

    /// A new group may not jump over numbers where the log cannot be trusted to show them.
    fn check_step(&mut self, group: &Group, gtid: &Gtid) -> Result<()> {
        let filled = self.filled.is_some();
        let (origin, number) = match *gtid {
            Gtid::MySql { ref origin, number } => (origin, number),
            Gtid::MariaDb { domain, sequence, .. } => {
                if filled && sequence.saturating_sub(1) > last_of(&self.have, domain).map_or(0, |last| last.1) {
                    return Err(self.gap(format!("DM did not fetch what comes before {gtid}")));
                }
                return Ok(());
            }
        };
        if number <= 1 || self.have.contains(&Gtid::MySql { origin: origin.clone(), number: number - 1 }) {
            return Ok(());
        }
        let below = self.have.ranges().filter(|(other, numbers)| *other == origin && *numbers.end() < number);
        let highest = below.map(|(_, numbers)| *numbers.end()).max();
        if !filled {
            if highest.is_none() && !(self.doubt.is_some() && self.have.is_empty()) {
                return Ok(());
            }
            if !knows(&self.own, origin) {
                self.complete(group.bytes.start)?;
            }
            if knows(&self.own, origin) {
                return Ok(());
            }
        }
        let mut hole = GtidSet::default();
        hole.add_range(origin, highest.unwrap_or(0) + 1..=number - 1);
        // A replica may commit out of order.
        let missing = self.not_ahead(hole)?;
        self.require(&missing, if filled { "DM did not fetch" } else { "it never logged" })
    }

    /// Learns what the file holds before an offset, if it was entered in its middle.
    fn complete(&mut self, offset: u64) -> Result<Option<FileScan>> {
        if !std::mem::take(&mut self.partial) {
            return Ok(None);
        }
        let scan = FileScan::of(&self.file_set, self.reader.file, offset)?.unwrap_or_default();
        (self.own, self.anonymous) = (scan.gtids.clone(), scan.anonymous);
        Ok(Some(scan))
    }

    fn require(&self, missing: &GtidSet, why: &str) -> Result<()> {
        if missing.is_empty() { Ok(()) } else { Err(self.gap(format!("{why} {}", self.spell(missing)))) }
    }

    /// Names transactions that the history lacks. A MariaDB set gives only their ends.
    fn spell(&self, missing: &GtidSet) -> String {
        let stretch = |last: Gtid| match last {
            Gtid::MariaDb { domain, .. } => match last_of(&self.have, domain) {
                Some((server, sequence)) => format!("the transactions after {domain}-{server}-{sequence} up to {last}"),
                None => format!("the transactions up to {last}"),
            },
            Gtid::MySql { .. } => last.to_string(),
        };
        match missing.domains().map(stretch).collect::<Vec<_>>() {
            stretches if stretches.is_empty() => format!("the transactions {missing}"),
            stretches => stretches.join(" and "),
        }
    }

    fn gap(&self, cause: impl std::fmt::Display) -> Error {
        let file = &self.file_set.files[self.reader.file];
        let next =
            "Add the missing part from another copy of the log, start from a later backup, or stop before the gap.";
        let error = Error::new(Code::LogIncomplete, format!("the log has a gap at {file}: {cause}"), next);
        // A job that goes on from right before the gap has read no transaction.
        let start = (!self.is_search && !self.have.is_empty()).then(|| self.have.to_string());
        let Some(last) = self.latest.as_ref().map(Gtid::to_string).or(start) else { return error };
        let fields = serde_json::json!({ "until": { "gtid_set": last } });
        error.with_remedy(Remedy::new("To stop at the last transaction before the gap", "until", Some(&last), fields))
    }

    fn fork(&self, cause: impl std::fmt::Display) -> Error {
        let file = &self.file_set.files[self.reader.file];
        if self.doubt == Some(Doubt::Start) {
            let cause = format!("the start {} is on another fork of the history than {file}: {cause}", self.have);
            return Error::new(Code::LogIncomplete, cause, "Use the log of the server that the backup was taken from.");
        }
        Error::new(
            Code::LogIncomplete,
            format!("the history forks at {file}: {cause}"),
            "Stop before the fork, or start from a backup that was taken after it.",
        )
    }

    fn unprovable(&self) -> Error {
        self.gap("the server changed, and without GTIDs nothing shows that the new log continues the old one")
    }
}

/// The server and sequence number of a MariaDB domain's last GTID.
fn last_of(set: &GtidSet, wanted: u32) -> Option<(u32, u64)> {
    set.domains().find_map(|gtid| match gtid {
        Gtid::MariaDb { domain, server, sequence } if domain == wanted => Some((server, sequence)),
        _ => None,
    })
}

fn knows(set: &GtidSet, origin: &Origin) -> bool {
    set.ranges().any(|(other, _)| other == origin)
}
