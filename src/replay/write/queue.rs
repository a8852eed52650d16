//! Hands out batches: key ranges of the units whose DDLs allow them to be written.
//!
//! A connection takes a table of its own while there is one, and shares a table only when there is not. A table's
//! watermark passes a batch only when every batch before it has committed in full.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use crate::replay::progress::Stride;
use crate::replay::rows::unit::{Ready, Scope};

/// The units that a DDL waits for come first, then the largest, so that none is left to run alone at the end.
pub type Priority = (usize, Reverse<u64>, u32);

#[derive(Clone)]
pub struct Batch {
    pub key: Priority,
    pub ready: Arc<Ready>,
    pub places: Range<u64>,
    pub bytes: u64,
    /// Every other batch has committed its deletes, so a duplicate key now is real.
    pub last_chance: bool,
}

struct QueuedUnit {
    ready: Arc<Ready>,
    next: u64,
    in_flight: usize,
    /// Rows under different keys can collide or deadlock, so one connection writes them all.
    exclusive: bool,
    watermark: u64,
    /// Committed ranges above the watermark, by their start.
    committed: BTreeMap<u64, u64>,
    /// Ranges whose deletes have committed and whose inserts met a duplicate key.
    deferred: VecDeque<Range<u64>>,
    written: u64,
    /// It is going to another replica, so no more of its batches start.
    withdrawn: bool,
    span: tracing::Span,
}

impl QueuedUnit {
    fn fresh(&self) -> u64 {
        self.ready.unit.remaining().end - self.next
    }

    /// Takes all places outside these ranges as committed.
    fn keep_only(&mut self, ranges: &BTreeMap<u64, u64>) {
        let end = self.ready.unit.remaining().end;
        let left = ranges.iter().map(|(&start, &end)| start.max(self.watermark)..end);
        self.deferred = left.filter(|range| !range.is_empty()).collect();
        let next_starts = self.deferred.iter().skip(1).map(|range| range.start).chain([end]);
        let between = self.deferred.iter().map(|range| range.end).zip(next_starts);
        self.committed = between.filter(|(start, end)| start < end).collect();
        (self.next, self.written) = (end, end - self.deferred.iter().map(|range| range.end - range.start).sum::<u64>());
    }

    fn stride(&self) -> Stride {
        Stride { watermark: self.watermark, written: self.written, ..Stride::default() }
    }

    fn watermark_after(&self, places: &Range<u64>) -> u64 {
        let mut watermark = if places.start == self.watermark { places.end } else { self.watermark };
        while let Some(&end) = self.committed.get(&watermark) {
            watermark = end;
        }
        watermark
    }
}

#[derive(Default)]
pub struct Queue {
    units: BTreeMap<Priority, QueuedUnit>,
    /// No more units will come.
    pub closed: bool,
}

impl Queue {
    /// With `locks_gaps`, connections on disjoint keys deadlock in a second unique index.
    pub fn add(&mut self, ready: Arc<Ready>, locks_gaps: bool) {
        let (unit, places) = (&ready.unit, ready.unit.remaining());
        let step = unit.segment.closed_by.unwrap_or(usize::MAX);
        let mut queued = QueuedUnit {
            next: places.start,
            in_flight: 0,
            exclusive: unit.rule.keyless || locks_gaps && ready.bound.has_other_unique_index(),
            watermark: places.start,
            committed: BTreeMap::new(),
            deferred: VecDeque::new(),
            written: places.start,
            withdrawn: false,
            span: tracing::Span::none(),
            ready: ready.clone(),
        };
        if unit.scope == Scope::DividedAgain {
            queued.keep_only(&unit.put_off);
        }
        self.units.insert((step, Reverse(places.end - places.start), unit.segment.id), queued);
    }

    pub fn withdraw(&mut self, units: &HashSet<u32>) {
        self.units.retain(|(.., unit), queued| {
            queued.withdrawn |= units.contains(unit);
            !queued.withdrawn || queued.in_flight > 0
        });
    }

    pub fn is_withdrawing(&self) -> bool {
        self.units.values().any(|queued| queued.withdrawn)
    }

