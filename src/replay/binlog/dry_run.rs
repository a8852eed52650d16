//! Looks ahead through the slices that a dry run does not write. Only folded changes can be looked at, and only while
//! their table has the definition that it has now.

use std::collections::{BTreeMap, HashSet};

use super::checks;
use super::gather::{Gatherer, ResumePoint, Routes};
use super::schema_snapshot::SchemaSnapshot;
use super::slice::{Slice, Slices, Usage};
use super::write_mode::{WriteModes, has_gaps, joined_to_redefined};
use crate::error::Result;
use crate::model::TableName;
use crate::replay::job::{Findings, Job};
use crate::replay::preflight::rows;
use crate::target::Session;
use crate::target::zone::Zone;

/// Each table's changes from the near end of some slices up to where they can no longer be folded.
#[derive(Default)]
struct Windows<'a> {
    open: BTreeMap<&'a TableName, (Usage, u64, u64)>,
    closed: HashSet<TableName>,
    /// Those that are closed with all that foreign keys join to them.
    joined: HashSet<TableName>,
}

impl<'a> Windows<'a> {
    fn add_rows(&mut self, slice: &'a Slice, snapshot: &SchemaSnapshot, job: &Job) {
        self.closed.extend(WriteModes::of(slice, snapshot, job).disturbed);
        for (name, usage) in slice.written() {
            if self.closed.contains(name) {
                continue;
            }
            let (all, first, last) = self.open.entry(name).or_insert((Usage::default(), u64::MAX, 0));
            usage.shapes.iter().for_each(|shape| all.add_shape(shape));
            all.is_tainted |= usage.is_tainted;
            (*first, *last) = ((*first).min(*slice.numbers().start()), (*last).max(*slice.numbers().end()));
        }
    }

    fn pass_steps(&mut self, slice: &Slice, snapshot: &SchemaSnapshot) {
        if !slice.steps.is_empty() {
            self.closed.extend(slice.redefined(&snapshot.names).cloned());
            // Beyond a rename, today's foreign keys no longer say what cascades.
            let joined = joined_to_redefined(slice, snapshot, &self.joined);
            self.closed.extend(joined.iter().cloned());
            self.joined.extend(joined);
        }
    }

    fn routes(&self, snapshot: &SchemaSnapshot, findings: &mut Findings<'_>) -> Routes {
        let job = findings.job;
        let routes = self.open.iter().filter_map(|(&name, (usage, first, last))| {
            let mut route = checks::route(name, &usage.shapes, snapshot, findings)?;
            (route.numbers, route.has_gaps) = (*first..=*last, has_gaps(job, name, usage.is_tainted));
            Some((name.clone(), route))
        });
        Routes { tables: routes.collect(), ..Routes::default() }
    }
}

/// Folds and samples the slices still to be written, as a run would.
pub async fn check(
    gatherer: &mut Gatherer,
    slices: Slices<'_>,
    snapshot: &SchemaSnapshot,
    resume_point: ResumePoint,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let mut windows = Windows::default();
    for (at, slice) in slices.coming.iter().enumerate() {
        if at > 0 || slices.current().is_none() {
            windows.pass_steps(slice, snapshot);
        }
        windows.add_rows(slice, snapshot, findings.job);
    }
    let gathered =
        gatherer.gather(slices.coming, windows.routes(snapshot, findings), snapshot, resume_point, findings).await?;
    rows::sample(&gathered.folded, &Zone::fixed(0), session).await?.judge_exactly(findings);
    Ok(())
}
