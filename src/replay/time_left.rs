//! Estimates how long a phase has yet to run.
//!
//! A phase starts slowly: connections open, and batches grow from a few rows. So only the later half of its time counts,
//! and there is no estimate until that is long enough to mean something.

use std::collections::VecDeque;

const SHORTEST_WINDOW: f64 = 1.0;
const LONGEST_WINDOW: f64 = 60.0;
const SAMPLE_EVERY: f64 = 0.25;

/// Seconds into the phase, and the work done by then.
#[derive(Debug, Default)]
pub struct TimeLeft(VecDeque<(f64, u64)>);

impl TimeLeft {
    /// Also takes note of this moment.
    pub fn estimate(&mut self, seconds: f64, done: u64, all: u64) -> Option<f64> {
        if done > 0 && self.0.back().is_none_or(|(last, _)| seconds - last >= SAMPLE_EVERY) {
            self.0.push_back((seconds, done));
        }
        let start = seconds - (seconds / 2.0).clamp(SHORTEST_WINDOW, LONGEST_WINDOW);
        while self.0.get(1).is_some_and(|(at, _)| *at <= start) {
            self.0.pop_front();
        }
        let &(then, done_then) = self.0.front().filter(|(then, before)| *then <= start && *before < done && all > 0)?;
        Some((seconds - then) * all.saturating_sub(done) as f64 / (done - done_then) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_start_gives_no_estimate_and_does_not_spoil_the_later_ones() {
        let done_by = |seconds: f64| 100 + ((seconds - 1.0).max(0.0) * 100_000.0) as u64;
        let mut time_left = TimeLeft::default();
        let estimates = [0.5, 1.0, 2.0, 3.0, 4.0].map(|at| time_left.estimate(at, done_by(at), done_by(6.0)));
        assert_eq!(estimates, [None, None, Some(4.0), Some(3.0), Some(2.0)]);
    }

    #[test]
    fn a_stall_gives_none() {
        let mut time_left = TimeLeft::default();
        assert_eq!([1.0, 5.0, 20.0].map(|at| time_left.estimate(at, 7, 9)), [None; 3]);
    }
}
