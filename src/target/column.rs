//! One column of the target: what it can hold, how a logged cell goes into it, and how the two compare.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::literal::Value;
use super::zone::{Reading, Zone};
use crate::model::{Cell, Family, quote};

/// What MySQL's latin1 has at 0x80 to 0x9f. Elsewhere a byte is its code point.
const LATIN1_HIGH: &str = "€\u{81}‚ƒ„…†‡ˆ‰Š‹Œ\u{8d}Ž\u{8f}\u{90}‘’“”•–—˜™š›œ\u{9d}žŸ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Charset {
    Utf8,
    Utf8Mb3,
    Ascii,
    Latin1,
    /// TiDB's latin1, which stores any bytes as they come.
    Unchecked,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Integer {
        min: i64,
        max: u64,
    },
    Year,
    Float,
    Double,
    Decimal {
        whole: usize,
        scale: usize,
        unsigned: bool,
    },
    Bit {
        max: u64,
    },
    Enum(Vec<String>),
    Set(Vec<String>),
    Date,
    DateTime {
        digits: usize,
    },
    Timestamp {
        digits: usize,
    },
    Time {
        digits: usize,
    },
    Json,
    /// The limit is in characters, or else in bytes. A `padded` column drops trailing spaces.
    Text {
        limit: u64,
        in_chars: bool,
        padded: bool,
        charset: Charset,
    },
    Binary {
        limit: u64,
        padded: bool,
    },
    /// Takes a binlog's bytes as they are: they are in the column's own character set or binary form.
    Verbatim(Legible),
    Other,
}

/// Which bytes of a column can be sent as text, since they mean the same in UTF-8. The others are sent in hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Legible {
    Utf8,
    Ascii,
    /// All, once converted: TiDB keeps the text of a latin1 column in UTF-8.
    Converted,
    Never,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
    /// As the server prints it, cut short.
    pub type_text: String,
    pub collation: String,
    pub nullable: bool,
    pub generated: bool,
    pub auto_increment: bool,
    /// The most bytes of a string; otherwise `u64::MAX`.
    pub octets: u64,
    /// Its default would have another value in a second run.
    pub has_random_default: bool,
    /// For a stored generated column, the words of its expression in lower case.
    pub stored_from: Option<Vec<String>>,
}

/// Why a value cannot be stored exactly. It never quotes the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Misfit<Why = &'static str> {
    Changed(Why),
    /// The column keeps fractions of a second and the writer dropped them.
    LostFraction,
    /// No error: the TIMESTAMP is in the hour that daylight saving repeats.
    RepeatedHour,
    /// The same in a key, which then does not tell the row.
    RepeatedKey,
}

impl Misfit {
    pub fn owned(self) -> Misfit<String> {
        match self {
            Self::Changed(why) => Misfit::Changed(why.to_owned()),
            Self::LostFraction => Misfit::LostFraction,
            Self::RepeatedHour => Misfit::RepeatedHour,
            Self::RepeatedKey => Misfit::RepeatedKey,
        }
    }
}

impl Column {
    /// Empty for a column that holds no text.
    pub fn charset(&self) -> &str {
        charset_of(&self.collation)
    }

    /// The column as rows from a binlog go into it.
    pub fn verbatim(&self) -> Self {
        let kind = match (&self.kind, self.charset()) {
            (Kind::Text { .. }, "utf8mb4" | "utf8mb3") => Kind::Verbatim(Legible::Utf8),
            (Kind::Text { .. }, "ucs2" | "utf16" | "utf16le" | "utf32" | "swe7" | "sjis") | (Kind::Other, _) => {
                Kind::Verbatim(Legible::Never)
            }
            (Kind::Text { charset: Charset::Unchecked, .. }, _) => Kind::Verbatim(Legible::Converted),
            (Kind::Text { .. }, _) => Kind::Verbatim(Legible::Ascii),
            (kind, _) => kind.clone(),
        };
        Self { kind, ..self.clone() }
    }

    /// The column as the bytes that a logged value has.
    pub fn bytes_expression(&self) -> String {
        match self.kind {
            Kind::Verbatim(_) | Kind::Text { charset: Charset::Unchecked, .. } => {
                format!("CAST({} AS BINARY)", quote(&self.name))
            }
            _ => format!("CAST(CONVERT({} USING utf8mb4) AS BINARY)", quote(&self.name)),
        }
    }

