//! What every stage of one job shares, and the list on which they collect problems.

use std::sync::Arc;

use super::progress::Progress;
use super::rows::store::Store;
use crate::error::{Code, Error, Remedy, Result};
use crate::filter::Filter;
use crate::model::options::{JobKind, Options};
use crate::model::overrides::{Guard, Override};
use crate::resources::Resources;

const PROBLEMS_SHOWN: usize = 50;

pub struct Job {
    pub kind: JobKind,
    pub options: Options,
    /// Names this job to others that find it holding their tables.
    pub holder: String,
    /// The log's name in the ledger: a changefeed as `keyspace/name`, or a bookmark.
    pub log: String,
    /// Set for a second attempt, after the operator's override has overruled the ledger.
    pub disregard_ledger: bool,
    /// The ledger came along in the backup. It is disregarded too, and its seal does not count.
    pub has_inherited_ledger: bool,
    /// It was asked for at an earlier time, when the target may have been otherwise.
    pub is_resumed: bool,
    /// The target is not to take the source's place, so its GTID state stays as it is.
    pub is_copy: bool,
    pub filter: Arc<Filter>,
    pub resources: Resources,
    pub store: Store,
    pub progress: Progress,
}

impl Job {
    pub fn overrules(&self, needed: &Override) -> bool {
        self.options.overrides.iter().any(|given| given.covers(needed))
    }

    pub fn findings(&self) -> Findings<'_> {
        Findings { job: self, problems: Vec::new() }
    }
}

/// Problems are collected, so that the operator hears of all of them at once.
pub struct Findings<'a> {
    pub job: &'a Job,
    problems: Vec<Error>,
}

impl Findings<'_> {
    pub fn refuse(&mut self, problem: Error) {
        self.problems.push(problem);
    }

    /// Refuses unless the operator has overruled this guard, which is then recorded. Returns whether they have.
    pub fn guard(&mut self, needed: Override, problem: Error) -> bool {
        let overruled = self.job.overrules(&needed);
        if overruled {
            self.job.progress.overridden(format!("{needed}: {}", problem.cause));
        } else {
            self.refuse(problem.with_remedy(needed.remedy()));
        }
        overruled
    }

    pub fn count(&self) -> usize {
        self.problems.len()
    }

    /// The first problem decides the job's state. A seal or a stale ledger explains the others, and a question is worth
    /// answering only when nothing else is wrong.
    pub fn conclude(&mut self) -> Result<()> {
        let mut problems = std::mem::take(&mut self.problems);
        problems.sort_by_key(|problem| {
            (problem.code != Code::TargetSealed, problem.code != Code::LedgerMismatch, problem.code == Code::NeedsInput)
        });
        problems.dedup();
        let unlisted = problems.len().saturating_sub(PROBLEMS_SHOWN);
        problems.truncate(PROBLEMS_SHOWN);
        let mut problems = problems.into_iter();
        let Some(first) = problems.next() else { return Ok(()) };
        let more = Error::new(first.code, format!("{unlisted} more problems"), "Mend those above, and run a dry run.");
        Err(first.with_others(problems.chain((unlisted > 0).then_some(more))))
    }
}

/// For an error whose next step is to restore the backup again.
pub fn after_restore() -> Remedy {
    Remedy { meaning: "Once it has been restored".to_owned(), ..Guard::StaleLedger.everywhere().remedy() }
}

/// The refusal for a target that is not as its ledger says.
pub fn stale(cause: String) -> Error {
    let next = "If the target was restored from a backup, disregard the ledger. If it was promoted and has taken writes, \
                do not replay into it.";
    Error::new(Code::LedgerMismatch, cause, next).with_remedy(Guard::StaleLedger.everywhere().remedy())
}

#[cfg(test)]
impl Job {
    /// A job with no target, for tests of pure logic. It needs a runtime.
    pub fn for_tests(options: Options) -> Self {
        let quota = crate::quota::Quota::new(crate::quota::MIN_JOB_QUOTA);
        let resources = Resources::new(quota.clone(), &Default::default());
        Self {
            kind: JobKind::Apply,
            filter: Arc::new(Filter::new(&options.filter, None).unwrap()),
            options,
            holder: String::new(),
            log: String::new(),
            disregard_ledger: false,
            has_inherited_ledger: false,
            is_resumed: false,
            is_copy: false,
            store: Store::new(&resources, std::env::temp_dir()),
            resources,
            progress: Progress::new(quota),
        }
    }
}
