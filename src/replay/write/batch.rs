//! Writes one batch in one fenced transaction. It commits only with the expected row counts and no warning about data.

mod repeated_hour;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use repeated_hour::{Ambiguous, Settled};

use super::Writing;
use super::queue::Batch;
use crate::error::{Code, Error, Result};
use crate::ledger::fence::Slot;
use crate::ledger::{Watermark, claim};
use crate::model::Flavor;
use crate::replay::progress::Stride;
use crate::replay::rows::unit::{Ready, Scope};
use crate::sync::lock;
use crate::target::binding::Bound;
use crate::target::render::{Data, Existing, Expect, Method, Rendered, Renderer, Statement};
use crate::target::{Connection, Fault};

pub(super) const DUPLICATE_KEY: [u16; 2] = [1062, 1586];
const DATA_TRUNCATED: u16 = 1265;
/// TiDB gives this code to whatever has no other, such as a remark of its planner.
const UNNUMBERED: u16 = 1105;
/// About statement-based logging, deprecation and the optimizer, and never about a value.
const HARMLESS_WARNINGS: [u16; 4] = [1287, 1592, 1681, 3170];
/// What an expression that only warned on the source does again: it cuts, converts or divides by zero.
const EXPRESSION_WARNINGS: [u16; 11] = [1264, 1265, 1292, 1365, 1366, 1411, 1441, 3156, 4036, 4037, 4038];
const LOAD_DATA_REFUSED: [u16; 6] = [1045, 1148, 1227, 2068, 3948, 4166];
/// No code of any server. A batch whose warnings cannot all be seen is split like one that is too large.
const TOO_MANY_WARNINGS: u16 = 0;
const TRANSACTION_TOO_LARGE: [u16; 5] = [TOO_MANY_WARNINGS, 1197, 1206, 8004, 8175];

pub(super) enum Trouble {
    Fault(Fault),
    /// The server went on, and changed or dropped something.
    Warning(Fault),
    Count {
        expected: u64,
        found: u64,
    },
    /// The commit was sent, and may have taken effect.
    Unanswered(Fault),
}

impl From<Fault> for Trouble {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl Trouble {
    pub fn code_in(&self, codes: &[u16]) -> bool {
        matches!(self, Self::Fault(fault) | Self::Warning(fault) if fault.code().is_some_and(|code| codes.contains(&code)))
    }
}

impl Writing {
    /// Returns the halves of a batch that is too large for the target, to be written in its place.
    pub(super) async fn write_batch(self: &Arc<Self>, slot: &mut Slot, batch: &Batch) -> Result<Option<[Batch; 2]>> {
        let Ready { unit, bound } = &*batch.ready;
        let existing = match unit.rule.keyless {
            true => Existing::Count,
            false if bound.may_replace() && self.target.uri.fast_paths.replace != Some(false) => Existing::Replace,
            false => Existing::Delete,
        };
        let mut method =
            Method { load_data: self.loads_data.load(Relaxed) && bound.suits_load_data(self.target.flavor), existing };
        let settled = self.settle_repeated_hours(slot, batch).await?;
        let mut rendered = self.render(batch, method, &settled).await?;
        let (mut attempts, mut deletes_only, mut began) = (self.target.retry.begin(), false, Instant::now());
        while let Err(trouble) = self.attempt(slot, batch, &rendered, deletes_only).await {
            let answered = !matches!(trouble, Trouble::Unanswered(_) | Trouble::Fault(Fault::Lost(_)));
            slot.roll_back(answered).await;
            match trouble {
                Trouble::Unanswered(fault) if existing == Existing::Count => {
                    if self.has_committed(slot, batch, fault, &mut attempts).await? {
                        break;
                    }
                }
                Trouble::Fault(fault) | Trouble::Unanswered(fault) if fault.is_transient() => {
                    if fault.is_contention() {
                        lock(&self.queue).make_exclusive(batch.key);
                    }
                    fault.retry(&format!("writing {}", unit.name()), &mut attempts).await?;
                }
                _ if trouble.code_in(&TRANSACTION_TOO_LARGE) && batch.places.end - batch.places.start > 1 => {
                    lock(&self.pace).too_large(batch.bytes);
                    let middle = batch.places.start.midpoint(batch.places.end);
                    // Half of a batch that was the whole table no longer has all the deletes in it.
                    let last_chance = batch.last_chance && batch.places != unit.remaining();
                    let half = |places| Batch { places, bytes: batch.bytes / 2, last_chance, ..batch.clone() };
                    return Ok(Some([half(batch.places.start..middle), half(middle..batch.places.end)]));
                }
                _ if trouble.code_in(&DUPLICATE_KEY) && existing == Existing::Delete && !batch.last_chance => {
                    deletes_only = true
                }
                // INSERT has the last word on whether the rows are at fault.
                Trouble::Fault(Fault::Server { .. }) | Trouble::Warning(_) | Trouble::Count { .. }
                    if method.load_data =>
                {
                    if trouble.code_in(&LOAD_DATA_REFUSED) {
                        self.loads_data.store(false, Relaxed);
                    }
                    method.load_data = false;
                    drop(rendered);
                    rendered = self.render(batch, method, &settled).await?;
                }
                _ => return Err(explain(trouble, bound)),
            }
            began = Instant::now();
        }
        self.record(batch, &rendered, deletes_only, began);
        Ok(None)
    }

