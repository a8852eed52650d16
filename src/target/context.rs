//! Puts a session into the state that a logged statement ran in, and back into the one that rows are written in.

mod globals;
pub mod zones;

use std::collections::{BTreeMap, HashMap};

use super::literal::quoted;
use super::{ROW_SQL_MODE, Session, objects};
use crate::error::Result;
use crate::model::binlog::QueryContext;
use crate::model::{Flavor, quote};

const UTF8MB4_GENERAL_CI: u32 = 45;
const UTF8MB4_DEFAULT: &str = "default_collation_for_utf8mb4";
/// How a log names the zone of the source's machine.
pub const SOURCES_OWN_ZONE: &str = "'SYSTEM'";
/// The modes that every flavour knows.
const COMMON_MODES: [&str; 16] = [
    "ALLOW_INVALID_DATES",
    "ANSI_QUOTES",
    "ERROR_FOR_DIVISION_BY_ZERO",
    "HIGH_NOT_PRECEDENCE",
    "IGNORE_SPACE",
    "NO_AUTO_VALUE_ON_ZERO",
    "NO_BACKSLASH_ESCAPES",
    "NO_ENGINE_SUBSTITUTION",
    "NO_UNSIGNED_SUBTRACTION",
    "NO_ZERO_DATE",
    "NO_ZERO_IN_DATE",
    "ONLY_FULL_GROUP_BY",
    "PIPES_AS_CONCAT",
    "REAL_AS_FLOAT",
    "STRICT_ALL_TABLES",
    "STRICT_TRANS_TABLES",
];
/// MySQL 5.7 logs these, and later releases refuse them.
const REMOVED_MODES: [&str; 11] = [
    "DB2",
    "MAXDB",
    "MSSQL",
    "MYSQL323",
    "MYSQL40",
    "NO_AUTO_CREATE_USER",
    "NO_FIELD_OPTIONS",
    "NO_KEY_OPTIONS",
    "NO_TABLE_OPTIONS",
    "ORACLE",
    "POSTGRESQL",
];
/// TiDB lists them, and lets nobody set them.
const FIXED_ON_TIDB: [&str; 2] = ["explicit_defaults_for_timestamp", "lc_time_names"];
/// A statement uses them up, so there is nothing to put back.
const CONSUMED: [&str; 4] = ["insert_id", "last_insert_id", "rand_seed1", "rand_seed2"];

/// What the target knows of the settings that a source logs.
#[derive(Clone, Default)]
pub struct Settings {
    pub collations: HashMap<u32, String>,
    /// The session variables, with their values in a session for rows.
    variables: HashMap<String, String>,
    same_flavor: bool,
    lacks_removed_modes: bool,
    is_tidb: bool,
    /// What to call a logged zone on the target, both as SQL. Any other is set as it was logged.
    pub zones: HashMap<String, String>,
    /// The source's global settings that the target's differ from, with their values as SQL.
    pub globals: BTreeMap<String, String>,
}

/// Assignments for `SET`.
#[derive(Clone)]
pub struct Switch {
    pub enter: String,
    pub leave: String,
}

/// A session of the source, as a statement that depends on it needs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SourceThread {
    pub id: u32,
    /// The place in the log at which the oldest temporary table that the statement uses was created.
    pub needs_since: Option<u64>,
    /// The statement's own place, if it creates one.
    pub creates_at: Option<u64>,
}

impl Switch {
    /// Adds the source's session id, by which a server keeps the temporary tables of one connection apart.
    ///
    /// They go with the connection, and a statement could then take a real table for one. So the connection remembers
    /// when it made its first, and entering fails if an earlier one is needed.
    pub fn in_thread(mut self, SourceThread { id, needs_since, creates_at }: SourceThread) -> Self {
        let id = needs_since.map_or(id.to_string(), |since| format!("IF(@redoubt_first <= {since}, {id}, NULL)"));
        self.enter += &format!(
            ", pseudo_thread_id = {id}, @redoubt_thread = CAST(COALESCE(@redoubt_thread, CONNECTION_ID()) AS UNSIGNED)"
        );
        self.enter.extend(
            creates_at.map(|at| format!(", @redoubt_first = CAST(COALESCE(@redoubt_first, {at}) AS UNSIGNED)")),
        );
        self.leave += ", pseudo_thread_id = @redoubt_thread";
        self
    }
}

/// The settings that differ from one statement to the next.
fn is_momentary(name: &str) -> bool {
    name == "timestamp" || CONSUMED.contains(&name)
}

/// Assignments of the statement's time, and of the values that it uses up. Either may be empty.
pub fn momentary(context: &QueryContext) -> [String; 2] {
    let mut lists = [String::new(), String::new()];
    for (name, value) in context.settings.iter().filter(|(name, _)| is_momentary(name)) {
        let list = &mut lists[usize::from(*name != "timestamp")];
        list.extend([if list.is_empty() { "" } else { ", " }, name, " = ", value]);
    }
    lists
}

/// Whether the session of one statement does for the other as it is. A statement can change a user variable.
pub fn is_same_session(one: &QueryContext, other: &QueryContext) -> bool {
    let [own, others] = [one, other].map(|context| context.settings.iter().filter(|(name, _)| !is_momentary(name)));
    (&one.sql_mode, &one.collations) == (&other.sql_mode, &other.collations)
        && own.eq(others)
        && other.variables.is_empty()
}

