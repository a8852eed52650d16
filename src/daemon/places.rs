//! Turns what a caller names into URIs and directories, within what the settings allow.
//!
//! A named place is used whole or not at all: no request can change its host, so its secrets go nowhere else.

use std::collections::BTreeMap;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::{ExposeSecret, SecretString};

use super::rejection::Rejection;
use crate::error::{Error, Result};
use crate::settings::{Place, Secret, Settings, is_name};
use crate::storage::{Lent, Location};
use crate::target::uri::SinkUri;
use crate::uri::{Options, Parts};
use crate::{redact, relay};

/// URI options whose value is a file on the daemon's machine.
const FILE_OPTIONS: [&str; 4] = ["credentials-file", "ssl-ca", "ssl-cert", "ssl-key"];
/// Drivers read such a file whole. A bundle of all public roots has a quarter of this.
const MAX_OPTION_FILE_BYTES: u64 = 1 << 20;

/// With a relay's id after it, the name of its directory as a storage.
pub const RELAY_PREFIX: &str = "relay:";

pub fn relay_id(storage: &str) -> Option<&str> {
    storage.strip_prefix(RELAY_PREFIX).filter(|id| is_name(id))
}

pub fn file_uri(path: &Path) -> SecretString {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');
    format!("file://{}", utf8_percent_encode(&path.to_string_lossy(), ESCAPED)).into()
}

pub fn storage(settings: &Settings, given: &str) -> Result<SecretString, Rejection> {
    storage_as("storage", settings, given)
}

/// For a storage that comes in another field.
pub fn storage_as(field: &str, settings: &Settings, given: &str) -> Result<SecretString, Rejection> {
    if given.is_empty() {
        return Err(Error::invalid(field, "is required").into());
    }
    if is_name(given) {
        return Ok(named(field, "storage", &settings.storages, given)?);
    }
    let uri = allowed_uri(settings, field, given)?;
    let location = Location::parse_field(field, &uri)?;
    if let Some(path) = location.local_path() {
        confine(settings, field, path)?;
    }
    check_endpoint(settings, field, &location)?;
    Ok(uri)
}

/// The daemon's own secrets go only to the cloud's hosts, and to those that its settings name.
fn check_endpoint(settings: &Settings, field: &str, location: &Location) -> Result<(), Rejection> {
    let has_encryption_variable = std::env::var_os("AZURE_ENCRYPTION_KEY").is_some_and(|key| !key.is_empty());
    let (secret, advice) = match location.lent_secret(has_encryption_variable) {
        None => return Ok(()),
        // The files within file_roots are there for callers to use.
        Some(Lent::CredentialsFile) if settings.file_roots.is_some() => return Ok(()),
        Some(Lent::CredentialsFile) => ("a token made from a file of the daemon's", "Set file_roots"),
        Some(Lent::Identity) => ("the daemon's own credentials", "Put credentials into the URI"),
        Some(Lent::EncryptionKey) => ("the daemon's AZURE_ENCRYPTION_KEY", "Put encryption-key into the URI"),
    };
    let endpoint_of = |(name, place): (&String, &Place)| Location::parse(&uri_of(place, name).ok()?).ok()?.endpoint();
    if settings.storages.iter().any(|named| endpoint_of(named) == location.endpoint()) {
        return Ok(());
    }
    let error = Error::invalid(field, format_args!("its endpoint would be sent {secret}"));
    Err(Rejection::Forbidden(error.with_next_step(format!("{advice}, or name a storage there in the settings."))))
}

/// A storage, a URI under a storage's rules, or a path within a named storage.
pub fn backup(settings: &Settings, given: &str) -> Result<SecretString, Rejection> {
    let (place, within) = given.split_once('/').filter(|(name, _)| is_name(name)).unwrap_or((given, ""));
    let uri = storage_as("from_backup", settings, place)?;
    let Parts { scheme, authority, path, query } =
        Parts::split(uri.expose_secret(), "").map_err(|cause| Error::invalid("from_backup", cause))?;
    let mut path = path.to_owned();
    for part in within.split('/').filter(|part| !part.is_empty()) {
        if [".", ".."].contains(&part) {
            return Err(forbidden("from_backup", "a path within a storage has no . or .. in it"));
        }
        path = format!("{}/{}", path.trim_end_matches('/'), utf8_percent_encode(part, NON_ALPHANUMERIC));
    }
    Ok(format!("{scheme}://{authority}{path}?{query}").into())
}

pub fn target(settings: &Settings, sink_uri: &str, name: &str) -> Result<SecretString, Rejection> {
    server(settings, ("sink_uri", sink_uri), ("target", name), &settings.targets)
}

