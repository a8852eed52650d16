//! Raises an AUTO_INCREMENT counter past ids whose rows came and went, and which folding therefore never wrote.

use super::catalog::Table;
use super::literal::quoted;
use super::{Connection, Fault, Session};
use crate::error::{Code, Error, Result};
use crate::model::{Flavor, TableName, quote};

/// TiDB alters no table that is under `ALTER TABLE … CACHE`.
const CACHED_TABLE: u16 = 8242;

/// A counter that must not give out `highest`, or anything below it.
#[derive(Clone, Debug)]
pub struct Counter {
    pub table: TableName,
    column: String,
    highest: u64,
}

impl Counter {
    /// `highest` gives the highest value that a column, by its name, has had.
    pub fn of(table: &Table, highest: impl Fn(&str) -> u64) -> Option<Self> {
        let column = table.columns.iter().find(|column| column.auto_increment)?.name.clone();
        let counter = Self { table: table.name.clone(), highest: highest(&column), column };
        (counter.highest > 0).then_some(counter)
    }

    fn doing(&self) -> String {
        format!("raising the AUTO_INCREMENT counter of {}", self.table)
    }

    pub async fn is_behind(&self, session: &mut Session) -> Result<bool> {
        let (doing, table) = (self.doing(), self.table.quoted());
        // Each node of TiDB has a range of ids that rows written through another do not move. An ALTER takes those away.
        if session.target.flavor == Flavor::TiDb {
            return Ok(true);
        }
        // MySQL caches what `information_schema` says for a day.
        let definition = session.row(&doing, format!("SHOW CREATE TABLE {table}")).await?;
        Ok(next_id(&definition.text(1)) < self.next())
    }

    fn next(&self) -> u64 {
        self.highest.saturating_add(1)
    }

    /// Call it only if it `is_behind`, since the statement can also lower a counter. Returns what is left to the operator.
    pub async fn raise(&self, session: &mut Session) -> Result<Option<String>> {
        let alter = format!("ALTER TABLE {} AUTO_INCREMENT = {}", self.table.quoted(), self.next());
        match session.try_rows(&self.doing(), alter).await? {
            // MySQL has now forgotten its estimate of the rows, by which a later ALTER TABLE would reserve ids.
            Ok(_) if session.target.flavor == Flavor::MySql => {
                return session
                    .try_rows(&self.doing(), format!("ANALYZE LOCAL TABLE {}", self.table.quoted()))
                    .await
                    .map(|_| None);
            }
            Ok(_) => return Ok(None),
            Err(fault) if !fault.is_denial() && fault.code() != Some(CACHED_TABLE) => {
                return Err(fault.into_error(self.doing()));
            }
            Err(_) => {}
        }
        session.attempt(&self.doing(), |connection| Box::pin(self.clone().use_up(connection))).await?;
        if session.target.flavor == Flavor::TiDb {
            return Ok(Some(stale_caches(&self.table)));
        }
        if !self.is_behind(session).await? {
            return Ok(None);
        }
        let user = quoted(&session.target.uri.login.user);
        let next = format!(
            "Have an administrator run GRANT ALTER ON {} TO {user}, then run the same job again.",
            self.table.quoted()
        );
        Err(Error::new(Code::TargetDenied, format!("{}: this user may not alter the table", self.doing()), next))
    }

    /// An id stays used when its row is rolled back. Unlike an ALTER TABLE, that does not reach the target's replicas.
    async fn use_up(self, connection: &mut Connection) -> Result<(), Fault> {
        let (table, column) = (self.table.quoted(), quote(&self.column));
        match connection.execute(format!("BEGIN; REPLACE INTO {table} ({column}) VALUES ({})", self.highest)).await {
            Err(fault) if fault.is_transient() || fault.code().is_none() => Err(fault),
            _ => connection.execute("ROLLBACK").await.map(drop),
        }
    }
}

/// The line for a table of TiDB whose counter the job has not raised by ALTER TABLE.
pub fn stale_caches(table: &TableName) -> String {
    format!(
        "other TiDB nodes may give out ids of {table} that are in use now; before anything writes it, run: \
         ALTER TABLE {} AUTO_INCREMENT = 0",
        table.quoted()
    )
}

/// The counter among the options in a table's definition. A server prints none that is 1.
fn next_id(definition: &str) -> u64 {
    let options = definition.rsplit_once("\n)").map_or("", |(_, options)| options);
    let number = options.split_once(" AUTO_INCREMENT=").and_then(|(_, rest)| rest.split_whitespace().next());
    number.and_then(|number| number.parse().ok()).unwrap_or(1)
}
