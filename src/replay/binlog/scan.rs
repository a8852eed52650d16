//! Reads the log from the origin to the stop point without decoding a value, and cuts it into slices.
//!
//! So a gap, damage, or a statement that cannot be replayed is found before the first write.

mod contents;
mod inherited;
mod sessions;

use std::collections::{BTreeMap, BTreeSet};

use contents::{FoundStep, StatementTally, TransactionContents};
use inherited::Inherited;
pub use sessions::{Reason, SessionUse};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Replay;
use super::effects::Effects;
use super::lineage::Lineage;
use super::skips::{Skipped, Skips};
use super::slice::{Slice, Statements, Usage};
use super::statement::Temporaries;
use super::steps::BinlogStep;
use super::stop::{Stop, describe, with_transaction_remedies};
use crate::error::{Code, Error, Remedy, Result};
use crate::knob;
use crate::ledger::bookmark::{Bookmark, Count};
use crate::model::binlog::{Cursor, LogFile, Point, Transaction};
use crate::model::{Gtid, Position, TableName};
use crate::quota::Reservation;
use crate::replay::job::stale;
use crate::target::Spelling;

/// About what a slice and its parts take in memory, with their lines in the report.
const BYTES_PER_SLICE: u64 = 600;
const BYTES_PER_USAGE: u64 = 250;
const BYTES_PER_REACH: u64 = 1500;
const BYTES_PER_STEP: u64 = 1500;
const COPIES_OF_A_DDL: u64 = 4;
/// Temporary tables with names of their own can give every transaction new ones.
const REACHES_MEASURED_AT_ONCE: usize = 4096;
/// In a slice of full size.
const WAYPOINTS: u64 = 256;
const LONGEST_OVERRUN: u64 = 256 << 20;
const REPORT_EVERY: u64 = 1 << 20;

/// A slice is sorted as a whole, so this bounds the scratch space.
pub fn slice_bytes() -> u64 {
    knob::read("SLICE_BYTES").unwrap_or(4 << 30)
}

pub struct LogScan {
    pub slices: Vec<Slice>,
    pub stop: Point,
    pub lineage: Lineage,
    /// Some transaction has no GTID.
    pub has_anonymous: bool,
    /// What has been left out by the stop point.
    pub skipped: Vec<Position>,

    /// The filter leaves out some change, or may have before the origin.
    pub is_filtered: bool,
    pub bytes_kept: u64,
    pub reserved: Option<Reservation>,
}

impl Count {
    pub fn add(&mut self, transaction: &Transaction) {
        let (name, number): (&[u8], u64) = match &transaction.gtid {
            Some(Gtid::MySql { origin, number }) => (origin.uuid.as_bytes(), *number),
            Some(Gtid::MariaDb { sequence, .. }) => (&[], *sequence),
            None => (transaction.file.name.as_bytes(), transaction.bytes.start),
        };
        let hash = xxh3_64_with_seed(name, number ^ (transaction.time.as_second() as u64).rotate_left(32));
        (self.transactions, self.digest) = (self.transactions + 1, self.digest.wrapping_add(hash));
    }
}

struct LogScanner<'a> {
    replay: &'a Replay,
    bookmark: &'a Bookmark,
    spelling: Spelling,
    scan: LogScan,
    slice: Slice,
    contents: TransactionContents,
    most_bytes: u64,
    was_skipped: bool,
    /// That of the last transaction.
    file: LogFile,
    globals: BTreeMap<String, u64>,
}

