//! A random mistake, undone under kills while random writes go on, and judged cell by cell by a model of the rule.
//!
//! Every value is written only once, so the model need not know whether a write came before the undo or after it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fastrand::Rng;
use redoubt_kit::log::{Generation, Log, Table, ts};
use redoubt_kit::{Db, Invocation, row, scratch_dir};

use super::conflicts;
use super::history::changes;
use crate::backups::{Site, numbers, on_each};
use crate::redoubt;
use crate::stage::session;

const DEFINITION: &str = "id INT PRIMARY KEY, a INT, b INT, c INT";
const COLUMNS: [&str; 3] = ["a", "b", "c"];
const ROWS: i64 = 600;

type Rows = BTreeMap<i64, [i64; 3]>;

struct Model {
    db: Db,
    rng: Rng,
    next_value: i64,
    /// What has been done since the mistake.
    written: BTreeMap<(i64, usize), i64>,
    deleted: BTreeSet<i64>,
    inserted: Rows,
}

impl Model {
    fn rows(&mut self) -> Rows {
        let numbers = |row: Vec<String>| Vec::from_iter(row.iter().map(|text| text.parse::<i64>().unwrap()));
        self.db
            .texts("SELECT * FROM cells")
            .into_iter()
            .map(numbers)
            .map(|row| (row[0], [row[1], row[2], row[3]]))
            .collect()
    }

    fn changes(&mut self, sql: &str) -> bool {
        self.db.exec(sql);
        self.db.lines("SELECT ROW_COUNT()") == ["1"]
    }

    /// It deletes no row that the undo may bring back a second time.
    fn write(&mut self, [before, after]: [&Rows; 2]) {
        let (id, column, value) = (self.rng.i64(0..ROWS + 60), self.rng.usize(..3), self.next_value);
        self.next_value += 1;
        match self.rng.u8(..10) {
            0 if after.contains_key(&id) && self.changes(&format!("DELETE FROM cells WHERE id = {id}")) => {
                self.deleted.insert(id);
            }
            1 if before.contains_key(&id) && !after.contains_key(&id) => {
                let is_new =
                    self.changes(&format!("INSERT IGNORE INTO cells VALUES ({id}, {value}, {value}, {value})"));
                self.inserted.extend(is_new.then_some((id, [value; 3])));
            }
            _ if self.changes(&format!("UPDATE cells SET {} = {value} WHERE id = {id}", COLUMNS[column])) => {
                self.written.insert((id, column), value);
            }
            _ => {}
        }
    }

    fn mistake(&mut self) -> String {
        let (column, [updated, deleted]) = (self.rng.usize(..3), [(); 2].map(|()| self.rng.u8(2..6)));
        let [first, second] = [column, (column + 1) % 3].map(|at| COLUMNS[at]);
        format!(
            "BEGIN; UPDATE cells SET {first} = -1; UPDATE cells SET {second} = -2 WHERE id % {updated} = 0; \
             DELETE FROM cells WHERE id % {deleted} = 1; INSERT INTO cells SELECT {ROWS} + n, -3, -3, -3 FROM {}; COMMIT",
            numbers(50)
        )
    }

    /// The rows and the conflicts that the rule leaves.
    fn expected(&self, [before, after]: [&Rows; 2]) -> (Rows, Vec<String>) {
        let (mut rows, mut conflicts) = (Rows::new(), Vec::new());
        for &id in BTreeSet::from_iter(before.keys().chain(after.keys())) {
            let (old, new) = (before.get(&id), after.get(&id));
            let is_later = |at: &usize| {
                self.written.contains_key(&(id, *at)) && old.zip(new).is_none_or(|(old, new)| old[*at] != new[*at])
            };
            let later = String::from_iter((0..3).filter(is_later).map(|at| format!(" {}", COLUMNS[at])));
            let reason = match (old, new) {
                (Some(_), _) if self.deleted.contains(&id) => "deleted since".to_owned(),
                _ if self.deleted.contains(&id) || later.is_empty() && !self.inserted.contains_key(&id) => {
                    String::new()
                }
                (_, None) => "its key has been taken since".to_owned(),
                _ => format!("changed since{later}"),
            };
            conflicts.extend((!reason.is_empty()).then(|| format!("cells id = {id}: {reason}")));
            let base = self
                .inserted
                .get(&id)
                .or(old)
                .or(new.filter(|_| !later.is_empty()))
                .filter(|_| !self.deleted.contains(&id));
            rows.extend(base.map(|base| (id, [0, 1, 2].map(|at| *self.written.get(&(id, at)).unwrap_or(&base[at])))));
        }
        conflicts.sort();
        (rows, conflicts)
    }
}

