//! The requests and answers of `UndoService`, and their text.

use std::fmt::{self, Write};

use super::answers::{self, Rows};
use super::requests::{self, time};
use super::{pb, words};
use crate::daemon::Spec;
use crate::error::{Error, Result};
use crate::history::activity::Activity;
use crate::history::log::{Commit, CommitName};
use crate::history::search::{Answer, Question, RowChange, Spelled};
use crate::model::binlog::{Point, Verb};
use crate::model::options::{JobKind, Options};
use crate::model::report::{Conflict, UndoReport, UndoneTable};
use crate::model::{Position, TableName};
use crate::recover::HistoryRequest;

const USUAL_LIMIT: u32 = 1000;

pub fn spec(request: pb::StartUndoRequest) -> Result<Spec> {
    #[rustfmt::skip]
    let pb::StartUndoRequest {
        job_id: _, storage, sink_uri, target, transactions, since, until, filter, execute, show_rows, overrides,
        max_rows_per_second, changefeed, time_zone, retry_deadline, memory_limit, tmp_dir, labels,
    } = request;
    #[rustfmt::skip]
    let spec = requests::spec(pb::StartApplyRequest {
        storage, sink_uri, target, filter, show_rows, overrides, max_rows_per_second, changefeed, time_zone,
        retry_deadline, memory_limit, tmp_dir, labels, ..Default::default()
    })?;
    let options = Options {
        transactions: transactions
            .into_iter()
            .map(|given| transaction("transactions", given))
            .collect::<Result<_>>()?,
        since: time("since", since)?,
        until: time("until", until)?.map(Position::Time),
        ..spec.options
    };
    Ok(Spec { kind: if execute { JobKind::Undo } else { JobKind::UndoPreview }, options, ..spec })
}

/// An answer's position has several forms, and can be sent back as it is.
fn transaction(field: &str, given: pb::Position) -> Result<Position> {
    let none = pb::Position::default();
    let one = match given {
        pb::Position { gtid_set, .. } if !gtid_set.is_empty() => pb::Position { gtid_set, ..none },
        pb::Position { file, offset, .. } if !file.is_empty() => pb::Position { file, offset, ..none },
        pb::Position { tso: tso @ Some(_), .. } => pb::Position { tso, ..none },
        _ => {
            return Err(Error::invalid(
                field,
                "name it by a GTID, FILE:POSITION or a TSO; a time is for since and until",
            ));
        }
    };
    requests::position(field, one)
}

