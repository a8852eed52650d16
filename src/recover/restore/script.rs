//! Loads another tool's backup: the one script of `mysqldump` or `mariadb-dump`, or the many of mydumper.
//!
//! It is read through once before the first write. Such a backup has no checksums and no chunks that could be marked, so
//! a run that finds a load unfinished drops what that has made, and begins again.

use std::sync::{Arc, LazyLock};

use futures_util::future::try_join_all;
use regex::bytes::Regex;
use tokio::sync::mpsc;

use super::define::prepared;
use super::failed;
use super::plan::{Continuation, Planner};
use crate::binlog::Prefix;
use crate::error::{Code, Error, Result};
use crate::filter::is_system_schema;
use crate::ledger::fence::Slot;
use crate::model::binlog::Query;
use crate::model::snapshot::Phase;
use crate::model::{TableName, quote};
use crate::recover::LogRequest;
use crate::recover::dump::{Scripts, read_backup};
use crate::replay::binlog::Base;
use crate::replay::progress::Progress;
use crate::replay::run::Run;
use crate::resources::Resources;
use crate::sql::{self, Action, Logged};
use crate::target::{Connection, Session};

const WRITERS: u32 = 4;

/// The first words of a statement, also inside a comment for some versions.
static OPENING: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?i-u)^\s*(?:/\*M?!\d+\s*)?(?:(?P<rows>INSERT|REPLACE)\b|(?P<load>LOAD)\b|USE\s+(?:`(?P<schema>(?:[^`]|``)+)`|(?P<word>\w+))|(?P<unwanted>SET\s+(?:@@)?GLOBAL|SET\s+\S*SQL_LOG_BIN|SET\s+@MYSQLDUMP_TEMP_LOG_BIN|CHANGE|STOP|START|RESET|LOCK|UNLOCK|FLUSH|COMMIT|PREPARE|EXECUTE|DROP\s+PREPARE|DEALLOCATE|DROP\s+DATABASE|SET\s+(?:@@|@OLD_)?AUTOCOMMIT|SET\s+(?:@@)?UNIQUE_CHECKS)\b|(?P<setting>SET\s+(?:@|NAMES|SESSION|[a-z_]+\s*=)))";
    Regex::new(pattern).expect("a valid pattern")
});

/// What to do with a statement.
enum Part {
    /// Any connection may run it.
    Rows(Vec<u8>),
    /// Every connection has to.
    Setting(Vec<u8>),
    /// It runs alone.
    Definition(Box<Query>, Logged),
}

pub struct Dump {
    /// Tells it from a dump that was taken elsewhere in the log.
    pub id: String,
    pub has_events: bool,
    scripts: Arc<Scripts>,
    /// The statements that drop all that it creates.
    undoing: Vec<String>,
    longest: u64,
}

/// Visits the statements that are to run. Blocks.
fn read(
    scripts: &Scripts,
    resources: &Resources,
    progress: &Progress,
    visit: &mut dyn FnMut(Part) -> Result<()>,
) -> Result<()> {
    let (mut schema, mut left_out, mut has_tables, mut has_data) = (String::new(), false, false, false);
    scripts.each_statement(resources, &mut |sql, own_schema| {
        if let Some(own) = own_schema.filter(|own| **own != schema) {
            schema = own.to_owned();
            if !is_system_schema(&schema) {
                visit(Part::Setting(format!("USE {}", quote(&schema)).into()))?;
            }
        }
        let opening = OPENING.captures(&sql);
        let has = |group: &str| opening.as_ref().and_then(|found| found.name(group)).map(|found| found.as_bytes());
        if let Some(name) = has("schema").or(has("word")) {
            schema = String::from_utf8_lossy(name).replace("``", "`");
            return if is_system_schema(&schema) { Ok(()) } else { visit(Part::Setting(sql)) };
        }
        // A dump locks even a table that has no rows, unless it was told to leave the rows out.
        has_data |= (has("rows").is_some() || sql.starts_with(b"LOCK TABLES")) && !is_system_schema(&schema);
        let part = match () {
            _ if has("load").is_some() => {
                let cause = "its rows are in files for LOAD DATA, which a restore does not read";
                return Err(
                    Error::invalid("from_backup", cause).with_next_step("Load it with myloader, and apply the log.")
                );
            }
            _ if has("unwanted").is_some() || sql.trim_ascii().is_empty() => return Ok(()),
            _ if has("setting").is_some() => return visit(Part::Setting(sql)),
            _ if has("rows").is_some() => Part::Rows(sql),
            _ => {
                let query = Query { sql, schema: schema.clone(), ..Query::default() };
                let logged = sql::classify(&query);
                Part::Definition(Box::new(query), logged)
            }
        };
        let is_servers = match &part {
            Part::Definition(_, Logged::Global { .. }) => true,
            Part::Definition(_, logged) if !logged.names().is_empty() => {
                logged.names().iter().any(|name| is_system_schema(&name.schema))
            }
            _ => is_system_schema(&schema),
        };
        left_out |= is_servers;
        if let Part::Definition(_, Logged::Ddl(ddl)) = &part {
            has_tables |= !is_servers && matches!(ddl.action, Action::CreateTable { .. });
        }
        if is_servers { Ok(()) } else { visit(part) }
    })?;
    if has_tables && !has_data {
        let error = Error::invalid("from_backup", "it defines tables and has no rows, like a dump made with --no-data");
        return Err(error.with_next_step(
            "Name a dump with the rows. If every table was empty, load this one with its own tool, and apply the log.",
        ));
    }
    if left_out {
        progress.skipped("what the dump has of accounts, and of the server's own schemas".to_owned());
    }
    Ok(())
}

