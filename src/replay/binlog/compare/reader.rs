//! Reads a stretch of the log into sorted versions of today's keys, and notes on the way what may have overtaken them.
//!
//! An image here has today's columns in today's order, with `Cell::Unknown` where the log does not tell.

use std::collections::HashMap;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use super::cascades::{Cascades, Event};
use super::columns::Pairing;
use super::history::{Fate, Track};
use super::{Moment, moment};
use crate::error::{Code, Error, Result};
use crate::filter::IgnoredEvents;
use crate::ledger::bookmark::{Count, EventNumber};
use crate::model::binlog::{Point, Query, Rows, Shape, TransactionSink, Verb};
use crate::model::report::Verification;
use crate::model::{Cell, Image, TableName};
use crate::replay::binlog::Replay;
use crate::replay::binlog::reading::key_of;
use crate::replay::binlog::skips::Skips;
use crate::replay::rows::sort::entry::{self, Fields, KEYLESS, PUTS, REMOVES};
use crate::replay::rows::sort::{SortedRun, Sorter};
use crate::replay::verify::why;
use crate::sql::{self, Dml, Logged};
use crate::target::Spelling;
use crate::target::catalog::Table;
use crate::target::column::Kind;

const SHAPES_REMEMBERED: usize = 1 << 16;
const REPORT_EVERY: u64 = 1 << 20;

/// Bits of an entry's `file`. The image only amends the row.
pub const PATCH: u32 = 1;
/// The change may not have met its row, since others before it were left out.
pub const LOOSE: u32 = 2;
/// The source ran the cascades of this delete.
pub const CASCADED: u32 = 4;
/// The target may or may not have the change.
pub const UNSETTLED: u32 = 8;

/// A slice as the reader needs it.
pub struct SliceFates {
    pub end: Count,
    pub fates: HashMap<TableName, Fate>,
}

/// A track with what reading has shown of it.
pub struct TrackState {
    pub track: Track,
    /// The target has its changes up to this event.
    pub written: EventNumber,
    /// It may have any of the later ones too.
    pub is_in_flight: bool,
    /// The places of its key, or without one of the columns that tell its rows apart.
    pub key: Vec<usize>,
    pub is_keyless: bool,
    /// Nothing is known of its rows from before this.
    pub blind_at: Moment,
    /// Its last change with foreign keys unchecked, which can make an orphan.
    pub unchecked_at: Moment,
}

impl TrackState {
    pub fn new(track: Track) -> Self {
        let table = track.table.as_deref();
        let key = table.and_then(key_of).map(|key| key.columns.iter().flatten().copied().collect());
        let is_plain = |table: &Table, place: usize| {
            let column = &table.columns[place];
            track.always_logged[place] && !column.generated && column.kind != Kind::Json
        };
        let plain = table.map(|table| (0..table.columns.len()).filter(|&place| is_plain(table, place)).collect());
        Self {
            is_keyless: key.is_none(),
            key: key.or(plain).unwrap_or_default(),
            written: (u64::MAX, 0),
            is_in_flight: false,
            blind_at: 0,
            unchecked_at: 0,
            track,
        }
    }

    fn note_unread(&mut self, changes: u64, reason: &str) {
        self.track.counts.add(Verification::unverifiable(changes, reason));
    }
}

pub struct Reader {
    pub replay: Replay,
    pub skips: Skips,
    pub spelling: Spelling,
    pub subjects: Vec<TrackState>,
    pub cascades: Cascades,
}

