//! What a backup holds comes back exactly, through a restore and through the vendor's client alone.

use redoubt_kit::{Flavour, scratch_dir};

use super::{Site, drop_accounts, files, name_of, numbers, on_each, whole_state};
use crate::columns::{self, LAX};
use crate::redoubt;
use crate::stage::{counters, session};

fn fill_with_values(site: &Site) {
    let all = [columns::NUMBERS, columns::TIMES, columns::STRINGS, columns::DOCUMENTS].concat();
    let mut db = session(&site.source);
    db.exec(LAX);
    for (at, column) in columns::of(site.source.flavour(), &all).into_iter().enumerate() {
        db.exec(&format!("CREATE TABLE v{at} (id INT PRIMARY KEY, v {})", column.sql_type));
        for (id, value) in column.literals().into_iter().chain(["NULL"]).enumerate() {
            db.exec(&format!("INSERT INTO v{at} VALUES ({id}, {value})"));
        }
    }
}

fn fill_with_objects(site: &Site) {
    site.write(&[
        "CREATE TABLE `odd\n(name` (`a,)` INT, b ENUM('2', '1', 'x'), c FLOAT, hidden INT DEFAULT 4 INVISIBLE)",
        "INSERT INTO `odd\n(name` (`a,)`, b, c, hidden) VALUES (1, '1', 1.0000001, 5), (1, '1', 1.0000001, 5), (NULL, NULL, -0e0, NULL)",
        "CREATE TABLE parent (id INT AUTO_INCREMENT PRIMARY KEY, code VARCHAR(9), twice INT AS (code * 2) STORED, UNIQUE KEY by_code (code))",
        "CREATE TABLE child (name VARCHAR(20) COLLATE utf8mb4_bin PRIMARY KEY, parent INT, other INT, n INT NOT NULL, KEY (n, parent), UNIQUE KEY (n), \
         FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE NO ACTION, FOREIGN KEY (other) REFERENCES parent (id) ON DELETE RESTRICT)",
        &format!("INSERT INTO parent (id, code) SELECT n + 1, n FROM {}", numbers(11_000)),
        &format!("INSERT INTO child SELECT CONCAT('é', n), n + 1, NULL, n FROM {}", numbers(11_000)),
        "DELETE FROM parent WHERE id > 10990",
        "CREATE TABLE plain (id INT PRIMARY KEY, t TEXT, FULLTEXT (t)) ENGINE = MyISAM",
        "INSERT INTO plain VALUES (1, 'a\\nb\\\\'), (2, 'NULL')",
        "CREATE TABLE parts (id INT PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 3",
        "INSERT INTO parts VALUES (1), (2), (3)",
        "CREATE FUNCTION z() RETURNS INT DETERMINISTIC RETURN 7",
        "CREATE VIEW z_inner AS SELECT id, z() z FROM parts",
        "CREATE VIEW a_outer AS SELECT * FROM z_inner",
        "SET sql_mode = 'ANSI_QUOTES'",
        "CREATE PROCEDURE \"p\"() BEGIN SELECT 'é;'; -- ;;\n SELECT 2; END",
        "SET sql_mode = DEFAULT",
        "CREATE TRIGGER second AFTER INSERT ON parts FOR EACH ROW SET @a = 2",
        "CREATE TRIGGER first AFTER INSERT ON parts FOR EACH ROW PRECEDES second SET @a = 1",
        "CREATE EVENT tidy ON SCHEDULE EVERY 1 SECOND DO DELETE FROM parts",
        "CREATE DATABASE empty_one CHARACTER SET latin1",
        "CREATE ROLE b_reader",
        "GRANT SELECT ON shop.* TO b_reader",
        "CREATE USER b_app@'%' IDENTIFIED BY 'secret'",
        "GRANT b_reader TO b_app@'%'",
        site.either("SET DEFAULT ROLE b_reader TO b_app@'%'", "SET DEFAULT ROLE b_reader FOR b_app@'%'"),
        "GRANT INSERT (id) ON shop.parts TO b_app@'%'",
        "GRANT EXECUTE ON PROCEDURE shop.p TO b_app@'%'",
    ]);
    if site.source.flavour() == Flavour::MariaDb {
        site.write(&[
            "CREATE SEQUENCE tickets NOCACHE",
            "CREATE TABLE drawn (id INT PRIMARY KEY DEFAULT NEXTVAL(tickets), u UUID, a INET6)",
            "INSERT INTO drawn (u, a) VALUES (UUID(), '::1'), (NULL, NULL)",
            "CREATE TABLE price (id INT PRIMARY KEY, n INT) WITH SYSTEM VERSIONING",
            "INSERT INTO price VALUES (1, 1), (2, 2)",
            "UPDATE price SET n = 3",
            "CREATE TABLE aria (n INT) ENGINE = Aria SELECT 5 n",
        ]);
    } else {
        site.write(&[
            "CREATE TABLE priced SELECT JSON_OBJECT('p', 9.90, 'q', JSON_ARRAY(0.9999999999999999e0, 1e-30)) j",
        ]);
    }
}

