//! `redoubt relay`: a relay in the foreground, and the operations on its directory.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use jiff::Timestamp;
use tokio::signal::unix::{SignalKind, signal};

use super::{Outcome, output, signals};
use crate::model::GtidSet;
use crate::relay::{self, ArchiveStatus, Gap, Handle, Purge, Retention, Settings, Start, Status};
use crate::settings::units::{format_size, parse_duration, parse_size};

/// How often a status that keeps changing is printed.
const JSON_EVERY: Duration = Duration::from_millis(250);
const LINE_EVERY: Duration = Duration::from_secs(60);

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Flags {
    #[command(subcommand)]
    operation: Option<Operation>,
    /// The server to copy from: mysql://user:password@host:3306/
    #[arg(long, value_name = "URI", env = "REDOUBT_SOURCE_URI", hide_env_values = true, required = true)]
    source_uri: Option<String>,
    /// Where to keep the binlogs. It is created if missing
    #[arg(long, required = true)]
    dir: Option<PathBuf>,
    #[command(flatten)]
    start: StartFlags,
    /// The id to connect with, which no other replica may have [default: a random one]
    #[arg(long, value_name = "ID")]
    server_id: Option<u32>,
    /// Also upload the log to s3://bucket/prefix, gcs://bucket/prefix, azblob://container/prefix or file:///path
    #[arg(long, value_name = "URI", env = "REDOUBT_ARCHIVE", hide_env_values = true)]
    archive: Option<String>,
    /// Give up the archive that the directory had, so that files are removed although it lacks them
    #[arg(long)]
    drop_archive: bool,
    /// The most that the archive may be behind [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    archive_lag: Option<Duration>,
    /// Remove local files that ended longer ago than this [default: keep all]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    keep: Option<Duration>,
    /// Remove the oldest local files while the disk has less room than this
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    min_free: Option<u64>,
    /// Remove archived files that ended longer ago than this [default: keep all]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    keep_archived: Option<Duration>,
    /// Go on past transactions that the source has purged, and record them as a gap
    #[arg(long)]
    fill_gaps: bool,
}

#[derive(Subcommand)]
enum Operation {
    /// Show what a relay's directory holds
    #[command(after_help = "Examples:\n  redoubt relay status --dir /var/lib/relay")]
    Status {
        /// The relay's directory
        #[arg(long)]
        dir: PathBuf,
    },
    /// Make a stopped relay go on from a file of a new or reset server
    #[command(after_help = "Examples:\n  \
        redoubt relay migrate --dir /var/lib/relay --source-uri mysql://dr@db2/ --start-file binlog.000042")]
    Migrate {
        /// The relay's directory
        #[arg(long)]
        dir: PathBuf,
        /// The server to go on with
        #[arg(long, value_name = "URI", env = "REDOUBT_SOURCE_URI", hide_env_values = true)]
        source_uri: String,
        #[command(flatten)]
        start: StartFlags,
    },
    /// Remove old local files, unless a job or the archive needs them
    #[command(after_help = "Examples:\n  redoubt relay purge --dir /var/lib/relay --before 2026-12-01T00:00:00Z")]
    Purge {
        /// The relay's directory
        #[arg(long)]
        dir: PathBuf,
        #[command(flatten)]
        what: PurgeFlags,
        /// The archive that must hold a file before it goes [default: the one that the relay last had]
        #[arg(long, value_name = "URI", env = "REDOUBT_ARCHIVE", hide_env_values = true)]
        archive: Option<String>,
    },
}

#[derive(Args)]
#[group(multiple = false)]
pub struct StartFlags {
    /// The source's file to begin with [default: oldest]
    #[arg(long, value_name = "WHICH")]
    start: Option<End>,
    /// Begin with the file of this name
    #[arg(long, value_name = "NAME")]
    start_file: Option<String>,
    /// Begin with the file that holds the first transaction outside this set, such as a backup's
    #[arg(long, value_name = "SET")]
    start_gtids: Option<GtidSet>,
}

#[derive(Clone, Copy, ValueEnum)]
enum End {
    Oldest,
    Current,
}

