use std::io::Write;

use super::*;

const A: &str = "3f1c9a52-0d4e-11ef-8b6a-0242ac110002";
const B: &str = "9b0c41d7-0d4e-11ef-8b6a-0242ac110003";
const MYSQL: &str = "-- MySQL dump 10.13  Distrib 8.4.2, for Linux (x86_64)\n/*!40101 SET NAMES utf8mb4 */;\n";
const MARIADB: &str = "/*M!999999\\- enable the sandbox mode */ \n-- MariaDB dump 10.19  Distrib 10.11.14-MariaDB\n";
const MASTER: &str = "-- CHANGE MASTER TO MASTER_LOG_FILE='bin.000007', MASTER_LOG_POS=5000000000;\n";
const LATER: &str = "-- A corresponding to the above master-data CHANGE-MASTER settings to the slave gtid state is \
    printed as comments later in the file.\n";
/// Every kind of position, where only data can be.
const BODY: &str = "--\n-- Table structure for table `t\n-- CHANGE MASTER TO MASTER_LOG_FILE='a.1', MASTER_LOG_POS=6;\n\
    CREATE TABLE t (a TEXT);\nINSERT INTO t VALUES\n('-- SET GLOBAL gtid_slave_pos=\\'0-6-6\\';');\nDELIMITER ;;\n\
    CREATE PROCEDURE p() BEGIN\nCHANGE MASTER TO MASTER_LOG_FILE='b.000006', MASTER_LOG_POS=6;\n\
    SET @@GLOBAL.GTID_PURGED='66666666-0d4e-11ef-8b6a-0242ac110002:6';\nSET GLOBAL gtid_slave_pos='0-6-6';\n\
    END ;;\nDELIMITER ;\n";
const END: &str =
    "/*!40103 SET TIME_ZONE=@OLD_TIME_ZONE */;\n/*M!100616 SET NOTE_VERBOSITY=@OLD */;\n\n-- Dump completed\n";
const PLACE: &str = "bin.000007:5000000000";

fn shown(outcome: Result<Start>) -> String {
    match outcome {
        Ok(Start { gtids, place, .. }) => {
            let place = place.map(|(file, offset)| format!("{file}:{offset}"));
            Vec::from_iter(gtids.map(|gtids| format!("[{gtids}]")).into_iter().chain(place)).join(" ")
        }
        Err(error) => error.cause.clone(),
    }
}

fn read(bytes: impl AsRef<[u8]>) -> String {
    shown(start_of(bytes))
}

fn start_of(bytes: impl AsRef<[u8]>) -> Result<Start> {
    read_file(bytes.as_ref(), || Ok(None)).and_then(Stated::into_start).map_err(|flaw| flaw.of("from", &"it"))
}

