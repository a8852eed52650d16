//! Looks up a sample of each table's keys on the target. A row there should be some version of its key in the log.
//!
//! That catches the wrong target, one behind the checkpoint, one that has taken new writes, and TIMESTAMPs in another
//! zone. Keys that the ledger calls done must be exactly as the log leaves them.

use std::collections::HashMap;
use std::sync::Arc;

use super::fit::is_instant;
use super::{Ready, across_sessions};
use crate::error::{Code, Error, Remedy, Result};
use crate::model::overrides::Guard;
use crate::model::{Cell, Cells, Family, TableName};
use crate::replay::job::{Findings, stale};
use crate::replay::rows::outcome::Outcome;
use crate::replay::rows::sample::{FirstState, Sample};
use crate::target::binding::Bound;
use crate::target::column::as_dumped;
use crate::target::zone::{self, Zone};
use crate::target::{Row, Session, read};

/// Rows are taken to be in another zone when more than one in this many of those with a TIMESTAMP fit it.
const BY_CHANCE: u64 = 5;

/// What one table's sample showed.
#[derive(Default)]
struct SampleTally {
    name: TableName,
    matching: u64,
    /// There, and like no version in the log.
    foreign: u64,
    /// Not there, though the log never has them absent.
    absent: u64,
    /// The most of those that one transaction touches.
    absent_together: u64,
    /// Done according to the ledger, and not as the log leaves them.
    unsettled: u64,
    /// Not as they were before their first change, though nothing has been written yet.
    displaced: u64,
    looked_up: u64,
    confirming_zone: u64,
    /// Rows that differ only in TIMESTAMPs, by the offset from UTC that would make them match.
    offsets: HashMap<i64, u64>,
    /// Those of them that may rightly differ from every image that is known.
    excused_offsets: HashMap<i64, u64>,
}

pub struct Sampled(Vec<SampleTally>);

/// How a row compares with one image.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Likeness {
    None,
    ButForOffset(i64),
    Same,
    SameWithInstant,
}

fn likeness(bound: &Bound, image: Outcome<'_>, row: &Row, zone: &Zone) -> Likeness {
    let binding = bound.binding(image.layout);
    let mut offset = None;
    for difference in read::differences(binding, image.image, row, zone) {
        let found = difference.found.and_then(|text| str::from_utf8(text).ok());
        let logged = match (binding.layout.columns[difference.column].family, Cells(image.image).nth(difference.column))
        {
            (_, Some(Cell::Float(value))) if found.and_then(|text| text.parse().ok()) == Some(as_dumped(value)) => {
                continue;
            }
            (Family::Timestamp, Some(Cell::Bytes(text))) => zone::civil(text),
            _ => None,
        };
        let seconds =
            logged.zip(difference.found.and_then(zone::civil)).map(|(local, utc)| local.duration_since(utc).as_secs());
        match seconds.filter(|seconds| seconds % 900 == 0 && seconds.abs() <= 14 * 3600) {
            Some(seconds) => offset = Some(seconds),
            None => return Likeness::None,
        }
    }
    let has_instant =
        || Cells(image.image).zip(&binding.layout.columns).any(|(cell, column)| is_instant(column.family, cell));
    offset
        .map_or_else(|| if has_instant() { Likeness::SameWithInstant } else { Likeness::Same }, Likeness::ButForOffset)
}

pub async fn sample(ready: &[Arc<Ready>], zone: &Zone, session: &mut Session) -> Result<Sampled> {
    let check = |mut session: Session, at: usize| async move {
        let tally = sample_table(&ready[at], zone, &mut session).await?;
        Ok((session, tally))
    };
    let mut tallies = across_sessions(session, 0..ready.len(), check).await?;
    tallies.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Sampled(tallies))
}

async fn sample_table(ready: &Ready, zone: &Zone, session: &mut Session) -> Result<SampleTally> {
    let Ready { unit, bound } = ready;
    let mut tally = SampleTally { name: unit.name().clone(), ..SampleTally::default() };
    let (mut buffer, mut absent_in) = (Vec::new(), HashMap::new());
    for block in 0..unit.folded.samples.blocks() {
        let samples: Vec<Sample<'_>> = unit.folded.samples.read(block, &mut buffer)?;
        let settled = |sample: &Sample<'_>| sample.place.is_none_or(|place| place < unit.watermark.count);
        let best = |at: usize, row: &Row| {
            let sample = &samples[at];
            let candidates = if settled(sample) { &[sample.outcome][..] } else { &sample.images };
            let present = candidates.iter().filter(|image| image.present);
            let likenesses: Vec<Likeness> = present.map(|&image| likeness(bound, image, row, zone)).collect();
            let is_first = likenesses.first().is_some_and(|&first| first >= Likeness::Same);
            (likenesses.into_iter().max().unwrap_or(Likeness::None), is_first)
        };
        let keys: Vec<(u32, &[u8])> =
            samples.iter().map(|sample| (sample.outcome.layout, sample.outcome.image)).collect();
        let found = read::look_up(session, bound, zone, &keys, best).await?;
        for (sample, found) in samples.iter().zip(found) {
            let is_displaced = match sample.opening {
                FirstState::Unknown => false,
                FirstState::Absent => found.is_some(),
                FirstState::Kept => found.is_none_or(|(_, is_first)| !is_first),
            };
            tally.displaced += u64::from(is_displaced && !settled(sample) && !unit.resumed && !unit.has_gaps);
            tally.looked_up += 1;
            let found = found.map(|(likeness, _)| likeness);
            match found {
                // The version that it equals may be one whose image was not kept.
                Some(Likeness::ButForOffset(seconds))
                    if !settled(sample) && (sample.incomplete || unit.has_gaps || unit.may_differ) =>
                {
                    *tally.offsets.entry(seconds).or_default() += 1;
                    *tally.excused_offsets.entry(seconds).or_default() += 1;
                }
                Some(Likeness::Same | Likeness::SameWithInstant) => {
                    tally.matching += 1;
                    tally.confirming_zone += u64::from(found == Some(Likeness::SameWithInstant));
                }
                Some(Likeness::ButForOffset(seconds)) => *tally.offsets.entry(seconds).or_default() += 1,
                _ if settled(sample) => tally.unsettled += u64::from(found.is_some() || sample.outcome.present),
                _ if unit.has_gaps || unit.may_differ => {}
                Some(Likeness::None) => tally.foreign += u64::from(!sample.incomplete),
                // An interrupted run may have deleted rows that it had yet to insert again.
                None if sample.ever_absent || unit.resumed => {}
                None => {
                    tally.absent += 1;
                    sample.commits.iter().for_each(|&commit| *absent_in.entry(commit).or_insert(0) += 1);
                }
            }
        }
    }
    tally.absent_together = absent_in.into_values().max().unwrap_or(0).min(tally.absent);
    Ok(tally)
}

