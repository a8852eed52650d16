//! The part of `mysql://user:password@host:port/path?options` that sinks, sources and the job store share.
//!
//! Errors and notes never quote the URI.

use crate::uri::{Options, Parts, decode};
use secrecy::SecretString;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use tokio_rustls::rustls::RootCertStore;
use tokio_rustls::rustls::pki_types::CertificateDer;

pub const EXAMPLE: &str = "mysql://user:password@host:3306/";
pub const NEEDS_TLS: &str =
    "the account needs its password in clear text, which is sent only over TLS; use a +ssl scheme";

/// Where a server is, and how to log in to it.
#[derive(Clone, Debug)]
pub struct Login {
    /// A name or an address; IPv6 without its brackets.
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: SecretString,
    /// When present, a connection without TLS must be refused.
    pub tls: Option<Tls>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    /// The roots to trust instead of the system's.
    pub ca: Option<PathBuf>,
    pub cert_and_key: Option<(PathBuf, PathBuf)>,
}

pub struct ServerUri<'a> {
    pub login: Login,
    /// Without its slashes, and still percent-encoded.
    pub path: &'a str,
    /// Those that are not about TLS.
    pub options: Options,
    /// What the TLS options ask for and do not get, a line each.
    pub notes: Vec<String>,
}

impl<'a> ServerUri<'a> {
    /// The caller has checked the scheme.
    pub fn parse(parts: Parts<'a>, default_port: u16) -> Result<Self, String> {
        let mut options = Options::parse(parts.query)?;
        let mut notes = Vec::new();
        let tls = tls(&mut options, parts.scheme.ends_with("+ssl"), &mut notes);
        // Otherwise the start of such a password would be taken for the host and port, and shown in errors.
        if parts.path.contains('@') || options.mention('@') {
            return Err(
                "there is an @ after the host; in a user name or password, write / as %2F, ? as %3F and @ as %40"
                    .to_owned(),
            );
        }
        let (account, address) = parts.authority.rsplit_once('@').unwrap_or(("", parts.authority));
        let (user, password) = account.split_once(':').unwrap_or((account, ""));
        let (host, port) = host_and_port(address, default_port)?;
        let user = if user.is_empty() { "root".to_owned() } else { decode(user, "the user name")? };
        let login = Login { host, port, user, password: decode(password, "the password")?.into(), tls };
        Ok(Self { login, path: parts.path.trim_matches('/'), options, notes })
    }
}

impl Login {
    pub fn address(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }
}

/// The authorities that this machine trusts, beside the public ones that are built in.
pub fn system_roots() -> Vec<CertificateDer<'static>> {
    let mut roots = rustls_native_certs::load_native_certs().certs;
    roots.retain(|root| RootCertStore::empty().add(root.clone()).is_ok());
    roots
}

fn host_and_port(address: &str, default_port: u16) -> Result<(String, u16), String> {
    let (host, port) = match address.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, port)) if host.parse::<Ipv6Addr>().is_ok() => (host, port),
        _ => {
            let (host, port) = address.split_at(address.find(':').unwrap_or(address.len()));
            if host.is_empty() || !host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) {
                return Err(format!("the host must be a name or an address (IPv6 in brackets), as in {EXAMPLE}"));
            }
            (host, port)
        }
    };
    let port = match port {
        "" | ":" => Some(default_port),
        port => port.strip_prefix(':').and_then(|port| port.parse().ok()).filter(|port| *port != 0),
    };
    Ok((host.to_owned(), port.ok_or_else(|| format!("the port must be a number from 1 to 65535, as in {EXAMPLE}"))?))
}

fn tls(options: &mut Options, required: bool, notes: &mut Vec<String>) -> Option<Tls> {
    let [ca, cert, key] = ["ssl-ca", "ssl-cert", "ssl-key"].map(|name| options.take(name).map(PathBuf::from));
    let enabled = required || ca.is_some();
    if !enabled && (cert.is_some() || key.is_some()) {
        notes.push("ssl-cert and ssl-key are ignored, and TLS is off, without ssl-ca or a +ssl scheme".to_owned());
    } else if cert.is_some() != key.is_some() {
        notes.push("no client certificate is sent, because that needs both ssl-cert and ssl-key".to_owned());
    }
    enabled.then(|| Tls { ca, cert_and_key: cert.zip(key) })
}
