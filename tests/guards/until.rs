//! The stop point.

use redoubt_kit::log::{Ddl, ts};
use redoubt_kit::row;

use crate::{Case, END, any_server, report, rows, rows_written, seed, t};

#[test]
fn a_point_outside_the_range_or_without_a_zone_is_refused() {
    let (case, server) = (Case::updating(1), any_server());
    seed(&server, 1);
    for point in [(END + 1).to_string(), (ts(0) - 1).to_string(), "2026-12-20T18:00:00Z".to_owned()] {
        case.apply(&server).args(["--until", &point]).run().assert_refused(&[&ts(0).to_string(), &END.to_string()]);
    }
    case.apply(&server).args(["--until", "2026-12-20T09:00:00"]).run().assert_refused(&["zone"]);
    assert_eq!(rows(&server, "t"), ["1 0"]);
}

#[test]
fn a_target_can_be_moved_back_and_forth_within_the_range() {
    let case = Case::new(|log| {
        log.update(ts(10), &t(), &row![1, 0], &row![1, 1]);
        log.delete(ts(20), &t(), &row![2, 0]);
        log.update(ts(30), &t(), &row![1, 1], &row![3, 1]);
    });
    let server = any_server();
    seed(&server, 2);
    for (point, expected) in [
        ("2026-12-20T10:00:00.020+01:00".to_owned(), &["1 1"][..]),
        (END.to_string(), &["3 1"]),
        (ts(10).to_string(), &["1 1", "2 0"]),
        (ts(0).to_string(), &["1 0", "2 0"]),
    ] {
        case.apply(&server).args(["--until", &point, "--verify"]).run().assert_success();
        assert_eq!(rows(&server, "t"), expected);
        assert_eq!(rows_written(&report(case.apply(&server).args(["--until", &point]))), 0);
    }
}

#[test]
fn a_ddl_that_has_run_cannot_be_undone() {
    let case = Case::new(|log| {
        log.insert(ts(1), &t(), &row![1, 0]);
        log.ddl(ts(2), &Ddl::truncate(&t(), 101));
    });
    let server = any_server();
    seed(&server, 0);
    case.apply(&server).args(["--until", &ts(1).to_string()]).run().assert_success();
    assert_eq!(rows(&server, "t"), ["1 0"]);
    case.apply(&server).run().assert_success();
    case.apply(&server).args(["--until", &ts(1).to_string()]).run().assert_refused(&["TRUNCATE", "cannot be undone"]);
    assert!(rows(&server, "t").is_empty());
}

#[test]
fn rows_behind_a_skipped_ddl_are_not_left_in_place_by_going_back() {
    let case = Case::new(|log| {
        log.ddl(ts(2), &Ddl::alter(Ddl::ADD_INDEX, &t(), "ALTER TABLE t ADD INDEX i (n)"));
        log.insert(ts(3), &t(), &row![1, 0]);
    });
    let server = any_server();
    seed(&server, 0);
    case.apply(&server).args(["--skip-ddl", &ts(2).to_string()]).run().assert_success();
    case.apply(&server).args(["--until", &ts(1).to_string()]).run().assert_refused(&["cannot be undone"]);
}
