//! What an adapter does to tied weights.
//!
//! PEFT adapts a module, and not the weight that it shares. So an update or a trained copy reaches
//! one name alone, unless the adapter was made with `ensure_weight_tying`.

use super::adapter::{AdapterTarget, Delta};
use crate::error::Result;
use crate::model::Ties;

/// Targets, each with the name or alias that it has in the base.
pub(super) type Matched<'t, 'a> = Vec<(&'t AdapterTarget<'a>, Option<String>)>;

fn is_whole(target: &AdapterTarget<'_>) -> bool {
    matches!(target.change, Delta::Whole(_))
}

fn keeps_ties(target: &AdapterTarget<'_>) -> bool {
    target.settings.is_some_and(|settings| settings.keeps_ties)
}

/// Whether a target is for all the names of its tensor. Besides what it trains, PEFT saves the
/// base's own embedding, which may have grown.
fn is_shared(target: &AdapterTarget<'_>) -> bool {
    let is_trained = target.settings.is_some_and(|settings| settings.saves(&target.path));
    keeps_ties(target) || (is_whole(target) && !is_trained)
}

/// Repeats each shared target for the other names of its tensor.
pub(super) fn spread<'t, 'a>(
    matched: &Matched<'t, 'a>,
    ties: &Ties<'_>,
) -> Result<Matched<'t, 'a>> {
    let mut all = Matched::new();
    let mut covered = Vec::new();
    for (target, name) in matched {
        let tie = name.as_deref().and_then(|name| Some((name, ties.get(name)?)));
        let Some((name, tie)) = tie.filter(|_| is_shared(target)) else {
            all.push((*target, name.clone()));
            continue;
        };
        for other in tie.names() {
            let has_own = || {
                let own = matched.iter().filter(|(_, found)| found.as_deref() == Some(other));
                other != name && !keeps_ties(target) && own.into_iter().any(|(it, _)| is_whole(it))
            };
            // With `ensure_weight_tying`, the file has the same change under each name.
            let place = (other, is_whole(target));
            if !covered.contains(&place) && !has_own() && ties.are_tied(name, other)? {
                covered.push(place);
                all.push((*target, Some(other.to_owned())));
            }
        }
    }
    Ok(all)
}

/// Whether the adapter does the same to two names.
pub(super) fn are_alike(matched: &Matched<'_, '_>, first: &str, second: &str) -> Result<bool> {
    let [first, second] = [first, second].map(|name| {
        let own = matched.iter().filter(|(_, found)| found.as_deref() == Some(name));
        own.map(|(target, _)| *target).collect::<Vec<_>>()
    });
    let mut are_alike = first.len() == second.len();
    for (one, other) in first.into_iter().zip(second) {
        are_alike &= match (&one.change, &other.change) {
            (Delta::Whole(one), Delta::Whole(other)) => one.equals(other)?,
            _ => std::ptr::eq(one, other),
        };
    }
    Ok(are_alike)
}
