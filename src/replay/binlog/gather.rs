//! Reads a stretch of the log again and decodes it: into folded units, and into statements for what goes in order.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use tracing::Instrument;

use super::Replay;
use super::reading::Reading;
use super::schema_snapshot::SchemaSnapshot;
use super::sink::{self, Decoded, Leg, SinkContext};
use super::skips::Skips;
use super::slice::Slice;
use super::statement::Reach;
use super::stop::describe;
use super::write_mode::{OrderedMode, StatementMode};
use crate::error::{Code, Error, Result};
use crate::ledger::Watermark;
use crate::ledger::bookmark::EventNumber;
use crate::model::TableName;
use crate::model::binlog::{Cursor, Transaction};
use crate::model::options::JobKind;
use crate::model::overrides::Guard;
use crate::model::snapshot::Phase;
use crate::replay::executor::{Executor, Local};
use crate::replay::job::Findings;
use crate::replay::preflight;
use crate::replay::rows::fold::Rule;
use crate::replay::rows::in_order::InOrder;
use crate::replay::rows::split::{Registry, Segment};
use crate::replay::rows::unit::{Ready, Unit};
use crate::sync::lock;
use crate::target::Target;
use crate::target::binding::Bound;
use crate::target::catalog::Table;
use crate::target::zone::Zone;

/// After a larger stretch the cursor is closed, since sorting and writing need its memory.
const SMALL_STRETCH_BYTES: u64 = 1 << 20;

/// What to do with one table's rows.
pub struct Route {
    pub table: Arc<Table>,
    pub readings: Vec<Reading>,
    /// The transactions whose changes count.
    pub numbers: RangeInclusive<u64>,
    /// `None` to fold them.
    pub order: Option<OrderedMode>,
    pub has_gaps: bool,
}

/// What to do with the changes of a stretch.
#[derive(Default)]
pub struct Routes {
    pub tables: BTreeMap<TableName, Route>,
    pub statements: BTreeMap<Reach, StatementMode>,
}

pub struct Gathered {
    pub folded: Vec<Arc<Ready>>,
    pub in_order: InOrder,
    /// The tables that the statements name by their place.
    pub tables: Vec<Bound>,
    pub decoded: Decoded,
}

/// Reads one stretch after another.
pub struct Gatherer {
    pub replay: Replay,
    pub skips: Skips,
    pub target: Arc<Target>,
    /// A cursor that has given this many transactions.
    pub cursor: Option<(u64, Box<dyn Cursor>)>,
}

/// How far the target is in a stretch.
#[derive(Clone, Copy, Default)]
pub struct ResumePoint {
    pub ordered: EventNumber,
    /// An earlier run may have written any of the folded keys.
    pub is_begun: bool,
}

