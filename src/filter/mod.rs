//! Decides which tables, row changes and DDLs of a log are replayed, by TiCDC's rules.
//!
//! A DDL that would bring rows of a table that is left out into one that is selected is refused, since those rows
//! were never recovered.

mod changefeed;
mod event;
mod rule;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use changefeed::Changefeed;
use event::EventRule;
use rule::{Compiler, Rules};

use crate::error::{Error, Result};
use crate::model::TableName;
use crate::sql::{Action, Clause, Statement, narrowed, tidb_type};

/// Never replayed, whatever the rules say: the servers' own schemas, their tools', and ours.
const SYSTEM_SCHEMAS: [&str; 11] = [
    "dm_heartbeat",
    "information_schema",
    "inspection_schema",
    "lightning_task_info",
    "metrics_schema",
    "mysql",
    "performance_schema",
    "redoubt",
    "sys",
    "tidb_cdc",
    "workload_schema",
];

/// Only a rule for a whole schema selects a table of this name.
const ANY_TABLE: &str = "\u{1}";

#[derive(Clone, Debug)]
pub struct Filter {
    /// The request's rules and the changefeed's. A table must pass both.
    rules: Vec<Rules>,
    events: Vec<EventRule>,
    ignored_start_ts: BTreeSet<u64>,
    digest: u64,
    table_rules_digest: u64,
    /// The rules are about schemas without it, and no schema that lacks it is selected.
    prefix: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IgnoredEvents {
    pub insert: bool,
    pub update: bool,
    pub delete: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Keep,
    /// Only these pairs of a rename are replayed.
    KeepPairs(Vec<(TableName, TableName)>),
    /// A list of tables to drop, cut down to the selected ones.
    KeepOnly(Statement),
    /// Left out, for this reason.
    Drop(String),
    Refuse(Error),
}

/// No filter selects anything in such a schema.
pub fn is_system_schema(name: &str) -> bool {
    SYSTEM_SCHEMAS.iter().any(|schema| schema.eq_ignore_ascii_case(name))
}

impl Filter {
    /// `config` is the text of a changefeed's TOML file.
    pub fn new(rules: &[String], config: Option<&str>) -> Result<Self> {
        let invalid = |why: String| Error::invalid("config", why);
        let changefeed = config.map(Changefeed::parse).transpose().map_err(invalid)?.unwrap_or_default();
        let case_sensitive = changefeed.case_sensitive;
        let mut compiler = Compiler::new();
        let mut parse = |lines: &[String]| {
            (!lines.is_empty()).then(|| Rules::parse(lines, case_sensitive, &mut compiler)).transpose()
        };
        let own = parse(rules).map_err(|why| Error::invalid("filter", why))?;
        let configured = parse(&changefeed.rules).map_err(|why| invalid(format!("filter.rules: {why}")))?;
        let events = changefeed.event_filters.iter().zip(1..).map(|(filter, number)| {
            EventRule::new(filter, case_sensitive, &mut compiler)
                .map_err(|why| invalid(format!("event filter {number}: {why}")))
        });
        let events = events.collect::<Result<Vec<_>>>()?;
        let ignored_start_ts = changefeed.ignored_start_ts.iter().copied().collect();
        let digest = digest(&changefeed, &events, &ignored_start_ts);
        let table_rules = serde_json::json!([rules, changefeed.rules, case_sensitive]).to_string();
        let table_rules_digest = xxhash_rust::xxh3::xxh3_64(table_rules.as_bytes());
        let rules = own.into_iter().chain(configured).collect();
        Ok(Self { rules, events, ignored_start_ts, digest, table_rules_digest, prefix: String::new() })
    }

