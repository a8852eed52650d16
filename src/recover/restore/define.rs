//! The part of a backup that a restore loads, and the statements that create it on the target.
//!
//! The target had none of these when the restore began. So "it exists already" only means that an earlier run got there.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::failed;
use super::plan::Continuation;
use crate::backup::catalogue::Catalogue;
use crate::backup::manifest::{Manifest, Nature, Program, Table};
use crate::backup::script::{self, TABLE_SETTINGS};
use crate::binlog::Prefix;
use crate::error::{Remedy, Result};
use crate::ledger::fence::Slot;
use crate::ledger::once;
use crate::ledger::restore::{self, Record};
use crate::model::binlog::Query;
use crate::model::report::BackupSummary;
use crate::model::{TableName, quote};
use crate::replay::job::Job;
use crate::replay::progress::Progress;
use crate::sql::ShownTable;
use crate::target::{Connection, Fault, Spelling};

/// Below this, building the indexes apart costs more than it saves.
const FEWEST_ROWS_TO_SORT: u64 = 10_000;
/// A table, a routine, a trigger, an account, an event or a tablespace exists.
const EXISTS: [u16; 6] = [1050, 1304, 1359, 1396, 1537, 1813];
/// A schema, a column, a table, a routine or what a view uses is not there.
const ABSENT: [u16; 5] = [1049, 1054, 1146, 1305, 1356];
const UNSAFE_FUNCTION: u16 = 1418;
const NO_SUCH_DEFINER: u16 = 1449;

pub struct Selected {
    pub catalogue: Catalogue,
    pub manifest: Manifest,
    /// Each one's place in the manifest, and its name on the target.
    pub schemas: Vec<(usize, String)>,
    pub tables: Vec<Placed>,
    programs: Vec<usize>,
    prefix: Arc<Prefix>,
    spelling: Spelling,
}

/// A table as it goes onto the target.
pub struct Placed {
    /// Its place in the manifest.
    pub number: usize,
    pub name: TableName,
    pub create: Vec<u8>,
    /// Its definition without the indexes and foreign keys, if those come after the rows.
    pub bare: Option<Vec<u8>>,
}

pub fn without_accounts() -> Remedy {
    Remedy::new("To restore no accounts", "skip-accounts", None, serde_json::json!({ "skip_accounts": true }))
}

impl Selected {
    pub fn new(
        catalogue: Catalogue,
        manifest: Manifest,
        continuation: &Continuation,
        job: &Job,
        spelling: Spelling,
    ) -> Self {
        let (definitions, Continuation { survey, prefix, .. }) = (&manifest.definitions, continuation);
        let placed = |name: &TableName| spelling.of(&prefix.name(name));
        let is_needed = |name: &TableName| survey.needed.contains(&placed(name));
        let is_drawn_from = |sequence: &Table| {
            let names = |table: &Table| {
                is_needed(&table.name)
                    && memchr::memmem::find(&table.create.0, sequence.name.quoted().as_bytes()).is_some()
            };
            sequence.nature == Nature::Sequence && prefix.text().is_empty() && definitions.tables.iter().any(names)
        };
        let shown = Vec::from_iter(
            definitions.tables.iter().map(|table| ShownTable::parse(&table.create.0, &table.name.schema)),
        );
        let primary_key = |name: &TableName| {
            shown[definitions.tables.binary_search_by(|table| table.name.cmp(name)).ok()?].as_ref()?.primary_key()
        };
        let keys = shown.iter().flatten().flat_map(ShownTable::foreign_keys);
        let by_other_index: HashSet<&TableName> =
            keys.filter(|key| primary_key(&key.parent) != Some(&key.parent_columns)).map(|key| &key.parent).collect();
        let mut tables = Vec::new();
        for (number, table) in
            definitions.tables.iter().enumerate().filter(|(_, table)| is_needed(&table.name) || is_drawn_from(table))
        {
            let mut create = prefix
                .query(&Query { sql: table.create.0.clone(), schema: table.name.schema.clone(), ..Query::default() })
                .sql;
            // A copy goes on drawing from the live sequence.
            let sequences =
                definitions.tables.iter().filter(|other| other.nature == Nature::Sequence && !prefix.text().is_empty());
            for sequence in sequences.filter(|_| table.nature != Nature::Sequence) {
                let copy = prefix.name(&sequence.name).quoted();
                while let Some(at) = memchr::memmem::find(&create, copy.as_bytes()) {
                    create.splice(at..at + copy.len(), sequence.name.quoted().bytes());
                }
            }
            let can_wait = table.nature == Nature::Transactional
                && !table.is_versioned
                && table.rows() >= FEWEST_ROWS_TO_SORT
                && !by_other_index.contains(&table.name);
            let bare = ShownTable::parse(&create, "-").filter(|_| can_wait).and_then(|shown| shown.bare());
            tables.push(Placed { number, name: prefix.name(&table.name), create, bare });
        }

        let is_selected = |program: &Program| match (&*program.kind, &program.table) {
            (_, Some(table)) => is_needed(table),
            ("VIEW", _) => is_needed(&program.name) || program.is_broken && job.filter.selects(&placed(&program.name)),
            ("EVENT", _) if !prefix.text().is_empty() => false,
            _ => {
                job.filter.selects_by_default(&placed(&program.name).schema)
                    || survey.routines.contains(&placed(&program.name).to_lowercase())
            }
        };
        let programs =
            Vec::from_iter((0..definitions.programs.len()).filter(|&at| is_selected(&definitions.programs[at])));
        let inhabitants = tables
            .iter()
            .map(|table| spelling.of(&table.name))
            .chain(programs.iter().map(|&at| placed(&definitions.programs[at].name)));
        let inhabited: HashSet<String> =
            inhabitants.chain(survey.touched.iter().cloned()).map(|name| name.schema).collect();
        let schemas =
            definitions.schemas.iter().map(|schema| placed(&TableName::of_schema(&schema.name)).schema).enumerate();
        let schemas =
            schemas.filter(|(_, name)| inhabited.contains(name) || job.filter.selects_by_default(name)).collect();
        Self { schemas, tables, programs, prefix: prefix.clone(), spelling, catalogue, manifest }
    }