/// Without the server.
pub fn history_request(request: pb::GetHistoryRequest) -> Result<HistoryRequest> {
    let table = request.table.map(|name| TableName::new(name.schema, name.table));
    let is_named = |name: &TableName| !name.schema.is_empty() && !name.table.is_empty();
    if !table.as_ref().map_or(request.transaction.is_some() && request.key.is_empty(), is_named) {
        return Err(Error::invalid("table", "give it as SCHEMA.TABLE; only a transaction needs none"));
    }
    let limit = if request.limit == 0 { USUAL_LIMIT } else { request.limit } as usize;
    Ok(HistoryRequest {
        question: Question { table, key: request.key, conditions: request.r#where.into_iter().collect(), limit },
        transaction: request.transaction.map(|given| transaction("transaction", given)).transpose()?,
        times: [time("since", request.since)?, time("until", request.until)?],
        sink_uri: None,
    })
}

fn position(commit: &Commit) -> pb::Position {
    match &commit.name {
        CommitName::Redo(tso) => answers::position(*tso),
        CommitName::Binlog(transaction) => {
            let mut point = Point { time: Some(commit.time), ..transaction.as_point() };
            if transaction.gtid.is_none() && !point.file.directory.is_empty() {
                point.file.name = format!("{}/{}", point.file.directory, point.file.name);
            }
            answers::point(&point)
        }
    }
}

pub fn history(Answer { changes, omitted, warnings }: Answer) -> pb::GetHistoryResponse {
    let column = |(name, values): (String, [Option<Spelled>; 2])| {
        let [before, after] = values.map(|value| value.map(|text| pb::Value { text }));
        pb::ColumnChange { name, before, after }
    };
    let one = |RowChange { commit, table, verb, key, columns, statement, connection }| pb::RowChange {
        position: Some(position(&commit)),
        table: Some(answers::name(&table)),
        kind: match verb {
            Some(Verb::Insert) => pb::ChangeKind::Insert,
            Some(Verb::Update) => pb::ChangeKind::Update,
            Some(Verb::Delete) => pb::ChangeKind::Delete,
            None => pb::ChangeKind::Statement,
        }
        .into(),
        key: key.into_iter().map(|(name, value)| column((name, [None, Some(value)]))).collect(),
        columns: columns.into_iter().map(column).collect(),
        statement,
        connection,
    };
    pb::GetHistoryResponse {
        changes: changes.into_iter().map(one).collect(),
        omitted,
        warnings: warnings.into_iter().collect(),
    }
}

pub fn history_parts(mut head: pb::GetHistoryResponse) -> Vec<pb::GetHistoryResponse> {
    let runs = answers::runs(std::mem::take(&mut head.changes));
    [head]
        .into_iter()
        .chain(runs.into_iter().map(|changes| pb::GetHistoryResponse { changes, ..Default::default() }))
        .collect()
}

pub fn activity(found: Activity) -> pb::GetActivityResponse {
    let tables = found.tables.iter().map(|(name, buckets)| pb::TableActivity {
        name: Some(answers::name(name)),
        buckets: Vec::from_iter(buckets.iter().map(|(&seconds, bucket)| pb::ActivityBucket {
            start_time: Some(prost_types::Timestamp { seconds, nanos: 0 }),
            changes: bucket.changes,
            largest: bucket.largest.as_ref().map(|(commit, _)| position(commit)),
            largest_changes: bucket.largest.as_ref().map_or(0, |(_, changes)| *changes),
        })),
    });
    pb::GetActivityResponse {
        bucket_seconds: found.bucket_seconds as u32,
        tables: tables.collect(),
        truncated: found.is_cut,
    }
}

pub(super) fn summary(undo: &UndoReport, rows: Rows, most: usize) -> pb::UndoSummary {
    let table = |&UndoneTable { ref name, put_back, reinserted, removed, done_already, conflicts }: &UndoneTable| {
        pb::UndoneTable { name: Some(answers::name(name)), put_back, reinserted, removed, done_already, conflicts }
    };
    pb::UndoSummary {
        transactions: undo.transactions,
        tables: undo.tables.iter().take(most).map(table).collect(),
        rebuilt_rows: undo.rebuilt_rows,
        conflicts: undo.tables.iter().map(|table| table.conflicts).sum(),
        samples: undo.samples.iter().take(if rows == Rows::Shown { most } else { 0 }).cloned().collect(),
    }
}

pub(super) fn conflict(conflict: &Conflict) -> pb::Conflict {
    let Conflict { table, key, reason, columns } = conflict.clone();
    pb::Conflict { table: Some(answers::name(&table)), key, reason, columns }
}

pub(super) fn write_report(out: &mut String, report: &pb::Report, undo: &pb::UndoSummary) -> fmt::Result {
    writeln!(out, "Log:          {}\nTransactions: {}", report.changefeed, undo.transactions)?;
    if undo.rebuilt_rows > 0 {
        writeln!(out, "Cascades:     {} rows were rebuilt from a backup and the log", undo.rebuilt_rows)?;
    }
    let name = |table: &pb::UndoneTable| table.name.clone().unwrap_or_default().to_string();
    let width = undo.tables.iter().map(|table| name(table).chars().count()).fold(5, usize::max);
    writeln!(out, "\n{:width$}    PUT BACK  REINSERTED     REMOVED  DONE ALREADY   CONFLICTS", "TABLE")?;
    for table in &undo.tables {
        let pb::UndoneTable { put_back, reinserted, removed, done_already, conflicts, .. } = table;
        writeln!(
            out,
            "{:width$}{put_back:>12}{reinserted:>12}{removed:>12}{done_already:>14}{conflicts:>12}",
            name(table)
        )?;
    }
    let conflicts = report.conflicts.iter().map(|pb::Conflict { table, key, reason, columns }| {
        let columns = if columns.is_empty() { String::new() } else { format!(": {}", columns.join(", ")) };
        format!("{} ({key}): {reason}{columns}", table.clone().unwrap_or_default())
    });
    for (title, lines) in [("Samples", undo.samples.clone()), ("Conflicts", conflicts.collect())] {
        lines.first().iter().try_for_each(|_| writeln!(out, "\n{title}:"))?;
        lines.iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    Ok(())
}

/// On one line, and in quotes unless it is NULL or a number.
impl fmt::Display for pb::Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.text {
            None => f.write_str("NULL"),
            Some(text) if text.parse::<f64>().is_ok_and(f64::is_finite) => f.write_str(text),
            Some(text) => write!(f, "{text:?}"),
        }
    }
}

impl fmt::Display for pb::RowChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (at, kind) = (self.position.clone().unwrap_or_default(), words(self.kind().as_str_name(), "CHANGE_KIND_"));
        let name = at.tso.map_or_else(|| at.transaction(), |tso| tso.to_string());
        write!(f, "{}  {name}  {kind}  {}", at.time.unwrap_or_default(), self.table.clone().unwrap_or_default())?;
        self.key
            .iter()
            .try_for_each(|part| write!(f, "  {} = {}", part.name, part.after.clone().unwrap_or_default()))?;
        self.connection.iter().try_for_each(|id| write!(f, "  (connection {id})"))?;
        for pb::ColumnChange { name, before, after } in &self.columns {
            let values = Vec::from_iter(before.iter().chain(after).map(pb::Value::to_string));
            write!(f, "\n    {name}: {}", values.join(" -> "))?;
        }
        if self.statement.is_empty() {
            Ok(())
        } else {
            write!(f, "\n    by {}", self.statement.replace(['\n', '\t'], " "))
        }
    }
}
