//! `ReadMeta` and `Inspect`. The log of a relay may be on another replica's disk, and that one then does the reading.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use prost::Message;

use crate::api::{inspection, pb, requests};
use crate::daemon::{Daemon, Lookup, Rejection, places};
use crate::error::{Error, Result};
use crate::recover;
use crate::settings::Role;

pub async fn read_meta(daemon: &Arc<Daemon>, request: pb::ReadMetaRequest) -> Result<pb::ReadMetaResponse, Rejection> {
    match daemon.look_up_elsewhere(&request.storage, || Lookup::Meta(request.encode_to_vec())).await? {
        Some(answer) => decode(&answer),
        None => read_meta_here(daemon, request).await,
    }
}

/// The caller's right to the request's places has been checked.
pub async fn inspect(
    daemon: &Arc<Daemon>,
    request: pb::InspectRequest,
    role: Role,
) -> Result<pb::InspectResponse, Rejection> {
    match daemon.look_up_elsewhere(&request.storage, || Lookup::Inspection(request.encode_to_vec(), role)).await? {
        Some(answer) => decode(&answer),
        None => inspect_here(daemon, request, role).await,
    }
}

/// For another replica.
pub fn answer(daemon: Arc<Daemon>, lookup: Lookup) -> BoxFuture<'static, Result<Vec<u8>, Rejection>> {
    Box::pin(async move {
        Ok(match lookup {
            Lookup::Meta(request) => read_meta_here(&daemon, decode(&request)?).await?.encode_to_vec(),
            Lookup::Inspection(request, role) => inspect_here(&daemon, decode(&request)?, role).await?.encode_to_vec(),
        })
    })
}

fn decode<T: Message + Default>(bytes: &[u8]) -> Result<T, Rejection> {
    Ok(T::decode(bytes).map_err(Error::internal)?)
}

async fn read_meta_here(daemon: &Daemon, request: pb::ReadMetaRequest) -> Result<pb::ReadMetaResponse, Rejection> {
    let log = requests::lookup(daemon.storage(&request.storage)?, request.changefeed, &request.retry_deadline)?;
    Ok(inspection::extent(recover::read_meta(&log).await?))
}

async fn inspect_here(
    daemon: &Daemon,
    request: pb::InspectRequest,
    role: Role,
) -> Result<pb::InspectResponse, Rejection> {
    let log = requests::lookup(daemon.storage(&request.storage)?, request.changefeed.clone(), &request.retry_deadline)?;
    let backup = requests::given(request.from_backup.clone());
    let backup = backup.map(|backup| places::backup(daemon.settings(), &backup)).transpose()?;
    let memory_limit = requests::memory_limit(&request.memory_limit)?;
    let storage = request.storage.clone();
    Ok(inspection::answer(
        daemon.inspect(&storage, requests::inspection(log, request)?, backup, memory_limit, role).await?,
    ))
}
