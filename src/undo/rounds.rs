//! Takes all rows through batches, and books what became of each.
//!
//! A row that others stand in the way of is tried again in the next round, for as long as a round repairs anything.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::batch::{Batch, Judged};
use super::fold::Pile;
use super::pair::{Obstacle, Pair, Repair};
use super::relations::{Forecast, Usurped};
use super::script::UndoScript;
use super::statements::{RowRepair, Speller};
use super::tables::Tables;
use crate::error::{Code, Error, Result};
use crate::history::as_text;
use crate::model::options::JobKind;
use crate::model::overrides::Guard;
use crate::model::report::{Conflict, TableReport, UndoneTable};
use crate::model::snapshot::Phase;
use crate::model::{Cell, Flavor, Tso};
use crate::replay::job::Job;
use crate::replay::progress::{Stride, TableState};
use crate::replay::rows::sort::entry::Fields;
use crate::replay::rows::spool::Spool;
use crate::resources::pace::Pace;
use crate::target::applier::Applier;
use crate::target::read::plain;
use crate::target::{Session, Target};

const BATCH_ROWS: usize = 500;
/// A list of composite keys is longer, and slower to plan.
const COMPOSITE_BATCH_ROWS: usize = 100;
const BATCH_BYTES: usize = 256 << 10;
const USUAL_CONNECTIONS: usize = 2;
const LISTED_CONFLICTS: usize = 10_000;
const SAMPLES_A_TABLE: u64 = 5;
const SHOWN_VALUE: usize = 100;

struct Rounds<'a> {
    job: &'a Job,
    tables: &'a Tables,
    applier: Option<&'a Applier>,
    sessions: Vec<Session>,
    forecast: Option<Forecast>,
    usurped: Usurped,
    script: Option<UndoScript>,
    pace: Pace,
    /// By the tables' places.
    counts: Vec<UndoneTable>,
    /// The last round, in which a row that is still blocked is a conflict.
    is_final: bool,
    repaired: u64,
}

pub fn run(
    job: &Job,
    mut piles: Vec<Pile>,
    tables: &Tables,
    applier: Option<&Applier>,
    session: &mut Session,
) -> Result<()> {
    let (target, is_preview) = (session.target.clone(), job.kind != JobKind::Undo);
    job.resources.wait_for(prepare(&target, session))?;
    let room = job.resources.spendable() / 2;
    let _buffers = job.resources.quota.require("the rows being undone", room)?;
    let connections = if is_preview { 1 } else { target.uri.worker_count.unwrap_or(USUAL_CONNECTIONS) };
    let mut rounds = Rounds {
        job,
        tables,
        applier,
        sessions: (0..connections).map(|_| target.session()).collect(),
        forecast: is_preview.then(|| Forecast::new(room / 2)),
        usurped: Usurped::default(),
        script: job.options.script.as_deref().map(UndoScript::create).transpose()?,
        pace: Pace::new(job.options.rate_limit().filter(|_| !is_preview)),
        counts: tables
            .live
            .iter()
            .map(|live| UndoneTable { name: live.table.name.clone(), ..UndoneTable::default() })
            .collect(),
        is_final: false,
        repaired: 0,
    };
    lay_out(job, &piles, tables);
    let outcome = (|| {
        while !piles.is_empty() {
            let before = rounds.repaired;
            let blocked = piles.drain(..).map(|pile| rounds.try_pile(&pile)).collect::<Result<Vec<_>>>()?;
            piles.extend(blocked.into_iter().filter(|pile| pile.rows.count > 0));
            rounds.is_final = rounds.repaired == before;
        }
        Ok(())
    })();
    rounds.finish(outcome)
}

async fn prepare(target: &Arc<Target>, session: &mut Session) -> Result<()> {
    // TiCDC passes over what is marked as its own writing.
    let unmarked = (target.flavor == Flavor::TiDb).then_some("tidb_cdc_write_source = 0");
    for setting in ["innodb_lock_wait_timeout = 1"].into_iter().chain(unmarked) {
        session.adopt("setting up the session", setting.to_owned()).await?;
    }
    session.close().await;
    Ok(())
}

