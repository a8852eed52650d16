//! Seeded property tests of the record, frame and file-name parsers.

use std::io::Read;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use redoubt_kit::log::{Generation, Table, Value, compress, frame, row_record};

use super::decoder::Decoder;
use super::frames::{Break, Buffers, Frames};
use super::names::{self, Kind, Name};
use crate::error::Result;
use crate::model::{Cell, Cells, Change, ChangeSink, Image, Layout, TableName};

fn seeded() -> Config {
    Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

type Described = (TableName, i64, Layout);

/// The last change: its table, version, and old and new image.
#[derive(Debug, Default, PartialEq)]
struct Last(Option<(Described, (u64, u64))>, [Option<Vec<u8>>; 2]);

impl ChangeSink for Last {
    type Table = Described;

    fn table(&mut self, name: TableName, physical_id: i64, layout: Layout) -> Self::Table {
        (name, physical_id, layout)
    }

    fn change(&mut self, table: &Self::Table, change: Change<'_>, _: u32) -> Result<()> {
        let images = [change.old, change.new].map(|image| image.map(Image::bytes).map(<[u8]>::to_vec));
        *self = Self(Some((table.clone(), (change.commit, change.start))), images);
        Ok(())
    }
}

fn decode(decoder: &mut Decoder<Last>, record: &[u8]) -> Option<Last> {
    decoder.decode(record, 0, |_| true).ok().map(|_| std::mem::take(&mut decoder.sink))
}

type Row = (i64, Option<String>, Option<Vec<u8>>);

fn any_row() -> impl Strategy<Value = Row> {
    (any::<i64>(), proptest::option::of(".{0,3}"), proptest::option::of(proptest::collection::vec(any::<u8>(), 0..3)))
}

fn update(generation: Generation, old: &Row, new: &Row) -> Vec<u8> {
    let table = Table::new("s", "t", 100, "id BIGINT PRIMARY KEY, word TEXT, bytes BLOB");
    let values =
        |(id, word, bytes): &Row| [(*id).into(), word.clone().into(), bytes.clone().map_or(Value::Null, Value::Bytes)];
    let mut record = Vec::new();
    row_record(&mut record, generation, 1000.into(), &table, Some(&values(old)), Some(&values(new)));
    record
}

/// Gives a few bytes at a time, as a network does.
struct Trickle<'a>(&'a [u8], usize);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let most = buffer.len().min(self.1);
        self.0.read(&mut buffer[..most])
    }
}

fn records(file: &[u8], step: usize) -> Result<Vec<Vec<u8>>, Break> {
    let (mut buffer, mut records) = (Buffers::default(), Vec::new());
    let mut frames = Frames::new(Trickle(file, step), &mut buffer)?;
    while frames.next_length()?.is_some() {
        records.push(frames.payload()?.to_vec());
    }
    Ok(records)
}

fn any_payloads() -> impl Strategy<Value = Vec<Vec<u8>>> {
    proptest::collection::vec(proptest::collection::vec(any::<u8>(), 1..40), 1..6)
}

fn framed(payloads: &[Vec<u8>]) -> Vec<u8> {
    let mut file = Vec::new();
    payloads.iter().for_each(|payload| frame(&mut file, |record| record.extend(payload)));
    file
}

#[test]
fn every_option_of_an_lz4_frame_is_read() {
    use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
    let mut random = fastrand::Rng::with_seed(1);
    let noise = (0..100_000).map(|_| random.u8(..)).collect();
    let payloads = [b"a phrase that comes again ".repeat(9000), noise];
    let file = framed(&payloads);
    let options = FrameInfo::new().block_size(BlockSize::Max64KB).block_mode(BlockMode::Linked).block_checksums(true);
    let mut encoder = FrameEncoder::with_frame_info(options.content_size(Some(file.len() as u64)), Vec::new());
    std::io::Write::write_all(&mut encoder, &file).unwrap();
    assert_eq!(records(&encoder.finish().unwrap(), 4096).unwrap(), payloads);
}

