//! `redoubt undo` and `redoubt history`.

use std::path::PathBuf;

use clap::Args;
use jiff::Timestamp;

use super::args::{LogFlags, Sink};
use super::backups::Place;
use super::flags::{ResourceFlags, pairs, time};
use super::output::{note, say, say_json, to_json};
use super::{Outcome, local};
use crate::api::{answers, pb, undo};
use crate::error::{Error, Result};
use crate::model::Position;
use crate::recover::{self, HistoryRequest};

#[derive(Args)]
pub struct Undo {
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    sink: Sink,
    #[command(flatten)]
    job: UndoFlags,
    /// Write what it would do into this new file, as SQL that passes over rows which have changed by then
    #[arg(long, value_name = "FILE", conflicts_with = "execute")]
    sql: Option<PathBuf>,
}

#[derive(Args)]
pub struct UndoFlags {
    /// The GTID, FILE:POSITION or commit TSO of a transaction to take back; may be repeated
    #[arg(long = "transaction", value_name = "POINT")]
    transactions: Vec<Position>,
    /// With --until: take back all that committed from this RFC 3339 time with a zone on
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// The end of that time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
    /// Only the tables of this rule, such as 'shop.orders', or of an @FILE of rules; may be repeated
    #[arg(long, value_name = "RULE")]
    filter: Vec<String>,
    /// Write. Without it, only say what would be done
    #[arg(long)]
    execute: bool,
    /// Show the values of each table's first repairs
    #[arg(long)]
    show_rows: bool,
    /// Overrule a guard; overwrite:SCHEMA.TABLE puts old values back over later work. May be repeated
    #[arg(long = "override", value_name = "GUARD[:SUBJECT]")]
    overrides: Vec<String>,
    /// Write no more rows than this in a second
    #[arg(long, value_name = "ROWS")]
    max_rows_per_second: Option<u64>,
    /// Redo logs: NAME or KEYSPACE/NAME, when the storage holds several changefeeds
    #[arg(long, value_name = "NAME")]
    changefeed: Option<String>,
    /// Redo logs: the zone of the TiCDC servers
    #[arg(long, value_name = "ZONE")]
    time_zone: Option<String>,
    #[command(flatten)]
    resources: ResourceFlags,
}

#[derive(Args)]
pub struct History {
    #[command(flatten)]
    log: LogFlags,
    /// The table, under any name that it has had
    #[arg(long, value_name = "SCHEMA.TABLE")]
    table: Option<String>,
    /// The row's primary key; repeat it for each column of the key
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    key: Vec<String>,
    /// Only changes before or after which the column has this value; may be repeated
    #[arg(long = "where", value_name = "COLUMN=VALUE")]
    conditions: Vec<String>,
    /// Only what committed at this RFC 3339 time with a zone, or later
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Only what committed by this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
    /// Only the transaction with this GTID, FILE:POSITION or commit TSO
    #[arg(long, value_name = "POINT")]
    transaction: Option<Position>,
    /// How many changes to list [default: 1000]
    #[arg(long, value_name = "COUNT")]
    limit: Option<u32>,
    /// A server whose tables name the columns, where neither the log nor a backup does
    #[arg(long, value_name = "URI", env = "REDOUBT_SINK_URI", hide_env_values = true)]
    sink_uri: Option<String>,
    #[command(flatten)]
    resources: ResourceFlags,
}

impl UndoFlags {
    /// Without the target.
    pub fn request(&self, place: &Place) -> Result<pb::StartUndoRequest> {
        let text = |given: &Option<String>| given.clone().unwrap_or_default();
        Ok(pb::StartUndoRequest {
            storage: place.storage.clone(),
            retry_deadline: text(&place.retry_deadline),
            transactions: self.transactions.iter().map(answers::named).collect(),
            since: self.since.map(answers::time),
            until: self.until.map(answers::time),
            filter: crate::filter::expand_imports(&self.filter)?,
            execute: self.execute,
            show_rows: self.show_rows,
            overrides: self.overrides.clone(),
            max_rows_per_second: self.max_rows_per_second.unwrap_or_default(),
            changefeed: text(&self.changefeed),
            time_zone: text(&self.time_zone),
            memory_limit: self.resources.memory_limit(),
            tmp_dir: text(&self.resources.tmp_dir),
            ..Default::default()
        })
    }
}

pub async fn undo(Undo { place, sink, job, sql }: Undo, json: bool) -> Outcome {
    let mut spec = undo::spec(pb::StartUndoRequest { sink_uri: sink.sink_uri, ..job.request(&place)? })?;
    spec.options.script = sql.map(std::path::absolute).transpose().map_err(|error| Error::invalid("sql", error))?;
    local::run_job(Ok(spec), &job.resources, json).await
}

pub async fn history(flags: History, json: bool) -> Outcome {
    let table = flags.table.map(|name| {
        let (schema, table) = name.split_once('.').unwrap_or(("", &name));
        pb::TableName { schema: schema.trim_matches('`').to_owned(), table: table.trim_matches('`').to_owned() }
    });
    let request = undo::history_request(pb::GetHistoryRequest {
        table,
        key: flags.key,
        r#where: pairs("where", "COLUMN=VALUE", &flags.conditions)?,
        since: flags.since.map(answers::time),
        until: flags.until.map(answers::time),
        transaction: flags.transaction.as_ref().map(answers::named),
        limit: flags.limit.unwrap_or_default(),
        ..Default::default()
    })?;
    let (log, request) =
        (local::log_request(flags.log)?, HistoryRequest { sink_uri: flags.sink_uri.map(Into::into), ..request });
    let work = async move |context| recover::history(&log, request, &context).await;
    let answer = undo::history(local::with_progress(&flags.resources, json, work).await?);
    if json {
        say_json(&to_json("GetHistoryResponse", &answer));
        return Ok(());
    }
    answer.changes.iter().for_each(say);
    answer.warnings.iter().for_each(|warning| note(format_args!("Warning: {warning}")));
    match (answer.changes.len(), answer.omitted) {
        (0, _) => say("The log has no such change"),
        (_, 0) => {}
        (_, more) => say(format_args!("And {more} more; raise --limit to see them")),
    }
    Ok(())
}