fn lay_out(job: &Job, piles: &[Pile], tables: &Tables) {
    let mut states = Vec::from_iter(tables.live.iter().enumerate().map(|(place, live)| {
        let changes = piles.iter().filter(|pile| pile.place == place).map(|pile| pile.rows.count).sum();
        let report = TableReport { name: live.table.name.clone(), changes, ..TableReport::default() };
        TableState { report, outstanding: Vec::from_iter((changes > 0).then(Tso::default)), ..TableState::default() }
    }));
    states.sort_by(|a, b| a.report.name.cmp(&b.report.name));
    job.progress.begin_work(states, Vec::new(), 0);
    let phase = if job.kind == JobKind::Undo { Phase::Writing } else { Phase::Verifying };
    job.progress.enter(phase, piles.iter().map(|pile| pile.rows.count).sum());
    for live in tables.live.iter().filter(|live| live.overwrites) {
        job.progress
            .overridden(format!("{}: old values go back over later work", Guard::Overwrite.of(&live.table.name)));
    }
}

/// As `name = "value"`, on one line.
fn spelled(speller: Speller<'_>, columns: &[usize], image: &[Cell<'_>]) -> String {
    let one = |&at: &usize| {
        let column = &speller.live.table.columns[at];
        let value = match (plain(&column.value(image[at], speller.zone)), image[at]) {
            (None, _) => "NULL".to_owned(),
            (Some(text), Cell::Bytes(_) | Cell::Formula(_)) => {
                format!("{:?}", String::from_iter(as_text(&text).chars().take(SHOWN_VALUE)))
            }
            (Some(number), _) => as_text(&number),
        };
        format!("{} = {value}", column.name)
    };
    Vec::from_iter(columns.iter().take(16).map(one)).join(", ")
}

