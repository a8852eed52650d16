//! The shape of the source: imports point one way, a type's name has one meaning within a module tree, and only remedies
//! name flags.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use regex::Regex;

/// For each parent, its modules from the top down. One may import those that come after it.
#[rustfmt::skip]
const LAYERS: [(&str, &[&str]); 3] = [
    ("", &[
        "cli", "server", "api", "daemon", "recover", "undo", "history", "distributed", "replay", "relay", "backup",
        "ledger", "redo", "binlog", "target", "storage", "filter", "sql", "model", "telemetry", "settings", "resources",
        "retry", "quota", "error", "redact", "uri", "knob", "sync",
    ]),
    ("daemon", &[
        "protection", "reconciler", "worker", "operate", "inspect", "jobs", "call", "relays", "cluster", "store",
        "places", "queue", "metrics", "task", "rejection",
    ]),
    ("replay", &[
        "redo", "binlog", "run", "executor", "ledger_scope", "ddl_step", "overview", "evidence", "write", "verify",
        "preflight", "rows", "job", "progress",
    ]),
];

/// Imports that would point down, and are forbidden all the same.
const APART: [(&str, &str); 3] = [("replay", "storage"), ("redo", "binlog"), ("replay::redo", "replay::binlog")];
/// A job holds its store of blocks, which knows nothing of jobs.
const EXEMPT: [(&str, &str); 1] = [("replay::job", "replay::rows::store")];

/// Each source file's module path, and its text without unit tests.
fn modules(dir: &Path, parent: &[String]) -> Vec<(Vec<String>, String)> {
    let mut found = Vec::new();
    for path in dir.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let stem = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let own = [parent, &Vec::from_iter(Some(stem).filter(|stem| stem != "mod"))].concat();
        if own.last().is_some_and(|last| ["tests", "lib", "main"].contains(&last.as_str())) {
            continue;
        }
        if path.is_dir() {
            found.extend(modules(&path, &own));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            found.push((own, text.split("\nmod tests {").next().unwrap().to_owned()));
        }
    }
    found
}

fn source() -> Vec<(Vec<String>, String)> {
    modules(&PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("src"), &[])
}

/// Every path that begins with `crate` or `super`, from the root.
fn imports(module: &[String], text: &str) -> Vec<Vec<String>> {
    let mut paths = Vec::new();
    for found in Regex::new(r"\b((?:crate|super)(?:::\w+)*)(?:::\{([^}]*)\})?").unwrap().captures_iter(text) {
        let mut base = module.to_vec();
        for part in found[1].split("::") {
            match part {
                "crate" => base.clear(),
                "super" => drop(base.pop()),
                _ => base.push(part.to_owned()),
            }
        }
        for item in found.get(2).map_or("", |list| list.as_str()).split(',') {
            paths.push([&base[..], &Vec::from_iter(item.trim().split("::").map(String::from))].concat());
        }
    }
    paths
}

fn is_allowed(from: &[String], to: &[String]) -> bool {
    let is_within = |path: &[String], prefix: &str| (path.join("::") + "::").starts_with(&format!("{prefix}::"));
    let is_listed = |pairs: &[(&str, &str)]| pairs.iter().any(|(a, b)| is_within(from, a) && is_within(to, b));
    let is_upward = |(parent, order): &(&str, &[&str])| {
        let depth = usize::from(!parent.is_empty());
        let rank = |path: &[String]| order.iter().position(|name| path.get(depth).is_some_and(|own| own == name));
        let is_inside = |path: &[String]| depth == 0 || is_within(path, parent);
        assert!(!is_inside(from) || from.len() <= depth || rank(from).is_some(), "{from:?} is in no layer");
        is_inside(from) && is_inside(to) && rank(to).zip(rank(from)).is_some_and(|(to, from)| to < from)
    };
    is_listed(&EXEMPT) || !is_listed(&APART) && !LAYERS.iter().any(is_upward)
}

#[test]
fn imports_point_down() {
    let mut upward = Vec::new();
    for (module, text) in source() {
        let wrong = imports(&module, &text).into_iter().filter(|path| !is_allowed(&module, path));
        upward.extend(wrong.map(|path| format!("{} imports {}", module.join("::"), path.join("::"))));
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

#[test]
fn an_upward_import_is_noticed() {
    let module = ["replay", "rows"].map(String::from);
    for text in ["use crate::distributed::coordinate;", "use super::{job, run};", "crate::storage::Storage::open()"] {
        assert!(imports(&module, text).iter().any(|path| !is_allowed(&module, path)), "{text}");
    }
}

#[test]
fn a_type_name_has_one_meaning_in_a_module_tree() {
    let definition = Regex::new(r"(?m)^(?:pub\S* )?(?:struct|enum|trait|type) (\w+)").unwrap();
    let mut homes: BTreeMap<(String, String), Vec<String>> = BTreeMap::new();
    for (module, text) in source() {
        for found in definition.captures_iter(&text) {
            homes.entry((module[0].clone(), found[1].to_owned())).or_default().push(module.join("::"));
        }
    }
    homes.retain(|_, modules| modules.len() > 1);
    assert!(homes.is_empty(), "{homes:#?}");
}

#[test]
fn the_sentences_of_a_job_name_no_flag() {
    let flag = Regex::new(
        r#"(?m)^[^/\n]*"[^"\n]*--(override|skip-|replace-|until|before|filter|memory-|show-|from|changefeed)"#,
    )
    .unwrap();
    let is_heard_in_the_dashboard = |module: &[String]| {
        ["daemon", "replay", "ledger", "redo", "binlog", "target", "quota"].contains(&module[0].as_str())
    };
    let naming = source().into_iter().filter(|(module, text)| is_heard_in_the_dashboard(module) && flag.is_match(text));
    assert_eq!(Vec::from_iter(naming.map(|(module, _)| module.join("::"))), [""; 0]);
}
