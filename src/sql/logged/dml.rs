//! Finds every table that a statement-format change names, and whether its server would call it unsafe to replay.
//!
//! One pass, with no grammar of expressions: memory grows with the nesting and the tables, not with the rows.
//! What only definitions show is the caller's to check: triggers, views, stored functions and defaults such as `(UUID())`.

use super::functions::{hazard, is_aggregate};
use crate::model::TableName;
use crate::model::binlog::Query;
use crate::sql::lexer::{Kind, Scanner, resolve};

/// What a statement that changes rows says by itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dml {
    pub writes: Vec<TableName>,
    pub reads: Vec<TableName>,
    /// In lower case, each name that is followed by arguments. Some may be stored functions.
    pub calls: Vec<TableName>,
    pub verbs: Verbs,
    /// Why replaying it might not give the source's rows.
    pub inexact: Option<String>,
    /// It is one INSERT, REPLACE, UPDATE or DELETE that returns no rows, so it can stand in a compound statement.
    pub is_plain: bool,
    /// It is an UPDATE or a DELETE with no WHERE.
    pub is_sweeping: bool,
}

/// What may happen to a table's rows, and so which of its triggers may fire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Verbs {
    pub inserts: bool,
    pub updates: bool,
    pub deletes: bool,
}

impl Verbs {
    pub const ALL: Self = Self { inserts: true, updates: true, deletes: true };

    /// For INSERT, REPLACE, UPDATE or DELETE in upper case. None for any other word.
    pub fn of(word: &[u8]) -> Self {
        Self {
            inserts: matches!(word, b"INSERT" | b"REPLACE"),
            updates: word == b"UPDATE",
            deletes: matches!(word, b"DELETE" | b"REPLACE"),
        }
    }

    pub fn with(self, other: Self) -> Self {
        Self {
            inserts: self.inserts || other.inserts,
            updates: self.updates || other.updates,
            deletes: self.deletes || other.deletes,
        }
    }

    pub fn meets(self, other: Self) -> bool {
        self.inserts && other.inserts || self.updates && other.updates || self.deletes && other.deletes
    }
}

/// Of open parentheses, of tables, of functions, and of common table expressions.
const MOST: usize = 2000;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    /// FROM here belongs to a function such as EXTRACT.
    #[default]
    Expression,
    SelectList,
    /// A comma brings another table.
    Tables,
    /// A comma brings another common table expression.
    With {
        recursive: bool,
    },
}

/// One level of parentheses.
#[derive(Default)]
struct Level {
    place: Place,
    /// The tables named here may be changed.
    written: bool,
    /// The common table expression whose definition this level is.
    defines: Option<String>,
    /// How many common table expressions were in scope when it opened.
    outer_names: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verb {
    Insert,
    Replace,
    Update,
    Delete,
    Read,
}

struct Walk<'a> {
    query: &'a Query,
    text: Scanner<'a>,
    verb: Verb,
    level: Level,
    outer: Vec<Level>,
    common: Vec<String>,
    found: Dml,
    seen: Seen,
}

/// What is harmless alone.
#[derive(Default)]
struct Seen {
    ignore: bool,
    upsert: bool,
    join: bool,
    /// A place for a table, other than DUAL.
    from: bool,
    /// The inserted rows come from a query.
    selected_rows: bool,
    queries: usize,
    aggregate: bool,
    /// GROUP BY, a window, or a second query beside the first.
    groups: bool,
    returning: bool,
    /// A WHERE outside of any parentheses.
    condition: bool,
    rand: bool,
    gets_insert_id: bool,
    sets_insert_id: bool,
}

pub fn classify(query: &Query, text: Scanner, doubt: Option<&str>) -> Result<Dml, String> {
    let mut walk = Walk::new(query, text);
    walk.found.inexact = doubt.map(str::to_owned);
    if walk.text.is("WITH") {
        walk.run(|walk| walk.outer.is_empty() && walk.text.is_any(&["UPDATE", "DELETE", "SELECT"]))?;
    }
    walk.head()?;
    walk.finish()
}

/// The query from here to the end of a CREATE TABLE. With IGNORE or REPLACE before it, it `settles_duplicates`.
pub fn filling(query: &Query, text: Scanner, settles_duplicates: bool) -> Result<Dml, String> {
    let seen = Seen { selected_rows: true, ignore: settles_duplicates, ..Seen::default() };
    let dml = Walk { verb: Verb::Insert, seen, ..Walk::new(query, text) }.finish()?;
    Ok(Dml { is_plain: false, ..dml })
}

