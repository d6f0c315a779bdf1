//! Reading a transpose in tiles.
//!
//! Reading rows in order takes one read for each column. A tile has long runs in both the source
//! and the result, so a writer that accepts any order reads and writes each byte once.

use super::content::{ContentRef, Transpose};
use super::strided::{self, Axis};
use crate::error::Result;

/// The most bytes in a tile.
pub(crate) const TILE: u64 = 16 << 20;
/// About how much of a tile is read at a time: little enough to stay in a core's cache.
const BAND: u64 = 256 << 10;
/// The side of the squares that are transposed one at a time. A square's row is about a cache line.
const SQUARE: usize = 16;
/// The matrices of a batch are read one at a time if each has this many elements in a tile.
const MATRIX: u64 = 4096;

/// Converts the flat row-major index `number` to an index for each axis of `shape`.
pub(super) fn position(mut number: u64, shape: &[u64]) -> Vec<u64> {
    let mut position = vec![0; shape.len()];
    for (at, size) in position.iter_mut().zip(shape).rev() {
        (*at, number) = (number % size, number / size);
    }
    position
}

fn dot(indices: &[u64], strides: &[u64]) -> u64 {
    indices.iter().zip(strides).map(|(index, stride)| index * stride).sum()
}

/// The extent along each axis, fastest first, that gives a contiguous run of `run` elements.
fn extents_for(run: u64, sizes: impl Iterator<Item = u64>) -> Vec<u64> {
    let take =
        |left: &mut u64, size: u64| Some(size.min(std::mem::replace(left, left.div_ceil(size))));
    sizes.scan(run, take).collect()
}

impl Transpose {
    /// The bytes in an element.
    pub(super) fn width(&self) -> u64 {
        self.stored.len() / self.shape.iter().product::<u64>()
    }

    /// The axes in storage order, fastest first.
    fn axes_as_stored(&self) -> Vec<usize> {
        let mut axes: Vec<_> = (0..self.shape.len()).collect();
        axes.sort_by_key(|&axis| std::cmp::Reverse(self.order[axis]));
        axes
    }

    /// The stride in bytes of each axis in `stored`.
    fn strides(&self) -> Vec<u64> {
        let mut strides = vec![0; self.shape.len()];
        let mut stride = self.width();
        for axis in self.axes_as_stored() {
            strides[axis] = stride;
            stride *= self.shape[axis];
        }
        strides
    }

    /// The box that has `extents` from `corner`, row-major.
    pub(super) fn part(&self, corner: &[u64], extents: &[u64]) -> ContentRef {
        let strides = self.strides();
        let axes = extents.iter().zip(&strides);
        let axes = axes.map(|(&count, &stride)| Axis { count, stride: stride as i64 });
        let bytes = Axis { count: self.width(), stride: 1 };
        strided::bytes(&self.stored, dot(corner, &strides), axes.chain([bytes]).collect())
    }

    /// The tile of at most `limit` bytes whose runs are longest in both orders.
    fn tile(&self, limit: u64) -> Vec<u64> {
        let as_stored = self.axes_as_stored();
        let with_runs_of = |run| -> Vec<u64> {
            let mut tile = extents_for(run, self.shape.iter().copied().rev());
            tile.reverse();
            let stored = extents_for(run, as_stored.iter().map(|&axis| self.shape[axis]));
            for (&axis, extent) in as_stored.iter().zip(stored) {
                tile[axis] = tile[axis].max(extent);
            }
            tile
        };
        // Rows a power of two long would compete for the same few lines of the processor's cache.
        let runs = (0..=30).rev().map(|power| (125 << power) >> 6);
        let fits = |tile: &Vec<u64>| tile.iter().product::<u64>() * self.width() <= limit;
        runs.map(with_runs_of).find(fits).unwrap_or_else(|| with_runs_of(1))
    }

    /// Fills `out` with the box that has `extents` from `corner`.
    pub(super) fn read_tile(&self, corner: &[u64], extents: &[u64], out: &mut [u8]) -> Result<()> {
        let width = self.width();
        let strides = self.strides();
        let batch = extents.len() - 2;
        let [rows, columns] = [extents[batch], extents[batch + 1]];
        let has_matrices = strides[batch] == width && (batch == 0 || rows * columns >= MATRIX);
        let transpose_band = match width {
            1 if has_matrices => transpose_band::<1>,
            2 if has_matrices => transpose_band::<2>,
            4 if has_matrices => transpose_band::<4>,
            8 if has_matrices => transpose_band::<8>,
            _ => return self.part(corner, extents).read_at(0, out),
        };
        let stride = strides[batch + 1];
        let most = (BAND / (rows * width) + 1).next_multiple_of(SQUARE as u64);
        let mut band = Vec::new();
        for (out, number) in out.chunks_mut((rows * columns * width) as usize).zip(0..) {
            let start = dot(corner, &strides) + dot(&position(number, &extents[..batch]), &strides);
            for first in (0..columns).step_by(most as usize) {
                let count = most.min(columns - first);
                let axes = vec![
                    Axis { count, stride: stride as i64 },
                    Axis { count: rows * width, stride: 1 },
                ];
                band.resize((count * rows * width) as usize, 0);
                strided::bytes(&self.stored, start + first * stride, axes).read_at(0, &mut band)?;
                let out = &mut out[(first * width) as usize..];
                transpose_band(&band, rows as usize, out, columns as usize);
            }
        }
        Ok(())
    }

