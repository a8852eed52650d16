//! Leaves a recovered server fit to be promoted: its GTID state covers the point reached, and it issues no GTID of the
//! source's a second time.
//!
//! On MySQL that takes only adding to `gtid_purged`, since a server issues GTIDs under its own UUID. A MariaDB GTID is
//! a domain, a server id and a counter, and a rebuilt primary usually gets its old id back. So there the job logs its
//! own writes under another id, and ends by logging one transaction under each last GTID of the point reached. A replica
//! that stands at that point goes on from behind it. One that lags is sent the transaction, and stops at it
//! for want of the schema `redoubt`, where it would otherwise pass over transactions that the target never logged.

use super::Replay;
use super::scan::LogScan;
use crate::error::{Code, Error, Result};
use crate::ledger::flush;
use crate::model::binlog::Point;
use crate::model::options::JobKind;
use crate::model::overrides::Guard;
use crate::model::{Flavor, Gtid, GtidSet};
use crate::replay::job::Findings;
use crate::target::literal::quoted;
use crate::target::{Connection, Fault, Session};

/// "RDBT". A replica ignores what is logged under its own id, so this is one that nobody would choose.
pub const OUR_SERVER_ID: u32 = 0x5244_4254;
/// Under `gtid_strict_mode`, a GTID below the last of its domain.
const OUT_OF_ORDER: u16 = 1950;
const DOING: &str = "setting the target's GTID state";

/// What the target's GTID state has to become.
pub struct GtidState {
    origin: GtidSet,
    reached: GtidSet,
    /// What the source issued after the stop point, if the target would issue those GTIDs next.
    abandoned: GtidSet,
    has_ledger: bool,
}

impl GtidState {
    /// Call it before the first write. `None` unless the job recovers a whole server into one of the same kind.
    pub async fn plan(
        replay: &Replay,
        origin: &Point,
        scan: &LogScan,
        session: &mut Session,
        findings: &mut Findings<'_>,
    ) -> Result<Option<Self>> {
        let (flavor, stop) = (session.target.flavor, &scan.stop);
        if scan.is_filtered || replay.job.is_copy || flavor != replay.binlog.flavor() || stop.gtids.is_empty() {
            return Ok(None);
        }
        let mut state = Self {
            origin: origin.gtids.clone(),
            reached: stop.gtids.clone(),
            abandoned: GtidSet::default(),
            has_ledger: !replay.job.options.no_ledger,
        };
        if flavor != Flavor::MariaDb {
            return Ok(Some(state));
        }
        let own = session.row(DOING, "SELECT @@global.server_id, @@log_bin").await?;
        let own_id = own.number(0).unwrap_or(0) as u32;
        let logged_ids = [origin, stop].into_iter().flat_map(|point| point.gtids.domains()).filter_map(server_of);
        let recorded_ids = replay.binlog.sources(origin, stop).into_iter().map(|source| source.server_id);
        if own.number(1) != Some(1) || !logged_ids.chain(recorded_ids).any(|id| id == own_id) {
            return Ok(Some(state));
        }
        if !session.adopt(DOING, format!("server_id = {OUR_SERVER_ID}")).await? {
            findings.guard(Guard::ReusedGtids.everywhere(), reissues(own_id, session));
            return Ok(Some(state));
        }

        if replay.job.kind == JobKind::Apply {
            let binlog = replay.binlog.clone();
            // What follows the stop point may be unreadable, and a job does not depend on it.
            match replay.job.resources.blocking(move || binlog.last_point()).await {
                Ok(end) => state.abandoned = end.gtids.without(&stop.gtids),
                Err(_) => replay.job.progress.not_checked(
                    "which GTIDs the source issued after the stop point, since the log's end cannot be read; give the \
                     target another server_id before promoting it"
                        .to_owned(),
                ),
            }
        }
        Ok(Some(state))
    }

    /// Safe to repeat. Returns a line for the report if something is left to do. Only a job that `has_written` knows
    /// that the target is no further than the point reached.
    pub async fn set(&self, has_written: bool, session: &mut Session) -> Result<Option<String>> {
        let (mut attempts, flavor) = (session.target.retry.begin(), session.target.flavor);
        let is_before_8 = session.target.version < [8, 0, 0];
        loop {
            let setting = async {
                let connection = session.connection().await?;
                match flavor {
                    Flavor::MariaDb => self.set_on_mariadb(has_written, connection).await,
                    _ if is_before_8 => self.advise_on_mysql_5(connection).await,
                    _ => self.set_on_mysql(connection).await,
                }
            };
            let outcome = setting.await;
            // The session may be left with another server id or domain.
            session.close().await;
            match outcome {
                Ok(line) => return Ok(line),
                Err(fault) if fault.is_transient() || fault.code().is_none() => {
                    fault.retry(DOING, &mut attempts).await?
                }
                Err(fault) => {
                    let is_strict = fault.code() == Some(OUT_OF_ORDER);
                    let how = if is_strict { ", with gtid_strict_mode off for that run" } else { "" };
                    return Ok(Some(format!(
                        "the target's GTID state does not cover the point reached, since it answered {fault}; attach \
                         no replica by GTID until an administrator has run this job again{how}"
                    )));
                }
            }
        }
    }

