//! `redoubt relays`: a client of the daemon's relays. Stopping it never stops a relay.

use std::time::{Duration, Instant};

use clap::{Args, Subcommand};

use super::args::{Daemon, examples};
use super::client::{Connection, RECONNECT_FOR, connect, is_disconnection};
use super::flags::pairs;
use super::output::{columns, note, say, say_json, to_json};
use super::relay::{PurgeFlags, StartFlags};
use super::{Failure, Outcome};
use crate::api::pb::relay_service_client::RelayServiceClient;
use crate::api::{answers, pb, words};
use crate::relay::{Purge, Start};
use crate::settings::units::format_size;

type RelayClient = RelayServiceClient<Connection>;

#[derive(Subcommand)]
pub enum Relays {
    /// List relays by id
    #[command(after_help = examples!("redoubt relays list --label team=dba"))]
    List {
        /// Only relays with this label; may be repeated
        #[arg(long = "label", value_name = "NAME=VALUE")]
        labels: Vec<String>,
    },
    /// Print a relay's stage, positions, lag, recoverable range and gaps
    #[command(after_help = examples!("redoubt relays status shop --follow"))]
    Status {
        /// The relay
        relay_id: String,
        /// Print a line at each change, until the relay is stopped or an error pauses it
        #[arg(long)]
        follow: bool,
    },
    /// Start a relay. Safe to repeat
    #[command(after_help = examples!(
        "redoubt relays start shop --source prod --archive dr-binlogs --keep 7d",
        "redoubt relays start shop --source-uri mysql://relay@db:3306/ --start current",
    ))]
    Start {
        /// An id of your own; jobs read the relay as the storage relay:ID
        relay_id: String,
        /// The source, by its name in the daemon's settings
        #[arg(long, value_name = "NAME")]
        source: Option<String>,
        /// The source: mysql://user:password@host:port/?options
        #[arg(long, value_name = "URI", env = "REDOUBT_SOURCE_URI", hide_env_values = true)]
        #[arg(required_unless_present = "source")]
        source_uri: Option<String>,
        /// A directory on the daemon's machine [default: the id, in its relay_dir]
        #[arg(long, value_name = "DIR")]
        dir: Option<String>,
        #[command(flatten)]
        start: StartFlags,
        /// The server id to replicate as [default: a random one]
        #[arg(long, value_name = "ID", value_parser = clap::value_parser!(u32).range(1..))]
        server_id: Option<u32>,
        #[command(flatten)]
        keeping: Keeping,
        /// Go on past transactions that the source has purged, and record them as a gap
        #[arg(long)]
        fill_gaps: bool,
        /// A label for `relays list`; may be repeated
        #[arg(long = "label", value_name = "NAME=VALUE")]
        labels: Vec<String>,
    },
    /// End a relay's stream until it is resumed
    #[command(after_help = examples!("redoubt relays pause shop"))]
    Pause {
        /// The relay
        relay_id: String,
    },
    /// Run a paused or stopped relay again
    #[command(after_help = examples!("redoubt relays resume shop"))]
    Resume {
        /// The relay
        relay_id: String,
    },
    /// Change a relay's source, archive or retention, and read its secrets again. '' undoes a flag
    #[command(after_help = examples!("redoubt relays reload shop --source standby", "redoubt relays reload shop --keep 3d"))]
    Reload {
        /// The relay
        relay_id: String,
        /// The source, by its name in the daemon's settings
        #[arg(long, value_name = "NAME")]
        source: Option<String>,
        /// The source: mysql://user:password@host:port/?options
        #[arg(long, value_name = "URI", conflicts_with = "source")]
        source_uri: Option<String>,
        #[command(flatten)]
        keeping: Keeping,
        /// Go on past transactions that the source has purged, and record them as a gap
        #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        fill_gaps: Option<bool>,
    },
    /// Open a new sub-directory for a paused relay's source, as after a reset of its binlogs
    #[command(after_help = examples!("redoubt relays migrate shop --start-file bin.000001"))]
    Migrate {
        /// The relay
        relay_id: String,
        #[command(flatten)]
        start: StartFlags,
    },
    /// Remove old files from a relay's directory
    #[command(after_help = examples!("redoubt relays purge shop --before 2026-12-01T00:00:00Z"))]
    Purge {
        /// The relay
        relay_id: String,
        #[command(flatten)]
        files: PurgeFlags,
        /// An ended job that will not be resumed, and so needs the files no longer; may be repeated
        #[arg(long = "abandon-job", value_name = "ID")]
        abandon_jobs: Vec<String>,
    },
    /// End a relay and free its memory. Its files stay
    #[command(after_help = examples!("redoubt relays stop shop --forget"))]
    Stop {
        /// The relay
        relay_id: String,
        /// Also drop it from the daemon's list
        #[arg(long)]
        forget: bool,
        /// With --forget: an ended job that will not be resumed; may be repeated
        #[arg(long = "abandon-job", value_name = "ID", requires = "forget")]
        abandon_jobs: Vec<String>,
    },
}

