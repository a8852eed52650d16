//! Sizes and durations as people write them.

use std::time::Duration;

use serde::{Deserialize, Deserializer};

use crate::quota::{GIB, KIB, MIB};

const TIB: u64 = 1 << 40;
const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);

/// Bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_size(&text).map(Self)
    }
}

/// Takes `256MiB`, `1.5 GB`, and Kubernetes' `512Mi`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let wrong = || "expected a size with a unit, such as 256MiB or 2GiB".to_owned();
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').ok_or_else(wrong)?);
    let unit = match unit.trim_start().to_ascii_lowercase().as_str() {
        "b" => 1,
        "ki" | "kib" => KIB,
        "mi" | "mib" => MIB,
        "gi" | "gib" => GIB,
        "ti" | "tib" => TIB,
        "k" | "kb" => 1_000,
        "m" | "mb" => 1_000_000,
        "g" | "gb" => 1_000_000_000,
        "t" | "tb" => 1_000_000_000_000,
        _ => return Err(wrong()),
    };
    let bytes = number.parse::<f64>().map_err(|_| wrong())? * unit as f64;
    if bytes > (2 * TIB) as f64 { Err("must be at most 2TiB".to_owned()) } else { Ok(bytes as u64) }
}

pub fn format_size(bytes: u64) -> String {
    match [(TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")].into_iter().find(|(unit, _)| bytes >= *unit) {
        Some((unit, name)) if bytes.is_multiple_of(unit) => format!("{}{name}", bytes / unit),
        Some((unit, name)) => format!("{:.1}{name}", bytes as f64 / unit as f64),
        None => format!("{bytes}B"),
    }
}

/// Bounded, so that adding one to a clock cannot overflow.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if duration <= 10 * YEAR => Ok(duration),
        Ok(_) => Err("must be at most ten years".to_owned()),
        Err(_) => Err("expected a duration with a unit, such as 90s, 10m or 7d".to_owned()),
    }
}

pub fn deserialize_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    parse_duration(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_needs_a_unit_and_a_sane_number() {
        for (text, bytes) in
            [("256MiB", 256 * MIB), (" 1.5 gib", 1536 * MIB), ("512Mi", 512 * MIB), ("2GB", 2e9 as u64)]
        {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "12", "MiB", "-1GiB", "1,5GiB", "1.2.3MiB", "1e3MiB", "5 parsecs", "99999999999999999999TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_duration_needs_a_unit_and_has_a_bound() {
        assert_eq!(parse_duration("1m30s"), Ok(Duration::from_secs(90)));
        assert!(parse_duration("90").is_err() && parse_duration("9999999999years").is_err());
    }
}