    /// There it can be set only after a reset of the target's own binlog, which is the operator's to decide.
    async fn advise_on_mysql_5(&self, connection: &mut Connection) -> Result<Option<String>, Fault> {
        let executed = connection.row("SELECT @@global.gtid_executed").await?;
        let is_covered = executed.text(0).parse().is_ok_and(|own: GtidSet| own.includes(&self.reached));
        let sql = format!("RESET MASTER; SET GLOBAL gtid_purged = '{}'", self.reached);
        Ok((!is_covered).then(|| format!("before a replica attaches to the target by GTID, run on the target: {sql}")))
    }

    /// `gtid_purged` does not replicate, and a replica that lacks a purged GTID is turned away when it next connects.
    async fn set_on_mysql(&self, connection: &mut Connection) -> Result<Option<String>, Fault> {
        let executed = connection.row("SELECT @@global.gtid_executed").await?;
        let missing = self.reached.without(&executed.text(0).parse().unwrap_or_default());
        if missing.is_empty() {
            return Ok(None);
        }
        let sql = format!("SET GLOBAL gtid_purged = '+{missing}'");
        connection.execute(&sql).await?;
        let has_replicas = connection.rows("SHOW REPLICAS").await.is_ok_and(|replicas| !replicas.is_empty());
        Ok(has_replicas
            .then(|| format!("the target has replicas, which cannot connect again until you run on each: {sql}")))
    }

    async fn set_on_mariadb(&self, has_written: bool, connection: &mut Connection) -> Result<Option<String>, Fault> {
        let state = connection.row("SELECT @@log_bin, @@gtid_binlog_state, @@gtid_slave_pos, @@sql_log_bin").await?;
        if state.number(3) == Some(0) {
            connection.execute("SET SESSION sql_log_bin = 1").await?;
        }
        let logged: Vec<Gtid> = state.text(1).split(',').filter_map(|gtid| gtid.parse().ok()).collect();
        let as_replica: GtidSet = state.text(2).parse().unwrap_or_default();
        let is_logged = |gtid: &Gtid| {
            logged.iter().any(|own| server_of(own.clone()) == server_of(gtid.clone()) && covers(own, gtid))
        };
        // The job's own writes have another server id, so whatever else has covered such a GTID has issued it again.
        let reissued =
            self.reached.domains().find(|gtid| has_written && is_logged(gtid) && !self.origin.contains(gtid));
        for gtid in self.reached.domains().filter(|gtid| state.number(0) == Some(1) && !is_logged(gtid)) {
            if self.has_ledger {
                connection.execute(flush::CREATE).await?;
            }
            self.log_under(&gtid, if self.has_ledger { MARKER } else { NO_CHANGE }, connection).await?;
        }
        for gtid in self.abandoned.domains().filter(|gtid| !logged.iter().any(|own| covers(own, gtid))) {
            // This only moves the counter, so any replica may run it.
            if let Gtid::MariaDb { domain, sequence, .. } = gtid {
                let skipping = Gtid::MariaDb { domain, server: OUR_SERVER_ID, sequence };
                self.log_under(&skipping, NO_CHANGE, connection).await?;
            }
        }
        // Last, because without those transactions a replica at this position would be sent none of the target's writes.
        let mut position = self.reached.clone();
        let is_reached =
            |own: &Gtid| self.reached.domains().any(|reached| covers(own, &reached) || covers(&reached, own));
        for own in
            as_replica.domains().filter(|own| if has_written { !is_reached(own) } else { !self.reached.contains(own) })
        {
            position.add(&own);
        }
        if position != as_replica {
            connection.execute(format!("SET GLOBAL gtid_slave_pos = {}", quoted(&position.to_string()))).await?;
        }
        Ok(reissued.map(|gtid| {
            format!(
                "the target had itself logged GTIDs up to {gtid}, as restoring a dump with the binlog on does; before a \
                 replica attaches by GTID, run RESET MASTER on the target and then this job again"
            )
        }))
    }

    async fn log_under(&self, gtid: &Gtid, statement: &str, connection: &mut Connection) -> Result<(), Fault> {
        if let Gtid::MariaDb { domain, server, sequence } = gtid {
            let session = format!(
                "SET SESSION gtid_domain_id = {domain}, server_id = {server}; \
                 SET SESSION gtid_seq_no = {sequence}"
            );
            connection.execute(format!("{session}; {statement}")).await?;
        }
        Ok(())
    }
}

/// It leaves nothing behind, is logged in any format, and fails on a server without the ledger.
const MARKER: &str = "BEGIN; INSERT INTO redoubt.flush VALUES (1); DELETE FROM redoubt.flush; COMMIT";
/// MariaDB logs it, and a replica passes it, whether or not the table exists.
const NO_CHANGE: &str = "ANALYZE TABLE redoubt.flush";

fn server_of(gtid: Gtid) -> Option<u32> {
    match gtid {
        Gtid::MariaDb { server, .. } => Some(server),
        Gtid::MySql { .. } => None,
    }
}

/// Whether `own` is as far in the same domain, whoever issued it.
fn covers(own: &Gtid, gtid: &Gtid) -> bool {
    let mut set = GtidSet::default();
    set.add(own);
    set.contains(gtid)
}

fn reissues(server_id: u32, session: &Session) -> Error {
    let cause = format!(
        "the target has the source's server_id, {server_id}, so it would issue the source's GTIDs again, and this user \
         may not set its GTID state"
    );
    let next = format!(
        "Give the target another server_id, or have an administrator run: GRANT BINLOG REPLAY, REPLICATION SLAVE ADMIN \
         ON *.* TO {}",
        quoted(&session.target.uri.login.user)
    );
    Error::new(Code::TargetDenied, cause, next)
}
