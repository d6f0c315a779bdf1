//! Tensors from and as `.npy` files.

use super::strided::{self, Axis};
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
    let mut content = content::range(file, header.length, length);
    if length > 0 && header.is_big_endian {
        // Each half of a complex number is swapped by itself.
        let width = if spec.dtype == Dtype::C64 { 4 } else { spec.dtype.bits() / 8 };
        let numbers = Axis { count: length / width, stride: width as i64 };
        let axes = vec![numbers, Axis { count: width, stride: -1 }];
        content = strided::elements(&content, Dtype::U8, width - 1, axes).unwrap_or(content);
    }
    if length > 0 && header.is_fortran_order {
        let axes = spec.shape.iter().scan(1, |stride, &count| {
            Some(Axis { count, stride: std::mem::replace(stride, *stride * count as i64) })
        });
        content = strided::elements(&content, spec.dtype, 0, axes.collect()).unwrap_or(content);
    }
    Ok(Tensor { spec, content })
}