    pub fn holds_up(&self, step: usize) -> bool {
        self.units.range((step, Reverse(u64::MAX), 0)..).next().is_some_and(|((first, ..), _)| *first == step)
    }

    pub fn is_empty(&self) -> bool {
        self.units.is_empty()
    }

    pub fn is_finished(&self) -> bool {
        self.closed && self.units.is_empty()
    }

    pub fn choose(&self) -> Option<Priority> {
        let idle = self.units.iter().find(|(_, queued)| queued.in_flight == 0);
        let shareable =
            || self.units.iter().filter(|(_, queued)| !queued.exclusive && !queued.withdrawn && queued.fresh() > 0);
        idle.or_else(|| shareable().max_by_key(|(_, queued)| queued.fresh() / queued.in_flight as u64))
            .map(|(key, _)| *key)
    }

    pub fn take(&mut self, most_rows: u64, most_bytes: u64) -> Option<Batch> {
        let key = self.choose()?;
        let queued = self.units.get_mut(&key)?;
        let outcomes = &queued.ready.unit.folded.outcomes;
        let (places, bytes, last_chance) = if queued.fresh() > 0 {
            let (places, bytes) = outcomes.cut(queued.next, most_rows, most_bytes);
            queued.next = places.end;
            let is_all = places == queued.ready.unit.remaining() && queued.ready.unit.scope != Scope::Divided;
            (places, bytes, is_all)
        } else {
            let places = queued.deferred.pop_front()?;
            (places.clone(), outcomes.cut(places.start, places.end - places.start, u64::MAX).1, true)
        };
        if queued.span.is_none() {
            queued.span = tracing::info_span!("table", table = %queued.ready.unit.name());
        }
        queued.in_flight += 1;
        Some(Batch { key, ready: queued.ready.clone(), places, bytes, last_chance })
    }

    /// What the watermark will be if these places commit now, and whether they raise it.
    pub fn watermark_after(&self, key: Priority, places: &Range<u64>) -> (u64, bool) {
        let Some(queued) = self.units.get(&key) else { return (0, false) };
        let after = queued.watermark_after(places);
        (after, after > queued.watermark)
    }

    /// For a batch that has written nothing yet.
    pub fn stride(&self, key: Priority) -> Stride {
        self.units.get(&key).map(QueuedUnit::stride).unwrap_or_default()
    }

    pub fn committed(&mut self, key: Priority, places: Range<u64>) -> Stride {
        let Some(queued) = self.units.get_mut(&key) else { return Stride::default() };
        queued.watermark = queued.watermark_after(&places);
        // Joined to its neighbours, since a deferred batch holds the watermark back to the end of the table.
        let before = queued.committed.range(..places.start).next_back().filter(|(_, end)| **end == places.start);
        let start = before.map_or(places.start, |(start, _)| *start);
        let end = queued.committed.remove(&places.end).unwrap_or(places.end);
        queued.committed.insert(start, end);
        queued.committed = queued.committed.split_off(&queued.watermark);
        queued.written += places.end - places.start;
        Stride { outcomes: places.end - places.start, ..queued.stride() }
    }

    /// One range of a table cannot know when the others have removed their rows. It leaves these to its second pass.
    pub fn defer(&mut self, key: Priority, places: Range<u64>) -> Stride {
        let Some(queued) = self.units.get_mut(&key) else { return Stride::default() };
        if queued.ready.unit.scope == Scope::Divided {
            return Stride { put_off: Some((places.start, places.end)), ..queued.stride() };
        }
        queued.deferred.push_back(places);
        queued.stride()
    }

    pub fn make_exclusive(&mut self, key: Priority) {
        self.units.entry(key).and_modify(|queued| queued.exclusive = true);
    }

    /// Ends a batch, and returns the unit's last stride if that has finished it.
    pub fn release(&mut self, key: Priority) -> Option<Stride> {
        let queued = self.units.get_mut(&key)?;
        queued.in_flight -= 1;
        let is_last = queued.fresh() == 0 && queued.deferred.is_empty();
        if queued.in_flight > 0 || !(is_last || queued.withdrawn) {
            return None;
        }
        self.units.remove(&key).filter(|_| is_last).map(|queued| Stride { is_last, ..queued.stride() })
    }
}
