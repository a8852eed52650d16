//! The SQL scripts of a dump, in the order in which they have to run.

use std::io::{self, Read};
use std::path::Path;

use secrecy::{ExposeSecret, SecretString};

use super::directory::bare;
use super::{Flaw, Stream, open_place, unpacked};
use crate::error::{Error, Result};
use crate::model::binlog::Query;
use crate::resources::Resources;
use crate::retry::Retry;
use crate::sql::{self, Script};
use crate::storage::{Location, Object, Storage};

const FIELD: &str = "from_backup";
/// The endings of mydumper's files, in their order. One with none of these holds rows, which come third.
const ENDINGS: [(&str, u8); 6] = [
    ("-schema-create.sql", 0),
    ("-schema-sequence.sql", 1),
    ("-schema.sql", 2),
    ("-schema-post.sql", 4),
    ("-schema-view.sql", 5),
    ("-schema-triggers.sql", 6),
];
/// A statement is read, waits in a channel, and is on its way twice on each of four connections.
const COPIES_OF_A_STATEMENT: u64 = 8;

pub struct Scripts {
    storage: Storage,
    files: Vec<Object>,
    is_mydumper: bool,
}

/// Takes a statement, and the schema that its file implies.
pub type Visitor<'a> = dyn FnMut(Vec<u8>, Option<&str>) -> Result<()> + 'a;

impl Scripts {
    /// `place` is a storage URI or a path, of a file or of a directory.
    pub async fn open(place: &SecretString, retry: Retry) -> Result<Self> {
        let path = match place.expose_secret().contains("://") {
            true => Location::parse_field(FIELD, place)?.local_path().map(Path::to_owned),
            false => Some(place.expose_secret().into()),
        };
        let (storage, mut files) = match path.and_then(|path| std::path::absolute(path).ok()) {
            Some(path) if path.is_file() => {
                let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                let storage = Storage::open(Location::of_directory(path.parent().unwrap_or(&path)), retry).await?;
                (storage, vec![Object { name, size: 0 }])
            }
            Some(path) => {
                let storage = Storage::open(Location::of_directory(&path), retry).await?;
                let files = storage.list().await?;
                (storage, files)
            }
            None => {
                let (storage, mut files, named) = open_place(FIELD, place, retry).await?;
                files.retain(|file| named.as_ref().is_none_or(|named| *named == file.name));
                (storage, files)
            }
        };
        let is_mydumper = files.len() > 1 && files.iter().any(|file| bare(&file.name) == "metadata");
        if files.len() > 1 {
            files.retain(|file| !file.name.contains('/') && bare(&file.name).ends_with(".sql"));
        }
        if files.is_empty() || files.len() > 1 && !is_mydumper || super::directory::is_summary(&files[0].name) {
            let error = Error::invalid(
                FIELD,
                "it is neither a dump of mysqldump or mariadb-dump, nor mydumper's whole directory",
            );
            return Err(error
                .with_next_step("Name one of those. Restore a physical backup with its own tool, and apply the log."));
        }
        files.sort_by_key(|file| {
            ENDINGS.iter().find(|(ending, _)| bare(&file.name).ends_with(ending)).map_or(3, |(_, rank)| *rank)
        });
        Ok(Self { storage, files, is_mydumper })
    }

    /// Blocks.
    pub fn each_statement(&self, resources: &Resources, visit: &mut Visitor<'_>) -> Result<()> {
        let (quota, mut schemas) = (&resources.quota, Vec::<(String, String)>::new());
        let longest = quota.limit() / COPIES_OF_A_STATEMENT;
        for file in &self.files {
            let flaw = |error: io::Error| match error.kind() {
                io::ErrorKind::OutOfMemory => quota.too_small("a statement of the dump", 2 * quota.limit()),
                _ => Flaw::from(error).of(FIELD, &file.name),
            };
            let downloads = self.storage.download(vec![file.clone()], quota, resources.budget.window)?;
            let (_, download) = downloads.next().ok_or_else(|| flaw(io::ErrorKind::NotFound.into()))?;
            let text = unpacked(Box::new(Stream(download)) as Box<dyn Read>).map_err(flaw)?.0;
            let mut script = Script::new(text, self.is_mydumper, longest);
            // mydumper names a file after its schema, or after a stand-in for that.
            let (name, creates) = (bare(&file.name), bare(&file.name).strip_suffix(ENDINGS[0].0));
            let is_own = |stem: &str| {
                name.strip_prefix(stem).is_some_and(|rest| rest.starts_with('.') || rest.starts_with("-schema"))
            };
            let mut implied = schemas
                .iter()
                .filter(|(stem, _)| is_own(stem))
                .max_by_key(|(stem, _)| stem.len())
                .map(|(_, schema)| schema.clone());
            while let Some(sql) = script.next().map_err(flaw)? {
                resources.check()?;
                if let Some(stem) = creates.filter(|_| self.is_mydumper) {
                    let names = sql::classify(&Query { sql: sql.clone(), ..Query::default() }).names();
                    schemas.extend(names.into_iter().map(|name| (stem.to_owned(), name.schema)));
                    implied = None;
                }
                if !self.is_mydumper && !sql.starts_with(b"/*") && !sql.starts_with(b"SET") {
                    // A dump that creates its schemas also has a USE for each.
                    implied = script.named_schema.take().filter(|name| {
                        !name.is_empty() && !sql.starts_with(b"CREATE DATABASE") && !sql.starts_with(b"USE")
                    });
                }
                visit(sql, implied.take().as_deref())?;
            }
        }
        Ok(())
    }
}
