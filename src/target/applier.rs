//! Has the target apply row events itself, as a replica would, through the `BINLOG` statement.
//!
//! No trigger fires, and MariaDB works out no column again. Many events go in as one statement, which opens each of their
//! tables once; that makes a row some ten times cheaper than a line of SQL.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::literal::quoted;
use super::{Connection, Fault, Session};
use crate::error::Result;
use crate::model::Flavor;
use crate::model::binlog::{RowEvent, Verb};

const DOING: &str = "finding out whether the target applies row events";
const HEADER: usize = 19;
/// Offsets in an event.
const SIZE: usize = 9;
const TABLE_ID: usize = HEADER;
const FLAGS: usize = HEADER + 6;

const FORMAT_DESCRIPTION: u8 = 15;
const TABLE_MAP: u8 = 19;
/// Each is followed by the codes for an update and a delete.
const MARIADB_INSERT: u8 = 23;
const MYSQL_INSERT: u8 = 30;
const MYSQL_JSON_UPDATE: u8 = 39;

/// Flags of a row event.
const ENDS_STATEMENT: u8 = 0x01;
const NO_FOREIGN_KEY_CHECKS: u8 = 0x02;
/// Ours, which no server heeds. It keeps such events out of the statement of others.
const KEEPS_STATEMENTS: u8 = 0x40;
const MARIADB_NO_CONSTRAINT_CHECKS: u8 = 0x80;
/// A flag of a table map. It keeps triggers from firing even under `slave_run_triggers_for_rbr = YES`.
const MARIADB_HAD_TRIGGERS: u16 = 1 << 14;

/// A statement holds each of its tables open, and a server looks for them in a list.
const TABLES_PER_STATEMENT: usize = 64;

/// With any other value than these, the applier passes over what does not fit, converts it, or fires triggers.
const STRICT_SETTINGS: [(&str, &[&str]); 4] = [
    ("slave_exec_mode", &["STRICT"]),
    ("rbr_exec_mode", &["STRICT"]),
    ("slave_skip_errors", &["OFF", ""]),
    ("slave_run_triggers_for_rbr", &["NO", "YES", "LOGGING"]),
];

pub struct Applier {
    flavor: Flavor,
    /// What a connection has to run, outside a transaction, before its first event.
    setup: Vec<String>,
    /// The target copies the text of a `BINLOG` into its own binlog, once for each statement inside.
    annotates: bool,
}

impl Applier {
    /// `format` is the body of the log's format description. The inner error says what to do to get an applier.
    pub async fn probe(format: &[u8], source: Flavor, session: &mut Session) -> Result<Result<Self, String>> {
        let flavor = session.target.flavor;
        if flavor != source {
            return Ok(Err("Recover into the source's kind of server, which can apply its row events.".to_owned()));
        }
        if session.target.uri.fast_paths.row_events == Some(false) {
            return Ok(Err("Leave row-events=false out of the sink URI.".to_owned()));
        }
        let names = STRICT_SETTINGS.map(|(name, _)| quoted(name)).join(",");
        for row in session.rows(DOING, format!("SHOW VARIABLES WHERE Variable_name IN ({names})")).await? {
            let (name, value) = (row.text(0), row.text(1));
            // On MySQL only a replica's own threads heed the mode of replication.
            let is_heeded = flavor == Flavor::MariaDb || name != "slave_exec_mode";
            if let Some((_, strict)) = STRICT_SETTINGS.iter().find(|(known, _)| is_heeded && *known == name)
                && !strict.contains(&&*value)
            {
                return Ok(Err(format!("Set {name} to {} on the target, so that it can apply row events.", strict[0])));
            }
        }
        let mut description = Vec::new();
        write_event(FORMAT_DESCRIPTION, 0, &[format], &mut description);
        let mut setup = vec![format!("BINLOG '{}'", STANDARD.encode(description))];
        // After a format description, MySQL expects to be told each transaction's GTID.
        setup.extend((flavor == Flavor::MySql).then(|| "SET gtid_next = 'AUTOMATIC'".to_owned()));
        for statement in &setup {
            if session.try_rows(DOING, statement).await?.is_err() {
                if flavor == Flavor::MySql {
                    session.close().await;
                }
                return Ok(Err(grant_advice(session)));
            }
        }
        let unannotated = "SET binlog_annotate_row_events = 0";
        let annotates = match flavor {
            Flavor::MariaDb => session.try_rows(DOING, unannotated).await?.is_err(),
            _ => session.row(DOING, "SELECT @@binlog_rows_query_log_events").await?.number(0) == Some(1),
        };
        setup.extend((flavor == Flavor::MariaDb && !annotates).then(|| unannotated.to_owned()));
        Ok(Ok(Self { flavor, setup, annotates }))
    }

    /// Whether the server disregards the logged value of a stored generated column.
    pub fn recomputes_columns(&self) -> bool {
        self.flavor == Flavor::MySql
    }

    pub async fn set_up(&self, connection: &mut Connection) -> Result<(), Fault> {
        for statement in &self.setup {
            connection.execute(statement).await?;
        }
        Ok(())
    }

