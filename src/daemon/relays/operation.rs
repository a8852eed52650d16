//! What an operator can do with a relay, and what comes of it.

use serde::{Deserialize, Serialize};

use super::spec::Amendment;
use super::{RelaySpec, Snapshot};
use crate::relay::{Migrated, Purge, Purged, Start};

/// Replicas pass it to each other as JSON. It can hold a URI, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub enum Operation {
    Start {
        spec: Box<RelaySpec>,
        caller: String,
    },
    Pause,
    Resume,
    Reload(Amendment),
    Migrate(Start),
    Purge {
        what: Purge,
        abandon_jobs: Vec<String>,
    },
    Stop {
        forget: bool,
        #[serde(default)]
        abandon_jobs: Vec<String>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Done {
    pub relay: Snapshot,
    /// Empty after any other operation, as is `purged`.
    pub migrated: Migrated,
    pub purged: Purged,
}

impl From<Snapshot> for Done {
    fn from(relay: Snapshot) -> Self {
        Self { relay, migrated: Migrated::default(), purged: Purged::default() }
    }
}