    pub fn table(&self, placed: &Placed) -> &Table {
        &self.manifest.definitions.tables[placed.number]
    }

    pub fn programs(&self) -> impl Iterator<Item = &Program> {
        self.programs.iter().map(|&at| &self.manifest.definitions.programs[at])
    }

    pub fn has_events(&self) -> bool {
        self.programs().any(|program| program.kind == "EVENT")
    }

    /// Of the tables and views on the target.
    pub fn names(&self) -> BTreeSet<TableName> {
        let views = self.programs().filter(|program| program.kind == "VIEW").map(|view| self.prefix.name(&view.name));
        views.chain(self.tables.iter().map(|table| table.name.clone())).map(|name| self.spelling.of(&name)).collect()
    }

    /// Of the routines, triggers and events.
    pub fn program_names(&self) -> BTreeSet<TableName> {
        let programs = self.programs().filter(|program| program.kind != "VIEW");
        programs.map(|program| self.prefix.name(&program.name)).collect()
    }

    pub fn report(&self, progress: &Progress) {
        let chunks = || self.tables.iter().flat_map(|table| &self.table(table).chunks);
        let (rows, bytes) = (chunks().map(|chunk| chunk.rows).sum(), chunks().map(|chunk| chunk.file.bytes).sum());
        let summary = BackupSummary { tables: self.tables.len() as u64, rows, bytes, ..self.manifest.summary() };
        progress.edit(|report| report.backup = Some(summary));
    }

    /// `present` is what the target has. A table that cannot roll back is made anew, since it may hold half a chunk.
    pub async fn create_tables(&self, present: &BTreeSet<TableName>, job: &Job, slot: &mut Slot) -> Result<()> {
        let is_kept = |placed: &Placed| {
            self.table(placed).nature == Nature::Transactional && present.contains(&self.spelling.of(&placed.name))
        };
        let loaded: HashSet<usize> = restore::loaded(&mut slot.fence.target.session(), &job.log)
            .await?
            .into_iter()
            .map(|(table, _)| table)
            .collect();
        for placed in self.tables.iter().filter(|placed| !is_kept(placed) && loaded.contains(&placed.number)) {
            once::record(slot, &restore::forget_loaded(&job.log, Some(placed.number))).await?;
        }
        let connection = prepared(slot).await?;
        for (at, name) in &self.schemas {
            let created = connection.execute(self.manifest.definitions.schemas[*at].create(name)).await;
            created.map_err(|fault| failed(fault, format_args!("creating the schema {name}")))?;
        }
        let mut missing = Vec::from_iter(self.tables.iter().filter(|placed| !is_kept(placed)));
        missing.sort_by_key(|placed| script::creation_rank(self.table(placed)));
        for placed in missing {
            let table = self.table(placed);
            let creating = async {
                if let Some(sql) = table.create_tablespace() {
                    unless_there(connection, sql.as_bytes()).await?;
                }
                if present.contains(&self.spelling.of(&placed.name)) {
                    connection.execute(format!("DROP TABLE {}", placed.name.quoted())).await?;
                }
                connection.execute(format!("USE {}", quote(&placed.name.schema))).await?;
                connection.execute_without_timeout(placed.bare.as_ref().unwrap_or(&placed.create)).await?;
                match table.set_value(&placed.name) {
                    Some(sql) => connection.execute(sql).await.map(drop),
                    None => Ok(()),
                }
            };
            creating.await.map_err(|fault| failed(fault, format_args!("creating {}", placed.name)))?;
        }
        Ok(())
    }

