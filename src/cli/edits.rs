//! The options that edit a checkpoint, which apply in the order in which they are written.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::opening::OpeningOptions;
use super::output;
use crate::checkpoint::Checkpoint;
use crate::edit::{
    Blend, Cast, Dequantize, Edit, Edits, Glob, Limits, Lora, Other, Partner, Rename, Select,
    SetMetadata,
};
use crate::error::{Error, Result, quoted, shown};
use crate::fs::Tree;
use crate::source::Opening;
use crate::storage;

/// Each with the names of its values, and its help.
const OPTIONS: &[(&str, &[&str], &str)] = &[
    ("select", &["GLOB"], "Keep only the tensors that match; several in a row add up"),
    ("drop", &["GLOB"], "Remove the tensors that match"),
    ("rename", &["REGEX", "NEW"], r"Replace every match in each name; $1 or \1 is a group"),
    ("cast", &["DTYPE"], "Cast the floats to bf16, f16, f32 or f64"),
    ("dequantize", &["DTYPE"], "Replace quantized weights by plain ones in bf16, f16, f32 or f64"),
    ("lora", &["ADAPTER"], "Merge a LoRA adapter into the weights that it names"),
    ("blend", &["OTHER"], "Average with another checkpoint; several in a row make one blend"),
    ("weight", &["W"], "The strength of the --lora or --blend before it"),
    ("only", &["GLOB"], "Limit the --cast, --lora or --blend before it to the tensors that match"),
    (
        "except",
        &["GLOB"],
        "Keep the tensors that match out of the --cast, --lora or --blend before it",
    ),
    ("set-metadata", &["KEY=VALUE"], "Add or change a metadata value"),
    ("unset-metadata", &["KEY"], "Remove a metadata key"),
];

/// These say more about the option before them.
const QUALIFIERS: [&str; 3] = ["weight", "only", "except"];

/// Each option that was given, with its values. clap's derive would lose their order.
#[derive(Default)]
pub(super) struct EditOptions(Vec<Given>);

