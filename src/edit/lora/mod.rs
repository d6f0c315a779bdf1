//! Merging a LoRA adapter into the weights that it names.

mod adapter;
mod keys;
mod matching;
mod plan;
mod settings;
mod tied;
mod unet_names;

use std::path::Path;
use std::sync::Arc;

use self::adapter::Change;
use self::keys::{Key, Role};
use self::plan::Plan;
use self::settings::Settings;
use super::glob::Limits;
use super::partner::{self, Partner};
use super::{Edit, Findings, SetMetadata, config, ties};
use crate::checkpoint::{Checkpoint, Companion};
use crate::error::{Error, Examples, Result, counted, quoted};
use crate::format::config::Config;
use crate::format::weights_name::{ADAPTER_CONFIG, ADAPTER_STEM};
use crate::quantized::Survey;

pub(crate) struct Lora {
    pub adapter: Arc<Partner>,
    /// `None` is 1, except that an adapter of PEFT's then needs its config.
    pub weight: Option<f64>,
    pub limits: Limits,
}

impl Edit for Lora {
    fn apply(&self, base: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        let Some(adapter) = self.adapter.open_noting(findings) else { return base.clone() };
        let mut own = Findings::default();
        let plan = self.plan(base, adapter, &mut own).map_err(|error| own.mistakes.push(error));
        let plan = plan.ok().filter(|_| own.mistakes.is_empty());
        let merged = plan.map(|plan| merge(base, adapter, &plan, &mut own));
        let attempt = format!("cannot merge {}", self.adapter.name);
        findings.mistakes.extend(own.mistakes.into_iter().map(|error| error.during(&attempt)));
        findings.warnings.append(&mut own.warnings);
        merged.unwrap_or_else(|| base.clone())
    }
}

impl Lora {
    fn plan<'a>(
        &self,
        base: &'a Checkpoint,
        adapter: &Checkpoint,
        findings: &mut Findings,
    ) -> Result<Plan<'a>> {
        let settings = Settings::of(adapter)?;
        let targets = adapter::targets(adapter, &settings, self.weight.unwrap_or(1.0))?;
        let has_alphas = adapter.names().any(|name| Key::parse(name).role == Role::Alpha);
        if settings.is_empty()
            && self.weight.is_none()
            && !has_alphas
            && adapter.names().any(keys::is_of_peft)
        {
            return Err(Error::invalid(format!("it has no {ADAPTER_CONFIG} to give its strength"))
                .with_hint("put that file beside it, or give lora_alpha / r as its --weight"));
        }
        findings.mistakes.extend(self.limits.mistakes(&base.names().chain(adapter.names())));
        let matches = matching::of(base, &targets)?;
        let config = base.config(Path::new("config.json"))?;
        let mut plan = Plan::new(base, config.as_ref(), &targets);
        let mut matched: Vec<_> = targets.iter().zip(matches.names).collect();
        matched.retain(|(target, _)| !matches.left_out.contains(target.component));
        matched.sort_by_key(|(target, _)| !matches!(target.change, Change::Whole(_)));
        for (target, found) in matched {
            let root = matches.roots.get(target.component).map_or("", String::as_str);
            let names = plan.names_for(target, found, root);
            let known_as: Vec<_> = names.iter().map(String::as_str).chain([target.key]).collect();
            if !self.limits.include_any(&known_as) {
                continue;
            }
            if names.is_empty() {
                plan.unmatched.push(target.key);
            }
            for name in names {
                plan.add(target, name);
            }
        }
        findings.mistakes.extend(mistakes(base, &plan));
        if !matches.left_out.is_empty() {
            let (adapter, names) = (&self.adapter.name, Examples::from_iter(matches.left_out));
            findings.warnings.push(format!(
                "the base is one component of a pipeline, so what {adapter} has for {names} is left out"
            ));
        }
        Ok(plan)
    }
}

fn mistakes(base: &Checkpoint, plan: &Plan<'_>) -> Vec<Error> {
    let Plan { unmatched, quantized, misfits, .. } = plan;
    let refusal = |what| Error::invalid(what).with_hint("give --dequantize bf16 before --lora");
    if !quantized.is_empty() {
        return vec![refusal(format!("it changes weights that are quantized: {quantized}"))];
    }
    let mut mistakes = Vec::new();
    if !unmatched.is_empty() {
        // Some schemes give the codes of a weight another name.
        if let Some(scheme) = Survey::of(base).schemes().first() {
            return vec![refusal(format!("the base is quantized ({scheme})"))];
        }
        mistakes.push(
            Error::not_found(format!("some of its tensors match nothing in the base: {unmatched}"))
                .with_hint("merge before you rename or select; --except leaves such tensors out"),
        );
    }
    if let Some((first, rest)) = misfits.split_first() {
        let more = counted(rest.len(), "more tensor");
        let more = if rest.is_empty() { String::new() } else { format!(" (and so for {more})") };
        let error = Error::invalid(format!("the shapes differ: {first}{more}"));
        mistakes.push(error.with_hint("give the base that it was trained on"));
    }
    if mistakes.is_empty() && plan.tensors.is_empty() {
        mistakes.push(Error::invalid("the limits leave nothing for it to change"));
    }
    mistakes
}

