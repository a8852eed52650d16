//! Loads a backup's chunks on several connections. A chunk commits together with its mark in the ledger.
//!
//! No warning is looked at: every table is read back whole afterwards.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tokio::task::JoinSet;

use super::define::{Placed, Selected, prepared};
use super::failed;
use crate::backup::chunk::RowReader;
use crate::backup::manifest::{Chunk, Nature};
use crate::error::{Code, Error, Result};
use crate::ledger::fence::Slot;
use crate::ledger::restore;
use crate::model::Tso;
use crate::model::report::TableReport;
use crate::model::snapshot::Phase;
use crate::quota::MIB;
use crate::replay::job::{Findings, Job};
use crate::replay::progress::{Stride, TableState};
use crate::replay::run::Run;
use crate::resources::pace::Pace;
use crate::sync::lock;
use crate::target::{Connection, Fault, Session, Target};

const BATCH_BYTES: u64 = MIB;
/// A row is read, put into a batch, and copied by the driver.
const COPIES_OF_A_ROW: u64 = 3;
const MOST_CLASHES: u32 = 10;

/// The chunks that one table still lacks.
struct Lane {
    /// Its place among the selected tables.
    table: usize,
    chunks: VecDeque<usize>,
    writers: u32,
}

impl Selected {
    /// What one connection needs.
    fn bytes_per_writer(&self) -> u64 {
        let need = |chunk: &Chunk| chunk.file.bytes + COPIES_OF_A_ROW * (BATCH_BYTES + chunk.longest_row);
        self.tables.iter().flat_map(|placed| &self.table(placed).chunks).map(need).max().unwrap_or(BATCH_BYTES)
    }

    /// The numbers of as many slots as the job has memory and use for.
    pub fn slots(&self, run: &Run) -> std::ops::Range<u32> {
        let (resources, all) = (&run.job.resources, run.fence.writer_slots(0));
        let wanted = run.fence.target.uri.worker_count.unwrap_or((2 * resources.budget.threads).max(2)) as u64;
        let count = wanted.min(resources.quota.limit() / 8 * 7 / self.bytes_per_writer()).clamp(1, all.len() as u64);
        all.start..all.start + count as u32
    }

    pub fn check_room(&self, job: &Job, target: &Target, findings: &mut Findings<'_>) {
        let (quota, needed) = (&job.resources.quota, self.bytes_per_writer().div_ceil(7) * 8);
        if needed > quota.limit() {
            findings.refuse(quota.too_small("the backup's largest chunk", needed));
        }
        for placed in &self.tables {
            let table = self.table(placed);
            let longest = table.chunks.iter().map(|chunk| chunk.longest_row).max().unwrap_or(0)
                + table.insert(&placed.name).len() as u64;
            if longest >= target.max_packet && self.load_data(placed, target).is_none() {
                let cause = format!(
                    "{} has a row of {longest} bytes as SQL, and the target's packets hold {}",
                    table.name, target.max_packet
                );
                let next =
                    format!("Have an administrator run: SET GLOBAL max_allowed_packet = {}", (longest / MIB + 1) * MIB);
                findings.refuse(Error::new(Code::ValueDoesNotFit, cause, next));
            }
        }
    }

    fn load_data(&self, placed: &Placed, target: &Target) -> Option<String> {
        self.table(placed).load_data(&placed.name).filter(|_| target.loads_data)
    }
}

pub async fn rows(selected: &Arc<Selected>, run: &Run, session: &mut Session) -> Result<()> {
    let (job, loaded) = (&run.job, restore::loaded(session, &run.job.log).await?);
    let (mut lanes, mut states, mut rows_left) = (Vec::new(), Vec::new(), 0);
    for (at, placed) in selected.tables.iter().enumerate() {
        let table = selected.table(placed);
        let chunks =
            VecDeque::from_iter((0..table.chunks.len()).filter(|chunk| !loaded.contains(&(placed.number, *chunk))));
        let left: u64 = chunks.iter().map(|&chunk| table.chunks[chunk].rows).sum();
        let report = TableReport { name: placed.name.clone(), changes: table.rows(), ..TableReport::default() };
        states.push(TableState {
            report,
            applied: table.rows() - left,
            outstanding: vec![Tso::default(); chunks.len()],
            last_progress: None,
        });
        lanes.extend((!chunks.is_empty()).then_some(Lane { table: at, chunks, writers: 0 }));
        rows_left += left;
    }
    job.progress.begin_work(states, Vec::new(), 0);
    job.progress.enter(Phase::Writing, rows_left);
    let slots = selected.slots(run);
    let _buffers =
        job.resources.quota.require("the chunks being loaded", slots.len() as u64 * selected.bytes_per_writer())?;
    let loader = Arc::new(Loader {
        selected: selected.clone(),
        job: job.clone(),
        lanes: lanes.into(),
        pace: Pace::new(job.options.rate_limit()),
    });
    on_each_slot(run, slots, move |slot| loader.clone().write(slot)).await
}

/// Runs `work` on each of these slots for which the target has a connection to spare, and on one at least.
pub async fn on_each_slot<F>(run: &Run, numbers: std::ops::Range<u32>, work: impl Fn(Slot) -> F) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let mut tasks = JoinSet::new();
    for mut slot in numbers.map(|number| run.fence.slot(number)) {
        match slot.connection().await {
            Err(fault) if fault.is_crowding() && !tasks.is_empty() => break,
            connected => connected.map(drop).map_err(|fault| failed(fault, "connecting to the target"))?,
        }
        prepared(&mut slot).await?;
        tasks.spawn(run.job.resources.track(work(slot)));
    }
    while let Some(outcome) = tasks.join_next().await {
        outcome??;
    }
    Ok(())
}

