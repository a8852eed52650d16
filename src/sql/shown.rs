//! Takes apart what SHOW CREATE TABLE prints, so that a table can be filled before it has its indexes.

use std::ops::Range;

use super::lexer::{Scanner, Syntax};
use crate::model::TableName;

pub struct ShownTable<'a> {
    sql: &'a [u8],
    /// What lies between the commas of its list.
    elements: Vec<(Range<usize>, Element)>,
}

enum Element {
    Column {
        name: String,
        is_counter: bool,
    },
    PrimaryKey(Vec<String>),
    Index,
    ForeignKey(ShownKey),
    Check,
    /// Something that makes an index more than a sorted copy of stored columns.
    Special,
}

#[derive(Clone)]
pub struct ShownKey {
    pub name: String,
    pub columns: Vec<String>,
    pub parent: TableName,
    pub parent_columns: Vec<String>,
    /// It is CASCADE or SET NULL.
    pub on_delete: Option<&'static str>,
    pub on_update: Option<&'static str>,
    /// As ADD takes it.
    pub clause: Vec<u8>,
}

/// What it takes to show a column's logged values.
#[derive(Clone, Default)]
pub struct ShownColumn {
    pub name: String,
    pub is_unsigned: bool,
    pub is_binary: bool,
    pub is_latin1: bool,
    /// Of an ENUM or a SET.
    pub labels: Vec<String>,
}

fn column(element: &[u8], is_latin1_by_default: bool) -> Option<ShownColumn> {
    const BINARY: [&str; 9] =
        ["BINARY", "VARBINARY", "TINYBLOB", "BLOB", "MEDIUMBLOB", "LONGBLOB", "UUID", "INET4", "INET6"];
    let mut text = Scanner::new(element.starts_with(b"`").then_some(element)?, Syntax::default());
    let (name, mut labels) = (text.name().ok()?, Vec::new());
    let mut inside = text.next().next();
    while text.is_any(&["ENUM", "SET"]) && !inside.at(b')') && !inside.is_over() {
        let label = inside.bytes().strip_prefix(b"'").and_then(|label| label.strip_suffix(b"'"));
        labels.extend(label.map(|label| String::from_utf8_lossy(label).replace("''", "'")));
        inside.advance();
    }
    let is_latin1 = has_word(text, &["latin1"]) || is_latin1_by_default && !has_word(text, &["CHARACTER", "JSON"]);
    Some(ShownColumn {
        name,
        is_unsigned: has_word(text, &["UNSIGNED"]),
        is_binary: text.is_any(&BINARY),
        is_latin1,
        labels,
    })
}

fn names(text: &mut Scanner<'_>) -> Vec<String> {
    let (mut inside, mut names) = (text.next(), Vec::new());
    text.skip();
    while inside.range().start < text.range().start && !inside.is_over() {
        names.extend(inside.decoded().filter(|_| inside.bytes().starts_with(b"`")).map(String::from));
        inside.advance();
    }
    names
}

/// Whether one of these words comes before the element's end.
fn has_word(mut text: Scanner<'_>, words: &[&str]) -> bool {
    while !text.is_over() && !text.at(b',') && !text.at(b')') && !text.is_any(words) {
        text.skip();
    }
    text.is_any(words)
}

fn element(mut text: Scanner<'_>, schema: &str) -> Option<Element> {
    if has_word(text, &["VIRTUAL", "HASH", "FULLTEXT", "SPATIAL", "VECTOR", "PERIOD"]) {
        return Some(Element::Special);
    }
    if text.eat("PRIMARY KEY") {
        return Some(Element::PrimaryKey(names(&mut text)));
    }
    if text.eat_any(&["KEY", "UNIQUE KEY"]).is_some() {
        return Some(if text.next().next().at(b'(') { Element::Special } else { Element::Index });
    }
    if !text.eat("CONSTRAINT") {
        return Some(Element::Column { is_counter: has_word(text, &["AUTO_INCREMENT"]), name: text.name().ok()? });
    }
    let name = text.name().ok()?;
    if !text.eat("FOREIGN KEY") {
        return Some(Element::Check);
    }
    let columns = names(&mut text);
    text.pass("REFERENCES").ok()?;
    let (parent, parent_columns) = (text.table(schema).ok()?, names(&mut text));
    let mut rule = |event: &str| {
        let rule =
            text.eat(event).then(|| text.eat_any(&["CASCADE", "SET NULL", "SET DEFAULT", "RESTRICT", "NO ACTION"]));
        rule.flatten().filter(|rule| ["CASCADE", "SET NULL"].contains(rule))
    };
    let (on_delete, on_update) = (rule("ON DELETE"), rule("ON UPDATE"));
    Some(Element::ForeignKey(ShownKey {
        name,
        columns,
        parent,
        parent_columns,
        on_delete,
        on_update,
        clause: Vec::new(),
    }))
}

