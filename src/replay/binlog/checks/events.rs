//! Judges the target's scheduled events. What they did on the source is in the log, so none may run during a recovery.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::error::{Code, Error, Result};
use crate::model::overrides::Guard;
use crate::model::{Flavor, TableName};
use crate::replay::binlog::Replay;
use crate::replay::binlog::schema_snapshot::SchemaSnapshot;
use crate::replay::binlog::slice::Slice;
use crate::replay::binlog::steps::Object;
use crate::replay::job::Findings;
use crate::target::Session;
use crate::target::literal::quoted;
use crate::target::objects::{self, unseen};

/// Whether the job has to turn the event scheduler off while it writes. `start` is the time of the backup, if no run
/// has written since it was restored.
pub async fn must_pause_events(
    replay: &Replay,
    slices: &[Slice],
    start: Option<Timestamp>,
    snapshot: &SchemaSnapshot,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<bool> {
    let Some(mut events) = objects::running_events(session).await?.filter(|_| !slices.is_empty()) else {
        return Ok(false);
    };
    events.retain(|(event, _)| replay.job.filter.selects(&TableName::of_schema(&event.schema)));
    if let Some((event, _)) =
        events.iter().find(|(_, last_run)| start.zip(*last_run).is_some_and(|(start, last_run)| last_run > start))
    {
        let cause = format!(
            "the scheduled event {event} has run on the target since the backup, so its tables may no longer be the backup's"
        );
        let next = "Run SET GLOBAL event_scheduler = OFF on the target, and restore the backup again.";
        findings.guard(Guard::ScheduledEvents.everywhere(), Error::new(Code::TargetMismatch, cause, next));
    }
    let mut steps = slices.iter().flat_map(|slice| &slice.steps).filter(|step| step.runs());
    let which = match events.first() {
        Some((event, _)) => event.to_string(),
        None if steps.any(|step| matches!(step.object, Object::Program { scheduled: true, .. })) => {
            "one that the log creates".to_owned()
        }
        None if sees_selected_events(replay, snapshot, session).await? => return Ok(false),
        None => match unseen::has_events(session).await? {
            Some(true) => "one that is shown only to a user with EVENT".to_owned(),
            Some(false) => return Ok(false),
            None => {
                let line =
                    "whether the target's event scheduler, which is on, has events; with EVENT this user can tell";
                replay.job.progress.not_checked(line.to_owned());
                return Ok(false);
            }
        },
    };
    // It is on, so this changes nothing.
    if session.try_rows("trying the event scheduler's switch", "SET GLOBAL event_scheduler = ON").await?.is_ok() {
        return Ok(true);
    }
    let cause = format!(
        "the target's event scheduler is on, and would run scheduled events such as {which} during the recovery"
    );
    let privilege = if session.target.flavor == Flavor::MySql { "SYSTEM_VARIABLES_ADMIN" } else { "SUPER" };
    let user = quoted(&session.target.uri.login.user);
    let next =
        format!("Have an administrator run SET GLOBAL event_scheduler = OFF, or GRANT {privilege} ON *.* TO {user}.");
    findings.guard(Guard::ScheduledEvents.everywhere(), Error::new(Code::TargetMismatch, cause, next));
    Ok(false)
}

async fn sees_selected_events(replay: &Replay, snapshot: &SchemaSnapshot, session: &mut Session) -> Result<bool> {
    if unseen::sees_all_events(session, None).await? {
        return Ok(true);
    }
    if !replay.job.options.is_filtered() {
        return Ok(false);
    }
    for schema in snapshot.names.iter().map(|name| name.schema.as_str()).collect::<BTreeSet<_>>() {
        if !unseen::sees_all_events(session, Some(schema)).await? {
            return Ok(false);
        }
    }
    Ok(true)
}
