use super::build::{BinlogBuilder, mariadb, mysql};
use super::{Folder, Read, long, refused};
use crate::binlog::layout::{Break, Origin, State};
use crate::error::Code;

fn failover(old: BinlogBuilder, new: BinlogBuilder) -> Folder {
    Folder::new(&[("old.000001/bin.000090", old), ("new.000002/bin.000003", new)])
}

#[track_caller]
fn yields(folder: &Folder, names: &str) {
    let read = folder.all().unwrap();
    assert_eq!(read.names.join(" "), names);
    read.resumes_anywhere(&folder.log());
}

#[test]
fn what_a_new_server_repeats_comes_out_once() {
    let old = || mysql(1, "", "A:1 A:2 A:3").begin("A:4").row(4);
    for new in [mysql(2, "", "A:1 A:3 A:2 A:4 B:1"), mysql(2, "A:1-3", "A:4 B:1"), mysql(2, "", "A:4 B:1")] {
        yields(&failover(old(), new), "A:1 A:2 A:3 A:4 B:1");
    }
    let old = || mariadb(1, "", "0-1-1 0-1-2 0-1-3").begin("0-1-4");
    for new in [mariadb(2, "0-1-1", "0-1-2 0-1-3 0-1-4 0-2-5"), mariadb(2, "", "0-1-4 0-2-5")] {
        yields(&failover(old(), new), "0-1-1 0-1-2 0-1-3 0-1-4 0-2-5");
    }
}

#[test]
fn a_server_can_come_back() {
    let folder = failover(mariadb(1, "", "0-1-1"), mariadb(2, "", "0-1-1 0-2-2"));
    folder.put("old.000003/bin.000090", mariadb(1, "", "0-1-1 0-2-2 0-1-3"));
    yields(&folder, "0-1-1 0-2-2 0-1-3");
    assert_eq!(folder.after("0-2-2").unwrap(), "0-1-3");
}

#[test]
fn a_new_server_that_is_behind_adds_nothing_until_it_has_caught_up() {
    let folder = failover(mysql(1, "", "A:1 A:2 A:3"), mysql(2, "", "A:1"));
    let end = folder.all().unwrap().points.pop().unwrap();
    folder.put("new.000002/bin.000003", mysql(2, "", "A:1 A:2 A:3 B:1"));
    assert_eq!(Read::from(&folder.log(), &end).unwrap().names, ["B:1"]);
    folder.put("new.000002/bin.000003", mysql(2, "", "A:1 B:1"));
    refused(Read::from(&folder.log(), &end), Code::LogIncomplete, "forks");
}

#[test]
fn a_gap_is_named() {
    let (old, old_maria) = (|| mysql(1, "", "A:1 A:2"), || mariadb(1, "", "0-1-1 0-1-2"));
    for (old, new, words) in [
        (old(), mysql(2, "A:1-9", "B:1"), "lack the transactions A:3-9"),
        (old(), mysql(2, "", "A:10"), "never logged the transactions A:3-9"),
        (old_maria(), mariadb(2, "0-1-9", "0-2-10"), "after 0-1-2 up to 0-1-9"),
        (old_maria(), mariadb(2, "", "0-1-10"), "between 0-1-2 and 0-1-10"),
        (mysql(1, "", "- -"), mysql(2, "", "-"), "without GTIDs"),
        (mysql(1, "", "A:1 -"), mysql(2, "A:1", "B:1"), "without GTIDs"),
        (old(), mysql(2, "A:1-2", "-"), "without GTIDs"),
    ] {
        refused(failover(old, new).all(), Code::LogIncomplete, words);
    }
    let folder = Folder::new(&[("bin.000001", old().rotate()), ("bin.000004", mysql(1, "A:1-9", "A:10"))]);
    let words = "bin.000002 to bin.000003 are missing; the log lacks the transactions A:3-9";
    refused(folder.all(), Code::LogIncomplete, words);
    assert_eq!(folder.after("A:1-9").unwrap(), "A:10");
}

#[test]
fn a_fork_is_refused() {
    let (old, old_maria) = (|| mysql(1, "", "A:1 A:2 A:3"), || mariadb(1, "", "0-1-1 0-1-2 0-1-3"));
    let later = |log: BinlogBuilder| log.with(|log| log.second += 60);
    for (old, new, words) in [
        (old(), mysql(2, "", "A:1 B:1"), "goes on with B:1, but lacks A:2-3"),
        (old(), mysql(2, "", "B:1"), "knows none of A:1-3"),
        (old(), later(mysql(1, "", "A:1")).each("A:2 A:3 A:4"), "its A:3 is another transaction"),
        (old(), later(mysql(1, "", "")).each("A:1"), "its A:1 is another transaction"),
        (old_maria(), mariadb(2, "", "0-1-1 0-2-2"), "has 0-2-2, but not 0-1-3"),
        (old_maria(), mariadb(2, "0-1-2", "0-2-3 0-2-4"), "has 0-2-3, but not 0-1-3"),
        (old_maria(), mariadb(2, "0-1-2,0-2-3", "0-2-4"), "follows 0-2-3, and not 0-1-3"),
        (old_maria(), mariadb(1, "0-1-2", "").begin("0-1-3").row(9).commit().each("0-1-4"), "its 0-1-3 is another"),
    ] {
        let folder = failover(old, new);
        refused(folder.all(), Code::LogIncomplete, "forks at new.000002/bin.000003");
        refused(folder.all(), Code::LogIncomplete, words);
    }
    let reset = Folder::new(&[("b.1", old().rotate()), ("b.2", mysql(1, "A:1", "A:2"))]);
    refused(reset.all(), Code::LogIncomplete, "does not follow A:2-3");
}

