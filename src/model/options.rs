//! What an operator can ask of a job. The command line, the API, the job store and the engine all use these types.
//!
//! A new option takes a field in the proto, one here, and a line each in `api::requests` and `cli::flags`. Each takes
//! its input apart field by field, so a flag or a field that goes nowhere does not compile.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::binlog::Start;
use super::overrides::{Guard, Override};
use super::{Position, Tso};
use crate::error::{Error, Result};

/// What a job does. `recover::run` leads each kind to its work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobKind {
    #[default]
    Apply,
    /// Run every check and write nothing at all.
    DryRun,
    /// Only compare the target with the log.
    Verify,
    Backup,
    /// Load a backup, and replay the log after it.
    Restore,
    /// Restore into a scratch target, and clear that again.
    Drill,
    /// Say what an undo would do.
    UndoPreview,
    Undo,
}

impl JobKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Apply => "apply",
            Self::DryRun => "dry_run",
            Self::Verify => "verify",
            Self::Backup => "backup",
            Self::Restore => "restore",
            Self::Drill => "drill",
            Self::UndoPreview => "undo_preview",
            Self::Undo => "undo",
        }
    }

    pub fn has_backups(self) -> bool {
        matches!(self, Self::Backup | Self::Restore | Self::Drill) || self.is_undo()
    }

    /// Or its preview.
    pub fn is_undo(self) -> bool {
        matches!(self, Self::UndoPreview | Self::Undo)
    }

    /// Whether an interrupted job of this kind can leave partial a target that someone needs.
    pub fn writes(self) -> bool {
        match self {
            Self::Apply | Self::Restore => true,
            Self::DryRun | Self::Verify | Self::Backup | Self::Drill | Self::UndoPreview | Self::Undo => false,
        }
    }
}

/// Stored with the job under these names, so a new field needs a default. It can hold a URI, so it has no `Debug`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// `name` or `keyspace/name`; needed when the storage holds several.
    pub changefeed: Option<String>,
    /// Where in a binlog the target stands. Also what `from_backup` said, once it has been read.
    pub from: Option<Start>,
    pub from_backup: Option<String>,
    pub until: Option<Position>,
    /// Stop just short of this.
    pub before: Option<Position>,
    /// Table rules.
    pub filter: Vec<String>,
    /// The text of a changefeed's TOML file, of which the filter is used.
    pub config: Option<String>,
    /// Transactions to leave out: each is `Gtids` or `Place`.
    pub skip_gtids: Vec<Position>,
    pub skip_ddls: Vec<Tso>,
    pub replace_ddls: BTreeMap<Tso, String>,
    pub overrides: Vec<Override>,
    /// Replay account statements too, which are otherwise skipped and listed.
    pub accounts: bool,
    /// Read every key back after writing it.
    pub verify: bool,
    /// Put row values into the report.
    pub show_rows: bool,
    /// Keep nothing on the target, and so give up resuming and fencing.
    pub no_ledger: bool,
    /// Keep the writes out of the target's own binlog.
    pub no_target_binlog: bool,
    /// Finish by recording the point in `tidb_cdc.syncpoint_v1`, for `cluster_id` or else `default`.
    pub syncpoint: bool,
    pub cluster_id: Option<String>,
    /// In place of the sink URI's.
    pub time_zone: Option<String>,
    /// Zero sets no limit.
    pub max_rows_per_second: Option<u64>,
    pub retry_deadline: Option<Duration>,
    pub memory_limit: Option<u64>,
    pub tmp_dir: Option<PathBuf>,
    /// How many replicas share the work, the owner included.
    pub replicas: Option<u32>,
    /// For a restore: the id of the backup, if it is not to choose one.
    pub backup: Option<String>,
    /// For a restore: the schema that the selected tables go into.
    pub into: Option<String>,
    /// For a restore: leave out the accounts of the backup and the log.
    pub skip_accounts: bool,
    /// For a backup: afterwards delete those that are not needed to restore to any time within this.
    pub keep: Option<Duration>,
    /// For an undo: what it takes back, within the time from `since` to `until`.
    pub transactions: Vec<Position>,
    pub since: Option<jiff::Timestamp>,
    /// For its preview on the command line: the file to write it to as SQL.
    pub script: Option<PathBuf>,
}

impl Options {
    /// Whether some rule may leave tables out.
    pub fn is_filtered(&self) -> bool {
        !self.filter.is_empty() || self.config.is_some()
    }

    pub fn rate_limit(&self) -> Option<u64> {
        self.max_rows_per_second.filter(|rows| *rows > 0)
    }

