//! `redoubt backup`, `restore`, `backups` and `readiness`, and the flags that they share with a daemon's jobs.

use clap::{Args, Subcommand};
use indicatif::HumanCount;

use super::args::{Sink, examples};
use super::flags::{ResourceFlags, pairs};
use super::local::{run_job, with_progress};
use super::output::{columns, say, say_either, say_json, to_json};
use super::{Failure, Outcome};
use crate::api::{answers, backups, pb, requests, words};
use crate::error::{Code, Error, Result};
use crate::model::Position;
use crate::recover::{self, LogRequest};
use crate::settings::units::format_size;

#[derive(Args)]
pub struct Backup {
    /// The server to back up: mysql://user:password@host:3306/
    #[arg(long, value_name = "URI", env = "REDOUBT_SOURCE_URI", hide_env_values = true)]
    source_uri: String,
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    job: BackupFlags,
}

#[derive(Args)]
pub struct BackupFlags {
    /// Afterwards delete the backups that are not needed to restore to any time within this [default: keep all]
    #[arg(long, value_name = "DURATION")]
    keep: Option<String>,
    /// Read no more rows than this in a second
    #[arg(long, value_name = "ROWS")]
    max_rows_per_second: Option<u64>,
    #[command(flatten)]
    resources: ResourceFlags,
}

#[derive(Args)]
pub struct Place {
    /// A relay's archive or directory: file:///path, s3://bucket/prefix, gcs://bucket/prefix or azblob://container/prefix
    #[arg(long, value_name = "URI", env = "REDOUBT_STORAGE", hide_env_values = true)]
    pub storage: String,
    /// How long to retry a fault of the storage or the server [default: 10m for a job, otherwise 15s]
    #[arg(long, value_name = "DURATION")]
    pub retry_deadline: Option<String>,
}

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    sink: Sink,
    #[command(flatten)]
    job: RestoreFlags,
}

#[derive(Args)]
pub struct RestoreFlags {
    /// Stop at this RFC 3339 time with a zone, GTID or FILE:POSITION [default: the end of the log]
    #[arg(long, value_name = "POINT")]
    until: Option<Position>,
    /// Stop just short of this point, such as a transaction that `redoubt inspect` lists
    #[arg(long, value_name = "POINT", conflicts_with = "until")]
    before: Option<Position>,
    /// Only the tables of this rule, such as 'shop.orders', or of an @FILE of rules; may be repeated
    #[arg(long, value_name = "RULE")]
    filter: Vec<String>,
    #[command(flatten)]
    choices: RestoreChoices,
    /// Load this dump of mysqldump, mariadb-dump or mydumper in place of a backup: a path or a URI
    #[arg(long, value_name = "DUMP", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    from: Option<String>,
    /// Besides the backup's tables, also read back every key that the log touches
    #[arg(long)]
    verify: bool,
    /// Put the values of the first rows that differ into the report
    #[arg(long)]
    show_rows: bool,
    /// Leave out the transaction with this GTID, or at this FILE:POSITION; may be repeated
    #[arg(long = "skip-gtid", value_name = "GTID")]
    skip_gtids: Vec<Position>,
    /// Leave out the DDL with this number; may be repeated
    #[arg(long = "skip-ddl", value_name = "NUMBER", value_delimiter = ',')]
    skip_ddls: Vec<u64>,
    /// Run SQL in place of the DDL with this number; may be repeated
    #[arg(long = "replace-ddl", value_name = "NUMBER=SQL")]
    replace_ddls: Vec<String>,
    /// Overrule a guard, spelled as its refusal says; may be repeated
    #[arg(long = "override", value_name = "GUARD[:SUBJECT]")]
    overrides: Vec<String>,
    /// Keep the writes out of the target's own binlog
    #[arg(long)]
    no_target_binlog: bool,
    /// The zone of the source's machine, if no relay has recorded it
    #[arg(long, value_name = "ZONE")]
    time_zone: Option<String>,
    /// Write no more rows than this in a second
    #[arg(long, value_name = "ROWS")]
    max_rows_per_second: Option<u64>,
    #[command(flatten)]
    resources: ResourceFlags,
}

// Those that `jobs resume` takes too.
#[derive(Args)]
pub struct RestoreChoices {
    /// Restore: put the selected tables into this schema, so that they can stand beside the live ones
    #[arg(long, value_name = "SCHEMA", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub into: Option<String>,
    /// Restore: start from the backup with this id [default: the newest that is whole and not past the stop point]
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub backup: Option<String>,
    /// Restore: leave out the accounts of the backup and of the log
    #[arg(long)]
    pub skip_accounts: bool,
}

#[derive(Subcommand)]
pub enum Backups {
    /// List the backups, newest first, and find missing files
    #[command(after_help = examples!("redoubt backups list --storage s3://dr-logs/binlog"))]
    List(Place),
    /// Read every file of a backup, or of all, and hold it against its checksum
    #[command(after_help = examples!("redoubt backups check --storage s3://dr-logs/binlog"))]
    Check {
        /// The backup [default: all]
        id: Option<String>,
        #[command(flatten)]
        place: Place,
    },
    /// Delete a backup
    #[command(after_help = examples!("redoubt backups delete 20261220T020000.412Z-5f3a --storage s3://dr-logs/binlog"))]
    Delete {
        /// The backup
        id: String,
        /// Even if it is the last whole one
        #[arg(long)]
        last: bool,
        #[command(flatten)]
        place: Place,
    },
}

impl Place {
    fn request(self) -> Result<LogRequest> {
        let retry_deadline =
            requests::retry_deadline(&self.retry_deadline.unwrap_or_default())?.unwrap_or(requests::LOOKUP_DEADLINE);
        Ok(LogRequest { storage: self.storage.into(), changefeed: None, retry_deadline })
    }
}

