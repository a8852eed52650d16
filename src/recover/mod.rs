//! The things that a user can ask for, each put together from a log, the engine and a target.

mod apply;
pub mod assist;
mod backup;
mod backups;
mod dump;
pub mod freeze;
mod history;
pub mod inspect;
mod inspect_binlog;
mod readiness;
mod request;
mod restore;
mod retention;
mod undo;

use std::sync::Arc;
use std::time::Duration;

pub use assist::assist;
pub use backups::{ListedBackup, delete_backup, list_backups};
pub use dump::read_backup;
pub use freeze::{Frozen, freeze};
pub use history::{HistoryRequest, activity, history};
pub use inspect::{Inspected, Inspection, inspect};
pub use inspect_binlog::{BinlogScan, Change};
pub use readiness::{Readiness, readiness};
pub use request::{Context, InspectRequest, JobRequest, LogRequest};
use secrecy::SecretString;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::binlog::{self, Remark};
use crate::distributed::channel::Replicas;
use crate::error::{Details, Error, Result};
use crate::filter::Filter;
use crate::ledger::admin;
pub use crate::ledger::state::{EndPoint, LedgerState, TargetView, Writer};
pub use crate::ledger::{LedgerTable, LedgerView, Seal};
use crate::model::Range;
use crate::model::binlog::Point;
use crate::model::options::{JobKind, Options};
use crate::model::overrides::Guard;
use crate::model::snapshot::{
    Phase, {Snapshot, TargetState},
};
use crate::quota::{MIB, Quota};
use crate::redo::{self, Log};
use crate::replay::job::Job;
use crate::replay::progress::Progress;
use crate::replay::rows::store::Store;
use crate::resources::Resources;
use crate::retry::Retry;
use crate::storage::{Location, Storage};
use crate::target::uri::SinkUri;
use crate::target::{Session, Target};

/// How long a target that has never answered is tried. A mistyped address should not take ten minutes to show.
const FIRST_CONTACT: Duration = Duration::from_secs(20);
const GLANCE: Duration = Duration::from_secs(1);
/// For finding the ends of a binlog, which takes reading its last file.
const LOOKUP_QUOTA: u64 = 32 * MIB;

#[derive(Clone, Debug, Serialize)]
pub struct Meta {
    /// `keyspace/name`.
    pub changefeed: String,
    pub range: Range,
    /// The meta's own version; 0 where it has none.
    pub version: i64,
}

/// How far a log reaches.
pub enum Extent {
    Redo(Meta),
    /// Its first point and its last.
    Binlog(Box<[Point; 2]>),
}

/// A storage whose format is known.
enum Opened {
    /// Or no log at all, which opening it as a redo log will say.
    Redo(Storage),
    Binlog(binlog::Log),
}

impl Meta {
    fn of(meta: &redo::Meta) -> Self {
        Self { changefeed: meta.changefeed.clone(), range: meta.range, version: meta.version }
    }
}

impl Context {
    fn resources(&self) -> Resources {
        Resources::new(self.progress.quota().clone(), &self.cancel)
    }

    fn retry(&self, request: &LogRequest, resources: &Resources) -> Retry {
        Retry {
            deadline: request.retry_deadline,
            cancel: resources.cancel.clone(),
            faults: self.progress.faults().clone(),
        }
    }
}

async fn open_log(request: &LogRequest, context: &Context, resources: &Resources) -> Result<Log> {
    context.progress.enter(Phase::Planning, 0);
    let storage = Storage::open(Location::parse(&request.storage)?, context.retry(request, resources)).await?;
    Log::open(storage, request.changefeed.as_deref()).await
}

async fn open_any(request: &LogRequest, context: &Context, resources: &Resources) -> Result<Opened> {
    open_for_job(request, false, context, resources).await
}

async fn open_for_job(
    request: &LogRequest,
    has_stop_point: bool,
    context: &Context,
    resources: &Resources,
) -> Result<Opened> {
    context.progress.enter(Phase::Planning, 0);
    let storage = Storage::open(Location::parse(&request.storage)?, context.retry(request, resources)).await?;
    let objects = storage.list().await?;
    if objects.iter().any(|object| redo::is_redo_name(&object.name)) {
        return Ok(Opened::Redo(storage));
    }
    match binlog::Log::detect(&storage, &objects, resources, remarks(context, has_stop_point)).await? {
        Some(_) if request.changefeed.is_some() => Err(Error::invalid("changefeed", "binlogs have no changefeeds")),
        Some(log) => Ok(Opened::Binlog(log)),
        None => Ok(Opened::Redo(storage)),
    }
}

/// A job with a stop point reaches it or is refused, so what may follow the log's end is nothing to it.
fn remarks(context: &Context, has_stop_point: bool) -> Arc<dyn Fn(Remark) + Send + Sync> {
    let progress = context.progress.clone();
    Arc::new(move |remark| match remark {
        Remark::Warning(line) => progress.warn(line),
        Remark::OpenEnd(_) if has_stop_point => {}
        Remark::NotChecked(line) | Remark::OpenEnd(line) => progress.not_checked(line),
    })
}

