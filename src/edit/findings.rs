//! The errors and warnings that edits collect.

use crate::error::{Error, Result};

#[derive(Default)]
pub(crate) struct Findings {
    /// The errors. If there are any, the result must not be used.
    pub mistakes: Vec<Error>,
    pub warnings: Vec<String>,
}

impl Findings {
    /// Gives the warnings, or fails with all the mistakes.
    pub fn into_result(self) -> Result<Vec<String>> {
        Error::all(self.mistakes).map(|()| self.warnings)
    }
}
