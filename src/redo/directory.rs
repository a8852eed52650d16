//! Finds one changefeed's range and files, even while it goes on writing and deleting.

use std::collections::{BTreeSet, HashSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::names::{self, Kind, Name};
use super::pack::{Flaw, Reader};
use super::scan::Observer;
use crate::error::{Code, Error, Remedy, Result};
use crate::model::{Range, Tso};
use crate::storage::{Object, Storage};

const MAX_META_BYTES: u64 = 64 << 10;
/// A live changefeed replaces its meta five times a second, so a listed one is often gone.
const META_TRIES: u32 = 50;

/// All the metas of one changefeed, combined.
#[derive(Clone, Debug)]
pub struct Meta {
    /// `keyspace/name`.
    pub changefeed: String,
    pub range: Range,
    pub version: i64,
    files: Vec<(String, Bytes)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogFile {
    pub object: Object,
    pub ts: u64,
    pub open: bool,
}

/// A changefeed's log, pinned to one range.
pub struct Log {
    pub storage: Storage,
    pub meta: Meta,
    pub row_files: Vec<LogFile>,
    pub ddl_files: Vec<LogFile>,
    /// The name of the marker that says the changefeed was removed.
    pub deleted_marker: Option<String>,
    advancing: bool,
}

struct Listing {
    changefeed: String,
    files: Vec<(Object, Kind)>,
    /// Files that are no log, but whose names show that there was one.
    remnants: Vec<String>,
}

impl Listing {
    async fn new(storage: &Storage, wanted: Option<&str>) -> Result<Self> {
        let (mut found, mut chosen, mut files) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        let mut remnants = Vec::new();
        for object in storage.list().await? {
            let (changefeed, kind) = match names::parse(&object.name) {
                Name::Redo { changefeed, kind } => (changefeed, kind),
                Name::Other => {
                    remnants.extend(names::original(&object.name).map(|_| object.name.clone()));
                    continue;
                }
                Name::Malformed => {
                    let cause = format!("{} looks like a redo file, but its name does not parse", object.name);
                    let next = "Give it back the name that TiCDC gave it, or move it out of the storage.";
                    return Err(Error::new(Code::LogDamaged, cause, next));
                }
            };
            let bare = changefeed.rsplit('/').next();
            let fits = wanted.is_none_or(|wanted| wanted == changefeed || Some(wanted) == bare);
            if kind != Kind::DeletedMarker {
                found.insert(changefeed.clone());
                chosen.extend(fits.then(|| changefeed.clone()));
            }
            if fits {
                // Only a marker can belong to another changefeed than the one that is chosen in the end.
                files.push((object, kind, (kind == Kind::DeletedMarker).then_some(changefeed)));
            }
        }
        let location = storage.location();
        match (chosen.len(), chosen.first(), wanted) {
            (1, Some(changefeed), _) => {
                let own =
                    files.into_iter().filter(|(_, _, owner)| owner.as_ref().is_none_or(|owner| owner == changefeed));
                Ok(Self {
                    changefeed: changefeed.clone(),
                    files: own.map(|(object, kind, _)| (object, kind)).collect(),
                    remnants,
                })
            }
            (0, _, Some(wanted)) if !found.is_empty() => {
                Err(choose(Code::LogNotFound, format!("{location} holds no changefeed '{wanted}'; it holds"), &found))
            }
            (0, ..) => Err(no_meta(storage)),
            _ => Err(choose(Code::LogAmbiguous, format!("{location} holds several changefeeds:"), &chosen)),
        }
    }

    fn check_remnants(&self, checkpoint: Tso) -> Result<()> {
        let base_name = |path: &'_ str| path.rsplit('/').next().unwrap_or_default().to_owned();
        let mut present = None;
        for remnant in &self.remnants {
            let original = names::original(remnant).unwrap_or_default();
            let Name::Redo { changefeed, kind: Kind::Log { ts, open, ddl } } = names::parse(original) else { continue };
            let is_needed = changefeed == self.changefeed && (open || ts > checkpoint.0 || ddl && ts == checkpoint.0);
            let present: &HashSet<String> =
                present.get_or_insert_with(|| self.files.iter().map(|(object, _)| base_name(&object.name)).collect());
            if is_needed && !present.contains(&base_name(original)) {
                return Err(Error::new(
                    Code::LogIncomplete,
                    format!("the log file {original} is missing, though {remnant} shows that it was there"),
                    "Unpack it, give it back its name, or copy it again from the changefeed's storage.",
                ));
            }
        }
        Ok(())
    }

    /// `None` if a listed meta has been replaced since, and none could be read.
    async fn meta(&self, storage: &Storage) -> Result<Option<Meta>> {
        let mut meta = Meta::empty(self.changefeed.clone());
        let mut vanished = false;
        for (object, _) in self.files.iter().filter(|(_, kind)| *kind == Kind::Meta) {
            match storage.read(&object.name, MAX_META_BYTES).await? {
                None => vanished = true,
                Some(bytes) if bytes.is_empty() => {}
                Some(bytes) => {
                    meta.add(&bytes)
                        .map_err(|flaw| damaged_meta(format!("{} does not decode: {flaw}", object.name)))?;
                    meta.files.push((object.name.clone(), bytes));
                }
            }
        }
        let Range { checkpoint, resolved } = meta.range;
        match (meta.files.is_empty(), vanished) {
            (true, true) => Ok(None),
            (true, false) => Err(no_meta(storage)),
            _ if resolved < checkpoint => {
                Err(damaged_meta(format!("the meta's resolved ts {resolved} is below its checkpoint {checkpoint}")))
            }
            _ => Ok(Some(meta)),
        }
    }
}

fn choose(code: Code, cause: String, changefeeds: &BTreeSet<String>) -> Error {
    let list = changefeeds.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
    let error = Error::new(code, format!("{cause} {list}"), "Choose one.");
    changefeeds.iter().take(20).fold(error, |error, name| {
        let json = serde_json::json!({ "changefeed": name });
        error.with_remedy(Remedy::new(format!("To use {name}"), "changefeed", Some(name), json))
    })
}

fn no_meta(storage: &Storage) -> Error {
    let location = storage.location();
    let is_absent = location.local_path().is_some_and(|path| matches!(path.try_exists(), Ok(false)));
    let why = if is_absent { ": the directory does not exist" } else { ", and no binlog" };
    Error::new(
        Code::LogNotFound,
        format!("no redo meta file found in {location}{why}"),
        "Give the changefeed's consistent.storage, a relay's directory or archive, or a folder of a server's binlogs. \
         A redo log without a meta has no point that is known to be consistent.",
    )
}

fn damaged_meta(cause: String) -> Error {
    Error::new(Code::LogDamaged, cause, "Copy the meta files again from the changefeed's storage.")
}

impl Meta {
    fn empty(changefeed: String) -> Self {
        Self { changefeed, range: Range { checkpoint: Tso(0), resolved: Tso(0) }, version: 0, files: Vec::new() }
    }

    pub async fn read(storage: &Storage, changefeed: Option<&str>) -> Result<Self> {
        for _ in 0..META_TRIES {
            if let Some(meta) = Listing::new(storage, changefeed).await?.meta(storage).await? {
                return Ok(meta);
            }
        }
        Err(changed("its meta was replaced each time before it could be read"))
    }

    fn add(&mut self, bytes: &[u8]) -> Result<(), Flaw> {
        let (mut checkpoint, mut resolved) = (None, None);
        Reader::new(bytes).map(|reader, key| {
            match key {
                b"checkpointTs" | b"checkPointTs" => checkpoint = Some(Tso(reader.unsigned()?)),
                b"resolvedTs" => resolved = Some(Tso(reader.unsigned()?)),
                b"version" => self.version = self.version.max(reader.signed()?),
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        self.range.checkpoint = self.range.checkpoint.max(checkpoint.ok_or("it has no checkpoint")?);
        self.range.resolved = self.range.resolved.max(resolved.ok_or("it has no resolved ts")?);
        Ok(())
    }

    /// The name and bytes of one meta file that states this range. It is made up only if no single one did.
    pub fn file(&self) -> (String, Bytes) {
        let states_it_all = |(_, bytes): &&(String, Bytes)| {
            let mut alone = Self::empty(String::new());
            alone.add(bytes).is_ok() && (alone.range, alone.version) == (self.range, self.version)
        };
        if let Some(file) = self.files.iter().find(states_it_all) {
            return file.clone();
        }
        let mut bytes = vec![0x83];
        let Range { checkpoint, resolved } = self.range;
        for (key, value) in
            [("checkpointTs", checkpoint.0), ("resolvedTs", resolved.0), ("version", self.version as u64)]
        {
            // Writing to a vector cannot fail.
            let _ = rmp::encode::write_str(&mut bytes, key);
            let _ = rmp::encode::write_uint(&mut bytes, value);
        }
        (self.files.first().map(|(name, _)| name.clone()).unwrap_or_default(), bytes.into())
    }
}

fn changed(cause: &str) -> Error {
    let next = "Pause the changefeed, or freeze a copy of its log, and try again.";
    Error::new(Code::LogChanged, format!("the changefeed is still running: {cause}"), next)
}

impl Log {
    /// The row files of a log that another replica has opened.
    pub fn of_rows(storage: Storage, changefeed: String, range: Range, row_files: Vec<LogFile>) -> Self {
        let meta = Meta { range, ..Meta::empty(changefeed) };
        Self { storage, meta, row_files, ddl_files: Vec::new(), deleted_marker: None, advancing: false }
    }

    /// Files up to a resolved ts are complete before a meta states it, and files are deleted only below a stated
    /// checkpoint. So the resolved ts is read before the files are listed, and the checkpoint after.
    pub async fn open(storage: Storage, changefeed: Option<&str>) -> Result<Self> {
        let before = Meta::read(&storage, changefeed).await?;
        let listing = Listing::new(&storage, Some(&before.changefeed)).await?;
        let mut meta = match listing.meta(&storage).await? {
            Some(meta) => meta,
            None => Meta::read(&storage, Some(&before.changefeed)).await?,
        };
        let advancing = meta.range != before.range;
        meta.range.resolved = before.range.resolved;
        let Range { checkpoint, resolved } = meta.range;
        if resolved < checkpoint {
            return Err(changed("its checkpoint passed the resolved ts while its files were listed"));
        }
        listing.check_remnants(checkpoint)?;
        let open: HashSet<&str> =
            listing.files.iter().filter_map(|(object, _)| object.name.strip_suffix(".tmp")).collect();
        let twins = listing.files.iter().filter(|(object, _)| open.contains(object.name.as_str()));
        let superseded: HashSet<String> = twins.map(|(object, _)| format!("{}.tmp", object.name)).collect();
        let mut log = Self { storage, meta, row_files: vec![], ddl_files: vec![], deleted_marker: None, advancing };
        for (object, kind) in listing.files {
            match kind {
                Kind::DeletedMarker => log.deleted_marker = Some(object.name),
                Kind::Log { .. } if superseded.contains(&object.name) => {}
                Kind::Log { ddl: true, ts, open } if open || ts >= checkpoint.0 => {
                    log.ddl_files.push(LogFile { object, ts, open });
                }
                Kind::Log { ddl: false, ts, open } if open || ts > checkpoint.0 => {
                    log.row_files.push(LogFile { object, ts, open });
                }
                _ => {}
            }
        }
        // The oldest first, since a live changefeed deletes those first.
        for files in [&mut log.row_files, &mut log.ddl_files] {
            files.sort_unstable_by(|a, b| (a.ts, &a.object.name).cmp(&(b.ts, &b.object.name)));
        }
        Ok(log)
    }

    pub fn files(&self) -> impl Iterator<Item = &LogFile> {
        self.ddl_files.iter().chain(&self.row_files)
    }

    pub fn bytes(&self) -> u64 {
        self.files().map(|file| file.object.size).sum()
    }

    /// Whether the changefeed has written a meta since the range was pinned.
    pub async fn is_advancing(&self) -> Result<bool> {
        for (name, bytes) in &self.meta.files {
            if self.storage.read(name, MAX_META_BYTES).await?.as_ref() != Some(bytes) {
                return Ok(true);
            }
        }
        Ok(self.advancing)
    }
}

impl Log {
    /// The refusal for a changefeed that was removed.
    pub fn removal(&self) -> Option<Error> {
        let cause = format!(
            "{} says that the changefeed was removed, so its files may be partly deleted",
            self.deleted_marker.as_ref()?
        );
        Some(Error::new(Code::LogIncomplete, cause, "Use a copy of the log from before the changefeed was removed."))
    }

    pub async fn warn_if_advancing(&self, observer: &impl Observer) -> Result<()> {
        if self.is_advancing().await? {
            let resolved = self.meta.range.resolved;
            observer.warn(format!(
            "the meta is still advancing past {resolved}, so the changefeed is running; stop it before recovering into its target"
        ));
        }
        Ok(())
    }
}
