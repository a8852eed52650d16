//! Gives committed changes only, each at the transaction that committed it.
//!
//! A small transaction is visited from the buffer that it was read into. A large one is read from the log again, and so
//! is the first half of an XA transaction, so neither takes memory or scratch space.

mod clock;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

pub use clock::commit_time;

use super::boundary::Control;
use super::decode::Decoder;
use super::event::{Format, Header, kind};
use super::events::{Each, Events};
use super::file_reader::{FileReader, Group};
use super::file_set::FileSet;
use super::history_reader::HistoryReader;
use super::outline::{Ending, Outline, Xid, unreplayable};
use super::window::USUAL;
use crate::error::{Code, Error, Result};
use crate::model::Flavor;
use crate::model::binlog::{CommitTime, Cursor, Point, Query, Rows, Transaction, TransactionSink};

/// How much of all prepared XA transactions together is kept in memory.
const PREPARED_BYTES: usize = USUAL;

/// A group, and where it lies.
struct Found {
    file: usize,
    bytes: Range<u64>,
    /// `None` if all its events simply count.
    outline: Option<Box<Outline>>,
    /// Why it cannot be replayed.
    obstacle: Option<String>,
    void: bool,
}

impl Found {
    fn ending(&self) -> &Ending {
        self.outline.as_ref().map_or(&Ending::Commit, |outline| &outline.ending)
    }

    fn size(&self) -> u64 {
        self.outline.as_ref().map_or(self.bytes.end - self.bytes.start, |outline| outline.size)
    }

    fn kept(&self) -> Option<&[u8]> {
        self.outline.as_ref()?.events.as_deref()
    }
}

pub struct Reader {
    file_set: Arc<FileSet>,
    history: HistoryReader,
    events: Events,
    decoder: Option<(Arc<Format>, Decoder)>,
    current: Option<Found>,
    /// The group of `current`, as the history reader gave it.
    group: Group,
    /// The XA transactions that are undecided before the current one.
    prepared: BTreeMap<Xid, Found>,
    failure: Option<Error>,
}

impl Reader {
    pub fn new(file_set: &Arc<FileSet>, history: HistoryReader) -> Self {
        let (file_set, events) = (file_set.clone(), Events::new(&file_set.resources));
        Self {
            file_set,
            history,
            events,
            decoder: None,
            current: None,
            group: Group::default(),
            prepared: BTreeMap::new(),
            failure: None,
        }
    }

    /// For a look at the statements, with no memory to spare: see [`Events::skims`].
    pub fn skimming(mut self) -> Self {
        self.events.skims = true;
        self
    }

    fn step(&mut self) -> Result<Option<Transaction>> {
        if let Some(passed) = self.current.take() {
            track(&mut self.prepared, passed);
        }
        let Some(group) = self.history.next()? else { return Ok(None) };
        if self.history.take_skipped_intricate() {
            // It may have decided one of them, or used its id again.
            self.refresh_prepared(group.bytes.start)?;
        }
        let mut found = examine(&self.file_set, &mut self.events, self.history.reader(), &group)?;
        let mut size = found.size();
        if let Ending::CommitPrepared(xid) = found.ending() {
            if !self.prepared.contains_key(xid) {
                self.look_back(xid, found.file, found.bytes.start)?;
            }
            match self.prepared.get(xid) {
                Some(first_half) => size += first_half.size(),
                None => {
                    let cause =
                        format!("it commits the XA transaction {xid}, which was prepared before the log begins");
                    found.obstacle = Some(cause);
                }
            }
        }
        let file = self.file_set.files[found.file].id.clone();
        let is_prepare = matches!(found.ending(), Ending::Prepare(_));
        self.current = Some(found);
        self.group = group.clone();
        Ok(Some(Transaction { gtid: group.gtid, time: group.time, file, bytes: group.bytes, size, is_prepare }))
    }