#[derive(Args)]
pub struct Keeping {
    /// Upload continuously to this storage: a URI, or a name from the daemon's settings
    #[arg(long, value_name = "URI|NAME")]
    archive: Option<String>,
    /// The most that the archive may be behind [default: 5s]
    #[arg(long, value_name = "DURATION")]
    archive_lag: Option<String>,
    /// Remove local files whose last event is older than this
    #[arg(long, value_name = "DURATION")]
    keep: Option<String>,
    /// Remove the oldest local files while the disk has less than this free
    #[arg(long, value_name = "SIZE")]
    min_free: Option<String>,
    /// Remove archived files whose last event is older than this
    #[arg(long, value_name = "DURATION")]
    keep_archived: Option<String>,
}

/// The fields `start`, `start_file` and `start_gtids`.
fn start_fields(flags: StartFlags) -> [String; 3] {
    let none = String::new;
    match Start::from(flags) {
        Start::Oldest => [none(), none(), none()],
        Start::Current => ["current".to_owned(), none(), none()],
        Start::File(name) => [none(), name, none()],
        // An empty set is a start of its own, and an empty field is none.
        Start::Gtids(set) if set.is_empty() => [none(), none(), "0-0-0".to_owned()],
        Start::Gtids(set) => [none(), none(), set.to_string()],
    }
}

pub async fn run(command: Relays, daemon: &Daemon, json: bool) -> Outcome {
    let mut client = RelayClient::new(connect(daemon)?);
    let asks_to_run = matches!(command, Relays::Start { .. } | Relays::Resume { .. } | Relays::Reload { .. });
    let relay = match command {
        Relays::List { labels } => return list(&mut client, &labels, json).await,
        Relays::Status { relay_id, follow: true } => return follow(&mut client, relay_id, json).await,
        Relays::Status { relay_id, .. } => client.get_relay(pb::GetRelayRequest { relay_id }).await?,
        Relays::Start { relay_id, source, source_uri, dir, start, server_id, keeping, fill_gaps, labels } => {
            let [start, start_file, start_gtids] = start_fields(start);
            // A variable that serves `redoubt relay` must not get in the way of --source.
            let is_from_variable = |uri: &String| std::env::var("REDOUBT_SOURCE_URI").is_ok_and(|value| value == *uri);
            let source_uri = source_uri.filter(|uri| source.is_none() || !is_from_variable(uri));
            let request = pb::StartRelayRequest {
                relay_id,
                source: source.unwrap_or_default(),
                source_uri: source_uri.unwrap_or_default(),
                dir: dir.unwrap_or_default(),
                start,
                start_file,
                start_gtids,
                server_id: server_id.unwrap_or_default(),
                archive: keeping.archive.unwrap_or_default(),
                archive_lag: keeping.archive_lag.unwrap_or_default(),
                keep: keeping.keep.unwrap_or_default(),
                min_free: keeping.min_free.unwrap_or_default(),
                keep_archived: keeping.keep_archived.unwrap_or_default(),
                fill_gaps,
                labels: pairs("labels", "NAME=VALUE", &labels)?,
            };
            client.start_relay(request).await?
        }
        Relays::Pause { relay_id } => client.pause_relay(pb::PauseRelayRequest { relay_id }).await?,
        Relays::Resume { relay_id } => client.resume_relay(pb::ResumeRelayRequest { relay_id }).await?,
        Relays::Reload { relay_id, source, source_uri, keeping, fill_gaps } => {
            let Keeping { archive, archive_lag, keep, min_free, keep_archived } = keeping;
            let [source, source_uri] = [source, source_uri].map(Option::unwrap_or_default);
            let request = pb::ReloadRelayRequest {
                relay_id,
                source,
                source_uri,
                archive,
                archive_lag,
                keep,
                min_free,
                keep_archived,
                fill_gaps,
            };
            client.reload_relay(request).await?
        }
        Relays::Migrate { relay_id, start } => return migrate(&mut client, relay_id, start, json).await,
        Relays::Purge { relay_id, files, abandon_jobs } => {
            let mut request = pb::PurgeRelayRequest { relay_id, abandon_jobs, ..Default::default() };
            match Purge::from(files) {
                Purge::Inactive => request.inactive = true,
                Purge::Before(time) => request.before = Some(answers::time(time)),
                Purge::BeforeFile { sub_directory: None, name } => request.before_file = name,
                Purge::BeforeFile { sub_directory: Some(sub), name } => request.before_file = format!("{sub}/{name}"),
            }
            return purge(&mut client, request, json).await;
        }
        Relays::Stop { relay_id, forget, abandon_jobs } => {
            client.stop_relay(pb::StopRelayRequest { relay_id, forget, abandon_jobs }).await?
        }
    };
    let relay = relay.into_inner();
    if json {
        say_json(&to_json("Relay", &relay))
    } else {
        describe(&relay)
    }
    if asks_to_run {
        return outcome(relay);
    }
    relay.error.iter().filter(|_| !json).for_each(|error| say(format_args!("\nError: {error}")));
    Ok(())
}

