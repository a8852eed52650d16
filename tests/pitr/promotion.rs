//! A recovered server as the new primary.

use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, wait_until};

use crate::redoubt;
use crate::stage::{Borrowed, on_each, state};

const TABLES: &str = "CREATE TABLE t (id INT PRIMARY KEY)";

fn insert(server: &Source, ids: std::ops::RangeInclusive<u32>) {
    server.exec(&ids.map(|id| format!("INSERT INTO shop.t VALUES ({id});")).collect::<String>());
}

/// A lost MariaDB primary, a replica that had all of it, one that lagged, and the primary's replacement.
struct Rebuilt {
    primary: Source,
    start: String,
    level: Source,
    lagging: Source,
    target: Source,
}

impl Rebuilt {
    fn new(keeps_server_id: bool) -> Self {
        let primary = Source::start(Flavour::MariaDb, &[]);
        let (level, lagging) = (primary.replica(&[]), primary.replica(&[]));
        let old_id = format!("--server-id={}", primary.server_id());
        let target = Source::start(Flavour::MariaDb, &Vec::from_iter(keeps_server_id.then_some(old_id.as_str())));
        for server in [&primary, &target] {
            server.exec(&format!("CREATE DATABASE shop; USE shop; {TABLES}"));
        }
        let start = primary.gtids();
        insert(&primary, 1..=30);
        lagging.catch_up(&primary);
        lagging.promote();
        insert(&primary, 31..=60);
        level.catch_up(&primary);
        level.promote();
        Self { primary, start, level, lagging, target }
    }

    fn apply(&self, sink_uri: &str) -> redoubt_kit::Invocation {
        redoubt().apply(&self.primary.binlog_uri(), sink_uri).args(["--from", &self.start])
    }
}

fn on_mariadb(test: impl FnOnce()) {
    if Flavour::private().contains(&Flavour::MariaDb) {
        test();
    }
}

#[test]
fn a_surviving_replica_gets_all_new_writes_and_one_that_lagged_stops() {
    on_mariadb(|| {
        // With a row a batch the job logs more transactions than the source had.
        for (keeps_server_id, options, flags) in
            [(true, "", &[][..]), (true, "max-txn-row=1", &[]), (false, "", &["--no-target-binlog"])]
        {
            let rebuilt = Rebuilt::new(keeps_server_id);
            let Rebuilt { level, lagging, target, .. } = &rebuilt;
            for _ in 0..2 {
                rebuilt.apply(&target.uri_with(options)).args(flags).run().assert_success();
            }
            redoubt().command(["ledger", "seal", "--sink-uri", &target.uri()]).run().assert_success();
            insert(target, 101..=180);

            level.follow(target);
            wait_until("the last write", || level.number("SELECT COUNT(*) FROM shop.t WHERE id = 180") == 1);
            state(level).assert_same_as(&state(target));

            lagging.follow(target);
            wait_until("the replica to stop", || {
                lagging.lines("SHOW REPLICA STATUS")[0].contains("rror")
                    || lagging.number("SELECT MAX(id) FROM shop.t") > 30
            });
            assert_eq!(lagging.number("SELECT COUNT(*) FROM shop.t"), 30);
        }
    });
}

#[test]
fn what_the_source_issued_after_the_stop_point_is_not_issued_again() {
    on_mariadb(|| {
        let rebuilt = Rebuilt::new(true);
        let sequence = |gtid: String| gtid.rsplit('-').next().unwrap().parse::<u64>().unwrap();
        let stop = rebuilt.lagging.gtids();
        rebuilt.apply(&rebuilt.target.uri()).args(["--until", &stop]).run().assert_success();
        insert(&rebuilt.target, 101..=101);
        assert!(sequence(rebuilt.target.last_gtid()) > sequence(rebuilt.primary.last_gtid()));

        rebuilt.lagging.follow(&rebuilt.target);
        wait_until("the new write", || rebuilt.lagging.number("SELECT COUNT(*) FROM shop.t WHERE id = 101") == 1);
        state(&rebuilt.lagging).assert_same_as(&state(&rebuilt.target));
    });
}

#[test]
fn a_user_who_cannot_keep_gtids_from_being_issued_twice_is_told_the_grant() {
    on_mariadb(|| {
        let rebuilt = Rebuilt::new(true);
        let target = &rebuilt.target;
        target.exec(
            "SET sql_log_bin = 0; CREATE USER modest@'127.0.0.1'; GRANT ALL ON shop.* TO modest@'127.0.0.1';
             GRANT CREATE, SELECT, INSERT, UPDATE, DELETE ON redoubt.* TO modest@'127.0.0.1'",
        );
        let sink = target.uri().replace("root", "modest");
        let grant = "GRANT BINLOG REPLAY, REPLICATION SLAVE ADMIN ON *.*";
        rebuilt.apply(&sink).run().assert_refused(&["TARGET_DENIED", "server_id", grant, "reused-gtids"]);
        assert_eq!(target.number("SELECT COUNT(*) FROM shop.t"), 0);

        target.exec(&format!("SET sql_log_bin = 0; {grant} TO modest@'127.0.0.1'"));
        rebuilt.apply(&sink).run().assert_success();
        assert_eq!(
            target.lines("SELECT @@gtid_binlog_pos, @@gtid_slave_pos"),
            [format!("{0}\t{0}", rebuilt.primary.gtids())]
        );
    });
}

