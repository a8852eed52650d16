//! Runs a command beside a private server: `with_server mariadb|mysql|tidb COMMAND...`.
//!
//! `{port}` in an argument becomes the server's port.

use std::process::{Command, ExitCode};

use redoubt_kit::Server;

fn main() -> Result<ExitCode, String> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [flavour, program, rest @ ..] = &arguments[..] else {
        return Err("usage: with_server mariadb|mysql|tidb COMMAND...".into());
    };
    let server = Server::start(flavour.parse()?, &[]);
    let rest = rest.iter().map(|argument| argument.replace("{port}", &server.port().to_string()));
    let status = Command::new(program).args(rest).status().map_err(|error| format!("cannot run {program}: {error}"))?;
    Ok(status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}
