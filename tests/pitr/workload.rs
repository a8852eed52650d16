//! A seeded random workload for a real source, with every kind of change that a recovery treats in its own way.

use fastrand::Rng;
use redoubt_kit::source::Source;
use redoubt_kit::{Db, Flavour};

use crate::columns::{self, Column, LAX, both};
use crate::stage::session;

const FIXED: &str = "CREATE TABLE beats (id INT AUTO_INCREMENT PRIMARY KEY);
     CREATE TABLE parent (id INT PRIMARY KEY, n INT);
     CREATE TABLE child (id INT PRIMARY KEY, parent INT, KEY by_parent (parent),
       CONSTRAINT of_parent FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE CASCADE);
     CREATE TABLE toy (id INT PRIMARY KEY, child INT, KEY by_child (child),
       CONSTRAINT of_child FOREIGN KEY (child) REFERENCES child (id) ON DELETE SET NULL);
     CREATE TABLE stock (id INT PRIMARY KEY, n INT); CREATE TABLE audit (id INT AUTO_INCREMENT PRIMARY KEY, n INT);
     CREATE TABLE transfers (id INT PRIMARY KEY);
     CREATE TRIGGER restocked AFTER UPDATE ON stock FOR EACH ROW INSERT INTO audit (n) VALUES (NEW.n);
     CREATE TABLE account (id INT PRIMARY KEY, n INT CHECK (n < 900), twice INT AS (n * 2) STORED);
     CREATE TABLE journal (account INT, n INT); CREATE VIEW rich AS SELECT id, n FROM account WHERE n > 2;
     CREATE FUNCTION balance() RETURNS INT READS SQL DATA RETURN (SELECT COALESCE(SUM(n), 0) % 7 FROM account);
     CREATE TRIGGER booked AFTER UPDATE ON account FOR EACH ROW INSERT INTO journal VALUES (NEW.id, balance());
     CREATE TABLE queue (id INT AUTO_INCREMENT PRIMARY KEY, n INT);
     CREATE TABLE visit (id INT PRIMARY KEY, seen TIMESTAMP NULL, day DATE AS (DATE(seen)) STORED);
     CREATE TABLE note (id INT, n INT) ENGINE = MyISAM; CREATE TABLE tally (id INT PRIMARY KEY, n INT) ENGINE = MyISAM;
     CREATE EVENT tidy ON SCHEDULE EVERY 1 YEAR STARTS '2037-01-01' DO DELETE FROM queue";
const OF_MARIADB: &str = "CREATE TABLE price (id INT PRIMARY KEY, n INT) WITH SYSTEM VERSIONING;
     CREATE TABLE booking (room INT, arrive DATE, depart DATE, PERIOD FOR stay (arrive, depart), PRIMARY KEY (room, stay WITHOUT OVERLAPS))";

/// A dump rounds FLOATs and loses invalid dates and the types inside JSON, so the tables in it have only these.
const DUMPABLE: &[Column] = &[
    both("BIGINT UNSIGNED", "18446744073709551615|0|7"),
    both("DECIMAL(20,4)", "-0.0001|1234567890123456.7891"),
    both("DATETIME(6)", "'2026-03-29 02:30:00.5'|'1000-01-01'"),
    both("VARCHAR(20)", r"'😀'|'a\\\'b'|''"),
    both("BLOB", "X'00ff'|REPEAT('x', 900)"),
];

/// The definition of `id`, and of `seat`.
const KEYS: [(&str, &str); 4] = [
    ("INT PRIMARY KEY", "INT UNIQUE"),
    ("VARCHAR(9) CHARACTER SET latin1 PRIMARY KEY", "INT UNIQUE"),
    ("INT NOT NULL UNIQUE", "INT"),
    ("INT", "INT"),
];

/// A random statement may break a unique or a foreign key.
const EXPECTED_ERRORS: [u16; 3] = [1062, 1451, 1452];
const IDS: u32 = 24;

#[derive(Clone)]
struct Table {
    name: String,
    columns: Vec<(String, Column)>,
}

