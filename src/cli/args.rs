//! The commands and their flags. Each help text ends with examples.
#![allow(clippy::large_enum_variant, reason = "one value exists, for the life of the process")]

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use super::backups::{self, BackupFlags, Backups, RestoreChoices, RestoreFlags};
use super::flags::{JobFlags, Part, ResourceFlags, ResumeFlags};
use super::relays::Relays;
use super::replicas::Replicas;
use crate::settings::{DEFAULT_ADDRESS, LogLevel};

macro_rules! examples {
    ($($line:literal),+ $(,)?) => { concat!("Examples:", $("\n  ", $line),+) };
}
pub(super) use examples;

/// Replays TiCDC redo logs and binlogs into MySQL, MariaDB or TiDB, up to an exact, consistent point.
#[derive(Parser)]
#[command(name = "redoubt", version, after_help = examples!(
    "redoubt meta --storage s3://dr-logs/redo",
    "redoubt apply --storage s3://dr-logs/redo --sink-uri 'mysql://root@db:3306/?time-zone=UTC'",
    "redoubt serve --data-dir /var/lib/redoubt",
))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print JSON, one value a line
    #[arg(long, global = true, help_heading = "Output")]
    pub json: bool,
    /// Exit with 2 for a refusal, 3 for a fault worth retrying, 4 for a failed verification
    #[arg(long, global = true, help_heading = "Output")]
    pub detailed_exit_codes: bool,
    /// What to log on standard error [default: warn; for serve, info]
    #[arg(long, global = true, value_name = "LEVEL", ignore_case = true, help_heading = "Output")]
    pub log_level: Option<LogLevel>,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Direct(Redo),
    /// The same commands as `cdc redo` spells them
    #[command(subcommand, after_help = examples!(
        "redoubt redo meta --storage file:///var/redo",
        "redoubt redo apply --tmp-dir /var/tmp --storage file:///var/redo --sink-uri mysql://db:4000/",
    ))]
    Redo(Redo),
    /// Describe a log: its range, tables, DDLs and, for binlogs, largest transactions. Needs no target
    #[command(after_help = examples!(
        "redoubt inspect --storage s3://dr-logs/redo",
        "redoubt inspect --storage file:///var/redo --json",
        "redoubt inspect --storage s3://dr-logs/binlog --filter shop.orders --since 2026-12-20T14:00:00Z",
    ))]
    Inspect {
        #[command(flatten)]
        log: LogFlags,
        #[command(flatten)]
        part: Part,
        #[command(flatten)]
        resources: ResourceFlags,
    },
    /// Compare every key that the log touches with the target, and write nothing
    #[command(after_help = examples!(
        "redoubt verify --storage s3://dr-logs/redo --sink-uri mysql://root@db:3306/",
        "redoubt verify --storage s3://dr-logs/redo --sink-uri mysql://db/ --filter 'shop.*' --show-rows",
    ))]
    Verify(Apply),
    /// Copy one meta and the files that it needs out of a live changefeed's storage
    #[command(after_help = examples!("redoubt freeze --storage s3://dr-logs/redo --to file:///var/drill"))]
    Freeze {
        #[command(flatten)]
        log: LogFlags,
        /// An empty storage to copy to
        #[arg(long, value_name = "URI")]
        to: String,
        #[command(flatten)]
        resources: ResourceFlags,
    },
    /// Take a consistent backup of a live MySQL or MariaDB server, into its relay's archive or directory
    #[command(after_help = examples!(
        "redoubt backup --source-uri mysql://dr@db:3306/ --storage s3://dr-logs/binlog",
        "redoubt backup --source-uri mysql://dr@db:3306/ --storage file:///var/lib/relay --keep 7d",
    ))]
    Backup(backups::Backup),
    /// Bring an empty server to the end of the log, or to --until, from a backup. Run it again to resume
    #[command(after_help = examples!(
        "redoubt restore --storage s3://dr-logs/binlog --sink-uri mysql://root@new:3306/",
        "redoubt restore --storage s3://dr/log --sink-uri mysql://new:3306/ --until 2026-12-20T14:30:00Z",
        "redoubt restore --storage s3://dr/log --sink-uri mysql://db:3306/ --filter shop.orders --into old",
        "redoubt restore --storage s3://dr/log --sink-uri mysql://new:3306/ --from night.sql.gz",
    ))]
    Restore(backups::Restore),
    /// List, check or delete the backups in a storage
    #[command(subcommand, after_help = examples!("redoubt backups list --storage s3://dr-logs/binlog"))]
    Backups(Backups),
    /// Say whether a restore would succeed now, to which times, and how long it would take
    #[command(after_help = examples!("redoubt readiness --storage s3://dr-logs/binlog"))]
    Readiness {
        #[command(flatten)]
        place: backups::Place,
        #[command(flatten)]
        resources: ResourceFlags,
    },
    /// Take transactions back on the live server, and leave all later work. Without --execute it only shows what it would do
    #[command(after_help = examples!(
        "redoubt undo --storage s3://dr/log --sink-uri mysql://root@db:3306/ --transaction 0-1-57",
        "redoubt undo --storage s3://dr/log --sink-uri mysql://root@db:3306/ --transaction 0-1-57 --execute",
    ))]
    Undo(super::undo::Undo),
    /// List the changes of a row or of a transaction, with their values
    #[command(after_help = examples!(
        "redoubt history --storage s3://dr-logs/binlog --table shop.orders --key 4711",
        "redoubt history --storage s3://dr-logs/binlog --transaction 0-1-57 --limit 20",
    ))]
    History(super::undo::History),
    /// Copy a live MySQL or MariaDB server's binlogs, so that they outlive it
    #[command(after_help = examples!(
        "redoubt relay --source-uri mysql://dr@db:3306/ --dir /var/lib/relay",
        "redoubt relay --source-uri mysql://dr@db:3306/ --dir relay --archive s3://dr-logs/binlog --keep 7d",
    ))]
    Relay(super::relay::Flags),
    /// Show, clear or seal what Redoubt keeps on a target
    #[command(subcommand, after_help = examples!("redoubt ledger show --sink-uri mysql://root@db:3306/"))]
    Ledger(Ledger),
    /// Start and watch jobs on a daemon
    #[command(after_help = examples!(
        "redoubt jobs start --storage prod-redo --target dr --wait",
        "redoubt jobs list --server https://redoubt.example.com:7420 --token-file token",
    ))]
    Jobs {
        #[command(subcommand)]
        command: Jobs,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Start and watch relays on a daemon
    #[command(after_help = examples!(
        "redoubt relays start shop --source prod",
        "redoubt relays list --server https://redoubt.example.com:7420 --token-file token",
    ))]
    Relays {
        #[command(subcommand)]
        command: Relays,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Look at the daemons that share a job store
    #[command(after_help = examples!("redoubt replicas list --server https://redoubt.example.com:7420"))]
    Replicas {
        #[command(subcommand)]
        command: Replicas,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Run the daemon
    #[command(after_help = examples!(
        "redoubt serve --listen 127.0.0.1:7420 --data-dir /var/lib/redoubt",
        "REDOUBT_MAX_RUNNING_JOBS=2 redoubt serve --config /etc/redoubt.toml",
    ))]
    Serve(Serve),
    /// Print a shell's completion script
    #[command(after_help = examples!("source <(redoubt completions bash)"))]
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum Redo {
    /// Bring a target to the end of a log, or to --until. Run it again to resume
    #[command(after_help = examples!(
        "redoubt apply --storage s3://dr-logs/redo --sink-uri 'mysql://root@db/?time-zone=UTC' --dry-run",
        "redoubt apply --storage s3://dr-logs/redo --sink-uri 'mysql://root@db/?time-zone=UTC' --verify",
        "redoubt apply --storage s3://dr-logs/redo --sink-uri mysql://db:3306/ --until 2026-12-20T14:30:00Z",
        "redoubt apply --storage s3://dr-logs/binlog --sink-uri mysql://db/ --from dump.sql --before 0-1-57",
    ))]
    Apply(Apply),
    /// Print the range that a log can replay
    #[command(after_help = examples!(
        "redoubt meta --storage file:///var/redo",
        "redoubt meta --storage 's3://dr-logs/redo?endpoint=http://127.0.0.1:9000' --json",
    ))]
    Meta {
        #[command(flatten)]
        log: LogFlags,
        /// Upstream's flag; `meta` needs no scratch space.
        #[arg(long, hide = true)]
        tmp_dir: Option<String>,
    },
}

