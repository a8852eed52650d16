//! The status variables of a query event, which describe the session that ran it.
//!
//! Each is a code and a value whose length only the code tells, so nothing can be read after an unknown one.

use super::bytes::{little_endian, write_quoted};
use crate::binlog::event::{Fields, Format};
use crate::model::Flavor;
use crate::model::binlog::QueryContext;

/// By bit, as far as the flavours agree. MySQL does not use bit 4.
const MODES: [&str; 32] = [
    "REAL_AS_FLOAT",
    "PIPES_AS_CONCAT",
    "ANSI_QUOTES",
    "IGNORE_SPACE",
    "IGNORE_BAD_TABLE_OPTIONS",
    "ONLY_FULL_GROUP_BY",
    "NO_UNSIGNED_SUBTRACTION",
    "NO_DIR_IN_CREATE",
    "POSTGRESQL",
    "ORACLE",
    "MSSQL",
    "DB2",
    "MAXDB",
    "NO_KEY_OPTIONS",
    "NO_TABLE_OPTIONS",
    "NO_FIELD_OPTIONS",
    "MYSQL323",
    "MYSQL40",
    "ANSI",
    "NO_AUTO_VALUE_ON_ZERO",
    "NO_BACKSLASH_ESCAPES",
    "STRICT_TRANS_TABLES",
    "STRICT_ALL_TABLES",
    "NO_ZERO_IN_DATE",
    "NO_ZERO_DATE",
    "ALLOW_INVALID_DATES",
    "ERROR_FOR_DIVISION_BY_ZERO",
    "TRADITIONAL",
    "NO_AUTO_CREATE_USER",
    "HIGH_NOT_PRECEDENCE",
    "NO_ENGINE_SUBSTITUTION",
    "PAD_CHAR_TO_FULL_LENGTH",
];
const MYSQL_MODES: &[&str] = &["TIME_TRUNCATE_FRACTIONAL", "INTERPRET_UTF8_AS_UTF8MB4"];
const MARIADB_MODES: &[&str] = &["EMPTY_STRING_IS_NULL", "SIMULTANEOUS_ASSIGNMENT", "TIME_ROUND_FRACTIONAL"];

/// Bits of the session's options.
mod option {
    pub const AUTO_IS_NULL: u64 = 1 << 14;
    pub const NO_FOREIGN_KEY_CHECKS: u64 = 1 << 26;
    pub const NO_UNIQUE_CHECKS: u64 = 1 << 27;
    // The rest are MariaDB's.
    pub const NO_CONSTRAINT_CHECKS: u64 = 1 << 15;
    pub const EXPLICIT_DEFAULTS: u64 = 1 << 24;
    pub const IF_EXISTS: u64 = 1 << 28;
    pub const INSERT_HISTORY: u64 = 1 << 30;
}

#[derive(Default)]
pub struct Status<'a> {
    options: Option<u64>,
    sql_mode: Option<u64>,
    /// The step and the offset.
    auto_increment: Option<(u64, u64)>,
    /// Of the client, the connection and the server.
    collations: Option<[u64; 3]>,
    database_collation: Option<u64>,
    utf8mb4_collation: Option<u64>,
    /// MariaDB's pairs of a character set and the collation that it stands for.
    default_collations: Option<&'a [u8]>,
    time_zone: Option<&'a [u8]>,
    locale: u64,
    microsecond: u64,
    explicit_defaults: Option<u64>,
    require_primary_key: Option<u64>,
    table_encryption: Option<u64>,
    unknown_code: Option<u8>,
}

impl<'a> Status<'a> {
    pub fn parse(flavor: Flavor, bytes: &'a [u8]) -> Option<Self> {
        let (mut status, mut fields) = (Self::default(), Fields(bytes));
        while let Some(code) = fields.byte().filter(|_| status.unknown_code.is_none()) {
            status.read(code, flavor == Flavor::MariaDb, &mut fields)?;
        }
        (status.microsecond < 1_000_000).then_some(status)
    }

    fn read(&mut self, code: u8, mariadb: bool, fields: &mut Fields<'a>) -> Option<()> {
        match (code, mariadb) {
            (0, _) => self.options = Some(fields.int(4)?),
            (1, _) => self.sql_mode = Some(fields.int(8)?),
            (3, _) => self.auto_increment = Some((fields.int(2)?, fields.int(2)?)),
            (4, _) => self.collations = Some([fields.int(2)?, fields.int(2)?, fields.int(2)?]),
            (5, _) => self.time_zone = Some(fields.counted(1)?),
            (7, _) => self.locale = fields.int(2)?,
            (8, _) => self.database_collation = Some(fields.int(2)?),
            (13, _) | (128, true) => self.microsecond = fields.int(3)?,
            (16, false) => self.explicit_defaults = Some(fields.int(1)?),
            (18, false) => self.utf8mb4_collation = Some(fields.int(2)?),
            (19, false) => self.require_primary_key = Some(fields.int(1)?),
            (20, false) => self.table_encryption = Some(fields.int(1)?),
            (131, true) => {
                let count = usize::from(fields.byte()?);
                self.default_collations = Some(fields.take(4 * count)?);
            }
            // The catalogue.
            (6, _) => _ = fields.counted(1)?,
            // The tables of a multi-table update, and a DDL's transaction.
            (9, _) | (17, false) | (129, true) => _ = fields.take(8)?,
            // The event's length on the server that first wrote it.
            (10, _) => _ = fields.take(4)?,
            // The user and host of the invoker.
            (11, _) => _ = (fields.counted(1)?, fields.counted(1)?),
            // The schemas that it changed, unless they are too many.
            (12, _) => {
                for _ in 0..Some(fields.byte()?).filter(|&count| count != 254).unwrap_or(0) {
                    fields.take(memchr::memchr(0, fields.0)? + 1)?;
                }
            }
            // The phase of a two-phase ALTER. Its end has the number of its start.
            (130, true) => {
                let ends = fields.byte()? & 0x0c != 0;
                fields.take(if ends { 8 } else { 0 })?;
            }
            _ => self.unknown_code = Some(code),
        }
        Some(())
    }

