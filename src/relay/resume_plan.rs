//! Decides where to go on with a source, from what is held and what the source has. It writes nothing, so a gap or a
//! fork is reported with the directory as it was.

use super::directory::{Key, file_number};
use super::source::Source;
use super::tail::Held;
use super::{Settings, Start};
use crate::binlog::layout::{Break, FileName, Origin};
use crate::error::{Code, Error, Remedy, Result};
use crate::model::{Gtid, GtidSet};

pub enum ResumePlan {
    /// Fetch the end of the newest file again, compare it, and go on.
    Resume,
    /// Fetch this file into the current sub-directory.
    Fetch(String),
    Open(Opening),
}

/// A new sub-directory.
pub struct Opening {
    pub origin: Origin,
    pub gap: Option<Break>,
}

/// A source with its files as they were listed.
pub struct SourceScan<'a> {
    source: &'a mut Source,
    files: Vec<(String, u64)>,
}

impl<'a> SourceScan<'a> {
    pub fn of(source: &'a mut Source) -> Result<Self> {
        let files = source.files()?;
        Ok(Self { source, files })
    }

    /// Asked only where it is needed: it reads the oldest file, which may be damaged or deleted by hand.
    fn purged(&mut self) -> Result<GtidSet> {
        self.source.purged(&self.files[0].0)
    }

    pub fn plan(&mut self, held: Option<&Held>, settings: &Settings) -> Result<ResumePlan> {
        let Some(held) = held else { return self.begin(&settings.start, settings.fill_gaps).map(ResumePlan::Open) };
        if held.sub.identity == self.source.identity
            && let Some(plan) = self.stay(held)?
        {
            return Ok(plan);
        }
        let opening = match held.is_empty {
            true => self.begin(&settings.start, settings.fill_gaps),
            false => self.carry_on(held, settings.fill_gaps),
        };
        opening.map(ResumePlan::Open)
    }

    pub fn migration(&mut self, held: Option<&Held>, start: &Start, fill_gaps: bool) -> Result<Opening> {
        let mut opening = self.begin(start, fill_gaps)?;
        let Some(held) = held.filter(|held| !held.is_empty) else { return Ok(opening) };
        let (ours, file) = (held.gtids(), &opening.origin.file);
        let mut before = self.source.before(file)?;
        before.add_all(&self.purged()?);
        // A server that was reset or restored gives out its old GTIDs again, so its own prove nothing.
        let has_ours = self.can_use_gtids(held) && self.source.lacks(&ours)?.is_empty();
        let is_comparable = has_ours && held.sub.identity != self.source.identity;
        if is_comparable && ours.includes(&before) {
            return Ok(Opening { origin: Origin { gtids: ours, checked: true, ..opening.origin }, gap: None });
        }
        let reason = format!("the relay was migrated from {} of {} to {file}", held.position(), held.sub);
        let missing = before.without(&ours);
        let extent = if has_ours { extent(&missing, &ours) } else { String::new() };
        opening.gap = Some(Break { reason, skipped: is_comparable.then_some(missing), extent });
        Ok(opening)
    }

    fn begin(&mut self, start: &Start, fill_gaps: bool) -> Result<Opening> {
        let (oldest, newest) = self.ends();
        let (file, gap) = match start {
            Start::Oldest => (oldest, None),
            Start::Current => (newest, None),
            Start::File(name) if self.size(name).is_some() => (name.clone(), None),
            Start::File(name) => {
                let cause = format!("the source has {oldest} to {newest}, and no {name}");
                return Err(Error::invalid("start", cause));
            }
            Start::Gtids(_) if !self.source.has_gtids => {
                return Err(Error::invalid("start", "the source does not run with gtid_mode=ON; name a file"));
            }
            Start::Gtids(gtids) => {
                let lacking = self.source.lacks(gtids)?;
                if !lacking.is_empty() {
                    return Err(Error::invalid("start", format_args!("the source never logged {lacking}")));
                }
                let opening = self.after(gtids, fill_gaps)?;
                (opening.origin.file, opening.gap)
            }
        };
        Ok(Opening { origin: Origin::new(file, self.purged()?), gap })
    }

    /// `None` if the current sub-directory cannot go on, although the server is the same.
    fn stay(&mut self, held: &Held) -> Result<Option<ResumePlan>> {
        let Some((key, tracker)) = &held.tail else {
            let has = |name: &String| self.size(name).is_some();
            // If all that a purge had left was deleted, the source's oldest file is the most that can be had back.
            let oldest = held.lost_file.as_ref().is_some_and(has).then(|| self.ends().0);
            let Some(first) = Some(held.origin.file.clone()).filter(has).or(oldest) else { return Ok(None) };
            return Ok(self.source.lacks(&held.origin.gtids)?.is_empty().then_some(ResumePlan::Fetch(first)));
        };
        let whole = &tracker.whole;
        match self.size(&key.name) {
            Some(size) if size >= whole.end => return Ok(Some(ResumePlan::Resume)),
            Some(size) => return Err(self.forked(held, format!("its {} ends at byte {size}", key.name))),
            None => {}
        }
        let (oldest, newest) = self.ends();
        if self.has_base_of(key) && file_number(&oldest) <= Some(key.number) {
            return Err(self.forked(held, format!("it has {oldest} to {newest}, and no {}", key.name)));
        }
        let Some(next) = whole.next_file.as_ref().filter(|next| self.size(next).is_some()) else { return Ok(None) };
        let before = self.source.before(next)?;
        Ok((held.gtids().includes(&before) && before.includes(&whole.gtids)).then(|| ResumePlan::Fetch(next.clone())))
    }

