//! One suite of reads, run over every storage, container, edit, format and sink.
//!
//! A new storage, container, edit or sink is added to its list, and a format gets a test here.
//! Expected values come from the safetensors crate and from `half`.

mod containers;
mod edits;
mod matrices;
mod model_edits;
mod pickles;
mod sinks;
mod storages;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use rangemap::RangeSet;

use self::containers::{CONTAINERS, NPZ};
use self::edits::{CASES, Case};
use self::matrices::{Files, Matrices, matrices};
use self::sinks::SINKS;
use self::storages::{STORAGES, Scratch};
use crate::checkpoint::Checkpoint;
use crate::edit::{Edit, Input};
use crate::error::Result;
use crate::format::dtype::Dtype;
use crate::output::format::{self, Format, safetensors::merged_weights, safetensors::serialize};
use crate::storage::memory::MemoryStore;
use crate::tensor::Tensor;
use crate::tensor::checked::{self, Slices};
use crate::tensor::content::{ContentRef, Extent};

fn open(scratch: &Scratch, files: Files) -> Arc<Checkpoint> {
    for (name, bytes) in files {
        (scratch.put)(Path::new(&name), &bytes);
    }
    // NumPy's files are not looked for in a folder, and have no metadata.
    if scratch.folder.join(NPZ).is_missing() {
        let mut opened = Checkpoint::open_at(&scratch.folder).unwrap();
        // As `--ranks` would, this says that no rank is missing.
        opened.origin.uncounted = None;
        return opened.into();
    }
    let bare = Checkpoint::open_at(&scratch.folder.join(NPZ)).unwrap().into();
    edits::apply(&bare, &Edit::SetMetadata(vec![("format".into(), Some("pt".into()))]), &[])
}

/// Runs `check` on each edit of each container in each storage.
fn for_each_checkpoint(check: impl Fn(&Arc<Checkpoint>, &Case, &Scratch)) {
    for storage in STORAGES {
        for container in CONTAINERS {
            for case in CASES {
                let scratch = storage();
                check(&(case.edit)(&open(&scratch, container(&matrices()))), case, &scratch);
            }
        }
    }
}

fn expected(case: &Case) -> Matrices {
    matrices().into_iter().map(|(name, matrix)| (name, (case.expected)(matrix))).collect()
}

fn read(tensor: &Tensor) -> Result<Vec<u8>> {
    tensor.content.read_vec(0, tensor.nbytes())
}

#[test]
fn names_shapes_and_metadata() {
    for_each_checkpoint(|checkpoint, case, _| {
        let shapes: BTreeMap<_, _> =
            checkpoint.tensors().map(|(name, t)| (name, t.shape().to_vec())).collect();
        let wanted =
            expected(case).into_iter().map(|(name, (r, c, _))| (name, vec![r as u64, c as u64]));
        assert_eq!(shapes, wanted.collect());
        assert!(checkpoint.metadata().eq([("format", "pt")]) && checkpoint.warnings.is_empty());
    });
}

#[test]
fn any_range_and_any_slice() {
    for_each_checkpoint(|checkpoint, case, _| {
        for (name, (rows, columns, values)) in expected(case) {
            let tensor = checkpoint.tensor(name).unwrap();
            let whole: Vec<u8> = values.iter().copied().flat_map(case.encode).collect();
            for start in [0, 1, 3, 4097].into_iter().filter(|&start| start <= whole.len()) {
                let mut part = vec![0; (whole.len() - start).min(9001)];
                tensor.read_at(start as u64, &mut part).unwrap();
                assert!(whole[start..].starts_with(&part));
            }
            assert!(tensor.read_at(whole.len() as u64, &mut [0]).is_err());
            let places = (0..rows)
                .rev()
                .flat_map(|row| (1..columns).step_by(3).map(move |column| row * columns + column));
            let wanted: Vec<u8> = places.flat_map(|place| (case.encode)(values[place])).collect();
            assert!(read(&tensor.slice("::-1,1::3").unwrap()).unwrap() == wanted);
        }
    });
}

