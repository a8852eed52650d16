//! A statement that cannot run stops the job, and the operator can get past it.

use redoubt_kit::log::{Ddl, Generation, Table, ts};
use redoubt_kit::{Flavour, Server, on_each_but_tidb, on_each_flavour, row, wait_until};

use crate::{Case, outcomes, report, rows, start_with, table};

/// A row, the DDL at `ts(2)`, and another row.
fn around(ddl: &Ddl) -> Case {
    Case::new(Generation::V2, |log| {
        log.insert(ts(1), &table("t", 100), &row![1, 10]);
        log.ddl(ts(2), ddl);
        log.insert(ts(3), &table("t", 100), &row![2, 20]);
    })
}

#[test]
fn a_statement_that_the_target_rejects_stops_the_job_until_it_is_skipped() {
    let t = table("t", 100);
    let case = around(&Ddl::alter(Ddl::ADD_INDEX, &t, "ALTER TABLE t ADD INDEX i ((no_such_function(n)))"));
    on_each_flavour(|server| {
        start_with(server, &[&t]);
        case.apply(server).run().assert_refused(&[&format!("--skip-ddl {}", ts(2)), "--replace-ddl"]);
        assert!(!rows(server, "app.t").contains(&"2 20".to_owned()));

        let report = report(case.apply(server).args(["--json", "--skip-ddl", &ts(2).to_string()]).run());
        assert_eq!(outcomes(&report), ["SKIPPED"]);
        assert_eq!(rows(server, "app.t"), ["1 10", "2 20"]);
    });
}

#[test]
fn the_operators_statement_runs_in_place_of_the_logged_one() {
    let wider = Table::new("app", "t", 100, "id INT PRIMARY KEY, n INT, extra INT");
    let case = Case::new(Generation::Ticdc857, |log| {
        log.insert(ts(1), &table("t", 100), &row![1, 10]);
        log.ddl(ts(2), &Ddl::alter(Ddl::ADD_COLUMN, &wider, "ALTER TABLE `t` ADD COLUMN `extra` NOVEL_TYPE"));
        log.insert(ts(3), &wider, &row![2, 20, 200]);
    });
    on_each_flavour(|server| {
        start_with(server, &[&table("t", 100)]);
        case.apply(server).run().assert_refused(&[&ts(2).to_string()]);

        let replacement = format!("{}=ALTER TABLE t ADD extra INT DEFAULT 5 COMMENT 'a=b';", ts(2));
        assert_eq!(
            outcomes(&report(case.apply(server).args(["--json", "--replace-ddl", &replacement]).run())),
            ["REPLACED"]
        );
        assert_eq!(rows(server, "app.t"), ["1 10 5", "2 20 200"]);
    });
}

#[test]
fn what_cannot_be_understood_is_refused_before_the_first_write() {
    let t = table("t", 100);
    let strange = [
        Ddl::alter(199, &t, "ALTER TABLE t SOMETHING NEW"),
        Ddl::alter(Ddl::ADD_COLUMN, &t, "REFRESH MATERIALIZED VIEW t"),
        Ddl::alter(Ddl::COMMENT, &t, "ALTER TABLE t COMMENT 'never closed"),
        Ddl::alter(25, &table("gone", 90), "RECOVER TABLE BY JOB 53"),
    ];
    on_each_flavour(|server| {
        for ddl in &strange {
            start_with(server, &[&t]);
            let case = around(ddl);
            case.apply(server).run().assert_refused(&[&ts(2).to_string(), "--skip-ddl"]);
            assert_eq!(rows(server, "app.t"), [""; 0], "{}", ddl.query);

            case.apply(server).args(["--skip-ddl", &ts(2).to_string()]).run().assert_success();
            assert_eq!(rows(server, "app.t"), ["1 10", "2 20"], "{}", ddl.query);
        }
    });
}

