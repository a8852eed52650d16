//! Finds the numbers in a MySQL document that would not survive being parsed from its text.
//!
//! MySQL reads every number with a point as a double, so the DECIMAL 9.90 would come back as 9.9. And its parser can be
//! a few bits off for a double with many digits. As SQL literals both are exact. A JSON crate cannot help, since it does
//! not keep a number's spelling.

/// A double with no more digits than this, and no exponent, is parsed exactly.
const SAFE_DIGITS: usize = 15;

enum Level<'a> {
    /// With the key of the current member, as it is spelled.
    Object(&'a [u8]),
    Array(usize),
}

/// Each one's path, and an SQL literal of its type. `text` is as the server prints it.
pub fn fragile_numbers(text: &[u8]) -> Vec<(Vec<u8>, String)> {
    let (mut found, mut levels, mut at) = (Vec::new(), Vec::new(), 0);
    while let Some(&byte) = text.get(at) {
        let start = at;
        at += 1;
        match (byte, levels.last_mut()) {
            (b'{', _) => levels.push(Level::Object(b"")),
            (b'[', _) => levels.push(Level::Array(0)),
            (b'}' | b']', _) => drop(levels.pop()),
            (b',', Some(Level::Array(index))) => *index += 1,
            (b'"', level) => {
                while let Some(&inside) = text.get(at) {
                    at += if inside == b'\\' { 2 } else { 1 };
                    if inside == b'"' {
                        break;
                    }
                }
                if let (Some(b':'), Some(Level::Object(key))) = (text.get(at), level) {
                    *key = &text[start..at];
                }
            }
            (b'-' | b'0'..=b'9', _) => {
                at += text[at..]
                    .iter()
                    .take_while(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'e' | b'+' | b'-'))
                    .count();
                found.extend(literal(&String::from_utf8_lossy(&text[start..at])).map(|sql| (path(&levels), sql)));
            }
            _ => {}
        }
    }
    found
}

/// `None` for a number that is safe in the text.
fn literal(number: &str) -> Option<String> {
    if number.contains('e') {
        return Some(number.to_owned());
    }
    let Some((_, fraction)) = number.split_once('.') else {
        return (number.parse::<i64>().is_err() && number.parse::<u64>().is_err()).then(|| number.to_owned());
    };
    let shortest = number.parse::<f64>().ok()?.to_string();
    let is_whole = fraction == "0" && number.len() <= SAFE_DIGITS + 2;
    match is_whole || shortest == number && fraction.len() + 1 < number.len() && !number.starts_with("0.00000000") {
        true => (number.bytes().filter(u8::is_ascii_digit).count() > SAFE_DIGITS).then(|| format!("{number}e0")),
        false => Some(number.to_owned()),
    }
}

fn path(levels: &[Level<'_>]) -> Vec<u8> {
    let mut path = b"$".to_vec();
    for level in levels {
        match level {
            Level::Object(key) => path.extend([b".", *key].concat()),
            Level::Array(index) => path.extend(format!("[{index}]").bytes()),
        }
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_and_long_doubles_are_found_with_their_paths() {
        let text =
            br#"{"a\"": [1, 2.5, 3.0, "4.10", {"b": 9.90}], "c": 0.9999999999999999, "d": 123456789012345678901}"#;
        let found =
            fragile_numbers(text).into_iter().map(|(path, sql)| format!("{} {sql}", String::from_utf8_lossy(&path)));
        let expected = [r#"$."a\""[4]."b" 9.90"#, r#"$."c" 0.9999999999999999e0"#, r#"$."d" 123456789012345678901"#];
        assert_eq!(Vec::from_iter(found), expected);
    }
}
