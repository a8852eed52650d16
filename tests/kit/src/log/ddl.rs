//! DDL records.
//!
//! ```text
//! {row, ddl: {ddl: {start-ts, commit-ts, query, ...}, type, table-name}, type}
//! ```
//!
//! tiflow v8 adds `seq`. ticdc v8.5.7 adds the table's columns, the ids that the DDL blocks, drops and adds, and
//! `table-schema-store`.

use super::pack::Pack;
use super::row::PREFIX;
use super::{Generation, Table, Txn};

/// The id that stands for the catalogue itself.
const CATALOGUE: i64 = 0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Influence {
    All,
    Schema(i64),
    Tables(Vec<i64>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DdlColumn {
    pub name: String,
    pub code: u8,
    /// What rows that are older than the column read.
    pub origin_default: Option<String>,
}

/// Which schema each table was in before the DDL.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SchemaStore {
    pub schema_to_tables: Vec<(i64, Vec<i64>)>,
    pub table_to_schema: Vec<(i64, i64)>,
}

/// The constructors fill in what ticdc does for that kind of statement; a generation logs only the fields it has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ddl {
    /// TiDB's action type.
    pub kind: u8,
    pub query: String,
    pub schema: String,
    pub table: String,
    pub table_id: i64,
    pub partitioned: bool,
    pub seq: u64,
    pub columns: Vec<DdlColumn>,
    pub blocked: Option<Influence>,
    pub blocked_names: Vec<(String, String)>,
    pub dropped: Option<Influence>,
    pub added: Vec<i64>,
    pub schema_store: Option<SchemaStore>,
}

impl Ddl {
    pub const CREATE_SCHEMA: u8 = 1;
    pub const DROP_SCHEMA: u8 = 2;
    pub const CREATE_TABLE: u8 = 3;
    pub const DROP_TABLE: u8 = 4;
    pub const ADD_COLUMN: u8 = 5;
    pub const DROP_COLUMN: u8 = 6;
    pub const ADD_INDEX: u8 = 7;
    pub const DROP_INDEX: u8 = 8;
    pub const TRUNCATE: u8 = 11;
    pub const MODIFY_COLUMN: u8 = 12;
    pub const RENAME_TABLE: u8 = 14;
    pub const SET_DEFAULT: u8 = 15;
    pub const COMMENT: u8 = 17;
    pub const CREATE_VIEW: u8 = 21;
    pub const TRUNCATE_PARTITION: u8 = 23;
    pub const ADD_PRIMARY_KEY: u8 = 32;
    pub const DROP_PRIMARY_KEY: u8 = 33;
    pub const EXCHANGE_PARTITION: u8 = 42;
    pub const RENAME_TABLES: u8 = 47;
    pub const CREATE_TABLES: u8 = 60;
    pub const MULTI_ALTER: u8 = 61;

    /// A statement that changes one table in place. `table` is the table afterwards.
    pub fn alter(kind: u8, table: &Table, query: &str) -> Self {
        let column = |c: &super::Column| DdlColumn { name: c.name.clone(), code: c.code, origin_default: None };
        Self {
            kind,
            query: query.into(),
            schema: table.schema().into(),
            table: table.name().into(),
            table_id: table.id(),
            partitioned: table.is_partitioned(),
            columns: table.columns().iter().map(column).collect(),
            blocked: Some(Influence::Tables(vec![table.physical_id()])),
            blocked_names: vec![name_of(table)],
            ..Self::default()
        }
    }

    pub fn with_origin_default(mut self, column: &str, value: &str) -> Self {
        let column = self.columns.iter_mut().find(|c| c.name == column).expect("a column of the table");
        column.origin_default = Some(value.into());
        self
    }

    pub fn create_schema(schema: &str, query: &str) -> Self {
        let (kind, blocked) = (Self::CREATE_SCHEMA, ids([CATALOGUE]));
        Self { kind, query: query.into(), schema: schema.into(), blocked, ..Self::default() }
    }

    /// `table_ids` are those of the schema's tables.
    pub fn drop_schema(schema: &str, schema_id: i64, table_ids: &[i64]) -> Self {
        Self {
            kind: Self::DROP_SCHEMA,
            query: format!("DROP DATABASE {}", crate::quote_name(schema)),
            schema: schema.into(),
            blocked: Some(Influence::Schema(schema_id)),
            dropped: Some(Influence::Schema(schema_id)),
            schema_store: Some(SchemaStore {
                schema_to_tables: vec![(schema_id, table_ids.to_vec())],
                table_to_schema: table_ids.iter().map(|&id| (id, schema_id)).collect(),
            }),
            ..Self::default()
        }
    }

    pub fn create_table(table: &Table, query: &str) -> Self {
        let (blocked, added) = (ids([CATALOGUE]), vec![table.id()]);
        Self { blocked, blocked_names: Vec::new(), added, ..Self::alter(Self::CREATE_TABLE, table, query) }
    }

    pub fn drop_table(table: &Table) -> Self {
        let plain = Self::alter(Self::DROP_TABLE, table, &format!("DROP TABLE {}", table.sql_name()));
        Self { blocked: ids([table.id(), CATALOGUE]), dropped: ids([table.id()]), ..plain }
    }

    /// Later rows are logged with `table.with_id(new_id)`.
    pub fn truncate(table: &Table, new_id: i64) -> Self {
        let query = format!("TRUNCATE TABLE {}", crate::quote_name(table.name()));
        Self { kind: Self::TRUNCATE, query, table_id: new_id, added: vec![new_id], ..Self::drop_table(table) }
    }

