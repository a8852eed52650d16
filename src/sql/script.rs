//! Cuts a dump into statements, as the vendor's client does.
//!
//! The lexer cannot do it: it needs a whole statement, and knows no DELIMITER.

use std::io::{self, BufRead, Read};

pub struct Script<R> {
    text: R,
    delimiter: Vec<u8>,
    /// A statement ends only at a line's end. That is how mydumper keeps a program's body together.
    is_by_line: bool,
    longest: u64,
    /// What has been read and not given out.
    pending: Vec<u8>,
    /// The schema that a comment of mysqldump names, for a dump that has no USE.
    pub named_schema: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Inside {
    Code,
    Quotes(u8),
    Comment,
}

impl<R: BufRead> Script<R> {
    /// A statement of more than `longest` bytes is an error of the kind `OutOfMemory`.
    pub fn new(text: R, is_by_line: bool, longest: u64) -> Self {
        let delimiter = if is_by_line { &b";\n"[..] } else { b";" }.to_vec();
        Self { text, delimiter, is_by_line, longest, pending: Vec::new(), named_schema: None }
    }

    fn read_line(&mut self) -> io::Result<bool> {
        let room = self.longest.saturating_sub(self.pending.len() as u64);
        let length = self.text.by_ref().take(room).read_until(b'\n', &mut self.pending)?;
        if length as u64 == room { Err(io::ErrorKind::OutOfMemory.into()) } else { Ok(length > 0) }
    }

    /// Passes over empty lines, comments and commands to the client. False at the end.
    fn find_start(&mut self) -> io::Result<bool> {
        loop {
            let line = self.pending.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.pending).trim_ascii();
            if let Some(delimiter) = line.strip_prefix(b"DELIMITER ") {
                (self.delimiter, self.is_by_line) = (delimiter.trim_ascii().to_vec(), false);
            } else if line.starts_with(b"-- Host: ") {
                let named = String::from_utf8_lossy(line).split_once("Database: ").map(|(_, name)| name.to_owned());
                self.named_schema = named;
            } else if !line.is_empty()
                && !line.starts_with(b"--")
                && !line.starts_with(b"/*M!999999")
                && !line.starts_with(b"/*!999999")
            {
                return Ok(true);
            }
            self.pending.clear();
            if !self.read_line()? {
                return Ok(false);
            }
        }
    }

    /// Without its delimiter. Text that ends within a statement is an error of the kind `UnexpectedEof`.
    pub fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        if !self.find_start()? {
            return Ok(None);
        }
        let (mut at, mut inside) = (0, Inside::Code);
        loop {
            while at >= self.pending.len() {
                if !self.read_line()? {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            let rest = &self.pending[at..];
            at += match (inside, rest) {
                (Inside::Code, [first, ..]) if *first == self.delimiter[0] && rest.starts_with(&self.delimiter) => {
                    let rest = self.pending.split_off(at + self.delimiter.len());
                    self.pending.truncate(at);
                    return Ok(Some(std::mem::replace(&mut self.pending, rest)));
                }
                (Inside::Code, [quote @ (b'\'' | b'"' | b'`'), ..]) => {
                    inside = Inside::Quotes(*quote);
                    1
                }
                (Inside::Code, [b'#', ..] | [b'-', b'-', ..=b' ', ..]) => {
                    rest.len() - usize::from(self.is_by_line && rest.len() > 2) * 2
                }
                (Inside::Code, [b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..]) => 2,
                (Inside::Code, [b'/', b'*', ..]) | (Inside::Comment, [b'*', b'/', ..]) => {
                    inside = if inside == Inside::Code { Inside::Comment } else { Inside::Code };
                    2
                }
                (Inside::Quotes(quote), _) => {
                    match memchr::memchr2(quote, if quote == b'`' { quote } else { b'\\' }, rest) {
                        Some(found) if rest[found] == quote => {
                            inside = Inside::Code;
                            found + 1
                        }
                        Some(found) => found + 2,
                        None => rest.len(),
                    }
                }
                _ => 1,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statements(text: &str, is_by_line: bool) -> io::Result<Vec<String>> {
        let mut script = Script::new(text.as_bytes(), is_by_line, 200);
        std::iter::from_fn(|| script.next().transpose()).map(|sql| Ok(String::from_utf8(sql?).unwrap())).collect()
    }

    #[test]
    fn a_delimiter_counts_only_in_code() {
        let dump = "/*M!999999\\- sandbox */\n-- it's\nSET a='\\';\n;';SET `;\\`=1 /* ' */;\nDELIMITER ;;\nBEGIN a; -- ;;\nEND ;;\n";
        let expected = ["SET a='\\';\n;'", "SET `;\\`=1 /* ' */", "BEGIN a; -- ;;\nEND "];
        assert_eq!(statements(dump, false).unwrap(), expected);
        assert_eq!(statements("BEGIN a; \nEND;\nb;\n", true).unwrap(), ["BEGIN a; \nEND", "b"]);
        assert_eq!(statements("INSERT 'a;\n", false).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        assert_eq!(statements(&"x".repeat(300), false).unwrap_err().kind(), io::ErrorKind::OutOfMemory);
    }
}
