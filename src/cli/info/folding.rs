//! Showing names that differ only in their numbers as one.

use crate::model::number_of;

/// Takes the next token from `name`: one separator, or the text up to the next one.
fn take_part<'a>(name: &mut &'a str) -> &'a str {
    let end = name.find(['.', '_', '/', '-']).map_or(name.len(), |at| at.max(1));
    let (part, rest) = name.split_at(end);
    *name = rest;
    part
}

/// A key for grouping names that differ only in numbers. Each becomes `0xFF`, which no text has.
pub(super) fn pattern(mut name: &str) -> Box<[u8]> {
    let mut pattern = Vec::with_capacity(name.len());
    while !name.is_empty() {
        let part = take_part(&mut name);
        pattern.extend(if number_of(part).is_some() { &[0xFF] } else { part.as_bytes() });
    }
    pattern.into()
}

/// Folds names of one [`pattern`] into one, such as `layers.{0..3}.bias`.
pub(super) fn folded(mut names: Vec<&str>) -> String {
    if let [only] = names[..] {
        return only.to_owned();
    }
    let mut folded = String::new();
    let mut numbers = Vec::new();
    while !names[0].is_empty() {
        let mut part = "";
        numbers.clear();
        for name in &mut names {
            part = take_part(name);
            numbers.extend(number_of(part));
        }
        numbers.sort_unstable();
        numbers.dedup();
        if numbers.len() > 1 {
            folded.push_str(&ranges(&numbers));
        } else {
            folded.push_str(part);
        }
    }
    folded
}

/// Formats sorted numbers as ranges, such as `{0..3,7}`.
fn ranges(sorted: &[u64]) -> String {
    let runs = || {
        sorted.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}..{last}"),
            _ => run[0].to_string(),
        })
    };
    let mut shown: Vec<_> = runs().take(7).collect();
    if shown.len() > 6 {
        shown.splice(3.., std::iter::once("…".to_owned()).chain(runs().next_back()));
    }
    format!("{{{}}}", shown.join(","))
}
