//! Merging a LoRA adapter into the weights that it names.

mod adapter;
mod changes;
mod earlier;
mod factors;
mod keys;
mod matching;
mod merged;
mod new_head;
mod plan;
mod scale;
mod settings;
mod stacked;
mod tied;
mod tokenizer;
mod vocabulary;

use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;

use self::adapter::{AdapterTarget, Delta};
use self::plan::MergePlan;
use self::scale::{check_scale_is_known, has_alphas};
use self::settings::Settings;
use super::findings::Findings;
use super::operand::OpenOperand;
use super::untie;
use crate::checkpoint::{CONFIG, Checkpoint};
use crate::error::{Error, Result};
use crate::model::{LoadedNames, Model, Ties};
use crate::quantized::Survey;
use crate::text::{NameList, counted, nearest, quoted};

pub(super) fn apply(
    base: &Arc<Checkpoint>,
    adapter: &OpenOperand<'_>,
    findings: &mut Findings,
) -> Arc<Checkpoint> {
    let mut own = Findings::default();
    let merged = adapter.merge(base, &mut own).map_err(|error| own.mistakes.push(error)).ok();
    let attempt = format!("cannot merge {}", adapter.name);
    findings.mistakes.extend(own.mistakes.into_iter().map(|error| error.during(&attempt)));
    findings.warnings.append(&mut own.warnings);
    merged.flatten().unwrap_or_else(|| base.clone())
}

impl OpenOperand<'_> {
    /// The merged checkpoint, or `None` after a mistake.
    fn merge(
        &self,
        base: &Arc<Checkpoint>,
        findings: &mut Findings,
    ) -> Result<Option<Arc<Checkpoint>>> {
        let adapter = self.checkpoint;
        let settings = self.settings()?;
        let model = Model::of(base)?;
        let ties = Ties::of(&model);
        let loaded = LoadedNames::of(&model, &ties);
        let targets = adapter::targets(adapter, &settings, &loaded, self.weight.unwrap_or(1.0))?;
        if settings.is_empty() {
            check_scale_is_known(adapter, &loaded)?;
        }
        let names = base.names().chain(ties.aliases()).chain(adapter.names());
        findings.mistakes.extend(self.filter.mistakes(&names));
        let matches = matching::of(&loaded, &targets)?;
        let mut placed = Vec::new();
        let mut matched = Vec::new();
        for ((target, name), place) in targets.iter().zip(matches.names).zip(matches.places) {
            match place {
                Some(place) => placed.push((target, place)),
                None => matched.push((target, name)),
            }
        }
        placed.retain(|(it, place)| place.names().any(|name| self.includes(it, &[name])));
        placed.sort_by_key(|(target, _)| !matches!(target.change, Delta::Whole(_)));
        matched.retain(|(it, name)| {
            !matches.left_out.contains(it.component) && self.includes(it, name.as_slice())
        });
        matched.sort_by_key(|(target, _)| !matches!(target.change, Delta::Whole(_)));
        check_nothing_is_rearranged(&loaded, &matched)?;
        let matched = tied::spread(&matched, &model, &ties)?;
        let are_alike = |first: &str, second: &str| tied::are_alike(&matched, first, second);
        let untied = untie::where_parted(base, &model, &ties, are_alike, findings)?;

        let config = base.config(Path::new(CONFIG))?;
        let mut plan = MergePlan::new(&untied, config.as_ref(), &matched);
        let is_known = loaded.architecture.is_some_and(|it| it.class.is_some());
        let are_names_known = is_known && !base.names().any(|name| loaded.is_rearranged(name));
        let mut unmatched = Vec::new();
        for (target, place) in placed {
            plan.add_at(target, place);
        }
        for (target, found) in matched {
            let root = matches.roots.get(target.component).map_or("", String::as_str);
            match found {
                Some(name) if untied.tensors.contains_key(&name) => plan.add(target, name),
                // It is still tied, and the tensor that it stands for gets the same change.
                Some(_) => {}
                None if plan.is_new(target, are_names_known) => {
                    plan.add(target, format!("{root}{}", target.path));
                }
                None => unmatched.push(target),
            }
        }
        findings.mistakes.extend(mistakes(base, &plan, &unmatched));
        if !matches.left_out.is_empty() {
            let adapter = &self.name;
            let names = NameList::from_iter(matches.left_out);
            findings.warnings.push(format!(
                "the base is one component of a pipeline, so what {adapter} has for {names} is left out"
            ));
        }
        if !findings.mistakes.is_empty() {
            return Ok(None);
        }
        if adapter::is_untrained(adapter)? {
            let name = &self.name;
            findings.warnings.push(format!("{name} is empty or untrained: its lora_B is all zeros, so its factors change nothing"));
        }
        earlier::keep(&untied, &mut plan)?;
        let merged = merged::of(&untied, self, &plan, findings)?;
        let merged = vocabulary::follow(&untied, merged, findings)?;
        let merged = tokenizer::checked(&untied, merged)?;
        new_head::adopt(merged, (adapter, settings.get("")), &plan, findings).map(Some)
    }

    /// The adapter's own settings by component, or else those of `--alpha`.
    fn settings(&self) -> Result<IndexMap<String, Settings>> {
        let own = Settings::of(self.checkpoint)?;
        let Some(alpha) = self.alpha else { return Ok(own) };
        if !own.is_empty() || has_alphas(self.checkpoint) {
            return Err(Error::invalid("it has an alpha of its own, so it takes no --alpha")
                .with_hint("to make it stronger or weaker, give --weight"));
        }
        Ok([(String::new(), Settings::of_alpha(alpha)?)].into())
    }

    /// Whether the filter includes a target, by its key in the adapter or its `names` in the base.
    fn includes(&self, target: &AdapterTarget<'_>, names: &[impl AsRef<str>]) -> bool {
        let all: Vec<_> = names.iter().map(AsRef::as_ref).chain([target.key]).collect();
        self.filter.includes_any(&all)
    }
}

