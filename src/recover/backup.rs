//! Takes a backup of a live server into a storage.
//!
//! A snapshot cannot be had again, so after a lost connection or a DDL in its way the backup begins anew under a new id.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::task::JoinSet;

use super::{Context, FIRST_CONTACT, JobRequest, retention};
use crate::backup::catalogue::{self, Catalogue};
use crate::backup::chunk::{self, Draft};
use crate::backup::manifest::{Chunk, File, Identity, KeyRange, Manifest, Nature, Table};
use crate::backup::script;
use crate::backup::source::{self, DdlWatch, Ranges, Snapshot};
use crate::binlog::{Log, layout};
use crate::error::{Code, Details, Error, Result};
use crate::model::Tso;
use crate::model::report::TableReport;
use crate::model::snapshot::Phase;
use crate::quota::{MIB, Reservation};
use crate::redo;
use crate::relay::SourceUri;
use crate::replay::progress::{Progress, Stride, TableState};
use crate::resources::Resources;
use crate::resources::pace::Pace;
use crate::storage::{Location, Storage};
use crate::target::uri::SinkUri;
use crate::target::{Connection, Fault, Target};

const DOING: &str = "backing up the source";
/// How often a snapshot is tried for, and how often a backup that had one begins anew.
const MOST_OPENINGS: u32 = 12;
const MOST_BEGINNINGS: u32 = 4;
const SMALLEST_CHUNK: u64 = 4 * MIB;
/// Chunks grow with the server, so that the manifest does not.
const USUAL_CHUNKS: u64 = 4096;
/// A chunk's text has room to grow, and is there together with what it is compressed to.
const COPIES_OF_A_CHUNK: u64 = 3;
/// A large row is there as it came, escaped, and compressed.
const COPIES_OF_A_ROW: u64 = 3;

pub async fn backup(request: &JobRequest, context: &Context) -> Result<()> {
    let resources = context.resources();
    let outcome = resources.unless_cancelled(take(request, context, &resources)).await;
    super::conclude(context, &resources, outcome.map_err(|error| error.map_each(&of_source))).await
}

/// Connections speak of a target.
fn of_source(details: Details) -> Details {
    let code = match details.code {
        Code::TargetUnavailable => Code::SourceUnavailable,
        Code::TargetDenied => Code::SourceDenied,
        Code::TargetRejected => Code::SourceUnsupported,
        Code::Cancelled => return Details { next_step: "Run the job again to take a new backup.".into(), ..details },
        _ => return details,
    };
    let next_step = details
        .next_step
        .replace(", and that the target is writable", "")
        .replace("target", "source")
        .replace("sink URI", "source URI");
    Details { code, next_step, cause: details.cause.replace("to the target", "to the source"), ..details }
}

