//! Repacking the MXFP4 experts of gpt-oss as GGUF's blocks, which loses nothing.

use super::layout::Entry;
use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};
use crate::tensor::Tensor;
use crate::tensor::index::Item;
use crate::tensor::records::{alongside, records};

pub(super) use crate::quantized::MXFP4_ENDINGS as ENDINGS;

/// The entry's tensors in GGUF. Its codes and scales have their outputs first already.
pub(super) fn repacked(entry: &Entry, codes: &Tensor, scales: &Tensor) -> Result<Vec<Tensor>> {
    let shape = entry.gguf_shape();
    let parts = entry.names.len() as u64;
    let mut expected = vec![shape[0], parts * shape[1], shape[2] / 32];
    for (tensor, ending) in [(scales, ENDINGS[1]), (codes, ENDINGS[0])] {
        if tensor.spec != Spec::new(Dtype::U8, &*expected) || !shape[2].is_multiple_of(32) {
            return Err(
                tensor.misshapen(&format!("{}{ending}", entry.name), &format!("U8 {expected:?}"))
            );
        }
        expected.push(16);
    }
    let part = |number: u64| {
        let rows = Item::Range { start: Some(number as i64), stop: None, step: Some(parts as i64) };
        let [codes, scales] = [codes, scales].map(|it| it.select(&[Item::WHOLE, rows]));
        let (codes, scales) = (codes?.content, scales?.content);
        let content =
            records(alongside(&codes, &scales, true), scales.len(), 17, move |first, out| {
                let count = out.len() as u64 / 17;
                let (codes, scales) =
                    (codes.read_vec(16 * first, 16 * count)?, scales.read_vec(first, count)?);
                for ((block, pairs), scale) in
                    out.chunks_exact_mut(17).zip(codes.chunks_exact(16)).zip(scales)
                {
                    // A byte has neighbours in transformers, and values 16 apart in GGUF.
                    let code = |place: usize| pairs[place / 2] >> (4 * (place % 2)) & 15;
                    block[0] = scale;
                    for place in 0..16 {
                        block[1 + place] = code(place) | code(place + 16) << 4;
                    }
                }
                Ok(())
            });
        Ok(Tensor { spec: Spec::new(Dtype::MXFP4, &*shape), content })
    };
    (0..parts).map(part).collect()
}
