//! Where one rank's pieces of a `DTensor` or a `ShardedTensor` lie in the whole.

use std::ops::Range;

use crate::format::dtype::Spec;
use crate::format::pickle::{Id, Pickle};
use crate::tensor::Tensor;
use crate::tensor::assembled::Fragment;
use crate::text::{printable, shortened};

const UNKNOWN: &str = "described in a way that safetfs does not know";

/// A piece as the pickle has it: the index of its first element, the shape that it must have, and
/// the object that holds its values.
pub(super) struct Placed {
    corner: Vec<u64>,
    shape: Vec<u64>,
    pub local: Id,
}

impl Placed {
    pub fn holding(self, tensor: Tensor, whole: &Spec) -> Result<Fragment, String> {
        let are_empty = tensor.nbytes() == 0 && self.shape.contains(&0);
        if !are_empty && tensor.shape() != self.shape {
            let expected = &self.shape;
            return Err(format!(
                "{whole}, with a piece {} where its placements give {expected:?}",
                tensor.spec
            ));
        }
        Ok(Fragment { corner: self.corner, tensor })
    }
}

pub(super) fn is_distributed(class: &str) -> bool {
    class.starts_with("torch.distributed.")
        && (class.ends_with(".DTensor") || class.ends_with(".ShardedTensor"))
}

/// The pieces that the `state` of a tensor of this class and shape has. `Err` says what the tensor
/// is, if they cannot be placed.
pub(super) fn placed(
    pickle: &Pickle,
    class: &str,
    shape: &[u64],
    state: Id,
) -> Result<Vec<Placed>, String> {
    if class.ends_with(".DTensor") {
        of_dtensor(pickle, shape, state)
    } else {
        of_sharded_tensor(pickle, state).ok_or_else(|| UNKNOWN.into())
    }
}

/// An attribute in a state, which with `__slots__` is a pair of dicts.
fn in_state(pickle: &Pickle, state: Id, name: &str) -> Option<Id> {
    let alone = [state];
    let dicts = pickle.sequence(state).filter(|it| it.len() == 2).unwrap_or(&alone);
    dicts.iter().find_map(|&dict| pickle.entry(dict, name))
}

fn field(pickle: &Pickle, instance: Id, name: &str) -> Option<Id> {
    in_state(pickle, pickle.state(instance), name)
}

fn of_sharded_tensor(pickle: &Pickle, state: Id) -> Option<Vec<Placed>> {
    let shards = pickle.sequence(*pickle.sequence(state)?.first()?)?;
    let place = |&shard: &Id| {
        let metadata = field(pickle, shard, "metadata")?;
        Some(Placed {
            corner: pickle.sizes(field(pickle, metadata, "shard_offsets")?)?,
            shape: pickle.sizes(field(pickle, metadata, "shard_sizes")?)?,
            local: field(pickle, shard, "tensor")?,
        })
    };
    shards.iter().map(place).collect()
}

/// How one axis of a mesh cuts one axis of a tensor.
struct Cut {
    axis: usize,
    parts: u64,
    /// The part that this rank has.
    own: u64,
    /// Into how many parts later axes of the mesh have cut it first, as tensor parallelism does
    /// before FSDP.
    split_factor: u64,
}

fn of_dtensor(pickle: &Pickle, shape: &[u64], state: Id) -> Result<Vec<Placed>, String> {
    let local = in_state(pickle, state, "_local_tensor").ok_or(UNKNOWN)?;
    let spec = in_state(pickle, state, "_spec").ok_or(UNKNOWN)?;
    let mesh = field(pickle, spec, "mesh").ok_or(UNKNOWN)?;
    let coordinates = field(pickle, mesh, "_coordinate_on_dim").ok_or(UNKNOWN)?;
    // A rank that is outside the mesh has no piece.
    if coordinates == Pickle::NONE {
        return Ok(Vec::new());
    }
    let coordinates = pickle.sizes(coordinates).ok_or(UNKNOWN)?;
    let sizes = mesh_shape(pickle, mesh).ok_or(UNKNOWN)?;
    let placements = field(pickle, spec, "placements").and_then(|it| pickle.sequence(it));
    let placements = placements.ok_or(UNKNOWN)?;
    if placements.len() != sizes.len() || coordinates.len() != sizes.len() {
        return Err(UNKNOWN.into());
    }
    let mut cuts = Vec::new();
    for ((&placement, parts), own) in placements.iter().zip(sizes).zip(coordinates) {
        let (class, _) = pickle.call(placement).ok_or(UNKNOWN)?;
        let number = |name| pickle.integer(field(pickle, placement, name)?);
        let split_factor = match class.rsplit('.').next().unwrap_or(class) {
            "Replicate" => continue,
            "Shard" => 1,
            "_StridedShard" => number("split_factor").ok_or(UNKNOWN)?.unsigned_abs(),
            other => return Err(format!("placed as {}", printable(&shortened(other, 60)))),
        };
        let axis = number("dim").map(|dim| if dim < 0 { dim + shape.len() as i64 } else { dim });
        let axis = axis.and_then(|axis| usize::try_from(axis).ok());
        let axis = axis.filter(|&axis| axis < shape.len() && own < parts).ok_or(UNKNOWN)?;
        cuts.push(Cut { axis, parts, own, split_factor });
    }
    if has_own_order(pickle, spec) && cuts.iter().all(|cut| cut.split_factor == 1) {
        return Err("sharded in an order of its own".into());
    }
    let spans = shape.iter().enumerate().map(|(axis, &size)| span(&cuts, axis, size));
    let spans: Vec<_> = spans.collect::<Option<_>>().ok_or("placed as interleaved strips")?;
    let (corner, shape) = spans.into_iter().map(|it| (it.start, it.end - it.start)).unzip();
    Ok(vec![Placed { corner, shape, local }])
}

