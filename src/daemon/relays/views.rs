//! Looks at relays: at this daemon's in memory, and at the other replicas' as their owners last told the store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use secrecy::SecretString;

use super::metrics::RelayLoad;
use super::placement::stranded;
use super::run::LiveRelay;
use super::store::{Stored, moving};
use super::{Record, Relays, Snapshot, Stage, check_id, not_found};
use crate::daemon::places::{self, Extent};
use crate::daemon::rejection::Rejection;
use crate::error::{Code, Error, Result};
use crate::relay::Status;
use crate::sync::lock;

/// A relay measures its archive's lag once a second, and that takes up to another to reach other replicas.
const LAG_AGE: Duration = Duration::from_secs(2);
const ARCHIVE_WAIT: Duration = Duration::from_secs(15);

type View = (Record, Status);

/// The directory is the fresher of the two. The archive is read if only it has the whole log: since the relay has moved,
/// or since older files have been purged, as long as it keeps up.
fn is_read_from_archive(record: &Record, status: &Status) -> bool {
    let reaches_further = status.archive.as_ref().is_some_and(|archive| {
        let keeps_up = archive.fault.is_none() && (record.is_running || archive.lag_bytes == 0);
        keeps_up && archive.recoverable_from.is_some_and(|from| Some(from) < status.recoverable_from)
    });
    !record.archive.is_empty() && (record.has_moved || reaches_further && status.obstacle.is_none())
}

/// Whether the archive has all that the relay had that long ago.
fn is_level(status: &Status, ago: Duration) -> bool {
    status.archive.as_ref().is_some_and(|archive| archive.lag_bytes == 0 || archive.lag_seconds < ago.as_secs_f64())
}

fn only_on_owner(record: &Record) -> String {
    format!("relay {} has no archive, and its files are on the replica {}", record.id, record.owner)
}

impl LiveRelay {
    fn view(&self) -> View {
        (self.record(), self.handle.status.borrow().clone())
    }

    fn is_trusted(&self) -> bool {
        self.handle.lease.as_ref().is_none_or(|lease| lease.is_held())
    }
}

impl Stored {
    fn view(&self) -> View {
        let (record, told) = (self.row.record.clone(), self.told.clone());
        if self.is_owner_live {
            return (Record { is_running: told.is_running, error: told.error, ..record }, told.status);
        }
        let error = match record.wanted {
            Stage::Stopped => None,
            _ if !record.can_move() => Some(stranded(&record)),
            Stage::Paused => None,
            Stage::Running if told.error.is_some() => told.error,
            Stage::Running => Some(Error::new(
                Code::RelayBusy,
                "the relay is waiting for a replica to take it on",
                "That takes seconds. If it lasts, resume the relay to learn what the replica that you ask is lacking.",
            )),
        };
        (Record { error, ..record }, told.status.at_rest())
    }
}

impl Relays {
    fn own(&self, id: &str) -> Option<Arc<LiveRelay>> {
        self.live(id).ok().filter(|live| live.is_trusted())
    }

    fn view(&self, id: &str) -> Option<View> {
        self.own(id).map(|live| live.view()).or_else(|| lock(&self.stored).get(id).map(Stored::view))
    }

    /// By id.
    fn views(&self) -> impl Iterator<Item = View> + use<> {
        let mut all = BTreeMap::from_iter(lock(&self.stored).iter().map(|(id, stored)| (id.clone(), stored.view())));
        let own = self.everyone().into_iter().filter(|live| live.is_trusted());
        all.extend(own.map(|live| (live.record().id, live.view())));
        all.into_values()
    }

    pub(super) fn pinned_by(&self, record: &Record) -> Vec<String> {
        self.store.pins.jobs(|storage| {
            let read = match places::relay_id(storage) {
                Some(id) if id == record.id => return true,
                Some(id) => self.live(id).ok().and_then(|live| Extent::of_dir(&live.record().dir)),
                None => Extent::of_storage(&self.settings, storage),
            };
            read.is_some_and(|read| self.extents(record).iter().any(|(_, extent)| extent.contains(&read)))
        })
    }

