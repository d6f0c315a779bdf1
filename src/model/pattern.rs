//! A regular expression of the table, which is compiled only once a name might match it.

use fancy_regex::{Captures, Regex};
use once_cell::race::OnceBox;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(from = "(String, String)")]
pub(super) struct Pattern {
    /// Some text that every match has.
    needle: String,
    text: String,
    regex: OnceBox<Option<Regex>>,
}

impl From<(String, String)> for Pattern {
    fn from((needle, text): (String, String)) -> Self {
        Self { needle, text, regex: OnceBox::new() }
    }
}

impl Pattern {
    pub fn regex(&self) -> Option<&Regex> {
        self.regex.get_or_init(|| Box::new(Regex::new(&self.text).ok())).as_ref()
    }

    fn captures<'a>(&self, name: &'a str) -> Option<Captures<'a, str>> {
        name.contains(&self.needle).then_some(())?;
        self.regex()?.captures(name).ok()?
    }

    pub fn matches(&self, name: &str) -> bool {
        self.captures(name).is_some()
    }

    /// `name` with its first match replaced by `new`, in which `\1` is the first group. Also gives
    /// that group.
    pub fn replace<'a>(&self, name: &'a str, new: &str) -> Option<(String, &'a str)> {
        let found = self.captures(name)?;
        let whole = found.get(0)?;
        let group = found.get(1).map_or("", |group| group.as_str());
        let new = new.replace(r"\1", group);
        Some(([&name[..whole.start()], &new, &name[whole.end()..]].concat(), group))
    }
}