    /// The same choice of tables, for a log whose schemas have been given a prefix.
    pub fn with_prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.to_owned(), ..self }
    }

    /// A live server's log can have the prefixed schemas themselves.
    fn as_logged<'a>(&self, schema: &'a str) -> Option<&'a str> {
        schema.strip_prefix(&self.prefix).filter(|rest| self.prefix.is_empty() || !rest.starts_with(&self.prefix))
    }

    /// Also answers for a schema.
    pub fn selects(&self, name: &TableName) -> bool {
        let Some(schema) = self.as_logged(&name.schema).filter(|schema| !is_system_schema(schema)) else {
            return false;
        };
        let logged = (!self.prefix.is_empty()).then(|| TableName::new(schema, &name.table));
        self.rules.iter().all(|rules| selected_by(rules, logged.as_ref().unwrap_or(name)))
    }

    /// Whether no table of the schema can be left out, whatever it is called.
    pub fn selects_every_table(&self, schema: &str) -> bool {
        let logged = self.as_logged(schema).unwrap_or(schema);
        self.selects(&TableName::of_schema(schema)) && self.rules.iter().all(|rules| rules.select_every_table(logged))
    }

    /// Whether the schema is selected, but for tables that a rule names. Its routines and events then are too.
    pub fn selects_by_default(&self, schema: &str) -> bool {
        self.selects(&TableName::new(schema, ANY_TABLE))
    }

    /// Identifies the table rules as they were typed. It is kept on the target, so it must not change between releases.
    pub fn table_rules_digest(&self) -> u64 {
        self.table_rules_digest
    }

    pub fn ignored_events(&self, table: &TableName) -> IgnoredEvents {
        let matching = self.events.iter().filter(|rule| rule.matches(table));
        matching.fold(IgnoredEvents::default(), |all, rule| IgnoredEvents {
            insert: all.insert || rule.rows.insert,
            update: all.update || rule.rows.update,
            delete: all.delete || rule.rows.delete,
        })
    }

    pub fn ignores_transaction(&self, start_ts: u64) -> bool {
        self.ignored_start_ts.contains(&start_ts)
    }

    /// Identifies the rules that drop single rows or transactions; 0 if there are none. It is kept on the target,
    /// so it must not change between releases.
    pub fn event_rules_digest(&self) -> u64 {
        self.digest
    }

    pub fn judge_ddl(&self, ddl_type: u8, start_ts: u64, statement: &Statement) -> Verdict {
        if self.ignores_transaction(start_ts) {
            return Verdict::Drop("ignore-txn-start-ts lists its transaction".to_owned());
        }
        let sql = String::from_utf8_lossy(&statement.sql);
        let event_rule = |name: &TableName| self.event_rule(name, Some(ddl_type), &sql);
        if let Action::Rename(pairs) = &statement.action {
            return self.judge_renames(pairs, event_rule);
        }
        let tables = statement.tables();
        let (inside, outside): (Vec<_>, Vec<_>) = tables.iter().partition(|name| self.selects(name));
        let Some(selected) = inside.first() else { return Verdict::Drop(NOT_SELECTED.to_owned()) };
        if let Some(reason) = tables.first().and_then(event_rule) {
            return Verdict::Drop(reason);
        }
        let Some(other) = outside.first() else { return Verdict::Keep };
        match &statement.action {
            Action::Alter { table, clauses } if clauses.iter().any(|clause| matches!(clause, Clause::RenameTo(_))) => {
                if self.selects(table) {
                    Verdict::Keep
                } else {
                    renamed_in(table, selected)
                }
            }
            Action::DropTables(_) | Action::DropViews(_) => narrowed(statement, &|_, name| self.selects(name))
                .map_or_else(|| Verdict::Drop(NOT_SELECTED.to_owned()), Verdict::KeepOnly),
            _ => refuse(format!("one statement changes both {selected}, which is selected, and {other}, which is not")),
        }
    }

    /// Why the event rules drop a DDL from a binlog, if they do. Whether its tables are selected is not judged.
    ///
    /// A list of tables to drop or rename goes only if each of them does; [`Self::ignores_ddl_of`] tells them apart.
    pub fn ignores_ddl(&self, statement: &Statement) -> Option<String> {
        let names = match &statement.action {
            Action::DropTables(names) | Action::DropViews(names) => names.clone(),
            Action::Rename(pairs) => pairs.iter().map(|(from, _)| from.clone()).collect(),
            _ => statement.tables().into_iter().take(1).collect(),
        };
        names.iter().map(|name| self.ignores_ddl_of(statement, name)).collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    /// The same for one table of such a list. A rename goes by the old name.
    pub fn ignores_ddl_of(&self, statement: &Statement, name: &TableName) -> Option<String> {
        self.event_rule(name, tidb_type(statement), &String::from_utf8_lossy(&statement.sql))
    }

    fn event_rule(&self, name: &TableName, ddl_type: Option<u8>, sql: &str) -> Option<String> {
        let mut matching = self.events.iter().filter(|rule| rule.matches(name));
        matching.find_map(|rule| rule.drops_ddl(ddl_type, sql)).map(|setting| format!("{setting} matches it"))
    }

    fn judge_renames(
        &self,
        pairs: &[(TableName, TableName)],
        event_rule: impl Fn(&TableName) -> Option<String>,
    ) -> Verdict {
        let (mut kept, mut reason) = (Vec::new(), None);
        for (from, to) in pairs {
            match (event_rule(from), self.selects(from), self.selects(to)) {
                (_, false, false) => {}
                (Some(rule), ..) => reason = Some(rule),
                (None, true, _) => kept.push((from.clone(), to.clone())),
                (None, false, true) => return renamed_in(from, to),
            }
        }
        match kept.len() {
            0 => Verdict::Drop(reason.unwrap_or_else(|| NOT_SELECTED.to_owned())),
            count if count == pairs.len() => Verdict::Keep,
            _ => Verdict::KeepPairs(kept),
        }
    }
}

