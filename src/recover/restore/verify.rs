//! Reads the loaded tables back whole, and holds their counts and digests against the manifest. The indexes that were left
//! out are built meanwhile.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use super::define::{Placed, Selected, prepared};
use super::failed;
use super::load::on_each_slot;
use super::zoned::derive_again;
use crate::backup::manifest::KeyRange;
use crate::backup::source::READING;
use crate::error::{Code, Error, Result};
use crate::ledger::fence::Slot;
use crate::model::overrides::Guard;
use crate::model::snapshot::{Phase, TargetState};
use crate::replay::binlog::LogSurvey;
use crate::replay::job::Job;
use crate::replay::run::Run;
use crate::sql::ShownTable;
use crate::sync::lock;
use crate::target::{Connection, Fault, Session};

pub const BEGIN_ANEW: &str = "Drop the restored schemas, and run the same job again.";

/// Each has its table's place among the selected ones.
enum Task {
    Index(usize),
    Read(usize, KeyRange),
}

/// The rows of each table, and their digest.
type Tallies = BTreeMap<usize, (u64, u64)>;

/// Ranges that cover every key, also those that the backup does not have.
fn ranges(selected: &Selected, placed: &Placed) -> Vec<KeyRange> {
    let mut starts =
        Vec::from_iter(selected.table(placed).chunks.iter().filter_map(|chunk| chunk.range.from.clone()).map(Some));
    starts.dedup();
    let ends = starts.iter().cloned().chain([None]);
    [None].into_iter().chain(starts.iter().cloned()).zip(ends).map(|(from, below)| KeyRange { from, below }).collect()
}

/// `is_writable` says that no trigger exists yet.
pub async fn with_indexes(selected: &Arc<Selected>, is_writable: bool, run: &Run, slot: &mut Slot) -> Result<()> {
    let mut order =
        Vec::from_iter((0..selected.tables.len()).filter(|&at| selected.table(&selected.tables[at]).has_own_rows()));
    order.sort_by_key(|&at| u64::MAX - selected.table(&selected.tables[at]).text_bytes());
    let mut tasks =
        VecDeque::from_iter(order.iter().filter(|&&at| selected.tables[at].bare.is_some()).map(|&at| Task::Index(at)));
    for &at in &order {
        tasks.extend(ranges(selected, &selected.tables[at]).into_iter().map(|range| Task::Read(at, range)));
    }
    run.job.progress.enter(Phase::Verifying, selected.tables.iter().map(|placed| selected.table(placed).rows()).sum());
    let shared = Arc::new((Mutex::new(tasks), Mutex::new(Tallies::new())));
    let work = |mut slot: Slot| {
        let (selected, shared, job) = (selected.clone(), shared.clone(), run.job.clone());
        async move {
            let connection = slot.connection().await.map_err(|fault| failed(fault, "connecting to the target"))?;
            let next = || lock(&shared.0).pop_front();
            while let Some(task) = next() {
                match task {
                    Task::Index(at) => add_missing(&selected.tables[at], false, connection).await?,
                    Task::Read(at, range) => {
                        let (rows, digest) = read(&selected, at, &range, &job, connection).await?;
                        add(&mut lock(&shared.1), at, rows, digest);
                    }
                }
            }
            slot.close().await;
            Ok(())
        }
    };
    on_each_slot(run, selected.slots(run), work).await?;
    let mut tallies = std::mem::take(&mut *lock(&shared.1));
    for (&at, tally) in &mut tallies {
        let (placed, table) = (&selected.tables[at], selected.table(&selected.tables[at]));
        if is_writable && table.zoned.is_some() && tally.1 != table.digest() {
            let connection = prepared(slot).await?;
            let derived = derive_again(selected, placed, run.fence.target.max_packet, connection).await;
            derived
                .map_err(|fault| failed(fault, format_args!("working out the generated columns of {}", placed.name)))?;
            *tally = read(selected, at, &KeyRange::default(), &run.job, connection).await?;
        }
    }
    compare(selected, tallies, &run.job)?;
    let connection = prepared(slot).await?;
    // One at a time, since each locks its parents too. That takes no time while they are not checked.
    for placed in selected.tables.iter().filter(|placed| placed.bare.is_some()) {
        add_missing(placed, true, connection).await?;
    }
    Ok(())
}

