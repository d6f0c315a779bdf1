//! Patterns for names, such as `layers.{8..11}.*`.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::text::{is_digits, nearest, quoted};

/// The most patterns that the braces of one may stand for.
const MOST_ALTERNATIVES: usize = 10_000;

/// A pattern for whole names, in which `*` matches dots and slashes too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Glob {
    text: String,
    /// What its braces stand for.
    alternatives: Vec<glob::Pattern>,
}

impl Glob {
    pub fn new(text: &str) -> Result<Self> {
        let too_many = || {
            Error::usage(format!("{} stands for over {MOST_ALTERNATIVES} patterns", quoted(text)))
                .with_hint("write * for any number")
        };
        let compile = |alternative: &String| {
            // The glob crate gives `**` a special meaning for folders, so collapse it to `*`.
            let mut characters: Vec<char> = alternative.chars().collect();
            characters.dedup_by(|next, previous| [*next, *previous] == ['*'; 2]);
            glob::Pattern::new(&String::from_iter(characters)).map_err(|cause| {
                Error::usage(format!("{} is not a pattern: {}", quoted(text), cause.msg)).with_hint(
                    "a pattern has *, ?, [0-3], {8..11} and {q,k}; write a bracket as [[]",
                )
            })
        };
        let alternatives = expand(text).ok_or_else(too_many)?;
        let alternatives = alternatives.iter().map(compile).collect::<Result<_>>()?;
        Ok(Self { text: text.to_owned(), alternatives })
    }

    /// Whether the pattern matches `name`. A name with brackets or stars also matches itself
    /// literally.
    pub fn matches(&self, name: &str) -> bool {
        name == self.text || self.alternatives.iter().any(|pattern| pattern.matches(name))
    }

    /// Fails unless it matches one of `names`, as it was meant to. `kind` is what those are.
    pub fn check<'a>(
        &self,
        kind: &str,
        names: impl Iterator<Item = &'a str> + Clone,
    ) -> Result<()> {
        if let Some([first, last]) = false_range(&self.text)
            && !names.clone().any(|name| name == self.text)
        {
            return Err(Error::invalid(format!(
                "[{first}-{last}] is a set of single characters, and no range of numbers"
            ))
            .with_hint(format!("write {{{first}..{last}}}")));
        }
        if names.clone().any(|name| self.matches(name)) {
            return Ok(());
        }
        let error = Error::not_found(format!("no {kind} matches {}", quoted(&self.text)));
        let inner = format!("*{}*", self.text.trim_matches('*'));
        if Self::new(&inner).is_ok_and(|inner| names.clone().any(|name| inner.matches(name))) {
            let hint = format!("a pattern must match the whole name: try {}", quoted(&inner));
            return Err(error.with_hint(hint));
        }
        Err(error.with_nearest(&nearest(&self.text.replace(['*', '?'], ""), names)))
    }
}

impl TryFrom<String> for Glob {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::new(&text).map_err(|error| error.report())
    }
}

impl From<Glob> for String {
    fn from(glob: Glob) -> Self {
        glob.text
    }
}

/// The two numbers of a set such as `[8-11]`, which reads as a range and is none.
fn false_range(text: &str) -> Option<[&str; 2]> {
    let sets = text.split('[').skip(1).filter_map(|rest| Some(rest.split_once(']')?.0));
    let ranges = sets.flat_map(|set| set.trim_start_matches('!').split(','));
    let ends = ranges.filter_map(|range| range.split_once('-')).map(<[_; 2]>::from);
    ends.into_iter()
        .find(|ends| ends.iter().all(|it| is_digits(it)) && ends.iter().any(|it| it.len() > 1))
}

/// The patterns that the braces in `text` stand for, or `None` if they are too many. As in a shell,
/// braces with no comma or range in them are plain text.
fn expand(text: &str) -> Option<Vec<String>> {
    let mut done = vec![String::new()];
    let mut rest = text;
    while let Some((before, (list, after))) =
        opening_brace(rest).and_then(|at| Some((&rest[..at], rest[at + 1..].split_once('}')?)))
    {
        let mut items = Vec::new();
        for item in list.split(',') {
            match numbers_in(item) {
                Some(numbers) => items.extend(numbers.take(MOST_ALTERNATIVES + 1)),
                None if item == list => items.push(format!("{{{list}}}")),
                None => items.push(item.to_owned()),
            }
            (done.len() * items.len() <= MOST_ALTERNATIVES).then_some(())?;
        }
        let longer = |start: &String| {
            items.iter().map(|item| [start, before, item].concat()).collect::<Vec<_>>()
        };
        done = done.iter().flat_map(longer).collect();
        rest = after;
    }
    Some(done.into_iter().map(|start| start + rest).collect())
}

/// The position of the first `{` that is not in a set such as `[{]`.
fn opening_brace(text: &str) -> Option<usize> {
    let mut set_start = None;
    text.char_indices().find_map(|(at, character)| {
        match (character, set_start) {
            ('{', None) => return Some(at),
            ('[', None) => set_start = Some(at),
            (']', Some(start)) if at > start + 1 => set_start = None,
            _ => {}
        }
        None
    })
}

/// The numbers of a range such as `8..11`. With a leading zero, as in `08..11`, all have that width.
fn numbers_in(item: &str) -> Option<impl Iterator<Item = String>> {
    let (first, last) = item.split_once("..")?;
    let width = if first.starts_with('0') { first.len() } else { 1 };
    let [first, last]: [u64; 2] = [first.parse().ok()?, last.parse().ok()?];
    Some((first.min(last)..=first.max(last)).map(move |number| format!("{number:0width$}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_stand_for_lists_and_ranges() {
        let expanded = |text| expand(text).unwrap();
        assert_eq!(expanded("h.{9..11}.*"), ["h.9.*", "h.10.*", "h.11.*"]);
        assert_eq!(expanded("{a,b}{0..1,7}"), ["a0", "a1", "a7", "b0", "b1", "b7"]);
        assert_eq!(expanded("{09..10}{,x}"), ["09", "09x", "10", "10x"]);
        assert_eq!(expanded("{a}.{"), ["{a}.{"]);
        assert_eq!(expanded("[{]a,b[}]{c,d}"), ["[{]a,b[}]c", "[{]a,b[}]d"]);
        assert_eq!(expand("{0..99}{0..100}"), None);
        assert_eq!(expand("{0..18446744073709551615}"), None);
    }

    #[test]
    fn only_a_set_that_reads_as_a_range_of_numbers_is_one() {
        assert_eq!(false_range("h.[8-11].*"), Some(["8", "11"]));
        assert_eq!(false_range("h.[!0-3,10-12].*"), Some(["10", "12"]));
        assert_eq!(false_range("h.1[0-1].[0-9a-f][0-35-7]"), None);
    }
}