    /// Whether every value of a logged column of this family means the same here, if it fits at all.
    pub fn suits(&self, family: Family) -> bool {
        matches!(
            (family, &self.kind),
            (Family::Integer, Kind::Integer { .. } | Kind::Decimal { .. })
                | (Family::Year, Kind::Year | Kind::Integer { .. })
                | (Family::Float, Kind::Float | Kind::Double)
                | (Family::Double, Kind::Double)
                | (Family::Decimal, Kind::Decimal { .. })
                | (Family::Bit, Kind::Bit { .. })
                | (Family::Enum, Kind::Enum(_))
                | (Family::Set, Kind::Set(_))
                | (Family::Date, Kind::Date)
                | (Family::DateTime, Kind::DateTime { .. })
                | (Family::Timestamp, Kind::Timestamp { .. })
                | (Family::Time, Kind::Time { .. })
                | (Family::Json, Kind::Json | Kind::Text { .. })
                | (Family::Text, Kind::Text { .. } | Kind::Binary { padded: false, .. })
                | (Family::Binary, Kind::Binary { .. })
                | (Family::Vector, Kind::Text { .. } | Kind::Other)
                | (Family::Text | Family::Binary | Family::Json | Family::Vector, Kind::Verbatim(_))
        )
    }

    /// Whether the server takes two values for equal only if their bytes are.
    pub fn compares_bytes(&self) -> bool {
        !matches!(self.kind, Kind::Text { .. } | Kind::Verbatim(_))
            || self.collation.is_empty() && matches!(self.kind, Kind::Verbatim(_))
            || self.collation.ends_with("nopad_bin")
            || self.collation.ends_with("0900_bin")
    }

