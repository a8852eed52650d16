//! A drill: a restore into a scratch target that is timed, noted in the storage, and dropped again.
//!
//! Only what the ledger's record of a drill names is ever dropped. The caller has made sure that the target is scratch.

use std::time::Instant;

use jiff::Timestamp;

use super::define::drop_accounts;
use super::{anchors, scope};
use crate::backup::catalogue::{Catalogue, Drill};
use crate::error::{Code, Result};
use crate::filter::is_system_schema;
use crate::ledger::{bookmark, restore};
use crate::model::options::JobKind;
use crate::model::snapshot::{Phase, TargetState};
use crate::recover::apply::{self, Attempt};
use crate::recover::{Context, JobRequest, new_job};
use crate::replay::ledger_scope::check_ledger;
use crate::storage::Location;

const DOING: &str = "clearing the scratch target";

pub async fn drill(request: &JobRequest, context: &Context) -> Result<()> {
    let resources = context.resources();
    let attempt = Attempt { request, context, resources: &resources, replicas: None, disregard_ledger: false };
    let mut began = Instant::now();
    let mut outcome = resources.unless_cancelled(clear(&attempt)).await;
    if outcome.is_ok() {
        began = Instant::now();
        outcome = apply::apply(request, context, None).await;
    }
    if outcome.as_ref().is_err_and(|error| error.code == Code::Cancelled) {
        return outcome;
    }
    let (seconds, report) = (began.elapsed().as_secs_f64(), context.progress.report());
    let bytes = report.backup.as_ref().map_or(0, |backup| backup.bytes) + context.progress.snapshot().bytes_total;
    let backup = report.backup.map(|backup| backup.id).unwrap_or_default();
    let drill = Drill { ended: Timestamp::now(), seconds, backup, bytes, error: outcome.clone().err() };
    let noting =
        async { Catalogue::record_drill(&attempt.open(Location::parse(&request.log.storage)?).await?, &drill).await };
    let noted = noting.await;
    let cleared = match report.target_state.is_written() {
        true => resources.unless_cancelled(clear(&attempt)).await,
        false => Ok(()),
    };
    if cleared.is_ok() && report.target_state.is_written() {
        context.progress.edit(|report| (report.target_state, report.follow_up) = (TargetState::Untouched, Vec::new()));
    }
    resources.close().await;
    outcome.and(noted).and(cleared).inspect(|()| drop(context.progress.enter(Phase::Done, 0)))
}

async fn clear(attempt: &Attempt<'_>) -> Result<()> {
    let Attempt { request, context, resources, .. } = *attempt;
    let job = new_job(JobKind::Apply, request.options.clone(), restore::DRILL.to_owned(), context, resources)?;
    let (mut session, bookmark) = (attempt.connect().await?, bookmark::name(&request.options));
    let stored = scope(&job, &anchors(&job, &bookmark)).read(&mut session).await?;
    let Some(record) = restore::read(&mut session).await?.remove(restore::DRILL) else { return Ok(()) };
    let mut findings = job.findings();
    check_ledger(&stored, &mut session, &mut findings).await?;
    findings.conclude()?;
    for schema in record.made.iter().filter(|name| name.is_schema() && !is_system_schema(&name.schema)) {
        session.rows(DOING, format!("DROP DATABASE IF EXISTS {}", schema.quoted())).await?;
    }
    let accounts = std::sync::Arc::new(record.accounts);
    let dropping = session.attempt(DOING, |connection| {
        let accounts = accounts.clone();
        Box::pin(async move { drop_accounts(&accounts, connection).await })
    });
    dropping.await?;
    session.rows(DOING, [restore::forget(&bookmark), restore::forget(restore::DRILL)].concat().join("; ")).await?;
    session.close().await;
    Ok(())
}
