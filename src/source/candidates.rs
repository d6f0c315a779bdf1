//! Choosing among the weights that lie side by side in one folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::sync::Arc;

use super::commit_marker::HIDDEN_PREFIX;
use super::settings;
use super::shard_set::ShardSet;
use super::shards::{Listing, open_file};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::family::Family;
use crate::format::shard_index::{EXTENSION, INDEX_EXTENSION, extension_of};
use crate::format::shard_name::ShardName;
use crate::format::weights_name::{ADAPTER_STEM, MODEL_STEMS, WeightsName};
use crate::storage::Location;
use crate::text::{NameList, quoted};

/// The weights in a folder that could be its checkpoint.
pub(super) struct Candidates {
    folder: Location,
    family: Family,
    all: Vec<Candidate>,
    subfolders: Vec<Location>,
}

struct Candidate {
    name: WeightsName,
    form: Form,
}

enum Form {
    Index(Location),
    File(Location),
    Shards(ShardSet),
}

impl Candidates {
    pub fn of(folder: &Location, family: Family) -> Result<Self> {
        let mut all = Vec::new();
        let mut subfolders = Vec::new();
        let mut sets = BTreeMap::<_, BTreeMap<u32, Location>>::new();
        let mut paths = folder.list()?;
        // `pytorch_model*` and `model*` translate to the same name, so keep the one that loaders
        // use.
        if family == Family::Torch && paths.iter().any(|it| it.name().starts_with("pytorch_model"))
        {
            paths.retain(|path| !path.name().starts_with("model") || path.is_folder());
        }
        for path in paths {
            let own = path.name().into_owned();
            let name = family.translate(&own).unwrap_or_default();
            if is_passed_over(&own) {
                continue;
            }
            if path.is_folder() {
                subfolders.extend((!own.starts_with('.')).then_some(path));
            } else if let Some(name) = WeightsName::of_index(&name) {
                all.push(Candidate { name, form: Form::Index(path) });
            } else if let Some(shard) = ShardName::parse(&name) {
                let key = (WeightsName::of_shard(&shard), shard.total, shard.sibling(0));
                sets.entry(key).or_default().insert(shard.number, path);
            } else if extension_of(&name).is_some() {
                all.push(Candidate { name: WeightsName::of_file(&name), form: Form::File(path) });
            }
        }
        all.extend(sets.into_iter().filter_map(|((name, total, _), listed)| {
            Some(Candidate { name, form: Form::Shards(ShardSet::new(listed, total)?) })
        }));
        Ok(Self { folder: folder.clone(), family, all, subfolders })
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Whether any candidate has a name that loaders look for.
    pub fn has_usual_name(&self) -> bool {
        self.all.iter().any(|each| each.is_base() || each.name.stem == ADAPTER_STEM)
    }

    pub fn has_variant(&self, variant: &str) -> bool {
        self.all.iter().any(|each| each.is_variant(variant))
    }

    /// Opens the best candidate. `None` if there is none, or the choice is ambiguous.
    pub fn open(&self, variant: Option<&str>) -> Result<Option<Checkpoint>> {
        if let Some(checkpoint) = self.open_configured(variant)? {
            return Ok(Some(checkpoint));
        }
        let mut left: Vec<_> = self.all.iter().collect();
        left.retain(|each| variant.is_none_or(|variant| each.is_variant(variant)));
        let mut stale = Vec::new();
        let mut checkpoint = loop {
            let Some(chosen) = choose(left.clone()) else {
                // With nothing else to open, the missing shards are the error.
                return stale.pop().map(|(_, index)| Listing::open(index)).transpose();
            };
            break match &chosen.form {
                // Two files with the same stem are ambiguous, such as `model.pt` and `model.ckpt`.
                Form::File(_)
                    if left.iter().filter(|it| it.is_file_named(&chosen.name)).count() > 1 =>
                {
                    return Ok(None);
                }
                Form::File(at) => open_file(at)?,
                Form::Shards(set) => set.open(&self.folder)?,
                Form::Index(at) => {
                    let index = Listing::read(at.open()?, at)?;
                    if index.is_stale() {
                        stale.push((at, index));
                        left.retain(|&each| !std::ptr::eq(each, chosen));
                        continue;
                    }
                    match rival(&left, chosen).filter(|file| !index.has_shard(file)) {
                        Some(file) => {
                            let mut checkpoint = open_file(file)?;
                            let warning =
                                format!("{at} is ignored, since transformers takes {file}");
                            checkpoint.warnings.push(warning);
                            checkpoint
                        }
                        None => index.open()?,
                    }
                }
            };
        };
        let ignored = |(at, _)| format!("{at} is ignored, since none of its shards exists");
        checkpoint.warnings.extend(stale.into_iter().map(ignored));
        Ok(Some(checkpoint))
    }

    /// Opens the file that `transformers_weights` in the config names, as transformers does.
    fn open_configured(&self, variant: Option<&str>) -> Result<Option<Checkpoint>> {
        #[derive(serde::Deserialize)]
        struct Config {
            transformers_weights: String,
        }

        // With no choice to make, skip the config, which saves requests to a remote folder.
        let is_settled = matches!(&self.all[..], [] | [Candidate { form: Form::File(_), .. }]);
        if is_settled || self.family != Family::Safetensors {
            return Ok(None);
        }
        let config = settings::read::<Config>(&self.folder.join("config.json"));
        let (None, Ok(Some(config))) = (variant, config) else { return Ok(None) };
        let mut paths = self.all.iter().filter_map(Candidate::path);
        let Some(at) = paths.find(|at| at.name() == config.transformers_weights) else {
            return Ok(None);
        };
        let mut checkpoint = open_file(at)?;
        let components = &mut Arc::make_mut(&mut checkpoint.origin.layout).components;
        for index in components.iter_mut().filter_map(|component| component.index.as_mut()) {
            index.is_required = true;
        }
        Ok(Some(checkpoint))
    }

    /// The error that explains why [`Candidates::open`] returned `None`.
    pub fn refusal(&self, variant: Option<&str>) -> Error {
        let folder = &self.folder;
        let mut lines = String::new();
        self.describe(3, &mut lines);
        if lines.is_empty() {
            return Error::invalid(format!(
                "{folder} has no .safetensors file, and no PyTorch or GGUF one"
            ))
            .with_hint("give the file itself, if it has another name or is one of NumPy's");
        }
        if let Some(variant) = variant.filter(|variant| !self.has_variant(variant)) {
            let variant = quoted(variant);
            return Error::not_found(format!("{folder} has no variant {variant}; it has:{lines}"))
                .with_hint("choose one of their variants, or none for the plain weights");
        }
        let error = Error::invalid(format!("{folder} is ambiguous; its checkpoints are:{lines}"))
            .with_hint(
                "give the file, index or subfolder that you mean, or all the shards of one set",
            );
        let variants = variants_of(self.all.iter());
        if variant.is_some() || variants.is_empty() {
            return error;
        }
        let variants = NameList::from_iter(variants);
        error.and_hint(&format!("or choose with --variant (`variant=` in Python): {variants}"))
    }

    pub fn has_any_below(&self) -> bool {
        let mut lines = String::new();
        self.describe(3, &mut lines);
        !lines.is_empty()
    }

    /// Appends a line for each candidate, including those in subfolders down to `depth`.
    fn describe(&self, depth: u32, lines: &mut String) {
        for each in &self.all {
            let _ = match &each.form {
                Form::Index(path) | Form::File(path) => write!(lines, "\n  {path}"),
                Form::Shards(set) => write!(lines, "\n  {}", set.describe()),
            };
        }
        for found in
            self.subfolders.iter().filter(|_| depth > 0).flat_map(|it| Self::of(it, self.family))
        {
            found.describe(depth - 1, lines);
        }
    }
}

impl Candidate {
    fn path(&self) -> Option<&Location> {
        match &self.form {
            Form::Index(path) | Form::File(path) => Some(path),
            Form::Shards(_) => None,
        }
    }

