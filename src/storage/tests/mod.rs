//! What is too fine-grained for tests/storage: orders of reading, the window, and files that change under a reader.

mod directory;
mod location;
mod object_store;

use proptest::test_runner::{Config, RngSeed};

use super::{Download, Location};
use crate::error::Result;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

fn parse(uri: &str) -> Result<Location> {
    Location::parse(&uri.into())
}

fn read_to_end(download: &mut Download) -> Result<Vec<u8>> {
    let (mut bytes, mut buffer) = (Vec::new(), vec![0; 50_000]);
    loop {
        match download.read(&mut buffer)? {
            0 => return Ok(bytes),
            length => bytes.extend_from_slice(&buffer[..length]),
        }
    }
}