/// `touched` transactions have had an effect on the target, so the stop point may not lie before them.
pub fn scan(replay: &Replay, bookmark: &Bookmark, skips: &Skips, touched: u64, spelling: Spelling) -> Result<LogScan> {
    let (binlog, progress) = (&*replay.binlog, &replay.job.progress);
    let mut stop = Stop::new(&replay.job.options, &bookmark.origin, binlog)?;
    let mut cursor = binlog.open(&bookmark.origin)?;
    let mut scanner = LogScanner::new(replay, bookmark, spelling);
    let mut unmet: Vec<&Position> = replay.job.options.skip_gtids.iter().collect();
    let (mut unreported, mut last, mut skipped) = ((0, 0), None, Skipped::before(bookmark));
    while !stop.is_reached() {
        let Some(transaction) = cursor.advance()? else { break };
        if !stop.takes(&transaction, binlog)? {
            break;
        }
        let number = scanner.slice.end.transactions + 1;
        let is_skipped = skips.leaves_out(number, &transaction);
        for requested in skips.requested_for(&transaction) {
            if !is_skipped {
                let cause = format!("{} cannot be left out: an earlier run has applied it", describe(&transaction));
                return Err(stale(cause));
            }
            unmet.retain(|other| *other != requested);
        }
        if is_skipped && transaction.is_prepare {
            let cause = format!("{} only prepares an XA transaction", describe(&transaction));
            return Err(Error::invalid("skip_gtids", cause)
                .with_next_step("Skip its XA COMMIT, where an inspection counts its changes.")
                .with_remedy(Remedy::inspect()));
        }
        skipped.note(number, &transaction, skips);
        scanner.take(&transaction, is_skipped, &mut *cursor)?;
        unreported = (unreported.0 + transaction.bytes.end - transaction.bytes.start, unreported.1 + 1);
        if unreported.0 > REPORT_EVERY {
            progress.read(unreported.0, unreported.1);
            unreported = (0, 0);
        }
        if stop.is_reached() {
            last = Some(transaction);
        }
    }
    progress.read(unreported.0, unreported.1);
    let mut point = cursor.point();
    if let Some(Transaction { gtid, time, file, bytes, .. }) = last {
        gtid.iter().for_each(|gtid| point.gtids.add(gtid));
        point = Point { file: (*file).clone(), offset: bytes.end, time: Some(time), ..point };
        // Only to learn what the last transaction did to the undecided ones. What follows it may be unreadable.
        drop(cursor.advance());
    }
    stop.check_end(&point)?;
    if let Some(doubt) = stop.doubt {
        progress.not_checked(doubt);
    }
    if scanner.slice.end.transactions < touched {
        return Err(stale(format!(
            "the target is past {point}, and that cannot be undone: the ledger has it at or beyond {}",
            bookmark.position
        )));
    }
    unmet.retain(|requested| !Skipped::before(bookmark).covers(requested));
    if let Some(requested) = unmet.first() {
        let cause = format_args!("no transaction between the start and the stop point is {requested}");
        let next = "Look up the transaction in the log. If it lies after the stop point, there is no need to skip it.";
        return Err(Error::invalid("skip_gtids", cause).with_next_step(next).with_remedy(Remedy::inspect()));
    }
    for xid in cursor.undecided() {
        progress.warn(format!(
            "the XA transaction {xid} is prepared and undecided at the stop point; its changes are not on the target, and replication from here would not bring them"
        ));
    }
    Ok(LogScan { skipped: skipped.0, ..scanner.finish(point) })
}

impl LogScan {
    pub fn new(lineage: Lineage) -> Self {
        Self {
            is_filtered: false,
            slices: Vec::new(),
            stop: Point::default(),
            lineage,
            has_anonymous: false,
            skipped: Vec::new(),
            bytes_kept: 0,
            reserved: None,
        }
    }
}

impl<'a> LogScanner<'a> {
    fn new(replay: &'a Replay, bookmark: &'a Bookmark, spelling: Spelling) -> Self {
        let scan = LogScan::new(Lineage::new(spelling));
        Self {
            replay,
            bookmark,
            spelling,
            scan,
            slice: Slice { from: bookmark.origin.clone(), is_pinned: true, ..Slice::default() },
            contents: TransactionContents {
                accounts: replay.job.options.accounts,
                resumed_after: bookmark.written(),
                spelling,
                flavor: Some(replay.binlog.flavor()),
                inherited: Some(Inherited::new(replay.binlog.clone(), bookmark.origin.clone(), spelling)),
                ..TransactionContents::default()
            },
            most_bytes: slice_bytes(),
            was_skipped: false,
            file: bookmark.origin.file.clone(),
            globals: BTreeMap::new(),
        }
    }

