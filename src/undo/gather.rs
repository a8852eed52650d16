//! Decodes the mistake's changes into today's columns, and sorts them by table and row.
//!
//! A row is filed under the key that it had before the mistake, however the mistake moved it.

use std::collections::HashMap;
use std::sync::Arc;

use super::cascades::Cascades;
use super::irreversible;
use super::survey::Mistake;
use super::tables::{LiveTable, Tables};
use crate::error::{Code, Error, Result};
use crate::history::choice::Choice;
use crate::history::log::{Commit, Follower, Pass, Visit};
use crate::model::binlog::{Hint, Query, Rows, Shape, TransactionSink, Verb};
use crate::model::overrides::Guard;
use crate::model::{Cell, Cells, Image};
use crate::quota::Tab;
use crate::replay::binlog::{ColumnFate, Columns, hint};
use crate::replay::job::Job;
use crate::replay::rows::sort::Sorter;
use crate::replay::rows::sort::entry::{Fields, Version, encode_key};
use crate::target::{Session, Spelling};

/// What an entry is, in its `layout`.
pub const LOGGED: u32 = 0;
pub const REBUILT: u32 = 1;
/// It has no images, and says that some other row was moved to this key.
pub const ARRIVAL: u32 = 2;

pub struct Gathered {
    pub sorter: Sorter,
    pub cascades: Cascades,
}

/// How the rows of one shape become rows of today's table.
pub struct Conversion {
    pub hints: Vec<Hint>,
    /// For each of today's columns, its place in a logged image.
    sources: Vec<Option<usize>>,
    lost: Vec<usize>,
    is_whole: bool,
    /// Each logged column is today's of the same place.
    is_aligned: bool,
}

/// Gives each row that a transaction changes its place in the whole log, which is the same in every pass.
#[derive(Clone, Default)]
pub struct Clock {
    order: u64,
    events: u64,
    rows: u64,
}

impl Clock {
    pub fn open(&mut self, commit: &Commit) {
        *self = Self { order: commit.order, ..Self::default() };
    }

    pub fn next_event(&mut self) {
        (self.events, self.rows) = (self.events + 1, 0);
    }

    pub fn next_row(&mut self) -> Version {
        self.rows += 1;
        (self.order, self.events << 32 | self.rows)
    }
}

impl Conversion {
    pub fn new(shape: &Shape, columns: &Columns, live: &LiveTable) -> Result<Self> {
        let table = &live.table;
        let (fates, is_whole) = columns.fates(shape, table).ok_or_else(|| {
            let cause = format!("{} does not have the columns that the log's rows have", table.name);
            Error::new(
                Code::TargetMismatch,
                cause,
                "Check the server. If the table was just altered, wait until the log has that.",
            )
        })?;
        let hints = fates.iter().zip(&shape.columns).map(|(fate, logged)| match fate {
            ColumnFate::Kept(place) => hint(logged, &table.columns[*place]),
            _ => Hint::default(),
        });
        Ok(Self {
            hints: hints.collect(),
            sources: (0..table.columns.len())
                .map(|place| fates.iter().position(|fate| *fate == ColumnFate::Kept(place)))
                .collect(),
            lost: (0..fates.len()).filter(|&at| fates[at] == ColumnFate::Lost).collect(),
            is_whole,
            is_aligned: fates.iter().enumerate().all(|(at, fate)| *fate == ColumnFate::Kept(at)),
        })
    }

    pub fn fill(&self, logged: Option<&Image>, out: &mut Image) {
        out.clear();
        let Some(logged) = logged else { return };
        self.sources.iter().for_each(|source| out.push(source.map_or(Cell::Unknown, |at| logged.cell(at))));
    }

    /// Whether a later DDL has changed a column that it takes to reverse this change.
    fn loses(&self, key: &[usize], old: Option<&Image>, new: Option<&Image>) -> bool {
        key.iter().any(|&place| self.sources[place].is_none())
            || match old.zip(new) {
                Some((old, new)) => self.lost.iter().any(|&at| old.cell(at) != new.cell(at)),
                None => !self.is_whole,
            }
    }
}

pub fn reused_key(live: &LiveTable, mistake: &Mistake) -> Error {
    let name = &live.table.name;
    let cause = format!(
        "the mistake has given one row of {name} the key that another had, so a second run could not tell them apart"
    );
    irreversible(cause, name, &mistake.first)
}

/// An image that the change lacks is empty.
pub fn file(
    sorter: &mut Sorter,
    (place, key): (usize, &[u8]),
    version: Version,
    kind: u32,
    [old, new]: [&[u8]; 2],
) -> Result<()> {
    sorter.push(&Fields::whole(place as u32, key, version, kind, [old, new]))
}

struct Gatherer<'a> {
    job: &'a Job,
    choice: Choice,
    mistake: &'a Mistake,
    tables: &'a mut Tables,
    spelling: Spelling,
    clock: Clock,
    last_read: Option<(Arc<Shape>, usize, usize, Arc<Conversion>)>,
    /// By table and present key, the key that a moved row had at first, and the `order` of its last change.
    moved: HashMap<(usize, Vec<u8>), (Vec<u8>, u64)>,
    memory: Tab,
    gathered: Gathered,
}

