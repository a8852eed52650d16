//! The daemon: gRPC, gRPC-Web, health and metrics on one port.
//!
//! Shutdown goes in this order: stop intake, stop the relays and jobs and store their ends, let the streams send them, close.

mod backups;
mod call;
mod dashboard;
mod follow;
mod gate;
mod intake;
mod listener;
mod lookups;
mod relays;
mod service;
mod tls;
mod undo;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use futures_util::Stream;
use gate::Gate;
use http::{StatusCode, header};
use listener::Connection;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_web::GrpcWebLayer;
use tower::Layer;

use crate::api;
use crate::api::pb::backup_service_server::{self, BackupServiceServer};
use crate::api::pb::recovery_service_server::{self, RecoveryServiceServer};
use crate::api::pb::relay_service_server::{self, RelayServiceServer};
use crate::api::pb::undo_service_server::{self, UndoServiceServer};
use crate::daemon::metrics::Metrics;
use crate::daemon::{self, Daemon};
use crate::error::{Error, Result};
use crate::settings::Settings;

/// As health checks name them; the first stands for the whole daemon.
const SERVICES: [&str; 5] = [
    "",
    recovery_service_server::SERVICE_NAME,
    relay_service_server::SERVICE_NAME,
    backup_service_server::SERVICE_NAME,
    undo_service_server::SERVICE_NAME,
];
const MAX_REQUEST_BYTES: usize = 1 << 20;
const MAX_CALLS_PER_CONNECTION: u32 = 1024;
/// Of health checks and reflection, whose requests hold one name.
const MAX_NAME_REQUEST_BYTES: usize = 4096;
const MAX_PROBE_CONNECTIONS: u32 = 256;
const MAX_CALLS_PER_PROBE_CONNECTION: u32 = 8;
/// A connection to the probes' port is closed after twice this, so that idle ones cannot keep a kubelet out.
const PROBE_CONNECTION_AGE: Duration = Duration::from_secs(10);
/// For a call's first answer. An inspection reads a whole log before it has one.
const CALL_TIMEOUT: Duration = Duration::from_secs(3600);
/// Once the jobs have stopped, only a stream that never ends by itself, such as a health watch, lasts longer.
const LAST_SNAPSHOT_WAIT: Duration = Duration::from_secs(1);

/// Serves until `stopping` fires. `ready` is told the daemon's URL.
pub async fn serve(
    settings: Arc<Settings>,
    metrics: Arc<Metrics>,
    stopping: CancellationToken,
    ready: impl FnOnce(&str),
) -> Result<()> {
    raise_file_limit();
    // All that can be wrong with the settings is found before a job is resumed.
    let tls = tls::Tls::new(&settings)?;
    let (listener, address) = listener::bind("listen", &settings.listen).await?;
    let gate = Gate::new(settings.clone(), metrics.clone(), address.ip().to_canonical().is_loopback())?;
    let probes = match &settings.health_listen {
        Some(address) => Some(listener::bind("health_listen", address).await?.0),
        None => None,
    };
    let daemon = Daemon::open(settings.clone(), metrics.clone(), lookups::answer, stopping.clone()).await?;

    let (reporter, checks) = tonic_health::server::health_reporter();
    for service in SERVICES {
        reporter.set_service_status(service, ServingStatus::Serving).await;
    }
    let health = |most_calls| health(checks.clone(), most_calls, stopping.clone());
    let service = service::Service::new(settings.clone(), metrics.clone(), daemon.clone());
    let router = router(service, metrics, gate, health(settings.max_connections), settings.max_connections)?;
    let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
    let closing = CancellationToken::new();
    let server = Server::builder().timeout(CALL_TIMEOUT).max_concurrent_streams(MAX_CALLS_PER_CONNECTION);
    let connections = listener::connections(listener, tls, settings.max_connections);
    let api = tokio::spawn(run(server, router, connections, closing.clone()));
    let probes = probes.map(|probes| {
        let server = Server::builder()
            .max_concurrent_streams(MAX_CALLS_PER_PROBE_CONNECTION)
            .max_connection_age(PROBE_CONNECTION_AGE)
            .max_connection_age_grace(PROBE_CONNECTION_AGE);
        let health = health(MAX_PROBE_CONNECTIONS * MAX_CALLS_PER_PROBE_CONNECTION);
        tokio::spawn(run(server, health, listener::connections(probes, None, MAX_PROBE_CONNECTIONS), closing.clone()))
    });
    tracing::info!(url, version = env!("CARGO_PKG_VERSION"), memory_limit = settings.memory_limit(), "listening");
    ready(&url);

    stopping.cancelled().await;
    tracing::info!("stopping");
    for service in SERVICES {
        reporter.set_service_status(service, ServingStatus::NotServing).await;
    }
    if tokio::time::timeout(settings.drain_deadline, daemon.drain()).await.is_err() {
        tracing::warn!("jobs were still stopping at the drain deadline; the next start finds them interrupted");
    }
    closing.cancel();
    let closed = futures_util::future::join_all([api].into_iter().chain(probes));
    let _ = tokio::time::timeout(LAST_SNAPSHOT_WAIT, closed).await;
    Ok(())
}

