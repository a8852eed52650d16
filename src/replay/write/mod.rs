//! Writes units on as many connections as the target has use for.

mod batch;
mod ordered;
mod pace;
mod packets;
mod queue;

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

pub use ordered::{OrderedChanges, Stumble, in_doubt};
use pace::{COPIES_OF_A_BATCH, Limits, Pace};
use queue::{Batch, Queue};
use tokio::sync::{RwLock, RwLockWriteGuard, watch};
use tokio::task::JoinSet;
use tracing::Instrument;

use super::job::Job;
use super::progress::Stride;
use super::rows::unit::{Ready, Unit};
use crate::error::Result;
use crate::ledger::fence::Slot;
use crate::model::{Flavor, Range};
use crate::quota::{MAPPED_BYTES, Quota, trim_heap};
use crate::sync::lock;
use crate::target::Target;
use crate::target::zone::Zone;

/// Hears of each unit's strides in order. The queue is locked meanwhile.
pub type Listener = Box<dyn Fn(&Unit, Stride) + Send + Sync>;

pub struct Setup {
    /// The most for each of the job's `replicas`.
    pub connections: usize,
    pub replicas: usize,
    /// That of the log's TIMESTAMPs.
    pub zone: Zone,
    /// A redo log's. It helps to tell which instant a TIMESTAMP in a repeated hour means.
    pub range: Option<Range>,
}

pub struct Writing {
    job: Arc<Job>,
    target: Arc<Target>,
    zone: Zone,
    range: Option<Range>,
    listener: Listener,
    queue: Mutex<Queue>,
    pace: Mutex<Pace>,
    /// The batches' part of the job's quota, so that they cannot spend what blocks and lists have yet to take.
    batch_memory: Quota,
    /// Fires when the queue or the pace has changed.
    changed: watch::Sender<()>,
    /// Each batch holds it shared.
    turn: RwLock<()>,
    loads_data: AtomicBool,
}

impl Writing {
    pub fn new(job: Arc<Job>, target: Arc<Target>, setup: Setup, listener: Listener) -> Arc<Self> {
        let Setup { connections, replicas, zone, range } = setup;
        let (connections, memory) = pace::divide_memory(job.resources.spendable(), connections);
        let limits = Limits {
            connections,
            replicas,
            fixed: target.uri.worker_count.is_some(),
            rows: target.uri.max_txn_rows.map_or(u64::MAX, |rows| rows as u64),
            transaction_bytes: target.transaction_bytes,
            memory,
            rows_per_second: job.options.rate_limit(),
        };
        Arc::new(Self {
            loads_data: AtomicBool::new(target.loads_data),
            batch_memory: job.resources.quota.share(memory),
            job,
            target,
            zone,
            range,
            listener,
            queue: Mutex::default(),
            pace: Mutex::new(Pace::new(limits)),
            changed: watch::Sender::new(()),
            turn: RwLock::new(()),
        })
    }

    pub fn add(&self, units: impl IntoIterator<Item = Arc<Ready>>) {
        let mut queue = lock(&self.queue);
        queue.closed = false;
        let locks_gaps = self.target.flavor != Flavor::TiDb;
        units
            .into_iter()
            .filter(|ready| !ready.unit.remaining().is_empty())
            .for_each(|ready| queue.add(ready, locks_gaps));
        drop(queue);
        self.changed.send_replace(());
    }

    /// Lets the writers end once the queue is empty. Adding to it undoes that.
    pub fn close(&self) {
        lock(&self.queue).closed = true;
        self.changed.send_replace(());
    }

    /// Starts no more batches of these units, and returns once the listener has heard of their last.
    pub async fn withdraw(&self, units: &HashSet<u32>) {
        lock(&self.queue).withdraw(units);
        self.until(|queue| !queue.is_withdrawing()).await;
    }

    pub async fn until_idle(&self) {
        self.until(Queue::is_empty).await;
    }

    /// Waits for the units that this step closes.
    pub async fn until_written(&self, step: usize) {
        self.until(|queue| !queue.holds_up(step)).await;
    }

    /// Until the guard is dropped no batch runs, so their memory is free.
    pub async fn pause(&self) -> RwLockWriteGuard<'_, ()> {
        self.turn.write().await
    }

    /// That many replicas write for the job now.
    pub fn share_target(&self, replicas: usize) {
        lock(&self.pace).share_target(replicas);
    }

    pub fn throttle(&self, rows_per_second: u64) {
        lock(&self.pace).throttle(rows_per_second);
    }

    /// Writes until the queue is closed and empty.
    pub async fn run_writers(self: &Arc<Self>, slots: Vec<Slot>) -> Result<Vec<Slot>> {
        let mut writers = JoinSet::new();
        for (number, slot) in slots.into_iter().enumerate() {
            writers.spawn(self.job.resources.track(self.clone().writer(number, slot)).in_current_span());
        }
        let mut slots = BTreeMap::new();
        while let Some(ended) = writers.join_next().await {
            slots.extend([ended??]);
        }
        Ok(slots.into_values().collect())
    }

    async fn until(&self, holds: impl Fn(&Queue) -> bool + Sync) {
        // The sender lives as long as `self`.
        let _ = self.changed.subscribe().wait_for(|()| holds(&lock(&self.queue))).await.map(drop);
    }

    async fn writer(self: Arc<Self>, number: usize, mut slot: Slot) -> Result<(usize, Slot)> {
        let wanted = |queue: &Queue| number < lock(&self.pace).connections && queue.choose().is_some();
        loop {
            self.until(|queue| queue.is_finished() || wanted(queue)).await;
            if lock(&self.queue).is_finished() {
                return Ok((number, slot));
            }
            // It connects before it takes a batch, so that it holds none if the target has no room for it.
            if number > 0 && !slot.is_connected() && slot.connection().await.is_err_and(|fault| fault.is_crowding()) {
                lock(&self.pace).crowded(number);
                continue;
            }
            let (rows, bytes) = lock(&self.pace).batch();
            let Some(batch) = lock(&self.queue).take(rows, bytes) else { continue };
            self.write_all(&mut slot, batch.clone()).await?;
            self.tell(&batch, |queue| queue.release(batch.key));
            self.changed.send_replace(());
        }
    }

    fn tell(&self, batch: &Batch, stride: impl FnOnce(&mut Queue) -> Option<Stride>) {
        let mut queue = lock(&self.queue);
        stride(&mut queue).into_iter().for_each(|stride| (self.listener)(&batch.ready.unit, stride));
    }

    async fn write_all(self: &Arc<Self>, slot: &mut Slot, batch: Batch) -> Result<()> {
        self.tell(&batch, |queue| Some(queue.stride(batch.key)));
        let admitted = lock(&self.pace).admit(batch.places.end - batch.places.start);
        if let Some(start) = admitted {
            tokio::time::sleep_until(start.into()).await;
        }
        let _turn = self.turn.read().await;
        let bytes = (batch.bytes * COPIES_OF_A_BATCH).min(self.batch_memory.limit());
        let _reserved = self.batch_memory.reserve(bytes).await?;
        if batch.bytes / (batch.places.end - batch.places.start).max(1) > MAPPED_BYTES {
            trim_heap();
        }
        let mut left = vec![batch];
        while let Some(batch) = left.pop() {
            left.extend(self.write_batch(slot, &batch).await?.into_iter().flatten().rev());
        }
        Ok(())
    }
}
