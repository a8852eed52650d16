//! Reads foreign keys: all of the target's once, and then one table's at a time.
//!
//! `REFERENTIAL_CONSTRAINTS` lists only the keys of tables that the user has a privilege on, and on MariaDB only if that
//! is a privilege to write the whole schema. InnoDB's dictionary lists all. MySQL shows it to every user, and MariaDB to
//! one with PROCESS.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::DOING;
use crate::error::Result;
use crate::model::{Flavor, TableName, quote};
use crate::target::catalog::is_table;
use crate::target::literal::{quoted, quoted_list};
use crate::target::{Row, Session};

const KEY_COLUMNS: &str = "SELECT TABLE_SCHEMA, TABLE_NAME, CONSTRAINT_NAME, REFERENCED_TABLE_SCHEMA, \
    REFERENCED_TABLE_NAME FROM information_schema.KEY_COLUMN_USAGE WHERE REFERENCED_TABLE_NAME IS NOT NULL";

const TABLES_PER_QUERY: usize = 1000;

/// Bits of a key's `TYPE` in InnoDB's dictionary.
const DELETE_CASCADES: u64 = 1;
const DELETE_SETS_NULL: u64 = 2;
const UPDATE_CASCADES: u64 = 4;
const UPDATE_SETS_NULL: u64 = 8;

/// What a foreign key does to the child's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Nothing,
    Deletes,
    Updates,
}