struct Loader {
    selected: Arc<Selected>,
    job: Arc<Job>,
    lanes: Mutex<Vec<Lane>>,
    pace: Pace,
}

impl Loader {
    /// A table fills fastest from one connection, so writers share one only when no other is left, the largest first.
    fn next(&self, current: Option<usize>) -> Option<(usize, usize)> {
        let mut lanes = lock(&self.lanes);
        let can_share =
            |lane: &Lane| self.selected.table(&self.selected.tables[lane.table]).nature == Nature::Transactional;
        let own = lanes.iter().position(|lane| Some(lane.table) == current);
        let open = (0..lanes.len()).filter(|&at| lanes[at].writers == 0 || can_share(&lanes[at]));
        let at = own.or_else(|| open.min_by_key(|&at| (lanes[at].writers, usize::MAX - lanes[at].chunks.len())))?;
        lanes[at].writers += u32::from(own.is_none());
        let next = (lanes[at].table, lanes[at].chunks.pop_front()?);
        if lanes[at].chunks.is_empty() {
            lanes.swap_remove(at);
        }
        Some(next)
    }

    async fn write(self: Arc<Self>, mut slot: Slot) -> Result<()> {
        let (selected, mut current) = (&*self.selected, None);
        let connecting = async { slot.connection().await?.execute("SET NAMES binary").await };
        connecting.await.map_err(|fault| failed(fault, "connecting to the target"))?;
        while let Some((at, number)) = self.next(current) {
            let placed = &selected.tables[*current.insert(at)];
            let chunk = &selected.table(placed).chunks[number];
            let (stored, mut clashes) = (selected.catalogue.read(&selected.manifest, &chunk.file).await?, 0);
            while let Err(fault) = self.write_chunk(placed, number, &stored, &mut slot).await {
                clashes += 1;
                let can_repeat = fault.is_contention()
                    && clashes < MOST_CLASHES
                    && selected.table(placed).nature == Nature::Transactional;
                slot.roll_back(can_repeat).await;
                if !slot.is_connected() {
                    return Err(failed(fault, format_args!("loading {}", placed.name)));
                }
            }
            let (rows, progress) = (chunk.rows, &self.job.progress);
            progress.wrote(&placed.name, &Stride { outcomes: rows, rows_put: rows, ..Stride::default() }, rows);
            progress.table(&placed.name, |state| state.finish(Tso::default()));
            self.pace.after(rows).await;
        }
        slot.close().await;
        Ok(())
    }

    async fn write_chunk(&self, placed: &Placed, number: usize, stored: &[u8], slot: &mut Slot) -> Result<(), Fault> {
        let (table, target) = (self.selected.table(placed), slot.fence.target.clone());
        let (chunk, is_transactional) = (&table.chunks[number], table.nature == Nature::Transactional);
        // MySQL lets no transaction write both kinds of table.
        let connection = if is_transactional { slot.begin().await? } else { slot.connection().await? };
        let mut batch =
            Batch::new(self.selected.load_data(placed, &target), table.insert(&placed.name), target.max_packet);
        batch.send_all(RowReader::new(stored, table, chunk.longest_row).map_err(Error::internal)?, connection).await?;
        if is_transactional {
            slot.commit(&restore::mark_loaded(&self.job.log, placed.number, number)).await
        } else {
            Ok(())
        }
    }
}

/// The rows of one statement.
pub struct Batch {
    load_data: Option<String>,
    insert: String,
    text: Vec<u8>,
    max_packet: u64,
}

impl Batch {
    pub fn new(load_data: Option<String>, insert: String, max_packet: u64) -> Self {
        Self { load_data, insert, text: Vec::new(), max_packet }
    }

    /// The chunk has its checksum, so it is no damage if it does not parse.
    pub async fn send_all(&mut self, mut rows: RowReader<'_>, connection: &mut Connection) -> Result<(), Fault> {
        while let Some(row) = rows.next().map_err(Error::internal)? {
            if (self.text.len() + row.len()) as u64 > BATCH_BYTES.min(self.max_packet / 2) {
                self.send(connection).await?;
            }
            self.add(row);
        }
        self.send(connection).await
    }

    fn add(&mut self, values: &[u8]) {
        let (before, after): (&[u8], u8) = if self.load_data.is_some() { (b"", b'\n') } else { (b",(", b')') };
        if self.text.is_empty() {
            self.text.reserve(BATCH_BYTES as usize);
        }
        match self.text.is_empty() && self.load_data.is_none() {
            true => self.text.extend(self.insert.bytes().chain([b'('])),
            false => self.text.extend_from_slice(before),
        }
        self.text.extend_from_slice(values);
        self.text.push(after);
    }

    async fn send(&mut self, connection: &mut Connection) -> Result<(), Fault> {
        match (&self.load_data, std::mem::take(&mut self.text)) {
            (_, text) if text.is_empty() => Ok(()),
            (Some(sql), text) => connection.load(sql.as_bytes(), text.into(), self.max_packet).await.map(drop),
            (None, text) => connection.execute(text).await.map(drop),
        }
    }
}
