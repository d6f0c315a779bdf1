//! Assembling a sharded tensor from rectangular pieces, such as one for each training rank.

use std::ops::Range;
use std::sync::Arc;

use super::Tensor;
use super::content::{self, Content, ContentRef, Visitor};
use super::index::Item;
use crate::error::{Defect, Result};
use crate::format::dtype::Spec;

/// The most bytes that are gathered from the parts at a time.
const STRETCH: usize = 1 << 20;
/// Limits how many cells the pieces may be cut into, as a multiple of their count. Pieces that form
/// a regular grid are not cut at all.
const MOST_CUTS: usize = 16;

/// The pieces of a tensor that one rank has.
#[derive(Clone, Debug)]
pub(crate) struct Pieces {
    pub whole: Spec,
    pub fragments: Vec<Fragment>,
}

#[derive(Clone, Debug)]
pub(crate) struct Fragment {
    /// The index of the piece's first element in the whole tensor.
    pub corner: Vec<u64>,
    pub tensor: Tensor,
}

impl Fragment {
    fn span(&self, axis: usize) -> Range<u64> {
        self.corner[axis]..self.corner[axis].saturating_add(self.tensor.shape()[axis])
    }
}

/// Joins `pieces` into one tensor. Fails unless they cover every element exactly once.
pub(crate) fn assemble(spec: Spec, pieces: &[Fragment]) -> Result<Tensor, Defect> {
    let rank = spec.shape.len();
    let fits = |piece: &Fragment| {
        (piece.tensor.dtype(), piece.corner.len(), piece.tensor.shape().len())
            == (spec.dtype, rank, rank)
            && (0..rank).all(|axis| piece.span(axis).end <= spec.shape[axis])
    };
    let pieces: Vec<_> = pieces.iter().filter(|piece| piece.tensor.nbytes() > 0).collect();
    if let Some(Fragment { corner, tensor }) = pieces.iter().find(|piece| !fits(piece)) {
        return Err(Defect::new(format!(
            "is {spec}, but has a piece {} at {corner:?}",
            tensor.spec
        )));
    }
    let content = match spec.nbytes() {
        Some(0) => content::bytes([]),
        Some(_) => {
            let cells = MOST_CUTS * rank.max(1) * pieces.len();
            Assembly { spec: &spec, region: Vec::new(), cells }.join(&pieces)?
        }
        None => return Err(Defect::new(format!("is {spec}, which is larger than any file"))),
    };
    Ok(Tensor { spec, content })
}

struct Assembly<'a> {
    spec: &'a Spec,
    /// The part of the first few axes that is being put together.
    region: Vec<Range<u64>>,
    /// How many more cells may be made.
    cells: usize,
}

impl Assembly<'_> {
    /// Cuts the next axis wherever a piece starts or ends, and joins the slabs between the cuts.
    fn join(&mut self, pieces: &[&Fragment]) -> Result<ContentRef, Defect> {
        let axis = self.region.len();
        if pieces.is_empty() || axis == self.spec.shape.len() {
            return self.cell(pieces);
        }
        let ends = pieces.iter().map(|piece| piece.span(axis)).flat_map(|it| [it.start, it.end]);
        let mut cuts: Vec<_> = ends.chain([0, self.spec.shape[axis]]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        let mut slabs = vec![Vec::new(); cuts.len() - 1];
        for &piece in pieces {
            let span = piece.span(axis);
            let [first, end] =
                [span.start, span.end].map(|at| cuts.partition_point(|&cut| cut < at));
            self.cells = self
                .cells
                .checked_sub(end - first)
                .ok_or_else(|| Defect::new("has pieces that are too far from forming a grid"))?;
            slabs[first..end].iter_mut().for_each(|slab| slab.push(piece));
        }
        let mut parts = Vec::new();
        for (slab, cut) in slabs.iter().zip(cuts.windows(2)) {
            self.region.push(cut[0]..cut[1]);
            parts.push(self.join(slab)?);
            self.region.pop();
        }
        Ok(interleaved(parts, self.region.iter().map(|range| range.end - range.start).product()))
    }

    fn cell(&self, pieces: &[&Fragment]) -> Result<ContentRef, Defect> {
        let index = || {
            let ranges = self.region.iter().map(|range| format!("{}:{}", range.start, range.end));
            format!("[{}]", ranges.collect::<Vec<_>>().join(", "))
        };
        let piece = match pieces {
            [] => return Err(Defect::new(format!("lacks the piece {}", index()))),
            [only] => only,
            _ => return Err(Defect::new(format!("has two pieces for {}", index()))),
        };
        if self.region.iter().enumerate().all(|(axis, range)| *range == piece.span(axis)) {
            return Ok(piece.tensor.content.clone());
        }
        let within = self.region.iter().zip(&piece.corner).map(|(range, corner)| {
            let [start, stop] = [range.start, range.end].map(|at| Some((at - corner) as i64));
            Item::Range { start, stop, step: None }
        });
        let part = piece.tensor.select(&within.collect::<Vec<_>>());
        Ok(part.map_err(|_| Defect::new(format!("is cut within a byte at {}", index())))?.content)
    }
}

