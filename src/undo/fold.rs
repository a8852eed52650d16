//! Reduces each row's changes to one pair, and checks that the server can take its old values.

use std::collections::BTreeMap;

use super::gather::{ARRIVAL, REBUILT, reused_key};
use super::irreversible;
use super::pair::Pair;
use super::survey::Mistake;
use super::tables::Tables;
use crate::error::{Code, Error, Result};
use crate::model::Cell;
use crate::model::binlog::Verb;
use crate::model::overrides::Guard;
use crate::replay::job::Job;
use crate::replay::rows::sort::SortedRun;
use crate::replay::rows::sort::entry::Fields;
use crate::replay::rows::spool::{Spool, each_sorted};
use crate::target::column::Misfit;

/// Some rows of one table, in key order. An entry's `file` is 1 if its pair `is_interleaved`.
pub struct Pile {
    pub place: usize,
    pub rows: Spool,
}

/// The row that is being folded.
#[derive(Default)]
struct Folded {
    place: usize,
    key: Vec<u8>,
    images: [Vec<u8>; 2],
    is_interleaved: bool,
    changes: u64,
    /// Another row was moved to its key.
    has_arrival: bool,
    /// It has left its key for another.
    has_moved: bool,
}

struct Folder<'a> {
    job: &'a Job,
    mistake: &'a Mistake,
    tables: &'a Tables,
    max_packet: u64,
    /// By table, and by what the mistake did: inserts, updates, deletes.
    piles: BTreeMap<(usize, usize), Spool>,
}

/// In the order in which they are tried: removals with children first, updates, and reinserts with parents first.
pub fn fold(job: &Job, runs: Vec<SortedRun>, mistake: &Mistake, tables: &Tables, max_packet: u64) -> Result<Vec<Pile>> {
    let (mut folder, mut row) =
        (Folder { job, mistake, tables, max_packet, piles: BTreeMap::new() }, Folded::default());
    each_sorted(runs, &job.resources, &job.store, |fields| {
        if (fields.segment as usize, fields.key) != (row.place, &row.key) {
            folder.finish(&row)?;
            if fields.segment as usize != row.place {
                folder.piles.values_mut().try_for_each(Spool::close)?;
            }
            (row.place, row.changes, row.has_arrival, row.has_moved, row.is_interleaved) =
                (fields.segment as usize, 0, false, false, false);
            fields.key.clone_into(&mut row.key);
        }
        folder.add(&mut row, &fields)
    })?;
    folder.finish(&row)?;
    folder.piles.values_mut().try_for_each(Spool::close)?;
    if !tables.sees_all_keys && folder.piles.keys().any(|(_, verb)| *verb != Verb::Update as usize) {
        let cause = "this user cannot see all foreign keys, so a table that it does not know may have children of the undo's rows";
        let mut findings = job.findings();
        findings.guard(
            Guard::Privileges.everywhere(),
            Error::new(Code::TargetDenied, cause, "Grant it PROCESS, which shows them."),
        );
        findings.conclude()?;
    }
    let order = tables.parents_first();
    let removals = order.iter().rev().map(|&place| (place, Verb::Insert as usize));
    let others = [Verb::Update, Verb::Delete]
        .into_iter()
        .flat_map(|verb| order.iter().map(move |&place| (place, verb as usize)));
    Ok(removals.chain(others).filter_map(|at| Some(Pile { place: at.0, rows: folder.piles.remove(&at)? })).collect())
}

impl Folder<'_> {
    fn add(&self, row: &mut Folded, fields: &Fields<'_>) -> Result<()> {
        let live = &self.tables.live[row.place];
        let is_reused = match fields.layout {
            ARRIVAL => row.changes > 0,
            _ => row.has_arrival || row.has_moved && fields.old.is_empty(),
        };
        if is_reused {
            return Err(reused_key(live, self.mistake));
        }
        match (fields.layout, row.changes) {
            (ARRIVAL, _) => {
                row.has_arrival = true;
                return Ok(());
            }
            // Another foreign key has removed it already.
            (REBUILT, 1..) if row.images[1].is_empty() => return Ok(()),
            (_, 0) => {
                [fields.old, fields.new].into_iter().zip(&mut row.images).for_each(|(own, image)| own.clone_into(image))
            }
            _ => {
                let (earlier, mut next) = (
                    Pair::of(&row.images[0], &row.images[1], row.is_interleaved),
                    Pair::of(fields.old, fields.new, false),
                );
                // A rebuilt update knows only its own columns, and not what another cascade has done to the row.
                if let (REBUILT, Some(known), Some(old), Some(new)) =
                    (fields.layout, &earlier.after, &mut next.before, &mut next.after)
                {
                    for ((known, old), new) in known.iter().zip(old).zip(new).filter(|((_, old), new)| old == new) {
                        (*old, *new) = (*known, *known);
                    }
                }
                let both = earlier.then(next);
                let encoded = [&both.before, &both.after].map(|cells| {
                    let mut image = Vec::new();
                    cells.iter().flatten().for_each(|cell| cell.encode(&mut image));
                    image
                });
                (row.is_interleaved, row.images) = (both.is_interleaved, encoded);
            }
        }
        let cell = |image, at| crate::model::Cells(image).nth(at);
        row.has_moved |= !fields.old.is_empty()
            && !fields.new.is_empty()
            && live.key.iter().any(|&at| cell(fields.old, at) != cell(fields.new, at));
        row.changes += 1;
        Ok(())
    }

    fn finish(&mut self, row: &Folded) -> Result<()> {
        let [old, new] = &row.images;
        if row.changes == 0 || old == new {
            return Ok(());
        }
        let (live, pair) = (&self.tables.live[row.place], Pair::of(old, new, false));
        let refuse = |why: String| {
            irreversible(
                format!("a row of {} cannot be put back: {why}", live.table.name),
                &live.table.name,
                &self.mistake.first,
            )
        };
        if 2 * old.len().max(new.len()) as u64 + 4096 > self.max_packet {
            return Err(refuse("as SQL it may be larger than the server's max_allowed_packet".to_owned()));
        }
        for (at, column) in live.table.columns.iter().enumerate().filter(|(_, column)| !column.generated) {
            let cell = pair.before.as_ref().map_or(Cell::Unknown, |before| before[at]);
            let is_put = pair.after.as_ref().is_none_or(|after| after[at] != cell);
            match column.check(cell, &self.tables.zone, self.max_packet).err().filter(|_| is_put) {
                Some(Misfit::Changed(why)) => return Err(refuse(format!("in {}, {why}", column.name))),
                Some(_) => return Err(refuse(format!("the log does not give a time in {} exactly", column.name))),
                None => {}
            }
        }
        let verb = if old.is_empty() {
            Verb::Insert
        } else if new.is_empty() {
            Verb::Delete
        } else {
            Verb::Update
        };
        let pile = self.piles.entry((row.place, verb as usize)).or_insert_with(|| Spool::new(&self.job.store));
        pile.push(&Fields {
            segment: 0,
            version: (0, 0),
            layout: 0,
            file: row.is_interleaved.into(),
            flags: 0,
            old_hash: 0,
            key: &[],
            old,
            new,
        })
    }
}
