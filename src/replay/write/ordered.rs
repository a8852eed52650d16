//! Runs changes in the order of the log on one connection. Their progress commits with them.
//!
//! A commit falls between the source's transactions, unless one is very large. So when a change does not fit, nothing
//! of its transaction is on the target, and the operator can still stop before it or skip it.
//!
//! Changes that cannot roll back are the **tail** of a commit. The commit records that they are in doubt, they follow
//! in the same packet, and its last statement records that they are done. A server finishes a packet even if the client
//! is gone, so a killed job is seldom left in doubt.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Writing;
use super::batch::{DUPLICATE_KEY, Trouble, explain, run_put};
use super::packets::{MISSES, Packet, PacketRules, PacketWriter, Reply};
use crate::error::{Code, Error, Result};
use crate::ledger::bookmark::{self, EventNumber};
use crate::ledger::fence::Slot;
use crate::model::Flavor;
use crate::model::overrides::Guard;
use crate::replay::job::{after_restore, stale};
use crate::replay::rows::in_order::{self, Dependent, InOrder, Note, Payload, Rollback};
use crate::sync::lock;
use crate::target::Fault;
use crate::target::applier::Applier;
use crate::target::binding::Bound;
use crate::target::column::Kind;
use crate::target::render::{Expect, Statement, statement_bytes};

const COMMIT_EVERY: Duration = Duration::from_millis(250);
const LARGE_TRANSACTION_BYTES: u64 = 64 << 20;
/// Under a rate limit, few enough that it can be kept.
const CHANGES_PER_PACKET: u64 = 20_000;
const CHANGES_PER_LIMITED_PACKET: u64 = 500;
const DEPENDENT_ROWS_SHOWN: usize = 100;
/// TiDB is told to end a transaction that is idle for three times as long.
const LONGEST_IDLE: Duration = Duration::from_secs(5);
const ROW_NOT_FOUND: u16 = 1032;
/// How entering a session fails whose temporary tables are gone.
const NULL_SETTING: [u16; 2] = [1231, 1232];
const RESTORE: &str = "Restore the backup again.";

#[derive(Clone, Copy)]
pub struct OrderedChanges<'a> {
    pub notes: &'a InOrder,
    /// The tables that the notes name by their place.
    pub tables: &'a [Bound],
    pub applier: Option<&'a Applier>,
}

/// Why the changes stopped.
pub struct Stumble {
    pub error: Error,
    /// The change that failed, if one did and nothing of its transaction is on the target.
    pub note: Option<Note>,
    /// It met other rows than on the source.
    pub is_misfit: bool,
}

impl From<Error> for Stumble {
    fn from(error: Error) -> Self {
        Self { error, note: None, is_misfit: false }
    }
}

/// The question for a target on which a tail may have been cut short.
pub fn in_doubt(why: &str) -> Error {
    let cause = format!(
        "{why} while a table that cannot roll back was being written, so it may hold changes that no progress records"
    );
    stale(cause).with_next_step(RESTORE)
}

/// One attempt, on one connection.
struct Sender<'a> {
    writing: &'a Writing,
    slot: &'a mut Slot,
    tables: &'a [Bound],
    tally: &'a mut CommitTally,
    is_careful: bool,
    body: PacketWriter<'a>,
    tail: PacketWriter<'a>,
    /// A change that can roll back may not overtake the tail.
    is_tail_binding: bool,
    /// When the open transaction began, and its size.
    open: Option<(Instant, u64)>,
    culprit: Option<Note>,
    has_sent_tail: bool,
}

/// What outlives an attempt.
struct CommitTally {
    committed: EventNumber,
    /// Of the open transaction, by table.
    changes: HashMap<Option<usize>, u64>,
}

