//! A server hides what a user may not read. So only a user who may read everything can take a whole backup.

use crate::error::{Code, Error, Result};
use crate::model::Flavor;
use crate::target::Session;
use crate::target::literal::quoted;
use crate::target::objects::GlobalGrants;

const DOING: &str = "checking the source";

/// Also refuses a server whose position no log could continue.
pub async fn check_privileges(session: &mut Session) -> Result<GlobalGrants> {
    let unsupported = |cause: &str, next: &str| Err(Error::new(Code::SourceUnsupported, cause, next));
    if session.target.flavor == Flavor::TiDb {
        return unsupported("the source is TiDB, which has no binlog to continue a backup", "Back it up with BR.");
    }
    if session.row(DOING, "SELECT @@log_bin").await?.number(0) != Some(1) {
        return unsupported(
            "the source keeps no binlog, so nothing could continue its backup",
            "Start it with log_bin.",
        );
    }
    if session.target.flavor == Flavor::MariaDb
        && session.row(DOING, "SELECT @@log_slave_updates").await?.number(0) == Some(0)
        && session.row(DOING, "SHOW GLOBAL STATUS LIKE 'Slave_running'").await?.text(1) == "ON"
    {
        let cause =
            "the source is a replica that does not log what it applies, so its binlog does not tell where it stands";
        return unsupported(cause, "Start it with log_slave_updates, or back up its primary.");
    }
    let grants = GlobalGrants::read(session).await?;
    let needed: [&[&str]; 6] = [
        &["SELECT"],
        &["SHOW VIEW"],
        &["TRIGGER"],
        &["EVENT"],
        &["RELOAD", "FLUSH_TABLES", "LOCK TABLES"],
        &["REPLICATION CLIENT", "BINLOG MONITOR", "SUPER"],
    ];
    let missing = Vec::from_iter(needed.iter().filter(|any| !grants.has_any(any)).map(|any| any[0]));
    if !missing.is_empty() {
        return Err(denied(&missing.join(", "), "see all that the source holds, and its position", session));
    }
    if grants.is_partly_revoked() {
        let cause = "some schemas are withheld from the user by a partial revoke, so its backup would lack them";
        return Err(Error::new(Code::SourceDenied, cause, "Use an account without one."));
    }
    Ok(grants)
}

pub fn denied(privileges: &str, to_do: &str, session: &Session) -> Error {
    let user = quoted(&session.target.uri.login.user);
    let next = format!("Have an administrator run: GRANT {privileges} ON *.* TO {user}");
    Error::new(Code::SourceDenied, format!("the user lacks the privileges to {to_do}"), next)
}
