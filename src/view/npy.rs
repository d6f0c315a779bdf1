//! Tensors from and as `.npy` files.

use super::array;
use crate::checkpoint::Tensor;
use crate::checkpoint::content::Shared;
use crate::error::Result;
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
    Ok(array::tensor(file, spec, header.length, &strides, header.is_big_endian))
}
