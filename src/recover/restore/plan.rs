//! Chooses the backup to start from, and checks it and the log after it. No target takes part, so readiness asks here too.

use std::sync::Arc;

use crate::backup::catalogue::Catalogue;
use crate::backup::manifest::{Manifest, Nature, Program};
use crate::binlog::{self, Prefix, Prefixed, Standstill, layout};
use crate::error::{Class, Code, Error, Remedy, Result};
use crate::model::binlog::{Binlog, Query, QueryContext, Start};
use crate::model::options::{JobKind, Options};
use crate::model::snapshot::Phase;
use crate::model::{Position, TableName};
use crate::recover::{Context, LogRequest, new_job, remarks};
use crate::redo;
use crate::replay::binlog::{Base, LogSurvey, Replay, survey};
use crate::replay::progress::Progress;
use crate::resources::Resources;
use crate::sql::ShownTable;
use crate::storage::{Location, Storage};
use crate::target::Spelling;
use crate::target::objects::{Effect, ForeignKey};

/// The backups and the binlogs of one storage, as they were when it was opened.
pub struct Holdings {
    pub catalogue: Catalogue,
    pub log: Option<binlog::Log>,
    pub is_redo: bool,
    /// A relay has written here.
    has_index: bool,
}

/// The log from a start to the stop point.
pub struct Continuation {
    pub binlog: Arc<dyn Binlog>,
    pub start: Start,
    pub survey: LogSurvey,
    pub prefix: Arc<Prefix>,
    /// The start is later than all that the log holds.
    pub is_past_the_log: bool,
}

pub struct Planner<'a> {
    pub holdings: &'a Holdings,
    pub options: &'a Options,
    pub context: &'a Context,
    pub resources: &'a Resources,
    pub spelling: Spelling,
}

impl Holdings {
    pub async fn open(
        request: &LogRequest,
        has_stop_point: bool,
        context: &Context,
        resources: &Resources,
    ) -> Result<Self> {
        let storage = Storage::open(Location::parse(&request.storage)?, context.retry(request, resources)).await?;
        let objects = storage.list().await?;
        let is_redo = objects.iter().any(|object| redo::is_redo_name(&object.name));
        let log = match is_redo {
            true => None,
            false => binlog::Log::detect(&storage, &objects, resources, remarks(context, has_stop_point)).await?,
        };
        let has_index = objects.iter().any(|object| object.name == layout::INDEX);
        Ok(Self { catalogue: Catalogue::new(storage, &objects), log, is_redo, has_index })
    }
}

/// Each schema is `into`, this, and its own name, until the tables are moved.
pub fn prefix_of(options: &Options) -> String {
    options.into.as_ref().map(|into| format!("{}__", into.to_ascii_lowercase())).unwrap_or_default()
}

impl Program {
    pub fn as_query(&self) -> Query {
        let modes =
            ["ANSI_QUOTES", "NO_BACKSLASH_ESCAPES", "ORACLE"].into_iter().filter(|mode| self.sql_mode.contains(mode));
        // Of the character sets only these decide where a token ends.
        let charsets = [("big5", 1), ("latin1", 8), ("sjis", 13), ("gbk", 28), ("cp932", 95), ("gb18030", 248)];
        let client = charsets.into_iter().filter(|(name, _)| *name == self.character_set);
        let collations = client.map(|(_, number)| ("character_set_client", number)).collect();
        let context = QueryContext { sql_mode: modes.collect(), collations, ..QueryContext::default() };
        Query { sql: self.create.0.clone(), schema: self.name.schema.clone(), context, ..Query::default() }
    }
}