impl Reader {
    /// `legs` follow each other from `from`, which `count` transactions precede. It blocks.
    pub fn read(&mut self, from: &Point, mut count: Count, legs: &[SliceFates]) -> Result<Vec<SortedRun>> {
        let job = self.replay.job.clone();
        let mut sorter = Sorter::new(&job.resources, job.store.clone(), u64::MAX)?;
        let mut cursor = self.replay.binlog.open(from)?;
        let mut unreported = 0;
        for SliceFates { end, fates } in legs {
            let mut sink = TrackSink { reader: self, fates, sorter: &mut sorter, feeds: HashMap::new(), event: (0, 0) };
            while count.transactions < end.transactions {
                let Some(transaction) = cursor.advance()? else { break };
                count.add(&transaction);
                if !sink.reader.skips.leaves_out(count.transactions, &transaction) {
                    sink.event = (count.transactions, 0);
                    cursor.visit(&mut sink)?;
                }
                unreported += transaction.size;
                if unreported > REPORT_EVERY {
                    job.progress.advance(std::mem::take(&mut unreported), 0);
                }
            }
            if count != *end {
                let cause = format!("the log after {from} has changed since this job began");
                return Err(Error::new(Code::LogChanged, cause, "Run the job again."));
            }
        }
        for Track { name, unlinked_at, .. } in self.subjects.iter().map(|subject| &subject.track) {
            self.cascades.note_blind(name, *unlinked_at);
        }
        self.cascades.spread();
        sorter.finish()
    }
}

/// What to do with the rows of one shape.
struct TrackFeed {
    /// Holding it keeps its address its own.
    _shape: Arc<Shape>,
    name: TableName,
    fate: Option<Fate>,
    pairing: Option<(Pairing, Arc<Table>)>,
    ignored: IgnoredEvents,
}

struct TrackSink<'a> {
    reader: &'a mut Reader,
    fates: &'a HashMap<TableName, Fate>,
    sorter: &'a mut Sorter,
    /// By the shape's address.
    feeds: HashMap<usize, TrackFeed>,
    event: EventNumber,
}

impl TrackSink<'_> {
    fn feed(&self, shape: &Arc<Shape>) -> TrackFeed {
        let name = self.reader.spelling.of(&shape.name);
        let fate = self.fates.get(&name).cloned();
        let pairing = fate.as_ref().and_then(|fate| {
            let table = self.reader.subjects[fate.track].track.table.as_ref()?;
            Some((fate.columns()?.pair(shape, table)?, table.clone()))
        });
        let ignored = self.reader.replay.job.filter.ignored_events(&name);
        TrackFeed { _shape: shape.clone(), name, fate, pairing, ignored }
    }
}

impl TransactionSink for TrackSink<'_> {
    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        self.event.1 += 1;
        let address = Arc::as_ptr(rows.shape()) as usize;
        if !self.feeds.contains_key(&address) {
            if self.feeds.len() == SHAPES_REMEMBERED {
                self.feeds.clear();
            }
            self.feeds.insert(address, self.feed(rows.shape()));
        }
        let feed = &self.feeds[&address];
        let Reader { subjects, cascades, .. } = &mut *self.reader;
        let at = moment(self.event.0, self.event.1);
        let verb = rows.verb();
        let is_ignored = match verb {
            Verb::Insert => feed.ignored.insert,
            Verb::Update => feed.ignored.update,
            Verb::Delete => feed.ignored.delete,
        };
        let is_checked = rows.hides_cascades();
        let (Some(fate), Some((pairing, table))) = (&feed.fate, &feed.pairing) else {
            let subject = feed.fate.as_ref().map(|fate| &mut subjects[fate.track]);
            if is_checked && verb != Verb::Insert {
                cascades.note_blind(subject.as_ref().map_or(&feed.name, |subject| &subject.track.name), at);
            }
            let has_columns = feed.fate.as_ref().is_some_and(|fate| fate.columns().is_some());
            if let Some(subject) = subject.filter(|subject| has_columns && self.event <= subject.written) {
                subject.track.count_misfits(rows.count().unwrap_or(1), at);
            }
            return Ok(());
        };
        let subject = &mut subjects[fate.track];
        if !is_checked {
            subject.unchecked_at = at;
        }
        if is_ignored {
            return Ok(());
        }
        let mut versions = Versions {
            links: cascades.of_parent(&subject.track.name).to_vec(),
            is_inheritor: !cascades.of_child(&subject.track.name).is_empty(),
            is_partial: rows.is_partial(),
            segment: fate.track as u32,
            sorter: self.sorter,
            event: self.event,
            count: 0,
            image: Image::default(),
            keys: Default::default(),
            is_checked,
            subject,
            cascades,
            pairing,
            table,
        };
        rows.decode(&pairing.hints, &mut |old, new| versions.add(old, new))
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        self.event.1 += 1;
        let Logged::Dml(Dml { writes, .. }) = sql::classify(query) else { return Ok(()) };
        let Reader { subjects, cascades, spelling, .. } = &mut *self.reader;
        let at = moment(self.event.0, self.event.1);
        for name in writes.iter().map(|name| spelling.of(name)) {
            let Some(fate) = self.fates.get(&name) else {
                cascades.note_blind(&name, at);
                continue;
            };
            let subject = &mut subjects[fate.track];
            cascades.note_blind(&subject.track.name, at);
            subject.unchecked_at = at;
            if fate.columns().is_some() && (self.event <= subject.written || subject.is_in_flight) {
                subject.blind_at = at;
                subject.note_unread(1, why::STATEMENTS);
            }
        }
        Ok(())
    }
}

