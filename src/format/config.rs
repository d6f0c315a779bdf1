//! A model's `config.json`. It is changed as text, which keeps the rest as it was written, even the
//! `Infinity` that Python writes and JSON lacks.

use std::ops::Range;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::json;
use crate::error::{Defect, Result};
use crate::text::quoted;

/// Files that older quantizers wrote their settings in, each with its scheme.
pub(crate) const SETTINGS_FILES: [(&str, &str); 3] = [
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
    ("hf_quant_config.json", "modelopt"),
];

/// The deepest nesting at which sub-model configs are looked for.
const MAX_DEPTH: usize = 8;

/// The text of a JSON object.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config(String);

struct Member {
    key: String,
    /// The member's range in the text, from after the preceding brace or comma to its value's end.
    whole: Range<usize>,
    value: Range<usize>,
}

/// The value at a dotted `path`, unless it is missing. A key may itself have dots.
pub(crate) fn value_at<'a>(config: &'a Value, path: &str) -> Option<&'a Value> {
    config.get(path).or_else(|| {
        let (key, rest) = path.split_once('.')?;
        value_at(config.get(key)?, rest)
    })
}

impl Default for Config {
    fn default() -> Self {
        Self("{}".into())
    }
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self, Defect> {
        let config = Self(json::decode(bytes)?.into_owned());
        if config.members().is_none() {
            json::parse::<serde_json::Map<_, _>>(&config.0)?;
        }
        Ok(config)
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    /// Locates the top-level members. `None` unless the text has the structure of an object.
    fn members(&self) -> Option<Vec<Member>> {
        let text = &self.0;
        let mut members = Vec::new();
        let mut depth = 0_usize;
        let mut start = 0;
        let mut colon = None;
        text.trim_start().starts_with('{').then_some(())?;
        for (at, byte) in json::structure(text) {
            match (byte, depth) {
                (b'{', 0) => (depth, start) = (1, at + 1),
                (b'{' | b'[', _) => depth += 1,
                (b':', 1) if colon.replace(at).is_some() => return None,
                (b',' | b'}', 1) => {
                    if let Some(colon) = colon.take() {
                        let end = text[..at].trim_end().len();
                        let value = end - text[colon + 1..end].trim_start().len()..end;
                        let key = serde_json::from_str(&text[start..colon]).ok()?;
                        members.push(Member { key, whole: start..end, value });
                    } else if byte == b','
                        || !members.is_empty()
                        || !text[start..at].trim().is_empty()
                    {
                        // Only an empty object has nothing between its delimiters.
                        return None;
                    }
                    if byte == b'}' {
                        return Some(members);
                    }
                    start = at + 1;
                }
                (b']', 1) => return None,
                (b'}' | b']', _) => depth = depth.checked_sub(1)?,
                _ => {}
            }
        }
        None
    }

    /// The range of a key's value in the text. As in Python, the last duplicate wins.
    fn value_of(&self, key: &str) -> Option<Range<usize>> {
        self.members()?.into_iter().rfind(|member| member.key == key).map(|member| member.value)
    }

    /// Parses a key's value. `None` if it is missing or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Defect> {
        let value = self.value_of(key).map_or(Ok(None), |value| json::parse(&self.0[value]));
        value.map_err(|defect| Defect::new(format!("{defect} (in {})", quoted(key))))
    }

    pub fn whole<T: DeserializeOwned>(&self) -> Result<T, Defect> {
        json::parse(&self.0)
    }

    /// The whole config. What JSON lacks, such as `Infinity`, becomes null.
    pub fn to_value(&self) -> Value {
        self.value_to_depth(MAX_DEPTH)
    }

    fn value_to_depth(&self, depth: usize) -> Value {
        json::parse(&self.0).unwrap_or_else(|_| {
            let value = |member: Member| {
                (member.key, Self(self.0[member.value].to_owned()).value_to_depth(depth - 1))
            };
            let members = self.members().filter(|_| depth > 0);
            members.map_or(Value::Null, |all| all.into_iter().map(value).collect())
        })
    }

    /// Sets the key at a dotted `path` to the JSON text `value`, or removes it. Missing objects on
    /// the way are added.
    pub fn set_at(&mut self, path: &str, value: Option<&str>) {
        match (path.split_once('.').filter(|_| self.value_of(path).is_none()), value) {
            (None, Some(value)) => self.set(path, value),
            (None, None) => self.remove(path),
            (Some((key, rest)), _) => {
                if value.is_some() && self.inner(key).is_none() {
                    self.set(key, "{}");
                }
                self.change_inner(key, |inner| inner.set_at(rest, value));
            }
        }
    }

    /// The object that a key holds.
    pub fn inner(&self, key: &str) -> Option<Self> {
        Some(Self(self.0[self.value_of(key)?].to_owned())).filter(|inner| inner.members().is_some())
    }

