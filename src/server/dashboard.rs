//! Serves the dashboard's files from the binary. They hold no data, and so need no token.

use axum::Router;
use axum::routing::get;
use http::header;

use crate::api;

/// The page loads nothing from elsewhere, cannot be framed, and cannot turn a string into markup or code.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

/// A route, its media type and its content.
type File = (&'static str, &'static str, &'static [u8]);

macro_rules! files {
    ($kind:literal: $($name:literal)+) => {
        &[$((concat!("/dashboard/", $name), $kind, include_bytes!(concat!("dashboard/", $name)))),+]
    };
}

const FILES: [&[File]; 5] = [
    &[("/", "text/html; charset=utf-8", include_bytes!("dashboard/index.html"))],
    // The page encodes its calls by these, so that it cannot drift from the API.
    &[("/dashboard/descriptors.bin", "application/octet-stream", api::DESCRIPTORS)],
    files!("image/svg+xml": "icon.svg"),
    files!("text/css; charset=utf-8": "base.css" "views.css"),
    files!("text/javascript; charset=utf-8":
        "api.js" "binlog.js" "chart.js" "details.js" "dom.js" "format.js" "job.js" "jobs.js" "main.js" "pager.js" "places.js"
        "problem.js" "progress.js" "protobuf.js" "start.js" "stop.js" "timeline.js" "widgets.js"
        "relay.js" "relay-actions.js" "relays.js" "replicas.js" "shares.js" "draft.js" "forms.js" "positions.js"
        "summary.js" "target.js" "backups.js" "readiness.js" "restore.js" "changes.js" "undo.js"
    ),
];

pub fn routes() -> Router {
    FILES.into_iter().flatten().fold(Router::new(), |router, &(path, kind, content)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "no-referrer"),
            // After an upgrade, no browser may mix old modules with new ones.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, content)))
    })
}
