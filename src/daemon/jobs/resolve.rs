//! Turns a stored request into the job that would run now, under today's settings.

use std::path::PathBuf;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};

use super::Jobs;
use crate::daemon::places::{self, forbidden, is_within};
use crate::daemon::rejection::Rejection;
use crate::daemon::store::binding::Binding;
use crate::daemon::store::spec::Spec;
use crate::error::{Error, Result};
use crate::model::options::JobKind;
use crate::recover::JobRequest;
use crate::settings::units::format_size;

/// A job as it would run now.
pub struct Resolved {
    pub request: JobRequest,
    pub binding: Binding,
    pub scratch_dir: PathBuf,
    pub memory_limit: u64,
    pub replicas: u32,
}

impl Jobs {
    pub async fn resolve(self: &Arc<Self>, spec: &Spec) -> Result<Resolved, Rejection> {
        self.relays.learn_of(&spec.storage).await?;
        let (jobs, spec) = (self.clone(), spec.clone());
        tokio::task::spawn_blocking(move || jobs.resolve_now(&spec)).await.map_err(Error::from)?
    }

    fn resolve_now(&self, spec: &Spec) -> Result<Resolved, Rejection> {
        let settings = &*self.node.settings;
        let storage =
            if spec.kind.has_backups() { self.locate_backups(&spec.storage)? } else { self.locate(&spec.storage)? };
        let server = match spec.kind {
            JobKind::Backup => places::source(settings, &spec.source_uri, &spec.source)?,
            JobKind::Drill => places::scratch_target(settings, &spec.target)?,
            _ => places::target(settings, &spec.sink_uri, &spec.target)?,
        };
        let mut request = spec.request(storage, server)?;
        let memory_limit = self.memory(spec.options.memory_limit, settings.job_memory_limit())?;
        // An apply needs no more of it than its position.
        if let Some(given) =
            spec.options.from_backup.as_ref().filter(|_| spec.options.from.is_none() || spec.kind.has_backups())
        {
            request.options.from_backup = Some(places::backup(settings, given)?.expose_secret().to_owned());
        }
        let scratch_dir = match &spec.options.tmp_dir {
            None => settings.scratch_dir(),
            Some(dir) if is_within(dir, settings.scratch_roots.iter().chain([&settings.scratch_dir()])) => dir.clone(),
            Some(_) => return Err(forbidden("tmp_dir", "is not an absolute path within scratch_dir or scratch_roots")),
        };
        let replicas = spec.options.replicas.unwrap_or(1);
        Ok(Resolved { binding: Binding::of(spec, &request)?, request, scratch_dir, memory_limit, replicas })
    }

    /// What was asked for, or else as much of `usual` as the relays leave.
    pub fn memory(&self, wanted: Option<u64>, usual: u64) -> Result<u64> {
        let (all, left) = (self.node.settings.memory_limit(), self.node.queue.memory.for_jobs());
        let cause = match wanted {
            None => return Ok(usual.min(left)),
            Some(wanted) if wanted > all => format!("exceeds the daemon's {}", format_size(all)),
            Some(wanted) if wanted > left => {
                format!("exceeds the {} that the daemon's relays leave", format_size(left))
            }
            Some(wanted) => return Ok(wanted),
        };
        Err(Error::invalid("memory_limit", cause))
    }

    /// As `locate`, but a relay's backups are always in one place.
    pub fn locate_backups(&self, given: &str) -> Result<SecretString, Rejection> {
        match places::relay_id(given) {
            Some(id) => self.relays.lasting_storage(id),
            None => places::storage(&self.node.settings, given),
        }
    }

    /// A storage by its name, `relay:ID` or a URI. A relay's files may be on another replica.
    pub fn locate(&self, given: &str) -> Result<SecretString, Rejection> {
        match places::relay_id(given) {
            Some(id) => self.relays.storage(id),
            None => places::storage(&self.node.settings, given),
        }
    }
}
