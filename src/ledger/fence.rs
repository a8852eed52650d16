//! Keeps a run that was taken over, and a connection that was given up, from ever committing.
//!
//! Each of a run's connections has a slot: a row in `redoubt.fence` that every write transaction locks and checks, and
//! a way for others to find and kill its session (see `holders`). Reconnecting raises the row's token. A takeover deletes the
//! rows, which waits for whatever is in flight.
//!
//! The row also counts the slot's commits. A count below what the target has acknowledged shows that it has lost some,
//! also where its epoch does not change, as behind a proxy or in a cluster.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::holders::{self, POLL, TiDbSession, evict};
use crate::error::{Code, Error, Result};
use crate::knob;
use crate::model::Flavor;
use crate::sync::lock;
use crate::target::epoch::went_back;
use crate::target::{Connection, Fault, Row, Session, Target, Work};

/// Holds the run's claim and its heartbeat.
pub const CONTROL_SLOT: u32 = 0;
pub const DDL_SLOT: u32 = 1;
/// The owner of a job admits and dismisses other replicas through it.
pub const COORDINATOR_SLOT: u32 = 2;
const FIRST_WRITER_SLOT: u32 = 3;

/// These bits of a run's id are those of the target's epoch, so that a replica cannot join the run in a later one.
const EPOCH_BITS: u64 = 0xff_fffe;

/// How long a holder may be silent before its tables are taken over.
fn lease() -> Duration {
    Duration::from_millis(knob::read("LEASE_MS").unwrap_or(10_000))
}

/// Lets the fault harness prove that it notices a missing safeguard.
pub fn sabotaged(safeguard: &str) -> bool {
    knob::read::<String>("SABOTAGE").is_some_and(|named| named == safeguard)
}

pub(super) fn random_id() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1 >> 2 | 1
}

/// One attempt at a job, as the target knows it.
pub struct Fence {
    pub target: Arc<Target>,
    pub id: u64,
    pub log: String,
    /// False when the operator chose to run without a ledger.
    pub recorded: bool,
    /// How many slots for writers each replica has.
    writers: u32,
    /// By slot, how many commits this process knows the target to have had.
    commits: Mutex<HashMap<u32, u64>>,
}

pub struct Slot {
    pub fence: Arc<Fence>,
    number: u32,
    token: u64,
    /// What the slot's count of commits will be after the open transaction.
    commits: u64,
    connection: Option<Connection>,
    /// The last connection's.
    tidb_session: Option<TiDbSession>,
    connected_before: bool,
    began_before: bool,
}

fn epoch_bits(target: &Target) -> u64 {
    target.epoch.map_or(0, |epoch| epoch.0 & EPOCH_BITS)
}

pub(super) fn fenced() -> Fault {
    Fault::Fatal(Error::new(
        Code::Fenced,
        "this job may no longer write: another took over its tables, or the target was sealed",
        "The target's ledger names the job that holds them now.",
    ))
}

impl Fence {
    pub fn new(target: Arc<Target>, log: String, recorded: bool, writers: usize) -> Arc<Self> {
        let id = random_id() & !EPOCH_BITS | epoch_bits(&target);
        Arc::new(Self { target, id, log, recorded, writers: writers as u32, commits: Mutex::default() })
    }

    /// A run that its owner has begun, for one who only writes batches in it.
    pub fn join(target: Arc<Target>, id: u64, recorded: bool) -> Arc<Self> {
        Arc::new(Self { target, id, log: String::new(), recorded, writers: 0, commits: Mutex::default() })
    }

    /// The owner has worker id 0.
    pub fn writer_slots(&self, worker_id: u32) -> Range<u32> {
        let first = FIRST_WRITER_SLOT + worker_id * self.writers;
        first..first + self.writers
    }

    pub fn own_slots(&self) -> Range<u32> {
        0..self.writer_slots(0).end
    }

    pub fn slot(self: &Arc<Self>, number: u32) -> Slot {
        Slot {
            fence: self.clone(),
            number,
            token: 0,
            commits: 0,
            connection: None,
            tidb_session: None,
            connected_before: false,
            began_before: false,
        }
    }

    /// Connects the first of these slots: a job cannot do without one writer, so under a limit on connections that comes
    /// before the others. Whoever uses it meets any fault again, and deals with it.
    pub async fn open_writers(self: &Arc<Self>, numbers: Range<u32>) -> Vec<Slot> {
        let mut slots = Vec::from_iter(numbers.map(|number| self.slot(number)));
        if let Some(first) = slots.first_mut() {
            let _ = first.connection().await;
        }
        slots
    }