async fn take(request: &JobRequest, context: &Context, resources: &Resources) -> Result<()> {
    let (progress, retry) = (&context.progress, context.retry(&request.log, resources));
    progress.enter(Phase::Planning, 0);
    let storage = Storage::open(Location::parse(&request.log.storage)?, retry.clone()).await?;
    let objects = storage.list().await?;
    if storage.location().is_nowhere() || objects.iter().any(|object| redo::is_redo_name(&object.name)) {
        return Err(Error::invalid(
            "storage",
            "a backup belongs into the directory or the archive of the source's relay",
        ));
    }
    if !objects.iter().any(|object| object.name == layout::INDEX || layout::FileName::parse(&object.name).is_some()) {
        progress.warn(
            "the storage holds no binlogs yet; until a relay writes there, a restore ends where the backup was taken"
                .to_owned(),
        );
    }
    // A flaw of the log is no reason to go without a backup.
    let mut log = Log::detect(&storage, &objects, resources, Arc::new(drop)).await.ok().flatten();
    drop(objects);
    let uri = SinkUri { login: SourceUri::parse(&request.server_uri)?.login, ..SinkUri::parse(&request.server_uri)? };
    let wanted = uri.worker_count.unwrap_or((2 * resources.budget.threads).min(8));
    let readers = wanted.min((resources.spendable() / (COPIES_OF_A_CHUNK * SMALLEST_CHUNK)).max(1) as usize);
    let (target, mut session) = Target::open(uri, retry.clone(), FIRST_CONTACT.min(retry.deadline)).await?;
    let grants = source::check_privileges(&mut session).await?;
    let identity = session.attempt(DOING, |connection| {
        let target = target.clone();
        Box::pin(async move { source::identity(&target, connection).await })
    });
    let identity = identity.await?;

    let (mut openings, mut beginnings, mut attempts) = (0, 0, retry.begin());
    let manifest = loop {
        progress.enter(Phase::Planning, 0);
        let fault = match Snapshot::open(readers, &grants, &mut session).await {
            Ok(snapshot) => {
                check_source(&identity, &snapshot, log.take(), resources).await?;
                let id = catalogue::new_id();
                let manifest = Manifest { id: id.clone(), source: identity.clone(), ..Manifest::default() };
                let fault = match copy(snapshot, manifest, request, &storage, progress, resources).await {
                    Ok(manifest) => break manifest,
                    Err(fault) => fault,
                };
                if let Ok(catalogue) = Catalogue::open(storage.clone()).await {
                    // What stays has no manifest, and is listed as unfinished.
                    drop(catalogue.delete(&id).await);
                }
                (openings, beginnings, attempts) = (0, beginnings + 1, retry.begin());
                fault
            }
            Err(fault) => {
                openings += u32::from(!fault.is_transient());
                fault
            }
        };
        let error = fault.into_error(DOING);
        let may_pass = matches!(error.code, Code::SourceBusy | Code::TargetUnavailable);
        if !may_pass || openings == MOST_OPENINGS || beginnings == MOST_BEGINNINGS {
            return Err(error);
        }
        if openings == 0 && beginnings > 0 {
            progress.warn(format!("the backup began again: {}", error.cause));
        }
        attempts.failed(error).await?;
    };
    Catalogue::finish(&storage, &manifest).await?;
    manifest.not_checked.iter().for_each(|line| progress.not_checked(line.clone()));
    progress.edit(|report| (report.log, report.backup) = (storage.location().to_string(), Some(manifest.summary())));
    if let Some(keep) = request.options.keep
        && let Err(error) = retention::apply(keep, &request.log, context, resources).await
    {
        progress.warn(format!("no old backup was deleted: {}", error.cause));
    }
    Ok(())
}

/// A restore would take another server's backup for the newest one of this log.
async fn check_source(identity: &Identity, snapshot: &Snapshot, log: Option<Log>, resources: &Resources) -> Result<()> {
    let (own, gtids) = (identity.clone(), snapshot.position.gtids.clone());
    if resources.blocking(move || Ok(log.is_none_or(|log| own.may_continue(&gtids, &log)))).await? {
        return Ok(());
    }
    let cause =
        format!("{} is not the server whose log the storage holds, and shares no history with it", identity.address);
    Err(Error::new(
        Code::SourceDiverged,
        cause,
        "Check the source and the storage. After a change of primary, move the relay to the new one first.",
    ))
}

/// What the readers of one snapshot share.
struct Copying {
    id: String,
    tables: Vec<Table>,
    ddl_watch: DdlWatch,
    storage: Storage,
    progress: Progress,
    resources: Resources,
    chunk_bytes: u64,
    /// Of the quota, for all readers' chunks.
    reserved: u64,
    pace: Pace,
}

/// Chunks by their table's place, their range's number and their own.
type Chunks = BTreeMap<(usize, u64, u64), Chunk>;

