//! Keeps retention and purges away from the binlogs that a backup in the same place needs.

use tokio_util::sync::CancellationToken;

use super::directory::{Directory, Key};
use crate::backup::FOLDER;
use crate::backup::catalogue::OldestNeeded;
use crate::error::Result;
use crate::quota::{MIN_JOB_QUOTA, Quota};
use crate::resources::Resources;
use crate::retry::Retry;
use crate::storage::{Location, Storage};

/// The oldest file that has to stay, and why.
pub struct Needed {
    pub from: Key,
    pub reason: String,
}

pub async fn in_storage(storage: &Storage, known: &OldestNeeded, cancel: &CancellationToken) -> Result<Option<Needed>> {
    let resources = Resources::new(Quota::new(MIN_JOB_QUOTA), cancel);
    let found = known.find(storage, &resources).await;
    resources.close().await;
    Ok(found?.and_then(|(id, file)| {
        let from = Key::parse(&format!("{}/{}", file.directory, file.name))?;
        Some(Needed { from, reason: format!("the backup {id} needs them; they go once it is deleted") })
    }))
}

/// It reads the log as a recovery does, so call it before readers are locked out.
pub async fn in_directory(
    directory: &Directory,
    known: &OldestNeeded,
    cancel: &CancellationToken,
) -> Result<Option<Needed>> {
    if !directory.root().join(FOLDER).is_dir() {
        return Ok(None);
    }
    let retry = Retry { cancel: cancel.clone(), ..Retry::within(Default::default()) };
    in_storage(&Storage::open(Location::of_directory(directory.root()), retry).await?, known, cancel).await
}
