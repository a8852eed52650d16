//! Opens one snapshot on several connections, and learns its position and the definitions that go with it.
//!
//! Commits are held up while the transactions begin. If the definitions are quickly read, that happens under the same
//! lock; otherwise they must be the same before and after it. The lock is asked for and held for two seconds each at
//! most, and the server takes it away from a process that stalls.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::privileges::denied;
use super::{DdlWatch, READING, unsettled};
use crate::backup::manifest::{BinlogPosition, Definitions, Nature};
use crate::error::Error;
use crate::model::Flavor;
use crate::target::objects::GlobalGrants;
use crate::target::{Connection, Fault, Row, Session};

const QUICK: Duration = Duration::from_millis(250);
const LONGEST_HOLD: Duration = Duration::from_secs(2);
const LOCK_WAIT_TIMEOUT: u16 = 1205;

pub struct Snapshot {
    pub taken: Timestamp,
    pub position: BinlogPosition,
    pub definitions: Definitions,
    pub ddl_watch: DdlWatch,
    /// Each is in the snapshot's transaction, and has the savepoint `start`.
    pub readers: Vec<Connection>,
    /// Holds a read lock on the tables that a snapshot does not cover, if there are any.
    pub plain_reader: Option<Connection>,
}

impl Snapshot {
    /// With fewer readers than `wanted` if the source has no more connections to give.
    pub async fn open(wanted: usize, grants: &GlobalGrants, session: &mut Session) -> Result<Self, Fault> {
        let target = session.target.clone();
        let connect = async || {
            let mut connection = target.connect_in_any_epoch().await?;
            connection
                .execute(format!(
                    "{READING}, lock_wait_timeout = 60; SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ"
                ))
                .await?;
            if target.flavor == Flavor::MySql && target.version >= [8, 0, 30] {
                connection.execute("SET show_gipk_in_create_table_and_information_schema = ON").await?;
            }
            Ok::<_, Fault>(connection)
        };
        session.close().await;
        let (mut locker, mut first) = (connect().await?, connect().await?);
        let counts = DdlWatch::counts(&mut first).await?;
        let began = Instant::now();
        let before = Definitions::read(&mut first).await?;
        let is_quick = began.elapsed() < QUICK;
        let plain = read_lock(&before, |nature| nature == Nature::Plain);
        if plain.is_some() && !grants.has_any(&["LOCK TABLES"]) {
            return Err(denied("LOCK TABLES", "keep the tables still that are not InnoDB's", session).into());
        }
        let mut plain_reader = if plain.is_some() { Some(connect().await?) } else { None };
        let mut readers = vec![first];
        while readers.len() < wanted {
            match connect().await {
                Err(fault) if fault.is_crowding() => break,
                reader => readers.push(reader?),
            }
        }

        // MySQL's flush would wait for a table that is locked. MariaDB's writer would keep the lock from us while it is held up.
        let mut plain_lock = plain_reader.as_mut().zip(plain);
        if let Some((connection, sql)) = plain_lock.take_if(|_| target.flavor == Flavor::MariaDb) {
            wait_for_lock(connection, &sql).await?;
        }
        let unlock = hold_commits(&before, grants, &mut locker).await?;
        let under_lock = async {
            if let Some((connection, sql)) = plain_lock {
                wait_for_lock(connection, &sql).await?;
            }
            let (position, taken) = begin(&mut readers, target.version).await?;
            let during = if is_quick { Some(Definitions::read(&mut readers[0]).await?) } else { None };
            // A lock on tables does not stop a CREATE USER, say.
            if self::position(&mut readers[0], target.version).await? != position {
                return Err(unsettled("a DDL ran while the definitions were read"));
            }
            locker.execute(unlock).await?;
            Ok::<_, Fault>((position, taken, during))
        };
        let opened = tokio::time::timeout(LONGEST_HOLD, under_lock).await;
        locker.close().await;
        let (position, taken, during) =
            opened.map_err(|_| unsettled("the source was slow while its commits were held up"))??;
        let definitions = match during {
            Some(during) => during,
            None => Definitions::read(&mut readers[0]).await?,
        };
        let plain_names = |all: &Definitions| read_lock(all, |nature| nature == Nature::Plain);
        if plain_names(&definitions) != plain_names(&before) || !is_quick && !definitions.is_same_as(&before) {
            return Err(unsettled("a DDL ran while the snapshot was opened"));
        }
        readers[0].execute("ROLLBACK TO start").await?;
        let ddl_watch = DdlWatch::new(counts, &definitions);
        Ok(Self { taken, position, definitions, ddl_watch, readers, plain_reader })
    }
}

/// `None` if no table is meant.
fn read_lock(definitions: &Definitions, is_meant: impl Fn(Nature) -> bool) -> Option<String> {
    let tables = definitions.tables.iter().filter(|table| is_meant(table.nature));
    let locks = Vec::from_iter(tables.map(|table| format!("{} READ", table.name.quoted())));
    (!locks.is_empty()).then(|| format!("LOCK TABLES {}", locks.join(", ")))
}

