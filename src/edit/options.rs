//! Parsing the command-line options that give edits.

use super::blend::Recipe;
use super::layers::LayerList;
use super::quantize::Scheme;
use super::set_config::{Setting, check_json};
use super::{Edit, ExpertForm, NameFilter, Operand, Renaming, float_dtype};
use crate::error::{Error, Result};
use crate::merge::MergeMethod;
use crate::text::quoted;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Flag {
    Select,
    Drop,
    Rename,
    Cast,
    Dequantize,
    Lora,
    Blend,
    Like,
    Take,
    Layers,
    Experts,
    Quantize,
    Imatrix,
    Method,
    Density,
    Seed,
    Weight,
    Alpha,
    Only,
    Except,
    SetConfig,
    UnsetConfig,
    SetMetadata,
    UnsetMetadata,
}

/// The edit options: each flag with its name, the names of its values, and its help.
#[rustfmt::skip]
pub(crate) const OPTIONS: &[(Flag, &str, &[&str], &str)] = &[
    (Flag::Select, "select", &["GLOB"], "Keep only the tensors that match; several in a row add up"),
    (Flag::Drop, "drop", &["GLOB"], "Remove the tensors that match"),
    (Flag::Rename, "rename", &["REGEX", "NEW"], r"Replace every match in each name; $1 or \1 is a group"),
    (Flag::Cast, "cast", &["DTYPE"], "Cast the floats to bf16, f16, f32 or f64"),
    (Flag::Dequantize, "dequantize", &["DTYPE"], "Replace quantized weights by plain ones in bf16, f16, f32 or f64"),
    (Flag::Lora, "lora", &["ADAPTER"], "Merge a LoRA adapter into the weights that it names"),
    (Flag::Blend, "blend", &["OTHER"], "Merge with another checkpoint; several in a row make one blend"),
    (Flag::Like, "like", &["MODEL"], "Give the tensors MODEL's names and layout, and take its config and tokenizer"),
    (Flag::Take, "take", &["OTHER"], "Add the tensors that only OTHER has; with --only, take those that match"),
    (Flag::Layers, "layers", &["LIST"], "Keep these layers in this order, as in 0-7,12-29, and update the config"),
    (Flag::Experts, "experts", &["FORM"], "Store a mixture's experts fused, as transformers holds them, or split"),
    (Flag::Quantize, "quantize", &["SCHEME"], "Quantize to fp8, fp8-dynamic, w8a16, w4a16, nvfp4a16, nf4 or fp8-comfy, or to a GGUF type such as q4_k_m"),
    (Flag::Imatrix, "imatrix", &["FILE"], "The importance matrix for --quantize, or for a mount's gguf/"),
    (Flag::Method, "method", &["METHOD"], "Merge the --blends before it by linear, slerp, ties, dare-ties, dare-linear or model-stock"),
    (Flag::Density, "density", &["D"], "The share of the differences that ties or dare keeps, such as 0.5"),
    (Flag::Seed, "seed", &["N"], "Decides which differences dare keeps"),
    (Flag::Weight, "weight", &["W"], "The strength of the --lora or --blend before it"),
    (Flag::Alpha, "alpha", &["A"], "The lora_alpha of the --lora before it, if that has no config"),
    (Flag::Only, "only", &["GLOB"], "Apply a --cast, --quantize, --lora, --blend, --take or --layers only to the tensors that match"),
    (Flag::Except, "except", &["GLOB"], "Keep the tensors that match out of that edit"),
    (Flag::SetConfig, "set-config", &["KEY=JSON"], "Add or change a value of config.json; KEY can be a dotted path"),
    (Flag::UnsetConfig, "unset-config", &["KEY"], "Remove a key of config.json"),
    (Flag::SetMetadata, "set-metadata", &["KEY=VALUE"], "Add or change a metadata value"),
    (Flag::UnsetMetadata, "unset-metadata", &["GLOB"], "Remove the metadata keys that match"),
];

/// An option that was given, with as many values as it takes.
pub(crate) type Given = (Flag, Vec<String>);

impl Flag {
    /// Whether this option modifies the one before it, as `--weight` does.
    fn is_qualifier(self) -> bool {
        matches!(self, Self::Weight | Self::Alpha | Self::Only | Self::Except) || self.is_of_merge()
    }

    fn is_of_merge(self) -> bool {
        matches!(self, Self::Method | Self::Density | Self::Seed)
    }
}

