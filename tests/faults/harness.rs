//! Recovers a random history while everything goes wrong, and judges only the end.
//!
//! A round starts the binary again and again on one target, each time with other options and an empty scratch
//! directory, until a run succeeds. No run may fail by itself, and the target must then equal the source. The seed
//! decides the history and the plan of faults; where exactly a fault lands also depends on the scheduler.

use std::time::{Duration, Instant};

use fastrand::Rng;
use redoubt_kit::history::{History, Shape, random_sink_options};
use redoubt_kit::{Fault, Product, Proxy, Running, Server, scratch_dir};

/// After so many starts, a round lets one run in peace.
const MOST_STARTS: usize = 30;
const HANG: Duration = Duration::from_secs(120);
const DDL_WORDS: [&str; 5] = ["ALTER TABLE", "ALTER TABLE", "RENAME TABLE", "TRUNCATE", "EXCHANGE"];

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
}

#[derive(Debug, Default)]
pub struct Tally {
    pub rounds: u64,
    /// Only those that hit a running process.
    pub kills: u64,
    pub kills_after_a_commit: u64,
    pub freezes: u64,
    pub restarts: u64,
    pub network_faults: u64,
}

#[derive(Clone, Copy, Debug)]
enum Moment {
    Time(Duration),
    Request(u64),
    /// The nth request that holds a word.
    Word(usize, &'static str),
}

pub struct Harness {
    pub product: Product,
    /// Each with its weight.
    pub blows: Vec<(Blow, usize)>,
    pub shape: Shape,
    /// A value for `REDOUBT_TEST_SABOTAGE`.
    pub sabotage: Option<&'static str>,
}

struct Round<'a> {
    harness: &'a Harness,
    server: &'a mut Server,
    history: History,
    proxy: Proxy,
    rng: Rng,
    tally: Tally,
    frozen: Option<Running>,
    /// A line for each start.
    diary: Vec<String>,
}

impl Harness {
    pub fn new(product: Product, blows: &[(Blow, usize)]) -> Self {
        let shape = Shape { steps: 40, keys: 16, ddl_share: 0.2, keyless: true };
        Self { product, blows: blows.to_vec(), shape, sabotage: None }
    }

    /// An error is the whole account of what went wrong.
    pub fn round(&self, server: &mut Server, seed: u64) -> Result<Tally, String> {
        let history = History::run(server, seed, &self.shape);
        history.load_target_ahead(server, seed);
        let (proxy, rng, tally) = (Proxy::to(server.address()), Rng::with_seed(seed), Tally::default());
        let mut round = Round { harness: self, server, history, proxy, rng, tally, frozen: None, diary: Vec::new() };
        match round.play() {
            Ok(()) => Ok(Tally { rounds: 1, network_faults: round.proxy.faults(), ..round.tally }),
            Err(fault) => {
                let (flavour, diary) = (round.server.flavour(), round.diary.join("\n"));
                // What the harness was built to catch needs no evidence kept.
                let account = if self.sabotage.is_some() { String::new() } else { round.history.account() };
                Err(format!("seed {seed} on {flavour}: {fault}\n{diary}\n{account}"))
            }
        }
    }
}