/// As docs/backup-format.md says to.
fn load_with_the_vendors_client(site: &Site) {
    let script = scratch_dir();
    let scripts = files(&site.backups()[0]).into_iter().filter(|file| name_of(file).ends_with(".sql.zst"));
    let text = Vec::from_iter(scripts.flat_map(|file| zstd::decode_all(&*std::fs::read(file).unwrap()).unwrap()));
    std::fs::write(script.path().join("all.sql"), text).unwrap();
    let mut client = site.target.connected(&site.target.flavour().client_program());
    client.args(["--binary-mode", "--comments", "--max-allowed-packet=1G"]);
    let output = client.stdin(std::fs::File::open(script.path().join("all.sql")).unwrap()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn every_value_and_every_kind_of_object_comes_back() {
    on_each("DO 0", |site| {
        fill_with_values(site);
        fill_with_objects(site);
        // That makes small ranges, by a string too.
        site.backup_command().args(["--max-rows-per-second", "8000"]).run().assert_success();
        load_with_the_vendors_client(site);
        whole_state(&site.target).assert_same_as(&whole_state(&site.source));
        drop_accounts(&site.target);
        site.target.wipe();

        site.write(&[
            "DELETE FROM parent WHERE id < 5",
            "CREATE USER b_late@'%'",
            "ALTER USER b_app@'%' IDENTIFIED BY 'newer'",
        ]);
        site.target.exec("SET GLOBAL event_scheduler = ON");
        let output = site.assert_restores(&[]);
        assert!(output.mentions("SET GLOBAL event_scheduler = ON"), "{output}");
        assert_eq!(site.target.lines("SELECT @@event_scheduler"), ["OFF"]);
        assert_eq!(counters(&site.target), counters(&site.source));
        let gtids = site.target.lines(site.either("SELECT @@gtid_executed", "SELECT @@gtid_slave_pos")).concat();
        assert!(gtids.contains(&site.source.gtids()), "{gtids}");
        if site.source.flavour() == Flavour::MariaDb {
            let history = "SELECT *, row_start, row_end FROM shop.price FOR SYSTEM_TIME ALL ORDER BY 1, 2; SELECT NEXTVAL(shop.tickets)";
            assert_eq!(site.target.lines(history), site.source.lines(history));
        }
        let mut login = site.target.connected(&site.target.flavour().client_program());
        login.args([
            "--user=b_app",
            "--password=newer",
            "-e",
            "INSERT INTO shop.parts (id) SELECT MAX(id) FROM shop.parent",
        ]);
        let output = login.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

        // The other way of loading rows, into a server whose tables were dropped and whose ledger and accounts were not.
        site.write(&["ALTER USER b_late@'%' ACCOUNT LOCK"]);
        site.target.exec("SET foreign_key_checks = 0; DROP DATABASE shop; DROP DATABASE empty_one");
        let was_loading = site.target.number("SELECT @@local_infile");
        site.target.exec(&format!("SET GLOBAL local_infile = {}", 1 - was_loading));
        site.assert_restores(&[]);
        site.target.exec(&format!("SET GLOBAL local_infile = {was_loading}"));
    });
}

#[test]
fn a_user_without_super_takes_a_whole_backup_and_one_who_cannot_see_all_is_refused() {
    on_each("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)", |site| {
        site.write(&[
            "CREATE TRIGGER g BEFORE INSERT ON t FOR EACH ROW SET @a = 1",
            "CREATE USER b_dr@'%'",
            "GRANT ALL ON shop.* TO b_dr@'%'",
        ]);
        let (uri, storage) = (format!("mysql://b_dr@{}/", site.source.address()), site.storage());
        let backup = || redoubt().command(["backup", "--source-uri", &uri, "--storage", &storage]).run();
        backup().assert_refused(&[
            "SOURCE_DENIED",
            "GRANT SELECT, SHOW VIEW, TRIGGER, EVENT, RELOAD, REPLICATION CLIENT ON *.*",
        ]);
        // As on a hosted service, where no global lock can be had.
        site.write(&["GRANT SELECT, SHOW VIEW, TRIGGER, EVENT, LOCK TABLES, REPLICATION CLIENT ON *.* TO b_dr@'%'"]);
        backup().assert_success();
        site.write(&["GRANT RELOAD ON *.* TO b_dr@'%'", "INSERT INTO t VALUES (2)"]);
        backup().assert_success();
        site.assert_restores(&[]);
    });
}

#[test]
fn a_column_that_was_worked_out_in_its_writers_zone_keeps_its_value() {
    let setup = "CREATE TABLE visit (id INT PRIMARY KEY, seen TIMESTAMP NULL ON UPDATE CURRENT_TIMESTAMP, local DATETIME AS (seen) STORED)";
    on_each(setup, |site| {
        for (id, zone) in ["+09:00", "-03:30", "+00:00"].into_iter().enumerate() {
            site.write(&[
                &format!("SET time_zone = '{zone}'"),
                &format!("INSERT INTO visit (id, seen) VALUES ({id}, '2026-05-01 03:00')"),
            ]);
        }
        site.backup();
        site.assert_restores(&[]);
        assert_eq!(site.target.lines("SELECT DISTINCT local FROM shop.visit"), ["2026-05-01 03:00:00"]);
    });
}
