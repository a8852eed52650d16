//! Takes back chosen transactions on a live server, without overwriting what has been done since.
//!
//! For each cell that they changed there are three values: before, after and now. Only where now equals after is before put
//! back. The comparison and the write share one row lock, so an undo can be repeated and keeps nothing on the server.
//!
//! It runs on one thread, which waits for the server. Its stages are those of `undo` below.

mod batch;
mod cascades;
mod events;
mod fold;
mod gather;
mod identity;
mod pair;
mod relations;
mod rounds;
mod script;
mod statements;
mod survey;
mod tables;

use crate::backup::catalogue::Catalogue;
use crate::error::{Code, Error, Remedy, Result, shell_word};
use crate::history::choice::Choice;
use crate::history::log::{Commit, CommitName, OrderedLog, Pass};
use crate::model::snapshot::Phase;
use crate::model::{Position, TableName};
use crate::replay::job::Job;
use crate::target::Session;

/// Blocks.
pub fn undo(job: &Job, log: &OrderedLog, choice: Choice, backups: &Catalogue, session: &mut Session) -> Result<()> {
    let from = log.binlog().map(|binlog| choice.start(binlog)).transpose()?;
    let pass = Pass { log, from: from.as_ref(), resources: &job.resources, progress: &job.progress };
    check_range(job, log)?;
    let mistake = survey::survey(job, pass, choice.clone(), session.target.spelling)?;
    job.resources.wait_for(identity::check(job, &mistake, session))?;
    let mut tables = tables::Tables::read(job, &mistake, log.binlog().is_some(), session)?;
    if let Some(end) = log.binlog().map(|binlog| binlog.end()).transpose()?.and_then(|end| end.time) {
        job.resources.wait_for(identity::check_unaltered(job, &tables, end, session))?;
    }
    let mut gathered = gather::gather(job, pass, choice, &mistake, &mut tables, session)?;
    cascades::rebuild(job, pass, &mistake, backups, &mut gathered, &mut tables, session)?;
    job.progress.enter(Phase::Folding, 0);
    let work = fold::fold(job, gathered.sorter.finish()?, &mistake, &tables, session.target.max_packet)?;
    job.progress.enter(Phase::Preflight, 0);
    let applier = job.resources.wait_for(events::applier(job, log.binlog(), &tables, session))?;
    rounds::run(job, work, &tables, applier.as_ref(), session)
}

/// A range of time that the log does not cover would be undone only in part.
fn check_range(job: &Job, log: &OrderedLog) -> Result<()> {
    let (Some(since), Some(Position::Time(until)), []) =
        (job.options.since, &job.options.until, &job.options.transactions[..])
    else {
        return Ok(());
    };
    let [first, last] = log.span()?;
    if let Some(first) = first.filter(|first| since < *first) {
        return Err(Error::invalid("since", format_args!("is before the log begins, at {first}")));
    }
    if let Some(last) = last.filter(|last| last < until) {
        job.progress.not_checked(format!(
            "whether anything committed after {last}, where the log ends; if so, run the undo again later"
        ));
    }
    Ok(())
}

/// The refusal for what an undo cannot do, with the way to a restore of the table as it was before `first`.
fn irreversible(cause: String, table: &TableName, first: &Commit) -> Error {
    if let CommitName::Redo(_) = first.name {
        let next = format!("Recover the table on another server to just before {first}, and copy it back.");
        return Error::new(Code::NotReversible, cause, next);
    }
    let rule = if table.is_schema() { format!("{}.*", table.quoted()) } else { table.quoted() };
    let command = format!("restore --before {first} --filter {} --into rescued", shell_word(&rule));
    Error::new(
        Code::NotReversible,
        cause,
        "Restore the table beside the live one, as it was before, and copy back what you need.",
    )
    .with_remedy(Remedy::calling("To restore it", "StartRestore", &command))
}