impl Round<'_> {
    fn play(&mut self) -> Result<(), String> {
        while !self.start()? {}
        self.proxy.release();
        self.history.end.difference(self.server).map_or(Ok(()), |difference| Err(format!("WRONG DATA: {difference}")))
    }

    /// Returns whether the run succeeded.
    fn start(&mut self) -> Result<bool, String> {
        let sleeper = self.frozen.take();
        let blows: Vec<_> = self.harness.blows.iter().flat_map(|&(blow, weight)| vec![blow; weight]).collect();
        let blow = self.rng.choice(blows).filter(|_| self.diary.len() < MOST_STARTS);
        let blow = blow.filter(|&blow| !matches!(blow, Blow::Freeze | Blow::FreezeAndCut) || sleeper.is_none());

        self.proxy.calm();
        if blow.is_some() && self.rng.u8(..4) == 0 {
            let faults = [Fault::Cut, Fault::CutAfter, Fault::DropReply, Fault::Stall(Duration::from_millis(20))];
            self.proxy.at_random(self.rng.u64(..), 0.01, &faults);
        }
        let scratch = scratch_dir();
        let mut options = random_sink_options(self.rng.u64(..));
        if blow == Some(Blow::BlackHole) {
            options += "&timeout=2s&read-timeout=2s&write-timeout=2s";
        }
        let memory = format!("--memory-limit={}", ["16MiB", "64MiB", "1"][self.rng.usize(..3)]);
        let moment = self.moment(blow);
        self.diary.push(format!("start {}: {blow:?} at {moment:?}, {memory} {options}", self.diary.len() + 1));

        let mut apply =
            self.harness.product.apply(&self.history.uri(), &(self.server.uri_through(&self.proxy) + &options));
        apply = apply.args(self.history.overrides()).arg(memory).arg("--tmp-dir").arg(scratch.path()).time_limit(HANG);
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
                    self.proxy.cut();
                }
                self.tally.freezes += 1;
                self.frozen = Some(running);
                return Ok(false);
            }
            Some(Blow::RestartTarget) => {
                self.server.restart();
                self.tally.restarts += 1;
                running.wait()
            }
            Some(Blow::BlackHole) | None => running.wait(),
        };
        if !output.was_killed() && !output.status.success() {
            return Err(format!("a run gave up with {output}"));
        }
        self.tally.kills += u64::from(output.was_killed());
        self.tally.kills_after_a_commit += u64::from(output.was_killed() && committed);
        if let Some(mut sleeper) = sleeper {
            // It may find itself replaced and fail, or, if its successor was killed early, finish the job.
            self.proxy.calm();
            self.proxy.release();
            sleeper.process.thaw();
            self.diary.push(format!("the frozen run woke, and ended with {}", sleeper.wait().status));
        }
        Ok(output.status.success())
    }

    fn moment(&mut self, blow: Option<Blow>) -> Moment {
        let rng = &mut self.rng;
        let needs_a_request = matches!(blow, Some(Blow::KillWithLateRequest | Blow::BlackHole));
        match rng.u8(if needs_a_request { 3..10 } else { 0..10 }) {
            0 => Moment::Time(Duration::from_micros(rng.u64(..100_000))),
            1 | 2 => Moment::Request(rng.u64(1..200)),
            3..=5 => Moment::Word(rng.usize(1..12), "COMMIT"),
            6 => Moment::Word(rng.usize(1..8), "BEGIN"),
            _ => Moment::Word(1, DDL_WORDS[rng.usize(..DDL_WORDS.len())]),
        }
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
        let trigger =
            if let Moment::Word(nth, word) = moment { Some(self.proxy.on_nth(nth, word, fault)) } else { None };
        let commit = self.proxy.on("COMMIT", Fault::Pass);
        // The moment may never come, and a run that ends unharmed tests little.
        let backstop = self.proxy.on_nth(self.rng.usize(8..24), "COMMIT", fault);
        let mut late_until = Some(Duration::from_millis(self.rng.u64(..150)));
        let (requests, started, mut running) = (self.proxy.requests(), Instant::now(), spawn());
        while running.is_running() && started.elapsed() < HANG {
            let due = match moment {
                Moment::Time(time) => started.elapsed() >= time,
                Moment::Request(count) => self.proxy.requests() >= requests + count,
                Moment::Word(..) => trigger.as_ref().is_some_and(|trigger| trigger.fired()),
            };
            if due || backstop.fired() {
                // What an earlier run left in the network must not block this one for good.
                if late_until.is_some() && fault != Fault::CutAndHold {
                    self.proxy.release();
                }
                std::thread::sleep(Duration::from_micros(self.rng.u64(..1 << 12) >> self.rng.u8(..6)));
                return (running, true, commit.fired());
            }
            if late_until.take_if(|time| started.elapsed() >= *time).is_some() {
                self.proxy.release();
            }
            std::thread::sleep(Duration::from_micros(500));
        }
        (running, false, commit.fired())
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.rounds += other.rounds;
        self.kills += other.kills;
        self.kills_after_a_commit += other.kills_after_a_commit;
        self.freezes += other.freezes;
        self.restarts += other.restarts;
        self.network_faults += other.network_faults;
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { rounds, kills, kills_after_a_commit, freezes, restarts, network_faults } = self;
        write!(
            f,
            "{kills} kills of a running process ({kills_after_a_commit} after its first commit), {freezes} freezes, \
             {restarts} target restarts, {network_faults} network faults; {rounds} histories ended equal to the source"
        )
    }
}
