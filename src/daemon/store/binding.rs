//! Ties a job to what its names meant when it was admitted, so that new settings cannot move it to another server.

use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use super::spec::Spec;
use crate::error::{Error, Result};
use crate::recover::JobRequest;
use crate::settings::is_name;
use crate::storage::Location;
use crate::target::uri::SinkUri;

/// Free of credentials. A place is absent if it was not given by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Binding {
    storage: Option<String>,
    target: Option<String>,
}

impl Binding {
    pub fn of(spec: &Spec, request: &JobRequest) -> Result<Self> {
        let storage = Location::parse(&request.log.storage)?.address();
        Ok(Self { storage: is_name(&spec.storage).then_some(storage), ..Self::of_target(spec, &request.server_uri)? })
    }

    pub fn of_target(spec: &Spec, sink_uri: &SecretString) -> Result<Self> {
        let target = SinkUri::parse(sink_uri)?.login.address().to_ascii_lowercase();
        Ok(Self { storage: None, target: is_name(&spec.target).then_some(target) })
    }

    pub fn check(&self, now: &Self) -> Result<()> {
        self.check_target(now)?;
        let next_step = "Put the setting back, or resume the job if the log has moved there.";
        same("storage", self.storage.as_deref(), now.storage.as_deref(), next_step)
    }

    pub fn check_target(&self, now: &Self) -> Result<()> {
        let next_step = "Put the setting back. If that server is meant, name it in a new job or a seal of its own.";
        same("target", self.target.as_deref(), now.target.as_deref(), next_step)
    }
}

fn same(field: &str, then: Option<&str>, now: Option<&str>, next_step: &str) -> Result<()> {
    let Some((then, now)) = then.zip(now).filter(|(then, now)| then != now) else { return Ok(()) };
    let cause = format!("the name meant {then} when the job was admitted, and now means {now}");
    Err(Error::invalid(field, cause).with_next_step(next_step))
}
