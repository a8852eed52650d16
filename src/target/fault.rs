//! Sorts what can go wrong on a connection into what passes and what does not, and keeps row values out of the text.

use std::fmt;

use mysql_async::{DriverError, IoError};

use super::server_uri::NEEDS_TLS;
use crate::error::{Code, Error, Result};
use crate::redact;
use crate::retry::Attempts;

#[derive(Clone, Debug)]
pub enum Fault {
    /// `message` may quote row values. Only `Display` is safe to show.
    Server {
        code: u16,
        message: String,
    },
    /// The connection is unusable, and what was last sent on it may or may not have happened.
    Lost(String),
    Fatal(Error),
}

impl Fault {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Server { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// The server knows no such schema or table.
    pub fn is_absence(&self) -> bool {
        matches!(self.code(), Some(1049 | 1146))
    }

    pub fn is_denial(&self) -> bool {
        matches!(
            self.code(),
            Some(1044 | 1045 | 1130 | 1142 | 1143 | 1227 | 1290 | 1698 | 1792 | 1836 | 3118 | 3159 | 4151 | 8121)
        )
    }

    /// Two transactions got in each other's way.
    pub fn is_contention(&self) -> bool {
        matches!(self.code(), Some(1205 | 1213 | 3101 | 8002 | 8005 | 8022 | 9007))
            // TiDB has no code of its own for this one.
            || matches!(self, Self::Server { code: 1105, message } if message.contains("pessimistic lock retry limit"))
    }

    /// The server or the user is out of connections.
    pub fn is_crowding(&self) -> bool {
        matches!(self.code(), Some(1040 | 1203 | 1226))
    }

    pub fn is_transient(&self) -> bool {
        let shutting_down_or_killed =
            matches!(self.code(), Some(1047 | 1053 | 1152 | 1158..=1161 | 1317 | 1927 | 4031));
        let schema_moved = matches!(self.code(), Some(1412 | 8027 | 8028));
        let storage_busy = matches!(self.code(), Some(1180 | 8176 | 8229 | 8252 | 9001..=9005 | 9008 | 9010 | 9011));
        matches!(self, Self::Lost(_))
            || self.is_contention()
            || self.is_crowding()
            || shutting_down_or_killed
            || schema_moved
            || storage_busy
    }

    pub fn into_error(self, doing: impl fmt::Display) -> Error {
        let (code, next_step) = match &self {
            Self::Fatal(error) => return error.clone(),
            _ if self.is_transient() => {
                (Code::TargetUnavailable, "Check that the target is up and reachable, then run the same job again.")
            }
            _ if self.is_denial() => (
                Code::TargetDenied,
                "Check the sink URI's user and password, its privileges, and that the target is writable.",
            ),
            _ if self.code() == Some(8025) => (
                Code::ValueDoesNotFit,
                "Raise TiDB's txn-entry-size-limit and TiKV's raft-entry-max-size above the row's size, then run the same job again.",
            ),
            _ => (Code::TargetRejected, "Mend the cause on the target, then run the same job again."),
        };
        Error::new(code, format!("{doing}: {self}"), next_step)
    }

    /// Returns once it is time for another attempt, or fails if there is to be none.
    pub async fn retry(self, doing: &str, attempts: &mut Attempts) -> Result<()> {
        if self.is_transient() { attempts.failed(self.into_error(doing)).await } else { Err(self.into_error(doing)) }
    }

    /// Whether the server's text for this error holds only names and statement text, never a stored or written value.
    fn names_only(&self) -> bool {
        self.is_denial()
            || self.is_absence()
            || matches!(
                self.code(),
                Some(1005..=1008 | 1040 | 1046 | 1050 | 1051 | 1054 | 1060 | 1061 | 1067 | 1068 | 1072 | 1091 | 1114..=1115)
                    | Some(1146 | 1170 | 1193 | 1203 | 1226 | 1235 | 1273 | 1286 | 1364 | 3819 | 4025)
            )
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Server { code, message } => {
                let text = match code {
                    1526 => "the table has no partition for a value".to_owned(),
                    1644 => "a trigger or a routine has signalled an error".to_owned(),
                    _ if self.names_only() => redact::message(message),
                    _ => redact::before_values(message),
                };
                write!(f, "error {code} ({text})")
            }
            Self::Lost(why) => f.write_str(why),
            Self::Fatal(error) => f.write_str(&error.cause),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl From<mysql_async::Error> for Fault {
    fn from(error: mysql_async::Error) -> Self {
        let refused = |cause: String| {
            let next = "Check the sink URI's ssl-ca, ssl-cert and ssl-key, and the server's TLS and login settings.";
            Self::Fatal(Error::new(Code::TargetDenied, format!("connecting to the target: {cause}"), next))
        };
        match error {
            mysql_async::Error::Server(error) => Self::Server { code: error.code, message: error.message },
            mysql_async::Error::Io(IoError::Io(error))
                if error.get_ref().is_some_and(|inner| inner.is::<tokio_rustls::rustls::Error>())
                    || error.kind() == std::io::ErrorKind::NotFound =>
            {
                refused(format!("TLS failed: {error}"))
            }
            mysql_async::Error::Io(IoError::Io(error)) => Self::Lost(error.to_string()),
            mysql_async::Error::Io(error) => refused(error.to_string()),
            mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer) => {
                refused("the sink URI requires TLS, and the server offers none".to_owned())
            }
            mysql_async::Error::Driver(DriverError::CleartextPluginDisabled) => refused(NEEDS_TLS.to_owned()),
            mysql_async::Error::Driver(
                error @ (DriverError::UnknownAuthPlugin { .. }
                | DriverError::MysqlOldPasswordDisabled
                | DriverError::NoKeyFound),
            ) => refused(error.to_string()),
            // The driver's other texts can quote a packet.
            _ => Self::Lost("the connection closed or answered out of turn".to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn row_values_are_cut_from_a_server_text_and_names_are_not() {
        let shown = |code, message: &str| Fault::Server { code, message: message.to_owned() }.to_string();
        assert_eq!(shown(1062, "Duplicate entry 'ann@x' for key 'mail'"), "error 1062 (Duplicate entry ...)");
        assert!(!shown(9007, "Write conflict, key={tableID=1, handle=4711}").contains("4711"));
        assert!(!shown(1526, "Table has no partition for value 4711").contains("4711"));
        assert!(shown(1146, "Table 'a.b' doesn't exist").contains("'a.b'"));
    }
}
