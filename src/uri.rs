//! The grammar that storage and sink URIs share. It follows TiCDC's rather than a browser's: nothing is normalised
//! and `+` is a plus.
//!
//! A URI holds secrets, and a mistyped one holds them in unexpected places, so no message here quotes its input.

use percent_encoding::percent_decode_str;

/// `scheme://authority/path?query`, still percent-encoded.
pub struct Parts<'a> {
    /// In lower case.
    pub scheme: String,
    pub authority: &'a str,
    pub path: &'a str,
    pub query: &'a str,
}

impl<'a> Parts<'a> {
    /// `example` shows the expected shape to a user who left the scheme out.
    pub fn split(uri: &'a str, example: &str) -> Result<Self, String> {
        // A URI read from a file or a Kubernetes Secret usually ends in a newline.
        let uri = uri.trim();
        let is_scheme = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphabetic())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
        };
        let Some((scheme, rest)) =
            uri.split_once(':').filter(|(scheme, rest)| is_scheme(scheme) && rest.starts_with('/'))
        else {
            return Err(format!("this is not a URI; it should look like {example}"));
        };
        if rest.contains(|c: char| c == '#' || c.is_control()) {
            return Err("a # or a control character must be percent-encoded (# is %23)".to_owned());
        }
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = match rest.strip_prefix("//") {
            Some(rest) => rest.split_at(rest.find('/').unwrap_or(rest.len())),
            None => ("", rest),
        };
        Ok(Self { scheme: scheme.to_ascii_lowercase(), authority, path, query })
    }
}

/// Undoes percent-encoding; `what` names the text in the error.
pub fn decode(text: &str, what: &str) -> Result<String, String> {
    match percent_decode_str(text).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(format!("{what} is not UTF-8 once its percent-escapes are decoded")),
    }
}

/// The options of a query. Names ignore case, `_` equals `-`, and the first value of a name wins.
pub struct Options(Vec<(String, String)>);

impl Options {
    pub fn parse(query: &str) -> Result<Self, String> {
        let pairs = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            Ok((decode(name, "an option's name")?.to_ascii_lowercase().replace('_', "-"), decode(value, "an option")?))
        });
        pairs.collect::<Result<_, String>>().map(Self)
    }

    /// Removes an option and gives its value, unless that is empty.
    pub fn take(&mut self, name: &str) -> Option<String> {
        let value = self.0.iter().find(|(known, _)| known == name)?.1.clone();
        self.0.retain(|(known, _)| known != name);
        Some(value).filter(|value| !value.is_empty())
    }

    /// Accepts the spellings that Go does.
    pub fn take_bool(&mut self, name: &str) -> Result<Option<bool>, String> {
        let parse = |value: String| match value.to_ascii_lowercase().as_str() {
            "1" | "t" | "true" => Ok(true),
            "0" | "f" | "false" => Ok(false),
            _ => Err(format!("{name} must be true or false")),
        };
        self.take(name).map(parse).transpose()
    }

    /// Whether any name or value that is left contains `character`.
    pub fn mention(&self, character: char) -> bool {
        self.0.iter().any(|(name, value)| name.contains(character) || value.contains(character))
    }

    /// A line for each option that nobody took.
    pub fn unknown(self) -> Vec<String> {
        let describe = |(name, value): (String, String)| {
            // Anything else may be the tail of a secret that holds an unescaped &.
            if !value.is_empty() && name.len() <= 32 && name.bytes().all(|b| b.is_ascii_lowercase() || b == b'-') {
                format!("the unknown option {name} is ignored")
            } else {
                "an unknown option is ignored; write & inside a value as %26".to_owned()
            }
        };
        self.0.into_iter().map(describe).collect()
    }
}
