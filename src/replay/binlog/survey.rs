//! Reads the log after a backup with no target at hand: whether it leads to the stop point, and what it needs of the backup.
//!
//! It is the planner's own scan and selection, on the backup's definitions in place of the target's catalogue.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::checks::not_exact;
use super::effects::StoredPrograms;
use super::selection::{self, OnTarget, Surroundings};
use super::skips::Skips;
use super::steps::{BinlogStep, Object};
use super::stop::remedy;
use super::{Replay, lack, origin, scan};
use crate::error::{Code, Error, Remedy, Result};
use crate::model::binlog::{Point, Query};
use crate::model::{TableName, Tso};
use crate::replay::ddl_step::DdlStep;
use crate::replay::preflight::triggers::renames;
use crate::sql::{self, Action, Clause};
use crate::target::Spelling;
use crate::target::objects::ForeignKey;

/// For these a server may flag a program's statement as one that depends on its session.
const FLAGGED_WORDS: [&str; 5] = ["connection_id", "temporary table", "drop", "delete", "replace table"];

/// What a backup defines, spelled as the target would.
#[derive(Default)]
pub struct Base {
    /// Views too.
    pub tables: BTreeSet<TableName>,
    pub keys: Vec<ForeignKey>,
    /// Each one's definition, and a trigger's name and table.
    pub programs: Vec<(Query, Option<[TableName; 2]>)>,
}

#[derive(Default)]
pub struct LogSurvey {
    pub origin: Point,
    pub stop: Point,
    pub bytes: u64,
    /// The backup's tables and views that are selected, or that selected ones depend on.
    pub needed: BTreeSet<TableName>,
    /// In lower case, the routines that statements call.
    pub routines: BTreeSet<TableName>,
    /// The selected tables and schemas that the log names, and the tables that its cascades may reach.
    pub touched: BTreeSet<TableName>,
    /// What there is of all those at the stop point.
    pub remaining: BTreeSet<TableName>,
    /// For each table that is gone by then, how to stop before that.
    pub dropped: BTreeMap<TableName, Remedy>,
    /// The statements on accounts: each one's number, and the users and hosts that it is about.
    pub accounts: Vec<(Tso, Vec<(String, String)>)>,
    pub has_events: bool,
    /// The schemas that the log drops, with all that a target has in them.
    pub dropped_schemas: BTreeSet<String>,
}

