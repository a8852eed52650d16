use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::{BUCKET, curl, escape, serve, uploads};
use crate::process::{Process, free_port, scratch_dir, tool};

/// Microsoft's emulator of Azure Blob Storage.
pub struct Azurite {
    address: String,
    _process: Process,
    _dir: TempDir,
}

impl Azurite {
    pub const ACCOUNT: &str = "redoubt";
    pub const KEY: &str = "YSBrZXkgZm9yIHRoZSBBenVyaXRlIG9mIHRoZSB0ZXN0cw==";
    /// An account SAS with every right, signed with the key.
    pub const SAS: &str = concat!(
        "sv=2019-12-12&ss=b&srt=sco&sp=rwdlac&se=2099-01-01T00:00:00Z",
        "&sig=U29LPzpMmXFQpIJ%2BEzCYl8OuXKl6109roSCp8LJdwF8%3D"
    );

    pub fn start() -> Self {
        let (dir, port) = (scratch_dir(), free_port().to_string());
        let address = format!("127.0.0.1:{port}");
        let mut command = Command::new(tool("azurite-blob"));
        command.args(["--blobHost", "127.0.0.1", "--blobPort", &port, "--inMemoryPersistence"]);
        command.args(["--silent", "--disableTelemetry"]).current_dir(dir.path());
        command.env("AZURITE_ACCOUNTS", format!("{}:{}", Self::ACCOUNT, Self::KEY));
        let azurite = Self { _process: serve(&mut command, dir.path(), &address), address, _dir: dir };
        let url = format!("{}/{BUCKET}?restype=container&{}", azurite.endpoint(), Self::SAS);
        curl(&["-X", "PUT", &url], "").expect("Azurite creates a container");
        azurite
    }

    /// `127.0.0.1:port`.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}/{}", self.address, Self::ACCOUNT)
    }

    /// The storage URI, with the account's key.
    pub fn uri(&self, prefix: &str) -> String {
        let (prefix, endpoint, account, key) = (escape(prefix), self.endpoint(), Self::ACCOUNT, Self::KEY);
        format!("azblob://{BUCKET}/{prefix}?endpoint={endpoint}&account-name={account}&account-key={key}")
    }

    /// Uploads the files of a flat directory.
    pub fn upload(&self, dir: &Path, prefix: &str) {
        let config =
            uploads(dir, |name| format!("{}/{BUCKET}/{}/{name}?{}", self.endpoint(), escape(prefix), Self::SAS));
        curl(&["--header", "x-ms-blob-type: BlockBlob"], &config).expect("Azurite takes the files");
    }
}
