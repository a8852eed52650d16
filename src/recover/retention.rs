//! Deletes the backups that no restore within a window needs.
//!
//! The newest backup that is older than the window is the one that its start is restored from. Those before it go, and only
//! once it has been read through and the log is found to continue it. A relay then lets go of their part of the log.

use std::time::Duration;

use jiff::Timestamp;

use super::restore::plan::{Holdings, Planner};
use super::{Context, LogRequest};
use crate::backup::catalogue;
use crate::error::{Class, Result};
use crate::model::options::Options;
use crate::replay::progress::Progress;
use crate::resources::Resources;
use crate::target::Spelling;

/// An unfinished backup that is younger than this may still be written.
const LONGEST_BACKUP: Duration = Duration::from_secs(48 * 3600);

pub async fn apply(keep: Duration, request: &LogRequest, context: &Context, resources: &Resources) -> Result<()> {
    let unseen = Context { progress: Progress::new(context.progress.quota().clone()), ..context.clone() };
    let holdings = Holdings::open(request, false, &unseen, resources).await?;
    let catalogue = &holdings.catalogue;
    let is_older = |id: &str, age| {
        catalogue::begun(id).zip(Timestamp::now().checked_sub(age).ok()).is_some_and(|(begun, limit)| begun < limit)
    };
    let mut due =
        Vec::from_iter(catalogue.ids().filter(|id| !catalogue.is_finished(id) && is_older(id, LONGEST_BACKUP)));
    let mut old = Vec::from_iter(catalogue.finished().into_iter().filter(|id| is_older(id, keep)));
    let planner = Planner {
        holdings: &holdings,
        options: &Options::default(),
        context: &unseen,
        resources,
        spelling: Spelling::Exact,
    };
    while let Some(first_kept) = old.pop().filter(|_| !old.is_empty()) {
        match planner.try_backup(first_kept, true).await {
            // With a log that ends before it, the older backups are the only way to the times in that log.
            Ok((_, continuation)) if continuation.is_past_the_log && holdings.log.is_some() => {}
            Ok(_) => due.append(&mut old),
            Err(error) if error.code.class() == Class::Retryable => return Err(error),
            Err(error) => context.progress.warn(format!("the backup before {first_kept} is kept: {}", error.cause)),
        }
    }
    for id in due {
        catalogue.delete(id).await?;
        context.progress.edit(|report| report.deleted_backups.push(id.to_owned()));
    }
    Ok(())
}
