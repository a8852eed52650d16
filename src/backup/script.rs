//! The statements that create what a backup defines, and the scripts of them that the vendor's client can run.
//!
//! A backup's files are named so that their order by name is the order in which to run them.

use std::sync::LazyLock;

use jiff::Timestamp;
use regex::bytes::Regex;

use super::chunk;
use super::manifest::{Account, Definitions, Nature, Program, Schema, Table};
use crate::model::{TableName, quote};
use crate::target::literal::quoted;

/// For a session that creates tables as SHOW CREATE TABLE has printed them. A server may lack or withhold any of these.
pub const TABLE_SETTINGS: [&str; 6] = [
    "explicit_defaults_for_timestamp = 1",
    "innodb_strict_mode = 0",
    "sql_require_primary_key = 0",
    "restrict_fk_on_non_standard_key = 0",
    "check_constraint_checks = 0",
    "system_versioning_insert_history = 1",
];

pub fn chunk_name(table: &Table, number: usize, range: u64, part: u64) -> String {
    let (kind, ending) = if table.key_columns == 0 { ("2-rows", "sql.zst") } else { ("zoned", "zst") };
    format!("{kind}-{number:06}-{range:07}-{part:06}.{ending}")
}

impl Schema {
    pub fn create(&self, name: &str) -> String {
        format!(
            "CREATE DATABASE IF NOT EXISTS {name}{options}; ALTER DATABASE {name}{options}",
            name = quote(name),
            options = self.options
        )
    }
}

impl Table {
    /// The statement that gives a sequence its value.
    pub fn set_value(&self, name: &TableName) -> Option<String> {
        let (value, round) = self.next_value.as_ref()?;
        Some(format!("DO SETVAL({}, {value}, 0, {round})", name.quoted()))
    }

    /// The statement that creates the general tablespace of MySQL in which it lies.
    pub fn create_tablespace(&self) -> Option<String> {
        static CLAUSE: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\n\) /\*!50100 TABLESPACE (`(?:[^`]|``)+`)").expect("a valid pattern"));
        let name = String::from_utf8_lossy(CLAUSE.captures(&self.create.0)?.get(1)?.as_bytes());
        (!name.starts_with("`innodb_")).then(|| format!("CREATE TABLESPACE {name}"))
    }
}

impl Program {
    /// What has to run before its definition, in the schema `schema`. The clock is put back to `taken`, since a server
    /// drops an event whose time has passed.
    pub fn settings(&self, schema: &str, taken: Timestamp) -> String {
        let clock = |zone: &String| format!(", time_zone = {}, timestamp = {}", quoted(zone), taken.as_second());
        format!(
            "SET NAMES utf8mb4; USE {}; SET sql_mode = {}, character_set_client = {}, collation_connection = {}{}",
            quote(schema),
            quoted(&self.sql_mode),
            quoted(&self.character_set),
            quoted(&self.collation),
            self.time_zone.as_ref().map(clock).unwrap_or_default()
        )
    }

    /// If its schema had another collation when it was created: the statements that bring that back, and undo that.
    pub fn schema_changes(&self, definitions: &Definitions, schema: &str) -> Option<[String; 2]> {
        let now = &definitions.schemas.iter().find(|schema| schema.name == self.name.schema)?.collation;
        let then = self.schema_collation.as_ref().filter(|then| *then != now)?;
        Some([then, now].map(|collation| {
            format!("SET NAMES utf8mb4; ALTER DATABASE {} COLLATE {}", quote(schema), quoted(collation))
        }))
    }
}

impl Account {
    /// Its user and host. A role of MariaDB has `%`.
    pub fn identity(&self) -> (String, String) {
        (self.user.clone(), self.host.clone().filter(|host| !host.is_empty()).unwrap_or_else(|| "%".to_owned()))
    }

    /// As SQL names it.
    pub fn quoted(&self) -> String {
        match &self.host {
            Some(host) => format!("{}@{}", quoted(&self.user), quoted(host)),
            None => quote(&self.user),
        }
    }
}

