//! Writes one stream of events into the current sub-directory, at the offsets that they have on the source.
//!
//! Every event is verified before it is written, and one that is already held is compared. However the stream ends,
//! the file is left at its last durable boundary.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use super::directory::{Key, failure, private, sync_directory};
use super::obstacle::ObstacleWatch;
use super::resume_plan::{fork, purged};
use super::run::Relay;
use super::syncer::{Mark, Syncer};
use super::tail::Held;
use super::tracker::Tracker;
use super::wire::{END, ERROR, OK, Refusal, Wire, unavailable};
use super::{Sample, repair};
use crate::binlog::event::{FIRST_EVENT, Format, Header, MAGIC, Rotate, damaged, flag, kind};
use crate::binlog::layout::SubDirectory;
use crate::error::{Code, Error, Result};
use crate::model::{Gtid, GtidSet};

/// A larger event is written from where it arrived, without a copy.
const LARGE_EVENT: usize = 256 << 10;
const CANNOT_READ_LOG: u16 = 1236;
const SAME_SERVER_ID: u16 = 4052;

/// Why a stream ended.
pub struct End {
    pub error: Error,
    /// A purge or a reset during the stream looks like this too. A new connection can tell, so one is tried.
    pub is_doubtful: bool,
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self { error, is_doubtful: false }
    }
}

fn doubtful(error: Error) -> End {
    End { error, is_doubtful: true }
}

pub struct Copier<'a> {
    relay: &'a Relay,
    syncer: &'a Syncer,
    sub: SubDirectory,
    /// The GTIDs of the sub-directory's origin.
    carried: GtidSet,
    /// The file that the stream is in.
    key: Key,
    /// Absent until that file's format description has come.
    open: Option<Open>,
    overlap: Option<Overlap>,
    obstacles: ObstacleWatch,
    /// The source has sent something new that will be kept, or has said that there is nothing.
    pub is_live: bool,
}

struct Open {
    file: Arc<File>,
    format: Arc<Format>,
    tracker: Tracker,
    /// Events that follow the first `written` bytes.
    batch: Vec<u8>,
    written: u64,
    /// The last boundary given to the syncer, and how many transactions precede it.
    marked: (u64, u64),
    /// Its durable length when this stream began.
    held: u64,
}

/// The held bytes that the stream has yet to repeat.
struct Overlap {
    reader: BufReader<File>,
    offset: u64,
}

impl<'a> Copier<'a> {
    /// For a stream from the start of `file`.
    pub fn fetching(relay: &'a Relay, syncer: &'a Syncer, held: &Held, file: &str) -> Result<Self> {
        let key = Key::new(&held.sub, file).ok_or_else(|| Error::internal("a binlog's name has no number"))?;
        let (sub, carried) = (held.sub.clone(), held.origin.gtids.clone());
        Ok(Self {
            relay,
            syncer,
            sub,
            carried,
            key,
            open: None,
            overlap: None,
            obstacles: ObstacleWatch::default(),
            is_live: false,
        })
    }

    /// For a stream from the anchor of the newest file.
    pub fn resuming(relay: &'a Relay, syncer: &'a Syncer, held: &Held) -> Result<Self> {
        let (key, tracker) = held.tail.clone().ok_or_else(|| Error::internal("there is no file to resume"))?;
        let (path, end) = (relay.directory.path(&key), tracker.whole.end);
        let file = File::options().write(true).open(&path).map_err(failure("write", &path))?;
        // The format description is sent in any case, and differs from the stored one.
        let offset = u64::from(tracker.whole.anchor).max(FIRST_EVENT + u64::from(tracker.opening.size));
        let mut reader = BufReader::new(File::open(&path).map_err(failure("read", &path))?);
        reader.seek(SeekFrom::Start(offset)).map_err(failure("read", &path))?;
        let marked = (end, tracker.whole.transactions);
        let format = Arc::new(tracker.format.clone());
        let open = Open { file: file.into(), format, tracker, batch: Vec::new(), written: end, marked, held: end };
        let overlap = (offset < end).then_some(Overlap { reader, offset });
        Ok(Self { open: Some(open), overlap, ..Self::fetching(relay, syncer, held, &key.name)? })
    }

    /// What to ask the source for.
    pub fn request(&self) -> (&str, u32) {
        (&self.key.name, self.open.as_ref().map_or(FIRST_EVENT as u32, |open| open.tracker.whole.anchor))
    }

    pub fn copy(&mut self, wire: &mut Wire) -> End {
        let Err(end) = self.follow(wire);
        match self.close() {
            Err(error) if end.error.code != Code::DiskFull => error.into(),
            _ => end,
        }
    }

