//! Reads all that a server defines: schemas, tables, stored programs and accounts. The connection is set for `READING`.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::unsettled;
use crate::backup::manifest::{Account, Column, Definitions, Form, Identity, Key, Nature, Program, Schema, Sql, Table};
use crate::error::{Code, Error};
use crate::model::{Flavor, TableName, quote};
use crate::sql::ShownTable;
use crate::target::literal::quoted_list;
use crate::target::{Connection, Fault, Row, Target};

const NOT_OWN: &str = "NOT IN ('information_schema', 'mysql', 'performance_schema', 'sys', 'redoubt')";
const HOLLOW_ENGINES: [&str; 7] = ["MRG_MYISAM", "FEDERATED", "BLACKHOLE", "SPIDER", "CONNECT", "SPHINX", "OQGRAPH"];
const BUILT_IN_ACCOUNTS: &str = "'mysql.sys', 'mysql.session', 'mysql.infoschema', 'mariadb.sys'";
const SETTINGS: [&str; 11] = [
    "gtid_binlog_state",
    "server_id",
    "server_uuid",
    "binlog_format",
    "collation_server",
    "event_scheduler",
    "lower_case_table_names",
    "sql_mode",
    "system_time_zone",
    "time_zone",
    "wsrep_on",
];

pub async fn identity(target: &Target, connection: &mut Connection) -> Result<Identity, Fault> {
    let settings = connection.rows(format!("SHOW GLOBAL VARIABLES WHERE Variable_name IN ({})", quoted_list(SETTINGS)));
    Ok(Identity {
        is_mariadb: target.flavor == Flavor::MariaDb,
        version: target.version,
        address: target.uri.login.address(),
        settings: settings.await?.iter().map(|row| (row.text(0).into(), row.text(1).into())).collect(),
    })
}

fn sql(row: &Row, column: usize) -> Sql {
    Sql(row.bytes(column).unwrap_or_default().to_vec())
}

fn name(row: &Row) -> TableName {
    TableName::new(row.text(0), row.text(1))
}

impl Definitions {
    pub async fn read(connection: &mut Connection) -> Result<Self, Fault> {
        let reading = async {
            let (tables, views) = tables(connection).await?;
            let programs = programs(views, connection).await?;
            Ok(Self { schemas: schemas(connection).await?, tables, programs, accounts: accounts(connection).await? })
        };
        reading.await.map_err(|fault: Fault| match fault.code() {
            // It was listed a moment ago.
            Some(1049 | 1141 | 1146 | 1305 | 1347 | 1360 | 1396 | 1539) => {
                unsettled(format!("a DDL ran while the definitions were read: {fault}"))
            }
            _ => fault,
        })
    }

    /// Whether the two differ only in what changes without a DDL.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let is_same = |(own, other): (&Table, &Table)| own.name == other.name && own.is_defined_as(&other.create.0);
        (&self.schemas, &self.programs, &self.accounts) == (&other.schemas, &other.programs, &other.accounts)
            && self.tables.len() == other.tables.len()
            && self.tables.iter().zip(&other.tables).all(is_same)
    }

    /// What the server does not show of them, a line each.
    pub fn doubts(&self) -> Vec<String> {
        let list = |is_meant: &dyn Fn(&Table) -> bool| {
            let names =
                Vec::from_iter(self.tables.iter().filter(|table| is_meant(table)).map(|table| table.name.to_string()));
            let more = if names.len() > 5 { format!(" and {} more", names.len() - 5) } else { String::new() };
            (!names.is_empty()).then(|| format!("{}{more}", names[..names.len().min(5)].join(", ")))
        };
        let documents = list(&|table| table.columns.iter().any(|column| column.form == Form::Json)).map(|tables| {
            format!(
                "the types inside the JSON documents of {tables}: MySQL gives only their text, so a date or a binary value \
                 in one comes back as a string, and a short DECIMAL as a double"
            )
        });
        let hollow = list(&|table| table.nature == Nature::Hollow)
            .map(|tables| format!("the rows of {tables}, which lie in other tables or on other servers"));
        documents.into_iter().chain(hollow).collect()
    }
}

impl Table {
    /// `create` is from SHOW CREATE TABLE. Its counter does not count.
    pub fn is_defined_as(&self, create: &[u8]) -> bool {
        static COUNTER: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r" AUTO_INCREMENT=\d+").expect("a valid pattern"));
        COUNTER.replace_all(&self.create.0, b"") == COUNTER.replace_all(create, b"")
    }
}