    /// Searches the files before an offset, newest first, for the half that a commit there refers to.
    fn look_back(&mut self, xid: &Xid, from: usize, offset: u64) -> Result<()> {
        let (file_set, mut decided) = (self.file_set.clone(), HashSet::new());
        for file in (0..=from).rev() {
            let (open, closed) = self.xa_in(file, if file == from { offset } else { u64::MAX })?;
            // The others are kept too, so that each does not cost a search. Another server's may be decided already.
            let own = file_set.files[file].epoch == file_set.files[from].epoch;
            for (id, half) in open.into_iter().filter(|(id, _)| !decided.contains(id) && (own || id == xid)) {
                if !self.prepared.contains_key(&id) {
                    track(&mut self.prepared, half);
                }
            }
            decided.extend(closed);
            let epoch = file_set.epoch_of(file);
            let continues = match file == epoch.files.start {
                true => epoch.broken.is_none(),
                false => file_set.files[file - 1].number + 1 == file_set.files[file].number,
            };
            if self.prepared.contains_key(xid) || decided.contains(xid) || !continues {
                break;
            }
        }
        Ok(())
    }

    /// Brings what is known of prepared transactions up to date with groups of this file that were skipped.
    fn refresh_prepared(&mut self, offset: u64) -> Result<()> {
        let file = self.history.reader().file;
        if !self.prepared.is_empty() {
            let (open, closed) = self.xa_in(file, offset)?;
            // A new server's log repeats what was decided before an id was used again; that changes nothing.
            let epoch = self.file_set.files[file].epoch;
            self.prepared.retain(|xid, half| self.file_set.files[half.file].epoch != epoch || !closed.contains(xid));
            open.into_values().for_each(|half| track(&mut self.prepared, half));
        }
        Ok(())
    }

    /// The XA transactions that a file leaves prepared at an offset, and those of earlier files that it decides.
    fn xa_in(&mut self, file: usize, until: u64) -> Result<(BTreeMap<Xid, Found>, HashSet<Xid>)> {
        let (mut open, mut closed) = (BTreeMap::new(), HashSet::new());
        let Some(mut reader) = FileReader::open(&self.file_set, file, 0)? else { return Ok((open, closed)) };
        while let Some(group) = reader.next_group()?.filter(|group| group.bytes.start < until) {
            let found = examine(&self.file_set, &mut self.events, &reader, &group)?;
            if let Ending::CommitPrepared(xid) | Ending::RollBackPrepared(xid) = found.ending()
                && !open.contains_key(xid)
            {
                closed.insert(xid.clone());
            }
            track(&mut open, found);
        }
        Ok((open, closed))
    }
}

impl Cursor for Reader {
    fn advance(&mut self) -> Result<Option<Transaction>> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.step().map_err(|error| self.failure.insert(with_last_point(error, &self.history)).clone())
    }

    fn visit(&mut self, sink: &mut dyn TransactionSink) -> Result<()> {
        let Some(current) = &self.current else { return Ok(()) };
        let (found, held) = match current.ending() {
            Ending::CommitPrepared(xid) => (self.prepared.get(xid).unwrap_or(current), None),
            Ending::Commit => (current, self.history.reader().held()),
            Ending::Prepare(_) | Ending::RollBackPrepared(_) => return Ok(()),
        };
        let place = || format!("{} at offset {}", self.file_set.files[found.file], found.bytes.start);
        if let Some(obstacle) = &found.obstacle {
            let lost = matches!(found.ending(), Ending::CommitPrepared(_));
            let code = if lost { Code::LogIncomplete } else { Code::LogUnsupported };
            let error = Error::new(code, obstacle, "Stop before it, or start from a later backup.");
            return Err(with_last_point(error.at(place()), &self.history));
        }
        if found.void {
            return Ok(());
        }
        let earlier =
            (found.file != current.file).then(|| self.file_set.file_header(found.file)).transpose()?.flatten();
        let format = &earlier.as_ref().unwrap_or(&self.history.reader().file_header).format;
        let (known, decoder) = self.decoder.get_or_insert_with(|| (format.clone(), Decoder::new(format)));
        if !Arc::ptr_eq(known, format) {
            if known != format {
                *decoder = Decoder::new(format);
            }
            *known = format.clone();
        }
        let (mut sink, mut count) = (Guarded { sink, undone: false, failed: false }, 0);
        let visited = read(&self.file_set, &mut self.events, format, found, held, &mut |header, body| {
            sink.undone = found.outline.as_ref().is_some_and(|outline| outline.is_undone(count));
            count += 1;
            let wanted = match header.kind {
                kind::QUERY => match Control::of(format, header, body) {
                    Some(Control::Begin) if format.flavor == Flavor::MySql => {
                        return decoder.begin(header, body, sink.sink);
                    }
                    control => control.is_none(),
                },
                // MySQL's has a length first, which is of no use.
                kind::ANNOTATE_ROWS | kind::ROWS_QUERY => {
                    sink.sink.statement(body.get(usize::from(header.kind == kind::ROWS_QUERY)..).unwrap_or_default());
                    false
                }
                kind::QUERY_COMPRESSED | kind::EXECUTE_LOAD | kind::INTVAR | kind::RAND | kind::USER_VAR => true,
                kind => (kind == kind::TABLE_MAP || kind::is_rows(kind)) && !sink.undone,
            };
            if wanted { decoder.event(header, body, &mut sink) } else { Ok(()) }
        });
        visited.map_err(|error| {
            // It may hold the context of a statement that it never got to.
            self.decoder = None;
            if sink.failed { error } else { error.at(place()) }
        })
    }

    fn show_statements(&mut self) {
        self.events.shows_statements = true;
    }

    fn commit_time(&self) -> Option<CommitTime> {
        self.current.as_ref().map(|_| commit_time(self.history.reader(), &self.group))
    }

    fn point(&self) -> Point {
        self.history.point()
    }

    fn undecided(&self) -> Vec<String> {
        self.prepared.keys().cloned().collect()
    }
}