/// The tables that the query from here to the end of the statement reads.
pub fn sources(query: &Query, text: Scanner) -> Result<Vec<TableName>, String> {
    let mut walk = Walk::new(query, text);
    walk.run(|_| false).map(|()| walk.found.reads)
}

pub fn starts_query(text: Scanner) -> bool {
    text.is_any(&["SELECT", "TABLE", "VALUES"]) || starts_with_clause(text)
}

/// WITH also begins WITH ROLLUP, WITH PARSER and many more.
fn starts_with_clause(mut text: Scanner) -> bool {
    if !text.eat("WITH") {
        return false;
    }
    text.eat("RECURSIVE");
    text.advance();
    if text.at(b'(') {
        text.skip();
    }
    text.eat("AS") && text.at(b'(')
}

/// Whether CONVERT_TZ is given two offsets, and so needs no tables of zones. `opening` is its `(`.
fn converts_offsets(opening: Scanner) -> bool {
    let (mut text, mut offsets) = (opening.next(), 0);
    while !text.is_over() && !text.at(b')') {
        offsets += usize::from(text.at(b',') && matches!(text.next().bytes(), [b'\'' | b'"', b'+' | b'-', ..]));
        text.skip();
    }
    offsets == 2
}

fn add(list: &mut Vec<TableName>, name: TableName) -> Result<(), String> {
    if !list.contains(&name) {
        list.push(name);
    }
    if list.len() > MOST { Err("it names too many tables or functions".to_owned()) } else { Ok(()) }
}

impl<'a> Walk<'a> {
    fn new(query: &'a Query, text: Scanner<'a>) -> Self {
        Self {
            query,
            text,
            verb: Verb::Read,
            level: Level::default(),
            outer: Vec::new(),
            common: Vec::new(),
            found: Dml::default(),
            seen: Seen::default(),
        }
    }

    fn doubt(&mut self, why: &str) {
        self.found.inexact.get_or_insert_with(|| why.to_owned());
    }

    fn finish(mut self) -> Result<Dml, String> {
        self.run(|_| false)?;
        if let Some(why) = self.depends_on_order() {
            self.doubt(why);
        }
        let Self { mut found, seen, verb, .. } = self;
        found.reads.retain(|name| !found.writes.contains(name));
        found.verbs.updates |= seen.upsert;
        found.is_sweeping = matches!(verb, Verb::Update | Verb::Delete) && !seen.condition;
        found.is_plain = verb != Verb::Read && !seen.returning;
        Ok(found)
    }

    fn head(&mut self) -> Result<(), String> {
        self.found.verbs = Verbs::of(self.text.keyword(&mut [0; 32]));
        self.verb = match self.text.keyword(&mut [0; 32]) {
            b"INSERT" => Verb::Insert,
            b"REPLACE" => Verb::Replace,
            b"UPDATE" => Verb::Update,
            b"DELETE" => Verb::Delete,
            // This is how a call of a stored function that changes rows is logged.
            b"SELECT" | b"DO" => return Ok(()),
            _ => return Err(self.text.expected("INSERT, REPLACE, UPDATE or DELETE")),
        };
        loop {
            self.text.advance();
            match self.text.keyword(&mut [0; 32]) {
                b"LOW_PRIORITY" | b"HIGH_PRIORITY" | b"INTO" => {}
                b"QUICK" if self.verb == Verb::Delete => {}
                b"IGNORE" => self.seen.ignore = true,
                b"DELAYED" => self.doubt("DELAYED leaves open when its rows were inserted"),
                _ => break,
            }
        }
        if matches!(self.verb, Verb::Insert | Verb::Replace) {
            return self.insert();
        }
        if self.verb == Verb::Delete {
            // What stands before FROM, or between FROM and USING, only picks among the tables after it.
            let picked = !self.text.is("FROM");
            self.text.pass("FROM")?;
            let mut ahead = self.text;
            while !picked && !ahead.is_any(&["USING", "WHERE"]) && !ahead.is_over() {
                ahead.skip();
            }
            if !picked && ahead.eat("USING") {
                self.text = ahead;
            }
        }
        self.level.written = true;
        self.table()
    }

    fn insert(&mut self) -> Result<(), String> {
        self.found.writes.push(self.text.table(&self.query.schema)?);
        if self.text.eat("PARTITION") {
            self.text.skip();
        }
        if self.text.at(b'(') && !self.text.next().at(b'(') && !starts_query(self.text.next()) {
            self.text.skip();
        }
        self.seen.selected_rows = self.text.eat_any(&["VALUES", "VALUE", "SET"]).is_none();
        if self.text.is_over() { Err(self.text.expected("the rows")) } else { Ok(()) }
    }

