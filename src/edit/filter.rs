//! Choosing tensors by patterns such as `layers.*.bias`.

use serde::{Deserialize, Serialize};

use super::glob::Glob;
use crate::error::{Error, Result};
use crate::model::Ties;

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
    /// for whole names, and has `*`, `?`, sets such as `[0-3]`, and lists such as `{8..11}` or `{q,k}`.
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

    /// Whether the filter includes a tensor under any of its tied names, and excepts none of them.
    pub(crate) fn includes_tied(&self, name: &str, ties: &Ties<'_>) -> Result<bool> {
        let any =
            |globs: &[Glob]| ties.any_name(name, |name| globs.iter().any(|it| it.matches(name)));
        Ok((self.only.is_empty() || any(&self.only)?) && !any(&self.except)?)
    }

    /// An error for each pattern that matches none of `names`.
    pub(crate) fn mistakes<'a>(
        &self,
        names: &(impl Iterator<Item = &'a str> + Clone),
    ) -> Vec<Error> {
        let globs = self.only.iter().chain(&self.except);
        globs.filter_map(|glob| glob.check("tensor", names.clone()).err()).collect()
    }
}
