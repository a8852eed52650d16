//! Puts a redo log in commit order, and gives its changes in the form that a binlog's have.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::choice::Choice;
use super::log::{Commit, CommitName, Follower, Visit};
use crate::error::Result;
use crate::model::binlog::{Hint, Query, RowEvent, RowVisitor, Rows, Shape, ShapedColumn, Size, Verb};
use crate::model::{Cell, Cells, Change, ChangeSink, Ddl, Image, Layout, Range, TableName, Tso};
use crate::redo::Log;
use crate::replay::progress::Progress;
use crate::replay::rows::sort::Sorter;
use crate::replay::rows::sort::entry::Fields;
use crate::replay::rows::spool::{Spool, each_sorted};
use crate::replay::rows::store::Store;
use crate::resources::Resources;
use crate::sql::{self, Action, Clause};
use crate::sync::lock;

/// Which rows are kept. All DDLs are.
pub struct Wanted {
    pub choice: Choice,
    pub selects: Box<dyn Fn(&TableName) -> bool + Send + Sync>,
}

pub struct SortedRedo {
    changes: Spool,
    shapes: Vec<Arc<Shape>>,
    ddls: Vec<Ddl>,
    pub(super) range: Range,
    /// The writer may have logged updates as inserts.
    may_lack_old_images: bool,
}

/// What the reading threads share.
struct Gathering {
    wanted: Wanted,
    renamed: HashSet<TableName>,
    shapes: Mutex<HashMap<Shape, u32>>,
    has_updates: AtomicBool,
    are_old_images_optional: AtomicBool,
}

struct Gatherer(Arc<Gathering>, Sorter);

impl SortedRedo {
    /// Blocks.
    pub fn new(log: Log, wanted: Wanted, resources: &Resources, store: &Store, progress: &Progress) -> Result<Self> {
        let log = Arc::new(log);
        log.removal().map_or(Ok(()), |problem| Err(problem.clone()))?;
        progress.expect_bytes(log.bytes());
        let (mut ddls, _) = resources.wait_for(log.ddls(resources, progress.clone()))?;
        ddls.dedup_by(|later, earlier| (later.commit, &later.sql) == (earlier.commit, &earlier.sql));
        let statements = ddls.iter().flat_map(|ddl| sql::parse(&ddl.sql, &ddl.name.schema).unwrap_or_default());
        let renames = statements.filter(|statement| match &statement.action {
            Action::Alter { clauses, .. } => clauses.iter().any(|clause| matches!(clause, Clause::RenameTo(_))),
            action => matches!(action, Action::Rename(_)),
        });
        let renamed = renames.flat_map(|statement| statement.tables()).collect();
        let (shapes, has_updates, are_old_images_optional) = Default::default();
        let shared = Arc::new(Gathering { wanted, renamed, shapes, has_updates, are_old_images_optional });
        let (gathering, for_threads) = (shared.clone(), (resources.clone(), store.clone()));
        let begin = move || Ok(Gatherer(gathering.clone(), Sorter::new(&for_threads.0, for_threads.1.clone(), 0)?));
        let scanned = resources.wait_for(log.rows(resources, progress.clone(), begin, |done| done.1.finish()))?;

        let (mut changes, mut last) = (Spool::new(store), Vec::new());
        each_sorted(scanned.results.into_iter().flatten().collect(), resources, store, |fields| {
            // A writer that restarts logs some changes again.
            if fields.key != last {
                fields.key.clone_into(&mut last);
                changes.push(&Fields { key: &[], ..fields })?;
            }
            Ok(())
        })?;
        changes.close()?;
        let mut shapes = Vec::from_iter(lock(&shared.shapes).drain());
        shapes.sort_by_key(|(_, number)| *number);
        let shapes = shapes.into_iter().map(|(shape, _)| Arc::new(shape)).collect();
        let may_lack_old_images = shared.are_old_images_optional.load(Relaxed) && !shared.has_updates.load(Relaxed);
        Ok(Self { changes, shapes, ddls, range: log.meta.range, may_lack_old_images })
    }

