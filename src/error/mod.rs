//! The one error type. It says what failed and where, what to do next, and how to overrule it if that is allowed.
//!
//! No text put into an [`Error`] may hold a password, a key or a row value.

mod remedy;

use std::fmt;

pub use remedy::{Remedy, shell_word};
use serde::{Deserialize, Serialize};

use crate::redact;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The names are part of the API: add to them, never rename one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Code {
    /// A flag, field, URI or setting is wrong.
    InvalidArgument,
    /// The storage holds no usable log.
    LogNotFound,
    /// A log file is cut short or does not decode.
    LogDamaged,
    /// Part of the log is missing.
    LogIncomplete,
    /// The log holds something that cannot be replayed exactly.
    LogUnsupported,
    /// The storage holds more than one changefeed.
    LogAmbiguous,
    /// A live changefeed removed a file while it was being read.
    LogChanged,
    /// The storage did not answer within the deadline.
    StorageUnavailable,
    /// The storage refused the credentials or the request.
    StorageDenied,
    /// The target did not answer within the deadline.
    TargetUnavailable,
    /// The target refused the credentials, or a privilege is missing.
    TargetDenied,
    /// The target's tables or rows are not the ones this log continues.
    TargetMismatch,
    /// Another job is writing the same tables.
    TargetBusy,
    /// The target restarted or was replaced, and may have lost writes.
    TargetRestarted,
    /// The target was sealed.
    TargetSealed,
    /// The target rejected a write.
    TargetRejected,
    /// A logged value does not fit its column.
    ValueDoesNotFit,
    /// The time zone of logged TIMESTAMP values is unknown or wrong.
    TimeZone,
    /// The ledger on the target does not describe this log or these rows.
    LedgerMismatch,
    /// Another job took over; this one can no longer write.
    Fenced,
    /// The target cannot run a DDL.
    DdlFailed,
    /// Only the operator can tell whether a change is already on the target.
    NeedsInput,
    /// The scratch directory is full or cannot be written.
    ScratchFull,
    /// The memory quota is too small for this log.
    QuotaTooSmall,
    /// The target's rows differ from the log.
    VerificationFailed,
    /// A relay's source did not answer.
    SourceUnavailable,
    /// A relay's source refused the credentials, or a privilege is missing.
    SourceDenied,
    /// The source keeps no binlog that can be relayed.
    SourceUnsupported,
    /// The source no longer has transactions that the relay lacks.
    SourcePurged,
    /// The source's history, or the archive's, is not the one that the relay holds.
    SourceDiverged,
    /// Another server answers, and no GTIDs tell where to go on.
    SourceChanged,
    /// DDLs or long statements on the source left a backup no consistent snapshot.
    SourceBusy,
    /// The storage has no backup from which the stop point can be reached.
    BackupNotFound,
    /// A file of a backup is missing, or is not as it was written.
    BackupDamaged,
    /// A backup is whole, and this release or this target cannot take it.
    BackupUnusable,
    /// The log does not hold what it takes to undo a transaction.
    NotReversible,
    /// An undo has left rows that later work has changed.
    UndoConflicts,
    /// Another relay or an unfinished job is using the directory.
    RelayBusy,
    /// A relay's directory is full or cannot be written.
    DiskFull,
    /// The job store that replicas share did not answer, or refused.
    StoreUnavailable,
    Cancelled,
    /// A fault in Redoubt itself.
    Internal,
}

/// What a caller should do about an error. Exit codes and job states follow from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The same request will fail the same way.
    Refusal,
    /// The same request may succeed later.
    Retryable,
    /// The rows were read back and differ.
    Verification,
}

impl Code {
    /// As the API spells it.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    /// Serde lists the variants when it complains of an unknown one.
    #[cfg(test)]
    pub fn all() -> Vec<Self> {
        let complaint = serde_json::from_str::<Self>("\"?\"").unwrap_err().to_string();
        complaint.split('`').skip(3).step_by(2).map(|name| serde_json::from_value(name.into()).unwrap()).collect()
    }