/// Turns the changes of one event into versions.
struct Versions<'a> {
    subject: &'a mut TrackState,
    cascades: &'a mut Cascades,
    sorter: &'a mut Sorter,
    pairing: &'a Pairing,
    table: &'a Table,
    /// Those that the table is the parent of.
    links: Vec<usize>,
    /// A cascade can delete its rows.
    is_inheritor: bool,
    is_checked: bool,
    is_partial: bool,
    segment: u32,
    event: EventNumber,
    count: u64,
    image: Image,
    keys: [Vec<u8>; 2],
}

/// One image by today's columns, with what it leaves out taken from the image before it.
#[derive(Clone, Copy)]
struct ImageView<'a> {
    image: &'a Image,
    before: Option<&'a Image>,
    pairing: &'a Pairing,
    table: &'a Table,
}

impl<'a> ImageView<'a> {
    /// `None` where the log has a value that today's column may not.
    fn logged(self, place: usize) -> Option<Cell<'a>> {
        match (self.pairing.cell(self.image, place, self.table), self.before) {
            (Some(Cell::Unknown), Some(before)) => self.pairing.cell(before, place, self.table),
            (cell, _) => cell,
        }
    }

    fn cell(self, place: usize) -> Cell<'a> {
        self.logged(place).unwrap_or_default()
    }
}

