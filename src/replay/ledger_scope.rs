//! Reads the part of the ledger that concerns one job, and checks that the job may write there.

use std::collections::{BTreeMap, BTreeSet};

use super::job::{Findings, Job};
use crate::error::{Code, Error, Remedy, Result};
use crate::ledger::{self, Entry, Stored, admin, bookmark, fence};
use crate::model::TableName;
use crate::model::options::JobKind;
use crate::model::overrides::Guard;
use crate::model::snapshot::TargetState;
use crate::target::Session;

pub struct LedgerScope<'a> {
    pub job: &'a Job,
    pub names: &'a BTreeSet<TableName>,
    pub dropped_schemas: BTreeSet<&'a str>,
}

impl LedgerScope<'_> {
    pub fn includes(&self, name: &TableName, entry: &Entry) -> bool {
        let shares_a_schema = || self.names.range(name..).next().is_some_and(|next| next.schema == name.schema);
        self.names.contains(name)
            || self.dropped_schemas.contains(name.schema.as_str())
            // A table with no changes in this stretch of the log moves on with the others.
            || entry.log == self.job.log && self.job.filter.selects(name)
            // A bookmark speaks for all its tables at once.
            || entry.log == self.job.log && entry.log.starts_with(bookmark::PREFIX)
            || name.is_schema() && !entry.finished && shares_a_schema()
    }

    /// Reads the ledger once no other job can change this part of it.
    pub async fn read(&self, session: &mut Session) -> Result<Stored> {
        let mut stored = self.take_over(session).await?;
        if self.job.disregard_ledger {
            stored.forgotten = stored.marks.drain().map(|(key, _)| key.number).collect();
        }
        Ok(stored)
    }

    async fn take_over(&self, session: &mut Session) -> Result<Stored> {
        let job = self.job;
        let wanted = |name: &TableName, entry: &Entry| self.includes(name, entry);
        let stored = match Stored::read(session, &job.log, wanted).await {
            Err(error) if job.options.no_ledger && error.code == Code::TargetDenied => Stored::default(),
            stored => stored?,
        };
        if !self.names.is_empty() {
            note_untouched(job);
        }
        let unfinished = stored.entries.iter().filter(|(_, entry)| !entry.finished);
        let holders: BTreeMap<u64, _> = unfinished.map(|(name, entry)| (entry.run, (name, &entry.holder))).collect();
        for (&run, (name, holder)) in &holders {
            job.progress.edit(|report| report.target_state = TargetState::Partial);
            if fence::is_alive(session, run).await? {
                return Err(admin::busy(holder, name));
            }
        }
        if job.options.no_ledger && stored.entries.values().any(|entry| entry.log == job.log) {
            let cause = "the target has a ledger for this log, which a run without it would make untrue";
            let error = Error::new(Code::TargetMismatch, cause, "Start a job that keeps the ledger.");
            return Err(error.with_remedy(Remedy::clear_ledger("To do without it, and its seal")));
        }
        if holders.is_empty() || job.kind != JobKind::Apply || job.options.no_ledger {
            return Ok(stored);
        }
        for &run in holders.keys() {
            fence::take_over(session, run, true).await?;
        }
        Stored::read(session, &job.log, wanted).await
    }
}

/// Finds out early whether the target is untouched, so that a job which fails on its log can say so.
pub async fn look_at_target(job: &Job, session: &mut Session) {
    let own = LedgerScope { job, names: &BTreeSet::new(), dropped_schemas: BTreeSet::new() };
    let may_matter =
        |name: &TableName, entry: &Entry| !entry.finished && (own.includes(name, entry) || job.filter.selects(name));
    // If the ledger cannot be read, that is reported when it is needed.
    let Ok(unfinished) = Stored::read(session, &job.log, may_matter).await else { return };
    if unfinished.entries.is_empty() {
        note_untouched(job);
    } else if unfinished.entries.values().any(|entry| entry.log == job.log) {
        job.progress.edit(|report| report.target_state = TargetState::Partial);
    }
}

fn note_untouched(job: &Job) {
    job.progress.edit(|report| {
        if report.target_state == TargetState::NotLookedAt {
            report.target_state = TargetState::Untouched;
        }
    });
}

/// For a job that finds nothing to write, and so is not refused.
pub fn note_seal(job: &Job, stored: &Stored) {
    if let Some(seal) = stored.seal.as_ref().filter(|_| !job.has_inherited_ledger) {
        job.progress.warn(format!(
            "the target was sealed by {} at {}; it was at the stop point already, so this job writes nothing",
            seal.by, seal.at
        ));
    }
}

pub async fn check_ledger(stored: &Stored, session: &mut Session, findings: &mut Findings<'_>) -> Result<()> {
    if let Some(seal) = stored.seal.as_ref().filter(|_| !findings.job.has_inherited_ledger) {
        let reason = if seal.reason.is_empty() { String::new() } else { format!(": {}", seal.reason) };
        let cause = format!("the target was sealed by {} at {}{reason}", seal.by, seal.at);
        let next = "A sealed target may be in use as the primary, and a job would overwrite its new rows. Make sure that it is not.";
        findings.guard(Guard::Sealed.everywhere(), Error::new(Code::TargetSealed, cause, next));
    }
    if !stored.exists && !findings.job.options.no_ledger {
        match ledger::check_creatable(session).await {
            Err(error) if error.code == Code::TargetDenied => findings.refuse(error),
            outcome => outcome?,
        }
    }
    Ok(())
}
