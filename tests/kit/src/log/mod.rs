//! Writes redo logs as each generation of TiCDC does.
//!
//! A log is a flat directory of row files, DDL files and a meta. A file is a run of frames, optionally inside one LZ4
//! frame. A frame is an 8-byte little-endian length (its top byte is `0x80 | padding` when there is padding), a
//! MessagePack record, and zeros up to a multiple of eight.

mod ddl;
mod pack;
mod row;
mod table;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

pub use ddl::{Ddl, DdlColumn, Influence, SchemaStore};
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use pack::Pack;
pub use row::{Value, row_record};
pub use table::{Column, Index, Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    /// tiflow v6.5.12.
    V1,
    /// tiflow v8.5.7.
    V2,
    /// ticdc v8.5.4, which logs text as `str` and drops the fractions of TIME.
    Ticdc854,
    /// ticdc v8.5.7.
    Ticdc857,
}

impl Generation {
    pub const ALL: [Self; 4] = [Self::V1, Self::V2, Self::Ticdc854, Self::Ticdc857];

    pub fn is_ticdc(self) -> bool {
        matches!(self, Self::Ticdc854 | Self::Ticdc857)
    }
}

/// The TSO `millis` milliseconds after 2026-12-20 09:00:00 UTC.
pub const fn ts(millis: u64) -> u64 {
    (1_797_757_200_000 + millis) << 18
}

/// A transaction. A bare commit ts stands for one that started just before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Txn {
    pub start_ts: u64,
    pub commit_ts: u64,
}

impl From<u64> for Txn {
    fn from(commit_ts: u64) -> Self {
        Self { start_ts: commit_ts - 1, commit_ts }
    }
}

/// Appends one frame, whose record `write` appends.
pub fn frame(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let at = out.len();
    out.raw(&[0; 8]);
    write(out);
    let length = out.len() - at - 8;
    let padding = length.next_multiple_of(8) - length;
    let mark = if padding > 0 { (0x80 | padding as u64) << 56 } else { 0 };
    out[at..at + 8].copy_from_slice(&(length as u64 | mark).to_le_bytes());
    out.raw(&[0; 8][..padding]);
}

pub fn meta_record(generation: Generation, checkpoint_ts: u64, resolved_ts: u64) -> Vec<u8> {
    let (mut out, versioned) = (Vec::new(), generation == Generation::Ticdc857);
    out.map(2 + usize::from(versioned)).str("checkpointTs").uint(checkpoint_ts).str("resolvedTs").uint(resolved_ts);
    if versioned {
        out.str("version").int(1);
    }
    out
}

#[derive(Default)]
struct OpenFile {
    frames: Vec<u8>,
    first_ts: u64,
    largest_ts: u64,
}

/// A directory being written. The public fields may be changed at any time; [`Log::flush`] first, to keep a file to
/// one generation.
pub struct Log {
    pub generation: Generation,
    pub lz4: bool,
    /// A file is closed before it would pass this size; 64 MiB at first.
    pub file_bytes: usize,
    /// The capture that logs the next records. Each has files of its own.
    pub capture: usize,
    pub keyspace: String,
    pub changefeed: String,
    dir: PathBuf,
    /// Rows and DDLs, per capture.
    open: Vec<[OpenFile; 2]>,
    meta: Option<PathBuf>,
}

const KINDS: [&str; 2] = ["row", "ddl"];

