//! A memory budget. Bytes are reserved before they are used and come back when the reservation is dropped.
//!
//! The daemon has one quota from which each job reserves its whole limit; each job has one of its own for its buffers.

pub mod heap;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub use heap::trim as trim_heap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Code, Error, Remedy, Result};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// The smallest quota that a job can work in.
pub const MIN_JOB_QUOTA: u64 = 16 * MIB;
/// From this size up, the allocator maps each buffer afresh, at the cost of a page fault for every 4 KiB.
pub const MAPPED_BYTES: u64 = 4 * MIB;
/// The most that a buffer should take if many of its kind come and go.
pub const REUSED_BYTES: u64 = MAPPED_BYTES - 64 * KIB;

#[derive(Clone, Debug)]
pub struct Quota(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    limit_kib: u32,
    free_kib: Arc<Semaphore>,
    used_kib: AtomicU64,
    peak_kib: AtomicU64,
    /// The quota that this one is a share of.
    whole: Option<Quota>,
}

#[derive(Debug)]
pub struct Reservation {
    quota: Quota,
    permit: OwnedSemaphorePermit,
    _of_whole: Option<Box<Reservation>>,
}

impl Quota {
    pub fn new(limit_bytes: u64) -> Self {
        Self::within(None, limit_bytes)
    }

    /// A share that was set aside for one stage. That stage waits only for itself, and what it uses shows here too.
    pub fn share(&self, limit_bytes: u64) -> Self {
        Self::within(Some(self.clone()), limit_bytes)
    }

    fn within(whole: Option<Self>, limit_bytes: u64) -> Self {
        let limit_kib = u32::try_from(limit_bytes.div_ceil(KIB)).unwrap_or(u32::MAX);
        let free_kib = Arc::new(Semaphore::new(limit_kib as usize));
        Self(Arc::new(Shared { limit_kib, free_kib, used_kib: AtomicU64::new(0), peak_kib: AtomicU64::new(0), whole }))
    }

    pub fn limit(&self) -> u64 {
        u64::from(self.0.limit_kib) * KIB
    }

    pub fn used(&self) -> u64 {
        self.0.used_kib.load(Relaxed) * KIB
    }

    pub fn peak(&self) -> u64 {
        self.0.peak_kib.load(Relaxed) * KIB
    }

    /// Reserves `bytes` if they are free now.
    pub fn try_reserve(&self, bytes: u64) -> Option<Reservation> {
        let permit = self.0.free_kib.clone().try_acquire_many_owned(self.kib(bytes)?).ok()?;
        Some(self.granted(permit))
    }

    /// Waits for `bytes`, first come first served. Fails only if they exceed the whole quota.
    pub async fn reserve(&self, bytes: u64) -> Result<Reservation> {
        let kib = self.kib(bytes).ok_or_else(|| self.cannot_spare("a buffer", bytes))?;
        let permit = self.0.free_kib.clone().acquire_many_owned(kib).await.map_err(Error::internal)?;
        Ok(self.granted(permit))
    }

    /// Reserves `bytes` that nothing else is going to release, so that waiting would not help.
    pub fn require(&self, what: &str, bytes: u64) -> Result<Reservation> {
        self.try_reserve(bytes).ok_or_else(|| self.cannot_spare(what, bytes))
    }

    /// Names the limit with which the job would succeed.
    pub fn too_small(&self, what: &str, needed_limit: u64) -> Error {
        let needed = needed_limit.div_ceil(MIB);
        Error::new(
            Code::QuotaTooSmall,
            format!("{what} needs {needed} MiB, which the memory limit of {} MiB cannot spare", self.limit() / MIB),
            format!("Run the job with a memory limit of {needed} MiB or more."),
        )
        .with_remedy(Remedy::new(
            "To raise it to that",
            "memory-limit",
            Some(&format!("{needed}MiB")),
            serde_json::json!({ "memory_limit": format!("{needed}MiB") }),
        ))
    }

    fn cannot_spare(&self, what: &str, bytes: u64) -> Error {
        let (need, limit) = (bytes.div_ceil(MIB), self.limit() / MIB);
        Error::new(
            Code::QuotaTooSmall,
            format!("{what} needs {need} MiB, which the memory limit of {limit} MiB cannot spare"),
            "Run the job with a higher memory limit.",
        )
        .with_remedy(Remedy::asking("To raise it", "memory_limit", "SIZE"))
    }

    fn kib(&self, bytes: u64) -> Option<u32> {
        u32::try_from(bytes.div_ceil(KIB)).ok().filter(|kib| *kib <= self.0.limit_kib)
    }

    fn granted(&self, permit: OwnedSemaphorePermit) -> Reservation {
        let kib = permit.num_permits() as u64;
        self.0.peak_kib.fetch_max(self.0.used_kib.fetch_add(kib, Relaxed) + kib, Relaxed);
        let _of_whole = self.0.whole.as_ref().and_then(|whole| whole.try_reserve(kib * KIB)).map(Box::new);
        Reservation { quota: self.clone(), permit, _of_whole }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.quota.0.used_kib.fetch_sub(self.permit.num_permits() as u64, Relaxed);
    }
}

/// Memory for a collection that grows an item at a time.
pub struct Tab {
    quota: Quota,
    what: &'static str,
    reserved: Vec<Reservation>,
    unspent: u64,
}

impl Tab {
    pub fn new(quota: &Quota, what: &'static str) -> Self {
        Self { quota: quota.clone(), what, reserved: Vec::new(), unspent: 0 }
    }

    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        if bytes as u64 > self.unspent {
            let more = (bytes as u64).max(256 * KIB);
            let too_small = || self.quota.too_small(self.what, 4 * self.quota.limit());
            self.reserved.push(self.quota.try_reserve(more).ok_or_else(too_small)?);
            self.unspent += more;
        }
        self.unspent -= bytes as u64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn bytes_come_back_on_drop_and_the_peak_stays() {
        let quota = Quota::new(4 * MIB);
        let first = quota.reserve(3 * MIB).await.unwrap();
        assert!(quota.try_reserve(2 * MIB).is_none());
        drop(first);
        let _second = quota.try_reserve(2 * MIB).unwrap();
        assert_eq!((quota.used(), quota.peak()), (2 * MIB, 3 * MIB));
    }

    #[tokio::test]
    async fn more_than_the_whole_quota_fails_instead_of_waiting() {
        assert_eq!(Quota::new(MIB).reserve(2 * MIB).await.unwrap_err().code, Code::QuotaTooSmall);
    }
}