    fn is_file_named(&self, name: &WeightsName) -> bool {
        matches!(self.form, Form::File(_)) && self.name == *name
    }

    /// Whether this looks like a base model, as opposed to an adapter or some other file.
    fn is_base(&self) -> bool {
        MODEL_STEMS.contains(&&*self.name.stem)
            || (matches!(self.form, Form::Index(_)) && self.name.stem != ADAPTER_STEM)
    }

    /// Whether this is the variant `wanted`. A requested variant is recognised after any stem.
    fn is_variant(&self, wanted: &str) -> bool {
        match &self.name.variant {
            Some(variant) => variant == wanted,
            None => self.name.stem.strip_suffix(wanted).is_some_and(|rest| rest.ends_with('.')),
        }
    }
}

/// Whether a file is never a folder's checkpoint: the resource fork that macOS leaves beside each
/// file on a foreign disk, or a shard of an unfinished commit.
pub(super) fn is_passed_over(name: &str) -> bool {
    name.starts_with("._") || name.starts_with(HIDDEN_PREFIX)
}

fn variants_of<'a>(all: impl Iterator<Item = &'a Candidate>) -> BTreeSet<&'a str> {
    all.filter_map(|each| each.name.variant.as_deref()).collect()
}

/// Keeps those that pass, unless none does.
fn prefer(left: &mut Vec<&Candidate>, passes: impl Fn(&Candidate) -> bool) {
    if left.iter().any(|each| passes(each)) {
        left.retain(|each| passes(each));
    }
}