#[derive(Args)]
pub struct Apply {
    /// The log: file:///path, s3://bucket/prefix, gcs://bucket/prefix or azblob://container/prefix
    #[arg(long, value_name = "URI", env = "REDOUBT_STORAGE", hide_env_values = true)]
    pub storage: String,
    #[command(flatten)]
    pub sink: Sink,
    #[command(flatten)]
    pub job: JobFlags,
    /// Upstream's flag, which opens a port for Go's profiler there and does nothing here.
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true)]
    enable_profiling: Option<Option<String>>,
}

#[derive(Args)]
pub struct Sink {
    /// The target: mysql://user:password@host:port/?options
    #[arg(long, value_name = "URI", env = "REDOUBT_SINK_URI", hide_env_values = true)]
    pub sink_uri: String,
}

#[derive(Args)]
pub struct LogFlags {
    /// The log: file:///path, s3://bucket/prefix, gcs://bucket/prefix or azblob://container/prefix
    #[arg(long, value_name = "URI", env = "REDOUBT_STORAGE", hide_env_values = true)]
    pub storage: String,
    /// NAME or KEYSPACE/NAME, when the storage holds several changefeeds
    #[arg(long, value_name = "NAME")]
    pub changefeed: Option<String>,
    /// How long to retry a fault of the storage [default: 15s]
    #[arg(long, value_name = "DURATION")]
    pub retry_deadline: Option<String>,
}