pub struct Workload {
    rng: Rng,
    flavour: Flavour,
    db: Db,
    /// The session for XA transactions, and the one that it has prepared.
    xa: (Db, Option<u32>),
    tables: Vec<Table>,
    types: Vec<Column>,
    names: u32,
    second_trigger: bool,
}

impl Workload {
    /// Creates the schema `shop`.
    pub fn new(source: &Source, seed: u64) -> Self {
        source.exec("CREATE DATABASE shop");
        // MySQL keeps the semicolon that ends a program in a batch, and then its own dump cannot be restored.
        FIXED.split(';').for_each(|statement| source.exec(&format!("USE shop; {statement}")));
        let (rng, flavour, types) = (Rng::with_seed(seed), source.flavour(), DUMPABLE.to_vec());
        if flavour == Flavour::MariaDb {
            session(source).exec(OF_MARIADB);
        }
        let (db, xa) = (lax_session(source), (session(source), None));
        let mut workload = Self { rng, flavour, db, xa, tables: Vec::new(), types, names: 0, second_trigger: false };
        (0..KEYS.len()).for_each(|key| workload.create_table(key));
        workload
    }

    /// From now on new columns may have any type.
    pub fn use_all_types(&mut self) {
        let all = [columns::NUMBERS, columns::TIMES, columns::STRINGS, columns::DOCUMENTS];
        self.types = columns::of(self.flavour, &all.concat());
        if self.flavour == Flavour::MySql && !self.db.lines("SELECT @@version")[0].starts_with("8.") {
            self.types.extend([both("VECTOR(3)", "TO_VECTOR('[0.1, -3e38, 0]')|TO_VECTOR('[1]')"); 8]);
        }
    }

    /// Goes on at another server. No XA transaction may be open.
    pub fn move_to(&mut self, source: &Source) {
        (self.db, self.xa.0) = (lax_session(source), session(source));
    }

    /// A transaction that is sure to be logged.
    pub fn beat(&mut self) {
        self.db.exec("INSERT INTO beats () VALUES ()");
    }

    /// Anything at all.
    pub fn step(&mut self) {
        match self.rng.u8(..52) {
            0..4 => self.ddl(),
            4..6 if self.xa.1.is_none() => self.prepare_xa(),
            4..6 => self.decide_xa(),
            6 => self.db.exec("FLUSH BINARY LOGS"),
            7..19 => self.lone_change(),
            _ => self.transaction(),
        }
    }

    /// A transaction on rows alone, which a dump can run beside.
    pub fn transaction(&mut self) {
        let image = self.pick(&["FULL", "FULL", "FULL", "FULL", "FULL", "FULL", "MINIMAL", "NOBLOB"]);
        let packing = match self.flavour {
            Flavour::MySql => "binlog_transaction_compression",
            _ => "GLOBAL log_bin_compress_min_len = 10, log_bin_compress",
        };
        let packed = self.rng.u8(..4) == 0;
        let format = self.pick(&["ROW", "ROW", "MIXED"]);
        self.db.exec(&format!(
            "SET binlog_format = {format}, binlog_row_image = {image}; SET {packing} = {packed}; BEGIN"
        ));
        self.changes();
        if self.rng.u8(..5) == 0 {
            self.db.exec("SAVEPOINT half");
            self.changes();
            self.db.exec("ROLLBACK TO half");
            self.changes();
        }
        let end = if self.rng.u8(..12) == 0 { "ROLLBACK" } else { "COMMIT" };
        self.db.exec(end);
    }