fn merge(
    base: &Arc<Checkpoint>,
    adapter: &Checkpoint,
    plan: &Plan<'_>,
    findings: &mut Findings,
) -> Arc<Checkpoint> {
    let mut overflows = (*base.overflows).clone();
    let mut result =
        |name: &str| plan.tensors.get(name)?.result(base.tensors.get(name), overflows.watch(name));
    let mut placed: Vec<_> = base.placed().collect();
    for (_, (name, tensor)) in &mut placed {
        if let Some(merged) = result(name) {
            *tensor = merged;
        }
    }
    let added = plan.tensors.keys().filter(|name| !base.tensors.contains_key(*name));
    placed.extend(added.clone().filter_map(|name| Some((None, (name.clone(), result(name)?)))));
    let mut merged = base.with_tensors(placed);
    merged.overflows = overflows.into();
    partner::record(&mut merged, adapter);
    leave_out_own_files(&mut merged, adapter);
    findings.mistakes.extend(update_config(base, plan, &mut merged).err());

    let added: Examples = added.collect();
    if !added.is_empty() {
        findings.warnings.push(format!("the adapter adds tensors that the base lacks: {added}"));
    }
    let reshaped =
        base.tensors().filter(|(name, old)| merged.tensors[*name].shape() != old.shape());
    let reshaped: Examples = reshaped.map(|(name, _)| name).collect();
    if !reshaped.is_empty() {
        findings.warnings.push(format!("the adapter changes the shape of {reshaped}"));
    }
    if let Some(tie) = plan.tie.as_ref().filter(|tie| plan.tensors.contains_key(tie.embedding)) {
        findings.warnings.push(format!(
            "the head is tied to {}, so what the adapter does to either is done to both",
            quoted(tie.embedding)
        ));
    }
    let stale = ties::of(base).filter(|(tied, _)| merged.tensors.contains_key(*tied));
    let stale: Vec<_> = stale.map(|(tied, _)| (tied.to_owned(), None)).collect();
    if stale.is_empty() {
        merged.into()
    } else {
        SetMetadata(stale).apply(&merged.into(), findings)
    }
}

/// A loader that found the adapter beside the merged weights would apply it a second time.
fn leave_out_own_files(merged: &mut Checkpoint, adapter: &Checkpoint) {
    let folder = adapter.origin.files().first().map(|file| file.location().folder().resolved());
    let folder = folder.and_then(Result::ok).map(|at| at.path);
    if folder.is_some() && folder.as_ref() == merged.folder.as_ref().map(|at| &at.path) {
        let is_own = |each: &Companion| {
            each.is_adapter_config() || each.relative.to_string_lossy().starts_with(ADAPTER_STEM)
        };
        Arc::make_mut(&mut merged.companions).entries.retain(|each| !is_own(each));
    }
}

fn update_config(base: &Checkpoint, plan: &Plan<'_>, merged: &mut Checkpoint) -> Result<()> {
    let [component] = &base.layout.components[..] else { return Ok(()) };
    let embeddings = base.tensors().filter(|(name, _)| tied::is_embedding(name));
    let sizes = embeddings.filter_map(|(name, old)| {
        Some([*old.shape().first()?, *merged.tensors[name].shape().first()?])
    });
    let resized = sizes.collect::<Vec<_>>().into_iter().find(|[old, new]| old != new);
    if resized.is_none() && !plan.is_untied {
        return Ok(());
    }
    let update = |config: &mut Config, is_inner: bool| {
        if let Some([old, new]) = resized
            && config.get("vocab_size").is_ok_and(|size| size == Some(old))
        {
            config.set("vocab_size", &new.to_string());
        }
        let says = config.get::<bool>(tied::CONFIG_KEY).is_ok_and(|said| said.is_some());
        if plan.is_untied && (says || !is_inner) {
            config.set(tied::CONFIG_KEY, "false");
        }
    };
    config::change(merged, component, |config| {
        update(config, false);
        if let Some(mut inner) = config.inner("text_config") {
            update(&mut inner, true);
            config.set("text_config", inner.text());
        }
        Ok(())
    })
}
