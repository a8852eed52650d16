//! A binlog in which every schema has a prefix, so that it can be replayed beside the schemas that it is about.
//!
//! What concerns the whole server is left out of it, and so are scheduled events, which would run there.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, RwLock};

use jiff::Timestamp;

use crate::error::Result;
use crate::model::binlog::{
    Binlog, CommitTime, Cursor, Hint, Located, LogFile, Point, Query, QueryContext, RowEvent, RowVisitor, Rows, Shape,
    Start, Transaction, TransactionSink, Verb,
};
use crate::model::source::SourceRecord;
use crate::model::{Flavor, TableName};
use crate::sql::{self, Logged};

/// Bounds the shapes that a cursor remembers.
const MOST_SHAPES: usize = 4096;

pub struct Prefix {
    text: String,
    /// In lower case, the tables and routines that the body of a program may name.
    known: RwLock<HashSet<TableName>>,
}

impl Prefix {
    pub fn new(text: String, known: impl IntoIterator<Item = TableName>) -> Arc<Self> {
        Arc::new(Self { text, known: RwLock::new(known.into_iter().map(|name| name.to_lowercase()).collect()) })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn name(&self, name: &TableName) -> TableName {
        TableName::new(format!("{}{}", self.text, name.schema), &name.table)
    }

    pub fn query(&self, query: &Query) -> Query {
        if self.text.is_empty() {
            return query.clone();
        }
        sql::with_prefix(query, &self.text, &|name| self.known.read().is_ok_and(|known| known.contains(name)))
    }
}

pub struct Prefixed {
    pub log: Arc<dyn Binlog>,
    pub prefix: Arc<Prefix>,
}

impl Binlog for Prefixed {
    fn flavor(&self) -> Flavor {
        self.log.flavor()
    }

    fn format_description(&self) -> Vec<u8> {
        self.log.format_description()
    }

    fn locate_checked(&self, start: &Start) -> Result<Located> {
        self.log.locate_checked(start)
    }

    fn commits_before(&self, point: &Point) -> Result<Vec<CommitTime>> {
        self.log.commits_before(point)
    }

    fn visit_before(&self, point: &Point, bytes: u64, sink: &mut dyn TransactionSink) -> Result<()> {
        // The names of that time must not become known to the range's programs.
        let prefix = Prefix::new(self.prefix.text.clone(), []);
        self.log.visit_before(point, bytes, &mut PrefixedSink { sink, prefix: &prefix, shapes: &mut HashMap::new() })
    }

    fn has_restarted(&self, earlier: &LogFile, later: &LogFile) -> Result<bool> {
        self.log.has_restarted(earlier, later)
    }

    fn file_time(&self, file: &LogFile) -> Result<Option<Timestamp>> {
        self.log.file_time(file)
    }

    fn relocate(&self, point: &Point) -> Result<Point> {
        self.log.relocate(point)
    }

    fn last_point(&self) -> Result<Point> {
        self.log.last_point()
    }

    fn sources(&self, from: &Point, to: &Point) -> Vec<SourceRecord> {
        self.log.sources(from, to)
    }

    fn file(&self, typed: &str) -> Result<LogFile> {
        self.log.file(typed)
    }

    fn bytes_after(&self, point: &Point) -> u64 {
        self.log.bytes_after(point)
    }

    fn open(&self, from: &Point) -> Result<Box<dyn Cursor>> {
        Ok(Box::new(PrefixedCursor {
            cursor: self.log.open(from)?,
            prefix: self.prefix.clone(),
            shapes: HashMap::new(),
        }))
    }
}

/// Each prefixed shape by the address of the logged one, which is kept beside it.
type Shapes = HashMap<usize, [Arc<Shape>; 2]>;

struct PrefixedCursor {
    cursor: Box<dyn Cursor>,
    prefix: Arc<Prefix>,
    shapes: Shapes,
}

impl Cursor for PrefixedCursor {
    fn advance(&mut self) -> Result<Option<Transaction>> {
        self.cursor.advance()
    }

    fn visit(&mut self, sink: &mut dyn TransactionSink) -> Result<()> {
        self.cursor.visit(&mut PrefixedSink { sink, prefix: &self.prefix, shapes: &mut self.shapes })
    }

    fn commit_time(&self) -> Option<CommitTime> {
        self.cursor.commit_time()
    }

    fn point(&self) -> Point {
        self.cursor.point()
    }

    fn undecided(&self) -> Vec<String> {
        self.cursor.undecided()
    }
}

struct PrefixedSink<'a> {
    sink: &'a mut dyn TransactionSink,
    prefix: &'a Prefix,
    shapes: &'a mut Shapes,
}

impl TransactionSink for PrefixedSink<'_> {
    fn begin(&mut self, context: &QueryContext) {
        self.sink.begin(context);
    }

    fn gap(&mut self) {
        self.sink.gap();
    }

    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        if self.shapes.len() > MOST_SHAPES {
            self.shapes.clear();
        }
        let logged = rows.shape();
        let prefixed =
            || [logged.clone(), Arc::new(Shape { name: self.prefix.name(&logged.name), ..Shape::clone(logged) })];
        let [_, shape] = self.shapes.entry(Arc::as_ptr(logged) as usize).or_insert_with(prefixed);
        // A table map begins with the length of the schema's name, and that name.
        let (length, rest) = rows.event().map.split_first().map_or((0, &[][..]), |(length, rest)| (*length, rest));
        let map = [&[length.saturating_add(self.prefix.text.len() as u8)], self.prefix.text.as_bytes(), rest].concat();
        self.sink.rows(&mut PrefixedRows { rows, shape, map })
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        let defined = match sql::classify(query) {
            Logged::Global { .. } | Logged::Shared | Logged::Harmless | Logged::Program { scheduled: true, .. } => {
                return Ok(());
            }
            Logged::Dml(_) => Vec::new(),
            Logged::Program { .. } => Vec::from_iter(sql::program(query).map(|program| program.name)),
            other => other.names(),
        };
        if let Ok(mut known) = self.prefix.known.write() {
            known.extend(defined.iter().map(TableName::to_lowercase));
        }
        self.sink.query(&self.prefix.query(query))
    }
}

struct PrefixedRows<'a> {
    rows: &'a mut dyn Rows,
    shape: &'a Arc<Shape>,
    map: Vec<u8>,
}

impl Rows for PrefixedRows<'_> {
    fn shape(&self) -> &Arc<Shape> {
        self.shape
    }

    fn verb(&self) -> Verb {
        self.rows.verb()
    }

    fn is_partial(&self) -> bool {
        self.rows.is_partial()
    }

    fn hides_cascades(&self) -> bool {
        self.rows.hides_cascades()
    }

    fn count(&self) -> Result<u64> {
        self.rows.count()
    }

    fn event(&self) -> RowEvent<'_> {
        RowEvent { map: &self.map, ..self.rows.event() }
    }

    fn decode(&mut self, hints: &[Hint], visit: &mut RowVisitor<'_>) -> Result<()> {
        self.rows.decode(hints, visit)
    }
}
