//! Arrays that are stored in Fortran order.
//!
//! Any run of rows takes a read for each column, so reading one in order and in bounded memory is
//! quadratic. A tile has long runs both where it is stored and where it goes.

use std::sync::Arc;

use super::Tensor;
use super::content::{Content, ContentRef, Found, Transpose};
use super::strided::{self, Axis};
use crate::error::Result;

/// The most bytes in a tile.
const TILE: u64 = 16 << 20;
/// About how much of a tile is read at a time: little enough to stay in a core's cache.
const BAND: u64 = 256 << 10;
/// The side of the squares that are turned one at a time. A row of one is a line of that cache.
const SQUARE: usize = 16;

impl Tensor {
    /// This tensor with its axes reversed. Its elements are whole bytes.
    pub(crate) fn transposed(&self) -> Self {
        let mut spec = self.spec.clone();
        spec.shape.reverse();
        if self.nbytes() == 0 {
            return Self { spec, content: self.content.clone() };
        }
        let transpose = Transpose { stored: self.content.clone(), shape: spec.shape.clone() };
        let in_order = transpose.part(&vec![0; spec.shape.len()], &spec.shape);
        Self { spec, content: Arc::new(Transposed { transpose, in_order }) }
    }

    /// The tensor that this one is the transpose of, if it is one.
    pub(crate) fn as_stored(&self) -> Option<Self> {
        let (_, Transpose { stored, shape }) = self.content.transposes().pop()?;
        let mut spec = self.spec.clone();
        spec.shape.reverse();
        (*shape == *self.shape() && stored.len() == self.nbytes())
            .then_some(Self { spec, content: stored })
    }
}

struct Transposed {
    transpose: Transpose,
    in_order: ContentRef,
}

impl Content for Transposed {
    fn len(&self) -> u64 {
        self.in_order.len()
    }

    fn visit_inputs(&self, offset: u64, length: u64, found: Found<'_>) {
        self.in_order.visit_inputs(offset, length, found);
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.in_order.read_at(offset, buffer)
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        self.in_order.cost(offset, length)
    }

    fn transposes(&self) -> Vec<(u64, Transpose)> {
        vec![(0, self.transpose.clone())]
    }
}

/// The position in an array of `shape` of the element that is `number` in row-major order.
fn position(mut number: u64, shape: &[u64]) -> Vec<u64> {
    let mut position = vec![0; shape.len()];
    for (at, size) in position.iter_mut().zip(shape).rev() {
        (*at, number) = (number % size, number / size);
    }
    position
}

/// How much of each axis, from the fastest, makes a run of `run` elements.
fn extents_for(run: u64, sizes: impl Iterator<Item = u64>) -> Vec<u64> {
    let take =
        |left: &mut u64, size: u64| Some(size.min(std::mem::replace(left, left.div_ceil(size))));
    sizes.scan(run, take).collect()
}

impl Transpose {
    fn width(&self) -> u64 {
        self.stored.len() / self.shape.iter().product::<u64>()
    }

    /// The box that has `extents` from `corner`, row-major.
    fn part(&self, corner: &[u64], extents: &[u64]) -> ContentRef {
        let (mut start, mut stride, mut axes) = (0, self.width(), Vec::new());
        for ((at, &count), size) in corner.iter().zip(extents).zip(&self.shape) {
            start += at * stride;
            axes.push(Axis { count, stride: stride as i64 });
            stride *= size;
        }
        axes.push(Axis { count: self.width(), stride: 1 });
        strided::bytes(&self.stored, start, axes)
    }

    /// The tile of at most `limit` bytes whose runs are longest in both orders.
    fn tile(&self, limit: u64) -> Vec<u64> {
        let with_runs_of = |run| -> Vec<u64> {
            let stored = extents_for(run, self.shape.iter().copied());
            let wanted = extents_for(run, self.shape.iter().copied().rev());
            stored.into_iter().zip(wanted.into_iter().rev()).map(|(a, b)| a.max(b)).collect()
        };
        // Rows a power of two long would compete for the same few lines of the processor's cache.
        let runs = (0..=30).rev().map(|power| (125 << power) >> 6);
        let fits = |tile: &Vec<u64>| tile.iter().product::<u64>() * self.width() <= limit;
        runs.map(with_runs_of).find(fits).unwrap_or_else(|| with_runs_of(1))
    }

    /// Gives `put` every byte of the array once, in runs, each with its offset. Using one `buffer`
    /// for many arrays saves getting fresh memory for each.
    pub fn in_tiles(
        &self,
        buffer: &mut Vec<u8>,
        put: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.in_tiles_of(TILE, buffer, put)
    }

    /// Fills `out` with the box that has `extents` from `corner`.
    pub(super) fn read_tile(&self, corner: &[u64], extents: &[u64], out: &mut [u8]) -> Result<()> {
        let width = self.width();
        let turn = match (extents.len(), width) {
            (2, 1) => turn::<1>,
            (2, 2) => turn::<2>,
            (2, 4) => turn::<4>,
            (2, 8) => turn::<8>,
            _ => return self.part(corner, extents).read_at(0, out),
        };
        let (rows, columns, stride) = (extents[0], extents[1], self.shape[0] * width);
        let (most, mut band) =
            ((BAND / (rows * width) + 1).next_multiple_of(SQUARE as u64), Vec::new());
        for first in (0..columns).step_by(most as usize) {
            let count = most.min(columns - first);
            let axes = vec![
                Axis { count, stride: stride as i64 },
                Axis { count: rows * width, stride: 1 },
            ];
            band.resize((count * rows * width) as usize, 0);
            let start = (corner[1] + first) * stride + corner[0] * width;
            strided::bytes(&self.stored, start, axes).read_at(0, &mut band)?;
            turn(&band, rows as usize, &mut out[(first * width) as usize..], columns as usize);
        }
        Ok(())
    }