fn choose(mut left: Vec<&Candidate>) -> Option<&Candidate> {
    prefer(&mut left, |each| each.name.extension == EXTENSION);
    if left.iter().all(|each| each.path().is_none()) {
        prefer(&mut left, |each| matches!(&each.form, Form::Shards(set) if set.is_complete()));
    }
    let has_base = left.iter().any(|each| each.is_base());
    prefer(&mut left, |each| (each.name.stem == ADAPTER_STEM) != has_base);
    let plain: Vec<_> = left.iter().copied().filter(|each| each.name.variant.is_none()).collect();
    if let Some(chosen) = by_convention(&plain) {
        return Some(chosen);
    }
    let stems: BTreeSet<_> = plain.iter().map(|each| &each.name.stem).collect();
    left.retain(|each| each.name.variant.is_none() || !stems.contains(&each.name.stem));
    if variants_of(left.iter().copied()).len() > 1 {
        // Among several variants, only an index whose name ends in `INDEX_EXTENSION` can be chosen.
        left.retain(|each| each.path().is_some_and(|at| at.name().ends_with(INDEX_EXTENSION)));
    } else if let Some(chosen) = by_convention(&left) {
        return Some(chosen);
    }
    left.pop().filter(|_| left.is_empty())
}

/// Picks by naming convention: an index, or else a file with a name that loaders look for.
fn by_convention<'a>(all: &[&'a Candidate]) -> Option<&'a Candidate> {
    let (indexes, files): (Vec<_>, Vec<_>) = all
        .iter()
        .filter(|each| each.path().is_some())
        .partition(|each| matches!(each.form, Form::Index(_)));
    let named = |among: &[&'a Candidate]| {
        // Of two spellings of an index's name, loaders try the newer one first.
        let is_old =
            |each: &&Candidate| each.path().is_some_and(|at| at.name() != each.name.index());
        MODEL_STEMS.iter().find_map(|&stem| {
            among.iter().copied().filter(|each| each.name.stem == stem).min_by_key(is_old)
        })
    };
    match indexes[..] {
        [only] => Some(only),
        _ => named(&indexes).or_else(|| named(&files)),
    }
}

/// The `model.safetensors` beside an index, which transformers looks for first.
fn rival<'a>(all: &[&'a Candidate], index: &Candidate) -> Option<&'a Location> {
    let name = WeightsName { variant: index.name.variant.clone(), ..WeightsName::plain("model") };
    all.iter().filter(|each| each.is_file_named(&name)).find_map(|each| each.path())
}
