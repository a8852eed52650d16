//! Private object stores on loopback. They are filled with curl, so that the product reads what another client wrote.

mod azurite;
mod cutter;
mod gcs;
mod minio;

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

pub use azurite::Azurite;
pub use cutter::Cutter;
pub use gcs::{GcsEmulator, GcsMock};
pub use minio::Minio;

use crate::process::{Process, tool, wait_until};

/// The one bucket, or container, that every store starts with.
pub const BUCKET: &str = "redo";

/// Percent-encodes all but letters, digits and `-._~/`.
pub fn escape(text: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~/".contains(&byte);
    text.bytes().map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

/// The names of the files in a flat directory.
pub fn file_names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).expect("a directory");
    let mut names = Vec::from_iter(entries.map(|entry| entry.expect("an entry").file_name().display().to_string()));
    names.sort();
    names
}

/// Starts a server that logs into `dir`, and waits until it listens on `address`.
fn serve(command: &mut Command, dir: &Path, address: &str) -> Process {
    let path = dir.join("server.log");
    let log = File::create(&path).expect("a log file");
    let mut process = Process::spawn(command.stdin(Stdio::null()).stdout(log.try_clone().expect("a log")).stderr(log));
    wait_until("the store to listen", || {
        assert!(process.status().is_none(), "the store ended: {}", fs::read_to_string(&path).unwrap_or_default());
        TcpStream::connect(address).is_ok()
    });
    process
}

/// Runs curl with `config` as its config file. Gives what it printed, as `Err` if any request failed.
fn curl(args: &[&str], config: &str) -> Result<String, String> {
    let mut file = tempfile::NamedTempFile::new().expect("a temporary file");
    file.write_all(config.as_bytes()).expect("the config is written");
    let output = Command::new(tool("curl"))
        .args(["--disable", "--no-progress-meter", "--fail-with-body", "--fail-early", "--globoff", "--noproxy", "*"])
        .args(args)
        .arg("--config")
        .arg(file.path())
        .output()
        .expect("curl starts");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(text) }
}

/// A curl config that uploads each file of `dir` to the URL for its escaped name.
fn uploads(dir: &Path, url: impl Fn(&str) -> String) -> String {
    let upload = |name: &String| format!("upload-file = {:?}\nurl = {:?}\n", dir.join(name), url(&escape(name)));
    file_names(dir).iter().map(upload).collect()
}
