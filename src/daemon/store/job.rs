//! What is known about a job. It holds no credentials, and is stored as JSON, so new fields need defaults.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Claim;
use super::binding::Binding;
use super::spec::Spec;
use crate::error::{Code, Error, Result};
use crate::model::options::JobKind;
use crate::model::report::Report;
use crate::model::snapshot::{Snapshot, TargetState};
use crate::redact;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    Interrupted,
    NeedsInput,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Interrupted => "interrupted",
            Self::NeedsInput => "needs_input",
        }
    }

    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

/// What a seal by the job's id answered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NotedSeal {
    pub by: String,
    pub reason: String,
    pub at: Timestamp,
    pub unfinished_tables: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub id: String,
    pub state: State,
    #[serde(rename = "mode")]
    pub kind: JobKind,
    pub storage: String,
    pub target: String,
    /// For a backup, in place of a target.
    pub source: String,
    pub labels: BTreeMap<String, String>,
    pub created_by: String,
    pub created_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// The replica that runs it, or ran it last.
    pub owner: String,
    pub attempts: u32,
    pub interruptions: u32,
    /// How often in a row the daemon has died while the job ran and got no further.
    pub crashes: u32,
    /// The most log changes and DDLs that any crashed attempt had covered.
    pub furthest: u64,
    pub binding: Binding,
    /// That of the last attempt.
    pub max_rows_per_second: Option<u64>,
    pub progress: Snapshot,
    pub error: Option<Error>,
    /// An operator has said that it will not be resumed, so relays need not keep its log.
    pub abandoned: bool,
    pub seal: Option<NotedSeal>,
    /// It has been queued more than once.
    pub is_resumed: bool,
    /// The daemon, and no operator, has queued it again.
    pub resumed_unasked: bool,
    /// As the store had it when the job was read or claimed.
    #[serde(skip)]
    pub claim: Claim,
    /// Stored apart, since it has no bound.
    #[serde(skip)]
    pub report: Option<Arc<Report>>,
}

impl Job {
    pub fn new(id: String, spec: &Spec, kind: JobKind, created_by: String, memory_limit: u64) -> Self {
        let shown = |uri: &str, name: &str| match (uri, name) {
            ("", name) => name.to_owned(),
            (uri, _) => crate::daemon::without_credentials(uri),
        };
        Self {
            id,
            kind,
            storage: crate::daemon::without_credentials(&spec.storage),
            target: shown(&spec.sink_uri, &spec.target),
            source: shown(&spec.source_uri, &spec.source),
            labels: redact::labels(&spec.labels),
            created_by,
            created_at: Timestamp::now(),
            progress: Snapshot { quota_limit: memory_limit, ..Snapshot::default() },
            ..Self::default()
        }
    }

    /// Why this job is no reason to promote its target, unless it is one.
    pub fn warning_against_promotion(&self) -> Option<String> {
        let why = match (self.kind, self.state) {
            (JobKind::Apply | JobKind::Restore, State::Succeeded) => return None,
            (JobKind::Backup, _) => "is a backup",
            (JobKind::Drill, _) => "is a drill",
            (JobKind::UndoPreview | JobKind::Undo, _) => "is an undo",
            (JobKind::Apply | JobKind::Restore, _) => "has not succeeded",
            (JobKind::DryRun, _) => "is a dry run",
            (JobKind::Verify, _) => "is a verification",
        };
        Some(format!(
            "Job {} {why}, so it has not recovered the target. Do not promote the target unless another job has. \
             It is sealed all the same, so a recovery now needs the override sealed.",
            self.id
        ))
    }

    pub fn queue_again(&mut self, memory_limit: u64) {
        (self.state, self.ended_at, self.error, self.report) = (State::Queued, None, None, None);
        (self.abandoned, self.is_resumed) = (false, true);
        self.observe(Snapshot { quota_limit: memory_limit, ..Snapshot::default() });
    }

    /// A named target may gain or lose `dry-run`. What has been shown as a dry run never writes.
    pub fn take_kind(&mut self, resolved: JobKind) -> JobKind {
        if self.kind != JobKind::DryRun {
            self.kind = resolved;
        }
        self.kind
    }

    pub fn begin(&mut self) {
        (self.state, self.started_at) = (State::Running, Some(Timestamp::now()));
        self.attempts += 1;
    }

    /// An attempt that has not yet read the ledger does not know what the attempts before it wrote.
    pub fn observe(&mut self, mut snapshot: Snapshot) {
        if self.progress.target_state == TargetState::Partial && !snapshot.target_state.is_written() {
            snapshot.target_state = TargetState::Partial;
        }
        self.progress = snapshot;
    }

    pub fn end(&mut self, outcome: Result<()>, report: Option<Report>) {
        self.error = outcome.err();
        self.state = match self.error.as_ref().map(|error| error.code) {
            None => State::Succeeded,
            Some(Code::Cancelled) => State::Cancelled,
            Some(Code::NeedsInput) => State::NeedsInput,
            Some(_) => State::Failed,
        };
        self.ended_at = Some(Timestamp::now());
        self.report = report.map(|report| Arc::new(Report { target_state: self.progress.target_state, ..report }));
        let progress = &mut self.progress;
        (progress.rows_per_second, progress.eta_seconds, progress.quota_used) = (0.0, None, 0);
    }

    /// Books the death of the daemon while the job ran, by the progress that was last stored.
    pub fn crashed(&mut self) {
        let covered = self.progress.applied_rows + self.progress.applied_ddls;
        let got_further = self.progress.rows_written > 0 || covered > self.furthest;
        self.crashes = if got_further { 0 } else { self.crashes + 1 };
        self.furthest = self.furthest.max(covered);
    }

    /// Turns an end that the daemon's own end caused into an interruption.
    pub fn interrupted(&mut self) {
        let next_step = "Start the daemon again. If the job does not go on by itself then, resume it.";
        self.error = Some(Error::new(Code::Cancelled, "the daemon stopped while the job ran", next_step));
        self.state = State::Interrupted;
        self.interruptions += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recovery_that_has_succeeded_is_a_reason_to_promote() {
        let warning = |kind, state| Job { kind, state, ..Job::default() }.warning_against_promotion();
        assert_eq!(warning(JobKind::Apply, State::Succeeded), None);
        assert!(warning(JobKind::Apply, State::Running).unwrap().contains("has not succeeded"));
        assert!(warning(JobKind::DryRun, State::Succeeded).unwrap().contains("is a dry run"));
        assert!(warning(JobKind::Verify, State::Succeeded).unwrap().contains("is a verification"));
    }

    #[test]
    fn only_crashes_without_progress_add_up() {
        let mut job = Job::default();
        let counts = [(0, 0), (0, 0), (50, 0), (0, 0), (50, 0), (20, 5)].map(|(applied_rows, rows_written)| {
            job.observe(Snapshot { applied_rows, rows_written, ..Snapshot::default() });
            job.crashed();
            job.crashes
        });
        assert_eq!(counts, [1, 2, 0, 1, 2, 0]);
    }

    #[test]
    fn a_target_that_was_written_to_never_shows_as_untouched_again() {
        let mut job = Job::default();
        job.observe(Snapshot { target_state: TargetState::Partial, ..Snapshot::default() });
        job.queue_again(1);
        job.observe(Snapshot::default());
        job.end(Err(Error::cancelled()), Some(Report::default()));
        assert_eq!(job.progress.target_state, TargetState::Partial);
        assert_eq!(job.report.unwrap().target_state, TargetState::Partial);
    }
}
