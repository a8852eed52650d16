//! The writer's records equal those of TiCDC's own encoders, byte for byte.
//!
//! Only names, ids, timestamps and plain values are taken from a fixture's record. Types, flags, index lists and every
//! choice of encoding come from the writer, which sees the table as a real server describes it.

use std::fs;
use std::io::Read;

use redoubt_kit::log::{Ddl, Generation, Log, Table, Txn, Value, compress, frame, meta_record, row_record, ts};
use redoubt_kit::{Fixture, on_each_flavour, row, scratch_dir};
use rmp::Marker;

#[derive(Clone, Debug)]
enum Node {
    Leaf(Value),
    /// An array, or a map's keys and values in turn.
    List(Vec<Node>),
}

impl Node {
    fn parse(input: &mut &[u8]) -> Self {
        fn number(input: &mut &[u8], bytes: usize) -> u64 {
            input.split_off(..bytes).unwrap().iter().fold(0, |n, &byte| n << 8 | u64::from(byte))
        }
        let list = |input: &mut &[u8], count| Self::List((0..count).map(|_| Self::parse(input)).collect());
        let bytes = |input: &mut &[u8], count: u64| Value::from(input.split_off(..count as usize).unwrap());
        let marker = number(input, 1) as u8;
        Self::Leaf(match Marker::from_u8(marker) {
            Marker::FixMap(count) => return list(input, 2 * u64::from(count)),
            Marker::FixArray(count) => return list(input, count.into()),
            Marker::Array16 => {
                let count = number(input, 2);
                return list(input, count);
            }
            Marker::Null => Value::Null,
            Marker::False | Marker::True => Value::Int((marker & 1).into()),
            Marker::FixPos(_) | Marker::FixNeg(_) => Value::Int((marker as i8).into()),
            Marker::U8 | Marker::U16 | Marker::U32 | Marker::U64 => number(input, 1 << (marker & 3)).into(),
            Marker::I8 | Marker::I16 | Marker::I32 | Marker::I64 => {
                let unused_bits = 64 - (8 << (marker & 3));
                (((number(input, 1 << (marker & 3)) << unused_bits) as i64) >> unused_bits).into()
            }
            Marker::F32 => f32::from_bits(number(input, 4) as u32).into(),
            Marker::F64 => f64::from_bits(number(input, 8)).into(),
            Marker::FixStr(count) => bytes(input, count.into()),
            Marker::Str8 | Marker::Str16 | Marker::Str32 | Marker::Bin8 | Marker::Bin16 | Marker::Bin32 => {
                let count = number(input, 1 << (marker - if marker < 0xd9 { 0xc4 } else { 0xd9 }));
                bytes(input, count)
            }
            other => panic!("no fixture holds {other:?}"),
        })
    }

    fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { panic!("{self:?} is no list") }
    }

    fn at(&self, path: &str) -> &Self {
        path.split('.').fold(self, |node, key| &node.items().chunks(2).find(|pair| pair[0].text() == key).unwrap()[1])
    }

    fn value(&self) -> Value {
        if let Self::Leaf(value) = self { value.clone() } else { self.at("value").value() }
    }

    fn text(&self) -> String {
        if let Value::Bytes(bytes) = self.value() { String::from_utf8(bytes).unwrap() } else { panic!("{self:?}") }
    }

    fn number(&self) -> u64 {
        if let Value::Int(n) = self.value() { n as u64 } else { panic!("{self:?} is no number") }
    }

    fn txn(&self) -> Txn {
        Txn { start_ts: self.at("start-ts").number(), commit_ts: self.at("commit-ts").number() }
    }
}

fn generation(writer: &str) -> Generation {
    match writer.trim_end_matches("-lz4") {
        "tiflow-v6" => Generation::V1,
        "tiflow" => Generation::V2,
        _ => Generation::Ticdc857,
    }
}

fn files(dir: &std::path::Path, kind: &str) -> Vec<Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap());
    paths.filter(|e| e.file_name().to_string_lossy().contains(kind)).map(|e| fs::read(e.path()).unwrap()).collect()
}

fn decompress(file: Vec<u8>) -> Vec<u8> {
    if !file.starts_with(b"\x04\x22\x4d\x18") {
        return file;
    }
    let mut plain = Vec::new();
    lz4_flex::frame::FrameDecoder::new(&file[..]).read_to_end(&mut plain).unwrap();
    plain
}

/// Each whole frame, and its record.
fn frames(dir: &std::path::Path, kind: &str) -> Vec<(Vec<u8>, Node)> {
    let mut frames = Vec::new();
    for file in files(dir, kind).into_iter().map(decompress) {
        let mut rest = &file[..];
        while let Some(length) = rest.first_chunk() {
            let frame = rest.split_off(..8 + (u32::from_le_bytes(*length) as usize).next_multiple_of(8)).unwrap();
            let mut record = frame[8..].strip_prefix(b"\xff\xff\x00\x02").unwrap_or(&frame[8..]);
            frames.push((frame.to_vec(), Node::parse(&mut record)));
        }
    }
    frames
}

#[track_caller]
fn assert_frame(what: &str, expected: &[u8], record: impl FnOnce(&mut Vec<u8>)) {
    let mut ours = Vec::new();
    frame(&mut ours, record);
    assert!(ours == expected, "{what}\nours:   {}\ntheirs: {}", ours.escape_ascii(), expected.escape_ascii());
}

