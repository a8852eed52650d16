//! Compares a table's definition with what the log says of it, as far as a difference can change the result.

use crate::error::{Code, Error};
use crate::model::Family;
use crate::model::overrides::Guard;
use crate::replay::job::Findings;
use crate::target::binding::{Binding, Bound};
use crate::target::catalog::Table;
use crate::target::column::Kind;

/// Returns false if rows cannot be written to the table at all.
pub fn check(bound: &Bound, findings: &mut Findings<'_>) -> bool {
    let (table, before) = (&bound.table, findings.count());
    let name = &table.name;
    for binding in &bound.bindings {
        for (at, column) in
            binding.layout.columns.iter().enumerate().filter(|(_, column)| column.family != Family::Blank)
        {
            if let Family::Unknown(number) = column.family {
                let cause = format!("{name}.{} has the type {number}, which this release does not know", column.name);
                findings.refuse(
                    Error::new(Code::LogUnsupported, cause, "Recover the other tables.").with_remedy(name.left_out()),
                );
            } else if binding.places[at].is_none() {
                let cause = format!("the target's {name} has no column {}, which the log writes", column.name);
                let next = "Add the column, or check that the target is not past a DDL that dropped it.";
                findings.refuse(Error::new(Code::TargetMismatch, cause, next));
            }
        }
    }
    if findings.count() > before {
        return false;
    }
    if !bound.has_key() {
        let cause = format!("the log identifies rows of {name} by different keys, with no DDL in between");
        let next = "Look for a lost DDL file.";
        findings.refuse(Error::new(Code::LogIncomplete, cause, next).with_remedy(name.left_out()));
        return false;
    }
    let mut differences: Vec<String> =
        bound.bindings.iter().flat_map(|binding| differences(binding, findings)).collect();
    let key = bound.key();
    let within_key =
        |columns: &[Option<usize>]| columns.iter().all(|column| column.is_some_and(|at| key.contains(&at)));
    if !bound.is_keyless() && !table.unique_indexes().any(|index| within_key(&index.columns)) {
        let names = bound.bindings[0].layout.key_names().collect::<Vec<_>>().join(", ");
        differences.push(format!("it has no unique index on the source's key ({names})"));
    }
    differences.sort();
    differences.dedup();
    for difference in differences {
        let cause = format!("{name} differs from the source's: {difference}");
        findings.guard(
            Guard::SchemaDifference.of(name),
            Error::new(Code::TargetMismatch, cause, "Make the table like the source's."),
        );
    }
    if !table.triggers.is_empty() {
        let cause = format!(
            "{name} has triggers ({}), which would fire on rows that the log already accounts for",
            table.triggers.join(", ")
        );
        findings.guard(
            Guard::Triggers.of(name),
            Error::new(Code::TargetMismatch, cause, "Drop the triggers, and create them again afterwards."),
        );
    }
    true
}

/// A batch is written in one transaction.
pub fn check_engine(table: &Table, findings: &mut Findings<'_>) {
    if !table.can_roll_back() {
        let Table { name, engine, .. } = table;
        let cause = format!(
            "{name} differs from the source's: its engine, {engine}, cannot roll back, so a killed job could leave half a batch"
        );
        findings.guard(
            Guard::SchemaDifference.of(name),
            Error::new(Code::TargetMismatch, cause, "Make the table like the source's."),
        );
    }
}

fn differences(binding: &Binding, findings: &Findings<'_>) -> Vec<String> {
    let (table, layout, mut found) = (&binding.table, &binding.layout, Vec::new());
    if layout.columns.iter().any(|column| column.family == Family::Blank) {
        return found;
    }
    for (at, column) in table.columns.iter().enumerate() {
        let Some(logged) =
            binding.places.iter().position(|place| *place == Some(at)).map(|logged| &layout.columns[logged])
        else {
            if !column.generated {
                found.push(format!(
                    "its column {} is not in the log, and would be reset in every row written",
                    column.name
                ));
            }
            continue;
        };
        if !column.suits(logged.family) {
            found.push(format!(
                "its column {} is {}, and the source's is of the kind {:?}",
                column.name, column.type_text, logged.family
            ));
        }
        let in_unique_index = table.unique_indexes().any(|index| index.columns.contains(&Some(at)));
        if in_unique_index
            && matches!(column.kind, Kind::Text { .. })
            && !column.compares_bytes()
            && !logged.collation.is_empty()
        {
            let (source, target) = (&logged.collation, &column.collation);
            let difference =
                format!("its unique column {} has the collation {target}, and the source's has {source}", column.name);
            if source.ends_with("bin") && !target.ends_with("bin") {
                found.push(format!("{difference}, so keys that differ there can collide here"));
            } else if !target.ends_with("bin") && rules(source) != rules(target) {
                findings
                    .job
                    .progress
                    .warn(format!("{}: {difference}; should two keys collide, the job stops", table.name));
            }
        }
    }
    let implied = |columns: &[Option<usize>]| {
        // The log does not say which virtual columns or expressions an index has.
        columns.iter().any(|column| column.is_none_or(|at| table.columns[at].generated))
            || layout
                .unique
                .iter()
                .chain((!layout.keyless).then_some(&layout.key))
                .any(|logged| !logged.is_empty() && logged.iter().all(|&at| columns.contains(&binding.places[at])))
    };
    let extra = table.unique_indexes().filter(|index| !implied(&index.columns));
    found.extend(extra.map(|index| {
        format!("its unique index {} is not on the source, so it can reject the source's rows", index.name)
    }));
    found
}

/// A collation's name without its character set.
fn rules(collation: &str) -> &str {
    collation.split_once('_').map_or(collation, |(_, rules)| rules)
}
