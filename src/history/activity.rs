//! Counts each table's changes over time, so that a mass change stands out. No row is decoded.

use std::collections::BTreeMap;

use super::choice::Choice;
use super::log::{Commit, Follower, Pass, Visit};
use crate::error::Result;
use crate::filter::Filter;
use crate::model::TableName;
use crate::model::binlog::{Query, Rows, TransactionSink};
use crate::sql::{Logged, classify};

const MOST_BUCKETS: i64 = 96;
const MOST_TABLES: usize = 200;

#[derive(Default)]
pub struct Activity {
    /// A power of two.
    pub bucket_seconds: i64,
    /// By the bucket's first second, since 1970.
    pub tables: BTreeMap<TableName, BTreeMap<i64, Bucket>>,
    /// Further tables have changes.
    pub is_cut: bool,
}

#[derive(Default)]
pub struct Bucket {
    pub changes: u64,
    /// The transaction with the most of them, and how many.
    pub largest: Option<(Commit, u64)>,
}

struct Counter<'a> {
    choice: Choice,
    filter: &'a Filter,
    commit: Option<Commit>,
    /// Of that transaction.
    counts: BTreeMap<TableName, u64>,
    /// The first and the last second.
    span: Option<(i64, i64)>,
    found: Activity,
}

/// Blocks.
pub fn count(pass: Pass<'_>, choice: Choice, filter: &Filter) -> Result<Activity> {
    let found = Activity { bucket_seconds: 1, ..Activity::default() };
    let mut counter = Counter { choice, filter, commit: None, counts: BTreeMap::new(), span: None, found };
    pass.read(&mut counter)?;
    counter.book();
    Ok(counter.found)
}

impl Bucket {
    fn add(&mut self, other: Self) {
        let size = |bucket: &Self| bucket.largest.as_ref().map(|(_, changes)| *changes);
        self.changes += other.changes;
        if size(&other) > size(self) {
            self.largest = other.largest;
        }
    }
}

impl Counter<'_> {
    fn book(&mut self) {
        let Some(commit) = self.commit.take().filter(|_| !self.counts.is_empty()) else { return };
        let (second, Activity { bucket_seconds, tables, is_cut }) = (commit.time.as_second(), &mut self.found);
        let (first, last) = self.span.map_or((second, second), |(first, last)| (first.min(second), last.max(second)));
        self.span = Some((first, last));
        while (last - first) / *bucket_seconds >= MOST_BUCKETS {
            *bucket_seconds *= 2;
            for buckets in tables.values_mut() {
                for (start, bucket) in std::mem::take(buckets) {
                    buckets.entry(start & -*bucket_seconds).or_default().add(bucket);
                }
            }
        }
        for (name, changes) in std::mem::take(&mut self.counts) {
            if tables.len() < MOST_TABLES || tables.contains_key(&name) {
                let own = Bucket { changes, largest: Some((commit.clone(), changes)) };
                tables.entry(name).or_default().entry(second & -*bucket_seconds).or_default().add(own);
            } else {
                *is_cut = true;
            }
        }
    }

    fn add(&mut self, name: &TableName, changes: u64) {
        if self.filter.selects(name) {
            *self.counts.entry(name.clone()).or_default() += changes;
        }
    }
}

impl Follower for Counter<'_> {
    fn open(&mut self, commit: &Commit) -> Result<Visit> {
        self.book();
        self.commit = self.choice.takes(commit).then(|| commit.clone());
        Ok(if self.commit.is_some() { Visit::Changes } else { Visit::Skip })
    }
}

impl TransactionSink for Counter<'_> {
    fn rows(&mut self, rows: &mut dyn Rows) -> Result<()> {
        rows.count().map(|count| self.add(&rows.shape().name, count))
    }

    /// A statement counts as one change.
    fn query(&mut self, query: &Query) -> Result<()> {
        if let Logged::Dml(dml) = classify(query) {
            dml.writes.iter().for_each(|name| self.add(name, 1));
        }
        Ok(())
    }
}