pub fn gather(
    job: &Job,
    pass: Pass<'_>,
    choice: Choice,
    mistake: &Mistake,
    tables: &mut Tables,
    session: &Session,
) -> Result<Gathered> {
    let gathered =
        Gathered { sorter: Sorter::new(&job.resources, job.store.clone(), 0)?, cascades: Cascades::new(job) };
    let memory = Tab::new(&job.resources.quota, "the keys that the mistake has changed");
    let (spelling, clock, moved) = (session.target.spelling, Clock::default(), HashMap::new());
    let mut gatherer =
        Gatherer { job, choice, mistake, tables, spelling, clock, last_read: None, moved, memory, gathered };
    pass.read(&mut gatherer).map(|()| gatherer.gathered)
}

impl Gatherer<'_> {
    /// `None` for a table that is not undone.
    fn conversion(&mut self, rows: &dyn Rows) -> Result<Option<(usize, Arc<Conversion>)>> {
        let (shape, after) = (rows.shape(), self.mistake.ddls_before(self.clock.order));
        if let Some((_, _, place, conversion)) =
            self.last_read.as_ref().filter(|last| Arc::ptr_eq(&last.0, shape) && last.1 == after)
        {
            return Ok(Some((*place, conversion.clone())));
        }
        let Some((place, columns)) = self.tables.logged.get(&(self.spelling.of(&shape.name), after)) else {
            return Ok(None);
        };
        let (place, live) = (*place, &mut self.tables.live[*place]);
        let conversion = Arc::new(Conversion::new(shape, columns, live)?);
        if live.needs_events {
            let event = rows.event();
            let map = (event.map_flags, event.map.to_vec(), shape.columns.len());
            let fits =
                conversion.is_aligned && live.table.name == self.spelling.of(&shape.name) && !event.map.is_empty();
            if !fits
                || live.table.columns.iter().any(|column| column.generated)
                || *live.map.get_or_insert(map.clone()) != map
            {
                let name = &live.table.name;
                let cause = format!(
                    "{name} has triggers, and only a binlog's rows of a table that is as it was, with no generated column, can be written without firing them"
                );
                return Err(
                    irreversible(cause, name, &self.mistake.first).with_remedy(Guard::Triggers.of(name).remedy())
                );
            }
        }
        self.last_read = Some((shape.clone(), after, place, conversion.clone()));
        Ok(Some((place, conversion)))
    }

    fn change(&mut self, place: usize, images: &[Image; 2], keys: &mut [Vec<u8>; 2]) -> Result<Version> {
        let (version, [old, new]) = (self.clock.next_row(), images.each_ref().map(Image::bytes));
        for (image, key) in images.iter().zip(&mut *keys) {
            encode_key(image, &self.tables.live[place].key, key);
        }
        let first =
            if old.is_empty() || self.moved.is_empty() { None } else { self.moved.remove(&(place, keys[0].clone())) };
        // A redo log has one change for a row in a transaction, so this is another row's.
        if !self.tables.is_binlog && first.as_ref().is_some_and(|(_, order)| *order == version.0) {
            return Err(reused_key(&self.tables.live[place], self.mistake));
        }
        let first = first.as_ref().map(|(key, _)| key).unwrap_or(&keys[usize::from(old.is_empty())]);
        file(&mut self.gathered.sorter, (place, first), version, LOGGED, [old, new])?;
        if !new.is_empty() && *first != keys[1] {
            self.memory.charge(first.len() + keys[1].len() + 160)?;
            self.moved.insert((place, keys[1].clone()), (first.clone(), version.0));
            file(&mut self.gathered.sorter, (place, &keys[1]), version, ARRIVAL, [&[], &[]])?;
        }
        Ok(version)
    }
}

impl Follower for Gatherer<'_> {
    fn open(&mut self, commit: &Commit) -> Result<Visit> {
        self.clock.open(commit);
        Ok(match commit.order {
            order if order > self.mistake.last.order => Visit::Stop,
            _ if self.choice.takes(commit) => Visit::Changes,
            _ => Visit::Skip,
        })
    }
}

impl TransactionSink for Gatherer<'_> {
    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        self.clock.next_event();
        let Some((place, conversion)) = self.conversion(rows)? else { return Ok(()) };
        let mut raw = if self.tables.live[place].needs_events { rows.raw_images()? } else { Vec::new() }.into_iter();
        let may_cascade = rows.hides_cascades() && rows.verb() != Verb::Insert;
        let (mut images, mut keys) = (<[Image; 2]>::default(), [Vec::new(), Vec::new()]);
        rows.decode(&conversion.hints, &mut |old, new| {
            let live = &self.tables.live[place];
            if conversion.loses(&live.key, old, new) {
                let cause = format!(
                    "a later DDL has dropped or redefined columns of {} that the mistake changed",
                    live.table.name
                );
                return Err(irreversible(cause, &live.table.name, &self.mistake.first));
            }
            for (logged, image) in [old, new].into_iter().zip(&mut images) {
                conversion.fill(logged, image);
                if let Some(raw) = logged.and_then(|_| raw.next()) {
                    Cells(raw.bytes()).for_each(|cell| image.push(cell));
                }
            }
            let version = self.change(place, &images, &mut keys)?;
            if may_cascade {
                self.gathered.cascades.note(self.job, &self.tables.live[place], &images, version, true)
            } else {
                Ok(())
            }
        })
    }

    fn query(&mut self, _: &Query) -> Result<()> {
        Ok(())
    }
}
