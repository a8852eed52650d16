//! A lending library as SQL: text and composite keys, unique indexes, hot rows, and about twelve changes a transaction.
//! Its shapes are the ways in which servers define and log such a schema.

use std::fmt::Write;

use fastrand::Rng;
use redoubt_kit::source::Source;

use crate::history::Workload;

const ROWS_PER_INSERT: u64 = 2000;
const TRANSACTIONS_PER_PACKET: u64 = 100;
const BOOKS_PER_LOAN: u64 = 4;

pub struct Library {
    shape: Workload,
    /// In the dump, which has a quarter as many readers and books.
    loans: u64,
    /// Once the loans have been made, the state of `rng` before that.
    lent_from: Option<Rng>,
    rng: Rng,
}

impl Library {
    pub fn new(shape: Workload, loans: u64) -> Self {
        Self { shape, loans: loans.max(400), lent_from: None, rng: Rng::with_seed(1) }
    }

    fn text(&mut self, length: usize) -> String {
        std::iter::repeat_with(|| self.rng.alphanumeric()).take(length).collect()
    }

    fn loan(&mut self, id: u64, reader: u64) -> String {
        format!("({id}, {reader}, '{}', 'open', '2026-06-01' + INTERVAL {id} SECOND)", self.text(24))
    }

    /// A few books are lent far more often than the rest.
    fn books(&mut self) -> [String; BOOKS_PER_LOAN as usize] {
        let shelf = self.loans / 4 / BOOKS_PER_LOAN;
        std::array::from_fn(|at| {
            format!("ISBN-{:09}", at as u64 * shelf + (self.rng.f64().powi(3) * shelf as f64) as u64)
        })
    }

    fn items(loan: u64, books: &[String]) -> String {
        Vec::from_iter(books.iter().zip(0..).map(|(isbn, at)| format!("({loan}, {at}, '{isbn}', 0.{at}5)"))).join(",")
    }

    pub fn create(&mut self, source: &Source) {
        let only = |shape, text| if self.shape == shape { text } else { "" };
        let mut db = source.connect();
        db.exec(&format!(
            "USE sbtest;
             CREATE TABLE readers (id BIGINT PRIMARY KEY, card CHAR(20) NOT NULL UNIQUE, name VARCHAR(60), borrowed INT NOT NULL);
             CREATE TABLE books (isbn VARCHAR(20) PRIMARY KEY, lent INT NOT NULL, blurb VARCHAR(200));
             CREATE TABLE loans (id BIGINT AUTO_INCREMENT PRIMARY KEY, reader BIGINT NOT NULL, slip CHAR(24) NOT NULL UNIQUE,
               state ENUM('open', 'due', 'back') NOT NULL, began DATETIME NOT NULL, KEY (reader) {});
             CREATE TABLE items (loan BIGINT, at INT, isbn VARCHAR(20) NOT NULL, fee DECIMAL(6,2), PRIMARY KEY (loan, at), KEY (isbn) {});
             CREATE TABLE scans (id BIGINT NOT NULL {}, reader BIGINT NOT NULL, desk VARCHAR(40))",
            only(Workload::Cascades, ", FOREIGN KEY (reader) REFERENCES readers (id)"),
            only(Workload::Cascades, ", FOREIGN KEY (loan) REFERENCES loans (id) ON DELETE CASCADE, FOREIGN KEY (isbn) REFERENCES books (isbn)"),
            if self.shape == Workload::Keyless { "" } else { "PRIMARY KEY" },
        ));
        for (table, count) in
            [("readers", self.loans / 4), ("books", self.loans / 4), ("loans", self.loans), ("items", self.loans)]
        {
            for first in (0..count).step_by(ROWS_PER_INSERT as usize) {
                let rows = (first..count.min(first + ROWS_PER_INSERT)).map(|n| match table {
                    "readers" => format!("({n}, '{}', '{}', 0)", self.text(20), self.text(30)),
                    "books" => format!("('ISBN-{n:09}', 0, '{}')", self.text(180)),
                    "loans" => self.loan(n + 1, n * 7 % (self.loans / 4)),
                    _ => Self::items(n + 1, &self.books()),
                });
                db.exec(&format!("INSERT INTO {table} VALUES {}", Vec::from_iter(rows).join(",")));
            }
        }
        for table in ["readers", "books", "loans", "items", "scans"].iter().filter(|_| self.shape == Workload::Triggers)
        {
            db.exec(&format!("CREATE TRIGGER {table}_seen AFTER UPDATE ON {table} FOR EACH ROW SET @seen = 1"));
        }
    }

    /// Returns about how many rows each transaction changes. A second call changes the very keys of the first again.
    pub fn lend(&mut self, source: &Source, transactions: u64) -> u64 {
        let mut db = source.connect();
        db.exec(match self.shape {
            Workload::Minimal => "USE sbtest; SET binlog_row_image = MINIMAL",
            Workload::Mixed => "USE sbtest; SET binlog_format = MIXED",
            _ => "USE sbtest",
        });
        let (last, is_again) = (self.loans, self.lent_from.is_some());
        self.rng = self.lent_from.get_or_insert(self.rng.clone()).clone();
        for first in (0..transactions).step_by(TRANSACTIONS_PER_PACKET as usize) {
            let ids = (first..transactions.min(first + TRANSACTIONS_PER_PACKET)).map(|n| last + n + 1);
            db.exec(&Vec::from_iter(ids).into_iter().map(|id| self.transaction(id, is_again)).collect::<String>());
        }
        2 * BOOKS_PER_LOAN + 4
    }

    /// One in fifty also strikes out a loan.
    fn transaction(&mut self, id: u64, is_again: bool) -> String {
        let (reader, books) = (self.rng.u64(..self.loans / 4), self.books());
        let (loan, items, desk) = (self.loan(id, reader), Self::items(id, &books), self.text(20));
        let mut sql = match is_again {
            false => format!(
                "BEGIN; INSERT INTO loans VALUES {loan}; INSERT INTO items VALUES {items};
                 INSERT INTO scans VALUES ({id}, {reader}, '{desk}');"
            ),
            true => format!(
                "BEGIN; UPDATE loans SET state = 'back' WHERE id = {id}; UPDATE items SET fee = fee + 1 WHERE loan = {id};
                 UPDATE scans SET desk = REVERSE(desk) WHERE id = {id};"
            ),
        };
        books.iter().for_each(|isbn| write!(sql, "UPDATE books SET lent = lent + 1 WHERE isbn = '{isbn}';").unwrap());
        write!(
            sql,
            "UPDATE readers SET borrowed = borrowed + 1 WHERE id = {reader}; UPDATE loans SET state = 'due' WHERE id = {id} - 100;"
        )
        .unwrap();
        if id.is_multiple_of(50) {
            let gone = self.rng.u64(1..id);
            if self.shape != Workload::Cascades {
                write!(sql, "DELETE FROM items WHERE loan = {gone};").unwrap();
            }
            write!(sql, "DELETE FROM loans WHERE id = {gone};").unwrap();
        }
        sql + "COMMIT;"
    }
}