impl Effect {
    /// `text` begins with a rule, and `cascade` is what CASCADE means for its event.
    fn of_rule(text: &str, cascade: Self) -> Self {
        if text.starts_with("CASCADE") {
            cascade
        } else if text.starts_with("SET NULL") {
            Self::Updates
        } else {
            Self::Nothing
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForeignKey {
    pub child: TableName,
    pub parent: TableName,
    pub on_delete: Effect,
    pub on_update: Effect,
}

/// Each constraint's pairs of column names, by child and parent.
pub type KeyColumns = BTreeMap<(TableName, TableName), BTreeMap<String, Vec<(String, String)>>>;

pub struct AllKeys {
    pub keys: Vec<ForeignKey>,
    /// Otherwise a table that the user cannot see may have more.
    pub is_complete: bool,
}

pub async fn key_columns(children: &BTreeSet<TableName>, session: &mut Session) -> Result<KeyColumns> {
    let spelling = session.target.spelling;
    let children: Vec<&TableName> = children.iter().collect();
    let mut columns = KeyColumns::new();
    for names in children.chunk_by(|a, b| a.schema == b.schema).flat_map(|names| names.chunks(TABLES_PER_QUERY)) {
        let sql = format!(
            "SELECT TABLE_SCHEMA, TABLE_NAME, REFERENCED_TABLE_SCHEMA, REFERENCED_TABLE_NAME, CONSTRAINT_NAME, COLUMN_NAME, \
             REFERENCED_COLUMN_NAME FROM information_schema.KEY_COLUMN_USAGE WHERE TABLE_SCHEMA = {} AND TABLE_NAME IN ({}) \
             AND REFERENCED_TABLE_NAME IS NOT NULL ORDER BY ORDINAL_POSITION",
            quoted(&names[0].schema),
            quoted_list(names.iter().map(|name| name.table.as_str()))
        );
        for row in session.rows("reading the target's foreign keys", sql).await? {
            let name = |at: usize| spelling.of(&TableName::new(row.text(at), row.text(at + 1)));
            let constraints = columns.entry((name(0), name(2))).or_default();
            constraints.entry(row.text(4).into()).or_default().push((row.text(5).into(), row.text(6).into()));
        }
    }
    Ok(columns)
}

pub async fn all_keys(session: &mut Session) -> Result<AllKeys> {
    let mut keys = listed_keys(session).await?;
    if session.target.flavor == Flavor::TiDb {
        return Ok(AllKeys { keys, is_complete: true });
    }
    let listed: HashSet<TableName> = keys.iter().map(|key| key.child.clone()).collect();
    if let Some(all) = dictionary_keys(session).await? {
        keys.extend(all.into_iter().filter(|key| !listed.contains(&key.child)));
        return Ok(AllKeys { keys, is_complete: true });
    }
    let spelling = session.target.spelling;
    let columns = session.rows(DOING, KEY_COLUMNS).await?;
    let children: HashSet<TableName> = columns.iter().map(|row| TableName::new(row.text(0), row.text(1))).collect();
    for child in children.iter().filter(|child| !listed.contains(&spelling.of(child))) {
        keys.extend(keys_of(session, child).await?);
    }
    let is_complete = super::unseen::sees_all_tables(session, None).await?;
    Ok(AllKeys { keys, is_complete })
}

/// A child of one of `parents` with a cascade that never runs: TiDB lists a key that was made while foreign keys were off.
pub async fn child_with_idle_key(session: &mut Session, parents: &BTreeSet<TableName>) -> Result<Option<TableName>> {
    if session.target.flavor != Flavor::TiDb {
        return Ok(None);
    }
    let cascades = |key: &ForeignKey| [key.on_delete, key.on_update] != [Effect::Nothing; 2];
    for key in listed_keys(session).await?.into_iter().filter(|key| cascades(key) && parents.contains(&key.parent)) {
        let shown = session.try_rows(DOING, format!("SHOW CREATE TABLE {}", key.child.quoted())).await?;
        if shown.iter().flatten().any(|row| row.text(1).contains("/* FOREIGN KEY INVALID */")) {
            return Ok(Some(key.child));
        }
    }
    Ok(None)
}

async fn listed_keys(session: &mut Session) -> Result<Vec<ForeignKey>> {
    let sql = "SELECT CONSTRAINT_SCHEMA, TABLE_NAME, UNIQUE_CONSTRAINT_SCHEMA, REFERENCED_TABLE_NAME, DELETE_RULE, \
               UPDATE_RULE FROM information_schema.REFERENTIAL_CONSTRAINTS";
    let spelling = session.target.spelling;
    let keys = session.rows(DOING, sql).await?.into_iter().map(|row| ForeignKey {
        child: spelling.of(&TableName::new(row.text(0), row.text(1))),
        parent: spelling.of(&TableName::new(row.text(2), row.text(3))),
        on_delete: Effect::of_rule(&row.text(4), Effect::Deletes),
        on_update: Effect::of_rule(&row.text(5), Effect::Updates),
    });
    Ok(keys.collect())
}

/// `None` if the server does not show its dictionary to this user.
async fn dictionary_keys(session: &mut Session) -> Result<Option<Vec<ForeignKey>>> {
    let is_mariadb = session.target.flavor == Flavor::MariaDb;
    let view = if is_mariadb { "INNODB_SYS_FOREIGN" } else { "INNODB_FOREIGN" };
    let halves = |path: &str| {
        let halves =
            [format!("SUBSTRING_INDEX({path}, '/', 1)"), format!("SUBSTRING({path}, LOCATE('/', {path}) + 1)")];
        // MariaDB gives the names as it spells them in its files.
        halves.map(|half| if is_mariadb { format!("CONVERT(BINARY {half} USING filename)") } else { half }).join(", ")
    };
    let sql = format!("SELECT {}, {}, TYPE FROM information_schema.{view}", halves("FOR_NAME"), halves("REF_NAME"));
    let Ok(rows) = session.try_rows(DOING, sql).await? else { return Ok(None) };
    let spelling = session.target.spelling;
    let key = |row: &Row| {
        let has = |bits: u64| row.number(4).is_some_and(|kind| kind & bits != 0);
        let updates_if = |bits| if has(bits) { Effect::Updates } else { Effect::Nothing };
        ForeignKey {
            child: spelling.of(&TableName::new(row.text(0), row.text(1))),
            parent: spelling.of(&TableName::new(row.text(2), row.text(3))),
            on_delete: if has(DELETE_CASCADES) { Effect::Deletes } else { updates_if(DELETE_SETS_NULL) },
            on_update: updates_if(UPDATE_CASCADES | UPDATE_SETS_NULL),
        }
    };
    Ok(Some(rows.iter().map(key).collect()))
}

/// The keys that one table has. The views that give the rules cannot look a table up, so those are read from its
/// definition.
pub async fn keys_of(session: &mut Session, child: &TableName) -> Result<Vec<ForeignKey>> {
    let spelling = session.target.spelling;
    let columns = session.rows(DOING, format!("{KEY_COLUMNS} AND {}", is_table(child))).await?;
    let parents: BTreeMap<String, TableName> =
        columns.iter().map(|row| (row.text(2).into(), TableName::new(row.text(3), row.text(4)))).collect();
    if parents.is_empty() {
        return Ok(Vec::new());
    }
    let show = format!("SET SESSION sql_quote_show_create = 1; SHOW CREATE TABLE {}", child.quoted());
    let shown = session.try_rows(DOING, show).await?.ok();
    let definition = shown.as_ref().and_then(|rows| rows.first()).map(|row| row.text(1));
    let key = |(name, parent): (&String, &TableName)| {
        // A key whose rules cannot be read has to be taken to cascade.
        let rules =
            definition.as_ref().and_then(|text| rules(text, name)).unwrap_or("ON DELETE CASCADE ON UPDATE CASCADE");
        let effect = |event: &str, cascade| {
            let rule = rules.split_once(event).map_or("", |(_, rule)| rule);
            Effect::of_rule(rule, cascade)
        };
        ForeignKey {
            child: spelling.of(child),
            parent: spelling.of(parent),
            on_delete: effect("ON DELETE ", Effect::Deletes),
            on_update: effect("ON UPDATE ", Effect::Updates),
        }
    };
    Ok(parents.iter().map(key).collect())
}

/// What follows the parent's columns on the key's line of a table's definition.
fn rules<'a>(definition: &'a str, key: &str) -> Option<&'a str> {
    let (_, rest) = definition.split_once(&format!("\n  CONSTRAINT {} FOREIGN KEY (", quote(key)))?;
    let (_, rules) = rest.lines().next()?.rsplit_once("`)")?;
    Some(rules)
}
