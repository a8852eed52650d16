//! The names and small files of a relay directory, which is laid out as DM's is, and of its archive. No I/O.
//!
//! ```text
//! server-uuid.index                 the sub-directories, oldest first
//! <identity>.000001/bin.000003      the source's files, with its names and offsets
//! <identity>.000001/relay.meta      DM's three keys; only a hint
//! <identity>.000001/redoubt.state   the durable end
//! <identity>.000001/redoubt.reached an end that the log once had, in an archive or after a loss
//! <identity>.000001/redoubt.source  the server's identity, zone and settings
//! <identity>.000002/redoubt.origin  how the sub-directory began
//! <identity>.000002/redoubt.break   this sub-directory does not continue the one before
//! ```
//!
//! In an archive the open file is a set of pieces, which may overlap and end anywhere. A whole file wins over them.

use std::fmt;
use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::event::{FIRST_EVENT, damaged};
use crate::error::{Code, Error, Result};
use crate::model::GtidSet;
use crate::model::source::SourceRecord;

pub const INDEX: &str = "server-uuid.index";
pub const META: &str = "relay.meta";
pub const STATE: &str = "redoubt.state";
/// A `State` that only says how far the log reaches at least, so a stale one hides nothing from a reader.
pub const REACHED: &str = "redoubt.reached";
pub const ORIGIN: &str = "redoubt.origin";
pub const BREAK: &str = "redoubt.break";
pub const SOURCE: &str = "redoubt.source";

/// Bounds `redoubt.source` where a setting is switched back and forth.
const MOST_PERIODS: usize = 1000;
const FORMAT: u32 = 1;
const PIECE: &str = ".part-";

/// A server epoch: one unbroken time with one server. Ordered oldest first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubDirectory {
    pub suffix: u32,
    /// MySQL's server UUID, or MariaDB's `<domain>-<server id>`.
    pub identity: String,
}

impl SubDirectory {
    pub fn parse(name: &str) -> Option<Self> {
        let (identity, digits) = name.split_once('.')?;
        let plain = !identity.is_empty() && identity.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let suffix = number(digits).filter(|_| plain && digits.len() == 6)?;
        Some(Self { suffix: suffix as u32, identity: identity.to_owned() })
    }
}

impl fmt::Display for SubDirectory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:06}", self.identity, self.suffix)
    }
}

/// The suffixes must rise by one from line to line.
pub fn parse_index(bytes: &[u8]) -> Result<Vec<SubDirectory>> {
    let wrong = |cause: String| {
        damaged(format!("{INDEX}: {cause}")).with_next_step("List the sub-directories in it, one a line, oldest first.")
    };
    let mut directories: Vec<SubDirectory> = Vec::new();
    let text = String::from_utf8_lossy(bytes);
    for (at, line) in text.lines().map(str::trim).enumerate().filter(|(_, line)| !line.is_empty()) {
        let directory = SubDirectory::parse(line)
            .ok_or_else(|| wrong(format!("line {} is not a name such as <server>.000001", at + 1)))?;
        if let Some(before) = directories.last().filter(|before| before.suffix + 1 != directory.suffix) {
            return Err(wrong(format!("{directory} does not follow {before}")));
        }
        directories.push(directory);
    }
    Ok(directories)
}

pub fn index_text(directories: &[SubDirectory]) -> String {
    directories.iter().map(|directory| format!("{directory}\n")).collect()
}

/// A binlog's name, `<base>.<number>`. Ordered by number, so that 1000000 follows 999999.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileName<'a> {
    pub number: u64,
    pub base: &'a str,
}

impl<'a> FileName<'a> {
    /// `None` for every other name, and for anything that is not a plain file name.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (base, digits) = name.rsplit_once('.')?;
        let plain = !base.is_empty() && !base.contains(|c: char| c == '/' || c == '\\' || c.is_control());
        Some(Self { number: number(digits).filter(|&number| plain && number > 0)?, base })
    }
}

impl fmt::Display for FileName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:06}", self.base, self.number)
    }
}

/// The name of an archive's piece of the file `name` that starts at `offset`.
pub fn piece_name(name: &str, offset: u64) -> String {
    format!("{name}{PIECE}{offset:020}")
}

pub fn parse_piece(name: &str) -> Option<(&str, u64)> {
    let (file, digits) = name.rsplit_once(PIECE)?;
    Some((file, number(digits).filter(|_| digits.len() == 20)?))
}

fn number(digits: &str) -> Option<u64> {
    digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))
}

/// `relay.meta`. DM lets it lag and point anywhere, so the files are the truth.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Meta {
    #[serde(rename = "binlog-name")]
    pub name: String,
    #[serde(rename = "binlog-pos")]
    pub position: u32,
    #[serde(rename = "binlog-gtid")]
    pub gtids: String,
}

