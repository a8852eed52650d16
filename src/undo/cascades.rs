//! Rebuilds what foreign keys did to the children of the mistake's rows, which no binlog has.
//!
//! The children of the deleted parents are taken from a backup, and brought through the log up to each parent's deletion.
//! Those that were deleted are parents in their turn.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::gather::{Clock, Conversion, Gathered, REBUILT, file};
use super::survey::Mistake;
use super::tables::{LiveTable, Reference, Tables};
use crate::backup::catalogue::Catalogue;
use crate::backup::chunk::RowReader;
use crate::backup::manifest::{Form, Manifest};
use crate::error::{Class, Code, Error, Result};
use crate::history::log::{Commit, Follower, Pass, Visit, order_at};
use crate::model::binlog::{Binlog, Point, Query, Rows, TransactionSink, Verb};
use crate::model::overrides::Guard;
use crate::model::{Cell, Cells, Image, TableName};
use crate::quota::Tab;
use crate::replay::binlog::Columns;
use crate::replay::job::Job;
use crate::replay::rows::sort::entry::{Version, encode_key};
use crate::sql::{Action, Logged, classify};
use crate::target::read::plain;
use crate::target::zone::Zone;
use crate::target::{Session, Spelling};

pub struct Cascades {
    open: VecDeque<Cascade>,
    memory: Tab,
}

/// What one foreign key has done.
struct Cascade {
    reference: Arc<Reference>,
    /// Otherwise it has set the children's columns to NULL.
    deletes: bool,
    /// By the digest of their referenced values, when each parent went.
    parents: HashMap<u128, Version>,
}

/// Of the values in these columns. `None` if one is NULL. Text counts as most collations do: without case or trailing spaces.
fn digest(live: &LiveTable, places: &[usize], image: &Image) -> Option<u128> {
    let mut hasher = Xxh3::new();
    for &place in places {
        let column = &live.table.columns[place];
        let text = plain(&column.value(image.cell(place), &Zone::fixed(0)))?;
        match std::str::from_utf8(&text) {
            Ok(text) if column.collation.ends_with("_ci") => hasher.update(text.trim_end().to_lowercase().as_bytes()),
            _ => hasher.update(&column.comparable(&text)),
        }
        hasher.update(b"\0,");
    }
    Some(hasher.digest128())
}

impl Cascades {
    pub fn new(job: &Job) -> Self {
        Self { open: VecDeque::new(), memory: Tab::new(&job.resources.quota, "the rows that a cascade has removed") }
    }

    /// Takes an update or a delete of the table at `place`. An update that cascaded will do so again when it is put back.
    pub fn note(
        &mut self,
        job: &Job,
        tables: &Tables,
        place: usize,
        [old, new]: &[Image; 2],
        version: Version,
    ) -> Result<()> {
        let live = &tables.live[place];
        for reference in &live.children {
            let Some(places) = live.places(&reference.key.parent_columns) else { continue };
            let rule = match new.bytes() {
                [] => reference.key.on_delete,
                _ => reference
                    .key
                    .on_update
                    .filter(|rule| *rule != "CASCADE" && places.iter().any(|&at| old.cell(at) != new.cell(at))),
            };
            let Some((rule, values)) = rule.and_then(|rule| Some((rule, digest(live, &places, old)?))) else {
                continue;
            };
            let (deletes, given_up) = (rule == "CASCADE", Guard::LostChildren.of(&reference.child));
            let known =
                self.open.iter().position(|open| Arc::ptr_eq(&open.reference, reference) && open.deletes == deletes);
            let at = known.unwrap_or_else(|| {
                self.open.push_back(Cascade { reference: reference.clone(), deletes, parents: HashMap::new() });
                self.open.len() - 1
            });
            if !job.overrules(&given_up) {
                self.memory.charge(80)?;
                self.open[at].parents.entry(values).or_insert(version);
            }
        }
        Ok(())
    }
}

pub fn rebuild(
    job: &Job,
    pass: Pass<'_>,
    mistake: &Mistake,
    backups: &Catalogue,
    gathered: &mut Gathered,
    tables: &mut Tables,
    session: &mut Session,
) -> Result<()> {
    let (mut findings, mut base) = (job.findings(), None);
    while let Some(cascade) = gathered.cascades.open.pop_front() {
        let Reference { child, key } = &*cascade.reference;
        let mut attempt = || {
            if cascade.parents.is_empty() {
                return Err(Error::new(Code::NotReversible, "they were not looked for", ""));
            }
            if base.is_none() {
                base = Some(newest_backup_before(job, pass, mistake, backups)?);
            }
            let (Some((manifest, from)), Some(place)) = (&base, tables.add(child, job, mistake, session)?) else {
                return Ok(());
            };
            let mut search = ChildSearch::new(job, &cascade, tables, place, session.target.spelling)?;
            search.read_backup(job, manifest, backups)?;
            Pass { from: Some(from), ..pass }.read(&mut search)?;
            search.file(job, gathered)
        };
        match attempt() {
            Err(error) if error.code.class() == Class::Refusal && error.code != Code::QuotaTooSmall => {
                let cause = format!(
                    "the mistake has cascaded from {} to any children in {child}, which the log leaves out, and they cannot be rebuilt: {}",
                    key.parent, error.cause
                );
                let next = "Get those rows from another copy of the table.";
                findings.guard(Guard::LostChildren.of(child), Error::new(Code::NotReversible, cause, next));
            }
            outcome => outcome?,
        }
    }
    findings.conclude()
}

