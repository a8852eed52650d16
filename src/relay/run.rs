//! One run of a relay: the stream with its reconnects, and beside it the watch on the source, the archive and retention.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::archive::{Archive, Form};
use super::copier::{Copier, End};
use super::directory::{Directory, Listing, Stored, blocking, file_number};
use super::lag::{self, Sighting};
use super::obstacle::Obstacle;
use super::recorder::{self, Recorded};
use super::resume_plan::{ResumePlan, SourceScan};
use super::source::Source;
use super::syncer::Syncer;
use super::tail::{self, Held};
use super::uri::SourceUri;
use super::{ArchiveStatus, Counters, Handle, Position, Retrying, Settings, Start, Status, purge, repair};
use crate::backup::catalogue::OldestNeeded;
use crate::binlog::layout::SubDirectory;
use crate::error::{Code, Error, Result};
use crate::sync::lock;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const HOUSEKEEPING: Duration = Duration::from_secs(1);
const LONGEST_RETENTION_PAUSE: Duration = Duration::from_secs(15);
/// The start setting that the directory last accepted.
const START: &str = "redoubt.start";

pub struct Relay {
    pub settings: Settings,
    pub uri: SourceUri,
    pub handle: Handle,
    pub directory: Directory,
    pub server_id: u32,
    pub sighting: Mutex<Option<Sighting>>,
    pub recorded: Mutex<Option<Recorded>>,
    /// Ends the present connection, and no more.
    pub connection: Mutex<CancellationToken>,
    /// By the backups in the directory, and by those in the archive.
    pub needed_here: OldestNeeded,
    pub needed_in_archive: OldestNeeded,
}

pub async fn run(settings: &Settings, handle: &Handle) -> Result<()> {
    let uri = SourceUri::parse(&settings.source_uri)?;
    uri.notes.iter().for_each(|note| tracing::warn!("source URI: {note}"));
    let server_id = settings.server_id.unwrap_or_else(random_server_id);
    let (directory, settings, handle) = (Directory::at(&settings.dir), settings.clone(), handle.clone());
    let (sighting, recorded, connection) = Default::default();
    let (needed_here, needed_in_archive) = Default::default();
    let relay = Arc::new(Relay {
        settings,
        uri,
        handle,
        directory,
        server_id,
        sighting,
        recorded,
        connection,
        needed_here,
        needed_in_archive,
    });
    let _lock = relay.blocking(|relay| relay.directory.lock()).await?;
    relay.handle.status.send_modify(|status| {
        *status = Status { address: relay.uri.login.address(), counters: status.counters, ..Status::default() };
    });
    let archive = Archive::open(&relay).await?;
    if relay.settings.retention.min_free_bytes.is_some() {
        // The disk may be too full for all that follows. What hinders this is told by the next round.
        let _ = Box::pin(purge::retain(&relay, archive.as_ref(), Form::Any)).await;
    }
    let held = relay.blocking(Relay::recover).await?;
    let first = held.clone();
    relay.blocking(move |relay| relay.accept_start(first.as_ref())).await?;

    let over = CancellationToken::new();
    let _even_on_a_panic = over.clone().drop_guard();
    let stream = async {
        let outcome = stream_within_disk(&relay, archive.as_ref(), held).await;
        if let Some(error) = outcome.as_ref().err().filter(|error| archive.is_some() && error.code != Code::Cancelled) {
            // The error itself is returned only after that, which an outage of the store can put off for long.
            let reason = format!("the relay ends once its archive is complete: {}", error.cause);
            tracing::warn!("{reason}");
            let retry = Retrying { attempts: 0, reason, next_attempt: Timestamp::now() };
            relay.change(|status| (status.retry, status.ending) = (Some(retry), Some(error.clone())));
        }
        over.cancel();
        outcome
    };
    let in_background = |watch: fn(&Relay, &CancellationToken)| {
        let over = over.clone();
        relay.blocking(move |relay| {
            watch(relay, &over);
            Ok(())
        })
    };
    let (watch, repair) = (in_background(lag::watch), in_background(repair::watch));
    let uploaded = CancellationToken::new();
    let upload = async {
        match &archive {
            Some(archive) => {
                tokio::join!(archive.keep(&over), archive.answer_purges(&over), archive.watch_start(&over)).0
            }
            None => over.cancelled().await,
        }
        uploaded.cancel();
    };
    // Each holds an object store's requests, which together would outgrow a thread's stack.
    let housekeeping = Box::pin(keep_house(&relay, archive.as_ref(), &uploaded));
    let (outcome, watched, repaired, (), ()) =
        tokio::join!(Box::pin(stream), watch, repair, Box::pin(upload), housekeeping);
    // The disk may be what ended the run.
    let _ = take_stock(&relay, archive.as_ref()).await;
    let lacking = relay.handle.status.borrow().archive.as_ref().map_or(0, |archive| archive.lag_bytes);
    if lacking > 0 {
        tracing::warn!(
            "the archive lacks up to {lacking} bytes of the log; keep the directory, and start the relay again"
        );
    }
    outcome.and(watched).and(repaired)
}

