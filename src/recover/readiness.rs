//! Answers, before a disaster: could a restore succeed now, to which times, and how long would it take?
//!
//! It does what a restore does before its first write. Then it follows the log back from backup to backup.

use jiff::Timestamp;

use super::restore::plan::{Holdings, Planner};
use super::{Context, InspectRequest, Inspected, LogRequest, inspect};
use crate::backup::catalogue::Drill;
use crate::backup::manifest::Manifest;
use crate::error::{Code, Error, Result};
use crate::model::Position;
use crate::model::options::Options;
use crate::model::report::BackupSummary;
use crate::model::snapshot::Phase;
use crate::quota::MIB;
use crate::replay::progress::Progress;
use crate::resources::Resources;
use crate::target::Spelling;

/// Without a drill to go by: what two cores get through, of a backup's rows as text and of a log.
const ROW_BYTES_PER_SECOND: f64 = (8 * MIB) as f64;
const LOG_BYTES_PER_SECOND: f64 = (15 * MIB) as f64;

#[derive(Clone, Debug, Default)]
pub struct Readiness {
    pub checked: Timestamp,
    pub is_redo: bool,
    /// Why a restore to the end of the log would fail.
    pub problem: Option<Error>,
    /// The first and the last time that can be recovered.
    pub window: Option<[Timestamp; 2]>,
    pub newest_backup: Option<BackupSummary>,
    pub last_drill: Option<Drill>,
    pub expected_seconds: Option<f64>,
    /// That comes from the last drill, and not from usual rates.
    pub is_measured: bool,
    pub warnings: Vec<String>,
}

impl Readiness {
    /// The age of the window's end.
    pub fn loss_seconds(&self) -> Option<f64> {
        self.window.map(|[_, until]| Timestamp::now().duration_since(until).as_secs_f64().max(0.0))
    }
}

/// Fails only if it is cancelled. A storage that cannot be read is a problem like any other.
pub async fn readiness(request: &LogRequest, context: &Context) -> Result<Readiness> {
    let (resources, mut readiness) =
        (context.resources(), Readiness { checked: Timestamp::now(), ..Readiness::default() });
    context.progress.enter(Phase::Planning, 0);
    readiness.problem = resources.unless_cancelled(assess(&mut readiness, request, context, &resources)).await.err();
    readiness.warnings.splice(0..0, context.progress.report().warnings);
    let outcome = readiness.problem.clone().filter(|error| error.code == Code::Cancelled).map_or(Ok(readiness), Err);
    super::conclude(context, &resources, outcome).await
}

async fn assess(
    readiness: &mut Readiness,
    request: &LogRequest,
    context: &Context,
    resources: &Resources,
) -> Result<()> {
    let holdings = Holdings::open(request, false, context, resources).await?;
    if holdings.is_redo {
        readiness.is_redo = true;
        let whole = InspectRequest {
            log: request.clone(),
            filter: Vec::new(),
            since: None,
            until: None,
            from: None,
            largest: None,
        };
        if let Inspected::Redo(found) = inspect(&whole, context).await? {
            readiness.window = Some([found.meta.range.checkpoint.time(), found.meta.range.resolved.time()]);
        }
        return Ok(());
    }
    let catalogue = &holdings.catalogue;
    readiness.last_drill = catalogue.last_drill().await?;
    if let Some(newest) = catalogue.finished().last() {
        readiness.newest_backup = catalogue.manifest(newest).await.ok().map(|manifest| manifest.summary());
    }
    let planner = Planner {
        holdings: &holdings,
        options: &Options { accounts: true, ..Options::default() },
        context,
        resources,
        spelling: Spelling::Exact,
    };
    let (manifest, continuation) = planner.choose(None, true).await?;
    let (summary, log_bytes) = (manifest.summary(), continuation.survey.bytes);
    if continuation.is_past_the_log {
        readiness.warnings.push("the storage holds no log after the newest backup; see to the relay".to_owned());
    }
    let until = continuation.survey.stop.time.map_or(manifest.taken, |end| end.max(manifest.taken));
    readiness.window =
        Some([earliest(&planner, &manifest, continuation.is_past_the_log, &mut readiness.warnings).await?, until]);

    let by_drill = readiness.last_drill.as_ref().filter(|drill| drill.error.is_none() && drill.bytes > 0);
    let by_drill = by_drill.map(|drill| drill.seconds * (summary.bytes + log_bytes) as f64 / drill.bytes as f64);
    let by_rates = 1.0 + manifest.text_bytes() as f64 / ROW_BYTES_PER_SECOND + log_bytes as f64 / LOG_BYTES_PER_SECOND;
    (readiness.is_measured, readiness.expected_seconds) = (by_drill.is_some(), by_drill.or(Some(by_rates)));
    readiness.newest_backup = Some(summary);
    match &readiness.last_drill {
        Some(Drill { error: Some(error), ended, .. }) if *ended > manifest.taken && is_about_the_data(error) => {
            Err(error.clone().at("the last drill"))
        }
        Some(Drill { error: Some(error), .. }) => {
            readiness.warnings.push(format!("the last drill failed: {}", error.cause));
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Whether another target would fare no better.
fn is_about_the_data(error: &Error) -> bool {
    matches!(error.code, Code::VerificationFailed | Code::DdlFailed | Code::LogUnsupported)
}

/// When the oldest backup was taken from which the log leads to `newest` without a break.
async fn earliest(
    planner: &Planner<'_>,
    newest: &Manifest,
    is_past_the_log: bool,
    warnings: &mut Vec<String>,
) -> Result<Timestamp> {
    let unseen =
        Context { progress: Progress::new(planner.context.progress.quota().clone()), ..planner.context.clone() };
    let stop_at = |manifest: &Manifest| match manifest.position.clone() {
        position if position.gtids.is_empty() => Position::Place { file: position.file, offset: position.offset },
        position => Position::Gtids(position.gtids),
    };
    let (mut from, mut until) = (newest.taken, Some(stop_at(newest)).filter(|_| !is_past_the_log));
    for id in planner.holdings.catalogue.finished().into_iter().rev().filter(|id| **id < *newest.id) {
        let options = Options { until: until.clone(), ..planner.options.clone() };
        match (Planner { options: &options, context: &unseen, ..*planner }).try_backup(id, false).await {
            Ok((_, continuation)) if continuation.is_past_the_log => break,
            Ok((older, _)) => (from, until) = (older.taken, Some(stop_at(&older))),
            Err(error) if error.code == Code::Cancelled => return Err(error),
            Err(error) => {
                warnings.push(format!("the window does not reach back to the backup {id}: {}", error.cause));
                if error.code != Code::BackupDamaged {
                    break;
                }
            }
        }
    }
    Ok(from)
}
