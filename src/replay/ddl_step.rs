//! A DDL of either log as the run sees it: what becomes of it, how it is named, and how one finds out whether it has run.

use std::fmt::Display;

use super::job::Job;
use crate::error::{Code, Error, Remedy, Result};
use crate::ledger::once::{self, Mark, MarkKey, Subject};
use crate::model::Tso;
use crate::model::overrides::{Guard, Override};
use crate::model::report::DdlOutcome;
use crate::target::Session;

pub const SHOWN_SQL_BYTES: usize = 4096;
pub const DESCRIBED_SQL_BYTES: usize = 200;
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Treatment {
    Run,
    /// The statement is the operator's.
    Replace,
    Skip,
    Filter(String),
}

impl Treatment {
    /// What a run that treats a step so reports of it.
    pub fn outcome(&self) -> DdlOutcome {
        match self {
            Self::Run => DdlOutcome::Applied,
            Self::Replace => DdlOutcome::Replaced,
            Self::Skip => DdlOutcome::Skipped,
            Self::Filter(_) => DdlOutcome::Filtered,
        }
    }
}

/// The ledger's mark for a step that ends so.
pub fn mark_for(outcome: DdlOutcome) -> Mark {
    match outcome {
        DdlOutcome::Applied => Mark::Ran,
        DdlOutcome::Replaced => Mark::Replaced,
        DdlOutcome::AlreadyApplied => Mark::Found,
        _ => Mark::Skipped,
    }
}

pub trait DdlStep: Sync {
    fn key(&self) -> MarkKey;

    fn treatment(&self) -> &Treatment;

    fn subject(&self) -> Subject<'_>;

    /// A noun phrase for messages, without secrets.
    fn describe(&self) -> String;

    /// Adds every way to get past it.
    fn with_remedies(&self, error: Error) -> Error {
        with_ddl_remedies(error, self.key().number)
    }

    /// The question for the operator when this run has sent it, and cannot find out how it ended.
    fn in_doubt(&self) -> Error;

    fn question(&self, why: &str, next_step: &str) -> Error {
        Error::new(Code::NeedsInput, format!("cannot tell whether {} has run: {why}", self.describe()), next_step)
            .with_remedy(Guard::DdlRan.of(self.key().number).remedy())
            .with_remedy(Guard::DdlPending.of(self.key().number).remedy())
    }

    fn cannot_run(&self, why: impl Display) -> Error {
        let cause = format!("the target cannot run {}: {why}", self.describe());
        let next = "Mend the cause and run the same job again, or say what to do with the DDL.";
        self.with_remedies(Error::new(Code::DdlFailed, cause, next))
    }

    /// Whether the operator says that it has run, with the override that says so. It counts only where the target's own
    /// records are silent.
    fn answer(&self, job: &Job) -> Option<(bool, Override)> {
        let answers = [(true, Guard::DdlRan), (false, Guard::DdlPending)];
        answers
            .into_iter()
            .map(|(ran, guard)| (ran, guard.of(self.key().number)))
            .find(|(_, given)| job.overrules(given))
    }
}

/// What a step's mark says about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marked {
    Never,
    Ended(Mark),
    /// An earlier run began it, and the target shows whether it took effect.
    Interrupted {
        has_run: bool,
    },
    /// An earlier run began it, and the target does not show how it ended.
    InDoubt,
}

/// Call it only once the run that made the mark can commit nothing more.
pub async fn resolve(step: &impl DdlStep, mark: Option<Mark>, session: &mut Session) -> Result<Marked> {
    Ok(match mark {
        None => Marked::Never,
        Some(Mark::Started(intent)) => match once::resolve(session, step.subject(), intent).await? {
            Some(has_run) => Marked::Interrupted { has_run },
            None => Marked::InDoubt,
        },
        Some(mark) => Marked::Ended(mark),
    })
}

/// Adds the two ways past a DDL.
pub fn with_ddl_remedies(error: Error, commit: Tso) -> Error {
    let ts = commit.to_string();
    let replace = serde_json::json!({ "replace_ddls": { &ts: "SQL" } });
    let own = Remedy::new("To run your own statement in its place", "replace-ddl", Some(&format!("{ts}=SQL")), replace);
    error.with_remedy(Remedy { input: "replace_ddls".to_owned(), ..own }).with_remedy(Remedy::new(
        "To leave it out",
        "skip-ddl",
        Some(&ts),
        serde_json::json!({ "skip_ddls": [ts] }),
    ))
}
