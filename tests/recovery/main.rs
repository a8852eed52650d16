//! The real binary brings real servers to the source's state.

mod fixtures;
mod histories;
mod values;
mod workloads;

use redoubt_kit::Product;

fn redoubt() -> Product {
    Product::at(env!("CARGO_BIN_EXE_redoubt"))
}