impl SampleTally {
    /// Rows that are like no version in the log, not counting those that the zone with this offset accounts for.
    fn unexplained(&self, other_offset: Option<i64>) -> u64 {
        let shifted = self.offsets.iter().filter(|(seconds, _)| Some(**seconds) != other_offset);
        let unexcused = shifted.map(|(seconds, rows)| rows - self.excused_offsets.get(seconds).unwrap_or(&0));
        self.foreign + unexcused.sum::<u64>()
    }

    fn judge_settled(&self, findings: &mut Findings<'_>) {
        let Self { name, unsettled, .. } = self;
        if *unsettled > 0 {
            findings
                .refuse(stale(format!("{unsettled} sampled rows of {name} are not as the ledger says they were left")));
        }
    }
}

impl Sampled {
    /// For a target that nothing but this job moves on, so that each row has to be exactly as its first change found it.
    pub fn judge_exactly(&self, findings: &mut Findings<'_>) {
        for tally in &self.0 {
            let SampleTally { name, displaced, looked_up, .. } = tally;
            let foreign = tally.unexplained(None);
            tally.judge_settled(findings);
            let wrong = foreign.max(*displaced);
            if wrong > 0 {
                let cause = format!(
                    "{wrong} of {looked_up} sampled rows of {name} are not as the log's next changes found them"
                );
                let next = "Check that the start is the very point of the restored backup, and that nothing has written to the \
                            target since.";
                findings.guard(
                    Guard::TargetRows.of(name),
                    Error::new(Code::TargetMismatch, cause, next).with_remedy(Remedy::other_start()),
                );
            }
        }
    }

    fn sum(&self, of: impl Fn(&SampleTally) -> u64) -> u64 {
        self.0.iter().map(of).sum()
    }

    /// The offset that most of the shifted rows agree on, if they are too many to be chance.
    fn other_offset(&self) -> Option<(i64, u64)> {
        let mut votes: HashMap<i64, u64> = HashMap::new();
        self.0
            .iter()
            .flat_map(|tally| &tally.offsets)
            .for_each(|(&seconds, rows)| *votes.entry(seconds).or_default() += rows);
        let best = votes.into_iter().max_by_key(|&(seconds, rows)| (rows, seconds));
        best.filter(|(_, rows)| rows * BY_CHANCE > rows + self.sum(|tally| tally.confirming_zone))
    }

    pub fn confirms_zone(&self) -> bool {
        self.sum(|tally| tally.confirming_zone) > 0 && self.other_offset().is_none()
    }

    /// `needs_zone` is a table whose TIMESTAMPs would be written in a zone that nothing confirms.
    pub fn judge(&self, zone: &Zone, needs_zone: Option<TableName>, findings: &mut Findings<'_>) {
        let next = "Name the zone that the TiCDC servers ran in: their tz option, or else that of their machines.";
        match (self.other_offset(), needs_zone) {
            (Some((seconds, rows)), needs_zone) => {
                let offset = zone::offset_text(seconds);
                let cause = format!(
                    "the log's TIMESTAMPs are not in the time-zone {zone}: {rows} rows of the target fit UTC{offset}"
                );
                let error = Error::new(Code::TimeZone, cause, next);
                match needs_zone {
                    Some(_) => findings.refuse(error),
                    None => drop(findings.guard(Guard::TimeZone.everywhere(), error)),
                }
            }
            (None, Some(name)) => {
                let cause = format!(
                    "{name} has TIMESTAMP values, the sink URI has no time-zone, and no row of the target confirms one"
                );
                findings.refuse(Error::new(Code::TimeZone, cause, next));
            }
            (None, None) => {}
        }
        let other_offset = self.other_offset().map(|(seconds, _)| seconds);
        let right_target = self.sum(|tally| tally.matching) > 0;
        for tally in &self.0 {
            let SampleTally { name, matching, absent, .. } = tally;
            let foreign = tally.unexplained(other_offset);
            tally.judge_settled(findings);
            // A live sink can stop inside a transaction, between the deletes and the inserts of its split updates.
            let excused = if right_target { tally.absent_together } else { 0 };
            let (wrong, telling) = (foreign + absent - excused, foreign + absent + matching);
            let cause = format!(
                "of {telling} sampled rows of {name}, {absent} are missing on the target and {foreign} are like no version in the log"
            );
            if wrong > 0 {
                let next = "Check that this is the changefeed's target, that it is not behind the checkpoint, and that nothing \
                            has written to it since.";
                findings.guard(Guard::TargetRows.of(name), Error::new(Code::TargetMismatch, cause, next));
            }
        }
    }
}
