//! A binlog without transactions, for a backup that is later than all that the storage's log holds.

use jiff::Timestamp;

use crate::error::{Code, Error, Result};
use crate::model::Flavor;
use crate::model::binlog::{Binlog, CommitTime, Cursor, Located, LogFile, Point, Start, Transaction, TransactionSink};
use crate::model::source::SourceRecord;

#[derive(Clone)]
pub struct Standstill {
    pub flavor: Flavor,
    pub point: Point,
}

impl Standstill {
    fn has(&self, is_here: bool) -> Result<Point> {
        let cause = || format!("the storage holds no log after {}", self.point);
        is_here
            .then(|| self.point.clone())
            .ok_or_else(|| Error::new(Code::LogIncomplete, cause(), "Let the relay catch up."))
    }
}

impl Binlog for Standstill {
    fn flavor(&self) -> Flavor {
        self.flavor
    }

    fn format_description(&self) -> Vec<u8> {
        Vec::new()
    }

    fn locate_checked(&self, start: &Start) -> Result<Located> {
        let point = self.has(start.place == Some((self.point.file.name.clone(), self.point.offset)))?;
        Ok(Located { point, doubt: None })
    }

    fn commits_before(&self, _: &Point) -> Result<Vec<CommitTime>> {
        Ok(Vec::new())
    }

    fn visit_before(&self, _: &Point, _: u64, _: &mut dyn TransactionSink) -> Result<()> {
        Ok(())
    }

    fn has_restarted(&self, _: &LogFile, _: &LogFile) -> Result<bool> {
        Ok(false)
    }

    fn file_time(&self, _: &LogFile) -> Result<Option<Timestamp>> {
        Ok(self.point.time)
    }

    fn relocate(&self, point: &Point) -> Result<Point> {
        self.has(point.gtids == self.point.gtids && (!point.gtids.is_empty() || point.offset == self.point.offset))
    }

    fn last_point(&self) -> Result<Point> {
        self.has(true)
    }

    fn sources(&self, _: &Point, _: &Point) -> Vec<SourceRecord> {
        Vec::new()
    }

    fn file(&self, typed: &str) -> Result<LogFile> {
        self.has(typed == self.point.file.name).map(|point| point.file)
    }

    fn bytes_after(&self, _: &Point) -> u64 {
        0
    }

    fn open(&self, _: &Point) -> Result<Box<dyn Cursor>> {
        Ok(Box::new(self.clone()))
    }
}

impl Cursor for Standstill {
    fn advance(&mut self) -> Result<Option<Transaction>> {
        Ok(None)
    }

    fn visit(&mut self, _: &mut dyn TransactionSink) -> Result<()> {
        Ok(())
    }

    fn commit_time(&self) -> Option<CommitTime> {
        None
    }

    fn point(&self) -> Point {
        self.point.clone()
    }

    fn undecided(&self) -> Vec<String> {
        Vec::new()
    }
}
