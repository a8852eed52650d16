//! Lists the changes of some rows.
//!
//! A first pass assumes that the table and the row's key have always been as they are. If it finds otherwise, the log is read
//! again with what it has learnt.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use memchr::memmem;

use super::choice::Choice;
use super::log::{Commit, Follower, Pass, Visit};
use super::naming::{Definition, Naming, as_text, spell};
use crate::error::{Error, Result};
use crate::filter::is_system_schema;
use crate::model::binlog::{Hint, Query, Rows, Shape, ShapedColumn, Size, TransactionSink, Verb};
use crate::model::{Cell, Family, Image, TableName};
use crate::quota::Tab;
use crate::redact;
use crate::sql::{Action, Clause, Logged, Statement, classify};

const MOST_PASSES: usize = 16;
const SHOWN_DDL: usize = 2000;

#[derive(Clone, Default)]
pub struct Question {
    pub table: Option<TableName>,
    /// The values of the primary key's columns.
    pub key: Vec<String>,
    /// Columns with a value that the row has before or after the change.
    pub conditions: Vec<(String, String)>,
    pub limit: usize,
}

/// `None` is NULL.
pub type Spelled = Option<String>;

pub struct RowChange {
    pub commit: Commit,
    pub table: TableName,
    /// `None` for a DDL, and for a change that the log has only as a statement.
    pub verb: Option<Verb>,
    pub key: Vec<(String, Spelled)>,
    /// Those that changed, each with the old and the new value where the log has one.
    pub columns: Vec<(String, [Option<Spelled>; 2])>,
    pub statement: String,
    pub connection: Option<u32>,
}

#[derive(Default)]
pub struct Answer {
    pub changes: Vec<RowChange>,
    /// How many more there are.
    pub omitted: u64,
    pub warnings: BTreeSet<String>,
}

/// What a pass learns for the next.
#[derive(Clone, Default)]
struct Lessons {
    /// Each with its `order`.
    ddls: Vec<(u64, Statement)>,
    /// The keys that the row had earlier, each with the `order` at which it lost that.
    old_keys: BTreeSet<(Vec<String>, u64)>,
}

/// How the rows of one shape are read between two DDLs.
struct Reading {
    naming: Naming,
    hints: Vec<Hint>,
    key: Vec<usize>,
    /// Decodes only the key.
    key_hints: Vec<Hint>,
    /// For each of the question's conditions.
    tested: Vec<Option<usize>>,
    is_named: bool,
}

struct Searcher<'a> {
    question: &'a Question,
    choice: Choice,
    definitions: &'a [Definition],
    known: &'a Lessons,
    learnt: Lessons,
    /// All that the question's table has had.
    names: BTreeSet<TableName>,
    /// The tables whose rows have been read.
    met: BTreeSet<TableName>,
    readings: HashMap<*const Shape, (Arc<Shape>, Rc<Reading>)>,
    /// The keys that the row has moved to.
    new_keys: Vec<Vec<String>>,
    commit: Option<Commit>,
    is_chosen: bool,
    statement: Vec<u8>,
    connection: Option<u32>,
    /// Changes whose columns could be searched, and those whose could not.
    searched: [u64; 2],
    answer: Answer,
    memory: Tab,
}

/// Blocks.
pub fn search(pass: Pass<'_>, question: &Question, choice: &Choice, definitions: &[Definition]) -> Result<Answer> {
    let (mut known, mut passes) = (Lessons::default(), 0);
    loop {
        let mut searcher = Searcher {
            question,
            choice: choice.clone(),
            definitions,
            known: &known,
            learnt: Lessons { ddls: Vec::new(), old_keys: known.old_keys.clone() },
            names: question.table.iter().flat_map(|table| names_of(table, &known.ddls)).collect(),
            met: BTreeSet::new(),
            readings: HashMap::new(),
            new_keys: Vec::new(),
            commit: None,
            is_chosen: false,
            statement: Vec::new(),
            connection: None,
            searched: [0; 2],
            answer: Answer::default(),
            memory: Tab::new(&pass.resources.quota, "the changes that are listed"),
        };
        pass.read(&mut searcher)?;
        passes += 1;
        let matters = |(_, ddl): &(u64, Statement)| {
            !matches!(ddl.action, Action::CreateTable { .. })
                && ddl.tables().iter().any(|name| searcher.met.contains(name) || searcher.names.contains(name))
        };
        let is_news = passes == 1 && searcher.learnt.ddls.iter().any(matters);
        let has_moved = searcher.learnt.old_keys.len() > known.old_keys.len();
        if !is_news && !has_moved || passes == MOST_PASSES {
            let cut = "the row has had more keys before, which are not followed";
            searcher.answer.warnings.extend(has_moved.then(|| cut.to_owned()));
            return searcher.finish();
        }
        known = searcher.learnt;
    }
}

