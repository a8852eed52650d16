//! Reads `case-sensitive` and `[filter]` from a changefeed's TOML file.
//!
//! The file's other sections are not ours to judge. Inside `[filter]` every key is either obeyed or refused, because
//! one that was passed over would replay what the user meant to leave out.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

#[derive(Default)]
pub struct Changefeed {
    pub case_sensitive: bool,
    pub rules: Vec<String>,
    pub ignored_start_ts: Vec<u64>,
    pub event_filters: Vec<EventFilter>,
}

pub struct EventFilter {
    pub matcher: Vec<String>,
    pub ignore_event: Vec<String>,
    pub ignore_sql: Vec<String>,
}

const STRINGS: &str = "a list of strings";
const FILTER_KEYS: [&str; 3] = ["rules", "ignore-txn-start-ts", "event-filters"];
const BY_VALUE: [&str; 5] = [
    "ignore-insert-value-expr",
    "ignore-delete-value-expr",
    "ignore-update-old-value-expr",
    "ignore-update-new-value-expr",
    "ignore-update-only-columns",
];

impl Changefeed {
    pub fn parse(toml: &str) -> Result<Self, String> {
        let mut file = Table::new("", read_toml(toml)?);
        let misplaced = |key: &&String| {
            let key = key.replace('_', "-");
            FILTER_KEYS.contains(&key.as_str()) || key == "filters"
        };
        if let Some(key) = file.entries.keys().find(misplaced) {
            return Err(format!("{key} is not a changefeed setting; the filter's keys go under [filter]"));
        }
        let case_sensitive = file.take("case-sensitive", "true or false")?;
        let mut filter = Table::new("filter.", file.take("filter", "a section, [filter]")?);
        let rules = filter.take("rules", STRINGS)?;
        let ignored_start_ts = filter.take("ignore-txn-start-ts", "a list of timestamps, without quotes")?;
        let events: Vec<_> = filter.take("event-filters", "a list of sections, each [[filter.event-filters]]")?;
        filter.finish(&FILTER_KEYS)?;
        let event_filters = events.into_iter().map(event_filter).collect::<Result<_, _>>()?;
        Ok(Self { case_sensitive, rules, ignored_start_ts, event_filters })
    }
}

fn read_toml(toml: &str) -> Result<Map<String, Value>, String> {
    let source = config::File::from_str(toml, config::FileFormat::Toml);
    config::Config::builder().add_source(source).build().and_then(config::Config::try_deserialize).map_err(|error| {
        // The library quotes the line, which in a changefeed's file may hold a storage key.
        let text = error.to_string();
        let lines: Vec<_> = text.lines().filter(|line| !line.is_empty() && !line.contains('|')).collect();
        format!("not valid TOML: {}", lines.join(": ").trim_start_matches("TOML parse error at "))
    })
}

fn event_filter(entries: Map<String, Value>) -> Result<EventFilter, String> {
    let mut table = Table::new("filter.event-filters.", entries);
    for key in BY_VALUE {
        if table.entries.remove(key).is_some_and(|value| value != "" && value != Value::Array(Vec::new())) {
            return Err(format!(
                "{key} is not supported, as Redoubt does not filter by value. A changefeed that had this setting has \
                 already left those rows out of its log, so the key can be removed"
            ));
        }
    }
    let filter = EventFilter {
        matcher: table.take("matcher", STRINGS)?,
        ignore_event: table.take("ignore-event", STRINGS)?,
        ignore_sql: table.take("ignore-sql", STRINGS)?,
    };
    table.finish(&["matcher", "ignore-event", "ignore-sql"]).map(|()| filter)
}

struct Table {
    path: &'static str,
    entries: Map<String, Value>,
}

impl Table {
    /// TiCDC reads keys in any case.
    fn new(path: &'static str, entries: Map<String, Value>) -> Self {
        Self { path, entries: entries.into_iter().map(|(key, value)| (key.to_ascii_lowercase(), value)).collect() }
    }

    fn take<T: DeserializeOwned + Default>(&mut self, key: &str, shape: &str) -> Result<T, String> {
        let value = self.entries.remove(key).map(serde_json::from_value).transpose();
        value.map(Option::unwrap_or_default).map_err(|_| format!("{}{key} must be {shape}", self.path))
    }

    fn finish(self, known: &[&str]) -> Result<(), String> {
        match self.entries.keys().next() {
            Some(key) => Err(format!("{}{key} is not supported; the keys here are {}", self.path, known.join(", "))),
            None => Ok(()),
        }
    }
}