    /// The records of one RENAME TABLE with these (from, to) pairs, to be logged at one commit ts.
    pub fn rename(generation: Generation, pairs: &[(&Table, &Table)]) -> Vec<Self> {
        let single = |(seq, &(from, to)): (usize, &(&Table, &Table))| Self {
            seq: seq as u64,
            blocked: ids([from.id(), CATALOGUE]),
            blocked_names: vec![name_of(from)],
            ..Self::alter(Self::RENAME_TABLE, to, &format!("RENAME TABLE {} TO {}", from.sql_name(), to.sql_name()))
        };
        let parts: Vec<_> = pairs.iter().enumerate().map(single).collect();
        if parts.len() == 1 || !generation.is_ticdc() {
            return parts;
        }
        let (mut blocked, mut blocked_names) = (Vec::new(), Vec::new());
        for (from, _) in pairs {
            if !blocked.contains(&from.id()) {
                blocked.push(from.id());
                blocked_names.push(name_of(from));
            }
        }
        blocked.push(CATALOGUE);
        let query = parts.iter().map(|part| format!("{};", part.query)).collect();
        let (table_id, columns, blocked) = (parts[0].table_id, parts[0].columns.clone(), ids(blocked));
        vec![Self { kind: Self::RENAME_TABLES, query, table_id, columns, blocked, blocked_names, ..Self::default() }]
    }

    /// `partition` comes from [`Table::partition`]. Afterwards it and `plain` have each other's physical id.
    pub fn exchange(generation: Generation, partition: &Table, partition_name: &str, plain: &Table) -> Self {
        let (table, other) = (partition.sql_name(), plain.sql_name());
        let query = format!("ALTER TABLE {table} EXCHANGE PARTITION `{partition_name}` WITH TABLE {other}");
        let named = if generation.is_ticdc() { plain } else { partition };
        Self {
            schema: named.schema().into(),
            table: named.name().into(),
            blocked: ids([plain.id(), partition.physical_id(), CATALOGUE]),
            blocked_names: vec![name_of(plain), name_of(partition)],
            ..Self::alter(Self::EXCHANGE_PARTITION, partition, &query)
        }
    }

    /// Appends the record, without its frame.
    pub fn record(&self, out: &mut Vec<u8>, generation: Generation, txn: Txn) {
        out.raw(if generation == Generation::V1 { b"" } else { PREFIX }).map(3).str("row");
        match generation {
            Generation::V1 | Generation::Ticdc857 => out.nil(),
            _ => out.map(3).str("row").nil().str("columns").array(0).str("pre-columns").array(0),
        };
        let (outer, inner) = match generation {
            Generation::V1 | Generation::Ticdc854 => (3, 3),
            Generation::V2 => (3, 4),
            Generation::Ticdc857 => (4, 8),
        };
        out.str("ddl").map(outer).str("ddl").map(inner);
        out.str("start-ts").uint(txn.start_ts).str("commit-ts").uint(txn.commit_ts).str("query").str(&self.query);
        match generation {
            Generation::V2 => _ = out.str("seq").uint(self.seq),
            Generation::Ticdc857 => self.write_influence(out),
            _ => {}
        }
        out.str("type").uint(self.kind.into());
        out.str("table-name").table_name(&self.schema, &self.table, self.table_id, self.partitioned);
        if generation == Generation::Ticdc857 {
            write_store(out.str("table-schema-store"), self.schema_store.as_ref());
        }
        out.str("type").int(2);
    }

    fn write_influence(&self, out: &mut Vec<u8>) {
        out.str("columns").array(self.columns.len());
        for column in &self.columns {
            out.map(4).str("name").str(&column.name).str("origin_default");
            match &column.origin_default {
                Some(value) => out.str(value),
                None => out.nil(),
            };
            out.str("type").uint(column.code.into()).str("version").uint(2);
        }
        write_ids(out.str("blocked-tables"), self.blocked.as_ref());
        out.str("blocked-table-names").array(self.blocked_names.len());
        for (schema, table) in &self.blocked_names {
            out.map(2).str("schema-name").str(schema).str("table-name").str(table);
        }
        write_ids(out.str("need-dropped-tables"), self.dropped.as_ref());
        out.str("need_added_tables").array(self.added.len());
        for &id in &self.added {
            out.map(1).str("table").int(id);
        }
    }
}

fn ids(ids: impl Into<Vec<i64>>) -> Option<Influence> {
    Some(Influence::Tables(ids.into()))
}

fn name_of(table: &Table) -> (String, String) {
    (table.schema().into(), table.name().into())
}

fn write_ids(out: &mut Vec<u8>, influence: Option<&Influence>) {
    let (kind, tables, schema) = match influence {
        None => {
            out.nil();
            return;
        }
        Some(Influence::All) => (0, &[][..], 0),
        Some(Influence::Schema(id)) => (1, &[][..], *id),
        Some(Influence::Tables(ids)) => (2, &ids[..], 0),
    };
    out.map(3).str("influence-type").int(kind).str("tables").array(tables.len());
    tables.iter().fold(out, |out, &id| out.int(id)).str("schema").int(schema);
}

fn write_store(out: &mut Vec<u8>, store: Option<&SchemaStore>) {
    let Some(store) = store else {
        out.nil();
        return;
    };
    out.map(1).str("table_id_store").map(2).str("schema_to_tables").map(store.schema_to_tables.len());
    for (schema, tables) in &store.schema_to_tables {
        tables.iter().fold(out.str(schema.to_string()).map(tables.len()), |out, id| out.str(id.to_string()).nil());
    }
    out.str("table_to_schema").map(store.table_to_schema.len());
    for (table, schema) in &store.table_to_schema {
        out.str(table.to_string()).int(*schema);
    }
}
