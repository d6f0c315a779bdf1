//! Merging a LoRA adapter into the weights that it names.

mod adapter;
mod keys;
mod matching;
mod merged;
mod plan;
mod settings;
mod tied;

use std::path::Path;
use std::sync::Arc;

use self::adapter::{AdapterTarget, Delta};
use self::keys::{Key, KeyRole};
use self::plan::MergePlan;
use self::settings::Settings;
use super::findings::Findings;
use super::operand::OpenOperand;
use super::untie;
use crate::checkpoint::CONFIG;
use crate::checkpoint::{Checkpoint, Companion};
use crate::error::{Error, Result};
use crate::format::weights_name::ADAPTER_CONFIG;
use crate::model::{Model, Ties};
use crate::quantized::Survey;
use crate::text::{NameList, counted, nearest};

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
        let settings = Settings::of(adapter)?;
        let targets = adapter::targets(adapter, &settings, self.weight.unwrap_or(1.0))?;
        if settings.is_empty() {
            self.check_scale_is_known(adapter)?;
        }
        let model = Model::of(base)?;
        let ties = Ties::of(&model);
        let names = base.names().chain(ties.aliases()).chain(adapter.names());
        findings.mistakes.extend(self.filter.mistakes(&names));
        let matches = matching::of(&model, &ties, &targets)?;
        let mut matched: Vec<_> = targets.iter().zip(matches.names).collect();
        matched.retain(|(it, name)| {
            !matches.left_out.contains(it.component) && self.includes(it, name.as_slice())
        });
        matched.sort_by_key(|(target, _)| !matches!(target.change, Delta::Whole(_)));
        let matched = tied::spread(&matched, &ties)?;
        let are_alike = |first: &str, second: &str| tied::are_alike(&matched, first, second);
        let untied = untie::where_parted(base, &model, &ties, are_alike, findings)?;

        let config = base.config(Path::new(CONFIG))?;
        let mut plan = MergePlan::new(&untied, config.as_ref(), &matched);
        let mut unmatched = Vec::new();
        for (target, found) in matched {
            let root = matches.roots.get(target.component).map_or("", String::as_str);
            match found {
                Some(name) if untied.tensors.contains_key(&name) => plan.add(target, name),
                // It is still tied, and the tensor that it stands for gets the same change.
                Some(_) => {}
                None if plan.is_new(target) => plan.add(target, format!("{root}{}", target.path)),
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
        findings
            .mistakes
            .is_empty()
            .then(|| merged::of(&untied, adapter, &plan, findings))
            .transpose()
    }

    /// Whether the filter includes a target, by its key in the adapter or its `names` in the base.
    fn includes(&self, target: &AdapterTarget<'_>, names: &[impl AsRef<str>]) -> bool {
        let all: Vec<_> = names.iter().map(AsRef::as_ref).chain([target.key]).collect();
        self.filter.includes_any(&all)
    }

    /// Fails if an adapter without settings leaves its scale, `lora_alpha / r`, unknown.
    fn check_scale_is_known(&self, adapter: &Checkpoint) -> Result<()> {
        let has_alpha = adapter.names().any(|name| Key::parse(name).role == KeyRole::Alpha);
        let has_config = adapter.companions.entries.iter().any(Companion::is_adapter_config);
        if has_alpha || self.weight.is_some() || !(has_config || settings::is_of_peft(adapter)) {
            return Ok(());
        }
        Err(Error::invalid(format!("it has no {ADAPTER_CONFIG} of its own to give its strength"))
            .with_hint("put that file beside it, or give lora_alpha / r as its --weight"))
    }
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
