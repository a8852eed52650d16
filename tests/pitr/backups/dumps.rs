//! Restoring from other tools' backups.

use std::process::Command;

use redoubt_kit::{Flavour, scratch_dir, tool};

use super::{Site, numbers, on_each};

fn fill(site: &Site) {
    site.write(&[
        "CREATE TABLE orders (id INT AUTO_INCREMENT PRIMARY KEY, note TEXT)",
        &format!("INSERT INTO orders SELECT n + 1, CONCAT('é;\\n\\'', REPEAT('x', 900)) FROM {}", numbers(3000)),
        "CREATE TABLE audit (id INT)",
        "CREATE VIEW notes AS SELECT note FROM orders",
        "CREATE TRIGGER watch AFTER INSERT ON orders FOR EACH ROW BEGIN INSERT INTO audit VALUES (NEW.id);\nSET @a = 1; END",
    ]);
}

#[test]
fn a_dump_is_loaded_and_continued_also_after_a_kill() {
    on_each("DO 0", |site| {
        fill(site);
        let dump = site.source.backup(&["shop", "mysql"]);
        // As later releases of mariadb-dump begin each table's rows.
        let text = std::fs::read(dump.path()).unwrap();
        let at = text.windows(21).position(|line| line == b"INSERT INTO `orders` ").unwrap();
        std::fs::write(
            dump.path(),
            [&text[..at], b"SET @OLD_AUTOCOMMIT=@@AUTOCOMMIT, @@AUTOCOMMIT=0;\n", &text[at..]].concat(),
        )
        .unwrap();
        let from = ["--from", dump.path().to_str().unwrap()];
        site.write(&["INSERT INTO orders (note) VALUES ('late')"]);
        let (cut, text) = (dump.path().with_file_name("cut.sql"), std::fs::read(dump.path()).unwrap());
        std::fs::write(&cut, &text[..text.len() / 2]).unwrap();
        site.assert_refused(&["--from", cut.to_str().unwrap()], &["cut short"]);
        site.kill_restore(false, (2, "INSERT INTO `orders`"), &from);
        assert!(site.assert_restores(&from).mentions("of accounts"));
    });
}

#[test]
fn a_dump_without_its_rows_is_refused_and_one_of_empty_tables_is_not() {
    on_each("CREATE TABLE orders (id INT PRIMARY KEY)", |site| {
        let empty = site.source.backup(&["shop"]);
        site.write(&["INSERT INTO orders VALUES (1)"]);
        let bare = site.source.backup_with(&["shop"], &["--no-data"]);
        site.write(&["INSERT INTO orders VALUES (2)"]);
        site.assert_refused(&["--from", bare.path().to_str().unwrap()], &["has no rows"]);
        site.assert_restores(&["--from", empty.path().to_str().unwrap()]);
    });
}

#[test]
fn mydumpers_directory_is_loaded_and_continued() {
    let (mut site, dir) = (Site::new(Flavour::MariaDb, "DO 0"), scratch_dir());
    fill(&site);
    let mut dumper = Command::new(tool("mydumper"));
    dumper.args(["--host=127.0.0.1", "--user=root", "--compress", "--triggers", "--routines", "--rows=1000"]);
    let output =
        dumper.arg(format!("--port={}", site.source.port())).arg("--outputdir").arg(dir.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    site.write(&["INSERT INTO orders (note) VALUES ('late')"]);
    site.restore(&["--from", dir.path().to_str().unwrap()]).run().assert_success();
    let rows = "SELECT COUNT(*), SUM(CRC32(note)) FROM shop.notes; SELECT * FROM shop.audit; \
                SELECT trigger_name FROM information_schema.triggers WHERE trigger_schema = 'shop'";
    assert_eq!(site.target.lines(rows), site.source.lines(rows));
}
