//! What the owner of a run records for the other replicas that write in it. All of it goes through a slot, so an owner
//! that was taken over can change nothing.

use std::ops::Range;

use crate::error::Result;
use crate::ledger::Watermark;
use crate::ledger::claim::{self, set_watermark};
use crate::ledger::fence::{Slot, sabotaged};
use crate::ledger::holders::evict;
use crate::ledger::once::record;
use crate::model::TableName;

pub async fn admit(owner: &mut Slot, slots: Range<u32>) -> Result<()> {
    let rows: Vec<String> = slots.map(|slot| format!("({},{slot},0,0)", owner.fence.id)).collect();
    record(owner, &format!("INSERT IGNORE INTO redoubt.fence VALUES {}", rows.join(","))).await
}

/// After this nothing can commit through these slots.
pub async fn dismiss(owner: &mut Slot, slots: Range<u32>) -> Result<()> {
    let run = owner.fence.id;
    let dismissing = owner.transact(|connection| {
        let slots = Vec::from_iter(slots.clone());
        Box::pin(async move {
            if !sabotaged("fence") {
                evict(connection, run, &slots, false).await?;
            }
            let slots = slots.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
            let delete = format!("DELETE FROM redoubt.fence WHERE run = {run} AND slot IN ({slots})");
            connection.execute(delete).await.map(drop)
        })
    });
    dismissing.await
}

pub async fn watermark(owner: &mut Slot, name: &TableName) -> Result<Watermark> {
    let reading = owner.transact(|connection| {
        let name = name.clone();
        Box::pin(async move { claim::watermark(connection, &name).await })
    });
    reading.await
}

/// A table that is written in key ranges has no batch that could record its watermark. This leaves it alone once the
/// table has gone on to another list.
pub async fn raise_watermarks(owner: &mut Slot, watermarks: &[(TableName, Watermark)]) -> Result<()> {
    let raise = |(name, to): &(TableName, Watermark)| {
        format!("{} AND epoch_ts = {} AND digest = {}", set_watermark(name, *to), to.epoch, to.digest)
    };
    record(owner, &Vec::from_iter(watermarks.iter().map(raise)).join("; ")).await
}
