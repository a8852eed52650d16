//! Judges some rows of one table against the server, and repairs them in the same short transaction.
//!
//! It waits for no lock while it holds others, so that the application's transactions do not die of a deadlock with it. A batch
//! that meets a lock or a constraint is halved until one row is left.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::events;
use super::pair::{Obstacle, Pair, Verdict};
use super::relations::{self, Forecast, ORPHANED, TAKEN, Usurped};
use super::statements::{RowRepair, Speller};
use super::tables::Tables;
use crate::error::Result;
use crate::model::{Cell, Flavor};
use crate::target::applier::Applier;
use crate::target::column::{Column, Kind};
use crate::target::read::{plain, same_json};
use crate::target::{Connection, Fault, Row, Session};

const LOCK_NOT_GRANTED: u16 = 3572;

#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub speller: Speller<'a>,
    pub tables: &'a Tables,
    pub applier: Option<&'a Applier>,
    pub usurped: &'a Usurped,
    /// Only for a preview, which writes and locks nothing.
    pub forecast: Option<&'a Forecast>,
}

#[derive(Clone, Default)]
pub struct Judged {
    pub verdict: Verdict,
    /// The row is under its old key, although the mistake gave it another.
    pub is_moved_back: bool,
}

impl Judged {
    pub fn repair<'a>(&'a self, pair: &'a Pair<'a>) -> Option<RowRepair<'a>> {
        let found_as = pair.before.as_deref().filter(|_| self.is_moved_back).unwrap_or(pair.latest());
        self.verdict.repair.as_ref().map(|repair| RowRepair { pair, repair, found_as })
    }

    fn blocked(why: impl Into<String>) -> Self {
        Self { verdict: Verdict { repair: None, obstacle: Some(Obstacle::Blocked(why.into())) }, is_moved_back: false }
    }
}

/// The same bytes for a key as the log has it and as the server prints it.
pub fn signature(speller: Speller<'_>, image: &[Cell<'_>]) -> Vec<u8> {
    let Speller { live, zone } = speller;
    let texts = Vec::from_iter(live.key.iter().map(|&at| plain(&live.table.columns[at].value(image[at], zone))));
    found_signature(speller, |part, _| texts[part].as_deref())
}

/// `text` takes a column's place in the key and in the table.
pub fn found_signature<'t>(speller: Speller<'_>, text: impl Fn(usize, usize) -> Option<&'t [u8]>) -> Vec<u8> {
    let mut signature = Vec::new();
    for (part, &at) in speller.live.key.iter().enumerate() {
        let value = speller.live.table.columns[at].comparable(text(part, at).unwrap_or_default());
        signature.extend((value.len() as u32).to_le_bytes().iter().chain(&*value));
    }
    signature
}

fn is_same(column: &Column, logged: Option<&[u8]>, found: Option<&[u8]>) -> bool {
    logged == found
        || logged.zip(found).is_some_and(|(a, b)| {
            if column.kind == Kind::Json { same_json(a, b) } else { column.comparable(a) == column.comparable(b) }
        })
}

fn broken_constraint(fault: &Fault) -> Option<&'static str> {
    match fault.code()? {
        1062 | 1586 | 1761 | 1762 => Some(TAKEN),
        1216 | 1452 => Some(ORPHANED),
        1217 | 1451 => Some("other rows refer to it"),
        1526 | 3819 | 4025 => Some("it would break a check, or fit no partition"),
        _ => None,
    }
}

