//! The daemon's settings: a TOML file, then `REDOUBT_*` variables, then flags. An unknown setting is an error.

pub mod file;
pub mod load;
pub mod memory;
mod protection;
mod relay;
mod secret;
mod show;
pub mod units;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use load::load;
pub use protection::ProtectionPlan;
pub use relay::RelayPlan;
pub use secret::Secret;
use serde::{Deserialize, Serialize};
use units::{Size, format_size};

use crate::error::{Error, Result};
use crate::quota::{GIB, MIB, MIN_JOB_QUOTA};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7420";

const LEASES: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(600);

/// Described one by one in docs/settings.md.
#[derive(Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: String,
    pub health_listen: Option<String>,
    pub data_dir: PathBuf,
    pub scratch_dir: Option<PathBuf>,
    pub scratch_roots: Vec<PathBuf>,
    pub relay_dir: Option<PathBuf>,
    pub relay_roots: Vec<PathBuf>,
    pub memory_limit: Option<Size>,
    pub job_memory_limit: Option<Size>,
    pub max_running_jobs: u32,
    pub max_queued_jobs: u32,
    pub max_relays: u32,
    pub max_streams: u32,
    pub max_connections: u32,
    pub resume_interrupted: bool,
    #[serde(deserialize_with = "units::deserialize_duration", serialize_with = "show::duration")]
    pub drain_deadline: Duration,
    #[serde(deserialize_with = "units::deserialize_duration", serialize_with = "show::duration")]
    pub job_retention: Duration,
    pub log_level: LogLevel,
    pub log_format: LogFormat,
    pub store: Option<Secret>,
    pub store_key: Option<Secret>,
    pub exchange: Option<Secret>,
    pub replica_name: Option<String>,
    #[serde(deserialize_with = "units::deserialize_duration", serialize_with = "show::duration")]
    pub lease: Duration,
    pub tls_cert_file: Option<PathBuf>,
    pub tls_key_file: Option<PathBuf>,
    pub tls_client_ca_file: Option<PathBuf>,
    pub allow_unauthenticated: bool,
    pub allowed_origins: Vec<String>,
    pub allowed_hosts: Vec<String>,
    pub allow_uris: bool,
    pub file_roots: Option<Vec<PathBuf>>,
    pub tokens: BTreeMap<String, Token>,
    pub storages: BTreeMap<String, Place>,
    pub targets: BTreeMap<String, Place>,
    pub sources: BTreeMap<String, Place>,
    pub relays: BTreeMap<String, RelayPlan>,
    pub protected: BTreeMap<String, ProtectionPlan>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Viewer,
    Operator,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Token {
    pub role: Role,
    pub token: Secret,
}

/// A named storage, target or source.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Place {
    pub uri: Secret,
    /// Targets and sources only.
    pub password: Option<Secret>,
    /// Added to the URI's query.
    #[serde(default)]
    pub options: BTreeMap<String, Secret>,
    #[serde(default)]
    pub description: String,
    /// Targets only: drills may fill and clear it.
    #[serde(default)]
    pub scratch: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: DEFAULT_ADDRESS.into(),
            health_listen: None,
            data_dir: "redoubt-data".into(),
            scratch_dir: None,
            scratch_roots: Vec::new(),
            relay_dir: None,
            relay_roots: Vec::new(),
            memory_limit: None,
            job_memory_limit: None,
            max_running_jobs: 8,
            max_queued_jobs: 2000,
            max_relays: 32,
            max_streams: 1000,
            max_connections: 2000,
            resume_interrupted: true,
            drain_deadline: Duration::from_secs(20),
            job_retention: Duration::from_secs(30 * 24 * 3600),
            log_level: LogLevel::Info,
            log_format: LogFormat::Auto,
            store: None,
            store_key: None,
            exchange: None,
            replica_name: None,
            lease: Duration::from_secs(10),
            tls_cert_file: None,
            tls_key_file: None,
            tls_client_ca_file: None,
            allow_unauthenticated: false,
            allowed_origins: Vec::new(),
            allowed_hosts: Vec::new(),
            allow_uris: true,
            file_roots: None,
            tokens: BTreeMap::new(),
            storages: BTreeMap::new(),
            targets: BTreeMap::new(),
            sources: BTreeMap::new(),
            relays: BTreeMap::new(),
            protected: BTreeMap::new(),
        }
    }
}

impl Settings {
    pub fn scratch_dir(&self) -> PathBuf {
        self.scratch_dir.clone().unwrap_or_else(|| self.data_dir.join("scratch"))
    }

    /// Absolute, since relays' directories are stored.
    pub fn relay_dir(&self) -> PathBuf {
        let dir = self.relay_dir.clone().unwrap_or_else(|| self.data_dir.join("relays"));
        std::path::absolute(&dir).unwrap_or(dir)
    }

    /// The quota that all jobs and relays share.
    pub fn memory_limit(&self) -> u64 {
        self.memory_limit.map_or_else(|| memory::default_quota(4 * GIB), |size| size.0)
    }

    /// Two default jobs and one inspection fit together.
    pub fn job_memory_limit(&self) -> u64 {
        let share = || (self.memory_limit() / 5 * 2 / MIB * MIB).clamp(MIN_JOB_QUOTA, GIB);
        self.job_memory_limit.map_or_else(share, |size| size.0)
    }