#[derive(Subcommand)]
pub enum Ledger {
    /// Print how far each table has got, who holds it, and the seal
    #[command(after_help = examples!("redoubt ledger show --sink-uri mysql://root@db:3306/"))]
    Show(Sink),
    /// Forget all progress and lift the seal. User tables are not touched
    #[command(after_help = examples!("redoubt ledger clear --sink-uri mysql://root@db:3306/"))]
    Clear(Sink),
    /// Stop every job that is writing to the target, and refuse later ones
    #[command(after_help = examples!("redoubt ledger seal --sink-uri mysql://root@db:3306/ --reason promoted"))]
    Seal {
        #[command(flatten)]
        sink: Sink,
        /// Shown to whoever the seal stops
        #[arg(long, default_value = "", hide_default_value = true, value_name = "TEXT")]
        reason: String,
    },
}

#[derive(Args)]
#[command(next_help_heading = "Daemon")]
pub struct Daemon {
    /// HOST:PORT, http://HOST:PORT or https://HOST:PORT
    #[arg(long, global = true, value_name = "ADDRESS", env = "REDOUBT_SERVER", default_value = DEFAULT_ADDRESS)]
    pub server: String,
    /// A file that holds the bearer token; REDOUBT_TOKEN may hold the token itself
    #[arg(long, global = true, value_name = "FILE", env = "REDOUBT_TOKEN_FILE")]
    pub token_file: Option<PathBuf>,
    /// The CA of the daemon's certificate [default: the system's]
    #[arg(long, global = true, value_name = "FILE", env = "REDOUBT_CA_FILE")]
    pub ca_file: Option<PathBuf>,
    /// The name that the daemon's certificate must have [default: the host of --server]
    #[arg(long, global = true, value_name = "NAME")]
    pub server_name: Option<String>,
    /// A client certificate
    #[arg(long, global = true, value_name = "FILE", env = "REDOUBT_CERT_FILE")]
    pub cert_file: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, global = true, value_name = "FILE", env = "REDOUBT_KEY_FILE")]
    pub key_file: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Jobs {
    /// Queue a job, and print its id
    #[command(after_help = examples!(
        "redoubt jobs start --storage prod-redo --target dr --dry-run --wait",
        "redoubt jobs start --storage prod-redo --target dr --replicas 3",
        "redoubt jobs start --job-id night-1 --storage s3://dr-logs/redo --sink-uri mysql://db:3306/",
    ))]
    Start(Start),
    /// Queue a backup, and print the job's id
    #[command(after_help = examples!("redoubt jobs backup --source prod --storage relay:shop --wait"))]
    Backup {
        /// The server: a URI, or a name from the daemon's settings
        #[arg(long, value_name = "URI|NAME")]
        source: String,
        #[command(flatten)]
        place: backups::Place,
        #[command(flatten)]
        queued: Queued,
        #[command(flatten)]
        job: BackupFlags,
    },
    /// Queue a restore, and print the job's id
    #[command(after_help = examples!("redoubt jobs restore --storage relay:shop --target standby --wait"))]
    Restore {
        /// The target: a URI, or a name from the daemon's settings
        #[arg(long, value_name = "URI|NAME")]
        target: String,
        #[command(flatten)]
        place: backups::Place,
        #[command(flatten)]
        queued: Queued,
        #[command(flatten)]
        job: RestoreFlags,
    },
    /// Queue an undo or its preview, and print the job's id
    #[command(after_help = examples!("redoubt jobs undo --storage relay:shop --target prod --transaction 0-1-57 --wait"))]
    Undo {
        /// The live server: a URI, or a name from the daemon's settings
        #[arg(long, value_name = "URI|NAME")]
        target: String,
        #[command(flatten)]
        place: backups::Place,
        #[command(flatten)]
        queued: Queued,
        #[command(flatten)]
        job: super::undo::UndoFlags,
    },
    /// Queue a restore that is verified, timed and dropped again, and print the job's id
    #[command(after_help = examples!("redoubt jobs drill --storage relay:shop --target scratch --wait"))]
    Drill {
        /// A target that the daemon's settings mark as scratch
        #[arg(long, value_name = "NAME")]
        target: String,
        #[command(flatten)]
        place: backups::Place,
        #[command(flatten)]
        queued: Queued,
    },
    /// Print a job's state, and its report once it has ended
    #[command(after_help = examples!("redoubt jobs status night-1 --follow"))]
    Status {
        /// The job
        job_id: String,
        /// Show progress until the job ends, and exit with its outcome
        #[arg(long)]
        follow: bool,
    },
    /// Stop a job. It can be resumed later
    #[command(after_help = examples!("redoubt jobs cancel night-1"))]
    Cancel {
        /// The job
        job_id: String,
    },
    /// List jobs, newest first
    #[command(after_help = examples!("redoubt jobs list --state running --state queued --label team=dba"))]
    List {
        /// Only jobs in this state; may be repeated
        #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
        states: Vec<JobState>,
        /// Only jobs with this label; may be repeated
        #[arg(long = "label", value_name = "NAME=VALUE")]
        labels: Vec<String>,
        /// The most jobs to list; 0 lists all
        #[arg(long, default_value_t = 50, value_name = "COUNT")]
        limit: usize,
    },
    /// Run a job that did not succeed again, from where it got to
    #[command(after_help = examples!("redoubt jobs resume night-1 --override triggers:shop.orders --wait"))]
    Resume {
        /// The job
        job_id: String,
        /// Show progress until the job ends, and exit with its outcome
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        resumable: ResumeFlags,
        #[command(flatten)]
        choices: RestoreChoices,
    },
    /// Give what is left of a table to one of the replicas that share a running job
    #[command(after_help = examples!(
        "redoubt jobs move night-1 shop.orders --to redoubt-2",
        "redoubt jobs move night-1 --schema shop.eu orders --to redoubt-2",
    ))]
    Move {
        /// The job
        job_id: String,
        /// SCHEMA.TABLE, or only the table's name with --schema
        table: String,
        /// The table's schema, when its name holds a dot
        #[arg(long, value_name = "NAME")]
        schema: Option<String>,
        /// One of the replicas that `jobs status` lists
        #[arg(long, value_name = "REPLICA")]
        to: String,
    },
    /// Even out what is left of a running job among its replicas
    #[command(after_help = examples!("redoubt jobs rebalance night-1"))]
    Rebalance {
        /// The job
        job_id: String,
    },
}

