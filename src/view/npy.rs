//! Tensors from and as `.npy` files.

use super::array;
use crate::checkpoint::Tensor;
use crate::checkpoint::content::{self, Shared};
use crate::error::Result;
use crate::format::dtype::Dtype;
use crate::format::npy;

/// The array in an `.npy` file, little-endian and row-major. Errors are predicates.
pub(crate) fn read(file: &Shared) -> Result<Tensor> {
    let header = npy::parse(&file.read_vec(0, file.len().min(npy::MAX_HEADER))?)?;
    let (mut spec, length) = (header.spec, file.len() - header.length);
    spec.check_length(length)
        .map_err(|error| error.with_hint("write it again with `numpy.save`"))?;
    if header.is_fortran_order {
        spec.shape.reverse();
    }
    let mut strides = array::dense_strides(spec.dtype, spec.shape.iter().copied().rev());
    strides.reverse();
    let stored = array::tensor(file, spec, header.length, &strides, header.is_big_endian);
    Ok(if header.is_fortran_order { stored.transposed() } else { stored })
}

/// An `.npy` file of a tensor that has values. What NumPy lacks is widened exactly to float32.
pub(super) fn content(tensor: &Tensor) -> Shared {
    match npy::header(&tensor.spec) {
        Some(header) => content::concat([content::bytes(header), tensor.content.clone()]),
        None => content(&tensor.converted(Dtype::F32)),
    }
}