impl Writing {
    /// Runs all that follows `committed`.
    pub async fn write_in_order(
        &self,
        changes: OrderedChanges<'_>,
        committed: EventNumber,
        slot: &mut Slot,
    ) -> Result<(), Stumble> {
        let mut tally = CommitTally { committed, changes: HashMap::new() };
        let (mut attempts, mut failed_at, mut is_careful) = (self.target.retry.begin(), None, false);
        loop {
            let mut sender = Sender::new(self, changes, is_careful, slot, &mut tally);
            let Err(trouble) = sender.run(changes).await else { return Ok(()) };
            let Sender { culprit, has_sent_tail, .. } = sender;
            // The session may be in a logged statement's settings, so it is not used again.
            slot.roll_back(false).await;
            if failed_at.replace(tally.committed) != Some(tally.committed) {
                attempts = self.target.retry.begin();
            }
            match trouble {
                Trouble::Unanswered(_) if !slot.fence.recorded => {
                    let cause = "the reply to a commit was lost, and without a ledger there is no telling whether it took effect";
                    return Err(
                        Error::new(Code::NeedsInput, cause, "Restore the backup, and run the job again.").into()
                    );
                }
                Trouble::Unanswered(fault) | Trouble::Fault(fault) if fault.is_transient() => {
                    fault.retry("writing changes in order", &mut attempts).await?;
                }
                trouble if has_sent_tail => {
                    return Err(stumble(trouble, culprit, changes.tables)
                        .error
                        .with_next_step(RESTORE)
                        .with_remedy(after_restore())
                        .into());
                }
                Trouble::Warning(_) if !is_careful => is_careful = true,
                Trouble::Fault(Fault::Server { .. }) if !is_careful && culprit.is_none() => is_careful = true,
                trouble => return Err(stumble(trouble, culprit, changes.tables)),
            }
        }
    }
}

fn stumble(mut trouble: Trouble, note: Option<Note>, tables: &[Bound]) -> Stumble {
    if trouble.code_in(&NULL_SETTING) && note.is_some_and(|note| note.payload == Payload::Context) {
        let cause = "a statement needs a temporary table, which went with an earlier connection of this job";
        return Error::new(Code::NeedsInput, cause, RESTORE).with_remedy(after_restore()).into();
    }
    if let (Trouble::Count { expected: 0, .. }, Some(table)) = (&trouble, note.and_then(|note| note.table)) {
        let cause = format!(
            "the target works out another value than the source's for a generated column of {}",
            tables[table].table.name
        );
        let next = "Name the zone that the source's sessions had.";
        return Stumble { error: Error::new(Code::TimeZone, cause, next), note, is_misfit: false };
    }
    if trouble.code_in(&[ROW_NOT_FOUND]) {
        trouble = Trouble::Count { expected: 1, found: 0 };
    }
    let is_misfit = matches!(trouble, Trouble::Count { .. }) || trouble.code_in(&DUPLICATE_KEY);
    let doing = "writing changes in order";
    let error = match (trouble, note.and_then(|note| note.table)) {
        (trouble, Some(table)) => explain(trouble, &tables[table]),
        (Trouble::Fault(fault) | Trouble::Warning(fault) | Trouble::Unanswered(fault), None) => fault.into_error(doing),
        (Trouble::Count { .. }, None) => {
            Error::new(Code::TargetMismatch, format!("{doing}: a row is missing"), RESTORE).with_remedy(after_restore())
        }
    };
    Stumble { error, note, is_misfit }
}

impl<'a> Sender<'a> {
    fn new(
        writing: &'a Writing,
        changes: OrderedChanges<'a>,
        is_careful: bool,
        slot: &'a mut Slot,
        tally: &'a mut CommitTally,
    ) -> Self {
        let is_limited = writing.job.options.rate_limit().is_some();
        let rules = PacketRules {
            applier: changes.applier,
            most_bytes: statement_bytes(writing.target.max_packet),
            most_changes: if is_limited { CHANGES_PER_LIMITED_PACKET } else { CHANGES_PER_PACKET },
            has_compounds: writing.target.flavor == Flavor::MariaDb,
            is_careful,
            counts_misses: false,
        };
        Self {
            writing,
            slot,
            tables: changes.tables,
            tally,
            is_careful,
            body: PacketWriter::new(rules),
            tail: PacketWriter::new(PacketRules {
                is_careful: false,
                has_compounds: false,
                counts_misses: true,
                ..rules
            }),
            is_tail_binding: false,
            open: None,
            culprit: None,
            has_sent_tail: false,
        }
    }

