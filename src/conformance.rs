//! One suite of reads, run over every storage, every container and every edit.
//!
//! A new one of any kind is added to its list here. Expected values come from the safetensors crate
//! and from `half`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::TensorView;
use tempfile::TempDir;

use crate::checkpoint::{Checkpoint, Companion};
use crate::edit::{
    Blend, Cast, CastEveryFloat, Dequantize, Edit, Edits, Findings, Glob, Limits, Lora, Other,
    Partner, Rename, Select, SetMetadata,
};
use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};
use crate::storage::memory::MemoryStore;
use crate::storage::{Location, local};
use crate::tensor::{Tensor, content};
use crate::write::serialize;

/// F32 matrices by name.
type Matrices = BTreeMap<&'static str, (usize, usize, Vec<f32>)>;
/// Bytes by relative path.
type Files = Vec<(String, Vec<u8>)>;

fn matrices() -> Matrices {
    let shapes = [("a/b", 3, 5), ("empty", 0, 4), ("wide", 7, 5000)];
    let values = |count| (0..count).map(|number| number as f32 / 7.0).collect();
    shapes.map(|(name, rows, columns)| (name, (rows, columns, values(rows * columns)))).into()
}

/// A folder of some store, and a way to write a file in it.
struct Place {
    folder: Location,
    put: Put,
}

type Put = Box<dyn Fn(&Path, &[u8])>;

fn local_files() -> Place {
    let scratch = TempDir::new().unwrap();
    let folder = local::at(scratch.path().canonicalize().unwrap());
    let put = move |relative: &Path, bytes: &[u8]| {
        std::fs::write(scratch.path().join(relative), bytes).unwrap();
    };
    Place { folder, put: Box::new(put) }
}

fn memory() -> Place {
    let store = Arc::new(MemoryStore::default());
    let folder = Location { store: store.clone(), path: "/model".into() };
    Place {
        folder,
        put: Box::new(move |relative, bytes| store.put(&Path::new("/model").join(relative), bytes)),
    }
}

#[cfg(feature = "remote")]
fn remote<const IS_CACHED: bool>() -> Place {
    let (server, cache) = (crate::storage::remote::testing::Server::new(), TempDir::new().unwrap());
    let folder = server.root(IS_CACHED.then(|| cache.path())).join("model");
    let put = move |relative: &Path, bytes: &[u8]| {
        let _kept = &cache;
        server.put(&format!("model/{}", relative.display()), bytes);
    };
    Place { folder, put: Box::new(put) }
}

const STORAGES: &[fn() -> Place] = &[
    local_files,
    memory,
    #[cfg(feature = "remote")]
    remote::<true>,
    #[cfg(feature = "remote")]
    remote::<false>,
];

fn safetensors_of<'a>(
    matrices: impl Iterator<Item = (&'a &'static str, &'a (usize, usize, Vec<f32>))>,
) -> Vec<u8> {
    let views = matrices.map(|(name, (rows, columns, values))| {
        let bytes = bytemuck::cast_slice(values);
        (name, TensorView::new(safetensors::Dtype::F32, vec![*rows, *columns], bytes).unwrap())
    });
    safetensors::serialize(views, Some([("format".into(), "pt".into())].into())).unwrap()
}

fn one_file(matrices: &Matrices) -> Files {
    vec![("model.safetensors".into(), safetensors_of(matrices.iter()))]
}

fn shards(matrices: &Matrices) -> Files {
    let name = |number| format!("model-0000{number}-of-00003.safetensors");
    matrices
        .iter()
        .zip(1..)
        .map(|(each, n)| (name(n), safetensors_of([each].into_iter())))
        .collect()
}

fn shards_and_index(matrices: &Matrices) -> Files {
    let mut files = shards(matrices);
    let homes: BTreeMap<_, _> = matrices.keys().zip(files.iter().map(|(name, _)| name)).collect();
    let index = serde_json::json!({"weight_map": homes}).to_string();
    files.push(("model.safetensors.index.json".into(), index.into()));
    files
}

