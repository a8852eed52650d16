//! Checks the settings of the target as a whole, and the user's global privileges, where no harmless statement fails for them.

use std::collections::HashMap;

use crate::error::{Code, Error, Result};
use crate::model::Flavor;
use crate::model::overrides::Guard;
use crate::replay::job::Findings;
use crate::target::Session;
use crate::target::literal::quoted;
use crate::target::objects::GlobalGrants;

const DOING: &str = "reading the target's settings";
const SETTINGS: &str = "SHOW VARIABLES WHERE Variable_name IN ('pxc_strict_mode', 'tidb_restricted_read_only', \
                        'tidb_super_read_only', 'sql_generate_invisible_primary_key')";
/// SUPER does not include it.
const STANDBY_WRITER: &str = "RESTRICTED_REPLICA_WRITER_ADMIN";
const FOR_ANY_DEFINER: [&str; 4] = ["SUPER", "SET USER", "SET_USER_ID", "SET_ANY_DEFINER"];

fn grant(privilege: &str, session: &Session) -> String {
    format!("Have an administrator run: GRANT {privilege} ON *.* TO {}", quoted(&session.target.uri.login.user))
}

/// For a job that is going to write.
pub async fn check(creates_tables: bool, session: &mut Session, findings: &mut Findings<'_>) -> Result<()> {
    let rows = session.rows(DOING, SETTINGS).await?;
    let settings: HashMap<_, _> = rows.iter().map(|row| (row.text(0), row.text(1))).collect();
    let is = |name: &str, value: &str| settings.get(name).is_some_and(|found| found == value);
    if is("pxc_strict_mode", "ENFORCING") {
        let cause = "the target is a Percona XtraDB Cluster whose strict mode forbids the named locks that keep a second writer out";
        let next =
            "Point the sink URI at one node, and run SET GLOBAL pxc_strict_mode = MASTER there for the recovery.";
        findings.refuse(Error::new(Code::TargetDenied, cause, next));
    }
    // A session's set-up turns it off if the user may.
    if creates_tables && is("sql_generate_invisible_primary_key", "ON") {
        let cause =
            "the target has sql_generate_invisible_primary_key on, and would add a column to a new table without a key";
        findings.guard(
            Guard::Privileges.everywhere(),
            Error::new(Code::TargetDenied, cause, grant("SESSION_VARIABLES_ADMIN", session)),
        );
    }
    if session.target.flavor != Flavor::TiDb {
        return Ok(());
    }
    let grants = GlobalGrants::read(session).await?;
    let read_only = ["tidb_restricted_read_only", "tidb_super_read_only"].into_iter().find(|name| is(name, "ON"));
    if let Some(name) = read_only.filter(|_| !grants.names(STANDBY_WRITER)) {
        let cause = format!("the target is read-only, since {name} is on");
        let next =
            format!("{}. Read-only mode forbids that too, so turn it off meanwhile.", grant(STANDBY_WRITER, session));
        findings.refuse(Error::new(Code::TargetDenied, cause, next));
    }
    if findings.job.options.syncpoint && !grants.has_any(&["SUPER", "SYSTEM_VARIABLES_ADMIN"]) {
        let cause = "a syncpoint sets tidb_external_ts, which this user may not";
        findings.guard(
            Guard::Privileges.everywhere(),
            Error::new(Code::TargetDenied, cause, grant("SYSTEM_VARIABLES_ADMIN", session)),
        );
    }
    Ok(())
}

/// `definers` are the accounts, as `user@host`, that new views and programs are to belong to, each with its DDL.
pub async fn check_definers(
    definers: &[(String, String)],
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    if definers.is_empty() {
        return Ok(());
    }
    let own = session.row(DOING, "SELECT CURRENT_USER()").await?;
    let Some((account, ddl)) = definers.iter().find(|(account, _)| *account != own.text(0)) else { return Ok(()) };
    if !GlobalGrants::read(session).await?.has_any(&FOR_ANY_DEFINER) {
        let privilege = match (session.target.flavor, session.target.version) {
            (Flavor::MariaDb, _) => "SET USER",
            (Flavor::MySql, version) if version >= [8, 2, 0] => "SET_ANY_DEFINER, ALLOW_NONEXISTENT_DEFINER",
            (Flavor::MySql, [8, ..]) => "SET_USER_ID",
            _ => "SUPER",
        };
        let cause = format!("{ddl} has the DEFINER {account}, and this user may not create objects for another");
        let next = format!("{}. Or recover as that account.", grant(privilege, session));
        findings.guard(Guard::Privileges.everywhere(), Error::new(Code::TargetDenied, cause, next));
    }
    Ok(())
}
