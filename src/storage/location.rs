//! The storage URI, with TiCDC's schemes and options. Parsing touches neither the disk nor the network.
//!
//! Neither `Display`, `Debug` nor an error shows an option's value.

use std::fmt;
use std::path::{Path, PathBuf};

use secrecy::{ExposeSecret, SecretString};
use url::Url;

use crate::error::{Error, Result};
use crate::uri::{Options, Parts, decode};

const AZURE_DOMAINS: [&str; 3] =
    [".blob.core.windows.net", ".blob.core.chinacloudapi.cn", ".blob.core.usgovcloudapi.net"];

/// See [`Location::lent_secret`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lent {
    /// A token or a signature made from the environment's credentials.
    Identity,
    /// A token made from the URI's `credentials-file`.
    CredentialsFile,
    /// `AZURE_ENCRYPTION_KEY`.
    EncryptionKey,
}

#[derive(Clone)]
pub struct Location {
    pub(super) place: Place,
    /// Options that are ignored, a line each.
    pub(super) notes: Vec<String>,
}

#[derive(Clone)]
pub(super) enum Place {
    Nowhere,
    Directory(PathBuf),
    Bucket(Box<Bucket>),
}

#[derive(Clone)]
pub(super) struct Bucket {
    pub name: String,
    /// Without slashes around it.
    pub prefix: String,
    pub endpoint: Option<Url>,
    pub service: Service,
}

#[derive(Clone)]
pub(super) enum Service {
    S3(S3Options),
    Gcs(GcsOptions),
    Azure(AzureOptions),
}

#[derive(Clone)]
pub(super) struct S3Options {
    pub region: Option<String>,
    /// The access key and its secret.
    pub keys: Option<(SecretString, SecretString)>,
    pub session_token: Option<SecretString>,
    pub role_arn: Option<String>,
    pub external_id: Option<SecretString>,
    pub path_style: bool,
    pub accelerate: bool,
    pub storage_class: Option<String>,
    pub sse: Option<String>,
    pub sse_kms_key_id: Option<String>,
    pub acl: Option<String>,
    pub object_lock: bool,
    pub signs_bodies: bool,
}

#[derive(Clone)]
pub(super) struct GcsOptions {
    pub credentials_file: Option<String>,
    pub storage_class: Option<String>,
    pub predefined_acl: Option<String>,
}

#[derive(Clone)]
pub(super) struct AzureOptions {
    pub account_name: Option<String>,
    pub account_key: Option<SecretString>,
    pub sas_token: Option<SecretString>,
    pub encryption_key: Option<SecretString>,
    pub encryption_scope: Option<String>,
    pub access_tier: Option<String>,
}

impl Location {
    pub fn parse(uri: &SecretString) -> Result<Self> {
        Self::parse_field("storage", uri)
    }

    /// For a storage that comes in another field of a request.
    pub fn parse_field(field: &str, uri: &SecretString) -> Result<Self> {
        parse(uri.expose_secret()).map_err(|cause| Error::invalid(field, cause))
    }

    pub fn directory(path: &Path) -> Self {
        Self { place: Place::Directory(path.to_owned()), notes: Vec::new() }
    }

    /// A folder inside it, for objects that their reader checks. So S3 is spared the SHA-256 of each upload, which can
    /// cost as much processor time as decoding the log.
    pub fn scratch_folder(&self, name: &str) -> Self {
        let mut place = self.place.clone();
        match &mut place {
            Place::Nowhere => {}
            Place::Directory(path) => path.push(name),
            Place::Bucket(bucket) => {
                bucket.prefix = bucket.key(name);
                if let Service::S3(options) = &mut bucket.service {
                    options.signs_bodies = false;
                }
            }
        }
        Self { place, notes: Vec::new() }
    }

    pub fn is_nowhere(&self) -> bool {
        matches!(self.place, Place::Nowhere)
    }

    pub fn of_directory(path: &Path) -> Self {
        Self { place: Place::Directory(path.to_owned()), notes: Vec::new() }
    }

    pub fn local_path(&self) -> Option<&Path> {
        match &self.place {
            Place::Directory(path) => Some(path),
            Place::Nowhere | Place::Bucket(_) => None,
        }
    }

    fn bucket(&self) -> Option<&Bucket> {
        match &self.place {
            Place::Bucket(bucket) => Some(bucket),
            Place::Nowhere | Place::Directory(_) => None,
        }
    }

    /// The scheme, host and port of the URI's `endpoint`.
    pub fn endpoint(&self) -> Option<String> {
        Some(self.bucket()?.endpoint.as_ref()?.origin().ascii_serialization())
    }

