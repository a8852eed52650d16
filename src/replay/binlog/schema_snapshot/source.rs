//! What the log does not say of the server that wrote it: its machine's zone, and some global settings.
//!
//! They come from the sink URI and from what a relay recorded. Logged statements run with them where the target allows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::SchemaSnapshot;
use crate::error::{Code, Error, Result};
use crate::model::binlog::Point;
use crate::model::overrides::Guard;
use crate::model::source::SourceRecord;
use crate::replay::binlog::Replay;
use crate::replay::binlog::slice::Slice;
use crate::replay::binlog::steps::BinlogStep;
use crate::replay::ddl_step::{DdlStep, Treatment};
use crate::replay::job::Findings;
use crate::sql::Action;
use crate::target::context::{SOURCES_OWN_ZONE, logged_zone, zones};
use crate::target::zone::Zone;
use crate::target::{Session, Spelling};

/// When on, these only make a statement fail that would otherwise run. What is in the log did run.
const ONLY_FORBID: [&str; 2] = ["innodb_strict_mode", "restrict_fk_on_non_standard_key"];
/// MySQL logs a CREATE TABLE with the key that this added, so it must add none on the target.
const GENERATES_KEYS: &str = "sql_generate_invisible_primary_key";
const FOLDS_NAMES: &str = "lower_case_table_names";
/// These decide how rows are stored, or whether a statement fails, and never what it leaves behind.
const HARMLESS: [&str; 4] = [
    "innodb_default_row_format",
    "mysql56_temporal_format",
    "default_tmp_storage_engine",
    "innodb_compression_default",
];

#[derive(Default)]
pub struct SourceSettings {
    /// Why a statement that depends on a logged zone cannot run, by that zone as SQL.
    pub zone_faults: BTreeMap<String, ZoneFault>,
    /// The values that the target's sessions cannot be given.
    unset: BTreeMap<String, String>,
    /// The settings that had several values in the range.
    changed: BTreeSet<String>,
}

pub enum ZoneFault {
    Unknown,
    /// The relay recorded both in the range.
    Several([Zone; 2]),
    Contradicted {
        stated: Zone,
        recorded: Zone,
    },
    /// The target has no name for this zone.
    Unnamed(String),
}

impl SchemaSnapshot {
    /// Prepares the sessions of the DDLs and statements in `slices`, which end at `stop`.
    pub async fn adopt_source(
        &mut self,
        replay: &Replay,
        slices: &[Slice],
        stop: &Point,
        session: &mut Session,
    ) -> Result<()> {
        let has_text = |slice: &&Slice| !slice.steps.is_empty() || !slice.statements.is_empty();
        // MySQL works out generated columns in the session's zone.
        let is_stated = session.target.uri.time_zone.is_some();
        let own_zone = SOURCES_OWN_ZONE.to_owned();
        let Some(first) = slices.iter().find(has_text).or(slices.first().filter(|_| is_stated)) else { return Ok(()) };
        let binlog = replay.binlog.clone();
        let from = first.from.clone();
        let to = stop.clone();
        let records = replay.job.resources.blocking(move || Ok(binlog.sources(&from, &to))).await?;
        self.adopt_settings(&records, session).await?;

        let steps = slices.iter().flat_map(|slice| &slice.steps);
        let of_statements = slices.iter().flat_map(|slice| slice.statements.values()).flat_map(|all| &all.zones);
        let logged: BTreeSet<&String> = steps
            .filter_map(|step| logged_zone(&step.query.context))
            .chain(of_statements)
            .chain(is_stated.then_some(&own_zone))
            .collect();
        for logged in logged {
            let zone = if logged == SOURCES_OWN_ZONE {
                let stated = session.target.uri.time_zone.clone();
                self.source.system_zone(stated, &records, stop.time.unwrap_or_else(Timestamp::now))
            } else if zones::is_known(session, logged).await? {
                continue;
            } else {
                zones::parse(logged.trim_matches('\'')).ok_or_else(|| ZoneFault::Unnamed(logged.clone()))
            };
            self.adopt_zone(logged, zone, session).await?;
        }
        Ok(())
    }

    async fn adopt_zone(
        &mut self,
        logged: &str,
        zone: Result<TimeZone, ZoneFault>,
        session: &mut Session,
    ) -> Result<()> {
        let name = match zone {
            Ok(zone) => zones::name_on_target(session, &zone)
                .await?
                .ok_or_else(|| ZoneFault::Unnamed(Zone::new(zone).to_string())),
            Err(fault) => Err(fault),
        };
        // Without a name only what does not depend on the zone gets to run, so any will do.
        let name = name.unwrap_or_else(|fault| {
            self.source.zone_faults.insert(logged.to_owned(), fault);
            SOURCES_OWN_ZONE.to_owned()
        });
        Arc::make_mut(&mut self.settings).zones.insert(logged.to_owned(), name);
        Ok(())
    }

