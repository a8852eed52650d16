//! Puts restored tables beside the live ones.
//!
//! They are loaded and replayed in schemas of their own, with all that they depend on. The selected ones are then moved,
//! and the rest is dropped. They go without triggers, which would keep them from being renamed, and without foreign keys
//! to live tables, which would let the two change each other.

use std::collections::BTreeSet;

use super::define::prepared;
use super::plan::{Continuation, prefix_of};
use super::{Restore, failed};
use crate::error::{Code, Error, Result};
use crate::filter::is_system_schema;
use crate::ledger::fence::DDL_SLOT;
use crate::ledger::flush::flush;
use crate::ledger::once;
use crate::ledger::restore::{self, Record, Stage};
use crate::model::options::Options;
use crate::model::snapshot::TargetState;
use crate::model::{Position, TableName, quote};
use crate::redact;
use crate::replay::job::Findings;
use crate::replay::run::{Ending, Run};
use crate::sql::{ShownKey, ShownTable};
use crate::target::literal::quoted;
use crate::target::{Connection, Fault, Session, catalog};

const DOING: &str = "moving the restored tables";
const LONGEST_NAME: usize = 64;

pub fn asked(options: &Options) -> [Option<Position>; 2] {
    [options.until.clone(), options.before.clone()]
}

fn as_logged(name: &TableName, prefix: &str) -> TableName {
    TableName::new(name.schema.strip_prefix(prefix).unwrap_or(&name.schema), &name.table)
}

pub fn check(restore: &Restore<'_>, continuation: &Continuation, findings: &mut Findings<'_>) {
    let (job, survey, prefix) = (findings.job, &continuation.survey, continuation.prefix.text());
    let selected = Vec::from_iter(survey.remaining.iter().filter(|name| job.filter.selects(name)));
    if let Some((name, remedy)) = survey
        .dropped
        .iter()
        .find(|(name, _)| job.options.is_filtered() && selected.is_empty() && job.filter.selects(name))
    {
        let (name, mut remedy) = (as_logged(name, prefix), remedy.clone());
        remedy.meaning = format!("To stop before {name} is dropped");
        let cause = format!("{name} has been dropped by the stop point, and the filter selects nothing that is left");
        findings.refuse(Error::new(Code::NeedsInput, cause, "Choose an earlier point.").with_remedy(remedy));
    }
    let Some(into) = &job.options.into else { return };
    let is_gone = |name: &&TableName| !survey.remaining.contains(name) && !survey.dropped.contains_key(name);
    for name in survey.needed.iter().filter(|name| job.filter.selects(name)).filter(is_gone) {
        let cause = format!("{} has been renamed by the stop point", as_logged(name, prefix));
        if selected.is_empty() {
            let next = "Select its later name, or choose an earlier point.";
            findings.refuse(
                Error::invalid("filter", format!("{cause}, and nothing else is selected")).with_next_step(next),
            );
        } else {
            job.progress.warn(format!("{cause}, and is put into {into} only if the filter selects its later name"));
        }
    }
    let mut refuse =
        |cause: String| findings.refuse(Error::invalid("into", cause).with_next_step("Name another schema."));
    if is_system_schema(into) {
        refuse(format!("{into} is a schema of the server's own"));
    }
    if let Some(name) =
        survey.needed.iter().chain(&survey.touched).find(|name| name.schema.chars().count() > LONGEST_NAME)
    {
        refuse(format!("it is too long to be put before the name of the schema {}", as_logged(name, prefix).schema));
    }
    let ours =
        restore.found.earlier.iter().flat_map(|record| &record.made).map(|name| &name.schema).collect::<BTreeSet<_>>();
    if let Some(name) =
        restore.found.names.iter().find(|name| name.schema.starts_with(prefix) && !ours.contains(&name.schema))
    {
        refuse(format!(
            "the restore works in schemas whose names begin with {prefix}, and the target has {}",
            name.schema
        ));
    }
    let mut taken = BTreeSet::new();
    for name in selected {
        let is_there = |own: &TableName| own.schema.eq_ignore_ascii_case(into) && own.table == name.table;
        if !taken.insert(&name.table) {
            refuse(format!("the filter selects tables named {} in several schemas", name.table));
        } else if restore.found.names.iter().any(is_there) {
            refuse(format!("the target already has {into}.{}", name.table));
        }
    }
}

