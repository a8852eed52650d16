//! Takes an operation on a relay to the daemon that owns it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Daemon;
use super::call::Call;
use super::rejection::Rejection;
use super::relays::operation::Done;
use super::relays::store::moving;
use super::relays::{Operation, Snapshot, check_id, not_found};
use super::store::spec::check_job_id;
use crate::error::{Error, Result};
use crate::relay;
use crate::sync::lock;

/// How long an operation waits for a relay that is between two replicas.
const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(100);

impl Daemon {
    pub async fn operate(self: &Arc<Self>, id: &str, operation: Operation) -> Result<Done, Rejection> {
        check_id(id)?;
        let Some(membership) = &self.node.membership else {
            return self.operate_here(id, operation).await?.ok_or_else(|| not_found(id));
        };
        let (relays, began) = (&self.relays, Instant::now());
        while began.elapsed() < PATIENCE {
            self.node.check_open()?;
            let tenure = membership.held()?;
            relays.read().await?;
            let stored = lock(&relays.stored).get(id).cloned();
            let done = match stored {
                None if !matches!(operation, Operation::Start { .. }) => return Err(not_found(id)),
                Some(stored) if !stored.is_vacant(&tenure) => {
                    let call = Call::Relay { id: id.to_owned(), operation: Box::new(operation.clone()) };
                    self.node.call::<Option<Done>>(&stored.row.claim.owner, &call).await?.flatten()
                }
                Some(stored) if relays.live(id).is_err() => {
                    match stored.may_move(membership, &tenure) && relays.adopt(&stored, &tenure).await? {
                        true => self.operate_here(id, operation.clone()).await?,
                        false => None,
                    }
                }
                _ => self.operate_here(id, operation.clone()).await?,
            };
            if let Some(done) = done {
                return Ok(done);
            }
            tokio::time::sleep(PAUSE).await;
        }
        Err(moving(id).into())
    }

    /// Those of `jobs` that hold back the relay's files do so no longer.
    async fn abandon(&self, id: &str, jobs: &[String]) -> Result<(), Rejection> {
        for job in jobs {
            check_job_id(job).map_err(|_| Error::invalid("abandon_jobs", "holds what is not a job's id"))?;
        }
        let Snapshot { pinned_by, .. } = self.relays.snapshot(&*self.relays.live(id)?);
        self.jobs.abandon(jobs.iter().filter(|job| pinned_by.contains(job)).collect()).await?;
        Ok(self.relays.read().await?)
    }

    /// `None` if this daemon does not own the relay. Nothing has been done then.
    pub(super) async fn operate_here(&self, id: &str, operation: Operation) -> Result<Option<Done>, Rejection> {
        let (relays, live) = (&self.relays, self.relays.live(id).ok());
        let is_leaving = self.node.membership.is_some() && live.as_ref().is_some_and(|live| live.over.is_cancelled());
        if is_leaving || live.is_none() && !matches!(operation, Operation::Start { .. }) {
            return Ok(None);
        }
        // What a purge may remove depends on the jobs of all replicas, and what a reload may take on their relays.
        relays.read().await?;
        let done = match operation {
            Operation::Start { .. } if live.is_none() && lock(&relays.stored).contains_key(id) => None,
            Operation::Start { spec, caller } => relays.start(id, &spec, &caller).await?.map(Done::from),
            Operation::Pause => Some(relays.pause(id).await?.into()),
            Operation::Resume => Some(relays.resume(id).await?.into()),
            Operation::Reload(amendment) => Some(relays.reload(id, amendment).await?.into()),
            Operation::Stop { forget, abandon_jobs } => {
                if forget {
                    self.abandon(id, &abandon_jobs).await?;
                }
                Some(relays.stop(id, forget).await?.into())
            }
            Operation::Migrate(start) => {
                let (relay, migrated) = relays.migrate(id, start).await?;
                Some(Done { migrated, ..relay.into() })
            }
            Operation::Purge { what, abandon_jobs } => {
                let record = relays.live(id)?.record();
                // Abandoning cannot be undone, so it waits until the purge is known to make sense.
                if !abandon_jobs.is_empty() {
                    relays.check_files(&record)?;
                    relay::check_purge(&record.dir, &what).await?;
                    self.abandon(id, &abandon_jobs).await?;
                }
                let (relay, purged) = relays.purge(id, what).await?;
                Some(Done { purged, ..relay.into() })
            }
        };
        // So that the caller finds the same on whichever replica it asks next.
        if let Ok(live) = relays.live(id) {
            relays.tell(&live).await;
        }
        Ok(done)
    }
}
