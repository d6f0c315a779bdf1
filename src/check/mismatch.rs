//! A way in which a config disagrees with the tensors.

use crate::error::Error;
use crate::model::Part;

pub(super) struct Mismatch {
    /// What it is about, in words that renaming the tensors does not change.
    pub identity: String,
    pub error: Error,
}

impl Mismatch {
    pub fn new(part: &Part<'_>, identity: &str, message: &str, hint: impl Into<String>) -> Self {
        let file = part.component.config_path();
        let error = Error::invalid(format!("{} {message}", file.display())).with_hint(hint);
        Self { identity: format!("{}{identity}", part.prefix), error }
    }
}