#[derive(Args)]
pub struct Start {
    /// The log: a URI, or a name from the daemon's settings
    #[arg(long, value_name = "URI|NAME", env = "REDOUBT_STORAGE", hide_env_values = true)]
    pub storage: String,
    /// The target: mysql://user:password@host:port/?options
    #[arg(long, value_name = "URI", env = "REDOUBT_SINK_URI", hide_env_values = true)]
    #[arg(required_unless_present = "target")]
    pub sink_uri: Option<String>,
    /// The target, by its name in the daemon's settings
    #[arg(long, value_name = "NAME")]
    pub target: Option<String>,
    /// Binlogs: as --from, for a backup that the daemon is to read. A URI, a storage's name, or NAME/PATH
    #[arg(long, value_name = "URI|NAME", conflicts_with = "from")]
    pub from_backup: Option<String>,
    #[command(flatten)]
    pub queued: Queued,
    #[command(flatten)]
    pub job: JobFlags,
}

#[derive(Args)]
pub struct Queued {
    /// An id of your own, which makes the command safe to repeat
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub job_id: Option<String>,
    /// A label for `jobs list`; may be repeated
    #[arg(long = "label", value_name = "NAME=VALUE")]
    pub labels: Vec<String>,
    /// Show progress until the job ends, and exit with its outcome
    #[arg(long)]
    pub wait: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum JobState {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    Interrupted,
    #[value(alias = "needs_input")]
    NeedsInput,
}

#[derive(Args)]
pub struct Serve {
    /// A TOML file of settings. REDOUBT_* variables override it, and flags override both
    #[arg(long, value_name = "FILE", env = "REDOUBT_CONFIG")]
    pub config: Option<PathBuf>,
    /// Where to listen [default: 127.0.0.1:7420]
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// Where jobs are stored [default: redoubt-data]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<String>,
    /// The quota that all jobs share [default: 4GiB, or less in a small container]
    #[arg(long, value_name = "SIZE")]
    pub memory_limit: Option<String>,
    /// Share jobs and relays with other replicas through this database, as mysql://user:password@host:3306/database.
    /// REDOUBT_STORE keeps the password out of the process list [default: SQLite in the data directory]
    #[arg(long, value_name = "URL")]
    pub store: Option<String>,
    /// A storage, by name or URI, through which the replicas of one job pass their sorted changes
    #[arg(long, value_name = "URI")]
    pub exchange: Option<String>,
    /// What this replica is called [default: the host's name]
    #[arg(long, value_name = "NAME")]
    pub replica_name: Option<String>,
    /// How long a replica may be silent before others take its work over [default: 10s]
    #[arg(long, value_name = "DURATION")]
    pub lease: Option<String>,
    /// Check the settings, print them without secrets, and exit
    #[arg(long)]
    pub check: bool,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn walk(command: &clap::Command, visit: &mut impl FnMut(&clap::Command)) {
        visit(command);
        command.get_subcommands().for_each(|command| walk(command, visit));
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        Cli::command().debug_assert();
        walk(&Cli::command(), &mut |command| {
            let examples = command.get_after_help().unwrap_or_else(|| panic!("{command} has no examples")).to_string();
            for example in examples.lines().skip(1) {
                assert!(example.len() <= 100, "help would wrap this, and it could not be pasted: {example}");
                let words = example[example.find("redoubt ").unwrap()..].split(' ');
                Cli::try_parse_from(words.map(|word| word.trim_matches(['\'', ')']))).map(drop).unwrap();
            }
        });
    }

    #[test]
    fn the_reference_page_names_every_flag() {
        let page = std::fs::read_to_string("docs/cli.md").unwrap();
        walk(&Cli::command(), &mut |command| {
            for flag in command.get_arguments().filter_map(clap::Arg::get_long) {
                assert!(page.contains(&format!("`--{flag}")), "docs/cli.md lacks --{flag}");
            }
        });
    }
}
