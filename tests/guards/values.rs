//! Values arrive exactly, by every route, or not at all.

use redoubt_kit::log::{Generation, Table, Value, ts};
use redoubt_kit::{Flavour, Server, on_each_flavour, row};

use crate::Case;

const ROUTES: [&str; 3] = ["", "&load-data=false", "&load-data=false&replace=false"];

#[test]
fn a_value_that_would_be_changed_is_refused_with_its_column() {
    let misfits: [(&str, &str, Value); 11] = [
        ("BIGINT", "TINYINT", 128.into()),
        ("INT", "INT UNSIGNED", (-1).into()),
        ("INT", "INT NOT NULL", Value::Null),
        ("DECIMAL(9,4)", "DECIMAL(9,2)", "1.2340".into()),
        ("DECIMAL(9,2)", "DECIMAL(4,2)", "100.00".into()),
        ("DATETIME(6)", "DATETIME(3)", "2026-01-01 00:00:00.000400".into()),
        ("TEXT", "TINYTEXT CHARSET utf8mb4", "é".repeat(128).into()),
        ("TEXT", "TEXT CHARSET utf8mb3", "🙂".into()),
        ("TEXT", "TEXT CHARSET latin1", "ł".into()),
        ("VARBINARY(9)", "BINARY(4)", "ab".into()),
        ("ENUM('a','b','c')", "ENUM('a','b')", 3.into()),
    ];
    let columns = |side: fn(&(&'static str, &'static str, Value)) -> &'static str| {
        misfits.iter().enumerate().map(|(at, misfit)| format!(", c{at}x {}", side(misfit))).collect::<String>()
    };
    let source = Table::new("app", "v", 100, &format!("id INT PRIMARY KEY{}", columns(|misfit| misfit.0)));
    let image: Vec<Value> = [1.into()].into_iter().chain(misfits.iter().map(|misfit| misfit.2.clone())).collect();
    let case = Case::new(|log| log.insert(ts(1), &source, &image));
    let names: Vec<String> = (0..misfits.len()).map(|at| format!("app.v.c{at}x")).collect();
    on_each_flavour(|server| {
        server.exec(&format!(
            "CREATE DATABASE app; CREATE TABLE app.v (id INT PRIMARY KEY{})",
            columns(|misfit| misfit.1)
        ));
        // TiDB's latin1 takes any text.
        let is_misfit = |name: &&String| server.flavour() != Flavour::TiDb || !name.ends_with("c8x");
        case.assert_refused(server, &names.iter().filter(is_misfit).map(String::as_str).collect::<Vec<_>>());
    });
}

#[test]
fn what_only_the_server_can_tell_rolls_the_batch_back() {
    let source = Table::new("app", "v", 100, "id INT PRIMARY KEY, word VARCHAR(9)");
    let case = Case::new(|log| {
        ["fine", "🙂"].into_iter().zip(1..).for_each(|(word, id)| log.insert(ts(1), &source, &row![id, word]))
    });
    on_each_flavour(|server| {
        server.exec("CREATE DATABASE app; CREATE TABLE app.v (id INT PRIMARY KEY, word VARCHAR(9) CHARSET gbk)");
        for route in ROUTES {
            case.apply_to(&(server.uri() + route)).run().assert_refused(&["app.v.word"]);
            assert_eq!(server.number("SELECT COUNT(*) FROM app.v"), 0);
        }
    });
}

#[test]
fn awkward_values_keep_their_bytes_on_every_route() {
    let table = Table::new(
        "app",
        "v",
        100,
        "id INT PRIMARY KEY, latin VARCHAR(9) CHARACTER SET latin1, t TEXT, b BLOB, e ENUM('2','1'), day DATE, y YEAR, bits BIT(8)",
    );
    let case = Case::new(|log| {
        log.insert(ts(1), &table, &row![1, b"\xe9\x80", "\\N", b"\t\n\\\0'\xff", 0, "0000-00-00", 0, 5]);
        log.insert(ts(1), &table, &row![2, "é€", "NULL\r", b"", 1, "2026-02-30", 2000, 0]);
    });
    on_each_flavour(|server| {
        for route in ROUTES {
            server.clear();
            server.exec(&table.create_sql());
            case.apply_to(&(server.uri() + route)).arg("--verify").run().assert_success();
            let stored = server
                .lines("SELECT HEX(latin), HEX(t), HEX(b), e + 0, CONCAT(day), y + 0, bits + 0 FROM app.v ORDER BY id");
            let latin = if server.flavour() == Flavour::TiDb { "C3A9E282AC" } else { "E980" };
            assert_eq!(
                stored,
                [
                    "E980\t5C4E\t090A5C0027FF\t0\t0000-00-00\t0\t5",
                    &format!("{latin}\t4E554C4C0D\t\t1\t2026-02-30\t2000\t0")
                ],
                "{route}"
            );
        }
    });
}

#[test]
fn a_default_that_an_old_writer_left_as_text_means_the_same_value() {
    let table = Table::new("app", "v", 100, "id INT PRIMARY KEY, n INT, e ENUM('2','1'), s SET('a','b')");
    let case = Case::new(|log| log.update(ts(9), &table, &row![1, "5", "1", "b"], &row![1, 6, 2, 2]));
    on_each_flavour(|server| {
        server.exec(&(table.create_sql() + "INSERT INTO app.v VALUES (1, 6, '1', 'b')"));
        case.apply(server).args(["--until", &ts(1).to_string(), "--verify"]).run().assert_success();
        assert_eq!(server.lines("SELECT * FROM app.v"), ["1\t5\t1\tb"]);
    });
}

#[test]
fn fractions_that_the_writer_dropped_need_an_override() {
    let table = Table::new("app", "v", 100, "id INT PRIMARY KEY, lap TIME(3)");
    let case = Case::by(Generation::Ticdc854, |log| log.insert(ts(1), &table, &row![1, "00:01:02"]));
    on_each_flavour(|server| {
        server.exec(&table.create_sql());
        case.assert_refused(server, &["app.v.lap", "--override time-fractions:app.v"]);
        case.apply(server).args(["--override", "time-fractions"]).run().assert_success();
        assert_eq!(server.lines("SELECT lap FROM app.v"), ["00:01:02.000"]);
    });
}

#[test]
fn rows_larger_than_a_packet_arrive_and_a_value_that_is_larger_is_named() {
    let table = Table::new("app", "v", 100, "id INT PRIMARY KEY, a LONGBLOB, b LONGTEXT");
    let of_size = |bytes: usize| {
        Case::new(|log| {
            (1..=3).for_each(|id| {
                log.insert(ts(1), &table, &[id.into(), Value::Bytes(vec![0xfe; bytes]), "'".repeat(bytes).into()])
            })
        })
    };
    for flavour in Flavour::private() {
        let server = Server::start(flavour, &["--max-allowed-packet=1048576"]);
        for route in ROUTES {
            server.clear();
            server.exec(&table.create_sql());
            of_size(900_000).apply_to(&(server.uri() + route)).arg("--verify").run().assert_success();
            assert_eq!(
                server
                    .number("SELECT COUNT(*) FROM app.v WHERE a = REPEAT(x'fe', 900000) AND b = REPEAT('''', 900000)"),
                3
            );
        }
        server.exec("DROP DATABASE redoubt; TRUNCATE app.v");
        of_size(1_100_000).assert_refused(&server, &["app.v.a", "max_allowed_packet"]);
    }
}
