//! Finds, before anything is written, the first change of each table that depends on a skipped transaction.
//!
//! The target keeps each row as it was before the skipped change. So a later change of that key meets another row than on
//! the source, unless its old image is that very row. What depends on a cascade or on a unique value shows only when written.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::route;
use crate::error::{Code, Error, Result};
use crate::model::binlog::{Query, Rows, Shape, Transaction, TransactionSink};
use crate::model::overrides::Guard;
use crate::model::{Cells, Image, TableName};
use crate::replay::binlog::gather::Gatherer;
use crate::replay::binlog::reading::Reading;
use crate::replay::binlog::schema_snapshot::SchemaSnapshot;
use crate::replay::binlog::slice::Slice;
use crate::replay::binlog::stop::{describe, remedy};
use crate::replay::binlog::write_mode::has_gaps;
use crate::replay::job::Findings;
use crate::target::Spelling;

/// With the slack of a hash table.
const BYTES_PER_KEY: u64 = 64;

struct Watched {
    readings: Vec<Reading>,
    /// The last transaction before a DDL changes the table.
    last: u64,
    /// By the hash of each key that a skipped change touched, that of the row which the target has there.
    spared: HashMap<u64, Option<u64>>,
    dependent: Option<Transaction>,
}

struct Watch {
    tables: BTreeMap<TableName, Watched>,
    spelling: Spelling,
    keys_left: u64,
    /// The one being read, with its number and whether it is skipped.
    transaction: Option<(Transaction, u64, bool)>,
}

pub fn depends(transaction: &Transaction, name: &TableName) -> Error {
    let cause = format!("{} changes a row of {name} that depends on a skipped transaction", describe(transaction));
    Error::new(Code::NeedsInput, cause, "Say what to do with it.")
        .with_remedy(remedy("To stop before it", "before", transaction))
        .with_remedy(remedy("To leave it out too", "skip-gtid", transaction))
        .with_remedy(Guard::DependentChanges.of(name).remedy())
}

/// `slices` are those that no run has begun.
pub async fn check(
    gatherer: &mut Gatherer,
    slices: &[Slice],
    snapshot: &SchemaSnapshot,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let (job, tables) = (findings.job, watched(slices, snapshot, findings));
    let (Some(first), Some(last)) = (slices.first(), tables.values().map(|table| table.last).max()) else {
        return Ok(());
    };
    let room = job.resources.spendable() / 2;
    let _reserved = job.resources.quota.require("the keys of the skipped transactions", room)?;
    let mut watch =
        Watch { tables, spelling: gatherer.target.spelling, keys_left: room / BYTES_PER_KEY, transaction: None };
    let (binlog, skips, from, before) =
        (gatherer.replay.binlog.clone(), gatherer.skips.clone(), first.from.clone(), first.start.transactions);
    let reading = job.resources.blocking(move || {
        let mut cursor = binlog.open(&from)?;
        for number in before + 1..=last {
            let Some(transaction) = cursor.advance()? else { break };
            let is_skipped = skips.leaves_out(number, &transaction);
            watch.transaction = Some((transaction, number, is_skipped));
            match cursor.visit(&mut watch) {
                Err(error) if error.code == Code::LogUnsupported => {}
                visited => visited?,
            }
        }
        Ok(watch.tables)
    });
    for (name, table) in reading.await? {
        table.dependent.iter().for_each(|transaction| findings.refuse(depends(transaction, &name)));
    }
    Ok(())
}

/// The tainted tables that have a key, each for as long as it is defined as it is now.
fn watched(slices: &[Slice], snapshot: &SchemaSnapshot, findings: &Findings<'_>) -> BTreeMap<TableName, Watched> {
    let (mut found, mut redefined) = (BTreeMap::new(), Vec::new());
    for slice in slices {
        redefined.extend(slice.redefined(&snapshot.names));
        for (name, usage) in slice.written().filter(|(_, usage)| usage.is_tainted && !usage.is_partial) {
            if !redefined.contains(&name) && !has_gaps(findings.job, name, true) {
                let (shapes, last) = found.entry(name).or_insert((Vec::<Arc<Shape>>::new(), 0));
                shapes.extend(Vec::from_iter(usage.shapes.iter().filter(|shape| !shapes.contains(shape)).cloned()));
                *last = slice.end.transactions;
            }
        }
    }
    let keyed = found.into_iter().filter_map(|(name, (shapes, last))| {
        // Whatever is wrong with the table has been said by now.
        let readings = route(name, &shapes, snapshot, &mut findings.job.findings())?.readings;
        let is_keyed = readings.iter().all(|reading| !reading.layout.keyless);
        is_keyed.then(|| (name.clone(), Watched { readings, last, spared: HashMap::new(), dependent: None }))
    });
    keyed.collect()
}

/// Those of its key, and of all of it.
fn hashes(image: &Image, key: &[usize]) -> (u64, u64) {
    let mut of_key = Xxh3::new();
    for (_, cell) in Cells(image.bytes()).enumerate().filter(|(at, _)| key.contains(at)) {
        of_key.update(format!("{cell:?}").as_bytes());
    }
    (of_key.digest(), xxhash_rust::xxh3::xxh3_64(image.bytes()))
}

impl TransactionSink for Watch {
    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        let Some((transaction, number, is_skipped)) = &self.transaction else { return Ok(()) };
        let table = self.tables.get_mut(&self.spelling.of(&rows.shape().name));
        let Some(Watched { readings, spared, dependent: dependent @ None, .. }) =
            table.filter(|table| *number <= table.last)
        else {
            return Ok(());
        };
        let reading = readings.iter().find(|reading| reading.shape == *rows.shape());
        let Some(reading) = reading.filter(|_| !rows.is_partial() && (*is_skipped || !spared.is_empty())) else {
            return Ok(());
        };
        rows.decode(&reading.hints, &mut |old, new| {
            let [old, new] = [old, new].map(|image| image.map(|image| hashes(image, &reading.layout.key)));
            // A change counts on its old row, and on finding no row under a new key.
            let vacant = new.map(|(key, _)| key).filter(|&key| old.is_none_or(|(own, _)| own != key));
            for (key, expected) in
                old.map(|(key, row)| (key, Some(row))).into_iter().chain(vacant.map(|key| (key, None)))
            {
                if *is_skipped && self.keys_left > 0 {
                    self.keys_left -= 1;
                    spared.entry(key).or_insert(expected);
                } else if !*is_skipped && spared.remove(&key).is_some_and(|kept| kept != expected) {
                    dependent.get_or_insert_with(|| transaction.clone());
                }
            }
            Ok(())
        })
    }

    fn query(&mut self, _: &Query) -> Result<()> {
        Ok(())
    }
}
