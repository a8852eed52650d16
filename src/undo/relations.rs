//! Finds the repairs that other rows stand in the way of: by a unique value, as a missing parent, or as children.
//!
//! When an undo is executed the server refuses the first two itself, but it would cascade to children. A preview has to foresee
//! all three, and so remembers what it would have done so far.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use super::batch::signature;
use super::pair::Repair;
use super::statements::{RowRepair, Speller};
use super::tables::{LiveTable, Tables};
use crate::model::{Cell, TableName};
use crate::sql::ShownKey;
use crate::target::read::plain;
use crate::target::{Connection, Fault};

/// Stands for all columns of a row that is removed.
const WHOLE_ROW: usize = usize::MAX;

/// What a preview would have done so far, by hashes.
pub struct Forecast {
    /// A table, a row's key, and a column that no longer has its present value.
    vacated: HashSet<u64>,
    /// A table, and the values that some row now has in columns that others refer to.
    offered: HashSet<u64>,
    room: usize,
}

/// The values of deleted parents whose keys other rows have taken. Their children must not return to those rows.
#[derive(Default)]
pub struct Usurped(HashSet<u64>);

impl Usurped {
    pub fn note(&mut self, speller: Speller<'_>, parent: &[Cell<'_>]) {
        let referenced =
            speller.live.children.iter().filter_map(|reference| speller.live.places(&reference.key.parent_columns));
        self.0.extend(referenced.map(|places| hash_values(&speller.live.table.name, speller, &places, parent)));
    }

    pub fn has_parent_of(&self, speller: Speller<'_>, row: &RowRepair<'_>) -> bool {
        let is_usurped = |key: &ShownKey| {
            let places = speller.live.places(&key.columns).filter(|places| puts(row.repair, places));
            places.is_some_and(|places| self.0.contains(&hash_values(&key.parent, speller, &places, row.before())))
        };
        !self.0.is_empty() && speller.live.parents.iter().any(|reference| is_usurped(&reference.key))
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Of a table's name and an image's values at `places`.
fn hash_values(table: &TableName, speller: Speller<'_>, places: &[usize], image: &[Cell<'_>]) -> u64 {
    let values = places.iter().map(|&at| plain(&speller.live.table.columns[at].value(image[at], speller.zone)));
    hash((table, Vec::from_iter(values)))
}

/// One question about one repair.
struct Probe<'a> {
    row: usize,
    table: &'a TableName,
    columns: Vec<String>,
    /// Where the values are in the repair's table, and the image that has them.
    values: (Vec<usize>, Vec<Cell<'a>>),
    /// A row has to be there. Otherwise none may be.
    is_parent: bool,
    obstacle: String,
}

impl Forecast {
    pub fn new(bytes: u64) -> Self {
        Self { vacated: HashSet::new(), offered: HashSet::new(), room: bytes as usize / 32 }
    }

    /// From then on it foresees nothing.
    pub fn is_full(&self) -> bool {
        self.vacated.len() + self.offered.len() >= self.room
    }

    pub fn note(&mut self, speller: Speller<'_>, tables: &Tables, row: RowRepair<'_>) {
        let (live, name) = (speller.live, &speller.live.table.name);
        let is_watched = |&at: &usize| {
            let column = &live.table.columns[at].name;
            live.table.unique_indexes().any(|index| index.columns.contains(&Some(at)))
                || live.parents.iter().any(|own| own.key.columns.contains(column))
        };
        let has_rivals = live.table.unique_indexes().count() > 1 || !live.parents.is_empty();
        let vacated = match row.repair {
            _ if self.is_full() => return,
            Repair::Remove if has_rivals => vec![WHOLE_ROW],
            Repair::PutBack(columns) => columns.iter().copied().filter(is_watched).collect(),
            _ => Vec::new(),
        };
        for at in vacated {
            self.vacated.insert(hash((name, signature(speller, row.found_as), at)));
        }
        for reference in live.children.iter().filter(|reference| tables.place(&reference.child).is_some()) {
            if let Some(places) = live.places(&reference.key.parent_columns).filter(|places| puts(row.repair, places)) {
                self.offered.insert(hash_values(name, speller, &places, row.before()));
            }
        }
    }
}

/// Whether the repair writes any of these columns.
fn puts(repair: &Repair, places: &[usize]) -> bool {
    match repair {
        Repair::Remove => false,
        Repair::Reinsert => true,
        Repair::PutBack(columns) => places.iter().any(|place| columns.contains(place)),
    }
}

