//! Recovers a random history while everything goes wrong, and judges only the end.
//!
//! A round starts the binary again and again on one target, each time with other options and an empty scratch
//! directory, until a run succeeds. No run may fail by itself, and the target must then equal the source.

use std::time::{Duration, Instant};

use redoubt_kit::faults::{Aim, Moment, Round, Tally};
use redoubt_kit::history::random_sink_options;
use redoubt_kit::{Fault, Flavour, Product, Running, Server, scratch_dir};

/// After so many starts, a round lets one run in peace.
const MOST_STARTS: usize = 30;
const HANG: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blow {
    Kill,
    /// SIGKILL, with a request still in the network. It arrives during the next run.
    KillWithLateRequest,
    /// SIGSTOP. The process wakes when the next run is over.
    Freeze,
    /// The same, and the server drops its connections meanwhile.
    FreezeAndCut,
    /// A connection goes silent, and the run has to cope.
    BlackHole,
    /// The server is killed and started again, and the run has to cope.
    RestartTarget,
    /// The same, and it loses the commits that it had not synced.
    CrashTarget,
    /// The run is killed along with such a server. The next run must make up for the loss.
    CrashBoth,
}

impl Blow {
    /// TiDB cannot be made to.
    pub fn loses_commits(self) -> bool {
        matches!(self, Self::CrashTarget | Self::CrashBoth)
    }
}

pub struct Harness {
    pub product: Product,
    /// Each with its weight.
    pub blows: Vec<(Blow, usize)>,
    /// A value for `REDOUBT_TEST_SABOTAGE`.
    pub sabotage: Option<&'static str>,
}

struct Starts<'a, 'b> {
    harness: &'a Harness,
    round: &'a mut Round<'b>,
    frozen: Option<Running>,
}

impl Harness {
    pub fn new(product: Product, blows: &[(Blow, usize)]) -> Self {
        Self { product, blows: blows.to_vec(), sabotage: None }
    }

    /// An error is the whole account of what went wrong.
    pub fn round(&self, server: &mut Server, seed: u64) -> Result<Tally, String> {
        Round::play(server, seed, |round| {
            // What the harness was built to catch needs no evidence kept.
            round.keeps_evidence = self.sabotage.is_none();
            let mut starts = Starts { harness: self, round, frozen: None };
            while !starts.start()? {}
            round.tally.network_faults = round.proxy.faults();
            Ok(())
        })
    }
}

