//! Checks what earlier runs left on the target. A dump that is restored again leaves the ledger in place, so what the
//! ledger calls done has to be looked at.

use std::collections::{HashMap, HashSet};

use super::compare::{self, Compared, Replayed, Unfinished};
use super::gather::Gatherer;
use super::schema_snapshot::SchemaSnapshot;
use super::slice::{Slice, Slices};
use super::steps::Object;
use crate::error::{Code, Error, Remedy, Result};
use crate::ledger::Stored;
use crate::ledger::bookmark::{self, Bookmark};
use crate::ledger::triggers::{Suspended, Trigger};
use crate::model::overrides::Guard;
use crate::model::snapshot::Phase;
use crate::model::{Flavor, TableName};
use crate::replay::ddl_step::DdlStep;
use crate::replay::evidence::Verdict;
use crate::replay::job::{Findings, Job, stale};
use crate::replay::verify::{self, why};
use crate::replay::write::in_doubt;
use crate::target::{Session, Spelling, epoch, objects};

pub async fn check_create_times(
    bookmark: &mut Bookmark,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    if bookmark.rebased {
        let origin = &bookmark.origin;
        findings.job.progress.not_checked(format!("the ledger's word was taken for the changes before {origin}"));
    }
    let server_id = session.row("reading the target's id", "SELECT @@global.server_id").await?.number(0);
    // A bookmark that names no server has times, also of TiDB's tables.
    let is_same_server = std::mem::replace(&mut bookmark.create_times_server_id, server_id)
        .map_or(session.target.flavor != Flavor::TiDb, |id| Some(id) == server_id);
    for (name, born) in &mut bookmark.create_times {
        let now = objects::incarnation(session, name).await?;
        if std::mem::replace(born, now) != now && is_same_server {
            let cause = format!("{name} has been created, dropped or rebuilt since the ledger's progress was made");
            findings.guard(Guard::Rebuilt.of(name), stale(cause));
        }
    }
    Ok(())
}

/// Refuses to go on in a slice whose changes to tables that cannot roll back may not be where its progress is.
pub async fn check_rollback(bookmark: &Bookmark, snapshot: &SchemaSnapshot, session: &mut Session) -> Result<()> {
    let Some(in_flight) = &bookmark.in_flight else { return Ok(()) };
    let mut tables = in_flight.in_order.iter().filter_map(|name| snapshot.catalog.table(name));
    match in_flight.target_started {
        _ if bookmark.is_in_doubt => Err(in_doubt("an earlier run was stopped")),
        Some(started) if started != epoch::start_time(session).await? => Err(in_doubt("the target restarted")),
        None if !in_flight.folding && tables.any(|table| !table.can_roll_back() && !table.is_view) => {
            Err(in_doubt("an earlier run was stopped"))
        }
        _ => Ok(()),
    }
}

/// Reads back every row and definition that the ledger calls done. `stored` is the ledger as the job has read it.
pub async fn check_done(
    gatherer: &mut Gatherer,
    replayed: Replayed<'_>,
    stored: &Stored,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let job = findings.job;
    if replayed.is_empty() {
        return findings.conclude();
    }
    let compared = compare::compare_rows(gatherer, replayed, session).await?;
    let verdicts = compare::compare_steps(replayed, &compared, session).await?;
    job.progress.enter(Phase::Preflight, 0);
    let mut doubts = job.findings();
    let mut unread = Vec::new();
    for (name, counts) in &compared.tables {
        counts.hold_against_ledger(name, &mut doubts);
        unread.extend((counts.compared() == 0 && counts.reason != why::IN_FLIGHT).then(|| name.to_string()));
    }
    for (place, step) in replayed.steps().enumerate().filter(|(_, step)| step.runs()) {
        match verdicts.of(place) {
            Verdict::Missing => {
                let step = step.describe();
                doubts.refuse(stale(format!("the ledger says that {step} has run, and the target does not have it")));
            }
            Verdict::Untold => unread.push(format!("the DDL in {}", step.transaction)),
            Verdict::Found | Verdict::Superseded => {}
        }
    }
    // The claim finds out about a run that is still alive, or whose last commit has only just arrived.
    if doubts.count() > 0 && has_moved(job, replayed, stored, session).await? {
        return findings.conclude();
    }
    doubts.conclude()?;
    findings.conclude()?;
    if !unread.is_empty() {
        let unread = verify::listed(&unread);
        let is_confirmed = compared.tables.values().any(|counts| counts.compared() > 0)
            || (0..replayed.steps().count()).any(|place| verdicts.of(place) == Verdict::Found);
        // The override says that the target may have been restored, and starting over is wrong if it has not.
        if !is_confirmed && replayed.unfinished.is_none() && job.overrules(&Guard::StaleLedger.everywhere()) {
            let cause = format!("nothing on the target shows whether it was restored since the ledger booked {unread}");
            let next = "If it was not, start a job without the override.";
            return Err(Error::new(Code::NeedsInput, cause, next)
                .with_remedy(Remedy::clear_ledger("If it was, before you run this job again")));
        }
        job.progress.not_checked(format!("nothing on the target confirms what the ledger calls done of {unread}"));
    }
    if job.options.verify {
        book_done(job, compared, replayed);
    }
    if job.options.verify && replayed.unfinished.is_none() { verify::conclude(job) } else { Ok(()) }
}

