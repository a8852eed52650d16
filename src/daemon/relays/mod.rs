//! The life cycle of the daemon's relays. What an operation asks for is in the store before it takes effect, so the
//! next daemon goes on with it. Every relay that this daemon owns is also in memory, where reading it never waits for an
//! operation.

mod declared;
mod metrics;
mod moving;
pub mod operation;
mod placement;
mod record;
mod run;
mod spec;
pub mod store;
mod views;

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

pub use declared::check_declared;
use jiff::Timestamp;
use metrics::RelayMetrics;
pub use operation::Operation;
pub use record::{Record, Stage};
use run::{Control, LiveRelay};
use serde::{Deserialize, Serialize};
pub use spec::{Amendment, RelaySpec, check_id, start};
use store::{Row, Stored};
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::cluster::node::Node;
use super::cluster::{Membership, Tenure};
use super::metrics::Metrics;
use super::places::{Extent, RELAY_PREFIX};
use super::queue::Memory;
use super::rejection::Rejection;
use super::store::{Claim, Store};
use super::task::supervised;
use crate::error::{Error, Remedy, Result};
use crate::quota::MIB;
use crate::relay::{self, Handle, Lease, Migrated, Purge, Purged, Start, Status};
use crate::settings::Settings;
use crate::sync::lock;

/// What a relay reserves of the daemon's quota. An event that is larger than its buffers comes on top.
const MEMORY: u64 = 64 * MIB;
/// A remedy has to fit into the headers of a reply.
const JOBS_NAMED: usize = 3;

/// A relay at one instant.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub record: Record,
    pub status: Status,
    pub pinned_by: Vec<String>,
    /// Why no job can read its log now.
    #[serde(default)]
    pub unreadable: Option<String>,
}

/// Operations must be awaited to their end, or the store and the memory may disagree.
pub struct Relays {
    settings: Arc<Settings>,
    store: Arc<Store>,
    membership: Option<Arc<Membership>>,
    memory: Memory,
    tasks: TaskTracker,
    stopping: CancellationToken,
    metrics: Arc<RelayMetrics>,
    /// Those that this daemon owns.
    all: Mutex<BTreeMap<String, Arc<LiveRelay>>>,
    /// Those of a shared store, as last read.
    pub stored: Mutex<BTreeMap<String, Stored>>,
    /// Held while `stored` is read anew, so that an older reading never replaces a newer one.
    reading: tokio::sync::Mutex<()>,
    /// Held while an id, a directory or an archive is given out. Taken before a relay's own lock.
    admission: tokio::sync::Mutex<()>,
    rounds: Mutex<moving::Rounds>,
    started_at: Timestamp,
    this: Weak<Self>,
}

fn wrong_stage(id: &str, cause: &str, next_step: &str) -> Rejection {
    Rejection::WrongState(Error::invalid("relay_id", format_args!("relay {id} {cause}")).with_next_step(next_step))
}

pub fn not_found(id: &str) -> Rejection {
    let error = Error::invalid("relay_id", format_args!("there is no relay {id}"));
    Rejection::NotFound(error.with_next_step("List the relays."))
}

