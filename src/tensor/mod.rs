//! Tensors: a dtype, a shape and content; and the slices, casts and transposes of one.

mod adapted;
pub(crate) mod ahead;
pub(crate) mod arithmetic;
pub(crate) mod array;
pub(crate) mod assembled;
mod blocks;
pub(crate) mod byproduct;
mod cast;
pub(crate) mod chain;
pub(crate) mod channel;
pub(crate) mod checked;
pub(crate) mod checksum;
pub(crate) mod content;
pub(crate) mod deferred;
mod dora;
pub(crate) mod finite;
pub(crate) mod formula;
mod gather;
pub(crate) mod index;
pub(crate) mod inflated;
mod integers;
mod layout;
pub(crate) mod low_rank;
pub(crate) mod lru;
pub(crate) mod mapped;
mod nibbles;
pub(crate) mod overflow;
pub(crate) mod pass;
pub(crate) mod real;
pub(crate) mod records;
pub(crate) mod reduce;
mod slice;
pub(crate) mod strided;
pub(crate) mod sum;
pub(crate) mod summary;
pub(crate) mod tiles;
mod transpose;
mod values;

use std::fmt;
use std::sync::Arc;

use self::content::ContentRef;
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};
use crate::text::quoted;

/// A tensor that has not been read yet. Cloning one copies no data.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) spec: Spec,
    /// The data, exactly as long as `spec` requires.
    pub(crate) content: ContentRef,
}

impl Tensor {
    /// A tensor in memory. `bytes` must be as many as `dtype` and `shape` need.
    pub(crate) fn literal(dtype: Dtype, shape: &[u64], bytes: impl Into<Vec<u8>>) -> Self {
        Self { spec: Spec::new(dtype, shape), content: content::bytes(bytes) }
    }

    /// The total number of elements in `tensors`.
    pub(crate) fn count_values<'a>(tensors: impl Iterator<Item = &'a Self>) -> u64 {
        tensors.map(Self::elements).fold(0, u64::saturating_add)
    }

    /// The element type.
    #[must_use]
    pub fn dtype(&self) -> Dtype {
        self.spec.dtype
    }

    /// The size of each axis; empty for a scalar.
    #[must_use]
    pub fn shape(&self) -> &[u64] {
        &self.spec.shape
    }

    /// The length of the data in bytes.
    #[must_use]
    pub fn nbytes(&self) -> u64 {
        self.content.len()
    }

    pub(crate) fn elements(&self) -> u64 {
        self.spec.elements().unwrap_or_default()
    }

    /// Whether the two are known to be equal without reading them: they are one tensor, or are
    /// stored in one place.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let is_same_run = || {
            let runs = self.content.plain().zip(other.content.plain());
            runs.is_some_and(|(a, b)| Arc::ptr_eq(&a.blob, &b.blob) && a.offset == b.offset)
        };
        self.spec == other.spec
            && (Arc::ptr_eq(&self.content, &other.content) || self.nbytes() == 0 || is_same_run())
    }

    /// Tells its content from any other that is alive.
    pub(crate) fn address(&self) -> usize {
        std::sync::Arc::as_ptr(&self.content).addr()
    }

    /// Whether the two have the same dtype, shape and bytes. It reads them only if it has to.
    pub(crate) fn equals(&self, other: &Self) -> Result<bool> {
        Ok(self.is_same_as(other)
            || (self.spec == other.spec && self.content.has_same_bytes(&*other.content)?))
    }

    /// Reinterprets the bytes as `dtype` and `shape`, which must need exactly as many.
    pub(crate) fn viewed(&self, dtype: Dtype, shape: &[u64]) -> Self {
        Self { spec: Spec::new(dtype, shape), content: self.content.clone() }
    }

    /// The error for a tensor of this name that is not what was `expected`.
    pub(crate) fn misshapen(&self, name: &str, expected: &str) -> Error {
        Error::invalid(format!("{} is {}, and should be {expected}", quoted(name), self.spec))
    }

    /// Fills `buffer` with its data (little-endian, row-major) from byte `offset` on. For a block
    /// type of GGUF, those are the blocks as they are stored.
    ///
    /// # Errors
    /// If the range ends past [`Tensor::nbytes`], or the source fails or has been changed. If the
    /// source has a checksum, also once reads have covered all of its bytes and those are wrong.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.content.check_range(offset, buffer.len())?;
        self.content.read_long(offset, buffer)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Tensor({})", self.spec)
    }
}
