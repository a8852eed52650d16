use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::LazyLock;

use redoubt_kit::stores::{BUCKET, Cutter, Minio};
use redoubt_kit::{Fault, Proxy};

use crate::{Sample, freeze, meta, redoubt, redoubt_with, run_hiding};

/// Each test has a prefix of its own.
pub static MINIO: LazyLock<Minio> = LazyLock::new(Minio::start);
const KEYS: [&str; 2] = [Minio::ACCESS_KEY, Minio::SECRET_KEY];

fn stored(sample: Sample, prefix: &str) -> Sample {
    MINIO.upload(sample.path(), prefix);
    sample
}

#[test]
fn a_log_of_more_objects_than_one_page_is_recovered_and_its_neighbour_ignored() {
    let sample = stored(Sample::new(1100, 2, 20), "many +é/log");
    stored(Sample::new(1, 5000, 10), "many +é/log-of-another");
    sample.assert_recovered_from(&MINIO.uri("/many +é/log/"));
}

#[test]
fn a_download_that_is_cut_again_and_again_resumes_at_its_offset() {
    let sample = stored(Sample::new(2, 20, 100_000), "cut");
    let cutter = Cutter::to(MINIO.address(), 50_000);
    sample.assert_recovered_from(&MINIO.uri_through(cutter.address(), "cut"));
    assert!(cutter.cuts() >= 40);
}

#[test]
fn lost_requests_and_replies_are_retried() {
    let sample = stored(Sample::new(200, 2, 20), "lossy");
    let proxy = Proxy::to(MINIO.address());
    let listing = proxy.on("list-type", Fault::DropReply);
    proxy.at_random(1, 0.2, &[Fault::Cut, Fault::DropReply]);
    sample.assert_recovered_from(&MINIO.uri_through(proxy.address(), "lossy"));
    assert!(listing.fired() && proxy.faults() > 10);
}

#[test]
fn a_stall_is_shown_and_outlasted() {
    let sample = stored(Sample::small(), "stall");
    let proxy = Proxy::to(MINIO.address());
    let (storage, silenced) = (MINIO.uri_through(proxy.address(), "stall"), proxy.on("_row_", Fault::BlackHole));
    let output = sample.assert_recovered_by(|sink| {
        redoubt(&["apply", "--storage", &storage, "--sink-uri", sink, "--retry-deadline", "10s"]).run()
    });
    assert!(silenced.fired() && output.mentions("retrying") && output.mentions("no answer"), "{output}");
}

#[test]
fn a_store_that_stays_away_is_a_fault_worth_retrying() {
    let proxy = Proxy::to(MINIO.address());
    proxy.refuse(true);
    let give_up = ["--retry-deadline", "1s", "--detailed-exit-codes"];
    let output = run_hiding(meta(&MINIO.uri_through(proxy.address(), "away")).args(give_up), &KEYS);
    assert_eq!(output.status.code(), Some(3), "{output}");
    assert!(output.mentions("gave up") && output.mentions("s3://redo/away") && output.mentions(proxy.address()));
}

#[test]
fn a_signal_ends_a_stalled_download() {
    stored(Sample::small(), "signal");
    let proxy = Proxy::to(MINIO.address());
    let held = proxy.on("_row_", Fault::Hold);
    let mut running = redoubt(&["inspect", "--storage", &MINIO.uri_through(proxy.address(), "signal")]).spawn();
    held.wait();
    proxy.stall(true);
    running.process.terminate();
    running.wait().assert_refused(&["cancelled"]);
}

#[test]
fn an_object_that_goes_after_the_listing_is_never_taken_for_empty() {
    let sample = stored(Sample::new(1, 2, 20), "gone");
    let (proxy, name) = (Proxy::to(MINIO.address()), &sample.row_files()[0]);
    let held = proxy.on("_row_", Fault::Hold);
    let running = redoubt(&["inspect", "--storage", &MINIO.uri_through(proxy.address(), "gone")]).spawn();
    held.wait();
    MINIO.remove(&format!("gone/{name}"));
    proxy.release();
    running.wait().assert_refused(&[name, "removed"]);
}

#[test]
fn wrong_keys_and_buckets_are_refused_at_once_and_no_key_is_shown() {
    let uri = MINIO.uri("refused");
    for (uri, cause) in [
        (uri.replace(Minio::SECRET_KEY, "hunter2"), "SignatureDoesNotMatch"),
        (uri.replace(Minio::ACCESS_KEY, "hunter2"), "InvalidAccessKeyId"),
        (format!("{uri}&session-token=hunter2"), "InvalidTokenId"),
        (uri.replace("//redo/", "//absent/"), "NoSuchBucket"),
        (format!("{uri}&use-accelerate-endpoint=true"), "Accelerate"),
        (format!("s3://{BUCKET}/refused?endpoint={}", MINIO.endpoint()), "no credentials"),
    ] {
        let output = run_hiding(meta(&uri).arg("--detailed-exit-codes"), &["hunter2", KEYS[0], KEYS[1]]);
        assert!(output.status.code() == Some(2) && output.mentions(cause), "expected {cause}: {output}");
    }
}