/// It cannot hold all the matrices, so it is not among the other containers.
#[test]
fn a_lone_array_is_the_same_in_every_storage_and_sink() {
    let mut wide = matrices();
    wide.retain(|name, _| *name == "wide");
    let (name, bytes) = containers::npy(&wide).remove(0);
    for storage in STORAGES {
        let scratch = storage();
        (scratch.put)(Path::new(&name), &bytes);
        let checkpoint = Checkpoint::open_at(&scratch.folder.join(&name)).unwrap();
        for sink in SINKS {
            let stored = sink(&format::DEFAULT.file(&checkpoint).unwrap());
            let theirs = safetensors::SafeTensors::deserialize(&stored).unwrap();
            let (rows, columns, values) = &wide["wide"];
            let tensor = theirs.tensor("wide").unwrap();
            assert_eq!(tensor.shape(), [*rows, *columns]);
            assert!(tensor.data() == bytemuck::cast_slice::<_, u8>(values));
        }
    }
}

#[test]
fn written_out_it_is_a_safetensors_file() {
    for_each_checkpoint(|checkpoint, case, _| {
        let file = serialize::canonical(None, checkpoint.tensors()).unwrap();
        for file in [
            file,
            merged_weights(checkpoint).remove(0).1.unwrap(),
            format::DEFAULT.file(checkpoint).unwrap(),
        ] {
            let bytes = file.read_vec(0, file.len()).unwrap();
            let theirs = safetensors::SafeTensors::deserialize(&bytes).unwrap();
            for (name, (_, _, values)) in expected(case) {
                let wanted: Vec<u8> = values.into_iter().flat_map(case.encode).collect();
                assert!(theirs.tensor(name).unwrap().data() == wanted);
            }
        }
    });
}

#[test]
fn every_sink_stores_what_a_read_gives() {
    for_each_checkpoint(|checkpoint, _, _| {
        let file = format::DEFAULT.file(checkpoint).unwrap();
        let stored: Vec<_> = SINKS.iter().map(|sink| sink(&file)).collect();
        let read = file.read_vec(0, file.len()).unwrap();
        assert!(stored.iter().all(|bytes| *bytes == read));
    });
}

/// Checks that `file_of` gives the same bytes from every source, in any range and through every sink.
fn assert_same_however_read(
    matrices: &Matrices,
    label: &str,
    file_of: impl Fn(&Checkpoint) -> ContentRef,
) {
    let whole = file_of(&in_one_file(matrices));
    let wanted = whole.read_vec(0, whole.len()).unwrap();
    // Each storage and each container has a turn. The tests above try every pair.
    for (container, storage) in CONTAINERS.iter().zip(STORAGES.iter().cycle()) {
        let scratch = storage();
        let mut source = Arc::unwrap_or_clone(open(&scratch, container(matrices)));
        // These have a model's names, even in that format.
        source.history.is_gguf = Some(false);
        assert!(SINKS.iter().all(|sink| sink(&file_of(&source)) == wanted), "{label}");
        let file = file_of(&source);
        for start in (0..wanted.len()).step_by(wanted.len() / 7).rev() {
            let part = file.read_vec(start as u64, (wanted.len() - start).min(3001) as u64);
            assert!(wanted[start..].starts_with(&part.unwrap()), "{label}");
        }
    }
}

fn in_one_file(matrices: &Matrices) -> Arc<Checkpoint> {
    open(&storages::in_memory(Arc::default()), CONTAINERS[0](matrices))
}

#[test]
fn an_edit_of_a_model_gives_the_same_bytes_however_it_is_read() {
    for (model, line) in &model_edits::command_lines() {
        let others = [1, 2].map(|seed| Input::Checkpoint(in_one_file(&model.matrices(seed))));
        assert_same_however_read(&model.matrices(0), line, |source| {
            let edited = model.edited(source, line, &others);
            let mut tensors: Vec<_> = edited.tensors().collect();
            tensors.sort_by_key(|(name, _)| *name);
            serialize::canonical(None, tensors).unwrap()
        });
    }
}

