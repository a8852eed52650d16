//! What a client's character set means for finding tokens and reading names.

use std::borrow::Cow;

use encoding_rs::Encoding;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Charset {
    /// Also `binary`, whose names the server takes as they are.
    #[default]
    Utf8,
    Latin1,
    Big5,
    /// Also gb18030, whose four-byte characters have only digits among their ASCII bytes.
    Gbk,
    /// Also cp932.
    Sjis,
    /// No byte of a character looks like a quote or a backslash. Without an encoding, only ASCII names can be read.
    Other(Option<&'static Encoding>),
}

impl Charset {
    /// `None` for swe7, which has letters in the place of ASCII's backquote and backslash.
    pub fn of_collation(number: u32) -> Option<Self> {
        let other = |encoding| Self::Other(Some(encoding));
        // MariaDB numbers a NO PAD collation 1024 above the one that pads.
        Some(match if (1024..2048).contains(&number) { number - 1024 } else { number } {
            10 | 82 => return None,
            1 | 84 => Self::Big5,
            28 | 87 | 248..=250 => Self::Gbk,
            13 | 88 | 95 | 96 => Self::Sjis,
            5 | 8 | 15 | 31 | 47..=49 | 94 => Self::Latin1,
            33 | 45 | 46 | 63 | 76 | 83 | 192..=247 | 255..=323 | 576..=639 | 2048..=2559 => Self::Utf8,
            24 | 86 => other(encoding_rs::GBK),
            12 | 91 | 97 | 98 => other(encoding_rs::EUC_JP),
            19 | 85 => other(encoding_rs::EUC_KR),
            2 | 9 | 21 | 27 | 77 => other(encoding_rs::ISO_8859_2),
            25 | 70 => other(encoding_rs::ISO_8859_7),
            16 | 71 => other(encoding_rs::ISO_8859_8),
            20 | 41 | 42 | 79 => other(encoding_rs::ISO_8859_13),
            7 | 74 => other(encoding_rs::KOI8_R),
            22 | 75 => other(encoding_rs::KOI8_U),
            36 | 68 => other(encoding_rs::IBM866),
            39 | 53 => other(encoding_rs::MACINTOSH),
            18 | 89 => other(encoding_rs::WINDOWS_874),
            26 | 34 | 44 | 66 | 99 => other(encoding_rs::WINDOWS_1250),
            14 | 23 | 50..=52 => other(encoding_rs::WINDOWS_1251),
            30 | 78 => other(encoding_rs::WINDOWS_1254),
            57 | 67 => other(encoding_rs::WINDOWS_1256),
            29 | 58 | 59 => other(encoding_rs::WINDOWS_1257),
            _ => Self::Other(None),
        })
    }

    /// The second byte of a character can be a backslash or a backquote.
    pub fn hides_ascii(self) -> bool {
        matches!(self, Self::Big5 | Self::Gbk | Self::Sjis)
    }

    /// How many bytes to step over so as not to land on such a second byte.
    pub fn width(self, text: &[u8]) -> usize {
        match (self, text) {
            (Self::Big5, [0xa1..=0xf9, 0x40..=0x7e | 0xa1..=0xfe, ..])
            | (Self::Gbk, [0x81..=0xfe, 0x40..=0x7e | 0x80..=0xfe, ..])
            | (Self::Sjis, [0x81..=0x9f | 0xe0..=0xfc, 0x40..=0x7e | 0x80..=0xfc, ..]) => 2,
            _ => 1,
        }
    }

    pub fn decode(self, name: &[u8]) -> Option<Cow<'_, str>> {
        let encoding = match self {
            _ if name.is_ascii() => encoding_rs::UTF_8,
            Self::Utf8 => encoding_rs::UTF_8,
            Self::Latin1 => encoding_rs::WINDOWS_1252,
            Self::Big5 => encoding_rs::BIG5,
            Self::Gbk => encoding_rs::GB18030,
            Self::Sjis => encoding_rs::SHIFT_JIS,
            Self::Other(encoding) => encoding?,
        };
        encoding.decode_without_bom_handling_and_without_replacement(name)
    }
}