    /// Goes on in a new sub-directory: with another server, or past files that were purged.
    fn carry_on(&mut self, held: &Held, fill_gaps: bool) -> Result<Opening> {
        let ours = held.gtids();
        if self.can_use_gtids(held) {
            let lacking = self.source.lacks(&ours)?;
            if !lacking.is_empty() {
                let how = format!("it is {} and never logged {lacking}", self.source.identity);
                return Err(self.forked(held, how));
            }
            // If the same server has purged our newest file, its transactions went with it. If it has them in other files,
            // it was reset or restored and has given their GTIDs out again.
            if let Some((key, tracker)) = held.tail.as_ref().filter(|_| held.sub.identity == self.source.identity) {
                let again = tracker.whole.gtids.without(&self.purged()?);
                if !again.is_empty() {
                    return Err(self.forked(held, format!("it has no {}, and logged {again} anew", key.name)));
                }
            }
            let Opening { origin, gap } = self.after(&ours, fill_gaps)?;
            return Ok(Opening { origin: Origin { checked: true, ..origin }, gap });
        }
        let (address, position, oldest) = (self.source.wire.address(), held.position(), self.ends().0);
        if held.sub.identity != self.source.identity
            || held.tail.as_ref().is_some_and(|(key, _)| !self.has_base_of(key))
        {
            return Err(Error::new(
                Code::SourceChanged,
                format!(
                    "the source {address} is now {} with files from {oldest}, the relay holds {} up to {position}, and \
                     no GTIDs tell where to go on",
                    self.source.identity, held.sub
                ),
                "Point the relay at the old server, or migrate it to a file of the new one.",
            ));
        }
        let reason = format!("the source {address} has purged what lay between {position} and {oldest}");
        let gap = skip(Break { reason, ..Break::default() }, fill_gaps)?;
        Ok(Opening { origin: Origin::new(oldest, self.purged()?), gap: Some(gap) })
    }

    /// Finds the file that holds the first transaction outside `ours`.
    fn after(&mut self, ours: &GtidSet, fill_gaps: bool) -> Result<Opening> {
        let (missing, mut gtids) = (self.purged()?.without(ours), ours.clone());
        let gap =
            (!missing.is_empty()).then(|| purged(self.source.wire.address(), &missing, ours, fill_gaps)).transpose()?;
        gtids.add_all(&missing);
        // The oldest file qualifies, and from some file on none does.
        let (mut good, mut bad) = (0, self.files.len());
        while bad - good > 1 {
            let middle = good.midpoint(bad);
            if gtids.includes(&self.source.before(&self.files[middle].0)?) { good = middle } else { bad = middle }
        }
        Ok(Opening { origin: Origin::new(self.files[good].0.clone(), gtids), gap })
    }

    fn can_use_gtids(&self, held: &Held) -> bool {
        let is_anonymous = held.tail.as_ref().is_some_and(|(_, tracker)| tracker.whole.is_anonymous);
        self.source.has_gtids && !is_anonymous && !held.gtids().is_empty()
    }

    fn size(&self, name: &str) -> Option<u64> {
        self.files.iter().find(|file| file.0 == name).map(|file| file.1)
    }

    fn ends(&self) -> (String, String) {
        (self.files[0].0.clone(), self.files[self.files.len() - 1].0.clone())
    }

    fn has_base_of(&self, key: &Key) -> bool {
        let base = |name| FileName::parse(name).map(|name| name.base);
        base(&self.files[0].0) == base(&key.name)
    }

    fn forked(&self, held: &Held, how: String) -> Error {
        let address = self.source.wire.address();
        fork(address, format_args!("{how}, while the relay holds {} up to {}", held.sub, held.position()))
    }
}

pub fn fork(address: &str, how: impl std::fmt::Display) -> Error {
    Error::new(
        Code::SourceDiverged,
        format!("the history of the source {address} is not the relay's: {how}"),
        "The relay's copy is kept. If the source is a replica that is behind, let it catch up and start again. If it \
         was reset, restored or lost transactions, take a new backup and migrate the relay.",
    )
}

/// The gap to record for transactions that the source cannot give, or the refusal to leave one.
pub fn purged(address: &str, missing: &GtidSet, ours: &GtidSet, fill_gaps: bool) -> Result<Break> {
    let extent = extent(missing, ours);
    let reason = format!("the source {address} has purged the transactions {extent}");
    skip(Break { reason, skipped: Some(missing.clone()), extent }, fill_gaps)
}

/// A MariaDB set names only the last of each domain, so the start comes from what is held.
fn extent(missing: &GtidSet, ours: &GtidSet) -> String {
    let in_domain = |last: Gtid| {
        let Gtid::MariaDb { domain, .. } = last else { return last.to_string() };
        match ours.domains().find(|held| matches!(held, Gtid::MariaDb { domain: own, .. } if *own == domain)) {
            Some(held) => format!("after {held} up to {last}"),
            None => format!("up to {last}"),
        }
    };
    let domains: Vec<String> = missing.domains().map(in_domain).collect();
    if domains.is_empty() { missing.to_string() } else { domains.join(" and ") }
}

fn skip(gap: Break, fill_gaps: bool) -> Result<Break> {
    if fill_gaps {
        return Ok(gap);
    }
    let next = "The relay's copy is kept. Point the relay at a server that still has them. If none does, go on without them, and then take a new backup.";
    let meaning = "To go on without them, and record a gap that no recovery crosses";
    let remedy = Remedy::new(meaning, "fill-gaps", None, serde_json::json!({ "fill_gaps": true }));
    Err(Error::new(Code::SourcePurged, gap.reason, next).with_remedy(remedy))
}
