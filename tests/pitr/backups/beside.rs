//! Restoring some tables, onto a side server and beside the live ones.

use redoubt_kit::{Flavour, scratch_dir};

use super::{Site, on_each, whole_state};

const SHOP: &str = "CREATE TABLE customers (id INT PRIMARY KEY); CREATE TABLE other (id INT PRIMARY KEY); \
    CREATE TABLE rates (n INT); INSERT INTO rates VALUES (3); INSERT INTO other VALUES (1); \
    CREATE TABLE orders (id INT AUTO_INCREMENT PRIMARY KEY, customer INT, total INT, \
      CONSTRAINT of_customer FOREIGN KEY (customer) REFERENCES customers (id) ON DELETE CASCADE); \
    INSERT INTO customers VALUES (1), (2), (3); INSERT INTO orders (customer, total) VALUES (1, 1), (2, 2), (3, 3)";
const TRIGGER: &str =
    "CREATE TRIGGER rated BEFORE INSERT ON orders FOR EACH ROW SET NEW.total = NEW.total * (SELECT n FROM shop.rates)";
const WORK: [&str; 7] = [
    "DELETE FROM customers WHERE id = 2",
    "SET binlog_format = MIXED",
    "UPDATE shop.rates SET n = 5",
    "INSERT INTO shop.orders (customer, total) VALUES (1, 10)",
    "ALTER TABLE shop.orders ADD note VARCHAR(20) DEFAULT 'shop.orders'",
    "SET binlog_format = ROW",
    "UPDATE other SET id = 2",
];

#[test]
fn a_dropped_table_is_one_command_and_a_rename_away_on_the_live_server() {
    on_each(SHOP, |site| {
        site.write(&[TRIGGER]);
        site.backup();
        site.write(&WORK);
        let mut expected = whole_state(&site.source);
        let drop = site.write(&["DROP TABLE orders"]);
        site.write(&["UPDATE rates SET n = 6"]);
        let (live, sink) = (whole_state(&site.source), site.source.uri_with(""));
        let flags = ["--filter", "shop.orders", "--into", "rescue", "--before", &drop];
        let mut restore = || site.command(&["restore", "--sink-uri", &sink]);
        restore().args(&flags[..4]).run().assert_refused(&["has been dropped", &format!("--before {drop}")]);
        restore()
            .args(&flags[..2])
            .args(&flags[4..])
            .run()
            .assert_refused(&["already has shop.customers", "--into SCHEMA"]);

        for request in
            ["INSERT INTO redoubt.loaded", "`rescue__shop`.`orders` DROP FOREIGN KEY", "RENAME TABLE `rescue__"]
        {
            site.kill_restore(true, (1, request), &flags);
        }
        let output = site.command(&["restore", "--sink-uri", &sink, "--json"]).args(flags).run();
        let job = output.assert_success().json().pop().unwrap();
        let mut found = whole_state(&site.source);
        assert_eq!(found.rows.remove("rescue.orders").as_ref(), expected.rows.get("shop.orders"));
        assert!(found.rows.keys().eq(live.rows.keys()), "{:?}", found.rows.keys());
        assert!(live.rows.iter().all(|(name, rows)| !name.contains('.') || found.rows[name] == *rows));

        let lines =
            job["report"]["followUpSql"].as_array().unwrap().iter().map(|line| format!("{}\n", line.as_str().unwrap()));
        let script = scratch_dir();
        std::fs::write(
            script.path().join("follow-up.sql"),
            String::from_iter(lines) + "DROP DATABASE rescue; UPDATE shop.rates SET n = 5;",
        )
        .unwrap();
        site.source.restore(&script.path().join("follow-up.sql"));
        let mut found = whole_state(&site.source);
        for dump in [&mut found, &mut expected] {
            // The client that ran the script has another collation.
            dump.rows.remove("the schemas and their programs");
        }
        found.assert_same_as(&expected);
        assert_eq!(
            site.source.lines("SELECT trigger_name FROM information_schema.triggers WHERE trigger_schema = 'shop'"),
            ["rated"]
        );
    });
}

#[test]
fn a_filter_restores_its_tables_and_those_that_they_depend_on() {
    on_each(SHOP, |site| {
        site.write(&[TRIGGER, "CREATE USER b_app@'%'"]);
        site.backup();
        site.write(&WORK);
        site.assert_refused(&["--filter", "shop.odrers"], &["selects no table"]);
        site.restore(&["--filter", "shop.orders"]).run().assert_success();
        let (found, source) = (whole_state(&site.target), whole_state(&site.source));
        let tables = site.target.connect().tables("shop");
        assert!(tables.contains(&"customers".to_owned()) && !tables.contains(&"other".to_owned()), "{tables:?}");
        assert!(found.rows["shop.orders"] == source.rows["shop.orders"] && found.rows["the accounts"].is_empty());
    });
}

#[test]
fn a_table_beside_the_live_ones_draws_from_the_live_sequence() {
    let setup = "CREATE SEQUENCE ids NOCACHE; CREATE TABLE t (id INT PRIMARY KEY DEFAULT NEXTVAL(ids), n INT)";
    let mut site = Site::new(Flavour::MariaDb, setup);
    site.write(&["INSERT INTO t (n) VALUES (1)"]);
    site.backup();
    let (last, sink) = (site.write(&["INSERT INTO t (n) VALUES (2)"]), site.source.uri_with(""));
    site.write(&["INSERT INTO t (n) VALUES (3)"]);
    let flags = ["--filter", "shop.t", "--into", "rescue", "--until", &last];
    site.command(&["restore", "--sink-uri", &sink]).args(flags).run().assert_success();
    site.source.exec("INSERT INTO rescue.t (n) VALUES (9)");
    assert_eq!(site.source.lines("SELECT id, n FROM rescue.t ORDER BY id"), ["1\t1", "2\t2", "4\t9"]);
}

#[test]
fn a_table_that_has_been_renamed_is_put_beside_the_live_ones_by_its_later_name() {
    on_each("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)", |site| {
        site.backup();
        site.write(&["RENAME TABLE t TO u", "INSERT INTO u VALUES (2)"]);
        site.assert_refused(&["--filter", "shop.t", "--into", "rescue"], &["shop.t has been renamed"]);

        site.restore(&["--filter", "shop.u", "--into", "rescue"]).run().assert_success();

        assert_eq!(site.target.lines("SELECT id FROM rescue.u ORDER BY id"), ["1", "2"]);
    });
}
