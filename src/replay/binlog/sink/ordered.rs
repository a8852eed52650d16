//! Turns the changes that go in order into notes: row events as they are or as SQL, and statements with their sessions.

use std::collections::HashMap;

use super::SinkContext;
use crate::error::{Error, Result};
use crate::ledger::bookmark::EventNumber;
use crate::model::binlog::{Hint, Query, QueryContext, Rows, Transaction, Verb};
use crate::model::{TableName, quote};
use crate::replay::binlog::reading::key_of;
use crate::replay::binlog::statement::{RowStatement, Temporaries};
use crate::replay::binlog::write_mode::{Means, OrderedMode};
use crate::replay::rows::in_order::{InOrder, Note, Payload, Rollback, joined};
use crate::replay::verify::keyed::shown_key;
use crate::target::ROW_SQL_MODE;
use crate::target::applier::statement_length;
use crate::target::binding::Binding;
use crate::target::catalog::Table;
use crate::target::column::Column;
use crate::target::context::{self, SourceThread};
use crate::target::render::{Expect, statement_bytes};
use crate::target::row_changes::{Fit, RowChanges, misfit_probe};
use crate::target::zone::Zone;

/// A probe reads the whole of a table that has no key, so probes thin out as its rows grow.
const SCANS_PER_DOUBLING: u64 = 128;

pub struct OrderedFeed {
    /// `None` for a table whose rows can go only as events.
    pub binding: Option<Binding>,
    /// For a table that is recomputed: how to decode all that it stores.
    pub stored: Option<(Vec<Hint>, Vec<Column>)>,
    pub mode: OrderedMode,
    pub place: usize,
}

/// The session that the last statement was given.
struct LastSession {
    schema: String,
    context: QueryContext,
    thread: Option<SourceThread>,
}

pub struct OrderedSink<'a> {
    shared: &'a SinkContext,
    pub in_order: InOrder,
    pub temporaries: Temporaries,
    pub transaction: Option<Transaction>,
    last_session: Option<LastSession>,
    /// The last that a transaction began with, and the present one's mode.
    last_zone: Option<String>,
    sql_mode: Vec<&'static str>,
    zone: Zone,
    /// How many rows could be probed, by table and zone.
    probed: HashMap<(Option<usize>, String), u64>,
}

impl<'a> OrderedSink<'a> {
    pub fn new(shared: &'a SinkContext) -> Self {
        Self {
            shared,
            in_order: InOrder::new(&shared.replay.job.store),
            temporaries: shared.temporaries.clone(),
            transaction: None,
            last_session: None,
            last_zone: shared.last_zone.clone(),
            sql_mode: Vec::new(),
            zone: Zone::fixed(0),
            probed: HashMap::new(),
        }
    }

    pub fn begin(&mut self, context: &QueryContext) {
        self.last_zone = context::logged_zone(context).cloned().or(self.last_zone.take());
        self.sql_mode.clone_from(&context.sql_mode);
    }

    fn note(&self, event: EventNumber, table: Option<usize>, rollback: Rollback) -> Note {
        Note {
            event,
            table,
            payload: Payload::Sql(None),
            changes: 0,
            rollback,
            holds_commit: !self.temporaries.is_empty(),
        }
    }

