//! The test matrices as PyTorch saves them: whole, or from the ranks of FSDP and DeepSpeed.

use super::matrices::{Files, Matrices, zipped};

fn text(text: &str) -> Vec<u8> {
    [&[b'U', text.len() as u8], text.as_bytes()].concat()
}

fn number(number: usize) -> Vec<u8> {
    [b"J", &(number as u32).to_le_bytes()[..]].concat()
}

fn tuple(items: &[Vec<u8>]) -> Vec<u8> {
    [b"(", &items.concat()[..], b"t"].concat()
}

fn list(items: &[Vec<u8>]) -> Vec<u8> {
    [b"(", &items.concat()[..], b"l"].concat()
}

fn sizes(sizes: &[usize]) -> Vec<u8> {
    tuple(&sizes.iter().copied().map(number).collect::<Vec<_>>())
}

fn dict<'a>(members: impl IntoIterator<Item = (&'a str, Vec<u8>)>) -> Vec<u8> {
    let members = members.into_iter().flat_map(|(key, value)| [text(key), value, b"s".into()]);
    [b"}".into(), members.flatten().collect::<Vec<_>>()].concat()
}

fn global(path: &str) -> Vec<u8> {
    let (module, name) = path.rsplit_once('.').unwrap();
    format!("c{module}\n{name}\n").into()
}

fn call(function: &str, arguments: &[Vec<u8>]) -> Vec<u8> {
    [global(function), tuple(arguments), b"R".into()].concat()
}

fn instance(class: &str, state: Vec<u8>) -> Vec<u8> {
    [global(class), b")\x81".into(), state, b"b".into()].concat()
}

/// The storages of one file, whose keys are their numbers.
#[derive(Default)]
struct Storages(Vec<Vec<u8>>);

impl Storages {
    fn tensor(&mut self, values: &[f32], shape: &[usize], strides: &[usize]) -> Vec<u8> {
        let key = text(&self.0.len().to_string());
        self.0.push(bytemuck::cast_slice(values).to_vec());
        let kind = global("torch.FloatStorage");
        let id = tuple(&[text("storage"), kind, key, text("cpu"), number(values.len())]);
        let storage = [id, b"Q".into()].concat();
        call("torch._utils._rebuild_tensor", &[storage, number(0), sizes(shape), sizes(strides)])
    }

    /// Each matrix is in column-major order.
    fn state_dict(&mut self, matrices: &Matrices) -> Vec<u8> {
        dict(matrices.iter().map(|(&name, &(rows, columns, ref values))| {
            let by_columns = (0..values.len()).map(|at| values[at % rows * columns + at / rows]);
            (name, self.tensor(&by_columns.collect::<Vec<_>>(), &[rows, columns], &[1, rows]))
        }))
    }

    fn archive(self, object: &[u8]) -> Vec<u8> {
        let mut entries = vec![("it/data.pkl".into(), [b"\x80\x02", object, b"."].concat())];
        entries.extend((0..).map(|key| format!("it/data/{key}")).zip(self.0));
        zipped(entries)
    }
}

pub(super) fn legacy_torch(matrices: &Matrices) -> Files {
    const START: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\x03.N.";
    let mut storages = Storages::default();
    let object = storages.state_dict(matrices);
    let keys: Vec<_> = (0..storages.0.len()).map(|key| text(&key.to_string())).collect();
    let mut file = [START, &object, b".", &list(&keys), b"."].concat();
    for storage in storages.0 {
        file.extend((storage.len() as u64 / 4).to_le_bytes());
        file.extend(storage);
    }
    vec![("pytorch_model.bin".into(), file)]
}

pub(super) fn torch(matrices: &Matrices) -> Files {
    let mut storages = Storages::default();
    let object = storages.state_dict(matrices);
    vec![("pytorch_model.bin".into(), storages.archive(&object))]
}

/// Each of two ranks has some rows, as a `ShardedTensor`.
pub(super) fn fsdp(matrices: &Matrices) -> Files {
    const CLASS: &str = "torch.distributed._shard.sharded_tensor.api.ShardedTensor";
    let of_rank = |rank: usize| {
        let mut storages = Storages::default();
        let object = dict(matrices.iter().map(|(&name, &(rows, columns, ref values))| {
            let own = [0..rows / 2, rows / 2..rows][rank].clone();
            let shape = [own.len(), columns];
            let place =
                dict([("shard_offsets", sizes(&[own.start, 0])), ("shard_sizes", sizes(&shape))]);
            let values = &values[own.start * columns..own.end * columns];
            let shard = dict([
                ("tensor", storages.tensor(values, &shape, &[columns, 1])),
                ("metadata", instance("torch.distributed._shard.metadata.ShardMetadata", place)),
            ]);
            let shard = instance("torch.distributed._shard.sharded_tensor.shard.Shard", shard);
            let arguments = [
                global("torch._utils._rebuild_wrapper_subclass"),
                global(CLASS),
                tuple(&[global(CLASS), global("torch.float32"), sizes(&[rows, columns])]),
                tuple(&[list(&[shard])]),
            ];
            (name, call("torch._tensor._rebuild_from_type_v2", &arguments))
        }));
        (format!("model_world_size_2_rank_{rank}.pt"), storages.archive(&object))
    };
    vec![of_rank(0), of_rank(1)]
}

/// Stage 3, in which each of two ranks has half of each matrix in one flat tensor.
pub(super) fn zero(matrices: &Matrices) -> Files {
    let shapes =
        matrices.iter().map(|(&name, &(rows, columns, _))| (name, sizes(&[rows, columns])));
    let model = Storages::default().archive(&dict([("param_shapes", list(&[dict(shapes)]))]));
    let of_rank = |rank: usize| {
        let mut flat = Vec::new();
        for (_, _, values) in matrices.values() {
            let share = values.len().div_ceil(2);
            flat.extend((rank * share..).take(share).map(|at| values.get(at).unwrap_or(&0.0)));
        }
        let mut storages = Storages::default();
        let groups = list(&[storages.tensor(&flat, &[flat.len()], &[1])]);
        let state = dict([("partition_count", number(2)), ("fp32_flat_groups", groups)]);
        let optimizer = storages.archive(&dict([("optimizer_state_dict", state)]));
        let name = |kind| format!("zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt");
        [(name("optim"), optimizer), (name("model"), model.clone())]
    };
    [of_rank(0), of_rank(1)].concat()
}
