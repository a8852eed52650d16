//! What the engine knows of a binlog: whole transactions in commit order.

use std::fmt;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::source::SourceRecord;
use super::{Family, Flavor, Gtid, GtidSet, Image, TableName, Tso};
use crate::error::{Code, Error, Result};

/// One file of a binlog. Servers reuse names, so a name alone does not tell.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogFile {
    /// The relay's sub-directory; empty in a plain folder.
    pub directory: String,
    pub name: String,
}

/// A place between two transactions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Point {
    /// All that the source had committed by here. Empty if it logs no GTIDs.
    pub gtids: GtidSet,
    pub file: LogFile,
    pub offset: u64,
    /// When the transaction before it committed, if that is known.
    pub time: Option<Timestamp>,
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.name, self.offset)?;
        let gtids = (!self.gtids.is_empty()).then(|| format!("GTIDs {}", self.gtids));
        let known: Vec<String> = gtids.into_iter().chain(self.time.map(|time| time.to_string())).collect();
        if known.is_empty() { Ok(()) } else { write!(f, " ({})", known.join(", ")) }
    }
}

/// Where a backup was taken, as the user or the backup states it. At least one of the two is given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub gtids: Option<GtidSet>,
    /// A file's name as typed, and an offset in it.
    pub place: Option<(String, u64)>,
    /// What else the backup records, if the start was read from one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupRecord>,
}

impl Start {
    /// Whether both state the same point, whatever else is known of their backups.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.gtids == other.gtids && self.place == other.place
    }
}

/// What a backup records besides its position. It is stored with a job, so new fields need defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BackupRecord {
    /// The backup was complete by then, in whatever zone it was made.
    pub finished_by: Timestamp,
    /// The time of completion that it states. Unless `is_zone_known`, that is read as UTC.
    pub finished: Option<Timestamp>,
    pub is_zone_known: bool,
    /// The three numbers of the version of the server that its position belongs to.
    pub server_version: Option<String>,
    /// That server's id, if no other with the same GTIDs may have it. Only Redoubt's own backups tell.
    pub server_id: Option<u32>,
    /// It has no mark at its end, so it may have been cut short.
    pub is_end_unknown: bool,
    /// It does not show that its position was read at the moment of its snapshot.
    pub may_be_inexact: bool,
    /// Restoring it leaves the server's GTID state as it was.
    pub leaves_gtids: bool,
    /// Some of the tables for which it has rows.
    pub filled_tables: Vec<TableName>,
}

impl BackupRecord {
    /// How far the zones of the world are ahead of UTC and behind it.
    pub const EASTMOST: SignedDuration = SignedDuration::from_hours(14);
    pub const WESTMOST: SignedDuration = SignedDuration::from_hours(12);

    /// The backup was not complete before then.
    pub fn finished_after(&self) -> Option<Timestamp> {
        self.finished?.checked_sub(if self.is_zone_known { SignedDuration::ZERO } else { Self::EASTMOST }).ok()
    }
}

/// A start, as a point of one log.
pub struct Located {
    pub point: Point,
    /// What could not be checked about the backup and the log, in one line.
    pub doubt: Option<String>,
}

/// When a transaction committed, as well as its events show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommitTime {
    pub at: Timestamp,
    pub clock: Clock,
}

/// Where a time comes from. All but the first give whole seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// The commit, as the server logged it.
    Exact,
    /// The end of the last statement, by the server's clock.
    Server,
    /// The commit, by a clock that the session can set.
    Session,
    /// The beginning of the last statement, by that clock. The statement may have run for long.
    Statement,
}

impl Clock {
    pub fn is_servers(self) -> bool {
        matches!(self, Self::Exact | Self::Server)
    }
}

/// Whether an error is about what the log holds, and not about reaching it.
pub fn is_flaw(error: &Error) -> bool {
    matches!(error.code, Code::LogIncomplete | Code::LogDamaged | Code::LogUnsupported | Code::LogAmbiguous)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transaction {
    pub gtid: Option<Gtid>,
    /// As its first event has it. Stored digests and DDL numbers depend on it; a stop point goes by `CommitTime`.
    pub time: Timestamp,
    pub file: Arc<LogFile>,
    /// The offsets of its first byte and of the byte after it.
    pub bytes: std::ops::Range<u64>,
    /// The size of its events once unpacked, with those of an XA transaction's first half.
    pub size: u64,
    /// It is an XA transaction's first half, whose changes come with the commit.
    pub is_prepare: bool,
}

impl Transaction {
    /// Its own GTID, its first byte and its time.
    pub fn as_point(&self) -> Point {
        let mut gtids = GtidSet::default();
        self.gtid.iter().for_each(|gtid| gtids.add(gtid));
        Point { gtids, file: LogFile::clone(&self.file), offset: self.bytes.start, time: Some(self.time) }
    }

    /// What `--skip-ddl`, `--replace-ddl` and `ddl-ran` call its DDL. It is the same from whatever point a job starts,
    /// and as a TSO it tells the second.
    pub fn number(&self) -> Tso {
        const A_SECOND: u64 = 1000 << 18;
        let second = u64::try_from(self.time.as_second()).unwrap_or(0).min(u32::MAX.into());
        Tso(second * A_SECOND + xxh3_64(self.to_string().as_bytes()) % A_SECOND)
    }
}

/// The name by which an operator can stop at it or skip it: its GTID, or else `file:offset`.
impl fmt::Display for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.gtid {
            Some(gtid) => gtid.fmt(f),
            None => write!(f, "{}:{}", self.file.name, self.bytes.start),
        }
    }
}

