//! Foreign keys, their cascades, and triggers.

use super::conflicts;
use crate::backups::on_each;

const SHOP: &str = "CREATE TABLE customers (id INT PRIMARY KEY, boss INT, FOREIGN KEY (boss) REFERENCES customers (id)); \
    CREATE TABLE orders (id INT PRIMARY KEY, customer INT, note VARBINARY(20), price DECIMAL(6,2), f FLOAT, j JSON, at TIMESTAMP NULL, \
      FOREIGN KEY (customer) REFERENCES customers (id) ON DELETE CASCADE ON UPDATE CASCADE); \
    CREATE TABLE items (o INT, line INT, PRIMARY KEY (o, line), FOREIGN KEY (o) REFERENCES orders (id) ON DELETE CASCADE); \
    CREATE TABLE calls (id INT PRIMARY KEY, customer INT, FOREIGN KEY (customer) REFERENCES customers (id) ON DELETE SET NULL); \
    INSERT INTO customers VALUES (3, NULL), (2, 3), (1, 2), (4, NULL), (5, NULL); INSERT INTO calls VALUES (1, 1), (2, 4); \
    INSERT INTO orders SELECT id, id, 'a,''\\n\\0)', -1.50, 0.1, JSON_OBJECT('p', 9.90), '2026-03-01 10:00' FROM customers; \
    INSERT INTO items SELECT id, 1 FROM orders";
const DELETE_THREE: &str = "DELETE FROM customers WHERE id < 4 ORDER BY id";

#[test]
fn what_a_cascade_removed_is_rebuilt_from_a_backup_and_the_log() {
    on_each(SHOP, |site| {
        site.backup();
        site.write(&[
            "INSERT INTO orders (id, customer) VALUES (10, 1), (11, 2)",
            "INSERT INTO items VALUES (10, 1), (1, 2), (11, 1)",
            "UPDATE orders SET customer = 4 WHERE id = 2",
            "UPDATE orders SET customer = 3, price = 7 WHERE id = 4",
            "DELETE FROM orders WHERE id = 11",
            "INSERT INTO orders (id, customer) VALUES (11, 2)",
        ]);
        let output = site.assert_undoes(&["UPDATE orders SET price = 0 WHERE id = 1", DELETE_THREE]);
        assert!(output.mentions("rebuilt from a backup"), "{output}");
        site.assert_undoes(&["UPDATE customers SET id = 50 WHERE id = 5"]);
    });
}

#[test]
fn without_a_backup_the_cascade_is_said_before_any_write() {
    on_each(SHOP, |site| {
        let gtid = site.write(&[DELETE_THREE]);
        site.assert_not_undone(
            &gtid,
            &["no backup", "--override lost-children:shop.orders", "lost-children:shop.calls"],
        );
        site.undo(&[&gtid]).args(["--execute", "--override", "lost-children"]).run().assert_success();
        assert_eq!(
            site.source.lines("SELECT COUNT(*) FROM shop.customers; SELECT COUNT(*) FROM shop.orders"),
            ["5", "2"]
        );
    });
}

#[test]
fn no_row_is_orphaned_and_no_later_child_is_removed() {
    on_each(SHOP, |site| {
        let gtid = site.write(&[
            "BEGIN",
            "DELETE FROM calls WHERE id = 2",
            "INSERT INTO customers VALUES (6, NULL), (7, NULL), (8, 7)",
            "INSERT INTO orders (id, customer) VALUES (6, 6), (7, 7)",
            "COMMIT",
        ]);
        site.write(&["DELETE FROM customers WHERE id = 4", "INSERT INTO items VALUES (6, 1)"]);
        let expected = [
            "calls id = 2: its parent is gone",
            "customers id = 6: rows of shop.orders refer to it",
            "orders id = 6: rows of shop.items refer to it",
        ];
        for flags in [&["--json"][..], &["--json", "--execute"]] {
            assert_eq!(conflicts(&site.undo(&[&gtid]).args(flags).run()), expected);
        }
        assert_eq!(
            site.source.lines("SELECT id FROM shop.customers WHERE id > 5; SELECT o FROM shop.items WHERE o > 5"),
            ["6", "6"]
        );
    });
}