impl Planner<'_> {
    /// The newest whole backup from which the log leads to the stop point. With `reads_all` its files are read through.
    pub async fn choose(&self, only: Option<&str>, reads_all: bool) -> Result<(Manifest, Continuation)> {
        let catalogue = &self.holdings.catalogue;
        let ids = only.map_or_else(|| catalogue.finished(), |id| vec![id]);
        let has_stop_point = self.options.until.is_some() || self.options.before.is_some();
        let (mut damage, mut refusal) = (Vec::<Error>::new(), None::<Error>);
        for (older, id) in ids.iter().enumerate().rev() {
            let error = match self.try_backup(id, reads_all).await {
                // Only the log could show that nothing has happened between this backup and the damaged one.
                Ok((_, continuation)) if continuation.is_past_the_log && !damage.is_empty() => break,
                Ok(chosen) => {
                    for error in damage {
                        self.context.progress.warn(format!("a newer backup is passed over: {}", error.cause));
                    }
                    return Ok(chosen);
                }
                Err(error) => error,
            };
            match error.code {
                Code::BackupDamaged => damage.push(error),
                // An older backup is before the creation of a temporary table that was open during this one.
                Code::BackupUnusable if error.field.as_deref() == Some("backup") => damage.push(error),
                _ if error.code.class() == Class::Retryable => return Err(error),
                // The newest backup that the stop point does not precede knows best what is wrong.
                _ if has_stop_point => refusal = refusal.filter(|newer| !is_about_stop(newer)).or(Some(error)),
                _ => {
                    let other = older.checked_sub(1).filter(|_| error.code == Code::LogIncomplete).map(|at| {
                        let meaning = "To start from the backup before it, and end where its log does";
                        Remedy::new(meaning, "backup", Some(ids[at]), serde_json::json!({ "backup": ids[at] }))
                    });
                    refusal = Some(other.into_iter().fold(error, Error::with_remedy));
                    break;
                }
            }
        }
        let mut problems = damage.into_iter().chain(refusal);
        Err(problems.next().map_or_else(|| self.no_backup(), |first| first.with_others(problems)))
    }

    fn no_backup(&self) -> Error {
        let place = self.holdings.catalogue.storage.location();
        if self.holdings.is_redo {
            let next = "Restore the cluster's own backup, and apply the redo log to it.";
            return Error::new(Code::BackupNotFound, format!("{place} holds a redo log, which has no backups"), next);
        }
        let next =
            "Check the storage. A relay's backups are in its archive or its directory, whichever they were written to.";
        Error::new(Code::BackupNotFound, format!("{place} holds no finished backup"), next)
    }

    pub async fn try_backup(&self, id: &str, reads_all: bool) -> Result<(Manifest, Continuation)> {
        let (catalogue, progress) = (&self.holdings.catalogue, &self.context.progress);
        let manifest = catalogue.manifest(id).await?;
        catalogue.check_sizes(&manifest)?;
        let continuation = self.continue_backup(&manifest).await.map_err(|error| match error.code {
            Code::LogIncomplete | Code::LogAmbiguous if !is_about_stop(&error) => {
                error.at(format_args!("after the backup {id}"))
            }
            _ => error,
        })?;
        if reads_all {
            let mut part = manifest.clone();
            part.definitions.tables.retain(|table| {
                continuation.survey.needed.contains(&self.spelling.of(&continuation.prefix.name(&table.name)))
            });
            progress.enter(Phase::Reading, part.summary().bytes);
            progress.expect_bytes(part.summary().bytes);
            catalogue.check(&part, &|bytes| progress.read(bytes, 0)).await?;
        }
        Ok((manifest, continuation))
    }

    async fn continue_backup(&self, manifest: &Manifest) -> Result<Continuation> {
        let definitions = &manifest.definitions;
        // A copy of a table goes on drawing from the live sequence.
        let tables =
            definitions.tables.iter().filter(|table| table.nature != Nature::Sequence).map(|table| table.name.clone());
        let prefix = Prefix::new(
            prefix_of(self.options),
            tables.chain(definitions.programs.iter().map(|program| program.name.clone())),
        );
        let (name, mut base) = (|name: &TableName| self.spelling.of(&prefix.name(name)), Base::default());
        for table in &definitions.tables {
            base.tables.insert(name(&table.name));
            for key in ShownTable::parse(&table.create.0, &table.name.schema).iter().flat_map(ShownTable::foreign_keys)
            {
                let effect = |rule: Option<&str>, cascade| {
                    rule.map_or(Effect::Nothing, |rule| if rule == "CASCADE" { cascade } else { Effect::Updates })
                };
                let (on_delete, on_update) =
                    (effect(key.on_delete, Effect::Deletes), effect(key.on_update, Effect::Updates));
                base.keys.push(ForeignKey {
                    child: name(&table.name),
                    parent: name(&key.parent),
                    on_delete,
                    on_update,
                });
            }
        }
        for program in definitions.programs.iter().filter(|program| program.kind != "EVENT" && !program.is_broken) {
            base.tables.extend((program.kind == "VIEW").then(|| name(&program.name)));
            let trigger = program.table.as_ref().map(|table| [name(&program.name), name(table)]);
            base.programs.push((prefix.query(&program.as_query()), trigger));
        }

        let (start, point) = (manifest.start(), manifest.point());
        let log = match &self.holdings.log {
            Some(log) => {
                let (log, start, source, gtids) =
                    (log.clone(), start.clone(), manifest.source.clone(), point.gtids.clone());
                let is_ahead = move |log: &binlog::Log| is_past(&start, log) && source.may_continue(&gtids, log);
                self.resources.blocking(move || Ok((!is_ahead(&log)).then_some(log))).await?
            }
            None if self.holdings.has_index && self.options.until.is_none() => {
                let cause = "a relay has written to the storage, and none of its binlogs is there";
                let stop = Position::Place { file: point.file.name.clone(), offset: point.offset };
                let fields =
                    serde_json::json!({ "until": { "file": point.file.name, "offset": point.offset.to_string() } });
                let remedy = Remedy::new("To restore the backup alone", "until", Some(&stop.to_string()), fields);
                return Err(
                    Error::new(Code::LogIncomplete, cause, "Put the log back from another copy.").with_remedy(remedy)
                );
            }
            None => None,
        };
        let is_past_the_log = log.is_none();
        let binlog: Arc<dyn Binlog> = match log {
            Some(log) => Arc::new(log),
            None => Arc::new(Standstill { flavor: manifest.flavor(), point }),
        };
        Ok(Continuation { is_past_the_log, ..self.continue_from(start, base, binlog, prefix).await? })
    }

    pub async fn continue_from(
        &self,
        start: Start,
        base: Base,
        log: Arc<dyn Binlog>,
        prefix: Arc<Prefix>,
    ) -> Result<Continuation> {
        let binlog = if prefix.text().is_empty() { log } else { Arc::new(Prefixed { log, prefix: prefix.clone() }) };
        // The replay will say again what there is to say of the log, and a backup that is not chosen has nothing to say.
        let unseen = Context { progress: Progress::new(self.context.progress.quota().clone()), ..self.context.clone() };
        let options = Options { from: Some(start.clone()), ..self.options.clone() };
        let job = new_job(JobKind::Apply, options, String::new(), &unseen, self.resources)?;
        let (replay, spelling) =
            (Replay { job: Arc::new(job), binlog: binlog.clone(), name: String::new() }, self.spelling);
        let survey = self.resources.blocking(move || survey(&replay, &base, spelling)).await?;
        Ok(Continuation { binlog, start, survey, prefix, is_past_the_log: false })
    }
}

fn is_about_stop(error: &Error) -> bool {
    matches!(error.field.as_deref(), Some("until" | "before"))
}

/// Whether a backup has all that the log holds and more, as when the relay lags or has stopped. Blocks.
fn is_past(start: &Start, log: &binlog::Log) -> bool {
    let Ok(end) = log.end() else { return false };
    let has_all = match (&start.gtids, &start.place) {
        (Some(gtids), _) => gtids.includes(&end.gtids) && !end.gtids.includes(gtids),
        (None, Some((file, offset))) => {
            let place = |name, offset| layout::FileName::parse(name).map(|name| (name.base, name.number, offset));
            place(file, *offset)
                .zip(place(&end.file.name, end.offset))
                .is_some_and(|(own, end)| own.0 == end.0 && own > end)
        }
        (None, None) => false,
    };
    let is_later = start.backup.as_ref().is_some_and(|backup| end.time.is_none_or(|time| time <= backup.finished_by));
    // A cursor finds out if the log once went further.
    has_all && is_later && log.open(&end).and_then(|mut cursor| cursor.advance()).is_ok()
}
