//! Takes the changes that one thread reads, and sends each to the sorter or to the list of those in order.

mod ordered;

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use ordered::{OrderedFeed, OrderedSink};

use super::Replay;
use super::gather::Routes;
use super::reading::Reading;
use super::skips::Skips;
use super::slice::Usage;
use super::statement::{Classified, Temporaries};
use crate::error::{Code, Error, Result};
use crate::filter::IgnoredEvents;
use crate::ledger::bookmark::{Count, EventNumber};
use crate::model::binlog::{Cursor, Hint, Point, Query, QueryContext, Rows, Shape, TransactionSink, Verb};
use crate::model::{Change, ChangeSink, Layout, TableName};
use crate::replay::rows::in_order::InOrder;
use crate::replay::rows::split::{Registry, Share, Splitter, TableSource};
use crate::sql;
use crate::sync::lock;
use crate::target::applier::Applier;
use crate::target::binding::Bound;
use crate::target::context::Settings;
use crate::target::{Spelling, Target};

const SHAPES_REMEMBERED: usize = 1 << 16;
const REPORT_EVERY: u64 = 1 << 20;

pub struct SinkContext {
    pub replay: Replay,
    pub skips: Skips,
    pub target: Arc<Target>,
    pub settings: Arc<Settings>,
    pub applier: Option<Arc<Applier>>,
    /// As the first slice has them.
    pub temporaries: Temporaries,
    pub last_zone: Option<String>,
    pub routes: Arc<Routes>,
    pub registry: Arc<Registry>,
    /// The tables that are written in order, by their place in that list.
    pub places: HashMap<TableName, usize>,
    pub schemas: Arc<HashSet<TableName>>,
    /// Up to here those tables are done.
    pub committed: EventNumber,
    /// Takes the changes that the sorter does not count.
    pub decoded: Arc<Mutex<Decoded>>,
}

/// For each table, the changes that were sorted or rendered, or that are rightly left out.
#[derive(Default)]
pub struct Decoded(HashMap<TableName, u64>);

impl Decoded {
    pub fn add(&mut self, name: &TableName, changes: u64) {
        match self.0.get_mut(name) {
            Some(count) => *count += changes,
            None => drop(self.0.insert(name.clone(), changes)),
        }
    }

    /// The scan has counted the same changes by other means. A change that only it has seen would be lost silently.
    pub fn check<'a>(&self, scanned: impl Iterator<Item = (&'a TableName, &'a Usage)>) -> Result<()> {
        for (name, usage) in scanned {
            let decoded = self.0.get(name).copied().unwrap_or(0);
            if decoded != usage.changes {
                let counted = usage.changes;
                return Err(Error::internal(format_args!(
                    "{counted} changes of {name} were counted and {decoded} were decoded, so none of these are written"
                )));
            }
        }
        Ok(())
    }
}

/// One thread's part of a stretch, with a cursor if one is at its start.
pub struct Leg {
    pub from: Point,
    pub start: Count,
    pub end: Count,
    pub cursor: Option<Box<dyn Cursor>>,
}

pub fn read(
    shared: &SinkContext,
    Leg { from, start: mut count, end, cursor }: Leg,
) -> Result<(Share, InOrder, Box<dyn Cursor>)> {
    let Replay { job, binlog, .. } = &shared.replay;
    let mut sink = Sink {
        shared,
        feeds: HashMap::new(),
        splitter: shared.registry.splitter(&job.resources, &job.store)?,
        ordered: OrderedSink::new(shared),
        event: (0, 0),
        decoded: Decoded::default(),
    };
    let (mut cursor, mut unreported) = (cursor.map_or_else(|| binlog.open(&from), Ok)?, 0);
    while count.transactions < end.transactions {
        let Some(transaction) = cursor.advance()? else { break };
        count.add(&transaction);
        if !shared.skips.leaves_out(count.transactions, &transaction) {
            sink.event = (count.transactions, 0);
            sink.ordered.transaction = Some(transaction.clone());
            cursor.visit(&mut sink)?;
        }
        unreported += transaction.size;
        if unreported > REPORT_EVERY {
            job.progress.advance(std::mem::take(&mut unreported), 0);
        }
    }
    if count != end {
        let cause = format!("the log after {from} has changed since this job began");
        return Err(Error::new(Code::LogChanged, cause, "Run the job again."));
    }
    sink.ordered.in_order.flush()?;
    for (name, changes) in &sink.decoded.0 {
        lock(&shared.decoded).add(name, *changes);
    }
    Ok((sink.splitter.finish()?, sink.ordered.in_order, cursor))
}