    /// Unlike `Display`, tells apart buckets of one name in different stores.
    pub fn address(&self) -> String {
        let account = self.bucket().and_then(|bucket| match &bucket.service {
            Service::Azure(azure) => azure.account_name.clone(),
            Service::S3(_) | Service::Gcs(_) => None,
        });
        self.endpoint().into_iter().chain(account).fold(self.to_string(), |text, part| format!("{text} at {part}"))
    }

    /// A secret of this machine that requests would hand to an `endpoint` other than the cloud's own, in a form that
    /// can be used again. S3 has none: its signatures are bound to the host.
    pub fn lent_secret(&self, has_encryption_variable: bool) -> Option<Lent> {
        let bucket = self.bucket()?;
        let endpoint = bucket.endpoint.as_ref()?;
        let is_https = endpoint.scheme() == "https";
        let is_under = |domain: &str| is_https && endpoint.domain().is_some_and(|host| host.ends_with(domain));
        match &bucket.service {
            Service::S3(_) => None,
            Service::Gcs(_) if is_under(".googleapis.com") => None,
            Service::Gcs(gcs) if gcs.credentials_file.is_some() => Some(Lent::CredentialsFile),
            Service::Gcs(_) => is_https.then_some(Lent::Identity),
            Service::Azure(_) if AZURE_DOMAINS.into_iter().any(is_under) => None,
            Service::Azure(azure) if azure.sas_token.is_none() && azure.account_key.is_none() => Some(Lent::Identity),
            Service::Azure(azure) => {
                (has_encryption_variable && azure.encryption_key.is_none()).then_some(Lent::EncryptionKey)
            }
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Nowhere => f.write_str("noop://"),
            Place::Directory(path) => write!(f, "file://{}", path.display()),
            Place::Bucket(bucket) => bucket.fmt(f),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Bucket {
    /// The key of the object `name`; with an empty name, what all keys start with.
    pub fn key(&self, name: &str) -> String {
        if self.prefix.is_empty() { name.to_owned() } else { format!("{}/{name}", self.prefix) }
    }

    /// What must be struck from a server's words before they are shown.
    pub fn secrets(&self) -> Vec<&str> {
        let secrets = match &self.service {
            Service::S3(s3) => {
                let (key, secret) = s3.keys.as_ref().map(|(key, secret)| (key, secret)).unzip();
                vec![key, secret, s3.session_token.as_ref(), s3.external_id.as_ref()]
            }
            Service::Gcs(_) => Vec::new(),
            Service::Azure(azure) => {
                vec![azure.account_key.as_ref(), azure.sas_token.as_ref(), azure.encryption_key.as_ref()]
            }
        };
        secrets.into_iter().flatten().map(ExposeSecret::expose_secret).collect()
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self.service {
            Service::S3(_) => "s3",
            Service::Gcs(_) => "gcs",
            Service::Azure(_) => "azblob",
        };
        write!(f, "{scheme}://{}", self.name)?;
        if self.prefix.is_empty() { Ok(()) } else { write!(f, "/{}", self.prefix) }
    }
}

fn parse(uri: &str) -> Result<Location, String> {
    let example = match uri.trim_start() {
        path if path.starts_with('/') => "file:///var/redo: put file:// in front of the path",
        name if name.starts_with("relay:") => {
            "file:///var/relay or s3://bucket/prefix: give the relay's directory or its archive. \
             Only the daemon knows relay:ID, as the storage of a job or an inspection"
        }
        _ => "file:///var/redo or s3://bucket/prefix",
    };
    let parts = Parts::split(uri, example)?;
    let mut options = Options::parse(parts.query)?;
    let mut notes = Vec::new();
    let place = match parts.scheme.as_str() {
        "file" | "local" | "nfs" => directory(&parts, &mut notes)?,
        "s3" => bucket(&parts, endpoint(&mut options)?, s3(&mut options, &mut notes)?)?,
        "gcs" | "gs" => bucket(&parts, endpoint(&mut options)?, gcs(&mut options))?,
        "azblob" | "azure" => {
            let endpoint = endpoint(&mut options)?;
            let service = azure(&mut options, endpoint.as_ref())?;
            bucket(&parts, endpoint, service)?
        }
        scheme if scheme == "noop" || scheme.starts_with("blackhole") => Place::Nowhere,
        scheme => {
            return Err(format!(
                "the scheme {scheme} is not supported; use file, local, nfs, s3, gcs, gs, azblob or azure"
            ));
        }
    };
    notes.extend(options.unknown());
    Ok(Location { place, notes })
}

fn directory(parts: &Parts, notes: &mut Vec<String>) -> Result<Place, String> {
    const SHAPE: &str = "an absolute path follows three slashes, as in file:///var/redo";
    let path = decode(parts.path, "the path")?;
    if path.is_empty() || path.contains('\0') {
        return Err(format!("the URI names no directory; {SHAPE}"));
    }
    if !["", "localhost"].contains(&parts.authority) {
        notes.push(format!("the host part is ignored; {SHAPE}"));
    }
    Ok(Place::Directory(Path::new(&path).components().collect()))
}

fn bucket(parts: &Parts, mut endpoint: Option<Url>, service: Service) -> Result<Place, String> {
    let name = parts.authority;
    if !name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '$')
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-._$".contains(c))
    {
        return Err(format!(
            "a bucket's name must follow the scheme, as in {}://bucket/prefix; the endpoint and keys are options",
            parts.scheme
        ));
    }
    // Options that follow & instead of ? would become part of the prefix, which is shown and logged.
    if parts.path.split_once('&').is_some_and(|(_, rest)| rest.contains('=')) {
        return Err("the options must start with ?; write & inside a prefix as %26".to_owned());
    }
    let prefix = decode(parts.path, "the prefix")?.trim_matches('/').to_owned();
    if let Some(endpoint) = &mut endpoint {
        endpoint.set_query(None);
    }
    Ok(Place::Bucket(Box::new(Bucket { name: name.to_owned(), prefix, endpoint, service })))
}

fn endpoint(options: &mut Options) -> Result<Option<Url>, String> {
    let Some(text) = options.take("endpoint") else { return Ok(None) };
    let url = Url::parse(&text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or("endpoint needs a scheme and a host, as in https://storage.example.com:9000")?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("endpoint cannot hold a user name or password; keys are options of their own".to_owned());
    }
    Ok(Some(url))
}

fn s3(options: &mut Options, notes: &mut Vec<String>) -> Result<Service, String> {
    let mut switch = |name: &str| {
        options.take_bool(name).unwrap_or_else(|cause| {
            notes.push(format!("{cause}, and is ignored"));
            None
        })
    };
    let path_style = switch("force-path-style").unwrap_or(true);
    let accelerate = switch("use-accelerate-endpoint").unwrap_or(false);
    let object_lock = switch("object-lock-enabled").unwrap_or(false);
    let virtual_hosts_only =
        options.take("provider").is_some_and(|name| ["alibaba", "netease", "tencent"].contains(&name.as_str()));
    let keys = match (options.take("access-key"), options.take("secret-access-key")) {
        (Some(key), Some(secret)) => Some((key.into(), secret.into())),
        (None, None) => None,
        _ => return Err("access-key and secret-access-key must be given together".to_owned()),
    };
    let session_token = options.take("session-token").map(SecretString::from);
    if keys.is_none() && session_token.is_some() {
        notes.push("session-token is ignored without access-key and secret-access-key".to_owned());
    }
    Ok(Service::S3(S3Options {
        region: options.take("region"),
        keys,
        session_token,
        role_arn: options.take("role-arn"),
        external_id: options.take("external-id").map(SecretString::from),
        path_style: path_style && !accelerate && !virtual_hosts_only,
        accelerate,
        storage_class: options.take("storage-class"),
        sse: options.take("sse"),
        sse_kms_key_id: options.take("sse-kms-key-id"),
        acl: options.take("acl"),
        object_lock,
        signs_bodies: true,
    }))
}

fn gcs(options: &mut Options) -> Service {
    Service::Gcs(GcsOptions {
        credentials_file: options.take("credentials-file"),
        storage_class: options.take("storage-class"),
        predefined_acl: options.take("predefined-acl"),
    })
}

fn azure(options: &mut Options, endpoint: Option<&Url>) -> Result<Service, String> {
    if options.take("sig").is_some() {
        return Err("sas-token must be percent-encoded as a whole: write its & as %26 and its % as %25".to_owned());
    }
    // Upstream does not add the token to a given endpoint, so URIs written for it carry the token there.
    let in_endpoint = endpoint.and_then(Url::query).filter(|query| !query.is_empty()).map(str::to_owned);
    let azure = AzureOptions {
        account_name: options.take("account-name"),
        account_key: options.take("account-key").map(SecretString::from),
        sas_token: in_endpoint.or(options.take("sas-token")).map(SecretString::from),
        encryption_key: options.take("encryption-key").map(SecretString::from),
        encryption_scope: options.take("encryption-scope"),
        access_tier: options.take("access-tier"),
    };
    let exclusive = [azure.encryption_key.is_some(), azure.encryption_scope.is_some(), azure.access_tier.is_some()];
    if exclusive.into_iter().filter(|given| *given).count() > 1 {
        return Err("give at most one of encryption-key, encryption-scope and access-tier".to_owned());
    }
    Ok(Service::Azure(azure))
}