/// The size of each axis of a mesh. torch has kept that in three ways.
fn mesh_shape(pickle: &Pickle, mesh: Id) -> Option<Vec<u64>> {
    let Some(layout) = field(pickle, mesh, "_layout") else {
        let (_, arguments) = pickle.call(field(pickle, mesh, "mesh")?)?;
        return pickle.sizes(*arguments.get(2)?);
    };
    let axes = field(pickle, layout, "axes").or_else(|| field(pickle, layout, "shape"))?;
    // An axis that was flattened from several has all their sizes.
    let size = |axis: Id| {
        let sizes = field(pickle, axis, "shape").unwrap_or(axis);
        let product = || pickle.sizes(sizes)?.into_iter().try_fold(1, u64::checked_mul);
        pickle.count(axis).or_else(product)
    };
    let alone = [axes];
    let axes = pickle.sequence(axes).unwrap_or(&alone);
    (axes.len() <= crate::format::MAX_DIMENSIONS).then_some(())?;
    axes.iter().copied().map(size).collect()
}

/// Whether the spec says that the axes of its mesh do not cut from first to last.
fn has_own_order(pickle: &Pickle, spec: Id) -> bool {
    let entries = field(pickle, spec, "shard_order").and_then(|it| pickle.sequence(it));
    let mesh_axes = |&entry: &Id| pickle.sizes(*pickle.call(entry)?.1.get(1)?);
    let mut entries = entries.unwrap_or_default().iter().take(crate::format::MAX_DIMENSIONS);
    entries.any(|entry| !mesh_axes(entry).is_some_and(|it| it.is_sorted()))
}

/// This rank's part of an axis. `None` if that is not one range.
fn span(cuts: &[Cut], axis: usize, size: u64) -> Option<Range<u64>> {
    let mut in_order = Vec::<&Cut>::new();
    for cut in cuts.iter().rev().filter(|cut| cut.axis == axis) {
        let parts_before =
            |count: usize| in_order[..count].iter().map(|it| it.parts).fold(1, u64::saturating_mul);
        let position = (0..=in_order.len()).find(|&it| parts_before(it) == cut.split_factor)?;
        in_order.insert(position, cut);
    }
    // As `torch.chunk` cuts: the last parts are shorter, or empty.
    let narrow = |span: Range<u64>, cut: &&Cut| {
        let chunk = (span.end - span.start).div_ceil(cut.parts);
        let at = |part: u64| span.end.min(span.start.saturating_add(chunk.saturating_mul(part)));
        at(cut.own)..at(cut.own + 1)
    };
    Some(in_order.iter().fold(0..size, narrow))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(parts: u64, own: u64, split_factor: u64) -> Cut {
        Cut { axis: 0, parts, own, split_factor }
    }

    #[test]
    fn the_last_ranks_have_less_or_nothing() {
        let spans = [0, 1, 2, 3].map(|own| span(&[cut(4, own, 1)], 0, 5).unwrap());
        assert_eq!(spans, [0..2, 2..4, 4..5, 5..5]);
    }

    #[test]
    fn a_strided_cut_comes_after_the_later_ones() {
        assert_eq!(span(&[cut(2, 0, 1), cut(2, 1, 1)], 0, 14), Some(4..7));
        assert_eq!(span(&[cut(2, 0, 2), cut(2, 1, 1)], 0, 14), Some(7..11));
        assert_eq!(span(&[cut(2, 0, 3), cut(2, 1, 1)], 0, 14), None);
    }
}
