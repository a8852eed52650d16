//! The flags of a job. They become an API request even when no daemon is involved, so each one has a field.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use crate::api::{answers, pb, requests};
use crate::error::{Error, Result};
use crate::model::Position;
use crate::model::binlog::Start;
use crate::recover::read_backup;

#[derive(Args)]
pub struct JobFlags {
    /// Run every check and write nothing at all
    #[arg(long, conflicts_with = "verify_only")]
    dry_run: bool,
    /// After writing, read every touched key back and compare it with the log
    #[arg(long)]
    verify: bool,
    /// Only compare the target with the log, as `redoubt verify` does
    #[arg(long)]
    verify_only: bool,
    /// A changefeed's TOML file, of which the [filter] section is used
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Finish by recording the point reached in tidb_cdc.syncpoint_v1
    #[arg(long)]
    syncpoint: bool,
    /// Binlogs: keep the writes out of the target's own binlog
    #[arg(long)]
    no_target_binlog: bool,
    /// Binlogs: replay CREATE USER, GRANT and the like, which are otherwise skipped and listed
    #[arg(long)]
    accounts: bool,
    #[command(flatten)]
    resumable: ResumeFlags,
}

// The flags that `jobs resume` takes too.
#[derive(Args)]
pub struct ResumeFlags {
    /// Binlogs: where the target stands, as a GTID set, FILE:POSITION, or the path or URI of the restored backup
    #[arg(long, value_name = "POINT|BACKUP", value_parser = NonEmptyStringValueParser::new())]
    from: Option<String>,
    /// NAME or KEYSPACE/NAME, when the storage holds several changefeeds
    #[arg(long, value_name = "NAME")]
    changefeed: Option<String>,
    /// Stop at this TSO, RFC 3339 time with a zone, GTID or FILE:POSITION [default: the end of the log]
    #[arg(long, value_name = "POINT")]
    until: Option<Position>,
    /// Stop just short of this point, such as a transaction that `redoubt inspect` lists
    #[arg(long, value_name = "POINT", conflicts_with = "until")]
    before: Option<Position>,
    /// Binlogs: leave out the transaction with this GTID, or at this FILE:POSITION; may be repeated
    #[arg(long = "skip-gtid", value_name = "GTID")]
    skip_gtids: Vec<Position>,
    /// A TiCDC table rule such as 'shop.*' or '!shop.tmp_*', or @FILE of rules; may be repeated
    #[arg(long, value_name = "RULE")]
    filter: Vec<String>,
    /// Overrule a guard, spelled as its refusal says; may be repeated
    #[arg(long = "override", value_name = "GUARD[:SUBJECT]")]
    overrides: Vec<String>,
    /// Leave out the DDL with this commit ts; may be repeated
    #[arg(long = "skip-ddl", value_name = "TS", value_delimiter = ',')]
    skip_ddls: Vec<u64>,
    /// Run SQL in place of the DDL with this commit ts; may be repeated
    #[arg(long = "replace-ddl", value_name = "TS=SQL")]
    replace_ddls: Vec<String>,
    /// Put the values of the first rows that differ, or that depend on a skipped transaction, into the report
    #[arg(long)]
    show_rows: bool,
    /// As time-zone in the sink URI, and in its place
    #[arg(long, value_name = "ZONE")]
    time_zone: Option<String>,
    /// Keep nothing on the target, and so give up resuming and fencing
    #[arg(long)]
    no_ledger: bool,
    /// The ticdc_cluster_id of the syncpoint [default: default]
    #[arg(long, value_name = "ID")]
    cluster_id: Option<String>,
    /// Write no more rows than this in a second; 0 sets no limit
    #[arg(long, value_name = "ROWS")]
    max_rows_per_second: Option<u64>,
    /// How long to retry a fault of the storage or the target [default: 10m]
    #[arg(long, value_name = "DURATION")]
    retry_deadline: Option<String>,
    /// For a daemon's job: how many replicas share the work, at most 100 [default: 1]
    #[arg(long, value_name = "COUNT")]
    replicas: Option<u32>,
    #[command(flatten)]
    pub resources: ResourceFlags,
}

// The part of a log that `inspect` describes.
#[derive(Args)]
pub struct Part {
    /// Only the tables of this rule, such as 'shop.*', or of an @FILE of rules; may be repeated
    #[arg(long, value_name = "RULE")]
    filter: Vec<String>,
    /// Only what committed at this RFC 3339 time with a zone, or later
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Only what committed by this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
    /// Binlogs: begin at this GTID set, FILE:POSITION, or where this backup was taken
    #[arg(long, value_name = "POINT|BACKUP", value_parser = NonEmptyStringValueParser::new())]
    from: Option<String>,
    /// Binlogs: how many of the largest transactions to list [default: 10]
    #[arg(long, value_name = "COUNT")]
    largest: Option<u32>,
}

pub fn time(text: &str) -> Result<Timestamp, &'static str> {
    text.parse().map_err(|_| "give an RFC 3339 time with a zone, such as 2026-12-20T14:30:00+01:00")
}

impl Part {
    /// Without the storage.
    pub async fn request(&self) -> Result<pb::InspectRequest> {
        let from = start(self.from.as_deref()).await?;
        Ok(pb::InspectRequest {
            filter: crate::filter::expand_imports(&self.filter)?,
            since: self.since.map(answers::time),
            until: self.until.map(answers::time),
            from_record: from.as_ref().and_then(requests::backup::message),
            from: from.map(answers::start),
            largest: self.largest,
            ..Default::default()
        })
    }
}

