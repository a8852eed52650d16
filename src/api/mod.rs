//! The API's messages, and their conversion to and from plain types. The command line uses the same conversions, so
//! that a flag and its field cannot drift apart.

pub mod advice;
pub mod answers;
pub mod backups;
pub mod inspection;
pub mod relays;
pub mod requests;
pub mod status;
pub mod targets;
mod text;
pub mod undo;

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

#[allow(clippy::all, dead_code, reason = "generated")]
pub mod pb {
    tonic::include_proto!("redoubt.v1");
}

/// An enum value of the API in plain words: `JOB_STATE_NEEDS_INPUT` is "needs input".
pub fn words(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase().replace('_', " ")
}

/// At most `limit` bytes of `text`, and a mark where more was left out.
fn cut(text: &str, limit: usize) -> String {
    if text.len() <= limit { text.to_owned() } else { format!("{}...", &text[..text.floor_char_boundary(limit)]) }
}