    async fn run(&mut self, changes: OrderedChanges<'_>) -> Result<(), Trouble> {
        self.catch_up().await?;
        if let Some(applier) = changes.applier.filter(|_| changes.notes.has_row_events) {
            applier.set_up(self.slot.connection().await?).await?;
        }
        let large = LARGE_TRANSACTION_BYTES.min(self.writing.target.transaction_bytes);
        let (mut buffer, mut context, mut last, mut transaction_bytes) = (Vec::new(), Arc::default(), None::<Note>, 0);
        for block in changes.notes.after(self.tally.committed).map_err(Fault::Fatal)? {
            let block = block.map_err(Fault::Fatal)?;
            let mut rest = block.blob.read(&mut buffer).map_err(Fault::Fatal)?;
            while let Some((note, bytes)) = in_order::read(&mut rest) {
                if note.payload == Payload::Context {
                    context = bytes.into();
                }
                if note.event <= self.tally.committed {
                    continue;
                }
                if let Some(last) = last.filter(|last| last.event != note.event) {
                    let is_between = note.event.0 != last.event.0;
                    let must =
                        self.is_tail_binding && note.rollback == Rollback::Possible || !self.tail.finished.is_empty();
                    if must || transaction_bytes > large || is_between && self.is_due(last, large) {
                        self.commit(last.event).await?;
                        transaction_bytes = 0;
                    }
                    transaction_bytes = if is_between { 0 } else { transaction_bytes };
                }
                transaction_bytes += bytes.len() as u64;
                self.add(note, bytes, &context).await?;
                last = Some(note);
            }
        }
        match last {
            Some(last) => self.commit(last.event).await,
            None => Ok(()),
        }
    }

    /// Finds out what became of the last attempt's commit.
    async fn catch_up(&mut self) -> Result<(), Fault> {
        if self.slot.fence.recorded {
            let (recorded, is_in_doubt) = bookmark::ordered(self.slot).await?;
            if is_in_doubt {
                // With the code of a stale ledger, the job could begin again by itself on rows that it has changed.
                return Err(Error::new(Code::NeedsInput, &in_doubt("the connection was lost").cause, RESTORE)
                    .with_remedy(after_restore())
                    .into());
            }
            if recorded > self.tally.committed {
                self.book(recorded);
            }
        }
        self.tally.changes.clear();
        Ok(())
    }

    fn is_due(&self, last: Note, large: u64) -> bool {
        self.open.is_some_and(|(began, bytes)| match last.holds_commit {
            true => bytes > large,
            false => began.elapsed() > COMMIT_EVERY || bytes > large / 8,
        })
    }

    async fn add(&mut self, note: Note, bytes: &[u8], context: &Arc<[u8]>) -> Result<(), Trouble> {
        if self.open.is_none() {
            self.slot.begin().await?;
        }
        self.open.get_or_insert_with(|| (Instant::now(), 0)).1 += bytes.len() as u64;
        *self.tally.changes.entry(note.table).or_default() += note.changes;
        self.is_tail_binding |= note.rollback == Rollback::Impossible;
        if note.rollback == Rollback::Possible { &mut self.body } else { &mut self.tail }.add(note, bytes, context);
        self.send_body().await
    }

    async fn send_body(&mut self) -> Result<(), Trouble> {
        while let Some(packet) = self.body.finished.pop_front() {
            self.send(packet).await?;
        }
        Ok(())
    }

