//! Point-in-time recovery from the binlogs of real servers, judged byte for byte against the source.

mod backups;
mod columns;
mod counters;
mod ddl;
mod differential;
mod events;
mod filters;
mod images;
mod inherited;
mod logs;
mod memory;
mod points;
mod promotion;
mod random;
mod relations;
mod sessions;
mod skips;
mod stage;
mod starts;
mod statements;
mod sweeps;
mod target;
mod tools;
mod undo;
mod values;
mod verify;
mod visibility;
mod workload;

use redoubt_kit::Product;

fn redoubt() -> Product {
    Product::at(env!("CARGO_BIN_EXE_redoubt"))
}
