//! The runbook's stories about MySQL and MariaDB, one after the other on the same primary.

use jiff::{SignedDuration, Timestamp};
use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, scratch_dir, wait_until};

use crate::{blocks, redoubt, shell};

pub const HEADING: &str = "## A table was dropped";

#[test]
fn a_dropped_table_is_brought_back_an_update_undone_and_then_the_whole_primary_restored() {
    let ([primary, successor], dir) = ([(); 2].map(|()| Source::start(Flavour::MariaDb, &[])), scratch_dir());
    let relay = redoubt().command(["relay", "--source-uri", &primary.source_uri()]);
    let _relay = relay.arg("--dir").arg(dir.path()).spawn();
    primary.exec(
        "CREATE DATABASE shop; USE shop; CREATE TABLE users (id INT PRIMARY KEY); CREATE USER app@'%';
         CREATE TABLE orders (id INT PRIMARY KEY, state VARCHAR(10)); INSERT INTO orders VALUES (1, 'new'), (2, 'new')",
    );
    let storage = format!("file://{}", dir.path().display());
    redoubt().command(["backup", "--source-uri", &primary.uri_with(""), "--storage", &storage]).run().assert_success();
    primary.exec(
        "USE shop; UPDATE orders SET state = 'shipped' WHERE id = 1; DELETE FROM orders WHERE id = 2;
         ALTER TABLE orders ADD note TEXT; INSERT INTO users VALUES (1); INSERT INTO orders VALUES (3, 'new', 'é')",
    );
    let mut expected = primary.dump(&["shop"]);
    primary.exec("DROP TABLE shop.orders");
    let culprit = primary.last_gtid();
    primary.exec("INSERT INTO shop.users VALUES (2)");
    expected.rows.extend(primary.dump(&["shop"]).rows);

    let places = [
        ("s3://dr-logs/shop", storage.clone()),
        ("2026-12-20T14:00:00Z", (Timestamp::now() - SignedDuration::from_mins(30)).to_string()),
        ("mysql://root@primary:3306/", primary.uri_with("")),
        ("mysql://root@successor:3306/", successor.uri_with("")),
        ("--host primary", format!("--no-defaults --host 127.0.0.1 --port {}", primary.port())),
        ("0-1-4711", culprit.clone()),
    ];
    let page = std::fs::read_to_string("docs/runbook.md").unwrap();
    let [find, rescue, rename, history, preview, undo, look, restore, seal] =
        blocks(page.split_once(HEADING).unwrap().1, &places);
    let run = |block: &str| shell(dir.path(), "mariadb", block);
    let wait_for_relay = || {
        let meta = || redoubt().command(["meta", "--storage", &storage]).run();
        wait_until("the relay to catch up", || meta().mentions(&primary.last_gtid()));
    };

    wait_for_relay();
    let listing = run(&find).stdout;
    let flag = listing.split_once("DROP TABLE").unwrap().1.lines().find(|line| line.contains("--before"));
    assert!(flag.is_some_and(|line| line.ends_with(&format!("--before {culprit}"))), "{listing}");
    run(&rescue).assert_success();
    run(&rename).assert_success();
    primary.dump(&["shop"]).assert_same_as(&expected);

    primary.exec("UPDATE shop.orders SET state = 'lost'");
    let mistake = primary.last_gtid();
    primary.exec("UPDATE shop.orders SET note = 'later' WHERE id = 1");
    wait_for_relay();
    let changes = run(&history);
    assert!(
        changes.assert_success().mentions(&format!("{mistake}  update  shop.orders  id = 1")),
        "{}",
        changes.stdout
    );
    for block in [preview, undo] {
        run(&block.replace("0-1-57", &mistake)).assert_success();
    }
    assert_eq!(primary.lines("SELECT * FROM shop.orders ORDER BY id"), ["1\tshipped\tlater", "3\tnew\té"]);

    wait_for_relay();
    for block in [look, restore, seal] {
        run(&block).assert_success();
    }
    successor.dump(&["shop"]).assert_same_as(&primary.dump(&["shop"]));
    assert_eq!(successor.number("SELECT COUNT(*) FROM mysql.user WHERE user = 'app'"), 1);
}