    async fn send(&mut self, Packet { sql, replies, changes, .. }: Packet) -> Result<(), Trouble> {
        let admitted = lock(&self.writing.pace).admit(changes);
        let connection = self.slot.connection().await?;
        while let Some(left) = admitted.and_then(|start| start.checked_duration_since(Instant::now())) {
            tokio::time::sleep(left.min(LONGEST_IDLE)).await;
            if left > LONGEST_IDLE {
                connection.execute("DO 0").await?;
            }
        }
        if let [Reply { note: Some(note @ Note { payload: Payload::Sql(Some(expect)), table: Some(table), .. }), .. }] =
            replies[..]
            && self.is_careful
        {
            self.culprit = Some(note);
            run_put(
                connection,
                &Statement { sql, data: None, expect },
                &self.tables[table],
                self.writing.target.max_packet,
            )
            .await?;
            self.culprit = None;
            return Ok(());
        }
        let mut done = Vec::with_capacity(replies.len());
        let outcome = connection.execute_each(&sql, replies.len(), &mut done).await;
        for (note, done) in replies.iter().zip(&done).filter_map(|(reply, done)| Some((reply.note?, done))) {
            self.culprit = Some(note);
            match note.payload {
                Payload::Sql(Some(Expect::Exactly(expected))) if done.affected != expected => {
                    return Err(Trouble::Count { expected, found: done.affected });
                }
                Payload::Sql(Some(_)) if done.warnings > 0 && !self.excuses_warnings(note) => {
                    return Err(Trouble::Warning(Fault::Lost("the server warned of it".to_owned())));
                }
                _ => {}
            }
        }
        self.culprit = replies.get(done.len()).and_then(|reply| reply.note);
        outcome?;
        for (reply, done) in replies.into_iter().zip(done) {
            if let (Some(table), Some(dependent), false) =
                (reply.note.and_then(|note| note.table), reply.dependent, done.affected == 1)
            {
                self.list_dependent(table, dependent);
            }
        }
        Ok(())
    }

    /// A tail cannot run again to have its warnings read. These columns give harmless ones.
    fn excuses_warnings(&self, note: Note) -> bool {
        let mut columns = note.table.into_iter().flat_map(|table| &self.tables[table].table.columns);
        self.has_sent_tail && columns.any(|column| column.generated || matches!(column.kind, Kind::Enum(_)))
    }

    fn list_dependent(&self, table: usize, Dependent { transaction, key }: Dependent) {
        let progress = &self.writing.job.progress;
        let name = self.writing.target.spelling.of(&self.tables[table].table.name);
        let guard = Guard::DependentChanges.of(&name);
        progress.overridden(format!("{guard}: {transaction} changed rows that depend on a skipped transaction"));
        let row = format!("{key}, changed by {transaction}");
        progress.table(&name, |table| {
            let shown = &mut table.report.dependent_rows;
            if !key.is_empty() && shown.len() < DEPENDENT_ROWS_SHOWN && !shown.contains(&row) {
                shown.push(row);
            }
        });
    }

    async fn commit(&mut self, event: EventNumber) -> Result<(), Trouble> {
        self.body.finish();
        self.send_body().await?;
        let fence = self.slot.fence.clone();
        let record = |is_in_doubt| fence.recorded.then(|| bookmark::set_ordered(&fence.log, event, is_in_doubt));
        if self.tail.is_empty() {
            self.slot.commit(&record(false).unwrap_or_default()).await.map_err(Trouble::Unanswered)?;
        } else {
            self.tail.prepend(&Vec::from_iter(
                record(true).into_iter().chain(["COMMIT".to_owned(), format!("SET {MISSES} = 0")]),
            ));
            record(false).iter().for_each(|done| self.tail.add_own(&format!("{done} AND {MISSES} = 0")));
            self.send_tail().await?;
        }
        self.open = None;
        self.book(event);
        Ok(())
    }

    async fn send_tail(&mut self) -> Result<(), Trouble> {
        self.tail.finish();
        self.has_sent_tail = true;
        while let Some(packet) = self.tail.finished.pop_front() {
            self.send(packet).await.map_err(|trouble| match trouble {
                Trouble::Fault(fault) if fault.is_transient() => Trouble::Unanswered(fault),
                trouble => trouble,
            })?;
        }
        (self.has_sent_tail, self.is_tail_binding) = (false, false);
        Ok(())
    }

    fn book(&mut self, committed: EventNumber) {
        self.tally.committed = committed;
        let job = &self.writing.job;
        for (table, changes) in self.tally.changes.drain() {
            job.progress.advance(changes, changes);
            let Some(table) = table else { continue };
            job.progress.table(&self.writing.target.spelling.of(&self.tables[table].table.name), |table| {
                table.applied += changes;
                table.report.rows_written += changes;
                table.last_progress = Some(Instant::now());
            });
        }
    }
}