/// What the log says of a table's columns, in their order. A part that the source did not log is `None`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub name: TableName,
    pub columns: Vec<ShapedColumn>,
    pub primary_key: Option<Vec<usize>>,
}

impl Shape {
    /// Whether it has what could be the two ends of MariaDB's system time. Such a table logs a delete as an update.
    pub fn may_be_versioned(&self) -> bool {
        let is_end = |column: &&ShapedColumn| {
            column.family == Family::Timestamp && column.size == Size::Fraction(6) && !column.nullable
        };
        self.columns.iter().filter(is_end).count() >= 2
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ShapedColumn {
    /// Strings are `Text` unless the log says that they are binary. Geometry is `Binary`.
    pub family: Family,
    pub size: Size,
    pub nullable: bool,
    pub unsigned: Option<bool>,
    pub name: Option<String>,
    /// The source's number for it.
    pub collation: Option<u32>,
    pub labels: Option<Vec<Vec<u8>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Size {
    /// The family says it all.
    Implied,
    /// Of an integer, an ENUM or a SET.
    Bytes(u8),
    Bits(u8),
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// Digits after the seconds.
    Fraction(u8),
    /// The most bytes of a CHAR or BINARY, and of MariaDB's UUID and INET types.
    Fixed(u32),
    /// The most bytes of a VARCHAR or VARBINARY.
    Varying(u32),
    /// How many bytes state the length of a TEXT or BLOB.
    Blob(u8),
    Geometry,
}

/// What decoding one column takes that a log may not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hint {
    pub unsigned: bool,
    /// The log drops a value's trailing zero bytes; put them back, up to `Size::Fixed`.
    pub zero_padded: bool,
    /// Leave the column out of the images.
    pub omit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Insert,
    Update,
    Delete,
}

/// Takes a row's old and new image.
pub type RowVisitor<'a> = dyn FnMut(Option<&Image>, Option<&Image>) -> Result<()> + 'a;

/// The parts of a row event and of its table map that another server needs in order to apply it.
pub struct RowEvent<'a> {
    /// Seconds since 1970.
    pub time: u32,
    pub map_flags: u16,
    /// What follows the table map's flags.
    pub map: &'a [u8],
    pub verb: Verb,
    /// New images may give a JSON document as a change to the one before.
    pub has_json_changes: bool,
    pub ends_statement: bool,
    /// The count of columns, and the bitmaps of those that the images have.
    pub columns: &'a [u8],
    /// Unpacked.
    pub rows: &'a [u8],
}

/// Some rows that one statement changed in one table. They are decoded only on request.
pub trait Rows {
    /// Equal shapes are mostly one allocation, so a pointer makes a good cache key while a clone is held.
    fn shape(&self) -> &Arc<Shape>;

    fn may_delete(&self) -> bool {
        self.verb() == Verb::Delete || self.verb() == Verb::Update && self.shape().may_be_versioned()
    }

    fn verb(&self) -> Verb;

    /// Some image lacks a column, or gives a JSON document as a change to the one before.
    fn is_partial(&self) -> bool;

    /// Foreign keys were checked on the source, and what they cascaded to is not in the log.
    fn hides_cascades(&self) -> bool;

    fn count(&self) -> Result<u64>;

    /// The rows as the source logged them.
    fn event(&self) -> RowEvent<'_>;

    /// Each row's old and new image in turn, with every value as the bytes that a row event has for it.
    fn raw_images(&self) -> Result<Vec<Image>> {
        Ok(Vec::new())
    }

