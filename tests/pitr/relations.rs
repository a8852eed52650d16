//! What one change sets off in other tables: cascades, which the log leaves out, and triggers, whose work it holds.

use redoubt_kit::{Fault, Proxy, wait_until};

use crate::redoubt;
use crate::stage::{Stage, on_each};

const FAMILY: &str = "CREATE TABLE parent (id INT PRIMARY KEY, name VARCHAR(9));
     CREATE TABLE child (id INT PRIMARY KEY, parent INT,
       FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE CASCADE);
     CREATE TABLE toy (id INT PRIMARY KEY, child INT, FOREIGN KEY (child) REFERENCES child (id) ON DELETE SET NULL);
     INSERT INTO parent VALUES (1, 'a'), (2, 'b'), (3, 'c'); INSERT INTO child VALUES (10, 1), (20, 2), (30, 3);
     INSERT INTO toy VALUES (100, 10), (200, 20), (300, 30)";

#[test]
fn cascades_happen_on_the_target_as_they_did_on_the_source() {
    for image in ["FULL", "MINIMAL"] {
        on_each(FAMILY, |stage| {
            stage.write(&format!(
                "SET binlog_row_image = {image}; UPDATE parent SET name = 'renamed' WHERE id = 3;
                 INSERT INTO child VALUES (11, 1), (21, 2); DELETE FROM parent WHERE id = 1;
                 INSERT INTO parent VALUES (1, 'again'); UPDATE parent SET id = 4 WHERE id = 2;
                 UPDATE child SET id = 22 WHERE id = 21; INSERT INTO child VALUES (10, 4)"
            ));
            stage.recover(&[]);
        });
    }
}

#[test]
fn nothing_cascades_where_the_source_had_its_checks_off() {
    on_each(FAMILY, |stage| {
        stage.write(
            "BEGIN; SET foreign_key_checks = 0; DELETE FROM parent WHERE id = 1; INSERT INTO child VALUES (90, 9);
             SET foreign_key_checks = 1; DELETE FROM parent WHERE id = 2; COMMIT",
        );
        stage.recover(&[]);
    });
}

#[test]
fn a_cascade_that_the_log_itself_sets_up() {
    on_each("CREATE TABLE tree (id INT PRIMARY KEY, above INT)", |stage| {
        stage.write(&format!(
            "INSERT INTO tree VALUES (1, NULL), (2, 1), (3, 2), (4, NULL);
             ALTER TABLE tree ADD FOREIGN KEY (above) REFERENCES tree (id) ON DELETE CASCADE;
             DELETE FROM tree WHERE id = 1; {FAMILY}; DELETE FROM parent WHERE id = 2"
        ));
        stage.recover(&[]);
    });
}

#[test]
fn plain_foreign_keys_do_not_get_in_the_way() {
    let setup = "CREATE TABLE parent (id INT PRIMARY KEY, n INT);
         CREATE TABLE child (id INT PRIMARY KEY, parent INT, FOREIGN KEY (parent) REFERENCES parent (id));
         INSERT INTO parent VALUES (1, 0); INSERT INTO child VALUES (10, 1)";
    on_each(setup, |stage| {
        stage.write("UPDATE parent SET n = 1; INSERT INTO parent VALUES (2, 0); INSERT INTO child VALUES (20, 2)");
        stage.recover(&[]);
    });
}

/// From 9.6 on, MySQL logs what a cascade did, and the child can be recovered alone.
#[track_caller]
fn refused_if_cascades_are_hidden(stage: &Stage, child: &str, parent: &str) {
    let output = stage.apply(&["--filter", child]).run();
    let rows = format!("SELECT * FROM {child} ORDER BY id");
    if output.status.success() {
        assert_eq!(stage.target.lines(&rows), stage.source.lines(&rows));
    } else {
        output.assert_refused(&[child, parent]);
    }
}