/// Notes what is to be moved, and what that takes away from it.
pub async fn prepare(
    restore: &Restore<'_>,
    record: Record,
    continuation: &Continuation,
    session: &mut Session,
) -> Result<Record> {
    let (job, prefix) = (&restore.job, continuation.prefix.text());
    let into = job.options.into.clone().unwrap_or_default();
    let list = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES WHERE TABLE_TYPE != 'VIEW' AND LOCATE({}, TABLE_SCHEMA) = 1 ORDER BY 1, 2",
        quoted(prefix)
    );
    let tables = session.rows(DOING, list).await?;
    let tables = Vec::from_iter(
        tables.iter().map(|row| TableName::new(row.text(0), row.text(1))).filter(|name| job.filter.selects(name)),
    );
    let (mut renames, mut additions) = (Vec::new(), Vec::new());
    for table in &tables {
        let live = as_logged(table, prefix);
        renames.push(format!("{} TO {}", TableName::new(&into, &table.table).quoted(), live.quoted()));
        let (table, tables) = (table.clone(), tables.clone());
        let ties = session.attempt(DOING, |connection| {
            let (table, tables) = (table.clone(), tables.clone());
            Box::pin(async move { Ties::read(&table, &tables, connection).await })
        });
        let ties = ties.await?;
        let unprefixed = |sql: &[u8]| String::from_utf8_lossy(sql).replace(prefix, "");
        additions.extend(
            ties.keys.iter().map(|key| format!("ALTER TABLE {} ADD {};", live.quoted(), unprefixed(&key.clause))),
        );
        for (_, sql_mode, create) in &ties.triggers {
            additions.push(format!("USE {}; SET sql_mode = {};", quote(&live.schema), quoted(sql_mode)));
            additions.extend([
                "DELIMITER ;;".to_owned(),
                format!("{};;", unprefixed(create)),
                "DELIMITER ;".to_owned(),
            ]);
        }
    }
    let mut follow_up = vec![
        "-- To put the tables in the place of ones that are gone:".to_owned(),
        format!("RENAME TABLE {};", renames.join(", ")),
    ];
    if !additions.is_empty() {
        follow_up.push(
            "-- The copies lack their triggers, and their foreign keys to other tables. After the rename:".to_owned(),
        );
        follow_up.extend(additions);
    }
    let moves = Vec::from_iter(tables.into_iter().map(|table| [table.clone(), TableName::new(&into, table.table)]));
    let (mut made, reached) = (record.made.clone(), Some(continuation.survey.stop.clone()));
    made.extend(moves.iter().map(|[_, to]| session.target.spelling.of(to)));
    Ok(Record { stage: Stage::Moving, made, moves, asked: asked(&job.options), reached, follow_up, ..record })
}

/// What ties a table to others than those that move with it.
struct Ties {
    keys: Vec<ShownKey>,
    /// Each one's name, mode and definition.
    triggers: Vec<(String, String, Vec<u8>)>,
}

impl Ties {
    async fn read(table: &TableName, moving: &[TableName], connection: &mut Connection) -> Result<Self, Fault> {
        let shown = connection.row(format!("SHOW CREATE TABLE {}", table.quoted())).await?;
        let shown = ShownTable::parse(shown.bytes(1).unwrap_or_default(), &table.schema);
        let keys = shown
            .iter()
            .flat_map(ShownTable::foreign_keys)
            .filter(|key| !moving.contains(&key.parent))
            .cloned()
            .collect();
        let list = format!(
            "SELECT TRIGGER_NAME FROM information_schema.TRIGGERS WHERE EVENT_OBJECT_SCHEMA = {} AND EVENT_OBJECT_TABLE = {} ORDER BY ACTION_ORDER",
            quoted(&table.schema),
            quoted(&table.table)
        );
        let mut triggers = Vec::new();
        for row in connection.rows(list).await? {
            let name = TableName::new(&table.schema, row.text(0)).quoted();
            let shown = connection.row(format!("SHOW CREATE TRIGGER {name}")).await?;
            triggers.push((name, shown.text(1).into(), shown.bytes(2).unwrap_or_default().to_vec()));
        }
        Ok(Self { keys, triggers })
    }
}