async fn read_path(path: &Path) -> String {
    shown(read_backup("from", &path.to_str().unwrap().into(), Duration::ZERO, &CancellationToken::new()).await)
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_spelling_of_mysqldump_is_read() {
    let source = "CHANGE REPLICATION SOURCE TO SOURCE_LOG_FILE='bin.000007', SOURCE_LOG_POS=5000000000;\n";
    for purged in [
        format!("SET @@GLOBAL.GTID_PURGED='{A}:1-5,\n{B}:1:t:2';"),
        format!("SET @@GLOBAL.GTID_PURGED=/*!80000 '+'*/ '{A}:1-5,\r\n{B}:1:t:2';\r"),
        format!("/* SET @@GLOBAL.GTID_PURGED='+{A}:1-5,\n{B}:1:t:2'; */"),
    ] {
        let set = format!("[{A}:1-5,{B}:1:t:2]");
        assert_eq!(
            read(format!("Warning: A partial dump\n{MYSQL}{purged}\n{source}{BODY}{END}")),
            format!("{set} {PLACE}")
        );
        assert_eq!(read(format!("{MYSQL}{purged}\n{BODY}{END}")), set);
    }
    let empty = "SET @@GLOBAL.GTID_PURGED=/*!80000 '+'*/ '';\n";
    assert_eq!(
        [read(format!("{MYSQL}{empty}{BODY}{END}")), read(format!("{MYSQL}{empty}{MASTER}{BODY}{END}"))],
        ["[]", PLACE]
    );
}

#[test]
fn gtids_from_the_time_that_a_dump_ended_are_not_its_position() {
    let late = format!("-- GTID state at the end of the backup \nSET @@GLOBAL.GTID_PURGED='{A}:1-9';\n");
    assert_eq!(read(format!("{MYSQL}{MASTER}{BODY}{late}{END}")), PLACE);
    assert!(read(format!("{MYSQL}{BODY}{late}{END}")).contains("without --source-data"));
}

#[test]
fn mariadb_has_its_gtids_before_the_first_object_or_after_the_last() {
    let (gtids, both) = ("-- SET GLOBAL gtid_slave_pos='0-1-9,2-1-4';\n", format!("[0-1-9,2-1-4] {PLACE}"));
    assert_eq!(read(format!("{MARIADB}{MASTER}{gtids}{BODY}{END}")), both);
    assert_eq!(read(format!("{MARIADB}{LATER}{MASTER}{BODY}{gtids}START ALL SLAVES;\n{END}")), both);
    assert_eq!(read(format!("{MASTER}{BODY}{}", &gtids[3..])), both);
    assert_eq!(read(format!("{MARIADB}{MASTER}{BODY}{END}")), PLACE);
    assert!(read(format!("{MARIADB}{LATER}{MASTER}{BODY}")).contains("cut short"));
    assert!(read(format!("{MARIADB}{BODY}{END}")).contains("--master-data (mariadb-dump)"));
}

#[test]
fn a_replicas_dump_gives_the_place_of_its_one_source() {
    let channel = |name: &str| {
        format!(
            "CHANGE REPLICATION SOURCE TO SOURCE_HOST='db', SOURCE_PORT=3306, SOURCE_LOG_FILE='bin.000007', \
             SOURCE_LOG_POS=5000000000 FOR CHANNEL '{name}';\n"
        )
    };
    assert_eq!(read(format!("{MYSQL}STOP REPLICA;\n{}{BODY}{END}", channel("a"))), PLACE);
    let two = channel("a") + &channel("b");
    assert!(read(format!("{MYSQL}{two}{BODY}{END}")).contains("several sources"));
    assert_eq!(read(format!("{MYSQL}SET @@GLOBAL.GTID_PURGED='{A}:1';\n{two}{BODY}{END}")), format!("[{A}:1]"));
}

#[test]
fn each_generation_of_mydumper_gives_the_dumped_servers_own_position() {
    let set = format!("{A}:1-5,{B}:1");
    let (file, offset) = ("bin.000007", "5000000000");
    for middle in [
        format!(
            "SHOW MASTER STATUS:\n\tLog: {file}\n\tPos: {offset}\n\tGTID:{A}:1-5,\n{B}:1\n\nSHOW SLAVE STATUS:\n\tLog: up.000001\n\tPos: 4\n\tGTID:\n"
        ),
        format!(
            "[master]\n# Channel_Name = '' # a remark\nFile = {file}\nPosition = {offset}\nExecuted_Gtid_Set = {set}\n[`a`.`file`]\nfile = 3\n"
        ),
        format!(
            "[config]\n[source]\nexecuted_gtid_set = \"{set}\"\nSOURCE_LOG_FILE = \"{file}\"\nSOURCE_LOG_POS = {offset}\n#SOURCE_PORT = \n"
        ),
        format!(
            "[source]\n# executed_gtid_set = \"{set}\"\n# SOURCE_LOG_FILE = \"{file}\"\n#SOURCE_LOG_POS = {offset}\n[replication]\nSOURCE_LOG_POS = 4\n"
        ),
    ] {
        let begun = format!("# Started dump at: 2026-12-20 03:00:00\n{middle}");
        assert_eq!(read(format!("{begun}Finished dump at: 2026-12-20 03:10:00\n")), format!("[{set}] {PLACE}"));
        assert!(read(begun).contains("cut short"));
    }
    assert!(read("Started dump at: 1\n[source]\n# Finished dump at: 2\n").contains("--source-data"));
}

#[test]
fn xtrabackup_and_mariadb_backup_are_read() {
    assert_eq!(read("./bin.000007\t5000000000\n"), PLACE);
    assert_eq!(read("bin.000007\t5000000000\t\n"), PLACE);
    assert_eq!(read("bin.000007 5000000000 0-1-9\n"), format!("[0-1-9] {PLACE}"));
    assert_eq!(read(format!("bin.000007\t5000000000\t{A}:1-5,\n{B}:1\n")), format!("[{A}:1-5,{B}:1] {PLACE}"));
    assert!(read(format!("bin.000007\t4\t{A}:1-5,\n")).contains("cut short"));
}

#[test]
fn a_packed_dump_is_read_and_a_cut_one_never_gives_another_position() {
    let (front, back) =
        (format!("{MARIADB}{LATER}{MASTER}{BODY}"), format!("SET GLOBAL gtid_slave_pos='0-1-19';\n{END}"));
    let (whole, right) = (front.clone() + &back, format!("[0-1-19] {PLACE}"));
    assert_eq!(read([gzip(&front), gzip(&back)].concat()), right);
    assert_eq!(read(zstd::encode_all(whole.as_bytes(), 1).unwrap()), right);
    let packed = gzip(&whole);
    assert!((20..packed.len()).all(|length| read(&packed[..length]).contains("cut short")));
    let dump = format!("{MYSQL}SET @@GLOBAL.GTID_PURGED='{A}:1-55,\n{B}:1-77';\n");
    for length in 0..dump.len() - 2 {
        assert!(read(&dump[..length]).starts_with("from: it "), "{length}");
    }
}

#[test]
fn a_dump_that_opens_has_to_close_whatever_follows() {
    let whole = format!("{MYSQL}{MASTER}{BODY}{END}");
    assert_eq!(read(format!("{whole}FLUSH PRIVILEGES;\n\n")), PLACE);
    assert_eq!(read(format!("{whole}{MYSQL}{BODY}{END}")), PLACE);
    assert!(read(format!("{whole}{MYSQL}{BODY}")).contains("cut short"));
    // With --compact only a cut within a statement shows.
    assert!(start_of(format!("{MASTER}{BODY}")).unwrap().backup.unwrap().is_end_unknown);
    assert!(read(format!("{MASTER}{BODY}INSERT INTO t VALUES (1),(")).contains("cut short"));
}

#[test]
fn only_rows_outside_programs_fill_a_table() {
    let rows = "USE `a``b`;\nINSERT INTO `t` VALUES (1);\nINSERT INTO `t` VALUES (2);\nDELIMITER ;;\n\
        INSERT INTO `log` VALUES (1);\nDELIMITER ;\nREPLACE INTO `u` VALUES\n(1);\n";
    let backup = start_of(format!("{MYSQL}{MASTER}{rows}{END}")).unwrap().backup.unwrap();
    let names = Vec::from_iter(backup.filled_tables.iter().map(|name| (&*name.schema, &*name.table)));
    assert_eq!(names, [("a`b", "t"), ("a`b", "u")]);
}

#[test]
fn a_files_own_time_gives_the_zone_away_and_otherwise_only_bounds_are_known() {
    let time = |text: &str| format!("2026-12-{text}Z").parse::<Timestamp>().unwrap();
    let bounds = |modified: &str| {
        let record =
            record::times(record::local_time(" 2026-12-20  3:00:00"), Some(time(modified)), time("25T00:00:00"));
        (record.finished_after().unwrap(), record.finished_by)
    };
    assert_eq!(bounds("19T21:15:00.5"), (time("19T21:15:00.5"), time("19T21:15:00.5")));
    assert_eq!(bounds("20T11:00:02"), (time("20T11:00:00"), time("20T11:00:00.999999999")));
    assert_eq!(bounds("20T04:00:30"), (time("19T13:00:00"), time("20T04:00:30")));
    assert_eq!(bounds("20T05:07:00"), (time("19T13:00:00"), time("20T05:07:00")));
    assert_eq!(bounds("24T03:00:00"), (time("19T13:00:00"), time("20T15:02:00")));
    assert_eq!(bounds("01T03:00:00"), bounds("24T03:00:00"));
}

#[tokio::test]
async fn a_physical_backup_is_whole_once_it_has_its_last_file() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
    let position = dir.path().join("xtrabackup_binlog_info");
    write("ibdata1", "");
    assert!(read_path(dir.path()).await.contains("cut short"));
    write("xtrabackup_binlog_info", "bin.000007\t5000000000\n");
    assert!(read_path(&position).await.contains("cut short"));
    write("xtrabackup_info", "uuid = 1\nserver_version = 10.11.19-MariaDB-log\n");
    assert!(read_path(dir.path()).await.contains("cut short"));
    write("xtrabackup_info", "uuid = 1\nend_time = 2026-12-20 03:00:00\n");
    assert_eq!([read_path(dir.path()).await, read_path(&position).await], [PLACE; 2]);
}