impl BackupFlags {
    /// Without the source.
    pub fn request(&self, place: &Place) -> pb::StartBackupRequest {
        pb::StartBackupRequest {
            storage: place.storage.clone(),
            retry_deadline: place.retry_deadline.clone().unwrap_or_default(),
            keep: self.keep.clone().unwrap_or_default(),
            max_rows_per_second: self.max_rows_per_second.unwrap_or_default(),
            memory_limit: self.resources.memory_limit(),
            ..Default::default()
        }
    }
}

impl RestoreFlags {
    /// Without the target.
    pub fn request(&self, place: &Place) -> Result<pb::StartRestoreRequest> {
        let text = |given: &Option<String>| given.clone().unwrap_or_default();
        Ok(pb::StartRestoreRequest {
            storage: place.storage.clone(),
            retry_deadline: text(&place.retry_deadline),
            until: self.until.as_ref().map(answers::named),
            before: self.before.as_ref().map(answers::named),
            filter: crate::filter::expand_imports(&self.filter)?,
            into: text(&self.choices.into),
            backup: text(&self.choices.backup),
            skip_accounts: self.choices.skip_accounts,
            from_backup: text(&self.from),
            verify: self.verify,
            show_rows: self.show_rows,
            skip_gtids: self.skip_gtids.iter().map(answers::named).collect(),
            skip_ddls: self.skip_ddls.clone(),
            replace_ddls: pairs("replace_ddls", "NUMBER=SQL, with the DDL's number", &self.replace_ddls)?,
            overrides: self.overrides.clone(),
            no_target_binlog: self.no_target_binlog,
            time_zone: text(&self.time_zone),
            max_rows_per_second: self.max_rows_per_second.unwrap_or_default(),
            memory_limit: self.resources.memory_limit(),
            tmp_dir: text(&self.resources.tmp_dir),
            ..Default::default()
        })
    }
}

pub async fn backup(Backup { source_uri, place, job }: Backup, json: bool) -> Outcome {
    let spec = backups::backup_spec(pb::StartBackupRequest { source_uri, ..job.request(&place) });
    run_job(spec, &job.resources, json).await.map_err(|failure| Failure { target: None, ..failure })
}

pub async fn restore(Restore { place, sink, job }: Restore, json: bool) -> Outcome {
    let request = job.request(&place).map(|request| pb::StartRestoreRequest { sink_uri: sink.sink_uri, ..request });
    run_job(request.and_then(backups::restore_spec), &job.resources, json).await
}

pub async fn catalogue(command: Backups, json: bool) -> Outcome {
    let resources = ResourceFlags::default();
    let (request, only, reads_all) = match command {
        Backups::List(place) => (place.request()?, None, false),
        Backups::Check { id, place } => (place.request()?, id, true),
        Backups::Delete { id, last, place } => {
            let (request, done) = (place.request()?, format!("Deleted {id}"));
            with_progress(&resources, true, async move |context| {
                recover::delete_backup(&request, &id, last, &context).await
            })
            .await?;
            say_either(json, "DeleteBackupResponse", &pb::DeleteBackupResponse {}, done);
            return Ok(());
        }
    };
    let is_named = only.is_some();
    let list = async move |context| recover::list_backups(&request, only.as_deref(), reads_all, &context).await;
    let listed = with_progress(&resources, json, list).await?;
    let answer = backups::listed(&listed);
    say_either(json, "ListBackupsResponse", &answer, table(&answer));
    if !reads_all {
        return Ok(());
    }
    // One that is being taken is no flaw of the others.
    let mut flaws =
        listed.iter().filter(|backup| backup.is_finished || is_named).filter_map(|backup| backup.damage.clone());
    match flaws.next() {
        Some(first) => Err(first.with_others(flaws).into()),
        None if listed.iter().any(|backup| backup.is_finished) => Ok(()),
        None => Err(Error::new(
            Code::BackupNotFound,
            "the storage holds no finished backup",
            "Check the storage, or take one.",
        )
        .into()),
    }
}

fn table(answer: &pb::ListBackupsResponse) -> String {
    if answer.backups.is_empty() {
        return "The storage holds no backups".to_owned();
    }
    let row = |listed: &pb::ListedBackup| {
        let pb::Backup { id, position, source, tables, rows, size_bytes } = listed.backup.clone().unwrap_or_default();
        let count = |count| position.as_ref().map(|_| HumanCount(count).to_string()).unwrap_or_default();
        let at = position.as_ref().map(|at| format!("{}:{}", at.file, at.offset)).unwrap_or_default();
        [
            id,
            words(listed.state().as_str_name(), "BACKUP_STATE_"),
            count(tables),
            count(rows),
            format_size(size_bytes),
            source,
            at,
        ]
    };
    columns(["ID", "STATE", "TABLES", "ROWS", "SIZE", "SOURCE", "POSITION"], answer.backups.iter().map(row))
}

pub async fn readiness(place: Place, resources: &ResourceFlags, json: bool) -> Outcome {
    let (shown, request) = (crate::daemon::without_credentials(&place.storage), place.request()?);
    let found =
        with_progress(resources, json, async move |context| recover::readiness(&request, &context).await).await?;
    let answer = backups::readiness(shown, &found);
    match (json, &found.problem) {
        (true, _) => say_json(&to_json("Readiness", &answer)),
        (false, None) => say(format_args!("{answer}Ready")),
        (false, Some(_)) => {}
    }
    let report = (!json).then(|| format!("{answer}Not ready: a restore would fail"));
    found.problem.map_or(Ok(()), |problem| Err(Failure { is_in_json: true, report, ..problem.into() }))
}