#[test]
fn a_truncate_that_was_a_mistake_can_be_left_out() {
    let t = table("t", 100);
    let case = Case::new(Generation::Ticdc857, |log| {
        [1, 2].into_iter().for_each(|id| log.insert(ts(1), &t, &row![id, 10]));
        log.ddl(ts(2), &Ddl::truncate(&t, 101));
        [2, 3].into_iter().for_each(|id| log.insert(ts(3), &t.with_id(101), &row![id, 20]));
    });
    on_each_flavour(|server| {
        start_with(server, &[&t]);
        case.apply(server).args(["--verify", "--skip-ddl", &ts(2).to_string()]).run().assert_success();
        assert_eq!(rows(server, "app.t"), ["1 10", "2 20", "3 20"]);
    });
}

#[test]
fn a_dropped_table_that_tidb_brought_back_is_kept_by_skipping_both_statements() {
    let t = table("t", 100);
    let case = Case::new(Generation::V2, |log| {
        log.insert(ts(1), &t, &row![1, 10]);
        log.ddl(ts(2), &Ddl::drop_table(&t));
        log.ddl(ts(3), &Ddl::alter(25, &t, "FLASHBACK TABLE t"));
        log.update(ts(4), &t, &row![1, 10], &row![1, 11]);
    });
    for flavour in Flavour::private() {
        let server = &Server::lease(flavour);
        start_with(server, &[&t]);
        case.apply(server).run().assert_refused(&[&ts(3).to_string()]);
        assert_eq!(rows(server, "app.t"), [""; 0]);
        case.apply(server).args([2, 3].map(|at| format!("--skip-ddl={}", ts(at)))).run().assert_success();
        assert_eq!(rows(server, "app.t"), ["1 11"]);
    }
}

#[test]
fn an_error_that_upstream_ignores_does_not_hide_the_other_clauses() {
    let t = table("t", 100);
    let query = "ALTER TABLE t ADD INDEX taken (n), ADD UNIQUE wanted (id, n)";
    let case = around(&Ddl::alter(Ddl::MULTI_ALTER, &t, query));
    on_each_flavour(|server| {
        start_with(server, &[&t]);
        server.exec("ALTER TABLE app.t ADD INDEX taken (id)");
        case.apply(server).run().assert_refused(&[&ts(2).to_string()]);
    });
}

#[test]
fn a_ts_at_which_the_log_has_no_ddl_is_a_mistake() {
    let t = table("t", 100);
    let case = around(&Ddl::truncate(&t, 101));
    on_each_flavour(|server| {
        start_with(server, &[&t]);
        let wrong = (ts(2) + 1).to_string();
        case.apply(server).args(["--skip-ddl", &wrong]).run().assert_refused(&[&wrong]);
        case.apply(server).args(["--replace-ddl", &format!("{wrong}=TRUNCATE t")]).run().assert_refused(&[&wrong]);
        assert_eq!(rows(server, "app.t"), [""; 0]);
    });
}

#[test]
fn a_job_resumes_after_a_truncation_whose_session_ended_before_its_mark() {
    let t = table("t", 100);
    let case = Case::new(Generation::V2, |log| {
        log.insert(ts(1), &t, &row![1, 10]);
        log.ddl(ts(2), &Ddl::truncate(&t, 101));
        log.insert(ts(3), &t.with_id(101), &row![2, 20]);
    });
    let truncating = "SELECT id FROM information_schema.processlist WHERE state LIKE 'Waiting for table metadata%'";
    on_each_but_tidb(|server| {
        for has_run in [true, false] {
            start_with(server, &[&t]);
            let mut reader = server.connect();
            reader.exec("BEGIN; SELECT * FROM app.t");
            let running = case.apply(server).spawn();
            wait_until("the truncation to wait", || server.lines(truncating).len() == 1);
            let session = server.lines(truncating).remove(0);
            running.kill();
            let _ = server.connect().try_rows(format!("KILL {session}"));
            wait_until("its session to end", || server.lines(truncating).is_empty());
            reader.exec(if has_run { "COMMIT; TRUNCATE app.t" } else { "COMMIT" });

            let report = report(case.apply(server).args(["--json", "--verify"]).run());
            assert_eq!(outcomes(&report), [if has_run { "ALREADY_APPLIED" } else { "APPLIED" }]);
            assert_eq!(rows(server, "app.t"), ["2 20"]);
        }
    });
}
