//! The one lexer. It reads a statement token by token, and keeps nothing of what it has passed.
//!
//! It is written by hand because the text is bytes in the client's character set, and must be cut exactly as the server
//! that ran it did. SQL parser crates take only UTF-8, drop executable comments, and reject much of what servers log.
//!
//! MySQL and MariaDB blank the `!` of each versioned comment that they skipped before they log the text, so whatever
//! version the others name, their inside ran. TiDB runs the inside of any `/*! */`, and of `/*T! */`.

use std::borrow::Cow;
use std::ops::Range;

use super::charset::Charset;
use crate::model::TableName;

/// The settings that decide where a token ends.
#[derive(Clone, Copy, Default)]
pub struct Syntax {
    pub charset: Charset,
    pub ansi_quotes: bool,
    pub no_backslash_escapes: bool,
    /// `/*M! */` is a plain comment, and there are no sequences.
    pub is_mysql: bool,
    /// MariaDB's `sql_mode=ORACLE`.
    pub is_oracle: bool,
    /// The text is from a redo log. Numbers, variables and dotted names are then plain words and symbols.
    pub is_tidb: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A keyword or a bare name.
    Word,
    /// A bare name that touches a dot, which makes a name of any keyword.
    Dotted,
    Quoted,
    /// TiDB only: a partition name to which tiflow added a second pair of backquotes.
    TwiceQuoted,
    /// TiDB only: a string, or a name if the source ran with ANSI_QUOTES. A redo log does not say.
    DoubleQuoted,
    String,
    Number,
    /// `@name`, which is also how an account's host is written.
    Variable,
    SystemVariable,
    Symbol(u8),
    End,
    /// Something is left open, or cannot be read safely. Like `End`, it is never passed.
    Broken,
}

/// Stands at one token. Copy it to look ahead.
#[derive(Clone, Copy)]
pub struct Scanner<'a> {
    sql: &'a [u8],
    pub syntax: Syntax,
    pub kind: Kind,
    start: usize,
    end: usize,
    /// Where the opening of the executable comment around the token starts and ends.
    comment: Option<(usize, usize)>,
}

impl<'a> Scanner<'a> {
    pub fn new(sql: &'a [u8], syntax: Syntax) -> Self {
        Self { sql, syntax, kind: Kind::Symbol(b' '), start: 0, end: 0, comment: None }.next()
    }