async fn wait_for_lock(connection: &mut Connection, sql: &str) -> Result<(), Fault> {
    match connection.execute(format!("SET lock_wait_timeout = 2; {sql}")).await {
        Err(fault) if fault.code() == Some(LOCK_WAIT_TIMEOUT) || fault.is_absence() => {
            Err(unsettled("running statements kept the backup from its moment's lock"))
        }
        locked => locked.map(drop),
    }
}

/// Takes the mildest lock that the user may have, and returns the statement that gives it back.
async fn hold_commits(
    definitions: &Definitions,
    grants: &GlobalGrants,
    locker: &mut Connection,
) -> Result<&'static str, Fault> {
    locker.execute("SET wait_timeout = 5").await?;
    if grants.has_any(&["RELOAD", "FLUSH_TABLES"]) {
        let (lock, unlock) = match locker.flavor {
            Flavor::MariaDb => ("BACKUP STAGE START; BACKUP STAGE BLOCK_COMMIT", "BACKUP STAGE END"),
            _ => ("FLUSH TABLES WITH READ LOCK", "UNLOCK TABLES"),
        };
        // A flush that has given up still holds back all who want a table that a long statement has open.
        let long = "SELECT 1 FROM information_schema.PROCESSLIST WHERE COMMAND IN ('Query', 'Execute') AND TIME > 2 AND INFO IS NOT NULL";
        let is_mild = locker.flavor == Flavor::MariaDb
            || !grants.has_any(&["LOCK TABLES"])
            || locker.rows(long).await?.is_empty();
        if is_mild {
            match wait_for_lock(locker, lock).await {
                // A hosted service withholds it whatever the grants say.
                Err(fault) if fault.is_denial() => {}
                locked => return locked.map(|()| unlock),
            }
        }
    }
    if let Some(lock) = read_lock(definitions, |nature| nature == Nature::Transactional) {
        wait_for_lock(locker, &lock).await?;
    }
    Ok("UNLOCK TABLES")
}

/// Begins the transactions. A lock on tables does not hold up every commit, so the position is read twice.
async fn begin(readers: &mut [Connection], version: [u32; 3]) -> Result<(BinlogPosition, Timestamp), Fault> {
    let before = position(&mut readers[0], version).await?;
    for reader in &mut *readers {
        reader.execute("START TRANSACTION READ ONLY, WITH CONSISTENT SNAPSHOT; SAVEPOINT start").await?;
    }
    let first = &mut readers[0];
    let now = first.row("SELECT FLOOR(UNIX_TIMESTAMP(SYSDATE(6)) * 1000000)").await?.number(0).unwrap_or(0);
    // Its first half would lie before the backup's position and its commit after it. MySQL tells only some users.
    let is_prepared = match first.rows("XA RECOVER").await {
        Err(fault) if fault.code().is_some() && !fault.is_transient() => false,
        prepared => !prepared?.is_empty(),
    };
    if is_prepared {
        return Err(unsettled("an XA transaction was prepared and undecided; XA RECOVER lists it"));
    }
    if position(first, version).await? != before {
        return Err(unsettled("transactions committed while the snapshot was opened"));
    }
    Ok((before, Timestamp::from_microsecond(now as i64).map_err(Error::internal)?))
}

async fn status(connection: &mut Connection, version: [u32; 3]) -> Result<Row, Fault> {
    let is_renamed = connection.flavor == Flavor::MySql && version >= [8, 2, 0];
    connection.row(if is_renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" }).await
}

/// A line for "Not checked" if the server keeps some schemas out of its binlog.
pub async fn unlogged(connection: &mut Connection, version: [u32; 3]) -> Result<Option<String>, Fault> {
    let row = status(connection, version).await?;
    let schemas = match (&*row.text(2), &*row.text(3)) {
        ("", "") => return Ok(None),
        ("", ignored) => ignored.to_owned(),
        (only, _) => format!("schemas other than {only}"),
    };
    Ok(Some(format!(
        "what changes in {schemas} after the backup: the source keeps that out of its binlog, so a restore lacks it"
    )))
}

async fn position(connection: &mut Connection, version: [u32; 3]) -> Result<BinlogPosition, Fault> {
    let gtids = match connection.flavor {
        Flavor::MariaDb => "@@gtid_binlog_pos",
        _ => "IF(@@gtid_mode = 'ON', @@global.gtid_executed, '')",
    };
    let place = status(connection, version).await?;
    let gtids = connection.row(format!("SELECT {gtids}")).await?.text(0).parse();
    let gtids = gtids.map_err(|_| Error::internal("the source's GTID set does not parse"))?;
    Ok(BinlogPosition { file: place.text(0).into(), offset: place.number(1).unwrap_or(0), gtids })
}
