//! Turns the logged DDLs into steps: each statement once, in commit order, with the tables whose history it cuts.
//!
//! Planning does no I/O. A DDL that cannot be understood is a problem, never a warning.

mod schemas;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use schemas::Schemas;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::known::Known;
use super::renames::{self, Pair};
use crate::error::{Code, Error, Remedy, Result};
use crate::filter::{Filter, Verdict};
use crate::ledger::once::{MarkKey, Subject};
use crate::model::{Ddl, FilledColumn, Range, TableName, Tso};
use crate::redact;
use crate::replay::ddl_step::{DESCRIBED_SQL_BYTES, DdlStep, SHOWN_SQL_BYTES, Treatment, with_ddl_remedies};
use crate::replay::rows::cuts::{self, Cut, Cuts};
use crate::sql::{self, Action, Clause, Statement};
use crate::target::Spelling;

/// The kinds of DDL job that TiCDC logs.
const KNOWN_KINDS: &[u64] = &[
    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 32, 33, 37, 38, 41, 42,
    47, 60, 61, 64, 65, 67, 71, 72, 230, 231,
];
const EXCHANGE: u64 = 42;
/// As a step's part, it stands for everything at that commit ts.
pub const WHOLE: u64 = 0;

#[derive(Clone, Debug)]
pub struct RedoStep {
    pub commit: Tso,
    /// Tells apart the steps of one commit ts, whichever writer logged them.
    pub part: u64,
    /// The parts of the logged steps that this one stands in for.
    pub stands_for: Vec<u64>,
    pub treatment: Treatment,
    pub statement: Statement,
    /// The default schema to run it in.
    pub schema: String,
    /// The tables and schemas whose rows must be written before it runs.
    pub names: Vec<TableName>,
    /// As logged, redacted and cut short.
    pub shown: String,
    /// A rename whose pairs were logged without their order.
    pub unordered: bool,
    pub blocked_ids: Option<Vec<i64>>,
    pub other_ids: Vec<i64>,
    pub filled_columns: Vec<FilledColumn>,
    /// It stands for a DDL on a schema of which other tables stay.
    pub is_narrowed: bool,
    is_exchange: bool,
}

impl RedoStep {
    /// See [`Cut::lets_pass`].
    pub fn lets_some_pass(&self) -> bool {
        self.is_exchange && self.blocked_ids.is_some()
    }

    /// Whether the source's tables of its schema end here.
    fn ends_schema(&self) -> bool {
        match self.statement.action {
            Action::AlterSchema(_) => self.is_narrowed,
            ref action => matches!(action, Action::DropSchema(_)),
        }
    }

    pub fn ask(&self, why: &str) -> Error {
        let next = "Look at the tables on the target and say which it is. Saying that it has run also says that the \
                    target has all earlier changes of those tables.";
        self.question(why, next)
    }

    pub fn clauses(&self) -> &[Clause] {
        match &self.statement.action {
            Action::Alter { clauses, .. } => clauses,
            _ => &[],
        }
    }
}

impl DdlStep for RedoStep {
    fn key(&self) -> MarkKey {
        MarkKey { number: self.commit, part: self.part }
    }

    fn treatment(&self) -> &Treatment {
        &self.treatment
    }

    fn subject(&self) -> Subject<'_> {
        Subject::new(&self.names, &self.statement.action)
    }

    /// "the DDL at TS on TABLES (SQL)"
    fn describe(&self) -> String {
        let names = self.names.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        format!("the DDL at {} on {names} ({})", self.commit, redact::sql(self.shown.as_bytes(), DESCRIBED_SQL_BYTES))
    }

    fn in_doubt(&self) -> Error {
        self.ask("its connection was lost, and the target does not show how it ended")
    }
}