fn raw_folder(matrices: &Matrices) -> Files {
    let mut files = vec![("__metadata__.json".into(), br#"{"format": "pt"}"#.to_vec())];
    for (name, (rows, columns, values)) in matrices {
        let (name, sidecar) = (
            name.replace('/', "%2F"),
            format!(r#"{{"dtype": "F32", "shape": [{rows}, {columns}]}}"#),
        );
        files.push((format!("{name}.json"), sidecar.into()));
        files.push((name, bytemuck::cast_slice(values).to_vec()));
    }
    files
}

fn gguf(matrices: &Matrices) -> Files {
    let long = |number: usize| (number as u64).to_le_bytes();
    let text = |text: &str| [&long(text.len()), text.as_bytes()].concat();
    let mut file = [b"GGUF\x03\0\0\0", &long(matrices.len())[..], &long(1)].concat();
    file.extend([text("format"), vec![8, 0, 0, 0], text("pt")].concat());
    let mut data = Vec::new();
    for (name, (rows, columns, values)) in matrices {
        let sizes = [long(*columns), long(*rows)].concat();
        file.extend([&text(name), &[2, 0, 0, 0][..], &sizes, &[0; 4], &long(data.len())].concat());
        data.extend(bytemuck::cast_slice(values));
    }
    file.resize(file.len().next_multiple_of(32), 0);
    vec![("model.gguf".into(), [file, data].concat())]
}

/// In torch's older format, and each stored by columns.
fn torch(matrices: &Matrices) -> Files {
    let number = |number: usize| [b"J", &(number as u32).to_le_bytes()[..]].concat();
    let text = |text: &str| [&[b'U', text.len() as u8], text.as_bytes()].concat();
    let mut file =
        b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\x03.N.}".to_vec();
    let (mut keys, mut data) = (b".(".to_vec(), Vec::new());
    for (name, &(rows, columns, ref values)) in matrices {
        let storage = [text("storage"), b"ctorch\nFloatStorage\n".into(), text(name), text("cpu")];
        file.extend(
            [&text(name), &b"ctorch._utils\n_rebuild_tensor\n(("[..], &storage.concat()].concat(),
        );
        file.extend(
            [&number(values.len()), &b"tQK\0"[..], &number(rows), &number(columns)].concat(),
        );
        file.extend([&b"\x86K\x01"[..], &number(rows), b"\x86tRs"].concat());
        keys.extend(text(name));
        data.extend((values.len() as u64).to_le_bytes());
        let by_columns =
            (0..values.len()).map(|place| values[place % rows * columns + place / rows]);
        data.extend(by_columns.flat_map(f32::to_le_bytes));
    }
    vec![("pytorch_model.bin".into(), [file, keys, b"l.".into(), data].concat())]
}

/// A distributed checkpoint, in which each of two ranks has some columns.
fn ranks(matrices: &Matrices) -> Files {
    let of_rank = |rank: usize| {
        let (mut pieces, mut corners) = (Vec::new(), BTreeMap::new());
        for (name, (rows, columns, values)) in matrices {
            let own = [0..columns / 2, columns / 2..*columns][rank].clone();
            let values: Vec<_> =
                values.chunks(*columns).flat_map(|row| &row[own.clone()]).copied().collect();
            corners.insert(name, serde_json::json!({"saved_offsets": [0, own.start]}));
            pieces.push((name, vec![*rows, own.len()], values));
        }
        let views = pieces.iter().map(|(name, shape, values)| {
            let bytes = bytemuck::cast_slice(values);
            (name, TensorView::new(safetensors::Dtype::F32, shape.clone(), bytes).unwrap())
        });
        let corners = ("DCP_SHARDING_INFO".into(), serde_json::to_string(&corners).unwrap());
        let file =
            safetensors::serialize(views, Some([corners, ("format".into(), "pt".into())].into()));
        (format!("shard-0000{}-model-00001-of-00001.safetensors", rank + 1), file.unwrap())
    };
    vec![of_rank(0), of_rank(1)]
}

const NPZ: &str = "arrays.npz";

fn npz(matrices: &Matrices) -> Files {
    let mut archive = rawzip::ZipArchiveWriter::new(Vec::new());
    for (name, (rows, columns, values)) in matrices {
        let header =
            format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns})}}");
        let start = format!("NUMPY\x01\0\x76\0{header:117}\n");
        let name = format!("{name}.npy");
        let (mut entry, config) = archive.new_file(&*name).start().unwrap();
        let mut data = config.wrap(&mut entry);
        data.write_all(&[b"\x93", start.as_bytes(), bytemuck::cast_slice(values)].concat())
            .unwrap();
        let (_, written) = data.finish().unwrap();
        entry.finish(written).unwrap();
    }
    vec![(NPZ.into(), archive.finish().unwrap())]
}

