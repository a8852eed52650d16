//! What a caller can ask for. The command line and the API both fill in these types.

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use secrecy::SecretString;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::model::Position;
use crate::model::binlog::Start;
use crate::model::options::{JobKind, Options};
use crate::model::overrides::Guard;
use crate::relay::SourceUri;
use crate::replay::progress::Progress;
use crate::storage::Location;
use crate::target::uri::SinkUri;

pub const DEFAULT_RETRY_DEADLINE: Duration = Duration::from_secs(600);

/// Where a log is.
#[derive(Clone, Debug)]
pub struct LogRequest {
    pub storage: SecretString,
    /// `name` or `keyspace/name`; needed when the storage holds several.
    pub changefeed: Option<String>,
    /// How long a fault of the storage or the target is retried.
    pub retry_deadline: Duration,
}

/// A job of any kind, with its places as URIs.
#[derive(Clone)]
pub struct JobRequest {
    pub kind: JobKind,
    pub log: LogRequest,
    /// The target, or the source of a backup.
    pub server_uri: SecretString,
    pub options: Options,
    /// It was asked for at an earlier time, when the target may have been otherwise.
    pub is_resumed: bool,
}

impl JobRequest {
    /// Checks all that needs no I/O. Errors name the field.
    pub fn new(kind: JobKind, storage: SecretString, server_uri: SecretString, options: Options) -> Result<Self> {
        Location::parse(&storage)?;
        if kind == JobKind::Backup {
            SourceUri::parse(&server_uri)?;
        }
        let is_dry = SinkUri::parse(&server_uri)?.in_zone(options.time_zone.as_deref())?.dry_run;
        check_for_kind(kind, is_dry, &options)?;
        let is_dry = is_dry && kind.writes();
        Filter::new(&options.filter, options.config.as_deref())?;
        options.check()?;
        let retry_deadline = options.retry_deadline.unwrap_or(DEFAULT_RETRY_DEADLINE);
        let log = LogRequest { storage, changefeed: options.changefeed.clone(), retry_deadline };
        Ok(Self { kind: if is_dry { JobKind::DryRun } else { kind }, log, server_uri, options, is_resumed: false })
    }
}

/// A resume can bring any option to any kind of job.
fn check_for_kind(kind: JobKind, is_dry: bool, options: &Options) -> Result<()> {
    let restores = matches!(kind, JobKind::Restore | JobKind::Drill);
    let is_dump = restores && options.from_backup.is_some();
    let refusals = [
        (
            restores && is_dry,
            "sink_uri",
            "it asks for a dry run, which a restore does not have; ask for readiness instead",
        ),
        (restores && options.no_ledger, "no_ledger", "a restore cannot do without the ledger"),
        (
            restores && options.overrides.contains(&Guard::StaleLedger.everywhere()),
            "overrides",
            "a restore begins anew once its tables are dropped",
        ),
        (restores && !is_dump && options.from.is_some(), "from", "a restore starts where its backup was taken"),
        (is_dump && options.is_filtered(), "filter", "a dump is loaded whole"),
        (is_dump && options.backup.is_some(), "backup", "give a backup's id or a dump, not both"),
        (kind != JobKind::Restore && options.into.is_some(), "into", "is only for a restore"),
        (
            kind == JobKind::Undo && is_dry,
            "sink_uri",
            "it asks for a dry run; an undo is one unless it is to be executed",
        ),
        (
            kind.is_undo() && options.transactions.is_empty() && (options.since.is_none() || options.until.is_none()),
            "transactions",
            "name the transactions to take back, or give both since and until",
        ),
        (
            kind.is_undo()
                && (options.before.is_some()
                    || options.until.as_ref().is_some_and(|until| !matches!(until, Position::Time(_)))),
            "until",
            "for an undo it is a time",
        ),
        (kind == JobKind::Backup && options.is_filtered(), "filter", "a backup holds the whole server"),
    ];
    refusals
        .into_iter()
        .find(|(is_wrong, ..)| *is_wrong)
        .map_or(Ok(()), |(_, field, cause)| Err(Error::invalid(field, cause)))
}

/// Which part of a log to describe.
#[derive(Clone, Debug)]
pub struct InspectRequest {
    pub log: LogRequest,
    /// Table rules.
    pub filter: Vec<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub from: Option<Start>,
    /// How many of a binlog's largest transactions to list.
    pub largest: Option<usize>,
}

/// What a job runs in.
#[derive(Clone, Debug)]
pub struct Context {
    /// Names this job to others that find it holding their tables: a job id and host, say.
    pub holder: String,
    /// Created if missing. Scratch files have no names, so they vanish with the job however it ends.
    pub scratch_dir: PathBuf,
    /// Holds the job's quota.
    pub progress: Progress,
    /// After this fires the job kills its statements and returns `Code::Cancelled`. Cancel and wait; do not drop it.
    pub cancel: CancellationToken,
}
