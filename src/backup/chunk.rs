//! A chunk: some rows of one table as INSERT statements, in one zstd frame.
//!
//! ```text
//! SET NAMES binary; SET ...;
//! INSERT INTO `shop`.`orders` (`id`,`note`) VALUES
//! (1,'a\nb'),
//! (2,NULL);
//! ```
//!
//! A row is one line, and no other line begins with a parenthesis and ends as a row does. Between its parentheses a row is
//! also a line for `LOAD DATA`, if its table's columns are all of a plain form.

use std::io::{self, BufRead, BufReader, Read};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::json;
use super::manifest::{Form, KeyRange, Table};
use crate::model::{Cell, Image, TableName, quote};

/// The vendor's client sends each statement whole, and this is below every server's limit on a packet.
const STATEMENT_BYTES: usize = 512 << 10;
const LEVEL: i32 = 1;

/// What a session needs in order to take the rows as they are.
pub const SETTINGS: &str = "SET NAMES binary; SET time_zone = '+00:00', foreign_key_checks = 0, \
    sql_mode = 'NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES,NO_ENGINE_SUBSTITUTION' \
    /*M!100201 , check_constraint_checks = 0 */ /*M!101100 , system_versioning_insert_history = 1 */;\n";

impl Table {
    /// The query for the rows in a range, of this table or of its copy `name`.
    pub fn select(&self, name: &TableName, range: &KeyRange) -> String {
        let expressions = self.columns.iter().map(|column| match (column.form, quote(&column.name)) {
            (Form::Real, name) => format!("{name} * 1e0"),
            (Form::Members | Form::Bits, name) => format!("CAST({name} AS UNSIGNED)"),
            (_, name) => name,
        });
        let list = if self.columns.is_empty() { "1".to_owned() } else { Vec::from_iter(expressions).join(",") };
        format!("SELECT {list} FROM {}", self.rows_in(name, range))
    }

    /// What follows FROM.
    pub fn rows_in(&self, name: &TableName, range: &KeyRange) -> String {
        let history = if self.is_versioned { " FOR SYSTEM_TIME ALL" } else { "" };
        let Some(key) = self.key.as_ref().map(|key| quote(&key.column)) else {
            return format!("{}{history}", name.quoted());
        };
        let bound = |sign, literal: &Option<String>| Some(format!(" AND {key} {sign} {}", literal.as_ref()?));
        let bounds: String = [bound(">=", &range.from), bound("<", &range.below)].into_iter().flatten().collect();
        format!("{}{history} FORCE INDEX (PRIMARY) WHERE TRUE{bounds}", name.quoted())
    }

    fn written_columns(&self) -> String {
        let written = self.columns.iter().filter(|column| column.form != Form::Derived);
        Vec::from_iter(written.map(|column| quote(&column.name))).join(",")
    }

    pub fn insert(&self, name: &TableName) -> String {
        format!("INSERT INTO {} ({}) VALUES\n", name.quoted(), self.written_columns())
    }

    /// `None` if `LOAD DATA` would misread a column.
    pub fn load_data(&self, name: &TableName) -> Option<String> {
        let is_plain = self.columns.iter().all(|column| !matches!(column.form, Form::Bits | Form::Text | Form::Json));
        let columns = Some(self.written_columns()).filter(|columns| is_plain && !columns.is_empty())?;
        Some(format!(
            "LOAD DATA LOCAL INFILE 'chunk' INTO TABLE {} CHARACTER SET binary \
             FIELDS TERMINATED BY ',' OPTIONALLY ENCLOSED BY '\\'' ({columns})",
            name.quoted()
        ))
    }

