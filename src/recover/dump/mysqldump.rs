//! Finds the position in the output of `mysqldump` or `mariadb-dump`.
//!
//! Rows, names and the bodies of routines can hold any text. So a position counts only before the first object, or
//! after the last.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::body::Body;
use super::lines::{LONGEST, Lines};
use super::record::{Stated, version};
use super::{BY_HAND, CUT_SHORT, Flaw, GARBLED, gtids, place, start};
use crate::model::GtidSet;

/// What has no object after this many lines is no dump.
const LONGEST_HEAD: usize = 10_000;

macro_rules! patterns {
    ($($name:ident = $pattern:literal;)+) => {$(
        pub(super) static $name: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(concat!("(?i-u)", $pattern)).expect("a valid pattern"));
    )+};
}
pub(super) use patterns;

patterns! {
    BANNER = r"^-- (MySQL|MariaDB) dump|^/\*(!40101 SET|M!999999)";
    OBJECT = r"^(/\*M?!\d+\s*)?(CREATE|DROP|ALTER|INSERT|REPLACE|LOCK|USE|DELIMITER)\b|^-- (Current Database|Table structure|Dumping|Temporary)";
    CHANGE = r"^(-- )?CHANGE (MASTER|REPLICATION SOURCE)\b";
    PLACE = r"\b(?:MASTER|SOURCE)_LOG_FILE\s*=\s*'([^']*)',\s*(?:MASTER|SOURCE)_LOG_POS\s*=\s*(\d+)\s*(?:;|FOR\b)";
    PURGED = r"^(?:-- |/\* ?)?SET @@GLOBAL\.GTID_PURGED\s*=\s*(?:/\*!\d+ '\+'\*/\s*)?'\+?";
    SLAVE_POS = r"^(?:-- )?SET GLOBAL gtid_slave_pos\s*=\s*'([^']*)';$";
    SETS_GTIDS = r"^(SET @@GLOBAL\.GTID_PURGED|SET GLOBAL gtid_slave_pos|CHANGE MASTER TO MASTER_USE_GTID)";
    OF_SOURCE = r"^-- .*\(the (master|source) (of|for) this (slave|replica)\)|^-- .*\bSHOW (SLAVE|REPLICA) STATUS\b";
}

#[derive(Default)]
struct Head {
    is_dump: bool,
    is_by_mysqldump: bool,
    /// A replica of several sources has one for each.
    places: Vec<(String, u64)>,
    gtids: Option<GtidSet>,
    has_change: bool,
    promises_gtids: bool,
    sets_gtids: bool,
    /// The position is that of the dumped server's source.
    is_of_source: bool,
    server_version: Option<String>,
}

pub fn read(lines: &mut Lines<impl BufRead>, tail: impl FnOnce() -> io::Result<Option<File>>) -> Result<Stated, Flaw> {
    let mut body = Body::default();
    let mut head = head(lines, &mut body)?;
    if head.is_dump || head.has_change || head.gtids.is_some() {
        match tail()? {
            Some(tail) => body.read_tail(&mut Lines::new(BufReader::new(tail)))?,
            None => body.read(lines)?,
        }
        body.check_end()?;
    }
    // MySQL 5.7.36 and later put GTIDs at the end too, but those are of the time that the dump ended.
    if head.gtids.is_none() && head.has_change && !head.is_by_mysqldump {
        head.gtids = body.last_gtids.as_deref().map(gtids).transpose()?;
        if head.promises_gtids && head.gtids.is_none() && !body.is_whole {
            return Err(CUT_SHORT);
        }
        body.is_whole |= head.gtids.is_some();
    }
    let may_be_inexact = head.gtids.is_some() && !head.has_change;
    let has_several = head.places.len() > 1;
    let start = start(head.gtids, head.places.pop().filter(|_| !has_several)).ok_or(match head.is_dump {
        _ if has_several => Flaw::Content("records the positions of several sources, and no GTIDs", BY_HAND),
        true => Flaw::Content(
            "records no position: it was made without --source-data (mysqldump) or --master-data (mariadb-dump)",
            BY_HAND,
        ),
        false => Flaw::Content(
            "records no position: it is not a dump made with --source-data or --master-data, mydumper's metadata, \
             or an xtrabackup_binlog_info",
            "Name such a file, plain or in gzip or zstd, or give a GTID set or FILE:POSITION.",
        ),
    })?;
    Ok(Stated {
        start: Some(start),
        finished: body.finished,
        modified: None,
        server_version: head.server_version.filter(|_| !head.is_of_source),
        is_whole: body.is_whole,
        may_be_inexact,
        leaves_gtids: !head.sets_gtids,
        filled_tables: body.filled_tables,
    })
}

pub fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or("\0")
}

fn head(lines: &mut Lines<impl BufRead>, body: &mut Body) -> Result<Head, Flaw> {
    let mut head = Head::default();
    for _ in 0..LONGEST_HEAD {
        let Some(line) = lines.next()? else { break };
        body.add(line);
        if OBJECT.is_match(line) {
            break;
        }
        if let Some(stated) = line.strip_prefix(b"-- Server version") {
            head.server_version = version(text(stated));
        }
        head.is_of_source |= OF_SOURCE.is_match(line);
        head.is_dump |= BANNER.is_match(line);
        head.is_by_mysqldump |= line.starts_with(b"-- MySQL dump") && !text(line).contains("MariaDB");
        head.promises_gtids |= line.starts_with(b"--") && line.ends_with(b" later in the file.");
        head.promises_gtids |= line.ends_with(b"CHANGE MASTER TO MASTER_USE_GTID=slave_pos;");
        head.sets_gtids |= SETS_GTIDS.is_match(line);
        if CHANGE.is_match(line) {
            head.has_change = true;
            head.is_by_mysqldump |= text(line).contains("CHANGE REPLICATION SOURCE");
            match PLACE.captures(line) {
                // A replica that has never connected has no file.
                Some(found) if found[1].is_empty() => {}
                Some(found) => head.places.push(place(text(&found[1]), text(&found[2]))?),
                None if text(line).contains("_LOG_FILE") => return Err(GARBLED),
                None => {}
            }
        } else if let Some(found) = SLAVE_POS.captures(line) {
            head.gtids = Some(gtids(text(&found[1]))?);
        } else if let Some(found) = PURGED.find(line) {
            let mut set = text(&line[found.end()..]).to_owned();
            while set.ends_with(',') && set.len() < LONGEST {
                set += lines.next_text()?.ok_or(CUT_SHORT)?.trim_start_matches("--");
            }
            head.gtids = Some(gtids(set.split_once('\'').ok_or(GARBLED)?.0)?);
            body.add(set.as_bytes());
        }
    }
    Ok(head)
}