    /// What this daemon would like to be called among replicas.
    pub fn replica_name(&self) -> String {
        let host =
            || host_name().map(|host| host.chars().take(64).collect::<String>()).filter(|it| is_replica_name(it));
        self.replica_name.clone().or_else(host).unwrap_or_else(|| "redoubt".to_owned())
    }

    pub fn authenticates(&self) -> bool {
        !self.tokens.is_empty() || self.tls_client_ca_file.is_some()
    }

    /// Every secret, with the name of its setting.
    fn secrets(&self) -> Vec<(String, &Secret)> {
        let single = [("store", &self.store), ("store_key", &self.store_key), ("exchange", &self.exchange)];
        let mut all = Vec::from_iter(single.into_iter().filter_map(|(name, it)| Some((name.to_owned(), it.as_ref()?))));
        all.extend(self.tokens.iter().map(|(name, entry)| (format!("tokens.{name}.token"), &entry.token)));
        for (kind, places) in [("storages", &self.storages), ("targets", &self.targets), ("sources", &self.sources)] {
            for (name, place) in places {
                all.push((format!("{kind}.{name}.uri"), &place.uri));
                all.extend(place.password.iter().map(|password| (format!("{kind}.{name}.password"), password)));
                all.extend(place.options.iter().map(|(key, value)| (format!("{kind}.{name}.options.{key}"), value)));
            }
        }
        all
    }

    fn check(&self) -> Result<()> {
        let require = |holds: bool, setting: &str, cause: &str| match holds {
            true => Ok(()),
            false => Err(Error::invalid(setting, cause)),
        };
        let (all, each) = (self.memory_limit(), self.job_memory_limit());
        let too_small = format!("must be at least {}", format_size(MIN_JOB_QUOTA));
        require(all >= MIN_JOB_QUOTA, "memory_limit", &too_small)?;
        require(each >= MIN_JOB_QUOTA, "job_memory_limit", &too_small)?;
        require(each <= all, "job_memory_limit", &format!("exceeds memory_limit, which is {}", format_size(all)))?;
        for (setting, value) in [
            ("max_running_jobs", self.max_running_jobs),
            ("max_queued_jobs", self.max_queued_jobs),
            ("max_streams", self.max_streams),
            ("max_connections", self.max_connections),
        ] {
            require(value > 0, setting, "must be at least 1")?;
        }
        require(!self.data_dir.as_os_str().is_empty(), "data_dir", "is empty")?;
        require(!self.job_retention.is_zero(), "job_retention", "must be longer than zero")?;
        let cause =
            "is needed with store, and must be the same on all replicas; make one with `openssl rand -base64 32`";
        require(self.store.is_none() || self.store_key.is_some(), "store_key", cause)?;
        require(LEASES.contains(&self.lease), "lease", "must be from 1s to 10m")?;
        let rule = "must be 1 to 64 letters, digits, '.', '_' and '-'";
        require(self.replica_name.as_deref().is_none_or(is_replica_name), "replica_name", rule)?;
        let (cert, key) = (self.tls_cert_file.is_some(), self.tls_key_file.is_some());
        require(key || !cert, "tls_key_file", "is needed with tls_cert_file")?;
        require(cert || !key, "tls_cert_file", "is needed with tls_key_file")?;
        require(cert || self.tls_client_ca_file.is_none(), "tls_cert_file", "is needed with tls_client_ca_file")?;
        for (kind, names) in [
            ("tokens", Vec::from_iter(self.tokens.keys())),
            ("storages", self.storages.keys().collect()),
            ("targets", self.targets.keys().collect()),
            ("sources", self.sources.keys().collect()),
            ("relays", self.relays.keys().collect()),
            ("protected", self.protected.keys().collect()),
        ] {
            let rule = "a name may hold only letters, digits, '_' and '-', and at most 64 of them";
            require(names.into_iter().all(|name| is_name(name)), kind, rule)?;
        }
        for (name, storage) in &self.storages {
            let cause = "a storage has no password; put its keys under options";
            require(storage.password.is_none(), &format!("storages.{name}.password"), cause)?;
        }
        require(self.relay_dir.as_ref().is_none_or(|dir| !dir.as_os_str().is_empty()), "relay_dir", "is empty")?;
        require(self.relays.len() <= self.max_relays as usize, "relays", "there are more than max_relays")?;
        for (id, RelayPlan { source, archive, .. }) in &self.relays {
            require(is_name(source), &format!("relays.{id}.source"), "must be the name of one of the sources")?;
            let is_named = archive.is_empty() || is_name(archive);
            require(is_named, &format!("relays.{id}.archive"), "must be the name of one of the storages")?;
        }
        self.protected.iter().try_for_each(|(name, plan)| plan.check(name, self))?;
        self.secrets().iter().try_for_each(|(setting, secret)| secret.read(setting).map(drop))
    }
}

pub fn host_name() -> Option<String> {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").or_else(|_| std::env::var("HOSTNAME"));
    Some(host.ok()?.trim().to_owned())
}

fn is_replica_name(text: &str) -> bool {
    is_name(&text.replace('.', "-"))
}

/// A name has no colon or slash, so it can be told from a URI and is safe to repeat in an error.
pub fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum LogLevel {
    Debug,
    Info,
    #[value(alias = "warning")]
    Warn,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    /// Text on a terminal, JSON elsewhere.
    Auto,
    Text,
    Json,
}
