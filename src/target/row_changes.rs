//! Renders changes one by one, for tables whose rows have to be written in the order of the log.

use super::binding::Binding;
use super::catalog::Table;
use super::column::{Column, as_dumped};
use super::keys::{write_equality, write_literal_equality};
use super::literal::Value;
use super::render::{Expect, Statement, longest_text, stash, write_stashed};
use super::zone::Zone;
use crate::error::{Code, Error, Result};
use crate::model::{Cell, Cells, Image, quote};

const LONGEST_PROBED: usize = 4096;

/// How closely a change has to fit the rows that it meets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// Its key must be there, or for an insert be free.
    Key,
    /// Its whole old image must be there.
    Image,
    /// Changes before it were left out, so anything goes, and an update carries only the columns that it changed.
    Loose,
}

pub struct RowChanges<'a> {
    binding: &'a Binding,
    zone: &'a Zone,
    fit: Fit,
    statement_bytes: usize,
    statements: Vec<Statement>,
    /// The columns of the last statement, while it is an INSERT that can take more rows.
    open_insert: Option<Vec<usize>>,
    /// While a large row is rendered: how many of its values have been sent ahead.
    stashed: Option<usize>,
}

impl<'a> RowChanges<'a> {
    pub fn new(binding: &'a Binding, zone: &'a Zone, fit: Fit, statement_bytes: usize) -> Self {
        Self { binding, zone, fit, statement_bytes, statements: Vec::new(), open_insert: None, stashed: None }
    }

    pub fn add(&mut self, old: Option<&Image>, new: Option<&Image>) -> Result<()> {
        if old.is_some_and(|old| old.is_partial() && self.key_in(old).is_none()) {
            let cause = format!(
                "a change of {} is logged with neither its whole old row nor a key that the target can find it by",
                self.binding.table.name
            );
            return Err(Error::new(Code::LogUnsupported, cause, "Give the table the source's key.")
                .with_remedy(self.binding.table.name.left_out()));
        }
        self.render(old, new);
        Ok(())
    }