#[test]
fn keys_can_come_from_the_environment() {
    let sample = stored(Sample::small(), "environment");
    let keys = [("AWS_ACCESS_KEY_ID", KEYS[0]), ("AWS_SECRET_ACCESS_KEY", KEYS[1])];
    let uri = format!("s3://{BUCKET}/environment?endpoint={}", MINIO.endpoint());
    sample.assert_meta_in(&run_hiding(redoubt_with(&keys, &["meta", "--storage", &uri]), &KEYS));
}

/// Answers one AssumeRole call with MinIO's keys, and gives the request. MinIO's own answer lacks the role's ARN,
/// which the SDK insists on.
fn grant_role(sts: TcpListener) -> String {
    let (mut client, _) = sts.accept().unwrap();
    let (mut request, mut buffer) = (String::new(), [0; 4096]);
    while !request.contains("ExternalId=hunter2") {
        let length = client.read(&mut buffer).unwrap();
        assert!(length > 0, "the request ended early: {request}");
        request += &String::from_utf8_lossy(&buffer[..length]);
    }
    let [key, secret] = KEYS;
    let body = format!(
        "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{key}</AccessKeyId>\
         <SecretAccessKey>{secret}</SecretAccessKey><SessionToken></SessionToken>\
         <Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
    );
    write!(client, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
    request
}

#[test]
fn a_role_is_assumed_with_the_keys_and_the_metadata_service_is_left_alone() {
    let sample = stored(Sample::small(), "role");
    let [sts, metadata] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [sts_url, metadata_url] = [&sts, &metadata].map(|server| format!("http://{}", server.local_addr().unwrap()));
    let variables = [
        ("AWS_ENDPOINT_URL_STS", sts_url.as_str()),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata_url),
        ("AWS_EC2_METADATA_DISABLED", "false"),
    ];
    let granted = std::thread::spawn(|| grant_role(sts));
    let role = "&role-arn=arn:aws:iam::123456789012:role/dr&external-id=hunter2";
    for uri in [MINIO.uri("role"), MINIO.uri("role").replace(Minio::ACCESS_KEY, "only-for-sts") + role] {
        sample.assert_meta_in(&run_hiding(redoubt_with(&variables, &["meta", "--storage", &uri]), &["hunter2"]));
    }
    let request = granted.join().unwrap();
    assert!(request.contains("Credential=only-for-sts/") && request.contains("role%2Fdr"), "{request}");
    metadata.set_nonblocking(true).unwrap();
    assert!(metadata.accept().is_err());
}

#[test]
fn tls_is_verified_and_the_buckets_region_is_followed() {
    let (minio, sample) = (Minio::start_with("eu-west-3", true), Sample::small());
    minio.upload(sample.path(), "tls");
    let trust = [("SSL_CERT_FILE", minio.certificate().to_str().unwrap())];
    sample.assert_meta_in(&redoubt_with(&trust, &["meta", "--storage", &minio.uri("tls")]).run());
    meta(&minio.uri("tls")).run().assert_refused(&["certificate"]);
}

#[test]
fn an_upload_in_parts_outlives_lost_replies_and_takes_the_uris_options() {
    let (sample, proxy) = (Sample::large(), Proxy::to(MINIO.address()));
    let lost = ["partNumber=2", "<CompleteMultipartUpload"].map(|request| proxy.on(request, Fault::DropReply));
    let options = "&storage-class=REDUCED_REDUNDANCY&object-lock-enabled=true";
    freeze(&sample.uri(), &(MINIO.uri_through(proxy.address(), "parts") + options)).run().assert_success();
    assert!(lost.iter().all(|trigger| trigger.fired()));
    sample.assert_stored_at(&MINIO.uri("parts"));
    let headers = MINIO.headers(&format!("parts/{}", sample.row_files()[0]));
    assert!(headers.contains("reduced_redundancy"), "{headers}");
}

/// A store that refuses every request with HTTP 400 and this code.
fn refusing(code: &'static str) -> String {
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    let uri = format!("s3://{BUCKET}/log?endpoint=http://{}", store.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in store.incoming().flatten() {
            let body = format!("<Error><Code>{code}</Code></Error>");
            let _ = client.read(&mut [0; 8192]);
            let _ = write!(
                client,
                "HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    uri
}

#[test]
fn throttling_is_retried_and_so_is_an_expired_token_that_can_be_renewed() {
    let environment = [("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b")];
    let run = |uri: String| redoubt_with(&environment, &["meta", "--storage", &uri, "--retry-deadline", "1s"]).run();
    run(refusing("KMS.ThrottlingException")).assert_refused(&["STORAGE_UNAVAILABLE"]);
    run(refusing("ExpiredToken")).assert_refused(&["STORAGE_UNAVAILABLE"]);
    run(refusing("ExpiredToken") + "&access-key=a&secret-access-key=b").assert_refused(&["STORAGE_DENIED"]);
}
