//! Cascades that the log leaves out, among so many changes that their tables are folded where they can be.

use fastrand::Rng;
use redoubt_kit::{Fault, Invocation, Proxy};

use crate::redoubt;
use crate::stage::{Stage, on_each, session};

/// `line` has its parent in its key, and `note` has not. The log never writes `idle`.
const ORDERS: &str = "CREATE TABLE parent (id INT PRIMARY KEY, name VARCHAR(9) UNIQUE, n INT);
     CREATE TABLE line (parent INT, id INT, n INT, PRIMARY KEY (parent, id),
       FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE CASCADE);
     CREATE TABLE note (id INT PRIMARY KEY, parent INT, n INT, FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE);
     CREATE TABLE idle (parent INT, FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE);
     INSERT INTO parent VALUES (-1, 'a', 0), (2, 'b', 0), (3, 'c', 0), (4, 'd', 0);
     INSERT INTO line VALUES (-1, 1, 0), (2, 1, 0), (3, 1, 0), (4, 1, 0); INSERT INTO idle VALUES (-1), (3), (NULL);
     INSERT INTO note VALUES (10, -1, 0), (11, -1, 0), (20, 2, 0), (30, 3, 0)";
const DELETES: &str = "UPDATE note SET parent = 3 WHERE id = 11; UPDATE note SET parent = -1 WHERE id = 30;
     INSERT INTO parent VALUES (5, 'e', 0); INSERT INTO line VALUES (5, 1, 0), (-1, 2, 0), (3, 2, 0);
     DELETE FROM parent WHERE id IN (-1, 5); INSERT INTO parent VALUES (6, 'a', 0)";
const SWEEP: &str = "DELETE FROM `shop`.`line` WHERE `parent` IN (-1,5)";

/// Enough changes that reading the log once more pays.
fn busy_work(stage: &Stage) {
    let rows = Vec::from_iter((100..2100).map(|id| format!("(4, {id}, 0)")));
    stage.write(&format!("INSERT INTO line VALUES {}; UPDATE parent SET n = n + 1", rows.join(",")));
}

fn apply_through(stage: &Stage, proxy: &Proxy) -> Invocation {
    redoubt().apply(&stage.source.binlog_uri(), &stage.target.uri_through(proxy)).args(["--from", &stage.start])
}

/// Recovers, and says whether any request had these words.
#[track_caller]
fn recovers_with(stage: &Stage, words: &str) -> bool {
    let proxy = Proxy::to(stage.target.address());
    let sent = proxy.on(words, Fault::Pass);
    apply_through(stage, &proxy).arg("--verify").run().assert_success();
    stage.assert_recovered();
    sent.fired()
}

#[test]
fn the_children_of_deleted_parents_are_swept_once_wherever_a_run_is_killed() {
    on_each(ORDERS, |stage| {
        busy_work(stage);
        stage.write(DELETES);
        stage.kill_at(1, "`shop`.`line` (", Fault::DropReply);
        stage.kill_at(1, SWEEP, Fault::DropReply);
        assert!(recovers_with(stage, SWEEP));
        assert_eq!(stage.target.lines("SELECT id FROM shop.note ORDER BY id"), ["11", "20"]);
        stage.job("verify", &stage.source.binlog_uri()).args(["--from", &stage.start]).run().assert_success();
    });
}

#[test]
fn a_run_that_was_to_fold_them_can_still_be_stopped_early() {
    on_each(&format!("{ORDERS}; CREATE TABLE plain (n INT) ENGINE = MyISAM"), |stage| {
        let stop = stage.write(&format!("{DELETES}; INSERT INTO plain VALUES (1)"));
        let expected = stage.source_state();
        busy_work(stage);
        stage.kill_at(1, "INSERT INTO `shop`.`plain` (`", Fault::Cut);
        stage.recover_to(&expected, &["--until", &stop]);
    });
}

#[test]
fn parents_that_keep_their_keys_put_nothing_in_order() {
    on_each(ORDERS, |stage| {
        busy_work(stage);
        assert!(!recovers_with(stage, "UPDATE redoubt.ordered SET"));
    });
}

