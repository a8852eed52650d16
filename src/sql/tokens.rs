//! A redo log's DDL as a list of tokens, which a rewrite can edit. Strings may hold any bytes.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use super::lexer::{Kind, Scanner, Syntax};
use crate::model::TableName;

#[derive(Clone, Debug)]
pub struct Token {
    pub kind: Kind,
    pub bytes: Range<usize>,
    /// The opening of the `/*T![feature]` comment around the token.
    pub tidb_comment: Option<Range<usize>>,
    /// The index of the next token on the same level: for `(`, the one after its `)`.
    pub next: usize,
}

/// One statement, with balanced parentheses.
pub struct Text<'a> {
    pub sql: &'a [u8],
    pub tokens: Vec<Token>,
    /// Set once double quotes are met where only a name can stand. All of them then enclose names.
    pub ansi_quotes: Cell<bool>,
    /// The tokens that have been read as names of tables and schemas.
    pub names: RefCell<Vec<(Range<usize>, TableName)>>,
}

impl<'a> Text<'a> {
    pub fn lex(sql: &'a [u8]) -> Result<Self, String> {
        let mut scanner = scanner(sql);
        let (mut tokens, mut open) = (Vec::<Token>::new(), Vec::new());
        while has_token(sql, &scanner)? {
            let (kind, bytes, comment) = (scanner.kind, scanner.range(), scanner.comment());
            scanner.advance();
            let next = tokens.len() + 1;
            match kind {
                Kind::Symbol(b'(') => open.push(tokens.len()),
                Kind::Symbol(b')') => {
                    let opening =
                        open.pop().ok_or_else(|| format!("the `)` at byte {} closes nothing", bytes.start))?;
                    tokens[opening].next = next;
                }
                _ => {}
            }
            let tidb_comment = comment.filter(|opening| sql[opening.start + 2] == b'T');
            tokens.push(Token { kind, bytes, tidb_comment, next });
        }
        match open.pop() {
            Some(opening) => Err(format!("the `(` at byte {} is never closed", tokens[opening].bytes.start)),
            None => Ok(Self { sql, tokens, ansi_quotes: Cell::new(false), names: RefCell::default() }),
        }
    }

    pub fn bytes(&self, index: usize) -> &'a [u8] {
        &self.sql[self.tokens[index].bytes.clone()]
    }

    /// The token without its quotes; `None` for a symbol or for bytes that are not UTF-8.
    pub fn unquoted(&self, index: usize) -> Option<String> {
        let text = std::str::from_utf8(self.bytes(index)).ok()?;
        let inside = |quotes: usize| &text[quotes..text.len() - quotes];
        match self.tokens[index].kind {
            Kind::Word => Some(text.to_owned()),
            Kind::Quoted => Some(inside(1).replace("``", "`")),
            Kind::TwiceQuoted => Some(inside(2).replace("``", "`")),
            Kind::DoubleQuoted => Some(inside(1).replace("\"\"", "\"")),
            Kind::String => Some(inside(1).replace("''", "'")),
            _ => None,
        }
    }
}

/// The statements of a query, trimmed. Those that hold only comments are left out.
pub fn split(sql: &[u8]) -> Result<Vec<&[u8]>, String> {
    let mut scanner = scanner(sql);
    let (mut statements, mut start, mut empty) = (Vec::new(), 0, true);
    while has_token(sql, &scanner)? {
        let (kind, bytes, comment) = (scanner.kind, scanner.range(), scanner.comment());
        scanner.advance();
        if kind != Kind::Symbol(b';') {
            empty = false;
            continue;
        }
        if comment.is_some() {
            return Err(format!("the `;` at byte {} is inside an executable comment", bytes.start));
        }
        if !empty {
            statements.push(sql[start..bytes.start].trim_ascii());
        }
        (start, empty) = (bytes.end, true);
    }
    if !empty {
        statements.push(sql[start..].trim_ascii());
    }
    Ok(statements)
}

fn scanner(sql: &[u8]) -> Scanner<'_> {
    Scanner::new(sql, Syntax { is_tidb: true, is_mysql: true, ..Syntax::default() })
}

/// Whether the scanner stands at a token. It is an error if something is left open there.
fn has_token(sql: &[u8], scanner: &Scanner<'_>) -> Result<bool, String> {
    let start = scanner.range().start;
    let (what, start) = match (scanner.kind, sql.get(start)) {
        (Kind::Broken, None) => ("comment", scanner.comment().unwrap_or_default().start),
        (Kind::Broken, Some(b'/')) => ("comment", start),
        (Kind::Broken, Some(b'`')) => ("name", start),
        (Kind::Broken, Some(_)) => ("string", start),
        (kind, _) => return Ok(kind != Kind::End),
    };
    Err(format!("the {what} that starts at byte {start} never ends"))
}
