//! A whole recovery through the daemon, on loopback: `demo REDOUBT_BINARY [CHANGES]`. Start it with `scripts/demo`.

use std::io::IsTerminal;
use std::process::Command;

use redoubt_kit::workload::{Kind, Spec, Workload};
use redoubt_kit::{Flavour, Product, Server, scratch_dir, wait_until};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let redoubt = Product::at(arguments.next().ok_or("usage: demo REDOUBT_BINARY [CHANGES]")?);
    let changes = arguments.next().map_or(Ok(300_000), |text| text.parse())?;

    println!("\n1. Writing the redo log of a shop whose primary is about to be lost");
    let workload = Workload::generate(&Spec::new(Kind::Orders, changes));
    println!("   {} changes, {} MB, in {}", workload.changes, workload.log_bytes() / 1_000_000, workload.uri());

    println!("\n2. Starting the standby, a private MariaDB that is behind by the whole log");
    let server = Server::start(Flavour::MariaDb, &[]);
    workload.load_target(&server);
    let orders = || server.number("SELECT COUNT(*) FROM workload.orders");
    println!("   {}, with {} orders", server.address(), orders());

    println!("\n3. Starting the daemon");
    let data = scratch_dir();
    let mut daemon = redoubt.command(["serve", "--listen", "127.0.0.1:0", "--data-dir"]).arg(data.path()).spawn();
    wait_until("the daemon to listen", || daemon.stdout().contains('\n') || !daemon.is_running());
    let greeting = daemon.stdout();
    let Some(address) = greeting.split_once("http://").and_then(|(_, rest)| rest.lines().next()) else {
        return Err(format!("the daemon did not start: {}", daemon.kill()).into());
    };
    println!("   gRPC on {address}");

    println!("\n4. Starting a job over gRPC, and following it");
    let (storage, sink) = (workload.uri(), server.uri());
    let mut client = Command::new(redoubt.path());
    client.args(["jobs", "start", "--wait", "--server", address, "--job-id", "demo"]);
    if !client.args(["--storage", &storage, "--sink-uri", &sink]).status()?.success() {
        return Err("the job failed".into());
    }

    println!("\n5. Comparing every table with the source's checksum");
    println!("   All {} rows are right, with {} orders", workload.assert_recovered(&server), orders());

    let service = "redoubt.v1.RecoveryService";
    let call = |method, json: &str| println!("  grpcurl -plaintext -d '{json}' {address} {service}/{method}");
    println!("\nTo try next:\n  grpcurl -plaintext {address} describe {service}");
    call("ReadMeta", &format!(r#"{{"storage": "{storage}"}}"#));
    call("StartApply", &format!(r#"{{"job_id": "v", "storage": "{storage}", "sink_uri": "{sink}", "verify": true}}"#));
    call("Status", r#"{"job_id": "v", "follow": true}"#);
    call("ListJobs", "{}");
    if std::io::stdin().is_terminal() {
        println!("\nPress Enter to stop the servers and remove their files.");
        std::io::stdin().read_line(&mut String::new())?;
    } else {
        println!("\nStopping the servers. Run from a terminal, the demo keeps them up for these calls.");
    }
    Ok(())
}