#[test]
fn no_error_quotes_the_file() {
    let mut random = fastrand::Rng::with_seed(1);
    let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(100_000).collect();
    let purged = "SET @@GLOBAL.GTID_PURGED='hunter2';";
    for bytes in [&noise[..], b"", b"hunter2", b"a.1 4 hunter2", b"[master]\nFile = hunter2", purged.as_bytes()] {
        assert!(read(bytes).starts_with("from: it ") && !read(bytes).contains("hunter2"));
    }
}

#[tokio::test]
async fn a_directory_stands_for_the_one_file_in_it_that_records_a_position() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| std::fs::write(dir.path().join(name), bytes).unwrap();
    assert!(read_path(&dir.path().join("absent")).await.contains("absent does not exist"));
    assert!(read_path(dir.path()).await.contains("holds no xtrabackup_binlog_info"));
    // The row is longer than a line may be, and the dump long enough for its middle to be passed over.
    let row = format!("('{}');\n", "x".repeat((SMALL_BYTES + TAIL_BYTES) as usize));
    write("night.sql", format!("{MARIADB}{MASTER}{BODY}{row}SET GLOBAL gtid_slave_pos='0-1-9';\n{END}").as_bytes());
    assert_eq!(read_path(dir.path()).await, format!("[0-1-9] {PLACE}"));
    write("night.sql", format!("{MYSQL}{MASTER}{BODY}{row}").as_bytes());
    assert!(read_path(dir.path()).await.contains("cut short"));
    write("other.sql.gz", &gzip(MYSQL));
    assert!(read_path(dir.path()).await.contains("several dumps"));
    write("mariadb_backup_binlog_info", b"bin.000002\t4\n");
    assert_eq!(read_path(dir.path()).await, "bin.000002:4");
    write("metadata.partial", b"");
    assert!(read_path(dir.path()).await.contains("cut short"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_store_is_read_by_prefix_or_by_name() {
    let (store, dir) = (redoubt_kit::stores::Minio::start(), tempfile::tempdir().unwrap());
    std::fs::write(dir.path().join("night.sql.gz"), gzip(&format!("{MYSQL}{MASTER}{BODY}{END}"))).unwrap();
    std::fs::write(dir.path().join("cut"), format!("{MYSQL}{MASTER}{BODY}")).unwrap();
    store.upload(dir.path(), "backups");
    for (name, found) in [
        ("backups", PLACE),
        ("backups/night.sql.gz", PLACE),
        ("backups/night", "does not exist"),
        ("backups/cut", "not whole"),
    ] {
        let read =
            read_backup("from", &store.uri(name).into(), Duration::from_secs(60), &CancellationToken::new()).await;
        let read = shown(read);
        assert!(read.ends_with(found), "{name}: {read}");
    }
}