    pub fn add_rows(
        &mut self,
        rows: &mut dyn Rows,
        event: EventNumber,
        feed: &OrderedFeed,
        hints: &[Hint],
    ) -> Result<()> {
        let OrderedMode { means, cascades, rollback, rotates, .. } = feed.mode;
        let note = self.note(event, Some(feed.place), rollback);
        let cascades = rows.hides_cascades()
            && (rows.verb() == Verb::Update && cascades.updates || cascades.deletes && rows.may_delete());
        let is_large = statement_length(rows.event().rows.len()) > statement_bytes(self.shared.target.max_packet);
        match (&self.shared.applier, &feed.binding) {
            (Some(applier), _) if means == Means::OnlyEvents || means == Means::Events && !is_large => {
                let mut encoded = Vec::new();
                applier.encode(&rows.event(), cascades, rotates, &mut encoded);
                let event = Note { payload: Payload::RowEvent, changes: rows.count()?, ..note };
                match feed.stored.as_ref().zip(feed.binding.as_ref()) {
                    Some((stored, binding)) => self.push_recomputed(rows, event, &encoded, stored, &binding.table),
                    None => self.in_order.push(event, &encoded),
                }
            }
            (_, Some(binding)) if cascades => {
                self.in_order.push(note, b"SET foreign_key_checks = 1")?;
                self.render(rows, note, binding, feed.mode, hints)?;
                self.in_order.push(note, b"SET foreign_key_checks = 0")
            }
            (_, Some(binding)) => self.render(rows, note, binding, feed.mode, hints),
            (_, None) => Err(Error::internal("rows can go neither as events nor as SQL")),
        }
    }

    /// The log need not have the zone of a row's session, so the likeliest is taken, and each row is checked afterwards.
    fn push_recomputed(
        &mut self,
        rows: &mut dyn Rows,
        event: Note,
        encoded: &[u8],
        (hints, columns): &(Vec<Hint>, Vec<Column>),
        table: &Table,
    ) -> Result<()> {
        let note = Note { payload: Payload::Sql(None), changes: 0, ..event };
        let logged = self.last_zone.as_deref().unwrap_or(context::SOURCES_OWN_ZONE);
        let zone = self.shared.settings.zones.get(logged).map_or(logged, String::as_str);
        let lax_modes =
            self.sql_mode.iter().copied().filter(|mode| !mode.starts_with("STRICT") && *mode != "TRADITIONAL");
        self.in_order.push(
            note,
            format!("SET time_zone = {zone}, sql_mode = '{}'", Vec::from_iter(lax_modes).join(",")).as_bytes(),
        )?;
        self.in_order.push(event, encoded)?;
        self.in_order.push(note, format!("SET time_zone = '+00:00', sql_mode = '{ROW_SQL_MODE}'").as_bytes())?;
        let is_scanned = key_of(table).is_none();
        rows.decode(hints, &mut |old, new| {
            let Some(probe) = misfit_probe(table, columns, [old, new], &self.zone) else { return Ok(()) };
            let seen = self.probed.entry((note.table, zone.to_owned())).or_default();
            *seen += 1;
            if is_scanned && !seen.is_multiple_of((seen.next_power_of_two() / SCANS_PER_DOUBLING).max(1)) {
                let line =
                    format!("the generated columns of {}, which has no key, were checked in some rows", table.name);
                self.shared.replay.job.progress.not_checked(line);
                return Ok(());
            }
            self.in_order.push(Note { payload: Payload::Sql(Some(Expect::Exactly(0))), ..note }, &probe)
        })
    }

    fn render(
        &mut self,
        rows: &mut dyn Rows,
        note: Note,
        binding: &Binding,
        mode: OrderedMode,
        hints: &[Hint],
    ) -> Result<()> {
        let Self { shared, in_order, transaction, zone, .. } = self;
        let renderer = |fit: Fit| RowChanges::new(binding, zone, fit, statement_bytes(shared.target.max_packet));
        let (mut rendered, mut changes) = (renderer(mode.fit), 0);
        rows.decode(hints, &mut |old, new| {
            if !mode.lists_dependents {
                changes += 1;
                return rendered.add(old, new);
            }
            let shown = old.or(new).filter(|_| shared.replay.job.options.show_rows);
            let dependent = [
                transaction.as_ref().map(ToString::to_string).unwrap_or_default(),
                shown.map(|image| shown_key(binding, image.bytes(), zone)).unwrap_or_default(),
            ];
            // An update to the same values finds out whether the old row is there. An insert is its own probe.
            let (mut probe, mut change) = (renderer(Fit::Image), renderer(mode.fit));
            probe.add(old, old)?;
            change.add(old, new)?;
            push_rendered(in_order, note, probe, Some(&dependent))?;
            let own_probe = Some(&dependent).filter(|_| old.is_none() && !binding.table.is_sequence);
            push_rendered(in_order, Note { changes: 1, ..note }, change, own_probe)
        })?;
        push_rendered(in_order, Note { changes, ..note }, rendered, None)
    }