    fn follow(&mut self, wire: &mut Wire) -> Result<std::convert::Infallible, End> {
        let mut is_connected = false;
        loop {
            let waiting_since = if wire.has_message() { None } else { Some(self.flush().map(|()| Instant::now())?) };
            let message = wire.receive()?;
            waiting_since.inspect(|since| (self.relay.handle.observe)(Sample::Read(since.elapsed())));
            match message {
                [OK, event @ ..] => self.take(event)?,
                [ERROR, ..] => return Err(self.refused(&Refusal::parse(message))),
                [END, ..] => return Err(unavailable(&self.address(), "it ended the stream").into()),
                _ => return Err(wire.garbled().into()),
            }
            if !is_connected && self.overlap.is_none() && self.open.is_some() {
                is_connected = true;
                self.relay.connected();
            }
        }
    }

    #[inline]
    fn take(&mut self, event: &[u8]) -> Result<(), End> {
        let header = Header::parse(event).filter(|header| header.size as usize == event.len());
        let header = header.ok_or_else(|| self.damage("an event is not as long as its header says"))?;
        match header.kind {
            kind::HEARTBEAT | kind::HEARTBEAT_V2 if self.overlap.is_some() => {
                Err(self.forked("the file ends early").into())
            }
            kind::HEARTBEAT | kind::HEARTBEAT_V2 => {
                self.is_live = true;
                Ok(self.syncer.check()?)
            }
            kind::ROTATE if header.flags & flag::ARTIFICIAL != 0 || header.timestamp == 0 && header.end == 0 => {
                self.turn_to(&Rotate::parse(event)?.name)
            }
            _ if header.flags & flag::ARTIFICIAL != 0 => Ok(()),
            kind::FORMAT => Ok(self.describe(header, event)?),
            _ if self.overlap.is_some() => Ok(self.compare(event)?),
            _ => self.append(&header, event),
        }
    }

    fn turn_to(&mut self, name: &str) -> Result<(), End> {
        if name == self.key.name {
            return Ok(());
        }
        if self.overlap.is_some() {
            return Err(self.forked("the file ends early").into());
        }
        let next = Key::new(&self.sub, name).filter(|next| next.number > self.key.number);
        let next = next.ok_or_else(|| doubtful(self.forked(&format!("the next file is called {name:?}"))))?;
        // Only the newest file is looked at after a crash, so this one must be durable before the next exists.
        self.close()?;
        self.key = next;
        Ok(())
    }

    fn describe(&mut self, header: Header, event: &[u8]) -> Result<()> {
        let tracker = Tracker::new(header, event).map_err(|error| self.damage(&error.cause))?;
        if let Some(Open { tracker: held, .. }) = &self.open {
            let is_same = held.opening.timestamp == header.timestamp && held.format == tracker.format;
            return if is_same { Ok(()) } else { Err(self.forked("the file was begun at another time")) };
        }
        let path = self.relay.directory.path(&self.key);
        let file = private().write(true).create_new(true).open(&path).map_err(failure("create", &path))?;
        let batch = [&MAGIC[..], event].concat();
        let format = Arc::new(tracker.format.clone());
        self.open = Some(Open { file: file.into(), format, tracker, batch, written: 0, marked: (0, 0), held: 0 });
        sync_directory(&self.relay.directory.path(&self.sub))
    }

    fn compare(&mut self, event: &[u8]) -> Result<()> {
        let (Some(overlap), Some(open)) = (&mut self.overlap, &self.open) else { return Ok(()) };
        let mut rest = event;
        while !rest.is_empty() {
            let unreadable = |error| failure("read", &self.relay.directory.path(&self.key))(error);
            let held = overlap.reader.fill_buf().map_err(unreadable)?;
            let length = held.len().min(rest.len());
            if length == 0 || held[..length] != rest[..length] {
                return Err(self.forked("it holds other events"));
            }
            overlap.reader.consume(length);
            rest = &rest[length..];
        }
        overlap.offset += event.len() as u64;
        if overlap.offset >= open.held {
            self.overlap = None;
        }
        Ok(())
    }

    #[inline]
    fn append(&mut self, header: &Header, event: &[u8]) -> Result<(), End> {
        let Some(open) = &mut self.open else { return Err(self.damage("the format description is missing").into()) };
        if !open.tracker.format.verifies(event) {
            return Err(self.damage("an event's checksum is wrong").into());
        }
        if !header.fits_at(open.tracker.offset) {
            return Err(doubtful(self.damage("an event does not start where the one before it ends")));
        }
        // The event is stored first, so that no boundary is ever ahead of the bytes.
        if event.len() < LARGE_EVENT {
            open.batch.extend_from_slice(event);
        } else {
            self.flush()?;
            self.write(event)?;
        }
        let Some(open) = &mut self.open else { return Ok(()) };
        self.obstacles.take(&open.format, header, event, &self.key.name, &self.relay.directory)?;
        if let Err(error) = open.tracker.take(header, event) {
            return Err(self.damage(&error.cause).into());
        }
        self.is_live |= open.tracker.whole.end > open.held;
        if header.kind == kind::MARIADB_GTID { Ok(self.check_sequence()?) } else { Ok(()) }
    }