    /// Accounts come first, since programs belong to them. Grants come both before, since a view needs its definer's, and
    /// after, since some name programs.
    pub async fn create_programs(&self, record: &mut Record, job: &Job, slot: &mut Slot) -> Result<()> {
        let (definitions, connection) = (&self.manifest.definitions, prepared(slot).await?);
        let accounts = definitions
            .accounts
            .iter()
            .filter(|account| job.options.accounts && !record.kept_accounts.contains(&account.identity()));
        let accounts = Vec::from_iter(accounts);
        let of_accounts = |fault, name: &str| {
            failed(fault, format_args!("restoring the account {name}")).with_remedy(without_accounts())
        };
        if job.options.accounts {
            drop_accounts(&record.accounts, connection)
                .await
                .map_err(|fault| failed(fault, "dropping the accounts of an earlier try"))?;
        } else if !job.options.is_filtered() {
            job.progress.skipped(format!("the backup's {} accounts", definitions.accounts.len()));
        }
        for account in accounts.iter().filter(|account| !account.create.0.is_empty()) {
            connection.execute(&account.create.0).await.map_err(|fault| of_accounts(fault, &account.quoted()))?;
        }
        let grants = Vec::from_iter(
            accounts.iter().flat_map(|account| account.grants.iter().map(move |grant| (account, grant))),
        );
        for (_, grant) in &grants {
            // Its turn comes again.
            connection.execute(&grant.0).await.map(drop).or_else(|fault| match fault.is_transient() {
                true => Err(failed(fault, "restoring the grants")),
                false => Ok(()),
            })?;
        }
        for program in self.programs() {
            let name = self.prefix.name(&program.name);
            match self.create_program(program, job, connection).await {
                _ if program.is_broken => {
                    job.progress.skipped(format!("the view {name}, which was broken on the source"))
                }
                Err(fault)
                    if program.kind == "VIEW"
                        && job.options.is_filtered()
                        && fault.code().is_some_and(|code| ABSENT.contains(&code) || code == NO_SUCH_DEFINER) =>
                {
                    job.progress.skipped(format!("the view {name}, which uses what the filter leaves out"));
                    record.left_out.insert(self.spelling.of(&name));
                }
                created => created.map_err(|fault| {
                    failed(fault, format_args!("creating the {} {name}", program.kind.to_lowercase()))
                })?,
            }
        }
        slot.close().await;
        let connection = prepared(slot).await?;
        for (account, grant) in grants {
            match connection.execute(&grant.0).await {
                // A grant outlives its table.
                Err(fault) if fault.code().is_some_and(|code| ABSENT.contains(&code)) => {
                    job.progress.skipped(format!("a grant to {} on something that is gone: {fault}", account.quoted()));
                }
                granted => granted.map(drop).map_err(|fault| of_accounts(fault, &account.quoted()))?,
            }
        }
        Ok(())
    }

    async fn create_program(&self, program: &Program, job: &Job, connection: &mut Connection) -> Result<(), Fault> {
        if program.is_broken {
            return Ok(());
        }
        let Query { sql, schema, .. } = self.prefix.query(&program.as_query());
        let changes = program.schema_changes(&self.manifest.definitions, &schema);
        if let Some([before, _]) = &changes {
            connection.execute(before).await?;
        }
        connection.execute(program.settings(&schema, self.manifest.taken)).await?;
        match unless_there(connection, &sql).await {
            Err(fault) if fault.code() == Some(UNSAFE_FUNCTION) => {
                connection.execute("SET sql_log_bin = 0").await.map_err(|_| fault)?;
                unless_there(connection, &sql).await?;
                connection.execute("SET sql_log_bin = 1").await?;
                job.progress.warn(format!("the function {} is not in the target's binlog, which takes it only with log_bin_trust_function_creators", program.name));
            }
            created => created?,
        }
        let after = changes.map_or_else(|| "SET NAMES utf8mb4".to_owned(), |[_, after]| after);
        connection.execute(format!("{after}; SET timestamp = DEFAULT, time_zone = '+00:00'")).await.map(drop)
    }
}

/// The slot's connection, set to take definitions and rows as a backup has them.
pub async fn prepared(slot: &mut Slot) -> Result<&mut Connection> {
    let preparing = async {
        let connection = slot.connection().await?;
        for setting in TABLE_SETTINGS {
            match connection.execute(format!("SET SESSION {setting}")).await {
                Err(fault) if fault.is_transient() || fault.code().is_none() => return Err(fault),
                _ => {}
            }
        }
        Ok(connection)
    };
    preparing.await.map_err(|fault| failed(fault, "connecting to the target"))
}

async fn unless_there(connection: &mut Connection, sql: &[u8]) -> Result<(), Fault> {
    match connection.execute(sql).await {
        Err(fault) if fault.code().is_some_and(|code| EXISTS.contains(&code)) => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// An earlier restore, whose tables have been dropped since, has left its accounts as they were at its own stop point.
pub async fn drop_accounts(named: &BTreeSet<(String, String)>, connection: &mut Connection) -> Result<(), Fault> {
    for account in crate::backup::source::accounts(connection).await? {
        if named.contains(&account.identity()) && !account.create.0.is_empty() {
            let kind = if account.host.is_some() { "USER" } else { "ROLE" };
            connection.execute(format!("DROP {kind} {}", account.quoted())).await?;
        }
    }
    Ok(())
}
