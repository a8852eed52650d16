//! A backup that is a directory: which file records the position, and whether the tool got to its end.

use super::record::Stated;
use super::{CUT_SHORT, Flaw};

/// The files in which a backup records its position.
const SUMMARIES: [&str; 3] = ["xtrabackup_binlog_info", "mariadb_backup_binlog_info", "metadata"];
/// XtraBackup and mariadb-backup write one of these last, and the position before it.
const LAST_FILES: [&str; 2] = ["xtrabackup_info", "mariadb_backup_info"];
/// They begin with some of these.
const DATA_FILES: [&str; 4] = ["ibdata1", "mysql.ibd", "ib_logfile0", "xtrabackup_logfile"];

/// The names of the files in a directory.
#[derive(Default)]
pub struct Listing(Vec<String>);

/// Without the ending of a compression that can be read.
pub fn bare(name: &str) -> &str {
    name.trim_end_matches(".gz").trim_end_matches(".zst")
}

pub fn is_summary(name: &str) -> bool {
    SUMMARIES.contains(&bare(name))
}

impl Listing {
    pub fn new(names: impl IntoIterator<Item = String>) -> Self {
        Self(names.into_iter().filter(|name| !name.contains('/')).collect())
    }

    /// Whether one of these files is here, however it is packed or encrypted.
    fn has_any(&self, wanted: &[&str]) -> bool {
        let is_form_of = |name: &str, wanted: &str| {
            name.strip_prefix(wanted).is_some_and(|ending| ending.is_empty() || ending.starts_with('.'))
        };
        self.0.iter().any(|name| wanted.iter().any(|wanted| is_form_of(name, wanted)))
    }

    fn find(&self, wanted: &[&str]) -> Option<&str> {
        wanted.iter().find_map(|wanted| self.0.iter().map(String::as_str).find(|name| bare(name) == *wanted))
    }

    fn is_unfinished(&self) -> bool {
        self.0.iter().any(|name| name == "metadata.partial") || self.has_any(&DATA_FILES) && !self.has_any(&LAST_FILES)
    }

    /// The file that records the position.
    pub fn choose(&self) -> Result<&str, Flaw> {
        let dumps: Vec<&String> = self.0.iter().filter(|name| bare(name).ends_with(".sql")).take(2).collect();
        match (self.find(&SUMMARIES), &dumps[..]) {
            (Some(name), _) => Ok(name),
            // While mydumper streams, it numbers its partial files.
            _ if self.is_unfinished() || self.has_any(&["metadata.partial"]) => Err(CUT_SHORT),
            (None, [name]) => Ok(name),
            (None, []) => Err(Flaw::Content(
                "holds no xtrabackup_binlog_info, mariadb_backup_binlog_info, metadata or .sql file",
                "Name the file that records the position. Decrypt or unpack it first, unless it is in gzip or zstd.",
            )),
            (None, _) => Err(Flaw::Content("holds several dumps", "Name the one that was restored.")),
        }
    }

    /// What the file `name` states, with what the files beside it add.
    pub fn read(&self, name: &str, read: impl Fn(&str) -> Result<Stated, Flaw>) -> Result<Stated, Flaw> {
        if is_summary(name) && self.is_unfinished() {
            return Err(CUT_SHORT);
        }
        let stated = read(name)?;
        if !is_summary(name) || bare(name) == "metadata" {
            return Ok(stated);
        }
        let Some(last) = self.find(&LAST_FILES) else {
            return Ok(Stated { is_whole: self.has_any(&LAST_FILES), ..stated });
        };
        match read(last)? {
            last if last.is_whole => Ok(Stated { start: stated.start, ..last }),
            _ => Err(CUT_SHORT),
        }
    }
}
