//! The first signal asks for an orderly stop; the second ends the process, which the ledger makes safe.

use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::output;

/// Fires on INT, TERM, QUIT and HUP. Call within a runtime.
pub fn stop_requested() -> CancellationToken {
    let hangup = Some(SignalKind::hangup()).filter(|_| !is_under_nohup());
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::quit()].into_iter().chain(hangup);
    let mut signals: Vec<Signal> = kinds.filter_map(|kind| signal(kind).ok()).collect();
    let token = CancellationToken::new();
    let stop = token.clone();
    tokio::spawn(async move {
        select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
        stop.cancel();
        // A closing terminal, or `timeout`, sends two at once, and means one.
        let echoes = async {
            loop {
                select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
            }
        };
        let _ = tokio::time::timeout(std::time::Duration::from_millis(300), echoes).await;
        select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
        output::note(
            "Stopped by a second signal. A target that was being written is partial until its job has finished.",
        );
        std::process::exit(1);
    });
    token
}

/// Listening for HUP would undo `nohup`, and a dropped SSH session would then cancel the recovery.
fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & (1 << (libc::SIGHUP - 1)) != 0)
}
