//! Statements that were logged as text, and the events before them that hold the values which they used.
//!
//! A query event has a thread id (4 bytes), a duration (4), the length of the schema (1), an error code (2) and the
//! length of the status variables (2); then those variables, the schema, a zero byte and the text.

use memchr::memmem;

use super::bytes::{write_hex, write_integer, write_sql_double, write_sql_unsigned};
use super::inflate::Inflater;
use super::status::Status;
use super::{decimal, unsupported};
use crate::binlog::event::{Fields, Format, Header, flag, kind, malformed};
use crate::error::Result;
use crate::model::Flavor;
use crate::model::binlog::Query;

const FIXED_BYTES: usize = 13;
/// More than a statement that sets them could hold.
const MAX_VARIABLE_BYTES: usize = 1 << 30;
/// What a variable takes in memory beyond its name and value.
const VARIABLE_OVERHEAD: usize = 1 << 10;

/// The values for the next statement.
#[derive(Default)]
pub struct Preamble {
    last_insert_id: Option<u64>,
    insert_id: Option<u64>,
    seeds: Option<(u64, u64)>,
    variables: Vec<(String, String, Option<u32>)>,
    variable_bytes: usize,
}

impl Preamble {
    pub fn add(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        if kind == kind::USER_VAR {
            self.variable_bytes += 2 * body.len() + VARIABLE_OVERHEAD;
            if self.variable_bytes > MAX_VARIABLE_BYTES {
                *self = Self::default();
                return Err(unsupported("the user variables of a statement are too large to replay")
                    .with_next_step("Stop before this transaction."));
            }
        }
        self.read(kind, Fields(body)).ok_or_else(|| malformed("context of a statement"))
    }

    fn read(&mut self, kind: u8, mut fields: Fields<'_>) -> Option<()> {
        match kind {
            kind::RAND => self.seeds = Some((fields.int(8)?, fields.int(8)?)),
            kind::USER_VAR => self.variables.push(variable(fields)?),
            _ => match fields.byte()? {
                1 => self.last_insert_id = Some(fields.int(8)?),
                2 => self.insert_id = Some(fields.int(8)?),
                _ => return None,
            },
        }
        Some(())
    }
}

/// A name, a mark for NULL, a type, a collation, the value and, for an integer, whether it is unsigned.
fn variable(mut fields: Fields<'_>) -> Option<(String, String, Option<u32>)> {
    const STRING: u8 = 0;
    const REAL: u8 = 1;
    const INTEGER: u8 = 2;
    const DECIMAL: u8 = 4;
    let name = String::from_utf8(fields.counted(4)?.to_vec()).ok()?;
    if fields.byte()? != 0 {
        return Some((name, "NULL".to_owned(), None));
    }
    let (class, collation, value) = (fields.byte()?, fields.int(4)? as u32, fields.counted(4)?);
    let unsigned = fields.byte().is_some_and(|flags| flags & 1 != 0);
    let mut sql = Vec::new();
    match class {
        STRING => write_hex(value, &mut sql),
        REAL => write_sql_double(f64::from_le_bytes(value.try_into().ok()?), &mut sql)?,
        INTEGER if unsigned => write_sql_unsigned(u64::from_le_bytes(value.try_into().ok()?), &mut sql),
        INTEGER => write_integer(i64::from_le_bytes(value.try_into().ok()?), &mut sql),
        DECIMAL => decimal::write_sql(value, &mut sql)?,
        _ => return None,
    }
    Some((name, String::from_utf8(sql).ok()?, (class == STRING).then_some(collation)))
}

struct Parts<'a> {
    thread: u32,
    error: u64,
    status: Status<'a>,
    schema: &'a [u8],
    text: &'a [u8],
}

impl<'a> Parts<'a> {
    fn read(format: &Format, kind: u8, mut fields: Fields<'a>) -> Option<Self> {
        let (thread, _duration) = (fields.int(4)? as u32, fields.take(4)?);
        let (schema, error, status) = (fields.byte()?, fields.int(2)?, fields.int(2)?);
        fields.take(format.post_header(kind).saturating_sub(FIXED_BYTES))?;
        let status = Status::parse(format.flavor, fields.take(status as usize)?)?;
        let schema = fields.take(schema.into())?;
        (fields.byte()? == 0).then_some(Self { thread, error, status, schema, text: fields.0 })
    }
}

pub fn parse(
    format: &Format,
    header: &Header,
    body: &[u8],
    before: Preamble,
    inflater: &mut Inflater,
) -> Result<Query> {
    let parts = Parts::read(format, header.kind, Fields(body)).ok_or_else(|| malformed("query event"))?;
    let mut sql = Vec::new();
    if header.kind == kind::QUERY_COMPRESSED {
        inflater.event(parts.text, &mut sql)?;
    } else {
        sql.extend_from_slice(parts.text);
        if format.flavor == Flavor::MySql {
            remove_transaction_mark(&mut sql);
        }
    }

    let mut context = parts.status.context(format, header.timestamp);
    let numbers = [
        ("last_insert_id", before.last_insert_id),
        ("insert_id", before.insert_id),
        ("rand_seed1", before.seeds.map(|seeds| seeds.0)),
        ("rand_seed2", before.seeds.map(|seeds| seeds.1)),
    ];
    context.settings.extend(numbers.into_iter().filter_map(|(name, value)| Some((name, value?.to_string()))));
    context.variables = before.variables;

    let obstacle = if header.kind == kind::EXECUTE_LOAD {
        Some("it loads a file".to_owned())
    } else if parts.error != 0 {
        Some(format!("it failed on the source with error {}, perhaps after part of its work", parts.error))
    } else {
        parts.status.obstacle(format)
    };
    Ok(Query {
        sql,
        schema: String::from_utf8_lossy(parts.schema).into_owned(),
        context,
        obstacle,
        thread: parts.thread,
        server_id: header.server_id,
        is_thread_specific: header.flags & flag::THREAD_SPECIFIC != 0,
        is_undone: false,
    })
}

/// MySQL marks a CREATE TABLE whose rows follow with words that only a replica may use. It prints such a statement
/// itself, with the mark after the columns and ahead of any option that has a string.
fn remove_transaction_mark(sql: &mut Vec<u8>) {
    const MARK: &[u8] = b" START TRANSACTION";
    if sql.starts_with(b"CREATE TABLE ")
        && let Some(options) = memmem::rfind(sql, b"\n)")
        && let Some(offset) = memmem::find(&sql[options..], MARK)
        && !sql[options..options + offset].contains(&b'\'')
    {
        sql.drain(options + offset..options + offset + MARK.len());
    }
}
