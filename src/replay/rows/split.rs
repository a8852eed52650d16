//! Splits each change into the removal of its old key and the putting of its new one, and files both under their
//! segment: the stretch of one table's history between two DDLs.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::cuts::{self, Cuts};
use super::sample;
use super::sort::entry::{self, Fields, KEYLESS, OLD_KEPT, OLD_PARTIAL, PUTS, REMOVES, SAMPLED};
use super::sort::{SortedRun, Sorter};
use super::store::Store;
use crate::error::{Code, Error, Result};
use crate::filter::{Filter, IgnoredEvents};
use crate::model::{Cell, Change, ChangeSink, Family, Image, Layout, TableName, Tso};
use crate::resources::Resources;
use crate::sync::lock;
use crate::target::Spelling;

/// A table's first entries keep their images whatever their key, so that a small table can be sampled whole.
const FIRST_ENTRIES_SAMPLED: u64 = 1024;

/// One table's segments.
struct TableSegments {
    name: TableName,
    /// The steps that touch the table, with their commit ts.
    barriers: Vec<(u64, usize)>,
    first_segment: u32,
}

/// The tables and layouts that the reading threads have met.
pub struct Registry {
    cuts: Arc<Cuts>,
    filter: Arc<Filter>,
    known: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    routes: HashMap<TableName, Arc<TableSegments>>,
    segments: u32,
    /// Each route's segment for each of its epochs, by its first segment.
    by_epoch: HashMap<u32, Arc<[u32]>>,
    layouts: HashMap<Arc<Layout>, u32>,
    left_out: BTreeSet<TableName>,
}

impl Seen {
    fn route(&mut self, name: &TableName, cuts: &Cuts) -> Arc<TableSegments> {
        let route = self.routes.entry(cuts.spelling.of(name)).or_insert_with_key(|name| {
            let barriers: Vec<_> =
                cuts::barriers(&cuts.by_name, name).into_iter().map(|step| (cuts.steps[step].commit, step)).collect();
            let first_segment = self.segments;
            self.segments += barriers.len() as u32 + 1;
            Arc::new(TableSegments { name: name.clone(), barriers, first_segment })
        });
        route.clone()
    }

    fn segments_of(&mut self, route: &Arc<TableSegments>, cuts: &Cuts) -> Arc<[u32]> {
        if let Some(segments) = self.by_epoch.get(&route.first_segment) {
            return segments.clone();
        }
        let segments = (0..=route.barriers.len()).map(|epoch| self.segment(route.clone(), epoch, cuts)).collect();
        self.by_epoch.entry(route.first_segment).or_insert(segments).clone()
    }

    /// The segment that takes the changes of this epoch: its own, unless the cuts look through the rename that ends it.
    fn segment(&mut self, mut route: Arc<TableSegments>, mut epoch: usize, cuts: &Cuts) -> u32 {
        while let Some(&(_, step)) = route.barriers.get(epoch)
            && let Some((_, name)) = cuts.steps[step].renamed.iter().find(|(old, _)| *old == route.name)
        {
            route = self.route(name, cuts);
            epoch = route.barriers.partition_point(|&(_, other)| other <= step);
        }
        route.first_segment + epoch as u32
    }
}

/// One table's changes between two DDLs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Segment {
    pub id: u32,
    pub name: TableName,
    /// The steps before and after it. One beyond the stop point does not count.
    pub opened_by: Option<usize>,
    pub closed_by: Option<usize>,
    pub tally: Tally,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// As logged, up to the stop point.
    pub changes: u64,
    /// Left out by an event filter.
    pub ignored: u64,
    pub layouts: Vec<u32>,
    /// For each of those, the places of its integer columns with the highest value that was put there.
    pub highest: Vec<Vec<(usize, u64)>>,
    pub removes: bool,
    entries: u64,
}

/// All that reading the rows yields.
#[derive(Default, Serialize, Deserialize)]
pub struct Sorted {
    pub segments: Vec<Segment>,
    pub layouts: Vec<Arc<Layout>>,
    #[serde(skip)]
    pub runs: Vec<SortedRun>,
    /// Tables in the log that the filter does not select.
    pub left_out: BTreeSet<TableName>,
    /// Some change has both images, so the writer does not log updates as inserts.
    pub has_old_values: bool,
    /// The writer records a changefeed together with its keyspace.
    pub has_keyspaces: bool,
    /// Changes after it are undone, not applied.
    pub stop: Tso,
}

/// What one thread has read.
pub struct Share {
    tallies: Vec<Tally>,
    runs: Vec<SortedRun>,
    has_old_values: bool,
}

impl Registry {
    pub fn new(cuts: Arc<Cuts>, filter: Arc<Filter>) -> Arc<Self> {
        Arc::new(Self { cuts, filter, known: Mutex::default() })
    }

