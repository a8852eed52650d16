//! Guards that an operator may overrule, and the answers to questions that only an operator can settle.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::Remedy;

/// The names are part of the API: add to them, never rename one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    ChainBreak,
    TargetRows,
    SchemaDifference,
    Triggers,
    Privileges,
    TimeFractions,
    TimeZone,
    KeylessAtCheckpoint,
    KeylessEqualRows,
    KeylessRepeats,
    DdlRan,
    DdlPending,
    DeletedChangefeed,
    StaleLedger,
    Sealed,
    SuspendTriggers,
    DependentChanges,
    ScheduledEvents,
    Rebuilt,
    TargetGtids,
    ReusedGtids,
    GoBack,
    Overwrite,
    LostChildren,
    OtherServer,
    TemporaryTable,
}

/// What may follow a guard's name after a colon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Nothing,
    /// `schema.table`; without it the override holds for every table.
    Table,
    /// A DDL's commit ts, which is required.
    Ddl,
}

impl Guard {
    /// Every guard with its name, its scope, and what using it means.
    pub const ALL: [(Self, &'static str, Scope, &'static str); 26] = [
        (Self::ChainBreak, "chain-break", Scope::Table, "To apply each key's last image despite the gaps"),
        (Self::TargetRows, "target-rows", Scope::Table, "To write over rows that the log does not know"),
        (Self::SchemaDifference, "schema-difference", Scope::Table, "To write despite the difference"),
        (Self::Triggers, "triggers", Scope::Table, "To let the triggers fire on Redoubt's writes"),
        (Self::Privileges, "privileges", Scope::Nothing, "If the user has the privilege by another route"),
        (Self::TimeFractions, "time-fractions", Scope::Table, "To write the TIME values without their fractions"),
        (Self::TimeZone, "time-zone", Scope::Nothing, "If the zone is right and the target's TIMESTAMPs are wrong"),
        (Self::KeylessAtCheckpoint, "keyless-at-checkpoint", Scope::Table, "If the table is exactly at the checkpoint"),
        (Self::KeylessEqualRows, "keyless-equal-rows", Scope::Table, "If they are distinct rows that are equal"),
        (Self::KeylessRepeats, "keyless-repeats", Scope::Table, "If they are the same changes logged again"),
        (Self::DdlRan, "ddl-ran", Scope::Ddl, "If the target has run it"),
        (Self::DdlPending, "ddl-pending", Scope::Ddl, "If the target has not run it"),
        (Self::DeletedChangefeed, "deleted-changefeed", Scope::Nothing, "To replay the files that are left"),
        (Self::StaleLedger, "stale-ledger", Scope::Nothing, "To disregard the ledger and begin again"),
        (Self::Sealed, "sealed", Scope::Nothing, "To write to the sealed target"),
        (Self::SuspendTriggers, "suspend-triggers", Scope::Table, "To have them dropped and put back by the job"),
        (Self::DependentChanges, "dependent-changes", Scope::Table, "To apply the later changes all the same"),
        (Self::ScheduledEvents, "scheduled-events", Scope::Nothing, "If the events cannot touch the recovered tables"),
        (
            Self::Rebuilt,
            "rebuilt",
            Scope::Table,
            "If it was only altered or copied, and its rows are as the job left them",
        ),
        (Self::TargetGtids, "target-gtids", Scope::Nothing, "If the target's tables are at the start all the same"),
        (Self::ReusedGtids, "reused-gtids", Scope::Nothing, "If no replica of the source will ever connect to it"),
        (Self::GoBack, "go-back", Scope::Nothing, "To take the target back to this job's stop point"),
        (Self::Overwrite, "overwrite", Scope::Table, "To put the old values back over the later work"),
        (Self::LostChildren, "lost-children", Scope::Table, "To undo the rest, and leave those rows as they are"),
        (Self::OtherServer, "other-server", Scope::Nothing, "If it has the transactions all the same"),
        (
            Self::TemporaryTable,
            "temporary-table",
            Scope::Table,
            "If it was empty then, and as the log creates it again",
        ),
    ];

