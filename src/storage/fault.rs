//! Sorts what goes wrong with a store into what is retried and what is reported, and words the common errors.

use std::error::Error as StdError;
use std::fmt::Display;

use crate::error::{Code, Error};

/// One failed request.
#[derive(Debug)]
pub struct Fault {
    pub kind: Kind,
    /// The server's or the network's words. They may quote a credential.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Worth another attempt.
    Transient,
    Refused,
    NoBucket,
    NoObject,
    /// The object is no longer the one that was listed.
    Changed,
}

impl Fault {
    pub fn new(kind: Kind, detail: impl Into<String>) -> Self {
        Self { kind, detail: detail.into() }
    }

    /// A reply with the HTTP `status`, and the code and message of its body.
    pub fn from_reply(status: u16, code: Option<&str>, message: Option<&str>) -> Self {
        let kind = match (status, code) {
            (404, Some("NoSuchBucket" | "ContainerNotFound")) => Kind::NoBucket,
            (404, _) => Kind::NoObject,
            (412 | 416, _) => Kind::Changed,
            (_, Some("RequestTimeout" | "IncompleteBody" | "SlowDown" | "OperationAborted")) => Kind::Transient,
            (_, Some(code)) if code.contains("Throttl") => Kind::Transient,
            (408 | 429 | 499, _) => Kind::Transient,
            (300..=499 | 501, _) => Kind::Refused,
            _ => Kind::Transient,
        };
        // Azure's later lines hold a request id, which would make every attempt look like a new fault.
        let message = message.and_then(|message| message.lines().next());
        let words = code.into_iter().chain(message).map(|words| format!(", {words}"));
        Self::new(kind, format!("HTTP {status}{}", words.collect::<String>()))
    }

    /// A request that got no usable reply. Only the innermost cause is kept: the outer ones quote the URL.
    pub fn from_transport(error: &(dyn StdError + 'static)) -> Self {
        let detail = causes(error).last().unwrap_or(error).to_string();
        Self::new(if detail.contains("invalid peer certificate") { Kind::Refused } else { Kind::Transient }, detail)
    }
}

/// `error` and what caused it, outermost first.
pub fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

pub fn vanished(object: impl Display) -> Error {
    changed(object, "was removed")
}

/// `how` completes "the object … after it was listed".
pub fn changed(object: impl Display, how: &str) -> Error {
    Error::new(
        Code::LogChanged,
        format!("{object} {how} after it was listed"),
        "A changefeed is probably still using this storage. Pause it, then run the job again.",
    )
}

pub fn too_large(object: impl Display, max_bytes: u64) -> Error {
    Error::new(
        Code::LogDamaged,
        format!("{object} is larger than the {max_bytes} bytes that such a file can have"),
        "Restore the file from another copy, or move it away if it is not part of the log.",
    )
}
