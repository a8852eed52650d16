//! The backups in one storage: listing, reading, checking and deleting them, and the log that they need.
//!
//! An id begins with the time, so ids sort from old to new.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::FOLDER;
use super::manifest::{File, Identity, Manifest, checksum, damaged};
use crate::binlog::Log;
use crate::error::{Class, Code, Error, Result};
use crate::model::binlog::{Binlog, LogFile};
use crate::model::source::SourceRecord;
use crate::model::{Flavor, Gtid, GtidSet};
use crate::quota::{GIB, MIB};
use crate::resources::Resources;
use crate::storage::{Object, Storage};

const MANIFEST: &str = "manifest.json";
const DRILL: &str = "backups/drill.json";
const REQUESTS_AT_ONCE: usize = 4;
const PIECE_BYTES: u64 = 2 * MIB;

pub struct Catalogue {
    pub storage: Storage,
    /// The sizes of each backup's objects, by its id and their names.
    backups: BTreeMap<String, BTreeMap<String, u64>>,
}

/// How the last drill went. It is stored as JSON, so new fields need defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Drill {
    pub ended: Timestamp,
    pub seconds: f64,
    pub backup: String,
    /// Of the backup's rows as text, and of the log after it.
    pub bytes: u64,
    pub error: Option<Error>,
}

