//! Has the target parse each DDL before anything is written.

use crate::error::{Error, Result};
use crate::ledger::once::use_schema;
use crate::model::Flavor;
use crate::model::overrides::Guard;
use crate::redact;
use crate::replay::job::Findings;
use crate::target::{Connection, Fault, Session};

const SYNTAX_ERROR: u16 = 1064;
/// The target does not take a setting that the DDL ran with.
const BAD_SETTING: [u16; 4] = [1115, 1231, 1238, 1273];

/// The servers end the message with the statement from the error on, in quotes, and the number of the line.
fn place_of_syntax_error(message: &str) -> Option<String> {
    let (_, rest) = message.split_once(" near ")?;
    let (piece, line) = rest.get(1..)?.rsplit_once(['\'', '"'])?;
    let line = line.strip_prefix(" at line ").and_then(|number| number.parse::<u32>().ok());
    let line = line.map(|number| format!(" at line {number}")).unwrap_or_default();
    Some(format!(" near '{}'{line}", redact::before_literals(piece)))
}

/// Has the target parse one DDL without running it.
#[derive(Clone)]
pub struct Probe {
    pub schema: String,
    /// Ends with the PREPARE.
    pub prepare: Vec<u8>,
    /// Undoes what `prepare` did to the session.
    pub restore: Option<String>,
}

impl Probe {
    /// A syntax error is refused as `cannot_run` words it, and a missing privilege is a guard.
    pub async fn check(
        &self,
        described: impl std::fmt::Display,
        cannot_run: impl FnOnce(&str) -> Error,
        session: &mut Session,
        findings: &mut Findings<'_>,
    ) -> Result<()> {
        match session.attempt("checking the DDLs", |connection| Box::pin(self.clone().objection(connection))).await? {
            Some(Fault::Server { code: SYNTAX_ERROR, message }) => {
                let place = place_of_syntax_error(&message).unwrap_or_default();
                findings.refuse(cannot_run(&format!("error {SYNTAX_ERROR}, a syntax error{place}")));
            }
            Some(fault) if !fault.is_denial() => findings.refuse(cannot_run(&fault.to_string())),
            Some(fault) => {
                let error = fault.into_error(format_args!("running {described}"));
                findings.guard(
                    Guard::Privileges.everywhere(),
                    error.with_next_step("Have an administrator grant it to this user."),
                );
            }
            None if session.target.flavor == Flavor::TiDb && session.target.version < [8, 5, 0] => {
                let line = "whether this user may run the log's DDLs, which TiDB tells only from v8.5 on";
                findings.job.progress.not_checked(line.to_owned());
            }
            None => {}
        }
        Ok(())
    }

    /// A syntax error, a setting or a missing privilege. Other errors may only mean that an earlier DDL has yet to run.
    async fn objection(self, connection: &mut Connection) -> Result<Option<Fault>, Fault> {
        let in_own_schema = match use_schema(connection, &self.schema).await {
            Err(fault) if fault.is_denial() => return Ok(Some(fault)),
            exists => exists?,
        };
        let fault = match connection.execute(self.prepare).await {
            Err(fault) if fault.is_transient() || fault.code().is_none() => return Err(fault),
            outcome => outcome.err(),
        };
        if let Some(restore) = self.restore {
            connection.execute(restore).await?;
        }
        let is_hopeless = |code: u16| code == SYNTAX_ERROR || BAD_SETTING.contains(&code);
        Ok(fault.filter(|fault| fault.code().is_some_and(is_hopeless) || in_own_schema && fault.is_denial()))
    }
}
