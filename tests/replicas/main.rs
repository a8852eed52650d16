//! Several real daemons on one store: jobs and relays outlive a replica, and one job spreads over many.

mod damage;
mod exchange;
mod failover;
mod faults;
mod relays;
mod roster;
mod sharing;
mod site;
mod steering;
mod store;

use redoubt_kit::Product;

fn redoubt() -> Product {
    Product::at(env!("CARGO_BIN_EXE_redoubt"))
}
