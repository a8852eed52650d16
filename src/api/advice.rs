//! Completes the error of a job or a relay: the call that goes on with it, and the remedies that its code or field implies.

use serde_json::json;

use super::{answers, pb};
use crate::error::{Code, Error, Remedy};

/// The fields of a Resume that can be found wrong only once the job runs, each with what stands for its value.
const JOB_FIELDS: [(&str, &str); 10] = [
    ("backup", "ID"),
    ("into", "SCHEMA"),
    ("from", "BACKUP"),
    ("from_backup", "BACKUP"),
    ("until", "POINT"),
    ("before", "POINT"),
    ("filter", "RULE"),
    ("changefeed", "NAME"),
    ("memory_limit", "SIZE"),
    ("tmp_dir", "DIR"),
];

/// With at most `most_others` of the further problems.
pub fn for_job(error: &Error, most_others: usize) -> pb::Error {
    let complete =
        |remedy: Remedy| if remedy.call.is_empty() { Remedy { call: "Resume".to_owned(), ..remedy } } else { remedy };
    let advised = error.clone().map_each(&|mut details| {
        details.remedies.extend(implied_for_job(details.code, details.field.as_deref()));
        details.remedies = details.remedies.into_iter().map(complete).collect();
        details
    });
    pb::Error { call: "Resume".to_owned(), ..answers::error(&advised, most_others) }
}

fn implied_for_job(code: Code, field: Option<&str>) -> Option<Remedy> {
    match code {
        Code::TimeZone => Some(Remedy::asking("To name the zone", "time_zone", "ZONE")),
        Code::ScratchFull => Some(Remedy::asking("To spill elsewhere", "tmp_dir", "DIR")),
        Code::TargetBusy | Code::Fenced => Some(Remedy::show_ledger()),
        _ => {
            let (field, placeholder) = JOB_FIELDS.into_iter().find(|(known, _)| Some(*known) == field)?;
            Some(Remedy::asking("To correct it", field.trim_end_matches("_backup"), placeholder))
        }
    }
}

pub fn for_relay(error: &Error, id: &str) -> pb::Error {
    let advised = error.clone().map_each(&|mut details| {
        let own = std::mem::take(&mut details.remedies).into_iter().map(|remedy| by("Reload", remedy));
        let command = |remedy: Remedy| {
            let verb = remedy.call.trim_end_matches("Relay").to_lowercase();
            let flag = remedy.flag.replace("--drop-archive", "--archive ''");
            Remedy { flag: format!("redoubt relays {verb} {id} {flag}"), ..remedy }
        };
        details.remedies = own.chain(implied_for_relay(details.code, details.field.as_deref())).map(command).collect();
        details
    });
    pb::Error { call: "ResumeRelay".to_owned(), ..answers::error(&advised, 0) }
}

fn by(verb: &str, remedy: Remedy) -> Remedy {
    Remedy { call: format!("{verb}Relay"), ..remedy }
}

fn implied_for_relay(code: Code, field: Option<&str>) -> Vec<Remedy> {
    let reload = |meaning, field, placeholder| by("Reload", Remedy::asking(meaning, field, placeholder));
    let other_source = reload("To change the source or its login", "source_uri", "URI");
    let other_archive = reload("To change the archive", "archive", "STORAGE");
    let migrate = Remedy::new(
        "To begin anew at the source's current file",
        "start",
        Some("current"),
        json!({ "start": "current" }),
    );
    let purge = Remedy::new("To remove all but the newest file", "inactive", None, json!({ "inactive": true }));
    match (code, field) {
        (Code::SourceDiverged, Some("archive")) => vec![other_archive],
        (Code::SourceDiverged | Code::SourceChanged | Code::LogDamaged, _) | (_, Some("start")) => {
            vec![other_source, by("Migrate", migrate)]
        }
        (Code::SourcePurged | Code::SourceDenied | Code::SourceUnsupported, _) | (_, Some("source" | "source_uri")) => {
            vec![other_source]
        }
        (Code::DiskFull, _) => vec![by("Purge", purge), reload("To keep room free from now on", "min_free", "SIZE")],
        (Code::StorageDenied, _) | (_, Some("archive")) => vec![other_archive],
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use prost_reflect::{DescriptorPool, DynamicMessage};

    use super::*;

    #[test]
    fn the_advice_for_every_code_names_a_call_that_takes_its_fields() {
        let pool = DescriptorPool::decode(crate::api::DESCRIPTORS).unwrap();
        let request = |call: &str| pool.get_message_by_name(&format!("redoubt.v1.{call}Request")).expect(call);
        let fields = JOB_FIELDS.map(|(field, _)| field).into_iter().chain(["start", "source", "archive"]);
        let by_code = Code::all().into_iter().map(|code| Error::new(code, "cause", "next"));
        for error in by_code.chain(fields.map(|field| Error::invalid(field, "cause"))) {
            for advised in [for_job(&error, 0), for_relay(&error, "shop")] {
                request(&advised.call);
                for pb::Remedy { call, json, input, .. } in advised.remedies {
                    DynamicMessage::deserialize(request(&call), &mut serde_json::Deserializer::from_str(&json))
                        .unwrap();
                    assert!(
                        input.is_empty() || request(&call).get_field_by_name(&input).is_some(),
                        "{call} has no {input}"
                    );
                }
            }
        }
    }
}