/// The zone that the statement used, as SQL. A server logs none for a statement that did not look at it.
pub fn logged_zone(context: &QueryContext) -> Option<&String> {
    context.settings.iter().find(|(name, _)| *name == "time_zone").map(|(_, value)| value)
}

impl Settings {
    pub async fn read(session: &mut Session, source: Flavor) -> Result<Self> {
        let rows = session.rows("reading the target's settings", "SHOW SESSION VARIABLES").await?;
        Ok(Self {
            variables: rows.iter().map(|row| (row.text(0).into(), plain(&row.text(1)))).collect(),
            collations: objects::collations(session).await?,
            same_flavor: session.target.flavor == source,
            lacks_removed_modes: session.target.flavor == Flavor::MySql && session.target.version >= [8, 0, 0],
            is_tidb: session.target.flavor == Flavor::TiDb,
            zones: HashMap::new(),
            globals: BTreeMap::new(),
        })
    }

    /// `checks_keys` is false where a parent table may rightly be absent. The default schema has to be chosen first.
    pub fn switch(&self, context: &QueryContext, checks_keys: bool) -> Switch {
        let mut switch = self.session(context, checks_keys);
        for assignments in momentary(context).iter().filter(|assignments| !assignments.is_empty()) {
            switch.enter.extend([", ", assignments]);
        }
        switch
    }

    /// All of `switch` but what is `momentary`.
    pub fn session(&self, context: &QueryContext, checks_keys: bool) -> Switch {
        let modes = context.sql_mode.iter().filter(|mode| self.same_flavor || COMMON_MODES.contains(mode));
        let modes = modes.filter(|mode| !(self.lacks_removed_modes && REMOVED_MODES.contains(mode)));
        let mut enter = vec![format!("sql_mode = '{}'", modes.copied().collect::<Vec<_>>().join(","))];
        let mut leave = vec![format!("sql_mode = '{ROW_SQL_MODE}'")];
        for (name, value, collation) in &context.variables {
            let value = match collation.and_then(|number| self.collations.get(&number)) {
                Some(collation) if collation != "binary" => {
                    format!("CONVERT({value} USING {}) COLLATE {collation}", super::column::charset_of(collation))
                }
                _ => value.clone(),
            };
            enter.insert(0, format!("@{} = {value}", quote(name)));
        }
        for &(name, number) in &context.collations {
            let known = self.collations.get(&number);
            // This one changes with the default schema.
            let differs = |present: &&String| Some(*present) != known || name == "collation_database";
            let Some(present) = self.variables.get(name).filter(differs) else { continue };
            let number = if known.is_none() && !self.same_flavor { UTF8MB4_GENERAL_CI } else { number };
            // TiDB takes only names.
            let value = match self.collations.get(&number).filter(|_| self.is_tidb) {
                Some(collation) if name == "character_set_client" => quoted(super::column::charset_of(collation)),
                Some(collation) => quoted(collation),
                None => number.to_string(),
            };
            enter.push(format!("{name} = {value}"));
            leave.extend((name != "collation_database").then(|| format!("{name} = {}", quoted(present))));
        }
        // MariaDB logs none, and TiDB's own is a binary one.
        let unlogged = context.collations.iter().all(|(name, _)| *name != UTF8MB4_DEFAULT);
        if let Some(present) = self.variables.get(UTF8MB4_DEFAULT).filter(|_| self.is_tidb && unlogged) {
            enter.push(format!("{UTF8MB4_DEFAULT} = 'utf8mb4_general_ci'"));
            leave.push(format!("{UTF8MB4_DEFAULT} = {}", quoted(present)));
        }
        for (name, value) in &context.settings {
            let present = self.variables.get(*name);
            match (*name, present) {
                // With both checks off, MariaDB gives up the rollback of single statements.
                ("unique_checks", _) => {}
                ("foreign_key_checks", _) if !checks_keys => {}
                (name, _) if CONSUMED.contains(&name) => {}
                (name, _) if self.is_tidb && FIXED_ON_TIDB.contains(&name) => {}
                ("timestamp", _) => leave.push("timestamp = DEFAULT".to_owned()),
                ("time_zone", _) => {
                    enter.push(format!("time_zone = {}", self.zones.get(value).unwrap_or(value)));
                    leave.push("time_zone = '+00:00'".to_owned());
                }
                // Some take a privilege to set, even to the value that they have.
                (_, Some(present)) if present != value => {
                    enter.push(format!("{name} = {value}"));
                    let is_number = present.parse::<u64>().is_ok();
                    leave.push(format!("{name} = {}", if is_number { present.clone() } else { quoted(present) }));
                }
                _ => {}
            }
        }
        let is_logged = |name: &str| context.settings.iter().any(|(logged, _)| *logged == name);
        for (name, value) in self.globals.iter().filter(|(name, _)| !is_logged(name)) {
            enter.push(format!("{name} = {value}"));
            leave.push(format!("{name} = DEFAULT"));
        }
        Switch { enter: enter.join(", "), leave: leave.join(", ") }
    }
}

/// A value from `SHOW VARIABLES`, with a switch as a log has it.
fn plain(value: &str) -> String {
    match value {
        "ON" => "1".to_owned(),
        "OFF" => "0".to_owned(),
        value => value.to_owned(),
    }
}
