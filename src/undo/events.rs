//! Writes the repairs of a table with triggers as row events, which fire none. What the mistake's triggers wrote is in the log,
//! and is undone like any other change.
//!
//! An event is pieced together from the bytes that the log has for each value, under the log's own table map.

use super::pair::Repair;
use super::statements::RowRepair;
use super::tables::{LiveTable, Tables};
use crate::binlog::Log;
use crate::error::{Code, Error, Result};
use crate::model::binlog::{Binlog, RowEvent, Verb};
use crate::model::options::JobKind;
use crate::model::overrides::Guard;
use crate::model::{Cell, Flavor};
use crate::replay::job::Job;
use crate::target::Session;
use crate::target::applier::{Applier, EventBatch};

/// The columns that an event's image has, and the row that they come from.
type EventImage<'a> = (&'a [usize], &'a [Cell<'a>]);

/// `None` if no table needs one, and for a preview, which only says so if there is none to be had.
pub async fn applier(job: &Job, log: Option<&Log>, tables: &Tables, session: &mut Session) -> Result<Option<Applier>> {
    let triggered = Vec::from_iter(tables.live.iter().filter(|live| live.map.is_some()).map(|live| &live.table.name));
    let Some(log) = log.filter(|_| !triggered.is_empty()) else { return Ok(None) };
    let next = match Applier::probe(&log.format_description(), log.flavor(), session).await? {
        _ if job.options.script.is_some() => {
            "Execute the undo instead; a script cannot guard what does not fire them.".to_owned()
        }
        Ok(applier) => return Ok(Some(applier).filter(|_| job.kind == JobKind::Undo)),
        Err(advice) if job.kind == JobKind::Undo => advice,
        Err(advice) => {
            job.progress.warn(format!(
                "this user could not execute the undo without firing the triggers of {}. {advice}",
                triggered[0]
            ));
            return Ok(None);
        }
    };
    let mut errors = triggered.into_iter().map(|name| {
        let doubt = if session.target.flavor == Flavor::MySql {
            " (or may have: MySQL shows them only to a user with TRIGGER)"
        } else {
            ""
        };
        let cause = format!("{name} has triggers{doubt}, which the undo's writes would fire a second time");
        Error::new(Code::TargetDenied, cause, &*next).with_remedy(Guard::Triggers.of(name).remedy())
    });
    errors.next().map_or(Ok(None), |first| Err(first.with_others(errors)))
}

fn bitmap(bits: impl Iterator<Item = bool>, out: &mut Vec<u8>) {
    for (at, is_set) in bits.enumerate() {
        out.extend((at % 8 == 0).then_some(0));
        out.last_mut().into_iter().for_each(|byte| *byte |= u8::from(is_set) << (at % 8));
    }
}

/// `BINLOG` statements, each to be sent alone.
pub fn statements(live: &LiveTable, repairs: &[RowRepair<'_>], applier: &Applier) -> Vec<Vec<u8>> {
    let Some((map_flags, map, width)) = &live.map else { return Vec::new() };
    let (mut batch, mut statements, today) = (EventBatch::default(), Vec::new(), live.table.columns.len());
    let mut flush = |batch: &mut EventBatch| {
        let mut sql = Vec::new();
        batch.write_statement(&mut sql);
        statements.push(sql);
    };
    let all = Vec::from_iter(0..*width);
    for row in repairs {
        let (verb, images): (Verb, &[EventImage<'_>]) = match row.repair {
            Repair::Reinsert => (Verb::Insert, &[(&all, row.before())]),
            Repair::Remove => (Verb::Delete, &[(&live.key, row.found_as)]),
            Repair::PutBack(columns) => (Verb::Update, &[(&live.key, row.found_as), (columns, row.before())]),
        };
        let mut columns =
            if *width < 251 { vec![*width as u8] } else { [&[252], &(*width as u16).to_le_bytes()[..]].concat() };
        let (mut rows, mut encoded) = (Vec::new(), Vec::new());
        for (present, image) in images {
            let raw = Vec::from_iter(all.iter().filter(|at| present.contains(at)).map(|at| image[today + at]));
            bitmap(all.iter().map(|at| present.contains(at)), &mut columns);
            bitmap(raw.iter().map(|cell| *cell == Cell::Null), &mut rows);
            rows.extend(raw.iter().flat_map(|cell| if let Cell::Bytes(bytes) = cell { *bytes } else { &[] }));
        }
        let time = jiff::Timestamp::now().as_second() as u32;
        let event = RowEvent {
            time,
            map_flags: *map_flags,
            map,
            verb,
            has_json_changes: false,
            ends_statement: false,
            columns: &columns,
            rows: &rows,
        };
        applier.encode(&event, true, false, &mut encoded);
        if !batch.add(&encoded, applier) {
            flush(&mut batch);
            batch.add(&encoded, applier);
        }
    }
    if !batch.is_empty() {
        flush(&mut batch);
    }
    statements
}