async fn schemas(connection: &mut Connection) -> Result<Vec<Schema>, Fault> {
    let list = format!(
        "SELECT SCHEMA_NAME, DEFAULT_COLLATION_NAME FROM information_schema.SCHEMATA WHERE BINARY SCHEMA_NAME {NOT_OWN}"
    );
    let mut schemas = Vec::new();
    for row in connection.rows(list).await? {
        let (name, collation) = (row.text(0).into_owned(), row.text(1).into_owned());
        let shown = connection.row(format!("SHOW CREATE DATABASE {}", quote(&name))).await?;
        let options = shown.text(1).split_once(&quote(&name)).unwrap_or_default().1.replace("/* READ ONLY = 1 */", "");
        // MySQL 5.7 leaves out a collation that is its character set's default, and a later server has another.
        let options = if options.contains(" COLLATE ") { options } else { format!("{options} COLLATE {collation}") };
        schemas.push(Schema { name, collation, options });
    }
    schemas.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(schemas)
}

/// Also gives the views, each with whether it is broken.
async fn tables(connection: &mut Connection) -> Result<(Vec<Table>, Vec<(TableName, bool)>), Fault> {
    let list = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME, TABLE_TYPE, UPPER(ENGINE), TABLE_ROWS, DATA_LENGTH, TABLE_COMMENT \
         FROM information_schema.TABLES WHERE BINARY TABLE_SCHEMA {NOT_OWN} AND TABLE_TYPE != 'TEMPORARY'"
    );
    let (mut tables, mut views) = (BTreeMap::new(), Vec::new());
    for row in connection.rows(list).await? {
        let name = name(&row);
        let nature = match (&*row.text(2), &*row.text(3)) {
            ("VIEW", _) => {
                views.push((name, row.text(6).contains("references invalid")));
                continue;
            }
            ("SEQUENCE", _) => Nature::Sequence,
            (_, "INNODB") => Nature::Transactional,
            (_, engine) if HOLLOW_ENGINES.contains(&engine) => Nature::Hollow,
            _ => Nature::Plain,
        };
        let (object, mut next_value) = (if nature == Nature::Sequence { "SEQUENCE" } else { "TABLE" }, None);
        let create = sql(&connection.row(format!("SHOW CREATE {object} {}", name.quoted())).await?, 1);
        if nature == Nature::Sequence {
            let state =
                connection.row(format!("SELECT next_not_cached_value, cycle_count FROM {}", name.quoted())).await?;
            next_value = Some((state.text(0).into(), state.text(1).into()));
        }
        let estimate = (row.number(4).unwrap_or(0), row.number(5).unwrap_or(0));
        let is_versioned = row.text(2) == "SYSTEM VERSIONED";
        tables.insert(
            name.clone(),
            Table { name, create, nature, next_value, is_versioned, estimate, ..Table::default() },
        );
    }
    add_columns(&mut tables, connection).await?;
    Ok((tables.into_values().collect(), views))
}

