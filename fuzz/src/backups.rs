//! The readers of backups and dumps.

use crate::backup::chunk::{self, RowReader};
use crate::backup::json;
use crate::backup::manifest::{self, Column, Form, Manifest, Table};
use crate::sql::{Script, ShownTable};

/// The bytes are tried as each kind of text that a backup or a dump holds.
pub fn backup(data: &[u8]) {
    let _ = (Manifest::parse(data, "manifest.json"), json::fragile_numbers(data));
    // With the right checksum, so that the parser gets past it.
    let sealed = [data, format!(",\"checksum\":\"{}\"}}\n", manifest::checksum(data)).as_bytes()].concat();
    if let Ok(manifest) = Manifest::parse(&sealed, "manifest.json") {
        let _ = (manifest.start(), manifest.summary(), manifest.text_bytes());
    }
    if let Some(table) = ShownTable::parse(data, "db") {
        assert!(table.bare().is_none_or(|bare| bare.len() <= data.len()));
        let _ = (table.primary_key(), table.indexes().count(), table.foreign_keys().count(), table.columns());
    }
    for is_by_line in [false, true] {
        let (mut script, mut length) = (Script::new(data, is_by_line, 1 << 20), 0);
        while let Ok(Some(statement)) = script.next() {
            length += statement.len();
        }
        assert!(length <= data.len());
    }
    rows(data);
}

/// No row is longer than the manifest says.
fn rows(data: &[u8]) {
    let forms = [Form::Number, Form::Real, Form::Bytes, Form::Json];
    let table = Table { columns: forms.map(|form| Column { name: "c".to_owned(), form }).into(), ..Table::default() };
    let _ = table.read_row(data, &mut Default::default());
    let text = [b"\n", table.insert(&table.name).as_bytes(), data].concat();
    for stored in [&chunk::compress(&text).expect("it is in memory"), data] {
        let Ok(mut reader) = RowReader::new(stored, &table, 64) else { continue };
        while let Ok(Some(row)) = reader.next() {
            assert!(row.len() <= 64);
        }
    }
}
