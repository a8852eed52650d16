//! Finds the session that holds a slot of a run, and ends it.
//!
//! On MySQL and MariaDB the session takes a named lock. TiDB's named locks do not name their holder, take a second to ask
//! about and lapse after an hour. There the session puts its id and hashes of its user and address in a row of `redoubt.fence`,
//! under the slot's complement, and is looked up in the cluster's process list. Ids are given out again; hence the address.

use std::time::{Duration, Instant};

use super::fence::DDL_SLOT;
use crate::error::{Code, Error};
use crate::model::Flavor;
use crate::target::literal::quoted;
use crate::target::objects::GlobalGrants;
use crate::target::{Connection, Fault, Session};

pub(super) const POLL: Duration = Duration::from_millis(20);
const SLOTS_PER_QUERY: usize = 256;
const EVICTION_PATIENCE: Duration = Duration::from_secs(10);
const CLUSTER_SESSIONS: &str = "information_schema.CLUSTER_PROCESSLIST";
const OWN_USER: &str = "CRC32(SUBSTRING_INDEX(USER(), '@', 1))";

#[derive(Clone, Copy)]
pub(super) struct TiDbSession {
    id: u64,
    address: u64,
}

/// A session that is still there.
struct Holder {
    slot: u32,
    session: u64,
}

fn lock_name(run: u64, slot: u32) -> String {
    format!("'redoubt:{run:x}:{slot}'")
}

/// Returns false if another session has the slot.
pub(super) async fn lock(connection: &mut Connection, run: u64, slot: u32) -> Result<bool, Fault> {
    Ok(connection.row(format!("SELECT GET_LOCK({}, 0)", lock_name(run, slot))).await?.number(0) == Some(1))
}

impl TiDbSession {
    pub async fn of(connection: &mut Connection) -> Result<Self, Fault> {
        let sql = "SELECT CONNECTION_ID(), (SELECT CRC32(HOST) FROM information_schema.PROCESSLIST WHERE ID = CONNECTION_ID())";
        let row = connection.row(sql).await?;
        Ok(Self { id: row.number(0).unwrap_or(0), address: row.number(1).unwrap_or(0) })
    }

    /// A statement that makes it the slot's holder, if the run has that slot.
    pub fn register(self, run: u64, slot: u32) -> String {
        let Self { id, address } = self;
        format!(
            "REPLACE INTO redoubt.fence SELECT run, -1 - slot, {id}, {OWN_USER} << 32 | {address} FROM redoubt.fence \
             WHERE run = {run} AND slot = {slot}"
        )
    }

    /// For a slot's own earlier session, which may not have registered.
    pub async fn evict(self, connection: &mut Connection, slot: u32) -> Result<(), Fault> {
        let Self { id, address } = self;
        let sql = format!("SELECT {slot}, ID FROM {CLUSTER_SESSIONS} WHERE ID = {id} AND CRC32(HOST) = {address}");
        evict_found(connection, &sql, true).await
    }
}

/// A query for the slot and the session of each holder.
fn holders_query(flavor: Flavor, run: u64, slots: &[u32]) -> String {
    if flavor == Flavor::TiDb {
        let slots = Vec::from_iter(slots.iter().map(u32::to_string)).join(",");
        return format!(
            "SELECT -1 - slot, ID FROM redoubt.fence JOIN {CLUSTER_SESSIONS} ON ID = token AND CRC32(HOST) = beat & 4294967295 \
             WHERE run = {run} AND slot < 0 AND -1 - slot IN ({slots})"
        );
    }
    let holders = slots.iter().map(|&slot| format!("SELECT {slot}, IS_USED_LOCK({})", lock_name(run, slot)));
    Vec::from_iter(holders).join(" UNION ALL ")
}

async fn find(connection: &mut Connection, query: &str) -> Result<Vec<Holder>, Fault> {
    let rows = match connection.rows(query).await {
        // A run without a ledger has registered nobody.
        Err(fault) if fault.is_absence() || fault.is_denial() && connection.flavor == Flavor::TiDb => Vec::new(),
        rows => rows?,
    };
    Ok(rows.iter().filter_map(|row| Some(Holder { slot: row.number(0)? as u32, session: row.number(1)? })).collect())
}

