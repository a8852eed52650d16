//! Brings an empty server to a point: loads a backup, and has the binlog's planner replay the log after it.
//!
//! The ledger's `Record` says which stage a killed restore was in. If none of the tables that it has made is there any
//! more, it says nothing, and the restore begins anew.

mod checks;
mod define;
pub mod drill;
mod into;
mod load;
pub mod plan;
mod script;
mod verify;
mod zoned;

use std::collections::BTreeSet;
use std::sync::Arc;

use define::Selected;
use plan::{Continuation, Holdings, Planner};
use script::Dump;
pub use verify::BEGIN_ANEW;

use super::apply::Attempt;
use super::new_job;
use crate::error::{Code, Error, Result};
use crate::ledger::bookmark::{self, Bookmark};
use crate::ledger::fence::{DDL_SLOT, Slot};
use crate::ledger::flush::flush;
use crate::ledger::restore::{self, Record, Stage};
use crate::ledger::triggers::Suspended;
use crate::ledger::{Stored, once};
use crate::model::TableName;
use crate::model::options::{JobKind, Options};
use crate::model::snapshot::Phase;
use crate::replay::binlog::{self, Replay};
use crate::replay::job::Job;
use crate::replay::ledger_scope::LedgerScope;
use crate::replay::run::{Ending, Heartbeat, Run, Stake};
use crate::target::{Fault, Session, catalog};

/// What a restore loads.
enum Backup {
    Own(Arc<Selected>),
    Dump(Dump),
}

/// The target before this run writes.
struct Found {
    /// Its schemas, tables and views.
    names: BTreeSet<TableName>,
    /// What an earlier run has left, and whether this one goes on with that.
    earlier: Option<Record>,
    is_resumed: bool,
    /// The names of the records that speak of tables which are all gone.
    spent: Vec<String>,
    /// This record's entry in the ledger.
    stored: Stored,
}

struct Restore<'a> {
    attempt: &'a Attempt<'a>,
    job: Arc<Job>,
    /// The name of the replay's bookmark.
    bookmark: String,
    found: Found,
}

/// One try.
pub async fn restore(attempt: &Attempt<'_>) -> Result<Ending> {
    let Attempt { request, context, resources, .. } = *attempt;
    let is_drill = request.kind == JobKind::Drill;
    let is_copy = is_drill || request.options.is_filtered();
    // A drill needs them too, as the definers of views and triggers.
    let accounts =
        !request.options.is_filtered() && !request.options.skip_accounts && request.options.from_backup.is_none();
    let options = Options { accounts, verify: request.options.verify || is_drill, ..request.options.clone() };
    let (log, bookmark) =
        (if is_drill { restore::DRILL.to_owned() } else { restore::name(&options) }, bookmark::name(&options));
    let job = Arc::new(Job { is_copy, ..new_job(JobKind::Apply, options, log, context, resources)? });
    context.progress.enter(Phase::Planning, 0);
    let mut session = resources.unless_cancelled(attempt.connect()).await?;
    let found = resources.unless_cancelled(Found::read(&job, &bookmark, &mut session)).await?;
    let ending = Box::pin(Restore { attempt, job, bookmark, found }.run(&mut session)).await;
    session.close().await;
    ending
}

impl Found {
    async fn read(job: &Job, bookmark: &str, session: &mut Session) -> Result<Self> {
        checks::server(job, session).await?;
        // First of all, so that no earlier run changes what is read here.
        let stored = scope(job, &anchors(job, bookmark)).read(session).await?;
        let names: BTreeSet<_> =
            catalog::names(session).await?.iter().map(|name| session.target.spelling.of(name)).collect();
        let is_spent = |record: &Record| !record.made.iter().any(|name| !name.is_schema() && names.contains(name));
        let mut records = restore::read(session).await?;
        let earlier = records.remove(&job.log);
        let is_asked_again =
            |record: &Record| record.stage < Stage::Moving || record.asked == into::asked(&job.options);
        let is_resumed = earlier.as_ref().is_some_and(|record| !is_spent(record) && is_asked_again(record));
        let spent = records
            .into_iter()
            .filter(|(_, record)| is_spent(record) && record.stage >= Stage::Log)
            .map(|(log, _)| log)
            .collect();
        Ok(Self { names, earlier, is_resumed, spent, stored })
    }

    fn resumed(&self) -> Option<&Record> {
        self.earlier.as_ref().filter(|_| self.is_resumed)
    }
}