/// A drill drops what it has restored, so it takes no target but one that the settings set aside for that.
pub fn scratch_target(settings: &Settings, name: &str) -> Result<SecretString, Rejection> {
    let uri = named("target", "target", &settings.targets, name)?;
    if !settings.targets[name].scratch {
        let error = Error::invalid("target", format_args!("the settings do not mark {name} as scratch"));
        return Err(Rejection::Forbidden(
            error.with_next_step(format!("If nothing on it matters, set targets.{name}.scratch.")),
        ));
    }
    Ok(uri)
}

/// Whoever named a target gave no sink URI, so advice about one must say where it is.
pub fn naming_target(error: Error, name: &str) -> Error {
    if name.is_empty() {
        return error;
    }
    let note = format!(
        "The sink URI is targets.{name} in the daemon's settings. A change there needs a restart; one in a secret's file does not."
    );
    error.explaining("sink URI", &note)
}

pub fn source(settings: &Settings, source_uri: &str, name: &str) -> Result<SecretString, Rejection> {
    server(settings, ("source_uri", source_uri), ("source", name), &settings.sources)
}

/// The URI and the name each come with their field.
fn server(
    settings: &Settings,
    (uri_field, uri): (&str, &str),
    (kind, name): (&str, &str),
    places: &BTreeMap<String, Place>,
) -> Result<SecretString, Rejection> {
    match (uri.is_empty(), name.is_empty()) {
        (true, true) => Err(Error::invalid(uri_field, format_args!("give {uri_field} or {kind}")).into()),
        (false, false) => Err(Error::invalid(kind, format_args!("give {uri_field} or {kind}, not both")).into()),
        (false, true) if places.contains_key(uri) => {
            Err(Error::invalid(uri_field, format_args!("{uri} is a name, so give it as {kind}")).into())
        }
        (false, true) => allowed_uri(settings, uri_field, uri),
        (true, false) => Ok(named(kind, kind, places, name)?),
    }
}

/// A relay writes and removes files, so unlike a log it is confined even without `file_roots`.
pub fn confine_relay(settings: &Settings, dir: &Path) -> Result<(), Rejection> {
    let own = settings.relay_dir();
    if is_within(dir, settings.relay_roots.iter().chain([&own])) && !is_within(&own, [&dir.to_owned()]) {
        return Ok(());
    }
    let cause = "is not an absolute path below relay_dir or within relay_roots";
    let next_step = "Give another, or add it to relay_roots. If relay_dir has changed, move the relay's files there.";
    Err(Rejection::Forbidden(Error::invalid("dir", cause).with_next_step(next_step)))
}

/// A directory or a bucket's prefix, spelled so that two can be compared. Endpoints are not told apart.
pub struct Extent(PathBuf);

impl Extent {
    pub fn of_dir(dir: &Path) -> Option<Self> {
        real_path(dir).map(Self)
    }

    /// `shown` is a name, or a URI that may lack its options.
    pub fn of_storage(settings: &Settings, shown: &str) -> Option<Self> {
        let uri = match settings.storages.get(shown) {
            Some(place) => uri_of(place, shown).ok()?,
            None => shown.into(),
        };
        let location = Location::parse(&uri).ok()?;
        location.local_path().map_or_else(|| Some(Self(location.to_string().into())), Self::of_dir)
    }

    pub fn contains(&self, other: &Self) -> bool {
        other.0.starts_with(&self.0)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.contains(other) || other.contains(self)
    }
}

/// The settings' own, so the limits on callers do not apply.
pub fn exchange(settings: &Settings) -> Option<Result<Location>> {
    let locate = |given: &Secret| {
        let mut uri = given.read("exchange")?;
        if is_name(uri.expose_secret()) {
            uri = named("exchange", "storage", &settings.storages, uri.expose_secret())?;
        }
        match Location::parse_field("exchange", &uri)? {
            location if location.is_nowhere() => {
                Err(Error::invalid("exchange", "must be a store that keeps what it is given"))
            }
            location => Ok(location),
        }
    };
    settings.exchange.as_ref().map(locate)
}