fn unfit(cause: impl Into<String>) -> Error {
    Error::new(Code::NotReversible, cause, "")
}

fn newest_backup_before(
    job: &Job,
    pass: Pass<'_>,
    mistake: &Mistake,
    backups: &Catalogue,
) -> Result<(Manifest, Point)> {
    for (id, log) in backups.finished().into_iter().rev().filter_map(|id| Some((id, pass.log.binlog()?))) {
        let found = job
            .resources
            .wait_for(backups.manifest(id))
            .and_then(|manifest| Ok((log.locate(&manifest.start())?, manifest)));
        match found {
            Ok((point, manifest)) if order_at(log, &point) <= mistake.first.order => return Ok((manifest, point)),
            Err(error) if error.code.class() == Class::Retryable => return Err(error),
            _ => {}
        }
    }
    Err(unfit("the storage has no backup from before the mistake that its log continues"))
}

/// Follows the children of one cascade's parents.
struct ChildSearch<'a> {
    cascade: &'a Cascade,
    tables: &'a Tables,
    place: usize,
    /// The parent and the child, each with the columns of the foreign key.
    sides: [(&'a LiveTable, Vec<usize>); 2],
    spelling: Spelling,
    clock: Clock,
    commit: Option<Commit>,
    /// The `order` of the last deletion.
    last: u64,
    /// By their parent's digest, and then by their own key.
    children: HashMap<u128, HashMap<Vec<u8>, Vec<u8>>>,
    memory: Tab,
}

impl<'a> ChildSearch<'a> {
    fn new(job: &Job, cascade: &'a Cascade, tables: &'a Tables, place: usize, spelling: Spelling) -> Result<Self> {
        let (key, child) = (&cascade.reference.key, &tables.live[place]);
        let parent = tables.place(&key.parent).map(|place| &tables.live[place]);
        let side = |live: Option<&'a LiveTable>, names| live.and_then(|live| Some((live, live.places(names)?)));
        let sides = side(parent, &key.parent_columns).zip(side(Some(child), &key.columns));
        let sides: [_; 2] = sides.ok_or_else(|| unfit("the foreign key's columns are not known"))?.into();
        if child.needs_events {
            return Err(unfit(format!(
                "it has triggers, which they would fire; the override {} allows that",
                Guard::Triggers.of(&child.table.name)
            )));
        }
        if sides[1].1.iter().any(|&at| child.table.columns[at].collation.ends_with("_ci")) {
            job.progress.not_checked(format!(
                "whether a row of {} spelled its parent's key with other accents, and so was not rebuilt",
                child.table.name
            ));
        }
        let (clock, last) = (Clock::default(), cascade.parents.values().map(|version| version.0).max().unwrap_or(0));
        let memory = Tab::new(&job.resources.quota, "the rows that a cascade has removed");
        Ok(Self {
            cascade,
            tables,
            place,
            sides,
            spelling,
            clock,
            commit: None,
            last,
            children: HashMap::new(),
            memory,
        })
    }

    /// The digest of a row's parent, or its own, if that parent is yet to go.
    fn doomed(&self, side: usize, image: &Image, now: Version) -> Option<u128> {
        let values = digest(self.sides[side].0, &self.sides[side].1, image)?;
        self.cascade.parents.get(&values).filter(|gone| now < **gone).map(|_| values)
    }

    fn change_child(&mut self, [old, new]: [&Image; 2], now: Version) -> Result<()> {
        let mut key = Vec::new();
        if let Some(siblings) = self.doomed(1, old, now).and_then(|parent| self.children.get_mut(&parent)) {
            encode_key(old, &self.sides[1].0.key, &mut key);
            siblings.remove(&key);
        }
        if let Some(parent) = self.doomed(1, new, now) {
            encode_key(new, &self.sides[1].0.key, &mut key);
            self.memory.charge(key.len() + new.bytes().len() + 200)?;
            self.children.entry(parent).or_default().insert(key, new.bytes().to_vec());
        }
        Ok(())
    }

    fn read_backup(&mut self, job: &Job, manifest: &Manifest, backups: &Catalogue) -> Result<()> {
        let (live, spelling) = (self.sides[1].0, self.spelling);
        // One that the backup lacks was created since, and the log has all its rows.
        let Some(stored) = manifest.definitions.tables.iter().find(|table| spelling.of(&table.name) == live.table.name)
        else {
            return Ok(());
        };
        let written = Vec::from_iter(stored.columns.iter().filter(|column| column.form != Form::Derived));
        let sources = live.table.columns.iter().map(|own| written.iter().position(|column| column.name == own.name));
        let sources = Vec::from_iter(sources);
        let is_readable = |&place: &usize| sources[place].is_some_and(|at| written[at].form != Form::Text);
        let lacks =
            |(source, column): (&Option<usize>, &crate::target::column::Column)| source.is_none() && !column.generated;
        if !live.key.iter().chain(&self.sides[1].1).all(is_readable)
            || sources.iter().zip(&live.table.columns).any(lacks)
        {
            return Err(unfit(
                "the backup has other columns, or a key of a type that it spells otherwise than the log",
            ));
        }
        let (mut parsed, mut image) = (Image::default(), Image::default());
        for chunk in &stored.chunks {
            let bytes = job.resources.wait_for(backups.read(manifest, &chunk.file))?;
            let mut rows = RowReader::new(&bytes, stored, chunk.longest_row).map_err(Error::internal)?;
            while let Some(row) = rows.next().map_err(Error::internal)? {
                stored
                    .read_row(row, &mut parsed)
                    .ok_or_else(|| Error::internal("a row of the backup does not parse"))?;
                image.clear();
                sources.iter().for_each(|source| image.push(source.map_or(Cell::Unknown, |at| parsed.cell(at))));
                self.change_child([&Image::default(), &image], (0, 0))?;
            }
        }
        Ok(())
    }

    /// Adds what the cascade did to the mistake's changes.
    fn file(self, job: &Job, gathered: &mut Gathered) -> Result<()> {
        let (mut images, mut count) = (<[Image; 2]>::default(), 0);
        for (parent, siblings) in &self.children {
            for (key, row) in siblings {
                images.iter_mut().for_each(Image::clear);
                for (at, cell) in Cells(row).enumerate() {
                    images[0].push(cell);
                    if !self.cascade.deletes {
                        images[1].push(if self.sides[1].1.contains(&at) { Cell::Null } else { cell });
                    }
                }
                let version = self.cascade.parents[parent];
                file(&mut gathered.sorter, (self.place, key), version, REBUILT, images.each_ref().map(Image::bytes))?;
                gathered.cascades.note(job, self.tables, self.place, &images, version)?;
                count += 1;
            }
        }
        job.progress.edit(|report| report.undo.get_or_insert_default().rebuilt_rows += count);
        Ok(())
    }

    fn side_of(&self, name: &TableName, side: usize) -> bool {
        self.spelling.of(name) == self.sides[side].0.table.name
    }

    fn unfit(&self, what: &str) -> Error {
        unfit(format!("{} {what}", self.commit.as_ref().map(Commit::to_string).unwrap_or_default()))
    }
}

impl Follower for ChildSearch<'_> {
    fn open(&mut self, commit: &Commit) -> Result<Visit> {
        self.clock.open(commit);
        self.commit = Some(commit.clone());
        Ok(Visit::Changes)
    }
}