    fn in_tiles_of(
        &self,
        limit: u64,
        buffer: &mut Vec<u8>,
        mut put: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (shape, tile, width) = (&self.shape, self.tile(limit), self.width());
        let axes = || 0..shape.len();
        let grid: Vec<_> = axes().map(|axis| shape[axis].div_ceil(tile[axis])).collect();
        buffer.resize(buffer.len().max((tile.iter().product::<u64>() * width) as usize), 0);
        for number in 0..grid.iter().product() {
            let cell = position(number, &grid);
            let corner: Vec<_> = axes().map(|axis| cell[axis] * tile[axis]).collect();
            let extents: Vec<_> =
                axes().map(|axis| tile[axis].min(shape[axis] - corner[axis])).collect();
            let bytes = &mut buffer[..(extents.iter().product::<u64>() * width) as usize];
            self.read_tile(&corner, &extents, bytes)?;
            // A run goes on through the last axes that the tile has whole, and one more.
            let cut = axes().rfind(|&axis| extents[axis] < shape[axis]).unwrap_or(0);
            let length: u64 = extents[cut..].iter().product();
            for (run, number) in bytes.chunks((length * width) as usize).zip(0..) {
                let within = position(number * length, &extents);
                let first = axes().fold(0, |n, axis| n * shape[axis] + corner[axis] + within[axis]);
                put(first * width, run)?;
            }
        }
        Ok(())
    }
}

/// Copies `band`, which is whole columns of `rows` elements each, to the first columns of `out`,
/// whose rows have `columns` elements.
fn turn<const WIDTH: usize>(band: &[u8], rows: usize, out: &mut [u8], columns: usize) {
    let (band, out) = (band.as_chunks::<WIDTH>().0, out.as_chunks_mut::<WIDTH>().0);
    let (count, mut square) = (band.len() / rows, [[[0; WIDTH]; SQUARE]; SQUARE]);
    for top in (0..rows).step_by(SQUARE) {
        for left in (0..count).step_by(SQUARE) {
            let (height, breadth) = (SQUARE.min(rows - top), SQUARE.min(count - left));
            if (height, breadth) != (SQUARE, SQUARE) {
                for row in top..top + height {
                    for column in left..left + breadth {
                        out[row * columns + column] = band[column * rows + row];
                    }
                }
                continue;
            }
            for (column, line) in square.iter_mut().enumerate() {
                line.copy_from_slice(&band[(left + column) * rows + top..][..SQUARE]);
            }
            for row in 0..SQUARE {
                let line = &mut out[(top + row) * columns + left..][..SQUARE];
                for (element, column) in line.iter_mut().zip(&square) {
                    *element = column[row];
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::tensor::content;

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn tiles_have_every_byte_once(
            shape in prop_oneof![vec(1_u64..9, 0..5), vec(1_u64..70, 2)],
            limit in prop_oneof![2_u64..600, 600_u64..9000],
        ) {
            let count: u64 = shape.iter().product();
            // Each element holds its own row-major number.
            let reversed: Vec<_> = shape.iter().copied().rev().collect();
            let stored = (0..count).flat_map(|number| {
                let at = position(number, &reversed).into_iter().rev();
                (at.zip(&shape).fold(0, |n, (at, size)| n * size + at) as u16).to_le_bytes()
            });
            let stored = content::bytes(stored.collect::<Vec<_>>());
            let mut runs = Vec::new();
            Transpose { stored, shape: shape.into() }.in_tiles_of(limit, &mut Vec::new(), |offset, run| {
                runs.extend((offset..).zip(run.iter().copied()));
                Ok(())
            }).unwrap();
            runs.sort_unstable();
            let expected = (0..).zip((0..count as u16).flat_map(u16::to_le_bytes));
            prop_assert_eq!(runs, expected.collect::<Vec<_>>());
        }
    }

    #[test]
    fn runs_are_long_whatever_the_size() {
        struct Unread(u64);
        impl Content for Unread {
            fn len(&self) -> u64 {
                self.0
            }

            fn visit_inputs(&self, _: u64, _: u64, _: content::Found<'_>) {}

            fn read_at(&self, _: u64, _: &mut [u8]) -> Result<()> {
                unreachable!()
            }
        }
        let shapes: [&[u64]; 6] =
            [&[1 << 20; 2], &[1 << 40, 2], &[3, 1 << 40], &[999; 4], &[2, 1 << 30, 2], &[2; 40]];
        for shape in shapes {
            let stored = Arc::new(Unread(shape.iter().product::<u64>() * 4));
            let tile = Transpose { stored, shape: shape.into() }.tile(TILE);
            let run = |axes: &mut dyn Iterator<Item = usize>| {
                let grow = |(run, is_whole), axis: usize| {
                    if is_whole {
                        (run * tile[axis], tile[axis] == shape[axis])
                    } else {
                        (run, false)
                    }
                };
                axes.fold((4, true), grow).0
            };
            assert!(tile.iter().product::<u64>() * 4 <= TILE);
            assert!(run(&mut (0..shape.len())).min(run(&mut (0..shape.len()).rev())) >= 4000);
        }
    }
}