const CONTAINERS: &[fn(&Matrices) -> Files] =
    &[one_file, shards, shards_and_index, raw_folder, gguf, torch, ranks, npz];

#[test]
fn no_damage_to_a_container_makes_it_panic() {
    let mut small = matrices();
    small.remove("wide");
    let mut random = fastrand::Rng::with_seed(1);
    for (_, file) in [gguf, torch].into_iter().flat_map(|write| write(&small)) {
        for _ in 0..3000 {
            let mut damaged = file.clone();
            for _ in 0..random.usize(1..4) {
                damaged[random.usize(..file.len())] = random.u8(..);
            }
            crate::oracles::container(&damaged);
        }
    }
}

/// The bytes that a value is to become.
type Encode = fn(f32) -> Vec<u8>;

fn as_weights(inner: impl Edit + 'static) -> Box<dyn Edit> {
    let there = Box::new(Rename::new("$", ".weight").unwrap());
    let back = Box::new(Rename::new(r"\.weight$", "").unwrap());
    Box::new(Edits { all: vec![there, Box::new(inner), back], ..Edits::default() })
}

fn filled(dtype: Dtype, shape: &[u64], element: &[u8]) -> Tensor {
    let content = content::bytes(element.repeat(shape.iter().product::<u64>() as usize));
    Tensor { spec: Spec::new(dtype, shape), content }
}

fn partner(checkpoint: Arc<Checkpoint>) -> Arc<Partner> {
    Partner::new("it".into(), || Ok(checkpoint))
}

/// It adds 3 to each value.
fn adapter() -> Lora {
    let (mut adapter, one) = (Checkpoint::empty(), 1_f32.to_le_bytes());
    for (name, (rows, columns, _)) in matrices().into_iter().filter(|(_, it)| it.0 > 0) {
        for (factor, shape) in [("A", [3, columns as u64]), ("B", [rows as u64, 3])] {
            let name = format!("{name}.lora_{factor}.weight");
            adapter.tensors.insert(name, filled(Dtype::F32, &shape, &one));
        }
    }
    Lora { adapter: partner(adapter.into()), weight: None, limits: Limits::default() }
}

/// Takes each matrix as the scales of FP8 codes that are all 2, and dequantizes those.
struct AsScales;

impl Edit for AsScales {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        let (mut placed, mut scales): (Vec<_>, _) = (checkpoint.placed().collect(), Vec::new());
        for (_, (name, tensor)) in placed.iter_mut().filter(|(_, (_, it))| it.nbytes() > 0) {
            let codes = filled(Dtype::F8E4M3, tensor.shape(), &[0x40]);
            scales.push((None, (format!("{name}_scale_inv"), std::mem::replace(tensor, codes))));
        }
        let mut quantized = checkpoint.with_tensors(placed.into_iter().chain(scales));
        let config =
            r#"{"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 1]}}"#;
        Arc::make_mut(&mut quantized.companions).entries.push(Companion {
            relative: "config.json".into(),
            location: None,
            content: Some(Ok(content::bytes(config))),
            modified: std::time::UNIX_EPOCH,
            mode: None,
        });
        Dequantize::new("f32").unwrap().apply(&quantized.into(), findings)
    }
}

fn edits(source: &Arc<Checkpoint>) -> Vec<(Box<dyn Edit>, Encode)> {
    let doubled = partner(source.edited(&AsScales, &|_| {}).unwrap());
    let other = Other { partner: doubled, weight: Some(3.0), limits: Limits::default() };
    let [f16, bf16] = [Dtype::F16, Dtype::BF16].map(|dtype| Box::new(CastEveryFloat(dtype)));
    vec![
        (Box::new(CastEveryFloat(Dtype::F32)), |value| value.to_le_bytes().into()),
        (f16, |value| half::f16::from_f32(value).to_le_bytes().into()),
        (bf16, |value| half::bf16::from_f32(value).to_le_bytes().into()),
        (Box::new(Cast::new("f64", Limits::default()).unwrap()), |value| {
            f64::from(value).to_le_bytes().into()
        }),
        (as_weights(adapter()), |value| (value + 3.0).to_le_bytes().into()),
        (
            Box::new(Select(Limits { only: vec![Glob::new("*").unwrap()], except: vec![] })),
            |value| value.to_le_bytes().into(),
        ),
        (Box::new(AsScales), |value| (2.0 * value).to_le_bytes().into()),
        (Box::new(Blend::new(vec![other]).unwrap()), |value| (4.0 * value).to_le_bytes().into()),
    ]
}

