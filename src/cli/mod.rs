//! The `redoubt` command: flags in, terminal output and an exit status out.

mod args;
mod backups;
mod client;
mod flags;
mod local;
mod output;
mod relay;
mod relays;
mod replicas;
mod serve;
mod signals;
mod undo;

use std::ffi::OsString;
use std::process::ExitCode;

use args::{Cli, Command, Redo};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser};
use tracing::Instrument;

use crate::api::{answers, pb};
use crate::error::Error;
use crate::quota::heap;
use crate::settings::{LogFormat, LogLevel};
use crate::{redact, telemetry};

/// Why a command exits with a status other than 0.
struct Failure {
    error: Box<pb::Error>,
    /// Absent when the command has no target, or cannot know.
    target: Option<pb::TargetState>,
    /// Standard output already has the error, as part of a job.
    is_in_json: bool,
    /// The job's report, which follows the error.
    report: Option<String>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error: answers::error(&error, usize::MAX).into(), target: None, is_in_json: false, report: None }
    }
}

impl Failure {
    fn not_looked_at(self) -> Self {
        Self { target: Some(pb::TargetState::NotLookedAt), ..self }
    }
}

type Outcome = Result<(), Failure>;

/// Runs the command line of this process.
pub fn run() -> ExitCode {
    heap::tune();
    let arguments = with_redo_command_first(std::env::args_os().collect());
    let Cli { command, json, detailed_exit_codes, log_level } = match Cli::try_parse_from(&arguments) {
        Ok(cli) => cli,
        Err(error) => return explain_usage(error, &arguments),
    };
    let failure = match execute(command, json, log_level) {
        Ok(()) if output::output_was_lost() => {
            output::note("Error: the command succeeded, but standard output could not be written");
            return ExitCode::FAILURE;
        }
        Ok(()) => return ExitCode::SUCCESS,
        Err(failure) => failure,
    };
    output::note(format_args!("Error: {}", failure.error));
    if let Some(target) = failure.target {
        output::note(target.sentence());
    }
    failure.report.iter().for_each(|report| output::say(format_args!("\n{report}")));
    if json && !failure.is_in_json {
        let target = failure.target.unwrap_or_default().as_str_name();
        output::say_json(
            &serde_json::json!({ "error": output::to_json("Error", &*failure.error), "targetState": target }),
        );
    }
    ExitCode::from(match failure.error.kind() {
        _ if !detailed_exit_codes => 1,
        pb::ErrorKind::Unspecified => 1,
        pb::ErrorKind::Refusal => 2,
        pb::ErrorKind::Retryable => 3,
        pb::ErrorKind::Verification => 4,
    })
}

fn execute(command: Command, json: bool, log_level: Option<LogLevel>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().map_err(Error::internal)?;
    let outcome = if let Command::Serve(flags) = command {
        serve::run(&runtime, flags, log_level)
    } else {
        let format = if json { LogFormat::Json } else { LogFormat::Text };
        let _telemetry =
            runtime.block_on(async { telemetry::init(log_level.unwrap_or(LogLevel::Warn), format, || output::Stderr) });
        let span = tracing::info_span!("command");
        telemetry::continue_trace(&span, |name| std::env::var(name.to_uppercase()).ok());
        runtime.block_on(dispatch(command, json).instrument(span))
    };
    // All that matters has been awaited. A lookup of a host name could keep a blocking thread for long.
    runtime.shutdown_background();
    outcome
}

async fn dispatch(command: Command, json: bool) -> Outcome {
    match command {
        Command::Direct(Redo::Apply(flags)) | Command::Redo(Redo::Apply(flags)) => {
            local::apply(flags, false, json).await
        }
        Command::Direct(Redo::Meta { log, .. }) | Command::Redo(Redo::Meta { log, .. }) => local::meta(log, json).await,
        Command::Verify(flags) => local::apply(flags, true, json).await,
        Command::Inspect { log, part, resources } => local::inspect(log, &part, &resources, json).await,
        Command::Freeze { log, to, resources } => local::freeze(log, to, &resources, json).await,
        Command::Backup(flags) => backups::backup(flags, json).await,
        Command::Restore(flags) => backups::restore(flags, json).await,
        Command::Backups(command) => backups::catalogue(command, json).await,
        Command::Readiness { place, resources } => backups::readiness(place, &resources, json).await,
        Command::Undo(flags) => undo::undo(flags, json).await,
        Command::History(flags) => undo::history(flags, json).await,
        Command::Relay(flags) => relay::run(flags, json).await,
        Command::Ledger(command) => local::ledger(command, json).await,
        Command::Jobs { command, daemon } => client::run(command, &daemon, json).await,
        Command::Relays { command, daemon } => relays::run(command, &daemon, json).await,
        Command::Replicas { command, daemon } => replicas::run(command, &daemon, json).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "redoubt", &mut script);
            output::write(&script);
            Ok(())
        }
        Command::Serve(_) => unreachable!("serve sets up its own logging"),
    }
}