    /// For changes that no DDL comes between, and that are all to be applied.
    pub fn uncut(spelling: Spelling) -> Result<Arc<Self>> {
        let cuts = Cuts { stop: Tso(u64::MAX), spelling, ..Cuts::default() };
        Ok(Self::new(Arc::new(cuts), Arc::new(Filter::new(&[], None)?)))
    }

    pub fn splitter(self: &Arc<Self>, resources: &Resources, store: &Store) -> Result<Splitter> {
        Ok(Splitter::new(self.clone(), Sorter::new(resources, store.clone(), self.cuts.stop.0)?))
    }

    pub fn finish(&self, shares: Vec<Share>) -> Sorted {
        let known = std::mem::take(&mut *lock(&self.known));
        let mut layouts: Vec<_> = known.layouts.into_iter().collect();
        layouts.sort_unstable_by_key(|(_, id)| *id);
        let mut segments = Vec::new();
        for route in known.routes.into_values() {
            for epoch in 0..=route.barriers.len() {
                let id = route.first_segment + epoch as u32;
                let mut tally = Tally::default();
                shares.iter().filter_map(|share| share.tallies.get(id as usize)).for_each(|part| tally.add(part));
                if tally.entries + tally.ignored > 0 {
                    let step =
                        |at: usize| route.barriers.get(at).map(|(_, step)| *step).filter(|&step| step < self.cuts.due);
                    let (opened_by, closed_by) = (epoch.checked_sub(1).and_then(step), step(epoch));
                    segments.push(Segment { id, name: route.name.clone(), opened_by, closed_by, tally });
                }
            }
        }
        segments.sort_unstable_by_key(|segment| segment.id);
        Sorted {
            segments,
            layouts: layouts.into_iter().map(|(layout, _)| layout).collect(),
            left_out: known.left_out,
            has_keyspaces: false,
            stop: self.cuts.stop,
            has_old_values: shares.iter().any(|share| share.has_old_values),
            runs: shares.into_iter().flat_map(|share| share.runs).collect(),
        }
    }
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.changes += other.changes;
        self.ignored += other.ignored;
        self.entries += other.entries;
        self.removes |= other.removes;
        for (&layout, others) in other.layouts.iter().zip(&other.highest) {
            for (own, other) in self.highest_of(layout, || others.clone()).iter_mut().zip(others) {
                own.1 = own.1.max(other.1);
            }
        }
    }

    /// Takes note of a layout. `first` gives its `highest`, if it is new.
    #[inline]
    fn highest_of(&mut self, layout: u32, first: impl FnOnce() -> Vec<(usize, u64)>) -> &mut [(usize, u64)] {
        let place = self.layouts.iter().position(|known| *known == layout).unwrap_or_else(|| {
            self.layouts.push(layout);
            self.highest.push(first());
            self.layouts.len() - 1
        });
        &mut self.highest[place]
    }
}

pub struct TableSource {
    route: Arc<TableSegments>,
    /// For each epoch.
    segments: Arc<[u32]>,
    physical_id: i64,
    layout: Arc<Layout>,
    layout_id: u32,
    ignored: IgnoredEvents,
}

pub struct Splitter {
    registry: Arc<Registry>,
    sorter: Sorter,
    tallies: Vec<Tally>,
    has_old_values: bool,
    old_key: Vec<u8>,
    new_key: Vec<u8>,
    key_cells: Vec<u8>,
}

impl Splitter {
    fn new(registry: Arc<Registry>, sorter: Sorter) -> Self {
        let (old_key, new_key, key_cells) = Default::default();
        Self { registry, sorter, tallies: Vec::new(), has_old_values: false, old_key, new_key, key_cells }
    }

    pub fn finish(self) -> Result<Share> {
        Ok(Share { tallies: self.tallies, runs: self.sorter.finish()?, has_old_values: self.has_old_values })
    }

    /// `None` for a change behind a DDL that lies beyond the stop point. It cannot be on the target.
    #[inline]
    fn segment(&self, source: &TableSource, commit: u64) -> Option<u32> {
        let (cuts, barriers) = (&self.registry.cuts, &source.route.barriers);
        let mut epoch = barriers.partition_point(|(ts, _)| *ts < commit);
        if epoch > 0 && barriers[epoch - 1].1 >= cuts.due {
            return None;
        }
        while barriers
            .get(epoch)
            .is_some_and(|&(_, step)| step < cuts.due && cuts.steps[step].lets_pass(source.physical_id))
        {
            epoch += 1;
        }
        Some(source.segments[epoch])
    }
}

impl ChangeSink for Splitter {
    type Table = Option<TableSource>;

