//! The daemon's work, without its API: `jobs` of any kind, `relays`, the `cluster` of replicas, and the `store` that
//! outlives the process.

mod call;
mod cluster;
mod inspect;
mod jobs;
pub mod metrics;
mod operate;
pub mod places;
mod protection;
mod queue;
mod reconciler;
mod rejection;
pub mod relays;
mod store;
mod task;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

pub use call::Lookup;
pub use cluster::Replica;
use cluster::members::Peer;
use cluster::node::Node;
use cluster::{About, Membership};
use inspect::LookUp;
use jiff::Timestamp;
use metrics::Metrics;
pub use places::without_credentials;
pub use protection::Protected;
use queue::Queue;
pub use rejection::Rejection;
use relays::Relays;
use secrecy::SecretString;
pub use store::Selection;
pub use store::job::{Job, State};
pub use store::spec::{Spec, check_job_id, check_labels};
use store::{Store, sql};
pub use task::{holder, supervised};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::daemon::jobs::Jobs;
use crate::error::Result;
use crate::recover::Readiness;
use crate::settings::Settings;
use crate::sync::lock;

/// Finds what is wrong with the store, the places and the relays in the settings, without reaching any.
pub fn check_settings(settings: &Settings) -> Result<()> {
    settings.store.as_ref().map(store::mysql::options).transpose()?;
    places::check_named(settings)?;
    places::exchange(settings).transpose()?;
    relays::check_declared(settings)
}

pub struct Daemon {
    node: Arc<Node>,
    pub jobs: Arc<Jobs>,
    pub relays: Arc<Relays>,
    /// The jobs of other owners that this replica has a share in, each with its worker group.
    assisting: Mutex<BTreeSet<(String, String)>>,
    viewers_inspections: Arc<Semaphore>,
    /// Of each protected server, as it was last checked.
    readiness: Mutex<BTreeMap<String, Readiness>>,
    is_check_due: tokio::sync::Notify,
    look_up: LookUp,
    started_at: Timestamp,
}

impl Daemon {
    /// Opens the store and goes on with what the last daemon left undone. Intake ends when `stopping` fires.
    pub async fn open(
        settings: Arc<Settings>,
        metrics: Arc<Metrics>,
        look_up: LookUp,
        stopping: CancellationToken,
    ) -> Result<Arc<Self>> {
        check_settings(&settings)?;
        let store = Arc::new(Store::open(&settings).await?);
        places::check_writable("scratch_dir", &settings.scratch_dir())?;
        let (queue, dispatch) = Queue::new(settings.memory_limit(), settings.max_running_jobs);
        let membership = match &settings.store {
            Some(url) => {
                let about = About::of(&queue.memory, &stopping);
                Some(Arc::new(Membership::join(url, &store.db, &settings, &about, stopping.clone()).await?))
            }
            None => None,
        };
        let node = Arc::new(Node { settings, metrics, store, membership, queue, tasks: TaskTracker::new(), stopping });
        let relays = Relays::new(&node);
        let daemon = Arc::new(Self {
            node: node.clone(),
            jobs: Jobs::new(node.clone(), relays.clone()),
            relays,
            assisting: Mutex::default(),
            viewers_inspections: Arc::new(Semaphore::new(inspect::usual_inspection(&node.settings).1)),
            readiness: Mutex::default(),
            is_check_due: Default::default(),
            look_up,
            started_at: Timestamp::now(),
        });
        if let Some(membership) = node.membership.clone() {
            let daemon = daemon.clone();
            membership.keep(node.metrics.clone(), move || daemon.about())?;
        }
        // Relays come first: they get their memory before any job, and a job may name one as its storage.
        daemon.relays.open(&node.metrics).await?;
        daemon.jobs.pick_up_undone().await?;
        node.until_stopping(dispatch);
        node.until_stopping(daemon.jobs.clone().expire());
        if let Some(membership) = node.membership.clone() {
            node.until_stopping(daemon.clone().reconcile(membership));
            node.until_stopping(node.clone().try_exchange());
        }
        daemon.protect();
        let observed = Arc::downgrade(&daemon.jobs);
        node.metrics.observe(move || observed.upgrade().map(|jobs| jobs.load()).unwrap_or_default());
        Ok(daemon)
    }

    /// Waits for the relays and jobs to stop and store their ends. Call it once `stopping` has fired.
    pub async fn drain(&self) {
        let Node { tasks, membership, store, .. } = &*self.node;
        tasks.close();
        self.jobs.end_admission().await;
        tasks.wait().await;
        if let Some(membership) = membership {
            membership.leave(&store.db).await;
        }
        store.db.close().await;
    }

    pub fn settings(&self) -> &Settings {
        &self.node.settings
    }

    /// A storage as a request gives it: a name, `relay:ID` or a URI.
    pub fn storage(&self, given: &str) -> Result<SecretString, Rejection> {
        self.relays.check_readable(given)?;
        self.jobs.locate(given)
    }

    fn about(&self) -> About {
        let assisting = lock(&self.assisting).iter().map(|(job, _)| job.clone()).collect();
        About { assisting, ..About::of(&self.node.queue.memory, &self.node.stopping) }
    }

    /// What this daemon is called, if it shares its store.
    pub fn replica_name(&self) -> Option<String> {
        self.node.membership.as_ref().map(|membership| membership.tenure().name.clone())
    }

    /// The live ones, by name. Without a shared store that is this daemon.
    pub async fn replicas(&self) -> Result<Vec<Replica>> {
        let Some(membership) = &self.node.membership else {
            let (id, name, about) = (String::new(), self.node.settings.replica_name(), self.about());
            let jobs = self.jobs.live_ids();
            let relays = self.relays.records().map(|record| record.id).collect();
            let this = Peer { id, name, started_at: self.started_at, seen_at: Timestamp::now(), about };
            return Ok(vec![Replica::new(this, jobs, relays)]);
        };
        let db = &self.node.store.db;
        let jobs = "SELECT owner, id FROM jobs WHERE state IN ('queued', 'running') AND owner <> '' ORDER BY id";
        let jobs: Vec<(String, String)> = db.rows(sql(jobs)).await?;
        let relays: Vec<(String, String)> = db.rows(sql("SELECT owner, id FROM relays ORDER BY id")).await?;
        let replica = |peer: Peer| {
            let owned = |rows: &[(String, String)]| {
                rows.iter().filter(|(owner, _)| *owner == peer.id).map(|(_, id)| id.clone()).collect()
            };
            let (jobs, relays) = (owned(&jobs), owned(&relays));
            Replica::new(peer, jobs, relays)
        };
        Ok(membership.read_peers(db).await?.into_iter().map(replica).collect())
    }
}
