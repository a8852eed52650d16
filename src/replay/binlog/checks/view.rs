//! Judges one slice's rows and statements by what is known of the target at that point of the log.

use super::traits::Forecast;
use crate::error::{Code, Error, Remedy};
use crate::filter::{IgnoredEvents, is_system_schema};
use crate::model::TableName;
use crate::model::binlog::Transaction;
use crate::model::overrides::Guard;
use crate::replay::binlog::Replay;
use crate::replay::binlog::effects::Effects;
use crate::replay::binlog::schema_snapshot::{SchemaSnapshot, TablesWithTriggers};
use crate::replay::binlog::slice::{Slice, Statements, Usage};
use crate::replay::binlog::statement::Reach;
use crate::replay::binlog::stop::{describe, with_transaction_remedies};
use crate::replay::binlog::write_mode::{Means, WriteModes, has_gaps, takes_events};
use crate::replay::job::{Findings, stale};
use crate::sql::Verbs;
use crate::target::Target;
use crate::target::applier::statement_length;

const TABLES_NAMED: usize = 3;

pub struct View<'a> {
    pub replay: &'a Replay,
    pub target: &'a Target,
    pub snapshot: &'a SchemaSnapshot,
    /// Whether a table is then as it is now.
    pub is_current: &'a (dyn Fn(&TableName) -> bool + Sync),
    pub forecast: &'a Forecast<'a>,
    pub with_triggers: &'a TablesWithTriggers<'a>,
}