/// The tables of an unfinished slice are read back again once it is written, and count then.
fn book_done(job: &Job, mut compared: Compared, replayed: Replayed<'_>) {
    compared.tables.retain(|_, counts| counts.reason != why::IN_FLIGHT && !replayed.slices.is_empty());
    compared.book(job);
}

/// Whether another run has written since this one read the ledger.
async fn has_moved(job: &Job, replayed: Replayed<'_>, stored: &Stored, session: &mut Session) -> Result<bool> {
    let Some(Unfinished { bookmark: read, .. }) = replayed.unfinished else { return Ok(false) };
    let now = Stored::read_own(session, &job.log).await?;
    let Some(mut bookmark) = bookmark::read(session).await?.remove(&job.log) else { return Ok(false) };
    if bookmark.done != read.done && read.rebased {
        bookmark.rebase();
    }
    let progress =
        |bookmark: &Bookmark| (bookmark.position.offset, bookmark.done, bookmark.in_flight.clone(), bookmark.ordered);
    Ok(progress(&bookmark) != progress(read) || now.marks != stored.marks)
}

/// The triggers as this job has to see them.
pub struct JobTriggers {
    /// Each one's table, whether or not it is suspended.
    pub tables: HashMap<TableName, TableName>,
    /// Those that this job has to put back.
    pub suspended: Suspended,
    /// Those that need no consent to be suspended.
    pub own: HashSet<TableName>,
    /// Statements that forget what a restored backup has brought back or done away with.
    pub forgetting: Vec<String>,
}

impl JobTriggers {
    pub async fn read(
        job: &Job,
        all: Suspended,
        bookmark: &Bookmark,
        slices: &[Slice],
        session: &mut Session,
    ) -> Result<Self> {
        let (spelling, tables) = (session.target.spelling, objects::triggers(session).await?);
        let mut triggers =
            Self { tables, suspended: Suspended::default(), own: HashSet::new(), forgetting: Vec::new() };
        for (table, mut kept) in all.0 {
            if !job.filter.selects(&table) && !bookmark.followed.contains(&table) {
                continue;
            }
            let name_of = |trigger: &Trigger| spelling.of(&TableName::new(&table.schema, &trigger.name));
            if job.disregard_ledger {
                let mut steps =
                    slices.iter().flat_map(|slice| &slice.steps).map(|step| &step.object).collect::<Vec<_>>();
                steps.retain(|object| matches!(object, Object::Trigger { table: Some(_), .. }));
                let is_logged = |own: TableName| {
                    steps
                        .iter()
                        .any(|object| matches!(object, Object::Trigger { name, .. } if spelling.of(name) == own))
                };
                kept.retain(|trigger| !is_logged(name_of(trigger)) && !triggers.tables.contains_key(&name_of(trigger)));
                if kept.is_empty() || objects::create_time(session, &table).await? == 0 {
                    triggers.forgetting.push(Suspended::forget(&table));
                    continue;
                }
            }
            triggers.tables.extend(kept.iter().map(|trigger| (name_of(trigger), spelling.of(&table))));
            triggers.own.extend(kept.iter().map(name_of));
            triggers.suspended.0.insert(table, kept);
        }
        Ok(triggers)
    }

    /// The triggers that the replayed part of the log has created are the job's own.
    pub fn adopt_created(&mut self, slices: Slices<'_>, spelling: Spelling) {
        for step in slices.done.iter().chain(slices.current()).flat_map(|slice| &slice.steps) {
            if let Object::Trigger { name, .. } = &step.object {
                self.own.insert(spelling.of(name));
            }
        }
    }
}

/// A run without `--accounts` has no mark for the statements that it passed over, so they would count as applied.
pub fn check_accounts(slices: &[Slice], bookmark: &Bookmark) -> Result<()> {
    let steps = slices.iter().flat_map(|slice| &slice.steps);
    let mut passed =
        steps.filter(|step| matches!(step.object, Object::Account(_)) && bookmark.left_out_accounts(step.number));
    if let Some(first) = passed.next() {
        let cause = format!(
            "a run that left accounts out has passed {} account statements, the first of them {}",
            1 + passed.count(),
            first.describe()
        );
        let next = "They can only be replayed in their turn. Leave them out and create the accounts by hand, \
                    or restore the backup again and disregard the ledger.";
        return Err(stale(cause).with_next_step(next));
    }
    Ok(())
}
