//! Finds the position in the small files that mydumper, XtraBackup and mariadb-backup put beside their data.

use std::io::BufRead;

use super::lines::{LONGEST, Lines};
use super::record::{Stated, local_time, version};
use super::{CUT_SHORT, Flaw, GARBLED, gtids, place, start};

pub fn is_xtrabackup(first_line: &[u8]) -> bool {
    let mut words = str::from_utf8(first_line).unwrap_or_default().split_whitespace();
    words.next().zip(words.next()).is_some_and(|(file, offset)| place(file, offset).is_ok())
}

/// A file, an offset and perhaps a GTID set, which may go on over several lines.
pub fn xtrabackup(lines: &mut Lines<impl BufRead>) -> Result<Stated, Flaw> {
    let first = lines.next_text()?.unwrap_or_default();
    let text = continued(first, lines)?;
    let mut words = text.split_whitespace();
    let place = place(words.next().unwrap_or_default(), words.next().unwrap_or_default())?;
    Ok(Stated { start: start(Some(gtids(&words.collect::<String>())?), Some(place)), ..Stated::default() })
}

pub fn is_xtrabackup_info(first_line: &[u8]) -> bool {
    first_line.starts_with(b"uuid = ")
}

/// The file that the tool writes last. Its position is left to the file that has nothing else.
pub fn xtrabackup_info(lines: &mut Lines<impl BufRead>) -> Result<Stated, Flaw> {
    let mut stated = Stated::default();
    while let Some(line) = lines.next_text()? {
        match line.split_once(" = ") {
            Some(("end_time", time)) => stated.finished = local_time(time),
            Some(("server_version", text)) => stated.server_version = version(text),
            _ => {}
        }
    }
    Ok(Stated { is_whole: stated.finished.is_some(), ..stated })
}

pub fn is_mydumper(first_line: &[u8]) -> bool {
    ["Started dump at", "# Started dump at", "SHOW MASTER STATUS:", "[config]", "[master]", "[source]"]
        .iter()
        .any(|opening| first_line.starts_with(opening.as_bytes()))
}

/// Only the dumped server's own position counts. A replica's file also has that of its source, under the same keys.
pub fn mydumper(lines: &mut Lines<impl BufRead>) -> Result<Stated, Flaw> {
    let (mut file, mut offset, mut set) = (None, None, None);
    let (mut is_own, mut is_open) = (false, false);
    let mut stated = Stated::default();
    while let Some(line) = lines.next_text()? {
        if line.starts_with('[') || line.starts_with("SHOW ") {
            is_own = ["[master]", "[source]", "SHOW MASTER STATUS:"].contains(&&*line);
            continue;
        }
        // Later versions write the position as a comment unless they are told to set up replication.
        let line = line.trim_start_matches(['#', ' ']);
        let Some((key, value)) = line.split_once([':', '=']) else { continue };
        let slot = match &*key.trim().to_ascii_lowercase() {
            key @ ("started dump at" | "finished dump at") => {
                is_open = key.starts_with("started");
                stated.is_whole = !is_open;
                stated.finished = local_time(value);
                continue;
            }
            _ if !is_own => continue,
            "log" | "file" | "source_log_file" => &mut file,
            "pos" | "position" | "source_log_pos" => &mut offset,
            "gtid" | "executed_gtid_set" | "gtid_slave_pos" => &mut set,
            _ => continue,
        };
        let value = continued(value.to_owned(), lines)?;
        *slot = Some(value.trim().trim_matches(['"', '\'']).to_owned()).filter(|value| !value.is_empty());
    }
    if is_open {
        return Err(CUT_SHORT);
    }
    let place = file.map(|file| place(&file, &offset.unwrap_or_default())).transpose()?;
    let start = start(set.map(|set| gtids(&set)).transpose()?, place).ok_or(Flaw::Content(
        "records no position of the dumped server: mydumper could not read it, or needed --source-data",
        super::BY_HAND,
    ))?;
    Ok(Stated { start: Some(start), ..stated })
}

/// MySQL breaks the line after each comma of a GTID set.
fn continued(mut text: String, lines: &mut Lines<impl BufRead>) -> Result<String, Flaw> {
    while text.ends_with(',') {
        if text.len() > LONGEST {
            return Err(GARBLED);
        }
        text += lines.next_text()?.ok_or(CUT_SHORT)?.trim_start_matches(['#', ' ']);
    }
    Ok(text)
}