impl Starts<'_, '_> {
    /// Returns whether the run succeeded.
    fn start(&mut self) -> Result<bool, String> {
        let sleeper = self.frozen.take();
        let mut blows: Vec<_> = self.harness.blows.iter().flat_map(|&(blow, weight)| vec![blow; weight]).collect();
        blows.retain(|blow| !blow.loses_commits() || self.round.server.flavour() != Flavour::TiDb);
        let blow = self.round.rng.choice(blows).filter(|_| self.round.diary.len() < MOST_STARTS);
        let blow = blow.filter(|&blow| !matches!(blow, Blow::Freeze | Blow::FreezeAndCut) || sleeper.is_none());

        self.round.proxy.calm();
        if blow.is_some() && self.round.rng.u8(..4) == 0 {
            let faults = [Fault::Cut, Fault::CutAfter, Fault::DropReply, Fault::Stall(Duration::from_millis(20))];
            self.round.proxy.at_random(self.round.rng.u64(..), 0.01, &faults);
        }
        if blow.is_some_and(Blow::loses_commits) {
            self.round.server.stop_syncing();
        }
        let scratch = scratch_dir();
        let mut options = random_sink_options(self.round.rng.u64(..));
        if blow == Some(Blow::BlackHole) {
            options += "&timeout=2s&read-timeout=2s&write-timeout=2s";
        }
        let memory = format!("--memory-limit={}", ["16MiB", "64MiB", "1"][self.round.rng.usize(..3)]);
        let moment =
            Moment::draw(&mut self.round.rng, matches!(blow, Some(Blow::KillWithLateRequest | Blow::BlackHole)));
        self.round
            .diary
            .push(format!("start {}: {blow:?} at {moment:?}, {memory} {options}", self.round.diary.len() + 1));

        let mut apply = self
            .harness
            .product
            .apply(&self.round.history.uri(), &(self.round.server.uri_through(&self.round.proxy) + &options));
        apply = apply
            .args(self.round.history.overrides())
            .arg(memory)
            .arg("--tmp-dir")
            .arg(scratch.path())
            .time_limit(HANG);
        apply = apply.env("REDOUBT_TEST_LEASE_MS", "1000");
        if let Some(sabotage) = self.harness.sabotage {
            apply = apply.env("REDOUBT_TEST_SABOTAGE", sabotage);
        }
        let (mut running, struck, committed) = self.run_until(moment, blow, || apply.spawn());

        let output = match blow.filter(|_| struck) {
            Some(Blow::Kill | Blow::KillWithLateRequest) => running.kill(),
            Some(Blow::Freeze | Blow::FreezeAndCut) => {
                running.process.freeze();
                if blow == Some(Blow::FreezeAndCut) {
                    self.round.proxy.cut();
                }
                self.round.tally.freezes += 1;
                self.frozen = Some(running);
                return Ok(false);
            }
            Some(Blow::RestartTarget) => {
                self.round.server.restart();
                self.round.tally.note("target restarts");
                running.wait()
            }
            Some(Blow::CrashTarget) => {
                self.crash_target();
                running.wait()
            }
            Some(Blow::CrashBoth) => {
                let output = running.kill();
                self.crash_target();
                output
            }
            Some(Blow::BlackHole) | None => running.wait(),
        };
        if output.status.success() && !struck && blow.is_some_and(Blow::loses_commits) {
            self.crash_target();
        }
        if !output.was_killed() && !output.status.success() {
            return Err(format!("a run gave up with {output}"));
        }
        self.round.tally.kills += u64::from(output.was_killed());
        if output.was_killed() && committed {
            self.round.tally.note("kills after a commit");
        }
        if let Some(mut sleeper) = sleeper {
            // It may find itself replaced and fail, or, if its successor was killed early, finish the job.
            self.round.proxy.calm();
            self.round.proxy.release();
            sleeper.process.thaw();
            self.round.diary.push(format!("the frozen run woke, and ended with {}", sleeper.wait().status));
        }
        Ok(output.status.success())
    }

    fn crash_target(&mut self) {
        self.round.server.restart();
        self.round.tally.note("crashes of a target that did not sync");
    }

    /// Returns the process, whether the moment came before its end, and whether it had sent a commit by then.
    fn run_until(
        &mut self,
        moment: Moment,
        blow: Option<Blow>,
        spawn: impl FnOnce() -> Running,
    ) -> (Running, bool, bool) {
        let fault = match blow {
            Some(Blow::KillWithLateRequest) => Fault::CutAndHold,
            Some(Blow::BlackHole) => Fault::BlackHole,
            _ => Fault::Pass,
        };
        let aim = Aim::at(&self.round.proxy, moment, fault, &mut self.round.rng);
        let commit = self.round.proxy.on("COMMIT", Fault::Pass);
        let mut late_until = Some(Duration::from_millis(self.round.rng.u64(..150)));
        let (started, mut running) = (Instant::now(), spawn());
        while running.is_running() && started.elapsed() < HANG {
            if aim.is_due() {
                // What an earlier run left in the network must not block this one for good.
                if late_until.is_some() && fault != Fault::CutAndHold {
                    self.round.proxy.release();
                }
                std::thread::sleep(Duration::from_micros(self.round.rng.u64(..1 << 12) >> self.round.rng.u8(..6)));
                return (running, true, commit.fired());
            }
            if late_until.take_if(|time| started.elapsed() >= *time).is_some() {
                self.round.proxy.release();
            }
            std::thread::sleep(Duration::from_micros(500));
        }
        (running, false, commit.fired())
    }
}
