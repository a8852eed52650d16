//! Refuses the DDLs that another kind of server would take, and then do something else with than the source did.

use std::collections::{HashMap, HashSet};

use crate::error::{Code, Error, Result};
use crate::model::{Flavor, TableName};
use crate::replay::binlog::schema_snapshot::SchemaSnapshot;
use crate::replay::binlog::steps::{BinlogStep, Object};
use crate::replay::ddl_step::{DdlStep, Treatment};
use crate::replay::evidence::wording;
use crate::replay::job::Findings;
use crate::replay::preflight::triggers::renames;
use crate::sql::{Action, Clause};
use crate::target::{Session, tidb};

/// `steps` are those that will run.
pub async fn check(
    source: Flavor,
    steps: &[&BinlogStep],
    snapshot: &SchemaSnapshot,
    session: &mut Session,
    findings: &mut Findings<'_>,
) -> Result<()> {
    let target = session.target.flavor;
    if target == source {
        return Ok(());
    }
    findings.job.progress.not_checked(
        "what the target works out itself, being another kind of server: generated columns, values that an ALTER TABLE \
         converts, and the digits of decimals in JSON"
            .to_owned(),
    );
    let mut tables = TiDbTables::default();
    for step in steps {
        let mut why = of_mariadb(&step.query.sql).filter(|_| source == Flavor::MariaDb).map(str::to_owned);
        if target == Flavor::TiDb {
            why = why.or(tables.follow(step, snapshot, session).await?).or(on_tidb(step).map(str::to_owned));
        }
        if let Some(why) = why.filter(|_| step.treatment == Treatment::Run) {
            let cause = format!("{} cannot be replayed on this kind of server: {why}", step.describe());
            findings.refuse(step.with_remedies(Error::new(Code::LogUnsupported, cause, "Say what to do with it.")));
        }
    }
    Ok(())
}

fn of_mariadb(sql: &[u8]) -> Option<&'static str> {
    Some(match () {
        _ if wording::MARIADB_COMMENT.is_in(sql) => "only MariaDB runs its /*M! comment",
        _ if wording::REFERENCES.count(sql) > wording::FOREIGN_KEY.count(sql) => {
            "only MariaDB makes a foreign key of a column's REFERENCES"
        }
        _ if wording::JSON_COLUMN.is_in(sql) => "MariaDB's JSON is LONGTEXT, and its rows are logged so",
        _ if wording::CREATES_SEQUENCE.is_in(sql) => "MariaDB logs a sequence as a table",
        _ => return None,
    })
}

fn on_tidb(step: &BinlogStep) -> Option<&'static str> {
    let (sql, settings) = (&step.query.sql, &step.query.context.settings);
    let has_old_timestamps =
        settings.iter().any(|(name, value)| *name == "explicit_defaults_for_timestamp" && value == "0");
    Some(match step.object {
        Object::Trigger { table: Some(_), .. } | Object::Program { .. } => "TiDB has no triggers, routines or events",
        _ if wording::REFERENCES.is_in(sql)
            && wording::ENGINE.is_in(sql)
            && !wording::TRANSACTIONAL_ENGINE.is_in(sql) =>
        {
            "TiDB would run a foreign key that the source's engine ignores"
        }
        _ if has_old_timestamps
            && matches!(step.action(), Some(Action::Alter { .. }))
            && wording::TIMESTAMP.is_in(sql) =>
        {
            "TiDB cannot turn explicit_defaults_for_timestamp off"
        }
        _ => return None,
    })
}

/// What TiDB does not keep apart, followed through the DDLs. Keys are in lower case.
#[derive(Default)]
struct TiDbTables {
    /// Each name as it was first seen.
    spellings: HashMap<TableName, TableName>,
    /// Those whose partitions the log has defined, and of them those by range or list.
    repartitioned: HashSet<TableName>,
    by_value: HashSet<TableName>,
}

impl TiDbTables {
    /// Takes the step, and returns why it might meet other rows than on the source.
    async fn follow(
        &mut self,
        step: &BinlogStep,
        snapshot: &SchemaSnapshot,
        session: &mut Session,
    ) -> Result<Option<String>> {
        let (Some(action), mut why) = (step.action(), None) else { return Ok(None) };
        for name in step.object.names().into_iter().filter(|name| !name.is_schema()) {
            let present = snapshot.catalog.table(&name).map_or(&name, |table| &table.name);
            let known = self.spellings.entry(name.to_lowercase()).or_insert_with(|| present.clone());
            if *known != name {
                why = Some(format!("TiDB takes {name} for {known}, and the source may not have"));
            }
        }
        if let Action::CreateTable { name: table, .. } | Action::Alter { table, .. } = action {
            let name = table.to_lowercase();
            if matches!(action, Action::CreateTable { .. }) || wording::PARTITION_BY.is_in(&step.query.sql) {
                self.define(name.clone(), wording::PARTITION_BY_VALUE.is_in(&step.query.sql));
            }
            let moves_rows =
                |clause: &Clause| matches!(clause, Clause::TruncatePartitions(_) | Clause::Exchange { .. });
            if matches!(action, Action::Alter { clauses, .. } if clauses.iter().any(moves_rows))
                && !self.is_by_value(&name, session).await?
            {
                why = Some("under KEY or HASH, TiDB may put rows into other partitions".to_owned());
            }
        }
        for (from, to) in renames(action) {
            let is_by_value = self.is_by_value(&from.to_lowercase(), session).await?;
            self.define(to.to_lowercase(), is_by_value);
        }
        Ok(why)
    }

    fn define(&mut self, name: TableName, is_by_value: bool) {
        self.by_value.remove(&name);
        self.by_value.extend(is_by_value.then(|| name.clone()));
        self.repartitioned.insert(name);
    }

    async fn is_by_value(&self, name: &TableName, session: &mut Session) -> Result<bool> {
        if self.repartitioned.contains(name) {
            return Ok(self.by_value.contains(name));
        }
        let sql = format!("SELECT PARTITION_METHOD FROM information_schema.PARTITIONS WHERE {}", tidb::is_table(name));
        let row = session.row("reading the target's partitions", sql).await?;
        Ok(["RANGE", "LIST"].iter().any(|method| row.text(0).starts_with(method)))
    }
}
