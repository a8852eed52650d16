//! Reads logs that are built here, event by event, and a few that real servers wrote.
//!
//! In GTIDs and in errors, `A`, `B` and `C` stand for the UUIDs of the MySQL servers 1, 2 and 3.

mod build;
mod continuity;
mod damage;
mod layouts;
mod servers;
mod starts;
mod transactions;

use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

use super::{Log, Remark};
use crate::error::{Code, Result};
use crate::model::Cell;
use crate::model::binlog::{Binlog, Cursor, Hint, Point, Query, Rows, Start, TransactionSink};
use crate::quota::{MIN_JOB_QUOTA, Quota};
use crate::resources::Resources;
use crate::retry::Retry;
use crate::storage::{Location, Storage};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

const UUIDS: [(&str, &str); 3] = [
    ("A:", "aaaaaaaa-0000-0000-0000-000000000001:"),
    ("B:", "bbbbbbbb-0000-0000-0000-000000000002:"),
    ("C:", "cccccccc-0000-0000-0000-000000000003:"),
];

fn long(text: &str) -> String {
    UUIDS.iter().fold(text.to_owned(), |text, (letter, uuid)| text.replace(letter, uuid))
}

fn short(text: impl ToString) -> String {
    UUIDS.iter().fold(text.to_string(), |text, (letter, uuid)| text.replace(uuid, letter))
}

/// A MariaDB's log with no transaction, whose files cannot be read.
pub fn empty_log() -> Log {
    Folder::new(&[("bin.000001", build::mariadb(1, "", ""))]).log()
}

struct Folder {
    directory: TempDir,
    resources: Resources,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Folder {
    fn new<B: AsRef<[u8]>>(files: &[(&str, B)]) -> Self {
        let _inside = RUNTIME.enter();
        let resources = Resources::new(Quota::new(MIN_JOB_QUOTA), &CancellationToken::new());
        let folder = Self { directory: TempDir::new().unwrap(), resources, warnings: Arc::default() };
        files.iter().for_each(|(name, bytes)| folder.put(name, bytes));
        folder
    }

    fn path(&self) -> &Path {
        self.directory.path()
    }

    fn put(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    fn remove(&self, name: &str) {
        std::fs::remove_file(self.path().join(name)).unwrap();
    }

    fn detect(&self) -> Result<Option<Log>> {
        let location = Location::parse(&format!("file://{}", self.path().display()).into())?;
        let warnings = self.warnings.clone();
        RUNTIME.block_on(async {
            let storage = Storage::open(location, Retry::within(Duration::from_secs(60))).await?;
            let warn = Arc::new(move |remark| {
                let (Remark::Warning(text) | Remark::NotChecked(text) | Remark::OpenEnd(text)) = remark;
                warnings.lock().unwrap().push(text)
            });
            Log::detect(&storage, &storage.list().await?, &self.resources, warn).await
        })
    }

    fn log(&self) -> Log {
        self.detect().unwrap().unwrap()
    }

    /// Everything from the oldest point on.
    fn all(&self) -> Result<Read> {
        let Some(log) = self.detect()? else { return Ok(Read::default()) };
        Read::from(&log, &log.oldest()?)
    }

    /// The names of the transactions after a GTID set.
    fn after(&self, gtids: &str) -> Result<String> {
        let log = self.log();
        Ok(Read::from(&log, &log.locate(&by_gtids(gtids))?)?.names.join(" "))
    }
}

fn by_gtids(gtids: &str) -> Start {
    Start { gtids: Some(long(gtids).parse().unwrap()), ..Start::default() }
}

fn by_place(name: &str, offset: u64) -> Start {
    Start { place: Some((name.to_owned(), offset)), ..Start::default() }
}

#[derive(Debug, Default)]
struct Read {
    names: Vec<String>,
    /// For each transaction, the first column of its new rows, and its statements; `!` marks one that was rolled back.
    changes: Vec<Vec<String>>,
    /// Before each transaction, and at the end.
    points: Vec<Point>,
    undecided: Vec<String>,
}

impl Read {
    fn from(log: &Log, point: &Point) -> Result<Self> {
        Self::rest(&mut *log.open(point)?)
    }

    fn rest(cursor: &mut dyn Cursor) -> Result<Self> {
        let mut read = Self::default();
        while let Some(transaction) = cursor.advance()? {
            read.names.push(short(transaction));
            read.points.push(cursor.point());
            read.changes.push(Vec::new());
            cursor.visit(&mut read)?;
        }
        read.points.push(cursor.point());
        read.undecided = cursor.undecided();
        Ok(read)
    }

    fn text(&self) -> String {
        self.changes.concat().join(" ")
    }

    /// From each point, and from where each point is found again, comes exactly what came after it.
    fn resumes_anywhere(&self, log: &Log) {
        for (at, point) in self.points.iter().enumerate() {
            for from in [point.clone(), log.relocate(point).unwrap()] {
                let rest = Self::from(log, &from).unwrap();
                assert_eq!((&rest.names[..], &rest.changes[..]), (&self.names[at..], &self.changes[at..]), "{from}");
                assert_eq!(rest.points.last().unwrap().gtids, self.points.last().unwrap().gtids);
            }
        }
    }
}

impl TransactionSink for Read {
    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        let hints = vec![Hint::default(); rows.shape().columns.len()];
        rows.decode(&hints, &mut |_, new| {
            self.changes.last_mut().unwrap().push(match new.map(|image| image.cell(0)) {
                Some(Cell::Unsigned(number)) => number.to_string(),
                other => format!("{other:?}"),
            });
            Ok(())
        })
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        let word = String::from_utf8_lossy(&query.sql).split(' ').next().unwrap_or_default().to_owned();
        self.changes.last_mut().unwrap().push(if query.is_undone { format!("{word}!") } else { word });
        Ok(())
    }
}

#[track_caller]
fn refused<T>(outcome: Result<T>, code: Code, words: &str) {
    let Err(error) = outcome else { panic!("no refusal with '{words}'") };
    assert!(error.code == code && short(&error).contains(words), "{:?}: {}", error.code, short(&error));
}