    /// Changes the object that a key holds, if it holds one.
    pub fn change_inner(&mut self, key: &str, change: impl FnOnce(&mut Self)) {
        if let Some(mut inner) = self.inner(key) {
            change(&mut inner);
            self.set(key, inner.text());
        }
    }

    /// Sets `key` to the JSON text `value`. A new key goes first, indented like the old first key.
    pub fn set(&mut self, key: &str, value: &str) {
        if let Some(old) = self.value_of(key) {
            self.0.replace_range(old, value);
        } else if let Some(first) = self.members().unwrap_or_default().first() {
            let text = &self.0[first.whole.clone()];
            let space = &text[..text.len() - text.trim_start().len()];
            let member = format!("{space}{}: {value},", json::string(key));
            self.0.insert_str(first.whole.start, &member);
        } else {
            self.0 = format!("{{{}: {value}}}", json::string(key));
        }
    }

    pub fn remove(&mut self, key: &str) {
        while let Some(members) = self.members()
            && let Some(place) = members.iter().position(|member| member.key == key)
        {
            let Range { start, end } = members[place].whole;
            let with_a_comma = match (place.checked_sub(1), members.get(place + 1)) {
                (_, Some(next)) => start..next.whole.start,
                (Some(previous), None) => members[previous].whole.end..end,
                (None, None) => start..end,
            };
            self.0.replace_range(with_a_comma, "");
        }
    }

    /// Applies `change` to this object and then to each nested object, down to `MAX_DEPTH`.
    pub fn change_all(&mut self, change: &impl Fn(&mut Self)) {
        self.change_to_depth(MAX_DEPTH, change);
    }

    fn change_to_depth(&mut self, depth: usize, change: &impl Fn(&mut Self)) {
        change(self);
        let mut text = String::with_capacity(self.0.len());
        let mut braces = 0_usize;
        let mut end = 0;
        for (at, byte) in json::structure(&self.0).filter(|_| depth > 0) {
            braces = (braces + usize::from(byte == b'{')).saturating_sub((byte == b'}').into());
            if (byte, braces) == (b'{', 2) {
                text += &self.0[end..at];
                end = at;
            } else if (byte, braces) == (b'}', 1) {
                let mut inner = Self(self.0[end..=at].to_owned());
                inner.change_to_depth(depth - 1, change);
                text += &inner.0;
                end = at + 1;
            }
        }
        self.0 = text + &self.0[end..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(text: &str, change: impl Fn(&mut Config)) -> String {
        let mut config = Config::parse(text.as_bytes()).unwrap();
        change(&mut config);
        config.0
    }

    #[test]
    fn the_rest_stays_as_it_was_written() {
        let text =
            "{\n  \"a\": [Infinity, {\"b\": \"},\\\"\"}],\n  \"b\": {\"c\": 1},\n  \"c\": 2\n}\n";
        let without = |key| changed(text, |config| config.remove(key));
        assert_eq!(without("a"), "{\n  \"b\": {\"c\": 1},\n  \"c\": 2\n}\n");
        assert_eq!(without("b"), text.replace("\n  \"b\": {\"c\": 1},", ""));
        assert_eq!(without("c"), text.replace(",\n  \"c\": 2", ""));
        assert_eq!(without("d"), text);
        assert_eq!(changed(r#"{"a": 1, "a": 2}"#, |config| config.remove("a")), "{}");
        assert_eq!(changed(text, |config| config.set("c", "3")), text.replace('2', "3"));
        let added = changed(text, |config| config.set("d", "true"));
        assert_eq!(added, text.replacen('{', "{\n  \"d\": true,", 1));
    }

    #[test]
    fn objects_are_found_within_objects_and_lists() {
        let text = r#"{"a": 1, "b": [{"a": 1}, {"c": {"a": 1}}], "d": "{\"a\": 2}", "e": {}}"#;
        let set = |config: &mut Config| {
            if config.get::<u8>("a").unwrap().is_some() {
                config.set("a", "30");
            }
        };
        assert_eq!(changed(text, |config| config.change_all(&set)), text.replace('1', "30"));
    }

    #[test]
    fn no_order_of_delimiters_panics() {
        let pieces = ["{", "}", "[", "]", ":", ",", r#""a""#];
        for number in 0..7_usize.pow(6) {
            let rest: String =
                (0..6).map(|place| pieces[number / 7_usize.pow(place) % 7]).collect();
            if let Ok(config) = Config::parse(format!("{{{rest}").as_bytes()) {
                config.to_value();
            }
        }
        assert!(Config::parse(br#"{"a": 1]{"b": 2}"#).is_err());
    }

    #[test]
    fn what_is_no_object_is_refused() {
        for text in
            ["", "[1]", "{", r#"{"a": 1 "b": 2}"#, "{a: 1}", "{1}", "{]}", r#"{"a": 1,}"#, "{,}"]
        {
            assert!(Config::parse(text.as_bytes()).is_err(), "{text}");
        }
    }
}
