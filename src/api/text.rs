//! The API's messages for people.

use std::fmt::{self, Write};

use super::{pb, words};

impl pb::Position {
    /// For a position that an answer gives.
    pub fn is_in_binlog(&self) -> bool {
        !self.file.is_empty()
    }

    /// What `--before` and `--skip-gtid` call the transaction that this is the position of.
    pub fn transaction(&self) -> String {
        if self.gtid_set.is_empty() { format!("{}:{}", self.file, self.offset) } else { self.gtid_set.clone() }
    }
}

impl pb::Range {
    pub fn is_in_binlog(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(pb::Position::is_in_binlog)
    }
}

impl pb::Report {
    /// Whether a verification has left out anything that the log changes.
    pub fn is_compared_in_part(&self) -> bool {
        let mut counts = self.tables.iter().filter_map(|table| table.verification.as_ref());
        counts.any(|counts| counts.unverifiable + counts.partial > 0)
            || self.ddls.iter().any(|ddl| ddl.outcome() == pb::DdlOutcome::NotChecked)
            || self.truncated && !self.not_checked.is_empty()
    }
}

impl fmt::Display for pb::Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.tso, self.time) {
            (_, Some(time)) if self.is_in_binlog() => write!(f, "{}:{} ({time})", self.file, self.offset),
            (_, None) if self.is_in_binlog() => write!(f, "{}:{}", self.file, self.offset),
            (Some(tso), Some(time)) => write!(f, "{tso} ({time})"),
            (Some(tso), None) => write!(f, "{tso}"),
            (None, Some(time)) => write!(f, "{time}"),
            (None, None) => f.write_str("unknown"),
        }
    }
}

impl fmt::Display for pb::Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}", self.checkpoint.clone().unwrap_or_default(), self.resolved.clone().unwrap_or_default())
    }
}

impl fmt::Display for pb::TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&if self.table.is_empty() { self.schema.clone() } else { format!("{}.{}", self.schema, self.table) })
    }
}

impl pb::TargetState {
    /// What an error ends with.
    pub fn sentence(self) -> String {
        let verb = if self == Self::NotLookedAt { "was" } else { "is" };
        format!("The target {verb} {self}.")
    }
}

impl fmt::Display for pb::TargetState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unspecified => "unknown",
            Self::NotLookedAt => "not looked at",
            Self::Untouched => "untouched",
            Self::Partial => "partial; do not use it until the job has finished",
            Self::Consistent => "consistent",
        })
    }
}

impl fmt::Display for pb::Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}] {}", self.code, self.cause)?;
        if !self.next_step.is_empty() {
            write!(f, "\n  Next: {}", self.next_step)?;
        }
        self.remedies.iter().try_for_each(|remedy| write!(f, "\n  {}: {}", remedy.meaning, remedy.flag))?;
        self.others.iter().try_for_each(|other| write!(f, "\nAlso: {other}"))?;
        match self.others_omitted {
            0 => Ok(()),
            more => write!(f, "\nAnd {more} more."),
        }
    }
}

/// Empty when the job ended before it had opened the log, or had a backup.
pub fn report(report: &pb::Report) -> String {
    let mut text = String::new();
    if let Some(range) = &report.range {
        let _ = write_report(&mut text, report, range);
    } else if let Some(backup) = &report.backup {
        let _ = write_backup(&mut text, report, backup);
    } else if let Some(undo) = report.undo.as_ref().filter(|undo| !undo.tables.is_empty()) {
        let _ = super::undo::write_report(&mut text, report, undo).and_then(|()| write_lists(&mut text, report));
    }
    text
}

fn write_backup(out: &mut String, report: &pb::Report, backup: &pb::Backup) -> fmt::Result {
    let position = backup.position.clone().unwrap_or_default();
    writeln!(out, "Backup:  {backup}\nOf:      {}\nTaken:   {position}", backup.source)?;
    if !position.gtid_set.is_empty() {
        writeln!(out, "GTIDs:   {}", position.gtid_set)?;
    }
    write_lists(out, report)
}