/// `undo` gives the command for a mistake that has led from the first rows to the second.
fn play(site: &mut Site, seed: u64, undo: impl Fn(&mut Site, &str, [&Rows; 2]) -> Invocation) {
    eprintln!("seed {seed}");
    site.write(&["DROP TABLE IF EXISTS cells", &format!("CREATE TABLE cells ({DEFINITION})")]);
    site.write(&[&format!("INSERT INTO cells SELECT n, n, n + 1000, n + 2000 FROM {}", numbers(ROWS as u32))]);
    let (written, deleted, inserted) = Default::default();
    let mut model =
        Model { db: session(&site.source), rng: Rng::with_seed(seed), next_value: 10_000, written, deleted, inserted };
    (0..30).for_each(|_| model.write([&Rows::new(); 2]));
    model.written.clear();
    let (before, gtid) = (model.rows(), site.write(&[&model.mistake()]));
    let states = [&before, &model.rows()];
    (0..60).for_each(|_| model.write(states));
    let mut kills_between = 0;
    for _ in 0..3 {
        let left = |model: &mut Model| model.db.number("SELECT COUNT(*) FROM cells WHERE LEAST(a, b, c) < 0");
        let mut running = undo(site, &gtid, states).args(["--execute", "--max-rows-per-second", "400"]).spawn();
        let (goal, began) = (left(&mut model).saturating_sub(model.rng.u64(40..90)), Instant::now());
        while running.is_running() && left(&mut model) > goal && began.elapsed() < Duration::from_secs(60) {
            model.write(states);
            std::thread::sleep(Duration::from_millis(5));
        }
        kills_between += u32::from(running.is_running());
        running.kill();
    }
    let output = undo(site, &gtid, states).args(["--execute", "--json"]).run();
    let (rows, listed) = model.expected(states);
    assert_eq!(model.rows(), rows);
    assert_eq!((conflicts(&output), output.status.code()), (listed, Some(1)));
    assert!(kills_between > 0);
}

#[test]
fn a_mistake_in_a_binlog_is_undone_through_kills_amid_writes() {
    on_each("DO 0", |site| (0..2).for_each(|seed| play(site, seed, |site, gtid, _| site.undo(&[gtid]))));
}

#[test]
fn a_mistake_in_a_redo_log_is_undone_through_kills_amid_writes() {
    on_each("DO 0", |site| {
        let (dir, table, mistake) = (scratch_dir(), Table::new("shop", "cells", 104, DEFINITION), ts(2000).to_string());
        let storage = format!("file://{}/log", dir.path().display());
        play(site, 7, |site, _, [before, after]| {
            if !dir.path().join("log").exists() {
                let (mut log, image) =
                    (Log::create(dir.path().join("log"), Generation::V2), |id: i64, [a, b, c]: [i64; 3]| {
                        row![id, a, b, c]
                    });
                before.iter().for_each(|(&id, &cells)| log.insert(ts(1000), &table, &image(id, cells)));
                for &id in BTreeSet::from_iter(before.keys().chain(after.keys())).into_iter().rev() {
                    match [before, after].map(|rows| rows.get(&id).map(|&cells| image(id, cells))) {
                        [Some(old), Some(new)] => log.update(ts(2000), &table, &old, &new),
                        [Some(old), None] => log.delete(ts(2000), &table, &old),
                        [None, new] => log.insert(ts(2000), &table, &new.unwrap()),
                    }
                }
                log.finish(ts(0), ts(3000));
            }
            redoubt().command([
                "undo",
                "--storage",
                &storage,
                "--sink-uri",
                &site.source.uri_with(""),
                "--transaction",
                &mistake,
            ])
        });
        let listed = changes(
            &redoubt()
                .command(["history", "--storage", &storage, "--table", "shop.cells", "--key", "1", "--json"])
                .run(),
        );
        assert!(
            listed.len() == 2 && listed[0].starts_with("INSERT cells id=1 a=") && listed[1].starts_with("DELETE"),
            "{listed:?}"
        );
    });
}