    pub fn add_statement(
        &mut self,
        query: &Query,
        event: EventNumber,
        statement: &RowStatement,
        rollback: Rollback,
    ) -> Result<()> {
        let table = statement.reach.writes.iter().find_map(|name| self.shared.places.get(name)).copied();
        let note = self.note(event, table, rollback);
        if !statement.drops.is_empty() {
            let names = Vec::from_iter(statement.drops.iter().map(TableName::quoted)).join(", ");
            let drop =
                Query { sql: format!("DROP TEMPORARY TABLE IF EXISTS {names}").into_bytes(), ..Query::default() };
            let thread = SourceThread { id: query.thread, ..SourceThread::default() };
            self.push_logged(note, &drop, Some(thread), false)?;
        }
        if statement.only_drops {
            return Ok(());
        }
        // Whether the rollback has undone a change to a temporary table depends on its engine, which the server knows.
        let is_undone_here = statement.reach.is_undone && rollback == Rollback::Possible;
        if is_undone_here {
            self.in_order.push(note, b"SAVEPOINT undone")?;
        }
        let changes = statement.reach.writes.len().min(1) as u64;
        self.push_logged(Note { changes, ..note }, query, statement.thread, statement.is_plain)?;
        if is_undone_here { self.in_order.push(note, b"ROLLBACK TO undone") } else { Ok(()) }
    }

    fn push_logged(&mut self, note: Note, query: &Query, thread: Option<SourceThread>, is_plain: bool) -> Result<()> {
        let is_same = |last: &LastSession| {
            (&last.schema, last.thread) == (&query.schema, thread)
                && context::is_same_session(&last.context, &query.context)
        };
        if !self.last_session.as_ref().is_some_and(is_same) {
            self.set_context(query, thread);
        }
        let [time, consumed] = context::momentary(&query.context);
        self.in_order.push(
            Note { payload: Payload::Statement { is_plain }, ..note },
            &joined([time.as_bytes(), consumed.as_bytes(), query.bare_sql()]),
        )
    }

    fn set_context(&mut self, Query { schema, context, .. }: &Query, thread: Option<SourceThread>) {
        let SinkContext { schemas, settings, target, .. } = self.shared;
        // Where the default schema is absent, the statement cannot have used it.
        let has_schema = schemas.contains(&target.spelling.of(&TableName::of_schema(schema)));
        let switch =
            thread.into_iter().fold(settings.session(context, true), |switch, thread| switch.in_thread(thread));
        let statements = [
            format!("USE {}", quote(if has_schema { schema } else { "information_schema" })),
            format!("SET {}", switch.enter),
            format!("SET {}", switch.leave),
        ];
        self.in_order.set_context(joined(statements.each_ref().map(String::as_bytes)));
        self.last_session = Some(LastSession { schema: schema.clone(), context: context.clone(), thread });
    }
}

/// The first statement counts for the note's changes. With a `dependent` transaction and key, the last one is the probe.
fn push_rendered(
    in_order: &mut InOrder,
    mut note: Note,
    rendered: RowChanges<'_>,
    dependent: Option<&[String; 2]>,
) -> Result<()> {
    let mut statements = rendered.finish().into_iter().peekable();
    while let Some(statement) = statements.next() {
        note.payload = Payload::Sql(Some(statement.expect));
        match dependent.filter(|_| statements.peek().is_none()) {
            Some([transaction, key]) => in_order.push(
                Note { payload: Payload::Probe, ..note },
                &joined([transaction.as_bytes(), key.as_bytes(), &statement.sql]),
            )?,
            None => in_order.push(note, &statement.sql)?,
        }
        note.changes = 0;
        for sql in statement.sequels() {
            in_order.push(note, &sql)?;
        }
    }
    Ok(())
}