    /// The recoverable range becomes that of the place which a job would read.
    fn complete(&self, (record, mut status): View) -> Snapshot {
        let is_away =
            self.own(&record.id).is_none() && lock(&self.stored).get(&record.id).is_some_and(|it| !it.is_owner_live);
        let unreadable = (is_away && record.archive.is_empty()).then(|| only_on_owner(&record));
        if unreadable.is_some() {
            (status.recoverable_from, status.recoverable_until) = (None, None);
        } else if let Some(archive) =
            status.archive.as_ref().filter(|_| is_away || is_read_from_archive(&record, &status))
        {
            let is_awaited = record.is_running && archive.fault.is_none() || archive.lag_bytes == 0;
            let after_obstacle = status.obstacle.as_ref().map(|obstacle| obstacle.time);
            status.recoverable_from = archive.recoverable_from.or(status.recoverable_from).max(after_obstacle);
            status.recoverable_until = if is_awaited { status.recoverable_until } else { archive.recoverable_until };
        }
        Snapshot { pinned_by: self.pinned_by(&record), record, status, unreadable }
    }

    pub fn snapshot(&self, live: &LiveRelay) -> Snapshot {
        self.complete(live.view())
    }

    pub async fn get(&self, id: &str) -> Result<Snapshot, Rejection> {
        check_id(id)?;
        self.read_anew().await?;
        Ok(self.complete(self.view(id).ok_or_else(|| not_found(id))?))
    }

    fn check_lease(&self) -> Result<()> {
        self.membership.as_ref().map_or(Ok(()), |membership| membership.held().map(drop))
    }

    async fn read_anew(&self) -> Result<()> {
        self.check_lease()?;
        self.read().await
    }

    /// Follows one relay, even past its being forgotten. It fails while a shared store is away.
    pub async fn watch(self: &Arc<Self>, id: &str) -> Result<impl Fn() -> Result<Snapshot> + use<>, Rejection> {
        let (relays, first) = (self.clone(), self.get(id).await?.record);
        let live = self.live(id).ok().filter(|_| self.membership.is_none());
        Ok(move || {
            relays.check_lease()?;
            let view = live.as_ref().map(|live| live.view()).or_else(|| relays.view(&first.id));
            let forgotten = || Record { wanted: Stage::Stopped, is_running: false, error: None, ..first.clone() };
            Ok(relays.complete(view.unwrap_or_else(|| (forgotten(), Status::default()))))
        })
    }

    /// By id.
    pub async fn list(&self) -> Result<impl Iterator<Item = Snapshot>> {
        self.read_anew().await?;
        Ok(self.views().map(|view| self.complete(view)))
    }

    pub fn records(&self) -> impl Iterator<Item = Record> {
        self.views().map(|(record, _)| record)
    }

    /// Makes sure that a relay which `storage` names is known here, though another replica may just have started it.
    pub async fn learn_of(&self, storage: &str) -> Result<()> {
        if places::relay_id(storage).is_some() { self.read().await } else { Ok(()) }
    }

    /// The relay, if this replica has its directory and that has been the relay's all along.
    fn at_home(&self, record: &Record) -> Option<Arc<LiveRelay>> {
        self.own(&record.id).filter(|_| (!record.has_moved || record.archive.is_empty()) && self.has_files(record))
    }

    /// Whether this replica reads the relay's log from its directory.
    fn reads_directory(&self, record: &Record) -> bool {
        self.at_home(record).is_some_and(|live| !is_read_from_archive(record, &live.handle.status.borrow()))
    }

    /// Has the archive of a relay that is at home brought up to the directory. If that fails, gives the directory, which
    /// at least has the log's end.
    async fn level_archive(&self, live: &LiveRelay) -> Option<SecretString> {
        let began = Instant::now();
        loop {
            let (record, status) = live.view();
            if !is_read_from_archive(&record, &status) || began.elapsed() > ARCHIVE_WAIT {
                return Some(places::file_uri(&record.dir));
            }
            if !record.is_running || began.elapsed().checked_sub(LAG_AGE).is_some_and(|since| is_level(&status, since))
            {
                return None;
            }
            live.handle.hurry.notify_one();
            tokio::time::sleep(LAG_AGE / 4).await;
        }
    }