async fn add_columns(tables: &mut BTreeMap<TableName, Table>, connection: &mut Connection) -> Result<(), Fault> {
    let keys = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME, COLUMN_NAME FROM information_schema.STATISTICS \
         WHERE BINARY TABLE_SCHEMA {NOT_OWN} AND INDEX_NAME = 'PRIMARY' AND SEQ_IN_INDEX = 1 AND SUB_PART IS NULL"
    );
    let keys: HashMap<TableName, String> =
        connection.rows(keys).await?.iter().map(|row| (name(row), row.text(2).into())).collect();
    let columns = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME, COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, EXTRA, GENERATION_EXPRESSION, \
         CHARACTER_SET_NAME, COLLATION_NAME FROM information_schema.COLUMNS WHERE BINARY TABLE_SCHEMA {NOT_OWN} \
         ORDER BY ORDINAL_POSITION"
    );
    let (mut has_period, mut by_transaction) = (Vec::new(), None);
    // Each table's TIMESTAMP columns in lower case, and its stored columns with the words of their expressions.
    let mut by_time: HashMap<TableName, (Vec<String>, Vec<_>)> = HashMap::new();
    let add = |row: Row| {
        let Some(table) = tables.get_mut(&name(&row)).filter(|table| table.has_own_rows()) else { return };
        let (column, kind, extra) = (row.text(2).into_owned(), row.text(3), row.text(5));
        let is_period = table.is_versioned && ["ROW START", "ROW END"].contains(&&*row.text(6));
        if is_period {
            has_period.push(table.name.clone());
            by_transaction = by_transaction.take().or((kind != "timestamp").then(|| table.name.clone()));
        }
        if table.nature == Nature::Transactional && keys.get(&table.name) == Some(&column) {
            table.key = key(&row);
        }
        if kind == "timestamp" {
            by_time.entry(table.name.clone()).or_default().0.push(column.to_lowercase());
        }
        if extra.contains("STORED GENERATED") {
            let own = Column { name: column.clone(), form: form(&kind, &row.text(4)) };
            by_time.entry(table.name.clone()).or_default().1.push((own, crate::sql::words(&row.text(6))));
        }
        let form = match extra.contains("STORED GENERATED") && !is_period {
            _ if extra.contains("VIRTUAL GENERATED") => return,
            true => Form::Derived,
            false => form(&kind, &row.text(4)),
        };
        table.columns.push(Column { name: column.clone(), form });
        // A definition has a question mark for each character of a label that takes four bytes.
        if ["enum", "set"].contains(&&*kind) && row.text(4).contains('?') {
            table.columns.push(Column { name: column, form: Form::Derived });
        }
    };
    connection.each_row(columns.as_bytes(), add).await?;
    if let Some(name) = by_transaction {
        let cause = format!("{name} is versioned by transaction ids, and no server lets such a history be written");
        return Err(Error::new(Code::SourceUnsupported, cause, "Back this server up with mariadb-backup.").into());
    }
    for (name, (times, derived)) in by_time {
        let is_zoned = |(_, words): &(Column, Vec<String>)| words.iter().any(|word| times.contains(word));
        let Some(table) = tables.get_mut(&name).filter(|table| !table.is_versioned && derived.iter().any(is_zoned))
        else {
            continue;
        };
        let shown = ShownTable::parse(&table.create.0, &name.schema);
        let of_key = |name: &String| {
            table.columns.iter().find(|column| column.name == *name && column.form != Form::Derived).cloned()
        };
        let key = shown
            .as_ref()
            .and_then(ShownTable::primary_key)
            .and_then(|key| key.iter().map(of_key).collect::<Option<Vec<_>>>());
        table.zoned = key.map(|key| {
            let (key_columns, columns) =
                (key.len(), key.into_iter().chain(derived.into_iter().map(|(column, _)| column)).collect());
            Box::new(Table { key_columns, columns, ..table.clone() })
        });
    }
    for table in tables.values_mut().filter(|table| table.is_versioned && !has_period.contains(&table.name)) {
        table.columns.extend(["row_start", "row_end"].map(|name| Column { name: name.into(), form: Form::Bytes }));
    }
    Ok(())
}

fn form(kind: &str, type_text: &str) -> Form {
    match kind {
        "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "decimal" => Form::Number,
        "float" | "double" => Form::Real,
        "enum" | "set" if !type_text.contains(|c: char| c.is_ascii_digit()) => Form::Members,
        "enum" | "set" | "bit" => Form::Bits,
        "uuid" | "inet4" | "inet6" => Form::Text,
        "json" => Form::Json,
        _ => Form::Bytes,
    }
}

/// `None` for a type whose order by SQL may not be that of its index.
fn key(column: &Row) -> Option<Key> {
    let literal = match &*column.text(3) {
        "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "decimal" => None,
        "char" | "varchar" => Some(format!("CONVERT(X'{{}}' USING {}) COLLATE {}", column.text(7), column.text(8))),
        "binary" | "varbinary" => Some("X'{}'".to_owned()),
        _ => return None,
    };
    Some(Key { column: column.text(2).into(), literal })
}

