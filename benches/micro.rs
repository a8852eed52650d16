//! Times decoding, sorting and rendering on one thread, with no server: `cargo bench --bench micro`.
//!
//! The product's modules are private, so their sources are compiled in here.

// Only a small part of the included modules is used.
#![allow(dead_code, unused_imports)]

#[path = "../src"]
mod product {
    pub mod binlog;
    pub mod error;
    pub mod filter;
    pub mod knob;
    pub mod ledger;
    pub mod model;
    pub mod quota;
    pub mod redact;
    pub mod redo;
    pub mod replay;
    pub mod resources;
    pub mod retry;
    pub mod settings;
    pub mod sql;
    pub mod storage;
    pub mod sync;
    pub mod target;
    pub mod uri;
}

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use product::model::{Change, ChangeSink, Layout, TableName};
use product::redo::decoder::Decoder;
use product::replay::rows::sort::entry::{Fields, PUTS};
use product::replay::rows::sort::{Sorter, merge};
use product::replay::rows::store::Store;
use product::target::binding::Bound;
use product::target::catalog::Table;
use product::target::column::{Charset, Column, Kind};
use product::target::render::{Existing, Method, Renderer};
use product::target::zone::Zone;
use product::*;
use redoubt_kit::log::{self, Generation, row_record, ts};
use redoubt_kit::row;

const ROWS: usize = 200_000;
const REPEATS: usize = 5;

/// Keeps each new image, or only looks at it.
#[derive(Default)]
struct Images {
    keep: bool,
    layout: Option<Layout>,
    images: Vec<Vec<u8>>,
}

impl ChangeSink for Images {
    type Table = ();

    fn table(&mut self, _: TableName, _: i64, layout: Layout) {
        self.layout = Some(layout);
    }

    fn change(&mut self, (): &(), change: Change<'_>, _: u32) -> error::Result<()> {
        self.images.extend(black_box(change.new).filter(|_| self.keep).map(|image| image.bytes().to_vec()));
        Ok(())
    }
}

fn time(what: &str, bytes: usize, mut work: impl FnMut()) {
    let mut seconds = [0.0; REPEATS].map(|_| {
        let began = Instant::now();
        work();
        began.elapsed().as_secs_f64()
    });
    seconds.sort_by(f64::total_cmp);
    let median = seconds[REPEATS / 2];
    println!("| {what} | {:.0} | {:.0} |", median * 1e9 / ROWS as f64, bytes as f64 / median / 1e6);
}

fn decode(records: &[Vec<u8>], keep: bool) -> Images {
    let mut decoder = Decoder::new(Images { keep, ..Images::default() });
    for record in records {
        decoder.decode(record, 0, |_| true).expect("a record of the kit's decodes");
    }
    decoder.sink
}

fn main() {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    let table = log::Table::new("bench", "t", 100, "id BIGINT PRIMARY KEY, k BIGINT, c VARCHAR(120), pad VARCHAR(60)");
    let mut random = fastrand::Rng::with_seed(1);
    let keys: Vec<i64> = (0..ROWS).map(|_| random.i64(0..)).collect();
    let record = |(at, &key): (usize, &i64)| {
        let (mut bytes, image) = (Vec::new(), row![key, key >> 40, format!("{key:0120}"), format!("{key:060}")]);
        row_record(&mut bytes, Generation::V2, ts(at as u64 + 1).into(), &table, None, Some(&image));
        bytes
    };
    let records: Vec<Vec<u8>> = keys.iter().enumerate().map(record).collect();
    let Images { layout, images, .. } = decode(&records, true);
    let image_bytes = images.iter().map(Vec::len).sum();

    println!("| Stage | ns a row | MB/s of input |\n|---|---|---|");
    time("decode", records.iter().map(Vec::len).sum(), || drop(decode(&records, false)));
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
    time("sort and merge", image_bytes, || runtime.block_on(sort(&keys, &images)).expect("sorting in memory"));
    let bound = Bound::new(&Arc::new(target_table()), &[0], &[Arc::new(layout.expect("a layout"))]);
    for (what, load_data) in [("render for LOAD DATA", true), ("render as INSERT", false)] {
        let (method, zone) = (Method { load_data, existing: Existing::Replace }, Zone::fixed(0));
        time(what, image_bytes, || {
            for batch in images.chunks(5000) {
                let mut renderer = Renderer::new(&bound, &zone, method, 16 << 20, 1 << 20);
                batch.iter().for_each(|image| renderer.put(0, image));
                black_box(renderer.finish());
            }
        });
    }
    let (c, pad) = ("1".repeat(100), "2".repeat(40));
    for (what, sql) in [
        ("classify a logged INSERT", format!("INSERT INTO t (id, k, c, pad) VALUES (1234, 5678, '{c}', '{pad}')")),
        ("classify a logged UPDATE", format!("UPDATE t SET k = k + 1, c = '{c}', pad = '{pad}' WHERE id = 1234")),
    ] {
        let query = model::binlog::Query { sql: sql.into(), schema: "bench".to_owned(), ..Default::default() };
        let classify = || drop(black_box(sql::classify(black_box(&query))));
        time(what, ROWS * query.sql.len(), || (0..ROWS).for_each(|_| classify()));
    }
}

async fn sort(keys: &[i64], images: &[Vec<u8>]) -> error::Result<()> {
    let resources = resources::Resources::new(quota::Quota::new(quota::GIB), &Default::default());
    let store = Store::new(&resources, std::env::temp_dir());
    let mut sorter = Sorter::new(&resources, store.clone(), u64::MAX)?;
    for (key, new) in keys.iter().zip(images) {
        let key = &key.to_be_bytes();
        let (segment, layout, file, old_hash, old) = Default::default();
        sorter.push(&Fields { segment, version: (1, 1), layout, file, flags: PUTS, old_hash, key, old, new })?;
    }
    for slice in merge::slices(sorter.finish()?, &resources, &store).await? {
        slice.for_each(&resources, drop, |entry| {
            black_box(entry.fields());
            Ok(())
        })?;
    }
    Ok(())
}

fn target_table() -> Table {
    let integer = Kind::Integer { min: i64::MIN, max: i64::MAX as u64 };
    let text = Kind::Text { limit: 120, in_chars: true, padded: false, charset: Charset::Utf8 };
    let column = |(name, kind): (&str, &Kind)| Column {
        name: name.to_owned(),
        kind: kind.clone(),
        type_text: String::new(),
        collation: String::new(),
        nullable: false,
        generated: false,
        auto_increment: false,
        octets: u64::MAX,
        has_random_default: false,
        stored_from: None,
    };
    let columns = [("id", &integer), ("k", &integer), ("c", &text), ("pad", &text)].map(column).into();
    Table { name: TableName::new("bench", "t"), columns, ..Table::default() }
}
