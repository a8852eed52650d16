//! Reads what the target's tables look like.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::column::{Charset, Column, Kind};
use super::literal::{quoted, quoted_list};
use super::{Row, Session, Spelling, Target};
use crate::error::Result;
use crate::model::{Flavor, TableName};
use crate::sql;

const TABLES_PER_QUERY: usize = 1000;
/// Up to this many schemas or tables are looked up one by one. For a list, MariaDB reads the whole directory.
const FEW_NAMES: usize = 8;
const OF_USERS: &str = "TABLE_SCHEMA NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema', 'redoubt')";
const SCHEMAS: &str = "SELECT SCHEMA_NAME FROM information_schema.SCHEMATA";
const TRANSACTIONAL_ENGINES: [&str; 3] = ["innodb", "rocksdb", "tokudb"];
const DOING: &str = "reading the target's catalogue";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Table {
    pub name: TableName,
    pub is_view: bool,
    /// MariaDB keeps the history of its rows.
    pub is_versioned: bool,
    pub is_sequence: bool,
    pub is_partitioned: bool,
    /// Empty for a view.
    pub engine: String,
    pub columns: Vec<Column>,
    pub indexes: Vec<Index>,
    pub triggers: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Index {
    pub name: String,
    pub unique: bool,
    /// `None` for an expression.
    pub columns: Vec<Option<usize>>,
    /// Some column counts only by its first characters.
    pub prefixed: bool,
    /// For a unique index on InnoDB, this means that MariaDB keeps a hidden column for it.
    pub hashed: bool,
}

impl Table {
    pub fn column(&self, name: &str) -> Option<usize> {
        let position = |same: &dyn Fn(&str) -> bool| self.columns.iter().position(|column| same(&column.name));
        position(&|known| known == name).or_else(|| position(&|known| known.to_lowercase() == name.to_lowercase()))
    }

    pub fn index(&self, name: &str) -> Option<&Index> {
        self.indexes.iter().find(|index| index.name.to_lowercase() == name.to_lowercase())
    }

    pub fn unique_indexes(&self) -> impl Iterator<Item = &Index> {
        self.indexes.iter().filter(|index| index.unique)
    }

    /// The table as rows from a binlog go into it, which is with its triggers suspended.
    pub fn verbatim(&self) -> Self {
        Self { columns: self.columns.iter().map(Column::verbatim).collect(), triggers: Vec::new(), ..self.clone() }
    }

    /// Whether some index is on an expression, a generated column or a hash.
    pub fn has_computed_index(&self) -> bool {
        let is_computed = |column: &Option<usize>| column.is_none_or(|at| self.columns[at].generated);
        self.indexes.iter().any(|index| index.hashed || index.columns.iter().any(is_computed))
    }

    /// Whether the index may be MariaDB's WITHOUT OVERLAPS, which the catalogue shows as a period's two columns.
    pub fn may_cover_period(&self, index: &Index) -> bool {
        let [_, .., Some(end), Some(start)] = index.columns[..] else { return false };
        let kind = &self.columns[end].kind;
        *kind == self.columns[start].kind && matches!(kind, Kind::Date | Kind::DateTime { .. } | Kind::Timestamp { .. })
    }

    pub fn can_roll_back(&self) -> bool {
        TRANSACTIONAL_ENGINES.contains(&self.engine.to_lowercase().as_str())
    }

    /// Whether no two rows can be equal.
    pub fn rows_are_distinct(&self) -> bool {
        let required = |column: &Option<usize>| column.is_some_and(|at| !self.columns[at].nullable);
        self.unique_indexes().any(|index| index.columns.iter().all(required))
    }
}

/// Some of the target's tables, at one moment.
#[derive(Debug, Default)]
pub struct Catalog {
    spelling: Spelling,
    schemas: Arc<HashSet<TableName>>,
    tables: HashMap<TableName, Arc<Table>>,
}

impl Catalog {
    /// These tables and their schemas. For a few names, the time does not grow with what else the target holds.
    pub async fn load(session: &mut Session, names: &BTreeSet<TableName>) -> Result<Self> {
        let schemas: BTreeSet<&str> = names.iter().map(|name| name.schema.as_str()).collect();
        if schemas.is_empty() || schemas.len() > FEW_NAMES {
            return Self::load_with_all_schemas(session, names).await;
        }
        let lookups: Vec<String> = schemas
            .into_iter()
            .map(|schema| format!("{SCHEMAS} WHERE {}", named(&session.target, "SCHEMA_NAME", &[schema])))
            .collect();
        Self::load_within(session, &lookups.join("; "), names).await
    }

    pub async fn load_with_all_schemas(session: &mut Session, names: &BTreeSet<TableName>) -> Result<Self> {
        Self::load_within(session, SCHEMAS, names).await
    }

    /// `schemas` is the query that lists them.
    async fn load_within(session: &mut Session, schemas: &str, names: &BTreeSet<TableName>) -> Result<Self> {
        let spelling = session.target.spelling;
        let schemas = session.rows(DOING, schemas).await?;
        let schemas: HashMap<TableName, String> =
            schemas.iter().map(|row| (spelling.of(&TableName::of_schema(row.text(0))), row.text(0).into())).collect();
        let mut wanted: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for name in names.iter().filter(|name| !name.is_schema()) {
            if let Some(schema) = schemas.get(&spelling.of(&TableName::of_schema(&name.schema))) {
                wanted.entry(schema).or_default().push(&name.table);
            }
        }
        let mut tables = HashMap::new();
        for (schema, names) in wanted {
            let per_query = if names.len() <= FEW_NAMES { 1 } else { TABLES_PER_QUERY };
            for names in names.chunks(per_query) {
                let loaded = load_tables(session, schema, names).await?;
                tables.extend(loaded.into_iter().map(|table| (spelling.of(&table.name), Arc::new(table))));
            }
        }
        Ok(Self { spelling, schemas: Arc::new(schemas.into_keys().collect()), tables })
    }

    pub fn table(&self, name: &TableName) -> Option<&Arc<Table>> {
        self.tables.get(&self.spelling.of(name))
    }

    /// For a table or a schema that was asked for.
    pub fn has(&self, name: &TableName) -> bool {
        if name.is_schema() { self.schemas.contains(&self.spelling.of(name)) } else { self.table(name).is_some() }
    }

    /// With every table as rows from a binlog go into it.
    pub fn verbatim(mut self) -> Self {
        self.tables.values_mut().for_each(|table| *table = Arc::new(table.verbatim()));
        self
    }

    /// Takes what `newer` says of these names and their schemas.
    pub fn update(&mut self, names: &BTreeSet<TableName>, newer: Self) {
        for name in names {
            self.tables.remove(&self.spelling.of(name));
            let schema = self.spelling.of(&TableName::of_schema(&name.schema));
            match (self.schemas.contains(&schema), newer.schemas.contains(&schema)) {
                (true, false) => {
                    self.tables.retain(|name, _| name.schema != schema.schema);
                    Arc::make_mut(&mut self.schemas).remove(&schema);
                }
                (false, true) => _ = Arc::make_mut(&mut self.schemas).insert(schema),
                _ => {}
            }
        }
        self.tables.extend(newer.tables);
    }

    pub fn schemas(&self) -> &Arc<HashSet<TableName>> {
        &self.schemas
    }

    pub fn column_count(&self) -> usize {
        self.tables.values().map(|table| table.columns.len()).sum()
    }
}

/// Picks tables by name in an `information_schema` table, in the form that servers look up without a scan.
fn named(target: &Target, column: &str, names: &[&str]) -> String {
    match (target.spelling, names) {
        (Spelling::Exact, [name]) => format!("{column} = {}", quoted(name)),
        // Where names are caseless, only TiDB still compares them by case here.
        (Spelling::Caseless, [name]) if target.flavor != Flavor::TiDb => format!("{column} = {}", quoted(name)),
        (Spelling::Exact, _) => format!("{column} IN ({})", quoted_list(names.iter().copied())),
        (Spelling::Caseless, _) => {
            format!("LOWER({column}) IN ({})", quoted_list(names.iter().copied()).to_lowercase())
        }
    }
}

/// Picks one table in an `information_schema` table.
pub(super) fn is_table(name: &TableName) -> String {
    format!("TABLE_SCHEMA = {} AND TABLE_NAME = {}", quoted(&name.schema), quoted(&name.table))
}

async fn load_tables(session: &mut Session, schema: &str, names: &[&str]) -> Result<Vec<Table>> {
    let target = session.target.clone();
    let flavor = target.flavor;
    let own = format!("TABLE_SCHEMA = {} AND {}", quoted(schema), named(&target, "TABLE_NAME", names));
    let triggered =
        format!("EVENT_OBJECT_SCHEMA = {} AND {}", quoted(schema), named(&target, "EVENT_OBJECT_TABLE", names));
    let sql = format!(
        "SELECT 't', TABLE_SCHEMA, TABLE_NAME, TABLE_TYPE, ENGINE, CREATE_OPTIONS FROM information_schema.TABLES WHERE {own}; \
         SELECT 'c', TABLE_SCHEMA, TABLE_NAME, COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, IS_NULLABLE, EXTRA, \
           CHARACTER_SET_NAME, COLLATION_NAME, CHARACTER_MAXIMUM_LENGTH, CHARACTER_OCTET_LENGTH, NUMERIC_PRECISION, \
           NUMERIC_SCALE, DATETIME_PRECISION, COLUMN_DEFAULT, GENERATION_EXPRESSION FROM information_schema.COLUMNS WHERE {own} \
           ORDER BY ORDINAL_POSITION; \
         SELECT 'i', TABLE_SCHEMA, TABLE_NAME, INDEX_NAME, NON_UNIQUE, SEQ_IN_INDEX, COLUMN_NAME, SUB_PART, INDEX_TYPE \
           FROM information_schema.STATISTICS WHERE {own}; \
         SELECT 'g', EVENT_OBJECT_SCHEMA, EVENT_OBJECT_TABLE, TRIGGER_NAME FROM information_schema.TRIGGERS WHERE {triggered}"
    );
    let add = |tables: &mut HashMap<TableName, Table>, row: Row| {
        let name = TableName::new(row.text(1), row.text(2));
        if row.text(0) == "t" {
            let (is_view, engine) = (row.text(3).contains("VIEW"), row.text(4).into());
            let (is_versioned, is_sequence) = (row.text(3) == "SYSTEM VERSIONED", row.text(3) == "SEQUENCE");
            let is_partitioned = row.text(5).contains("partitioned");
            tables.insert(
                name.clone(),
                Table { name, is_view, is_versioned, is_sequence, is_partitioned, engine, ..Table::default() },
            );
        } else if let Some(table) = tables.get_mut(&name) {
            match &*row.text(0) {
                "c" => table.columns.push(column(&row, flavor)),
                "i" => add_index_part(table, &row),
                _ => table.triggers.push(row.text(3).into()),
            }
        }
    };
    let tables = session.each_row(DOING, sql.as_bytes(), HashMap::new, add).await?;
    let mut tables: Vec<Table> = tables.map_err(|fault| fault.into_error(DOING))?.into_values().collect();
    tables.iter_mut().for_each(|table| table.columns.shrink_to_fit());
    Ok(tables)
}

fn add_index_part(table: &mut Table, row: &Row) {
    let (name, column) = (row.text(3), table.column(&row.text(6)));
    let at = table.indexes.iter().position(|index| index.name == name).unwrap_or_else(|| {
        table.indexes.push(Index { name: name.to_string(), unique: row.number(4) == Some(0), ..Index::default() });
        table.indexes.len() - 1
    });
    let (index, place) = (&mut table.indexes[at], row.number(5).unwrap_or(1).clamp(1, 256) as usize);
    index.columns.resize(index.columns.len().max(place), None);
    index.columns[place - 1] = column;
    index.prefixed |= row.bytes(7).is_some();
    index.hashed = row.text(8) == "HASH";
}

fn column(row: &Row, flavor: Flavor) -> Column {
    let (data_type, type_text, extra) = (row.text(4).to_lowercase(), row.text(5), row.text(7).to_uppercase());
    let (unsigned, size) = (type_text.contains("unsigned"), |at| row.number(at).unwrap_or(0) as usize);
    let integer = |bits: u32| match unsigned {
        true => Kind::Integer { min: 0, max: u64::MAX >> (64 - bits) },
        false => Kind::Integer { min: i64::MIN >> (64 - bits), max: u64::MAX >> (65 - bits) },
    };
    let charset = match &*row.text(8) {
        "utf8mb4" => Charset::Utf8,
        "utf8" | "utf8mb3" => Charset::Utf8Mb3,
        "ascii" => Charset::Ascii,
        "latin1" if flavor == Flavor::TiDb => Charset::Unchecked,
        "latin1" => Charset::Latin1,
        _ => Charset::Other,
    };
    let (chars, bytes) = (row.number(10).unwrap_or(u64::MAX), row.number(11).unwrap_or(u64::MAX));
    let kind = match data_type.as_str() {
        "tinyint" => integer(8),
        "smallint" => integer(16),
        "mediumint" => integer(24),
        "int" => integer(32),
        "bigint" => integer(64),
        "year" => Kind::Year,
        "float" => Kind::Float,
        "double" => Kind::Double,
        "decimal" => Kind::Decimal { whole: size(12).saturating_sub(size(13)), scale: size(13), unsigned },
        "bit" => Kind::Bit { max: u64::MAX >> (64 - size(12).clamp(1, 64)) },
        "enum" => Kind::Enum(labels(&type_text)),
        "set" => Kind::Set(labels(&type_text)),
        "date" => Kind::Date,
        "datetime" => Kind::DateTime { digits: size(14) },
        "timestamp" => Kind::Timestamp { digits: size(14) },
        "time" => Kind::Time { digits: size(14) },
        "json" => Kind::Json,
        "char" | "varchar" => Kind::Text { limit: chars, in_chars: true, padded: data_type == "char", charset },
        "binary" | "varbinary" => Kind::Binary { limit: chars, padded: data_type == "binary" },
        // TiDB gives the limit in bytes as that in characters.
        text if text.ends_with("text") => Kind::Text {
            limit: if flavor == Flavor::TiDb { chars } else { bytes },
            in_chars: false,
            padded: false,
            charset,
        },
        blob if blob.ends_with("blob") => Kind::Binary { limit: bytes, padded: false },
        _ => Kind::Other,
    };
    let kind_has_length = matches!(kind, Kind::Text { .. } | Kind::Binary { .. });
    // MySQL marks an expression, and MariaDB quotes a string.
    let default = row.text(15).to_lowercase();
    let is_expression = match flavor {
        Flavor::MariaDb => !default.starts_with('\'') && default.contains(['(', '@']),
        _ => extra.contains("DEFAULT_GENERATED"),
    };
    Column {
        name: row.text(3).into(),
        kind,
        type_text: type_text.chars().take(60).collect(),
        collation: row.text(9).into(),
        nullable: row.text(6) == "YES",
        generated: ["VIRTUAL", "STORED", "PERSISTENT"].iter().any(|word| extra.contains(word)),
        auto_increment: extra.contains("AUTO_INCREMENT"),
        octets: if kind_has_length { bytes } else { u64::MAX },
        has_random_default: is_expression && sql::is_random(&default),
        stored_from: ["STORED", "PERSISTENT"]
            .iter()
            .any(|word| extra.contains(word))
            .then(|| sql::words(&row.text(16))),
    }
}

/// The members in `enum('a','it''s')`.
fn labels(type_text: &str) -> Vec<String> {
    let (mut labels, mut chars) = (Vec::new(), type_text.chars().peekable());
    while chars.any(|c| c == '\'') {
        let mut label = String::new();
        while let Some(c) = chars.next() {
            match c {
                '\'' if chars.next_if_eq(&'\'').is_none() => break,
                '\\' => label.extend(chars.next()),
                _ => label.push(c),
            }
        }
        labels.push(label);
    }
    labels
}

/// A table's partitions and foreign keys by name, in lower case.
#[derive(Clone, Debug, Default)]
pub struct Parts {
    pub partitions: BTreeSet<String>,
    pub foreign_keys: BTreeSet<String>,
}

pub async fn parts(session: &mut Session, table: &TableName) -> Result<Parts> {
    let own = is_table(table);
    let sql = format!(
        "SELECT 'p', PARTITION_NAME FROM information_schema.PARTITIONS WHERE {own} AND PARTITION_NAME IS NOT NULL; \
         SELECT 'f', CONSTRAINT_NAME FROM information_schema.TABLE_CONSTRAINTS WHERE {own} AND CONSTRAINT_TYPE = 'FOREIGN KEY'"
    );
    let mut parts = Parts::default();
    for row in session.rows(DOING, sql).await? {
        if row.text(0) == "p" { &mut parts.partitions } else { &mut parts.foreign_keys }
            .insert(row.text(1).to_lowercase());
    }
    Ok(parts)
}

/// What the table's generated columns are computed from.
pub async fn generation_expressions(session: &mut Session, table: &TableName) -> Result<Vec<String>> {
    let sql = format!("SELECT GENERATION_EXPRESSION FROM information_schema.COLUMNS WHERE {}", is_table(table));
    Ok(session.rows(DOING, sql).await?.iter().map(|row| row.text(0).into()).collect())
}

pub async fn is_empty(session: &mut Session, table: &TableName) -> Result<bool> {
    Ok(session.rows(&format!("reading {table}"), format!("SELECT 1 FROM {} LIMIT 1", table.quoted())).await?.is_empty())
}

/// The name of every schema, table and view.
pub async fn names(session: &mut Session) -> Result<Vec<TableName>> {
    let sql = format!(
        "SELECT SCHEMA_NAME, '' FROM information_schema.SCHEMATA; \
         SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES WHERE {OF_USERS}"
    );
    let add = |names: &mut Vec<TableName>, row: Row| names.push(TableName::new(row.text(0), row.text(1)));
    session.each_row(DOING, sql.as_bytes(), Vec::new, add).await?.map_err(|fault| fault.into_error(DOING))
}

/// The schemas that have the server's default collation, as one does that was made without naming any.
pub async fn schemas_by_default(session: &mut Session) -> Result<HashSet<String>> {
    let sql = "SELECT SCHEMA_NAME, DEFAULT_COLLATION_NAME, @@global.collation_server FROM information_schema.SCHEMATA";
    let rows = session.rows(DOING, sql).await?;
    Ok(rows.iter().filter(|row| row.text(1) == row.text(2)).map(|row| row.text(0).into()).collect())
}

/// The `wanted` tables with neither a primary key nor a unique index on columns that are all NOT NULL.
pub async fn without_key(session: &mut Session, wanted: impl Fn(&TableName) -> bool) -> Result<BTreeSet<TableName>> {
    // A server lists names quickly. To tell more it has to open each table.
    let mut names = names(session).await?;
    names.retain(|name| !name.is_schema() && wanted(name));
    names.sort_unstable();
    let mut tables = BTreeSet::new();
    // Asked for several schemas at once, TiDB can pair one's name with another's table.
    for names in names.chunk_by(|one, next| one.schema == next.schema).flat_map(|names| names.chunks(TABLES_PER_QUERY))
    {
        let found = without_key_among(session, names).await?;
        tables.extend(found.into_iter().filter(|name| names.binary_search(name).is_ok()));
    }
    Ok(tables)
}

/// May also give tables whose names differ from these only in case.
async fn without_key_among(session: &mut Session, names: &[TableName]) -> Result<BTreeSet<TableName>> {
    let schemas: BTreeSet<&str> = names.iter().map(|name| name.schema.as_str()).collect();
    let (schemas, tables) = (quoted_list(schemas), quoted_list(names.iter().map(|name| name.table.as_str())));
    let own = format!("TABLE_SCHEMA IN ({schemas}) AND TABLE_NAME IN ({tables})");
    let sql = format!(
        "SELECT 't', TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES WHERE {own} AND TABLE_TYPE = 'BASE TABLE'; \
         SELECT 'k', TABLE_SCHEMA, TABLE_NAME FROM information_schema.STATISTICS WHERE {own} AND NON_UNIQUE = 0 \
           GROUP BY CAST(TABLE_SCHEMA AS BINARY), CAST(TABLE_NAME AS BINARY), TABLE_SCHEMA, TABLE_NAME, INDEX_NAME \
           HAVING MAX(NULLABLE = 'YES') = 0"
    );
    let note = |tables: &mut BTreeSet<TableName>, row: Row| {
        let name = TableName::new(row.text(1), row.text(2));
        if row.text(0) == "t" {
            tables.insert(name)
        } else {
            tables.remove(&name)
        };
    };
    session.each_row(DOING, sql.as_bytes(), BTreeSet::new, note).await?.map_err(|fault| fault.into_error(DOING))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_may_hold_quotes_and_commas() {
        assert_eq!(labels(r"enum('','it''s','a,b','back\\')"), ["", "it's", "a,b", r"back\"]);
    }
}
