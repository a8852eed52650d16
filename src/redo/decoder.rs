//! Decodes records quickly by recognising the bytes that they repeat.
//!
//! Most of a row record is keys and column descriptions. The first record of each shape is parsed in full and
//! becomes a template: the fixed bytes between its values. A later record that has the same fixed bytes means the same,
//! so only its values are read. Any difference sends it through the full parser again.

use std::collections::HashMap;

use memchr::memmem::Finder;

use super::pack::{Flaw, Reader};
use super::record::{self, Hole, Record, Row, Writer};
use crate::change::{Cell, Change, ChangeSink, Ddl, Family, Image};
use crate::error::Error;

const TEMPLATE_BYTES: usize = 2 << 20;
const SHAPES_PER_TABLE: usize = 8;
/// A full cache is emptied only after this many misses, so that a log of very many tables does not churn it.
const MISSES_BEFORE_RESET: u32 = 100_000;
const FALSE: u8 = 0xc2;
const TRUE: u8 = 0xc3;

#[derive(Debug)]
pub enum Failure {
    Damaged(Flaw),
    Refused(Error),
}

/// A hole, and the fixed bytes after it.
struct Piece {
    hole: Hole,
    family: Family,
    fixed: std::ops::Range<usize>,
    /// Where in the fixed bytes an empty value is marked as such.
    empty_mark: Option<usize>,
}

struct Template<T> {
    bytes: Vec<u8>,
    head: usize,
    pieces: Vec<Piece>,
    table: T,
}

pub struct Decoder<S: ChangeSink> {
    pub sink: S,
    pub writers: Vec<Writer>,
    templates: HashMap<u64, Vec<Template<S::Table>>>,
    template_bytes: usize,
    misses: u32,
    id_key: Finder<'static>,
    /// The new image, then the old.
    images: [Image; 2],
}

impl<S: ChangeSink> Decoder<S> {
    pub fn new(sink: S) -> Self {
        Self {
            sink,
            writers: Vec::new(),
            templates: HashMap::new(),
            template_bytes: 0,
            misses: 0,
            id_key: Finder::new("tbl-id"),
            images: Default::default(),
        }
    }

    /// Frees what an unusually large row made the images take.
    pub fn shrink(&mut self) {
        self.images = Default::default();
    }

    /// Hands a row to the sink if `wanted` says so of its commit ts. Returns that ts, and the DDL if it is one.
    pub fn decode(
        &mut self,
        payload: &[u8],
        file: u32,
        wanted: impl Fn(u64) -> bool,
    ) -> Result<(u64, Option<Box<Ddl>>), Failure> {
        let bucket = self.bucket(payload);
        for template in self.templates.get(&bucket).into_iter().flatten() {
            if let Some((start, commit)) = template.read(payload, &mut self.images) {
                if wanted(commit) {
                    let change = change(&self.images, start, commit);
                    self.sink.change(&template.table, change, file).map_err(Failure::Refused)?;
                }
                return Ok((commit, None));
            }
        }
        let (record, writer) = record::parse(payload).map_err(Failure::Damaged)?;
        if !self.writers.contains(&writer) {
            self.writers.push(writer);
        }
        let row = match record {
            Record::Row(row) => row,
            Record::Ddl(ddl) => return Ok((ddl.commit.0, Some(Box::new(ddl)))),
        };
        row.fill(false, &mut self.images[0]);
        row.fill(true, &mut self.images[1]);
        let layout = row.layout();
        let families: Vec<Family> = layout.columns.iter().map(|column| column.family).collect();
        let table = self.sink.table(row.name.clone(), row.physical_id, layout);
        if wanted(row.commit) {
            self.sink.change(&table, change(&self.images, row.start, row.commit), file).map_err(Failure::Refused)?;
        }
        if self.has_room() {
            self.learn(bucket, Template::new(payload, &row, &self.images, &families, table));
        }
        Ok((row.commit, None))
    }

    /// The bytes after the first mention of a table id. They only narrow down which templates to try.
    fn bucket(&self, payload: &[u8]) -> u64 {
        let id = self.id_key.find(payload).and_then(|at| payload.get(at + self.id_key.needle().len()..));
        id.and_then(|id| Reader::new(id).unsigned().ok()).unwrap_or(0)
    }

