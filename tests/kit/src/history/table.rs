//! One table of the source: its random definition, random statements for it, and its rows as a log would hold them.
//!
//! Every table has a key column `k`, a number `n` and a case-insensitive `u`. Which indexes they are in varies.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::values::{Key, PARTITION_BOUND, TIME_WITH_FRACTIONS, TYPES, Values};
use super::{SCHEMA, Shape};
use crate::log::{Generation, Table, Value};
use crate::sql::{Db, quote_name};

type Stored = Vec<Option<Vec<u8>>>;

/// Stored rows that went and came in one physical table.
#[derive(Clone)]
pub(super) struct NetChange {
    pub table: Table,
    pub removed: Vec<Vec<Value>>,
    pub added: Vec<Vec<Value>>,
}

#[derive(Clone)]
pub(super) struct Live {
    pub table: Table,
    pub key: Key,
    /// The columns beside the three that every table has.
    pub extras: Vec<(String, Values)>,
    /// The physical ids, if the table is partitioned.
    pub partitions: Option<[i64; 2]>,
    rows: Vec<Stored>,
}

pub(super) fn random_column(name: String, generation: Generation, rng: &mut Rng) -> (String, (String, Values)) {
    loop {
        let (sql_type, values) = TYPES[rng.usize(..TYPES.len())];
        // That writer loses the fractions, so no recovery can have them.
        if sql_type != TIME_WITH_FRACTIONS || generation != Generation::Ticdc854 {
            return (format!("{} {sql_type} NULL", quote_name(&name)), (name, values));
        }
    }
}

const COMMON: &str = "n INT, u VARCHAR(20) COLLATE utf8mb4_general_ci";

impl Live {
    pub(super) fn random(name: &str, id: i64, keyless: bool, generation: Generation, rng: &mut Rng) -> Self {
        let key = Key::PLAIN[rng.usize(..Key::PLAIN.len())];
        let counter = if key == Key::AutoIncrement && !keyless { " AUTO_INCREMENT" } else { "" };
        let mut items = vec![format!("k {} NOT NULL{counter}", key.sql_type()), COMMON.into()];
        let mut extras = Vec::new();
        for at in 0..rng.usize(1..8) {
            let (item, extra) = random_column(format!("c{at}"), generation, rng);
            items.insert(rng.usize(..=items.len()), item);
            extras.push(extra);
        }
        for kind in ["VIRTUAL", "STORED"] {
            if rng.u8(..5) == 0 {
                items.insert(rng.usize(..=items.len()), format!("g{} BIGINT AS (n * 2) {kind}", &kind[..1]));
            }
        }
        if !keyless {
            let handles = ["PRIMARY KEY (k)", "PRIMARY KEY (k)", "PRIMARY KEY (k, n)", "UNIQUE KEY handle (k)"];
            items.push(handles[rng.usize(..4)].into());
        }
        let secondary = ["UNIQUE KEY one (u)", "UNIQUE KEY pair (n, u)", "UNIQUE KEY prefix (u(5))", "KEY plain (n)"];
        items.extend(secondary.get(rng.usize(if keyless { 3..7 } else { 0..7 })).map(|&index| index.into()));
        let table = Table::new(SCHEMA, name, id, &items.join(", "));
        Self { table, key, extras, partitions: None, rows: Vec::new() }
    }

    /// A partitioned table or, without `partitions`, one that fits its first partition.
    pub(super) fn for_exchange(name: &str, id: i64, partitions: Option<[i64; 2]>) -> Self {
        let table = Table::new(SCHEMA, name, id, &format!("k INT PRIMARY KEY, {COMMON}"));
        let key = if partitions.is_some() { Key::Partitioned } else { Key::Int };
        Self { table, key, extras: Vec::new(), partitions, rows: Vec::new() }
    }

    pub(super) fn create_sql(&self) -> String {
        let partitioning = self.partitions.map(|_| {
            format!(
                " PARTITION BY RANGE (k) (PARTITION p0 VALUES LESS THAN ({PARTITION_BOUND}), \
                 PARTITION p1 VALUES LESS THAN MAXVALUE)"
            )
        });
        self.table.create_table_sql() + &partitioning.unwrap_or_default()
    }

    /// `IGNORE` lets a statement that meets a duplicate do the rest of its work.
    pub(super) fn insert(&self, count: usize, shape: &Shape, rng: &mut Rng) -> String {
        let names: String = self.extras.iter().map(|(name, _)| format!(", {}", quote_name(name))).collect();
        let mut rows = Vec::new();
        while rows.len() < count {
            let extras: String = self.extras.iter().map(|extra| format!(", {}", nullable(extra.1, rng))).collect();
            let row = format!("({}, {}, {}{extras})", self.any_key(shape, rng), rng.u8(..4), unique_text(shape, rng));
            // In a table without a key, the copy makes two equal rows.
            rows.extend(std::iter::repeat_n(row, 1 + usize::from(rng.u8(..8) == 0)));
        }
        format!("INSERT IGNORE INTO {} (k, n, u{names}) VALUES {}", self.table.sql_name(), rows.join(", "))
    }

