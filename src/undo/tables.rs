//! The tables that an undo writes, as the server has them now, and which of the log's tables each one is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::irreversible;
use super::survey::{LaterDdl, Mistake};
use crate::error::{Code, Error, Result};
use crate::model::overrides::Guard;
use crate::model::{Flavor, TableName};
use crate::replay::binlog::{Columns, key_of};
use crate::replay::evidence::wording;
use crate::replay::job::Job;
use crate::sql::{Action, Clause, ShownKey, ShownTable};
use crate::target::catalog::{Catalog, Table};
use crate::target::column::Kind;
use crate::target::objects::{AllKeys, all_keys, unseen};
use crate::target::zone::Zone;
use crate::target::{Session, Spelling};

const DOING: &str = "reading the server's foreign keys";

pub struct LiveTable {
    pub table: Table,
    pub key: Vec<usize>,
    /// Its foreign keys, and those that point at it.
    pub parents: Vec<Arc<Reference>>,
    pub children: Vec<Arc<Reference>>,
    /// It has triggers, so it is written by row events, which do not fire them.
    pub needs_events: bool,
    /// For those: the flags and the body of its table map, and how many columns that has.
    pub map: Option<(u16, Vec<u8>, usize)>,
    pub overwrites: bool,
}

pub struct Reference {
    pub child: TableName,
    pub key: ShownKey,
}

pub struct Tables {
    pub live: Vec<LiveTable>,
    /// For each of `Mistake::changed`, its place in `live` and the columns that it had then. A sequence has none.
    pub logged: BTreeMap<(TableName, usize), (usize, Columns)>,
    /// In which the log spells a TIMESTAMP.
    pub zone: Zone,
    /// Otherwise a table that the user cannot see may have a foreign key.
    pub sees_all_keys: bool,
    keys: AllKeys,
    pub is_binlog: bool,
}

impl LiveTable {
    /// The places of these columns, if it has them all.
    pub fn places(&self, names: &[String]) -> Option<Vec<usize>> {
        names.iter().map(|name| self.table.column(name)).collect()
    }
}

impl Tables {
    /// Blocks, as `add` does.
    pub fn read(job: &Job, mistake: &Mistake, is_binlog: bool, session: &mut Session) -> Result<Self> {
        let zone = session.target.uri.time_zone.clone().filter(|_| !is_binlog).map_or(Zone::fixed(0), Zone::new);
        let keys = job.resources.wait_for(all_keys(session))?;
        let (live, logged, sees_all_keys) = (Vec::new(), BTreeMap::new(), keys.is_complete);
        let (mut tables, mut findings) = (Self { live, logged, zone, sees_all_keys, keys, is_binlog }, job.findings());
        for (name, after) in &mistake.changed {
            let followed = follow(name, &mistake.ddls[*after..], session.target.spelling);
            let found =
                followed.map_err(|cause| irreversible(cause, name, &mistake.first)).and_then(|(today, alters)| {
                    let Some(place) = tables.add(&today, job, mistake, session)? else { return Ok(None) };
                    if today != *name {
                        job.progress.warn(format!(
                            "{name} has since been renamed to {today}, so that is where its rows go back"
                        ));
                    }
                    let table = &tables.live[place].table;
                    let before = |columns: Columns, (clauses, ddl): &(&[Clause], &LaterDdl)| {
                        columns.before(clauses, &ddl.query, table)
                    };
                    Ok(Some((place, alters.iter().rfold(Columns::of(table), before))))
                });
            match found {
                Ok(found) => tables.logged.extend(found.map(|found| ((name.clone(), *after), found))),
                Err(error) if error.code == Code::NotReversible => findings.refuse(error),
                Err(error) => return Err(error),
            }
        }
        findings.conclude().map(|()| tables)
    }

    pub fn place(&self, name: &TableName) -> Option<usize> {
        self.live.iter().position(|live| live.table.name == *name)
    }

