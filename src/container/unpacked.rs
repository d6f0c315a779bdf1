//! Opening what a mount shows: its tree, or a `tensors/` folder from anywhere.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Deserialize;

use crate::checkpoint::{Checkpoint, Origin};
use crate::error::{Context, Defect, Error, Result, shown};
use crate::format::dtype::{Dtype, Spec};
use crate::format::{DAEMON_FILE_NAME, json, metadata, names, sidecar};
use crate::storage::{self, Identity, LazyFile, folder_of, name_of};
use crate::tensor::{Tensor, content};

#[derive(Deserialize)]
struct Index {
    files: HashMap<PathBuf, Identity>,
    tensors: IndexMap<String, Listed>,
}

#[derive(Deserialize)]
struct Listed {
    path: PathBuf,
    dtype: Dtype,
    shape: Vec<u64>,
    nbytes: u64,
    file: Option<PathBuf>,
    offset: Option<u64>,
}

/// Whether `folder` is a mount, or one of its `as/` trees. A copy of one is not: it lacks the
/// unlisted card, and its files may have been edited since its index was written.
pub(crate) fn is_mounted_tree(folder: &Path) -> bool {
    folder.join("index.json").is_file()
        && ["", "../.."].iter().any(|up| folder.join(up).join(DAEMON_FILE_NAME).exists())
}

/// `None` if `folder` is neither kind.
pub(crate) fn open(folder: &Path) -> Option<Result<Checkpoint>> {
    let has_metadata = |folder: &Path| folder.join(metadata::FILE_NAME).exists();
    let tensors =
        [folder.to_owned(), folder.join("tensors")].into_iter().find(|f| has_metadata(f))?;
    let open = || {
        let tensors = tensors.canonicalize().context("find", &tensors)?;
        let metadata = parse_file(&tensors.join(metadata::FILE_NAME), metadata::from_file)?;
        let mut checkpoint = Checkpoint {
            metadata: Some(metadata).filter(|metadata| !metadata.is_empty()),
            origin: Origin { is_unpacked: true, ..Origin::default() },
            ..Checkpoint::empty()
        };
        if tensors.ends_with("tensors") && is_mounted_tree(folder_of(&tensors)) {
            add_indexed(&mut checkpoint, folder_of(&tensors))?;
        } else {
            add_listed(&mut checkpoint, &tensors)?;
        }
        Ok(checkpoint)
    };
    Some(open())
}

fn parse_file<T>(path: &Path, parse: fn(&[u8]) -> Result<T, Defect>) -> Result<T> {
    LazyFile::content(path)?.read_json(parse).map_err(|error| error.about(shown(path)))
}

/// Reads straight from each source that is still the file that was mounted, and otherwise
/// through the mount.
fn add_indexed(checkpoint: &mut Checkpoint, tree: &Path) -> Result<()> {
    let path = tree.join("index.json");
    let sibling = Identity::from(&path.metadata().context("inspect", &path)?);
    let text = std::fs::read_to_string(&path).context("read", &path)?;
    let index: Index = json::parse(&text).map_err(|error| error.about(shown(&path)))?;
    let mut opener = storage::Opener::default();
    let reachable = index.files.iter().filter_map(|(path, identity)| {
        Some((path, opener.open(path).ok().filter(|file| file.identity() == *identity)?.content()))
    });
    let reachable: HashMap<_, _> = reachable.collect();
    for (name, listed) in index.tensors {
        let spec = Spec::new(listed.dtype, listed.shape);
        spec.check_length(listed.nbytes).map_err(|error| error.about(shown(&listed.path)))?;
        let content = match listed.file.and_then(|file| reachable.get(&file)).zip(listed.offset) {
            Some((whole, offset)) if offset.saturating_add(listed.nbytes) <= whole.len() => {
                content::range(whole, offset, listed.nbytes)
            }
            _ => LazyFile::in_mount(tree.join(listed.path), listed.nbytes, sibling),
        };
        checkpoint.tensors.insert(name, Tensor { spec, content });
    }
    Ok(())
}

fn add_listed(checkpoint: &mut Checkpoint, folder: &Path) -> Result<()> {
    for path in storage::list(folder)? {
        let file_name = name_of(&path);
        if !(names::is_hidden(&file_name) || file_name.strip_suffix(".json").is_some()) {
            let (tensor, name) = raw_file(&path)?;
            let name = names::decode(&file_name, [name.as_deref()])
                .map_err(|error| error.about(shown(&path)))?;
            checkpoint.tensors.insert(name, tensor);
        }
    }
    Ok(())
}

/// The tensor in a raw file with a sidecar, and the name that the sidecar gives it.
pub(crate) fn raw_file(path: &Path) -> Result<(Tensor, Option<String>)> {
    let content = LazyFile::content(path)?;
    let sidecar_path = path.with_added_extension("json");
    let sidecar =
        sidecar_path.exists().then(|| parse_file(&sidecar_path, sidecar::parse)).transpose()?;
    let Some(sidecar::Sidecar { dtype, shape: Some(shape), name }) = sidecar else {
        return Err(Error::invalid(format!(
            "{} has no sidecar with its dtype and shape",
            shown(path)
        ))
        .with_hint(
            "give a raw tensor or slice; `safetfs pack` makes a checkpoint of other files",
        ));
    };
    let spec = Spec::new(dtype, shape);
    spec.check_length(content.len()).map_err(|error| error.about(shown(path)))?;
    Ok((Tensor { spec, content }, name))
}