    async fn settle_repeated_hours(&self, slot: &mut Slot, batch: &Batch) -> Result<Arc<Settled>> {
        if !Ambiguous::may_occur(&batch.ready, &self.zone) {
            return Ok(Arc::default());
        }
        let (zone, Batch { ready, places, .. }) = (self.zone.clone(), batch.clone());
        let ambiguous = self.job.resources.blocking(move || Ambiguous::find(&ready, places, &zone)).await?;
        if ambiguous.is_empty() {
            return Ok(Arc::default());
        }
        // The target may have no room for one more connection.
        slot.close().await;
        let mut session = self.target.session();
        let settled = ambiguous.settle(&batch.ready, &self.zone, self.range.unwrap_or_default(), &mut session).await;
        session.close().await;
        settled.map(Arc::new)
    }

    async fn render(self: &Arc<Self>, batch: &Batch, method: Method, settled: &Arc<Settled>) -> Result<Rendered> {
        let (writing, batch, settled) = (self.clone(), batch.clone(), settled.clone());
        let rendering = self.job.resources.blocking(move || {
            let Ready { unit, bound } = &*batch.ready;
            let mut renderer =
                Renderer::new(bound, &writing.zone, method, writing.target.max_packet, batch.bytes as usize);
            let mut place = batch.places.start;
            unit.folded.outcomes.for_each(batch.places, |outcome| {
                match outcome.present {
                    true => renderer.put(outcome.layout, settled.get(&place).map_or(outcome.image, Vec::as_slice)),
                    false => renderer.remove(outcome.layout, outcome.image, outcome.copies),
                }
                place += 1;
                Ok(())
            })?;
            Ok(renderer.finish())
        });
        rendering.await
    }

    async fn attempt(
        &self,
        slot: &mut Slot,
        batch: &Batch,
        rendered: &Rendered,
        deletes_only: bool,
    ) -> Result<(), Trouble> {
        let Ready { unit, bound } = &*batch.ready;
        let connection = slot.begin().await?;
        for statement in &rendered.deletes {
            run(connection, statement, self.target.max_packet).await?;
        }
        for statement in rendered.puts.iter().filter(|_| !deletes_only) {
            run_put(connection, statement, bound, self.target.max_packet).await?;
        }
        let done = if deletes_only { 0..0 } else { batch.places.clone() };
        let (count, raises) = lock(&self.queue).watermark_after(batch.key, &done);
        // TiDB does a transaction's work during its commit, so batches that all lock the table's row would take turns.
        let records = unit.scope == Scope::Whole && (raises || self.target.flavor != Flavor::TiDb);
        let watermark = records.then_some(Watermark { count, ..unit.watermark });
        claim::commit_batch(slot, unit.name(), watermark).await.map_err(|fault| match fault {
            Fault::Server { .. } if fault.is_contention() || !fault.is_transient() => Trouble::Fault(fault),
            _ => Trouble::Unanswered(fault),
        })
    }

    /// Keyless rows must not be written twice. Their watermark commits with them, so it tells.
    async fn has_committed(
        &self,
        slot: &mut Slot,
        batch: &Batch,
        mut fault: Fault,
        attempts: &mut crate::retry::Attempts,
    ) -> Result<bool> {
        let unit = &batch.ready.unit;
        if !slot.fence.recorded {
            let cause = format!(
                "the reply to a commit on {} was lost, and with neither a key nor a ledger there is no telling whether it took effect",
                unit.name()
            );
            let next = "Restore the table as of the checkpoint, and run the job again.";
            return Err(Error::new(Code::NeedsInput, cause, next));
        }
        loop {
            fault.retry(&format!("writing {}", unit.name()), attempts).await?;
            match async { claim::watermark(slot.connection().await?, unit.name()).await }.await {
                Ok(found) => return Ok(found == Watermark { count: batch.places.end, ..unit.watermark }),
                Err(next) => fault = next,
            }
            slot.roll_back(false).await;
        }
    }

