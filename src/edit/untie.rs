//! Giving each name of a tied weight a tensor of its own, for an edit that treats them differently.

use std::sync::Arc;

use indexmap::IndexSet;

use super::builder::Builder;
use super::config;
use super::findings::Findings;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::ties::{self, Link};
use crate::model::{Model, Part, TEXT_CONFIG, TIE_SETTING, Ties};
use crate::text::quoted;

/// `base`, in which any two names of one tensor are untied unless the edit treats them alike.
pub(super) fn where_parted(
    base: &Arc<Checkpoint>,
    model: &Model<'_>,
    ties: &Ties<'_>,
    are_alike: impl Fn(&str, &str) -> Result<bool>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let mut parted = IndexSet::new();
    for tie in ties.iter() {
        for (position, first) in tie.names().enumerate() {
            for second in tie.names().skip(position + 1) {
                if !parted.contains(first)
                    && !are_alike(first, second)?
                    && ties.are_tied(first, second)?
                {
                    parted.extend(tie.names());
                }
            }
        }
    }
    if parted.is_empty() {
        return Ok(base.clone());
    }
    if let Some((tied, _)) =
        ties::in_components(base).iter().find(|(tied, _)| parted.contains(&**tied))
    {
        return Err(ties::cannot_update(tied));
    }
    let mut builder = Builder::new(base);
    store(&mut builder, ties, parted.iter().copied());
    let mut configs = Vec::new();
    for part in &model.parts {
        let links = part.links();
        let reached = links.iter().filter(|link| link.is_on && parted.contains(&*link.tied));
        let prefixes: IndexSet<_> = reached.map(|link| link.weight.config.clone()).collect();
        // One setting decides for all the ties of a config.
        store_links(
            &mut builder,
            ties,
            links.iter().filter(|it| prefixes.contains(&it.weight.config)),
        )?;
        configs.push((part, prefixes));
    }
    let mut untied = builder.finish(findings);
    for (part, prefixes) in configs {
        update_config(&mut untied, part, &prefixes)?;
    }
    Ok(untied.into())
}

/// `base`, with all that the config of `part` ties untied.
pub(super) fn whole(
    base: &Arc<Checkpoint>,
    part: &Part<'_>,
    findings: &mut Findings,
) -> Result<Checkpoint> {
    let ties = Ties::of(&Model::of(base)?);
    let mut links = part.links();
    links.retain(|link| link.is_on);
    let mut builder = Builder::new(base);
    store_links(&mut builder, &ties, links.iter())?;
    let mut untied = builder.finish(findings);
    update_config(&mut untied, part, &links.iter().map(|it| it.weight.config.clone()).collect())?;
    Ok(untied)
}

fn store<'n>(builder: &mut Builder<'_>, ties: &Ties<'_>, names: impl Iterator<Item = &'n str>) {
    for name in names {
        if let Some((_, tensor)) = ties.resolve(name).filter(|&(stored, _)| stored != name) {
            builder.set(name, tensor.clone());
        }
    }
}

fn store_links<'l>(
    builder: &mut Builder<'_>,
    ties: &Ties<'_>,
    links: impl Iterator<Item = &'l Link<'l>>,
) -> Result<()> {
    for Link { weight, origin, tied, .. } in links {
        if !weight.can_untie {
            let [tied, origin] = [tied, origin].map(|name| quoted(name));
            return Err(Error::invalid(format!(
                "{tied} and {origin} are tied, and safetfs knows no config that unties them in this architecture"
            ))
            .with_hint("change both alike, or leave both out of the edit with --except"));
        }
        store(builder, ties, [origin, tied].into_iter().map(String::as_str));
    }
    Ok(())
}

/// Turns the ties off in the configs whose keys begin with `prefixes`.
fn update_config(
    untied: &mut Checkpoint,
    part: &Part<'_>,
    prefixes: &IndexSet<String>,
) -> Result<()> {
    for prefix in prefixes.iter().filter(|prefix| part.says_tied(prefix)) {
        config::change(untied, part.component, |config| {
            config::set_at(config, &format!("{prefix}{TIE_SETTING}"), Some("false"));
            let inner = format!("{prefix}{TEXT_CONFIG}");
            if part.setting(inner.trim_end_matches('.')).is_some() {
                config::set_at(config, &format!("{inner}{TIE_SETTING}"), Some("false"));
            }
            let kept = part.architecture.type_at(prefix).into_iter().flat_map(|it| &it.when_untied);
            for (key, value) in kept.map(|(key, value)| (format!("{prefix}{key}"), value)) {
                if part.setting(&key).is_none() {
                    config::set_at(config, &key, Some(&value.to_string()));
                }
            }
        })?;
    }
    Ok(())
}