/// Runs `check` on each edit of each container in each storage.
fn for_each_checkpoint(check: impl Fn(&Checkpoint, Encode, &Place)) {
    for (storage, container) in STORAGES.iter().flat_map(|s| CONTAINERS.iter().map(move |c| (s, c)))
    {
        for number in 0.. {
            let place = storage();
            for (name, bytes) in container(&matrices()) {
                (place.put)(Path::new(&name), &bytes);
            }
            // NumPy's files are not looked for in a folder, and have no metadata.
            let source = if place.folder.join(NPZ).is_missing() {
                Arc::new(Checkpoint::open_at(&place.folder).unwrap())
            } else {
                let bare = Arc::new(Checkpoint::open_at(&place.folder.join(NPZ)).unwrap());
                bare.edited(&SetMetadata(vec![("format".into(), Some("pt".into()))]), &|_| {})
                    .unwrap()
            };
            let Some((edit, encode)) = edits(&source).into_iter().nth(number) else { break };
            check(&source.edited(&*edit, &|_| {}).unwrap(), encode, &place);
        }
    }
}

fn read(tensor: &Tensor) -> Result<Vec<u8>> {
    tensor.content.read_vec(0, tensor.nbytes())
}

#[test]
fn names_shapes_and_metadata() {
    for_each_checkpoint(|checkpoint, _, _| {
        let shapes: BTreeMap<_, _> =
            checkpoint.tensors().map(|(name, t)| (name, t.shape().to_vec())).collect();
        let expected =
            matrices().into_iter().map(|(name, (r, c, _))| (name, vec![r as u64, c as u64]));
        assert_eq!(shapes, expected.collect());
        assert!(checkpoint.metadata().eq([("format", "pt")]) && checkpoint.warnings.is_empty());
    });
}

#[test]
fn any_range_and_any_slice() {
    for_each_checkpoint(|checkpoint, encode, _| {
        for (name, (rows, columns, values)) in matrices() {
            let tensor = checkpoint.tensor(name).unwrap();
            let whole: Vec<u8> = values.iter().copied().flat_map(encode).collect();
            for start in [0, 1, 3, 4097].into_iter().filter(|&start| start <= whole.len()) {
                let mut part = vec![0; (whole.len() - start).min(9001)];
                tensor.read_at(start as u64, &mut part).unwrap();
                assert!(whole[start..].starts_with(&part));
            }
            assert!(tensor.read_at(whole.len() as u64, &mut [0]).is_err());
            let places = (0..rows)
                .rev()
                .flat_map(|row| (1..columns).step_by(3).map(move |column| row * columns + column));
            let expected: Vec<u8> = places.flat_map(|place| encode(values[place])).collect();
            assert!(read(&tensor.slice("::-1,1::3").unwrap()).unwrap() == expected);
        }
    });
}

#[test]
fn written_out_it_is_a_safetensors_file() {
    for_each_checkpoint(|checkpoint, encode, _| {
        let file = serialize::canonical(None, checkpoint.tensors()).unwrap();
        for file in [file, checkpoint.as_file().unwrap()] {
            let bytes = file.read_vec(0, file.len()).unwrap();
            let theirs = safetensors::SafeTensors::deserialize(&bytes).unwrap();
            for (name, (_, _, values)) in matrices() {
                let expected: Vec<u8> = values.into_iter().flat_map(encode).collect();
                assert!(theirs.tensor(name).unwrap().data() == expected);
            }
        }
    });
}

#[test]
fn a_tensor_knows_its_input_and_fails_once_that_changes() {
    for_each_checkpoint(|checkpoint, _, place| {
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
        // What has been fetched is still good. tests/test_remote_faults.py covers the rest.
        if input.blob.is_fetched() {
            return;
        }
        let size = input.blob.version().size as usize;
        (place.put)(Path::new(&*input.blob.location().name()), &vec![0; size + 1]);
        assert!(
            views.iter().all(|view| read(view).is_err() && view.content.check_unchanged().is_err())
        );
    });
}
