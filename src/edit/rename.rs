//! Renaming tensors by a regular expression.

use std::collections::HashMap;
use std::sync::Arc;

use fancy_regex::{Captures, Regex};

use super::{Edit, Findings, ties};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, nearest, printable, quoted};
use crate::format::layout;
use crate::format::metadata::Metadata;

pub(crate) struct Rename {
    pattern: Regex,
    replacement: Vec<Piece>,
}

enum Piece {
    Text(String),
    Group(usize),
}

/// What has a meaning in a replacement: a group as in Python, Perl or sed, or an escaped sign.
/// The crate's own syntax would take `$1_a` for an empty group called `1_a`.
const SPECIAL: &str = r"[$\\]([0-9]+)|\$\{(\w+)\}|\\g<(\w+)>|\$([A-Za-z_]\w*)|\$(\$)|\\(\W)";

impl Rename {
    pub fn new(pattern: &str, new: &str) -> Result<Self> {
        let refusal = |cause: fancy_regex::Error| {
            let (pattern, cause) = (quoted(pattern), printable(&cause.to_string()));
            Error::usage(format!("{pattern} is not a regular expression: {cause}"))
                .with_hint(r"write .* for any text, and \. for a dot")
        };
        let (regex, special) = (Regex::new(pattern).map_err(refusal)?, Regex::new(SPECIAL));
        let (mut replacement, mut end) = (Vec::new(), 0);
        for found in special.map_err(refusal)?.captures_iter(new).flatten() {
            let mut groups = found.iter().enumerate().filter_map(|(n, group)| Some((n, group?)));
            let (Some((_, whole)), Some((kind, inner))) = (groups.next(), groups.next()) else {
                continue;
            };
            replacement.push(Piece::Text(new[end..whole.start()].to_owned()));
            replacement.push(match kind {
                1..=4 => Piece::Group(group_number(&regex, inner.as_str())?),
                _ => Piece::Text(inner.as_str().to_owned()),
            });
            end = whole.end();
        }
        replacement.push(Piece::Text(new[end..].to_owned()));
        Ok(Self { pattern: regex, replacement })
    }

    /// `None` if the pattern is not in it.
    fn renamed(&self, name: &str) -> Result<Option<String>> {
        let mut is_matched = false;
        let replace = |found: &Captures<'_, str>| {
            is_matched = true;
            let pieces = self.replacement.iter().map(|piece| match piece {
                Piece::Text(text) => text,
                Piece::Group(number) => found.get(*number).map_or("", |group| group.as_str()),
            });
            pieces.collect::<String>()
        };
        let new = self.pattern.try_replacen(name, 0, replace).map_err(|cause| {
            Error::invalid(format!("cannot match {}: {cause}", quoted(name)))
                .with_hint("write a simpler regular expression")
        })?;
        Ok(is_matched.then(|| new.into_owned()))
    }

    /// The new names by the old, of the tensors and the tied names that the pattern is in.
    fn new_names<'a>(&self, checkpoint: &'a Checkpoint) -> Result<HashMap<&'a str, String>> {
        let mut new_names = HashMap::new();
        let names = checkpoint.names().chain(checkpoint.unserved.keys().map(String::as_str));
        for name in names.chain(ties::of(checkpoint).map(|(tied, _)| tied)) {
            new_names.extend(self.renamed(name)?.map(|new| (name, new)));
        }
        if new_names.is_empty() {
            let text = self.pattern.as_str();
            let plain = text.replace(['^', '$', '\\', '(', ')', '*', '+'], "");
            return Err(Error::not_found(format!("no tensor's name matches {}", quoted(text)))
                .with_nearest(&nearest(&plain, checkpoint.names())));
        }
        Ok(new_names)
    }
}

fn group_number(pattern: &Regex, group: &str) -> Result<usize> {
    let named = || pattern.capture_names().position(|name| name == Some(group));
    let number = group.parse().ok().or_else(named);
    number.filter(|&number| number < pattern.captures_len()).ok_or_else(|| {
        Error::usage(format!("{} has no group {group}", quoted(pattern.as_str())))
            .with_hint("write ${1}0 for a group and then a digit, and $$ for a dollar sign")
    })
}

impl Edit for Rename {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        let new_names = match self.new_names(checkpoint) {
            Ok(new_names) => new_names,
            Err(error) => {
                findings.mistakes.push(error);
                return checkpoint.clone();
            }
        };
        let new_name = |name| new_names.get(name).map_or(name, String::as_str);
        let (mut names, mut clashes) = (Names::default(), Vec::new());
        let mut placed = Vec::with_capacity(checkpoint.tensors.len());
        for (place, (name, tensor)) in checkpoint.tensors().enumerate() {
            findings.mistakes.extend(layout::check_storable(new_name(name), &tensor.spec).err());
            if names.give(new_name(name), name, &mut clashes) {
                placed.push((Some(place), (new_name(name).to_owned(), tensor.clone())));
            }
        }
        let mut renamed = checkpoint.with_tensors(placed);
        let unserved = checkpoint
            .unserved
            .iter()
            .filter(|(name, _)| names.give(new_name(name), name, &mut clashes));
        renamed.unserved =
            Arc::new(unserved.map(|(name, what)| (new_name(name).into(), what.clone())).collect());
        if ties::of(checkpoint).next().is_some() {
            let (mut metadata, mut keys) = (Metadata::default(), Names::default());
            for (key, value) in checkpoint.metadata() {
                let is_tie = ties::is_tie(checkpoint, (key, value));
                let [new_key, value] =
                    [key, value].map(|text| if is_tie { new_name(text) } else { text });
                if !is_tie || names.give(new_key, key, &mut clashes) {
                    keys.give(new_key, key, &mut clashes);
                }
                metadata.insert(new_key, value);
            }
            if checkpoint.metadata.as_deref() != Some(&metadata) {
                renamed.metadata = Some(metadata.into());
            }
        }
        let is_renamed = |name: &str| matches!(self.renamed(name), Ok(Some(new)) if new != name);
        findings.warnings.extend(ties::pipeline_warning(checkpoint, is_renamed));
        findings.mistakes.extend(clash_error(&clashes));
        renamed.into()
    }
}

/// A new name, and two old ones that would both get it.
type Clash<'a> = [&'a str; 3];

/// The old name of each new one.
#[derive(Default)]
struct Names<'a>(HashMap<&'a str, &'a str>);

impl<'a> Names<'a> {
    /// False if another has the name already.
    fn give(&mut self, new: &'a str, old: &'a str, clashes: &mut Vec<Clash<'a>>) -> bool {
        let holder = *self.0.entry(new).or_insert(old);
        clashes.extend((holder != old).then_some([new, holder, old]));
        holder == old
    }
}

fn clash_error(clashes: &[Clash<'_>]) -> Option<Error> {
    let [new, first, second] = clashes.first()?.map(quoted);
    let more = match clashes.len() - 1 {
        0 => String::new(),
        more => format!(", and {more} more would lose their names in the same way"),
    };
    let message = format!("{first} and {second} would both be named {new}{more}");
    Some(Error::invalid(message).with_hint("make the pattern narrower, or drop one of them first"))
}
