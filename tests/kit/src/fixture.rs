//! The cases in `tests/fixtures`: logs that TiCDC's own encoders wrote, with the rows that they must lead to.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::Flavour;
use crate::server::Server;

#[derive(Clone, Debug, Deserialize)]
pub struct Fixture {
    #[serde(skip)]
    pub name: String,
    pub schemas: Vec<String>,
    pub sink_options: String,
    pub checkpoint_ts: u64,
    pub resolved_ts: u64,
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("fixtures")
}

fn subdirectories(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).expect("a fixture directory").map(|entry| entry.expect("an entry"));
    let mut names: Vec<_> =
        entries.filter(|e| e.path().is_dir()).map(|e| e.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

impl Fixture {
    pub fn all() -> Vec<Self> {
        subdirectories(&root()).iter().map(|name| Self::named(name)).collect()
    }

    pub fn named(name: &str) -> Self {
        let facts = fs::read(root().join(name).join("case.json")).unwrap_or_else(|_| panic!("no fixture {name}"));
        Self { name: name.into(), ..serde_json::from_slice(&facts).expect("case.json") }
    }

    /// Each names a log of the same history: `tiflow`, `ticdc-lz4` and so on.
    pub fn writers(&self) -> Vec<String> {
        subdirectories(&root().join(&self.name))
    }

    pub fn path(&self, entry: &str) -> PathBuf {
        root().join(&self.name).join(entry)
    }

    /// The value for `--storage`.
    pub fn uri(&self, writer: &str) -> String {
        format!("file://{}", self.path(writer).display())
    }

    pub fn text(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).expect("a fixture's file")
    }

    /// Empties the server, and makes it the target as the disaster left it.
    pub fn load(&self, server: &Server) {
        server.clear();
        server.exec(&self.text("target.sql"));
    }

    #[track_caller]
    pub fn assert_recovered(&self, server: &Server) {
        // The expected lines are in the command-line client's batch format.
        let escape =
            |cell: &String| cell.replace('\\', "\\\\").replace('\t', "\\t").replace('\n', "\\n").replace('\0', "\\0");
        let rows = server.connect().texts(&self.text("check.sql"));
        let mut found: Vec<_> = rows.iter().map(|row| row.iter().map(escape).collect::<Vec<_>>().join("\t")).collect();
        // TiDB keeps latin1 text in the UTF-8 that it came in.
        let latin1 = if server.flavour() == Flavour::TiDb { "x636166C3A920C3BF" } else { "x636166E920FF" };
        let mut expected: Vec<_> = self
            .text("expected.tsv")
            .replace("x636166E920FF", latin1)
            .split_terminator('\n')
            .map(String::from)
            .collect();
        found.sort();
        expected.sort();
        assert_eq!(found, expected, "{}", self.name);
    }
}