impl Dump {
    pub async fn plan(place: &str, planner: &Planner<'_>, request: &LogRequest) -> Result<(Self, Continuation)> {
        let Planner { options, context, resources, spelling, .. } = *planner;
        let start = read_backup("from_backup", &place.into(), request.retry_deadline, &resources.cancel).await?;
        if options.from.as_ref().is_some_and(|first| !first.is_same_as(&start)) {
            return Err(Error::invalid("from_backup", "it is no longer the backup that the job began with"));
        }
        let Some(log) = planner.holdings.log.clone() else {
            let cause =
                format!("{} holds no binlogs to continue the dump", planner.holdings.catalogue.storage.location());
            return Err(Error::new(Code::LogNotFound, cause, "Name the relay's directory or archive."));
        };
        let scripts = Arc::new(Scripts::open(&place.into(), context.retry(request, resources)).await?);
        context.progress.enter(Phase::Reading, 0);
        let mut dump = Self { id: String::new(), has_events: false, scripts, undoing: Vec::new(), longest: 0 };
        let (own, progress) = (resources.clone(), context.progress.clone());
        let reading = resources.blocking(move || {
            let mut base = Base::default();
            read(&dump.scripts.clone(), &own, &progress, &mut |part| {
                dump.note(part, &mut base, &progress);
                Ok(())
            })?;
            base.tables = base.tables.iter().map(|name| spelling.of(name)).collect();
            Ok((dump, base))
        });
        let (mut dump, base) = reading.await?;
        context.progress.not_checked(
            "that the dump holds every row as the source had it: it has no counts and no checksums".to_owned(),
        );
        let continuation = planner.continue_from(start, base, Arc::new(log), Prefix::new(String::new(), [])).await?;
        dump.id = format!("at {}:{}", continuation.survey.origin.file.name, continuation.survey.origin.offset);
        Ok((dump, continuation))
    }

    fn note(&mut self, part: Part, base: &mut Base, progress: &Progress) {
        let (query, logged) = match part {
            Part::Rows(sql) | Part::Setting(sql) => return self.longest = self.longest.max(sql.len() as u64),
            Part::Definition(query, logged) => (*query, logged),
        };
        match logged {
            Logged::Ddl(statement) => match &statement.action {
                Action::CreateTable { name, .. } | Action::CreateView { name, .. } => {
                    self.undoing
                        .extend(["VIEW", "TABLE"].map(|kind| format!("DROP {kind} IF EXISTS {}", name.quoted())));
                    base.tables.insert(name.clone());
                    if sql::words(&String::from_utf8_lossy(&query.sql))
                        .iter()
                        .any(|word| word.eq_ignore_ascii_case("float"))
                    {
                        progress
                            .not_checked(format!("the FLOAT values of {name}, of which a dump has only six digits"));
                    }
                    base.programs.push((query, None));
                }
                _ => {}
            },
            Logged::Trigger { name, table: Some(table) } => base.programs.push((query, Some([name, table]))),
            Logged::Program { scheduled, .. } => {
                self.has_events |= scheduled;
                base.programs.push((query, None));
            }
            _ => {}
        }
    }

