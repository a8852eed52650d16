//! Takes a table's triggers away while rows are written that already hold what they did, and puts them back.
//!
//! A definition is in the ledger before its trigger is dropped, and until it is back. Triggers go last first and come
//! back first first, so those that exist at any moment are the first in their order of firing.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::fence::Slot;
use super::{is_row, once, rows_if_any};
use crate::error::{Error, Result};
use crate::model::{TableName, quote};
use crate::target::literal::{hex, quoted};
use crate::target::{Connection, Fault, ROW_SQL_MODE, Session, Work};

pub(super) const CREATE: &str = "\
    CREATE TABLE IF NOT EXISTS redoubt.suspended (\
      schema_name VARBINARY(256) NOT NULL, table_name VARBINARY(256) NOT NULL, definitions LONGBLOB NOT NULL, \
      PRIMARY KEY (schema_name, table_name)) ENGINE=InnoDB";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trigger {
    pub name: String,
    sql_mode: String,
    charset: String,
    collation: String,
    /// In `charset`.
    pub sql: Vec<u8>,
}

/// By table, in their order of firing.
#[derive(Debug, Default)]
pub struct Suspended(pub BTreeMap<TableName, Vec<Trigger>>);

impl Suspended {
    pub async fn read(session: &mut Session) -> Result<Self> {
        let rows = rows_if_any(session, "SELECT schema_name, table_name, definitions FROM redoubt.suspended").await?;
        let tables = rows.iter().map(|row| {
            let triggers = serde_json::from_slice(row.bytes(2).unwrap_or_default()).map_err(Error::internal)?;
            Ok((TableName::new(row.text(0), row.text(1)), triggers))
        });
        tables.collect::<Result<_>>().map(Self)
    }

    /// The statement that forgets a table's definitions.
    pub fn forget(table: &TableName) -> String {
        format!("DELETE FROM redoubt.suspended WHERE {}", is_row(table))
    }

    pub async fn suspend(&mut self, table: &TableName, slot: &mut Slot) -> Result<()> {
        let doing = format!("taking away the triggers of {table}");
        let mut triggers =
            retrying(slot, &doing, |connection| Box::pin(definitions(connection, table.clone()))).await?;
        let mut kept = self.0.get(table).cloned().unwrap_or_default();
        kept.retain(|kept| triggers.iter().all(|present| present.name != kept.name));
        triggers.extend(kept);
        if slot.fence.recorded {
            let stored = hex(&serde_json::to_vec(&triggers).map_err(Error::internal)?);
            let [schema, name] = [&table.schema, &table.table].map(|name| quoted(name));
            once::record(slot, &format!("REPLACE INTO redoubt.suspended VALUES ({schema}, {name}, {stored})")).await?;
        }
        self.0.insert(table.clone(), triggers);
        for trigger in self.0[table].iter().rev() {
            let sql = format!("DROP TRIGGER IF EXISTS {}.{}", quote(&table.schema), quote(&trigger.name));
            retrying(slot, &doing, |connection| Box::pin(connection.execute(sql.clone()))).await?;
        }
        Ok(())
    }

    pub async fn restore(&mut self, slot: &mut Slot) -> Result<()> {
        for table in self.0.keys().cloned().collect::<Vec<_>>() {
            let doing = format!("putting back the triggers of {table}, which are kept in redoubt.suspended");
            let triggers = &self.0[&table];
            retrying(slot, &doing, |connection| Box::pin(create(connection, table.clone(), triggers.clone()))).await?;
            if slot.fence.recorded {
                once::record(slot, &Self::forget(&table)).await?;
            }
            self.0.remove(&table);
        }
        Ok(())
    }
}

/// Checks the fence before each attempt, and sees to it that the definitions in the ledger outlast a crash.
async fn retrying<T>(
    slot: &mut Slot,
    doing: &str,
    work: impl for<'c> Fn(&'c mut Connection) -> Work<'c, T>,
) -> Result<T> {
    let mut attempts = slot.fence.target.retry.begin();
    loop {
        let attempt = async {
            slot.begin().await?;
            slot.commit("").await?;
            slot.flush_before_ddl().await?;
            work(slot.connection().await?).await
        };
        match attempt.await {
            Ok(result) => return Ok(result),
            Err(fault) => {
                slot.roll_back(false).await;
                fault.retry(doing, &mut attempts).await?;
            }
        }
    }
}

async fn names(connection: &mut Connection, table: &TableName) -> Result<Vec<String>, Fault> {
    let sql = format!(
        "SELECT TRIGGER_NAME, EVENT_OBJECT_TABLE FROM information_schema.TRIGGERS \
         WHERE EVENT_OBJECT_SCHEMA = {} AND EVENT_OBJECT_TABLE = {} ORDER BY ACTION_ORDER, TRIGGER_NAME",
        quoted(&table.schema),
        quoted(&table.table)
    );
    let rows = connection.rows(sql).await?;
    Ok(rows.iter().filter(|row| row.text(1) == table.table).map(|row| row.text(0).into()).collect())
}

async fn definitions(connection: &mut Connection, table: TableName) -> Result<Vec<Trigger>, Fault> {
    let mut triggers = Vec::new();
    for name in names(connection, &table).await? {
        let show = format!(
            "SET character_set_results = binary; SHOW CREATE TRIGGER {}.{}; SET NAMES utf8mb4",
            quote(&table.schema),
            quote(&name)
        );
        let row = connection.row(show).await?;
        let (sql_mode, charset, collation) = (row.text(1).into(), row.text(3).into(), row.text(4).into());
        triggers.push(Trigger { name, sql_mode, charset, collation, sql: row.bytes(2).unwrap_or_default().to_vec() });
    }
    Ok(triggers)
}

async fn create(connection: &mut Connection, table: TableName, triggers: Vec<Trigger>) -> Result<(), Fault> {
    let present: HashSet<String> = names(connection, &table).await?.into_iter().collect();
    for trigger in triggers.iter().filter(|trigger| !present.contains(&trigger.name)) {
        let [mode, charset, collation] =
            [&trigger.sql_mode, &trigger.charset, &trigger.collation].map(|text| quoted(text));
        let enter = format!(
            "USE {}; SET sql_mode = {mode}, character_set_client = {charset}, collation_connection = {collation}",
            quote(&table.schema)
        );
        connection.execute(enter).await?;
        connection.execute(&trigger.sql).await?;
        connection.execute(format!("SET NAMES utf8mb4; SET sql_mode = '{ROW_SQL_MODE}'")).await?;
    }
    Ok(())
}
