//! One timed run of each kind. Every run that writes starts from freshly loaded rows, and is checked afterwards.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use redoubt_kit::workload::{Spec, Workload};
use redoubt_kit::{Product, Proxy, Server, scratch_dir};

use crate::Options;

#[derive(Clone, Copy)]
pub struct Sample {
    pub seconds: f64,
    /// 0 for a yardstick that is not the product.
    pub peak_rss_bytes: u64,
}

/// How a run differs from the default.
#[derive(Clone, Copy, Default)]
pub struct Setup<'a> {
    pub storage: Option<&'a str>,
    pub through: Option<&'a Proxy>,
    pub memory_limit: Option<&'a str>,
    pub no_local_infile: bool,
}

pub struct Bench<'a> {
    pub server: Server,
    pub product: Product,
    pub options: &'a Options,
}

fn timed(work: impl FnOnce()) -> Sample {
    let start = Instant::now();
    work();
    Sample { seconds: start.elapsed().as_secs_f64(), peak_rss_bytes: 0 }
}

impl Bench<'_> {
    pub fn scaled(&self, count: u64) -> u64 {
        ((count as f64 * self.options.scale) as u64).max(2)
    }

    pub fn generate(&self, spec: Spec) -> Workload {
        let workload = Workload::generate(&Spec { seed: self.options.seed, ..spec });
        // Otherwise the kernel would write the log out during the first measurement, and slow the server's syncs.
        let synced = Command::new("sync").arg("--file-system").arg(workload.log_dir()).status();
        assert!(synced.is_ok_and(|status| status.success()), "cannot sync the log");
        workload
    }

    /// Takes the measurements in turn, so that a drift of the machine touches all alike. Gives each one's median time
    /// and highest peak.
    pub fn medians<const N: usize>(&self, measurements: [&dyn Fn() -> Sample; N]) -> [Sample; N] {
        let rounds: Vec<_> = (0..self.options.repeats).map(|_| measurements.map(|measure| measure())).collect();
        std::array::from_fn(|at| {
            let mut seconds: Vec<_> = rounds.iter().map(|round| round[at].seconds).collect();
            seconds.sort_by(f64::total_cmp);
            let median = (seconds[seconds.len() / 2] + seconds[(seconds.len() - 1) / 2]) / 2.0;
            Sample { seconds: median, peak_rss_bytes: rounds.iter().map(|r| r[at].peak_rss_bytes).max().unwrap_or(0) }
        })
    }

    pub fn limit(&self, workload: &Workload) -> Sample {
        workload.load_target(&self.server);
        let sample = timed(|| workload.load_net_change(&self.server));
        workload.assert_recovered(&self.server);
        sample
    }

    pub fn apply(&self, workload: &Workload, setup: Setup) -> Sample {
        workload.load_target(&self.server);
        self.server.exec(&format!("SET GLOBAL local_infile = {}", !setup.no_local_infile));
        let sample = self.run(workload, setup, &[]);
        self.server.exec("SET GLOBAL local_infile = true");
        workload.assert_recovered(&self.server);
        sample
    }

    /// The target must be loaded.
    pub fn dry_run(&self, workload: &Workload) -> Sample {
        self.run(workload, Setup::default(), &["--dry-run"])
    }

    pub fn cat(&self, workload: &Workload) -> Sample {
        let mut cat = Command::new("cat");
        cat.args(workload.log_files()).stdout(Stdio::null());
        timed(|| assert!(cat.status().is_ok_and(|status| status.success()), "cat failed"))
    }

    fn run(&self, workload: &Workload, setup: Setup, flags: &[&str]) -> Sample {
        let mut sink = setup.through.map_or(self.server.uri(), |proxy| self.server.uri_through(proxy));
        sink.extend(self.options.sink_options.iter().map(|options| format!("&{options}")));
        let (scratch, quota) = (scratch_dir(), setup.memory_limit.or(self.options.memory_limit.as_deref()));
        let apply = self.product.apply(setup.storage.unwrap_or(&workload.uri()), &sink).args(flags);
        let apply = apply.arg("--tmp-dir").arg(scratch.path()).args(quota.map(|size| format!("--memory-limit={size}")));
        let output = apply.time_limit(Duration::from_secs(4 * 3600)).run();
        output.assert_success();
        Sample { seconds: output.elapsed.as_secs_f64(), peak_rss_bytes: output.peak_rss_bytes }
    }
}
