//! Telling that ranks' files are from different steps of training.

use std::collections::HashMap;

use super::joined::label;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::text::quoted;

/// What trainers, optimizers and schedulers call values that change with the step, and not by rank.
const COUNTERS: [&str; 7] =
    ["epoch", "global_step", "global_steps", "iteration", "last_epoch", "lr", "step"];

pub(in crate::source) const ONE_STEP: &str = "a save or a copy may have stopped halfway: take all the files from one step, or use an earlier one";

fn last_part(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

/// A file's counters. An optimizer has one for each parameter, of which only the first is read.
fn counters(part: &Checkpoint) -> Result<Vec<(&str, String)>> {
    let plain = part.metadata().filter(|(key, _)| COUNTERS.contains(&last_part(key)));
    let mut found: Vec<_> = plain.map(|(key, value)| (key, value.to_owned())).collect();
    let mut scalars = part.tensors().filter(|(_, tensor)| tensor.shape().is_empty());
    if let Some((name, tensor)) = scalars.find(|(name, _)| last_part(name) == "step") {
        found.push((name, tensor.read_f64(0, 1)?[0].to_string()));
    }
    Ok(found)
}

/// Fails if two of the files have different values for one counter.
pub(in crate::source) fn check_same_step<'a>(
    parts: impl IntoIterator<Item = &'a Checkpoint>,
) -> Result<()> {
    let mut seen = HashMap::new();
    for part in parts {
        for (key, value) in counters(part)? {
            let (first, known) = seen.entry(key).or_insert_with(|| (part, value.clone()));
            if *known != value {
                return Err(Error::invalid(format!(
                    "the ranks' files are from different steps: {} is {} in {}, and {} in {}",
                    quoted(key),
                    quoted(known),
                    label(first),
                    quoted(&value),
                    label(part),
                ))
                .with_hint(ONE_STEP));
            }
        }
    }
    Ok(())
}