    fn take(&mut self, transaction: &Transaction, is_skipped: bool, cursor: &mut dyn Cursor) -> Result<()> {
        let has_lost_temporaries = self.enter(&transaction.file)?;
        let temporaries = self.contents.temporaries.clone();
        self.contents.event = (self.slice.end.transactions + 1, 0);
        match cursor.visit(&mut self.contents) {
            // Nobody knows what an unreadable transaction touched, and the operator has chosen to do without it.
            Err(error) if error.code == Code::LogUnsupported && is_skipped => {}
            Err(error) if error.code == Code::LogUnsupported => {
                return Err(with_transaction_remedies(error, transaction));
            }
            visited => visited?,
        }

        if is_skipped {
            self.contents.temporaries = temporaries.clone();
        }
        let (before, Bookmark { done, in_flight, .. }) = (self.slice.end.transactions, self.bookmark);
        let in_flight_numbers =
            done.transactions..in_flight.as_ref().map_or(done.transactions, |in_flight| in_flight.end.transactions);
        let is_pinned = before == in_flight_numbers.start
            || before == in_flight_numbers.end
            || is_skipped && !self.was_skipped
            || has_lost_temporaries
            || self.is_full(&temporaries) && !in_flight_numbers.contains(&before);
        if is_pinned || !is_skipped && !self.contents.steps.is_empty() {
            self.cut(cursor.point(), is_pinned, temporaries)?;
        }
        if self.slice.bytes / (self.most_bytes / WAYPOINTS).max(1) > self.slice.waypoints.len() as u64 {
            self.slice.waypoints.push((cursor.point(), self.slice.end));
        }
        self.slice.end.add(transaction);
        self.slice.bytes += transaction.size;
        self.scan.has_anonymous |= transaction.gtid.is_none();
        self.was_skipped = is_skipped;
        let counts = [Some(done), in_flight.as_ref().map(|in_flight| &in_flight.end)];
        let end = self.slice.end;
        if counts.into_iter().flatten().any(|count| count.transactions == end.transactions && *count != end) {
            return Err(stale("the ledger's progress was made with other transactions than this log holds".to_owned()));
        }
        let reaches = |slice: &Slice| slice.statements.len() + slice.skipped_statements.len();
        let known = reaches(&self.slice);
        if is_skipped {
            self.leave_out(transaction)
        } else {
            self.file(transaction)
        }
        let added = (reaches(&self.slice) - known) as u64;
        if self.replay.job.resources.is_measuring() && known > REACHES_MEASURED_AT_ONCE {
            self.slice.statements.clear();
        }
        if added > 0 { self.keep(added * BYTES_PER_REACH) } else { Ok(()) }
    }

    /// Whether the source has restarted on the way to this file while the range had temporary tables open.
    fn enter(&mut self, file: &LogFile) -> Result<bool> {
        if *file == self.file {
            return Ok(false);
        }
        let last = std::mem::replace(&mut self.file, file.clone());
        Ok(self.replay.binlog.has_restarted(&last, file)? && self.contents.end_sessions())
    }

    /// A run cannot resume where a temporary table is in use, so a slice goes on for a while rather than end there.
    fn is_full(&self, temporaries: &Temporaries) -> bool {
        self.slice.bytes >= self.most_bytes + if temporaries.is_empty() { 0 } else { LONGEST_OVERRUN }
    }

    fn cut(&mut self, from: Point, is_pinned: bool, temporaries: Temporaries) -> Result<()> {
        if self.slice.is_empty() {
            return Ok(());
        }
        let next = Slice {
            from,
            start: self.slice.end,
            end: self.slice.end,
            is_pinned,
            temporaries,
            last_zone: self.contents.last_zone.clone(),
            ..Slice::default()
        };
        let slice = std::mem::replace(&mut self.slice, next);
        let ddls: u64 =
            slice.steps.iter().map(|step| BYTES_PER_STEP + step.query.sql.len() as u64 * COPIES_OF_A_DDL).sum();
        let parts = (slice.uses.len() + slice.waypoints.len()) as u64 * BYTES_PER_USAGE;
        self.scan.slices.extend((!self.replay.job.resources.is_measuring()).then_some(slice));
        self.keep(BYTES_PER_SLICE + ddls + parts)
    }

    fn keep(&mut self, more_bytes: u64) -> Result<()> {
        self.scan.bytes_kept += more_bytes;
        self.scan.reserved = None;
        let resources = &self.replay.job.resources;
        self.scan.reserved =
            Some(resources.reserve_bookkeeping("the list of DDLs and statements", self.scan.bytes_kept)?);
        Ok(())
    }

