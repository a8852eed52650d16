//! Asks an archive whether it holds local files, before they are removed. Nothing remembered counts as an answer.
//!
//! A purge on the command line may lack the archive's credentials. It then leaves its question in the directory, and the
//! running relay asks for it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::contents::Contents;
use super::{Archive, Marker, location};
use crate::error::{Code, Error, Result};
use crate::quota::KIB;
use crate::relay::directory::{Directory, Key, Stored, blocking};
use crate::relay::{backups, purge};
use crate::retry::Retry;
use crate::storage::Storage;

/// How much of a file's end is compared with ours. Any stretch holds times and offsets.
const COMPARED_BYTES: u64 = 64 * KIB;
/// How long a request to the archive is retried.
const PATIENCE: Duration = Duration::from_secs(5);
const QUESTION: &str = "redoubt.question";
const ANSWER: &str = "redoubt.answer";
const POLL: Duration = Duration::from_millis(200);
/// A question that lies for longer has no relay to take it.
const PICK_UP: Duration = Duration::from_secs(3);
const LONGEST_ANSWER: Duration = Duration::from_secs(120);

/// The form in which the archive must hold a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// As one object. A running relay makes that from the local file, so there is reason to wait for it.
    Whole,
    Any,
}

#[derive(Serialize, Deserialize)]
struct Question {
    id: String,
    /// The paths and sizes of the files, oldest first.
    files: Vec<(String, u64)>,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    id: String,
    held: Result<usize, String>,
}

/// The first local file that the archive has to hold, if some are past its retention and none of its backups needs them.
pub async fn owed_from(storage: &Storage, directory: &Directory, keep: Option<Duration>) -> Result<Option<Key>> {
    let own = directory.clone();
    let first_kept = blocking(move || {
        let listing = own.list()?;
        Ok(Some(purge::expired(&own, &listing, keep))
            .filter(|count| *count > 0)
            .and_then(|count| Some(listing.files.get(count)?.key.clone())))
    });
    let Some(first_kept) = first_kept.await? else { return Ok(None) };
    let needed = backups::in_storage(storage, &Default::default(), &CancellationToken::new()).await?;
    Ok(Some(needed.map_or(first_kept.clone(), |needed| needed.from.min(first_kept))))
}

/// How many of `files`, from the first on, the archive holds or is not owed. Its newest file never counts: the next run
/// compares it.
pub async fn held(
    storage: &Storage,
    directory: &Directory,
    files: &[Stored],
    form: Form,
    keep: Option<Duration>,
) -> Result<usize> {
    let (contents, owed_from) = (Contents::list(storage).await?, owed_from(storage, directory, keep).await?);
    let newest = contents.end().map(|(key, _)| key);
    for (count, file) in files.iter().enumerate().filter(|(_, file)| Some(&file.key) >= owed_from.as_ref()) {
        let is_waiting = contents
            .files
            .get(&file.key)
            .is_some_and(|archived| form == Form::Whole && archived.whole.is_none() && archived.length() == file.size);
        if is_waiting || Some(&file.key) >= newest.as_ref() || !holds(storage, &contents, directory, file).await? {
            return Ok(count);
        }
    }
    Ok(files.len())
}

/// Whether the archive has at least as many bytes of the file, and the same last ones.
pub async fn holds(storage: &Storage, contents: &Contents, directory: &Directory, file: &Stored) -> Result<bool> {
    let Stored { key, size, .. } = file;
    let objects = contents.files.get(key).map(|archived| archived.objects(key)).unwrap_or_default();
    let Some((object, place)) = objects.iter().rfind(|(_, place)| place.start < *size && *size <= place.end) else {
        return Ok(*size == 0);
    };
    let start = place.start.max(size.saturating_sub(COMPARED_BYTES));
    let theirs = storage.read_part(object, start - place.start..size - place.start).await?;
    let (directory, key, range) = (directory.clone(), key.clone(), start..*size);
    let is_same = theirs == blocking(move || directory.read_range(&key, range)).await?;
    if !is_same {
        // Either may be the damaged one, so neither replaces the other.
        tracing::warn!("{} differs from the archive's copy; remove the damaged one of the two", file.key);
    }
    Ok(is_same)
}

