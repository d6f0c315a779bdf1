//! Finding which tensors of one checkpoint are in another under new names.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use indexmap::IndexMap;

use crate::error::Result;
use crate::load::scan::scan;
use crate::tensor::Tensor;
use crate::tensor::content::Progress;

/// The tensors that only one side has.
pub(crate) type Unpaired<'a> = IndexMap<&'a str, &'a Tensor>;

/// The prefixes that remain of two names once their common trailing components are removed.
pub(crate) fn prefixes<'a>(old: &'a str, new: &'a str) -> (&'a str, &'a str) {
    let parts = |name: &'a str| name.split_inclusive(['.', '/']).rev();
    let common = parts(old).zip(parts(new)).take_while(|(old, new)| old == new);
    let length: usize = common.map(|(part, _)| part.len()).sum();
    (&old[..old.len() - length], &new[..new.len() - length])
}

/// Pairs old and new names by the prefix change that matches the most tensors, whatever their
/// values. Layers look alike, so the result is empty unless it has more than `least` pairs.
pub(crate) fn by_prefix<'a>(
    removed: &Unpaired<'a>,
    added: &Unpaired<'a>,
    least: usize,
) -> Vec<(&'a str, &'a str)> {
    const SAMPLES: usize = 16;
    let samples = removed.iter().step_by(removed.len() / SAMPLES + 1);
    let guesses = samples.filter_map(|(&old, tensor)| {
        let alike = added.iter().filter(|(_, other)| other.shape() == tensor.shape());
        let guesses = alike.map(|(&new, _)| prefixes(old, new));
        guesses
            .filter(|(prefix, _)| prefix.len() < old.len())
            .min_by_key(|(a, b)| (a.len(), b.len()))
    });
    let paired = |(from, to): (&str, &str)| -> Vec<_> {
        let partner = |old: &str| added.get_key_value(&*format!("{to}{}", old.strip_prefix(from)?));
        removed.keys().filter_map(|&old| Some((old, *partner(old)?.0))).collect()
    };
    let guesses: indexmap::IndexSet<_> = guesses.collect();
    let best = guesses.into_iter().map(paired).max_by_key(Vec::len);
    best.filter(|pairs| pairs.len() > least).unwrap_or_default()
}

/// Pairs old and new names of tensors that very likely have the same bytes. A tensor is hashed in
/// full only if its first and last bytes leave several candidates.
pub(crate) fn by_content<'a>(
    removed: &Unpaired<'a>,
    added: &Unpaired<'a>,
    progress: Progress<'_>,
) -> Result<Vec<(&'a str, &'a str)>> {
    let sides = [removed, added].map(|side| side.iter().map(|(&name, &tensor)| (name, tensor)));
    let mut groups = vec![sides.map(Iterator::collect)];
    groups =
        refine(groups, |all| Ok(all.iter().map(|t| digest((t.dtype(), t.shape()))).collect()))?;
    groups = refine(groups, |all| all.iter().map(|tensor| digest_of_ends(tensor)).collect())?;
    let (mut settled, open): (Vec<_>, _) =
        groups.into_iter().partition(|sides| sides.iter().all(|side| side.len() == 1));
    settled.extend(refine(open, |all| {
        let decoded: Vec<_> = all.iter().map(|tensor| tensor.decoded()).collect();
        let all = &decoded.iter().collect::<Vec<_>>();
        let visit = |number: usize, first, count: usize| {
            let dtype = all[number].dtype();
            let [offset, length] = [first, count as u64].map(|n| dtype.bytes_of(n).unwrap_or(0));
            Ok(digest((first, all[number].content.read_vec(offset, length)?)))
        };
        scan(all, visit, u64::wrapping_add, progress)
    })?);
    Ok(settled.into_iter().flat_map(pair_up).collect())
}

/// The old tensors and the new ones that cannot be told apart so far.
type Group<'a> = [Vec<(&'a str, &'a Tensor)>; 2];

/// Splits each group by a digest of each tensor, and keeps the parts that have both sides.
fn refine<'a>(
    groups: Vec<Group<'a>>,
    digests: impl FnOnce(&[&'a Tensor]) -> Result<Vec<u64>>,
) -> Result<Vec<Group<'a>>> {
    let tensors: Vec<_> = groups.iter().flatten().flatten().map(|&(_, tensor)| tensor).collect();
    let mut digests = digests(&tensors)?.into_iter();
    let mut parts = IndexMap::<_, Group<'a>>::new();
    for (number, group) in groups.into_iter().enumerate() {
        for (side, members) in group.into_iter().enumerate() {
            for member in members {
                parts.entry((number, digests.next())).or_default()[side].push(member);
            }
        }
    }
    Ok(parts.into_values().filter(|sides| sides.iter().all(|side| !side.is_empty())).collect())
}

fn digest(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

fn digest_of_ends(tensor: &Tensor) -> Result<u64> {
    let content = &tensor.content;
    let length = tensor.nbytes().min(256);
    Ok(digest((content.read_vec(0, length)?, content.read_vec(content.len() - length, length)?)))
}

/// Pairs the identical tensors of a group, such as zero biases, preferring names that contain the
/// same numbers.
fn pair_up([old, new]: Group<'_>) -> Vec<(&str, &str)> {
    let numbers = |name: &str| name.replace(|each: char| !each.is_ascii_digit(), "");
    let mut waiting = HashMap::<_, Vec<_>>::new();
    for (place, &(name, _)) in new.iter().enumerate().rev() {
        waiting.entry(numbers(name)).or_default().push(place);
    }
    let mut pairs = Vec::new();
    let mut left = Vec::new();
    let mut is_taken = vec![false; new.len()];
    for (name, _) in old {
        match waiting.get_mut(&numbers(name)).and_then(Vec::pop) {
            Some(place) => {
                is_taken[place] = true;
                pairs.push((name, new[place].0));
            }
            None => left.push(name),
        }
    }
    let free = new.iter().zip(is_taken).filter(|(_, is_taken)| !is_taken);
    pairs.extend(left.into_iter().zip(free.map(|(&(name, _), _)| name)));
    pairs
}