    /// Fails if the target lacks a commit that it has acknowledged on any slot. A row that is gone was taken over.
    pub(super) async fn check_commits(&self, connection: &mut Connection) -> Result<(), Fault> {
        let known = lock(&self.commits).clone();
        if known.is_empty() {
            return Ok(());
        }
        let rows = connection.rows(format!("SELECT slot, beat FROM redoubt.fence WHERE run = {}", self.id)).await?;
        let is_behind = |row: &Row| row.number(1) < row.number(0).and_then(|slot| known.get(&(slot as u32)).copied());
        if rows.iter().any(is_behind) { Err(went_back()) } else { Ok(()) }
    }

    /// Kills this run's statements and gives up its slots, as far as the target can be reached.
    pub async fn abandon(&self) -> Result<(), Fault> {
        let mut connection = self.target.connect_in_any_epoch().await?;
        evict(&mut connection, self.id, &Vec::from_iter(self.own_slots()), false).await?;
        if self.recorded {
            let mut others = slots_of(&mut connection, self.id).await?;
            others.retain(|slot| !self.own_slots().contains(slot));
            evict(&mut connection, self.id, &others, false).await?;
            connection.execute(format!("DELETE FROM redoubt.fence WHERE run = {}", self.id)).await?;
        }
        connection.close().await;
        Ok(())
    }
}

impl Slot {
    pub fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    /// After a new connection is returned, nothing that an earlier one sent can still take effect.
    pub async fn connection(&mut self) -> Result<&mut Connection, Fault> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        Ok(self.connection.insert(connection))
    }

    async fn connect(&mut self) -> Result<Connection, Fault> {
        let (run, number) = (self.fence.id, self.number);
        let mut connection = self.fence.target.connect().await?;
        if run & EPOCH_BITS != epoch_bits(&self.fence.target) {
            return Err(went_back());
        }
        self.fence.check_commits(&mut connection).await?;
        if sabotaged(if number == DDL_SLOT { "ddl-marker" } else { "fence" }) {
            return Ok(connection);
        }
        self.hold(&mut connection).await?;
        if self.fence.recorded && self.began_before {
            self.token += 1;
            let (token, row) = (self.token, self.is_row());
            let raised =
                connection.execute(format!("UPDATE redoubt.fence SET token = {token} WHERE {row} AND token < {token}"));
            if raised.await?.affected == 0 {
                return Err(fenced());
            }
        }
        Ok(connection)
    }

    /// Ends the slot's earlier session, and makes this one known as its holder.
    async fn hold(&mut self, connection: &mut Connection) -> Result<(), Fault> {
        let (run, number) = (self.fence.id, self.number);
        if connection.flavor == Flavor::TiDb {
            if let Some(earlier) = self.tidb_session {
                earlier.evict(connection, number).await?;
            }
            self.tidb_session = Some(TiDbSession::of(connection).await?);
            if let Some(sql) = self.registration() {
                connection.execute(sql).await?;
            }
            return Ok(());
        }
        if std::mem::replace(&mut self.connected_before, true) {
            evict(connection, run, &[number], true).await?;
        }
        match holders::lock(connection, run, number).await? {
            true => Ok(()),
            false => Err(Fault::Lost("an earlier session of this job has not ended yet".to_owned())),
        }
    }

    /// What has to run once the slot has its row, for others to find its session.
    pub(super) fn registration(&self) -> Option<String> {
        self.tidb_session.filter(|_| self.fence.recorded).map(|session| session.register(self.fence.id, self.number))
    }

    fn is_row(&self) -> String {
        format!("run = {} AND slot = {}", self.fence.id, self.number)
    }

    /// Starts a transaction that can commit only as long as this connection holds the slot.
    pub async fn begin(&mut self) -> Result<&mut Connection, Fault> {
        self.connection().await?;
        self.began_before = true;
        if self.fence.recorded && !sabotaged("fence") {
            let row = self.is_row();
            let check = format!(
                "BEGIN; UPDATE redoubt.fence SET beat = beat + 1 WHERE {row}; \
                 SELECT token, beat FROM redoubt.fence WHERE {row} FOR UPDATE"
            );
            let found = self.connection().await?.row(check).await?;
            if found.number(0) != Some(self.token) {
                return Err(fenced());
            }
            self.commits = found.number(1).unwrap_or(0);
            if lock(&self.fence.commits).get(&self.number).is_some_and(|&known| known >= self.commits) {
                return Err(went_back());
            }
        } else {
            self.connection().await?.execute("BEGIN").await?;
        }
        self.connection().await
    }

    /// Runs `last`, which may be empty, and commits, in one packet.
    pub async fn commit(&mut self, last: &str) -> Result<(), Fault> {
        let sql = if last.is_empty() { "COMMIT".to_owned() } else { format!("{last}; COMMIT") };
        self.connection().await?.execute(sql).await?;
        if self.commits > 0 {
            lock(&self.fence.commits).insert(self.number, self.commits);
        }
        Ok(())
    }

    /// A DDL can survive a crash that loses the commits before it. So those are made durable first.
    pub async fn flush_before_ddl(&mut self) -> Result<(), Fault> {
        let fence = self.fence.clone();
        if fence.target.has_atomic_ddl {
            return Ok(());
        }
        super::flush::flush_on(self.connection().await?, fence.target.flavor, fence.recorded).await
    }

    /// Runs work that is safe to repeat in one fenced transaction, and again after each transient error.
    pub async fn transact<T>(&mut self, work: impl for<'c> Fn(&'c mut Connection) -> Work<'c, T>) -> Result<T> {
        let mut attempts = self.fence.target.retry.begin();
        loop {
            let attempt = async {
                let result = work(self.begin().await?).await?;
                self.commit("").await.map(|()| result)
            };
            let fault = match attempt.await {
                Ok(result) => return Ok(result),
                Err(fault) => fault,
            };
            self.roll_back(fault.code().is_some()).await;
            fault.retry(super::DOING, &mut attempts).await?;
        }
    }

    /// Makes the slot usable after a failed transaction. Without an answer from the server that takes a new connection.
    pub async fn roll_back(&mut self, answered: bool) {
        if let Some(mut connection) = self.connection.take().filter(|_| answered) {
            self.connection = connection.execute("ROLLBACK").await.ok().map(|_| connection);
        }
    }

    /// Shows others that the run is alive. Returns only when it has lost its claim.
    pub async fn keep_alive(&mut self) -> Error {
        let beat = format!("UPDATE redoubt.fence SET beat = beat + 1 WHERE {}", self.is_row());
        loop {
            tokio::time::sleep(lease() / 10).await;
            if !self.fence.recorded || sabotaged("fence") {
                continue;
            }
            // The connection is out of the slot while in use, so that dropping this future leaves none half read.
            let beating = async {
                let mut connection = match self.connection.take() {
                    Some(connection) => connection,
                    None => self.connect().await?,
                };
                let beaten = connection.execute(&beat).await?.affected;
                self.connection = Some(connection);
                if beaten == 0 { Err(fenced()) } else { Ok(()) }
            };
            // Other faults are the writers' to retry and to report.
            if let Ok(Err(Fault::Fatal(error))) = tokio::time::timeout(lease() / 3, beating).await {
                return error;
            }
        }
    }

    pub async fn close(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.close().await;
        }
    }
}

