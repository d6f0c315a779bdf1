//! Names, counts and sizes as messages show them.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;

/// Prints text with control characters escaped, so that a checkpoint cannot drive a terminal.
pub(crate) struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut written = 0;
        for (at, control) in self.0.char_indices().filter(|(_, each)| each.is_control()) {
            write!(formatter, "{}{}", &self.0[written..at], control.escape_default())?;
            written = at + control.len_utf8();
        }
        formatter.write_str(&self.0[written..])
    }
}

/// [`Printable`] as a string, which can be six times as long as `text`.
pub(crate) fn printable(text: &str) -> String {
    Printable(text).to_string()
}

/// At most `most` characters of `text`, with an ellipsis if it has more.
pub(crate) fn shortened(text: &str, most: usize) -> Cow<'_, str> {
    match text.char_indices().nth(most) {
        Some((cut, _)) => format!("{}…", &text[..cut]).into(),
        None => text.into(),
    }
}

/// Quotes, escapes and shortens a name from the input, for a message.
pub(crate) fn quoted(name: &str) -> String {
    format!("\"{}\"", Printable(&shortened(name, 300)))
}

/// A path, for a message. Only one that is too long to open is cut.
pub(crate) fn shown(path: &Path) -> String {
    printable(&shortened(&path.to_string_lossy(), 4096))
}

/// Prints the first few names that it was given, quoted, and how many more there were.
#[derive(Default)]
pub(crate) struct NameList {
    first: Vec<String>,
    more: usize,
}

impl NameList {
    pub fn push(&mut self, name: &str) {
        if self.first.len() < 5 {
            self.first.push(quoted(name));
        } else {
            self.more += 1;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_empty()
    }
}

impl<S: AsRef<str>> FromIterator<S> for NameList {
    fn from_iter<I: IntoIterator<Item = S>>(names: I) -> Self {
        let mut list = Self::default();
        names.into_iter().for_each(|name| list.push(name.as_ref()));
        list
    }
}

impl fmt::Display for NameList {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.first.join(", "))?;
        if self.more > 0 { write!(formatter, " and {} more", self.more) } else { Ok(()) }
    }
}

/// The first few of `names`, formatted as a [`NameList`] does.
pub(crate) fn some_of<S: AsRef<str>>(names: &[S]) -> String {
    NameList::from_iter(names).to_string()
}

/// A count with its noun: "1 tensor", "2 tensors".
pub(crate) fn counted(count: impl fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// Up to three of `names` that are spelt much like `wanted`, the nearest first.
pub(crate) fn nearest<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> NameList {
    let wanted = shortened(wanted, 300);
    let scored = names.map(|name| (strsim::sorensen_dice(&wanted, &shortened(name, 300)), name));
    let mut scored: Vec<_> = scored.filter(|(score, _)| *score > 0.15).collect();
    scored.sort_by(|left, right| right.0.total_cmp(&left.0));
    scored.into_iter().take(3).map(|(_, name)| name).collect()
}

/// Formats a size in decimal units, as model hubs do: "548.1 MB". `bytesize` picks the unit before
/// it rounds, so it would print 999,999 bytes as "1000.0 kB".
pub(crate) fn in_units(bytes: u64) -> String {
    let mut value = bytes as f64;
    let mut unit = "B";
    for larger in ["kB", "MB", "GB", "TB", "PB"] {
        if value >= 999.95 {
            (value, unit) = (value / 1000.0, larger);
        }
    }
    format!("{value:.*} {unit}", usize::from(unit != "B"))
}

pub(crate) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
