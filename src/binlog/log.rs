//! The binlog files in a storage as one log: a relay's directory (ours or DM's), its archive, or a server's own files.

mod backup;
mod earlier;

use std::sync::Arc;

use backup::Candidate;
use earlier::{Earlier, Place};
use jiff::Timestamp;

use super::cursor::Reader;
use super::event::{Format, damaged};
use super::file_header::FileHeader;
use super::file_reader::FileScan;
use super::file_set::{FileSet, Warn};
use super::history_reader::HistoryReader;
use super::locate;
use crate::error::{Class, Code, Error, Result};
use crate::model::binlog::{Binlog, CommitTime, Cursor, Located, LogFile, Point, Start, TransactionSink};
use crate::model::source::SourceRecord;
use crate::model::{Flavor, GtidSet};
use crate::resources::Resources;
use crate::storage::{Object, Storage};

/// It ends where the log ended when it was opened. While it or a cursor lives, no relay purges a local directory.
#[derive(Clone)]
pub struct Log {
    file_set: Arc<FileSet>,
    /// Of the newest file.
    format: Arc<Format>,
}

impl Log {
    /// `objects` is the storage's listing. `None` if it holds no binlogs, or holds redo logs.
    pub async fn detect(
        storage: &Storage,
        objects: &[Object],
        resources: &Resources,
        warn: Warn,
    ) -> Result<Option<Self>> {
        let Some(file_set) = FileSet::open(storage, objects, resources, warn).await? else { return Ok(None) };
        resources
            .blocking(move || {
                let Some((_, file_header)) = locate::readable(&file_set, (0..file_set.files.len()).rev())? else {
                    let last = file_set.files.len() - 1;
                    file_set.file_header(last)?;
                    return Err(damaged(format!("{} ends within its first events", file_set.files[last])));
                };
                Ok(Some(Self { format: file_header.format.clone(), file_set: Arc::new(file_set) }))
            })
            .await
    }

    /// The earliest start. Blocks.
    pub fn oldest(&self) -> Result<Point> {
        locate::beginning(&self.file_set, 0)
    }

    /// The start of the newest file that was begun at least a second before `time`, or else the earliest. Blocks.
    pub fn before(&self, time: Timestamp) -> Result<Point> {
        let early = |file_header: &FileHeader| file_header.time.as_second() + 1 < time.as_second();
        let file = locate::newest(&self.file_set, 0..self.file_set.files.len(), early)?;
        locate::beginning(&self.file_set, file.unwrap_or(0))
    }

    /// The newest start of a file that `is_early`, or else the earliest. Blocks.
    pub fn newest_beginning(&self, is_early: impl Fn(&Point) -> bool) -> Result<Point> {
        let mut starts =
            (1..self.file_set.files.len()).rev().filter_map(|file| locate::beginning(&self.file_set, file).ok());
        starts.find(is_early).map_or_else(|| self.oldest(), Ok)
    }

    /// The point after the last whole transaction. Blocks, to read the newest file that has a transaction.
    pub fn end(&self) -> Result<Point> {
        let last = self.file_set.files.len() - 1;
        let FileScan { gtids, boundary, mut time, .. } =
            FileScan::of(&self.file_set, last, u64::MAX)?.unwrap_or_default();
        for file in (0..last).rev() {
            if time.is_some() {
                break;
            }
            // The end does not depend on it.
            let Ok(scan) = FileScan::of(&self.file_set, file, u64::MAX) else { break };
            time = scan.and_then(|scan| scan.time);
        }
        Ok(Point { gtids, file: (*self.file_set.files[last].id).clone(), offset: boundary, time })
    }

    fn index(&self, file: &LogFile) -> Option<usize> {
        self.file_set.files.iter().position(|own| *own.id == *file)
    }

    /// The point at the same place here, if the log agrees with all else that the point says.
    fn same_place(&self, point: &Point) -> Result<Point> {
        let LogFile { directory, name } = &point.file;
        let index = match self.index(&point.file) {
            Some(index) => index,
            None => locate::file(&self.file_set, format!("{directory}/{name}").trim_start_matches('/'))?,
        };
        let here = locate::at_offset(&self.file_set, index, point.offset)?;
        let mut beyond = point.gtids.without(&here.gtids);
        // What a server was seeded with is in no log.
        for (origin, numbers) in point.gtids.ranges() {
            if here.gtids.ranges().find(|(own, _)| *own == origin).is_none_or(|(_, own)| own.start() > numbers.end()) {
                let mut seeded = GtidSet::default();
                seeded.add_range(origin, numbers);
                beyond = beyond.without(&seeded);
            }
        }
        let agrees = match here.gtids.is_empty() {
            true => point.gtids.is_empty() && point.time.zip(here.time).is_none_or(|(theirs, ours)| theirs == ours),
            false => {
                point.gtids.includes(&here.gtids)
                    && beyond.ranges().next().is_none()
                    && here.gtids.domains().all(|own| point.gtids.domains().any(|last| last == own))
            }
        };
        if !agrees {
            return Err(Error::new(
                Code::LogIncomplete,
                format!("this is not the log in which {point} was reached: that place is {here} here"),
                "Use the log that the earlier job used, or a copy of it.",
            ));
        }
        Ok(Point { file: here.file, ..point.clone() })
    }
}

