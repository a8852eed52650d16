//! Finds how far back a recovery from the archive could begin.

use std::time::Duration;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::Archive;
use super::contents::Contents;
use crate::binlog::event::{FIRST_EVENT, HEADER, Header};
use crate::binlog::layout::BREAK;
use crate::error::Result;
use crate::relay::DEFAULT_ARCHIVE_LAG;
use crate::relay::directory::Key;
use crate::relay::tracker::time_of;
use crate::retry::Retry;
use crate::storage::Storage;
use crate::sync::lock;

/// Each look lists the archive, so there is one for this many of the periods that it may lag.
const LAGS_PER_LOOK: u32 = 6;
const DEADLINE: Duration = Duration::from_secs(10);

impl Archive {
    /// An archive that does not answer keeps its last known start. The uploads tell of the fault.
    pub async fn watch_start(&self, over: &CancellationToken) {
        let period = self.relay.settings.archive_lag.unwrap_or(DEFAULT_ARCHIVE_LAG);
        loop {
            let start = over.run_until_cancelled(self.start(over)).await.and_then(Result::ok);
            start.into_iter().for_each(|start| lock(&self.progress).recoverable_from = start);
            let pause = tokio::time::sleep(if start.flatten().is_some() { period * LAGS_PER_LOOK } else { period });
            if over.run_until_cancelled(pause).await.is_none() {
                return;
            }
        }
    }

    /// When the oldest file was begun that follows the last gap and the last missing file.
    async fn start(&self, cancel: &CancellationToken) -> Result<Option<Timestamp>> {
        let retry = Retry { cancel: cancel.clone(), ..Retry::within(DEADLINE) };
        let storage = Storage::open(self.location.clone(), retry).await?;
        let Contents { files, notes, .. } = Contents::list(&storage).await?;
        let (mut first, mut previous) = (None, None::<&Key>);
        for (key, archived) in &files {
            let continues = previous.replace(key).is_some_and(|previous| match previous.sub == key.sub {
                true => previous.number + 1 == key.number,
                false => !notes.contains(&format!("{}/{BREAK}", key.sub)),
            });
            if !continues || first.is_none() {
                first = archived.objects(key).into_iter().next();
            }
        }
        let Some((object, _)) = first else { return Ok(None) };
        let header = storage.read_part(&object, FIRST_EVENT..FIRST_EVENT + HEADER as u64).await?;
        Ok(Header::parse(&header).as_ref().and_then(time_of))
    }
}
