//! Reads tables out of a snapshot a key range at a time, and notices a DDL that has got in between.
//!
//! A reader lets go of a table after each range, so a DDL waits for one range at most, and holds up nobody for longer.

use std::collections::{HashMap, HashSet, VecDeque};

use super::unsettled;
use crate::backup::manifest::{Definitions, KeyRange, Nature, Table};
use crate::model::{TableName, quote};
use crate::target::{Connection, Fault, RowStream};

/// The server's codes for a table that is gone, or is not the one that the snapshot has.
const REDEFINED: [u16; 5] = [1049, 1054, 1146, 1176, 1412];

/// Hands out the ranges of some tables, each table's in key order.
pub struct Ranges {
    /// A table's place in the definitions, how many of its ranges are out, and where the next begins.
    open: VecDeque<(usize, u64, Option<String>)>,
    chunk_bytes: u64,
    most_rows: u64,
}

impl Ranges {
    /// Small tables go first: they are those that applications create and drop as they go.
    pub fn new(tables: &[Table], nature: Nature, chunk_bytes: u64, most_rows: u64) -> Self {
        let mut places = Vec::from_iter((0..tables.len()).filter(|&at| tables[at].nature == nature));
        places.sort_by_key(|&at| tables[at].estimate.1);
        Self { open: places.into_iter().map(|at| (at, 0, None)).collect(), chunk_bytes, most_rows }
    }

    /// The table's place, the range's number in it, and the range.
    pub async fn next(
        &mut self,
        tables: &[Table],
        reader: &mut Connection,
    ) -> Result<Option<(usize, u64, KeyRange)>, Fault> {
        let Some((at, number, from)) = self.open.pop_front() else { return Ok(None) };
        let (table, mut range) = (&tables[at], KeyRange { from, below: None });
        if let Some(key) = &table.key {
            let (rows, bytes) = table.estimate;
            let rows = (self.chunk_bytes / (bytes / rows.max(1)).clamp(16, 1024)).min(self.most_rows);
            let column = quote(&key.column);
            let later = range.from.as_ref().map(|from| format!(" AND {column} > {from}")).unwrap_or_default();
            let rest = table.rows_in(&table.name, &KeyRange::default());
            let sql = format!("SELECT {column} FROM {rest}{later} ORDER BY {column} LIMIT 1 OFFSET {rows}");
            let boundary = reader.row(sql).await.map_err(|fault| explained(fault, &table.name))?;
            range.below = boundary.bytes(0).map(|value| match &key.literal {
                Some(literal) => {
                    literal.replace("{}", &String::from_iter(value.iter().map(|byte| format!("{byte:02x}"))))
                }
                None => boundary.text(0).into(),
            });
        }
        if range.below.is_some() {
            self.open.push_front((at, number + 1, range.below.clone()));
        }
        Ok(Some((at, number, range)))
    }
}

fn redefined(name: &TableName) -> Fault {
    unsettled(format!("a DDL has changed {name}, or may have, before the backup had read it"))
}

fn explained(fault: Fault, name: &TableName) -> Fault {
    if fault.code().is_some_and(|code| REDEFINED.contains(&code)) { redefined(name) } else { fault }
}

pub async fn read_range<'a>(
    table: &Table,
    range: &KeyRange,
    reader: &'a mut Connection,
) -> Result<RowStream<'a>, Fault> {
    reader.stream(table.select(&table.name, range)).await.map_err(|fault| explained(fault, &table.name))
}

/// Tells whether the table that was read is the one that the snapshot has.
///
/// The server says so if the table was made or rebuilt since, and its definition shows most else. What is left is a swap
/// with a table of the same columns and a change of partitions. Those are assumed once any table has been altered or renamed.
pub struct DdlWatch {
    counts: Vec<u64>,
    swappable: HashSet<TableName>,
}

impl DdlWatch {
    pub(super) async fn counts(connection: &mut Connection) -> Result<Vec<u64>, Fault> {
        let sql = "SHOW GLOBAL STATUS WHERE Variable_name IN ('Com_alter_table', 'Com_rename_table')";
        Ok(connection.rows(sql).await?.iter().filter_map(|row| row.number(1)).collect())
    }

    pub(super) fn new(counts: Vec<u64>, definitions: &Definitions) -> Self {
        let mut by_columns: HashMap<Vec<&str>, Vec<&Table>> = HashMap::new();
        for table in &definitions.tables {
            by_columns.entry(table.columns.iter().map(|column| &*column.name).collect()).or_default().push(table);
        }
        let is_partitioned = |table: &Table| memchr::memmem::find(&table.create.0, b" PARTITION BY ").is_some();
        let alike = by_columns.into_values().filter(|alike| alike.len() > 1 || is_partitioned(alike[0]));
        Self { counts, swappable: alike.flatten().map(|table| table.name.clone()).collect() }
    }

    /// Call it after reading a range, which still keeps DDLs away from the table. It then lets go of the table.
    pub async fn check(&self, table: &Table, reader: &mut Connection) -> Result<(), Fault> {
        let shown = reader.row(format!("SHOW CREATE TABLE {}", table.name.quoted())).await?;
        if !table.is_defined_as(shown.bytes(1).unwrap_or_default())
            || self.swappable.contains(&table.name) && Self::counts(reader).await? != self.counts
        {
            return Err(redefined(&table.name));
        }
        reader.execute("ROLLBACK TO start").await.map(drop)
    }

    /// For an error in the middle of a range.
    pub fn explain(fault: Fault, table: &Table) -> Fault {
        explained(fault, &table.name)
    }
}