/// Fails if the values that a target was trained on are not laid out as the base stores them. The
/// shapes of a stack show whether it is stored transposed, which is all that happens to one.
fn check_nothing_is_rearranged(
    loaded: &LoadedNames<'_>,
    matched: &tied::Matched<'_, '_>,
) -> Result<()> {
    let others = matched.iter().filter(|(target, _)| !matches!(target.change, Delta::Products(_)));
    let mut names = others.filter_map(|(_, name)| name.as_deref());
    let Some(name) = names.find(|name| loaded.is_rearranged(name)) else { return Ok(()) };
    Err(Error::invalid(format!(
        "transformers rearranges {} as it loads, and safetfs cannot",
        quoted(name)
    ))
    .with_hint("merge it with PEFT, or leave that tensor out with --except"))
}

fn mistakes(
    base: &Checkpoint,
    plan: &MergePlan<'_>,
    unmatched: &[&AdapterTarget<'_>],
) -> Vec<Error> {
    let MergePlan { quantized, misfits, .. } = plan;
    let refusal = |what| Error::invalid(what).with_hint("give --dequantize bf16 before --lora");
    if !quantized.is_empty() {
        return vec![refusal(format!("it changes weights that are quantized: {quantized}"))];
    }
    let mut mistakes = Vec::new();
    if let Some(first) = unmatched.first() {
        // Some schemes give the codes of a weight another name.
        if let Some(scheme) = Survey::of(base).schemes().first() {
            return vec![refusal(format!("the base is quantized ({scheme})"))];
        }
        let names: NameList = unmatched.iter().map(|target| target.key).collect();
        let message = format!("some of its tensors match nothing in the base: {names}");
        let nearest = nearest(&first.path, base.names());
        mistakes.push(Error::not_found(message).with_nearest(&nearest).and_hint(
            "if the base has other names for them, --rename those before --lora; to merge only the \
             rest, give --except",
        ));
    }
    if let Some((first, rest)) = misfits.split_first() {
        let more = counted(rest.len(), "more tensor");
        let more = if rest.is_empty() { String::new() } else { format!(" (and so for {more})") };
        let error = Error::invalid(format!("the shapes differ: {first}{more}"));
        mistakes.push(error.with_hint("give the base that it was trained on"));
    }
    if mistakes.is_empty() && plan.tensors.is_empty() {
        mistakes.push(Error::invalid("--only and --except leave nothing for it to change"));
    }
    mistakes
}
