//! Accounts that log in through MariaDB's plugins.

use redoubt_kit::{Flavour, Server, scratch_dir, tool};

use crate::tls::certificate;
use crate::{Case, seed};

fn plugin_dir() -> String {
    let prefix = tool("mariadbd-safe").canonicalize().unwrap().ancestors().nth(2).unwrap().to_owned();
    format!("--plugin-dir={}/lib/mysql/plugin", prefix.display())
}

#[test]
fn an_ed25519_account_recovers() {
    let server = Server::start(Flavour::MariaDb, &[&plugin_dir(), "--plugin-load-add=auth_ed25519"]);
    seed(&server, 3);
    server.exec("CREATE USER curved IDENTIFIED VIA ed25519 USING PASSWORD('hunter2'); GRANT ALL ON *.* TO curved");
    let apply =
        |password| Case::updating(3).apply_to(&format!("mysql://curved:{password}@{}/", server.address())).run();
    apply("hunter3").assert_refused(&["denied"]);
    apply("hunter2").assert_success();
    assert_eq!(server.number("SELECT SUM(n) FROM app.t"), 3);
}

#[test]
fn a_password_in_clear_text_is_sent_only_over_tls() {
    let dir = scratch_dir();
    certificate(dir.path(), "ca", true);
    certificate(dir.path(), "server", false);
    let at = dir.path().display();
    let (cert, key) = (format!("--ssl-cert={at}/server.pem"), format!("--ssl-key={at}/server.key"));
    let pam = ["--plugin-load-add=auth_pam_v1", "--pam-use-cleartext-plugin"];
    let server = Server::start(Flavour::MariaDb, &[&plugin_dir(), &cert, &key, pam[0], pam[1]]);
    server.exec("CREATE USER redoubt_nobody IDENTIFIED VIA pam");
    let uri = format!("mysql://redoubt_nobody:hunter2@{}/", server.address());
    let case = Case::updating(1);
    case.apply_to(&uri).run().assert_refused(&["clear text", "+ssl"]);
    // The machine has no such user, so getting the server's own verdict is as far as it goes.
    case.apply_to(&format!("{uri}?ssl-ca={at}/ca.pem")).run().assert_refused(&["1045"]);
}
