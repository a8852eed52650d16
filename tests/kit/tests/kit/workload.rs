//! A workload's net change leads to its checksums, and nothing less does.

use std::panic::{AssertUnwindSafe, catch_unwind};

use redoubt_kit::on_each_flavour;
use redoubt_kit::workload::{Kind, Spec, Workload};

#[test]
fn the_net_change_alone_passes_the_check() {
    on_each_flavour(|server| {
        for kind in [Kind::Inserts, Kind::Updates, Kind::Hot, Kind::Orders] {
            let workload = Workload::generate(&Spec { tables: 2, ddls: 3, files: 20, ..Spec::new(kind, 2000) });
            assert!((18..=34).contains(&workload.log_files().len()), "{:?}", workload.log_files());
            workload.load_target(server);
            assert!(catch_unwind(AssertUnwindSafe(|| workload.assert_recovered(server))).is_err());
            workload.load_net_change(server);
            assert!(workload.assert_recovered(server) > 1000);
        }
    });
}