pub async fn open(uri: &SecretString, cancel: &CancellationToken) -> Result<Storage> {
    Storage::open(location(uri)?, Retry { cancel: cancel.clone(), ..Retry::within(PATIENCE) }).await
}

/// As `held`, for one who knows the archive only from the directory's marker.
pub async fn held_by_marked(marker: &Marker, directory: &Directory, files: &[Stored]) -> Result<usize> {
    if !marker.is_whole_uri && !marker.location.starts_with("file://") {
        return ask_relay(marker, directory, files).await;
    }
    let storage = open(&marker.location.as_str().into(), &CancellationToken::new()).await?;
    held(&storage, directory, files, Form::Any, marker.keep).await
}

async fn ask_relay(marker: &Marker, directory: &Directory, files: &[Stored]) -> Result<usize> {
    let id = uuid::Uuid::new_v4().to_string();
    let question = Question { id, files: files.iter().map(|file| (file.key.to_string(), file.size)).collect() };
    let directory = directory.clone();
    let answer = blocking(move || wait_for_answer(&directory, &question)).await?;
    let unanswered = || format!("no relay is running to ask {}; give its URI with --archive", marker.location);
    let held = answer.map_or_else(|| Err(unanswered()), |answer| answer.held);
    held.map(|held| held.min(files.len())).map_err(|cause| Error::new(Code::StorageUnavailable, cause, "Purge again."))
}

/// The caller excludes other purges, so there is one question at a time.
fn wait_for_answer(directory: &Directory, question: &Question) -> Result<Option<Answer>> {
    directory.write_json(QUESTION, question)?;
    let began = Instant::now();
    while began.elapsed() < if directory.path(QUESTION).exists() { PICK_UP } else { LONGEST_ANSWER } {
        if let Some(answer) = directory.read_json::<Answer>(ANSWER)?.filter(|answer| answer.id == question.id) {
            directory.remove(ANSWER)?;
            return Ok(Some(answer));
        }
        std::thread::sleep(POLL / 4);
    }
    directory.remove(QUESTION).map(|()| None)
}

impl Archive {
    /// As `held`. What the archive turns out to lack is uploaded again.
    pub async fn held(&self, files: &[Stored], form: Form) -> Result<usize> {
        let storage = self.storage(PATIENCE, &self.relay.handle.cancel).await?;
        let count =
            held(&storage, &self.relay.directory, files, form, self.relay.settings.retention.keep_archived).await?;
        if count < files.len() {
            self.is_doubted.store(true, Relaxed);
        }
        Ok(count)
    }

    /// Answers the questions of purges until `over`.
    pub async fn answer_purges(&self, over: &CancellationToken) {
        let answer = async {
            loop {
                if let Err(error) = self.answer_purge().await {
                    tracing::debug!("a purge is not answered: {}", error.cause);
                }
                tokio::time::sleep(POLL).await;
            }
        };
        over.run_until_cancelled(answer).await;
    }

    async fn answer_purge(&self) -> Result<()> {
        let question = self.relay.blocking(|relay| {
            let question = relay.directory.read_json::<Question>(QUESTION)?;
            question.map(|question| relay.directory.remove(QUESTION).map(|()| question)).transpose()
        });
        let Some(Question { id, files }) = question.await? else { return Ok(()) };
        let stored = |(path, size): &(String, u64)| {
            Some(Stored { key: Key::parse(path)?, size: *size, is_closed: true, checksum: None })
        };
        let files: Vec<Stored> = files.iter().map_while(stored).collect();
        let held = self.held(&files, Form::Any).await.map_err(|error| error.cause.clone());
        self.relay.blocking(move |relay| relay.directory.write_json(ANSWER, &Answer { id, held })).await
    }
}
