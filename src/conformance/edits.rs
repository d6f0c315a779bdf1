//! Each edit, with what it should make of a matrix.

use std::sync::Arc;

use super::matrices::{Matrix, matrices};
use crate::checkpoint::{CONFIG, Checkpoint, Companion, Derived};
use crate::edit::{Edit, Findings, Input, NameFilter, Operand, Renaming};
use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};
use crate::merge::MergeMethod;
use crate::tensor::arithmetic::Operator;
use crate::tensor::mapped::Function;
use crate::tensor::{Tensor, content};

type Shared = Arc<Checkpoint>;

pub(super) struct Case {
    pub edit: fn(&Shared) -> Shared,
    pub expected: fn(Matrix) -> Matrix,
    /// The bytes that a value is stored as.
    pub encode: fn(f32) -> Vec<u8>,
}

const UNCHANGED: Case = Case {
    edit: Arc::clone,
    expected: |matrix| matrix,
    encode: |value| value.to_le_bytes().into(),
};

pub(super) const CASES: &[Case] = &[
    UNCHANGED,
    Case {
        edit: |source| cast(source, Dtype::F16),
        encode: |value| half::f16::from_f32(value).to_le_bytes().into(),
        ..UNCHANGED
    },
    Case {
        edit: |source| cast(source, Dtype::BF16),
        encode: |value| half::bf16::from_f32(value).to_le_bytes().into(),
        ..UNCHANGED
    },
    Case {
        edit: |source| cast(source, Dtype::F64),
        encode: |value| f64::from(value).to_le_bytes().into(),
        ..UNCHANGED
    },
    Case {
        edit: |source| apply(source, &Edit::Select(NameFilter::new(&["*"], &[]).unwrap()), &[]),
        ..UNCHANGED
    },
    Case { edit: add_three, expected: |matrix| each_value(matrix, |it| it + 3.0), ..UNCHANGED },
    Case { edit: doubled, expected: |matrix| each_value(matrix, |it| 2.0 * it), ..UNCHANGED },
    Case { edit: quadrupled, expected: |matrix| each_value(matrix, |it| 4.0 * it), ..UNCHANGED },
    Case { edit: merged, expected: |matrix| each_value(matrix, |it| 2.0 * it), ..UNCHANGED },
    Case { edit: taken, expected: |matrix| each_value(matrix, |it| 2.0 * it), ..UNCHANGED },
    Case { edit: rearranged, expected: |matrix| each_value(matrix, |it| it + it), ..UNCHANGED },
    Case { edit: mapped, expected: |matrix| each_value(matrix, |it| it + it), ..UNCHANGED },
    Case { edit: named_back, ..UNCHANGED },
    Case { edit: transposed, expected: transpose, ..UNCHANGED },
    Case {
        edit: |source| quadrupled(&transposed(source)),
        expected: |matrix| each_value(transpose(matrix), |it| 4.0 * it),
        ..UNCHANGED
    },
];

fn each_value((rows, columns, values): Matrix, change: fn(f32) -> f32) -> Matrix {
    (rows, columns, values.into_iter().map(change).collect())
}

fn transpose((rows, columns, values): Matrix) -> Matrix {
    (columns, rows, (0..values.len()).map(|at| values[at % rows * columns + at / rows]).collect())
}

pub(super) fn apply(source: &Shared, edit: &Edit, inputs: &[Input]) -> Shared {
    let mut findings = Findings::default();
    let edited = edit.apply(source, inputs, &mut findings);
    findings.into_result().unwrap();
    edited
}

fn cast(source: &Shared, dtype: Dtype) -> Shared {
    apply(source, &Edit::Cast { dtype, filter: NameFilter::default() }, &[])
}

fn transposed(source: &Shared) -> Shared {
    source.map_tensors(Tensor::transposed).into()
}

fn filled(dtype: Dtype, shape: &[u64], element: &[u8]) -> Tensor {
    let content = content::bytes(element.repeat(shape.iter().product::<u64>() as usize));
    Tensor { spec: Spec::new(dtype, shape), content }
}

