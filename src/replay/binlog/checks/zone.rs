//! Refuses a DDL or statement whose outcome depends on a time zone that the target cannot be given.
//!
//! A server logs the zone with whatever looked at it. For a DDL that is often idle: any ALTER of a table with a
//! TIMESTAMP default reads the default in the session's zone, and writes it back. So the text is judged too, against
//! the columns that the table has at that point of the log.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::error::{Code, Error, Remedy, Result};
use crate::model::TableName;
use crate::model::overrides::Guard;
use crate::replay::binlog::schema_snapshot::{SchemaSnapshot, ZoneFault};
use crate::replay::binlog::slice::Slice;
use crate::replay::binlog::steps::{BinlogStep, Object};
use crate::replay::ddl_step::DdlStep;
use crate::replay::job::Findings;
use crate::replay::preflight::triggers::renames;
use crate::sql::{self, Action, ColumnChange, Filling, TimeUse};
use crate::target::column::Kind;
use crate::target::context::logged_zone;
use crate::target::{Session, Spelling, catalog};

/// What matters of a table's columns. Names are in lower case.
#[derive(Clone, Default)]
struct ZoneColumns {
    timestamps: HashSet<String>,
    /// The words in the expressions of its generated columns.
    computed_from: HashSet<String>,
}

impl ZoneColumns {
    async fn read(name: &TableName, snapshot: &SchemaSnapshot, session: &mut Session) -> Result<Option<Self>> {
        let Some(table) = snapshot.catalog.table(name) else { return Ok(None) };
        let timestamps = table.columns.iter().filter(|column| matches!(column.kind, Kind::Timestamp { .. }));
        let timestamps = timestamps.map(|column| column.name.to_lowercase()).collect();
        let mut computed_from = HashSet::new();
        if table.columns.iter().any(|column| column.generated) {
            for expression in catalog::generation_expressions(session, &table.name).await? {
                computed_from.extend(sql::words(&expression));
            }
        }
        Ok(Some(Self { timestamps, computed_from }))
    }

    /// Makes the change, and returns whether what becomes of the table's rows depends on the zone.
    fn change(&mut self, change: &ColumnChange) -> bool {
        let was_timestamp = change.old_name.as_ref().map(|old| self.timestamps.remove(old));
        let is_timestamp = change.is_timestamp.or(was_timestamp).unwrap_or(false);
        self.timestamps.remove(&change.name);
        self.timestamps.extend(is_timestamp.then(|| change.name.clone()));
        if change.old_name.as_ref().is_some_and(|old| self.computed_from.contains(old)) {
            self.computed_from.insert(change.name.clone());
        }
        self.computed_from.extend(change.computed_from.iter().cloned());
        match (was_timestamp, change.default) {
            (Some(was_timestamp), _) => was_timestamp != is_timestamp,
            (None, Filling::Expression) => true,
            (None, Filling::Clock) => !is_timestamp,
            (None, Filling::Nothing | Filling::Literal) => is_timestamp && !change.computed_from.is_empty(),
        }
    }

    /// Whether computing its generated columns anew may take the zone.
    fn computes_with_zone(&self) -> bool {
        self.computed_from.iter().any(|word| self.timestamps.contains(word) || sql::is_zoned_function(word))
    }
}

/// Follows tables through the DDLs. One that is missing has columns that are not known.
struct Tables {
    columns: HashMap<TableName, ZoneColumns>,
    spelling: Spelling,
}

impl Tables {
    /// Takes the step, and returns whether its outcome depends on the zone if it looked at that.
    fn follow(&mut self, step: &BinlogStep) -> bool {
        let Some(action) = step.action() else { return matches!(step.object, Object::Unknown(_)) };
        let depends = match action {
            Action::CreateTable { name, if_not_exists, reads } => {
                let text = sql::time_use(&step.query);
                let original = reads.first().filter(|_| text.is_copy);
                let columns = match original {
                    Some(original) => self.columns.get(&self.spelling.of(original)).cloned(),
                    None => Some(ZoneColumns::default()),
                };
                let name = self.spelling.of(name);
                let depends =
                    text.is_unread || text.converts_literal || has_literal_instant(&text, &ZoneColumns::default());
                // Either definition may be the one that stands.
                if *if_not_exists && self.columns.remove(&name).is_some() {
                    return depends;
                }
                self.columns.remove(&name);
                if let Some(mut columns) = columns {
                    for change in &text.changes {
                        columns.change(change);
                    }
                    self.columns.insert(name, columns);
                }
                depends
            }
            Action::Alter { table, .. } => {
                let columns = self.columns.get_mut(&self.spelling.of(table));
                columns.is_none_or(|columns| alter(columns, &sql::time_use(&step.query)))
            }
            Action::DropTables(_) => {
                for name in &step.names {
                    self.columns.remove(name);
                }
                false
            }
            _ => false,
        };
        for (from, to) in renames(action) {
            let columns = self.columns.remove(&self.spelling.of(from));
            self.columns.extend(columns.map(|columns| (self.spelling.of(to), columns)));
        }
        depends
    }
}