impl View<'_> {
    pub fn check(&self, slice: &Slice, modes: &WriteModes, findings: &mut Findings<'_>) {
        for (child, parent) in modes.orphans.iter().filter(|(child, _)| (self.is_current)(child)) {
            let cause = format!(
                "{child} depends through a foreign key on {parent}, which is not being recovered, and the log does not hold what that did to it"
            );
            let next = format!("Restore {parent} too, and select it.");
            findings.guard(
                Guard::ChainBreak.of(child),
                Error::new(Code::LogUnsupported, cause, next)
                    .with_remedy(Remedy::adding_rule(format!("To select {parent}"), &parent.quoted())),
            );
        }
        let cascading = modes.in_order.iter().filter(|(_, mode)| mode.cascades != Verbs::default());
        for (name, _) in cascading {
            let lack = match &self.snapshot.child_with_idle_key {
                _ if !self.target.runs_cascades => "has foreign keys off".to_owned(),
                Some(child) => format!("made the foreign key of {child} while they were off, and never runs it"),
                None => break,
            };
            let cause = format!("the log leaves the cascades of {name} to the target, which {lack}");
            let next =
                "Use TiDB v6.6 or later, turn tidb_enable_foreign_key on, and only then create the foreign keys.";
            findings.refuse(Error::new(Code::TargetMismatch, cause, next));
        }
        for (name, usage) in slice.uses.iter().filter(|(_, usage)| usage.is_selected && usage.is_tainted) {
            check_tainted(name, usage, findings);
        }
        for (name, usage) in slice.written().filter(|(_, usage)| !usage.shapes.is_empty()) {
            self.check_means(name, usage, modes, findings);
        }
        for (reach, statements) in &slice.statements {
            self.check_statements(slice, reach, statements, findings);
        }
    }

    pub fn takes_events(&self, name: &TableName, usage: &Usage) -> bool {
        let table = self.snapshot.catalog.table(name).filter(|_| (self.is_current)(name));
        takes_events(name, usage, table.map(|table| &**table), self.snapshot, &self.replay.job)
    }

    /// What to do so that the table's row events can go as they are.
    pub fn events_advice(&self, name: &TableName, usage: &Usage) -> String {
        match self.snapshot.applier {
            None => self.snapshot.applier_advice.clone(),
            Some(_) if usage.is_tainted || has_gaps(&self.replay.job, name, false) => {
                "Leave none of its changes out.".to_owned()
            }
            Some(_) => "Make the table like the source's.".to_owned(),
        }
    }

    /// Refuses rows that only row events can write exactly, where those cannot be used.
    fn check_means(&self, name: &TableName, usage: &Usage, modes: &WriteModes, findings: &mut Findings<'_>) {
        if self.takes_events(name, usage) {
            let length = statement_length(usage.largest_event) as u64;
            if length > self.target.max_packet
                && (modes.means(name) == Means::OnlyEvents || self.with_triggers.contains(name))
            {
                let cause = format!("a row event of {name} is larger than the target's max_allowed_packet");
                findings.refuse(Error::new(
                    Code::ValueDoesNotFit,
                    cause,
                    format!("Raise that to {} or more.", 2 * length),
                ));
            }
            return;
        }
        let traits = self.forecast.of(name);
        let why = match () {
            _ if traits.is_versioned => "is system-versioned, and SQL cannot write its history",
            _ if traits.stores_by_session => {
                "has a stored generated column, whose values SQL would work out with other settings than the source's"
            }
            _ if usage.is_written_by_statement && self.with_triggers.contains(name) => {
                "has triggers, which have to fire for its statements and not for its row events"
            }
            _ => return,
        };
        findings.refuse(Error::new(Code::LogUnsupported, format!("{name} {why}"), self.events_advice(name, usage)));
    }

    fn check_statements(&self, slice: &Slice, reach: &Reach, statements: &Statements, findings: &mut Findings<'_>) {
        if let Some((transaction, name)) = &statements.stranded {
            let cause =
                format!("{} needs the temporary table {name}, which went with an earlier run", describe(transaction));
            findings.refuse(stale(cause).with_next_step("Restore the backup again, and recover in one run."));
        }
        let unselected = reach.writes.iter().find(|name| !slice.uses[name].is_selected);
        let doubt = unselected
            .map(|name| format!("it writes {name}, which is never selected"))
            .or_else(|| self.doubt(reach, &statements.effects))
            .or_else(|| self.doubt_of_undone_copy(slice, reach));
        let doubted = doubt.map(|why| (statements.first.clone(), why)).filter(|_| statements.inexact.is_empty());
        for (transaction, why) in statements.inexact.iter().chain(&doubted) {
            findings.refuse(not_exact(transaction, reach, why));
        }
    }

    /// Why a statement might not do on the target what it did on the source, though its own text is safe.
    pub fn doubt(&self, reach: &Reach, effects: &Effects) -> Option<String> {
        let job = &self.replay.job;
        if self.target.flavor != self.replay.binlog.flavor() {
            return Some("the target is another kind of server".to_owned());
        }
        if let Some(program) = effects.hidden.as_ref().filter(|_| job.options.is_filtered()) {
            return Some(format!(
                "it sets off {program}, whose text this user cannot read, so the filter may leave out a table that it needs"
            ));
        }
        let written = || reach.writes.iter().chain(&effects.writes);
        let inserted = reach.writes.iter().filter(|_| reach.verbs.inserts).chain(&effects.inserts);
        let first = |names: &mut dyn Iterator<Item = &TableName>, holds: &dyn Fn(&TableName) -> bool, why: &str| {
            names.filter(|name| holds(name)).map(|name| why.replace("{}", &name.to_string())).next()
        };
        (effects.inexact.clone())
            .or_else(|| reach.names().find_map(|name| self.doubt_of_table(name)))
            .or_else(|| {
                first(
                    &mut written(),
                    &|name| job.filter.ignored_events(name) != IgnoredEvents::default(),
                    "an event filter applies to {}",
                )
            })
            .or_else(|| {
                first(
                    &mut { inserted },
                    &|name| self.forecast.of(name).has_random_default,
                    "a default of {} would have another value now",
                )
            })
            .or_else(|| {
                first(
                    &mut effects.inserts.iter(),
                    &|name| self.forecast.of(name).has_counter,
                    "a trigger or a routine inserts into {}, and the log lacks the ids of those rows",
                )
            })
            .or_else(|| self.doubt_of_undone(reach, effects))
    }

    fn doubt_of_table(&self, name: &TableName) -> Option<String> {
        if !is_system_schema(&name.schema) {
            let is_absent = (self.is_current)(name) && !self.snapshot.catalog.has(name);
            return is_absent
                .then(|| format!("the target has no table {name}, or it was a temporary one from before the start"));
        }
        if !name.schema.eq_ignore_ascii_case("mysql") || name.table.ends_with("_log") {
            return Some(format!("it reads {name}, which describes the server that runs it"));
        }
        // Table checksum tools do this, and what they store is meant to differ from server to server.
        self.replay
            .job
            .progress
            .not_checked("what statements have read in the schema mysql, which is the target's own".to_owned());
        None
    }

    /// A temporary table may keep what it got from rows that the rollback then removed, and that are never written.
    fn doubt_of_undone_copy(&self, slice: &Slice, reach: &Reach) -> Option<String> {
        if !reach.is_undone || reach.temporary_writes.is_empty() {
            return None;
        }
        let undone = slice.statements.iter().filter(|(other, _)| other.is_undone);
        let mut removed = undone.flat_map(|(other, statements)| other.writes.iter().chain(&statements.effects.writes));
        let name = removed.find(|name| reach.reads.contains(name) && !self.forecast.of(name).cannot_roll_back)?;
        Some(format!("it copies rows of {name} that were rolled back into a temporary table"))
    }

    /// One that the rollback has undone whole is left out, and one that it has not touched is run.
    fn doubt_of_undone(&self, reach: &Reach, effects: &Effects) -> Option<String> {
        let stays = |name: &TableName| self.forecast.of(name).cannot_roll_back;
        let is_split = reach.is_undone
            && reach.writes.iter().chain(&effects.writes).any(stays)
            && !reach.names().chain(effects.names()).all(stays);
        is_split.then(|| "it was rolled back, which left only some of its work in place".to_owned())
    }
}

fn check_tainted(name: &TableName, usage: &Usage, findings: &mut Findings<'_>) {
    if usage.is_partial || usage.is_in_statement {
        let cause = format!(
            "a skipped transaction touched {name}, and its later changes are logged without the old rows, so there is no telling which depend on it"
        );
        let next = "Stop before the skipped transaction, or accept that.";
        findings.guard(Guard::DependentChanges.of(name), Error::new(Code::NeedsInput, cause, next));
    } else if has_gaps(findings.job, name, true) {
        findings.job.progress.overridden(format!(
            "{}: changes after a skipped transaction set only the columns that they changed",
            Guard::DependentChanges.of(name)
        ));
    }
}

pub fn not_exact(transaction: &Transaction, reach: &Reach, why: &str) -> Error {
    let names = reach.writes.iter().chain(&reach.temporary_writes).take(TABLES_NAMED).map(TableName::to_string);
    let tables =
        Some(Vec::from_iter(names).join(", ")).filter(|names| !names.is_empty()).map(|names| format!(" of {names}"));
    let cause = format!(
        "{} has a change{} in statement format that cannot be replayed exactly: {why}",
        describe(transaction),
        tables.unwrap_or_default()
    );
    with_transaction_remedies(Error::new(Code::LogUnsupported, cause, "Say what to do with it."), transaction)
}
