//! Finds out whether the target has triggers, cascades or events that it does not list to this user.
//!
//! An empty list proves nothing, but a session's own status counters say how much the server had to read or open for a
//! statement. That tells only whether there is something, never what. No statement here changes anything.

use std::collections::HashMap;

use super::DOING;
use super::grants::TriggerGrants;
use crate::error::Result;
use crate::model::{Flavor, TableName, quote};
use crate::target::Session;
use crate::target::catalog::Table;
use crate::target::literal::{quoted, quoted_list};

const NO_SUCH_SCHEMA: &str = "redoubt_no_such_schema";
const NO_SUCH_TABLE: &str = "redoubt_no_such_table";
/// MySQL's own `sys.sys_config` has triggers.
const TABLE_WITH_TRIGGERS: &str = "sys_config";
const NAMES_PER_QUERY: usize = 1000;
const KEY_READS: &[&str] = &["Handler_read_key"];
const ROW_READS: &[&str] = &["Handler_read_rnd_next"];
const TABLES_OPENED: &[&str] = &["Table_open_cache_hits", "Table_open_cache_misses"];

/// How much each statement adds to the counters. `None` if the server refuses one, or lacks the counters.
async fn costs<const N: usize>(
    session: &mut Session,
    counters: &[&str],
    statements: [&str; N],
) -> Result<Option<[u64; N]>> {
    let show = format!("SHOW SESSION STATUS WHERE Variable_name IN ({})", quoted_list(counters.iter().copied()));
    // The first round fills the server's caches, and the first two readings give the cost of a reading.
    let warm_up = statements.join("; ");
    let measured = statements.map(|statement| format!("{statement}; {show}")).join("; ");
    let Ok(mut rows) = session.try_rows(DOING, format!("{warm_up}; {show}; {show}; {measured}")).await? else {
        return Ok(None);
    };
    rows.retain(|row| counters.contains(&&*row.text(0)));
    let readings: Vec<u64> =
        rows.chunks(counters.len()).map(|rows| rows.iter().filter_map(|row| row.number(1)).sum()).collect();
    let rises: Vec<u64> = readings.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).collect();
    let Some((of_reading, rises)) = rises.split_first() else { return Ok(None) };
    Ok(<[u64; N]>::try_from(rises).ok().map(|rises| rises.map(|rise| rise.saturating_sub(*of_reading))))
}

/// Whether the user can see every table of a schema, or of the server. Only such a user is told that one is missing.
pub async fn sees_all_tables(session: &mut Session, schema: Option<&str>) -> Result<bool> {
    let table = TableName::new(schema.unwrap_or(NO_SUCH_SCHEMA), NO_SUCH_TABLE);
    let outcome = session.try_rows(DOING, format!("SELECT 1 FROM {}", table.quoted())).await?;
    Ok(outcome.is_err_and(|fault| fault.is_absence()))
}

/// Those of the tables that may have triggers which the user cannot see, up to `most` of them.
///
/// MariaDB lists a table's triggers to whoever may write it, and TiDB has none.
pub async fn with_triggers<'a>(
    session: &mut Session,
    tables: &[&'a TableName],
    most: usize,
) -> Result<Vec<&'a TableName>> {
    if session.target.flavor != Flavor::MySql || tables.is_empty() {
        return Ok(Vec::new());
    }
    let grants = TriggerGrants::read(session).await?;
    let mut covered = HashMap::new();
    let mut doubtful = Vec::new();
    for &table in tables {
        if !covered.contains_key(&table.schema) {
            covered.insert(&table.schema, grants.cover_schema(&table.schema, session).await?);
        }
        if !covered[&table.schema] && !grants.name_table(table) {
            doubtful.push(table);
        }
    }
    let mut open: Vec<&[&TableName]> = doubtful.chunks(NAMES_PER_QUERY).rev().collect();
    let mut found = Vec::new();
    while let Some(group) = open.pop().filter(|_| found.len() < most) {
        if have_no_triggers(session, group).await? {
            continue;
        }
        match group.split_at(group.len() / 2) {
            ([], table) => found.extend(table),
            (first, second) => open.extend([second, first]),
        }
    }
    Ok(found)
}