/// The entries by which two jobs on one choice of tables meet.
fn anchors(job: &Job, bookmark: &str) -> BTreeSet<TableName> {
    [&job.log, bookmark].map(TableName::of_schema).into()
}

fn scope<'a>(job: &'a Job, names: &'a BTreeSet<TableName>) -> LedgerScope<'a> {
    LedgerScope { job, names, dropped_schemas: BTreeSet::new() }
}

impl Restore<'_> {
    async fn run(&self, session: &mut Session) -> Result<Ending> {
        let resources = &self.job.resources;
        if let Some(record) = self.found.resumed().filter(|record| record.stage >= Stage::Moving) {
            return into::finish(self, record.clone(), session).await;
        }
        let (backup, continuation) = resources.unless_cancelled(self.plan(session)).await?;
        self.job.progress.enter(Phase::Preflight, 0);
        let mut record =
            resources.unless_cancelled(checks::before_writing(self, &backup, &continuation, session)).await?;
        if record.stage < Stage::Log {
            let run = Run::new(self.job.clone(), session.target.clone());
            if run.supervise(self.load(&run, &backup, &continuation, &mut record, session)).await? == Ending::Overtaken
            {
                return Ok(Ending::Overtaken);
            }
        } else if let Backup::Own(selected) = &backup {
            resources.unless_cancelled(verify::untouched(selected, &continuation.survey, &self.job, session)).await?;
        }
        if let Backup::Own(selected) = &backup {
            selected.report(&self.job.progress);
        }
        if self.replay(&continuation, &record).await? == Ending::Overtaken {
            return Ok(Ending::Overtaken);
        }
        resources.unless_cancelled(checks::after_writing(&self.job, &continuation, &record, session)).await?;
        if self.job.options.into.is_some() {
            let record = resources.unless_cancelled(into::prepare(self, record, &continuation, session)).await?;
            return into::finish(self, record, session).await;
        }
        Ok(Ending::Finished)
    }

    async fn plan(&self, session: &mut Session) -> Result<(Backup, Continuation)> {
        let Attempt { request, context, resources, .. } = *self.attempt;
        let options = &self.job.options;
        let has_stop_point = options.until.is_some() || options.before.is_some();
        let holdings = Holdings::open(&request.log, has_stop_point, context, resources).await?;
        let planner = Planner { holdings: &holdings, options, context, resources, spelling: session.target.spelling };
        if let Some(place) = &options.from_backup {
            let (dump, continuation) = Dump::plan(place, &planner, &request.log).await?;
            return Ok((Backup::Dump(dump), continuation));
        }
        let resumed = self.found.resumed().map(|record| record.backup.as_str());
        let only = options.backup.as_deref().or(resumed);
        let chosen = planner.choose(only, resumed.is_none()).await;
        let (manifest, continuation) = chosen.map_err(|error| match resumed {
            Some(id) if error.code.class() == crate::error::Class::Refusal => {
                let next = format!(
                    "{} The target holds a restore of the backup {id}; to start from another, drop that first.",
                    error.next_step
                );
                error.with_next_step(next)
            }
            _ => error,
        })?;
        if continuation.is_past_the_log {
            let taken = manifest.taken;
            context.progress.warn(format!(
                "the storage holds no log after the backup, so all that came after {taken:.0} is missing"
            ));
        }
        manifest.not_checked.iter().for_each(|line| context.progress.not_checked(line.clone()));
        let selected = Selected::new(holdings.catalogue, manifest, &continuation, &self.job, session.target.spelling);
        Ok((Backup::Own(Arc::new(selected)), continuation))
    }

    /// Takes `names` in the ledger, with the record as it is now. `None` if another job has got in between.
    async fn claim(
        &self,
        run: &Run,
        names: BTreeSet<TableName>,
        mut also: Vec<String>,
        record: &Record,
        session: &mut Session,
    ) -> Result<Option<Heartbeat>> {
        let (scope, anchor) = (scope(&self.job, &names), TableName::of_schema(&self.job.log));
        let mut stored = scope.read(session).await?;
        if record.stage < Stage::Log && stored.entries.get(&anchor) != self.found.stored.entries.get(&anchor) {
            return Ok(None);
        }
        bookmark::create(session, std::mem::replace(&mut stored.exists, true)).await?;
        restore::create(session).await?;
        also.push(record.statement(&self.job.log)?);
        let entries = names.iter().map(|name| (name.clone(), run.entry())).collect();
        run.claim(Stake { entries, found: Vec::new(), also, writes: true }, &scope, &stored, session).await
    }

    async fn load(
        &self,
        run: &Run,
        backup: &Backup,
        continuation: &Continuation,
        record: &mut Record,
        session: &mut Session,
    ) -> Result<Ending> {
        let mut forgetting = Vec::new();
        if !self.found.is_resumed {
            forgetting.extend(self.found.spent.iter().chain([&self.bookmark]).flat_map(|log| restore::forget(log)));
            forgetting.push(restore::forget_loaded(&self.job.log, None));
            forgetting.extend(
                Suspended::read(session)
                    .await?
                    .0
                    .keys()
                    .filter(|table| record.made.contains(table))
                    .map(Suspended::forget),
            );
        }
        let tables = record.made.iter().filter(|name| !name.is_schema()).cloned();
        let names = anchors(&self.job, &self.bookmark).into_iter().chain(tables).collect();
        let Some(mut heartbeat) = self.claim(run, names, forgetting, record, session).await? else {
            return Ok(Ending::Overtaken);
        };
        let writing = async {
            // A table's files can outlast a crash that loses the claim, and would then pass for someone else's.
            flush(session, true).await?;
            let mut slot = run.fence.slot(DDL_SLOT);
            match backup {
                Backup::Own(selected) => self.load_own(run, selected, continuation, record, &mut slot, session).await?,
                Backup::Dump(dump) => dump.load(run, self.found.is_resumed, &mut slot, session).await?,
            }
            record.stage = Stage::Log;
            let options = Options { from: Some(continuation.start.clone()), ..self.job.options.clone() };
            let bookmark = Bookmark::at(continuation.survey.origin.clone()).for_run(&options, &[]);
            slot.close().await;
            once::record(&mut slot, &record.hand_over(&self.job.log, &self.bookmark, &bookmark)?.join("; ")).await?;
            slot.close().await;
            Ok(())
        };
        heartbeat.during(writing).await?;
        heartbeat.finish(session).await.map(|()| Ending::Finished)
    }

    async fn load_own(
        &self,
        run: &Run,
        selected: &Arc<Selected>,
        continuation: &Continuation,
        record: &mut Record,
        slot: &mut Slot,
        session: &mut Session,
    ) -> Result<()> {
        let job = &self.job;
        if record.stage == Stage::Rows {
            selected.create_tables(&self.found.names, job, slot).await?;
            load::rows(selected, run, session).await?;
        }
        verify::with_indexes(selected, record.stage == Stage::Rows, run, slot).await?;
        record.stage = Stage::Programs;
        once::record(slot, &record.statement(&job.log)?).await?;
        if selected.has_events() || continuation.survey.has_events {
            checks::pause_events(session).await?;
        }
        selected.create_programs(record, job, slot).await
    }

    async fn replay(&self, continuation: &Continuation, record: &Record) -> Result<Ending> {
        let Attempt { request, context, resources, .. } = *self.attempt;
        let mut options = Options { from: Some(continuation.start.clone()), ..self.job.options.clone() };
        for (number, accounts) in &continuation.survey.accounts {
            let is_kept = |account: &&(String, String)| record.kept_accounts.contains(account);
            if let Some((user, host)) = accounts.iter().find(is_kept) {
                if !accounts.iter().all(|account| is_kept(&account)) {
                    context.progress.warn(format!("the log changes the account {user}@{host}, which the target had before, together with others; that is replayed"));
                    continue;
                }
                context
                    .progress
                    .skipped(format!("the log's changes to the account {user}@{host}, which the target had before"));
                options.skip_ddls.push(*number);
            }
        }
        let job = Arc::new(Job {
            is_copy: self.job.is_copy,
            ..new_job(JobKind::Apply, options, self.bookmark.clone(), context, resources)?
        });
        // Its own connections, which have none of the load's settings.
        let mut session = resources.unless_cancelled(self.attempt.connect()).await?;
        let run = Run::new(job.clone(), session.target.clone());
        let name = crate::storage::Location::parse(&request.log.storage)?.to_string();
        let replay = Replay { job, binlog: continuation.binlog.clone(), name };
        let ending = run.supervise(Box::pin(binlog::replay(&replay, &run, &mut session))).await?;
        session.close().await;
        Ok(ending)
    }
}

/// A fault that passes makes the job begin a new try, which reads in the ledger what has committed.
fn failed(fault: Fault, doing: impl std::fmt::Display) -> Error {
    if !fault.is_transient() {
        return fault.into_error(doing);
    }
    Error::new(
        Code::TargetRestarted,
        format!("{doing}: {fault}"),
        "Check that the target is up and reachable, then run the same job again.",
    )
}
