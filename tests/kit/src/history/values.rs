//! Column types, each with SQL literals that favour its edges.

use fastrand::Rng;

#[derive(Clone, Copy)]
pub(super) enum Values {
    Signed {
        bits: u32,
    },
    Unsigned {
        bits: u32,
    },
    Float,
    Double,
    /// Up to this many of [`PIECES`].
    Text(usize),
    Bytes(usize),
    /// Literals with `|` between them.
    OneOf(&'static str),
}

use Values::{Bytes, Double, Float, OneOf, Signed, Text, Unsigned};

/// What quoting, escaping or `LOAD DATA` could get wrong.
const PIECES: [&str; 16] =
    ["a", "A", "á", " ", "'", "\"", "\\", "\t", "\n", "\r", "\0", "\\N", "NULL", "\u{1a}", "😀", "%_?"];

pub(super) const TIME_WITH_FRACTIONS: &str = "TIME(6)";

/// The session is lax, so an invalid literal is stored as the type's zero, as it may be on a real source.
pub(super) const TYPES: [(&str, Values); 37] = [
    ("TINYINT", Signed { bits: 8 }),
    ("TINYINT UNSIGNED", Unsigned { bits: 8 }),
    ("SMALLINT", Signed { bits: 16 }),
    ("SMALLINT UNSIGNED", Unsigned { bits: 16 }),
    ("MEDIUMINT", Signed { bits: 24 }),
    ("MEDIUMINT UNSIGNED", Unsigned { bits: 24 }),
    ("INT", Signed { bits: 32 }),
    ("INT UNSIGNED", Unsigned { bits: 32 }),
    ("BIGINT", Signed { bits: 64 }),
    ("BIGINT UNSIGNED", Unsigned { bits: 64 }),
    ("BIT(6)", Unsigned { bits: 6 }),
    ("BIT(64)", Unsigned { bits: 64 }),
    ("FLOAT", Float),
    ("DOUBLE", Double),
    ("DECIMAL(6,2)", OneOf("0|-0.01|9999.99|-9999.99|1.5")),
    ("DECIMAL(65,30)", OneOf("0|-1e-30|12345678901234567890123456789012345.123456789012345678901234567891")),
    ("YEAR", OneOf("0|1901|2000|2155")),
    ("DATE", OneOf("'0000-00-00'|'2024-02-29'|'2023-02-31'|'2020-00-00'|'1000-01-01'|'9999-12-31'")),
    ("TIME", OneOf("'00:00:00'|'-838:59:59'|'838:59:59'|'12:34:56'")),
    (TIME_WITH_FRACTIONS, OneOf("'-00:00:00.5'|'00:00:00.000001'|'100:00:00.999999'|'00:00:00'")),
    ("DATETIME", OneOf("'0000-00-00 00:00:00'|'9999-12-31 23:59:59'|'2026-03-29 02:30:00'")),
    ("DATETIME(6)", OneOf("'1000-01-01 00:00:00.000001'|'2026-10-25 02:30:00.5'|'2026-10-25 02:30:00'")),
    ("TIMESTAMP(3)", OneOf("'0000-00-00 00:00:00'|'1970-01-01 00:00:01'|'2038-01-19 03:14:07.999'")),
    ("CHAR(12)", Text(3)),
    ("VARCHAR(300)", Text(20)),
    ("VARCHAR(20) COLLATE utf8mb4_general_ci", Text(4)),
    ("VARCHAR(9) CHARACTER SET latin1 COLLATE latin1_bin", OneOf("''|'é'|'ÿ€'|'Ã©'|'plain'")),
    ("VARCHAR(9) CHARACTER SET gbk", OneOf("''|'中文'|'乗'|'plain'")),
    ("TINYTEXT", Text(8)),
    ("MEDIUMTEXT", Text(200)),
    ("BINARY(4)", Bytes(4)),
    ("VARBINARY(20)", Bytes(20)),
    ("BLOB", Bytes(300)),
    ("LONGBLOB", Bytes(30)),
    ("JSON", OneOf(r#"'null'|'{}'|'"é\\n"'|'[1, 2.5, "a\\\\b"]'|'{"a": {"b": 18446744073709551615}}'"#)),
    ("ENUM('2','1','x y')", OneOf("'2'|'1'|'x y'|'no such label'")),
    ("SET('4','2','1')", Unsigned { bits: 3 }),
];

impl Values {
    pub(super) fn literal(self, rng: &mut Rng) -> String {
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        match self {
            Signed { bits } => ([i64::MIN, i64::MAX, 0, -1, rng.i64(..)][rng.usize(..5)] >> (64 - bits)).to_string(),
            Unsigned { bits } => ([0, u64::MAX, 1 << 63, rng.u64(..)][rng.usize(..4)] >> (64 - bits)).to_string(),
            Float => {
                let any = f32::from_bits(rng.u32(1..0x7f80_0000));
                format!("{:e}", f64::from([0.0, 0.1, f32::MAX, f32::MIN, any, -any][rng.usize(..6)]))
            }
            Double => {
                let any = f64::from_bits(rng.u64(1..0x7ff0 << 48));
                format!("{:e}", [0.0, 0.1, f64::MAX, 5e-324, any, -any][rng.usize(..6)])
            }
            Text(most) => {
                let text: String = (0..rng.usize(..=most)).map(|_| PIECES[rng.usize(..PIECES.len())]).collect();
                format!("_utf8mb4 X'{}'", hex(text.as_bytes()))
            }
            Bytes(most) => {
                let length = rng.usize(..=most);
                let byte = |_| [0, b'\\', b'\'', b' ', rng.u8(..), rng.u8(..)][rng.usize(..6)];
                format!("X'{}'", hex(&(0..length).map(byte).collect::<Vec<_>>()))
            }
            OneOf(list) => rng.choice(list.split('|').collect::<Vec<_>>()).expect("a literal").into(),
        }
    }
}

/// The type of a table's key column.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Key {
    Int,
    AutoIncrement,
    CaseInsensitive,
    Binary,
    Decimal,
    DateTime,
    /// Odd numbers fall into the second partition.
    Partitioned,
}

pub(super) const PARTITION_BOUND: usize = 1_000_000;

impl Key {
    pub(super) const PLAIN: [Self; 6] =
        [Self::Int, Self::AutoIncrement, Self::CaseInsensitive, Self::Binary, Self::Decimal, Self::DateTime];

    pub(super) fn sql_type(self) -> &'static str {
        match self {
            Self::Int | Self::Partitioned => "INT",
            Self::AutoIncrement => "BIGINT UNSIGNED",
            Self::CaseInsensitive => "VARCHAR(20) COLLATE utf8mb4_general_ci",
            Self::Binary => "VARBINARY(20)",
            Self::Decimal => "DECIMAL(30,2)",
            Self::DateTime => "DATETIME(3)",
        }
    }

    /// The `n`th key, in one of its spellings.
    pub(super) fn literal(self, n: usize, rng: &mut Rng) -> String {
        match self {
            Self::Int => (n as i64 - 5).to_string(),
            Self::AutoIncrement => n.to_string(),
            Self::CaseInsensitive => {
                format!("'{}{n}{}'", ["oslo", "OSLO", "Öslo"][rng.usize(..3)], ["", "", " "][rng.usize(..3)])
            }
            Self::Binary => format!("X'{:04x}{}'", n / 3, ["", "00", "20"][n % 3]),
            // Neighbours are the same number when read as a DOUBLE.
            Self::Decimal => format!("{}10000000000000000000{}.5", ["", "-"][n % 2], n / 2),
            Self::DateTime => format!("'{}-01-01 00:00:00.{:03}'", 2000 + n / 100, n % 100),
            Self::Partitioned => (n + n % 2 * PARTITION_BOUND).to_string(),
        }
    }
}