fn alter(columns: &mut ZoneColumns, text: &TimeUse) -> bool {
    let mut depends = text.is_unread || text.converts_literal || has_literal_instant(text, columns);
    for change in &text.changes {
        depends |= columns.change(change);
    }
    let indexes_instants = text.indexed_words.iter().any(|word| columns.timestamps.contains(word));
    depends || indexes_instants || columns.computes_with_zone()
}

/// Whether a TIMESTAMP gets a default that is written as a local time.
fn has_literal_instant(text: &TimeUse, columns: &ZoneColumns) -> bool {
    let is_timestamp = |change: &ColumnChange| change.is_timestamp.unwrap_or(columns.timestamps.contains(&change.name));
    text.changes.iter().any(|change| change.default == Filling::Literal && is_timestamp(change))
}

/// `steps` are those of the `slices` that will run.
pub async fn check(
    steps: &[&BinlogStep],
    slices: &[Slice],
    snapshot: &SchemaSnapshot,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let faults = &snapshot.source.zone_faults;
    if faults.is_empty() {
        return Ok(());
    }
    let mut tables = Tables { columns: HashMap::new(), spelling: session.target.spelling };
    for name in &snapshot.names {
        tables.columns.extend(ZoneColumns::read(name, snapshot, session).await?.map(|columns| (name.clone(), columns)));
    }
    // For each zone, the first DDL that depends on it, or else none for statements.
    let mut dependent: BTreeMap<&String, Option<&BinlogStep>> = BTreeMap::new();
    for step in steps {
        let depends = tables.follow(step);
        let Some(zone) = logged_zone(&step.query.context).filter(|zone| faults.contains_key(*zone)) else { continue };
        if depends {
            dependent.entry(zone).or_insert(Some(step));
        } else if matches!(step.object, Object::Program { scheduled: true, .. })
            && sql::time_use(&step.query).converts_literal
        {
            findings.job.progress.not_checked(
                "the times at which events that the log schedules will run: they are read in the zone of the target's machine".to_owned(),
            );
        }
    }
    for zone in slices.iter().flat_map(|slice| slice.statements.values()).flat_map(|statements| &statements.zones) {
        dependent.entry(zone).or_insert(None);
    }
    for (zone, step) in dependent {
        if let Some(fault) = faults.get(zone) {
            refuse(fault, step, findings);
        }
    }
    Ok(())
}

fn refuse(fault: &ZoneFault, step: Option<&BinlogStep>, findings: &mut Findings<'_>) {
    let subject = match step {
        Some(step) => format!("{} depends on", step.describe()),
        None => "changes were logged as statements that use".to_owned(),
    };
    let error = |zone: String, next: &str| Error::new(Code::TimeZone, format!("{subject} {zone}"), next);
    match fault {
        ZoneFault::Unknown => findings.refuse(error(
            "the time zone of the source's machine, which the log does not name".to_owned(),
            "Name the source's system_time_zone, such as UTC.",
        )),
        ZoneFault::Unnamed(zone) => findings.refuse(error(
            format!("the time zone {zone}, which the target does not know"),
            "Load the target's zone tables with mysql_tzinfo_to_sql or mariadb-tzinfo-to-sql, or start it in that zone.",
        )),
        ZoneFault::Contradicted { stated, recorded } => {
            let zone = format!("the time zone of the source's machine, which the relay recorded as {recorded}, and the sink URI says {stated}");
            findings.guard(Guard::TimeZone.everywhere(), error(zone, "Leave time-zone out of the sink URI."));
        }
        ZoneFault::Several([one, other]) => {
            let zone = format!("the time zone of the source's machine, which is both {one} and {other} in this range");
            let next = "Recover in two runs: the first up to a point in the last binlog of the earlier zone.";
            findings.guard(Guard::TimeZone.everywhere(), error(zone, next).with_remedy(Remedy::asking("To stop there", "until", "POINT")));
        }
    }
}
