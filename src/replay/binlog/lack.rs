//! Refuses statements that use a temporary table from before the start. No backup holds such a table.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::slice::Slice;
use super::stop::{describe, with_transaction_remedies};
use crate::error::{Code, Error};
use crate::model::TableName;
use crate::model::binlog::Transaction;
use crate::model::overrides::Guard;
use crate::replay::job::Findings;

/// A temporary table that a statement uses, and that would not be on the target as it was on the source.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lack {
    pub table: TableName,
    pub missing: Missing,
    /// Otherwise it is only open in the statement's session, and counts if a program that is set off names it.
    pub is_named: bool,
}

pub type Lacks = BTreeSet<Lack>;

/// What the target would lack. For all but the first, the range has created the table again by IF NOT EXISTS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Missing {
    Table,
    Definition,
    Rows,
    /// It counts if a trigger or a function names the table.
    RowsOfPrograms,
}

/// Takes the selected slices, once their programs are traced. `field` is the request's that names the start.
pub fn check(slices: &[Slice], field: &str, findings: &mut Findings<'_>) {
    for slice in slices {
        let steps = slice.steps.iter().filter(|step| step.runs());
        let of_steps = steps.flat_map(|step| step.session_use.lacks.iter().map(|lack| (lack, &step.transaction)));
        let mut all = Vec::from_iter(of_steps.chain(slice.statements.values().flat_map(|all| &all.lacks)));
        all.sort_by_key(|(_, first)| (&first.file.directory, &first.file.name, first.bytes.start));
        for (Lack { table, missing, .. }, transaction) in all {
            let state = match missing {
                Missing::Table => "was open",
                Missing::Definition => "may have had another definition",
                Missing::Rows | Missing::RowsOfPrograms => "may have had rows",
            };
            let error = refusal(transaction, format_args!("{table}, a temporary table that {state}"), field);
            if *missing == Missing::Table {
                findings.refuse(error);
            } else {
                findings.guard(Guard::TemporaryTable.of(table), error);
            }
        }
    }
}

pub fn refusal(transaction: &Transaction, table: impl Display, field: &str) -> Error {
    let cause = format!("{} uses {table} when the backup was taken, and that no backup holds", describe(transaction));
    let error = Error::new(Code::BackupUnusable, cause, "Start from an older backup, or take a new one.");
    with_transaction_remedies(error.in_field(field), transaction)
}