/// Blocks.
pub fn survey(replay: &Replay, base: &Base, spelling: Spelling) -> Result<LogSurvey> {
    let (job, mut bookmark) = (&replay.job, origin::find(replay, None)?);
    let skips = Skips::new(&job.options.skip_gtids, &[], Some(0), &*replay.binlog)?;
    let scan = || scan::scan(replay, &bookmark, &skips, 0, spelling);
    let mut scan = job.resources.measuring_if_refused("this stretch of the log", scan)?;
    let programs = base.programs.iter().map(|(query, trigger)| (query, trigger.as_ref().map(|[_, table]| table)));
    StoredPrograms::of(&base.tables, programs).trace(&mut scan.slices, &mut scan.lineage, |_| false);
    let triggers = base.programs.iter().filter_map(|(_, trigger)| trigger.clone()).map(|[name, table]| (name, table));
    let surroundings = Surroundings { tables: base.tables.clone(), keys: base.keys.clone() };
    let on_target =
        OnTarget { triggers: &triggers.collect(), marks: &HashMap::new(), surroundings: &surroundings, spelling };
    let mut findings = job.findings();
    selection::select(replay, &mut scan, &mut bookmark, on_target, &mut findings);
    lack::check(&scan.slices, "backup", &mut findings);

    let is_needed = |name: &&TableName| {
        job.filter.selects(name) || bookmark.followed.contains(name) || bookmark.brought_in.contains(name)
    };
    let needed: BTreeSet<TableName> = base.tables.iter().filter(is_needed).cloned().collect();
    let mut survey = LogSurvey {
        origin: bookmark.origin.clone(),
        stop: scan.stop.clone(),
        remaining: needed.clone(),
        needed,
        ..Default::default()
    };
    let is_thread_specific = |query: &Query| {
        let sql = query.sql.to_ascii_lowercase();
        FLAGGED_WORDS.iter().any(|word| memchr::memmem::find(&sql, word.as_bytes()).is_some())
    };
    let is_program = |step: &&BinlogStep| {
        matches!(step.object, Object::Trigger { .. } | Object::Program { .. })
            || matches!(step.action(), Some(Action::CreateView { .. }))
    };
    let mut definitions = base
        .programs
        .iter()
        .map(|(query, _)| query)
        .chain(scan.slices.iter().flat_map(|slice| &slice.steps).filter(is_program).map(|step| &step.query));
    let programs_may_explain = definitions.any(is_thread_specific);
    let unexplained = |transaction| lack::refusal(transaction, "a temporary table that was open", "backup");
    for slice in &scan.slices {
        survey.bytes += slice.bytes;
        for step in slice.steps.iter().filter(|step| step.runs()) {
            let unknown = if let Object::Unknown(why) = &step.object { Some(why) } else { None };
            if let Some(why) = step
                .query
                .obstacle
                .as_ref()
                .or(unknown.filter(|_| !job.options.replace_ddls.contains_key(&step.key.number)))
            {
                let cause = format!("{} cannot be replayed: {why}", step.describe());
                findings.refuse(step.with_remedies(Error::new(Code::LogUnsupported, cause, "Say what to do with it.")));
            }
            let scan::SessionUse { reason, lacks, .. } = &step.session_use;
            if *reason == scan::Reason::Unknown && lacks.is_empty() && !programs_may_explain {
                findings.refuse(unexplained(&step.transaction));
            }
            survey.follow(step, spelling);
        }
        for (reach, statements) in &slice.statements {
            if let Some(transaction) = &statements.unexplained
                && statements.lacks.is_empty()
                && statements.reason == scan::Reason::Unknown
                && !programs_may_explain
                && statements.effects.routines.is_empty()
            {
                findings.refuse(unexplained(transaction));
            }
            survey.routines.extend(statements.effects.routines.iter().cloned());
            let set_off = statements.effects.inexact.iter().map(|why| (&statements.first, why));
            for (transaction, why) in
                statements.inexact.iter().map(|(transaction, why)| (transaction, why)).chain(set_off)
            {
                findings.refuse(not_exact(transaction, reach, why));
            }
        }
        survey.touched.extend(slice.uses.iter().filter(|(_, usage)| usage.is_selected).map(|(name, _)| name.clone()));
    }
    let mut known = 0;
    while std::mem::replace(&mut known, survey.touched.len()) < survey.touched.len() {
        let reached =
            base.keys.iter().filter(|key| survey.touched.contains(&key.parent) && survey.needed.contains(&key.child));
        survey.touched.extend(Vec::from_iter(reached.map(|key| key.child.clone())));
    }
    findings.conclude().map(|()| survey)
}

impl LogSurvey {
    fn follow(&mut self, step: &BinlogStep, spelling: Spelling) {
        self.touched.extend(step.names.iter().cloned());
        let schemas = step.names.iter().filter(|_| step.dropped.is_some());
        self.dropped_schemas.extend(schemas.map(|name| name.schema.clone()));
        self.routines.extend(step.source.iter().flat_map(|(_, effects)| effects.routines.iter().cloned()));
        let gone = match (&step.object, step.action()) {
            (Object::Account(_), _) => return self.accounts.push((step.key.number, sql::accounts(&step.query))),
            (Object::Program { scheduled, schema }, _) => {
                self.touched.insert(spelling.of(&TableName::of_schema(schema)));
                return self.has_events |= scheduled;
            }
            _ if step.dropped.is_some() => self.remaining.iter().filter(|name| step.changes(name)).cloned().collect(),
            (_, Some(Action::DropTables(_) | Action::DropViews(_))) => step.names.clone(),
            (_, Some(Action::CreateTable { name, .. } | Action::CreateView { name, .. })) => {
                self.remaining.insert(spelling.of(name));
                Vec::new()
            }
            // MariaDB's CONVERT TABLE takes the other table away.
            (_, Some(Action::Alter { clauses, .. }))
                if step.query.sql.to_ascii_uppercase().windows(7).any(|word| word == b"CONVERT") =>
            {
                let others = clauses.iter().filter_map(|clause| {
                    if let Clause::Exchange { with } = clause { Some(spelling.of(with)) } else { None }
                });
                let (gone, made): (Vec<_>, Vec<_>) = others.partition(|other| self.remaining.contains(other));
                self.remaining.extend(made);
                gone
            }
            _ => Vec::new(),
        };
        for name in gone {
            self.remaining.remove(&name);
            let meaning = format!("To stop before {name} is dropped");
            self.dropped.insert(name, remedy(&meaning, "before", &step.transaction));
        }
        for (from, to) in step.action().map(renames).unwrap_or_default() {
            if self.remaining.remove(&spelling.of(from)) {
                self.touched.insert(spelling.of(to));
                self.remaining.insert(spelling.of(to));
            }
        }
    }
}
