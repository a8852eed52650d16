//! Undo and history through the daemon: row values are for operators, and leave an audit line.

use redoubt_kit::Flavour;
use redoubt_kit::daemon::Daemon;
use serde_json::json;

use crate::backups::Site;
use crate::redoubt;

#[test]
fn a_viewer_sees_counts_and_no_values() {
    let mut site = Site::new(
        Flavour::MariaDb,
        "CREATE TABLE t (id VARCHAR(9) PRIMARY KEY, n INT); INSERT INTO t VALUES ('hunter2', 1), ('b', 1)",
    );
    let gtid = site.write(&["UPDATE t SET n = 0"]);
    site.write(&["UPDATE t SET n = 5 WHERE id = 'hunter2'"]);
    site.command(&["meta"]).run().assert_success();
    let mut daemon = Daemon::new(redoubt(), &[]);
    daemon.restart(&format!(
        "storages.log.uri = '{}'\ntargets.prod.uri = '{}'\n[tokens.ops]\nrole = 'operator'\ntoken = 'operator-token'\n\
         [tokens.wall]\nrole = 'viewer'\ntoken = 'viewer-token'\n",
        site.storage(),
        site.source.uri_with("")
    ));
    let asked =
        json!({ "storage": "log", "target": "prod", "table": { "schema": "shop", "table": "t" }, "key": ["hunter2"] });
    daemon.log_in("operator-token");
    assert!(daemon.invoke("GetHistory", asked.clone()).run().assert_success().mentions("CHANGE_KIND_UPDATE"));
    let flags = [
        "undo",
        "--job-id",
        "u",
        "--storage",
        "log",
        "--target",
        "prod",
        "--transaction",
        &gtid,
        "--execute",
        "--show-rows",
        "--wait",
    ];
    daemon.jobs(&flags).env("REDOUBT_TOKEN", "operator-token").run().assert_refused(&["UNDO_CONFLICTS", "hunter2"]);
    assert_eq!(site.source.lines("SELECT n FROM shop.t ORDER BY id"), ["1", "5"]);

    daemon.log_in("viewer-token");
    daemon.refused("GetHistory", asked, "PermissionDenied", "operator");
    let report = daemon.call("GetReport", json!({ "job_id": "u" }));
    assert_eq!(report["undo"]["conflicts"], "1");
    let seen = format!("{report}{}{}", daemon.status("u"), daemon.stderr());
    assert!(!seen.contains("hunter2"), "{seen}");
    let audited = daemon.log().into_iter().filter(|line| line["call"] == "GetHistory" && line["table"] == "shop.t");
    assert_eq!(Vec::from_iter(audited.map(|line| line["outcome"].clone())), ["Ok", "PermissionDenied"]);
}
