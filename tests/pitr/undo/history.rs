//! `redoubt history`.

use redoubt_kit::Output;

use crate::backups::on_each;

/// Each change from `--json` on one line, without its time.
pub fn changes(output: &Output) -> Vec<String> {
    let answer = output.assert_success().json().pop().unwrap();
    let listed = answer["changes"].as_array().unwrap().iter().map(|change| {
        let columns = change["columns"].as_array().unwrap().iter().map(|column| {
            let values = ["before", "after"].into_iter().filter(|side| column[side].is_object());
            let values = Vec::from_iter(values.map(|side| column[side]["text"].as_str().unwrap_or("NULL")));
            format!(" {}={}", column["name"].as_str().unwrap(), values.join(">"))
        });
        let kind = change["kind"].as_str().unwrap().trim_start_matches("CHANGE_KIND_");
        format!("{kind} {}{}", change["table"]["table"].as_str().unwrap(), String::from_iter(columns))
    });
    listed.collect()
}

#[test]
fn a_row_is_followed_through_its_keys_and_its_tables_names() {
    let table = "CREATE TABLE t (id INT UNSIGNED PRIMARY KEY, state ENUM('new', 'paid'), note VARCHAR(20) CHARACTER SET latin1)";
    on_each(table, |site| {
        let asked = ["history", "--table", "shop.orders", "--key", "4000000000", "--json"];
        let annotated = site.either("SET binlog_rows_query_log_events = ON", "DO 0");
        site.write(&["INSERT INTO t VALUES (1, 'new', 'é'), (2, 'new', NULL)"]);
        let paid = site.write(&[annotated, "UPDATE t SET state = 'paid', note = '\x1b[2J\\n'"]);
        site.write(&["UPDATE t SET id = 4000000000 WHERE id = 1", "INSERT INTO t VALUES (1, 'new', 'another')"]);
        site.write(&[
            "RENAME TABLE t TO orders",
            "ALTER TABLE orders ADD n INT",
            "UPDATE orders SET n = 5, id = id + 7",
        ]);
        site.write(&["DELETE FROM orders"]);
        site.command(&asked).run().assert_refused(&["neither the log, a backup nor a server"]);
        let expected = [
            "STATEMENT t",
            "INSERT t id=1 state=new note=é",
            "UPDATE t state=new>paid note=é>\x1b[2J\n",
            "UPDATE t id=1>4000000000",
            "STATEMENT t",
            "STATEMENT orders",
            "UPDATE orders id=4000000000>4000000007 n=NULL>5",
            "DELETE orders id=4000000007 state=paid note=\x1b[2J\n n=5",
        ];
        let sink = site.source.uri_with("");
        assert_eq!(changes(&site.command(&asked).args(["--sink-uri", &sink]).run()), expected);
        site.backup();
        assert_eq!(changes(&site.command(&asked).run()), expected);

        let by_value =
            site.command(&["history", "--table", "shop.t", "--where", "note=another", "--limit", "3", "--json"]).run();
        assert_eq!(changes(&by_value)[1], "INSERT t id=1 state=new note=another");
        let text = site.command(&["history", "--transaction", &paid]).run();
        assert!(
            !text.assert_success().stdout.contains('\x1b') && text.stdout.matches("by UPDATE t SET").count() == 2,
            "{text}"
        );
        assert!(text.mentions("update  shop.t  id = 2") && text.mentions(site.either("(connection ", &paid)), "{text}");
    });
}
