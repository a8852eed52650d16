//! Mistakes on real servers, taken back there and looked up in their history.

mod daemon;
mod guards;
mod history;
mod random;
mod relations;
mod rules;

use redoubt_kit::{Dump, Invocation, Output};

use crate::backups::Site;

impl Site {
    fn undo(&mut self, transactions: &[&str]) -> Invocation {
        let (sink, flags) = (self.source.uri_with(""), transactions.iter().flat_map(|name| ["--transaction", name]));
        self.command(&["undo", "--sink-uri", &sink]).args(flags)
    }

    fn rows(&self) -> Dump {
        let mut dump = self.source.dump(&["shop"]);
        dump.definitions.clear();
        dump
    }

    /// Makes the mistake in one transaction. Its preview must write nothing, and its undo must leave all rows as they were.
    #[track_caller]
    fn assert_undoes(&mut self, mistake: &[&str]) -> Output {
        let before = self.rows();
        let gtid = self.write(&[&["BEGIN"], mistake, &["COMMIT"]].concat());
        let (after, preview) = (self.rows(), self.undo(&[&gtid]).arg("--json").run());
        assert_eq!(conflicts(preview.assert_success()), [""; 0]);
        self.rows().assert_same_as(&after);
        let output = self.undo(&[&gtid]).arg("--execute").run();
        output.assert_success();
        self.rows().assert_same_as(&before);
        assert_eq!(conflicts(self.undo(&[&gtid]).args(["--execute", "--json"]).run().assert_success()), [""; 0]);
        self.rows().assert_same_as(&before);
        output
    }

    #[track_caller]
    fn assert_not_undone(&mut self, gtid: &str, words: &[&str]) {
        let before = self.rows();
        self.undo(&[gtid]).arg("--execute").run().assert_refused(words);
        self.rows().assert_same_as(&before);
    }
}

/// From `--json`, each as `table key: reason columns`, sorted.
fn conflicts(output: &Output) -> Vec<String> {
    let job = output.json().pop().unwrap();
    let listed = job["report"]["conflicts"].as_array().unwrap_or_else(|| panic!("{output}")).iter().map(|conflict| {
        let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
        let columns =
            String::from_iter(conflict["columns"].as_array().unwrap().iter().map(|name| format!(" {}", text(name))));
        format!(
            "{} {}: {}{columns}",
            text(&conflict["table"]["table"]),
            text(&conflict["key"]),
            text(&conflict["reason"])
        )
    });
    let mut listed = Vec::from_iter(listed);
    listed.sort();
    listed
}