fn probes<'a>(live: &'a LiveTable, row: usize, own: &RowRepair<'a>, foresees: bool) -> Vec<Probe<'a>> {
    let mut probes = Vec::new();
    let mut ask =
        |table, columns: &[String], places: Option<Vec<usize>>, image: &[Cell<'a>], is_parent, obstacle: String| {
            let places =
                places.filter(|places| places.iter().all(|&at| !matches!(image[at], Cell::Null | Cell::Unknown)));
            probes.extend(places.map(|places| Probe {
                row,
                table,
                columns: columns.to_vec(),
                values: (places, image.to_vec()),
                is_parent,
                obstacle,
            }));
        };
    for reference in &live.children {
        let (key, places) = (&reference.key, live.places(&reference.key.parent_columns));
        let strands = |places: &Vec<usize>| match own.repair {
            Repair::PutBack(_) => puts(own.repair, places) && key.on_update != Some("CASCADE"),
            repair => *repair == Repair::Remove,
        };
        if places.as_ref().is_some_and(strands) {
            ask(
                &reference.child,
                &key.columns,
                places,
                own.found_as,
                false,
                format!("rows of {} refer to it", reference.child),
            );
        }
    }
    if !foresees || *own.repair == Repair::Remove {
        return probes;
    }
    let repaired = |at: usize| if puts(own.repair, &[at]) { own.before()[at] } else { own.found_as[at] };
    let repaired = Vec::from_iter((0..live.table.columns.len()).map(repaired));
    for index in live.table.unique_indexes() {
        let Some(places) = index.columns.iter().copied().collect::<Option<Vec<_>>>() else { continue };
        let is_known_free = places == live.key
            && *own.repair == Repair::Reinsert
            && places.iter().all(|&at| live.table.columns[at].compares_bytes());
        if puts(own.repair, &places) && !is_known_free {
            let columns = Vec::from_iter(places.iter().map(|&at| live.table.columns[at].name.clone()));
            ask(&live.table.name, &columns, Some(places), &repaired, false, TAKEN.to_owned());
        }
    }
    for reference in &live.parents {
        let (key, places) = (&reference.key, live.places(&reference.key.columns));
        let is_own_parent = key.parent == live.table.name
            && places.iter().flatten().map(|&at| repaired[at]).eq(live
                .places(&key.parent_columns)
                .iter()
                .flatten()
                .map(|&at| repaired[at]));
        ask(
            &key.parent,
            &key.parent_columns,
            places.filter(|places| puts(own.repair, places) && !is_own_parent),
            &repaired,
            true,
            ORPHANED.to_owned(),
        );
    }
    probes
}

pub const TAKEN: &str = "another row has taken one of its unique values";
pub const ORPHANED: &str = "its parent is gone";

/// For each repair, what is in its way. Without a `forecast`, only children are looked for.
pub async fn obstacles(
    speller: Speller<'_>,
    tables: &Tables,
    repairs: &[RowRepair<'_>],
    forecast: Option<&Forecast>,
    connection: &mut Connection,
) -> Result<Vec<Option<String>>, Fault> {
    let mut found = vec![None; repairs.len()];
    if forecast.is_some_and(Forecast::is_full) {
        return Ok(found);
    }
    let all = Vec::from_iter(
        repairs.iter().enumerate().flat_map(|(at, own)| probes(speller.live, at, own, forecast.is_some())),
    );
    let other =
        |probe: &Probe<'_>| tables.place(probe.table).map(|place| Speller { live: &tables.live[place], ..speller });
    let mut is_met = vec![false; all.len()];
    for (number, some) in all.chunks(256).enumerate() {
        let mut sql = Vec::new();
        for (at, probe) in some.iter().enumerate() {
            // A new child locks its parent only in the index that it refers to.
            if forecast.is_none() && probe.values.0 != speller.live.key {
                let own = Vec::from_iter(probe.values.0.iter().map(|&at| speller.live.table.columns[at].name.clone()));
                sql.extend(format!("SELECT NULL FROM {} WHERE TRUE", speller.live.table.name.quoted()).bytes());
                speller.write_matches(&own, &probe.values.0, &probe.values.1, &mut sql);
                sql.extend(b" FOR UPDATE;");
            }
            let key = other(probe)
                .into_iter()
                .flat_map(|other| other.live.key.iter().map(|&at| other.live.table.columns[at].select_expression()));
            let key = String::from_iter(key.map(|expression| format!(", {expression}")));
            sql.extend(format!("SELECT {}{key} FROM {} WHERE TRUE", 256 * number + at, probe.table.quoted()).bytes());
            speller.write_matches(&probe.columns, &probe.values.0, &probe.values.1, &mut sql);
            // One may be the row itself. In a preview, any may be as good as gone.
            sql.extend_from_slice(if forecast.is_some() && other(probe).is_some() { b";" } else { b" LIMIT 2;" });
        }
        let meet = |row: crate::target::Row| {
            let Some((at, probe)) = row.number(0).and_then(|at| Some((at as usize, all.get(at as usize)?))) else {
                return;
            };
            let Some(other) = other(probe) else { return is_met[at] = true };
            let key = super::batch::found_signature(other, |part, _| row.bytes(1 + part));
            let is_itself = !probe.is_parent
                && *probe.table == speller.live.table.name
                && key == signature(speller, repairs[probe.row].found_as);
            let mut columns = other.live.places(&probe.columns).into_iter().flatten().chain([WHOLE_ROW]);
            let is_vacated =
                forecast.is_some_and(|known| columns.any(|at| known.vacated.contains(&hash((probe.table, &key, at)))));
            is_met[at] |= !is_itself && !is_vacated;
        };
        connection.each_row(&sql[..sql.len() - 1], meet).await?;
    }
    for (probe, is_met) in all.into_iter().zip(is_met) {
        let is_offered = |known: &Forecast| {
            known.offered.contains(&hash_values(probe.table, speller, &probe.values.0, &probe.values.1))
        };
        if if probe.is_parent { !is_met && !forecast.is_some_and(is_offered) } else { is_met } {
            found[probe.row].get_or_insert(probe.obstacle);
        }
    }
    Ok(found)
}