    async fn adopt_settings(&mut self, records: &[SourceRecord], session: &mut Session) -> Result<()> {
        let mut values = BTreeMap::new();
        for (name, value) in records.iter().flat_map(|record| &record.settings) {
            let is_moot = ONLY_FORBID.contains(&name.as_str()) && value == "ON" || name == GENERATES_KEYS;
            if !is_moot && values.insert(name.as_str(), value.as_str()).is_some_and(|earlier| earlier != value) {
                self.source.changed.insert(name.clone());
            }
        }
        values.insert(GENERATES_KEYS, "OFF");
        // Only a source that folds the case of names can log one that a target which does not would misread.
        values
            .retain(|name, value| *name != FOLDS_NAMES || *value == "1" && session.target.spelling == Spelling::Exact);
        let settings = Arc::make_mut(&mut self.settings);
        for (name, value) in values {
            if settings.differs(name, value) && !settings.adopt(name, value, session).await? {
                self.source.unset.insert(name.to_owned(), value.to_owned());
            }
        }
        Ok(())
    }
}

impl SourceSettings {
    /// The zone of the source's machine around `time`. A stated one counts, but not without the operator's word if the
    /// relay recorded another.
    fn system_zone(
        &mut self,
        stated: Option<TimeZone>,
        records: &[SourceRecord],
        time: Timestamp,
    ) -> Result<TimeZone, ZoneFault> {
        let recorded: Vec<TimeZone> =
            records.iter().filter_map(|record| zones::parse(record.system_zone.as_ref()?)).collect();
        let is_stated = stated.is_some();
        let is_all_recorded = recorded.len() == records.len();
        let chosen = stated.or(recorded.last().filter(|_| is_all_recorded).cloned()).ok_or(ZoneFault::Unknown)?;
        let zone = Zone::new(chosen.clone());
        let (agreeing, others): (Vec<Zone>, Vec<Zone>) =
            recorded.into_iter().map(Zone::new).partition(|recorded| recorded.agrees_with(&zone, time));
        let fault = match others.into_iter().next() {
            None => return Ok(chosen),
            Some(recorded) if is_stated && agreeing.is_empty() => ZoneFault::Contradicted { stated: zone, recorded },
            Some(other) => ZoneFault::Several([other, zone]),
        };
        self.zone_faults.insert(SOURCES_OWN_ZONE.to_owned(), fault);
        Ok(chosen)
    }

    /// Refuses where a setting that cannot be reproduced decides what one of the DDLs or statements does.
    pub fn check_settings(&self, steps: &[&BinlogStep], slices: &[Slice], findings: &mut Findings<'_>) {
        let has_statements = slices.iter().any(|slice| !slice.statements.is_empty());
        let first_affected = |name: &str| {
            let step = steps.iter().find(|step| step.treatment == Treatment::Run && affects_ddl(name, step));
            let statements = has_statements && affects_statements(name);
            step.map(|step| step.describe()).or(statements.then(|| "changes that were logged as statements".to_owned()))
        };
        for (name, value) in &self.unset {
            let Some(affected) = first_affected(name) else { continue };
            let cause =
                format!("{name} has to be '{value}' for {affected}, and this user's session cannot be given that");
            let next = format!("Give the target that value of {name}, or the user the privilege to set it.");
            findings.guard(Guard::SchemaDifference.everywhere(), Error::new(Code::TargetMismatch, cause, next));
        }
        let changed: Vec<&str> =
            self.changed.iter().map(String::as_str).filter(|name| first_affected(name).is_some()).collect();
        if !changed.is_empty() {
            findings.job.progress.not_checked(format!(
                "which DDLs and statements ran before the source's {} changed; all ran with the last value",
                changed.join(", ")
            ));
        }
    }
}

fn affects_statements(setting: &str) -> bool {
    let is_for_ddls = setting.ends_with("_engine") || setting == GENERATES_KEYS || setting == FOLDS_NAMES;
    !is_for_ddls && !HARMLESS.contains(&setting) && !ONLY_FORBID.contains(&setting)
}

fn affects_ddl(setting: &str, step: &BinlogStep) -> bool {
    let lacks = |word: &str| !step.query.sql.windows(word.len()).any(|text| text.eq_ignore_ascii_case(word.as_bytes()));
    let creates_table = matches!(step.action(), Some(Action::CreateTable { .. }));
    match setting {
        "default_storage_engine" => creates_table && lacks("ENGINE"),
        "enforce_storage_engine" => creates_table,
        GENERATES_KEYS => creates_table && lacks("PRIMARY"),
        // The log then has the name as it was typed, and the rows under the name in lower case.
        FOLDS_NAMES => {
            let has_capitals = |name: &String| *name != name.to_lowercase();
            step.object.names().iter().any(|name| has_capitals(&name.schema) || has_capitals(&name.table))
        }
        "explicit_defaults_for_timestamp" => {
            !lacks("TIMESTAMP") && step.query.context.settings.iter().all(|(name, _)| *name != setting)
        }
        _ => affects_statements(setting) && matches!(step.action(), Some(Action::Alter { .. })),
    }
}
