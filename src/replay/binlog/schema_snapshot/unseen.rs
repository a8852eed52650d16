//! Finds the tables that cascade to one which the user cannot see, on a MariaDB that does not show its dictionary.
//!
//! Each gets a key to a stand-in for its unseen children. So its changes go in order and the server runs the cascade,
//! which takes no privilege on the child.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::SchemaSnapshot;
use crate::error::Result;
use crate::model::{Flavor, TableName};
use crate::target::Session;
use crate::target::catalog::Table;
use crate::target::objects::unseen::{delete_probe, sees_all_tables, tables_reached, update_probe};
use crate::target::objects::{Effect, ForeignKey};

const TABLES_PER_PACKET: usize = 100;

#[derive(Default)]
pub struct UnseenChildren {
    /// Only a filter rule with a wildcard selects one.
    pub stand_ins: HashSet<TableName>,
    /// The tables of which the server does not tell what their deletes reach.
    pub unknown_on_delete: BTreeSet<TableName>,
    /// The same for their updates. It tells only a user who may update them.
    pub unknown_on_update: BTreeSet<TableName>,
}

impl SchemaSnapshot {
    pub(super) async fn find_unseen_children(&mut self, session: &mut Session) -> Result<()> {
        let tables = self.names.iter().filter_map(|name| self.catalog.table(name));
        let tables: Vec<Arc<Table>> =
            tables.filter(|table| table.can_roll_back() && !table.is_sequence).cloned().collect();
        let mut keys = Vec::new();
        for tables in tables.chunks(TABLES_PER_PACKET) {
            let probes: Vec<String> =
                tables.iter().flat_map(|table| [delete_probe(table), update_probe(Flavor::MariaDb, table)]).collect();
            if tables_reached(session, &probes).await? == Some(0) {
                continue;
            }
            for table in tables {
                keys.extend(self.unseen_key(table, session).await?);
            }
        }
        for key in keys {
            // The cascade may come back to a visible table, whose parent then looks absent.
            for parent in &self.absent_parents {
                let parent = parent.clone();
                self.keys.add(ForeignKey {
                    parent,
                    on_delete: Effect::Nothing,
                    on_update: Effect::Nothing,
                    ..key.clone()
                });
            }
            self.unseen_children.stand_ins.insert(key.child.clone());
            self.keys.add(key);
        }
        Ok(())
    }

    async fn unseen_key(&mut self, table: &Table, session: &mut Session) -> Result<Option<ForeignKey>> {
        let name = session.target.spelling.of(&table.name);
        let by_deletes = tables_reached(session, &[delete_probe(table)]).await?;
        let by_updates = tables_reached(session, &[update_probe(Flavor::MariaDb, table)]).await?;
        self.unseen_children.unknown_on_delete.extend(by_deletes.is_none().then(|| name.clone()));
        self.unseen_children.unknown_on_update.extend(by_updates.is_none().then(|| name.clone()));
        let unexplained = |reached: Option<u64>, effect: Effect| {
            let keys = self.keys.cascades(&name, [effect].into_iter());
            let known: HashSet<&TableName> =
                keys.iter().map(|key| &key.child).filter(|child| **child != name).collect();
            if reached.is_some_and(|reached| reached > known.len() as u64) { effect } else { Effect::Nothing }
        };
        let on_delete = unexplained(by_deletes, Effect::Deletes);
        let on_update = unexplained(by_updates, Effect::Updates);
        if on_delete == Effect::Nothing && on_update == Effect::Nothing {
            return Ok(None);
        }
        let is_elsewhere = sees_all_tables(session, Some(&table.name.schema)).await?;
        let schema = if is_elsewhere { "(unseen)" } else { &name.schema };
        let child = TableName::new(schema, format!("(unseen child of {name})"));
        Ok(Some(ForeignKey { child, parent: name, on_delete, on_update }))
    }
}
