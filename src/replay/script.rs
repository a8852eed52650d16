//! The text that each step sends to this target, and the session that it needs.

use std::collections::HashSet;

use jiff::Timestamp;
use jiff::tz::Offset;

use super::plan::{Plan, Step, Treatment};
use crate::ddl::{self, Action, Clause, Dialect, Flavor};
use crate::error::Result;
use crate::target::zone::{self, Zone};
use crate::target::{Session, catalog};

#[derive(Clone, Debug, Default)]
pub struct Script {
    /// `None` if there is nothing to run.
    pub sql: Option<Vec<u8>>,
    /// Each change made to the logged text.
    pub notes: Vec<String>,
}

/// One for each step of the plan.
pub async fn scripts(plan: &Plan, session: &mut Session) -> Result<Vec<Script>> {
    let dialect = Dialect { flavor: session.target.flavor, vectors_as_text: session.target.uri.has_vector_type };
    // A live changefeed runs CREATE DATABASE as it was typed. Where that named no collation, the target's schema has
    // the target's default, and a new table must not inherit it.
    let mut by_default = HashSet::new();
    if dialect.flavor != Flavor::TiDb
        && plan.steps.iter().any(|step| matches!(step.statement.action, Action::CreateTable { .. }))
    {
        by_default = catalog::schemas_by_default(session).await?;
    }
    let mut script = |step: &Step| {
        let rewritten = match (&step.treatment, &step.statement.action) {
            (Treatment::Skip | Treatment::Filter(_), _) => return Script::default(),
            (Treatment::Replace, _) => return Script { sql: Some(step.statement.sql.clone()), notes: Vec::new() },
            (_, Action::CreateTable { name, .. }) if by_default.contains(&name.schema) => {
                ddl::rewrite(&step.statement.with_tidb_charset(), dialect)
            }
            (_, action) => {
                if let Action::CreateSchema { name, .. } | Action::AlterSchema(name) = action {
                    by_default.remove(name);
                }
                ddl::rewrite(&step.statement, dialect)
            }
        };
        Script { sql: rewritten.sql, notes: rewritten.notes }
    };
    Ok(plan.steps.iter().map(&mut script).collect())
}

/// The columns that give existing rows the time at which the step runs.
fn clock_columns(step: &Step) -> impl Iterator<Item = &str> {
    step.clauses().iter().filter_map(|clause| match clause {
        Clause::AddColumn { name, clock_default: true } => Some(name.as_str()),
        _ => None,
    })
}

/// A column whose value in existing rows the log does not hold.
pub fn guessed_column(step: &Step) -> Option<&str> {
    clock_columns(step).next().filter(|_| logged_clock(step, Offset::UTC).is_none())
}

/// The instant that the source gave to existing rows, if the log holds it.
fn logged_clock(step: &Step, offset: Offset) -> Option<Timestamp> {
    let is_clock = |name: &str| clock_columns(step).any(|column| column.to_lowercase() == name.to_lowercase());
    let filled =
        step.filled_columns.iter().filter(|column| is_clock(&column.name)).max_by_key(|column| column.value.len())?;
    if filled.in_utc { Offset::UTC } else { offset }.to_timestamp(filled.value.parse().ok()?).ok()
}

/// Assignments that put a session in the source's zone and, where it matters, at the source's time. Without a logged
/// time, the DDL's commit is the nearest that is known.
pub fn settings(step: &Step, zone: &Zone) -> String {
    let offset = zone.offset_at(step.commit.time());
    let clock = logged_clock(step, offset).or(clock_columns(step).next().map(|_| step.commit.time()));
    let clock = clock.map_or("DEFAULT".to_owned(), |time| {
        // The server reads the number as a double and cuts it, so it is aimed at the middle of the microsecond.
        format!("{}.{:06}4", time.as_second(), time.subsec_microsecond())
    });
    format!("time_zone = '{}', timestamp = {clock}", zone::offset_text(offset.seconds().into()))
}