/// Finds a wrong named place when the daemon starts, and not on the night that it is needed.
pub fn check_named(settings: &Settings) -> Result<()> {
    for (name, place) in &settings.storages {
        let setting = format!("storages.{name}");
        Location::parse(&uri_of(place, &setting)?).map_err(|error| error.at(setting))?;
    }
    for (name, place) in &settings.targets {
        let setting = format!("targets.{name}");
        SinkUri::parse(&uri_of(place, &setting)?).map_err(|error| error.at(setting))?;
    }
    let address =
        |(name, place): (&String, &Place)| Some(SinkUri::parse(&uri_of(place, name).ok()?).ok()?.login.address());
    let of_source = |(name, place): (&String, &Place)| {
        Some(relay::SourceUri::parse(&uri_of(place, name).ok()?).ok()?.login.address())
    };
    let others = settings.targets.iter().filter(|(_, place)| !place.scratch).map(address);
    let others = Vec::from_iter(others.chain(settings.sources.iter().map(of_source)));
    if let Some((name, _)) = settings.targets.iter().find(|named| named.1.scratch && others.contains(&address(*named)))
    {
        return Err(Error::invalid(
            &format!("targets.{name}.scratch"),
            "that server is also a source, or a target that is not scratch",
        ));
    }
    for (name, place) in &settings.sources {
        let setting = format!("sources.{name}");
        let (source_uri, dir) = (uri_of(place, &setting)?, settings.relay_dir());
        relay::validate(&relay::Settings { source_uri, dir, ..Default::default() })
            .map_err(|error| error.at(setting))?;
    }
    Ok(())
}

/// Where each name leads, and the directories that look wrong. Those are no errors: a volume may be mounted later.
pub fn review(settings: &Settings) -> Vec<String> {
    let mut lines = Vec::new();
    if settings.data_dir.exists() && !settings.data_dir.is_dir() {
        lines.push(format!("Warning: data_dir: {} is not a directory", settings.data_dir.display()));
    }
    if let Some(url) = settings.store.as_ref().and_then(|url| url.read("store").ok()) {
        lines.push(format!("Note: store is {}", without_credentials(url.expose_secret())));
    }
    if let Some(Ok(location)) = exchange(settings) {
        lines.push(format!("Note: exchange is {location}"));
        if settings.store.is_none() {
            lines.push("Warning: exchange: it is of no use without a shared store".to_owned());
        }
    }
    for (kind, places) in
        [("storages", &settings.storages), ("targets", &settings.targets), ("sources", &settings.sources)]
    {
        for (name, place) in places {
            let Ok(uri) = uri_of(place, name) else { continue };
            lines.push(format!("Note: {kind}.{name} is {}", without_credentials(uri.expose_secret())));
            let location = Location::parse(&uri).ok();
            if let Some(path) = location.as_ref().and_then(Location::local_path).filter(|path| !path.is_dir()) {
                lines.push(format!("Warning: {kind}.{name}: there is no directory {}", path.display()));
            }
        }
    }
    lines
}

fn named(field: &str, kind: &str, places: &BTreeMap<String, Place>, name: &str) -> Result<SecretString> {
    if let Some(place) = places.get(name) {
        return uri_of(place, &format!("{kind}s.{name}"));
    }
    let names = places.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
    let names = if names.is_empty() { "none" } else { &names };
    Err(Error::invalid(field, format_args!("no {kind} has that name in the daemon's settings; it has: {names}")))
}

pub fn forbidden(field: &str, cause: &str) -> Rejection {
    Rejection::Forbidden(Error::invalid(field, cause))
}

fn allowed_uri(settings: &Settings, field: &str, uri: &str) -> Result<SecretString, Rejection> {
    if !settings.allow_uris {
        return Err(forbidden(field, "this daemon takes only the storages, targets and sources named in its settings"));
    }
    // What is not a URI names no file, and its own parser says best what is wrong with it.
    if let Ok(mut options) = Parts::split(uri, "").and_then(|parts| Options::parse(parts.query)) {
        for (name, path) in FILE_OPTIONS.iter().filter_map(|name| Some((name, options.take(name)?))) {
            confine(settings, field, Path::new(&path))?;
            // The endless files under /proc claim to be empty. An absent file is reported when it is needed.
            let is_fit = |file: std::fs::Metadata| file.is_file() && (1..=MAX_OPTION_FILE_BYTES).contains(&file.len());
            if !std::fs::metadata(&path).ok().is_none_or(is_fit) {
                let cause = format!("{name} must be a regular file, neither empty nor over 1 MiB");
                return Err(Error::invalid(field, cause).into());
            }
        }
    }
    Ok(uri.into())
}

fn confine(settings: &Settings, field: &str, path: &Path) -> Result<(), Rejection> {
    match &settings.file_roots {
        Some(roots) if !is_within(path, roots) => Err(forbidden(field, "names a path outside the daemon's file_roots")),
        _ => Ok(()),
    }
}

pub fn is_within<'a>(path: &Path, roots: impl IntoIterator<Item = &'a PathBuf>) -> bool {
    let Some(path) = real_path(path).filter(|_| path.is_absolute()) else { return false };
    roots.into_iter().filter_map(|root| real_path(root)).any(|root| path.starts_with(root))
}

/// With links followed. The end of the path need not exist yet.
fn real_path(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok())?;
    let rest = path.strip_prefix(existing).ok()?;
    let is_plain = rest.components().all(|part| matches!(part, Component::Normal(_)));
    Some(existing.canonicalize().ok().filter(|_| is_plain)?.join(rest))
}