/// Concatenates `parts` along their columns. Each has `rows` rows, and a row of the result is that
/// row of each part in turn.
pub(super) fn interleaved(mut parts: Vec<ContentRef>, rows: u64) -> ContentRef {
    if parts.len() == 1 {
        return parts.remove(0);
    }
    if rows == 1 {
        return content::concat(parts);
    }
    let mut row = 0;
    let place = |content: ContentRef| {
        let start = row;
        let run = content.len() / rows;
        row += run;
        RowSegment { content, start, run }
    };
    let parts = parts.into_iter().map(place).collect();
    Arc::new(Interleaved { parts, row, rows })
}

struct Interleaved {
    parts: Vec<RowSegment>,
    /// The bytes in one row.
    row: u64,
    rows: u64,
}

struct RowSegment {
    content: ContentRef,
    /// The byte offset of this segment within each row of the result.
    start: u64,
    run: u64,
}

impl Interleaved {
    /// The parts that a range touches, each with the range of it that is needed.
    fn shares(&self, offset: u64, length: u64) -> impl Iterator<Item = (&RowSegment, Range<u64>)> {
        let share = move |part: &RowSegment| {
            let before = |at: u64| {
                at / self.row * part.run + (at % self.row).saturating_sub(part.start).min(part.run)
            };
            before(offset)..before(offset + length)
        };
        self.parts.iter().map(move |part| (part, share(part))).filter(|(_, it)| !it.is_empty())
    }
}

impl Content for Interleaved {
    fn len(&self) -> u64 {
        self.row * self.rows
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut gathered = Vec::new();
        for (out, offset) in buffer.chunks_mut(STRETCH).zip((offset..).step_by(STRETCH)) {
            for (part, Range { mut start, end }) in self.shares(offset, out.len() as u64) {
                gathered.resize((end - start) as usize, 0);
                part.content.read_at(start, &mut gathered)?;
                let mut rest = &gathered[..];
                while start < end {
                    let row = start / part.run;
                    let skip = start % part.run;
                    let (run, later) = rest.split_at((part.run - skip).min(end - start) as usize);
                    let place = row * self.row + part.start + skip - offset;
                    out[place as usize..][..run.len()].copy_from_slice(run);
                    (start, rest) = (start + run.len() as u64, later);
                }
            }
        }
        Ok(())
    }

    // Each part needs a request however short the read is, so only the most expensive part is
    // counted.
    fn cost(&self, offset: u64, length: u64) -> u64 {
        let costs = self
            .shares(offset, length)
            .map(|(part, range)| part.content.cost(range.start, range.end - range.start));
        costs.max().unwrap_or(0).saturating_add(length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        for (part, range) in self.shares(offset, length) {
            part.content.visit_inputs(range.start, range.end - range.start, visitor);
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::format::dtype::Dtype;

    /// Cuts a box in two, again and again, along any axes.
    fn cut(whole: &Tensor, region: &[Range<u64>], random: &mut Rng, pieces: &mut Vec<Fragment>) {
        let axis = random.usize(..=region.len());
        if let Some(range) = region.get(axis).filter(|range| range.end - range.start > 1) {
            let middle = random.u64(range.start + 1..range.end);
            for half in [middle..range.end, range.start..middle] {
                let mut region = region.to_vec();
                region[axis] = half;
                cut(whole, &region, random, pieces);
            }
            return;
        }
        let index: Vec<_> = region.iter().map(|it| format!("{}:{}", it.start, it.end)).collect();
        let tensor = whole.slice(&index.join(",")).unwrap();
        pieces.push(Fragment { corner: region.iter().map(|range| range.start).collect(), tensor });
    }

    #[test]
    fn any_pieces_make_the_whole_and_none_can_be_missing() {
        for seed in 0..300 {
            let mut random = Rng::with_seed(seed);
            let mut pieces = Vec::new();
            let shape: Vec<_> = (0..=seed % 3).map(|_| random.u64(1..7)).collect();
            let bytes: Vec<_> =
                (0..shape.iter().product::<u64>() as u16).flat_map(u16::to_le_bytes).collect();
            let spec = Spec::new(Dtype::U16, &*shape);
            let whole = Tensor { spec: spec.clone(), content: content::bytes(&*bytes) };
            cut(
                &whole,
                &shape.iter().map(|&size| 0..size).collect::<Vec<_>>(),
                &mut random,
                &mut pieces,
            );
            let joined = assemble(spec.clone(), &pieces).unwrap();
            let start = random.usize(..bytes.len());
            let end = random.usize(start..=bytes.len());
            assert_eq!(
                joined.content.read_vec(start as u64, (end - start) as u64).unwrap(),
                bytes[start..end]
            );
            let taken = pieces.swap_remove(random.usize(..pieces.len()));
            assert!(assemble(spec.clone(), &pieces).unwrap_err().to_string().contains("lacks"));
            pieces.extend([Fragment { corner: vec![0; shape.len()], tensor: whole }, taken]);
            assert!(assemble(spec, &pieces).unwrap_err().to_string().contains("two pieces"));
        }
    }
}
