//! The faults that the user accepts in a result.

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::tensor::overflow::Permit;
use crate::text::quoted;

/// The faults that are written all the same. By default there are none.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Allow {
    /// A result that a stock loader would not open as the model that was asked for.
    pub mismatch: bool,
    /// A finite value that an edit makes infinite or NaN.
    pub non_finite: bool,
}

impl Allow {
    pub(crate) fn parse(words: &[String]) -> Result<Self> {
        words.iter().try_fold(Self::default(), |allow, word| allow.and(word))
    }

    pub(crate) fn and(self, word: &str) -> Result<Self> {
        match &*word.replace('_', "-") {
            "mismatch" => Ok(Self { mismatch: true, ..self }),
            "non-finite" => Ok(Self { non_finite: true, ..self }),
            _ => Err(Error::usage(format!("{} is nothing that can be allowed", quoted(word)))
                .with_hint("give mismatch or non-finite")),
        }
    }

    /// What has to be held while the checkpoint is read.
    pub(crate) fn permit(self, checkpoint: &Checkpoint) -> Option<Permit> {
        self.non_finite.then(|| checkpoint.history.overflows.permit())
    }
}