impl Rounds<'_> {
    /// Returns the rows that were blocked.
    fn try_pile(&mut self, pile: &Pile) -> Result<Pile> {
        let speller = Speller { live: &self.tables.live[pile.place], zone: &self.tables.zone };
        let usual = if speller.live.key.len() == 1 { BATCH_ROWS } else { COMPOSITE_BATCH_ROWS };
        let most = self.pace.rows_per_second.map_or(usual, |rate| (rate as usize / 10).clamp(1, usual));
        let mut blocked = Spool::new(&self.job.store);
        pile.rows.each_block(|block| {
            let longest = block.iter().map(|fields| fields.old.len() + fields.new.len()).max().unwrap_or(1);
            let size = most.min(BATCH_BYTES / longest).max(1);
            for wave in block.chunks(size * self.sessions.len()) {
                let pairs =
                    Vec::from_iter(wave.iter().map(|fields| Pair::of(fields.old, fields.new, fields.file == 1)));
                let batch = Batch {
                    speller,
                    tables: self.tables,
                    applier: self.applier,
                    usurped: &self.usurped,
                    forecast: self.forecast.as_ref(),
                };
                let shares = pairs.chunks(pairs.len().div_ceil(self.sessions.len()));
                let running =
                    try_join_all(shares.zip(&mut self.sessions).map(|(some, session)| batch.run(some, session)));
                let judged = self.job.resources.wait_for(running)?;
                self.book(pile.place, wave.iter().zip(&pairs).zip(judged.iter().flatten()), &mut blocked)?;
                self.job.resources.wait_for(async {
                    self.pace.after(wave.len() as u64).await;
                    Ok(())
                })?;
            }
            Ok(())
        })?;
        blocked.close().map(|()| Pile { place: pile.place, rows: blocked })
    }

    fn book<'r>(
        &mut self,
        place: usize,
        rows: impl Iterator<Item = ((&'r Fields<'r>, &'r Pair<'r>), &'r Judged)>,
        blocked: &mut Spool,
    ) -> Result<()> {
        let (speller, mut stride) =
            (Speller { live: &self.tables.live[place], zone: &self.tables.zone }, Stride::default());
        for ((fields, pair), judged) in rows {
            if matches!(judged.verdict.obstacle, Some(Obstacle::Blocked(_))) && !self.is_final {
                blocked.push(fields)?;
                continue;
            }
            stride.outcomes += 1;
            if let Some(obstacle) = &judged.verdict.obstacle {
                self.conflict(place, speller, pair, obstacle)?;
            }
            let Some(row) = judged.repair(pair) else {
                self.counts[place].done_already += u64::from(judged.verdict.obstacle.is_none());
                continue;
            };
            self.sample(place, speller, row);
            let counts = &mut self.counts[place];
            *match row.repair {
                Repair::Remove => &mut counts.removed,
                Repair::Reinsert => &mut counts.reinserted,
                Repair::PutBack(_) => &mut counts.put_back,
            } += 1;
            self.repaired += 1;
            match &mut self.forecast {
                Some(forecast) => forecast.note(speller, self.tables, row),
                None if *row.repair == Repair::Remove => stride.rows_removed += 1,
                None => stride.rows_put += 1,
            }
            self.script.iter_mut().try_for_each(|script| script.add(speller, row))?;
        }
        let name = &speller.live.table.name;
        self.job.progress.wrote(name, &Stride { is_last: true, ..stride }, stride.outcomes);
        self.job.progress.table(name, |state| state.outstanding.retain(|_| state.applied < state.report.changes));
        Ok(())
    }

    fn sample(&self, place: usize, speller: Speller<'_>, row: RowRepair<'_>) {
        let UndoneTable { name, put_back, reinserted, removed, .. } = &self.counts[place];
        if self.job.options.show_rows && put_back + reinserted + removed < SAMPLES_A_TABLE {
            let what = match row.repair {
                Repair::Remove => "is removed".to_owned(),
                Repair::Reinsert => {
                    format!("returns with {}", spelled(speller, &speller.given(row.before()), row.before()))
                }
                Repair::PutBack(columns) => format!("gets back {}", spelled(speller, columns, row.before())),
            };
            let line = format!("{name} ({}) {what}", spelled(speller, &speller.live.key, row.found_as));
            self.job.progress.edit(|report| report.undo.get_or_insert_default().samples.push(line));
        }
    }

    fn conflict(&mut self, place: usize, speller: Speller<'_>, pair: &Pair<'_>, obstacle: &Obstacle) -> Result<()> {
        let live = speller.live;
        let (reason, columns) = match obstacle {
            Obstacle::Changed(columns) => ("changed since", &columns[..]),
            Obstacle::Deleted => ("deleted since", &[][..]),
            Obstacle::KeyTaken => ("its key has been taken since", &[][..]),
            Obstacle::Interleaved => ("changed by others between the chosen transactions", &[][..]),
            Obstacle::Blocked(why) => (why.as_str(), &[][..]),
        };
        let conflict = Conflict {
            table: live.table.name.clone(),
            key: spelled(speller, &live.key, pair.latest()),
            reason: reason.to_owned(),
            columns: columns.iter().map(|&at| live.table.columns[at].name.clone()).collect(),
        };
        if *obstacle == Obstacle::KeyTaken {
            self.usurped.note(speller, pair.latest());
        }
        self.counts[place].conflicts += 1;
        if let Some(script) = &mut self.script {
            script.comment(&format!(
                "Conflict: {} ({}): {reason} {}",
                conflict.table,
                conflict.key,
                conflict.columns.join(", ")
            ))?;
        }
        self.job.progress.edit(|report| {
            let listed = &mut report.undo.get_or_insert_default().conflicts;
            listed.extend((listed.len() < LISTED_CONFLICTS).then_some(conflict));
        });
        Ok(())
    }

    fn finish(mut self, outcome: Result<()>) -> Result<()> {
        let progress = &self.job.progress;
        // The others were read only for their definitions.
        let is_logged = |counts: &UndoneTable| {
            self.tables.logged.values().any(|(place, _)| self.tables.live[*place].table.name == counts.name)
        };
        self.counts.retain(|counts| {
            is_logged(counts) || *counts != UndoneTable { name: counts.name.clone(), ..UndoneTable::default() }
        });
        self.counts.sort_by(|a, b| a.name.cmp(&b.name));
        progress.edit(|report| report.undo.get_or_insert_default().tables.clone_from(&self.counts));
        outcome?;
        self.job.resources.wait_for(async {
            Ok(futures_util::future::join_all(self.sessions.iter_mut().map(Session::close)).await)
        })?;
        self.script.map_or(Ok(()), UndoScript::finish)?;
        if self.forecast.as_ref().is_some_and(Forecast::is_full) {
            progress.not_checked(
                "which of the later rows would meet a unique value or a foreign key; that takes more memory".to_owned(),
            );
        }
        let conflicts: u64 = self.counts.iter().map(|counts| counts.conflicts).sum();
        if conflicts > LISTED_CONFLICTS as u64 {
            progress.warn(format!(
                "only the first {LISTED_CONFLICTS} conflicts are listed; a preview's script has them all"
            ));
        }
        if conflicts == 0 || self.forecast.is_some() {
            return Ok(());
        }
        let cause = format!(
            "{conflicts} rows have a conflict, and were left as they are in whole or in part; all else is undone"
        );
        let error = Error::new(Code::UndoConflicts, cause, "Settle the listed rows by hand.");
        let open =
            self.counts.iter().filter(|counts| counts.conflicts > 0).map(|counts| Guard::Overwrite.of(&counts.name));
        Err(open
            .filter(|needed| !self.job.overrules(needed))
            .fold(error, |error, needed| error.with_remedy(needed.remedy())))
    }
}
