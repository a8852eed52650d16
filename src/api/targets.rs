//! Builds the answer to `GetTarget`.

use super::answers::{self, BRIEF_LINE, BRIEF_LIST};
use super::{cut, pb};
use crate::recover::{EndPoint, LedgerState, TargetView, Writer};

fn state(state: LedgerState) -> i32 {
    i32::from(match state {
        LedgerState::Empty => pb::LedgerState::Empty,
        LedgerState::Consistent => pb::LedgerState::Consistent,
        LedgerState::Uneven => pb::LedgerState::Uneven,
        LedgerState::Partial => pb::LedgerState::Partial,
        LedgerState::BeingWritten => pb::LedgerState::BeingWritten,
    })
}

/// Without the writers' job ids, which only a daemon can tell.
pub fn answer(view: &TargetView) -> pb::GetTargetResponse {
    let writer = |writer: &Writer| pb::TargetWriter {
        state: state(writer.state),
        holder: writer.holder.clone(),
        job_id: String::new(),
        tables: writer.tables,
        skipped_transactions: writer.skipped_transactions,
        reached: writer.reached.as_ref().map(|reached| match reached {
            EndPoint::Redo(tso) => answers::position(*tso),
            EndPoint::Binlog(point) => answers::point(point),
        }),
    };
    pb::GetTargetResponse {
        state: state(view.state()),
        writers: view.writers.iter().take(BRIEF_LIST).map(writer).collect(),
        seal: view.seal.as_ref().map(|seal| pb::JobSeal {
            sealed_by: seal.by.clone(),
            reason: cut(&seal.reason, BRIEF_LINE),
            seal_time: Some(answers::time(seal.at)),
            unfinished_tables: seal.unfinished_tables,
        }),
    }
}