impl Log {
    /// The changefeed is `default/dr`.
    pub fn create(dir: impl Into<PathBuf>, generation: Generation) -> Self {
        let dir = std::path::absolute(dir.into()).expect("a directory name");
        fs::create_dir_all(&dir).expect("the log directory");
        let (keyspace, changefeed) = ("default".into(), "dr".into());
        let (file_bytes, open) = (64 << 20, Vec::new());
        Self { generation, lz4: false, file_bytes, capture: 0, keyspace, changefeed, dir, open, meta: None }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The value for `--storage`.
    pub fn uri(&self) -> String {
        format!("file://{}", self.dir.display())
    }

    pub fn insert(&mut self, txn: impl Into<Txn>, table: &Table, row: &[Value]) {
        self.change(txn, table, None, Some(row));
    }

    pub fn delete(&mut self, txn: impl Into<Txn>, table: &Table, row: &[Value]) {
        self.change(txn, table, Some(row), None);
    }

    /// As ticdc does, and tiflow does not, this logs a change of a unique key as a delete and an insert.
    pub fn update(&mut self, txn: impl Into<Txn>, table: &Table, old: &[Value], new: &[Value]) {
        let txn = txn.into();
        if self.generation.is_ticdc() && table.unique_offsets().any(|at| old[at] != new[at]) {
            self.delete(txn, table, old);
            self.insert(txn, table, new);
        } else {
            self.change(txn, table, Some(old), Some(new));
        }
    }

    /// Exactly one record. An image has a value for each column but the virtual ones.
    pub fn change(&mut self, txn: impl Into<Txn>, table: &Table, old: Option<&[Value]>, new: Option<&[Value]>) {
        let (txn, generation) = (txn.into(), self.generation);
        self.append(0, txn.commit_ts, |out| row_record(out, generation, txn, table, old, new));
    }

    pub fn ddl(&mut self, txn: impl Into<Txn>, ddl: &Ddl) {
        let (txn, generation) = (txn.into(), self.generation);
        self.append(1, txn.commit_ts, |out| ddl.record(out, generation, txn));
    }

    fn append(&mut self, kind: usize, commit_ts: u64, record: impl FnOnce(&mut Vec<u8>)) {
        if self.open.len() <= self.capture {
            self.open.resize_with(self.capture + 1, Default::default);
        }
        let frames = &mut self.open[self.capture][kind].frames;
        let mut start = frames.len();
        frame(frames, record);
        if start > 0 && frames.len() > self.file_bytes {
            let overflow = frames.split_off(start);
            self.close(self.capture, kind, false);
            self.open[self.capture][kind].frames.raw(&overflow);
            start = 0;
        }
        let file = &mut self.open[self.capture][kind];
        if start == 0 {
            (file.first_ts, file.largest_ts) = (commit_ts, commit_ts);
        }
        file.largest_ts = file.largest_ts.max(commit_ts);
    }

    fn close(&mut self, capture: usize, kind: usize, unfinished: bool) -> Option<PathBuf> {
        let file = &mut self.open[capture][kind];
        if file.frames.is_empty() {
            return None;
        }
        let keyspace = if self.keyspace == "default" { String::new() } else { format!("{}_", self.keyspace) };
        let (ts, extension) = if unfinished { (file.first_ts, "log.tmp") } else { (file.largest_ts, "log") };
        let (changefeed, kind) = (&self.changefeed, KINDS[kind]);
        let path =
            self.dir.join(format!("ticdc-{capture}:8301_{keyspace}{changefeed}_{kind}_{ts}_{}.{extension}", uuid()));
        // Only the backend that writes whole files compresses.
        let written = match self.lz4 && !unfinished {
            true => fs::write(&path, compress(&file.frames)),
            false => fs::write(&path, &file.frames),
        };
        written.unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
        file.frames.clear();
        Some(path)
    }

    fn close_all(&mut self, unfinished: bool) -> Vec<PathBuf> {
        (0..self.open.len() * 2).filter_map(|n| self.close(n / 2, n % 2, unfinished)).collect()
    }

    /// Closes the open files, and returns their paths.
    pub fn flush(&mut self) -> Vec<PathBuf> {
        self.close_all(false)
    }

    /// Leaves the open files as `.log.tmp`, as a writer that dies does.
    pub fn flush_unfinished(&mut self) -> Vec<PathBuf> {
        self.close_all(true)
    }

    /// Flushes, and replaces the meta. The log can go on growing afterwards.
    pub fn finish(&mut self, checkpoint_ts: u64, resolved_ts: u64) {
        self.flush();
        let path = self.dir.join(format!("ticdc-0:8301_{}_{}_meta_{}.meta", self.keyspace, self.changefeed, uuid()));
        fs::write(&path, meta_record(self.generation, checkpoint_ts, resolved_ts)).expect("the meta is written");
        if let Some(previous) = self.meta.replace(path) {
            fs::remove_file(previous).expect("the previous meta is removed");
        }
    }
}

/// One LZ4 frame with upstream's options.
pub fn compress(frames: &[u8]) -> Vec<u8> {
    let info = FrameInfo::new().block_size(BlockSize::Max4MB).content_checksum(true);
    let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
    encoder.write_all(frames).expect("writing to memory");
    encoder.finish().expect("writing to memory")
}

fn uuid() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}
