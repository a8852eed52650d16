//! Points in a log.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const LOGICAL_BITS: u32 = 18;

/// A TiDB timestamp: Unix milliseconds above an 18-bit counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tso(pub u64);

impl Tso {
    pub fn time(self) -> Timestamp {
        Timestamp::from_millisecond((self.0 >> LOGICAL_BITS) as i64).unwrap_or(Timestamp::MAX)
    }

    /// The last TSO of the millisecond that holds `time`, so that all that committed by then is at or below it.
    pub fn last_at(time: Timestamp) -> Self {
        let millis = u64::try_from(time.as_millisecond()).unwrap_or(0);
        Self(millis.saturating_add(1).saturating_mul(1 << LOGICAL_BITS) - 1)
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

impl fmt::Display for Tso {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A string in JSON, because a TSO has more digits than a JSON number keeps in most readers.
impl Serialize for Tso {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Tso {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(serde::de::Error::custom)
    }
}

/// A point that a user names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Position {
    Tso(Tso),
    Time(Timestamp),
}

impl FromStr for Position {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(|tso| Self::Tso(Tso(tso))).or_else(|_| text.parse().map(Self::Time)).map_err(|_| {
            format!("'{text}' is neither a TSO nor an RFC 3339 time with a zone, such as 2026-12-20T14:30:00+01:00")
        })
    }
}

/// What a log can replay: the changes after `checkpoint`, up to and including `resolved`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub checkpoint: Tso,
    pub resolved: Tso,
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { checkpoint, resolved } = self;
        write!(f, "{checkpoint} ({}) to {resolved} ({})", checkpoint.time(), resolved.time())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_a_zone() {
        assert_eq!("42".parse(), Ok(Position::Tso(Tso(42))));
        assert_eq!("2026-12-20T10:00:00+01:00".parse::<Position>(), "2026-12-20T09:00:00Z".parse());
        assert!("2026-12-20T10:00:00".parse::<Position>().unwrap_err().contains("zone"));
    }

    #[test]
    fn a_time_covers_its_whole_millisecond() {
        let tso = Tso(471271263447285764);
        let last = Tso::last_at(tso.time());
        assert!(last >= tso && last.time() == tso.time() && Tso(last.0 + 1).time() > tso.time());
    }
}
