//! Reads back what the folded log says of the target, and says how much of it could be compared.
//!
//! A right target is never reported as different. Where the log leaves a row open to doubt, a match counts as equal and
//! anything else as unverifiable, with the reason.

pub mod copies;
pub mod keyed;

use std::ops::Range;

use futures_util::future::BoxFuture;

use super::job::{Findings, Job, stale};
use super::rows::outcome::{Outcome, Outcomes};
use super::rows::unit::{Ready, Unit};
use crate::error::{Code, Error, Remedy, Result};
use crate::model::TableName;
use crate::model::options::JobKind;
use crate::model::report::{DdlOutcome, DdlReport, Report, Verification};
use crate::target::Session;
use crate::target::binding::Bound;
use crate::target::zone::Zone;

const EXAMPLES: usize = 10;
const LISTED: usize = 20;
const SHOWN_DDL_CHARS: usize = 100;

/// Why something cannot be compared. Each completes "not compared, because".
pub mod why {
    pub const STATEMENTS: &str = "the log has statements in place of its rows";
    pub const DDL: &str = "a later DDL or a trigger may have moved or changed its rows";
    pub const CASCADE: &str = "a cascade that the log leaves out may have reached its rows";
    pub const KEYLESS: &str = "it has no key, and the log does not say how many equal rows it had";
    pub const PARTIAL: &str = "the log leaves out columns that tell its rows apart";
    pub const GAPS: &str = "some of its changes were left out on request";
    pub const VERSIONED: &str = "it is system-versioned";
    pub const IN_FLIGHT: &str = "an unfinished run was writing it";
}

impl Verification {
    pub fn unverifiable(count: u64, reason: &str) -> Self {
        let reason = if count > 0 { reason } else { "" };
        Self { unverifiable: count, reason: reason.to_owned(), ..Self::default() }
    }

    pub fn add(&mut self, other: Self) {
        self.equal += other.equal;
        self.partial += other.partial;
        self.different += other.different;
        self.missing += other.missing;
        self.extra += other.extra;
        self.unverifiable += other.unverifiable;
        if self.reason.is_empty() || other.reason == why::STATEMENTS {
            self.reason = other.reason;
        }
        self.examples.extend(other.examples);
        self.examples.truncate(EXAMPLES);
    }

    /// Refuses the job if these counts, of keys that the ledger calls done, show a difference.
    pub fn hold_against_ledger(&self, name: &TableName, findings: &mut Findings<'_>) {
        if self.faults() > 0 {
            let cause = format!("{} rows of {name} are not as the ledger says they were left", self.faults());
            findings.refuse(stale(cause));
        }
    }

    pub fn faults(&self) -> u64 {
        self.different + self.missing + self.extra
    }

    pub fn compared(&self) -> u64 {
        self.equal + self.faults()
    }
}

/// How the target's row stands to one outcome.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    Equal,
    /// As far as the log tells, which is not all of the row.
    PartlyEqual,
    /// The columns by their number in the log, and the first difference with its values.
    Different(Vec<usize>, String),
    Missing,
    /// What should be gone and is there.
    Extra(String),
    Unverifiable(&'static str),
}

impl Finding {
    pub fn is_fault(&self) -> bool {
        matches!(self, Self::Different(..) | Self::Missing | Self::Extra(_))
    }
}

/// Knows where the log's word on a row is not the last.
pub trait Doubts: Sync {
    /// Why the target may rightly lack this outcome, if it may.
    fn of(&self, outcome: &Outcome<'_>) -> Option<&'static str>;

    /// Amends the findings on a table with a key, one for each outcome.
    fn review<'a>(
        &'a self,
        outcomes: &'a [Outcome<'a>],
        findings: &'a mut [Finding],
        _session: &'a mut Session,
    ) -> BoxFuture<'a, Result<()>> {
        for (outcome, finding) in outcomes.iter().zip(findings).filter(|(_, finding)| finding.is_fault()) {
            if let Some(reason) = self.of(outcome) {
                *finding = Finding::Unverifiable(reason);
            }
        }
        Box::pin(std::future::ready(Ok(())))
    }
}

/// The same doubt of every row, or none.
impl Doubts for Option<&'static str> {
    fn of(&self, _: &Outcome<'_>) -> Option<&'static str> {
        *self
    }
}

/// Some outcomes of one table, to be compared with its rows.
pub struct Comparison<'a> {
    pub job: &'a Job,
    pub bound: &'a Bound,
    pub zone: &'a Zone,
    pub lists: Vec<(&'a Outcomes, Range<u64>)>,
    pub doubts: &'a dyn Doubts,
}

impl Comparison<'_> {
    fn shown_key(&self, outcome: &Outcome<'_>) -> String {
        keyed::shown_key(self.bound.binding(outcome.layout), outcome.image, self.zone)
    }
}

/// Which of a unit's outcomes the target should have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    All,
    /// Those that the ledger calls done.
    Done,
}

pub fn keys(unit: &Unit) -> u64 {
    unit.folded.outcomes.count() + unit.folded.settled.count()
}