/// A backlog can fill the disk between two rounds of retention. That ends the run only if retention can free nothing.
async fn stream_within_disk(relay: &Arc<Relay>, archive: Option<&Archive>, held: Option<Held>) -> Result<()> {
    let mut known = Some(held);
    loop {
        let purged = relay.handle.status.borrow().counters.purged_files;
        let known = known.take();
        let error = match relay.blocking(|relay| relay.stream(known)).await {
            Err(error) if error.code == Code::DiskFull && relay.settings.retention.min_free_bytes.is_some() => error,
            outcome => return outcome,
        };
        if !make_room(relay, archive, purged).await? {
            return Err(error);
        }
        tracing::warn!("old files have made room, so the relay goes on: {}", error.cause);
    }
}

/// Whether more than `purged` files have been removed by now. An archive that is catching up is waited for.
async fn make_room(relay: &Arc<Relay>, archive: Option<&Archive>, purged: u64) -> Result<bool> {
    loop {
        let _ = take_stock(relay, archive).await;
        let is_uploading = |archive: &ArchiveStatus| archive.lag_bytes > 0 && archive.fault.is_none();
        let was_uploading = relay.handle.status.borrow().archive.as_ref().is_some_and(is_uploading);
        let kept = purge::retain(relay, archive, Form::Any).await;
        if relay.handle.status.borrow().counters.purged_files > purged {
            return Ok(true);
        }
        if !was_uploading || !matches!(kept, Ok(Some(_))) {
            return Ok(false);
        }
        let pause = tokio::time::sleep(HOUSEKEEPING);
        relay.handle.cancel.run_until_cancelled(pause).await.ok_or_else(Error::cancelled)?;
    }
}

/// Retention may wait for the archive, which must not hold up the status.
async fn keep_house(relay: &Arc<Relay>, archive: Option<&Archive>, over: &CancellationToken) {
    let rest = |pause| over.run_until_cancelled(tokio::time::sleep(pause));
    let status = async { while let (_, Some(())) = (take_stock(relay, archive).await, rest(HOUSEKEEPING).await) {} };
    let retention = async {
        let mut told = None;
        let mut pause = HOUSEKEEPING;
        loop {
            let round = purge::retain(relay, archive, Form::Whole).await;
            let hindrance = round.unwrap_or_else(|error| Some(error.cause.clone()));
            if let Some(hindrance) = hindrance.as_ref().filter(|_| hindrance != told && !over.is_cancelled()) {
                tracing::warn!("old files are kept: {hindrance}");
            }
            // Each round lists the archive.
            pause = if hindrance.is_some() { LONGEST_RETENTION_PAUSE.min(pause + pause / 4) } else { HOUSEKEEPING };
            told = hindrance;
            if rest(pause).await.is_none() {
                return;
            }
        }
    };
    tokio::join!(status, retention);
}

async fn take_stock(relay: &Arc<Relay>, archive: Option<&Archive>) -> Result<()> {
    let newest = relay.handle.status.borrow().recoverable_until;
    let (listing, stock) = relay.blocking(|relay| stock(&relay.directory)).await?;
    let archive = archive.map(|archive| archive.status(&listing, newest));
    relay.change(|status| {
        (status.gaps, status.disk, status.archive) = (stock.gaps, stock.disk, archive);
        (status.recoverable_from, status.obstacle) = (stock.recoverable_from, stock.obstacle);
    });
    Ok(())
}

