//! What the target is like at the point that the replay has reached.
//!
//! All of it is read once. After a DDL only the tables that it names are read again, so time is linear in DDLs.

mod keys;
mod source;
mod triggers;
mod unseen;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

pub use keys::ForeignKeys;
use source::SourceSettings;
pub use source::ZoneFault;
pub use triggers::{TablesWithTriggers, Triggers};
use unseen::UnseenChildren;

use super::steps::{BinlogStep, Object};
use crate::error::Result;
use crate::model::binlog::Binlog;
use crate::model::{Flavor, TableName};
use crate::replay::ddl_step::Treatment;
use crate::replay::preflight::triggers::renames;
use crate::sql::Action;
use crate::target::Session;
use crate::target::applier::Applier;
use crate::target::catalog::Catalog;
use crate::target::context::Settings;
use crate::target::objects::{self, AllKeys};

#[derive(Default)]
pub struct SchemaSnapshot {
    /// Every table that the range names.
    pub names: BTreeSet<TableName>,
    pub catalog: Catalog,
    pub keys: ForeignKeys,
    /// Tables that keys refer to and the target lacks, or does not show.
    pub absent_parents: BTreeSet<TableName>,
    pub unseen_children: UnseenChildren,
    pub child_with_idle_key: Option<TableName>,
    /// Whether or not they are suspended.
    pub triggers: Triggers,
    /// Tables that may have triggers which the user cannot see. They are looked for only if there is an applier.
    unseen_triggers: HashSet<TableName>,
    pub applier: Option<Arc<Applier>>,
    /// Without one, how to get it.
    pub applier_advice: String,
    pub settings: Arc<Settings>,
    pub source: SourceSettings,
}

impl SchemaSnapshot {
    /// `keys` are the target's, if they have been read already.
    pub async fn read(
        names: BTreeSet<TableName>,
        triggers: HashMap<TableName, TableName>,
        keys: Option<AllKeys>,
        binlog: &dyn Binlog,
        session: &mut Session,
    ) -> Result<Self> {
        let source = binlog.flavor();
        if source == Flavor::MariaDb && session.target.flavor == source {
            // A row that the source stored is stored, whether or not its session had this on.
            session.adopt("setting up a session", "check_constraint_checks = 0".to_owned()).await?;
        }
        let applier = Applier::probe(&binlog.format_description(), source, session).await?;
        let mut snapshot = Self {
            catalog: Catalog::load_with_all_schemas(session, &names).await?.verbatim(),
            child_with_idle_key: objects::child_with_idle_key(session, &names).await?,
            names,
            keys: ForeignKeys::default(),
            absent_parents: BTreeSet::new(),
            unseen_children: UnseenChildren::default(),
            triggers: Triggers::new(triggers),
            unseen_triggers: HashSet::new(),
            applier_advice: applier.as_ref().err().cloned().unwrap_or_default(),
            applier: applier.ok().map(Arc::new),
            settings: Arc::new(Settings::read(session, source).await?),
            source: SourceSettings::default(),
        };
        match keys {
            Some(keys) => snapshot.take_keys(keys, session).await?,
            None => snapshot.read_all_keys(session).await?,
        }
        if snapshot.applier.is_some() {
            let tables = snapshot.names.iter().filter_map(|name| snapshot.catalog.table(name));
            let tables: Vec<&TableName> = tables.filter(|table| !table.is_view).map(|table| &table.name).collect();
            let found = objects::unseen::with_triggers(session, &tables, usize::MAX).await?;
            snapshot.unseen_triggers = found.into_iter().map(|name| session.target.spelling.of(name)).collect();
        }
        Ok(snapshot)
    }

    pub fn may_have_triggers(&self, name: &TableName) -> bool {
        self.triggers.tables().contains(name) || self.unseen_triggers.contains(name)
    }