impl Gatherer {
    /// `slices` follow each other. Problems go to `findings`.
    pub async fn gather(
        &mut self,
        slices: &[Slice],
        routes: Routes,
        snapshot: &SchemaSnapshot,
        resume_point: ResumePoint,
        findings: &mut Findings<'_>,
    ) -> Result<Gathered> {
        let (job, spelling) = (self.replay.job.clone(), self.target.spelling);
        let in_order = routes.tables.values().filter(|route| route.order.is_some());
        let tables: Vec<Bound> =
            in_order.map(|route| Bound { table: route.table.clone(), bindings: Vec::new() }).collect();
        let ([first, ..], [.., last], false) =
            (slices, slices, routes.tables.is_empty() && routes.statements.is_empty())
        else {
            let in_order = InOrder::new(&job.store);
            return Ok(Gathered { folded: Vec::new(), in_order, tables, decoded: Decoded::default() });
        };
        let bytes = slices.iter().map(|slice| slice.bytes).sum();
        let span = job.progress.enter(Phase::Reading, bytes);
        let registry = Registry::uncut(spelling)?;
        let routes = Arc::new(routes);
        let decoded = Arc::new(Mutex::new(Decoded::default()));
        let shared = Arc::new(SinkContext {
            replay: self.replay.clone(),
            skips: self.skips.clone(),
            target: self.target.clone(),
            settings: snapshot.settings.clone(),
            applier: snapshot.applier.clone(),
            temporaries: first.temporaries.clone(),
            last_zone: first.last_zone.clone(),
            places: tables.iter().enumerate().map(|(at, bound)| (spelling.of(&bound.table.name), at)).collect(),
            schemas: snapshot.catalog.schemas().clone(),
            routes: routes.clone(),
            registry: registry.clone(),
            committed: resume_point.ordered,
            decoded: decoded.clone(),
        });
        let cursor =
            self.cursor.take().filter(|(given, _)| *given == first.start.transactions).map(|(_, cursor)| cursor);
        let (end, mut legs) =
            (last.end, vec![Leg { from: first.from.clone(), start: first.start, end: last.end, cursor }]);
        // Two threads decode faster than any target writes, and each cursor reads ahead.
        let middle = first.start.transactions.midpoint(end.transactions);
        let waypoints = slices.iter().flat_map(|slice| &slice.waypoints);
        if let Some((from, start)) = waypoints.min_by_key(|(_, count)| count.transactions.abs_diff(middle))
            && tables.is_empty()
            && routes.statements.is_empty()
            && job.resources.budget.threads > 1
        {
            legs[0].end = *start;
            legs.push(Leg { from: from.clone(), start: *start, end, cursor: None });
        }
        let reading = job.resources.in_parallel(legs, move |leg, _| {
            let (share, in_order, cursor) = sink::read(&shared, leg)?;
            Ok((share, (in_order, (bytes < SMALL_STRETCH_BYTES).then_some(cursor))))
        });
        let (shares, mut rest): (Vec<_>, Vec<_>) = reading.instrument(span).await?.into_iter().unzip();
        let (in_order, cursor) = rest.pop().ok_or_else(|| Error::internal("a stretch was not read"))?;
        self.cursor = cursor.map(|cursor| (end.transactions, cursor));

        let mut sorted = registry.finish(shares);
        let mut decoded = std::mem::take(&mut *lock(&decoded));
        sorted.segments.iter().for_each(|segment| decoded.add(&segment.name, segment.tally.changes));
        let unit = |segment: &Segment| Unit {
            segment: segment.clone(),
            rule: Rule { sample: true, ranges: 1, ..Rule::default() },
            current: true,
            watermark: Watermark { epoch: end.transactions, ..Watermark::default() },
            resumed: resume_point.is_begun,
            has_gaps: routes.tables[&segment.name].has_gaps,
            is_only_sampled: routes.tables[&segment.name].order.is_some() || job.kind == JobKind::DryRun,
            ..Unit::default()
        };
        let mut units: Vec<Unit> = sorted.segments.iter().map(unit).collect();
        let mut executor = Local::new(job.clone(), self.target.clone(), None);
        executor.fold(&mut units, &mut sorted).await?;
        job.progress.enter(Phase::Preflight, 0);
        for unit in &mut units {
            unit.watermark.digest = unit.folded.digest;
            self.check_chain(unit, slices, findings).await?;
        }
        let bound = preflight::bind(units, &snapshot.catalog, &sorted.layouts, findings);
        let folded = executor.fitting(bound, &Zone::fixed(0), findings).await?;
        Ok(Gathered { folded, in_order, tables, decoded })
    }

    async fn check_chain(&mut self, unit: &mut Unit, slices: &[Slice], findings: &mut Findings<'_>) -> Result<()> {
        let (name, flaws) = (&unit.segment.name, &unit.folded.flaws);
        let Some(&(_, number)) = flaws.first_gaps.iter().min_by_key(|(_, to)| *to).filter(|_| !unit.has_gaps) else {
            return Ok(());
        };
        let transaction = self.find(slices, number).await?;
        let cause = format!(
            "the log lacks changes of {name}: {} old images do not follow from the change before them, one in {}",
            flaws.gaps,
            describe(&transaction)
        );
        let next = "The source wrote to the table with sql_log_bin off, or through a cascade whose foreign key the target lacks.";
        unit.has_gaps = findings.guard(Guard::ChainBreak.of(name), Error::new(Code::LogIncomplete, cause, next));
        Ok(())
    }

    /// The transaction with this number, to name it in an error.
    pub async fn find(&mut self, slices: &[Slice], number: u64) -> Result<Transaction> {
        let slice = slices.iter().find(|slice| slice.numbers().contains(&number));
        let slice = slice.ok_or_else(|| Error::internal("a change lies outside its slice"))?;
        let (binlog, from, before) =
            (self.replay.binlog.clone(), slice.from.clone(), number - slice.start.transactions - 1);
        self.cursor = None;
        let finding = self.replay.job.resources.blocking(move || {
            let mut cursor = binlog.open(&from)?;
            (0..before).try_for_each(|_| cursor.advance().map(drop))?;
            cursor.advance()?.ok_or_else(|| Error::internal("the log ends before a change that was read"))
        });
        finding.await
    }
}