    fn entry(self) -> (Self, &'static str, Scope, &'static str) {
        Self::ALL[self as usize]
    }

    /// This guard's override for one table or DDL.
    pub fn of(self, subject: impl fmt::Display) -> Override {
        Override { guard: self, subject: Some(subject.to_string()) }
    }

    pub fn everywhere(self) -> Override {
        Override { guard: self, subject: None }
    }
}

/// `guard` or `guard:subject`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Override {
    guard: Guard,
    subject: Option<String>,
}

impl Override {
    pub fn covers(&self, needed: &Override) -> bool {
        self.guard == needed.guard && (self.subject.is_none() || self.subject == needed.subject)
    }

    /// It states how the target was at one moment, which an interrupted run or a promotion can make untrue.
    pub fn can_go_stale(&self) -> bool {
        matches!(self.guard, Guard::DdlPending | Guard::StaleLedger | Guard::Sealed | Guard::Rebuilt | Guard::GoBack)
    }

    /// The other answer to the same question.
    pub fn opposite(&self) -> Option<Self> {
        let guard = match self.guard {
            Guard::DdlRan => Guard::DdlPending,
            Guard::DdlPending => Guard::DdlRan,
            Guard::KeylessRepeats => Guard::KeylessEqualRows,
            Guard::KeylessEqualRows => Guard::KeylessRepeats,
            _ => return None,
        };
        Some(Self { guard, subject: self.subject.clone() })
    }

    pub fn remedy(&self) -> Remedy {
        let text = self.to_string();
        Remedy::new(self.guard.entry().3, "override", Some(&text), serde_json::json!({ "overrides": [text] }))
    }
}

impl FromStr for Override {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, subject) = text.split_once(':').map_or((text, None), |(name, subject)| (name, Some(subject)));
        let Some(&(guard, _, scope, _)) = Guard::ALL.iter().find(|entry| entry.1 == name) else {
            return Err(format!("unknown override '{name}'; known: {}", Guard::ALL.map(|entry| entry.1).join(", ")));
        };
        match (scope, subject) {
            (Scope::Nothing | Scope::Table, None) => Ok(guard.everywhere()),
            (Scope::Nothing, Some(_)) => Err(format!("'{name}' takes nothing after it")),
            (Scope::Table, Some(table)) if table.contains('.') => Ok(guard.of(table)),
            (Scope::Table, Some(_)) => Err(format!("write '{name}' or '{name}:SCHEMA.TABLE'")),
            (Scope::Ddl, ts) => match ts.and_then(|ts| ts.parse::<u64>().ok()) {
                Some(ts) => Ok(guard.of(ts)),
                None => Err(format!("write '{name}:TS', with the DDL's commit ts")),
            },
        }
    }
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.guard.entry().1)?;
        self.subject.iter().try_for_each(|subject| write!(f, ":{subject}"))
    }
}

impl TryFrom<String> for Override {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Override> for String {
    fn from(value: Override) -> Self {
        value.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_guard_reads_back_from_its_own_spelling() {
        for (guard, _, scope, _) in Guard::ALL {
            let value = match scope {
                Scope::Nothing => guard.everywhere(),
                Scope::Table => guard.of("a:b.c"),
                Scope::Ddl => guard.of(7),
            };
            assert_eq!(value.to_string().parse(), Ok(value));
        }
    }

    #[test]
    fn a_table_override_covers_that_table_only() {
        let needed = Guard::Triggers.of("a.b");
        assert!(Guard::Triggers.everywhere().covers(&needed));
        assert!(!Guard::Triggers.of("a.c").covers(&needed));
        assert!(!Guard::ChainBreak.everywhere().covers(&needed));
        assert!("ddl-ran".parse::<Override>().is_err());
    }
}