    /// Assignments for `SET` that undo what applying events does to a session.
    pub fn leave(&self) -> &'static str {
        match self.flavor {
            Flavor::MariaDb => "timestamp = DEFAULT, foreign_key_checks = 0, check_constraint_checks = 0",
            _ => "timestamp = DEFAULT, foreign_key_checks = 0",
        }
    }

    /// Writes a table map and a row event, for `EventBatch::add`. Only with `checks_keys` do foreign keys cascade, and
    /// only with `keeps_statements` do the target's statements end where the source's did.
    pub fn encode(&self, event: &RowEvent<'_>, checks_keys: bool, keeps_statements: bool, out: &mut Vec<u8>) {
        let verb = match event.verb {
            Verb::Insert => 0,
            Verb::Update => 1,
            Verb::Delete => 2,
        };
        let mut flags = if checks_keys { 0 } else { NO_FOREIGN_KEY_CHECKS };
        if keeps_statements {
            flags |= KEEPS_STATEMENTS | if event.ends_statement { ENDS_STATEMENT } else { 0 };
        }
        let mut map_flags = event.map_flags;
        // MySQL's events have extra data, which opens with its own length.
        let (kind, extra): (u8, &[u8]) = match self.flavor {
            Flavor::MariaDb => {
                flags |= MARIADB_NO_CONSTRAINT_CHECKS;
                map_flags |= MARIADB_HAD_TRIGGERS;
                (MARIADB_INSERT + verb, &[])
            }
            _ if event.has_json_changes => (MYSQL_JSON_UPDATE, &[2, 0]),
            _ => (MYSQL_INSERT + verb, &[2, 0]),
        };
        write_event(TABLE_MAP, event.time, &[&[0; 6], &map_flags.to_le_bytes(), event.map], out);
        write_event(kind, event.time, &[&[0; 6], &[flags, 0], extra, event.columns, event.rows], out);
    }
}

/// The privilege that the vendor's own replay of a binlog takes.
pub fn grant_advice(session: &Session) -> String {
    let privilege = match (session.target.flavor, session.target.version) {
        (Flavor::MariaDb, version) if version >= [10, 5, 2] => "BINLOG REPLAY",
        (Flavor::MySql, version) if version >= [8, 0, 18] => "REPLICATION_APPLIER",
        _ => "SUPER",
    };
    format!("Have an administrator run: GRANT {privilege} ON *.* TO {}", quoted(&session.target.uri.login.user))
}

/// About how long a `BINLOG` statement is that holds this many bytes of events.
pub fn statement_length(bytes: usize) -> usize {
    bytes / 3 * 4 + 1024
}

/// The target logs what it applies under its session's server id, whichever the event has.
fn write_event(kind: u8, time: u32, body: &[&[u8]], out: &mut Vec<u8>) {
    let size = HEADER + body.iter().map(|part| part.len()).sum::<usize>();
    out.extend(time.to_le_bytes());
    out.push(kind);
    out.extend(u32::MAX.to_le_bytes());
    out.extend((size as u32).to_le_bytes());
    out.extend([0; 6]);
    body.iter().for_each(|part| out.extend_from_slice(part));
}

/// The events of one `BINLOG` statement.
#[derive(Default)]
pub struct EventBatch {
    /// The row statements that are complete.
    events: Vec<u8>,
    /// The open one's table maps, each under its place from 1, and its row events.
    maps: Vec<Vec<u8>>,
    rows: Vec<u8>,
    /// Where the last of `rows` begins.
    last: usize,
}

impl EventBatch {
    pub fn len(&self) -> usize {
        self.events.len() + self.maps.iter().map(Vec::len).sum::<usize>() + self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.rows.is_empty()
    }

    /// Takes what `Applier::encode` has written. Returns false if that has to begin another batch.
    pub fn add(&mut self, encoded: &[u8], applier: &Applier) -> bool {
        let size = encoded[SIZE..].first_chunk().map_or(0, |size| u32::from_le_bytes(*size));
        let (map, event) = encoded.split_at(size as usize);
        let mut place = self.maps.iter().position(|known| known[FLAGS..] == map[FLAGS..]);
        // A server takes a statement's flags from its first event. One that has ended differs from any.
        let has_other_flags = !self.rows.is_empty() && self.rows[self.last + FLAGS] != event[FLAGS] & !ENDS_STATEMENT;
        if has_other_flags || place.is_none() && self.maps.len() == TABLES_PER_STATEMENT {
            if applier.annotates {
                return false;
            }
            self.end_statement();
            place = None;
        }
        let place = place.unwrap_or_else(|| {
            self.maps.push(map.to_vec());
            self.maps.len() - 1
        });
        self.last = self.rows.len();
        self.rows.extend_from_slice(event);
        self.maps[place][TABLE_ID] = place as u8 + 1;
        self.rows[self.last + TABLE_ID] = place as u8 + 1;
        true
    }

    fn end_statement(&mut self) {
        self.rows[self.last + FLAGS] |= ENDS_STATEMENT;
        self.events.extend(self.maps.drain(..).flatten());
        self.events.extend(std::mem::take(&mut self.rows));
    }

    /// Empties a batch that is not empty. Nothing may follow the statement in its packet, since a server then fails to
    /// announce the results that are still to come.
    pub fn write_statement(&mut self, out: &mut Vec<u8>) {
        self.end_statement();
        let events = std::mem::take(&mut self.events);
        let mut text = String::with_capacity(statement_length(events.len()));
        STANDARD.encode_string(events, &mut text);
        out.reserve_exact(text.len() + "BINLOG ''".len());
        [b"BINLOG '", text.as_bytes(), b"'"].iter().for_each(|part| out.extend_from_slice(part));
    }
}
