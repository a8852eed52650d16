//! The kinds of exchange that the other tests do not use.

use redoubt_kit::cluster::{Layout, minio};
use redoubt_kit::scratch_dir;
use redoubt_kit::stores::Azurite;
use serde_json::json;

use crate::site::{ROWS, Site, calm, sharing};

fn spread_through(exchange: &str) {
    let site = Site::start(Layout { exchange: false, settings: &format!("exchange = '{exchange}'"), ..calm() });
    let workload = site.inserts(1, 0);

    site.apply("j", &workload.uri(), json!({}));

    let job = site.cluster.ended("j", "SUCCEEDED");
    assert_eq!(workload.assert_recovered(&site.target), ROWS);
    assert!(sharing(&job, "logBytes") == [0, 1, 2] && sharing(&job, "rowsWritten") == [0, 1, 2], "{job:#}");
}

#[test]
fn a_directory_carries_a_job() {
    let directory = scratch_dir();
    spread_through(&format!("file://{}", directory.path().display()));
}

#[test]
fn a_bucket_that_wants_checksums_carries_a_job() {
    spread_through(&(minio().uri("with-checksums") + "&object-lock-enabled=true"));
}

#[test]
fn azure_carries_a_job() {
    let azurite = Azurite::start();
    spread_through(&azurite.uri("exchange"));
}