    /// There is one hint for each column of the shape. A column that an image lacks is `Cell::Unknown`.
    fn decode(&mut self, hints: &[Hint], visit: &mut RowVisitor<'_>) -> Result<()>;
}

/// A statement that was logged as text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Query {
    pub sql: Vec<u8>,
    /// Empty if it had no default schema.
    pub schema: String,
    pub context: QueryContext,
    /// Why it cannot be replayed from its text: it failed on the source, it loads a file, and the like.
    pub obstacle: Option<String>,
    /// The id of its session on the source.
    pub thread: u32,
    /// The id of the server on which it first ran.
    pub server_id: u32,
    /// It may have used that id, or a temporary table of that session.
    pub is_thread_specific: bool,
    /// It was rolled back. A server logs such a statement if the rollback has left something in place.
    pub is_undone: bool,
}

impl Query {
    /// Its text, ready to be followed by another statement. One that came in a batch may be logged with its semicolon.
    pub fn bare_sql(&self) -> &[u8] {
        let last = self.sql.iter().rposition(|byte| !byte.is_ascii_whitespace() && *byte != b';');
        &self.sql[..last.map_or(0, |last| last + 1)]
    }
}

/// The session that a statement ran in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueryContext {
    /// The names of the modes, as the source spells them.
    pub sql_mode: Vec<&'static str>,
    /// The source's collation numbers, by the session variable that takes them.
    pub collations: Vec<(&'static str, u32)>,
    /// Further session variables, with their values as SQL. Every one that a statement can depend on is here.
    pub settings: Vec<(&'static str, String)>,
    /// User variables, with their values as SQL and a string's collation number.
    pub variables: Vec<(String, String, Option<u32>)>,
}

/// Takes one transaction's changes, in order.
pub trait TransactionSink {
    /// The session in which a MySQL transaction began. It has a time zone only if the first statement used that.
    fn begin(&mut self, _: &QueryContext) {}
    /// That session's id.
    fn session(&mut self, _: u32) {}
    /// The text of the statement whose rows follow, after `Cursor::show_statements`.
    fn statement(&mut self, _: &[u8]) {}
    /// `Binlog::visit_before` has passed over transactions that it could not read.
    fn gap(&mut self) {}
    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()>;

    fn query(&mut self, query: &Query) -> Result<()>;
}

/// Reads committed transactions in order, each once. Every call may block.
pub trait Cursor: Send {
    /// Moves on to the next one. What was rolled back, or only prepared, is a transaction with no changes.
    fn advance(&mut self) -> Result<Option<Transaction>>;

    /// Hands over the changes of the transaction that `advance` gave last.
    fn visit(&mut self, sink: &mut dyn TransactionSink) -> Result<()>;

    /// Has `visit` hand over the statements that a server notes beside their rows. Call it first.
    fn show_statements(&mut self) {}

    /// When that transaction committed.
    fn commit_time(&self) -> Option<CommitTime>;

    /// The point before that transaction, or the end of the log if `advance` gave none.
    fn point(&self) -> Point;

    /// The XA transactions that were seen prepared and are not decided at `point`.
    fn undecided(&self) -> Vec<String>;
}

/// Every call may block.
pub trait Binlog: Send + Sync {
    fn flavor(&self) -> Flavor;
    /// The body of a format description for this log's events without their checksums.
    fn format_description(&self) -> Vec<u8>;

    /// Finds a start. It is an error if the log does not hold everything after it, or contradicts its backup.
    fn locate_checked(&self, start: &Start) -> Result<Located>;

    fn locate(&self, start: &Start) -> Result<Point> {
        self.locate_checked(start).map(|located| located.point)
    }

    /// When the last few transactions before a point committed, oldest first. Empty if the log lacks them.
    fn commits_before(&self, point: &Point) -> Result<Vec<CommitTime>>;

    /// Hands over what the server logged before a point, since it started. That begins with a file, the first to lie
    /// `bytes` back or the oldest there is. Events over a mebibyte are cut short or left out.
    fn visit_before(&self, point: &Point, bytes: u64, sink: &mut dyn TransactionSink) -> Result<()>;

    /// Whether one server wrote both files, and has started anew between their beginnings.
    fn has_restarted(&self, earlier: &LogFile, later: &LogFile) -> Result<bool>;

    /// When the server began a file.
    fn file_time(&self, file: &LogFile) -> Result<Option<Timestamp>>;

    /// Finds a point that was reached in another copy of this log, or in this one before it grew.
    fn relocate(&self, point: &Point) -> Result<Point>;

    /// The point after the last whole transaction.
    fn last_point(&self) -> Result<Point>;

    /// What relays recorded of the servers that wrote the log between these points. Empty if there is no record.
    fn sources(&self, from: &Point, to: &Point) -> Vec<SourceRecord>;

    /// The one file that a user's name means.
    fn file(&self, typed: &str) -> Result<LogFile>;

    /// The stored size of the log from this point on.
    fn bytes_after(&self, point: &Point) -> u64;

    /// `from` is a point that this binlog gave. A gap or a fork is an error when the cursor gets there.
    fn open(&self, from: &Point) -> Result<Box<dyn Cursor>>;
}
