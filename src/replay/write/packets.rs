//! Packs changes in order into as few packets and statements as the target takes, and keeps track of its session.
//!
//! Row events join in one `BINLOG`. Logged statements share the settings that they have in common. On MariaDB they also
//! join in compound statements, which spares the server a reply to each: that is half of what a short one costs.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::replay::rows::in_order::{Dependent, Note, Payload, parts};
use crate::target::applier::{Applier, EventBatch, statement_length};
use crate::target::render::Expect;

/// Few enough that the server answers well within any timeout.
const STATEMENTS_PER_PACKET: usize = 1000;
/// The server parses a compound statement whole, at several kilobytes a statement.
const STATEMENTS_PER_COMPOUND: usize = 200;

/// A user variable that counts the statements which changed another number of rows than they had to.
pub const MISSES: &str = "@redoubt_misses";

#[derive(Clone, Copy)]
pub struct PacketRules<'a> {
    pub applier: Option<&'a Applier>,
    pub most_bytes: usize,
    pub most_changes: u64,
    pub has_compounds: bool,
    /// Each statement goes alone, so that its error and its warnings can be told.
    pub is_careful: bool,
    /// The server keeps `MISSES`.
    pub counts_misses: bool,
}

#[derive(Default)]
pub struct Packet {
    pub sql: Vec<u8>,
    /// One for each reply that is to come.
    pub replies: Vec<Reply>,
    pub changes: u64,
    statements: usize,
}

#[derive(Default)]
pub struct Reply {
    /// `None` for a statement that serves several notes, or none.
    pub note: Option<Note>,
    pub dependent: Option<Dependent>,
}

/// What the session is in after the statements so far.
enum SessionState {
    /// The settings for our own statements.
    Usual,
    Events,
    /// A `Payload::Context`.
    Logged(Arc<[u8]>),
}

pub struct PacketWriter<'a> {
    rules: PacketRules<'a>,
    pub finished: VecDeque<Packet>,
    open: Packet,
    session: SessionState,
    /// The assignment that last set the session's time.
    time: Vec<u8>,
    /// How many statements the open compound statement has.
    compounded: usize,
    events: EventBatch,
    /// The note of `events`, if it is the only one.
    event_note: Option<Note>,
}

impl Packet {
    fn begin_statement(&mut self, reply: Reply) {
        // A logged statement may end in a comment.
        self.sql.extend_from_slice(if self.replies.is_empty() { b"" } else { b"\n;" });
        self.replies.push(reply);
    }
}

