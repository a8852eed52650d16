//! A server is backed up, damaged, lost and restored, on loopback: `demo_restore REDOUBT_BINARY`. Start it with
//! `scripts/demo restore`.

use std::error::Error;
use std::process::Command;

use redoubt_kit::source::Source;
use redoubt_kit::{Flavour, Product, scratch_dir, wait_until};

fn main() -> Result<(), Box<dyn Error>> {
    let redoubt = Product::at(std::env::args().nth(1).ok_or("usage: demo_restore REDOUBT_BINARY")?);
    let dir = scratch_dir();
    let storage = format!("file://{}", dir.path().display());
    let show = |words: &[&str]| -> Result<(), Box<dyn Error>> {
        println!("\n$ redoubt {} --storage {storage}", words.join(" "));
        let status = Command::new(redoubt.path()).args(words).args(["--storage", &storage]).status()?;
        if status.success() { Ok(()) } else { Err("the command failed".into()) }
    };

    println!("\n1. Starting a shop on a private MariaDB, and a relay that copies its binlogs");
    let primary = Source::start(Flavour::MariaDb, &[]);
    primary.exec(
        "CREATE DATABASE shop; USE shop; CREATE USER app@'%'; GRANT ALL ON shop.* TO app@'%';
         CREATE TABLE orders (id INT AUTO_INCREMENT PRIMARY KEY, state VARCHAR(10), KEY (state));
         INSERT INTO orders SELECT seq, 'new' FROM seq_1_to_50000",
    );
    let relay = redoubt.command(["relay", "--source-uri", &primary.source_uri(), "--dir"]).arg(dir.path()).spawn();
    let wait_for_relay = || {
        let meta = || redoubt.command(["meta", "--storage", &storage]).run();
        wait_until("the relay to catch up", || meta().mentions(&primary.last_gtid()));
    };

    println!("\n2. Backing it up, and asking whether it could be recovered");
    show(&["backup", "--source-uri", &primary.uri_with("")])?;
    primary.exec("UPDATE shop.orders SET state = 'paid' WHERE id % 3 = 0");
    wait_for_relay();
    show(&["readiness"])?;

    println!("\n3. Someone drops the orders. They come back beside the live schema, and are renamed into place");
    let before = primary.dump(&["shop"]);
    primary.exec("DROP TABLE shop.orders");
    wait_for_relay();
    let (drop, sink) = (primary.last_gtid(), primary.uri_with(""));
    show(&["restore", "--sink-uri", &sink, "--before", &drop, "--filter", "shop.orders", "--into", "rescued"])?;
    primary.exec("RENAME TABLE rescued.orders TO shop.orders");
    primary.dump(&["shop"]).assert_same_as(&before);

    println!("\n4. The shop goes on, and then its server is lost. An empty one takes its place");
    primary.exec("INSERT INTO shop.orders (state) VALUES ('late')");
    wait_for_relay();
    let last = primary.dump(&["shop"]);
    relay.kill();
    std::mem::drop(primary);
    let successor = Source::start(Flavour::MariaDb, &[]);
    show(&["restore", "--sink-uri", &successor.uri_with("")])?;
    successor.dump(&["shop"]).assert_same_as(&last);
    let account = successor.lines("SELECT user FROM mysql.user WHERE user = 'app'").concat();
    let orders = successor.number("SELECT COUNT(*) FROM shop.orders");
    println!("\nAll {orders} orders are as they were on the lost server, and the account {account} is there.");
    Ok(())
}