    /// Returns its place. `None` for a sequence, which is not set back.
    pub fn add(
        &mut self,
        name: &TableName,
        job: &Job,
        mistake: &Mistake,
        session: &mut Session,
    ) -> Result<Option<usize>> {
        if let Some(place) = self.place(name) {
            return Ok(Some(place));
        }
        let catalog = job.resources.wait_for(Catalog::load(session, &BTreeSet::from([name.clone()])))?;
        let Some(table) = catalog.table(name) else {
            let cause = format!("the server has no table {name}, or this user cannot see it");
            return Err(Error::new(Code::TargetMismatch, cause, "Check the server, and the user's grants."));
        };
        if table.is_sequence {
            return Ok(None);
        }
        let key = key_of(table).and_then(|key| key.columns.iter().copied().collect::<Option<Vec<_>>>());
        let refuse =
            |why: &str| Err(irreversible(format!("{name} {why}"), name, &mistake.first).with_remedy(name.left_out()));
        let key = match key {
            _ if !table.can_roll_back() => return refuse("has no transactions, so its rows cannot be locked"),
            _ if table.is_versioned => return refuse("is system-versioned; its old rows are in its own history"),
            None => {
                return refuse(
                    "has no key, so nothing tells the mistake's rows from others, or one undo from a second",
                );
            }
            Some(key) => key,
        };
        let has_instants = table.columns.iter().any(|column| matches!(column.kind, Kind::Timestamp { .. }));
        if !self.is_binlog && has_instants && session.target.uri.time_zone.is_none() {
            let cause = format!("{name} has a TIMESTAMP, which a redo log spells in the zone of the TiCDC servers");
            return Err(Error::new(Code::TimeZone, cause, "Name that zone."));
        }
        let has_triggers = !table.triggers.is_empty()
            || !job.resources.wait_for(unseen::with_triggers(session, &[name], 1))?.is_empty();
        let fires = has_triggers && job.overrules(&Guard::Triggers.of(name));
        if fires {
            job.progress.overridden(format!("{}: its triggers fire on the undo's writes", Guard::Triggers.of(name)));
        }
        let children = self.keys.keys.iter().filter(|key| key.parent == *name).map(|key| &key.child);
        let mut references = Vec::new();
        for child in BTreeSet::from_iter(children.chain([name])) {
            references.extend(job.resources.wait_for(references_of(child, session))?);
        }
        let own = |is_own: &dyn Fn(&Reference) -> bool| references.iter().filter(|one| is_own(one)).cloned().collect();
        self.live.push(LiveTable {
            table: Table { name: name.clone(), ..if self.is_binlog { table.verbatim() } else { Table::clone(table) } },
            key,
            parents: own(&|reference| reference.child == *name),
            children: own(&|reference| reference.key.parent == *name),
            needs_events: has_triggers && !fires,
            map: None,
            overwrites: job.overrules(&Guard::Overwrite.of(name)),
        });
        Ok(Some(self.live.len() - 1))
    }

    /// The places of all, with parents before their children as far as there is no cycle.
    pub fn parents_first(&self) -> Vec<usize> {
        let (mut left, mut order) = (Vec::from_iter(0..self.live.len()), Vec::new());
        while !left.is_empty() {
            let waits = |&own: &usize| {
                let mut parents =
                    self.live[own].parents.iter().filter_map(|reference| self.place(&reference.key.parent));
                parents.any(|parent| parent != own && left.contains(&parent))
            };
            let next = left.iter().position(|own| !waits(own)).unwrap_or(0);
            order.push(left.remove(next));
        }
        order
    }
}

async fn references_of(child: &TableName, session: &mut Session) -> Result<Vec<Arc<Reference>>> {
    let shown = session.try_rows(DOING, format!("SHOW CREATE TABLE {}", child.quoted())).await?.map_err(|fault| {
        let next = format!("Grant the user SELECT on {child}, whose foreign key points at a table of the undo.");
        fault.into_error(DOING).with_next_step(next)
    })?;
    let create = shown.first().and_then(|row| row.bytes(1)).unwrap_or_default();
    let (spelling, is_idle) =
        (session.target.spelling, session.target.flavor == Flavor::TiDb && !session.target.runs_cascades);
    let shown = ShownTable::parse(create, &child.schema).filter(|_| !is_idle);
    let keys = shown
        .iter()
        .flat_map(ShownTable::foreign_keys)
        .map(|key| ShownKey { parent: spelling.of(&key.parent), ..key.clone() });
    Ok(keys.map(|key| Arc::new(Reference { child: child.clone(), key })).collect())
}

type Alters<'a> = Vec<(&'a [Clause], &'a LaterDdl)>;

/// The table's name after these DDLs, and the ALTERs that it went through. The error says what has taken its rows away.
fn follow<'a>(logged: &TableName, ddls: &'a [LaterDdl], spelling: Spelling) -> Result<(TableName, Alters<'a>), String> {
    let (mut name, mut alters) = (logged.clone(), Vec::new());
    for ddl in ddls {
        let is_lost = |other: &TableName| {
            spelling.of(other) == name || other.is_schema() && spelling.of(other).schema == name.schema
        };
        let (loses_rows, renames) = match &ddl.statement.action {
            Action::Rename(pairs) => (false, Vec::from_iter(pairs.iter().map(|(from, to)| (from, to)))),
            Action::Alter { table, clauses } => {
                alters.extend((spelling.of(table) == name).then_some((&clauses[..], ddl)));
                let takes_rows = |clause: &Clause| {
                    matches!(
                        clause,
                        Clause::DropPartitions(_) | Clause::TruncatePartitions(_) | Clause::Exchange { .. }
                    )
                };
                let renames = clauses
                    .iter()
                    .filter_map(|clause| if let Clause::RenameTo(to) = clause { Some((table, to)) } else { None });
                (clauses.iter().any(takes_rows), renames.collect())
            }
            Action::DropTables(_) | Action::DropSchema(_) | Action::Truncate(_) => (true, Vec::new()),
            Action::CreateTable { .. } | Action::CreateSchema { .. } => {
                (wording::OR_REPLACE.is_in(&ddl.query.sql), Vec::new())
            }
            _ => continue,
        };
        if loses_rows && ddl.statement.tables().iter().any(is_lost) {
            return Err(format!("rows of {logged} have since been taken away by {}", ddl.describe()));
        }
        for (from, to) in renames {
            if spelling.of(from) == name {
                name = spelling.of(to);
            } else if spelling.of(to) == *logged {
                return Err(format!("another table has since taken the place of {logged}, by {}", ddl.describe()));
            }
        }
    }
    Ok((name, alters))
}