pub struct PlanInputs<'a> {
    pub stop: Tso,
    pub filter: &'a Filter,
    pub skip: &'a [Tso],
    pub replace: &'a BTreeMap<Tso, String>,
    pub spelling: Spelling,
    /// What the target has, or had when an earlier run began.
    pub known: Known,
    /// Cut a table's history only where its rows change, so that all that is still on the target can be read back.
    pub for_verification: bool,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub range: Range,
    pub steps: Vec<RedoStep>,
    /// How many of the steps lie at or before the stop point.
    pub due: usize,
    pub stop: Tso,
    pub spelling: Spelling,
    pub problems: Vec<Error>,
    /// Planning again with `Known::ids` may solve one of the problems.
    pub needs_ids: bool,
    cuts: HashMap<TableName, Vec<usize>>,
}

impl Plan {
    /// `ddls` are in commit order.
    pub fn new(ddls: &[Ddl], range: Range, mut inputs: PlanInputs<'_>) -> Self {
        let mut plan = Self { range, stop: inputs.stop, spelling: inputs.spelling, ..Self::default() };
        let mut schemas = Schemas::new(ddls, &inputs);
        for records in ddls.chunk_by(|a, b| a.commit == b.commit) {
            let commit = records[0].commit;
            let mut problems = Vec::new();
            let mut steps = logged_steps(records, &inputs, &mut problems, &mut plan.needs_ids);
            if let Some(sql) = inputs.replace.get(&commit) {
                steps = replacement(&steps, sql, &inputs);
            } else if inputs.skip.contains(&commit) {
                steps.iter_mut().for_each(|step| step.treatment = Treatment::Skip);
            } else {
                steps = steps.into_iter().flat_map(|step| schemas.narrow(step, &inputs)).collect();
                if commit <= inputs.stop {
                    plan.problems.extend(problems.into_iter().map(|problem| with_ddl_remedies(problem, commit)));
                }
            }
            for step in &steps {
                schemas.follow(step, &inputs);
                inputs.known.follow(&step.statement);
            }
            plan.steps.extend(steps);
        }
        let named =
            inputs.skip.iter().map(|ts| ("skip_ddls", ts)).chain(inputs.replace.keys().map(|ts| ("replace_ddls", ts)));
        for (field, ts) in named.filter(|(_, ts)| !plan.steps.iter().any(|step| step.commit == **ts)) {
            let error = Error::invalid(field, format_args!("the log's range holds no DDL at {ts}"));
            plan.problems
                .push(error.with_next_step("Look up the DDL's commit ts in the log.").with_remedy(Remedy::inspect()));
        }
        plan.due = plan.steps.partition_point(|step| step.commit <= inputs.stop);
        let mut dropped_columns = HashSet::new();
        for (at, step) in plan.steps.iter().enumerate() {
            if !inputs.for_verification || at >= plan.due || !keeps_rows(step, &mut dropped_columns) {
                let cut = |name: &&TableName| !name.is_schema() || step.ends_schema();
                step.names.iter().filter(cut).for_each(|name| plan.cuts.entry(name.clone()).or_default().push(at));
            }
        }
        plan
    }

    /// The steps that cut a table's history, in order.
    pub fn barriers(&self, name: &TableName) -> Vec<usize> {
        cuts::barriers(&self.cuts, name)
    }

    /// A table's history goes on through the due renames that `looks_through` accepts.
    pub fn cuts(&self, looks_through: impl Fn(usize) -> bool) -> Cuts {
        let cut = |(at, step): (usize, &RedoStep)| Cut {
            commit: step.commit.0,
            holds_only: step.blocked_ids.clone().filter(|_| step.lets_some_pass()),
            renamed: if at < self.due && looks_through(at) { self.new_names(step) } else { Vec::new() },
        };
        let Self { due, stop, spelling, .. } = *self;
        Cuts {
            steps: self.steps.iter().enumerate().map(cut).collect(),
            due,
            stop,
            spelling,
            by_name: self.cuts.clone(),
        }
    }

    /// Each table that the step renames, with its last name.
    fn new_names(&self, step: &RedoStep) -> Vec<Pair> {
        let (Action::Rename(pairs), Treatment::Run, false) = (&step.statement.action, &step.treatment, step.unordered)
        else {
            return Vec::new();
        };
        let mut renamed: Vec<Pair> = Vec::new();
        for (from, to) in pairs.iter().map(|(from, to)| (self.spelling.of(from), self.spelling.of(to))) {
            match renamed.iter_mut().find(|(_, last)| *last == from) {
                Some((_, last)) => *last = to,
                None => renamed.push((from, to)),
            }
        }
        renamed
    }