    /// Adds a row of `select` to `out`, in its parentheses, and returns its hash.
    pub fn write_row<'a>(&self, cell: impl Fn(usize) -> Option<&'a [u8]>, out: &mut Vec<u8>) -> u64 {
        let (start, mut derived) = (out.len(), 0);
        out.push(b'(');
        for (at, column) in self.columns.iter().enumerate() {
            match (column.form, cell(at)) {
                (Form::Derived, value) => {
                    derived = value.map_or(derived + 1, |value| xxh3_64_with_seed(value, derived) >> 1);
                    continue;
                }
                (_, None) => out.extend_from_slice(b"NULL"),
                (Form::Number | Form::Members | Form::Bits, Some(digits)) => out.extend_from_slice(digits),
                (Form::Real, Some(digits)) => {
                    out.extend_from_slice(digits);
                    out.extend_from_slice(if digits.contains(&b'e') { b"" } else { b"e0" });
                }
                (Form::Bytes, Some(bytes)) => write_string(b"", bytes, out),
                (Form::Text, Some(text)) => write_string(b"_utf8mb4", text, out),
                (Form::Json, Some(text)) => write_document(text, out),
            }
            out.push(b',');
        }
        out.pop_if(|last| *last == b',');
        out.push(b')');
        xxh3_64(&out[start..]).wrapping_add(derived)
    }
}

impl Table {
    /// Reads what `RowReader` gives into a cell for each column that is not derived. `None` if it is no such row.
    pub fn read_row(&self, mut values: &[u8], image: &mut Image) -> Option<()> {
        image.clear();
        let mut bytes = Vec::new();
        for column in self.columns.iter().filter(|column| column.form != Form::Derived) {
            let literal = values.split_off(..literal_length(values))?;
            values.split_off_first();
            let text = || std::str::from_utf8(literal).ok();
            image.push(match (column.form, literal) {
                (_, b"NULL") => Cell::Null,
                (Form::Real, _) => Cell::Double(text()?.parse().ok()?),
                (Form::Bytes, [b'\'', escaped @ .., b'\'']) => Cell::Bytes(unescaped(escaped, &mut bytes)),
                (Form::Bytes, _) => return None,
                (Form::Text | Form::Json, _) => Cell::Formula(literal),
                _ => (text()?.parse().map(Cell::Unsigned))
                    .or(text()?.parse().map(Cell::Negative))
                    .unwrap_or(Cell::Bytes(literal)),
            });
        }
        values.is_empty().then_some(())
    }
}

/// Up to the first comma outside quotes and parentheses.
fn literal_length(values: &[u8]) -> usize {
    let (mut is_quoted, mut is_escaped, mut depth) = (false, false, 0isize);
    let end = values.iter().position(|byte| {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'\'' => is_quoted = !is_quoted,
            b'(' if !is_quoted => depth += 1,
            b')' if !is_quoted => depth -= 1,
            _ => return *byte == b',' && !is_quoted && depth == 0,
        }
        false
    });
    end.unwrap_or(values.len())
}

fn unescaped<'a>(escaped: &[u8], out: &'a mut Vec<u8>) -> &'a [u8] {
    out.clear();
    let mut bytes = escaped.iter().copied();
    while let Some(byte) = bytes.next() {
        out.push(match (byte == b'\\').then(|| bytes.next()).flatten() {
            Some(b'0') => 0,
            Some(b'n') => b'\n',
            Some(b'r') => b'\r',
            Some(b'Z') => 0x1a,
            other => other.unwrap_or(byte),
        });
    }
    out
}

fn write_string(introducer: &[u8], mut bytes: &[u8], out: &mut Vec<u8>) {
    const ESCAPES: [u8; 256] = {
        let mut escapes = [0; 256];
        (escapes[0], escapes[b'\n' as usize], escapes[b'\r' as usize], escapes[0x1a]) = (b'0', b'n', b'r', b'Z');
        (escapes[b'\'' as usize], escapes[b'\\' as usize]) = (b'\'', b'\\');
        escapes
    };
    out.extend_from_slice(introducer);
    out.push(b'\'');
    while let Some(at) = bytes.iter().position(|&byte| ESCAPES[byte as usize] != 0) {
        out.extend_from_slice(&bytes[..at]);
        out.extend([b'\\', ESCAPES[bytes[at] as usize]]);
        bytes = &bytes[at + 1..];
    }
    out.extend_from_slice(bytes);
    out.push(b'\'');
}