impl<'a> ShownTable<'a> {
    /// `None` for what is no such text, such as a sequence's.
    pub fn parse(sql: &'a [u8], schema: &str) -> Option<Self> {
        let (mut text, mut elements) = (Scanner::new(sql, Syntax::default()), Vec::new());
        text.eat("CREATE TABLE").then_some(())?;
        text.name().ok()?;
        text.at(b'(').then_some(())?;
        while !text.at(b')') {
            let start = text.range().end;
            text.advance();
            let mut element = element(text, schema).unwrap_or(Element::Special);
            while !text.at(b',') && !text.at(b')') {
                (!text.is_over()).then_some(())?;
                text.skip();
            }
            let range = start..text.range().start;
            if let Element::ForeignKey(key) = &mut element {
                key.clause = sql[range.clone()].trim_ascii().to_vec();
            }
            elements.push((range, element));
        }
        Some(Self { sql, elements })
    }

    pub fn columns(&self) -> Vec<ShownColumn> {
        let options = self.elements.last().map_or(self.sql, |(range, _)| &self.sql[range.end..]);
        let is_latin1 = memchr::memmem::find(options, b" CHARSET=latin1").is_some();
        self.elements.iter().filter_map(|(range, _)| column(self.sql[range.clone()].trim_ascii(), is_latin1)).collect()
    }

    pub fn foreign_keys(&self) -> impl Iterator<Item = &ShownKey> {
        self.elements
            .iter()
            .filter_map(|(_, element)| if let Element::ForeignKey(key) = element { Some(key) } else { None })
    }

    /// Each as ADD takes it.
    pub fn indexes(&self) -> impl Iterator<Item = &'a [u8]> {
        let indexes = self.elements.iter().filter(|(_, element)| matches!(element, Element::Index));
        indexes.map(|(range, _)| self.sql[range.clone()].trim_ascii())
    }

    pub fn primary_key(&self) -> Option<&[String]> {
        self.elements
            .iter()
            .find_map(|(_, element)| if let Element::PrimaryKey(names) = element { Some(&names[..]) } else { None })
    }

    /// The statement without its secondary indexes and foreign keys. `None` if it has none, or cannot do without.
    pub fn bare(&self) -> Option<Vec<u8>> {
        let first = self.primary_key()?.first()?;
        let mut kept = Vec::new();
        for (range, element) in &self.elements {
            match element {
                Element::Special => return None,
                Element::Column { name, is_counter: true } if name != first => return None,
                Element::Index | Element::ForeignKey(_) => {}
                _ => kept.push(&self.sql[range.clone()]),
            }
        }
        self.indexes().next()?;
        let (start, end) = (self.elements.first()?.0.start, self.elements.last()?.0.end);
        Some([&self.sql[..start], &kept.join(&b','), &self.sql[end..]].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indexes_and_foreign_keys_come_off_unless_the_table_needs_them() {
        let create = "CREATE TABLE `t` (\n  `id` int AUTO_INCREMENT,\n  `KEY` enum('a,',')') /*!80023 INVISIBLE */,\n  \
            PRIMARY KEY (`id`),\n  UNIQUE KEY `u` (`KEY`(3),`id`) /*!80000 INVISIBLE */,\n  \
            CONSTRAINT `f` FOREIGN KEY (`id`) REFERENCES `o`.`p` (`a`) ON UPDATE CASCADE\n) ENGINE=InnoDB";
        let shown = ShownTable::parse(create.as_bytes(), "s").unwrap();
        let bare = "CREATE TABLE `t` (\n  `id` int AUTO_INCREMENT,\n  `KEY` enum('a,',')') /*!80023 INVISIBLE */,\n  \
            PRIMARY KEY (`id`)) ENGINE=InnoDB";
        assert_eq!(String::from_utf8(shown.bare().unwrap()).unwrap(), bare);
        assert_eq!(Vec::from_iter(shown.indexes()), [b"UNIQUE KEY `u` (`KEY`(3),`id`) /*!80000 INVISIBLE */"]);
        let key = shown.foreign_keys().next().unwrap();
        assert_eq!((&key.parent, key.on_delete, key.on_update), (&TableName::new("o", "p"), None, Some("CASCADE")));
        for (from, to) in [("PRIMARY KEY (`id`)", "PRIMARY KEY (`KEY`,`id`)"), ("UNIQUE KEY", "FULLTEXT KEY")] {
            assert!(ShownTable::parse(create.replace(from, to).as_bytes(), "s").unwrap().bare().is_none());
        }
    }
}
