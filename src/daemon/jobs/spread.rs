//! Finds the replicas for a job that is spread, and carries their messages through the shared store. What the messages
//! say is the engine's business.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::Jobs;
use crate::daemon::call::Call;
use crate::daemon::rejection::Rejection;
use crate::daemon::store::job::State;
use crate::daemon::store::spec::Spec;
use crate::distributed::channel::{GroupEvent, Moved, Reassignment};
use crate::error::{Error, Result};
use crate::settings::Settings;
use crate::sync::lock;

/// For a caller's request. A replica that takes a job over runs it with what it has.
pub fn check_request(settings: &Settings, spec: &Spec) -> Result<(), Error> {
    let (cause, next_step) = match () {
        _ if spec.options.replicas.is_none_or(|replicas| replicas < 2) => return Ok(()),
        _ if settings.store.is_none() => (
            "this daemon has its own job store, and so no replicas",
            "Leave it out, or give the daemon the settings store and exchange.",
        ),
        _ if settings.exchange.is_none() => (
            "this replica has no exchange to pass rows through",
            "Leave it out, or give the daemon the setting exchange.",
        ),
        _ if spec.options.no_ledger => {
            ("with no_ledger there is no fence to stop a replica that was given up", "Leave one of the two out.")
        }
        _ => return Ok(()),
    };
    Err(Error::invalid("replicas", cause).with_next_step(next_step))
}

fn not_spread(id: &str) -> Rejection {
    let error = Error::invalid("job_id", format_args!("job {id} is not spread over replicas now"));
    Rejection::WrongState(error.with_next_step("Only a running job with replicas above 1 has shares."))
}

impl Jobs {
    /// Returns once the reassignment has taken effect.
    pub async fn steer(self: &Arc<Self>, id: &str, reassignment: Reassignment) -> Result<Moved, Rejection> {
        let job = self.glance(id).await?;
        if job.state != State::Running || self.node.membership.is_none() || self.live(id).is_some() {
            return self.steer_here(id, reassignment).await;
        }
        let call = Call::Steer { job_id: id.to_owned(), reassignment };
        self.node.call(&job.claim.owner, &call).await?.ok_or_else(|| not_spread(id))
    }

    pub async fn steer_here(&self, id: &str, reassignment: Reassignment) -> Result<Moved, Rejection> {
        let (answer, answered) = oneshot::channel();
        if let Some(events) = lock(&self.steering).get(id) {
            let _ = events.send(GroupEvent::Reassignment(reassignment, answer));
        } else {
            drop(answer);
        }
        answered.await.map_err(|_| not_spread(id))?.map_err(|error| match error.field.as_deref() {
            Some("job_id") => Rejection::WrongState(error),
            _ => Rejection::Fault(error),
        })
    }
}
