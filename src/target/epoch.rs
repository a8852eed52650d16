//! Tells whether a new connection has reached a server that still has all that the earlier ones committed.
//!
//! A restore usually runs without synced commits, so a restart loses the last of them, and a failover can lead to a
//! replica that lags. Either changes the server's epoch. A job never writes in two epochs: it begins again from the
//! ledger, which commits with the rows and so has lost exactly what they have.

use xxhash_rust::xxh3::xxh3_64;

use super::{Connection, Fault, Row, Session};
use crate::error::{Code, Error};
use crate::model::Flavor;

/// True if a crash of the server's machine loses no commit.
pub const SYNCS_COMMITS: &str = "(@@innodb_flush_log_at_trx_commit IN (1, 3) AND (NOT @@log_bin OR @@sync_binlog = 1))";
/// `UUID_SHORT` counts up from the second in which the server started. Unlike its uptime, that does not jitter.
const STARTED: &str = "(UUID_SHORT() >> 24 & 0xffffffff)";

/// Which server this is and, if it does not sync its commits, since when it has run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(pub u64);

/// When the server started. Any restart empties its MEMORY tables, and can lose the last writes to MyISAM ones.
pub async fn start_time(session: &mut Session) -> Result<u64, Error> {
    Ok(session.row("reading when the target started", format!("SELECT {STARTED}")).await?.number(0).unwrap_or_default())
}

pub fn went_back() -> Fault {
    Fault::Fatal(Error::new(
        Code::TargetRestarted,
        "the target has restarted or another server has taken its place, and it may have lost writes of this job",
        "Check that the sink URI leads to one server, then run the same job again.",
    ))
}

impl Epoch {
    pub fn query() -> String {
        let server = "@@hostname, @@port, @@datadir, @@global.server_id";
        format!("SELECT CONCAT_WS(' ', {server}, IF({SYNCS_COMMITS}, 0, {STARTED}))")
    }

    pub fn of(answer: &Row) -> Self {
        Self(xxh3_64(answer.bytes(0).unwrap_or_default()))
    }

    /// `None` for a cluster, where any node may answer and a commit is on several of them.
    pub async fn read(connection: &mut Connection, flavor: Flavor) -> Result<Option<Self>, Fault> {
        if flavor == Flavor::TiDb || connection.row("SHOW VARIABLES LIKE 'wsrep_on'").await?.text(1) == "ON" {
            return Ok(None);
        }
        // A server can crash and be back within the second of its start, which would pass for the same epoch.
        let next_second = format!("DO SLEEP(IF({STARTED} = UNIX_TIMESTAMP(), 1 - MICROSECOND(NOW(6)) / 1e6, 0))");
        Ok(Some(Self::of(&connection.row(format!("{next_second}; {}", Self::query())).await?)))
    }
}
