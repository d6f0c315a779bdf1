//! Unpacking F4 to one byte for each element, so that any can be indexed, and packing it again.

use super::Tensor;
use super::records::records;
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};
use crate::format::small_floats::unpack_f4;

impl Tensor {
    /// Unpacks F4 to U8, with one code in each byte.
    pub(crate) fn unpacked(&self) -> Result<Self> {
        self.check_has_values()?;
        let pairs = self.content.clone();
        let content = records(pairs.clone(), pairs.len(), 2, move |first, out| {
            let bytes = pairs.read_vec(first, out.len() as u64 / 2)?;
            for (out, byte) in out.as_chunks_mut().0.iter_mut().zip(bytes) {
                *out = unpack_f4(byte);
            }
            Ok(())
        });
        Ok(Self { spec: Spec::new(Dtype::U8, self.shape()), content })
    }

    /// Packs U8 codes into F4, two to a byte.
    pub(crate) fn packed(&self) -> Result<Self> {
        let spec = Spec::new(Dtype::F4, self.shape());
        let codes = self.content.clone();
        let nbytes = spec.nbytes().ok_or_else(|| {
            Error::bad_slice("the index cuts through a byte of F4 data")
                .with_hint("take an even number of elements")
        })?;
        let content = records(codes.clone(), nbytes, 1, move |first, out| {
            let codes = codes.read_vec(2 * first, 2 * out.len() as u64)?;
            for (out, [low, high]) in out.iter_mut().zip(codes.as_chunks().0) {
                *out = low | high << 4;
            }
            Ok(())
        });
        Ok(Self { spec, content })
    }
}
