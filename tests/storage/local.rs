use std::fs;

use redoubt_kit::scratch_dir;
use redoubt_kit::stores::{escape, file_names};

use crate::{Sample, file_uri, freeze, meta, redoubt, run_hiding};

#[test]
fn each_local_scheme_reaches_a_directory_with_an_odd_name() {
    let (sample, parent) = (Sample::small(), scratch_dir());
    let path = escape(&format!("{}/redo +100%?#é", parent.path().display()));
    freeze(&sample.uri(), &format!("file://{path}")).run().assert_success();
    sample.assert_same_files_in(&parent.path().join("redo +100%?#é"));
    for scheme in ["file://", "local://", "nfs://a-host"] {
        sample.assert_meta_in(&meta(&format!("{scheme}{path}/")).run());
    }
}

#[test]
fn a_frozen_meta_is_the_original_byte_for_byte() {
    let (sample, copy) = (Sample::small(), scratch_dir());
    freeze(&sample.uri(), &file_uri(copy.path())).run().assert_success();
    let name = file_names(sample.path()).into_iter().find(|name| name.ends_with(".meta")).unwrap();
    assert_eq!(fs::read(copy.path().join(&name)).unwrap(), fs::read(sample.path().join(&name)).unwrap());
}

#[test]
fn a_log_in_a_subdirectory_is_found() {
    let (sample, parent) = (Sample::small(), scratch_dir());
    freeze(&sample.uri(), &file_uri(&parent.path().join("a/b"))).run().assert_success();
    sample.assert_recovered_from(&file_uri(parent.path()));
}

#[test]
fn reading_a_missing_directory_names_it_and_does_not_create_it() {
    let parent = scratch_dir();
    meta(&file_uri(&parent.path().join("typo"))).run().assert_refused(&["typo"]);
    assert!(file_names(parent.path()).is_empty());
}

#[test]
fn a_uri_that_names_no_log_is_refused_with_its_cause() {
    let sample = Sample::small();
    meta(&sample.path().display().to_string()).run().assert_refused(&["file:///"]);
    meta(&format!("{}/{}", sample.uri(), sample.row_files()[0])).run().assert_refused(&["not a file"]);
    meta("blackhole://").run().assert_refused(&["meta"]);
    run_hiding(meta("s3://key:hunter2@bucket/"), &["hunter2"]).assert_refused(&["bucket"]);
}

#[test]
fn the_log_directory_can_be_the_scratch_directory_and_loses_nothing() {
    let sample = Sample::small();
    fs::write(sample.path().join("notes.txt"), "mine").unwrap();
    let before = file_names(sample.path());
    sample.assert_recovered_by(|sink| {
        redoubt(&["apply", "--storage", &sample.uri(), "--sink-uri", sink, "--tmp-dir"]).arg(sample.path()).run()
    });
    assert_eq!(file_names(sample.path()), before);
}

#[test]
fn a_log_file_that_is_a_broken_link_is_never_skipped() {
    let sample = Sample::small();
    let name = sample.row_files().pop().unwrap();
    fs::remove_file(sample.path().join(&name)).unwrap();
    std::os::unix::fs::symlink("unmounted", sample.path().join(&name)).unwrap();
    redoubt(&["inspect", "--storage", &sample.uri(), "--retry-deadline", "1s"]).run().assert_refused(&[&name]);
}
