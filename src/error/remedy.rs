//! A way on from an error, as data. The command line shows its flag, and the dashboard makes a control of its fields.
//!
//! So an error's own sentences name neither: they say "the start", and never `--from`.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remedy {
    /// What the operator asserts or accepts by using it.
    pub meaning: String,
    /// What to add to a command, or a whole command.
    pub flag: String,
    /// The request's fields.
    pub json: String,
    /// The RPC that carries it out. Empty for the one that goes on with whatever has failed.
    pub call: String,
    /// A further field, whose value the operator has to give.
    pub input: String,
}

impl Remedy {
    /// `flag` is a long option without its dashes; `json` the request fields that say the same.
    pub fn new(meaning: impl Into<String>, flag: &str, value: Option<&str>, json: Value) -> Self {
        let flag = match value {
            Some(value) => format!("--{flag} {}", shell_word(value)),
            None => format!("--{flag}"),
        };
        Self { meaning: meaning.into(), flag, json: json.to_string(), ..Self::default() }
    }

    /// The operator is to give `field` a value, which `placeholder` stands for after its flag.
    pub fn asking(meaning: impl Into<String>, field: &str, placeholder: &str) -> Self {
        Self { input: field.to_owned(), ..Self::new(meaning, &field.replace('_', "-"), Some(placeholder), json!({})) }
    }

    /// Another RPC, for which the command line has the subcommand `command`.
    pub fn calling(meaning: impl Into<String>, call: &str, command: &str) -> Self {
        let (flag, json, call) = (format!("redoubt {command}"), json!({}).to_string(), call.to_owned());
        Self { meaning: meaning.into(), flag, json, call, input: String::new() }
    }

    pub fn inspect() -> Self {
        Self::calling("To list what the log holds", "Inspect", "inspect")
    }

    pub fn show_ledger() -> Self {
        Self::calling("To see who writes the target", "GetTarget", "ledger show")
    }

    pub fn clear_ledger(meaning: &str) -> Self {
        Self::calling(meaning, "ClearLedger", "ledger clear")
    }

    pub fn other_start() -> Self {
        Self::asking("To name another start", "from", "BACKUP")
    }

    /// `stop` is a TSO.
    pub fn until(meaning: &str, stop: u64) -> Self {
        let stop = stop.to_string();
        Self::new(meaning, "until", Some(&stop), json!({ "until": { "tso": stop } }))
    }

    /// One more table rule. [`Self::after_rules`] has to put the job's own before it.
    pub fn adding_rule(meaning: impl Into<String>, rule: &str) -> Self {
        Self::new(meaning, "filter", Some(rule), json!({ "filter": [rule] }))
    }

    pub fn changes_rules(&self) -> bool {
        serde_json::from_str::<Value>(&self.json).is_ok_and(|fields| fields["filter"].is_array())
    }

    /// Rules replace those that a job has, and one that leaves a table out selects nothing by itself.
    pub fn after_rules(self, own: &[String]) -> Self {
        let fields: Value = serde_json::from_str(&self.json).unwrap_or_default();
        let Some(rule) = fields["filter"][0].as_str() else { return self };
        let mut rules = if own.is_empty() { vec!["*.*".to_owned()] } else { own.to_vec() };
        rules.push(rule.to_owned());
        let flag = Vec::from_iter(rules.iter().map(|rule| format!("--filter {}", shell_word(rule)))).join(" ");
        Self { flag, json: json!({ "filter": rules }).to_string(), ..self }
    }
}

pub fn shell_word(word: &str) -> String {
    if !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/=+".contains(&byte)) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