#[test]
fn a_filter_brings_in_the_parents_that_cascade_to_its_table() {
    let others = "CREATE TABLE aside (n INT); CREATE TABLE pin (parent INT, FOREIGN KEY (parent) REFERENCES parent (id)); INSERT INTO pin VALUES (1)";
    on_each(&format!("{FAMILY}; {others}"), |stage| {
        stage.write("INSERT INTO child VALUES (21, 2); INSERT INTO aside VALUES (1); DELETE FROM pin; DELETE FROM parent WHERE id = 1");
        let output = stage.apply(&["--filter", "shop.toy", "--verify"]).run();
        output.assert_success();
        assert_eq!(stage.found("SELECT * FROM toy; SELECT * FROM aside"), ["100\tNULL", "200\t20", "300\t30"]);
        let is_parent_recovered = stage.found("SELECT * FROM parent").len() == 2;
        assert_eq!(output.mentions("shop.parent is recovered too"), is_parent_recovered, "{output}");
        stage.write("DELETE FROM parent WHERE id = 2");
        stage.apply(&["--filter", "shop.toy"]).run().assert_success();
        assert_eq!(stage.found("SELECT COUNT(child) FROM toy"), ["1"]);
    });
}

const AUDITED: &str = "CREATE TABLE t (id INT PRIMARY KEY, n INT);
     CREATE TABLE audit (id INT AUTO_INCREMENT PRIMARY KEY, what VARCHAR(20)); INSERT INTO t VALUES (1, 1), (2, 2)";
/// Their order, modes and character sets must all come back.
const TRIGGERS: &str = r#"CREATE TRIGGER second AFTER INSERT ON t FOR EACH ROW INSERT INTO audit (what) VALUES ('é');
     SET sql_mode = 'ANSI_QUOTES', NAMES latin1;
     CREATE TRIGGER first AFTER INSERT ON t FOR EACH ROW PRECEDES second INSERT INTO "audit" (what) VALUES (NEW.n);
     CREATE TRIGGER doubled BEFORE UPDATE ON t FOR EACH ROW BEGIN SET NEW.n = NEW.n * 2; SET @seen = 1; END;
     CREATE TRIGGER gone AFTER DELETE ON t FOR EACH ROW INSERT INTO audit (what) VALUES ('gone')"#;
const CHANGES: &str = "INSERT INTO t VALUES (3, 3); UPDATE t SET n = n + 1; DELETE FROM t WHERE id = 1";
const SUSPEND: &[&str] = &["--override", "suspend-triggers"];

#[test]
fn triggers_on_the_target_stay_and_do_not_fire() {
    on_each(&format!("{AUDITED}; {TRIGGERS}"), |stage| {
        stage.write(&format!("ALTER DATABASE shop CHARACTER SET latin1; {CHANGES}"));
        stage.apply_as_sql(SUSPEND).run().assert_refused(&["shop.t", "collation"]);
        stage.assert_untouched();
        assert!(!stage.recover(&[]).mentions("suspended"));
    });
}

#[test]
fn where_rows_go_as_sql_triggers_are_suspended_with_consent() {
    on_each(&format!("{AUDITED}; {TRIGGERS}"), |stage| {
        stage.write(CHANGES);
        stage.apply_as_sql(&[]).run().assert_refused(&["shop.t", "suspend-triggers"]);
        stage.assert_untouched();
        stage.apply_as_sql(SUSPEND).run().assert_success();
        stage.assert_recovered();
        stage.write("DROP TRIGGER gone; RENAME TABLE t TO u; INSERT INTO u VALUES (4, 4); DELETE FROM u WHERE id = 2");
        stage.apply_as_sql(SUSPEND).arg("--verify").run().assert_success();
        stage.assert_recovered();
    });
}

#[test]
fn suspended_triggers_come_back_after_a_kill() {
    for (nth, request) in [(2, "DROP TRIGGER"), (1, "`audit`"), (1, "SET @seen = 1; END"), (2, "SET @seen = 1; END")] {
        on_each(&format!("{AUDITED}; {TRIGGERS}"), |stage| {
            stage.write(CHANGES);
            let proxy = Proxy::to(stage.target.address());
            let held = proxy.on_nth(nth, request, Fault::Hold);
            let sink = stage.target.uri_through(&proxy) + "&row-events=false";
            let apply = redoubt().apply(&stage.source.binlog_uri(), &sink);
            let mut running = apply.args(["--from", &stage.start]).args(SUSPEND).spawn();
            wait_until("the request", || held.fired() || !running.is_running());
            let output = running.kill();
            assert!(output.was_killed() || nth > 1, "{request} was never sent: {output}");
            drop(proxy);
            stage.recover(SUSPEND);
        });
    }
}

