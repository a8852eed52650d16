//! What a log shows of the time before a point.

use std::collections::VecDeque;
use std::sync::Arc;

use jiff::Timestamp;

use crate::binlog::cursor::{Reader, commit_time};
use crate::binlog::file_reader::FileReader;
use crate::binlog::file_set::FileSet;
use crate::binlog::history_reader::HistoryReader;
use crate::binlog::locate;
use crate::error::{Class, Code, Error, Result};
use crate::model::binlog::{Clock, CommitTime, Cursor, TransactionSink, is_flaw};

/// Enough to outvote a session that has set its own clock.
const COMMITS_KEPT: usize = 16;

/// A file, by its index in the set, and an offset in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: usize,
    pub offset: u64,
}

/// The last transactions before a place.
pub struct Earlier {
    /// Oldest first, and never empty.
    pub commits: VecDeque<CommitTime>,
    /// Where the last one ends.
    pub end: Place,
    /// The last one first ran on the server that wrote its file.
    pub is_own: bool,
}

impl Earlier {
    /// `None` if the server's files hold none, or those that do are missing or damaged.
    pub fn before(file_set: &Arc<FileSet>, place: Place) -> Result<Option<Self>> {
        for file in (0..=place.file).rev() {
            match Self::in_file(file_set, file, if file == place.file { place.offset } else { u64::MAX }) {
                Ok(None) if has_predecessor(file_set, file) => {}
                // A damaged file matters only to a job that needs its transactions.
                Err(error) if is_flaw(&error) => break,
                outcome => return outcome,
            }
        }
        Ok(None)
    }

    fn in_file(file_set: &Arc<FileSet>, file: usize, until: u64) -> Result<Option<Self>> {
        let Some(mut reader) = FileReader::open(file_set, file, 0)? else { return Ok(None) };
        let mut earlier = Self { commits: VecDeque::new(), end: Place { file, offset: 0 }, is_own: false };
        while reader.offset < until
            && let Some(group) = reader.next_group()?.filter(|group| group.bytes.end <= until)
        {
            if group.loose {
                continue;
            }
            if earlier.commits.len() == COMMITS_KEPT {
                earlier.commits.pop_front();
            }
            earlier.commits.push_back(commit_time(&reader, &group));
            earlier.end.offset = group.bytes.end;
            earlier.is_own = group.server_id == reader.file_header.server_id;
        }
        Ok(Some(earlier).filter(|earlier| !earlier.commits.is_empty()))
    }

    /// A time before which the place had not been reached. Of sessions' clocks, the one furthest behind counts.
    pub fn not_before(&self) -> Option<Timestamp> {
        let by_server = self.commits.iter().filter(|commit| commit.clock.is_servers()).map(|commit| commit.at).max();
        by_server.max(self.commits.iter().map(|commit| commit.at).min())
    }

    /// The last instant at which one of them may have committed, going by their times.
    pub fn latest(&self) -> Option<Timestamp> {
        let end = |commit: &CommitTime| match commit.clock {
            Clock::Exact => commit.at,
            _ => Timestamp::new(commit.at.as_second(), 999_999_999).unwrap_or(commit.at),
        };
        self.commits.iter().map(end).max()
    }
}

/// Hands over the transactions before a place, from the file that `first_file` chooses. After damage it goes on with the next.
pub fn visit(file_set: &Arc<FileSet>, place: Place, bytes: u64, sink: &mut dyn TransactionSink) -> Result<()> {
    let mut file = first_file(file_set, place, bytes)?;
    while file <= place.file {
        match visit_from(file_set, &mut file, place, sink) {
            Err(error) if is_lasting(&error) => sink.gap(),
            visited => return visited,
        }
        file += 1;
    }
    Ok(())
}

/// `file` keeps up with the transactions.
fn visit_from(file_set: &Arc<FileSet>, file: &mut usize, place: Place, sink: &mut dyn TransactionSink) -> Result<()> {
    let history = HistoryReader::resume(file_set, *file, &locate::beginning(file_set, *file)?)?;
    let mut cursor = Reader::new(file_set, history.searching()).skimming();
    while let Some(transaction) = cursor.advance()? {
        while *file <= place.file && file_set.files[*file].id != transaction.file {
            *file += 1;
        }
        if (Place { file: *file, offset: transaction.bytes.start }) >= place {
            break;
        }
        match cursor.visit(sink) {
            // It is in the backup, and nobody has to replay it.
            Err(error) if matches!(error.code, Code::LogUnsupported | Code::LogIncomplete) => {}
            visited => visited?,
        }
    }
    Ok(())
}

/// Goes back by `bytes`, and not past a start of the server, or a file that is missing or unreadable.
fn first_file(file_set: &FileSet, place: Place, bytes: u64) -> Result<usize> {
    let (mut file, mut covered) = (place.file, place.offset);
    while covered < bytes
        && has_predecessor(file_set, file)
        && match file_set.file_header(file) {
            Err(error) if is_lasting(&error) => false,
            read => read?.is_some_and(|file_header| !file_header.restarted),
        }
    {
        file -= 1;
        covered += file_set.files[file].size;
    }
    Ok(file)
}

/// Whether the set has the file that the same server wrote just before this one.
fn has_predecessor(file_set: &FileSet, file: usize) -> bool {
    file > file_set.epoch_of(file).files.start && file_set.files[file - 1].number + 1 == file_set.files[file].number
}

/// Whether another try would not read the file either. One that has changed has been purged meanwhile.
fn is_lasting(error: &Error) -> bool {
    error.code.class() == Class::Refusal || error.code == Code::LogChanged
}
