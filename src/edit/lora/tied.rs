//! What an adapter does to tied weights.
//!
//! PEFT adapts a module, and not the weight that it shares. So an update or a trained copy reaches
//! one name alone, unless the adapter was made with `ensure_weight_tying`. Trained tokens mostly
//! reach all.

use std::mem::discriminant;

use super::adapter::{AdapterTarget, Delta};
use super::factors::Factors;
use super::settings::unknown;
use crate::error::Result;
use crate::model::ties::Tie;
use crate::model::{Model, TIE_SETTING, Ties, head};

/// Targets, each with the name or alias that it has in the base.
pub(super) type Matched<'t, 'a> = Vec<(&'t AdapterTarget<'a>, Option<String>)>;

fn is_whole(target: &AdapterTarget<'_>) -> bool {
    matches!(target.change, Delta::Whole(_))
}

fn keeps_ties(target: &AdapterTarget<'_>) -> bool {
    target.settings.is_some_and(|settings| settings.keeps_ties)
        && !matches!(target.change, Delta::Rows(..))
}

/// Fails if tied layers share their factors, and yet are not changed alike.
fn check_one_product(
    target: &AdapterTarget<'_>,
    tie: &Tie,
    matched: &Matched<'_, '_>,
) -> Result<()> {
    let Delta::Product(own) = &target.change else { return Ok(()) };
    let mut tied =
        matched.iter().filter(|(_, name)| tie.names().any(|it| Some(it) == name.as_deref()));
    let is_odd =
        |other: &Factors| other.magnitudes.is_some() || other.scale.total_cmp(&own.scale).is_ne();
    if tied.any(|(it, _)| matches!(&it.change, Delta::Product(other) if is_odd(other))) {
        return Err(unknown("DoRA or two alphas on layers that are kept tied"));
    }
    Ok(())
}

/// Whether a target is for all the names of its tensor. Besides what it trains, PEFT saves the
/// base's own embedding, which may have grown.
fn is_shared(target: &AdapterTarget<'_>, model: &Model<'_>) -> bool {
    let is_trained = target.settings.is_some_and(|settings| settings.saves(&target.path));
    keeps_ties(target)
        || (is_whole(target) && !is_trained)
        || (matches!(target.change, Delta::Rows(..))
            && !head::is_head(&target.path)
            && shares_tokens(model))
}

/// Whether PEFT gives the head an embedding's trained tokens. It asks only the outermost config, and
/// does not see a default that is no field of it, as Nomic's is.
fn shares_tokens(model: &Model<'_>) -> bool {
    model.parts.iter().filter(|part| part.architecture.class.is_some()).all(|part| {
        part.says_tied("")
            && (part.config["model_type"] != "nomic_bert" || part.setting(TIE_SETTING).is_some())
    })
}

/// Repeats each shared target for the other names of its tensor.
pub(super) fn spread<'t, 'a>(
    matched: &Matched<'t, 'a>,
    model: &Model<'_>,
    ties: &Ties<'_>,
) -> Result<Matched<'t, 'a>> {
    let mut all = Matched::new();
    let mut covered = Vec::new();
    for (target, name) in matched {
        let tie = name.as_deref().and_then(|name| Some((name, ties.get(name)?)));
        let Some((name, tie)) = tie.filter(|_| is_shared(target, model)) else {
            all.push((*target, name.clone()));
            continue;
        };
        check_one_product(target, tie, matched)?;
        let kind = discriminant(&target.change);
        for other in tie.names() {
            let has_own = || {
                let own = matched.iter().filter(|(_, found)| found.as_deref() == Some(other));
                other != name
                    && !keeps_ties(target)
                    && own.into_iter().any(|(it, _)| discriminant(&it.change) == kind)
            };
            // With `ensure_weight_tying`, the file has the same change under each name.
            let place = (other, kind);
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
