//! Lists, checks and deletes the backups of a storage.

use super::{Context, LogRequest};
use crate::backup::catalogue::Catalogue;
use crate::error::{Class, Code, Error, Result};
use crate::model::report::BackupSummary;
use crate::model::snapshot::Phase;
use crate::retry::Retry;
use crate::storage::{Location, Storage};

pub struct ListedBackup {
    /// Only its id and its size, if it has no manifest that can be read.
    pub summary: BackupSummary,
    pub is_finished: bool,
    pub damage: Option<Error>,
}

async fn open(request: &LogRequest, context: &Context) -> Result<Catalogue> {
    let retry = Retry { cancel: context.cancel.clone(), ..Retry::within(request.retry_deadline) };
    Catalogue::open(Storage::open(Location::parse(&request.storage)?, retry).await?).await
}

async fn look_at(catalogue: &Catalogue, id: &str, reads_all: bool, context: &Context) -> Result<ListedBackup> {
    let mut summary = BackupSummary { id: id.to_owned(), bytes: catalogue.bytes(id), ..BackupSummary::default() };
    let checking = async {
        let manifest = catalogue.manifest(id).await?;
        summary = manifest.summary();
        match reads_all {
            true => catalogue.check(&manifest, &|bytes| context.progress.read(bytes, 0)).await,
            false => catalogue.check_sizes(&manifest),
        }
    };
    match checking.await {
        Err(error) if error.code.class() == Class::Retryable || error.code == Code::StorageDenied => Err(error),
        checked => Ok(ListedBackup { summary, is_finished: catalogue.is_finished(id), damage: checked.err() }),
    }
}

/// Newest first: the one that is named, or all. With `reads_all` every file is read, and otherwise only looked for.
pub async fn list_backups(
    request: &LogRequest,
    only: Option<&str>,
    reads_all: bool,
    context: &Context,
) -> Result<Vec<ListedBackup>> {
    let (catalogue, mut listed) = (open(request, context).await?, Vec::new());
    only.map(|id| catalogue.find(id)).transpose()?;
    let ids = Vec::from_iter(catalogue.ids().rev().filter(|id| only.is_none_or(|only| only == *id)));
    let bytes = ids.iter().map(|id| catalogue.bytes(id)).sum();
    context.progress.enter(Phase::Reading, bytes);
    context.progress.expect_bytes(bytes);
    for id in ids {
        listed.push(look_at(&catalogue, id, reads_all, context).await?);
    }
    Ok(listed)
}

/// The last whole backup goes only with `even_if_last`.
pub async fn delete_backup(request: &LogRequest, id: &str, even_if_last: bool, context: &Context) -> Result<()> {
    let catalogue = open(request, context).await?;
    catalogue.find(id)?;
    let mut may_go = even_if_last || look_at(&catalogue, id, false, context).await?.damage.is_some();
    for other in catalogue.finished().into_iter().rev().filter(|other| *other != id) {
        may_go = may_go || look_at(&catalogue, other, true, context).await?.damage.is_none();
    }
    if !may_go {
        let remedy =
            crate::error::Remedy::new("To delete it all the same", "last", None, serde_json::json!({ "last": true }));
        let cause = format!("{id} is the last whole backup in {}", catalogue.storage.location());
        return Err(Error::new(Code::NeedsInput, cause, "Take another backup first.").with_remedy(remedy));
    }
    catalogue.delete(id).await
}