/// `log` is the log's name in the ledger.
fn new_job(kind: JobKind, options: Options, log: String, context: &Context, resources: &Resources) -> Result<Job> {
    let filter =
        Filter::new(&options.filter, options.config.as_deref())?.with_prefix(&restore::plan::prefix_of(&options));
    Ok(Job {
        kind,
        options: Options { verify: options.verify || kind == JobKind::Verify, ..options },
        holder: context.holder.clone(),
        log,
        disregard_ledger: false,
        has_inherited_ledger: false,
        is_resumed: false,
        is_copy: false,
        filter: Arc::new(filter),
        resources: resources.clone(),
        store: Store::new(resources, context.scratch_dir.clone()),
        progress: context.progress.clone(),
    })
}

async fn conclude<T>(context: &Context, resources: &Resources, outcome: Result<T>) -> Result<T> {
    resources.close().await;
    match outcome {
        Ok(_) => drop(context.progress.enter(Phase::Done, 0)),
        Err(_) => context.progress.leave_phase(),
    }
    outcome
}

/// Runs a job of any kind. The report is `context.progress.report()`, whatever the outcome.
pub async fn run(request: &JobRequest, context: &Context, replicas: Option<&dyn Replicas>) -> Result<()> {
    let outcome = match request.kind {
        JobKind::Apply | JobKind::DryRun | JobKind::Verify => apply::apply(request, context, replicas).await,
        JobKind::Backup => Box::pin(backup::backup(request, context)).await,
        JobKind::Restore => apply::apply(request, context, None).await,
        JobKind::Drill => Box::pin(restore::drill::drill(request, context)).await,
        JobKind::UndoPreview | JobKind::Undo => Box::pin(undo::undo(request, context)).await,
    };
    // Progress in binlogs belongs to one choice of tables.
    let Snapshot { binlog, target_state, .. } = context.progress.snapshot();
    let are_rules_fixed = binlog.is_some() && target_state == TargetState::Partial;
    let with_own_rules = |mut details: Details| {
        if matches!(request.kind, JobKind::Restore | JobKind::Drill) {
            // A restore knows where its target starts, and cannot do without its ledger.
            let stale = Guard::StaleLedger.everywhere().remedy().json;
            details
                .remedies
                .retain(|remedy| remedy.input != "from" && remedy.json != stale && !remedy.json.contains("no_ledger"));
            if details.code == crate::error::Code::LedgerMismatch {
                details.next_step = restore::BEGIN_ANEW.to_owned();
            }
        }
        details.remedies.retain(|remedy| !(are_rules_fixed && remedy.changes_rules()));
        details.remedies =
            details.remedies.into_iter().map(|remedy| remedy.after_rules(&request.options.filter)).collect();
        details
    };
    outcome.map_err(|error| error.map_each(&with_own_rules))
}

pub async fn read_meta(request: &LogRequest) -> Result<Extent> {
    let (progress, cancel) = (Progress::new(Quota::new(LOOKUP_QUOTA)), CancellationToken::new());
    let _stop_the_thread = cancel.clone().drop_guard();
    let context = Context { holder: String::new(), scratch_dir: Default::default(), progress, cancel };
    let resources = context.resources();
    Ok(match open_any(request, &context, &resources).await? {
        Opened::Redo(storage) => {
            Extent::Redo(Meta::of(&redo::Meta::read(&storage, request.changefeed.as_deref()).await?))
        }
        Opened::Binlog(log) => Extent::Binlog(Box::new(resources.blocking(move || inspect_binlog::ends(&log)).await?)),
    })
}

async fn connect(sink_uri: &SecretString) -> Result<Session> {
    let (_, session) = Target::open(SinkUri::parse(sink_uri)?, Retry::within(FIRST_CONTACT), FIRST_CONTACT).await?;
    Ok(session)
}

pub async fn show_ledger(sink_uri: &SecretString) -> Result<LedgerView> {
    admin::show(&mut connect(sink_uri).await?).await
}

/// Someone is looking at a page, so a target that does not answer is given up at once.
pub async fn view_target(sink_uri: &SecretString) -> Result<TargetView> {
    let (_, mut session) = Target::open(SinkUri::parse(sink_uri)?, Retry::within(GLANCE), GLANCE).await?;
    let view = TargetView::read(&mut session).await;
    session.close().await;
    view
}

/// Forgets all progress and lifts the seal. Refused while a job is writing.
pub async fn clear_ledger(sink_uri: &SecretString) -> Result<()> {
    admin::clear(&mut connect(sink_uri).await?).await
}

/// Fences every running job and refuses later ones. Safe to repeat: the first seal stays.
pub async fn seal(sink_uri: &SecretString, by: &str, reason: &str) -> Result<Seal> {
    admin::seal(&mut connect(sink_uri).await?, by, reason).await
}