impl<'a> PacketWriter<'a> {
    pub fn new(rules: PacketRules<'a>) -> Self {
        Self {
            rules,
            finished: VecDeque::new(),
            open: Packet::default(),
            session: SessionState::Usual,
            time: Vec::new(),
            compounded: 0,
            events: EventBatch::default(),
            event_note: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.finished.is_empty() && self.open.replies.is_empty() && self.events.is_empty()
    }

    /// `context` is the last `Payload::Context` before the note.
    pub fn add(&mut self, note: Note, bytes: &[u8], context: &Arc<[u8]>) {
        match note.payload {
            Payload::Context => {}
            Payload::RowEvent => self.add_event(note, bytes),
            Payload::Statement { is_plain } => self.add_logged(note, bytes, is_plain, context),
            Payload::Probe => {
                let [transaction, key, sql] = parts(bytes);
                let [transaction, key] = [transaction, key].map(|text| String::from_utf8_lossy(text).into_owned());
                self.leave();
                self.push(Reply { note: Some(note), dependent: Some(Dependent { transaction, key }) }, sql);
            }
            Payload::Sql(expect) => {
                self.leave();
                self.push(Reply { note: Some(note), dependent: None }, bytes);
                if let (true, Some(Expect::Exactly(rows))) = (self.rules.counts_misses, expect) {
                    self.add_own(&format!("SET {MISSES} = {MISSES} + (ROW_COUNT() != {rows})"));
                }
            }
        }
        self.open.changes += note.changes;
        if self.rules.is_careful || self.open.changes >= self.rules.most_changes {
            self.end_packet();
        }
    }

    /// A statement that stands for no change.
    pub fn add_own(&mut self, sql: &str) {
        self.leave();
        self.push(Reply::default(), sql.as_bytes());
    }

    /// Puts statements that stand for no change ahead of all, in the first packet.
    pub fn prepend(&mut self, statements: &[String]) {
        let first = self.finished.front_mut().unwrap_or(&mut self.open);
        let head = statements.join(";") + if first.replies.is_empty() { "" } else { ";" };
        first.sql.splice(..0, head.into_bytes());
        first.replies.splice(..0, statements.iter().map(|_| Reply::default()));
    }

    /// Puts the session back as it was, and finishes the last packet.
    pub fn finish(&mut self) {
        self.leave();
        self.end_packet();
    }

    fn add_event(&mut self, note: Note, encoded: &[u8]) {
        let Some(applier) = self.rules.applier else { return };
        if !matches!(self.session, SessionState::Events) {
            self.leave();
            self.session = SessionState::Events;
        }
        if self.open.sql.len() + statement_length(self.events.len() + encoded.len()) > self.rules.most_bytes {
            self.end_packet();
        }
        self.event_note = self.events.is_empty().then_some(note);
        if !self.events.add(encoded, applier) {
            self.end_packet();
            self.add_event(note, encoded);
        }
    }

    fn add_logged(&mut self, note: Note, bytes: &[u8], is_plain: bool, context: &Arc<[u8]>) {
        let reply = |payload| Reply { note: Some(Note { payload, ..note }), dependent: None };
        if !matches!(&self.session, SessionState::Logged(entered) if Arc::ptr_eq(entered, context)) {
            self.leave();
            let [schema, enter, _] = parts(context);
            self.push(reply(Payload::Sql(None)), schema);
            self.push(reply(Payload::Context), enter);
            self.session = SessionState::Logged(context.clone());
            self.time.clear();
        }
        let [time, consumed, sql] = parts(bytes);
        let assignments: Vec<&[u8]> = [if self.time == time { &[] } else { time }, consumed]
            .into_iter()
            .filter(|list| !list.is_empty())
            .collect();
        let setting = (!assignments.is_empty()).then(|| [b"SET ", &assignments.join(&b',')[..]].concat());
        time.clone_into(&mut self.time);
        if !is_plain || !self.rules.has_compounds || self.rules.is_careful {
            setting.iter().for_each(|setting| self.push(reply(Payload::Sql(None)), setting));
            return self.push(reply(note.payload), sql);
        }
        self.make_room(bytes.len());
        if self.compounded == 0 {
            self.open.begin_statement(Reply::default());
            self.open.sql.extend_from_slice(b"BEGIN NOT ATOMIC ");
        }
        for statement in setting.as_deref().into_iter().chain([sql]) {
            self.open.sql.extend_from_slice(statement);
            self.open.sql.extend_from_slice(b"\n;");
        }
        self.open.statements += 1;
        self.compounded += 1;
        if self.compounded == STATEMENTS_PER_COMPOUND {
            self.end_compound();
        }
    }

    fn leave(&mut self) {
        match (std::mem::replace(&mut self.session, SessionState::Usual), self.rules.applier) {
            (SessionState::Logged(context), _) => self.push(Reply::default(), parts(&context)[2]),
            (SessionState::Events, Some(applier)) => {
                self.push(Reply::default(), format!("SET {}", applier.leave()).as_bytes())
            }
            _ => {}
        }
    }

    fn push(&mut self, reply: Reply, sql: &[u8]) {
        self.end_compound();
        if self.rules.is_careful || !self.events.is_empty() {
            self.end_packet();
        }
        self.make_room(sql.len());
        self.open.begin_statement(reply);
        self.open.sql.extend_from_slice(sql);
        self.open.statements += 1;
    }

    fn make_room(&mut self, bytes: usize) {
        if self.open.statements >= STATEMENTS_PER_PACKET || self.open.sql.len() + bytes > self.rules.most_bytes {
            self.end_packet();
        }
    }

    fn end_compound(&mut self) {
        if std::mem::take(&mut self.compounded) > 0 {
            self.open.sql.extend_from_slice(b"END");
        }
    }

    fn end_packet(&mut self) {
        self.end_compound();
        if !self.events.is_empty() {
            self.open.begin_statement(Reply { note: self.event_note, dependent: None });
            self.events.write_statement(&mut self.open.sql);
        }
        if !self.open.replies.is_empty() {
            self.finished.push_back(std::mem::take(&mut self.open));
        }
    }
}
