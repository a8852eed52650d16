//! What is to be run for changes that are not folded, in the order of the log, stored in blocks.

use std::sync::Arc;

use super::store::{Block, Blocks, Store};
use crate::error::Result;
use crate::ledger::bookmark::EventNumber;
use crate::target::render::Expect;

/// What a note's second last word holds in place of a row count.
const ANYTHING: u64 = u64::MAX;
const UNCHECKED: u64 = u64::MAX - 1;
const PROBE: u64 = u64::MAX - 2;
const ROW_EVENT: u64 = u64::MAX - 3;
const CONTEXT: u64 = u64::MAX - 4;
const PLAIN_STATEMENT: u64 = u64::MAX - 5;
const OTHER_STATEMENT: u64 = u64::MAX - 6;
const WORDS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Note {
    /// All notes of one event commit together.
    pub event: EventNumber,
    /// A place in the list of tables that are written in order.
    pub table: Option<usize>,
    pub payload: Payload,
    /// The log changes that it completes.
    pub changes: u64,
    pub rollback: Rollback,
    /// A temporary table exists after it, which a run that resumed from here would lack.
    pub holds_commit: bool,
}

/// What the bytes that go with a note are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    /// A statement of ours. `None` where neither the row count nor a warning tells anything.
    Sql(Option<Expect>),
    /// The `joined` parts of a `Dependent`, and a statement that affects one row unless its change is that.
    Probe,
    /// As the `Applier` encodes it.
    RowEvent,
    /// The session of the logged statements that follow, `joined`: statements that choose its schema, that enter it and
    /// that leave it.
    Context,
    /// A logged statement's time, the values that it uses up, and its text, `joined`. A plain one can stand in a compound
    /// statement.
    Statement { is_plain: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rollback {
    Possible,
    /// It writes a table that cannot roll back, or it commits.
    Impossible,
    /// The same, but nothing else reads its table, so it may wait for the next commit.
    ImpossibleAndIndependent,
}

/// A change that may depend on a skipped transaction.
pub struct Dependent {
    pub transaction: String,
    /// Empty unless the operator has asked to see rows.
    pub key: String,
}

/// Only the last part may hold a zero byte.
pub fn joined(parts: [&[u8]; 3]) -> Vec<u8> {
    parts.join(&0)
}

/// Takes apart what is `joined`.
pub fn parts(joined: &[u8]) -> [&[u8]; 3] {
    let mut parts = joined.splitn(3, |&byte| byte == 0);
    [(); 3].map(|()| parts.next().unwrap_or_default())
}

pub struct InOrder {
    store: Store,
    /// Each under its last event.
    blocks: Blocks,
    block: Vec<u8>,
    last: EventNumber,
    /// The last `Payload::Context`, and whether the open block has it. A resumed run may begin at any block.
    context: Vec<u8>,
    has_context: bool,
    pub changes: u64,
    pub has_row_events: bool,
    pub can_roll_back: bool,
}

impl InOrder {
    pub fn new(store: &Store) -> Self {
        Self {
            store: store.clone(),
            blocks: Blocks::default(),
            block: Vec::new(),
            last: (0, 0),
            context: Vec::new(),
            has_context: false,
            changes: 0,
            has_row_events: false,
            can_roll_back: true,
        }
    }

    /// For the statements that are pushed from now on.
    pub fn set_context(&mut self, context: Vec<u8>) {
        (self.context, self.has_context) = (context, false);
    }

    pub fn push(&mut self, note: Note, bytes: &[u8]) -> Result<()> {
        if self.store.overflows(&self.block, 2 * WORDS * 8 + self.context.len() + bytes.len()) {
            self.flush()?;
        }
        if matches!(note.payload, Payload::Statement { .. }) && !std::mem::replace(&mut self.has_context, true) {
            write(Note { payload: Payload::Context, changes: 0, ..note }, &self.context, &mut self.block);
        }
        write(note, bytes, &mut self.block);
        self.last = note.event;
        self.changes += note.changes;
        self.has_row_events |= note.payload == Payload::RowEvent;
        self.can_roll_back &= note.rollback == Rollback::Possible;
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        self.has_context = false;
        if !self.block.is_empty() {
            self.blocks.push(Block { key: key(self.last), blob: Arc::new(self.store.put(&mut self.block)?) })?;
        }
        Ok(())
    }

    pub fn last(&self) -> EventNumber {
        self.last
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// The blocks that hold anything after this event.
    pub fn after(&self, event: EventNumber) -> Result<impl Iterator<Item = Result<Block>>> {
        let first = self.blocks.partition_point(|last| last <= key(event))?;
        Ok((first..self.blocks.len()).map(|index| self.blocks.get(index)))
    }
}

fn key(event: EventNumber) -> u128 {
    u128::from(event.0) << 64 | u128::from(event.1)
}

fn write(note: Note, bytes: &[u8], block: &mut Vec<u8>) {
    let payload = match note.payload {
        Payload::Sql(None) => UNCHECKED,
        Payload::Sql(Some(Expect::Exactly(rows))) => rows,
        Payload::Sql(Some(_)) => ANYTHING,
        Payload::Probe => PROBE,
        Payload::RowEvent => ROW_EVENT,
        Payload::Context => CONTEXT,
        Payload::Statement { is_plain: true } => PLAIN_STATEMENT,
        Payload::Statement { is_plain: false } => OTHER_STATEMENT,
    };
    let table = note.table.map_or(0, |table| table as u64 + 1);
    let traits = table << 3 | (note.rollback as u64) << 1 | u64::from(note.holds_commit);
    for word in [note.event.0, note.event.1, traits, note.changes, payload, bytes.len() as u64] {
        block.extend_from_slice(&word.to_le_bytes());
    }
    block.extend_from_slice(bytes);
}

/// Takes the next note off a block's bytes.
pub fn read<'a>(bytes: &mut &'a [u8]) -> Option<(Note, &'a [u8])> {
    let (words, _) = bytes.split_off(..WORDS * 8)?.as_chunks::<8>();
    let [transaction, event, traits, changes, payload, length] =
        std::array::from_fn(|at| u64::from_le_bytes(words[at]));
    let payload = match payload {
        UNCHECKED => Payload::Sql(None),
        ANYTHING => Payload::Sql(Some(Expect::Anything)),
        PROBE => Payload::Probe,
        ROW_EVENT => Payload::RowEvent,
        CONTEXT => Payload::Context,
        PLAIN_STATEMENT | OTHER_STATEMENT => Payload::Statement { is_plain: payload == PLAIN_STATEMENT },
        rows => Payload::Sql(Some(Expect::Exactly(rows))),
    };
    let note = Note {
        event: (transaction, event),
        table: (traits as usize >> 3).checked_sub(1),
        payload,
        changes,
        rollback: [Rollback::Possible, Rollback::Impossible, Rollback::ImpossibleAndIndependent]
            [traits as usize >> 1 & 3],
        holds_commit: traits & 1 == 1,
    };
    Some((note, bytes.split_off(..length as usize)?))
}