    pub fn due_steps(&self) -> &[RedoStep] {
        &self.steps[..self.due]
    }
}

fn opaque(sql: &[u8], table: &TableName) -> Statement {
    Statement { sql: sql.to_vec(), action: Action::Alter { table: table.clone(), clauses: vec![Clause::Other] } }
}

fn unsupported(record: &Ddl, why: impl std::fmt::Display) -> Error {
    let shown = redact::sql(&record.sql, DESCRIBED_SQL_BYTES);
    let cause = format!("the DDL at {} ({shown}) cannot be replayed: {why}", record.commit);
    Error::new(Code::LogUnsupported, cause, "Say what to do with it.")
}

fn parse(record: &Ddl) -> Result<Vec<Statement>, Error> {
    if !KNOWN_KINDS.contains(&record.kind) {
        return Err(unsupported(record, format_args!("its type {} is unknown to this release", record.kind)));
    }
    sql::parse(&record.sql, &record.name.schema).map_err(|why| unsupported(record, why))
}

/// The steps of one commit ts. Its records may be repeats, the tables of a batch create, or the pairs of a rename.
fn logged_steps(
    records: &[Ddl],
    inputs: &PlanInputs<'_>,
    problems: &mut Vec<Error>,
    needs_ids: &mut bool,
) -> Vec<RedoStep> {
    let mut steps: Vec<RedoStep> = Vec::new();
    let mut renaming: Vec<(&Ddl, Vec<Pair>, Statement)> = Vec::new();
    for record in records {
        let statements = match parse(record) {
            Ok(statements) => {
                statements.into_iter().map(|typed| inputs.known.respell(typed, record)).collect::<Vec<_>>()
            }
            Err(problem) => {
                let mut step = step(record, opaque(&record.sql, &record.name), inputs);
                if !record.name.is_schema() && !inputs.filter.selects(&record.name) {
                    (step.treatment, step.names) = (Treatment::Filter("its table is not selected".to_owned()), vec![]);
                } else if !problems.contains(&problem) {
                    problems.push(problem);
                }
                steps.push(step);
                continue;
            }
        };
        let pairs = |statement: &Statement| match &statement.action {
            Action::Rename(pairs) => Some(pairs.clone()),
            _ => None,
        };
        if let Some(pairs) = statements.iter().map(pairs).collect::<Option<Vec<_>>>() {
            renaming.extend(statements.into_iter().next().map(|first| (record, pairs.concat(), first)));
            continue;
        }
        let mut occurrences: HashMap<u64, u64> = HashMap::new();
        for statement in statements {
            let mut step = judged(step(record, statement, inputs), record, inputs, problems);
            let earlier = occurrences.entry(step.part).or_default();
            (step.part, *earlier) = (step.part + *earlier, *earlier + 1);
            steps.push(step);
        }
    }
    if let Some((record, ..)) = renaming.first() {
        let (record, merged) = (*record, renames::merge(renaming, &inputs.known));
        *needs_ids |= merged.needs_ids;
        problems.extend(merged.doubt.map(|why| unsupported(record, why)));
        let step = RedoStep { unordered: merged.unordered, ..step(record, merged.statement, inputs) };
        steps.push(judged(step, record, inputs, problems));
    }
    let mut seen = HashSet::new();
    steps.retain(|step| seen.insert(step.part));
    steps
}

fn step(record: &Ddl, statement: Statement, inputs: &PlanInputs<'_>) -> RedoStep {
    let names = spelled(statement.tables(), inputs);
    RedoStep {
        commit: record.commit,
        part: part(&names),
        stands_for: Vec::new(),
        treatment: Treatment::Run,
        shown: redact::sql(&statement.sql, SHOWN_SQL_BYTES),
        statement,
        schema: record.name.schema.clone(),
        names,
        unordered: false,
        blocked_ids: record.blocked_ids.clone(),
        other_ids: record.other_ids.clone(),
        filled_columns: record.filled_columns.clone(),
        is_narrowed: false,
        is_exchange: record.kind == EXCHANGE,
    }
}