impl Batch<'_> {
    pub async fn run(self, pairs: &[Pair<'_>], session: &mut Session) -> Result<Vec<Judged>> {
        let (target, doing) = (session.target.clone(), format!("undoing changes to {}", self.speller.live.table.name));
        let waits = target.flavor == Flavor::MySql && target.version < [8, 0, 0];
        let (mut judged, mut open, mut attempts) = (Vec::new(), Vec::<Range<usize>>::new(), target.retry.begin());
        open.push(0..pairs.len());
        while let Some(range) = open.pop() {
            let lock = if range.len() > 1 && !waits { " FOR UPDATE NOWAIT" } else { " FOR UPDATE" };
            let attempt = async { self.attempt(&pairs[range.clone()], lock, session.connection().await?).await };
            let fault = match attempt.await {
                Ok(some) => {
                    judged.extend(some);
                    attempts = target.retry.begin();
                    continue;
                }
                Err(fault) => fault,
            };
            let (is_locked, broken) =
                (fault.is_contention() || fault.code() == Some(LOCK_NOT_GRANTED), broken_constraint(&fault));
            let is_rolled_back = (is_locked || broken.is_some())
                && async { session.connection().await?.execute("ROLLBACK").await }.await.is_ok();
            if !is_rolled_back {
                session.reset();
            }
            let middle = range.start.midpoint(range.end);
            match broken {
                _ if range.len() > 1 && (is_locked || broken.is_some()) => {
                    open.extend([middle..range.end, range.start..middle])
                }
                Some(why) => judged.push(Judged::blocked(why)),
                None => {
                    fault.retry(&doing, &mut attempts).await?;
                    open.push(range);
                }
            }
        }
        Ok(judged)
    }

    async fn attempt(self, pairs: &[Pair<'_>], lock: &str, connection: &mut Connection) -> Result<Vec<Judged>, Fault> {
        let (live, writes) = (self.speller.live, self.forecast.is_none());
        if let Some(applier) = self.applier.filter(|_| live.needs_events) {
            applier.set_up(connection).await?;
        }
        if writes {
            connection.execute("SET foreign_key_checks = 1; BEGIN").await?;
        }
        let mut judged = self.judge(pairs, if writes { lock } else { "" }, connection).await?;
        let (places, repairs): (Vec<usize>, Vec<_>) = judged
            .iter()
            .zip(pairs)
            .enumerate()
            .filter_map(|(at, (judged, pair))| Some((at, judged.repair(pair)?)))
            .unzip();
        let mut obstacles =
            relations::obstacles(self.speller, self.tables, &repairs, self.forecast, connection).await?;
        for (_, why) in
            repairs.iter().zip(&mut obstacles).filter(|(repair, _)| self.usurped.has_parent_of(self.speller, repair))
        {
            *why = Some("another row has taken its parent's key".to_owned());
        }
        let repairs =
            Vec::from_iter(repairs.iter().zip(&obstacles).filter(|(_, why)| why.is_none()).map(|(repair, _)| *repair));
        if writes {
            let mut sql = Vec::new();
            match self.applier.filter(|_| live.needs_events) {
                Some(applier) => {
                    for statement in events::statements(live, &repairs, applier) {
                        connection.execute(statement).await?;
                    }
                    sql.extend(b"SET timestamp = DEFAULT /*M!100201 , check_constraint_checks = 1 */;");
                }
                None => self.speller.write_locked(&repairs, &mut sql),
            }
            sql.extend(b"COMMIT");
            connection.execute(sql).await?;
        }
        for (at, why) in places.into_iter().zip(obstacles) {
            why.into_iter().for_each(|why| judged[at] = Judged::blocked(why));
        }
        Ok(judged)
    }

    async fn judge(self, pairs: &[Pair<'_>], lock: &str, connection: &mut Connection) -> Result<Vec<Judged>, Fault> {
        let Speller { live, zone } = self.speller;
        let columns = &live.table.columns;
        let written = Vec::from_iter((0..columns.len()).filter(|&at| !columns[at].generated));
        let mut is_selected = Vec::from_iter((0..columns.len()).map(|at| live.key.contains(&at)));
        let (mut images, mut formulas) = (Vec::new(), BTreeSet::new());
        let old_key = |pair: &'_ Pair<'_>| {
            pair.before.as_ref().is_some_and(|before| live.key.iter().any(|&at| before[at] != pair.latest()[at]))
        };
        for pair in pairs {
            images.extend([pair.latest()].into_iter().chain(pair.before.as_deref().filter(|_| old_key(pair))));
            for at in pair.compared(&written) {
                is_selected[at] = true;
                let cells = pair.before.iter().chain(&pair.after).map(|image| image[at]);
                formulas.extend(cells.filter_map(|cell| if let Cell::Formula(sql) = cell { Some(sql) } else { None }));
            }
        }
        // What no text spells exactly, the server has to print before it can be compared.
        let mut printed = HashMap::new();
        for sql in formulas {
            printed.insert(sql, connection.row([b"SELECT ", sql].concat()).await?);
        }
        let list = columns
            .iter()
            .zip(is_selected)
            .map(|(column, is_selected)| if is_selected { column.select_expression() } else { "0".into() });
        let mut sql =
            format!("SELECT {} FROM {} WHERE ", Vec::from_iter(list).join(","), live.table.name.quoted()).into_bytes();
        self.speller.write_has_key_of(&images, &mut sql);
        sql.extend(lock.bytes());
        let rows = connection.rows(sql).await?;
        let found = HashMap::<_, &Row>::from_iter(
            rows.iter().map(|row| (found_signature(self.speller, |_, at| row.bytes(at)), row)),
        );
        let judge = |pair: &Pair<'_>| {
            let own = found.get(&signature(self.speller, pair.latest()));
            let moved_back = pair
                .before
                .as_ref()
                .filter(|_| own.is_none() && old_key(pair))
                .and_then(|before| found.get(&signature(self.speller, before)));
            let row = own.or(moved_back);
            let holds = |at: usize, cell: Cell<'_>| {
                let (column, now) = (&columns[at], row.and_then(|row| row.bytes(at)));
                match cell {
                    Cell::Formula(sql) => is_same(column, printed.get(sql).and_then(|row| row.bytes(0)), now),
                    _ => is_same(column, plain(&column.value(cell, zone)).as_deref(), now),
                }
            };
            let verdict = pair.judge(&written, row.is_some().then_some(&holds), live.overwrites);
            Judged { verdict, is_moved_back: moved_back.is_some() }
        };
        Ok(pairs.iter().map(judge).collect())
    }
}
