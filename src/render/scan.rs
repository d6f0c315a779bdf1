//! Going through whole tensors, on several threads and in constant memory.

use std::sync::Arc;

use once_cell::race::OnceBox;

use crate::error::Result;
use crate::load::parallel::{self, Piece};
use crate::tensor::Tensor;
use crate::tensor::content::{Content, ContentRef, Found, Progress};

/// Bytes at a time: few enough to stay in a core's cache between passes, and whole elements of
/// any dtype.
const BLOCK: u64 = 96 << 10;

/// For each tensor, what `visit` gives for its blocks, joined by `merge` in their order. `visit`
/// is given the tensor's number, the block's first element and its count.
pub(super) fn scan<T: Default + Send>(
    tensors: &[&Tensor],
    visit: impl Fn(usize, u64, usize) -> Result<T> + Sync,
    merge: impl Fn(T, T) -> T + Sync,
    progress: Progress<'_>,
) -> Result<Vec<T>> {
    debug_assert!(
        !tensors.iter().any(|tensor| tensor.dtype().is_block()),
        "steps would cut blocks"
    );
    let contents: Vec<_> = tensors.iter().map(|tensor| &tensor.content).collect();
    let work = |found: &mut Vec<(Piece, T)>, batch: &[Piece]| {
        for &piece in batch {
            let elements = |bytes| tensors[piece.content].dtype().elements_in(bytes);
            let (mut total, end) = (T::default(), piece.offset + piece.length);
            for offset in (piece.offset..end).step_by(BLOCK as usize) {
                let count = elements(BLOCK.min(end - offset)) as usize;
                total = merge(total, visit(piece.content, elements(offset), count)?);
            }
            found.push((piece, total));
        }
        Ok(())
    };
    let mut workers: Vec<_> = (0..parallel::workers()).map(|_| Vec::new()).collect();
    parallel::each(&parallel::batches(&contents, 64 * BLOCK), &mut workers, work, progress)?;
    let mut found: Vec<_> = workers.into_iter().flatten().collect();
    found.sort_by_key(|(piece, _)| piece.offset);
    let mut totals: Vec<_> = tensors.iter().map(|_| T::default()).collect();
    for (piece, part) in found {
        totals[piece.content] = merge(std::mem::take(&mut totals[piece.content]), part);
    }
    Ok(totals)
}

/// A small file that takes a scan of `source` to make. Its `length` is known beforehand, and `make` keeps to it.
pub(super) fn summary(
    source: ContentRef,
    length: usize,
    make: impl Fn(Progress<'_>) -> Result<Vec<u8>> + Send + Sync + 'static,
) -> ContentRef {
    Arc::new(Summary { source, length, make, made: OnceBox::new() })
}

struct Summary<F> {
    source: ContentRef,
    length: usize,
    make: F,
    made: OnceBox<Vec<u8>>,
}

impl<F: Fn(Progress<'_>) -> Result<Vec<u8>>> Summary<F> {
    fn made(&self, progress: Progress<'_>) -> Result<&Vec<u8>> {
        self.made.get_or_try_init(|| {
            let made = (self.make)(progress)?;
            assert_eq!(made.len(), self.length, "a summary's size is promised");
            Ok(Box::new(made))
        })
    }
}

impl<F: Fn(Progress<'_>) -> Result<Vec<u8>> + Send + Sync> Content for Summary<F> {
    fn len(&self) -> u64 {
        self.length as u64
    }

    fn visit_inputs(&self, _: u64, _: u64, found: Found<'_>) {
        // The scan reads ahead for itself.
        if !found.wants_each_read() {
            self.source.visit_inputs(0, self.source.len(), found);
        }
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self.made(&mut |_, _| Ok(()))?[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.made.get().is_some()
    }

    fn prepare(&self, progress: Progress<'_>) -> Result<()> {
        self.made(progress).map(drop)
    }
}