/// Writes all but the manifest, and completes that.
async fn copy(
    snapshot: Snapshot,
    mut manifest: Manifest,
    request: &JobRequest,
    storage: &Storage,
    progress: &Progress,
    resources: &Resources,
) -> Result<Manifest, Fault> {
    let Snapshot { taken, position, definitions, ddl_watch, mut readers, plain_reader } = snapshot;
    (manifest.taken, manifest.position, manifest.not_checked) = (taken, position, definitions.doubts());
    manifest.not_checked.extend(source::unlogged(&mut readers[0], manifest.source.version).await?);
    let mut exact = Vec::new();
    for table in &definitions.tables {
        exact.push(source::exact::definition(table, &mut manifest.not_checked, &mut readers[0]).await?);
    }
    readers[0].execute("ROLLBACK TO start").await?;
    let (tables, connections) = (&definitions.tables, readers.len() as u64 + u64::from(plain_reader.is_some()));
    let room = resources.spendable() / connections / COPIES_OF_A_CHUNK;
    let chunk_bytes = (tables.iter().map(|table| table.estimate.1).sum::<u64>() / USUAL_CHUNKS)
        .clamp(SMALLEST_CHUNK, 16 * SMALLEST_CHUNK)
        .min(room);
    let _buffers =
        resources.quota.require("the chunks being written", chunk_bytes * connections * COPIES_OF_A_CHUNK)?;
    lay_out(tables, progress);
    progress.enter(Phase::Writing, tables.iter().map(|table| table.estimate.0).sum());

    let rows_per_second = request.options.rate_limit();
    let zoned = tables.iter().filter_map(|table| table.zoned.as_deref());
    let tables = &Vec::from_iter(tables.iter().chain(zoned).cloned());
    let copying = Arc::new(Copying {
        id: manifest.id.clone(),
        tables: tables.clone(),
        ddl_watch,
        storage: storage.clone(),
        progress: progress.clone(),
        resources: resources.clone(),
        chunk_bytes,
        reserved: resources.quota.used(),
        pace: Pace::new(rows_per_second),
    });
    let ranges = |nature| {
        Arc::new(tokio::sync::Mutex::new(Ranges::new(
            tables,
            nature,
            chunk_bytes * 3 / 4,
            rows_per_second.unwrap_or(u64::MAX),
        )))
    };
    let (shared, mut tasks) = (ranges(Nature::Transactional), JoinSet::new());
    for (reader, ranges) in readers
        .into_iter()
        .map(|reader| (reader, shared.clone()))
        .chain(plain_reader.map(|reader| (reader, ranges(Nature::Plain))))
    {
        tasks.spawn(copying.clone().read(reader, ranges));
    }
    let mut chunks = Chunks::new();
    while let Some(done) = tasks.join_next().await {
        chunks.append(&mut done.map_err(Error::from)??);
    }

    manifest.definitions = definitions;
    let mut chunks_of =
        |at| Vec::from_iter(chunks.extract_if((at, 0, 0)..(at + 1, 0, 0), |_, _| true).map(|(_, chunk)| chunk));
    let own = &mut manifest.definitions.tables;
    let count = own.len();
    for ((at, table), exact) in own.iter_mut().enumerate().zip(exact) {
        table.chunks = chunks_of(at);
        table.create = exact.unwrap_or_else(|| std::mem::take(&mut table.create));
    }
    for (at, zoned) in own.iter_mut().filter_map(|table| table.zoned.as_mut()).enumerate() {
        zoned.chunks = chunks_of(count + at);
    }
    for table in &manifest.definitions.tables {
        progress.table(&table.name, |state| (state.report.changes, state.outstanding) = (table.rows(), Vec::new()));
    }
    for (name, text) in script::scripts(&manifest.definitions, taken) {
        manifest.scripts.push(copying.put(name.to_owned(), chunk::compress(&text).map_err(Error::internal)?).await?);
    }
    Ok(manifest)
}

/// Shows the tables as the job's, with the server's guesses at their rows.
fn lay_out(tables: &[Table], progress: &Progress) {
    let state = |table: &Table| TableState {
        report: TableReport { name: table.name.clone(), changes: table.estimate.0, ..TableReport::default() },
        outstanding: vec![Tso::default()],
        ..TableState::default()
    };
    progress.begin_work(tables.iter().map(state).collect(), Vec::new(), 0);
}