/// A relay that should run, and that its error has paused, fails the command.
fn outcome(relay: pb::Relay) -> Outcome {
    match (relay.wanted_stage(), relay.error) {
        (pb::RelayStage::Running, Some(error)) => {
            Err(Failure { error: error.into(), target: None, is_in_json: true, report: None })
        }
        _ => Ok(()),
    }
}

async fn migrate(client: &mut RelayClient, relay_id: String, start: StartFlags, json: bool) -> Outcome {
    let [start, start_file, start_gtids] = start_fields(start);
    let request = pb::MigrateRelayRequest { relay_id, start, start_file, start_gtids };
    let migrated = client.migrate_relay(request).await?.into_inner();
    if json {
        say_json(&to_json("MigrateRelayResponse", &migrated));
        return Ok(());
    }
    say(format_args!("Opened {}, to begin at {} once the relay is resumed", migrated.sub_directory, migrated.file));
    migrated.gap.iter().for_each(|found| say(format_args!("Gap: {}", gap(found))));
    Ok(())
}

async fn purge(client: &mut RelayClient, request: pb::PurgeRelayRequest, json: bool) -> Outcome {
    let purged = client.purge_relay(request).await?.into_inner();
    if json {
        say_json(&to_json("PurgeRelayResponse", &purged));
        return Ok(());
    }
    purged.files.iter().for_each(say);
    say(format_args!("Files removed: {} ({})", purged.files_total, format_size(purged.size_bytes)));
    if !purged.kept.is_empty() {
        say(format_args!("Kept: {}", purged.kept));
    }
    Ok(())
}