    pub fn class(self) -> Class {
        match self {
            Self::LogChanged
            | Self::StorageUnavailable
            | Self::TargetUnavailable
            | Self::TargetBusy
            | Self::TargetRestarted
            | Self::ScratchFull
            | Self::SourceUnavailable
            | Self::SourceBusy
            | Self::RelayBusy
            | Self::DiskFull
            | Self::StoreUnavailable
            | Self::Cancelled
            | Self::Internal => Class::Retryable,
            Self::VerificationFailed | Self::UndoConflicts => Class::Verification,
            _ => Class::Refusal,
        }
    }
}

/// Boxed, so that a `Result` stays small on hot paths.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Details {
    pub code: Code,
    /// What failed and where.
    pub cause: String,
    pub next_step: String,
    /// The request field at fault, as the proto spells it.
    pub field: Option<String>,
    pub remedies: Vec<Remedy>,
    /// Further problems found by the same checks.
    pub others: Vec<Error>,
}

impl Error {
    pub fn new(code: Code, cause: impl Into<String>, next_step: impl Into<String>) -> Self {
        let cause = redact::message(&cause.into());
        let next_step = next_step.into();
        Self(Box::new(Details { code, cause, next_step, field: None, remedies: Vec::new(), others: Vec::new() }))
    }

    /// A wrong value in the request field `field`.
    pub fn invalid(field: &str, cause: impl fmt::Display) -> Self {
        let mut error = Self::new(Code::InvalidArgument, format!("{field}: {cause}"), "Correct it and try again.");
        error.0.field = Some(field.to_owned());
        error
    }

    pub fn internal(cause: impl fmt::Display) -> Self {
        Self::new(Code::Internal, format!("internal error: {cause}"), "Run the job again, and report this fault.")
    }

    pub fn cancelled() -> Self {
        Self::new(Code::Cancelled, "the job was cancelled", "Run or resume the same job to go on from here.")
    }

    pub fn with_remedy(mut self, remedy: Remedy) -> Self {
        self.0.remedies.push(remedy);
        self
    }

    pub fn with_others(mut self, others: impl IntoIterator<Item = Error>) -> Self {
        self.0.others.extend(others);
        self
    }

    pub fn with_next_step(mut self, next_step: impl Into<String>) -> Self {
        self.0.next_step = next_step.into();
        self
    }

    /// Names the request field that is to blame.
    pub fn in_field(mut self, field: &str) -> Self {
        self.0.field = Some(field.to_owned());
        self
    }

    /// Changes this problem and each of the others.
    pub fn map_each(self, change: &impl Fn(Details) -> Details) -> Self {
        let mut details = change(*self.0);
        details.others = details.others.into_iter().map(|other| other.map_each(change)).collect();
        details.into()
    }

    /// Adds `note` to each next step that speaks of `term`.
    pub fn explaining(self, term: &str, note: &str) -> Self {
        self.map_each(&|details| match details.next_step.contains(term) {
            true => Details { next_step: format!("{} {note}", details.next_step), ..details },
            false => details,
        })
    }

    /// Puts the place in front of the cause.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.0.cause = format!("{}: {}", redact::message(&place.to_string()), self.0.cause);
        self
    }
}

impl From<Details> for Error {
    fn from(details: Details) -> Self {
        Self(Box::new(details))
    }
}

impl std::ops::Deref for Error {
    type Target = Details;

    fn deref(&self) -> &Details {
        &self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  Next: {}", self.cause, self.next_step)?;
        for remedy in &self.remedies {
            write!(f, "\n  {}: {}", remedy.meaning, remedy.flag)?;
        }
        self.others.iter().try_for_each(|other| write!(f, "\nAlso: {other}"))
    }
}

impl std::error::Error for Error {}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        // A panic's own message could quote a row.
        if error.is_cancelled() { Self::cancelled() } else { Self::internal("a task panicked") }
    }
}
