//! What edits have to say about a checkpoint.

use crate::error::{Error, Result};

#[derive(Default)]
pub(crate) struct Findings {
    /// With any of these, the result must not be used.
    pub mistakes: Vec<Error>,
    pub warnings: Vec<String>,
}

impl Findings {
    /// Gives the warnings, or fails with all the mistakes.
    pub fn into_result(self) -> Result<Vec<String>> {
        Error::all(self.mistakes).map(|()| self.warnings)
    }
}
