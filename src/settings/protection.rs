//! A protected server as the settings declare it: where its log is, and what the daemon does for it by the clock.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Settings, is_name, show, units};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Period(
    #[serde(deserialize_with = "units::deserialize_duration", serialize_with = "show::duration")] pub Duration,
);

/// Described in docs/backups.md. An empty text is a setting that was not given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProtectionPlan {
    pub storage: String,
    pub source: String,
    pub backup_every: Option<Period>,
    pub keep: Option<Period>,
    pub max_rows_per_second: Option<u64>,
    pub drill_target: String,
    pub drill_every: Option<Period>,
    pub dry_run_target: String,
    pub dry_run_every: Option<Period>,
    pub check_every: Option<Period>,
}

impl ProtectionPlan {
    pub(super) fn check(&self, name: &str, settings: &Settings) -> Result<()> {
        let is_relay = self.storage.strip_prefix("relay:").is_some_and(is_name);
        let lacks =
            |given: &str, every: Option<Period>, is_known: bool| !is_known && (every.is_some() || !given.is_empty());
        let is_scratch = settings.targets.get(&self.drill_target).is_some_and(|target| target.scratch);
        let is_short = |period: Option<Period>| period.is_some_and(|period| period.0 < Duration::from_secs(1));
        let too_short = "must be at least 1s";
        let faults = [
            (
                "storage",
                !is_relay && !settings.storages.contains_key(&self.storage),
                "must be the name of one of the storages, or relay:ID",
            ),
            (
                "source",
                lacks(&self.source, self.backup_every, settings.sources.contains_key(&self.source)),
                "must be the name of one of the sources",
            ),
            (
                "drill_target",
                lacks(&self.drill_target, self.drill_every, is_scratch),
                "must be the name of a target that has scratch = true",
            ),
            (
                "dry_run_target",
                lacks(&self.dry_run_target, self.dry_run_every, settings.targets.contains_key(&self.dry_run_target)),
                "must be the name of one of the targets",
            ),
            ("keep", self.keep.is_some() && self.backup_every.is_none(), "needs backup_every"),
            ("keep", is_short(self.keep), too_short),
            ("backup_every", is_short(self.backup_every), too_short),
            ("drill_every", is_short(self.drill_every), too_short),
            ("dry_run_every", is_short(self.dry_run_every), too_short),
            ("check_every", is_short(self.check_every), too_short),
        ];
        match faults.into_iter().find(|(_, is_wrong, _)| *is_wrong) {
            Some((setting, _, cause)) => Err(Error::invalid(&format!("protected.{name}.{setting}"), cause)),
            None => Ok(()),
        }
    }
}