/// A table that takes another's name, as in an online schema change, continues its history.
fn names_of(table: &TableName, ddls: &[(u64, Statement)]) -> BTreeSet<TableName> {
    let mut pairs = Vec::new();
    for (_, ddl) in ddls {
        match &ddl.action {
            Action::Rename(renames) => pairs.extend(renames.iter().map(|(from, to)| [from, to])),
            Action::Alter { table, clauses } => pairs.extend(
                clauses
                    .iter()
                    .filter_map(|clause| if let Clause::RenameTo(to) = clause { Some([table, to]) } else { None }),
            ),
            _ => {}
        }
    }
    let mut names = BTreeSet::from([table.clone()]);
    while let Some(at) = pairs.iter().position(|pair| pair.iter().any(|name| names.contains(name))) {
        names.extend(pairs.swap_remove(at).map(TableName::clone));
    }
    names
}

fn spelled(reading: &Reading, shape: &Shape, at: usize, cell: Cell<'_>) -> Option<Spelled> {
    let mut text = String::new();
    spell(cell, &reading.naming.columns[at], shape.columns[at].family, &mut text);
    (cell != Cell::Unknown).then(|| (cell != Cell::Null).then_some(text))
}

impl Searcher<'_> {
    fn selects(&self, name: &TableName) -> bool {
        if self.question.table.is_some() { self.names.contains(name) } else { !is_system_schema(&name.schema) }
    }

    fn order(&self) -> u64 {
        self.commit.as_ref().map_or(0, |commit| commit.order)
    }

    fn reading(&mut self, shape: &Arc<Shape>) -> Rc<Reading> {
        if let Some((_, reading)) = self.readings.get(&Arc::as_ptr(shape)) {
            return reading.clone();
        }
        self.met.insert(shape.name.clone());
        let names = names_of(&shape.name, &self.known.ddls);
        let ddls = self.known.ddls.iter().filter(|(_, ddl)| ddl.tables().iter().any(|name| names.contains(name)));
        let ddls = Vec::from_iter(ddls.map(|(order, ddl)| (*order, ddl)));
        let definitions = Vec::from_iter(self.definitions.iter().filter(|known| names.contains(&known.name)));
        let found = Naming::find(shape, self.order(), &ddls, &definitions);
        let (is_named, naming) = (found.is_some(), found.unwrap_or_else(|| Naming::logged(shape)));
        let (hints, key) = (naming.hints(shape), naming.key());
        let key_hints = hints.iter().enumerate().map(|(at, hint)| Hint { omit: !key.contains(&at), ..*hint }).collect();
        let tested = self.question.conditions.iter().map(|(name, _)| naming.place(name)).collect();
        let reading = Rc::new(Reading { naming, hints, key, key_hints, tested, is_named });
        if self.readings.len() > 4096 {
            self.readings.clear();
        }
        self.readings.insert(Arc::as_ptr(shape), (shape.clone(), reading.clone()));
        reading
    }

    /// Those that the row may have now.
    fn keys(&self) -> impl Iterator<Item = &Vec<String>> {
        let earlier = self.known.old_keys.iter().filter(|(_, until)| self.order() <= *until).map(|(key, _)| key);
        [&self.question.key].into_iter().chain(&self.new_keys).chain(earlier)
    }

    /// Whether a key is one of those. `is_at` compares the key's column with a text.
    fn follows(&self, mut is_at: impl FnMut(usize, &str) -> bool) -> bool {
        self.keys().any(|key| key.iter().enumerate().all(|(at, value)| is_at(at, value)))
    }

    /// Whether the event's bytes lack an integer that each of the row's keys has. That is far quicker than decoding it.
    fn lacks_the_key(&self, rows: &dyn Rows, reading: &Reading) -> bool {
        let (columns, event) = (&rows.shape().columns, rows.event().rows);
        let lacks = |(&at, value): (&usize, &String)| match (&columns[at], value.parse::<i128>()) {
            (ShapedColumn { family: Family::Integer, size: Size::Bytes(size), .. }, Ok(number)) => {
                number.to_le_bytes().get(..usize::from(*size)).is_some_and(|bytes| memmem::find(event, bytes).is_none())
            }
            _ => false,
        };
        // A redo log's rows have no event.
        !event.is_empty() && self.keys().all(|key| reading.key.iter().zip(key).any(lacks))
    }

    /// A quick look at the keys alone.
    fn may_have_the_row(&self, rows: &mut dyn Rows, reading: &Reading) -> Result<bool> {
        if self.lacks_the_key(rows, reading) {
            return Ok(false);
        }
        let (shape, mut text, mut is_there) = (rows.shape().clone(), String::new(), false);
        rows.decode(&reading.key_hints, &mut |old, new| {
            for image in old.iter().chain(&new) {
                is_there |= self.follows(|part, value| {
                    let at = reading.key[part];
                    let cell = image.cell(reading.key.iter().filter(|&&other| other < at).count());
                    spell(cell, &reading.naming.columns[at], shape.columns[at].family, &mut text);
                    text.eq_ignore_ascii_case(value)
                });
            }
            Ok(())
        })?;
        Ok(is_there)
    }

    fn is_the_row(&mut self, keys: [Option<Vec<String>>; 2]) -> bool {
        let is_own = keys.each_ref().map(|key| {
            key.as_ref().is_some_and(|key| self.follows(|part, value| key[part].eq_ignore_ascii_case(value)))
        });
        match (keys, is_own) {
            ([Some(old), new], [true, _]) if Some(&old) != new.as_ref() => {
                self.new_keys.retain(|key| *key != old);
                self.new_keys.extend(new);
            }
            ([Some(old), Some(_)], [false, true]) => drop(self.learnt.old_keys.insert((old, self.order()))),
            _ => {}
        }
        is_own.contains(&true)
    }

    fn row(&mut self, shape: &Shape, reading: &Reading, images: [Option<&Image>; 2], verb: Verb) -> Result<()> {
        let value = |side: usize, at: usize| spelled(reading, shape, at, images[side]?.cell(at));
        // A partial image leaves the key to the one before it.
        let latest = |side: usize, at: usize| value(side, at).or_else(|| value(0, at)).flatten();
        let key = |side: usize| {
            images[side].map(|_| reading.key.iter().map(|&at| latest(side, at).unwrap_or_default()).collect())
        };
        if !self.question.key.is_empty() && !self.is_the_row([key(0), key(1)]) {
            return Ok(());
        }
        let holds = |side: usize| {
            self.question.conditions.iter().zip(&reading.tested).all(|((_, wanted), at)| {
                let found = at.and_then(|at| value(side, at));
                found.is_some_and(|found| found.as_deref().unwrap_or("NULL").eq_ignore_ascii_case(wanted))
            })
        };
        if !self.is_chosen || !holds(0) && !holds(1) || self.is_full() {
            return Ok(());
        }
        let name = |at: usize| reading.naming.columns[at].name.clone();
        let cell = |side: usize, at: usize| images[side].map_or(Cell::Unknown, |image| image.cell(at));
        let is_changed =
            |&at: &usize| cell(0, at) != cell(1, at) && (verb == Verb::Delete || cell(1, at) != Cell::Unknown);
        let columns = (0..shape.columns.len()).filter(is_changed).map(|at| (name(at), [value(0, at), value(1, at)]));
        let key = reading.key.iter().map(|&at| (name(at), latest(1, at))).collect();
        self.list(&shape.name, Some(verb), key, columns.collect(), as_text(&self.statement))
    }

    /// Counts one more that is not listed, if so.
    fn is_full(&mut self) -> bool {
        let is_full = self.answer.changes.len() >= self.question.limit;
        self.answer.omitted += u64::from(is_full);
        is_full
    }

    fn list(
        &mut self,
        table: &TableName,
        verb: Option<Verb>,
        key: Vec<(String, Spelled)>,
        columns: Vec<(String, [Option<Spelled>; 2])>,
        statement: String,
    ) -> Result<()> {
        let Some(commit) = self.commit.clone() else { return Ok(()) };
        let values = columns.iter().flat_map(|(_, values)| values).flatten().flatten();
        // It is also held as a message, and as that is encoded.
        self.memory.charge(3 * (values.map(|value| value.len() + 96).sum::<usize>() + statement.len() + 400))?;
        let (table, connection) = (table.clone(), self.connection);
        self.answer.changes.push(RowChange { commit, table, verb, key, columns, statement, connection });
        Ok(())
    }

    fn finish(mut self) -> Result<Answer> {
        self.choice.check_found()?;
        let field = if self.question.key.is_empty() { "where" } else { "key" };
        let what = if self.question.key.is_empty() { "such a column" } else { "a primary key of that many columns" };
        match self.searched {
            [_, 0] => {}
            [0, _] => {
                let cause = format!("neither the log, a backup nor a server shows that the table has {what}");
                let next =
                    "Check it. Give the server, for its definitions, or search by a column's number, as in @1=5.";
                return Err(Error::invalid(field, cause).with_next_step(next));
            }
            [_, count] => {
                let warning = format!("{count} changes were not searched, since nothing shows {what} at their time");
                self.answer.warnings.insert(warning);
            }
        }
        if let Some(table) = self.question.table.as_ref().filter(|_| self.met.is_empty()) {
            self.answer.warnings.insert(format!("this part of the log has no rows of {table}; check its spelling"));
        }
        Ok(self.answer)
    }
}

