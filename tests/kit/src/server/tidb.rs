//! Starts one node of a real TiDB, on its embedded store.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::free_port;

pub fn program() -> Option<PathBuf> {
    env::var_os("REDOUBT_TEST_TIDB_SERVER").map(PathBuf::from)
}

/// `settings` are lines of its configuration file.
pub fn command(dir: &Path, port: u16, settings: &[String]) -> Command {
    let config = dir.join("tidb.toml");
    let quiet = ["log.level = 'warn'", "instance.tidb_enable_slow_log = false"];
    std::fs::write(&config, [settings.join("\n"), quiet.join("\n")].join("\n")).expect("TiDB's configuration");
    let mut command = Command::new(program().expect("REDOUBT_TEST_TIDB_SERVER names a tidb-server program"));
    command.current_dir(dir).env("TMPDIR", dir).arg("-config").arg(config).args(["-store", "unistore"]);
    command.arg("-path").arg(dir.join("data")).arg("-socket").arg(dir.join("socket")).arg("-temp-dir").arg(dir);
    command.args(["-host", "127.0.0.1", "-advertise-address", "127.0.0.1", "-status-host", "127.0.0.1"]);
    command.args(["-P", &port.to_string(), "-status", &free_port().to_string()]);
    command
}
