//! Map-reduce over whole tensors, on several threads and in constant memory.

use super::parallel::{self, Piece};
use crate::error::Result;
use crate::tensor::Tensor;
use crate::tensor::content::Progress;

/// The bytes in a block: few enough to stay in a core's cache between passes, and whole elements of
/// any dtype.
const BLOCK: u64 = 96 << 10;

/// Calls `visit` on each block of each tensor, and folds each tensor's results in order with
/// `merge`. `visit` is given the tensor's index, the block's first element and its count.
pub(crate) fn scan<T: Default + Send>(
    tensors: &[&Tensor],
    visit: impl Fn(usize, u64, usize) -> Result<T> + Sync,
    merge: impl Fn(T, T) -> T + Sync,
    progress: Progress<'_>,
) -> Result<Vec<T>> {
    let work = |found: &mut Vec<(Piece, T)>, batch: &[Piece]| {
        for &piece in batch {
            let mut total = T::default();
            for (first, count) in blocks(tensors[piece.content], piece) {
                total = merge(total, visit(piece.content, first, count)?);
            }
            found.push((piece, total));
        }
        Ok(())
    };
    let mut found: Vec<_> = in_threads(tensors, work, progress)?.into_iter().flatten().collect();
    found.sort_by_key(|(piece, _)| piece.offset);
    let mut totals: Vec<_> = tensors.iter().map(|_| T::default()).collect();
    for (piece, part) in found {
        totals[piece.content] = merge(std::mem::take(&mut totals[piece.content]), part);
    }
    Ok(totals)
}

/// As [`scan`], for results that are large and need no order. Each thread adds to one of its own.
pub(crate) fn tally<T: Default + Send>(
    tensor: &Tensor,
    visit: impl Fn(&mut T, u64, usize) -> Result<()> + Sync,
    progress: Progress<'_>,
) -> Result<Vec<T>> {
    let work = |total: &mut T, batch: &[Piece]| {
        let mut blocks = batch.iter().flat_map(|&piece| blocks(tensor, piece));
        blocks.try_for_each(|(first, count)| visit(total, first, count))
    };
    in_threads(&[tensor], work, progress)
}

fn in_threads<W: Default + Send>(
    tensors: &[&Tensor],
    work: impl Fn(&mut W, &[Piece]) -> Result<()> + Sync,
    progress: Progress<'_>,
) -> Result<Vec<W>> {
    debug_assert!(
        !tensors.iter().any(|tensor| tensor.dtype().is_block()),
        "steps would cut blocks"
    );
    let contents: Vec<_> = tensors.iter().map(|tensor| &tensor.content).collect();
    let mut workers: Vec<_> = (0..parallel::workers()).map(|_| W::default()).collect();
    parallel::each(&parallel::batches(&contents, 64 * BLOCK), &mut workers, work, progress)?;
    Ok(workers)
}

/// The first element and the count of each block of a piece.
fn blocks(tensor: &Tensor, piece: Piece) -> impl Iterator<Item = (u64, usize)> {
    let elements = |bytes| tensor.dtype().elements_in(bytes);
    let end = piece.offset + piece.length;
    let offsets = (piece.offset..end).step_by(BLOCK as usize);
    offsets.map(move |offset| (elements(offset), elements(BLOCK.min(end - offset)) as usize))
}