/// `cdc redo` also takes flags before `apply` or `meta`.
fn with_redo_command_first(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if arguments.get(1).is_some_and(|first| first == "redo") {
        let takes_value =
            |flag: &OsString| ["--storage", "--tmp-dir", "--log-level", "--sink-uri"].iter().any(|name| flag == name);
        let is_command = |at: &usize| {
            ["apply", "meta"].iter().any(|name| arguments[*at] == *name) && !takes_value(&arguments[at - 1])
        };
        if let Some(at) = (2..arguments.len()).find(is_command).filter(|_| arguments[2] != "help") {
            arguments[2..=at].rotate_right(1);
        }
    }
    arguments
}

fn explain_usage(mut error: clap::Error, arguments: &[OsString]) -> ExitCode {
    if !error.use_stderr() {
        return if error.print().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    // The message quotes the argument at fault, which may be a URI with a password, or the rest of one after a space.
    let is_stray = matches!(error.kind(), ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand);
    let mut arguments = arguments.iter().map(|argument| argument.to_string_lossy());
    let has_uri = arguments.any(|argument| argument.contains([':', '@']));
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue] {
        let Some(ContextValue::String(given)) = error.get(kind) else { continue };
        let is_flag = given.starts_with("--") && given.bytes().all(|byte| byte == b'-' || byte.is_ascii_lowercase());
        let is_rest = is_stray && has_uri && !is_flag;
        let shown = if is_rest { "...".to_owned() } else { redact::argument(given) };
        if shown != *given {
            error.insert(kind, ContextValue::String(shown));
            error.remove(ContextKind::Suggested);
        }
        if is_rest {
            let tip = "it is not shown, as it may be part of a password; put a value that holds a space in quotes";
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
        }
    }
    output::note(redact::message(error.render().to_string().trim_end()));
    ExitCode::FAILURE
}

/// Prints a job that has ended, and makes its outcome the command's.
fn conclude(job: pb::Job, json: bool) -> Outcome {
    let report = job.report.as_ref().map(|report| report.text.clone()).filter(|text| !json && !text.is_empty());
    if json {
        output::say_json(&output::to_json("Job", &job));
    } else if job.error.is_none() {
        report.iter().for_each(output::say);
    }
    let has_ledger = !matches!(job.mode(), pb::JobMode::Backup | pb::JobMode::UndoPreview | pb::JobMode::Undo);
    let target = has_ledger.then(|| job.target_state());
    let is_binlog = job.range.as_ref().is_some_and(pb::Range::is_in_binlog);
    match (job.mode(), job.error) {
        (_, Some(error)) => return Err(Failure { error: error.into(), target, is_in_json: true, report }),
        _ if json => {}
        (pb::JobMode::Backup, None) => output::say("The backup is complete"),
        (pb::JobMode::Restore, None) => output::say("The restore is complete"),
        (pb::JobMode::Drill, None) => output::say("The drill passed, and the scratch target is cleared"),
        (pb::JobMode::UndoPreview, None) => output::say("Nothing was written. To do this, run it again with --execute"),
        (pb::JobMode::Undo, None) => output::say("The undo is complete"),
        (pb::JobMode::DryRun, None) => output::say("Dry run passed; nothing was written"),
        (pb::JobMode::Verify, None) if job.report.is_some_and(|report| report.is_compared_in_part()) => {
            output::say("Verification passed for what could be compared; the rest is under \"Not checked\"")
        }
        (pb::JobMode::Verify, None) => output::say("Verification found no difference"),
        (_, None) if is_binlog => output::say("Apply binlog successfully"),
        // Scripts written for `cdc redo apply` look for this line.
        (_, None) => output::say("Apply redo log successfully"),
    }
    Ok(())
}