    fn table(&mut self, name: TableName, physical_id: i64, layout: Layout) -> Option<TableSource> {
        let Registry { cuts, filter, known } = &*self.registry;
        if !filter.selects(&name) {
            lock(known).left_out.insert(name);
            return None;
        }
        let ignored = filter.ignored_events(&name);
        let known = &mut *lock(known);
        let route = known.route(&name, cuts);
        let segments = known.segments_of(&route, cuts);
        let layouts = &mut known.layouts;
        let next_id = layouts.len() as u32;
        let known_layout = layouts.entry(Arc::new(layout));
        let layout = known_layout.key().clone();
        Some(TableSource { route, segments, physical_id, layout, layout_id: *known_layout.or_insert(next_id), ignored })
    }

    #[inline]
    fn change(&mut self, source: &Option<TableSource>, change: Change<'_>, file: u32) -> Result<()> {
        let Some(source) = source else { return Ok(()) };
        let Some(segment) = self.segment(source, change.commit) else { return Ok(()) };
        if self.tallies.len() <= segment as usize {
            self.tallies.resize_with(segment as usize + 1, Tally::default);
        }
        let (tally, layout) = (&mut self.tallies[segment as usize], &source.layout);
        let ignored = match (change.old, change.new) {
            (None, _) => source.ignored.insert,
            (_, None) => source.ignored.delete,
            _ => source.ignored.update,
        };
        if ignored || self.registry.filter.ignores_transaction(change.start) {
            tally.ignored += 1;
            return Ok(());
        }
        let unknown_key = |old: &Image| old.is_partial() && layout.key.iter().any(|&at| old.cell(at) == Cell::Unknown);
        if change.new.is_some_and(Image::is_partial) || change.old.is_some_and(unknown_key) {
            let cause = format!("a row of {} lacks columns that are needed to replay it", source.route.name);
            let next = "Restore the table from a backup.";
            return Err(Error::new(Code::LogUnsupported, cause, next).with_remedy(source.route.name.left_out()));
        }
        let late = change.commit > self.registry.cuts.stop.0;
        tally.changes += u64::from(!late);
        tally.entries += 1;
        tally.removes |= change.old.is_some();
        let integers = (0..layout.columns.len()).filter(|&at| layout.columns[at].family == Family::Integer);
        for (column, highest) in tally.highest_of(source.layout_id, || integers.map(|at| (at, 0)).collect()) {
            if let Some(Cell::Unsigned(value)) = change.new.filter(|_| !late).map(|new| new.cell(*column)) {
                *highest = value.max(*highest);
            }
        }
        self.has_old_values |= change.old.is_some() && change.new.is_some();

        for (image, key) in [(change.old, &mut self.old_key), (change.new, &mut self.new_key)] {
            match image {
                Some(image) if layout.keyless => xxh3_128(image.bytes()).to_be_bytes()[..].clone_into(key),
                Some(image) => entry::encode_key(image, &layout.key, key),
                None => key.clear(),
            }
        }
        let one_key = self.old_key == self.new_key;
        let halves = [(&self.old_key, change.old, change.new.filter(|_| one_key)), (&self.new_key, None, change.new)];
        for &(key, old, new) in halves[..if one_key { 1 } else { 2 }].iter().filter(|(key, ..)| !key.is_empty()) {
            let sampled = tally.entries <= FIRST_ENTRIES_SAMPLED || sample::is_likely(xxh3_64(key));
            let mut fields = Fields {
                segment,
                version: (change.commit, change.start),
                layout: source.layout_id,
                file,
                flags: flag(SAMPLED, sampled) | flag(KEYLESS, layout.keyless) | flag(PUTS, new.is_some()),
                old_hash: 0,
                key,
                old: &[],
                new: new.map_or(&[], Image::bytes),
            };
            if let Some(old) = old {
                let keep = late || sampled || layout.keyless || old.is_partial();
                fields.flags |=
                    REMOVES | flag(OLD_PARTIAL, old.is_partial()) | flag(OLD_KEPT, keep && !old.is_partial());
                fields.old_hash = xxh3_64(old.bytes());
                if keep {
                    fields.old = old.bytes();
                } else if new.is_none() {
                    fields.old = key_cells(old, layout, &mut self.key_cells);
                }
            }
            self.sorter.push(&fields)?;
        }
        Ok(())
    }
}

fn flag(bit: u8, set: bool) -> u8 {
    if set { bit } else { 0 }
}

/// The image with all but its key left unknown.
fn key_cells<'a>(image: &Image, layout: &Layout, out: &'a mut Vec<u8>) -> &'a [u8] {
    out.clear();
    for column in 0..=layout.key.iter().copied().max().unwrap_or(0) {
        if layout.key.contains(&column) { image.cell(column) } else { Cell::Unknown }.encode(out);
    }
    out
}
