//! Takes a run's tables before its first write, and gives them back, finished, after its last.

use std::collections::BTreeMap;

use super::fence::Slot;
use super::once::{self, Mark, MarkKey};
use super::{DOING, Entry, READ_PROGRESS, READ_STATE, Stored, Watermark, entry, is_row};
use crate::error::Result;
use crate::model::TableName;
use crate::target::literal::quoted;
use crate::target::{Connection, Fault, Session};

const ROWS_PER_STATEMENT: usize = 200;

pub struct Claim<'a> {
    /// What the decisions were based on. Nothing is taken if that has changed.
    pub read: &'a Stored,
    /// The test with which it was read.
    pub wanted: &'a (dyn Fn(&TableName, &Entry) -> bool + Sync),
    pub entries: BTreeMap<TableName, Entry>,
    /// DDLs that turned out to have run.
    pub found: Vec<MarkKey>,
    /// Tables whose entries are not to be believed.
    pub disowned: Vec<&'a TableName>,
    /// Further statements that commit with the claim.
    pub also: Vec<String>,
}

impl Claim<'_> {
    /// Returns false, having taken nothing, if the ledger is no longer as it was read.
    pub async fn take(&self, session: &mut Session, control: &mut Slot) -> Result<bool> {
        if !self.read.exists {
            super::create(session).await?;
        }
        let mut attempts = session.target.retry.begin();
        loop {
            let fault = match self.attempt(control).await {
                Ok(taken) => return Ok(taken),
                Err(fault) => fault,
            };
            control.roll_back(fault.code().is_some()).await;
            fault.retry(DOING, &mut attempts).await.map_err(|error| super::explained(error, session))?;
        }
    }

    async fn attempt(&self, control: &mut Slot) -> Result<bool, Fault> {
        let fence = control.fence.clone();
        control.connection().await?;
        let registration = control.registration();
        let connection = control.connection().await?;
        // The one row of `state` makes claims, seals and clears take turns. Until a claim commits nobody can find its
        // session, so the server has to end that itself if this machine is lost.
        let state = connection.row(format!("SET SESSION wait_timeout = 15; BEGIN; {READ_STATE} FOR UPDATE")).await?;
        let mut entries = BTreeMap::new();
        let keep = |row| entries.extend(Some(entry(&row)).filter(|(name, entry)| (self.wanted)(name, entry)));
        connection.each_row(READ_PROGRESS.as_bytes(), keep).await?;
        if entries.values().any(|entry| entry.run == fence.id) {
            // An earlier attempt did commit, and its reply was lost.
            return connection.execute("ROLLBACK").await.map(|_| true);
        }
        if entries != self.read.entries || super::seal(&state).is_some() != self.read.seal.is_some() {
            return connection.execute("ROLLBACK").await.map(|_| false);
        }
        let log = quoted(&fence.log);
        let forget = |ts| format!("DELETE FROM redoubt.ddl WHERE log = {log} AND commit_ts = {ts}");
        let mut statements: Vec<String> = self.read.forgotten.iter().map(forget).collect();
        statements
            .extend(self.disowned.iter().map(|name| format!("DELETE FROM redoubt.progress WHERE {}", is_row(name))));
        let mut insert = |head: &str, rows: Vec<String>| {
            statements.extend(rows.chunks(ROWS_PER_STATEMENT).map(|rows| format!("{head} ({})", rows.join("),("))));
        };
        let marks = self.found.iter().map(|&key| once::values(&fence.log, key, Mark::Found));
        insert("REPLACE INTO redoubt.ddl VALUES", marks.collect());
        let progress = self.entries.iter().map(|(name, entry)| values(name, entry));
        insert("REPLACE INTO redoubt.progress VALUES", progress.collect());
        let slots = fence.own_slots().map(|slot| format!("{},{slot},0,0", fence.id));
        insert("INSERT INTO redoubt.fence VALUES", slots.collect());
        for statement in statements.iter().chain(&registration).chain(&self.also) {
            connection.execute(statement).await?;
        }
        connection.execute("COMMIT").await.map(|_| true)
    }
}

fn values(name: &TableName, entry: &Entry) -> String {
    let Entry { log, run, holder, finished, applied, stop, resolved, event_rules, time_zone, watermark } = entry;
    let Watermark { epoch, digest, count } = watermark;
    let holder: String = holder.chars().take(256).collect();
    let [schema, table, log, holder, zone] =
        [&name.schema, &name.table, log, &holder, time_zone].map(|text| quoted(text));
    format!(
        "{schema},{table},{log},{run},{holder},{finished},{applied},{stop},{resolved},{event_rules},{zone},{epoch},{digest},{count}"
    )
}

pub fn set_watermark(name: &TableName, watermark: Watermark) -> String {
    let Watermark { epoch, digest, count } = watermark;
    format!(
        "UPDATE redoubt.progress SET epoch_ts = {epoch}, digest = {digest}, watermark = {count} WHERE {}",
        is_row(name)
    )
}

/// Ends a batch's transaction, so that its rows and the table's watermark commit together.
pub async fn commit_batch(slot: &mut Slot, name: &TableName, watermark: Option<Watermark>) -> Result<(), Fault> {
    let note = watermark.filter(|_| slot.fence.recorded).map(|watermark| set_watermark(name, watermark));
    slot.commit(&note.unwrap_or_default()).await
}

/// What the table's last committed batch recorded.
pub async fn watermark(connection: &mut Connection, name: &TableName) -> Result<Watermark, Fault> {
    let row = connection.row(format!("{READ_PROGRESS} WHERE {}", is_row(name))).await?;
    Ok(entry(&row).1.watermark)
}

/// Records that every table of the run is at its stop point.
pub async fn finish(session: &mut Session, control: &mut Slot) -> Result<()> {
    let run = control.fence.id;
    let sql = format!(
        "UPDATE redoubt.progress SET finished = TRUE, applied_ts = stop_ts, epoch_ts = 0, digest = 0, watermark = 0 \
         WHERE run = {run}; DELETE FROM redoubt.fence WHERE run = {run}"
    );
    let mut attempts = session.target.retry.begin();
    loop {
        let finishing = async {
            control.fence.clone().check_commits(control.begin().await?).await?;
            control.commit(&sql).await
        };
        let Err(fault) = finishing.await else { return Ok(()) };
        control.roll_back(fault.code().is_some()).await;
        // If only the reply was lost, the fence is gone because this run removed it.
        let finished = format!("SELECT 1 FROM redoubt.progress WHERE run = {run} AND finished LIMIT 1");
        if !session.rows(DOING, finished).await?.is_empty() {
            return Ok(());
        }
        fault.retry(DOING, &mut attempts).await?;
    }
}
