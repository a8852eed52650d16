//! Compares the target with a stretch of the log that it should have: to verify it, or to see that the ledger is true.
//!
//! `history` and `columns` find where each change's row is today, `reader` sorts the changes and notes the `cascades`,
//! `claims` folds them, and `review` weighs the differences that are found.

mod cascades;
mod claims;
pub mod columns;
mod history;
mod reader;
mod replayed;
mod review;

pub use replayed::{Compared, Replayed, Unfinished, compare_rows, compare_steps};

use super::gather::Gatherer;
use super::slice::Slice;
use crate::error::Result;
use crate::model::Tso;
use crate::model::report::DdlOutcome;
use crate::replay::ddl_step::Treatment;
use crate::replay::job::Job;
use crate::replay::verify;
use crate::target::Session;

/// An event's place in the log as one number, above 0. The last events of a huge transaction share theirs.
type Moment = u64;

/// A transaction's DDLs are its event 0.
pub fn moment(transaction: u64, event: u64) -> Moment {
    const EVENT_BITS: u32 = 28;
    transaction << EVENT_BITS | event.min((1 << EVENT_BITS) - 1)
}

/// Makes the steps that the recovery has passed over count as such. Each is listed with whether something else ran.
pub fn follow_passed(slices: &mut [Slice], passed: &[(Tso, bool)]) {
    for step in slices.iter_mut().flat_map(|slice| &mut slice.steps).filter(|step| step.treatment == Treatment::Run) {
        if let Some((_, is_replaced)) = passed.iter().find(|(number, _)| *number == step.key.number) {
            step.treatment = if *is_replaced { Treatment::Replace } else { Treatment::Skip };
        }
    }
}

/// Compares rows and definitions with the whole of `replayed`, and fails unless they are as it leaves them.
pub async fn verify(gatherer: &mut Gatherer, replayed: Replayed<'_>, session: &mut Session) -> Result<()> {
    let job = gatherer.replay.job.clone();
    let compared = compare_rows(gatherer, replayed, session).await?;
    let verdicts = compare_steps(replayed, &compared, session).await?;
    let passed = replayed.steps().map(|step| match step.treatment {
        Treatment::Run => None,
        Treatment::Replace => Some(DdlOutcome::NotChecked),
        _ => Some(step.treatment.outcome()),
    });
    verdicts.report(&job, passed);
    compared.book(&job);
    verify::conclude(&job)
}

impl Compared {
    /// Adds the counts to the report. Returns whether they include a difference.
    pub fn book(self, job: &Job) -> bool {
        let is_faulty = self.tables.values().any(|counts| counts.faults() > 0);
        for (name, counts) in self.tables {
            verify::book(job, &name, counts);
        }
        is_faulty
    }
}