/// Finds what `serve` would refuse in the settings, without listening or opening the store.
pub async fn check(settings: &Arc<Settings>) -> Result<()> {
    daemon::check_settings(settings)?;
    tls::Tls::new(settings)?;
    let addresses = tokio::net::lookup_host(&settings.listen).await;
    let mut addresses = addresses.map_err(|error| Error::invalid("listen", error))?;
    let on_loopback = addresses.all(|address| address.ip().to_canonical().is_loopback());
    Gate::new(settings.clone(), Metrics::new()?.into(), on_loopback).map(drop)
}

fn router(
    service: service::Service,
    metrics: Arc<Metrics>,
    gate: Arc<Gate>,
    health: Router,
    most_reflections: u32,
) -> Result<Router> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let relays = RelayServiceServer::new(service.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
    let backups = BackupServiceServer::new(service.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
    let undo = UndoServiceServer::new(service.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
    let recovery = RecoveryServiceServer::new(service).max_decoding_message_size(MAX_REQUEST_BYTES);
    let scrape = async move || ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics.render());
    let unknown = async |request: Request| {
        gate::refuse(&request, StatusCode::NOT_FOUND, Status::unimplemented("there is no such service or page"))
    };
    let (v1, v1alpha) = (reflection().build_v1(), reflection().build_v1alpha());
    let v1 = v1.map_err(Error::internal)?.max_decoding_message_size(MAX_NAME_REQUEST_BYTES);
    let v1alpha = v1alpha.map_err(Error::internal)?.max_decoding_message_size(MAX_NAME_REQUEST_BYTES);
    let reflection = Routes::from(Router::new())
        .add_service(GrpcWebLayer::new().layer(v1))
        .add_service(GrpcWebLayer::new().layer(v1alpha));
    let guarded = Routes::from(Router::new())
        .add_service(GrpcWebLayer::new().layer(recovery))
        .add_service(GrpcWebLayer::new().layer(relays))
        .add_service(GrpcWebLayer::new().layer(backups))
        .add_service(GrpcWebLayer::new().layer(undo))
        .into_axum_router()
        .route_layer(from_fn_with_state(intake::PerRole::request_bytes(), intake::read_whole))
        .merge(counted(reflection, most_reflections))
        .route("/metrics", get(scrape))
        .fallback(unknown)
        .layer(from_fn_with_state(gate.clone(), gate::authenticate));
    // A browser sends no token when it loads a page, so fixed files that hold no data are merged in at this level.
    let pages = guarded.merge(dashboard::routes());
    Ok(pages.layer(from_fn_with_state(gate.clone(), gate::check_page)).merge(health).layer(gate.cors()))
}

fn counted(routes: Routes, most_calls: u32) -> Router {
    let places = intake::PerRole::new(most_calls as usize);
    routes.into_axum_router().route_layer(from_fn_with_state(places, intake::count))
}

fn health(checks: HealthServer<impl Health>, most_calls: u32, stopping: CancellationToken) -> Router {
    let service = checks.max_decoding_message_size(MAX_NAME_REQUEST_BYTES);
    let plain = async move || match stopping.is_cancelled() {
        false => (StatusCode::OK, "serving\n"),
        true => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
    };
    let routes = Routes::from(Router::new()).add_service(GrpcWebLayer::new().layer(service));
    counted(routes, most_calls).route("/healthz", get(plain))
}

async fn run(
    server: Server,
    router: Router,
    connections: impl Stream<Item = io::Result<Connection>>,
    closing: CancellationToken,
) {
    let server = server.accept_http1(true).http2_keepalive_interval(Some(Duration::from_secs(30)));
    if let Err(error) = server.serve_with_incoming_shutdown(router, connections, closing.cancelled_owned()).await {
        tracing::error!("the server stopped: {error}");
    }
}

/// The usual soft limit of 1,024 files is below `max_connections`.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