    /// What cannot be part of a transaction, or of a dump's snapshot. It is logged as the last transaction was.
    fn lone_change(&mut self) {
        let (a, b) = (self.rng.u32(..8), self.rng.u32(..8));
        let is_mariadb = self.flavour == Flavour::MariaDb;
        let sql = match self.rng.u8(..10) {
            0..2 => format!("INSERT INTO note VALUES ({a}, {b}), ({b}, balance())"),
            2 => format!("UPDATE note SET n = n + 1 WHERE id = {a}; DELETE FROM note WHERE id = {b}"),
            3 => format!("INSERT INTO tally VALUES ({a}, 1) ON DUPLICATE KEY UPDATE n = n + 1"),
            4 => format!(
                "SET time_zone = '{}'; REPLACE INTO visit (id, seen) VALUES ({a}, '2026-01-01 1{b}:00:00'); SET time_zone = '+00:00'",
                self.pick(&["+13:00", "-12:00"])
            ),
            5 => format!(
                "CREATE TEMPORARY TABLE chosen (id INT PRIMARY KEY); INSERT INTO chosen SELECT id FROM account WHERE id <= {a};
                 UPDATE account JOIN chosen USING (id) SET n = n % 50 + 1; DROP TEMPORARY TABLE chosen"
            ),
            6 if is_mariadb => format!("INSERT INTO price VALUES ({a}, {b}) ON DUPLICATE KEY UPDATE n = n + 1; DELETE FROM price WHERE id = {b}"),
            7 if is_mariadb => format!("INSERT INTO booking VALUES ({a} % 2, '2026-01-1{a}', '2026-01-2{b}')"),
            8 if is_mariadb => format!("DELETE FROM booking FOR PORTION OF stay FROM '2026-01-1{a}' TO '2026-01-2{b}'"),
            _ => format!("INSERT INTO queue (n) VALUES ({a}), ({b}); DELETE FROM queue WHERE n = {b}"),
        };
        self.try_to(&sql);
    }

    fn try_to(&mut self, sql: &str) {
        match self.db.try_rows(sql) {
            Err(mysql_async::Error::Server(error)) if EXPECTED_ERRORS.contains(&error.code) => {}
            Err(error) => panic!("{error}\nin: {sql}"),
            Ok(_) => {}
        }
    }

    fn prepare_xa(&mut self) {
        let id = self.fresh();
        let work = format!("INSERT INTO transfers VALUES ({id})");
        self.xa.0.exec(&format!("XA START 'x{id}'; {work}; XA END 'x{id}'; XA PREPARE 'x{id}'"));
        self.xa.1 = Some(id);
    }

    pub fn decide_xa(&mut self) {
        if let Some(id) = self.xa.1.take() {
            let decision = self.pick(&["COMMIT", "COMMIT", "ROLLBACK"]);
            self.xa.0.exec(&format!("XA {decision} 'x{id}'"));
        }
    }

    fn changes(&mut self) {
        for _ in 0..self.rng.u8(1..5) {
            let statements = if self.rng.u8(..3) == 0 { vec![self.related_change()] } else { self.table_change() };
            statements.iter().for_each(|sql| self.try_to(sql));
        }
    }

    fn related_change(&mut self) -> String {
        let (a, b) = (self.rng.u32(..8), self.rng.u32(..8));
        match self.rng.u8(..15) {
            0..2 => format!("INSERT INTO parent VALUES ({a}, {b}) ON DUPLICATE KEY UPDATE n = n + 1"),
            2..5 => format!("INSERT INTO child VALUES ({a}, {b})"),
            5..7 => format!("REPLACE INTO toy VALUES ({a}, {b})"),
            7 => format!("UPDATE parent SET id = {b} WHERE id = {a}"),
            8 => format!("DELETE FROM parent WHERE id = {a}"),
            9..11 => format!("INSERT INTO account (id, n) VALUES ({a}, {b}) ON DUPLICATE KEY UPDATE n = n % 50 + 1"),
            11 => format!("UPDATE rich SET n = balance() WHERE id = {a}"),
            _ => format!("INSERT INTO stock VALUES ({a}, {b}) ON DUPLICATE KEY UPDATE n = n + 1"),
        }
    }

