//! What the fault harnesses share: a round on a random history that is judged only by its end, the moments at which
//! blows fall, and the soak.
//!
//! The seed decides the history and the plan of faults; where exactly a fault lands also depends on the scheduler.

mod storm;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
pub use storm::{Blow, Role, Stage, Storm};

use crate::history::{History, Shape};
use crate::product::Product;
use crate::proxy::{Fault, Proxy, Trigger};
use crate::server::{Flavour, Server};

pub const SHAPE: Shape = Shape { steps: 40, keys: 16, ddl_share: 0.2, keyless: true };
const DDL_WORDS: [&str; 5] = ["ALTER TABLE", "ALTER TABLE", "RENAME TABLE", "TRUNCATE", "EXCHANGE"];

#[derive(Debug, Default)]
pub struct Tally {
    pub rounds: u64,
    /// Only those that hit a running process.
    pub kills: u64,
    pub freezes: u64,
    pub network_faults: u64,
    details: BTreeMap<String, u64>,
}

impl Tally {
    pub fn note(&mut self, what: impl Into<String>) {
        *self.details.entry(what.into()).or_default() += 1;
    }

    /// The notes that hold `words`.
    pub fn count(&self, words: &str) -> u64 {
        self.details.iter().filter(|(what, _)| what.contains(words)).map(|(_, count)| count).sum()
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.rounds += other.rounds;
        self.kills += other.kills;
        self.freezes += other.freezes;
        self.network_faults += other.network_faults;
        other.details.into_iter().for_each(|(what, count)| *self.details.entry(what).or_default() += count);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rounds, kills, freezes, network_faults, details } = self;
        write!(f, "{kills} kills of a running process, {freezes} freezes, {network_faults} network faults")?;
        if *rounds > 0 {
            write!(f, "; {rounds} histories ended equal to the source")?;
        }
        details.iter().try_for_each(|(what, count)| write!(f, "\n  {count:5} {what}"))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Moment {
    Time(Duration),
    Request(u64),
    /// The nth request that holds a word.
    Word(usize, &'static str),
}

impl Moment {
    pub fn draw(rng: &mut Rng, needs_a_request: bool) -> Self {
        match rng.u8(if needs_a_request { 3..10 } else { 0..10 }) {
            0 => Self::Time(Duration::from_micros(rng.u64(..100_000))),
            1 | 2 => Self::Request(rng.u64(1..200)),
            3..=5 => Self::Word(rng.usize(1..12), "COMMIT"),
            6 => Self::Word(rng.usize(1..8), "BEGIN"),
            _ => Self::Word(1, DDL_WORDS[rng.usize(..DDL_WORDS.len())]),
        }
    }
}

/// Watches a proxy for a moment, from now on.
pub struct Aim<'a> {
    proxy: &'a Proxy,
    moment: Moment,
    triggers: Vec<Trigger>,
    requests: u64,
    started: Instant,
}

impl<'a> Aim<'a> {
    /// The request that makes the moment meets `fault`.
    pub fn at(proxy: &'a Proxy, moment: Moment, fault: Fault, rng: &mut Rng) -> Self {
        let mut triggers = Vec::new();
        if let Moment::Word(nth, word) = moment {
            triggers.push(proxy.on_nth(nth, word, fault));
        }
        // The moment may never come, and a run that ends unharmed tests little.
        triggers.push(proxy.on_nth(rng.usize(8..24), "COMMIT", fault));
        Self { proxy, moment, triggers, requests: proxy.requests(), started: Instant::now() }
    }

    pub fn is_due(&self) -> bool {
        self.triggers.iter().any(Trigger::fired)
            || match self.moment {
                Moment::Time(time) => self.started.elapsed() >= time,
                Moment::Request(count) => self.proxy.requests() >= self.requests + count,
                Moment::Word(..) => false,
            }
    }
}

/// One history, with a target that is ahead of its checkpoint and a proxy before that.
pub struct Round<'a> {
    pub server: &'a mut Server,
    pub history: History,
    pub proxy: Proxy,
    pub rng: Rng,
    pub tally: Tally,
    /// A line for each thing that was done to the product.
    pub diary: Vec<String>,
    /// Whether a failure keeps a copy of the log.
    pub keeps_evidence: bool,
}

impl<'a> Round<'a> {
    /// Once `recover` has succeeded, the target must equal the source. An error is the whole account of what went wrong.
    pub fn play(
        server: &'a mut Server,
        seed: u64,
        recover: impl FnOnce(&mut Self) -> Result<(), String>,
    ) -> Result<Tally, String> {
        let history = History::run(server, seed, &SHAPE);
        history.load_target_ahead(server, seed);
        let (proxy, rng, tally) = (Proxy::to(server.address()), Rng::with_seed(seed), Tally::default());
        let mut round = Self { server, history, proxy, rng, tally, diary: Vec::new(), keeps_evidence: true };
        match recover(&mut round).and_then(|()| round.judge()) {
            Ok(()) => Ok(Tally { rounds: 1, ..round.tally }),
            Err(fault) => {
                let (flavour, diary) = (round.server.flavour(), round.diary.join("\n"));
                let account = if round.keeps_evidence { round.history.account() } else { String::new() };
                Err(format!("seed {seed} on {flavour}: {fault}\n{diary}\n{account}"))
            }
        }
    }

    pub fn judge(&self) -> Result<(), String> {
        self.proxy.release();
        self.history.end.difference(self.server).map_or(Ok(()), |difference| Err(format!("WRONG DATA: {difference}")))
    }
}

/// Plays rounds on each flavour until the kills that `scripts/soak` asks for have hit. `player` is called once on each
/// thread, and what it gives plays the round of a seed.
pub fn soak<P: FnMut(&mut Server, u64) -> Result<Tally, String>>(
    product: Product,
    (usual_kills, usual_jobs): (u64, u64),
    player: impl Fn(Product) -> P + Sync,
) {
    let setting = |name: &str| std::env::var(format!("REDOUBT_SOAK_{name}")).ok();
    let number = |name, usual| setting(name).map_or(usual, |text| text.parse::<u64>().expect("a number"));
    let (kills, first_seed) = (number("KILLS", usual_kills), number("SEED", fastrand::u64(..1_000_000_000)));
    let product = setting("BINARY").map_or(product, Product::at);
    for flavour in Flavour::restartable() {
        let (seeds, started) = (AtomicU64::new(first_seed), Instant::now());
        let (tally, failures) = (Mutex::new(Tally::default()), AtomicU64::new(0));
        let work = || {
            let (mut server, mut play) = (Server::start(flavour, &[]), player(product.clone()));
            while tally.lock().unwrap().kills < kills && failures.load(Ordering::SeqCst) == 0 {
                match play(&mut server, seeds.fetch_add(1, Ordering::SeqCst)) {
                    Ok(round) => {
                        let mut tally = tally.lock().unwrap();
                        *tally += round;
                        if tally.rounds % 20 == 0 {
                            eprintln!("{flavour}: {} kills so far", tally.kills);
                        }
                    }
                    Err(account) => {
                        failures.fetch_add(1, Ordering::SeqCst);
                        eprintln!("{account}");
                    }
                }
            }
        };
        std::thread::scope(|scope| (0..number("JOBS", usual_jobs)).for_each(|_| drop(scope.spawn(work))));
        let (tally, seconds) = (tally.into_inner().unwrap(), started.elapsed().as_secs());
        println!("{flavour}, seeds from {first_seed}, {seconds} s: {tally}");
        assert!(failures.into_inner() == 0 && tally.kills >= kills, "the soak failed");
    }
}
