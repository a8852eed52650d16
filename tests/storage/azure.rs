//! Every URI here has credentials: without them the library would ask the instance-metadata service.

use std::sync::LazyLock;

use redoubt_kit::stores::{Azurite, BUCKET, Cutter, escape};

use crate::{Sample, freeze, meta, redoubt_with, run_hiding};

/// Each test has a prefix of its own.
pub static AZURITE: LazyLock<Azurite> = LazyLock::new(Azurite::start);

fn signature() -> &'static str {
    &Azurite::SAS.split_once("sig=").unwrap().1[..12]
}

fn with_token(prefix: &str, token: &str) -> String {
    let (endpoint, account) = (AZURITE.endpoint(), Azurite::ACCOUNT);
    format!("azure://{BUCKET}/{prefix}?endpoint={endpoint}&account-name={account}&sas-token={}", escape(token))
}

#[test]
fn a_log_is_recovered_through_cut_downloads() {
    let sample = Sample::new(3, 5, 100_000);
    AZURITE.upload(sample.path(), "cut +é");
    let cutter = Cutter::to(AZURITE.address(), 100_000);
    sample.assert_recovered_from(&AZURITE.uri("cut +é").replace(AZURITE.address(), cutter.address()));
    assert!(cutter.cuts() >= 10);
}

#[test]
fn each_way_of_giving_credentials_works_and_shows_none() {
    let sample = Sample::small();
    AZURITE.upload(sample.path(), "ways");
    let in_endpoint = escape(&format!("{}?{}", AZURITE.endpoint(), Azurite::SAS));
    let environment = [("AZURE_STORAGE_ACCOUNT", Azurite::ACCOUNT), ("AZURE_STORAGE_KEY", Azurite::KEY)];
    let overruled = [("AZURE_STORAGE_ACCOUNT", "other"), ("AZURE_STORAGE_KEY", "d3Jvbmc=")];
    for (uri, variables) in [
        (AZURITE.uri("ways"), overruled),
        (with_token("ways", Azurite::SAS), overruled),
        (with_token("ways", &format!("?{}", Azurite::SAS)), overruled),
        (format!("azblob://{BUCKET}/ways?account-name={}&endpoint={in_endpoint}", Azurite::ACCOUNT), overruled),
        (format!("azblob://{BUCKET}/ways?endpoint={}", AZURITE.endpoint()), environment),
    ] {
        let invocation = redoubt_with(&variables, &["meta", "--storage", &uri]);
        sample.assert_meta_in(&run_hiding(invocation, &[Azurite::KEY, signature()]));
    }
}

#[test]
fn wrong_credentials_and_containers_are_refused_at_once_and_none_is_shown() {
    let uri = AZURITE.uri("refused");
    for (uri, cause) in [
        (uri.replace(Azurite::KEY, "hunter22"), "HTTP 403"),
        (uri.replace(Azurite::KEY, "hunter2!"), "base64"),
        (with_token("refused", &Azurite::SAS.replace(signature(), "hunter2")), "HTTP 403"),
        (uri.replace("//redo/", "//absent/"), "ContainerNotFound"),
    ] {
        run_hiding(meta(&uri), &["hunter2", Azurite::KEY]).assert_refused(&[cause]);
    }
}

#[test]
fn a_token_stays_out_of_the_errors_of_a_broken_network() {
    let cutter = Cutter::to(AZURITE.address(), 5);
    let uri = with_token("broken", Azurite::SAS).replace(AZURITE.address(), cutter.address());
    run_hiding(meta(&uri).args(["--retry-deadline", "1s"]), &[signature()]).assert_refused(&["gave up"]);
}

#[test]
fn an_option_that_cannot_be_sent_stops_a_write_but_not_a_read() {
    let sample = Sample::small();
    let uri = AZURITE.uri("scope") + "&encryption-scope=mine";
    freeze(&sample.uri(), &uri).run().assert_refused(&["encryption-scope"]);
    AZURITE.upload(sample.path(), "scope");
    sample.assert_meta_in(&meta(&uri).run());
}
