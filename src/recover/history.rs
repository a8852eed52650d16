//! Answers questions about the rows in a log. Neither needs a server.

use jiff::Timestamp;
use secrecy::SecretString;

use super::restore::plan::Holdings;
use super::{Context, LogRequest};
use crate::backup::catalogue::Catalogue;
use crate::error::{Class, Result};
use crate::filter::Filter;
use crate::history::activity::{self, Activity};
use crate::history::choice::Choice;
use crate::history::log::{OrderedLog, Pass, order_at};
use crate::history::search::{self, Answer, Question};
use crate::history::{Definition, SortedRedo, Wanted};
use crate::model::binlog::{Binlog, Point};
use crate::model::snapshot::Phase;
use crate::model::{Position, TableName};
use crate::replay::progress::Progress;
use crate::replay::rows::store::Store;
use crate::resources::Resources;
use crate::target::{Session, catalog};
use crate::{binlog, redo};

/// Each manifest is read whole, and most name the same columns.
const BACKUPS_ASKED: usize = 8;

#[derive(Clone)]
pub struct HistoryRequest {
    pub question: Question,
    pub transaction: Option<Position>,
    /// Since and until.
    pub times: [Option<Timestamp>; 2],
    /// A server whose definitions name the columns.
    pub sink_uri: Option<SecretString>,
}

/// A log of either kind, before it is put in order.
pub(super) struct Opening {
    log: Result<binlog::Log, Box<redo::Log>>,
    pub choice: Choice,
    backups: Catalogue,
}

pub(super) async fn open(
    request: &LogRequest,
    transactions: &[Position],
    times: [Option<Timestamp>; 2],
    context: &Context,
    resources: &Resources,
) -> Result<Opening> {
    context.progress.enter(Phase::Planning, 0);
    let Holdings { catalogue: backups, log, .. } =
        Holdings::open(request, !transactions.is_empty(), context, resources).await?;
    let log = match log {
        Some(log) => Ok(log),
        None => Err(Box::new(redo::Log::open(backups.storage.clone(), request.changefeed.as_deref()).await?)),
    };
    context.progress.enter(Phase::Reading, 0);
    Ok(Opening { choice: Choice::new(transactions, times, log.as_ref().ok())?, log, backups })
}

impl Opening {
    /// Blocks.
    pub fn in_order(
        self,
        wanted: Wanted,
        resources: &Resources,
        store: &Store,
        progress: &Progress,
    ) -> Result<(OrderedLog, Catalogue)> {
        let log = match self.log {
            Ok(log) => OrderedLog::Binlog(log),
            Err(log) => OrderedLog::Redo(SortedRedo::new(*log, wanted, resources, store, progress)?),
        };
        Ok((log, self.backups))
    }
}

pub async fn history(log: &LogRequest, request: HistoryRequest, context: &Context) -> Result<Answer> {
    let resources = context.resources();
    let answering = async {
        let HistoryRequest { question, transaction, times, sink_uri } = request;
        let opening = open(log, transaction.as_slice(), times, context, &resources).await?;
        let mut definitions = match &sink_uri {
            Some(uri) => defined_on(&mut super::connect(uri).await?, question.table.as_ref()).await?,
            None => Vec::new(),
        };
        let (own, context) = (resources.clone(), context.clone());
        let work = move || {
            let (choice, table) = (opening.choice.clone(), question.table.clone());
            // A row is followed through its keys outside the chosen time too.
            let kept = if question.key.is_empty() { choice.clone() } else { Choice::default() };
            let selects = Box::new(move |name: &TableName| table.as_ref().is_none_or(|table| table == name));
            let store = Store::new(&own, context.scratch_dir);
            let (log, backups) = opening.in_order(Wanted { choice: kept, selects }, &own, &store, &context.progress)?;
            let mut from = log.binlog().map(|binlog| choice.start(binlog)).transpose()?;
            if let Some((binlog, from)) = log.binlog().zip(from.as_mut()) {
                defined_in(&backups, binlog, from, &mut definitions, &own)?;
            }
            let pass = Pass { log: &log, from: from.as_ref(), resources: &own, progress: &context.progress };
            let mut answer = search::search(pass, &question, &choice, &definitions)?;
            answer.warnings.extend(context.progress.report().warnings);
            Ok(answer)
        };
        resources.blocking(work).await
    };
    super::conclude(context, &resources, resources.unless_cancelled(answering).await).await
}

/// One table if the server has it, since it may have been renamed. Otherwise all.
async fn defined_on(session: &mut Session, table: Option<&TableName>) -> Result<Vec<Definition>> {
    let mut names = Vec::from_iter(catalog::names(session).await?.into_iter().filter(|name| !name.is_schema()));
    if let Some(table) = table.filter(|table| names.contains(table)) {
        names = vec![table.clone()];
    }
    let mut definitions = Vec::new();
    for name in names {
        let shown =
            session.try_rows("reading a table's definition", format!("SHOW CREATE TABLE {}", name.quoted())).await?;
        let create = shown.unwrap_or_default().first().and_then(|row| row.bytes(1).map(<[u8]>::to_vec));
        definitions.extend(create.map(|create| Definition { name, order: u64::MAX, create }));
    }
    session.close().await;
    Ok(definitions)
}

/// Adds the tables of the newest backups. If nothing else names columns, `from` moves back to one that is before it.
fn defined_in(
    backups: &Catalogue,
    log: &binlog::Log,
    from: &mut Point,
    definitions: &mut Vec<Definition>,
    resources: &Resources,
) -> Result<()> {
    for id in backups.finished().into_iter().rev().take(BACKUPS_ASKED) {
        let found = resources
            .wait_for(backups.manifest(id))
            .and_then(|manifest| Ok((log.locate(&manifest.start())?, manifest)));
        let (point, manifest) = match found {
            Err(error) if error.code.class() == Class::Retryable => return Err(error),
            Err(_) => continue,
            Ok(found) => found,
        };
        let order = order_at(log, &point);
        if order < order_at(log, from) {
            if !definitions.is_empty() {
                break;
            }
            *from = point;
        }
        let tables = manifest.definitions.tables.into_iter();
        definitions.extend(tables.map(|table| Definition { name: table.name, order, create: table.create.0 }));
    }
    Ok(())
}

pub async fn activity(
    log: &LogRequest,
    rules: &[String],
    times: [Option<Timestamp>; 2],
    context: &Context,
) -> Result<Activity> {
    let resources = context.resources();
    let counting = async {
        let filter = std::sync::Arc::new(Filter::new(rules, None)?);
        let (opening, own, context) =
            (open(log, &[], times, context, &resources).await?, resources.clone(), context.clone());
        let work = move || {
            let (choice, selected) = (opening.choice.clone(), filter.clone());
            let wanted = Wanted { choice: choice.clone(), selects: Box::new(move |name| selected.selects(name)) };
            let (log, _) = opening.in_order(wanted, &own, &Store::new(&own, context.scratch_dir), &context.progress)?;
            let from = log.binlog().map(|binlog| choice.start(binlog)).transpose()?;
            activity::count(
                Pass { log: &log, from: from.as_ref(), resources: &own, progress: &context.progress },
                choice,
                &filter,
            )
        };
        resources.blocking(work).await
    };
    super::conclude(context, &resources, resources.unless_cancelled(counting).await).await
}
