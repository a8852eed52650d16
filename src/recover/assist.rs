//! Works on a redo job that another replica owns.

use std::sync::Arc;
use std::time::Duration;

use super::apply::Attempt;
use super::{Context, JobRequest};
use crate::distributed;
use crate::distributed::channel::Endpoint;
use crate::distributed::remote_worker::RemoteWorker;
use crate::error::Result;
use crate::storage::Location;

/// A replica that is cut off must not hold up its share for long. Only the owner waits out the job's whole deadline.
const LONGEST_RETRY: Duration = Duration::from_secs(20);

/// Works until `context.cancel` fires. An error is this replica's alone.
pub async fn assist(mut request: JobRequest, context: &Context, endpoint: Endpoint) -> Result<()> {
    request.log.retry_deadline = request.log.retry_deadline.min(LONGEST_RETRY);
    let resources = context.resources();
    let attempt =
        Attempt { request: &request, context, resources: &resources, replicas: None, disregard_ledger: false };
    let assisting = async {
        let storage = attempt.open(Location::parse(&request.log.storage)?).await?;
        let exchange = attempt.open(endpoint.exchange.clone()).await.map_err(distributed::of_exchange)?;
        let mut session = attempt.connect().await?;
        session.close().await;
        let (worker, files) = RemoteWorker::report(endpoint, exchange, storage).await?;
        worker.assist(Arc::new(attempt.job(files.log.meta.changefeed.clone())?), &session.target, files).await
    };
    let outcome = resources.unless_cancelled(assisting).await;
    resources.close().await;
    outcome
}
