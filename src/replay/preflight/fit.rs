//! Checks every row that is to be written against the columns that are to hold it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::Ready;
use crate::change::{Cell, Cells, Family, Layout, TableName};
use crate::error::{Code, Error, Result};
use crate::replay::job::{Findings, Job};
use crate::replay::overrides::Guard;
use crate::replay::unit::Unit;
use crate::sync::lock;
use crate::target::column::Misfit;
use crate::target::zone::Zone;

const ROWS_PER_PIECE: u64 = 1 << 16;

/// Returns the units whose rows can be written.
pub async fn check(
    ready: Vec<Arc<Ready>>,
    max_packet: u64,
    zone: &Zone,
    findings: &mut Findings<'_>,
) -> Result<Vec<Arc<Ready>>> {
    let pieces_of = |(at, ready): (usize, &Arc<Ready>)| {
        let (ready, rows) = (ready.clone(), ready.unit.remaining());
        rows.clone()
            .step_by(ROWS_PER_PIECE as usize)
            .map(move |start| (at, ready.clone(), start..rows.end.min(start + ROWS_PER_PIECE)))
    };
    let pieces: Vec<_> = ready.iter().enumerate().flat_map(pieces_of).collect();
    let (shop, zone) = (&findings.job.shop, zone.clone());
    let (threads, pieces) = (vec![(); shop.budget.threads.min(pieces.len())], Mutex::new(pieces));
    let counting = shop.in_parallel(threads, move |(), shop| {
        let mut counts: BTreeMap<(usize, String, Misfit), u64> = BTreeMap::new();
        while let Some((at, ready, rows)) = { lock(&pieces).pop() } {
            shop.check()?;
            ready.unit.folded.outcomes.for_each(rows, |outcome| {
                if outcome.present {
                    ready.bound.binding(outcome.layout).check(outcome.image, &zone, max_packet, |column, misfit| {
                        *counts.entry((at, format!("{} ({})", column.name, column.type_text), misfit)).or_default() +=
                            1;
                    });
                }
                Ok(())
            })?;
        }
        Ok(counts)
    });
    let mut counts = BTreeMap::new();
    counting.await?.into_iter().flatten().for_each(|(what, rows)| *counts.entry(what).or_insert(0) += rows);
    let mut unfit = Vec::new();
    for ((at, column, misfit), rows) in counts {
        let name = ready[at].unit.name();
        match misfit {
            Misfit::Changed(why) => {
                let next = "Alter the column to be like the source's, or raise the limit named. Then run the job again.";
                findings.refuse(Error::new(Code::ValueDoesNotFit, format!("{name}.{column} cannot hold {rows} rows: {why}"), next));
                unfit.push(at);
            }
            Misfit::LostFraction => {
                let cause = format!("{name}.{column} keeps fractions of a second, and {rows} rows were logged without them");
                let next = "ticdc v8.5.4 and v8.5.5 drop them, and nothing can bring them back.";
                findings.guard(Guard::TimeFractions.of(name), Error::new(Code::LogUnsupported, cause, next));
            }
            Misfit::RepeatedHour => findings.job.progress.warn(format!(
                "{name}.{column}: {rows} values lie in the repeated hour at the end of daylight saving, and are taken as \
                 its first passing; some may be an hour early"
            )),
        }
    }
    Ok(ready.into_iter().enumerate().filter(|(at, _)| !unfit.contains(at)).map(|(_, ready)| ready).collect())
}

/// The first table whose writes depend on the log's time zone.
pub async fn first_with_timestamps(
    job: &Job,
    units: Vec<Unit>,
    layouts: Vec<Arc<Layout>>,
) -> Result<(Vec<Unit>, Option<TableName>)> {
    let shop = job.shop.clone();
    let searching = job.shop.blocking(move || {
        let has_column =
            |layout: &u32| layouts[*layout as usize].columns.iter().any(|column| column.family == Family::Timestamp);
        for unit in units.iter().filter(|unit| unit.segment.tally.layouts.iter().any(has_column)) {
            let rows = unit.remaining();
            for start in rows.clone().step_by(ROWS_PER_PIECE as usize) {
                shop.check()?;
                let mut found = false;
                unit.folded.outcomes.for_each(start..rows.end.min(start + ROWS_PER_PIECE), |outcome| {
                    let layout = &layouts[outcome.layout as usize];
                    found |= Cells(outcome.image).zip(&layout.columns).enumerate().any(|(at, (cell, column))| {
                        (outcome.present || layout.key.contains(&at)) && is_instant(column.family, cell)
                    });
                    Ok(())
                })?;
                if found {
                    let name = unit.name().clone();
                    return Ok((units, Some(name)));
                }
            }
        }
        Ok((units, None))
    });
    searching.await
}

pub fn is_instant(family: Family, cell: Cell<'_>) -> bool {
    family == Family::Timestamp && matches!(cell, Cell::Bytes(text) if !text.starts_with(b"0000-00-00"))
}
