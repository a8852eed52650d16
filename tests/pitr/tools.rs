//! Histories and backups that the usual tools make, on a MariaDB in its default format and in row format.

use std::path::Path;
use std::process::Command;

use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, Server, scratch_dir, tool};

use crate::redoubt;
use crate::stage::{Stage, on_only, session, state};

const SHOP: &str = "CREATE TABLE orders (id INT AUTO_INCREMENT PRIMARY KEY, total INT, weight FLOAT);
     INSERT INTO orders (total, weight) SELECT seq, 0.5 FROM seq_1_to_300; CREATE TABLE audit (id INT, total INT)";
const TRIGGER: &str =
    "CREATE TRIGGER watch AFTER UPDATE ON orders FOR EACH ROW INSERT INTO audit VALUES (NEW.id, NEW.total)";
const WORK: &str =
    "SET binlog_format = MIXED; UPDATE orders SET total = total + 1 WHERE id < 9; DELETE FROM orders WHERE id % 50 = 0;
     SET binlog_format = ROW; UPDATE orders SET total = 0 WHERE id > 290";

#[track_caller]
fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}

fn percona(name: &str, stage: &Stage, options: &[&str], dsn: &str) {
    let dsn = format!("h=127.0.0.1,P={},u=root{dsn}", stage.source.port());
    run(Command::new(tool(name))
        .args(["--no-version-check", "--recursion-method=none", "--chunk-size=100"])
        .args(options)
        .arg(dsn));
}

#[test]
fn what_pt_table_checksum_writes_is_recovered() {
    on_only(Flavour::MariaDb, SHOP, |stage| {
        stage.write(WORK);
        percona("pt-table-checksum", stage, &["--no-check-binlog-format", "--databases=shop"], "");
        stage.write("UPDATE orders SET total = 1");
        stage.assert_logged("REPLACE INTO `percona`.`checksums`");
        // Its times are by the zone of the source's machine.
        let zone = stage.source.lines("SELECT TIME_FORMAT(TIMEDIFF(NOW(), UTC_TIMESTAMP()), '%H:%i')").remove(0);
        let sink =
            stage.target.uri_with(&format!("time-zone={}{zone}", if zone.starts_with('-') { "" } else { "%2B" }));
        redoubt().apply(&stage.source.binlog_uri(), &sink).args(["--from", &stage.start]).run().assert_success();
        stage.assert_recovered();
    });
}

#[test]
fn a_table_is_recovered_through_pt_online_schema_change() {
    for (format, flags) in [("ROW", &[][..]), ("MIXED", &["--filter", "shop.orders"])] {
        on_only(Flavour::MariaDb, SHOP, |stage| {
            stage.write(WORK);
            let options = ["--execute", "--alter=ADD note VARCHAR(9)", &format!("--set-vars=binlog_format={format}")];
            std::thread::scope(|scope| {
                let change = scope.spawn(|| percona("pt-online-schema-change", stage, &options, ",D=shop,t=orders"));
                let mut db = session(&stage.source);
                db.exec(&format!("SET binlog_format = {format}"));
                for id in (1..300).cycle().take_while(|_| !change.is_finished()) {
                    // It may lose a deadlock.
                    let _ = db.try_rows(format!("UPDATE orders SET total = total + 1 WHERE id = {id}"));
                    std::thread::sleep(std::time::Duration::from_millis(2));
                }
            });
            stage.write("UPDATE orders SET note = 'new' WHERE id < 5");
            stage.recover(flags);
        });
    }
}

fn recover(source: &Source, backup: &Path, target: &Server) {
    session(source).exec(WORK);
    redoubt()
        .apply(&source.binlog_uri(), &target.uri())
        .arg("--from")
        .arg(backup)
        .arg("--verify")
        .run()
        .assert_success();
    let rows = "SELECT * FROM shop.orders; SELECT * FROM shop.audit; SELECT action_statement FROM information_schema.triggers WHERE trigger_schema = 'shop'";
    assert_eq!(target.lines(rows), source.lines(rows));
}

#[test]
fn a_recovery_starts_from_what_mydumper_wrote() {
    on_only(Flavour::MariaDb, &format!("{SHOP}; {TRIGGER}"), |stage| {
        let (dir, login) = (scratch_dir(), |server: &Server| {
            ["--host=127.0.0.1".into(), "--user=root".into(), format!("--port={}", server.port())]
        });
        let backup = dir.path().join("backup");
        run(Command::new(tool("mydumper"))
            .args(login(&stage.source))
            .args(["--database=shop", "--triggers", "--outputdir"])
            .arg(&backup));
        stage.target.clear();
        run(Command::new(tool("myloader")).args(login(&stage.target)).arg("--directory").arg(&backup));
        recover(&stage.source, &backup, &stage.target);
    });
}

#[test]
fn a_recovery_starts_from_what_mariadb_backup_wrote() {
    on_only(Flavour::MariaDb, &format!("{SHOP}; {TRIGGER}"), |stage| {
        let dir = scratch_dir();
        let (backup, program) = (dir.path().join("backup"), tool("mariadb-backup"));
        let login =
            ["--host=127.0.0.1".to_owned(), "--user=root".to_owned(), format!("--port={}", stage.source.port())];
        run(Command::new(&program).args(["--no-defaults", "--backup"]).args(login).arg("--target-dir").arg(&backup));
        run(Command::new(&program).args(["--no-defaults", "--prepare", "--target-dir"]).arg(&backup));
        let target = Server::start(Flavour::MariaDb, &[&format!("--datadir={}", backup.display())]);
        recover(&stage.source, &backup, &target);
        state(&target).assert_same_as(&stage.source_state());
    });
}
