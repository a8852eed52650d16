//! Rebuilds what foreign keys did to the children of the mistake's rows, which no binlog has.
//!
//! The children of the deleted parents are taken from a backup, and brought through the log up to each parent's deletion.
//! Those that were deleted are parents in their turn.

use std::collections::{HashMap, HashSet, VecDeque};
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
    /// Each parent that has been noted, by its foreign key's address, the kind of cascade, and its digest.
    noted: HashSet<(usize, bool, u128)>,
    /// The mistake has deleted rows under foreign-key checks.
    has_deletes: bool,
    memory: Tab,
}

/// What one foreign key has done.
struct Cascade {
    reference: Arc<Reference>,
    /// Otherwise it has set the children's columns to NULL.
    deletes: bool,
    /// By the digest of their referenced values, when each parent went.
    parents: HashMap<u128, Version>,
    /// One went twice.
    is_repeated: bool,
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
        Self {
            open: VecDeque::new(),
            noted: HashSet::new(),
            has_deletes: false,
            memory: Tab::new(&job.resources.quota, "the rows that a cascade has removed"),
        }
    }

    /// Takes an update or a delete of the table at `place`. A rebuilt one can come again by another way.
    pub fn note(
        &mut self,
        job: &Job,
        live: &LiveTable,
        [old, new]: &[Image; 2],
        version: Version,
        is_logged: bool,
    ) -> Result<()> {
        let is_delete = new.bytes().is_empty();
        self.has_deletes |= is_delete;
        for reference in &live.children {
            let Some(places) = live.places(&reference.key.parent_columns) else { continue };
            // An update that cascaded will do so again when it is put back, unless it has left the children NULL.
            let strands = |rule: &&str| {
                places
                    .iter()
                    .any(|&at| old.cell(at) != new.cell(at) && (*rule != "CASCADE" || new.cell(at) == Cell::Null))
            };
            let rule = if is_delete { reference.key.on_delete } else { reference.key.on_update.filter(strands) };
            let Some((rule, values)) = rule.and_then(|rule| Some((rule, digest(live, &places, old)?))) else {
                continue;
            };
            let (deletes, is_given_up) =
                (is_delete && rule == "CASCADE", job.overrules(&Guard::LostChildren.of(&reference.child)));
            let is_new = is_given_up || self.noted.insert((Arc::as_ptr(reference) as usize, deletes, values));
            if !is_new && !is_logged {
                continue;
            }
            let known =
                self.open.iter().position(|open| Arc::ptr_eq(&open.reference, reference) && open.deletes == deletes);
            let at = known.unwrap_or_else(|| {
                self.open.push_back(Cascade {
                    reference: reference.clone(),
                    deletes,
                    parents: HashMap::new(),
                    is_repeated: false,
                });
                self.open.len() - 1
            });
            if !is_given_up {
                self.memory.charge(144)?;
                self.open[at].is_repeated |= !is_new;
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
    for (child, ddl) in mistake.dropped_keys.iter().filter(|_| gathered.cascades.has_deletes) {
        let cause = format!(
            "{child} has since lost a foreign key, by {ddl}, which may have cascaded from the mistake's deletes"
        );
        let next = "If it did, get those rows from a restore.";
        findings.guard(Guard::LostChildren.of(child), Error::new(Code::NotReversible, cause, next));
    }
    while let Some(cascade) = gathered.cascades.open.pop_front() {
        let Reference { child, key } = &*cascade.reference;
        let mut attempt = || {
            if cascade.parents.is_empty() {
                return Err(unfit("they were not looked for"));
            }
            if cascade.is_repeated {
                return Err(unfit(
                    "the mistake has deleted a parent twice; take its transactions back one by one, the last first",
                ));
            }
            if base.is_none() {
                base = Some(newest_backup_before(job, pass, mistake, backups)?);
            }
            let (Some((manifest, from)), Some(place)) = (&base, tables.add(child, job, mistake, session)?) else {
                return Ok(());
            };
            for other in tables.live[place].parents.clone().iter().filter(|other| other.key.on_delete.is_some()) {
                // Without it, a child that it has changed ends as a conflict.
                drop(tables.add(&other.key.parent, job, mistake, session));
            }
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
    children: HashMap<u128, HashMap<Vec<u8>, Child>>,
    others: Vec<OtherParents<'a>>,
    /// Bytes that are charged, and that a child has given back.
    spare: usize,
    memory: Tab,
}

struct Child {
    image: Vec<u8>,
    written: Version,
}

/// Another foreign key of the child that acts on a delete.
struct OtherParents<'a> {
    deletes: bool,
    parent: &'a LiveTable,
    /// Its columns in that parent, and in the child.
    places: [Vec<usize>; 2],
    /// When each of them was deleted.
    gone: HashMap<u128, Vec<Version>>,
}

const CHILD_OVERHEAD: usize = 220;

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
        let others = child.parents.iter().filter(|other| other.key.name != key.name).filter_map(|other| {
            let (deletes, parent) = (other.key.on_delete? == "CASCADE", &tables.live[tables.place(&other.key.parent)?]);
            let places = [parent.places(&other.key.parent_columns)?, child.places(&other.key.columns)?];
            Some(OtherParents { deletes, parent, places, gone: HashMap::new() })
        });
        let (others, spare) = (others.collect(), 0);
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
            others,
            spare,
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
            self.spare += siblings.remove(&key).map_or(0, |child| key.len() + child.image.len() + CHILD_OVERHEAD);
        }
        if let Some(parent) = self.doomed(1, new, now) {
            encode_key(new, &self.sides[1].0.key, &mut key);
            let bytes = key.len() + new.bytes().len() + CHILD_OVERHEAD;
            self.memory.charge(bytes.saturating_sub(self.spare))?;
            self.spare = self.spare.saturating_sub(bytes);
            self.children.entry(parent).or_default().insert(key, Child { image: new.bytes().to_vec(), written: now });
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
            let version = self.cascade.parents[parent];
            for (key, child) in siblings {
                let Some(nulled) = self.nulled_by_others(child, version) else { continue };
                images.iter_mut().for_each(Image::clear);
                for (at, cell) in Cells(&child.image).enumerate() {
                    let cell = if nulled.contains(&at) { Cell::Null } else { cell };
                    images[0].push(cell);
                    if !self.cascade.deletes {
                        images[1].push(if self.sides[1].1.contains(&at) { Cell::Null } else { cell });
                    }
                }
                file(&mut gathered.sorter, (self.place, key), version, REBUILT, images.each_ref().map(Image::bytes))?;
                gathered.cascades.note(job, &self.tables.live[self.place], &images, version, false)?;
                count += 1;
            }
        }
        job.progress.edit(|report| report.undo.get_or_insert_default().rebuilt_rows += count);
        Ok(())
    }

    /// The columns that its other foreign keys had set to NULL by `now`. `None` if one of them had deleted it.
    fn nulled_by_others(&self, child: &Child, now: Version) -> Option<Vec<usize>> {
        let (mut image, mut nulled) = (Image::default(), Vec::new());
        Cells(&child.image).for_each(|cell| image.push(cell));
        for other in &self.others {
            let gone = digest(self.sides[1].0, &other.places[1], &image).and_then(|values| other.gone.get(&values));
            if gone.into_iter().flatten().any(|gone| child.written < *gone && *gone < now) {
                nulled.extend((!other.deletes).then_some(&other.places[1])?);
            }
        }
        Some(nulled)
    }

    fn note_other_parents(&mut self, rows: &mut dyn Rows) -> Result<()> {
        let name = self.spelling.of(&rows.shape().name);
        for other in self.others.iter_mut().filter(|other| other.parent.table.name == name) {
            let Ok(conversion) = Conversion::new(rows.shape(), &Columns::of(&other.parent.table), other.parent) else {
                continue;
            };
            let (mut clock, mut image) = (self.clock.clone(), Image::default());
            rows.decode(&conversion.hints, &mut |old, _| {
                conversion.fill(old, &mut image);
                let (now, values) = (clock.next_row(), digest(other.parent, &other.places[0], &image));
                values.into_iter().for_each(|values| other.gone.entry(values).or_default().push(now));
                self.memory.charge(160)
            })?;
        }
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
        if self.commit.as_ref().is_some_and(|commit| commit.order > self.last) {
            return Ok(());
        }
        if rows.verb() == Verb::Delete && rows.hides_cascades() {
            self.note_other_parents(rows)?;
        }
        if !is_parent && !is_child {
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