/// For a run that finds the backup loaded. The replay reads back what the log has changed.
pub async fn untouched(selected: &Selected, survey: &LogSurvey, job: &Job, session: &mut Session) -> Result<()> {
    let spelling = session.target.spelling;
    let is_touched = |placed: &Placed| {
        let name = spelling.of(&placed.name);
        survey.touched.contains(&name) || !survey.remaining.contains(&name) || survey.dropped.contains_key(&name)
    };
    let (mut tallies, mut others) = (Tallies::new(), 0);
    job.progress.enter(Phase::Verifying, 0);
    let connection = session.connection().await.map_err(|fault| failed(fault, "connecting to the target"))?;
    for (at, placed) in selected.tables.iter().enumerate().filter(|(_, placed)| selected.table(placed).has_own_rows()) {
        if !is_touched(placed) {
            let (rows, digest) =
                read(selected, at, &KeyRange::default(), job, connection).await.map_err(|error| match error.code {
                    Code::TargetRejected => error.with_next_step(BEGIN_ANEW),
                    _ => error,
                })?;
            add(&mut tallies, at, rows, digest);
        }
        others += u64::from(is_touched(placed));
    }
    session.close().await;
    if others > 0 {
        job.progress.not_checked(format!(
            "that nobody has changed the backup's rows in the {others} tables that the log changes, since an earlier run read them back"
        ));
    }
    compare(selected, tallies, job)
}

fn add(tallies: &mut Tallies, at: usize, rows: u64, digest: u64) {
    let tally = tallies.entry(at).or_default();
    *tally = (tally.0 + rows, tally.1.wrapping_add(digest));
}

async fn read(
    selected: &Selected,
    at: usize,
    range: &KeyRange,
    job: &Job,
    connection: &mut Connection,
) -> Result<(u64, u64)> {
    let placed = &selected.tables[at];
    let (table, mut text, mut tally) = (selected.table(placed), Vec::new(), (0, 0u64));
    let reading = async {
        connection.execute(READING).await?;
        let mut rows = connection.stream(table.select(&placed.name, range)).await?;
        while let Some(row) = rows.next().await? {
            text.clear();
            tally = (tally.0 + 1, tally.1.wrapping_add(table.write_row(|column| row.bytes(column), &mut text)));
            if tally.0 % 4096 == 0 {
                job.progress.advance(4096, 4096);
            }
        }
        Ok(())
    };
    reading.await.map_err(|fault| failed(fault, format_args!("reading {} back", placed.name)))?;
    Ok(tally)
}

fn compare(selected: &Selected, tallies: Tallies, job: &Job) -> Result<()> {
    let mut findings = job.findings();
    for (at, (rows, digest)) in tallies {
        let (name, table) = (&selected.tables[at].name, selected.table(&selected.tables[at]));
        let cause = match table.rows() {
            expected if rows != expected => {
                format!("{name} has {rows} rows on the target, and {expected} in the backup")
            }
            _ if digest != table.digest() => format!("{name} has other values on the target than in the backup"),
            _ => continue,
        };
        let next = format!(
            "Either something else has written it, or this server stores or works out a value otherwise than the source. {BEGIN_ANEW}"
        );
        findings.guard(Guard::TargetRows.of(name), Error::new(Code::VerificationFailed, cause, next));
    }
    findings.conclude().inspect_err(|_| job.progress.edit(|report| report.target_state = TargetState::Partial))
}

/// Adds the table's indexes, or its foreign keys, unless it has them.
async fn add_missing(placed: &Placed, foreign_keys: bool, connection: &mut Connection) -> Result<()> {
    let clauses = |create: &[u8]| match ShownTable::parse(create, &placed.name.schema) {
        Some(shown) if foreign_keys => shown.foreign_keys().map(|key| key.clause.clone()).collect(),
        Some(shown) => shown.indexes().map(<[u8]>::to_vec).collect(),
        None => Vec::new(),
    };
    let adding = async {
        let (name, wanted) = (placed.name.quoted(), clauses(&placed.create));
        let now = connection
            .row(format!("USE {}; SHOW CREATE TABLE {name}", crate::model::quote(&placed.name.schema)))
            .await?;
        if !wanted.is_empty() && clauses(now.bytes(1).unwrap_or_default()).is_empty() {
            let sql = [format!("ALTER TABLE {name} ADD ").into_bytes(), wanted.join(&b", ADD "[..])].concat();
            connection.execute_without_timeout(&sql).await?;
        }
        Ok::<_, Fault>(())
    };
    adding.await.map_err(|fault| failed(fault, format_args!("building the keys of {}", placed.name)))
}