    pub fn obstacle(&self, format: &Format) -> Option<String> {
        // Servers add new variables at the end. One that comes before a variable which is always written is not there.
        let mysql_8 = format.flavor == Flavor::MySql && format.version >= [8, 0, 11];
        let complete = self.options.is_some()
            && self.sql_mode.is_some()
            && self.collations.is_some()
            && (self.utf8mb4_collation.is_some() || !mysql_8);
        if let Some(code) = self.unknown_code.filter(|_| !complete) {
            return Some(format!("the unknown status variable {code} hides the settings that it ran with"));
        }
        let unknown_modes = self.sql_mode.unwrap_or(0) >> modes(format.flavor).count();
        (unknown_modes != 0).then(|| "it ran with an sql_mode that this release does not know".to_owned())
    }

    pub fn context(&self, format: &Format, second: u32) -> QueryContext {
        let is_set = |bit: usize| self.sql_mode.unwrap_or(0) >> bit & 1 != 0;
        let used = |bit: usize| bit != 4 || format.flavor == Flavor::MariaDb;
        let sql_mode = modes(format.flavor).enumerate().filter(|&(bit, _)| is_set(bit) && used(bit));
        let [client, connection, server] = self.collations.map_or([None; 3], |collations| collations.map(Some));
        const UTF8MB4_GENERAL_CI: u64 = 45;
        let is_before_8 = format.flavor == Flavor::MySql && format.version < [8, 0, 0];
        let collations = [
            ("character_set_client", client),
            ("collation_connection", connection),
            ("collation_server", server),
            ("collation_database", self.database_collation),
            ("default_collation_for_utf8mb4", self.utf8mb4_collation.or(is_before_8.then_some(UTF8MB4_GENERAL_CI))),
        ];
        QueryContext {
            sql_mode: sql_mode.map(|(_, name)| name).collect(),
            collations: collations.into_iter().filter_map(|(name, id)| Some((name, id? as u32))).collect(),
            settings: self.settings(format, second),
            variables: Vec::new(),
        }
    }

    fn settings(&self, format: &Format, second: u32) -> Vec<(&'static str, String)> {
        // The server reads the number as a double and cuts it, so it is aimed at the middle of the microsecond.
        let mut settings = vec![("timestamp", format!("{second}.{:06}4", self.microsecond))];
        if let Some(zone) = self.time_zone {
            let mut quoted = Vec::new();
            write_quoted(zone, &mut quoted);
            settings.push(("time_zone", String::from_utf8_lossy(&quoted).into_owned()));
        }
        settings.extend(self.default_collations.map(|pairs| ("character_set_collations", collation_map(pairs))));

        let on = |bit: u64| self.options.map(|options| u64::from(options & bit != 0));
        let off = |bit: u64| on(bit).map(|on| 1 - on);
        // A clear bit means nothing in the log of a release that did not write it yet.
        let mariadb = format.flavor == Flavor::MariaDb;
        let since = |version: [u32; 3], bit| on(bit).filter(|&on| mariadb && (on == 1 || format.version >= version));
        let explicit_defaults_since = match format.version {
            [10, minor @ 5..=9, _] => [10, minor, [17, 9, 5, 4, 2][minor as usize - 5]],
            _ => [10, 10, 0],
        };
        let (step, offset) = self.auto_increment.unwrap_or((1, 1));
        let numbers = [
            ("foreign_key_checks", off(option::NO_FOREIGN_KEY_CHECKS)),
            ("unique_checks", off(option::NO_UNIQUE_CHECKS)),
            ("sql_auto_is_null", on(option::AUTO_IS_NULL)),
            ("check_constraint_checks", since([10, 2, 1], option::NO_CONSTRAINT_CHECKS).map(|on| 1 - on)),
            ("sql_if_exists", since([10, 5, 2], option::IF_EXISTS)),
            ("system_versioning_insert_history", since([10, 11, 0], option::INSERT_HISTORY).filter(|&on| on == 1)),
            ("auto_increment_increment", Some(step)),
            ("auto_increment_offset", Some(offset)),
            ("lc_time_names", Some(self.locale)),
            (
                "explicit_defaults_for_timestamp",
                self.explicit_defaults.or(since(explicit_defaults_since, option::EXPLICIT_DEFAULTS)),
            ),
            ("sql_require_primary_key", self.require_primary_key),
            ("default_table_encryption", self.table_encryption),
        ];
        settings.extend(numbers.into_iter().filter_map(|(name, value)| Some((name, value?.to_string()))));
        settings
    }
}

fn modes(flavor: Flavor) -> impl Iterator<Item = &'static str> {
    let own = if flavor == Flavor::MariaDb { MARIADB_MODES } else { MYSQL_MODES };
    MODES.into_iter().chain(own.iter().copied())
}

/// The variable takes names, which only a server knows.
fn collation_map(pairs: &[u8]) -> String {
    let ids: Vec<_> = pairs.chunks_exact(4).map(|pair| little_endian(&pair[2..]).to_string()).collect();
    if ids.is_empty() {
        return "''".to_owned();
    }
    format!(
        "(SELECT GROUP_CONCAT(CHARACTER_SET_NAME, '=', FULL_COLLATION_NAME) \
         FROM information_schema.COLLATION_CHARACTER_SET_APPLICABILITY WHERE ID IN ({}))",
        ids.join(", ")
    )
}