async fn programs(views: Vec<(TableName, bool)>, connection: &mut Connection) -> Result<Vec<Program>, Fault> {
    let list = format!(
        "SELECT ROUTINE_SCHEMA, ROUTINE_NAME, ROUTINE_TYPE FROM information_schema.ROUTINES \
           WHERE BINARY ROUTINE_SCHEMA {NOT_OWN} ORDER BY BINARY ROUTINE_TYPE, 1, 2; \
         SELECT TRIGGER_SCHEMA, TRIGGER_NAME, 'TRIGGER', EVENT_OBJECT_TABLE FROM information_schema.TRIGGERS \
           WHERE BINARY TRIGGER_SCHEMA {NOT_OWN} ORDER BY ACTION_ORDER, 1, 2; \
         SELECT EVENT_SCHEMA, EVENT_NAME, 'EVENT' FROM information_schema.EVENTS WHERE BINARY EVENT_SCHEMA {NOT_OWN} ORDER BY 1, 2"
    );
    let mut programs = Vec::new();
    for row in connection.rows(list).await? {
        let (name, kind) = (name(&row), row.text(2).into_owned());
        let shown = connection.row(format!("SHOW CREATE {kind} {}", name.quoted())).await?;
        let at = if kind == "EVENT" { 3 } else { 2 };
        if shown.bytes(at).is_none() {
            let cause = format!("the source withholds the text of {name} from this user");
            return Err(Error::new(Code::SourceDenied, cause, "Use an account with SELECT on *.*.").into());
        }
        programs.push(Program {
            table: row.bytes(3).map(|_| TableName::new(row.text(0), row.text(3))),
            create: sql(&shown, at),
            sql_mode: shown.text(1).into(),
            character_set: shown.text(at + 1).into(),
            collation: shown.text(at + 2).into(),
            schema_collation: Some(shown.text(at + 3).into()),
            time_zone: (kind == "EVENT").then(|| shown.text(2).into()),
            is_broken: false,
            name,
            kind,
        });
    }
    let mut unordered = Vec::new();
    for (name, is_broken) in BTreeMap::from_iter(views) {
        let shown = match connection.row(format!("SHOW CREATE VIEW {}", name.quoted())).await {
            Err(fault) if is_broken && fault.code() == Some(1356) => Row::default(),
            shown => shown?,
        };
        let (character_set, collation) = (shown.text(2).into(), shown.text(3).into());
        unordered.push(Program {
            kind: "VIEW".into(),
            name,
            create: sql(&shown, 1),
            character_set,
            collation,
            is_broken,
            ..Program::default()
        });
    }
    let after_routines = programs.iter().take_while(|program| !["TRIGGER", "EVENT"].contains(&&*program.kind)).count();
    programs.splice(after_routines..after_routines, in_order_of_use(unordered));
    Ok(programs)
}

/// Puts each view after those that it names. The server has written every name in full.
fn in_order_of_use(mut views: Vec<Program>) -> Vec<Program> {
    let mut ordered = Vec::new();
    while !views.is_empty() {
        let names = Vec::from_iter(views.iter().map(|view| (view.name.clone(), view.name.quoted())));
        let waits = |view: &Program| {
            names.iter().any(|(name, quoted)| {
                *name != view.name && memchr::memmem::find(&view.create.0, quoted.as_bytes()).is_some()
            })
        };
        let (later, next): (Vec<_>, Vec<_>) = views.into_iter().partition(waits);
        if next.is_empty() {
            ordered.extend(later);
            break;
        }
        ordered.extend(next);
        views = later;
    }
    ordered
}

/// Roles come before the accounts that have them by default.
pub async fn accounts(connection: &mut Connection) -> Result<Vec<Account>, Fault> {
    let is_role = if connection.flavor == Flavor::MariaDb { "is_role = 'Y'" } else { "FALSE" };
    let list = format!(
        "SELECT User, Host, {is_role} FROM mysql.user WHERE User NOT IN ({BUILT_IN_ACCOUNTS}) ORDER BY 3 DESC, 1, 2"
    );
    let mut accounts = Vec::new();
    if connection.flavor == Flavor::MySql {
        connection.execute("/*!80017 SET print_identified_with_as_hex = ON */").await?;
    }
    for row in connection.rows(list).await? {
        let host = (row.number(2) != Some(1)).then(|| row.text(1).into());
        let mut account = Account { user: row.text(0).into(), host, ..Account::default() };
        let mut name = account.quoted();
        match &account.host {
            Some(_) => account.create = sql(&connection.row(format!("SHOW CREATE USER {name}")).await?, 0),
            None if account.user == "PUBLIC" => name = account.user.clone(),
            None => account.create = Sql(format!("CREATE ROLE {name}").into()),
        }
        account.grants =
            connection.rows(format!("SHOW GRANTS FOR {name}")).await?.iter().map(|row| sql(row, 0)).collect();
        accounts.push(account);
    }
    accounts.sort_by_key(|account| memchr::memmem::find(&account.create.0, b" DEFAULT ROLE ").is_some());
    Ok(accounts)
}