#[test]
fn row_records_equal_the_fixtures() {
    on_each_flavour(|server| {
        for fixture in Fixture::all() {
            server.clear();
            let logs: Vec<_> = fixture.writers().into_iter().map(|w| (frames(&fixture.path(&w), "_row_"), w)).collect();
            let (mut db, mut statements, mut compared) = (server.connect(), String::new(), 0);
            let mut previous_ts = 0;
            for line in fixture.text("history.sql").split_inclusive('\n') {
                statements += line;
                let Some(Ok(commit_ts)) = line.trim_end().rsplit_once("; -- ").map(|(_, ts)| ts.parse::<u64>()) else {
                    continue;
                };
                db.exec(&std::mem::take(&mut statements));
                if std::mem::replace(&mut previous_ts, commit_ts) == commit_ts {
                    continue;
                }
                for (frames, writer) in &logs {
                    for (bytes, record) in frames.iter().filter(|f| f.1.at("row.row").txn().commit_ts == commit_ts) {
                        let (txn, name) = (record.at("row.row").txn(), record.at("row.row.table"));
                        let id = name.at("tbl-id").number() as i64;
                        let table =
                            Table::describe(&mut db, &name.at("db-name").text(), &name.at("tbl-name").text(), id);
                        let table = if name.at("is-partition").number() == 1 { table.partition(id) } else { table };
                        let [old, new] = ["row.pre-columns", "row.columns"].map(|image| {
                            let cells = record.at(image).items().iter().map(|cell| cell.at("column").value());
                            Some(cells.collect::<Vec<_>>()).filter(|values| !values.is_empty())
                        });
                        assert_frame(&format!("{}/{writer}", fixture.name), bytes, |out| {
                            row_record(out, generation(writer), txn, &table, old.as_deref(), new.as_deref());
                        });
                        compared += 1;
                    }
                }
            }
            let range = fixture.checkpoint_ts + 1..=fixture.resolved_ts;
            let all = logs.iter().flat_map(|log| &log.0).filter(|f| range.contains(&f.1.at("row.row").txn().commit_ts));
            assert!(compared > 0 && compared == all.count(), "{}", fixture.name);
        }
    });
}

#[test]
fn ddl_records_equal_the_fixtures() {
    for writer in ["tiflow", "ticdc"] {
        let generation = generation(writer);
        let people = Table::new("app", "people", 104, "id INT PRIMARY KEY, age INT, name VARCHAR(9), fax VARCHAR(9)");
        let scratch = Table::new("app", "scratch", 106, "id INT PRIMARY KEY");
        let old = Table::new("archive", "old", 112, "id INT PRIMARY KEY, n INT");
        let moved = scratch.with_id(108);
        let days = "day INT, id INT, n INT, PRIMARY KEY (day, id)";
        let (events, staging) = (Table::new("parts", "events", 104, days), Table::new("parts", "staging", 112, days));
        let rename = Ddl::rename(generation, &[(&moved, &moved.renamed("archive", "scratch"))]).remove(0);
        let cases = [
            ("schema-changes", Ddl::alter(Ddl::ADD_COLUMN, &people, "")),
            ("schema-changes", Ddl::truncate(&scratch, 108)),
            ("schema-changes", Ddl::create_schema("archive", "")),
            ("schema-changes", Ddl::create_table(&old, "")),
            ("schema-changes", Ddl::drop_table(&old)),
            ("schema-changes", rename),
            ("partitions", Ddl::exchange(generation, &events.partition(108), "p2", &staging)),
        ];
        for (case, ddl) in cases {
            let records = frames(&Fixture::named(case).path(writer), "_ddl_");
            let of_kind = records.iter().filter(|(_, record)| record.at("ddl.type").number() == u64::from(ddl.kind));
            let (bytes, record) = of_kind.min_by_key(|(_, record)| record.at("ddl.ddl").txn().commit_ts).unwrap();
            let ddl = Ddl { query: record.at("ddl.ddl.query").text(), ..ddl };
            assert_frame(writer, bytes, |out| ddl.record(out, generation, record.at("ddl.ddl").txn()));
        }
    }
}

#[test]
fn metas_and_lz4_headers_equal_the_fixtures() {
    for fixture in Fixture::all() {
        for writer in fixture.writers() {
            let ours = meta_record(generation(&writer), fixture.checkpoint_ts, fixture.resolved_ts);
            assert!(files(&fixture.path(&writer), "_meta_").contains(&ours), "{}/{writer}", fixture.name);
        }
    }
    // Two compressors may choose different matches, so only the options can be equal.
    let theirs = files(&Fixture::named("big-rows").path("tiflow-lz4"), "_row_").remove(0);
    assert_eq!(compress(b"frames")[..7], theirs[..7]);
}

#[test]
fn rotation_and_compression_keep_every_record() {
    let (dir, table) = (scratch_dir(), Table::new("d", "t", 7, "id INT PRIMARY KEY"));
    let mut log = Log::create(dir.path(), Generation::V2);
    (log.file_bytes, log.lz4) = (2000, true);
    for id in 1..=50 {
        log.capture = id as usize % 2;
        log.insert(ts(id), &table, &row![id]);
    }
    log.finish(ts(0), ts(50));
    let mut stamps: Vec<_> = frames(dir.path(), "_row_").iter().map(|f| f.1.at("row.row").txn().commit_ts).collect();
    stamps.sort_unstable();
    assert_eq!(stamps, (1..=50).map(ts).collect::<Vec<_>>());
    assert!(files(dir.path(), "_row_").into_iter().all(|file| decompress(file).len() <= 2000));
}
