//! Tensors from and as `.npy` files.

use super::{array, banded};
use crate::checkpoint::Tensor;
use crate::checkpoint::content::{self, Shared};
use crate::error::Result;
use crate::format::dtype::Dtype;
use crate::format::npy;

/// The array in an `.npy` file, little-endian and row-major. Errors are predicates.
pub(crate) fn read(file: &Shared) -> Result<Tensor> {
    let header = npy::parse(&file.read_vec(0, file.len().min(npy::MAX_HEADER))?)?;
    let (spec, length) = (header.spec, file.len() - header.length);
    spec.check_length(length)
        .map_err(|error| error.with_hint("write it again with `numpy.save`"))?;
    let sizes = spec.shape.iter().copied();
    let strides = if header.is_fortran_order {
        array::dense_strides(spec.dtype, sizes)
    } else {
        array::dense_strides(spec.dtype, sizes.rev()).into_iter().rev().collect()
    };
    let mut tensor = array::tensor(file, spec, header.length, &strides, header.is_big_endian);
    if header.is_fortran_order {
        tensor.content = banded::content(tensor.content);
    }
    Ok(tensor)
}

/// An `.npy` file of a tensor that has values. What NumPy lacks is widened exactly to float32.
pub(super) fn content(tensor: &Tensor) -> Shared {
    match npy::header(&tensor.spec) {
        Some(header) => content::concat([content::bytes(header), tensor.content.clone()]),
        None => content(&tensor.converted(Dtype::F32)),
    }
}
