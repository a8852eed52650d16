//! Looks for a few phrases in a DDL's text. A match inside a string or a comment only makes a caller claim less.

use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

/// A bare or backquoted name.
pub(super) const NAME: &str = r"(?:`[^`]+`|[\w$]+)";

pub struct Phrase(LazyLock<Option<Regex>>);

pub static CONDITION: Phrase = Phrase::new(|| compile(r"\bIF\s+(?:NOT\s+)?EXISTS\b"));
pub static OR_REPLACE: Phrase = Phrase::new(|| compile(r"\bOR\s+REPLACE\b"));
/// MariaDB's ALTER IGNORE drops the rows that do not fit.
pub static IGNORE: Phrase = Phrase::new(|| compile(r"\bIGNORE\s+(?:ONLINE\s+)?TABLE\b"));
pub static CONVERT: Phrase = Phrase::new(|| compile(r"\bCONVERT\s+TO\b"));
pub static POSITION: Phrase = Phrase::new(|| compile(r"\b(?:FIRST|AFTER)\b"));
pub static KEY: Phrase = Phrase::new(|| compile(r"\b(?:PRIMARY|UNIQUE|KEY|SERIAL)\b"));
/// Under a filter, a statement that drops a schema is planned as one that alters it.
pub static DROPS_SCHEMA: Phrase = Phrase::new(|| compile(r"\b(?:DROP|OR\s+REPLACE)\s+(?:DATABASE|SCHEMA)\b"));
pub static REFERENCES: Phrase = Phrase::new(|| compile(r"\bREFERENCES\b"));
pub static DELETE_RULE: Phrase = Phrase::new(|| compile(r"\bON\s+DELETE\s+(?:CASCADE|SET)\b"));
pub static UPDATE_RULE: Phrase = Phrase::new(|| compile(r"\bON\s+UPDATE\s+(?:CASCADE|SET)\b"));
pub static NAMES_SHARED: Phrase = Phrase::new(|| compile(r"\b(?:TABLESPACE|SRID)\b"));
pub static COUNTER: Phrase =
    Phrase::new(|| compile(r"\s(?:AUTO_INCREMENT(?:\s*[,)]|\s+[a-z]|\s*$)|SERIAL\s*(?:[,)]|PRIMARY|$))"));
pub static ADDS_VERSIONING: Phrase = Phrase::new(|| compile(r"\b(?:WITH|ADD)\s+SYSTEM\s+VERSIONING\b"));
pub static DROPS_VERSIONING: Phrase = Phrase::new(|| compile(r"\bDROP\s+SYSTEM\s+VERSIONING\b"));
pub static STORED: Phrase = Phrase::new(|| compile(r"\)\s*(?:STORED|PERSISTENT)\b"));
pub static ENGINE: Phrase = Phrase::new(|| compile(r"\bENGINE\s*="));
pub static TRANSACTIONAL_ENGINE: Phrase = Phrase::new(|| compile(r"\bENGINE\s*=\W*(?:InnoDB|RocksDB|TokuDB)\b"));
pub static FOREIGN_KEY: Phrase = Phrase::new(|| compile(r"\bFOREIGN\s+KEY\b"));
pub static MARIADB_COMMENT: Phrase = Phrase::new(|| compile(r"/\*M!"));
pub static JSON_COLUMN: Phrase =
    Phrase::new(|| compile(&format!(r"(?:[(,]|\b(?:ADD|MODIFY|COLUMN))\s*{NAME}\s+JSON\b")));
pub static CREATES_SEQUENCE: Phrase = Phrase::new(|| compile(r"\b(?:CREATE|REPLACE)\s+SEQUENCE\b"));
pub static TIMESTAMP: Phrase = Phrase::new(|| compile(r"\sTIMESTAMP\b"));
pub static PARTITION_BY: Phrase = Phrase::new(|| compile(r"\bPARTITION\s+BY\b"));
pub static PARTITION_BY_VALUE: Phrase = Phrase::new(|| compile(r"\bPARTITION\s+BY\s+(?:RANGE|LIST)\b"));
pub static CHANGE: Phrase = Phrase::new(|| compile(r"\bCHANGE\b"));

pub(super) fn compile(pattern: &str) -> Option<Regex> {
    RegexBuilder::new(pattern).case_insensitive(true).unicode(false).build().ok()
}

impl Phrase {
    pub(super) const fn new(compile: fn() -> Option<Regex>) -> Self {
        Self(LazyLock::new(compile))
    }

    pub fn is_in(&self, sql: &[u8]) -> bool {
        self.0.as_ref().is_none_or(|regex| regex.is_match(sql))
    }

    pub fn count(&self, sql: &[u8]) -> usize {
        self.0.as_ref().map_or(0, |regex| regex.find_iter(sql).count())
    }

    /// The groups of the first match, without backquotes. One that took no part is empty.
    pub(super) fn groups<const N: usize>(&self, sql: &[u8]) -> Option<[String; N]> {
        let groups = self.0.as_ref()?.captures(sql)?;
        let text = |at: usize| groups.get(at + 1).map_or(&[][..], |group| group.as_bytes());
        Some(std::array::from_fn(|at| String::from_utf8_lossy(text(at)).replace('`', "")))
    }
}

/// What a statement that only redefines one column says of it.
pub(super) struct ColumnType {
    /// As `information_schema` prints it, in lower case and without an integer's display width.
    pub text: String,
    pub nullable: Option<bool>,
    /// The statement says nothing else.
    pub is_all: bool,
}

/// Only for types that every server prints as they are typed.
pub(super) fn modified_type(sql: &[u8]) -> Option<ColumnType> {
    static MODIFY: Phrase = Phrase::new(|| {
        compile(&format!(
            r"^\s*ALTER\s+TABLE\s+(?:{NAME}\.)?{NAME}\s+MODIFY\s+(?:COLUMN\s+)?{NAME}\s+(?:((?:tiny|small|medium|big)?int)\b(?:\(\d+\))?(\s+unsigned)?|(varchar\([1-9]\d{{0,3}}\)|decimal\([1-9]\d?,\s*\d\d?\)))(\s+NOT)?(\s+NULL)?((?s:.*))$"
        ))
    });
    static ALTERS_TYPE: Phrase = Phrase::new(|| compile(r"UNSIGNED|ZEROFILL|BINARY|BYTE|COMPRESSED|SERIAL"));
    let [integer, unsigned, sized, not, null, rest] = MODIFY.groups(sql)?;
    if ALTERS_TYPE.is_in(rest.as_bytes()) {
        return None;
    }
    let sign = if unsigned.is_empty() { "" } else { " unsigned" };
    Some(ColumnType {
        text: format!("{integer}{sign}{}", sized.replace(char::is_whitespace, "")).to_lowercase(),
        nullable: (!not.is_empty() && !null.is_empty()).then_some(false),
        is_all: rest.trim_matches(|c: char| c.is_whitespace() || c == ';').is_empty(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_read_only_where_nothing_else_bears_on_it() {
        let read = |clause: &str| {
            let found = modified_type(format!("ALTER TABLE s.`t` MODIFY {clause}").as_bytes())?;
            Some((found.text, found.nullable, found.is_all))
        };
        assert_eq!(read("n BIGINT(20) UNSIGNED NOT NULL"), Some(("bigint unsigned".into(), Some(false), true)));
        assert_eq!(read("COLUMN n DECIMAL(9, 2) DEFAULT 0"), Some(("decimal(9,2)".into(), None, false)));
        assert_eq!(read("n VARCHAR(9) CHARACTER SET binary"), None);
        assert_eq!(read("n INT8"), None);
    }
}