/// The part of a status that takes no reading of events.
pub fn stock(directory: &Directory) -> Result<(Listing, Status)> {
    let listing = directory.list()?;
    let (mut gaps, mut first) = (Vec::new(), listing.files.first());
    for sub in &listing.index {
        if let Some(gap) = directory.gap(sub)? {
            gaps.push(gap);
            // No recovery crosses it, so the range that reaches the log's end starts after it.
            first = listing.files.iter().find(|file| file.key.sub >= *sub).or(first);
        }
    }
    // Nor does it cross a file that is missing.
    let is_hole = |pair: &&[Stored]| pair[0].key.sub == pair[1].key.sub && pair[0].key.number + 1 != pair[1].key.number;
    let after_hole = listing.files.windows(2).rfind(is_hole).map(|pair| &pair[1]);
    let first = first.into_iter().chain(after_hole).max_by_key(|file| &file.key);
    let recoverable_from = first.and_then(|file| directory.begun(&file.key));
    // Nor a statement that cannot be replayed.
    let obstacle = Obstacle::read(directory)?.filter(|obstacle| Some(obstacle.time) >= recoverable_from);
    let recoverable_from = obstacle.as_ref().map(|obstacle| obstacle.time).or(recoverable_from);
    let status = Status { gaps, obstacle, recoverable_from, disk: directory.disk(&listing)?, ..Status::default() };
    Ok((listing, status))
}