#[test]
fn the_gtid_state_covers_each_point_reached_unless_tables_were_left_out() {
    on_each(TABLES, |stage| {
        let covers = |gtids: &str| {
            let mysql = format!("SELECT GTID_SUBSET('{gtids}', @@global.gtid_executed)");
            let mariadb = format!("SELECT @@gtid_current_pos = '{gtids}' OR @@gtid_slave_pos = '{gtids}'");
            stage.target.number(stage.either(&mysql, &mariadb)) == 1
        };
        stage.write("INSERT INTO t VALUES (1); CREATE TABLE left_out (id INT); DROP TABLE left_out");
        stage.recover(&["--filter", "shop.t"]);
        assert!(!covers(&stage.source.gtids()));

        stage.target.exec("DELETE FROM shop.t; DROP DATABASE redoubt");
        for id in 2..4 {
            stage.write(&format!("INSERT INTO t VALUES ({id})"));
            stage.recover(&[]);
            assert!(covers(&stage.source.gtids()));
        }
    });
}

#[test]
fn accounts_that_a_run_left_out_are_never_called_applied() {
    on_each(TABLES, |stage| {
        stage.write("INSERT INTO t VALUES (1); CREATE USER left_out; INSERT INTO t VALUES (2)");
        stage.recover(&[]);
        let output = stage.apply(&["--accounts"]).run();
        assert!(
            !output
                .assert_refused(&["LEDGER_MISMATCH", "left accounts out", "CREATE USER"])
                .mentions("already applied")
        );

        stage.target.exec("DELETE FROM shop.t");
        stage.recover(&["--accounts", "--override", "stale-ledger"]);
        stage.recover(&["--accounts"]);
        for server in [&stage.source, &stage.target] {
            server.exec("DROP USER left_out");
        }
    });
}

#[test]
fn a_target_can_be_restored_and_recovered_again_despite_the_gtids_left_on_it() {
    on_each(TABLES, |stage| {
        let first = stage.write("INSERT INTO t VALUES (1)");
        stage.write("INSERT INTO t VALUES (2)");
        stage.recover(&[]);
        stage.target.exec("DELETE FROM shop.t");
        stage.recover(&["--override", "stale-ledger"]);

        stage.target.exec("DELETE FROM shop.t");
        let earlier = || stage.apply(&["--override", "stale-ledger", "--until", &first]).run();
        if stage.target.flavour() == Flavour::MySql {
            earlier().assert_refused(&["TARGET_MISMATCH", "RESET BINARY LOGS AND GTIDS"]);
            stage.target.exec("RESET BINARY LOGS AND GTIDS");
        }
        earlier().assert_success();
        assert_eq!(stage.found("SELECT * FROM t"), ["1"]);
        let claimed = stage.found(stage.either("SELECT @@global.gtid_executed", "SELECT @@gtid_slave_pos")).join("");
        assert!(!claimed.contains(&stage.source.gtids()), "{claimed}");
    });
}

#[test]
fn a_filter_that_leaves_nothing_out_still_sets_the_gtid_state() {
    on_each("CREATE TABLE t (id INT PRIMARY KEY)", |stage| {
        stage.write("INSERT INTO t VALUES (1)");
        stage.recover(&["--filter", "shop.*"]);
        let claimed = stage.found(stage.either("SELECT @@global.gtid_executed", "SELECT @@gtid_slave_pos")).join("");
        assert!(claimed.contains(&stage.source.gtids()), "{claimed}");
    });
}

#[test]
fn the_next_disaster_needs_no_override_though_the_backup_has_the_ledger() {
    for is_sealed in [false, true] {
        on_each("CREATE TABLE t (id INT PRIMARY KEY)", |stage| {
            stage.write("INSERT INTO t VALUES (1)");
            stage.recover(&[]);
            let (promoted, next) = (&stage.target, Borrowed::new(stage.target.flavour()));
            if is_sealed {
                redoubt().command(["ledger", "seal", "--sink-uri", &promoted.uri()]).run().assert_success();
            }
            promoted.exec("INSERT INTO shop.t VALUES (2)");
            let backup = promoted.backup(&["shop", "redoubt"]);
            promoted.exec("INSERT INTO shop.t VALUES (3)");
            next.restore(backup.path());
            let apply = || redoubt().apply(&promoted.binlog_uri(), &next.uri()).arg("--from").arg(backup.path()).run();
            assert!(apply().assert_success().mentions("came with the backup"));
            promoted.exec("INSERT INTO shop.t VALUES (4)");
            assert!(!apply().assert_success().mentions("came with the backup"));
            assert_eq!(next.lines("SELECT * FROM shop.t"), ["1", "2", "3", "4"]);
        });
    }
}