    fn has_room(&mut self) -> bool {
        if self.template_bytes >= TEMPLATE_BYTES {
            self.misses += 1;
            if self.misses < MISSES_BEFORE_RESET {
                return false;
            }
            (self.templates, self.template_bytes, self.misses) = (HashMap::new(), 0, 0);
        }
        true
    }

    fn learn(&mut self, bucket: u64, template: Option<Template<S::Table>>) {
        let Some(template) = template.filter(|template| template.size() < TEMPLATE_BYTES) else { return };
        let shapes = self.templates.entry(bucket).or_default();
        if shapes.len() == SHAPES_PER_TABLE {
            self.template_bytes -= shapes.remove(0).size();
        }
        self.template_bytes += template.size();
        shapes.push(template);
    }
}

fn change(images: &[Image; 2], start: u64, commit: u64) -> Change<'_> {
    let [new, old] = images.each_ref().map(|image| (image.width() > 0).then_some(image));
    Change { commit, start, old, new }
}

impl<T> Template<T> {
    /// `None` for a record whose values are not simply one per column, in order.
    fn new(payload: &[u8], row: &Row<'_>, images: &[Image; 2], families: &[Family], table: T) -> Option<Self> {
        let head = row.holes.first()?.1.start;
        let mut template = Self { bytes: payload[..head].to_vec(), head, pieces: Vec::new(), table };
        let mut widths = [0, 0];
        for (at, (hole, span)) in row.holes.iter().enumerate() {
            let mut family = Family::Blank;
            if let Hole::Value { old, column } = *hole {
                let width = &mut widths[usize::from(old)];
                family = *families.get(column).filter(|_| column == *width)?;
                *width += 1;
            }
            let start = template.bytes.len();
            if *hole == Hole::EmptyMark {
                let is_bare_value = |piece: &&mut Piece| piece.family != Family::Blank && piece.empty_mark.is_none();
                let value = template.pieces.last_mut().filter(is_bare_value)?;
                value.empty_mark = Some(start - value.fixed.start);
                template.bytes.push(FALSE);
            } else {
                template.pieces.push(Piece { hole: *hole, family, fixed: start..start, empty_mark: None });
            }
            let next = row.holes.get(at + 1).map_or(payload.len(), |(_, next)| next.start);
            template.bytes.extend_from_slice(&payload[span.end..next]);
            template.pieces.last_mut()?.fixed.end = template.bytes.len();
        }
        let whole = images.iter().zip(widths).all(|(image, width)| image.width() == width && !image.is_partial());
        whole.then_some(template)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity() + self.pieces.capacity() * size_of::<Piece>()
    }

    /// Fills the images and returns the start and commit ts, if the record has this shape.
    fn read(&self, payload: &[u8], images: &mut [Image; 2]) -> Option<(u64, u64)> {
        let mut reader = Reader::new(payload.strip_prefix(&self.bytes[..self.head])?);
        let (mut start, mut commit) = (0, 0);
        images.iter_mut().for_each(Image::clear);
        for piece in &self.pieces {
            let cell = reader.scalar().ok()?;
            match (piece.hole, cell) {
                (Hole::Value { old, .. }, _) => images[usize::from(old)].push(record::canonical(piece.family, cell)),
                (Hole::Start, Cell::Unsigned(ts)) => start = ts,
                (Hole::Commit, Cell::Unsigned(ts @ 1..)) => commit = ts,
                (Hole::Ignored, _) => {}
                _ => return None,
            }
            let fixed = &self.bytes[piece.fixed.clone()];
            let found = reader.rest.split_off(..fixed.len())?;
            if found != fixed {
                let mark = piece.empty_mark.filter(|_| cell == Cell::Bytes(b""))?;
                if found[mark] != TRUE || found[..mark] != fixed[..mark] || found[mark + 1..] != fixed[mark + 1..] {
                    return None;
                }
            }
        }
        reader.rest.is_empty().then_some((start, commit))
    }
}
