//! `manifest.json`, which says all that a backup holds. It is written last, so a backup without one is not whole.
//!
//! The text ends in a checksum of all that comes before it. This is a stored format: new fields need defaults.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Code, Error, Result};
use crate::model::binlog::{BackupRecord, LogFile, Point, Start};
use crate::model::report::BackupSummary;
use crate::model::{Flavor, GtidSet, TableName};

const FORMAT: u32 = 1;
const BEFORE_CHECKSUM: &str = ",\"checksum\":\"";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub format: u32,
    pub id: String,
    /// The moment of the snapshot, by the source's clock.
    pub taken: Timestamp,
    pub position: BinlogPosition,
    pub source: Identity,
    #[serde(flatten)]
    pub definitions: Definitions,
    /// The definitions again, for the vendor's client.
    pub scripts: Vec<File>,
    /// What the source could not show, a line each.
    pub not_checked: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BinlogPosition {
    pub file: String,
    pub offset: u64,
    /// Empty if the source logs none.
    pub gtids: GtidSet,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    pub is_mariadb: bool,
    pub version: [u32; 3],
    pub address: String,
    /// Global variables, as `SHOW VARIABLES` gives them.
    pub settings: BTreeMap<String, String>,
}

impl Identity {
    /// Empty if the server has none of this name.
    pub fn setting(&self, name: &str) -> &str {
        self.settings.get(name).map_or("", String::as_str)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Definitions {
    pub schemas: Vec<Schema>,
    /// In the order of their names.
    pub tables: Vec<Table>,
    /// In an order in which they can be created.
    pub programs: Vec<Program>,
    pub accounts: Vec<Account>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Schema {
    pub name: String,
    pub collation: String,
    /// What follows the name in its CREATE DATABASE.
    pub options: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Table {
    pub name: TableName,
    pub create: Sql,
    pub nature: Nature,
    /// A sequence's next value and its round.
    pub next_value: Option<(String, String)>,
    /// Its history is backed up with it.
    pub is_versioned: bool,
    pub columns: Vec<Column>,
    /// The first column of the primary key, if the table can be read in ranges of it.
    pub key: Option<Key>,
    /// In key order.
    pub chunks: Vec<Chunk>,
    /// The primary key and the stored columns that are worked out from a TIMESTAMP, and so depend on the zone of the
    /// session that wrote the row. No statement can set them; this says what they have to come to.
    pub zoned: Option<Box<Table>>,
    /// In such a table, how many of the columns are the key.
    pub key_columns: usize,
    /// The server's guesses at its rows and bytes.
    #[serde(skip)]
    pub estimate: (u64, u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Nature {
    #[default]
    Transactional,
    /// A snapshot does not cover it, and a write to it cannot roll back.
    Plain,
    /// Its rows are in other tables or on another server.
    Hollow,
    Sequence,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub form: Form,
}

/// How a column is read and spelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    Number,
    /// As a double, since a server prints only six digits of a FLOAT.
    Real,
    /// A string of the bytes that the column stores, or a time.
    Bytes,
    /// An ENUM or a SET by its number.
    Members,
    /// A number that would mean something else as a string: a BIT, or an ENUM or SET with digits in its labels.
    Bits,
    /// A string that the server has to take for characters: a UUID or an address.
    Text,
    /// A MySQL document.
    Json,
    /// The server works it out. It is not in a chunk, and counts towards the digest.
    Derived,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub column: String,
    /// SQL with `{}` where the hexadecimal digits of a value belong. `None` for a number.
    pub literal: Option<String>,
}

/// One object of a backup.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct File {
    pub name: String,
    pub bytes: u64,
    pub checksum: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Chunk {
    #[serde(flatten)]
    pub file: File,
    #[serde(flatten)]
    pub range: KeyRange,
    pub rows: u64,
    /// The sum of its rows' hashes, which does not depend on their order.
    pub digest: String,
    pub text_bytes: u64,
    pub longest_row: u64,
}

/// SQL literals of the table's `key`. Several chunks can share one range.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyRange {
    pub from: Option<String>,
    pub below: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Program {
    /// FUNCTION, PROCEDURE, PACKAGE, PACKAGE BODY, VIEW, TRIGGER or EVENT.
    pub kind: String,
    pub name: TableName,
    /// A trigger's.
    pub table: Option<TableName>,
    /// In `character_set`.
    pub create: Sql,
    pub sql_mode: String,
    pub character_set: String,
    pub collation: String,
    pub schema_collation: Option<String>,
    pub time_zone: Option<String>,
    /// A view of something that is gone. No server would create it.
    pub is_broken: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    pub user: String,
    /// `None` for a role of MariaDB.
    pub host: Option<String>,
    pub create: Sql,
    pub grants: Vec<Sql>,
}

/// A statement, which need not be UTF-8. JSON has it as a string if it is, and as an array of bytes if not.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredSql", into = "StoredSql")]
pub struct Sql(pub Vec<u8>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StoredSql {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<Sql> for StoredSql {
    fn from(sql: Sql) -> Self {
        String::from_utf8(sql.0).map_or_else(|error| Self::Bytes(error.into_bytes()), Self::Text)
    }
}

impl From<StoredSql> for Sql {
    fn from(stored: StoredSql) -> Self {
        match stored {
            StoredSql::Text(text) => Self(text.into_bytes()),
            StoredSql::Bytes(bytes) => Self(bytes),
        }
    }
}

/// It can hold a password's hash.
impl std::fmt::Debug for Sql {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes of SQL", self.0.len())
    }
}

pub fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

impl File {
    pub fn of(name: String, bytes: &[u8]) -> Self {
        Self { name, bytes: bytes.len() as u64, checksum: checksum(bytes) }
    }
}

impl Table {
    pub fn rows(&self) -> u64 {
        self.chunks.iter().map(|chunk| chunk.rows).sum()
    }

    pub fn text_bytes(&self) -> u64 {
        self.chunks.iter().map(|chunk| chunk.text_bytes).sum()
    }

    pub fn digest(&self) -> u64 {
        self.chunks.iter().map(|chunk| u64::from_str_radix(&chunk.digest, 16).unwrap_or(0)).fold(0, u64::wrapping_add)
    }

    pub fn has_own_rows(&self) -> bool {
        matches!(self.nature, Nature::Transactional | Nature::Plain)
    }
}

impl Manifest {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = serde_json::to_vec(&Self { format: FORMAT, ..self.clone() }).map_err(Error::internal)?;
        bytes.pop();
        let checksum = checksum(&bytes);
        bytes.extend(format!("{BEFORE_CHECKSUM}{checksum}\"}}\n").bytes());
        Ok(bytes)
    }

    /// `path` is only for errors.
    pub fn parse(bytes: &[u8], path: &str) -> Result<Self> {
        let (content, ending) = bytes.split_at(memchr::memmem::rfind(bytes, BEFORE_CHECKSUM.as_bytes()).unwrap_or(0));
        if ending != format!("{BEFORE_CHECKSUM}{}\"}}\n", checksum(content)).as_bytes() {
            return Err(damaged(path, "does not have its checksum"));
        }
        // The parser's own words could quote a definition.
        let manifest = serde_json::from_slice::<Self>(bytes).ok().filter(|manifest| manifest.format == FORMAT);
        manifest.ok_or_else(|| {
            let cause = format!("{path} is not in format {FORMAT}, which this release reads");
            Error::new(Code::BackupUnusable, cause, "Use the release of Redoubt that wrote it, or a later one.")
        })
    }

    pub fn flavor(&self) -> Flavor {
        if self.source.is_mariadb { Flavor::MariaDb } else { Flavor::MySql }
    }

    pub fn files(&self) -> impl Iterator<Item = &File> {
        let tables = self.definitions.tables.iter().flat_map(|table| [table].into_iter().chain(table.zoned.as_deref()));
        self.scripts.iter().chain(tables.flat_map(|table| &table.chunks).map(|chunk| &chunk.file))
    }

    pub fn text_bytes(&self) -> u64 {
        self.definitions.tables.iter().map(Table::text_bytes).sum()
    }

    pub fn point(&self) -> Point {
        let BinlogPosition { file, offset, gtids } = self.position.clone();
        Point { gtids, file: LogFile { directory: String::new(), name: file }, offset, time: Some(self.taken) }
    }

    /// Where a replay begins that continues this backup.
    pub fn start(&self) -> Start {
        let BinlogPosition { file, offset, gtids } = self.position.clone();
        // The nodes of a Galera cluster share their id. MySQL's GTIDs tell servers apart by themselves.
        let has_own_id = self.source.is_mariadb && self.source.setting("wsrep_on") != "ON";
        let backup = BackupRecord {
            server_id: self.source.setting("server_id").parse().ok().filter(|_| has_own_id),
            finished_by: self.taken,
            finished: Timestamp::from_second(self.taken.as_second()).ok(),
            is_zone_known: true,
            server_version: Some(self.source.version.map(|number| number.to_string()).join(".")),
            ..BackupRecord::default()
        };
        Start {
            gtids: Some(gtids).filter(|gtids| !gtids.is_empty()),
            place: Some((file, offset)),
            backup: Some(backup),
        }
    }

    pub fn summary(&self) -> BackupSummary {
        BackupSummary {
            id: self.id.clone(),
            point: self.point(),
            source: self.source.address.clone(),
            tables: self.definitions.tables.len() as u64,
            rows: self.definitions.tables.iter().map(Table::rows).sum(),
            bytes: self.files().map(|file| file.bytes).sum(),
        }
    }
}

pub fn damaged(path: &str, how: &str) -> Error {
    let next = "Put the file back from another copy of the backup, or use another backup.";
    Error::new(Code::BackupDamaged, format!("{path} {how}"), next)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_or_cut_is_refused() {
        let table = Table { create: Sql(vec![b'x', 0xff]), chunks: vec![Chunk::default()], ..Table::default() };
        let definitions = Definitions { tables: vec![table], ..Definitions::default() };
        let bytes = Manifest { definitions: definitions.clone(), ..Manifest::default() }.to_bytes().unwrap();
        assert_eq!(Manifest::parse(&bytes, "m").unwrap().definitions, definitions);
        for at in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1 << (at % 8);
            assert!(Manifest::parse(&flipped, "m").is_err() && Manifest::parse(&bytes[..at], "m").is_err(), "{at}");
        }
    }
}