/// Where the rows of one shape go.
struct Feed {
    name: TableName,
    hints: Vec<Hint>,
    numbers: RangeInclusive<u64>,
    ignored: IgnoredEvents,
    /// A table that is sampled has both.
    folded: Option<TableSource>,
    in_order: Option<OrderedFeed>,
}

struct Sink<'a> {
    shared: &'a SinkContext,
    /// By the shape's address, which holding it keeps its own.
    feeds: HashMap<usize, (Arc<Shape>, Option<Feed>)>,
    splitter: Splitter,
    ordered: OrderedSink<'a>,
    event: EventNumber,
    decoded: Decoded,
}

impl Sink<'_> {
    fn feed(&mut self, shape: &Arc<Shape>, spelling: Spelling) -> Option<Feed> {
        let name = spelling.of(&shape.name);
        let route = self.shared.routes.tables.get(&name)?;
        // Any other shape lies outside the route's transactions. A versioned table's rows are never decoded.
        let reading = route.readings.iter().find(|reading| reading.shape == *shape);
        if reading.is_none() && !route.table.is_versioned {
            return None;
        }
        let is_folded = route.order.is_none_or(|order| order.is_sampled);
        let folded = reading
            .filter(|_| is_folded)
            .and_then(|reading| self.splitter.table(name.clone(), 0, Layout::clone(&reading.layout)));
        let bind =
            |reading: &Reading| Bound::new(&route.table, &[0], std::slice::from_ref(&reading.layout)).bindings.pop();
        Some(Feed {
            hints: reading.map(|reading| reading.hints.clone()).unwrap_or_default(),
            numbers: route.numbers.clone(),
            ignored: self.shared.replay.job.filter.ignored_events(&name),
            folded,
            in_order: route.order.map(|mode| OrderedFeed {
                binding: reading.and_then(bind),
                stored: reading.filter(|_| mode.is_recomputed).map(|reading| reading.stored_columns(&route.table)),
                mode,
                place: self.shared.places[&name],
            }),
            name,
        })
    }
}

impl TransactionSink for Sink<'_> {
    fn begin(&mut self, context: &QueryContext) {
        self.ordered.begin(context);
    }

    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        self.event.1 += 1;
        let (event, address) = (self.event, Arc::as_ptr(rows.shape()) as usize);
        if !self.feeds.contains_key(&address) {
            if self.feeds.len() == SHAPES_REMEMBERED {
                self.feeds.clear();
            }
            let feed = self.feed(rows.shape(), self.shared.target.spelling);
            self.feeds.insert(address, (rows.shape().clone(), feed));
        }
        let Some(feed) = self.feeds[&address].1.as_ref().filter(|feed| feed.numbers.contains(&event.0)) else {
            return Ok(());
        };
        let is_ignored = match rows.verb() {
            Verb::Insert => feed.ignored.insert,
            Verb::Update => feed.ignored.update,
            Verb::Delete => feed.ignored.delete,
        };
        if let Some(in_order) = feed.in_order.as_ref().filter(|_| !is_ignored && event > self.shared.committed) {
            self.ordered.add_rows(rows, event, in_order, &feed.hints)?;
        }
        if is_ignored || feed.folded.is_none() {
            // The sorter counts the others.
            self.decoded.add(&feed.name, if is_ignored || feed.in_order.is_some() { rows.count()? } else { 0 });
            return Ok(());
        }
        let mut changes = 0;
        rows.decode(&feed.hints, &mut |old, new| {
            changes += 1;
            self.splitter.change(&feed.folded, Change { commit: event.0, start: event.1 << 32 | changes, old, new }, 0)
        })
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        self.event.1 += 1;
        if self.shared.routes.statements.is_empty() {
            return Ok(());
        }
        let classified =
            self.ordered.temporaries.classify(query, sql::classify(query), self.event, self.shared.target.spelling);
        let Classified::AmongRows(statement) = classified else { return Ok(()) };
        let Some(mode) = self.shared.routes.statements.get(&statement.reach) else { return Ok(()) };
        statement.reach.writes.iter().for_each(|name| self.decoded.add(name, 1));
        if self.event <= self.shared.committed || mode.is_void {
            return Ok(());
        }
        self.ordered.add_statement(query, self.event, &statement, mode.rollback)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_with_fewer_decoded_changes_than_counted_stops_the_job() {
        let name = TableName::new("shop", "orders");
        let usage = Usage { changes: 3, ..Usage::default() };
        let mut decoded = Decoded::default();
        let check = |decoded: &Decoded| decoded.check([(&name, &usage)].into_iter()).map_err(|error| error.code);
        assert_eq!(check(&decoded), Err(Code::Internal));
        decoded.add(&name, 2);
        assert_eq!(check(&decoded), Err(Code::Internal));
        decoded.add(&name, 1);
        assert_eq!(check(&decoded), Ok(()));
    }
}
