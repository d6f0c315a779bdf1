//! Choosing tensors by patterns such as `layers.*.bias`.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::text::{nearest, quoted};

/// A pattern for whole names, in which `*` matches dots and slashes too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Glob {
    text: String,
    pattern: glob::Pattern,
}

impl Glob {
    pub fn new(text: &str) -> Result<Self> {
        // The glob crate gives `**` a special meaning for folders, so collapse it to `*`.
        let mut characters: Vec<char> = text.chars().collect();
        characters.dedup_by(|next, previous| [*next, *previous] == ['*'; 2]);
        let pattern = glob::Pattern::new(&String::from_iter(characters)).map_err(|cause| {
            Error::usage(format!("{} is not a pattern: {}", quoted(text), cause.msg))
                .with_hint("a pattern has *, ? and sets such as [0-3]; write a bracket as [[]")
        })?;
        Ok(Self { text: text.to_owned(), pattern })
    }

    /// Whether the pattern matches `name`. A name with brackets or stars also matches itself
    /// literally.
    pub fn matches(&self, name: &str) -> bool {
        name == self.text || self.pattern.matches(name)
    }

    /// Fails unless it matches one of `names`.
    pub fn check<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Result<()> {
        if names.clone().any(|name| self.matches(name)) {
            return Ok(());
        }
        let error = Error::not_found(format!("no tensor matches {}", quoted(&self.text)));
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

/// Which tensors an edit applies to. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NameFilter {
    /// The patterns to include. If empty, every tensor that is not excepted is included.
    pub(crate) only: Vec<Glob>,
    pub(crate) except: Vec<Glob>,
}

impl NameFilter {
    /// The tensors that match a pattern of `only`, if it has any, and none of `except`. A pattern is
    /// for whole names, and has `*`, `?` and sets such as `[0-3]`.
    ///
    /// # Errors
    /// If a pattern is malformed.
    pub fn new<S: AsRef<str>>(only: &[S], except: &[S]) -> Result<Self> {
        let globs =
            |texts: &[S]| texts.iter().map(|it| Glob::new(it.as_ref())).collect::<Result<_>>();
        Ok(Self { only: globs(only)?, except: globs(except)? })
    }

    pub(crate) fn includes(&self, name: &str) -> bool {
        self.includes_any(&[name])
    }

    /// Whether the filter includes a tensor that goes by all of `names`.
    pub(crate) fn includes_any(&self, names: &[&str]) -> bool {
        let matches = |glob: &Glob| names.iter().any(|name| glob.matches(name));
        (self.only.is_empty() || self.only.iter().any(matches)) && !self.except.iter().any(matches)
    }

    /// An error for each pattern that matches none of `names`.
    pub(crate) fn mistakes<'a>(
        &self,
        names: &(impl Iterator<Item = &'a str> + Clone),
    ) -> Vec<Error> {
        let globs = self.only.iter().chain(&self.except);
        globs.filter_map(|glob| glob.check(names.clone()).err()).collect()
    }
}
