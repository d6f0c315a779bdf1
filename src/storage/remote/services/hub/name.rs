//! What a source on the Hub names: a repository, a revision, and a path in it.

use crate::error::{Error, Result};
use crate::storage::remote::address;

/// The kinds of repository, as addresses spell them. A bucket is named like one.
const KINDS: [&str; 5] = ["models", "datasets", "spaces", "kernels", "buckets"];
/// What comes between a repository and a revision in the address of a page or a file.
const VIEWS: [&str; 5] = ["tree", "blob", "resolve", "raw", "commit"];

#[derive(Debug, PartialEq)]
pub(super) struct Name {
    pub kind: &'static str,
    /// The repository id: `org/name`, or just `name` for a few old repositories.
    pub id: String,
    pub revision: String,
    pub path: String,
}

impl Name {
    /// Parses the text after `hf://`.
    pub fn of_source(text: &str) -> Result<Self> {
        let (kind, parts) = split(text);
        let length =
            parts.iter().take(2).position(|part| part.contains('@')).map_or(2, |at| at + 1);
        let (id, rest) = parts.split_at(length.min(parts.len()));
        let id = id.join("/");
        let Some((id, first)) = id.split_once('@') else {
            return Self::new(kind, &id, "main", rest.join("/"));
        };
        let rest = [&[first], rest].concat();
        let (revision, path) = split_revision(&rest);
        Self::new(kind, id, &revision, path.join("/"))
    }

    /// Parses the path of a Hub URL, as copied from a browser.
    pub fn of_page(path: &str) -> Result<Self> {
        let (kind, parts) = split(path);
        let is_view = |at: usize| parts.get(at).is_some_and(|part| VIEWS.contains(part));
        match [2, 1].into_iter().find(|&at| is_view(at) && at + 1 < parts.len()) {
            Some(view) => {
                let (revision, path) = split_revision(&parts[view + 1..]);
                let path = address::decode(&path.join("/")).into();
                Self::new(kind, &parts[..view].join("/"), &revision, path)
            }
            None => Self::new(kind, &parts.join("/"), "main", String::new()),
        }
    }

    fn new(kind: &'static str, id: &str, revision: &str, path: String) -> Result<Self> {
        if kind == "buckets" {
            return Err(Error::invalid(
                "the Hub's buckets are not supported, only its repositories",
            )
            .with_hint("download it first, with `hf buckets cp` or `hf buckets sync`"));
        }
        let is_name = |part: &str| {
            !part.trim_matches('.').is_empty()
                && part.chars().all(|each| each.is_ascii_alphanumeric() || "-._".contains(each))
        };
        let is_id = id.split('/').count() <= 2 && id.split('/').all(is_name);
        if !is_id || revision.trim_matches('.').is_empty() {
            return Err(Error::invalid("it does not name a repository of the Hub")
                .with_hint("write hf://ORG/NAME, with an optional @REVISION and /PATH"));
        }
        Ok(Self { kind, id: id.to_owned(), revision: revision.to_owned(), path })
    }

    /// The `hf://` address of the repository at this revision.
    pub fn branch(&self) -> String {
        match &*self.revision {
            "main" => format!("hf://{}", self.page()),
            other => format!("hf://{}@{}", self.page(), address::encode(other)),
        }
    }

    /// The repository's path in the Hub's web URLs.
    pub fn page(&self) -> String {
        if self.kind == "models" { self.id.clone() } else { format!("{}/{}", self.kind, self.id) }
    }
}

fn split(text: &str) -> (&'static str, Vec<&str>) {
    let mut parts: Vec<_> = text.split('/').filter(|part| !part.is_empty()).collect();
    let kind = KINDS.into_iter().find(|kind| parts.first() == Some(kind));
    parts.drain(..usize::from(kind.is_some()));
    (kind.unwrap_or("models"), parts)
}

/// Splits path segments into a revision and the rest. A revision is one segment, except for refs
/// such as `refs/pr/3`.
fn split_revision<'a>(parts: &'a [&'a str]) -> (String, &'a [&'a str]) {
    let length = if matches!(parts, ["refs", "pr" | "convert", _, ..]) { 3 } else { 1 };
    (address::decode(&parts[..length].join("/")).into(), &parts[length..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spelt(name: Result<Name>) -> String {
        name.map_or("refused".into(), |it| {
            format!("{}|{}|{}|{}", it.kind, it.id, it.revision, it.path)
        })
    }

    #[test]
    fn sources() {
        for (text, expected) in [
            ("org/name", "models|org/name|main|"),
            ("gpt2@v1/a", "models|gpt2|v1|a"),
            ("datasets/org/name/a@b/c%20", "datasets|org/name|main|a@b/c%20"),
            ("org/name@refs/pr/3/unet/", "models|org/name|refs/pr/3|unet"),
            ("spaces/org/name@a%2Fb/c", "spaces|org/name|a/b|c"),
            ("kernels/org/name", "kernels|org/name|main|"),
            ("buckets/org/name/a", "refused"),
            ("org/name@", "refused"),
            ("org/..", "refused"),
            ("", "refused"),
        ] {
            assert_eq!(spelt(Name::of_source(text)), expected);
        }
    }

    #[test]
    fn pages() {
        for (path, expected) in [
            ("org/name/", "models|org/name|main|"),
            ("org/tree/tree/v1/a%20b", "models|org/tree|v1|a b"),
            ("gpt2/resolve/main/model.safetensors", "models|gpt2|main|model.safetensors"),
            ("datasets/org/name/blob/refs%2Fpr%2F3/a/b", "datasets|org/name|refs/pr/3|a/b"),
            ("org/name/discussions/4", "refused"),
        ] {
            assert_eq!(spelt(Name::of_page(path)), expected);
        }
    }
}
