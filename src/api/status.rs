//! The one place that chooses gRPC codes.

use prost::Message;
use prost_types::Any;
use tonic::{Code as Grpc, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::{answers, cut, pb};
use crate::daemon::{Job, Rejection, State};
use crate::error::{Code, Error, Remedy};

/// A status travels in headers, twice over and escaped, and many clients take only 8 KiB of those.
const CAUSE_BYTES: usize = 600;
const ADVICE_BYTES: usize = 250;
const REMEDY_BYTES: usize = 1500;

pub fn grpc_code(code: Code) -> Grpc {
    match code {
        Code::InvalidArgument => Grpc::InvalidArgument,
        Code::LogNotFound | Code::BackupNotFound => Grpc::NotFound,
        Code::LogDamaged
        | Code::LogIncomplete
        | Code::BackupDamaged
        | Code::VerificationFailed
        | Code::SourcePurged => Grpc::DataLoss,
        Code::StorageUnavailable | Code::TargetUnavailable | Code::SourceUnavailable | Code::StoreUnavailable => {
            Grpc::Unavailable
        }
        Code::LogChanged
        | Code::SourceBusy
        | Code::UndoConflicts
        | Code::TargetBusy
        | Code::TargetRestarted
        | Code::Fenced
        | Code::RelayBusy => Grpc::Aborted,
        Code::ScratchFull | Code::QuotaTooSmall | Code::DiskFull => Grpc::ResourceExhausted,
        Code::Cancelled => Grpc::Cancelled,
        Code::Internal => Grpc::Internal,
        // PERMISSION_DENIED is about the caller, so a storage or target that denies the daemon belongs here too.
        _ => Grpc::FailedPrecondition,
    }
}

/// `error` is as the API gives it. Its code, field and remedies go into the details.
fn status(code: Grpc, error: pb::Error, epilogue: &str) -> Status {
    let message = format!("{}. {}{epilogue}", cut(&error.cause, CAUSE_BYTES), cut(&error.next_step, ADVICE_BYTES));
    let mut standard = ErrorDetails::with_error_info(&error.code, "redoubt", []);
    if !error.field.is_empty() && code == Grpc::InvalidArgument {
        standard.add_bad_request_violation(&error.field, cut(&error.cause, ADVICE_BYTES));
    }
    let mut own = pb::Error { cause: String::new(), next_step: String::new(), ..error };
    while own.encoded_len() > REMEDY_BYTES && own.remedies.pop().is_some() {}
    let standard = Status::with_error_details(code, &message, standard);
    let mut details = tonic_types::Status::decode(standard.details()).unwrap_or_default();
    details
        .details
        .push(Any { type_url: "type.googleapis.com/redoubt.v1.Error".to_owned(), value: own.encode_to_vec() });
    Status::with_details(code, message, details.encode_to_vec().into())
}

/// The remedies that a failed call has among its details.
pub fn remedies(status: &Status) -> Vec<pb::Remedy> {
    let details = tonic_types::Status::decode(status.details()).unwrap_or_default().details;
    let own = details.iter().find(|detail| detail.type_url.ends_with("redoubt.v1.Error"));
    own.and_then(|own| pb::Error::decode(&*own.value).ok()).unwrap_or_default().remedies
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        status(grpc_code(error.code), answers::error(&error, 0), "")
    }
}

impl From<Rejection> for Status {
    fn from(rejection: Rejection) -> Self {
        let code = match rejection {
            Rejection::Fault(error) => return error.into(),
            Rejection::Forbidden(_) => Grpc::PermissionDenied,
            Rejection::NotFound(_) => Grpc::NotFound,
            Rejection::Exists(_) => Grpc::AlreadyExists,
            Rejection::WrongState(_) => Grpc::FailedPrecondition,
            Rejection::Full(_) => Grpc::ResourceExhausted,
            Rejection::Stopping => Grpc::Unavailable,
        };
        status(code, answers::error(&rejection.into(), 0), "")
    }
}

/// How a followed stream ends, after the job's last snapshot.
pub fn outcome(job: &Job) -> Result<(), Status> {
    let Some(error) = &job.error else { return Ok(()) };
    let code = if job.state == State::Interrupted { Grpc::Unavailable } else { grpc_code(error.code) };
    let remedy = |remedy: &Remedy| cut(&format!(" {}: {}", remedy.meaning, remedy.json), ADVICE_BYTES);
    let remedies: String = error.remedies.iter().filter(|remedy| remedy.json != "{}").take(2).map(remedy).collect();
    // The last snapshot has them all as data.
    let brief = pb::Error { remedies: Vec::new(), ..answers::error(error, 0) };
    Err(status(code, brief, &format!("{remedies} {}", answers::target_state(job.progress.target_state).sentence())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_page_lists_every_error_with_its_kind_and_grpc_code() {
        let page = std::fs::read_to_string("docs/api.md").unwrap();
        for code in Code::all() {
            let row = format!("| `{}` | {:?} | {:?} |", code.name(), code.class(), grpc_code(code));
            assert!(page.contains(&row), "docs/api.md lacks {row}");
        }
        let is_row =
            |line: &&str| ["` | Refusal |", "` | Retryable |", "` | Verification |"].iter().any(|c| line.contains(c));
        assert_eq!(page.lines().filter(is_row).count(), Code::all().len());
    }
}