impl Relay {
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let relay = self.clone();
        blocking(move || work(&relay)).await
    }

    /// Wakes those who watch the status only if it has changed.
    pub fn change(&self, change: impl FnOnce(&mut Status)) {
        self.handle.status.send_if_modified(|status| {
            let before = status.clone();
            change(status);
            lag::judge(status, lock(&self.sighting).as_ref());
            *status != before
        });
    }

    /// Wakes nobody, since it is called for every batch.
    pub fn count(&self, count: impl FnOnce(&mut Counters)) {
        self.handle.status.send_if_modified(|status| {
            count(&mut status.counters);
            false
        });
    }

    pub fn reached(&self, sub: &SubDirectory, position: Position, time: Option<Timestamp>) {
        self.change(|status| {
            (status.sub_directory, status.relay) = (sub.to_string(), Some(position));
            // After a switch the new server's file repeats older transactions.
            status.recoverable_until = status.recoverable_until.max(time);
        });
    }

    pub fn connected(&self) {
        self.change(|status| (status.connected, status.retry) = (true, None));
    }

    fn recover(&self) -> Result<Option<Held>> {
        let held = tail::recover(&self.directory, &self.handle.cancel)?;
        held.iter().for_each(|held| self.reached(&held.sub, held.position(), held.time));
        Ok(held)
    }

    /// A start is for a new directory, and stays in the settings afterwards. A new one that lies ahead would be a gap.
    fn accept_start(&self, held: Option<&Held>) -> Result<()> {
        let start = &self.settings.start;
        if let Some(position) = held.filter(|held| !held.is_empty).map(Held::position) {
            let is_ahead = match start {
                Start::Oldest | Start::Current => return Ok(()),
                Start::File(name) => file_number(name) > file_number(&position.file),
                Start::Gtids(gtids) => !position.gtids.includes(gtids),
            };
            if is_ahead && self.directory.read_json::<Start>(START)?.as_ref() != Some(start) {
                return Err(Error::invalid("start", format_args!("lies after {position}, where the directory ends"))
                    .with_next_step("Leave the start out to go on from there, or migrate the relay."));
            }
        }
        self.record_start()
    }

    pub fn record_start(&self) -> Result<()> {
        self.directory.write_json(START, &self.settings.start)
    }

    /// Connects again and again, until an error that is not a passing one. `known` is as for `connect`.
    fn stream(&self, mut known: Option<Option<Held>>) -> Result<()> {
        let (mut attempts, mut was_doubtful) = (0, false);
        loop {
            let connection = self.handle.cancel.child_token();
            lock(&self.connection).clone_from(&connection);
            let mut was_live = false;
            let Err(End { error, is_doubtful }) = self.connect(&mut known, &connection, &mut was_live);
            lock(&self.sighting).take();
            self.change(|status| status.connected = false);
            if was_live {
                (attempts, was_doubtful) = (0, false);
            }
            match error.code {
                Code::Cancelled if self.handle.cancel.is_cancelled() => return Err(error),
                Code::Cancelled | Code::SourceUnavailable | Code::LogChanged => {}
                _ if is_doubtful && !was_doubtful => was_doubtful = true,
                _ => return Err(error),
            }
            let reason = match error.code {
                Code::Cancelled => repair::lost_end(self).unwrap_or_else(|| {
                    "the source's address leads to another server, or its log has shrunk".to_owned()
                }),
                _ => error.cause.clone(),
            };
            let longest = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(attempts)).min(LONGEST_PAUSE);
            let pause = longest.mul_f64(0.5 + f64::from(random()) / f64::from(u32::MAX) / 2.0);
            attempts += 1;
            tracing::warn!("retrying in {:.1} s: {reason}", pause.as_secs_f64());
            self.change(|status| {
                status.counters.read_errors += 1;
                status.retry = Some(Retrying { attempts, reason, next_attempt: Timestamp::now() + pause });
            });
            if !sleep(pause, &self.handle.cancel) {
                return Err(Error::cancelled());
            }
        }
    }

    /// `known` is what the directory holds, unless a stream may have changed it.
    fn connect(
        &self,
        known: &mut Option<Option<Held>>,
        connection: &CancellationToken,
        was_live: &mut bool,
    ) -> Result<std::convert::Infallible, End> {
        if repair::lost_end(self).is_some() {
            *known = None;
        }
        let held = match known {
            Some(held) => held,
            None => known.insert(self.recover()?),
        };
        let mut source = Source::connect(&self.uri, connection)?;
        if source.server_id == self.server_id {
            return Err(Error::invalid("server_id", "is the source's own").into());
        }
        if !source.logs_rows {
            tracing::warn!(
                "the source's binlog_format is not ROW; a recovery stops at a statement that is unsafe to replay"
            );
        }
        self.change(|status| status.source_version.clone_from(&source.version));
        let plan = SourceScan::of(&mut source)?.plan(held.as_ref(), &self.settings)?;
        let mut held = known.take().flatten();
        if let ResumePlan::Open(opening) = &plan {
            self.directory.open_sub(&source.identity, &opening.origin, opening.gap.as_ref())?;
            held = self.recover()?;
        }
        let held = held.ok_or_else(|| Error::internal("the index is empty"))?;
        recorder::on_connect(self, &mut source, &held)?;
        Syncer::with(self, |syncer| {
            let mut copier = match &plan {
                ResumePlan::Resume => Copier::resuming(self, syncer, &held)?,
                ResumePlan::Fetch(file) => Copier::fetching(self, syncer, &held, file)?,
                ResumePlan::Open(opening) => Copier::fetching(self, syncer, &held, &opening.origin.file)?,
            };
            let (file, offset) = copier.request();
            tracing::info!("relaying {} from {file}:{offset} into {}", self.uri.login.address(), held.sub);
            source.dump(self.server_id, file, offset, self.uri.read_timeout / 4)?;
            let end = copier.copy(&mut source.wire);
            *was_live = copier.is_live;
            Err(end)
        })
    }
}

/// Blocks a thread of the runtime's blocking pool. False if it was cancelled.
pub fn sleep(pause: Duration, cancel: &CancellationToken) -> bool {
    let runtime = tokio::runtime::Handle::current();
    runtime.block_on(async { cancel.run_until_cancelled(tokio::time::sleep(pause)).await }).is_some()
}

/// Far above the ids that people give to servers.
pub fn random_server_id() -> u32 {
    random() | 1 << 30
}

fn random() -> u32 {
    uuid::Uuid::new_v4().as_fields().0
}