    #[inline]
    pub fn value<'a>(&self, cell: Cell<'a>, zone: &Zone) -> Value<'a> {
        match cell {
            Cell::Null | Cell::Unknown => Value::Null,
            Cell::Negative(value) => Value::Negative(value),
            Cell::Unsigned(value) => Value::Unsigned(value),
            Cell::Float(value) => Value::Real(value.into()),
            Cell::Double(value) => Value::Real(value),
            Cell::Formula(sql) => Value::Formula(sql),
            Cell::Bytes(bytes) => match &self.kind {
                Kind::Text { padded, charset, .. } => {
                    text(if *padded { trim_end(bytes, b' ') } else { bytes }, *charset)
                }
                Kind::Verbatim(Legible::Utf8) => text(bytes, Charset::Utf8),
                Kind::Verbatim(Legible::Ascii | Legible::Converted) if bytes.is_ascii() => Value::Text(bytes.into()),
                Kind::Verbatim(Legible::Converted) => from_latin1(bytes),
                Kind::Binary { .. } | Kind::Verbatim(_) => Value::Binary(bytes),
                Kind::Decimal { .. } if decimal_parts(bytes).is_some() => Value::Decimal(bytes),
                Kind::Timestamp { .. } => match zone.read(bytes) {
                    Reading::Utc(utc) | Reading::Repeated(utc) => Value::Text(utc.into()),
                    Reading::Same | Reading::Impossible => text(bytes, Charset::Other),
                },
                _ => self.unconverted_default(bytes).map_or_else(|| text(bytes, Charset::Other), Value::Unsigned),
            },
        }
    }

    /// Older writers log a column's original default as its text: labels, or the bytes of a bit string.
    fn unconverted_default(&self, text: &[u8]) -> Option<u64> {
        let position = |labels: &[String], label: &[u8]| labels.iter().position(|known| known.as_bytes() == label);
        match &self.kind {
            Kind::Enum(labels) => position(labels, text).map(|at| at as u64 + 1),
            Kind::Set(_) if text.is_empty() => Some(0),
            Kind::Set(labels) => {
                let mut members = text.split(|&byte| byte == b',');
                members.try_fold(0, |mask, label| Some(mask | 1u64.checked_shl(position(labels, label)? as u32)?))
            }
            Kind::Bit { .. } if text.len() <= 8 => Some(text.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte))),
            _ => None,
        }
    }

    /// What can be known without the server. Whatever this misses shows as a warning when the row is written.
    #[inline]
    pub fn check(&self, cell: Cell<'_>, zone: &Zone, max_bytes: u64) -> Result<(), Misfit> {
        let require = |fits: bool, why| if fits { Ok(()) } else { Err(Misfit::Changed(why)) };
        let in_range = |fits| require(fits, "a value is out of its range");
        let short_enough = |fits| require(fits, "a value is too long");
        let keeps_fraction = |text: &[u8], digits: usize| {
            let fraction = text.iter().position(|&byte| byte == b'.').map_or(&[][..], |at| &text[at + 1..]);
            require(trim_end(fraction, b'0').len() <= digits, "a value has more fractional digits than it keeps")
        };
        if let Cell::Bytes(bytes) = cell {
            require(bytes.len() as u64 <= max_bytes, "a value is larger than the target's max_allowed_packet")?;
        }
        match (&self.kind, cell) {
            (_, Cell::Null) => require(self.nullable, "a value is NULL"),
            (Kind::Integer { min, .. }, Cell::Negative(value)) => in_range(value >= *min),
            (Kind::Integer { max, .. } | Kind::Bit { max }, Cell::Unsigned(value)) => in_range(value <= *max),
            (Kind::Text { limit, in_chars, padded, charset }, Cell::Bytes(bytes)) => {
                let bytes = if *padded { trim_end(bytes, b' ') } else { bytes };
                if is_ascii(bytes) {
                    return short_enough(bytes.len() as u64 <= *limit);
                }
                let Ok(text) = std::str::from_utf8(bytes) else {
                    require(matches!(charset, Charset::Latin1 | Charset::Unchecked), "a value is not valid UTF-8")?;
                    return short_enough(bytes.len() as u64 <= *limit);
                };
                let spellable = match charset {
                    Charset::Ascii => false,
                    Charset::Utf8Mb3 => bytes.iter().all(|&byte| byte < 0xf0),
                    Charset::Latin1 => {
                        text.chars().all(|c| matches!(c, ..'\u{80}' | '\u{a0}'..='ÿ') || LATIN1_HIGH.contains(c))
                    }
                    _ => true,
                };
                require(spellable, "a value has a character that its character set lacks")?;
                let by_bytes = !in_chars && matches!(charset, Charset::Utf8 | Charset::Utf8Mb3);
                short_enough(bytes.len() as u64 <= *limit || !by_bytes && text.chars().count() as u64 <= *limit)
            }
            (Kind::Verbatim(_), Cell::Bytes(bytes)) => short_enough(bytes.len() as u64 <= self.octets),
            (Kind::Binary { limit, padded }, Cell::Bytes(bytes)) => {
                short_enough(bytes.len() as u64 <= *limit)?;
                require(!padded || bytes.len() as u64 == *limit, "a value is shorter, and would be padded with zeros")
            }
            (Kind::Decimal { whole, scale, unsigned }, Cell::Bytes(bytes)) => {
                let (negative, digits, _) = decimal_parts(bytes).ok_or(Misfit::Changed("a value is not a number"))?;
                in_range(digits.len() <= *whole && !(negative && *unsigned))?;
                keeps_fraction(bytes, *scale)
            }
            (Kind::Enum(labels), Cell::Unsigned(position)) => in_range(position <= labels.len() as u64),
            (Kind::Set(labels), Cell::Unsigned(mask)) => in_range(64 - mask.leading_zeros() as usize <= labels.len()),
            (Kind::Enum(_) | Kind::Set(_) | Kind::Bit { .. }, Cell::Bytes(bytes)) => {
                in_range(self.unconverted_default(bytes).is_some())
            }
            (Kind::Time { digits: 1.. }, Cell::Bytes(text)) if !text.contains(&b'.') => Err(Misfit::LostFraction),
            (Kind::DateTime { digits } | Kind::Time { digits }, Cell::Bytes(text)) => keeps_fraction(text, *digits),
            (Kind::Timestamp { digits }, Cell::Bytes(text)) => {
                keeps_fraction(text, *digits)?;
                match zone.read(text) {
                    Reading::Impossible => require(false, "a value names a time that the time zone skips"),
                    Reading::Repeated(_) => Err(Misfit::RepeatedHour),
                    _ => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    /// What `LOAD DATA` has to make of a field that it read into `variable`, if it cannot take the field as it is.
    /// Read directly, the digits of a BIT, YEAR, ENUM or SET would count as characters or labels, with no warning.
    pub fn load_expression(&self, variable: &str) -> Option<String> {
        match self.kind {
            Kind::Bit { .. } | Kind::Year | Kind::Enum(_) | Kind::Set(_) => {
                Some(format!("CAST({variable} AS UNSIGNED)"))
            }
            Kind::Text { charset: Charset::Latin1 | Charset::Other, .. } | Kind::Json | Kind::Other => {
                Some(format!("CONVERT({variable} USING utf8mb4)"))
            }
            _ => None,
        }
    }

    /// Selects the column in the form that the log has.
    pub fn select_expression(&self) -> String {
        let name = quote(&self.name);
        match self.kind {
            Kind::Bit { .. } | Kind::Year | Kind::Enum(_) | Kind::Set(_) => format!("CAST({name} AS UNSIGNED)"),
            // A FLOAT is printed with only six digits.
            Kind::Float | Kind::Double => format!("{name} + 0e0"),
            Kind::Verbatim(_) => self.bytes_expression(),
            _ => name,
        }
    }

    /// The same bytes for every spelling of one value, whether a server printed it or `Value::write_plain`.
    pub fn comparable<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        match self.kind {
            Kind::Integer { .. } | Kind::Decimal { .. } => match decimal_parts(text) {
                Some((negative, whole, fraction)) => [&[negative.into()], whole, b".", fraction].concat().into(),
                None => text.into(),
            },
            Kind::Float | Kind::Double => {
                match std::str::from_utf8(text).ok().and_then(|text| text.parse::<f64>().ok()) {
                    // Adding zero turns minus zero into zero.
                    Some(value) => (value + 0.0).to_le_bytes().to_vec().into(),
                    None => text.into(),
                }
            }
            Kind::DateTime { .. } | Kind::Timestamp { .. } | Kind::Time { .. } if text.contains(&b'.') => {
                trim_end(trim_end(text, b'0'), b'.').into()
            }
            Kind::Json => match serde_json::from_slice::<serde_json::Value>(text) {
                Ok(document) => document.to_string().into_bytes().into(),
                Err(_) => text.into(),
            },
            _ => text.into(),
        }
    }
}

/// A FLOAT as it comes back from a dump, which has only six of its digits.
pub fn as_dumped(value: f32) -> f32 {
    format!("{value:.5e}").parse().unwrap_or(value)
}

pub fn charset_of(collation: &str) -> &str {
    match collation.split('_').next().unwrap_or_default() {
        "utf8" => "utf8mb3",
        charset => charset,
    }
}

/// The standard test goes byte by byte through a tail of up to 31, which for most values is most of its time.
#[inline]
fn is_ascii(bytes: &[u8]) -> bool {
    let Some(last) = bytes.last_chunk::<8>() else { return bytes.is_ascii() };
    let words = bytes.as_chunks().0.iter();
    words.fold(u64::from_ne_bytes(*last), |all, word| all | u64::from_ne_bytes(*word)) & 0x8080_8080_8080_8080 == 0
}

#[inline]
fn trim_end(bytes: &[u8], filler: u8) -> &[u8] {
    &bytes[..bytes.iter().rposition(|&byte| byte != filler).map_or(0, |last| last + 1)]
}

/// Whether it is below zero, and the digits before and after the point without idle zeros.
fn decimal_parts(text: &[u8]) -> Option<(bool, &[u8], &[u8])> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    let point = digits.iter().position(|&byte| byte == b'.');
    let (whole, fraction) = point.map_or((digits, &[][..]), |at| (&digits[..at], &digits[at + 1..]));
    if whole.len() + fraction.len() == 0 || !whole.iter().chain(fraction).all(u8::is_ascii_digit) {
        return None;
    }
    let whole = &whole[whole.iter().take_while(|&&digit| digit == b'0').count()..];
    let fraction = trim_end(fraction, b'0');
    Some((digits.len() < text.len() && whole.len() + fraction.len() > 0, whole, fraction))
}

/// TiDB does not check its latin1, so bytes that are not UTF-8 are taken to be latin1 already.
#[inline]
fn text(bytes: &[u8], charset: Charset) -> Value<'_> {
    if is_ascii(bytes) || std::str::from_utf8(bytes).is_ok() {
        return Value::Text(bytes.into());
    }
    if charset != Charset::Latin1 {
        return Value::Binary(bytes);
    }
    from_latin1(bytes)
}

fn from_latin1(bytes: &[u8]) -> Value<'_> {
    let character = |&byte: &u8| LATIN1_HIGH.chars().nth(usize::from(byte).wrapping_sub(0x80)).unwrap_or(byte.into());
    Value::Text(bytes.iter().map(character).collect::<String>().into_bytes().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_high_byte_is_seen_wherever_it_is() {
        for length in 0..40 {
            assert!(is_ascii(&vec![0x7f; length]));
            for at in 0..length {
                let mut bytes = vec![0; length];
                bytes[at] = 0x80;
                assert!(!is_ascii(&bytes), "{at} of {length}");
            }
        }
    }
}