impl Copying {
    async fn read(
        self: Arc<Self>,
        mut reader: Connection,
        ranges: Arc<tokio::sync::Mutex<Ranges>>,
    ) -> Result<Chunks, Fault> {
        let mut chunks = Chunks::new();
        loop {
            let next = ranges.lock().await.next(&self.tables, &mut reader).await?;
            let Some((at, number, range)) = next else { break };
            let table = &self.tables[at];
            let (mut rows, mut draft, mut part) =
                (source::read_range(table, &range, &mut reader).await?, Draft::default(), 0);
            // Writers wait for a table that is read under a lock, so that is not slowed. Others are between their ranges.
            let is_paced = table.nature == Nature::Transactional;
            let mut unpaced = 0;
            while let Some(row) = rows.next().await.map_err(|fault| DdlWatch::explain(fault, table))? {
                let bytes: usize =
                    (0..table.columns.len()).filter_map(|column| row.bytes(column)).map(<[u8]>::len).sum();
                let _room = self.room_for(bytes as u64, table).await?;
                draft.add(table, |column| row.bytes(column));
                unpaced += 1;
                if draft.text.len() as u64 >= self.chunk_bytes {
                    let name = script::chunk_name(table, at, number, part);
                    chunks
                        .insert((at, number, part), self.store(table, name, &range, std::mem::take(&mut draft)).await?);
                    part += 1;
                }
                if is_paced && table.key.is_none() && Some(unpaced) == self.pace.rows_per_second {
                    self.pace.after(std::mem::take(&mut unpaced)).await;
                }
            }
            drop(rows);
            if is_paced {
                self.ddl_watch.check(table, &mut reader).await?;
            }
            if draft.rows > 0 {
                chunks.insert(
                    (at, number, part),
                    self.store(table, script::chunk_name(table, at, number, part), &range, draft).await?,
                );
            }
            if range.below.is_none() {
                self.progress.table(&table.name, |state| state.finish(Tso::default()));
            }
            if is_paced {
                self.pace.after(unpaced).await;
            }
        }
        reader.close().await;
        Ok(chunks)
    }

    /// A row that fills a chunk by itself waits until the quota has room for it, and is stored at once.
    async fn room_for(&self, bytes: u64, table: &Table) -> Result<Option<Reservation>> {
        let (quota, needed) = (&self.resources.quota, bytes * COPIES_OF_A_ROW);
        match bytes {
            _ if bytes < self.chunk_bytes => Ok(None),
            _ if needed + self.reserved <= quota.limit() => quota.reserve(needed).await.map(Some),
            _ => {
                Err(quota
                    .too_small(&format!("a row of {}", table.name), needed + 8 * COPIES_OF_A_CHUNK * SMALLEST_CHUNK))
            }
        }
    }

    async fn store(&self, table: &Table, name: String, range: &KeyRange, draft: Draft) -> Result<Chunk> {
        let Draft { rows, digest, longest_row, .. } = draft;
        let text_bytes = draft.text.len() as u64;
        let stored = self.resources.blocking(move || draft.finish().map_err(Error::internal)).await?;
        let file = self.put(name, stored).await?;
        let own = if table.key_columns == 0 { rows } else { 0 };
        self.progress.wrote(&table.name, &Stride { outcomes: own, rows_put: own, ..Stride::default() }, own);
        self.progress.table(&table.name, |state| state.report.changes = state.report.changes.max(state.applied));
        Ok(Chunk { file, range: range.clone(), rows, digest: format!("{digest:016x}"), text_bytes, longest_row })
    }

    async fn put(&self, name: String, stored: Vec<u8>) -> Result<File> {
        let file = File::of(name, &stored);
        self.storage.put(&catalogue::path(&self.id, &file.name), stored.into()).await.map(|()| file)
    }
}
