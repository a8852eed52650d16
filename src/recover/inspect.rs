//! Describes a log without a target.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::Serialize;

use super::{Context, LogRequest, Meta, open_log, within};
use crate::change::{Change, ChangeSink, Layout, TableName, Tso};
use crate::error::Result;
use crate::filter::Filter;
use crate::replay::known::Known;
use crate::replay::plan::{Plan, Wishes};
use crate::replay::progress::Phase;
use crate::target::Spelling;

#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    pub meta: Meta,
    /// The writer generations found.
    pub writers: Vec<String>,
    /// The files that the range needs.
    pub row_files: u64,
    pub ddl_files: u64,
    pub bytes: u64,
    pub tables: Vec<InspectedTable>,
    pub ddls: Vec<InspectedDdl>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct InspectedTable {
    pub name: TableName,
    /// Changes in range as logged, repeats included.
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
    pub keyless: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct InspectedDdl {
    pub commit_ts: Tso,
    pub tables: Vec<TableName>,
    pub sql: String,
}

/// Counts changes by table, and notes the physical ids of each.
#[derive(Default)]
pub(super) struct Census {
    tables: Vec<InspectedTable>,
    pub places: HashMap<(TableName, i64), usize>,
}

impl ChangeSink for Census {
    type Table = (usize, bool);

    fn table(&mut self, name: TableName, physical_id: i64, layout: Layout) -> (usize, bool) {
        let place = self.places.entry((name.clone(), physical_id)).or_insert_with(|| {
            self.tables.push(InspectedTable { name, ..InspectedTable::default() });
            self.tables.len() - 1
        });
        (*place, layout.keyless)
    }

    fn change(&mut self, &(place, keyless): &(usize, bool), change: Change<'_>, _: u32) -> Result<()> {
        let table = &mut self.tables[place];
        table.keyless |= keyless;
        *match (change.old, change.new) {
            (None, _) => &mut table.inserts,
            (_, None) => &mut table.deletes,
            _ => &mut table.updates,
        } += 1;
        Ok(())
    }
}

/// Reads the whole log; needs no target. Uses the context's quota, progress and cancellation.
pub async fn inspect(request: &LogRequest, context: &Context) -> Result<Inspection> {
    let (shop, progress) = (context.workshop(), &context.progress);
    let inspecting = async {
        let log = Arc::new(open_log(request, context, &shop).await?);
        let range = log.meta.range;
        progress.begin_log(&log.meta.changefeed, range, range.resolved, log.bytes());
        progress.enter(Phase::Reading, log.bytes());
        let (ddls, mut writers) = log.ddls(&shop, progress.clone()).await?;
        let scanned = log.rows(&shop, progress.clone(), || Ok(Census::default()), Ok).await?;
        writers.extend(scanned.writers);
        let mut known = Known::default();
        let mut tables: BTreeMap<TableName, InspectedTable> = BTreeMap::new();
        for census in scanned.results {
            known.ids.extend(census.places.into_keys());
            for part in census.tables.into_iter().filter(|part| part.inserts + part.updates + part.deletes > 0) {
                let table = tables.entry(part.name.clone()).or_default();
                *table = InspectedTable {
                    inserts: table.inserts + part.inserts,
                    updates: table.updates + part.updates,
                    deletes: table.deletes + part.deletes,
                    keyless: table.keyless || part.keyless,
                    name: part.name,
                };
            }
        }
        tables.keys().for_each(|name| known.add(name.clone()));
        let (filter, replace) = (&Filter::new(&[], None)?, &BTreeMap::new());
        let (stop, spelling) = (range.resolved, Spelling::Exact);
        let plan =
            Plan::new(&ddls, Wishes { stop, filter, skip: &[], replace, spelling, known, for_verification: false });
        plan.problems.iter().for_each(|problem| progress.warn(problem.cause.clone()));
        super::deleted(&log).into_iter().for_each(|problem| progress.warn(problem.cause.clone()));
        super::warn_if_advancing(&log, progress).await?;
        let ddls = plan.steps.into_iter().map(|step| InspectedDdl {
            commit_ts: step.commit,
            tables: step.names,
            sql: step.shown,
        });
        Ok(Inspection {
            meta: Meta::of(&log.meta),
            writers: writers.into_iter().map(|writer| writer.describe().to_owned()).collect(),
            row_files: log.row_files.len() as u64,
            ddl_files: log.ddl_files.len() as u64,
            bytes: log.bytes(),
            tables: tables.into_values().collect(),
            ddls: ddls.collect(),
            warnings: progress.report().warnings,
        })
    };
    super::conclude(context, &shop, within(&shop, inspecting).await).await
}