    fn run(&mut self, stop: impl Fn(&Self) -> bool) -> Result<(), String> {
        // After `)` or AS, a name with a list is an alias or a type and no call.
        let (mut after_value, mut after_dot) = (false, false);
        let mut last_name = self.text;
        while !self.text.is_over() {
            if stop(self) {
                return Ok(());
            }
            let token = self.text;
            self.text.advance();
            if self.found.inexact.is_none() {
                self.found.inexact = hazard(token);
            }
            match token.kind {
                Kind::Symbol(b'(') => self.open(Level::default())?,
                Kind::Symbol(b')') => self.close().ok_or_else(|| token.expected("no `)`"))?,
                Kind::Symbol(b',') => match self.level.place {
                    Place::Tables => self.table()?,
                    Place::With { recursive } => self.common_table(recursive)?,
                    _ => {}
                },

                Kind::Word | Kind::Dotted | Kind::Quoted => {
                    let mut buffer = [0; 32];
                    let word = if after_dot { &[] } else { token.keyword(&mut buffer) };
                    if !self.keyword(word, token)? && self.text.at(b'(') && !after_value {
                        self.call(word, token, after_dot.then_some(last_name))?;
                    }
                    last_name = token;
                }
                _ => {}
            }
            (after_value, after_dot) = (token.at(b')') || token.is("AS"), token.at(b'.'));
        }
        if self.outer.is_empty() { self.text.expect_end() } else { Err(self.text.expected("`)`")) }
    }

    fn open(&mut self, level: Level) -> Result<(), String> {
        if self.outer.len() >= MOST || self.common.len() >= MOST {
            return Err("it is nested too deeply".to_owned());
        }
        let level = Level { outer_names: self.common.len(), ..level };
        self.outer.push(std::mem::replace(&mut self.level, level));
        Ok(())
    }

    fn close(&mut self) -> Option<()> {
        let closed = std::mem::replace(&mut self.level, self.outer.pop()?);
        self.common.truncate(closed.outer_names);
        self.common.extend(closed.defines);
        Some(())
    }