    pub fn bytes(&self) -> &'a [u8] {
        &self.sql[self.start..self.end]
    }

    pub fn range(&self) -> Range<usize> {
        self.start..self.end
    }

    /// The opening of the executable comment around the token.
    pub fn comment(&self) -> Option<Range<usize>> {
        self.comment.map(|(start, end)| start..end)
    }

    /// The byte that follows the token with no space between.
    pub fn touches(&self, byte: u8) -> bool {
        self.sql.get(self.end) == Some(&byte)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.kind, Kind::End | Kind::Broken | Kind::Symbol(b';'))
    }

    pub fn is_name(&self) -> bool {
        matches!(self.kind, Kind::Word | Kind::Dotted | Kind::Quoted)
    }

    pub fn at(&self, symbol: u8) -> bool {
        self.kind == Kind::Symbol(symbol)
    }

    pub fn is(&self, keyword: &str) -> bool {
        self.kind == Kind::Word && self.bytes().eq_ignore_ascii_case(keyword.as_bytes())
    }

    pub fn is_any(&self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.is(keyword))
    }

    /// The word in upper case, for a `match`. Empty for any other token, and for a word too long to be a keyword.
    pub fn keyword<'b>(&self, buffer: &'b mut [u8; 32]) -> &'b [u8] {
        let Some(word) = buffer.get_mut(..self.end - self.start).filter(|_| self.kind == Kind::Word) else {
            return &[];
        };
        word.iter_mut().zip(self.bytes()).for_each(|(upper, byte)| *upper = byte.to_ascii_uppercase());
        word
    }

    pub fn next(mut self) -> Self {
        self.advance();
        self
    }

    pub fn eat_symbol(&mut self, symbol: u8) -> bool {
        let found = self.at(symbol);
        if found {
            self.advance();
        }
        found
    }

    /// Steps over `phrase`, keywords with spaces between them, if all of it comes next.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut ahead = *self;
        for keyword in phrase.as_bytes().split(|&byte| byte == b' ') {
            if ahead.kind != Kind::Word || !ahead.bytes().eq_ignore_ascii_case(keyword) {
                return false;
            }
            ahead.advance();
        }
        *self = ahead;
        true
    }

    pub fn eat_any<'p>(&mut self, phrases: &[&'p str]) -> Option<&'p str> {
        phrases.iter().copied().find(|phrase| self.eat(phrase))
    }

    pub fn starts(mut self, phrase: &str) -> bool {
        self.eat(phrase)
    }

    /// Steps over one token, or over a whole group in parentheses.
    pub fn skip(&mut self) {
        let mut depth = 0usize;
        loop {
            match self.kind {
                Kind::Symbol(b'(') => depth += 1,
                Kind::Symbol(b')') => depth = depth.saturating_sub(1),
                Kind::End | Kind::Broken if depth > 0 => return self.kind = Kind::Broken,
                _ => {}
            }
            self.advance();
            if depth == 0 {
                return;
            }
        }
    }

    /// Steps past the next `keyword` on this level of parentheses.
    pub fn pass(&mut self, keyword: &str) -> Result<(), String> {
        while !self.eat(keyword) {
            if self.is_over() {
                return Err(self.expected(keyword));
            }
            self.skip();
        }
        Ok(())
    }

    pub fn expect_end(mut self) -> Result<(), String> {
        while self.eat_symbol(b';') {}
        if self.kind == Kind::End { Ok(()) } else { Err(self.expected("the end of the statement")) }
    }

    pub fn expected(&self, what: &str) -> String {
        match self.kind {
            Kind::Broken => format!("the text cannot be read from byte {} on", self.start),
            _ => format!("expected {what} at byte {}", self.start),
        }
    }

    /// The name without its quotes; `None` if it cannot be put into UTF-8.
    pub fn decoded(&self) -> Option<Cow<'a, str>> {
        match (self.kind, self.bytes()) {
            (Kind::Quoted, [quote, inside @ .., _]) => {
                let name = self.syntax.charset.decode(inside)?;
                let (twice, once) = if *quote == b'`' { ("``", "`") } else { ("\"\"", "\"") };
                Some(if inside.contains(quote) { name.replace(twice, once).into() } else { name })
            }
            (_, bytes) => self.syntax.charset.decode(bytes),
        }
    }

    pub fn name(&mut self) -> Result<String, String> {
        if !self.is_name() {
            return Err(self.expected("a name"));
        }
        let name = self.decoded().ok_or_else(|| self.expected("a name that can be put into UTF-8"))?;
        if name.is_empty() {
            return Err(self.expected("a name that is not empty"));
        }
        self.advance();
        Ok(name.into_owned())
    }

    /// The schema, if one is written, and the name.
    pub fn qualified(&mut self) -> Result<(Option<String>, String), String> {
        // MariaDB still takes `.name` for a table of the default schema.
        self.eat_symbol(b'.');
        let first = self.name()?;
        Ok(if self.eat_symbol(b'.') { (Some(first), self.name()?) } else { (None, first) })
    }

    pub fn table(&mut self, default_schema: &str) -> Result<TableName, String> {
        let (schema, name) = self.qualified()?;
        resolve(schema, name, default_schema)
    }

    pub fn advance(&mut self) {
        if matches!(self.kind, Kind::End | Kind::Broken) {
            return;
        }
        let (before, previous_end) = (self.kind, self.end);
        let follows_partition = self.syntax.is_tidb && self.is("PARTITION");
        let closed = self.skip_space();
        self.start = self.end;
        let adjacent = self.start == previous_end;
        let rest = &self.sql[self.start..];
        let (kind, length) = match *rest {
            _ if !closed => (Kind::Broken, 0),
            [] => (if self.comment.is_some() { Kind::Broken } else { Kind::End }, 0),
            // Backquotes of the name come in pairs, so the end is the last pair of a run that a space follows.
            [b'`', b'`', third, ..] if follows_partition && third != b'`' => {
                memchr::memmem::find(&rest[3..], b"`` ").map_or((Kind::Broken, 0), |end| (Kind::TwiceQuoted, end + 5))
            }
            [b'`', ..] => self.quoted(rest, Kind::Quoted),
            [b'"', ..] if self.syntax.is_tidb => self.quoted(rest, Kind::DoubleQuoted),
            [b'"', ..] if self.syntax.ansi_quotes => self.quoted(rest, Kind::Quoted),
            [b'\'' | b'"', ..] => self.quoted(rest, Kind::String),
            [first, ..] if self.syntax.is_tidb && is_word(first) => (Kind::Word, self.word(rest, Kind::Word).1),
            [symbol, ..] if self.syntax.is_tidb => (Kind::Symbol(symbol), 1),
            [first, ..] if is_word(first) && adjacent && before == Kind::Symbol(b'.') => self.word(rest, Kind::Dotted),
            [b'0'..=b'9', ..] => number(rest).map_or_else(|| self.word(rest, Kind::Word), |end| (Kind::Number, end)),
            [b'.', b'0'..=b'9', ..] if !(adjacent && matches!(before, Kind::Dotted | Kind::Quoted)) => {
                (Kind::Number, number(rest).unwrap_or(1))
            }
            [first, ..] if is_word(first) => self.word(rest, Kind::Word),
            [b'@', b'@', ..] => (Kind::SystemVariable, 2),
            [b'@', ..] => self.variable(&rest[1..]),
            [b'\\', b'N', ..] => (Kind::Number, 2),
            // Brackets quote names in MariaDB's MSSQL mode, and mean nothing otherwise.
            [b'[', ..] => (Kind::Broken, 0),
            [symbol, ..] => (Kind::Symbol(symbol), 1),
        };
        (self.kind, self.end) = (kind, self.start + length);
    }

    fn word(&self, rest: &[u8], kind: Kind) -> (Kind, usize) {
        let mut end = 0;
        while let Some(&byte) = rest.get(end).filter(|&&byte| is_word(byte)) {
            end += match self.syntax.charset {
                _ if byte.is_ascii() => 1,
                Charset::Latin1 if byte == NO_BREAK_SPACE => break,
                // Each is a space in some of these character sets and a letter in others.
                Charset::Other(_) if matches!(byte, NO_BREAK_SPACE | 0xff) => return (Kind::Broken, 0),
                charset => charset.width(&rest[end..]),
            };
        }
        (if matches!(rest[end..], [b'.', after, ..] if is_word(after)) { Kind::Dotted } else { kind }, end)
    }

    fn variable(&self, name: &[u8]) -> (Kind, usize) {
        let (kind, length) = match name.first() {
            Some(b'`') => self.quoted(name, Kind::Quoted),
            Some(b'"') if self.syntax.ansi_quotes => self.quoted(name, Kind::Quoted),
            Some(b'\'' | b'"') => self.quoted(name, Kind::String),
            _ => {
                let (mut kind, mut end) = self.word(name, Kind::Word);
                while kind != Kind::Broken && name.get(end) == Some(&b'.') {
                    let part = self.word(&name[end + 1..], Kind::Word);
                    (kind, end) = (part.0, end + 1 + part.1);
                }
                (kind, end)
            }
        };
        if kind == Kind::Broken { (kind, 0) } else { (Kind::Variable, 1 + length) }
    }

    fn quoted(&self, rest: &[u8], kind: Kind) -> (Kind, usize) {
        let (quote, charset) = (rest[0], self.syntax.charset);
        let escape = if kind != Kind::Quoted && !self.syntax.no_backslash_escapes { b'\\' } else { quote };
        let mut at = 1;
        while let Some(tail) = rest.get(at..) {
            let found = match charset.hides_ascii() {
                true => tail.iter().position(|&byte| byte == quote || byte == escape || !byte.is_ascii()),
                false => memchr::memchr2(quote, escape, tail),
            };
            let Some(found) = found else { break };
            at += found;
            at += match rest[at] {
                byte if byte == quote && rest.get(at + 1) != Some(&quote) => return (kind, at + 1),
                byte if byte.is_ascii() => 2,
                _ => charset.width(&rest[at..]),
            };
        }
        (Kind::Broken, 0)
    }

    /// False if a comment never ends.
    fn skip_space(&mut self) -> bool {
        let line = |rest: &[u8]| memchr::memchr(b'\n', rest).unwrap_or(rest.len());
        loop {
            let rest = &self.sql[self.end..];
            self.end += match *rest {
                [b' ' | b'\t'..=b'\r', ..] => 1,
                [NO_BREAK_SPACE, ..] if self.syntax.charset == Charset::Latin1 => 1,
                [b'#', ..] | [b'-', b'-'] | [b'-', b'-', ..=b' ' | 0x7f, ..] => line(rest),
                [b'*', b'/', ..] if self.comment.is_some() => {
                    self.comment = None;
                    2
                }
                [b'/', b'*', b'!', ..] => self.enter_comment(3 + self.version(&rest[3..])),
                [b'/', b'*', b'T', b'!', ..] if self.syntax.is_tidb => self.enter_comment(4 + features(&rest[4..])),
                [b'/', b'*', b'M', b'!', ..] if !self.syntax.is_mysql => {
                    self.enter_comment(4 + self.version(&rest[4..]))
                }
                [b'/', b'*', ..] => match memchr::memmem::find(&rest[2..], b"*/") {
                    Some(length) => length + 4,
                    None => return false,
                },
                _ => return true,
            };
        }
    }

    fn enter_comment(&mut self, opening: usize) -> usize {
        self.comment = Some((self.end, self.end + opening));
        opening
    }

    /// The length of the version that an executable comment begins with.
    fn version(&self, inside: &[u8]) -> usize {
        let most = if self.syntax.is_tidb { 5 } else { 6 };
        let digits = inside.iter().take(most).take_while(|byte| byte.is_ascii_digit()).count();
        if digits >= 5 { digits } else { 0 }
    }
}