/// Waits through a restart of the daemon.
async fn follow(client: &mut RelayClient, relay_id: String, json: bool) -> Outcome {
    let (mut shown, mut heard_at) = (String::new(), None);
    loop {
        let attempt = async {
            let request = pb::WatchRelayRequest { relay_id: relay_id.clone() };
            let mut snapshots = client.watch_relay(request).await?.into_inner();
            while let Some(relay) = snapshots.message().await? {
                heard_at = Some(Instant::now());
                let line = format!("{}: {}, lag {}", stage(&relay), place(&relay.position), lag(&relay));
                if json {
                    say_json(&to_json("Relay", &relay));
                } else if line != shown {
                    say(&line);
                }
                shown = line;
                if relay.stage() == pb::RelayStage::Stopped || outcome(relay.clone()).is_err() {
                    return Ok(relay);
                }
            }
            Err(tonic::Status::unavailable("the daemon stopped before the relay did"))
        };
        match attempt.await {
            Ok(relay) => return outcome(relay),
            Err(status) if is_disconnection(&status) && heard_at.is_some_and(|at| at.elapsed() < RECONNECT_FOR) => {}
            Err(status) => return Err(status.into()),
        }
        if !std::mem::take(&mut shown).is_empty() {
            note(format_args!("Lost the daemon; trying again for {} s", RECONNECT_FOR.as_secs()));
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

fn stage(relay: &pb::Relay) -> String {
    let stage = words(relay.stage().as_str_name(), "RELAY_STAGE_");
    match (relay.stage(), &relay.error) {
        (pb::RelayStage::Paused, Some(error)) => format!("{stage} ({})", error.code),
        (pb::RelayStage::Running, _) if relay.health() == pb::RelayHealth::Failing => format!("{stage} (not copying)"),
        (pb::RelayStage::Running, _) if !relay.connected => format!("{stage} (connecting)"),
        _ => stage,
    }
}

fn place(position: &Option<pb::Position>) -> String {
    position.as_ref().map_or("unknown".to_owned(), |position| format!("{}:{}", position.file, position.offset))
}

fn behind(bytes: Option<u64>, seconds: Option<f64>) -> String {
    let known = Vec::from_iter(bytes.map(format_size).into_iter().chain(seconds.map(|lag| format!("{lag:.0} s"))));
    if known.is_empty() { "unknown".to_owned() } else { known.join(", ") }
}

fn lag(relay: &pb::Relay) -> String {
    if relay.caught_up() { "none".to_owned() } else { behind(relay.lag_bytes, relay.lag_seconds) }
}

fn gap(gap: &pb::RelayGap) -> String {
    let missing = if gap.missing.is_empty() { String::new() } else { format!(" (missing {})", gap.missing) };
    format!("before {}: {}{missing}", gap.sub_directory, gap.reason)
}

fn describe(relay: &pb::Relay) {
    let line = |name: &str, value: &str| {
        if !value.is_empty() {
            say(format_args!("{:14}{value}", format!("{name}:")));
        }
    };
    let gtids = |position: &Option<pb::Position>| position.clone().unwrap_or_default().gtid_set;
    line("Relay", &relay.relay_id);
    line("Stage", &stage(relay));
    line("Replica", &relay.owner);
    relay.retry.iter().for_each(|retry| line("Retrying", &format!("{} (attempt {})", retry.reason, retry.attempts)));
    line("Source", &format!("{}, at {}", relay.source, place(&relay.source_position)));
    line("Source GTIDs", &gtids(&relay.source_position));
    line("Directory", &format!("{} ({})", relay.dir, format_size(relay.size_bytes)));
    if relay.position.is_some() {
        line("Position", &format!("{}/{}", relay.sub_directory, place(&relay.position)));
    }
    line("GTIDs", &gtids(&relay.position));
    line("Lag", &lag(relay));
    if let (Some(from), Some(until)) = (relay.recoverable_from, relay.recoverable_until) {
        line("Recoverable", &format!("{from} to {until}, from the storage {}", relay.storage));
    }
    line("Unreadable", &relay.unreadable);
    line("Obstacle", &relay.obstacle);
    relay.gaps.iter().for_each(|found| line("Gap", &gap(found)));
    if let Some(archive) = &relay.archive {
        line("Archive", &format!("{}, lag {}", archive.storage, behind(archive.lag_bytes, archive.lag_seconds)));
        line("Upload fault", &archive.fault);
    }
    line("Pinned by", &relay.pinned_by.join(", "));
}

async fn list(client: &mut RelayClient, labels: &[String], json: bool) -> Outcome {
    let request = pb::ListRelaysRequest { labels: pairs("labels", "NAME=VALUE", labels)? };
    let relays = client.list_relays(request).await?.into_inner().relays;
    if json {
        relays.iter().for_each(|relay| say_json(&to_json("Relay", relay)));
        return Ok(());
    }
    let row = |one: &pb::Relay| [one.relay_id.clone(), stage(one), place(&one.position), lag(one), one.source.clone()];
    say(columns(["RELAY", "STAGE", "POSITION", "LAG", "SOURCE"], relays.iter().map(row)));
    Ok(())
}
