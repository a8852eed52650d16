//! Random histories are repeatable, and leave a recovery something to do.

use redoubt_kit::history::{History, Shape};
use redoubt_kit::on_each_flavour;

#[test]
fn a_seed_gives_the_same_history_again_and_its_target_differs_from_its_end() {
    let shape = Shape { steps: 30, keys: 12, ddl_share: 0.3, keyless: true };
    on_each_flavour(|server| {
        for seed in 0..2 {
            let [first, second] = [(); 2].map(|()| History::run(server, seed, &shape));
            assert_eq!(format!("{:?}", first.end), format!("{:?}", second.end));
            first.load_target_ahead(server, seed);
            assert!(first.end.difference(server).is_some());
        }
    });
}