/// `group` is the one that `reader` gave last.
fn examine(file_set: &FileSet, events: &mut Events, reader: &FileReader, group: &Group) -> Result<Found> {
    let obstacle = group.obstacle.map(|(kind, _)| unreplayable(kind));
    let mut found = Found { file: reader.file, bytes: group.bytes.clone(), outline: None, obstacle, void: group.void };
    if group.intricate {
        let (format, mut outline) = (&reader.file_header.format, Box::new(Outline::new()));
        let place = || format!("{} at offset {}", file_set.files[reader.file], group.bytes.start);
        loop {
            let mut add = |header: &Header, body: &[u8]| outline.add(format, header, body);
            read(file_set, events, format, &found, reader.held(), &mut add).map_err(|error| error.at(place()))?;
            let Some(fresh) = outline.for_second_pass() else { break };
            *outline = fresh;
        }
        found.obstacle = found.obstacle.or(outline.obstacle.take());
        found.outline = Some(outline);
    }
    Ok(found)
}

fn read(
    file_set: &FileSet,
    events: &mut Events,
    format: &Format,
    found: &Found,
    held: Option<&[u8]>,
    each: &mut Each<'_>,
) -> Result<()> {
    match found.kept().or(held) {
        Some(mut bytes) => events.each(&mut bytes, format, false, each),
        None => events.each(&mut file_set.window(found.file, found.bytes.clone(), USUAL)?, format, true, each),
    }
}

fn track(prepared: &mut BTreeMap<Xid, Found>, mut found: Found) {
    let Some(outline) = &mut found.outline else { return };
    match &outline.ending {
        Ending::Commit => {}
        Ending::CommitPrepared(xid) | Ending::RollBackPrepared(xid) => _ = prepared.remove(xid),
        Ending::Prepare(xid) => {
            // With many open at once, adding up their sizes would cost more than it saves.
            let kept =
                |all: &BTreeMap<Xid, Found>| all.values().filter_map(Found::kept).map(<[u8]>::len).sum::<usize>();
            outline.events.take_if(|events| prepared.len() > 1024 || kept(prepared) + events.len() > PREPARED_BYTES);
            prepared.insert(xid.clone(), found);
        }
    }
}

fn with_last_point(error: Error, history: &HistoryReader) -> Error {
    if !matches!(error.code, Code::LogDamaged | Code::LogIncomplete | Code::LogUnsupported) {
        return error;
    }
    let next_step = format!("{} The last point that can be reached is {}.", error.next_step, history.point());
    error.with_next_step(next_step)
}

/// Marks the statements that were rolled back, and tells the sink's own errors from the log's.
struct Guarded<'a> {
    sink: &'a mut dyn TransactionSink,
    undone: bool,
    failed: bool,
}

impl TransactionSink for Guarded<'_> {
    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        self.sink.rows(rows).inspect_err(|_| self.failed = true)
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        let outcome = if self.undone {
            self.sink.query(&Query { is_undone: true, ..query.clone() })
        } else {
            self.sink.query(query)
        };
        outcome.inspect_err(|_| self.failed = true)
    }
}
