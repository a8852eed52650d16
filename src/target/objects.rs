//! Reads what the target has beside its tables: foreign keys, triggers, scheduled events and collations.

mod grants;
mod keys;
pub mod unseen;

use std::collections::HashMap;

pub use grants::GlobalGrants;
use jiff::Timestamp;
pub use keys::{AllKeys, Effect, ForeignKey, KeyColumns, all_keys, child_with_idle_key, key_columns, keys_of};

use super::Session;
use crate::error::Result;
use crate::model::{Flavor, TableName};

const DOING: &str = "reading the target's catalogue";

/// Each trigger's table, by the trigger's schema and name. MySQL leaves out those that the user could not drop.
pub async fn triggers(session: &mut Session) -> Result<HashMap<TableName, TableName>> {
    let sql = "SELECT TRIGGER_SCHEMA, TRIGGER_NAME, EVENT_OBJECT_TABLE FROM information_schema.TRIGGERS";
    let (spelling, rows) = (session.target.spelling, session.rows(DOING, sql).await?);
    let named = |row: &super::Row, at| spelling.of(&TableName::new(row.text(0), row.text(at)));
    Ok(rows.iter().map(|row| (named(row, 1), named(row, 2))).collect())
}

/// The events that the user can see, each with its last run, or `None` if the scheduler is off. One that is disabled
/// and has never run is left out.
pub async fn running_events(session: &mut Session) -> Result<Option<Vec<(TableName, Option<Timestamp>)>>> {
    if session.target.flavor == Flavor::TiDb || session.row(DOING, "SELECT @@event_scheduler").await?.text(0) != "ON" {
        return Ok(None);
    }
    // The time is in the event's own zone.
    let sql = "SELECT EVENT_SCHEMA, EVENT_NAME, UNIX_TIMESTAMP(CONVERT_TZ(LAST_EXECUTED, TIME_ZONE, '+00:00')) DIV 1 \
               FROM information_schema.EVENTS WHERE STATUS = 'ENABLED' OR LAST_EXECUTED IS NOT NULL";
    let last_run = |row: &super::Row| Timestamp::from_second(row.number(2)? as i64).ok();
    Ok(Some(
        session
            .rows(DOING, sql)
            .await?
            .iter()
            .map(|row| (TableName::new(row.text(0), row.text(1)), last_run(row)))
            .collect(),
    ))
}

/// Names by number.
pub async fn collations(session: &mut Session) -> Result<HashMap<u32, String>> {
    // From MariaDB 10.10 some are numbered only in this table.
    let newer = "SELECT ID, FULL_COLLATION_NAME FROM information_schema.COLLATION_CHARACTER_SET_APPLICABILITY";
    let rows = match session.try_rows(DOING, newer).await? {
        Ok(rows) => rows,
        Err(_) => session.rows(DOING, "SELECT ID, COLLATION_NAME FROM information_schema.COLLATIONS").await?,
    };
    Ok(rows.iter().filter_map(|row| Some((row.number(0)? as u32, row.text(1).into()))).collect())
}

/// When the table was created, in Unix seconds, or 0 if there is none. Restoring a dump creates it anew.
pub async fn create_time(session: &mut Session, table: &TableName) -> Result<u64> {
    let own = super::catalog::is_table(table);
    let sql = format!("SELECT FLOOR(UNIX_TIMESTAMP(CREATE_TIME)) FROM information_schema.TABLES WHERE {own}");
    Ok(session.row(DOING, sql).await?.number(0).unwrap_or(0))
}

/// A number that changes when the table is created anew, or 0 if there is none. TiDB gives as the time of creation
/// that of the last DDL, so there it is the table's id.
pub async fn incarnation(session: &mut Session, table: &TableName) -> Result<u64> {
    if session.target.flavor != Flavor::TiDb {
        return create_time(session, table).await;
    }
    let sql = format!("SELECT TIDB_TABLE_ID FROM information_schema.TABLES WHERE {}", super::tidb::is_table(table));
    Ok(session.row(DOING, sql).await?.number(0).unwrap_or(0))
}
