//! Logs a history as untidily as TiCDC may: shuffled, across captures and small files, and in part twice.

use std::path::Path;

use fastrand::Rng;

use super::commit_ts;
use super::source::Action;
use super::table::NetChange;
use crate::log::{Ddl, Generation, Log, Table, Txn, Value};

type Images<'a> = (Option<&'a [Value]>, Option<&'a [Value]>);

enum Record<'a> {
    Row { txn: Txn, table: &'a Table, images: Images<'a>, keyless: bool },
    Ddl(u64, &'a Ddl),
}

pub(super) fn write(dir: &Path, generation: Generation, actions: &[Action], rng: &mut Rng) -> Log {
    let mut log = Log::create(dir, generation);
    log.lz4 = rng.u8(..3) == 0;
    log.file_bytes = 1 << rng.u8(14..22);
    let mut records = records(actions, 0, rng);
    if rng.bool() {
        // A restart logs everything again from some point, not always in the same shape. In a table without a key
        // that would be beyond recovery.
        let again = self::records(actions, rng.usize(..actions.len()), rng);
        records.extend(again.into_iter().filter(|record| !matches!(record, Record::Row { keyless: true, .. })));
    }
    let window = 1 << rng.u8(..10);
    records.chunks_mut(window).for_each(|records| rng.shuffle(records));
    for record in records {
        log.capture = rng.usize(..3);
        match record {
            Record::Row { txn, table, images: (Some(old), Some(new)), .. } => log.update(txn, table, old, new),
            Record::Row { txn, table, images: (old, new), .. } => log.change(txn, table, old, new),
            Record::Ddl(ts, ddl) => log.ddl(ts, ddl),
        }
    }
    if rng.u8(..4) == 0 {
        log.flush_unfinished();
    }
    log
}

fn records<'a>(actions: &'a [Action], from: usize, rng: &mut Rng) -> Vec<Record<'a>> {
    let mut out = Vec::new();
    for (step, action) in actions.iter().enumerate().skip(from) {
        let commit_ts = commit_ts(step + 1);
        match action {
            Action::Ddl { records, .. } => out.extend(records.iter().map(|ddl| Record::Ddl(commit_ts, ddl))),
            Action::Transaction(writes) => {
                for (at, write) in writes.iter().enumerate() {
                    // Some steps are several transactions with one commit ts.
                    let txn = Txn { start_ts: commit_ts - 1 - (at * (step % 2)) as u64, commit_ts };
                    for change in &write.changes {
                        let (table, keyless) = (&change.table, write.keyless);
                        out.extend(pair(change, rng).into_iter().map(|images| Record::Row {
                            txn,
                            table,
                            images,
                            keyless,
                        }));
                    }
                }
            }
        }
    }
    out
}

/// A transaction's old images all come before its new ones, so any pairing of them into updates says the same.
/// Pairing by key gives plain updates; pairing by chance gives key moves and swaps.
fn pair<'a>(change: &'a NetChange, rng: &mut Rng) -> Vec<Images<'a>> {
    let key = change.table.stored_columns().position(|column| column.name == "k").expect("every table has k");
    let (mut added, manner): (Vec<_>, _) = (change.added.iter().map(Vec::as_slice).collect(), rng.u8(..4));
    let mut pairs = Vec::new();
    for old in &change.removed {
        let partner = match manner {
            0 => None,
            1 => rng.choice(0..added.len()),
            _ => added.iter().position(|new| new[key] == old[key]),
        };
        pairs.push((Some(old.as_slice()), partner.map(|at| added.swap_remove(at))));
    }
    pairs.extend(added.into_iter().map(|new| (None, Some(new))));
    pairs
}