    /// A MariaDB replica that began from a backup does not say in its log what came before. That shows only where its
    /// sequence numbers pass the last one held.
    fn check_sequence(&self) -> Result<()> {
        let Some(tracker) = self.open.as_ref().map(|open| &open.tracker) else { return Ok(()) };
        let Some(gtid @ &Gtid::MariaDb { domain, server, sequence }) = tracker.open_gtid() else { return Ok(()) };
        for ours in self.carried.domains().filter(|ours| !tracker.whole.gtids.contains(ours)) {
            let Gtid::MariaDb { domain: own_domain, sequence: last, .. } = ours else { continue };
            if own_domain == domain && sequence == last && *gtid != ours {
                return Err(fork(&self.address(), format_args!("it has {gtid} where the relay holds {ours}")));
            }
            if own_domain == domain && sequence > last.saturating_add(1) {
                let mut missing = GtidSet::default();
                missing.add(&Gtid::MariaDb { domain, server, sequence: sequence - 1 });
                let gap = purged(&self.address(), &missing, &self.carried, self.relay.settings.fill_gaps)?;
                self.relay.directory.record_gap(&self.sub, &gap)?;
            }
        }
        Ok(())
    }

    /// Writes the batch, and has its last boundary synced.
    fn flush(&mut self) -> Result<()> {
        let Some(mut batch) = self.open.as_mut().map(|open| std::mem::take(&mut open.batch)) else { return Ok(()) };
        self.write(&batch)?;
        let Some(open) = &mut self.open else { return Ok(()) };
        batch.clear();
        open.batch = batch;
        let whole = &open.tracker.whole;
        // After a failed write the boundary is past what the file has.
        if whole.end <= open.marked.0 || whole.end > open.written {
            return Ok(());
        }
        let (_, counted) = std::mem::replace(&mut open.marked, (whole.end, whole.transactions));
        self.relay.count(|counters| counters.transactions += whole.transactions - counted);
        let mut gtids = whole.gtids.clone();
        gtids.add_all(&self.carried);
        self.syncer.submit(Mark {
            file: open.file.clone(),
            key: self.key.clone(),
            format: open.format.clone(),
            offset: whole.end,
            gtids,
            time: whole.time,
        })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(open) = self.open.as_mut().filter(|_| !bytes.is_empty()) else { return Ok(()) };
        // A write past the end of a file that was cut would hide the cut behind zeros.
        repair::check_held(&open.file, &self.key, open.written)?;
        let (began, length) = (Instant::now(), bytes.len() as u64);
        let written = open.file.write_all_at(bytes, open.written);
        written.map_err(|error| failure("write", &self.relay.directory.path(&self.key))(error))?;
        open.written += length;
        (self.relay.handle.observe)(Sample::Write { bytes: length, took: began.elapsed() });
        self.relay.count(|counters| counters.written_bytes += length);
        Ok(())
    }

    /// Syncs the whole transactions of the open file, and cuts off the rest.
    fn close(&mut self) -> Result<()> {
        let synced = self.flush().and(self.syncer.drain());
        let Some(open) = self.open.take() else { return synced };
        let cut = match self.syncer.durable(&self.key).unwrap_or(open.held) {
            0 => self.relay.directory.remove(&self.key),
            end => {
                repair::check_held(&open.file, &self.key, end)?;
                let cut = open.file.set_len(end).and_then(|()| open.file.sync_data());
                cut.map_err(failure("write", &self.relay.directory.path(&self.key)))
            }
        };
        synced.and(cut)
    }

    fn refused(&self, refusal: &Refusal) -> End {
        let Refusal { number, message } = refusal;
        if *number == SAME_SERVER_ID || *number == CANNOT_READ_LOG && message.contains("same server_") {
            let id = self.relay.server_id;
            return Error::invalid("server_id", format_args!("another replica of the source has taken the id {id}"))
                .into();
        }
        match (*number, &self.overlap) {
            (CANNOT_READ_LOG, Some(_)) => doubtful(self.forked("no event starts there")),
            (CANNOT_READ_LOG, None) => doubtful(self.damage(&format!("the source cannot read it: {message}"))),
            _ => refusal.error(&self.address()).into(),
        }
    }

    fn address(&self) -> String {
        self.relay.uri.login.address()
    }

    fn offset(&self) -> u64 {
        let written = self.open.as_ref().map_or(FIRST_EVENT, |open| open.tracker.offset);
        self.overlap.as_ref().map_or(written, |overlap| overlap.offset)
    }

    fn forked(&self, how: &str) -> Error {
        fork(&self.address(), format_args!("at byte {} of {}, {how}", self.offset(), self.key.name))
    }

    #[cold]
    fn damage(&self, how: &str) -> Error {
        damaged(format!("{} of the source {}, byte {}: {how}", self.key.name, self.address(), self.offset()))
            .with_next_step(
                "The relay's copy is sound up to there. Start it again; if that fails too, point it at a replica, or \
             migrate it to a later file.",
            )
    }
}