#[test]
fn each_type_of_gguf_gives_the_same_bytes_however_it_is_read() {
    let names = "IQ4_NL IQ4_XS Q2_K Q3_K Q4_0 Q4_1 Q4_K Q5_0 Q5_1 Q5_K Q6_K Q8_0 MXFP4";
    let values: Vec<_> = (0..1024_u16).map(|number| f32::from(number).sin()).collect();
    let matrices = Matrices::from(["u", "v", "w"].map(|name| (name, (4, 256, values.clone()))));
    for dtype in names.split(' ').map(|name| Dtype::from_spelling(name).unwrap()) {
        assert_same_however_read(&matrices, dtype.name(), |source| {
            crate::gguf::encoded("w", &source.tensors["w"], dtype, None).unwrap().content
        });
    }
}

#[test]
fn written_out_as_gguf_it_opens_with_the_same_tensors() {
    for_each_checkpoint(|checkpoint, case, _| {
        let file = format::gguf::Gguf.file(checkpoint).unwrap();
        let files = vec![("model.gguf".into(), file.read_vec(0, file.len()).unwrap())];
        let written = open(&storages::in_memory(Arc::default()), files);
        for (name, (rows, columns, values)) in expected(case) {
            let tensor = written.tensor(name).unwrap();
            assert_eq!(tensor.shape(), [rows as u64, columns as u64]);
            assert!(read(tensor).unwrap().into_iter().eq(values.into_iter().flat_map(case.encode)));
        }
    });
}

#[test]
fn a_tensor_knows_its_input_and_fails_once_that_changes() {
    for_each_checkpoint(|checkpoint, _, scratch| {
        let tensor = checkpoint.tensor("wide").unwrap();
        let views = [tensor.clone(), tensor.slice("2:,::-2").unwrap(), tensor.transposed()];
        let inputs = tensor.content.inputs();
        for view in &views {
            assert_eq!(view.content.inputs().len(), inputs.len());
            for own in view.content.inputs() {
                let input = inputs.iter().find(|it| Arc::ptr_eq(&own.blob, &it.blob)).unwrap();
                assert!(own.offset >= input.offset);
                assert!(own.offset + own.length <= input.offset + input.length);
            }
            view.content.check_unchanged().unwrap();
        }
        let input = &inputs[0];
        // What has been fetched is still good. tests/remote/test_remote_faults.py covers the rest.
        if input.blob.is_fetched() {
            return;
        }
        let size = input.blob.version().size as usize;
        (scratch.put)(Path::new(&*input.blob.location().name()), &vec![0; size + 1]);
        assert!(
            views.iter().all(|view| read(view).is_err() && view.content.check_unchanged().is_err())
        );
    });
}

/// Read-ahead, permissions and the size of a step of work all rest on these two estimates.
#[test]
fn inputs_and_cost_agree_with_the_real_reads() {
    let pairs = CONTAINERS.iter().flat_map(|it| CASES.iter().map(move |case| (it, case)));
    for (number, (container, case)) in pairs.enumerate() {
        for (start, end) in [(0, 7), (3, 5)] {
            let store = Arc::new(MemoryStore::default());
            let scratch = storages::in_memory(store.clone());
            let checkpoint = (case.edit)(&open(&scratch, container(&matrices())));
            let Tensor { spec, content } = &checkpoint.tensors["wide"];
            // An edit may read whole rows for a part of one.
            let seventh = spec.shape[0] / 7 * (content.len() / spec.shape[0]);
            let [offset, length] = [start, end - start].map(|sevenths| seventh * sevenths);
            let mut inputs = BTreeMap::<_, RangeSet<u64>>::new();
            let mut request = 0;
            content.visit_inputs(offset, length, &mut |run: Extent| {
                let range = run.offset..run.offset + run.length;
                inputs.entry(run.blob.location().path.clone()).or_default().insert(range);
                request = run.blob.request_cost();
            });
            // Once enough of a file has been read, the rest would be read for its checksum.
            checked::verify([content], Slices::Verified, &mut |_, _| Ok(())).unwrap();
            store.take_reads();
            content.read_vec(offset, length).unwrap();
            let mut real = 0;
            for (path, range) in store.take_reads() {
                let gap = inputs[&path].gaps(&range).next();
                assert_eq!(gap, None, "{range:?} of {} in pair {number}", path.display());
                real += request + range.end - range.start;
            }
            let estimate = content.cost(offset, length);
            assert!(
                real <= 16 * estimate && estimate <= 16 * real,
                "{estimate} for {real} in pair {number}"
            );
        }
    }
}