fn uri_of(place: &Place, setting: &str) -> Result<SecretString> {
    let uri = place.uri.read(&format!("{setting}.uri"))?;
    if place.password.is_none() && place.options.is_empty() {
        return Ok(uri);
    }
    let Parts { scheme, authority, path, query } = Parts::split(uri.expose_secret(), "scheme://host/path")
        .map_err(|cause| Error::invalid(&format!("{setting}.uri"), cause))?;
    let encoded = |secret: &Secret, name: &str| -> Result<String> {
        let secret = secret.read(&format!("{setting}.{name}"))?;
        Ok(utf8_percent_encode(secret.expose_secret(), NON_ALPHANUMERIC).to_string())
    };
    let mut authority = authority.to_owned();
    if let Some(password) = &place.password {
        let (login, host) = authority.rsplit_once('@').unwrap_or(("root", &authority));
        if login.contains(':') {
            return Err(Error::invalid(&format!("{setting}.password"), "the URI has a password too; give one"));
        }
        authority = format!("{login}:{}@{host}", encoded(password, "password")?);
    }
    let mut options = String::new();
    for (name, value) in &place.options {
        options += &format!("{name}={}&", encoded(value, &format!("options.{name}"))?);
    }
    Ok(format!("{scheme}://{authority}{path}?{options}{query}").into())
}

/// A name as it is; a URI without its user and options.
pub fn without_credentials(given: &str) -> String {
    if is_name(given) || relay_id(given).is_some() { given.to_owned() } else { redact::uri(given) }
}

/// Creates the directory if it is missing.
pub fn check_writable(setting: &str, directory: &std::path::Path) -> Result<()> {
    let created = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory);
    let file = created.and_then(|()| tempfile::tempfile_in(directory));
    let unwritable = |error| Error::invalid(setting, format_args!("cannot write to {}: {error}", directory.display()));
    file.map(drop).map_err(unwritable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_password_is_shown() {
        for (uri, shown) in [
            ("dr", "dr"),
            ("mysql://root:hunter2@db:3306/?time-zone=UTC", "mysql://db:3306/"),
            ("mysql://root:hun/ter@2@db/", "mysql://db/"),
            ("mysql://root:hun@ter?2@db/", "mysql://..."),
            ("mysql://root:hunter#2@db/", "..."),
            ("mysql://root:hunter", "mysql://..."),
            ("mysql:///root:hunter2@db/", "mysql://db/"),
            ("s3://bucket/logs&secret-access-key=hunter2", "s3://bucket/logs"),
            ("root:hunter2@tcp(db)/", "..."),
            ("s3://bucket/logs?secret-access-key=hun@ter2", "s3://bucket/logs"),
            ("file:///var/a@b", "file:///var/a@b"),
        ] {
            assert_eq!(without_credentials(uri), shown);
        }
    }

    #[test]
    fn advice_about_the_sink_uri_names_the_setting_of_a_named_target() {
        let advice = |text: &str| Error::cancelled().with_next_step(text);
        let error = advice("Wait.").with_others([advice("Set time-zone in the sink URI.")]);
        assert_eq!(naming_target(error.clone(), ""), error);
        let named = naming_target(error, "dr");
        assert_eq!(named.next_step, "Wait.");
        assert!(named.others[0].next_step.contains("URI. The sink URI is targets.dr in"));
    }

    #[test]
    fn secrets_of_a_named_place_are_escaped_into_its_uri() {
        let secret = |text: &str| Secret::Value(text.into());
        let place = Place {
            uri: secret("mysql://dr@db:3306/?timeout=5s"),
            password: Some(secret("a@b%41/ +")),
            options: [("time_zone".to_owned(), secret("Etc/GMT+1"))].into(),
            description: String::new(),
            scratch: false,
        };
        let expected = "mysql://dr:a%40b%2541%2F%20%2B@db:3306/?time_zone=Etc%2FGMT%2B1&timeout=5s";
        assert_eq!(uri_of(&place, "targets.dr").unwrap().expose_secret(), expected);
    }

    #[test]
    fn neither_dots_nor_links_lead_out_of_a_root() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().join("root");
        std::fs::create_dir(&root).unwrap();
        std::os::unix::fs::symlink(dir.path(), root.join("link")).unwrap();
        std::os::unix::fs::symlink(dir.path().join("absent"), root.join("dangling")).unwrap();
        let within = |path: &str| is_within(&dir.path().join(path), [&root]);
        assert!(within("root") && within("root/new/deeper") && within("root/link/root/new"));
        for path in ["root/..", "root/new/../..", "root/link/other", "root/dangling", "root-two"] {
            assert!(!within(path), "{path}");
        }
    }
}
