//! What a caller can ask for. The command line and the API both fill in these types.

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use secrecy::SecretString;
use tokio_util::sync::CancellationToken;

use crate::error::Result;
use crate::filter::Filter;
use crate::model::binlog::Start;
use crate::model::options::{JobKind, Options};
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
    pub sink_uri: SecretString,
    pub options: Options,
    /// It was asked for at an earlier time, when the target may have been otherwise.
    pub is_resumed: bool,
}

impl JobRequest {
    /// Checks all that needs no I/O. Errors name the field.
    pub fn new(kind: JobKind, storage: SecretString, sink_uri: SecretString, options: Options) -> Result<Self> {
        Location::parse(&storage)?;
        let is_dry = SinkUri::parse(&sink_uri)?.in_zone(options.time_zone.as_deref())?.dry_run && kind.writes();
        Filter::new(&options.filter, options.config.as_deref())?;
        options.check()?;
        let retry_deadline = options.retry_deadline.unwrap_or(DEFAULT_RETRY_DEADLINE);
        let log = LogRequest { storage, changefeed: options.changefeed.clone(), retry_deadline };
        Ok(Self { kind: if is_dry { JobKind::DryRun } else { kind }, log, sink_uri, options, is_resumed: false })
    }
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
