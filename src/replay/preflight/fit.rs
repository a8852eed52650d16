//! Checks every row that is to be written against the columns that are to hold it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::error::{Code, Error, Result};
use crate::model::overrides::Guard;
use crate::model::{Cell, Cells, Family, Layout};
use crate::replay::job::Findings;
use crate::replay::rows::fold::Folded;
use crate::replay::rows::unit::{Ready, Unit};
use crate::resources::Resources;
use crate::sync::lock;
use crate::target::binding::Binding;
use crate::target::column::{Column, Misfit};
use crate::target::zone::Zone;

const ROWS_PER_PIECE: u64 = 1 << 16;

/// How many of one unit's rows have each fault, by column.
pub type Misfits = BTreeMap<(String, Misfit<String>), u64>;

/// One count for each unit.
pub async fn count(ready: &[Arc<Ready>], max_packet: u64, zone: &Zone, resources: &Resources) -> Result<Vec<Misfits>> {
    let pieces_of = |(at, ready): (usize, &Arc<Ready>)| {
        let (ready, rows) = (ready.clone(), ready.unit.remaining());
        rows.clone()
            .step_by(ROWS_PER_PIECE as usize)
            .map(move |start| (at, ready.clone(), start..rows.end.min(start + ROWS_PER_PIECE)))
    };
    let pieces: Vec<_> = ready.iter().enumerate().flat_map(pieces_of).collect();
    let zone = zone.clone();
    let (threads, pieces) = (vec![(); resources.budget.threads.min(pieces.len())], Mutex::new(pieces));
    let counting = resources.in_parallel(threads, move |(), resources| {
        let mut counts: BTreeMap<(usize, String, Misfit), u64> = BTreeMap::new();
        while let Some((at, ready, rows)) = { lock(&pieces).pop() } {
            resources.check()?;
            ready.unit.folded.outcomes.for_each(rows, |outcome| {
                let binding = ready.bound.binding(outcome.layout);
                let mut found = |column: &Column, misfit| {
                    *counts.entry((at, format!("{} ({})", column.name, column.type_text), misfit)).or_default() += 1;
                };
                if outcome.present {
                    binding.check(outcome.image, &zone, max_packet, &mut found);
                }
                if zone.repeats_hours() && !binding.layout.keyless {
                    repeated_keys(binding, outcome.image, &zone).for_each(|column| found(column, Misfit::RepeatedKey));
                }
                Ok(())
            })?;
        }
        Ok(counts)
    });
    let mut counts = vec![Misfits::new(); ready.len()];
    for ((at, column, misfit), rows) in counting.await?.into_iter().flatten() {
        *counts[at].entry((column, misfit.owned())).or_default() += rows;
    }
    Ok(counts)
}

fn repeated_keys<'a>(binding: &'a Binding, image: &'a [u8], zone: &'a Zone) -> impl Iterator<Item = &'a Column> {
    let timestamps = binding.layout.key.iter().filter(|&&at| binding.layout.columns[at].family == Family::Timestamp);
    let is_repeated =
        move |&&at: &&usize| matches!(Cells(image).nth(at), Some(Cell::Bytes(text)) if zone.passings(text).is_some());
    timestamps.filter(is_repeated).filter_map(|&at| binding.column(at))
}

/// Returns the units whose rows can be written.
pub fn judge(ready: Vec<Arc<Ready>>, counts: Vec<Misfits>, findings: &mut Findings<'_>) -> Vec<Arc<Ready>> {
    let mut unfit = Vec::new();
    let of_unit = |(at, misfits): (usize, Misfits)| misfits.into_iter().map(move |misfit| (at, misfit));
    for (at, ((column, misfit), rows)) in counts.into_iter().enumerate().flat_map(of_unit) {
        let name = ready[at].unit.name();
        match misfit {
            Misfit::Changed(why) => {
                let next =
                    "Alter the column to be like the source's, or raise the limit named. Then run the job again.";
                let cause = format!("{name}.{column} cannot hold {rows} rows: {why}");
                findings.refuse(Error::new(Code::ValueDoesNotFit, cause, next));
                unfit.push(at);
            }
            Misfit::LostFraction => {
                let cause =
                    format!("{name}.{column} keeps fractions of a second, and {rows} rows were logged without them");
                let next = "ticdc v8.5.4 and v8.5.5 drop them, and nothing can bring them back.";
                findings.guard(Guard::TimeFractions.of(name), Error::new(Code::LogUnsupported, cause, next));
            }
            Misfit::RepeatedHour => findings.job.progress.not_checked(format!(
                "{name}.{column}: {rows} values lie in the repeated hour at the end of daylight saving; those that the \
                 target did not have already may be an hour off"
            )),
            Misfit::RepeatedKey => {
                let cause = format!(
                    "{name}.{column} is part of the key, and {rows} keys lie in the repeated hour at the end of daylight \
                     saving, so each can mean two rows"
                );
                let next = "Leave the table out, or overrule this to take them for the hour's first passing.";
                findings.guard(
                    Guard::TimeZone.everywhere(),
                    Error::new(Code::TimeZone, cause, next).with_remedy(name.left_out()),
                );
            }
        }
    }
    ready.into_iter().enumerate().filter(|(at, _)| !unfit.contains(at)).map(|(_, ready)| ready).collect()
}

pub fn has_timestamp_column(unit: &Unit, layouts: &[Arc<Layout>]) -> bool {
    let mut columns = unit.segment.tally.layouts.iter().flat_map(|&layout| &layouts[layout as usize].columns);
    columns.any(|column| column.family == Family::Timestamp)
}

/// Whether the unit's writes depend on the log's time zone.
pub async fn has_instants(unit: &Unit, layouts: &[Arc<Layout>], resources: &Resources) -> Result<bool> {
    let (folded, rows, layouts, own) = (unit.folded.share(), unit.remaining(), layouts.to_vec(), resources.clone());
    resources.blocking(move || find_instant(&folded, rows, &layouts, &own)).await
}

fn find_instant(folded: &Folded, rows: Range<u64>, layouts: &[Arc<Layout>], resources: &Resources) -> Result<bool> {
    let mut found = false;
    for start in rows.clone().step_by(ROWS_PER_PIECE as usize) {
        resources.check()?;
        folded.outcomes.for_each(start..rows.end.min(start + ROWS_PER_PIECE), |outcome| {
            let layout = &layouts[outcome.layout as usize];
            found = found
                || Cells(outcome.image).zip(&layout.columns).enumerate().any(|(at, (cell, column))| {
                    (outcome.present || layout.key.contains(&at)) && is_instant(column.family, cell)
                });
            Ok(())
        })?;
        if found {
            break;
        }
    }
    Ok(found)
}

pub fn is_instant(family: Family, cell: Cell<'_>) -> bool {
    family == Family::Timestamp && matches!(cell, Cell::Bytes(text) if !text.starts_with(b"0000-00-00"))
}
