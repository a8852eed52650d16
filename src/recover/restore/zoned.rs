//! Brings back stored generated columns that depend on the zone of the session which wrote their row.
//!
//! The server works them out itself, and rows are loaded in UTC. So the rows that came out otherwise than on the source are
//! written again in one zone after another, until each has its value.

use super::define::{Placed, Selected};
use super::load::Batch;
use crate::backup::chunk::RowReader;
use crate::backup::manifest::{Column, Form};
use crate::error::Error;
use crate::model::{TableName, quote};
use crate::target::{Connection, Fault};

/// From UTC outwards, in minutes. Every zone of today is a whole number of quarters of an hour off.
fn offsets() -> impl Iterator<Item = i32> {
    let all = || {
        (1..=56).flat_map(|quarters| [15 * quarters, -15 * quarters]).filter(|minutes| (-720..=840).contains(minutes))
    };
    all().filter(|minutes| minutes % 60 == 0).chain(all().filter(|minutes| minutes % 60 != 0))
}

/// The table has no triggers yet.
pub async fn derive_again(
    selected: &Selected,
    placed: &Placed,
    max_packet: u64,
    connection: &mut Connection,
) -> Result<(), Fault> {
    let table = selected.table(placed);
    let Some(zoned) = &table.zoned else { return Ok(()) };
    let (name, wanted) = (placed.name.quoted(), TableName::new(&placed.name.schema, "redoubt_wanted"));
    let list = |columns: &[Column], each: &str, between: &str| {
        Vec::from_iter(columns.iter().map(|column| each.replace('#', &quote(&column.name)))).join(between)
    };
    let (key, derived) = zoned.columns.split_at(zoned.key_columns.min(zoned.columns.len()));
    // A logged statement would name the temporary table.
    let format = connection.row("SELECT @@binlog_format").await?.text(0).into_owned();
    let is_switched = format != "ROW" && connection.execute("SET binlog_format = ROW").await.is_ok();
    let create = format!(
        "CREATE TEMPORARY TABLE {} SELECT {} FROM {name} LIMIT 0",
        wanted.quoted(),
        list(&zoned.columns, "#", ", ")
    );
    connection.execute(format!("{create}; SET NAMES binary")).await?;
    let mut batch = Batch::new(None, zoned.insert(&wanted), max_packet);
    for chunk in &zoned.chunks {
        let stored = selected.catalogue.read(&selected.manifest, &chunk.file).await?;
        batch.send_all(RowReader::new(&stored, zoned, chunk.longest_row).map_err(Error::internal)?, connection).await?;
    }
    let join = format!("{} wanted JOIN {name} own ON {}", wanted.quoted(), list(key, "own.# = wanted.#", " AND "));
    let settle =
        format!("DELETE wanted FROM {join} WHERE {}", list(derived, "BINARY own.# <=> BINARY wanted.#", " AND "));
    let stored = Vec::from_iter(table.columns.iter().filter(|column| column.form != Form::Derived).cloned());
    let (rows, columns) = (TableName::new(&placed.name.schema, "redoubt_rows").quoted(), list(&stored, "#", ", "));
    let create = format!("CREATE TEMPORARY TABLE {rows} SELECT {columns} FROM {name} LIMIT 0");
    connection.execute(format!("SET NAMES utf8mb4; USE {}; {create}", quote(&placed.name.schema))).await?;
    for minutes in offsets() {
        connection.execute_without_timeout(settle.as_bytes()).await?;
        if connection.rows(format!("SELECT 1 FROM {} LIMIT 1", wanted.quoted())).await?.is_empty() {
            break;
        }
        let zone =
            format!("{}{:02}:{:02}", if minutes < 0 { '-' } else { '+' }, minutes.abs() / 60, minutes.abs() % 60);
        // A server may not go as far as the world does.
        if connection.execute(format!("SET time_zone = '{zone}'")).await.is_ok() {
            // MariaDB does not work a column out again for an UPDATE that changes no other.
            let rewrite = format!(
                "BEGIN; INSERT INTO {rows} ({columns}) SELECT {} FROM {join}; DELETE own FROM {join}; \
                 INSERT INTO {name} ({columns}) SELECT {columns} FROM {rows}; DELETE FROM {rows}; COMMIT; \
                 SET time_zone = '+00:00'",
                list(&stored, "own.#", ", ")
            );
            connection.execute_without_timeout(rewrite.as_bytes()).await?;
        }
    }
    let back = if is_switched { format!("; SET binlog_format = {format}") } else { String::new() };
    connection.execute(format!("DROP TEMPORARY TABLE {rows}, {}{back}", wanted.quoted())).await.map(drop)
}
