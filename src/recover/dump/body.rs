//! Follows a dump to its end: whether it is whole, when it was finished, and which tables have rows.
//!
//! A dump saves the session's settings in its first lines and restores them in its last, with comments or without. So
//! one that opens in this way has to close. What users append after that does no harm.

use std::io::BufRead;
use std::sync::LazyLock;

use jiff::civil::DateTime;
use regex::bytes::Regex;

use super::lines::Lines;
use super::mysqldump::{SLAVE_POS, patterns, text};
use super::record::local_time;
use super::{CUT_SHORT, Flaw};
use crate::model::TableName;

/// The names travel in an API request and are stored with the job.
const MOST_NAME_BYTES: usize = 64 << 10;

patterns! {
    OPENING = r"^-- (MySQL|MariaDB) dump |^/\*M?!\d+ SET @OLD_(SQL_NOTES|NOTE_VERBOSITY)=|^SET @MYSQLDUMP_TEMP_LOG_BIN\b";
    CLOSING = r"^-- Dump completed|^/\*M?!\d+ SET (SQL_NOTES|NOTE_VERBOSITY)=@OLD\w* \*/;$|^SET @@SESSION.SQL_LOG_BIN\s*=\s*@MYSQLDUMP_TEMP_LOG_BIN;$";
    EPILOGUE = r"^--|^(/\*M?!\d+ )?SET |^(START (SLAVE|REPLICA|ALL)|COMMIT)\b";
    SCHEMA = r"^USE `((?:[^`]|``)+)`;$";
    ROWS = r"^(?:INSERT|REPLACE) +(?:(?:DELAYED|IGNORE) +)*INTO `((?:[^`]|``)+)` ";
}

#[derive(Default)]
pub struct Body {
    /// A mark of its end has been seen.
    pub is_whole: bool,
    pub finished: Option<DateTime>,
    /// The GTIDs that nothing but closing lines follow.
    pub last_gtids: Option<String>,
    pub filled_tables: Vec<TableName>,
    is_open: bool,
    ends_in_statement: bool,
    /// A program's text can hold any statement.
    is_in_program: bool,
    /// Only `USE` counts, since a dump without one can be restored into any schema.
    schema: Option<String>,
    name_bytes: usize,
}

impl Body {
    pub fn read(&mut self, lines: &mut Lines<impl BufRead>) -> Result<(), Flaw> {
        while let Some(line) = lines.next()? {
            self.add(line);
        }
        Ok(())
    }

    /// For lines that follow a stretch which was passed over.
    pub fn read_tail(&mut self, lines: &mut Lines<impl BufRead>) -> Result<(), Flaw> {
        self.name_bytes = MOST_NAME_BYTES;
        self.read(lines)
    }

    pub fn add(&mut self, line: &[u8]) {
        // `Lines` ends a line in a zero byte if it has dropped the rest.
        self.ends_in_statement =
            !line.starts_with(b"--") && !line.ends_with(b"*/") && !matches!(line.last(), Some(b';' | 0));
        match line.first() {
            // Nearly every line is a row, and is not worth a search.
            Some(b'(') => self.last_gtids = None,
            Some(b'I' | b'R') => {
                self.last_gtids = None;
                self.note_rows(line);
            }
            _ => self.note_structure(line),
        }
    }

    fn note_rows(&mut self, line: &[u8]) {
        let Some(schema) = self.schema.as_ref().filter(|_| !self.is_in_program && self.name_bytes < MOST_NAME_BYTES)
        else {
            return;
        };
        let Some(table) = ROWS.captures(line).and_then(|found| unquoted(&found[1])) else { return };
        let name = TableName::new(schema, table);
        if self.filled_tables.last() != Some(&name) {
            self.name_bytes += name.schema.len() + name.table.len();
            self.filled_tables.push(name);
        }
    }

    fn note_structure(&mut self, line: &[u8]) {
        if !EPILOGUE.is_match(line) {
            self.last_gtids = None;
        } else if let Some(found) = SLAVE_POS.captures(line) {
            self.last_gtids = Some(text(&found[1]).to_owned());
        }
        if OPENING.is_match(line) {
            self.is_open = true;
        } else if CLOSING.is_match(line) {
            self.is_open = false;
            self.is_whole = true;
            if let Some(time) = line.strip_prefix(b"-- Dump completed on") {
                self.finished = local_time(text(time));
            }
        } else if let Some(delimiter) = line.strip_prefix(b"DELIMITER ") {
            self.is_in_program = delimiter != b";";
        } else if line.starts_with(b"USE ") {
            self.schema = SCHEMA.captures(line).and_then(|found| unquoted(&found[1]));
        }
    }

    pub fn check_end(&self) -> Result<(), Flaw> {
        let is_cut = self.is_open || !self.is_whole && (self.ends_in_statement || self.is_in_program);
        if is_cut { Err(CUT_SHORT) } else { Ok(()) }
    }
}

fn unquoted(name: &[u8]) -> Option<String> {
    str::from_utf8(name).ok().map(|name| name.replace("``", "`"))
}
