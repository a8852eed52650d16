//! A backup's record in a request, both ways.

use super::time;
use crate::api::{answers, pb};
use crate::error::{Error, Result};
use crate::model::TableName;
use crate::model::binlog::{BackupRecord, Start};

const FIELD: &str = "from_record";

pub fn message(start: &Start) -> Option<pb::BackupRecord> {
    let record = start.backup.clone()?;
    let table = |TableName { schema, table }| pb::backup_record::Table { schema, table };
    Some(pb::BackupRecord {
        finished_by: Some(answers::time(record.finished_by)),
        finished: record.finished.map(answers::time),
        zone_known: record.is_zone_known,
        server_version: record.server_version.unwrap_or_default(),
        end_unknown: record.is_end_unknown,
        may_be_inexact: record.may_be_inexact,
        leaves_gtids: record.leaves_gtids,
        filled_tables: record.filled_tables.into_iter().map(table).collect(),
    })
}

pub fn record(message: pb::BackupRecord) -> Result<BackupRecord> {
    // A refusal repeats the version.
    if message.server_version.len() > 32 || !message.server_version.chars().all(|c| c == '.' || c.is_ascii_digit()) {
        return Err(Error::invalid(FIELD, "server_version is not three numbers, such as 8.4.2"));
    }
    Ok(BackupRecord {
        finished_by: time(FIELD, message.finished_by)?.ok_or_else(|| Error::invalid(FIELD, "needs finished_by"))?,
        finished: time(FIELD, message.finished)?,
        is_zone_known: message.zone_known,
        server_version: super::given(message.server_version),
        server_id: None,
        is_end_unknown: message.end_unknown,
        may_be_inexact: message.may_be_inexact,
        leaves_gtids: message.leaves_gtids,
        filled_tables: message.filled_tables.into_iter().map(|name| TableName::new(name.schema, name.table)).collect(),
    })
}