const NOT_SELECTED: &str = "the filter does not select it";

fn selected_by(rules: &Rules, name: &TableName) -> bool {
    if name.is_schema() { rules.select_schema(&name.schema) } else { rules.select_table(&name.schema, &name.table) }
}

fn renamed_in(from: &TableName, to: &TableName) -> Verdict {
    refuse(format!("{from} is not selected but is renamed to {to}, which is, so that table would lack its changes"))
}

fn refuse(cause: String) -> Verdict {
    let next_step = "Select both tables or neither.";
    Verdict::Refuse(Error::invalid("filter", cause).with_next_step(next_step))
}

/// The order of the event filters and of the timestamps means nothing, so it does not count.
fn digest(changefeed: &Changefeed, events: &[EventRule], start_ts: &BTreeSet<u64>) -> u64 {
    let rules = changefeed.event_filters.iter().zip(events).filter(|(_, rule)| rule.rows != IgnoredEvents::default());
    let rules = rules.map(|(filter, EventRule { rows, .. })| {
        let matcher: Vec<_> = filter.matcher.iter().filter_map(|line| rule::content(line)).collect();
        (matcher, changefeed.case_sensitive, [rows.insert, rows.update, rows.delete])
    });
    let rules: BTreeSet<_> = rules.collect();
    if rules.is_empty() && start_ts.is_empty() {
        return 0;
    }
    xxhash_rust::xxh3::xxh3_64(serde_json::json!([rules, start_ts]).to_string().as_bytes()).max(1)
}

/// Replaces each `@path` with the rules in that file. Only the command line does this: a request must not make the
/// daemon read its own files.
pub fn expand_imports(rules: &[String]) -> Result<Vec<String>> {
    let mut expanded = Vec::new();
    for rule in rules {
        let Some(path) = rule.trim_ascii().strip_prefix('@') else {
            expanded.push(rule.clone());
            continue;
        };
        let invalid = |why: String| Error::invalid("filter", format!("{path}: {why}"));
        let text = crate::settings::file::read_text(path).map_err(|error| invalid(error.to_string()))?;
        let before = expanded.len();
        for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
            let Some(line) = rule::content(line) else { continue };
            if line.starts_with('@') {
                return Err(invalid(format!("line {number}: an imported file cannot import another")));
            }
            rule::check(line).map_err(|why| invalid(format!("line {number}: {why}")))?;
            expanded.push(line.to_owned());
        }
        // No rules at all would select every table.
        if expanded.len() == before {
            return Err(invalid("the file holds no rule".to_owned()));
        }
    }
    Ok(expanded)
}
