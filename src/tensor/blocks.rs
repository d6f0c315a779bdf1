//! Dequantizing tensors of GGUF's block types to F32.

use std::any::Any;
use std::sync::Arc;

use super::Tensor;
use super::content::{Content, ContentRef, Extent, Visitor};
use super::formula::{Formula, by_rows};
use super::real::Real;
use crate::error::Result;
use crate::format::block_values;
use crate::format::dtype::{Block, Dtype, Spec};

/// The stored bytes that are decoded at a time: few enough to stay in a core's cache.
const BATCH: u64 = 256 << 10;

impl Tensor {
    /// Dequantizes a GGUF block type to F32. Any other tensor is returned unchanged.
    pub(crate) fn decoded(&self) -> Self {
        let stored = self.content.clone();
        let dtype = self.dtype();
        let Some(block) = dtype.block() else { return self.clone() };
        let content = Arc::new(Decoded { stored, dtype, block });
        let values = Self { spec: Spec::new(Dtype::F32, self.shape()), content };
        let Some(scale) = self.scale().cloned() else { return values };
        let each = self.elements() / scale.elements();
        let scaled =
            Formula::<f32>::of(&values).reading_all_of(&scale.content).map(move |first, values| {
                for (number, _, part) in by_rows(first, values, each) {
                    let factor = f32::read(&scale, number, 1)?[0];
                    for value in part {
                        *value *= factor;
                    }
                }
                Ok(())
            });
        scaled.rounded(Dtype::F32, None)
    }

    /// These blocks, whose values are to be multiplied by the tensor of that `name`. It has one
    /// number, or one for each matrix of a stack.
    pub(crate) fn with_scale(&self, scale: &Self, name: &str) -> Result<Self> {
        let matrices = self.shape().first().copied().unwrap_or(1);
        if !scale.dtype().is_castable() || ![1, matrices.max(1)].contains(&scale.elements()) {
            return Err(scale.misshapen(name, "one float, or one for each expert"));
        }
        let content = Arc::new(WithScale { stored: self.content.clone(), scale: scale.clone() });
        Ok(Self { spec: self.spec.clone(), content })
    }

    /// What [`Tensor::with_scale`] was given.
    pub(crate) fn scale(&self) -> Option<&Self> {
        Some(&self.content.as_any()?.downcast_ref::<WithScale>()?.scale)
    }
}

/// Blocks that read as they are stored, and know a scale that is kept apart from them.
struct WithScale {
    stored: ContentRef,
    scale: Tensor,
}

impl Content for WithScale {
    fn len(&self) -> u64 {
        self.stored.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.stored.read_at(offset, buffer)
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        self.stored.cost(offset, length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        self.stored.visit_inputs(offset, length, visitor);
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        self.stored.extent(offset)
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

struct Decoded {
    stored: ContentRef,
    dtype: Dtype,
    block: Block,
}

impl Decoded {
    /// The size in bytes of one decoded block.
    fn width(&self) -> u64 {
        4 * self.block.values
    }

    /// The offset and length of the blocks that a range comes from.
    fn stored_range(&self, offset: u64, length: u64) -> (u64, u64) {
        let first = offset / self.width();
        let end = (offset + length).div_ceil(self.width());
        (first * self.block.bytes, (end - first) * self.block.bytes)
    }
}

impl Content for Decoded {
    fn len(&self) -> u64 {
        self.stored.len() / self.block.bytes * self.width()
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let width = self.width();
        let mut blocks = Vec::new();
        while !buffer.is_empty() {
            let skip = offset % width;
            let left = buffer.len() as u64;
            let is_whole = skip == 0 && left >= width;
            let length = if is_whole {
                (left / width).min(BATCH / self.block.bytes) * width
            } else {
                left.min(width - skip)
            };
            let (start, count) = self.stored_range(offset, length);
            blocks.resize(count as usize, 0);
            self.stored.read_at(start, &mut blocks)?;
            let out;
            (out, buffer) = buffer.split_at_mut(length as usize);
            if is_whole {
                block_values::decode(self.dtype, &blocks, out)?;
            } else {
                let mut one = vec![0; width as usize];
                block_values::decode(self.dtype, &blocks, &mut one)?;
                out.copy_from_slice(&one[skip as usize..][..out.len()]);
            }
            offset += length;
        }
        Ok(())
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        let (start, count) = self.stored_range(offset, length);
        self.stored.cost(start, count).max(length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        let (start, count) = self.stored_range(offset, length);
        self.stored.visit_inputs(start, count, visitor);
    }
}