    pub async fn load(&self, run: &Run, is_resumed: bool, slot: &mut Slot, session: &mut Session) -> Result<()> {
        let job = &run.job;
        if self.longest >= session.target.max_packet {
            let cause = format!(
                "the dump has a statement of {} bytes, and the target's packets hold {}",
                self.longest, session.target.max_packet
            );
            return Err(Error::new(
                Code::ValueDoesNotFit,
                cause,
                "Raise the target's max_allowed_packet, and run the same job again.",
            ));
        }
        if self.has_events {
            super::checks::pause_events(session).await?;
        }
        let connection = prepared(slot).await?;
        for sql in self.undoing.iter().filter(|_| is_resumed) {
            match connection.execute_without_timeout(sql.as_bytes()).await {
                Err(fault) if fault.is_transient() || fault.code().is_none() => {
                    return Err(failed(fault, "dropping what an earlier run has loaded"));
                }
                // It is of the other kind, or its schema is not there yet.
                _ => {}
            }
        }
        let mut writers = Vec::new();
        for number in run.fence.writer_slots(0).take(WRITERS as usize) {
            let mut slot = run.fence.slot(number);
            prepared(&mut slot).await?;
            writers.push(slot);
        }
        job.progress.enter(Phase::Writing, 0);
        let (sender, parts) = mpsc::channel(1);
        let (scripts, resources, progress) = (self.scripts.clone(), job.resources.clone(), job.progress.clone());
        let reading = job.resources.blocking(move || {
            read(&scripts, &resources, &progress, &mut |part| {
                sender.blocking_send(part).map_err(|_| Error::cancelled())
            })
        });
        let mut connections = Vec::new();
        for slot in &mut writers {
            connections.push(slot.connection().await.map_err(|fault| failed(fault, "connecting to the target"))?);
        }
        tokio::try_join!(self.write(parts, connections, &job.progress), reading)?;
        for slot in &mut writers {
            slot.close().await;
        }
        Ok(())
    }

    async fn write(
        &self,
        mut parts: mpsc::Receiver<Part>,
        mut connections: Vec<&mut Connection>,
        progress: &Progress,
    ) -> Result<()> {
        const NO_SUCH_SCHEMA: u16 = 1049;
        /// A schema, a routine or an event of an earlier run.
        const EXISTS: [u16; 3] = [1007, 1304, 1537];
        let mut next = parts.recv().await;
        while let Some(part) = next.take() {
            match part {
                Part::Setting(sql) => {
                    for connection in &mut connections {
                        let mut outcome = connection.execute(&sql).await;
                        // A dump of one schema does not create it.
                        if outcome.as_ref().is_err_and(|fault| fault.code() == Some(NO_SUCH_SCHEMA))
                            && sql.starts_with(b"USE ")
                        {
                            progress.warn(
                                "the dump does not create its schema, which gets the target's default character set"
                                    .to_owned(),
                            );
                            outcome = connection.execute([b"CREATE DATABASE ", &sql[4..], b"; ", &sql].concat()).await;
                        }
                        outcome.map_err(|fault| failed(fault, "taking on the dump's settings"))?;
                    }
                }
                Part::Definition(query, logged) => match connections[0].execute_without_timeout(&query.sql).await {
                    Err(fault) if !fault.code().is_some_and(|code| EXISTS.contains(&code)) => {
                        let name = logged.names().first().map(TableName::to_string).unwrap_or_default();
                        return Err(failed(fault, format_args!("running the dump's definition of {name}")));
                    }
                    _ => {}
                },
                Part::Rows(sql) => next = write_rows(sql, &mut parts, &mut connections, progress).await?,
            }
            if next.is_none() {
                next = parts.recv().await;
            }
        }
        Ok(())
    }
}

/// Spreads a run of INSERTs over the connections, and gives back the part that ends it.
async fn write_rows(
    first: Vec<u8>,
    parts: &mut mpsc::Receiver<Part>,
    connections: &mut [&mut Connection],
    progress: &Progress,
) -> Result<Option<Part>> {
    let shared = tokio::sync::Mutex::new((parts, Some(Part::Rows(first))));
    let take = async || {
        let (parts, held) = &mut *shared.lock().await;
        if held.is_none() {
            *held = parts.recv().await;
        }
        held.take_if(|part| matches!(part, Part::Rows(_)))
    };
    let mut writers = Vec::new();
    for connection in connections {
        writers.push(async {
            while let Some(Part::Rows(sql)) = take().await {
                let mut outcome = connection.execute(&sql).await;
                while outcome.as_ref().is_err_and(|fault| fault.code() == Some(1213)) {
                    outcome = connection.execute(&sql).await;
                }
                let done = outcome.map_err(|fault| failed(fault, "loading the dump's rows"))?;
                if done.warnings > 0 {
                    progress.not_checked(
                        "that the target has stored the dump's values unchanged: it gave warnings".to_owned(),
                    );
                }
                progress.advance(done.affected, done.affected);
            }
            Ok::<_, Error>(())
        });
    }
    try_join_all(writers).await?;
    Ok(shared.into_inner().1)
}