pub fn new_id() -> String {
    format!("{}-{:.4}", Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ"), uuid::Uuid::new_v4().to_string())
}

/// When a backup was begun, by the clock of the machine that took it.
pub fn begun(id: &str) -> Option<Timestamp> {
    id.split_once('-')?.0.parse().ok()
}

pub fn path(id: &str, name: &str) -> String {
    format!("{FOLDER}{id}/{name}")
}

impl Catalogue {
    /// `objects` is the storage's listing.
    pub fn new(storage: Storage, objects: &[Object]) -> Self {
        let mut backups: BTreeMap<String, BTreeMap<String, u64>> = BTreeMap::new();
        for Object { name, size } in objects {
            let place = name.strip_prefix(FOLDER).and_then(|rest| rest.split_once('/'));
            if let Some((id, name)) = place.filter(|(id, _)| begun(id).is_some()) {
                backups.entry(id.to_owned()).or_default().insert(name.to_owned(), *size);
            }
        }
        Self { storage, backups }
    }

    pub async fn open(storage: Storage) -> Result<Self> {
        let objects = storage.list().await?;
        Ok(Self::new(storage, &objects))
    }

    /// Oldest first, also those without a manifest.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.backups.keys().map(String::as_str)
    }

    /// Those that have a manifest, oldest first.
    pub fn finished(&self) -> Vec<&str> {
        self.ids().filter(|id| self.is_finished(id)).collect()
    }

    pub fn is_finished(&self, id: &str) -> bool {
        self.backups.get(id).is_some_and(|files| files.contains_key(MANIFEST))
    }

    pub fn bytes(&self, id: &str) -> u64 {
        self.backups.get(id).map_or(0, |files| files.values().sum())
    }

    /// Refuses an id that the storage does not have. The error does not repeat it, since it could be anything.
    pub fn find(&self, id: &str) -> Result<()> {
        let unknown = || Error::invalid("backup", format_args!("{} has no backup of that id", self.storage.location()));
        self.backups
            .get(id)
            .map(drop)
            .ok_or_else(|| unknown().with_next_step("List the backups, and give an id whole."))
    }

    pub async fn manifest(&self, id: &str) -> Result<Manifest> {
        self.find(id)?;
        let path = path(id, MANIFEST);
        let Some(bytes) = self.storage.read(&path, GIB).await? else {
            let cause = format!("the backup {id} has no {MANIFEST}: it is still being taken, or was never finished");
            return Err(Error::new(Code::BackupDamaged, cause, "Use another backup."));
        };
        let manifest = Manifest::parse(&bytes, &path)?;
        if manifest.id == id { Ok(manifest) } else { Err(damaged(&path, "is that of another backup")) }
    }

    /// Finds missing and cut files without reading any.
    pub fn check_sizes(&self, manifest: &Manifest) -> Result<()> {
        let sizes = self.backups.get(&manifest.id);
        let mut flaws = manifest.files().filter_map(|file| match sizes.and_then(|sizes| sizes.get(&file.name)) {
            Some(size) if *size == file.bytes => None,
            Some(size) => Some((file, format!("has {size} bytes, and should have {}", file.bytes))),
            None => Some((file, "is missing".to_owned())),
        });
        flaws.next().map_or(Ok(()), |(file, how)| Err(flaw(manifest, file, &how)))
    }

    /// Reads every file. `read` is told the size of each piece.
    pub async fn check(&self, manifest: &Manifest, read: &(dyn Fn(u64) + Sync)) -> Result<()> {
        self.check_sizes(manifest)?;
        let check = async |file: &File| {
            let (object, mut hash) = (Object { name: path(&manifest.id, &file.name), size: file.bytes }, Xxh3::new());
            for start in (0..file.bytes).step_by(PIECE_BYTES as usize) {
                let piece = self.storage.read_part(&object, start..file.bytes.min(start + PIECE_BYTES)).await?;
                hash.update(&piece);
                read(piece.len() as u64);
            }
            let is_whole = format!("{:016x}", hash.digest()) == file.checksum;
            if is_whole { Ok(()) } else { Err(flaw(manifest, file, "does not have its checksum")) }
        };
        let checks = Vec::from_iter(manifest.files().map(check));
        stream::iter(checks).buffered(REQUESTS_AT_ONCE).try_collect().await
    }

    pub async fn read(&self, manifest: &Manifest, file: &File) -> Result<Bytes> {
        match self.storage.read(&path(&manifest.id, &file.name), file.bytes).await? {
            Some(bytes) if checksum(&bytes) == file.checksum => Ok(bytes),
            Some(_) => Err(flaw(manifest, file, "does not have its checksum")),
            None => Err(flaw(manifest, file, "is missing")),
        }
    }

    pub async fn finish(storage: &Storage, manifest: &Manifest) -> Result<()> {
        storage.put(&path(&manifest.id, MANIFEST), manifest.to_bytes()?.into()).await
    }

    /// The manifest goes first, so what is left of a backup never passes for a whole one.
    pub async fn delete(&self, id: &str) -> Result<()> {
        self.storage.delete(&path(id, MANIFEST)).await?;
        let paths = Vec::from_iter(self.backups.get(id).into_iter().flatten().map(|(name, _)| path(id, name)));
        let deletes = Vec::from_iter(paths.iter().map(|path| self.storage.delete(path)));
        stream::iter(deletes).buffer_unordered(4 * REQUESTS_AT_ONCE).try_collect::<()>().await?;
        if let Some(root) = self.storage.location().local_path() {
            // It stays if another process has just put something there.
            let _ = tokio::fs::remove_dir(root.join(path(id, ""))).await;
        }
        Ok(())
    }

    /// A record that does not parse is as good as none.
    pub async fn last_drill(&self) -> Result<Option<Drill>> {
        Ok(self.storage.read(DRILL, MIB).await?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    pub async fn record_drill(storage: &Storage, drill: &Drill) -> Result<()> {
        storage.put(DRILL, serde_json::to_vec(drill).map_err(Error::internal)?.into()).await
    }
}

fn flaw(manifest: &Manifest, file: &File, how: &str) -> Error {
    let mut tables = manifest.definitions.tables.iter();
    let table = tables.find(|table| table.chunks.iter().any(|chunk| chunk.file.name == file.name));
    let rows = table.map(|table| format!(", which has rows of {},", table.name)).unwrap_or_default();
    damaged(&format!("{}{rows}", path(&manifest.id, &file.name)), how)
}

impl Identity {
    /// Whether this server, with these GTIDs, can be the log's, its replica or its successor. Blocks.
    pub fn may_continue(&self, gtids: &GtidSet, log: &Log) -> bool {
        let Ok(end) = log.end() else { return true };
        let is_same = |last: &SourceRecord| match &*last.server_uuid {
            "" => last.server_id.to_string() == self.setting("server_id"),
            uuid => uuid == self.setting("server_uuid"),
        };
        // MariaDB lists its last GTID for each domain and server.
        let has_writer = |gtid: Gtid| {
            let writer = gtid.to_string().trim_end_matches(|c: char| c.is_ascii_digit()).to_owned();
            self.setting("gtid_binlog_state").split(',').any(|own| own.starts_with(&writer))
        };
        self.is_mariadb == (log.flavor() == Flavor::MariaDb)
            && (log.sources(&end, &end).last().is_none_or(is_same)
                || end.gtids.domains().any(has_writer)
                || end.gtids.ranges().any(|(origin, _)| gtids.ranges().any(|(own, _)| own == origin)))
    }
}

/// Finds the oldest binlog that a backup in the same storage needs, and remembers it for as long as the backups stay.
#[derive(Default)]
pub struct OldestNeeded(tokio::sync::Mutex<(Vec<String>, Option<FirstBinlog>)>);

/// A backup's id, and the first binlog that it needs.
type FirstBinlog = (String, LogFile);

impl OldestNeeded {
    /// A backup that the log does not continue needs none of it.
    pub async fn find(&self, storage: &Storage, resources: &Resources) -> Result<Option<FirstBinlog>> {
        let objects = storage.list().await?;
        let catalogue = Catalogue::new(storage.clone(), &objects);
        let (ids, mut known) = (catalogue.finished(), self.0.lock().await);
        if ids.is_empty() || known.0 == ids && known.1.is_some() {
            return Ok(known.1.clone().filter(|_| !ids.is_empty()));
        }
        let Some(log) = Log::detect(storage, &objects, resources, Arc::new(drop)).await? else { return Ok(None) };
        *known = (ids.iter().map(|id| id.to_string()).collect(), None);
        for id in ids {
            let locating = async {
                let (log, start) = (log.clone(), catalogue.manifest(id).await?.start());
                resources.blocking(move || log.locate(&start)).await
            };
            match locating.await {
                Ok(point) => return Ok(Some(known.1.insert((id.to_owned(), point.file)).clone())),
                Err(error) if error.code.class() == Class::Retryable || error.code == Code::StorageDenied => {
                    return Err(error);
                }
                Err(_) => {}
            }
        }
        Ok(None)
    }
}