fn write_report(out: &mut String, report: &pb::Report, range: &pb::Range) -> fmt::Result {
    if let Some(backup) = &report.backup {
        writeln!(out, "Backup:  {backup}; loaded, and verified by count and checksum")?;
    }
    writeln!(out, "Log:     {}\nRange:   {range}", report.changefeed)?;
    if let Some(from) = range.checkpoint.as_ref().filter(|from| !from.gtid_set.is_empty()) {
        writeln!(out, "After:   {}", from.gtid_set)?;
    }
    match report.reached.as_ref().filter(|point| !point.is_in_binlog()) {
        Some(point) if report.dry_run => writeln!(out, "Dry run: would reach {point}")?,
        Some(point) => writeln!(out, "Reached: {point}")?,
        None => {}
    }
    writeln!(out, "Target:  {}", report.target_state())?;
    let time = |one: &pb::PhaseTime| format!("{} {:.2} s", words(one.phase().as_str_name(), "PHASE_"), one.seconds);
    if !report.phases.is_empty() {
        writeln!(out, "Time:    {}", report.phases.iter().map(time).collect::<Vec<_>>().join(", "))?;
    }
    write_tables(out, &report.tables)?;
    if !report.ddls.is_empty() {
        writeln!(out, "\nDDLs:")?;
    }
    for ddl in &report.ddls {
        let at = ddl.position.clone().unwrap_or_default();
        let mut ts = at.tso.unwrap_or_default().to_string();
        if at.is_in_binlog() {
            ts = format!("{} ({}, number {ts})", at.transaction(), at.time.unwrap_or_default());
        }
        let outcome = words(ddl.outcome().as_str_name(), "DDL_OUTCOME_");
        writeln!(out, "  {ts} {outcome}: {}", ddl.sql.replace('\n', " "))?;
        ddl.rewrites.iter().try_for_each(|rewrite| writeln!(out, "    rewritten: {rewrite}"))?;
    }
    write_lists(out, report)?;
    report.reached.iter().filter(|point| point.is_in_binlog()).try_for_each(|point| write_end(out, report, point))
}

fn write_lists(out: &mut String, report: &pb::Report) -> fmt::Result {
    let lists = [
        ("Deleted backups", &report.deleted_backups),
        ("Skipped", &report.skipped),
        ("Overridden", &report.overridden),
        ("Not checked", &report.not_checked),
        ("Warnings", &report.warnings),
    ];
    for (title, lines) in lists.into_iter().filter(|(_, lines)| !lines.is_empty()) {
        writeln!(out, "\n{title}:")?;
        lines.iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    if report.truncated {
        writeln!(out, "\nSome lists are cut short here. GetReport sends the whole report.")?;
    }
    Ok(())
}

/// What follows a recovery from binlogs starts from these lines, so they come last.
fn write_end(out: &mut String, report: &pb::Report, reached: &pb::Position) -> fmt::Result {
    writeln!(out, "\n{} {reached}", if report.dry_run { "Dry run: would reach" } else { "Reached:" })?;
    if !reached.gtid_set.is_empty() {
        writeln!(out, "GTIDs:   {}", reached.gtid_set)?;
    }
    if !report.rejoin_sql.is_empty() && !report.dry_run {
        writeln!(out, "To make the target a replica from this point, run on it:")?;
        for sql in &report.rejoin_sql {
            writeln!(out, "  {sql}{}", if sql.ends_with(';') || sql.starts_with("--") { "" } else { ";" })?;
        }
        writeln!(out, "Then give it the source's address and credentials, and START REPLICA.")?;
        if report.backup.is_some() {
            writeln!(
                out,
                "To attach a replica to the target instead, bring it to the same GTIDs first, or restore it likewise."
            )?;
        }
    }
    if !report.follow_up_sql.is_empty() {
        writeln!(out, "\nLeft to do:")?;
        report.follow_up_sql.iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    Ok(())
}

fn write_tables(out: &mut String, tables: &[pb::TableReport]) -> fmt::Result {
    let name = |table: &pb::TableReport| table.name.clone().unwrap_or_default().to_string();
    let Some(width) = tables.iter().map(|table| name(table).chars().count().clamp(5, 60)).max() else { return Ok(()) };
    writeln!(out, "\n{:width$} {:>12} {:>12} {:>12} {:>5}", "TABLE", "CHANGES", "WRITTEN", "DELETED", "DDLS")?;
    for table in tables {
        let pb::TableReport { changes, rows_written, rows_deleted, ddls, .. } = table;
        writeln!(out, "{:width$} {changes:>12} {rows_written:>12} {rows_deleted:>12} {ddls:>5}", name(table))?;
        table.verification.iter().try_for_each(|counts| write_verification(out, counts))?;
        table.dependent_rows.iter().try_for_each(|row| writeln!(out, "  depends on a skipped transaction: {row}"))?;
    }
    Ok(())
}

fn write_verification(out: &mut String, counts: &pb::Verification) -> fmt::Result {
    let pb::Verification { equal, partial, different, missing, extra, unverifiable, reason, examples } = counts;
    let title = match (equal + different + missing + extra, unverifiable + partial) {
        (_, 0) => "verified",
        (0, _) => "not compared",
        _ => "compared in part",
    };
    write!(out, "  {title}: {equal} equal, {different} different, {missing} missing, {extra} extra")?;
    write!(out, ", {unverifiable} unverifiable")?;
    if !reason.is_empty() {
        write!(out, " ({reason})")?;
    }
    if *partial > 0 {
        write!(out, "; the log tells only part of {partial} equal rows")?;
    }
    writeln!(out)?;
    examples.iter().try_for_each(|example| writeln!(out, "    {example}"))
}