#[test]
fn a_modest_user_undoes_what_triggers_wrote_and_the_writes_replicate() {
    let tables = "CREATE TABLE stock (id INT PRIMARY KEY, n INT, code INT UNIQUE); INSERT INTO stock VALUES (1, 5, 1), (2, 6, 2), (3, 7, 3); \
        CREATE TABLE audit (id INT AUTO_INCREMENT PRIMARY KEY, n INT)";
    on_each(tables, |site| {
        site.write(&[
            "CREATE TRIGGER noted AFTER DELETE ON stock FOR EACH ROW INSERT INTO audit (n) VALUES (OLD.n)",
            "CREATE TRIGGER raised BEFORE INSERT ON stock FOR EACH ROW SET NEW.n = NEW.n + 100",
            "CREATE USER b_dba@'%'",
            "GRANT SELECT, INSERT, UPDATE, DELETE ON shop.* TO b_dba@'%'",
            "GRANT PROCESS ON *.* TO b_dba@'%'",
        ]);
        site.backup();
        let gtid = site.write(&["DELETE FROM stock"]);
        site.write(&["INSERT INTO stock VALUES (9, 0, 2)"]);
        let (sink, grant) =
            (format!("mysql://b_dba@{}/", site.source.address()), site.either("REPLICATION_APPLIER", "BINLOG REPLAY"));
        let flags = ["undo", "--sink-uri", &sink, "--transaction", &gtid, "--execute"];
        site.command(&flags).run().assert_refused(&["fire a second time", grant]);
        site.write(&[&format!("GRANT {grant} ON *.* TO b_dba@'%'")]);
        assert_eq!(
            conflicts(&site.command(&flags).arg("--json").run()),
            ["stock id = 2: another row has taken one of its unique values"]
        );
        assert_eq!(
            site.source.lines("SELECT id, n FROM shop.stock ORDER BY id; SELECT * FROM shop.audit"),
            ["1\t5", "3\t7", "9\t100"]
        );
        assert_eq!(site.source.lines("SHOW DATABASES LIKE 'redoubt'"), [""; 0]);
        site.assert_restores(&[]);
    });
}

#[test]
fn cascades_by_several_keys_and_in_a_circle_are_rebuilt_or_refused() {
    let tables = "CREATE TABLE users (id INT PRIMARY KEY, code INT UNIQUE, boss INT, FOREIGN KEY (boss) REFERENCES users (id) ON DELETE CASCADE); \
        CREATE TABLE coupons (id INT PRIMARY KEY); \
        CREATE TABLE docs (id INT PRIMARY KEY, author INT, editor INT, code INT, \
          FOREIGN KEY (author) REFERENCES users (id) ON DELETE SET NULL, FOREIGN KEY (editor) REFERENCES users (id) ON DELETE SET NULL, \
          FOREIGN KEY (code) REFERENCES users (code) ON UPDATE CASCADE); \
        CREATE TABLE orders (id INT PRIMARY KEY, u INT, coupon INT, CONSTRAINT of_user FOREIGN KEY (u) REFERENCES users (id) ON DELETE CASCADE, \
          FOREIGN KEY (coupon) REFERENCES coupons (id) ON DELETE SET NULL); \
        INSERT INTO users VALUES (1, NULL, 1), (2, NULL, 1), (3, 30, NULL), (4, NULL, NULL); INSERT INTO coupons VALUES (1); \
        INSERT INTO docs VALUES (1, 2, 2, 30); INSERT INTO orders VALUES (1, 2, 1), (2, 4, NULL)";
    on_each(tables, |site| {
        site.backup();
        site.write(&["DELETE FROM coupons", "INSERT INTO coupons VALUES (1)"]);
        site.assert_undoes(&["DELETE FROM users WHERE id = 1"]);
        site.assert_undoes(&["UPDATE users SET code = NULL"]);

        let deleted = site.write(&["DELETE FROM users WHERE id = 4"]);
        site.write(&["INSERT INTO users VALUES (4, 44, NULL)"]);
        let listed = conflicts(&site.undo(&[&deleted]).args(["--json", "--execute"]).run());
        assert_eq!(
            listed,
            ["orders id = 2: another row has taken its parent's key", "users id = 4: its key has been taken since"]
        );
        let again = site.write(&["DELETE FROM users WHERE id = 4"]);
        site.undo(&[&deleted, &again]).run().assert_refused(&["deleted a parent twice"]);
        site.write(&["ALTER TABLE orders DROP FOREIGN KEY of_user"]);
        site.assert_not_undone(&again, &["has since lost a foreign key"]);
        if site.source.flavour() == redoubt_kit::Flavour::MariaDb {
            let replaced = site.write(&["CREATE OR REPLACE TABLE orders (id INT PRIMARY KEY) SELECT 9 id"]);
            site.assert_not_undone(&replaced, &["does not have what that took away"]);
        }
    });
}
