//! Backups of real servers, and restores that are judged against those servers.

mod beside;
mod catalogue;
mod contents;
mod daemon;
mod dumps;
mod guards;
mod neighbours;
mod random;

use std::path::{Path, PathBuf};

use redoubt_kit::source::Source;
use redoubt_kit::{Dump, Fault, Flavour, Invocation, Output, Proxy, Running, Server, scratch_dir, wait_until};
use tempfile::TempDir;

use crate::redoubt;
use crate::stage::{Borrowed, file_uri, session, state, wait_for_relay};

/// The accounts that these tests make.
const OWN_ACCOUNTS: &str = "SELECT user, host FROM mysql.user WHERE user LIKE 'b\\_%' ORDER BY 1, 2";

/// A source whose relay is running, and an empty target.
pub struct Site {
    relay: Running,
    pub source: Borrowed,
    pub target: Borrowed,
    dir: TempDir,
}

/// `setup` runs in the source's schema `shop`.
pub fn on_each(setup: &str, mut test: impl FnMut(&mut Site)) {
    for flavour in Flavour::private() {
        test(&mut Site::new(flavour, setup));
    }
}

impl Site {
    pub fn new(flavour: Flavour, setup: &str) -> Self {
        eprintln!("on {flavour}");
        let (source, target, dir) = (Borrowed::new(flavour), Borrowed::new(flavour), scratch_dir());
        source.exec(&format!("CREATE DATABASE shop; USE shop; {setup}"));
        Self { relay: relay(&source, dir.path(), &[]), source, target, dir }
    }

    pub fn either<'a>(&self, mysql: &'a str, mariadb: &'a str) -> &'a str {
        if self.source.flavour() == Flavour::MySql { mysql } else { mariadb }
    }

    pub fn storage(&self) -> String {
        file_uri(self.dir.path())
    }

    /// Runs each statement alone, and returns the last GTID.
    #[track_caller]
    pub fn write(&self, statements: &[&str]) -> String {
        let mut db = session(&self.source);
        for sql in statements {
            db.exec(sql);
        }
        self.source.last_gtid()
    }

    pub fn backup_command(&self) -> Invocation {
        redoubt().command(["backup", "--source-uri", &self.source.uri_with(""), "--storage", &self.storage()])
    }

    /// Returns the backup's folder.
    #[track_caller]
    pub fn backup(&self) -> PathBuf {
        self.backup_command().run().assert_success();
        self.backups().pop().unwrap()
    }

    pub fn backups(&self) -> Vec<PathBuf> {
        files(&self.dir.path().join("backups")).into_iter().filter(|path| path.is_dir()).collect()
    }

    /// A command on the storage, once the relay has caught up.
    pub fn command(&mut self, words: &[&str]) -> Invocation {
        wait_for_relay(&mut self.relay, self.dir.path(), &self.source);
        redoubt().command(words).args(["--storage", &self.storage()])
    }

    pub fn restore(&mut self, flags: &[&str]) -> Invocation {
        let sink = self.target.uri_with("");
        self.command(&["restore", "--sink-uri", &sink]).args(flags)
    }

    /// Starts a restore, and kills it once the server has had the `nth` request with these words.
    pub fn kill_restore(&mut self, into_source: bool, (nth, request): (usize, &str), flags: &[&str]) {
        let server = if into_source { &self.source } else { &self.target };
        let proxy = Proxy::to(server.address());
        let (struck, sink) = (proxy.on_nth(nth, request, Fault::DropReply), server.uri_through(&proxy));
        let mut running = self.command(&["restore", "--sink-uri", &sink]).args(flags).spawn();
        wait_until("the request", || struck.fired() || !running.is_running());
        assert!(struck.fired(), "{request} was never sent: {}", running.kill());
        running.kill();
    }

    /// Restores to the end, after which the target must equal the source.
    #[track_caller]
    pub fn assert_restores(&mut self, flags: &[&str]) -> Output {
        let output = self.restore(flags).run();
        output.assert_success();
        whole_state(&self.target).assert_same_as(&whole_state(&self.source));
        output
    }

    #[track_caller]
    pub fn assert_refused(&mut self, flags: &[&str], words: &[&str]) {
        let before = whole_state(&self.target);
        self.restore(flags).run().assert_refused(words);
        whole_state(&self.target).assert_same_as(&before);
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            drop_accounts(&self.source);
            drop_accounts(&self.target);
        }
    }
}

pub fn relay(source: &Source, dir: &Path, flags: &[&str]) -> Running {
    redoubt().command(["relay", "--source-uri", &source.source_uri()]).arg("--dir").arg(dir).args(flags).spawn()
}

/// In the order of their names.
pub fn files(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::from_iter(dir.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()));
    files.sort();
    files
}

pub fn drop_accounts(server: &Server) {
    for account in server.connect().texts(OWN_ACCOUNTS) {
        match &account[..] {
            [role, host] if host.is_empty() => server.exec(&format!("DROP ROLE {role}")),
            _ => server.exec(&format!("DROP USER '{}'@'{}'", account[0], account[1])),
        }
    }
}

/// As `state`, with the accounts.
pub fn whole_state(server: &Server) -> Dump {
    let (mut dump, mut db, mut accounts) = (state(server), server.connect(), Vec::new());
    for definition in dump.definitions.values_mut() {
        // MySQL words a column's character set at greater length once it has read its own definition.
        let words = Vec::from_iter(definition.split(' '));
        let is_named_twice = |at: &usize| {
            words.get(*at..at + 4).is_some_and(|next| [next[0], next[1], next[3]] == ["CHARACTER", "SET", "COLLATE"])
        };
        let twice = Vec::from_iter((0..words.len()).filter(is_named_twice).flat_map(|at| at..at + 3));
        let kept = Vec::from_iter((0..words.len()).filter(|at| !twice.contains(at)).map(|at| words[at]));
        *definition = kept.join(" ");
    }
    db.exec("/*!80017 SET print_identified_with_as_hex = ON */");
    for account in db.texts(OWN_ACCOUNTS) {
        let name =
            if account[1].is_empty() { account[0].clone() } else { format!("'{}'@'{}'", account[0], account[1]) };
        if !account[1].is_empty() {
            accounts.extend(db.lines(&format!("SHOW CREATE USER {name}")));
        }
        accounts.extend(db.lines(&format!("SHOW GRANTS FOR {name}")));
    }
    accounts.sort();
    dump.rows.insert("the accounts".into(), accounts);
    dump
}

/// A table of the numbers from 0 up to `count`, as `n`, on any server. It has at most 100,000.
pub fn numbers(count: u32) -> String {
    let digits = Vec::from_iter((0..10).map(|digit| format!("SELECT {digit} d"))).join(" UNION ALL ");
    let places = ["a", "b", "c", "e", "f"].map(|name| format!("({digits}) {name}")).join(", ");
    format!(
        "(SELECT * FROM (SELECT a.d + 10 * b.d + 100 * c.d + 1000 * e.d + 10000 * f.d n FROM {places}) n WHERE n < {count}) numbers"
    )
}

pub fn flip_a_bit(file: &Path) {
    let mut bytes = std::fs::read(file).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 4;
    std::fs::write(file, bytes).unwrap();
}

pub fn name_of(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}