    pub(super) fn random_dml(&self, shape: &Shape, rng: &mut Rng) -> String {
        let (name, many) = (self.table.sql_name(), rng.usize(1..=shape.keys.div_ceil(4)));
        let some = (0..many).map(|_| self.any_key(shape, rng)).collect::<Vec<_>>().join(", ");
        let (a, b) = (self.any_key(shape, rng), self.any_key(shape, rng));
        let set = |what: &str, key: &str| format!("UPDATE IGNORE {name} SET {what} WHERE k IN ({key})");
        match rng.u8(..14) {
            0..=2 => self.insert(many, shape, rng),
            3 => self.insert(many, shape, rng).replacen("INSERT IGNORE", "REPLACE", 1),
            4 => format!("DELETE FROM {name} WHERE k IN ({some}) LIMIT {}", rng.usize(1..=many)),
            5 => set(&format!("k = {a}"), &b),
            // The same key in another spelling.
            6 => set(&format!("k = {a}"), &a),
            7 => {
                let spare = self.key.literal(shape.keys + 2, rng);
                let moves = [(&spare, &a), (&a, &b), (&b, &spare)];
                moves.map(|(to, from)| set(&format!("k = {to}"), from)).join("; ")
            }
            8 => {
                let read = |key| format!("(SELECT MAX(u) FROM {name} WHERE k = {key})");
                let remember = format!("SET @a = {}, @b = {}", read(&a), read(&b));
                [remember, set("u = NULL", &a), set("u = @a", &b), set("u = @b", &a)].join("; ")
            }
            9 => set(&format!("u = {}", unique_text(shape, rng)), &a),
            10 | 11 if !self.extras.is_empty() => {
                let (column, values) = &self.extras[rng.usize(..self.extras.len())];
                set(&format!("{} = {}", quote_name(column), nullable(*values, rng)), &some)
            }
            _ => set("n = n + 1", &some),
        }
    }

    fn any_key(&self, shape: &Shape, rng: &mut Rng) -> String {
        self.key.literal(rng.usize(..shape.keys), rng)
    }

    /// After a DDL: reads the definition and the rows anew, and logs nothing.
    pub(super) fn refresh(&mut self, db: &mut Db) {
        self.table = Table::describe(db, SCHEMA, self.table.name(), self.table.id());
        self.rows = self.read(db);
    }

    /// What has changed since the rows were last read.
    pub(super) fn net_changes(&mut self, db: &mut Db) -> Vec<NetChange> {
        let now = self.read(db);
        let mut gain = BTreeMap::<&Stored, isize>::new();
        self.rows.iter().for_each(|row| *gain.entry(row).or_default() -= 1);
        now.iter().for_each(|row| *gain.entry(row).or_default() += 1);
        let tables =
            self.partitions.map_or(vec![self.table.clone()], |ids| ids.map(|id| self.table.partition(id)).into());
        let mut changes: Vec<_> =
            tables.into_iter().map(|table| NetChange { table, removed: Vec::new(), added: Vec::new() }).collect();
        for (row, gain) in gain.into_iter().filter(|&(_, gain)| gain != 0) {
            let image = self.image(row);
            let second = self.partitions.is_some() && matches!(image[0], Value::Int(k) if k >= PARTITION_BOUND as i128);
            let change = &mut changes[usize::from(second)];
            let side = if gain < 0 { &mut change.removed } else { &mut change.added };
            side.extend(std::iter::repeat_n(image, gain.unsigned_abs()));
        }
        self.rows = now;
        changes
    }

    fn read(&self, db: &mut Db) -> Vec<Stored> {
        let select = self.table.stored_columns().map(|column| {
            let name = quote_name(&column.name);
            match column {
                _ if column.logs_floats() => format!("CAST({name} AS DOUBLE)"),
                _ if column.logs_unsigned() => format!("CAST({name} AS UNSIGNED)"),
                _ => name,
            }
        });
        db.rows(&format!("SELECT {} FROM {}", select.collect::<Vec<_>>().join(", "), self.table.sql_name()))
    }

    fn image(&self, row: &Stored) -> Vec<Value> {
        let text = |bytes| str::from_utf8(bytes).expect("a number is ASCII");
        let cells = self.table.stored_columns().zip(row).map(|(column, cell)| match cell {
            None => Value::Null,
            Some(bytes) if column.logs_integers() => Value::Int(text(bytes).parse().expect("an integer")),
            Some(bytes) if column.logs_floats() => Value::Float(text(bytes).parse().expect("a float")),
            Some(bytes) => Value::Bytes(bytes.clone()),
        });
        cells.collect()
    }
}

fn nullable(values: Values, rng: &mut Rng) -> String {
    if rng.u8(..6) == 0 { "NULL".into() } else { values.literal(rng) }
}

fn unique_text(shape: &Shape, rng: &mut Rng) -> String {
    let (n, word) = (rng.usize(..shape.keys * 2), ["anna", "ANNA", "änna", "anna "][rng.usize(..4)]);
    if rng.u8(..6) == 0 { "NULL".into() } else { format!("'{n}{word}'") }
}