#[test]
fn triggers_that_the_log_creates_do_not_fire_again() {
    on_each(AUDITED, |stage| {
        stage.write(TRIGGERS);
        stage.write(CHANGES);
        stage.apply_as_sql(&[]).run().assert_success();
        stage.assert_recovered();
        stage.write("DROP TRIGGER doubled; UPDATE t SET n = 9; INSERT INTO t VALUES (4, 4)");
        stage.recover(&[]);
    });
}

#[test]
fn a_program_whose_creation_goes_unanswered_is_created_once() {
    for fault in [Fault::Cut, Fault::DropReply] {
        on_each(AUDITED, |stage| {
            stage.write("CREATE TRIGGER noted AFTER DELETE ON t FOR EACH ROW SET @first = 1");
            stage.write("CREATE PROCEDURE idle() SET @second = 1");
            let proxy = Proxy::to(stage.target.address());
            let struck = ["SET @first = 1", "SET @second = 1"].map(|body| proxy.on(body, fault));
            let apply = redoubt().apply(&stage.source.binlog_uri(), &stage.target.uri_through(&proxy));
            apply.args(["--from", &stage.start]).run().assert_success();
            assert!(struck.iter().all(|trigger| trigger.fired()));
            stage.assert_recovered();
        });
    }
}

#[test]
fn the_event_scheduler_is_off_until_a_run_finishes() {
    let event = "CREATE EVENT tidy ON SCHEDULE EVERY 1 DAY STARTS '2037-01-01 00:00:00' DO DELETE FROM t";
    on_each(&format!("{AUDITED}; {event}"), |stage| {
        stage.write(&format!("{CHANGES}; {}", event.replace("tidy", "later")));
        stage.target.exec("SET GLOBAL event_scheduler = ON");
        stage.kill_at(1, "CREATE DEFINER", Fault::Hold);
        assert_eq!(stage.found("SELECT @@event_scheduler"), ["OFF"]);
        stage.recover(&[]);
        assert_eq!(stage.found("SELECT @@event_scheduler"), ["ON"]);
    });
}

#[test]
fn an_event_that_has_run_on_the_target_is_refused() {
    on_each(&format!("{AUDITED}; CREATE EVENT tidy ON SCHEDULE EVERY 1 SECOND DO DELETE FROM audit"), |stage| {
        stage.write(CHANGES);
        stage.target.exec("SET GLOBAL event_scheduler = ON");
        let has_run =
            "SELECT COUNT(*) FROM information_schema.events WHERE last_executed > created + INTERVAL 1 SECOND";
        wait_until("the event", || stage.target.number(has_run) == 1);
        stage.refuse(&[], &["tidy", "has run on the target", "scheduled-events"]);
    });
}

#[test]
fn a_cascade_through_a_table_that_the_side_server_lacks_is_refused() {
    on_each(FAMILY, |stage| {
        stage.target.exec("SET foreign_key_checks = 0; DROP TABLE shop.parent, shop.child");
        stage.write("INSERT INTO toy VALUES (400, 20); DELETE FROM parent WHERE id = 1");
        refused_if_cascades_are_hidden(stage, "shop.toy", "shop.child");
    });
}

#[test]
fn a_filter_follows_the_cascades_of_a_renamed_parent() {
    let setup = "CREATE TABLE p (id INT PRIMARY KEY); INSERT INTO p VALUES (1), (2);
         CREATE TABLE c (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES p (id) ON DELETE CASCADE); INSERT INTO c VALUES (1), (2)";
    on_each(setup, |stage| {
        stage.write("RENAME TABLE p TO p2; DELETE FROM p2 WHERE id = 1");
        stage.recover(&["--filter", "shop.c"]);
    });
}