#[derive(Args, Default)]
pub struct ResourceFlags {
    /// A size such as 256MiB, or a bare number of GiB [default: 1GiB, or less in a small container]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<String>,
    /// Where to spill what does not fit in memory. Nothing that is in it is touched
    #[arg(long, value_name = "DIR")]
    pub tmp_dir: Option<String>,
}

impl ResourceFlags {
    /// Upstream's bare number is a hint that it caps at what the machine has.
    pub fn is_hint(&self) -> bool {
        self.memory_limit.as_ref().is_some_and(|text| text.parse::<f64>().is_ok())
    }

    /// With a unit, or empty.
    pub fn memory_limit(&self) -> String {
        self.memory_limit.clone().unwrap_or_default() + if self.is_hint() { "GiB" } else { "" }
    }
}

impl JobFlags {
    pub fn resources(&self) -> &ResourceFlags {
        &self.resumable.resources
    }

    /// Without the storage and the target.
    pub async fn request(&self) -> Result<pb::StartApplyRequest> {
        let &Self { ref config, ref resumable, dry_run, verify, verify_only, syncpoint, no_target_binlog, accounts } =
            self;
        let resumable = requests::as_start(resumable.request().await?);
        let config = config.as_deref().map(|path| read("config", path)).transpose()?.unwrap_or_default();
        Ok(pb::StartApplyRequest {
            dry_run,
            verify,
            verify_only,
            config,
            syncpoint,
            no_target_binlog,
            accounts,
            ..resumable
        })
    }
}

impl ResumeFlags {
    /// Without the job id, and what only a restore has.
    pub async fn request(&self) -> Result<pb::ResumeRequest> {
        let from = start(self.from.as_deref()).await?;
        Ok(pb::ResumeRequest {
            from_record: from.as_ref().and_then(requests::backup::message),
            from: from.map(answers::start),
            from_backup: String::new(),
            time_zone: self.time_zone.clone().unwrap_or_default(),
            show_rows: self.show_rows,
            job_id: String::new(),
            changefeed: self.changefeed.clone().unwrap_or_default(),
            until: self.until.as_ref().map(answers::named),
            before: self.before.as_ref().map(answers::named),
            skip_gtids: self.skip_gtids.iter().map(answers::named).collect(),
            cluster_id: self.cluster_id.clone().unwrap_or_default(),
            filter: crate::filter::expand_imports(&self.filter)?,
            overrides: self.overrides.clone(),
            skip_ddls: self.skip_ddls.clone(),
            replace_ddls: pairs("replace_ddls", "TS=SQL, with the DDL's commit ts", &self.replace_ddls)?,
            no_ledger: self.no_ledger,
            max_rows_per_second: self.max_rows_per_second,
            retry_deadline: self.retry_deadline.clone().unwrap_or_default(),
            memory_limit: self.resources.memory_limit(),
            tmp_dir: self.resources.tmp_dir.clone().unwrap_or_default(),
            // To a resume, the field's 0 says that the flag was not given.
            replicas: self.replicas.map_or(0, |count| count.max(1)),
            backup: String::new(),
            into: String::new(),
            skip_accounts: false,
        })
    }
}

/// What `--from` says. A backup is read here, on the caller's machine.
async fn start(from: Option<&str>) -> Result<Option<Start>> {
    let Some(text) = from else { return Ok(None) };
    let (path, is_here) = (Path::new(text), Path::new(text).exists());
    let start = match (text.parse(), is_here) {
        (Ok(Position::Gtids(_) | Position::Place { .. }), true) if path.is_relative() => {
            let cause = "this is both a position and the name of a file here";
            return Err(Error::invalid("from", cause).with_next_step("Give the file's full path, or run elsewhere."));
        }
        (Ok(Position::Gtids(gtids)), _) => Start { gtids: Some(gtids), ..Start::default() },
        (Ok(Position::Place { file, offset }), false) => Start { place: Some((file, offset)), ..Start::default() },
        (Ok(Position::Tso(_) | Position::Time(_)), false) => {
            return Err(Error::invalid(
                "from",
                "give a GTID set, FILE:POSITION or a backup; a time is not exact enough",
            ));
        }
        _ => read_backup("from", &text.into(), requests::LOOKUP_DEADLINE, &CancellationToken::new()).await?,
    };
    Ok(Some(start))
}

pub fn pairs<K: std::str::FromStr + Ord>(field: &str, form: &str, texts: &[String]) -> Result<BTreeMap<K, String>> {
    let mut pairs = BTreeMap::new();
    for text in texts {
        let pair = text.split_once('=').and_then(|(key, value)| Some((key.trim().parse().ok()?, value.to_owned())));
        let (key, value) = pair.ok_or_else(|| Error::invalid(field, format_args!("write {form}")))?;
        if pairs.insert(key, value).is_some() {
            return Err(Error::invalid(field, "has two values for one key"));
        }
    }
    Ok(pairs)
}

/// An empty file is what a failed export leaves. Taken for no rules, it would replay every table.
pub fn read(field: &str, path: &Path) -> Result<String> {
    let text = crate::settings::file::read_text(path)
        .map_err(|error| Error::invalid(field, format_args!("cannot read {}: {error}", path.display())))?;
    if text.trim_start_matches('\u{feff}').trim().is_empty() {
        return Err(Error::invalid(field, format_args!("{} is empty", path.display())));
    }
    Ok(text)
}
