//! Mends what SHOW CREATE TABLE prints inexactly: a FLOAT's default has six digits, and a character of four bytes in a default
//! or a member of an ENUM or a SET is a question mark.

use std::sync::LazyLock;

use regex::Regex;

use crate::backup::manifest::{Sql, Table};
use crate::model::Flavor;
use crate::target::literal::quoted;
use crate::target::{Connection, Fault};

const STRING: &str = r"'(?:[^'\\]|''|\\.)*'";

static COLUMN: LazyLock<Regex> = LazyLock::new(|| {
    let members = format!(r"(?:\((?P<members>{STRING}(?:,{STRING})*)\))?");
    let default = format!(r"(?:[^'\n]*? DEFAULT (?P<default>{STRING}|-?[0-9][0-9.e+-]*))?");
    Regex::new(&format!(r"(?m)^  (?P<name>`(?:[^`]|``)+`) (?P<type>enum|set|float|char|varchar)\b{members}{default}"))
        .expect("a valid pattern")
});
static MEMBER: LazyLock<Regex> = LazyLock::new(|| Regex::new(STRING).expect("a valid pattern"));

/// The table's exact definition if that differs. What stays in doubt is added to `doubts`.
pub async fn definition(
    table: &Table,
    doubts: &mut Vec<String>,
    connection: &mut Connection,
) -> Result<Option<Sql>, Fault> {
    let Ok(shown) = std::str::from_utf8(&table.create.0) else { return Ok(None) };
    let (name, mut mends) = (table.name.quoted(), Vec::new());
    for found in Vec::from_iter(COLUMN.captures_iter(shown)) {
        let (column, kind) = (&found["name"], &found["type"]);
        let mut doubt =
            |what| doubts.push(format!("{what} of {}.{column}, which the server does not show exactly", table.name));
        let members = found
            .name("members")
            .map(|all| Vec::from_iter(MEMBER.find_iter(all.as_str()).map(|one| (all.start(), one))));
        for (at, (start, member)) in
            members.into_iter().flatten().enumerate().filter(|(_, (_, one))| one.as_str().contains('?'))
        {
            let number = if kind == "set" { 1 << at.min(63) } else { at as u64 + 1 };
            let sql = match connection.flavor {
                Flavor::MariaDb => format!(
                    "BEGIN NOT ATOMIC DECLARE v TYPE OF {name}.{column} DEFAULT {number}; SELECT CONVERT(v USING utf8mb4); END"
                ),
                _ => {
                    format!("SELECT CONVERT({column} USING utf8mb4) FROM {name} WHERE {column} + 0 = {number} LIMIT 1")
                }
            };
            match text(&sql, connection).await? {
                Some(exact) => mends.push((start + member.start()..start + member.end(), quoted(&exact))),
                None => doubt("a member with a question mark"),
            }
        }
        let Some(default) = found.name("default").filter(|default| kind == "float" || default.as_str().contains('?'))
        else {
            continue;
        };
        let value = if kind == "float" {
            format!("DEFAULT({column}) * 1e0")
        } else {
            format!("CONVERT(DEFAULT({column}) USING utf8mb4)")
        };
        // Without a row, a server tells only some defaults.
        let sql = format!("SELECT {value} FROM (SELECT 1) one LEFT JOIN {name} ON TRUE LIMIT 1");
        let is_same = |exact: &str| exact.parse::<f32>().ok() == default.as_str().trim_matches('\'').parse().ok();
        match text(&sql, connection).await? {
            Some(exact) if kind == "float" && is_same(&exact) => {}
            Some(exact) => mends.push((default.range(), quoted(&exact))),
            None if kind == "float" && default.as_str().bytes().filter(u8::is_ascii_digit).count() < 6 => {}
            None => doubt("the default"),
        }
    }
    let mut exact = shown.to_owned();
    mends.into_iter().rev().for_each(|(range, text)| exact.replace_range(range, &text));
    Ok((exact != shown).then(|| Sql(exact.into())))
}

async fn text(sql: &str, connection: &mut Connection) -> Result<Option<String>, Fault> {
    match connection.row(sql).await {
        Err(fault) if fault.code().is_some() && !fault.is_transient() => Ok(None),
        row => row.map(|row| row.bytes(0).map(|_| row.text(0).into())),
    }
}