fn write_document(text: &[u8], out: &mut Vec<u8>) {
    let numbers = json::fragile_numbers(text);
    if numbers.is_empty() {
        return write_string(b"_utf8mb4", text, out);
    }
    write_string(b"JSON_REPLACE(_utf8mb4", text, out);
    for (path, literal) in numbers {
        write_string(b",_utf8mb4", &path, out);
        out.push(b',');
        out.extend(literal.bytes());
    }
    out.push(b')');
}

/// The text of a chunk while it is being filled.
#[derive(Default)]
pub struct Draft {
    pub text: Vec<u8>,
    pub rows: u64,
    pub digest: u64,
    pub longest_row: u64,
    statement_start: usize,
}

impl Draft {
    pub fn add<'a>(&mut self, table: &Table, cell: impl Fn(usize) -> Option<&'a [u8]>) {
        if self.rows == 0 || self.text.len() - self.statement_start > STATEMENT_BYTES {
            self.text.extend(if self.rows == 0 { SETTINGS } else { ";\n" }.bytes());
            self.statement_start = self.text.len();
            self.text.extend(table.insert(&table.name).bytes());
        } else {
            self.text.extend(b",\n");
        }
        let start = self.text.len();
        self.digest = self.digest.wrapping_add(table.write_row(cell, &mut self.text));
        (self.rows, self.longest_row) = (self.rows + 1, self.longest_row.max((self.text.len() - start) as u64));
    }

    /// The stored bytes.
    pub fn finish(mut self) -> io::Result<Vec<u8>> {
        self.text.extend(b";\n");
        compress(&self.text)
    }
}

pub fn compress(text: &[u8]) -> io::Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(LEVEL)?;
    compressor.include_checksum(true)?;
    compressor.compress(text)
}

/// Reads a chunk's rows one at a time.
pub struct RowReader<'a> {
    text: BufReader<zstd::Decoder<'static, &'a [u8]>>,
    /// The head of each statement. It can span lines, since a name may hold a line break.
    insert: String,
    line: Vec<u8>,
    longest_row: u64,
    is_in_statement: bool,
}

impl<'a> RowReader<'a> {
    pub fn new(stored: &'a [u8], table: &Table, longest_row: u64) -> io::Result<Self> {
        let mut text = BufReader::with_capacity(128 << 10, zstd::Decoder::with_buffer(stored)?);
        text.skip_until(b'\n')?;
        Ok(Self { text, insert: table.insert(&table.name), line: Vec::new(), longest_row, is_in_statement: false })
    }

    /// The next row's values, without their parentheses.
    pub fn next(&mut self) -> io::Result<Option<&[u8]>> {
        if !self.is_in_statement {
            self.line.clear();
            self.text.by_ref().take(self.insert.len() as u64).read_to_end(&mut self.line)?;
            if self.line != self.insert.as_bytes() {
                return if self.line.is_empty() { Ok(None) } else { Err(io::ErrorKind::InvalidData.into()) };
            }
        }
        self.line.clear();
        self.text.by_ref().take(self.longest_row.saturating_add(2)).read_until(b'\n', &mut self.line)?;
        let [b'(', values @ .., b')', end @ (b',' | b';'), b'\n'] = &self.line[..] else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        self.is_in_statement = *end == b',';
        Ok(Some(values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::manifest::Column;

    #[test]
    fn rows_come_back_whatever_their_bytes_and_their_tables_name() {
        let columns = [Form::Number, Form::Derived, Form::Bytes].map(|form| Column { name: "\n(c),\n".into(), form });
        let table = Table { name: TableName::new("s", "t"), columns: columns.into(), ..Table::default() };
        let (mut draft, value) = (Draft::default(), b"'\\\n(1),\n\0".repeat(20_000));
        for _ in 0..5 {
            draft.add(&table, |at| [Some(&b"7"[..]), None, Some(&value)][at]);
        }
        let (longest, stored) = (draft.longest_row, draft.finish().unwrap());
        let mut reader = RowReader::new(&stored, &table, longest).unwrap();
        let expected = format!("7,'{}'", r"\'\\\n(1),\n\0".repeat(20_000));
        for _ in 0..5 {
            assert!(reader.next().unwrap() == Some(expected.as_bytes()));
        }
        assert!(reader.next().unwrap().is_none());
    }
}