/// TiDB hides other users' sessions from a user without PROCESS.
pub(super) async fn are_visible(session: &mut Session) -> Result<bool, Error> {
    Ok(session.target.flavor != Flavor::TiDb || GlobalGrants::read(session).await?.has_any(&["PROCESS"]))
}

/// A DDL is not fenced, so a run's session for them has to be seen to have ended.
pub(super) async fn check_ddl_session_visible(session: &mut Session, run: u64) -> Result<(), Error> {
    if are_visible(session).await? {
        return Ok(());
    }
    let sql = format!(
        "SELECT 1 FROM redoubt.fence WHERE run = {run} AND slot = -1 - {DDL_SLOT} AND beat >> 32 <> {OWN_USER}"
    );
    if session.rows(super::DOING, sql).await?.is_empty() {
        return Ok(());
    }
    let cause =
        "a job of another user has stopped unfinished, and this user cannot see whether it may still send a DDL";
    let user = quoted(&session.target.uri.login.user);
    let next = format!("Connect as that user, or have an administrator run: GRANT PROCESS ON *.* TO {user}");
    Err(Error::new(Code::TargetDenied, cause, next))
}

pub(super) async fn is_held(connection: &mut Connection, run: u64, slot: u32) -> Result<bool, Fault> {
    let query = holders_query(connection.flavor, run, &[slot]);
    Ok(!find(connection, &query).await?.is_empty())
}

/// Ends the sessions that hold these slots, and waits until they are gone. A `patient` caller lets a running DDL
/// finish first, however long that takes.
pub async fn evict(connection: &mut Connection, run: u64, slots: &[u32], patient: bool) -> Result<(), Fault> {
    for slots in slots.chunks(SLOTS_PER_QUERY) {
        evict_found(connection, &holders_query(connection.flavor, run, slots), patient).await?;
    }
    Ok(())
}

async fn evict_found(connection: &mut Connection, query: &str, patient: bool) -> Result<(), Fault> {
    let mut since = Instant::now();
    loop {
        let mut waiting = false;
        for Holder { slot, session } in find(connection, query).await? {
            let is_awaited = slot == DDL_SLOT && patient;
            let is_tidb = connection.flavor == Flavor::TiDb;
            waiting |= is_awaited || !is_tidb;
            if is_awaited && is_working(connection, session).await? {
                since = Instant::now();
                tokio::time::sleep(10 * POLL).await;
                continue;
            }
            // Killing a session in a transaction can crash TiDB. The fence stops a writer there, once its transaction has ended
            // or timed out.
            if is_tidb && (slot != DDL_SLOT || is_in_transaction(connection, session).await?) {
                continue;
            }
            match connection.execute(format!("KILL {session}")).await {
                // It has just ended, or it is another user's.
                Ok(_) | Err(Fault::Server { code: 1094 | 1095 | 1227, .. }) => {}
                Err(fault) => return Err(fault),
            }
        }
        if !waiting {
            return Ok(());
        }
        if since.elapsed() > EVICTION_PATIENCE {
            return Err(Fault::Lost("a session of an earlier attempt has not ended yet".to_owned()));
        }
        tokio::time::sleep(POLL).await;
    }
}

async fn is_in_transaction(connection: &mut Connection, session: u64) -> Result<bool, Fault> {
    Ok(!connection
        .rows(format!("SELECT 1 FROM {CLUSTER_SESSIONS} WHERE ID = {session} AND TxnStart <> ''"))
        .await?
        .is_empty())
}

/// Behind a load balancer, the session may be on another node than this connection.
pub(super) async fn is_working(connection: &mut Connection, session: u64) -> Result<bool, Fault> {
    let sessions = if connection.flavor == Flavor::TiDb { CLUSTER_SESSIONS } else { "information_schema.PROCESSLIST" };
    let rows = connection.rows(format!("SELECT COMMAND FROM {sessions} WHERE ID = {session}")).await?;
    Ok(rows.iter().any(|row| row.text(0) == "Query"))
}