/// Whether it is certain that no table with one of these names, in any schema, has a trigger.
///
/// In the order of its definition, MySQL's view looks up the schema of a trigger's table only if the table's name is
/// wanted. The last query shows that this server counts that lookup.
async fn have_no_triggers(session: &mut Session, tables: &[&TableName]) -> Result<bool> {
    let query = |names: &str| {
        format!("SELECT STRAIGHT_JOIN COUNT(*) FROM information_schema.TRIGGERS WHERE EVENT_OBJECT_TABLE IN ({names})")
    };
    let names = quoted_list(tables.iter().map(|name| name.table.as_str()));
    let none = query(&quoted_list([NO_SUCH_TABLE, NO_SUCH_SCHEMA]));
    let these = query(&format!("{names}, {}", quoted(NO_SUCH_TABLE)));
    let some = query(&format!("{names}, {}", quoted(TABLE_WITH_TRIGGERS)));
    let reads = costs(session, KEY_READS, [&none, &these, &some]).await?;
    Ok(reads.is_some_and(|[none, these, some]| these == none && some > none))
}

/// Has the server prepare a DELETE from the table.
pub fn delete_probe(table: &Table) -> String {
    format!("PREPARE probe FROM {}", quoted(&format!("DELETE FROM {} WHERE 0", table.name.quoted())))
}

/// Has the server prepare an UPDATE of the table.
pub fn update_probe(flavor: Flavor, table: &Table) -> String {
    let column =
        table.columns.iter().find(|column| !column.generated).map_or(String::new(), |column| quote(&column.name));
    probe(flavor, &format!("UPDATE {} SET {column} = {column} WHERE 0", table.name.quoted()))
}

/// How many tables MariaDB opens for these probes beside their own: those that a cascade or a trigger may change.
/// `None` if it does not tell.
pub async fn tables_reached(session: &mut Session, probes: &[String]) -> Result<Option<u64>> {
    let opened = costs(session, TABLES_OPENED, [&probes.join("; ")]).await?;
    Ok(opened.and_then(|[opened]| opened.checked_sub(probes.len() as u64)))
}

/// Whether the user can see every event of a schema, or of the server.
pub async fn sees_all_events(session: &mut Session, schema: Option<&str>) -> Result<bool> {
    let sql = format!("SHOW EVENTS FROM {} LIKE ''", quote(schema.unwrap_or(NO_SUCH_SCHEMA)));
    Ok(session.try_rows(DOING, sql).await?.err().is_none_or(|fault| fault.is_absence()))
}

/// Whether the server has events that the user may be missing. `None` if it does not tell.
pub async fn has_events(session: &mut Session) -> Result<Option<bool>> {
    if session.target.flavor == Flavor::MySql {
        // The view looks up the schema only of an event that has the wanted status.
        let [none, enabled] = ["", "ENABLED"].map(|status| {
            format!("SELECT STRAIGHT_JOIN COUNT(*) FROM information_schema.EVENTS WHERE STATUS LIKE '{status}'")
        });
        let reads = costs(session, KEY_READS, [&none, &enabled]).await?;
        return Ok(reads.map(|[none, enabled]| enabled > none));
    }
    // MariaDB reads all events, and then its list of the visible ones, each up to the end.
    let count = "SELECT COUNT(*) FROM information_schema.EVENTS";
    let visible = session.row(DOING, count).await?.number(0).unwrap_or(0);
    let reads = costs(session, ROW_READS, [count]).await?;
    Ok(reads.and_then(|[reads]| reads.checked_sub(2 * (visible + 1))).map(|hidden| hidden > 0))
}

/// A statement that fails if the user may not run `sql`, and changes nothing. Before v8.5, TiDB prepares anything.
pub fn probe(flavor: Flavor, sql: &str) -> String {
    if flavor == Flavor::TiDb { format!("EXPLAIN {sql}") } else { format!("PREPARE probe FROM {}", quoted(sql)) }
}