    /// The storage URI of a relay's log: its directory if that is here and holds all of it, and else its archive.
    ///
    /// Without either it is still the directory, which is good for checking a request but must not be read.
    pub(in crate::daemon) fn storage(&self, id: &str) -> Result<SecretString, Rejection> {
        match self.view(id) {
            Some((record, _)) if self.reads_directory(&record) => Ok(places::file_uri(&record.dir)),
            _ => self.lasting_storage(id),
        }
    }

    /// Its archive, or without one its directory.
    pub(in crate::daemon) fn lasting_storage(&self, id: &str) -> Result<SecretString, Rejection> {
        let (record, _) =
            self.view(id).ok_or_else(|| Error::invalid("storage", format_args!("there is no relay {id}")))?;
        if record.archive.is_empty() {
            return Ok(places::file_uri(&record.dir));
        }
        let stored = || lock(&self.stored).get(id).map(|stored| stored.row.clone());
        let row = self.own(id).map(|live| lock(&live.row).clone()).or_else(stored).ok_or_else(|| moving(id))?;
        places::storage_as("archive", &self.settings, &self.spec(&row)?.plan.archive)
    }

    /// `None` if a job may read the relay's log on any replica; else whether this is the one that it must run on. The
    /// directory is preferred, since the archive lags behind it.
    pub(in crate::daemon) fn is_read_only_here(&self, id: &str) -> Option<bool> {
        let Some((record, _)) = self.view(id) else { return Some(false) };
        if self.at_home(&record).is_some() {
            return Some(true);
        }
        let is_elsewhere = self.own(id).is_none() && lock(&self.stored).get(id).is_some_and(|it| it.is_owner_live);
        (record.archive.is_empty() || is_elsewhere && !record.has_moved).then_some(false)
    }

    /// The tenure of the replica that has the relay's directory, if the log is to be read from there and not here.
    pub(in crate::daemon) fn other_reader(&self, id: &str) -> Option<String> {
        let is_elsewhere = self.live(id).is_err() && self.is_read_only_here(id).is_some();
        lock(&self.stored).get(id).filter(|it| is_elsewhere && it.is_owner_live).map(|it| it.row.claim.owner.clone())
    }

    /// Refuses a relay whose log cannot be read from this replica.
    pub(in crate::daemon) fn check_readable(&self, storage: &str) -> Result<()> {
        match places::relay_id(storage).and_then(|id| self.view(id)) {
            Some((record, _)) if record.archive.is_empty() && !self.reads_directory(&record) => Err(Error::new(
                Code::StorageUnavailable,
                only_on_owner(&record),
                "Try again once that replica is running.",
            )),
            _ => Ok(()),
        }
    }

    /// For a relay that is at home, makes `uri` a place that has the end of its log.
    pub(in crate::daemon) async fn reach_the_end(&self, storage: &str, uri: &mut SecretString) {
        let Some((record, _)) = places::relay_id(storage).and_then(|id| self.view(id)) else { return };
        if let Some(live) = self.at_home(&record)
            && let Some(directory) = self.level_archive(&live).await
        {
            *uri = directory;
        }
    }

    /// As `ready_for_reading`, for one who reads the `lasting_storage`.
    pub(in crate::daemon) async fn level_lasting_storage(&self, storage: &str) -> Result<Option<String>> {
        let Some(live) = places::relay_id(storage).and_then(|id| self.at_home(&self.view(id)?.0)) else {
            return self.ready_for_reading(storage, &mut SecretString::default()).await;
        };
        let began = Instant::now();
        loop {
            let (record, status) = live.view();
            let is_level = began.elapsed().checked_sub(LAG_AGE).is_some_and(|since| is_level(&status, since));
            if record.archive.is_empty() || is_level {
                return Ok(None);
            }
            if !record.is_running || began.elapsed() > ARCHIVE_WAIT {
                let lag = status.archive.map(|archive| archive.lag_bytes).filter(|bytes| *bytes > 0);
                return Ok(lag.map(|bytes| {
                    format!("the archive of relay {} lacks the last {bytes} bytes of its directory", record.id)
                }));
            }
            live.handle.hurry.notify_one();
            tokio::time::sleep(LAG_AGE / 4).await;
        }
    }

