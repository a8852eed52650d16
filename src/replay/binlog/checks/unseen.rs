//! Judges the cascades that may reach a recovered table which the user cannot see.

use std::collections::BTreeSet;

use crate::model::TableName;
use crate::replay::binlog::schema_snapshot::SchemaSnapshot;
use crate::replay::binlog::slice::Slice;
use crate::replay::job::Job;
use crate::target::objects::Effect;

/// Says in the result where a cascade to an unseen table may have been left out.
pub fn report_cascades(slices: &[Slice], snapshot: &SchemaSnapshot, job: &Job) {
    let unseen = &snapshot.unseen_children;
    let is_left_out = |child: &TableName| unseen.stand_ins.contains(child) && !job.filter.selects(child);
    let mut names = BTreeSet::new();
    let mut judged = BTreeSet::new();
    for (name, usage) in slices.iter().flat_map(Slice::written).filter(|(_, usage)| !usage.is_in_statement) {
        if !judged.insert((name, usage.hides_deletes, usage.hides_updates)) {
            continue;
        }
        let is_unknown = usage.hides_deletes && unseen.unknown_on_delete.contains(name)
            || usage.hides_updates && unseen.unknown_on_update.contains(name);
        let cascades = snapshot.keys.of_parent(name).filter(|key| is_left_out(&key.child)).any(|key| {
            usage.hides_deletes && key.on_delete != Effect::Nothing
                || usage.hides_updates && key.on_update != Effect::Nothing
        });
        names.extend((is_unknown || cascades).then_some(name));
    }
    if let Some(first) = names.first() {
        let others = if names.len() > 1 { format!(" and {} more", names.len() - 1) } else { String::new() };
        job.progress.not_checked(format!(
            "whether changes of {first}{others} cascade to a selected table that this user cannot see; with PROCESS it can tell"
        ));
    }
}