impl Follower for Searcher<'_> {
    fn open(&mut self, commit: &Commit) -> Result<Visit> {
        (self.is_chosen, self.commit, self.connection) = (self.choice.takes(commit), Some(commit.clone()), None);
        self.statement.clear();
        Ok(Visit::Changes)
    }
}

impl TransactionSink for Searcher<'_> {
    fn session(&mut self, thread: u32) {
        self.connection = Some(thread);
    }

    fn statement(&mut self, sql: &[u8]) {
        if self.is_chosen {
            sql.clone_into(&mut self.statement);
        }
    }

    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        let has_key = !self.question.key.is_empty();
        if !self.is_chosen && !has_key || !self.selects(&rows.shape().name) {
            return Ok(());
        }
        let (shape, verb) = (rows.shape().clone(), rows.verb());
        let reading = self.reading(&shape);
        if has_key && reading.key.len() != self.question.key.len() || reading.tested.contains(&None) {
            self.searched[1] += rows.count()?;
            return Ok(());
        }
        self.searched[0] += 1;
        if has_key && !self.may_have_the_row(rows, &reading)? {
            return Ok(());
        }
        if !reading.is_named {
            let warning = format!("nothing names the columns that {} had then, or says which are unsigned", shape.name);
            self.answer.warnings.insert(warning);
        }
        rows.decode(&reading.hints, &mut |old, new| self.row(&shape, &reading, [old, new], verb))
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        let (tables, text) = match classify(query) {
            Logged::Ddl(ddl) | Logged::CreateSelect(ddl, _) => {
                self.readings.clear();
                self.memory.charge(2 * (ddl.sql.len() + 200))?;
                let mut tables = ddl.tables();
                tables.retain(|name| !name.is_schema() || matches!(ddl.action, Action::DropSchema(_)));
                self.learnt.ddls.push((self.order(), ddl));
                (tables, redact::sql(&query.sql, SHOWN_DDL))
            }
            Logged::Dml(dml) => (dml.writes, as_text(&query.sql)),
            _ => return Ok(()),
        };
        self.connection = Some(query.thread).filter(|thread| *thread > 0);
        let of_schema = |name: &TableName| name.is_schema() && self.names.iter().any(|own| own.schema == name.schema);
        let table = tables.iter().find(|name| self.selects(name) || of_schema(name));
        match table {
            Some(table) if self.is_chosen && !self.is_full() => self.list(table, None, Vec::new(), Vec::new(), text),
            _ => Ok(()),
        }
    }
}
