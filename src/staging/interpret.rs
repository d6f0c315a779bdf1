//! Interpreting a directory of files as a checkpoint. Anything ambiguous is reported as a problem.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::checkpoint::{Companions, Overflows};
use crate::container::raw_folder::FileRole;
use crate::container::{npy, safetensors};
use crate::error::{Defect, Error, Result, Unusable};
use crate::format::dtype::Spec;
use crate::format::metadata::{self, Metadata};
use crate::format::shard_index::INDEX_EXTENSION;
use crate::format::sidecar::{self, Sidecar};
use crate::format::{layout, names};
use crate::output::spool::record::{Doubt, FileHistory};
use crate::tensor::Tensor;
use crate::tensor::content::ContentRef;
use crate::tensor::overflow::Overflow;
use crate::text::{counted, printable, quoted};

/// A file of the directory.
pub(super) struct InputFile {
    pub name: Arc<str>,
    pub content: ContentRef,
    pub history: FileHistory,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Problem {
    pub file: String,
    #[serde(rename = "problem")]
    pub cause: String,
    pub cure: String,
}

/// A tensor of the result.
pub(super) struct InterpretedTensor {
    pub tensor: Tensor,
    /// The file that gives it.
    pub file: Arc<str>,
    pub is_import: bool,
    /// The source tensor that it is, or stands in for.
    pub was: Option<Arc<str>>,
}

#[derive(Default)]
pub(super) struct Interpretation {
    pub tensors: BTreeMap<String, InterpretedTensor>,
    pub metadata: Metadata,
    /// The edited companions, or `None` if the source's are unchanged.
    pub companions: Option<Arc<Companions>>,
    /// The tensors that are cast to the dtypes of their sidecars.
    pub overflows: Overflows,
    pub ignored: Vec<String>,
    pub warnings: Vec<String>,
    pub problems: Vec<Problem>,
    /// The source tensors whose files have a problem.
    pub troubled: HashSet<Arc<str>>,
}

/// The files that share the escaped name of a tensor.
#[derive(Default)]
struct Group<'a> {
    raw: Option<&'a InputFile>,
    sidecar: Option<&'a InputFile>,
    npy: Option<&'a InputFile>,
}

fn doubtful(problem: impl Into<String>, cure: impl Into<String>) -> Unusable {
    Defect::new(problem).with_hint(cure).into()
}

impl InputFile {
    fn is_written(&self) -> bool {
        self.history.written > 0
    }
}

impl Interpretation {
    pub fn of(items: &[InputFile]) -> Self {
        let mut plan = Self::default();
        let mut groups = BTreeMap::<&str, Group<'_>>::new();
        let mut metadata = None;
        let mut imports = Vec::new();
        for item in items {
            let name = &*item.name;
            let role = FileRole::of(name);
            plan.check_doubt(item, matches!(role, FileRole::Ignored));
            match role {
                FileRole::Ignored => plan.ignored.push(name.to_owned()),
                FileRole::Metadata => metadata = Some(item),
                FileRole::Safetensors => imports.push(item),
                FileRole::Sidecar { stem } => groups.entry(stem).or_default().sidecar = Some(item),
                FileRole::Npy { stem } => groups.entry(stem).or_default().npy = Some(item),
                FileRole::Raw => groups.entry(name).or_default().raw = Some(item),
            }
        }
        imports.sort_by_key(|item| &item.name);
        let imported = plan.add_imports(&imports);
        for (stem, group) in &groups {
            if let Err((item, error)) = plan.add_group(stem, group) {
                plan.note(&item.name, error);
                let was = group.raw.and_then(|raw| raw.history.was.as_ref());
                plan.troubled.extend(was.map(|(name, _)| name.clone()));
            }
        }
        plan.add_metadata(metadata, imported);
        plan
    }

    pub fn note(&mut self, file: &str, error: impl Into<Unusable>) {
        let error = error.into();
        let cure = error.hint().unwrap_or("correct the file, or remove it").to_owned();
        self.problems.push(Problem { file: file.to_owned(), cause: error.to_string(), cure });
    }

    pub fn check_doubt(&mut self, item: &InputFile, is_ignored: bool) {
        const AGAIN: &str = "replace it or remove it; once you know that it is whole, `touch` it";
        let (problem, cure) = match item.history.doubt {
            Some(Doubt::Open) => ("is open for writing", "let its writer finish and close it"),
            Some(_) if is_ignored => return,
            Some(Doubt::Interrupted) => ("was open for writing when the daemon stopped", AGAIN),
            Some(Doubt::WriteFailed) => ("had a write that failed", AGAIN),
            Some(Doubt::PowerLoss) => {
                ("had not reached the disk when the machine stopped or the disk dropped out", AGAIN)
            }
            None => return,
        };
        self.note(&item.name, doubtful(problem, cure));
    }

