//! Checkpoints of which each rank of a training job saved a part, joined as they are read.

mod fsdp;
mod joined;
mod names;
mod offsets;
mod steps;
mod zero;

pub(super) use self::fsdp::join as join_fsdp;
pub(super) use self::names::{RankName, ZeroName};
pub(super) use self::offsets::{SavedOffsets, rank_in, with_count};
pub(super) use self::steps::{ONE_STEP, check_same_step};
pub(super) use self::zero::{join as join_zero, note_placeholders};
use crate::checkpoint::Checkpoint;
use crate::error::Result;

/// Joins files that were given one by one. `None` if they are not those of a job's ranks.
pub(super) fn join(parts: &[Checkpoint]) -> Option<Result<Checkpoint>> {
    if parts.iter().any(|part| !part.origin.pieces.is_empty()) {
        return Some(fsdp::join(parts));
    }
    if zero::are_its_files(parts) {
        return Some(zero::join(parts));
    }
    let corners = SavedOffsets::of(parts).filter(|_| offsets::share_names(parts))?;
    Some(corners.assemble(parts))
}

/// Refuses a lone file that has none of a model's whole weights, and notes it if it has only some.
pub(super) fn check_alone(checkpoint: Checkpoint) -> Result<Checkpoint> {
    zero::check_alone(fsdp::check_alone(offsets::note_if_one_piece(checkpoint))?)
}