pub(crate) fn parse(given: &[Given]) -> Result<Vec<Edit>> {
    let qualified: Vec<_> = given.chunk_by(|_, (next, _)| next.is_qualifier()).collect();
    qualified.iter().try_for_each(|option| check_qualifiers(option))?;
    let adds_up = |first: &&[Given], next: &&[Given]| {
        first[0].0 == next[0].0
            && matches!(next[0].0, Flag::Select | Flag::Blend)
            && values_of(first, Flag::Method).is_empty()
    };
    let mut edits = qualified.chunk_by(adds_up).map(edit_of).collect::<Result<Vec<_>>>()?;
    // An imatrix is written after the --quantize that has to find it there already.
    for next in 1..edits.len() {
        if let [Edit::Quantize { .. }, Edit::Imatrix(_)] = edits[next - 1..=next] {
            edits.swap(next - 1, next);
        }
    }
    Ok(edits)
}

/// Parses edits from command-line words, as version 2 of the spool stored them.
pub(crate) fn parse_words(mut words: &[String]) -> Option<Vec<Edit>> {
    let mut given = Vec::new();
    while let Some(name) = words.split_off_first() {
        let name = name.strip_prefix("--")?;
        let &(flag, _, values, _) = OPTIONS.iter().find(|option| option.1 == name)?;
        given.push((flag, words.split_off(..values.len())?.to_vec()));
    }
    parse(&given).ok()
}

/// Builds one edit from `options` of one kind, each followed by its qualifiers.
fn edit_of(options: &[&[Given]]) -> Result<Edit> {
    let first = options[0];
    let (flag, values) = &first[0];
    Ok(match flag {
        Flag::Select | Flag::Drop => {
            Edit::Select(filter_of(&options.concat(), Flag::Select, Flag::Drop)?)
        }
        Flag::Rename => Edit::Rename(Renaming::new(&values[0], &values[1])?),
        Flag::Cast => Edit::Cast {
            dtype: float_dtype(&values[0])?,
            filter: filter_of(first, Flag::Only, Flag::Except)?,
        },
        Flag::Dequantize => Edit::Dequantize(float_dtype(&values[0])?),
        Flag::Lora => Edit::Lora(operand_of(first)?),
        Flag::Blend => blend_of(options)?,
        Flag::SetMetadata => {
            let (key, value) = assignment(&values[0], "--set-metadata KEY=VALUE")?;
            Edit::SetMetadata(vec![(key, Some(value))])
        }
        Flag::Like => Edit::Like(operand_of(first)?),
        Flag::Take => Edit::Take(operand_of(first)?),
        Flag::Layers => Edit::Layers {
            list: LayerList::new(&values[0])?,
            filter: filter_of(first, Flag::Only, Flag::Except)?,
        },
        Flag::Experts => Edit::Experts(ExpertForm::parse(&values[0])?),
        Flag::Quantize => Edit::Quantize {
            scheme: Scheme::parse(&values[0])?.name(),
            filter: filter_of(first, Flag::Only, Flag::Except)?,
        },
        Flag::Imatrix => Edit::Imatrix(operand_of(first)?),
        Flag::SetConfig => {
            let (key, value) = assignment(&values[0], "--set-config KEY=JSON")?;
            check_json(&value)?;
            Edit::SetConfig(vec![(key, Setting::Json(value))])
        }
        Flag::UnsetConfig => Edit::SetConfig(vec![(values[0].clone(), Setting::Unset)]),
        Flag::UnsetMetadata => Edit::SetMetadata(vec![(values[0].clone(), None)]),
        Flag::Method
        | Flag::Density
        | Flag::Seed
        | Flag::Weight
        | Flag::Alpha
        | Flag::Only
        | Flag::Except => return Err(misplaced(*flag)),
    })
}

/// Splits a blend's options at `--method`. What follows that holds for every blend of the run.
fn split_at_method(qualified: &[Given]) -> (&[Given], &[Given]) {
    let method = qualified.iter().position(|(flag, _)| *flag == Flag::Method);
    qualified.split_at(method.unwrap_or(qualified.len()))
}