pub async fn finish(restore: &Restore<'_>, mut record: Record, session: &mut Session) -> Result<Ending> {
    let (job, run) = (&restore.job, Run::new(restore.job.clone(), session.target.clone()));
    if restore.found.resumed().is_some_and(|earlier| earlier.stage == Stage::Moved) {
        let missing =
            record.moves.iter().find(|[_, to]| !restore.found.names.contains(&session.target.spelling.of(to)));
        if let Some([_, name]) = missing {
            let cause =
                format!("the target has some tables of an earlier restore into that schema, and no longer {name}");
            return Err(Error::invalid("into", cause).with_next_step("Name another schema, or drop the rest."));
        }
        job.progress.warn("an earlier run has finished this restore, and this one has written nothing".to_owned());
        job.progress.not_checked("that nobody has changed the tables since".to_owned());
    } else if run.supervise(claim_and_move(restore, &run, &mut record, session)).await? == Ending::Overtaken {
        return Ok(Ending::Overtaken);
    }
    // A trigger's literals can be secrets, and a daemon stores its reports.
    for line in record
        .follow_up
        .iter_mut()
        .filter(|line| !job.options.show_rows && line.ends_with(";;") && !line.starts_with("DELIMITER"))
    {
        let shown = redact::sql(line.as_bytes(), usize::MAX);
        if shown.contains("***") {
            *line = format!(
                "-- Run the restore again with show_rows for this trigger's literals: {}",
                shown.replace(char::is_control, " ")
            );
        }
    }
    job.progress.edit(|report| {
        (report.target_state, report.follow_up) = (TargetState::Consistent, record.follow_up);
        let stretch = report.binlog.get_or_insert_default();
        (stretch.stop, stretch.reached) = (record.reached.clone(), record.reached);
    });
    Ok(Ending::Finished)
}

/// Every step is safe to repeat.
async fn claim_and_move(
    restore: &Restore<'_>,
    run: &Run,
    record: &mut Record,
    session: &mut Session,
) -> Result<Ending> {
    let job = &restore.job;
    let names = [TableName::of_schema(&job.log)].into();
    let Some(mut heartbeat) =
        restore.claim(run, names, restore::forget(&restore.bookmark).into(), record, session).await?
    else {
        return Ok(Ending::Overtaken);
    };
    let writing = async {
        flush(session, true).await?;
        let (present, mut slot) = (catalog::names(session).await?, run.fence.slot(DDL_SLOT));
        let connection = prepared(&mut slot).await?;
        relocate(record, &present, &prefix_of(&job.options), connection).await.map_err(|fault| failed(fault, DOING))?;
        record.stage = Stage::Moved;
        once::record(&mut slot, &record.statement(&job.log)?).await?;
        slot.close().await;
        Ok(())
    };
    heartbeat.during(writing).await?;
    heartbeat.finish(session).await?;
    flush(session, true).await.map(|()| Ending::Finished)
}

async fn relocate(
    record: &Record,
    present: &[TableName],
    prefix: &str,
    connection: &mut Connection,
) -> Result<(), Fault> {
    let moving = Vec::from_iter(record.moves.iter().map(|[from, _]| from.clone()));
    let left = Vec::from_iter(record.moves.iter().filter(|[from, _]| present.contains(from)));
    for [table, _] in &left {
        let Ties { keys, triggers } = Ties::read(table, &moving, connection).await?;
        let keys =
            keys.iter().map(|key| format!("ALTER TABLE {} DROP FOREIGN KEY {}", table.quoted(), quote(&key.name)));
        for sql in Vec::from_iter(keys.chain(triggers.iter().map(|(name, ..)| format!("DROP TRIGGER {name}")))) {
            connection.execute_without_timeout(sql.as_bytes()).await?;
        }
    }
    if let Some([_, first]) = left.first() {
        connection.execute(format!("CREATE DATABASE IF NOT EXISTS {}", quote(&first.schema))).await?;
        let pairs = Vec::from_iter(left.iter().map(|[from, to]| format!("{} TO {}", from.quoted(), to.quoted())));
        connection.execute_without_timeout(format!("RENAME TABLE {}", pairs.join(", ")).as_bytes()).await?;
    }
    for schema in record.made.iter().filter(|name| name.is_schema() && name.schema.starts_with(prefix)) {
        connection.execute_without_timeout(format!("DROP DATABASE IF EXISTS {}", schema.quoted()).as_bytes()).await?;
    }
    Ok(())
}