/// Adds 3 to every value, by merging a LoRA adapter.
fn add_three(source: &Shared) -> Shared {
    let mut adapter = Checkpoint::empty();
    for (name, (rows, columns, _)) in matrices().into_iter().filter(|(_, it)| it.0 > 0) {
        for (factor, shape) in [("A", [3, columns as u64]), ("B", [rows as u64, 3])] {
            let name = format!("{name}.lora_{factor}.weight");
            adapter.tensors.insert(name, filled(Dtype::F32, &shape, &1_f32.to_le_bytes()));
        }
    }
    let rename =
        |source, old, new| apply(source, &Edit::Rename(Renaming::new(old, new).unwrap()), &[]);
    let weights = rename(source, "$", ".weight");
    let inputs = [Input::Checkpoint(adapter.into())];
    rename(&apply(&weights, &Edit::Lora(Operand::new("it")), &inputs), r"\.weight$", "")
}

/// Takes each matrix as the scales of FP8 codes that are all 2, and dequantizes those.
fn doubled(source: &Shared) -> Shared {
    let derived = source.tensors().zip(0..).flat_map(|((name, tensor), position)| {
        let of = |name, tensor| Derived { name, tensor, input: Some(position) };
        if tensor.nbytes() == 0 {
            return vec![of(name.to_owned(), tensor.clone())];
        }
        let codes = filled(Dtype::F8E4M3, tensor.shape(), &[0x40]);
        vec![of(name.to_owned(), codes), of(format!("{name}_scale_inv"), tensor.clone())]
    });
    let mut quantized = source.derive(derived);
    let config = r#"{"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 1]}}"#;
    Arc::make_mut(&mut quantized.companions)
        .entries
        .push(Companion::made(CONFIG.into(), content::bytes(config)));
    apply(&quantized.into(), &Edit::Dequantize(Dtype::F32), &[])
}

/// Multiplies every value by 4, by blending the source with its double.
fn quadrupled(source: &Shared) -> Shared {
    let other = Operand { weight: Some(3.0), ..Operand::new("it") };
    let edit = Edit::Blend { others: vec![other], method: MergeMethod::Linear, seed: None };
    apply(source, &edit, &[Input::Checkpoint(doubled(source))])
}

/// Merges the source's double into it by TIES, which then has nothing to trim or to disagree with.
fn merged(source: &Shared) -> Shared {
    let others = vec![Operand::new("it")];
    let edit = Edit::Blend { others, method: MergeMethod::Ties, seed: None };
    apply(source, &edit, &[Input::Checkpoint(doubled(source))])
}

/// Replaces every tensor by that of the source's double.
fn taken(source: &Shared) -> Shared {
    let other = Operand { filter: NameFilter::new(&["*"], &[]).unwrap(), ..Operand::new("it") };
    apply(source, &Edit::Take(other), &[Input::Checkpoint(doubled(source))])
}

/// Gives every name a trainer's prefix, and then makes the result like the source again.
fn named_back(source: &Shared) -> Shared {
    let prefixed = apply(source, &Edit::Rename(Renaming::new("^", "module.").unwrap()), &[]);
    apply(&prefixed, &Edit::Like(Operand::new("it")), &[Input::Checkpoint(source.clone())])
}

/// Cuts each matrix into two sets of columns, joins their transposes, and adds that to it.
fn rearranged(source: &Shared) -> Shared {
    let change = |tensor: &Tensor| {
        let [left, right] =
            [":,:2", ":,2:"].map(|index| tensor.slice(index).unwrap().permute(&[1, 0]).unwrap());
        let joined = Tensor::concat(&[&left, &right], 0)?.permute(&[1, 0])?;
        Operator::Add.apply(tensor, &joined, Dtype::F32)
    };
    source.map_tensors(|tensor| change(tensor).unwrap()).into()
}

fn mapped(source: &Shared) -> Shared {
    struct Doubling;

    impl Function for Doubling {
        fn call(&self, _: &str, tensor: &Tensor) -> Result<Tensor> {
            let content = content::bytes(tensor.content.read_vec(0, tensor.nbytes())?);
            let array = Tensor { content, ..tensor.clone() };
            Operator::Add.apply(&array, &array, Dtype::F32)
        }
    }

    apply(source, &Edit::Map(NameFilter::default()), &[Input::Function(Arc::new(Doubling))])
}
