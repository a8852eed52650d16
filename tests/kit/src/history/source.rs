//! The source database: runs random transactions and DDLs, and notes what each did.

use fastrand::Rng;

use super::table::{Live, NetChange, random_column};
use super::{SCHEMA, SESSION, Shape};
use crate::log::{Ddl, Generation};
use crate::sql::{Db, quote_name};

/// One table's share of a transaction.
pub(super) struct Write {
    pub table: String,
    pub sql: String,
    pub keyless: bool,
    pub changes: Vec<NetChange>,
}

pub(super) enum Action {
    Transaction(Vec<Write>),
    Ddl { sql: String, records: Vec<Ddl> },
}

pub(super) struct Source<'a> {
    pub db: Db,
    pub rng: Rng,
    pub generation: Generation,
    /// The statements that made the first tables.
    pub setup: String,
    shape: &'a Shape,
    /// If there is a pair of tables to exchange, it comes first, and is never altered.
    tables: Vec<Live>,
    fixed: usize,
    last_id: i64,
}

impl<'a> Source<'a> {
    pub(super) fn create(db: Db, mut rng: Rng, shape: &'a Shape) -> Self {
        let generation = Generation::ALL[rng.usize(..4)];
        let setup = format!("CREATE DATABASE {SCHEMA} CHARACTER SET utf8mb4 COLLATE utf8mb4_bin");
        let mut source = Self { db, rng, generation, setup, shape, tables: Vec::new(), fixed: 0, last_id: 200 };
        if shape.ddl_share > 0.0 && source.rng.bool() {
            source.tables.push(Live::for_exchange("parted", 100, Some([101, 102])));
            source.tables.push(Live::for_exchange("staging", 103, None));
            source.fixed = 2;
        }
        for at in 0..source.rng.usize(2..5) {
            let table = source.new_table(shape.keyless && at == 0);
            source.tables.push(table);
        }
        for table in &source.tables {
            source.setup += &format!("; {}; {}", table.create_sql(), table.insert(shape.keys, shape, &mut source.rng));
        }
        source.db.exec(&format!("{SESSION}; {}", source.setup));
        source.tables.iter_mut().for_each(|table| table.refresh(&mut source.db));
        source
    }

    fn next_id(&mut self) -> i64 {
        self.last_id += 1;
        self.last_id
    }

    fn new_table(&mut self, keyless: bool) -> Live {
        let id = self.next_id();
        Live::random(&format!("t{id}"), id, keyless, self.generation, &mut self.rng)
    }

    pub(super) fn transaction(&mut self) -> Action {
        let mut order: Vec<_> = (0..self.tables.len()).collect();
        self.rng.shuffle(&mut order);
        order.truncate(self.rng.usize(1..4));
        let write = |at: usize| {
            let live = &mut self.tables[at];
            let statements = (0..self.rng.usize(1..4)).map(|_| live.random_dml(self.shape, &mut self.rng));
            let sql = statements.collect::<Vec<_>>().join("; ");
            self.db.exec(&sql);
            let keyless = live.table.handle(self.generation).is_none();
            Write { table: live.table.name().into(), sql, keyless, changes: live.net_changes(&mut self.db) }
        };
        Action::Transaction(order.into_iter().map(write).collect())
    }

    /// Tries DDLs until the server accepts one.
    pub(super) fn ddl(&mut self) -> Action {
        loop {
            let at = self.rng.usize(self.fixed..self.tables.len());
            let action = match self.rng.u8(..12) {
                0 => self.create_table(),
                1 => self.drop_table(at),
                2 => self.truncate(at),
                3 => self.rename(at),
                4 | 5 => self.swap(at),
                6 | 7 => self.exchange(),
                _ => self.alter(at),
            };
            if let Some(action) = action {
                return action;
            }
        }
    }

    fn run(&mut self, sql: String, records: Vec<Ddl>, changed: &[usize]) -> Option<Action> {
        self.db.exec(&format!("USE {SCHEMA}; {sql}"));
        changed.iter().for_each(|&at| self.tables[at].refresh(&mut self.db));
        Some(Action::Ddl { sql, records })
    }

    fn create_table(&mut self) -> Option<Action> {
        let keyless = self.shape.keyless && self.rng.u8(..4) == 0;
        let live = self.new_table(keyless);
        let record = Ddl::create_table(&live.table, &live.create_sql());
        self.tables.push(live);
        self.run(record.query.clone(), vec![record], &[self.tables.len() - 1])
    }

