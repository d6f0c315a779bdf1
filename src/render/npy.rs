//! A tensor as an `.npy` file.

use crate::format::dtype::Dtype;
use crate::format::npy;
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

/// The `.npy` file of a tensor that has values. A dtype that NumPy lacks is widened exactly to F32.
pub(super) fn content(tensor: &Tensor) -> ContentRef {
    match npy::header(&tensor.spec) {
        Some(header) => content::concat([content::bytes(header), tensor.content.clone()]),
        None => content(&tensor.converted(Dtype::F32, None)),
    }
}
