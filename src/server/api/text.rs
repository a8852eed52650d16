//! The API's messages for people.

use std::fmt::{self, Write};

use super::{pb, words};

impl fmt::Display for pb::Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.tso, self.time) {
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

impl fmt::Display for pb::TargetState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unspecified => "unknown",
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

/// Empty when the job ended before it had opened the log.
pub fn report(report: &pb::Report) -> String {
    let mut text = String::new();
    if let Some(range) = &report.range {
        let _ = write_report(&mut text, report, range);
    }
    text
}

fn write_report(out: &mut String, report: &pb::Report, range: &pb::Range) -> fmt::Result {
    writeln!(out, "Log:     {}\nRange:   {range}", report.changefeed)?;
    match &report.reached {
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
        let ts = ddl.position.as_ref().and_then(|position| position.tso).unwrap_or_default();
        let outcome = words(ddl.outcome().as_str_name(), "DDL_OUTCOME_");
        writeln!(out, "  {ts} {outcome}: {}", ddl.sql.replace('\n', " "))?;
        ddl.rewrites.iter().try_for_each(|rewrite| writeln!(out, "    rewritten: {rewrite}"))?;
    }
    let lists = [("Skipped", &report.skipped), ("Overridden", &report.overridden), ("Warnings", &report.warnings)];
    for (title, lines) in lists.into_iter().filter(|(_, lines)| !lines.is_empty()) {
        writeln!(out, "\n{title}:")?;
        lines.iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    if report.truncated {
        writeln!(out, "\nSome lists are cut short here. GetReport sends the whole report.")?;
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
        if let Some(pb::Verification { equal, different, missing, extra, unverifiable, examples }) = &table.verification
        {
            write!(out, "  verified: {equal} equal, {different} different, {missing} missing, {extra} extra")?;
            writeln!(out, ", {unverifiable} unverifiable")?;
            examples.iter().try_for_each(|example| writeln!(out, "    {example}"))?;
        }
    }
    Ok(())
}
