use crate::azure::AZURITE;
use crate::s3::MINIO;
use crate::{Sample, freeze};

#[test]
fn a_log_frozen_from_store_to_store_stays_the_same() {
    for (prefix, sample) in [("across/small", Sample::small()), ("across/large", Sample::large())] {
        let stops = [sample.uri(), MINIO.uri(prefix), AZURITE.uri(prefix), MINIO.uri(&format!("{prefix}-again"))];
        for hop in stops.windows(2) {
            freeze(&hop[0], &hop[1]).run().assert_success();
        }
        sample.assert_stored_at(&stops[3]);
    }
}

#[test]
fn freezing_never_writes_into_a_prefix_that_is_in_use() {
    let (first, second) = (Sample::small(), Sample::new(4, 1, 10));
    MINIO.upload(first.path(), "across/used");
    freeze(&second.uri(), &MINIO.uri("across/used")).run().assert_refused(&["s3://redo/across/used"]);
    first.assert_stored_at(&MINIO.uri("across/used"));
}