impl Default for Meta {
    fn default() -> Self {
        Self { name: String::new(), position: FIRST_EVENT as u32, gtids: String::new() }
    }
}

impl Meta {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        toml::from_str(&String::from_utf8_lossy(bytes)).map_err(|error| unreadable(META, error.message()))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        toml::to_string(self).unwrap_or_default().into_bytes()
    }
}

/// `redoubt.state`: everything up to here is whole groups, on disk. Readers take nothing after it. The default,
/// which names no file, says that nothing is durable yet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub file: String,
    pub offset: u64,
    /// The CRC32 of the file up to `offset`, if its events have no checksums.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<u32>,
}

impl State {
    pub fn at(file: &str, offset: u64) -> Self {
        Self { file: file.to_owned(), offset, checksum: None }
    }

    /// Ordered as the log is.
    pub fn place(&self) -> (u64, u64) {
        (FileName::parse(&self.file).map_or(0, |name| name.number), self.offset)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        from_json(STATE, bytes)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        to_json(self)
    }
}

/// `redoubt.origin`: how a sub-directory began. An archive has it too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// The first file to fetch.
    pub file: String,
    /// The GTIDs that were held or given up by then. The first file's own state can be older.
    pub gtids: GtidSet,
    /// Our relay asked the server, and it had committed all that the earlier sub-directories hold.
    pub checked: bool,
    /// The earlier sub-directories had ended by then. The server may have begun its files long before.
    pub opened: Option<Timestamp>,
}

impl Origin {
    /// For a sub-directory that is opened or taken over now.
    pub fn new(file: String, gtids: GtidSet) -> Self {
        Self { file, gtids, checked: false, opened: Some(Timestamp::now()) }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        from_json(ORIGIN, bytes)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        to_json(self)
    }
}

/// `redoubt.break`: no recovery may go from an earlier sub-directory into this one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Break {
    pub reason: String,
    /// The transactions that were never fetched, if they are known.
    pub skipped: Option<GtidSet>,
    /// For people: from the first that the source said was missing to the last. Empty if it did not say.
    #[serde(default)]
    pub extent: String,
}

impl Break {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        from_json(BREAK, bytes)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        to_json(self)
    }
}

/// `redoubt.source`: what the server said of itself, oldest first. An archive has it too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sources {
    periods: Vec<Period>,
}

/// The numbers of the files that may have been written under one record. Periods overlap where a change was not seen as
/// it happened.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Period {
    first_file: u64,
    /// `None` while it lasts.
    last_file: Option<u64>,
    source: SourceRecord,
}

impl Sources {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        from_json(SOURCE, bytes)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        to_json(self)
    }

    /// `unseen` reaches from the file in which the server was last seen to the one that it writes now.
    pub fn observe(&mut self, source: &SourceRecord, unseen: RangeInclusive<u64>) {
        // A change between files is taken for a restart, which ended the one and began the other.
        let restart = u64::from(unseen.start() < unseen.end());
        let first_file = match self.periods.last_mut() {
            Some(last) if last.source == *source => return,
            Some(last) => {
                last.last_file = Some(unseen.end() - restart);
                unseen.start() + restart
            }
            None => 0,
        };
        self.periods.push(Period { first_file, last_file: None, source: source.clone() });
        self.periods.drain(..self.periods.len().saturating_sub(MOST_PERIODS));
    }

    /// The records under which the file with this number may have been written.
    pub fn of_file(&self, number: u64) -> impl Iterator<Item = &SourceRecord> {
        let covers =
            move |period: &&Period| (period.first_file..=period.last_file.unwrap_or(u64::MAX)).contains(&number);
        self.periods.iter().filter(covers).map(|period| &period.source)
    }
}

#[derive(Serialize, Deserialize)]
struct Numbered<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

pub(super) fn to_json(content: &impl Serialize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec(&Numbered { format: FORMAT, content }).unwrap_or_default();
    bytes.push(b'\n');
    bytes
}

pub(super) fn from_json<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T> {
    let any: Numbered<serde_json::Value> = serde_json::from_slice(bytes).map_err(|error| unreadable(name, error))?;
    if any.format != FORMAT {
        let cause = format!("{name} has format {}, and this version reads format {FORMAT}", any.format);
        let next_step = "Use the version of Redoubt that wrote it, or a newer one.";
        return Err(Error::new(Code::LogUnsupported, cause, next_step));
    }
    serde_json::from_value(any.content).map_err(|error| unreadable(name, error))
}

fn unreadable(name: &str, cause: impl fmt::Display) -> Error {
    damaged(format!("{name} does not parse: {cause}")).with_next_step("Restore it from another copy of the directory.")
}