#[test]
fn what_a_sweep_would_get_wrong_is_left_to_the_target() {
    let cases = [
        ("", "INSERT INTO parent VALUES (5, 'again', 0); INSERT INTO line VALUES (5, 1, 1)"),
        ("", "UPDATE parent SET id = -1 WHERE id = 6; INSERT INTO line VALUES (-1, 1, 1)"),
        ("", "UPDATE parent SET id = 7 WHERE id = 4"),
        ("", "INSERT INTO note VALUES (10, 2, 1), (30, 2, 1)"),
        ("", "SET foreign_key_checks = 0; INSERT INTO note VALUES (50, 5, 0)"),
        ("ALTER TABLE note ADD u INT UNIQUE; UPDATE note SET u = id", "UPDATE note SET u = 10 WHERE id = 20"),
        (
            "CREATE TABLE tag (name VARCHAR(9) PRIMARY KEY, parent INT, FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE);
             INSERT INTO tag VALUES ('abc', -1)",
            "INSERT INTO tag VALUES ('ABC', 2)",
        ),
        ("CREATE TRIGGER gone AFTER DELETE ON idle FOR EACH ROW UPDATE note SET n = n + 1", "DO 0"),
        (
            "CREATE TABLE tag (note INT, FOREIGN KEY (note) REFERENCES note (id) ON DELETE CASCADE); INSERT INTO tag VALUES (10)",
            "DO 0",
        ),
        (
            "CREATE TABLE pin (parent INT, FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE SET NULL); INSERT INTO pin VALUES (-1)",
            "DO 0",
        ),
    ];
    for (more_setup, more) in cases {
        on_each(format!("{ORDERS}; {more_setup}").trim_end_matches("; "), |stage| {
            busy_work(stage);
            stage.write(&format!("{DELETES}; {more}"));
            assert!(!recovers_with(stage, SWEEP), "{more_setup}; {more}");
        });
    }
}

/// Parents mostly get new keys, and notes sometimes old ones.
fn random_change(rng: &mut Rng, newest: &mut u32) -> String {
    let (parent, other, id) = (*newest - rng.u32(..6), *newest - rng.u32(..6), rng.u32(..400));
    match rng.u32(..100) {
        0..12 => {
            *newest += 1;
            format!("INSERT INTO parent VALUES ({newest}, '{}', 0)", id % 40)
        }
        12..18 => format!("DELETE FROM parent WHERE id = {parent}"),
        18 => format!("INSERT INTO parent VALUES ({parent}, NULL, 0)"),
        19..45 => format!("INSERT INTO line VALUES ({parent}, {}, 0)", id % 5),
        45..70 => format!("INSERT INTO note VALUES ({id}, {parent}, 0)"),
        70..76 => format!("UPDATE note SET parent = {other} WHERE parent = {parent} ORDER BY id LIMIT 1"),
        76..82 => format!("UPDATE line SET parent = {other} WHERE parent = {parent} ORDER BY id LIMIT 1"),
        82..88 => format!("DELETE FROM line WHERE parent = {parent} AND id = {}", id % 5),
        _ => format!("UPDATE {} SET n = n + 1 WHERE id % 3 = {}", ["parent", "line", "note"][rng.usize(..3)], id % 3),
    }
}

#[test]
fn random_cascades_are_recovered_in_many_slices_under_kills() {
    let mut rng = Rng::with_seed(21);
    on_each(ORDERS, |stage| {
        let (mut db, mut newest) = (session(&stage.source), 10);
        for _ in 0..900 {
            match db.try_rows(random_change(&mut rng, &mut newest)) {
                Err(mysql_async::Error::Server(error)) if [1062, 1452].contains(&error.code) => {}
                outcome => drop(outcome.unwrap()),
            }
        }
        let (mut kills, mut has_swept) = (0, false);
        loop {
            let proxy = Proxy::to(stage.target.address());
            let swept = proxy.on("DELETE FROM `shop`.`idle` WHERE `parent` IN (1", Fault::Pass);
            let struck = proxy.on_nth(rng.usize(3..8), "COMMIT", Fault::DropReply);
            let apply = apply_through(stage, &proxy).arg("--verify").env("REDOUBT_TEST_SWEEP_CHANGES", "0");
            let mut running = apply.env("REDOUBT_TEST_SLICE_BYTES", "15000").spawn();
            redoubt_kit::wait_until("a commit", || kills < 10 && struck.fired() || !running.is_running());
            has_swept |= swept.fired();
            if !running.is_running() {
                running.wait().assert_success();
                break;
            }
            running.kill();
            kills += 1;
        }
        assert!(kills > 2 && has_swept, "{kills} kills");
        stage.assert_recovered();
    });
}
