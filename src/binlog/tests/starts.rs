use super::build::{mariadb, mysql};
use super::{Folder, Read, by_gtids, by_place, refused, short};
use crate::binlog::layout::Break;
use crate::error::Code;
use crate::model::binlog::{Binlog, Start};

#[test]
fn a_gtid_set_outside_the_log_is_refused() {
    let folder = Folder::new(&[("b.5", mysql(1, "A:1-4", "A:5 A:6"))]);
    refused(folder.after("A:1-2"), Code::LogIncomplete, "lacks the transactions A:3-4");
    refused(folder.after(""), Code::LogIncomplete, "lacks the transactions A:1-4");
    refused(
        folder.after("A:1-9"),
        Code::LogIncomplete,
        "beyond the end of the log, which ends at A:1-6 and lacks A:7-9",
    );
    assert_eq!(folder.after("A:1-6").unwrap(), "");
    // The target's own transactions.
    assert_eq!(folder.after("A:1-5,C:1-3").unwrap(), "A:6");
    refused(Folder::new(&[("b.1", mysql(1, "", "A:1"))]).after("C:1-3"), Code::LogIncomplete, "another server");

    let folder = Folder::new(&[("b.5", mariadb(1, "0-1-4", "0-1-5 0-1-6"))]);
    refused(folder.after("0-1-2"), Code::LogIncomplete, "after 0-1-2 up to 0-1-4");
    refused(folder.after("0-1-9"), Code::LogIncomplete, "beyond the end");
    refused(folder.after("0-2-5"), Code::LogIncomplete, "another fork");
    refused(Folder::new(&[("b.1", mariadb(1, "", "0-1-1"))]).after("4-1-3"), Code::LogIncomplete, "another server");
}

#[test]
fn the_log_of_a_seeded_server_starts_where_its_backup_ended() {
    let folder = Folder::new(&[("b.1", mysql(2, "", "A:101 A:102").rotate()), ("b.2", mysql(2, "A:101-102", "A:103"))]);
    assert_eq!(folder.after("A:1-100").unwrap(), "A:101 A:102 A:103");
    assert_eq!(folder.after("A:1-102").unwrap(), "A:103");
    refused(folder.after("A:1-50"), Code::LogIncomplete, "A:51-100");
    refused(folder.after(""), Code::LogIncomplete, "A:1-100");
}

#[test]
fn a_position_must_be_a_boundary() {
    let file = mysql(1, "", "A:1 A:2").each("A:3").cut(1);
    let (ends, log) = (file.ends.clone(), Folder::new(&[("bin.000001", file)]));
    let locate = |name, offset| log.log().locate(&by_place(name, offset));
    assert_eq!(short(locate("/var/lib/mysql/bin.000001", ends[0]).unwrap().gtids), "A:1");
    let nearest = format!("are bin.000001:{} and bin.000001:{}", ends[0], ends[1]);
    refused(locate("bin.000001", ends[0] + 1), Code::InvalidArgument, &nearest);
    refused(locate("bin.000001", 0), Code::InvalidArgument, "bin.000001:4 and");
    refused(locate("bin.000001", ends[2]), Code::LogIncomplete, &format!("ends at {}", ends[1]));
    refused(locate("bin.000002", 4), Code::LogIncomplete, "it holds bin.000001 to bin.000001");
}

#[test]
fn a_name_that_two_servers_used_needs_its_directory() {
    let folder =
        Folder::new(&[("a.000001/bin.000003", mysql(1, "", "A:1")), ("b.000002/bin.000003", mysql(2, "A:1", ""))]);
    let log = folder.log();
    refused(log.file("bin.000003"), Code::LogAmbiguous, "a.000001/bin.000003 or b.000002/bin.000003");
    assert_eq!(log.file("bin|000002.000003").unwrap().directory, "b.000002");
    assert_eq!(log.file("a.000001/bin.000003").unwrap().directory, "a.000001");
}

#[test]
fn gtids_win_over_a_position_unless_they_cannot_tell() {
    let both = |folder: &Folder, gtids, name, offset| {
        let (log, start) = (folder.log(), Start { gtids: by_gtids(gtids).gtids, ..by_place(name, offset) });
        Read::from(&log, &log.locate(&start).unwrap()).unwrap().names.len()
    };
    let file = mysql(1, "", "A:1 A:2 A:3");
    let folder = Folder::new(&[("b.1", &file)]);
    assert_eq!([both(&folder, "A:1", "other.9", 77), both(&folder, "", "b.1", file.ends[1])], [2, 1]);

    // GTIDs were turned off after A:1.
    let file = mysql(1, "A:1", "- -").rotate();
    let folder = Folder::new(&[("b.2", &file), ("b.3", &mysql(1, "A:1", ""))]);
    refused(folder.after("A:1"), Code::InvalidArgument, "without GTIDs");
    assert_eq!(both(&folder, "A:1", "b.2", file.ends[0]), 1);
    folder.all().unwrap().resumes_anywhere(&folder.log());
}

#[test]
fn numbers_that_were_used_again_after_a_reset_are_ambiguous() {
    let folder =
        Folder::new(&[("a.000001/b.1", mysql(1, "", "A:1 A:2")), ("a.000002/b.1", mysql(1, "", "A:1 A:2 A:3"))]);
    folder.put("a.000002/redoubt.break", Break { reason: "reset".to_owned(), ..Break::default() }.to_bytes());
    refused(folder.after("A:1"), Code::LogAmbiguous, "used twice");
    assert_eq!(folder.after("A:1-3").unwrap(), "");
    let log = folder.log();
    Read::from(&log, &log.locate(&by_place("a.000002/b.1", 4)).unwrap()).unwrap().resumes_anywhere(&log);
}

#[test]
fn a_point_is_found_in_another_copy_of_the_log() {
    let point = |folder: &Folder| folder.all().unwrap().points.swap_remove(1);
    let rest =
        |folder: Folder, point| folder.log().relocate(point).map(|at| Read::from(&folder.log(), &at).unwrap().text());
    let reached = point(&Folder::new(&[("a.000001/b.1", mysql(1, "", "A:1 A:2"))]));
    assert_eq!(rest(Folder::new(&[("b.1", mysql(1, "", "A:1 A:2 A:3"))]), &reached).unwrap(), "2 3");
    assert_eq!(rest(Folder::new(&[("b.1", mysql(2, "A:1", "A:2 A:3"))]), &reached).unwrap(), "2 3");

    let reached = point(&Folder::new(&[("b.1", mysql(1, "", "- -"))]));
    assert_eq!(rest(Folder::new(&[("a.000001/b.1", mysql(1, "", "- - -"))]), &reached).unwrap(), "0 0");
    let other = mysql(1, "", "").with(|log| log.second += 1).each("- -");
    refused(rest(Folder::new(&[("b.1", other)]), &reached), Code::LogIncomplete, "not the log");
}