    fn drop_table(&mut self, at: usize) -> Option<Action> {
        let record = (self.tables.len() > self.fixed + 2).then(|| Ddl::drop_table(&self.tables.remove(at).table))?;
        self.run(record.query.clone(), vec![record], &[])
    }

    fn truncate(&mut self, at: usize) -> Option<Action> {
        let id = self.next_id();
        let table = &mut self.tables[at].table;
        let record = Ddl::truncate(table, id);
        *table = table.with_id(id);
        self.run(record.query.clone(), vec![record], &[at])
    }

    fn rename(&mut self, at: usize) -> Option<Action> {
        let name = format!("re`named {}", self.next_id());
        let from = self.tables[at].table.clone();
        self.tables[at].table = from.renamed(SCHEMA, &name);
        let records = Ddl::rename(self.generation, &[(&from, &self.tables[at].table)]);
        self.run(records[0].query.clone(), records, &[])
    }

    fn swap(&mut self, at: usize) -> Option<Action> {
        let other = self.rng.usize(self.fixed..self.tables.len());
        // The oldest writer does not log the order of the parts.
        if other == at || self.generation == Generation::V1 {
            return None;
        }
        let (a, b) = (self.tables[at].table.clone(), self.tables[other].table.clone());
        let (aside, new_a, new_b) =
            (a.renamed(SCHEMA, "aside"), a.renamed(SCHEMA, b.name()), b.renamed(SCHEMA, a.name()));
        let pairs = [(&a, &aside), (&b, &new_b), (&aside, &new_a)];
        let parts = pairs.map(|(from, to)| format!("{} TO {}", from.sql_name(), to.sql_name()));
        let records = Ddl::rename(self.generation, &pairs);
        (self.tables[at].table, self.tables[other].table) = (new_a, new_b);
        self.run(format!("RENAME TABLE {}", parts.join(", ")), records, &[])
    }

    fn exchange(&mut self) -> Option<Action> {
        let [parted, staging] = &mut self.tables[..self.fixed] else { return None };
        let first = &mut parted.partitions.as_mut()?[0];
        let record = Ddl::exchange(self.generation, &parted.table.partition(*first), "p0", &staging.table);
        staging.table = staging.table.with_id(std::mem::replace(first, staging.table.id()));
        self.run(record.query.clone(), vec![record], &[0, 1])
    }

    fn alter(&mut self, at: usize) -> Option<Action> {
        let name = format!("c{}", self.next_id());
        let (live, rng) = (&mut self.tables[at], &mut self.rng);
        let mut extras = live.extras.clone();
        let (kind, clause) = match rng.u8(..10) {
            0 | 1 => {
                let (item, extra) = random_column(name, self.generation, rng);
                extras.push(extra);
                (Ddl::ADD_COLUMN, format!("ADD COLUMN {item}{}", ["", " FIRST", " AFTER k"][rng.usize(..3)]))
            }
            2 => (Ddl::ADD_COLUMN, format!("ADD COLUMN {name} INT NOT NULL DEFAULT 7")),
            3 => (Ddl::DROP_COLUMN, format!("DROP COLUMN {}", extras.pop()?.0)),
            4 => {
                let old = std::mem::replace(&mut extras.first_mut()?.0, name.clone());
                (Ddl::MODIFY_COLUMN, format!("RENAME COLUMN {old} TO {name}"))
            }
            5 => (Ddl::MODIFY_COLUMN, "MODIFY n BIGINT NOT NULL".into()),
            // Without a name, a second run would succeed and leave a second index.
            6 => (Ddl::ADD_INDEX, "ADD INDEX (n, k)".into()),
            7 => (Ddl::ADD_INDEX, "ADD UNIQUE (u)".into()),
            8 if self.shape.keyless => (Ddl::DROP_PRIMARY_KEY, "DROP PRIMARY KEY".into()),
            _ => (Ddl::ADD_PRIMARY_KEY, "ADD PRIMARY KEY (k)".into()),
        };
        let sql = format!("ALTER TABLE {} {clause}", quote_name(live.table.name()));
        self.db.try_rows(format!("USE {SCHEMA}; {sql}")).ok()?;
        live.extras = extras;
        live.refresh(&mut self.db);
        Some(Action::Ddl { records: vec![Ddl::alter(kind, &live.table, &sql)], sql })
    }
}