#[test]
fn tables_that_are_defined_alike_keep_their_own_rows() {
    for generation in Generation::ALL {
        let mut decoder = Decoder::new(Last::default());
        // Names and ids of several lengths move the id about in the record.
        for id in [7, 70, 700, 70_000].repeat(3) {
            let table = Table::new("s", &format!("t{id}"), id, "id BIGINT PRIMARY KEY");
            let mut record = Vec::new();
            row_record(&mut record, generation, 1000.into(), &table, None, Some(&[Value::from(-id)]));
            let Some(Last(Some(((name, physical_id, _), _)), [None, Some(new)])) = decode(&mut decoder, &record) else {
                panic!("the insert into {id} does not decode")
            };
            assert_eq!((name.table, physical_id), (format!("t{id}"), id));
            assert_eq!(Cells(&new).collect::<Vec<_>>(), [Cell::Negative(-id)]);
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_row_decodes_to_its_values_whatever_row_came_before(
        generation in select(&Generation::ALL[..]), earlier in any_row(), row in any_row(),
    ) {
        let mut decoder = Decoder::new(Last::default());
        decode(&mut decoder, &update(generation, &earlier, &earlier));
        let Last(_, [_, new]) = decode(&mut decoder, &update(generation, &earlier, &row)).unwrap();
        let text = row.1.as_ref().map_or(Cell::Null, |word| Cell::Bytes(word.as_bytes()));
        let expected = [Cell::integer(row.0), text, row.2.as_deref().map_or(Cell::Null, Cell::Bytes)];
        prop_assert_eq!(Cells(new.as_ref().unwrap()).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_template_reads_a_damaged_record_as_the_full_parser_does(
        generation in select(&Generation::ALL[..]), row in any_row(), at: Index, byte: u8, cut: bool,
    ) {
        let mut record = update(generation, &row, &row);
        let mut taught = Decoder::new(Last::default());
        decode(&mut taught, &record);
        let at = at.index(record.len());
        if cut { record.truncate(at) } else { record[at] = byte }
        prop_assert_eq!(decode(&mut taught, &record), decode(&mut Decoder::new(Last::default()), &record));
    }

    #[test]
    fn frames_read_the_same_plain_or_compressed_in_any_pieces(payloads in any_payloads(), step in 1..50usize) {
        let file = framed(&payloads);
        prop_assert_eq!(&records(&file, step).unwrap(), &payloads);
        prop_assert_eq!(&records(&compress(&file), step).unwrap(), &payloads);
    }

    #[test]
    fn a_compressed_file_that_is_cut_or_changed_never_gives_other_records(
        payloads in any_payloads(), at: Index, bit in 0..8u8,
    ) {
        let mut file = compress(&framed(&payloads));
        let at = 1 + at.index(file.len() - 1);
        prop_assert!(records(&file[..at], 64).is_err());
        file[at] ^= 1 << bit;
        prop_assert!(records(&file, 64).ok().is_none_or(|records| records == payloads));
    }

    #[test]
    fn a_logs_name_gives_back_its_parts(
        host in "[a-z_.]{1,9}", keyspace in "(row|ddl|meta|[a-z]{1,3})(_(row|ddl|meta|[0-9]{1,3})){0,2}",
        name in "row|meta|[a-z0-9-]{1,9}", ts: u64, ddl: bool, open: bool,
    ) {
        let (kind, suffix) = (if ddl { "ddl" } else { "row" }, if open { ".tmp" } else { "" });
        let parsed = names::parse(&format!("{host}:8300_{keyspace}_{name}_{kind}_{ts}_0a-1b.log{suffix}"));
        prop_assert_eq!(parsed, Name::Redo { changefeed: format!("{keyspace}/{name}"), kind: Kind::Log { ddl, ts, open } });
    }
}

#[test]
fn a_new_columns_original_default_is_also_read_beside_the_tables_name() {
    let column =
        serde_json::json!({ "name": "made", "origin_default": "2026-12-20 18:00:00", "type": 12, "version": 2 });
    let ddl = serde_json::json!({ "ddl": { "commit-ts": 7, "query": "DO 0" }, "type": 5, "columns": [column] });
    let mut record = Vec::new();
    pack(&serde_json::json!({ "ddl": ddl, "type": 2 }), &mut record);
    let Ok((super::record::Record::Ddl(ddl), _)) = super::record::parse(&record) else { panic!("no DDL") };
    assert_eq!(ddl.filled_columns[0].value, "2026-12-20 18:00:00");
}

fn pack(value: &serde_json::Value, out: &mut Vec<u8>) {
    use serde_json::Value::{Array, Object, String};
    match value {
        Object(fields) => {
            rmp::encode::write_map_len(out, fields.len() as u32).unwrap();
            for (name, value) in fields {
                rmp::encode::write_str(out, name).unwrap();
                pack(value, out);
            }
        }
        Array(items) => {
            rmp::encode::write_array_len(out, items.len() as u32).unwrap();
            items.iter().for_each(|item| pack(item, out));
        }
        String(text) => rmp::encode::write_str(out, text).unwrap(),
        number => _ = rmp::encode::write_uint(out, number.as_u64().unwrap()).unwrap(),
    }
}