/// Each script's name and text.
pub fn scripts(definitions: &Definitions, taken: Timestamp) -> [(&'static str, Vec<u8>); 4] {
    let lines =
        |statements: Vec<Vec<u8>>| statements.into_iter().flat_map(|sql| [sql, b";\n".into()]).flatten().collect();
    let mut tables: Vec<Vec<u8>> = vec![format!("{}SET NAMES utf8mb4", chunk::SETTINGS).into()];
    tables.push("/*!80000 SET explicit_defaults_for_timestamp = 1 */".into());
    tables.push("/*M!101000 SET explicit_defaults_for_timestamp = 1 */".into());
    tables.push("/*!80400 SET restrict_fk_on_non_standard_key = 0 */".into());
    tables.extend(definitions.schemas.iter().map(|schema| schema.create(&schema.name).into()));
    let tablespaces =
        std::collections::BTreeSet::from_iter(definitions.tables.iter().filter_map(Table::create_tablespace));
    tables.extend(tablespaces.into_iter().map(Vec::from));
    let mut in_order = Vec::from_iter(&definitions.tables);
    in_order.sort_by_key(|table| creation_rank(table));
    for table in in_order {
        tables.extend([format!("USE {}", quote(&table.name.schema)).into(), table.create.0.clone()]);
        tables.extend(table.set_value(&table.name).map(Vec::from));
    }

    let has_events = definitions.programs.iter().any(|program| program.kind == "EVENT");
    let mut programs = Vec::from(if has_events { "SET GLOBAL event_scheduler = OFF;\n" } else { "\n" });
    for program in definitions.programs.iter().filter(|program| !program.is_broken) {
        let [before, after] = program
            .schema_changes(definitions, &program.name.schema)
            .map_or_else(Default::default, |sql| sql.map(|sql| sql + ";\n"));
        // The client takes USE for a command of its own only at the start of a line.
        let settings = program.settings(&program.name.schema, taken).replacen("; USE", ";\nUSE", 1).replacen(
            "; SET sql_mode",
            ";\nSET sql_mode",
            1,
        );
        programs.extend(format!("{before}{settings};\nDELIMITER {DELIMITER}\n").bytes());
        programs.extend(&program.create.0);
        programs.extend(format!("\n{DELIMITER}\nDELIMITER ;\n{after}").bytes());
    }

    let creations = definitions.accounts.iter().map(|account| &account.create).filter(|sql| !sql.0.is_empty());
    let if_absent = |sql: &[u8]| match sql.splitn(3, |byte| *byte == b' ').collect::<Vec<_>>()[..] {
        [create, what, rest] => [create, what, b"IF NOT EXISTS", rest].join(&b' '),
        _ => sql.to_vec(),
    };
    let settings = Vec::from("SET NAMES utf8mb4, sql_mode = '', timestamp = DEFAULT");
    let (mut accounts, mut grants) = (vec![settings.clone()], vec![settings]);
    accounts.extend(creations.map(|sql| if_absent(&sql.0)));
    for grant in definitions.accounts.iter().flat_map(|account| &account.grants) {
        // A view needs its definer's grants. One on a single object has to wait for that, which may be gone for good.
        let names_an_object = memchr::memmem::find(&grant.0, b"`.`").is_some();
        if names_an_object { &mut grants } else { &mut accounts }.push(grant.0.clone());
    }
    [
        ("1-tables.sql.zst", lines(tables)),
        ("3-accounts.sql.zst", lines(accounts)),
        ("4-programs.sql.zst", programs),
        ("5-grants.sql.zst", lines(grants)),
    ]
}

const DELIMITER: &str = ";;redoubt;;";

/// A table's defaults can name a sequence, and a MERGE table names others.
pub fn creation_rank(table: &Table) -> impl Ord + use<> {
    (table.nature != Nature::Sequence, table.nature == Nature::Hollow)
}