impl TransactionSink for ChildSearch<'_> {
    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        self.clock.next_event();
        let [is_parent, is_child] = [0, 1].map(|side| self.side_of(&rows.shape().name, side));
        if !is_parent && !is_child || self.commit.as_ref().is_some_and(|commit| commit.order > self.last) {
            return Ok(());
        }
        if rows.is_partial() {
            return Err(self.unfit("has changed one of the two without logging whole rows"));
        }
        let live = self.sides[usize::from(is_child)].0;
        let conversion = Conversion::new(rows.shape(), &Columns::of(&live.table), live)?;
        let (is_checked, verb, mut images) = (rows.hides_cascades(), rows.verb(), <[Image; 2]>::default());
        rows.decode(&conversion.hints, &mut |old, new| {
            let now = self.clock.next_row();
            [old, new].into_iter().zip(&mut images).for_each(|(logged, image)| conversion.fill(logged, image));
            match images.each_ref().map(|image| self.doomed(0, image, now).filter(|_| is_parent && is_checked)) {
                // It is not the parent that had children under this key before.
                [_, Some(parent)] if verb == Verb::Insert => drop(self.children.remove(&parent)),
                [old, new] if verb == Verb::Update && old != new => {
                    return Err(self.unfit("has changed a parent's key"));
                }
                _ => {}
            }
            if is_child { self.change_child(images.each_ref(), now) } else { Ok(()) }
        })
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        let is_either = |name: &TableName| self.side_of(name, 0) || self.side_of(name, 1);
        let is_early = self.commit.as_ref().is_some_and(|commit| commit.order <= self.last);
        match classify(query) {
            Logged::Ddl(ddl) if matches!(ddl.action, Action::CreateTable { .. }) && self.children.is_empty() => Ok(()),
            Logged::Ddl(ddl) | Logged::CreateSelect(ddl, _) if ddl.tables().iter().any(is_either) => {
                Err(self.unfit("is a DDL on one of the two since the backup"))
            }
            Logged::Dml(dml) if is_early && dml.writes.iter().any(is_either) => {
                Err(self.unfit("has changed one of the two by a statement"))
            }
            _ => Ok(()),
        }
    }
}
