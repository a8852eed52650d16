//! The tables and transactions of each kind of workload.

use fastrand::Rng;

use super::sheet::{Cells, Sheet};
use super::{Kind, Spec};

/// A table, a key, and the key's new row or none.
pub(super) type Change = (usize, u64, Option<Cells>);

const WAREHOUSES: u64 = 100;

pub(super) fn tables(spec: &Spec, rng: &mut Rng) -> Vec<Sheet> {
    if spec.kind == Kind::Orders {
        let mut sheets = vec![
            Sheet::new(0, "warehouses", &[("id", 0), ("orders", 0), ("address", 60)], ""),
            Sheet::new(1, "items", &[("id", 0), ("in_stock", 0), ("sales", 0), ("description", 200)], ""),
            Sheet::new(
                2,
                "orders",
                &[("id", 0), ("buyer", 0), ("receipt", 32), ("number", 0)],
                ", KEY (buyer), UNIQUE KEY (receipt)",
            ),
            Sheet::new(3, "order_items", &[("id", 0), ("item", 0), ("amount", 0), ("cents", 0), ("remark", 24)], ""),
        ];
        sheets[0].rows = (0..WAREHOUSES).map(|id| (id, [id, 0, rng.u64(..), 0, 0])).collect();
        sheets[1].rows = (0..(spec.changes / 10).max(100)).map(|id| (id, [id, 100, 0, rng.u64(..), 0])).collect();
        return sheets;
    }
    let sheet = |number| {
        let columns = [("id", 0), ("k", 0), ("c", spec.text_bytes), ("pad", 60)];
        let mut sheet = Sheet::new(number, &format!("accounts{number}"), &columns, ", KEY (k)");
        if spec.kind != Kind::Inserts {
            sheet.rows = (0..rows_per_table(spec)).map(|id| (id, account(id, rng))).collect();
        }
        sheet
    };
    (0..spec.tables).map(sheet).collect()
}

fn rows_per_table(spec: &Spec) -> u64 {
    (spec.changes / spec.tables as u64).max(3)
}

fn account(id: u64, rng: &mut Rng) -> Cells {
    [id, rng.u64(..1 << 24), rng.u64(..), rng.u64(..), 0]
}

/// `count` different numbers.
fn distinct(count: usize, mut draw: impl FnMut() -> u64) -> Vec<u64> {
    let mut numbers = Vec::with_capacity(count);
    while numbers.len() < count {
        let number = draw();
        if !numbers.contains(&number) {
            numbers.push(number);
        }
    }
    numbers
}

/// Appends the next transaction, which changes no row twice.
pub(super) fn transaction(spec: &Spec, sheets: &[Sheet], rng: &mut Rng, out: &mut Vec<Change>) {
    match spec.kind {
        Kind::Inserts => out.extend((0..10).map(|_| {
            let id = rng.u64(..1 << 62);
            (rng.usize(..sheets.len()), id, Some(account(id, rng)))
        })),
        Kind::Updates | Kind::Hot => {
            let (at, all) = (rng.usize(..sheets.len()), rows_per_table(spec));
            let among = if spec.kind == Kind::Hot && rng.u8(..10) > 0 { (all / 100).max(3) } else { all };
            for (turn, id) in distinct(3, || rng.u64(..among)).into_iter().enumerate() {
                let (fresh, old) = (account(id, rng), sheets[at].rows.get(&id));
                let new = match (turn, old) {
                    (0, Some(&[_, _, c, pad, _])) => Some([id, fresh[1], c, pad, 0]),
                    (1, Some(&[_, k, _, pad, _])) => Some([id, k, fresh[2], pad, 0]),
                    (_, Some(_)) if rng.bool() => None,
                    _ => Some(fresh),
                };
                out.push((at, id, new));
            }
        }
        Kind::Orders => {
            let [warehouse, number, address, ..] = sheets[0].rows[&rng.u64(..WAREHOUSES)];
            let (order, items) = (warehouse << 32 | number, &sheets[1].rows);
            out.push((0, warehouse, Some([warehouse, number + 1, address, 0, 0])));
            out.push((2, order, Some([order, rng.u64(..1 << 20), rng.u64(..), number, 0])));
            for (line, item) in (order << 4..).zip(distinct(10, || (items.len() as f64 * rng.f64().powi(2)) as u64)) {
                let [_, _, sales, description, _] = items[&item];
                out.push((1, item, Some([item, rng.u64(..100), sales + 1, description, 0])));
                out.push((3, line, Some([line, item, 5, rng.u64(..1 << 16), rng.u64(..)])));
            }
        }
    }
}