    /// Refuses options that contradict each other.
    pub fn check(&self) -> Result<()> {
        let contradicted = |given: &&Override| given.opposite().is_some_and(|other| self.overrides.contains(&other));
        if let Some(given) = self.overrides.iter().find(contradicted) {
            return Err(Error::invalid("overrides", format_args!("{given} is given together with its opposite")));
        }
        if let Some(ts) = self.skip_ddls.iter().find(|ts| self.replace_ddls.contains_key(ts)) {
            return Err(Error::invalid("skip_ddls", format_args!("the DDL at {ts} is also to be replaced")));
        }
        if let Some((ts, _)) = self.replace_ddls.iter().find(|(_, sql)| sql.trim().is_empty()) {
            return Err(Error::invalid(
                "replace_ddls",
                format_args!("the statement for {ts} is empty; skip the DDL instead"),
            ));
        }
        let is_plain = |name: &str| {
            (1..=32).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        match &self.into {
            Some(name) if !is_plain(name) => {
                return Err(Error::invalid("into", "must be 1 to 32 letters, digits and '_'"));
            }
            Some(_) if self.filter.is_empty() => {
                return Err(Error::invalid("into", "needs a filter that selects the tables"));
            }
            _ => {}
        }
        if self.keep == Some(Duration::ZERO) {
            return Err(Error::invalid("keep", "must be longer than zero"));
        }
        if self.until.is_some() && self.before.is_some() {
            return Err(Error::invalid("before", "cannot be combined with until"));
        }
        Ok(())
    }

    /// For a resume that nobody asked for, which must ask again instead of acting on an old answer.
    pub fn forget_stale_answers(&mut self) {
        self.overrides.retain(|given| !given.can_go_stale());
    }

    /// Adds the options of a resume. Where the two disagree, `newer` wins.
    pub fn amend(&mut self, newer: Self) {
        // Another job may have finished the target since, so that is asked each time.
        self.overrides.retain(|old| *old != Guard::GoBack.everywhere());
        for added in newer.overrides {
            self.overrides.retain(|old| *old != added && Some(old) != added.opposite().as_ref());
            self.overrides.push(added);
        }
        self.skip_ddls.retain(|ts| !newer.replace_ddls.contains_key(ts) && !newer.skip_ddls.contains(ts));
        self.replace_ddls.retain(|ts, _| !newer.skip_ddls.contains(ts));
        self.skip_ddls.extend(newer.skip_ddls);
        self.replace_ddls.extend(newer.replace_ddls);
        if !newer.filter.is_empty() {
            self.filter = newer.filter;
        }
        self.no_ledger |= newer.no_ledger;
        self.show_rows |= newer.show_rows;
        self.time_zone = newer.time_zone.or(self.time_zone.take());
        if newer.from.is_some() || newer.from_backup.is_some() {
            (self.from, self.from_backup) = (newer.from, newer.from_backup);
        }
        self.changefeed = newer.changefeed.or(self.changefeed.take());
        if newer.until.is_some() || newer.before.is_some() {
            (self.until, self.before) = (newer.until, newer.before);
        }
        self.skip_gtids.retain(|old| !newer.skip_gtids.contains(old));
        self.skip_gtids.extend(newer.skip_gtids);
        self.max_rows_per_second = newer.max_rows_per_second.or(self.max_rows_per_second);
        self.retry_deadline = newer.retry_deadline.or(self.retry_deadline);
        self.memory_limit = newer.memory_limit.or(self.memory_limit);
        self.tmp_dir = newer.tmp_dir.or(self.tmp_dir.take());
        self.cluster_id = newer.cluster_id.or(self.cluster_id.take());
        self.replicas = newer.replicas.or(self.replicas);
        self.backup = newer.backup.or(self.backup.take());
        self.into = newer.into.or(self.into.take());
        self.skip_accounts |= newer.skip_accounts;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unattended_resume_keeps_only_the_answers_that_stay_true() {
        let given = overrides(&["sealed", "ddl-ran:5", "ddl-pending:6", "stale-ledger", "triggers"]);
        let mut options = Options { overrides: given, ..Options::default() };
        options.forget_stale_answers();
        assert_eq!(options.overrides, overrides(&["ddl-ran:5", "triggers"]));
    }

    fn overrides(texts: &[&str]) -> Vec<Override> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn a_newer_answer_replaces_its_opposite_and_nothing_else() {
        let mut options = Options {
            overrides: overrides(&["ddl-ran:5", "ddl-ran:55", "triggers"]),
            skip_ddls: vec![Tso(1), Tso(2)],
            memory_limit: Some(1),
            ..Options::default()
        };
        options.amend(Options {
            overrides: overrides(&["ddl-pending:5", "triggers"]),
            replace_ddls: [(Tso(1), "DO 1".to_owned())].into(),
            ..Options::default()
        });
        assert_eq!(options.overrides, overrides(&["ddl-ran:55", "ddl-pending:5", "triggers"]));
        assert_eq!((options.skip_ddls, options.replace_ddls.len(), options.memory_limit), (vec![Tso(2)], 1, Some(1)));
    }

    #[test]
    fn a_newer_stop_point_replaces_either_kind_and_skips_add_up() {
        let [a, b] = ["0-1-5", "binlog.000002:4"].map(|text| text.parse::<Position>().unwrap());
        let mut options = Options { until: Some(a.clone()), skip_gtids: vec![a.clone()], ..Options::default() };
        options.amend(Options { before: Some(b.clone()), skip_gtids: vec![a.clone()], ..Options::default() });
        options.amend(Options { skip_gtids: vec![b.clone()], ..Options::default() });
        assert_eq!((options.until, options.before, options.skip_gtids), (None, Some(b.clone()), vec![a, b]));
    }
}