impl Versions<'_> {
    fn add(&mut self, old: Option<&Image>, new: Option<&Image>) -> Result<()> {
        let (pairing, table) = (self.pairing, self.table);
        let old_view = old.map(|image| ImageView { image, before: None, pairing, table });
        let new_view = new.map(|image| ImageView { image, before: old, pairing, table });
        self.note_cascades(old_view, new_view);
        let is_settled = self.event <= self.subject.written;
        if !is_settled && !self.subject.is_in_flight {
            return Ok(());
        }
        let [has_old_key, has_new_key] = [(0, old_view), (1, new_view)].map(|(side, view)| self.encode_key(side, view));
        let is_one_key = has_old_key && has_new_key && self.keys[0] == self.keys[1] && !self.subject.is_keyless;
        let is_update = old.is_some() && new.is_some();
        let may_collide = self.table.unique_indexes().count() > 1;
        let mut bits = if is_settled { 0 } else { UNSETTLED };
        if self.subject.track.has_gaps && (is_update || self.subject.is_keyless || new.is_some() && may_collide) {
            bits |= LOOSE;
        }
        if let Some(old) = old_view.filter(|_| has_old_key && !is_one_key) {
            let cascaded = if self.is_checked && !is_update { CASCADED } else { 0 };
            self.push(0, old, bits | cascaded)?;
        }
        if let Some(new) = new_view.filter(|_| has_new_key) {
            self.push(1, new, bits | if is_one_key && self.is_partial { PATCH } else { 0 })?;
        }
        Ok(())
    }

    fn note_cascades(&mut self, old: Option<ImageView<'_>>, new: Option<ImageView<'_>>) {
        let at = moment(self.event.0, self.event.1);
        for &link in &self.links {
            let own = &self.cascades.links[link];
            match (old, new) {
                (Some(old), None) if self.is_checked && (own.deletes || own.nulls) => {
                    self.cascades.note(link, Event::Deleted, |place| old.cell(place), at);
                }
                (Some(old), Some(new)) => {
                    let differs = |&place: &usize| old.logged(place).is_none() || old.cell(place) != new.cell(place);
                    if !own.referenced.is_empty() && !own.referenced.iter().any(differs) {
                        continue;
                    }
                    if self.is_checked && own.updates {
                        self.cascades.note(link, Event::Changed, |place| old.cell(place), at);
                        self.cascades.note(link, Event::Changed, |place| new.cell(place), at);
                    }
                    if self.is_inheritor {
                        self.cascades.note(link, Event::Inserted, |place| new.cell(place), at);
                    }
                }
                (None, Some(new)) if self.is_inheritor => {
                    self.cascades.note(link, Event::Inserted, |place| new.cell(place), at);
                }
                _ => {}
            }
        }
    }

    /// Returns whether there is an image with a key that can be looked for.
    fn encode_key(&mut self, side: usize, view: Option<ImageView<'_>>) -> bool {
        let Some(view) = view else { return false };
        let subject = &mut *self.subject;
        self.image.clear();
        for &place in &subject.key {
            let cell = view.logged(place);
            // It may be any key, so what was known of the others no longer is. A copy that comes does no such harm.
            if cell == Some(Cell::Unknown) && !(subject.is_keyless && side == 1) {
                subject.blind_at = moment(self.event.0, self.event.1);
            }
            match cell {
                None => subject.note_unread(1, why::DDL),
                Some(Cell::Unknown | Cell::Formula(_)) => subject.note_unread(1, why::PARTIAL),
                Some(cell) => {
                    self.image.push(cell);
                    continue;
                }
            }
            return false;
        }
        let key = &mut self.keys[side];
        match subject.is_keyless {
            // Each row of a sequence takes the place of the one before.
            true if self.table.is_sequence => *key = vec![0],
            true => xxh3_128(self.image.bytes()).to_be_bytes()[..].clone_into(key),
            false => entry::encode_key(&self.image, &Vec::from_iter(0..subject.key.len()), key),
        }
        true
    }

    /// Side 0 removes the row, and side 1 puts it.
    fn push(&mut self, side: usize, view: ImageView<'_>, bits: u32) -> Result<()> {
        let subject = &*self.subject;
        let is_whole = side == 1 && !subject.is_keyless;
        self.image.clear();
        for place in 0..self.table.columns.len() {
            self.image.push(match view.logged(place) {
                _ if !is_whole && !subject.key.contains(&place) => Cell::Unknown,
                Some(cell) => cell,
                // Unlike an unknown cell, this one takes the place of an earlier value.
                None => Cell::Formula(&[]),
            });
        }
        self.count += 1;
        // The sorter keeps only the last image of a key, unless it is told that each counts.
        let keeps_all = if subject.is_keyless || subject.track.is_partial { KEYLESS } else { 0 };
        self.sorter.push(&Fields {
            segment: self.segment,
            version: (moment(self.event.0, self.event.1), self.count),
            layout: 0,
            file: bits,
            flags: keeps_all | if side == 1 { PUTS } else { REMOVES },
            old_hash: 0,
            key: &self.keys[side],
            old: &[],
            new: self.image.bytes(),
        })
    }
}