    /// Adds a tensor, unless another file has given it already.
    fn add(&mut self, name: String, planned: InterpretedTensor) -> Result<(), Unusable> {
        layout::check_storable(&name, &planned.tensor.spec)?;
        if let Some(earlier) = self.tensors.get(&name) {
            return Err(twice(&name, &earlier.file));
        }
        self.tensors.insert(name, planned);
        Ok(())
    }

    /// Adds the tensors of `.safetensors` files, and returns their metadata.
    fn add_imports<'a>(&mut self, imports: &[&'a InputFile]) -> Vec<(&'a InputFile, Metadata)> {
        let mut metadata = Vec::new();
        for &item in imports {
            let checkpoint = match safetensors::read(&item.content, "it") {
                Ok(checkpoint) => checkpoint,
                Err(error) => {
                    self.note(&item.name, error);
                    continue;
                }
            };
            let warnings = checkpoint.warnings.iter();
            self.warnings.extend(warnings.map(|each| format!("{}: {each}", printable(&item.name))));
            metadata
                .extend(checkpoint.metadata.map(|metadata| (item, Arc::unwrap_or_clone(metadata))));
            for (name, tensor) in checkpoint.tensors {
                let planned = InterpretedTensor {
                    tensor,
                    file: item.name.clone(),
                    is_import: true,
                    was: None,
                };
                if let Err(error) = self.add(name, planned) {
                    self.note(&item.name, error);
                }
            }
        }
        metadata
    }

    fn add_metadata(&mut self, file: Option<&InputFile>, imported: Vec<(&InputFile, Metadata)>) {
        if let Some(item) = file {
            match item.content.read_json(metadata::from_file) {
                Ok(metadata) => self.metadata = metadata,
                Err(error) => self.note(&item.name, error),
            }
        }
        if file.is_some_and(InputFile::is_written) {
            return;
        }
        let mut givers = BTreeMap::new();
        for (item, metadata) in imported {
            for (key, value) in metadata {
                let earlier = self.metadata.insert(key.clone(), value.clone());
                if let Some(giver) = givers.insert(key.clone(), &item.name)
                    && earlier != Some(value)
                {
                    let problem = format!(
                        "disagrees with {} on the metadata {}",
                        quoted(giver),
                        quoted(&key)
                    );
                    let cure =
                        format!("write the metadata that you want to {}", metadata::FILE_NAME);
                    self.note(&item.name, doubtful(problem, cure));
                }
            }
        }
    }

    fn add_group<'a>(
        &mut self,
        stem: &str,
        group: &Group<'a>,
    ) -> Result<(), (&'a InputFile, Unusable)> {
        let Some(main) = group.npy.or(group.raw) else {
            return match group.sidecar {
                Some(item) if item.is_written() && !item.name.ends_with(INDEX_EXTENSION) => {
                    let cure = format!("add its data as {}, or remove it", quoted(stem));
                    Err((item, doubtful("is a sidecar with no tensor", cure)))
                }
                sidecar => {
                    self.ignored.extend(sidecar.map(|item| item.name.to_string()));
                    Ok(())
                }
            };
        };
        let parse = |item: &'a InputFile| {
            item.content.read_json(sidecar::parse).map_err(|error| (item, error))
        };
        let sidecar = group.sidecar.map(parse).transpose()?;
        let was = group.raw.and_then(|raw| raw.history.was.as_ref()).map(|(name, _)| name.clone());
        let known = [sidecar.as_ref().and_then(|sidecar| sidecar.name.as_deref()), was.as_deref()];
        let name = names::decode(stem, known).map_err(|defect| (main, defect.into()))?;

        let edited = group.raw.filter(|item| item.is_written());
        if let Some(import) = self.tensors.get_mut(&name) {
            import.was = was;
            let rival = group.npy.or(edited).or(group.sidecar.filter(|item| item.is_written()));
            return rival.map_or(Ok(()), |rival| Err((rival, twice(&name, &import.file))));
        }
        let sidecar = group.sidecar.zip(sidecar.as_ref());
        let tensor = match (group.npy, edited) {
            (Some(_), Some(raw)) => Err(twice(&name, &raw.name)),
            (Some(npy), None) => from_npy(npy, group.raw, sidecar, self.overflows.watch(&name)),
            (None, _) => from_raw(main, sidecar),
        };
        let file = main.name.clone();
        let is_import = group.npy.is_some();
        let added = tensor
            .and_then(|tensor| self.add(name, InterpretedTensor { tensor, file, is_import, was }));
        added.map_err(|error| (main, error))
    }
}