#[test]
fn our_relay_vouches_for_a_server_that_was_seeded_with_everything() {
    let new = mysql(2, "", "B:1");
    let state = State::at("bin.000003", new.offset());
    let folder = failover(mysql(1, "", "A:1"), new);
    // All that taking over a directory of DM's leaves.
    folder.put("new.000002/redoubt.state", state.to_bytes());
    folder.put("new.000002/redoubt.origin", Origin::default().to_bytes());
    refused(folder.all(), Code::LogIncomplete, "knows none of");
    folder.put("new.000002/redoubt.origin", Origin { checked: true, ..Origin::default() }.to_bytes());
    yields(&folder, "A:1 B:1");
}

#[test]
fn a_break_is_never_crossed() {
    let broken =
        Break { reason: "purged".to_owned(), skipped: Some(long("A:3-9").parse().unwrap()), ..Break::default() };
    for directory in ["empty.000002", "new.000003"] {
        let files = [("old.000001/b.1", mysql(1, "", "A:1 A:2")), ("new.000003/b.7", mysql(1, "A:1-9", "A:10 A:11"))];
        let folder = Folder::new(&files);
        folder.put(&format!("{directory}/redoubt.break"), broken.to_bytes());
        for start in ["A:1", "A:1-2"] {
            refused(folder.after(start), Code::LogIncomplete, "(purged); the log lacks the transactions A:3-9");
        }
        refused(folder.after("A:1-5"), Code::LogIncomplete, "lacks A:3-5");
        assert_eq!(folder.after("A:1-9").unwrap(), "A:10 A:11");
    }
}

#[test]
fn numbers_out_of_order_lose_nothing() {
    let folder =
        Folder::new(&[("b.1", mysql(2, "A:1", "A:3 A:2 C:7 A:5").rotate()), ("b.2", mysql(2, "A:1-3:5,C:7", "A:4"))]);
    yields(&folder, "A:3 A:2 C:7 A:5 A:4");
    assert_eq!(folder.after("A:1-2").unwrap(), "A:3 C:7 A:5 A:4");

    let first = mariadb(1, "", "0-1-10 0-2-5 1-1-1 0-2-6 0-1-11 0-2-7").rotate();
    let folder = Folder::new(&[("b.1", first), ("b.2", mariadb(1, "0-1-11,0-2-7,1-1-1", "0-2-8 1-1-2"))]);
    yields(&folder, "0-1-10 0-2-5 1-1-1 0-2-6 0-1-11 0-2-7 0-2-8 1-1-2");
    assert_eq!(folder.after("0-1-10").unwrap(), "0-2-5 1-1-1 0-2-6 0-1-11 0-2-7 0-2-8 1-1-2");
    assert_eq!(folder.after("0-1-11").unwrap(), "1-1-1 0-2-7 0-2-8 1-1-2");
    assert_eq!(folder.after("0-2-6,1-1-1").unwrap(), "0-1-11 0-2-7 0-2-8 1-1-2");
    assert_eq!(folder.after("0-2-7,1-1-2").unwrap(), "0-2-8");
}

#[test]
fn a_domain_that_was_deleted_can_start_again() {
    let files = [("b.1", mariadb(1, "", "0-1-1 7-1-1 7-1-2").rotate()), ("b.2", mariadb(1, "0-1-1", "7-1-1"))];
    let folder = Folder::new(&files);
    assert_eq!(folder.all().unwrap().names, ["0-1-1", "7-1-1", "7-1-2", "7-1-1"]);
    assert_eq!(folder.log().end().unwrap().gtids.to_string(), "0-1-1,7-1-1");
}

/// One history, dealt out to servers and files at random. Each server's log starts somewhere in what came before.
#[test]
fn any_chain_of_failovers_gives_the_history_from_any_start() {
    let mut random = fastrand::Rng::with_seed(5);
    for round in 0..40 {
        let (is_mariadb, folder) = (round % 2 == 0, Folder::new::<BinlogBuilder>(&[]));
        let (mut history, mut states, mut counts) = (Vec::<String>::new(), vec![String::new()], [0; 3]);
        for epoch in 1..=random.usize(1..5) {
            let (server, from) = (random.usize(..3), random.usize(..=history.len()));
            for _ in 0..random.usize(1..5) {
                counts[server] += 1;
                let used = || counts.iter().zip(["A", "B", "C"]).filter(|(count, _)| **count > 0);
                history.push(match is_mariadb {
                    true => format!("0-{}-{}", server + 1, history.len() + 1),
                    false => format!("{}:{}", ["A", "B", "C"][server], counts[server]),
                });
                states.push(match is_mariadb {
                    true => history[history.len() - 1].clone(),
                    false => used().map(|(count, name)| format!("{name}:1-{count}")).collect::<Vec<_>>().join(","),
                });
            }
            let (mut at, mut number) = (from, 1);
            while at < history.len() {
                let end = random.usize(at..=history.len());
                let file = BinlogBuilder::start(is_mariadb, server as u32 + 1, false, &states[at]);
                folder.put(&format!("s.{epoch:06}/bin.{number}"), file.each(&history[at..end].join(" ")).rotate());
                (at, number) = (end, number + 1);
            }
        }
        yields(&folder, &history.join(" "));
        for (at, state) in states.iter().enumerate() {
            assert_eq!(folder.after(state).unwrap(), history[at..].join(" "), "round {round} after {state}");
        }
    }
}