impl Binlog for Log {
    fn flavor(&self) -> Flavor {
        self.format.flavor
    }

    fn format_description(&self) -> Vec<u8> {
        self.format.unchecksummed_body()
    }

    fn locate_checked(&self, start: &Start) -> Result<Located> {
        let mut points = match &start.gtids {
            Some(gtids) if !gtids.is_empty() || start.place.is_none() => locate::after_gtids(&self.file_set, gtids)?,
            _ => Vec::new(),
        };
        if points.is_empty() {
            let Some((name, offset)) = &start.place else {
                return Err(Error::new(
                    Code::InvalidArgument,
                    "the log has transactions without GTIDs there, so a GTID set does not say where to start",
                    "Start from a file and position.",
                ));
            };
            points = match start.backup {
                Some(_) => backup::at_place(&self.file_set, name, *offset)?,
                None => vec![locate::at_offset(&self.file_set, locate::file(&self.file_set, name)?, *offset)?],
            };
        }
        if let ([point], None) = (&points[..], &start.backup) {
            return Ok(Located { point: point.clone(), doubt: None });
        }
        let candidates = points.into_iter().map(|point| Candidate::new(&self.file_set, start, point));
        backup::choose(candidates.collect::<Result<_>>()?, start)
    }

    fn commits_before(&self, point: &Point) -> Result<Vec<CommitTime>> {
        let Some(file) = self.index(&point.file) else { return Ok(Vec::new()) };
        let earlier = Earlier::before(&self.file_set, Place { file, offset: point.offset })?;
        Ok(earlier.map(|earlier| earlier.commits.into()).unwrap_or_default())
    }

    fn visit_before(&self, point: &Point, bytes: u64, sink: &mut dyn TransactionSink) -> Result<()> {
        let Some(file) = self.index(&point.file) else { return Ok(()) };
        earlier::visit(&self.file_set, Place { file, offset: point.offset }, bytes, sink)
    }

    fn has_restarted(&self, earlier: &LogFile, later: &LogFile) -> Result<bool> {
        let Some((earlier, later)) = self.index(earlier).zip(self.index(later)) else { return Ok(false) };
        if self.file_set.files[earlier].epoch == self.file_set.files[later].epoch {
            for file in earlier + 1..=later {
                if self.file_set.file_header(file)?.is_some_and(|file_header| file_header.restarted) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn file_time(&self, file: &LogFile) -> Result<Option<Timestamp>> {
        Ok(locate::readable(&self.file_set, self.index(file).into_iter())?.map(|(_, file_header)| file_header.time))
    }

    fn relocate(&self, point: &Point) -> Result<Point> {
        // The place comes first: GTIDs alone miss transactions that have none, and numbers can be used twice.
        match self.same_place(point) {
            Err(error) if !point.gtids.is_empty() && error.code.class() == Class::Refusal => {
                let found = match self.locate(&Start { gtids: Some(point.gtids.clone()), ..Start::default() }) {
                    Err(open) if open.code == Code::InvalidArgument => return Err(error),
                    found => found?,
                };
                Ok(Point { time: point.time.or(found.time), ..found })
            }
            outcome => outcome,
        }
    }

    fn last_point(&self) -> Result<Point> {
        self.end()
    }

    fn sources(&self, from: &Point, to: &Point) -> Vec<SourceRecord> {
        let last = self.index(&to.file).unwrap_or(self.file_set.files.len() - 1);
        self.file_set.sources(self.index(&from.file).unwrap_or(0)..=last)
    }

    fn file(&self, typed: &str) -> Result<LogFile> {
        Ok((*self.file_set.files[locate::file(&self.file_set, typed)?].id).clone())
    }

    fn bytes_after(&self, point: &Point) -> u64 {
        let files = &self.file_set.files[self.index(&point.file).unwrap_or(0)..];
        files.iter().map(|file| file.size).sum::<u64>().saturating_sub(point.offset)
    }

    fn open(&self, from: &Point) -> Result<Box<dyn Cursor>> {
        let index = self.index(&from.file).filter(|&index| from.offset <= self.file_set.files[index].size);
        let index = index.ok_or_else(|| Error::internal(format!("{from} is not a point of this log")))?;
        Ok(Box::new(Reader::new(&self.file_set, HistoryReader::resume(&self.file_set, index, from)?)))
    }
}