/// Whether a run still writes. A dead process has lost its session, and a stalled one lets its lease run out.
pub async fn is_alive(session: &mut Session, run: u64) -> Result<bool> {
    let sql = format!("SELECT beat FROM redoubt.fence WHERE run = {run} AND slot = {CONTROL_SLOT}");
    let is_absence_proof = holders::are_visible(session).await?;
    let (since, mut first) = (Instant::now(), None);
    while let Some(beat) = session.row(super::DOING, &sql).await?.number(0) {
        let is_held =
            session.attempt(super::DOING, |connection| Box::pin(holders::is_held(connection, run, CONTROL_SLOT)));
        if is_absence_proof && !is_held.await? {
            break;
        }
        // One more beat can still be on its way from a process that has just been killed.
        if beat > *first.get_or_insert(beat) + 1 {
            return Ok(true);
        }
        if since.elapsed() > lease() {
            break;
        }
        tokio::time::sleep(POLL).await;
    }
    Ok(false)
}

async fn slots_of(connection: &mut Connection, run: u64) -> Result<Vec<u32>, Fault> {
    // The owner's come last, so that a long DDL does not leave the others writing meanwhile.
    let slots = connection.rows(format!("SELECT slot FROM redoubt.fence WHERE run = {run} ORDER BY slot DESC")).await?;
    Ok(slots.iter().filter_map(|row| row.number(0)).map(|slot| slot as u32).collect())
}

/// After this the run can commit nothing on any replica, and no DDL of its is still running.
pub async fn take_over(session: &mut Session, run: u64, patient: bool) -> Result<()> {
    if patient {
        holders::check_ddl_session_visible(session, run).await?;
    }
    let taking = session.attempt("stopping the job that held these tables", |connection| {
        Box::pin(async move {
            if !sabotaged("fence") {
                let slots = slots_of(connection, run).await?;
                evict(connection, run, &slots, patient).await?;
            }
            connection.execute(format!("DELETE FROM redoubt.fence WHERE run = {run} AND slot >= 0")).await?;
            evict(connection, run, &[DDL_SLOT], patient).await?;
            connection.execute(format!("DELETE FROM redoubt.fence WHERE run = {run}")).await.map(drop)
        })
    });
    taking.await
}
