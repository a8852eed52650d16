//! The kinds of exchange, and the size of ranges, that the other tests do not use.

use redoubt_kit::cluster::{Layout, minio};
use redoubt_kit::stores::{Azurite, BUCKET};
use redoubt_kit::workload::{Kind, Spec, Workload};
use redoubt_kit::{Fault, scratch_dir};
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

#[test]
fn ranges_that_span_objects_survive_cut_requests_and_a_lost_replica() {
    let mut site = Site::start(Layout::default());
    // About 100 MB, so that each reader uploads many objects.
    let spec = Spec { tables: 1, files: 12, text_bytes: 16_000, ..Spec::new(Kind::Inserts, ROWS) };
    let workload = Workload::generate(&spec);
    workload.load_target(&site.target);
    let exchange = site.cluster.exchange();
    let cut =
        |nth, verb| exchange.network.on_nth(nth, format!("{verb} /{BUCKET}/{}/", exchange.prefix), Fault::DropReply);
    let cuts = [cut(5, "PUT"), cut(20, "GET")];

    site.apply("j", &workload.uri(), json!({ "max_rows_per_second": 1000 }));
    site.writing("j");
    let worker = (site.cluster.owner("j") + 1) % 3;
    site.cluster[worker].kill();

    let job = site.cluster.ended("j", "SUCCEEDED");
    assert!(cuts.iter().all(|cut| cut.fired()), "{job:#}");
    assert_eq!(workload.assert_recovered(&site.target), ROWS);
    site.assert_exchange_is_cleaned();
}
