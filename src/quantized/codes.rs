//! Unpacking quantized codes of a few bits from the words that hold them.

use multiversion::multiversion;

use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::format::small_floats;
use crate::tensor::Tensor;
use crate::tensor::formula::{Formula, by_rows};

/// What each code stands for.
#[derive(Clone)]
pub(super) enum Codebook {
    /// The code plus this offset.
    Plus(i32),
    /// The code plus one, wrapping to zero after the largest.
    Next,
    /// A float with two bits of exponent and one of mantissa.
    E2M1,
    /// A lookup in a tensor of 16 values. The first code of each byte is its high nibble.
    Listed(Tensor),
}

impl Codebook {
    fn table(&self, bits: usize) -> Result<[f32; 256]> {
        Ok(match self {
            Self::Plus(more) => std::array::from_fn(|code| (code as i32 + more) as f32),
            Self::Next => std::array::from_fn(|code| ((code + 1) % (1 << bits)) as f32),
            Self::E2M1 => *small_floats::table(Dtype::F4),
            Self::Listed(list) => {
                let list = list.read_f32(0, 16)?;
                std::array::from_fn(|code| list[code % 16])
            }
        })
    }
}

/// Unpacks codes that are packed along rows. Each row of `packed` is a bit stream of `columns`
/// codes, low bits first, padded to a whole element.
pub(super) fn along_rows(
    packed: &Tensor,
    bits: u64,
    columns: u64,
    meaning: Codebook,
) -> Result<Formula> {
    let mut shape = packed.shape().to_vec();
    let content = packed.content.clone();
    let elements = shape.pop().unwrap_or_default();
    let width = packed.dtype().bits();
    if !(1..=8).contains(&bits) || columns.saturating_mul(bits).div_ceil(width) != elements {
        return Err(Error::invalid(format!(
            "a row of {} does not hold {columns} codes of {bits} bits",
            packed.spec
        )));
    }
    shape.push(columns);
    // Eight codes are a whole number of bytes, so a read starts and ends with such a group.
    let byte_of = move |row: u64, group: u64| row * (elements * width / 8) + group * bits;
    Ok(Formula::new(shape, &packed.content, move |first, count| {
        let last = first + count as u64 - 1;
        let start = byte_of(first / columns, first % columns / 8);
        let end = byte_of(last / columns, last % columns / 8 + 1).min(content.len());
        let mut bytes = vec![0; (end - start) as usize + 16];
        content.read_at(start, &mut bytes[..(end - start) as usize])?;
        let decoder = Decoder::new(bits as usize, &meaning)?;
        let mut values = vec![0.0; count];
        for (row, column, part) in by_rows(first, &mut values, columns) {
            let bytes = &bytes[(byte_of(row, column / 8) - start) as usize..];
            decoder.decode(bytes, column as usize % 8, part);
        }
        Ok(values)
    }))
}

struct Decoder {
    bits: usize,
    table: [f32; 256],
    /// The two values for each byte, used for 4-bit codes.
    pairs: [[f32; 2]; 256],
}

impl Decoder {
    fn new(bits: usize, meaning: &Codebook) -> Result<Self> {
        let table = meaning.table(bits)?;
        let shifts = if matches!(meaning, Codebook::Listed(_)) { [4, 0] } else { [0, 4] };
        let pairs = std::array::from_fn(|byte| shifts.map(|shift| table[byte >> shift & 15]));
        Ok(Self { bits, table, pairs })
    }

    /// Decodes into `out`, skipping the first `skip` codes of the first group of eight. `bytes`
    /// must extend 8 bytes past the start of the last group.
    fn decode(&self, mut bytes: &[u8], skip: usize, mut out: &mut [f32]) {
        let mut group = [[0.0; 8]];
        if skip > 0 {
            self.groups(bytes, &mut group);
            let head;
            (head, out) = out.split_at_mut(out.len().min(8 - skip));
            head.copy_from_slice(&group[0][skip..][..head.len()]);
            bytes = &bytes[self.bits..];
        }
        let (whole, tail) = out.as_chunks_mut();
        self.groups(bytes, whole);
        if !tail.is_empty() {
            self.groups(&bytes[whole.len() * self.bits..], &mut group);
            tail.copy_from_slice(&group[0][..tail.len()]);
        }
    }

    fn groups(&self, bytes: &[u8], out: &mut [[f32; 8]]) {
        if self.bits == 4 {
            for (pair, &byte) in out.as_flattened_mut().as_chunks_mut().0.iter_mut().zip(bytes) {
                *pair = self.pairs[usize::from(byte)];
            }
            return;
        }
        let mask = u8::MAX >> (8 - self.bits);
        for (group, window) in out.iter_mut().zip(bytes.array_windows().step_by(self.bits)) {
            let word = u64::from_le_bytes(*window);
            for (place, value) in group.iter_mut().enumerate() {
                *value = self.table[usize::from((word >> (place * self.bits)) as u8 & mask)];
            }
        }
    }
}

/// Unpacks 4-bit codes that are packed down columns, eight rows to a word. `packed` has the shape
/// `[columns, rows / 8]`, and row `n` of the eight is nibble `order[n]`.
pub(super) fn down_columns(packed: &Tensor, order: [u32; 8], meaning: Codebook) -> Formula {
    let words = packed.matrix_transposed();
    let mut shape = words.shape().to_vec();
    let content = words.content.clone();
    let last = shape.len() - 1;
    shape[last - 1] *= 8;
    let columns = shape[last];
    Formula::new(shape, &content, move |first, count| {
        let table = meaning.table(4)?;
        let mut values = vec![0.0; count];
        let mut known = None;
        let mut row_of_words = Vec::new();
        for (row, column, part) in by_rows(first, &mut values, columns) {
            let wanted = (row / 8 * columns + column, part.len());
            if known.replace(wanted) != Some(wanted) {
                row_of_words = words.stored(wanted.0, wanted.1)?;
            }
            nibbles(&row_of_words, 4 * order[row as usize % 8], &table, part);
        }
        Ok(values)
    })
}

#[multiversion(targets("x86_64+avx2"))]
fn nibbles(words: &[u32], shift: u32, table: &[f32; 256], out: &mut [f32]) {
    for (value, word) in out.iter_mut().zip(words) {
        *value = table[(word >> shift & 15) as usize];
    }
}