fn twice(name: &str, other_file: &str) -> Unusable {
    let problem = format!("writes the tensor {}, and so does {}", quoted(name), quoted(other_file));
    doubtful(problem, "remove or rename one of them")
}

type Beside<'a> = Option<(&'a InputFile, &'a Sidecar)>;

fn from_raw(raw: &InputFile, sidecar: Beside<'_>) -> Result<Tensor, Unusable> {
    let was = raw.history.was.as_ref().map(|(_, spec)| spec);
    let sidecar_name = || quoted(&format!("{}.json", raw.name));
    let spec = match sidecar {
        Some((item, Sidecar { dtype, shape: Some(shape), .. })) => {
            let spec = Spec::new(*dtype, &**shape);
            if let Some(was) = was.filter(|&was| *was != spec)
                && !item.history.vouches_for(&raw.history)
            {
                return Err(doubtful(
                    format!("was {was}, but a move put it beside a sidecar that says {spec}"),
                    format!(
                        "remove {} to keep what it was, or write that file again",
                        sidecar_name()
                    ),
                ));
            }
            spec
        }
        Some(_) => {
            return Err(doubtful("has no shape", format!("add \"shape\" to {}", sidecar_name())));
        }
        None => was.cloned().ok_or_else(|| {
            let example = r#"{"dtype": "F32", "shape": [2, 3]}"#;
            doubtful(
                "has no dtype",
                format!("write {} like {example}, or remove the file", sidecar_name()),
            )
        })?,
    };
    spec.check_length(raw.content.len()).map_err(|error| {
        error.with_hint(format!("write the right bytes, or correct {}", sidecar_name()))
    })?;
    Ok(Tensor { spec, content: raw.content.clone() })
}

fn from_npy(
    item: &InputFile,
    replaced: Option<&InputFile>,
    sidecar: Beside<'_>,
    overflow: Arc<Overflow>,
) -> Result<Tensor, Unusable> {
    let tensor = npy::read(&item.content)?;
    let has = tensor.dtype();
    let stem = item.name.strip_suffix(".npy").unwrap_or_default();
    let sidecar_name = quoted(&format!("{stem}.json"));
    let Some((_, Sidecar { dtype, shape, .. })) = sidecar.filter(|(item, _)| item.is_written())
    else {
        let was = replaced.and_then(|raw| raw.history.was.as_ref()).map(|(_, spec)| spec.dtype);
        return match was.filter(|&was| was != has) {
            None => Ok(tensor),
            Some(was) => Err(doubtful(
                format!("is {has}, and would replace a tensor that is {was}"),
                format!(
                    "write the dtype that you want to {sidecar_name}, as {{\"dtype\": \"{was}\"}}"
                ),
            )),
        };
    };
    if let Some(shape) = shape.as_deref().filter(|&shape| shape != tensor.shape()) {
        let problem = format!("has the shape {:?}, but its sidecar says {shape:?}", tensor.shape());
        return Err(doubtful(problem, format!("correct {sidecar_name}, or leave its shape out")));
    }
    if has != *dtype && !(has.is_castable() && dtype.is_castable()) {
        return Err(doubtful(
            format!("is {has}, which cannot be cast to the {dtype} of its sidecar"),
            "only F64, F32, F16 and BF16 are cast: convert the array before saving it",
        ));
    }
    Ok(tensor.cast(*dtype, Some(overflow)))
}

/// Formats a problem and its hint as two lines, each prefixed with `indent`.
pub(super) fn describe(Problem { file, cause, cure }: &Problem, indent: &str) -> String {
    format!("{indent}{}: {cause}\n{indent}  hint: {cure}", printable(file))
}

/// All the problems as one error; `Ok` if there are none.
pub(crate) fn refuse(problems: &[Problem]) -> Result<()> {
    if problems.is_empty() {
        return Ok(());
    }
    let lines = problems.iter().map(|problem| format!("\n{}", describe(problem, "  ")));
    let count = counted(problems.len(), "problem");
    Err(Error::invalid(format!(
        "nothing was written, because of {count}:{}",
        lines.collect::<String>()
    )))
}
