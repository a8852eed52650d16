//! Checks the target against the log before the first write, and a table again after each of its DDLs.

pub mod ddls;
pub mod fit;
pub mod rows;
pub mod server;
pub mod structure;
pub mod triggers;

use std::sync::{Arc, Mutex};

use futures_util::future::try_join_all;

use super::job::Findings;
use super::rows::unit::{Ready, Unit};
use crate::error::{Code, Error, Result};
use crate::model::overrides::Guard;
use crate::model::{Flavor, Layout, TableName};
use crate::sync::lock;
use crate::target::binding::Bound;
use crate::target::catalog::{Catalog, Table};
use crate::target::objects::unseen;
use crate::target::{Fault, Session};

/// Checks wait mostly for the network, so a few run at once.
const SESSIONS: usize = 4;
/// From here on, two more round trips for a schema cost less than probing each of its tables.
const MANY_TABLES: usize = 32;
const READ_ONLY: u16 = 1836;

/// Runs `check` on every item, over a few sessions. The first is the caller's own.
pub async fn across_sessions<I: Send, T: Send, F: Future<Output = Result<(Session, T)>> + Send>(
    session: &mut Session,
    items: impl ExactSizeIterator<Item = I> + Send,
    check: impl Fn(Session, I) -> F + Sync,
) -> Result<Vec<T>> {
    let target = session.target.clone();
    let own = std::mem::replace(session, target.session());
    let sessions = [own]
        .into_iter()
        .chain(std::iter::repeat_with(|| target.session()))
        .take(items.len().div_ceil(4).clamp(1, SESSIONS));
    let (items, check) = (&Mutex::new(items), &check);
    let work = |(number, mut session): (usize, Session)| async move {
        let mut results = Vec::new();
        // The others can do it all if the target has no room for this one.
        if number > 0 && session.connection().await.is_err() {
            return Ok((session, results));
        }
        loop {
            let Some(item) = lock(items).next() else { return Ok::<_, Error>((session, results)) };
            let (back, result) = check(session, item).await?;
            session = back;
            results.push(result);
        }
    };
    let mut all = Vec::new();
    for (mut used, results) in try_join_all(sessions.enumerate().map(work).collect::<Vec<_>>()).await?.into_iter().rev()
    {
        std::mem::swap(session, &mut used);
        used.close().await;
        all.extend(results);
    }
    Ok(all)
}

/// Pairs each unit with its table, and leaves out those whose table does not suit them.
pub fn bind(
    units: Vec<Unit>,
    catalog: &Catalog,
    layouts: &[Arc<Layout>],
    findings: &mut Findings<'_>,
) -> Vec<Arc<Ready>> {
    let mut ready = Vec::new();
    for unit in units {
        let Some(table) = catalog.table(unit.name()).filter(|table| !table.is_view) else {
            let cause = format!("the target has no table {}, or this user cannot see it", unit.name());
            let next = "Check that this is the right target.";
            findings.refuse(Error::new(Code::TargetMismatch, cause, next).with_remedy(unit.name().left_out()));
            continue;
        };
        let bound = Bound::new(table, &unit.segment.tally.layouts, layouts);
        if structure::check(&bound, findings) {
            if !unit.is_only_sampled {
                structure::check_engine(table, findings);
            }
            ready.push(Arc::new(Ready { unit, bound }));
        }
    }
    ready
}

/// Preparing a statement checks the privileges for it, and changes nothing.
///
/// Every column has to be readable, because the catalogue leaves out one that the user has no privilege on.
pub async fn check_privileges(written: &[&Table], session: &mut Session, findings: &mut Findings<'_>) -> Result<()> {
    if written.is_empty() {
        return Ok(());
    }
    let doing = "checking that this user can write";
    if let Err(fault) = session.try_rows(doing, "START TRANSACTION READ WRITE; ROLLBACK").await? {
        findings.refuse(fault.into_error(doing));
        return Ok(());
    }
    let flavor = session.target.flavor;
    let probes = |name: &TableName| {
        ["DELETE FROM {} WHERE 0", "INSERT INTO {} () VALUES ()", "SELECT * FROM {}"]
            .map(|sql| unseen::probe(flavor, &sql.replace("{}", &name.quoted())))
    };
    // A probe makes the server open its table. But MySQL and MariaDB say that a table is missing only to a user who
    // could write it, so that answer clears a whole schema. TiDB says so to a user with any privilege.
    let mut written: Vec<&TableName> = written.iter().map(|table| &table.name).collect();
    written.sort_unstable();
    let mut uncleared = Vec::new();
    for names in written.chunk_by(|a, b| a.schema == b.schema) {
        let mut cleared = names.len() >= MANY_TABLES && session.target.flavor != Flavor::TiDb;
        for probe in probes(&TableName::new(&names[0].schema, "redoubt_no_such_table")) {
            cleared = cleared && session.try_rows(doing, probe).await?.is_err_and(|fault| fault.is_absence());
        }
        uncleared.extend_from_slice(if cleared { &[] } else { names });
    }
    let probe = |name: &&TableName| probes(name).join("; ");
    for names in uncleared.chunks(200) {
        if session.try_rows(doing, names.iter().map(probe).collect::<Vec<_>>().join("; ")).await?.is_ok() {
            continue;
        }
        for name in names {
            // `server::check` says once that a TiDB is read-only.
            let is_own =
                |fault: &Fault| fault.is_denial() && !(flavor == Flavor::TiDb && fault.code() == Some(READ_ONLY));
            if let Some(fault) = session.try_rows(doing, probe(name)).await?.err().filter(is_own) {
                let next =
                    format!("Have an administrator grant SELECT, INSERT and DELETE on {} to this user.", name.quoted());
                findings.guard(
                    Guard::Privileges.everywhere(),
                    fault.into_error(format_args!("writing {name}")).with_next_step(next),
                );
            }
        }
    }
    Ok(())
}
