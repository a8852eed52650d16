//! Turns what a caller names into URIs and directories, within what the settings allow.
//!
//! A named place is used whole or not at all: no request can change its host, so its secrets go nowhere else.

use std::path::{Component, Path, PathBuf};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::{ExposeSecret, SecretString};

use super::{Rejection, Spec};
use crate::error::{Error, Result};
use crate::recover::ApplyRequest;
use crate::settings::units::format_size;
use crate::settings::{Place, Secret, Settings, is_name};
use crate::storage::Location;
use crate::target::uri::SinkUri;
use crate::uri::{Options, Parts};

/// URI options whose value is a file on the daemon's machine.
const FILE_OPTIONS: [&str; 4] = ["credentials-file", "ssl-ca", "ssl-cert", "ssl-key"];

/// A job as it would run now.
pub struct Resolved {
    pub request: ApplyRequest,
    pub scratch_dir: PathBuf,
    pub memory_limit: u64,
}

pub fn resolve(settings: &Settings, spec: &Spec) -> Result<Resolved, Rejection> {
    let request = spec.request(storage(settings, &spec.storage)?, target(settings, &spec.sink_uri, &spec.target)?)?;
    let memory_limit = memory(settings, spec.choices.memory_limit.unwrap_or_else(|| settings.job_memory_limit()))?;
    let scratch_dir = match &spec.choices.tmp_dir {
        None => settings.scratch_dir(),
        Some(dir) if is_within(dir, settings.scratch_roots.iter().chain([&settings.scratch_dir()])) => dir.clone(),
        Some(_) => return Err(forbidden("tmp_dir", "is not an absolute path within scratch_dir or scratch_roots")),
    };
    Ok(Resolved { request, scratch_dir, memory_limit })
}

pub fn memory(settings: &Settings, wanted: u64) -> Result<u64> {
    let all = settings.memory_limit();
    if wanted > all {
        return Err(Error::invalid("memory_limit", format_args!("exceeds the daemon's {}", format_size(all))));
    }
    Ok(wanted)
}

pub fn storage(settings: &Settings, given: &str) -> Result<SecretString, Rejection> {
    if given.is_empty() {
        return Err(Error::invalid("storage", "is required").into());
    }
    if is_name(given) {
        let place = settings.storages.get(given).ok_or_else(|| unknown("storage", settings.storages.keys()))?;
        return Ok(uri_of(place, &format!("storages.{given}"))?);
    }
    let uri = allowed_uri(settings, "storage", given)?;
    if let Some(path) = Location::parse(&uri)?.local_path() {
        confine(settings, "storage", path)?;
    }
    Ok(uri)
}

pub fn target(settings: &Settings, sink_uri: &str, name: &str) -> Result<SecretString, Rejection> {
    match (sink_uri.is_empty(), name.is_empty()) {
        (true, true) => Err(Error::invalid("sink_uri", "give sink_uri or target").into()),
        (false, false) => Err(Error::invalid("target", "give sink_uri or target, not both").into()),
        (false, true) => allowed_uri(settings, "sink_uri", sink_uri),
        (true, false) => {
            let place = settings.targets.get(name).ok_or_else(|| unknown("target", settings.targets.keys()))?;
            Ok(uri_of(place, &format!("targets.{name}"))?)
        }
    }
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
    Ok(())
}

fn unknown<'a>(field: &str, names: impl Iterator<Item = &'a String>) -> Error {
    let names = names.map(String::as_str).collect::<Vec<_>>().join(", ");
    let names = if names.is_empty() { "none" } else { &names };
    Error::invalid(field, format_args!("no {field} has that name in the daemon's settings; it has: {names}"))
}

fn forbidden(field: &str, cause: &str) -> Rejection {
    Rejection::Forbidden(Error::invalid(field, cause))
}

fn allowed_uri(settings: &Settings, field: &str, uri: &str) -> Result<SecretString, Rejection> {
    if !settings.allow_uris {
        return Err(forbidden(field, "this daemon takes only the storages and targets named in its settings"));
    }
    // What is not a URI names no file, and its own parser says best what is wrong with it.
    if let Ok(mut options) = Parts::split(uri, "").and_then(|parts| Options::parse(parts.query)) {
        for path in FILE_OPTIONS.iter().filter_map(|name| options.take(name)) {
            confine(settings, field, Path::new(&path))?;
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

fn is_within<'a>(path: &Path, roots: impl IntoIterator<Item = &'a PathBuf>) -> bool {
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

/// A name as it is; a URI without its user and options. Where a badly escaped password leaves doubt, less is shown.
pub fn without_credentials(given: &str) -> String {
    if is_name(given) {
        return given.to_owned();
    }
    let Ok(Parts { scheme, authority, path, query }) = Parts::split(given, "") else { return "...".to_owned() };
    // An ampersand in the path is likely to be a mistyped question mark.
    let front = format!("{authority}{}", path.split('&').next().unwrap_or_default());
    match front.rsplit_once('@') {
        _ if (query.contains('@') || path.contains('&')) && authority.contains(':') => format!("{scheme}://..."),
        Some((login, place)) if login.contains(':') || authority.contains('@') => format!("{scheme}://{place}"),
        _ => format!("{scheme}://{front}"),
    }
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
    fn secrets_of_a_named_place_are_escaped_into_its_uri() {
        let secret = |text: &str| Secret::Value(text.into());
        let place = Place {
            uri: secret("mysql://dr@db:3306/?timeout=5s"),
            password: Some(secret("a@b%41/ +")),
            options: [("time_zone".to_owned(), secret("Etc/GMT+1"))].into(),
            description: String::new(),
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
