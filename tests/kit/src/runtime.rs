//! The kit's own runtime, so that proxies keep running while a test's thread is blocked.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Handle, Runtime};

pub(crate) static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().expect("a runtime"));

/// Runs a future on the kit's runtime. Unlike tokio's own, it may be called from async code.
pub fn block_on<F: Future<Output: Send> + Send>(future: F) -> F::Output {
    if Handle::try_current().is_err() {
        return RUNTIME.block_on(future);
    }
    std::thread::scope(|scope| scope.spawn(|| RUNTIME.block_on(future)).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