    /// The columns of a unique index by which the image finds its row.
    fn key_in(&self, image: &Image) -> Option<&'a Vec<usize>> {
        let layout = &self.binding.layout;
        let keys = [&layout.key].into_iter().chain(&layout.unique).filter(|_| !layout.keyless);
        keys.into_iter().find(|key| key.iter().all(|&at| !matches!(image.cell(at), Cell::Unknown | Cell::Null)))
    }

    fn render(&mut self, old: Option<&Image>, new: Option<&Image>) {
        let text: usize = old.iter().chain(&new).map(|image| longest_text(self.binding, image.bytes())).sum();
        self.stashed = (text / 2 > self.statement_bytes).then_some(0);
        let table = self.binding.table.name.quoted();
        let (mut sql, old) = match (old, new) {
            (None, None) => return,
            (None, Some(new)) if self.binding.table.is_sequence => return self.advance_sequence(new),
            (None, Some(new)) => return self.insert(new, text),
            (Some(old), None) => (format!("DELETE FROM {table}").into_bytes(), old),
            (Some(old), Some(new)) => {
                let mut sql = format!("UPDATE {table} SET ").into_bytes();
                for (at, column, cell) in self.known(new, false) {
                    let name = quote(&column.name);
                    sql.extend(name.bytes().chain(*b"="));
                    if self.fit == Fit::Loose && old.cell(at) == cell {
                        // Left out, a column with ON UPDATE would take the present time.
                        sql.extend(name.bytes());
                    } else {
                        self.write_value(column, cell, &mut sql);
                    }
                    sql.push(b',');
                }
                if sql.pop() != Some(b',') {
                    return;
                }
                (sql, old)
            }
        };
        self.write_where(old, &mut sql);
        self.open_insert = None;
        let expect = if self.fit == Fit::Loose { Expect::Anything } else { Expect::Exactly(1) };
        self.statements.push(Statement { sql, data: None, expect });
    }

    pub fn finish(self) -> Vec<Statement> {
        self.statements
    }

    /// The cells that the image has, with their places in it.
    fn known<'i>(
        &self,
        image: &'i Image,
        generated_too: bool,
    ) -> impl Iterator<Item = (usize, &'a Column, Cell<'i>)> + use<'a, 'i> {
        let binding = self.binding;
        let cells = (0..image.width()).filter_map(move |at| Some((at, binding.column(at)?, image.cell(at))));
        cells.filter(move |(_, column, cell)| *cell != Cell::Unknown && (generated_too || !column.generated))
    }

    fn insert(&mut self, image: &Image, text: usize) {
        let columns: Vec<usize> = self.known(image, false).map(|(at, ..)| at).collect();
        let mut tuple = vec![b'('];
        for (_, column, cell) in self.known(image, false) {
            self.write_value(column, cell, &mut tuple);
            tuple.push(b',');
        }
        tuple.pop_if(|last| *last == b',');
        tuple.push(b')');
        let table = &self.binding.table;
        let joins = self.stashed.is_none();
        if let Some(last) = self.statements.last_mut()
            && joins
            && self.open_insert.as_ref() == Some(&columns)
            && last.sql.len() + text / 2 < self.statement_bytes
        {
            last.sql.push(b',');
            last.sql.extend(tuple);
            if let Expect::Exactly(rows) = &mut last.expect {
                *rows += 1;
            }
            return;
        }
        let (verb, expect) = match self.fit {
            Fit::Loose => ("REPLACE", Expect::Anything),
            _ => ("INSERT", Expect::Exactly(1)),
        };
        let names: Vec<String> = self.known(image, false).map(|(_, column, _)| quote(&column.name)).collect();
        let mut sql = format!("{verb} INTO {} ({}) VALUES ", table.name.quoted(), names.join(",")).into_bytes();
        sql.extend(tuple);
        self.statements.push(Statement { sql, data: None, expect });
        self.open_insert = joins.then_some(columns);
    }

    /// A sequence takes only a whole row in place of its one row, so what the image lacks is read from that.
    fn advance_sequence(&mut self, image: &Image) {
        let (table, mut values) = (self.binding.table.name.quoted(), Vec::new());
        let mut push = |sql: Vec<u8>| self.statements.push(Statement { sql, data: None, expect: Expect::Anything });
        for (at, column) in self.binding.written_columns().enumerate() {
            values.extend_from_slice(if at == 0 { b"" } else { b"," });
            if image.cell(at) == Cell::Unknown {
                push(format!("SET @v{at} = (SELECT {} FROM {table})", quote(&column.name)).into_bytes());
                values.extend(format!("@v{at}").bytes());
            } else {
                column.value(image.cell(at), self.zone).write_sql(&mut values);
            }
        }
        push([format!("INSERT INTO {table} VALUES (").as_bytes(), &values, b")"].concat());
    }

    fn write_where(&mut self, old: &Image, sql: &mut Vec<u8>) {
        let key = self.key_in(old);
        let has_key = key.is_some();
        let in_key = |at: &usize| key.is_some_and(|key| key.contains(at));
        let compares_all = !has_key || self.fit == Fit::Image;
        // With no condition at all the statement would hit some other row.
        sql.extend_from_slice(b" WHERE ");
        let mut conditions = 0;
        for (at, column, cell) in
            self.known(old, true).filter(|(at, column, _)| in_key(at) || compares_all && !column.generated)
        {
            sql.extend_from_slice(if conditions == 0 { b"" } else { b" AND " });
            conditions += 1;
            let value = column.value(cell, self.zone);
            // MySQL has no = for a VECTOR.
            let is_vector = column.type_text.starts_with("vector");
            match self.stash(&value) {
                None if let Cell::Float(logged) = cell
                    && has_key
                    && !in_key(&at) =>
                {
                    let values = [logged, as_dumped(logged)].map(|value| format!("{:e}", f64::from(value)));
                    sql.extend(format!("{} IN ({})", quote(&column.name), values.join(",")).bytes());
                }
                None if is_vector && cell != Cell::Null => {
                    sql.extend(format!("{} = ", column.bytes_expression()).bytes());
                    value.write_sql(sql);
                }
                Some(number) if is_vector || !column.compares_bytes() => {
                    sql.extend(format!("{} = ", column.bytes_expression()).bytes());
                    write_stashed(&value, number, true, sql);
                }
                Some(number) => {
                    write_equality(column, &value, sql, |bytes, out| write_stashed(&value, number, bytes, out))
                }
                None => write_literal_equality(column, &value, sql),
            }
        }
        sql.extend_from_slice(match (conditions, has_key) {
            (0, _) => b"FALSE",
            (_, true) => b"",
            (_, false) => b" LIMIT 1",
        });
    }

    fn write_value(&mut self, column: &Column, cell: Cell<'_>, out: &mut Vec<u8>) {
        let value = column.value(cell, self.zone);
        match (self.stash(&value), &value) {
            (Some(number), _) => write_stashed(&value, number, false, out),
            (None, Value::Formula(sql)) => {
                let name = quote(&column.name);
                out.extend(sql.split(|&byte| byte == 0).collect::<Vec<_>>().join(name.as_bytes()));
            }
            (None, _) => value.write_sql(out),
        }
    }

    /// Sends a large row's long string ahead, and returns the number of its variable.
    fn stash(&mut self, value: &Value<'_>) -> Option<usize> {
        let length = match value {
            Value::Text(text) => text.len(),
            Value::Binary(bytes) => bytes.len(),
            _ => 0,
        };
        let stashed =
            self.stashed.as_mut().filter(|_| length * self.binding.places.len() > self.statement_bytes / 8)?;
        *stashed += 1;
        stash(value, *stashed, self.statement_bytes, &mut self.statements);
        Some(*stashed)
    }
}

/// A statement that affects no row if the row that a change has left has its logged values in the generated columns too.
/// `columns` are those of the images. `None` if they do not tell.
pub fn misfit_probe(
    table: &Table,
    columns: &[Column],
    [old, new]: [Option<&Image>; 2],
    zone: &Zone,
) -> Option<Vec<u8>> {
    let (old, new) = (old.map_or(&[][..], Image::bytes), new?.bytes());
    let [stored, generated] = [false, true].map(|generated| {
        // A partial image leaves the key to the one before it.
        let earlier = Cells(old).chain(std::iter::repeat(Cell::Unknown));
        let cells = Cells(new)
            .zip(earlier)
            .map(|(cell, earlier)| if cell == Cell::Unknown && !generated { earlier } else { cell });
        let cells = columns.iter().zip(cells);
        let known = cells.filter(|(column, cell)| {
            column.generated == generated && !matches!(cell, Cell::Unknown | Cell::Formula(_))
        });
        let equalities = known
            .filter(|(_, cell)| !matches!(cell, Cell::Bytes(bytes) if bytes.len() > LONGEST_PROBED))
            .map(|(column, cell)| {
                let mut sql = Vec::new();
                write_literal_equality(column, &column.value(cell, zone), &mut sql);
                sql
            });
        Vec::from_iter(equalities).join(&b" AND "[..])
    });
    let head = format!("DELETE FROM {} WHERE ", table.name.quoted());
    (!stored.is_empty() && !generated.is_empty())
        .then(|| [head.as_bytes(), &stored, b" AND (", &generated, b") IS NOT TRUE"].concat())
}
