//! What a job was asked to do. Named storages and targets stay names here, so their secrets are never stored.

use std::collections::BTreeMap;

use secrecy::SecretString;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::model::options::{JobKind, Options};
use crate::recover::JobRequest;

const MAX_LABELS: usize = 32;
const MAX_LABEL_BYTES: usize = 256;

/// The options that the stored form keeps in an object of their own, `choices`. All others lie beside the URIs.
#[rustfmt::skip]
const NESTED: [&str; 14] = [
    "changefeed", "until", "before", "skip_gtids", "filter", "overrides", "skip_ddls", "replace_ddls", "no_ledger",
    "max_rows_per_second", "retry_deadline", "memory_limit", "tmp_dir", "replicas",
];

/// Holds URIs, so it has no `Debug` and is stored only encrypted.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Spec {
    pub kind: JobKind,
    pub storage: String,
    pub sink_uri: String,
    pub target: String,
    /// For a backup, in place of the two above.
    pub source_uri: String,
    pub source: String,
    pub labels: BTreeMap<String, String>,
    pub options: Options,
}

impl Spec {
    /// The engine's request, checked as far as is possible without I/O.
    pub fn request(&self, storage: SecretString, server_uri: SecretString) -> Result<JobRequest> {
        JobRequest::new(self.kind, storage, server_uri, self.options.clone())
    }

    /// The stored form, which `try_from` reads: the same bytes for the same request, also in later versions.
    pub fn canonical(&self) -> Result<Vec<u8>> {
        let Self { kind, storage, sink_uri, target, source_uri, source, labels, options } = self;
        let mut value = serde_json::to_value(options).map_err(Error::internal)?;
        let mut nested = Value::from_iter(NESTED.map(|name| (name, value[name].take())));
        drop_defaults(&mut nested);
        value["choices"] = nested;
        match kind {
            JobKind::Apply => {}
            JobKind::DryRun => value["dry_run"] = json!(true),
            JobKind::Verify => value["verify_only"] = json!(true),
            JobKind::Backup | JobKind::Restore | JobKind::Drill | JobKind::UndoPreview | JobKind::Undo => {
                value["kind"] = json!(kind)
            }
        }
        value["storage"] = json!(storage);
        value["sink_uri"] = json!(sink_uri);
        value["target"] = json!(target);
        value["source_uri"] = json!(source_uri);
        value["source"] = json!(source);
        value["labels"] = json!(labels);
        drop_defaults(&mut value);
        value.sort_all_objects();
        Ok(value.to_string().into_bytes())
    }
}

impl TryFrom<Value> for Spec {
    type Error = serde_json::Error;

    fn try_from(stored: Value) -> Result<Self, Self::Error> {
        let text = |name: &str| stored[name].as_str().unwrap_or_default().to_owned();
        let flag = |name: &str| stored[name] == true;
        let fields = [&stored, &stored["choices"]].into_iter().filter_map(Value::as_object).flatten();
        Ok(Self {
            kind: match (flag("dry_run"), flag("verify_only")) {
                (true, _) => JobKind::DryRun,
                (_, true) => JobKind::Verify,
                _ => Option::deserialize(&stored["kind"])?.unwrap_or_default(),
            },
            storage: text("storage"),
            sink_uri: text("sink_uri"),
            target: text("target"),
            source_uri: text("source_uri"),
            source: text("source"),
            labels: Option::deserialize(&stored["labels"])?.unwrap_or_default(),
            options: Options::deserialize(Value::from_iter(fields.map(|(name, value)| (name, value.clone()))))?,
        })
    }
}

pub fn drop_defaults(object: &mut Value) {
    let defaults = [Value::Null, json!(false), json!(""), json!([]), json!({})];
    if let Value::Object(fields) = object {
        fields.retain(|_, value| !defaults.contains(value));
    }
}

/// The error does not repeat the id, which could be anything.
pub fn check_job_id(id: &str) -> Result<()> {
    match (1..=128).contains(&id.len()) && id.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b)) {
        true => Ok(()),
        false => Err(Error::invalid("job_id", "must be 1 to 128 letters, digits, '.', '_' and '-'")),
    }
}

pub fn check_labels(labels: &BTreeMap<String, String>) -> Result<()> {
    let fits = |text: &str| text.len() <= MAX_LABEL_BYTES && !text.contains(char::is_control);
    if labels.len() > MAX_LABELS {
        return Err(Error::invalid("labels", format_args!("at most {MAX_LABELS} are allowed")));
    }
    if !labels.iter().all(|(name, value)| !name.is_empty() && fits(name) && fits(value)) {
        let rule = format!("a label needs a name; names and values are one line of at most {MAX_LABEL_BYTES} bytes");
        return Err(Error::invalid("labels", rule));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_holds_only_what_was_given_and_reads_back() {
        let stored =
            r#"{"choices":{"no_ledger":true,"replace_ddls":{"7":"DO 1"}},"dry_run":true,"storage":"s","verify":true}"#;
        let spec: Spec = serde_json::from_str(stored).unwrap();
        assert!(spec.kind == JobKind::DryRun && spec.options.verify && spec.options.no_ledger);
        assert_eq!(spec.canonical().unwrap(), stored.as_bytes());
    }

    #[test]
    fn a_start_with_a_backups_record_is_the_request_that_was_stored_without_one() {
        let stored = br#"{"from":{"gtids":"0-1-5","place":["bin.000002",4]}}"#;
        let mut spec: Spec = serde_json::from_slice(stored).unwrap();
        spec.options.from.as_mut().unwrap().backup = Some(Default::default());
        assert_eq!(crate::daemon::store::vault::Request::identity(&spec).unwrap(), stored);
    }
}
