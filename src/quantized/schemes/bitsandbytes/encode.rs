//! Writing NF4 with nested scales: each block's scale, less the mean of all, is quantized in turn.

use std::sync::Arc;

use bytemuck::cast_slice;
use once_cell::race::OnceBox;
use serde_json::json;

use crate::format::dtype::{Dtype, Spec};
use crate::load::scan::scan;
use crate::quantized::encoder::{Encoder, Layer, Loader, Plain, check_finite};
use crate::quantized::rounding::{Grid, Scale, largest_of_groups, nibbles, round};
use crate::quantized::strips::{Layout, from_pass};
use crate::tensor::Tensor;
use crate::tensor::pass::Pass;
use crate::tensor::reduce::sum_of_magnitudes;

/// How many values share a scale, and how many scales share a nested one.
const BLOCK: u64 = 64;
const NESTED_BLOCK: u64 = 256;
const HIGH_FIRST: [u32; 2] = [4, 0];
/// No F32 takes more characters as JSON.
const LONGEST_NUMBER: usize = 24;
/// The quantiles of a normal distribution that the codes stand for.
#[rustfmt::skip]
const LEVELS: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

pub(in crate::quantized) const NF4: Encoder = Encoder {
    name: "nf4",
    loader: Loader::Bitsandbytes,
    multiples: [1, 1],
    encode,
    settings: |left, dtype| {
        json!({
            "bnb_4bit_compute_dtype": dtype.alias(),
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": true,
            "llm_int8_skip_modules": left,
            "load_in_4bit": true,
            "quant_method": "bitsandbytes",
        })
    },
};

struct NormalFloats;

impl Grid for NormalFloats {
    const LARGEST: f32 = 1.0;

    #[expect(clippy::inline_always, reason = "it has to get its caller's vector instructions")]
    #[inline(always)]
    fn nearest(value: f32) -> (u32, f32) {
        let mut code = 0;
        let mut level = LEVELS[0];
        for &[below, above] in LEVELS.array_windows() {
            let is_past = value > f32::midpoint(below, above);
            code += u32::from(is_past);
            level = if is_past { above } else { level };
        }
        (code, level)
    }
}

/// What the codes of the scales stand for, in ascending order. Each power of ten has twice as many
/// as the one below, at the middles of equal intervals.
fn nested_levels() -> &'static Tensor {
    static LEVELS: OnceBox<Tensor> = OnceBox::new();
    LEVELS.get_or_init(|| {
        let mut levels = vec![0.0, 1.0];
        for (power, decade) in (0..).zip([1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0]) {
            let count = 1_i32 << power;
            let step = (1.0 - 0.1) / count as f32;
            // The last bits depend on counting from the nearer end, as `torch.linspace` does.
            let edge = |at: i32| {
                let (end, steps) = if at < (count + 1) / 2 { (0.1, at) } else { (1.0, at - count) };
                step.mul_add(steps as f32, end)
            };
            let middles = (0..count).map(|at| decade * f32::midpoint(edge(at), edge(at + 1)));
            levels.extend(middles.flat_map(|level| [level, -level]));
        }
        levels.sort_by(f32::total_cmp);
        Box::new(Tensor::literal(Dtype::F32, &[256], cast_slice(&levels)))
    })
}

struct Nesting {
    /// The mean of the blocks' scales.
    offset: f32,
    /// The largest distance from that, in each nested block.
    scales: Vec<f32>,
}

