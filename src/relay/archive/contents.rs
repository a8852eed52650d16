//! What an archive holds, as told by the names of its objects.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::binlog::checksums;
use crate::binlog::layout::{
    BREAK, INDEX, ORIGIN, REACHED, SOURCE, SubDirectory, parse_index, parse_piece, piece_name,
};
use crate::error::{Code, Error, Result};
use crate::quota::MIB;
use crate::relay::directory::Key;
use crate::storage::{Object, Storage};

/// Names the directory that last wrote the archive.
pub const OWNER: &str = "redoubt.owner";
/// What a sub-directory has in an archive besides binlogs.
pub const NOTES: [&str; 3] = [ORIGIN, BREAK, SOURCE];
pub const LARGEST_NOTE: u64 = 4 * MIB;
/// Also the most that is moved at a time.
pub const LARGEST_PIECE: u64 = 8 * MIB;

#[derive(Clone, Default)]
pub struct Contents {
    pub index: Vec<SubDirectory>,
    pub files: BTreeMap<Key, Archived>,
    /// The names of the small files in its sub-directories.
    pub notes: BTreeSet<String>,
}

#[derive(Clone, Default)]
pub struct Archived {
    /// The size of the file as one object.
    pub whole: Option<u64>,
    /// Sizes by offset.
    pub pieces: BTreeMap<u64, u64>,
}

impl Contents {
    pub async fn list(storage: &Storage) -> Result<Self> {
        let (mut contents, mut stranger) = (Self::default(), None);
        let objects = storage.list().await?;
        let is_marked = objects.iter().any(|object| object.name == OWNER);
        for Object { name, size } in objects {
            let piece = parse_piece(&name).and_then(|(file, offset)| Some((Key::parse(file)?, offset)));
            let last_part = name.rsplit('/').next().unwrap_or_default();
            // A store that is a directory keeps an unfinished object under a name with a dot.
            if name == OWNER || last_part.starts_with('.') || name.starts_with(crate::backup::FOLDER) {
                continue;
            } else if NOTES.contains(&last_part) || last_part == REACHED || checksums::is_file_name(last_part) {
                contents.notes.insert(name);
                continue;
            } else if let Some((key, offset)) = piece {
                contents.files.entry(key).or_default().pieces.insert(offset, size);
            } else if let Some(key) = Key::parse(&name) {
                contents.files.entry(key).or_default().whole = Some(size);
            }
            stranger.get_or_insert(name);
        }
        // A relay's archive that has lost its index is still one.
        let stranger = stranger.filter(|_| !is_marked && contents.notes.is_empty());
        match (storage.read(INDEX, LARGEST_NOTE).await?, stranger) {
            (Some(index), _) => contents.index = parse_index(&index)?,
            (None, Some(name)) => return Err(foreign(storage, format_args!("it holds {name} and no {INDEX}"))),
            (None, None) => {}
        }
        Ok(contents)
    }

    /// The newest file and its length.
    pub fn end(&self) -> Option<(Key, u64)> {
        self.files.last_key_value().map(|(key, archived)| (key.clone(), archived.length()))
    }
}

impl Archived {
    /// How much of the file is there without a hole.
    pub fn length(&self) -> u64 {
        let extend = |end: u64, (&start, &size): (&u64, &u64)| if start <= end { end.max(start + size) } else { end };
        self.whole.unwrap_or_else(|| self.pieces.iter().fold(0, extend))
    }

    /// The objects that make up the file, each with its place in it, in order.
    pub fn objects(&self, key: &Key) -> Vec<(Object, Range<u64>)> {
        if let Some(size) = self.whole {
            return vec![(Object { name: key.to_string(), size }, 0..size)];
        }
        let piece = |(&start, &size)| (Object { name: piece_name(&key.to_string(), start), size }, start..start + size);
        self.pieces.range(..self.length()).map(piece).collect()
    }
}

pub fn foreign(storage: &Storage, how: impl std::fmt::Display) -> Error {
    Error::new(
        Code::SourceDiverged,
        format!("the archive {} is not this relay's: {how}", storage.location()),
        "Nothing in it was changed. Give each relay a prefix of its own.",
    )
    .in_field("archive")
}
