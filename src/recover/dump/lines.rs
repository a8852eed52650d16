//! Splits a text into lines in bounded memory, however long they are.

use std::io::{self, BufRead, Read};

/// A GTID set of 20,000 servers fits.
pub const LONGEST: usize = 1 << 20;

pub struct Lines<R> {
    text: R,
    line: Vec<u8>,
    is_held: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(text: R) -> Self {
        Self { text, line: Vec::new(), is_held: false }
    }

    /// The next line that is not blank, without the space around it. One that is too long is cut, and ends in a byte
    /// that no position has.
    pub fn next(&mut self) -> io::Result<Option<&[u8]>> {
        while !std::mem::take(&mut self.is_held) {
            self.line.clear();
            if self.text.by_ref().take(LONGEST as u64).read_until(b'\n', &mut self.line)? == 0 {
                return Ok(None);
            }
            if self.line.len() == LONGEST && !self.line.ends_with(b"\n") {
                self.text.skip_until(b'\n')?;
                self.line.push(0);
            }
            self.is_held = !self.line.trim_ascii().is_empty();
        }
        Ok(Some(self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line).trim_ascii()))
    }

    pub fn peek(&mut self) -> io::Result<Option<&[u8]>> {
        self.is_held = self.next()?.is_some();
        if !self.is_held {
            return Ok(None);
        }
        Ok(Some(self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line).trim_ascii()))
    }

    pub fn next_text(&mut self) -> io::Result<Option<String>> {
        Ok(self.next()?.map(|line| String::from_utf8_lossy(line).into_owned()))
    }
}
