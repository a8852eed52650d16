//! One writer at a time.

use redoubt_kit::workload::{Kind, Spec, Workload};
use redoubt_kit::{Fault, Proxy, Running, Server, on_each_flavour};

use crate::redoubt;

fn workload() -> Workload {
    Workload::generate(&Spec { tables: 1, ..Spec::new(Kind::Inserts, 2000) })
}

/// A job that has written some rows, and whose next request with `word` in it waits in the proxy.
fn held_job(workload: &Workload, server: &Server, word: &str, lease_ms: &str) -> (Running, Proxy) {
    workload.load_target(server);
    let proxy = Proxy::to(server.address());
    let held = proxy.on_nth(10, word, Fault::Hold);
    let sink = format!("{}&max-txn-row=20&worker-count=1", server.uri_through(&proxy));
    let job = redoubt().apply(&workload.uri(), &sink).env("REDOUBT_TEST_LEASE_MS", lease_ms).spawn();
    held.wait();
    (job, proxy)
}

#[test]
fn a_second_writer_is_refused_with_the_holders_name() {
    let workload = workload();
    on_each_flavour(|server| {
        let (first, proxy) = held_job(&workload, server, "COMMIT", "10000");
        let before = server.dump(&["workload"]);

        redoubt().apply(&workload.uri(), &server.uri()).run().assert_refused(&[&first.process.id().to_string()]);

        server.dump(&["workload"]).assert_same_as(&before);
        proxy.release();
        first.wait().assert_success();
        workload.assert_recovered(server);
    });
}

#[test]
fn a_writer_that_wakes_after_a_takeover_cannot_commit() {
    let workload = workload();
    on_each_flavour(|server| {
        // Stopped between two transactions, and at the very end of one.
        for word in ["BEGIN", "COMMIT"] {
            let (mut first, proxy) = held_job(&workload, server, word, "1000");
            first.process.freeze();

            redoubt().apply(&workload.uri(), &server.uri()).env("REDOUBT_TEST_LEASE_MS", "1000").run().assert_success();
            workload.assert_recovered(server);

            // The application has moved on, so anything that the first writer commits now would show.
            server.exec("DELETE FROM workload.accounts0");
            proxy.release();
            first.process.thaw();
            first.wait().assert_refused(&[]);
            assert_eq!(server.number("SELECT COUNT(*) FROM workload.accounts0"), 0, "stopped at {word}");
        }
    });
}