    fn leave_out(&mut self, transaction: &Transaction) {
        let (number, TransactionContents { rows, statements, steps, globals, .. }) =
            (self.slice.end.transactions, &mut self.contents);
        let of_rows = rows.drain().map(|(_, usage)| usage.shapes[0].name.clone());
        let of_statements = std::mem::take(statements).into_keys().flat_map(|reach| {
            self.slice.skipped_statements.entry(reach.clone()).or_insert(number);
            reach.writes
        });
        let of_ddls = steps.drain(..).flat_map(|step| step.object.names());
        let names: BTreeSet<TableName> = of_rows.chain(of_statements).chain(of_ddls).collect();
        globals.clear();
        names.iter().for_each(|name| self.scan.lineage.taint(name, number));
        let names: Vec<String> = names.iter().take(20).map(TableName::to_string).collect();
        self.replay.job.progress.skipped(format!("{} on [{}], on request", describe(transaction), names.join(", ")));
    }

    fn file(&mut self, transaction: &Transaction) {
        let (number, spelling, lineage) = (self.slice.end.transactions, self.spelling, &mut self.scan.lineage);
        for FoundStep { query, object, source, session_use } in self.contents.steps.drain(..) {
            let part = self.slice.steps.len() as u64;
            let mut step = BinlogStep::new(transaction, (number, part), query, object, lineage, spelling);
            step.source = source.map(|source| (source, Effects::default()));
            step.session_use = session_use;
            self.slice.steps.push(step);
        }
        self.contents.globals.drain(..).for_each(|what| *self.globals.entry(what).or_default() += 1);
        let uses = &mut self.slice.uses;
        let mut edit = |name: &TableName, edit: &dyn Fn(&mut Usage)| match uses.get_mut(name) {
            Some(usage) => edit(usage),
            None => edit(
                uses.entry(spelling.of(name))
                    .or_insert_with(|| Usage { identity: lineage.identity(name, number), ..Usage::default() }),
            ),
        };
        let statements = std::mem::take(&mut self.contents.statements);
        for (reach, tally) in &statements {
            reach.names().for_each(|name| edit(name, &|_| {}));
            for name in &reach.writes {
                edit(name, &|usage| {
                    usage.changes += tally.count;
                    usage.hides_deletes |= reach.verbs.deletes;
                    usage.hides_updates |= reach.verbs.updates;
                    usage.opening.join(tally.opening);
                });
            }
        }
        // The order within a transaction is not kept. With the rows last, none is taken to come before an INSERT.
        for (_, more) in self.contents.rows.drain() {
            edit(&more.shapes[0].name, &|usage| usage.add(&more));
        }
        for (reach, StatementTally { count, inexact, stranded, lacks, is_thread_specific, reason, zones, .. }) in
            statements
        {
            let more = Statements {
                first: transaction.clone(),
                count,
                inexact: Vec::from_iter(inexact.map(|why| (transaction.clone(), why))),
                stranded: stranded.map(|name| (transaction.clone(), name)),
                lacks: lacks.into_iter().map(|lack| (lack, transaction.clone())).collect(),
                is_thread_specific,
                unexplained: (reason != Reason::Own).then(|| transaction.clone()),
                reason,
                zones,
                effects: Effects::default(),
            };
            self.slice.add_statements(reach, more);
        }
    }

    fn finish(mut self, stop: Point) -> LogScan {
        for (what, count) in &self.globals {
            self.replay.job.progress.skipped(format!(
                "{count} statements {what}, which are about the server as a whole; those about accounts are replayed only on request"
            ));
        }
        self.scan.slices.extend((!self.slice.is_empty()).then_some(self.slice));
        let sessions = &self.contents.sessions;
        for slice in &mut self.scan.slices {
            for (reach, all) in slice.statements.iter_mut().filter(|(_, all)| all.is_thread_specific) {
                for lack in sessions.shadowed(reach.names()) {
                    all.lacks.entry(lack).or_insert_with(|| all.first.clone());
                }
            }
            for SessionUse { suspects, lacks, .. } in slice.steps.iter_mut().map(|step| &mut step.session_use) {
                lacks.extend(sessions.shadowed(suspects.iter()));
            }
        }
        LogScan { stop, ..self.scan }
    }
}
