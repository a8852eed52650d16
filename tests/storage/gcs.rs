//! Every endpoint here is plain HTTP, for which the machine's default credentials are never looked up.

use std::fs;
use std::process::Command;

use redoubt_kit::stores::{GcsEmulator, GcsMock};
use redoubt_kit::{scratch_dir, tool};
use tempfile::TempDir;

use crate::{Sample, freeze, meta, run_hiding};

/// A new service account's key, and the URI option that names it.
fn credentials() -> (TempDir, String) {
    let key = Command::new(tool("openssl")).args(["genpkey", "-algorithm", "RSA"]).output().unwrap().stdout;
    let account = serde_json::json!({
        "type": "service_account",
        "client_email": "dr@example.com",
        "private_key_id": "1",
        "private_key": String::from_utf8(key).unwrap(),
    });
    credentials_from(&account.to_string())
}

fn credentials_from(text: &str) -> (TempDir, String) {
    let dir = scratch_dir();
    fs::write(dir.path().join("key.json"), text).unwrap();
    let option = format!("&credentials-file={}/key.json", dir.path().display());
    (dir, option)
}

#[test]
fn emulator_serves_a_log_that_is_recovered() {
    let (emulator, sample) = (GcsEmulator::start(), Sample::new(20, 3, 100_000));
    emulator.upload(sample.path(), "a/log");
    sample.assert_recovered_from(&emulator.uri("a/log"));
}

#[test]
fn a_service_account_reads_every_page_of_a_busy_store() {
    let (mock, sample, (_key, credentials)) = (GcsMock::start(), Sample::new(35, 2, 20), credentials());
    mock.upload(sample.path(), "a +é");
    mock.be_busy_for(4);
    let output = sample.assert_recovered_from(&(mock.uri("a +é") + &credentials));
    assert!(output.mentions("HTTP 429") && output.mentions("HTTP 503"), "{output}");
}

#[test]
fn a_large_file_is_written_in_parts() {
    let (mock, sample, (_key, credentials)) = (GcsMock::start(), Sample::large(), credentials());
    let uri = mock.uri("copy") + &credentials;
    freeze(&sample.uri(), &uri).run().assert_success();
    let name = &sample.row_files()[0];
    assert!(mock.object(&format!("copy/{name}")) == fs::read(sample.path().join(name)).ok());
    sample.assert_stored_at(&uri);
}

#[test]
fn missing_or_broken_credentials_are_refused_without_quoting_them() {
    let mock = GcsMock::start();
    meta(&mock.uri("a")).run().assert_refused(&["HTTP 403", "gcs://redo/a"]);
    meta(&(mock.uri("a") + "&credentials-file=/absent.json")).run().assert_refused(&["/absent.json", "No such file"]);
    let (_key, broken) = credentials_from(r#"{"type": "hunter2"}"#);
    run_hiding(meta(&(mock.uri("a") + &broken)), &["hunter2"]).assert_refused(&["key.json", "service account"]);
}
