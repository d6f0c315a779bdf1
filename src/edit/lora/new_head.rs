//! Giving a model the class and the labels of a head that an adapter has trained.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::plan::MergePlan;
use super::settings::Settings;
use crate::checkpoint::{CONFIG, Checkpoint};
use crate::edit::builder::Builder;
use crate::edit::config;
use crate::edit::findings::Findings;
use crate::error::{Error, Result};
use crate::model::table::Counted;
use crate::model::{Model, Part, Ties, class_of_type, first_part};
use crate::text::NameList;

/// How the classes for PEFT's `task_type`s end.
const TASKS: [(&str, &str); 3] = [
    ("SEQ_CLS", "ForSequenceClassification"),
    ("TOKEN_CLS", "ForTokenClassification"),
    ("QUESTION_ANS", "ForQuestionAnswering"),
];

pub(super) fn adopt(
    mut merged: Arc<Checkpoint>,
    (adapter, settings): (&Checkpoint, Option<&Settings>),
    plan: &MergePlan<'_>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let layout = merged.origin.layout.clone();
    let ([component], true) = (&layout.components[..], plan.wholes().next().is_some()) else {
        return Ok(merged);
    };
    if let Some(changed) =
        with_class(&merged, &Part::of(&merged, component)?, settings, plan, findings)?
    {
        merged = changed.into();
    }
    let part = Part::of(&merged, component)?;
    let Some(count) = trained_labels(&part, plan) else { return Ok(merged) };
    let has_that_many =
        |labels: &Value| labels.as_object().is_some_and(|it| it.len() as u64 == count);
    let own = adapter
        .config(Path::new(CONFIG))
        .ok()
        .flatten()
        .map(|it| it.to_value()["id2label"].clone());
    let labels = match own.filter(has_that_many) {
        Some(labels) => serde_json::from_value(labels).unwrap_or_default(),
        None if part.setting("id2label").map_or(count == 2, has_that_many) => return Ok(merged),
        None => (0..count).map(|number| (number.to_string(), format!("LABEL_{number}"))).collect(),
    };
    let labels: IndexMap<String, String> = labels;
    let numbers: IndexMap<_, _> =
        labels.iter().map(|(number, label)| (label, number.parse::<u64>().ok())).collect();
    let mut labelled = Checkpoint::clone(&merged);
    config::change(&mut labelled, component, |config| {
        config.set("id2label", &json!(labels).to_string());
        config.set("label2id", &json!(numbers).to_string());
        config.remove("num_labels");
        if part.setting("problem_type").is_some_and(|it| (it == "regression") != (count == 1)) {
            config.remove("problem_type");
        }
    })?;
    Ok(labelled.into())
}

/// The number of labels of the classifier that the adapter has, if it has one.
fn trained_labels(part: &Part<'_>, plan: &MergePlan<'_>) -> Option<u64> {
    let architecture = &part.architecture;
    let mut sizes = architecture.sizes.iter().filter(|it| it.what == Counted::Labels);
    sizes.find_map(|size| {
        plan.wholes().find_map(|name| {
            let axis = architecture.axis_of(size, name)?;
            part.checkpoint.tensors.get(name)?.shape().get(axis).copied()
        })
    })
}

/// The model as the class that was trained, without the old head. `None` if it is of that class, or
/// the adapter has no head for it.
fn with_class(
    merged: &Arc<Checkpoint>,
    part: &Part<'_>,
    settings: Option<&Settings>,
    plan: &MergePlan<'_>,
    findings: &mut Findings,
) -> Result<Option<Checkpoint>> {
    let class =
        settings.zip(part.config["model_type"].as_str()).and_then(|(settings, model_type)| {
            let ending = TASKS.iter().find(|(task, _)| settings.task.as_deref() == Some(task));
            let Some((_, ending)) = ending else {
                return class_of_type(model_type, settings.class.as_deref()?);
            };
            // Where a type has two classes for a task, as XLNet does, the automatic one ends so.
            class_of_type(model_type, &format!("{ending}Simple"))
                .or_else(|| class_of_type(model_type, ending))
        });
    let Some(class) = class.filter(|it| part.architecture.class.as_ref() != Some(it)) else {
        return Ok(None);
    };
    let old = &part.architecture;
    let is_in_base_model = |name: &str| old.is_in_base_model(&old.loaded_name(name));
    let has_base_model = merged.names().any(|name| is_in_base_model(name) && !plan.is_added(name));
    // Other modules, as in ModernBERT, may be part of the new head too.
    let sizes =
        old.sizes.iter().filter(|it| [Counted::Vocabulary, Counted::Labels].contains(&it.what));
    let is_sized = |name: &&str| sizes.clone().any(|size| old.axis_of(size, name).is_some());
    let heads: HashSet<_> = merged.names().filter(is_sized).map(first_part).collect();
    let is_old_head = |name: &&str| {
        has_base_model
            && !is_in_base_model(name)
            && heads.contains(&first_part(name))
            && !plan.tensors.contains_key(*name)
    };
    let ties = Ties::of(&Model::of(merged)?);
    let mut builder = Builder::new(merged);
    let mut dropped = NameList::default();
    for name in merged.names().filter(is_old_head) {
        let embedding = ties.names_with(name).find(|it| is_in_base_model(it));
        if let Some(alias) = embedding.filter(|it| !merged.tensors.contains_key(*it)) {
            builder.rename(name, alias.to_owned());
        } else {
            builder.remove(name);
            dropped.push(name);
        }
    }
    let mut changed = builder.finish(findings);
    config::change(&mut changed, part.component, |config| {
        config.set("architectures", &json!([class]).to_string());
    })?;
    let has_answers = plan.wholes().any(|name| name.starts_with("qa_outputs."));
    let new = Part::of(&changed, part.component)?;
    if !has_answers && trained_labels(&new, plan).is_none() {
        return Ok(None);
    }
    check_whole(&new, &class)?;
    if !dropped.is_empty() {
        findings
            .warnings
            .push(format!("the model is now a {class}, so its old head is left out: {dropped}"));
    }
    Ok(Some(changed))
}

/// Fails if the head had random weights in training that PEFT did not save, such as a pooler.
fn check_whole(part: &Part<'_>, class: &str) -> Result<()> {
    let architecture = &part.architecture;
    let present: HashSet<_> = part.checkpoint.names().map(|name| architecture.key(name)).collect();
    let is_missing = |name: &&String| !present.contains(architecture.without_prefix(name));
    let missing: NameList = architecture.head().iter().filter(is_missing).collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the adapter is for a {class}, and neither it nor the base has {missing}"
    ))
    .with_hint(
        "give the base as it was loaded for training, or train with that module in modules_to_save",
    ))
}
