//! NumPy's files: one array in an `.npy`, or several in an `.npz`.

use super::collection::{Collection, name_after};
use super::zip::Archive;
use super::{Container, Probe};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, Unusable};
use crate::format::cursor::FINISH_THE_COPY;
use crate::format::npy::{self, Header};
use crate::storage::map_overlapping;
use crate::tensor::checked::{Slices, verify};
use crate::tensor::content::{self, ContentRef};
use crate::tensor::{Tensor, array};
use crate::text::{NameList, quoted};

pub(super) struct Npy;

impl Container for Npy {
    fn open_file(&self, Probe { file, start, label }: &Probe<'_>) -> Option<Result<Checkpoint>> {
        start.starts_with(npy::MAGIC).then(|| {
            let tensor = read(&content::stored(file)).map_err(|unusable| unusable.about(label))?;
            let mut found = Collection::new(file.version().size);
            found.add(&name_after(file), Ok(tensor)).map_err(|defect| defect.about(label))?;
            Ok(found.into_file(file, label))
        })
    }
}

/// The array in an `.npy` file, little-endian and row-major.
pub(crate) fn read(file: &ContentRef) -> Result<Tensor, Unusable> {
    array_after(npy::parse(&start_of(file)?)?, file)
}

/// Reads enough of the file's start to hold its header.
fn start_of(file: &ContentRef) -> Result<Vec<u8>> {
    let start = file.read_start(npy::USUAL_HEADER)?;
    if npy::parse(&start).is_ok() { Ok(start) } else { file.read_start(npy::MAX_HEADER) }
}

fn array_after(header: Header, file: &ContentRef) -> Result<Tensor, Unusable> {
    let spec = header.spec;
    let length = file.len() - header.length;
    let is_short = spec.nbytes().is_some_and(|needed| length < needed);
    let cure = "write it again with `numpy.save`";
    let cure =
        if is_short { format!("{cure}; or else {FINISH_THE_COPY}") } else { cure.to_owned() };
    spec.check_length(length).map_err(|error| error.with_hint(cure))?;
    Ok(array::dense(file, spec, header.length, header.is_fortran_order, header.is_big_endian))
}

/// Whether an archive is an `.npz`. An empty one counts: `numpy.savez` writes it for no arrays.
pub(super) fn is_npz(archive: &Archive) -> bool {
    archive.names().next().is_none() || archive.names().any(|name| array_name(name).is_some())
}

fn array_name(entry: &str) -> Option<&str> {
    entry.strip_suffix(".npy")
}

/// Collects the arrays of an `.npz`. It reads every array's header, since only that has the dtype
/// and shape.
pub(super) fn read_npz(archive: &Archive, whole: &ContentRef, label: &str) -> Result<Collection> {
    let names: Vec<_> = archive.names().filter_map(|it| Some((it, array_name(it)?))).collect();
    let open = |&(entry, _): &(&str, &str)| {
        let file = archive.entry(entry).map_err(|unusable| unusable.about(label))?;
        let file = file.unwrap_or_else(|| content::bytes([]));
        let about =
            |unusable: Unusable| unusable.about(format_args!("{} in {label}", quoted(entry)));
        let start = start_of(&file)?;
        if let Some(kind) = npy::unusable_kind(&start) {
            // One flipped bit can make a dtype look unsupported, so verify the checksum. Over a
            // network that costs too much.
            if !file.is_fetched() {
                verify([&file], Slices::Verified, &mut |_, _| Ok(()))?;
            }
            return Ok(Err(kind));
        }
        let header = npy::parse(&start).map_err(|defect| about(defect.into()))?;
        array_after(header, &file).map(Ok).map_err(about)
    };
    let mut found = Collection::new(whole.len());
    let others: NameList = archive.names().filter(|name| array_name(name).is_none()).collect();
    let warning = format!("has files that are left out, since they are not .npy: {others}");
    found.warnings.extend((!others.is_empty()).then_some(warning));
    for (array, (_, name)) in
        map_overlapping(&names, whole.is_fetched(), open)?.into_iter().zip(names)
    {
        found.add(name, array).map_err(|defect| defect.about(label))?;
    }
    archive.check_other_entries()?;
    Ok(found)
}