    pub fn tables_with_triggers(&self) -> TablesWithTriggers<'_> {
        self.triggers.tables()
    }

    /// Whether triggers have to be in place for the step, and read again after it.
    pub fn concerns_triggers(&self, step: &BinlogStep) -> bool {
        let has_triggers = |name: &TableName| match step.action() {
            // A trigger that is put back takes its schema's present collation.
            Some(Action::DropSchema(_) | Action::AlterSchema(_)) => {
                self.triggers.tables_in(&name.schema).next().is_some()
            }
            _ => self.triggers.tables().contains(name),
        };
        step.treatment == Treatment::Replace
            || matches!(step.object, Object::Trigger { .. })
            || step.names.iter().any(has_triggers)
    }

    /// Reads again what a step may have changed. No trigger is suspended if it concerns triggers.
    pub async fn follow(&mut self, step: &BinlogStep, session: &mut Session) -> Result<()> {
        if step.treatment == Treatment::Replace {
            // The operator's statement may do anything.
            self.catalog = Catalog::load_with_all_schemas(session, &self.names).await?.verbatim();
            self.triggers = Triggers::new(objects::triggers(session).await?);
            return self.read_all_keys(session).await;
        }
        let spelling = session.target.spelling;
        let mut names: BTreeSet<TableName> = step.names.iter().cloned().collect();
        match &step.object {
            Object::Trigger { name, .. } => names.extend(self.triggers.get(&spelling.of(name)).cloned()),
            Object::Tables(_) => {}
            _ => return Ok(()),
        }
        if names.is_empty() {
            return Ok(());
        }
        if let Some(Action::DropSchema(_)) = step.action() {
            for schema in step.names.iter().map(|name| name.schema.as_str()) {
                names.extend(self.triggers.tables_in(schema).chain(self.keys.tables_in(schema)).cloned());
            }
        }
        for (from, to) in step.action().into_iter().flat_map(renames) {
            if self.unseen_triggers.remove(&spelling.of(from)) {
                self.unseen_triggers.insert(spelling.of(to));
            }
        }
        let newer = Catalog::load(session, &names).await?;
        if self.concerns_triggers(step) {
            for name in &names {
                self.triggers.remove_all_of(name);
                for trigger in newer.table(name).into_iter().flat_map(|table| &table.triggers) {
                    self.triggers.insert(spelling.of(&TableName::new(&name.schema, trigger)), name.clone());
                }
            }
        }
        self.catalog.update(&names, newer.verbatim());
        match step.action() {
            None | Some(Action::Truncate(_)) => Ok(()),
            Some(action) => self.follow_keys(action, names, session).await,
        }
    }

    async fn read_all_keys(&mut self, session: &mut Session) -> Result<()> {
        self.take_keys(objects::all_keys(session).await?, session).await
    }

    async fn take_keys(&mut self, AllKeys { keys, is_complete }: AllKeys, session: &mut Session) -> Result<()> {
        self.keys = ForeignKeys::default();
        for key in keys {
            self.keys.add(key);
        }
        self.absent_parents.clear();
        self.note_absent(self.keys.parents().cloned().collect(), session).await?;
        self.unseen_children = UnseenChildren::default();
        if is_complete { Ok(()) } else { self.find_unseen_children(session).await }
    }

    /// `names` are those that the DDL changed, and the catalogue has read again.
    async fn follow_keys(&mut self, action: &Action, names: BTreeSet<TableName>, session: &mut Session) -> Result<()> {
        let spelling = session.target.spelling;
        for (from, to) in renames(action) {
            self.keys.rename_parent(&spelling.of(from), &spelling.of(to));
        }
        let mut parents = names.clone();
        for name in names.iter().filter(|name| !name.is_schema()) {
            let keys = match self.catalog.table(name) {
                Some(table) => objects::keys_of(session, &table.name).await?,
                None => Vec::new(),
            };
            parents.extend(keys.iter().map(|key| &key.parent).filter(|parent| !self.keys.is_parent(parent)).cloned());
            self.keys.replace(name, keys);
        }
        self.note_absent(parents, session).await
    }

    /// Finds out for each of these tables whether it is an absent parent.
    async fn note_absent(&mut self, mut names: BTreeSet<TableName>, session: &mut Session) -> Result<()> {
        for name in &names {
            self.absent_parents.remove(name);
        }
        names
            .retain(|name| self.keys.is_parent(name) && self.keys.of_child(name).is_empty() && !self.catalog.has(name));
        if !names.is_empty() {
            let found = Catalog::load(session, &names).await?;
            self.absent_parents.extend(names.into_iter().filter(|name| !found.has(name)));
        }
        Ok(())
    }
}