    fn table_change(&mut self) -> Vec<String> {
        let Table { name, columns } = self.rng.choice(&self.tables).unwrap().clone();
        let (a, b) = (self.rng.u32(..IDS), self.rng.u32(..IDS));
        let rng = &mut self.rng;
        let mut assignments = |share: u8| {
            let mut assignment = |(name, column): &(String, Column)| {
                (rng.u8(..4) < share).then(|| format!(", {name} = {}", column.nth(rng.usize(..1000))))
            };
            columns.iter().filter_map(&mut assignment).collect::<String>()
        };
        let (most, some) = (assignments(3), assignments(1));
        match self.rng.u8(..12) {
            0..4 => vec![format!("INSERT INTO {name} SET id = '{a}', seat = {b} {most}")],
            4 => vec![format!("REPLACE INTO {name} SET id = '{a}', seat = {b} {most}")],
            5..7 => vec![format!("UPDATE {name} SET n = n + 1 {some} WHERE seat BETWEEN {a} AND {a} + 5")],
            7 => vec![format!("UPDATE {name} SET id = '{b}' WHERE id = '{a}'")],
            8 => vec![format!("UPDATE {name} SET n = n + 1")],
            9 => [(a, 99), (b, a), (99, b)]
                .map(|(from, to)| format!("UPDATE {name} SET seat = {to} WHERE seat = {from}"))
                .to_vec(),
            _ => vec![format!("DELETE FROM {name} WHERE id = '{a}' LIMIT 1")],
        }
    }

    fn ddl(&mut self) {
        let (at, other) = (self.rng.usize(..self.tables.len()), self.rng.usize(..self.tables.len()));
        let Table { name, columns } = self.tables[at].clone();
        let sql = match self.rng.u8(..12) {
            0..4 if columns.len() < 10 => {
                let (column, definition) = self.new_column();
                self.tables[at].columns.push(column);
                format!("ALTER TABLE {name} ADD {definition} {}", self.pick(&["", "FIRST", "AFTER id"]))
            }
            0..5 if !columns.is_empty() => {
                let (gone, _) = self.tables[at].columns.remove(self.rng.usize(..columns.len()));
                format!("ALTER TABLE {name} DROP {gone}")
            }
            5 => format!("ALTER TABLE {name} MODIFY n {} DEFAULT 0", self.pick(&["INT", "BIGINT UNSIGNED", "DOUBLE"])),
            6 => format!("TRUNCATE {name}"),
            7 if at != other => {
                let second = std::mem::replace(&mut self.tables[other].name, name.clone());
                self.tables[at].name = second.clone();
                format!("RENAME TABLE {name} TO swap, {second} TO {name}, swap TO {second}")
            }
            8 if self.tables.len() < 7 => {
                let copy = format!("t{}", self.fresh());
                self.tables.push(Table { name: copy.clone(), columns: Vec::new() });
                format!("CREATE TABLE {copy} SELECT id, seat, n FROM {name}")
            }
            9 => {
                self.second_trigger ^= true;
                let create = "CREATE TRIGGER raised BEFORE INSERT ON stock FOR EACH ROW SET NEW.n = NEW.n + 100";
                (if self.second_trigger { create } else { "DROP TRIGGER raised" }).into()
            }
            _ => {
                let key = self.rng.usize(..KEYS.len());
                self.create_table(key);
                format!("DROP TABLE {}", self.tables.swap_remove(at).name)
            }
        };
        self.db.exec(&sql);
    }

    fn create_table(&mut self, key: usize) {
        let (name, (id, seat)) = (format!("t{}", self.fresh()), KEYS[key]);
        let (columns, definitions): (_, Vec<_>) = (0..self.rng.u8(2..8)).map(|_| self.new_column()).unzip();
        self.db
            .exec(&format!("CREATE TABLE {name} (id {id}, seat {seat}, n INT DEFAULT 0, {})", definitions.join(", ")));
        self.tables.push(Table { name, columns });
    }

    fn new_column(&mut self) -> ((String, Column), String) {
        let (name, column) = (format!("c{}", self.fresh()), *self.rng.choice(&self.types).unwrap());
        let definition = format!("{name} {} NULL", column.sql_type);
        ((name, column), definition)
    }

    fn fresh(&mut self) -> u32 {
        self.names += 1;
        self.names
    }

    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.rng.usize(..choices.len())]
    }
}

fn lax_session(source: &Source) -> Db {
    let mut db = session(source);
    db.exec(LAX);
    db
}
