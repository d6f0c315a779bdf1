//! Merging a tensor with the same one of other checkpoints. Each method is one file.

mod dare;
mod deltas;
mod linear;
mod model_stock;
mod slerp;
mod ties;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::tensor::Tensor;
use crate::tensor::overflow::Overflow;
use crate::text::{nearest, quoted};

/// How the checkpoints of a blend are combined. Each gives a difference from the base.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&str")]
#[non_exhaustive]
pub enum MergeMethod {
    /// Adds the weighted differences.
    Linear,
    /// Goes along the arc from the base to one other.
    Slerp,
    /// Keeps the largest differences, and averages those that agree in sign.
    Ties,
    /// Keeps differences at random, and adds those that agree in sign.
    DareTies,
    /// Keeps differences at random, and adds them.
    DareLinear,
    /// Goes towards the mean of the others, as far as their differences agree.
    ModelStock,
}

/// One tensor of the base, and what the others have for it.
#[derive(Clone)]
pub(crate) struct Inputs {
    pub base: Tensor,
    /// There is at least one.
    pub others: Vec<Other>,
}

#[derive(Clone)]
pub(crate) struct Other {
    pub tensor: Tensor,
    pub weight: Option<f64>,
    /// The share of its differences that is kept.
    pub density: f64,
    /// Tells its random choices from those for any other tensor, checkpoint or seed.
    pub identity: String,
}

impl MergeMethod {
    pub(crate) const ALL: [Self; 6] =
        [Self::Linear, Self::Slerp, Self::Ties, Self::DareTies, Self::DareLinear, Self::ModelStock];

    pub(crate) fn parse(word: &str) -> Result<Self> {
        let plain = word.to_lowercase().replace('_', "-");
        Self::ALL.into_iter().find(|method| method.name() == plain).ok_or_else(|| {
            let names = Self::ALL.map(Self::name);
            Error::usage(format!("there is no method {} to merge by", quoted(word)))
                .with_nearest(&nearest(&plain, names.into_iter()))
                .and_hint(&format!("the methods are {}", names.join(", ")))
        })
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Linear => "linear",
            Self::Slerp => "slerp",
            Self::Ties => "ties",
            Self::DareTies => "dare-ties",
            Self::DareLinear => "dare-linear",
            Self::ModelStock => "model-stock",
        }
    }

    pub(crate) fn has_density(self) -> bool {
        self == Self::Ties || self.is_random()
    }

    pub(crate) fn is_random(self) -> bool {
        matches!(self, Self::DareTies | Self::DareLinear)
    }

    /// The merged tensor, in the base's dtype. It tells `overflow` of a value that stops being finite.
    pub(crate) fn merge(self, inputs: Inputs, overflow: Arc<Overflow>) -> Tensor {
        match self {
            Self::Linear => linear::merge(inputs, overflow),
            Self::Slerp => slerp::merge(&inputs, overflow),
            Self::Ties => ties::merge(&inputs, overflow),
            Self::DareTies | Self::DareLinear => {
                dare::merge(&inputs, self == Self::DareTies, overflow)
            }
            Self::ModelStock => model_stock::merge(&inputs, overflow),
        }
    }
}

impl TryFrom<String> for MergeMethod {
    type Error = String;

    fn try_from(word: String) -> Result<Self, String> {
        Self::parse(&word).map_err(|error| error.report())
    }
}

impl From<MergeMethod> for &str {
    fn from(method: MergeMethod) -> Self {
        method.name()
    }
}
