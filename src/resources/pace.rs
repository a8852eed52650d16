//! Keeps the connections of a backup, a restore or an undo to a number of rows a second, all together.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::sync::lock;

pub struct Pace {
    pub rows_per_second: Option<u64>,
    /// When the rows so far will have taken their time.
    due: Mutex<Instant>,
}

impl Pace {
    pub fn new(rows_per_second: Option<u64>) -> Self {
        Self { rows_per_second, due: Instant::now().into() }
    }

    pub async fn after(&self, rows: u64) {
        let Some(rate) = self.rows_per_second else { return };
        let due = {
            let mut due = lock(&self.due);
            *due = Instant::now().max(*due) + Duration::from_secs_f64(rows as f64 / rate as f64);
            *due
        };
        tokio::time::sleep_until(due.into()).await;
    }
}