fn blend_of(options: &[&[Given]]) -> Result<Edit> {
    let (_, shared) = split_at_method(options[options.len() - 1]);
    let has = |options: &[Given], flag| !values_of(options, flag).is_empty();
    let is_twice =
        |flag| has(shared, flag) && options.iter().any(|it| has(split_at_method(it).0, flag));
    if [Flag::Weight, Flag::Density, Flag::Only].into_iter().any(is_twice) {
        return Err(Error::usage(
            "a --weight, --density or --only is given both before and after --method",
        )
        .with_hint("give it after each --blend, or once for all after --method"));
    }
    let others = options.iter().map(|it| operand_of(&[split_at_method(it).0, shared].concat()));
    let others = others.collect::<Result<Vec<_>>>()?;
    let method =
        values_of(shared, Flag::Method).first().map(|it| MergeMethod::parse(it)).transpose()?;
    let parse_seed = |text: &&str| {
        text.parse().map_err(|_| {
            Error::usage(format!("the seed {} is not a whole number", quoted(text)))
                .with_hint("write it as 0 or 42")
        })
    };
    let seed = values_of(shared, Flag::Seed).first().map(parse_seed).transpose()?;
    let method = method.unwrap_or(MergeMethod::Linear);
    Recipe { others: &others, method, seed }.check()?;
    Ok(Edit::Blend { others, method, seed })
}

fn assignment(text: &str, usage: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').ok_or_else(|| {
        Error::usage(format!("{} has no equals sign", quoted(text)))
            .with_hint(format!("write {usage}"))
    })?;
    Ok((key.to_owned(), value.to_owned()))
}

fn check_qualifiers(qualified: &[Given]) -> Result<()> {
    let edit = qualified[0].0;
    let is_blend = edit == Flag::Blend;
    let has_weight = is_blend || edit == Flag::Lora;
    let has_filter =
        has_weight || matches!(edit, Flag::Cast | Flag::Quantize | Flag::Take | Flag::Layers);
    let (own, shared) = split_at_method(qualified);
    for (options, has_seed) in [(shared, true), (own, false)] {
        let limits = [
            (Flag::Method, is_blend),
            (Flag::Density, is_blend),
            (Flag::Seed, has_seed),
            (Flag::Weight, has_weight),
            (Flag::Alpha, edit == Flag::Lora),
        ];
        let is_over =
            |&(flag, may): &(Flag, bool)| values_of(options, flag).len() > usize::from(may);
        if let Some((flag, _)) = limits.into_iter().find(is_over) {
            return Err(misplaced(flag));
        }
    }
    if !has_filter && qualified.iter().any(|(flag, _)| matches!(flag, Flag::Only | Flag::Except)) {
        return Err(misplaced(Flag::Only));
    }
    Ok(())
}

fn misplaced(qualifier: Flag) -> Error {
    if qualifier.is_of_merge() {
        return Error::usage(
            "--method, and then any --density and --seed, must come once after the --blends",
        )
        .with_hint("write --blend A --blend B --method dare-ties --density 0.5 --seed 1");
    }
    if qualifier == Flag::Alpha {
        return Error::usage("each --alpha must come after a --lora of its own")
            .with_hint("write --lora ADAPTER --alpha 16");
    }
    if qualifier == Flag::Weight {
        return Error::usage("each --weight must come after a --lora or --blend of its own")
            .with_hint("write --lora ADAPTER --weight 0.5");
    }
    Error::usage("--only and --except must come straight after a --cast, --quantize, --lora, --blend, --take or --layers")
        .with_hint("to keep or remove tensors, use --select or --drop")
}

fn values_of(options: &[Given], wanted: Flag) -> Vec<&str> {
    options.iter().filter(|(flag, _)| *flag == wanted).map(|(_, values)| &*values[0]).collect()
}

fn filter_of(options: &[Given], only: Flag, except: Flag) -> Result<NameFilter> {
    NameFilter::new(&values_of(options, only), &values_of(options, except))
}

fn operand_of(qualified: &[Given]) -> Result<Operand> {
    let number = |flag, what: &str| {
        let parse = |text: &&str| {
            text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or_else(|| {
                Error::usage(format!("the {what} {} is not a number", quoted(text)))
                    .with_hint("write it as 0.5, 16 or -1")
            })
        };
        values_of(qualified, flag).first().map(parse).transpose()
    };
    Ok(Operand {
        source: qualified[0].1[0].clone(),
        weight: number(Flag::Weight, "weight")?,
        alpha: number(Flag::Alpha, "alpha")?,
        density: number(Flag::Density, "density")?,
        filter: filter_of(qualified, Flag::Only, Flag::Except)?,
    })
}
