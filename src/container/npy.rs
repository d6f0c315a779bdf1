//! The array in an `.npy` file.

use crate::error::Unusable;
use crate::format::npy;
use crate::tensor::content::ContentRef;
use crate::tensor::{Tensor, array};

/// The array in an `.npy` file, little-endian and row-major.
pub(crate) fn read(file: &ContentRef) -> Result<Tensor, Unusable> {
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