impl From<StartFlags> for Start {
    fn from(flags: StartFlags) -> Self {
        let end = if matches!(flags.start, Some(End::Current)) { Self::Current } else { Self::Oldest };
        flags.start_file.map(Self::File).or(flags.start_gtids.map(Self::Gtids)).unwrap_or(end)
    }
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct PurgeFlags {
    /// Every file but the newest
    #[arg(long)]
    inactive: bool,
    /// The files that ended before this RFC 3339 time with a zone
    #[arg(long, value_name = "TIME", value_parser = super::flags::time)]
    before: Option<Timestamp>,
    /// The files before this one, which is in the newest sub-directory unless one is named
    #[arg(long, value_name = "[SUB/]NAME")]
    before_file: Option<String>,
}

impl From<PurgeFlags> for Purge {
    fn from(flags: PurgeFlags) -> Self {
        let before_file = |path: String| match path.split_once('/') {
            Some((sub, name)) => Self::BeforeFile { sub_directory: Some(sub.to_owned()), name: name.to_owned() },
            None => Self::BeforeFile { sub_directory: None, name: path },
        };
        flags.before.map(Self::Before).or(flags.before_file.map(before_file)).unwrap_or(Self::Inactive)
    }
}

pub async fn run(flags: Flags, json: bool) -> Outcome {
    match flags.operation {
        None => {
            let settings = Settings {
                source_uri: flags.source_uri.unwrap_or_default().into(),
                dir: flags.dir.unwrap_or_default(),
                start: flags.start.into(),
                server_id: flags.server_id,
                archive: flags.archive.filter(|uri| !uri.is_empty()).map(Into::into),
                archive_lag: flags.archive_lag,
                retention: Retention {
                    keep: flags.keep,
                    min_free_bytes: flags.min_free,
                    keep_archived: flags.keep_archived,
                },
                fill_gaps: flags.fill_gaps,
                drop_archive: flags.drop_archive,
            };
            foreground(&settings, json).await?;
        }
        Some(Operation::Status { dir }) => {
            let status = relay::inspect(&dir).await?;
            show(json, &status, describe(&status));
        }
        Some(Operation::Migrate { dir, source_uri, start }) => {
            let settings = Settings { source_uri: source_uri.into(), dir, ..Settings::default() };
            let migrated = relay::migrate(&settings, &start.into()).await?;
            let gap = migrated.gap.as_ref().map(|gap| format!("Gap {}", describe_gap(gap)));
            let gap = gap.as_deref().unwrap_or("Nothing is missing");
            let text = format!("The relay will go on from {} in {}\n{gap}", migrated.file, migrated.sub_directory);
            show(json, &migrated, text);
        }
        Some(Operation::Purge { dir, what, archive }) => {
            let archive = match archive.filter(|uri| !uri.is_empty()) {
                Some(uri) => Some(relay::archive_at(uri.into(), &dir).await?),
                None => None,
            };
            let purged = relay::purge(&dir, &what.into(), archive.as_ref(), &Handle::default()).await?;
            let kept = purged.kept.as_ref().map(|why| format!("\nFurther files are kept: {why}")).unwrap_or_default();
            show(json, &purged, format!("Files removed: {} ({}){kept}", purged.files.len(), format_size(purged.bytes)));
        }
    }
    Ok(())
}

fn show(json: bool, value: &impl serde::Serialize, text: String) {
    if json { output::say_json(value) } else { output::say(text) }
}

async fn foreground(settings: &Settings, json: bool) -> Outcome {
    let handle = Handle { cancel: signals::stop_requested(), ..Handle::default() };
    // Listening turns a limit on the size of files into an error, as a full disk is.
    let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ));
    let outcome = tokio::select! {
        outcome = relay::run(settings, &handle) => outcome,
        never = report(&handle, json) => match never {},
    };
    let status = handle.status.borrow().clone();
    if json {
        output::say_json(&status);
    } else if let Some(position) = &status.relay {
        let archive = status.archive.as_ref().map(describe_archive).unwrap_or_default();
        output::say(format_args!("Stopped at {position} in {}{archive}", status.sub_directory));
    }
    Ok(outcome?)
}

/// JSON gets every change. A terminal or a log gets a line when the stream comes up, when it or the archive catches up,
/// and one a minute.
async fn report(handle: &Handle, json: bool) -> std::convert::Infallible {
    let (mut changes, mut told) = (handle.status.subscribe(), None);
    let mut has_archived = false;
    let (mut has_caught_up, mut told_at) = (false, tokio::time::Instant::now());
    loop {
        // The handle keeps the channel open.
        let _ = changes.changed().await;
        let status = changes.borrow_and_update().clone();
        has_caught_up = status.connected && (has_caught_up || status.caught_up == Some(true));
        let is_archived = status.archive.as_ref().is_some_and(|archive| archive.lag_bytes == 0);
        has_archived = has_caught_up && (has_archived || is_archived);
        let stage = status.connected.then(|| (status.sub_directory.clone(), has_caught_up, has_archived));
        if json {
            output::say_json(&status);
        } else if let Some(position) = status.relay.as_ref().filter(|_| status.connected)
            && (stage != told || told_at.elapsed() >= LINE_EVERY)
        {
            let Status { address, sub_directory, .. } = &status;
            let (lag, archive) = (lag(&status), status.archive.as_ref().map(describe_archive).unwrap_or_default());
            output::say(format_args!("Relaying {address} into {sub_directory}: at {position}, lag {lag}{archive}"));
            told_at = tokio::time::Instant::now();
        }
        told = stage;
        tokio::time::sleep(JSON_EVERY).await;
    }
}

fn lag(status: &Status) -> String {
    match (status.caught_up, status.lag_bytes, status.lag_seconds) {
        (Some(true), ..) => "none".to_owned(),
        (_, Some(bytes), Some(seconds)) => format!("{} and {seconds:.0} s", format_size(bytes)),
        (_, Some(bytes), None) => format_size(bytes),
        _ => "unknown".to_owned(),
    }
}

/// The end of a line.
fn describe_archive(archive: &ArchiveStatus) -> String {
    match archive.lag_bytes {
        0 => "; archive lag none".to_owned(),
        bytes => format!("; archive lag {} and {:.0} s", format_size(bytes), archive.lag_seconds),
    }
}

fn describe_gap(gap: &Gap) -> String {
    format!("before {}: {}", gap.sub_directory, gap.reason)
}

/// What a directory holds, as lines for a person.
fn describe(status: &Status) -> String {
    let mut lines = Vec::new();
    let mut line = |label: &str, text: String| lines.push(format!("{:<13}{text}", format!("{label}:")));
    let held = status.relay.as_ref().map(|position| format!("{position} in {}", status.sub_directory));
    line("Relay", held.unwrap_or("empty".to_owned()));
    if let Some((from, until)) = status.recoverable_from.zip(status.recoverable_until) {
        line("Recoverable", format!("{from} to {until}"));
    }
    if let Some(obstacle) = &status.obstacle {
        line("Obstacle", format!("a statement in {} cannot be replayed: {}", obstacle.file, obstacle.reason));
    }
    status.gaps.iter().for_each(|gap| line("Gap", describe_gap(gap)));
    let (held, free) = (format_size(status.disk.used_bytes), format_size(status.disk.available_bytes));
    line("Disk", format!("{held} held, {free} free"));
    lines.join("\n")
}
