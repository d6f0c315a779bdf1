//! Renaming tensors, by a regular expression or one by one.

use std::sync::Arc;

use fancy_regex::{Captures, Regex};
use serde::{Deserialize, Serialize};

use super::builder::Builder;
use super::findings::Findings;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::ties;
use crate::text::{nearest, printable, quoted};

/// A regular expression, and what replaces each match of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "[String; 2]", into = "[String; 2]")]
pub struct Renaming {
    pattern: Regex,
    /// The replacement as it was given.
    text: String,
    replacement: Vec<Segment>,
}

impl PartialEq for Renaming {
    fn eq(&self, other: &Self) -> bool {
        self.pattern.as_str() == other.pattern.as_str() && self.text == other.text
    }
}

impl TryFrom<[String; 2]> for Renaming {
    type Error = String;

    fn try_from([pattern, new]: [String; 2]) -> Result<Self, String> {
        Self::new(&pattern, &new).map_err(|error| error.report())
    }
}

impl From<Renaming> for [String; 2] {
    fn from(renaming: Renaming) -> Self {
        [renaming.pattern.as_str().to_owned(), renaming.text]
    }
}

#[derive(Clone, Debug)]
enum Segment {
    Text(String),
    Group(usize),
}

/// Matches the special syntax in a replacement: a group as in Python, Perl or sed, or an escaped
/// symbol. The regex crate's own syntax would take `$1_a` for an empty group called `1_a`.
const SPECIAL: &str = r"[$\\]([0-9]+)|\$\{(\w+)\}|\\g<(\w+)>|\$([A-Za-z_]\w*)|\$(\$)|\\(\W)";

impl Renaming {
    /// Compiles a renaming. In `new`, `$1` or `\1` stands for a group.
    ///
    /// # Errors
    ///
    /// If the pattern is malformed, or lacks a group that `new` uses.
    pub fn new(pattern: &str, new: &str) -> Result<Self> {
        let refusal = |cause: fancy_regex::Error| {
            let pattern = quoted(pattern);
            let cause = printable(&cause.to_string());
            Error::usage(format!("{pattern} is not a regular expression: {cause}"))
                .with_hint(r"write .* for any text, and \. for a dot")
        };
        let regex = Regex::new(pattern).map_err(refusal)?;
        let special = Regex::new(SPECIAL);
        let mut replacement = Vec::new();
        let mut end = 0;
        for found in special.map_err(refusal)?.captures_iter(new).flatten() {
            let mut groups = found.iter().enumerate().filter_map(|(n, group)| Some((n, group?)));
            let (Some((_, whole)), Some((kind, inner))) = (groups.next(), groups.next()) else {
                continue;
            };
            replacement.push(Segment::Text(new[end..whole.start()].to_owned()));
            replacement.push(match kind {
                1..=4 => Segment::Group(group_number(&regex, inner.as_str())?),
                _ => Segment::Text(inner.as_str().to_owned()),
            });
            end = whole.end();
        }
        replacement.push(Segment::Text(new[end..].to_owned()));
        Ok(Self { pattern: regex, text: new.to_owned(), replacement })
    }

    pub(super) fn apply(
        &self,
        base: &Arc<Checkpoint>,
        findings: &mut Findings,
    ) -> Result<Arc<Checkpoint>> {
        if names(base).all(|name| matches!(self.renamed(name), Ok(None))) {
            let text = self.pattern.as_str();
            let plain = text.replace(['^', '$', '\\', '(', ')', '*', '+'], "");
            return Err(Error::not_found(format!("no tensor's name matches {}", quoted(text)))
                .with_nearest(&nearest(&plain, base.names())));
        }
        apply(base, |name| self.renamed(name), findings)
    }

    /// The new name, or `None` if the pattern does not match.
    fn renamed(&self, name: &str) -> Result<Option<String>> {
        let mut is_matched = false;
        let replace = |found: &Captures<'_, str>| {
            is_matched = true;
            let segments = self.replacement.iter().map(|segment| match segment {
                Segment::Text(text) => text,
                Segment::Group(number) => found.get(*number).map_or("", |group| group.as_str()),
            });
            segments.collect::<String>()
        };
        let new = self.pattern.try_replacen(name, 0, replace).map_err(|cause| {
            Error::invalid(format!("cannot match {}: {cause}", quoted(name)))
                .with_hint("write a simpler regular expression")
        })?;
        Ok(is_matched.then(|| new.into_owned()))
    }
}

/// The names that can be changed: those of tensors, readable or not, and those that metadata ties.
pub(crate) fn names(checkpoint: &Checkpoint) -> impl Iterator<Item = &str> {
    let names = checkpoint.names().chain(checkpoint.unsupported.keys().map(String::as_str));
    names.chain(ties::in_metadata(checkpoint).map(|(tied, _)| tied))
}

/// `renamed` gives a name's new one, or `None` to keep it.
pub(super) fn apply(
    base: &Arc<Checkpoint>,
    renamed: impl Fn(&str) -> Result<Option<String>>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let mut builder = Builder::new(base);
    for name in names(base) {
        if let Some(new) = renamed(name)? {
            builder.rename(name, new);
        }
    }
    let is_renamed = |name: &str| matches!(renamed(name), Ok(Some(new)) if new != name);
    for (tied, stored) in ties::in_components(base) {
        // The check of the result sees a tie whose tensor has gone, and cannot see this.
        if is_renamed(&tied) && !is_renamed(&stored) && base.tensors.contains_key(&stored) {
            return Err(ties::cannot_update(&tied));
        }
    }
    Ok(builder.finish(findings).into())
}

fn group_number(pattern: &Regex, group: &str) -> Result<usize> {
    let named = || pattern.capture_names().position(|name| name == Some(group));
    let number = group.parse().ok().or_else(named);
    number.filter(|&number| number < pattern.captures_len()).ok_or_else(|| {
        Error::usage(format!("{} has no group {group}", quoted(pattern.as_str())))
            .with_hint("write ${1}0 for a group and then a digit, and $$ for a dollar sign")
    })
}
