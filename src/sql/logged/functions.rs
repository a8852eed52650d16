//! The functions and variables that make a statement give another result when it is replayed.
//!
//! They are those for which the servers call a statement unsafe, and in MIXED format log its rows instead.

use crate::sql::lexer::{Kind, Scanner};

#[rustfmt::skip]
const UNSAFE_FUNCTIONS: &[&str] = &[
    "BINLOG_GTID_POS", "FOUND_ROWS", "GET_LOCK", "IS_FREE_LOCK", "IS_USED_LOCK", "LOAD_FILE", "MASTER_GTID_WAIT",
    "MASTER_POS_WAIT", "RANDOM_BYTES", "RELEASE_ALL_LOCKS", "RELEASE_LOCK", "ROWNUM", "ROW_COUNT", "SESSION_USER",
    "SLEEP", "SOURCE_POS_WAIT", "SYSDATE", "SYSTEM_USER", "SYS_GUID", "USER", "UUID", "UUID_SHORT", "UUID_V4",
    "UUID_V7", "VERSION",
];

/// The session's variables whose values a statement is replayed with.
#[rustfmt::skip]
const LOGGED_VARIABLES: &[&str] = &[
    "auto_increment_increment", "auto_increment_offset", "character_set_client", "character_set_connection",
    "character_set_database", "character_set_server", "collation_connection", "collation_database", "collation_server",
    "foreign_key_checks", "identity", "last_insert_id", "lc_time_names", "pseudo_thread_id", "sql_auto_is_null",
    "sql_mode", "time_zone", "timestamp",
];

/// Why what begins at this token is unsafe, wherever in a statement or a stored program it stands.
pub fn hazard(token: Scanner) -> Option<String> {
    let why = match (token.kind, token.keyword(&mut [0; 32])) {
        (Kind::SystemVariable, _) if !is_logged_variable(token.next()) => "it reads a system variable",
        (Kind::Symbol(b'.'), _) if token.syntax.is_oracle && is_sequence_property(token.next()) => "it uses a sequence",
        (_, b"NEXTVAL" | b"LASTVAL" | b"SETVAL") if !token.syntax.is_mysql && token.next().at(b'(') => {
            "it uses a sequence"
        }
        (_, b"NEXT" | b"PREVIOUS") if token.next().starts("VALUE FOR") => "it uses a sequence",
        (_, b"CURRENT_USER" | b"CURRENT_ROLE") => "it depends on who runs it",
        (_, b"LIMIT") if token.next().bytes() != b"0" || token.next().next().at(b',') => {
            "which rows pass its LIMIT depends on their order"
        }
        (_, b"FETCH") if token.next().is_any(&["FIRST", "NEXT"]) && !token.next().next().is("FROM") => {
            "which rows it fetches depends on their order"
        }
        (_, b"SKIP") if token.next().is("LOCKED") => "SKIP LOCKED depends on other sessions",
        (Kind::Word, _) if token.is_any(UNSAFE_FUNCTIONS) && token.next().at(b'(') => {
            let name = String::from_utf8_lossy(token.bytes()).to_uppercase();
            return Some(format!("it calls {name}(), which would give another result now"));
        }
        _ => return None,
    };
    Some(why.to_owned())
}

pub fn asks_for_schema(mut text: Scanner) -> bool {
    while !matches!(text.kind, Kind::End | Kind::Broken) {
        if text.kind == Kind::Word && text.is_any(&["DATABASE", "SCHEMA"]) && text.next().at(b'(') {
            return true;
        }
        text.advance();
    }
    false
}

fn is_sequence_property(name: Scanner) -> bool {
    [b"NEXTVAL", b"CURRVAL"].iter().any(|property| name.bytes().eq_ignore_ascii_case(*property))
}

/// `text` stands after `@@`.
fn is_logged_variable(mut text: Scanner) -> bool {
    let is = |text: Scanner, name: &str| text.bytes().eq_ignore_ascii_case(name.as_bytes());
    if is(text, "session") || is(text, "local") {
        text = text.next().next();
    }
    LOGGED_VARIABLES.iter().any(|name| is(text, name))
}

/// Whether the word, in upper case, folds a group of rows into one value.
pub fn is_aggregate(word: &[u8]) -> bool {
    matches!(word, b"AVG" | b"BIT_AND" | b"BIT_OR" | b"BIT_XOR" | b"COUNT" | b"MAX" | b"MIN" | b"SUM")
}
