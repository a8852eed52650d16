//! Writes a preview as a script. Each statement names the values that it expects, and so passes over a row that has changed
//! since.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::pair::Repair;
use super::statements::{RowRepair, Speller};
use crate::error::{Error, Result};
use crate::model::Cell;
use crate::target::ROW_SQL_MODE;

/// It gets its name only once it is whole, and is its owner's alone.
pub struct UndoScript {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::invalid("sql", format_args!("the script cannot be written: {error}"))
}

impl UndoScript {
    pub fn create(path: &Path) -> Result<Self> {
        if path.exists() {
            return Err(Error::invalid("sql", "the file exists already"));
        }
        let file = NamedTempFile::new_in(path.parent().unwrap_or(path)).map_err(failed)?;
        let mut script = Self { path: path.to_owned(), file: BufWriter::new(file) };
        let head = format!(
            "SET NAMES utf8mb4;\nSET sql_mode = '{ROW_SQL_MODE}', time_zone = '+00:00', foreign_key_checks = 1, autocommit = 1;\n"
        );
        script.file.write_all(head.as_bytes()).map_err(failed).map(|()| script)
    }

    pub fn comment(&mut self, text: &str) -> Result<()> {
        writeln!(self.file, "-- {}", text.replace(char::is_control, "\u{fffd}")).map_err(failed)
    }

    pub fn add(&mut self, speller: Speller<'_>, row: RowRepair<'_>) -> Result<()> {
        let (live, mut sql) = (speller.live, Vec::new());
        let name = live.table.name.quoted();
        let guarded = |columns: &[usize]| {
            let others = columns.iter().filter(|at| !live.overwrites && !live.key.contains(at));
            Vec::from_iter(live.key.iter().chain(others).copied())
        };
        match row.repair {
            Repair::Reinsert => {
                let columns = speller.given(row.before());
                speller.write_insert_head(&columns, &mut sql);
                sql.extend(b"SELECT ");
                speller.write_values(&columns, row.before(), &mut sql);
                sql.extend(format!(" FROM DUAL WHERE NOT EXISTS (SELECT 1 FROM {name} WHERE ").bytes());
                speller.write_holds(guarded(&[]), row.found_as, &mut sql);
                sql.push(b')');
            }
            Repair::PutBack(columns) => {
                speller.write_update_head(columns, &mut sql, |at, out| speller.write_value(at, row.before()[at], out));
                let expected =
                    |at: usize| if live.key.contains(&at) { row.found_as[at] } else { row.pair.latest()[at] };
                speller.write_holds(guarded(columns), &Vec::from_iter((0..row.found_as.len()).map(expected)), &mut sql);
            }
            Repair::Remove => {
                sql.extend(format!("DELETE FROM {name} WHERE ").bytes());
                speller.write_holds(guarded(&speller.given(row.found_as)), row.found_as, &mut sql);
                write_childless(speller, row.found_as, &mut sql);
            }
        }
        // A unique value or a foreign key may be in the way by then.
        sql.splice("UPDATE".len().."UPDATE".len(), *b" IGNORE");
        sql.extend(b";\n");
        self.file.write_all(&sql).map_err(failed)
    }

    pub fn finish(self) -> Result<()> {
        self.file.into_inner().map_err(failed)?.persist_noclobber(&self.path).map(drop).map_err(failed)
    }
}

/// Keeps a delete from cascading to children that have come since. MySQL reads the table itself only through a derived one.
fn write_childless(speller: Speller<'_>, image: &[Cell<'_>], out: &mut Vec<u8>) {
    for reference in speller.live.children.iter().filter(|reference| reference.key.on_delete.is_some()) {
        out.extend(
            format!(" AND NOT EXISTS (SELECT 1 FROM (SELECT 1 FROM {} WHERE TRUE", reference.child.quoted()).bytes(),
        );
        let places = speller.live.places(&reference.key.parent_columns).unwrap_or_default();
        speller.write_matches(&reference.key.columns, &places, image, out);
        out.extend(b" LIMIT 1) children)");
    }
}