/// The length of the `[feature,...]` that a `/*T!` comment begins with.
fn features(inside: &[u8]) -> usize {
    let names = inside.iter().skip(1).take_while(|&&byte| is_word(byte) || byte == b',').count();
    if inside.first() == Some(&b'[') && inside.get(names + 1) == Some(&b']') { names + 2 } else { 0 }
}

const NO_BREAK_SPACE: u8 = 0xa0;

pub fn resolve(schema: Option<String>, name: String, default_schema: &str) -> Result<TableName, String> {
    match schema {
        Some(schema) => Ok(TableName::new(schema, name)),
        None if default_schema.is_empty() => Err("neither the statement nor the log names the schema".to_owned()),
        None => Ok(TableName::new(default_schema, name)),
    }
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

/// The length of a decimal number. `None` if the digits only begin a word, as in `2nd` and `0x1f`.
fn number(text: &[u8]) -> Option<usize> {
    let digits = |from: usize| from + text[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let whole = digits(0);
    let end = if text.get(whole) == Some(&b'.') { digits(whole + 1) } else { whole };
    match text[end..] {
        [b'e' | b'E', b'0'..=b'9', ..] => Some(digits(end + 1)),
        [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => Some(digits(end + 2)),
        [after, ..] if end == whole && is_word(after) => None,
        _ => Some(end),
    }
}