    fn record(&self, batch: &Batch, rendered: &Rendered, deletes_only: bool, began: Instant) {
        let mut queue = lock(&self.queue);
        let stride = if deletes_only {
            queue.defer(batch.key, batch.places.clone())
        } else {
            let stride = queue.committed(batch.key, batch.places.clone());
            lock(&self.pace).committed(batch.bytes, began.elapsed(), queue.choose().is_some());
            Stride { rows_put: rendered.rows_put, rows_removed: rendered.rows_removed, ..stride }
        };
        (self.listener)(&batch.ready.unit, stride);
    }
}

/// Returns the number of warnings, and what is wrong with the row count if anything is.
async fn send(
    connection: &mut Connection,
    statement: &Statement,
    max_packet: u64,
) -> Result<(u16, Result<(), Trouble>), Fault> {
    let done = match &statement.data {
        Some(Data::Lines(lines)) => connection.load(&statement.sql, lines.clone(), max_packet).await?,
        _ => connection.execute(&statement.sql).await?,
    };
    for sql in statement.sequels() {
        connection.execute(sql).await?;
    }
    let counted = match statement.expect {
        Expect::Exactly(expected) if done.affected != expected => {
            Err(Trouble::Count { expected, found: done.affected })
        }
        Expect::AtLeast(expected) if done.affected < expected => Err(Trouble::Count { expected, found: done.affected }),
        _ => Ok(()),
    };
    Ok((done.warnings, counted))
}

async fn run(connection: &mut Connection, statement: &Statement, max_packet: u64) -> Result<(), Trouble> {
    send(connection, statement, max_packet).await?.1
}

pub(super) async fn run_put(
    connection: &mut Connection,
    statement: &Statement,
    bound: &Bound,
    max_packet: u64,
) -> Result<(), Trouble> {
    let (warnings, counted) = send(connection, statement, max_packet).await?;
    if warnings > 0 {
        let shown = connection.rows("SHOW WARNINGS").await?;
        // TiDB's LOAD DATA refuses dates that INSERT takes, and names no column when it does.
        let names_columns = connection.flavor != Flavor::TiDb || !matches!(statement.data, Some(Data::Lines(_)));
        for warning in &shown {
            let (code, message) = (warning.number(1).unwrap_or(0) as u16, warning.text(2));
            let is_harmless = HARMLESS_WARNINGS.contains(&code)
                || code == UNNUMBERED && message.contains("dynamic pruning")
                || code == DATA_TRUNCATED && bound.names_an_enum(&message)
                || EXPRESSION_WARNINGS.contains(&code) && names_columns && bound.names_only_generated(&message);
            if !is_harmless {
                return Err(Trouble::Warning(Fault::Server { code, message: message.into() }));
            }
        }
        if shown.len() < usize::from(warnings) || warnings == u16::MAX {
            let message = "the server has more warnings than it shows".to_owned();
            return Err(Trouble::Warning(Fault::Server { code: TOO_MANY_WARNINGS, message }));
        }
    }
    counted
}

pub(super) fn explain(trouble: Trouble, bound: &Bound) -> Error {
    let name = &bound.table.name;
    let diverged = |cause| {
        let next =
            "The target holds rows that the source did not, or lacks some. Mend those rows, or restore the table.";
        Error::new(Code::TargetMismatch, cause, next)
    };
    let duplicate = trouble.code_in(&DUPLICATE_KEY);
    match trouble {
        Trouble::Count { expected, found } => {
            diverged(format!("a statement on {name} had to change {expected} rows, and changed {found}"))
        }
        Trouble::Fault(Fault::Server { message, .. }) | Trouble::Warning(Fault::Server { message, .. })
            if duplicate =>
        {
            let index = bound.table.indexes.iter().find(|index| message.ends_with(&format!("{}'", index.name)));
            let index = index.map_or("a unique index".to_owned(), |index| format!("the unique index {}", index.name));
            diverged(format!("a row of {name} is a duplicate, in {index}, of one that the log does not remove"))
        }
        Trouble::Warning(fault) => {
            let message = if let Fault::Server { message, .. } = &fault { message.as_str() } else { "" };
            let named = |column: &&str| {
                message.contains(&format!("column '{column}'")) || message.contains(&format!(".`{column}`"))
            };
            let column = bound.table.columns.iter().map(|column| column.name.as_str()).find(named);
            let place = column.map_or(name.to_string(), |column| format!("{name}.{column}"));
            let cause = format!("{place} cannot hold a value as it was logged: {fault}");
            let next = "Alter the column to be like the source's, then run the same job again.";
            Error::new(Code::ValueDoesNotFit, cause, next)
        }
        Trouble::Fault(fault) | Trouble::Unanswered(fault) => fault.into_error(format_args!("writing {name}")),
    }
}