type Given = (&'static str, Vec<String>);

impl Args for EditOptions {
    fn augment_args(command: Command) -> Command {
        command.args(OPTIONS.iter().map(|&(name, values, help)| {
            let option = Arg::new(name).long(name).help(help).action(ArgAction::Append);
            let option = option.value_names(values).num_args(values.len());
            let option = option.allow_hyphen_values(name == "weight");
            option.help_heading("Edits, applied in the order written")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for EditOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for &(name, values, _) in OPTIONS {
            let places = matches.indices_of(name).into_iter().flatten().step_by(values.len());
            let occurrences = matches.get_occurrences::<String>(name).into_iter().flatten();
            given.extend(places.zip(occurrences.map(|values| (name, values.cloned().collect()))));
        }
        given.sort_by_key(|(place, _)| *place);
        Ok(Self(given.into_iter().map(|(_, option)| option).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl EditOptions {
    pub fn parse(&self, opening: &Opening) -> Result<Edits> {
        let mut edits = Edits::default();
        let qualified: Vec<_> = self.0.chunk_by(|_, (next, _)| QUALIFIERS.contains(next)).collect();
        let same_edit = |first: &&[Given], next: &&[Given]| {
            first[0].0 == next[0].0 && ["select", "blend"].contains(&next[0].0)
        };
        for options in qualified.chunk_by(same_edit) {
            edits.all.push(edit_of(options, opening, &mut edits.partners)?);
        }
        for (name, values) in &self.0 {
            edits.words.push(format!("--{name}"));
            match *name {
                // If that fails, so will opening it, with a better message.
                "lora" | "blend" => edits.words.extend(storage::public_name(values[0].as_ref())),
                _ => edits.words.extend(values.iter().cloned()),
            }
        }
        Ok(edits)
    }

    /// The tree of the edited source, with no mount.
    pub fn tree(&self, source: &Path, opening: &OpeningOptions) -> Result<Tree> {
        let edits = self.parse(&opening.parse())?;
        let source = Arc::new(opening.open(&[source])?.with_companions(&[])?);
        Ok(Tree::new(&source.edited(&edits, &output::warn)?, None))
    }
}

/// `options` are of one kind, and each comes with the qualifiers after it.
fn edit_of(
    options: &[&[Given]],
    opening: &Opening,
    partners: &mut Vec<Arc<Partner>>,
) -> Result<Box<dyn Edit>> {
    options.iter().try_for_each(|qualified| check_qualifiers(qualified))?;
    let (first, (name, values)) = (options[0], &options[0][0]);
    let mut partner = |given: &Given| partners.push_mut(partner_of(given, opening.clone())).clone();
    Ok(match *name {
        "cast" => Box::new(Cast::new(&values[0], limits_of(first)?)?),
        "select" | "drop" => {
            let all = options.concat();
            Box::new(Select(Limits { only: globs(&all, "select")?, except: globs(&all, "drop")? }))
        }
        "dequantize" => Box::new(Dequantize::new(&values[0])?),
        "lora" => {
            let (weight, limits) = (weight_of(first)?, limits_of(first)?);
            Box::new(Lora { adapter: partner(&first[0]), weight, limits })
        }
        "blend" => {
            let others = options.iter().map(|qualified| {
                let (weight, limits) = (weight_of(qualified)?, limits_of(qualified)?);
                Ok(Other { partner: partner(&qualified[0]), weight, limits })
            });
            Box::new(Blend::new(others.collect::<Result<_>>()?)?)
        }
        "rename" => Box::new(Rename::new(&values[0], &values[1])?),
        "set-metadata" => {
            let (key, value) = values[0].split_once('=').ok_or_else(|| {
                Error::usage(format!("{} has no equals sign", quoted(&values[0])))
                    .with_hint("write --set-metadata KEY=VALUE")
            })?;
            Box::new(SetMetadata(vec![(key.to_owned(), Some(value.to_owned()))]))
        }
        _ => Box::new(SetMetadata(vec![(values[0].clone(), None)])),
    })
}

fn check_qualifiers(qualified: &[Given]) -> Result<()> {
    let (edit, count) = (qualified[0].0, |name| values_of(qualified, name).count());
    if count("weight") > usize::from(["lora", "blend"].contains(&edit)) {
        return Err(Error::usage("each --weight must come after a --lora or --blend of its own")
            .with_hint("write --lora ADAPTER --weight 0.5"));
    }
    if count("only") + count("except") > 0 && !["cast", "lora", "blend"].contains(&edit) {
        let message = "--only and --except must come straight after a --cast, --lora or --blend";
        return Err(
            Error::usage(message).with_hint("to keep or remove tensors, use --select or --drop")
        );
    }
    Ok(())
}

fn values_of<'a>(options: &'a [Given], wanted: &'a str) -> impl Iterator<Item = &'a str> {
    options.iter().filter(move |(name, _)| *name == wanted).map(|(_, values)| &*values[0])
}

fn globs(options: &[Given], wanted: &str) -> Result<Vec<Glob>> {
    values_of(options, wanted).map(Glob::new).collect()
}

fn limits_of(options: &[Given]) -> Result<Limits> {
    Ok(Limits { only: globs(options, "only")?, except: globs(options, "except")? })
}

fn weight_of(options: &[Given]) -> Result<Option<f64>> {
    let parse = |text: &str| {
        text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or_else(|| {
            Error::usage(format!("the weight {} is not a number", quoted(text)))
                .with_hint("write it as 0.5 or -1")
        })
    };
    values_of(options, "weight").next().map(parse).transpose()
}

fn partner_of((option, values): &Given, opening: Opening) -> Arc<Partner> {
    let (source, is_adapter) = (PathBuf::from(&values[0]), *option == "lora");
    Partner::new(shown(&storage::without_secrets(&source)), move || {
        let opened = if is_adapter {
            Checkpoint::open_adapter(&source, &opening.remote)
        } else {
            Checkpoint::open_to_blend(&source, &opening)
        };
        opened.map(Arc::new)
    })
}