pub async fn verify(
    job: &Job,
    Ready { unit, bound }: &Ready,
    extent: Extent,
    zone: &Zone,
    session: &mut Session,
) -> Result<Verification> {
    let folded = &unit.folded;
    let written = if extent == Extent::All { folded.outcomes.count() } else { unit.watermark.count };
    let lists = vec![(&folded.outcomes, 0..written), (&folded.settled, 0..folded.settled.count())];
    // Without a key, a row's versions on the two sides of a DDL pass for two rows.
    let is_split = bound.is_keyless() && bound.bindings.len() > 1 && unit.rule.spans_ddls;
    let doubts = (unit.rule.is_outdated || is_split).then_some(why::DDL);
    let comparison = Comparison { job, bound, zone, lists, doubts: &doubts };
    if unit.rule.keyless {
        copies::compare(&comparison, &copies::comparable_columns(bound), session).await
    } else if bound.has_key() {
        keyed::compare(&comparison, session).await
    } else {
        Ok(Verification::unverifiable(written + folded.settled.count(), why::DDL))
    }
}

/// Adds counts to the table's line in the report.
pub fn book(job: &Job, name: &TableName, counts: Verification) {
    job.progress.table(name, |table| table.report.verification.get_or_insert_default().add(counts));
}

/// The first few, and how many more there are.
pub fn listed(items: &[String]) -> String {
    let shown = items[..items.len().min(LISTED)].join(", ");
    match items.len().saturating_sub(LISTED) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// A DDL as a list of them shows it.
pub fn brief(ddl: &DdlReport) -> String {
    let words: Vec<&str> = ddl.sql.split_whitespace().collect();
    format!("{} ({})", ddl.commit_ts, words.join(" ").chars().take(SHOWN_DDL_CHARS).collect::<String>())
}

fn tables(report: &Report, describe: impl Fn(&Verification) -> Option<String>) -> Vec<String> {
    let described = report.tables.iter().filter_map(|table| {
        let description = describe(table.verification.as_ref()?)?;
        Some(format!("{} ({description})", table.name))
    });
    described.collect()
}

fn ddls(report: &Report, outcome: DdlOutcome) -> Vec<String> {
    report.ddls.iter().filter(|ddl| ddl.outcome == outcome).map(brief).collect()
}

/// Fails if a difference has been found so far.
pub fn check_differences(job: &Job) -> Result<()> {
    let report = job.progress.report();
    let faulty = tables(&report, |counts @ Verification { different, missing, extra, .. }| {
        (counts.faults() > 0).then(|| format!("{different} different, {missing} missing, {extra} that should be gone"))
    });
    let missing = ddls(&report, DdlOutcome::Missing);
    let mut causes = Vec::new();
    if !faulty.is_empty() {
        causes.push(format!("rows of {} tables differ from the log: {}", faulty.len(), listed(&faulty)));
    }
    if !missing.is_empty() {
        causes.push(format!("the target lacks {} DDLs of the log: {}", missing.len(), listed(&missing)));
    }
    if causes.is_empty() {
        return Ok(());
    }
    let next = "Check that the recovery has finished and that nothing else writes there.";
    Err(Error::new(Code::VerificationFailed, causes.join("; "), next).with_remedy(Remedy::new(
        "To see the first of those rows",
        "show-rows",
        None,
        serde_json::json!({ "show_rows": true }),
    )))
}

/// Ends a verification: says what was not compared, and fails on a difference. A job that only verifies also fails if it
/// could compare nothing of a changed table, or not what statements did to one, since it has no other evidence.
pub fn conclude(job: &Job) -> Result<()> {
    check_differences(job)?;
    let report = job.progress.report();
    let unread =
        tables(&report, |counts| (counts.compared() == 0 && counts.unverifiable > 0).then(|| counts.reason.clone()));
    let in_part = tables(&report, |counts @ Verification { partial, unverifiable, reason, .. }| match unverifiable {
        _ if counts.compared() == 0 => None,
        0 => (*partial > 0).then(|| format!("the log gives only some columns of {partial} rows")),
        _ => Some(format!("{unverifiable} left out: {reason}")),
    });
    if !in_part.is_empty() {
        job.progress.not_checked(format!("compared only in part: {}", listed(&in_part)));
    }
    let by_statements = tables(&report, |counts| (counts.reason == why::STATEMENTS).then(|| counts.reason.clone()));
    let cause = if !unread.is_empty() {
        let cause = format!("nothing could be compared of {} changed tables: {}", unread.len(), listed(&unread));
        job.progress.not_checked(cause.clone());
        cause
    } else if !by_statements.is_empty() {
        format!("only some changes could be compared of {} tables: {}", by_statements.len(), listed(&by_statements))
    } else {
        return check_any_evidence(job, &report);
    };
    if job.kind != JobKind::Verify {
        return Ok(());
    }
    let next = "The log cannot show whether they are right. Compare them with another copy of the data.";
    Err(Error::new(Code::VerificationFailed, cause, next).with_remedy(Remedy::asking(
        "To verify only other tables",
        "filter",
        "RULE",
    )))
}

/// A range of nothing but DDLs that leave no trace proves nothing about the target.
fn check_any_evidence(job: &Job, report: &Report) -> Result<()> {
    let untold = ddls(report, DdlOutcome::NotChecked);
    let has_rows = report.tables.iter().any(|table| table.verification.as_ref().is_some_and(|counts| counts.equal > 0));
    let has_ddls = report.ddls.iter().any(|ddl| ddl.outcome == DdlOutcome::AlreadyApplied);
    if untold.is_empty() || has_rows || has_ddls || job.kind != JobKind::Verify {
        return Ok(());
    }
    let cause = format!("nothing could be compared: the target's catalogue cannot show {}", listed(&untold));
    Err(Error::new(Code::VerificationFailed, cause, "Look at those definitions with SHOW CREATE on the target."))
}
