//! Notices logged statements that a recovery would refuse, so that the recoverable range is not said to cross them.
//!
//! Only a statement's own text is judged. What its triggers do shows on a target, in a dry run.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::directory::Directory;
use super::tracker::time_of;
use crate::binlog::decode::Decoder;
use crate::binlog::event::{Format, Header, kind};
use crate::error::Result;
use crate::filter::is_system_schema;
use crate::model::binlog::{Query, Rows, TransactionSink};
use crate::sql::{self, Logged};

const FILE: &str = "redoubt.obstacle";
/// What servers log around a transaction. Passing over them by their text spares most of the decoding.
const BRACKETS: [&[u8]; 2] = [b"\0BEGIN", b"\0COMMIT"];

/// The newest such statement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Obstacle {
    pub time: Timestamp,
    pub file: String,
    pub reason: String,
}

impl Obstacle {
    pub fn read(directory: &Directory) -> Result<Option<Self>> {
        directory.read_json(FILE)
    }
}

#[derive(Default)]
pub struct ObstacleWatch {
    last_recorded: Option<Timestamp>,
}

impl ObstacleWatch {
    /// Takes a whole, verified event of `file`.
    #[inline]
    pub fn take(
        &mut self,
        format: &Format,
        header: &Header,
        event: &[u8],
        file: &str,
        directory: &Directory,
    ) -> Result<()> {
        if !matches!(header.kind, kind::QUERY | kind::QUERY_COMPRESSED | kind::EXECUTE_LOAD) {
            return Ok(());
        }
        let body = format.body(event);
        let is_news =
            |time: &Timestamp| Some(*time) > self.last_recorded && !BRACKETS.iter().any(|word| body.ends_with(word));
        let Some(time) = time_of(header).filter(is_news) else { return Ok(()) };
        let mut objection = Objection(None);
        let unreadable =
            Decoder::new(format).event(header, body, &mut objection).err().map(|error| error.cause.clone());
        let Some(reason) = objection.0.or(unreadable) else { return Ok(()) };
        if self.last_recorded.replace(time).is_none() {
            tracing::warn!(
                "a recovery cannot replay a statement of {time} in {file}: {reason}; set binlog_format to ROW on the source"
            );
        }
        directory.write_json(FILE, &Obstacle { time, file: file.to_owned(), reason })
    }
}

/// Why the statement that it was given cannot be replayed.
struct Objection(Option<String>);

impl TransactionSink for Objection {
    fn rows(&mut self, _: &mut dyn Rows) -> Result<()> {
        Ok(())
    }

    fn query(&mut self, query: &Query) -> Result<()> {
        self.0 = match sql::classify(query) {
            Logged::Dml(dml)
                if !dml.writes.is_empty() && dml.writes.iter().all(|name| is_system_schema(&name.schema)) =>
            {
                None
            }
            Logged::Dml(dml) | Logged::CreateSelect(_, dml) | Logged::CreateTemporary { dml, .. } => {
                query.obstacle.clone().or(dml.inexact)
            }
            _ => None,
        };
        Ok(())
    }
}