    pub fn tiles(&self) -> impl Iterator<Item = Tile<'_>> {
        self.tiles_of(TILE)
    }

    fn tiles_of(&self, limit: u64) -> impl Iterator<Item = Tile<'_>> {
        let shape = &self.shape;
        let tile = self.tile(limit);
        let grid: Vec<_> =
            shape.iter().zip(&tile).map(|(size, side)| size.div_ceil(*side)).collect();
        (0..grid.iter().product()).map(move |number| {
            let cell = position(number, &grid);
            let axes = || 0..shape.len();
            let corner: Vec<_> = axes().map(|axis| cell[axis] * tile[axis]).collect();
            let extents = axes().map(|axis| tile[axis].min(shape[axis] - corner[axis])).collect();
            Tile { transpose: self, corner, extents }
        })
    }
}

/// The box of a transpose that has `extents` from `corner`.
pub(crate) struct Tile<'a> {
    transpose: &'a Transpose,
    corner: Vec<u64>,
    extents: Vec<u64>,
}

impl Tile<'_> {
    /// Reads it to the start of `buffer`, which only ever grows.
    pub fn read(&self, buffer: &mut Vec<u8>) -> Result<()> {
        let length = self.len();
        buffer.resize(buffer.len().max(length), 0);
        self.transpose.read_tile(&self.corner, &self.extents, &mut buffer[..length])
    }

    fn len(&self) -> usize {
        (self.extents.iter().product::<u64>() * self.transpose.width()) as usize
    }

    /// The runs in a buffer that it has been read to, each after its offset in the transpose.
    pub fn runs<'b>(&self, buffer: &'b [u8]) -> impl Iterator<Item = (u64, &'b [u8])> {
        let Self { transpose, corner, extents } = self;
        let shape = &transpose.shape;
        let width = transpose.width();
        let axes = || 0..shape.len();
        // A run spans the trailing axes that the tile covers fully, and one more axis.
        let cut = axes().rfind(|&axis| extents[axis] < shape[axis]).unwrap_or(0);
        let length: u64 = extents[cut..].iter().product();
        buffer[..self.len()].chunks((length * width) as usize).zip(0..).map(move |(run, number)| {
            let within = position(number * length, extents);
            let first = axes().fold(0, |n, axis| n * shape[axis] + corner[axis] + within[axis]);
            (first * width, run)
        })
    }
}

/// Copies `band`, which is whole columns of `rows` elements each, to the first columns of `out`,
/// whose rows have `columns` elements.
fn transpose_band<const WIDTH: usize>(band: &[u8], rows: usize, out: &mut [u8], columns: usize) {
    let band = band.as_chunks::<WIDTH>().0;
    let out = out.as_chunks_mut::<WIDTH>().0;
    let count = band.len() / rows;
    let mut square = [[[0; WIDTH]; SQUARE]; SQUARE];
    for top in (0..rows).step_by(SQUARE) {
        for left in (0..count).step_by(SQUARE) {
            let height = SQUARE.min(rows - top);
            let breadth = SQUARE.min(count - left);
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
    use std::sync::Arc;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::tensor::content::{self, Content};

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn tiles_have_every_byte_once(
            shape in prop_oneof![vec(1_u64..9, 2..5), vec(1_u64..70, 2), Just(vec![3, 70, 90])],
            limit in prop_oneof![2_u64..600, 600_u64..30_000],
            seed: u64,
        ) {
            let count: u64 = shape.iter().product();
            let mut order: Box<[_]> = (0..shape.len()).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut order);
            let mut stored_shape = shape.clone();
            order.iter().zip(&shape).for_each(|(&axis, &size)| stored_shape[axis] = size);
            // Each element holds its own row-major number.
            let stored = (0..count).flat_map(|number| {
                let at = position(number, &stored_shape);
                (order.iter().zip(&shape).fold(0, |n, (&axis, size)| n * size + at[axis]) as u16).to_le_bytes()
            });
            let stored = content::bytes(stored.collect::<Vec<_>>());
            let mut runs = Vec::new();
            let mut buffer = Vec::new();
            for tile in (Transpose { stored, shape: shape.into(), order }).tiles_of(limit) {
                tile.read(&mut buffer).unwrap();
                runs.extend(tile.runs(&buffer).flat_map(|(offset, run)| (offset..).zip(run.iter().copied())));
            }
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

            fn visit_inputs(&self, _: u64, _: u64, _: &mut dyn content::Visitor) {}

            fn read_at(&self, _: u64, _: &mut [u8]) -> Result<()> {
                unreachable!()
            }
        }
        let shapes: [&[u64]; 6] =
            [&[1 << 20; 2], &[1 << 40, 2], &[3, 1 << 40], &[999; 4], &[2, 1 << 30, 2], &[2; 40]];
        for shape in shapes {
            let stored = Arc::new(Unread(shape.iter().product::<u64>() * 4));
            let tile =
                Transpose { stored, shape: shape.into(), order: (0..shape.len()).rev().collect() }
                    .tile(TILE);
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