    pub(super) fn read(&self, resources: &Resources, follower: &mut dyn Follower) -> Result<()> {
        let (mut ddls, mut open) = (self.ddls.iter().peekable(), None);
        let mut enter = |tso: Tso, follower: &mut dyn Follower| match open {
            Some((known, visit)) if known == tso || visit == Visit::Stop => Ok(visit == Visit::Changes),
            _ => {
                let visit = follower.open(&Commit { order: tso.0, time: tso.time(), name: CommitName::Redo(tso) });
                visit.map(|visit| open.insert((tso, visit)).1 == Visit::Changes)
            }
        };
        let mut advance = |tso: Option<Tso>, follower: &mut dyn Follower| {
            while let Some(ddl) = ddls.next_if(|ddl| tso.is_none_or(|tso| ddl.commit < tso)) {
                // One record can hold several statements.
                let statements = sql::parse(&ddl.sql, &ddl.name.schema).map(|all| all.into_iter().map(|one| one.sql));
                for sql in statements.map_or_else(|_| vec![ddl.sql.clone()], Vec::from_iter) {
                    if enter(ddl.commit, follower)? {
                        follower.query(&Query { sql, schema: ddl.name.schema.clone(), ..Query::default() })?;
                    }
                }
            }
            tso.map_or(Ok(false), |tso| enter(tso, follower))
        };
        self.changes.each_block(|block| {
            resources.check()?;
            for fields in block {
                if advance(Some(Tso(fields.version.0)), follower)? {
                    follower.rows(&mut OneChange { log: self, fields })?;
                }
            }
            Ok(())
        })?;
        advance(None, follower).map(drop)
    }
}

impl ChangeSink for Gatherer {
    /// The shape's number, and a seed for the table. `None` if the table is not wanted.
    type Table = Option<(u32, u64)>;

    fn table(&mut self, name: TableName, _: i64, layout: Layout) -> Self::Table {
        if !(self.0.wanted.selects)(&name) && !self.0.renamed.contains(&name) {
            return None;
        }
        self.0.are_old_images_optional.fetch_or(layout.old_values_optional, Relaxed);
        let column = |column: crate::model::Column| ShapedColumn {
            family: column.family,
            size: Size::Implied,
            nullable: true,
            unsigned: None,
            name: Some(column.name),
            collation: None,
            labels: None,
        };
        let (seed, primary_key) = (xxh3_64(name.quoted().as_bytes()), (!layout.keyless).then_some(layout.key));
        let shape = Shape { name, columns: layout.columns.into_iter().map(column).collect(), primary_key };
        let mut shapes = lock(&self.0.shapes);
        let next = shapes.len() as u32;
        Some((*shapes.entry(shape).or_insert(next), seed))
    }

    fn change(&mut self, table: &Self::Table, change: Change<'_>, _: u32) -> Result<()> {
        if change.old.and(change.new).is_some() && !self.0.has_updates.load(Relaxed) {
            self.0.has_updates.store(true, Relaxed);
        }
        let Some((layout, seed)) = table.as_ref().filter(|_| self.0.wanted.choice.may_take(Tso(change.commit))) else {
            return Ok(());
        };
        let [old, new] = [change.old, change.new].map(|image| image.map_or(&[][..], Image::bytes));
        // Deletes, then updates, then inserts.
        let verb = u8::from(!new.is_empty()) + u8::from(old.is_empty());
        let content = xxh3_128_with_seed(new, xxh3_64(old) ^ seed).to_be_bytes();
        let key = &[&change.commit.to_be_bytes()[..], &change.start.to_be_bytes(), &[verb], &content].concat();
        let version = (change.commit, change.start);
        self.1.push(&Fields::whole(0, key, version, *layout, [old, new]))
    }
}

/// An image that the change lacks is empty.
struct OneChange<'a> {
    log: &'a SortedRedo,
    fields: &'a Fields<'a>,
}

impl Rows for OneChange<'_> {
    fn shape(&self) -> &Arc<Shape> {
        &self.log.shapes[self.fields.layout as usize]
    }

    fn verb(&self) -> Verb {
        match (self.fields.old, self.fields.new) {
            ([], _) => Verb::Insert,
            (_, []) => Verb::Delete,
            _ => Verb::Update,
        }
    }

    fn is_partial(&self) -> bool {
        self.verb() == Verb::Insert && self.log.may_lack_old_images
            || Cells(self.fields.old).chain(Cells(self.fields.new)).any(|cell| cell == Cell::Unknown)
    }

    fn hides_cascades(&self) -> bool {
        false
    }

    fn count(&self) -> Result<u64> {
        Ok(1)
    }

    /// No server would take it.
    fn event(&self) -> RowEvent<'_> {
        let (verb, none) = (self.verb(), &[][..]);
        RowEvent {
            time: 0,
            map_flags: 0,
            map: none,
            verb,
            has_json_changes: false,
            ends_statement: true,
            columns: none,
            rows: none,
        }
    }

    fn decode(&mut self, hints: &[Hint], visit: &mut RowVisitor<'_>) -> Result<()> {
        let [old, new] = [self.fields.old, self.fields.new].map(|bytes| {
            let mut image = Image::default();
            Cells(bytes).zip(hints).filter(|(_, hint)| !hint.omit).for_each(|(cell, _)| image.push(cell));
            (!bytes.is_empty()).then_some(image)
        });
        visit(old.as_ref(), new.as_ref())
    }
}