    /// Up to when the `lasting_storage` of a running relay is known to hold all that its source has committed.
    pub(in crate::daemon) fn complete_until(&self, storage: &str) -> Option<jiff::Timestamp> {
        let feeds = |(record, _): &View| places::relay_id(storage) == Some(&record.id) || record.archive == storage;
        let (record, status) = self.views().find(feeds)?;
        let behind = status.lag_seconds.filter(|_| record.is_running && status.connected)?;
        let behind = behind + status.archive.map_or(0.0, |archive| archive.lag_seconds);
        jiff::Timestamp::now().checked_sub(Duration::try_from_secs_f64(behind).ok()?).ok()
    }

    /// Where a job is to read a relay's archive, waits for that to hold what the relay has now. Gives a warning if it
    /// does not get there.
    pub(in crate::daemon) async fn ready_for_reading(
        &self,
        storage: &str,
        uri: &mut SecretString,
    ) -> Result<Option<String>> {
        self.check_readable(storage)?;
        self.reach_the_end(storage, uri).await;
        let (began, mut back_at) = (Instant::now(), None);
        while let Some((record, status)) = places::relay_id(storage).and_then(|id| self.view(id)) {
            if self.at_home(&record).is_some() {
                break;
            }
            let (id, is_short) = (&record.id, status.reach() < record.reached);
            // A relay that has moved must first fetch again what its archive lacked, if the source still answers.
            let has_tried = status.retry.is_some() || began.elapsed() > ARCHIVE_WAIT / 3;
            if record.is_running && (status.caught_up == Some(true) || !is_short && has_tried) {
                back_at.get_or_insert_with(Instant::now);
            }
            if back_at
                .and_then(|at: Instant| at.elapsed().checked_sub(LAG_AGE))
                .is_some_and(|since| is_level(&status, since))
            {
                break;
            }
            let is_awaited = record.is_running || record.error.as_ref().is_some_and(|it| it.code == Code::RelayBusy);
            if !is_awaited || began.elapsed() > ARCHIVE_WAIT {
                let lacks = match status.archive.map_or(0, |archive| archive.lag_bytes) {
                    _ if is_short => "the end of the log that an earlier replica still has on its disk".to_owned(),
                    0 if !is_awaited => break,
                    0 => "the relay's newest transactions, for all that is known".to_owned(),
                    bytes => format!("the last {bytes} bytes that the replica {} has", record.owner),
                };
                return Ok(Some(format!("relay {id} is read from its archive, which lacks {lacks}")));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(None)
    }

    pub(super) fn load(&self) -> Vec<RelayLoad> {
        let load = |(record, status): View| {
            let stage = match (record.stage(), &record.error) {
                (Stage::Running, _) => "running",
                // Pausing it on request acknowledges the error.
                (Stage::Paused, Some(_)) if record.wanted == Stage::Running => "failed",
                (Stage::Paused, _) => "paused",
                (Stage::Stopped, _) => "stopped",
            };
            RelayLoad { id: record.id, stage, status }
        };
        let mut all = Vec::from_iter(self.everyone().into_iter().map(|live| live.view()));
        if self.membership.as_ref().is_some_and(|membership| membership.speaks_for_all()) {
            let stored = lock(&self.stored);
            let vacant = stored.iter().filter(|(id, it)| !it.is_owner_live && all.iter().all(|own| own.0.id != **id));
            let vacant = Vec::from_iter(vacant.map(|(_, stored)| stored.view()));
            all.extend(vacant);
        }
        all.into_iter().map(load).collect()
    }
}
