//! TLS to the target follows the sink URI.

use std::path::Path;
use std::process::Command;

use redoubt_kit::{Flavour, Server, scratch_dir, tool};

use crate::{Case, seed};

/// Makes `NAME.pem` and `NAME.key`, for an authority or else signed by `ca`.
pub fn certificate(dir: &Path, name: &str, authority: bool) {
    let mut command = Command::new(tool("openssl"));
    command.current_dir(dir).args(["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]);
    command.args(["-subj", &format!("/CN={name}"), "-keyout", &format!("{name}.key"), "-out", &format!("{name}.pem")]);
    if !authority {
        command.args(["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]);
        command.args(["-addext", "subjectAltName=IP:127.0.0.1"]);
    }
    assert!(command.output().unwrap().status.success());
}

#[test]
fn the_servers_certificate_is_checked_and_the_clients_is_shown() {
    let dir = scratch_dir();
    for (name, authority) in [("ca", true), ("stranger", true), ("server", false), ("client", false)] {
        certificate(dir.path(), name, authority);
    }
    let (at, case) = (dir.path().display(), Case::updating(3));
    let options =
        [format!("--ssl-ca={at}/ca.pem"), format!("--ssl-cert={at}/server.pem"), format!("--ssl-key={at}/server.key")];
    for flavour in Flavour::private() {
        let server = Server::start(flavour, &options.each_ref().map(String::as_str));
        seed(&server, 3);
        server.exec("CREATE USER sure REQUIRE X509; GRANT ALL ON *.* TO sure");
        let apply = |options: String| case.apply_to(&format!("mysql+ssl://sure@{}/?{options}", server.address())).run();
        apply(String::new()).assert_refused(&["TLS"]);
        apply(format!("ssl-ca={at}/stranger.pem")).assert_refused(&["TLS"]);
        apply(format!("ssl-ca={at}/ca.pem")).assert_refused(&["denied"]);
        apply(format!("ssl-ca={at}/ca.pem&ssl-cert={at}/client.pem&ssl-key={at}/client.key")).assert_success();
        assert_eq!(server.number("SELECT SUM(n) FROM app.t"), 3);
        let by_system = format!("mysql+ssl://root@{}/", server.address());
        case.apply_to(&by_system).env("SSL_CERT_FILE", format!("{at}/ca.pem")).run().assert_success();
    }
}

#[test]
fn a_server_without_tls_is_refused_when_the_uri_asks_for_it() {
    let server = Server::start(Flavour::MariaDb, &["--skip-ssl"]);
    Case::updating(1)
        .apply_to(&server.uri().replace("mysql://", "mysql+ssl://"))
        .run()
        .assert_refused(&["requires TLS"]);
}
