//! The files of the test matrices in each container.

use std::collections::BTreeMap;

use safetensors::tensor::TensorView;

use super::matrices::{Files, Matrices, matrices, zipped};
use super::pickles::{fsdp, legacy_torch, torch, zero};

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
        let name = name.replace('/', "%2F");
        let sidecar = format!(r#"{{"dtype": "F32", "shape": [{rows}, {columns}]}}"#);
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

/// A distributed checkpoint, in which each of two ranks has some columns.
fn ranks(matrices: &Matrices) -> Files {
    let of_rank = |rank: usize| {
        let mut pieces = Vec::new();
        let mut corners = BTreeMap::new();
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

pub(super) const NPZ: &str = "arrays.npz";

/// A file for each matrix, which is a checkpoint by itself.
pub(super) fn npy(matrices: &Matrices) -> Files {
    let mut entries = Vec::new();
    for (name, (rows, columns, values)) in matrices {
        let header =
            format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns})}}");
        let start = format!("NUMPY\x01\0\x76\0{header:117}\n");
        let array = [b"\x93", start.as_bytes(), bytemuck::cast_slice(values)].concat();
        entries.push((format!("{name}.npy"), array));
    }
    entries
}

fn npz(matrices: &Matrices) -> Files {
    vec![(NPZ.into(), zipped(npy(matrices)))]
}

pub(super) const CONTAINERS: &[fn(&Matrices) -> Files] = &[
    one_file,
    shards,
    shards_and_index,
    raw_folder,
    gguf,
    legacy_torch,
    torch,
    ranks,
    fsdp,
    zero,
    npz,
];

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