    /// Acts on a word that has just been passed. False if it is none that matters here.
    fn keyword(&mut self, word: &[u8], token: Scanner) -> Result<bool, String> {
        let (place, is_top) = (self.level.place, self.outer.is_empty());
        match word {
            b"SELECT" => {
                (self.level.place, self.level.written) = (Place::SelectList, false);
                self.seen.queries += 1;
            }
            b"FROM" if place == Place::SelectList => self.table()?,
            b"TABLE" => {
                self.level.written = false;
                self.seen.queries += 1;
                self.table()?;
            }
            b"JOIN" => self.join()?,
            b"STRAIGHT_JOIN" if place == Place::Tables => self.join()?,
            b"WITH" if starts_with_clause(token) => {
                let recursive = self.text.eat("RECURSIVE");
                self.common_table(recursive)?;
            }
            b"UNION" | b"EXCEPT" | b"INTERSECT" => {
                self.leave_lists();
                self.seen.selected_rows |= is_top;
                self.seen.groups = true;
                self.seen.from = true;
            }
            b"WHERE" => {
                self.leave_lists();
                self.seen.condition |= is_top;
            }
            b"HAVING" | b"ORDER" | b"SET" | b"LIMIT" | b"FETCH" => self.leave_lists(),
            b"GROUP" => {
                self.leave_lists();
                self.seen.groups = true;
            }
            b"VALUES" if matches!(place, Place::With { .. }) => self.leave_lists(),
            // Neither is reserved on both kinds of server.
            b"WINDOW" if self.text.next().is("AS") => self.leave_lists(),
            b"RETURNING" => {
                self.seen.returning = true;
                if is_top && !self.seen.join && !self.text.at(b',') {
                    self.leave_lists();
                }
                return Ok(false);
            }
            b"ON" if self.text.eat("DUPLICATE KEY UPDATE") => {
                (self.level.place, self.seen.upsert) = (Place::Expression, true);
            }
            b"FOR" if self.text.is_any(&["UPDATE", "SHARE"]) => {
                self.text.advance();
                self.leave_lists();
            }
            b"USE" | b"FORCE" | b"IGNORE" if self.text.is_any(&["INDEX", "KEY"]) => {
                while !self.text.at(b'(') && !self.text.is_over() {
                    self.text.advance();
                }
                self.text.skip();
            }
            b"OFFSET" if self.text.kind == Kind::Number => self.doubt("which rows it skips depends on their order"),
            b"OVER" => self.seen.groups = true,
            b"TABLESAMPLE" if place == Place::Tables => self.doubt("it samples a table"),
            b"INTO" => self.doubt("it selects into a variable or a file"),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// A select list ends only at FROM, so that a column named like a keyword cannot hide the tables.
    fn leave_lists(&mut self) {
        if self.level.place != Place::SelectList {
            self.level.place = Place::Expression;
        }
    }

    fn call(&mut self, word: &[u8], token: Scanner, schema: Option<Scanner>) -> Result<(), String> {
        match word {
            b"RAND" => self.seen.rand = true,
            b"LAST_INSERT_ID" if self.text.next().at(b')') => self.seen.gets_insert_id = true,
            b"LAST_INSERT_ID" => self.seen.sets_insert_id = true,
            b"CONVERT_TZ" if converts_offsets(self.text) => {}
            b"AND" | b"OR" | b"NOT" | b"IN" | b"VALUES" | b"ON" => {}
            _ if is_aggregate(word) && token.touches(b'(') => self.seen.aggregate = true,
            _ => {
                let lower = |token: Scanner| token.decoded().unwrap_or_default().to_lowercase();
                let name = TableName::new(schema.map_or_else(|| self.query.schema.to_lowercase(), lower), lower(token));
                return add(&mut self.found.calls, name);
            }
        }
        Ok(())
    }

    fn join(&mut self) -> Result<(), String> {
        self.seen.join |= self.outer.is_empty();
        self.table()
    }

    /// Reads the start of what stands where a table can.
    fn table(&mut self) -> Result<(), String> {
        self.level.place = Place::Tables;
        loop {
            if self.text.eat_symbol(b'(') {
                if starts_query(self.text) {
                    return self.open(Level::default());
                }
                self.open(Level { place: Place::Tables, written: self.level.written, ..Level::default() })?;
            } else if self.text.eat_symbol(b'{') {
                // ODBC's `{ OJ a LEFT JOIN b }`.
                self.text.advance();
            } else if self.text.is("LATERAL") && self.text.next().at(b'(') {
                self.text.advance();
            } else {
                break;
            }
        }
        // A table function is judged as any other call.
        self.seen.from |= !self.text.is("DUAL");
        if self.text.eat("DUAL") || (self.text.is_name() && self.text.next().at(b'(')) {
            return Ok(());
        }
        match self.text.qualified()? {
            (None, name) if self.common.contains(&name) => Ok(()),
            (schema, name) => self.note(resolve(schema, name, &self.query.schema)?, self.level.written),
        }
    }

    fn note(&mut self, table: TableName, written: bool) -> Result<(), String> {
        add(if written { &mut self.found.writes } else { &mut self.found.reads }, table)
    }

    /// Reads `name [(columns)] AS (`. Inside those parentheses the name is still a table's, unless it is recursive.
    fn common_table(&mut self, recursive: bool) -> Result<(), String> {
        self.level.place = Place::With { recursive };
        let name = self.text.name()?;
        if self.text.at(b'(') {
            self.text.skip();
        }
        if !(self.text.eat("AS") && self.text.eat_symbol(b'(')) {
            return Err(self.text.expected("AS and a query"));
        }
        self.common.extend(recursive.then(|| name.clone()));
        self.open(Level { defines: Some(name), ..Level::default() })
    }

    fn depends_on_order(&self) -> Option<&'static str> {
        let seen = &self.seen;
        let inserts = matches!(self.verb, Verb::Insert | Verb::Replace);
        let is_numbered = || self.query.context.settings.iter().any(|(name, _)| name.eq_ignore_ascii_case("insert_id"));
        let selects_one_row = seen.queries == 1 && (seen.aggregate && !seen.groups || !seen.from);
        let selects_rows = inserts && seen.selected_rows && !selects_one_row;
        Some(if selects_rows && (seen.ignore || seen.upsert || self.verb == Verb::Replace) {
            "which of the selected rows wins a duplicate key depends on their order"
        } else if selects_rows && is_numbered() {
            "which selected row gets which AUTO_INCREMENT value depends on their order"
        } else if !inserts && seen.ignore {
            "which rows IGNORE passes over depends on their order"
        } else if seen.rand && (!inserts || seen.selected_rows || seen.queries > 0) {
            "which row gets which value of RAND() depends on their order"
        } else if seen.gets_insert_id && seen.sets_insert_id {
            "it both sets and reads LAST_INSERT_ID(), which depends on the order of rows"
        } else {
            return None;
        })
    }
}