/// Small enough to add a statement's number to, and never `WHOLE`.
fn part(names: &[TableName]) -> u64 {
    let hash = names.iter().fold(0, |seed, name| xxh3_64_with_seed(name.quoted().as_bytes(), seed));
    (hash >> 2) + 1
}

fn spelled(names: impl IntoIterator<Item = TableName>, inputs: &PlanInputs<'_>) -> Vec<TableName> {
    let names = names.into_iter().filter(|name| !name.schema.is_empty()).map(|name| inputs.spelling.of(&name));
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

fn judged(mut step: RedoStep, record: &Ddl, inputs: &PlanInputs<'_>, problems: &mut Vec<Error>) -> RedoStep {
    match inputs.filter.judge_ddl(record.kind as u8, record.start, &step.statement) {
        Verdict::Keep => {}
        Verdict::KeepPairs(pairs) => {
            return RedoStep { unordered: step.unordered, ..self::step(record, renames::statement(pairs), inputs) };
        }
        Verdict::KeepOnly(statement) => return self::step(record, statement, inputs),
        Verdict::Drop(reason) => {
            step.treatment = Treatment::Filter(reason);
            let selected = step.statement.tables().into_iter().filter(|name| inputs.filter.selects(name));
            step.names = spelled(selected, inputs);
        }
        Verdict::Refuse(error) => problems.push(error.at(format_args!("the DDL at {}", record.commit))),
    }
    step
}

/// The operator's statements, each waiting for every table that they or the logged ones touch.
fn replacement(logged: &[RedoStep], sql: &str, inputs: &PlanInputs<'_>) -> Vec<RedoStep> {
    let Some(first) = logged.first() else { return Vec::new() };
    let parsed = sql::parse(sql.as_bytes(), &first.schema).ok();
    let own_names = parsed.iter().flatten().flat_map(Statement::tables);
    let names = spelled(logged.iter().flat_map(|step| step.names.clone()).chain(own_names), inputs);
    let unparsed =
        || vec![opaque(sql.trim().trim_end_matches(';').as_bytes(), &names.first().cloned().unwrap_or_default())];
    let statements = parsed.unwrap_or_else(unparsed);
    let last = statements.len() - 1;
    let steps = statements.into_iter().enumerate().map(|(at, statement)| RedoStep {
        // By its text, so that an amended statement does not inherit the mark of the one that stood in its place.
        part: if at == last { WHOLE } else { xxh3_64_with_seed(&statement.sql, at as u64) | 1 },
        stands_for: logged.iter().map(|step| step.part).collect(),
        treatment: Treatment::Replace,
        statement,
        names: names.clone(),
        unordered: false,
        is_exchange: false,
        ..first.clone()
    });
    steps.collect()
}

/// Whether every row is still under its name and key after the step, with the same values in the columns that remain.
pub(super) fn keeps_rows(step: &RedoStep, dropped_columns: &mut HashSet<(Vec<TableName>, String)>) -> bool {
    let column = |name: &str| (step.names.clone(), name.to_lowercase());
    let changes_rows = step.clauses().iter().filter(|clause| match clause {
        Clause::DropColumn(name) => {
            dropped_columns.insert(column(name));
            false
        }
        Clause::AddColumn { name, .. } => dropped_columns.contains(&column(name)),
        Clause::AddIndex { .. }
        | Clause::DropIndex(_)
        | Clause::RenameIndex { .. }
        | Clause::AddForeignKey { .. }
        | Clause::DropForeignKey(_)
        | Clause::AddPartitions(_)
        | Clause::ReorganizePartitions { .. }
        | Clause::Repeatable => false,
        _ => true,
    });
    changes_rows.count() == 0 && matches!(step.statement.action, Action::Alter { .. })
}