fn nesting_of(weight: &Plain) -> Arc<Pass<Nesting>> {
    let tensor = weight.tensor.clone();
    let loss = weight.loss.clone();
    Pass::new(tensor.content.clone(), move |progress| {
        let all = tensor.elements();
        // A run of values stands for the nested blocks that begin in it.
        let visit = |_, first: u64, count: usize| {
            let [start, end] = [first, first + count as u64]
                .map(|at| at.next_multiple_of(BLOCK * NESTED_BLOCK).min(all));
            let values = tensor.read_f32(start, (end - start) as usize)?;
            let scales = largest_of_groups(&values, BLOCK as usize);
            let summary = |scales: &[f32]| {
                let ends =
                    [f32::min, f32::max].map(|pick| scales.iter().copied().fold(scales[0], pick));
                (sum_of_magnitudes(scales), ends)
            };
            Ok(scales.chunks(NESTED_BLOCK as usize).map(summary).collect())
        };
        let join = |mut all: Vec<(f64, [f32; 2])>, more| {
            all.extend(more);
            all
        };
        let blocks = scan(&[&tensor], visit, join, progress)?.remove(0);
        let mean = blocks.iter().map(|(sum, _)| sum).sum::<f64>() / all.div_ceil(BLOCK) as f64;
        check_finite(&loss.name, mean)?;
        let offset = mean as f32;
        let scales = blocks.iter().map(|(_, [least, most])| (offset - least).max(most - offset));
        Ok(Nesting { offset, scales: scales.map(f32::abs).collect() })
    })
}

fn encode(weight: &Plain) -> Layer {
    let count = weight.tensor.elements();
    let nesting = nesting_of(weight);
    let layout = Layout {
        codes: Spec::new(Dtype::U8, [count.div_ceil(2), 1]),
        scales: Spec::new(Dtype::U8, [count.div_ceil(BLOCK)]),
        unit: BLOCK,
        unit_bytes: [BLOCK / 2, 1],
        pass: Some(nesting.as_input()),
    };
    let pass = nesting.clone();
    let [codes, scales] = weight.encoded(layout, move |first, values| {
        let Nesting { offset, scales: nested } = pass.get()?;
        let levels = nested_levels().read_f32(0, 256)?;
        let bounds: Vec<_> = levels.array_windows().map(|&[a, b]| f32::midpoint(a, b)).collect();
        let scale = |(largest, block): (f32, u64)| {
            let nested = nested[(block / NESTED_BLOCK) as usize];
            let share = (largest - offset) * nested.max(f32::MIN_POSITIVE).recip();
            let code = bounds.partition_point(|&bound| bound < share);
            let factor = largest.max(f32::MIN_POSITIVE).recip();
            (code as u8, Scale::multiplying(factor, levels[code] * nested + offset))
        };
        let blocks = largest_of_groups(values, BLOCK as usize).into_iter().zip(first / BLOCK..);
        let (stored, scales): (_, Vec<_>) = blocks.map(scale).unzip();
        let mut codes = round::<NormalFloats>(values, BLOCK as usize, &scales);
        codes.resize(codes.len().next_multiple_of(2), NormalFloats::nearest(0.0).0 as u8);
        Ok([nibbles(&codes, HIGH_FIRST), stored])
    });
    let nested = Spec::new(Dtype::F32, [count.div_ceil(BLOCK * NESTED_BLOCK)]);
    vec![
        ("weight", codes),
        ("weight.absmax", scales),
        ("weight.quant_map", Tensor::literal(Dtype::F32, &[16], cast_slice(&LEVELS))),
        ("weight.nested_absmax", from_pass(nested, &nesting, |it| cast_slice(&it.scales).into())),
        ("weight.nested_quant_map", nested_levels().clone()),
        ("weight.quant_state.bitsandbytes__nf4", state(weight, &nesting)),
    ]
}

/// The settings as JSON. Its length has to be known before the offset is, so spaces pad it.
fn state(weight: &Plain, nesting: &Arc<Pass<Nesting>>) -> Tensor {
    let dtype = weight.tensor.dtype().alias();
    let shape = weight.shape;
    let text = move |offset: f32| {
        let state = json!({
            "quant_type": "nf4",
            "blocksize": BLOCK,
            "dtype": dtype,
            "shape": shape,
            "nested_blocksize": NESTED_BLOCK,
            "nested_dtype": "float32",
            "nested_offset": f64::from(offset),
        });
        state.to_string()
    };
    let length = text(0.0).len() + LONGEST_NUMBER;
    let padded = move |it: &Nesting| format!("{:length$}", text(it.offset)).into_bytes();
    from_pass(Spec::new(Dtype::U8, [length as u64]), nesting, padded)
}