/// A relay's directory and its archive, each with its field.
type Extents = Vec<(&'static str, Extent)>;

fn extents(settings: &Settings, dir: &Path, archive: &str) -> Extents {
    let both = [("dir", Extent::of_dir(dir)), ("archive", Extent::of_storage(settings, archive))];
    both.into_iter().filter_map(|(field, extent)| Some((field, extent?))).collect()
}

/// Two writers in one place would ruin each other's files.
fn check_apart(own: &Extents, taken: &[(String, Extents)]) -> Result<()> {
    if let [(_, dir), (field, archive)] = &own[..]
        && dir.overlaps(archive)
    {
        return Err(Error::invalid(field, "overlaps the relay's own directory"));
    }
    for (field, extent) in own {
        for (id, theirs) in taken {
            if let Some((what, _)) = theirs.iter().find(|(_, other)| other.overlaps(extent)) {
                let error = Error::invalid(field, format_args!("overlaps the {what} of relay {id}"));
                return Err(error.with_next_step("Choose another place, or stop and forget that relay."));
            }
        }
    }
    Ok(())
}

impl Relays {
    pub(super) fn new(node: &Node) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let (this, observed, (all, stored, reading, admission)) = (this.clone(), this.clone(), Default::default());
            let load = move || observed.upgrade().map(|relays| relays.load()).unwrap_or_default();
            let metrics = Arc::new(RelayMetrics::new(&node.metrics, load));
            Self {
                settings: node.settings.clone(),
                store: node.store.clone(),
                membership: node.membership.clone(),
                memory: node.queue.memory.clone(),
                tasks: node.tasks.clone(),
                stopping: node.stopping.clone(),
                metrics,
                all,
                stored,
                reading,
                admission,
                rounds: Mutex::default(),
                started_at: Timestamp::now(),
                this,
            }
        })
    }

    /// Brings every stored or declared relay to its wanted stage. One that cannot run is paused with its error.
    pub(super) async fn open(&self, metrics: &Metrics) -> Result<()> {
        let rows = self.reconcile().await?;
        if let Some(membership) = &self.membership {
            membership.read_peers(&self.store.db).await?;
            return self.take_relays(membership, &membership.tenure(), metrics).await;
        }
        for live in Vec::from_iter(rows.into_iter().map(|row| self.enter(row, None))) {
            self.take_up(&live, live.control.clone().lock_owned().await).await;
        }
        Ok(())
    }

    async fn take_up(&self, live: &Arc<LiveRelay>, mut control: OwnedMutexGuard<Control>) {
        if let Err(rejection) = self.pick_up(live, &mut control).await {
            live.fail(rejection.into());
        }
        if !live.record().is_running && self.has_files(&live.record()) {
            let live = live.clone();
            // A large directory must not keep the daemon from listening.
            self.tasks.spawn(async move {
                live.look_at_files().await;
                drop(control);
            });
        }
    }

    fn enter(&self, row: Row, tenure: Option<&Arc<Tenure>>) -> Arc<LiveRelay> {
        let (id, this, metrics) = (row.record.id.clone(), self.this.clone(), self.metrics.clone());
        let own_id = id.clone();
        let pinned_by = move || {
            let relays = this.upgrade()?;
            relays.pinned_by(&relays.live(&own_id).ok()?.record()).into_iter().next()
        };
        let observe = Arc::new(move |sample| metrics.record(sample));
        let over = tenure.map_or(&self.stopping, |tenure| &tenure.over).child_token();
        let lease = tenure.cloned().map(|tenure| Lease::new(tenure.lost.child_token(), move || tenure.is_held()));
        let handle = Handle { pinned_by: Arc::new(pinned_by), observe, lease, ..Handle::default() };
        let live =
            Arc::new(LiveRelay { row: row.into(), handle, over, control: Arc::default(), told: Default::default() });
        lock(&self.all).insert(id, live.clone());
        if let Some(relays) = self.this.upgrade().filter(|_| tenure.is_some()) {
            self.tasks.spawn(relays.attend(live.clone()));
        }
        live
    }

    pub fn live(&self, id: &str) -> Result<Arc<LiveRelay>, Rejection> {
        check_id(id)?;
        lock(&self.all).get(id).cloned().ok_or_else(|| not_found(id))
    }

    fn everyone(&self) -> Vec<Arc<LiveRelay>> {
        lock(&self.all).values().cloned().collect()
    }

    /// Waits for the relay's other operations, and gives a copy of its row to work on.
    async fn take(&self, id: &str) -> Result<(Arc<LiveRelay>, OwnedMutexGuard<Control>, Row), Rejection> {
        let live = self.live(id)?;
        let control = live.control.clone().lock_owned().await;
        self.check_open()?;
        if control.is_forgotten {
            return Err(not_found(id));
        }
        if live.over.is_cancelled() {
            return Err(store::moving(id).into());
        }
        let row = lock(&live.row).clone();
        Ok((live, control, row))
    }

    pub fn check_open(&self) -> Result<(), Rejection> {
        if self.stopping.is_cancelled() { Err(Rejection::Stopping) } else { Ok(()) }
    }

    /// Stores `row`, ends the relay's run, and then shows `row` as its own.
    async fn commit(&self, live: &LiveRelay, control: &mut Control, mut row: Row) -> Result<()> {
        if let Err(error) = self.store.put_relay(&row).await {
            // A shared store may take the write all the same. Claiming the relay anew makes the two agree again.
            live.handle.lease.iter().for_each(|_| live.over.cancel());
            return Err(error);
        }
        control.halt().await;
        let mut current = lock(&live.row);
        (row.record.is_running, row.record.error) = (false, current.record.error.take());
        *current = row;
        Ok(())
    }

    /// Runs a relay as `row` describes it. Nothing changes unless all that can be checked is in order.
    async fn run_as(&self, live: &Arc<LiveRelay>, control: &mut Control, mut row: Row) -> Result<(), Rejection> {
        let settings = self.resolve(&row.record, &self.spec(&row)?)?;
        let memory = control.memory.is_none().then(|| self.reserve()).transpose()?;
        self.check_archive(&row.record, &settings).await?;
        self.move_in(&mut row.record, &settings)?;
        (row.record.wanted, row.record.error, row.record.crashes) = (Stage::Running, None, 0);
        self.commit(live, control, row).await?;
        control.memory = control.memory.take().or(memory);
        self.launch(live, control, settings);
        Ok(())
    }

    fn new_row(&self, id: &str, spec: &RelaySpec, caller: &str) -> Result<Row> {
        let record = Record {
            id: id.to_owned(),
            wanted: Stage::Running,
            dir: spec.dir(&self.settings, id),
            created_by: caller.to_owned(),
            created_at: Timestamp::now(),
            ..Record::default()
        };
        Ok(Row {
            record: record.showing(spec),
            fingerprint: self.store.vault.fingerprint(spec)?,
            request: self.seal(id, spec)?,
            claim: Claim::default(),
        })
    }

    /// A job's id has no colon, so neither kind of request opens as the other.
    fn seal(&self, id: &str, spec: &RelaySpec) -> Result<Vec<u8>> {
        self.store.vault.seal(&format!("{RELAY_PREFIX}{id}"), spec)
    }

    fn spec(&self, row: &Row) -> Result<RelaySpec> {
        self.store.vault.unseal(&format!("{RELAY_PREFIX}{}", row.record.id), row.request.clone()).map_err(|_| {
            Error::invalid("store_key", "is not the key that this relay's request was stored with").with_next_step(
                "Put the old key back, or stop the relay and start it again: it goes on from its files.",
            )
        })
    }

    fn resolve(&self, record: &Record, spec: &RelaySpec) -> Result<relay::Settings, Rejection> {
        let dir = if self.has_files(record) { record.dir.clone() } else { spec.dir(&self.settings, &record.id) };
        let settings = spec.resolve(&self.settings, &dir)?;
        let others = self.records().filter(|other| other.id != record.id);
        let taken = Vec::from_iter(others.map(|other| (other.id.clone(), self.extents(&other))));
        check_apart(&self.extents(record), &taken)?;
        Ok(settings)
    }

    fn extents(&self, record: &Record) -> Extents {
        extents(&self.settings, &record.dir, &record.archive)
    }

    /// `None` if another replica has the relay.
    pub async fn start(&self, id: &str, spec: &RelaySpec, caller: &str) -> Result<Option<Snapshot>, Rejection> {
        let row = self.new_row(id, spec, caller)?;
        let admission = self.admission.lock().await;
        self.check_open()?;
        let started = if self.live(id).is_ok() {
            Some(self.start_known(row, spec).await?)
        } else {
            self.start_new(row, spec).await?
        };
        drop(admission);
        let Some(live) = started else { return Ok(None) };
        live.settle().await;
        Ok(Some(self.snapshot(&live)))
    }

    async fn start_known(&self, mut row: Row, spec: &RelaySpec) -> Result<Arc<LiveRelay>, Rejection> {
        let id = row.record.id.clone();
        let (live, mut control, known) = self.take(&id).await?;
        let (is_same, is_stopped) = (known.fingerprint == row.fingerprint, known.record.wanted == Stage::Stopped);
        if !is_same && (!is_stopped || known.record.declared) {
            let error = Error::invalid("relay_id", format_args!("relay {id} exists with another request"));
            return Err(Rejection::Exists(error.with_next_step("Choose another id, or reload that relay.")));
        }
        if is_stopped {
            if row.record.dir != known.record.dir {
                self.check_unread(&known.record)?;
            }
            (row.record.declared, row.claim) = (known.record.declared, known.claim);
            self.inherit_placement(&mut row.record, &known.record);
            create(&self.resolve(&row.record, spec)?.dir)?;
            self.run_as(&live, &mut control, row).await?;
        }
        Ok(live)
    }

    async fn start_new(&self, mut row: Row, spec: &RelaySpec) -> Result<Option<Arc<LiveRelay>>, Rejection> {
        let tenure = self.membership.as_ref().map(|membership| membership.held()).transpose()?;
        let check = |record: &Record| {
            let settings = self.resolve(record, spec)?;
            let count = self.records().filter(|other| other.id != record.id).count();
            if count >= self.settings.max_relays as usize {
                let error = Error::invalid("max_relays", format_args!("there are {count} relays already"));
                return Err(Rejection::Full(error.with_next_step("Stop and forget one, or raise the limit.")));
            }
            Ok(settings)
        };
        let settings = check(&row.record)?;
        let memory = self.reserve()?;
        create(&row.record.dir)?;
        row.claim = row.claim.next(tenure.as_ref().map_or("", |tenure| &tenure.id));
        if !self.store.add_relay(&row).await? {
            return Ok(None);
        }
        if tenure.is_some() {
            // Another replica may have given the same archive away meanwhile. Of two that did, at least one sees it now.
            self.read().await?;
            let moved_in = check(&row.record).and_then(|_| self.move_in(&mut row.record, &settings));
            if let Err(rejection) = moved_in {
                self.store.forget_relay(&row).await?;
                return Err(rejection);
            }
            self.store.put_relay(&row).await?;
        }
        let live = self.enter(row, tenure.as_ref());
        let mut control = live.control.clone().lock_owned().await;
        // Another call may have found the relay and got in first.
        if live.record().wanted == Stage::Running && control.memory.is_none() {
            control.memory = Some(memory);
            self.launch(&live, &mut control, settings);
        }
        Ok(Some(live))
    }

    pub async fn pause(&self, id: &str) -> Result<Snapshot, Rejection> {
        let (live, mut control, mut row) = self.take(id).await?;
        if row.record.wanted != Stage::Running {
            return Err(wrong_stage(id, "is not running, so there is nothing to pause", "Resume it, or leave it."));
        }
        row.record.wanted = Stage::Paused;
        self.commit(&live, &mut control, row).await?;
        Ok(self.snapshot(&live))
    }

    pub async fn resume(&self, id: &str) -> Result<Snapshot, Rejection> {
        let (live, mut control, row) = self.take(id).await?;
        if row.record.is_running {
            return Err(wrong_stage(id, "is running, so there is nothing to resume", "Reload it to connect anew."));
        }
        self.run_as(&live, &mut control, row).await?;
        drop(control);
        live.settle().await;
        Ok(self.snapshot(&live))
    }

    pub async fn reload(&self, id: &str, amendment: Amendment) -> Result<Snapshot, Rejection> {
        let admission = self.admission.lock().await;
        let (live, mut control, known) = self.take(id).await?;
        let mut spec = self.spec(&known)?;
        let drops_archive = amendment.archive.as_deref() == Some("");
        spec.amend(amendment);
        let row = Row { record: known.record.showing(&spec), request: self.seal(id, &spec)?, ..known };
        self.resolve(&row.record, &spec)?;
        if drops_archive && self.has_files(&row.record) {
            relay::drop_archive(&row.record.dir).await?;
        }
        if row.record.wanted == Stage::Running {
            self.run_as(&live, &mut control, row).await?;
        } else {
            self.commit(&live, &mut control, row).await?;
        }
        drop((admission, control));
        live.settle().await;
        Ok(self.snapshot(&live))
    }

    pub async fn migrate(&self, id: &str, start: Start) -> Result<(Snapshot, Migrated), Rejection> {
        let (live, _control, row) = self.take(id).await?;
        if row.record.is_running {
            return Err(wrong_stage(id, "is running", "Pause it, migrate, and then resume it."));
        }
        self.check_files(&row.record)?;
        let settings = self.resolve(&row.record, &self.spec(&row)?)?;
        let migrated =
            supervised(self.tasks.track_future(async move { relay::migrate(&settings, &start).await })).await?;
        lock(&live.row).record.error = None;
        live.look_at_files().await;
        Ok((self.snapshot(&live), migrated))
    }

    pub async fn purge(&self, id: &str, what: Purge) -> Result<(Snapshot, Purged), Rejection> {
        let (live, _control, row) = self.take(id).await?;
        self.check_files(&row.record)?;
        self.check_unread(&row.record)?;
        let archive = self.spec(&row)?.archive(&self.settings)?;
        let (dir, handle) = (row.record.dir, live.handle.clone());
        let purge = async move { relay::purge(&dir, &what, archive.as_ref(), &handle).await };
        let purged = supervised(self.tasks.track_future(purge)).await;
        if !row.record.is_running {
            live.look_at_files().await;
        }
        Ok((self.snapshot(&live), purged?))
    }

    pub async fn stop(&self, id: &str, forget: bool) -> Result<Snapshot, Rejection> {
        let (live, mut control, mut row) = self.take(id).await?;
        if forget && row.record.declared {
            return Err(wrong_stage(id, "is declared in the settings", "Remove it from them and restart first."));
        }
        if forget {
            self.check_unread(&row.record)?;
        }
        (row.record.wanted, row.record.error) = (Stage::Stopped, None);
        self.commit(&live, &mut control, row.clone()).await?;
        (control.memory, lock(&live.row).record.error) = (None, None);
        if forget {
            self.store.forget_relay(&row).await?;
            control.is_forgotten = true;
            live.over.cancel();
            lock(&self.stored).remove(id);
            lock(&self.all).remove(id);
        }
        Ok(self.snapshot(&live))
    }

    fn check_unread(&self, record: &Record) -> Result<(), Rejection> {
        let jobs = Vec::from_iter(self.pinned_by(record).into_iter().take(JOBS_NAMED));
        let Some(first) = jobs.first() else { return Ok(()) };
        let meaning = format!("If {} will not be resumed", jobs.join(" and "));
        let remedy = Remedy::new(meaning, "abandon-job", None, serde_json::json!({ "abandon_jobs": jobs }));
        let flag = Vec::from_iter(jobs.iter().map(|job| format!("{} {job}", remedy.flag))).join(" ");
        let cause = format_args!("relay {} has files that the unfinished job {first} may need", record.id);
        let error = Error::invalid("relay_id", cause).with_next_step("Let the job succeed, or end it and give it up.");
        Err(Rejection::WrongState(error.with_remedy(Remedy { flag, ..remedy })))
    }
}

/// Binlogs hold every row, so only the daemon's user may look in.
fn create(dir: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    created.map_err(|error| Error::invalid("dir", format_args!("cannot create {}: {error}", dir.display())))
}
